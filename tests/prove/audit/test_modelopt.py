"""ModelOpt's configs that only some versions of vLLM read rightly."""

import json
import re
import subprocess
from pathlib import Path

import pytest
from checkpoints import ROOT, edit_json, load
from families.miniatures import FAMILIES, save_miniature
from prove.audit.copies import assert_different, ours

from clef_fp8 import verify
from clef_fp8.checkpoint.quantization import MODELOPT_SCHEMES, QuantizationConfig
from clef_fp8.prove.audit.config.modelopt import SKIPPED_IF_MIXED, list_modelopt_limits

BY_ROW = "FP8_PER_CHANNEL_PER_TOKEN"


@pytest.mark.parametrize(("version", "environment"), [("0.22", ".venv-vllm-mi210"), ("0.36", ".venv-vllm")])
def test_the_table_of_skipped_algorithms_is_vllms(version, environment):
    if not (python := ROOT / environment / "bin" / "python").exists():
        pytest.skip("`make vllm vllm-mi210` installs it")
    command = [python, Path(__file__).with_name("modelopt_in_vllm.py"), *MODELOPT_SCHEMES, "INT8_PB_WO"]
    answer = subprocess.run(command, capture_output=True, check=True, text=True).stdout.splitlines()[-1]
    assert tuple(map(set, json.loads(answer))) == SKIPPED_IF_MIXED[version]


@pytest.mark.parametrize(
    ("algorithm", "key", "words"),
    [
        (BY_ROW, "ignore", ""),
        (BY_ROW, "exclude_modules", "0.22 reads only ignore"),
        ("MIXED_PRECISION", "ignore", "0.22 lacks the quant_algo"),
    ],
)
def test_what_the_older_vllm_misreads_is_warned_of(original, tmp_path, algorithm, key, words):
    copy = ours(original, tmp_path / "copy", "fp8-channel")
    modules = [name.removesuffix(".weight_scale") for name in load(copy) if name.endswith(".weight_scale")]
    layers = {module: {"quant_algo": BY_ROW} for module in modules}
    settings = {"quant_method": "modelopt", "quant_algo": algorithm, key: ["lm_head"], "quantized_layers": layers}
    edit_json(copy / "config.json", quantization_config=settings)
    verdict = verify(copy, src=original)
    of_vllm = [warning for warning in verdict.warnings if warning.startswith("vLLM")]
    assert (verdict.ok, [words in warning for warning in of_vllm]) == (True, [True] if words else [])


@pytest.mark.parametrize("entry", [{"quant_algo": BY_ROW}, {"quant_algo": BY_ROW, "group_size": 8}])
def test_an_experts_own_entry_must_agree_with_its_layers(tmp_path, entry):
    """vLLM 0.36 takes the algorithm from one and the group size from the other, and pads missing scales."""
    source = save_miniature(FAMILIES["Qwen3-MoE"], tmp_path / "source")
    copy = ours(source, tmp_path / "copy", "fp8-channel")
    modules = [name.removesuffix(".weight_scale") for name in load(copy) if name.endswith(".weight_scale")]
    layers = {re.sub(r"(?<=experts)\..*", "", module): {"quant_algo": BY_ROW} for module in modules}
    layers["model.layers.1.mlp.experts.0.down_proj"] = entry
    settings = {"quant_method": "modelopt", "quant_algo": "MIXED_PRECISION", "quantized_layers": layers}
    edit_json(copy / "config.json", quantization_config=settings)
    verdict, agrees = verify(copy, src=source), entry == {"quant_algo": BY_ROW}
    assert (verdict.ok, "entries that disagree" not in str(verdict.differences)) == (agrees, agrees)


@pytest.mark.parametrize(("activations", "codes"), [(None, ["input-scales-awaited"]), ({"num_bits": 4}, [])])
def test_nvfp4_whose_groups_leave_the_activations_is_warned_of(activations, codes):
    groups = {"group_0": {"weights": {"num_bits": 4}, "input_activations": activations}}
    config = QuantizationConfig({"quant_method": "modelopt", "quant_algo": "NVFP4", "config_groups": groups})
    assert [warning.code for warning in list_modelopt_limits(config)] == codes


