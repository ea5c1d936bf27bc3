"""The names under which each engine knows a checkpoint's modules, where they are not the checkpoint's own.

An engine takes every Linear that the ignore list lacks as quantized, and seldom says that it found no scale.
"""

import re
from collections.abc import Iterable, Mapping
from typing import TypeAlias

# For some model types, substitutions that are made one after another.
Renamings: TypeAlias = Mapping[str, Mapping[str, str]]

# A checkpoint of the inner model alone, and a tower that is CLIP's or SigLIP's.
IN_EVERY_TYPE = {r"^layers\.": "model.layers.", r"(?<=_tower\.)vision_model\.": ""}
TRANSFORMERS_NAMES: Renamings = {
    "audioflamingo3 aya_vision fuyu gemma3 glmasr got_ocr2 granite_speech granite_speech_plus internvl llava "
    "llava_next llava_next_video llava_onevision mistral3 mllama musicflamingo paligemma pp_chart2table qwen2_audio "
    "vibevoice_asr video_llava vipllava voxtral voxtral_realtime": {
        r"^language_model\.model\.": "language_model.", r"^(?!model\.|lm_head)": "model.",
    },
    "qwen2_vl qwen2_5_vl": {r"^model\.(?=layers)": "model.language_model.", r"^visual\.": "model.visual."},
    "qwen3_5 qwen3_5_moe": {r"^model\.language_model\.": "model."},  # when it is loaded as a text model
    "nemotron_h": {r"^backbone\.": "model."},
    "phimoe": {r"\.block_sparse_moe\.gate$": ".mlp.router"},
    "hy_v3 laguna": {r"\.shared_(mlp|expert)\.": ".shared_experts."},
    "deepseek_v4": {
        r"\.attn\.": ".self_attn.", r"\.ffn\.": ".mlp.",
        r"attn\.indexer(\.compressor)?": "attn.compressor.indexer", r"indexer\.weights": "indexer.scorer.weights",
        r"\.w([qo]_[ab]|kv|gate)$": r".\1_proj", r"\.w1$": ".gate_proj", r"\.w2$": ".down_proj", r"\.w3$": ".up_proj",
    },
}  # fmt: skip
# transformers renames these too, in more ways than are worth a table.
RENAMED_OTHERWISE = (
    "cohere_asr cosmos3_omni deepseek_ocr2 ernie4_5_vl_moe hrm_text jina_embeddings_v3 minimax_m3_vl nomic_bert "
    "paddleocr_vl pi0 qianfan_ocr shieldgemma2 t5gemma2"
)
# Only what the mapper of vLLM's own model class leaves undone.
VLLM_NAMES: Renamings = {
    "bamba granitemoehybrid jamba": {r"\.mamba\.": ".mixer."},
    "falcon_h1": {r"\.self_attn\.": "."},
    "gemma4 gemma4_text": {r"\.experts\b": ".moe.experts", r"\.k_proj$": ".v_proj"},  # some layers store no v_proj
    "bert roberta xlm-roberta": {r"^encoder\.": "model.encoder.", r"^roberta\.": "bert.", r"\.self\.": ".output."},
    "whisper": {r"^model(\.\w+\.layers\.\d+)": r"\1.layers", r"\.(fc\d)$": r".mlp.\1"},
    "gpt_oss": {r".*\.down_proj$": r"re:\g<0>$"},  # its mapper would rename this, but it leaves an expression alone
    "minimax_m2": {r"\.block_sparse_moe\.experts": ".mlp.experts"},
    "deepseek_v4": {r"\.(wq_a|wkv)$": ".fused_wqa_wkv", r"(?<=shared_experts\.)w[13]$": "gate_up_proj"},
}


def rename(modules: Iterable[str], table: Renamings, model_type: object) -> set[str]:
    substitutions = next((found for types, found in table.items() if model_type in types.split()), {})
    for pattern, replacement in {**IN_EVERY_TYPE, **substitutions}.items():
        modules = [re.sub(pattern, replacement, module) for module in modules]
    return set(modules)


def rename_for_vllm(modules: Iterable[str], model_type: object, all_names: Iterable[str]) -> set[str]:
    modules = rename(modules, VLLM_NAMES, model_type)
    if model_type != "falcon_h1":
        return modules
    # Its mixers are numbered on from the last layer.
    layers = len({match[0] for name in all_names if (match := re.search(r"layers\.\d+", name))})
    return {re.sub(r"layers\.(\d+)\.mamba", lambda match: f"{layers + int(match[1])}.mixer", name) for name in modules}
