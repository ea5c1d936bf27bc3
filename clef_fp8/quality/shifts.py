"""How far each prediction moved, and the figures that sum that up."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from clef_fp8.engine.errors import ConversionError
from clef_fp8.engine.jsonfile import Json
from clef_fp8.engine.store import Array

FEWEST_PASSAGES = 5  # for an interval
RESAMPLES = 2000


class BrokenCopy(ConversionError):
    """The copy ran, and what it gave is no distribution. That is an answer, whatever the limits."""


class Shift(NamedTuple):
    """One passage's predictions: a token's each, or for a request to Clef, a question's."""

    name: str
    kind: str
    kl: Array  # in nats, from the original's distribution to the other's
    changed: Array  # whether the top choice is another
    near_tie: Array  # whether it changed, and both put the old and the new choice close together
    extra_surprise: Array  # at the token that really follows, in nats; empty where none does
    worst_at: str  # where the largest KL is


def pooled(shifts: Sequence[Shift], field: str) -> Array:
    return np.concatenate([getattr(shift, field) for shift in shifts])


def interval(totals: Sequence[float], counts: Sequence[float]) -> list[float] | None:
    """95%, for the ratio of the two sums. Whole passages are resampled, as one passage's tokens are related."""
    if len(totals) < FEWEST_PASSAGES:
        return None
    generator, pairs = np.random.default_rng(0), np.array([totals, counts])
    sums = np.array([pairs[:, generator.integers(len(totals), size=len(totals))].sum(1) for _ in range(RESAMPLES)])
    ratios = np.divide(sums[:, 0], sums[:, 1], out=np.zeros(RESAMPLES), where=sums[:, 1] > 0)
    return list(np.percentile(ratios, [2.5, 97.5]).tolist())


def summarize(shifts: Sequence[Shift]) -> Json:
    kl, changed, surprise = (pooled(shifts, field) for field in ("kl", "changed", "extra_surprise"))
    counts = [len(shift.kl) for shift in shifts]
    return {
        "kl_mean": float(kl.mean()),
        "kl_interval": interval([shift.kl.sum() for shift in shifts], counts),
        "kl_p99": float(np.percentile(kl, 99)),
        "kl_max": float(kl.max()),
        "same_top_token": float((~changed).mean()),
        "same_top_token_interval": interval([(~shift.changed).sum() for shift in shifts], counts),
        "changed": int(changed.sum()),
        "near_ties": int(pooled(shifts, "near_tie").sum()),
        "perplexity_ratio": float(np.exp(min(surprise.mean(), 700))) if surprise.size else None,
    }


def describe_part(name: str, shifts: Sequence[Shift], noise: Sequence[Shift]) -> Json:
    """Of all the noise, the same passages' is taken."""
    names = {shift.name for shift in shifts}
    beside = [shift for shift in noise if shift.name in names]
    return {
        "name": name,
        "predictions": len(pooled(shifts, "kl")),
        "kl_mean": float(pooled(shifts, "kl").mean()),
        "same_top_token": float((~pooled(shifts, "changed")).mean()),
        "noise_kl_mean": float(pooled(beside, "kl").mean()) if beside else None,
    }
