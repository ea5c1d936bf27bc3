"""An audit as text."""

import statistics
from collections.abc import Iterator

from clef_fp8.base.log import some_of
from clef_fp8.cli.display import LISTED_DIFFERENCES
from clef_fp8.prove.audit.tally import counted
from clef_fp8.prove.results import Audit

MEANINGS = {
    "exact": "quantized, bit for bit as a known arithmetic does it",
    "faithful": "quantized, with sane scales, and every value a neighbour of original ÷ scale",
    "kept": "not quantized, and the original's",
    "unread": "not in the sample",
}


def line(label: str, text: str) -> str:
    return f"  {label:9} {text}"


def describe_differing_tensors(audit: Audit) -> Iterator[str]:
    """Some that have no error to measure, and then those with the largest."""
    names = [name for name in audit.differences if name not in audit.files]
    measured = sorted((name for name in names if name in audit.errors), key=lambda name: -audit.errors[name])
    shown = [name for name in names if name not in audit.errors][:LISTED_DIFFERENCES] + measured[:LISTED_DIFFERENCES]
    for name in shown:
        yield line("DIFFERS", f"{name}: {audit.differences[name]}")
    if len(names) > len(shown):
        yield line("DIFFERS", f"and {len(names) - len(shown):,} more, which --json lists")


def describe_tensors(audit: Audit) -> Iterator[str]:
    errors = [error for name, error in audit.errors.items() if name not in audit.differences]
    for kind, meaning in MEANINGS.items():
        if audit.tensors[kind]:
            yield line("skipped" if kind == "kept" else kind, f"{audit.tensors[kind]:,}: {meaning}")
        if kind == "exact" and audit.arithmetics:
            yield line("", f"each of these gives them all: {', '.join(audit.arithmetics)}")
        if kind == "faithful" and errors:
            yield line("", f"relative error: mean {statistics.mean(errors):.2%}, at most {max(errors):.2%}")
    if audit.unchecked:
        example = some_of(audit.unchecked, 1)
        yield line("unchecked", f"{len(audit.unchecked):,}: calibrated scales of activations ({example})")


def describe_audit(audit: Audit, *, in_full: bool) -> Iterator[str]:
    if in_full:
        yield f"Original: {audit.original}"
        yield f"Copy: {audit.copy}"
        for scheme, count in audit.schemes.items():
            yield f"  {counted(count, 'weight')} in {scheme}"
        if audit.activations:
            yield f"  activations: {', '.join(audit.activations)}"
        yield "Tensors"
        yield from describe_tensors(audit)
    yield from describe_differing_tensors(audit)
    if in_full:
        yield "Other files"
        if same := [name for name, status in audit.files.items() if status == "same"]:
            yield line("same", some_of(same, 12))
        yield from (line("note", note) for note in audit.notes)
    for name, status in audit.files.items():
        if status != "same":
            yield line(status.upper(), f"{name}: {audit.differences[name]}")
    sampled = " IN A SAMPLE" if audit.sample and audit.grade != "DIFFERENT" else ""
    advice = " --allow-faithful accepts that." if audit.grade == "FAITHFUL" and not audit.ok else ""
    yield f"{audit.grade}{sampled}: {audit.summary}.{advice}"
