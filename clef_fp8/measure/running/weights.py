"""A model's folder as unquantized tensors, each read and decoded when it is asked for."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch

from clef_fp8.base.errors import ConversionError
from clef_fp8.base.threads import Array, Workspace
from clef_fp8.checkpoint.hub.model import HUB_NAME, HubModel
from clef_fp8.checkpoint.origin import Origin, SourceRequest, Trust, decide_origin
from clef_fp8.checkpoint.quantization import TENSOR, QuantizationConfig
from clef_fp8.checkpoint.source import Source, check_hashes, fetch_files, find_quantization, open_source
from clef_fp8.checkpoint.store import Folder, read_range
from clef_fp8.checkpoint.tensors import Tensor
from clef_fp8.families.family import Family, Stacks
from clef_fp8.families.table import family_of
from clef_fp8.formats.reading import list_experts, read_quantized, refuse_unread
from clef_fp8.formats.stored import StoredWeight
from clef_fp8.kernels.decoding import ScaledDecoder
from clef_fp8.kernels.floats import FLOAT_DECODERS
from clef_fp8.kernels.jobs import Job
from clef_fp8.kernels.stacks import Stacker
from clef_fp8.make.decide.stacking import restack
from clef_fp8.measure.running.activations import (
    GLOBAL_SCALE,
    SCALE_ENDINGS,
    ZERO_POINT,
    calibrate,
    name_matrix,
    read_roundings,
    share_scales,
)
from clef_fp8.measure.running.deep_gemm import by_powers_of_two, round_blocks_again, suits_deep_gemm
from clef_fp8.measure.running.rounding import Rounding, nearest_float, widest

DTYPES = {
    "BF16": torch.bfloat16, "F16": torch.float16, "F32": torch.float32, "F64": torch.float64, "BOOL": torch.bool,
    "U8": torch.uint8, "I8": torch.int8, "I16": torch.int16, "I32": torch.int32, "I64": torch.int64,
}  # fmt: skip


class Weight(NamedTuple):
    """Any tensor of a model, as it would be in an unquantized checkpoint."""

    shape: tuple[int, ...]
    read: Callable[[], torch.Tensor]
    stored_as: tuple[str, ...]  # the checkpoint's names for it, or for its members
    quantized: bool = False
    rounding: Rounding | None = None  # of what it is multiplied by
    members: tuple["Weight", ...] = ()  # the stored weights that it is made of


def combine(members: Sequence[Weight], shape: Sequence[int], read: Callable[[], torch.Tensor]) -> Weight:
    names = tuple(name for member in members for name in member.stored_as)
    rounding = widest([member.rounding for member in members])
    stored = tuple(each for member in members for each in member.members or [member])
    return Weight(tuple(shape), read, names, any(member.quantized for member in members), rounding, stored)


@dataclass(frozen=True)
class ModelFiles:
    name: str  # as the user gave it
    folder: Path
    source: Source
    quantization: QuantizationConfig | None
    held_in: torch.dtype | None = None  # to read it as transformers does: each weight by its own scale, in this dtype
    in_deep_gemm: bool = False

    @property
    def family(self) -> Family:
        return family_of(self.source.config)

    @property
    def quantized(self) -> dict[str, StoredWeight]:
        return read_quantized(self.source, self.quantization) if self.quantization else {}

    def read_bytes(self, tensor: Tensor) -> Array:
        return read_range(Folder(self.folder), tensor.file, tensor.offset, tensor.size)

    def read_unquantized(self, tensor: Tensor) -> torch.Tensor:
        if tensor.dtype not in DTYPES:
            raise ConversionError(f"{tensor.name} of {self.name} is {tensor.dtype}, which no unquantized model has.")
        if not tensor.size:
            return torch.empty(tensor.shape, dtype=DTYPES[tensor.dtype])
        return torch.from_numpy(self.read_bytes(tensor)).view(DTYPES[tensor.dtype]).reshape(tensor.shape)

    def read_number(self, name: str) -> float | None:
        """Of a stack's calibrated scales, the largest."""
        tensor = self.source.tensors.get(name)
        return float(self.read_unquantized(tensor).max()) if tensor else None

    def decode(self, stored: StoredWeight) -> torch.Tensor:
        def decode_matrix(qvalues: Tensor, sides: tuple[Tensor, ...]) -> torch.Tensor:
            job, side_bytes = Job(qvalues, (), None, sides), [self.read_bytes(side) for side in sides]
            if self.held_in and sides and sides[0].dtype in FLOAT_DECODERS:
                scales = torch.from_numpy(side_bytes[0]).view(DTYPES[sides[0].dtype])
                side_bytes[0] = scales.to(self.held_in).to(scales.dtype).view(torch.uint8).numpy()
            return torch.from_numpy(stored.decoder.rows(job, side_bytes, 0, self.read_bytes(qvalues), Workspace()))

        if len(stored.weight.shape) == 2:
            return decode_matrix(stored.weight, stored.side_inputs)
        stack = torch.empty(stored.weight.shape)
        for expert, (qvalues, sides) in zip(stack, list_experts(stored), strict=True):
            expert.copy_(decode_matrix(qvalues, sides))
        return stack.mT if stored.transposes else stack

    def decode_again(self, stored: StoredWeight, scale: float) -> torch.Tensor:
        return nearest_float(self.decode(stored) / scale, 8) * scale

    def decode_for_deep_gemm(self, stored: StoredWeight) -> torch.Tensor:
        return round_blocks_again(self.decode(stored))


