"""The outline: from a copy and its original to one verdict."""

from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from clef_fp8.base.errors import ConversionError, MismatchError
from clef_fp8.base.log import log, some_of
from clef_fp8.base.options import is_count
from clef_fp8.checkpoint.files import CARD, CONFIG, MANIFEST
from clef_fp8.checkpoint.hub.model import HubModel
from clef_fp8.checkpoint.inventory import NO_HASH
from clef_fp8.checkpoint.origin import warn_of_commit
from clef_fp8.checkpoint.source import count_download
from clef_fp8.checkpoint.store import Store
from clef_fp8.checkpoint.tensors import natural_key
from clef_fp8.families.side_files import ADAPTER
from clef_fp8.families.table import family_of
from clef_fp8.make.commands import Request
from clef_fp8.make.stream import REMOTE_FILES_AT_ONCE
from clef_fp8.prove.audit.config.declarations import UNDECLARED, check_declarations
from clef_fp8.prove.audit.config.misreading import list_misreadings, warn_of_mx_inputs
from clef_fp8.prove.audit.files.comparison import FileComparison
from clef_fp8.prove.audit.layout import Layout, read_beside, read_layout, see_as_unquantized
from clef_fp8.prove.audit.sides import CONNECTIONS, Side, fetch_and_check, open_copy_side, open_original_side
from clef_fp8.prove.audit.tally import count_outcomes, summarize
from clef_fp8.prove.audit.tensors.comparing import compare_pairs, draw_sample, find_unusable
from clef_fp8.prove.audit.tensors.pairing import Pairing, pair_tensors
from clef_fp8.prove.audit.tensors.values import PLAUSIBLE_ABSMAX, QuantizedPair
from clef_fp8.prove.commands import find_copy, verify_copy
from clef_fp8.prove.results import Audit, Verdict


def verify_any(
    request: Request, location: str | Path, manifest: Path | None, *, allow_faithful: bool, sample: int | None
) -> Verdict:
    """Against its manifest if it has one. The two options always ask for a comparison with the original."""
    if not (sample is None or is_count(sample, 2**63)):
        raise ConversionError(f"The size of a sample must be a positive whole number, not {sample!r:.50}.")
    if not isinstance(allow_faithful, bool):
        raise ConversionError(f"allow_faithful must be true or false, not {allow_faithful!r:.50}.")
    if manifest and (allow_faithful or sample):
        raise ConversionError("--allow-faithful and --sample read no manifest, so --manifest does not go with them.")
    if sample and request.source.expect:
        raise ConversionError("--expect hashes all of the original, so it does not go with --sample.")
    store = find_copy(location)
    if not manifest and (store.fault(MANIFEST) == "missing" or allow_faithful or sample):
        return audit_copy(request, store, allow_faithful=allow_faithful, sample_size=sample)
    try:
        return verify_copy(request, str(store) if isinstance(store, HubModel) else location, manifest)
    except MismatchError as error:
        if manifest:
            raise
        raise MismatchError(
            f"{error}\nIf another tool made this copy and took {MANIFEST} along, --allow-faithful leaves that unread."
        ) from None


def list_notes(request: Request, original: Side, copy: Side, layout: Layout) -> Iterator[str]:
    if unhashed := sorted(name for name, reason in original.source.left_behind.items() if reason == NO_HASH):
        yield f"Not taken for the original's, as {NO_HASH}: {some_of(unhashed)}."
    if not request.source.src:
        yield f"The original is the base_model of the copy's {CARD}, at its newest commit unless that names one."
    if layout.decoded:
        yield "The original is quantized itself. Its weights were decoded to F32, and errors are measured from those."
    if not copy.source.store.fault(MANIFEST):
        yield f"{MANIFEST} was not read."


def check_around_weights(original_store: Store, copy_store: Store) -> tuple[FileComparison, dict[str, str], list[str]]:
    """For a caller that measures what quantizing did: the audit of all else. Files, tensors' faults, and warnings."""
    original, copy = (open_copy_side(store, threads=1, sampling=False) for store in (original_store, copy_store))
    family, files = family_of(original.source.config), FileComparison(original, copy)
    files.compare()
    if ADAPTER in original.others:
        files.fail(ADAPTER, ["transformers applies an adapter, and it was not applied here"])
    try:
        layout = read_beside(copy.source, *see_as_unquantized(original.source))
        description, misdeclared = check_declarations(copy, family, layout)
        pairing = pair_tensors(copy.source, family, layout, description.activation_scales, may_dequantize=True)
    except ConversionError as error:
        files.fail(CONFIG, [str(error).removesuffix(".")])
        pairing, faults, warnings = Pairing(), {}, []
    else:
        warnings = list(map(str, [*files.warnings, *list_misreadings(description), *warn_of_mx_inputs(description)]))
        for name, found in misdeclared.items():
            files.fail(name, [fault for fault in found if fault != UNDECLARED])  # the copy need not be quantized
        faults = pairing.differences | dict(find_unusable(copy_store, layout, description.activation_scales))
    for pair in pairing.pairs:
        if isinstance(pair, QuantizedPair) and (fault := pair.find_misread_scales()):
            faults[pair.original.name] = fault
    pairs = [pair for pair in pairing.pairs if not isinstance(pair, QuantizedPair)]
    outcomes = compare_pairs([*pairs, *files.queued], None, threads=1)
    files.take_outcomes([outcomes[len(pairs) + number] for number in range(len(files.queued))], sampling=False)
    return files, faults | count_outcomes(Pairing(list(pairs)), outcomes).differences, warnings


