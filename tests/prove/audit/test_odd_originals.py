"""Originals that engines load otherwise than most, so that an honest copy may go wrong."""

import json

import pytest
import torch
import transformers
from checkpoints import INDEX, edit_json, load
from families.miniatures import FAMILIES, save_miniature
from prove.audit.copies import (
    DOWN,
    assert_different,
    beside_squares,
    edit_file,
    edit_quantization,
    edit_tensors,
    ours,
    static,
    tiny_llama,
)
from safetensors.torch import load_file, save_file
from transformers.quantizers.quantizer_finegrained_fp8 import FineGrainedFP8HfQuantizer

from clef_fp8 import ConversionError, convert, plan, verify


def test_a_config_may_not_name_another(tmp_path):
    """transformers then reads that one, and takes the quantized values for the weights."""
    source = tiny_llama(tmp_path / "source")
    edit_json(source / "config.json", configuration_files=["config.4.0.0.json"])
    assert "By configuration_files" in str(plan(source, scheme="W8A8").warnings)
    assert_different(verify(ours(source, tmp_path / "copy", "W8A8"), src=source), "config.json", "another file")


def test_a_file_that_a_new_index_hides_is_warned_of(tmp_path):
    source, head = tiny_llama(tmp_path / "source", tie_word_embeddings=False), {}
    edit_tensors(source, lambda tensors: head.update({"lm_head.weight": tensors.pop("lm_head.weight")}))
    save_file(head, source / "lm_head.safetensors")
    for result in (verify(ours(source, tmp_path / "copy", "W8A8"), src=source), plan(source, scheme="W8A8")):
        assert "no longer reads lm_head.safetensors" in str(result.warnings)


@pytest.mark.parametrize(
    ("config", "is_ok"), [({}, True), ({"auto_map": {"AutoModel": "own.Model"}}, False), ({"model_type": "esm"}, False)]
)
def test_a_models_own_code_or_an_untried_class_may_need_a_stored_buffer(tmp_path, config, is_ok):
    source, name = tiny_llama(tmp_path / "source"), "model.rotary_emb.inv_freq"
    edit_json(edit_tensors(source, lambda tensors: tensors.update({name: torch.ones(32)})) / "config.json", **config)
    copy = edit_tensors(ours(source, tmp_path / "copy", "W8A8"), lambda tensors: tensors.pop(name))
    assert verify(copy, src=source).differences == ({} if is_ok else {name: "dropped"})


def test_a_head_that_transformers_never_ties_may_not_go(tmp_path):
    source = tiny_llama(tmp_path / "source")
    edit_json(source / "config.json", model_type="cosmos3_edge")
    edit_tensors(source, lambda tensors: tensors.update({"lm_head.weight": tensors["model.embed_tokens.weight"] + 0}))
    copy = edit_tensors(ours(source, tmp_path / "copy", "W8A8"), lambda tensors: tensors.pop("lm_head.weight"))
    assert_different(verify(copy, src=source), "lm_head.weight", "dropped")


@pytest.mark.parametrize("own_head", ["language_model.lm_head.weight", "output.weight"])
def test_a_tied_head_may_not_be_added_beside_a_stored_one(tmp_path, own_head):
    """vLLM 0.36 loads both into one parameter in Mistral Small 3, and the later wins."""
    source = tiny_llama(tmp_path / "source")
    embedding = load(source)["model.embed_tokens.weight"]
    edit_tensors(source, lambda tensors: tensors.update({own_head: embedding * 2}))
    copy = ours(source, tmp_path / "copy", "fp8-channel")
    edit_tensors(copy, lambda tensors: tensors.update({"lm_head.weight": embedding}))
    assert verify(copy, src=source).differences == {"lm_head.weight": "added"}


