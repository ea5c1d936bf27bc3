"""From what the engines said of a family's miniatures to its row in clef_fp8/families/learned.json."""

import json
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from clef_fp8.base.warnings import TRANSFORMERS, VERSIONS, VLLM
from clef_fp8.checkpoint.quantization import COMPRESSED, FP8
from clef_fp8.checkpoint.tensors import leaf, with_wildcards
from clef_fp8.families.doubts import list_prefixes, name_kind
from clef_fp8.families.family import Stacks, merge_groups, rename_prefix
from clef_fp8.families.heads import is_embedding
from clef_fp8.families.learned import NEVER_IN_VLLM, list_parts
from clef_fp8.families.mappers import VLLM_CLASSES, Rule, map_module, map_name
from clef_fp8.families.modules import rename
from clef_fp8.families.table import IN_EVERY_ENGINE, ORDINARY
from clef_fp8.formats.targeting import FUSED_NAMES
from clef_fp8.prove.audit.config.modules import ROUTER
from tools.engines.jobs import Json, read_report

TOWER = "vision or audio tower"
NARROWEST_LINEAR = 128  # any narrower is a gate or a low rank, which GPU kernels refuse and which saves nothing


def read_answers(folders: Iterable[Path], engine: str, version: str = "*") -> list[Json]:
    paths = (path for each in folders for path in sorted(each.glob(f"ask-{engine}-{version}.json")))
    reports = (json.loads(path.read_bytes()) for path in paths)
    return [report for report in reports if "error" not in report]


def is_candidate(module: str) -> bool:
    """Whether anything but the family's row could keep it from being quantized."""
    others = ORDINARY.embeddings, ORDINARY.always_skipped, ORDINARY.task_heads
    return ".experts" not in module and not any(pattern.search(module) for pattern in others)


def learn_prefixes(pairs: Iterable[tuple[str, str]]) -> dict[str, str]:
    """The shortest prefixes whose replacement, the longest first, gives each stored name its new one."""
    usable = ((old, new) for old, new in pairs if new and numbers_in(old) == numbers_in(new))
    names = {with_wildcards(old): with_wildcards(new) for old, new in usable}
    table: dict[str, str] = {}
    while wrong := [name for name in sorted(names) if rename_prefix(name, table) != names[name]]:
        old, new = wrong[0].split("."), names[wrong[0]].split(".")
        for common in reversed(range(min(len(old), len(new)))):
            prefix, replacement = ".".join(old[: len(old) - common]), ".".join(new[: len(new) - common])
            if prefix not in table and rename_prefix(wrong[0], table | {prefix: replacement}) == names[wrong[0]]:
                break
        table[prefix] = replacement
    return dict(sorted(table.items()))


def numbers_in(name: str) -> list[str]:
    return re.findall(r"(?<=\.)\d+(?=\.)", name)


def learn_names(answers: Iterable[Sequence[tuple[str, str]]]) -> list[dict[str, str]]:
    """A table for each version or format that differs, and more where a loader splits a weight into several."""
    tables = []
    for pairs in answers:
        names = defaultdict(list)
        for stored, name in pairs:
            [plain] = rename([stored], IN_EVERY_ENGINE)
            names[plain].append(plain if name == stored else name)
        for index in range(max(map(len, names.values()), default=0)):
            table = learn_prefixes((stored, each[min(index, len(each) - 1)]) for stored, each in names.items())
            if table and table not in tables:
                tables.append(table)
    return tables


def list_matrices(answer: Json) -> Iterator[tuple[str, Json, Sequence[int]]]:
    """Each stored module that has a matrix for a weight, the module of transformers that holds it, and its shape."""
    embeddings = {name for module in answer["modules"] if "Embed" in module["class"] for name in module["stored"]}
    for module in answer["modules"]:
        for name in set(module["stored"]) - embeddings:
            if name.endswith(".weight") and len(shape := answer["shapes"][name]) == 2 and ".experts." not in name:
                yield name.removesuffix(".weight"), module, shape


def learn_transformers_names(answers: Iterable[Json]) -> list[dict[str, str]]:
    return learn_names(
        [(name, module["name"]) for name, module, _ in list_matrices(answer) if module["class"] == "Linear"]
        for answer in answers
    )


