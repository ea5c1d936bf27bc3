"""The compressed-tensors config, which llm-compressor writes and vLLM reads."""

from collections.abc import Iterator, Sequence
from typing import Any

from clef_fp8.engine.jobs import Job
from clef_fp8.engine.jsonfile import Json

COMPRESSED = "compressed-tensors"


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


def compressed_tensors_limits(jobs: Sequence[Job]) -> Iterator[str]:
    """What the pinned transformers gets wrong in this format, whoever wrote it."""
    scaled = [job.outputs for job in jobs if len(job.outputs) == 2]
    if any(".experts." in weight.name for weight, _ in scaled):
        yield "transformers 5.12 drops the scales of experts in this format and loads wrong weights. Use vLLM."
    if any(scale.shape[1] == 1 and 1 < scale.shape[0] < weight.shape[0] for weight, scale in scaled):
        yield "transformers 5.12 cannot unpack a weight that is only one block wide. Use vLLM, or narrower blocks."
