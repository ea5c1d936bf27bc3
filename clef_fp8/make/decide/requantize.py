"""Converting a quantized source: to BF16, or to another scheme. Weights that the user ignores become BF16."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache, cached_property

from clef_fp8.base.errors import ConversionError
from clef_fp8.base.log import printable
from clef_fp8.base.options import Options
from clef_fp8.base.warnings import DEQUANTIZED, ERROR_ADDS_UP, QUANTIZED_TWICE, SCALES_DROPPED, CopyWarning
from clef_fp8.checkpoint.quantization import QuantizationConfig
from clef_fp8.checkpoint.source import Source
from clef_fp8.checkpoint.tensors import Tensor
from clef_fp8.families.family import Family, Stacks
from clef_fp8.families.minimax_count import check_minimax_count
from clef_fp8.formats.base import Format
from clef_fp8.formats.reading import list_experts, list_others, read_quantized, refuse_pruned, refuse_unaccounted
from clef_fp8.formats.stored import StoredWeight
from clef_fp8.kernels.floats import FLOAT_DECODERS
from clef_fp8.kernels.jobs import Job, copy_tensor
from clef_fp8.kernels.stacks import Stacker, Unscaler
from clef_fp8.make.decide.conversion import Decisions
from clef_fp8.make.decide.converter import Converter, find_ignored
from clef_fp8.make.decide.stacking import expert_pattern, restack, split_stack

UNSTACKABLE = re.compile(r"\.experts\.\d+\.(gate_up_proj\.weight|\w+\.bias)$")  # as quantizers split gpt-oss's


class Requantizer(Converter):
    def __init__(self, source: Source, options: Options, quantization: QuantizationConfig) -> None:
        super().__init__(source, options)
        stored = read_quantized(source, quantization)
        check_minimax_count(source, quantization, len(stored))
        kinds = sorted({each.kind for each in stored.values()})
        if not all(map(self.format.can_be_made_from, kinds)):
            raise ConversionError(
                f"{source.store} is already quantized, and {options.scheme} cannot be made from it. Start from the "
                "original weights; a quantized model can become bf16, and int8 unless it is that already."
            )
        self.quantization = quantization
        self.others = list_others(source, stored)
        self.stored, self.kinds = {each.weight.name: each for each in stored.values()}, " and ".join(kinds)

    def list_tensors(self, stacks: Stacks | None) -> Sequence[Tensor]:
        return [*(each.weight for each in self.stored.values()), *self.others]

    def choose(self, family: Family) -> tuple[dict[str, str], dict[str, str]]:
        ignored = find_ignored((tensor.module for tensor in self.list_tensors(None)), self.options.ignore, family)
        ignored_groups, schemes = set(map(family.fused_group, ignored)), {}
        for name, (_, weight, *_) in self.stored.items():
            is_ignored = bool(ignored_groups) and family.fused_group(weight.module) in ignored_groups
            if is_ignored and len(weight.shape) == 3:
                raise ConversionError(f"{name} is a stack of quantized experts, which --ignore cannot keep apart.")
            schemes[name] = "bf16" if is_ignored or family.embeddings.search(weight.module) else self.format.name
        if self.format.name not in schemes.values():
            raise ConversionError("Nothing would be quantized: --ignore covers every weight. That is --scheme bf16.")
        return schemes, {tensor.name: "not quantized in the source" for tensor in self.others}

    @cached_property
    def todays_decisions(self) -> Decisions:
        """With rules that editions 1 and 2 did not have. They call `decide`."""
        family, (schemes, skipped) = self.family, self.choose(self.family)
        modules = [each.weight.module for each in self.stored.values()]
        restored = {family.fused_group(module) for module in modules if must_be_unquantized(module, family)}
        for name, (_, weight, *_) in self.stored.items():
            if self.format.method and family.fused_group(weight.module) in restored:
                schemes[name] = "bf16"
        if stacks := list(self.find_forbidden(schemes, family)):
            raise ConversionError(f"Engines misread {stacks[0]} in {self.format.name}. Choose --scheme bf16.")
        if self.format.name not in schemes.values():
            raise ConversionError(f"Engines misread every weight in {self.format.name}. Choose --scheme bf16.")
        if family.reads_only_stacks and (odd := sorted(filter(UNSTACKABLE.search, self.source.tensors))):
            raise ConversionError(f"Engines read this family's experts in stacks. None holds {printable(odd[0])}.")
        copied = [tensor for tensor in self.others if not family.calibrated_scales.search(tensor.name)]
        refuse_pruned(self.quantization)
        refuse_unaccounted(copied, self.stored.values())
        return self.complete(schemes, skipped, family)

    def find_forbidden(self, schemes: Mapping[str, str], family: Family) -> Iterator[str]:
        yield from schemes.keys() ^ self.stored.keys()
        for name in schemes.keys() & self.stored.keys():
            weight = self.stored[name].weight
            allowed = {"bf16"} if family.embeddings.search(weight.module) else {"bf16", self.format.name}
            if schemes[name] not in ({self.format.name} if len(weight.shape) == 3 else allowed):
                yield name

    def complete(self, schemes: Mapping[str, str], skipped: Mapping[str, str], family: Family) -> Decisions:
        dropped = tuple(sorted(filter(family.calibrated_scales.search, skipped)))
        decisions = replace(super().complete(schemes, skipped, family), dropped=dropped)
        is_expert = expert_pattern(family.stacks).fullmatch
        if not self.format.method and family.reads_only_stacks and any(map(is_expert, (*schemes, *skipped))):
            return replace(decisions, restack=True, stacks=family.stacks)
        return decisions

    def list_jobs(self, decisions: Decisions) -> tuple[list[Job], dict[str, str]]:
        formats, weights = self.formats(decisions), {name: each.weight for name, each in self.stored.items()}
        kernel_for = cache(lambda scheme, decoder: formats[scheme].kernel(decoder, "F32"))
        jobs: list[Job] = []
        for name, each in self.stored.items():
            format, (_, weight, decoder, side_inputs, _) = formats[decisions.schemes[name]], each
            if len(weight.shape) == 2:
                jobs.append(Job(weight, format.outputs(weight), kernel_for(format.name, decoder), side_inputs))
            elif format.method:
                jobs += requantize_stack(each, weights, format, decisions.stacks)
            else:
                jobs += restore_stack(each, format)
        dropped = set(decisions.dropped)
        skipped = {name: reason for name, reason in decisions.skipped.items() if name not in dropped}
        jobs += [copy_tensor(self.source.tensors[name]) for name in skipped]
        if not decisions.restack:
            return jobs, skipped
        for name in filter(expert_pattern(decisions.stacks).fullmatch, skipped):
            if (dtype := self.source.tensors[name].dtype) != "BF16":
                raise ConversionError(f"{name} is {dtype}, and only BF16 experts can be stacked.")
        return list(restack(jobs, decisions.stacks)), skipped

    def list_limits(self, decisions: Decisions, jobs: Sequence[Job]) -> Iterator[CopyWarning]:
        yield ERROR_ADDS_UP
        if self.format.method:
            yield QUANTIZED_TWICE.about(target=self.format.name.upper(), origin=self.kinds)
        if restored := [name for name, scheme in decisions.schemes.items() if scheme != self.format.name]:
            yield DEQUANTIZED.about(restored)
        if decisions.dropped:
            yield SCALES_DROPPED.about(decisions.dropped)
        yield from super().list_limits(decisions, jobs)


def must_be_unquantized(module: str, family: Family) -> bool:
    """To vLLM a head is no Linear, whatever its name, so the config's one target would miss it."""
    is_head = family.is_linear(module) is not True and not re.search(r"\.\d+\.", module)
    return is_head or family.why_never_quantize(module) is not None


