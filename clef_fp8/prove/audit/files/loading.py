"""What transformers loads from a folder, as JSON. It is slow to import, so each function imports it."""

import hashlib
import json
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from clef_fp8.base.jsonfile import Json, read_json
from clef_fp8.checkpoint.files import CONFIG

GENERATION, TOKENIZER, SETTINGS = "generation_config.json", "tokenizer.json", "tokenizer_config.json"
SPECIAL_TOKENS, ADDED_TOKENS, MERGES = "special_tokens_map.json", "added_tokens.json", "merges.txt"
OLDER_SPECIAL = "additional_special_tokens"  # now extra_special_tokens
TEMPLATE, PROCESSOR_TEMPLATE = "chat_template.jinja", "chat_template.json"
PROCESSOR, PREPROCESSOR, VIDEO = "processor_config.json", "preprocessor_config.json", "video_preprocessor_config.json"
# Each file of a processor, and the keys under which PROCESSOR may hold it instead.
PROCESSOR_PARTS = {
    PROCESSOR: (),
    PREPROCESSOR: ("image_processor", "feature_extractor"),
    VIDEO: ("video_processor",),
}
NAMES_A_CLASS = re.compile(r"(processor|extractor)_(type|class)$")  # to_dict() has the class that was loaded
AS_SAVED = "the config as it would be saved"
WITHOUT_CLASS, STATED = "without its class", "the keys that the files state"
UNVALIDATED = "ignore_keys_at_rope_validation"  # loading sets it by where a key stood, and no model reads it
UNSET: tuple[object, ...] = None, [], {}


class Loaded(NamedTuple):
    state: Json  # all that was loaded, under the name of the file that usually holds it
    repeated: Json  # parts of that again, as other files would hold them


Loader = Callable[[Path], Loaded]


def explain(error: Exception) -> str:
    return " ".join(str(error).split())[:200]


def as_json(value: Any) -> Any:
    def convert(each: Any) -> Any:
        if hasattr(each, "model_type"):  # to_dict() leaves out some of a config, such as its choice of attention
            return vars(each) | {"model_type": type(each).model_type, UNVALIDATED: None}
        return sorted(each) if isinstance(each, set) else str(each).removeprefix("torch.")

    return json.loads(json.dumps(value, default=convert))


def load_config(folder: Path) -> Loaded:
    from transformers import AutoConfig

    config = AutoConfig.from_pretrained(folder, trust_remote_code=False)
    return Loaded({CONFIG: as_json(config) | {"_name_or_path": ""}}, {AS_SAVED: json.loads(config.to_json_string())})


def load_generation(folder: Path) -> Loaded:
    """config.json may hold these settings too. Some readers take both files, and others only the newer."""
    from transformers import AutoConfig, GenerationConfig

    def list_set(settings: Any) -> Json:
        """A key of another name counts even if it is null: generate() then withholds that argument from the model."""
        stated = as_json(settings.to_dict())
        return {key: value for key, value in stated.items() if value is not None or key not in known}

    known, config = GenerationConfig().to_dict(), read_json(folder / CONFIG)
    older = list_set(GenerationConfig.from_model_config(config))
    if (folder / GENERATION).exists():
        newer = in_vllm = list_set(GenerationConfig.from_pretrained(folder))
        unknown = {key: value for key, value in read_json(folder / GENERATION).items() if key not in known}
    else:  # vLLM then asks the loaded config, which has defaults of its own and has dropped other settings
        loaded = AutoConfig.from_pretrained(folder, trust_remote_code=False)
        newer, in_vllm, unknown = older, list_set(GenerationConfig.from_model_config(loaded)), {}
    defaults = GenerationConfig._get_default_generation_params()
    both = {key: (defaults | older | newer).get(key) for key in defaults.keys() & known.keys()}
    off = dict.fromkeys(("output_attentions", "output_hidden_states"), False)
    state = {GENERATION: off | newer, CONFIG: both, f"in vLLM, {GENERATION}": off | in_vllm}
    state[f"for the model's own class, {GENERATION}"] = unknown
    return Loaded(state, {GENERATION: dict.fromkeys(known) | off | newer})


def keeps_words(tokenizer: Any) -> bool:
    return bool(tokenizer.decode(tokenizer.encode("a b", add_special_tokens=False).ids).strip() == "a b")


def list_keys(tokenizer: Any) -> set[str]:
    keys = {*tokenizer.init_kwargs, *vars(tokenizer), *tokenizer.special_tokens_map, "extra_special_tokens"}
    in_another_form = {"init_kwargs", "added_tokens_decoder", "chat_template", OLDER_SPECIAL}
    return keys - in_another_form


def is_set(key: str, value: Any) -> bool:
    """Saving adds and drops empty lists of special tokens. Another empty list may stand in for a default."""
    return value not in UNSET if key.endswith("special_tokens") else value is not None


