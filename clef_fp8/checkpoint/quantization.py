"""Schemes, and the one reader of `quantization_config`, whoever wrote it."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple, cast

from clef_fp8.base.errors import ConversionError
from clef_fp8.base.jsonfile import Json
from clef_fp8.base.log import printable
from clef_fp8.base.options import is_count, require_patterns
from clef_fp8.checkpoint import quark

COMPRESSED, FP8, MODELOPT = "compressed-tensors", "fp8", "modelopt"  # values of quant_method
QUARK = "quark"
WITH_TARGETS = COMPRESSED, MODELOPT, QUARK
READABLE_METHODS = (*WITH_TARGETS, FP8, "fbgemm_fp8", "mxfp8", "mxfp4", "gpt_oss_mxfp4", "deepseek_v4_fp8")
MODELOPT_CONFIG = "hf_quant_config.json"
WHOLE = 2**40  # a block's side that no weight exceeds
ROW, TENSOR = (1, WHOLE), (WHOLE, WHOLE)
MALFORMED = (AttributeError, LookupError, TypeError, ValueError)
READABLE = (
    "Sources may be FP8 (E4M3), INT8, packed INT4 or INT8, NVFP4, MXFP4 or MXFP8, in the fp8, mxfp8, mxfp4, "
    "compressed-tensors, ModelOpt or Quark format."
)


class QuantizationArgs(NamedTuple):
    """How weights or activations are quantized. A row of activations is a token."""

    type: str  # "int" or "float"
    bits: int
    block: tuple[int, int]  # the rows and columns that share a scale
    # Of these, weights have only `symmetric`. Their tensors show what their scales are.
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


MODELOPT_BLOCKS = Scheme(MODELOPT, "block", FP8_ROWS._replace(block=(128, 128)), FP8_ROWS._replace(block=(1, 128)))
MODELOPT_SCHEMES = {
    "FP8": Scheme(MODELOPT, "tensor", FP8_TENSORS, FP8_TENSORS._replace(scaling="static")),
    "W8A16_FP8": Scheme(MODELOPT, "tensor", FP8_TENSORS),
    "FP8_PER_CHANNEL_PER_TOKEN": Scheme(MODELOPT, "channel", FP8_ROWS, FP8_ROWS),
    "FP8_PB_WO": MODELOPT_BLOCKS,  # vLLM rounds its activations, despite the name
    "FP8_BLOCK_SCALES": MODELOPT_BLOCKS,
    "MXFP8": Scheme(MODELOPT, "group", MXFP8, MXFP8._replace(scaling="mx")),
    "NVFP4": Scheme(MODELOPT, "tensor_group", NVFP4, NVFP4._replace(scaling="nvfp4")),
    "W4A16_NVFP4": Scheme(MODELOPT, "tensor_group", NVFP4),
}


def unreadable(key: str, value: object) -> ConversionError:
    cause = printable(f"{key:.200} is {value!r:.200}")
    return ConversionError(f"The source's quantization cannot be read here: {cause}. {READABLE}")


@contextlib.contextmanager
def blaming(key: str, value: object) -> Iterator[None]:
    try:
        yield
    except MALFORMED:
        raise unreadable(key, value) from None


def read_block(key: str, value: Any, rows: int | None = None) -> tuple[int, int]:
    """`value` is both sides, or the columns that go with `rows`."""
    block = [rows, value] if rows else value
    if not (isinstance(block, list | tuple) and len(block) == 2 and all(is_count(side, WHOLE) for side in block)):
        raise unreadable(key, value)
    return block[0], block[1]


def with_defaults(args: Any) -> Json:
    """compressed-tensors' args, as it completes them."""
    full = {"num_bits": 8, "type": "int", "symmetric": True, "dynamic": False, "group_size": None} | args
    inferred = {None: "tensor", -1: "channel"}.get(full["group_size"], "group")
    if isinstance(block := full.get("block_structure"), str):
        full["block_structure"] = [int(side) for side in block.split("x")]
    strategy = inferred if full.get("strategy") is None else full["strategy"]
    return dict(full, type=full["type"].lower(), strategy=strategy.lower())


def read_args(args: Any, key: str = "args") -> QuantizationArgs:
    args = with_defaults(args)
    if args["strategy"] == "block":
        block = read_block(f"{key}.block_structure", args.get("block_structure"))
    elif args["strategy"] in ("group", "tensor_group"):
        block = read_block(f"{key}.group_size", args["group_size"], rows=1)
    else:
        block = {"tensor": TENSOR, "channel": ROW, "token": ROW}[args["strategy"]]
    return QuantizationArgs(args["type"], args["num_bits"], block, symmetric=args["symmetric"])


def read_group(key: str, group: Json) -> Scheme:
    given = with_defaults(group["weights"])
    allowed: Json = {"num_bits": (4, 8), "type": ("int", "float"), "symmetric": (True, given["type"] != "int")}
    allowed["strategy"] = "tensor", "channel", "group", "tensor_group", "block"
    for name, values in allowed.items():
        if given[name] not in values:
            raise unreadable(f"{key}.weights.{name}", given[name])
    weights, activations = read_args(given, f"{key}.weights"), read_activations(group.get("input_activations"))
    return Scheme(COMPRESSED, given["strategy"], weights, activations)


