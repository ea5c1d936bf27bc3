"""Reading parts of tensors."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias

import numpy as np

from clef_fp8.base.threads import Array, Workspace
from clef_fp8.checkpoint.store import Store, chunks, read_range
from clef_fp8.checkpoint.tensors import DTYPE_BITS, Tensor
from clef_fp8.formats.stored import StoredWeight
from clef_fp8.kernels.groups import measure_absmax
from clef_fp8.kernels.jobs import Job
from clef_fp8.kernels.scalars import STORAGE, widen

Span: TypeAlias = tuple[int, int]  # the first byte or row, and how many


def as_f32(dtype: str, data: Array) -> Array:
    return widen(data.view(np.float16 if dtype == "F16" else STORAGE[dtype]))


def read_whole(store: Store, tensor: Tensor) -> Array:
    return read_range(store, tensor.file, tensor.offset, tensor.size)


def read_spans(store: Store, tensor: Tensor, spans: Sequence[Span]) -> Iterator[Array]:
    """Spans of bytes. Those that follow one another come in one request."""
    runs: list[list[Span]] = []
    for start, size in spans:
        if runs and sum(runs[-1][-1]) == start:
            runs[-1].append((start, size))
        else:
            runs.append([(start, size)])
    for run in runs:
        with store.open(tensor.file, tensor.offset + run[0][0], sum(run[-1]) - run[0][0]) as reader:
            for _, size in run:
                yield reader.fill(np.empty(size, np.uint8))


def in_bytes(tensor: Tensor, rows: int, spans: Sequence[Span]) -> list[Span]:
    row_bytes = tensor.size // rows
    return [(first * row_bytes, count * row_bytes) for first, count in spans]


class Member(NamedTuple):
    """Where in an expert one of its matrices lies."""

    expert: Tensor
    first_row: int
    transposed: bool  # the expert is stored as [in, out]


@dataclass(frozen=True)
class Original:
    """Reads the original's tensors. Some may be quantized already, or be parts of an expert in a stack."""

    store: Store
    quantized: Mapping[str, StoredWeight] = field(default_factory=dict)  # these are read as F32
    members: Mapping[Tensor, Member] = field(default_factory=dict)
    absmaxes: dict[Tensor, float] = field(default_factory=dict)

    def find_quantized(self, tensor: Tensor) -> StoredWeight | None:
        """How it is stored, or the expert that it is a part of."""
        return self.quantized.get((self.members[tensor].expert if tensor in self.members else tensor).name)

    def read(self, tensor: Tensor, spans: Sequence[Span]) -> Iterator[Array]:
        if tensor.name in self.quantized:
            return self.decode(self.quantized[tensor.name], spans)
        if tensor not in self.members:
            return read_spans(self.store, tensor, spans)
        expert, first, transposed = self.members[tensor]
        [whole] = self.read(expert, [(0, expert.size)])
        matrix = whole.view(f"u{DTYPE_BITS[expert.dtype] // 8}").reshape(expert.shape)
        rows = (matrix.T if transposed else matrix)[first : first + tensor.shape[0]]
        data = np.ascontiguousarray(rows).reshape(-1).view(np.uint8)
        return (data[start : start + size] for start, size in spans)

    def decode(self, stored: StoredWeight, spans: Sequence[Span]) -> Iterator[Array]:
        job, (rows, columns) = Job(stored.weight, (), None, stored.side_inputs), stored.weight.shape
        sides, space, row_bytes = [read_whole(self.store, side) for side in job.side_inputs], Workspace(), 4 * columns
        covers = [(start // row_bytes, -(-(start % row_bytes + size) // row_bytes)) for start, size in spans]
        parts = read_spans(self.store, stored.weight, in_bytes(stored.weight, rows, covers))
        for (start, size), (first, _), qvalues in zip(spans, covers, parts, strict=True):
            values = stored.decoder.rows(job, sides, first, qvalues, space)
            yield values.reshape(-1).view(np.uint8)[start % row_bytes :][:size]

    def absmax(self, tensor: Tensor) -> float:
        if tensor not in self.absmaxes:
            parts = self.read(tensor, list(chunks(tensor.size)))
            self.absmaxes[tensor] = max(measure_absmax(tensor, data) for data in parts)
        return self.absmaxes[tensor]
