"""Changes to a config that one version of transformers loads alike, and another version, or vLLM, does not."""

from collections.abc import Iterator

from clef_fp8.base.jsonfile import Json, list_sections
from clef_fp8.prove.audit.files.json_diff import ABSENT, Change, find_layers_ropes, look_up

# Both tables go by model type and key. A test asks each version of transformers about every tried family.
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
PARTIAL = "partial_rotary_factor"
PLACES_OF_PARTIAL = ([PARTIAL], ["rope_parameters", PARTIAL], ["rope_scaling", PARTIAL])


def is_flattened_rope(change: Change, config: Json) -> bool:
    """transformers 5.12 saves Olmo 3's rope for all layers at once. 5.27 reads one for each type, or takes defaults."""
    is_flat = change.path[-2:] in (("rope_parameters", "rope_type"), ("rope_parameters", "rope_theta"))
    is_olmo3 = is_flat and look_up(config, [*change.path[:-2], "model_type"]) == "olmo3"
    return is_olmo3 and change.before is ABSENT and change.after not in ("default", 500_000)


def is_nested_rope(change: Change, config: Json) -> bool:
    """The reverse: 5.27 saves Olmo 3's rope for each type of layer."""
    is_nested = change.path[-3:-2] == ("rope_parameters",) and change.before is ABSENT
    return is_nested and look_up(config, [*change.path[:-3], "model_type"]) == "olmo3"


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


def list_other_readings(change: Change, original: Json, written: Json, loaded: Json) -> Iterator[str]:
    """`written` is the copy's config, and `loaded` what the installed transformers made of it."""
    if is_flattened_rope(change, written):
        yield "transformers 5.27 and vLLM 0.36 pass over it there, and run the default rope"
    if is_nested_rope(change, written):
        yield "transformers 5.12 passes over it there, and runs the default rope"
    if is_derived_from_rotary_dim(change, original):
        yield "transformers 5.12 obeys it, and passes over the original's rotary_dim"
    if is_added_beside_scaled_ropes(change, written):  # loading may add it to both sides
        yield "beside it, vLLM may pass over the factors of the layers' ropes"
    section = look_up(loaded, change.path[:-1])
    setting = str(look_up(section, ["model_type"])), change.path[-1]
    if setting in CHANGED_DEFAULTS:
        yield "versions of transformers have other defaults"
    if setting in ALIASES:
        overridden, multiple = ALIASES[setting]
        if change.after != multiple * section[overridden]:
            yield f"transformers 5.27 sets {overridden} by it, and 5.12 does not"
