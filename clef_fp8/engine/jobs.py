"""A job makes output tensors of one source tensor, in steps of a few megabytes."""

import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple, Protocol

import numpy as np
from numpy import float32 as f32, int32 as i32

from clef_fp8.engine.errors import DamagedError, MismatchError
from clef_fp8.engine.hashes import checksum
from clef_fp8.engine.kernels import STORAGE, Codec, Load, Loops, compile_loops, compiling, widen
from clef_fp8.engine.store import Array, Store, chunks, read_range
from clef_fp8.engine.tensors import Tensor
from clef_fp8.engine.threads import Workspace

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
    kernel: "Kernel | None" = None  # without one, the bytes are kept
    side_inputs: tuple[Tensor, ...] = ()  # small tensors that the kernel needs whole, wherever they are
    statistic: Statistic = Statistic()

    @property
    def converts(self) -> bool:
        """A kernel that keeps the dtype only moves values."""
        return self.kernel is not None and self.outputs[0].dtype != self.source.dtype


class Kernel(Protocol):
    def steps(self, job: Job, sides: Sequence[Array], store: Store, strip_rows: int | None) -> Iterator[Step]:
        """`sides` holds the bytes of the job's side inputs, and then its statistic for each of that one's tensors."""


class Decoder(Hashable, Protocol):
    """How a source stores a weight."""

    @property
    def load(self) -> Load:
        """Reads one value of what `rows` returns."""

    def rows(self, job: Job, sides: Sequence[Array], first_row: int, data: Array, space: Workspace) -> Array: ...


@dataclass(frozen=True)
class PlainDecoder:
    load: Load

    def rows(self, job: Job, sides: Sequence[Array], first_row: int, data: Array, space: Workspace) -> Array:
        return data.view(STORAGE[job.source.dtype]).reshape(-1, job.source.shape[1])


def keep(tensor: Tensor) -> Job:
    return Job(tensor, (tensor,))


def keeping_steps(job: Job) -> Iterator[Step]:
    def keep_bytes(start: int, data: Array, space: Workspace) -> Converted:
        return Converted([Part(output, start, data) for output in job.outputs])

    return (Step(size, partial(keep_bytes, start)) for start, size in chunks(job.source.size))


def count_blocks(shape: Sequence[int], block: Sequence[int]) -> tuple[int, int]:
    return -(-shape[0] // block[0]), -(-shape[1] // block[1])


class FirstPass(NamedTuple):
    """What an earlier read of a strip found."""

    checksum: int
    peaks: Array  # of the whole row of blocks that it is a part of


@dataclass(frozen=True)
class Quantizer:
    """The kernel that encodes a matrix with one scale a block. A block may be a row, or the whole matrix."""

    decoder: Decoder
    codec: Codec
    block: tuple[int, int]

    def steps(self, job: Job, sides: Sequence[Array], store: Store, strip_rows: int | None) -> Iterator[Step]:
        source = job.source
        rows, columns = source.shape
        row_bytes, height = source.size // rows, min(self.block[0], rows)
        strip_rows = max(1, min(strip_rows or STRIP_VALUES // columns, MAX_STRIP_VALUES // columns))
        if height * columns <= MAX_STRIP_VALUES:
            for first, count in chunks(rows, max(height, strip_rows - strip_rows % height)):
                yield Step(count * row_bytes, partial(self.convert, job, sides, first, None))
            return
        space = Workspace()
        for top, band_rows in chunks(rows, height):
            strips = [(top + first, count * row_bytes) for first, count in chunks(band_rows, strip_rows)]
            peaks, checksums = np.zeros(count_blocks((1, columns), self.block), f32), []
            for first, size in strips:
                data = space.buffer("read", size)
                read_range(store, source.file, source.offset + first * row_bytes, size, data)
                checksums.append(checksum(data))
                peaks = np.maximum(peaks, self.find_peaks(job, self.decoder.rows(job, sides, first, data, space)))
                yield Step(0, lambda data, space: Converted())  # a long first pass must not hold up Ctrl-C
            for (first, size), seen in zip(strips, checksums, strict=True):
                yield Step(size, partial(self.convert, job, sides, first, FirstPass(seen, peaks)))

    def loops(self) -> Loops:
        with compiling:
            return compile_loops(self.decoder.load, self.codec.encode, self.codec.decode)

    def find_peaks(self, job: Job, strip: Array) -> Array:
        peaks = np.zeros(count_blocks(strip.shape, self.block), i32)
        self.loops().find_peaks(strip, *self.block, peaks)
        if peaks.max() >= 0x7F800000:
            raise DamagedError(f"{job.source.name} in {job.source.file} holds NaN or infinity; the source is broken.")
        return peaks.view(f32)

    def convert(
        self, job: Job, sides: Sequence[Array], first_row: int, earlier: FirstPass | None, data: Array, space: Workspace
    ) -> Converted:
        if earlier and earlier.checksum != checksum(data):
            raise MismatchError(f"{job.source.file} changed during the run. Run again when it is at rest.")
        strip = self.decoder.rows(job, sides, first_row, data, space)
        loops, storage = self.loops(), np.dtype(STORAGE[self.codec.dtype])
        peaks = earlier.peaks if earlier else self.find_peaks(job, strip)
        stored_scales = self.codec.choose_scales(peaks)
        scales = widen(stored_scales)
        codes = space.buffer("codes", strip.size * storage.itemsize).view(storage).reshape(strip.shape)
        loops.encode(strip, *self.block, scales, codes)
        parts = [Part(job.outputs[0], first_row * codes.strides[0], codes)]
        block_row, row_in_block = divmod(first_row, self.block[0])
        if row_in_block == 0:
            parts += [Part(tensor, block_row * stored_scales[0].nbytes, stored_scales) for tensor in job.outputs[1:]]

        # In units of the strip's largest value, squares neither overflow nor vanish.
        unit = 2.0 ** -min(max(math.frexp(peaks.max())[1], -126), 126)
        sums = np.zeros((2, strip.shape[1]), f32)
        loops.measure(strip, *self.block, scales, codes, f32(unit), sums)
        squared_error, squared_norm = sums.sum(axis=1, dtype=np.float64) / unit**2
        return Converted(parts, float(squared_error), float(squared_norm))
