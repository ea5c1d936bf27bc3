"""Changes to a config that one version of transformers loads alike, and another version, or vLLM, does not."""

from collections.abc import Iterator
from itertools import takewhile

from packaging.version import InvalidVersion, Version

from clef_fp8.base.jsonfile import Json, list_sections
from clef_fp8.checkpoint.files import CONFIG
from clef_fp8.prove.audit.files.json_diff import ABSENT, Change, find_layers_ropes, look_up
from clef_fp8.prove.audit.files.loading import AS_SAVED, Loaded

GEMMA_4 = ("diffusion_gemma_text", "gemma4_text", "gemma4_unified_text")
# The tables go by model type and key. A test asks each version of transformers about every tried family.
# 5.12 keeps these keys apart. 5.27 takes each for a multiple of another, and overrides that.
ALIASES = {
    ("deepseek_v32", "num_experts"): ("n_routed_experts", 1),
    ("glm_moe_dsa", "num_experts"): ("n_routed_experts", 1),
    ("longcat_flash", "num_hidden_layers"): ("num_layers", 2),
}
CHANGED_DEFAULTS = {
    ("deepseek_v2", "vocab_size"),
    ("qwen3_omni_moe_audio_encoder", "n_window"),
    ("qwen3_omni_moe_audio_encoder", "n_window_infer"),
}
# 5.27 ties the head of these if their text_config says so. 5.12 reads only the top, with this default.
TIED_BY_TEXT_CONFIG = {
    **dict.fromkeys(("glm4v", "glm4v_moe", "glm_ocr", "qwen2_5_vl", "qwen2_vl"), False),
    **dict.fromkeys(("paddleocr_vl", "shieldgemma2"), True),
}
PARTIAL, EPSILON, TIED = "partial_rotary_factor", "rms_norm_eps", "tie_word_embeddings"
# Releases state these, and loading replaces them. Versions differ only in the ties above, and in a few towers' types.
OVERRIDDEN_ALIKE = {
    "head_dim",
    "model_type",
    "moe_layer_end_index",
    "num_image_tokens",
    "projection_dim",
    "sliding_window",
    TIED,
}
LAYER_TYPES = "layer_types", "layers_block_type"
# 5.27 renames these in any family. 5.12 has them only here, and elsewhere may build no layer for one.
OF_MAMBA = {"mamba": "linear_attention", "attention": "full_attention"}
RENAMED_LAYERS = {
    **dict.fromkeys(("granitemoehybrid", "nemotron_h", "zamba", "zamba2"), OF_MAMBA),
    **{kind: {"deepseek_sparse_attention": "indexed_attention"} for kind in ("deepseek_v32", "glm_moe_dsa")},
    "minimax_m3_vl_text": {"minimax_m3_sparse": "indexed_attention"},
}
# 5.27 loads these keys into others, or not at all, and does not save them. Without one, 5.12 takes this default.
UNSAVED_DEFAULTS: dict[tuple[str, str], object] = {
    **{(kind, "global_head_dim"): 512 for kind in GEMMA_4},
    **{(kind, "num_global_key_value_heads"): None for kind in GEMMA_4},
    **{(kind, PARTIAL): 0.5 for kind in ("glm", "glm4", "glm4_moe", "glm4v_moe_text")},
    **{(kind, PARTIAL): 0.5 for kind in ("bamba", "nemotron", "persimmon", "phi")},
    **{(kind, PARTIAL): 0.25 for kind in ("qwen3_5_moe_text", "qwen3_5_text", "qwen3_next", "stablelm")},
    **{(kind, "pad_token_id"): 128002 for kind in ("idefics3", "smolvlm")},
    ("falcon_mamba", "use_falcon_mambapy"): False,
    ("fuyu", "use_cache"): True,
    ("longcat_flash", "num_hidden_layers"): 56,
}
OLDER_DEFAULTS = UNSAVED_DEFAULTS | {(kind, TIED): default for kind, default in TIED_BY_TEXT_CONFIG.items()}
PLACES_OF_PARTIAL = ([PARTIAL], ["rope_parameters", PARTIAL], ["rope_scaling", PARTIAL])
# The only two spellings of a rope that both versions read alike in Olmo 3.
USUAL_ROPES = ({"rope_theta": 500_000}, {"rope_parameters": {"rope_theta": 500_000, "rope_type": "default"}})


def respells_rope_of_olmo3(change: Change, original: Json, written: Json) -> bool:
    """5.12 reads one rope for all layers, and 5.27 one for each type. Each takes its own default for the other's."""
    parents = list(takewhile(lambda key: not key.startswith("rope_"), change.path))
    sections = [look_up(config, parents) for config in (original, written)]
    if len(parents) == len(change.path) or look_up(sections[1], ["model_type"]) != "olmo3":
        return False
    return not all(find_rope_settings(section) in USUAL_ROPES for section in sections)


def find_rope_settings(section: object) -> Json:
    settings = section if isinstance(section, dict) else {}
    return {key: value for key, value in settings.items() if key.startswith("rope_") and value is not None}


def has_older_names(change: Change, loaded: object, model_type: str) -> bool:
    """Whether the copy only writes out what was loaded, as 5.12 does."""
    if change.before not in (ABSENT, None):
        return False
    if change.path[-1].endswith(LAYER_TYPES) and isinstance(change.after, list):
        return [RENAMED_LAYERS.get(model_type, {}).get(name, name) for name in change.after] == loaded
    return (change.path[-1], change.after, loaded) == ("rope_type", "default", "axial")  # of a vision tower


