"""What a backward pass shows of each Linear: the spread of its inputs, and how much its errors matter.

The gradient g is that of the log-probability of answers that the original itself draws, as in suggest.py.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import torch

from clef_fp8.base.threads import Array
from clef_fp8.checkpoint.calibration import RANK, Inputs, Sensitivity, name_keys
from clef_fp8.checkpoint.quantization import FP8_ROWS, NVFP4, ROW, QuantizationArgs
from clef_fp8.kernels.feedback import prepare_feedback
from clef_fp8.measure.running.hooks import Product, WeightHook
from clef_fp8.measure.running.model import Model
from clef_fp8.measure.running.rounding import Rounding
from clef_fp8.measure.running.streamed import BackwardModel, holds_experts
from clef_fp8.measure.suggest import list_linears

SKETCH_RANK = 2 * RANK
TOKENS_A_DIRECTION = 64
FEWEST_TOKENS = 16  # of an input that gets statistics
PRIOR_TOKENS = 32  # the statistics of few tokens are drawn towards those of white noise, as if this many showed that
GROUP = 64


@dataclass
class InputSums:
    """Σ w x xᵀ over the tokens, as its diagonal and the leading part of the rest. The whole would take gigabytes."""

    tokens: int = 0
    weight: float = 0.0
    squares: Any = 0.0
    sketch: list[torch.Tensor] = field(default_factory=list)  # rows with nearly the same sum of x xᵀ

    def add(self, inputs: torch.Tensor, weights: torch.Tensor) -> None:
        rows = inputs * weights.sqrt()[:, None]
        self.tokens, self.weight = self.tokens + int(rows.any(1).sum()), self.weight + float(weights.sum())
        self.squares = self.squares + rows.square().sum(0)
        self.sketch.append(rows)
        if sum(map(len, self.sketch)) > 2 * SKETCH_RANK:
            self.sketch = [self.find_directions(SKETCH_RANK) * self.squares.sqrt()]

    def find_directions(self, rank: int) -> torch.Tensor:
        rows = torch.cat(self.sketch) / self.squares.sqrt().clamp(min=1e-30)
        _, sizes, directions = torch.svd_lowrank(rows, min(SKETCH_RANK + RANK // 2, *rows.shape))
        return (directions * sizes).T[:rank]

    def finish(self) -> Inputs:
        share, squares = self.tokens / (self.tokens + PRIOR_TOKENS), self.squares / self.weight
        found = self.find_directions(min(RANK, self.tokens // TOKENS_A_DIRECTION)).T * math.sqrt(share)
        directions = (127 * found).round().clamp(-127, 127).to(torch.int8).cpu().numpy()
        return Inputs((share * squares + (1 - share) * squares.median()).sqrt().cpu().numpy(), directions)


@dataclass
class WeightSums:
    """Each is a sum over the rows, by their squared gradients, of the square of a unit of `Sensitivity`."""

    group_absmax: Any = 0.0  # [columns]
    row_absmax: Any = 0.0
    own_value: Any = 0.0  # [columns]

    def add(self, weight: torch.Tensor, gradients: torch.Tensor) -> None:
        squares, by_row, group = weight.square(), gradients.square().sum(0), math.gcd(GROUP, weight.shape[1])
        largest = squares.unflatten(1, (-1, group)).amax(2)
        self.group_absmax = self.group_absmax + (by_row @ largest).repeat_interleave(group)
        self.row_absmax = self.row_absmax + by_row @ largest.amax(1)
        self.own_value = self.own_value + by_row @ squares

    def weigh(self, inputs: Inputs) -> list[float]:
        squares = inputs.rms.astype(np.float64) ** 2
        residual = prepare_feedback(inputs).residual * squares.max()
        sums = (self.group_absmax, residual), (self.row_absmax, squares), (self.own_value, squares)
        return [float((each.cpu().numpy() * weights).sum()) for each, weights in sums]


class Observe(torch.autograd.Function):
    """The identity. What it saves is computed again for the backward pass, which a closure would hold until then."""

    @staticmethod
    def forward(context: Any, value: Any, observe: Callable[..., None], _: Any, *saved: Any) -> torch.Tensor:
        context.observe = observe
        context.save_for_backward(*saved)
        return value.clone()

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor) -> tuple[Any, ...]:
        saved = context.saved_tensors
        context.observe(gradient, *saved)
        return gradient, None, None, *(None for _ in saved)


def name_experts(stored: str, count: int) -> list[str]:
    """From the name of their stack, or of its first member."""
    module = stored.removesuffix(".weight")
    layer = module.partition(".experts.")[0] if ".experts." in module else module.rpartition(".")[0]
    return [f"{layer}.experts.{number}.{module.rpartition('.')[2]}" for number in range(count)]


class Recorder(BackwardModel):
    def __init__(self, model: Model, device: torch.device) -> None:
        self.linears = dict(list_linears(model))
        self.inputs: dict[str, InputSums] = defaultdict(InputSums)
        self.weights: dict[tuple[str, str], WeightSums] = defaultdict(WeightSums)
        self.absmaxes: dict[str, float] = defaultdict(float)
        self.input_harms: dict[str, Array] = defaultdict(lambda: np.zeros(3))
        self.leaf = torch.zeros((), requires_grad=True)  # no weight asks for a gradient, so this does
        super().__init__(model, torch.float32, device)

    def load(self, name: str) -> Any:
        values = self.read(name, self.model.weights)
        if name not in self.linears:
            return values
        # Sliced as the weight is, this tells which experts a product has.
        count = len(values) if values.ndim == 3 else 1
        numbers = torch.arange(count, device=self.device).float().view(-1, *[1] * (values.ndim - 1))
        return WeightHook(name, [values, numbers.expand_as(values)], partial(self.multiply, name))

    def multiply(self, name: str, product: Product, inputs: Any, weight: Any, numbers: Any) -> torch.Tensor:
        stored = self.model.weights[name]
        modules = [[each.removesuffix(".weight") for each in stored.stored_as]]
        if holds_experts(name, stored):
            experts = name_experts(stored.stored_as[0], stored.shape[0])
            modules = [[experts[int(number)]] for number in numbers[..., 0, 0].reshape(-1)]

        def for_each(observe: Callable[..., None], gradients: Any, inputs: Any, *matrices: Any) -> None:
            by_expert = (each.reshape(len(modules), -1, each.shape[-1]) for each in (gradients, inputs))
            stacks = (each.reshape(-1, *each.shape[-2:]) for each in matrices)
            for names, *tensors in zip(modules, *by_expert, *stacks, strict=True):
                for module in names:
                    observe(module, *tensors)

        if not inputs.numel():
            return product(inputs, weight)
        output = product(Observe.apply(inputs, partial(for_each, self.observe_input), self.leaf, inputs), weight)
        return Observe.apply(output, partial(for_each, self.observe_output), self.leaf, inputs, product.by_row(weight))

    def observe_input(self, module: str, gradients: torch.Tensor, inputs: torch.Tensor) -> None:
        key, absmax = name_keys(module)[1], float(inputs.abs().max())
        self.absmaxes[key] = max(absmax, self.absmaxes[key])
        roundings = [Rounding(QuantizationArgs("int", 8, ROW)), Rounding(FP8_ROWS)]
        roundings.append(Rounding(NVFP4._replace(scaling="nvfp4"), calibrated=(absmax or 1) / 2688))
        changes = (((rounding(inputs) - inputs) * gradients).sum(1) for rounding in roundings)
        self.input_harms[key] += [float(change.square().sum()) for change in changes]

    def observe_output(self, module: str, gradients: torch.Tensor, inputs: torch.Tensor, weight: torch.Tensor) -> None:
        keys = name_keys(module)
        # Weighting a token by its gradient's norm lowered the KL by a tenth. Its square did no better.
        self.inputs[keys[0]].add(inputs, gradients.norm(dim=1))
        self.weights[keys].add(weight, gradients)

    def list_tensors(self, predictions: int) -> Iterator[tuple[str, Array]]:
        found = {key: sums.finish() for key, sums in self.inputs.items() if sums.tokens >= FEWEST_TOKENS}
        weight_harms: dict[str, Array] = defaultdict(lambda: np.zeros(3))
        for (key, shared), sums in self.weights.items():
            if key in found:
                weight_harms[shared] += sums.weigh(found[key])
                yield from zip((f"{key}.{kind}" for kind in Inputs._fields), found[key], strict=True)
        for key, absmax in self.absmaxes.items():
            if absmax:
                harms = Sensitivity(*weight_harms[key], *self.input_harms[key])
                yield f"{key}.absmax", np.array([absmax], np.float32)
                yield f"{key}.sensitivity", np.array(harms, np.float32) / (2 * predictions)
