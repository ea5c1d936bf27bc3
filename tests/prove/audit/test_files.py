"""All that a loader reads beside the tensors."""

import json
import shutil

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
    tiny_llama,
    with_tokenizer,
)
from safetensors.torch import load_file, save_file

from clef_fp8 import ConversionError, verify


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


@pytest.mark.parametrize("on_hub", [False, True])
def test_a_sample_misses_no_header_and_no_hash_of_a_large_file(source, copy, hub, monkeypatch, on_hub):
    monkeypatch.setattr("clef_fp8.prove.audit.files.comparison.SMALL_BYTES", 10**6)
    name = "head.safetensors"
    for folder in (source, copy):
        save_file({"w": torch.ones(2**23).bfloat16()}, folder / name)
        hub.publish(f"org/{folder.name}", folder)
    names = (f"org/{copy.name}", f"org/{source.name}") if on_hub else (copy, source)
    assert verify(names[0], src=names[1], sample=1).ok
    if on_hub:
        flip_byte(copy / name, -2)
    else:
        (copy / name).write_bytes((copy / name).read_bytes().replace(b'"BF16"', b'"F16" '))
    assert_different(verify(names[0], src=names[1], sample=1), name)


def test_a_model_with_code_of_its_own_gets_less_leeway(source, own):
    copy = own("W4A16", "oneshot")
    for folder in (source, copy):
        write(folder / "prompt.md", folder.name)
    write(source / "scaler.pt")
    verdict = verify(copy, src=source)
    assert verdict.grade == "EXACT" and "Left out, and no part of the model: scaler.pt." in verdict.notes
    for folder in (source, copy):
        write(folder / "modeling.py")
        edit_json(folder / "config.json", auto_map={"AutoConfig": "modeling.Config"})
    verdict = verify(copy, src=source)
    assert "Left out, and no part of the model unless its own code reads them: scaler.pt." in verdict.notes
    assert_different(verdict, "prompt.md")
    assert_different(verdict, "config.json", "has code of its own")
    assert_different(verdict, "config.json", "head_dim is 64")


def test_no_file_is_excused_because_its_reader_is_not_known(source, copy):
    for name in ("labels.txt", "prompts/system.txt", "bpe.codes", "onnx/model.onnx"):
        write(source / name)
    assert verify(copy, src=source).differences.keys() == {"labels.txt", "prompts/system.txt", "bpe.codes"}


def test_added_tokens_may_not_leave_tokenizer_json(original, copy):
    edit_file(copy / "tokenizer.json", lambda whole: whole["added_tokens"].pop())
    assert_different(verify(copy, src=original), "tokenizer.json", "added_tokens is changed")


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


def test_a_shards_name_may_not_be_a_pattern(original, copy):
    """vLLM 0.22 then runs without the shard."""
    name = "model-[1].safetensors"
    (edit_tensors(copy, lambda _: None) / "model.safetensors").rename(copy / name)
    (copy / INDEX).write_text(json.dumps({"metadata": {}, "weight_map": dict.fromkeys(load_file(copy / name), name)}))
    assert_different(verify(copy, src=original), INDEX, "for a pattern")


def test_what_the_originals_index_omits_must_stay_in_a_shard(tmp_path):
    source = tiny_llama(tmp_path / "source")
    copy = ours(source, tmp_path / "copy", "W8A8")
    for folder in (source, copy):
        edit_tensors(folder, lambda _: None)
        listed = [name for name in load_file(folder / "model.safetensors") if DOWN not in name]
        (folder / INDEX).write_text(json.dumps({"metadata": {}, "weight_map": dict.fromkeys(listed, "a.safetensors")}))
        (folder / "model.safetensors").rename(folder / "a.safetensors")
    assert verify(copy, src=source).ok
    tensors = {name: tensor.clone() for name, tensor in load_file(copy / "a.safetensors").items()}
    save_file({name: tensors.pop(name) for name in list(tensors) if DOWN in name}, copy / "more.safetensors")
    save_file(tensors, copy / "a.safetensors")
    assert_different(verify(copy, src=source), INDEX, f"does not list: {DOWN}")


@pytest.mark.parametrize(("name", "kind"), [("spm.model", "DebertaV2Tokenizer"), ("tiktoken.model", "Qwen2Tokenizer")])
def test_an_empty_tokenizer_does_not_pass_for_a_vocabulary_in_another_file(tmp_path, name, kind):
    source = tiny_llama(tmp_path / "source")
    for path in (*source.glob("*token*"), source / "vocab.json", source / "merges.txt"):
        path.unlink(missing_ok=True)
    (source / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": kind}))
    empty = transformers.AutoTokenizer.from_pretrained(source).backend_tokenizer.to_str()
    (source / name).write_text("YQ== 0\n")
    copy = ours(source, tmp_path / "copy", "W8A8")
    assert verify(copy, src=source).ok
    (copy / "tokenizer.json").write_text(empty)
    assert_different(verify(copy, src=source), "tokenizer.json")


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
        {"output_router_logits": True}, {"temperature": 0.1}, {"attn_implementation": "eager"},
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
    assert_different(verify(copy, src=original), "config.json", "dtype is null")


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
    edit_json(copy / "generation_config.json", repetition_penalty=1.3)  # vLLM reads it only here
    assert_different(verify(copy, src=source), "generation_config.json", "repetition_penalty is 1.3")


def test_a_setting_may_leave_the_config_only_for_the_generation_config(source, copy):
    edit_json(source / "config.json", temperature=0.3, top_k=50)
    assert_different(verify(copy, src=source), "config.json", "temperature is 1.0, and in the original 0.3")
    for folder in (source, copy):
        edit_json(folder / "generation_config.json", temperature=0.3, do_sample=True)
    assert verify(copy, src=source).grade == "EXACT"


def test_the_order_of_special_tokens_counts_where_it_numbers_them(source, copy):
    def numbers_of_the_first(**tokens):
        for folder, named in ((source, tokens), (copy, dict(reversed(tokens.items())))):
            edit_json(folder / "tokenizer_config.json", extra_special_tokens=named)
        loaded = map(transformers.AutoTokenizer.from_pretrained, (source, copy))
        return {each.vocab[tokens["first_token"]] for each in loaded}

    assert len(numbers_of_the_first(first_token="<s>", second_token="</s>")) == 1
    assert verify(copy, src=source).differences == {}
    assert len(numbers_of_the_first(first_token="<user>", second_token="<system>")) == 2
    assert_different(verify(copy, src=source), "tokenizer_config.json", "added_tokens is changed")


@pytest.mark.parametrize("kind", ["GPT2Tokenizer", "Qwen2Tokenizer", "PreTrainedTokenizerFast"])
def test_a_tokenizer_that_was_saved_again_is_a_note(source, tmp_path, kind):
    save_tokenizer(source, kind)
    if kind == "Qwen2Tokenizer":
        edit_json(source / "tokenizer.json", normalizer={"type": "NFC"})
    copy = ours(source, tmp_path / "copy", "W4A16")
    assert verify(copy, src=source).judged_by is None
    for name in ("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "vocab.json", "merges.txt"):
        (copy / name).unlink()
    assert verify(copy, src=source).files["tokenizer.json"] == "missing"
    verdict = verify(with_tokenizer(source, copy), src=source)
    assert (verdict.grade, verdict.judged_by) == ("EXACT", f"transformers {transformers.__version__}")
    assert any(note.startswith(f"{verdict.judged_by} judged") for note in verdict.notes)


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
