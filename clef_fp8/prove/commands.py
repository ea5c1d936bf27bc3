"""The commands that prove: --verify, --reproduce and --diff."""

import contextlib
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from clef_fp8.base.errors import ConversionError
from clef_fp8.base.log import log, some_of
from clef_fp8.base.options import RULES
from clef_fp8.checkpoint.files import MANIFEST, QUANTIZATION_MD
from clef_fp8.checkpoint.headers import Checkpoint, read_checkpoint
from clef_fp8.checkpoint.hub import HUB_NAME, HubModel, list_hub_model
from clef_fp8.checkpoint.inventory import NO_HASH
from clef_fp8.checkpoint.manifest import FINDINGS, Manifest, note_differences, parse_manifest, read_manifest
from clef_fp8.checkpoint.origin import Origin, Trust, refuse_false_name
from clef_fp8.checkpoint.source import Source, check_hashes, open_source
from clef_fp8.checkpoint.store import Folder, Store, local_path
from clef_fp8.make.commands import Request, carry_out, fetch_if_room
from clef_fp8.make.plan import Plan
from clef_fp8.make.results import Preview
from clef_fp8.make.run import STREAM_BACKEND, make_manifest
from clef_fp8.prove.check import Findings, check_against_manifest, prove_copy
from clef_fp8.prove.faults import faults_in_design, faults_in_files, faults_in_names
from clef_fp8.prove.results import Verdict

HOW_IT_WAS_MADE = ("script_sha256", "versions", "rules", "options")


def conclude(findings: Findings, subject: object, reference: object, warnings: Sequence[str] = ()) -> Verdict:
    summary = f"{subject} {'matches' if findings.ok else 'does not match'} {reference}"
    files = dict(sorted(findings.files.items()))
    return Verdict(findings.ok, summary, files, findings.differences, findings.notes, warnings)


def note_unchecked(source: Source) -> Iterable[str]:
    if source.origin.claim:
        yield f"That the source is {source.origin.claim} is the manifest's claim. --expect with that name checks it."
    if unhashed := sorted(name for name, reason in source.left_behind.items() if reason == NO_HASH):
        yield f"The source has files that the manifest does not name, and the copy lacks: {some_of(unhashed)}"


def warn_of_old_rules(manifest: Manifest, faults: Iterable[str]) -> list[str]:
    """`faults` is not looked at for a manifest of today's rules."""
    if manifest.rules == RULES:
        return []
    warnings = [
        f"This copy was made under older rules. {fault}" for fault in (*faults_in_files(manifest.files), *faults)
    ]
    for warning in warnings:
        log.warning("%s", warning)
    return warnings


def faults_of_copy(copy: Store) -> Iterator[str]:
    with contextlib.suppress(ConversionError):  # the verdict says what is damaged
        checkpoint = read_checkpoint(copy, [name for name in copy.names() if not copy.fault(name)])
        yield from faults_in_names(checkpoint.config, list(checkpoint.tensors.values()))


def faults_of_plan(request: Request, plan: Plan) -> Iterator[str]:
    old, store = plan.conversion, plan.source.store
    yield from faults_in_names(old.config, [tensor for job in old.jobs for tensor in job.outputs])
    try:
        origin = plan.source.origin if plan.source.origin.is_clef_flash else Origin(Trust.UNVERIFIED)
        source = open_source(store, origin, RULES, request.tuning.threads)
        conversion = request.program.conversion(source, replace(request.options, rules=RULES))
    except ConversionError as error:
        yield f"Today it would be refused: {error}"
    else:
        yield from faults_in_design((plan.source, old), (source, conversion))


def compare_manifests(expected: Manifest, found: Manifest) -> Findings:
    findings = Findings()
    findings.compare(expected.files, found.files)
    if findings.files.get(QUANTIZATION_MD) != "same":
        findings.excuse(QUANTIZATION_MD, "differs, and holds no part of the model")
    findings.notes += note_differences(expected, found, (*HOW_IT_WAS_MADE, *FINDINGS))
    return findings


