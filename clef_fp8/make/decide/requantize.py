"""Finding a source's quantized weights from its headers, and the jobs that read those that are stacks of experts."""

import math
import re
from collections.abc import Iterator, Mapping, Sequence

from clef_fp8.base.errors import ConversionError, DamagedError
from clef_fp8.base.log import some_of
from clef_fp8.checkpoint.source import Source
from clef_fp8.checkpoint.tensors import Tensor
from clef_fp8.families.architectures import Architecture
from clef_fp8.formats.base import Format, StoredWeight
from clef_fp8.formats.declared import READABLE, read_declared
from clef_fp8.formats.table import READERS
from clef_fp8.kernels.floats import FLOAT_DECODERS
from clef_fp8.kernels.jobs import Job
from clef_fp8.kernels.stacks import Stacker, Unscaler
from clef_fp8.make.decide.stacking import split_stack

# Calibrated scales of activations and of the KV cache. They belong to the source's quantization, and go with it.
ACTIVATION_SCALE = re.compile(r"(\.(input|input_global|activation|q|k|v|kv)|_proj_(input|activation))_scale$")
WEIGHT_SCALE = re.compile(r"(weight_scale(_2)?|weight_global_scale|_scale_inv)$")
# Each of these changes what the codes beside it mean.
FOREIGN = re.compile(r"\.(qweight|qzeros|g_idx|weight_g_idx|pre_quant_scale|weight_compressed|bitmask|row_offsets)$")


def is_quantized_tensor(tensor: Tensor) -> bool:
    if tensor.dtype in {"I8", "U8"} and tensor.name.endswith((".weight", "_proj", "_proj_blocks")):
        return True
    return tensor.dtype.startswith(("F8", "F6", "F4")) or tensor.name.endswith(".weight_packed")


def refuse_unread(unread: Sequence[Tensor], tensors: Mapping[str, Tensor]) -> None:
    """Nothing of the source's quantization may pass for a plain tensor."""
    qvalues = [tensor for tensor in unread if is_quantized_tensor(tensor) and not WEIGHT_SCALE.search(tensor.name)]
    for tensor in [*(tensor for tensor in unread if FOREIGN.search(tensor.name)), *qvalues]:
        stem = re.sub(r"(\.weight(_packed)?|_blocks)$", "", tensor.name)
        others = (other for name, other in tensors.items() if name.startswith((f"{stem}.", f"{stem}_")))
        fellows = [other for other in others if other != tensor and not other.name.endswith("bias")]
        if tensor in qvalues and all(ACTIVATION_SCALE.search(fellow.name) for fellow in fellows):
            raise DamagedError(
                f"{tensor.name} is {tensor.dtype}, but no shard holds its weight_scale_inv or weight_scale."
            )
        layout = some_of([f"{each.name} ({each.dtype} {list(each.shape)})" for each in (tensor, *fellows)])
        raise ConversionError(f"This layout is not read here: {layout}. {READABLE}")
    if scales := [tensor.name for tensor in unread if WEIGHT_SCALE.search(tensor.name)]:
        raise DamagedError(f"No quantized weight belongs to the scale {some_of(scales)}.")


def read_quantized(source: Source) -> dict[str, StoredWeight]:
    """Each quantized weight, by the name of the tensor that holds its codes."""
    declared, found = read_declared(source), {}
    for tensor in source.tensors.values():
        if is_quantized_tensor(tensor) and 0 not in tensor.shape:
            readings = (read(declared, tensor) for read in READERS)
            if stored := next(filter(None, readings), None):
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
    """Each expert's codes, with its side inputs. One that is a single number serves them all."""
    for number in range(stored.weight.shape[0]):
        sides = (one_expert(side, number) if math.prod(side.shape) > 1 else side for side in stored.side_inputs)
        yield one_expert(stored.weight, number), tuple(sides)


def restore_stack(stored: StoredWeight, plain: Format) -> Iterator[Job]:
    """Into a BF16 stack."""
    count, rows, columns = stored.weight.shape
    stack = Tensor(stored.weight.name, "BF16", (count, columns, rows) if stored.transposes else (count, rows, columns))
    kernel = plain.kernel(stored.decoder, "F32")
    for number, (qvalues, sides) in enumerate(list_experts(stored)):
        member = Job(qvalues, plain.outputs(qvalues), kernel, sides)
        yield Job(qvalues, (stack,), Stacker([member], number * stack.size // count, stored.transposes), sides)


def requantize_stack(
    stored: StoredWeight, weights: Mapping[str, Tensor], format: Format, model: Architecture
) -> Iterator[Job]:
    """Into single experts, which is how engines read quantized ones."""
    split = None if stored.transposes else split_stack(stored.weight, weights, model.stacks)
    if not split:
        raise ConversionError(
            f"{stored.weight.name} stacks its experts in a way that engines are not known to read one by one, as "
            f"{format.options.scheme} would need. --scheme bf16 keeps the stacks."
        )
    kernel, share = format.kernel(FLOAT_DECODERS["F32"], "F32"), len(split.matrices) // stored.weight.shape[0]
    for number, (qvalues, sides) in enumerate(list_experts(stored)):
        matrices = (matrix._replace(dtype="F32") for matrix in split.matrices[number * share :][:share])
        members = [Job(matrix, format.outputs(matrix), kernel) for matrix in matrices]
        outputs = tuple(output for member in members for output in member.outputs)
        yield Job(qvalues, outputs, Unscaler(stored.decoder, members, split.transposed), sides)
