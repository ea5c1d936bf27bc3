"""The table of model families: for each, a miniature with random weights, saved as its release is.

A miniature keeps the widths that make its release awkward, such as a projection that ends in a partial block. Every
token goes to every expert, or a rounding that changed the choice of experts would drown out all else in the logits.
"""

import json
import re
import sys
from dataclasses import dataclass, field
from pathlib import Path

import torch
import transformers
from safetensors.torch import load_file, save_file

from tools.make_standin import clef_config

TEXT = {"hidden_size": 256, "intermediate_size": 512, "num_hidden_layers": 2, "vocab_size": 512}
TEXT |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 128, "max_position_embeddings": 256}
TEXT |= {"bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0}
QWEN_MOE = {"num_experts": 2, "num_experts_per_tok": 2, "moe_intermediate_size": 384, "norm_topk_prob": True}
DEEPSEEK_MOE = {"n_routed_experts": 2, "num_experts_per_tok": 2, "moe_intermediate_size": 256}
DEEPSEEK_MOE |= {"n_group": 1, "topk_group": 1, "first_k_dense_replace": 1}
LOCAL_EXPERTS = {"num_local_experts": 2, "num_experts_per_tok": 2}
LATENT_ATTENTION = {"num_key_value_heads": 4, "head_dim": 64, "q_lora_rank": 256}  # kv_a_proj_with_mqa has 576 rows
DELTA_NET = {"layer_types": ["linear_attention", "full_attention"], "linear_num_key_heads": 2}
DELTA_NET |= {"linear_num_value_heads": 2, "shared_expert_intermediate_size": 256}
GRANITE = {"layer_types": ["mamba", "attention"], "shared_intermediate_size": 512, "tie_word_embeddings": True}
GRANITE |= {"mamba_n_heads": 8, "mamba_d_state": 128, "mamba_chunk_size": 16, "head_dim": 64}  # in_proj has 1,288 rows
GRANITE |= {"attention_multiplier": 0.125, "position_embedding_type": "nope"}
GEMMA4 = {"layer_types": ["sliding_attention", "full_attention"], "global_head_dim": 128}
GEMMA4 |= {"vocab_size_per_layer_input": 512}
TOWER = {"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 1, "num_attention_heads": 2}
GEMMA4_TOWER = TOWER | {"num_key_value_heads": 2, "position_embedding_size": 16}
SQUARE_IMAGES = {"image_size": 28, "patch_size": 14}
QWEN_TOWER = {"depth": 1, "hidden_size": 128, "intermediate_size": 256, "num_heads": 2, "out_hidden_size": 256}
MROPE = {"rope_type": "default", "rope_theta": 1e6, "mrope_section": [16, 24, 24]}
QWEN3_VL = {"text_config": TEXT | {"rope_parameters": MROPE | {"mrope_interleaved": True}}}
QWEN3_VL |= {"vision_config": QWEN_TOWER | {"deepstack_visual_indexes": [0], "num_position_embeddings": 16}}
DEEPSEEK_V4_NAMES = {
    r"^model\.": "", "embed_tokens": "embed", r"hc_head\.hc_": "hc_head_", r"(attn|ffn)_hc\.": r"hc_\1_",
    "input_layernorm": "attn_norm", "post_attention_layernorm": "ffn_norm", "self_attn": "attn", r"\.mlp\.": ".ffn.",
    "e_score_correction_bias": "bias", "sinks": "attn_sink", "q_a_norm": "q_norm", "position_bias": "ape",
    r"experts\.gate_proj": "experts.w1", r"experts\.down_proj": "experts.w2", r"experts\.up_proj": "experts.w3",
    r"(q|o)_(a|b)_proj": r"w\1_\2", r"(kv|gate)_proj": r"w\1", r"scorer\.": "",
    r"compressor\.indexer\.(?=wq_b|weights_proj)": "indexer.", r"compressor\.indexer": "indexer.compressor",
    r"compressor\.kv_norm": "compressor.norm",
}  # fmt: skip


def qwen3_5(**text):
    config = {key: value for key, value in clef_config("tiny").items() if key not in {"model_type", "architectures"}}
    del config["text_config"]["model_type"], config["vision_config"]["model_type"]
    config["text_config"] |= {"num_hidden_layers": 2, "layer_types": DELTA_NET["layer_types"]}
    config["text_config"] |= {"linear_num_key_heads": 2} | text
    return config


@dataclass(frozen=True)
class Family:
    model_type: str
    settings: dict
    landmarks: str  # names from the release's own index, which the miniature must have
    auto: str = "AutoModelForCausalLM"
    dtype: torch.dtype = torch.bfloat16
    stacked: bool = False  # the release stacks its experts, as transformers does in memory
    transposed: str = ""  # tensors that the release stores as [experts, in, out], and save_pretrained does not
    renames: dict = field(default_factory=dict)  # from what save_pretrained writes to what the release has
    unused: tuple = ()  # how the names of tensors begin that only the release has, shaped as the layer before has them
    runs_in_f32: bool = False  # transformers cannot run the original in BF16
    vllm: bool = True  # its CPU build can make the model
    vllm_settings: dict = field(default_factory=dict)


VISION = "AutoModelForImageTextToText"
FAMILIES = {
    "Llama 3": Family("llama", TEXT, "model.layers.0.self_attn.q_proj.weight lm_head.weight"),
    "SmolLM2": Family(
        "llama",
        TEXT | {"hidden_size": 576, "num_attention_heads": 9, "num_key_value_heads": 3, "head_dim": 64}
        | {"num_hidden_layers": 1, "tie_word_embeddings": True},
        "model.layers.0.mlp.gate_proj.weight",
    ),
    "Llama 4": Family(
        "llama4",
        {
            "text_config": TEXT | LOCAL_EXPERTS
            | {"intermediate_size": 384, "intermediate_size_mlp": 512, "interleave_moe_layer_step": 2},
            "vision_config": TOWER | SQUARE_IMAGES | {"intermediate_size": 512, "vision_output_dim": 128}
            | {"projector_input_dim": 128, "projector_output_dim": 128},
        },
        "language_model.model.layers.1.feed_forward.experts.gate_up_proj language_model.lm_head.weight "
        "vision_model.model.layers.0.self_attn.q_proj.weight",
        VISION,
    ),
    "Qwen3": Family("qwen3", TEXT, "model.layers.0.self_attn.q_norm.weight"),
    "Qwen3-Embedding": Family(
        "qwen3", TEXT | {"tie_word_embeddings": True}, "layers.0.mlp.up_proj.weight", renames={r"^model\.": ""},
        vllm_settings={"runner": "pooling"},
    ),
    "Qwen3-MoE": Family("qwen3_moe", TEXT | QWEN_MOE, "model.layers.0.mlp.experts.1.up_proj.weight"),
    "Qwen3-Next": Family(
        "qwen3_next",
        TEXT | QWEN_MOE | DELTA_NET,
        "model.layers.0.linear_attn.in_proj_ba.weight model.layers.0.mlp.experts.1.up_proj.weight",
    ),
    "Qwen3.5, Clef": Family("qwen3_5", qwen3_5(), "model.language_model.layers.0.linear_attn.in_proj_a.weight", VISION),
    "Qwen3.5-MoE": Family(
        "qwen3_5_moe",
        qwen3_5(**QWEN_MOE, shared_expert_intermediate_size=256),
        "model.language_model.layers.0.mlp.experts.gate_up_proj model.visual.merger.linear_fc1.weight",
        VISION,
        stacked=True,
    ),
    "Qwen2.5-VL": Family(
        "qwen2_5_vl",
        {
            "text_config": TEXT | {"num_attention_heads": 2, "rope_parameters": MROPE},
            "vision_config": QWEN_TOWER | {"fullatt_block_indexes": [0]},
        },
        "model.layers.0.self_attn.q_proj.bias visual.blocks.0.attn.qkv.weight visual.merger.mlp.0.weight",
        VISION,
    ),
    "Qwen3-VL": Family("qwen3_vl", QWEN3_VL, "model.visual.deepstack_merger_list.0.linear_fc1.weight", VISION),
    "Qwen3-VL-MoE": Family(
        "qwen3_vl_moe",
        QWEN3_VL | {"text_config": QWEN3_VL["text_config"] | QWEN_MOE},
        "model.language_model.layers.0.mlp.experts.gate_up_proj",
        VISION,
        stacked=True,
        transposed=r".*\.experts\.",
    ),
    "DeepSeek-V2-Lite": Family(
        "deepseek_v2",
        TEXT | DEEPSEEK_MOE | LATENT_ATTENTION | {"q_lora_rank": None},
        "model.layers.0.self_attn.q_proj.weight model.layers.0.mlp.up_proj.weight",
    ),
    "DeepSeek-V3": Family(
        "deepseek_v3",
        TEXT | DEEPSEEK_MOE | LATENT_ATTENTION | {"topk_method": "noaux_tc", "scoring_func": "sigmoid"},
        "model.layers.0.self_attn.kv_a_proj_with_mqa.weight model.layers.1.mlp.experts.0.gate_proj.weight",
    ),
    "DeepSeek-V4": Family(
        "deepseek_v4",
        TEXT | {"n_routed_experts": 2, "num_experts_per_tok": 2, "moe_intermediate_size": 256, "q_lora_rank": 256}
        | {"num_key_value_heads": 1, "o_groups": 2, "o_lora_rank": 128, "index_n_heads": 2, "intermediate_size": 256}
        | {"layer_types": ["sliding_attention", "compressed_sparse_attention"], "mlp_layer_types": ["moe", "moe"]},
        "embed.weight head.weight layers.0.attn.wq_a.weight layers.0.attn.wo_a.weight layers.0.attn.kv_norm.weight "
        "layers.0.ffn.experts.0.w1.weight layers.0.ffn.shared_experts.w1.weight layers.1.attn.indexer.wq_b.weight "
        "layers.1.attn.indexer.compressor.wkv.weight layers.1.attn.indexer.weights_proj.weight",
        renames=DEEPSEEK_V4_NAMES,
        runs_in_f32=True,
        vllm=False,
    ),
    "GLM-4.5": Family(
        "glm4_moe",
        TEXT | DEEPSEEK_MOE | {"attention_bias": True},
        "model.layers.1.mlp.shared_experts.up_proj.weight model.layers.1.mlp.gate.e_score_correction_bias",
    ),
    "Gemma 3": Family(
        "gemma3",
        {"text_config": TEXT, "vision_config": TOWER | SQUARE_IMAGES | {"vision_use_head": False}}
        | {"mm_tokens_per_image": 4},
        "language_model.model.layers.0.mlp.up_proj.weight multi_modal_projector.mm_input_projection_weight "
        "vision_tower.vision_model.encoder.layers.0.mlp.fc1.weight",
        VISION,
        renames={r"^vision_tower\.(?!vision_model)": "vision_tower.vision_model."},
    ),
    "Gemma 4": Family(
        "gemma4",
        {"text_config": TEXT | GEMMA4, "vision_config": GEMMA4_TOWER},
        "model.language_model.layers.0.per_layer_input_gate.weight model.embed_vision.embedding_projection.weight "
        "model.vision_tower.encoder.layers.0.mlp.up_proj.linear.weight",
        VISION,
    ),
    "Gemma 4 E2B": Family(
        "gemma4",
        {
            "text_config": TEXT | GEMMA4 | {"num_hidden_layers": 3, "num_kv_shared_layers": 1}
            | {"layer_types": [*GEMMA4["layer_types"], "full_attention"], "use_double_wide_mlp": True},
            "vision_config": GEMMA4_TOWER,
        },
        "model.language_model.layers.2.self_attn.v_proj.weight model.language_model.layers.2.self_attn.k_norm.weight",
        VISION,
        unused=("model.language_model.layers.2.self_attn.k_", "model.language_model.layers.2.self_attn.v_"),
    ),
    "Gemma 4 MoE": Family(
        "gemma4",
        {
            "text_config": TEXT | GEMMA4 | {"hidden_size_per_layer_input": 0, "enable_moe_block": True}
            | {"num_experts": 2, "top_k_experts": 2, "moe_intermediate_size": 192}  # 704 in the release
            | {"attention_k_eq_v": True, "num_global_key_value_heads": 2},
            "vision_config": GEMMA4_TOWER,
        },
        "model.language_model.layers.0.experts.gate_up_proj model.language_model.layers.0.router.proj.weight",
        VISION,
    ),
    "Mistral Small 3": Family(
        "mistral3",
        {
            "text_config": TEXT | {"model_type": "mistral", "sliding_window": None},
            "vision_config": TOWER | SQUARE_IMAGES | {"model_type": "pixtral", "head_dim": 64},
            "tie_word_embeddings": False,
        },
        "language_model.model.layers.0.mlp.up_proj.weight language_model.lm_head.weight "
        "vision_tower.transformer.layers.0.attention.q_proj.weight multi_modal_projector.linear_1.weight",
        VISION,
    ),
    "Mixtral": Family("mixtral", TEXT | LOCAL_EXPERTS, "model.layers.0.block_sparse_moe.experts.0.w1.weight"),
    "MiniMax M2": Family(
        "minimax_m2",
        TEXT | LOCAL_EXPERTS | {"rotary_dim": 64, "scoring_func": "sigmoid", "use_routing_bias": True},
        "model.layers.0.block_sparse_moe.experts.0.w1.weight model.layers.0.block_sparse_moe.e_score_correction_bias",
    ),
    "Granite 4": Family(
        "granitemoehybrid",
        TEXT | GRANITE | {"num_local_experts": 0, "num_experts_per_tok": 0},
        "model.layers.0.mamba.in_proj.weight model.layers.0.shared_mlp.input_linear.weight",
    ),
    "Granite 4 MoE": Family(
        "granitemoehybrid",
        TEXT | GRANITE | LOCAL_EXPERTS,
        "model.layers.0.block_sparse_moe.input_linear.weight model.layers.0.block_sparse_moe.router.layer.weight",
    ),
    "Nemotron 3 Nano": Family(
        "nemotron_h",
        {key: value for key, value in TEXT.items() if key != "num_hidden_layers"}
        | {"layers_block_type": ["mamba", "moe", "attention"], "n_routed_experts": 8, "num_experts_per_tok": 8}
        | {"moe_intermediate_size": 192, "moe_shared_expert_intermediate_size": 256}  # 1,856 in the release
        | {"mamba_num_heads": 64, "mamba_head_dim": 8, "n_groups": 1, "ssm_state_size": 128, "chunk_size": 16},
        "backbone.embeddings.weight backbone.layers.0.mixer.in_proj.weight "
        "backbone.layers.1.mixer.experts.0.up_proj.weight",
        renames={r"\.embedding\.": ".embeddings."},
    ),
    "Falcon-H1": Family(
        "falcon_h1",
        TEXT | {"mamba_d_ssm": 512, "mamba_n_heads": 8, "mamba_d_state": 128, "mamba_chunk_size": 16},
        "model.layers.0.mamba.in_proj.weight model.layers.0.feed_forward.up_proj.weight",
    ),
    "LFM2": Family(
        "lfm2",
        TEXT | {"layer_types": ["conv", "full_attention"], "block_auto_adjust_ff_dim": False, "head_dim": 64}
        | {"block_dim": 256, "conv_dim": 256},
        "model.layers.0.conv.in_proj.weight model.layers.1.self_attn.out_proj.weight",
    ),
    "gpt-oss, in BF16": Family(
        "gpt_oss", TEXT | LOCAL_EXPERTS | {"head_dim": 64}, "model.layers.0.mlp.experts.gate_up_proj_bias"
    ),
    "Phi-4": Family("phi3", TEXT | {"head_dim": 64}, "model.layers.0.self_attn.qkv_proj.weight"),
    "BLOOM": Family(
        "bloom",
        {"hidden_size": 256, "n_layer": 2, "n_head": 2, "vocab_size": 512},
        "word_embeddings.weight h.0.self_attention.query_key_value.weight",
        renames={r"^transformer\.": ""},
    ),
    "OPT-6.7B": Family(
        "opt",
        {"hidden_size": 256, "word_embed_proj_dim": 256, "ffn_dim": 512, "num_hidden_layers": 2, "vocab_size": 512}
        | {"num_attention_heads": 2, "max_position_embeddings": 256},
        "decoder.embed_tokens.weight decoder.layers.0.fc1.weight",
        dtype=torch.float16,
        renames={r"^model\.": ""},
    ),
    "T5": Family(
        "t5",
        {"d_model": 256, "d_ff": 512, "d_kv": 64, "num_heads": 4, "num_layers": 1, "vocab_size": 512}
        | {"decoder_start_token_id": 0},
        "shared.weight encoder.block.0.layer.1.DenseReluDense.wi.weight",
        "AutoModelForSeq2SeqLM",
        torch.float32,
        vllm=False,
    ),
    "Whisper": Family(
        "whisper",
        {"d_model": 256, "vocab_size": 512, "max_source_positions": 16, "max_target_positions": 64}
        | {f"{side}_{key}": value for side in ("encoder", "decoder")
           for key, value in {"layers": 1, "attention_heads": 4, "ffn_dim": 512}.items()}
        | {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "decoder_start_token_id": 1}
        | {"begin_suppress_tokens": None},
        "model.encoder.conv1.weight model.decoder.layers.0.encoder_attn.k_proj.weight",
        "AutoModelForSpeechSeq2Seq",
        torch.float16,
    ),
    "MiniLM": Family(
        "bert",
        {"hidden_size": 384, "intermediate_size": 512, "num_hidden_layers": 1, "vocab_size": 512},
        "encoder.layer.0.attention.self.query.weight pooler.dense.weight",
        "AutoModel",
        torch.float32,
    ),
    "ViT": Family(
        "vit",
        TOWER | SQUARE_IMAGES | {"hidden_size": 256},
        "vit.encoder.layer.0.attention.attention.query.weight classifier.weight",
        "AutoModelForImageClassification",
        torch.float32,
        vllm=False,
    ),
}  # fmt: skip


def save_miniature(family, folder):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family.model_type, **family.settings)
    model = getattr(transformers, family.auto).from_config(config, dtype=family.dtype)
    with torch.no_grad():
        for name, weight in model.named_parameters():
            if weight.ndim > 1:
                # Rows of unlike sizes give unlike scales, so that a scale in the wrong place shows.
                weight.normal_(std=0.02).mul_(0.5 + torch.rand(*weight.shape[:-1], 1))
            elif name.endswith("k_norm.weight"):
                weight.mul_(0.1)  # nothing else scales Gemma 4's attention, which would magnify every rounding
    model.save_pretrained(folder, save_original_format=not family.stacked)

    tensors = {}
    for name, tensor in load_file(folder / "model.safetensors").items():
        if family.transposed and re.match(family.transposed, name):
            tensor = tensor.transpose(1, 2)
        for pattern, replacement in family.renames.items():
            name = re.sub(pattern, replacement, name)
        tensors[name] = tensor.clone(memory_format=torch.contiguous_format)
    for name, tensor in list(tensors.items()):
        in_next_layer = re.sub(r"(?<=layers\.)\d+", lambda number: str(int(number[0]) + 1), name)
        if in_next_layer.startswith(family.unused):
            tensors[in_next_layer] = tensor.clone()
    assert set(family.landmarks.split()) <= tensors.keys(), sorted(tensors)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder


def save_for_engines(name, work):
    """As tools/engines saves its own miniatures, whose folders are named for their model types."""
    family = FAMILIES[name]
    folder = work / f"{family.model_type}@{re.sub(r'[^A-Za-z0-9.]+', '-', name)}"
    if not folder.exists():
        config = json.loads((save_miniature(family, folder / "original") / "config.json").read_text())
        built = {"class": config["architectures"][0], "vllm_settings": family.vllm_settings}
        (folder / "built.json").write_text(json.dumps(built))
    return folder


if __name__ == "__main__":
    for name in FAMILIES:
        save_for_engines(name, Path(sys.argv[1]))
