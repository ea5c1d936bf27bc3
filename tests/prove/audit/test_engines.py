"""A config is judged as each engine reads it, and what engines do not read may be left out."""

import shutil

import pytest
import torch
import transformers
from checkpoints import edit_json
from families.miniatures import DELTA_NET, FAMILIES, SQUARE_IMAGES, TEXT, TOWER, Family, save_miniature
from prove.audit.copies import (
    CONFIG,
    LAYER,
    assert_different,
    edit_file,
    edit_quantization,
    edit_tensors,
    model_free,
    oneshot,
    ours,
    save_tokenizer,
    static,
    tiny_llama,
    with_data,
    with_tokenizer,
)

from clef_fp8 import convert, verify

TOWERS = ["re:.*vision_tower", "re:.*multi_modal_projector"]
EMBEDDING = "model.embed_tokens.weight"


@pytest.fixture(scope="module")
def llava(tmp_path_factory):
    folder = tmp_path_factory.mktemp("llava")
    tower = TOWER | SQUARE_IMAGES | {"model_type": "clip_vision_model"}
    config = transformers.LlavaConfig(text_config=CONFIG | {"tie_word_embeddings": False}, vision_config=tower)
    transformers.AutoModelForImageTextToText.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    return folder


@pytest.mark.parametrize(
    ("ignore", "misreader"),
    [
        (["re:.*lm_head", *TOWERS], None),
        (["lm_head", *TOWERS], None),
        (["language_model.lm_head", *TOWERS], "transformers"),
        (["lm_head", "re:vision_tower", "re:multi_modal_projector"], "transformers"),
        (["lm_head", "re:model.vision_tower", "re:model.multi_modal_projector"], "vLLM"),
    ],
)
def test_an_ignore_list_must_hold_under_each_engines_names(llava, tmp_path, ignore, misreader):
    copy = model_free(llava, tmp_path / "copy", "FP8_DYNAMIC", ["re:.*lm_head", "re:.*embed_tokens", *TOWERS])
    edit_quantization(copy, lambda quantization, _: quantization.update(ignore=ignore))
    _, loading = transformers.AutoModelForImageTextToText.from_pretrained(copy, output_loading_info=True)
    assert bool(loading["missing_keys"]) == (misreader == "transformers")
    verdict = verify(copy, src=llava)
    if misreader:
        assert_different(verdict, "config.json", f"{misreader} would take unquantized modules as quantized")
        assert verdict.differences["config.json"].count("would take") == 1
    else:
        assert verdict.grade == "EXACT", verdict.differences


@pytest.mark.parametrize("scheme", ["FP8_DYNAMIC", "fp8-block"])
def test_a_kept_mixer_must_be_listed_as_vllm_calls_it(tmp_path, scheme):
    source = save_miniature(FAMILIES["Granite 4"], tmp_path / "source")
    copy = ours(source, tmp_path / "copy", scheme, ignore=["re:.*mamba"])
    assert verify(copy, src=source).grade == "EXACT"

    def forget(quantization, _):
        for key in quantization.keys() & {"ignore", "modules_to_not_convert", "ignored_layers"}:
            quantization[key] = [name for name in quantization[key] if ".mixer." not in name]

    edit_quantization(copy, forget)
    assert_different(verify(copy, src=source), "config.json", "vLLM would take unquantized modules")


def test_a_router_that_is_no_linear_may_keep_its_stored_name(tmp_path):
    source = save_miniature(FAMILIES["Nemotron 3 Nano"], tmp_path / "source")
    copy = ours(source, tmp_path / "copy", "FP8_DYNAMIC")
    edit_quantization(copy, lambda quantization, _: quantization["ignore"].remove("model.layers.1.mixer.gate"))
    assert verify(copy, src=source).grade == "EXACT"


