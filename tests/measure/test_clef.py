"""A Clef release: the answers are the server's, and parity.py takes the runs."""

import base64
import io
import json
import shutil

import pytest
import torch
from checkpoints import run_cli
from PIL import Image
from safetensors.torch import load_file, save_file

import clef_fp8
import parity
from clef_fp8.measure.clef import as_served
from clef_fp8.serve.backends import TransformersBackend
from clef_fp8.serve.model import Clef
from clef_fp8.serve.release import HEAD_CODE, HEAD_WEIGHTS, read_release
from tools.make_miniature import make_miniature


@pytest.fixture(scope="module")
def release(tmp_path_factory):
    folder = tmp_path_factory.mktemp("clef") / "release"
    make_miniature(folder)
    return folder


@pytest.fixture
def own(tmp_path):
    """The flags for five requests of unlike lengths, the last with an image."""
    png = io.BytesIO()
    Image.radial_gradient("L").save(png, "PNG")
    bodies = [request.body for request in parity.built_in_text_requests()[::12]]
    bodies[-1] = bodies[-1] | {"images": [base64.b64encode(png.getvalue()).decode()]}
    (tmp_path / "own.jsonl").write_text("\n".join(map(json.dumps, bodies)))
    return "--no-built-in", "--requests", tmp_path / "own.jsonl"


def test_the_runs_are_the_servers_and_parity_takes_them(compare, release, own, tmp_path, capsys):
    copy, runs = clef_fp8.convert(release, tmp_path / "copy", scheme="MXFP4").path, tmp_path / "runs"
    status, result, said = compare(release, copy, *own, "--runs", runs, "--suggest", "20%", "--report", tmp_path / "r")
    assert (status, result["requests"], result["unmeasured"], result["perplexity_ratio"]) == (0, 5, [], None)
    assert result["kl_mean"] > 10 * result["noise"]["kl_mean"]
    assert result["suggested_ignore"]
    assert parity.RANDOM_WEIGHTS in said

    files = (runs / "original.json", runs / "copy.json", "--noise", runs / "noise.json")
    run_cli(parity.main, ("compare", *files, "--json", tmp_path / "parity.json"), capsys)
    theirs = json.loads((tmp_path / "parity.json").read_text())
    assert (theirs["mean_kl"], theirs["agreement"]) == pytest.approx((result["kl_mean"], result["same_top_token"]))
    assert theirs["warnings"] == [parity.RANDOM_WEIGHTS]

    served, cpu = read_release(release), torch.device("cpu")
    server = Clef(served, (release / HEAD_CODE).read_bytes(), TransformersBackend(served, cpu), cpu)
    records = parity.load_run(runs / "noise.json")["requests"]
    for request, record in zip(parity.read_requests(own[-1], []), records, strict=True):
        answer = server.answer(as_served(request))
        assert record["response"]["usage"] == answer["usage"]
        found, expected = (parity.distributions_of(each, record["questions"]) for each in (record["response"], answer))
        for ours, servers in zip(found, expected, strict=True):
            assert ours == pytest.approx(servers, abs=0.005)


def test_the_copys_own_head_answers(compare, release, own, tmp_path):
    copy = shutil.copytree(release, tmp_path / "copy")
    head = load_file(copy / HEAD_WEIGHTS)
    save_file({name: -tensor for name, tensor in head.items()}, copy / HEAD_WEIGHTS)
    status, result, _ = compare(release, copy, *own, "--no-noise", "--min-agreement", "99%")
    assert (status, result["unmeasured"]) == (1, [f"The copy differs in {HEAD_WEIGHTS}: not the original's."])
    assert result["same_top_token"] < 0.99


def test_changed_head_code_is_not_run(compare, release, own, tmp_path):
    copy = shutil.copytree(release, tmp_path / "copy")
    (copy / HEAD_CODE).write_text(f"open({str(tmp_path / 'ran')!r}, 'w').close()\n")
    status, _, said = compare(release, copy, *own)
    assert (status, (tmp_path / "ran").exists()) == (2, False)
    assert "--trust-remote-code" in said
    assert "goes with a language model" in compare(release, release, "--text-only", "--tokens", 100)[2]
