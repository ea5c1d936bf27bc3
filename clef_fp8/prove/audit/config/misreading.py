"""Weights with the right values, stored in a way that an engine misreads."""

from collections.abc import Iterator
from dataclasses import replace

from clef_fp8.base.options import DEFAULT_BLOCK, Options
from clef_fp8.base.warnings import (
    ATTENTION_PASSED_OVER,
    CACHE_SHARED,
    EXPERT_SCALES_DROPPED,
    LAST_LINEAR_SKIPPED,
    MIX_MISREAD,
    MODELOPT_IGNORED,
    MX_INPUTS_ROUNDED,
    NAMES_UNKNOWN,
    NOT_AS_TEXT_MODEL,
    NOT_KNOWN_LINEARS,
    ODD_EXPERT_BLOCKS,
    PARTIAL_BLOCKS,
    RANDOM_EXPERTS,
    STACK_SCALES_DROPPED,
    STACKS_ONLY,
    STACKS_UNTRIED,
    TENSOR_SCALES_IGNORED,
    CopyWarning,
)
from clef_fp8.checkpoint.quantization import COMPRESSED, FP8, MODELOPT, ROW, TENSOR, Scheme
from clef_fp8.checkpoint.source import Source, find_quantization
from clef_fp8.checkpoint.tensors import Tensor, is_expert_stack, natural_key
from clef_fp8.families.doubts import list_doubts
from clef_fp8.families.dtypes import warn_of_dtype
from clef_fp8.families.family import Family
from clef_fp8.families.heads import pair_heads, warn_of_unlike_head
from clef_fp8.families.shared_cache import shares_cache
from clef_fp8.formats.fp8 import warn_of_kept_in_f32
from clef_fp8.formats.hardware import (
    list_dropping_experts,
    warn_of_latents,
    warn_of_oblong,
    warn_of_split_groups,
    warn_of_squares,
)
from clef_fp8.formats.reading import warn_of_dropped_settings
from clef_fp8.make.decide.limits import is_of_experts, without_repeats
from clef_fp8.prove.audit.config.description import (
    ATTENTION_IN_FP8,
    CACHE_IN_FP8,
    CACHE_SCALE,
    FP8_LISTS,
    UNQUANTIZED,
    Description,
)
from clef_fp8.prove.audit.config.modelopt import list_modelopt_limits
from clef_fp8.prove.audit.config.settings import layout_of
from clef_fp8.prove.audit.files.judge import read_ties
from clef_fp8.prove.audit.layout import Layout, QuantizedWeight


def list_experts_of(layout: Layout) -> list[Tensor]:
    quantized = (qweight.weight for qweight in layout.quantized.values())
    return list(filter(is_of_experts, (*quantized, *layout.unquantized.values())))


def find_stacks_left(layout: Layout) -> list[str]:
    """Those that are whole, where the copy has split others. vLLM reads all experts as it read the first."""
    experts = list_experts_of(layout)
    stacks = [tensor.name for tensor in experts if is_expert_stack(tensor)]
    has_split = any(not is_expert_stack(each) and each.name not in layout.original.tensors for each in experts)
    return stacks if has_split else []


def list_expert_limits(layout: Layout, family: Family) -> Iterator[CopyWarning]:
    experts = list_experts_of(layout)
    singles = [tensor for tensor in experts if not is_expert_stack(tensor)]
    quantized = [layout.quantized[tensor.name] for tensor in experts if tensor.name in layout.quantized]
    if any(name_scheme(each) == "fp8-block" and each.args.block != DEFAULT_BLOCK for each in quantized):
        yield ODD_EXPERT_BLOCKS
    if layout.method == COMPRESSED and quantized:
        args, *others = {qweight.args for qweight in layout.quantized.values()}
        is_packed = quantized[0].tensors[0].dtype == "I32"  # as only our schemes with groups are
        scheme = Scheme(COMPRESSED, "group" if is_packed else "channel", args)
        if others or not args.symmetric:
            yield EXPERT_SCALES_DROPPED
        elif versions := list_dropping_experts(scheme, family):
            yield replace(EXPERT_SCALES_DROPPED, versions=versions)
    elif singles and family.reads_only_stacks and not (layout.method == COMPRESSED and family.unstacks_compressed):
        yield STACKS_ONLY
    if layout.method == COMPRESSED and family.unstacks_compressed and len(singles) < len(experts):
        yield RANDOM_EXPERTS
    if layout.method == FP8 and any(is_expert_stack(qweight.weight) for qweight in quantized):
        yield from (STACK_SCALES_DROPPED, STACKS_UNTRIED)


def ends_in_partial_block(weight: Tensor, block: tuple[int, int]) -> bool:
    """transformers takes the size of a block from the shape of the scales."""
    return any(size > side and size % side for size, side in zip(weight.shape[-2:], block, strict=True))