def test_targets_that_only_vllm_knows_are_not_enough(original, own):
    copy, names = own("FP8_DYNAMIC"), ("self_attn.qkv_proj", "self_attn.o_proj", "mlp.gate_up_proj", "mlp.down_proj")
    edit_quantization(copy, lambda _, group: group.update(targets=[f"{LAYER}.{name}" for name in names]))
    assert_different(verify(copy, src=original), "config.json", "in transformers, none of its groups targets")
    edit_quantization(copy, lambda _, group: group.update(targets=["re:.*_proj$"]))
    assert verify(copy, src=original).grade == "EXACT"


@pytest.mark.parametrize(
    "move", [lambda it: {"compression_config": it}, lambda it: {"text_config": {"quantization_config": it}}]
)
def test_a_config_where_transformers_does_not_look_is_none(original, own, move):
    copy = own("FP8_DYNAMIC")
    edit_file(copy / "config.json", lambda config: config.update(move(config.pop("quantization_config"))))
    assert not hasattr(transformers.AutoConfig.from_pretrained(copy), "quantization_config")
    assert_different(verify(copy, src=original), "config.json", "no quantization_config at its top level")


@pytest.mark.parametrize("dropped", [("k_scale",), ("v_scale",), ("k_scale", "v_scale")])
def test_a_quantized_cache_needs_both_scales(original, own, dropped):
    copy = edit_tensors(own("FP8", "static"), lambda t: [t.pop(f"{LAYER}.self_attn.{name}") for name in dropped])
    assert_different(verify(copy, src=original), "config.json", f"one v_scale in {LAYER}.self_attn")


def test_a_scale_of_the_cache_must_belong_to_a_module(original, own):
    copy, name = own("FP8", "static"), "model.layers.9.self_attn.k_scale"
    edit_tensors(copy, lambda tensors: tensors.update({name: torch.ones(1)}))
    assert_different(verify(copy, src=original), name, "added")


def test_linear_attention_has_no_cache_to_quantize(original, tmp_path):
    sizes = {key: TEXT[key] for key in TEXT.keys() - {"head_dim"}} | {"layer_types": DELTA_NET["layer_types"]}
    source = with_tokenizer(original, save_miniature(Family("olmo_hybrid", sizes, ""), tmp_path / "source"))
    verdict = verify(static(source, tmp_path / "copy", "FP8"), src=source)
    assert "kv_cache_scheme" not in str(verdict.differences) and "KV cache in 8-bit float" in verdict.activations


def test_oneshot_may_drop_a_tied_head_and_what_engines_compute(tmp_path):
    def add(tensors):
        tensors["lm_head.weight"] = tensors[EMBEDDING].clone()
        tensors[f"{LAYER}.self_attn.rotary_emb.inv_freq"] = torch.ones(32)

    source = edit_tensors(tiny_llama(tmp_path / "source"), add)
    copy = oneshot(source, tmp_path / "copy", "FP8_DYNAMIC")
    verdict = verify(copy, src=source)
    assert verdict.grade == "EXACT", verdict.differences
    assert "lm_head.weight is tied" in str(verdict.notes) and "inv_freq" in str(verdict.notes)

    other = edit_tensors(shutil.copytree(source, tmp_path / "other"), lambda t: t["lm_head.weight"][5].mul_(2))
    assert_different(verify(copy, src=other), "lm_head.weight", "other values")
    for folder in (source, copy):
        edit_json(folder / "config.json", tie_word_embeddings=False)
    assert_different(verify(copy, src=source), "lm_head.weight", "dropped")


