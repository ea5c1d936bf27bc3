"""The presets FP8_DYNAMIC and W8A8: a byte a value, and for each row a scale in the weight's own dtype."""

from functools import cache, partial

from clef_fp8.base.options import Options
from clef_fp8.families.architectures import Architecture
from clef_fp8.formats.base import ROW, Format, weight_and_scale
from clef_fp8.formats.compressed_tensors import quantization_args
from clef_fp8.formats.fp8 import CRASHES_MI210, llmcompressor_codec
from clef_fp8.formats.packed_int import integer_encoder
from clef_fp8.formats.preset import NOT_ON_A_CPU, minmax_scales, preset
from clef_fp8.kernels.blocks import BlockQuantizer, Codec
from clef_fp8.kernels.floats import from_f32

FP8_CARDS = "On NVIDIA cards vLLM needs Turing or later, and before Ada it leaves the activations in 16 bits."
INT8_CARDS = "On NVIDIA cards vLLM needs Turing or later, and has no INT8 kernel from Blackwell on."


@cache
def int8_codec(dtype: str) -> Codec:
    return Codec("I8", dtype, partial(minmax_scales, dtype, 127.5), integer_encoder(dtype, 8, 0), from_f32)


def fp8_dynamic(options: Options, model: Architecture) -> Format:
    return preset(
        options,
        model,
        layout="float-quantized",
        weights=quantization_args("float", "channel"),
        limits=lambda jobs: [FP8_CARDS, CRASHES_MI210, NOT_ON_A_CPU],
        summary="become FP8 (E4M3), with one scale for each row",
        outputs=lambda weight: weight_and_scale(weight, llmcompressor_codec(weight.dtype), ROW),
        kernel=lambda decoder, dtype: BlockQuantizer(decoder, llmcompressor_codec(dtype), ROW),
    )


def w8a8(options: Options, model: Architecture) -> Format:
    return preset(
        options,
        model,
        layout="int-quantized",
        weights=quantization_args("int", "channel"),
        limits=lambda jobs: [INT8_CARDS],
        summary="become INT8, with one scale for each row",
        outputs=lambda weight: weight_and_scale(weight, int8_codec(weight.dtype), ROW),
        kernel=lambda decoder, dtype: BlockQuantizer(decoder, int8_codec(dtype), ROW),
    )
