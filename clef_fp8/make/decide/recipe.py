"""The recipe: block FP8 from BF16, every file as llm-compressor writes it.

It is fixed, tables and all: the same source and options always give the same decisions, whatever a manifest records.
"""

from collections.abc import Sequence
from dataclasses import replace

import yaml

from clef_fp8.base.errors import ConversionError, MismatchError
from clef_fp8.base.jsonfile import Json
from clef_fp8.base.options import DEFAULT_BLOCK, Options
from clef_fp8.base.warnings import (
    BLOCK_FP8_HARDWARE,
    NEEDS_SCALE_FMT,
    NOT_AS_TEXT_MODEL,
    OLD_READERS,
    OWN_CODE_UNTRIED,
    PARTS_UNTRIED,
    QUANTIZED_MIXERS,
    RANDOM_EXPERTS,
    REORDERED_ROWS,
    TRANSFORMERS,
    UNTRIED,
    VERSIONS,
    CopyWarning,
)
from clef_fp8.checkpoint.clef import CLEF_FLASH_FP8_WEIGHTS
from clef_fp8.checkpoint.files import QUANTIZATION_MD, QUANTIZER_SCRIPT, RECIPE
from clef_fp8.checkpoint.patterns import DEFAULT_IGNORE, find_modules
from clef_fp8.checkpoint.quantization import COMPRESSED, QuantizationArgs
from clef_fp8.checkpoint.source import Source, find_quantization
from clef_fp8.checkpoint.tensors import Tensor, is_expert_stack, leaf, mismatch_reason
from clef_fp8.families.modules import ModuleRules, find_row
from clef_fp8.formats.compressed_tensors import (
    RECIPE_SCHEME,
    list_compressed_limits,
    oneshot_config,
    write_args,
    write_group,
)
from clef_fp8.kernels.blocks import BlockQuantizer
from clef_fp8.kernels.jobs import FloatDecoder, Job, copy_tensor, count_blocks
from clef_fp8.kernels.recipe import RECIPE_CODEC
from clef_fp8.kernels.scalars import from_bf16
from clef_fp8.make.decide.advice import (
    advise_on_skipped,
    describe_parallelism,
    point_to_converter,
    warn_of_little_saving,
)
from clef_fp8.make.decide.conversion import Conversion, Decisions
from clef_fp8.make.decide.selection import UNKNOWN, list_skipped, require_something_to_quantize
from clef_fp8.make.editions.tables import PROJECTIONS
from clef_fp8.make.rules import Rules

RECIPE_LIMITS: dict[str, list[CopyWarning]] = {
    "qwen3_5": [NOT_AS_TEXT_MODEL], "llama4": [RANDOM_EXPERTS, REORDERED_ROWS], "deepseek_v4": [NEEDS_SCALE_FMT],
    "jamba": [QUANTIZED_MIXERS], "lfm2 lfm2_moe lfm2_vl": [replace(QUANTIZED_MIXERS, versions=["0.22"])],
    "deepseek_v3 falcon_h1 gemma3 gemma4 glm4_moe granitemoehybrid llama minimax_m2 mistral3 mixtral nemotron_h phi3 "
    "qwen2_5_vl qwen3 qwen3_moe qwen3_next qwen3_vl": [],
}  # fmt: skip
TRIED_TEXT_TYPES = {"mistral3": "mistral", "lfm2_vl": "lfm2"}  # of those, these may hold any text model


def skip_for_recipe(source: Source, ignored: set[str], block: tuple[int, int], modules: ModuleRules) -> dict[str, str]:
    def why_skip(weight: Tensor) -> str | None:
        if leaf(weight.module) not in PROJECTIONS:
            return UNKNOWN
        if weight.dtype != "BF16":
            raise ConversionError(f"{weight.name} is {weight.dtype}, and this recipe is for BF16.")
        return mismatch_reason(block) if weight.shape[0] % block[0] or weight.shape[1] % block[1] else None

    tensors = list(source.tensors.values())
    if find_quantization(source):
        raise ConversionError(f"{source.store} is already quantized (see its quantization config).")
    if stacks := [tensor.name for tensor in filter(is_expert_stack, tensors) if tensor.module not in ignored]:
        raise ConversionError(f"{stacks[0]} holds fused 3-D experts.")
    skipped = list_skipped(tensors, ignored, modules, why_skip)
    require_something_to_quantize(tensors, skipped, block)
    return skipped


