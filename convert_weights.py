#!/usr/bin/env python3
# SPDX-License-Identifier: Apache-2.0
"""Convert a checkpoint to FP8 or INT8, or back to BF16, streamed and checked by the engine of quantize_fp8.py.

    convert_weights.py --src FOLDER --dst FOLDER --scheme fp8-block|fp8-channel|fp8-tensor|int8|bf16

With no scheme, an FP8 source becomes int8 and a plain one fp8-block.
Exit status: 0 done or the same, 1 something differs, 2 the job could not be done.
"""

from __future__ import annotations

import argparse
import math
import re
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
from numpy import float32 as f32, int32 as i32, uint32 as u32, uint64 as u64

import quantize_fp8 as engine
from quantize_fp8 import (
    E4M3_MAX,
    Array,
    Codec,
    ConversionError,
    DamagedError,
    Design,
    Job,
    Json,
    Quantizer,
    Source,
    Tensor,
    from_bf16,
    from_e4m3,
    scalar,
    to_e4m3,
)

__all__ = ["main"]

FP8, COMPRESSED = "fp8", "compressed-tensors"
# The formats in which each scheme can be written; the first is the default.
FORMATS: dict[str, tuple[str | None, ...]] = {
    "fp8-block": (FP8, COMPRESSED),
    "fp8-channel": (COMPRESSED,),
    "fp8-tensor": (FP8,),
    "int8": (COMPRESSED,),
    "bf16": (None,),
}
WHOLE = 2**40  # a block's side that no weight exceeds
ROW, TENSOR = (1, WHOLE), (WHOLE, WHOLE)


# ───────────────────────────────────────────── Codecs ──────────────────────────────────────────────


@scalar
def from_f32(value: Any) -> f32:
    """Reads an INT8 code too."""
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


@scalar
def encode_fp8(weight: f32, scale: f32) -> np.uint8:
    return to_e4m3(weight / scale)


@scalar
def encode_int8(weight: f32, scale: f32) -> np.int8:
    # Adding 1.5 × 2²³ rounds half to even, and leaves the integer in the lowest bits.
    clamped = min(max(weight / scale, f32(-127)), f32(127))
    return np.int8(f32(clamped + f32(1.5 * 2**23)).view(i32))


@scalar
def encode_bf16(weight: f32, scale: f32) -> np.uint16:
    return to_bf16(weight)


LOAD = {"BF16": from_bf16, "F16": from_f16, "F32": from_f32}
ROUND_THROUGH = {"BF16": through_bf16, "F16": through_f16, "F32": through_f32}
# 1e-12 in the weight's dtype. In F16 that is 0, which would make a zero block NaN, so F32's value stands in.
SMALLEST_PEAK = {"BF16": engine.widen(engine.narrow(np.array([1e-12], f32)))[0], "F16": f32(1e-12), "F32": f32(1e-12)}


def choose_fp8_scales(dtype: str, peaks: Array) -> Array:
    return np.asarray(np.maximum(peaks, SMALLEST_PEAK[dtype]) / E4M3_MAX)


def choose_power_of_two_scales(dtype: str, peaks: Array) -> Array:
    bits = choose_fp8_scales(dtype, peaks).view(u32)
    return np.asarray((bits + u32(0x007FFFFF)) & u32(0x7F800000)).view(f32)


def choose_llmcompressor_scales(dtype: type[np.floating[Any]], peaks: Array) -> Array:
    scales = (peaks / E4M3_MAX).astype(dtype)
    return np.where(scales == 0, np.finfo(dtype).eps, scales)


def choose_int8_scales(peaks: Array) -> Array:
    return np.where(peaks == 0, f32(1), np.maximum(peaks / f32(127), np.finfo(f32).tiny))


INT8_CODEC = Codec("I8", "F32", choose_int8_scales, encode_int8, from_f32)
BF16_CODEC = Codec("BF16", "F32", np.ones_like, encode_bf16, from_bf16)  # its scale is 1, and is not stored


