"""The verdict on a copy's tokenizer and config, held against what transformers makes of them."""

import json
import shutil
import subprocess

import pytest
import torch
import transformers
from checkpoints import INDEX, ROOT, edit_json, read
from prove.audit.copies import (
    TEMPLATE,
    assert_different,
    edit_file,
    edit_tensors,
    ours,
    save_tokenizer,
    tiny_llama,
    with_tokenizer,
)

from clef_fp8 import verify

WHOLE, SETTINGS, SPECIAL_TOKENS = "tokenizer.json", "tokenizer_config.json", "special_tokens_map.json"
FIRST, SECOND = {"Sequence": {"id": "A", "type_id": 0}}, {"Sequence": {"id": "B", "type_id": 1}}
METASPACE = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "first", "split": False}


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


def assert_warned_of(verdict, name):
    [warning] = (each for each in verdict.warnings if "give the copy the original's files" in each)
    assert (verdict.grade, name in warning) == ("EXACT", True)


def assert_caught(source, copy):
    assert describe(source) != describe(copy)
    verdict = verify(copy, src=source)
    assert (verdict.grade, verdict.tensors["different"]) == ("DIFFERENT", 0)


@pytest.mark.parametrize(("token", "grade"), [("a", "DIFFERENT"), ("</s>", "EXACT")])
def test_a_list_of_special_tokens_that_only_newer_versions_load_counts(pair, token, grade):
    """transformers 5.27 leaves such a token out as it decodes."""
    source, copy = pair
    edit_json(source / SETTINGS, extra_special_tokens={}, additional_special_tokens=[token])
    edit_json(copy / SETTINGS, extra_special_tokens={})
    assert verify(copy, src=source).grade == grade


def test_a_class_that_only_one_side_names_counts_even_if_it_is_the_default(pair):
    """For Qwen3.5's text model, transformers 5.12 and 5.27 have other defaults."""
    source, copy = pair
    (source / SETTINGS).write_text(json.dumps({"tokenizer_class": "TokenizersBackend"}))
    (copy / SETTINGS).unlink()
    assert_different(verify(copy, src=source), SETTINGS, "other defaults")
    shutil.move(source / SETTINGS, copy / SETTINGS)
    assert_warned_of(verify(copy, src=source), SETTINGS)


def test_another_class_that_loads_alike_is_warned_of(pair):
    """For this type, transformers 5.12 passes over the class, and 5.27 does not."""
    source, copy = pair
    set_kinds(pair, "deepseek_v3", "Qwen2Tokenizer")
    edit_json(copy / SETTINGS, tokenizer_class="TokenizersBackend")
    assert_warned_of(verify(copy, src=source), SETTINGS)


@pytest.mark.parametrize("name", [WHOLE, SETTINGS, "generation_config.json"])
def test_other_spacing_gets_no_warning(pair, name):
    source, copy = pair
    (copy / name).write_text(json.dumps(read(source / name), indent=7))
    verdict = verify(copy, src=source)
    assert (verdict.grade, verdict.warnings) == ("EXACT", [])


def test_generation_settings_get_a_warning_for_more_than_the_version_that_saved_them(pair):
    source, copy = pair
    edit_json(source / "generation_config.json", transformers_version="5.3.0")
    edit_json(copy / "generation_config.json", transformers_version="5.12.1")
    assert verify(copy, src=source).warnings == []
    edit_json(copy / "generation_config.json", output_attentions=False)
    assert_warned_of(verify(copy, src=source), "generation_config.json")


def test_the_same_json_may_not_hide_the_word_that_transformers_searches_for(pair):
    """5.27 then takes a LlamaTokenizer at its word, and drops the spaces of every prompt."""
    source, copy = pair
    set_kinds(pair, "llama", "LlamaTokenizer")
    (copy / WHOLE).write_text((source / WHOLE).read_text().replace("ByteLevel", r"Byte\u004cevel"))
    assert read(copy / WHOLE) == read(source / WHOLE)
    assert_different(verify(copy, src=source), WHOLE, "only one side spells out")


@pytest.mark.parametrize("place", [lambda it: it["model"], lambda it: it["pre_tokenizer"]["pretokenizers"][0]])
def test_a_tokenizer_may_not_gain_a_key_that_its_parser_drops(pair, place):
    source, copy = pair
    edit_file(copy / WHOLE, lambda whole: place(whole).update(note="a"))
    assert_different(verify(copy, src=source), WHOLE, 'note is "a"')
    texts = [(folder / WHOLE).read_text() for folder in pair]
    for folder, text in zip(pair, reversed(texts), strict=True):
        (folder / WHOLE).write_text(text)
    assert verify(copy, src=source).ok  # it may lose one


