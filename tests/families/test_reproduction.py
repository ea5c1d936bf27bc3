"""A real model's copy, made again from the top-level manifest, and run."""

from checkpoints import ROOT, manifest_of, quantization_config, read, run_cli

from clef_fp8.cli import compare_models


def test_the_real_models_copy_reproduces_and_stays_near_bf16(cli, capsys, tmp_path):
    copy, result = tmp_path / "copy", tmp_path / "result.json"
    cli("--reproduce", ROOT / "MANIFEST.json", "--dst", copy).expect(0)
    assert quantization_config(copy)["config_groups"]["group_0"]["weights"]["block_structure"] == [64, 64]
    flags = ("--tokens", 300, "--no-noise", "--max-kl", 0.06, "--min-agreement", "85%", "--json", result)
    run_cli(compare_models.main, (manifest_of(copy)["source"], copy, *flags), capsys).expect(0, out="PASS")
    assert read(result)["kl_mean"] > 0
