import os
import shutil
import signal
import time
from types import SimpleNamespace

import huggingface_hub.constants
import pytest
from checkpoints import INDEX, bell, git_blob_hash, llama_tensors, quantize, run_cli, save, sha256
from hub_server import serve_hub
from hypothesis import settings
from safetensors.torch import save_file

import convert_weights
from clef_fp8.checkpoint.clef import CLEF_FLASH_EXTRAS, CLEF_FLASH_FILES
from clef_fp8.cli import quantize_fp8 as quantizer
from clef_fp8.make.decide import recipe
from tools.make_standin import make_standin

os.environ["CLEF_TRACEBACK"] = "1"  # an unforeseen error must fail a test, and not pass for a refusal
signal.signal(signal.SIGINT, signal.default_int_handler)  # a job in the background starts with it ignored
settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture
def cli(capsys):
    return lambda *arguments: run_cli(quantizer.main, arguments, capsys)


@pytest.fixture
def converter(capsys):
    return lambda *arguments: run_cli(convert_weights.main, arguments, capsys)


@pytest.fixture(scope="session")
def tiny_clef(tmp_path_factory):
    """Shared by many tests: none may change it."""
    folder = tmp_path_factory.mktemp("tiny") / "clef"
    make_standin(folder, "tiny", max_shard_size=10_000_000)
    return folder


@pytest.fixture(scope="session")
def tiny_copy(tiny_clef):
    return quantize(tiny_clef, tiny_clef.with_name("clef-fp8"), "--max-shard-size", "8MB")


@pytest.fixture
def own_clef(tiny_clef, tmp_path):
    return shutil.copytree(tiny_clef, tmp_path / "clef")


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with serve_hub() as server:
        monkeypatch.setattr(huggingface_hub.constants, "ENDPOINT", server.url)
        template = server.url + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(huggingface_hub.constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "hub-cache"))
        for module in ("clef_fp8.checkpoint.hub.model", "huggingface_hub.utils._http"):
            monkeypatch.setattr(f"{module}.time", SimpleNamespace(sleep=server.pass_time, time=time.time))
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_DOWNLOAD_TIMEOUT", 0.5)
        yield server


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
