"""INT8 weights and activations, with one scale for each row."""

from functools import cache, partial

import numpy as np
from numpy import float32 as f32, int32 as i32

from clef_fp8.base.threads import Array
from clef_fp8.formats.base import ByteFormat
from clef_fp8.kernels.blocks import Codec, storing_scales_as
from clef_fp8.kernels.elements import integer_encoder
from clef_fp8.kernels.floats import from_f32, minmax_scales
from clef_fp8.kernels.scalars import scalar


def choose_scales(absmaxes: Array) -> Array:
    return np.where(absmaxes == 0, f32(1), np.maximum(absmaxes / f32(127), np.finfo(f32).tiny))


@scalar
def encode_int8(weight: f32, scale: f32) -> np.int8:
    # Adding 1.5 × 2²³ rounds half to even, and leaves the integer in the lowest bits.
    clamped = min(max(weight / scale, f32(-127)), f32(127))
    return np.int8(f32(clamped + f32(1.5 * 2**23)).view(i32))


CODEC = Codec("I8", "F32", choose_scales, encode_int8, from_f32)


class Int8(ByteFormat):
    adapts_scale_dtype = True

    def codec(self, dtype: str) -> Codec:
        return storing_scales_as(self.scale_dtype, CODEC)

    def can_be_made_from(self, kind: str) -> bool:
        return kind != "INT8"


@cache
def w8a8_codec(dtype: str) -> Codec:
    return Codec("I8", dtype, partial(minmax_scales, dtype, 127.5), integer_encoder(dtype, 8, 0), from_f32)


class W8A8(ByteFormat):
    def codec(self, dtype: str) -> Codec:
        return w8a8_codec(dtype)
