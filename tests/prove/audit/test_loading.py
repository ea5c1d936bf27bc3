"""The verdict on a copy's tokenizer and config, held against what transformers makes of them."""

import json
import shutil

import pytest
import transformers
from checkpoints import INDEX, edit_json, read
from prove.audit.copies import TEMPLATE, assert_different, edit_file, save_tokenizer, with_tokenizer

from clef_fp8 import verify
from clef_fp8.prove.audit.files import tokenizer, tokenizer_classes
from clef_fp8.prove.audit.files.tokenizer import FIRST, SECOND, SETTINGS, SPECIAL_TOKENS, WHOLE


@pytest.fixture
def pair(original, own, tmp_path):
    return shutil.copytree(original, tmp_path / "source"), own("W4A16", "model_free")


def describe(folder):
    loaded = transformers.AutoTokenizer.from_pretrained(folder)
    tokens = loaded("ab 12345 message</s><new>", "b", return_token_type_ids=True), loaded("a b")
    return tokens, loaded.special_tokens_map, loaded.chat_template


def set_kinds(pair, model_type, kind):
    for folder in pair:
        edit_json(folder / "config.json", model_type=model_type)
        edit_json(folder / SETTINGS, tokenizer_class=kind)


def assert_caught(source, copy, name=SETTINGS):
    assert describe(source) != describe(copy)
    assert_different(verify(copy, src=source), name)


@pytest.mark.parametrize("role", ["eos_token", "bos_token", "pad_token"])
def test_the_map_stands_in_for_a_setting_only_where_it_is_read(pair, role):
    source, copy = pair
    edit_file(copy / SETTINGS, lambda settings: settings.pop(role))
    assert_caught(source, copy)
    edit_file(copy / SETTINGS, lambda settings: settings.pop("added_tokens_decoder"))
    assert describe(source) == describe(copy)
    assert verify(copy, src=source).grade == "EXACT"


def test_the_map_never_names_the_class(pair):
    source, copy = pair
    set_kinds(pair, "llama", "LlamaTokenizer")
    edit_file(copy / SETTINGS, lambda settings: [settings.pop("added_tokens_decoder"), settings.pop("tokenizer_class")])
    edit_json(copy / SPECIAL_TOKENS, tokenizer_class="LlamaTokenizer")
    assert_caught(source, copy)


def test_a_setting_that_is_read_from_the_map_may_not_go(pair):
    source, copy = pair
    for folder in pair:
        edit_file(folder / SETTINGS, lambda settings: settings.pop("added_tokens_decoder"))
    edit_json(source / SPECIAL_TOKENS, split_special_tokens=True)
    assert_caught(source, copy)


def test_a_map_that_is_passed_over_may_go_but_not_change(pair):
    source, copy = pair
    edit_json(copy / SPECIAL_TOKENS, mask_token="<s>")
    assert_different(verify(copy, src=source), SPECIAL_TOKENS, "mask_token")
    edit_json(source / SPECIAL_TOKENS, mask_token="<s>")
    (copy / SPECIAL_TOKENS).unlink()
    assert describe(source) == describe(copy)
    assert verify(copy, src=source).grade == "EXACT"


def test_tokenizer_json_does_not_stand_in_for_an_added_token(pair):
    source, copy = pair
    token, number = read(source / SETTINGS)["added_tokens_decoder"]["0"] | {"content": "<new>"}, 300
    for folder in pair:
        edit_file(folder / WHOLE, lambda whole: whole["added_tokens"].append(token | {"id": number}))
    edit_file(source / SETTINGS, lambda settings: settings["added_tokens_decoder"].update({number: token}))
    assert_caught(source, copy)


def test_a_template_file_displaces_those_of_the_settings(pair):
    source, copy = pair
    for folder in pair:
        edit_json(
            folder / SETTINGS, chat_template=[{"name": name, "template": TEMPLATE} for name in ("default", "rag")]
        )
    (copy / "chat_template.jinja").write_text(TEMPLATE)
    assert_caught(source, copy, "chat_template.jinja")


@pytest.mark.parametrize(
    ("kind", "key", "value"), [("LlamaTokenizer", "add_prefix_space", False), ("Qwen2Tokenizer", "pad_token", None)]
)
def test_a_default_depends_on_the_class(pair, kind, key, value):
    source, copy = pair
    set_kinds(pair, "llama", kind)
    edit_file(source / SETTINGS, lambda settings: settings.pop(key, None))
    edit_json(copy / SETTINGS, **{key: value})
    for folder in pair:
        (folder / SPECIAL_TOKENS).unlink()
        edit_file(folder / WHOLE, lambda whole: whole["model"]["vocab"].update({"▁": 300}))
        (folder / "vocab.json").unlink()
    assert_caught(source, copy)


