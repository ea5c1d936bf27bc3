"""convert-weights --calibration: the file's checks, the budget, and proofs."""

import itertools
import re
import shutil

import numpy as np
import pytest
import torch
from checkpoints import (
    convert,
    edit_json,
    flip_byte,
    hashes_of,
    llama_tensors,
    load,
    manifest_of,
    mend_manifest,
    quantization_config,
    read,
    save,
    sha256,
)

import clef_fp8
from clef_fp8.base.jsonfile import encode_json
from clef_fp8.make.decide.budget import Choice, spend
from tools.standin_calibration import list_widths, make_up, write_calibration

FILE, DOWN = "quantization.calibration", "model.layers.0.mlp.down_proj"
W4A16 = "--scheme", "W4A16"
MIX = *W4A16, "--max-size", "200KB"


@pytest.fixture
def source(tmp_path):
    return save(tmp_path / "source", llama_tensors(layers=2), shards=3)


@pytest.fixture
def file(source, tmp_path):
    return write_calibration(tmp_path / "my.calibration", source)


@pytest.fixture
def run(converter, source, file, tmp_path):
    return lambda *flags: converter("--src", source, "--dst", tmp_path / "copy", "--calibration", file, *flags)


@pytest.mark.parametrize("flags", [W4A16, MIX, ("--scheme", "NVFP4", "--max-size", "200KB"), ("--scheme", "FP8")])
def test_a_copy_holds_all_that_a_proof_needs(converter, run, source, file, tmp_path, flags):
    run(*flags).expect(0)
    copy = tmp_path / "copy"
    assert manifest_of(copy)["options"]["calibration"] == manifest_of(copy)["files"][FILE] == sha256(file)
    run(*flags, "--resume").expect(0, out="was finished already")
    file.unlink()
    for command in ("--verify", "--reproduce"):
        result = converter(command, copy, "--src", source).expect(0, "Nothing proves that", out="but see the warnings")
        assert "warning: This version" not in result.err
    assert FILE not in hashes_of(convert(copy, tmp_path / "back", "--scheme", "bf16"))


def test_parts_and_a_stream_from_the_hub_give_the_same_copy(converter, run, source, file, hub, tmp_path):
    flags = "--scheme", "NVFP4", "--max-size", "200KB"
    for part in ("1/2", "0/2"):
        run(*flags, "--part", part).expect(0)
    run(*flags, "--merge").expect(0)
    hub.publish("org/model", source)
    whole = convert("org/model", tmp_path / "whole", "--calibration", file, *flags, "--keep-shards", "--no-cache")
    assert manifest_of(tmp_path / "copy")["files"] == manifest_of(whole)["files"]


def test_the_order_of_a_mixs_groups_is_proven(converter, run, source, tmp_path):
    run(*MIX).expect(0, out="reads every layer of a mix by one")
    copy = tmp_path / "copy"
    config = read(copy / "config.json")
    groups = config["quantization_config"]["config_groups"]
    for order, status in ((list, 0), (reversed, 1)):
        config["quantization_config"]["config_groups"] = dict(order(groups.items()))
        (copy / "config.json").write_bytes(encode_json(config))
        mend_manifest(copy)
        converter("--verify", copy, "--src", source).expect(status)


def test_another_calibration_in_the_copy_fails_a_proof(converter, run, source, tmp_path):
    run(*W4A16).expect(0)
    copy = tmp_path / "copy"
    write_calibration(copy / FILE, source, make_up(list_widths(source), seed=1))
    mend_manifest(copy)
    converter("--verify", copy, "--src", source).expect(1, "is not the calibration file that")
    edit_json(copy / "MANIFEST.json", options=manifest_of(copy)["options"] | {"calibration": sha256(copy / FILE)})
    converter("--verify", copy, "--src", source).expect(1, out="other values")
    alone = shutil.copy(copy / "MANIFEST.json", tmp_path)
    converter("--reproduce", alone, "--src", source).expect(2, "Put the copy's calibration file there")


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda record: record["schemes"].update({"model.layers.0.self_attn.q_proj.weight": "MXFP4"}), "cannot be had"),
        (lambda record: record.update(aliases={"W8A16": ["re:.*"]}), "may cover other layers"),
        (lambda record: record.update(aliases={"W8A16": ["Linear"]}), "may cover other layers"),
        (lambda record: record.update(aliases={"W8A16": ["model.layers.0.self_attn"]}), "may cover other layers"),
        (lambda record: record.update(aliases={"W8A16": ["model.layers.0.mlp.gate_up_proj"]}), "may cover other"),
        (lambda record: record.update(aliases={"W8A16": [f"x.{DOWN}"], "W4A16": [f"x.{DOWN}"]}), "may cover other"),
    ],
)
def test_a_forged_mix_is_refused(converter, run, source, tmp_path, change, words):
    run(*MIX).expect(0)
    record = manifest_of(tmp_path / "copy")["decisions"]
    change(record)
    edit_json(tmp_path / "copy" / "MANIFEST.json", decisions=record)
    converter("--verify", tmp_path / "copy", "--src", source).expect(1, words)


