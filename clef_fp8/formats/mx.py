"""MXFP4 and MXFP8: for each 32 columns a power of two, stored as its exponent plus 127 in a byte (E8M0)."""

from collections.abc import Callable
from functools import cache, partial
from typing import NamedTuple

import numpy as np
from numpy import float32 as f32, int32 as i32

from clef_fp8.base.errors import ConversionError
from clef_fp8.base.options import Options
from clef_fp8.checkpoint.tensors import Tensor
from clef_fp8.families.architectures import Architecture
from clef_fp8.formats.base import Declared, Format, QuantizationArgs, StoredWeight
from clef_fp8.formats.compressed_tensors import quantization_args
from clef_fp8.formats.preset import NOT_ON_A_CPU, packed_tensor, preset, scale_tensor
from clef_fp8.formats.stored import as_weight, find_scale, fits
from clef_fp8.kernels.decoding import EXPONENT_DTYPES, ScaledDecoder, from_e8m0
from clef_fp8.kernels.elements import E2M1, E4M3, Element, to_e2m1
from clef_fp8.kernels.floats import ROUND_THROUGH
from clef_fp8.kernels.groups import GroupQuantizer, Scales, Strip
from clef_fp8.kernels.jobs import ABSURD_ERROR
from clef_fp8.kernels.scalars import Encode, scalar, to_e4m3

GROUP = 32


class Variant(NamedTuple):
    layout: str
    element: Element
    to_element: Callable[[f32], np.uint8]
    top_exponent: int  # that of the element's largest value
    largest_error: float
    cards: str


MXFP4 = Variant(
    "mxfp4-pack-quantized", E2M1, to_e2m1, 2, 0.4,  # rounding costs bell-shaped weights 11%, and at the worst 39%
    "On NVIDIA cards vLLM needs Ampere or later, and on Blackwell it rounds the activations to 4 bits even for "
    "MXFP4A16. On an AMD MI210, vLLM 0.22 refuses this, and 0.35 emulates it; W4A16 runs there.",
)  # fmt: skip
MXFP8 = Variant(
    "mxfp8-quantized", E4M3, to_e4m3, 8, ABSURD_ERROR,
    "On NVIDIA cards vLLM needs Turing or later, and before Blackwell it leaves the activations in 16 bits. "
    "On Blackwell it rounds them even for MXFP8A16. On an AMD MI210 it emulates this.",
)  # fmt: skip


def choose_scales(top_exponent: int, strip: Strip) -> Scales:
    weight, absmaxes = strip.weight, strip.absmaxes
    is_f16 = weight.dtype == "F16"
    if (absmax := absmaxes.max()) >= 1.75 * 2.0 ** (15 if is_f16 else 127):
        raise ConversionError(f"{weight.name} holds {absmax:g}, whose MX scale would overflow. Keep it with --ignore.")
    exponents = (absmaxes.view(i32) + (1 << 21)) >> 23  # a significand of 1.75 or more rounds up
    if is_f16:  # llm-compressor rounds in F16's own bits, where a subnormal becomes 2⁻¹⁴, or 0 and so a scale of 1
        exponents = np.where(absmaxes < 0.75 * 2.0**-14, 127 + top_exponent, np.maximum(exponents, 127 - 14))
    stored = np.maximum(exponents - top_exponent, 0).astype(np.uint8)
    return Scales(stored, from_e8m0(stored))


@cache
def encoder(dtype: str, to_element: Callable[[f32], np.uint8]) -> Encode:
    rounded = ROUND_THROUGH[dtype]

    def encode(weight: f32, scale: f32) -> np.uint8:
        return to_element(rounded(weight / scale) + f32(0))  # a zero point of 0 turns −0 into +0

    return scalar(encode)


def write(variant: Variant, options: Options, model: Architecture) -> Format:
    bits = variant.element.bits

    def outputs(weight: Tensor) -> tuple[Tensor, ...]:
        qvalues = packed_tensor(weight, "U8", 4) if bits == 4 else Tensor(weight.name, "F8_E4M3", weight.shape)
        return qvalues, scale_tensor(weight, "U8", GROUP)

    return preset(
        options,
        model,
        layout=variant.layout,
        weights=quantization_args("float", "group", num_bits=bits, group_size=GROUP, scale_dtype="torch.uint8"),
        limits=lambda jobs: [variant.cards, NOT_ON_A_CPU],
        summary=f"become MXFP{bits}, with one power-of-two scale for each {GROUP} columns of a row",
        outputs=outputs,
        kernel=lambda decoder, dtype: GroupQuantizer(
            variant.element, GROUP, partial(choose_scales, variant.top_exponent), encoder(dtype, variant.to_element)
        ),
        largest_error=variant.largest_error,
    )


mxfp4, mxfp8 = partial(write, MXFP4), partial(write, MXFP8)


def read(declared: Declared, qvalues: Tensor) -> StoredWeight | None:
    """MXFP4 as compressed-tensors, DeepSeek-V4 and gpt-oss store it. MXFP8 is read as any other FP8 is."""
    if QuantizationArgs("float", 4, (1, GROUP)) not in declared.declared_args or qvalues.dtype not in {"U8", "I8"}:
        return None
    stack = qvalues.name.removesuffix("_blocks")
    is_stack = declared.model_type == "gpt_oss" and stack != qvalues.name and qvalues.shape[3:] == (GROUP // 2,)
    if is_stack:
        experts, rows, groups, _ = qvalues.shape
        weight = qvalues._replace(name=stack, dtype="F4", shape=(experts, rows, groups * GROUP))
        scale = declared.tensors.get(f"{stack}_scales")
    elif len(qvalues.shape) == 2:
        weight, scale = as_weight(qvalues, "F4"), find_scale(declared, qvalues)
    else:
        return None
    if not (scale and scale.dtype in (*EXPONENT_DTYPES, "F32") and fits(weight, scale, (1, GROUP))):
        return None
    if any(
        args.bits == 8 and fits(qvalues, scale, args.block) for args in declared.declared_args if qvalues.dtype == "I8"
    ):
        return None  # the config allows these bytes to be INT8
    return StoredWeight("MXFP4", weight, ScaledDecoder(E2M1, (1, GROUP)), (scale,), transposes=is_stack)
