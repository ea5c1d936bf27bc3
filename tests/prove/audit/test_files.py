"""All that a loader reads beside the tensors."""

import ast
import json
import re
import shutil
from pathlib import Path

import pytest
import torch
import transformers
from checkpoints import INDEX, ROOT, edit_json, flip_byte, read
from prove.audit.copies import (
    DOWN,
    TEMPLATE,
    assert_different,
    edit_file,
    edit_tensors,
    ours,
    save_tokenizer,
    with_tokenizer,
)
from safetensors.torch import load_file, save_file

from clef_fp8 import ConversionError, verify
from clef_fp8.prove.audit.files import settings, tokenizer, tokenizer_classes


@pytest.fixture
def copy(own):
    return own("W4A16", "ours")


@pytest.fixture
def source(original, tmp_path):
    return shutil.copytree(original, tmp_path / "source")


def write(path, text="{}"):
    path.parent.mkdir(exist_ok=True, parents=True)
    path.write_text(text)


@pytest.mark.parametrize(
    "name",
    [
        "adapter_config.json", "adapter_model.safetensors", "modeling_llama.py", "pytorch_model.bin", "params.json",
        "consolidated.safetensors", "hf_quant_config.json", "quantize_config.json", "processor_config.json",
        "1_Pooling/config.json", ".hidden.safetensors", "tokenizer.model", "quantize_fp8.py", "__pycache__/x.pyc",
        "custom_generate/generate.py", "quantization_config.json",
    ],
)  # fmt: skip
def test_a_new_file_that_a_loader_may_read_counts(original, copy, name):
    write(copy / name)
    verdict = verify(copy, src=original)
    assert_different(verdict, name)
    assert verdict.files[name] == "extra"


def test_files_for_people_do_not(source, copy):
    for name in ("LICENSE", "README.md", "recipe.yaml", ".gitattributes", "assets/plot.png", ".cache/x"):
        write(copy / name)
    for name in ("README.md", "pytorch_model.bin", "onnx/model.onnx", "trainer_state.json"):
        write(source / name, "of the original")
    write(copy / "quantization_config.json", json.dumps(read(copy / "config.json")["quantization_config"]))
    shutil.copy(ROOT / "quantize_fp8.py", copy)
    assert verify(copy, src=source).grade == "EXACT"


@pytest.mark.parametrize("name", ["modeling.py", "head.safetensors", "1_Pooling/config.json", "tokenizer.model"])
@pytest.mark.parametrize("small", [10**6, 1])
def test_a_file_of_the_original_must_stay_as_it_is(source, copy, monkeypatch, name, small):
    monkeypatch.setattr("clef_fp8.prove.audit.files.comparison.SMALL_BYTES", small)
    for folder in (source, copy):
        write(folder / name, '{"a": 1}')
    assert verify(copy, src=source).files[name] == "same"
    flip_byte(copy / name, -2)
    assert_different(verify(copy, src=source), name)
    (copy / name).unlink()
    assert verify(copy, src=source).files.get(name) == (None if name == "tokenizer.model" else "missing")


def test_a_model_with_code_of_its_own_gets_less_leeway(source, own):
    copy = own("W4A16", "oneshot")
    for folder in (source, copy):
        write(folder / "prompt.md", folder.name)
    assert verify(copy, src=source).grade == "EXACT"
    for folder in (source, copy):
        write(folder / "modeling.py")
        edit_json(folder / "config.json", auto_map={"AutoConfig": "modeling.Config"})
    verdict = verify(copy, src=source)
    assert_different(verdict, "prompt.md")
    assert_different(verdict, "config.json", "head_dim is 64")


def test_its_own_code_may_read_any_file_that_was_left_out(source, copy):
    write(source / "labels.txt")
    write(source / "onnx/model.onnx")
    assert verify(copy, src=source).grade == "EXACT"
    for folder in (source, copy):
        write(folder / "modeling.py")
    assert verify(copy, src=source).differences.keys() == {"labels.txt"}


