"""The kernel that writes a weight with one scale for each small group of columns in a row."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache, partial, reduce
from typing import NamedTuple

import numpy as np
from numpy import float32 as f32, uint8 as u8, uint32 as u32, uint64 as u64

from clef_fp8.base.errors import DamagedError
from clef_fp8.base.threads import Array, Workspace
from clef_fp8.checkpoint.store import Store, chunks
from clef_fp8.checkpoint.tensors import DTYPE_BITS, Tensor
from clef_fp8.kernels.elements import Element
from clef_fp8.kernels.floats import FLOAT_DECODERS
from clef_fp8.kernels.jobs import MAX_STRIP_VALUES, STRIP_VALUES, Converted, Job, Part, Step
from clef_fp8.kernels.scalars import STORAGE, Encode, Load, compiling, loop, widen

FOLD = 4  # divides every group
TILE_BYTES = 1024  # of output, encoded at a time, so that their scales and sums stay in the CPU's first cache


class Strip(NamedTuple):
    """Some whole rows of a weight, end to end."""

    weight: Tensor
    values: Array  # as stored
    absmaxes: Array  # each group's absmax
    sides: Sequence[Array]


class Scales(NamedTuple):
    stored: Array
    values: Array  # in F32, as a reader gets them from what is stored
    constants: Sequence[Array] = ()  # the outputs that follow the quantized values and the scales, whole


def magnitudes_to_f32(weight: Tensor, magnitudes: Array) -> Array:
    """As integers, magnitudes order as they do as floats, with infinity and NaN above them all."""
    values = widen(magnitudes.view(np.float16 if weight.dtype == "F16" else STORAGE[weight.dtype]))
    if not np.isfinite(values.max()):
        raise DamagedError(f"{weight.name} in {weight.file} holds NaN or infinity; the source is broken.")
    return values


def measure_absmax(weight: Tensor, data: Array) -> float:
    """Positive values order as signed integers do, and negative ones, which come last, as unsigned ones."""
    size = DTYPE_BITS[weight.dtype] // 8
    extremes = np.array([data.view(f"i{size}").max(), data.view(f"u{size}").max()]).astype(f"u{size}")
    return float(magnitudes_to_f32(weight, extremes << 1 >> 1).max())


@loop
def fold(bits: Array, mask: int, largest: Array) -> None:
    for number in range(u64(len(largest))):
        first, absmax = number * u64(FOLD), bits[number * u64(FOLD)] & mask
        for member in range(u64(FOLD)):
            absmax = max(absmax, bits[first + member] & mask)
        largest[number] = absmax


def find_absmax(weight: Tensor, values: Array, group: int, space: Workspace) -> Array:
    """A few neighbours at a time, which is vector code however small the group is."""
    bits = values.view(f"u{values.itemsize}")
    mask = bits.dtype.type(np.iinfo(bits.dtype).max >> 1)
    while group % FOLD == 0:
        largest = space.buffer(f"absmax {group}", bits.nbytes // FOLD).view(bits.dtype)
        fold(bits, mask, largest)
        bits, group = largest, group // FOLD
    return magnitudes_to_f32(weight, reduce(np.maximum, bits.reshape(-1, group).T))


@cache
def compile_encoding(load: Load, encode: Encode, element: Element, group: int) -> Callable[..., None]:
    """Encode, pack, and add up the error of what was packed, a tile at a time. Its sizes are constants of the loop."""
    decode, bits, mask = element.decode, u32(element.bits), u32(2**element.bits - 1)
    per_byte, group_bytes = u64(8 // element.bits), u64(group * element.bits // 8)
    tile_groups = max(1, TILE_BYTES // int(group_bytes))

    def encode_groups(values: Array, scales: Array, packed: Array, unit: f32, spread: Array, sums: Array) -> None:
        errors, norms = sums[0], sums[1]
        for first_group in range(0, len(scales), tile_groups):
            first, count = u64(first_group), u64(min(tile_groups, len(scales) - first_group))
            # With a scale for each byte, the loop below is vector code however small a group is.
            for number in range(count):
                scale = scales[first + number]
                for member in range(group_bytes):
                    spread[number * group_bytes + member] = scale
            start, size = first * group_bytes, count * group_bytes
            for place in range(size):
                byte = u32(0)
                for member in range(per_byte):
                    qvalue = encode(load(values[(start + place) * per_byte + member]), spread[place])
                    byte = u32(byte | (u32(qvalue) << u32(bits * member)))
                packed[start + place] = byte
            # One sum a place needs no reordering to be vectorized, so the figures too are the same on every CPU.
            for place in range(size):
                byte, scale = u32(packed[start + place]), spread[place] * unit
                squared_error, squared_norm = errors[place], norms[place]
                for member in range(per_byte):
                    original = load(values[(start + place) * per_byte + member]) * unit
                    error = decode(u8((byte >> u32(bits * member)) & mask)) * scale - original
                    squared_error += error * error
                    squared_norm += original * original
                errors[place], norms[place] = squared_error, squared_norm

    return loop(encode_groups)


def list_parts(job: Job, first_row: int, packed: Array, scales: Scales) -> list[Part]:
    by_row = zip(job.outputs, (packed, scales.stored), strict=False)
    parts = [Part(tensor, first_row * tensor.size // job.source.shape[0], part) for tensor, part in by_row]
    if first_row == 0:
        parts += [Part(tensor, 0, part) for tensor, part in zip(job.outputs[2:], scales.constants, strict=True)]
    return parts


@dataclass(frozen=True)
class GroupQuantizer:
    """From unquantized weights. The outputs are the packed values, the scales, and then any constants."""

    element: Element
    group: int
    choose_scales: Callable[[Strip], Scales]
    encode: Encode

    def steps(self, job: Job, sides: Sequence[Array], store: Store, strip_rows: int | None) -> Iterator[Step]:
        rows, columns = job.source.shape
        strip_rows = max(1, min(strip_rows or STRIP_VALUES // columns, MAX_STRIP_VALUES // columns))
        for first, count in chunks(rows, strip_rows):
            yield Step(count * job.source.size // rows, partial(self.convert, job, sides, first, None))

    def convert(
        self, job: Job, sides: Sequence[Array], first_row: int, earlier: None, data: Array, space: Workspace
    ) -> Converted:
        weight = job.source
        with compiling:
            encode = compile_encoding(FLOAT_DECODERS[weight.dtype].load, self.encode, self.element, self.group)
        values = data.view(STORAGE[weight.dtype])
        absmaxes = find_absmax(weight, values, self.group, space)
        scales = self.choose_scales(Strip(weight, values, absmaxes, sides))

        # In units of the strip's largest value, squares neither overflow nor vanish.
        unit = 2.0 ** -min(max(math.frexp(absmaxes.max())[1], -126), 126)
        packed = space.buffer("packed", values.size * self.element.bits // 8)
        tile = max(TILE_BYTES, self.group)
        sums = np.zeros((2, tile), f32)
        encode(values, scales.values, packed, f32(unit), np.empty(tile, f32), sums)
        squared_error, squared_norm = sums.sum(axis=1, dtype=np.float64) / unit**2

        return Converted(list_parts(job, first_row, packed, scales), float(squared_error), float(squared_norm))
