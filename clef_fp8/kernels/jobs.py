"""A job makes output tensors of one source tensor, in steps of a few megabytes."""

from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple, Protocol, runtime_checkable

from clef_fp8.base.threads import Array, Workspace
from clef_fp8.checkpoint.store import Store, chunks
from clef_fp8.checkpoint.tensors import Tensor
from clef_fp8.kernels.scalars import STORAGE, Load

ABSURD_ERROR = 0.25  # for 8 bits; rounding to E4M3 costs at most 1/16

STRIP_VALUES = 1 << 20
MAX_STRIP_VALUES = 1 << 22  # a row of blocks beyond this is read twice rather than held


class Part(NamedTuple):
    """Some bytes of an output tensor."""

    tensor: Tensor
    start: int
    data: Array


class Converted(NamedTuple):
    parts: Sequence[Part] = ()
    squared_error: float = 0.0
    squared_norm: float = 0.0


class Step(NamedTuple):
    """How many bytes of the source tensor come next, and what to make of them."""

    size: int
    convert: Callable[[Array, Workspace], Converted]


class Statistic(NamedTuple):
    """A number that spans tensors of any size, wherever they are: the largest that `measure` finds in any chunk."""

    tensors: tuple[Tensor, ...] = ()
    measure: Callable[[Tensor, Array], float] = lambda tensor, data: 0


class Job(NamedTuple):
    source: Tensor  # read in file order, and hashed on the way
    outputs: tuple[Tensor, ...]
    kernel: "Kernel | None" = None  # without one, the bytes are copied
    side_inputs: tuple[Tensor, ...] = ()  # small tensors that the kernel needs whole, wherever they are
    statistic: Statistic = Statistic()

    @property
    def converts(self) -> bool:
        """A kernel that keeps the dtype only moves values."""
        return self.kernel is not None and self.outputs[0].dtype != self.source.dtype


class Kernel(Protocol):
    def steps(self, job: Job, sides: Sequence[Array], store: Store, strip_rows: int | None) -> Iterator[Step]:
        """`sides` holds the bytes of the job's side inputs, and then its statistic for each tensor, in any order."""


class Decoder(Hashable, Protocol):
    """How a source stores a weight."""

    @property
    def load(self) -> Load:
        """Reads one value of what `rows` returns."""

    def rows(self, job: Job, sides: Sequence[Array], first_row: int, data: Array, space: Workspace) -> Array: ...


@dataclass(frozen=True)
class FloatDecoder:
    load: Load

    def rows(self, job: Job, sides: Sequence[Array], first_row: int, data: Array, space: Workspace) -> Array:
        return data.view(STORAGE[job.source.dtype]).reshape(-1, job.source.shape[1])


def count_output(jobs: Iterable[Job]) -> int:
    """In bytes. Several jobs may fill one stack."""
    return sum(tensor.size for tensor in {output for job in jobs for output in job.outputs})


def copy_tensor(tensor: Tensor) -> Job:
    return Job(tensor, (tensor,))


def copying_steps(job: Job) -> Iterator[Step]:
    def copy_bytes(start: int, data: Array, space: Workspace) -> Converted:
        return Converted([Part(output, start, data) for output in job.outputs])

    return (Step(size, partial(copy_bytes, start)) for start, size in chunks(job.source.size))


def count_blocks(shape: Sequence[int], block: Sequence[int]) -> tuple[int, int]:
    return -(-shape[0] // block[0]), -(-shape[1] // block[1])


@runtime_checkable
class MatrixKernel(Kernel, Protocol):
    def convert(
        self, job: Job, sides: Sequence[Array], first_row: int, earlier: None, data: Array, space: Workspace
    ) -> Converted:
        """Given all of a matrix's rows at once, this converts all of it."""


@dataclass(frozen=True, eq=False)
class WithConstant:
    """The job has one more output, which the kernel knows nothing of."""

    kernel: MatrixKernel
    constant: Array

    def steps(self, job: Job, sides: Sequence[Array], store: Store, strip_rows: int | None) -> Iterator[Step]:
        yield Step(0, lambda data, space: Converted([Part(job.outputs[-1], 0, self.constant)]))
        yield from self.kernel.steps(job._replace(outputs=job.outputs[:-1]), sides, store, strip_rows)

    def convert(
        self, job: Job, sides: Sequence[Array], first_row: int, earlier: None, data: Array, space: Workspace
    ) -> Converted:
        converted = self.kernel.convert(job._replace(outputs=job.outputs[:-1]), sides, first_row, None, data, space)
        return converted._replace(parts=[*converted.parts, Part(job.outputs[-1], 0, self.constant)])
