"""The server's answers, on the miniature release and its copies."""

import hashlib
import io
import json
import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch
import transformers
from parity_support import serve as loopback
from safetensors.torch import load_file
from serve_hidden_states import record_hidden_states
from serve_support import (
    ROOT,
    SHORT_PROMPTS,
    TEXT_REQUEST,
    http,
    image_request,
    link_files,
    probabilities,
    running_server,
    sample_images,
)

import parity
from clef_fp8.serve import release as clef_release
from clef_fp8.serve.backends import TransformersBackend
from clef_fp8.serve.limits import parse_request
from clef_fp8.serve.model import Clef, LmHeadRows
from clef_fp8.serve.release import HEAD_CODE, LM_HEAD, read_release
from tools.draw_images import SIZES, draw_image

CPU = torch.device("cpu")


@pytest.fixture(scope="module", autouse=True)
def one_thread():
    """As in the servers that these tests start, so that sums are taken in the same order."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


@pytest.fixture(scope="module")
def server(miniature, tmp_path_factory):
    folder = link_files(miniature, tmp_path_factory.mktemp("served") / "a snapshot")
    absent = "sys.modules.update(dict.fromkeys(['numba', 'xxhash']))"  # a vLLM image need not have them
    command = [sys.executable, "-c", f"import sys; {absent}; import serve_clef; sys.exit(serve_clef.main())"]
    with running_server(command, folder.with_name("server.log"), MODEL_PATH=str(folder), DEVICE="cpu") as server:
        yield server


@pytest.fixture(scope="module")
def systemone(miniature):
    """Cloudflare's own loader and entry point. Transparency is dropped, as by the transformers of the release."""

    def answer(request):
        images = [image.convert("RGB") for image in request.get("images", [])]
        return code.systemone(model, processor, request | {"images": images})

    code = clef_release.import_head_code((miniature / HEAD_CODE).read_bytes(), miniature / HEAD_CODE)
    model, processor = code.load_release_model(miniature, device="cpu")
    return answer


def relative_error(found, expected):
    return ((found.float() - expected.float()).norm() / expected.float().norm()).item()


# ---- Answers ----


@pytest.mark.parametrize("with_images", [False, True])
def test_served_answers_equal_the_releases_own(server, systemone, with_images):
    served = http.post(server.url, json=image_request() if with_images else TEXT_REQUEST).json()
    del served["serving"]
    assert served == systemone(TEXT_REQUEST | {"images": sample_images() if with_images else []})


def test_it_says_what_it_serves(server, miniature):
    files = sorted(miniature.glob("*.safetensors"))
    listing = "".join(f"{hashlib.sha256(path.read_bytes()).hexdigest()}  {path.name}\n" for path in files)
    assert http.post(server.url, json=TEXT_REQUEST).json()["serving"] == {
        "fingerprint": hashlib.sha256(listing.encode()).hexdigest(),
        "scheme": "bf16",
        "backend": "transformers",
        "backend_version": transformers.__version__,
        "simulated": False,
        "random_weights": True,
    }


def test_eight_clients_get_the_answers_that_one_would(server):
    def ask(number):
        request = {"state": "more " * number, "questions": {"q": {"type": "score", "criteria": ["a", "b", "c"]}}}
        return probabilities(http.post(server.url, json=request).json())

    alone = [ask(number) for number in range(8)]
    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(ask, range(8))) == alone
    assert len(set(map(tuple, alone))) == 8


def test_commons_images_at_their_real_sizes_go_through_the_server(server, tmp_path, monkeypatch):
    paths = {name: url.removeprefix(parity.COMMONS) for name, url in parity.IMAGES.items()}

    def as_commons_does(call):
        [name] = [name for name, path in paths.items() if call.path == f"/{path}"]
        size = SIZES[name] if "/500px-" in call.path else (2888, 4636)  # the title page's original
        content = io.BytesIO()
        draw_image(name, size).save(content, "PNG" if call.path.endswith(".png") else "JPEG")
        return content.getvalue()

    draw_image("left by an older parity.py", (2888, 4636)).save(tmp_path / "origin-of-species.jpg")
    monkeypatch.setattr(parity, "built_in_text_requests", list)
    with loopback(as_commons_does) as commons:
        monkeypatch.setattr(parity, "IMAGES", {name: f"{commons.origin}/{path}" for name, path in paths.items()})
        options = ["--url", server.url, "--out", str(tmp_path / "run.json"), "--image-dir", str(tmp_path)]
        assert parity.main(["run", *options]) == 0
    records = json.loads((tmp_path / "run.json").read_text())["requests"]
    assert len(commons.calls) == len(records) == 5
    for record, (width, height) in zip(records, SIZES.values(), strict=True):
        assert record["response"]["usage"]["input_tokens"] > width * height / 1024


def test_a_state_that_would_be_cut_is_refused(server):
    reply = http.post(server.url, json=TEXT_REQUEST | {"state": "\x01" * 16_384})
    assert reply.status_code == 400
    assert "too many tokens" in reply.json()["error"]


def test_a_cut_off_image_is_a_bad_request(server):
    reply = http.post(server.url, json=TEXT_REQUEST | {"images": [image_request()["images"][0][:400]]})
    assert reply.status_code == 400
    assert "image 1 is damaged" in reply.json()["error"]


