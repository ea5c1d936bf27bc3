"""How a quantization_config says that each quantized weight's input is rounded."""

import math
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import replace
from typing import Any

from clef_fp8.base.errors import ConversionError, DamagedError
from clef_fp8.base.log import some_of
from clef_fp8.checkpoint.patterns import match_apart
from clef_fp8.compare.rounding import TOKEN, WHOLE_INPUT, Rounding
from clef_fp8.families.layers import EMBEDDING
from clef_fp8.formats.compressed_tensors import COMPRESSED
from clef_fp8.formats.declared import MODELOPT
from clef_fp8.prove.audit.targets import name_in_transformers

STATIC_FP8 = Rounding("float", 8, WHOLE_INPUT, "static")
MXFP8 = Rounding("float", 8, 32, "mx")
MODELOPT_ROUNDINGS = {
    "FP8": STATIC_FP8,
    "FP8_PER_CHANNEL_PER_TOKEN": Rounding("float", 8, TOKEN),
    "MXFP8": MXFP8,
    "NVFP4": Rounding("float", 4, 16, "nvfp4"),
    "W4A16_NVFP4": None,
}
SCALE_ENDINGS = (".input_scale", ".activation_scale", "_input_scale", "_activation_scale")
GLOBAL_SCALE, ZERO_POINT = ".input_global_scale", ".input_zero_point"


def method_of(quantization: Any) -> str:
    return str(quantization.get("quant_method") or quantization["producer"]["name"])


def find_named(patterns: Collection[str], modules: Collection[str], model_type: object) -> set[str]:
    """The targeted modules, as the checkpoint calls them or as transformers does. The audit makes sure both agree."""
    aliases = {module: {module, name_in_transformers(module, {"model_type": model_type})} for module in modules}
    expressions = [pattern.removeprefix("re:") for pattern in patterns if pattern.startswith("re:")]
    named = set(patterns).union(*match_apart(expressions, set().union(*aliases.values())))
    return {module for module in modules if not named.isdisjoint(aliases[module])}


def assign_groups(quantization: Any, modules: Collection[str], model_type: object) -> dict[str, Any]:
    """The compressed-tensors group that targets each module. A name outranks an expression, and that a class."""
    groups = list(quantization["config_groups"].values())
    assigned = {module: group for group in groups if "Linear" in group["targets"] for module in modules}
    for by_expression in (True, False):
        for group in groups:
            targets = [target for target in group["targets"] if target.startswith("re:") == by_expression]
            assigned |= dict.fromkeys(find_named(targets, modules, model_type), group)
    return assigned


def compressed_rounding(args: Any) -> Rounding | None:
    if not args:
        return None
    kind, bits, strategy = args.get("type", "int"), args.get("num_bits", 8), args.get("strategy") or "tensor"
    span = {"token": TOKEN, "tensor": WHOLE_INPUT}.get(strategy) if not strategy.endswith("group") else None
    span = args["group_size"] if span is None else span
    rounding = Rounding(kind, bits, int(span), symmetric=args.get("symmetric", True))
    if (kind, bits) not in {("int", 8), ("int", 4), ("float", 8), ("float", 4)}:
        raise ValueError(args)
    if not args.get("dynamic"):
        return replace(rounding, scales="static")
    if strategy == "tensor_group":
        return replace(rounding, scales="nvfp4")
    is_mx = kind == "float" and span == 32 and (bits == 4 or "uint8" in str(args.get("scale_dtype")))
    return replace(rounding, scales="mx") if is_mx else rounding


def modelopt_rounding(quantization: Any, module: str) -> Rounding | None:
    settings = quantization.get("quantization", quantization)
    if settings["quant_algo"] == "MIXED_PRECISION":
        layers = settings["quantized_layers"]
        settings = layers.get(module) or layers[module.partition(".experts.")[0] + ".experts"]
    return MODELOPT_ROUNDINGS[settings["quant_algo"].upper()]


def uniform_rounding(quantization: Any) -> Rounding | None:
    method, block = method_of(quantization), quantization.get("weight_block_size")
    if method == "fbgemm_fp8":
        return Rounding("float", 8, TOKEN, absmax_limit=quantization.get("activation_scale_ub", 1200.0))
    if method != "fp8":
        return {"mxfp8": MXFP8, "mxfp4": None}[method]
    if quantization.get("activation_scheme") == "static":
        return STATIC_FP8
    scales: Any = "ue8m0" if quantization.get("scale_fmt") == "ue8m0" else "exact"
    return Rounding("float", 8, block[1] if block else WHOLE_INPUT, scales)


def read_roundings(quantization: Any, modules: Collection[str], model_type: object) -> Mapping[str, Rounding | None]:
    """For each quantized module. Calibrated scales are still to be filled in."""
    linears = [module for module in modules if not EMBEDDING.search(module)]
    try:
        if method_of(quantization) == COMPRESSED:
            groups = assign_groups(quantization, linears, model_type)
            if strays := [module for module in linears if module not in groups]:
                raise ConversionError(f"No group of the quantization_config targets the quantized {some_of(strays)}.")
            return {module: compressed_rounding(groups[module].get("input_activations")) for module in linears}
        if method_of(quantization).startswith(MODELOPT):
            return {module: modelopt_rounding(quantization, module) for module in linears}
        return dict.fromkeys(linears, uniform_rounding(quantization))
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise ConversionError(
            f"The quantization_config rounds activations in a way that is not known here ({error!r:.200}). "
            "--weights-only leaves them as they are."
        ) from None


def calibrate(rounding: Rounding, module: str, read_number: Callable[[str], float | None]) -> Rounding:
    if rounding.scales not in ("static", "nvfp4"):
        return rounding
    scale = next(filter(None, (read_number(module + ending) for ending in SCALE_ENDINGS)), None)
    if divisor := read_number(module + GLOBAL_SCALE):
        scale = 1 / divisor
    if not (scale and 0 < scale < math.inf):
        raise DamagedError(f"By the config {module} has a calibrated input scale, but none that is usable is stored.")
    return replace(rounding, calibrated=scale, zero_point=read_number(module + ZERO_POINT) or 0.0)


def list_unsimulated(quantization: Any) -> Iterator[str]:
    settings = quantization.get("quantization", quantization)
    if settings.get("kv_cache_scheme") or settings.get("kv_cache_quant_algo"):
        yield "its KV cache"
    if any(group.get("output_activations") for group in settings.get("config_groups", {}).values()):
        yield "the outputs of its Linears"
