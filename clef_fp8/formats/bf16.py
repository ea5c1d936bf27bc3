"""Plain BF16, with no quantization config."""

from dataclasses import replace

import numpy as np
from numpy import float32 as f32

from clef_fp8.engine.errors import ConversionError
from clef_fp8.engine.jobs import Quantizer
from clef_fp8.engine.kernels import Codec, from_bf16, scalar
from clef_fp8.engine.options import Options
from clef_fp8.engine.tensors import Tensor
from clef_fp8.formats.base import ROW, Format, choose_layout, refuse_block_options
from clef_fp8.formats.floats import to_bf16


@scalar
def encode_bf16(weight: f32, scale: f32) -> np.uint16:
    return to_bf16(weight)


CODEC = Codec("BF16", "F32", np.ones_like, encode_bf16, from_bf16)  # its scale is 1, and is not stored


def plain(options: Options) -> Format:
    refuse_block_options(options)
    if options.ignore:
        raise ConversionError("--ignore does not go with bf16, which leaves no weight quantized.")
    return Format(
        options=replace(options, format=choose_layout(options, None)),
        summary="become BF16",
        outputs=lambda weight: (Tensor(weight.name, "BF16", weight.shape),),
        kernel=lambda decoder, dtype: Quantizer(decoder, CODEC, ROW),
        config=None,
    )
