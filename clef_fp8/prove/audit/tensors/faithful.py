"""Whether values and scales that no known arithmetic gives are still round-to-nearest of the original."""

import math
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

import numpy as np
from numpy import float64 as f64, uint64 as u64

from clef_fp8.base.threads import Array
from clef_fp8.kernels.decoding import ScaledDecoder
from clef_fp8.kernels.elements import E4M3, Element
from clef_fp8.kernels.scalars import compiling, loop

# The share of the largest value that a block's absmax must reach. A power of two, or an FP8 scale, may waste a bit.
FILLED, FILLED_BY_COARSE_SCALE = 0.8, 0.45
SCALE_ROUNDING = 1.01
# FP4's values lie so far apart that all of a weight's scales could grow by a sixth, and leave each a neighbour.
LARGEST_DRIFT = 0.05
# GPTQ moves each value to make up for the error of others. That costs up to this many times the error of rounding.
CALIBRATION_COST, LARGEST_CALIBRATED_ERROR = 3, 0.5
NEGLIGIBLE = 1e-4  # below this, scales underflow or are held at a floor


@dataclass
class Error:
    """‖restored − original‖ / ‖original‖."""

    squared_error: float = 0
    squared_norm: float = 0
    product: float = 0  # of the two, where `survey` has measured it
    squared_steps: float = 0  # from each restored value to the nearest other one that its scale allows

    def add(self, restored: Array, original: Array) -> None:
        with np.errstate(all="ignore"):
            self.squared_error += float(np.square(restored - original, dtype=f64).sum())
            self.squared_norm += float(np.square(original, dtype=f64).sum())

    def add_sums(self, squared_error: float, squared_norm: float, product: float, squared_steps: float) -> None:
        self.squared_error += squared_error
        self.squared_norm += squared_norm
        self.product += product
        self.squared_steps += squared_steps

    @property
    def relative(self) -> float | None:
        """None if there is no such number."""
        if self.squared_error == 0:
            return 0
        ratio = self.squared_error / self.squared_norm if self.squared_norm else math.inf
        return math.sqrt(ratio) if math.isfinite(ratio) else None

    @property
    def drift(self) -> float:
        """By how much the restored weight is larger as a whole."""
        return self.product / self.squared_norm - 1 if self.squared_norm else 0

    @property
    def may_be_calibrated(self) -> bool:
        """Rounding to nearest leaves a squared error of a twelfth of the squared step."""
        limit = min(CALIBRATION_COST**2 * self.squared_steps / 12, LARGEST_CALIBRATED_ERROR**2 * self.squared_norm)
        return self.squared_error <= limit and abs(self.drift) <= LARGEST_DRIFT


class Neighbours(NamedTuple):
    table: Array  # three rows, by a quantized value's bits: its value, the next one below, and the next one above
    top: float
    beyond_top: float  # what one more step would give


@cache
def neighbours_of(element: Element) -> Neighbours:
    values, decode = np.empty(2**element.bits, f64), element.decode

    def fill(values: Array) -> None:
        for qvalue in range(len(values)):
            values[qvalue] = decode(np.uint8(qvalue))

    with compiling:
        loop(fill)(values)
    if element == E4M3:
        values[[0x7F, 0xFF]] = np.nan
    levels = np.concatenate([[-np.inf], np.unique(values[~np.isnan(values)]), [np.inf]])
    place = np.searchsorted(levels, np.nan_to_num(values))
    below = np.where(np.isnan(values), np.nan, levels[place - 1])  # NaN is nothing's neighbour
    return Neighbours(
        np.stack([values, below, levels[place + 1]]), float(levels[-2]), float(2 * levels[-2] - levels[-3])
    )


@loop
def survey_blocks(
    original: Array, qvalues: Array, height: int, width: int, scales: Array, table: Array, absmaxes: Array
) -> tuple[int, float, float, float, float]:
    far_values, squared_error, squared_norm, product, squared_steps = 0, 0.0, 0.0, 0.0, 0.0
    for row in range(original.shape[0]):
        band = row // height
        for block in range(scales.shape[1]):
            scale = f64(scales[band, block])
            absmax, restored_absmax = absmaxes[0, band, block], absmaxes[1, band, block]
            for column in range(u64(block * width), u64(min(block * width + width, original.shape[1]))):
                value, qvalue = f64(original[row, column]), qvalues[row, column]
                wanted, restored = value / scale if scale else 0.0, table[0, qvalue] * scale
                far_values += not (table[1, qvalue] < wanted) & (wanted < table[2, qvalue])
                squared_error += (restored - value) ** 2
                squared_norm += value**2
                product += restored * value
                step = min(table[2, qvalue] - table[0, qvalue], table[0, qvalue] - table[1, qvalue])
                squared_steps += (step * scale) ** 2
                absmax, restored_absmax = max(absmax, abs(value)), max(restored_absmax, abs(restored))
            absmaxes[0, band, block], absmaxes[1, band, block] = absmax, restored_absmax
    return far_values, squared_error, squared_norm, product, squared_steps


def survey(decoder: ScaledDecoder, original: Array, qvalues: Array, scales: Array, error: Error) -> tuple[int, Array]:
    """How many values have another quantized value between them and original ÷ scale, and each block's two absmaxes."""
    absmaxes, table, block = np.zeros((2, *scales.shape)), neighbours_of(decoder.element).table, decoder.block
    far_values, *sums = survey_blocks(original, qvalues, *block, scales, table, absmaxes)
    error.add_sums(*sums)
    return far_values, absmaxes  # the original's, and the restored


def is_power_of_two(scales: Array) -> Array:
    return np.asarray(np.frexp(scales)[0] == 0.5)


def find_unfit_scales(element: Element, scales: Array, absmaxes: Array, restored: Array, stored_as: str) -> Array:
    """Those that are negative or no number, cut off their block's absmax, or leave too many levels unused."""
    (_, top, beyond_top), scales = neighbours_of(element), scales.astype(f64)
    is_coarse = is_power_of_two(scales) | (stored_as == "F8_E4M3")
    least = scales * top * np.where(is_coarse, FILLED_BY_COARSE_SCALE, FILLED)
    # The MX standard rounds its exponents down, which lets an absmax come up to the next power of two.
    most = scales * SCALE_ROUNDING * (2 ** math.ceil(math.log2(top)) if stored_as in {"U8", "F8_E8M0"} else beyond_top)
    largest = absmaxes.max() if stored_as == "F8_E4M3" else min(1, absmaxes.max())  # only NVFP4's floor is relative
    is_negligible = np.maximum(absmaxes, restored) <= NEGLIGIBLE * largest
    is_harmless = is_negligible & (scales >= 0) & (scales <= max(1, absmaxes.max() / top))
    return np.asarray(~(((least <= absmaxes) & (absmaxes <= most)) | is_harmless))
