import os
import shutil
import signal

import huggingface_hub.constants
import pytest
from checkpoints import quantize, run_cli
from hub_server import serve_hub
from hypothesis import settings

import convert_weights
from clef_fp8 import quantizer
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
        monkeypatch.setattr("clef_fp8.engine.hub.RETRY_PAUSES", (0,) * 6)
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_DOWNLOAD_TIMEOUT", 0.5)
        yield server
