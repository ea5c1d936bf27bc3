"""The Python API. It imports the rest when it is called, so that the server can use the package without numba."""

import logging
import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, TypeAlias

from clef_fp8.base.errors import ConversionError, explaining_system_errors
from clef_fp8.base.options import DEFAULT_SHARD_BYTES, Options, Tuning
from clef_fp8.make.results import Copy, Preview
from clef_fp8.measure.results import CalibrationSummary, Comparison
from clef_fp8.prove.results import Verdict

if TYPE_CHECKING:
    from clef_fp8.make.commands import Request

Location: TypeAlias = str | os.PathLike[str]


def convert(
    src: Location,
    dst: Location,
    *,
    scheme: str | None = None,
    block_size: tuple[int, int] | None = None,
    ignore: Sequence[str] = (),
    include: Sequence[str] = (),
    max_shard_size: int = DEFAULT_SHARD_BYTES,
    format: str | None = None,
    scale_fmt: str | None = None,
    group_size: int | None = None,
    search_scales: bool = False,
    keep_shards: bool = False,
    expect: Location | None = None,
    no_cache: bool = False,
    resume: bool = False,
    threads: int | None = None,
    calibration: Location | None = None,
    max_size: int | None = None,
    upgrade_to: str | None = None,
) -> Copy:
    """Make a copy of `src` in the new or empty folder `dst`, prove it, and write its MANIFEST.json.

    The arguments are the flags of convert-weights. The scheme "FP8_BLOCK" gives the files of quantize-fp8.
    """
    from clef_fp8.prove.resume import make_or_prove

    options = Options(
        block_size, ignore, max_shard_size, scheme, format, scale_fmt, keep_shards, include, group_size, search_scales
    )
    options = replace(options, calibration=as_text(calibration), max_size=max_size, upgrade_to=upgrade_to)
    with explaining_system_errors():
        request = make_request(src, dst, expect, options, threads, no_cache, resume)
        return make_or_prove(request, as_path(dst), log_preview)[0]


def plan(
    src: Location,
    dst: Location | None = None,
    *,
    scheme: str | None = None,
    block_size: tuple[int, int] | None = None,
    ignore: Sequence[str] = (),
    include: Sequence[str] = (),
    max_shard_size: int = DEFAULT_SHARD_BYTES,
    format: str | None = None,
    scale_fmt: str | None = None,
    group_size: int | None = None,
    search_scales: bool = False,
    keep_shards: bool = False,
    expect: Location | None = None,
    calibration: Location | None = None,
    max_size: int | None = None,
    upgrade_to: str | None = None,
) -> Preview:
    """What `convert` would do, from the headers alone. It writes nothing, and downloads no weights."""
    from clef_fp8.make.commands import preview_request

    options = Options(
        block_size, ignore, max_shard_size, scheme, format, scale_fmt, keep_shards, include, group_size, search_scales
    )
    options = replace(options, calibration=as_text(calibration), max_size=max_size, upgrade_to=upgrade_to)
    with explaining_system_errors():
        preview = preview_request(make_request(src, dst, expect, options))
    log_preview(preview)
    return preview


def verify(
    copy: Location,
    *,
    src: Location | None = None,
    manifest: Location | None = None,
    expect: Location | None = None,
    allow_faithful: bool = False,
    sample: int | None = None,
    no_cache: bool = False,
    threads: int | None = None,
) -> Verdict:
    """Check a folder or a Hub model against its manifest and, with `src`, against what the source gives.

    With no manifest, or with `allow_faithful` or `sample`, it is checked against its original alone: `src`, or else the
    base_model of its card. The verdict is then an `Audit`.
    """
    from clef_fp8.prove.audit.verdict import verify_any

    if expect is not None and src is None:
        raise ConversionError("`expect` is about the source, so it needs `src`.")
    with explaining_system_errors():
        request = make_request(src, None, expect, Options(), threads, no_cache)
        location = copy if isinstance(copy, str) else Path(copy)
        manifest_path = None if manifest is None else as_path(manifest)
        return verify_any(request, location, manifest_path, allow_faithful=allow_faithful, sample=sample)


