"""What every scheme but the recipe has in common: decide from a family's tables, then build from the decisions."""

import math
import re
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property

from clef_fp8.base.errors import ConversionError
from clef_fp8.base.jsonfile import Json, list_changed_keys
from clef_fp8.base.options import DEFAULT_BLOCK, Options
from clef_fp8.base.warnings import (
    ODD_EXPERT_BLOCKS,
    OLD_READERS,
    OTHER_DECISIONS,
    OTHER_SCHEMES,
    REFUSED_TODAY,
    STACKS_ONLY,
    TRANSFORMERS,
    UNLISTED,
    VERSIONS,
    CopyWarning,
)
from clef_fp8.checkpoint.files import CONVERTER_SCRIPT
from clef_fp8.checkpoint.patterns import find_modules
from clef_fp8.checkpoint.quantization import COMPRESSED, FP8, without_quantization
from clef_fp8.checkpoint.source import Source
from clef_fp8.checkpoint.tensors import Tensor, is_expert_stack, leaf
from clef_fp8.families.family import Family, Stacks
from clef_fp8.families.table import family_of
from clef_fp8.formats.base import Format
from clef_fp8.formats.compressed_tensors import list_compressed_limits
from clef_fp8.formats.fp8 import warn_of_covered
from clef_fp8.formats.hardware import list_dropping_experts, list_hardware_limits, warn_of_split_groups, warn_of_squares
from clef_fp8.formats.table import SCHEMES
from clef_fp8.kernels.floats import FLOAT_DECODERS
from clef_fp8.kernels.jobs import Job
from clef_fp8.make.decide.conversion import Conversion, Decisions
from clef_fp8.make.decide.limits import (
    is_of_experts,
    list_family_limits,
    list_single_experts,
    list_source_limits,
    without_repeats,
)
from clef_fp8.make.lookahead import Lookahead


