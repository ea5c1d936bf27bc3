"""Finding a source's quantized weights from its config and its headers."""

import itertools
import math
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence

from clef_fp8.base.errors import ConversionError, DamagedError
from clef_fp8.base.log import printable, some_of
from clef_fp8.base.warnings import SETTINGS_DROPPED, CopyWarning
from clef_fp8.checkpoint.quantization import READABLE, WITH_TARGETS, QuantizationConfig, unreadable
from clef_fp8.checkpoint.source import Source, find_quantization
from clef_fp8.checkpoint.tensors import Tensor
from clef_fp8.families.table import ORDINARY, family_of
from clef_fp8.formats.stored import Declared, StoredWeight
from clef_fp8.formats.table import SCHEMES
from clef_fp8.formats.targeting import assign_schemes

READERS = list(dict.fromkeys(scheme.read for scheme in SCHEMES.values()))
SCALE = re.compile(r"(scales?(_inv|_2)?|zero_point)$")  # these may be bytes too
WEIGHT_SCALE = re.compile(r"(weight_scale(_2)?|weight_global_scale|_scale_inv)$")
# Each of these changes what the quantized values beside it mean.
FOREIGN = re.compile(
    r"\.(qweight|qzeros|g_idx|weight_g_idx|pre_quant_scale|input_rotation|weight_compressed|bitmask|row_offsets)$"
)
PARAMETER = re.compile(r"(zero_point|amax|(weight|_proj)_(scales?|shape))$")
BIASES = ".bias", "_proj_bias", "_correction_bias"
INTEGER_TABLE = re.compile(r"(bias|mask|_ids|index|indices|tid2eid)$")  # as unquantized models have
STACK = re.compile(r".*\.experts\.[a-z_]+?_proj(?=\w*$)")
# The keys of a quantization_config that say only what is rounded, how it is stored, or who did it.
OF_QUANTIZATION_ALONE = re.compile(
    r"""quant_(method|algo|mode) | format | fmt | version | provider | producer | export | dequantize
    | quantization_status | global_compression_ratio | (sparsity|transform|algo)_config
    | config_groups | quantized_layers | (global|layer|layer_type)_quant_config | softmax_quant_spec
    | ignore(d_layers)? | exclude(_modules)? | modules_to(_not)?_convert | kv_cache_\w+
    | activation_(scheme|scale_ub) | weight_block_size | group_size | scale_fmt | (expert|store)_dtype""",
    re.VERBOSE,
)


def module_of(tensor: Tensor) -> str:
    """A stack may be no module of its own, and then the names of its scales continue its name."""
    stack = STACK.match(tensor.name)
    return stack[0] if stack else tensor.name.rpartition(".")[0]


def is_quantized_tensor(tensor: Tensor) -> bool:
    if tensor.dtype in {"I8", "U8"} and tensor.name.endswith((".weight", "_proj", "_proj_blocks")):
        return True
    return tensor.dtype.startswith(("F8", "F6", "F4")) or tensor.name.endswith("_packed")


def refuse_unread(unread: Sequence[Tensor], tensors: Mapping[str, Tensor]) -> None:
    """Nothing of the source's quantization may pass for an unquantized tensor."""
    qvalues = [tensor for tensor in unread if is_quantized_tensor(tensor) and not WEIGHT_SCALE.search(tensor.name)]
    for tensor in [*(tensor for tensor in unread if FOREIGN.search(tensor.name)), *qvalues]:
        stem = re.sub(r"(\.weight)?(_packed|_blocks)?$", "", tensor.name)
        others = (other for name, other in tensors.items() if name.startswith((f"{stem}.", f"{stem}_")))
        siblings = [other for other in others if other != tensor and not other.name.endswith("bias")]
        if tensor in qvalues and all(ORDINARY.calibrated_scales.search(sibling.name) for sibling in siblings):
            raise DamagedError(f"{tensor.name} is {tensor.dtype}, but no shard holds its weight_scale(_inv).")
        layout = some_of([f"{each.name} ({each.dtype} {list(each.shape)})" for each in (tensor, *siblings)])
        raise ConversionError(f"This layout is not read here: {printable(layout)}. {READABLE}")
    if scales := [tensor.name for tensor in unread if WEIGHT_SCALE.search(tensor.name)]:
        raise DamagedError(f"No quantized weight belongs to the scale {some_of(scales)}.")


