"""From a source and any format to a design: quantize plain weights, convert quantized ones, or cast."""

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache

from clef_fp8.base.errors import ConversionError
from clef_fp8.base.jsonfile import Json
from clef_fp8.base.log import some_of
from clef_fp8.base.options import DEFAULT_BLOCK, Options
from clef_fp8.checkpoint.files import CONVERTER_SCRIPT
from clef_fp8.checkpoint.source import Source
from clef_fp8.checkpoint.tensors import leaf
from clef_fp8.families.architectures import ARCHITECTURES, ORDINARY, Architecture, Layout
from clef_fp8.families.layers import EMBEDDING
from clef_fp8.families.linears import TIED_HEADS
from clef_fp8.families.names import TRANSFORMERS_NAMES, rename
from clef_fp8.formats.base import Format
from clef_fp8.formats.bf16 import CASTERS
from clef_fp8.formats.compressed_tensors import COMPRESSED, RECIPE_SCHEME, renaming_limits
from clef_fp8.formats.declared import find_quantization
from clef_fp8.formats.table import SCHEMES, require_known
from clef_fp8.kernels.floats import FLOAT_DECODERS
from clef_fp8.kernels.jobs import Job, copy_tensor
from clef_fp8.make.advice import advise_on_plain, describe_parallelism
from clef_fp8.make.decide.conversion import Conversion
from clef_fp8.make.decide.defaults import choose_options
from clef_fp8.make.decide.experts import check_minimax_count
from clef_fp8.make.decide.quantize import find_ignored, select
from clef_fp8.make.decide.recipe import decide_recipe
from clef_fp8.make.decide.requantize import ACTIVATION_SCALE, read_quantized, requantize_stack, restore_stack
from clef_fp8.make.decide.selection import (
    IGNORED,
    SHAPE_MISMATCH,
    fused_group,
    in_module_order,
    list_for_engines,
    list_kept_linears,
    require_something_to_quantize,
)
from clef_fp8.make.decide.stacking import EXPERT, restack

RECIPE_ALIAS = "fp8"  # as run_all.sh calls it


def decide_any(source: Source, options: Options) -> Conversion:
    if options.scheme == RECIPE_ALIAS:
        options = replace(options, scheme=RECIPE_SCHEME)
    require_known(options)
    if options.scheme == RECIPE_SCHEME:
        return decide_recipe(source, options)
    model, is_quantized = architecture_of(source, options.rules), bool(find_quantization(source))
    if options.include and (is_quantized or options.scheme == "bf16"):
        raise ConversionError("--include goes only with quantizing a plain source.")
    if is_quantized:
        scheme = options.scheme or "int8"
        return requantize(source, SCHEMES[scheme].write(replace(options, scheme=scheme), model), model)
    if qweight := [name for name, tensor in source.tensors.items() if tensor.dtype.startswith("F8")]:
        raise ConversionError(f"{qweight[0]} is FP8, but config.json has no quantization_config to read it by.")
    options, choice = choose_options(source, options, model)
    format = SCHEMES[str(options.scheme)].write(options, model)
    return replace(quantize(source, format, model), choice=choice) if format.config else cast(source, format)


def architecture_of(source: Source, rules: int) -> Architecture:
    model_type = source.config.get("model_type")
    model = ARCHITECTURES[rules].get(str(model_type), ORDINARY)
    plain = [tensor for tensor in source.tensors.values() if tensor.dtype in FLOAT_DECODERS]
    modules = {tensor.module for tensor in source.tensors.values() if tensor.is_weight and len(tensor.shape) == 2}
    modules = {module for module in modules if re.search(r"\.\d\.", module)}  # the first ten layers show every kind
    # transformers casts a scale to the model's dtype only if it keeps its name, and then fails on a mixture.
    if rules > 1 and plain and rename(modules, TRANSFORMERS_NAMES, model_type) != modules:
        return replace(model, scale_dtype=max(plain, key=lambda tensor: math.prod(tensor.shape)).dtype)
    return model