def list_settings(tokenizer: Any, folder: Path) -> Json:
    public = (key for key in list_keys(tokenizer) if key[:1].islower())
    settings = as_json({key: getattr(tokenizer, key, tokenizer.init_kwargs.get(key)) for key in public})
    return {key: value for key, value in settings.items() if is_set(key, value) and str(folder) not in str(value)}


def list_passed_over(tokenizer: Any, stated: Json) -> list[str]:
    """Beside an empty extra_special_tokens, transformers 5.12 drops the list under its older name. 5.27 does not."""
    special = [token.content for token in tokenizer.added_tokens_decoder.values() if token.special]
    listed = (each["content"] if isinstance(each, dict) else each for each in stated.get(OLDER_SPECIAL) or ())
    return [token for token in listed if token not in (*special, *tokenizer.all_special_tokens)]


def load_tokenizer(folder: Path) -> Loaded:
    from tokenizers import Tokenizer
    from transformers import AutoTokenizer, ProcessorMixin
    from transformers.models.auto.tokenization_auto import get_tokenizer_config
    from transformers.processing_utils import TextKwargs
    from transformers.tokenization_utils_base import VERY_LARGE_INTEGER

    tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    is_garbled = (folder / TOKENIZER).exists() and not keeps_words(tokenizer.backend_tokenizer)
    if is_garbled and keeps_words(Tokenizer.from_file(str(folder / TOKENIZER))):  # a garbled copy would look the same
        raise ValueError(f"its {type(tokenizer).__name__} garbles text that {TOKENIZER} keeps")
    backend, template = parse(TOKENIZER, tokenizer.backend_tokenizer.to_str().encode()), tokenizer.chat_template
    if isinstance(backend["model"]["vocab"], dict):  # of two tokens with one id, to_str() writes either
        backend["model"]["vocab"] = tokenizer.backend_tokenizer.get_vocab(with_added_tokens=False)
    keys, settings, stated = list_keys(tokenizer), list_settings(tokenizer, folder), get_tokenizer_config(folder)
    processors = [read_json(path) for path in sorted(folder.glob("*processor_config.json"))]
    classes = [tokenizer._processor_class, *(each.get("processor_class") for each in processors)]  # any may name it
    settings |= {"tokenizer_class": type(tokenizer).__name__, "processor_class": next(filter(None, classes), None)}
    # By this key, and not by its older name, vLLM limits an embedding model's context.
    settings["model_max_length, in vLLM,"] = stated.get("model_max_length") or VERY_LARGE_INTEGER
    settings[f"{OLDER_SPECIAL}, in other versions,"] = list_passed_over(tokenizer, stated)

    has_processor = processors or (folder / PROCESSOR_TEMPLATE).exists()
    if has_processor:  # it passes any setting that is there, even a null, on to each of its parts
        for key, value in tokenizer.init_kwargs.items():
            is_own = hasattr(tokenizer, key) or key.endswith("_file") or key == "model_specific_special_tokens"
            if key in TextKwargs.__annotations__ or (key in keys and not is_own and value in UNSET):
                settings[f"{key}, for the processor,"] = "set"
    of_processor = ProcessorMixin.get_processor_dict(folder)[0].get("chat_template") if has_processor else None
    templates = {"the tokenizer's chat template": template, "the processor's chat template": of_processor}
    named = template if isinstance(template, dict) else {"default": template}
    added = {str(number): token.__getstate__() for number, token in tokenizer.added_tokens_decoder.items()}
    older = settings | {OLDER_SPECIAL: settings.get("extra_special_tokens")}
    repeated = {f"additional_chat_templates/{name}.jinja": text for name, text in named.items()} | {
        SETTINGS: older | {"added_tokens_decoder": added, "chat_template": template},
        SPECIAL_TOKENS: older,
        ADDED_TOKENS: tokenizer.get_added_vocab(),
        TEMPLATE: named.get("default"),
        PROCESSOR_TEMPLATE: {"chat_template": of_processor},
        "vocab.json": backend["model"]["vocab"],
        MERGES: backend["model"].get("merges"),
    }
    return Loaded({TOKENIZER: backend, SETTINGS: settings, TEMPLATE: templates}, repeated)


def load_without_class(folder: Path) -> Loaded:
    """For some families, vLLM or another transformers passes over the tokenizer's class, and so over its defaults."""
    from transformers import TokenizersBackend

    tokenizer = TokenizersBackend.from_pretrained(folder)
    return Loaded({SETTINGS: {WITHOUT_CLASS: list_settings(tokenizer, folder)}}, {STATED: list(tokenizer.init_kwargs)})


