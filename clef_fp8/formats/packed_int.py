"""Integers of 4 or 8 bits packed into I32, with a scale for each group of columns: W4A16 and W8A16."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache, partial
from typing import Any, Self

import numpy as np
from numpy import float32 as f32

from clef_fp8.base.errors import ConversionError
from clef_fp8.base.options import Options
from clef_fp8.base.threads import Array
from clef_fp8.checkpoint.tensors import Tensor
from clef_fp8.formats.base import Format
from clef_fp8.formats.stored import Declared, StoredWeight, as_weight, find_scale, fits
from clef_fp8.kernels.decoding import ScaledDecoder, read_scales
from clef_fp8.kernels.elements import Element, integer_encoder
from clef_fp8.kernels.floats import FLOAT_DECODERS, minmax_scales
from clef_fp8.kernels.groups import GroupQuantizer, Scales, Strip
from clef_fp8.kernels.jobs import Decoder, Job, MatrixKernel
from clef_fp8.kernels.scalars import scalar, widen


@cache
def offset_integer(bits: int) -> Element:
    """A stored 0 is the lowest integer."""
    offset = f32(2 ** (bits - 1))

    def decode(qvalue: Any) -> f32:
        return f32(f32(qvalue) - offset)

    return Element(bits, scalar(decode))


def choose_scales(bits: int, strip: Strip) -> Scales:
    stored = minmax_scales(strip.weight.dtype, (2**bits - 1) / 2, strip.absmaxes)
    return Scales(stored, widen(stored), [np.array(strip.weight.shape, np.int64)])


def read_scales_of_whole_words(job: Job, sides: Sequence[Array], data: Array) -> Array:
    """The plan is made from headers, which do not show whether a row's last word is only partly used."""
    stated, planned = sides[1].view(f"i{sides[1].size // 2}").tolist(), list(job.source.shape)
    if stated != planned:
        raise ConversionError(
            f"{job.side_inputs[1].name} is {stated}. Values that fill {planned} are not read as that."
        )
    return read_scales(job, sides, data)


class PackedInt(Format):
    takes, layout = ("group_size",), "pack-quantized"

    def with_options(self, options: Options) -> Self:
        group = options.group_size or self.weights.block[1]
        if group % 8:
            raise ConversionError(f"--group-size must be a multiple of 8, not {group}.")
        return replace(super().with_options(options), weights=self.weights._replace(block=(1, group)))

    @property
    def kind(self) -> str:
        return f"packed INT{self.weights.bits}"

    def outputs(self, weight: Tensor) -> tuple[Tensor, ...]:
        shape = Tensor(f"{weight.name}_shape", "I64", (2,))
        return self.packed_tensor(weight, "I32"), self.scale_tensor(weight, weight.dtype), shape

    def kernel(self, decoder: Decoder, dtype: str) -> MatrixKernel:
        bits, group = self.weights.bits, self.weights.block[1]
        encode = integer_encoder(dtype, bits, 2 ** (bits - 1))
        return GroupQuantizer(offset_integer(bits), group, partial(choose_scales, bits), encode)

    @staticmethod
    def read(declared: Declared, qvalues: Tensor) -> StoredWeight | None:
        if not (qvalues.name.endswith(".weight_packed") and qvalues.dtype == "I32" and len(qvalues.shape) == 2):
            return None
        stem = qvalues.name.removesuffix("_packed")
        scale, shape = find_scale(declared, qvalues), declared.tensors.get(f"{stem}_shape")
        if not (scale and scale.dtype in FLOAT_DECODERS) or f"{stem}_zero_point" in declared.tensors:
            return None
        if not (shape and shape.dtype in {"I32", "I64"} and shape.shape == (2,)):
            return None
        integers = {(args.bits, args.block) for args in declared.weights if args.type == "int"}
        fitting = [(bits, block) for bits, block in integers if fits(as_weight(qvalues, f"U{bits}"), scale, block)]
        if len(fitting) != 1:
            return None
        [(bits, block)] = fitting
        # AutoRound gives a scale the sign that lets its group's absmax take the lowest value.
        decoder = ScaledDecoder(offset_integer(bits), block, read_scales_of_whole_words, signed_scales=True)
        return StoredWeight(f"packed INT{bits}", as_weight(qvalues, f"U{bits}"), decoder, (scale, shape))
