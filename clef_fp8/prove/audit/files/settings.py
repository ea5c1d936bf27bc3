"""Whether two configs describe the same model. transformers renames keys when it saves one, and writes defaults out."""

import json
from collections.abc import Iterator
from typing import Any

from clef_fp8.base.jsonfile import Json

# No answer of the model depends on these, though transformers refuses a value of another type.
INERT = {
    "transformers_version": str, "_commit_hash": str, "_from_model_config": bool, "_attn_implementation_autoset": bool,
    "use_cache": bool, "initializer_range": float, "attention_dropout": float, "pretraining_tp": int,
    "router_aux_loss_coef": float, "output_router_logits": bool, "transformers.js_config": dict,
}  # fmt: skip
OWN_PATH = "_name_or_path"  # a loader sets it at the top. Further down, it may name a model to fetch.
GENERATION_KEYS = """
    assistant_confidence_threshold assistant_early_exit assistant_lookbehind bad_words_ids begin_suppress_tokens
    bos_token_id cache_config cache_implementation compile_config constraints continuous_batching_config
    decoder_start_token_id disable_compile diversity_penalty do_sample dola_layers early_stopping
    encoder_no_repeat_ngram_size encoder_repetition_penalty eos_token_id epsilon_cutoff eta_cutoff
    exponential_decay_length_penalty force_words_ids forced_bos_token_id forced_eos_token_id guidance_scale is_assistant
    length_penalty low_memory max_length max_matching_ngram_size max_new_tokens max_time min_length min_new_tokens min_p
    no_repeat_ngram_size num_assistant_tokens num_assistant_tokens_schedule num_beam_groups num_beams
    num_return_sequences output_attentions output_hidden_states output_logits output_scores pad_token_id penalty_alpha
    prefill_chunk_size prompt_lookup_num_tokens remove_invalid_values renormalize_logits repetition_penalty
    return_dict_in_generate sequence_bias stop_strings suppress_tokens target_lookbehind temperature token_healing top_h
    top_k top_p typical_p watermarking_config
"""
GENERATION_DEFAULTS = {"output_attentions": False, "output_hidden_states": False, "do_sample": False}
COMMON_DEFAULTS = {"attention_bias": False, "tie_word_embeddings": False, "pad_token_id": None}
QWEN = COMMON_DEFAULTS | {"bos_token_id": None, "eos_token_id": None}
SPARSE = {"mlp_only_layers": [], "decoder_sparse_step": 1}
GEMMA = {"attention_bias": False, "tie_word_embeddings": True, "bos_token_id": 2, "eos_token_id": 1, "pad_token_id": 0}
# What transformers takes for a key that a config lacks. A key that is not here must be in both configs, or in neither.
DEFAULTS: dict[str, Json] = {
    "llama": COMMON_DEFAULTS | {"mlp_bias": False},
    "mistral": {"tie_word_embeddings": False, "pad_token_id": None},
    "mixtral": {"tie_word_embeddings": False, "pad_token_id": None, "head_dim": None, "router_jitter_noise": 0.0},
    "qwen2": {"tie_word_embeddings": False, "pad_token_id": None, "use_sliding_window": False},
    "qwen3": QWEN | {"use_sliding_window": False},
    "qwen3_moe": QWEN | SPARSE | {"use_sliding_window": False},
    "qwen3_next": QWEN | SPARSE,
    "qwen3_5_text": QWEN,
    "qwen3_5_moe_text": QWEN,
    "bert": {"tie_word_embeddings": True, "is_decoder": False, "add_cross_attention": False}
    | dict.fromkeys(("bos_token_id", "eos_token_id", "classifier_dropout")),
    "gemma2": GEMMA | {"use_bidirectional_attention": None},
    "gemma3_text": GEMMA | {"use_bidirectional_attention": False},
}
RENAMED = {"qwen3_moe": {"num_experts": "num_local_experts"}}
HEAD_IS_A_SHARE = ("llama", "mistral")  # of the hidden size, unless the config gives head_dim
WINDOW_IS_OPTIONAL = ("qwen2", "qwen3", "qwen3_moe")
CAST_TO_FLOAT = ("factor", "beta_fast", "beta_slow")  # of the rope, by some configs
ABSENT = object()


def is_identical(first: Any, second: Any) -> bool:
    """To Python 256.0 is 256 and 1 is True, but not to a loader."""
    if type(first) is not type(second):
        return False
    if isinstance(first, dict):
        return first.keys() == second.keys() and all(is_identical(value, second[key]) for key, value in first.items())
    if isinstance(first, list):
        return len(first) == len(second) and all(map(is_identical, first, second))
    return first is second or bool(first == second)