def read_modelopt_scheme(layer: Json, key: str = "") -> Scheme:
    algorithm = str(layer.get("quant_algo")).upper()
    if algorithm == "INT8_PB_WO":
        block = read_block(f"{key}group_size", layer.get("group_size"), rows=1)
        return Scheme(MODELOPT, "group", QuantizationArgs("int", 8, block))
    if algorithm not in MODELOPT_SCHEMES:
        raise unreadable(f"{key}quant_algo", layer.get("quant_algo"))
    return MODELOPT_SCHEMES[algorithm]


def read_activations(args: Any) -> QuantizationArgs | None:
    """It never fails, as the weights can be read without it."""
    if not args:
        return None
    try:
        args, found = with_defaults(args), read_args(args)
    except (ConversionError, *MALFORMED):
        return UNKNOWN_ARGS
    if not args.get("dynamic"):
        return found._replace(scaling="static")
    if args.get("strategy") == "tensor_group":
        return found._replace(scaling="nvfp4")
    is_mx = found == MXFP4 or (found == MXFP8 and "uint8" in str(args.get("scale_dtype")))
    return found._replace(scaling="mx") if is_mx else found


def read_fp8_schemes(method: str, settings: Json) -> list[Scheme]:
    """With no block size, a weight may have one scale or one a row. The activations are the same for all."""
    block = settings.get("weight_block_size") or (MXFP8.block if method == "mxfp8" else None)
    strategies = {"block": QuantizationArgs("float", 8, read_block("weight_block_size", block))} if block else {}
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
        if self.method != MODELOPT:
            return settings
        groups: Any = settings.get("config_groups")
        is_nvfp4 = str(settings.get("quant_algo")).upper() == "NVFP4" and isinstance(groups, dict) and groups
        if is_nvfp4 and all(isinstance(it, dict) and it.get("input_activations") is None for it in groups.values()):
            settings = settings | {"quant_algo": "W4A16_NVFP4"}  # as vLLM 0.36 takes it
        return cast(Json, settings.get("quantization", settings))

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

    @property
    def layers(self) -> Any:
        """ModelOpt's settings for each module, if it mixes algorithms."""
        is_mixed = str(self.settings.get("quant_algo")).upper() == "MIXED_PRECISION"
        return self.settings.get("quantized_layers") or {} if is_mixed else None

    def read_compressed_groups(self) -> Iterator[tuple[Sequence[str], Scheme]]:
        with blaming("transform_config", transforms := self.settings.get("transform_config")):
            for name, transform in transforms["config_groups"].items() if transforms else ():
                for step in transform["apply"]:
                    if step["location"] not in ("weight_input", "weight_output"):  # the others act at run time
                        raise unreadable(f"in transform_config.config_groups.{name}, a location", step["location"])
        for name, group in self.settings["config_groups"].items():
            with blaming(key := f"config_groups.{name}", group):
                if group.get("weights") is not None:
                    require_patterns(group.get("targets", ()), printable(f"{key}.targets"))
                    yield group.get("targets", ()), read_group(key, group)

    def read_quark_groups(self) -> Iterator[tuple[Sequence[str], Scheme]]:
        for key, value in quark.list_unread(self.settings):
            raise unreadable(key, value)
        for key, target, layer in quark.list_layers(self.settings):
            yield [target], replace(read_group(key, quark.translate_layer(layer)), method=QUARK)

    def list_groups(self) -> list[tuple[Sequence[str], Scheme]]:
        """Each scheme that a weight may have, after its targets. Raises unless all can be read."""
        method, settings = self.method, self.settings
        if not isinstance(settings, dict):
            raise unreadable("quantization", settings)
        if method not in READABLE_METHODS:
            raise unreadable("quant_method", settings.get("quant_method"))
        if method.endswith("mxfp4"):
            return [(["Linear"], Scheme(method, "group", MXFP4))]
        if method not in WITH_TARGETS:
            return [(["Linear"], scheme) for scheme in read_fp8_schemes(method, settings)]
        if method == MODELOPT and self.layers is None:
            return [(["Linear"], read_modelopt_scheme(settings))]
        key = {COMPRESSED: "config_groups", MODELOPT: "quantized_layers", QUARK: "global_quant_config"}[method]
        with blaming(key, settings.get(key)):
            if method == COMPRESSED:
                groups = list(self.read_compressed_groups())
            elif method == QUARK:
                groups = list(self.read_quark_groups())
            else:
                groups = [([name], read_modelopt_scheme(each, f"{key}.{name}.")) for name, each in self.layers.items()]
        if not groups:
            raise unreadable(key, settings.get(key))
        return groups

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
        if any(map(self.settings.get, ("kv_cache_scheme", "kv_cache_quant_algo", "kv_cache_quant_config"))):
            yield "its KV cache"
        groups = self.settings.get("config_groups", {}).values()
        if any(group.get("output_activations") for group in groups):
            yield "the outputs of its Linears"
        if any(group.get("input_activations") and not group.get("weights") for group in groups):
            yield "the inputs of modules other than its quantized Linears"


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
