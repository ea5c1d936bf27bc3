"""Which fused groups are most worth leaving unquantized.

To second order, KL is half the variance of the change in log-probability of answers that the original itself draws.
One backward pass gives the gradient g of that log-probability at every layer's output. If quantizing the layer changes
its output at a token by d, the layer's share of the KL is about the sum over tokens of (g · d)² / 2.
"""

import math
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch

from clef_fp8.base.errors import ConversionError
from clef_fp8.base.jsonfile import Json
from clef_fp8.checkpoint.tensors import leaf
from clef_fp8.families.table import CONV1D_NAMES
from clef_fp8.measure.differences import same_values
from clef_fp8.measure.eval_set import EvalSet
from clef_fp8.measure.metrics import CaseMetrics, interval, pooled
from clef_fp8.measure.running.hooks import Product, WeightHook
from clef_fp8.measure.running.model import Model
from clef_fp8.measure.running.streamed import BackwardModel, holds_experts

CHOOSING_TOKENS = 2048  # at most, and about a third of the cases
EVERY = 3


class Group(NamedTuple):
    name: str
    parameters: Sequence[str]
    patterns: Sequence[str]  # for --ignore
    size: int  # values
    score: float = 0.0  # its part of the mean KL, as estimated


class Advice(NamedTuple):
    ranking: Sequence[Group]
    ignored: Sequence[Group]
    seen: Sequence[int]  # the cases by which it was chosen
    size: int  # the values of all the Linears


class Scorer(BackwardModel):
    """The original, with the copy's version beside each weight that differs."""

    def __init__(self, original: Model, copy: Model, scored: set[str], device: torch.device) -> None:
        self.copy = copy
        self.scores = dict.fromkeys(scored, 0.0)
        super().__init__(original, torch.float32, device)

    def load(self, name: str) -> Any:
        values = self.read(name, self.model.weights)
        if name not in self.scores:
            return values
        return WeightHook(name, [values, self.read(name, self.copy.weights)], partial(self.multiply, name))

    def multiply(self, name: str, product: Product, inputs: Any, original: Any, quantized: Any) -> torch.Tensor:
        output, rounding = product(inputs, original), self.copy.weights[name].rounding
        with torch.no_grad():
            change = product(rounding(inputs) if rounding else inputs, quantized) - output

        def add_score(gradient: torch.Tensor) -> None:
            self.scores[name] += float(gradient.cpu().double().square().sum()) / 2

        # None of the change is added, and the gradient of that amount is g · d for each token.
        amount = output.new_zeros(*output.shape[:-1], 1, requires_grad=True)
        amount.register_hook(add_score)
        return output + amount * change


def list_linears(copy: Model) -> Iterator[tuple[str, str]]:
    """Each parameter that is quantized or could be, and its module in the checkpoint. Shares are of all of these."""
    family = copy.files.family
    for name, weight in copy.weights.items():
        module = weight.stored_as[0].removesuffix(".weight")
        is_projection = family.is_linear(module) or leaf(module) in CONV1D_NAMES
        could_be = holds_experts(name, weight) or (is_projection and len(weight.shape) == 2)
        could_be = could_be and not family.always_skipped.search(module)
        if not family.embeddings.search(module) and (weight.quantized or could_be):
            yield name, module


def list_groups(original: Model, copy: Model) -> list[Group]:
    """Those that the copy quantizes, or stores unquantized with other values."""
    family, members = original.files.family, defaultdict(list)
    for name, module in list_linears(copy):
        weight = copy.weights[name]
        if name not in original.weights or original.weights[name].shape != weight.shape:
            raise ConversionError(f"--suggest needs a copy with the original's layers, and {name} is not one of them.")
        if weight.quantized or not same_values(weight, original.weights[name]):
            members[family.joined_group(module)].append(name)

    groups = []
    for group, names in members.items():
        modules = [stored.removesuffix(".weight") for name in names for stored in original.weights[name].stored_as]
        patterns = dict.fromkeys(map(pattern_for, modules))
        groups.append(Group(group, names, list(patterns), sum(math.prod(copy.weights[name].shape) for name in names)))
    return groups


def pattern_for(module: str) -> str:
    layer, experts, _ = module.partition(".experts.")
    return f"re:{re.escape(layer + experts)}" if experts else module


def choose_cases(eval_set: EvalSet) -> list[int]:
    if len(eval_set.lengths) < 2:
        cases = eval_set.cases
        raise ConversionError(f"--suggest chooses by some {cases} and measures on the others, so it needs two or more.")
    chosen, tokens = [], 0
    for case in range(0, len(eval_set.lengths), EVERY):
        if tokens < CHOOSING_TOKENS:
            chosen.append(case)
            tokens += eval_set.lengths[case]
    return chosen


def fill_budget(groups: Sequence[Group], budget: float) -> list[Group]:
    """In their order, each that still fits."""
    ignored = []
    for group in groups:
        if group.score > 0 and group.size <= budget:
            ignored.append(group)
            budget -= group.size
    return ignored


def advise(original: Model, copy: Model, eval_set: EvalSet, share: float, device: torch.device) -> Advice:
    seen, groups = choose_cases(eval_set), list_groups(original, copy)
    scorer = Scorer(original, copy, {name for group in groups for name in group.parameters}, device)
    for loss in eval_set.losses(scorer, seen, torch.Generator().manual_seed(0)) if groups else ():
        if loss.requires_grad:
            loss.backward()
    scored = (group._replace(score=sum(scorer.scores[name] for name in group.parameters)) for group in groups)
    ranking = sorted(scored, key=lambda group: -group.score / group.size)
    size = sum(math.prod(copy.weights[name].shape) for name, _ in list_linears(copy))
    return Advice(ranking, fill_budget(ranking, share * size), seen, size)


def with_unquantized(original: Model, copy: Model, ignored: Sequence[Group]) -> Model:
    """What the converter would make with these groups ignored."""
    names = [name for group in ignored for name in group.parameters]
    unquantized = {name: original.weights[name]._replace(rounding=None) for name in names}
    return replace(copy, weights={**copy.weights, **unquantized})


def describe_advice(advice: Advice, share: float, before: Sequence[CaseMetrics], after: Sequence[CaseMetrics]) -> Json:
    predictions = sum(len(before[case].kl) for case in advice.seen)
    before, after = ([each for n, each in enumerate(metrics) if n not in advice.seen] for metrics in (before, after))
    size, ignored_size = max(advice.size, 1), sum(group.size for group in advice.ignored)

    def describe(group: Group) -> Json:
        estimate, is_ignored = group.score / predictions, group in advice.ignored
        return {"group": group.name, "share": group.size / size, "kl_estimate": estimate, "kept": is_ignored}

    totals = [each.kl.sum() for each in before]
    gains = [total - each.kl.sum() for total, each in zip(totals, after, strict=True)]
    return {
        "share": share,
        "kept_share": ignored_size / size,
        "kept_weights": ignored_size,
        "chosen_by": predictions,
        "measured_on": len(pooled(before, "kl")),
        "kl_before": float(pooled(before, "kl").mean()),
        "kl_after": float(pooled(after, "kl").mean()),
        "gain_interval": interval(gains, totals),
        "same_top_token_before": float((~pooled(before, "changed")).mean()),
        "same_top_token_after": float((~pooled(after, "changed")).mean()),
        "ranking": list(map(describe, advice.ranking)),
    }