@pytest.mark.parametrize("kind", sorted(tokenizer_classes.CLASS_DEFAULTS.keys() - {tokenizer_classes.AS_WRITTEN}))
def test_the_defaults_of_each_class_are_those_of_transformers(kind):
    def build(**settings):
        built = getattr(transformers, kind)(**settings)
        return built.backend_tokenizer.to_str(), built.special_tokens_map

    assert build() == build(**tokenizer_classes.CLASS_DEFAULTS[kind])


@pytest.mark.parametrize(
    ("single", "both"), [([FIRST, FIRST], [SECOND]), ([FIRST], [FIRST, {"Sequence": {"id": "B", "type_id": 0}}])]
)
def test_a_post_processor_that_adds_no_token_may_still_change_them(pair, single, both):
    source, copy = pair
    edit_json(copy / WHOLE, post_processor=tokenizer.ADDS_NOTHING | {"single": single, "pair": both})
    assert_caught(source, copy, WHOLE)


@pytest.mark.parametrize("model_type", ["mistral", "phi3", "granite", "qwen2", "llama"])
def test_rebuilt_steps_are_excused_only_where_they_are_rebuilt(pair, model_type):
    source, copy = pair
    set_kinds(pair, model_type, "LlamaTokenizerFast")
    edit_json(copy / WHOLE, **tokenizer_classes.REBUILT["LlamaTokenizer"])
    assert (describe(source) == describe(copy)) == (model_type in ("llama", "qwen2"))
    assert verify(copy, src=source).ok == (model_type == "llama")


@pytest.mark.parametrize("kind", ["LlamaTokenizer", "GPT2TokenizerFast"])
@pytest.mark.parametrize("model_type", ["mistral", "phi3", "granite"])
def test_a_tokenizer_may_be_saved_under_the_class_that_it_was_loaded_as(pair, model_type, kind):
    source, copy = pair
    set_kinds(pair, model_type, kind)
    with_tokenizer(source, copy)
    assert read(copy / SETTINGS)["tokenizer_class"] == "TokenizersBackend"
    assert verify(copy, src=source).differences == {}
    edit_json(copy / SETTINGS, tokenizer_class="Qwen2Tokenizer")
    assert_different(verify(copy, src=source), SETTINGS, "tokenizer_class")


@pytest.mark.parametrize("kind", ["LlamaTokenizerFast", "GPT2Tokenizer", "Qwen2Tokenizer", "PreTrainedTokenizerFast"])
def test_each_model_type_gets_the_class_that_transformers_gives_it(tmp_path, kind):
    save_tokenizer(tmp_path, kind)
    for model_type in [*tokenizer_classes.IMPOSED, *tokenizer_classes.AS_NAMED]:
        config = transformers.PreTrainedConfig()
        config.model_type = model_type
        loaded = type(transformers.AutoTokenizer.from_pretrained(tmp_path, config=config)).__name__
        assert tokenizer_classes.find_loaded_class({"tokenizer_class": kind}, {"model_type": model_type}) == loaded


def load_all(folder):
    transformers.AutoTokenizer.from_pretrained(folder)
    transformers.GenerationConfig.from_pretrained(folder)
    transformers.AutoModelForCausalLM.from_pretrained(folder)


def encoded(encoding):
    return lambda path: path.write_bytes(path.read_text().encode(encoding))


def with_values(**changes):
    return lambda path: edit_json(path, **changes)


@pytest.mark.parametrize(
    ("name", "spoil"),
    [
        *((name, encoded("utf-8-sig")) for name in ("config.json", "generation_config.json", INDEX, WHOLE, SETTINGS)),
        ("config.json", encoded("utf-16-le")),
        ("config.json", with_values(hidden_size=256.0)),
        ("config.json", with_values(tie_word_embeddings=1)),
        ("config.json", with_values(use_cache="yes")),
        ("config.json", with_values(initializer_range=2.0)),
        (INDEX, lambda path: edit_file(path, lambda index: index.pop("metadata"))),
        (INDEX, with_values(metadata=None)),
        (WHOLE, with_values(decoder={"type": "ByteLevel"})),
        (WHOLE, with_values(post_processor={"type": "ByteLevel"})),
    ],
)
def test_what_transformers_cannot_load_counts_unless_the_original_has_it_too(pair, name, spoil):
    source, copy = pair
    spoil(copy / name)
    with pytest.raises(Exception):  # noqa: B017 (each file fails in its own way)
        load_all(copy)
    assert_different(verify(copy, src=source), name)
    spoil(source / name)
    assert verify(copy, src=source).differences == {}


def test_the_index_may_not_choose_a_dtype(pair):
    source, copy = pair
    load_all(copy)
    edit_json(copy / INDEX, metadata={"dtype": "float16"})
    assert_different(verify(copy, src=source), INDEX, json.dumps("float16"))
