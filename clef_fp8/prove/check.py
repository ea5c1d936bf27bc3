"""Checking a folder against a manifest or a plan: each file, each tensor, nothing more."""

import contextlib
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

import numpy as np

from clef_fp8.base.errors import ConversionError, DamagedError
from clef_fp8.base.jsonfile import Json, encode_json, list_changed_keys
from clef_fp8.base.log import some_of
from clef_fp8.base.options import Tuning
from clef_fp8.checkpoint.files import CONFIG, MANIFEST, QUANTIZATION_MD, SCRIPTS, list_unexcused
from clef_fp8.checkpoint.hashes import SHA256_DIGITS, changed_files, hash_files
from clef_fp8.checkpoint.headers import Checkpoint
from clef_fp8.checkpoint.hub.model import HubModel, for_walking
from clef_fp8.checkpoint.manifest import Manifest, hash_own_scripts
from clef_fp8.checkpoint.store import Store, read_range
from clef_fp8.checkpoint.tensors import Tensor, natural_key
from clef_fp8.kernels.jobs import Part
from clef_fp8.make.editions.rules import EDITIONS
from clef_fp8.make.plan import Plan
from clef_fp8.make.stream import FileResult, stream_source
from clef_fp8.prove.results import Status


@dataclass
class Findings:
    files: dict[str, Status] = field(default_factory=dict)
    differences: dict[str, str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)

    @property
    def ok(self) -> bool:
        return not self.differences and all(status == "same" for status in self.files.values())

    def compare(self, expected: Mapping[str, str], found: Mapping[str, str | None]) -> None:
        for name in sorted(expected.keys() | found.keys()):
            if name in expected and name in found:
                self.files[name] = "same" if expected[name] == found[name] else "differs"
            else:
                self.files[name] = "missing" if name in expected else "extra"

    def fail(self, name: str, status: Status, how: str) -> None:
        self.files[name], self.differences[name] = status, how

    def excuse(self, name: str, note: str) -> None:
        if self.files.pop(name, None):
            self.notes.append(f"{name} {note}")


def hash_copy(copy: Store, names: Collection[str], threads: int) -> dict[str, str]:
    """The Hub's own hashes answer for a published copy's large files. The small ones are read."""
    expected = copy.expected if isinstance(copy, HubModel) else {}
    listed = {name: sha256 for name in expected.keys() & names if (sha256 := expected[name].digest(SHA256_DIGITS))}
    hashes = hash_files(copy, set(names) - listed.keys(), expected, threads)
    if changed := sorted(changed_files(hashes, expected)):
        raise ConversionError(f"{some_of(changed)} of {copy} is not what the Hub lists. Check the Hub cache.")
    return listed | {name: found.sha256 for name, found in hashes.items()}


def may_import(copy: Store, script: str) -> bool:
    """Whether the model's own code names it, or a config does, as in an auto_map."""
    own = (name for name in copy.names() if name.endswith((".py", CONFIG)) and name not in SCRIPTS)
    texts = (read_range(copy, name, 0, copy.stat(name).size).tobytes() for name in own if not copy.fault(name))
    return any(re.search(rb"\b%s\b" % script.removesuffix(".py").encode(), text) for text in texts)


def check_against_manifest(copy: Store, manifest: Manifest, threads: int) -> Findings:
    expected, findings = manifest.files, Findings()
    names = (expected.keys() & copy.names()).union(list_unexcused(copy.names()))
    wanted = [name for name in names if (name in expected or name in SCRIPTS) and not copy.fault(name)]
    hashes = hash_copy(copy, wanted, threads)
    findings.compare(expected, {name: hashes.get(name) for name in names})

    for name in sorted(hashes.keys() - expected.keys()):  # scripts that were published beside the copy
        if may_import(copy, name):
            findings.fail(name, "extra", "the model's own code or config names it, so a loader may run it")
        elif hashes[name] == hash_own_scripts().get(name):
            findings.files[name] = "same"
        elif name not in manifest.scripts:
            findings.excuse(name, "is code that no hash covers. No loader runs it; nor should you.")
        elif hashes[name] == manifest.scripts[name]:
            findings.excuse(name, "is the script that the manifest names, and not this release's.")
        else:
            findings.files[name] = "differs"
    return findings


def in_any_order(config: Json) -> tuple[bytes, bytes]:
    """For architectures that `module_order` does not cover, llm-compressor orders the same ignore list otherwise."""
    quantization = config.get("quantization_config")
    if isinstance(quantization, dict) and isinstance(quantization.get("ignore"), list):
        rest = encode_json(quantization | {"ignore": sorted(quantization["ignore"], key=str)}, sort_keys=True)
        return encode_json(config | {"quantization_config": quantization.get("config_groups")}), rest
    return encode_json(config), b""


def has_planned_config(plan: Plan, copy: Store) -> bool:
    """But for the order of the ignore list and of the settings, which no loader minds. That of the groups counts."""
    checkpoint, planned = Checkpoint(copy), plan.conversion.config
    try:
        config = checkpoint.read_object(CONFIG)
    except DamagedError:
        return False
    return checkpoint.prefixes[CONFIG] == encode_json(config) and in_any_order(config) == in_any_order(planned)


