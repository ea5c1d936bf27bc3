"""The manifests in released/ still reproduce, whatever the CPU target, threads, locale, umask, hash seed and path."""

import shutil

from checkpoints import edit_json, read

from tools import portability


def test_released_manifests_reproduce_under_every_setting(capfd):
    assert portability.main([]) == 0, capfd.readouterr()


def test_a_difference_would_be_seen(tmp_path, monkeypatch):
    portability.write_sources(tmp_path)
    (tmp_path / "manifests").mkdir()
    for name in ("bf16.recipe.json", "bf16.int8.json"):
        path = shutil.copy(portability.MANIFESTS / name, tmp_path / "manifests" / name)
    edit_json(path, files=read(path)["files"] | {"config.json": "0" * 64})
    monkeypatch.setattr(portability, "MANIFESTS", tmp_path / "manifests")
    assert portability.reproduce_all(tmp_path, tmp_path / "work", 2) == ["bf16.int8"]
