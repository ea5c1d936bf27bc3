"""The last layers of Gemma 3n and 4 read an earlier layer's KV cache. Releases store their unused keys and values."""

import re
from collections.abc import Iterable, Iterator

from clef_fp8.base.jsonfile import Json, list_sections
from clef_fp8.base.warnings import KEYS_AWAITED, CopyWarning

MODEL_TYPES = "gemma3n_text", "gemma4_text", "gemma4_unified_text"
IN_ATTENTION = re.compile(r"(model\.)?(language_model\.)?layers\.(\d{1,9})\.self_attn\.")


def shares_cache(name: str, config: Json) -> bool:
    """Whether a module or tensor belongs to the attention of such a layer."""
    text = list_sections(config)[-1]
    layers, shared = text.get("num_hidden_layers"), text.get("num_kv_shared_layers")
    if text.get("model_type") not in MODEL_TYPES or type(layers) is not int or type(shared) is not int:
        return False
    found = IN_ATTENTION.match(name)
    return found is not None and 0 < layers - shared <= int(found[3]) < layers


def is_unused(name: str, config: Json) -> bool:
    return name.endswith((".k_proj.weight", ".v_proj.weight", ".k_norm.weight")) and shares_cache(name, config)


def warn_of_lone_queries(config: Json, modules: Iterable[str]) -> Iterator[CopyWarning]:
    """Saving with transformers leaves the unused ones out."""
    modules = {module for module in modules if shares_cache(module, config)}
    layers = (module.removesuffix(".q_proj") for module in modules if module.endswith(".q_proj"))
    if lone := [layer for layer in layers if {f"{layer}.k_proj", f"{layer}.v_proj"} - modules]:
        yield KEYS_AWAITED.about(lone)