def learn_renamings(folders: Sequence[Path]) -> dict[str, Any]:
    """By the versions that have the same. One that lacks the family is taken to be as the other."""
    found = {}
    for version in VERSIONS[TRANSFORMERS]:
        answers = read_answers(folders, "transformers", version) or read_answers(folders, "transformers")
        if (each := [answer["renamings"] for answer in answers]) and None not in each:
            found[version] = max(each, key=len)
    return {" ".join(version for version in found if found[version] == each): each for each in found.values()}


def list_unstored(answer: Json, tables: Sequence[Mapping[str, str]]) -> Iterator[str]:
    """Such as a tied embedding, or a Linear that is stored under no name ending in `.weight`."""
    stored = rename((name.removesuffix(".weight") for name in answer["shapes"]), IN_EVERY_ENGINE)
    reached = {rename_prefix(name, table) for name in stored for table in (*tables, {})}
    yield from (with_wildcards(name) for name in answer["matrices"] if name not in reached and name != "lm_head")


def list_vllm_names(layers: Sequence[Json]) -> Iterator[tuple[str, str]]:
    """Not another layer's name, as Bamba's class asks for: transformers would then take that layer for skipped."""
    stored = {name for layer in layers for name in layer["stored"]}
    for layer in layers:
        if layer["listed_as"] and not stored.difference(layer["stored"]).intersection(layer["listed_as"]):
            yield from zip(layer["stored"], layer["listed_as"], strict=True)


def learn_layer_names(every: Sequence[Json]) -> Json:
    """The fields of `VllmNames`, for one version and format."""
    layers, heads = [each for each in every if "name" in each], {each["head"] for each in every if "head" in each}
    longest: Sequence[Any] = max((layer["rules"] for layer in layers), key=len, default=[])
    rules, pairs, fused = [Rule(*rule) for rule in longest], [], defaultdict(set)
    for layer in layers:
        stored, parent = layer["stored"], layer["name"].rpartition(".")[0]
        for module, listed in zip(stored, layer["listed_as"] or [layer["name"]] * len(stored), strict=True):
            name = f"{parent}.{leaf(map_name(rules, listed))}" if len(stored) > 1 else layer["name"]
            pairs.append((map_module(rules, module), name))
            fused[leaf(name)].add(leaf(layer["name"]))
    # A layer with no name is reached only by an empty entry. Experts have a trial of their own.
    unreached = {name for it in layers if not (it["listed_as"] and it["name"]) for name in it["stored"]}
    routers = [it for it in every if any(map(ROUTER.search, it["stored"]))]
    names = {
        "has_mapper": any(layer["has_mapper"] for layer in layers),
        "rules": rules,
        "towers": {it["name"].partition(".")[0]: len(it["rules"]) for it in layers if len(it["rules"]) < len(rules)},
        "classes": sorted({layer["class"] for layer in layers} - VLLM_CLASSES),
        "prefixes": learn_prefixes(pairs),
        "fused": {name: sorted(fused[name]) for name in sorted(fused) if fused[name] != {FUSED_NAMES.get(name, name)}},
        "heads": sorted(heads - {map_module(rules, "lm_head")}),
        "skips_routers": bool(routers) and not any(it["is_quantizable"] for it in routers),
        "unreached": sorted({from_layer_on(name) for name in unreached if leaf(name) != "experts"}),
    }
    return {key: value for key, value in names.items() if value}


def learn_vllm_names(folders: Sequence[Path]) -> Iterator[tuple[str, Json]]:
    """By version. The fp8 format has an entry only where it differs."""
    for version in VERSIONS[VLLM]:
        answers = read_answers(folders, "vllm", version)
        usual, in_fp8 = (
            [layer for answer in answers for layer in answer["layers"].get(method, ())] for method in (COMPRESSED, FP8)
        )
        if names := learn_layer_names(usual or in_fp8):
            yield version, names
        if in_fp8 and (other_names := learn_layer_names(in_fp8)) != names:
            yield f"{version} {FP8}", other_names


