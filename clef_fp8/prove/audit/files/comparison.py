"""All of a copy that is not a tensor. A file that a loader may read must say what the original's says."""

import contextlib
import hashlib
import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from clef_fp8.base.errors import DamagedError
from clef_fp8.base.log import some_of
from clef_fp8.checkpoint.files import CONFIG, HARMLESS, INDEX, LONE_SHARD, READ_BY_LOADERS, SCRIPTS
from clef_fp8.checkpoint.hub import HubModel
from clef_fp8.checkpoint.inventory import SECOND_SET
from clef_fp8.checkpoint.manifest import hash_own_scripts
from clef_fp8.checkpoint.quantization import without_quantization
from clef_fp8.checkpoint.tensors import Tensor
from clef_fp8.families.family import Family
from clef_fp8.prove.audit.files import tokenizer
from clef_fp8.prove.audit.files.settings import OWN_PATH, list_changes, names_dtype, spell_out, spell_out_generation
from clef_fp8.prove.audit.sides import SMALL_BYTES, Side
from clef_fp8.prove.audit.tensors.spans import Original
from clef_fp8.prove.audit.tensors.values import Outcome, UnquantizedPair
from clef_fp8.prove.check import Findings
from clef_fp8.prove.results import Status

GENERATION, QUANTIZATION_COPY = "generation_config.json", "quantization_config.json"
# For people, or for the Hub's own pages.
FOR_PEOPLE = re.compile(r"recipe\.yaml|.*\.(md|png|jpe?g|gif|svg|webp|pdf)|\.[^/]+/.*\.ya?ml", re.IGNORECASE)
PROCESSOR = re.compile(r"(video_)?(pre)?processor_config\.json")


def has_own_code(side: Side) -> bool:
    """Which may read any of its files."""
    return any(name.endswith(".py") for name in side.others)


def is_utf8(side: Side, name: str) -> bool:
    """Of a JSON file. This package also reads UTF-16 and a byte-order mark, and loaders do not."""
    data = side.read(name)
    return json.detect_encoding(data) == "utf-8" and data.decode(errors="ignore").encode() == data


