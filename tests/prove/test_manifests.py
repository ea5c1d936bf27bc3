"""--verify, --reproduce and --diff, with our manifests and the original recipe's."""

import json
import shutil
import tempfile

import pytest
from checkpoints import (
    INDEX,
    ROOT,
    bell,
    edit_json,
    flip_byte,
    hashes_of,
    llama_tensors,
    load,
    manifest_of,
    mend_manifest,
    quantize,
    read,
    save,
    sha256,
)
from safetensors.torch import save_file

from clef_fp8.checkpoint.clef import CLEF_FLASH
from clef_fp8.formats.compressed_tensors import REFERENCE_VERSIONS

ORIGINAL_KEYS = [
    "source", "script_sha256", "versions", "recipe", "fp8_weights", "relative_error_mean", "relative_error_max", "files"
]  # fmt: skip
UNLISTED = ("MANIFEST.json", "README.md")
UP = "model.layers.0.mlp.up_proj.weight"


@pytest.fixture
def source(tmp_path):
    folder = save(tmp_path / "source", llama_tensors(layers=2), shards=2)
    (folder / "tokenizer.json").write_text("{}")
    return folder


@pytest.fixture
def copy(source, tmp_path):
    return quantize(source, tmp_path / "copy")


def test_the_manifest_lists_every_file_and_no_detail_of_the_machine(source, copy, tmp_path):
    manifest = manifest_of(copy)
    assert manifest.keys() > set(ORIGINAL_KEYS)
    assert list(manifest["files"].items()) == sorted((n, h) for n, h in hashes_of(copy).items() if n not in UNLISTED)
    assert {name: entry["sha256"] for name, entry in manifest["inputs"].items()} == hashes_of(source)
    assert manifest["scripts"]["clef_fp8/kernels/scalars.py"] == sha256(ROOT / "clef_fp8/kernels/scalars.py")
    assert "quantize_fp8.py" not in manifest["scripts"]
    assert "torch" not in manifest["versions"]
    elsewhere = shutil.copytree(source, tmp_path / "else where")
    assert hashes_of(quantize(elsewhere, tmp_path / "again", "--threads", 5)) == hashes_of(copy)


def test_the_top_level_manifest_names_todays_script():
    assert read(ROOT / "MANIFEST.json")["script_sha256"] == sha256(ROOT / "quantize_fp8.py"), "run `make manifest`"


def test_one_flipped_byte_in_any_output_is_caught(cli, copy):
    cli("--verify", copy).expect(0)
    for name in manifest_of(copy)["files"]:
        for offset in (0, -1):
            flip_byte(copy / name, offset)
            result = cli("--verify", copy)
            assert result.expect(1, out=f"DIFFERS  {name}\n").out.count("DIFFERS") == 1
            flip_byte(copy / name, offset)


def test_verify_minds_missing_and_extra_files_but_not_a_model_card(cli, copy):
    for name in ("README.md", ".gitattributes"):
        (copy / name).touch()
    cli("--verify", copy).expect(0)
    (copy / "tokenizer.json").rename(copy / "adapter_config.json")
    result = cli("--verify", copy)
    result.expect(1)
    assert "MISSING  tokenizer.json" in result.out
    assert "EXTRA    adapter_config.json" in result.out


def test_with_the_source_verify_names_tensors_even_under_a_forged_manifest(cli, source, copy):
    cli("--verify", copy, "--src", source).expect(0)
    tensors = load(copy)
    tensors[f"{UP}_scale"] *= 2
    tensors["model.norm.weight"] = tensors["model.norm.weight"].float()
    tensors["stray"] = bell(1)
    save_file(tensors, copy / "forged", {"format": "pt"})
    (copy / "forged").replace(copy / "model.safetensors")
    flip_byte(copy / "tokenizer.json")
    edit_json(copy / "config.json", rope_theta=1)
    mend_manifest(copy)
    cli("--verify", copy).expect(0)

    result = cli("--verify", copy, "--src", source)
    named = {line.split()[1].rstrip(":") for line in result.out.splitlines() if line.startswith("DIFFERS")}
    result.expect(1)
    assert named == {f"{UP}_scale", "model.norm.weight", "stray", "model.safetensors", "tokenizer.json", "config.json"}


def test_with_the_source_verify_sees_a_layer_wrongly_listed_as_kept(cli, source, copy):
    config = read(copy / "config.json")
    config["quantization_config"]["ignore"].append(UP.removesuffix(".weight"))
    (copy / "config.json").write_text(json.dumps(config))
    mend_manifest(copy)
    cli("--verify", copy, "--src", source).expect(1)


