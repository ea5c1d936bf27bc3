"""convert_weights.py against each scheme's formula in torch, and on sources that are already quantized."""

import itertools
import json

import formulas
import pytest
import torch
from checkpoints import (
    INDEX,
    bell,
    convert,
    edit_json,
    flip_byte,
    llama_tensors,
    load,
    manifest_of,
    quantization_config,
    read,
    same_bits,
    save,
)
from formulas import FP8
from hypothesis import given, settings, strategies as st

from tools.make_standin import write_minimax

DTYPES = [torch.bfloat16, torch.float16, torch.float32]
DOWN = "model.layers.0.mlp.down_proj.weight"
# Each scheme's flags, the ending of its scale's name, and its formula.
SCHEMES = {
    "block": (["fp8-block"], "_scale_inv", formulas.fp8_block),
    "ue8m0": (["fp8-block", "--scale-fmt", "ue8m0"], "_scale_inv", lambda w, b: formulas.fp8_block(w, b, True)),
    "compressed": (["fp8-block", "--format", "compressed-tensors"], "_scale", formulas.llmcompressor_block),
    "channel": (["fp8-channel"], "_scale", lambda weight, _: formulas.fp8_channel(weight)),
    "tensor": (["fp8-tensor"], "_scale", lambda weight, _: formulas.fp8_tensor(weight)),
    "int8": (["int8"], "_scale", lambda weight, _: formulas.int8(weight)),
}
blocks = st.tuples(st.sampled_from([1, 3, 16, 64]), st.sampled_from([1, 7, 32, 128]))
seeds = st.integers(0, 2**31)


def awkward(shape, dtype, seed):
    """Rows of zeros, subnormals, ties and the dtype's extremes, among ordinary ones."""
    generator, limits = torch.Generator().manual_seed(seed), torch.finfo(dtype)
    noise = torch.randn(shape, generator=generator, dtype=torch.float64)
    spread = torch.randint(-20, 4, shape, generator=generator).double().exp2()
    ties = torch.randint(-254, 255, shape, generator=generator).double() / 2
    ties[:, 0] = 127 if seed % 2 else 448
    kinds = [noise / 50, noise * spread, noise * 0, noise * limits.tiny, noise * limits.tiny * 500, noise * 1e-12, ties]
    kinds += [(noise * limits.max / 2).clamp(-limits.max, limits.max)] if seed % 5 == 0 else []
    # Runs of rows, so that whole blocks are of one kind. The first is ordinary, which keeps the error sane.
    run = 1 + seed % 70
    choice = torch.randint(len(kinds), (shape[0],), generator=generator).repeat_interleave(run)[: shape[0]]
    choice[0] = 6
    return torch.stack(kinds)[choice, torch.arange(shape[0])].to(dtype)


def fp8_source(folder, codes, scales, block, shards=2):
    config = {"quantization_config": {"quant_method": "fp8", "weight_block_size": list(block)}}
    return save(folder, {DOWN: codes, f"{DOWN}_scale_inv": scales}, config, shards)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("scheme", SCHEMES)
@settings(max_examples=20)
@given(block=blocks, grid=st.tuples(st.integers(1, 5), st.integers(1, 3)), extra=st.integers(0, 63), seed=seeds)
def test_each_scheme_equals_its_formula(tmp_path_factory, scheme, dtype, block, grid, extra, seed):
    flags, ending, formula = SCHEMES[scheme]
    rows = block[0] * grid[0] + (0 if scheme == "compressed" else extra)
    weight, folder = awkward((rows, block[1] * grid[1]), dtype, seed), tmp_path_factory.mktemp("property")
    flags = [*flags, "--block-size", *block] if flags[0] == "fp8-block" else flags
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            "clef_fp8.kernels.blocks.MAX_STRIP_VALUES", 1000 if seed % 3 else 2**22
        )  # with and without a first pass
        source = save(folder / "source", {DOWN: weight})
        copy = load(convert(source, folder / "copy", "--scheme", *flags, "--chunk-rows", 1 + seed % 40))
    codes, scales = formula(weight, block)
    assert copy.keys() == {DOWN, DOWN + ending}
    assert same_bits(copy[DOWN + ending], scales)
    assert same_bits(copy[DOWN], codes)
    assert (scales > 0).all()


