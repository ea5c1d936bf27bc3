"""The answer about a copy that was held against its original."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, TypeAlias

from clef_fp8.engine.results import Verdict

Grade: TypeAlias = Literal["EXACT", "FAITHFUL", "DIFFERENT"]


@dataclass(frozen=True)
class Sample:
    """Only some strips were read, so the grade speaks of those alone."""

    strips: int
    all_strips: int
    detects: float  # a change to this share of all strips would have been met 19 times in 20


@dataclass(frozen=True, kw_only=True)
class Audit(Verdict):
    """`differences` has an entry for each tensor that counts against the copy, and for each such one of `files`."""

    grade: Grade
    copy: str  # on the Hub, with the commit that was read
    original: str
    schemes: Mapping[str, int]  # how many weights are stored in each way
    activations: Sequence[str]  # what the config says of them
    arithmetics: Sequence[str]  # each of these gives every quantized weight that was read, bit for bit
    tensors: Mapping[str, int]  # how many are exact, faithful, kept, different and unread
    errors: Mapping[str, float]  # ‖copy − original‖ / ‖original‖, of the tensors that are faithful or different
    unchecked: Sequence[str]  # calibrated scales of activations, which do not follow from the original
    sample: Sample | None
