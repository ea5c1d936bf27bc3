"""Quantizing with one scale for each block, which may be a row or the whole matrix."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache, partial
from typing import NamedTuple

import numpy as np
from numpy import float32 as f32, int32 as i32, uint64 as u64

from clef_fp8.base.errors import DamagedError, changed_meanwhile
from clef_fp8.base.threads import Array, Workspace
from clef_fp8.checkpoint.hashes import checksum
from clef_fp8.checkpoint.store import Store, chunks, read_range
from clef_fp8.kernels.jobs import MAX_STRIP_VALUES, STRIP_VALUES, Converted, Decoder, Job, Part, Step, count_blocks
from clef_fp8.kernels.scalars import STORAGE, Encode, Load, compiling, loop, narrow, widen


class Codec(NamedTuple):
    """One way of storing a weight as quantized value × scale."""

    dtype: str
    scale_dtype: str
    choose_scales: Callable[[Array], Array]  # from each block's absmax to its scale as stored
    encode: Encode
    decode: Load


@cache
def compile_loops(load: Load, encode: Encode, decode: Load) -> tuple[Callable[..., None], Callable[..., None]]:
    """The two passes over a strip [rows, columns] that is cut into blocks of height × width.

    Columns count in u64: with a signed index numba allows for negative ones, and the loop is not vectorized.
    """

    def find_absmax(strip: Array, height: int, width: int, absmaxes: Array) -> None:
        # As integers, magnitudes order as they do as floats, with infinity and NaN above them all.
        for row in range(strip.shape[0]):
            for block in range(absmaxes.shape[1]):
                absmax = absmaxes[row // height, block]
                for column in range(u64(block * width), u64(min(block * width + width, strip.shape[1]))):
                    absmax = max(absmax, i32(f32(load(strip[row, column])).view(i32) & 0x7FFFFFFF))
                absmaxes[row // height, block] = absmax

    def encode_strip(
        strip: Array, height: int, width: int, scales: Array, qvalues: Array, unit: f32, errors: Array, norms: Array
    ) -> None:
        # A piece of a row is measured while it is in the first cache. In one loop with that, AVX2 is 15% slower.
        for row in range(strip.shape[0]):
            for block in range(scales.shape[1]):
                scale, end = scales[row // height, block], min(block * width + width, strip.shape[1])
                for column in range(u64(block * width), u64(end)):
                    qvalues[row, column] = encode(load(strip[row, column]), scale)
                # One sum a column needs no reordering to be vectorized, so the figures too are the same on every CPU.
                for column in range(u64(block * width), u64(end)):
                    original = load(strip[row, column]) * unit
                    error = decode(qvalues[row, column]) * (scale * unit) - original
                    errors[column] += error * error
                    norms[column] += original * original

    return loop(find_absmax), loop(encode_strip)


class FirstPass(NamedTuple):
    """What an earlier read of a strip found."""

    checksum: int
    absmaxes: Array  # of the whole row of blocks that it is a part of


@dataclass(frozen=True)
class BlockQuantizer:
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
            absmaxes, checksums = np.zeros(count_blocks((1, columns), self.block), f32), []
            for first, size in strips:
                data = space.buffer("read", size)
                read_range(store, source.file, source.offset + first * row_bytes, size, data)
                checksums.append(checksum(data))
                strip = self.decoder.rows(job, sides, first, data, space)
                absmaxes = np.maximum(absmaxes, self.find_absmax(job, strip))
                yield Step(0, lambda data, space: Converted())  # a long first pass must not hold up Ctrl-C
            for (first, size), seen in zip(strips, checksums, strict=True):
                yield Step(size, partial(self.convert, job, sides, first, FirstPass(seen, absmaxes)))

    def loops(self) -> tuple[Callable[..., None], Callable[..., None]]:
        with compiling:
            return compile_loops(self.decoder.load, self.codec.encode, self.codec.decode)

    def find_absmax(self, job: Job, strip: Array) -> Array:
        absmaxes = np.zeros(count_blocks(strip.shape, self.block), i32)
        find_absmax, _ = self.loops()
        find_absmax(strip, *self.block, absmaxes)
        if absmaxes.max() >= 0x7F800000:
            raise DamagedError(f"{job.source.name} in {job.source.file} holds NaN or infinity; the source is broken.")
        return absmaxes.view(f32)

    def convert(
        self, job: Job, sides: Sequence[Array], first_row: int, earlier: FirstPass | None, data: Array, space: Workspace
    ) -> Converted:
        if earlier and earlier.checksum != checksum(data):
            raise changed_meanwhile(job.source.file)
        strip = self.decoder.rows(job, sides, first_row, data, space)
        (_, encode), storage = self.loops(), np.dtype(STORAGE[self.codec.dtype])
        absmaxes = earlier.absmaxes if earlier else self.find_absmax(job, strip)
        stored_scales = self.codec.choose_scales(absmaxes)
        scales = widen(stored_scales)
        qvalues = space.buffer("quantized", strip.size * storage.itemsize).view(storage).reshape(strip.shape)
        # In units of the strip's largest value, squares neither overflow nor vanish.
        unit = 2.0 ** -min(max(math.frexp(absmaxes.max())[1], -126), 126)
        sums = np.zeros((2, strip.shape[1]), f32)
        encode(strip, *self.block, scales, qvalues, f32(unit), *sums)
        parts = [Part(job.outputs[0], first_row * qvalues.strides[0], qvalues)]
        block_row, row_in_block = divmod(first_row, self.block[0])
        if row_in_block == 0:
            parts += [Part(tensor, block_row * stored_scales[0].nbytes, stored_scales) for tensor in job.outputs[1:]]
        squared_error, squared_norm = sums.sum(axis=1, dtype=np.float64) / unit**2
        return Converted(parts, float(squared_error), float(squared_norm))


@cache
def storing_scales_as(dtype: str, codec: Codec) -> Codec:
    """The codec with its F32 scales rounded up to 16 bits before it encodes, so that no value is cut off."""

    def round_up(absmaxes: Array) -> Array:
        scales = codec.choose_scales(absmaxes)
        stored = narrow(scales) if dtype == "BF16" else scales.astype(np.float16)
        return np.asarray(stored.view(np.uint16) + (widen(stored) < scales)).view(stored.dtype)

    return codec if dtype == codec.scale_dtype else codec._replace(scale_dtype=dtype, choose_scales=round_up)
