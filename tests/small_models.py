"""Small models of real architectures with random weights, saved by transformers itself."""

import torch
import transformers
from checkpoints import convert, quantize

from tools.make_standin import clef_config

DENSE = {"hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": 2, "vocab_size": 512}
DENSE |= {"num_attention_heads": 4, "num_key_value_heads": 2}
SETTINGS = {
    "llama": DENSE | {"tie_word_embeddings": True},
    "mixtral": DENSE | {"num_local_experts": 3},
    "minimax_m2": DENSE | {"num_local_experts": 3, "num_experts_per_tok": 2, "head_dim": 64, "rotary_dim": 64}
    | {"scoring_func": "sigmoid", "use_routing_bias": True, "bos_token_id": 1, "eos_token_id": 2},
    "deepseek_v3": DENSE | {"num_key_value_heads": 4, "n_routed_experts": 4, "num_experts_per_tok": 2, "n_group": 1}
    | {"topk_group": 1, "first_k_dense_replace": 1, "moe_intermediate_size": 128, "q_lora_rank": 128},
    "bert": DENSE,
    "t5": {"d_model": 256, "d_ff": 256, "d_kv": 64, "num_heads": 4, "num_layers": 2, "vocab_size": 512},
}  # fmt: skip
AUTO = {"bert": "MaskedLM", "t5": "Seq2SeqLM", "qwen3_5": "ImageTextToText", "qwen3_5_moe": "ImageTextToText"}
# The flags of convert_weights.py for each scheme; None stands for quantize_fp8.py.
SCHEMES = {
    "recipe": None,
    "fp8-block": ["--scheme", "fp8-block"],
    "ue8m0": ["--scheme", "fp8-block", "--scale-fmt", "ue8m0"],
    "compressed-block": ["--scheme", "fp8-block", "--format", "compressed-tensors"],
    "fp8-channel": ["--scheme", "fp8-channel"],
    "fp8-tensor": ["--scheme", "fp8-tensor"],
    "int8": ["--scheme", "int8"],
}


def auto_class(model_type):
    return getattr(transformers, f"AutoModelFor{AUTO.get(model_type, 'CausalLM')}")


def qwen_settings(model_type):
    config = {key: value for key, value in clef_config("tiny").items() if key not in {"model_type", "architectures"}}
    text = config["text_config"]
    del text["model_type"], config["vision_config"]["model_type"]
    text |= {"num_hidden_layers": 4, "layer_types": text["layer_types"][:4]}
    if model_type == "qwen3_5_moe":
        text |= {"num_experts": 3, "num_experts_per_tok": 2}
        text |= {"moe_intermediate_size": 128, "shared_expert_intermediate_size": 128}
    return config


def save_small_model(model_type, folder):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(model_type, **SETTINGS.get(model_type) or qwen_settings(model_type))
    model = auto_class(model_type).from_config(config, dtype=torch.bfloat16)
    # Qwen3.5-MoE is released with its experts stacked, as transformers holds them; the others are not.
    model.save_pretrained(folder, save_original_format=model_type != "qwen3_5_moe")
    return model


def make_copy(source, destination, scheme):
    flags = SCHEMES[scheme]
    return convert(source, destination, *flags) if flags else quantize(source, destination)


def cases(model_types):
    """quantize_fp8.py does not convert these three."""
    others = {"bert", "t5", "qwen3_5_moe"}
    return [(kind, scheme) for kind in model_types for scheme in SCHEMES if scheme != "recipe" or kind not in others]
