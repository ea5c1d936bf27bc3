"""All of a copy that is not a tensor. A file that a loader may read must say what the original's says."""

import contextlib
import glob
import hashlib
import json
import re
import tempfile
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field, replace

from clef_fp8.base.errors import DamagedError
from clef_fp8.base.log import printable, some_of
from clef_fp8.base.warnings import (
    CONFIG_UNTRIED,
    FILES_REWRITTEN,
    OWN_CONFIG_CLASS,
    REGEX_MENDED_IN_ONE,
    TABLES_REORDERED,
    CopyWarning,
)
from clef_fp8.checkpoint.files import CONFIG, HARMLESS, INDEX, LONE_SHARD, NOT_SOUGHT, SCRIPTS, SOUGHT
from clef_fp8.checkpoint.hub.model import HubModel
from clef_fp8.checkpoint.inventory import NO_HASH, SECOND_SET, TOO_LARGE, UNREAD
from clef_fp8.checkpoint.manifest import hash_own_scripts
from clef_fp8.checkpoint.quantization import MODELOPT, MODELOPT_CONFIG, without_quantization
from clef_fp8.checkpoint.source import find_quantization
from clef_fp8.checkpoint.store import Store
from clef_fp8.checkpoint.tensors import Tensor
from clef_fp8.families.dtypes import list_dtypes
from clef_fp8.families.side_files import (
    list_redirections,
    list_shards,
    may_spell_tokenizer,
    warn_of_new_shards,
    warn_of_side_files,
    without_draft_layers,
)
from clef_fp8.families.table import family_of
from clef_fp8.prove.audit.files.json_diff import compare_texts, list_changes, list_reordered, look_up
from clef_fp8.prove.audit.files.judge import JUDGED, Judge, list_changed_settings, list_loaded, name_judge
from clef_fp8.prove.audit.files.loading import TOKENIZER
from clef_fp8.prove.audit.files.other_versions import obeys_fix_mistral_regex
from clef_fp8.prove.audit.sides import SMALL_BYTES, Side
from clef_fp8.prove.audit.tensors.spans import Original
from clef_fp8.prove.audit.tensors.values import Outcome, UnquantizedPair
from clef_fp8.prove.check import Findings

# A glob such as *.jinja finds folders too. transformers then fails, and vLLM quietly takes another chat template.
IN_PLAIN_FOLDERS = r"(?!.+\.[a-z]+/)"
# For people, or for the Hub's own pages.
FOR_PEOPLE = re.compile(
    rf"(?i){NOT_SOUGHT}{IN_PLAIN_FOLDERS}"
    r"(recipe\.yaml|quantization\.calibration|.*\.(md|png|jpe?g|gif|svg|webp|pdf)|\.[^/]+/.*\.ya?ml)"
)
OF_TRAINING = re.compile(r"trainer_state\.json|training_args\.bin|(all|train|eval)_results\.json")
NUMBERED_SHARD = re.compile(r"model-\d+-of-\d+\.safetensors")


def is_utf8(side: Side, name: str) -> bool:
    """Of a JSON file. This package also reads UTF-16 and a byte-order mark, and loaders do not."""
    data = side.read(name)
    return json.detect_encoding(data) == "utf-8" and data.decode(errors="ignore").encode() == data


def read_header(store: Store, name: str) -> bytes | None:
    try:
        return store.header(name).text
    except DamagedError:
        return None


def list_header_faults(header: bytes) -> list[str]:
    """vLLM reads a Hub model's headers with this second, stricter parser, and guesses if that fails."""
    from huggingface_hub import parse_local_safetensors_file_metadata

    with tempfile.NamedTemporaryFile() as file:
        file.write(header)
        file.flush()
        try:
            parse_local_safetensors_file_metadata(file.name)
        except Exception:  # it lets Python's own errors through
            return ["huggingface_hub cannot read its header, so vLLM may choose another dtype or head"]
    return []


