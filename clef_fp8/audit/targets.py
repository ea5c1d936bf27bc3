"""Whether a loader would take for quantized just those modules that are. Engines seldom say when it is otherwise."""

import fnmatch
import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from clef_fp8.designer import list_tied_heads
from clef_fp8.engine.options import require_patterns
from clef_fp8.engine.patterns import match_apart
from clef_fp8.engine.report import some_of
from clef_fp8.engine.selection import is_stacked_experts, leaf
from clef_fp8.engine.source import Source
from clef_fp8.engine.tensors import Tensor
from clef_fp8.models.architectures import Architecture
from clef_fp8.models.layers import EMBEDDING
from clef_fp8.models.linears import TIED_HEADS, is_linear
from clef_fp8.models.names import TRANSFORMERS_NAMES, VLLM_NAMES, rename

FUSED_NAMES = {
    "q_proj": "qkv_proj", "k_proj": "qkv_proj", "v_proj": "qkv_proj", "gate_proj": "gate_up_proj",
    "up_proj": "gate_up_proj", "in_proj_qkv": "in_proj_qkvz", "in_proj_z": "in_proj_qkvz",
}  # fmt: skip
# We keep these, and others need not.
OTHER_LINEARS = {"in_proj_a", "in_proj_b", "in_proj_ba", "qkv", "proj", "linear_fc1", "linear_fc2"}
OTHER_LINEARS |= {"per_layer_model_projection"}
HEADS = {"lm_head", *map(leaf, TIED_HEADS.values())} - {"out_proj"}
ROUTER = re.compile(r"(^|\.)(router|gate|shared_expert_gate)($|\.)")
CLASS_NAME = re.compile(r"[A-Z]\w*")


def match_names(patterns: Sequence[str], names: Collection[str]) -> set[str]:
    """As compressed-tensors does, in transformers and in vLLM."""
    require_patterns(patterns, "In the quantization_config,")
    expressions = [pattern.removeprefix("re:") for pattern in patterns if pattern.startswith("re:")]
    return set(patterns).intersection(names).union(*match_apart(expressions, names))


def match_loosely(patterns: Sequence[str], names: Collection[str]) -> set[str]:
    """As transformers does in the fp8 format. vLLM takes whole names only, which this finds too."""
    require_patterns(patterns, "In the quantization_config,")
    endings = tuple(patterns)
    return {name for name in names if name.endswith(endings)} | match_names([f"re:{each}" for each in patterns], names)


def match_globs(patterns: Sequence[str], names: Collection[str]) -> set[str]:
    """As vLLM does in ModelOpt's format, where an entry may also be any part of a name."""
    require_patterns(patterns, "In the quantization_config,")
    return {name for each in patterns for name in names if each in name or fnmatch.fnmatchcase(name, each)}


def within_layers(module: str) -> str:
    """From the first number on: what is left of a name when an engine changes its prefix."""
    match = re.search(r"\.\d+\..*", module)
    return match[0] if match else module


@dataclass(frozen=True)
class Modules:
    """Each with the names under which engines may look for it."""

    quantized: Mapping[str, set[str]]
    kept: Mapping[str, set[str]]  # those that may be Linears
    never_decoded: Sequence[str]  # quantized, though engines would take their codes for the weights
    unknown: Sequence[str]  # quantized, and not known to be Linears
    embeddings: Sequence[str]  # which are plain

    @property
    def names(self) -> set[str]:
        return {name for names in (*self.quantized.values(), *self.kept.values()) for name in names}

    def wrongly_ignored(self, listed: Sequence[str], ignored: set[str]) -> Iterator[str]:
        """`ignored` is all that the entries of `listed` match."""
        strays = {within_layers(entry) for entry in set(listed) - self.names if not entry.startswith("re:")}
        wrong = [name for name, names in self.quantized.items() if names & ignored or within_layers(name) in strays]
        if wrong:
            yield f"its list of kept modules covers quantized ones: {some_of(sorted(wrong), 3)}"
        if classes := [entry for entry in listed if CLASS_NAME.fullmatch(entry) and entry not in self.kept]:
            yield f"its list of kept modules names the class {classes[0]}, which may cover quantized ones"

    def wrongly_targeted(self, targeted: set[str], ignored: set[str]) -> Iterator[str]:
        if wrong := [name for name, names in self.kept.items() if names & targeted and not names & ignored]:
            yield f"a loader would take plain modules for quantized: {some_of(sorted(wrong), 3)}"


def list_modules(copy: Source, model: Architecture, quantized: Iterable[Tensor], kept: Collection[Tensor]) -> Modules:
    model_type = copy.config.get("model_type")

    def names_of(module: str, *more: str) -> set[str]:
        names = {module, *more}
        return names | rename(names, TRANSFORMERS_NAMES, model_type) | rename(names, VLLM_NAMES, model_type)

    def as_a_whole(module: str) -> Iterator[str]:
        parent, _, name = module.rpartition(".")
        if ".experts." in module:
            yield f"{module.partition('.experts.')[0]}.experts"
        elif name in FUSED_NAMES:
            yield f"{parent}.{FUSED_NAMES[name]}"

    def is_decoded(module: str) -> bool | None:
        name = leaf(module)
        if EMBEDDING.search(module) or ROUTER.search(module):
            return False
        return name in model.linears or name in OTHER_LINEARS | HEADS or is_linear(name, model_type)

    coded = {weight.module: names_of(weight.module, *as_a_whole(weight.module)) for weight in quantized}
    matrices = (tensor.module for tensor in kept if len(tensor.shape) == 2 and tensor.is_weight)
    linears = {
        name for name in matrices if not EMBEDDING.search(name) and is_linear(leaf(name), model_type) is not False
    }
    linears = {name for name in linears if leaf(name) != "relative_attention_bias"}  # T5's is an embedding
    linears |= list_tied_heads(copy) | model.tied_heads
    if re.search("None|CausalLM|ConditionalGeneration|LMHead", str(copy.config.get("architectures"))):
        heads = (module for module in (*coded, *linears) if leaf(module) in HEADS)
        linears.add(next(heads, "lm_head"))  # a tied head is not stored
    plain = {module: names_of(module) for module in linears - coded.keys()}
    for stack in filter(is_stacked_experts, kept):
        experts = f"{stack.module.rpartition('.')[0].removesuffix('.experts')}.experts"
        plain[experts] = names_of(experts, f"{experts}.0.gate_proj")
    embeddings = [tensor.module for tensor in kept if EMBEDDING.search(tensor.module)]
    never_decoded, unknown = (sorted(name for name in coded if is_decoded(name) is each) for each in (False, None))
    return Modules(coded, plain, never_decoded, unknown, embeddings)
