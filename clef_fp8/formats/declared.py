"""What a source says of its quantization. Its tensors then tell which weight is stored in which of these ways."""

from typing import Any

from clef_fp8.base.errors import ConversionError
from clef_fp8.base.jsonfile import parse_json_object, require_json_size
from clef_fp8.checkpoint.headers import quantization_of
from clef_fp8.checkpoint.source import Source
from clef_fp8.checkpoint.store import read_range
from clef_fp8.formats.base import ROW, TENSOR, WHOLE, Declared, QuantizationArgs
from clef_fp8.formats.compressed_tensors import COMPRESSED
from clef_fp8.make.advice import MODELOPT_CONFIG, has_modelopt_file

MODELOPT = "modelopt"
READABLE = (
    "Sources may be symmetric FP8 (E4M3), INT8, packed INT4 or INT8, NVFP4, MXFP4 or MXFP8, in the fp8, mxfp8, mxfp4, "
    "compressed-tensors or ModelOpt format."
)


MODELOPT_WAYS = {
    "FP8": QuantizationArgs("float", 8, TENSOR),
    "FP8_PER_CHANNEL_PER_TOKEN": QuantizationArgs("float", 8, ROW),
    "MXFP8": QuantizationArgs("float", 8, (1, 32)),
    "NVFP4": QuantizationArgs("float", 4, (1, 16)),
    "W4A16_NVFP4": QuantizationArgs("float", 4, (1, 16)),
}
MXFP4_WAY = QuantizationArgs("float", 4, (1, 32))


def find_quantization(source: Source) -> Any:
    """From config.json, or else from ModelOpt's own file, which is no input of the run, and so is not hashed.

    That file can only get a source refused: how a weight is read follows from its tensors' dtypes and shapes.
    """
    if quantization := quantization_of(source.config):
        return quantization
    if not has_modelopt_file(source):
        return None
    size, where = source.store.stat(MODELOPT_CONFIG).size, f"{source.store}/{MODELOPT_CONFIG}"
    require_json_size(size, where)
    data = read_range(source.store, MODELOPT_CONFIG, 0, size)
    return parse_json_object(data.tobytes(), where) | {"quant_method": MODELOPT}


def modelopt_ways(quantization: Any) -> list[QuantizationArgs]:
    settings = quantization.get("quantization", quantization)
    layers = settings["quantized_layers"].values() if settings["quant_algo"] == "MIXED_PRECISION" else [settings]
    algorithms = sorted({layer["quant_algo"].upper() for layer in layers})
    if unknown := [name for name in algorithms if name not in MODELOPT_WAYS]:
        raise ConversionError(f"ModelOpt's {unknown[0]:.50} is not read here, only its {', '.join(MODELOPT_WAYS)}.")
    return [MODELOPT_WAYS[name] for name in algorithms]


def compressed_way(weights: Any) -> QuantizationArgs:
    if not weights.get("symmetric", True):
        raise ConversionError(f"The source's weights are asymmetric, which is not read here. {READABLE}")
    group = (1, weights.get("group_size"))
    blocks = {"tensor": TENSOR, "channel": ROW, "group": group, "tensor_group": group}
    rows, columns = (blocks | {"block": weights.get("block_structure")})[weights["strategy"]]
    return QuantizationArgs(weights.get("type", "int"), weights.get("num_bits", 8), (rows, columns))


def list_ways(quantization: Any) -> list[QuantizationArgs]:
    method = quantization.get("quant_method") or quantization["producer"]["name"]
    if method in {"fp8", "fbgemm_fp8", "mxfp8"}:
        block = quantization.get("weight_block_size") or ((1, 32) if method == "mxfp8" else None)
        declared_args = [
            QuantizationArgs("float", 8, (rows, columns)) for rows, columns in ([block] if block else [TENSOR, ROW])
        ]
        return [*declared_args, MXFP4_WAY]  # as DeepSeek-V4's experts may be, whatever its config says of them
    if method == "mxfp4":
        return [MXFP4_WAY]
    if method.startswith(MODELOPT):
        return modelopt_ways(quantization)
    if method == COMPRESSED and not quantization.get("transform_config"):
        return [compressed_way(group["weights"]) for group in quantization["config_groups"].values()]
    return []


def read_declared(source: Source) -> Declared:
    quantization = find_quantization(source)
    try:
        declared_args = list_ways(quantization)
    except (AttributeError, KeyError, TypeError, ValueError):
        declared_args = []
    sides = (side for args in declared_args for side in args.block)
    if (
        declared_args
        and all(args.bits in (4, 8) for args in declared_args)
        and all(type(n) is int and 0 < n <= WHOLE for n in sides)
    ):
        return Declared(declared_args, source.tensors, source.config.get("model_type"))
    raise ConversionError(
        f"The source's quantization is not one that can be read here: {str(quantization)[:200]}. {READABLE}"
    )
