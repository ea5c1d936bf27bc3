"""Which weights are quantized, why each of the others is kept, and which of those a config must list."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence

from clef_fp8.base.errors import ConversionError
from clef_fp8.checkpoint.tensors import Tensor, is_stacked_experts, natural_key
from clef_fp8.families.layers import ALWAYS_KEPT, EMBEDDING, FUSED_GROUPS, LINEAR_EMBEDDING, MODULE_ORDER
from clef_fp8.families.names import TRANSFORMERS_NAMES, rename, rename_for_vllm

NOT_A_MATRIX, IS_EMBEDDING, IGNORED, UNKNOWN = "not a matrix", "embedding", "--ignore", "not a known projection"
FUSED_WITH_SKIPPED, SHAPE_MISMATCH = "fused with a kept weight", "does not fit"
GROUP_OF = {member: "/".join(group) for group in FUSED_GROUPS for member in group}
MODULE_RANK = {name: rank for rank, name in enumerate(MODULE_ORDER.split())}


def fused_group(module: str) -> str:
    """A name that the modules of one fused layer share. The experts of a layer are fused too."""
    layer, found, _ = module.partition(".experts.")
    if found:
        return f"{layer}.experts"
    parent, _, name = module.rpartition(".")
    return f"{parent}.{GROUP_OF[name]}" if name in GROUP_OF else module


def select_weights(
    tensors: Sequence[Tensor], ignored: set[str], why_not: Callable[[Tensor], str | None]
) -> dict[str, str]:
    """The reason for each tensor that is kept; the others are to be quantized. `why_not` judges the candidates."""
    kept, kept_groups = {}, set()
    for tensor in tensors:
        module = tensor.module
        if module in ignored:
            reason: str | None = IGNORED
        elif len(tensor.shape) != 2 or 0 in tensor.shape:
            reason = NOT_A_MATRIX
        elif EMBEDDING.search(module):
            reason = IS_EMBEDDING
        elif match := ALWAYS_KEPT.search(module):
            reason = str(match.lastgroup).replace("_", " ")
        else:
            reason = why_not(tensor) if tensor.is_weight else UNKNOWN
        if reason:
            kept[tensor.name] = reason
            if len(tensor.shape) == 2 and tensor.is_weight:
                kept_groups.add(fused_group(module))
    for tensor in tensors:
        if tensor.name not in kept and fused_group(tensor.module) in kept_groups:
            kept[tensor.name] = FUSED_WITH_SKIPPED
    return kept


def mismatch_reason(block: Sequence[int]) -> str:
    return f"{SHAPE_MISMATCH} {block[0]}×{block[1]} blocks"


def require_something_to_quantize(tensors: Sequence[Tensor], kept: Mapping[str, str], block: Sequence[int]) -> None:
    if len(kept) < len(tensors):
        return
    if mismatched := [tensor for tensor in tensors if kept[tensor.name] == mismatch_reason(block)]:
        side = math.gcd(128, *(length for tensor in mismatched for length in tensor.shape))
        raise ConversionError(
            f"No weight fits {block[0]}×{block[1]} blocks ({mismatched[0].name} is {list(mismatched[0].shape)}). "
            f"--block-size {side} {side} would fit."
        )
    counts = ", ".join(f"{reason}: {count}" for reason, count in Counter(kept.values()).most_common())
    raise ConversionError(f"Nothing would be quantized: every tensor is kept ({counts or 'there is none'}).")


def list_kept_linears(tensors: Iterable[Tensor], kept: Mapping[str, str]) -> set[str]:
    """Engines take every Linear that is not listed as quantized, so what may be one is listed, and a tied head too."""
    matrices = (tensor for tensor in tensors if tensor.name in kept and len(tensor.shape) == 2 and tensor.is_weight)
    linears = {tensor.module for tensor in matrices if not EMBEDDING.search(tensor.module)}
    # vLLM looks up w1, w2 and w3 experts under other names, and MiniMax's under another parent too.
    experts = {module.removesuffix(".w1") for module in linears if module.endswith(".experts.0.w1")}
    experts |= {expert.replace(".block_sparse_moe.", ".mlp.") for expert in experts}
    return {*linears, "lm_head", *(f"{expert}.{name}_proj" for expert in experts for name in ("gate", "up", "down"))}


def list_for_engines(linears: set[str], kept: Sequence[Tensor], model_type: object) -> set[str]:
    """The kept Linears and experts under every name by which an engine asks for them."""
    layers = {module.partition(".experts.")[0] for module in linears if ".experts." in module}
    layers |= {stack.module.rpartition(".")[0].removesuffix(".experts") for stack in filter(is_stacked_experts, kept)}
    # transformers asks for a layer's experts as a whole, and vLLM for three matrices of the first.
    members = ("", ".0.gate_proj", ".0.up_proj", ".0.down_proj")
    names = linears | {f"{layer}.experts{member}" for layer in layers for member in members}
    names |= {tensor.module for tensor in kept if LINEAR_EMBEDDING.search(tensor.name) and len(tensor.shape) == 2}
    in_vllm = rename_for_vllm(names, model_type, (tensor.name for tensor in kept))
    return names | rename(names, TRANSFORMERS_NAMES, model_type) | in_vllm


def in_module_order(modules: Iterable[str]) -> list[str]:
    return sorted(modules, key=lambda module: (natural_key(module, MODULE_RANK), module))