def quantize(source: Source, format: Format, model: Architecture) -> Conversion:
    """From plain weights."""
    selection, options = select(source, format, model), format.options
    tensors, kept = selection.tensors, dict(selection.kept)
    require_something_to_quantize(tensors, kept, options.block)
    kernel_for = cache(format.kernel)
    converting = {
        weight.name: Job(weight, format.outputs(weight), kernel_for(FLOAT_DECODERS[weight.dtype], weight.dtype))
        for weight in selection.weights
    }
    for name, statistic in format.statistics(selection.weights).items():
        converting[name] = converting[name]._replace(statistic=statistic)
    # vLLM reads all of a model's experts in the way that it read the first, so they are all split, or none.
    any_split = any(split.matrices[0].name in converting for split in selection.splits)
    all_split = options.rules > 1 and (any_split or (model.unstacks_compressed and options.format == COMPRESSED))
    jobs = converting | {name: copy_tensor(source.tensors[name]) for name in kept if name in source.tensors}
    reading: list[Job] = []
    for split in selection.splits:
        stack, reasons = split.stack, [kept.pop(matrix.name) for matrix in split.matrices if matrix.name in kept]
        if mismatched := [reason for reason in reasons if reason.startswith(SHAPE_MISMATCH)]:
            raise ConversionError(
                f"{stack.name} {mismatched[0]}. Choose --scheme fp8-channel, or another --block-size."
            )
        if reasons:
            kept[stack.name] = reasons[0]
        if reasons and not (all_split and "mtp." not in stack.name):
            reading.append(copy_tensor(stack))
        else:
            reading += split.reading([jobs.pop(matrix.name, copy_tensor(matrix)) for matrix in split.matrices])

    warnings = list(format.warnings(list(converting.values())))
    if selection.included:
        warnings.append(f"Taken for Linears on the word of --include, and not checked: {some_of(selection.included)}.")
    listed = list_kept_linears(tensors, selection.kept)
    conversion = assemble(source, format, model, [*jobs.values(), *reading], kept, listed, warnings)
    advice = advise_on_plain(tensors, selection.kept, options.block, can_include=True)
    if format.block and options.rules > 1:
        conversion = replace(
            conversion, parallelism=describe_parallelism(selection.weights, format.block, source.config)
        )
    return replace(conversion, advice=list(advice))


def requantize(source: Source, format: Format, model: Architecture) -> Conversion:
    """From quantized weights. Those that the user ignores become plain."""
    stored, options = read_quantized(source), format.options
    check_minimax_count(source, len(stored))
    kinds = {each.kind for each in stored.values()}
    if format.config and not all(map(format.made_from, kinds)):
        raise ConversionError(
            f"{source.store} is already quantized, and {options.scheme} cannot be made from it. "
            "Start from the original weights; a quantized model can become bf16, and int8 unless it is that already."
        )
    dropped = sorted(filter(ACTIVATION_SCALE.search, source.tensors))
    used = {*stored, *dropped, *(side.name for each in stored.values() for side in each.side_inputs)}
    kept = {name: "not quantized in the source" for name in source.tensors if name not in used}
    weights = {each.weight.name: each.weight for each in stored.values()}
    tensors = [*weights.values(), *(source.tensors[name] for name in kept)]

    ignored = find_ignored((tensor.module for tensor in tensors), options.ignore, model)
    plain_groups = set(map(fused_group, ignored))
    plain = SCHEMES["bf16"].write(Options(scheme="bf16"), model)
    plain_kernel_for, kernel_for = cache(plain.kernel), cache(format.kernel)
    jobs: list[Job] = []
    restored = {}
    for each in stored.values():
        _, weight, decoder, side_inputs, _ = each
        is_ignored = bool(plain_groups) and fused_group(weight.module) in plain_groups
        if len(weight.shape) == 3 and is_ignored:
            raise ConversionError(f"{weight.name} is a stack of quantized experts, which --ignore cannot keep apart.")
        if len(weight.shape) == 3:
            jobs += requantize_stack(each, weights, format, model) if format.config else restore_stack(each, plain)
        elif format.config and (is_ignored or EMBEDDING.search(weight.module)):
            restored[weight.name] = IGNORED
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
    listed = list_kept_linears(tensors, kept | restored)
    warnings += format.warnings(jobs)
    jobs += [copy_tensor(source.tensors[name]) for name in kept]
    if model.reads_only_stacks and not format.config:
        for name in filter(EXPERT.fullmatch, kept):
            if source.tensors[name].dtype != "BF16":
                raise ConversionError(f"{name} is {source.tensors[name].dtype}, and only BF16 experts can be stacked.")
        jobs = list(restack(jobs, model.stacks))
    return assemble(source, format, model, jobs, kept, listed, warnings)


