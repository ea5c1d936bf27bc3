"""The probe itself, on the miniature. With no GPU to ask, torch's answers about one are made up."""

import io
import json
import sys
from types import SimpleNamespace

import pytest
import torch
from chain_support import REQUEST
from PIL import Image
from serve_support import encode_image, link_files, replace_file

from clef_fp8.chain import probe
from clef_fp8.chain.compatibility import check_host
from clef_fp8.chain.host import Card, read_host
from tools.make_miniature import make_miniature


@pytest.fixture(scope="module")
def miniature(tmp_path_factory):
    folder = tmp_path_factory.mktemp("probe") / "miniature"
    make_miniature(folder)
    return folder


@pytest.fixture
def ask(capsys, monkeypatch):
    def run(*arguments, requests=None):
        lines = "".join(f"{name}\t{json.dumps(body)}\n" for name, body in (requests or {}).items())
        monkeypatch.setattr(sys, "stdin", SimpleNamespace(buffer=io.BytesIO(lines.encode())))
        status = probe.main(list(map(str, arguments)))
        return SimpleNamespace(status=status, **capsys.readouterr()._asdict())

    return run


@pytest.fixture
def probe_host(ask, tmp_path):
    def run(*options):
        answer = ask("host", tmp_path, *options)
        assert answer.status == 0, answer.err
        (tmp_path / "host").write_text(answer.out)
        return read_host(tmp_path / "host")

    return run


def test_without_vllm_the_operator_learns_what_will_answer_and_how_to_get_vllm(probe_host, ask, tmp_path):
    notes = "\n".join(check_host(probe_host("--device", "cpu"), "fp8", {}, 0))
    assert "The transformers backend will answer, on the CPU." in notes
    assert "--server-python" in notes
    assert "needs vllm" in ask("host", tmp_path, "--backend", "vllm").err


@pytest.mark.parametrize(
    ("hip", "arch_name", "architecture"), [("7.2", "gfx90a:sramecc+:xnack-", "gfx90a"), (None, "NVIDIA H100", "sm_90")]
)
def test_a_card_is_reported(probe_host, monkeypatch, hip, arch_name, architecture):
    properties = SimpleNamespace(name="the card", major=9, minor=0, gcnArchName=arch_name)
    cuda = SimpleNamespace(
        is_available=lambda: True, get_device_properties=lambda _: properties, mem_get_info=lambda _: (3, 8)
    )
    with_card = SimpleNamespace(cuda=cuda, version=SimpleNamespace(hip=hip), ones=lambda size, device: torch.ones(size))
    monkeypatch.setitem(sys.modules, "torch", with_card)
    monkeypatch.setattr(probe, "check_installed", lambda backend: None)
    monkeypatch.setattr(probe, "import_server", lambda backend: None)
    host = probe_host()
    assert host.card == Card("the card", architecture, 3, 8)
    assert host.versions[-1] == f"gpu the card ({architecture})"


def test_packages_that_do_not_import_are_found():
    with pytest.raises(probe.ChainError, match=r"vllm\.entrypoints\.llm cannot be imported"):
        probe.import_server("vllm")


def test_a_file_that_the_servers_user_cannot_read_is_found(ask, tmp_path, monkeypatch):
    def refuse(path, mode):  # root, who often runs the tests, can read anything
        raise PermissionError(13, "Permission denied", str(path))

    (tmp_path / "file").touch()
    with monkeypatch.context() as patch:
        patch.setattr("pathlib.Path.open", refuse)
        answer = ask("release", tmp_path)
    assert f"cannot read {tmp_path}/file" in answer.err
    assert answer.status == 2


def test_changed_head_code_is_found_before_the_conversion(ask, miniature, tmp_path):
    snapshot = link_files(miniature, tmp_path / "snapshot")
    replace_file(snapshot / "joint_schema_model.py", b"# another")
    assert "--trust-remote-code" in ask("release", snapshot).err
    assert "a miniature with random weights" in ask("release", snapshot, "--trust-remote-code").out


def test_requests_with_too_many_tokens_are_found_before_the_conversion(ask, miniature):
    assert ask("release", miniature, requests={"short": REQUEST | {"state": "\x01" * 16_000}}).status == 0
    requests = {
        "short": REQUEST,
        "long": REQUEST | {"state": "\x01" * 16_384},
        "illustrated": REQUEST | {"state": "\x01" * 16_000, "images": [encode_image(Image.new("L", (800, 800)))]},
    }
    answer = ask("release", miniature, requests=requests)
    assert [line.split()[1] for line in answer.err.splitlines()[1:]] == ["long:", "illustrated:"]
    assert answer.status == 2
