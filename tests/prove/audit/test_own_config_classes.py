"""vLLM reads some types' configs with classes of its own, for which transformers cannot speak."""

import pytest
import torch
import transformers
from checkpoints import edit_json
from prove.audit.copies import assert_different, edit_file, ours, tiny_llama

from clef_fp8 import verify

THETA = 1e6


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """With its rope as transformers 4 spelled it."""
    folder = tmp_path_factory.mktemp("lfm2_moe")
    sizes = {"hidden_size": 256, "intermediate_size": 256, "vocab_size": 320, "num_hidden_layers": 1}
    config = transformers.Lfm2MoeConfig(**sizes, layer_types=["full_attention"])
    transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    edit_file(folder / "config.json", lambda config: config.pop("rope_parameters"))
    edit_json(folder / "config.json", rope_theta=THETA)
    return folder


def judge(source, folder, **changes):
    edit_json(ours(source, folder, "W8A8") / "config.json", **changes)
    return verify(folder, src=source)


@pytest.mark.parametrize("rope", [{}, {"rope_type": "default"}])
def test_a_new_object_must_be_whole(source, tmp_path, rope):
    """vLLM 0.22 then passes over the older key, and takes 10,000."""
    verdict = judge(source, tmp_path, rope_parameters=rope)
    assert_different(verdict, "config.json", "rope_parameters.rope_theta is left out")


@pytest.mark.parametrize(
    ("changes", "is_warned"),
    [({"rope_parameters": {"rope_type": "default", "rope_theta": THETA}}, True), ({"_name_or_path": "a/b"}, False)],
)
def test_a_change_that_transformers_accepts_is_warned_of(source, tmp_path, changes, is_warned):
    verdict = judge(source, tmp_path, **changes)
    assert (verdict.grade, "a class of its own" in str(verdict.warnings)) == ("EXACT", is_warned)


def test_generation_settings_that_only_one_side_has_are_warned_of(source, tmp_path):
    """Without the file, vLLM stops at its own class's default token, which for Molmo 3 is not transformers'."""
    (ours(source, tmp_path, "W8A8") / "generation_config.json").unlink()
    verdict = verify(tmp_path, src=source)
    assert (verdict.grade, "in generation_config.json" in str(verdict.warnings)) == ("EXACT", True)


def test_a_null_is_no_better_than_a_dropped_key(tmp_path):
    """Given that, vLLM 0.22 builds OLMo Hybrid with no rope."""
    rope = {"rope_type": "default", "rope_theta": 10000.0}
    source = tiny_llama(tmp_path / "source", rope_theta=10000.0, rope_parameters=rope)
    verdict = judge(source, tmp_path / "copy", rope_parameters=None)
    assert_different(verdict, "config.json", "with other defaults")
