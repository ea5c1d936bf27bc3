"""What `calibrate` and `compare` return."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal


@dataclass(frozen=True)
class CalibrationSummary:
    path: Path
    sha256: str
    size: int
    tokens: int
    calibrated: int  # the Linears' inputs that have statistics
    unreached: Sequence[str]  # those that too few tokens reached. Their weights are rounded to nearest.


@dataclass(frozen=True)
class Comparison:
    """It is true only for a PASS, which takes a limit."""

    verdict: Literal["PASS", "FAIL"] | None
    kl_mean: float | None  # None if the copy gives NaN
    same_top_token: float | None
    unmeasured: Sequence[str]  # differences that running the two does not measure
    warnings: Sequence[str]
    details: Mapping[str, Any]  # all that `compare-models --json` writes

    def __bool__(self) -> bool:
        return self.verdict == "PASS"
