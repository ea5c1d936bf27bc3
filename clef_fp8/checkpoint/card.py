"""The metadata of a model card."""

import re
from collections.abc import Iterable

import yaml

from clef_fp8.base.jsonfile import Json
from clef_fp8.checkpoint.files import CARD
from clef_fp8.checkpoint.store import Store, read_range

MAX_CARD_BYTES = 1_000_000
FRONT_MATTER = re.compile(r"\s*---[ \t]*\r?\n(.*?)\n---[ \t]*(\r?\n|$)", re.DOTALL)
LICENCE_FILE = re.compile(r"(?i)(LICEN[CS]E|COPYING)[^/]*")
CARRIED_KEYS = ("license", "license_name", "license_link", "language", "library_name", "pipeline_tag", "tags")


def read_card(store: Store, keys: Iterable[str] = CARRIED_KEYS) -> Json:
    """What a copy carries over of the source's metadata: texts, and lists of them. A broken card gives nothing."""
    if store.fault(CARD):
        return {}
    data = read_range(store, CARD, 0, min(store.stat(CARD).size, MAX_CARD_BYTES)).tobytes()
    match = FRONT_MATTER.match(data.decode("utf-8-sig", errors="replace"))
    try:
        # This loader leaves all as text: Norwegian, `no`, does not become False.
        metadata = yaml.load(match[1], yaml.BaseLoader) if match else None
    except (yaml.YAMLError, RecursionError):
        return {}
    card = {}
    for key in keys:
        value = metadata.get(key) if isinstance(metadata, dict) else None
        members = value if isinstance(value, list) else [value]
        if value and all(isinstance(member, str) for member in members):
            card[key] = value
    return card
