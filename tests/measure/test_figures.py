"""The figures, against transformers and compressed-tensors."""

import itertools
import os
import re

import numpy as np
import pytest
import torch
import transformers
from compare_support import MORE_FAMILIES, edit_json, passages_of, reference_figures, with_tensors
from compressed_tensors.quantization import QuantizationArgs, preset_name_to_scheme
from compressed_tensors.quantization.lifecycle.forward import fake_quantize
from compressed_tensors.quantization.utils import compute_dynamic_scales_and_zp
from families.miniatures import FAMILIES
from safetensors.torch import load_file
from torch.multiprocessing.reductions import StorageWeakRef
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

import clef_fp8
from clef_fp8.checkpoint import quantization
from clef_fp8.checkpoint.quantization import ROW, TENSOR, QuantizationConfig, read_activations
from clef_fp8.families.table import ORDINARY
from clef_fp8.measure import metrics
from clef_fp8.measure.running import activations, streamed
from clef_fp8.measure.running.model import open_model
from clef_fp8.measure.running.rounding import Rounding
from clef_fp8.measure.running.weights import open_files

QUICK = ("--context", 120, "--no-noise")
SOME_FAMILIES = ["SmolLM2", "Mixtral", "Qwen3.5-MoE", "Llama 4", "Gemma 2", "DeepSeek-V4"]
NOT_CAUSAL = {"T5", "Whisper", "MiniLM"}
ALL_FAMILIES = sorted({*FAMILIES, *MORE_FAMILIES} - NOT_CAUSAL - {"GPT-2", "gpt-oss, in BF16"})


def assert_close(result, expected, tolerance):
    for key in ("kl_mean", "kl_p99", "kl_max"):
        assert result[key] == pytest.approx(expected[key], rel=tolerance * (1 if key == "kl_mean" else 10)), key
    assert result["same_top_token"] == pytest.approx(expected["same_top_token"], abs=tolerance * 2)
    assert result["perplexity_ratio"] == pytest.approx(expected["perplexity_ratio"], abs=tolerance / 10)


@pytest.mark.parametrize("scheme", ["int8", "FP8_BLOCK", "W4A16"])
def test_the_figures_are_those_of_transformers(compare, miniature, prose, scheme):
    original, copy = miniature("Llama 3"), miniature("Llama 3", scheme)
    # On the reference's device: each token's largest value is a tie in INT8, which a GPU may break otherwise.
    status, result, _ = compare(original, copy, "--text", prose, *QUICK, "--batch", 120, "--device", "cpu")
    assert (status, result["tokens"], result["unmeasured"]) == (0, sum(map(len, passages_of(original, 120))), [])
    assert result["copy"]["rounds_activations"] == (scheme != "W4A16")
    assert_close(result, reference_figures("Llama 3", original, copy, passages_of(original, 120)), 0.002)


@pytest.mark.parametrize("family", ALL_FAMILIES if os.environ.get("CLEF_SWEEP") == "all" else SOME_FAMILIES)
def test_each_family_equals_transformers_on_the_decoded_copy(compare, miniature, prose, tmp_path, family):
    """The powers of two of MXFP8 leave its values exact in BF16."""
    original, copy = miniature(family), miniature(family, "MXFP8")
    decoded = clef_fp8.convert(copy, tmp_path / "decoded", scheme="bf16").path
    _, result, _ = compare(original, copy, "--text", prose, *QUICK, "--weights-only")
    assert_close(result, reference_figures(family, original, decoded, passages_of(original, 120)), 0.005)
    _, rounded, _ = compare(original, copy, "--text", prose, *QUICK, "--suggest", "30%")
    assert rounded["kl_mean"] > 1.1 * result["kl_mean"]
    assert rounded["suggestion"]["kl_after"] < rounded["suggestion"]["kl_before"]
    assert [".indexer." in each for each in rounded["unmeasured"]] == [True] * (family == "DeepSeek-V4")


