"""The manifests in released/ still reproduce, whatever the CPU target, threads, locale, umask, hash seed and path."""

import shutil

import pytest
from checkpoints import edit_json, manifest_of, read, run_script

from tools import portability


@pytest.mark.parametrize("setting", portability.QUICK_SETTINGS, ids=lambda setting: setting.name)
def test_released_manifests_reproduce(setting, tmp_path, capfd):
    portability.write_sources(tmp_path)
    assert portability.check(setting, tmp_path), capfd.readouterr()


@pytest.mark.parametrize("name", sorted(path.name for path in portability.MANIFESTS.glob("*.recipe*.json")))
def test_the_recipes_manifests_reproduce_through_the_lone_script(tmp_path, name):
    portability.write_sources(tmp_path)
    path, source, copy = portability.MANIFESTS / name, tmp_path / name.partition(".")[0], tmp_path / "copy"
    run_script("quantize_fp8.py", "--reproduce", path, "--src", source, "--dst", copy).expect(0)
    assert manifest_of(copy)["files"] == read(path)["files"]
    run_script("quantize_fp8.py", "--verify", copy, "--manifest", path, "--src", source).expect(0)


def test_a_difference_would_be_seen(tmp_path, monkeypatch):
    portability.write_sources(tmp_path)
    (tmp_path / "manifests").mkdir()
    for name in ("bf16.recipe.json", "bf16.int8.json"):
        path = shutil.copy(portability.MANIFESTS / name, tmp_path / "manifests" / name)
    edit_json(path, files=read(path)["files"] | {"config.json": "0" * 64})
    monkeypatch.setattr(portability, "MANIFESTS", tmp_path / "manifests")
    assert portability.reproduce_all(tmp_path, tmp_path / "work", 2) == ["manifests.bf16.int8"]
