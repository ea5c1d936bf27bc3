"""Reading and rounding BF16, F16 and F32, one value at a time."""

import math
from typing import Any

import numpy as np
from numpy import float32 as f32, int32 as i32, uint32 as u32

from clef_fp8.base.threads import Array
from clef_fp8.kernels.jobs import FloatDecoder
from clef_fp8.kernels.scalars import from_bf16, narrow, scalar, widen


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

EPSILON = {"BF16": f32(2.0**-7), "F16": f32(2.0**-10), "F32": f32(2.0**-23)}


def store_as(dtype: str, values: Array) -> Array:
    """llm-compressor works in the weight's dtype, so each of its steps rounds to that."""
    with np.errstate(over="ignore"):
        return narrow(values) if dtype == "BF16" else values.astype(np.float16 if dtype == "F16" else f32)


def round_to(dtype: str, values: Array) -> Array:
    return widen(store_as(dtype, values))


def minmax_scales(dtype: str, top: float, absmaxes: Array) -> Array:
    """The scales, as stored, that take each absmax to `top`."""
    scales = store_as(dtype, absmaxes / f32(top))
    return np.where(scales == 0, store_as(dtype, np.array([EPSILON[dtype]])), scales)
