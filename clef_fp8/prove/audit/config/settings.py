"""The settings that a quantization_config may have. Any other key or value is a fault, as an engine may act on it."""

import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from clef_fp8.base.jsonfile import Json
from clef_fp8.checkpoint.quantization import COMPRESSED, MODELOPT, NVFP4, ROW, TENSOR, read_args, with_defaults
from clef_fp8.checkpoint.tensors import Tensor, leaf
from clef_fp8.formats.nvfp4 import Nvfp4
from clef_fp8.formats.packed_int import PackedInt
from clef_fp8.formats.table import SCHEMES
from clef_fp8.kernels.floats import FLOAT_DECODERS
from clef_fp8.prove.audit.files.json_diff import ABSENT
from clef_fp8.prove.audit.layout import QuantizedWeight

Allowed = Mapping[str, Sequence[Any]]  # a key's values, or their types. None stands for an absent one too.
ANY, EMPTY = (object, None), (None, dict[str, Any](), list[Any]())
UNUSED: Allowed = dict.fromkeys(("sparsity_config", "transform_config", "modules_to_convert"), EMPTY)
ARGS: Allowed = {
    "symmetric": [True], "dynamic": [False], "observer": [None, str], "observer_kwargs": [ABSENT, dict],
    "zp_dtype": [None, "torch.int8", "torch.uint8", "torch.float8_e4m3fn"],  # unread if it is symmetric
    **dict.fromkeys(("group_size", "block_structure", "actorder", "scale_dtype"), (None,)),
}  # fmt: skip
FP8_CACHE: Allowed = {**ARGS, "type": ["float"], "num_bits": [8], "strategy": ["tensor"]}
SCALE_DTYPES: Allowed = {"U8": ["torch.uint8"], "F8_E4M3": [None, "torch.float8_e4m3fn"]}
GROUP: Allowed = {
    "targets": [list], "weights": [None, dict], "input_activations": [None, dict], "output_activations": [None],
    "format": [None, "naive-quantized", *(each.layout for each in SCHEMES.values())],
}  # fmt: skip
GROUP_WITHOUT_WEIGHTS: Allowed = {**GROUP, "format": [*GROUP["format"], "dense"]}
COMPRESSED_CONFIG: Allowed = {
    **UNUSED, "quant_method": [COMPRESSED], "quantization_status": ["compressed"], "config_groups": [dict],
    "format": [str], "ignore": [None, list], "kv_cache_scheme": [None, dict],
    "global_compression_ratio": [None, int, float], "version": ANY, "provider": ANY,
}  # fmt: skip
MODELOPT_ENDINGS = {"NVFP4": "_fp4", "W4A16_NVFP4": "_fp4", "MXFP8": "_mxfp8", "MIXED_PRECISION": "_mixed"}
MODELOPT_LAYER: Allowed = {"quant_algo": [str], "group_size": [None, int]}
MODELOPT_SETTINGS: Allowed = {
    **UNUSED, **MODELOPT_LAYER, "kv_cache_quant_algo": [None, "FP8"],
    **dict.fromkeys(("quantized_layers", "config_groups", "kv_cache_scheme", "exclude_modules", "ignore"), ANY),
}  # fmt: skip


def modelopt_heading(algorithm: object) -> Allowed:
    """vLLM may go by the quant_method and not the algorithm, even in ModelOpt's own file."""
    ending = MODELOPT_ENDINGS.get(str(algorithm).upper(), "")
    return {"quant_method": [None, MODELOPT, MODELOPT + ending], "producer": ANY}


def identify(qvalues: Tensor, scale: Tensor) -> tuple[str, ...]:
    return leaf(qvalues.name), qvalues.dtype, "float" if scale.dtype in FLOAT_DECODERS else scale.dtype


SAMPLE = Tensor("a.weight", "BF16", (128, 128))
LAYOUTS = {identify(*each.outputs(SAMPLE)[:2]): each.layout for each in SCHEMES.values() if each.method == COMPRESSED}


