"""A format is a scheme that we can write. It says which tensors a weight becomes, how, and how to read them back."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import ClassVar, Self

from clef_fp8.base.errors import ConversionError
from clef_fp8.base.jsonfile import Json
from clef_fp8.base.options import DEFAULT_BLOCK, Options
from clef_fp8.base.threads import Array
from clef_fp8.base.warnings import CopyWarning
from clef_fp8.checkpoint.calibration import Inputs
from clef_fp8.checkpoint.quantization import FP8, ROW, TENSOR, Scheme
from clef_fp8.checkpoint.tensors import DTYPE_BITS, Tensor
from clef_fp8.families.family import Family
from clef_fp8.formats.compressed_tensors import lean_config, oneshot_config, write_args, write_group
from clef_fp8.formats.hardware import GROUP_SIZES
from clef_fp8.formats.stored import Declared, StoredWeight, read_bytes
from clef_fp8.kernels.blocks import BlockQuantizer, Codec
from clef_fp8.kernels.jobs import ABSURD_ERROR, Decoder, MatrixKernel, count_blocks


@dataclass(frozen=True, kw_only=True)
class Format(Scheme, ABC):
    """The fields are the scheme, as a row of `table.py` gives it and the options change it."""

    name: str = ""  # in capitals if it is a preset of llm-compressor's, whose config it then gets
    about: str  # its line in --help
    scale_dtype: str = "F32"  # where `adapts_scale_dtype`
    search_scales: bool = False

    takes: ClassVar[tuple[str, ...]] = ()  # the options that `with_options` heeds
    adapts_scale_dtype: ClassVar[bool] = False  # to the model's, where transformers would fail on a mixture
    has_global_scale: ClassVar[bool] = False  # which fused layers share
    scale_type: ClassVar[str | None] = None  # in the config

    @abstractmethod
    def outputs(self, weight: Tensor) -> tuple[Tensor, ...]:
        """The tensors that a weight becomes: its quantized values, its scales, and any constants."""

    @abstractmethod
    def kernel(self, decoder: Decoder, dtype: str) -> MatrixKernel:
        """For the weights that this decoder reads, with the arithmetic for this dtype."""

    def calibrated_kernel(self, inputs: Inputs) -> MatrixKernel | None:
        """Where knowing a weight's inputs was measured to help."""
        return None

    def scale_inputs(self, weight: Tensor, absmax: float) -> tuple[Tensor, Array]:
        """For static activations: one more output, and its value."""
        raise NotImplementedError

    @property
    def is_static(self) -> bool:
        return self.activations is not None and self.activations.scaling in ("static", "nvfp4")

    @staticmethod
    def read(declared: Declared, qvalues: Tensor) -> StoredWeight | None:
        """None if the tensor is not of this format."""
        return read_bytes(declared, qvalues)

    def with_options(self, options: Options) -> Self:
        if options.scale_fmt:
            raise ConversionError("--scale-fmt goes with fp8-block in the fp8 format.")
        if options.block != DEFAULT_BLOCK:
            raise ConversionError(f"--block-size goes with fp8-block, not {self.name}. A source's is in its config.")
        if options.format not in (None, self.method):
            raise ConversionError(f"{self.name} cannot be written in the format {options.format!r:.50}.")
        return self

    @property
    def kind(self) -> str:
        return "FP8 (E4M3)" if self.weights.type == "float" else f"INT{self.weights.bits}"

    @property
    def scale_words(self) -> str:
        return "scale"

    @property
    def summary(self) -> str:
        """Completes "200 weights ..."."""
        method = "" if self.name.isupper() else f", in the {self.method} format"
        return f"become {self.kind}, with one {self.scale_words} for each {self.weights.unit}{method}"

    @property
    def layout(self) -> str:
        """The `format` of compressed-tensors."""
        return f"{self.weights.type}-quantized"

    @property
    def largest_error(self) -> float:
        """Bell-shaped weights lose 12% at 4 bits, and outliers cost more."""
        return 0.4 if self.weights.bits == 4 else ABSURD_ERROR

    def write_sides(self) -> tuple[Json, Json | None]:
        """The args of compressed-tensors, for the weights and for the activations."""
        weights = write_args(self.weights, self.strategy, scale_dtype=self.scale_type, observer="memoryless_minmax")
        if not self.activations:
            return weights, None
        strategy = "token" if self.activations.block == ROW else "group"
        changes: Json = {"scale_dtype": self.scale_type, "dynamic": True}
        if self.is_static:
            strategy = self.strategy
            changes |= {"dynamic": "local" if self.has_global_scale else False, "observer": "static_minmax"}
        return weights, write_args(self.activations, strategy, **changes)

    def config(self, ignore: Sequence[str]) -> Json:
        """The quantization_config."""
        weights, activations = self.write_sides()
        if self.name.isupper():
            return oneshot_config(self.layout, write_group(weights, activations), ignore)
        weights |= {} if self.strategy == "block" else {"observer": "minmax"}
        return lean_config(self.layout, weights, activations, ignore)

    def find_mismatch(self, weight: Tensor, family: Family) -> str | None:
        """Why a weight must be skipped. As in llm-compressor, one that cannot be cut into groups is refused instead."""
        columns, group = weight.shape[1], self.weights.block[1]
        if self.strategy.endswith("group") and columns % group:
            fitting = [size for size in GROUP_SIZES if "group_size" in self.takes and columns % size == 0]
            remedy = f"--group-size {fitting[0]}" if fitting else "--scheme W8A8"
            raise ConversionError(
                f"{weight.name} has {columns:,} columns, which {self.name} cannot cut into groups of {group}. "
                f"{remedy} fits it, and --ignore skips it."
            )
        return None

    def list_limits(self, weights: Sequence[Tensor]) -> Iterable[CopyWarning]:
        """Who refuses or misreads these weights in this format, on any hardware."""
        return ()

    def can_be_made_from(self, kind: str) -> bool:
        """From weights that are quantized already."""
        return False

    def packed_tensor(self, weight: Tensor, dtype: str) -> Tensor:
        rows, columns = weight.shape
        return Tensor(f"{weight.name}_packed", dtype, (rows, columns * self.weights.bits // DTYPE_BITS[dtype]))

    def scale_tensor(self, weight: Tensor, dtype: str, suffix: str = "_scale") -> Tensor:
        block = self.weights.block
        return Tensor(weight.name + suffix, dtype, (1,) if block == TENSOR else count_blocks(weight.shape, block))


class ByteFormat(Format):
    """A byte for each value, and a scale for each block, row or weight."""

    @abstractmethod
    def codec(self, dtype: str) -> Codec:
        """It must be the same object each time, or its loops are compiled again."""

    def outputs(self, weight: Tensor) -> tuple[Tensor, ...]:
        codec = self.codec(weight.dtype)
        suffix = "_scale_inv" if (self.method, self.strategy) == (FP8, "block") else "_scale"
        return Tensor(weight.name, codec.dtype, weight.shape), self.scale_tensor(weight, codec.scale_dtype, suffix)

    def kernel(self, decoder: Decoder, dtype: str) -> MatrixKernel:
        return BlockQuantizer(decoder, self.codec(dtype), self.weights.block)
