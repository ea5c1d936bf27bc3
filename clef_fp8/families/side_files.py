"""Files beside the shards that change what an engine loads."""

import contextlib
import re
from collections.abc import Iterable, Iterator

from clef_fp8.base.errors import DamagedError
from clef_fp8.base.jsonfile import Json, list_sections
from clef_fp8.base.log import printable
from clef_fp8.base.warnings import (
    ADAPTER_APPLIED,
    INDEX_DROPPED,
    MISTRAL_FORMAT,
    OUTSIDE_INDEX,
    READ_BESIDE_SHARD,
    SPLITS_BY_TAGS,
    UNUSUAL_SHARDS,
    CopyWarning,
)
from clef_fp8.checkpoint.files import LONE_SHARD
from clef_fp8.checkpoint.headers import Checkpoint
from clef_fp8.checkpoint.source import Source

CONSOLIDATED = re.compile(r"(^|/)consolidated[^/]*\.safetensors$")
ADAPTER, TOKENIZER_CONFIG = "adapter_config.json", "tokenizer_config.json"
USUAL_SHARD = re.compile(r"model(-.*)?\.safetensors")
HEAD_ENDING = "lm_head.weight"  # by any name that ends so, even a draft model's, vLLM unties the model's own head
DRAFT = re.compile(r"(.*\.)?(mtp|nextn)[._]")
LAYER = re.compile(r"model\.(?:language_model\.)?layers\.(\d{1,9})\.")


def list_shards(source: Source) -> set[str]:
    return set(source.weight_map.values()) or {LONE_SHARD}


def list_outside_shards(source: Source) -> set[str]:
    """The tensors that transformers does not read. It reads a shard whole, whatever the index lists."""
    shards = list_shards(source)
    return {tensor.name for tensor in source.tensors.values() if tensor.file not in shards}


def without_draft_layers(names: Iterable[str], config: Json) -> list[str]:
    """A loader may take the rest for the model's own weights, even under a name that lacks its prefix."""
    count = list_sections(config)[-1].get("num_hidden_layers")

    def is_draft(name: str) -> bool:
        layer = LAYER.match(name)
        return bool(DRAFT.match(name) or (layer and type(count) is int and int(layer[1]) >= count))

    return sorted(name for name in names if name.endswith(HEAD_ENDING) or not is_draft(name))


def may_spell_tokenizer(names: Iterable[str]) -> bool:
    """transformers 5.12 looks for this expression in a folder's entries, joined in whichever order they are listed."""
    sought, entries = "tokenizer.json", {name.partition("/")[0] for name in names}

    def is_in_an_entry(start: int, end: int) -> bool:
        piece = ("^" if start else "") + sought[start:end] + (r"\Z" if end < len(sought) else "")
        return any(map(re.compile(piece, re.DOTALL).search, entries))

    cuts = [0]  # where one entry may end and the next begin
    for end in range(1, len(sought) + 1):
        if any(is_in_an_entry(start, end) for start in cuts):
            cuts.append(end)
    return len(sought) in cuts


def list_redirections(config: Json) -> list[str]:
    return [key for key in ("transformers_weights", "configuration_files") if key in config]


def warn_of_new_shards(original: Source, copy: Source) -> Iterator[CopyWarning]:
    names = {copy.tensors[name].file for name in without_draft_layers(copy.weight_map, copy.config)}
    if unusual := [name for name in names - original.prefixes.keys() if not USUAL_SHARD.fullmatch(name)]:
        yield UNUSUAL_SHARDS.about(map(printable, unusual))


def list_read_beside_shards(model: Source) -> set[str]:
    """Without an index, vLLM reads every file of tensors; but Mistral's it reads alone."""
    if model.weight_map:
        return set()
    names = {*model.prefixes, *model.copied, *model.left_behind} - {LONE_SHARD}
    return {name for name in names if re.fullmatch(r"[^./][^/]*\.safetensors", name) and not CONSOLIDATED.search(name)}


def asks_for_mistrals_regex(model: Source) -> bool:
    with contextlib.suppress(DamagedError):  # then no tokenizer loads
        if TOKENIZER_CONFIG in model.copied:
            return bool(Checkpoint(model.store).read_object(TOKENIZER_CONFIG).get("fix_mistral_regex"))
    return False


def warn_of_side_files(original: Source, copy: Source | None = None) -> Iterator[CopyWarning]:
    """With no `copy`, of one of ours, which has an index."""
    if ADAPTER in original.copied:
        yield ADAPTER_APPLIED.about([ADAPTER])
    if asks_for_mistrals_regex(original):
        yield SPLITS_BY_TAGS
    if of_mistral := list(filter(CONSOLIDATED.search, original.left_behind)):
        yield MISTRAL_FORMAT.about(of_mistral)
    read_in_original, read_in_copy = list_read_beside_shards(original), list_read_beside_shards(copy) if copy else set()
    if unread := read_in_original.difference(read_in_copy, original.prefixes):  # the shards take in its own layers
        yield OUTSIDE_INDEX.about(unread)
    if read_in_copy and original.weight_map:
        yield INDEX_DROPPED.about(map(printable, read_in_copy))
    elif copy and read_in_copy and (strays := without_draft_layers(list_outside_shards(copy), copy.config)):
        yield READ_BESIDE_SHARD.about(strays)
