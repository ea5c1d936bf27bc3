"""FP8 (E4M3), with one scale for each block, each row or each weight."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cache, partial
from typing import Any

import numpy as np
from numpy import float32 as f32, uint32 as u32

from clef_fp8.base.errors import ConversionError
from clef_fp8.base.jsonfile import Json
from clef_fp8.base.log import some_of
from clef_fp8.base.options import Options
from clef_fp8.base.threads import Array
from clef_fp8.checkpoint.tensors import Tensor, leaf
from clef_fp8.families.architectures import Architecture
from clef_fp8.formats.base import (
    ROW,
    TENSOR,
    Format,
    choose_layout,
    lean_compressed_config,
    refuse_block_options,
    row_config,
    storing_scales_as,
    weight_and_scale,
)
from clef_fp8.formats.compressed_tensors import (
    COMPRESSED,
    UNPACK_COMPRESSED,
    block_config_group,
    compressed_tensors_limits,
)
from clef_fp8.kernels.blocks import BlockQuantizer, Codec
from clef_fp8.kernels.floats import ROUND_THROUGH
from clef_fp8.kernels.jobs import Job
from clef_fp8.kernels.recipe import RECIPE_CODEC
from clef_fp8.kernels.scalars import E4M3_MAX, from_e4m3, narrow, scalar, to_e4m3, widen
from clef_fp8.make.decide.selection import fused_group, mismatch_reason

FP8 = "fp8"  # the layout that DeepSeek and Qwen publish
UNPACK_FP8 = "FineGrainedFP8Config(dequantize=True)"
# 1e-12 in the weight's dtype. In F16 that is 0, which would make a zero block NaN, so F32's value stands in.
SMALLEST_ABSMAX = {"BF16": widen(narrow(np.array([1e-12], f32)))[0], "F16": f32(1e-12), "F32": f32(1e-12)}
CRASHES_MI210 = "vLLM crashes on this scheme on an AMD MI210 (gfx90a). int8 and fp8-block run there."


# Each codec is made once for a dtype, so that its loops are compiled once.


def choose_scales(dtype: str, absmaxes: Array) -> Array:
    return np.asarray(np.maximum(absmaxes, SMALLEST_ABSMAX[dtype]) / E4M3_MAX)


@scalar
def encode_fp8(weight: f32, scale: f32) -> np.uint8:
    return to_e4m3(weight / scale)


@cache
def plain_codec(dtype: str) -> Codec:
    return Codec("F8_E4M3", "F32", partial(choose_scales, dtype), encode_fp8, from_e4m3)


@cache
def power_of_two_codec(dtype: str) -> Codec:
    def round_scales_up(absmaxes: Array) -> Array:
        bits = choose_scales(dtype, absmaxes).view(u32)
        return np.asarray((bits + u32(0x007FFFFF)) & u32(0x7F800000)).view(f32)

    return plain_codec(dtype)._replace(choose_scales=round_scales_up)


@cache
def slime_codec(dtype: str) -> Codec:
    """torch divides by a lone number in the weight's own dtype."""
    rounded = ROUND_THROUGH[dtype]

    def encode(weight: f32, scale: f32) -> np.uint8:
        return to_e4m3(rounded(weight / scale))

    return plain_codec(dtype)._replace(encode=scalar(encode))


@cache
def llmcompressor_codec(dtype: str) -> Codec:
    if dtype == "BF16":
        return RECIPE_CODEC
    rounded = ROUND_THROUGH[dtype]
    numpy_dtype: Any = np.float16 if dtype == "F16" else f32

    def choose(absmaxes: Array) -> Array:
        scales = (absmaxes / E4M3_MAX).astype(numpy_dtype)
        return np.where(scales == 0, np.finfo(numpy_dtype).eps, scales)

    def encode(weight: f32, scale: f32) -> np.uint8:
        return to_e4m3(rounded(weight / scale) + f32(0))

    return Codec("F8_E4M3", dtype, choose, scalar(encode), from_e4m3)


def fp8_config(ignore: Sequence[str], **more: object) -> Json:
    return {
        "quant_method": FP8,
        "fmt": "e4m3",
        "activation_scheme": "dynamic",
        **more,
        "modules_to_not_convert": ignore,
    }


