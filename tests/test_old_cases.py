"""Manifests that the first release wrote for real layouts: CASE[-ARGUMENT].SCHEME[.SCHEME].json in released/cases/."""

import runpy
import sys

import pytest
from checkpoints import ROOT, hashes_of, manifest_of, read

CASES = ROOT.parent / "shared" / "cases"
MANIFESTS = ROOT / "tests" / "released" / "cases"
# What a warning must say of each copy: from the copy alone if that can tell, and with the source in any case.
FAULTS = {
    "deepseek_v4_bf16_attention.ue8m0": ("ignore list lacks", True),
    "gemma4_moe_round_trip.block": ("reads these experts only in stacks", False),
    "gemma4_moe_round_trip.block.bf16": ("other tensors, such as", False),
    "granite_in_proj_vllm.int8": ("mixer.in_proj", True),
    "ignored_stack_not_listed.block": ("mlp.experts", True),
    "ignored_stack_not_listed.recipe": ("mlp.experts", True),
    "mistral_consolidated.int8": ("vLLM loads consolidated.safetensors", True),
    "mistral_consolidated.recipe": ("vLLM loads consolidated.safetensors", True),
    "nemotron_mostly_unquantized.block": ("bytes stay plain", False),
    "nemotron_mostly_unquantized.recipe": ("bytes stay plain", False),
    "old_compressed_tensors.recipe": ("compressed-tensors 0.12", False),
    "qwen35_text_only_load.int8": ("in_proj_a", True),
    "qwen35_text_only_load.recipe": ("in_proj_a", True),
    "sentence_transformer_subfolders.channel": ("lacks the subfolders", True),
    "tensor_parallel_misfit.block": (None, False),
    "unindexed_mtp-fp8.bf16": ("mtp.safetensors was copied as it is", True),
    "unindexed_mtp.block": ("mtp.safetensors was copied as it is", True),
    "vlm_ignore_names.int8": ("ignore list lacks model.", True),
    "vlm_ignore_names.recipe": ("ignore list lacks model.", True),
}


@pytest.mark.skipif(not CASES.is_dir(), reason="the scripts that write these sources are not beside this checkout")
@pytest.mark.parametrize("name", sorted(path.stem for path in MANIFESTS.glob("*.json")))
def test_it_gives_its_old_files_with_a_warning_where_they_are_faulty(converter, tmp_path, monkeypatch, name):
    case, *schemes = name.split(".")
    script, *arguments = case.split("-")
    copy = tmp_path / case
    monkeypatch.setattr(sys, "argv", [script, str(copy), *arguments])
    runpy.run_path(str(CASES / f"{script}.py"), run_name="__main__")
    for scheme in schemes:
        source, copy = copy, tmp_path / f"{copy.name}.{scheme}"
        manifest = MANIFESTS / f"{copy.name}.json"
        reproduced = converter("--reproduce", manifest, "--src", source, "--dst", copy).expect(0)
    assert manifest_of(copy)["files"] == read(manifest)["files"]
    assert hashes_of(copy).keys() == {*read(manifest)["files"], "MANIFEST.json"}

    alone = converter("--verify", copy, "--manifest", manifest).expect(0)
    proven = converter("--verify", copy, "--manifest", manifest, "--src", source).expect(0)
    words, shows_in_the_copy = FAULTS[name]
    for result in (reproduced, proven, alone) if shows_in_the_copy else (reproduced, proven):
        warnings = [line for line in result.err.splitlines() if "made under older rules" in line]
        assert any(words in line for line in warnings) if words else not warnings, result.err
    assert "older rules" in alone.out
