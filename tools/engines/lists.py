"""Other spellings of a copy's ignore list and targets. No engine may misread one that the audit accepts.

The audit is pushed both ways: a list gets every entry that it finds harmless, and then loses all that it can spare.
"""

import json
import os
import random
import re
import shutil
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path
from unittest import mock

from safetensors.torch import load_file, save_file

import clef_fp8
from clef_fp8.checkpoint.store import Folder
from clef_fp8.checkpoint.tensors import leaf
from clef_fp8.families.table import family_of
from clef_fp8.prove.audit.config.declarations import check_declarations
from clef_fp8.prove.audit.layout import read_layout
from clef_fp8.prove.audit.sides import open_copy_side
from tools.engines.jobs import Json, is_error
from tools.engines.learn import read_answers
from tools.engines.trials import is_warned_of

Entries = Sequence[str]
ENTRIES, SHORTEST_LISTS = 250, 2
EXPRESSIONS = "{name}", "re:{start}.*", "re:^{start}", "re:.*{end}$", "re:.*{word}.*", "re:{name}$"
MODELOPT = {"quant_method": "modelopt", "quant_algo": "FP8_PER_CHANNEL_PER_TOKEN"}
# The scheme, the shapes of an entry, and the config with such a list.
KINDS: dict[str, tuple[str, Entries, Callable[[Json, Entries], Json]]] = {
    "ignore": ("fp8-channel", EXPRESSIONS, lambda config, entries: config | {"ignore": entries}),
    "targets": (
        "fp8-channel",
        EXPRESSIONS,
        lambda config, entries: (
            config
            | {"ignore": [], "config_groups": {"group_0": config["config_groups"]["group_0"] | {"targets": entries}}}
        ),
    ),
    "fp8": (
        "fp8-block",
        ("{name}", "{start}", "{start}.*", "{end}", "{word}", "{name}.bias"),
        lambda config, entries: config | dict.fromkeys(("modules_to_not_convert", "ignored_layers"), entries),
    ),
    "modelopt": (
        "fp8-channel",
        ("{name}", "{start}*", "*{end}", "*{word}*", "{word}"),
        lambda _, entries: MODELOPT | {"ignore": entries},
    ),
}


def list_names(folder: Path) -> set[str]:
    """Stored ones, the engines' own, and those that vLLM would rename to one of them."""
    modules = [module for answer in read_answers([folder], "transformers") for module in answer["modules"]]
    layers = [
        layer for answer in read_answers([folder], "vllm") for each in answer["layers"].values() for layer in each
    ]
    names = {name.removesuffix(".weight") for each in (*modules, *layers) for name in each["stored"]}
    names |= {each["name"] for each in (*modules, *layers) if "name" in each}
    rules = {(old, new) for layer in layers for kind, old, new in layer.get("rules", ()) if kind != "regex" and new}
    return names | {name.replace(new, old, 1) for name in names for old, new in rules} | {"lm_head"}


def draw_entries(names: Iterable[str], shapes: Entries, chance: random.Random) -> set[str]:
    entries, names = set(), sorted(names)
    for _ in range(ENTRIES):
        parts, shape = chance.choice(names).split("."), chance.choice(shapes)
        cut, dot = chance.randrange(len(parts)), chance.choice([".", r"\."]) if "re:" in shape else "."
        pieces = {"name": parts, "start": parts[: cut + 1], "end": parts[cut:], "word": [parts[cut]]}
        entries.add(shape.format(**{key: dot.join(each) for key, each in pieces.items()}))
    return entries


def take_most(entries: Entries, is_accepted: Callable[[list[str]], bool], taken: Entries = ()) -> list[str]:
    """As many as are accepted together, found by halving."""
    if is_accepted([*taken, *entries]):
        return [*taken, *entries]
    if len(entries) <= 1:
        return list(taken)
    half = len(entries) // 2
    return take_most(entries[half:], is_accepted, take_most(entries[:half], is_accepted, taken))


