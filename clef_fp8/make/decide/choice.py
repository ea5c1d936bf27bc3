"""Which converter takes a source, and the scheme and block size where the user names neither."""

import math
from dataclasses import replace

from clef_fp8.base.errors import ConversionError
from clef_fp8.base.options import DEFAULT_BLOCK, Options
from clef_fp8.checkpoint.files import QUANTIZATION_MD
from clef_fp8.checkpoint.quantization import COMPRESSED, FP8
from clef_fp8.checkpoint.source import Source, find_quantization
from clef_fp8.checkpoint.tensors import Tensor, leaf
from clef_fp8.families.family import Family
from clef_fp8.families.table import family_of
from clef_fp8.formats.compressed_tensors import RECIPE_SCHEME
from clef_fp8.formats.hardware import GROUP_SIZES, warn_of_oblong
from clef_fp8.formats.table import SCHEMES, require_known, respell
from clef_fp8.make.decide.advice import MUCH, NARROWEST_BLOCK, share_of
from clef_fp8.make.decide.calibrated import CalibratedQuantizer, require_use_for_calibration
from clef_fp8.make.decide.cast import Caster
from clef_fp8.make.decide.conversion import Conversion
from clef_fp8.make.decide.converter import Converter
from clef_fp8.make.decide.limits import list_family_limits, list_source_limits, without_repeats
from clef_fp8.make.decide.quantize import Quantizer
from clef_fp8.make.decide.recipe import decide_recipe
from clef_fp8.make.decide.requantize import Requantizer
from clef_fp8.make.rules import Rules

RECIPE_ALIAS = "fp8"  # as run_all.sh calls it
BY_BLOCK, BY_ROW = "fp8-block", "fp8-channel"


def decide_any(source: Source, options: Options, rules: Rules) -> Conversion:
    options = replace(options, scheme=RECIPE_SCHEME if options.scheme == RECIPE_ALIAS else respell(options.scheme))
    options = replace(options, upgrade_to=respell(options.upgrade_to))
    require_known(options)
    if options.scheme == RECIPE_SCHEME and not options.calibration:
        return with_all_limits(source, options, decide_recipe(source, options, rules))
    converter, choice = choose_converter(source, options, rules)
    conversion = converter.build(rules.decide(converter), rules.edition)
    texts = {**conversion.texts, QUANTIZATION_MD: rules.describe_copy(converter, conversion)}
    return replace(conversion, choice=" ".join(filter(None, (choice, conversion.choice))) or None, texts=texts)


def with_all_limits(source: Source, options: Options, recipe: Conversion) -> Conversion:
    """quantize_fp8.py has no room for the families' tables. Its QUANTIZATION.md stays as that script writes it."""
    family, used = family_of(source.config), [Options(scheme=RECIPE_SCHEME, format=COMPRESSED)]
    quantized = {job.source.module for job in recipe.converting}
    of_family = list_family_limits(source, family, recipe.jobs, used, source.tensors.values(), quantized)
    limits = [*recipe.limits, *warn_of_oblong([options.block]), *list_source_limits(source, recipe.jobs), *of_family]
    return replace(recipe, limits=without_repeats(limits))


def choose_converter(source: Source, options: Options, rules: Rules) -> tuple[Converter, str | None]:
    quantization = find_quantization(source)
    if options.calibration:
        require_use_for_calibration(options, is_quantized=bool(quantization))
    if options.include and (quantization or options.scheme == "bf16"):
        raise ConversionError("--include goes only with quantizing an unquantized source.")
    if quantization:
        return Requantizer(source, replace(options, scheme=options.scheme or "int8"), quantization), None
    if names := [name for name, tensor in source.tensors.items() if tensor.dtype.startswith("F8")]:
        raise ConversionError(f"{names[0]} is FP8, but config.json has no quantization_config to read it by.")
    options, choice = choose_options(source, options, family_of(source.config))
    if options.calibration:
        return CalibratedQuantizer(source, options, rules.read_calibration(options.calibration)), choice
    return (Caster if options.scheme == "bf16" else Quantizer)(source, options), choice


def list_candidates(source: Source, options: Options, family: Family) -> list[Tensor]:
    """The weights that would be quantized if every shape fitted."""
    by_row = replace(options, scheme=BY_ROW, format=None, scale_fmt=None, block_size=None)
    tensors, skipped = Quantizer(source, by_row).select(family)
    return [tensor for tensor in tensors if tensor.name not in skipped]


def choose_group_size(source: Source, options: Options, family: Family) -> tuple[Options, str | None]:
    weights, usual = list_candidates(source, options, family), GROUP_SIZES[0]
    size = math.gcd(usual, *(weight.shape[1] for weight in weights))
    if size not in GROUP_SIZES[1:]:
        return options, None
    odd = next(weight for weight in weights if weight.shape[1] % (2 * size))
    return replace(options, group_size=size), f"Chose --group-size {size}, as {odd.name} has {odd.shape[1]:,} columns."


def choose_options(source: Source, options: Options, family: Family) -> tuple[Options, str | None]:
    """The options with a scheme, and the reason for a choice that may surprise."""
    if options.scheme and "group_size" in SCHEMES[options.scheme].takes and not options.group_size:
        return choose_group_size(source, options, family)
    if options.scheme or options.block_size:
        return replace(options, scheme=options.scheme or BY_BLOCK), None
    chosen, said = replace(options, scheme=BY_BLOCK), None
    if family.preference and not (options.format or options.scale_fmt):
        preferred, reason = family.preference
        chosen = replace(options, scheme=preferred.scheme, format=preferred.format, scale_fmt=preferred.scale_fmt)
        flags = {"--scheme": chosen.scheme, "--format": chosen.format, "--scale-fmt": chosen.scale_fmt}
        said = f"Chose {' '.join(f'{flag} {value}' for flag, value in flags.items() if value)}, as {reason}."
    weights = list_candidates(source, options, family)
    if chosen.scheme != BY_BLOCK or not weights:
        return chosen, said

    def share_mismatched(side: int) -> float:
        """Partial blocks count too, as transformers refuses them; but not DeepSeek's, which its own releases have."""
        groups = set()
        for weight in weights:
            rows, columns = weight.shape
            is_deepseeks = chosen.format in (None, FP8) and leaf(weight.module) in family.may_end_ragged and rows > side
            if columns % side or (rows % side and not is_deepseeks):
                groups.add(family.fused_group(weight.module))
        return share_of([weight for weight in weights if family.fused_group(weight.module) in groups], weights)

    side = DEFAULT_BLOCK[0]
    if (share := share_mismatched(side)) <= MUCH:
        return chosen, said
    reason = f"as {share:.0%} of the Linears' bytes do not fit {side}×{side} blocks"
    # Engines have fast kernels for rows, and for no other size of block; but these two options are about blocks.
    if not (options.format or chosen.scale_fmt):
        return replace(options, scheme=BY_ROW), f"Chose --scheme {BY_ROW}, {reason}."
    while (side := side // 2) >= NARROWEST_BLOCK:
        if share_mismatched(side) <= MUCH:
            return replace(chosen, block_size=(side, side)), f"Chose --block-size {side} {side}, {reason}."
    return chosen, said