@pytest.mark.parametrize("scale_dtype", DTYPES, ids=str)
@settings(max_examples=20)
@given(block=blocks, shape=st.tuples(st.integers(1, 150), st.integers(1, 300)), seed=seeds)
def test_fp8_with_partial_blocks_and_its_scale_in_another_shard_is_read(
    tmp_path_factory, scale_dtype, block, shape, seed
):
    generator, folder = torch.Generator().manual_seed(seed), tmp_path_factory.mktemp("property")
    bits = torch.randint(127, shape, generator=generator) + 128 * torch.randint(2, shape, generator=generator)
    codes = bits.to(torch.uint8).view(FP8)
    grid = [-(-length // side) for length, side in zip(shape, block, strict=True)]
    scales = (torch.rand(grid, generator=generator) * (torch.rand(grid, generator=generator) > 0.1)).to(scale_dtype)
    source, restored = fp8_source(folder / "source", codes, scales, block), formulas.restore(codes, scales, block)

    int8 = load(convert(source, folder / "int8", "--chunk-rows", 1 + seed % 40))
    assert all(map(same_bits, (int8[DOWN], int8[f"{DOWN}_scale"]), formulas.int8(restored)))
    plain = load(convert(source, folder / "bf16", "--scheme", "bf16", "--chunk-rows", 1 + seed % 40))
    assert (plain.keys(), same_bits(plain[DOWN], restored.bfloat16())) == ({DOWN}, True)


@pytest.mark.parametrize("scheme", SCHEMES)
def test_every_output_goes_back_to_bf16_and_every_fp8_one_to_int8(converter, tmp_path, scheme):
    flags, ending, _ = SCHEMES[scheme]
    tensors, config = llama_tensors(width=256), {"model_type": "llama", "rope_theta": 1e4}
    copy = convert(save(tmp_path / "source", tensors, config), tmp_path / "copy", "--scheme", *flags)
    stored = load(copy)
    restored = formulas.restore(stored[DOWN], stored[DOWN + ending], (128, 128) if flags[0] == "fp8-block" else None)

    plain = convert(copy, tmp_path / "plain", "--scheme", "bf16", "--expect", copy / "MANIFEST.json")
    assert (load(plain).keys(), read(plain / "config.json")) == (tensors.keys(), config)
    assert same_bits(load(plain)[DOWN], restored.bfloat16())

    result = converter("--src", copy, "--dst", tmp_path / "int8", "--scheme", "int8")
    if scheme == "int8":
        result.expect(2, err="already quantized")
    else:
        assert "BF16 original would have less error" in result.out
        assert same_bits(load(tmp_path / "int8")[DOWN], formulas.int8(restored)[0])
        assert quantization_config(tmp_path / "int8")["format"] == "int-quantized"
    assert "already quantized" in converter("--src", copy, "--dry-run", "--scheme", "fp8-channel").err


@pytest.mark.parametrize("dtype", DTYPES[1:], ids=str)
def test_plain_weights_are_cast_to_bf16(converter, tmp_path, dtype):
    tensors = llama_tensors(dtype=dtype) | {"one": torch.tensor(0.1, dtype=dtype), "ids": torch.arange(3)}
    source = save(tmp_path / "source", tensors, {"torch_dtype": "float32", "text_config": {"dtype": "float32"}})
    copy = convert(source, tmp_path / "copy", "--scheme", "bf16")
    written = load(copy)
    assert all(same_bits(written[n], t.bfloat16() if t.is_floating_point() else t) for n, t in tensors.items())
    assert read(copy / "config.json") == {"torch_dtype": "bfloat16", "text_config": {"dtype": "bfloat16"}}
    assert "BF16 already" in converter("--src", copy, "--dry-run", "--scheme", "bf16").err


@pytest.mark.parametrize(("dtype", "value"), list(itertools.product(DTYPES, ["nan", "-inf"])), ids=str)
def test_a_value_that_is_not_finite_is_refused_in_any_dtype(converter, tmp_path, dtype, value):
    tensors = llama_tensors(dtype=dtype)
    tensors[DOWN][3, 3] = float(value)
    result = converter("--src", save(tmp_path / "source", tensors), "--dst", tmp_path / "copy", "--scheme", "int8")
    result.expect(2, err=f"{DOWN} in model.safetensors holds NaN or infinity")


def test_the_compressed_block_scheme_has_the_recipes_shards(tiny_clef, tiny_copy, tmp_path):
    copy = convert(tiny_clef, tmp_path / "copy", "--format", "compressed-tensors", "--max-shard-size", "8MB")
    different = manifest_of(copy)["files"].items() - manifest_of(tiny_copy)["files"].items()
    assert {name for name, _ in different} == {"config.json", "QUANTIZATION.md"}
    assert "zp_dtype" not in (copy / "config.json").read_text()


ELEMENTS, SCALES = formulas.fp8_block(bell(8, 8), (4, 4))
SCALE = f"{DOWN}_scale_inv"


@pytest.mark.parametrize(
    ("changes", "from_headers", "words"),
    [
        ({SCALE: None}, True, f"{DOWN} is F8_E4M3, but no shard holds its weight_scale(_inv)"),
        ({SCALE: torch.ones(2, 3)}, True, f"{SCALE} is F32 [2, 3]"),
        ({SCALE: torch.ones(2, 2, dtype=torch.int32)}, True, f"{SCALE} is I32"),
        ({"x.weight_scale": torch.ones(1)}, True, "No quantized weight belongs to the scale x.weight_scale"),
        ({DOWN: ELEMENTS.float().to(torch.float8_e5m2)}, True, f"This layout is not read here: {DOWN} (F8_E5M2"),
        ({SCALE: -SCALES}, False, f"{SCALE} in model.safetensors holds a negative or non-finite scale"),
        ({SCALE: SCALES / 0}, False, "negative or non-finite scale"),
        ({SCALE: SCALES * float("nan")}, False, "negative or non-finite scale"),
        (
            {DOWN: torch.full((8, 8), 0x7F, dtype=torch.uint8).view(FP8)},
            False,
            f"{DOWN} in model.safetensors holds NaN",
        ),
        ({DOWN: torch.full((8, 8), 0xFF, dtype=torch.uint8).view(FP8)}, False, "holds NaN values"),
    ],
)
def test_a_broken_fp8_source_is_refused_by_tensor(converter, tmp_path, changes, from_headers, words):
    tensors = {name: value for name, value in ({DOWN: ELEMENTS, SCALE: SCALES} | changes).items() if value is not None}
    config = {"quantization_config": {"quant_method": "fp8", "weight_block_size": [4, 4]}}
    arguments = ("--src", save(tmp_path / "source", tensors, config), "--dst", tmp_path / "copy")
    converter(*arguments, *["--dry-run"] * from_headers).expect(2, err=words)
    assert not (tmp_path / "copy").exists()


@pytest.mark.parametrize(
    ("quantization", "words"), [({"quant_method": "awq"}, "awq"), (None, "no quantization_config")]
)
def test_a_source_that_cannot_be_read_is_refused(converter, tmp_path, quantization, words):
    source = save(tmp_path / "source", {DOWN: ELEMENTS, SCALE: SCALES}, {"quantization_config": quantization})
    assert words in converter("--src", source, "--dry-run", "--scheme", "bf16").err


def test_no_trace_of_the_sources_quantization_survives(converter, tmp_path):
    quantization = {"quant_method": "fp8", "activation_scheme": "static"}
    tensors = {DOWN: ELEMENTS, f"{DOWN}_scale": torch.tensor(2.0), DOWN.replace("weight", "input_scale"): torch.ones(1)}
    source = save(tmp_path / "source", tensors, {"text_config": {"quantization_config": quantization}})
    (source / "hf_quant_config.json").write_text("{}")
    result = converter("--src", source, "--dst", tmp_path / "copy", "--scheme", "bf16")
    assert "activation scales are left out: model.layers.0.mlp.down_proj.input_scale" in result.out
    assert (load(tmp_path / "copy").keys(), read(tmp_path / "copy" / "config.json")) == ({DOWN}, {"text_config": {}})
    assert not (tmp_path / "copy" / "hf_quant_config.json").exists()


def test_the_minimax_converters_command_line(converter, tmp_path):
    source, copy = tmp_path / "source", tmp_path / "copy"
    write_minimax(source, layers=2, experts=3, width=130, max_shard_size=100_000)
    arguments = ("--source", source, "--output", copy, "--threads", 2, "--chunk-rows", 64)
    assert "26 weights become INT8" in converter(*arguments, "--dry-run").out
    converter(*arguments, "--resume").expect(0)
    routers = [f"model.layers.{layer}.block_sparse_moe.gate" for layer in range(2)]
    in_both_names = [name for each in routers for name in (each.replace("block_sparse_moe", "mlp"), each)]
    assert quantization_config(copy)["ignore"] == [*in_both_names, "lm_head"]
    assert same_bits(load(copy)[f"{routers[0]}.weight"], load(source)[f"{routers[0]}.weight"])

    ignoring = convert(source, tmp_path / "ignoring", "--ignore", "model.layers.0.self_attn.k_proj")
    dtypes = [load(ignoring)[f"model.layers.0.self_attn.{x}_proj.weight"].dtype for x in "qkvo"]
    assert dtypes == [torch.bfloat16] * 3 + [torch.int8]
    assert "model.layers.0.self_attn.v_proj" in quantization_config(ignoring)["ignore"]

    edit_json(source / "config.json", num_local_experts=4)
    assert "has 32 FP8 weights, but" in converter("--source", source, "--dry-run").err


@pytest.mark.parametrize(
    ("flags", "scheme"),
    [
        ([], "block"),
        (["--strategy", "block", "--block-size", 128, 128], "block"),
        (["--block-size", 128, 128, "--scale-fmt", "ue8m0"], "ue8m0"),
        (["--strategy", "channel"], "channel"),
        (["--strategy", "tensor", "--block-size", 64, 64], "tensor"),
    ],
)
def test_slimes_command_line_without_its_faults(converter, own_clef, tmp_path, flags, scheme):
    edit_json(own_clef / "config.json", model_type="qwen3_vl")  # one that transformers never renames
    copy = tmp_path / "copy"
    converter("--model-dir", own_clef, "--save-dir", copy, "--max-workers", 4, *flags).expect(0)
    tensors, name = load(copy), "model.language_model.layers.0.mlp.up_proj.weight"
    assert same_bits(tensors[name], SCHEMES[scheme][2](load(own_clef)[name], (128, 128))[0])
    assert read(copy / INDEX)["metadata"]["total_size"] == sum(tensor.nbytes for tensor in tensors.values())
    assert not any("visual" in name and tensor.dtype == FP8 for name, tensor in tensors.items())
    assert quantization_config(copy).get("scale_fmt") == ("ue8m0" if scheme == "ue8m0" else None)


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--scheme", "int8", "--block-size", 64, 64], "--block-size goes with fp8-block"),
        (["--scheme", "int8", "--format", "fp8"], "int8 cannot be written in the format 'fp8'"),
        (["--scale-fmt", "ue8m0", "--format", "compressed-tensors"], "--scale-fmt goes with"),
        (["--scheme", "bf16", "--ignore", "lm_head"], "--ignore does not go with bf16"),
    ],
)
def test_options_that_do_not_go_together_are_refused(converter, tiny_clef, flags, words):
    assert words in converter("--src", tiny_clef, "--dry-run", *flags).err


def test_manifests_cover_both_scripts_and_repeat(converter, cli, own_clef, tiny_copy, tmp_path):
    copy = convert(own_clef, tmp_path / "copy", "--scale-fmt", "ue8m0", "--block-size", 32, 64)
    manifest = manifest_of(copy)
    assert manifest["script"] == "convert_weights.py"
    assert "clef_fp8/formats/fp8.py" in manifest["scripts"]
    for folder in (copy, tiny_copy):
        converter("--reproduce", folder / "MANIFEST.json", "--src", own_clef).expect(0)
        converter("--verify", folder, "--src", own_clef).expect(0)
    cli("--verify", copy).expect(0)
    flip_byte(own_clef / "joint_head.safetensors")
    converter("--src", own_clef, "--dst", tmp_path / "other", "--expect", copy / "MANIFEST.json").expect(1)
    assert json.dumps(manifest).count(str(tmp_path)) == 0
