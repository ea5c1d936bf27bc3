"""AMD Quark's config in compressed-tensors' words. Its FP8, INT8, MXFP4 and NVFP4 tensors are laid out as others'."""

import re
from collections.abc import Iterator
from typing import Any

from clef_fp8.base.jsonfile import Json

ELEMENTS = {"fp8_e4m3": ("float", 8), "fp4": ("float", 4), "int8": ("int", 8)}
WEIGHT_AXES = {"per_channel": (0,), "per_group": (1, -1)}  # a square weight's shapes would not show another
NVFP4_STAGES = [("fp4", "per_group", 16), ("fp8_e4m3", "per_tensor", None)]  # the second rounds the first one's scales
ONLINE_ROTATIONS = "online_r1_rotation", "r3", "r4"


def list_layers(settings: Json) -> Iterator[tuple[str, str, Json]]:
    """Each layer config that has weights, after its key and its target. The first that matches counts."""
    for glob, layer in (settings.get("layer_quant_config") or {}).items():
        if layer["weight"]:
            yield f"layer_quant_config.{glob}", "re:" + ".*".join(map(re.escape, glob.split("*"))) + "$", layer
    if (layer := settings["global_quant_config"])["weight"]:
        yield "global_quant_config", "Linear", layer


def list_stages(specs: Any) -> list[Json]:
    return specs if isinstance(specs, list) else [specs]


def is_nvfp4(stages: list[Json]) -> bool:
    return [(each["dtype"], each["qscheme"], each.get("group_size")) for each in stages] == NVFP4_STAGES


def list_unread(settings: Json) -> Iterator[tuple[str, object]]:
    """The keys and values that are not decoded here, that act at run time, or that only Quark itself follows."""
    if by_class := settings.get("layer_type_quant_config"):
        yield "layer_type_quant_config", by_class
    for algorithm in list_stages(settings.get("algo_config") or []):
        yield from ((f"algo_config.{key}", algorithm[key]) for key in ONLINE_ROTATIONS if algorithm.get(key))
    for key, _, layer in list_layers(settings):
        spec, *more = stages = list_stages(layer["weight"])
        if more and not is_nvfp4(stages):
            yield f"{key}.weight", [each["dtype"] for each in stages]
        if spec["dtype"] not in ELEMENTS:
            yield f"{key}.weight.dtype", spec["dtype"]
        if spec["qscheme"] in WEIGHT_AXES and spec.get("ch_axis") not in WEIGHT_AXES[spec["qscheme"]]:
            yield f"{key}.weight.ch_axis", spec.get("ch_axis")


def translate_layer(layer: Json) -> Json:
    weights, inputs = translate_args(layer["weight"]), layer.get("input_tensors")
    weights["symmetric"] = weights["type"] == "float"  # it stores integers' zero points even where all are 0
    return {"weights": weights, "input_activations": inputs and translate_args(inputs)}


def translate_args(specs: Any) -> Json:
    spec, *_ = stages = list_stages(specs)
    kind, bits = ELEMENTS.get(spec["dtype"], ("unknown", 0))
    return {
        "type": kind,
        "num_bits": bits,
        "strategy": "tensor_group" if is_nvfp4(stages) else spec["qscheme"].removeprefix("per_"),
        "group_size": spec.get("group_size"),
        "block_structure": spec.get("block_size"),
        "dynamic": spec.get("is_dynamic"),
        "scale_dtype": "uint8" if spec.get("scale_format") == "e8m0" else None,
        "symmetric": spec.get("symmetric") is not False,
    }