def cast(source: Source, format: Format) -> Conversion:
    """From F16 or F32 to BF16."""
    jobs, kept = [], {}
    for tensor in source.tensors.values():
        if tensor.dtype in CASTERS and tensor.size:
            matrix = tensor._replace(shape=(math.prod(tensor.shape[:-1]), math.prod(tensor.shape[-1:])))
            jobs.append(Job(matrix, format.outputs(tensor), CASTERS[tensor.dtype]))
        else:
            kept[tensor.name] = "not F16 or F32"
    if not any(len(job.outputs[0].shape) > 1 for job in jobs):
        raise ConversionError(f"{source.store} is BF16 already: there is nothing to convert.")
    jobs += [copy_tensor(source.tensors[name]) for name in kept]
    return assemble(replace(source, config=declaring_bf16(source.config)), format, ORDINARY, jobs, kept, set())


def declaring_bf16(config: Json) -> Json:
    declared = {key: declaring_bf16(value) if isinstance(value, dict) else value for key, value in config.items()}
    return declared | {key: "bfloat16" for key in ("dtype", "torch_dtype") if key in config}


def without_quantization(config: Json) -> Json:
    plain = {key: value for key, value in config.items() if key not in {"quantization_config", "compression_config"}}
    if plain.get("expert_dtype") == "fp4":  # DeepSeek-V4 says this outside its quantization_config
        del plain["expert_dtype"]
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


def architecture_limits(source: Source, format: Format, model: Architecture, jobs: Sequence[Job]) -> Iterator[str]:
    """Who refuses or misreads this architecture in this format."""
    options = format.options
    experts = [job for job in jobs if EXPERT.fullmatch(job.outputs[0].name)]
    if options.format == COMPRESSED:
        yield from renaming_limits(source.config.get("model_type"))
    elif experts and model.reads_only_stacks:
        yield "transformers 5.12 reads these experts only in stacks, and loads random ones, with no error. Use vLLM."
    has_coded_experts = any(job.converts for job in experts)
    if format.block not in (None, DEFAULT_BLOCK) and has_coded_experts:
        yield "vLLM chooses its kernels for experts as if blocks were 128×128 (read in its code, not run)."
    layout = Layout(options.scheme, options.format, options.scale_fmt)
    for limit in model.limits:
        if limit.applies(layout) and (has_coded_experts or not limit.is_of_experts):
            yield limit.warning


def assemble(
    source: Source,
    format: Format,
    model: Architecture,
    jobs: Sequence[Job],
    kept: Mapping[str, str],
    listed: set[str],
    warnings: Sequence[str] = (),
) -> Conversion:
    config, ignore = without_quantization(source.config), []
    if format.config:
        listed = listed | list_tied_heads(source) | model.tied_heads
        if format.options.rules > 1:
            listed = list_for_engines(listed, [source.tensors[name] for name in kept], config.get("model_type"))
            warnings = [*warnings, *architecture_limits(source, format, model, jobs)]
        ignore = in_module_order(listed)
        config |= {**model.more_config, "quantization_config": format.config(ignore)}
    return Conversion(
        script=CONVERTER_SCRIPT,
        options=format.options.record("scheme", "format", "scale_fmt"),
        rules=format.options.rules,
        summary=format.summary,
        jobs=jobs,
        kept=kept,
        config=config,
        recipe={"targets": "Linear", "scheme": format.options.scheme, "ignore": ignore},
        largest_error=format.largest_error,
        warnings=warnings,
        unpacking=format.unpacking,
    )
