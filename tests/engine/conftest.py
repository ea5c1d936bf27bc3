import pytest
from checkpoints import INDEX, bell, git_blob_hash, llama_tensors, save, sha256
from safetensors.torch import save_file

from clef_fp8.formats import recipe
from clef_fp8.models.clef import CLEF_FLASH_EXTRAS, CLEF_FLASH_FILES


@pytest.fixture
def release(tmp_path, monkeypatch):
    """A small folder with the file names of Clef-Flash, pinned in its place."""
    folder = save(tmp_path / "release", llama_tensors(), shards=4)
    index = (folder / INDEX).read_text()
    for number in range(4):
        name = f"model-0000{number + 1}-of-00004.safetensors"
        (folder / f"part-{number}.safetensors").rename(folder / name)
        index = index.replace(f"part-{number}.safetensors", name)
    (folder / INDEX).write_text(index)
    save_file({"head": bell(8)}, folder / "joint_head.safetensors")
    for name in [*CLEF_FLASH_FILES, *CLEF_FLASH_EXTRAS, "README.md", "banner.png"]:
        if not (folder / name).exists():
            (folder / name).write_text(f"this is {name}")
    for name, (_, digest) in CLEF_FLASH_FILES.items():
        digest = sha256(folder / name) if len(digest) == 64 else git_blob_hash(folder / name)
        monkeypatch.setitem(CLEF_FLASH_FILES, name, ((folder / name).stat().st_size, digest))
    for name in CLEF_FLASH_EXTRAS:
        monkeypatch.setitem(CLEF_FLASH_EXTRAS, name, git_blob_hash(folder / name))
    monkeypatch.setattr(recipe, "CLEF_FLASH_FP8_WEIGHTS", 7)
    return folder


@pytest.fixture
def published(hub, tmp_path):
    folder = save(tmp_path / "published", llama_tensors(), shards=2)
    for name in ("tokenizer.json", "README.md", ".gitattributes", "pytorch_model.bin"):
        (folder / name).write_text(f"this is {name}")
    hub.publish("org/model", folder)
    return folder
