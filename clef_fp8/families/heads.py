"""Output heads, and the embeddings to which a config may tie them."""

from collections.abc import Collection, Iterable, Iterator

from clef_fp8.base.jsonfile import Json, list_sections
from clef_fp8.base.warnings import UNLIKE_HEAD, CopyWarning
from clef_fp8.checkpoint.store import Store, list_tensor_files, read_range
from clef_fp8.checkpoint.tensors import Tensor, leaf
from clef_fp8.families.side_files import HEAD_ENDING
from clef_fp8.families.table import ORDINARY, family_of

HEADS = {"lm_head", "output_projection", "proj_out", "embed_out"}
# Our own copies list these with the skipped Linears.
OTHER_EMBEDDINGS = {"embed", "embed_in", "relative_attention_bias"}


def is_head(tensor: Tensor) -> bool:
    return tensor.is_weight and leaf(tensor.module) in HEADS


def is_embedding(module: str) -> bool:
    return bool(ORDINARY.embeddings.search(module)) or leaf(module) in OTHER_EMBEDDINGS


def list_embeddings(head: Tensor, tensors: Iterable[Tensor]) -> list[Tensor]:
    return [each for each in tensors if each.shape == head.shape and is_embedding(each.module)]


def may_be_tied(config: Json) -> bool:
    stated = [section["tie_word_embeddings"] for section in list_sections(config) if "tie_word_embeddings" in section]
    return any(stated) if stated else family_of(config).ties_by_default


def is_untied_in_vllm(store: Store) -> bool:
    """Whatever the config says, and whichever file holds the name."""
    files = list_tensor_files(store)
    return any(each.name.endswith(HEAD_ENDING) for file in files for each in store.header(file).tensors)


def pair_heads(tensors: Collection[Tensor]) -> Iterator[tuple[Tensor, Tensor]]:
    for head in filter(is_head, tensors):
        yield from ((head, embedding) for embedding in list_embeddings(head, tensors))


def warn_of_unlike_head(store: Store, tied: Iterable[tuple[Tensor, Tensor]]) -> Iterator[CopyWarning]:
    """A head that was trained apart differs all over, so a little of each is read."""
    for pair in tied:
        parts = {read_range(store, it.file, it.offset + it.size // 2, min(it.size // 2, 4096)).tobytes() for it in pair}
        if len(parts) > 1:
            yield UNLIKE_HEAD.about([pair[0].name])
