"""FP8 (E4M3), with one scale for each block, each row or each weight."""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cache, partial
from typing import Any, Self

import numpy as np
from numpy import float32 as f32, uint32 as u32

from clef_fp8.base.errors import ConversionError
from clef_fp8.base.jsonfile import Json
from clef_fp8.base.options import Options
from clef_fp8.base.threads import Array
from clef_fp8.base.warnings import KEPT_IN_F32, LIST_COVERS_MORE, PARTIAL_BLOCKS, TENSOR_SCALES_IGNORED, CopyWarning
from clef_fp8.checkpoint.quantization import COMPRESSED, FP8, QuantizationArgs
from clef_fp8.checkpoint.tensors import Tensor, leaf, mismatch_reason
from clef_fp8.families.family import Family
from clef_fp8.formats.base import ByteFormat
from clef_fp8.kernels.blocks import Codec, storing_scales_as
from clef_fp8.kernels.floats import ROUND_THROUGH, minmax_scales
from clef_fp8.kernels.recipe import RECIPE_CODEC
from clef_fp8.kernels.scalars import E4M3_MAX, from_e4m3, narrow, scalar, to_e4m3, widen

# 1e-12 in the weight's dtype. In F16 that is 0, which would make a zero block NaN, so F32's value stands in.
SMALLEST_ABSMAX = {"BF16": widen(narrow(np.array([1e-12], f32)))[0], "F16": f32(1e-12), "F32": f32(1e-12)}


# Each codec is made once for a dtype, so that its loops are compiled once.


def choose_scales(dtype: str, absmaxes: Array) -> Array:
    return np.asarray(np.maximum(absmaxes, SMALLEST_ABSMAX[dtype]) / E4M3_MAX)


@scalar
def encode_fp8(weight: f32, scale: f32) -> np.uint8:
    return to_e4m3(weight / scale)


@cache
def f32_codec(dtype: str) -> Codec:
    return Codec("F8_E4M3", "F32", partial(choose_scales, dtype), encode_fp8, from_e4m3)


@cache
def power_of_two_codec(dtype: str) -> Codec:
    def round_scales_up(absmaxes: Array) -> Array:
        bits = choose_scales(dtype, absmaxes).view(u32)
        return np.asarray((bits + u32(0x007FFFFF)) & u32(0x7F800000)).view(f32)

    return f32_codec(dtype)._replace(choose_scales=round_scales_up)


@cache
def slime_codec(dtype: str) -> Codec:
    """torch divides by a lone number in the weight's own dtype."""
    rounded = ROUND_THROUGH[dtype]

    def encode(weight: f32, scale: f32) -> np.uint8:
        return to_e4m3(rounded(weight / scale))

    return f32_codec(dtype)._replace(encode=scalar(encode))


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
    """As DeepSeek and Qwen publish."""
    settings = {"quant_method": FP8, "fmt": "e4m3", "activation_scheme": "dynamic"}
    return {**settings, **more, "modules_to_not_convert": ignore}


def warn_of_kept_in_f32(weights: Iterable[Tensor]) -> Iterator[CopyWarning]:
    """In the fp8 format, transformers adds each class's `_keep_in_fp32_modules` to the ignore list."""
    kept = r"DenseReluDense\.wo$|^qformer\.|indexer\..*weights_proj$|message_gate\.down_proj$|\.compressor\."
    if modules := [weight.module for weight in weights if re.search(kept, weight.module)]:
        yield KEPT_IN_F32.about(modules)


def warn_of_covered(ignore: Iterable[str], quantized: Iterable[str]) -> Iterator[CopyWarning]:
    """As ALBERT's `ffn` is the start of its `ffn_output`."""
    listed = set(ignore)
    leaves = set(map(leaf, listed))

    def is_covered(module: str) -> bool:
        parts = module.split(".")
        starts = (".".join([*parts[:-1], each]) for each in leaves if parts[-1].startswith(each))
        ends = (".".join(parts[first:]) for first in range(len(parts)) if parts[-1] in leaves)
        return not listed.isdisjoint([*starts, *ends])

    if covered := list(filter(is_covered, quantized)):
        yield LIST_COVERS_MORE.about(covered)


class Fp8Block(ByteFormat):
    takes = ("block_size", "format", "scale_fmt")

    def with_options(self, options: Options) -> Self:
        if options.format not in (None, FP8, COMPRESSED):
            raise ConversionError(f"{self.name} cannot be written in the format {options.format!r:.50}.")
        if options.scale_fmt not in (None, "ue8m0"):
            raise ConversionError(f"There is no scale format {options.scale_fmt!r:.50}.")
        if options.scale_fmt and options.format == COMPRESSED:
            raise ConversionError("--scale-fmt goes with fp8-block in the fp8 format.")
        activations = QuantizationArgs("float", 8, (1, options.block[1]), "ue8m0" if options.scale_fmt else "absmax")
        weights = self.weights._replace(block=options.block)
        return replace(self, method=options.format or FP8, weights=weights, activations=activations)

    @property
    def is_ue8m0(self) -> bool:
        return self.activations is not None and self.activations.scaling == "ue8m0"

    @property
    def scale_words(self) -> str:
        return "power-of-two scale" if self.is_ue8m0 else "scale"

    def codec(self, dtype: str) -> Codec:
        if self.method == COMPRESSED:
            return llmcompressor_codec(dtype)
        return power_of_two_codec(dtype) if self.is_ue8m0 else f32_codec(dtype)

    def config(self, ignore: Sequence[str]) -> Json:
        if self.method == COMPRESSED:
            return super().config(ignore)
        scale_fmt = {"scale_fmt": "ue8m0"} if self.is_ue8m0 else {}
        return fp8_config(ignore, weight_block_size=list(self.weights.block), **scale_fmt)

    def find_mismatch(self, weight: Tensor, family: Family) -> str | None:
        name, (rows, columns), block = leaf(weight.module), weight.shape, self.weights.block
        if name in family.reordered_rows:
            return "vLLM reorders its rows, and not its blocks"
        may_be_ragged = self.method == FP8 and family.may_end_in_partial_block(weight.module) and rows > block[0]
        return None if (may_be_ragged or rows % block[0] == 0) and columns % block[1] == 0 else mismatch_reason(block)

    def list_limits(self, weights: Sequence[Tensor]) -> Iterator[CopyWarning]:
        if ragged := [weight.name for weight in weights if weight.shape[0] % self.weights.block[0]]:
            yield PARTIAL_BLOCKS.about(ragged)
        if self.method == FP8:
            yield from warn_of_kept_in_f32(weights)


class Fp8Channel(ByteFormat):
    adapts_scale_dtype = True

    def codec(self, dtype: str) -> Codec:
        return storing_scales_as(self.scale_dtype, f32_codec(dtype))


class Fp8Tensor(ByteFormat):
    def codec(self, dtype: str) -> Codec:
        return slime_codec(dtype)

    def config(self, ignore: Sequence[str]) -> Json:
        return fp8_config(ignore)

    def list_limits(self, weights: Sequence[Tensor]) -> Iterator[CopyWarning]:
        yield TENSOR_SCALES_IGNORED


class Fp8Preset(ByteFormat):
    def codec(self, dtype: str) -> Codec:
        return llmcompressor_codec(dtype)

    def scale_inputs(self, weight: Tensor, absmax: float) -> tuple[Tensor, Array]:
        scale = minmax_scales(weight.dtype, float(E4M3_MAX), np.array([absmax], f32))
        return Tensor(f"{weight.module}.input_scale", weight.dtype, (1,)), scale
