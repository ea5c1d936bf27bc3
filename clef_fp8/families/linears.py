"""The Linears of the architectures that only convert_weights.py takes."""

import re

from clef_fp8.families.layers import PROJECTIONS

# Names that are a Linear in every architecture of transformers that uses them.
LINEARS = PROJECTIONS | {
    "query", "key", "value", "dense", "query_proj", "key_proj", "value_proj", "q_lin", "k_lin", "v_lin", "out_lin",
    "q", "k", "v", "o", "wi", "wi_0", "wi_1", "wo", "wq", "wk", "wv", "wq_b", "wqkv", "Wqkv", "Wi", "Wo", "W_pack",
    "query_key_value", "dense_h_to_4h", "dense_4h_to_h", "kv_proj", "fc1", "fc2", "fc_in", "fc_out", "lin1", "lin2",
}  # fmt: skip
# In GPT-2 these are Conv1D, whose weight is transposed. Elsewhere they may be Linears.
CONV1D_NAMES = {"c_attn", "c_proj", "c_fc"}
CONV1D_NAMES_ARE_LINEAR = ("gpt_bigcode", "gpt_neo", "starcoder2")
CONV1D_NAMES_ARE_CONV1D = ("gpt2", "gpt-sw3", "openai-gpt", "imagegpt", "decision_transformer", "clvp")
TASK_HEAD = re.compile(r"(^|\.)(cls|pooler|classifier|predictions|\w+_head)\.")
# Tied heads that leave no trace in a checkpoint, and are not called lm_head.
TIED_HEADS = {
    "biogpt": "output_projection", "trocr": "output_projection", "whisper": "proj_out", "moonshine": "proj_out",
    "gpt_neox": "embed_out", "gpt_neox_japanese": "embed_out", "t5gemma": "lm_head.out_proj",
    "t5gemma2": "lm_head.out_proj",
}  # fmt: skip


def is_linear(name: str, model_type: object) -> bool | None:
    """By the last part of a module's name. None if that is not known."""
    if name in CONV1D_NAMES and model_type in CONV1D_NAMES_ARE_LINEAR:
        return True
    if name in CONV1D_NAMES:
        return False if model_type in CONV1D_NAMES_ARE_CONV1D else None
    if name in LINEARS:
        return model_type != "ibert"  # I-BERT gives BERT's names to modules of its own
    return None
