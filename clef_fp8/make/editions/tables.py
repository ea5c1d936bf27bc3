"""Never edit these tables. The recipe is fixed too, and has edition 2's for good."""

import re
from collections.abc import Mapping
from dataclasses import fields

from clef_fp8.base.jsonfile import Json
from clef_fp8.checkpoint.inventory import FileRules
from clef_fp8.families.family import Family, Stacks
from clef_fp8.families.modules import ModuleRules, find_row

PROJECTIONS = {
    "q_proj", "k_proj", "v_proj", "o_proj", "qkv_proj", "gate_proj", "up_proj", "down_proj", "gate_up_proj", "out_proj",
    "in_proj_qkv", "in_proj_z", "in_proj_qkvz", "w1", "w2", "w3", "q_a_proj", "q_b_proj", "kv_a_proj_with_mqa",
    "kv_b_proj",
}  # fmt: skip
OLD_LINEARS = PROJECTIONS | {
    "query", "key", "value", "dense", "query_proj", "key_proj", "value_proj", "q_lin", "k_lin", "v_lin", "out_lin",
    "q", "k", "v", "o", "wi", "wi_0", "wi_1", "wo", "wq", "wk", "wv", "wq_b", "wqkv", "Wqkv", "Wi", "Wo", "W_pack",
    "query_key_value", "dense_h_to_4h", "dense_4h_to_h", "kv_proj", "fc1", "fc2", "fc_in", "fc_out", "lin1", "lin2",
}  # fmt: skip
MODULES_1 = ModuleRules(
    embeddings=re.compile(r"(^|\.)(embed_(tokens|positions)\w*|pos_embed|wte|wpe|shared|\w*embeddings?)$"),
    linear_embeddings=re.compile(r"\.(patch_embedding|relative_pos_embeddings)\.weight$"),
    always_skipped=re.compile(
        r"""(?P<output_head> (^|\.)lm_head($|\.) ) | (?P<vision_or_audio_tower> visual
            | (^|[._])(vision|audio|image|video|speech)[._] | (?<!vocab_)projector | connector\. )
        | (?P<narrow_projection> \.in_proj_(a|b|ba)$ ) | (?P<router> (^|\.)(router|gate|shared_expert_gate)($|\.) )
        | (?P<speculative_decoding_layer> (^|\.)mtp\. )""", re.VERBOSE,
    ),
    fused=(
        ("q_proj", "k_proj", "v_proj"), ("gate_proj", "up_proj"), ("in_proj_qkv", "in_proj_z"), ("w1", "w3"),
        ("q_a_proj", "kv_a_proj_with_mqa"), ("query", "key", "value"), ("wq", "wk", "wv"), ("q_lin", "k_lin", "v_lin"),
    ),
    module_order="""model visual blocks attn qkv proj language_model layers linear_attn norm out_proj in_proj_qkv
        in_proj_z in_proj_b in_proj_a self_attn q_proj k_proj v_proj o_proj mlp gate_proj up_proj down_proj merger""",
    replicated=re.compile(r"\.(q_a_proj|kv_a_proj_with_mqa|wq_a|wkv|per_layer_\w+|indexer\.\w+)$"),
    row_parallel=re.compile(
        r"\.(o_proj|out_proj|down_proj|w2|[wW]?o|wo_b|output_linear|fc2|fc_out|c_proj|dense_4h_to_h|out_lin|lin2"
        r"|(output|attention|attn)\.dense)$"
    ),
    lists_engine_names=False,
)  # fmt: skip
OLD_PREFIXES = {r"^layers\.": "model.layers.", r"(?<=_tower\.)vision_model\.": ""}
MODULES_2 = MODULES_1.extended(transformers_names=OLD_PREFIXES, vllm_names=OLD_PREFIXES, lists_engine_names=True)
OLD_TRANSFORMERS_NAMES = {
    "audioflamingo3 aya_vision fuyu gemma3 glmasr got_ocr2 granite_speech granite_speech_plus internvl llava "
    "llava_next llava_next_video llava_onevision mistral3 mllama musicflamingo paligemma pp_chart2table qwen2_audio "
    "vibevoice_asr video_llava vipllava voxtral voxtral_realtime":
        {r"^language_model\.model\.": "language_model.", r"^(?!model\.|lm_head)": "model."},
    "qwen2_vl qwen2_5_vl": {r"^model\.(?=layers)": "model.language_model.", r"^visual\.": "model.visual."},
    "qwen3_5 qwen3_5_moe": {r"^model\.language_model\.": "model."},
    "nemotron_h": {r"^backbone\.": "model."},
    "phimoe": {r"\.block_sparse_moe\.gate$": ".mlp.router"},
    "hy_v3 laguna": {r"\.shared_(mlp|expert)\.": ".shared_experts."},
    "deepseek_v4": {
        r"\.attn\.": ".self_attn.", r"\.ffn\.": ".mlp.", r"attn\.indexer(\.compressor)?": "attn.compressor.indexer",
        r"indexer\.weights": "indexer.scorer.weights", r"\.w([qo]_[ab]|kv|gate)$": r".\1_proj",
        r"\.w1$": ".gate_proj", r"\.w2$": ".down_proj", r"\.w3$": ".up_proj",
    },
}  # fmt: skip
OLD_VLLM_NAMES = {
    "bamba granitemoehybrid jamba": {r"\.mamba\.": ".mixer."},
    "falcon_h1": {r"\.self_attn\.": "."},
    "gemma4 gemma4_text": {r"\.experts\b": ".moe.experts", r"\.k_proj$": ".v_proj"},
    "bert roberta xlm-roberta": {r"^encoder\.": "model.encoder.", r"^roberta\.": "bert.", r"\.self\.": ".output."},
    "whisper": {r"^model(\.\w+\.layers\.\d+)": r"\1.layers", r"\.(fc\d)$": r".mlp.\1"},
    "gpt_oss": {r".*\.down_proj$": r"re:\g<0>$"},
    "minimax_m2": {r"\.block_sparse_moe\.experts": ".mlp.experts"},
    "deepseek_v4": {r"\.(wq_a|wkv)$": ".fused_wqa_wkv", r"(?<=shared_experts\.)w[13]$": "gate_up_proj"},
}
RENAMED_OTHERWISE = """cohere_asr cosmos3_omni deepseek_ocr2 ernie4_5_vl_moe hrm_text jina_embeddings_v3 minimax_m3_vl
    nomic_bert paddleocr_vl pi0 qianfan_ocr shieldgemma2 t5gemma2"""


