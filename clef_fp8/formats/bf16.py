"""BF16, with no quantization config."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy import float32 as f32

from clef_fp8.base.errors import ConversionError
from clef_fp8.base.options import Options
from clef_fp8.base.threads import Array, Workspace
from clef_fp8.checkpoint.quantization import ROW
from clef_fp8.checkpoint.tensors import Tensor
from clef_fp8.formats.base import Format
from clef_fp8.kernels.blocks import BlockQuantizer, Codec, FirstPass
from clef_fp8.kernels.floats import FLOAT_DECODERS, to_bf16
from clef_fp8.kernels.jobs import Converted, Decoder, FloatDecoder, Job, MatrixKernel
from clef_fp8.kernels.scalars import STORAGE, from_bf16, scalar

MINUS_INFINITY = 0xFF80
# The bits of the first and the last value that become −∞ in BF16.
MASKED = {"F16": ("u2", 0xFC00, 0xFC00), "F32": ("u4", 0xFF7F8000, 0xFF800000)}


@scalar
def encode_bf16(weight: f32, scale: f32) -> np.uint16:
    return to_bf16(weight)


CODEC = Codec("BF16", "F32", np.ones_like, encode_bf16, from_bf16)  # its scale is 1, and is not stored


def find_masked(data: Array, dtype: str) -> Array | None:
    unsigned, first, last = MASKED[dtype]
    bits = data.view(unsigned)
    return (bits >= first) & (bits <= last) if bits.max() >= first else None


@dataclass(frozen=True)
class UnmaskingDecoder(FloatDecoder):
    def rows(self, job: Job, sides: Sequence[Array], first_row: int, data: Array, space: Workspace) -> Array:
        if (masked := find_masked(data, job.source.dtype)) is not None:
            data = np.where(masked, 0, data.view(STORAGE[job.source.dtype]))
        return super().rows(job, sides, first_row, data, space)


@dataclass(frozen=True)
class CastKernel(BlockQuantizer):
    """An attention mask holds −∞, or F32's lowest value. Those pass as zeros, so that all else is still checked."""

    def convert(
        self, job: Job, sides: Sequence[Array], first_row: int, earlier: FirstPass | None, data: Array, space: Workspace
    ) -> Converted:
        converted = super().convert(job, sides, first_row, earlier, data, space)
        if (masked := find_masked(data, job.source.dtype)) is not None:
            converted.parts[0].data.reshape(-1)[masked] = MINUS_INFINITY
        return converted


CAST_KERNELS = {dtype: CastKernel(UnmaskingDecoder(FLOAT_DECODERS[dtype].load), CODEC, ROW) for dtype in MASKED}


class Bf16(Format):
    summary = "become BF16"

    def outputs(self, weight: Tensor) -> tuple[Tensor, ...]:
        return (Tensor(weight.name, "BF16", weight.shape),)

    def kernel(self, decoder: Decoder, dtype: str) -> MatrixKernel:
        return BlockQuantizer(decoder, CODEC, ROW)

    def with_options(self, options: Options) -> Self:
        if options.ignore:
            raise ConversionError("--ignore does not go with bf16, which leaves no weight quantized.")
        return super().with_options(options)

    def can_be_made_from(self, kind: str) -> bool:
        return True