def test_granites_experts_are_stacked_again_though_some_get_no_token(compare, miniature, prose, tmp_path):
    original, copy = miniature("sparse Granite"), miniature("sparse Granite", "MXFP8")
    decoded = clef_fp8.convert(copy, tmp_path / "decoded", scheme="bf16").path
    _, result, _ = compare(original, copy, "--text", prose, *QUICK, "--weights-only")
    assert_close(result, reference_figures("sparse Granite", original, decoded, passages_of(original, 120)), 0.005)
    assert result["copy"]["quantized_weights"] > 2 * 32 * 3

    few = "--text", prose, "--tokens", 16, "--context", 8, "--batch", 8
    status, result, said = compare(original, miniature("sparse Granite", "int8"), *few, "--suggest", "100%")
    assert (status, result and result["unmeasured"]) == (0, []), said
    experts = [pattern for pattern in result["suggested_ignore"] if "layers.1.block_sparse_moe" in pattern]
    advised = clef_fp8.convert(original, tmp_path / "advised", scheme="int8", ignore=experts).path
    scales = [name for name in load_file(advised / "model.safetensors") if ".experts." in name and "scale" in name]
    assert {name.split(".")[2] for name in scales} == {"0"}


def test_a_copy_that_transformers_misreads_is_read_as_vllm_reads_it(compare, miniature, prose, tmp_path):
    def share_the_largest_scale(tensors):
        for layer, members in itertools.product((0, 1), ("self_attn.[qkv]", "mlp.(gate|up)")):
            names = [name for name in tensors if re.fullmatch(f"model.layers.{layer}.{members}_proj.weight", name)]
            largest = max(tensors[f"{name}_scale"] for name in names)
            for name in names:
                tensors[name] = (tensors[name].float() * tensors[f"{name}_scale"] / largest).to(tensors[name].dtype)
                tensors[f"{name}_scale"] = largest.clone()

    original, copy = miniature("Llama 3"), miniature("Llama 3", "fp8-tensor")
    fused = with_tensors(copy, tmp_path / "fused", share_the_largest_scale)
    decoded = clef_fp8.convert(fused, tmp_path / "decoded", scheme="bf16").path  # which rounds once more
    _, result, _ = compare(original, copy, "--text", prose, *QUICK, "--weights-only")
    assert_close(result, reference_figures("Llama 3", original, decoded, passages_of(original, 120)), 0.02)


