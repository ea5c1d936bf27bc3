"""The families, by `model_type`. A new one is a value here. tests/families/ checks them against the engines.

Editing this changes new copies only: a manifest records what was decided, and make/editions/ has its own tables.
"""

import re
from collections.abc import Mapping

from clef_fp8.base.jsonfile import Json
from clef_fp8.base.options import Options
from clef_fp8.base.warnings import BLOCKS_REFUSED, EXPERTS_NEED_GATE, NEEDS_SCALE_FMT, SHARED_WEIGHTS
from clef_fp8.checkpoint.quantization import COMPRESSED, FP8
from clef_fp8.families.family import Family, Limit, Stacks
from clef_fp8.families.modules import find_row

# Names that are a Linear in every architecture of transformers that uses them.
LINEARS = {
    "q_proj", "k_proj", "v_proj", "o_proj", "qkv_proj", "gate_proj", "up_proj", "down_proj", "gate_up_proj", "out_proj",
    "in_proj_qkv", "in_proj_z", "in_proj_qkvz", "w1", "w2", "w3", "q_a_proj", "q_b_proj", "kv_a_proj_with_mqa",
    "kv_b_proj",
    "query", "key", "value", "dense", "query_proj", "key_proj", "value_proj", "q_lin", "k_lin", "v_lin", "out_lin",
    "q", "k", "v", "o", "wi", "wi_0", "wi_1", "wo", "wq", "wk", "wv", "wq_b", "wqkv", "Wqkv", "Wi", "Wo", "W_pack",
    "query_key_value", "dense_h_to_4h", "dense_4h_to_h", "kv_proj", "fc1", "fc2", "fc_in", "fc_out", "lin1", "lin2",
}  # fmt: skip
CONV1D_NAMES = {"c_attn", "c_proj", "c_fc"}  # in GPT-2 these are Conv1D, whose weight is transposed
IN_EVERY_ENGINE = {r"^layers\.": "model.layers.", r"(?<=_tower\.)vision_model\.": ""}  # an inner model; a CLIP tower
ORDINARY = Family(
    linears=frozenset(LINEARS),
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
    stored_fused=frozenset({"qkv_proj", "gate_up_proj", "input_linear"}),
    may_end_ragged=frozenset({"kv_a_proj_with_mqa"}),
    task_heads=re.compile(r"(^|\.)(cls|pooler|classifier|predictions|\w+_head)\."),
    calibrated_scales=re.compile(r"(\.(input|input_global|activation|q|k|v|kv)|_proj_(input|activation))_scale$"),
    transformers_names=IN_EVERY_ENGINE,
    vllm_names=IN_EVERY_ENGINE,
)  # fmt: skip
family = ORDINARY.extended

LLAVA = family(transformers_names={r"^language_model\.model\.": "language_model.", r"^(?!model\.|lm_head)": "model."})
MAMBA_2 = family(linears={"in_proj"})
MIXER_NAMES = {r"\.mamba\.": ".mixer."}
SKIPPED_MIXERS = family(skipped={r"\.(mamba|conv)\.": "a mixer that vLLM cannot quantize"})
TRANSPOSED_STACKS = family(reads_only_stacks=True, stacks=Stacks(transposed=True))

