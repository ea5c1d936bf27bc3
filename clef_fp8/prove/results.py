"""What the checks return. `--json` writes the same fields."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, TypeAlias

Status: TypeAlias = Literal["same", "differs", "missing", "extra"]


@dataclass(frozen=True)
class Verdict:
    """The answer of a check. It is true only if `ok` is."""

    ok: bool
    summary: str  # says just what was checked
    files: Mapping[str, Status]
    differences: Mapping[str, str] = field(default_factory=dict)  # how a file or tensor is not what the source gives
    notes: Sequence[str] = ()  # what is odd or unchecked, and does not change what a loader reads
    warnings: Sequence[str] = ()

    def __bool__(self) -> bool:
        return self.ok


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
    judged_by: str | None = None  # the transformers that compared configs or tokenizers, if their texts differ