def list_held(part: Any) -> Json:
    """to_dict() leaves out what was computed from a setting, such as mel filters, or is kept under another name."""
    settings = {key: value for key, value in vars(part).items() if not NAMES_A_CLASS.search(key)}
    held = {key: value for key, value in settings.items() if isinstance(value, int | float | str | list | dict)}
    arrays = {key: value for key, value in settings.items() if hasattr(value, "tolist")}
    return held | {key: hashlib.sha256(str(value.tolist()).encode()).hexdigest() for key, value in arrays.items()}


def load_processor(folder: Path) -> Loaded:
    from transformers import AutoProcessor

    processor = AutoProcessor.from_pretrained(folder, trust_remote_code=False)
    held = {key: value for key, value in list_held(processor).items() if key != "chat_template"}
    parts = {key: part for key, part in vars(processor).items() if key.endswith(("_processor", "_extractor")) and part}
    computed = {f"as computed, {key}": list_held(part) for key, part in parts.items()}
    # A table's order may be that of the model's outputs, as in ShieldGemma 2.
    computed |= {f"the order of {key}": {"keys": list(value)} for key, value in held.items() if isinstance(value, dict)}
    whole = as_json(held | processor.to_dict())
    repeated: Json = {name: next(filter(None, map(whole.get, keys)), {}) for name, keys in PROCESSOR_PARTS.items()}
    repeated |= {PROCESSOR: whole, PREPROCESSOR: repeated[PREPROCESSOR] or whole}
    holders = {"processor": processor, "tokenizer": getattr(processor, "tokenizer", None)}  # a class may bring its own
    templates = {f"the {name}'s chat template": getattr(each, "chat_template", None) for name, each in holders.items()}
    return Loaded({PROCESSOR: whole | as_json(computed), TEMPLATE: templates}, repeated)


def load_pixel_scaling(folder: Path) -> Loaded:
    """vLLM reads this from the files itself, with no processor's defaults. A test holds the two together."""
    paths = (folder / name for name in (PROCESSOR, PREPROCESSOR, SETTINGS))
    nested, flat, of_tokenizer = (read_json(path) if path.exists() else {} for path in paths)
    stated = next((each for each in (nested, flat, of_tokenizer) if "processor_class" in each), {})
    stated = stated.get("image_processor", stated)
    if stated.keys().isdisjoint(["do_normalize", "do_rescale", "image_mean", "image_std"]):
        stated = flat if nested.get("image_processor") is None else nested["image_processor"]
    stated = stated.get("media_proc_cfg", stated)
    is_whole = "image_mean" in stated and "image_std" in stated
    factor = stated.get("rescale_factor", 1 / 255) if stated.get("do_rescale", is_whole) else 1
    normalizes = stated.get("do_normalize", is_whole)
    scaling = {"rescale_factor": factor} | {key: stated.get(key) for key in ("image_mean", "image_std") if normalizes}
    return Loaded({PREPROCESSOR: {f"in vLLM, {key}": value for key, value in scaling.items()}}, {})


def load_video_class(folder: Path) -> Loaded:
    """By this name vLLM picks a video's frames. Unlike transformers, it infers none from the image processor's."""
    from transformers.models.auto.video_processing_auto import VIDEO_PROCESSOR_MAPPING_NAMES

    files = (read_json(folder / name) for name in (VIDEO, PREPROCESSOR, PROCESSOR) if (folder / name).exists())
    parts = (each["video_processor"] if isinstance(each.get("video_processor"), dict) else each for each in files)
    stated = (part["video_processor_type"] for part in parts if "video_processor_type" in part)
    default: Any = VIDEO_PROCESSOR_MAPPING_NAMES.get(read_json(folder / CONFIG).get("model_type", ""))
    default = default.get("torchvision") if isinstance(default, dict) else default  # from transformers 5.19 on
    return Loaded({VIDEO: {"in vLLM, video_processor_type": next(stated, default)}}, {})


def parse(name: str, data: bytes) -> Any:
    """A file's content, spelled as `Loaded` has it."""
    from tokenizers import Tokenizer

    if name.endswith(".model"):
        return hashlib.sha256(data).hexdigest()
    text = data.decode().replace("\r\n", "\n")
    if name == TOKENIZER:  # with today's defaults, but with each token that loading would merge with another
        written, whole = json.loads(text), json.loads(Tokenizer.from_str(text).to_str())
        whole["model"]["vocab"] = written["model"]["vocab"]
        return whole | {"added_tokens": written.get("added_tokens", [])}
    if name == MERGES:
        return [line.split(" ") for line in text.split("\n") if line and not line.startswith("#version")]
    if name == SPECIAL_TOKENS:  # a token's flags show in what was loaded, if this file was read at all
        return json.loads(text, object_hook=lambda token: token.get("content", token) if "lstrip" in token else token)
    return json.loads(text) if name.endswith(".json") else text
