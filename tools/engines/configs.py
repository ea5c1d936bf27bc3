"""A miniature's config, from the defaults of its config class: every kind of layer once, 256 wide."""

import re
from typing import Any

import transformers

from tools.engines.jobs import Json

WIDTH, VOCABULARY = 256, 512
LAYER_COUNTS = ("num_hidden_layers", "n_layer", "n_layers", "num_layers", "depth", "encoder_layers", "decoder_layers")
# The first expression that a key matches gives the most that it may be.
LIMITS = {
    r"(linear|mamba|index|indexer)_.*head_dim|.*_state(_size)?|state_size": 128,
    r".*head_dim|kv_lora_rank": 512,
    r".*(hidden_size|intermediate_size|ffn_dim|lora_rank).*|d_model|adapter_input_size|n_embd|n_inner|.*(embed|_in|put|out|proj"
    r"|projection|expert)_dim": WIDTH,
    r"(?!mamba).*(heads|n_head)(_per_layer)?|num_query_groups": 2,
    r"(num|n|moe_num)_(local_|routed_)?experts|zero_expert_num": 4,
    r"num_experts_per_tok(en)?|moe_topk|moe_k|top_k_experts": 2,
    r"n_groups?|topk_group|num_expert_group|first_k_dense_replace|num_dense_layers|mamba_n_groups": 1,
    r"(unpadded_)?vocab_size(_per_layer_input)?": VOCABULARY,
    r"max_position_embeddings|n_positions|model_max_length": 8192,
    r"(mamba_)?chunk_size": 16,
    r"num_nextn_predict_layers|num_kv_shared_layers": 0,
}
LEFT_OPEN = {"num_key_value_heads": 2, "head_dim": 128, "n_routed_experts": 4, "num_experts_per_tok": 2}
LEFT_OPEN |= {"n_shared_experts": 1}

MAMBA = {"mamba_n_heads": 8}
TOWER = {"hidden_size": WIDTH, "intermediate_size": WIDTH, "num_hidden_layers": 1, "num_attention_heads": 2}
IMAGE_TOKENS = {"vocabulary_map": {"<image>": 300, "<|extra_200|>": 301}}
EXPERTS = {"num_experts": 4, "moe_topk": 2}
GEMMA_EXPERTS: Json = {"num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": WIDTH}
INDEXER: Json = {"indexer_n_heads": 2, "indexer_kv_heads": 1, "indexer_head_dim": 256, "indexer_budget": 2048}
INDEXER |= {"indexer_compress_ratio": 4, "output_gate_type": "sigmoid"}
QWEN4 = {"text_config": INDEXER, "vision_config": {"deepstack_visual_indexes": []}}
MROPE = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [16, 24, 24]}
WITH_MROPE = {"text_config": {"rope_parameters": MROPE}}
LFM2 = {"layer_types": ["conv", "full_attention"], "conv_dim": WIDTH, "block_dim": WIDTH}
LLAMA4 = {"moe_layers": [1], "interleave_moe_layer_step": 2, "num_hidden_layers": 2, "no_rope_layers": [1, 0]}
LLAMA4 |= {"layer_types": ["chunked_attention", "full_attention"]}
KDA = {"kda_layers": [1, 2], "full_attn_layers": [3], "head_dim": 128, "num_heads": 2, "short_conv_kernel_size": 4}
# What else the defaults leave open, or tie together in ways that the limits break; and keys of releases that only
# vLLM reads.
SETTINGS: dict[str, Json] = {
    "afmoe": {"score_func": "sigmoid", "route_norm": True, "n_group": 1, "topk_group": 1},
    "bamba": MAMBA | {"attn_layer_indices": [1]},
    "chameleon": IMAGE_TOKENS | {"vq_config": {"base_channels": 32, "num_embeddings": 64}},
    "cohere_compass": {"text_config": {"rope_parameters": {"full_attention": MROPE}, "tie_word_embeddings": True}}
    | {"tie_word_embeddings": True},
    "dbrx": {"attn_config": {"rope_theta": 1e4, "clip_qkv": 8.0}},
    "deepseek_v2": {"n_group": 1, "topk_group": 1},
    "diffusion_gemma": {"text_config": GEMMA_EXPERTS},
    "dots1": {"moe_layer_freq": 1, "scoring_func": "sigmoid"},
    "emu3": IMAGE_TOKENS | {"vq_config": {"base_channels": 32, "codebook_size": 64}},
    "exaone_moe": {"is_moe_layer": [False, True, True]},
    "falcon": {"ffn_hidden_size": 4 * WIDTH, "bias": True},
    "falcon_h1": MAMBA | {"mamba_d_ssm": 512, "mamba_d_head": 64},
    "flint": {"decoder_sparse_step": 1},
    "gemma4": {"vision_config": TOWER | {"num_key_value_heads": 2, "position_embedding_size": 16}},
    "gemma4_text": GEMMA_EXPERTS | {"enable_moe_block": True},
    "glm4_moe": {"head_dim": 128},
    "glm4v": {"text_config": {"rope_parameters": MROPE | {"partial_rotary_factor": 0.5, "mrope_section": [8, 12, 12]}}},
    "glm4v_moe": {"text_config": {"head_dim": 128, "use_qk_norm": False}},
    "glm5_next": {"text_config": {"mhc": True, "mla_use_nope": True, "indexer_rope_interleave": True}},
    "glm_ocr": {"text_config": {"rope_parameters": MROPE | {"partial_rotary_factor": 1.0}}},
    "granite4_vision": {"downsample_rate": "1/7", "deepstack_layer_map": [[-1, 0]], "spatial_target_layers": [1]}
    | {"qformer_config": {"intermediate_size": 3072}},
    "granitemoehybrid": MAMBA | {"layer_types": ["mamba", "attention"], "position_embedding_type": "nope"},
    "granitemoeshared": {"shared_intermediate_size": WIDTH},
    "hunyuan_v1_dense": {"use_qk_norm": True},
    "hunyuan_v1_moe": EXPERTS
    | {"use_qk_norm": True, "moe_intermediate_size": WIDTH, "num_shared_expert": 1, "use_mixed_mlp_moe": True},
    "hy_v3": {"expert_hidden_dim": WIDTH, "route_norm": True, "qk_norm": True},
    "internvl+qwen3_moe": {"tie_word_embeddings": False},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1, "use_mamba_kernels": False},
    "kimi_linear": {"linear_attn_config": KDA, "mla_use_nope": True, "moe_layer_freq": 1},
    "lfm2": LFM2 | {"full_attn_idxs": [1]},
    "lfm2_moe": LFM2,
    "lfm2_vl": {"text_config": LFM2 | {"full_attn_idxs": [1]}, "vision_config": {"vision_use_head": False}},
    "lighton_ocr": {"vision_feature_layer": -1, "projector_hidden_act": "gelu", "multimodal_projector_bias": False},
    "llama4": {"text_config": LLAMA4},
    "llama4_text": LLAMA4,
    "longcat_flash": {"mla_scale_q_lora": True, "mla_scale_kv_lora": True, "zero_expert_type": "identity"},
    "mamba2": {"num_heads": 8},
    "minimax_m2": {"rotary_dim": 64, "scoring_func": "sigmoid", "use_routing_bias": True},
    "olmo_hybrid": {"linear_allow_neg_eigval": False},  # for which vLLM would need Triton
    "paddleocr_vl": WITH_MROPE,
    "phi": {"intermediate_size": 4 * WIDTH},
    "qwen2_5_omni_thinker": WITH_MROPE,
    "qwen2_5_vl": WITH_MROPE,
    "qwen2_vl": WITH_MROPE,
    "qwen3_vl_moe": {"text_config": {"norm_topk_prob": True}},
    "qwen4_exp": QWEN4,
    "qwen4_exp_text": INDEXER,
    "qwen4_moe": QWEN4,
    "zamba2": {"attention_hidden_size": 2 * WIDTH, "attention_head_dim": WIDTH},
}
# Releases with another text model than their class has by default, and their towers. Engines may name each pair's
# layers otherwise, so it is a family of its own.
PAIRS = {
    "internvl+qwen3": None,
    "internvl+qwen3_moe": None,
    "llava+mistral": "pixtral",
    "llava+qwen2": "siglip_vision_model",
    "llava_next+granite": "siglip_vision_model",
    "llava_next+mistral": None,
    "mistral3+ministral3": None,
    "paligemma+gemma2": None,
}


