"""All that convert-weights knows of a family of models, as one value."""

import re
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal, NamedTuple

from clef_fp8.base.options import Options
from clef_fp8.base.warnings import CopyWarning
from clef_fp8.checkpoint.quantization import COMPRESSED, FP8
from clef_fp8.checkpoint.tensors import Tensor, leaf, with_wildcards
from clef_fp8.families.mappers import Renaming, VllmNames, with_values
from clef_fp8.families.modules import ModuleRules


class Stacks(NamedTuple):
    """How a release stores a layer's experts in two tensors, with gate as the first half of the first; or in three."""

    gate_up: str = "experts.gate_up_proj"
    down: str = "experts.down_proj"
    transposed: bool = False  # as [experts, in, out]
    up: str | None = None  # the third tensor. `gate_up` then holds only gate.
    members: str = "gate_proj up_proj down_proj"  # what vLLM calls the matrices of a single expert


class Limit(NamedTuple):
    """An engine refuses or misreads the family with these options."""

    warning: CopyWarning
    applies: Callable[[Options], bool]
    needs: Literal["quantized experts", "skipped experts"] | None = None  # in the copy, for it to hold


@dataclass(frozen=True, kw_only=True)
class Family(ModuleRules):
    # These sets hold the last parts of modules' names.
    linears: frozenset[str]
    not_linears: frozenset[str] = frozenset()  # a name in neither set is unknown, and skipped unless --include has it
    stored_fused: frozenset[str]  # several Linears in one tensor
    may_end_ragged: frozenset[str]  # last in its fused layer, so that it may end in a partial block of rows
    ignored_together: frozenset[str] = frozenset()  # fused, as far as --ignore and `joined_groups` go
    joined: Sequence[Sequence[str]] = ()  # vLLM builds one of these apart, and fuses it if it is quantized as they are
    reordered_rows: frozenset[str] = frozenset()  # vLLM moves these Linears' rows, but not their blocks' scales

    task_heads: re.Pattern[str]
    calibrated_scales: re.Pattern[str]  # of activations and the KV cache. They go with a source's quantization.
    skipped: Mapping[str, str] = field(default_factory=dict)  # the reason for the modules that each expression finds
    tied_heads: frozenset[str] = frozenset()  # Linears that leave no trace in a checkpoint, besides lm_head
    ties_by_default: bool = False  # if the config does not say
    needs_stored_head: bool = False  # an engine's class ties none, whatever the config says
    ends_in_linear: bool = False  # its last layer does, with no norm after it
    spellings: frozenset[str] = frozenset()  # the prefixes and classes in which its layers were tried
    module_kinds: frozenset[str] = frozenset()  # that its miniatures have, as `doubts.name_kind` names them
    biases_apart: frozenset[str] = frozenset()  # of those, the Linears whose bias vLLM's class adds by itself
    # Learned replacements of names' prefixes, made after the substitutions: a table for each version that differs.
    transformers_prefixes: Sequence[Mapping[str, str]] = ()
    vllm_prefixes: Sequence[Mapping[str, str]] = ()
    saved_as: Mapping[str, str] = field(default_factory=dict)  # if a release lacks the prefix that its class adds
    renamings: Mapping[str, Sequence[Renaming]] = field(default_factory=dict)  # by the version of transformers
    unstored_modules: Sequence[str] = ()  # transformers' Linears and embeddings to which no stored name leads
    names_kept_in: Sequence[str] = ()  # the versions of transformers to which no table applies
    vllm_versions: Sequence[str] = ()  # that were tried
    own_config_in: Sequence[str] = ()  # the versions of vLLM that do not read its config with transformers' class
    vllm_layers: Mapping[str, VllmNames] = field(default_factory=dict)  # by version, or by version and format
    renamed_only_as_text: bool = False  # `transformers_names` apply only when it is loaded as a text model
    own_routers: Sequence[str] = ()  # the kinds of module that have a class of their own in transformers, not Linear

    stacks: Stacks = field(default_factory=Stacks)
    reads_only_stacks: bool = False  # said of transformers
    unstacks_compressed: bool = False  # in the compressed-tensors format, transformers reads only single experts
    more_config: Mapping[str, str] = field(default_factory=dict)  # keys for the config.json of a quantized copy
    limits: tuple[Limit, ...] = ()
    preference: tuple[Options, str] | None = None  # what to choose when the user names nothing, and why

    @cached_property
    def joined_groups(self) -> tuple[tuple[str, ...], ...]:
        """Those members of a group that are quantized need one scheme, one global scale and one input scale."""
        return merge_groups(filter(None, [*self.fused, sorted(self.ignored_together), *self.joined]))

    @cached_property
    def joined_names(self) -> dict[str, str]:
        return {member: "/".join(group) for group in self.joined_groups for member in group}

    def joined_group(self, module: str) -> str:
        """As `fused_group`, for quantized modules."""
        parent, name = split_member(module, self.joined_names)
        is_joined = name in self.joined_names and ".experts." not in module
        return f"{parent}.{self.joined_names[name]}" if is_joined else self.fused_group(module)

    def in_transformers(self, modules: Iterable[str]) -> set[str]:
        """A table that leaves a name as it is, where another does not, was learned from a miniature without it."""
        names = set()
        for module in super().in_transformers(modules):
            names |= {rename_prefix(module, table) for table in self.transformers_prefixes} - {module} or {module}
        return names

    def in_vllm(self, modules: Iterable[str], all_names: Iterable[str]) -> set[str]:
        names = super().in_vllm(modules, all_names)
        return {rename_prefix(name, table) for name in names for table in self.vllm_prefixes} or names

    def with_engine_names(self, linears: set[str], skipped: Sequence[Tensor], every: Sequence[Tensor] = ()) -> set[str]:
        return super().with_engine_names(with_values(linears), skipped, every)

    def find_vllm_names(self, version: str, method: str | None) -> VllmNames:
        usual = self.vllm_layers.get(version, VllmNames())
        return usual if method == COMPRESSED else self.vllm_layers.get(f"{version} {FP8}", usual)

    def is_linear(self, module: str) -> bool | None:
        """None if that is not known."""
        name = leaf(module)
        return name not in self.not_linears if name in self.linears or name in self.not_linears else None

    def why_never_quantize(self, module: str) -> str | None:
        """Why an engine would misread this module if it were quantized, whatever the source has."""
        return next((reason for pattern, reason in self.skipped.items() if re.search(pattern, module)), None)

    def may_end_in_partial_block(self, module: str) -> bool:
        """Of rows: where no other Linear's rows follow."""
        is_alone = self.fused_group(module) == module and leaf(module) not in self.stored_fused
        return is_alone or leaf(module) in self.may_end_ragged

    def list_limits(
        self, used: Sequence[Options], *, has_quantized_experts: bool, has_skipped_experts: bool
    ) -> list[CopyWarning]:
        has = {None: True, "quantized experts": has_quantized_experts, "skipped experts": has_skipped_experts}
        return [limit.warning for limit in self.limits if has[limit.needs] and any(map(limit.applies, used))]

    def list_tied_heads(self, tensors: Mapping[str, Tensor]) -> set[str]:
        """Linears whose weight is the embedding's, and so is not stored. A bias with no weight gives most away."""
        heads = set(self.tied_heads)
        for name, tensor in tensors.items():
            module = name.removesuffix(".bias")
            if module != name and len(tensor.shape) == 1 and f"{module}.weight" not in tensors:
                heads.add(f"{module}.decoder" if leaf(module) in {"predictions", "lm_head"} else module)
        return heads


