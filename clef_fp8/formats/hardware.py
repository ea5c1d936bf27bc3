"""Where an engine has no kernel or loader for a scheme. That follows from what the config declares, not its name."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence

from clef_fp8.base.warnings import (
    BLOCK_FP8_HARDWARE,
    EXPERT_GROUPS_SPLIT,
    EXPERTS_NEED_AMX,
    FP8_HARDWARE,
    INT8_HARDWARE,
    INT8_LATENTS,
    MXFP4_HARDWARE,
    MXFP8_HARDWARE,
    NOT_IN_SGLANG,
    NVFP4_HARDWARE,
    NVFP4_INPUTS_HARDWARE,
    OBLONG_BLOCKS,
    ODD_GROUP_SIZE,
    SQUARES_TRANSPOSED,
    STATIC_LATENTS,
    TRANSFORMERS,
    VERSIONS,
    W4A16_HARDWARE,
    W8A16_HARDWARE,
    CopyWarning,
)
from clef_fp8.checkpoint.quantization import FP8_ROWS, FP8_TENSORS, MXFP4, ROW, QuantizationArgs, Scheme
from clef_fp8.checkpoint.tensors import Tensor, leaf
from clef_fp8.families.family import Family

GROUP_SIZES = (128, 64, 32)  # that GPU kernels take
# By the weights' type, bits and strategy.
HARDWARE = {
    ("float", 8, "block"): BLOCK_FP8_HARDWARE,
    ("float", 8, "channel"): FP8_HARDWARE,
    ("float", 8, "tensor"): FP8_HARDWARE,
    ("float", 8, "group"): MXFP8_HARDWARE,
    ("float", 4, "group"): MXFP4_HARDWARE,
    ("float", 4, "tensor_group"): NVFP4_HARDWARE,
    ("int", 8, "channel"): INT8_HARDWARE,
    ("int", 8, "group"): W8A16_HARDWARE,
    ("int", 4, "group"): W4A16_HARDWARE,
}


def list_dropping_experts(scheme: Scheme, family: Family) -> Sequence[str]:
    """The versions of transformers that misread such experts in the compressed-tensors format."""
    if family.unstacks_compressed:
        return ()
    is_packed = (scheme.weights.type, scheme.strategy) == ("int", "group")
    is_mended = (is_packed or scheme.weights in (FP8_ROWS, MXFP4)) and not family.reads_only_stacks
    return VERSIONS[TRANSFORMERS][:1] if is_mended else VERSIONS[TRANSFORMERS]


def warn_of_latents(stored: Iterable[Tensor]) -> Iterator[CopyWarning]:
    """vLLM treats the kv_b_proj of latent attention unlike other Linears."""
    latents = [tensor for tensor in stored if ".kv_b_proj." in tensor.name]
    if static := {tensor.name.rpartition(".")[0] for tensor in latents if leaf(tensor.name).startswith("input_")}:
        yield STATIC_LATENTS.about(static)
    if in_int8 := {tensor.module for tensor in latents if tensor.is_weight and tensor.dtype == "I8"}:
        yield INT8_LATENTS.about(in_int8)


def warn_of_squares(weights: Mapping[Tensor, QuantizationArgs], family: Family) -> Iterator[CopyWarning]:
    """vLLM 0.22's Marlin kernel tells by the shape whether to transpose. Experts have another kernel."""
    layers = defaultdict(list)
    for weight, args in weights.items():
        if args in (FP8_ROWS, FP8_TENSORS) and ".experts." not in weight.name and len(weight.shape) == 2:
            layers[family.joined_group(weight.module)].append(weight)
    squares = [each for each in layers.values() if sum(member.shape[0] for member in each) == each[0].shape[1]]
    if squares:
        yield SQUARES_TRANSPOSED.about(member.module for each in squares for member in each)


def warn_of_split_groups(
    weights: Mapping[Tensor, QuantizationArgs], family: Family, *, has_actorder: bool = False
) -> Iterator[CopyWarning]:
    """vLLM 0.22 rounds a GPU's share of an expert's groups down. With any `actorder`, each GPU gets all the scales."""
    counts = {
        weight.shape[-1] // args.block[1]
        for weight, args in weights.items()
        if args.block[0] == 1 and args.block != ROW
        if ".experts." in weight.name and family.row_parallel.search(weight.module)
    }
    if gpus := [str(n) for n in (2, 4, 8, 16) if any(has_actorder or count % n for count in counts)]:
        yield EXPERT_GROUPS_SPLIT.about(gpus=", ".join(gpus))


def warn_of_oblong(blocks: Iterable[tuple[int, int]]) -> Iterator[CopyWarning]:
    """Of block FP8."""
    if any(rows != columns for rows, columns in blocks):
        yield OBLONG_BLOCKS


def list_hardware_limits(scheme: Scheme, *, has_experts: bool) -> Iterator[CopyWarning]:
    weights = scheme.weights
    if not (warning := HARDWARE.get((weights.type, weights.bits, scheme.strategy))):
        return
    yield warning
    if warning is BLOCK_FP8_HARDWARE:
        yield from warn_of_oblong([weights.block])
    if has_experts and warning in (INT8_HARDWARE, W4A16_HARDWARE, FP8_HARDWARE):  # the others have no CPU kernel at all
        yield EXPERTS_NEED_AMX
    if warning in (W4A16_HARDWARE, W8A16_HARDWARE) and weights.block[1] not in GROUP_SIZES:
        yield ODD_GROUP_SIZE.about(group=weights.block[1])
    if warning is NVFP4_HARDWARE and scheme.activations:
        yield NVFP4_INPUTS_HARDWARE
    if warning is MXFP8_HARDWARE and not scheme.activations:
        yield NOT_IN_SGLANG
