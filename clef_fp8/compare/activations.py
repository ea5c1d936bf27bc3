"""How a quantization_config says that each quantized weight's input is rounded."""

import math
from collections.abc import Callable, Collection, Iterable
from dataclasses import replace

from clef_fp8.base.errors import ConversionError, DamagedError
from clef_fp8.base.log import some_of
from clef_fp8.base.options import is_count
from clef_fp8.checkpoint.quantization import MODELOPT, TENSOR, WHOLE, QuantizationArgs, QuantizationConfig, Scheme
from clef_fp8.compare.rounding import Rounding
from clef_fp8.families.family import Family
from clef_fp8.prove.audit.targets import match_names, name_in_transformers

SCALE_ENDINGS = (".input_scale", ".activation_scale", "_input_scale", "_activation_scale")
GLOBAL_SCALE, ZERO_POINT = ".input_global_scale", ".input_zero_point"


def assign_schemes(quantization: QuantizationConfig, modules: Collection[str], family: Family) -> dict[str, Scheme]:
    """A name outranks an expression, and that a class. The audit makes sure that the engines' names agree."""
    groups = quantization.list_groups()
    aliases = {module: {module, name_in_transformers(module, {}, family)} for module in modules}
    if quantization.method == MODELOPT:  # which names a layer's experts as a whole
        aliases = {module: {module, family.fused_group(module)} for module in modules}
    assigned = {module: scheme for targets, scheme in groups if "Linear" in targets for module in modules}
    for by_expression in (True, False):
        for targets, scheme in groups:
            patterns = [target for target in targets if target.startswith("re:") == by_expression]
            named = match_names(patterns, set().union(*aliases.values()))
            assigned |= {module: scheme for module in modules if named & aliases[module]}
    if untargeted := [module for module in modules if module not in assigned]:
        raise ConversionError(f"No group of the quantization_config targets the quantized {some_of(untargeted)}.")
    return assigned


def as_rounding(args: QuantizationArgs | None) -> Rounding | None:
    if not args:
        return None
    rows, columns = args.block
    is_known = args.type in ("int", "float") and args.bits in (4, 8) and (rows == 1 or args.block == TENSOR)
    if not (is_known and is_count(columns, WHOLE + 1)):
        raise ConversionError("The config rounds activations in a way not known here. --weights-only leaves them be.")
    return Rounding(args)


def read_roundings(
    quantization: QuantizationConfig, modules: Iterable[str], family: Family
) -> dict[str, Rounding | None]:
    """For each quantized module. Calibrated scales are still to be filled in."""
    linears = [module for module in modules if not family.embeddings.search(module)]
    return {name: as_rounding(each.activations) for name, each in assign_schemes(quantization, linears, family).items()}


def calibrate(rounding: Rounding, module: str, read_number: Callable[[str], float | None]) -> Rounding:
    if rounding.args.scaling not in ("static", "nvfp4"):
        return rounding
    scale = next(filter(None, (read_number(module + ending) for ending in SCALE_ENDINGS)), None)
    if divisor := read_number(module + GLOBAL_SCALE):
        scale = 1 / divisor
    if not (scale and 0 < scale < math.inf):
        raise DamagedError(f"By the config {module} has a calibrated input scale, but none that is usable is stored.")
    return replace(rounding, calibrated=scale, zero_point=read_number(module + ZERO_POINT) or 0.0)
