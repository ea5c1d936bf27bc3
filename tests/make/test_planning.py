"""What is quantized, kept, copied and refused; the ways in which converters have failed."""

import json
import os
import shutil

import formulas
import pytest
import torch
from checkpoints import (
    INDEX,
    bell,
    edit_json,
    hashes_of,
    llama_tensors,
    load,
    manifest_of,
    quantization_config,
    quantize,
    read,
    same_bits,
    save,
)
from safetensors.torch import save_file

from clef_fp8.kernels import blocks

LAYER = "model.layers.0"
DOWN = f"{LAYER}.mlp.down_proj.weight"


@pytest.fixture
def refusal(cli, tmp_path):
    def run(source, *options, status=2):
        result = cli("--src", source, "--dst", tmp_path / "copy", "--unverified", *options)
        result.expect(status)
        assert not (tmp_path / "copy").exists()
        return result.err

    return run


def quantized_modules(folder):
    return {name.split(".")[-2] for name, tensor in load(folder).items() if tensor.dtype == formulas.FP8}


def test_a_zero_weight_gets_zeros_and_a_usable_scale(tmp_path):
    source = save(tmp_path / "source", llama_tensors() | {DOWN: torch.zeros(128, 128, dtype=torch.bfloat16)})
    copy = load(quantize(source, tmp_path / "copy"))
    assert not copy[DOWN].view(torch.uint8).any()
    assert copy[f"{DOWN}_scale"].item() == 2**-7


@pytest.mark.parametrize("value", [float("nan"), float("inf"), -float("inf")])
def test_a_value_that_is_not_finite_is_refused_by_tensor(refusal, tmp_path, value):
    tensors = llama_tensors()
    tensors[DOWN][127, 5] = value
    assert f"{DOWN} in model.safetensors holds NaN or infinity" in refusal(save(tmp_path / "source", tensors))


def test_an_absurd_error_fails_the_run(refusal, tmp_path):
    vanishing = torch.full((128, 128), 1e-39, dtype=torch.bfloat16)
    message = refusal(save(tmp_path / "source", llama_tensors() | {DOWN: vanishing}), status=1)
    assert f"cannot hold {DOWN}: its error is 100%" in message


@pytest.mark.parametrize("how", ["misfit", "ignored"])
def test_a_fused_group_is_kept_whole_and_listed(tmp_path, how):
    changes = {f"{LAYER}.self_attn.k_proj.weight": bell(32, 128)} if how == "misfit" else {}
    options = ["--ignore", f"{LAYER}.self_attn.k_proj"] if how == "ignored" else []
    copy = quantize(save(tmp_path / "source", llama_tensors() | changes), tmp_path / "copy", *options)
    assert quantized_modules(copy) == {"o_proj", "gate_proj", "up_proj", "down_proj"}
    assert quantization_config(copy)["ignore"] == [*(f"{LAYER}.self_attn.{x}_proj" for x in "qkv"), "lm_head"]


def test_what_is_no_projection_is_kept_reported_and_listed_if_it_may_be_a_linear(cli, tmp_path):
    linears = [f"{LAYER}.mlp.gate", f"{LAYER}.novel", "vision_tower.layers.0.q_proj", f"{LAYER}.linear_attn.in_proj_a"]
    others = {
        f"{LAYER}.conv1d.weight": bell(128, 1, 4),
        f"{LAYER}.self_attn.q_proj.bias": bell(128),
        "ünknown/名": torch.arange(6).reshape(2, 3),
        "scalar": torch.tensor(2.5, dtype=torch.float64),
        "empty": torch.zeros(0, 128),
        "mask": torch.tensor([True, False, True]),
        "minus_infinity": torch.tensor([-float("inf")], dtype=torch.float16),
    }
    kept = {f"{name}.weight": bell(128, 128) for name in linears} | others
    source, copy = save(tmp_path / "source", llama_tensors() | kept, shards=3), tmp_path / "copy"
    result = cli("--src", source, "--dst", copy, "--unverified")
    assert "model.layers.*.novel.weight" in result.out
    written = load(copy)
    assert all(same_bits(written[name], tensor) for name, tensor in kept.items())
    assert set(quantization_config(copy)["ignore"]) == {*linears, "lm_head"}
    save_file(written, tmp_path / "library.safetensors", {"format": "pt"})
    assert (copy / "model.safetensors").read_bytes() == (tmp_path / "library.safetensors").read_bytes()


