"""Linears that vLLM runs as one matrix share their scales: in our copies, in the audit and in compare-models."""

import pytest
from checkpoints import edit_json, load, manifest_of
from prove.audit.copies import DOWN, assert_different, edit_quantization, edit_tensors, ours, tiny_llama

from clef_fp8 import convert, verify
from clef_fp8.checkpoint.quantization import FP8_TENSORS
from clef_fp8.families import table
from clef_fp8.measure.running.activations import share_scales
from clef_fp8.measure.running.rounding import Rounding

ATTENTION = "model.layers.0.self_attn"
INDEXER = f"{ATTENTION}.indexer.index_qk_proj"


@pytest.fixture
def qwen4(tmp_path):
    source = tiny_llama(tmp_path / "source")
    edit_tensors(source, lambda tensors: tensors.update({f"{INDEXER}.weight": tensors[f"{DOWN}.weight"] / 4}))
    edit_json(source / "config.json", model_type="qwen4_exp_text", architectures=["Qwen4ExpForCausalLM"])
    return source


def test_the_indexer_shares_the_global_scale_of_q_k_and_v(qwen4, tmp_path):
    copy = ours(qwen4, tmp_path / "copy", "NVFP4A16")
    tensors, verdict = load(copy), verify(copy, src=qwen4)
    assert tensors[f"{INDEXER}.weight_global_scale"] == tensors[f"{ATTENTION}.q_proj.weight_global_scale"]
    assert (verdict.grade, "do not share" in str(verdict.warnings)) == ("EXACT", False)


@pytest.mark.parametrize("has_manifest", [True, False])
def test_a_copy_in_which_it_does_not_is_warned_of(qwen4, tmp_path, monkeypatch, has_manifest):
    with monkeypatch.context() as patch:
        patch.setitem(table.FAMILIES, "qwen4_exp_text", {"joined": ()})
        copy = convert(qwen4, tmp_path / "copy", scheme="NVFP4A16").path
    assert ["k_proj", "q_proj", "v_proj"] in manifest_of(copy)["decisions"]["fused"]
    verdict = verify(copy, src=qwen4, allow_faithful=not has_manifest)
    assert (verdict.ok, "do not share their global scale" in str(verdict.warnings)) == (True, True)


@pytest.mark.parametrize("ignored", [INDEXER, f"{ATTENTION}.q_proj"])
def test_vllm_leaves_the_indexer_apart_if_either_is_skipped(qwen4, tmp_path, ignored):
    copy = ours(qwen4, tmp_path / "copy", "W8A8", ignore=[ignored])
    assert sum(f"{module}.weight_scale" in load(copy) for module in (INDEXER, f"{ATTENTION}.q_proj")) == 1
    assert verify(copy, src=qwen4).differences == {}


def test_an_indexer_with_a_scheme_of_its_own_is_different(qwen4, tmp_path):
    def add_group(quantization, group):
        group["targets"] = [r"re:.*\.([qkvo]|gate|up|down)_proj$"]
        quantization["config_groups"]["indexer"] = group | {"targets": [INDEXER], "input_activations": None}

    copy = ours(qwen4, tmp_path / "copy", "FP8_DYNAMIC")
    edit_quantization(copy, add_group)
    assert_different(verify(copy, src=qwen4), "config.json", "not quantized alike")


@pytest.mark.parametrize(
    ("model_type", "members"),
    [("qwen3_5", "in_proj_a in_proj_b"), ("qwen4_exp", "q_proj indexer.index_qk_proj"), ("deepseek_v4", "wq_a wkv")],
)
def test_compare_models_gives_them_one_input_scale(model_type, members):
    modules = [f"{ATTENTION}.{member}" for member in members.split()]
    roundings = {module: Rounding(FP8_TENSORS, calibrated=scale) for module, scale in zip(modules, (1, 8), strict=True)}
    shared = share_scales(roundings, table.family_of({"model_type": model_type}))
    assert [shared[module].calibrated for module in modules] == [8, 8]
