"""From a plan to a published copy."""

import importlib.metadata
import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import NamedTuple, TypeAlias

from clef_fp8.base.errors import ConversionError, DamagedError, MismatchError, describe_os_error
from clef_fp8.base.jsonfile import Json
from clef_fp8.base.log import log, some_of
from clef_fp8.base.options import Tuning
from clef_fp8.checkpoint.files import MANIFEST, QUANTIZATION_MD
from clef_fp8.checkpoint.manifest import (
    FINDINGS,
    MANIFEST_VERSION,
    VERSION,
    Manifest,
    describe_code,
    note_differences,
    read_manifest,
)
from clef_fp8.checkpoint.origin import refuse_false_name
from clef_fp8.checkpoint.store import Folder
from clef_fp8.make.card import write_card
from clef_fp8.make.output import flushing, is_intact, read_back, text_parts, write_part
from clef_fp8.make.plan import Plan
from clef_fp8.make.stream import FileResult, stream_source, weight_errors
from clef_fp8.make.workdir import JOURNAL, WorkDir, require_same_run
from clef_fp8.prove.check import prove_copy

Outcome: TypeAlias = tuple[dict[str, FileResult], dict[str, str]]  # by source file; SHA-256 by output file


class Backend(NamedTuple):
    """What fills the work folder, and proves it."""

    name: str
    run: Callable[[Plan, WorkDir, Tuning, Sequence[FileResult]], Outcome]
    check: Callable[[Plan], None] = lambda plan: None  # refuses before any work
    packages: Sequence[str] = ()


def run_stream_backend(plan: Plan, work: WorkDir, tuning: Tuning, earlier: Sequence[FileResult]) -> Outcome:
    folder = Folder(work.path)
    work.make_files(plan.sizes)
    pieces = [write_part(work.path, part) for part in text_parts(plan)]
    for shard in plan.shards:
        folder.header(shard)  # the safetensors library must accept it; the read-back proves that it stays so
    intact = [result for result in earlier if is_intact(folder, result.pieces)]
    if earlier:
        log.info("Resuming: %d of %d source files are done, with intact output.", len(intact), len(plan.source.stats))
    results = stream_source(plan, tuning, partial(write_part, work.path), intact, work.append_to_journal)
    pieces += (piece for result in results.values() for piece in result.pieces)
    with flushing([work.path / name for name in plan.sizes]):
        files = read_back(folder, plan.sizes, pieces, tuning.threads)
    return results, files


STREAM_BACKEND = Backend("stream", run_stream_backend)


def describe_run(plan: Plan, backend: Backend) -> Json:
    """What a manifest says of how a copy is made, and what a resumed run must share with the first."""
    origin, conversion = plan.source.origin, plan.conversion
    return {
        "source": origin.name,
        "source_claim": origin.claim,
        "source_check": origin.kind.value,
        **describe_code(conversion.script),
        "engine": backend.name,
        "rules": conversion.rules,
        "options": conversion.options,
    }


def make_manifest(plan: Plan, backend: Backend, results: Mapping[str, FileResult], files: Mapping[str, str]) -> Json:
    errors, stats = weight_errors(results), plan.source.stats
    outputs = (tensor for job in plan.conversion.converting for tensor in job.outputs)
    worst = max(sorted(errors), key=errors.__getitem__)
    packages = ["numba", "numpy", "safetensors", *backend.packages]
    return {
        "format_version": MANIFEST_VERSION,
        **describe_run(plan, backend),
        "versions": {"clef-fp8": VERSION} | {package: importlib.metadata.version(package) for package in packages},
        "recipe": plan.conversion.recipe,
        "converted_weights": len(errors),
        "fp8_weights": sum(tensor.dtype == "F8_E4M3" and tensor.is_weight for tensor in outputs),
        "relative_error_mean": round(math.fsum(errors.values()) / len(errors), 6),
        "relative_error_max": round(errors[worst], 6),
        "worst_weight": worst,
        "inputs": {name: {"size": stats[name].size, "sha256": results[name].hashes.sha256} for name in sorted(stats)},
        "files": dict(sorted(files.items())),
    }


def fill_work(
    plan: Plan,
    work: WorkDir,
    backend: Backend,
    tuning: Tuning,
    describe: Callable[[Mapping[str, FileResult], Mapping[str, str]], Json],
    *,
    identity: str,
    card: bytes | None = None,
    reuse: bool = True,
) -> tuple[Json, bool]:
    """Make the files, prove them, and publish them with the manifest that `describe` gives.

    Returns that, and whether an interrupted run's work was used. `identity` must be the same as that run's.
    """
    earlier = work.recover(plan, describe_run(plan, backend), identity, tuning.threads)
    earlier = earlier if reuse else []
    try:
        manifest = describe(*backend.run(plan, work, tuning, earlier))
        work.publish(manifest, card)
    except ConversionError as error:
        # What came over the network is dear, so there a bad file costs only itself.
        is_wrong = isinstance(error, MismatchError | DamagedError) and isinstance(plan.source.store, Folder)
        if is_wrong or not work.has_results():
            work.clear()
            raise
        raise type(error)(f"{error}\nThe files that are done are kept: --resume carries on.") from None
    except OSError as error:
        raise ConversionError(f"{describe_os_error(error)} Mend that, and add --resume to carry on.") from None
    return manifest, bool(earlier)


def convert_plan(plan: Plan, work: WorkDir, backend: Backend, tuning: Tuning, *, reuse: bool) -> tuple[Json, str]:
    """Make the copy. Returns its manifest, and what was checked."""
    with work.claimed():
        if (work.destination / MANIFEST).exists() and not (work.path / JOURNAL).exists():
            return confirm_finished(plan, work, backend, tuning), "was finished already, and is what the source gives"
        card = write_card(plan.source.card, plan.source.origin, plan.conversion, plan.texts[QUANTIZATION_MD])
        describe = partial(make_manifest, plan, backend)
        manifest, resumed = fill_work(
            plan, work, backend, tuning, describe, identity=plan.digest(), card=card, reuse=reuse
        )
    checked = f"holds every tensor as planned, read back and hashed in {MANIFEST}"
    if resumed:
        checked += "; what the interrupted run had made was checked against its journal"
    return manifest, checked


def confirm_finished(plan: Plan, work: WorkDir, backend: Backend, tuning: Tuning) -> Json:
    """Resuming a run that turns out to be finished changes nothing. The copy is proven from the source, afresh."""
    destination = work.destination
    stored = read_manifest(destination)
    refuse_false_name(stored)
    before = stored.document | {"rules": stored.rules}
    run = {"engine": backend.name, "rules": plan.conversion.rules, "options": plan.conversion.options}
    require_same_run(destination, before, run)
    findings, results = prove_copy(plan, Folder(destination), stored, tuning)
    files = {name: sha256 for name, sha256 in stored.files.items() if name in plan.sizes}
    fresh = Manifest(stored.path, make_manifest(plan, backend, results, files))
    names = sorted(stored.inputs.keys() | fresh.inputs.keys())
    require_same_run(destination, before, run, [n for n in names if stored.inputs.get(n) != fresh.inputs.get(n)])
    if not findings.ok:
        wrong = sorted(name for name, status in findings.files.items() if status != "same")
        raise MismatchError(
            f"{destination} is not what the source gives, or not what its manifest lists, in {some_of(wrong)}. "
            "Name another folder, or remove this one."
        )
    for note in [*findings.notes, *note_differences(stored, fresh, FINDINGS)]:
        work.warn(f"In {destination}, {note}")
    return fresh.document