def list_tied_heads(answer: Json) -> Iterator[str]:
    embeddings = {name for module in answer["modules"] if "Embed" in module["class"] for name in module["stored"]}
    for module in answer["modules"]:
        may_be_tied = (
            embeddings.intersection(module["stored"]) or leaf(module["name"]) == "lm_head" or module["is_head"]
        )
        if module["class"] == "Linear" and may_be_tied and module["name"] != "lm_head":
            yield module["name"]


def list_odd_embeddings(answer: Json) -> Iterator[str]:
    """Those that no name gives away."""
    stored = (name for module in answer["modules"] if module["class"] == "Embedding" for name in module["stored"])
    modules = (name.removesuffix(".weight") for name in stored)
    yield from (leaf(module) for module in modules if not is_embedding(module))


def learn_stacks(shapes: Mapping[str, Sequence[int]], expert_names: str | None) -> Json | None:
    stacks = {}
    for name, shape in shapes.items():
        if len(shape) == 3 and (match := re.search(r"\.((experts\.)?\w+_(proj|linear))(\.weight)?$", name)):
            stacks[leaf(match[1])] = match[1], shape
    first, down = (
        next((stacks[name] for name in names if name in stacks), None)
        for names in (("gate_up_proj", "input_linear", "gate_proj"), ("down_proj", "output_linear"))
    )
    if not (first and down):
        return None
    is_transposed = "gate_proj" not in stacks and first[1][2] == 2 * down[1][1]
    up = stacks["up_proj"][0] if "up_proj" in stacks else None
    learned = Stacks(first[0], down[0], is_transposed, up, expert_names or Stacks().members)._asdict()
    return {key: value for key, value in learned.items() if value != getattr(Stacks(), key)}


def from_layer_on(module: str) -> str:
    """Releases spell the prefix in many ways."""
    return re.sub(r"^[^*]*(?=\*)", "", with_wildcards(module))


def shorten(skipped: Mapping[str, str], others: Iterable[str]) -> dict[str, str]:
    """From the first layer number on, where that is unambiguous."""
    taken = set(map(from_layer_on, others))
    endings = {name: from_layer_on(name) for name in sorted(skipped)}
    return {with_wildcards(name) if ending in taken else ending: skipped[name] for name, ending in endings.items()}


def list_spellings(folder: Path) -> Iterator[str]:
    """As the miniature is stored, and as transformers has it, since a release may be stored so."""
    config = json.loads((folder / "original" / "config.json").read_bytes())
    for answer in read_answers([folder], "transformers"):
        names = (*answer["shapes"], *(module["name"] for module in answer["modules"]))
        yield from list_prefixes(names, config)


def list_module_kinds(answer: Json) -> Iterator[str]:
    """As they are stored, and as transformers has them."""
    linears = [module["name"] for module in answer["modules"] if module["class"] == "Linear"]
    stored = [name.removesuffix(".weight") for name in answer["shapes"]]
    yield from (name_kind(name) for name in (*linears, *stored) if is_candidate(name) or ".experts" in name)
    yield from ["experts"] * bool(learn_stacks(answer["shapes"], None))


def name_members(modules: Sequence[str]) -> tuple[str, ...]:
    """From the outermost of their parents."""
    parent = min((module.rpartition(".")[0] for module in modules), key=len)
    return tuple(sorted(module.removeprefix(f"{parent}.") for module in modules))