def may_be_ragged(weight: Tensor, block_rows: int) -> bool:
    """Engines allow a partial last block of rows in a layer that is alone, or ends DeepSeek's fused pair."""
    name = leaf(weight.module)
    alone = fused_group(weight.module) == weight.module and name not in {"qkv_proj", "gate_up_proj", "input_linear"}
    return (alone or name == "kv_a_proj_with_mqa") and weight.shape[0] > block_rows


def by_block(options: Options, model: Architecture) -> Format:
    layout, block = choose_layout(options, FP8, COMPRESSED), options.block
    if options.scale_fmt not in (None, "ue8m0"):
        raise ConversionError(f"There is no scale format {options.scale_fmt!r:.50}.")
    if options.scale_fmt and layout != FP8:
        raise ConversionError("--scale-fmt goes with fp8-block in the fp8 format.")
    codec: Callable[[str], Codec] = llmcompressor_codec
    if layout == FP8:
        codec = power_of_two_codec if options.scale_fmt else plain_codec
    suffix = "_scale_inv" if layout == FP8 else "_scale"

    def config(ignore: Sequence[str]) -> Json:
        if layout == COMPRESSED:
            group = block_config_group(*block)
            return lean_compressed_config(group["weights"], group["input_activations"], ignore)
        scale_fmt = {"scale_fmt": options.scale_fmt} if options.scale_fmt else {}
        return fp8_config(ignore, weight_block_size=list(block), **scale_fmt)

    def misfit(weight: Tensor) -> str | None:
        if leaf(weight.module) in model.reordered_rows:
            return "vLLM reorders its rows, and not its blocks"
        rows, columns = weight.shape
        rows_fit = rows % block[0] == 0 or (layout == FP8 and may_be_ragged(weight, block[0]))
        return None if rows_fit and columns % block[1] == 0 else mismatch_reason(block)

    def warnings(jobs: Sequence[Job]) -> Iterator[str]:
        if layout == COMPRESSED:
            yield from compressed_tensors_limits(jobs, reads_experts=model.unstacks_compressed)
        yield "vLLM's CPU build refuses block FP8 without Intel AMX."
        if ragged := sorted(job.source.name for job in jobs if job.source.shape[0] % block[0]):
            example = some_of(ragged, 1)
            yield f"transformers 5.12 refuses or misreads partial blocks, as in {example}. Use vLLM or SGLang."

    scale = "power-of-two scale" if options.scale_fmt else "scale"
    return Format(
        options=replace(options, format=layout),
        summary=f"become FP8 (E4M3), with one {scale} for each {block[0]}×{block[1]} block, in the {layout} format",
        outputs=lambda weight: weight_and_scale(weight, codec(weight.dtype), block, suffix),
        kernel=lambda decoder, dtype: BlockQuantizer(decoder, codec(dtype), block),
        config=config,
        misfit=misfit,
        warnings=warnings,
        unpacking=UNPACK_FP8 if layout == FP8 else UNPACK_COMPRESSED,
        block=block,
    )


def by_row(options: Options, model: Architecture) -> Format:
    refuse_block_options(options)

    def codec(dtype: str) -> Codec:
        return storing_scales_as(model.scale_dtype, plain_codec(dtype))

    return Format(
        options=replace(options, format=choose_layout(options, COMPRESSED)),
        summary=f"become FP8 (E4M3), with one scale for each row, in the {COMPRESSED} format",
        outputs=lambda weight: weight_and_scale(weight, codec(weight.dtype), ROW),
        kernel=lambda decoder, dtype: BlockQuantizer(decoder, codec(dtype), ROW),
        config=partial(row_config, "float"),
        warnings=lambda jobs: [
            *compressed_tensors_limits(jobs, reads_experts=model.unstacks_compressed),
            CRASHES_MI210,
        ],
        unpacking=UNPACK_COMPRESSED,
    )


def by_tensor(options: Options, model: Architecture) -> Format:
    refuse_block_options(options)
    misread = "transformers 5.12 ignores these scales and loads wrong weights, with no error. Use vLLM or SGLang."
    return Format(
        options=replace(options, format=choose_layout(options, FP8)),
        summary=f"become FP8 (E4M3), with one scale for each weight, in the {FP8} format",
        outputs=lambda weight: weight_and_scale(weight, slime_codec(weight.dtype), TENSOR),
        kernel=lambda decoder, dtype: BlockQuantizer(decoder, slime_codec(dtype), TENSOR),
        config=fp8_config,
        warnings=lambda jobs: [CRASHES_MI210, misread],
        unpacking=UNPACK_FP8,
    )
