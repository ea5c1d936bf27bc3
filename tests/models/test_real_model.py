"""A real model's copy, run in transformers."""

from checkpoints import ROOT, quantization_config

from tools import quality


def test_the_real_models_copy_reproduces_and_stays_near_bf16(cli, tmp_path):
    assert cli("--reproduce", ROOT / "MANIFEST.json", "--dst", tmp_path).status == 0
    assert quantization_config(tmp_path)["config_groups"]["group_0"]["weights"]["block_structure"] == [64, 64]
    source = quality.fetch_model()
    tokens = quality.read_tokens(source, 256)
    divergence, same_top_token = quality.compare(quality.predict(source, tokens), quality.predict(tmp_path, tokens))
    assert 0 < divergence < 0.06
    assert same_top_token > 0.85