@pytest.mark.parametrize("name", ["model.safetensors", "config.json", INDEX])
def test_with_the_source_an_unreadable_copy_is_a_difference(cli, source, copy, name):
    flip_byte(copy / name, 0)
    cli("--verify", copy, "--src", source).expect(1)
    (copy / name).unlink()
    cli("--verify", copy, "--src", source).expect(1)


def test_reproduce_repeats_every_option_in_a_temporary_folder(cli, source, tmp_path, monkeypatch):
    options = ("--block-size", 64, 32, "--max-shard-size", "50KB", "--ignore", r"re:.*layers\.1\.")
    copy = quantize(source, tmp_path / "copy", *options)
    (tmp_path / "temporary").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "temporary"))
    result = cli("--reproduce", copy / "MANIFEST.json", "--src", source)
    assert result.expect(0).out.count("same  ") == len(manifest_of(copy)["files"])
    assert not any((tmp_path / "temporary").iterdir())


def test_reproduce_fails_on_another_result_or_another_source(cli, source, copy, tmp_path):
    edit_json(copy / "MANIFEST.json", files=manifest_of(copy)["files"] | {"model.safetensors": "0" * 64})
    result = cli("--reproduce", copy / "MANIFEST.json", "--src", source, "--dst", tmp_path / "again")
    result.expect(1, out="DIFFERS  model.safetensors")
    flip_byte(source / "part-0.safetensors")
    cli("--reproduce", tmp_path / "again", "--src", source).expect(1, err="part-0.safetensors: changed")


def test_a_command_says_what_it_lacks(cli, source, copy):
    assert "it needs --src" in cli("--verify", copy, "--expect", copy).err
    assert "Give its folder with --src" in cli("--reproduce", copy).err
    assert "the manifest decides the options" in cli("--reproduce", copy, "--src", source, "--block-size", 8, 8).err


def test_the_original_recipes_manifest_is_accepted_everywhere(cli, source, copy, tmp_path):
    original = {key: manifest_of(copy)[key] for key in ORIGINAL_KEYS}
    original |= {"script_sha256": "1" * 64, "versions": REFERENCE_VERSIONS, "relative_error_max": float("nan")}
    (copy / "QUANTIZATION.md").write_text("Other words.")
    original["files"]["QUANTIZATION.md"] = sha256(copy / "QUANTIZATION.md")
    path = tmp_path / "original.json"
    path.write_text(json.dumps(original))
    cli("--verify", copy, "--manifest", path, "--src", source).expect(0)
    for result in (cli("--diff", path, copy / "MANIFEST.json"), cli("--reproduce", path, "--src", source)):
        notes = [line.split()[1].rstrip(":") for line in result.out.splitlines() if line.startswith("note")]
        result.expect(0)
        assert notes == ["QUANTIZATION.md", "script_sha256", "versions", "relative_error_max"]


@pytest.mark.parametrize("name", [CLEF_FLASH, dict(zip(("repo", "revision"), CLEF_FLASH.split("@"), strict=True))])
def test_an_original_manifest_of_clef_flash_holds_the_source_to_the_pins(cli, source, copy, name):
    original = {key: manifest_of(copy)[key] for key in ORIGINAL_KEYS} | {"source": name}
    (copy / "MANIFEST.json").write_text(json.dumps(original))
    cli("--reproduce", copy, "--src", source).expect(1, err=f"is not {CLEF_FLASH}")


def test_diff_gives_a_line_a_file(cli, source, copy, tmp_path):
    other = quantize(source, tmp_path / "other", "--ignore", UP.removesuffix(".weight"))
    result = cli("--diff", copy / "MANIFEST.json", other / "MANIFEST.json")
    result.expect(1)
    assert "DIFFERS  model.safetensors\n" in result.out
    assert "same     tokenizer.json\n" in result.out


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"files": {}}, "lists no `files`"),
        ({"files": {"a": "xyz"}}, "no valid SHA-256"),
        ({"files": {"../a": "0" * 64}}, "not a plain file name"),
        ({"inputs": {"/a": {"size": 1, "sha256": "0" * 64}}}, "not a plain file name"),
        ({"format_version": 4}, "format version 4"),
        ({"rules": 99}, "not 99. Update it"),
        ({"options": {"scheme": "int8"}}, "takes no other scheme"),
        ({"options": {"novel": 1}}, "does not know: novel"),
        ({"options": {"block_size": [0, 1]}}, "two positive whole numbers"),
        ({"script": "convert_weights.py"}, "made by convert_weights.py"),
        ({"engine": "novel"}, "no --engine 'novel'"),
    ],
)
def test_a_bad_manifest_is_refused(cli, source, copy, changes, words):
    edit_json(copy / "MANIFEST.json", **changes)
    cli("--reproduce", copy, "--src", source).expect(2, err=words)
