"""Holding a source to its hashes: the pinned release, the Hub, a manifest."""

import shutil

import pytest
from checkpoints import INDEX, flip_byte, manifest_of, quantize, sha256
from hub_server import COMMIT

from clef_fp8.checkpoint.clef import CLEF_FLASH, CLEF_FLASH_FILES


def test_the_pinned_release_copies_exactly_the_recipes_nine_files(cli, release, tmp_path):
    result = cli("--src", release, "--dst", tmp_path / "copy")
    manifest = manifest_of(tmp_path / "copy")
    result.expect(0)
    assert (manifest["source"], manifest["source_check"]) == (CLEF_FLASH, "pinned")
    assert manifest["files"].keys() - {"model.safetensors", INDEX, "config.json", "recipe.yaml"} == {
        "joint_head.safetensors", "joint_head_config.json", "joint_schema_model.py", "tokenizer.json", "LICENSE",
        "tokenizer_config.json", "processor_config.json", "chat_template.jinja", "generation_config.json",
        "QUANTIZATION.md",
    }  # fmt: skip
    assert all(entry["sha256"] == sha256(release / name) for name, entry in manifest["inputs"].items())
    assert len(manifest["inputs"]) == 15


@pytest.mark.parametrize("name", CLEF_FLASH_FILES)
@pytest.mark.parametrize("offset", [0, 10, -1])
def test_one_flipped_byte_in_any_pinned_input_is_caught(cli, release, tmp_path, name, offset):
    flip_byte(release / name, offset)
    result = cli("--src", release, "--dst", tmp_path / "copy")
    result.expect(1)
    assert result.err.count(": changed") == result.err.count(f"{name}: changed") == 1
    assert "--expect" in result.err
    assert "--unverified" in result.err
    assert not (tmp_path / "copy").exists()


def test_a_change_that_makes_a_nan_is_reported_as_a_change(cli, release, tmp_path):
    shard = release / "model-00001-of-00004.safetensors"
    data = shard.read_bytes()
    shard.write_bytes(data[:-2] + b"\xff\x7f")
    cli("--src", release, "--dst", tmp_path / "copy").expect(1, err=f"{shard.name}: changed")


def test_every_problem_is_listed_before_any_work(cli, release, tmp_path):
    (release / "tokenizer.json").unlink()
    (release / "model-00002-of-00004.safetensors").write_bytes(b"short")
    flip_byte(release / "joint_schema_model.py")
    result = cli("--src", release, "--dst", tmp_path / "copy")
    assert result.expect(1).out == ""
    for words in ("tokenizer.json: missing", "00002-of-00004.safetensors: cut off", "joint_schema_model.py: changed"):
        assert words in result.err


def test_the_three_unpinned_files_only_warn(cli, release, tmp_path):
    flip_byte(release / "LICENSE")
    (release / "chat_template.jinja").unlink()
    cli("--src", release, "--dst", tmp_path / "copy").expect(0, err="in the copy: LICENSE, chat_template.jinja")
    assert sha256(tmp_path / "copy" / "LICENSE") == sha256(release / "LICENSE")


def test_another_folder_is_refused_until_it_is_accepted_as_unverified(cli, tiny_clef, tiny_copy, tmp_path):
    cli("--src", tiny_clef, "--dst", tmp_path / "copy").expect(1)
    assert (manifest_of(tiny_copy)["source"], manifest_of(tiny_copy)["source_check"]) == (None, "unverified")


def test_expect_takes_a_manifest(cli, own_clef, tiny_copy, tmp_path):
    expect = ("--src", own_clef, "--expect", tiny_copy / "MANIFEST.json", "--dst")
    (own_clef / "added.txt").touch()
    result = cli(*expect, tmp_path / "copy")
    result.expect(0, err="no hash vouches for them: added.txt")
    assert not (tmp_path / "copy" / "added.txt").exists()
    flip_byte(own_clef / "joint_head.safetensors")
    cli(*expect, tmp_path / "other").expect(1, err="joint_head.safetensors: changed")


def test_a_hub_source_and_its_folder_give_the_same_files(cli, hub, published, tmp_path):
    cli("--src", "org/model", "--dst", tmp_path / "a").expect(0)
    assert hub.downloads == {path.name for path in published.iterdir()} - {".gitattributes", "pytorch_model.bin"}
    cli("--src", published, "--dst", tmp_path / "b", "--expect", f"org/model@{COMMIT}").expect(0)
    quantize(published, tmp_path / "c")
    a, b, c = (manifest_of(tmp_path / name) for name in "abc")
    assert a == b
    assert (a["source"], a["files"], a["inputs"]) == (f"org/model@{COMMIT}", c["files"], c["inputs"])


def test_a_hub_source_that_is_not_the_expected_one_is_not_blamed_on_itself(cli, hub, published, tmp_path):
    other = shutil.copytree(published, tmp_path / "other")
    (other / "config.json").write_text((other / "config.json").read_text() + " ")
    quantize(other, tmp_path / "copy")
    result = cli("--src", "org/model", "--dst", tmp_path / "again", "--expect", tmp_path / "copy")
    result.expect(1, err=f"org/model@{COMMIT} is not as expected")


def test_the_pinned_name_means_the_pinned_revision_and_hashes(cli, hub, release, tmp_path):
    hub.publish("Cloudflare/clef-flash", release, commit=CLEF_FLASH.partition("@")[2])
    cli("--src", "Cloudflare/clef-flash", "--dst", tmp_path / "a").expect(0)
    cli("--src", release, "--dst", tmp_path / "b").expect(0)
    assert manifest_of(tmp_path / "a")["files"] == manifest_of(tmp_path / "b")["files"]
    assert "banner.png" not in hub.downloads

    # Even a Hub that vouches for other bytes is not believed.
    shutil.rmtree(tmp_path / "hub-cache")
    flip_byte(release / "joint_schema_model.py")
    cli("--src", "Cloudflare/clef-flash", "--dst", tmp_path / "c").expect(1)


def test_a_dry_run_downloads_no_weights(cli, hub, published):
    cli("--src", "org/model", "--dry-run").expect(0, out="7 weights become FP8")
    assert hub.downloads == {"config.json", INDEX, "README.md"}


def test_a_manifest_reproduces_from_the_hub(cli, published, tmp_path):
    cli("--src", "org/model@main", "--dst", tmp_path / "copy")
    shutil.rmtree(tmp_path / "hub-cache")
    cli("--reproduce", tmp_path / "copy" / "MANIFEST.json").expect(0)


def test_a_source_that_is_nowhere_is_explained(cli, hub, tmp_path):
    result = cli("--src", "org/absent", "--dst", tmp_path / "copy")
    result.expect(2, err="the Hub did not supply it")
    cli("--src", tmp_path / "absent", "--dst", tmp_path / "copy").expect(2, err="neither a folder nor a Hub model")