def without_inert(settings: Json) -> Json:
    typed = {key: value for key, value in settings.items() if type(value) is INERT.get(key)}
    inert = {key for key, value in typed.items() if not isinstance(value, float) or 0 <= value <= 1}
    return {key: value for key, value in settings.items() if key not in inert}


def move(settings: Json, old: str, new: str, into: Json | None = None) -> None:
    """Where the two disagree both stay, since readers disagree on which one counts."""
    target = settings if into is None else into
    if old in settings and is_identical(target.setdefault(new, settings[old]), settings[old]):
        del settings[old]


def gather_rope(config: Json) -> None:
    """As transformers 5 does."""
    if config.get("rope_scaling", ABSENT) is None:
        del config["rope_scaling"]
    move(config, "rope_scaling", "rope_parameters")
    rope = config.get("rope_parameters", {})
    if not isinstance(rope, dict) or not (rope or "rope_theta" in config):
        return
    move(rope, "type", "rope_type")
    rope.setdefault("rope_type", "default")
    for key in ("rope_theta", "partial_rotary_factor"):
        move(config, key, key, into=rope)
    rope |= {key: float(rope[key]) for key in CAST_TO_FLOAT if type(rope.get(key)) is int and abs(rope[key]) < 2**53}
    config["rope_parameters"] = rope


def list_sections(config: Json) -> list[Json]:
    return [each for each in (config, config.get("text_config")) if isinstance(each, dict)]


def names_dtype(config: Json) -> bool:
    return any(section.get("dtype") or section.get("torch_dtype") for section in list_sections(config))


def spell_out(config: Json, dtype: object = None) -> Json:
    """A config in one spelling. `dtype` is what it inherits."""
    dtype = config.get("dtype") or config.get("torch_dtype") or dtype
    config = {key: spell_out(value, dtype) if isinstance(value, dict) else value for key, value in config.items()}
    if not isinstance(model_type := config.get("model_type"), str):
        return config
    config = {key: value for key, value in without_inert(config).items() if (key, value) != (OWN_PATH, "")}
    move(config, "torch_dtype", "dtype")
    if config.get("dtype") is None:
        config["dtype"] = dtype
    if "auto_map" in config:  # the model's own code may have other defaults, and read only the old keys
        return config
    config = DEFAULTS.get(model_type, {}) | config
    for old, new in RENAMED.get(model_type, {}).items():
        move(config, old, new)
    gather_rope(config)
    width, heads, layers = map(config.get, ("hidden_size", "num_attention_heads", "num_hidden_layers"))
    if model_type in HEAD_IS_A_SHARE and type(width) is type(heads) is int and heads and config.get("head_dim") is None:
        config["head_dim"] = width // heads
    if model_type in WINDOW_IS_OPTIONAL and not config["use_sliding_window"]:
        if type(config.setdefault("sliding_window", None)) is int:
            config["sliding_window"] = None
        kinds = config.get("layer_types")
        if isinstance(kinds, list) and kinds.count("full_attention") == len(kinds) == layers:
            del config["layer_types"]
    return config


def spell_out_generation(generation: Json | None, config: Json) -> Json:
    """Without a generation_config.json, transformers takes these from the config."""
    if generation is None:
        text = config.get("decoder") or config.get("generator") or config.get("text_config")
        found = dict(text) if isinstance(text, dict) else {}
        found |= {key: value for key, value in config.items() if value is not None}
        generation = {key: found.get(key) for key in GENERATION_KEYS.split()}
    return GENERATION_DEFAULTS | {key: value for key, value in without_inert(generation).items() if value is not None}


def show(value: Any) -> str:
    text = "absent" if value is ABSENT else json.dumps(value, ensure_ascii=False)
    return text if len(text) <= 60 else f"{text[:59]}…"


def list_changes(original: Any, copy: Any, path: str = "") -> Iterator[str]:
    if is_identical(original, copy):
        return
    if isinstance(original, dict) and isinstance(copy, dict):
        for key in sorted(original.keys() | copy.keys()):
            yield from list_changes(original.get(key, ABSENT), copy.get(key, ABSENT), f"{path}.{key}" if path else key)
    elif show(original) == show(copy):
        yield f"{path} is changed"
    else:
        yield f"{path} is {show(copy)}, and in the original {show(original)}"
