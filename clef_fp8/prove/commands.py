"""The commands that prove: --verify, --reproduce and --diff."""

import contextlib
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from clef_fp8.base.errors import ConversionError
from clef_fp8.base.log import log, some_of
from clef_fp8.base.warnings import CALIBRATION_UNPROVEN, HUB_UNASKED, OTHER_FILES, CopyWarning
from clef_fp8.checkpoint.files import MANIFEST, QUANTIZATION_MD
from clef_fp8.checkpoint.headers import Checkpoint
from clef_fp8.checkpoint.hub.model import HUB_NAME, HubModel, list_hub_model
from clef_fp8.checkpoint.inventory import FILE_RULES, NO_HASH, NOT_OF_RECIPE, SECOND_SET, choose_inputs
from clef_fp8.checkpoint.manifest import FINDINGS, Manifest, note_differences, parse_manifest, read_manifest
from clef_fp8.checkpoint.origin import Origin, Trust, refuse_false_name, warn_of_commit
from clef_fp8.checkpoint.source import NOT_AS_RELEASED, Source, check_hashes
from clef_fp8.checkpoint.store import Folder, Store, local_path
from clef_fp8.make.commands import Request, fetch_if_room
from clef_fp8.make.editions.rules import EDITIONS
from clef_fp8.make.plan import Plan
from clef_fp8.make.results import Preview
from clef_fp8.make.rules import Rules
from clef_fp8.make.run import STREAM_BACKEND, make_manifest
from clef_fp8.prove.check import Findings, check_against_manifest, check_record, prove_copy
from clef_fp8.prove.record import rules_of
from clef_fp8.prove.results import Verdict
from clef_fp8.prove.resume import make_or_prove


def conclude(
    findings: Findings,
    subject: object,
    reference: object,
    faults: Sequence[object] = (),
    warnings: Sequence[str] = (),
    limits: Sequence[CopyWarning] = (),
) -> Verdict:
    """`faults`, and the `limits` among the `warnings`, do not deny the copy's origin. But an OK must not hide them."""
    for fault in faults:
        log.warning("%s", fault)
    summary = f"{subject} {'matches' if findings.ok else 'does not match'} {reference}"
    summary += f", except for {QUANTIZATION_MD}" * any(note.startswith(QUANTIZATION_MD) for note in findings.notes)
    is_other_source = any(NOT_AS_RELEASED in warning or NO_HASH in warning for warning in warnings)
    is_doubtful = faults or is_other_source or not all(limit.is_requirement for limit in limits)
    summary += "; but see the warnings" if findings.ok and is_doubtful else ""
    files, warnings = dict(sorted(findings.files.items())), [*warnings, *map(str, faults)]
    return Verdict(findings.ok, summary, files, findings.differences, findings.notes, warnings)


def compare_manifests(expected: Manifest, found: Manifest) -> Findings:
    findings = Findings()
    findings.compare(expected.files, found.files)
    if findings.files.get(QUANTIZATION_MD) != "same":
        findings.excuse(QUANTIZATION_MD, "differs, and holds no part of the model")
    findings.notes += note_differences(expected, found, ("script_sha256", "versions", "rules", "options", *FINDINGS))
    return findings


def admit(manifest: Manifest) -> Manifest:
    if "stamps" in manifest.document:
        raise ConversionError(f"{manifest.path} is the receipt of one part, which is no model. --merge makes the copy.")
    refuse_false_name(manifest)
    return manifest


def diff_manifests(first: Path, second: Path) -> Verdict:
    return conclude(compare_manifests(admit(read_manifest(first)), admit(read_manifest(second))), second, first)


def find_copy(location: str | Path) -> Store:
    """A Path is never a name on the Hub."""
    if isinstance(location, str) and HUB_NAME.fullmatch(location) and not Path(location).exists():
        return list_hub_model(location)
    if not local_path(location).is_dir():
        raise ConversionError(f"--verify {location} is neither a folder nor a Hub model (org/name[@revision]).")
    return Folder(Path(location))


def read_own_manifest(copy: Store) -> Manifest:
    path = Path(str(copy), MANIFEST)
    if copy.fault(MANIFEST):
        raise ConversionError(
            f"There is no {path}, so the copy is unfinished or not ours. --manifest names another. "
            "`convert-weights --verify` needs none: it checks anybody's copy against its original."
        )
    return parse_manifest(Checkpoint(copy).read_object(MANIFEST), path)


