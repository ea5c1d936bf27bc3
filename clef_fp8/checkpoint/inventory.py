"""Which of a source's files a conversion reads, and why it leaves each of the others behind."""

import re
from collections import defaultdict
from collections.abc import Collection, Mapping

from clef_fp8.base.errors import DamagedError
from clef_fp8.checkpoint.files import (
    LAYER_TENSOR,
    LEFT_BEHIND,
    LONE_SHARD,
    PICKLES,
    READ_BY_LOADERS,
    SENTENCE_MODULE,
    SHARD,
)
from clef_fp8.checkpoint.headers import Checkpoint
from clef_fp8.checkpoint.origin import Origin, Trust
from clef_fp8.checkpoint.store import Folder, Store

HIDDEN, NO_HASH, SECOND_SET = "hidden", "no hash vouches for them", "a second set of weights"
TOO_LARGE, UNREAD, MORE_LAYERS = "too large to be a head", "read by no loader", "more layers of the model"


def leave_behind(sizes: Mapping[str, int], rules: int) -> dict[str, str]:
    """The reason for each file that is not taken, from the names and sizes alone."""
    by_name = re.compile(LEFT_BEHIND[rules], re.VERBOSE | re.DOTALL)
    left = {name: str(match.lastgroup).replace("_", " ") for name in sizes if (match := by_name.fullmatch(name))}
    if rules == 1:
        return left

    # A head is small beside the model. Weights of unknown use that are not are the model again.
    shards = [size for name, size in sizes.items() if name not in left and SHARD.fullmatch(name)]
    largest_head = sum(shards) / 2 if shards else float("inf")
    folders = defaultdict(list)
    for name in sizes.keys() - left.keys():
        top, slash, _ = name.partition("/")
        if name.endswith("/pytorch_model.bin") and name.replace("pytorch_model.bin", LONE_SHARD) in sizes:
            left[name] = "weights in another format"
        elif slash:
            folders[top].append(name)
        elif name.endswith(PICKLES) and sizes[name] > largest_head:
            left[name] = TOO_LARGE
    for folder, names in folders.items():
        weights = sum(sizes[name] for name in names if name.endswith((*PICKLES, ".safetensors")))
        if not any(map(READ_BY_LOADERS.fullmatch, names)):
            left |= dict.fromkeys(names, UNREAD)
        elif weights > largest_head and not SENTENCE_MODULE.fullmatch(folder):
            left |= dict.fromkeys(names, TOO_LARGE)
    return left


def choose_inputs(store: Store, origin: Origin, rules: int) -> tuple[set[str], dict[str, str]]:
    """The files to read, and the reason for each file that is here and is not read."""

    def size_of(name: str) -> int:
        size = origin.expected[name].size if name in origin.expected else None
        return size or (0 if store.fault(name) else store.stat(name).size)

    present = store.names()
    by_name = leave_behind(dict.fromkeys(present, 0), rules)  # spares a look at what may not even be readable
    left = leave_behind({name: 0 if name in by_name else size_of(name) for name in present}, rules)
    names = set(present) - left.keys()
    if origin.kind is Trust.UNVERIFIED:
        return names, left
    # What is chosen of the pinned files must not depend on what else lies in the folder.
    left_of_expected = leave_behind({name: size_of(name) for name in origin.expected}, rules)
    chosen = (origin.expected.keys() - left_of_expected.keys()) | (origin.unhashed & names)
    unchosen = "not of the recipe" if origin.is_clef_flash and not isinstance(store, Folder) else NO_HASH
    reasons = left | left_of_expected
    return chosen, {name: reasons.get(name, unchosen) for name in present if name not in chosen}


def sort_unindexed(checkpoint: Checkpoint, names: Collection[str]) -> dict[str, str]:
    """Find the safetensors files outside the index that are no head of their own. More layers join the checkpoint."""
    kinds = {}
    for name in sorted(set(names) - checkpoint.prefixes.keys()):
        # The plan refuses a lone shard beside an index: engines disagree on which of the two is the model.
        if "/" in name or not name.endswith(".safetensors") or name == LONE_SHARD:
            continue
        try:
            tensors = [tensor.name for tensor in checkpoint.store.header(name).tensors]
        except DamagedError:
            continue  # we cannot tell what it is, so it is copied
        if sum(tensor in checkpoint.tensors for tensor in tensors) > len(tensors) / 2:
            kinds[name] = SECOND_SET
        elif any(map(LAYER_TENSOR.match, tensors)):
            kinds[name] = MORE_LAYERS
            checkpoint.add_shard(name)
    return kinds
