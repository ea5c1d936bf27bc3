"""How each version of each engine reads a config's targets and ignore list. The names are learned from the engines."""

import fnmatch
import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar, NamedTuple

from clef_fp8.base.warnings import TRANSFORMERS, VERSIONS, VLLM
from clef_fp8.checkpoint.patterns import match_each
from clef_fp8.checkpoint.quantization import COMPRESSED, FP8, MODELOPT
from clef_fp8.checkpoint.tensors import leaf
from clef_fp8.families.doubts import name_kind
from clef_fp8.families.family import rename_prefix
from clef_fp8.families.heads import HEADS
from clef_fp8.families.mappers import VllmNames, apply_renamings, map_expression, map_module, map_name, with_values
from clef_fp8.formats.targeting import ANY_LINEAR, FUSED_NAMES, choose_in_transformers, choose_in_vllm
from clef_fp8.prove.audit.config.modules import ROUTER, Modules, has_head

EXPERT_MATRICES = "gate_proj", "up_proj", "down_proj", "w1", "w2", "w3"
NEVER_IN_MODELOPT = "vision_tower", "vision_model", "vit_large_projector"  # vLLM skips these, listed or not


class Lookup(NamedTuple):
    """An engine asks a list for a module."""

    module: str
    names: Sequence[str]  # any will do
    fused: str | None = None  # the layer or stack that it is part of. This comes first, but not everywhere.
    is_linear: bool = True


@dataclass(frozen=True)
class Reader:
    engine: ClassVar[str]
    version: str
    method: str | None
    modules: Modules

    def look_up(self, module: str) -> Iterable[Lookup]:
        """Several where the name is not certain, and then each must come out right."""
        raise NotImplementedError

    def rename(self, entry: str) -> str:
        return entry

    def name_router(self, module: str) -> list[str]:
        """One that this engine never quantizes may be listed as it is stored, or as transformers has it."""
        by_version = self.modules.family.renamings.values()
        return [module, *(apply_renamings(each, f"{module}.weight").removesuffix(".weight") for each in by_version)]

    def read_ignored(self, entry: str) -> Iterable[str]:
        """What the entry reaches, as names and `re:` expressions."""
        raise NotImplementedError

    def choose(self, targets: Collection[str], order: Mapping[str, int]) -> str:
        raise NotImplementedError

    @property
    def class_outranks_members(self) -> bool:
        """Whether a fused layer gets the target `Linear` before one that names its members."""
        return False

    @cached_property
    def lookups(self) -> list[Lookup]:
        modules = self.modules.linears | self.modules.others if self.method == COMPRESSED else self.modules.linears
        return [each for module in modules for each in self.look_up(module)]

    @cached_property
    def names(self) -> set[str]:
        return {name for lookup in self.lookups for name in (*lookup.names, lookup.fused) if name is not None}

    def find_ignored(self, listed: Sequence[str]) -> set[str]:
        return set(match_each((pattern for entry in listed for pattern in self.read_ignored(entry)), self.names))

    def resolve(self, targets: Sequence[str], listed: Sequence[str]) -> Iterator[tuple[Lookup, bool, str | None]]:
        """Each look-up, whether it is ignored, and its target."""
        written = {self.rename(target): target for target in targets}  # of two that become one, the later counts
        order, ignored = {target: number for number, target in enumerate(written)}, self.find_ignored(listed)
        matches = match_each(written, self.names)
        skips_members = self.class_outranks_members and ANY_LINEAR in order
        for lookup in self.lookups:
            module, names, fused, is_linear = lookup
            own = () if skips_members and fused and is_linear else names
            found = (fused and matches.get(fused)) or {target for name in own for target in matches.get(name, ())}
            target = written.get(self.choose(found, order)) if found or is_linear else None
            is_ignored = not ignored.isdisjoint(names) or (fused in ignored and module in self.modules.quantized)
            yield lookup, is_ignored, target


