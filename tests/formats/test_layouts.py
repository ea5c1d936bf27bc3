"""Stacks of experts, 16-bit scales and masks, each against torch."""

import formulas
import pytest
import torch
from checkpoints import bell, convert, llama_tensors, load, manifest_of, quantization_config, same_bits, save

EXPERTS = "model.layers.{}.mlp.experts"
HIDDEN, INNER = 256, 128  # so gate_up_proj is square, and its shape alone does not tell its layout


def transposed_stacks(dtype=torch.bfloat16):
    tensors = {}
    for layer in range(2):
        tensors[f"{EXPERTS.format(layer)}.gate_up_proj"] = bell(3, HIDDEN, 2 * INNER, dtype=dtype, seed=layer)
        tensors[f"{EXPERTS.format(layer)}.down_proj"] = bell(3, INNER, HIDDEN, dtype=dtype, seed=2 + layer)
    return tensors


def split_by_torch(stacks):
    matrices = {}
    for name, stack in stacks.items():
        parent, kind = name.removesuffix("_proj").rsplit(".", 1)
        for number, expert in enumerate(stack):
            for member, matrix in zip(kind.split("_"), expert.T.chunk(len(kind.split("_"))), strict=True):
                matrices[f"{parent}.{number}.{member}_proj.weight"] = matrix.contiguous()
    return matrices


@pytest.mark.parametrize(
    ("scheme", "dtype"), [("fp8-block", torch.bfloat16), ("fp8-tensor", torch.float32), ("int8", torch.float16)]
)
def test_transposed_experts_become_what_single_ones_do(converter, tmp_path, scheme, dtype):
    stacks, config = transposed_stacks(dtype), {"model_type": "qwen3_vl_moe"}
    source = save(tmp_path / "stacked", stacks, config, shards=2)
    found = load(convert(source, tmp_path / "found", "--scheme", scheme))
    single = save(tmp_path / "single", split_by_torch(stacks), config)
    expected = load(convert(single, tmp_path / "expected", "--scheme", scheme))
    assert found.keys() == expected.keys()
    assert [name for name in expected if not same_bits(found[name], expected[name])] == []
    converter("--verify", tmp_path / "found", "--src", source).expect(0)


def test_kept_experts_are_split_with_the_rest_and_come_back_bit_for_bit(converter, tmp_path):
    stacks, kept = transposed_stacks(), EXPERTS.format(0)
    source = save(tmp_path / "source", stacks, {"model_type": "qwen3_vl_moe"})
    flags = "--scheme", "int8", "--ignore", f"{kept}.down_proj", "--max-shard-size", "100KB"
    copy = convert(source, tmp_path / "copy", *flags)
    matrices, coded = split_by_torch(stacks), load(copy)
    assert all(same_bits(coded[name], matrix) for name, matrix in matrices.items() if name.startswith(kept))
    assert {kept, f"{kept}.0.gate_proj"} <= set(quantization_config(copy)["ignore"])
    assert manifest_of(copy)["relative_error_mean"] > 0.005, "what is only moved must not count as converted"

    back = convert(copy, tmp_path / "back", "--scheme", "bf16")
    assert load(back).keys() == stacks.keys()
    for name, matrix in split_by_torch(load(back)).items():
        expected = coded[name] if name.startswith(kept) else (coded[name] * coded[f"{name}_scale"]).bfloat16()
        assert same_bits(matrix, expected), name
    converter("--verify", back, "--src", copy).expect(0)


def test_a_stack_is_not_made_of_too_few_experts(converter, tmp_path):
    matrices = split_by_torch(transposed_stacks())
    del matrices[f"{EXPERTS.format(1)}.1.up_proj.weight"]
    copy = convert(save(tmp_path / "source", matrices, {"model_type": "gemma4"}), tmp_path / "copy")
    converter("--src", copy, "--scheme", "bf16", "--dry-run").expect(2, "experts.1.up_proj.weight is missing")


@pytest.mark.parametrize("scheme", ["fp8-block", "FP8_BLOCK"])
def test_stacks_that_are_all_ignored_stay_stacked_and_are_listed(tmp_path, scheme):
    source = save(tmp_path / "source", transposed_stacks() | llama_tensors(), {"model_type": "gpt_oss"})
    copy = convert(source, tmp_path / "copy", "--scheme", scheme, "--ignore", "re:.*experts.*")
    config = quantization_config(copy)
    assert all(same_bits(load(copy)[name], stack) for name, stack in transposed_stacks().items())
    members = ("", ".0.gate_proj", ".0.up_proj", ".0.down_proj")
    assert {EXPERTS.format(1) + each for each in members} <= set(
        config.get("ignore") or config["modules_to_not_convert"]
    )


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize(("scheme", "formula"), [("int8", formulas.int8), ("fp8-channel", formulas.fp8_channel)])
def test_a_renamed_models_scales_are_rounded_up_to_its_dtype(tmp_path, scheme, formula, dtype):
    name = "language_model.model.layers.0.mlp.up_proj.weight"
    weight = (bell(64, 128, dtype=torch.float32) * torch.logspace(-4, 3, 64)[:, None]).to(dtype)
    weight[5] = 0
    source = save(tmp_path / "source", {name: weight}, {"model_type": "llava"})
    tensors = load(convert(source, tmp_path / "copy", "--scheme", scheme))
    exact, scales = formula(weight)[1], tensors[f"{name}_scale"]
    assert scales.dtype == dtype
    assert (scales.float() >= exact).all()
    assert (torch.nextafter(scales, torch.zeros_like(scales)).float() < exact).all()
    quotient = weight.float() / scales.float()
    assert same_bits(tensors[name], (quotient.round() if scheme == "int8" else quotient).to(tensors[name].dtype))


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32], ids=str)
def test_a_mask_is_cast_to_bf16_as_torch_casts_it(converter, tmp_path, dtype):
    endless = torch.full((8, 8), -torch.inf, dtype=dtype)
    masks = {"all": endless, "causal": endless.triu(1) + bell(8, 8, dtype=dtype)}
    masks |= {"lowest": torch.full((8,), torch.finfo(dtype).min, dtype=dtype), "one": endless[0, 0].clone()}
    found = load(convert(save(tmp_path / "source", masks), tmp_path / "copy", "--scheme", "bf16"))
    assert [name for name, mask in masks.items() if not same_bits(found[name], mask.bfloat16())] == []

    for number, wrong in enumerate([torch.inf, torch.nan, -torch.nan]):
        masks["causal"][3, 0] = wrong
        source = save(tmp_path / f"wrong-{number}", masks)
        converter("--src", source, "--dst", tmp_path / str(number), "--scheme", "bf16").expect(2, "causal in model")
