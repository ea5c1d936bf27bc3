"""Whether each engine would take for quantized just those modules that are. They seldom say when it is otherwise."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence

from clef_fp8.base.log import printable, some_of
from clef_fp8.base.options import require_patterns
from clef_fp8.base.warnings import VERSIONS
from clef_fp8.checkpoint.patterns import match_each
from clef_fp8.checkpoint.quantization import COMPRESSED, FP8
from clef_fp8.families.mappers import VLLM_CLASSES, within_layers
from clef_fp8.formats.targeting import ANY_LINEAR
from clef_fp8.prove.audit.config.modules import Modules
from clef_fp8.prove.audit.config.readers import Reader, list_readers

CLASS_NAME = re.compile(r"[A-Z]\w*")
# Even where no Linear is renamed, experts may be, and an expression can turn on the name of any other module.
OPEN_TO_RENAMING = re.compile(r"block_sparse_moe|[(\[{|]")
# vLLM matches with the regex module, which reads other syntax, such as [[:alpha:]] or {e<=1}, otherwise than re.
COMMON_SYNTAX = re.compile(
    r"""re:(?: [\w.*+?|^$)-] | \((?:\?:|\?<?[=!]|(?!\?)) | \\[-._AbdDsSwWZ]
    | \{\d+(?:,\d*)?} | \[\^?[\w.\\-]+(?<!\\)] )*+""",
    re.VERBOSE | re.ASCII,
)


class Targeting:
    """What the engines make of one config's lists."""

    def __init__(self, modules: Modules, method: str | None, targets: Sequence[str], listed: Sequence[str]) -> None:
        require_patterns(listed, "In the quantization_config,")
        self.modules, self.method, self.targets, self.listed = modules, method, targets, listed
        self.readers = list(list_readers(modules, method))
        self.chosen: dict[str, set[str]] = defaultdict(set)  # a quantized module's targets, in any engine
        self.wrong: dict[tuple[str, str], dict[str, set[str]]] = defaultdict(dict)  # each version's misread modules
        for reader in self.readers:
            for (module, names, *_), is_ignored, target in reader.resolve(targets, listed):
                if module not in modules.quantized:
                    if target and not is_ignored:
                        self.add(reader, "{} would take unquantized modules as quantized:", names[0] or module)
                elif is_ignored:
                    self.add(reader, "in {}, its ignore list covers quantized ones:", module)
                elif target:
                    self.chosen[module].add(target)
                else:
                    self.add(reader, "in {}, none of its groups targets", module)

    def add(self, reader: Reader, fault: str, module: str) -> None:
        self.wrong[reader.engine, fault].setdefault(reader.version, set()).add(module)

    def list_faults(self) -> Iterator[str]:
        for (engine, fault), found in self.wrong.items():
            who = engine if len(found) == len(VERSIONS[engine]) else f"{engine} {min(found)}"
            yield f"{fault.format(who)} {some_of(sorted(set().union(*found.values())), 3)}"
        yield from map(printable, self.list_doubts())

    def list_doubts(self) -> Iterator[str]:
        """Entries that could reach a module under a name or by a class that is not known here."""
        modules, family, listed = self.modules, self.modules.family, self.listed
        tensors = modules.source.tensors
        known = family.with_engine_names(family.with_expert_names(modules.linears), (), list(tensors.values()))
        known = known.union(*(reader.names for reader in self.readers))
        strays = {within_layers(entry) for entry in set(listed) - known if not entry.startswith("re:")}
        as_stored = match_each(listed, modules.quantized)  # as other engines may take it
        if covered := [name for name in modules.quantized if name in as_stored or within_layers(name) in strays]:
            yield f"its ignore list covers quantized ones under some name: {some_of(sorted(covered), 3)}"
        if classes := [entry for entry in listed if CLASS_NAME.fullmatch(entry) and entry not in modules.skipped]:
            yield f"its ignore list names the class {classes[0]}, which may cover quantized ones"
        if self.method == FP8:
            for entry in self.find_unknown({*known, *tensors, "lm_head"}):
                yield f"its ignore list has {entry:.80}, which may match otherwise once it is renamed"
        if self.method != COMPRESSED:
            return
        for entry in (*self.targets, *listed):
            if entry.startswith("re:") and not COMMON_SYNTAX.fullmatch(entry):
                yield f"its expression {entry:.80} has syntax that the engines may not read alike"
        expressions = {target for target in self.targets if target.startswith("re:")}
        if unknown := set(self.targets) - expressions - known - {ANY_LINEAR}:
            yield f"it targets {min(unknown)}, which is no Linear of the copy"
        in_vllm = VLLM_CLASSES.union(*(each.classes for each in family.vllm_layers.values()))
        parts = {target.lower() for target in self.targets if target != ANY_LINEAR}  # of a class's name will do
        containing = (name for name in in_vllm if any(part in name.lower() for part in parts))
        if classes := [*match_each(expressions, in_vllm), *containing]:
            yield f"in vLLM, one of its groups targets the class {min(classes)}"

    def find_unknown(self, names: Iterable[str]) -> Iterator[str]:
        """Entries with a part that no name has. transformers' renaming could make any name of one."""
        is_renamed = self.modules.family.in_transformers(self.modules.quantized) != self.modules.quantized
        known = {part for name in names for part in name.split(".")} | {""}
        for entry in self.listed:
            unknown = {part.strip("*") for part in entry.split(".") if not part.isdecimal()} - known
            if unknown and (is_renamed or OPEN_TO_RENAMING.search(entry)):
                yield entry

    def find_fused_unlike(self, schemes: Mapping[str, object]) -> Iterator[str]:
        """`schemes` has those of the quantized modules."""
        family, linears, kinds = self.modules.family, self.modules.linears, defaultdict(set)
        members = {(family.fused_group(module), module) for module in linears}
        members |= {(family.joined_group(module), module) for module in schemes}
        lookups = (each for reader in self.readers for each in reader.lookups if each.module in linears)
        members |= {(each.fused, each.module) for each in lookups if each.fused}
        for layer, module in members:
            kinds[layer].add(schemes.get(module))
        if mixed := [layer for layer, found in kinds.items() if len(found) > 1]:
            yield f"vLLM runs as one layer modules that are not quantized alike: {some_of(sorted(mixed), 3)}"