def test_a_tokenizer_json_that_only_the_copy_has_is_warned_of(pair):
    """From Mistral's tokenizer.model, transformers 5.12 and 5.27 build different ones."""
    source, copy = pair
    (source / WHOLE).unlink()
    assert_warned_of(verify(with_tokenizer(source, copy), src=source), WHOLE)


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
    assert_caught(source, copy)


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


@pytest.mark.parametrize(
    ("single", "both"), [([FIRST, FIRST], [SECOND]), ([FIRST], [FIRST, {"Sequence": {"id": "B", "type_id": 0}}])]
)
def test_a_post_processor_that_adds_no_token_may_still_change_them(pair, single, both):
    source, copy = pair
    edit_json(
        copy / WHOLE,
        post_processor={"type": "TemplateProcessing", "single": single, "pair": both, "special_tokens": {}},
    )
    assert_caught(source, copy)


def test_a_tokenizer_json_that_saving_rebuilt_is_warned_of_until_the_originals_is_put_back(tmp_path):
    source = tiny_llama(tmp_path / "source")
    save_tokenizer(source, "GPT2Tokenizer")
    edit_json(source / WHOLE, normalizer={"type": "NFC"})
    copy = with_tokenizer(source, ours(source, tmp_path / "copy", "int8"))
    as_written = (transformers.TokenizersBackend.from_pretrained(each) for each in (source, copy))
    assert len({tuple(each.encode("e\u0301")) for each in as_written}) == 2
    assert_warned_of(verify(copy, src=source), WHOLE)
    for path in [*copy.glob("*token*"), *copy.glob("*.jinja")]:
        path.unlink()
    for path in [*source.glob("*token*"), *source.glob("*.jinja")]:
        shutil.copy(path, copy)
    verdict = verify(copy, src=source)
    assert (verdict.grade, verdict.warnings) == ("EXACT", [])


def test_a_step_that_transformers_builds_anew_may_not_change_for_other_readers(pair):
    source, copy = pair
    edit_json(copy / WHOLE, pre_tokenizer=METASPACE)
    assert describe(source) == describe(copy)
    assert_different(verify(copy, src=source), WHOLE, "does not load")


@pytest.mark.parametrize("kind", ["LlamaTokenizer", "GPT2TokenizerFast"])
@pytest.mark.parametrize("model_type", ["mistral", "phi3", "granite"])
def test_a_tokenizer_may_be_saved_under_the_class_that_it_was_loaded_as(pair, model_type, kind):
    source, copy = pair
    set_kinds(pair, model_type, kind)
    with_tokenizer(source, copy)
    assert read(copy / SETTINGS)["tokenizer_class"] == "TokenizersBackend"
    assert verify(copy, src=source).differences == {}
    edit_json(copy / SETTINGS, tokenizer_class="Qwen2Tokenizer")
    assert_different(verify(copy, src=source), SETTINGS, 'tokenizer_class is "Qwen2Tokenizer"')


def give_config(pair, before, after):
    for folder, changes in zip(pair, (before, after), strict=True):
        edit_file(folder / "config.json", lambda config: [config.pop("rope_scaling"), config.pop("rope_theta")])
        edit_json(folder / "config.json", **changes)


def save_config_again(source, copy):
    quantization = read(copy / "config.json")["quantization_config"]
    transformers.AutoConfig.from_pretrained(source).save_pretrained(copy)
    edit_json(copy / "config.json", quantization_config=quantization)


@pytest.mark.parametrize("model_type", ["llama", "gemma2", "gemma3_text", "mistral", "phi3", "olmo2"])
def test_defaults_that_transformers_writes_out_are_no_difference(pair, model_type):
    source, copy = pair
    give_config(pair, {"model_type": model_type}, {})
    save_config_again(source, copy)
    assert verify(copy, src=source).differences == {}


@pytest.mark.parametrize(("model_type", "is_same"), [("llama", True), ("gemma3_text", False)])
def test_a_renamed_rope_counts_where_it_is_no_longer_applied(pair, model_type, is_same):
    source, copy = pair
    rope, config = {"rope_type": "linear", "factor": 8.0}, {"model_type": model_type, "layer_types": ["full_attention"]}
    give_config(pair, config | {"rope_scaling": rope}, config | {"rope_parameters": rope})
    before, after = (transformers.AutoConfig.from_pretrained(folder).rope_parameters for folder in pair)
    assert (before == after) == verify(copy, src=source).ok == is_same