@dataclass
class FileComparison:
    original: Side
    copy: Side
    findings: Findings = field(default_factory=Findings)
    warnings: list[str] = field(default_factory=list)
    queued: list[UnquantizedPair] = field(default_factory=list)  # large files, still to be compared, as tensors are

    def fail(self, name: str, faults: Sequence[str], status: Status = "differs") -> None:
        if faults:
            earlier = [self.findings.differences[name]] if name in self.findings.differences else []
            more = [f"and {len(faults) - 5:,} more"] if len(faults) > 5 else []
            self.findings.fail(name, status, "; ".join([*earlier, *faults[:5], *more]))

    def note(self, text: str) -> None:
        self.findings.notes.append(text)

    def match_or_queue(self, name: str) -> bool:
        """False if the two differ. A large file of the right size is only queued, for `take_outcomes` to judge."""
        original, copy = self.original.source.store, self.copy.source.store
        if name not in self.original.others or name not in self.copy.others or original.fault(name) or copy.fault(name):
            return False
        hashes = [store.expected[name] for store in (original, copy) if isinstance(store, HubModel)]
        if len(hashes) == 2 and hashes[0] == hashes[1]:
            return True
        size = copy.stat(name).size
        if size != original.stat(name).size:
            return False
        if size <= SMALL_BYTES:
            return self.original.read(name) == self.copy.read(name)
        whole = Tensor(name, "U8", (size,), name)
        self.queued.append(UnquantizedPair(Original(original), whole, copy, whole))
        return True

    def compare(self, family: Family, judged: Sequence[str]) -> None:
        """`judged` are the files that describe the copy's quantization."""
        self.check_index()
        for name in (CONFIG, *self.copy.others.intersection(judged)):
            self.check_encoding(name)
        self.compare_configs(family)
        self.compare_others(judged)

    def check_encoding(self, name: str) -> None:
        if not is_utf8(self.copy, name) and (self.original.source.store.fault(name) or is_utf8(self.original, name)):
            self.fail(name, ["loaders cannot read it, as it is not UTF-8 without a byte-order mark"])

    def compare_others(self, judged: Sequence[str] = ()) -> None:
        names = (self.original.others | self.copy.others).difference(judged)
        for name in sorted(names & self.copy.others):
            if self.copy.source.left_behind.get(name) == SECOND_SET or name == LONE_SHARD:
                self.fail(name, ["a second set of weights, which a loader may take for the model"], "extra")
                names.remove(name)
        unread = {name for name in names if HARMLESS.fullmatch(name) or FOR_PEOPLE.fullmatch(name)}
        if has_own_code(self.original):
            unread -= {name for name in self.original.others if not HARMLESS.fullmatch(name)}
        if new := sorted(name for name in unread & self.copy.others if not name.startswith(".")):
            self.note(f"Not compared, as no loader reads them: {some_of(new, 10)}.")
        changed = set()
        for name in sorted(names - unread):
            if self.match_or_queue(name):
                self.findings.files[name] = "same"
            else:
                changed.add(name)
        for name in sorted(filter(self.is_rewritten_json, changed)):
            self.check_encoding(name)
        if GENERATION in changed:
            self.compare_generation()
        changed -= {GENERATION, *self.compare_tokenizers(changed)}
        if unneeded := sorted(filter(self.is_unneeded, changed)):
            self.note(f"Left out, and not needed: {some_of(unneeded)}.")
        for name in sorted(changed.difference(unneeded)):
            self.judge_changed(name)

    def is_rewritten_json(self, name: str) -> bool:
        """Any other new JSON file counts as extra, whatever is in it."""
        is_expected = name in self.original.others or name == GENERATION or tokenizer.is_tokenizer_file(name)
        is_readable = name in self.copy.others and not self.copy.source.store.fault(name)
        return name.endswith(".json") and is_expected and is_readable

    def take_outcomes(self, outcomes: Sequence[Outcome | None], *, sampling: bool) -> None:
        """Of the queued files."""
        for pair, outcome in zip(self.queued, outcomes, strict=True):
            if outcome and outcome.fault:
                self.fail(pair.stored.name, ["not the original's"])
            elif sampling:
                self.findings.excuse(pair.stored.name, "has the original's size, and was sampled as the tensors were.")

    def check_index(self) -> None:
        self.fail(INDEX, list(self.faults_in_index()))
        if self.copy.weight_map:
            self.check_encoding(INDEX)

    def faults_in_index(self) -> Iterator[str]:
        """Loaders find tensors by the index, so each must be where that says, or outside it as in the original."""
        listed, tensors = self.copy.weight_map, self.copy.source.tensors
        if moved := [name for name, file in listed.items() if tensors[name].file != file]:
            yield f"it names another shard than the one that holds {some_of(moved, 3)}"
        if outside := self.copy.unlisted_modules() - self.original.unlisted_modules():
            yield f"a loader may miss what it does not list: {some_of(sorted(outside), 3)}"
        shards = set(listed.values())
        if LONE_SHARD in shards and len(shards) > 1:
            yield f"transformers reads only {LONE_SHARD}, and not the other shards"
        if odd := sorted(name for name in shards if not name.endswith(".safetensors")):
            yield f"loaders do not take {odd[0]} for safetensors"
        before = self.original.read_object(INDEX).get("metadata") if self.original.weight_map else {}
        after = self.copy.read_object(INDEX).get("metadata") if self.copy.weight_map else {}
        if isinstance(before, dict) and not isinstance(after, dict):
            yield "transformers cannot load it, as it has no metadata"
        elif isinstance(after, dict) and "dtype" in after:  # it stands in for the config's
            yield from list_changes(before.get("dtype") if isinstance(before, dict) else None, after["dtype"], "dtype")

    def compare_configs(self, family: Family) -> None:
        original, copy = self.original.source.config, self.copy.source.config
        main_dtype = max(self.original.source.tensors.values(), key=lambda tensor: tensor.size).dtype
        dtype = {"BF16": "bfloat16", "F16": "float16", "F32": "float32"}.get(main_dtype)
        wanted, found = (spell_out(without_quantization(config) | {OWN_PATH: ""}, dtype) for config in (original, copy))
        wanted |= {key: value for key, value in family.more_config.items() if found.get(key) == value}
        faults = list(list_changes(wanted, found))
        if names_dtype(original) and not names_dtype(copy):
            faults.append("it names no dtype, so engines will guess one")
        if "transformers_weights" in copy:
            faults.append("transformers_weights sends the loader to another file")
        self.fail(CONFIG, faults)
        if faults and all(fault.endswith("in the original absent") for fault in faults):
            self.note(f"{CONFIG} only adds keys. They may be defaults that transformers wrote out, or may not.")
        if CONFIG not in self.findings.differences:
            self.note(f"{CONFIG} describes the same model, and the copy's quantization.")
        if "rope_parameters" in copy and "rope_theta" in original and "rope_theta" not in copy:
            self.note(f"{CONFIG} has rope_theta in rope_parameters, where transformers 4 misses it.")

    def compare_generation(self) -> None:
        def settings(side: Side) -> object:
            written = side.read_object(GENERATION) if GENERATION in side.others else None
            return spell_out_generation(written, side.source.config)

        faults = list(list_changes(settings(self.original), settings(self.copy)))
        self.fail(GENERATION, faults, "differs" if GENERATION in self.copy.others else "missing")
        if not faults:
            self.note(f"{GENERATION} gives the same settings.")

    def compare_tokenizers(self, changed: set[str]) -> set[str]:
        """Returns the files that this has judged."""
        judged = set(filter(tokenizer.is_tokenizer_file, changed))
        slow = (changed & tokenizer.SLOW_MODELS) - self.copy.others
        if not judged:
            return slow if tokenizer.WHOLE in self.copy.others else set()
        if not any(tokenizer.is_tokenizer_file(name) or name in tokenizer.SLOW_MODELS for name in self.copy.others):
            self.warnings.append("The copy has no tokenizer. Load the original's.")
            return judged | slow | {name for name in changed - self.copy.others if PROCESSOR.fullmatch(name)}
        try:
            original, copy = tokenizer.read_tokenizer(self.original), tokenizer.read_tokenizer(self.copy)
        except (DamagedError, AttributeError, KeyError, TypeError):
            return set()  # they cannot be understood, and so must be the same
        changes = tokenizer.list_tokenizer_changes(original, copy)
        for name, faults in changes.items():
            is_embedded = name == tokenizer.TEMPLATE and name not in self.original.others | self.copy.others
            self.fail(tokenizer.SETTINGS if is_embedded else name, faults)
        if not any(changes.values()):
            self.note("The tokenizer was saved again. Its tokens, settings and templates are the same.")
        if rebuilt := tokenizer.find_rebuilt_steps(original, copy):
            self.note(
                f"{tokenizer.WHOLE} has the {' and '.join(rebuilt)} that transformers 5 builds for the original too. "
                "Other readers of that file may split some texts otherwise than with the original's."
            )
        return judged | (slow if tokenizer.WHOLE in self.copy.others else set())

    def is_unneeded(self, name: str) -> bool:
        if name in self.copy.others:
            return False
        may_be_read = READ_BY_LOADERS.fullmatch(name) or has_own_code(self.original)
        return name in self.original.source.left_behind or not may_be_read

    def judge_changed(self, name: str) -> None:
        if name not in self.copy.others:
            self.fail(name, ["the original has it, and a loader may read it"], "missing")
        elif fault := self.copy.source.store.fault(name):
            self.fail(name, [f"cannot be read: {fault}"])
        elif excuse := self.find_excuse(name):
            self.note(f"{name} {excuse}.")
        elif name not in self.original.others:
            self.fail(name, ["new code" if name.endswith(".py") else "not in the original"], "extra")
        elif changes := self.list_json_changes(name):
            self.fail(name, changes)
        else:
            self.note(f"{name} was saved again, with the same values.")

    def find_excuse(self, name: str) -> str | None:
        """Why a new or changed file does no harm."""
        store, config = self.copy.source.store, self.copy.source.config
        if name in SCRIPTS and hashlib.sha256(self.copy.read(name)).hexdigest() == hash_own_scripts().get(name):
            return "is this release's own script"
        with contextlib.suppress(DamagedError):
            if name.endswith(".safetensors") and name not in self.original.others and not store.header(name).tensors:
                return "holds no tensor"
            if name == QUANTIZATION_COPY and self.copy.read_object(name) == config.get("quantization_config"):
                return f"repeats what {CONFIG} says"
        return None

    def list_json_changes(self, name: str) -> list[str]:
        with contextlib.suppress(DamagedError):
            if name.endswith(".json"):
                return list(list_changes(self.original.read_object(name), self.copy.read_object(name)))
        return ["other code" if name.endswith(".py") else "not the original's"]