@pytest.mark.parametrize(("factor", "is_tied"), [(2, True), (1, True), (2, False)])
def test_new_shards_for_a_tied_head_that_is_not_the_embedding_are_warned_of(tmp_path, factor, is_tied):
    """In Mixtral, Qwen3.5 and others, vLLM 0.22 loads both into one parameter."""
    source = edit_tensors(tiny_llama(tmp_path / "source", tie_word_embeddings=is_tied), lambda tensors: None)
    head = {"lm_head.weight": load(source)["model.embed_tokens.weight"] * factor}
    copy = ours(edit_tensors(source, lambda tensors: tensors.update(head)), tmp_path / "copy", "fp8-channel")
    assert beside_squares(verify(copy, src=source)) == []
    shards = {
        "a.safetensors": {name: each for name, each in load(copy).items() if name not in head},
        "b.safetensors": head,
    }
    for name, tensors in shards.items():
        save_file(tensors, copy / name)
    (copy / "model.safetensors").unlink()
    edit_json(copy / INDEX, weight_map={name: file for file in shards for name in shards[file]})
    for result in (verify(copy, src=source), plan(source, scheme="fp8-channel")):
        assert ("whichever it loads last" in str(result.warnings)) == (is_tied and factor != 1)


@pytest.mark.parametrize(("model_type", "is_tied"), [("gemma", True), ("llama", False)])
def test_an_unlike_head_is_warned_of_if_it_is_tied_by_default(tmp_path, model_type, is_tied):
    source = tiny_llama(tmp_path / "source", tie_word_embeddings=False)
    edit_json(source / "config.json", model_type=model_type)
    edit_file(source / "config.json", lambda config: config.pop("tie_word_embeddings"))
    assert transformers.AutoConfig.from_pretrained(source).tie_word_embeddings == is_tied
    assert ("whichever it loads last" in str(plan(source, scheme="fp8-channel").warnings)) == is_tied


@pytest.mark.parametrize("other", [None, "shard", "file"])
def test_a_tied_head_may_not_be_dropped_beside_a_draft_models(tmp_path, other):
    """vLLM 0.36 then builds a head of its own, and leaves it empty."""
    source, draft = (
        tiny_llama(tmp_path / "source", tie_word_embeddings=True),
        {"draft.lm_head.weight": torch.ones(4, 4)},
    )
    head = {"lm_head.weight": load(source)["model.embed_tokens.weight"]}
    edit_tensors(source, lambda tensors: tensors.update(head | (draft if other == "shard" else {})))
    copy = ours(source, tmp_path / "copy", "W8A8")
    edit_tensors(copy, lambda tensors: tensors.pop("lm_head.weight"))
    for folder in (source, copy) if other == "file" else ():
        save_file(draft, folder / "draft.safetensors")
    assert verify(copy, src=source).differences == ({"lm_head.weight": "dropped"} if other else {})


def test_a_draft_models_head_does_not_stand_for_the_tied_one(tmp_path):
    source = tiny_llama(tmp_path / "source", tie_word_embeddings=True)
    edit_tensors(source, lambda tensors: tensors.pop("lm_head.weight", None))
    edit_tensors(source, lambda tensors: tensors.update({"mtp.lm_head.weight": torch.ones(4, 4).bfloat16()}))
    copy = ours(source, tmp_path / "copy", "FP8_DYNAMIC")
    assert verify(copy, src=source).ok
    edit_quantization(copy, lambda settings, _: settings["ignore"].remove("lm_head"))
    assert transformers.AutoModelForCausalLM.from_pretrained(copy, output_loading_info=True)[1]["missing_keys"]
    assert_different(verify(copy, src=source), "config.json", "lm_head")


def test_a_tied_head_is_listed_by_its_own_name(tmp_path):
    sizes = {"hidden_size": 256, "intermediate_size": 256, "num_attention_heads": 2, "num_hidden_layers": 1}
    config = transformers.GPTNeoXConfig(**sizes, vocab_size=320, tie_word_embeddings=True)
    transformers.GPTNeoXForCausalLM(config).bfloat16().save_pretrained(source := tmp_path / "source")
    copy = ours(source, tmp_path / "copy", "FP8_DYNAMIC")
    assert not transformers.AutoModelForCausalLM.from_pretrained(copy, output_loading_info=True)[1]["missing_keys"]
    assert verify(copy, src=source).ok
    edit_quantization(copy, lambda settings, _: settings["ignore"].remove("embed_out"))
    assert_different(verify(copy, src=source), "config.json", "embed_out")