@dataclass
class FileComparison:
    original: Side
    copy: Side
    unvouched: Collection[str] = ()  # the original's files of which --expect has no hash
    findings: Findings = field(default_factory=Findings)
    queued: list[UnquantizedPair] = field(default_factory=list)  # large files, still to be compared, as tensors are
    judged_by: str | None = None
    warnings: list[CopyWarning] = field(default_factory=list)

    def fail(self, name: str, faults: Sequence[str]) -> None:
        if faults:
            earlier = [self.findings.differences[name]] if name in self.findings.differences else []
            more = [f"and {len(faults) - 5:,} more"] if len(faults) > 5 else []
            self.findings.fail(name, "differs", "; ".join([*earlier, *faults[:5], *more]))
            if (name in self.original.others) != (name in self.copy.others):
                self.findings.files[name] = "extra" if name in self.copy.others else "missing"

    def match_or_queue(self, name: str) -> bool:
        """False if the two differ. A large file of the right size is only queued, for `take_outcomes` to judge."""
        original, copy = self.original.source.store, self.copy.source.store
        if name not in self.original.others or name not in self.copy.others:
            return False
        hashes = [store.expected[name] for store in (original, copy) if isinstance(store, HubModel)]
        if len(hashes) == 2 and hashes[0] == hashes[1]:
            return True
        if len(hashes) == 2 and hashes[0].contradicts(hashes[1]):
            return False
        size = copy.stat(name).size
        if size != original.stat(name).size:
            return False
        if size <= SMALL_BYTES:
            return self.original.read(name) == self.copy.read(name)
        # A sample would seldom meet the header, which says how to read all the rest.
        if name.endswith(".safetensors") and read_header(original, name) != read_header(copy, name):
            return False
        whole = Tensor(name, "U8", (size,), name)
        self.queued.append(UnquantizedPair(Original(original), whole, copy, whole))
        return True

    def compare(self) -> None:
        quantization = find_quantization(self.copy.source)
        declaring = [MODELOPT_CONFIG] if quantization and quantization.method == MODELOPT else []  # checked elsewhere
        self.fail(INDEX, list(self.faults_in_index()))
        for shard in sorted(list_shards(self.copy.source)):
            self.fail(shard, list_header_faults(self.copy.source.store.header(shard).text))
        if not quantization and MODELOPT_CONFIG in self.copy.others:
            self.fail(MODELOPT_CONFIG, ["by this file, vLLM would take the unquantized weights for quantized"])
        self.fail(
            CONFIG, [f"{key} sends the loader to another file" for key in list_redirections(self.copy.source.config)]
        )
        is_spelled = TOKENIZER not in self.copy.others and may_spell_tokenizer(self.copy.source.store.names())
        if is_spelled and not may_spell_tokenizer(self.original.source.store.names()):
            self.fail(TOKENIZER, ["other names spell this one, so transformers 5.12 may load an empty tokenizer"])
        self.warnings += warn_of_side_files(self.original.source, self.copy.source)
        self.warnings += warn_of_new_shards(self.original.source, self.copy.source)
        changed = self.find_changed((self.original.others | self.copy.others).difference(declaring))
        judged = {name for name in changed if JUDGED.fullmatch(name)}
        self.ask_transformers(judged)
        for name in sorted(changed - judged):
            self.fail(name, self.list_faults(name))
        for name in sorted({CONFIG, INDEX, *declaring, *changed}):
            is_readable = name.endswith(".json") and not self.copy.source.store.fault(name)
            if is_readable and name not in self.findings.differences:
                self.check_encoding(name)

    def check_encoding(self, name: str) -> None:
        if not is_utf8(self.copy, name) and (self.original.source.store.fault(name) or is_utf8(self.original, name)):
            self.fail(name, ["loaders cannot read it, as it is not UTF-8 without a byte-order mark"])

    def find_changed(self, names: set[str]) -> set[str]:
        """Those that are new, changed or left out, and may matter."""
        unread = {name for name in names if HARMLESS.fullmatch(name) or FOR_PEOPLE.fullmatch(name)}
        has_code = any(name.endswith(".py") for name in self.original.others)
        if has_code:  # which may read any of its files
            unread -= {name for name in self.original.others if not HARMLESS.fullmatch(name)}
        if new := sorted(name for name in unread & self.copy.others if not name.startswith(".")):
            self.findings.notes.append(f"Not compared, as they are for people: {some_of(new, 10)}.")
        left = self.original.source.left_behind
        known = {name for name in left if left[name] not in (UNREAD, TOO_LARGE, NO_HASH)}
        if unneeded := sorted((known | set(filter(OF_TRAINING.fullmatch, names))) & names - unread - self.copy.others):
            doubt = " unless its own code reads them" if has_code else ""
            self.findings.notes.append(f"Left out, and no part of the model{doubt}: {some_of(unneeded)}.")
        changed, in_both = set(), self.copy.others & self.original.others
        for name in sorted(names.difference(unread, unneeded)):
            if name in self.copy.others and (fault := self.copy.source.store.fault(name)):
                self.fail(name, [f"cannot be read: {fault}"])
            elif self.copy.source.left_behind.get(name) == SECOND_SET or name == LONE_SHARD:
                self.findings.fail(name, "extra", "a second set of weights, which a loader may take for the model")
            elif name in in_both and (fault := self.original.source.store.fault(name)):
                self.fail(name, [f"not compared, as the original's cannot be read: {fault}"])
            elif name in self.unvouched:  # even if the copy lacks it, it would shape what the original loads as
                self.fail(name, ["the original has it, but not the model that --expect describes"])
            elif self.match_or_queue(name):
                self.findings.files[name] = "same"
            else:
                changed.add(name)
        return changed

    def ask_transformers(self, changed: set[str]) -> None:
        wanted, found = (without_quantization(side.source.config) for side in (self.original, self.copy))
        family = family_of(wanted)
        wanted |= {key: value for key, value in family.more_config.items() if found.get(key) == value}
        if tables := set(list_reordered(wanted, found)):
            self.warnings.append(TABLES_REORDERED.about(map(printable, tables)))
        if obeys_fix_mistral_regex(wanted) != obeys_fix_mistral_regex(found):
            self.warnings.append(REGEX_MENDED_IN_ONE)
        if json.dumps(wanted) != json.dumps(found):  # of two names for one setting, the later counts
            changed = changed | {CONFIG}
        if not changed:
            return
        keys = list_changed_settings(wanted, found)
        if family.own_config_in and keys:
            self.warnings.append(replace(OWN_CONFIG_CLASS, versions=family.own_config_in).about(keys))
        if keys and not family.module_kinds:
            self.warnings.append(CONFIG_UNTRIED.about(keys))
        original, copy = (
            {name: side.read(name) for name in list_loaded(side.others) if not side.source.store.fault(name)}
            | {CONFIG: json.dumps(config).encode()}
            for side, config in ((self.original, wanted), (self.copy, found))
        )
        dtypes = list_dtypes(self.original.source)
        dtype = dtypes.pop() if len(dtypes) == 1 else None  # of several, engines choose differently
        faults, self.judged_by = defaultdict(list), name_judge()
        judge = Judge(original, copy, dtype, bool(family.own_config_in))
        for name, fault in judge.find_faults(changed):
            faults[name].append(fault)
        for name in faults:
            self.fail(name, faults[name])
        rewritten = [printable(name) for name in sorted(changed - {CONFIG}) if judge.list_text_changes(name)]
        if keys:
            rewritten.insert(0, f"{CONFIG} ({some_of(keys, 3)})")
        if rewritten and not faults:
            self.warnings.append(FILES_REWRITTEN.about(names=", ".join(rewritten)))
        names, outcome = some_of(sorted(changed), 10), "" if faults else ", and found none that counts"
        self.findings.notes.append(f"{self.judged_by} judged the changes to {names}{outcome}.")

    def take_outcomes(self, outcomes: Sequence[Outcome | None], *, sampling: bool) -> None:
        """Of the queued files."""
        for pair, outcome in zip(self.queued, outcomes, strict=True):
            if outcome and outcome.fault:
                self.fail(pair.stored.name, ["not the original's"])
            elif sampling:
                self.findings.excuse(pair.stored.name, "has the original's size, and was sampled as the tensors were.")

    def list_new(self, of_copy: set[str], of_original: set[str]) -> set[str]:
        """What quantizing adds, such as a scale, goes with its module's weight."""
        stored = self.original.source.tensors
        owners = {name: name if name in stored else f"{name.rpartition('.')[0]}.weight" for name in of_copy}
        return {name for name, owner in owners.items() if owner not in of_original}

    def faults_in_index(self) -> Iterator[str]:
        """Loaders find tensors by the index, so each must be where that says, or outside it as in the original."""
        listed, tensors = self.copy.weight_map, self.copy.source.tensors
        if moved := [name for name, file in listed.items() if tensors[name].file != file]:
            yield f"it names another shard than the one that holds {some_of(moved, 3)}"
        is_newly_indexed = listed and not self.original.weight_map  # without an index, vLLM reads every file
        outside = self.list_new(self.copy.list_unlisted(), set() if is_newly_indexed else self.original.list_unlisted())
        unread, was_unread = self.copy.list_unread(), self.original.list_unread()
        if outside := outside | self.list_new(unread, was_unread):
            yield f"a loader may miss what it does not list: {some_of(sorted(outside), 3)}"
        if strays := without_draft_layers(was_unread - unread, self.original.source.config):
            yield f"a loader may take for the model's own what was outside the original's shards: {some_of(strays, 3)}"
        shards = set(listed.values())
        if LONE_SHARD in shards and len(shards) > 1:
            yield f"transformers reads only {LONE_SHARD}, and not the other shards"
        if odd := sorted(name for name in shards if not name.endswith(".safetensors")):
            yield f"loaders do not take {odd[0]} for safetensors"
        if patterns := sorted(filter(glob.has_magic, shards)):
            yield f"vLLM takes {patterns[0]} for a pattern, and may not download it"
        if sought := sorted(filter(re.compile(SOUGHT).search, shards - set(self.original.weight_map.values()))):
            yield f"a loader may take {sought[0]} for something else than a shard"
        before = self.original.read_object(INDEX).get("metadata") if self.original.weight_map else {}
        after = self.copy.read_object(INDEX).get("metadata") if self.copy.weight_map else {}
        if isinstance(before, dict) and not isinstance(after, dict):
            yield "transformers cannot load it, as it has no metadata"
        # It stands in for the config's.
        yield from map(str, list_changes(look_up(before, ["dtype"]), look_up(after, ["dtype"]), ("dtype",)))

    def list_faults(self, name: str) -> list[str]:
        """Of a file that transformers does not load."""
        if name not in self.copy.others:
            return ["the original has it, and a loader may read it"]
        if name in SCRIPTS and hashlib.sha256(self.copy.read(name)).hexdigest() == hash_own_scripts().get(name):
            return []
        with contextlib.suppress(DamagedError):
            if name == "quantization_config.json":
                repeated = self.copy.source.config.get("quantization_config")
                return [f"it does not repeat what {CONFIG} says"] if self.copy.read_object(name) != repeated else []
            if name.endswith(".json") and name in self.original.others:
                return compare_texts(self.original.read(name), self.copy.read(name))
            is_new_shard = NUMBERED_SHARD.fullmatch(name) and name not in self.original.others
            if is_new_shard and not self.copy.source.store.header(name).tensors:
                return []
        if name.endswith(".py"):
            return ["other code" if name in self.original.others else "new code"]
        return ["not the original's" if name in self.original.others else "not in the original"]
