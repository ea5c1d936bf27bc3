"""Each preset of each family in transformers and in vLLM. Opt-in: `make presets`."""

import contextlib
import json
import os
import shutil
import subprocess
from pathlib import Path

import pytest
from checkpoints import load, manifest_of, read, relative_error
from families.miniatures import FAMILIES, save_miniature
from families.sweep import TRANSFORMERS, VLLM, run
from families.test_sweep import BF16_ROUNDING, load_by_the_notice, load_unpacked, original, stack_llama4
from families.test_vllm import CPU_SETTINGS, VLLM_PYTHON
from presets import EXHAUSTIVE, PRESETS
from safetensors.torch import save_file

import convert_weights

pytestmark = pytest.mark.skipif(not EXHAUSTIVE, reason="`make presets` runs these")
needs_vllm = pytest.mark.skipif(not VLLM_PYTHON, reason="CLEF_VLLM_PYTHON does not name a Python that has vLLM")
CLEF = "Qwen3.5, Clef"
# Plain, fused, renamed and reordered Linears, and experts that are single, stacked and transposed.
SOME = ["Llama 3", CLEF, "Gemma 3", "Llama 4", "DeepSeek-V3", "Mixtral", "Qwen3.5-MoE", "Qwen3-VL-MoE"]
CELLS = [(family, scheme) for family in SOME for scheme in PRESETS]


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    return {family: save_miniature(FAMILIES[family], tmp_path_factory.mktemp("source")) for family in SOME}


@pytest.fixture(scope="module")
def copies(sources, tmp_path_factory):
    def make(family, scheme):
        return run(convert_weights.main, sources[family], tmp_path_factory.mktemp("copy"), "--scheme", scheme)

    return {cell: make(*cell) for cell in CELLS}


def worst_error(model, weights):
    found = model.state_dict()
    loaded = {name: found[name] if name in found else stack_llama4(found, name, len(weights[name])) for name in weights}
    return max(relative_error(loaded[name].nan_to_num(1e9), weight) for name, weight in weights.items() if weight.any())


@pytest.mark.parametrize(("family", "scheme"), CELLS)
def test_transformers_loads_every_weight_unless_a_warning_says_otherwise(sources, copies, family, scheme):
    outcome, (weights, _) = copies[family, scheme], original(family, sources[family])
    assert outcome.folder, outcome.said
    limit = manifest_of(outcome.folder)["relative_error_max"] + BF16_ROUNDING
    if not outcome.warns_of(TRANSFORMERS):
        assert worst_error(load_by_the_notice(outcome.folder), weights) < limit
        return
    with contextlib.suppress(RuntimeError, KeyError, AttributeError):
        assert worst_error(load_unpacked(family, outcome.folder), weights) > 0.5, "the warning is no longer true"


@pytest.fixture(scope="module")
def unshared(copies, tmp_path_factory):
    """The same weights, but with a global scale of in_proj_z's own, as llm-compressor gives it."""
    copy = shutil.copytree(copies[CLEF, "NVFP4A16"].folder, tmp_path_factory.mktemp("unshared") / "copy")
    tensors, name = load(copy), "model.language_model.layers.0.linear_attn.in_proj_z.weight"
    tensors[f"{name}_global_scale"] /= 2
    tensors[f"{name}_scale"] = (tensors[f"{name}_scale"].float() / 2).to(tensors[f"{name}_scale"].dtype)
    save_file(tensors, copy / "model.safetensors", {"format": "pt"})
    return copy


@pytest.fixture(scope="module")
def report(sources, copies, unshared, tmp_path_factory):
    folders = {family: [copies[family, scheme].folder for scheme in PRESETS] for family in SOME}
    folders[CLEF].append(unshared)
    orders = [(sources[family], folders[family], FAMILIES[family].vllm_settings) for family in SOME]
    work = tmp_path_factory.mktemp("vllm")
    (work / "orders").write_text(json.dumps(orders, default=str))
    command = [VLLM_PYTHON, Path(__file__).with_name("vllm_preset_loader.py"), work / "orders", work / "report"]
    result = subprocess.run(command, env=os.environ | CPU_SETTINGS, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-3000:]
    return {Path(folder): found for folder, found in read(work / "report").items()}


@needs_vllm
@pytest.mark.parametrize(("family", "scheme"), CELLS)
def test_vllm_loads_every_weight_unless_a_warning_says_otherwise(copies, report, family, scheme):
    outcome = copies[family, scheme]
    found = report[outcome.folder]
    if outcome.warns_of(VLLM):
        assert found["faults"], "the warning is no longer true"
        return
    assert found["faults"] == []
    assert found["quantized_values"] > 0


@needs_vllm
def test_a_global_scale_that_a_fused_layer_does_not_share_would_be_seen(report, unshared):
    [fault] = report[unshared]["faults"]
    assert "in_proj_qkvz" in fault