def test_a_group_may_not_be_spelled_as_a_block(tmp_path):
    """vLLM then takes the exponents of MXFP8's experts for their scales."""
    source, as_block = tiny_llama(tmp_path / "source"), {"strategy": "block", "block_structure": [1, 32]}
    copy = ours(source, tmp_path / "copy", "MXFP8")
    edit_quantization(copy, lambda _, group: group["weights"].update(as_block, group_size=None))
    assert_different(verify(copy, src=source), "config.json", 'strategy is "block"')


def test_generation_settings_in_the_config_count_where_their_own_file_is_unreadable(tmp_path):
    source = tiny_llama(tmp_path / "source")
    (source / "generation_config.json").write_text("{}", encoding="utf-8-sig")
    edit_json(source / "config.json", repetition_penalty=1.5)
    copy = ours(source, tmp_path / "copy", "W8A8")
    assert verify(copy, src=source).ok
    edit_file(copy / "config.json", lambda config: config.pop("repetition_penalty"))
    assert transformers.AutoModelForCausalLM.from_pretrained(source).generation_config.repetition_penalty == 1.5
    assert_different(verify(copy, src=source), "config.json", "repetition_penalty is absent")


def test_an_adapter_in_the_original_is_warned_of(tmp_path):
    source = tiny_llama(tmp_path / "source")
    (source / "adapter_config.json").write_text("{}")
    for result in (verify(ours(source, tmp_path / "copy", "W8A8"), src=source), plan(source, scheme="W8A8")):
        assert "applies an adapter" in str(result.warnings)


def test_a_scale_outside_the_index_does_not_excuse_its_weight(tmp_path):
    """vLLM would run without that weight."""
    source, module = tiny_llama(tmp_path / "source"), "model.layers.0.mlp.down_proj"
    copy, moved = ours(source, tmp_path / "copy", "FP8_DYNAMIC"), {}
    edit_tensors(
        copy, lambda tensors: moved.update({name: tensors.pop(name) for name in list(tensors) if module in name})
    )
    (copy / INDEX).write_text(json.dumps({"metadata": {}, "weight_map": dict.fromkeys(load(copy), "a.safetensors")}))
    (copy / "model.safetensors").rename(copy / "a.safetensors")
    scale = {f"{module}.input_scale": torch.ones(1)}
    save_file(scale, source / "scales.safetensors")
    save_file(scale | moved, copy / "scales.safetensors")
    assert_different(verify(copy, src=source), INDEX, f"does not list: {module}.weight")


@pytest.mark.parametrize("name", ["lm_head.weight", "embed_tokens.weight", "mtp.embed_tokens.weight"])
def test_only_draft_layers_may_come_into_the_shards(tmp_path, name):
    source = tiny_llama(tmp_path / "source", tie_word_embeddings=True)
    edit_tensors(source, lambda tensors: tensors.pop("lm_head.weight", None))
    other = -load(source)["model.embed_tokens.weight"]
    save_file({"mtp.norm.weight": other[0].clone(), name: other}, source / "mtp.safetensors")
    copy = ours(source, tmp_path / "copy", "W8A8")
    heads = [transformers.AutoModelForCausalLM.from_pretrained(each).lm_head.weight for each in (source, copy)]
    is_same = torch.equal(*heads)
    assert is_same == name.startswith("mtp.")
    assert verify(copy, src=source).ok == is_same
    assert ("for the model's own weights" in str(plan(source, scheme="W8A8").warnings)) != is_same


def test_a_draft_models_head_may_not_come_into_the_shards(tmp_path):
    """Given a Hub name, vLLM 0.36 would then untie the model's head, and leave it empty."""
    source = tiny_llama(tmp_path / "source", tie_word_embeddings=True)
    edit_tensors(source, lambda tensors: tensors.pop("lm_head.weight", None))
    save_file({"mtp.lm_head.weight": torch.ones(4, 4).bfloat16()}, source / "mtp.safetensors")
    assert "mtp.lm_head.weight outside its shards" in str(plan(source, scheme="W8A8").warnings)
    assert_different(verify(ours(source, tmp_path / "copy", "W8A8"), src=source), INDEX, "mtp.lm_head.weight")