def is_overridden(change: Change, found: Loaded, model_type: str) -> bool:
    """Whether loading replaced what either side states. Filling in an "auto" or an empty list does not count."""
    loaded, saved = (look_up(each, change.path) for each in (found.state[CONFIG], found.repeated[AS_SAVED]))
    if change.path[-1] in OVERRIDDEN_ALIKE or change.after is ABSENT or has_older_names(change, loaded, model_type):
        return False
    replaced = (each for each in change[1:] if each not in (ABSENT, None, [], loaded, saved))
    return any(loaded is None or type(each) is type(loaded) for each in replaced)


def renames_mamba(change: Change, model_type: str) -> bool:
    """5.27 saves "mamba" as "linear_attention". 5.12 builds attention for that."""
    has_mamba = model_type in ("granitemoehybrid", "zamba", "zamba2")
    return has_mamba and change.path[-1].endswith(LAYER_TYPES) and "linear_attention" in str(change.after)


def is_derived_from_rotary_dim(change: Change, original: Json) -> bool:
    """Only transformers 5.27 takes MiniMax M2's rotary_dim for a partial_rotary_factor, and saves that."""
    if change.path[-1] != PARTIAL or change.after == 1:
        return False
    sections = (section for section in list_sections(original) if section.get("model_type") == "minimax_m2")
    return any(all(look_up(section, path) in (ABSENT, None) for path in PLACES_OF_PARTIAL) for section in sections)


def is_added_beside_scaled_ropes(change: Change, config: Json) -> bool:
    """vLLM then misses the layers' factors, and shortens the context. It takes none of Gemma 3's."""
    is_added = change.path[-2:-1] in (("rope_parameters",), ("rope_scaling",)) and change.before is ABSENT
    if not is_added or "gemma3" in config["model_type"]:
        return False
    return any("factor" in rope for rope in find_layers_ropes(look_up(config, change.path[:-2])).values())


def read_towers_epsilon(config: Json) -> object:
    """Of Qwen2-VL and 2.5-VL in vLLM. Only 5.27 keeps it at the top, and only beside a text_config."""
    is_read = config.get("model_type") in ("qwen2_vl", "qwen2_5_vl") and config.get("text_config")
    return config.get(EPSILON, 1e-6) if is_read else 1e-6


def obeys_fix_mistral_regex(config: Json) -> bool:
    """transformers takes a model that its version 5 saved for mended already, though saving mends no tokenizer."""
    if config.get("model_type") not in ("ministral", "mistral", "mistral3", "pixtral", "voxtral"):
        return False
    try:
        return Version(str(config.get("transformers_version") or 0)) < Version("5")
    except InvalidVersion:
        return False


def switches_implementation(change: Change, written: Json) -> bool:
    """In 5.12 these keys outrank those without the underscore, even with a null. 5.27 discards them."""
    *parents, key = change.path
    if key not in ("_attn_implementation", "_experts_implementation"):
        return False
    return any(each not in (ABSENT, None) for each in (*change[1:], look_up(written, [*parents, key[1:]])))


def is_older_default(change: Change, found: Loaded) -> bool:
    """Whether the copy only writes out what 5.12 takes anyway."""
    model_type = look_up(found.state[CONFIG], [*change.path[:-1], "model_type"])
    return change.before is ABSENT and change.after == UNSAVED_DEFAULTS.get((model_type, change.path[-1]), ABSENT)


def list_other_readings(change: Change, original: Json, written: Json, found: Loaded) -> Iterator[str]:
    """`written` is the copy's config, and `found` what the installed transformers made of it."""
    if respells_rope_of_olmo3(change, original, written):
        yield "transformers 5.12 or 5.27 runs its default rope for one of the two"
    if switches_implementation(change, written):
        yield "transformers 5.12 obeys it, and 5.27 does not"
    if change.path[0] == "text_config" and original.get("model_type") == "fuyu" and not original.get("text_config"):
        yield "transformers 5.12 and 5.27 derive different ones from a flat config"
    if is_derived_from_rotary_dim(change, original):
        yield "transformers 5.12 obeys it, and passes over the original's rotary_dim"
    if is_added_beside_scaled_ropes(change, written):  # loading may add it to both sides
        yield "beside it, vLLM may pass over the factors of the layers' ropes"
    section = look_up(found.state[CONFIG], change.path[:-1])
    model_type = str(look_up(section, ["model_type"]))
    setting = model_type, change.path[-1]
    if renames_mamba(change, model_type):
        yield "versions of transformers have other names for layers"
    elif is_overridden(change, found, model_type):
        yield "this version of transformers overrides it, and another may obey it"
    if setting in OLDER_DEFAULTS:
        before, after = (OLDER_DEFAULTS[setting] if each is ABSENT else each for each in change[1:])
        if before != after:
            yield "transformers 5.12 and vLLM 0.22 read it there, with a default of their own"
    if change.path[-1] == EPSILON and read_towers_epsilon(original) != read_towers_epsilon(written):
        yield "vLLM 0.36 then gives the vision tower another"
    if setting in CHANGED_DEFAULTS:
        yield "versions of transformers have other defaults"
    if setting in ALIASES:
        overridden, multiple = ALIASES[setting]
        if change.after != multiple * section[overridden]:
            yield f"transformers 5.27 sets {overridden} by it, and 5.12 does not"
