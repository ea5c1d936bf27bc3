"""What compressed-tensors refuses in a config. Both engines parse with it, and it cannot be imported without torch."""

import json
from collections.abc import Iterator, Sequence

from clef_fp8.base.jsonfile import Json
from clef_fp8.base.log import printable
from clef_fp8.checkpoint.quantization import with_defaults
from clef_fp8.formats.table import SCHEMES

# The types and the values that each key may have. It takes a few more spellings, which no tool writes.
DTYPES = [None, "torch.int8", "torch.uint8", "torch.float8_e4m3fn"]
ARGS: Json = {
    "num_bits": [4, 8], "type": ["int", "float"], "symmetric": [bool], "group_size": [None, int],
    "strategy": [None, "tensor", "channel", "group", "block", "token", "tensor_group", "attn_head"],
    "block_structure": [None, list], "dynamic": [bool, "local"], "actorder": [None, bool, "weight", "static"],
    "scale_dtype": DTYPES, "zp_dtype": DTYPES, "observer": [None, str], "observer_kwargs": [dict],
}  # fmt: skip
EITHER = [True, False]
DYNAMIC: Json = {"token": [True], "tensor": EITHER, "group": EITHER, "tensor_group": [*EITHER, "local"]}
SIDES = "weights", "input_activations", "output_activations"
FORMATS = [None, "naive-quantized", *(each.layout for each in SCHEMES.values())]
GROUP: Json = {"targets": [list], "format": FORMATS, **dict.fromkeys(SIDES, (None, dict))}
CONFIG: Json = {
    "format": [str], "ignore": [None, list], "kv_cache_scheme": [None, dict],
    "global_compression_ratio": [None, int, float],
}  # fmt: skip


def find_invalid(settings: Json, allowed: Json) -> list[str]:
    """An unknown key is invalid even if it is null."""
    return [key for key, it in settings.items() if not (it in allowed.get(key, ()) or type(it) in allowed.get(key, ()))]


def find_invalid_args(args: Json, side: str) -> list[str]:
    if invalid := find_invalid(args, ARGS):
        return invalid
    args = with_defaults(args)
    strategy, size, block = args["strategy"], args["group_size"], args.get("block_structure")
    is_valid = {
        "strategy": side != "input_activations" or strategy not in ("channel", "block"),
        "group_size": (size or 0) > 0 if strategy.endswith("group") else size in (None, -1),
        "block_structure": (block is not None) == (strategy == "block" and side == "weights"),
        "dynamic": args["dynamic"] in DYNAMIC.get(strategy, [False]),
        "actorder": side == "weights" or not args.get("actorder"),
    }
    return [key for key in is_valid if not is_valid[key]]


def list_refusals(config: Json) -> Iterator[str]:
    """Of every group, even one that no module gets."""

    def describe(where: str, settings: Json, keys: Sequence[str]) -> Iterator[str]:
        for key in keys:
            yield printable(f"compressed-tensors may refuse {where}{key}: {json.dumps(settings.get(key)):.80}")

    yield from describe("", config, [key for key in find_invalid(config, CONFIG) if key in CONFIG])
    if isinstance(cache := config.get("kv_cache_scheme"), dict):
        yield from describe("kv_cache_scheme.", cache, find_invalid_args(cache, "input_activations"))
    for name, group in config["config_groups"].items():
        yield from describe(f"config_groups.{name}.", group, find_invalid({"targets": None} | group, GROUP))
        for side in SIDES:
            if isinstance(args := group.get(side), dict):
                yield from describe(f"config_groups.{name}.{side}.", args, find_invalid_args(args, side))
