"""Holding a source to its hashes: the pinned release, the Hub, a manifest."""

import shutil

import huggingface_hub.constants
import pytest
from checkpoints import bell, flip_byte, git_blob_hash, llama_tensors, manifest_of, quantize, save, sha256
from hub_server import COMMIT, serve_hub
from safetensors.torch import save_file

import quantize_fp8 as engine


@pytest.fixture
def release(tmp_path, monkeypatch):
    """A small folder with the file names of Clef-Flash, pinned in its place."""
    folder = save(tmp_path / "release", llama_tensors(), shards=4)
    index = (folder / engine.INDEX).read_text()
    for number in range(4):
        name = f"model-0000{number + 1}-of-00004.safetensors"
        (folder / f"part-{number}.safetensors").rename(folder / name)
        index = index.replace(f"part-{number}.safetensors", name)
    (folder / engine.INDEX).write_text(index)
    save_file({"head": bell(8)}, folder / "joint_head.safetensors")
    for name in [*engine.CLEF_FLASH_PINS, *engine.CLEF_FLASH_EXTRAS, "README.md", "banner.png"]:
        if not (folder / name).exists():
            (folder / name).write_text(f"this is {name}")
    for table in (engine.CLEF_FLASH_PINS, engine.CLEF_FLASH_EXTRAS):
        for name, pin in table.items():
            digest = sha256(folder / name) if len(pin.digest) == 64 else git_blob_hash(folder / name)
            monkeypatch.setitem(table, name, engine.Pin(pin.size and (folder / name).stat().st_size, digest))
    monkeypatch.setattr(engine, "CLEF_FLASH_FP8_WEIGHTS", 7)
    return folder


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with serve_hub() as server:
        monkeypatch.setattr(huggingface_hub.constants, "ENDPOINT", server.url)
        template = server.url + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(huggingface_hub.constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "hub-cache"))
        yield server


@pytest.fixture
def published(hub, tmp_path):
    folder = save(tmp_path / "published", llama_tensors(), shards=2)
    for name in ("tokenizer.json", "README.md", ".gitattributes", "pytorch_model.bin"):
        (folder / name).write_text(f"this is {name}")
    hub.publish("org/model", folder)
    return folder


def test_the_pinned_release_copies_exactly_the_recipes_nine_files(cli, release, tmp_path):
    result = cli("--src", release, "--dst", tmp_path / "copy")
    manifest = manifest_of(tmp_path / "copy")
    assert (result.status, manifest["source"], manifest["source_check"]) == (0, engine.CLEF_FLASH, "pinned")
    assert manifest["files"].keys() - {"model.safetensors", engine.INDEX, "config.json", "recipe.yaml"} == {
        "joint_head.safetensors", "joint_head_config.json", "joint_schema_model.py", "tokenizer.json", "LICENSE",
        "tokenizer_config.json", "processor_config.json", "chat_template.jinja", "generation_config.json",
        "QUANTIZATION.md",
    }  # fmt: skip
    assert all(entry["sha256"] == sha256(release / name) for name, entry in manifest["inputs"].items())
    assert len(manifest["inputs"]) == 15


@pytest.mark.parametrize("name", engine.CLEF_FLASH_PINS)
@pytest.mark.parametrize("offset", [0, 10, -1])
def test_one_flipped_byte_in_any_pinned_input_is_caught(cli, release, tmp_path, name, offset):
    flip_byte(release / name, offset)
    result = cli("--src", release, "--dst", tmp_path / "copy")
    assert result.status == 1
    assert result.err.count(": changed") == result.err.count(f"{name}: changed") == 1
    assert "--expect" in result.err
    assert "--unverified" in result.err
    assert not (tmp_path / "copy").exists()


def test_a_change_that_makes_a_nan_is_reported_as_a_change(cli, release, tmp_path):
    shard = release / "model-00001-of-00004.safetensors"
    data = shard.read_bytes()
    shard.write_bytes(data[:-2] + b"\xff\x7f")
    result = cli("--src", release, "--dst", tmp_path / "copy")
    assert (result.status, f"{shard.name}: changed" in result.err) == (1, True)


def test_every_problem_is_listed_before_any_work(cli, release, tmp_path):
    (release / "tokenizer.json").unlink()
    (release / "model-00002-of-00004.safetensors").write_bytes(b"short")
    flip_byte(release / "joint_schema_model.py")
    result = cli("--src", release, "--dst", tmp_path / "copy")
    assert (result.status, result.out) == (1, "")
    for words in ("tokenizer.json: missing", "00002-of-00004.safetensors: cut off", "joint_schema_model.py: changed"):
        assert words in result.err