@pytest.mark.parametrize(
    ("kind", "scheme", "weight_error"),
    [
        ("recipe", "fp8-block", 0.03),
        ("fp8-format", "fp8-block", 0.03),
        ("fp8-channel", "fp8-channel", 0.03),
        ("int8", "int8", 0.01),
        ("FP8_DYNAMIC", "fp8-channel", 0.03),
        ("W8A8", "int8", 0.01),
        ("W8A16", "W8A16", 0.01),
        ("W4A16", "W4A16", 0.12),
        ("NVFP4A16", "NVFP4A16", 0.1),
        ("MXFP4", "MXFP4", 0.12),
        ("MXFP4A16", "MXFP4A16", 0.12),
        ("MXFP8", "MXFP8", 0.03),
        ("MXFP8A16", "MXFP8A16", 0.03),
        ("FP8", "FP8", 0.03),
        ("NVFP4", "NVFP4", 0.13),
        ("mix", "W4A16+int8", 0.15),
    ],
)
def test_a_copy_holds_the_weights_and_answers(miniature, copy_of, systemone, kind, scheme, weight_error):
    release = read_release(copy_of(kind))
    backend = TransformersBackend(release, CPU)
    assert (release.scheme, release.has_random_weights, backend.simulated) == (scheme, True, True)

    original = {name: value for path in miniature.glob("model-*") for name, value in load_file(path).items()}
    loaded = backend.model.state_dict(prefix="model.")
    errors = [relative_error(loaded[name], original[name]) for name in release.quantized_weights]
    assert len(errors) == 25 or kind == "mix"
    assert 0 < min(errors) <= max(errors) < weight_error

    clef = Clef(release, (miniature / HEAD_CODE).read_bytes(), backend, CPU)
    answered = probabilities(clef.answer(parse_request(json.dumps(TEXT_REQUEST).encode(), "clef-flash")))
    expected = probabilities(systemone(TEXT_REQUEST))
    assert answered != expected
    assert answered == pytest.approx(expected, abs=max(weight_error, 0.03))


def test_a_mix_answers_by_the_lines_of_its_card(copy_of, systemone, monkeypatch):
    copy, names = copy_of("mix"), {}
    code = clef_release.import_head_code((copy / HEAD_CODE).read_bytes(), copy / HEAD_CODE)
    monkeypatch.setattr(code, "load_release_model", partial(code.load_release_model, device="cpu"))
    monkeypatch.chdir(copy.parent)
    exec(re.search(r"```python\n(.*?)```", (copy / "README.md").read_text(), re.DOTALL)[1], names)
    answered = probabilities(code.systemone(names["model"], names["processor"], TEXT_REQUEST))
    assert answered == pytest.approx(probabilities(systemone(TEXT_REQUEST)), abs=0.15)


def test_lm_head_is_read_by_the_row_into_a_bounded_cache(miniature):
    release = read_release(miniature)
    rows, tokens = LmHeadRows(release, cached_rows=3), torch.tensor([7, 4095, 0, 7, 300, 9])
    assert torch.equal(rows[tokens], load_file(miniature / release.backbone[LM_HEAD].file)[LM_HEAD][tokens])
    assert rows.cached_row.cache_info().currsize == 3
    assert rows.cached_row(9).untyped_storage().nbytes() == 256 * 2


# ---- vLLM, opt-in ----

VLLM_PYTHON = os.environ.get("CLEF_VLLM_PYTHON")
VLLM_ON_A_CPU = {
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "OMP_NUM_THREADS": "1",
    "GLOO_SOCKET_IFNAME": "lo",
}
needs_vllm = pytest.mark.skipif(not VLLM_PYTHON, reason="set CLEF_VLLM_PYTHON to a Python with vLLM and kserve")


@needs_vllm
def test_vllm_hidden_states_match_transformers(miniature, tmp_path):
    command = [VLLM_PYTHON, ROOT / "tests/serve_hidden_states.py", miniature, tmp_path / "states"]
    subprocess.run(command, check=True, env=os.environ | VLLM_ON_A_CPU | {"PYTHONPATH": str(ROOT)})
    release, found = read_release(miniature), load_file(tmp_path / "states")
    backend = TransformersBackend(release, CPU)
    expected = record_hidden_states(release, backend)
    backend.model.float()
    unrounded = record_hidden_states(release, backend)
    for name in expected:
        difference, rounding = (relative_error(other[name], expected[name]) for other in (found, unrounded))
        print(f"{name}: transformers in BF16 is {difference:.2%} from vLLM, and {rounding:.2%} from itself in F32")
        assert difference < 2 * rounding


@needs_vllm
@pytest.mark.parametrize(("scheme", "limit"), [("bf16", 0.005), ("int8", 0.03), ("W4A16", 0.05)])
def test_vllm_answers_through_kserve(miniature, copy_of, systemone, tmp_path, scheme, limit):
    arguments = [miniature] if scheme == "bf16" else [copy_of(scheme), "--vllm-args", json.dumps(SHORT_PROMPTS)]
    command = [VLLM_PYTHON, ROOT / "serve_clef.py", *arguments]
    with running_server(command, tmp_path / "server.log", **VLLM_ON_A_CPU) as server:
        for request, images in [(TEXT_REQUEST, []), (image_request(), sample_images())]:
            served, expected = http.post(server.url, json=request).json(), systemone(request | {"images": images})
            change = max(abs(a - b) for a, b in zip(probabilities(served), probabilities(expected), strict=True))
            print(f"{scheme}, {len(images)} images: largest difference from the release's BF16 answer {change:.4f}")
            assert (served["serving"]["backend"], served["serving"]["scheme"]) == ("vllm", scheme)
            assert served["usage"] == expected["usage"]
            assert change < limit
    assert server.process.returncode == 0
