"""Comparing integers that have a zero point for each group of columns. We read these, and never write them."""

from collections.abc import Sequence
from functools import partial

import numpy as np
from numpy import float32 as f32, float64 as f64

from clef_fp8.base.errors import ConversionError
from clef_fp8.base.threads import Array, Workspace, no_task
from clef_fp8.kernels.decoding import read_zero_points
from clef_fp8.kernels.elements import unpack
from clef_fp8.kernels.floats import EPSILON, round_to
from clef_fp8.prove.audit.tensors import faithful
from clef_fp8.prove.audit.tensors.arithmetic import MODEL_FREE, ONESHOT, list_arithmetics
from clef_fp8.prove.audit.tensors.spans import Span, as_f32, read_whole
from clef_fp8.prove.audit.tensors.values import Comparison, Outcome, QuantizedPair, judge


def quantize_as_llmcompressor(groups: Array, low: Array, high: Array, bits: int, dtype: str) -> Sequence[Array]:
    """The values, the scales and the zero points. Each step rounds to the weight's dtype."""
    rounded, lowest, highest = partial(round_to, dtype), f32(-(2 ** (bits - 1))), f32(2 ** (bits - 1) - 1)
    scales = rounded(rounded(high - low) / (highest - lowest))
    zeros = np.nan_to_num(rounded(lowest - rounded(low / scales)).clip(lowest, highest)).round()
    scales = np.where(scales == 0, EPSILON[dtype], scales)
    return rounded(rounded(groups / scales) + zeros).clip(lowest, highest).round(), scales, zeros


class AsymmetricPair(QuantizedPair):
    def is_stored_as_by_llmcompressor(self) -> bool:
        """As its symmetric weights are, with zero points whose last words are padded with zero bits."""
        (*others, zeros), args, rows = self.qweight.tensors, self.qweight.args, self.original.shape[0]
        alike = list_arithmetics(args._replace(symmetric=True), self.original, others, ())
        used_bits = rows * args.bits % 32 if zeros.dtype == "I32" else 0
        if used_bits and (read_whole(self.store, zeros).view(np.uint32)[-zeros.shape[1] :] >> used_bits).any():
            return False
        return any(ONESHOT in each.makers for each in alike)

    def compare(self, strips: Sequence[Span], space: Workspace, *, sampling: bool) -> Comparison:
        element, dtype, tensors = self.qweight.decoder.element, self.original.dtype, self.qweight.tensors
        neighbours, error, far_values, unfit_scales = faithful.neighbours_of(element), faithful.Error(), 0, 0
        is_exact = self.is_stored_as_by_llmcompressor()
        for (first, count), rows in zip(strips, self.read(strips), strict=True):
            try:
                scales = self.read_scales(rows.stored[1:])[..., None]
            except ConversionError as fault:
                return Outcome(fault=str(fault).removesuffix("."))
            zeros = read_zero_points(tensors[-1], rows.stored[-1], element.bits, first, count)[..., None]
            groups = as_f32(dtype, rows.original).reshape(*scales.shape[:2], -1)
            values = neighbours.table[0][unpack(rows.stored[0], element.bits, space)].reshape(groups.shape)
            low, high = groups.min(-1, keepdims=True, initial=0), groups.max(-1, keepdims=True, initial=0)
            with np.errstate(all="ignore"):
                made = quantize_as_llmcompressor(groups, low, high, element.bits, dtype) if is_exact else ()
                is_exact = is_exact and all(map(np.array_equal, made, (values, scales, zeros)))
                restored, steps = (values - zeros) * scales, np.abs(scales, dtype=f64)
                differences = np.abs(restored - groups)
                # Beyond either end, the rounding of the scale adds up over all the steps.
                is_end = np.abs(values + 0.5) > neighbours.top
                is_clipped = is_end & (np.sign(groups - restored) == np.sign(values * scales))
                reach = steps * np.where(is_clipped, 1 + (faithful.SCALE_ROUNDING - 1) * 2**element.bits, 1)
                far_values += int(np.count_nonzero(~((differences < reach) | (differences == 0))))
                widths = (high - low) / 2, np.abs(restored).max(-1, keepdims=True)  # as if it were symmetric
                unfit_scales += int(faithful.find_unfit_scales(element, steps, *widths, tensors[1].dtype).sum())
                terms = differences**2, np.square(groups, dtype=f64), restored * groups, steps**2 * groups.shape[-1]
                error.add_sums(*(float(term.sum()) for term in terms))
            yield no_task
        return Outcome(frozenset({ONESHOT, MODEL_FREE})) if is_exact else judge(far_values, unfit_scales, error)
