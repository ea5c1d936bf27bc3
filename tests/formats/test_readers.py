"""Each layout that is read, against the code that its makers read it with. The tensors are made up."""

import json
import os
import subprocess

import pytest
import torch
import transformers
from checkpoints import bell, convert, load, manifest_of, quantization_config, read, relative_error, same_bits, save
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.quantization import QuantizationScheme
from families.miniatures import FAMILIES, save_miniature
from presets import PRESETS, decompress
from transformers.integrations.finegrained_fp8 import Fp8Dequantize
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

import clef_fp8

FP8, E8M0 = torch.float8_e4m3fn, torch.float8_e8m0fnu
LAYER = "model.layers.0"
DOWN, UP, EXPERTS = f"{LAYER}.mlp.down_proj", f"{LAYER}.mlp.up_proj", f"{LAYER}.mlp.experts"
BLOCKS = {"quant_method": "fp8", "weight_block_size": [128, 128]}
MODELOPT_PYTHON = os.environ.get("CLEF_MODELOPT_PYTHON")
BY_MODELOPT = """
import sys, torch
from modelopt.torch.quantization.qtensor import NVFP4QTensor
codes, scale, second = NVFP4QTensor.quantize(torch.load(sys.argv[1]), 16)
weight = codes.dequantize(scale=scale, double_scale=second, block_sizes={-1: 16})
torch.save(({"weight": codes._quantized_data, "weight_scale": scale, "weight_scale_2": second}, weight), sys.argv[1])
"""


def random_bytes(*shape, low=0, high=256):
    return torch.randint(low, high, shape, dtype=torch.uint8, generator=torch.Generator().manual_seed(sum(shape)))


def exponents(*shape):
    return random_bytes(*shape, low=115, high=125)


def fp8_codes(*shape):
    return (bell(*shape).float() * 4000).to(FP8)


def float_scales(*shape):
    return bell(*shape, dtype=torch.float32).abs() + 0.001


def by_transformers(codes, scales):
    return Fp8Dequantize(None)._dequantize_one(codes, scales, torch.bfloat16)


def assert_reads(source, folder, expected):
    """As BF16 it is `expected`, with nothing of the quantization left."""
    plain = convert(source, folder / "plain", "--scheme", "bf16", "--chunk-rows", 5)
    found = load(plain)
    assert found.keys() == expected.keys()
    assert [name for name in found if not same_bits(found[name], expected[name])] == []
    assert not {"quantization_config", "expert_dtype"} & read(plain / "config.json").keys()
    assert not (plain / "hf_quant_config.json").exists()
    assert clef_fp8.verify(plain, src=source).ok


def assert_becomes_int8(source, folder, expected):
    copy = convert(source, folder / "int8", "--scheme", "int8")
    tensors = load(copy)
    coded = [name for name in tensors if tensors[name].dtype == torch.int8]
    assert coded
    assert tensors.keys() == {*expected, *(f"{name}_scale" for name in coded)}
    assert max(relative_error(tensors[name] * tensors[f"{name}_scale"], expected[name]) for name in coded) < 0.02
    return copy


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return save_miniature(FAMILIES["Llama 3"], tmp_path_factory.mktemp("llama"))


@pytest.mark.parametrize("scheme", PRESETS)
def test_each_preset_reads_as_compressed_tensors_reads_it(llama, tmp_path, scheme):
    source = convert(llama, tmp_path / "source", "--scheme", scheme, "--max-shard-size", "100KB")
    expected = load(llama) | {name: weight.bfloat16() for name, weight in decompress(source).items()}
    assert_reads(source, tmp_path, expected)
    if scheme != "W8A8":
        assert_becomes_int8(source, tmp_path, expected)


def test_kimis_int4_experts(tmp_path):
    """Only the routed experts are quantized, in groups of 32. A scale may be negative, as AutoRound's are."""
    original = save_miniature(FAMILIES["DeepSeek-V3"], tmp_path / "original")
    flags = ("--scheme", "W4A16", "--group-size", 32, "--ignore", r"re:(?!.*\.experts\.)")
    theirs = convert(original, tmp_path / "theirs", *flags)
    tensors = {name: tensor.int() if "shape" in name else tensor for name, tensor in load(theirs).items()}
    tensors["model.layers.1.mlp.experts.0.up_proj.weight_scale"][::2] *= -1
    source = save(tmp_path / "source", tensors, read(theirs / "config.json"), shards=3)
    expected = load(original) | {name: weight.bfloat16() for name, weight in decompress(source).items()}
    assert_reads(source, tmp_path, expected)
    assert (
        "model.layers.0.self_attn.o_proj"
        in quantization_config(assert_becomes_int8(source, tmp_path, expected))["ignore"]
    )


