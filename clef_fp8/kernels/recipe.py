"""The recipe's arithmetic: FP8 from BF16, as llm-compressor rounds it."""

from typing import Any

import numpy as np
from numpy import float32 as f32, uint32 as u32

from clef_fp8.base.threads import Array
from clef_fp8.kernels.blocks import Codec
from clef_fp8.kernels.scalars import E4M3_MAX, from_e4m3, narrow, scalar, to_e4m3


def choose_recipe_scales(absmaxes: Array) -> Array:
    scales = narrow(absmaxes / E4M3_MAX)
    return np.where(scales == 0, narrow(np.array([2**-7], f32)), scales)


@scalar
def encode_recipe(weight: f32, scale: f32) -> np.uint8:
    """llm-compressor divides in BF16, and adds a zero point of 0, which turns −0 into +0."""
    # A quotient of two BF16 numbers is never a tie unless it is subnormal. There only the tie with zero reaches the
    # FP8 value, and it goes down, so rounding every tie down, being cheaper, gives the same bytes as ties to even.
    bits: Any = f32(weight / scale).view(u32)
    return to_e4m3(u32((bits + 0x7FFF) & 0xFFFF0000).view(f32) + f32(0))


RECIPE_CODEC = Codec("F8_E4M3", "BF16", choose_recipe_scales, encode_recipe, from_e4m3)
