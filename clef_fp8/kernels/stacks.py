"""Kernels that take experts out of a stack [experts, in, out], or put them into a stack. Each holds a whole expert."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import islice

import numpy as np

from clef_fp8.base.threads import Array, Workspace
from clef_fp8.checkpoint.store import Store, chunks
from clef_fp8.checkpoint.tensors import DTYPE_BITS
from clef_fp8.kernels.jobs import Converted, Decoder, Job, MatrixKernel, Part, Step

BAND_ROWS = 64


def transpose(matrix: Array, into: Array) -> Array:
    """In bands, which stay in the CPU's cache."""
    for first, count in chunks(len(matrix), BAND_ROWS):
        into[:, first : first + count] = matrix[first : first + count].T
    return into


def convert_whole(job: Job, sides: Sequence[Array], data: Array) -> Converted:
    if not isinstance(job.kernel, MatrixKernel):
        return Converted([Part(job.outputs[0], 0, data)])
    return job.kernel.convert(job, sides, 0, None, data, Workspace())


def joined(parts: Sequence[Part], results: Sequence[Converted]) -> Converted:
    return Converted(parts, sum(each.squared_error for each in results), sum(each.squared_norm for each in results))


def convert_members(
    job: Job, members: Sequence[Job], sides: Sequence[Array], expert: Array, *, transposed: bool
) -> Converted:
    outputs, results = iter(job.outputs), []
    for member, half in zip(members, np.split(expert, len(members), axis=1 if transposed else 0), strict=True):
        matrix = transpose(half, np.empty(member.source.shape, expert.dtype)) if transposed else half
        placed = member._replace(outputs=tuple(islice(outputs, len(member.outputs))))
        results.append(convert_whole(placed, sides, matrix.reshape(-1).view(np.uint8)))
    return joined([part for result in results for part in result.parts], results)


@dataclass(frozen=True)
class Unstacker:
    """The source is one expert as [in, out], its members side by side. The outputs are all of theirs."""

    members: Sequence[Job]  # as they would be for matrices that were stored as [out, in]

    def steps(self, job: Job, sides: Sequence[Array], store: Store, strip_rows: int | None) -> Iterator[Step]:
        yield Step(job.source.size, partial(self.unstack, job, sides))

    def unstack(self, job: Job, sides: Sequence[Array], data: Array, space: Workspace) -> Converted:
        expert = data.view(f"u{DTYPE_BITS[job.source.dtype] // 8}").reshape(job.source.shape)
        return convert_members(job, self.members, sides, expert, transposed=True)


@dataclass(frozen=True)
class Unscaler:
    """The source is one quantized expert of a stack. The outputs are all of its members'."""

    decoder: Decoder
    members: Sequence[Job]  # as they would be for F32 matrices of their own
    transposed: bool

    def steps(self, job: Job, sides: Sequence[Array], store: Store, strip_rows: int | None) -> Iterator[Step]:
        yield Step(job.source.size, partial(self.unscale, job, sides))

    def unscale(self, job: Job, sides: Sequence[Array], data: Array, space: Workspace) -> Converted:
        expert = self.decoder.rows(job, sides, 0, data, Workspace())
        return convert_members(job, self.members, (), expert, transposed=self.transposed)


@dataclass(frozen=True)
class Stacker:
    """The output is a BF16 stack, of which the members fill one range. All but the first member are side inputs."""

    members: Sequence[Job]  # as they would be for BF16 matrices of their own
    start: int
    transposed: bool

    def steps(self, job: Job, sides: Sequence[Array], store: Store, strip_rows: int | None) -> Iterator[Step]:
        yield Step(job.source.size, partial(self.stack, job, sides))

    def stack(self, job: Job, sides: Sequence[Array], data: Array, space: Workspace) -> Converted:
        given = dict(zip((job.source, *job.side_inputs), (data, *sides), strict=True))
        results = [
            convert_whole(member, [given[side] for side in member.side_inputs], given[member.source])
            for member in self.members
        ]
        matrices = [result.parts[0].data.view(np.uint16) for result in results]
        expert = np.concatenate(matrices).reshape(-1, job.source.shape[1])
        if self.transposed:
            expert = transpose(expert, np.empty(expert.shape[::-1], np.uint16))
        return joined([Part(job.outputs[0], self.start, expert)], results)
