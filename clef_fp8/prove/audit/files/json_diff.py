"""How two JSON documents differ."""

import json
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from clef_fp8.base.jsonfile import Json, without_conflicts

ABSENT = object()


def spell(value: Any) -> str:
    return "absent" if value is ABSENT else json.dumps(value, ensure_ascii=False, sort_keys=True)


def look_up(document: Any, path: Sequence[str]) -> Any:
    for key in path:
        document = document.get(key, ABSENT) if isinstance(document, dict) else ABSENT
    return document


class Change(NamedTuple):
    path: tuple[str, ...]
    before: Any
    after: Any

    def __str__(self) -> str:
        key = ".".join(self.path) or "it"
        before, after = (text if len(text) <= 60 else f"{text[:59]}…" for text in map(spell, self[1:]))
        return f"{key} is changed" if before == after else f"{key} is {after}, and in the original {before}"


def list_changes(before: Any, after: Any, path: tuple[str, ...] = (), *, by_key: bool = False) -> Iterator[Change]:
    """Values are compared as text: to Python 256.0 is 256 and 1 is True, but not to a loader.

    With `by_key`, a new object is a change for each of its keys.
    """
    if by_key and after and isinstance(after, dict) and (before is ABSENT or before is None):
        before = {}
    if spell(before) == spell(after):
        return
    if isinstance(before, dict) and isinstance(after, dict):
        for key in sorted(before.keys() | after.keys()):
            yield from list_changes(before.get(key, ABSENT), after.get(key, ABSENT), (*path, key), by_key=by_key)
    else:
        yield Change(path, before, after)


def list_dropped(written: Any, kept: Any) -> Iterator[str]:
    """The keys that a parser passed over, at any depth, each with its value."""
    if isinstance(written, dict) and isinstance(kept, dict):
        yield from (f"{key} is {spell(written[key])}" for key in written.keys() - kept.keys())
        for key in written.keys() & kept.keys():
            yield from list_dropped(written[key], kept[key])
    elif isinstance(written, list) and isinstance(kept, list):
        for pair in zip(written, kept, strict=False):
            yield from list_dropped(*pair)


def find_layers_ropes(config: Json) -> Json:
    """As they are loaded: under either name, and without the plain keys that may stand beside them."""
    ropes = config.get("rope_scaling") or config.get("rope_parameters")
    return {key: rope for key, rope in ropes.items() if isinstance(rope, dict)} if isinstance(ropes, dict) else {}


def list_reordered(before: Any, after: Any, path: tuple[str, ...] = ()) -> Iterator[str]:
    """Tables, that is objects of objects, whose entries are in another order."""
    if isinstance(before, dict) and isinstance(after, dict):
        old, new = ([key for key in each if key in before and key in after] for each in (before, after))
        if path and old != new and all(isinstance(before[key], dict) for key in old):
            yield ".".join(path)
        if ropes := find_layers_ropes(before):
            yield from list_reordered(ropes, find_layers_ropes(after), (*path, "rope_parameters"))
        for key in old:
            yield from list_reordered(before[key], after[key], (*path, key))


def compare_texts(
    before: bytes, after: bytes, *, in_order: bool = True, excuses: Callable[[Change], bool] = lambda change: False
) -> list[str]:
    """Of files whose meaning is not known. A reader may then go by the order of their keys."""
    try:
        old, new = (json.loads(text, object_pairs_hook=without_conflicts) for text in (before, after))
        changes = [str(change) for change in list_changes(old, new) if not excuses(change)]
        return changes or (["its keys are in another order"] if in_order and json.dumps(old) != json.dumps(new) else [])
    except (ValueError, RecursionError):
        return ["not the original's"]
