"""Reading weights that are stored as codes times a scale a block, and finding those whose codes are FP8 or INT8."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import TypeAlias

import numpy as np
from numpy import float32 as f32, int32 as i32, uint64 as u64

from clef_fp8.engine.errors import ConversionError, DamagedError
from clef_fp8.engine.jobs import Job, count_blocks
from clef_fp8.engine.kernels import STORAGE, Load, compiling, loop, widen
from clef_fp8.engine.store import Array
from clef_fp8.engine.tensors import DTYPE_BITS, Tensor
from clef_fp8.engine.threads import Workspace
from clef_fp8.formats.base import Declared, Stored
from clef_fp8.formats.elements import E4M3, INT8, Element, unpack
from clef_fp8.formats.floats import PLAIN_DECODERS, from_f32

# From a job, its side inputs, and the bytes of some scales, to those scales in F32.
ReadScales: TypeAlias = Callable[[Job, Sequence[Array], Array], Array]

CODES = {"F8_E4M3": ("FP8", E4M3), "I8": ("INT8", INT8)}
EXPONENT_DTYPES = ("U8", "F8_E8M0")


def from_e8m0(exponents: Array) -> Array:
    """A byte e stands for 2^(e − 127), which for 0 is a subnormal. 255 means NaN, and becomes infinity."""
    return np.asarray(np.maximum(exponents.astype(i32) << 23, 1 << 22)).view(f32)


def read_scales(job: Job, sides: Sequence[Array], data: Array) -> Array:
    dtype = job.side_inputs[0].dtype
    if dtype in EXPONENT_DTYPES:
        return from_e8m0(data)
    return widen(data.view(np.float16 if dtype == "F16" else STORAGE[dtype]))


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
    """The job's source has the weight's own shape, however its codes are packed. Its first side input is the scale."""

    element: Element
    block: tuple[int, int]
    read_scales: ReadScales = read_scales
    signed_scales: bool = False
    load: Load = from_f32

    def rows(self, job: Job, sides: Sequence[Array], first_row: int, data: Array, space: Workspace) -> Array:
        weight, scale = job.source, job.side_inputs[0]
        codes = unpack(data, self.element.bits, space).reshape(-1, weight.shape[1])
        # The two NaN codes are the largest signed and the largest unsigned byte.
        if self.element == E4M3 and (data.max() == 0xFF or data.view(np.int8).max() == 0x7F):
            raise DamagedError(f"{weight.name} in {weight.file} holds NaN codes; the source is broken.")

        height, width = self.block
        top, skipped_rows = divmod(first_row, height)
        block_rows, block_columns = count_blocks((skipped_rows + len(codes), codes.shape[1]), self.block)
        grid = sides[0].reshape(-1, block_columns * DTYPE_BITS[scale.dtype] // 8)
        with np.errstate(all="ignore"):
            scales = self.read_scales(job, sides, grid[top : top + block_rows])
        if not (np.isfinite(scales).all() and (self.signed_scales or scales.min() >= 0)):
            raise DamagedError(f"{scale.name} in {scale.file} holds a negative or non-finite scale.")

        values = space.buffer("values", 4 * codes.size).view(f32).reshape(codes.shape)
        with compiling:
            restore = compile_restore(self.element.decode)
        restore(codes, skipped_rows, height, width, scales, values)
        return values


def find_scale(declared: Declared, codes: Tensor) -> Tensor | None:
    """Under any of the names that releases use. The last two are DeepSeek-V4's, and ModelOpt's for stacks."""
    stem = codes.name.removesuffix("_packed")
    names = (f"{stem}_scale_inv", f"{stem}_scale", f"{codes.module}.scale", f"{stem}_weight_scale")
    return next((declared.tensors[name] for name in names if name in declared.tensors), None)


def as_weight(codes: Tensor, dtype: str) -> Tensor:
    """Packed codes under the name and shape of the weight that they hold, as values of `dtype`."""
    columns = codes.shape[-1] * DTYPE_BITS[codes.dtype] // DTYPE_BITS[dtype]
    return codes._replace(name=codes.name.removesuffix("_packed"), dtype=dtype, shape=(*codes.shape[:-1], columns))


def fits(weight: Tensor, scale: Tensor, block: tuple[int, int]) -> bool:
    """[], [1] and [N] stand for [1, 1] and [N, 1]. A stack has scales for each expert, or one for them all."""
    *experts, rows, columns = weight.shape
    grid = count_blocks((rows, columns), block)
    if not experts:
        return scale.shape + (1,) * (2 - len(scale.shape)) == grid
    return scale.shape == (*experts, *grid) or (grid == (1, 1) and scale.shape in {(), (1,), (*experts,)})


def read_bytes(declared: Declared, codes: Tensor) -> Stored | None:
    """A matrix, or a stack of FP8 experts."""
    is_matrix = codes.is_weight and len(codes.shape) == 2
    is_stack = len(codes.shape) == 3 and codes.dtype == "F8_E4M3"
    blocks = [way.block for way in declared.ways if way.bits == 8]
    if not (blocks and codes.dtype in CODES and (is_matrix or is_stack) and (scale := find_scale(declared, codes))):
        return None
    kind, element = CODES[codes.dtype]
    for block in blocks:
        is_mx = scale.dtype == "U8" and block == (1, 32)
        if fits(codes, scale, block) and (scale.dtype in (*PLAIN_DECODERS, "F8_E8M0") or is_mx):
            return Stored(kind, codes, ScaledDecoder(element, block), (scale,))
    raise ConversionError(
        f"{scale.name} is {scale.dtype} {list(scale.shape)}, but by the config a weight of {list(codes.shape)} has "
        f"floating-point scales of {[*codes.shape[:-2], *count_blocks(codes.shape[-2:], blocks[0])]}. "
        "No other layout is read here."
    )