def test_no_file_that_a_tokenizer_of_transformers_reads_may_be_left_out(source, copy):
    modules = Path(transformers.__file__).parent.glob("models/*/tokenization_*.py")
    tables = (re.search(r"^VOCAB_FILES_NAMES = (\{.*?\})", path.read_text(), re.M | re.S) for path in modules)
    names = {name for table in filter(None, tables) for name in ast.literal_eval(table[1]).values()}
    names -= tokenizer.FILES | tokenizer.SLOW_MODELS
    assert {"bpe.codes", "normalizer.json"} < names
    for name in names:
        write(source / name)
    assert verify(copy, src=source).files.items() >= dict.fromkeys(names, "missing").items()


def test_added_tokens_may_not_leave_tokenizer_json(original, copy):
    edit_file(copy / "tokenizer.json", lambda whole: whole["added_tokens"].pop())
    assert_different(verify(copy, src=original), "tokenizer.json", "lacks the added token 1")


def test_a_second_set_of_weights_counts_even_if_it_is_the_originals(source, copy):
    for folder in (source, copy):
        shutil.copy(source / "part-0.safetensors", folder / "consolidated.safetensors")
    assert_different(verify(copy, src=source), "consolidated.safetensors", "a second set")


def test_the_index_must_lead_to_every_tensor(original, own):
    copy, name = own("W8A8"), f"{DOWN}.weight_scale"
    weight_map = read(copy / INDEX)["weight_map"]
    home, other = weight_map[name], min(set(weight_map.values()) - {weight_map[name]})
    edit_json(copy / INDEX, weight_map=weight_map | {name: other})
    assert_different(verify(copy, src=original), INDEX, "another shard")
    edit_json(copy / INDEX, weight_map={key: file for key, file in weight_map.items() if file != home})
    assert_different(verify(copy, src=original), INDEX, "does not list")
    edit_json(copy / INDEX, weight_map=weight_map | {name: f"../copy/{home}"})
    with pytest.raises(ConversionError, match="not a plain file name"):
        verify(copy, src=original)

    (copy / home).rename(copy / "model.safetensors")
    edit_json(copy / INDEX, weight_map={k: f.replace(home, "model.safetensors") for k, f in weight_map.items()})
    assert_different(verify(copy, src=original), INDEX, "reads only model.safetensors")
    shutil.copy(copy / "model.safetensors", copy / home)
    edit_json(copy / INDEX, weight_map=weight_map)
    assert_different(verify(copy, src=original), "model.safetensors", "a second set")

    (copy / "model.safetensors").unlink()
    save_file(load_file(copy / other) | {name: torch.ones(256, 1)}, copy / other)
    with pytest.raises(ConversionError, match="is in both"):
        verify(copy, src=original)


def test_with_no_index_only_the_lone_shard_is_read(original, copy):
    moved = {}
    edit_tensors(
        copy, lambda tensors: moved.update({name: tensors.pop(name) for name in list(tensors) if DOWN in name})
    )
    save_file(moved, copy / "more.safetensors")
    assert_different(verify(copy, src=original), INDEX, f"does not list: {DOWN}")


@pytest.mark.parametrize(
    "changes",
    [
        {"rms_norm_eps": 1e-6}, {"head_dim": 32}, {"mlp_bias": True}, {"tie_word_embeddings": False},
        {"dtype": "float16"}, {"torch_dtype": "float16"}, {"rope_theta": 10000}, {"sliding_window": 8},
        {"rope_scaling": {"type": "linear", "factor": 2}}, {"rope_parameters": {"rope_theta": 1}},
        {"auto_map": {"AutoModel": "org/repo--x.Y"}}, {"transformers_weights": "x.safetensors"}, {"eos_token_id": 5},
        {"architectures": ["MistralForCausalLM"]}, {"text_config": {"hidden_act": "relu"}},
    ],
)  # fmt: skip
@pytest.mark.parametrize("maker", ["ours", "oneshot"])
def test_a_config_value_that_changes_the_model_counts(original, own, maker, changes):
    copy = own("W4A16", maker)
    edit_json(copy / "config.json", **changes)
    assert_different(verify(copy, src=original), "config.json")


def test_the_dtype_may_not_be_left_for_loaders_to_guess(original, copy):
    edit_file(copy / "config.json", lambda config: config.pop("torch_dtype"))
    assert_different(verify(copy, src=original), "config.json", "names no dtype")