def respell(
    kind: str, copy: Path, original: Path, names: set[str], chance: random.Random
) -> Iterator[tuple[Json, str]]:
    """Configs that the audit accepts, each with a name."""
    _, shapes, with_entries = KINDS[kind]
    config = json.loads((copy / "config.json").read_bytes())
    own, family = config["quantization_config"], family_of(config)
    side, source = (open_copy_side(Folder(each), 1, sampling=False) for each in (copy, original))
    quantized = sorted(each.weight.module for each in read_layout(side.source, source.source).quantized.values())
    start = own.get("ignore") or own["modules_to_not_convert"]
    if kind == "targets":
        start = sorted(family.with_engine_names(family.with_expert_names(set(quantized)), ()))
    side.source.config["quantization_config"] = with_entries(own, start)
    layout = read_layout(side.source, source.source)

    def is_accepted(entries: list[str]) -> bool:
        side.source.config["quantization_config"] = with_entries(own, entries)
        try:
            return not any(check_declarations(side, family, layout)[1].values())
        except clef_fp8.ConversionError:  # an entry is no valid expression
            return False

    if not is_accepted(start):
        return
    yield config | {"quantization_config": with_entries(own, start)}, "base"
    longest = take_most(sorted(draw_entries(names, shapes, chance).difference(start)), is_accepted, start)
    yield config | {"quantization_config": with_entries(own, longest)}, "longest"

    def without(spared: Entries) -> list[str]:
        return sorted(set(longest).difference(spared))

    for number in range(SHORTEST_LISTS):
        order = sorted(chance.sample(longest, len(longest)), key=lambda entry: number == 0 and entry not in start)
        spared = take_most(order, lambda spared: is_accepted(without(spared)))
        yield config | {"quantization_config": with_entries(own, without(spared))}, f"shortest{number}"


def match_here(expressions: Entries, names: Iterable[str]) -> list[list[str]]:
    """These are known to end, and a process for each would take hours."""
    return [list(filter(re.compile(expression).match, names)) for expression in expressions]


@mock.patch("clef_fp8.checkpoint.patterns.match_apart", match_here)
def make_respelled(folder: Path, place: Path, seed: int = 0) -> None:
    """`place` becomes a family's folder that the engines can try. They must have been asked about `folder`."""
    chance, original, names = random.Random(f"{folder.name} {seed}"), folder / "original", list_names(folder)
    (place / "copies").mkdir(parents=True)
    for name in ("original", "built.json"):
        (place / name).symlink_to(folder / name)
    words = sorted({"experts" if ".experts" in name else leaf(name) for name in names if re.search(r"\.\d", name)})
    for kind, (scheme, _, _) in KINDS.items():
        convert = partial(clef_fp8.convert, original, place / kind, scheme=scheme)
        for word in chance.sample(words, min(len(words), 5)):
            try:
                convert(ignore=[rf"re:.*\.{word}($|\.)"])
            except clef_fp8.ConversionError:
                continue
            for shard in (place / kind).glob("*.safetensors") if kind == "modelopt" else ():
                tensors = load_file(shard).items()
                save_file({name: each.squeeze(1) if "weight_scale" in name else each for name, each in tensors}, shard)
            for config, name in respell(kind, place / kind, original, names, chance):
                copy = shutil.copytree(place / kind, place / "copies" / f"{kind}-{name}", copy_function=os.link)
                (copy / "config.json").unlink()
                (copy / "config.json").write_text(json.dumps(config))
            break


def list_misread(place: Path, *, loudly: bool = False) -> Iterator[str]:
    """Copies that an engine loads with wrong weights, or else those that it refuses. Not those with a warning of it."""
    for report in sorted(place.glob("try-*.json")):
        (_, engine, version), cells = report.stem.split("-"), json.loads(report.read_bytes()).get("cells", {})
        for name, cell in cells.items():
            if loudly and cells[f"{name.partition('-')[0]}-base"]["faults"]:
                continue  # it refuses the format, and not the list
            for fault in cell["faults"][:1]:
                if is_error(fault) != loudly:
                    continue
                verdict = clef_fp8.verify(place / "copies" / name, src=place / "original", allow_faithful=True)
                if not is_warned_of(fault, engine, version, verdict.warnings):
                    yield f"{place.parent.name}, {name}, {report.stem}: {fault}"
