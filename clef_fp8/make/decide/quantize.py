"""Quantizing an unquantized source, with its stacks of experts seen as their matrices."""

import re
import shlex
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache, partial

from clef_fp8.base.errors import ConversionError
from clef_fp8.base.warnings import GLOBAL_SCALE_SHARED, GLOBAL_SCALE_UNSHARED, INCLUDED, CopyWarning
from clef_fp8.checkpoint.patterns import find_modules
from clef_fp8.checkpoint.quantization import COMPRESSED
from clef_fp8.checkpoint.tensors import Tensor, is_expert_stack, mismatch_reason
from clef_fp8.families.family import Family, Stacks, split_member
from clef_fp8.formats.base import Format
from clef_fp8.formats.nvfp4 import LLMCOMPRESSOR_FUSES, list_fused_layers
from clef_fp8.kernels.floats import FLOAT_DECODERS
from clef_fp8.kernels.groups import measure_absmax
from clef_fp8.kernels.jobs import Job, MatrixKernel, Statistic, copy_tensor
from clef_fp8.make.decide.advice import advise_on_skipped, describe_parallelism, warn_of_little_saving
from clef_fp8.make.decide.conversion import Conversion, Decisions
from clef_fp8.make.decide.converter import Converter, find_ignored
from clef_fp8.make.decide.selection import UNKNOWN, list_skipped, require_something_to_quantize
from clef_fp8.make.decide.stacking import Split, split_stack