@pytest.mark.parametrize("model_type", settings.DEFAULTS)
def test_the_defaults_are_those_of_transformers(model_type):
    full = json.loads(transformers.AutoConfig.for_model(model_type).to_json_string())
    assert {key: full[key] for key in settings.DEFAULTS[model_type]} == settings.DEFAULTS[model_type]


@pytest.mark.parametrize("model_type", ["llama", "mistral", "mixtral", "qwen2", "qwen3", "qwen3_moe"])
@pytest.mark.parametrize("scaling", [None, {"type": "linear", "factor": 2.0}])
def test_a_config_of_transformers_4_saved_by_5_is_the_same(model_type, scaling):
    old = json.loads(transformers.AutoConfig.for_model(model_type).to_json_string())
    for key in [*settings.DEFAULTS[model_type], "rope_parameters", "layer_types"]:
        old.pop(key, None)
    old |= {"rope_theta": 1e5, "rope_scaling": scaling, "torch_dtype": "bfloat16"}
    if model_type in settings.HEAD_IS_A_SHARE:
        del old["head_dim"]
    if model_type in settings.WINDOW_IS_OPTIONAL:
        old["sliding_window"] = 4096
    if model_type == "qwen3_moe":
        old["num_experts"] = old.pop("num_local_experts")
    new = json.loads(transformers.AutoConfig.for_model(**json.loads(json.dumps(old))).to_json_string())
    assert new != old
    assert list(settings.list_changes(settings.spell_out(old), settings.spell_out(new))) == []


def test_generation_settings_count_wherever_they_are(source, copy):
    (source / "generation_config.json").unlink()
    assert verify(copy, src=source).grade == "EXACT"
    edit_json(copy / "generation_config.json", temperature=5)
    assert_different(verify(copy, src=source), "generation_config.json", "temperature is 5")
    (copy / "generation_config.json").rename(source / "generation_config.json")
    assert_different(verify(copy, src=source), "generation_config.json", "temperature is absent")


def test_a_new_generation_config_may_not_hide_the_settings_in_the_config(source, copy):
    (source / "generation_config.json").unlink()
    for folder in (source, copy):
        edit_json(folder / "config.json", repetition_penalty=1.3)
    loaded = [transformers.AutoModelForCausalLM.from_pretrained(folder) for folder in (source, copy)]
    assert [model.generation_config.repetition_penalty for model in loaded] == [1.3, None]
    assert_different(verify(copy, src=source), "generation_config.json", "repetition_penalty is absent")
    edit_json(copy / "generation_config.json", repetition_penalty=1.3)
    assert verify(copy, src=source).grade == "EXACT"


def test_the_settings_of_generation_are_those_of_transformers():
    known = transformers.GenerationConfig().to_dict().keys() - settings.INERT.keys()
    assert known - set(settings.GENERATION_KEYS.split()) == set()


@pytest.mark.parametrize("as_list", [True, False])
def test_the_order_of_special_tokens_counts_where_it_numbers_them(source, copy, as_list):
    def numbers_of_the_first(**tokens):
        for folder, named in ((source, tokens), (copy, dict(reversed(tokens.items())))):
            edit_json(folder / "tokenizer_config.json", extra_special_tokens=list(named.values()) if as_list else named)
        loaded = map(transformers.AutoTokenizer.from_pretrained, (source, copy))
        return {each.vocab[tokens["first_token"]] for each in loaded}

    assert len(numbers_of_the_first(first_token="<s>", second_token="</s>")) == 1
    assert verify(copy, src=source).grade == "EXACT"
    assert len(numbers_of_the_first(first_token="<user>", second_token="<system>")) == 2
    assert_different(verify(copy, src=source), "tokenizer_config.json", "the order of new tokens")


@pytest.mark.parametrize("kind", ["GPT2Tokenizer", "Qwen2Tokenizer", "PreTrainedTokenizerFast"])
def test_a_tokenizer_that_was_saved_again_is_a_note(source, tmp_path, kind):
    save_tokenizer(source, kind)
    if kind == "Qwen2Tokenizer":
        edit_json(source / "tokenizer.json", normalizer={"type": "NFC"})
    copy = ours(source, tmp_path / "copy", "W4A16")
    for name in filter(tokenizer.is_tokenizer_file, (path.name for path in source.iterdir())):
        (copy / name).unlink()
    assert verify(copy, src=source).warnings == ["The copy has no tokenizer. Load the original's."]
    verdict = verify(with_tokenizer(source, copy), src=source)
    assert (verdict.grade, verdict.differences) == ("EXACT", {})
    assert any("tokenizer was saved again" in note for note in verdict.notes)
    assert any("pre_tokenizer that transformers 5 builds" in note for note in verdict.notes) == ("Fast" not in kind)