def repeating(request: Request, manifest: Manifest, copy: Store | None = None) -> Request:
    """With the options and the rules of the manifest's run."""
    if manifest.script not in request.program.schemes:
        raise ConversionError(f"This manifest was made by {manifest.script:.100}. Give it the same arguments.")
    options, backend = manifest.options(), request.backend or manifest.document.get("engine")
    options = replace(options, scheme=options.scheme or request.program.schemes[manifest.script])
    return replace(request, options=options, backend=backend, manifest=manifest, rules=rules_of(manifest, copy))


def note_unchecked(source: Source) -> Iterable[str]:
    if source.origin.claim:
        yield f"That the source is {source.origin.claim} is the manifest's claim. --expect with that name checks it."
    if unhashed := sorted(name for name, reason in source.left_behind.items() if reason == NO_HASH):
        yield f"The source has files that the manifest does not name, and the copy lacks: {some_of(unhashed)}"


def list_caveats(request: Request, plan: Plan) -> Iterator[CopyWarning]:
    """What the manifest's run has that this version would not derive from the same source and options."""
    if plan.conversion.calibrated_on:
        yield CALIBRATION_UNPROVEN
    yield from plan.conversion.departures
    source, src = plan.source, request.source.src
    is_from_cache = isinstance(source.store, Folder) and not (src and local_path(src).is_dir())
    if is_from_cache and source.origin.kind is not Trust.PINNED:
        yield HUB_UNASKED
    yield from warn_of_commit(source.origin)
    left = choose_inputs(source.store, Origin(Trust.UNVERIFIED, source.origin.expected), FILE_RULES)[1]
    noted = NO_HASH, SECOND_SET, NOT_OF_RECIPE
    lacking = {name for name, reason in source.left_behind.items() if reason not in noted}
    if others := (lacking - left.keys()) | (left.keys() & source.copied):
        yield OTHER_FILES.about(others)


def reproduce_run(request: Request, path: Path, announce: Callable[[Preview], None]) -> Verdict:
    manifest = admit(read_manifest(path))
    request = repeating(request, manifest)
    with contextlib.ExitStack() as stack:
        destination = request.destination or Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="clef-fp8-")))
        copy, repeated, plan = make_or_prove(request, destination, announce)
        faults = [*request.rules.list_faults(Folder(destination)), *list_caveats(request, plan)]
    findings = compare_manifests(manifest, Manifest(destination, repeated))
    check_record(plan, manifest, findings)
    findings.notes += note_unchecked(plan.source)
    if isinstance(plan.source.store, HubModel):
        # This OK confirms the source's name, so the manifest must not hide a file of that model.
        for name in request.open_source(distrust=True).stats.keys() - plan.source.stats.keys():
            findings.fail(name, "missing", "loaders read it and the source has it, yet the manifest omits it")
    return conclude(findings, "the run", path, faults, copy.warnings, plan.conversion.limits)


def verify_copy(request: Request, location: str | Path, manifest_path: Path | None) -> Verdict:
    copy = find_copy(location)
    manifest = admit(read_manifest(manifest_path) if manifest_path else read_own_manifest(copy))
    faults = list(EDITIONS.get(manifest.rules, Rules()).list_faults(copy))
    if not request.source.src:
        findings = check_against_manifest(copy, manifest, request.tuning.threads)
        findings.notes.append(
            "Only the files' hashes were checked. The source, the recipe and the figures are the manifest's claims; "
            "--src ORIGINAL checks them."
        )
        if manifest.rules in EDITIONS:
            findings.notes.append("It was made under older rules. --src also finds all that is now known against it.")
        return conclude(findings, copy, f"the hashes in {manifest.path}", faults)

    request = repeating(request, manifest, copy)
    plan, threads = request.plan(distrust=True), request.tuning.threads
    fetch_if_room(request, plan.source.store, plan.source.stats, {})
    if isinstance(copy, HubModel):
        names = plan.sizes.keys() & copy.names()
        fetch_if_room(request, copy, names, {})
        cached = [name for name in names if copy.cached(name)]  # what is compared must be what is published
        check_hashes(copy, Origin(Trust.HUB, copy.expected, str(copy)), cached, threads)
    findings, results = prove_copy(plan, copy, manifest, request.tuning)
    fresh = Manifest(manifest.path, make_manifest(plan, STREAM_BACKEND, results, manifest.files))
    findings.notes += [*note_differences(manifest, fresh, FINDINGS), *note_unchecked(plan.source)]
    for warning in (*plan.conversion.advice, *plan.conversion.limits):
        log.warning("%s", warning)
    reference = f"{manifest.path}, and what {plan.source.origin.name or plan.source.store} gives"
    caveats = [*faults, *list_caveats(request, plan)]
    return conclude(findings, copy, reference, caveats, plan.warnings, plan.conversion.limits)
