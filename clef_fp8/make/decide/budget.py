"""Spending a size: each fused group gets the choice of least estimated harm that the others leave room for."""

import heapq
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from clef_fp8.checkpoint.calibration import Sensitivity
from clef_fp8.checkpoint.quantization import Scheme

# Rounding to a step adds a twelfth of its square.
INT4_NOISE, INT8_NOISE = 1 / 7.5**2 / 12, 1 / 127.5**2 / 12
NVFP4_NOISE = 0.6 * INT4_NOISE  # as the two schemes' KL compare on SmolLM2
FP8_NOISE = 0.0265**2


class Choice(NamedTuple):
    size: int
    harm: float
    scheme: str | None  # None leaves the group unquantized


def estimate_harm(scheme: Scheme, layer: Sensitivity) -> float:
    weights, inputs = scheme.weights, scheme.activations
    if weights.type == "float" and weights.bits == 8:
        return FP8_NOISE * layer.own_value + layer.fp8_inputs
    if weights.type == "float":
        return NVFP4_NOISE * layer.group_absmax + (layer.nvfp4_inputs if inputs else 0)
    if inputs:
        return INT8_NOISE * layer.row_absmax + layer.int8_inputs
    return (INT4_NOISE if weights.bits == 4 else INT8_NOISE) * layer.group_absmax


def spend(choices: Mapping[str, Sequence[Choice]], room: int) -> dict[str, Choice]:
    """From each group's smallest choice, the next bytes go to the change that gains most for each of them."""
    chosen = {group: min(each, key=lambda choice: choice.size) for group, each in choices.items()}
    room -= sum(choice.size for choice in chosen.values())
    changes: list[tuple[float, str, int, Choice]] = []

    def offer_changes(group: str) -> None:
        now = chosen[group]
        for number, other in enumerate(choices[group]):
            if other.size > now.size and other.harm < now.harm:
                heapq.heappush(changes, ((other.harm - now.harm) / (other.size - now.size), group, number, now))

    for group in choices:
        offer_changes(group)
    while changes:
        _, group, number, before = heapq.heappop(changes)
        after = choices[group][number]
        if chosen[group] == before and after.size - before.size <= room:
            chosen[group], room = after, room - (after.size - before.size)
            offer_changes(group)
    return chosen
