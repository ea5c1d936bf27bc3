"""vLLM's DeepGEMM, its default on Hopper and Blackwell, quantizes block FP8 again, by scales that are powers of two."""

from dataclasses import replace

import torch

from clef_fp8.formats.stored import StoredWeight
from clef_fp8.kernels.decoding import ScaledDecoder
from clef_fp8.measure.running.rounding import LARGEST_FLOAT, Rounding, nearest_float

SIDE = 128
LEAST_ABSMAX = 1e-4


def suits_deep_gemm(stored: StoredWeight) -> bool:
    return stored.kind == "FP8" and isinstance(stored.decoder, ScaledDecoder) and stored.decoder.block == (SIDE, SIDE)


def round_blocks_again(weight: torch.Tensor) -> torch.Tensor:
    """In place. Of a matrix, or a stack of them."""
    columns = weight.shape[-1]
    for matrix in weight if weight.ndim == 3 else [weight]:
        for strip in matrix.split(SIDE):
            absmaxes = torch.nn.functional.pad(strip.abs().amax(0), (0, -columns % SIDE)).view(-1, SIDE).amax(1)
            scales = (absmaxes.clamp(min=LEAST_ABSMAX) / LARGEST_FLOAT[8]).log2().ceil().exp2()
            scales = scales.repeat_interleave(SIDE)[:columns]
            strip.copy_(nearest_float(strip / scales, 8) * scales)
    return weight


def by_powers_of_two(rounding: Rounding) -> Rounding:
    return replace(rounding, args=rounding.args._replace(scaling="ue8m0"))