def open_files(name: str) -> ModelFiles:
    """A model on the Hub is fetched into its cache, and what is there is held against the Hub's hashes."""
    if not (name and Path(name).is_dir()) and not HUB_NAME.fullmatch(name):
        raise ConversionError(f"{name!r} is neither a folder nor a Hub model (org/name[@revision]).")
    store, origin = decide_origin(SourceRequest(name), None)
    source = open_source(store, origin, threads=1)
    folder = fetch_files(store, source.stats)
    if isinstance(store, HubModel):
        cached = list(filter(store.cached, store.expected))
        check_hashes(store, Origin(Trust.HUB, store.expected, str(store)), cached, torch.get_num_threads())
        source = open_source(store, origin, threads=1)  # a header may have come from a file that was then replaced
    return ModelFiles(name, folder, source, find_quantization(source))


def find_fused_scales(files: ModelFiles, weights: Iterable[StoredWeight]) -> dict[str, float]:
    """With one FP8 scale for each weight, vLLM may quantize the members of a fused layer again, by the largest."""
    layers: dict[tuple[str, int], dict[str, float]] = defaultdict(dict)
    for kind, weight, decoder, sides, _ in weights:
        has_one_scale = isinstance(decoder, ScaledDecoder) and decoder.block == TENSOR and len(weight.shape) == 2
        if kind == "FP8" and has_one_scale and sides[0].dtype in FLOAT_DECODERS:
            layers[name_matrix(weight.module, files.family)][weight.name] = files.read_number(sides[0].name) or 0
    return {name: max(each.values()) for each in layers.values() for name in each if each[name] < max(each.values())}


def list_weights(files: ModelFiles, *, weights_only: bool) -> dict[str, Weight]:
    """Every tensor of the files is one of these, or serves to decode one, or to round its input."""
    tensors, quantization, quantized = files.source.tensors, files.quantization, files.quantized
    if not quantized:
        refuse_unread(list(tensors.values()), tensors)
    modules = [stored.weight.module for stored in quantized.values()]
    declared = read_roundings(quantization, modules, files.family) if quantization and not weights_only else {}
    calibrated = {module: calibrate(each, module, files.read_number) for module, each in declared.items() if each}
    roundings = share_scales(calibrated, files.family)

    fused_scales = {} if files.held_in else find_fused_scales(files, quantized.values())
    weights, used = {}, set(quantized)
    for stored in quantized.values():
        name, module, shape = stored.weight.name, stored.weight.module, stored.weight.shape
        if stored.transposes:
            shape = (shape[0], shape[2], shape[1])
        scale = fused_scales.get(name)
        read = partial(files.decode_again, stored, scale) if scale else partial(files.decode, stored)
        rounding = roundings.get(module)
        if files.in_deep_gemm and suits_deep_gemm(stored):
            read, rounding = partial(files.decode_for_deep_gemm, stored), rounding and by_powers_of_two(rounding)
        weights[name] = Weight(shape, read, (name,), True, rounding)
        used.update(side.name for side in stored.side_inputs)
        used.update(module + ending for ending in (*SCALE_ENDINGS, GLOBAL_SCALE, ZERO_POINT))
    for name in tensors.keys() - used:
        if name in weights:
            raise ConversionError(f"{files.name} holds {name} twice, unquantized and quantized.")
        weights[name] = Weight(tensors[name].shape, partial(files.read_unquantized, tensors[name]), (name,))
    return dict(stack_experts(weights, files.family.stacks)) if files.family.reads_only_stacks else weights


def stack_experts(weights: Mapping[str, Weight], layout: Stacks) -> Iterator[tuple[str, Weight]]:
    """As `--scheme bf16` does, for the architectures whose single experts transformers does not read."""
    stacks: dict[Tensor, list[Weight]] = defaultdict(list)
    for job in restack([Job(Tensor(name, "F32", weight.shape), ()) for name, weight in weights.items()], layout):
        if isinstance(job.kernel, Stacker):
            stacks[job.outputs[0]] += [weights[member.source.name] for member in job.kernel.members]
        else:
            yield job.source.name, weights[job.source.name]

    def read_stack(stack: Tensor) -> torch.Tensor:
        members = stacks[stack]
        matrices = torch.empty(len(members), *members[0].shape)
        for matrix, member in zip(matrices, members, strict=True):
            matrix.copy_(member.read())
        experts = matrices.reshape(stack.shape[0], -1, matrices.shape[-1])
        return experts.mT if layout.transposed else experts

    for stack, members in stacks.items():
        if stack.name in weights:
            raise ConversionError(f"{stack.name} is stored twice, as a stack and as single experts.")
        yield stack.name, combine(members, stack.shape, partial(read_stack, stack))
