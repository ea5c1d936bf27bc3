"""Following a manifest's `decisions`, so that a proof outlives a change of tables.

A record is not trusted. It may depart from today's tables, which get corrected, but not from what they and the frozen
ones of edition 2 agree on. It only chooses: a config value, a file or a tensor never comes out of it.
"""

import contextlib
import hashlib
import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from clef_fp8.base.errors import ConversionError, MismatchError
from clef_fp8.base.log import printable, some_of
from clef_fp8.checkpoint.calibration import CALIBRATION, Calibration, parse_calibration
from clef_fp8.checkpoint.headers import Checkpoint
from clef_fp8.checkpoint.inventory import FILE_RULES, MORE_LAYERS, NO_HASH, SECOND_SET, FileRules
from clef_fp8.checkpoint.manifest import Manifest
from clef_fp8.checkpoint.store import Folder, Store, read_range
from clef_fp8.checkpoint.tensors import leaf, with_wildcards
from clef_fp8.families.family import Stacks
from clef_fp8.families.mappers import within_layers
from clef_fp8.formats.targeting import ANY_LINEAR
from clef_fp8.make.decide.conversion import Decisions
from clef_fp8.make.decide.converter import Converter
from clef_fp8.make.editions.rules import EDITIONS
from clef_fp8.make.editions.tables import FILES_2
from clef_fp8.make.rules import Rules
from clef_fp8.prove.audit.config.modules import list_modules
from clef_fp8.prove.audit.config.targets import Targeting

FILE_KEYS = ("shards", "copied")
LAYER = re.compile(r"[\w.]*\.\d+\.[\w.]+", re.ASCII)
PLAIN_NAME = re.compile(r"\w+(\.\w+)*", re.ASCII)  # an expression could match under names that are not known here


@dataclass(frozen=True)
class RecordedFiles(FileRules):
    inputs: Collection[str]
    shards: Collection[str]

    def leave_behind(self, sizes: Mapping[str, int]) -> dict[str, str]:
        today, frozen = FILE_RULES.leave_behind(sizes), FILES_2.leave_behind(sizes)
        left = dict.fromkeys(frozen, NO_HASH) | today
        return {name: left[name] for name in left if name not in self.inputs or (name in today and name in frozen)}

    def classify(self, name: str, tensors: Sequence[str], checkpoint: Checkpoint) -> str | None:
        today, frozen = (rules.classify(name, tensors, checkpoint) for rules in (FILE_RULES, FILES_2))
        recorded = MORE_LAYERS if name in self.shards else None if name in self.inputs else SECOND_SET
        return recorded if recorded == frozen else today


