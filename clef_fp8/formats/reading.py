"""Finding a source's quantized weights from its headers."""

import math
import re
from collections.abc import Iterator, Mapping, Sequence

from clef_fp8.base.errors import ConversionError, DamagedError
from clef_fp8.base.log import some_of
from clef_fp8.checkpoint.quantization import READABLE, QuantizationConfig
from clef_fp8.checkpoint.source import Source
from clef_fp8.checkpoint.tensors import Tensor
from clef_fp8.families.table import ORDINARY
from clef_fp8.formats.base import Format
from clef_fp8.formats.stored import Declared, StoredWeight
from clef_fp8.formats.table import SCHEMES

# That of bytes comes last: DeepSeek-V4 stores FP4 as I8.
READERS = sorted(dict.fromkeys(scheme.read for scheme in SCHEMES.values()), key=lambda read: read is Format.read)
WEIGHT_SCALE = re.compile(r"(weight_scale(_2)?|weight_global_scale|_scale_inv)$")
# Each of these changes what the quantized values beside it mean.
FOREIGN = re.compile(r"\.(qweight|qzeros|g_idx|weight_g_idx|pre_quant_scale|weight_compressed|bitmask|row_offsets)$")


def is_quantized_tensor(tensor: Tensor) -> bool:
    if tensor.dtype in {"I8", "U8"} and tensor.name.endswith((".weight", "_proj", "_proj_blocks")):
        return True
    return tensor.dtype.startswith(("F8", "F6", "F4")) or tensor.name.endswith(".weight_packed")


def refuse_unread(unread: Sequence[Tensor], tensors: Mapping[str, Tensor]) -> None:
    """Nothing of the source's quantization may pass for an unquantized tensor."""
    qvalues = [tensor for tensor in unread if is_quantized_tensor(tensor) and not WEIGHT_SCALE.search(tensor.name)]
    for tensor in [*(tensor for tensor in unread if FOREIGN.search(tensor.name)), *qvalues]:
        stem = re.sub(r"(\.weight(_packed)?|_blocks)$", "", tensor.name)
        others = (other for name, other in tensors.items() if name.startswith((f"{stem}.", f"{stem}_")))
        siblings = [other for other in others if other != tensor and not other.name.endswith("bias")]
        if tensor in qvalues and all(ORDINARY.calibrated_scales.search(sibling.name) for sibling in siblings):
            raise DamagedError(f"{tensor.name} is {tensor.dtype}, but no shard holds its weight_scale(_inv).")
        layout = some_of([f"{each.name} ({each.dtype} {list(each.shape)})" for each in (tensor, *siblings)])
        raise ConversionError(f"This layout is not read here: {layout}. {READABLE}")
    if scales := [tensor.name for tensor in unread if WEIGHT_SCALE.search(tensor.name)]:
        raise DamagedError(f"No quantized weight belongs to the scale {some_of(scales)}.")


def read_declared(source: Source, quantization: QuantizationConfig) -> Declared:
    weights = [scheme.weights for _, scheme in quantization.list_groups()]
    return Declared(weights, source.tensors, source.config.get("model_type"))


def read_weight(declared: Declared, qvalues: Tensor) -> StoredWeight | None:
    return next(filter(None, (read(declared, qvalues) for read in READERS)), None)


def read_quantized(source: Source, quantization: QuantizationConfig) -> dict[str, StoredWeight]:
    """Each quantized weight, by the name of the tensor that holds its values."""
    declared, found = read_declared(source, quantization), {}
    for tensor in source.tensors.values():
        if is_quantized_tensor(tensor) and 0 not in tensor.shape and (stored := read_weight(declared, tensor)):
            found[tensor.name] = stored
    used = {*found, *(side.name for stored in found.values() for side in stored.side_inputs)}
    refuse_unread([tensor for tensor in source.tensors.values() if tensor.name not in used], source.tensors)
    if not found:
        raise ConversionError(f"{source.store} has a quantization_config, but no quantized weight.")
    return found


def one_expert(stack: Tensor, number: int) -> Tensor:
    size = stack.size // stack.shape[0]
    return Tensor(f"{stack.name}.{number}", stack.dtype, stack.shape[1:], stack.file, stack.offset + number * size)


def list_experts(stored: StoredWeight) -> Iterator[tuple[Tensor, tuple[Tensor, ...]]]:
    """Each expert's values, with its side inputs. One that is a single number serves them all."""
    for number in range(stored.weight.shape[0]):
        sides = (one_expert(side, number) if math.prod(side.shape) > 1 else side for side in stored.side_inputs)
        yield one_expert(stored.weight, number), tuple(sides)