def test_the_stacks_of_gpt_oss_are_those_that_transformers_unpacks(compare, miniature, prose, tmp_path):
    def pack(tensors):
        for name in [name for name in tensors if name.endswith(("experts.gate_up_proj", "experts.down_proj"))]:
            experts, columns, rows = tensors.pop(name).shape
            blocks = torch.randint(256, (experts, rows, columns // 32, 16), dtype=torch.uint8, generator=generator)
            scales = torch.randint(118, 121, blocks.shape[:-1], dtype=torch.uint8, generator=generator)
            tensors.update({f"{name}_blocks": blocks, f"{name}_scales": scales})
            unpacked[name] = convert_moe_packed_tensors(blocks, scales)

    generator, unpacked, bf16 = torch.manual_seed(0), {}, miniature("gpt-oss, in BF16")
    copy = with_tensors(bf16, tmp_path / "copy", pack)
    edit_json(copy / "config.json", lambda config: config.update(quantization_config={"quant_method": "mxfp4"}))
    original = with_tensors(bf16, tmp_path / "original", lambda tensors: tensors.update(unpacked))
    _, result, _ = compare(original, copy, "--text", prose, *QUICK)
    [unchecked] = result["unmeasured"]
    assert "its quant_method is mxfp4" in unchecked
    assert result["copy"]["quantized_weights"] == 4
    assert result["kl_max"] < 1e-6


def test_gpt_2_and_the_noise_equal_transformers(compare, miniature, prose, tmp_path):
    def blur(tensors):
        tensors["transformer.h.1.mlp.c_fc.weight"] *= 1.5

    original = miniature("GPT-2")
    copy = with_tensors(original, tmp_path / "copy", blur)
    _, result, _ = compare(original, copy, "--text", prose, "--batch", 2, "--suggest", "100%")
    passages = passages_of(original, 128)
    assert_close(result, reference_figures("GPT-2", original, copy, passages), 0.002)
    assert_close(result["noise"], reference_figures("GPT-2", original, original, passages, dtype=torch.bfloat16), 0.03)
    assert result["suggested_ignore"] == ["transformer.h.1.mlp.c_fc"]


@pytest.mark.parametrize("family", ["SmolLM2", "Qwen3.5-MoE"])
def test_a_model_against_itself_gives_zero(compare, miniature, family):
    status, result, said = compare(miniature(family), miniature(family), "--tokens", 300, "--max-kl", 0)
    assert (status, result["verdict"], result["tokens"]) == (0, "PASS", 300)
    assert (result["kl_max"], result["same_top_token"], result["perplexity_ratio"]) == (0, 1, 1)
    assert result["noise"]["kl_mean"] > 0
    assert "the very same predictions" in said


def test_the_inputs_of_experts_are_rounded_token_by_token(miniature):
    model = open_model(open_files(str(miniature("Mixtral", "int8"))), trust_remote_code=False, weights_only=False)
    running = streamed.StreamedModel(model, torch.float32, torch.device("cpu"))
    names = [f"model.layers.0.mlp.experts.{name}" for name in ("gate_up_proj", "down_proj")]
    experts = running.network.model.layers[0].mlp.experts
    inputs = torch.randn(5, 256, generator=torch.manual_seed(0))
    found = running.call(experts, names, 0, inputs, torch.ones(5, 1, dtype=torch.long), torch.ones(5, 1))

    args = preset_name_to_scheme("W8A8", ["Linear"]).input_activations
    gate_up, down = (model.weights[name].read()[1] for name in names)
    gate, up = (round_as_the_library(inputs[None], args) @ gate_up.T).chunk(2, -1)
    expected = round_as_the_library(torch.nn.functional.silu(gate) * up, args) @ down.T
    torch.testing.assert_close(found, expected[0], atol=1e-6, rtol=0)


def round_as_the_library(inputs, args, global_scale=None):
    scale, zero = compute_dynamic_scales_and_zp(inputs, args, None, global_scale)
    return fake_quantize(inputs, scale, zero, args, global_scale=global_scale)


PRESETS = ("W8A8", "FP8_DYNAMIC", "FP8_BLOCK", "MXFP4", "MXFP8", "NVFP4")
ROUNDINGS = {name: preset_name_to_scheme(name, ["Linear"]).input_activations for name in PRESETS}
ROUNDINGS["asymmetric"] = QuantizationArgs(strategy="token", dynamic=True, symmetric=False)
ROUNDINGS["by tensor"] = QuantizationArgs(type="float", strategy="tensor", dynamic=True)


@pytest.mark.parametrize("name", ROUNDINGS)
def test_activations_are_rounded_as_compressed_tensors_rounds_them(name):
    generator, args = torch.manual_seed(1), ROUNDINGS[name]
    inputs = torch.randn(2, 50, 256, generator=generator) * torch.randn(2, 50, 256, generator=generator).exp()
    inputs[0, 3] = 0
    rounding = activations.as_rounding(read_activations(args.model_dump(mode="json")))
    rounding = activations.calibrate(rounding, "layer", {"layer.input_global_scale": 32.0}.get)
    expected = round_as_the_library(inputs, args, torch.tensor([32.0]) if name == "NVFP4" else None)
    assert torch.isclose(rounding(inputs), expected, rtol=1e-5, atol=0).float().mean() > 0.999  # ties may fall apart
    assert (expected - inputs).norm() > 0.001 * inputs.norm()


def test_a_partial_group_and_a_power_of_two():
    rounded = Rounding(quantization.QuantizationArgs("float", 8, (1, 2), "ue8m0"))(torch.tensor([[449.0, 1.07, 0.33]]))
    assert rounded.tolist() == [[448.0, 1.125, 0.34375]]


FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic"}
BY_LAYER = {"quant_algo": "MIXED_PRECISION", "quantized_layers": {"m.q_proj": {"quant_algo": "NVFP4"}}}
ROWS = {"strategy": "channel"}
TWO_GROUPS = {
    "first": {
        "targets": ["re:.*q_proj$"],
        "weights": ROWS,
        "input_activations": {"strategy": "token", "dynamic": True},
    },
    "second": {"targets": ["Linear"], "weights": ROWS, "input_activations": None},
}


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        (FP8 | {"weight_block_size": [128, 64]}, ("float", 8, (1, 64))),
        (FP8 | {"weight_block_size": [128, 128], "scale_fmt": "ue8m0"}, ("float", 8, (1, 128), "ue8m0")),
        (FP8, ("float", 8, TENSOR)),
        (FP8 | {"activation_scheme": "static"}, ("float", 8, TENSOR, "static")),
        ({"quant_method": "fbgemm_fp8", "activation_scale_ub": 9}, ("float", 8, ROW, "absmax", True, 9)),
        ({"quant_method": "mxfp4"}, None),
        ({"producer": {"name": "modelopt"}, "quantization": BY_LAYER}, ("float", 4, (1, 16), "nvfp4")),
        ({"quant_method": "compressed-tensors", "config_groups": TWO_GROUPS}, ("int", 8, ROW)),
    ],
)
def test_each_dialect_says_how_to_round(config, expected):
    found = activations.read_roundings(QuantizationConfig(config), ["m.q_proj"], ORDINARY)
    assert found == {"m.q_proj": expected and Rounding(quantization.QuantizationArgs(*expected))}