def modules_in_edition_2(config: Json) -> ModuleRules:
    return MODULES_2.extended(
        transformers_names=find_row(OLD_TRANSFORMERS_NAMES, config, {}),
        vllm_names=find_row(OLD_VLLM_NAMES, config, {}),
        numbers_mixers_last=config.get("model_type") == "falcon_h1",
        renamed_otherwise=config.get("model_type") in RENAMED_OTHERWISE.split(),
    )


ROWS_1: Mapping[str, Json] = {
    "gpt_bigcode gpt_neo starcoder2": {"linears": {"c_attn", "c_proj", "c_fc"}},
    "gpt2 gpt-sw3 openai-gpt imagegpt decision_transformer clvp": {"not_linears": {"c_attn", "c_proj", "c_fc"}},
    "ibert": {"not_linears": OLD_LINEARS},
    "biogpt trocr": {"tied_heads": {"output_projection"}},
    "whisper moonshine": {"tied_heads": {"proj_out"}},
    "gpt_neox gpt_neox_japanese": {"tied_heads": {"embed_out"}},
    "t5gemma t5gemma2": {"tied_heads": {"lm_head.out_proj"}},
}
TRANSPOSED = {"reads_only_stacks": True, "stacks": Stacks(transposed=True)}
ROWS_2: Mapping[str, Json] = {
    **ROWS_1,
    "albert": {"linears": {"ffn", "ffn_output"}},
    "bamba deberta falcon_h1 mamba2 nemotron_h": {"linears": {"in_proj"}},
    "blip-2 instructblip instructblipvideo": {"tied_heads": {"language_model.lm_head"}},
    "deepseek_v4": {
        "linears": {"wq_a", "wkv", "wo_a", "wo_b", "o_a_proj", "o_b_proj"}, "ignored_together": {"wq_a", "wkv"},
        "skipped": {"compressor|weights_proj|^head$|^embed$": "sensitive"}, "more_config": {"expert_dtype": "fp8"},
    },
    "gemma4 gemma4_text": {"reads_only_stacks": True, "linears": {"per_layer_input_gate", "per_layer_projection"}},
    "granitemoehybrid": {
        "linears": {"in_proj", "input_linear", "output_linear"},
        "reads_only_stacks": True, "stacks": Stacks("input_linear", "output_linear"),
    },
    "granitemoeshared": {"linears": {"input_linear", "output_linear"}},
    "jamba lfm2 lfm2_moe lfm2_vl": {"skipped": {r"\.(mamba|conv)\.": "a mixer that vLLM cannot quantize"}},
    "kosmos-2 kosmos-2.5": {"tied_heads": {"text_model.lm_head"}},
    "llama4 llama4_text": TRANSPOSED | {"unstacks_compressed": True, "reordered_rows": {"q_proj", "k_proj"}},
    "luke": {"tied_heads": {"entity_predictions.decoder"}},
    "minimax": {"linears": {"output_gate"}},
    "minimax_m3_vl_text mistral4": {"reads_only_stacks": True},
    "qwen3_vl_moe qwen3_vl_moe_text": TRANSPOSED,
    "recurrent_gemma": {"linears": {"linear_x", "linear_y", "linear_out"}},
    "speecht5": {"tied_heads": {"text_decoder_postnet.lm_head"}},
}  # fmt: skip