@pytest.mark.parametrize(
    ("respell", "padding", "is_ok"),
    [
        (dict, 8, True),
        (dict, 25_000_000, False),
        (lambda entry: [entry["dtype"], entry["shape"], entry["data_offsets"]], 0, False),
        (lambda entry: entry | {"dtype": {entry["dtype"]: None}}, 0, False),
    ],
)
def test_the_hubs_client_must_read_a_header_too(tmp_path, respell, padding, is_ok):
    source = tiny_llama(tmp_path / "source")
    copy = edit_tensors(ours(source, tmp_path / "copy", "W8A8"), lambda tensors: None)
    data = (copy / "model.safetensors").read_bytes()
    end = 8 + int.from_bytes(data[:8], "little")
    entries = json.loads(data[8:end])
    header = json.dumps(entries | {"model.norm.weight": respell(entries["model.norm.weight"])}).encode()
    header += b" " * (padding + -len(header) % 8)
    (copy / "model.safetensors").write_bytes(len(header).to_bytes(8, "little") + header + data[end:])
    assert list(verify(copy, src=source).differences) == ([] if is_ok else ["model.safetensors"])


def test_a_family_that_transformers_reads_only_by_dequantizing_is_warned_of(tmp_path, monkeypatch):
    """Falcon's Linears have a class of their own, which the fp8 format passes over."""
    config = transformers.FalconConfig(hidden_size=256, num_attention_heads=2, num_hidden_layers=1, vocab_size=320)
    transformers.FalconForCausalLM(config).bfloat16().save_pretrained(source := tmp_path / "source")
    copy = ours(source, tmp_path / "copy", "fp8-block")
    monkeypatch.setattr(FineGrainedFP8HfQuantizer, "validate_environment", lambda *_, **__: None)  # as on a GPU
    assert transformers.AutoModelForCausalLM.from_pretrained(copy, output_loading_info=True)[1]["unexpected_keys"]
    for result in (verify(copy, src=source), plan(source, scheme="fp8-block")):
        assert "Unless it dequantizes while loading, transformers 5.12 to 5.27 misreads" in str(result.warnings)
    assert "dequantize=True" in (copy / "QUANTIZATION.md").read_text()


@pytest.mark.parametrize("keys", [("max_len", "model_max_length"), ("model_max_length", "max_len")])
def test_a_tokenizers_length_may_not_gain_or_lose_its_newer_name(tmp_path, keys):
    """vLLM limits an embedding model's context by the newer name alone."""
    source, name = tiny_llama(tmp_path / "source"), "tokenizer_config.json"
    copy = ours(source, tmp_path / "copy", "W8A8")
    for folder, key in zip((source, copy), keys, strict=True):
        edit_file(folder / name, lambda settings: settings.pop("model_max_length", None))
        edit_json(folder / name, **{"max_len": 128, key: 128})
        assert transformers.AutoTokenizer.from_pretrained(folder).model_max_length == 128
    assert_different(verify(copy, src=source), name, "model_max_length, in vLLM,")


def test_the_dtype_of_an_index_may_not_be_dropped_or_outranked(tmp_path):
    source = tiny_llama(tmp_path / "source")
    edit_file(source / "config.json", lambda config: config.pop("torch_dtype"))
    edit_json(source / INDEX, metadata={"dtype": "float32"})
    copy = ours(source, tmp_path / "copy", "W8A8")
    dtypes = [transformers.AutoModelForCausalLM.from_pretrained(folder).dtype for folder in (source, copy)]
    assert dtypes == [torch.float32, torch.bfloat16]
    assert_different(verify(copy, src=source), INDEX, "dtype is absent")
    assert "files have bfloat16 and float32" in str(plan(source, scheme="W8A16").known_limits)

    edit_json(copy / INDEX, metadata={"dtype": "float32"})
    edit_json(copy / "config.json", dtype="bfloat16")
    assert transformers.AutoModelForCausalLM.from_pretrained(copy).dtype == torch.bfloat16
    assert_different(verify(copy, src=source), "config.json", "dtype")