def layout_of(qweight: QuantizedWeight) -> str | None:
    """The `format` under which compressed-tensors looks for tensors of these names and dtypes."""
    qvalues, scale = qweight.tensors[:2]
    if scale.name != f"{qweight.weight.name}_scale" or len(scale.shape) != (1 if qweight.args.block == TENSOR else 2):
        return None
    return LAYOUTS.get(identify(qvalues, scale))


def unexpected(settings: Json, allowed: Allowed) -> list[str]:
    def is_allowed(key: str) -> bool:
        values = allowed.get(key, ())
        if key not in settings:
            return None in values or ABSENT in values
        kind = type(settings[key])
        return any(each in (kind, object) or (type(each) is kind and each == settings[key]) for each in values)

    keys = sorted({*settings, *allowed})
    return [f"{key} is {json.dumps(settings.get(key)):.80}" for key in keys if not is_allowed(key)]


def common_args(qweight: QuantizedWeight) -> Allowed:
    scale_dtypes = SCALE_DTYPES.get(qweight.tensors[1].dtype, [None])
    return {**ARGS, "type": [qweight.args.type], "num_bits": [qweight.args.bits], "scale_dtype": scale_dtypes}


def check_weights(common_layout: object, group: Json, qweight: QuantizedWeight) -> Iterator[str]:
    args, layout, weights = qweight.args, layout_of(qweight), with_defaults(group["weights"])
    formats = (layout, "naive-quantized") if layout in ("int-quantized", "float-quantized") else (layout,)
    declared, strategy = group.get("format") or common_layout, weights["strategy"]
    if len(qweight.weight.shape) == 3:
        yield "in this format transformers reads no stack of experts, such as"
    elif not layout or declared not in formats or common_layout not in (*formats, "mixed-precision"):
        yield "its format does not describe the tensors of"
    elif read_args(weights) != args or (strategy == "tensor_group") != (layout == Nvfp4.layout):
        yield f"its type, bits or blocks do not describe what is read here as {qweight.kind}, in"
    # vLLM chooses its method by this word, so a group may not be spelled as a block of one row.
    may_be_block = layout != PackedInt.layout and args.block[0] != 1
    allowed = {
        **common_args(qweight),
        "strategy": ["tensor", "channel", "group", "tensor_group", *(["block"] if may_be_block else [])],
        "symmetric": [args.symmetric or layout != PackedInt.layout],  # vLLM takes zero points only if packed
        "zp_dtype": ARGS["zp_dtype"] if args.symmetric else [None, "torch.int8"],
        "actorder": [None, False, "weight", "static"],
        "group_size": [args.block[1]] if strategy.endswith("group") else [None, -1],
        "block_structure": [list(args.block)] if strategy == "block" else [None],
    }
    yield from (f"{setting} for the weights of" for setting in unexpected(weights, allowed))


def list_activations(qweight: QuantizedWeight) -> Iterator[tuple[Allowed, Sequence[str]]]:
    """The settings that go with such weights in a known scheme, each with the calibrated tensors that it needs.

    Others are not safe to simulate either. vLLM may go by the weights instead, or drop an expert's zero points.
    """
    block, layout, common = qweight.args.block, layout_of(qweight), common_args(qweight)
    if layout == PackedInt.layout:
        return
    if layout == Nvfp4.layout:
        local: Allowed = {"strategy": ["tensor_group"], "dynamic": ["local"], "group_size": [NVFP4.block[1]]}
        yield {**common, **local}, ["input_global_scale"]
    elif block in (ROW, TENSOR):
        yield {**common, "strategy": ["token"], "dynamic": [True]}, []
        yield {**common, "strategy": ["tensor"]}, ["input_scale"]
    else:
        yield {**common, "strategy": ["group"], "dynamic": [True], "group_size": [block[1]]}, []