def limit(key: str, value: Any) -> Any:
    if isinstance(value, list):
        return [limit(key, each) for each in value]
    if value is None and key in LEFT_OPEN:
        return LEFT_OPEN[key]
    if type(value) is not int:
        return value
    if re.search(r"(token|start|end|patch|newline)_(id|index)", key):
        return value if value < VOCABULARY else 300 + value % 211
    if key in ("vision_feature_layer", "deepstack_visual_indexes"):
        return min(value, 0)
    if key == "decoder_sparse_step":  # vLLM fuses the dense layers between by other rules than `mlp_only_layers`
        return 2
    if key == "head_dim" and value % 64:
        return 128
    return next((min(value, most) for pattern, most in LIMITS.items() if re.fullmatch(pattern, key)), value)


def keep_few_layers(settings: Json, least: int) -> Json:
    """The first layers, and the first of each other kind."""
    key = next((key for key in LAYER_COUNTS if type(settings.get(key)) is int), None)
    count = settings[key] if key else len(settings.get("layers_block_type") or ())
    per_layer = {key: value for key, value in settings.items() if isinstance(value, list) and len(value) == count > 3}
    kinds = [str([each[n] for each in per_layer.values() if not isinstance(each[n], int)]) for n in range(count)]
    kept = sorted({*range(min(least, count)), *map(kinds.index, kinds)})
    counts = {key: len(kept) for key in LAYER_COUNTS if type(settings.get(key)) is int}
    settings = settings | counts | {key: [value[n] for n in kept] for key, value in per_layer.items()}
    if special := settings.get("per_layer_config"):
        settings["per_layer_config"] = {str(kept.index(int(n))): special[n] for n in special if int(n) in kept}
    return settings


def shrink(settings: Json, layers: int = 2) -> Json:
    shrunk = {}
    for key, value in keep_few_layers(settings, layers).items():
        if not isinstance(value, dict) or key.endswith("_dict"):
            shrunk[key] = limit(key, value)
        else:
            shrunk[key] = shrink(value, 1 if re.search("vision|visual|audio|vit", key) else layers)
    return shrunk


def merge(settings: Json, changes: Json) -> Json:
    nested = {key for key, value in changes.items() if isinstance(value, dict) and isinstance(settings.get(key), dict)}
    return settings | changes | {key: merge(settings[key], changes[key]) for key in nested}


def make_config(family: str) -> Any:
    model_type, _, text_type = family.partition("+")
    config_class, defaults = transformers.CONFIG_MAPPING[model_type], {}
    for key, part in (("text_config", text_type), ("vision_config", PAIRS.get(family))):
        if part:
            defaults[key] = transformers.CONFIG_MAPPING[part]().to_dict()
    settings = merge(shrink(config_class().to_dict() | defaults), SETTINGS.get(family, {}))
    return config_class.from_dict(settings)
