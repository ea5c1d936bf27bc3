"""Rounding a Linear's input, with the arithmetic of compressed-tensors."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import torch

from clef_fp8.checkpoint.quantization import ROW, TENSOR, QuantizationArgs

LARGEST_FLOAT = {8: 448.0, 4: 6.0}  # E4M3 and E2M1
TOP_EXPONENT = {8: 8, 4: 2}
TINY = torch.finfo(torch.float32).tiny


def nearest_float(values: torch.Tensor, bits: int) -> torch.Tensor:
    values = values.clamp(-LARGEST_FLOAT[bits], LARGEST_FLOAT[bits])
    if bits == 8:
        return values.to(torch.float8_e4m3fn).float()
    magnitudes = values.abs()
    step = torch.where(magnitudes < 2, 0.5, torch.where(magnitudes < 4, 1.0, 2.0))
    return (values / step).round() * step


@dataclass(frozen=True)
class Rounding:
    args: QuantizationArgs
    calibrated: float = 1.0  # the static scale, or what NVFP4's scales are multiples of
    zero_point: float = 0.0  # of a static scale
    limits: Mapping[int, float] = field(default_factory=dict)  # where each expert's input is clipped first; else at 0

    @property
    def largest_input(self) -> float:
        """That a calibrated scale can hold."""
        largest = 2.0 ** (self.args.bits - 1) if self.args.type == "int" else LARGEST_FLOAT[self.args.bits]
        return self.calibrated * largest * (LARGEST_FLOAT[8] if self.args.scaling == "nvfp4" else 1)

    def spread_limits(self, weight: torch.Tensor) -> torch.Tensor:
        """In the shape of a weight or a stack, so that it can be sliced as that is."""
        if weight.ndim == 2:
            return weight.new_tensor(min(self.limits.values())).expand_as(weight)
        limits = [self.limits.get(expert, math.inf) for expert in range(len(weight))]
        return weight.new_tensor(limits).view(-1, 1, 1).expand_as(weight)

    def __call__(self, inputs: torch.Tensor) -> torch.Tensor:
        columns = inputs.shape[-1]
        if not inputs.numel():
            return inputs
        span = {ROW: columns, TENSOR: inputs.numel()}.get(self.args.block, self.args.block[1])
        spare = 0 if self.args.block == TENSOR else -columns % span
        padded = torch.nn.functional.pad(inputs, (0, spare)) if spare else inputs
        groups = padded.float().reshape(-1, span)
        rounded = self.round_to_integers(groups) if self.args.type == "int" else self.round_to_floats(groups)
        return rounded.reshape(padded.shape)[..., :columns].to(inputs.dtype)

    def round_to_integers(self, groups: torch.Tensor) -> torch.Tensor:
        lowest, highest = -(2 ** (self.args.bits - 1)), 2 ** (self.args.bits - 1) - 1
        scale, zero = self.calibrated, self.zero_point
        if self.args.scaling != "static" and self.args.symmetric:
            scale = (groups.abs().amax(1, keepdim=True) / ((highest - lowest) / 2)).clamp(min=TINY)
        elif self.args.scaling != "static":
            low, high = groups.amin(1, keepdim=True).clamp(max=0), groups.amax(1, keepdim=True).clamp(min=0)
            scale = ((high - low) / (highest - lowest)).clamp(min=TINY)
            zero = (lowest - low / scale).round()
        return ((groups / scale + zero).clamp(lowest, highest).round() - zero) * scale

    def round_to_floats(self, groups: torch.Tensor) -> torch.Tensor:
        scale = self.calibrated if self.args.scaling == "static" else self.scale_for(groups.abs().amax(1, keepdim=True))
        return nearest_float(groups / scale, self.args.bits) * scale

    def scale_for(self, absmaxes: torch.Tensor) -> torch.Tensor:
        scales = absmaxes.clamp(TINY, self.args.absmax_limit) / LARGEST_FLOAT[self.args.bits]
        if self.args.scaling == "ue8m0":
            scales = scales.log2().ceil().exp2()
        elif self.args.scaling == "mx":
            fractions, exponents = absmaxes.frexp()  # a significand of 1.75 or more rounds up
            scales = (exponents.float() - (fractions < 0.875).float() - TOP_EXPONENT[self.args.bits]).exp2()
        elif self.args.scaling == "nvfp4":
            stored = nearest_float(scales / self.calibrated, 8)
            scales = torch.where(stored == 0, 0.125, stored) * self.calibrated
        return scales.clamp(min=TINY)


def widest(roundings: Sequence[Rounding | None]) -> Rounding | None:
    """For weights that transformers joins or stacks."""
    found = [rounding for rounding in roundings if rounding]
    limits = {expert: limit for rounding in found for expert, limit in rounding.limits.items()}
    return replace(max(found, key=lambda rounding: rounding.calibrated), limits=limits) if found else None
