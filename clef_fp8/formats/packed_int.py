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
from clef_fp8.checkpoint.calibration import Inputs
from clef_fp8.checkpoint.tensors import Tensor
from clef_fp8.formats.base import Format
from clef_fp8.formats.stored import Declared, StoredWeight, as_weight, find_scale, find_zero_points, fits
from clef_fp8.kernels.decoding import ReadScales, ScaledDecoder, read_scales
from clef_fp8.kernels.elements import Element, integer_encoder
from clef_fp8.kernels.feedback import FeedbackQuantizer, Grid
from clef_fp8.kernels.floats import FLOAT_DECODERS, minmax_scales
from clef_fp8.kernels.groups import GroupQuantizer, Scales, Strip
from clef_fp8.kernels.jobs import Decoder, Job, MatrixKernel
from clef_fp8.kernels.scalars import scalar, widen

# The candidates for a calibrated scale, as multiples of the usual one. In 8 bits, clipping never pays.
FACTORS = {4: (1, 0.94, 1.06, 0.88, 0.82, 0.76, 0.7), 8: (1, 1.008, 1.016, 1.024, 1.032)}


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


def list_scales(bits: int, strip: Strip) -> Scales:
    return choose_scales(bits, strip._replace(absmaxes=np.multiply.outer(np.array(FACTORS[bits], f32), strip.absmaxes)))


@cache
def integer_grid(bits: int) -> Grid:
    lowest, highest, rounder = f32(-(2 ** (bits - 1))), f32(2 ** (bits - 1) - 1), f32(1.5 * 2**23)

    def nearest(value: f32) -> f32:
        return f32(min(max(value, lowest), highest) + rounder) - rounder

    return Grid(offset_integer(bits), scalar(nearest), integer_encoder("F32", bits, 2 ** (bits - 1)))


@cache
def reader_of_scales(planned: tuple[int, ...]) -> ReadScales:
    """The plan is made from headers, which do not show whether a row's last word is only partly used."""

    def read_if_as_planned(job: Job, sides: Sequence[Array], data: Array) -> Array:
        stated = sides[1].view(f"i{sides[1].size // len(planned)}").tolist()
        if stated != list(planned):
            name = job.side_inputs[1].name
            raise ConversionError(f"{name} is {stated}. Values that fill {list(planned)} are not read as that.")
        return read_scales(job, sides, data)

    return read_if_as_planned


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

    def calibrated_kernel(self, inputs: Inputs) -> MatrixKernel:
        bits = self.weights.bits
        return FeedbackQuantizer(integer_grid(bits), self.weights.block[1], partial(list_scales, bits), inputs)

    @staticmethod
    def read(declared: Declared, qvalues: Tensor) -> StoredWeight | None:
        """A matrix, or a stack of experts."""
        args, dimensions = declared.weights, len(qvalues.shape)
        is_named = qvalues.name.endswith("_packed" if dimensions == 3 else ".weight_packed")
        if not (args.type == "int" and is_named and qvalues.dtype == "I32" and dimensions in (2, 3)):
            return None
        weight, scale = as_weight(qvalues, f"U{args.bits}"), find_scale(declared, qvalues)
        shape, zeros = declared.tensors.get(f"{weight.name}_shape"), find_zero_points(declared, weight, "I32")
        if not (scale and scale.dtype in FLOAT_DECODERS and fits(weight, scale, args.block)):
            return None
        if not (shape and shape.dtype in {"I32", "I64"} and shape.shape == (dimensions,)):
            return None
        # AutoRound gives a scale the sign that lets its group's absmax take the lowest value.
        element, read = offset_integer(args.bits), reader_of_scales(weight.shape)
        decoder = ScaledDecoder(element, args.block, read, signed_scales=True, symmetric=args.symmetric)
        return StoredWeight(f"packed INT{args.bits}", weight, decoder, (scale, shape, *zeros))