class Transformers(Reader):
    engine = TRANSFORMERS

    @cached_property
    def lookups(self) -> list[Lookup]:
        usual, templates = super().lookups, self.modules.family.unstored_modules
        if not templates or self.method != COMPRESSED:
            return usual
        numbers = {part for name in self.modules.source.tensors for part in re.findall(r"\.(\d+)\.", name)[:1]} or {"0"}
        unstored = {name.replace("*", number) for name in templates for number in numbers}
        unstored -= {name for each in usual for name in each.names}
        return usual + [Lookup(name, [name], is_linear=False) for name in unstored]

    def look_up(self, module: str) -> Iterable[Lookup]:
        family, source = self.modules.family, self.modules.source
        layer, is_expert, member = f"{module}.".partition(".experts.")
        stored = {module}
        if is_expert and self.method == FP8:
            stored = {f"{layer}.experts"}
        elif is_expert and not member:
            stored.add(f"{module}.0.gate_proj")
        names = family.in_transformers(stored)
        is_kept = family.renamed_only_as_text or self.version in family.names_kept_in
        if is_kept or (module.startswith("layers.") and not has_head(source.config)):
            names = stored
        elif module.startswith("layers.") and source.is_sentence_transformer:
            names |= stored
        if is_expert and not is_kept:  # the tables have only Linears
            names |= set(map(self.rename_module, stored | names))
        elif self.method == FP8 and ROUTER.search(module):
            names = set(map(self.rename_module, names))
        if self.method == FP8 and module in self.modules.quantized and self.version not in family.renamings:
            names |= stored  # a part of which may be renamed as well
        # The head stays outside the inner model.
        names = {"lm_head" if name == "model.language_model.lm_head" else name for name in names}
        if module in self.modules.others:
            names |= {rename_prefix(module, family.saved_as)}
            return [Lookup(module, [name], is_linear=False) for name in names]
        if module in self.modules.skipped and name_kind(module) in family.own_routers:
            return [Lookup(module, [*self.name_router(module), *names])]
        return [Lookup(module, sorted(names))] if is_expert else [Lookup(module, [name]) for name in names]

    def rename_module(self, module: str, end: str = ".") -> str:
        return apply_renamings(self.modules.family.renamings.get(self.version, ()), module + end).removesuffix(end)

    def read_ignored(self, entry: str) -> Iterable[str]:
        """In the fp8 format an entry is renamed as a weight is. It is then an ending, or an expression for a start."""
        if self.method == COMPRESSED:
            return [entry]
        family, spellings = self.modules.family, {self.rename_module(entry, "" if self.version == "5.12" else ".")}
        if self.version not in family.renamings:  # as an expression, none can start with a repeat
            spellings |= {each.lstrip("*") or ".*" for each in family.in_transformers([entry])}
        ends = [""] if self.version == "5.12" or entry.endswith(".") else ["$", r"\."]
        return [*(f"re:.*{re.escape(it)}$" for it in spellings), *(f"re:{it}{end}" for it in spellings for end in ends)]

    def choose(self, targets: Collection[str], order: Mapping[str, int]) -> str:
        return choose_in_transformers(targets)


