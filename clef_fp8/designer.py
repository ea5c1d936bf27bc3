"""From a source and any format to a design: quantize plain weights, convert quantized ones, or cast."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cache

from clef_fp8.engine.checkpoint import quantization_of
from clef_fp8.engine.design import Design
from clef_fp8.engine.errors import ConversionError
from clef_fp8.engine.jobs import Job, keep
from clef_fp8.engine.jsonfile import Json
from clef_fp8.engine.options import Options
from clef_fp8.engine.patterns import find_modules
from clef_fp8.engine.report import some_of
from clef_fp8.engine.selection import (
    IGNORED,
    MISFIT,
    UNKNOWN,
    fused_group,
    in_module_order,
    is_stacked_experts,
    leaf,
    list_kept_linears,
    require_something_to_quantize,
    select_weights,
)
from clef_fp8.engine.source import Source
from clef_fp8.engine.tensors import Tensor
from clef_fp8.experts import check_minimax_count, split_experts
from clef_fp8.formats.base import Format, Stored
from clef_fp8.formats.floats import PLAIN_DECODERS
from clef_fp8.formats.recipe import RECIPE_SCHEME, design_recipe
from clef_fp8.formats.table import SCHEMES
from clef_fp8.models.files import CONVERTER_SCRIPT
from clef_fp8.models.layers import EMBEDDING
from clef_fp8.models.linears import TASK_HEAD, TIED_HEADS, is_linear

# Calibrated scales of activations and of the KV cache. They belong to the source's quantization, and go with it.
ACTIVATION_SCALE = re.compile(r"\.(input|activation|q|k|v|kv)_scale$")


def design_any(source: Source, options: Options) -> Design:
    if options.scheme == RECIPE_SCHEME:
        return design_recipe(source, options)
    is_quantized = bool(quantization_of(source.config))
    scheme = options.scheme or ("int8" if is_quantized else "fp8-block")
    if scheme not in SCHEMES:
        raise ConversionError(
            f"There is no scheme {scheme!r:.50}. Choose one of {', '.join([*SCHEMES, RECIPE_SCHEME])}."
        )
    format = SCHEMES[scheme].write(replace(options, scheme=scheme))
    if is_quantized:
        return requantize(source, format)
    if coded := [name for name, tensor in source.tensors.items() if tensor.dtype.startswith("F8")]:
        raise ConversionError(f"{coded[0]} is FP8, but config.json has no quantization_config to read it by.")
    return quantize(source, format) if format.config else cast(source, format)


def quantize(source: Source, format: Format) -> Design:
    """From plain weights."""

    def why_not(weight: Tensor) -> str | None:
        if not is_linear(leaf(weight.module), source.config.get("model_type")):
            return UNKNOWN
        if TASK_HEAD.search(weight.module):
            return "output head"
        if weight.dtype not in PLAIN_DECODERS:
            raise ConversionError(f"{weight.name} is {weight.dtype}. Only BF16, F16 and F32 weights can be quantized.")
        return format.misfit(weight)

    stored = list(source.tensors.values())
    stacks = {tensor.name: split_experts(tensor, source.tensors) for tensor in filter(is_stacked_experts, stored)}
    tensors = [part for tensor in stored for part in stacks.get(tensor.name) or [tensor]]
    ignored = find_modules((tensor.module for tensor in stored + tensors), format.options.ignore)
    ignored_layers = set(map(fused_group, ignored))
    for name, experts in stacks.items():
        if fused_group(source.tensors[name].module) in ignored_layers:
            ignored.update(expert.module for expert in experts)
        elif not experts:
            raise ConversionError(
                f"{name} stacks its experts as {list(source.tensors[name].shape)}. Only experts.gate_up_proj and "
                "experts.down_proj as [experts, out, in] can be split; --ignore keeps it at full size."
            )
    kept = select_weights(tensors, ignored, why_not)
    require_something_to_quantize(tensors, kept, format.options.block)
    weights = [tensor for tensor in tensors if tensor.name not in kept]
    listed = list_kept_linears(tensors, kept)

    for name, experts in stacks.items():
        if experts and experts[0].name in kept:  # experts that stay plain stay stacked
            reasons = [kept.pop(expert.name) for expert in experts]
            if misfits := [reason for reason in reasons if reason.startswith(MISFIT)]:
                raise ConversionError(f"{name} {misfits[0]}. Choose another --block-size, or --ignore it.")
            kept[name] = reasons[0]

    kernel_for = cache(format.kernel)
    jobs = [Job(w, format.outputs(w), kernel_for(PLAIN_DECODERS[w.dtype], w.dtype)) for w in weights]
    return assemble(source, format, jobs, kept, listed)


def read_quantized(source: Source) -> Mapping[str, Stored]:
    for read in dict.fromkeys(scheme.read for scheme in SCHEMES.values()):
        if read and (stored := read(source)):
            return stored
    raise ConversionError(
        f"The source's quantization is not one that can be read here: {str(quantization_of(source.config))[:200]}. "
        "Sources may be symmetric FP8 (E4M3) or INT8, in the fp8 or compressed-tensors format."
    )


def requantize(source: Source, format: Format) -> Design:
    """From quantized weights. Those that the user ignores become plain."""
    stored, options = read_quantized(source), format.options
    check_minimax_count(source, len(stored))
    kinds = {each.kind for each in stored.values()}
    if format.config and not kinds <= format.made_from:
        raise ConversionError(
            f"{source.store} is already quantized, and {options.scheme} cannot be made from it. "
            "Start from the original weights; FP8 can also become int8, and either can become bf16."
        )
    dropped = sorted(filter(ACTIVATION_SCALE.search, source.tensors))
    used = {*stored, *dropped, *(side.name for each in stored.values() for side in each.side_inputs)}
    kept = {name: "not quantized in the source" for name in source.tensors if name not in used}

    ignored = find_modules((tensor.module for tensor in source.tensors.values()), options.ignore)
    plain_groups = set(map(fused_group, ignored))
    plain = SCHEMES["bf16"].write(Options(scheme="bf16"))
    plain_kernel_for, kernel_for = cache(plain.kernel), cache(format.kernel)
    jobs, restored = [], {}
    for name, (_, decoder, side_inputs) in stored.items():
        weight = source.tensors[name]
        is_ignored = bool(plain_groups) and fused_group(weight.module) in plain_groups
        if format.config and (is_ignored or EMBEDDING.search(weight.module)):
            restored[name] = IGNORED
            jobs.append(Job(weight, plain.outputs(weight), plain_kernel_for(decoder, "F32"), side_inputs))
        else:
            jobs.append(Job(weight, format.outputs(weight), kernel_for(decoder, "F32"), side_inputs))
    if len(restored) == len(stored):
        raise ConversionError("Nothing would be quantized: --ignore covers every weight. That is --scheme bf16.")

    warnings = ["The error is measured against the quantized source, and comes on top of that source's own."]
    if format.config:
        target, origin = str(options.scheme).upper(), " and ".join(sorted(kinds))
        warnings.append(f"{target} made from the BF16 original would have less error than this, made from {origin}.")
    if restored:
        warnings.append(f"Ignored, and so restored to BF16 instead: {some_of(sorted(restored))}.")
    if dropped:
        warnings.append(f"The source's activation scales are left out: {some_of(dropped)}.")
    listed = list_kept_linears(source.tensors.values(), kept | restored)
    return assemble(source, format, jobs, kept, listed, warnings)


def cast(source: Source, format: Format) -> Design:
    """From F16 or F32 to BF16."""
    jobs, kept = [], {}
    for tensor in source.tensors.values():
        if tensor.dtype in {"F16", "F32"} and tensor.size:
            matrix = tensor._replace(shape=(math.prod(tensor.shape[:-1]), math.prod(tensor.shape[-1:])))
            jobs.append(Job(matrix, format.outputs(tensor), format.kernel(PLAIN_DECODERS[tensor.dtype], tensor.dtype)))
        else:
            kept[tensor.name] = "not F16 or F32"
    if not any(len(job.outputs[0].shape) > 1 for job in jobs):
        raise ConversionError(f"{source.store} is BF16 already: there is nothing to convert.")
    return assemble(replace(source, config=declaring_bf16(source.config)), format, jobs, kept, set())


def declaring_bf16(config: Json) -> Json:
    declared = {key: declaring_bf16(value) if isinstance(value, dict) else value for key, value in config.items()}
    return declared | {key: "bfloat16" for key in ("dtype", "torch_dtype") if key in config}


def without_quantization(config: Json) -> Json:
    plain = {key: value for key, value in config.items() if key not in {"quantization_config", "compression_config"}}
    if isinstance(plain.get("text_config"), dict):
        plain["text_config"] = without_quantization(plain["text_config"])
    return plain


def list_tied_heads(source: Source) -> set[str]:
    """Linears whose weight is the embedding's, and so is not stored. A bias with no weight gives most of them away."""
    heads = {head for model_type, head in TIED_HEADS.items() if model_type == source.config.get("model_type")}
    for name, tensor in source.tensors.items():
        module = name.removesuffix(".bias")
        if module != name and len(tensor.shape) == 1 and f"{module}.weight" not in source.tensors:
            heads.add(f"{module}.decoder" if leaf(module) in {"predictions", "lm_head"} else module)
    return heads


def assemble(
    source: Source,
    format: Format,
    jobs: list[Job],
    kept: Mapping[str, str],
    listed: set[str],
    warnings: Sequence[str] = (),
) -> Design:
    config, ignore = without_quantization(source.config), []
    if format.config:
        ignore = in_module_order(listed | list_tied_heads(source))
        config["quantization_config"] = format.config(ignore)
    return Design(
        script=CONVERTER_SCRIPT,
        options=format.options.record("scheme", "format", "scale_fmt"),
        rules=format.options.rules,
        summary=format.summary,
        jobs=jobs + [keep(source.tensors[name]) for name in kept],
        kept=kept,
        config=config,
        recipe={"targets": "Linear", "scheme": format.options.scheme, "ignore": ignore},
        largest_error=format.largest_error,
        warnings=[*warnings, *format.warnings(jobs)],
    )