class Quantizer(Converter):
    def list_splits(self, stacks: Stacks | None) -> dict[Tensor, Split]:
        tensors = self.source.tensors
        splits = (split_stack(stack, tensors, stacks) for stack in filter(is_expert_stack, tensors.values()) if stacks)
        return {split.stack: split for split in splits if split}

    def list_tensors(self, stacks: Stacks | None) -> Sequence[Tensor]:
        matrices = {stack: split.matrices for stack, split in self.list_splits(stacks).items()}
        return [part for tensor in self.source.tensors.values() for part in matrices.get(tensor, [tensor])]

    def why_skip(self, family: Family, included: Collection[str], weight: Tensor) -> str | None:
        module = weight.module
        if reason := family.why_never_quantize(module):
            return reason
        is_linear = family.is_linear(module)
        if is_linear is False:
            return "not a Linear"
        if not (is_linear or module in included):
            return UNKNOWN
        if family.task_heads.search(module):
            return "output head"
        if weight.dtype not in FLOAT_DECODERS:
            raise ConversionError(f"{weight.name} is {weight.dtype}. Only BF16, F16 and F32 weights can be quantized.")
        return self.format.find_mismatch(weight, family)

    def select(self, family: Family) -> tuple[Sequence[Tensor], dict[str, str]]:
        """The tensors, and the reason for each that is skipped."""
        tensors, splits = self.list_tensors(family.stacks), self.list_splits(family.stacks)
        modules = [tensor.module for tensor in (*tensors, *splits)]
        ignored = find_ignored(modules, self.options.ignore, family)
        ignored_layers = set(map(family.fused_group, ignored))
        stacks = list(filter(is_expert_stack, self.source.tensors.values()))
        for stack in stacks:
            if family.fused_group(stack.module) in ignored_layers:
                ignored.update(matrix.module for matrix in (splits[stack].matrices if stack in splits else ()))
            elif stack not in splits:
                endings = "|".join(sorted({re.escape(".".join(each.module.split(".")[-2:])) for each in stacks}))
                pattern = shlex.quote(rf"re:.*\.({endings})$")
                raise ConversionError(
                    f"{stack.name} stacks its experts as {list(stack.shape)}, in a way that engines are not known to "
                    f"read one by one. --ignore {pattern} leaves the stacks at full size."
                )
        included = find_modules(modules, self.options.include, "--include")
        skipped = list_skipped(tensors, ignored, family, partial(self.why_skip, family, included))
        if included and all(tensor.name in skipped for tensor in tensors if tensor.module in included):
            name = min((tensor.name for tensor in tensors if tensor.module in included), default="lm_head")
            reason = skipped.get(name, "it is tied to the embedding")
            raise ConversionError(f"All that --include names is skipped all the same, such as {name} ({reason}).")
        return tensors, skipped

    def choose(self, family: Family) -> tuple[dict[str, str], dict[str, str]]:
        tensors, skipped = self.select(family)
        require_something_to_quantize(tensors, skipped, self.options.block)
        mismatch = mismatch_reason(self.options.block)
        for stack, split in self.list_splits(family.stacks).items():
            if any(skipped.get(matrix.name) == mismatch for matrix in split.matrices):
                raise ConversionError(f"{stack.name} {mismatch}. Choose --scheme fp8-channel, or another --block-size.")
        return {tensor.name: self.format.name for tensor in tensors if tensor.name not in skipped}, skipped

    def find_forbidden(self, schemes: Mapping[str, str], family: Family) -> Iterable[str]:
        tensors = self.list_tensors(family.stacks)
        ignored = {tensor.module for tensor in tensors if schemes.get(tensor.name) not in self.offered}
        modules = {tensor.module for tensor in tensors}
        return list_skipped(tensors, ignored, family, partial(self.why_skip, family, modules)).keys() & schemes.keys()

    def complete(self, schemes: Mapping[str, str], skipped: Mapping[str, str], family: Family) -> Decisions:
        decisions, splits = super().complete(schemes, skipped, family), self.list_splits(family.stacks)
        whole = [stack.name for stack, split in splits.items() if split.matrices[0].name in skipped]
        # vLLM reads all of a model's experts in the way that it read the first, so they are all split, or none.
        if len(whole) < len(splits) or (family.unstacks_compressed and self.format.method == COMPRESSED):
            decisions = replace(decisions, split_skipped=tuple(name for name in whole if "mtp." not in name))
        if not self.format.has_global_scale:
            return decisions
        groups = family.joined_groups
        layers = list_fused_layers(groups, self.list_weights(decisions)).values()
        modules = {weight.module for layer in layers if len(layer) > 1 for weight in layer}
        shared = {split_member(module, family.joined_names)[1] for module in modules}
        return replace(decisions, fused=sorted(filter(None, (sorted(shared.intersection(each)) for each in groups))))

    def with_global_scale(self, weights: Iterable[Tensor], decisions: Decisions) -> list[Tensor]:
        return [weight for weight in weights if self.offered[decisions.schemes[weight.name]].has_global_scale]

    def list_departures(self, decisions: Decisions) -> Iterator[CopyWarning]:
        yield from super().list_departures(decisions)
        sharing = self.with_global_scale(self.list_weights(decisions), decisions)
        found, needed = (list_fused_layers(groups, sharing) for groups in (decisions.fused, self.family.joined_groups))
        if unshared := [name for name in needed if not set(needed[name]) <= set(found[name])]:
            yield GLOBAL_SCALE_UNSHARED.about(unshared)

    def make_job(self, weight: Tensor, format: Format, kernel: MatrixKernel) -> Job:
        return Job(weight, format.outputs(weight), kernel)

    def list_jobs(self, decisions: Decisions) -> tuple[list[Job], dict[str, str]]:
        formats, weights, skipped = self.formats(decisions), self.list_weights(decisions), dict(decisions.skipped)
        kernel_for = cache(lambda scheme, dtype: formats[scheme].kernel(FLOAT_DECODERS[dtype], dtype))
        layers, jobs = list_fused_layers(decisions.fused, self.with_global_scale(weights, decisions)), {}
        for weight in weights:
            scheme = decisions.schemes[weight.name]
            jobs[weight.name] = self.make_job(weight, formats[scheme], kernel_for(scheme, weight.dtype))
        for name, layer in layers.items():
            jobs[name] = jobs[name]._replace(statistic=Statistic(layer, measure_absmax))
        jobs |= {name: copy_tensor(self.source.tensors[name]) for name in skipped if name in self.source.tensors}
        reading: list[Job] = []
        for stack, split in self.list_splits(decisions.stacks).items():
            if reasons := [skipped.pop(matrix.name) for matrix in split.matrices if matrix.name in skipped]:
                skipped[stack.name] = reasons[0]
            if len(reasons) == len(split.matrices) and stack.name not in decisions.split_skipped:
                reading.append(copy_tensor(stack))
            else:
                reading += split.reading([jobs.pop(matrix.name, copy_tensor(matrix)) for matrix in split.matrices])
        return [*jobs.values(), *reading], skipped

    def build(self, decisions: Decisions, edition: int) -> Conversion:
        conversion, block, family = super().build(decisions, edition), self.options.block, self.family
        tensors, weights = self.list_tensors(decisions.stacks), self.list_weights(decisions)
        limits = [*conversion.limits, *warn_of_little_saving(conversion.jobs)]
        if shared := sorted({name for group in decisions.fused for name in group} - LLMCOMPRESSOR_FUSES):
            limits.append(GLOBAL_SCALE_SHARED.about(names=", ".join(shared)))
        if self.options.include and (unknown := [each.module for each in weights if not family.is_linear(each.module)]):
            limits.append(INCLUDED.about(unknown))
        has_blocks = self.format.strategy == "block"
        gpus = describe_parallelism(family, weights, block, self.source.config) if has_blocks else None
        remedy = "If they are, --include {} converts them."
        advice = list(advise_on_skipped(tensors, decisions.skipped, block, family, remedy))
        return replace(conversion, limits=limits, parallelism=gpus, advice=advice)
