"""What a module is, by its name. Both converters use these tables."""

import re

# Engines run each of these as one matrix, so a group is quantized whole or not at all.
FUSED_GROUPS = (
    ("q_proj", "k_proj", "v_proj"), ("gate_proj", "up_proj"), ("in_proj_qkv", "in_proj_z"), ("w1", "w3"),
    ("q_a_proj", "kv_a_proj_with_mqa"), ("query", "key", "value"), ("wq", "wk", "wv"), ("q_lin", "k_lin", "v_lin"),
)  # fmt: skip
PROJECTIONS = frozenset(
    {"q_proj", "k_proj", "v_proj", "o_proj", "qkv_proj", "gate_proj", "up_proj", "down_proj", "gate_up_proj"}
    | {"in_proj_qkv", "in_proj_z", "in_proj_qkvz", "out_proj", "w1", "w2", "w3"}
    | {"q_a_proj", "q_b_proj", "kv_a_proj_with_mqa", "kv_b_proj"}
)
EMBEDDING = re.compile(r"(^|\.)(embed_(tokens|positions)\w*|pos_embed|wte|wpe|shared|\w*embeddings?)$")
LINEAR_EMBEDDING = re.compile(r"\.(patch_embedding|relative_pos_embeddings)\.weight$")  # Linears, despite the name
# Modules that stay as they are whatever their last name, each with the reason that is reported.
ALWAYS_KEPT = re.compile(
    r"""(?P<output_head> (^|\.)lm_head($|\.) )
    | (?P<vision_or_audio_tower> visual | (^|[._])(vision|audio|image|video|speech)[._]
        | (?<!vocab_)projector | connector\. )
    | (?P<narrow_projection> \.in_proj_(a|b|ba)$ )
    | (?P<router> (^|\.)(router|gate|shared_expert_gate)($|\.) )
    | (?P<speculative_decoding_layer> (^|\.)mtp\. )""",
    re.VERBOSE,
)
# The order in which transformers declares modules, which is the order of llm-compressor's ignore list.
MODULE_ORDER = (
    "model visual blocks attn qkv proj language_model layers linear_attn norm out_proj in_proj_qkv in_proj_z in_proj_b "
    "in_proj_a self_attn q_proj k_proj v_proj o_proj mlp gate_proj up_proj down_proj merger"
)
