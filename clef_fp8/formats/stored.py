"""How a source stores a quantized weight, as far as its headers show. Each format's `read` uses these."""

from collections.abc import Mapping
from typing import NamedTuple

from clef_fp8.base.errors import ConversionError
from clef_fp8.checkpoint.quantization import TENSOR, QuantizationArgs
from clef_fp8.checkpoint.tensors import DTYPE_BITS, Tensor
from clef_fp8.kernels.decoding import ScaledDecoder
from clef_fp8.kernels.elements import E4M3, INT8
from clef_fp8.kernels.floats import FLOAT_DECODERS
from clef_fp8.kernels.jobs import Decoder, count_blocks


class Declared(NamedTuple):
    """A quantized source, with the args that its config gives one weight."""

    weights: QuantizationArgs
    tensors: Mapping[str, Tensor]
    model_type: object


class StoredWeight(NamedTuple):
    """How a source holds one quantized weight, or one stack of them."""

    kind: str  # such as "FP8"
    weight: Tensor  # the bytes of its quantized values, under the weight's own name and shape
    decoder: Decoder
    side_inputs: tuple[Tensor, ...]
    transposes: bool = False  # an unquantized stack is the other way round


ELEMENTS = {("F8_E4M3", "float", 8): ("FP8", E4M3), ("I8", "int", 8): ("INT8", INT8), ("I8", "int", 4): ("INT4", INT8)}


def find_scale(declared: Declared, qvalues: Tensor) -> Tensor | None:
    """Under any of the names that releases use. The last two are DeepSeek-V4's, and ModelOpt's for stacks."""
    stem = qvalues.name.removesuffix("_packed")
    names = (f"{stem}_scale_inv", f"{stem}_scale", f"{qvalues.module}.scale", f"{stem}_weight_scale")
    return next((declared.tensors[name] for name in names if name in declared.tensors), None)


def as_weight(qvalues: Tensor, dtype: str) -> Tensor:
    """Packed values under the name and shape of the weight that they hold, as values of `dtype`."""
    shape = (*qvalues.shape[:-1], qvalues.shape[-1] * DTYPE_BITS[qvalues.dtype] // DTYPE_BITS[dtype])
    return Tensor(qvalues.name.removesuffix("_packed"), dtype, shape, qvalues.file, qvalues.offset)


def fits(weight: Tensor, scale: Tensor, block: tuple[int, int]) -> bool:
    """[], [1] and [N] stand for [1, 1] and [N, 1]. A stack has scales for each expert, or one for them all."""
    *experts, rows, columns = weight.shape
    grid = count_blocks((rows, columns), block)
    if not experts:  # the second shape is ModelOpt's
        return scale.shape + (1,) * (2 - len(scale.shape)) == grid or scale.shape == (grid[0], 1, grid[1], 1)
    return scale.shape == (*experts, *grid) or (grid == (1, 1) and scale.shape in {(), (1,), (*experts,)})


def find_zero_points(declared: Declared, weight: Tensor, dtype: str) -> tuple[Tensor, ...]:
    """The side input that they add, if the config calls for them."""
    args, name = declared.weights, f"{weight.name}_zero_point"
    if args.symmetric:
        return ()
    *experts, rows, columns = weight.shape
    width, is_packed = min(args.block[1], columns), dtype == "I32"
    if (args.block[0] != 1 and (is_packed or args.block != TENSOR)) or columns % width:
        raise ConversionError("The config's `symmetric` is false, which is not read for such blocks or groups.")
    block, zeros = (32 // args.bits if is_packed else args.block[0], width), declared.tensors.get(name)
    shape = (*experts, *count_blocks((rows, columns), block))
    if not (zeros and zeros.dtype == dtype and (zeros.shape == shape if is_packed else fits(weight, zeros, block))):
        raise ConversionError(f"The config calls for zero points, but there is no {name} of {dtype} {list(shape)}.")
    return (zeros._replace(shape=shape),)


def read_bytes(declared: Declared, qvalues: Tensor) -> StoredWeight | None:
    """A matrix, or a stack of FP8 experts."""
    is_matrix = qvalues.is_weight and len(qvalues.shape) == 2
    is_stack = len(qvalues.shape) == 3 and qvalues.dtype == "F8_E4M3"
    args, scale = declared.weights, find_scale(declared, qvalues)
    found, block = ELEMENTS.get((qvalues.dtype, args.type, args.bits)), args.block
    if not (found and scale and (is_matrix or is_stack)):
        return None
    is_mx = scale.dtype == "U8" and block == (1, 32)
    if not (fits(qvalues, scale, block) and (scale.dtype in (*FLOAT_DECODERS, "F8_E8M0") or is_mx)):
        raise ConversionError(
            f"{scale.name} is {scale.dtype} {list(scale.shape)}, but by the config a weight of {list(qvalues.shape)} "
            f"has floating-point scales of {[*qvalues.shape[:-2], *count_blocks(qvalues.shape[-2:], block)]}. "
            "No other layout is read here."
        )
    # With a partial group the shapes would not show its size, and ModelOpt's own file, which gives it, is not hashed.
    if args.type == "int" and qvalues.shape[1] % min(block[1], qvalues.shape[1]):
        return None
    zeros = find_zero_points(declared, qvalues, "I8")
    return StoredWeight(found[0], qvalues, ScaledDecoder(found[1], block, symmetric=args.symmetric), (scale, *zeros))
