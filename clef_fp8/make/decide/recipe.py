"""The recipe: block FP8 from BF16, with every file as llm-compressor's FP8_BLOCK preset writes it."""

from collections.abc import Sequence
from functools import partial

import yaml

from clef_fp8.base.errors import ConversionError, MismatchError
from clef_fp8.base.jsonfile import Json
from clef_fp8.base.options import DEFAULT_BLOCK, Options
from clef_fp8.checkpoint.clef import CLEF_FLASH_FP8_WEIGHTS
from clef_fp8.checkpoint.files import QUANTIZER_SCRIPT, RECIPE
from clef_fp8.checkpoint.patterns import DEFAULT_IGNORE, find_modules
from clef_fp8.checkpoint.source import Source
from clef_fp8.checkpoint.tensors import Tensor, is_stacked_experts, leaf
from clef_fp8.families.layers import PROJECTIONS
from clef_fp8.formats.compressed_tensors import (
    OLD_READERS,
    RECIPE_SCHEME,
    UNPACK_COMPRESSED,
    block_config_group,
    compressed_tensors_limits,
    oneshot_config,
    renaming_limits,
)
from clef_fp8.kernels.blocks import BlockQuantizer
from clef_fp8.kernels.jobs import FloatDecoder, Job, copy_tensor, count_blocks
from clef_fp8.kernels.recipe import RECIPE_CODEC
from clef_fp8.kernels.scalars import from_bf16
from clef_fp8.make.advice import advise_on_plain, describe_parallelism, is_quantized, point_to_converter
from clef_fp8.make.decide.conversion import Conversion
from clef_fp8.make.decide.selection import (
    UNKNOWN,
    in_module_order,
    list_for_engines,
    list_kept_linears,
    mismatch_reason,
    require_something_to_quantize,
    select_weights,
)

PLAIN_MIXERS = "vLLM 0.22 cannot load this architecture's mixers quantized. Use convert-weights, which keeps them."
# What is wrong with the recipe's copy of some model types.
RECIPE_LIMITS = {
    "qwen3_5": "The ignore list is llm-compressor's. Loaded as a text model (AutoModelForCausalLM), this copy gets "
    "wrong in_proj_a and in_proj_b, with no error. Load the whole model, or use convert-weights.",
    "llama4": "transformers 5.12 loads random experts from this copy.\nvLLM 0.22 refuses its q_proj and k_proj. "
    "Use convert-weights.",
    "deepseek_v4": "vLLM 0.22 needs a scale_fmt for DeepSeek-V4. Use convert-weights.",
} | dict.fromkeys(("jamba", "lfm2", "lfm2_moe", "lfm2_vl"), PLAIN_MIXERS)


def why_not_recipe(block: tuple[int, int], weight: Tensor) -> str | None:
    if leaf(weight.module) not in PROJECTIONS:
        return UNKNOWN
    if weight.dtype != "BF16":
        raise ConversionError(f"{weight.name} is {weight.dtype}, and this recipe is for BF16.")
    fits = all(length % side == 0 for length, side in zip(weight.shape, block, strict=True))
    return None if fits else mismatch_reason(block)


def select_for_recipe(source: Source, ignored: set[str], block: tuple[int, int]) -> dict[str, str]:
    tensors = list(source.tensors.values())
    if is_quantized(source):
        raise ConversionError(f"{source.store} is already quantized (see its quantization config).")
    for tensor in filter(is_stacked_experts, tensors):
        if tensor.module not in ignored:
            raise ConversionError(f"{tensor.name} holds fused 3-D experts.")
    kept = select_weights(tensors, ignored, partial(why_not_recipe, block))
    require_something_to_quantize(tensors, kept, block)
    return kept


