"""AMD Quark's copies as sources. With CLEF_QUARK_PYTHON, Quark itself makes and decodes them."""

import os
import subprocess
from pathlib import Path

import pytest
import torch
import transformers
from checkpoints import bell, convert, load, read, relative_error, same_bits, save
from families.miniatures import FAMILIES, save_miniature

import clef_fp8
from clef_fp8.checkpoint.quantization import ROW, TENSOR, QuantizationConfig

QUARK_PYTHON = os.environ.get("CLEF_QUARK_PYTHON")
SCHEMES = "fp8", "ptpc_fp8", "int8", "int8-rows", "mxfp4", "nvfp4"
KEYS, DOWN = "model.layers.0.self_attn.k_proj", "model.layers.0.mlp.down_proj"
FP8 = {"dtype": "fp8_e4m3", "qscheme": "per_tensor", "is_dynamic": False, "symmetric": True}
INT8_ROWS = FP8 | {"dtype": "int8", "qscheme": "per_channel", "ch_axis": 0}
FP4 = {"dtype": "fp4", "qscheme": "per_group", "ch_axis": -1, "group_size": 16, "is_dynamic": True}


def quark(weight=FP8, inputs=None, **more):
    return {"quant_method": "quark", "global_quant_config": {"weight": weight, "input_tensors": inputs}} | more


def save_mixed(folder, quantization, **more):
    tensors = {
        f"{KEYS}.weight": (bell(8, 8) * 4000).to(torch.float8_e4m3fn),
        f"{KEYS}.weight_scale": torch.tensor(0.25),
    }
    tensors |= {f"{KEYS}.{name}_scale": torch.tensor(1.0) for name in ("input", "output")}
    tensors |= {f"{DOWN}.weight": (bell(8, 8) * 1000).to(torch.int8), f"{DOWN}.weight_scale": torch.arange(1.0, 9)}
    tensors |= {f"{DOWN}.weight_zero_point": torch.arange(8, dtype=torch.int8)}
    tensors |= {f"{DOWN}.{name}": tensor for name, tensor in more.items()}
    return save(folder, tensors, {"quantization_config": quantization}), tensors


def test_a_mix_is_decoded_by_its_globs(tmp_path):
    source, stored = save_mixed(tmp_path / "source", quark(layer_quant_config={"*.mlp.*": {"weight": INT8_ROWS}}))
    found, rows = load(convert(source, tmp_path / "copy", "--scheme", "bf16")), torch.arange(8.0)[:, None]
    assert found.keys() == {f"{KEYS}.weight", f"{DOWN}.weight"}
    assert same_bits(found[f"{KEYS}.weight"], (stored[f"{KEYS}.weight"].float() / 4).bfloat16())
    assert same_bits(found[f"{DOWN}.weight"], ((stored[f"{DOWN}.weight"] - rows) * (rows + 1)).bfloat16())
    assert "quantization_config" not in read(tmp_path / "copy" / "config.json")


@pytest.mark.parametrize(
    ("quantization", "more", "words"),
    [
        (quark(FP8 | {"dtype": "uint4"}), {}, "global_quant_config.weight.dtype is 'uint4'"),
        (quark(INT8_ROWS | {"ch_axis": 1}), {}, "global_quant_config.weight.ch_axis is 1"),
        (quark([FP8, INT8_ROWS]), {}, "global_quant_config.weight is ['fp8_e4m3', 'int8']"),
        (quark(algo_config=[{"name": "rotation", "r1": True, "r4": True}]), {}, "algo_config.r4 is True"),
        (quark(layer_type_quant_config={"Linear": {}}), {}, "layer_type_quant_config is"),
        (quark(layer_quant_config={"*.attn.*": {"weight": INT8_ROWS}}), {}, "This layout is not read here"),
        (
            quark(layer_quant_config={"*.mlp.*": {"weight": INT8_ROWS}}),
            {"input_rotation": torch.ones(8, 8, dtype=torch.bool)},
            "input_rotation",
        ),
        ({"quant_method": "quark"}, {}, "global_quant_config is None"),
    ],
)
def test_anything_else_is_refused_by_name(tmp_path, quantization, more, words):
    source, _ = save_mixed(tmp_path / "source", quantization, **more)
    with pytest.raises(clef_fp8.ConversionError) as raised:
        clef_fp8.convert(source, tmp_path / "copy", scheme="bf16")
    assert words in str(raised.value)


@pytest.mark.parametrize(
    ("inputs", "expected"),
    [
        (FP8, ("float", 8, TENSOR, "static")),
        (INT8_ROWS | {"ch_axis": 1, "is_dynamic": True}, ("int", 8, ROW, "absmax")),
        (FP4 | {"group_size": 32, "scale_format": "e8m0"}, ("float", 4, (1, 32), "mx")),
        ([FP4, FP8], ("float", 4, (1, 16), "nvfp4")),
    ],
)
def test_its_activations(inputs, expected):
    [(_, scheme)] = QuantizationConfig(quark(inputs=inputs)).list_groups()
    assert scheme.activations[:4] == expected


@pytest.mark.parametrize("scheme", ["bf16", "int8"])
@pytest.mark.parametrize("members", [["gate_up_proj"], ["gate_proj", "up_proj"]], ids=["Quark", "llm-compressor"])
def test_single_experts_of_gpt_oss_are_refused(tmp_path, scheme, members):
    layer = {"weight": bell(8, 8).to(torch.float8_e4m3fn), "weight_scale": torch.ones(()), "bias": torch.ones(8)}
    modules = [f"model.layers.0.mlp.experts.0.{member}" for member in (*members, "down_proj")]
    tensors = {f"{module}.{name}": tensor.clone() for module in modules for name, tensor in layer.items()}
    source = save(tmp_path / "source", tensors, {"model_type": "gpt_oss", "quantization_config": quark()})
    with pytest.raises(clef_fp8.ConversionError, match="read this family's experts in stacks"):
        clef_fp8.convert(source, tmp_path / "copy", scheme=scheme)


@pytest.mark.skipif(not QUARK_PYTHON, reason="CLEF_QUARK_PYTHON does not name a Python that has amd-quark")
@pytest.mark.parametrize(("family", "schemes"), [("Llama 3", SCHEMES), ("Qwen3-MoE", ["mxfp4"])])
def test_what_quark_exports_reads_as_quark_decodes_it(tmp_path, family, schemes):
    source = save_miniature(FAMILIES[family], tmp_path / "source")
    subprocess.run([QUARK_PYTHON, Path(__file__).with_name("by_quark.py"), source, tmp_path, *schemes], check=True)
    for scheme in schemes:
        copy = convert(tmp_path / scheme, tmp_path / f"{scheme}-bf16", "--scheme", "bf16")
        found, expected = load(copy), torch.load(tmp_path / f"{scheme}.pt")
        assert len(expected) >= 14
        for name, weight in expected.items():
            assert torch.equal(found[name], weight.bfloat16()), (scheme, name, relative_error(found[name], weight))
        assert not any(transformers.AutoModelForCausalLM.from_pretrained(copy, output_loading_info=True)[1].values())