def test_gpt_neoxs_embedding_is_no_linear(tmp_path):
    sizes = {"hidden_size": 128, "intermediate_size": 128, "num_hidden_layers": 1, "num_attention_heads": 2}
    config, source = transformers.GPTNeoXConfig(**sizes, vocab_size=320), tmp_path / "source"
    transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(source)
    kept = model_free(source, tmp_path / "kept", "FP8_DYNAMIC", ["embed_out", "gpt_neox.embed_in"])
    edit_quantization(kept, lambda quantization, _: quantization.update(ignore=["embed_out"]))  # as oneshot lists them
    assert_different(verify(kept, src=source), "config.json", "as quantized: lm_head")  # its name in 5.27
    edit_quantization(kept, lambda quantization, _: quantization["ignore"].append("lm_head"))
    assert verify(kept, src=source).grade == "EXACT"
    coded = model_free(source, tmp_path / "coded", "FP8_DYNAMIC", ["embed_out"])
    assert_different(verify(coded, src=source), "config.json", "would misread gpt_neox.embed_in")


def test_only_the_oldest_transformers_is_said_to_drop_the_scales_of_experts_in_packed_rows(tmp_path):
    from llmcompressor.modifiers.quantization import QuantizationModifier

    source = save_miniature(FAMILIES["Qwen3-MoE"], tmp_path / "source")
    save_tokenizer(source)
    groups = {"group_0": {"targets": ["Linear"], "weights": {"type": "int", "num_bits": 4, "strategy": "channel"}}}
    copy = with_data(source, tmp_path / "copy", QuantizationModifier(config_groups=groups, ignore=["lm_head"]))
    assert "transformers 5.12 drops the scales of experts" in str(verify(copy, src=source).warnings)


@pytest.mark.parametrize("scheme", ["fp8-block", "FP8_BLOCK"])
@pytest.mark.parametrize("block", [(32, 32), (32, 64), (64, 32)])
def test_oblong_blocks_get_a_warning_with_and_without_a_manifest(tmp_path, scheme, block):
    source = tiny_llama(tmp_path / "source")
    convert(source, tmp_path / "copy", scheme=scheme, block_size=block)
    for is_audit in (False, True):
        verdict = verify(tmp_path / "copy", src=source, allow_faithful=is_audit)
        assert verdict.ok
        assert any("square blocks" in each for each in verdict.warnings) == (block != (32, 32))


@pytest.mark.parametrize("side", [64, 128])
def test_experts_in_unusual_blocks_are_warned_of(tmp_path, side):
    source = save_miniature(FAMILIES["Qwen3-MoE"], tmp_path / "source")
    convert(source, tmp_path / "copy", scheme="fp8-block", block_size=(side, side))
    for is_audit in (False, True):
        verdict = verify(tmp_path / "copy", src=source, allow_faithful=is_audit)
        assert (verdict.ok, "as if blocks were 128×128" in str(verdict.warnings)) == (True, side != 128)


@pytest.mark.parametrize(("model_type", "bias"), [("falcon", True), ("falcon", False), ("gpt_neox", True)])
def test_biases_that_vllms_class_adds_by_itself_are_warned_of(tmp_path, model_type, bias):
    sizes = {"hidden_size": 128, "num_attention_heads": 2, "num_hidden_layers": 1, "vocab_size": 64}
    config = transformers.AutoConfig.for_model(model_type, bias=bias, intermediate_size=128, **sizes)
    transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(tmp_path / "source")
    convert(tmp_path / "source", tmp_path / "copy", scheme="W8A16")
    for is_audit in (False, True):
        verdict = verify(tmp_path / "copy", src=tmp_path / "source", allow_faithful=is_audit)
        assert (verdict.ok, "reorders the biases" in str(verdict.warnings)) == (True, bias and model_type == "falcon")


@pytest.mark.parametrize("scheme", ["MXFP4", "MXFP4A16", "MXFP8"])
def test_ungated_experts_in_mxfp4_get_a_warning_with_and_without_a_manifest(tmp_path, scheme):
    source = save_miniature(FAMILIES["Nemotron 3 Nano"], tmp_path / "source")
    convert(source, tmp_path / "copy", scheme=scheme)
    for is_audit in (False, True):
        verdict = verify(tmp_path / "copy", src=source, allow_faithful=is_audit)
        assert verdict.ok
        assert any("a gate in MXFP4" in each for each in verdict.warnings) == (scheme != "MXFP8")