def warn_of_dropped_settings(source: Source) -> Iterator[CopyWarning]:
    """A copy has a quantization_config of its own, or none."""
    settings = quantization.settings if (quantization := find_quantization(source)) else {}
    if unknown := [key for key, value in settings.items() if value and not OF_QUANTIZATION_ALONE.fullmatch(key)]:
        yield SETTINGS_DROPPED.about(map(printable, unknown))


def refuse_pruned(quantization: QuantizationConfig) -> None:
    """vLLM runs constants in the place of the experts that this setting removes. Without it, it leaves them empty."""
    if pruning := quantization.settings.get("moe_sparsity_config"):
        raise unreadable("moe_sparsity_config", pruning)


def refuse_unaccounted(others: Iterable[Tensor], stored: Iterable[StoredWeight]) -> None:
    """`others` are to be taken as they are. None may be part of the quantization, under whatever name."""
    modules = {module_of(each.weight) for each in stored}
    for tensor in others:
        is_integers = tensor.dtype[0] in "IU" and tensor.dtype != "I64" and len(tensor.shape) > 1
        is_beside = module_of(tensor) in modules and not tensor.name.endswith(BIASES)
        if is_beside or PARAMETER.search(tensor.name) or (is_integers and not INTEGER_TABLE.search(tensor.name)):
            raise ConversionError(
                f"{printable(tensor.name)} ({tensor.dtype} {list(tensor.shape)}) seems to be part of the source's "
                f"quantization, but the quantization_config does not account for it. {READABLE}"
            )


def read_declared(
    source: Source, quantization: QuantizationConfig, modules: Iterable[str]
) -> dict[str, list[Declared]]:
    """What each module may be. Only the fp8 format leaves that to the tensors, as its config has no targets."""
    every = list(dict.fromkeys(scheme.weights for _, scheme in quantization.list_groups()))
    allowed = dict.fromkeys(modules, every)
    if quantization.method in WITH_TARGETS and len(every) > 1:
        assigned = assign_schemes(quantization, allowed, family_of(source.config))
        allowed = {module: [scheme.weights for scheme in schemes] for module, schemes in assigned.items()}
    rest = source.tensors, source.config.get("model_type")
    return {module: [Declared(args, *rest) for args in each] for module, each in allowed.items()}


def read_weight(declared: Sequence[Declared], qvalues: Tensor) -> StoredWeight | None:
    """By the first args that fit."""
    errors = []
    for each, read in itertools.product(declared if 0 not in qvalues.shape else (), READERS):
        try:
            if stored := read(each, qvalues):
                return stored
        except ConversionError as error:
            errors.append(error)
    if errors:
        raise errors[0]
    return None


def read_quantized(source: Source, quantization: QuantizationConfig) -> dict[str, StoredWeight]:
    """Each quantized weight, by the name of the tensor that holds its values."""
    qvalues = [each for each in source.tensors.values() if is_quantized_tensor(each) and not SCALE.search(each.name)]
    declared = read_declared(source, quantization, map(module_of, qvalues))
    found = {each.name: stored for each in qvalues if (stored := read_weight(declared[module_of(each)], each))}
    refuse_unread(list_others(source, found), source.tensors)
    if not found:
        raise ConversionError(f"{source.store} has a quantization_config, but no quantized weight.")
    return found


def list_others(source: Source, found: Mapping[str, StoredWeight]) -> list[Tensor]:
    """The tensors that decoding these weights does not use."""
    used = {*found, *(side.name for stored in found.values() for side in stored.side_inputs)}
    return [tensor for tensor in source.tensors.values() if tensor.name not in used]


def one_expert(stack: Tensor, number: int) -> Tensor:
    size = stack.size // stack.shape[0]
    return Tensor(f"{stack.name}.{number}", stack.dtype, stack.shape[1:], stack.file, stack.offset + number * size)


def list_experts(stored: StoredWeight) -> Iterator[tuple[Tensor, tuple[Tensor, ...]]]:
    """Each expert's values, with its side inputs. A single number serves them all, and so does the stack's shape."""
    is_shared = [math.prod(side.shape) == 1 or side.name.endswith("_shape") for side in stored.side_inputs]
    for number in range(stored.weight.shape[0]):
        sides = zip(stored.side_inputs, is_shared, strict=True)
        yield one_expert(stored.weight, number), tuple(s if shared else one_expert(s, number) for s, shared in sides)