@cache
def choose_codec(scheme: str, file_format: str, scale_fmt: str | None, dtype: str) -> Codec:
    """For a weight of `dtype`."""
    if scheme == "int8":
        return INT8_CODEC
    rounded = ROUND_THROUGH[dtype]

    def encode_as_llmcompressor(weight: f32, scale: f32) -> np.uint8:
        return to_e4m3(rounded(weight / scale) + f32(0))

    def encode_as_slime(weight: f32, scale: f32) -> np.uint8:
        # torch divides by a lone number in the weight's own dtype.
        return to_e4m3(rounded(weight / scale))

    if (scheme, file_format) == ("fp8-block", COMPRESSED):
        if dtype == "BF16":
            return engine.RECIPE_CODEC
        choose = partial(choose_llmcompressor_scales, np.float16 if dtype == "F16" else f32)
        return Codec("F8_E4M3", dtype, choose, scalar(encode_as_llmcompressor), from_e4m3)
    choose = partial(choose_power_of_two_scales if scale_fmt else choose_fp8_scales, dtype)
    return Codec("F8_E4M3", "F32", choose, scalar(encode_as_slime) if scheme == "fp8-tensor" else encode_fp8, from_e4m3)


# ──────────────────────────────────────── Quantized sources ────────────────────────────────────────

DECODE = {"F8_E4M3": from_e4m3, "I8": from_f32}
WEIGHT_SCALES = ("weight_scale_inv", "weight_scale")
# Calibrated scales of activations and of the KV cache. They belong to the source's quantization, and go with it.
ACTIVATION_SCALE = re.compile(r"\.(input|activation|q|k|v|kv)_scale$")


