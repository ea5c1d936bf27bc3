"""Reading and rounding BF16, F16 and F32, one value at a time."""

import math
from typing import Any

import numpy as np
from numpy import float32 as f32, int32 as i32, uint32 as u32

from clef_fp8.kernels.jobs import FloatDecoder
from clef_fp8.kernels.scalars import from_bf16, scalar


@scalar
def from_f32(value: Any) -> f32:
    """Reads an integer too."""
    return f32(value)


@scalar
def from_f16(bits: Any) -> f32:
    value = f32(u32((np.int16(bits) << 13) & 0x8FFFE000).view(f32) * f32(2.0**112))
    return value if abs(value) < f32(65536) else f32(np.inf)  # a NaN is refused as infinity is


@scalar
def to_bf16(value: f32) -> np.uint16:
    """Round to nearest, ties to even."""
    bits: Any = f32(value).view(u32)
    return np.uint16(u32(bits + 0x7FFF + ((bits >> 16) & 1)) >> 16)


@scalar
def through_f32(value: f32) -> f32:
    return value


@scalar
def through_bf16(value: f32) -> f32:
    return from_bf16(to_bf16(value))


@scalar
def through_f16(value: f32) -> f32:
    """Round to F16's ten mantissa bits, by the addition that `to_e4m3` explains."""
    exponent = max(i32(f32(value).view(i32) & 0x7F800000), i32(113 << 23))
    large = i32(exponent + (13 << 23)).view(f32)
    return f32(math.copysign(f32(abs(value) + large) - large, value))


FLOAT_DECODERS = {"BF16": FloatDecoder(from_bf16), "F16": FloatDecoder(from_f16), "F32": FloatDecoder(from_f32)}
ROUND_THROUGH = {"BF16": through_bf16, "F16": through_f16, "F32": through_f32}
