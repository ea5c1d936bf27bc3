"""What a scheme makes of a source, before any file is laid out."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from clef_fp8.base.jsonfile import Json
from clef_fp8.kernels.jobs import ABSURD_ERROR, Job


@dataclass(frozen=True)
class Conversion:
    script: str  # the one that repeats the run
    options: Json  # as the manifest records them, with all that was left open now decided
    rules: int
    summary: str  # completes "200 weights ..."
    jobs: Sequence[Job]
    kept: Mapping[str, str]  # the reason for each kept tensor
    config: Json
    recipe: Json  # targets, scheme and ignore, in llm-compressor's terms
    largest_error: float = ABSURD_ERROR  # beyond this, a weight's values do not suit the format
    texts: Mapping[str, bytes] = field(default_factory=dict)  # more files
    warnings: Sequence[str] = ()  # these go into the notice too
    unpacking: str | None = None  # the config with which transformers unpacks the weights while it loads them
    parallelism: str | None = None  # over how many GPUs it can be split, where its blocks limit that
    # For whoever converts, and not for the notice, which must be the same when a run is repeated with all decided.
    choice: str | None = None  # why options that were left open are as they are
    advice: Sequence[str] = ()

    @property
    def converting(self) -> list[Job]:
        return [job for job in self.jobs if job.converts]
