"""Which of a copy's modules an engine may quantize, from the names of its tensors."""

import re
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property

from clef_fp8.base.jsonfile import Json
from clef_fp8.checkpoint.source import Source
from clef_fp8.checkpoint.tensors import Tensor, is_expert_stack, leaf
from clef_fp8.families.family import Family
from clef_fp8.families.heads import HEADS, is_embedding, may_be_tied

# We skip these, and others need not.
OTHER_LINEARS = {"in_proj_a", "in_proj_b", "in_proj_ba", "qkv", "proj", "linear_fc1", "linear_fc2"}
OTHER_LINEARS |= {"per_layer_model_projection"}
CLASSES_WITH_HEAD = ("CausalLM", "ConditionalGeneration", "LMHead")
ROUTER = re.compile(r"(^|\.)(router|gate|shared_expert_gate)($|\.)")


@dataclass(frozen=True)
class Modules:
    quantized: set[str]
    skipped: set[str]  # those that may be Linears, and layers' stacks of experts
    never_decoded: Sequence[str]  # quantized, though engines would take their quantized values for the weights
    unknown: Sequence[str]  # quantized, and not known to be Linears
    others: set[str]  # no Linears, though transformers would quantize them if they were targeted
    family: Family
    source: Source

    @cached_property
    def linears(self) -> set[str]:
        return self.quantized | self.skipped


def has_head(config: Json) -> bool:
    """A config that names no class is taken for a language model's."""
    classes = config.get("architectures")
    return not classes or any(word in str(classes) for word in CLASSES_WITH_HEAD)


def list_modules(copy: Source, family: Family, weights: Iterable[Tensor], skipped: Collection[Tensor]) -> Modules:
    def is_decoded(module: str) -> bool | None:
        if is_embedding(module) or ROUTER.search(module):
            return False
        return leaf(module) in OTHER_LINEARS | HEADS or family.is_linear(module)

    quantized = {weight.module for weight in weights}
    matrices = (tensor.module for tensor in skipped if len(tensor.shape) == 2 and tensor.is_weight)
    linears = {name for name in matrices if not is_embedding(name) and family.is_linear(name) is not False}
    linears |= {each.module for each in skipped if len(each.shape) == 2 and family.linear_embeddings.search(each.name)}
    linears |= family.list_tied_heads(copy.tensors)
    heads = {module for module in quantized | linears if leaf(module) in HEADS}
    if may_be_tied(copy.config):  # a draft layer or a tower may have a head's name too
        heads = {
            each for each in heads if each in family.tied_heads or "lm_head" in {each, *family.in_transformers([each])}
        }
    if has_head(copy.config) and not heads:
        linears.add("lm_head")  # a tied head is not stored
    for stack in filter(is_expert_stack, skipped):
        linears.add(f"{stack.module.rpartition('.')[0].removesuffix('.experts')}.experts")
    others = {tensor.module for tensor in skipped if tensor.is_weight and not is_expert_stack(tensor)}
    others |= {match[0] for name in copy.tensors if (match := re.match(r".*(attn|attention)(?=\.)", name))}
    never_decoded, unknown = (sorted(name for name in quantized if is_decoded(name) is each) for each in (False, None))
    return Modules(quantized, linears - quantized, never_decoded, unknown, others - linears - quantized, family, copy)
