"""Gemma 4's last layers read an earlier layer's KV cache."""

import shutil

import llmcompressor
import pytest
import torch
import transformers
from checkpoints import load
from families.miniatures import FAMILIES, save_miniature
from llmcompressor.modifiers.quantization import QuantizationModifier
from prove.audit.copies import K, assert_different, beside_squares, edit_tensors, ours, tiny_llama

from clef_fp8 import plan, verify

WRITER, READER = (f"model.language_model.layers.{number}.self_attn" for number in (1, 2))
FP8_CACHE = {"num_bits": 8, "type": "float", "strategy": "tensor", "dynamic": False}


@pytest.fixture(scope="module")
def gemma(tmp_path_factory):
    return save_miniature(FAMILIES["Gemma 4 E2B"], tmp_path_factory.mktemp("gemma"))


def oneshot(source, copy, tokenizer, **settings):
    model = transformers.AutoModelForImageTextToText.from_pretrained(source, dtype="auto")
    tokens = torch.randint(3, 200, (2, 16), generator=torch.Generator().manual_seed(0))
    llmcompressor.oneshot(
        model=model,
        processor=transformers.AutoTokenizer.from_pretrained(tokenizer),
        recipe=QuantizationModifier(scheme="FP8_DYNAMIC", ignore=["lm_head", "re:.*vision"], **settings),
        dataset=torch.utils.data.DataLoader([{"input_ids": row} for row in tokens]),
        pipeline="basic",
    )
    model.save_pretrained(copy, save_compressed=True)
    return copy


def drop(folder, start):
    return edit_tensors(folder, lambda tensors: [tensors.pop(name) for name in list(tensors) if name.startswith(start)])


def test_oneshot_may_drop_the_keys_and_values_that_nothing_uses(gemma, original, tmp_path):
    copy = oneshot(gemma, tmp_path / "copy", original)
    assert f"{READER}.k_proj.weight" in load(gemma).keys() - load(copy).keys()
    verdict = verify(copy, src=gemma)
    assert verdict.grade == "EXACT", verdict.differences
    assert f"vLLM 0.22 builds a k_proj and a v_proj that {READER} lack" in str(verdict.warnings)


@pytest.mark.parametrize("module", [f"{WRITER}.k_proj", f"{READER}.q_proj", f"{READER}.q_norm"])
def test_what_is_used_may_not_be_dropped(gemma, tmp_path, module):
    copy = ours(gemma, tmp_path / "copy", "FP8_DYNAMIC")
    assert not beside_squares(verify(copy, src=gemma))
    assert_different(verify(drop(copy, module), src=gemma), f"{module}.weight", "dropped")


def test_the_setting_excuses_nothing_in_a_family_that_ignores_it(tmp_path):
    source = tiny_llama(tmp_path / "source", num_hidden_layers=2, num_kv_shared_layers=1)
    module = K.replace("0", "1")
    copy = drop(ours(source, tmp_path / "copy", "FP8_DYNAMIC"), module)
    assert_different(verify(copy, src=source), f"{module}.weight", "dropped")


def test_converting_a_model_that_transformers_saved_is_warned_of_too(gemma, tmp_path):
    saved = drop(shutil.copytree(gemma, tmp_path / "saved"), (f"{READER}.k_", f"{READER}.v_"))
    assert "builds a k_proj" in str(plan(saved, scheme="NVFP4A16").known_limits)
    assert "builds a k_proj" not in str(plan(gemma, scheme="NVFP4A16").known_limits)


def test_a_layer_that_reads_a_quantized_cache_needs_its_scales(gemma, original, tmp_path):
    copy = oneshot(gemma, tmp_path / "copy", original, kv_cache_scheme=FP8_CACHE)
    assert_different(verify(copy, src=gemma), "config.json", f"one k_scale and one v_scale in {READER}")

    def repeat(tensors):
        tensors |= {f"{READER}.{name}": tensors[f"{WRITER}.{name}"].clone() for name in ("k_scale", "v_scale")}

    verdict = verify(edit_tensors(copy, repeat), src=gemma)
    assert verdict.grade == "EXACT" and f"KV cache by {READER}.k_scale" in str(verdict.warnings)
