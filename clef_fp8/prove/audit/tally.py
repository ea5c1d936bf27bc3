"""From what was found of each tensor to a grade, and a sentence that claims no more than was checked."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field

from clef_fp8.base.log import printable, some_of
from clef_fp8.base.warnings import CopyWarning
from clef_fp8.checkpoint.tensors import natural_key
from clef_fp8.prove.audit.tensors.arithmetic import MAKERS
from clef_fp8.prove.audit.tensors.pairing import Pairing
from clef_fp8.prove.audit.tensors.values import Outcome, QuantizedPair
from clef_fp8.prove.results import Grade, Sample


@dataclass
class Tally:
    differences: dict[str, str]
    counts: dict[str, int]
    errors: dict[str, float] = field(default_factory=dict)
    arithmetics: list[str] = field(default_factory=list)
    warnings: list[CopyWarning] = field(default_factory=list)  # of exact weights
    calibrated: set[str] = field(default_factory=set)  # differing weights whose error GPTQ might leave

    def grade(self, differing_files: int) -> Grade:
        if self.differences or differing_files:
            return "DIFFERENT"
        return "EXACT" if self.arithmetics else "FAITHFUL"


def count_outcomes(pairing: Pairing, outcomes: Mapping[int, Outcome]) -> Tally:
    counts = {"exact": 0, "faithful": 0, "kept": 0, "different": len(pairing.differences), "unread": 0}
    tally, makers = Tally(dict(pairing.differences), counts), []
    warned: dict[str, tuple[CopyWarning, list[str]]] = {}
    for number, pair in enumerate(pairing.pairs):
        name, outcome = pair.original.name, outcomes.get(number)
        if outcome is None:
            counts["unread"] += 1
            continue
        kind = "kept"
        if isinstance(pair, QuantizedPair):
            kind = "exact" if outcome.makers else "faithful"
            makers.append(outcome.makers)
        counts["different" if outcome.fault else kind] += 1
        if outcome.error is not None:
            tally.errors[name] = outcome.error
        if outcome.fault:
            error = "" if outcome.error is None else f"relative error {outcome.error:.2%}; "
            tally.differences[name] = error + outcome.fault
        if outcome.fault and outcome.may_be_calibrated:
            tally.calibrated.add(name)
        for warning in outcome.warnings:
            warned.setdefault(warning.code, (warning, []))[1].append(name)
    tally.warnings = [warning.about(names) for warning, names in warned.values()]
    tally.arithmetics = [maker for maker in MAKERS if makers and all(maker in each for each in makers)]
    tally.differences = {name: tally.differences[name] for name in sorted(tally.differences, key=natural_key)}
    return tally


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}" if count == 1 else f"{count:,} {noun}s"


def explain(tally: Tally, differing_files: int) -> str:
    """An honest GPTQ copy differs in every weight, so the count alone would hide what else was changed."""
    outliers = [name for name in tally.differences if name not in tally.calibrated]
    if outliers and (tally.calibrated or tally.errors.keys() & outliers):
        outliers.sort(key=lambda name: -tally.errors.get(name, math.inf))
        return f". Calibrated rounding does not explain {printable(some_of(outliers, 3))}"
    if tally.calibrated and not differing_files:
        return (
            ". Every tensor that was read is as near to the original's as calibrated rounding, such as GPTQ, leaves "
            "it. That proves nothing, as a small edit would be as near: run compare-models next"
        )
    return ""


def summarize(copy: str, original: str, tally: Tally, differing_files: int, sample: Sample | None) -> str:
    grade = tally.grade(differing_files)
    if grade == "EXACT":
        claim = f"{copy} is, bit for bit, what {tally.arithmetics[0]} makes of {original}"
    elif grade == "FAITHFUL":
        claim = f"{copy} is {original} rounded up or down, by no one arithmetic that is known here"
    else:
        counts = {"tensor": len(tally.differences), "file": differing_files}
        where = " and ".join(counted(count, noun) for noun, count in counts.items() if count)
        claim = f"{copy} is not just a quantized {original}: it differs in {where}"
    if not sample:
        return claim + explain(tally, differing_files)
    size = f"{sample.strips:,} of {counted(sample.all_strips, 'strip')}"
    if grade == "DIFFERENT":
        return f"{claim}, in a sample of {size}{explain(tally, differing_files)}"
    return (
        f"as far as {size} show, {claim}. This is a sample, and no proof: 19 times in 20 it finds a change to "
        f"{100 * sample.detects:.3g}% of the strips, and it may well miss a smaller one"
    )