def decide_recipe(source: Source, options: Options, rules: Rules) -> Conversion:
    if options.scheme not in (None, RECIPE_SCHEME) or options.format or options.scale_fmt or options.include:
        raise ConversionError(f"The {RECIPE_SCHEME} recipe takes no other scheme, --format, --scale-fmt or --include.")
    tensors, block, modules = list(source.tensors.values()), options.block, rules.recipe_modules(source.config)
    ignored = find_modules((tensor.module for tensor in tensors), options.ignore)
    try:
        skipped = skip_for_recipe(source, ignored, block, modules)
    except ConversionError as error:
        raise ConversionError(f"{error}{point_to_converter(source, modules)}") from None
    weights = [tensor for tensor in tensors if tensor.name not in skipped]
    if source.origin.is_clef_flash and not options.ignore and len(weights) != CLEF_FLASH_FP8_WEIGHTS:
        raise MismatchError(f"Clef-Flash must get {CLEF_FLASH_FP8_WEIGHTS} FP8 weights, and would get {len(weights)}.")

    kernel = BlockQuantizer(FloatDecoder(from_bf16), RECIPE_CODEC, block)

    def quantize(weight: Tensor) -> Job:
        scale = Tensor(f"{weight.name}_scale", "BF16", count_blocks(weight.shape, block))
        return Job(weight, (weight._replace(dtype="F8_E4M3"), scale), kernel)

    unquantized = [source.tensors[name] for name in skipped]
    linears = modules.list_linears(unquantized)
    patterns = list(dict.fromkeys([*DEFAULT_IGNORE, *options.ignore]))
    patterns += modules.in_module_order(linears - ignored - find_modules(linears, DEFAULT_IGNORE))
    if source.config.get("model_type") != "qwen3_5":  # Clef's config stays llm-compressor's
        linears = modules.with_engine_names(linears, unquantized)
    # llm-compressor takes any class with "Gate" in its name for a router, and so lists these two as well.
    norms = {tensor.module for tensor in tensors if tensor.name.endswith(".linear_attn.norm.weight")}
    ignore = modules.in_module_order(linears | norms | {module.removesuffix(".norm") for module in norms})
    jobs = [copy_tensor(tensor) if tensor.name in skipped else quantize(tensor) for tensor in tensors]
    untried = UNTRIED.about(family=source.config.get("model_type", "of this model"), engines="any engine in FP8_BLOCK")
    limits = [*list_compressed_limits(weights, block, modules, VERSIONS[TRANSFORMERS])]
    limits += find_row(RECIPE_LIMITS, source.config, [untried])
    limits += [OWN_CODE_UNTRIED] if "auto_map" in source.config else []
    tried, text_config = find_row(TRIED_TEXT_TYPES, source.config, ""), source.config.get("text_config")
    if tried and isinstance(text_config, dict) and text_config.get("model_type", tried) != tried:
        limits.append(PARTS_UNTRIED.about([f"{text_config['model_type']} in text_config"]))
    conversion = Conversion(
        script=QUANTIZER_SCRIPT,
        options=options.record(),
        edition=rules.edition,
        decisions=Decisions({weight.name: RECIPE_SCHEME for weight in weights}, skipped, ignore),
        method=COMPRESSED,
        summary=f"become FP8 (E4M3), with one BF16 scale for each {block[0]}×{block[1]} block",
        jobs=jobs,
        skipped=skipped,
        config=source.config | {"quantization_config": oneshot_config("float-quantized", recipe_group(block), ignore)},
        recipe={"targets": "Linear", "scheme": RECIPE_SCHEME, "ignore": patterns},
        limits=[*limits, BLOCK_FP8_HARDWARE, OLD_READERS, *warn_of_little_saving(jobs)],
        parallelism=describe_parallelism(modules, weights, block, source.config),
        advice=list(advise_on_skipped(tensors, skipped, block, modules, "The scheme fp8-block knows more.")),
    )
    texts = {RECIPE: recipe_yaml(block, patterns), QUANTIZATION_MD: rules.describe_recipe(source, conversion)}
    return replace(conversion, texts=texts)


def recipe_group(block: Sequence[int]) -> Json:
    weights = write_args(QuantizationArgs("float", 8, (block[0], block[1])), "block", observer="memoryless_minmax")
    return write_group(weights, write_args(QuantizationArgs("float", 8, (1, block[1])), "group", dynamic=True))


def recipe_modifier(block: Sequence[int], ignore: Sequence[str]) -> Json:
    """The arguments of llm-compressor's QuantizationModifier."""
    if tuple(block) == DEFAULT_BLOCK:
        return {"targets": ["Linear"], "ignore": ignore, "scheme": RECIPE_SCHEME}
    return {"config_groups": {"group_0": recipe_group(block)}, "targets": ["Linear"], "ignore": ignore}


def recipe_yaml(block: Sequence[int], ignore: Sequence[str]) -> str:
    flags = {"bypass_divisibility_checks": False, "requires_calibration_data": False}
    stage = {"default_stage": {"default_modifiers": {"QuantizationModifier": recipe_modifier(block, ignore) | flags}}}
    return yaml.dump(stage, allow_unicode=True, sort_keys=False, default_flow_style=None, width=88)