class Converter(ABC):
    """Only `choose`, `find_forbidden` and `complete` may let a family's tables decide anything."""

    def __init__(self, source: Source, options: Options) -> None:
        self.source, self.family = source, family_of(source.config)
        self.format = SCHEMES[str(options.scheme)].with_options(options)
        group_size = self.format.weights.block[1] if "group_size" in self.format.takes else None
        self.options = replace(options, format=self.format.method, group_size=group_size)
        self.offered = {self.format.name: self.format}  # what a quantized weight may get

    def list_tensors(self, stacks: Stacks | None) -> Sequence[Tensor]:
        """What there is to decide on: each tensor under the name and shape that it has when unquantized."""
        return list(self.source.tensors.values())

    @abstractmethod
    def choose(self, family: Family) -> tuple[dict[str, str], dict[str, str]]:
        """The scheme of each tensor that is converted, and the reason for each of the others."""

    @abstractmethod
    def find_forbidden(self, schemes: Mapping[str, str], family: Family) -> Iterable[str]:
        """The tensors for which no --ignore or --include would give this choice."""

    @abstractmethod
    def list_jobs(self, decisions: Decisions) -> tuple[list[Job], dict[str, str]]:
        """And the reason for each of the source's tensors that is copied."""

    def complete(self, schemes: Mapping[str, str], skipped: Mapping[str, str], family: Family) -> Decisions:
        """All that follows from a choice."""
        tensors = self.source.tensors
        stacks = family.stacks if any(map(is_expert_stack, self.list_tensors(None))) else None
        if not self.format.method:
            return Decisions(schemes, skipped, stacks=stacks)
        unquantized = [tensor for tensor in self.list_tensors(stacks) if schemes.get(tensor.name) not in self.offered]
        linears = family.list_linears(unquantized) | family.list_tied_heads(tensors)
        names = family.with_engine_names(linears, [tensor for tensor in unquantized if tensor.name in skipped])
        adapts = any(format.adapts_scale_dtype for format in self.offered.values())
        scale_dtype = choose_scale_dtype(tensors.values(), family) if adapts else None
        ignore = family.in_module_order(names)
        return Decisions(schemes, skipped, ignore, scale_dtype, stacks=stacks, more_config=family.more_config)

    def decide(self, family: Family) -> Decisions:
        return self.complete(*self.choose(family), family)

    @cached_property
    def todays_decisions(self) -> Decisions:
        return self.decide(self.family)

    def formats(self, decisions: Decisions) -> dict[str, Format]:
        """By the names that decisions give them."""
        formats = {
            name: replace(each, scale_dtype=decisions.scale_dtype or "F32") for name, each in self.offered.items()
        }
        return {"bf16": SCHEMES["bf16"]} | formats

    def list_weights(self, decisions: Decisions) -> list[Tensor]:
        """Those that get a scheme that the user named."""
        tensors = self.list_tensors(decisions.stacks)
        return [tensor for tensor in tensors if decisions.schemes.get(tensor.name) in self.offered]

    def list_formats(self, decisions: Decisions) -> list[Format]:
        used = set(decisions.schemes.values())
        return [format for name, format in self.offered.items() if name in used]

    def write_config(self, decisions: Decisions) -> Json:
        return self.format.config(decisions.ignore)

    def build(self, decisions: Decisions, edition: int) -> Conversion:
        jobs, skipped = self.list_jobs(decisions)
        config = without_quantization(self.source.config)
        if self.format.method:
            config |= {**decisions.more_config, "quantization_config": self.write_config(decisions)}
        return Conversion(
            script=CONVERTER_SCRIPT,
            options=self.options.record("scheme", "format", "scale_fmt"),
            edition=edition,
            decisions=decisions,
            method=self.format.method,
            summary=self.format.summary,
            jobs=jobs,
            skipped=skipped,
            config=config,
            recipe={"targets": "Linear", "scheme": self.format.name, "ignore": list(decisions.ignore)},
            largest_error=self.format.largest_error,
            dequantizes_to_bf16=self.format.weights.type == "float" and self.format.strategy.endswith("group"),
            lookahead=Lookahead,
            limits=without_repeats(self.list_limits(decisions, jobs)),
            departures=list(self.list_departures(decisions)),
        )

    def list_limits(self, decisions: Decisions, jobs: Sequence[Job]) -> Iterator[CopyWarning]:
        """By today's tables, whichever decided."""
        family, weights = self.family, self.list_weights(decisions)
        experts = list_single_experts(jobs)
        has_quantized_experts, used = any(job.converts for job in experts), self.list_formats(decisions)
        for format in used:
            own = [weight for weight in weights if decisions.schemes[weight.name] == format.name]
            if format.method == COMPRESSED:
                # transformers reads all experts by one group, whichever is theirs.
                dropping = list_dropping_experts(format, family) if len(used) == 1 else VERSIONS[TRANSFORMERS]
                yield from list_compressed_limits(own, format.weights.block, family, dropping)
            elif experts and family.reads_only_stacks:
                yield STACKS_ONLY
            yield from format.list_limits(own)
            yield from warn_of_squares(dict.fromkeys(own, format.weights), family)
            yield from warn_of_split_groups(dict.fromkeys(own, format.weights), family)
            yield from list_hardware_limits(format, has_experts=has_quantized_experts)
            if format.name.isupper():
                yield OLD_READERS
        if self.format.method == FP8:
            yield from warn_of_covered(decisions.ignore, (each.module for each in weights if not is_of_experts(each)))
        if self.options.block != DEFAULT_BLOCK and has_quantized_experts:
            yield ODD_EXPERT_BLOCKS
        yield from list_source_limits(self.source, jobs)
        if self.format.method and used:
            options = [replace(self.options, scheme=format.name) for format in used]
            quantized = {weight.module for weight in weights}
            yield from list_family_limits(self.source, family, jobs, options, self.list_tensors(None), quantized)

    def list_departures(self, decisions: Decisions) -> Iterator[CopyWarning]:
        try:
            today = self.todays_decisions
        except ConversionError as error:
            yield REFUSED_TODAY.about(error=error)
            return
        if others := {name for name, _ in today.schemes.items() ^ decisions.schemes.items()}:
            yield OTHER_SCHEMES.about(others)
        elif unlisted := set(today.ignore).difference(decisions.ignore):
            yield UNLISTED.about(unlisted)
        elif today != decisions and (keys := list_changed_keys(today.record(), decisions.record())):
            yield OTHER_DECISIONS.about(names=", ".join(keys))


def choose_scale_dtype(tensors: Collection[Tensor], family: Family) -> str:
    """transformers casts a scale to the model's dtype only if it keeps its name, and then fails on a mixture."""
    floats = [tensor for tensor in tensors if tensor.dtype in FLOAT_DECODERS]
    modules = {tensor.module for tensor in tensors if tensor.is_weight and len(tensor.shape) == 2}
    modules = {module for module in modules if re.search(r"\.\d\.", module)}  # the first ten layers show every kind
    is_renamed = floats and family.in_transformers(modules) != modules
    return max(floats, key=lambda tensor: math.prod(tensor.shape)).dtype if is_renamed else "F32"


def find_ignored(modules: Iterable[str], patterns: Sequence[str], family: Family) -> set[str]:
    ignored = find_modules(modules, patterns)
    parents = {module.rpartition(".")[0] for module in ignored if leaf(module) in family.ignored_together}
    return ignored | {f"{parent}.{name}" for parent in parents for name in family.ignored_together}