def old_family(modules: ModuleRules, rows: Mapping[str, Json], config: Json) -> Family:
    shared = {each.name: getattr(modules, each.name) for each in fields(modules)}
    return Family(
        **shared,
        linears=frozenset(OLD_LINEARS),
        stored_fused=frozenset({"qkv_proj", "gate_up_proj", "input_linear"}),
        may_end_ragged=frozenset({"kv_a_proj_with_mqa"}),
        task_heads=re.compile(r"(^|\.)(cls|pooler|classifier|predictions|\w+_head)\."),
        calibrated_scales=re.compile(r"(\.(input|input_global|activation|q|k|v|kv)|_proj_(input|activation))_scale$"),
    ).extended(**find_row(rows, config, {}))


LEFT_BEHIND_1 = r"""(?P<hidden> \..* ) | (?P<in_a_subfolder> .*/.* )
    | (?P<describes_the_source> README\.md | MANIFEST\.json | QUANTIZATION\.md | recipe\.yaml
        | (hf_quant|quantize|quantization)_config\.json )
    | (?P<weights_in_another_format> (?!training_args).*
        \.(bin|ckpt|ggml|gguf|h5|keras|msgpack|onnx|onnx_data|ot|pt|pth|tflite) (\.index\.json)? )"""
FILES_2 = FileRules(
    left_behind=r"""(?P<hidden> (.*/)? \..* | .*/ | (.*/)? __pycache__/.* )
    | (?P<describes_the_source> README\.md | MANIFEST\.json | QUANTIZATION\.md | recipe\.yaml
        | (hf_quant|quantize|quantization)_config\.json | quantize_fp8\.py | convert_weights\.py | parity\.py )
    | (?P<a_second_set_of_weights> consolidated[^/]*\.(safetensors|pth)(\.index\.json)? | params\.json
        | model\.(fp16|bf16|fp32) [^/]* \.(safetensors|json) | model\.safetensors\.index\.[^/]+\.json )
    | (?P<weights_in_another_format> (onnx|openvino|original|coreml|metal|mlx|gguf|tflite|nemo) / .*
        | (pytorch_)?model([-.][^/]*)? \.(bin|pt|pth) (\.index\.json)? | (.*/)? openvino_[^/]*
        | .* \.(ckpt|ggml|gguf|h5|keras|mlmodel|msgpack|nemo|onnx|onnx_data|ot|tflite) (\.(index|data|meta)[^/]*)? )
    | (?P<the_state_of_training> (checkpoint-\d+|global_step\d+|runs) / .*
        | (optimizer|scheduler|scaler|rng_state(_\d+)?) \.(bin|pt|pth) )""",
    read_by_loaders=r"""(.*/)? ( [^/]*config[^/]*\.json | modules\.json | [^/]*\.(model|spm|jinja) | bpe\.codes
    | [^/]*(token|vocab|merges|chat_template|tekken)[^/]* | (?!training_args) [^/]*\.(safetensors|pt|pth|bin|py)
    | dict\.txt | (byte_maps|emoji|normalizer|word_shape|word_pronunciation)\.json )""",
    layer_tensor=r"(.*\.)?(mtp|nextn)[._]|model\.(language_model\.)?layers\.\d+\.",
)
