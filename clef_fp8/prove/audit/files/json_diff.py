"""How two JSON documents differ."""

import json
from collections.abc import Iterator
from typing import Any, NamedTuple

from clef_fp8.base.jsonfile import Json

ABSENT = object()


def spell(value: Any) -> str:
    return "absent" if value is ABSENT else json.dumps(value, ensure_ascii=False, sort_keys=True)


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


def list_sections(config: Json) -> list[Json]:
    return [each for each in (config, config.get("text_config")) if isinstance(each, dict)]
