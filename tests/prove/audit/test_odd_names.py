"""Modules whose names in an engine are not what they seem."""

import re

import pytest
import torch
import transformers
from checkpoints import edit_json, load
from families.miniatures import FAMILIES, save_miniature
from prove.audit.copies import assert_different, edit_quantization, ours, tiny_llama
from transformers.quantizers.quantizers_utils import should_convert_module

from clef_fp8 import ConversionError, verify


@pytest.mark.parametrize("is_quantized", [True, False])
def test_a_linear_that_is_named_as_attention_is_still_a_linear(tmp_path, is_quantized):
    config, source = transformers.GPTBigCodeConfig(n_embd=256, n_head=2, n_layer=1, vocab_size=320), tmp_path / "source"
    transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(source)
    copy = ours(source, tmp_path / "copy", "FP8_DYNAMIC", ignore=["lm_head" if is_quantized else "re:.*c_attn"])
    assert verify(copy, src=source).grade == "EXACT"
    if not is_quantized:
        edit_quantization(copy, lambda quantization, _: quantization.update(ignore=["lm_head"]))
        assert transformers.AutoModelForCausalLM.from_pretrained(copy, output_loading_info=True)[1]["missing_keys"]
        assert_different(verify(copy, src=source), "config.json", "as quantized: transformer.h.0.attn.c_attn")


@pytest.mark.parametrize(("model_type", "is_ok"), [("llama", True), ("exaone_moe", False)])
def test_no_entry_reaches_a_head_that_vllm_builds_with_no_name(tmp_path, model_type, is_ok):
    source = tiny_llama(tmp_path / "source", tie_word_embeddings=False)
    edit_json(source / "config.json", model_type=model_type)
    copy = ours(source, tmp_path / "copy", "fp8-channel")
    settings = {"quant_method": "modelopt", "quant_algo": "FP8_PER_CHANNEL_PER_TOKEN", "ignore": ["lm_head"]}
    edit_json(copy / "config.json", quantization_config=settings)
    verdict = verify(copy, src=source)
    assert (verdict.ok, "as quantized: lm_head" in str(verdict.differences)) == (is_ok, not is_ok)


@pytest.mark.parametrize("name", ["MiniMax M2", "Gemma 4 MoE"])
def test_a_router_that_vllm_never_quantizes_may_be_listed_as_it_is_stored(tmp_path, name):
    source = save_miniature(FAMILIES[name], tmp_path / "source")
    copy = ours(source, tmp_path / "copy", "fp8-channel")

    def drop(ending):
        edit_quantization(copy, lambda q, _: q.update(ignore=[x for x in q["ignore"] if not x.endswith(ending)]))

    drop((".mlp.gate", ".moe.router.proj"))
    assert verify(copy, src=source).grade == "EXACT"
    drop((".gate", ".router.proj"))
    assert_different(verify(copy, src=source), "config.json", "would take unquantized modules as quantized")


@pytest.mark.parametrize("entry", ["*lm_head", "*.mlp.gate", "lm_head["])
def test_a_glob_in_the_fp8_format_is_named_as_no_expression(original, own, entry):
    copy = own("fp8-block", "ours")
    edit_quantization(copy, lambda quantization, _: quantization["modules_to_not_convert"].append(entry))
    with pytest.raises(re.error):
        should_convert_module("model.norm", [entry])
    with pytest.raises(ConversionError, match=f"{re.escape(entry)}.* is not a regular expression"):
        verify(copy, src=original)


@pytest.mark.parametrize(("name", "has_values"), [("Gemma 4", True), ("Gemma 4 MoE", False)])
def test_vllm_asks_for_v_proj_even_where_the_keys_are_the_values(tmp_path, name, has_values):
    source = save_miniature(FAMILIES[name], tmp_path / "source")
    copy = ours(source, tmp_path / "copy", "fp8-channel", ignore=[r"re:.*\.[qkv]_proj$"])
    assert verify(copy, src=source).grade == "EXACT"
    stored = load(source)

    def is_kept(entry):
        return not entry.endswith("v_proj") or f"{entry}.weight" in stored

    edit_quantization(copy, lambda q, _: q.update(ignore=list(filter(is_kept, q["ignore"]))))
    verdict = verify(copy, src=source)
    assert (verdict.ok, "layers.1.self_attn.v_proj" in str(verdict.differences)) == (has_values, not has_values)


def test_vllm_takes_a_target_for_a_part_of_a_classs_name(tmp_path):
    edit_json((source := tiny_llama(tmp_path / "source")) / "config.json", model_type="exaone_moe")
    copy = ours(source, tmp_path / "copy", "fp8-channel")
    edit_quantization(copy, lambda _, group: group["targets"].append(""))  # as it calls this family's head
    assert_different(verify(copy, src=source), "config.json", "targets the class")
