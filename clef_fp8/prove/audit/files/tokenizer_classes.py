"""Which class transformers 5 loads a tokenizer as, and what that class supplies by itself."""

from clef_fp8.base.jsonfile import Json

AS_WRITTEN = "TokenizersBackend"  # it takes tokenizer.json as it is
# Model types that get this class, whichever one tokenizer_config.json names.
ALWAYS_AS_WRITTEN = (
    "deepseek_v2", "deepseek_v3", "deepseek_v32", "deepseek_v4", "glm", "glm4", "glm4_moe", "glm4_moe_lite", "glm4v",
    "glm4v_moe", "granite", "granitemoe", "granitemoehybrid", "granitemoeshared", "jamba", "llava", "llava_next",
    "minimax_m2", "ministral", "ministral3", "mistral", "mistral3", "mixtral", "nemotron", "olmo3", "phi3", "phimoe",
)  # fmt: skip
IMPOSED = {"qwen2": "Qwen2Tokenizer"} | dict.fromkeys(ALWAYS_AS_WRITTEN, AS_WRITTEN)
# And those known to get the class that it names.
AS_NAMED = (
    "gpt2", "gpt_bigcode", "gpt_neo", "gptj", "idefics3", "internvl", "llama", "olmo2", "opt", "phi", "qwen2_5_vl",
    "qwen2_moe", "qwen2_vl", "qwen3", "qwen3_5", "qwen3_5_moe", "qwen3_5_moe_text", "qwen3_5_text", "qwen3_moe",
    "qwen3_next", "qwen3_vl", "qwen3_vl_moe", "smolvlm", "starcoder2",
)  # fmt: skip

NO_PREFIX, NO_PAD = {"add_prefix_space": False}, {"pad_token": None}
UNPREFIXED = "CohereTokenizer", "GPTNeoXTokenizer", "Qwen2Tokenizer", "Qwen3_5Tokenizer", "RobertaTokenizer"
CLASS_DEFAULTS: dict[str, Json] = {
    AS_WRITTEN: {"add_prefix_space": None, **NO_PAD},
    "LlamaTokenizer": {"add_prefix_space": None, **NO_PAD},  # which it takes for True
    "GPT2Tokenizer": NO_PREFIX | NO_PAD,
    **dict.fromkeys(UNPREFIXED, NO_PREFIX),
}

QWEN_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
QWEN_SPLIT = {"type": "Split", "pattern": {"Regex": QWEN_WORDS}, "behavior": "Isolated", "invert": False}
METASPACE = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "first", "split": False}
BYTES = {"type": "ByteLevel", "add_prefix_space": False}
QWEN_STEPS = [QWEN_SPLIT, BYTES | {"use_regex": False}]
# For these classes transformers 5 builds the first steps itself, whatever tokenizer.json says, and saves what it built.
REBUILT: Json = {
    "GPT2Tokenizer": {"pre_tokenizer": BYTES | {"use_regex": True}},
    "Qwen2Tokenizer": {"pre_tokenizer": {"type": "Sequence", "pretokenizers": QWEN_STEPS}},
    "LlamaTokenizer": {"normalizer": None, "pre_tokenizer": METASPACE},
}


def normalize_class(named: object) -> str:
    return str(named).removesuffix("Fast").replace("PreTrainedTokenizer", AS_WRITTEN)


def find_loaded_class(settings: Json, config: Json) -> str | None:
    """From tokenizer_config.json and config.json. None where it is not known."""
    named, model_type = settings.get("tokenizer_class"), str(config.get("model_type"))
    if not isinstance(named, str) or "auto_map" in settings or "model_name" in config:
        return None
    if model_type in IMPOSED:
        return IMPOSED[model_type]
    return normalize_class(named) if model_type in AS_NAMED or normalize_class(named) == AS_WRITTEN else None
