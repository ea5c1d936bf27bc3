"""The config that llm-compressor writes and vLLM reads."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from clef_fp8.base.jsonfile import Json, encode_json
from clef_fp8.base.warnings import EXPERT_SCALES_DROPPED, MODULES_RENAMED, ONE_BLOCK_WIDE, CopyWarning
from clef_fp8.checkpoint.quantization import COMPRESSED, QuantizationArgs
from clef_fp8.checkpoint.tensors import Tensor, is_expert_stack
from clef_fp8.families.modules import ModuleRules

RECIPE_SCHEME, MIXED_FORMAT = "FP8_BLOCK", "mixed-precision"
REFERENCE_VERSIONS = {
    "llmcompressor": "0.13.0", "compressed_tensors": "0.18.0", "transformers": "5.12.1", "torch": "2.10.0"
}  # fmt: skip


def write_args(args: QuantizationArgs, strategy: str, **changes: Any) -> Json:
    """In the order of the library's fields."""
    return {
        "num_bits": args.bits, "type": args.type, "symmetric": True,
        "group_size": args.block[1] if strategy.endswith("group") else None, "strategy": strategy,
        "block_structure": list(args.block) if strategy == "block" else None, "dynamic": False, "actorder": None,
        "scale_dtype": None, "zp_dtype": None, "observer": None, "observer_kwargs": {},
    } | changes  # fmt: skip


def write_group(weights: Json, activations: Json | None) -> Json:
    sides = {"weights": weights, "input_activations": activations, "output_activations": None}
    return {"targets": ["Linear"], **sides, "format": None}


def oneshot_config(layout: str, group: Json, ignore: Sequence[str]) -> Json:
    config = {
        "config_groups": {"group_0": group | {"format": layout}}, "format": layout, "global_compression_ratio": None,
        "ignore": ignore, "kv_cache_scheme": None, "quant_method": COMPRESSED, "quantization_status": "compressed",
        "sparsity_config": {}, "transform_config": {}, "version": REFERENCE_VERSIONS["compressed_tensors"],
    }  # fmt: skip
    return dict(json.loads(encode_json(config, sort_keys=True)))


def mixed_config(groups: Sequence[Json], ignore: Sequence[str]) -> Json:
    """Each group has its own `format` and `targets`."""
    config = oneshot_config(MIXED_FORMAT, {}, ignore)
    return config | {"config_groups": {f"group_{number}": group for number, group in enumerate(groups)}}


def lean_config(layout: str, weights: Json, activations: Json | None, ignore: Sequence[str]) -> Json:
    """Without the keys that older releases of vLLM refuse."""

    def lean(args: Json | None) -> Json | None:
        return args and {key: value for key, value in args.items() if key not in ("scale_dtype", "zp_dtype")}

    groups = {"group_0": {"targets": ["Linear"], "weights": lean(weights), "input_activations": lean(activations)}}
    config = {"quant_method": COMPRESSED, "format": layout, "quantization_status": "compressed"}
    return config | {"config_groups": groups, "ignore": ignore}


def list_compressed_limits(
    weights: Sequence[Tensor], block: Sequence[int], modules: ModuleRules, dropping: Sequence[str]
) -> Iterator[CopyWarning]:
    """What transformers gets wrong in this format, whoever wrote it. Versions in `dropping` misread its experts."""
    if dropping and any(".experts." in weight.name or is_expert_stack(weight) for weight in weights):
        yield replace(EXPERT_SCALES_DROPPED, versions=dropping)
    if any(1 < block[0] < weight.shape[0] and weight.shape[1] <= block[1] for weight in weights):
        yield ONE_BLOCK_WIDE
    if modules.renamed_otherwise:
        yield MODULES_RENAMED
