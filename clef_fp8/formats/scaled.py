"""Reading weights that are stored as a byte a value times a scale a block, as FP8 and INT8 are."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
from numpy import float32 as f32, uint64 as u64

from clef_fp8.engine.checkpoint import quantization_of
from clef_fp8.engine.errors import ConversionError, DamagedError
from clef_fp8.engine.jobs import Job, count_blocks
from clef_fp8.engine.kernels import STORAGE, Load, compiling, from_e4m3, loop, widen
from clef_fp8.engine.report import some_of
from clef_fp8.engine.source import Source
from clef_fp8.engine.store import Array
from clef_fp8.engine.tensors import Tensor
from clef_fp8.engine.threads import Workspace
from clef_fp8.formats.base import ROW, TENSOR, WHOLE, Stored
from clef_fp8.formats.compressed_tensors import COMPRESSED
from clef_fp8.formats.floats import PLAIN_DECODERS, from_f32

CODES = {"F8_E4M3": ("FP8", from_e4m3), "I8": ("INT8", from_f32)}
WEIGHT_SCALES = ("weight_scale_inv", "weight_scale")


@cache
def compile_restore(decode: Load) -> Callable[..., None]:
    def restore(codes: Array, skipped_rows: int, height: int, width: int, scales: Array, values: Array) -> None:
        for row in range(codes.shape[0]):
            for block in range(scales.shape[1]):
                scale = scales[(skipped_rows + row) // height, block]
                for column in range(u64(block * width), u64(min(block * width + width, codes.shape[1]))):
                    values[row, column] = decode(codes[row, column]) * scale

    return loop(restore)


@dataclass(frozen=True)
class ScaledDecoder:
    """The job's one side input is the scale."""

    decode: Load
    block: tuple[int, int]
    load: Load = from_f32

    def rows(self, job: Job, sides: Sequence[Array], first_row: int, data: Array, space: Workspace) -> Array:
        weight, (scale,) = job.source, job.side_inputs
        codes = data.view(STORAGE[weight.dtype]).reshape(-1, weight.shape[1])
        # The two NaN codes are the largest signed and the largest unsigned byte.
        if weight.dtype == "F8_E4M3" and (data.max() == 0xFF or data.view(np.int8).max() == 0x7F):
            raise DamagedError(f"{weight.name} in {weight.file} holds NaN codes; the source is broken.")

        height, width = self.block
        top, skipped_rows = divmod(first_row, height)
        block_rows, block_columns = count_blocks((skipped_rows + len(codes), codes.shape[1]), self.block)
        grid = sides[0].view(np.float16 if scale.dtype == "F16" else STORAGE[scale.dtype]).reshape(-1, block_columns)
        scales = widen(grid[top : top + block_rows])
        if not (np.isfinite(scales) & (scales >= 0)).all():
            raise DamagedError(f"{scale.name} in {scale.file} holds a negative or non-finite scale.")

        values = space.buffer("values", 4 * codes.size).view(f32).reshape(codes.shape)
        with compiling:
            restore = compile_restore(self.decode)
        restore(codes, skipped_rows, height, width, scales, values)
        return values


def declared_blocks(quantization: Any) -> list[tuple[int, int]]:
    """The blocks that a quantization_config allows its weights; none if it describes another kind of weight."""
    blocks: list[Any] = []
    try:
        if quantization["quant_method"] in {"fp8", "fbgemm_fp8"}:
            blocks = [quantization["weight_block_size"]] if quantization.get("weight_block_size") else [TENSOR, ROW]
        elif quantization["quant_method"] == COMPRESSED and not quantization.get("transform_config"):
            for group in quantization["config_groups"].values():
                weights = group["weights"]
                if weights.get("num_bits", 8) != 8 or not weights.get("symmetric", True):
                    return []
                strategies = {"tensor": TENSOR, "channel": ROW, "block": weights.get("block_structure")}
                blocks.append(strategies[weights["strategy"]])
        if all(type(side) is int and 0 < side <= WHOLE for block in blocks for side in block):
            return [(rows, columns) for rows, columns in blocks]
    except (AttributeError, KeyError, TypeError, ValueError):
        pass
    return []


def find_block(weight: Tensor, scale: Tensor, blocks: Sequence[tuple[int, int]]) -> tuple[int, int]:
    grid = scale.shape + (1,) * (2 - len(scale.shape))  # [], [1] and [N] stand for [1, 1] and [N, 1]
    for block in blocks:
        if count_blocks(weight.shape, block) == grid and scale.dtype in PLAIN_DECODERS:
            return block
    raise DamagedError(
        f"{scale.name} is {scale.dtype} {list(scale.shape)}, but a weight of {list(weight.shape)} needs "
        f"floating-point scales of {list(count_blocks(weight.shape, blocks[0]))}."
    )


def read_scaled(source: Source) -> Mapping[str, Stored] | None:
    """Each quantized weight with its scale, validated from the headers."""
    blocks = declared_blocks(quantization_of(source.config))
    if not blocks:
        return None
    unclaimed = {name: tensor for name, tensor in source.tensors.items() if name.endswith(WEIGHT_SCALES)}
    decoder_for = cache(ScaledDecoder)
    found = {}
    for weight in source.tensors.values():
        if not (weight.dtype.startswith(("F8", "F6", "F4")) or (weight.dtype == "I8" and weight.is_weight)):
            continue
        if weight.dtype not in CODES or not weight.is_weight or len(weight.shape) != 2 or 0 in weight.shape:
            raise ConversionError(
                f"{weight.name} is {weight.dtype} {list(weight.shape)}. Only 2-D E4M3 or INT8 weights can be read."
            )
        names = [f"{weight.module}.{suffix}" for suffix in WEIGHT_SCALES if f"{weight.module}.{suffix}" in unclaimed]
        if not names and f"{weight.module}.scale" in source.tensors:
            raise ConversionError(f"{weight.module}.scale is a scale in DeepSeek-V4's layout, which is not read here.")
        if not names:
            raise DamagedError(f"{weight.name} is {weight.dtype}, but no shard holds its {' or '.join(WEIGHT_SCALES)}.")
        scale = unclaimed.pop(names[0])
        kind, decode = CODES[weight.dtype]
        found[weight.name] = Stored(kind, decoder_for(decode, find_block(weight, scale, blocks)), (scale,))
    if unclaimed:
        raise DamagedError(f"No quantized weight belongs to the scale {some_of(list(unclaimed))}.")
    if not found:
        raise ConversionError(f"{source.store} has a quantization_config, but no FP8 or INT8 weight.")
    return found