@pytest.mark.parametrize("preset", ["FP8", "NVFP4"])
def test_a_copy_that_llm_compressor_calibrated(compare, miniature, prose, tmp_path, preset):
    from datasets import Dataset
    from llmcompressor import oneshot
    from llmcompressor.modifiers.quantization import QuantizationModifier

    original, copy = miniature("Llama 3"), tmp_path / "copy"
    model = transformers.AutoModelForCausalLM.from_pretrained(original, dtype=torch.float32)
    tokenizer, passages = transformers.AutoTokenizer.from_pretrained(original), passages_of(original, 120)
    data = Dataset.from_dict({"input_ids": passages, "attention_mask": [[1] * len(each) for each in passages]})
    fused = ["re:.*(q|k|v|gate|up)_proj"] if preset == "FP8" else []  # which we quantize again, as vLLM does
    recipe = QuantizationModifier(targets="Linear", scheme=preset, ignore=["lm_head", *fused])
    oneshot(model=model, processor=tokenizer, recipe=recipe, dataset=data, pipeline="basic", num_calibration_samples=3)
    with torch.no_grad():  # as it stands, it rounds both weights and activations
        after = torch.cat([model(torch.tensor([each])).logits[0].log_softmax(-1) for each in passages])
        unquantized = transformers.AutoModelForCausalLM.from_pretrained(original, dtype=torch.float32)
        before = torch.cat([unquantized(torch.tensor([each])).logits[0].log_softmax(-1) for each in passages])
    model.save_pretrained(copy)
    tokenizer.save_pretrained(copy)
    assert any("input" in name for name in load_file(copy / "model.safetensors") if name.endswith("scale"))

    _, result, _ = compare(original, copy, "--text", prose, *QUICK)
    assert result["kl_mean"] == pytest.approx(float((before.exp() * (before - after)).sum(-1).mean()), rel=0.02)
    dtype, tensors = result["unmeasured"]  # it was saved in F32
    assert dtype.endswith('dtype is "float32", and in the original "bfloat16".') and "recast" in tensors


def test_only_one_layer_is_held(compare, miniature, prose, monkeypatch):
    def read(*arguments):
        tensor = really_read(*arguments)
        storages.append(StorageWeakRef(tensor.untyped_storage()) if tensor.ndim == 2 else None)
        held.append(sum(not storage.expired() for storage in storages if storage))
        return tensor

    held, storages, really_read = [], [], streamed.StreamedModel.read
    monkeypatch.setattr(streamed.StreamedModel, "read", read)
    models = miniature("Llama 3"), miniature("Llama 3", "int8")
    compare(*models, "--text", prose, "--context", 120)
    assert max(held) == 7  # the Linears of a layer
    compare(*models, "--text", prose, "--context", 120, "--suggest", "30%")
    assert max(held) <= 2 * 7 + 1  # in both versions, while the backward pass may still hold the one before


def test_the_interval_covers_the_mean_when_passages_differ_more_than_tokens():
    generator = np.random.default_rng(0)
    intervals = [metrics.interval(100 * generator.gamma(9, 1 / 9, 30), [100] * 30) for _ in range(40)]
    assert sum(low < 1 < high for low, high in intervals) >= 35
    assert all(high - low < 0.4 for low, high in intervals)
    assert metrics.interval([1, 2], [1, 1]) is None
