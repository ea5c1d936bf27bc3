"""Whether each engine would take for quantized just those modules that are. They seldom say when it is otherwise."""

import fnmatch
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, TypeAlias

from clef_fp8.base.jsonfile import Json
from clef_fp8.base.log import some_of
from clef_fp8.base.options import require_patterns
from clef_fp8.base.warnings import TRANSFORMERS, VLLM
from clef_fp8.checkpoint.patterns import match_each
from clef_fp8.checkpoint.quantization import COMPRESSED, FP8
from clef_fp8.checkpoint.source import Source
from clef_fp8.checkpoint.tensors import Tensor, is_expert_stack, leaf
from clef_fp8.families.family import Family
from clef_fp8.families.modules import rename
from clef_fp8.families.table import IN_EVERY_ENGINE, ORDINARY
from clef_fp8.formats.targeting import ANY_LINEAR, choose_in_transformers, choose_in_vllm, name_fused_layer

# We skip these, and others need not.
OTHER_LINEARS = {"in_proj_a", "in_proj_b", "in_proj_ba", "qkv", "proj", "linear_fc1", "linear_fc2"}
OTHER_LINEARS |= {"per_layer_model_projection"}
# Our own copies list these with the skipped Linears.
OTHER_EMBEDDINGS = {"embed", "embed_in", "relative_attention_bias"}
HEADS = {"lm_head", "output_projection", "proj_out", "embed_out"}
CLASSES_WITH_HEAD = ("CausalLM", "ConditionalGeneration", "LMHead")
ROUTER = re.compile(r"(^|\.)(router|gate|shared_expert_gate)($|\.)")
CLASS_NAME = re.compile(r"[A-Z]\w*")
# Even where no Linear is renamed, experts may be, and an expression can turn on the name of any other module.
OPEN_TO_RENAMING = re.compile(r"block_sparse_moe|[(\[{|]")

Matcher: TypeAlias = Callable[[Sequence[str], Collection[str]], set[str]]


def match_names(patterns: Sequence[str], names: Collection[str]) -> set[str]:
    """As compressed-tensors does, in transformers and in vLLM."""
    return set(match_each(patterns, names))


def match_whole(patterns: Sequence[str], names: Collection[str]) -> set[str]:
    return set(patterns).intersection(names)


def match_in_vllm(patterns: Sequence[str], names: Collection[str]) -> set[str]:
    """In the fp8 format. The name of a layer's experts, or of shared ones, need only be a part of an entry."""
    entries = "\n".join(each for each in patterns if "experts" in each)
    layers = (name for name in names if "experts" in name and not re.search(r"experts\.\d", name))
    return match_whole(patterns, names) | {name for name in layers if name in entries}


def match_loosely(patterns: Sequence[str], names: Collection[str]) -> set[str]:
    """As transformers does in the fp8 format."""
    endings = [f"re:.*{re.escape(each)}$" for each in patterns]
    return match_names([*endings, *(f"re:{each}" for each in patterns)], names)


def match_in_either(patterns: Sequence[str], names: Collection[str]) -> set[str]:
    return match_loosely(patterns, names) | match_in_vllm(patterns, names)


def match_globs(patterns: Sequence[str], names: Collection[str]) -> set[str]:
    """As vLLM does in ModelOpt's format, where an entry may also be any part of a name."""
    stems = [each[:-1] for each in patterns if re.fullmatch(r".*[^.]\*", each, re.DOTALL)]
    patterns = [*patterns, *stems]  # it reads x* as x too
    parts = [f"re:.*{re.escape(each)}" for each in patterns if "*" not in each]
    starred = ["re:" + ".*".join(map(re.escape, each.split("*"))) + "$" for each in patterns if "*" in each]
    others = [f"re:{fnmatch.translate(each)}" for each in patterns if "?" in each or "[" in each]
    return match_names([*parts, *starred, *others], names) | match_in_vllm(patterns, names)


def within_layers(module: str) -> str:
    """From the first number on: what is left of a name when an engine changes its prefix."""
    match = re.search(r"\.\d+\..*", module)
    return match[0] if match else module


def is_embedding(module: str) -> bool:
    return bool(ORDINARY.embeddings.search(module)) or leaf(module) in OTHER_EMBEDDINGS


def has_head(config: Json) -> bool:
    """A config that names no class is taken for a language model's."""
    classes = config.get("architectures")
    return not classes or any(word in str(classes) for word in CLASSES_WITH_HEAD)


class Names(NamedTuple):
    """Under which the engines look for one module."""

    in_transformers: set[str]
    in_vllm: set[str]
    mapped: set[str]  # vLLM translates an entry that is just one of these, but 0.22 no expression
    others: set[str]  # which may reach it, though nothing can rely on that
    fused: set[str]  # vLLM's for the layer that it is part of, which come first