def reproduce(
    manifest: Location,
    *,
    src: Location | None = None,
    dst: Location | None = None,
    expect: Location | None = None,
    no_cache: bool = False,
    threads: int | None = None,
) -> Verdict:
    """Repeat a manifest's run, and compare the files. Without `dst`, the copy is made in a temporary folder."""
    from clef_fp8.prove.commands import reproduce_run

    with explaining_system_errors():
        request = make_request(src, dst, expect, Options(), threads, no_cache)
        return reproduce_run(request, as_path(manifest), log_preview)


def calibrate(
    original: Location,
    out: Location,
    *,
    text: Sequence[Location] = (),
    requests: Sequence[Location] = (),
    tokens: int | None = None,
    device: str | None = None,
    trust_remote_code: bool = False,
) -> CalibrationSummary:
    """Write the file that `convert` takes as `calibration`. The arguments are calibrate-model's. It needs torch."""
    from clef_fp8.cli.calibrate_model import calibrate_by, make_parser
    from clef_fp8.cli.with_torch import call_with

    flags = {"out": out, "text": text, "requests": requests, "tokens": tokens, "device": device}
    return call_with(calibrate_by, make_parser(), [original], flags | {"trust_remote_code": trust_remote_code})


def compare(
    original: Location,
    copy: Location,
    *,
    max_kl: float | None = None,
    min_agreement: float | None = None,
    accept_unmeasured: bool = False,
    no_deep_gemm: bool = False,
    text: Sequence[Location] = (),
    requests: Sequence[Location] = (),
    tokens: int | None = None,
    device: str | None = None,
    trust_remote_code: bool = False,
) -> Comparison:
    """Measure how far the copy's answers move. The arguments are compare-models'. It needs torch."""
    from clef_fp8.cli.compare_arguments import make_parser
    from clef_fp8.cli.compare_models import compare_by
    from clef_fp8.cli.with_torch import call_with

    flags = {"max_kl": max_kl, "min_agreement": min_agreement, "accept_unmeasured": accept_unmeasured, "text": text}
    flags |= {"requests": requests, "tokens": tokens, "device": device, "trust_remote_code": trust_remote_code}
    flags["no_deep_gemm"] = no_deep_gemm
    flags["no_noise"] = max_kl is None and min_agreement is None  # a verdict takes the runs in 16 bits
    found, _ = call_with(compare_by, make_parser(), [original, copy], flags)
    lists = found.get("unmeasured", []), found.get("warnings", [found.get("error")])
    return Comparison(found["verdict"], found["kl_mean"], found["same_top_token"], *lists, found)


def as_text(location: Location | None) -> str | None:
    return os.fspath(location) if isinstance(location, os.PathLike) else location


def as_path(location: Location) -> Path:
    from clef_fp8.checkpoint.store import local_path

    return local_path(location)


def make_request(
    src: Location | None,
    dst: Location | None,
    expect: Location | None,
    options: Options,
    threads: int | None = None,
    no_cache: bool = False,
    resume: bool = False,
) -> "Request":
    from clef_fp8.checkpoint.origin import SourceRequest
    from clef_fp8.cli.convert_weights import CONVERT_WEIGHTS
    from clef_fp8.make.commands import Request

    def name_or_path(location: Location | None) -> str | Path | None:
        return location if isinstance(location, str | None) else Path(location)

    return Request(
        program=CONVERT_WEIGHTS,
        source=SourceRequest(name_or_path(src), name_or_path(expect), no_cache=no_cache),
        options=options,
        destination=None if dst is None else as_path(dst),
        resume=resume,
        tuning=Tuning() if threads is None else Tuning(threads),
    )


def log_preview(preview: Preview) -> None:
    log = logging.getLogger("clef_fp8")
    log.info("%s: %s", preview.source, preview.summary)
    for note in preview.notes:
        log.info("%s", note)
    for warning in (*preview.advice, *preview.known_limits):
        log.warning("%s", warning)
