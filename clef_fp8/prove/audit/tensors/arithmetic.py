"""The arithmetics that have a name. Each is one of our own formats, or that with a step changed."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache
from typing import NamedTuple

from clef_fp8.base.options import Options
from clef_fp8.checkpoint.tensors import Tensor, leaf
from clef_fp8.families.architectures import Architecture
from clef_fp8.formats.base import ROW, TENSOR, Format, QuantizationArgs, weight_and_scale
from clef_fp8.formats.compressed_tensors import COMPRESSED
from clef_fp8.formats.fp8 import llmcompressor_codec, slime_codec
from clef_fp8.formats.nvfp4 import LLMCOMPRESSOR_FUSES
from clef_fp8.formats.table import SCHEMES
from clef_fp8.kernels.blocks import BlockQuantizer
from clef_fp8.kernels.elements import E4M3
from clef_fp8.kernels.floats import FLOAT_DECODERS
from clef_fp8.kernels.groups import GroupQuantizer
from clef_fp8.kernels.jobs import Job, MatrixKernel

ONESHOT, MODEL_FREE = "llm-compressor's oneshot", "llm-compressor's model_free_ptq"
SLIME, OURS, OURS_SEARCHED = "slime's converter", "convert-weights", "convert-weights --search-scales"
MAKERS = (ONESHOT, MODEL_FREE, SLIME, OURS, OURS_SEARCHED)
PRESET_MAKERS = ONESHOT, MODEL_FREE, OURS
NVFP4, MXFP4 = QuantizationArgs("float", 4, (1, 16)), QuantizationArgs("float", 4, (1, 32))


class Arithmetic(NamedTuple):
    makers: frozenset[str]
    job: Job
    spanned: tuple[Tensor, ...]  # the weights from whose largest value NVFP4's global scale comes


@cache
def format_of(scale_dtype: str, scheme: str, **options: object) -> Format:
    return SCHEMES[scheme].write(Options(scheme=scheme, **options), Architecture(scale_dtype=scale_dtype))  # type: ignore[arg-type]


# llm-compressor's preset FP8. We do not write it, as its activations need data; its weights need none.
STATIC_FP8 = replace(
    format_of("F32", "fp8-tensor"),
    outputs=lambda weight: weight_and_scale(weight, llmcompressor_codec(weight.dtype), TENSOR),
    kernel=lambda decoder, dtype: BlockQuantizer(decoder, llmcompressor_codec(dtype), TENSOR),
)


def list_formats(
    args: QuantizationArgs, weight: Tensor, stored: Sequence[Tensor]
) -> Iterator[tuple[Format, Sequence[str]]]:
    """Those that cut a weight as `way` does, each with who makes it so."""
    qvalues, scale = stored[:2]
    dtype = scale.dtype if scale.dtype in FLOAT_DECODERS else "F32"
    if args == NVFP4:
        yield format_of(dtype, "NVFP4A16"), PRESET_MAKERS
        yield format_of(dtype, "NVFP4A16", search_scales=True), [OURS_SEARCHED]
    elif args == MXFP4:
        yield format_of(dtype, "MXFP4"), PRESET_MAKERS
    elif qvalues.dtype == "I32":
        group = min(args.block[1], weight.shape[1])
        if args.block[0] == 1 and group % 8 == 0 and weight.shape[1] % group == 0:
            yield format_of(dtype, f"W{args.bits}A16", group_size=group), PRESET_MAKERS
    elif args.type == "int":
        if args.block == ROW:
            yield format_of(dtype, "W8A8"), PRESET_MAKERS
            yield format_of(dtype, "int8"), [OURS]
    elif args.block == ROW:
        yield format_of(dtype, "FP8_DYNAMIC"), PRESET_MAKERS
        yield format_of(dtype, "fp8-channel"), [SLIME, OURS] if dtype == "F32" else [OURS]
    elif args.block == TENSOR:
        yield STATIC_FP8, [ONESHOT, MODEL_FREE]
        yield format_of(dtype, "fp8-tensor"), [SLIME, OURS]
    elif max(args.block) < 2**31:
        if args.block == (1, 32) and weight.shape[1] % 32 == 0:
            yield format_of(dtype, "MXFP8"), PRESET_MAKERS
        yield format_of(dtype, "fp8-block", block_size=args.block, format=COMPRESSED), PRESET_MAKERS
        yield format_of(dtype, "fp8-block", block_size=args.block), [SLIME, OURS]
        yield format_of(dtype, "fp8-block", block_size=args.block, scale_fmt="ue8m0"), [OURS]


def keeping_minus_zero(kernel: MatrixKernel, dtype: str) -> MatrixKernel:
    """model_free_ptq adds no zero point to FP8 codes, so it encodes them as slime encodes a whole weight."""
    encode = slime_codec(dtype).encode
    if isinstance(kernel, BlockQuantizer) and kernel.codec.dtype == "F8_E4M3":
        return replace(kernel, codec=kernel.codec._replace(encode=encode))
    if isinstance(kernel, GroupQuantizer) and kernel.element == E4M3:
        return replace(kernel, encode=encode)
    return kernel


def shares_global_scale(maker: str, module: str) -> bool:
    """With the other members of its fused layer."""
    name = leaf(module)
    if maker == MODEL_FREE:
        parents = ("mlp",) if name in {"gate_proj", "up_proj"} else ("attn", "attention")
        is_matched = name in {"w1", "w3"} or module.rpartition(".")[0].endswith(parents)
        return is_matched and name in LLMCOMPRESSOR_FUSES - {"q_a_proj", "kv_a_proj_with_mqa"}
    return maker != ONESHOT or name in LLMCOMPRESSOR_FUSES


def list_arithmetics(
    args: QuantizationArgs, weight: Tensor, stored: Sequence[Tensor], fused: tuple[Tensor, ...]
) -> list[Arithmetic]:
    """Those that make of `weight` tensors with the names, dtypes and shapes of `stored`, the codes first."""
    layout = [(tensor.name, tensor.dtype, tensor.shape) for tensor in stored]
    makers_of: dict[tuple[Job, tuple[Tensor, ...]], set[str]] = {}
    for format, makers in list_formats(args, weight, stored):
        outputs = format.outputs(weight)
        if [(tensor.name, tensor.dtype, tensor.shape) for tensor in outputs] != layout:
            continue
        usual = format.kernel(FLOAT_DECODERS[weight.dtype], weight.dtype)
        for maker in makers:
            kernel = keeping_minus_zero(usual, weight.dtype) if maker == MODEL_FREE else usual
            spanned = fused if shares_global_scale(maker, weight.module) else (weight,)
            makers_of.setdefault((Job(weight, outputs, kernel), spanned if args == NVFP4 else ()), set()).add(maker)
    return [Arithmetic(frozenset(makers), job, spanned) for (job, spanned), makers in makers_of.items()]
