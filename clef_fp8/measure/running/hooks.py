"""Hooks that take a weight's place, and see how a model uses it.

Hooks on modules would miss experts, which are slices of one parameter.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from clef_fp8.base.errors import ConversionError

# The place of the input among the arguments. The weight comes next.
PRODUCTS = {"linear": 0, "matmul": 0, "__matmul__": 0, "bmm": 0, "mm": 0, "addmm": 1}
VIEWS = {"view", "reshape", "transpose", "t", "to", "float", "type", "contiguous"}
METADATA = {"shape", "dtype", "device", "ndim", "size", "dim", "is_floating_point", "requires_grad"}


class Product(NamedTuple):
    """One of those calls, but for its input and its weight."""

    function: Any
    before: Sequence[Any]
    after: Sequence[Any]
    options: dict[str, Any]

    def __call__(self, inputs: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
        return self.function(*self.before, inputs, weight, *self.after, **self.options)

    def by_row(self, weight: torch.Tensor) -> torch.Tensor:
        """As [outputs, inputs]."""
        return weight if self.function.__name__ == "linear" else weight.mT


def note_expert(index: Any, reached: set[int]) -> None:
    """A router's choice is a tensor. A plain number may come from a loop over all experts, with tokens or without."""
    if isinstance(index, torch.Tensor) and index.numel() == 1:
        reached.add(int(index))


@dataclass(frozen=True, eq=False)
class ExpertHook:
    """A stack that only notes which experts are picked from it."""

    stack: torch.Tensor
    reached: set[int]

    def __getitem__(self, index: Any) -> torch.Tensor:
        note_expert(index, self.reached)
        return self.stack[index]

    def __getattr__(self, name: str) -> Any:
        return getattr(self.stack, name)

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        return function(*(each.stack if isinstance(each, ExpertHook) else each for each in args), **kwargs or {})


@dataclass(frozen=True, eq=False)
class WeightHook:
    """A weight that hands over each product in which it takes part. Any other use of its values is an error."""

    name: str
    versions: Sequence[torch.Tensor]  # of the weight; each is sliced and transposed as the model asks
    multiply: Callable[..., torch.Tensor]  # given the product, the input and the versions
    reached: set[int] = field(default_factory=set)  # the experts that were picked from it

    def each(self, change: Callable[[torch.Tensor], torch.Tensor]) -> "WeightHook":
        return WeightHook(self.name, [change(version) for version in self.versions], self.multiply)

    def __getitem__(self, index: Any) -> "WeightHook":
        note_expert(index, self.reached)
        return self.each(lambda version: version[index])

    def __getattr__(self, name: str) -> Any:
        if name in METADATA:
            return getattr(self.versions[0], name)
        if name in ("T", "mT"):
            return self.each(lambda version: version.mT)
        if name in VIEWS:
            return lambda *args, **kwargs: self.each(lambda version: getattr(version, name)(*args, **kwargs))
        raise AttributeError(f"the hook for {self.name} has no {name}")

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        place = PRODUCTS.get(function.__name__)
        if place is None or not isinstance(args[place + 1], WeightHook):
            name = next((each.name for each in args if isinstance(each, WeightHook)), "A quantized weight")
            raise ConversionError(
                f"{name} is used in {function.__name__}, whose input cannot be rounded or scored here. "
                "Try --weights-only, without --suggest."
            )
        inputs, hook = args[place : place + 2]
        return hook.multiply(Product(function, args[:place], args[place + 2 :], kwargs or {}), inputs, *hook.versions)