def test_a_file_of_another_model_is_refused(converter, run, source, file, hub, tmp_path):
    flip_byte(source / "part-1.safetensors")
    run(*W4A16).expect(2, "is of another model")
    assert not (tmp_path / "copy" / "config.json").exists()
    hub.publish("org/model", source)
    converter("--src", "org/model", "--calibration", file, *W4A16, "--dry-run").expect(2, "is of another model")


def test_a_damaged_file_is_refused(run, source, file):
    flip_byte(file, -2000)
    run(*W4A16).expect(2, f"{file} is damaged")
    file.write_bytes(file.read_bytes()[:-10])
    run(*W4A16).expect(2, f"{file} is no calibration file")
    for kind, value in (("rms", np.nan), ("absmax", np.inf), ("sensitivity", -1)):
        tensors = make_up(list_widths(source))
        tensors[f"{DOWN}.{kind}"][0] = value
        write_calibration(file, source, tensors)
        run(*W4A16).expect(2, f"In {file}, {DOWN}.{kind} holds NaN")


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--scheme int8", "--calibration goes with --scheme W4A16"),
        ("--scheme FP8_BLOCK", "--calibration goes with"),
        ("", "--calibration goes with"),
        ("--scheme NVFP4A16 --search-scales", "searches the scales itself"),
        ("--scheme W4A16 --upgrade-to int8", "--upgrade-to goes with --max-size"),
        ("--scheme W4A16 --max-size 1MB --upgrade-to MXFP4", "takes one of W8A16"),
        ("--scheme W4A16 --max-size 1GB", "fits --max-size as it is"),
    ],
)
def test_what_makes_no_sense_is_refused(run, flags, words):
    run(*flags.split()).expect(2, words)


def test_a_size_that_cannot_be_reached_is_refused_with_one_that_can(run, tmp_path):
    least = re.search(r"The smallest is --max-size (\d+)KB", run(*W4A16, "--max-size", "50KB").expect(2).err)[1]
    run(*W4A16, "--max-size", f"{least}KB").expect(0)
    assert 0.97 < (tmp_path / "copy" / "model.safetensors").stat().st_size / (1000 * int(least)) <= 1


@pytest.mark.parametrize("size", [150_000, 200_000, 300_000, 440_000])
def test_the_weight_files_fit_and_fused_layers_share_a_scheme(source, file, tmp_path, size):
    options = {"scheme": "W4A16", "calibration": file, "max_size": size, "max_shard_size": 50_000}
    copy = clef_fp8.convert(source, tmp_path / "copy", **options).path
    assert size - 20_000 < sum(path.stat().st_size for path in copy.glob("*.safetensors")) <= size
    tensors = load(copy)
    for layer in "01":
        packed = (tensors.get(f"model.layers.{layer}.self_attn.{x}_proj.weight_packed") for x in "qkv")
        assert len({None if each is None else each.shape for each in packed}) == 1


def test_the_bytes_go_to_the_most_sensitive_layer_and_a_dry_run_says_so(run, source, file, tmp_path):
    tensors = make_up(list_widths(source))
    tensors[f"{DOWN}.sensitivity"] *= 1000
    write_calibration(file, source, tensors)
    flags = *W4A16, "--max-size", "145KB", "--upgrade-to", "int8"
    said = run(*flags, "--dry-run").expect(0).out
    assert "these get int8: mlp.down_proj in layer 0." in said
    assert "runs only where both W4A16 and int8 do: on an AMD MI210" in said
    run(*flags).expect(0)
    assert quantization_config(tmp_path / "copy")["config_groups"]["group_1"]["targets"] == [DOWN]
    assert load(tmp_path / "copy")[f"{DOWN}.weight"].dtype == torch.int8


def test_the_budget_is_spent_nearly_as_well_as_by_trying_everything():
    random = np.random.default_rng(0)
    for _ in range(20):
        sizes, harms = random.integers(1, 4, 6).tolist(), random.lognormal(size=6).tolist()
        choices = {
            str(n): [Choice(size, harm, "4"), Choice(2 * size, harm / 9, "8"), Choice(4 * size, 0, None)]
            for n, (size, harm) in enumerate(zip(sizes, harms, strict=True))
        }
        room = int(sum(sizes) * random.uniform(1, 3))
        fitting = (each for each in itertools.product(*choices.values()) if sum(c.size for c in each) <= room)
        best, chosen = min(sum(c.harm for c in each) for each in fitting), spend(choices, room).values()
        assert sum(each.size for each in chosen) <= room
        assert sum(each.harm for each in chosen) <= best + 0.1 * sum(harms)


def test_a_weight_that_the_text_missed_is_rounded_as_without_it(run, source, file, tmp_path):
    write_calibration(
        file, source, {name: each for name, each in make_up(list_widths(source)).items() if DOWN not in name}
    )
    run(*W4A16).expect(0, out=f"hardly reached 1 weights, which are rounded to nearest: {DOWN}")
    plain, copy = load(convert(source, tmp_path / "plain", *W4A16)), load(tmp_path / "copy")
    same = [name for name in plain if name.endswith("_packed") and torch.equal(plain[name], copy[name])]
    assert same == [f"{DOWN}.weight_packed"]
    assert "the calibration text did not reach it" in clef_fp8.plan(source, scheme="FP8", calibration=file).kept
