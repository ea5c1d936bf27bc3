"""Integers of 4 or 8 bits packed into I32, with a scale for each group of columns: W4A16 and W8A16."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache, partial
from typing import Any

import numpy as np
from numpy import float32 as f32, int32 as i32

from clef_fp8.base.errors import ConversionError
from clef_fp8.base.options import Options
from clef_fp8.base.threads import Array
from clef_fp8.checkpoint.tensors import Tensor
from clef_fp8.families.architectures import Architecture
from clef_fp8.formats.base import Declared, Format, StoredWeight
from clef_fp8.formats.compressed_tensors import quantization_args
from clef_fp8.formats.preset import FROM_TURING, NOT_ON_A_CPU, minmax_scales, packed_tensor, preset, scale_tensor
from clef_fp8.formats.stored import as_weight, find_scale, fits
from clef_fp8.kernels.decoding import ScaledDecoder, read_scales
from clef_fp8.kernels.elements import Element
from clef_fp8.kernels.floats import FLOAT_DECODERS, ROUND_THROUGH
from clef_fp8.kernels.groups import GroupQuantizer, Scales, Strip
from clef_fp8.kernels.jobs import ABSURD_ERROR, Job
from clef_fp8.kernels.scalars import Encode, scalar, widen

LAYOUT = "pack-quantized"
DEFAULT_GROUP = 128
VLLM_GROUPS = (32, 64, 128)
# Bell-shaped weights lose 12% at 4 bits. An outlier in every group coarsens all the rest, so real ones may lose more.
LARGEST_ERROR = {4: 0.4, 8: ABSURD_ERROR}


@cache
def integer_encoder(dtype: str, bits: int, offset: int) -> Encode:
    rounded, lowest, highest = ROUND_THROUGH[dtype], f32(-(2 ** (bits - 1))), f32(2 ** (bits - 1) - 1)
    # Adding 1.5 × 2²³ rounds half to even, and leaves the integer in the lowest bits.
    rounder = f32(1.5 * 2**23 + offset)

    def encode(weight: f32, scale: f32) -> np.uint8:
        return np.uint8(f32(min(max(rounded(weight / scale), lowest), highest) + rounder).view(i32))

    return scalar(encode)


@cache
def offset_integer(bits: int) -> Element:
    """The code 0 is the lowest integer."""
    offset = f32(2 ** (bits - 1))

    def decode(qvalue: Any) -> f32:
        return f32(f32(qvalue) - offset)

    return Element(bits, scalar(decode))


def choose_scales(bits: int, strip: Strip) -> Scales:
    stored = minmax_scales(strip.weight.dtype, (2**bits - 1) / 2, strip.absmaxes)
    return Scales(stored, widen(stored), [np.array(strip.weight.shape, np.int64)])


def write(bits: int, options: Options, model: Architecture) -> Format:
    group = options.group_size or DEFAULT_GROUP
    if group % 8:
        raise ConversionError(f"--group-size must be a multiple of 8, not {group}.")
    limits = [FROM_TURING]
    if group not in VLLM_GROUPS:
        limits.append(f"vLLM's GPU kernels take groups of 32, 64 or 128, not {group}.")
    if bits == 8:
        limits += ["On an AMD MI210, vLLM 0.22 runs this only in F16, or with Conch. 0.35 runs it.", NOT_ON_A_CPU]
    return preset(
        replace(options, group_size=group),
        model,
        layout=LAYOUT,
        weights=quantization_args("int", "group", num_bits=bits, group_size=group),
        limits=lambda jobs: limits,
        summary=f"become packed INT{bits}, with one scale for each {group} columns of a row",
        outputs=lambda weight: (
            packed_tensor(weight, "I32", bits),
            scale_tensor(weight, weight.dtype, group),
            Tensor(f"{weight.name}_shape", "I64", (2,)),
        ),
        kernel=lambda decoder, dtype: GroupQuantizer(
            offset_integer(bits), group, partial(choose_scales, bits), integer_encoder(dtype, bits, 2 ** (bits - 1))
        ),
        largest_error=LARGEST_ERROR[bits],
    )


w4a16, w8a16 = partial(write, 4), partial(write, 8)


def read_scales_of_whole_words(job: Job, sides: Sequence[Array], data: Array) -> Array:
    """The plan is made from headers, which do not show whether a row's last word is only partly used."""
    stated, planned = sides[1].view(f"i{sides[1].size // 2}").tolist(), list(job.source.shape)
    if stated != planned:
        raise ConversionError(f"{job.side_inputs[1].name} is {stated}. Codes that fill {planned} are not read as that.")
    return read_scales(job, sides, data)


def read(declared: Declared, qvalues: Tensor) -> StoredWeight | None:
    if not (qvalues.name.endswith(".weight_packed") and qvalues.dtype == "I32" and len(qvalues.shape) == 2):
        return None
    stem = qvalues.name.removesuffix("_packed")
    scale, shape = find_scale(declared, qvalues), declared.tensors.get(f"{stem}_shape")
    if not (scale and scale.dtype in FLOAT_DECODERS) or f"{stem}_zero_point" in declared.tensors:
        return None
    if not (shape and shape.dtype in {"I32", "I64"} and shape.shape == (2,)):
        return None
    declared_args = {
        args
        for args in declared.declared_args
        if args.type == "int" and fits(as_weight(qvalues, f"U{args.bits}"), scale, args.block)
    }
    if len(declared_args) != 1:
        return None
    [(_, bits, block)] = declared_args
    # AutoRound gives a scale the sign that lets its group's peak take the lowest code.
    decoder = ScaledDecoder(offset_integer(bits), block, read_scales_of_whole_words, signed_scales=True)
    return StoredWeight(f"packed INT{bits}", as_weight(qvalues, f"U{bits}"), decoder, (scale, shape))