def list_format_limits(layout: Layout, family: Family) -> Iterator[CopyWarning]:
    """What transformers loads wrongly with no error."""
    if layout.method == MODELOPT:
        yield MODELOPT_IGNORED
        return
    yield from list_expert_limits(layout, family)
    if layout.method == COMPRESSED and len({(each.args, layout_of(each)) for each in layout.quantized.values()}) > 1:
        yield MIX_MISREAD
    blocks = {qweight.weight: qweight.args.block for qweight in layout.quantized.values()}
    if layout.method == FP8 and TENSOR in blocks.values():
        yield TENSOR_SCALES_IGNORED
    elif layout.method == FP8:
        yield from warn_of_kept_in_f32(blocks)
    if ragged := [weight.name for weight, block in blocks.items() if ends_in_partial_block(weight, block)]:
        versions = PARTIAL_BLOCKS.versions if layout.method == FP8 else PARTIAL_BLOCKS.versions[:1]
        yield replace(PARTIAL_BLOCKS, versions=versions).about(ragged)


def name_scheme(qweight: QuantizedWeight) -> str:
    """One of ours that engines load as they do this weight."""
    values, scales = (tensor.dtype for tensor in qweight.tensors[:2])
    if scales == "U8":
        return f"MXFP{qweight.args.bits}"
    if values == "F8_E4M3":
        return "fp8-channel" if qweight.args.block in (ROW, TENSOR) else "fp8-block"
    return {"I8": "int8", "I32": "W4A16"}.get(values, "NVFP4A16")


def list_reordered_ties(layout: Layout, copy: Source) -> Iterator[tuple[Tensor, Tensor]]:
    """Tied heads and embeddings that vLLM loads in another order than the original's."""

    def list_in_order(*tensors: Tensor) -> list[str]:
        return [each.name for each in sorted(tensors, key=lambda each: (natural_key(each.file), each.name))]

    for pair in pair_heads(layout.unquantized.values()):
        before = [layout.original.tensors.get(each.name, each) for each in pair]
        if list_in_order(*pair) != list_in_order(*before) and True in read_ties(copy.config):
            yield pair


def warn_of_mx_inputs(description: Description) -> Iterator[CopyWarning]:
    """For a caller that measures the copy as its config declares it."""
    schemes = set(map(name_scheme, description.layout.quantized.values()))
    if schemes & {"MXFP4", "MXFP8"} and UNQUANTIZED in description.activations:
        yield MX_INPUTS_ROUNDED


def list_misreadings(description: Description) -> Iterator[CopyWarning]:
    """What the verdict on the copy's origin does not say. Our own copies get the same warnings."""
    layout, modules, family = description.layout, description.modules, description.modules.family
    yield from list_format_limits(layout, family)
    kinds = {(name_scheme(qweight), qweight.args.block) for qweight in layout.quantized.values()}
    yield from warn_of_oblong(block for scheme, block in kinds if scheme == "fp8-block")
    weights = {each.weight: each.args for each in layout.quantized.values()}
    if layout.method != MODELOPT:  # its loader has transposed them already
        yield from warn_of_squares(weights, family)
    yield from warn_of_split_groups(weights, family, has_actorder=description.has_actorder)
    yield from warn_of_latents(modules.source.tensors.values())
    cache_scales = filter(CACHE_SCALE.search, description.activation_scales)
    if shared := [name for name in cache_scales if shares_cache(name, modules.source.config)]:
        yield CACHE_SHARED.about(shared)
    if ATTENTION_IN_FP8 in description.activations and CACHE_IN_FP8 not in description.activations:
        yield ATTENTION_PASSED_OVER
    schemes = {scheme for scheme, _ in kinds}
    options = [Options(scheme=each, format=layout.method, scale_fmt=layout.scale_fmt) for each in schemes]
    experts = [tensor.name in layout.quantized for tensor in list_experts_of(layout)]
    yield from family.list_limits(options, has_quantized_experts=any(experts), has_skipped_experts=not all(experts))
    yield from list_doubts(family, modules.source, layout.method, modules.quantized, modules.skipped)
    originals = [each for each in layout.original.tensors.values() if each.name not in layout.decoded]
    yield from warn_of_dtype([*modules.source.tensors.values(), *originals], modules.source, layout.original)
    yield from warn_of_dropped_settings(layout.original)
    yield from warn_of_unlike_head(modules.source.store, list_reordered_ties(layout, modules.source))
    of_modelopt = (limit for config in description.modelopt_configs for limit in list_modelopt_limits(config))
    yield from without_repeats(of_modelopt)
    quantization = find_quantization(modules.source)
    settings = quantization.settings if quantization and layout.method == FP8 else None
    if settings and family.ends_in_linear and all(settings.get(key) is None for key in FP8_LISTS):
        yield LAST_LINEAR_SKIPPED
    if layout.method == COMPRESSED and family.renamed_otherwise:
        yield NAMES_UNKNOWN
    if description.misleads_text_model:
        yield NOT_AS_TEXT_MODEL
    if modules.unknown:
        yield NOT_KNOWN_LINEARS.about(modules.unknown)