@pytest.mark.parametrize("place", ["copy", "source", "second set"])
def test_every_header_in_a_folder_may_choose_vllms_dtype(tmp_path, place):
    """It then runs an F16 model in BF16."""
    source = tiny_llama(tmp_path / "source", torch.float16)
    edit_file(source / "config.json", lambda config: config.pop("torch_dtype"))
    copy = ours(source, tmp_path / "copy", "W8A8")
    if place == "second set":
        save_file({name: each.float() for name, each in load(source).items()}, source / "model.fp32.safetensors")
    else:
        shard = min((tmp_path / place).glob("*.safetensors"))
        save_file(load_file(shard), shard, {"format": "pt", "dtype": "F32"})
    assert "have float16 and float32" in str(verify(copy, src=source).warnings)
    assert ("have float16 and float32" in str(plan(source, scheme="W8A16").known_limits)) == (place != "copy")


def test_a_setting_of_a_quantized_original_is_not_lost_unnoticed(tmp_path):
    source = ours(tiny_llama(tmp_path / "original"), tmp_path / "source", "FP8_DYNAMIC")
    copy = ours(source, tmp_path / "copy", "int8")
    assert "not carried over" not in str(verify(copy, src=source).warnings)

    edit_quantization(source, lambda config, _: config.update(novelty=True))
    for warnings in (verify(copy, src=source).warnings, plan(source, scheme="bf16").known_limits):
        assert "has novelty, which is unknown" in str(warnings)

    edit_quantization(source, lambda config, _: config.update(moe_sparsity_config={"method": "novice"}))
    for run in (lambda: verify(copy, src=source), lambda: plan(source, scheme="bf16")):
        with pytest.raises(ConversionError, match="moe_sparsity_config"):
            run()


@pytest.mark.parametrize(
    ("key", "leftover"), [("rope_parameters", {}), ("rope_scaling", {}), ("rope_parameters", {"rope_type": "default"})]
)
def test_ropes_in_another_order_are_warned_of(tmp_path, key, leftover):
    """vLLM 0.36 multiplies the context's length by the last factor."""
    source, linear = (
        save_miniature(FAMILIES["Gemma 4"], tmp_path / "source"),
        {"rope_type": "linear", "rope_theta": 1e4},
    )
    ropes = {"full_attention": linear | {"factor": 8.0}, "sliding_attention": linear | {"factor": 1.0}} | leftover
    edit_file(source / "config.json", lambda it: it["text_config"].update(rope_parameters=ropes))
    copy = ours(source, tmp_path / "copy", "fp8-channel")
    assert beside_squares(verify(copy, src=source)) == []
    edit_file(copy / "config.json", lambda it: it["text_config"].update({key: dict(reversed(ropes.items()))}))
    assert "rope_parameters are in another order" in str(verify(copy, src=source).warnings)


def test_a_copy_of_a_release_in_mistrals_format_too_is_warned_of(tmp_path):
    """vLLM takes Mistral's tokenizer only where it sees that file."""
    source = tiny_llama(tmp_path / "source")
    save_file({"output.weight": torch.ones(2, 2)}, source / "consolidated.safetensors")
    verdict = verify(ours(source, tmp_path / "copy", "W8A8"), src=source)
    assert verdict.ok
    for result in (verdict, plan(source, scheme="W8A8")):
        assert "--tokenizer-mode mistral" in str(result.warnings)


@pytest.mark.parametrize("scaling", [{}, {"rope_type": "linear", "factor": 4.0}])
def test_a_leftover_key_may_not_stand_beside_a_scaled_rope(tmp_path, scaling):
    """With it, vLLM allows a quarter of the context."""
    source = save_miniature(FAMILIES["Gemma 4"], tmp_path / "source")
    edit_file(source / "config.json", lambda it: it["text_config"]["rope_parameters"]["full_attention"].update(scaling))
    copy = ours(source, tmp_path / "copy", "fp8-channel")
    edit_file(copy / "config.json", lambda it: it["text_config"]["rope_parameters"].update(rope_type="default"))
    assert verify(copy, src=source).ok == (not scaling)


