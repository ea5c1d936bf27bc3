"""JSON as configs, indexes and manifests hold it."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeAlias

from clef_fp8.base.errors import DamagedError
from clef_fp8.base.log import format_size

Json: TypeAlias = dict[str, Any]

MAX_JSON_BYTES = 100_000_000  # as for a safetensors header
MAX_JSON_DEPTH = 64


def is_too_deep(value: Any) -> bool:
    level = [value] if isinstance(value, dict | list) else []
    for _ in range(MAX_JSON_DEPTH):
        containers = (each.values() if isinstance(each, dict) else each for each in level)
        level = [member for members in containers for member in members if isinstance(member, dict | list)]
    return bool(level)


def require_json_size(size: int, where: object) -> None:
    if size > MAX_JSON_BYTES:
        raise DamagedError(f"{where} is larger than the limit for a JSON file, {format_size(MAX_JSON_BYTES)}.")


def without_conflicts(pairs: list[tuple[str, Any]]) -> Json:
    members = dict(pairs)
    if len(members) < len(pairs):
        for key, value in pairs:
            if members[key] != value:
                raise ValueError(f"the key {key!r} has two values")
    return members


def parse_json_object(data: bytes, where: object) -> Json:
    too_deep = DamagedError(f"{where} is nested deeper than the limit, {MAX_JSON_DEPTH} levels.")
    try:
        document = json.loads(data, object_pairs_hook=without_conflicts)
    except UnicodeDecodeError as error:
        raise DamagedError(f"{where} is not UTF-8 or UTF-16 text (byte {error.start}). Save it as UTF-8.") from None
    except ValueError as error:
        raise DamagedError(f"{where} is not valid JSON: {error}.") from None
    except RecursionError:
        raise too_deep from None
    if not isinstance(document, dict):
        raise DamagedError(f"{where} must hold a JSON object.")
    if is_too_deep(document):
        raise too_deep
    return document


def read_json(path: Path) -> Json:
    with path.open("rb") as file:
        data = file.read(MAX_JSON_BYTES + 1)
    require_json_size(len(data), path)
    return parse_json_object(data, path)


def encode_json(document: Json, *, sort_keys: bool = False) -> bytes:
    return (json.dumps(document, indent=2, sort_keys=sort_keys) + "\n").encode()


def list_sections(config: Json) -> list[Json]:
    return [each for each in (config, config.get("text_config")) if isinstance(each, dict)]


def list_changed_keys(first: Mapping[str, object], second: Mapping[str, object]) -> list[str]:
    return sorted(key for key in {*first, *second} if first.get(key) != second.get(key))