def test_an_ignored_packed_weight_is_restored_and_listed(llama, tmp_path):
    source = convert(llama, tmp_path / "source", "--scheme", "NVFP4A16")
    copy = convert(source, tmp_path / "copy", "--ignore", DOWN)
    assert same_bits(load(copy)[f"{DOWN}.weight"], decompress(source)[f"{DOWN}.weight"])
    assert set(quantization_config(copy)["ignore"]) == {"lm_head", DOWN}


def test_gpt_oss_becomes_a_model_that_transformers_loads(converter, tmp_path):
    original = save_miniature(FAMILIES["gpt-oss, in BF16"], tmp_path / "original")
    tensors, expected = load(original), load(original)
    for name in filter(lambda name: ".experts." in name and name.endswith("_proj"), expected):
        experts, columns, rows = tensors.pop(name).shape
        blocks, scales = random_bytes(experts, rows, columns // 32, 16), exponents(experts, rows, columns // 32)
        tensors |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
        expected[name] = convert_moe_packed_tensors(blocks, scales)
    config = read(original / "config.json") | {"quantization_config": {"quant_method": "mxfp4"}}
    source = save(tmp_path / "source", tensors, config, shards=3)
    assert_reads(source, tmp_path, expected)
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "plain").state_dict()
    assert [name for name in loaded if not same_bits(loaded[name], expected[name])] == []
    converter("--src", source, "--dry-run", "--scheme", "int8").expect(2, err="--scheme bf16 keeps the stacks")


def modelopt_layers():
    nvfp4 = {"weight": random_bytes(24, 32), "weight_scale": random_bytes(24, 4, low=90, high=127).view(FP8)}
    nvfp4 |= {"weight_scale_2": torch.tensor(3.1e-5), "input_scale": torch.tensor(0.1)}
    fp8 = {"weight": fp8_codes(24, 64), "weight_scale": torch.tensor(3.1e-4), "input_scale": torch.tensor(0.1)}
    return {"NVFP4": nvfp4, "FP8": fp8}


def modelopt_weight(layer):
    if "weight_scale_2" not in layer:
        return by_transformers(layer["weight"], layer["weight_scale"])
    return by_transformers(layer["weight"].view(torch.int8), layer["weight_scale"].float() * layer["weight_scale_2"])


@pytest.mark.parametrize("own_file", [True, False])
@pytest.mark.parametrize("algorithms", [["NVFP4"], ["FP8"], ["NVFP4", "FP8"]])
def test_modelopt_in_both_config_layouts(tmp_path, algorithms, own_file):
    modules = dict(zip([DOWN, UP], algorithms, strict=False))
    layers = {module: modelopt_layers()[algorithm] for module, algorithm in modules.items()}
    tensors = {f"{module}.{name}": tensor for module, layer in layers.items() for name, tensor in layer.items()}
    settings = {"quant_algo": algorithms[0]}
    if len(algorithms) > 1:
        each = {module: {"quant_algo": algorithm} for module, algorithm in modules.items()}
        settings = {"quant_algo": "MIXED_PRECISION", "quantized_layers": each}
    config = {"model_type": "llama"} if own_file else {"quantization_config": settings | {"quant_method": "modelopt"}}
    source = save(tmp_path / "source", tensors | {f"{LAYER}.self_attn.k_proj.k_scale": torch.ones(())}, config, 2)
    if own_file:
        (source / "hf_quant_config.json").write_text(json.dumps({"quantization": settings}))
    expected = {f"{module}.weight": modelopt_weight(layer) for module, layer in layers.items()}
    assert_reads(source, tmp_path, expected)
    assert_becomes_int8(source, tmp_path, expected)


