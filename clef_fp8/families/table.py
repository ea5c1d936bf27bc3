"""The families, by `model_type`. Most of what is known of them is learned from the engines; the rest is here.

Editing this changes new copies only: a manifest records what was decided, and make/editions/ has its own tables.
"""

import re
from collections.abc import Mapping

from clef_fp8.base.jsonfile import Json
from clef_fp8.base.options import Options
from clef_fp8.base.warnings import (
    BLOCKS_REFUSED,
    EXPERTS_NEED_GATE,
    MXFP4_EXPERTS_NEED_GATE,
    NEEDS_SCALE_FMT,
    ONE_SCALE_REFUSED,
    OWN_CODE_UNTRIED,
    PARTS_UNTRIED,
    SCALES_UNSHARED,
    SHARED_WEIGHTS,
    UNTRIED,
)
from clef_fp8.checkpoint.quantization import COMPRESSED, FP8
from clef_fp8.families.family import Family, Limit, Stacks
from clef_fp8.families.learned import (
    learned_row,
    list_failures,
    list_untried,
    list_untried_parts,
    with_learned_layers,
    with_learned_names,
)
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
        ("in_proj_a", "in_proj_b"),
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
    calibrated_scales=re.compile(
        r"(\.(input|input_global|activation|q|k|v|kv)|_proj_(input|activation))_(scale|zero_point)$"
        r"|(\.input_scale_2|\.[qkv]_proj\.output_scale|\.prob_output_scale)$"  # Quark's
    ),
    transformers_names=IN_EVERY_ENGINE,
    vllm_names=IN_EVERY_ENGINE,
)  # fmt: skip

CONV1D: Json = {"not_linears": CONV1D_NAMES, "skipped": {r"\.c_(attn|proj|fc)$": "a Conv1D, not a Linear"}}
LLAVA_NAMES = {r"^language_model\.model\.": "language_model.", r"^(?!model\.|lm_head)": "model."}
LLAMA_4: Json = {
    "unstacks_compressed": True,
    "reordered_rows": {"q_proj", "k_proj"},
    "preference": (Options(scheme="fp8-channel"), "transformers reads no other FP8 copy of Llama 4"),
}