def merge_groups(groups: Iterable[Sequence[str]]) -> tuple[tuple[str, ...], ...]:
    """Groups that share a name become one."""
    merged: list[tuple[str, ...]] = []
    for group in groups:
        overlapping = [each for each in merged if set(each) & set(group)]
        merged = [each for each in merged if each not in overlapping]
        merged.append(tuple(dict.fromkeys(name for each in (*overlapping, group) for name in each)))
    return tuple(merged)


def split_member(module: str, members: Container[str]) -> tuple[str, str]:
    """Into its parent and its name in a group, which may have two parts, as `indexer.index_qk_proj` has."""
    nested = ".".join(module.split(".")[-2:])
    name = nested if nested in members else leaf(module)
    return module.removesuffix(name).removesuffix("."), name


def rename_prefix(module: str, table: Mapping[str, str]) -> str:
    """By the longest prefix that the table has. There, a `*` stands for each number."""
    parts, wildcards = module.split("."), with_wildcards(module).split(".")
    for length in range(len(parts), 0, -1):
        if replacement := table.get(".".join(wildcards[:length])):
            numbers = (part for part, wildcard in zip(parts, wildcards, strict=True) if wildcard == "*")
            prefix = [next(numbers) if part == "*" else part for part in replacement.split(".")]
            return ".".join(prefix + parts[length:])
    return module
