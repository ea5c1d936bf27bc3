"""llm-compressor's presets against its own `oneshot`, and as transformers loads them."""

import pytest
import torch
import transformers
from checkpoints import (
    bell,
    convert,
    flip_byte,
    hashes_of,
    llama_tensors,
    load,
    manifest_of,
    relative_error,
    same_bits,
    save,
)
from families.miniatures import FAMILIES, save_miniature
from presets import DTYPES, EXHAUSTIVE, PRESETS, assert_same_copy, awkward_llama, decompress, oneshot, smollm

import clef_fp8
from clef_fp8.checkpoint.store import Folder
from clef_fp8.make.lookahead import Lookahead

# Each dtype needs kernels of its own, which take seconds to compile. F16 has the most corners.
CASES = [(scheme, dtype) for scheme in PRESETS for dtype in DTYPES]
SOME_CASES = [(scheme, "BF16") for scheme in PRESETS]
SOME_CASES += [("W4A16", "F16"), ("NVFP4A16", "F16"), ("MXFP8A16", "F16"), ("MXFP4A16", "F32")]
UNPACK = transformers.CompressedTensorsConfig(run_compressed=False)
Q, K = (f"model.layers.0.self_attn.{name}_proj.weight" for name in "qk")


@pytest.fixture(scope="module")
def awkward(tmp_path_factory):
    return {name: awkward_llama(tmp_path_factory.mktemp("awkward") / name, dtype) for name, dtype in DTYPES.items()}


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    folder = save_miniature(FAMILIES["Llama 3"], tmp_path_factory.mktemp("llama"))
    return folder, transformers.AutoModelForCausalLM.from_pretrained(folder)


def errors_by_their_reader(source, copy):
    original = load(source)
    return [relative_error(weight, original[name]) for name, weight in decompress(copy).items()]


def assert_loads_with_the_right_weights(original, copy):
    model = type(original).from_pretrained(copy, quantization_config=UNPACK)
    loaded, manifest = model.state_dict(), manifest_of(copy)
    errors = [relative_error(loaded[name], weight) for name, weight in original.state_dict().items() if weight.any()]
    assert sum(error > 0 for error in errors) == manifest["converted_weights"]
    assert max(errors) == pytest.approx(manifest["relative_error_max"], abs=2**-9)  # transformers rounds to BF16
    return model


@pytest.mark.parametrize(("scheme", "dtype"), CASES if EXHAUSTIVE else SOME_CASES)
def test_awkward_values_give_oneshots_file_and_config(awkward, tmp_path, scheme, dtype):
    ours = convert(awkward[dtype], tmp_path / "ours", "--scheme", scheme, "--chunk-rows", 100)
    assert_same_copy(ours, oneshot(awkward[dtype], tmp_path / "theirs", scheme))


@pytest.mark.skipif(not EXHAUSTIVE, reason="`make presets` runs this")
@pytest.mark.parametrize("scheme", PRESETS)
def test_the_real_smollm_gives_oneshots_file_and_loads(tmp_path, scheme):
    group_size = 64 if scheme in {"W4A16", "W8A16"} else None  # its width is 576
    ours = clef_fp8.convert(smollm(), tmp_path / "ours", scheme=scheme, group_size=group_size).path
    assert_same_copy(ours, oneshot(smollm(), tmp_path / "theirs", scheme, group_size))
    assert_loads_with_the_right_weights(transformers.LlamaForCausalLM.from_pretrained(smollm()), ours)


@pytest.mark.parametrize("scheme", PRESETS)
def test_transformers_loads_the_right_weights_and_the_error_is_theirs(llama, tmp_path, scheme):
    source, original = llama
    copy = convert(source, tmp_path / "copy", "--scheme", scheme)
    model, tokens = assert_loads_with_the_right_weights(original, copy), torch.arange(16)[None]
    limit = 0.4 if "4" in scheme else 0.15
    assert relative_error(model(tokens).logits.detach(), original(tokens).logits.detach()) < limit
    errors = errors_by_their_reader(source, copy)
    assert manifest_of(copy)["relative_error_mean"] == pytest.approx(
        sum(errors) / len(errors), abs=5e-5 if "NV" in scheme else 2e-6
    )


@pytest.mark.parametrize("scheme", PRESETS)
def test_the_summary_names_the_cards_and_engines_that_refuse_the_copy(converter, llama, scheme):
    result = converter("--src", llama[0], "--scheme", scheme, "--dry-run").expect(0)
    said, runs_anywhere = result.out + result.err, scheme in {"W4A16", "W8A8"}
    assert ("needs Ampere or later" if "MXFP4" in scheme else "needs Turing or later") in said
    assert ("MI210" in said) == (not runs_anywhere)
    assert ("no INT8 kernel from Blackwell on" in said) == (scheme == "W8A8")


