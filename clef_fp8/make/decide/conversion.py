"""What is decided of a source, and the conversion that follows from that."""

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from clef_fp8.base.jsonfile import Json
from clef_fp8.base.warnings import CopyWarning
from clef_fp8.checkpoint.tensors import natural_key, with_wildcards
from clef_fp8.kernels.jobs import ABSURD_ERROR, Job


@dataclass(frozen=True)
class Decisions:
    """All that comes of the tables, as data. The manifest records it, but for the reasons."""

    schemes: Mapping[str, str]  # for each tensor that is converted, by name
    skipped: Mapping[str, str]  # the reason for each of the others. Both see a stack as its experts.
    ignore: Sequence[str] = ()  # the config's list
    scale_dtype: str | None = None
    fused: Sequence[Sequence[str]] = ()  # the Linears that share a global scale
    stacks: Any = None  # the family's `Stacks`, if the source or the copy has any
    split_skipped: Sequence[str] = ()  # stacks that are split, though not quantized
    restack: bool = False  # single experts are written as stacks
    dropped: Sequence[str] = ()  # the source's calibrated scales
    more_config: Mapping[str, str] = field(default_factory=dict)
    aliases: Mapping[str, Sequence[str]] = field(default_factory=dict)  # in a mix, engines' names of a scheme's modules

    def record(self) -> Json:
        """A `*` stands for each number in a name, and a whole name is an exception to that."""
        schemes = {with_wildcards(name): scheme for name, scheme in sorted(self.schemes.items())}
        names = (*self.schemes, *self.skipped)
        others = {name for name in names if schemes.get(with_wildcards(name)) != self.schemes.get(name)}
        record = vars(self) | {"skipped": None, "dropped": sorted(set(map(with_wildcards, self.dropped)))}
        record["schemes"] = schemes | {name: self.schemes.get(name) for name in sorted(others, key=natural_key)}
        return dict(json.loads(json.dumps({key: value for key, value in record.items() if value})))


@dataclass(frozen=True, kw_only=True)
class Conversion:
    """Every tensor and file of a copy, before they are laid out."""

    script: str  # the one that repeats the run
    options: Json  # as the manifest records them, with all that was left open now decided
    edition: int
    decisions: Decisions
    method: str | None
    summary: str  # completes "200 weights ..."
    jobs: Sequence[Job]
    skipped: Mapping[str, str]  # the reason for each of the source's tensors that is copied
    config: Json
    recipe: Json  # targets, scheme and ignore, in llm-compressor's terms
    largest_error: float = ABSURD_ERROR  # beyond this, a weight's values do not suit the format
    dequantizes_to_bf16: bool = False  # in transformers, whatever the model's dtype
    texts: Mapping[str, str | bytes] = field(default_factory=dict)  # more files
    calibrated_on: Mapping[str, str] = field(default_factory=dict)  # the SHA-256 that each shard must have
    lookahead: Callable[..., Any] | None = None  # `Lookahead`, for jobs that need other tensors than their source
    limits: Sequence[CopyWarning] = ()  # who refuses or misreads the copy
    parallelism: str | None = None
    # For whoever converts, and not for QUANTIZATION.md.
    choice: str | None = None  # why options that were left open are as they are
    advice: Sequence[CopyWarning] = ()
    departures: Sequence[CopyWarning] = ()  # of a manifest's decisions from today's

    @property
    def converting(self) -> list[Job]:
        return [job for job in self.jobs if job.converts]