FAMILIES: Mapping[str, Family] = {
    "albert": family(linears={"ffn", "ffn_output"}),
    "audioflamingo3 aya_vision fuyu gemma3 glmasr got_ocr2 granite_speech granite_speech_plus internvl llava "
    "llava_next llava_next_video llava_onevision mllama musicflamingo paligemma pp_chart2table qwen2_audio "
    "vibevoice_asr video_llava vipllava voxtral voxtral_realtime": LLAVA,
    "bamba": MAMBA_2.extended(vllm_names=MIXER_NAMES),
    "bert roberta xlm-roberta": family(
        vllm_names={r"^encoder\.": "model.encoder.", r"^roberta\.": "bert.", r"\.self\.": ".output."}
    ),
    "biogpt trocr": family(tied_heads={"output_projection"}),
    "blip-2 instructblip instructblipvideo": family(tied_heads={"language_model.lm_head"}),
    "cohere_asr cosmos3_omni deepseek_ocr2 ernie4_5_vl_moe hrm_text jina_embeddings_v3 minimax_m3_vl nomic_bert "
    "paddleocr_vl pi0 qianfan_ocr shieldgemma2": family(renamed_otherwise=True),
    "deberta mamba2": family(linears={"in_proj"}),
    "deepseek_v4": family(
        linears={"wq_a", "wkv", "wo_a", "wo_b", "o_a_proj", "o_b_proj"},
        skipped={
            "compressor": "attention compressor", "weights_proj": "narrow projection", "^head$": "output head",
            "^embed$": "embedding",
        },
        ignored_together={"wq_a", "wkv"},
        transformers_names={
            r"\.attn\.": ".self_attn.", r"\.ffn\.": ".mlp.", r"attn\.indexer(\.compressor)?": "attn.compressor.indexer",
            r"indexer\.weights": "indexer.scorer.weights", r"\.w([qo]_[ab]|kv|gate)$": r".\1_proj",
            r"\.w1$": ".gate_proj", r"\.w2$": ".down_proj", r"\.w3$": ".up_proj",
        },
        vllm_names={r"\.(wq_a|wkv)$": ".fused_wqa_wkv", r"(?<=shared_experts\.)w[13]$": "gate_up_proj"},
        more_config={"expert_dtype": "fp8"},  # or vLLM takes the experts for 4 bits
        limits=(Limit(NEEDS_SCALE_FMT, lambda options: not options.scale_fmt),),
        preference=(Options(scheme="fp8-block", scale_fmt="ue8m0"), "vLLM reads DeepSeek-V4 only so"),
    ),
    "falcon_h1": MAMBA_2.extended(vllm_names={r"\.self_attn\.": "."}, numbers_mixers_last=True),
    "gemma4 gemma4_text": family(
        linears={"per_layer_input_gate", "per_layer_projection"},
        vllm_names={r"\.experts\b": ".moe.experts", r"\.k_proj$": ".v_proj"},  # some layers store no v_proj
        reads_only_stacks=True,
    ),
    "gpt2 gpt-sw3 openai-gpt imagegpt decision_transformer clvp": family(not_linears=CONV1D_NAMES),
    "gpt_bigcode gpt_neo starcoder2": family(linears=CONV1D_NAMES),
    "gpt_neox gpt_neox_japanese": family(tied_heads={"embed_out"}),
    "gpt_oss": family(vllm_names={r".*\.down_proj$": r"re:\g<0>$"}),  # vLLM would rename this, but not an expression
    "granitemoehybrid": MAMBA_2.extended(
        linears={"input_linear", "output_linear"},
        vllm_names=MIXER_NAMES,
        stacks=Stacks("input_linear", "output_linear"),
        reads_only_stacks=True,
    ),
    "granitemoeshared": family(linears={"input_linear", "output_linear"}),
    "hy_v3 laguna": family(transformers_names={r"\.shared_(mlp|expert)\.": ".shared_experts."}),
    "ibert": family(not_linears=LINEARS),  # it gives BERT's names to modules of its own
    "jamba": SKIPPED_MIXERS.extended(vllm_names=MIXER_NAMES),
    "kosmos-2 kosmos-2.5": family(tied_heads={"text_model.lm_head"}),
    "lfm2 lfm2_moe lfm2_vl": SKIPPED_MIXERS,
    "llama4 llama4_text": TRANSPOSED_STACKS.extended(
        unstacks_compressed=True,
        reordered_rows={"q_proj", "k_proj"},
        preference=(Options(scheme="fp8-channel"), "transformers reads no other FP8 copy of Llama 4"),
    ),
    "luke": family(tied_heads={"entity_predictions.decoder"}),
    "minimax": family(linears={"output_gate"}),
    "minimax_m2": family(vllm_names={r"\.block_sparse_moe\.experts": ".mlp.experts"}),
    "minimax_m3_vl_text mistral4": family(reads_only_stacks=True),
    "mistral3": LLAVA.extended(
        limits=(Limit(BLOCKS_REFUSED, lambda options: (options.scheme, options.format) == ("fp8-block", FP8)),),
        preference=(Options(scheme="fp8-block", format=COMPRESSED), "vLLM refuses its blocks in the fp8 format"),
    ),
    "moonshine": family(tied_heads={"proj_out"}),
    "nemotron_h": MAMBA_2.extended(
        transformers_names={r"^backbone\.": "model."},
        router_is_linear=False,
        limits=(Limit(EXPERTS_NEED_GATE, lambda options: options.format == FP8, is_of_experts=True),),
        preference=(Options(scheme="fp8-channel"), "vLLM misreads Nemotron's experts in the fp8 format"),
    ),
    "phimoe": family(transformers_names={r"\.block_sparse_moe\.gate$": ".mlp.router"}),
    "qwen2_vl qwen2_5_vl": family(
        transformers_names={r"^model\.(?=layers)": "model.language_model.", r"^visual\.": "model.visual."}
    ),
    "qwen3_5 qwen3_5_moe": family(
        transformers_names={r"^model\.language_model\.": "model."}, renamed_only_as_text=True
    ),
    "qwen3_vl_moe qwen3_vl_moe_text": TRANSPOSED_STACKS,
    "recurrent_gemma": family(linears={"linear_x", "linear_y", "linear_out"}),
    "speecht5": family(tied_heads={"text_decoder_postnet.lm_head"}),
    "t5gemma": family(tied_heads={"lm_head.out_proj"}),
    "t5gemma2": family(tied_heads={"lm_head.out_proj"}, renamed_otherwise=True),
    "whisper": family(
        tied_heads={"proj_out"}, vllm_names={r"^model(\.\w+\.layers\.\d+)": r"\1.layers", r"\.(fc\d)$": r".mlp.\1"}
    ),
    "zamba zamba2": family(limits=(Limit(SHARED_WEIGHTS, lambda options: options.format == COMPRESSED),)),
}  # fmt: skip


def family_of(config: Json) -> Family:
    return find_row(FAMILIES, config, ORDINARY)
