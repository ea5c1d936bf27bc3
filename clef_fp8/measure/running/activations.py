"""How a quantization_config says that each quantized weight's input is rounded."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace

from clef_fp8.base.errors import ConversionError, DamagedError
from clef_fp8.base.log import printable
from clef_fp8.base.options import is_count
from clef_fp8.checkpoint.calibration import EXPERT, name_keys
from clef_fp8.checkpoint.quantization import TENSOR, WHOLE, QuantizationArgs, QuantizationConfig
from clef_fp8.families.family import Family
from clef_fp8.formats.targeting import assign_schemes
from clef_fp8.measure.running.rounding import Rounding

SCALE_ENDINGS = (".input_scale", ".input_scale_2", ".activation_scale", "_input_scale", "_activation_scale")
GLOBAL_SCALE, ZERO_POINT = ".input_global_scale", ".input_zero_point"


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
    roundings = {}
    for module, schemes in assign_schemes(quantization, linears, family).items():
        if schemes[0].activations != schemes[-1].activations:
            raise ConversionError(f"By the config's targets, transformers and vLLM round {module}'s input otherwise.")
        roundings[module] = as_rounding(schemes[0].activations)
    return roundings


def calibrate(rounding: Rounding, module: str, read_number: Callable[[str], float | None]) -> Rounding:
    if rounding.args.scaling not in ("static", "nvfp4"):
        return rounding
    scale = next(filter(None, (read_number(module + ending) for ending in SCALE_ENDINGS)), None)
    if divisor := read_number(module + GLOBAL_SCALE):
        scale = 1 / divisor
    if not (scale and 0 < scale < math.inf):
        raise DamagedError(f"By the config {module} has a calibrated input scale, but none that is usable is stored.")
    return replace(rounding, calibrated=scale, zero_point=read_number(module + ZERO_POINT) or 0.0)


def name_matrix(module: str, family: Family) -> tuple[str, int]:
    """The matrix of which this weight is a part in vLLM: its layer's, and the number of its expert, or 0."""
    expert = EXPERT.fullmatch(module)
    return (name_keys(module)[1], int(expert["number"])) if expert else (family.joined_group(module), 0)


def share_scales(roundings: Mapping[str, Rounding], family: Family) -> dict[str, Rounding]:
    """Where the calibrated scales of a fused layer differ, each engine and kernel picks its own way among them.

    So the worst of each is taken: the steps of the widest, and the range of the narrowest. A layer's experts may all
    get one scale, or each its own.
    """
    matrices = {module: name_matrix(module, family) for module in roundings}
    scales, ranges = defaultdict(list), defaultdict(list)
    for module, (layer, expert) in matrices.items():
        scales[layer].append(roundings[module].calibrated)
        ranges[layer, expert].append(roundings[module].largest_input)
    widest = {layer: max(found) for layer, found in scales.items() if min(found) < max(found)}
    shared, zero_points = dict(roundings), dict[str, float]()
    for module, (layer, expert) in matrices.items():
        zero_point = zero_points.setdefault(layer, roundings[module].zero_point)
        if zero_point != roundings[module].zero_point or (zero_point and layer in widest):
            raise ConversionError(
                f"vLLM keeps one input scale and zero point for {printable(layer)}, whose members have several. "
                "--weights-only leaves the activations be."
            )
        if layer in widest:
            limits = {expert: min(ranges[layer, expert])}
            shared[module] = replace(roundings[module], calibrated=widest[layer], limits=limits)
    return shared
