"""The kernel that writes a weight with one scale for each small group of columns in a row."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache, partial
from typing import NamedTuple

import numpy as np
from numpy import float32 as f32, uint64 as u64

from clef_fp8.engine.errors import DamagedError
from clef_fp8.engine.jobs import MAX_STRIP_VALUES, STRIP_VALUES, Converted, Job, Part, Step
from clef_fp8.engine.kernels import STORAGE, Encode, Load, compiling, loop, widen
from clef_fp8.engine.store import Array, Store, chunks
from clef_fp8.engine.tensors import DTYPE_BITS, Tensor
from clef_fp8.engine.threads import Workspace
from clef_fp8.formats.elements import Element, pack, unpack
from clef_fp8.formats.floats import PLAIN_DECODERS


class Strip(NamedTuple):
    """Some whole rows of a weight, end to end."""

    weight: Tensor
    values: Array  # as stored
    peaks: Array  # each group's largest magnitude
    sides: Sequence[Array]


class Scales(NamedTuple):
    stored: Array
    values: Array  # in F32, as a reader gets them from what is stored
    constants: Sequence[Array] = ()  # the outputs that follow the codes and the scales, whole


def magnitudes_to_f32(weight: Tensor, magnitudes: Array) -> Array:
    """As integers, magnitudes order as they do as floats, with infinity and NaN above them all."""
    values = widen(magnitudes.view(np.float16 if weight.dtype == "F16" else STORAGE[weight.dtype]))
    if not np.isfinite(values.max()):
        raise DamagedError(f"{weight.name} in {weight.file} holds NaN or infinity; the source is broken.")
    return values


def largest_magnitude(weight: Tensor, data: Array) -> float:
    """Positive values order as signed integers do, and negative ones, which come last, as unsigned ones."""
    size = DTYPE_BITS[weight.dtype] // 8
    extremes = np.array([data.view(f"i{size}").max(), data.view(f"u{size}").max()]).astype(f"u{size}")
    return float(magnitudes_to_f32(weight, extremes << 1 >> 1).max())


@loop
def halve(bits: Array, mask: int, larger: Array) -> None:
    for pair in range(len(larger)):
        larger[pair] = max(bits[2 * pair] & mask, bits[2 * pair + 1] & mask)


def find_peaks(weight: Tensor, values: Array, group: int, space: Workspace) -> Array:
    """By halving, which is vector code however small the group is."""
    bits = values.view(f"u{values.itemsize}")
    mask = bits.dtype.type(np.iinfo(bits.dtype).max >> 1)
    while group % 2 == 0:
        larger = space.buffer(f"peaks {group}", bits.nbytes // 2).view(bits.dtype)
        halve(bits, mask, larger)
        bits, group = larger, group // 2
    return magnitudes_to_f32(weight, bits.reshape(-1, group).max(axis=1) if group > 1 else bits)


@cache
def compile_group_loops(load: Load, encode: Encode, decode: Load, group: int) -> tuple[Callable[..., None], ...]:
    """The group's size is a constant here, so that a group becomes a vector or two, with no loop around it."""
    size = u64(group)

    def encode_groups(values: Array, scales: Array, codes: Array) -> None:
        for number in range(u64(len(scales))):
            scale, first = scales[number], u64(number) * size
            for member in range(size):
                codes[first + member] = encode(load(values[first + member]), scale)

    def measure_groups(values: Array, scales: Array, codes: Array, unit: f32, errors: Array, norms: Array) -> None:
        # One sum a column needs no reordering to be vectorized, so the figures too are the same on every CPU.
        column = u64(0)
        for number in range(u64(len(scales))):
            scale, first = scales[number] * unit, u64(number) * size
            for member in range(size):
                original = load(values[first + member]) * unit
                error = decode(codes[first + member]) * scale - original
                errors[column + member] += error * error
                norms[column + member] += original * original
            column = column + size if column + size < len(errors) else u64(0)

    return loop(encode_groups), loop(measure_groups)


@dataclass(frozen=True)
class GroupQuantizer:
    """From plain weights. The outputs are the packed codes, the scales, and then any constants."""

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
        weight, (rows, columns) = job.source, job.source.shape
        with compiling:
            load = PLAIN_DECODERS[weight.dtype].load
            encode, measure = compile_group_loops(load, self.encode, self.element.decode, self.group)
        values = data.view(STORAGE[weight.dtype])
        peaks = find_peaks(weight, values, self.group, space)
        scales = self.choose_scales(Strip(weight, values, peaks, sides))
        codes = space.buffer("codes", values.size)
        encode(values, scales.values, codes)
        packed = pack(codes, self.element.bits, space)

        by_row = zip(job.outputs, (packed, scales.stored), strict=False)
        parts = [Part(tensor, first_row * tensor.size // rows, part) for tensor, part in by_row]
        if first_row == 0:
            parts += [Part(tensor, 0, part) for tensor, part in zip(job.outputs[2:], scales.constants, strict=True)]

        # In units of the strip's largest value, squares neither overflow nor vanish.
        unit = 2.0 ** -min(max(math.frexp(peaks.max())[1], -126), 126)
        sums = np.zeros((2, columns), f32)
        measure(values, scales.values, unpack(packed, self.element.bits, space), f32(unit), *sums)
        squared_error, squared_norm = sums.sum(axis=1, dtype=np.float64) / unit**2
        return Converted(parts, float(squared_error), float(squared_norm))
