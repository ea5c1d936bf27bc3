"""The model card. It stays out of a manifest's `files`, so people may edit it."""

import re
from collections.abc import Iterable

import yaml

from clef_fp8.engine.design import Design
from clef_fp8.engine.jsonfile import Json
from clef_fp8.engine.origin import Origin
from clef_fp8.engine.store import Store, read_range
from clef_fp8.models.files import CARD

MAX_CARD_BYTES = 1_000_000
FRONT_MATTER = re.compile(r"\s*---[ \t]*\r?\n(.*?)\n---[ \t]*(\r?\n|$)", re.DOTALL)
LICENCE_FILE = re.compile(r"(?i)(LICEN[CS]E|COPYING)[^/]*")
CARRIED_KEYS = ("license", "license_name", "license_link", "language", "library_name", "pipeline_tag", "tags")
# These name formats of the source's files, which the copy does not have.
STALE_TAGS = {"onnx", "openvino", "gguf", "coreml", "transformers.js", "fp8", "int8", "compressed-tensors"}


def read_card(store: Store, keys: Iterable[str] = CARRIED_KEYS) -> Json:
    """What a copy carries over of the source's metadata: texts, and lists of them. A broken card gives nothing."""
    if store.fault(CARD):
        return {}
    data = read_range(store, CARD, 0, min(store.stamp(CARD).size, MAX_CARD_BYTES)).tobytes()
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


def write_card(source_card: Json, origin: Origin, design: Design, notice: bytes) -> bytes | None:
    if design.rules == 1:
        return None
    from huggingface_hub import ModelCardData  # slow to import

    repo, _, revision = (origin.name or "").partition("@")
    method = design.config.get("quantization_config", {}).get("quant_method")
    tags = source_card.get("tags", [])
    tags = [tag for tag in ([tags] if isinstance(tags, str) else tags) if tag.lower() not in STALE_TAGS]
    metadata: Json = source_card | {"tags": [*tags, method] if method else tags or None}
    if repo:
        metadata |= {"base_model": repo, "base_model_relation": "quantized" if method else None}
        about = f"A copy of [{repo}](https://huggingface.co/{repo}) at revision `{revision}`, under its licence."
    else:
        about = "The original was a folder with no checked name. Before you publish this, add its name as `base_model`."
    changes = notice.decode().partition("\n\n")[2]
    title = f"{repo.partition('/')[2] or 'A model'} in {design.recipe['scheme']}"
    text = f"---\n{ModelCardData(**metadata).to_yaml()}\n---\n\n# {title}\n\n{about}\n\n{changes}"
    return text.encode(errors="backslashreplace")
