"""What the commands return. `--json` writes the same fields."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any


@dataclass(frozen=True)
class TensorGroup:
    names: Sequence[str]
    size: int  # in the source, in bytes


@dataclass(frozen=True)
class Preview:
    """What a conversion would do, judged from the headers."""

    source: str  # its name if that was checked, and otherwise where it is
    source_check: str
    source_claim: str | None  # a name that a manifest gives it, and nothing has checked
    source_config: Mapping[str, Any]
    source_files: Sequence[str]
    options: Mapping[str, Any]  # as the manifest will record them
    summary: str
    converted: TensorGroup
    kept: Mapping[str, TensorGroup]  # by the reason
    copied: Sequence[str]
    left_behind: Mapping[str, str]  # the reason for each file
    output_files: Mapping[str, int]
    source_bytes: int
    download_bytes: int
    output_bytes: int
    free_bytes: int
    disk_shortage: str | None
    notes: Sequence[str]  # why the scheme was chosen, and over how many GPUs the copy can be split
    advice: Sequence[str]  # what would convert weights that stay unquantized
    known_limits: Sequence[str]  # who refuses or misreads the result
    warnings: Sequence[str]  # those two, and the warnings about the source
    cautions: Sequence[str] = ()  # the known limits that stand beside the OK


@dataclass(frozen=True)
class Copy:
    """A copy that was made, read back and published."""

    path: Path
    summary: str  # says just what was checked
    plan: Preview
    files: Mapping[str, str]  # the SHA-256 of each
    converted_weights: int
    relative_error_mean: float
    relative_error_max: float
    worst_weight: str
    warnings: Sequence[str]
