"""What llm-compressor's presets share. Each gives the weight files and the quantization_config of its `oneshot`."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from numpy import float32 as f32

from clef_fp8.base.errors import ConversionError
from clef_fp8.base.jsonfile import Json
from clef_fp8.base.options import Options
from clef_fp8.base.threads import Array
from clef_fp8.checkpoint.tensors import DTYPE_BITS, Tensor
from clef_fp8.families.architectures import Architecture
from clef_fp8.formats.base import Format, choose_layout, refuse_block_options
from clef_fp8.formats.compressed_tensors import (
    COMPRESSED,
    OLD_READERS,
    UNPACK_COMPRESSED,
    compressed_tensors_limits,
    oneshot_config,
)
from clef_fp8.kernels.jobs import Job
from clef_fp8.kernels.scalars import narrow, widen

NOT_ON_A_CPU = "vLLM's CPU build refuses this. It runs W4A16 and W8A8."
FROM_TURING = "On NVIDIA cards vLLM needs Turing or later."
EPSILON = {"BF16": f32(2.0**-7), "F16": f32(2.0**-10), "F32": f32(2.0**-23)}


def store_as(dtype: str, values: Array) -> Array:
    """llm-compressor works in the weight's dtype, so each of its steps rounds to that."""
    with np.errstate(over="ignore"):
        return narrow(values) if dtype == "BF16" else values.astype(np.float16 if dtype == "F16" else f32)


def round_to(dtype: str, values: Array) -> Array:
    return widen(store_as(dtype, values))


def minmax_scales(dtype: str, top: float, absmaxes: Array) -> Array:
    """The scales, as stored, that take each peak to `top`."""
    scales = store_as(dtype, absmaxes / f32(top))
    return np.where(scales == 0, store_as(dtype, np.array([EPSILON[dtype]])), scales)


def packed_tensor(weight: Tensor, dtype: str, bits: int) -> Tensor:
    rows, columns = weight.shape
    return Tensor(f"{weight.name}_packed", dtype, (rows, columns * bits // DTYPE_BITS[dtype]))


def scale_tensor(weight: Tensor, dtype: str, group: int) -> Tensor:
    return Tensor(f"{weight.name}_scale", dtype, (weight.shape[0], weight.shape[1] // group))


def require_whole_groups(options: Options, group: int, weight: Tensor) -> None:
    """As llm-compressor does. Keeping such weights would give a copy that is mostly not what its name says."""
    columns = weight.shape[1]
    if columns % group:
        fitting = [size for size in (128, 64, 32) if options.group_size and columns % size == 0]
        remedy = f"--group-size {fitting[0]}" if fitting else "--scheme W8A8"
        raise ConversionError(
            f"{weight.name} has {columns:,} columns, which {options.scheme} cannot cut into groups of {group}. "
            f"{remedy} fits it, and --ignore keeps it."
        )


def preset_config(layout: str, weights: Json, quantizes_activations: bool, ignore: Sequence[str]) -> Json:
    strategy = "token" if weights["strategy"] == "channel" else weights["strategy"]
    group = {
        "targets": ["Linear"],
        "weights": weights | {"observer": "memoryless_minmax"},
        "input_activations": weights | {"strategy": strategy, "dynamic": True} if quantizes_activations else None,
        "output_activations": None,
    }
    return oneshot_config(layout, group, ignore)


def preset(
    options: Options,
    model: Architecture,
    *,
    layout: str,
    weights: Json,
    limits: Callable[[Sequence[Job]], Iterable[str]],
    **fields: Any,
) -> Format:
    """`layout` and `weights` are the config's `format` and QuantizationArgs; `fields` are the Format's own."""
    refuse_block_options(options)
    if group := weights["group_size"]:
        fields["misfit"] = partial(require_whole_groups, options, group)

    def warnings(jobs: Sequence[Job]) -> list[str]:
        return [*compressed_tensors_limits(jobs, reads_experts=model.unstacks_compressed), *limits(jobs), OLD_READERS]

    return Format(
        options=replace(options, format=choose_layout(options, COMPRESSED)),
        config=partial(preset_config, layout, weights, not str(options.scheme).endswith("A16")),
        warnings=warnings,
        unpacking=UNPACK_COMPRESSED,
        **fields,
    )
