"""The dtypes in which an engine may load a model, by torch's names."""

import contextlib
import json
from collections.abc import Iterable, Iterator

from clef_fp8.base.errors import DamagedError
from clef_fp8.base.jsonfile import Json, list_sections
from clef_fp8.base.log import printable
from clef_fp8.base.warnings import DTYPE_UNSTATED, CopyWarning
from clef_fp8.checkpoint.files import INDEX
from clef_fp8.checkpoint.headers import Checkpoint
from clef_fp8.checkpoint.source import Source
from clef_fp8.checkpoint.store import list_tensor_files
from clef_fp8.checkpoint.tensors import FLOAT_DTYPES, Tensor

# AutoModelForCausalLM loads these by their text_config alone. A test asks each version of transformers.
LOADED_BY_TEXT_CONFIG = [
    "dots3_note",
    "emu3",
    "llama4",
    "mllama",
    "qwen3_5",
    "qwen3_5_moe",
    "qwen4",
    "qwen4_exp",
    "qwen4_moe",
]


def read_dtype(config: Json) -> object:
    return config.get("dtype") or config.get("torch_dtype")


def list_stated_dtypes(config: Json) -> list[str]:
    """One for each class that loads the model. Empty if any of them is left to guess."""
    sections = list_sections(config) if config.get("model_type") in LOADED_BY_TEXT_CONFIG else [config]
    stated = list(map(read_dtype, sections))
    return list(map(str, stated)) if all(stated) else []


def name_floats(tensors: Iterable[Tensor]) -> set[str]:
    return {FLOAT_DTYPES[tensor.dtype] for tensor in tensors if tensor.dtype in FLOAT_DTYPES}


def list_fallback_dtypes(model: Source) -> Iterator[str]:
    """Where the config states none, transformers asks the index, and vLLM every entry of every header in the folder."""
    if list_stated_dtypes(model.config):
        return
    store = model.store
    metadata = [Checkpoint(store).read_object(INDEX).get("metadata")] if model.weight_map else []
    for name in list_tensor_files(store):
        if not store.fault(name):
            with contextlib.suppress(DamagedError):  # vLLM fails on it too
                header = store.header(name)
                metadata.append(json.loads(header.text[8:]).get("__metadata__"))
                if name not in model.prefixes:
                    yield from name_floats(header.tensors)
    stated = (str(each["dtype"]) for each in metadata if isinstance(each, dict) and "dtype" in each)
    yield from (FLOAT_DTYPES.get(dtype, dtype) for dtype in stated)


def list_dtypes(model: Source) -> set[str]:
    """vLLM asks a tower's config too."""
    sections = (each for each in (model.config, *model.config.values()) if isinstance(each, dict))
    stated = {str(dtype) for dtype in map(read_dtype, sections) if dtype}
    return stated.union(name_floats(model.tensors.values()), list_fallback_dtypes(model))


def warn_of_dtype(tensors: Iterable[Tensor], model: Source, *others: Source) -> Iterator[CopyWarning]:
    """transformers takes that of the first shard's first tensor, and vLLM one that holds them all."""
    if list_stated_dtypes(model.config):  # it may state one of several, where the original states none
        dtypes = {dtype for other in others if not list_stated_dtypes(other.config) for dtype in list_dtypes(other)}
    else:
        dtypes = name_floats(tensors).union(*map(list_fallback_dtypes, (model, *others)))
    if len(dtypes) > 1:
        yield DTYPE_UNSTATED.about(dtypes=" and ".join(map(printable, sorted(dtypes))))
