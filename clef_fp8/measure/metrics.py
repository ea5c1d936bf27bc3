"""How far each prediction moved, and the figures that sum that up."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from clef_fp8.base.jsonfile import Json
from clef_fp8.base.threads import Array

FEWEST_PASSAGES = 5  # for an interval
RESAMPLES = 2000
WORST_LISTED = 5


class CaseMetrics(NamedTuple):
    """One passage's predictions: a token's each, or for a request to Clef, a question's."""

    name: str
    kind: str
    kl: Array  # in nats, from the original's distribution to the other's
    changed: Array  # whether the top choice is another
    near_tie: Array  # whether it changed, and both put the old and the new choice close together
    extra_nll: Array  # the rise in negative log-likelihood of the token that really follows; empty where none does
    worst_at: str  # where the largest KL is


def pooled(metrics: Sequence[CaseMetrics], field: str) -> Array:
    return np.concatenate([getattr(each, field) for each in metrics])


def interval(totals: Sequence[float], counts: Sequence[float]) -> list[float] | None:
    """95%, for the ratio of the two sums. Whole passages are resampled, as one passage's tokens are related."""
    if len(totals) < FEWEST_PASSAGES:
        return None
    generator, pairs = np.random.default_rng(0), np.array([totals, counts])
    sums = np.array([pairs[:, generator.integers(len(totals), size=len(totals))].sum(1) for _ in range(RESAMPLES)])
    ratios = np.divide(sums[:, 0], sums[:, 1], out=np.zeros(RESAMPLES), where=sums[:, 1] > 0)
    return list(np.percentile(ratios, [2.5, 97.5]).tolist())


def summarize(metrics: Sequence[CaseMetrics]) -> Json:
    kl, changed, extra_nll = (pooled(metrics, field) for field in ("kl", "changed", "extra_nll"))
    counts = [len(each.kl) for each in metrics]
    return {
        "kl_mean": float(kl.mean()),
        "kl_interval": interval([each.kl.sum() for each in metrics], counts),
        "kl_p99": float(np.percentile(kl, 99)),
        "kl_max": float(kl.max()),
        "same_top_token": float((~changed).mean()),
        "same_top_token_interval": interval([(~each.changed).sum() for each in metrics], counts),
        "changed": int(changed.sum()),
        "near_ties": int(pooled(metrics, "near_tie").sum()),
        "perplexity_ratio": float(np.exp(min(extra_nll.mean(), 700))) if extra_nll.size else None,
    }


def break_down(metrics: Sequence[CaseMetrics], noise: Sequence[CaseMetrics]) -> Json:
    """By kind of text, and the worst passages."""

    def describe(name: str, cases: Sequence[int]) -> Json:
        part = [metrics[case] for case in cases]
        return {
            "name": name,
            "predictions": len(pooled(part, "kl")),
            "kl_mean": float(pooled(part, "kl").mean()),
            "kl_max": float(pooled(part, "kl").max()),
            "same_top_token": float((~pooled(part, "changed")).mean()),
            "noise_kl_mean": float(pooled([noise[case] for case in cases], "kl").mean()) if noise else None,
        }

    kinds = defaultdict(list)
    for case, each in enumerate(metrics):
        kinds[each.kind].append(case)
    moved = (case for case, each in enumerate(metrics) if each.kl.any())
    worst = sorted(moved, key=lambda case: -metrics[case].kl.mean())[:WORST_LISTED]
    return {
        "kinds": [describe(kind, cases) for kind, cases in kinds.items()],
        "worst": [describe(metrics[case].name, [case]) | {"where": metrics[case].worst_at} for case in worst],
    }
