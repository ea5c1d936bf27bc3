"""Whether two sets of tokenizer files say the same. transformers moves much between them when it saves them again."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from typing import Any, NamedTuple

from clef_fp8.base.jsonfile import Json
from clef_fp8.prove.audit.files import tokenizer_classes as classes
from clef_fp8.prove.audit.files.settings import is_identical, list_changes
from clef_fp8.prove.audit.sides import Side

WHOLE, SETTINGS, TEMPLATE = "tokenizer.json", "tokenizer_config.json", "chat_template.jinja"
SPECIAL_TOKENS, ADDED_TOKENS = "special_tokens_map.json", "added_tokens.json"
VOCABULARY, MERGES, OLD_TEMPLATE = "vocab.json", "merges.txt", "chat_template.json"
FILES = {WHOLE, SETTINGS, TEMPLATE, SPECIAL_TOKENS, ADDED_TOKENS, VOCABULARY, MERGES, OLD_TEMPLATE}
NAMED_TEMPLATE = re.compile(r"additional_chat_templates/([^/]+)\.jinja")
SLOW_MODELS = {"tokenizer.model", "spiece.model", "vocab.txt"}  # tokenizer.json holds the same

INERT = {"name_or_path", "is_local", "local_files_only", "special_tokens_map_file"}
READ_APART = {"chat_template", "added_tokens_decoder"}
DEFAULTS: Json = {
    "backend": "tokenizers", "errors": "replace", "clean_up_tokenization_spaces": False, "split_special_tokens": False,
    "model_max_length": int(1e30), "sp_model_kwargs": {}, "extra_special_tokens": [],
}  # fmt: skip
TOKEN_LISTS = {"extra_special_tokens", "additional_special_tokens"}
MAPPED = TOKEN_LISTS | {f"{role}_token" for role in ("bos", "eos", "unk", "sep", "pad", "cls", "mask")}
FIRST, SECOND = {"Sequence": {"id": "A", "type_id": 0}}, {"Sequence": {"id": "B", "type_id": 1}}
ADDS_NOTHING = {"type": "TemplateProcessing", "single": [FIRST], "pair": [FIRST, SECOND], "special_tokens": {}}
BPE_DEFAULTS: Json = {"type": "BPE", "fuse_unk": False, "byte_fallback": False, "ignore_merges": False}
STEP_DEFAULTS: Json = {
    "ByteLevel": {"use_regex": True},
    "Metaspace": {"prepend_scheme": "always", "split": True},
    "truncation": {"direction": "Right"},
}


class Tokenizer(NamedTuple):
    """In one spelling. Where its files disagree with one another, all that they say is here."""

    steps: Json
    settings: Json
    templates: Json
    built_in: set[int]  # the added tokens that tokenizer.json itself holds
    loaded_as: str | None  # the class, where that is known
    passed_over: Json  # special_tokens_map.json, where transformers does not read it


def is_tokenizer_file(name: str) -> bool:
    return name in FILES or bool(NAMED_TEMPLATE.fullmatch(name))


def is_byte_level(step: Json) -> bool:
    """With the options that the library needs to load it, even where it has no use for them."""
    options = step.get("add_prefix_space"), step.get("trim_offsets"), step.get("use_regex", True)
    return step.get("type") == "ByteLevel" and all(isinstance(option, bool) for option in options)


def normalize_step(step: Any) -> Any:
    """As the library spells it today, and without what only moves the offsets of tokens."""
    if isinstance(step, list):
        return [normalize_step(each) for each in step]
    if not isinstance(step, dict):
        return step
    if step.get("type") == "ByteLevel" and not is_byte_level(step):
        return {"malformed": step}
    plain = {key: normalize_step(value) for key, value in step.items() if key not in ("trim_offsets", "str_rep")}
    if step.get("type") == "Metaspace" and step.get("add_prefix_space") is True:
        del plain["add_prefix_space"]
    return STEP_DEFAULTS.get("truncation" if "stride" in step else str(step.get("type")), {}) | plain


def list_additions(processor: Any) -> Iterator[Json]:
    """The steps of a post_processor that add tokens."""
    if processor and processor["type"] == "Sequence":
        for each in processor["processors"]:
            yield from list_additions(each)
    elif processor is not None and not is_identical(processor, ADDS_NOTHING) and not is_byte_level(processor):
        yield processor


def read_steps(whole: Json) -> Json:
    model = {key: value for key, value in whole["model"].items() if value not in (None, "")}
    if "merges" in model:
        merges = [merge.split(" ") if isinstance(merge, str) else merge for merge in model["merges"]]
        model = BPE_DEFAULTS | model | {"merges": merges}
    elif isinstance(model["vocab"], list):
        model = {"type": "Unigram", "byte_fallback": False} | model
    decoder = normalize_step(whole.get("decoder") or {})
    return {key: normalize_step(value) for key, value in whole.items() if key not in {"model", "added_tokens"}} | {
        "model": model,
        "post_processor": list(list_additions(whole.get("post_processor"))),
        "decoder": "ByteLevel" if decoder.get("type") == "ByteLevel" else decoder,  # it reads none of its options
    }


def agreed(said: Mapping[str, Any]) -> Any:
    """What all of these files say, or else what each of them does."""
    first = next(iter(said.values()))
    return first if all(is_identical(value, first) for value in said.values()) else dict(said)


def read_added_tokens(files: Mapping[str, Json], loaded_as: str | None) -> Json:
    said: dict[str, Json] = defaultdict(dict)
    for token in files[WHOLE].get("added_tokens", ()):
        said[str(token["id"])][WHOLE] = {key: value for key, value in token.items() if key != "id"}
    numbers = [token["id"] for token in files[WHOLE].get("added_tokens", ())]
    if numbers != sorted(set(numbers)):  # the library numbers them in turn, whatever they say
        said["in turn"][WHOLE] = {"tokens": files[WHOLE]["added_tokens"]}
    for number, token in files[SETTINGS].get("added_tokens_decoder", {}).items():
        said[number][SETTINGS] = token
    for content, number in files[ADDED_TOKENS].items():
        if not any(token["content"] == content for token in said[str(number)].values()):
            said[str(number)][ADDED_TOKENS] = {"content": content}
    if "added_tokens_decoder" in files[SETTINGS]:  # then most classes add no others
        for tokens in said.values():
            if not (loaded_as == classes.AS_WRITTEN and WHOLE in tokens):
                tokens.setdefault(SETTINGS, None)
    return {number: agreed(tokens) for number, tokens in said.items()}


def settings_of_limits(steps: Json) -> Json:
    """What transformers takes over from the truncation and the padding of tokenizer.json."""
    settings: Json = {}
    if cut := steps.get("truncation"):
        strategy = re.sub(r"\B(?=[A-Z])", "_", cut["strategy"]).lower()
        settings |= {"max_length": cut["max_length"], "stride": cut["stride"], "truncation_strategy": strategy}
        settings["truncation_side"] = cut["direction"].lower()
    if pad := steps.get("padding"):
        settings |= {"pad_to_multiple_of": pad.get("pad_to_multiple_of"), "pad_token_type_id": pad["pad_type_id"]}
        settings |= {"padding_side": pad["direction"].lower(), "pad_token": pad["pad_token"]}
    return settings


def list_new_tokens(settings: Json, numbered: Collection[object]) -> list[str]:
    """Special tokens that no file gives a number. transformers numbers them in the order in which it meets them."""
    named: list[Any] = []
    for key, value in settings.items():
        if key in TOKEN_LISTS or key == "model_specific_special_tokens":
            named += value.values() if isinstance(value, dict) else value or []
        elif key.endswith("_token") and key not in MAPPED:
            named.append(value)
    texts = (token.get("content") if isinstance(token, dict) else token for token in named)
    return list(dict.fromkeys(text for text in texts if isinstance(text, str) and text not in numbered))


def read_settings(files: Mapping[str, Json], steps: Json, loaded_as: str | None) -> tuple[Json, Json]:
    """The settings, and what is passed over in special_tokens_map.json."""
    added = read_added_tokens(files, loaded_as)
    flags = {token.get("content"): token for token in added.values()}

    def plain(value: Any) -> Any:
        """A token that has the flags that it was added with is just its text."""
        if isinstance(value, dict) and isinstance(value.get("content"), str):
            known = flags.get(value["content"], {})
            return value["content"] if all(known.get(key) == value[key] for key in value.keys() - {"__type"}) else value
        return [plain(each) for each in value] if isinstance(value, list) else value

    said: dict[str, Json] = defaultdict(dict)
    passed_over = {}
    for file in (SETTINGS, SPECIAL_TOKENS):
        for key, value in files[file].items():
            if file == SPECIAL_TOKENS and "added_tokens_decoder" in files[SETTINGS]:
                passed_over[key] = plain(value)
            elif file == SPECIAL_TOKENS and key not in MAPPED and not (key in said and isinstance(plain(value), str)):
                said[f"{key} in {file}"][file] = value  # it is read later than the same setting, and to other effect
            elif key in {"extra_special_tokens", "model_specific_special_tokens"} and isinstance(value, dict):
                for name, token in value.items():
                    said[name][f"{file}: {key}"] = plain(token)
            elif key in TOKEN_LISTS:
                said["extra_special_tokens"][f"{file}: {key}"] = sorted(plain(value or []), key=str)
            elif key not in INERT | READ_APART:
                said[key][file] = plain(value)
    kind = classes.normalize_class(files[SETTINGS].get("tokenizer_class"))
    defaults = DEFAULTS | classes.CLASS_DEFAULTS.get(loaded_as or kind, {})
    settings = defaults | {key: agreed(values) for key, values in said.items()}
    if settings.get("add_prefix_space") is None and "add_prefix_space" in defaults:
        settings["add_prefix_space"] = defaults["add_prefix_space"]
    settings |= {key: value for key, value in settings_of_limits(steps).items() if key not in said}
    orders = {file: list_new_tokens(files[file], flags) for file in (SETTINGS, SPECIAL_TOKENS)}
    if orders := {file: order for file, order in orders.items() if len(order) > 1}:
        settings["the order of new tokens"] = agreed(orders)
    # transformers 5 leaves these to the post_processor.
    pieces = [piece for step in steps.get("post_processor", ()) for piece in step.get("single", ())] or [{}]
    for key, piece in (("add_bos_token", pieces[0]), ("add_eos_token", pieces[-1])):
        if steps and settings.get(key) == ("SpecialToken" in piece):
            del settings[key]
    return settings | {"tokenizer_class": kind, "added_tokens": added}, passed_over


def read_templates(files: Mapping[str, Json], texts: Mapping[str, str]) -> Json:
    said: dict[str, Json] = defaultdict(dict)
    for file in (SETTINGS, OLD_TEMPLATE):
        listed = files[file].get("chat_template") or []
        for each in [{"name": "default", "template": listed}] if isinstance(listed, str) else listed:
            said[each["name"]][file if file not in said[each["name"]] else f"{file}, again"] = each["template"]
    for file, text in texts.items():
        match = NAMED_TEMPLATE.fullmatch(file)
        if match or file == TEMPLATE:
            said[match[1] if match else "default"][file] = text
    if any(file.endswith(".jinja") for file in texts):  # one such file displaces all templates of the settings
        for places in said.values():
            if not any(file.endswith(".jinja") for file in places):
                places[TEMPLATE] = None
    # Only processors read chat_template.json.
    return {name: places if places.keys() == {OLD_TEMPLATE} else agreed(places) for name, places in said.items()}


def read_tokenizer(side: Side) -> Tokenizer:
    files: dict[str, Json] = defaultdict(dict)
    names, texts = side.others, {}
    for name in filter(is_tokenizer_file, names):
        if name.endswith(".json"):
            files[name] = side.read_object(name)
        else:
            texts[name] = side.read(name).decode(errors="surrogateescape").replace("\r\n", "\n")
    steps = read_steps(files[WHOLE]) if WHOLE in names else {}
    loaded_as, model = classes.find_loaded_class(files[SETTINGS], side.source.config), steps.get("model", {})
    settings, passed_over = read_settings(files, steps, loaded_as)
    if VOCABULARY in names and files[VOCABULARY] != model.get("vocab"):
        steps[VOCABULARY] = files[VOCABULARY]
    if MERGES in names:
        merges = [line.split(" ") for line in texts[MERGES].split("\n") if line and not line.startswith("#version")]
        steps |= {} if merges == model.get("merges") else {MERGES: merges}
    built_in = {token["id"] for token in files[WHOLE].get("added_tokens", ())}
    return Tokenizer(steps, settings, read_templates(files, texts), built_in, loaded_as, passed_over)


def find_rebuilt_steps(original: Tokenizer, copy: Tokenizer) -> list[str]:
    rebuilt = classes.REBUILT.get(original.loaded_as or "", {}) if "model" in original.steps else {}
    if any(copy.steps.get(name) != step for name, step in rebuilt.items()):
        return []
    return [name for name, step in rebuilt.items() if original.steps.get(name) != step]


def list_new_claims(original: Tokenizer, copy: Tokenizer) -> Iterator[str]:
    """Other readers may believe a special_tokens_map.json that transformers passes over."""
    for key, value in copy.passed_over.items():
        is_list = key in TOKEN_LISTS and isinstance(value, list)
        setting, plain = ("extra_special_tokens", sorted(value, key=str)) if is_list else (key, value)
        if value != original.passed_over.get(key) and plain != original.settings.get(setting):
            yield f"{key} is not the original's"


def list_tokenizer_changes(original: Tokenizer, copy: Tokenizer) -> dict[str, list[str]]:
    """Under the name of the file that usually holds each."""
    steps = original.steps | {name: copy.steps.get(name) for name in find_rebuilt_steps(original, copy)}
    if "model" in copy.steps:  # it needs no other vocabulary
        steps = {key: step for key, step in steps.items() if key in copy.steps or key not in (VOCABULARY, MERGES)}
    lost = [f"it lacks the added token {number}" for number in sorted(original.built_in - copy.built_in)]
    settings = original.settings
    if original.loaded_as and copy.settings["tokenizer_class"] == original.loaded_as:  # as it is when saved again
        settings = settings | {"tokenizer_class": original.loaded_as}
    templates = []
    for name in sorted(original.templates.keys() | copy.templates.keys()):
        if original.templates.get(name) != copy.templates.get(name):
            how = "new" if name not in original.templates else "changed" if name in copy.templates else "missing"
            templates.append(f"the {name} chat template is {how}")
    return {
        WHOLE: [*list_changes(steps, copy.steps), *lost],
        SETTINGS: list(list_changes(settings, copy.settings)),
        SPECIAL_TOKENS: list(list_new_claims(original, copy)),
        TEMPLATE: templates,
    }
