"""vLLM must resolve each layer to the scheme that its tensors have. Opt-in: see docs/verification.md."""

import os
import shutil
import subprocess

import pytest
from checkpoints import ROOT, convert, edit_json, manifest_of, quantization_config, read
from small_models import cases, make_copy, save_small_model

VLLM_PYTHON = os.environ.get("CLEF_VLLM_PYTHON")
pytestmark = pytest.mark.skipif(not VLLM_PYTHON, reason="CLEF_VLLM_PYTHON does not name a Python that has vLLM")

MODEL_TYPES = ["llama", "qwen3_5", "qwen3_5_moe", "mixtral", "minimax_m2", "deepseek_v3"]
CPU_SETTINGS = {"VLLM_CPU_KVCACHE_SPACE": "1", "VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo"}
CPU_SETTINGS |= {"VLLM_NO_USAGE_STATS": "1", "HF_HUB_OFFLINE": "1"}
DERIVED = ["int8 from fp8-block", "ignoring"]


@pytest.fixture(scope="module")
def copies(tmp_path_factory):
    work, folders = tmp_path_factory.mktemp("vllm"), {}
    for kind in MODEL_TYPES:
        save_small_model(kind, work / kind)
    for kind, scheme in cases(MODEL_TYPES):
        folders[kind, scheme] = make_copy(work / kind, work / f"{kind}-{scheme}", scheme)
    for kind in MODEL_TYPES:
        folders[kind, DERIVED[0]] = convert(folders[kind, "fp8-block"], work / f"{kind}-int8-from-fp8")
        options = ("--scheme", "int8", "--ignore", r"re:.*layers\.1\..*(up_proj|w3)")
        folders[kind, DERIVED[1]] = convert(work / kind, work / f"{kind}-ignoring", *options)

    wrong = folders["qwen3_5", "wrong prefix"] = shutil.copytree(folders["qwen3_5", "recipe"], work / "wrong")
    config = quantization_config(wrong)
    config["ignore"] = [name.replace("model.language_model.", "model.") for name in config["ignore"]]
    edit_json(wrong / "config.json", quantization_config=config)

    command = [VLLM_PYTHON, ROOT / "tests" / "vllm_layers.py", work / "report.json", *folders.values()]
    result = subprocess.run(command, env=os.environ | CPU_SETTINGS, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-3000:]
    report = read(work / "report.json")
    return {case: (folder, report[str(folder)]) for case, folder in folders.items()}


def scheme_of(name, tensors):
    scale = tensors.get(f"{name}_scale") or tensors.get(f"{name}_scale_inv")
    if not scale:
        return None
    dtype, (rows, columns) = tensors[name]
    kind = {"F8_E4M3": "float", "I8": "int"}[dtype]
    grids = {(1,): "tensor", (rows, 1): "channel", (-(-rows // 128), columns // 128): "block"}
    strategy = grids[tuple(scale[1])]
    return [kind, strategy, [128, 128] if strategy == "block" else None]


def judge(layers):
    """The weights whose layer has another scheme than they have, and how many quantized weights found a layer."""
    pairs = {
        name: (layer["scheme"], scheme_of(name, layer["tensors"]))
        for layer in layers.values()
        for name in layer["tensors"]
        if name.endswith(".weight")
    }
    wrong = [name for name, (resolved, stored) in pairs.items() if resolved != stored]
    wrong += [name for name, layer in layers.items() if layer["scheme"] and not layer["tensors"]]
    return wrong, sum(stored is not None for _, stored in pairs.values())


@pytest.mark.parametrize("case", cases(MODEL_TYPES) + [(k, s) for k in MODEL_TYPES for s in DERIVED], ids="-".join)
def test_each_layer_resolves_to_the_scheme_of_its_tensors(copies, case):
    folder, layers = copies[case]
    assert judge(layers) == ([], manifest_of(folder)["converted_weights"])


def test_a_wrong_prefix_in_the_ignore_list_would_be_seen(copies):
    assert any("in_proj_a" in name for name in judge(copies["qwen3_5", "wrong prefix"][1])[0])
