"""Where a copy's choice of modules goes beyond what `make engines` tried, or against what it found."""

import re
from collections.abc import Collection, Iterable, Iterator
from dataclasses import replace

from clef_fp8.base.jsonfile import Json
from clef_fp8.base.warnings import (
    BIASES_REORDERED,
    CANNOT_BE_SKIPPED,
    MODULES_UNTRIED,
    NEVER_QUANTIZED,
    PREFIX_UNTRIED,
    TAKEN_FOR_ANOTHER,
    CopyWarning,
)
from clef_fp8.checkpoint.source import Source
from clef_fp8.checkpoint.tensors import leaf, with_wildcards
from clef_fp8.families.family import Family, rename_prefix
from clef_fp8.families.learned import NEVER_IN_VLLM
from clef_fp8.families.shared_cache import warn_of_lone_queries


def pick_examples(modules: Iterable[str]) -> list[str]:
    return list({with_wildcards(module): module for module in sorted(modules, reverse=True)}.values())


def list_prefixes(modules: Iterable[str], config: Json) -> dict[str, str]:
    """What stands before the layers' numbers, each with an example. Each class of a family has names of its own."""
    classes = config.get("architectures")
    note = f" in {' and '.join(map(str, classes))}" if classes and isinstance(classes, list) else ""
    return {match[1] + note: module for module in modules if (match := re.match(r"(.*?)\.\d+\.", module))}


def list_untried_prefixes(family: Family, source: Source, quantized: Iterable[str]) -> Iterator[str]:
    """Engines add or strip a class's own prefix as they load the weights, and leave the config's lists be."""
    tried = family.spellings | {each.partition(" in ")[0] for each in family.spellings}  # a config may name no class
    for prefix, module in list_prefixes(quantized, source.config).items() if tried else ():
        is_stripped = source.is_sentence_transformer and prefix.startswith("model.")
        renamed = list_prefixes(family.in_transformers([module]), source.config)
        if is_stripped or tried.isdisjoint([prefix, *renamed]):
            yield prefix


def name_kind(module: str) -> str:
    """What is left of a name in any layer, and under any prefix."""
    if ".experts." in f"{module}.":
        return "experts"
    return with_wildcards(module).partition("*.")[2] or leaf(module)


def list_untried_modules(family: Family, quantized: Iterable[str], skipped: Iterable[str]) -> Iterator[str]:
    """Engines build some layers by rules of their own, which show only in a miniature that has them."""

    def is_new(module: str) -> bool:
        return bool(family.module_kinds) and name_kind(module) not in family.module_kinds

    def is_never_chosen(module: str) -> bool:
        return bool(family.why_never_quantize(module) or family.always_skipped.search(module))

    yield from (module for module in quantized if is_never_chosen(module) or is_new(module))
    linears = (module for module in skipped if family.is_linear(module) and not family.task_heads.search(module))
    yield from (module for module in linears if is_new(module) and not is_never_chosen(module))


def warn_of_mistaken(
    family: Family, method: str | None, quantized: Collection[str], skipped: Collection[str]
) -> Iterator[CopyWarning]:
    """Bamba's class asks the ignore list for `up_proj` by the name of `down_proj`."""
    is_quantized = dict.fromkeys(skipped, False) | dict.fromkeys(quantized, True)
    for version in family.vllm_versions:
        if not (prefixes := family.find_vllm_names(version, method).prefixes):
            continue
        mistaken = []
        for module in is_quantized:
            asked = rename_prefix(module, prefixes)
            if asked in is_quantized and is_quantized[asked] != is_quantized[module]:
                mistaken.append(module)
        if mistaken:
            yield replace(TAKEN_FOR_ANOTHER, versions=[version]).about(pick_examples(mistaken))


def list_doubts(
    family: Family, source: Source, method: str | None, quantized: Collection[str], skipped: Collection[str]
) -> Iterator[CopyWarning]:
    yield from warn_of_lone_queries(source.config, [*quantized, *skipped])
    yield from warn_of_mistaken(family, method, quantized, skipped)
    apart = (module for module in quantized if family.biases_apart and name_kind(module) in family.biases_apart)
    if biased := [module for module in apart if f"{module}.bias" in source.tensors]:
        yield BIASES_REORDERED.about(pick_examples(biased))
    quantized, skipped = pick_examples(quantized), pick_examples(skipped)  # the first layer's stand for all
    if prefixes := list(list_untried_prefixes(family, source, quantized)):
        yield PREFIX_UNTRIED.about(prefixes)
    if never := {module for module in quantized if family.why_never_quantize(module) == NEVER_IN_VLLM}:
        yield NEVER_QUANTIZED.about(never)
    if untried := set(list_untried_modules(family, quantized, skipped)) - never:
        yield MODULES_UNTRIED.about(untried)

    for version in family.vllm_versions:
        endings = tuple(family.find_vllm_names(version, method).unreached)
        if stuck := [module for module in skipped if with_wildcards(module).endswith(endings)]:
            yield replace(CANNOT_BE_SKIPPED, versions=[version]).about(stuck)