@pytest.mark.skipif(not MODELOPT_PYTHON, reason="CLEF_MODELOPT_PYTHON does not name a Python that has nvidia-modelopt")
def test_what_modelopt_quantized_reads_as_modelopt_reads_it(tmp_path):
    path = tmp_path / "tensors.pt"
    torch.save(bell(256, 512) * torch.logspace(0, -6, 256, dtype=torch.bfloat16)[:, None], path)
    subprocess.run([MODELOPT_PYTHON, "-c", BY_MODELOPT, path], check=True)
    layer, expected = torch.load(path)
    tensors = {f"{DOWN}.{name}": tensor for name, tensor in layer.items()}
    source = save(tmp_path / "source", tensors, {"quantization_config": MODELOPT})
    found = load(convert(source, tmp_path / "plain", "--scheme", "bf16"))[f"{DOWN}.weight"]
    assert torch.equal(found, expected)  # by value: ModelOpt's table has no −0
    assert same_bits(found, modelopt_weight(layer))


@pytest.mark.parametrize("scale_dtype", [E8M0, torch.float32])
@pytest.mark.parametrize("experts", ["fp4", "fp8"])
def test_deepseek_v4(tmp_path, scale_dtype, experts):
    layers = {"layers.0.attn.wq_a": (fp8_codes(256, 384), exponents(2, 3))}
    layers["layers.0.ffn.experts.0.w2"] = (random_bytes(128, 128).view(torch.int8), exponents(128, 8))
    if experts == "fp8":
        layers["layers.0.ffn.experts.0.w2"] = (fp8_codes(128, 256), exponents(1, 2))
    plain = {"layers.0.hc_attn_scale": torch.ones(3), "layers.0.ffn.gate.tid2eid": torch.ones(4, 2, dtype=torch.int64)}
    tensors, expected = dict(plain), dict(plain)
    for module, (codes, powers) in layers.items():
        tensors |= {f"{module}.weight": codes, f"{module}.scale": powers.view(E8M0).to(scale_dtype)}
        expected[f"{module}.weight"] = by_transformers(codes, tensors[f"{module}.scale"])
    config = {"model_type": "deepseek_v4", "quantization_config": BLOCKS | {"scale_fmt": "ue8m0"}}
    source = save(tmp_path / "source", tensors, config | ({"expert_dtype": "fp4"} if experts == "fp4" else {}), 2)
    assert_reads(source, tmp_path, expected)
    assert_becomes_int8(source, tmp_path, expected)


@pytest.mark.parametrize("method", ["mxfp8", "fp8"])
def test_mxfp8_with_exponents_in_bytes(tmp_path, method):
    codes, scales = fp8_codes(24, 64), exponents(24, 2)
    scales[0] = 0
    config = {"quantization_config": {"quant_method": method, "weight_block_size": [1, 32]}}
    source = save(tmp_path / "source", {f"{DOWN}.weight": codes, f"{DOWN}.weight_scale_inv": scales}, config)
    assert_reads(source, tmp_path, {f"{DOWN}.weight": by_transformers(codes, scales)})