def learn_family(folders: Sequence[Path]) -> Json:
    in_transformers, in_vllm = read_answers(folders, "transformers"), read_answers(folders, "vllm")
    matrices = [matrix for answer in in_transformers for matrix in list_matrices(answer)]
    candidates = [(name, module["class"], shape) for name, module, shape in matrices if is_candidate(name)]
    routers = [(name_kind(name), module["class"]) for name, module, _ in matrices if ROUTER.search(name)]
    not_linears = {leaf(name) for name, _, _ in candidates}.union(*map(list_odd_embeddings, in_transformers))
    layer_lists = [layers for answer in in_vllm for layers in answer["layers"].values()]
    layers = [layer for layers in layer_lists for layer in layers]

    linears = {leaf(name) for name, kind, _ in candidates if kind == "Linear" and numbers_in(name)} - ORDINARY.linears
    linears -= {name for name in linears if name.isdigit()}
    skipped = {}
    for name, kind, shape in candidates:
        if leaf(name) in linears and min(shape) < NARROWEST_LINEAR:
            skipped[name] = "narrow projection"
        if kind != "Linear" and (numbers_in(name) or leaf(name) in ORDINARY.linears):
            skipped[name] = f"a {kind}, not a Linear"
    known = {name for name, _, _ in candidates if leaf(name) in linears | ORDINARY.linears}
    for layer in layers:
        if not layer["is_quantizable"]:
            skipped = dict.fromkeys(known.intersection(layer["stored"]), NEVER_IN_VLLM) | skipped
    # These keep their prefix, as a release's text model may have layers of the same name.
    towers = sorted(name for name, module, _ in matrices if module["is_beside_text"] and name in known - skipped.keys())

    fused = [each["stored"] for each in layers if len({name.rpartition(".")[0] for name in each["stored"]}) == 1]
    groups = merge_groups(
        [*ORDINARY.fused, *([leaf(name) for name in names] for names in fused if is_candidate(names[0]))]
    )
    # Versions may disagree, and then the newest decides.
    expert_names = next(filter(None, (answer["expert_names"] for answer in reversed(in_vllm))), None)
    stacks = [learn_stacks(answer["shapes"], expert_names) for answer in in_transformers]
    configs = [json.loads((folder / "original" / "config.json").read_bytes()) for folder in folders]
    row = {
        "text_types": sorted({(each.get("text_config") or {}).get("model_type", "") for each in configs} - {""}),
        "parts": sorted({part for config in configs for part in list_parts(config)}),
        "spellings": sorted({prefix for folder in folders for prefix in list_spellings(folder)}),
        "module_kinds": " ".join(sorted({kind for answer in in_transformers for kind in list_module_kinds(answer)})),
        "linears": sorted(linears),
        "not_linears": sorted(
            not_linears - {leaf(name) for name, module, _ in matrices if module["class"] == "Linear"}
        ),
        "own_routers": sorted({name for name, _ in routers} - {name for name, kind in routers if kind == "Linear"}),
        "skipped": shorten(skipped, known - skipped.keys()) | dict.fromkeys(map(with_wildcards, towers), TOWER),
        "fused": sorted(sorted(group) for group in groups if len(group) > 1 and group not in ORDINARY.fused),
        "joined": sorted({name_members(each["joined"]) for each in layers if each.get("joined")}),
        "biases_apart": sorted({name_kind(name) for it in layers if it.get("returns_bias") for name in it["stored"]}),
        "tied_heads": sorted({name for answer in in_transformers for name in list_tied_heads(answer)}),
        "ties_by_default": any(answer["ties_by_default"] for answer in in_transformers),
        "ends_in_linear": any(numbers_in(name) for answer in in_transformers for name in answer["skipped_by_default"]),
        "needs_stored_head": not all(answer["ties_head"] for answer in (*in_transformers, *in_vllm)),
        "stacks": max(filter(None, stacks), key=len, default=None),
        "reads_only_stacks": any(answer["reads_only_stacks"] for answer in in_transformers),
        "saved_as": {old: new for answer in in_transformers for old, new in answer["saved_as"].items()},
        "transformers_prefixes": (renamed := learn_transformers_names(in_transformers)),
        "renamings": learn_renamings(folders),
        "unstored_modules": sorted({name for answer in in_transformers for name in list_unstored(answer, renamed)}),
        "names_kept_in": [
            version
            for version in VERSIONS[TRANSFORMERS]
            if renamed
            and (answers := read_answers(folders, "transformers", version))
            and not learn_transformers_names(answers)
        ],
        "own_config_in": [
            version
            for version in VERSIONS[VLLM]
            if any(read_report(folder, f"ask-vllm-{version}").get("has_own_config") for folder in folders)
        ],
        "vllm_prefixes": learn_names(list(list_vllm_names(layers)) for layers in layer_lists),
        "in_vllm": dict(learn_vllm_names(folders)),
    }
    return {key: value for key, value in row.items() if value}
