"""MXFP4 and MXFP8: for each 32 columns a power of two, stored as its exponent plus 127 in a byte (E8M0)."""

from collections.abc import Callable
from functools import cache, partial

import numpy as np
from numpy import float32 as f32, int32 as i32

from clef_fp8.base.errors import ConversionError
from clef_fp8.checkpoint.quantization import MXFP4
from clef_fp8.checkpoint.tensors import Tensor
from clef_fp8.formats.base import Format
from clef_fp8.formats.stored import Declared, StoredWeight, as_weight, find_scale, fits
from clef_fp8.kernels.decoding import EXPONENT_DTYPES, ScaledDecoder, from_e8m0
from clef_fp8.kernels.elements import E2M1, E4M3, to_e2m1
from clef_fp8.kernels.floats import ROUND_THROUGH
from clef_fp8.kernels.groups import GroupQuantizer, Scales, Strip
from clef_fp8.kernels.jobs import Decoder, MatrixKernel
from clef_fp8.kernels.scalars import Encode, scalar, to_e4m3

GROUP = 32


def choose_scales(top_exponent: int, strip: Strip) -> Scales:
    weight, absmaxes = strip.weight, strip.absmaxes
    is_f16 = weight.dtype == "F16"
    if (absmax := absmaxes.max()) >= 1.75 * 2.0 ** (15 if is_f16 else 127):
        raise ConversionError(f"{weight.name} holds {absmax:g}, whose MX scale would overflow. Skip it with --ignore.")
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


class Mx(Format):
    scale_type, scale_words = "torch.uint8", "power-of-two scale"

    @property
    def kind(self) -> str:
        return f"MXFP{self.weights.bits}"

    @property
    def layout(self) -> str:
        return "mxfp4-pack-quantized" if self.weights == MXFP4 else "mxfp8-quantized"

    def outputs(self, weight: Tensor) -> tuple[Tensor, ...]:
        unpacked = Tensor(weight.name, "F8_E4M3", weight.shape)
        return self.packed_tensor(weight, "U8") if self.weights == MXFP4 else unpacked, self.scale_tensor(weight, "U8")

    def kernel(self, decoder: Decoder, dtype: str) -> MatrixKernel:
        element, to_element, top_exponent = (E2M1, to_e2m1, 2) if self.weights == MXFP4 else (E4M3, to_e4m3, 8)
        return GroupQuantizer(element, GROUP, partial(choose_scales, top_exponent), encoder(dtype, to_element))

    @staticmethod
    def read(declared: Declared, qvalues: Tensor) -> StoredWeight | None:
        """MXFP4 as compressed-tensors, DeepSeek-V4 and gpt-oss store it. MXFP8 is read as any other FP8 is."""
        if declared.weights != MXFP4 or qvalues.dtype not in {"U8", "I8"}:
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
        if not (scale and scale.dtype in (*EXPONENT_DTYPES, "F32") and fits(weight, scale, MXFP4.block)):
            return None
        return StoredWeight("MXFP4", weight, ScaledDecoder(E2M1, MXFP4.block), (scale,), transposes=is_stack)
