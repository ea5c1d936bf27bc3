"""What a model's modules are, by their names, and what each engine calls them."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any, Self, TypeVar

from clef_fp8.base.jsonfile import Json
from clef_fp8.checkpoint.tensors import Tensor, is_expert_stack, natural_key


@dataclass(frozen=True, kw_only=True)
class ModuleRules:
    """The part of a family that the recipe needs too."""

    embeddings: re.Pattern[str]
    linear_embeddings: re.Pattern[str]  # Linears, despite their names
    always_skipped: re.Pattern[str]  # each group's name is the reason that is reported
    fused: tuple[tuple[str, ...], ...]  # engines run each group as one matrix, so it is quantized whole or not at all
    module_order: str  # in which transformers declares modules, and so llm-compressor lists them
    replicated: re.Pattern[str]  # whole on every GPU
    row_parallel: re.Pattern[str]  # cut between its columns. Any other weight is cut between its rows.
    # Substitutions, made one after another, from the checkpoint's names to the engine's.
    transformers_names: Mapping[str, str] = field(default_factory=dict)
    vllm_names: Mapping[str, str] = field(default_factory=dict)  # only what the mapper of vLLM's class leaves undone
    numbers_mixers_last: bool = False  # vLLM numbers its Mamba mixers on from the last layer
    renamed_otherwise: bool = False  # transformers renames its modules in more ways than are worth a table
    lists_engine_names: bool = True

    def extended(self, **more: Any) -> Self:
        """Sets and mappings are added to. Any other field is replaced."""
        joined = {key: getattr(self, key) | value for key, value in more.items() if isinstance(value, set | dict)}
        return replace(self, **more | joined)

    @cached_property
    def group_names(self) -> dict[str, str]:
        return {member: "/".join(group) for group in self.fused for member in group}

    def fused_group(self, module: str) -> str:
        """A name that the modules of one fused layer share. The experts of a layer are fused too."""
        layer, found, _ = module.partition(".experts.")
        if found:
            return f"{layer}.experts"
        parent, _, name = module.rpartition(".")
        return f"{parent}.{self.group_names[name]}" if name in self.group_names else module

    def in_transformers(self, modules: Iterable[str]) -> set[str]:
        return rename(modules, self.transformers_names)

    def in_vllm(self, modules: Iterable[str], all_names: Iterable[str]) -> set[str]:
        modules = rename(modules, self.vllm_names)
        if not self.numbers_mixers_last:
            return modules
        layers = len({match[0] for name in all_names if (match := re.search(r"layers\.\d+", name))})
        return {re.sub(r"layers\.(\d+)\.mamba", lambda found: f"{layers + int(found[1])}.mixer", m) for m in modules}

    def list_linears(self, skipped: Iterable[Tensor]) -> set[str]:
        """Engines take any Linear outside the ignore list as quantized, so what may be one is listed."""
        matrices = (tensor.module for tensor in skipped if len(tensor.shape) == 2 and tensor.is_weight)
        linears = {module for module in matrices if not self.embeddings.search(module)}
        return self.with_expert_names(linears) | {"lm_head"}

    def with_expert_names(self, linears: set[str]) -> set[str]:
        """vLLM looks up w1, w2 and w3 experts under other names, and MiniMax's under another parent too."""
        experts = {module.removesuffix(".w1") for module in linears if module.endswith(".experts.0.w1")}
        experts |= {expert.replace(".block_sparse_moe.", ".mlp.") for expert in experts}
        return {*linears, *(f"{each}.{name}_proj" for each in experts for name in ("gate", "up", "down"))}

    def with_engine_names(self, linears: set[str], skipped: Sequence[Tensor], every: Sequence[Tensor] = ()) -> set[str]:
        """These Linears and experts, under every name by which an engine asks for them. It counts `every` layer."""
        if not self.lists_engine_names:
            return linears
        layers = {module.partition(".experts.")[0] for module in linears if ".experts." in module}
        layers |= {each.module.rpartition(".")[0].removesuffix(".experts") for each in filter(is_expert_stack, skipped)}
        # transformers asks for a layer's experts as a whole, and vLLM for three matrices of the first.
        members = ("", ".0.gate_proj", ".0.up_proj", ".0.down_proj")
        names = linears | {f"{layer}.experts{member}" for layer in layers for member in members}
        names |= {each.module for each in skipped if len(each.shape) == 2 and self.linear_embeddings.search(each.name)}
        return names | self.in_transformers(names) | self.in_vllm(names, (tensor.name for tensor in every or skipped))

    def in_module_order(self, modules: Iterable[str]) -> list[str]:
        ranks = {name: rank for rank, name in enumerate(self.module_order.split())}
        return sorted(modules, key=lambda module: (natural_key(module, ranks), module))

    def allows_split(self, module: str, shape: Sequence[int], block: Sequence[int], config: Json, gpus: int) -> bool:
        """Tensor parallelism cannot cut a block in two."""
        rows, columns = shape
        heads, key_heads = config.get("num_attention_heads"), config.get("num_key_value_heads")
        if gpus == 1 or self.replicated.search(module):
            return True
        if self.row_parallel.search(module):
            return columns % (gpus * block[1]) == 0
        if module.endswith(".in_proj"):  # Mamba's ends in one row a head, and each GPU takes a few of those
            return False
        if type(heads) is int and type(key_heads) is int and min(heads, key_heads) > 0:
            if module.endswith(".qkv_proj"):  # its keys are its narrowest part
                rows = rows * key_heads // (heads + 2 * key_heads)
            if module.endswith((".k_proj", ".v_proj", ".qkv_proj")):  # beyond this, each GPU repeats one head
                gpus = min(gpus, key_heads)
        return rows % (gpus * block[0]) == 0


def rename(modules: Iterable[str], substitutions: Mapping[str, str]) -> set[str]:
    for pattern, replacement in substitutions.items():
        modules = [re.sub(pattern, replacement, module) for module in modules]
    return set(modules)


Row = TypeVar("Row")


def find_row(table: Mapping[str, Row], config: Json, default: Row) -> Row:
    """Each key of the table lists values of `model_type`."""
    return next((row for model_types, row in table.items() if config.get("model_type") in model_types.split()), default)


def list_gpus(modules: ModuleRules, weights: Sequence[Tensor], block: Sequence[int], config: Json) -> str:
    """The tensor-parallel sizes that the blocks allow, of the powers of two up to 16."""
    text_config = config["text_config"] if isinstance(config.get("text_config"), dict) else config
    kinds = {(re.sub(r"\.\d+\.", ".0.", weight.module), weight.shape) for weight in weights}

    def list_sizes(kinds: set[tuple[str, tuple[int, ...]]]) -> str:
        allows = partial(modules.allows_split, block=block, config=text_config)
        return ", ".join(str(n) for n in (1, 2, 4, 8, 16) if all(allows(*kind, gpus=n) for kind in kinds))

    sizes, without_experts = list_sizes(kinds), list_sizes({kind for kind in kinds if ".experts." not in kind[0]})
    return sizes if without_experts == sizes else f"{sizes} ({without_experts} with expert parallelism)"
