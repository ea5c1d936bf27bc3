"""The arithmetics that have a name. Each is one of our own formats, or that with a step changed."""

import contextlib
import itertools
from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from typing import NamedTuple

from clef_fp8.base.errors import ConversionError
from clef_fp8.base.jsonfile import Json
from clef_fp8.base.options import Options
from clef_fp8.checkpoint.quantization import COMPRESSED, FP8, FP8_TENSORS, NVFP4, QuantizationArgs
from clef_fp8.checkpoint.tensors import Tensor, leaf
from clef_fp8.formats.base import Format
from clef_fp8.formats.fp8 import slime_codec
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


class Arithmetic(NamedTuple):
    makers: frozenset[str]
    job: Job
    spanned: tuple[Tensor, ...]  # the weights from whose largest value NVFP4's global scale comes


@cache
def list_formats(args: QuantizationArgs, scale_dtype: str) -> list[tuple[Format, Sequence[str]]]:
    """Those of the table that cut a weight as `args` does, under any options, each with who makes it so."""
    choices: Json = {"block_size": [args.block], "group_size": [args.block[1]], "format": [FP8, COMPRESSED]}
    choices |= {"scale_fmt": [None, "ue8m0"], "search_scales": [False, True]}
    # llm-compressor's preset FP8. We do not write it, as its activations need data; its weights need none.
    static_fp8 = replace(SCHEMES["FP8_DYNAMIC"], weights=FP8_TENSORS)
    found: list[tuple[Format, Sequence[str]]] = [(static_fp8, [ONESHOT, MODEL_FREE])]
    for row in {(type(row), row.weights): row for row in SCHEMES.values()}.values():
        for values in itertools.product(*(choices[name] for name in row.takes)):
            with contextlib.suppress(ConversionError):
                options = Options(**dict(zip(row.takes, values, strict=True)))
                format = replace(row.with_options(options), scale_dtype=scale_dtype)
                found.append((format, list_makers(format, options)))
    return [(format, makers) for format, makers in found if format.weights == args]


def list_makers(format: Format, options: Options) -> Sequence[str]:
    if options.search_scales:
        return [OURS_SEARCHED]
    if format.name.isupper() or options.format == COMPRESSED:
        return ONESHOT, MODEL_FREE, OURS
    is_slimes = format.name in ("fp8-block", "fp8-channel", "fp8-tensor") and format.scale_dtype == "F32"
    return [SLIME, OURS] if is_slimes and not options.scale_fmt else [OURS]


def keeping_minus_zero(kernel: MatrixKernel, dtype: str) -> MatrixKernel:
    """model_free_ptq adds no zero point to FP8 values, so it encodes them as slime encodes a whole weight."""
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
    """Those that make of `weight` tensors with the names, dtypes and shapes of `stored`, the values first."""
    layout = [(tensor.name, tensor.dtype, tensor.shape) for tensor in stored]
    makers_of: dict[tuple[Job, tuple[Tensor, ...]], set[str]] = {}
    if stored[0].dtype == "I32":  # packed integers with a scale for each row have one group
        args = args._replace(block=(args.block[0], min(args.block[1], weight.shape[1])))
    # Ours are in F32 or the model's dtype, and a weight in F32 may have been decoded from any.
    scale_dtypes = FLOAT_DECODERS if weight.dtype == "F32" else [weight.dtype]
    for format, makers in list_formats(args, stored[1].dtype if stored[1].dtype in scale_dtypes else "F32"):
        if format.strategy.endswith("group") and weight.shape[1] % args.block[1]:
            continue
        outputs = format.outputs(weight)
        if [(tensor.name, tensor.dtype, tensor.shape) for tensor in outputs] != layout:
            continue
        usual = format.kernel(FLOAT_DECODERS[weight.dtype], weight.dtype)
        for maker in makers:
            kernel = keeping_minus_zero(usual, weight.dtype) if maker == MODEL_FREE else usual
            spanned = fused if shares_global_scale(maker, weight.module) else (weight,)
            makers_of.setdefault((Job(weight, outputs, kernel), spanned if args == NVFP4 else ()), set()).add(maker)
    return [Arithmetic(frozenset(makers), job, spanned) for (job, spanned), makers in makers_of.items()]
