"""The types of quantized values, and their packing: the first of two 4-bit values has a byte's low bits."""

from functools import cache
from typing import Any, NamedTuple

import numpy as np
from numpy import float32 as f32, int32 as i32, uint32 as u32

from clef_fp8.base.threads import Array, Workspace
from clef_fp8.kernels.floats import ROUND_THROUGH
from clef_fp8.kernels.scalars import Encode, Load, from_e4m3, scalar

E2M1_MAX = f32(6)


class Element(NamedTuple):
    bits: int
    decode: Load  # from one quantized value, held in a byte


@scalar
def rounder_for_e2m1(magnitude: f32) -> f32:
    """A number beside which only one mantissa bit of this one survives, so that adding the two does the rounding."""
    exponent = max(i32(f32(magnitude).view(i32) & 0x7F800000), i32(127 << 23))  # 0.5 shares the exponent of 1
    return i32(exponent + (22 << 23)).view(f32)


@scalar
def to_e2m1(value: f32) -> np.uint8:
    """Clamp to ±6 and round to nearest, ties to even. The bits 0 to 7 are 0, .5, 1, 1.5, 2, 3, 4, 6; 8 is the sign."""
    bits: Any = f32(value).view(u32)
    magnitude = i32(min(i32(bits & 0x7FFFFFFF), i32(0x40C00000))).view(f32)
    rounder = rounder_for_e2m1(magnitude)
    steps: Any = f32(magnitude + rounder).view(u32)
    return np.uint8(u32(steps + (f32(rounder).view(u32) >> 22) - (149 << 1)) | ((bits >> 28) & 8))


@scalar
def from_e2m1(qvalue: Any) -> f32:
    """With no subnormal on the way, as a quarter of all values would be one, and some CPUs are slow at those."""
    steps = i32(qvalue & 7)
    magnitude = i32((steps + (126 << 1)) << 22) if steps > 1 else i32(-steps & (126 << 23))
    return i32(magnitude | i32((qvalue & 8) << 28)).view(f32)


@scalar
def from_int8(qvalue: Any) -> f32:
    return f32(np.int8(qvalue))


E2M1, E4M3, INT8 = Element(4, from_e2m1), Element(8, from_e4m3), Element(8, from_int8)


def unpack(packed: Array, bits: int, space: Workspace) -> Array:
    """A byte for each value."""
    if bits == 8:
        return packed
    pairs = space.buffer("unpacked", 2 * packed.size).view(np.uint16)
    np.copyto(pairs, packed)
    pairs |= np.left_shift(pairs, 4, out=space.buffer("high bits", pairs.nbytes).view(np.uint16))
    pairs &= 0x0F0F
    return pairs.view(np.uint8)


@cache
def integer_encoder(dtype: str, bits: int, offset: int) -> Encode:
    rounded, lowest, highest = ROUND_THROUGH[dtype], f32(-(2 ** (bits - 1))), f32(2 ** (bits - 1) - 1)
    # Adding 1.5 × 2²³ rounds half to even, and leaves the integer in the lowest bits.
    rounder = f32(1.5 * 2**23 + offset)

    def encode(weight: f32, scale: f32) -> np.uint8:
        return np.uint8(f32(min(max(rounded(weight / scale), lowest), highest) + rounder).view(i32))

    return scalar(encode)