class Found(NamedTuple):
    """The modules that one of a config's lists reaches."""

    by_engine: Mapping[str, set[str]]
    by_any_name: set[str]


@dataclass(frozen=True)
class Modules:
    quantized: Mapping[str, Names]
    skipped: Mapping[str, Names]  # those that may be Linears
    never_decoded: Sequence[str]  # quantized, though engines would take their quantized values for the weights
    unknown: Sequence[str]  # quantized, and not known to be Linears
    others: set[str]  # no Linears, though transformers would quantize them if they were targeted
    family: Family
    tensors: Collection[str]

    @cached_property
    def all(self) -> dict[str, Names]:
        return {**self.quantized, **self.skipped}

    @cached_property
    def names(self) -> set[str]:
        return {name for names in self.all.values() for kind in names for name in kind}

    @property
    def unquantized_heads(self) -> set[str]:
        """To vLLM a head is no Linear, so it need not be listed."""
        return {module for module in self.skipped if "lm_head" in module}

    def find_targeted_heads(self, targets: Sequence[str], listed: Sequence[str]) -> Iterator[str]:
        """Unquantized ones that a name or an expression reaches. vLLM moves many, and leaves lm_head untranslated."""
        for module in self.unquantized_heads:
            names = set().union(*self.skipped[module], {"language_model.lm_head"})
            if match_names(targets, names) and names - match_names(listed, names):
                yield module

    def find(self, listed: Sequence[str], match: Matcher) -> Found:
        require_patterns(listed, "In the quantization_config,")
        matched, entries, modules = match(listed, self.names), set(listed), self.all.items()
        by_engine = {
            TRANSFORMERS: {module for module, names in modules if names.in_transformers & matched},
            VLLM: {module for module, names in modules if names.in_vllm & matched or names.mapped & entries},
        }
        return Found(by_engine, {module for module, names in modules if any(kind & matched for kind in names)})

    def find_in_fp8(self, listed: Sequence[str]) -> Found:
        """transformers renames an entry as it would a module, and then takes it for an expression."""
        return self.find([*listed, *self.family.in_transformers(listed)], match_in_either)

    def find_in_modelopt(self, layers: Collection[str]) -> set[str]:
        """vLLM gives experts that have no entry the algorithm of any other module under their parent."""
        parents = {key[: dot.start()] for key in layers for dot in re.finditer(r"\.", key)}
        experts = {name for name in self.skipped if ".experts" in name and name.partition(".experts")[0] in parents}
        return self.find(list(layers), match_whole).by_any_name | experts

    def choose(self, targets: Sequence[str]) -> Iterator[tuple[str, str, str | None]]:
        """Each quantized module, with its target in transformers and in vLLM. Twice if vLLM's versions differ."""
        matches, order = match_each(targets, self.names), {target: number for number, target in enumerate(targets)}

        def matching(names: set[str]) -> set[str]:
            return {target for name in names for target in matches.get(name, ())}

        for module, names in self.quantized.items():
            fused, in_transformers = matching(names.fused), choose_in_transformers(matching(names.in_transformers))
            in_vllm = fused or matching(names.in_vllm) | (order.keys() & names.mapped)
            first = choose_in_vllm(in_vllm, order)
            is_missed = first == ANY_LINEAR and "lm_head" in module
            yield module, in_transformers, None if is_missed else first
            if fused:
                continue
            # 0.36 renames the words in an expression, which may then match as it did another name of the module.
            renamed = {target for kind in names for target in matching(kind) if target.startswith("re:")}
            if (other := choose_in_vllm(in_vllm | renamed, order)) != first:
                yield module, in_transformers, other

    def fused_unlike(self, schemes: Mapping[str, object]) -> Iterator[str]:
        """`schemes` has those of the quantized modules."""
        kinds = defaultdict(set)
        for module in self.all:
            kinds[self.family.fused_group(module)].add(schemes.get(module))
        if mixed := [layer for layer, found in kinds.items() if len(found) > 1]:
            yield f"vLLM runs as one layer modules that are not quantized alike: {some_of(sorted(mixed), 3)}"

    def wrongly_ignored(self, listed: Sequence[str], ignored: Found) -> Iterator[str]:
        strays = {within_layers(entry) for entry in set(listed) - self.names if not entry.startswith("re:")}
        if wrong := [name for name in self.quantized if name in ignored.by_any_name or within_layers(name) in strays]:
            yield f"its ignore list covers quantized ones: {some_of(sorted(wrong), 3)}"
        if classes := [entry for entry in listed if CLASS_NAME.fullmatch(entry) and entry not in self.skipped]:
            yield f"its ignore list names the class {classes[0]}, which may cover quantized ones"

    def find_unknown(self, listed: Sequence[str]) -> Iterator[str]:
        """Entries of the fp8 format with a part that no name has. transformers' renaming could make any name of one."""
        is_renamed = self.family.in_transformers(self.quantized) != self.quantized.keys()
        known = {part for name in (*self.names, *self.tensors, "lm_head") for part in name.split(".")} | {""}
        for entry in listed:
            unknown = {part.strip("*") for part in entry.split(".") if not part.isdecimal()} - known
            if unknown and (is_renamed or OPEN_TO_RENAMING.search(entry)):
                yield entry

    def wrongly_targeted(self, engine: str, targeted: Iterable[str], ignored: set[str]) -> Iterator[str]:
        wrong = (self.skipped.keys() & targeted) - ignored
        if engine == TRANSFORMERS:  # as the list would have to spell them
            wrong = {min(self.skipped[module].in_transformers) for module in wrong}
        if wrong:
            yield f"{engine} would take unquantized modules as quantized: {some_of(sorted(wrong), 3)}"