def test_an_old_key_may_be_written_out_unless_a_new_one_hides_it(pair):
    source, copy = pair
    give_config(pair, {}, {"rope_theta": 10000.0, "rope_scaling": None})
    assert verify(copy, src=source).grade == "EXACT"
    edit_json(copy / "config.json", rope_theta=5.0, rope_parameters={"rope_type": "default", "rope_theta": 10000.0})
    assert_different(verify(copy, src=source), "config.json", "rope_theta is 5.0")


def test_what_is_left_beside_a_rope_for_each_kind_of_layer_must_say_nothing(pair):
    source, copy = pair
    ropes = {kind: {"rope_type": "default", "rope_theta": 1e4} for kind in ("full_attention", "sliding_attention")}
    config = {"model_type": "gemma3_text", "num_hidden_layers": 6, "rope_parameters": ropes}
    give_config(pair, config, config | {"rope_parameters": ropes | {"rope_type": "default", "rope_theta": None}})
    assert verify(copy, src=source).differences == {}
    edit_json(copy / "config.json", rope_parameters=ropes | {"rope_theta": 5.0})
    assert_different(verify(copy, src=source), "config.json")


@pytest.mark.parametrize("unknown", [{"model_type": "unheard_of"}, {"auto_map": {"AutoConfig": "own.Config"}}])
def test_what_transformers_cannot_judge_must_be_the_same_json(pair, unknown, tmp_path):
    source, copy = pair
    for folder in pair:
        (folder / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    give_config(pair, unknown, unknown | {"transformers_version": "4.57.0"})
    edit_json(copy / "generation_config.json")
    assert verify(copy, src=source).differences == {}
    for change in ({"transformers_version": "5.0.0"}, {"transformers_version": "4.57.0", "mlp_bias": False}):
        edit_json(copy / "config.json", **change)
        assert_different(verify(copy, src=source), "config.json", "cannot judge")
    edit_json(copy / "vocab.json", transformers_version=300)  # here it is a token
    assert_different(verify(copy, src=source), "vocab.json", "transformers_version is 300")
    assert not (tmp_path / "ran").exists()


def test_what_transformers_cannot_judge_keeps_its_order(pair):
    """New tokens get their ids in that order."""
    tokens = {"image_token": "<img>", "audio_token": "<aud>"}
    for folder, order in zip(pair, (tokens, dict(reversed(tokens.items()))), strict=True):
        edit_json(folder / "config.json", auto_map={"AutoModel": "own.Model"})
        edit_json(folder / "tokenizer_config.json", extra_special_tokens=order)
    assert_different(verify(pair[1], src=pair[0]), "tokenizer_config.json", "another order")


def test_a_config_cannot_send_the_judge_to_the_hub(pair, hub):
    source, copy = pair
    asked = []
    hub.publish("org/backbone", source)
    hub.fault = lambda name, start: asked.append(name)
    edit_json(copy / "config.json", model_type="detr", backbone="org/backbone", use_timm_backbone=False)
    assert_different(verify(copy, src=source), "config.json", "offline")
    assert asked == []


def test_the_judge_needs_no_torch_and_is_silent(original, made):
    if not (python := ROOT / ".venv-core" / "bin" / "python").exists():
        pytest.skip("`make core` installs it")
    program = "import sys, importlib.util, clef_fp8; assert not importlib.util.find_spec('torch'); "
    program += "print(clef_fp8.verify(sys.argv[1], src=sys.argv[2]).grade)"
    command = [python, "-c", program, made("oneshot", "W4A16"), original]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert (done.stdout, done.stderr) == ("EXACT\n", "")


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


def test_a_token_may_not_be_added_twice(pair):
    """The loaded tokenizer keeps a flag of the first, and shows only the second."""
    source, copy = pair
    token = read(source / WHOLE)["added_tokens"][0] | {"id": 300, "content": "<think>", "special": False}
    for folder in pair:
        edit_file(folder / WHOLE, lambda whole: whole["added_tokens"].append(token))
        edit_file(folder / SETTINGS, lambda settings: settings.pop("added_tokens_decoder"))
    edit_file(copy / WHOLE, lambda whole: whole["added_tokens"].insert(2, token | {"id": 299, "special": True}))
    texts = [transformers.AutoTokenizer.from_pretrained(each).decode([300], skip_special_tokens=True) for each in pair]
    assert texts == ["<think>", ""]
    assert_different(verify(copy, src=source), WHOLE, "added_tokens")


@pytest.mark.parametrize("side", [0, 1])
def test_a_second_token_with_the_same_id_always_counts(pair, side):
    source, copy = pair
    set_kinds(pair, "llama", "PreTrainedTokenizerFast")
    edit_file(pair[side] / WHOLE, lambda whole: whole["model"]["vocab"].update(Paris=5))
    for _ in range(8):  # the library shows either
        assert_different(verify(copy, src=source), WHOLE, "Paris")


def test_a_file_that_only_others_read_may_be_indented_but_not_reordered(pair):
    source, copy = pair
    (source / "modules.json").write_text('[{"a": true, "b": true}]')
    (copy / "modules.json").write_text('[\n {"a":true,"b":true}\n]')
    assert verify(copy, src=source).ok
    (copy / "modules.json").write_text('[{"b": true, "a": true}]')  # of several ways to pool, vLLM takes the first
    assert_different(verify(copy, src=source), "modules.json", "another order")


def test_a_rope_that_another_key_overrides_is_not_taken_for_loaded(pair):
    source, copy = pair
    used = transformers.AutoConfig.from_pretrained(source).rope_parameters
    edit_json(copy / "config.json", rope_parameters=used | {"rope_theta": 7.0}, rope_scaling=used)
    assert transformers.AutoConfig.from_pretrained(copy).rope_parameters == used
    assert_different(verify(copy, src=source), "config.json", "does not load")


def test_a_dtype_may_not_be_filled_in_where_the_original_has_several(tmp_path):
    """Left to itself, vLLM 0.36 runs F16 beside BF16 in BF16."""
    source, embedding = tiny_llama(tmp_path / "source", vocab_size=2000), "model.embed_tokens.weight"
    edit_file(source / "config.json", lambda config: config.pop("torch_dtype"))
    edit_tensors(source, lambda tensors: tensors.update({embedding: tensors[embedding].half()}))
    copy = ours(source, tmp_path / "copy", "int8")
    edit_json(copy / "config.json", dtype="float16")
    assert_different(verify(copy, src=source), "config.json", "float16")


def test_a_tokenizer_that_transformers_garbles_is_not_judged_by_it(tmp_path):
    """Later versions read the original rightly, and the saved one not."""
    source = tiny_llama(tmp_path / "source")
    save_tokenizer(source, "LlamaTokenizerFast")
    copy = ours(source, tmp_path / "copy", "int8")
    assert verify(copy, src=source).ok
    saved = transformers.AutoTokenizer.from_pretrained(with_tokenizer(source, copy))
    assert saved.decode(saved.encode("a b"), skip_special_tokens=True) == "ab"
    assert_different(verify(copy, src=source), "chat_template.jinja", "garbles")


def test_a_config_that_a_garbled_tokenizer_reads_may_not_change(tmp_path):
    """By this version, transformers decides whether `fix_mistral_regex` replaces the pre-tokenizer."""
    source = tiny_llama(tmp_path / "source", transformers_version=None)
    save_tokenizer(source, "LlamaTokenizerFast")
    copy = ours(source, tmp_path / "copy", "int8")
    edit_json(copy / "config.json", transformers_version="5.12.1")
    assert_different(verify(copy, src=source), "config.json", "garbles")


@pytest.mark.parametrize("model_type", ["mistral", "llama"])
@pytest.mark.parametrize("saved_by", ["4.57.1", "5.12.1"])
def test_a_version_that_turns_off_mistrals_mended_regex_is_warned_of(tmp_path, model_type, saved_by):
    source = tiny_llama(tmp_path / "source", model_type=model_type, transformers_version="4.50.0")
    words = {f"word{number}": 1000 + number for number in range(100_000)}  # a smaller vocabulary is never mended
    edit_file(source / "tokenizer.json", lambda tokenizer: tokenizer["model"]["vocab"].update(words))
    copy = ours(source, tmp_path / "copy", "int8")
    edit_json(copy / "config.json", transformers_version=saved_by)

    def load_mended(folder):
        return transformers.AutoTokenizer.from_pretrained(folder, fix_mistral_regex=True).backend_tokenizer.to_str()

    verdict, is_alike = verify(copy, src=source), load_mended(source) == load_mended(copy)
    assert verdict.ok
    assert is_alike == ((model_type, saved_by) != ("mistral", "5.12.1"))
    assert is_alike == ("fix_mistral_regex" not in str(verdict.warnings))


def test_a_dropped_buffer_that_chose_the_dtype_is_warned_of(tmp_path):
    """With an F32 tensor among F16 ones, vLLM runs the model in BF16."""
    source = tiny_llama(tmp_path / "source", torch.float16)
    edit_file(source / "config.json", lambda config: config.pop("torch_dtype"))
    copy = ours(source, tmp_path / "copy", "W8A8")
    assert "states no dtype" not in str(verify(copy, src=source).warnings)
    edit_tensors(source, lambda tensors: tensors.update({"model.rotary_emb.inv_freq": torch.ones(32)}))
    assert "states no dtype" in str(verify(copy, src=source).warnings)


@pytest.mark.parametrize(("saved_by", "is_ok"), [("5.0.0", True), ("5.0.0.dev0", False), ("4.57.1", False)])
def test_a_prerelease_is_not_of_its_major_version(tmp_path, saved_by, is_ok):
    source = tiny_llama(tmp_path / "source", transformers_version=saved_by, auto_map={"AutoConfig": "own.Config"})
    copy = ours(source, tmp_path / "copy", "W8A8")
    edit_json(copy / "config.json", transformers_version="5.12.1")
    assert verify(copy, src=source).ok == is_ok


def test_a_generation_setting_that_only_a_models_own_class_knows_may_not_go(tmp_path):
    source = tiny_llama(tmp_path / "source")
    edit_json(source / "generation_config.json", _from_model_config=True)
    copy = ours(source, tmp_path / "copy", "W8A8")
    edit_json(source / "generation_config.json", max_denoising_steps=8)
    assert_different(verify(copy, src=source), "generation_config.json", "max_denoising_steps")


def test_a_dtype_may_not_be_filled_in_over_a_towers(tmp_path):
    """vLLM takes the tower's if no other is stated."""
    source = tiny_llama(tmp_path / "source")
    edit_json(source / "config.json", torch_dtype=None, vision_config={"dtype": "float16"})
    copy = ours(source, tmp_path / "copy", "int8")
    edit_json(copy / "config.json", dtype="bfloat16")
    assert_different(verify(copy, src=source), "config.json", "bfloat16")


def test_the_tokenizers_class_may_not_be_left_to_the_default(tmp_path):
    source = tiny_llama(tmp_path / "source")
    save_tokenizer(source, "TokenizersBackend")
    copy = ours(source, tmp_path / "copy", "int8")
    edit_file(copy / SETTINGS, lambda settings: settings.pop("tokenizer_class"))
    assert len({type(transformers.AutoTokenizer.from_pretrained(each)) for each in (source, copy)}) == 1
    assert_different(verify(copy, src=source), SETTINGS, "other defaults")


@pytest.mark.parametrize(("key", "default"), [("eos_token", "</s>"), ("unk_token", "<unk>"), ("padding_side", "left")])
def test_a_setting_may_not_be_left_to_a_class_that_an_engine_passes_over(tmp_path, key, default):
    """vLLM 0.36 loads the tokenizers of Ernie 4.5, Step 3.7 and others as a TokenizersBackend."""
    source = tiny_llama(tmp_path / "source")
    for name in (SPECIAL_TOKENS, "vocab.json", "merges.txt"):
        (source / name).unlink()
    vocabulary = {token: number for number, token in enumerate(["<unk>", "<s>", "</s>", "▁", "a", "b"])}
    transformers.LlamaTokenizer(vocabulary, merges=[], **{key: default}).save_pretrained(source)
    copy = ours(source, tmp_path / "copy", "int8")
    edit_file(copy / SETTINGS, lambda settings: settings.pop(key))
    for loader, count in ((transformers.AutoTokenizer, 1), (transformers.TokenizersBackend, 2)):
        assert len({getattr(loader.from_pretrained(each), key) for each in (source, copy)}) == count
    assert_different(verify(copy, src=source), SETTINGS, f"without its class.{key}")


@pytest.mark.parametrize("side", [0, 1])
def test_an_empty_list_is_not_the_same_as_none(pair, side):
    """With no chat_control_tokens, transformers 5.27 guards the template's tokens against a user's text."""
    edit_json(pair[side] / SETTINGS, extra_special_tokens={})
    assert verify(pair[1], src=pair[0]).ok
    edit_json(pair[side] / SETTINGS, chat_control_tokens=[])
    assert_different(verify(pair[1], src=pair[0]), SETTINGS, "chat_control_tokens")
