"""How a source stores a quantized weight, as far as its headers show. Each format's `read` uses these."""

from collections.abc import Collection, Mapping
from typing import NamedTuple

from clef_fp8.base.errors import ConversionError
from clef_fp8.checkpoint.quantization import QuantizationArgs
from clef_fp8.checkpoint.tensors import DTYPE_BITS, Tensor
from clef_fp8.kernels.decoding import ScaledDecoder
from clef_fp8.kernels.elements import E4M3, INT8
from clef_fp8.kernels.floats import FLOAT_DECODERS
from clef_fp8.kernels.jobs import Decoder, count_blocks


class Declared(NamedTuple):
    """A quantized source, with the args that its config allows a weight to have."""

    weights: Collection[QuantizationArgs]
    tensors: Mapping[str, Tensor]
    model_type: object


class StoredWeight(NamedTuple):
    """How a source holds one quantized weight, or one stack of them."""

    kind: str  # such as "FP8"
    weight: Tensor  # the bytes of its quantized values, under the weight's own name and shape
    decoder: Decoder
    side_inputs: tuple[Tensor, ...]
    transposes: bool = False  # an unquantized stack is the other way round


ELEMENTS = {"F8_E4M3": ("FP8", E4M3), "I8": ("INT8", INT8)}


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
    if not experts:
        return scale.shape + (1,) * (2 - len(scale.shape)) == grid
    return scale.shape == (*experts, *grid) or (grid == (1, 1) and scale.shape in {(), (1,), (*experts,)})


def read_bytes(declared: Declared, qvalues: Tensor) -> StoredWeight | None:
    """A matrix, or a stack of FP8 experts."""
    is_matrix = qvalues.is_weight and len(qvalues.shape) == 2
    is_stack = len(qvalues.shape) == 3 and qvalues.dtype == "F8_E4M3"
    blocks = [args.block for args in declared.weights if args.bits == 8]
    scale = find_scale(declared, qvalues)
    if not (blocks and scale and qvalues.dtype in ELEMENTS and (is_matrix or is_stack)):
        return None
    kind, element = ELEMENTS[qvalues.dtype]
    for block in blocks:
        is_mx = scale.dtype == "U8" and block == (1, 32)
        if fits(qvalues, scale, block) and (scale.dtype in (*FLOAT_DECODERS, "F8_E8M0") or is_mx):
            return StoredWeight(kind, qvalues, ScaledDecoder(element, block), (scale,))
    raise ConversionError(
        f"{scale.name} is {scale.dtype} {list(scale.shape)}, but by the config a weight of {list(qvalues.shape)} has "
        f"floating-point scales of {[*qvalues.shape[:-2], *count_blocks(qvalues.shape[-2:], blocks[0])]}. "
        "No other layout is read here."
    )