def test_a_leftover_rope_key_counts_even_if_loading_adds_it_to_the_original(tmp_path):
    """vLLM 0.36 then allows an eighth of the context."""
    source = tiny_llama(tmp_path / "source")
    ropes = {"full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 500_000.0}}
    ropes["sliding_attention"] = {"rope_type": "default", "rope_theta": 10_000.0}
    edit_file(source / "config.json", lambda it: [it.pop(key) for key in ("rope_theta", "rope_scaling")])
    edit_json(source / "config.json", model_type="mellum", rope_parameters=ropes)
    copy = ours(source, tmp_path / "copy", "W8A8")
    edit_json(copy / "config.json", rope_parameters=ropes | {"rope_type": "default"})
    assert_different(verify(copy, src=source), "config.json", "may pass over the factors")


def test_llama_4s_whole_stacks_are_warned_of_in_compressed_tensors(tmp_path):
    source = save_miniature(FAMILIES["Llama 4"], tmp_path / "source")
    copy = ours(source, tmp_path / "copy", "fp8-channel", ignore=[r"re:.*\.experts.*"])

    def restack(tensors):
        for name in [name for name in tensors if ".experts." in name]:
            del tensors[name]
        tensors.update({name: stack for name, stack in load(source).items() if ".experts." in name})

    model_class = transformers.Llama4ForConditionalGeneration
    assert model_class.from_pretrained(edit_tensors(copy, restack), output_loading_info=True)[1]["missing_keys"]
    assert "loads random experts" in str(verify(copy, src=source).warnings)


def test_a_file_that_a_dropped_index_hid_is_warned_of(tmp_path):
    source = tiny_llama(tmp_path / "source")
    save_file({"lm_head.weight": torch.ones(320, 256)}, source / "task_head.safetensors")
    copy = ours(source, tmp_path / "copy", "W8A8")
    assert verify(copy, src=source).warnings == []
    (copy / INDEX).unlink()
    assert "now reads task_head.safetensors" in str(verify(copy, src=source).warnings)


@pytest.mark.parametrize(("is_indexed", "words"), [(True, "now reads mtp.safetensors"), (False, "take norm.weight")])
def test_a_file_of_draft_layers_with_a_stray_is_warned_of(tmp_path, is_indexed, words):
    source = edit_tensors(tiny_llama(tmp_path / "source"), lambda tensors: None)
    copy = edit_tensors(ours(source, tmp_path / "copy", "W8A8"), lambda tensors: None)
    if is_indexed:
        (source / INDEX).write_text(json.dumps({"weight_map": dict.fromkeys(load(source), "model.safetensors")}))
    for folder in (source, copy):
        save_file({"mtp.norm.weight": torch.ones(8), "norm.weight": torch.ones(256)}, folder / "mtp.safetensors")
    verdict = verify(copy, src=source)
    assert (verdict.ok, words in str(verdict.warnings)) == (True, True)


def test_a_dropped_second_set_that_no_index_hid_is_warned_of(tmp_path):
    source = edit_tensors(tiny_llama(tmp_path / "source"), lambda tensors: None)
    save_file({"model.norm.weight": torch.ones(256)}, source / "patch.safetensors")
    copy = edit_tensors(ours(source, tmp_path / "copy", "W8A8"), lambda tensors: None)
    assert "no longer reads patch.safetensors" in str(verify(copy, src=source).warnings)


@pytest.mark.parametrize("model_type", ["olmo", "llama"])
@pytest.mark.parametrize("lists", [{}, {"modules_to_not_convert": ["lm_head"]}, {"ignored_layers": ["lm_head"]}])
def test_a_last_linear_that_transformers_skips_by_default_is_warned_of(tmp_path, monkeypatch, model_type, lists):
    sizes = {"hidden_size": 128, "intermediate_size": 128, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.AutoConfig.for_model(model_type, vocab_size=320, eos_token_id=1, **sizes)
    transformers.AutoModelForCausalLM.from_config(config, dtype="bfloat16").save_pretrained(tmp_path / "source")
    copy = ours(tmp_path / "source", tmp_path / "copy", "fp8-block")
    edit_quantization(copy, lambda settings, _: (settings.pop("modules_to_not_convert"), settings.update(lists)))
    monkeypatch.setattr(FineGrainedFP8HfQuantizer, "validate_environment", lambda *_, **__: None)
    unread = transformers.AutoModel.from_pretrained(copy, output_loading_info=True)[1]["unexpected_keys"]
    verdict = verify(copy, src=tmp_path / "source")
    assert verdict.ok
    assert ("last Linear" in str(verdict.warnings)) == ("scale" in str(unread)) == (model_type == "olmo" and not lists)


def test_one_huge_row_does_not_make_the_others_negligible(tmp_path):
    def enlarge(tensors):
        tensors[f"{DOWN}.weight"][0] *= 2**15

    def erase(tensors):
        tensors[f"{DOWN}.weight"][1:], tensors[f"{DOWN}.weight_scale"][1:] = 0, 1

    source = edit_tensors(tiny_llama(tmp_path / "source"), enlarge)
    copy = edit_tensors(ours(source, tmp_path / "copy", "W8A8"), erase)
    assert_different(verify(copy, src=source, allow_faithful=True), f"{DOWN}.weight", "unfit scales")


@pytest.mark.parametrize(
    ("name", "text", "words"),
    [
        ("modules.json", '[{"path": "", "type": "sentence_transformers.models.Transformer"}]', "model.layers in Llama"),
        ("adapter_config.json", "{}", "adapter_config.json"),
    ],
)
def test_the_recipes_copy_gets_the_warnings_that_other_schemes_get(tmp_path, name, text, words):
    source = tiny_llama(tmp_path / "source")
    plain = convert(source, tmp_path / "plain", scheme="FP8_BLOCK").path
    assert "see the warnings" not in verify(plain, src=source).summary
    (source / name).write_text(text)
    verdict = verify(convert(source, tmp_path / "copy", scheme="FP8_BLOCK").path, src=source)
    assert (words in str(verdict.warnings), verdict.summary.endswith("but see the warnings")) == (True, True)


@pytest.mark.parametrize(
    ("dtype", "scale"), [(torch.float16, 1e5), (torch.float16, 1e-9), (torch.bfloat16, 3.4e38), (torch.bfloat16, 1e5)]
)
def test_an_input_scale_must_outlast_the_cast_to_the_models_dtype(tmp_path, dtype, scale):
    source, name = tiny_llama(tmp_path / "source", dtype), f"{DOWN}.input_scale"
    copy = static(source, tmp_path / "copy", "FP8")
    edit_tensors(copy, lambda tensors: tensors.update({name: torch.tensor([scale])}))
    loaded = transformers.AutoModelForCausalLM.from_pretrained(copy).get_parameter(name)
    assert ("no usable scale" in str(verify(copy, src=source).differences)) == (not 0 < loaded < torch.inf)


def test_a_tokenizer_that_the_hubs_tags_may_change_is_warned_of(tmp_path):
    source = tiny_llama(tmp_path / "source")
    copy = ours(source, tmp_path / "copy", "W8A16")
    assert "fix_mistral_regex" not in str(verify(copy, src=source).warnings)
    edit_json(copy / "tokenizer_config.json", fix_mistral_regex=True)
    assert_different(verify(copy, src=source), "tokenizer_config.json", "fix_mistral_regex")
    edit_json(source / "tokenizer_config.json", fix_mistral_regex=True)
    for result in (verify(copy, src=source), plan(source, scheme="W8A16")):
        assert "Load both from folders" in str(result.warnings)


@pytest.mark.parametrize(("shard", "is_usual"), [("model-1-of-1.safetensors", True), ("other.safetensors", False)])
def test_a_new_shard_with_an_unusual_name_is_warned_of(tmp_path, shard, is_usual):
    source = tiny_llama(tmp_path / "source")
    copy = ours(source, tmp_path / "copy", "W8A16")
    edit_json(copy / INDEX, weight_map=dict.fromkeys(load(copy), shard))
    (copy / "model.safetensors").rename(copy / shard)
    verdict = verify(copy, src=source)
    assert verdict.ok and (shard not in str(verdict.warnings)) == is_usual