@dataclass(frozen=True)
class Vllm(Reader):
    engine = VLLM
    learned: VllmNames
    rule_count: int  # it looks up only the layers that are built with this many

    @property
    def class_outranks_members(self) -> bool:
        return self.version == "0.22"

    @cached_property
    def layers(self) -> set[str]:
        return {match[0] for name in self.modules.source.tensors if (match := re.search(r"layers\.\d+", name))}

    def name_layer(self, module: str) -> set[str]:
        """The converter's table serves where nothing was learned, or the layers are numbered anew."""
        family, rules = self.modules.family, self.learned.rules
        if not family.vllm_versions or (family.numbers_mixers_last and ".mamba." in module):
            names = {map_name(rules, name) for name in family.in_vllm([module], self.layers)}
        else:
            names = {rename_prefix(map_module(rules, module), self.learned.prefixes)}
        return {each for each in names if self.learned.towers.get(each.split(".")[0], len(rules)) == self.rule_count}

    def look_up(self, module: str) -> Iterator[Lookup]:
        is_linear = module not in self.modules.others and (leaf(module) not in HEADS or self.method == MODELOPT)
        if ".experts." in f"{module}." and is_linear:
            yield from self.look_up_experts(module)
            return
        if self.learned.skips_routers and ROUTER.search(module) and module in self.modules.skipped:
            # Not all formats were asked, so it must still be listed.
            listed = list(map(self.rename, self.name_router(module)))
            yield from (Lookup(module, [name, *listed]) for name in self.name_layer(module))
            return
        if leaf(module) in HEADS and self.rule_count == len(self.learned.rules):
            yield from (Lookup(module, [name], is_linear=is_linear) for name in self.learned.heads)
        # Any one member names the algorithm of a ModelOpt layer.
        is_enough = self.method == MODELOPT and module in self.modules.quantized
        unstored = set() if is_enough else with_values([module]) - self.modules.linears - {module}
        for name in set().union(*map(self.name_layer, [module, *unstored])):
            parent, _, own = name.rpartition(".")
            for layer in self.learned.fused.get(own, [FUSED_NAMES.get(own, own)]):
                fused = f"{parent}.{layer}" if layer != own else None
                yield Lookup(module, [name, fused] if fused and self.method == MODELOPT else [name], fused, is_linear)
            if module in self.modules.quantized:  # if it is stored fused, the usual members may be asked for
                yield from (
                    Lookup(module, [f"{parent}.{each}"], name) for each in FUSED_NAMES if FUSED_NAMES[each] == own
                )

    def look_up_experts(self, module: str) -> Iterator[Lookup]:
        """In compressed-tensors' format it asks for the first expert's matrices, and then for stacks."""
        layer, modules = f"{module}.".partition(".experts.")[0], self.modules
        stored = [each for each in EXPERT_MATRICES if f"{layer}.experts.0.{each}" in modules.linears]
        matrices = stored if stored and self.version != "0.22" else EXPERT_MATRICES[:3]
        for experts in self.name_layer(f"{layer}.experts"):
            if self.method != COMPRESSED:
                yield Lookup(module, [experts])
                continue
            yield from (Lookup(module, [f"{experts}.0.{each}"]) for each in matrices)
            for stack in ("gate_up_proj", "w13", *matrices) if module in modules.skipped else ():
                yield Lookup(module, [f"{experts}.0.{matrices[-1]}"], f"{experts}.{stack}", is_linear=False)

    def rename(self, entry: str) -> str:
        rules = self.learned.rules[: self.rule_count]
        if self.method == COMPRESSED and entry.startswith("re:"):
            return entry if self.version == "0.22" else f"re:{map_expression(rules, entry.removeprefix('re:'))}"
        return map_name(rules, entry) if "." in entry or (self.method != COMPRESSED and entry != ANY_LINEAR) else entry

    def read_ignored(self, entry: str) -> Iterable[str]:
        """In ModelOpt's format an entry is a glob or any part of a name. A mapper takes x* for x and x.*."""
        if self.method != MODELOPT:
            return [] if self.method == FP8 and entry.startswith("re:") else [self.rename(entry)]
        is_split = self.learned.has_mapper and re.fullmatch(r".*[^.]\*", entry, re.DOTALL)
        stems = [entry[:-1], f"{entry[:-1]}.*"] if is_split else [entry]
        return [pattern for stem in stems for pattern in read_glob(self.rename(stem))]

    def find_ignored(self, listed: Sequence[str]) -> set[str]:
        ignored = super().find_ignored(listed)
        if self.method != COMPRESSED:  # the name of experts, or of shared ones, need only be a part of an entry
            entries = "\n".join(entry for entry in map(self.rename, listed) if "experts" in entry)
            alone = {name for each in self.lookups for name in each.names if not each.fused and "experts" in name}
            ignored |= {name for name in alone if name in entries}
        if self.method == MODELOPT and self.version == "0.22":  # a member of a fused layer must be spelled out
            members = {each.names[0] for each in self.lookups if each.fused}
            ignored -= members.difference(map(self.rename, listed))
        if self.method == MODELOPT:
            ignored |= {name for name in self.names if any(part in name for part in NEVER_IN_MODELOPT)}
        return ignored

    def choose(self, targets: Collection[str], order: Mapping[str, int]) -> str:
        return choose_in_vllm(targets, order)


def read_glob(glob: str) -> Iterator[str]:
    """As simple as they can be, since those are matched in linear time."""
    yield "re:" + ".*".join(map(re.escape, glob.split("*"))) + "$" if "*" in glob else f"re:.*{re.escape(glob)}"
    if "?" in glob or "[" in glob:
        yield f"re:{fnmatch.translate(glob)}"


def list_readers(modules: Modules, method: str | None) -> Iterator[Reader]:
    for version in VERSIONS[TRANSFORMERS] if method != MODELOPT else ():  # it does not read that format
        yield Transformers(version, method, modules)
    for version in modules.family.vllm_versions or VERSIONS[VLLM]:
        learned = modules.family.find_vllm_names(version, method)
        for rule_count in {len(learned.rules), *learned.towers.values()}:
            yield Vllm(version, method, modules, learned, rule_count)
