"""Schemes, and the one reader of `quantization_config`, whoever wrote it."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, cast

from clef_fp8.base.errors import ConversionError
from clef_fp8.base.jsonfile import Json
from clef_fp8.base.options import is_count

COMPRESSED, FP8, MODELOPT = "compressed-tensors", "fp8", "modelopt"  # values of quant_method
READABLE_METHODS = (COMPRESSED, FP8, MODELOPT, "fbgemm_fp8", "mxfp8", "mxfp4")
MODELOPT_CONFIG = "hf_quant_config.json"
WHOLE = 2**40  # a block's side that no weight exceeds
ROW, TENSOR = (1, WHOLE), (WHOLE, WHOLE)
MALFORMED = (AttributeError, KeyError, TypeError, ValueError)
READABLE = (
    "Sources may be symmetric FP8 (E4M3), INT8, packed INT4 or INT8, NVFP4, MXFP4 or MXFP8, in the fp8, mxfp8, mxfp4, "
    "compressed-tensors or ModelOpt format."
)


class QuantizationArgs(NamedTuple):
    """How weights or activations are quantized. A row of activations is a token."""

    type: str  # "int" or "float"
    bits: int
    block: tuple[int, int]  # the rows and columns that share a scale
    # Only activations have these. A weight's tensors show what its scales are.
    scaling: Literal["absmax", "ue8m0", "mx", "nvfp4", "static"] = "absmax"
    symmetric: bool = True
    absmax_limit: float | None = None

    @property
    def unit(self) -> str:
        rows, columns = self.block
        part = f"{columns} columns of a row" if rows == 1 else f"{rows}×{columns} block"
        return {ROW: "row", TENSOR: "weight"}.get(self.block, part)


FP8_ROWS, FP8_TENSORS = QuantizationArgs("float", 8, ROW), QuantizationArgs("float", 8, TENSOR)
MXFP8, MXFP4 = QuantizationArgs("float", 8, (1, 32)), QuantizationArgs("float", 4, (1, 32))
NVFP4, UNKNOWN_ARGS = QuantizationArgs("float", 4, (1, 16)), QuantizationArgs("unknown", 0, TENSOR)


@dataclass(frozen=True)
class Scheme:
    """How a module is quantized. The schemes that we can write are `Format`s, which extend this."""

    method: str | None
    strategy: str  # compressed-tensors' word for the weights' block: tensor, channel, group, tensor_group or block
    weights: QuantizationArgs
    activations: QuantizationArgs | None = None


MODELOPT_SCHEMES = {
    "FP8": Scheme(MODELOPT, "tensor", FP8_TENSORS, FP8_TENSORS._replace(scaling="static")),
    "FP8_PER_CHANNEL_PER_TOKEN": Scheme(MODELOPT, "channel", FP8_ROWS, FP8_ROWS),
    "MXFP8": Scheme(MODELOPT, "group", MXFP8, MXFP8._replace(scaling="mx")),
    "NVFP4": Scheme(MODELOPT, "tensor_group", NVFP4, NVFP4._replace(scaling="nvfp4")),
    "W4A16_NVFP4": Scheme(MODELOPT, "tensor_group", NVFP4),
}


def read_args(args: Any) -> QuantizationArgs:
    """compressed-tensors' own."""
    group = (1, args.get("group_size"))
    blocks = {"tensor": TENSOR, "channel": ROW, "token": ROW, "group": group, "tensor_group": group}
    rows, columns = (blocks | {"block": args.get("block_structure")})[args["strategy"]]
    return QuantizationArgs(args.get("type", "int"), args.get("num_bits", 8), (rows, columns))


def read_activations(args: Any) -> QuantizationArgs | None:
    """It never fails, as the weights can be read without it."""
    if not args:
        return None
    try:
        found = read_args(args | {"strategy": args.get("strategy") or "tensor"})
    except MALFORMED:
        return UNKNOWN_ARGS
    found = found._replace(symmetric=args.get("symmetric", True))
    if not args.get("dynamic"):
        return found._replace(scaling="static")
    if args.get("strategy") == "tensor_group":
        return found._replace(scaling="nvfp4")
    is_mx = found == MXFP4 or (found == MXFP8 and "uint8" in str(args.get("scale_dtype")))
    return found._replace(scaling="mx") if is_mx else found


def read_fp8_schemes(method: str, settings: Json) -> list[Scheme]:
    """With no block size, a weight may have one scale or one a row. The activations are the same for all."""
    block = settings.get("weight_block_size") or (MXFP8.block if method == "mxfp8" else None)
    strategies = {"block": QuantizationArgs("float", 8, cast(Any, tuple(block)))} if block else {}
    if method == "fbgemm_fp8":
        activations = FP8_ROWS._replace(absmax_limit=settings.get("activation_scale_ub", 1200.0))
    elif method == "mxfp8":
        activations = MXFP8._replace(scaling="mx")
    elif settings.get("activation_scheme") == "static":
        activations = FP8_TENSORS._replace(scaling="static")
    else:
        scaling: Any = "ue8m0" if settings.get("scale_fmt") == "ue8m0" else "absmax"
        activations = QuantizationArgs("float", 8, (1, block[1]) if block else TENSOR, scaling)
    strategies = strategies or {"tensor": FP8_TENSORS, "channel": FP8_ROWS}
    strategies["group"] = MXFP4  # as DeepSeek-V4's experts may be, whatever its config says of them
    return [Scheme(method, strategy, weights, activations) for strategy, weights in strategies.items()]