@cache
def compile_restore(decode: Callable[[Any], f32]) -> Callable[..., None]:
    def restore(codes: Array, skipped_rows: int, height: int, width: int, scales: Array, values: Array) -> None:
        for row in range(codes.shape[0]):
            for block in range(scales.shape[1]):
                scale = scales[(skipped_rows + row) // height, block]
                for column in range(u64(block * width), u64(min(block * width + width, codes.shape[1]))):
                    values[row, column] = decode(codes[row, column]) * scale

    return engine.loop(restore)


@dataclass(frozen=True)
class Requantizer(Quantizer):
    """A quantizer whose source is itself code × scale. The job's side input is that scale."""

    load: Callable[[Any], f32] = from_f32
    source_block: tuple[int, int] = TENSOR

    def values(self, job: Job, folder: Path, first_row: int, data: Array) -> Array:
        weight, (scale,) = job.source, job.side_inputs
        codes = super().values(job, folder, first_row, data)
        # The two NaN codes are the largest signed and the largest unsigned byte.
        if weight.dtype == "F8_E4M3" and (data.max() == 0xFF or data.view(np.int8).max() == 0x7F):
            raise DamagedError(f"{weight.name} in {weight.file} holds NaN codes; the source is broken.")

        height, width = self.source_block
        top, skipped_rows = divmod(first_row, height)
        grid = engine.count_blocks((skipped_rows + len(codes), codes.shape[1]), self.source_block)
        row_bytes = grid[1] * engine.DTYPE_BITS[scale.dtype] // 8
        stored = engine.read_range(folder / scale.file, scale.offset + top * row_bytes, grid[0] * row_bytes)
        scales = engine.widen(stored.view(np.float16 if scale.dtype == "F16" else engine.STORAGE[scale.dtype]))
        if not (np.isfinite(scales) & (scales >= 0)).all():
            raise DamagedError(f"{scale.name} in {scale.file} holds a negative or non-finite scale.")

        values = engine.scratch("values", 4 * codes.size).view(f32).reshape(codes.shape)
        with engine.compiling:
            restore = compile_restore(DECODE[weight.dtype])
        restore(codes, skipped_rows, height, width, scales.reshape(grid), values)
        return values


def declared_blocks(quantization: Any) -> list[tuple[int, int]]:
    """The blocks that a source's quantization_config allows its weights."""
    unreadable = ConversionError(
        f"The source's quantization is not one that can be read here: {str(quantization)[:200]}. "
        "Sources may be symmetric FP8 (E4M3) or INT8, in the fp8 or compressed-tensors format."
    )
    blocks: list[Any] = []
    try:
        if quantization["quant_method"] in {FP8, "fbgemm_fp8"}:
            blocks = [quantization["weight_block_size"]] if quantization.get("weight_block_size") else [TENSOR, ROW]
        elif quantization["quant_method"] == COMPRESSED and not quantization.get("transform_config"):
            for group in quantization["config_groups"].values():
                weights = group["weights"]
                if weights.get("num_bits", 8) != 8 or not weights.get("symmetric", True):
                    raise unreadable
                strategies = {"tensor": TENSOR, "channel": ROW, "block": weights.get("block_structure")}
                blocks.append(strategies[weights["strategy"]])
        if blocks and all(type(side) is int and 0 < side <= WHOLE for block in blocks for side in block):
            return [(rows, columns) for rows, columns in blocks]
    except (AttributeError, KeyError, TypeError, ValueError):
        pass
    raise unreadable


def pair_with_scales(source: Source) -> dict[str, tuple[Tensor, tuple[int, int]]]:
    """The scale and the block of each quantized weight, validated from the headers."""
    blocks = declared_blocks(engine.quantization_of(source.config))
    unclaimed = {name: tensor for name, tensor in source.tensors.items() if name.endswith(WEIGHT_SCALES)}
    pairs = {}
    for weight in source.tensors.values():
        is_weight = weight.module != weight.name
        if not (weight.dtype.startswith(("F8", "F6", "F4")) or (weight.dtype == "I8" and is_weight)):
            continue
        if weight.dtype not in DECODE or not is_weight or len(weight.shape) != 2 or 0 in weight.shape:
            raise ConversionError(
                f"{weight.name} is {weight.dtype} {list(weight.shape)}. Only 2-D E4M3 or INT8 weights can be read."
            )
        name = next((name for suffix in WEIGHT_SCALES if (name := f"{weight.module}.{suffix}") in unclaimed), None)
        if not name:
            raise DamagedError(f"{weight.name} is {weight.dtype}, but no shard holds its {' or '.join(WEIGHT_SCALES)}.")
        scale = unclaimed.pop(name)
        grid = (*scale.shape, 1, 1)[: max(2, len(scale.shape))]  # [], [1] and [N] stand for [1, 1] and [N, 1]
        block = next((block for block in blocks if engine.count_blocks(weight.shape, block) == grid), None)
        if not block or scale.dtype not in LOAD:
            raise DamagedError(
                f"{name} is {scale.dtype} {list(scale.shape)}, but a weight of {list(weight.shape)} needs "
                f"floating-point scales of {list(engine.count_blocks(weight.shape, blocks[0]))}."
            )
        pairs[weight.name] = scale, block
    if unclaimed:
        raise DamagedError(f"No quantized weight belongs to the scale {engine.some_of(list(unclaimed))}.")
    if not pairs:
        raise ConversionError(f"{source.folder} has a quantization_config, but no FP8 or INT8 weight.")
    return pairs


def check_minimax_count(source: Source, quantized: int) -> None:
    config = source.config
    if config.get("model_type") != "minimax_m2" and config.get("architectures") != ["MiniMaxM2ForCausalLM"]:
        return
    layers, experts = config.get("num_hidden_layers"), config.get("num_local_experts")
    if type(layers) is not int or type(experts) is not int:
        raise DamagedError("A MiniMax M2 config.json needs num_hidden_layers and num_local_experts.")
    quantization = engine.quantization_of(config)
    listed = quantization.get("modules_to_not_convert") or quantization.get("ignore")
    exempt = sum(engine.leaf(str(name)) in engine.PROJECTIONS for name in listed) if isinstance(listed, list) else 0
    if quantized != (expected := layers * (4 + 3 * experts) - exempt):
        raise DamagedError(
            f"MiniMax M2 with {layers} layers of {experts} experts has {expected:,} FP8 weights, "
            f"but {source.folder} has {quantized:,}. Is the download complete?"
        )


# ──────────────────────────────────────────── Selection ────────────────────────────────────────────

# Names that are a Linear in every architecture of transformers that uses them.
LINEARS = engine.PROJECTIONS | {
    "query", "key", "value", "dense", "query_proj", "key_proj", "value_proj", "q_lin", "k_lin", "v_lin", "out_lin",
    "q", "k", "v", "o", "wi", "wi_0", "wi_1", "wo", "wq", "wk", "wv", "wq_b", "wqkv", "Wqkv", "Wi", "Wo", "W_pack",
    "query_key_value", "dense_h_to_4h", "dense_4h_to_h", "kv_proj", "fc1", "fc2", "fc_in", "fc_out", "lin1", "lin2",
}  # fmt: skip
# In GPT-2 these are Conv1D, whose weight is transposed. They are Linears only in the model types below.
CONV1D_NAMES = {"c_attn", "c_proj", "c_fc"}
CONV1D_NAMES_ARE_LINEAR = ("gpt_bigcode", "gpt_neo", "starcoder2")
TASK_HEAD = re.compile(r"(^|\.)(cls|pooler|classifier|predictions|\w+_head)\.")
# Tied heads that leave no trace in a checkpoint, and are not called lm_head.
TIED_HEADS = {
    "biogpt": "output_projection", "trocr": "output_projection", "whisper": "proj_out", "moonshine": "proj_out",
    "gpt_neox": "embed_out", "gpt_neox_japanese": "embed_out", "t5gemma": "lm_head.out_proj",
    "t5gemma2": "lm_head.out_proj",
}  # fmt: skip


def is_linear(module: str, model_type: object) -> bool:
    name = engine.leaf(module)
    if name in CONV1D_NAMES:
        return model_type in CONV1D_NAMES_ARE_LINEAR
    return name in LINEARS and model_type != "ibert"  # I-BERT gives BERT's names to modules of its own


def list_tied_heads(source: Source) -> set[str]:
    """Linears whose weight is the embedding's, and so is not stored. A bias with no weight gives most of them away."""
    heads = {head for model_type, head in TIED_HEADS.items() if model_type == source.config.get("model_type")}
    for name, tensor in source.tensors.items():
        module = name.removesuffix(".bias")
        if module != name and len(tensor.shape) == 1 and f"{module}.weight" not in source.tensors:
            heads.add(f"{module}.decoder" if engine.leaf(module) in {"predictions", "lm_head"} else module)
    return heads


def split_experts(stack: Tensor, tensors: Mapping[str, Tensor]) -> list[Tensor]:
    """Each expert's matrices, as views of a stack [experts, out, in]; none if the stack has another layout."""
    parent, _, name = stack.module.rpartition(".")
    suffix = stack.name.removeprefix(stack.module)
    gate_up, down = (tensors.get(f"{parent}.{member}{suffix}") for member in ("gate_up_proj", "down_proj"))
    if not (gate_up and down and stack in (gate_up, down) and engine.leaf(parent) == "experts"):
        return []
    if len(down.shape) != 3 or 0 in down.shape or gate_up.shape != (down.shape[0], 2 * down.shape[2], down.shape[1]):
        return []
    members = ("gate_proj", "up_proj") if name == "gate_up_proj" else ("down_proj",)
    names = [f"{parent}.{expert}.{member}.weight" for expert in range(stack.shape[0]) for member in members]
    shape, size = (stack.shape[1] // len(members), stack.shape[2]), stack.size // len(names)
    return [Tensor(name, stack.dtype, shape, stack.file, stack.offset + n * size) for n, name in enumerate(names)]


def may_be_ragged(weight: Tensor, block_rows: int) -> bool:
    """Engines allow a partial last block of rows in a layer that is alone, or ends DeepSeek's fused pair."""
    name = engine.leaf(weight.module)
    alone = engine.fused_group(weight.module) == weight.module and name not in {"qkv_proj", "gate_up_proj"}
    return (alone or name == "kv_a_proj_with_mqa") and weight.shape[0] > block_rows


# ───────────────────────────────────────────── Schemes ─────────────────────────────────────────────


def without_quantization(config: Json) -> Json:
    plain = {key: value for key, value in config.items() if key not in {"quantization_config", "compression_config"}}
    if isinstance(plain.get("text_config"), dict):
        plain["text_config"] = without_quantization(plain["text_config"])
    return plain


def declaring_bf16(config: Json) -> Json:
    return {
        key: "bfloat16"
        if key in {"dtype", "torch_dtype"}
        else declaring_bf16(value)
        if isinstance(value, dict)
        else value
        for key, value in config.items()
    }


@dataclass(frozen=True)
class Conversion(engine.Scheme):
    script: ClassVar[str] = "convert_weights.py"
    path: ClassVar[Path] = Path(__file__)
    needs_pins: ClassVar[bool] = False

    scheme: str | None = None
    format: str | None = None
    scale_fmt: str | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.scheme not in (None, *FORMATS) or self.scale_fmt not in (None, "ue8m0"):
            raise ConversionError(f"There is no scheme {self.scheme!r:.50} with scale format {self.scale_fmt!r:.50}.")
        if not self.scheme:
            return
        if self.format not in (None, *FORMATS[self.scheme]):
            raise ConversionError(f"{self.scheme} cannot be written in the format {self.format!r:.50}.")
        if self.scale_fmt and (self.scheme != "fp8-block" or self.format == COMPRESSED):
            raise ConversionError("--scale-fmt goes with fp8-block in the fp8 format.")
        if self.scheme != "fp8-block" and tuple(self.block_size) != engine.Scheme.block_size:
            raise ConversionError(f"--block-size goes with fp8-block, not {self.scheme}. A source's is in its config.")
        if self.scheme == "bf16" and self.ignore:
            raise ConversionError("--ignore does not go with bf16, which leaves no weight quantized.")

    @property
    def block(self) -> tuple[int, int]:
        rows, columns = self.block_size
        return {"fp8-block": (rows, columns), "fp8-tensor": TENSOR}.get(str(self.scheme), ROW)

    def design(self, source: Source) -> Design:
        quantized = bool(engine.quantization_of(source.config))
        scheme = self.scheme or ("int8" if quantized else "fp8-block")
        decided = replace(self, scheme=scheme, format=self.format or FORMATS[scheme][0])
        if quantized:
            return decided.requantize(source)
        if coded := [name for name, tensor in source.tensors.items() if tensor.dtype.startswith("F8")]:
            raise ConversionError(f"{coded[0]} is FP8, but config.json has no quantization_config to read it by.")
        return decided.cast(source) if scheme == "bf16" else decided.quantize(source)

    def why_not(self, weight: Tensor, model_type: object = None) -> str | None:
        if not is_linear(weight.module, model_type):
            return engine.UNKNOWN
        if TASK_HEAD.search(weight.module):
            return "output head"
        if weight.dtype not in LOAD:
            raise ConversionError(f"{weight.name} is {weight.dtype}. Only BF16, F16 and F32 weights can be quantized.")
        if self.scheme != "fp8-block":
            return None
        ragged_rows, ragged_columns = (length % side for length, side in zip(weight.shape, self.block, strict=True))
        if ragged_columns or (ragged_rows and not (self.format == FP8 and may_be_ragged(weight, self.block[0]))):
            return engine.misfit_reason(self.block)
        return None

    def make_job(self, weight: Tensor, quantizer: Quantizer, side_inputs: tuple[Tensor, ...] = ()) -> Job:
        codec = quantizer.codec
        outputs = [Tensor(weight.name, codec.dtype, weight.shape)]
        if codec is not BF16_CODEC:
            suffix = "_scale_inv" if (self.scheme, self.format) == ("fp8-block", FP8) else "_scale"
            grid = (1,) if self.scheme == "fp8-tensor" else engine.count_blocks(weight.shape, self.block)
            outputs.append(Tensor(weight.name + suffix, codec.scale_dtype, grid))
        return Job(weight, tuple(outputs), quantizer, side_inputs)

    def quantize(self, source: Source) -> Design:
        """From plain weights to FP8 or INT8."""
        stacks = {
            t.name: split_experts(t, source.tensors) for t in source.tensors.values() if engine.is_stacked_experts(t)
        }
        tensors = [part for tensor in source.tensors.values() for part in stacks.get(tensor.name) or [tensor]]
        ignored = engine.find_ignored((t.module for t in (*source.tensors.values(), *tensors)), self.ignore)
        ignored_layers = set(map(engine.fused_group, ignored))
        for name, experts in stacks.items():
            if engine.fused_group(source.tensors[name].module) in ignored_layers:
                ignored.update(expert.module for expert in experts)
            elif not experts:
                raise ConversionError(
                    f"{name} stacks its experts as {list(source.tensors[name].shape)}. Only experts.gate_up_proj and "
                    "experts.down_proj as [experts, out, in] can be split; --ignore keeps it at full size."
                )
        kept = engine.select_weights(
            tensors, ignored, partial(self.why_not, model_type=source.config.get("model_type"))
        )
        engine.require_something_to_quantize(tensors, kept, self.block)
        weights = [tensor for tensor in tensors if tensor.name not in kept]
        listed = engine.list_kept_linears(tensors, kept)

        for name, experts in stacks.items():
            if experts and experts[0].name in kept:  # experts that stay plain stay stacked
                reasons = [kept.pop(expert.name) for expert in experts]
                if (misfit := engine.misfit_reason(self.block)) in reasons:
                    raise ConversionError(f"{name} {misfit}. Choose another --block-size, or --ignore it.")
                kept[name] = reasons[0]

        @cache
        def quantizer_for(dtype: str) -> Quantizer:
            return Quantizer(choose_codec(self.scheme, self.format, self.scale_fmt, dtype), self.block, LOAD[dtype])

        jobs = [self.make_job(weight, quantizer_for(weight.dtype)) for weight in weights]
        return self.assemble(source, jobs, kept, listed)

    def requantize(self, source: Source) -> Design:
        """From FP8 to INT8, or from either to BF16."""
        pairs = pair_with_scales(source)
        check_minimax_count(source, len(pairs))
        weights = [source.tensors[name] for name in pairs]
        if self.scheme != "bf16" and (self.scheme != "int8" or any(weight.dtype == "I8" for weight in weights)):
            raise ConversionError(
                f"{source.folder} is already quantized, and {self.scheme} cannot be made from it. "
                "Start from the original weights; FP8 can also become int8, and either can become bf16."
            )
        dropped = sorted(filter(ACTIVATION_SCALE.search, source.tensors))
        used = {*pairs, *dropped, *(scale.name for scale, _ in pairs.values())}
        kept = {name: "not quantized in the source" for name in source.tensors if name not in used}

        ignored = engine.find_ignored((tensor.module for tensor in source.tensors.values()), self.ignore)
        plain_groups = {engine.fused_group(module) for module in ignored}
        restored = {
            weight.name: engine.IGNORED
            for weight in weights
            if self.scheme == "bf16"
            or (plain_groups and engine.fused_group(weight.module) in plain_groups)
            or engine.EMBEDDING.search(weight.module)
        }
        if self.scheme == "int8" and len(restored) == len(weights):
            raise ConversionError("Nothing would be quantized: --ignore covers every weight. That is --scheme bf16.")

        @cache
        def requantizer_for(plain: bool, source_block: tuple[int, int]) -> Quantizer:
            return Requantizer(BF16_CODEC if plain else INT8_CODEC, ROW, source_block=source_block)

        jobs = [
            self.make_job(weight, requantizer_for(weight.name in restored, block), (scale,))
            for weight, (scale, block) in zip(weights, pairs.values(), strict=True)
        ]
        warnings = ["The error is measured against the quantized source, and comes on top of that source's own."]
        if self.scheme == "int8":
            warnings.append("INT8 made from the BF16 original would have less error than this, made from FP8.")
            if restored:
                warnings.append(f"Ignored, and so restored to BF16 instead: {engine.some_of(sorted(restored))}.")
        if dropped:
            warnings.append(f"The source's activation scales are left out: {engine.some_of(dropped)}.")
        listed = engine.list_kept_linears(source.tensors.values(), kept | restored)
        return self.assemble(source, jobs, kept, listed, warnings)

    def cast(self, source: Source) -> Design:
        """From F16 or F32 to BF16."""
        jobs, kept = [], {}
        for tensor in source.tensors.values():
            if tensor.dtype in {"F16", "F32"} and tensor.size:
                matrix = tensor._replace(shape=(math.prod(tensor.shape[:-1]), math.prod(tensor.shape[-1:])))
                jobs.append(
                    Job(matrix, (tensor._replace(dtype="BF16"),), Quantizer(BF16_CODEC, ROW, LOAD[tensor.dtype]))
                )
            else:
                kept[tensor.name] = "not F16 or F32"
        if not any(len(job.outputs[0].shape) > 1 for job in jobs):
            raise ConversionError(f"{source.folder} is BF16 already: there is nothing to convert.")
        return self.assemble(replace(source, config=declaring_bf16(source.config)), jobs, kept, set())

    def assemble(
        self, source: Source, jobs: list[Job], kept: Mapping[str, str], listed: set[str], warnings: Sequence[str] = ()
    ) -> Design:
        config = without_quantization(source.config)
        ignore = engine.in_module_order(listed | list_tied_heads(source)) if self.format else []
        if self.format:
            config["quantization_config"] = self.quantization_config(ignore)
        return Design(
            scheme=self,
            summary=self.summary(),
            jobs=jobs + [engine.keep(source.tensors[name]) for name in kept],
            kept=kept,
            config=config,
            recipe={"targets": "Linear", "scheme": self.scheme, "ignore": ignore},
            warnings=[*warnings, *self.known_refusals(jobs)],
        )

    def summary(self) -> str:
        if self.scheme == "bf16":
            return "become BF16"
        unit = {ROW: "row", TENSOR: "weight"}.get(self.block, "{}×{} block".format(*self.block))
        values = "INT8" if self.scheme == "int8" else "FP8 (E4M3)"
        scale = "power-of-two scale" if self.scale_fmt else "scale"
        return f"become {values}, with one {scale} for each {unit}, in the {self.format} format"

    def quantization_config(self, ignore: Sequence[str]) -> Json:
        if self.format == FP8:
            config: Json = {"quant_method": FP8, "fmt": "e4m3", "activation_scheme": "dynamic"}
            if self.scheme == "fp8-block":
                config["weight_block_size"] = list(self.block)
            if self.scale_fmt:
                config["scale_fmt"] = self.scale_fmt
            return config | {"modules_to_not_convert": ignore}
        kind = "int" if self.scheme == "int8" else "float"
        if self.scheme == "fp8-block":
            group = engine.block_config_group(*self.block)
            weights, activations = group["weights"], group["input_activations"]
        else:
            weights = engine.quantization_args(kind, "channel", observer="minmax")
            activations = engine.quantization_args(kind, "token", dynamic=True)
        for args in (weights, activations):
            del args["scale_dtype"], args["zp_dtype"]  # older releases of vLLM refuse keys that they do not know
        return {
            "quant_method": COMPRESSED,
            "format": f"{kind}-quantized",
            "quantization_status": "compressed",
            "config_groups": {"group_0": {"targets": ["Linear"], "weights": weights, "input_activations": activations}},
            "ignore": ignore,
        }

    def known_refusals(self, jobs: Sequence[Job]) -> Iterable[str]:
        """Engines and cards that are known to refuse or misread the result."""
        if self.format == COMPRESSED:
            yield from engine.compressed_tensors_limits(jobs)
        if self.scheme in {"fp8-channel", "fp8-tensor"}:
            yield "vLLM crashes on this scheme on an AMD MI210 (gfx90a). int8 and fp8-block run there."
        if self.scheme == "fp8-tensor":
            yield "transformers 5.12 ignores these scales and loads wrong weights, with no error. Use vLLM or SGLang."
        if self.scheme == "fp8-block":
            yield "vLLM's CPU build refuses block FP8 without Intel AMX."
            if ragged := sorted(job.source.name for job in jobs if job.source.shape[0] % self.block[0]):
                example = engine.some_of(ragged, 1)
                yield f"transformers 5.12 refuses or misreads partial blocks, as in {example}. Use vLLM or SGLang."


# ─────────────────────────────────────────── Command line ──────────────────────────────────────────

# The flags of slime's converter and of the MiniMax INT8 converter, so that their command lines work as they are.
ALIASES = {"--src": ["--model-dir", "--source"], "--dst": ["--save-dir", "--output"], "--threads": ["--max-workers"]}


def parse_arguments(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = engine.make_parser(__doc__, ALIASES)
    which = parser.add_mutually_exclusive_group()
    which.add_argument("--scheme", choices=list(FORMATS), help="what to make")
    which.add_argument("--strategy", choices=["block", "channel", "tensor"], help="short for --scheme fp8-STRATEGY")
    parser.add_argument("--format", choices=[FP8, COMPRESSED], help="the layout of fp8-block (fp8)")
    parser.add_argument("--scale-fmt", choices=["ue8m0"], help="round fp8-block's scales up to powers of two")
    parser.add_argument(
        "--chunk-rows", dest="strip_rows", type=engine.parse_count, metavar="N", help="rows converted at a time"
    )
    args = parser.parse_args(argv)
    if args.strategy:
        args.scheme = f"fp8-{args.strategy}"
        if args.strategy != "block" and (args.block_size or args.scale_fmt):
            engine.tell(f"warning: --block-size and --scale-fmt have no effect with --strategy {args.strategy}.")
            args.block_size = args.scale_fmt = None
    return args


def main(argv: Sequence[str] | None = None) -> int:
    return engine.run_cli(parse_arguments(argv), [Conversion, engine.Scheme])


if __name__ == "__main__":
    sys.exit(main())
