"""The compressed-tensors config, which llm-compressor writes and vLLM reads."""

import json
from collections.abc import Iterator, Sequence
from typing import Any

from clef_fp8.base.jsonfile import Json, encode_json
from clef_fp8.families.names import RENAMED_OTHERWISE
from clef_fp8.kernels.jobs import Job

COMPRESSED = "compressed-tensors"
UNPACK_COMPRESSED = "CompressedTensorsConfig(run_compressed=False)"


def quantization_args(kind: str, strategy: str, **changes: Any) -> Json:
    """Its QuantizationArgs, in the order of the fields."""
    return {
        "num_bits": 8, "type": kind, "symmetric": True, "group_size": None, "strategy": strategy,
        "block_structure": None, "dynamic": False, "actorder": None, "scale_dtype": None, "zp_dtype": None,
        "observer": None, "observer_kwargs": {},
    } | changes  # fmt: skip


def block_config_group(rows: int, columns: int) -> Json:
    return {
        "targets": ["Linear"],
        "weights": quantization_args("float", "block", block_structure=[rows, columns], observer="memoryless_minmax"),
        "input_activations": quantization_args("float", "group", group_size=columns, dynamic=True),
        "output_activations": None,
        "format": None,
    }


def compressed_tensors_limits(jobs: Sequence[Job], *, reads_experts: bool = False) -> Iterator[str]:
    """What the pinned transformers gets wrong in this format, whoever wrote it."""
    scaled = [job.outputs[:2] for job in jobs if len(job.outputs) > 1]
    if not reads_experts and any(".experts." in weight.name for weight, _ in scaled):
        yield "transformers 5.12 drops the scales of experts in this format and loads wrong weights. Use vLLM."
    if any(scale.shape[1] == 1 and 1 < scale.shape[0] < weight.shape[0] for weight, scale in scaled):
        yield "transformers 5.12 cannot unpack a weight that is only one block wide. Use vLLM, or narrower blocks."


def renaming_limits(model_type: object) -> Iterator[str]:
    if model_type in RENAMED_OTHERWISE.split():
        yield (
            "transformers 5.12 renames this architecture's modules, and in this format may take kept ones as "
            "quantized. It reads convert-weights' fp8 format."
        )


RECIPE_SCHEME = "FP8_BLOCK"
REFERENCE_VERSIONS = {
    "llmcompressor": "0.13.0", "compressed_tensors": "0.18.0", "transformers": "5.12.1", "torch": "2.10.0"
}  # fmt: skip
OLD_READERS = "Readers with compressed-tensors 0.12 or older refuse llm-compressor's keys scale_dtype and zp_dtype."


def oneshot_config(layout: str, group: Json, ignore: Sequence[str]) -> Json:
    config = {
        "config_groups": {"group_0": group | {"format": layout}},
        "format": layout,
        "global_compression_ratio": None,
        "ignore": ignore,
        "kv_cache_scheme": None,
        "quant_method": COMPRESSED,
        "quantization_status": "compressed",
        "sparsity_config": {},
        "transform_config": {},
        "version": REFERENCE_VERSIONS["compressed_tensors"],
    }
    return dict(json.loads(encode_json(config, sort_keys=True)))