@pytest.mark.parametrize("names", [("int8", "W8A8"), ("fp8-channel", "FP8_DYNAMIC"), ("fp8-block", "FP8_BLOCK")])
def test_one_format_has_the_same_hardware_warnings_under_either_name(converter, llama, names):
    said = (converter("--src", llama[0], "--scheme", name, "--dry-run").expect(0).out for name in names)
    ours, presets = ([line for line in text.splitlines() if "NVIDIA" in line] for text in said)
    assert ours == presets != []


@pytest.mark.parametrize("group_size", [32, 24] if EXHAUSTIVE else [24])
def test_another_group_size_gives_oneshots_file_and_is_reproduced(converter, tmp_path, group_size):
    config = transformers.LlamaConfig(
        hidden_size=96, intermediate_size=288, num_hidden_layers=1, vocab_size=16, num_attention_heads=2
    )
    transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(tmp_path / "source")
    flags = ("--src", tmp_path / "source", "--dst", tmp_path / "ours", "--scheme", "W4A16")
    converter(*flags, "--group-size", 128).expect(
        2, err="288 columns, which W4A16 cannot cut into groups of 128. --group-size 32 fits"
    )
    result = converter(*flags, "--group-size", group_size).expect(0)
    assert ("take groups of 32, 64 or 128" in result.out + result.err) == (group_size == 24)
    assert_same_copy(tmp_path / "ours", oneshot(tmp_path / "source", tmp_path / "theirs", "W4A16", group_size))
    converter("--verify", tmp_path / "ours", "--src", tmp_path / "source").expect(0)


def test_qwen3_5_differs_from_oneshot_only_where_vllm_fuses_layers_and_says_so(tmp_path):
    auto = transformers.AutoModelForImageTextToText
    model = auto.from_pretrained(save_miniature(FAMILIES["Qwen3.5, Clef"], tmp_path / "miniature"))
    model.model.language_model.layers[0].linear_attn.in_proj_z.weight.data /= 2
    model.save_pretrained(tmp_path / "source")
    ours = convert(tmp_path / "source", tmp_path / "ours", "--scheme", "NVFP4A16")
    ignore = ["lm_head", "re:.*visual.*", "re:.*in_proj_[ab]$"]
    theirs = load(oneshot(tmp_path / "source", tmp_path / "theirs", "NVFP4A16", None, ignore, auto))
    tensors = load(ours)
    assert tensors.keys() == theirs.keys()
    different = {
        name.split(".")[-2] for name in theirs if "_proj" in name and not same_bits(tensors[name], theirs[name])
    }
    assert different == {"in_proj_z"}
    for name in filter(lambda name: name.endswith("in_proj_z.weight_global_scale"), tensors):
        assert tensors[name] == tensors[name.replace("_z.", "_qkv.")] < theirs[name]
    assert "in_proj_qkv, in_proj_z share the global scale" in (ours / "QUANTIZATION.md").read_text()


@pytest.mark.parametrize("model_type", ["qwen3_5_moe", "qwen3_vl_moe"])
def test_stacked_experts_get_the_bytes_of_single_ones(tmp_path, model_type):
    """So each has a global scale of its own. The second kind stores them transposed."""
    layer = "model.layers.0.mlp.experts"
    gate_up, down = bell(3, 64, 48) * torch.tensor([1, 2, 4]).reshape(3, 1, 1), bell(3, 48, 32)
    matrices = {"gate": gate_up[:, :32], "up": gate_up[:, 32:], "down": down}
    single = {f"{layer}.{n}.{name}_proj.weight": each[n].clone() for name, each in matrices.items() for n in range(3)}
    stacks = {f"{layer}.gate_up_proj": gate_up, f"{layer}.down_proj": down}
    if model_type == "qwen3_vl_moe":
        stacks = {name: stack.transpose(1, 2).contiguous() for name, stack in stacks.items()}
    sources = save(tmp_path / "single", single), save(tmp_path / "stacked", stacks, {"model_type": model_type})
    for source in sources:
        convert(source, f"{source}-copy", "--scheme", "NVFP4A16")
    assert (
        hashes_of(tmp_path / "single-copy")["model.safetensors"]
        == hashes_of(tmp_path / "stacked-copy")["model.safetensors"]
    )
    scales = {name: float(scale) for name, scale in load(tmp_path / "single-copy").items() if "global" in name}
    assert (
        len({scales[f"{layer}.{n}.{name}_proj.weight_global_scale"] for n in range(3) for name in ("gate", "up")}) == 3
    )


