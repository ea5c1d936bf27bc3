"""How each engine's class for a family renames the entries of a config's lists. `make engines` learns the rules."""

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

# A target's expression is also held against a layer's class.
VLLM_CLASSES = {f"{kind}ParallelLinear" for kind in ("Row", "Column", "MergedColumn", "QKV")} | {"ReplicatedLinear"}
VLLM_CLASSES |= {"VocabParallelEmbedding", "ParallelLMHead", "FusedMoE", "RoutedExperts", "Attention"}


class Rule(NamedTuple):
    kind: str  # regex, substr, prefix or suffix
    old: str
    new: str


class Renaming(NamedTuple):
    """One of transformers' rules."""

    scopes: Sequence[str]  # it applies to what follows the first of these that begins the name
    pattern: str  # a named group for each alternative
    target: str


class VllmNames(NamedTuple):
    """Of one version, in one format."""

    has_mapper: bool = False
    rules: Sequence[Rule] = ()
    towers: Mapping[str, int] = {}  # built before the text model adds its rules, and so with only this many
    classes: Sequence[str] = ()  # of its layers, beyond the usual ones
    prefixes: Mapping[str, str] = {}  # from what the rules make of a stored name to the layer's own
    fused: Mapping[str, Sequence[str]] = {}  # the layers that hold a Linear of this name, unless that is as usual
    heads: Sequence[str] = ()  # what it asks for, unless that is what the rules make of lm_head. Some have no name.
    skips_routers: bool = False  # it builds them unquantized, listed or not
    unreached: Sequence[str] = ()  # the endings of stored names whose layers no usual entry of an ignore list reaches


def with_values(modules: Iterable[str]) -> set[str]:
    """vLLM asks for v_proj even in a layer that has none, because its keys are its values too, as in Gemma 4."""
    return {name for module in modules for name in (module, re.sub(r"(?<=self_attn\.)k_proj$", "v_proj", module))}


def within_layers(module: str) -> str:
    """From the first number on: what is left of a name when an engine changes its prefix."""
    match = re.search(r"\.\d+\..*", module)
    return match[0] if match else module


def fill_groups(target: str, found: re.Match[str]) -> str:
    """Their numbers count from the alternative that matched."""
    first = found.re.groupindex[str(found.lastgroup)]
    return re.sub(r"\\(\d)", lambda number: found[first + int(number[1])] or "", target)


def apply_renamings(renamings: Iterable[Renaming], name: str) -> str:
    for scopes, pattern, target in renamings:
        scope = next(filter(name.startswith, scopes), None)
        if scope is not None and (found := re.search(pattern, name.removeprefix(scope))):
            name = scope + name.removeprefix(scope).replace(found[0], fill_groups(target, found), 1)
    return name


def map_name(rules: Iterable[Rule], name: str) -> str:
    for kind, old, new in rules:
        if kind == "regex":
            name = re.sub(old, new, name)
        elif kind == "substr" or (kind == "prefix" and name.startswith(old)):
            name = name.replace(old, new, 1)
        elif kind == "suffix" and name.endswith(old):
            name = name.removesuffix(old) + new
    return name


def map_module(rules: Iterable[Rule], module: str) -> str:
    """As its weight is renamed. A rule that ends in a dot can miss the same name in a list."""
    return map_name(rules, f"{module}.weight").removesuffix(".weight")


def map_expression(rules: Iterable[Rule], expression: str) -> str:
    """vLLM 0.36 looks for the same words in an expression's text, where a dot may have a backslash."""
    for kind, old, new in rules:
        words = re.escape(old).replace(r"\.", r"\\?\.")
        places = {"substr": f"({words})", "prefix": rf"^\^?({words})", "suffix": rf"({words})(?:\$|\\[Zz])?\Z"}
        if kind == "prefix" and not old:  # it goes before words, and not before wildcards or itself
            places[kind] = rf"^\^?(?!{re.escape(spell_like(expression, new))})()[a-zA-Z0-9\\]"
        if kind in places and (found := re.search(places[kind], expression)):
            start, end = found.span(1)
            expression = expression[:start] + spell_like(expression[start:end] or expression, new) + expression[end:]
    return expression


def spell_like(sample: str, words: str) -> str:
    return re.escape(words) if "\\" in sample else words
