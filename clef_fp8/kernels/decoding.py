"""The kernel that dequantizes: each quantized value, less its zero point, times the scale of its block."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import TypeAlias

import numpy as np
from numpy import float32 as f32, int32 as i32, uint64 as u64

from clef_fp8.base.errors import DamagedError
from clef_fp8.base.threads import Array, Workspace
from clef_fp8.checkpoint.tensors import DTYPE_BITS, Tensor
from clef_fp8.kernels.elements import E4M3, Element, unpack
from clef_fp8.kernels.floats import from_f32
from clef_fp8.kernels.jobs import Job, count_blocks
from clef_fp8.kernels.scalars import STORAGE, Load, compiling, loop, widen

# From a job, its side inputs, and the bytes of some scales, to those scales in F32.
ReadScales: TypeAlias = Callable[[Job, Sequence[Array], Array], Array]
EXPONENT_DTYPES = ("U8", "F8_E8M0")


def from_e8m0(exponents: Array) -> Array:
    """A byte e stands for 2^(e − 127), which for 0 is a subnormal. 255 means NaN, and becomes infinity."""
    return np.asarray(np.maximum(exponents.astype(i32) << 23, 1 << 22)).view(f32)


def read_scales(job: Job, sides: Sequence[Array], data: Array) -> Array:
    dtype = job.side_inputs[0].dtype
    if dtype in EXPONENT_DTYPES:
        return from_e8m0(data)
    return widen(data.view(np.float16 if dtype == "F16" else STORAGE[dtype]))


def read_zero_points(tensor: Tensor, data: Array, bits: int, first_row: int, count: int) -> Array:
    """Of some rows, in F32. In I32, a word holds those of successive rows, each as a packed value is stored."""
    if tensor.dtype == "I8":
        return data.view(np.int8).reshape(tensor.shape[0], -1)[first_row : first_row + count].astype(f32)
    words, places = np.divmod(np.arange(first_row, first_row + count), 32 // bits)
    stored = data.view(i32).reshape(tensor.shape)[words] >> (bits * places[:, None]) & (2**bits - 1)
    return np.asarray(stored - 2 ** (bits - 1), f32)


@cache
def compile_restore(decode: Load) -> Callable[..., None]:
    def restore(
        qvalues: Array, skipped_rows: int, height: int, width: int, scales: Array, zeros: Array, values: Array
    ) -> None:
        for row in range(qvalues.shape[0]):
            band = (skipped_rows + row) // height
            for block in range(scales.shape[1]):
                scale, zero = scales[band, block], zeros[band, block]
                for column in range(u64(block * width), u64(min(block * width + width, qvalues.shape[1]))):
                    values[row, column] = (decode(qvalues[row, column]) - zero) * scale

    return loop(restore)


@dataclass(frozen=True)
class ScaledDecoder:
    """The job's source has the weight's own shape, however its values are packed. Its first side input is the scale."""

    element: Element
    block: tuple[int, int]
    read_scales: ReadScales = read_scales
    signed_scales: bool = False
    symmetric: bool = True  # or else the last side input has a zero point for each scale
    load: Load = from_f32

    def rows(self, job: Job, sides: Sequence[Array], first_row: int, data: Array, space: Workspace) -> Array:
        weight, scale = job.source, job.side_inputs[0]
        qvalues = unpack(data, self.element.bits, space).reshape(-1, weight.shape[1])
        # The two NaNs are the largest signed and the largest unsigned byte.
        if self.element == E4M3 and (data.max() == 0xFF or data.view(np.int8).max() == 0x7F):
            raise DamagedError(f"{weight.name} in {weight.file} holds NaN values; the source is broken.")

        height, width = self.block
        top, skipped_rows = divmod(first_row, height)
        block_rows, block_columns = count_blocks((skipped_rows + len(qvalues), qvalues.shape[1]), self.block)
        grid = sides[0].reshape(-1, block_columns * DTYPE_BITS[scale.dtype] // 8)
        with np.errstate(all="ignore"):
            scales = self.read_scales(job, sides, grid[top : top + block_rows])
        if not (np.isfinite(scales).all() and (self.signed_scales or scales.min() >= 0)):
            raise DamagedError(f"{scale.name} in {scale.file} holds a negative or non-finite scale.")

        zeros = np.zeros(scales.shape, f32)
        if not self.symmetric:
            zeros = read_zero_points(job.side_inputs[-1], sides[-1], self.element.bits, top, block_rows)

        values = space.buffer("values", 4 * qvalues.size).view(f32).reshape(qvalues.shape)
        with compiling:
            restore = compile_restore(self.element.decode)
        restore(qvalues, skipped_rows, height, width, scales, zeros, values)
        return values
