"""Making a copy or, where --resume finds it finished, proving it and changing nothing."""

from collections.abc import Callable
from pathlib import Path

from clef_fp8.base.errors import MismatchError
from clef_fp8.base.jsonfile import Json, list_changed_keys
from clef_fp8.base.log import some_of
from clef_fp8.checkpoint.files import MANIFEST
from clef_fp8.checkpoint.manifest import FINDINGS, Manifest, note_differences, read_manifest
from clef_fp8.checkpoint.origin import refuse_false_name
from clef_fp8.checkpoint.store import Folder
from clef_fp8.make.commands import Request, describe_made_copy, make_copy, prepare_copy
from clef_fp8.make.plan import Plan
from clef_fp8.make.results import Copy, Preview
from clef_fp8.make.run import make_manifest
from clef_fp8.make.workdir import JOURNAL, WorkDir, require_same_run
from clef_fp8.prove.check import prove_copy


def make_or_prove(request: Request, destination: Path, announce: Callable[[Preview], None]) -> tuple[Copy, Json, Plan]:
    plan, preview = prepare_copy(request, destination, announce)
    work = WorkDir(destination)
    with work.claimed():
        is_finished = (destination / MANIFEST).exists() and not (work.path / JOURNAL).exists()
        manifest, checked = (prove_finished if is_finished else make_copy)(request, plan, work)
    return describe_made_copy(plan, work, preview, manifest, checked), manifest, plan


def prove_finished(request: Request, plan: Plan, work: WorkDir) -> tuple[Json, str]:
    """The user asked for this run's copy, so the manifest's own decisions are not followed."""
    destination, backend = work.destination, request.find_backend()
    stored, run = read_manifest(destination), {"engine": backend.name, "options": plan.conversion.options}
    refuse_false_name(stored)
    require_same_run(destination, stored.document, run)
    findings, results = prove_copy(plan, Folder(destination), stored, request.tuning)
    files = {name: sha256 for name, sha256 in stored.files.items() if name in plan.sizes}
    fresh = Manifest(stored.path, make_manifest(plan, backend, results, files))
    require_same_run(destination, stored.document, run, list_changed_keys(stored.inputs, fresh.inputs))
    if not findings.ok:
        require_same_run(destination, stored.document | {"rules": stored.rules}, run | {"rules": fresh.rules})
        wrong = sorted(name for name, status in findings.files.items() if status != "same")
        raise MismatchError(
            f"{destination} is not what the source gives, or not what its manifest lists, in {some_of(wrong)}. "
            "Name another folder, or remove this one. If another version made it, --verify with --src checks it."
        )
    for note in [*findings.notes, *note_differences(stored, fresh, FINDINGS)]:
        work.warn(f"In {destination}, {note}")
    return fresh.document, "was finished already, and is what the source gives"