# Each row gives fields of `Family`, for what `make engines` cannot learn.
FAMILIES: Mapping[str, Json] = {
    # vLLM has no class for these that generates text, so no miniature is built.
    "albert": {"linears": {"ffn", "ffn_output"}},
    "audioflamingo3 glmasr got_ocr2 granite_speech granite_speech_plus mllama musicflamingo pp_chart2table qwen2_audio "
    "vibevoice_asr video_llava vipllava voxtral voxtral_realtime": {"transformers_names": LLAVA_NAMES},
    "biogpt trocr": {"tied_heads": {"output_projection"}},
    "clvp decision_transformer imagegpt openai-gpt": CONV1D,
    "cohere_asr cosmos3_omni deepseek_ocr2 jina_embeddings_v3 nomic_bert pi0 shieldgemma2": {"renamed_otherwise": True},
    "deberta": {"linears": {"in_proj"}},
    "gpt_neo": {"linears": CONV1D_NAMES},
    "gpt_neox_japanese": {"tied_heads": {"embed_out"}},
    "ibert": {"not_linears": LINEARS},  # it gives BERT's names to modules of its own
    "instructblip instructblipvideo": {"tied_heads": {"language_model.lm_head"}},
    "kosmos-2 kosmos-2.5": {"tied_heads": {"text_model.lm_head"}},
    "luke": {"tied_heads": {"entity_predictions.decoder"}},
    "mistral4": {"reads_only_stacks": True},
    "moonshine": {"tied_heads": {"proj_out"}},
    "recurrent_gemma": {"linears": {"linear_x", "linear_y", "linear_out"}},
    "speecht5": {"tied_heads": {"text_decoder_postnet.lm_head"}},
    "t5gemma": {"tied_heads": {"lm_head.out_proj"}},
    "t5gemma2": {"tied_heads": {"lm_head.out_proj"}, "renamed_otherwise": True},
    # It brings its own code.
    "step3p5": {"stacks": Stacks("gate_proj", "down_proj", up="up_proj"), "reads_only_stacks": True},
    # These names depend on the class that loads the model, and a miniature has only one.
    "bert roberta xlm-roberta": {
        "vllm_names": {r"^encoder\.": "model.encoder.", r"^roberta\.": "bert.", r"\.self\.": ".output."}
    },
    "qwen3_5 qwen3_5_moe qwen4_exp qwen4_moe": {
        "transformers_names": {r"^model\.language_model\.": "model."}, "renamed_only_as_text": True
    },
    "llama4": LLAMA_4 | {"transformers_names": {r"^language_model\.": ""}, "renamed_only_as_text": True},
    "qwen3_5_text qwen3_5_moe_text": {"transformers_names": {r"^model\.language_model\.": "model."}},
    # Gate and up are interleaved, so its stacks are not split. vLLM would rename a plain name that ends in down_proj.
    "gpt_oss": {"stacks": Stacks(), "vllm_names": {r".*\.down_proj$": r"re:\g<0>.*"}},
    # Layers share weights, which shows only in a model deeper than a miniature.
    "zamba zamba2": {"limits": (Limit(SHARED_WEIGHTS, lambda options: options.format == COMPRESSED),)},
    # In the fp8 format this shows only with its experts skipped, which is no trial of its own.
    "diffusion_gemma": {"limits": (Limit(SCALES_UNSHARED, lambda options: True),)},
    # vLLM gives its layers other numbers.
    "falcon_h1": {"numbers_mixers_last": True},
    # vLLM builds it only on a GPU, so this was read in its code.
    "deepseek_v4": {
        "skipped": {
            "compressor": "attention compressor", "weights_proj": "narrow projection", "^head$": "output head",
            "^embed$": "embedding",
        },
        "ignored_together": {"wq_a", "wkv"},
        "vllm_names": {r"\.(wq_a|wkv)$": ".fused_wqa_wkv", r"(?<=shared_experts\.)w[13]$": "gate_up_proj"},
        "more_config": {"expert_dtype": "fp8"},  # or vLLM takes the experts for 4 bits
        "limits": (Limit(NEEDS_SCALE_FMT, lambda options: not options.scale_fmt),),
        "preference": (Options(scheme="fp8-block", scale_fmt="ue8m0"), "vLLM reads DeepSeek-V4 only so"),
    },
    # A trial shows that a scheme fails, but not which to choose instead.
    "llama4_text": LLAMA_4,
    "mistral3": {
        "limits": (Limit(BLOCKS_REFUSED, lambda options: (options.scheme, options.format) == ("fp8-block", FP8)),),
        "preference": (Options(scheme="fp8-block", format=COMPRESSED), "vLLM refuses its blocks in the fp8 format"),
    },
    "bloom": {"limits": (Limit(ONE_SCALE_REFUSED, lambda options: options.scheme == "fp8-tensor"),)},
    "nemotron_h": {
        "limits": (
            Limit(EXPERTS_NEED_GATE, lambda options: options.format == FP8, "quantized experts"),
            Limit(MXFP4_EXPERTS_NEED_GATE, lambda options: "MXFP4" in str(options.scheme), "quantized experts"),
        ),
        "preference": (Options(scheme="fp8-channel"), "vLLM misreads Nemotron's experts in the fp8 format"),
    },
}  # fmt: skip


def family_of(config: Json) -> Family:
    """A model with towers takes what is known of its text model too."""
    text_config = config["text_config"] if isinstance(config.get("text_config"), dict) else {}
    model_type, text_type = config.get("model_type"), text_config.get("model_type")
    row, text_row = learned_row(f"{model_type}+{text_type}") or learned_row(model_type), learned_row(text_type)
    family = with_learned_names(with_learned_layers(with_learned_layers(ORDINARY, text_row), row), row)
    by_hand = {key: value for key, value in find_row(FAMILIES, text_config, {}).items() if "_names" not in key}
    family = family.extended(**by_hand).extended(**find_row(FAMILIES, config, {}))

    limits, rows = list(family.limits), {str(config.get("model_type", "of this model")): row}
    if text_type not in (None, *row.get("text_types", ())):  # the miniature had another
        rows[str(text_type)] = text_row
    for name, each in rows.items():
        limits += list_failures(each)
        if engines := list_untried(each):
            limits.append(Limit(UNTRIED.about(family=name, engines=" or ".join(engines)), lambda options: True))
    if "auto_map" in config:
        limits.append(Limit(OWN_CODE_UNTRIED, lambda options: True))
        family = family.extended(needs_stored_head=True)  # its own class may tie nothing
    if parts := list_untried_parts(config, text_config, row, text_row):
        limits.append(Limit(PARTS_UNTRIED.about(parts), lambda options: True))
    return family.extended(limits=tuple(limits))
