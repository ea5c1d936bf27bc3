"""What transformers holds once it has loaded a copy: that it loads proves nothing."""

import functools

import pytest
import torch
import transformers
from checkpoints import ROOT, convert, manifest_of, quantization_config, read, relative_error
from small_models import SETTINGS, auto_class, cases, make_copy, save_small_model

from tools import quality

BF16_ROUNDING = 2**-9  # transformers rounds code × scale to BF16


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    @functools.cache
    def make(model_type):
        folder = tmp_path_factory.mktemp(model_type)
        return folder, save_small_model(model_type, folder).state_dict()

    return make


def worst_error(model_type, folder, weights):
    options = {}
    if read(folder / "config.json").get("quantization_config", {}).get("config_groups"):
        options["quantization_config"] = transformers.CompressedTensorsConfig(run_compressed=False)
    try:
        loaded = auto_class(model_type).from_pretrained(folder, dtype=torch.bfloat16, **options).state_dict()
    except RuntimeError:
        return float("inf")
    return max(relative_error(loaded[name].float(), weight) for name, weight in weights.items() if weight.any())


@pytest.mark.parametrize(("model_type", "scheme"), cases([*SETTINGS, "qwen3_5", "qwen3_5_moe"]))
def test_weights_are_within_the_stated_error_unless_a_warning_says_otherwise(original, tmp_path, model_type, scheme):
    source, weights = original(model_type)
    copy = make_copy(source, tmp_path / "copy", scheme)
    limit = manifest_of(copy)["relative_error_max"] + BF16_ROUNDING
    if "transformers 5.12" in (copy / "QUANTIZATION.md").read_text():
        assert worst_error(model_type, copy, weights) > 1, "the warning is no longer true"
        copy = convert(copy, tmp_path / "decoded", "--scheme", "bf16")
    assert limit / 2 < worst_error(model_type, copy, weights) <= limit


def test_the_real_models_copy_reproduces_and_stays_near_bf16(cli, tmp_path):
    assert cli("--reproduce", ROOT / "MANIFEST.json", "--dst", tmp_path).status == 0
    assert quantization_config(tmp_path)["config_groups"]["group_0"]["weights"]["block_structure"] == [64, 64]
    source = quality.fetch_model()
    tokens = quality.read_tokens(source, 256)
    divergence, same_top_token = quality.compare(quality.predict(source, tokens), quality.predict(tmp_path, tokens))
    assert 0 < divergence < 0.06
    assert same_top_token > 0.85