def names_in_transformers(module: str, config: Json, family: Family) -> set[str]:
    """In the class that the config names. It may split a weight among several modules."""
    if family.renamed_only_as_text or (module.startswith("layers.") and not has_head(config)):
        return {module}
    # The head stays outside the inner model.
    return {"lm_head" if name == "model.language_model.lm_head" else name for name in family.in_transformers([module])}


def list_names(module: str, config: Json, family: Family, method: str | None, layers: Collection[str]) -> Names:
    """`module` may also be a stack of experts. `layers` are the names from which vLLM counts them."""
    layer, is_expert, member = f"{module}.".partition(".experts.")
    experts = {f"{layer}.experts"} if is_expert else set()
    matrices = {f"{module}.0.gate_proj" if is_expert and not member else module}
    fused = set() if is_expert else name_fused_layer(module)

    def for_transformers(modules: set[str]) -> set[str]:
        return {name for each in modules for name in names_in_transformers(each, config, family)}

    def for_vllm(modules: set[str]) -> set[str]:
        """Where the table only respells a prefix, as it does for every type, vLLM takes the stored name too."""
        renamed = family.in_vllm(modules, layers)
        return renamed | modules if renamed == rename(modules, IN_EVERY_ENGINE) else renamed

    in_transformers = for_transformers({module} | matrices)
    if not family.router_is_linear and ROUTER.search(module):  # so either name will do
        in_transformers.add(module)
    if method == FP8:  # it asks for experts as a whole, and translates the list's stored names
        in_transformers = (experts or matrices) | for_transformers(experts or matrices)
    asked = matrices | fused if method == COMPRESSED else matrices | fused | experts
    every = {module} | matrices | fused | experts
    every |= {f"{each}.0.{name}_proj" for each in experts for name in ("gate", "up", "down")}  # as vLLM asks
    every |= {name.replace(".block_sparse_moe.", ".mlp.") for name in every if is_expert}  # as `list_linears` has them
    others = every | family.in_transformers(every) | for_vllm(every)
    return Names(in_transformers, for_vllm(asked), for_vllm(for_transformers(asked)), others, for_vllm(fused))


def list_modules(
    copy: Source, family: Family, method: str | None, quantized: Iterable[Tensor], skipped: Collection[Tensor]
) -> Modules:
    layers = {match[0] for name in copy.tensors if (match := re.search(r"layers\.\d+", name))}

    def with_names(modules: Iterable[str]) -> dict[str, Names]:
        return {module: list_names(module, copy.config, family, method, layers) for module in modules}

    def is_decoded(module: str) -> bool | None:
        if is_embedding(module) or ROUTER.search(module):
            return False
        return leaf(module) in OTHER_LINEARS | HEADS or family.is_linear(module)

    qweight = {weight.module for weight in quantized}
    matrices = (tensor.module for tensor in skipped if len(tensor.shape) == 2 and tensor.is_weight)
    linears = {name for name in matrices if not is_embedding(name) and family.is_linear(name) is not False}
    linears |= family.list_tied_heads(copy.tensors)
    if has_head(copy.config) and not any(leaf(module) in HEADS for module in qweight | linears):
        linears.add("lm_head")  # a tied head is not stored
    for stack in filter(is_expert_stack, skipped):
        linears.add(f"{stack.module.rpartition('.')[0].removesuffix('.experts')}.experts")
    others = {tensor.module for tensor in skipped if tensor.is_weight and not is_expert_stack(tensor)} - linears
    others |= {match[0] for name in copy.tensors if (match := re.match(r".*(attn|attention)(?=\.)", name))}
    never_decoded, unknown = (sorted(name for name in qweight if is_decoded(name) is each) for each in (False, None))
    return Modules(
        with_names(qweight), with_names(linears - qweight), never_decoded, unknown, others, family, copy.tensors
    )