def test_a_global_scale_from_bytes_other_than_the_hashed_ones_is_not_kept(converter, tmp_path, monkeypatch):
    source = save(tmp_path / "source", llama_tensors(), shards=3)
    expected = hashes_of(convert(source, tmp_path / "expected", "--scheme", "NVFP4A16"))["model.safetensors"]
    survey, tampered = Lookahead.measure, []

    def survey_a_changing_file(self, statistic, tensor):
        if tensor.name != K or tampered:
            return (yield from survey(self, statistic, tensor))
        tampered.append(tensor)
        flip_byte(source / tensor.file, tensor.offset + 1, 0x02)  # times 16
        peak = yield from survey(self, statistic, tensor)
        flip_byte(source / tensor.file, tensor.offset + 1, 0x02)
        return peak

    monkeypatch.setattr(Lookahead, "measure", survey_a_changing_file)
    stats = {path.name: Folder(source).stat(path.name) for path in source.iterdir()}
    monkeypatch.setattr(Folder, "stat", stamp_hiding_changes(source, stats))
    result = converter("--src", source, "--dst", tmp_path / "copy", "--scheme", "NVFP4A16", "--threads", 1)
    result.expect(0, err="again: bytes that it depends on were wrong")
    assert hashes_of(tmp_path / "copy")["model.safetensors"] == expected


def stamp_hiding_changes(source, stats):
    stat = Folder.stat
    return lambda folder, name: stats[name] if folder.path == source else stat(folder, name)


def test_the_search_picks_the_best_of_its_nine_scales_whatever_the_threads(awkward, llama, tmp_path):
    source, flags = llama[0], ("--scheme", "NVFP4A16", "--search-scales")
    copy = convert(source, tmp_path / "copy", *flags)
    again = convert(source, tmp_path / "again", *flags, "--threads", 1, "--chunk-rows", 7)
    assert manifest_of(copy)["files"] == manifest_of(again)["files"]
    usual = manifest_of(convert(source, tmp_path / "usual", "--scheme", "NVFP4A16"))["relative_error_mean"]
    assert manifest_of(copy)["relative_error_mean"] < 0.88 * usual
    assert_loads_with_the_right_weights(llama[1], copy)
    assert clef_fp8.verify(copy, src=source).ok

    groups, global_scale = load(source)[Q].double().reshape(-1, 16), load(copy)[f"{Q}_global_scale"].double()
    centres = ((groups.abs().amax(1) / 6).bfloat16() * global_scale).float().to(torch.float8_e4m3fn).view(torch.uint8)
    chosen = load(copy)[f"{Q}_scale"].view(torch.uint8).reshape(-1, 1)
    codes = torch.cat([chosen, centres[:, None] + torch.arange(-2, 7)], 1)
    scales = codes.byte().view(torch.float8_e4m3fn).double() / global_scale
    levels = scales[:, :, None, None] * torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
    errors = (groups.abs()[:, None, :, None] - levels).square().amin(3).sum(2)
    torch.testing.assert_close(errors[:, 0], errors[:, 1:].amin(1), rtol=1e-4, atol=0)
    convert(awkward["BF16"], tmp_path / "awkward", *flags)
    assert all(weight.isfinite().all() for weight in decompress(tmp_path / "awkward").values())


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--scheme NVFP4", "needs the scales of its activations. Give --calibration"),
        ("--scheme FP8", "or choose FP8_DYNAMIC"),
        ("--scheme W4A16_ASYM", "llm-compressor has more presets"),
        ("--scheme w4a17", "There is no scheme 'w4a17'"),
        ("--scheme MXFP4 --search-scales", "--search-scales goes with --scheme NVFP4A16"),
        ("--scheme NVFP4A16 --group-size 32", "--group-size goes with --scheme W8A16 or W4A16"),
        ("--scheme FP8_BLOCK --group-size 32", "--group-size goes with"),
        ("--group-size 32", "--group-size goes with"),
        ("--scheme W4A16 --group-size 4", "a multiple of 8"),
        ("--scheme W4A16 --block-size 64 64", "--block-size goes with fp8-block"),
        ("--scheme MXFP8 --format fp8", "cannot be written in the format"),
    ],
)
def test_what_cannot_be_made_is_refused(converter, llama, tmp_path, flags, message):
    converter("--src", llama[0], "--dst", tmp_path / "copy", *flags.split()).expect(2, err=message)


@pytest.mark.parametrize(
    ("scheme", "value", "status", "message"),
    [
        ("NVFP4A16", torch.nan, 2, f"{K} in model.safetensors holds NaN or infinity"),
        ("NVFP4A16", -torch.inf, 2, f"{K} in model.safetensors holds NaN or infinity"),
        ("W4A16", -torch.nan, 2, f"{K} in model.safetensors holds NaN or infinity"),
        ("MXFP4", 1.75 * 2.0**127, 2, "whose MX scale would overflow"),
        ("NVFP4A16", 1e9, 1, f"cannot hold {Q}: its error is 100%"),  # its global scale is K's
    ],
)
def test_values_that_a_format_cannot_hold_are_refused(converter, tmp_path, scheme, value, status, message):
    tensors = llama_tensors()
    tensors[K][5, 7] = value
    source = save(tmp_path / "source", tensors)
    converter("--src", source, "--dst", tmp_path / "copy", "--scheme", scheme).expect(status, err=message)
    assert not (tmp_path / "copy" / "MANIFEST.json").exists()
