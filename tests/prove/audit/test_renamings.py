"""transformers renames the entries of an fp8 ignore list by the rules for its weights."""

import random

import pytest
import torch
import transformers
from checkpoints import edit_json, load
from families.miniatures import FAMILIES, save_miniature
from prove.audit.copies import assert_different, edit_quantization, ours
from transformers.conversion_mapping import get_model_conversion_mapping

from clef_fp8 import convert, verify
from clef_fp8.families.mappers import apply_renamings
from clef_fp8.families.table import family_of


@pytest.mark.parametrize("name", ["Gemma 3", "Mixtral", "Qwen2.5-VL", "DeepSeek-V4"])
def test_the_learned_rules_do_what_transformers_does(tmp_path, name):
    source, chance = save_miniature(FAMILIES[name], tmp_path / "source"), random.Random(0)
    config = transformers.AutoConfig.from_pretrained(source)
    with torch.device("meta"):
        rules = get_model_conversion_mapping(getattr(transformers, config.architectures[0])(config))
    learned, renamed = family_of(config.to_dict()).renamings["5.12"], 0
    for stored in chance.choices(sorted(load(source)), k=300):
        parts = stored.split(".")
        expected = entry = ".".join(parts[chance.randrange(2) : chance.randint(1, len(parts))])
        for rule in rules:
            expected, _ = rule.rename_source_key(expected)
        assert apply_renamings(learned, entry) == expected
        renamed += expected != entry
    assert renamed > 10


@pytest.mark.parametrize(
    ("name", "entry"),
    [
        ("Gemma 3", "language_model"),
        ("Gemma 3", "language_model.*"),
        ("Mixtral", "model.layers.0.mlp"),
        ("Mixtral", "mlp.experts"),
        ("Qwen2.5-VL", "model.model.*"),
    ],
)
def test_an_entry_may_cover_quantized_modules_only_in_transformers(tmp_path, name, entry):
    source = save_miniature(FAMILIES[name], tmp_path / "source")
    copy = ours(source, tmp_path / "copy", "fp8-block")
    edit_quantization(copy, lambda quantization, _: quantization["modules_to_not_convert"].append(entry))
    assert_different(verify(copy, src=source), "config.json", "in transformers")


def test_llama_4s_text_model_renames_no_entry(tmp_path):
    source = save_miniature(FAMILIES["Llama 4"], tmp_path / "source")
    copy = ours(source, tmp_path / "copy", "fp8-block", ignore=[r"re:.*\.experts"])
    assert "Loaded as a text model" not in str(verify(copy, src=source).warnings)
    module = "model.layers.0.self_attn.k_proj"
    edit_quantization(copy, lambda quantization, _: quantization["modules_to_not_convert"].remove(module))
    assert "Loaded as a text model" in str(verify(copy, src=source).warnings)


def test_an_entry_that_misleads_only_the_text_model_is_warned_of(tmp_path):
    source = save_miniature(FAMILIES["Qwen3.5, Clef"], tmp_path / "source")
    copy = ours(source, tmp_path / "copy", "fp8-block")
    assert verify(copy, src=source).warnings == []
    edit_quantization(copy, lambda quantization, _: quantization["modules_to_not_convert"].append("model.layers"))
    assert "Loaded as a text model" in str(verify(copy, src=source).warnings)


def test_a_target_may_not_reach_an_embedding_that_is_not_stored(tmp_path):
    source = save_miniature(FAMILIES["T5"], tmp_path / "source")
    copy = ours(source, tmp_path / "copy", "fp8-channel")
    edit_quantization(copy, lambda _, group: group["targets"].append("re:.*embed_tokens$"))
    assert_different(verify(copy, src=source), "config.json", "as quantized: decoder.embed_tokens")


def test_shieldgemma_whose_modules_transformers_nests_once_more_gets_a_warning(tmp_path):
    source = save_miniature(FAMILIES["Gemma 3"], tmp_path / "source")
    edit_json(source / "config.json", model_type="shieldgemma2")
    copy = ours(source, tmp_path / "copy", "int8")
    verdict = verify(copy, src=source)
    assert verdict.ok
    assert "may misread the ignore list" in str(verdict.warnings)


def test_only_the_stored_class_is_vouched_for(tmp_path):
    """As docs/hardware.md says of other classes."""
    source, skipped = save_miniature(FAMILIES["Llama 3"], tmp_path / "source"), "layers.0.mlp.down_proj"
    copy = convert(source, tmp_path / "copy", scheme="int8", ignore=[f"model.{skipped}"]).path
    dequantized = convert(copy, tmp_path / "dequantized", scheme="bf16").path

    def list_missing(auto, folder):
        return set(auto.from_pretrained(folder, output_loading_info=True)[1]["missing_keys"])

    assert not list_missing(transformers.AutoModelForCausalLM, copy)
    assert list_missing(transformers.AutoModel, copy) == {f"{skipped}.weight_scale"}
    assert not list_missing(transformers.AutoModel, dequantized)
