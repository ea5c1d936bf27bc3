"""Which weights of a plain source a format quantizes, with stacks of experts seen as their matrices."""

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from clef_fp8.base.errors import ConversionError
from clef_fp8.checkpoint.patterns import find_modules
from clef_fp8.checkpoint.source import Source
from clef_fp8.checkpoint.tensors import Tensor, is_stacked_experts, leaf
from clef_fp8.families.architectures import Architecture
from clef_fp8.families.linears import TASK_HEAD, is_linear
from clef_fp8.formats.base import Format
from clef_fp8.kernels.floats import FLOAT_DECODERS
from clef_fp8.make.decide.selection import UNKNOWN, fused_group, select_weights
from clef_fp8.make.decide.stacking import Split, split_stack


class Selection(NamedTuple):
    tensors: Sequence[Tensor]
    kept: Mapping[str, str]  # the reason for each of them that stays plain
    splits: Sequence[Split]
    included: Sequence[str]  # the modules that are quantized only because --include names them

    @property
    def weights(self) -> list[Tensor]:
        return [tensor for tensor in self.tensors if tensor.name not in self.kept]


def find_ignored(modules: Iterable[str], patterns: Sequence[str], model: Architecture) -> set[str]:
    ignored = find_modules(modules, patterns)
    parents = {module.rpartition(".")[0] for module in ignored if leaf(module) in model.fused}
    return ignored | {f"{parent}.{name}" for parent in parents for name in model.fused}


def select(source: Source, format: Format, model: Architecture) -> Selection:
    stored, model_type = list(source.tensors.values()), source.config.get("model_type")
    stacks = {stack: split_stack(stack, source.tensors, model.stacks) for stack in filter(is_stacked_experts, stored)}
    matrices = {stack: split.matrices for stack, split in stacks.items() if split}
    tensors = [part for tensor in stored for part in matrices.get(tensor, [tensor])]
    modules = [tensor.module for tensor in stored + tensors]
    ignored = find_ignored(modules, format.options.ignore, model)
    ignored_layers = set(map(fused_group, ignored))
    for stack, split in stacks.items():
        if fused_group(stack.module) in ignored_layers:
            ignored.update(matrix.module for matrix in matrices.get(stack, ()))
        elif not split:
            raise ConversionError(
                f"{stack.name} stacks its experts as {list(stack.shape)}, in a way that engines are not known to read "
                rf"one by one. --ignore 're:.*\.({'|'.join(sorted({leaf(each.module) for each in stacks}))})$' keeps "
                "the stacks at full size."
            )
    named, unknown = find_modules(modules, format.options.include, "--include"), set()

    def why_not(weight: Tensor) -> str | None:
        module = weight.module
        if reasons := [reason for pattern, reason in model.kept.items() if re.search(pattern, module)]:
            return reasons[0]
        known = leaf(module) in model.linears or is_linear(leaf(module), model_type)
        if known is None and module in named:
            unknown.add(weight.name)
        elif not known:
            return UNKNOWN if known is None else "not a Linear"
        if TASK_HEAD.search(module):
            return "output head"
        if weight.dtype not in FLOAT_DECODERS:
            raise ConversionError(f"{weight.name} is {weight.dtype}. Only BF16, F16 and F32 weights can be quantized.")
        return format.misfit(weight)

    kept = select_weights(tensors, ignored, why_not)
    if named and all(tensor.name in kept for tensor in tensors if tensor.module in named):
        name = min((tensor.name for tensor in tensors if tensor.module in named), default="lm_head")
        reason = kept.get(name, "it is tied to the embedding")
        raise ConversionError(f"All that --include names is kept all the same, such as {name} ({reason}).")
    included = sorted(name.removesuffix(".weight") for name in unknown - kept.keys())
    return Selection(tensors, kept, [split for split in stacks.values() if split], included)
