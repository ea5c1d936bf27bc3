"""Each family's config as its release spells it, which is mostly as transformers 4 did. Written from memory."""

from prove.audit.copies import edit_file

LLAMA3_ROPE = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LLAMA3_ROPE |= {"original_max_position_embeddings": 32}
YARN = {"type": "yarn", "factor": 8, "beta_fast": 32, "beta_slow": 1, "mscale": 1.0, "mscale_all_dim": 1.0}
YARN |= {"original_max_position_embeddings": 32}
SAVED_BY_5 = {"Gemma 4", "Gemma 4 MoE", "Qwen3.5, Clef", "Qwen3.5-MoE", "DeepSeek-V4"}
# The keys that a release's text config lacks, and those that it has instead.
SPELLINGS = {
    "Llama 3": ("", {"rope_scaling": LLAMA3_ROPE}),
    "SmolLM2": ("head_dim", {"is_llama_config": True, "rope_interleaved": False}),
    "Llama 4": ("layer_types moe_layers no_rope_layers", {}),
    "Qwen3": ("layer_types", {}),
    "Qwen3-Embedding": ("layer_types", {}),
    "Qwen3-MoE": ("num_local_experts", {"num_experts": 2, "max_window_layers": 2}),
    "Qwen3-Next": ("layer_types", {"full_attention_interval": 2}),
    "Qwen2.5-VL": (
        "layer_types",
        {"rope_scaling": {"type": "mrope", "mrope_section": [16, 24, 24]}, "sliding_window": 32768},
    ),
    "Qwen3-VL-MoE": ("num_local_experts", {"num_experts": 2}),
    "DeepSeek-V3": ("head_dim qk_head_dim rope_interleave", {"rope_scaling": YARN}),
    "Gemma 3": (
        "layer_types _sliding_window_pattern rope_theta rope_parameters tie_word_embeddings",
        {"rope_scaling": {"rope_type": "linear", "factor": 8.0}, "sliding_window_pattern": 2},
    ),
    "Nemotron 3 Nano": ("layers_block_type", {"hybrid_override_pattern": "ME*", "num_hidden_layers": 3}),
    "T5": ("torch_dtype dense_act_fn is_gated_act scale_decoder_outputs", {"n_positions": 512, "output_past": True}),
    "Whisper": ("", {"max_length": 64, "suppress_tokens": [3, 4], "forced_decoder_ids": [[1, 5]]}),
    "MiniLM": ("torch_dtype", {"_name_or_path": "org/base", "gradient_checkpointing": False}),
}


def spell_as_4(section):
    for key, value in list(section.items()):
        if key.endswith("_config") and isinstance(value, dict):
            spell_as_4(value)
        elif value is None and key.endswith("_token_id"):
            del section[key]
    if dtype := section.pop("dtype", None):
        section["torch_dtype"] = dtype
    if "rope_theta" in section.get("rope_parameters", {}):
        rope = section.pop("rope_parameters")
        section |= {key: rope.pop(key) for key in ("rope_theta", "partial_rotary_factor") if key in rope}
        section["rope_scaling"] = None if rope == {"rope_type": "default"} else rope


def spell_as_released(folder, family):
    def respell(config):
        spell_as_4(config)
        text, (lacks, has) = config.get("text_config", config), SPELLINGS.get(family, ("", {}))
        for key in lacks.split():
            text.pop(key, None)
        text |= has
        if family == "Qwen2.5-VL":
            config |= config.pop("text_config") | {"model_type": config["model_type"]}
        config["transformers_version"] = "4.51.0"

    if family not in SAVED_BY_5:
        edit_file(folder / "config.json", respell)
    if family == "Whisper":  # its release has these in both files
        edit_file(folder / "generation_config.json", lambda settings: settings.update(SPELLINGS[family][1]))
        edit_file(folder / "generation_config.json", lambda settings: settings.pop("_from_model_config"))
    return folder