def diff_manifests(first: Path, second: Path) -> Verdict:
    manifests = read_manifest(first), read_manifest(second)
    for manifest in manifests:
        refuse_false_name(manifest)
    return conclude(compare_manifests(*manifests), second, first)


def reproduce_run(request: Request, path: Path, announce: Callable[[Preview], None]) -> Verdict:
    manifest = read_manifest(path)
    refuse_false_name(manifest)
    request = request.repeating(manifest)
    with contextlib.ExitStack() as stack:
        destination = request.destination or Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="clef-fp8-")))
        copy, repeated, plan = carry_out(request, destination, announce)
    findings = compare_manifests(manifest, Manifest(destination, repeated))
    findings.notes += note_unchecked(plan.source)
    if isinstance(plan.source.store, HubModel) and manifest.rules > 1:
        # This OK vouches for the source's name, so the manifest must not hide a file of that model.
        for name in request.open_source(distrust=True).stats.keys() - plan.source.stats.keys():
            findings.fail(name, "missing", "loaders read it and the source has it, yet the manifest omits it")
    return conclude(
        findings, "the run", path, [*copy.warnings, *warn_of_old_rules(manifest, faults_of_plan(request, plan))]
    )


def find_copy(location: str | Path) -> Store:
    """A Path is never a name on the Hub."""
    folder = Folder(local_path(location))
    if isinstance(location, str) and HUB_NAME.fullmatch(location) and not Path(location).exists():
        return list_hub_model(location)
    if not Path(location).is_dir():
        raise ConversionError(f"--verify {location} is neither a folder nor a Hub model (org/name[@revision]).")
    return folder


def open_copy(location: str | Path, manifest_path: Path | None) -> tuple[Store, Manifest]:
    copy = find_copy(location)
    if manifest_path:
        return copy, read_manifest(manifest_path)
    path = Path(str(copy), MANIFEST)
    if copy.fault(MANIFEST):
        raise ConversionError(
            f"There is no {path}, so the copy is unfinished or not ours. --manifest names another. "
            "`convert-weights --verify` needs none: it holds anybody's copy against its original."
        )
    return copy, parse_manifest(Checkpoint(copy).read_object(MANIFEST), path)


def verify_copy(request: Request, location: str | Path, manifest_path: Path | None) -> Verdict:
    copy, manifest = open_copy(location, manifest_path)
    refuse_false_name(manifest)
    if not request.source.src:
        findings = check_against_manifest(copy, manifest, request.tuning.threads)
        findings.notes.append(
            "Only the files' hashes were checked. The source, the recipe and the figures are the manifest's claims; "
            "--src ORIGINAL checks them."
        )
        if manifest.rules != RULES:
            findings.notes.append("It was made under older rules. --src also finds all that is now known against it.")
        reference = f"the hashes in {manifest.path}"
        return conclude(findings, copy, reference, warn_of_old_rules(manifest, faults_of_copy(copy)))

    request = request.repeating(manifest)
    plan = request.plan(distrust=True)
    fetch_if_room(request, plan.source.store, plan.source.stats, {})
    if isinstance(copy, HubModel):
        names = plan.sizes.keys() & copy.names()
        fetch_if_room(request, copy, names, {})
        cached = [name for name in names if copy.cached(name)]  # what is compared must be what is published
        check_hashes(copy, Origin(Trust.HUB, copy.expected, str(copy)), cached, request.tuning.threads)
    findings, results = prove_copy(plan, copy, manifest, request.tuning)
    fresh = Manifest(manifest.path, make_manifest(plan, STREAM_BACKEND, results, manifest.files))
    findings.notes += [*note_differences(manifest, fresh, FINDINGS), *note_unchecked(plan.source)]
    source = plan.source.origin.name or plan.source.store
    warnings = [*plan.warnings, *warn_of_old_rules(manifest, faults_of_plan(request, plan))]
    return conclude(findings, copy, f"{manifest.path}, and what {source} gives", warnings)