@pytest.mark.parametrize(
    ("changes", "config", "words"),
    [
        ({DOWN: bell(128, 128, dtype=torch.float16)}, {}, f"{DOWN} is F16"),
        ({DOWN: bell(128, 128, dtype=torch.float32)}, {}, f"{DOWN} is F32"),
        ({DOWN: bell(128, 128, dtype=formulas.FP8)}, {}, f"{DOWN} is F8_E4M3"),
        ({f"{LAYER}.mlp.experts.down_proj": bell(2, 128, 128)}, {}, "experts.down_proj holds fused 3-D experts"),
        ({}, {"quantization_config": {"quant_method": "awq"}}, "already quantized"),
        ({}, {"text_config": {"quantization_config": {"quant_method": "fp8"}}}, "already quantized"),
    ],
)
def test_other_jobs_are_refused_by_name(refusal, tmp_path, changes, config, words):
    assert words in refusal(save(tmp_path / "source", llama_tensors() | changes, config))


def test_a_scale_without_a_config_is_refused(refusal, tmp_path):
    source = save(tmp_path / "source", llama_tensors() | {f"{DOWN}_scale": bell(1, 1)})
    assert f"already has a tensor {DOWN}_scale" in refusal(source)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        (["--ignore", "model.layers.7.mlp.up_proj"], "matches no module"),
        (["--ignore", "re:.*nowhere"], "matches no module"),
        (["--ignore", "re:("], "is not a regular expression"),
        (["--ignore", "re:.*"], "Nothing would be quantized"),
        (["--block-size", 0, 128], "not a positive whole number"),
        (["--max-shard-size", "lots"], "not a size"),
        (["--max-shard-size", "0"], "must be a positive"),
        (["--manifest", "x"], "goes with --verify"),
    ],
)
def test_bad_options_are_refused(refusal, tmp_path, options, words):
    assert words in refusal(save(tmp_path / "source", llama_tensors()), *options)


def test_when_nothing_fits_the_block_size_that_would_is_named(refusal, tmp_path):
    source = save(tmp_path / "source", llama_tensors(width=192))
    assert "--block-size 64 64 would fit" in refusal(source)
    group = quantization_config(quantize(source, tmp_path / "copy", "--block-size", 96, 64))["config_groups"]["group_0"]
    assert (group["weights"]["block_structure"], group["input_activations"]["group_size"]) == ([96, 64], 64)


def test_files_are_carried_over_except_those_that_do_not_belong(tmp_path):
    source = save(tmp_path / "source", llama_tensors(), shards=2)
    carried = ["tokenizer.json", "notes é.txt", "head.safetensors", "training_args.bin", "LICENSE"]
    left = [".gitattributes", "README.md", "pytorch_model.bin", "pytorch_model.bin.index.json", "x.gguf", "recipe.yaml"]
    for name in [*carried, *left, "MANIFEST.json"]:
        (source / name).write_text(f"this is {name}")
    (source / "empty").touch()
    (source / "onnx").mkdir()
    copy = quantize(source, tmp_path / "copy")
    written = {"config.json", INDEX, "model.safetensors", "recipe.yaml", "QUANTIZATION.md", "MANIFEST.json"}
    written.add("README.md")
    assert {path.name for path in copy.iterdir()} == {*written, *carried, "empty"}
    assert {name for name, _ in hashes_of(source).items() & hashes_of(copy).items()} == {*carried, "empty"}


def test_a_lone_shard_beside_an_index_that_does_not_name_it_is_refused(refusal, tmp_path):
    source = save(tmp_path / "source", llama_tensors(), shards=2)
    save_file({"x": bell(1)}, source / "model.safetensors")
    assert "is not in the index" in refusal(source)


def test_a_folder_of_links_works(tiny_clef, tiny_copy, tmp_path):
    (tmp_path / "snapshot").mkdir()
    for path in tiny_clef.iterdir():
        (tmp_path / "snapshot" / path.name).symlink_to(path)
    copy = quantize(tmp_path / "snapshot", tmp_path / "copy", "--max-shard-size", "8MB")
    assert hashes_of(copy) == hashes_of(tiny_copy)
    assert not any(path.is_symlink() for path in copy.iterdir())


@pytest.mark.parametrize("name", ["model.safetensors", "tokenizer.json"])
def test_a_git_lfs_pointer_is_named_with_its_cure(refusal, tmp_path, name):
    source = save(tmp_path / "source", llama_tensors())
    (source / name).write_text("version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 5\n")
    assert f"{name}: a git-lfs pointer, not the file; run `git lfs install && git lfs pull`" in refusal(source)