def audit_copy(request: Request, store: Store, *, allow_faithful: bool, sample_size: int | None) -> Audit:
    sampling = sample_size is not None
    copy = open_copy_side(store, request.tuning.threads, sampling=sampling)
    original = open_original_side(store, request, sampling=sampling)
    if not original.source.tensors:
        raise ConversionError(f"{original.name} holds no tensor.")
    read_layout(copy.source, original.source)  # it may refuse, and had better do so before the download
    original = fetch_and_check(original, original.others & copy.others, request, sampling=sampling)
    copy = fetch_and_check(copy, copy.others, request, sampling=sampling)
    if sampling:
        return audit_sides(request, original, copy, allow_faithful=allow_faithful, sample_size=sample_size)
    with original.for_walking() as original, copy.for_walking() as copy:
        return audit_sides(request, original, copy, allow_faithful=allow_faithful, sample_size=None)


def audit_sides(
    request: Request, original: Side, copy: Side, *, allow_faithful: bool, sample_size: int | None
) -> Audit:
    sampling = sample_size is not None
    family, layout = family_of(original.source.config), read_layout(copy.source, original.source)
    unvouched = original.others - original.source.origin.expected.keys() if request.source.expect else ()
    files = FileComparison(original, copy, unvouched)
    description, faults = check_declarations(copy, family, layout)
    for name, found in faults.items():
        files.fail(name, found)
    files.compare()
    pairing = pair_tensors(copy.source, family, layout, description.activation_scales)
    calibrated = description.activation_scales - layout.original.tensors.keys()
    unchecked = sorted((name for name in calibrated if not name.endswith("zero_point")), key=natural_key)

    pairs, threads = [*pairing.pairs, *files.queued], request.tuning.threads
    drawn, sample = draw_sample(pairs, sample_size) if sample_size else (None, None)
    is_remote = any(count_download(side.source.store, side.source.stats) for side in (original, copy))
    if is_remote:
        threads = max(threads, CONNECTIONS) if sampling else REMOTE_FILES_AT_ONCE
    outcomes = compare_pairs(pairs, drawn, threads, by_file=is_remote and not sampling)
    if not sampling:
        pairing.differences.update(find_unusable(copy.source.store, layout, calibrated))
    original.require_unchanged()
    copy.require_unchanged()

    files.take_outcomes([outcomes.get(number) for number in range(len(pairing.pairs), len(pairs))], sampling=sampling)
    tally, findings = count_outcomes(pairing, outcomes), files.findings
    grade = tally.grade(len(findings.differences))
    summary, warnings = summarize(copy.name, original.name, tally, len(findings.differences), sample), list[str]()
    if grade != "DIFFERENT":
        warnings += map(str, [*tally.warnings, *files.warnings, *list_misreadings(description)])
        if not request.source.src:  # the copy's card chose the commit
            warnings += map(str, warn_of_commit(original.source.origin))
        summary += f"; {len(unchecked):,} calibrated scales of activations are unchecked" if unchecked else ""
        if sampling and any(isinstance(pair, QuantizedPair) and pair.has_one_float_scale for pair in pairs):
            summary += f"; a whole weight's scale was believed up to {PLAUSIBLE_ABSMAX} times what its strip needs"
        summary += "; but see the warnings" if warnings else ""
    for warning in warnings:
        log.warning("%s", warning)
    return Audit(
        ok=grade == "EXACT" or (grade == "FAITHFUL" and allow_faithful),
        summary=summary,
        files=dict(sorted(findings.files.items())),
        differences=findings.differences | tally.differences,
        notes=[*findings.notes, *pairing.notes, *list_notes(request, original, copy, layout)],
        warnings=warnings,
        grade=grade,
        copy=copy.name,
        original=original.name,
        schemes=dict(Counter(qweight.scheme for qweight in layout.quantized.values())),
        activations=sorted(description.activations),
        arithmetics=tally.arithmetics,
        tensors=tally.counts,
        errors=tally.errors,
        unchecked=unchecked,
        sample=sample,
        judged_by=files.judged_by,
    )
