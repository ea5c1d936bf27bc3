"""Files beside the shards that change what an engine loads."""

import re
from collections.abc import Iterator

from clef_fp8.base.jsonfile import Json
from clef_fp8.base.warnings import INDEX_DROPPED, MISTRAL_FORMAT, OUTSIDE_INDEX, CopyWarning
from clef_fp8.checkpoint.files import INDEX
from clef_fp8.checkpoint.source import Source

CONSOLIDATED = re.compile(r"(^|/)consolidated[^/]*\.safetensors$")


def list_redirections(config: Json) -> list[str]:
    return [key for key in ("transformers_weights", "configuration_files") if key in config]


def warn_of_side_files(original: Source, *, is_copy_indexed: bool = True) -> Iterator[CopyWarning]:
    """Without an index, vLLM reads every file of tensors; but Mistral's it reads alone."""
    if of_mistral := list(filter(CONSOLIDATED.search, original.left_behind)):
        yield MISTRAL_FORMAT.about(of_mistral)
    copied, left = (
        {name for name in names if re.fullmatch(r"[^./][^/]*\.safetensors", name) and not CONSOLIDATED.search(name)}
        for names in (original.copied, original.left_behind)
    )
    read_in_original = set() if INDEX in original.prefixes else copied | left
    read_in_copy = set() if is_copy_indexed else copied
    if added := read_in_copy - read_in_original:
        yield INDEX_DROPPED.about(added)
    if unread := read_in_original - read_in_copy:
        yield OUTSIDE_INDEX.about(unread)
