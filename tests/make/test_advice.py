"""quantize-fp8 sends people to convert-weights just where that works."""

import shlex

import formulas
import pytest
import torch
from checkpoints import bell, llama_tensors, manifest_of, quantize, save

LAYER = "model.layers.0"
DOWN = f"{LAYER}.mlp.down_proj.weight"
ELEMENTS, SCALES = formulas.fp8_block(bell(128, 128), (128, 128))
FP8 = {"quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]}}
STACKS = {f"{LAYER}.mlp.experts.gate_up_proj": bell(2, 256, 128), f"{LAYER}.mlp.experts.down_proj": bell(2, 128, 128)}
BYTES = torch.zeros(128, 64, dtype=torch.uint8)
NVFP4 = {DOWN: BYTES, f"{DOWN}_scale": torch.ones(128, 8).to(ELEMENTS.dtype), f"{DOWN}_scale_2": torch.ones(())}
INT4 = {
    f"{DOWN}_packed": BYTES.view(torch.int32),
    f"{DOWN}_scale": bell(128, 1),
    f"{DOWN}_shape": torch.tensor([128] * 2),
}
BLOCKS = f"{LAYER}.mlp.experts.down_proj"


def quantized(**config):
    return {"quantization_config": config}


def int4_config(symmetric=True, **more):
    weights = {"type": "int", "num_bits": 4, "strategy": "group", "group_size": 128, "symmetric": symmetric}
    return quantized(quant_method="compressed-tensors", config_groups={"group_0": {"weights": weights}}, **more)


SOURCES = {
    "F16": (llama_tensors(dtype=torch.float16), {}),
    "F64": (llama_tensors(dtype=torch.float64), {}),
    "narrow": (llama_tensors(width=72), {}),
    "BERT": ({"encoder.layer.0.output.dense.weight": bell(128, 128, dtype=torch.float32)}, {"model_type": "bert"}),
    "GPT-2": ({"h.0.mlp.c_fc.weight": bell(128, 128)}, {"model_type": "gpt2"}),
    "FP8": ({DOWN: ELEMENTS, f"{DOWN}_scale_inv": SCALES}, FP8),
    "FP8 with no config": ({DOWN: ELEMENTS, f"{DOWN}_scale_inv": SCALES}, {}),
    "AWQ": (llama_tensors(), {"quantization_config": {"quant_method": "awq"}}),
    "INT4": (INT4, int4_config()),
    "asymmetric INT4": (INT4 | {f"{DOWN}_zero_point": torch.zeros(16, 1, dtype=torch.int32)}, int4_config(False)),
    "reordered INT4": (INT4 | {f"{DOWN}_g_idx": torch.zeros(128, dtype=torch.int32)}, int4_config()),
    "rotated INT4": (INT4, int4_config(transform_config={"config_groups": {"R1": {}}})),
    "MXFP8": ({DOWN: ELEMENTS, f"{DOWN}_scale_inv": BYTES[:, :4].clone()}, quantized(quant_method="mxfp8")),
    "gpt-oss": (
        {f"{BLOCKS}_blocks": BYTES.reshape(2, 64, 4, 16), f"{BLOCKS}_scales": torch.zeros(2, 64, 4, dtype=torch.uint8)},
        {"model_type": "gpt_oss"} | quantized(quant_method="mxfp4"),
    ),
    "ModelOpt": (NVFP4, quantized(quant_method="modelopt", quant_algo="NVFP4")),
    "ModelOpt as the producer": (NVFP4, quantized(producer={"name": "modelopt"}, quant_algo="NVFP4")),
    "ModelOpt in its own file": (llama_tensors() | NVFP4, {}),
    "ModelOpt's AWQ": (
        NVFP4 | {DOWN.replace("weight", "pre_quant_scale"): bell(128)},
        quantized(quant_method="modelopt", quant_algo="NVFP4_AWQ"),
    ),
    "stacks": (STACKS, {"model_type": "qwen3_5_moe"}),
    "interleaved stacks": (
        {name: stack.transpose(1, 2).contiguous() for name, stack in STACKS.items()},
        {"model_type": "gpt_oss"},
    ),
    "unknown stacks": (llama_tensors() | {f"{LAYER}.moe.weights": bell(2, 128, 128)}, {}),
}


@pytest.mark.parametrize("kind", SOURCES)
def test_the_converter_is_named_if_and_only_if_it_takes_the_source(cli, converter, tmp_path, kind):
    source = save(tmp_path / "my source", *SOURCES[kind])
    if "own file" in kind:
        (source / "hf_quant_config.json").write_text('{"quantization": {"quant_algo": "NVFP4"}}')
    _, is_named, flags = cli("--src", source, "--unverified", "--dry-run").expect(2).err.partition(": convert-weights ")
    if is_named:
        converter(*shlex.split(flags), "--dry-run").expect(0)
    else:
        converter("--src", source, "--dry-run").expect(2)


@pytest.mark.parametrize("flags", [("--scheme", "int8"), ("--scheme=int8",), ("--part", "0/2")])
def test_a_flag_of_the_converter_is_called_that(cli, flags):
    cli("--src", "x", "--dst", "y", *flags).expect(2, err="is a flag of convert-weights")
    cli("--src", "x", "--dst", "y", "--novel").expect(2, err="unrecognized arguments: --novel")


def test_the_scheme_fp8_is_the_recipe_as_in_run_all(converter, tmp_path):
    source = save(tmp_path / "source", llama_tensors())
    converter("--src", source, "--dst", tmp_path / "copy", "--scheme", "fp8").expect(0)
    assert manifest_of(tmp_path / "copy") == manifest_of(quantize(source, tmp_path / "recipe"))
