"""The options that decide the output's bytes, and the settings that do not."""

import json
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from clef_fp8.base.errors import ConversionError

DEFAULT_TOKENS, DEFAULT_CONTEXT, DEFAULT_BATCH = 4096, 512, 2048  # of compare-models
CALIBRATION_TOKENS = 8192

DEFAULT_BLOCK = (128, 128)
DEFAULT_SHARD_BYTES = 5_000_000_000
# A manifest has these only if they are set, so that older versions read all the others.
RECORDED_IF_SET = ("keep_shards", "include", "group_size", "search_scales", "calibration", "max_size", "upgrade_to")
MAX_DEFAULT_THREADS = 8  # hashing a file cannot be shared out, so more threads add memory and no speed


def is_count(value: object, limit: int) -> bool:
    return type(value) is int and 0 < value < limit


def require_patterns(patterns: Sequence[str], flag: str) -> None:
    if not (isinstance(patterns, list | tuple) and all(isinstance(pattern, str) for pattern in patterns)):
        raise ConversionError(f"{flag} must be a list of texts, not {patterns!r:.100}.")
    for pattern in patterns:
        try:
            if pattern.startswith("re:"):
                re.compile(pattern.removeprefix("re:"))
        except (re.error, RecursionError, OverflowError) as error:
            raise ConversionError(f"{flag} {pattern!r:.200} is not a regular expression: {error}.") from None


@dataclass(frozen=True)
class Options:
    """All that decides the output's bytes. None leaves the choice to the scheme."""

    block_size: Sequence[int] | None = None
    ignore: Sequence[str] = ()
    max_shard_size: int = DEFAULT_SHARD_BYTES
    scheme: str | None = None
    format: str | None = None
    scale_fmt: str | None = None
    keep_shards: bool = False
    include: Sequence[str] = ()
    group_size: int | None = None
    search_scales: bool = False
    calibration: str | None = None  # the file's path; in a manifest, its SHA-256
    max_size: int | None = None
    upgrade_to: str | None = None

    def __post_init__(self) -> None:
        block = DEFAULT_BLOCK if self.block_size is None else self.block_size
        if not (isinstance(block, list | tuple) and len(block) == 2 and all(is_count(side, 2**31) for side in block)):
            raise ConversionError(f"The block size must be two positive whole numbers, not {block!r:.100}.")
        for name, size in {"shard": self.max_shard_size, "group": self.group_size, "largest": self.max_size}.items():
            if not (is_count(size, 2**31 if name == "group" else 2**63) or (size is None and name != "shard")):
                raise ConversionError(f"The {name} size must be a positive whole number, not {size!r:.100}.")
        for name in ("search_scales", "keep_shards"):
            if not isinstance(switch := getattr(self, name), bool):
                raise ConversionError(f"{name} must be true or false, not {switch!r:.100}.")
        for choice in (self.scheme, self.format, self.scale_fmt, self.calibration, self.upgrade_to):
            if not isinstance(choice, str | None):
                raise ConversionError(f"A scheme, a format or a file must be a text, not {choice!r:.100}.")
        if self.keep_shards and self.max_shard_size != DEFAULT_SHARD_BYTES:
            raise ConversionError("--max-shard-size does not go with --keep-shards, --part or --merge.")
        require_patterns(self.ignore, "--ignore")
        require_patterns(self.include, "--include")

    @property
    def block(self) -> tuple[int, int]:
        rows, columns = self.block_size or DEFAULT_BLOCK
        return rows, columns

    def record(self, *more: str) -> dict[str, Any]:
        """As a manifest holds them: those that every scheme has, and `more`."""
        record = {"block_size": self.block, "ignore": self.ignore, "max_shard_size": self.max_shard_size}
        record |= {name: getattr(self, name) for name in more}
        record |= {name: value for name in RECORDED_IF_SET if (value := getattr(self, name))}
        return dict(json.loads(json.dumps(record)))


def default_threads() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(cores, MAX_DEFAULT_THREADS)


@dataclass(frozen=True)
class Tuning:
    """Settings that change no output byte."""

    threads: int = field(default_factory=default_threads)
    strip_rows: int | None = None

    def __post_init__(self) -> None:
        if not is_count(self.threads, 2**20):
            raise ConversionError(f"The number of threads must be a positive whole number, not {self.threads!r:.50}.")