@pytest.mark.parametrize("empty", [{}, [], "", False])
def test_an_empty_config_may_not_hide_modelopts_file(original, tmp_path, empty):
    """vLLM 0.22 then takes Qwen3.5's FP8 values for unquantized."""
    copy = ours(original, tmp_path / "copy", "fp8-channel")
    settings = {"quant_method": "modelopt", "quant_algo": BY_ROW, "ignore": ["lm_head"]}
    (copy / "hf_quant_config.json").write_text(json.dumps(settings))
    edit_json(copy / "config.json", quantization_config=None)
    assert verify(copy, src=original).ok
    edit_json(copy / "config.json", quantization_config=empty)
    assert_different(verify(copy, src=original), "config.json", "quantization_config is empty")


@pytest.mark.parametrize("method", ["modelopt_mixed", "modelopt_fp4", "modelopt_mxfp8"])
def test_the_method_may_not_be_that_of_another_algorithm(original, tmp_path, method):
    """As a mix with none of its layers, vLLM 0.22 takes Qwen3.5's FP8 values for unquantized."""
    copy, layers = ours(original, tmp_path / "copy", "fp8-channel"), {"a": {"quant_algo": "FP8"}}
    settings = {"quant_method": method, "quant_algo": BY_ROW, "ignore": ["lm_head"], "quantized_layers": layers}
    edit_json(copy / "config.json", quantization_config=settings)
    assert_different(verify(copy, src=original), "config.json", f'quant_method is "{method}"')


@pytest.mark.parametrize("algorithm", [BY_ROW, "MIXED_PRECISION"])
def test_both_files_must_be_mixed_or_neither(original, tmp_path, algorithm):
    """vLLM takes its class from config.json, and then the other file's list whatever that file's algorithm."""
    copy = ours(original, tmp_path / "copy", "fp8-channel")
    modules = [name.removesuffix(".weight_scale") for name in load(copy) if name.endswith(".weight_scale")]
    layers = {module: {"quant_algo": BY_ROW} for module in modules}
    settings = {"quant_algo": "MIXED_PRECISION", "exclude_modules": ["lm_head"], "quantized_layers": layers}
    edit_json(copy / "config.json", quantization_config={"quant_method": "modelopt", "quantization": settings})
    second = {"producer": {"name": "modelopt"}, "quantization": settings | {"quant_algo": algorithm}}
    (copy / "hf_quant_config.json").write_text(json.dumps(second))
    verdict = verify(copy, src=original)
    assert (verdict.ok, "other algorithms" in str(verdict.differences)) == (algorithm != BY_ROW, algorithm == BY_ROW)


@pytest.mark.parametrize("name", ["config.json", "hf_quant_config.json"])
def test_either_of_the_two_configs_gets_its_warning(original, tmp_path, name):
    copy = ours(original, tmp_path / "copy", "fp8-channel")
    keys = {"config.json": "ignore", "hf_quant_config.json": "ignore", name: "exclude_modules"}
    first, second = ({"quant_method": "modelopt", "quant_algo": BY_ROW, key: ["lm_head"]} for key in keys.values())
    edit_json(copy / "config.json", quantization_config=first)
    (copy / "hf_quant_config.json").write_text(json.dumps(second))
    verdict = verify(copy, src=original)
    assert (verdict.ok, sum("reads only ignore" in warning for warning in verdict.warnings)) == (True, 1)


@pytest.mark.parametrize(
    ("cache", "is_blamed"),
    [
        ({"type": "float", "num_bits": 8, "dynamic": False}, False),
        ({"type": "float", "num_bits": 8}, True),
        ({"type": "float", "dynamic": False}, True),
        ({"type": "FLOAT", "num_bits": 8, "dynamic": False}, True),
    ],
)
def test_a_cache_must_be_spelled_as_vllm_expects(original, tmp_path, cache, is_blamed):
    copy = ours(original, tmp_path / "copy", "fp8-channel")
    settings = {"quant_method": "modelopt", "quant_algo": BY_ROW, "ignore": ["lm_head"]}
    edit_json(copy / "config.json", quantization_config=settings | {"kv_cache_scheme": cache})
    assert ("does not state" in str(verify(copy, src=original).differences)) == is_blamed