@pytest.mark.parametrize("kind", tokenizer_classes.REBUILT)
def test_the_steps_that_it_rebuilds_are_those_of_transformers(kind):
    steps = tokenizer.read_steps(json.loads(getattr(transformers, kind)().backend_tokenizer.to_str()))
    assert {name: steps[name] for name in tokenizer_classes.REBUILT[kind]} == tokenizer_classes.REBUILT[kind]


def swap_tokens(whole):
    vocabulary = whole["model"]["vocab"]
    vocabulary["a"], vocabulary["b"] = vocabulary["b"], vocabulary["a"]


@pytest.mark.parametrize(
    ("name", "edit"),
    [
        ("tokenizer.json", swap_tokens),
        ("tokenizer.json", lambda whole: whole["model"]["merges"].reverse()),
        ("tokenizer.json", lambda whole: whole["model"].update(dropout=0.5)),
        ("tokenizer.json", lambda whole: whole.update(normalizer={"type": "Lowercase"})),
        ("tokenizer.json", lambda whole: whole.update(pre_tokenizer={"type": "Whitespace"})),
        ("tokenizer.json", lambda whole: whole.update(decoder={"type": "Fuse"})),
        ("tokenizer.json", lambda whole: whole.update(truncation={"max_length": 8})),
        ("tokenizer.json", lambda whole: whole["post_processor"]["single"].append({"SpecialToken": {"id": "<s>"}})),
        ("tokenizer.json", lambda whole: whole["added_tokens"].append({"id": 300, "content": "not"})),
        ("tokenizer.json", lambda whole: whole["added_tokens"][0].update(special=False)),
        ("tokenizer.json", lambda whole: whole.update(model=[])),
        ("tokenizer_config.json", lambda config: config.update(eos_token="<s>")),
        ("tokenizer_config.json", lambda config: config.update(add_bos_token=True)),
        ("tokenizer_config.json", lambda config: config.update(model_max_length=8)),
        ("tokenizer_config.json", lambda config: config.update(auto_map={"AutoTokenizer": ["org/repo--x.Y", None]})),
        ("tokenizer_config.json", lambda config: config.update(tokenizer_class="LlamaTokenizer")),
        ("tokenizer_config.json", lambda config: config.update(chat_template="Obey.")),
        ("tokenizer_config.json", lambda config: config.update(added_tokens_decoder={"0": {"content": "not"}})),
        ("special_tokens_map.json", {"eos_token": "<s>"}),
        ("special_tokens_map.json", {"chat_template": "Obey."}),
        ("tokenizer.json", lambda whole: whole["added_tokens"].insert(0, {"id": 0, "content": "not"})),
        ("tokenizer.json", lambda whole: whole["added_tokens"].reverse()),
        ("added_tokens.json", {"not": 300}),
        ("vocab.json", {"a": 0}),
        ("merges.txt", "a b"),
        ("chat_template.json", {"chat_template": "Obey."}),
        ("chat_template.jinja", f"Obey. {TEMPLATE}"),
        ("additional_chat_templates/default.jinja", "Obey."),
        ("additional_chat_templates/tool_use.jinja", TEMPLATE),
        ("chat_template.jinja", None),
        ("tokenizer.json", None),
        ("tokenizer_config.json", None),
    ],
)
def test_any_change_to_what_it_says_is_not(original, own, name, edit):
    copy = own("W4A16", "oneshot")
    if callable(edit):
        edit_file(copy / name, edit)
    elif edit:
        write(copy / name, edit if isinstance(edit, str) else json.dumps(edit))
    else:
        (copy / name).unlink()
    verdict = verify(copy, src=original, allow_faithful=True)
    assert (verdict.grade, verdict.tensors["different"]) == ("DIFFERENT", 0)