class RecordedRules(Rules):
    def __init__(self, manifest: Manifest, copy: Store | None) -> None:
        self.path, self.record = manifest.path, manifest.document.get("decisions", {})
        lists = [self.record.get(key, []) for key in ("ignore", "shards")]
        if not (isinstance(self.record.get("schemes"), dict) and all(map(is_list_of_texts, lists))):
            raise ConversionError(f"{self.path} is not a manifest: its `decisions` are missing or malformed.")
        self.files = RecordedFiles("", "", "", manifest.inputs, lists[1])
        self.copy = copy or Folder(manifest.path.parent)

    def read_calibration(self, path: str) -> Calibration:
        """A manifest gives the file's hash, and never a path to read."""
        where = f"{self.copy}/{CALIBRATION}"
        if self.copy.fault(CALIBRATION):
            raise ConversionError(f"There is no {where}. Put the copy's calibration file there.")
        data = read_range(self.copy, CALIBRATION, 0, self.copy.stat(CALIBRATION).size).tobytes()
        if hashlib.sha256(data).hexdigest() != path:
            raise MismatchError(f"{where} is not the calibration file that {self.path} names.")
        return parse_calibration(data, where)

    def decide(self, converter: Converter) -> Decisions:
        reasons: Mapping[str, str] = {}
        with contextlib.suppress(ConversionError):
            reasons = converter.todays_decisions.skipped
            if converter.todays_decisions.record() == {k: v for k, v in self.record.items() if k not in FILE_KEYS}:
                return converter.todays_decisions
        families = [converter.family, EDITIONS[2].family(converter.source.config)]
        stacks = next((each.stacks for each in families if self.record.get("stacks") == list(each.stacks)), Stacks())
        families = [replace(family, stacks=stacks) for family in families]

        names = [tensor.name for tensor in converter.list_tensors(stacks)]
        recorded = self.record["schemes"]
        chosen = {name: recorded.get(name, recorded.get(with_wildcards(name))) for name in names}
        schemes = {name: str(scheme) for name, scheme in chosen.items() if scheme}
        skipped = {name: reasons.get(name, "the manifest says so") for name in names if name not in schemes}
        if converter.offered.keys().isdisjoint(schemes.values()):
            self.refuse("give no tensor the scheme", converter.offered)
        today_forbids, frozen_forbids = (set(converter.find_forbidden(schemes, family)) for family in families)
        self.refuse("give a scheme that cannot be had to", today_forbids & frozen_forbids)

        today, frozen = (converter.complete(schemes, skipped, family) for family in families)
        ignore = self.record.get("ignore", [])
        self.refuse("leave out of the ignore list", set(today.ignore).intersection(frozen.ignore).difference(ignore))
        extra = set(ignore).difference(today.ignore, frozen.ignore)
        self.refuse("add to the ignore list what may cover quantized layers:", find_harmful(extra, converter, today))
        # For the rest it chooses one of the two. If it has neither, `check_record` says so.
        of_frozen = {key: vars(frozen)[key] for key, value in frozen.record().items() if self.record.get(key) == value}
        unset = {key: value for key, value in vars(frozen).items() if not value and key not in self.record}
        decisions = replace(today, **of_frozen | unset)
        decisions = replace(decisions, ignore=ignore, aliases=self.follow_aliases(today, frozen))
        fused = self.record.get("fused")
        if today.fused != frozen.fused and isinstance(fused, list) and all(map(is_list_of_texts, fused)):
            return replace(decisions, fused=fused)
        return decisions

    def follow_aliases(self, today: Decisions, frozen: Decisions) -> Mapping[str, Sequence[str]]:
        """As with the ignore list, a name that neither table gives must be one that can reach no other layer."""
        aliases, schemes = self.record.get("aliases", {}), today.schemes
        if not (isinstance(aliases, dict) and all(map(is_list_of_texts, aliases.values()))):
            raise ConversionError(f"{self.path} is not a manifest: its `decisions` are missing or malformed.")
        self.refuse("give names to the unused scheme", aliases.keys() - schemes.values())
        for scheme in {*aliases, *today.aliases}:
            found, now, then = (set(each.get(scheme, ())) for each in (aliases, today.aliases, frozen.aliases))
            self.refuse(f"leave out of the targets of {scheme}", (now & then) - found)
            names = [name for name in (*schemes, *today.skipped) if schemes.get(name) != scheme]
            names += [name for other in today.aliases.keys() - {scheme} for name in today.aliases[other]]
            others = {within_layers(name.removesuffix(".weight")) for name in (*names, *today.ignore)}
            # A parent's name, or a fused layer's, would reach its members.
            members = {leaf(name.removesuffix(".weight")) for name in schemes if schemes[name] == scheme}
            safe = {name for name in found if LAYER.fullmatch(name) and leaf(name) in members}
            unsafe = (name for name in found - now - then if name not in safe or within_layers(name) in others)
            self.refuse(f"add to the targets of {scheme} what may cover other layers:", unsafe)
        return aliases

    def refuse(self, fault: str, names: Iterable[str]) -> None:
        if listed := some_of([printable(name) for name in sorted(names)]):
            raise MismatchError(f"The decisions in {self.path} are no conversion of the source. They {fault} {listed}.")


def is_list_of_texts(value: object) -> bool:
    return isinstance(value, list) and all(isinstance(member, str) for member in value)


def find_harmful(entries: Collection[str], converter: Converter, decisions: Decisions) -> Iterator[str]:
    """Of names that neither table lists, as the audit judges an ignore list. Another version's table may have."""
    method, family, weights = converter.format.method, converter.family, converter.list_weights(decisions)
    modules = list_modules(converter.source, family, weights, ())
    layers = {within_layers(family.fused_group(weight.module)) for weight in weights}
    names = [entry for entry in entries if method and PLAIN_NAME.fullmatch(entry)]
    yield from set(entries).difference(names)
    yield from (name for name in names if within_layers(family.fused_group(name)) in layers)
    if names and any(
        Targeting(replace(modules, skipped=set(), others=set()), method, [ANY_LINEAR], names).list_faults()
    ):
        yield from names


def rules_of(manifest: Manifest, copy: Store | None) -> Rules:
    if manifest.rules == Rules.edition:
        return RecordedRules(manifest, copy)
    if manifest.rules not in EDITIONS:
        raise ConversionError(f"This version knows the rules 1 to {Rules.edition}, not {manifest.rules}. Update it.")
    return EDITIONS[manifest.rules]