def decide_recipe(source: Source, options: Options) -> Conversion:
    if options.scheme not in (None, RECIPE_SCHEME) or options.format or options.scale_fmt or options.include:
        raise ConversionError(f"The {RECIPE_SCHEME} recipe takes no other scheme, --format, --scale-fmt or --include.")
    tensors, block = list(source.tensors.values()), options.block
    ignored = find_modules((tensor.module for tensor in tensors), options.ignore)
    try:
        kept = select_for_recipe(source, ignored, block)
    except ConversionError as error:
        raise ConversionError(f"{error}{point_to_converter(source)}") from None
    count = len(tensors) - len(kept)
    if source.origin.is_clef_flash and not options.ignore and count != CLEF_FLASH_FP8_WEIGHTS:
        raise MismatchError(f"Clef-Flash must get {CLEF_FLASH_FP8_WEIGHTS} FP8 weights, and would get {count}.")

    quantizer = BlockQuantizer(FloatDecoder(from_bf16), RECIPE_CODEC, block)

    def quantize(weight: Tensor) -> Job:
        scale = Tensor(f"{weight.name}_scale", "BF16", count_blocks(weight.shape, block))
        return Job(weight, (weight._replace(dtype="F8_E4M3"), scale), quantizer)

    jobs = [copy_tensor(tensor) if tensor.name in kept else quantize(tensor) for tensor in tensors]
    linears = list_kept_linears(tensors, kept)
    patterns = list(dict.fromkeys([*DEFAULT_IGNORE, *options.ignore]))
    patterns += in_module_order(linears - ignored - find_modules(linears, DEFAULT_IGNORE))
    # llm-compressor takes any class with "Gate" in its name for a router, and so lists these two as well.
    norms = {tensor.module for tensor in tensors if tensor.name.endswith(".linear_attn.norm.weight")}
    warnings, parallelism = list(compressed_tensors_limits(jobs)), None
    if options.rules > 1:
        model_type = str(source.config.get("model_type"))
        if model_type != "qwen3_5":  # Clef's config stays llm-compressor's
            linears = list_for_engines(linears, [source.tensors[name] for name in kept], model_type)
        warnings += [*renaming_limits(model_type), *RECIPE_LIMITS.get(model_type, "").splitlines(), OLD_READERS]
        parallelism = describe_parallelism([job.source for job in jobs if job.kernel], block, source.config)
    listed = in_module_order(linears | norms | {module.removesuffix(".norm") for module in norms})
    return Conversion(
        script=QUANTIZER_SCRIPT,
        options=options.record(),
        rules=options.rules,
        summary=f"become FP8 (E4M3), with one BF16 scale for each {block[0]}×{block[1]} block",
        jobs=jobs,
        kept=kept,
        config=source.config | {"quantization_config": recipe_quantization_config(block, listed)},
        recipe={"targets": "Linear", "scheme": RECIPE_SCHEME, "ignore": patterns},
        texts={RECIPE: recipe_yaml(recipe_modifier(block, patterns))},
        warnings=warnings,
        unpacking=UNPACK_COMPRESSED,
        parallelism=parallelism,
        advice=list(advise_on_plain(tensors, kept, block, can_include=False)),
    )


def recipe_quantization_config(block: Sequence[int], ignore: Sequence[str]) -> Json:
    return oneshot_config("float-quantized", block_config_group(*block), ignore)


def recipe_modifier(block: Sequence[int], ignore: Sequence[str]) -> Json:
    """The arguments of llm-compressor's QuantizationModifier."""
    if tuple(block) == DEFAULT_BLOCK:
        return {"targets": ["Linear"], "ignore": ignore, "scheme": RECIPE_SCHEME}
    return {"config_groups": {"group_0": block_config_group(*block)}, "targets": ["Linear"], "ignore": ignore}


def recipe_yaml(modifier: Json) -> bytes:
    modifier = modifier | {"bypass_divisibility_checks": False, "requires_calibration_data": False}
    stage = {"default_stage": {"default_modifiers": {"QuantizationModifier": modifier}}}
    return bytes(
        yaml.dump(stage, encoding="utf-8", allow_unicode=True, sort_keys=False, default_flow_style=None, width=88)
    )