@pytest.mark.parametrize(
    ("model_type", "quantization"),
    [("qwen3_5_moe", BLOCKS), ("qwen3_vl_moe", BLOCKS), ("mistral4", {"quant_method": "fp8"})],
)
def test_stacked_fp8_experts(converter, tmp_path, model_type, quantization):
    """The second kind is transposed, and the third has one scale an expert."""
    transposed, tensors, expected, single = model_type == "qwen3_vl_moe", {}, {}, {}
    for members, shape in ((("gate", "up"), (256, 384)), (("down",), (384, 128))):
        name, (rows, columns) = f"{EXPERTS}.{'_'.join(members)}_proj", shape[::-1] if transposed else shape
        grid = (rows // 128, columns // 128) if quantization == BLOCKS else (1, 1)
        codes, scales = fp8_codes(3, rows, columns), float_scales(3, *grid)
        tensors |= {name: codes, f"{name}_scale_inv": scales, f"{name}_activation_scale": torch.ones(3)}
        expected[name] = by_transformers(codes, scales)
        for number, expert in enumerate(expected[name]):
            halves = (expert.T if transposed else expert).chunk(len(members))
            single |= {f"{EXPERTS}.{number}.{m}_proj.weight": half for m, half in zip(members, halves, strict=True)}
    source = save(tmp_path / "source", tensors, {"model_type": model_type, "quantization_config": quantization}, 2)
    assert_reads(source, tmp_path, expected)
    assert manifest_of(assert_becomes_int8(source, tmp_path, single))["converted_weights"] == 6
    converter("--src", source, "--dry-run", "--ignore", "re:.*down_proj").expect(2, err="--ignore cannot keep apart")


def compressed(**weights):
    weights = {"type": "int", "num_bits": 4, "strategy": "group", "group_size": 32} | weights
    return {"quant_method": "compressed-tensors", "config_groups": {"group_0": {"weights": weights}}}


def rotating(*locations):
    steps = [{"targets": ["Linear"], "location": location} for location in locations]
    return {"transform_config": {"config_groups": {"R1": {"type": "hadamard", "apply": steps}}}}


PACKED = {"weight_packed": random_bytes(8, 32).view(torch.int32), "weight_scale": float_scales(8, 2)}
PACKED |= {"weight_shape": torch.tensor([8, 64])}
NVFP4, MODELOPT = modelopt_layers()["NVFP4"], {"quant_method": "modelopt", "quant_algo": "NVFP4"}
EITHER = compressed()
EITHER["config_groups"]["group_1"] = compressed(num_bits=8, group_size=16)["config_groups"]["group_0"]


@pytest.mark.parametrize(
    ("quantization", "layer", "words"),
    [
        ({"quant_method": "gptq", "bits": 4}, {"qweight": PACKED["weight_packed"]}, "gptq"),
        ({"quant_method": "bitsandbytes"}, {"weight": random_bytes(64, 1)}, "bitsandbytes"),
        (compressed(symmetric=False), PACKED, "calls for zero points, but there is no"),
        (compressed(type="float", symmetric=False), PACKED, "group_0.weights.symmetric is False"),
        (compressed(group_size=0), PACKED, "group_0.weights.group_size is 0"),
        (compressed(num_bits=3), PACKED, "config_groups.group_0.weights.num_bits is 3"),
        (compressed() | rotating("weight_input", "input"), PACKED, "transform_config.config_groups.R1, a location"),
        (compressed() | {"transform_config": {"R1": {}}}, PACKED, "transform_config is"),
        (compressed() | {"config_groups": {"W4A16": ["Linear"]}}, PACKED, "config_groups.W4A16 is"),
        (BLOCKS | {"weight_block_size": [128]}, PACKED, "weight_block_size is [128]"),
        (compressed(), PACKED | {"weight_g_idx": torch.zeros(64, dtype=torch.int32)}, "weight_g_idx (I32 [64])"),
        (compressed(), PACKED | {"weight_zero_point": torch.zeros(1, 2, dtype=torch.int32)}, "weight_zero_point"),
        (compressed(), PACKED | {"weight_shape": torch.tensor([8, 61])}, "weight_shape is [8, 61]"),
        (compressed(group_size=16), PACKED, "weight_scale (F32 [8, 2])"),
        (EITHER, PACKED, "No group of the quantization_config targets"),
        (MODELOPT | {"quant_algo": "W4A8_AWQ"}, NVFP4, "quant_algo is 'W4A8_AWQ'"),
        (compressed(), PACKED | {"smooth_factor": torch.ones(64)}, "smooth_factor (F32 [64]) seems to be part"),
        (compressed(), PACKED | {"other.codes": PACKED["weight_packed"].clone()}, "other.codes (I32 [8, 8]) seems"),
        (
            compressed(),
            PACKED | {"experts.up_proj_packed": random_bytes(2, 8, 8), "experts.up_proj_scale": exponents(2, 8, 1)},
            "up_proj_packed",
        ),
        (MODELOPT, NVFP4 | {"k_bias": torch.ones(1)}, "k_bias"),
        (MODELOPT, NVFP4 | {"pre_quant_scale": torch.ones(64)}, "pre_quant_scale"),
        (MODELOPT, NVFP4 | {"weight_scale_2": torch.ones(2)}, "weight_scale_2 (F32 [2])"),
        (BLOCKS, {"weight": fp8_codes(8, 8), "scale_weight": torch.ones(1)}, "scale_weight (F32 [1])"),
        (BLOCKS, {"weight": fp8_codes(8, 8), "weight_scale": torch.ones(1, 2, 1, 1)}, "No other layout is read"),
        (
            {"quant_method": "mxfp4"},
            {"up_proj_blocks": random_bytes(2, 4, 1, 16), "up_proj_scales": exponents(2, 4, 1)},
            "up_proj_blocks (U8",
        ),
    ],
)
def test_any_other_layout_is_refused_by_name_and_not_as_damage(tmp_path, quantization, layer, words):
    source = save(
        tmp_path / "source", {f"{DOWN}.{name}": t for name, t in layer.items()}, {"quantization_config": quantization}
    )
    with pytest.raises(clef_fp8.ConversionError) as raised:
        clef_fp8.convert(source, tmp_path / "copy", scheme="bf16")
    assert words in str(raised.value)
    assert type(raised.value) is clef_fp8.ConversionError


@pytest.mark.parametrize(
    ("quantization", "layer", "words"),
    [
        (MODELOPT, NVFP4 | {"weight_scale": torch.full((24, 4), torch.nan).to(FP8)}, "negative or non-finite scale"),
        (MODELOPT, NVFP4 | {"weight_scale_2": torch.tensor(torch.inf)}, "is inf, which is no usable scale"),
        (compressed(), PACKED | {"weight_scale": torch.full((8, 2), torch.nan)}, "non-finite scale"),
        (BLOCKS, {"weight": fp8_codes(8, 8), "scale": torch.full((1, 1), 255).byte().view(E8M0)}, "non-finite scale"),
        (compressed(), {"weight_packed": PACKED["weight_packed"]}, "no shard holds its"),
    ],
)
def test_broken_scales_are_refused(converter, tmp_path, quantization, layer, words):
    source = save(
        tmp_path / "source", {f"{DOWN}.{name}": t for name, t in layer.items()}, {"quantization_config": quantization}
    )
    converter("--src", source, "--dst", tmp_path / "copy", "--scheme", "bf16").expect(2, err=words)


def by_compressed_tensors(layer, weights, layout="pack-quantized"):
    scheme = QuantizationScheme(targets=[], weights=weights)
    return BaseCompressor.get_value_from_registry(layout).decompress(layer, scheme)["weight"].bfloat16()


def packed_layer(rows, bits, group, symmetric=True):
    layer = {"weight_packed": random_bytes(rows, 8 * bits).view(torch.int32), "weight_shape": torch.tensor([rows, 64])}
    zeros = random_bytes(-(-rows * bits // 32), 4 * 64 // group).view(torch.int32)
    return (
        layer | {"weight_scale": float_scales(rows, 64 // group)} | ({} if symmetric else {"weight_zero_point": zeros})
    )


def save_layers(folder, layers, quantization, **more):
    tensors = {f"{module}.{name}": t.clone() for module, layer in layers.items() for name, t in layer.items()}
    return save(folder / "source", tensors, {"quantization_config": quantization, **more}, shards=2)


@pytest.mark.parametrize(("bits", "group"), [(4, 32), (8, 16), (4, None)])
def test_asymmetric_packed_integers(tmp_path, bits, group):
    """The rows fill no whole word of zero points, and the strategy is left to be inferred."""
    weights = {"num_bits": bits, "symmetric": False, "strategy": None, "group_size": group or -1}
    layer = packed_layer(21, bits, group or 64, symmetric=False)
    source = save_layers(tmp_path, {DOWN: layer}, compressed(**weights))
    expected = {f"{DOWN}.weight": by_compressed_tensors(layer, weights)}
    assert_reads(source, tmp_path, expected)
    assert_becomes_int8(source, tmp_path, expected)


@pytest.mark.parametrize("weights", [{"num_bits": 8, "symmetric": False}, {"num_bits": 4}], ids=str)
def test_integers_that_are_not_packed(tmp_path, weights):
    layer = {"weight": random_bytes(21, 64, high=16).view(torch.int8) - 8, "weight_scale": float_scales(21, 2)}
    layer |= {"weight_zero_point": random_bytes(21, 2).view(torch.int8)} if "symmetric" in weights else {}
    source = save_layers(tmp_path, {DOWN: layer}, compressed(**weights))
    expected = by_compressed_tensors(layer, weights | {"group_size": 32}, "int-quantized")
    assert_reads(source, tmp_path, {f"{DOWN}.weight": expected})


@pytest.mark.parametrize(
    ("four", "eight"),
    [
        (["re:.*down_proj"], [UP]),
        (["Linear"], ["re:.*gate_up_proj"]),  # only vLLM knows this name
        (["re:.*_proj"], [UP]),  # and only transformers lets a name outrank an earlier expression
    ],
)
def test_the_targets_tell_apart_what_the_headers_cannot(tmp_path, four, eight):
    """A group with no weights, and rotations that are already in the weights, leave nothing to do."""
    args = {DOWN: {"num_bits": 4, "group_size": 32}, UP: {"num_bits": 8, "group_size": 64}}
    groups = {"four": {"targets": four, "weights": args[DOWN]}, "eight": {"targets": eight, "weights": args[UP]}}
    groups["attention"] = {"targets": ["LlamaAttention"], "weights": None, "input_activations": {"type": "float"}}
    layers = {module: packed_layer(8, each["num_bits"], each["group_size"]) for module, each in args.items()}
    config = compressed() | {"config_groups": groups} | rotating("weight_input", "weight_output")
    expected = {f"{module}.weight": by_compressed_tensors(layers[module], args[module]) for module in args}
    assert_reads(save_layers(tmp_path, layers, config), tmp_path, expected)


def test_stacks_of_packed_experts(tmp_path):
    tensors, expected = {}, {}
    for name, rows in ((f"{EXPERTS}.gate_up_proj", 128), (f"{EXPERTS}.down_proj", 64)):
        layers = [packed_layer(rows, 4, 32) for _ in range(2)]
        layers[1]["weight_packed"] += 12345
        layers[1]["weight_scale"] *= 3
        tensors |= {
            f"{name}_{part}": torch.stack([each[f"weight_{part}"] for each in layers]) for part in ("packed", "scale")
        }
        tensors[f"{name}_shape"] = torch.tensor([2, rows, 64])
        expected[name] = torch.stack(
            [by_compressed_tensors(each, {"num_bits": 4, "group_size": 32}) for each in layers]
        )
    source = save(tmp_path / "source", tensors, {"model_type": "gemma4", "quantization_config": compressed()}, 2)
    assert_reads(source, tmp_path, expected)
    single = load(convert(source, tmp_path / "int8"))
    name = f"{EXPERTS}.1.up_proj.weight"
    assert relative_error(single[name] * single[f"{name}_scale"], expected[f"{EXPERTS}.gate_up_proj"][1, 64:]) < 0.02


def test_modelopts_blocks_and_weight_only_algorithms(tmp_path):
    codes, scales, integers = fp8_codes(256, 384), float_scales(2, 3), random_bytes(8, 64).view(torch.int8)
    layers = {DOWN: {"weight": codes, "weight_scale": scales.reshape(2, 1, 3, 1)}}
    layers[UP] = {"weight": integers, "weight_scale": float_scales(8, 2)}
    each = {DOWN: {"quant_algo": "fp8_pb_wo"}, UP: {"quant_algo": "INT8_PB_WO", "group_size": 32}}
    source = save_layers(tmp_path, layers, MODELOPT | {"quant_algo": "MIXED_PRECISION", "quantized_layers": each})
    expected = {
        DOWN: by_transformers(codes, scales),
        UP: by_compressed_tensors(layers[UP], {"group_size": 32}, "int-quantized"),
    }
    assert_reads(source, tmp_path, {f"{module}.weight": weight for module, weight in expected.items()})


def test_the_zero_points_of_activations_are_dropped_and_tables_of_integers_kept(tmp_path):
    layer = PACKED | {"input_scale": torch.ones(1), "input_zero_point": torch.ones(1, dtype=torch.int8)}
    mask = torch.ones(1, 1, 4, 4, dtype=torch.uint8)
    source = save_layers(tmp_path, {DOWN: layer, f"{LAYER}.attn": {"bias": mask}}, compressed())
    weight = by_compressed_tensors(PACKED, {"num_bits": 4, "group_size": 32})
    assert_reads(source, tmp_path, {f"{DOWN}.weight": weight, f"{LAYER}.attn.bias": mask})


@pytest.mark.parametrize(
    ("model_type", "module"),
    [("llama", "lm_head"), ("internlm2", "output"), ("jamba", f"{LAYER}.mamba.out_proj")],
)
def test_what_engines_would_misread_in_int8_is_restored_and_listed(tmp_path, model_type, module):
    source = save_layers(tmp_path, {DOWN: PACKED, module: PACKED}, compressed(), model_type=model_type)
    copy = convert(source, tmp_path / "copy")
    assert same_bits(load(copy)[f"{module}.weight"], by_compressed_tensors(PACKED, {"num_bits": 4, "group_size": 32}))
    assert load(copy)[f"{DOWN}.weight"].dtype == torch.int8
    assert module in quantization_config(copy)["ignore"]
    assert clef_fp8.verify(copy, src=source).ok
