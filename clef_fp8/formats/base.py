"""What a format is."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

import numpy as np

from clef_fp8.base.errors import ConversionError
from clef_fp8.base.jsonfile import Json
from clef_fp8.base.options import DEFAULT_BLOCK, Options
from clef_fp8.base.threads import Array
from clef_fp8.checkpoint.tensors import Tensor
from clef_fp8.families.architectures import Architecture
from clef_fp8.formats.compressed_tensors import COMPRESSED, quantization_args
from clef_fp8.kernels.blocks import Codec
from clef_fp8.kernels.jobs import ABSURD_ERROR, Decoder, Job, MatrixKernel, Statistic, count_blocks
from clef_fp8.kernels.scalars import narrow, widen

WHOLE = 2**40  # a block's side that no weight exceeds
ROW, TENSOR = (1, WHOLE), (WHOLE, WHOLE)


@dataclass(frozen=True)
class Format:
    """One way to write weights, with its options decided."""

    options: Options
    summary: str  # completes "200 weights ..."
    outputs: Callable[[Tensor], tuple[Tensor, ...]]  # the tensors that a weight becomes
    kernel: Callable[[Decoder, str], MatrixKernel]  # for weights that this decoder reads, of this dtype
    config: Callable[[Sequence[str]], Json] | None  # the quantization_config for these kept modules; None if plain
    misfit: Callable[[Tensor], str | None] = lambda weight: None  # why engines could not load a weight so
    warnings: Callable[[Sequence[Job]], Iterable[str]] = lambda jobs: ()  # who refuses or misreads the result
    made_from: Callable[[str], bool] = lambda kind: False  # whether it may be made from that kind of quantized weight
    unpacking: str | None = None  # the config with which transformers unpacks it while loading
    block: tuple[int, int] | None = None  # weights that share a scale, where one GPU must hold them all
    largest_error: float = ABSURD_ERROR
    # From all the weights that it will convert to what each needs to know of others, by name.
    statistics: Callable[[Sequence[Tensor]], Mapping[str, Statistic]] = lambda weights: {}


class QuantizationArgs(NamedTuple):
    """Codes of one kind, with a scale for each block."""

    type: str  # "int" or "float"
    bits: int
    block: tuple[int, int]


class Declared(NamedTuple):
    """A quantized source, with the ways in which its config allows a weight to be stored."""

    declared_args: Sequence[QuantizationArgs]
    tensors: Mapping[str, Tensor]
    model_type: object


class StoredWeight(NamedTuple):
    """How a source holds one quantized weight, or one stack of them."""

    kind: str  # such as "FP8"
    weight: Tensor  # the bytes of its codes, under the plain weight's name and shape
    decoder: Decoder
    side_inputs: tuple[Tensor, ...]
    transposes: bool = False  # a plain stack is the other way round


class Scheme(NamedTuple):
    """A row of the table of schemes."""

    about: str  # its line in --help
    write: Callable[[Options, Architecture], Format]
    # From a tensor that holds codes. None if they are not this format's.
    read: Callable[[Declared, Tensor], StoredWeight | None] | None = None
    own_options: tuple[str, ...] = ()  # those that most schemes have no use for


def choose_layout(options: Options, *layouts: str | None) -> str | None:
    """The `--format` that was named, or else the first."""
    if options.format not in (None, *layouts):
        raise ConversionError(f"{options.scheme} cannot be written in the format {options.format!r:.50}.")
    return options.format or layouts[0]


def refuse_block_options(options: Options) -> None:
    if options.scale_fmt:
        raise ConversionError("--scale-fmt goes with fp8-block in the fp8 format.")
    if options.block != DEFAULT_BLOCK:
        raise ConversionError(f"--block-size goes with fp8-block, not {options.scheme}. A source's is in its config.")


def weight_and_scale(
    weight: Tensor, codec: Codec, block: tuple[int, int], suffix: str = "_scale"
) -> tuple[Tensor, ...]:
    grid = (1,) if block == TENSOR else count_blocks(weight.shape, block)
    return Tensor(weight.name, codec.dtype, weight.shape), Tensor(weight.name + suffix, codec.scale_dtype, grid)


@cache
def storing_scales_as(dtype: str, codec: Codec) -> Codec:
    """The codec with its F32 scales rounded up to 16 bits before it encodes, so that no value is cut off."""

    def round_up(absmaxes: Array) -> Array:
        scales = codec.choose_scales(absmaxes)
        stored = narrow(scales) if dtype == "BF16" else scales.astype(np.float16)
        return np.asarray(stored.view(np.uint16) + (widen(stored) < scales)).view(stored.dtype)

    return codec if dtype == codec.scale_dtype else codec._replace(scale_dtype=dtype, choose_scales=round_up)


def lean_compressed_config(weights: Json, activations: Json, ignore: Sequence[str]) -> Json:
    """A compressed-tensors config without the keys that older releases of vLLM refuse."""

    def lean(args: Json) -> Json:
        return {key: value for key, value in args.items() if key not in ("scale_dtype", "zp_dtype")}

    group = {"targets": ["Linear"], "weights": lean(weights), "input_activations": lean(activations)}
    return {
        "quant_method": COMPRESSED,
        "format": f"{weights['type']}-quantized",
        "quantization_status": "compressed",
        "config_groups": {"group_0": group},
        "ignore": ignore,
    }


def row_config(kind: str, ignore: Sequence[str]) -> Json:
    """One scale for each row of a weight, and one for each token's activations."""
    weights = quantization_args(kind, "channel", observer="minmax")
    return lean_compressed_config(weights, quantization_args(kind, "token", dynamic=True), ignore)