def check_layout(plan: Plan, copy: Store, findings: Findings, spared: Collection[str]) -> None:
    """The names and sizes of the files, and all of their bytes that the plan holds."""
    for name in set(list_unexcused(copy.names())).difference(plan.sizes, spared):
        findings.fail(name, "extra", "not from the source")
    for name, size in plan.sizes.items():
        text = plan.texts.get(name, b"")
        if (fault := copy.fault(name)) == "missing":
            findings.fail(name, "missing", "the source gives it. If it was left out with --expect, pass that again")
        elif fault:
            findings.fail(name, "differs", fault)
        elif copy.stat(name).size == size and read_range(copy, name, 0, len(text)).tobytes() == text:
            continue
        elif name != CONFIG or not has_planned_config(plan, copy):
            findings.fail(name, "differs", "not what the source gives")


def locate_tensors(plan: Plan, copy: Store, findings: Findings) -> dict[str, Tensor]:
    """The planned tensors that the copy holds with their dtype and shape. In a changed shard they may have moved."""
    planned = {tensor.name: tensor for job in plan.conversion.jobs for tensor in job.outputs}
    if not findings.differences.keys() & plan.shards:
        return planned
    found: dict[str, Tensor] = {}
    for shard in plan.shards:
        with contextlib.suppress(ConversionError):  # the file is reported already
            found |= {} if copy.fault(shard) else {tensor.name: tensor for tensor in copy.header(shard).tensors}
    for name in planned.keys() | found.keys():
        ours, theirs = planned.get(name), found.get(name)
        if not (ours and theirs):
            findings.differences[name] = "missing" if ours else "not from the source"
        elif (ours.dtype, ours.shape) != (theirs.dtype, theirs.shape):
            findings.differences[name] = f"{theirs.dtype} {list(theirs.shape)}, not {ours.dtype} {list(ours.shape)}"
    return {name: tensor for name, tensor in found.items() if name not in findings.differences}


def check_against_plan(
    plan: Plan, copy: Store, findings: Findings, tuning: Tuning, spared: Collection[str] = ()
) -> dict[str, FileResult]:
    """Convert again, and compare every byte of a copy that anything may have made."""
    check_layout(plan, copy, findings, spared)
    located = locate_tensors(plan, copy, findings)
    copied = {name for name in plan.source.copied if name not in findings.differences}

    unequal: set[tuple[Tensor, int]] = set()

    def compare(part: Part) -> None:
        stored = part.tensor if part.tensor.file in copied else located.get(part.tensor.name)
        if not stored:
            return
        if np.array_equal(read_range(walked, stored.file, stored.offset + part.start, part.data.size), part.data):
            unequal.discard((stored, part.start))  # it may have come from a source file that was then fetched again
        else:
            unequal.add((stored, part.start))

    with for_walking(copy) as walked:
        results = stream_source(plan, tuning, compare)
    for tensor, _ in unequal:
        findings.differences[tensor.name] = "other values"
        findings.files[tensor.file] = "differs"
    # Files first: an added one may matter more than any number of tensors.
    in_order = sorted(findings.differences, key=lambda name: (name not in findings.files, natural_key(name)))
    findings.differences = {name: findings.differences[name] for name in in_order}
    return results


def stat_files(store: Store) -> dict[str, object]:
    return {name: store.fault(name) or store.stat(name) for name in list_unexcused(store.names())}


def check_record(plan: Plan, manifest: Manifest, findings: Findings) -> None:
    """A record must be just what was followed, or it could claim what the copy does not hold."""
    followed = plan.record()
    if wrong := list_changed_keys(manifest.document.get("decisions", followed), followed):
        findings.fail(MANIFEST, "differs", f"its decisions are not those of this conversion, in {some_of(wrong)}")
    if unread := sorted(manifest.inputs.keys() - plan.source.stats.keys()):  # their stated sizes could hide others
        findings.fail(MANIFEST, "differs", f"it has inputs that this conversion does not read: {some_of(unread)}")


def prove_copy(plan: Plan, copy: Store, manifest: Manifest, tuning: Tuning) -> tuple[Findings, dict[str, FileResult]]:
    """Check a copy against its manifest and, trusting that in nothing, against what the source gives."""
    before = stat_files(copy)
    findings = check_against_manifest(copy, manifest, tuning.threads)
    is_listed = findings.files.get(QUANTIZATION_MD) == "same"
    results = check_against_plan(plan, copy, findings, tuning, spared=set(SCRIPTS) - manifest.files.keys())
    is_advice = plan.conversion.edition not in EDITIONS or manifest.is_original
    if is_advice and is_listed and findings.files[QUANTIZATION_MD] == "differs":
        del findings.differences[QUANTIZATION_MD]
        findings.excuse(QUANTIZATION_MD, "is not as this version words it. It is advice, and nothing proves it.")
    check_record(plan, manifest, findings)
    if stat_files(copy) != before:
        raise ConversionError(f"{copy} changed while it was being checked. Check again when it is at rest.")
    return findings, results