@dataclass(frozen=True)
class QuantizationConfig:
    raw: Any

    @property
    def settings(self) -> Json:
        """ModelOpt's own file has them one level down."""
        settings = self.raw if isinstance(self.raw, dict) else {}
        return settings.get("quantization", settings) if self.method == MODELOPT else settings

    @property
    def method(self) -> str:
        match self.raw:
            case {"quant_method": str(method)} if method:
                return MODELOPT if method.startswith(MODELOPT) else method
            case {"producer": {"name": "modelopt"}}:
                return MODELOPT
        return "None"

    @property
    def ignore(self) -> list[str]:
        listed = self.settings.get("ignore") or self.settings.get("modules_to_not_convert")
        return list(map(str, listed)) if isinstance(listed, list) else []

    def read_groups(self) -> Iterator[tuple[Sequence[str], Scheme]]:
        method, settings = self.method, self.settings
        if method == COMPRESSED and not settings.get("transform_config"):
            for group in settings["config_groups"].values():
                if not group["weights"].get("symmetric", True):
                    raise ConversionError(f"The source's weights are asymmetric, which is not read here. {READABLE}")
                weights, activations = read_args(group["weights"]), read_activations(group.get("input_activations"))
                yield group.get("targets", ()), Scheme(method, group["weights"]["strategy"], weights, activations)
        elif method == MODELOPT:
            is_mixed = settings["quant_algo"] == "MIXED_PRECISION"
            layers = settings["quantized_layers"] if is_mixed else {"Linear": settings}
            algorithms = {name: layer["quant_algo"].upper() for name, layer in layers.items()}
            for found in sorted(set(algorithms.values())):
                if found not in MODELOPT_SCHEMES:
                    known = ", ".join(MODELOPT_SCHEMES)
                    raise ConversionError(f"ModelOpt's {found:.50} is not read here, only its {known}.")
                yield [name for name in layers if algorithms[name] == found], MODELOPT_SCHEMES[found]
        elif method == "mxfp4":
            yield ["Linear"], Scheme(method, "group", MXFP4)
        elif method in READABLE_METHODS and method != COMPRESSED:
            yield from ((["Linear"], scheme) for scheme in read_fp8_schemes(method, settings))

    def list_groups(self) -> list[tuple[Sequence[str], Scheme]]:
        """Each scheme that a module may have, after its targets. Raises unless all the weights' can be read."""
        with contextlib.suppress(IndexError, *MALFORMED):
            groups = list(self.read_groups())
            sides = [side for _, scheme in groups for side in scheme.weights.block]
            has_sides = len(sides) == 2 * len(groups) and all(is_count(side, WHOLE + 1) for side in sides)
            if groups and has_sides and all(scheme.weights.bits in (4, 8) for _, scheme in groups):
                return groups
        raise ConversionError(f"The source's quantization cannot be read here: {self.raw!s:.200}. {READABLE}")

    def find_calibration(self) -> str | None:
        """What shows that the weights are not just rounded."""
        if self.method in ("gptq", "awq"):
            return f"its quant_method is {self.method}, which calibrates"
        if self.method == COMPRESSED and self.settings.get("transform_config"):
            return "its transform_config rotates the weights"
        groups = self.settings.get("config_groups") if self.method == COMPRESSED else None
        for group in groups.values() if isinstance(groups, dict) else ():
            match group:
                case {"weights": {"actorder": "group" | "dynamic" | True}}:
                    return "its actorder says that calibration chose the groups"
        return None

    def list_other_parts(self) -> Iterator[str]:
        """What else it quantizes, besides the weights and the inputs of Linears."""
        if self.settings.get("kv_cache_scheme") or self.settings.get("kv_cache_quant_algo"):
            yield "its KV cache"
        if any(group.get("output_activations") for group in self.settings.get("config_groups", {}).values()):
            yield "the outputs of its Linears"


def quantization_of(config: Json) -> QuantizationConfig | None:
    text_config = config.get("text_config")
    nested = text_config.get("quantization_config") if isinstance(text_config, dict) else None
    raw = config.get("quantization_config") or config.get("compression_config") or nested
    return QuantizationConfig(raw) if raw else None


def without_quantization(config: Json) -> Json:
    rest = {key: value for key, value in config.items() if key not in {"quantization_config", "compression_config"}}
    if rest.get("expert_dtype") == "fp4":  # DeepSeek-V4 says this outside its quantization_config
        del rest["expert_dtype"]
    if isinstance(rest.get("text_config"), dict):
        rest["text_config"] = without_quantization(rest["text_config"])
    return rest