def test_the_three_unpinned_files_only_warn(cli, release, tmp_path):
    flip_byte(release / "LICENSE")
    (release / "chat_template.jinja").unlink()
    result = cli("--src", release, "--dst", tmp_path / "copy")
    assert (result.status, "warning: LICENSE is not the version" in result.err) == (0, True)
    assert sha256(tmp_path / "copy" / "LICENSE") == sha256(release / "LICENSE")


def test_another_folder_is_refused_until_it_is_accepted_as_unverified(cli, tiny_clef, tiny_copy, tmp_path):
    assert cli("--src", tiny_clef, "--dst", tmp_path / "copy").status == 1
    assert (manifest_of(tiny_copy)["source"], manifest_of(tiny_copy)["source_check"]) == (None, "unverified")


def test_expect_takes_a_manifest(cli, own_clef, tiny_copy, tmp_path):
    expect = ("--src", own_clef, "--expect", tiny_copy / "MANIFEST.json", "--dst")
    (own_clef / "added.txt").touch()
    result = cli(*expect, tmp_path / "copy")
    assert (result.status, "no hash vouches for them: added.txt" in result.err) == (0, True)
    assert not (tmp_path / "copy" / "added.txt").exists()
    flip_byte(own_clef / "joint_head.safetensors")
    result = cli(*expect, tmp_path / "other")
    assert (result.status, "joint_head.safetensors: changed" in result.err) == (1, True)


def test_a_hub_source_and_its_folder_give_the_same_files(cli, hub, published, tmp_path):
    assert cli("--src", "org/model", "--dst", tmp_path / "a").status == 0
    assert hub.downloads == {"config.json", engine.INDEX, "part-0.safetensors", "part-1.safetensors", "tokenizer.json"}
    assert cli("--src", published, "--dst", tmp_path / "b", "--expect", f"org/model@{COMMIT}").status == 0
    quantize(published, tmp_path / "c")
    a, b, c = (manifest_of(tmp_path / name) for name in "abc")
    assert a == b
    assert (a["source"], a["files"], a["inputs"]) == (f"org/model@{COMMIT}", c["files"], c["inputs"])


@pytest.mark.parametrize("name", ["tokenizer.json", "part-1.safetensors"])
def test_a_damaged_hub_cache_is_caught(cli, published, tmp_path, name):
    snapshot = cli("--src", "org/model", "--download-only").out.strip()
    flip_byte(tmp_path / snapshot / name)
    result = cli("--src", "org/model", "--dst", tmp_path / "copy")
    assert (result.status, f"{name}: changed" in result.err) == (1, True)


def test_the_pinned_name_means_the_pinned_revision_and_hashes(cli, hub, release, tmp_path):
    hub.publish("Cloudflare/clef-flash", release, commit=engine.CLEF_FLASH.partition("@")[2])
    assert cli("--src", "Cloudflare/clef-flash", "--dst", tmp_path / "a").status == 0
    assert cli("--src", release, "--dst", tmp_path / "b").status == 0
    assert manifest_of(tmp_path / "a")["files"] == manifest_of(tmp_path / "b")["files"]
    assert "banner.png" not in hub.downloads

    # Even a Hub that vouches for other bytes is not believed.
    shutil.rmtree(tmp_path / "hub-cache")
    flip_byte(release / "joint_schema_model.py")
    assert cli("--src", "Cloudflare/clef-flash", "--dst", tmp_path / "c").status == 1


def test_a_dry_run_downloads_no_weights(cli, hub, published):
    result = cli("--src", "org/model", "--dry-run")
    assert (result.status, "7 weights become FP8" in result.out) == (0, True)
    assert hub.downloads == {"config.json", engine.INDEX}


def test_a_manifest_reproduces_from_the_hub(cli, published, tmp_path):
    cli("--src", "org/model@main", "--dst", tmp_path / "copy")
    shutil.rmtree(tmp_path / "hub-cache")
    assert cli("--reproduce", tmp_path / "copy" / "MANIFEST.json").status == 0


def test_a_source_that_is_nowhere_is_explained(cli, hub, tmp_path):
    result = cli("--src", "org/absent", "--dst", tmp_path / "copy")
    assert (result.status, "the Hugging Face Hub did not supply it" in result.err) == (2, True)
    result = cli("--src", tmp_path / "absent", "--dst", tmp_path / "copy")
    assert (result.status, "neither a folder nor a Hub model" in result.err) == (2, True)