@pytest.mark.parametrize("size", [0, 100, 100_000])
def test_a_cut_off_download_is_named_with_its_cure(refusal, tmp_path, size):
    source = save(tmp_path / "source", llama_tensors())
    os.truncate(source / "model.safetensors", size)
    message = refusal(source)
    assert "model.safetensors is cut off" in message
    assert "hf download" in message


@pytest.mark.parametrize("shard", ["../outside.safetensors", "ABSOLUTE", "a/b.safetensors", "..", "", "a\0b", "a\\b"])
def test_an_index_cannot_leave_its_folder(refusal, tmp_path, shard):
    source = save(tmp_path / "source", llama_tensors(), shards=2)
    save_file({"x": bell(1)}, tmp_path / "outside.safetensors")
    shard = shard.replace("ABSOLUTE", str(tmp_path / "outside.safetensors"))
    edit_json(source / INDEX, weight_map=read(source / INDEX)["weight_map"] | {"x": shard})
    assert "not a plain file name inside the folder" in refusal(source)


def test_an_index_that_disagrees_with_its_shards_is_refused(refusal, tmp_path):
    source = save(tmp_path / "source", llama_tensors(), shards=2)
    weight_map = read(source / INDEX)["weight_map"]
    edit_json(source / INDEX, weight_map=weight_map | {"ghost": "part-0.safetensors"})
    assert "names ghost, which no shard holds" in refusal(source)
    edit_json(source / INDEX, weight_map=weight_map)
    shutil.copy(source / "part-0.safetensors", source / "part-1.safetensors")
    assert "is in both part-0.safetensors and part-1.safetensors" in refusal(source)
    (source / "part-1.safetensors").unlink()
    assert "lacks part-1.safetensors" in refusal(source)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-be"])
def test_json_reads_the_same_however_it_was_saved(tmp_path, encoding):
    source = save(tmp_path / "source", llama_tensors(), {"name": "Modèle"}, shards=2)
    plain = manifest_of(quantize(source, tmp_path / "plain"))["files"]
    for path in source.glob("*.json"):
        path.write_bytes(json.dumps(read(path), indent=4, ensure_ascii=False).replace("\n", "\r\n").encode(encoding))
    assert manifest_of(quantize(source, tmp_path / "copy"))["files"] == plain


@pytest.mark.parametrize(("umask", "mode"), [(0o022, 0o644), (0o077, 0o600), (0o002, 0o664)])
def test_modes_follow_the_umask(tmp_path, umask, mode):
    source = save(tmp_path / "source", llama_tensors())
    before = os.umask(umask)
    try:
        copy = quantize(source, tmp_path / "copy")
    finally:
        os.umask(before)
    assert {path.stat().st_mode & 0o777 for path in copy.iterdir()} == {mode}


def test_a_row_of_blocks_too_large_to_hold_gives_the_same_bytes(tiny_clef, tiny_copy, tmp_path, monkeypatch):
    monkeypatch.setattr(blocks, "MAX_STRIP_VALUES", 256 * 50)
    copy = quantize(tiny_clef, tmp_path / "copy", "--max-shard-size", "8MB")
    assert manifest_of(copy)["files"] == manifest_of(tiny_copy)["files"]


def test_a_dry_run_reads_only_headers_and_writes_nothing(cli, tmp_path):
    tensors = llama_tensors() | {f"{LAYER}.self_attn.v_proj.weight": bell(32, 128)}
    tensors[DOWN][0, 0] = float("nan")
    result = cli("--src", save(tmp_path / "source", tensors), "--dst", tmp_path / "copy", "--unverified", "--dry-run")
    result.expect(0)
    for words in (
        "4 weights become FP8",
        "1 skipped: does not fit 128×128",
        "2 skipped: fused",
        "Output: ",
        "Free disk: ",
    ):
        assert words in result.out
    assert not (tmp_path / "copy").exists()


def test_the_notice_says_how_to_load_a_clef_copy(own_clef, tiny_copy, tmp_path):
    (own_clef / "joint_schema_model.py").touch()
    notice = (quantize(own_clef, tmp_path / "copy") / "QUANTIZATION.md").read_text()
    assert "quantization_config=CompressedTensorsConfig(run_compressed=False)" in notice
    assert "load_release_model" not in (tiny_copy / "QUANTIZATION.md").read_text()