def restore_stack(stored: StoredWeight, bf16: Format) -> Iterator[Job]:
    """Into a BF16 stack."""
    count, rows, columns = stored.weight.shape
    stack = Tensor(stored.weight.name, "BF16", (count, columns, rows) if stored.transposes else (count, rows, columns))
    kernel = bf16.kernel(stored.decoder, "F32")
    for number, (qvalues, sides) in enumerate(list_experts(stored)):
        member = Job(qvalues, bf16.outputs(qvalues), kernel, sides)
        yield Job(qvalues, (stack,), Stacker([member], number * stack.size // count, stored.transposes), sides)


def requantize_stack(
    stored: StoredWeight, weights: Mapping[str, Tensor], format: Format, stacks: Stacks | None
) -> Iterator[Job]:
    """Into single experts, which is how engines read quantized ones."""
    split = None if stored.transposes or not stacks else split_stack(stored.weight, weights, stacks)
    if not split:
        raise ConversionError(
            f"{stored.weight.name} stacks its experts in a way that engines are not known to read one by one, as "
            f"{format.name} would need. --scheme bf16 keeps the stacks."
        )
    kernel, share = format.kernel(FLOAT_DECODERS["F32"], "F32"), len(split.matrices) // stored.weight.shape[0]
    for number, (qvalues, sides) in enumerate(list_experts(stored)):
        matrices = (matrix._replace(dtype="F32") for matrix in split.matrices[number * share :][:share])
        members = [Job(matrix, format.outputs(matrix), kernel) for matrix in matrices]
        outputs = tuple(output for member in members for output in member.outputs)
        yield Job(qvalues, outputs, Unscaler(stored.decoder, members, split.transposed), sides)
