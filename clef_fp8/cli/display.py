"""Results as text on standard output, and as JSON."""

import dataclasses
import sys
from collections import Counter, defaultdict
from collections.abc import Iterator

from clef_fp8.base.jsonfile import Json
from clef_fp8.base.log import discard_rest, format_size, printable, some_of
from clef_fp8.checkpoint.inventory import HIDDEN
from clef_fp8.checkpoint.tensors import SHAPE_MISMATCH, with_wildcards
from clef_fp8.make.decide.selection import FUSED_WITH_SKIPPED, NOT_A_MATRIX, UNKNOWN
from clef_fp8.make.readme import is_causal_lm
from clef_fp8.make.results import Copy, Preview, TensorGroup
from clef_fp8.prove.results import Verdict

LISTED_DIFFERENCES = 10


def describe_group(heading: str, group: TensorGroup, *, with_names: bool) -> Iterator[str]:
    yield f"{heading} ({format_size(group.size)})"
    if with_names:
        families = Counter(map(with_wildcards, group.names))
        for family, count in sorted(families.items()):
            yield f"    {family}  ×{count:,}" if count > 1 else f"    {family}"


def describe_preview(preview: Preview, *, in_full: bool) -> Iterator[str]:
    claim = f", claimed to be {preview.source_claim}" if preview.source_claim else ""
    yield f"Source: {preview.source} ({preview.source_check}{claim})"
    yield from describe_group(preview.summary, preview.converted, with_names=in_full)
    for reason, group in preview.kept.items():
        surprising = reason.startswith((UNKNOWN, SHAPE_MISMATCH, FUSED_WITH_SKIPPED))
        with_names = surprising or (in_full and reason != NOT_A_MATRIX)
        yield from describe_group(f"{len(group.names):,} skipped: {reason}", group, with_names=with_names)
    names = f": {', '.join(preview.copied)}" if in_full and preview.copied else ""
    yield f"{len(preview.copied):,} files copied{names}"
    left = defaultdict(set)
    for name, reason in preview.left_behind.items():
        top, slash, _ = name.partition("/")
        is_whole_folder = not any(copied.startswith(top + slash) for copied in preview.copied)
        left[reason].add(top + slash if is_whole_folder else name)
    for reason in sorted(left.keys() - {HIDDEN}):
        yield f"Left behind: {some_of(sorted(left[reason]), 100 if in_full else 10)} ({reason})"
    if preview.download_bytes:
        yield f"Download: {format_size(preview.download_bytes)}"
    yield f"Output: {format_size(preview.output_bytes)} in {len(preview.output_files):,} files"
    yield from preview.notes
    for warning in (*preview.advice, *preview.known_limits):
        if in_full or warning not in preview.cautions:
            yield f"Warning: {warning}"
    if in_full:
        shortage = f", which is not enough: {preview.disk_shortage}" if preview.disk_shortage else ""
        yield f"Free disk: {format_size(preview.free_bytes)}{shortage}"
        yield "Dry run: only headers were read, and nothing was written."


def describe_copy(copy: Copy) -> Iterator[str]:
    mean, largest = copy.relative_error_mean, copy.relative_error_max
    yield f"Relative error: mean {mean:.4%}, maximum {largest:.4%} in {copy.worst_weight}"
    if is_causal_lm(copy.plan.source_config):
        yield "That is the weights' error. `compare-models ORIGINAL COPY` measures how far a model's answers move."
    yield from (f"Warning: {caution}" for caution in copy.plan.cautions)
    yield f"OK: {copy.summary}"


def describe_verdict(verdict: Verdict, *, in_full: bool) -> Iterator[str]:
    for name, status in verdict.files.items():
        how = f": {verdict.differences[name]}" if name in verdict.differences else ""
        if status != "same":
            yield f"{status.upper():8} {name}{how}"
        elif in_full:
            yield f"{status:8} {name}"
    tensors = [name for name in verdict.differences if name not in verdict.files]
    for name in tensors[:LISTED_DIFFERENCES]:
        yield f"DIFFERS  {name}: {verdict.differences[name]}"
    if verdict.differences:
        yield f"{len(verdict.differences):,} differences from what the source gives"
    for note in verdict.notes:
        yield f"note     {note}"
    yield f"{'OK' if verdict.ok else 'FAILED'}: {verdict.summary}"


def as_json(result: Preview | Copy | Verdict) -> Json:
    document = dataclasses.asdict(result)
    if isinstance(result, Copy):
        document["path"] = str(result.path)
    return {"ok": True} | document


def print_lines(*lines: str) -> None:
    """A reader that has left, as `head` does, changes neither the work nor the exit status."""
    try:
        for line in lines:
            print(printable(line), flush=True)
    except OSError as error:
        discard_rest(sys.stdout)
        if not isinstance(error, BrokenPipeError):
            raise OSError(error.errno, error.strerror, "standard output") from None
