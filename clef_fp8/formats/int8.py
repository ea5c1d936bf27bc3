"""INT8 W8A8, with one scale for each row."""

from dataclasses import replace
from functools import partial

import numpy as np
from numpy import float32 as f32, int32 as i32

from clef_fp8.base.options import Options
from clef_fp8.base.threads import Array
from clef_fp8.families.architectures import Architecture
from clef_fp8.formats.base import (
    ROW,
    Format,
    choose_layout,
    refuse_block_options,
    row_config,
    storing_scales_as,
    weight_and_scale,
)
from clef_fp8.formats.compressed_tensors import COMPRESSED, UNPACK_COMPRESSED, compressed_tensors_limits
from clef_fp8.kernels.blocks import BlockQuantizer, Codec
from clef_fp8.kernels.floats import from_f32
from clef_fp8.kernels.scalars import scalar


def choose_scales(absmaxes: Array) -> Array:
    return np.where(absmaxes == 0, f32(1), np.maximum(absmaxes / f32(127), np.finfo(f32).tiny))


@scalar
def encode_int8(weight: f32, scale: f32) -> np.int8:
    # Adding 1.5 × 2²³ rounds half to even, and leaves the integer in the lowest bits.
    clamped = min(max(weight / scale, f32(-127)), f32(127))
    return np.int8(f32(clamped + f32(1.5 * 2**23)).view(i32))


CODEC = Codec("I8", "F32", choose_scales, encode_int8, from_f32)


def by_row(options: Options, model: Architecture) -> Format:
    refuse_block_options(options)
    codec = storing_scales_as(model.scale_dtype, CODEC)
    return Format(
        options=replace(options, format=choose_layout(options, COMPRESSED)),
        summary=f"become INT8, with one scale for each row, in the {COMPRESSED} format",
        outputs=lambda weight: weight_and_scale(weight, codec, ROW),
        kernel=lambda decoder, dtype: BlockQuantizer(decoder, codec, ROW),
        config=partial(row_config, "int"),
        warnings=partial(compressed_tensors_limits, reads_experts=model.unstacks_compressed),
        unpacking=UNPACK_COMPRESSED,
        made_from=lambda kind: kind != "INT8",
    )
