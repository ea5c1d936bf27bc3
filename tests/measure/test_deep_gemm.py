"""Block FP8 as vLLM rounds it again on Hopper and Blackwell."""

import os
import shutil
import subprocess
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from checkpoints import bell
from compare_support import edit_json
from families.sweep import VLLM_PYTHON
from prove.audit.copies import edit_tensors, ours

import clef_fp8
from clef_fp8.measure.running.weights import list_weights, open_files

QUICK = ("--tokens", 260, "--no-noise")
MLP = "model.layers.0.mlp"


def add_awkward_weights(tensors):
    """Partial blocks, a stack, and values below the least absmax that vLLM takes."""
    for name, shape, scale in [
        ("a.weight", (200, 300), 3e-4),
        ("experts.b", (2, 128, 256), 0.7),
        ("c.weight", (128, 128), 1e-12),
    ]:
        grid = (*shape[:-2], *(-(-side // 128) for side in shape[-2:]))
        tensors[f"{MLP}.{name}"] = (bell(*shape).float() * 5000).clamp(-448, 448).to(torch.float8_e4m3fn)
        tensors[f"{MLP}.{name}_scale_inv"] = scale * (1 + bell(*grid).float())


def requantize_in_vllm(copy, destination):
    if not VLLM_PYTHON.exists():
        pytest.skip("`make vllm` installs it")
    shutil.copytree(copy, destination)
    files = [folder / "model.safetensors" for folder in (copy, destination)]
    command = [VLLM_PYTHON, Path(__file__).with_name("requantize_in_vllm.py"), *files]
    subprocess.run(command, check=True, env=os.environ | {"TORCH_COMPILE_DISABLE": "1"})
    edit_json(destination / "config.json", lambda config: config["quantization_config"].update(scale_fmt="ue8m0"))
    return destination


def test_the_weights_and_figures_are_those_of_vllms_own_rounding(compare, miniature, tmp_path):
    original = miniature("Mixtral")
    copy = edit_tensors(ours(original, tmp_path / "copy", "fp8-block"), add_awkward_weights)
    served = requantize_in_vllm(copy, tmp_path / "served")
    simulated = list_weights(replace(open_files(str(copy)), in_deep_gemm=True), weights_only=False)
    for name, weight in list_weights(open_files(str(served)), weights_only=False).items():
        assert torch.equal(simulated[name].read(), weight.read()), name
    result, expected = compare(original, copy, *QUICK)[1], compare(original, served, *QUICK, "--no-deep-gemm")[1]
    assert result["deep_gemm"]["kl_mean"] == expected["kl_mean"] != result["kl_mean"]


@pytest.mark.parametrize("scheme", ["fp8-block", "FP8_BLOCK"])
def test_a_limit_must_hold_there_too(compare, miniature, scheme):
    models = miniature("Llama 3"), miniature("Llama 3", scheme)
    limit = 1.1 * compare(*models, *QUICK)[1]["kl_mean"]
    status, result, said = compare(*models, *QUICK, "--max-kl", limit)
    assert (status, "In DeepGEMM" in said, "add --no-deep-gemm" in said) == (1, True, True)
    assert result["deep_gemm"]["kl_mean"] > limit
    comparison = clef_fp8.compare(*models, tokens=260, max_kl=limit, no_deep_gemm=True)
    assert (comparison.verdict, comparison.details["deep_gemm"]) == ("PASS", None)


def test_powers_of_two_lose_nothing_more(compare, miniature, tmp_path):
    copy = ours(miniature("Llama 3"), tmp_path / "copy", "fp8-block", scale_fmt="ue8m0")
    _, result, said = compare(miniature("Llama 3"), copy, *QUICK)
    assert (result["deep_gemm"]["kl_mean"], "--no-deep-gemm" in said) == (result["kl_mean"], False)


@pytest.mark.parametrize("options", [{"scheme": "fp8-channel"}, {"scheme": "fp8-block", "block_size": (64, 64)}])
def test_other_copies_do_not_run_there(compare, miniature, tmp_path, options):
    copy = ours(miniature("Llama 3"), tmp_path / "copy", **options)
    _, result, said = compare(miniature("Llama 3"), copy, *QUICK)
    assert (result["deep_gemm"], "DeepGEMM" in said) == (None, False)
