"""The server on the miniature release and its copies."""

import hashlib
import io
import json
import os
import shutil
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import transformers
from parity_support import serve as loopback
from safetensors.torch import load_file, save
from serve_hidden_states import record_hidden_states
from serve_support import (
    ROOT,
    SHORT_PROMPTS,
    TEXT_REQUEST,
    free_port,
    http,
    image_request,
    link_files,
    probabilities,
    replace_file,
    running_server,
    sample_images,
)

import convert_weights
import parity
import serve_clef
from clef_fp8 import quantizer
from clef_fp8.models.files import CONFIG, INDEX
from clef_fp8.serve import release as clef_release
from clef_fp8.serve.backends import TransformersBackend
from clef_fp8.serve.cli import FOLDER_VARIABLES, load_predictor, parse_arguments
from clef_fp8.serve.limits import parse_request
from clef_fp8.serve.model import Clef, LmHeadRows
from clef_fp8.serve.release import HEAD_CODE, HEAD_WEIGHTS, LM_HEAD, ServeError, read_release
from clef_fp8.serve.watch import WeightWatch
from tools.draw_images import SIZES, draw_image
from tools.make_miniature import make_miniature

CPU = torch.device("cpu")
COPIES = {
    "recipe": (quantizer, []),
    "fp8-format": (convert_weights, ["--scheme", "fp8-block"]),
    "fp8-channel": (convert_weights, ["--scheme", "fp8-channel"]),
    "int8": (convert_weights, ["--scheme", "int8"]),
    "fp8-tensor": (convert_weights, ["--scheme", "fp8-tensor"]),
}


@pytest.fixture(scope="module", autouse=True)
def one_thread():
    """As in the servers that these tests start, so that sums are taken in the same order."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


@pytest.fixture(scope="module")
def miniature(tmp_path_factory):
    folder = tmp_path_factory.mktemp("serve") / "miniature"
    make_miniature(folder)
    return folder


@pytest.fixture(scope="module")
def copy_of(miniature):
    def make(kind):
        folder, (converter, options) = miniature.with_name(kind), COPIES[kind]
        if not folder.exists():
            assert converter.main(["--src", str(miniature), "--dst", str(folder), "--unverified", *options]) == 0
        return folder

    return make


@pytest.fixture
def snapshot(miniature, tmp_path):
    return link_files(miniature, tmp_path / "snapshot")


@pytest.fixture(scope="module")
def server(miniature, tmp_path_factory):
    folder = link_files(miniature, tmp_path_factory.mktemp("served") / "a snapshot")
    absent = "sys.modules.update(dict.fromkeys(['numba', 'xxhash']))"  # a vLLM image need not have them
    command = [sys.executable, "-c", f"import sys; {absent}; import serve_clef; sys.exit(serve_clef.main())"]
    with running_server(command, folder.with_name("server.log"), MODEL_PATH=str(folder), DEVICE="cpu") as server:
        yield server


@pytest.fixture(scope="module")
def systemone(miniature):
    """Cloudflare's own loader and entry point."""
    code = clef_release.import_head_code((miniature / HEAD_CODE).read_bytes(), miniature / HEAD_CODE)
    model, processor = code.load_release_model(miniature, device="cpu")
    return lambda request: code.systemone(model, processor, request)


@pytest.fixture
def refusal(capsys):
    def run(*arguments):
        capsys.readouterr()
        try:
            status = serve_clef.main(["--port", str(free_port()), *map(str, arguments)])
        except SystemExit as stop:
            status = stop.code
        assert status == 2
        return capsys.readouterr().err

    return run


def edit_json(path, edit):
    document = json.loads(path.read_text())
    edit(document)
    replace_file(path, document)


def edit_tensors(path, edit):
    tensors = load_file(path)
    edit(tensors)
    replace_file(path, save(tensors, {"format": "pt"}))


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
    ],
)
def test_a_copy_holds_the_weights_and_answers(miniature, copy_of, systemone, kind, scheme, weight_error):
    release = read_release(copy_of(kind))
    backend = TransformersBackend(release, CPU)
    assert (release.scheme, release.has_random_weights, backend.simulated) == (scheme, True, True)

    original = {name: value for path in miniature.glob("model-*") for name, value in load_file(path).items()}
    loaded = backend.model.state_dict(prefix="model.")
    errors = [relative_error(loaded[name], original[name]) for name in release.quantized_weights]
    assert len(errors) == 25
    assert 0 < min(errors) <= max(errors) < weight_error

    clef = Clef(release, (miniature / HEAD_CODE).read_bytes(), backend, CPU)
    answered = probabilities(clef.answer(parse_request(json.dumps(TEXT_REQUEST).encode(), "clef-flash")))
    expected = probabilities(systemone(TEXT_REQUEST))
    assert answered != expected
    assert answered == pytest.approx(expected, abs=0.03)


def test_lm_head_is_read_by_the_row_into_a_bounded_cache(miniature):
    release = read_release(miniature)
    rows, tokens = LmHeadRows(release, cached_rows=3), torch.tensor([7, 4095, 0, 7, 300, 9])
    assert torch.equal(rows[tokens], load_file(miniature / release.backbone[LM_HEAD].file)[LM_HEAD][tokens])
    assert rows.cached_row.cache_info().currsize == 3
    assert rows.cached_row(9).untyped_storage().nbytes() == 256 * 2


# ---- Identity ----


@pytest.mark.parametrize(
    ("manifest", "words"),
    [
        ({"source": "org/name@abc"}, "a copy of org/name@abc, by its manifest (not verified)"),
        ({"source": None, "source_claim": "org/name@abc"}, "claimed to be org/name@abc; the converter did not check"),
        ({"source": None, "source_claim": None}, "a source that its manifest does not name"),
    ],
)
def test_describe_tells_a_checked_source_from_a_claim(snapshot, manifest, words, capsys):
    edit_json(snapshot / CONFIG, lambda config: config.pop("random_weights"))
    (snapshot / "MANIFEST.json").write_text(json.dumps(manifest))
    assert serve_clef.main([str(snapshot), "--describe"]) == 0
    printed = capsys.readouterr().out
    assert words in printed
    assert "head code  as published" in printed


def test_one_changed_bit_of_any_weight_file_changes_the_fingerprint(snapshot):
    release = read_release(snapshot)
    fingerprints = {clef_release.fingerprint(release, clef_release.hash_weights(release))}
    for path in sorted(snapshot.glob("*.safetensors")):
        content = bytearray(path.read_bytes())
        content[len(content) // 2] ^= 1
        replace_file(path, bytes(content))
        fingerprints.add(clef_release.fingerprint(release, clef_release.hash_weights(release)))
    assert len(fingerprints) == 1 + 5


def flip_a_bit_in_place(path):
    """As `rsync --inplace --times` would: the size, the inode and the time of modification stay."""
    before = path.stat()
    with path.open("r+b") as file:
        last = os.pread(file.fileno(), 1, before.st_size - 2)
        os.pwrite(file.fileno(), bytes([last[0] ^ 1]), before.st_size - 2)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


@pytest.mark.parametrize("change", [flip_a_bit_in_place, os.unlink, lambda path: os.truncate(path, 100)])
def test_a_change_to_any_weight_file_is_noticed_and_a_chmod_is_not(miniature, tmp_path, change):
    release = read_release(shutil.copytree(miniature, tmp_path / "own"))
    for file in release.weight_files:
        path, watch = release.folder / file, WeightWatch(release)
        path.chmod(0o600)
        watch.check()
        change(path)
        with pytest.raises(ServeError, match=f"{file} changed"):
            watch.check()
        shutil.copyfile(miniature / file, path)
        with pytest.raises(ServeError, match="Restart"):  # rows of the other weights may be in the cache
            watch.check()


def test_weights_overwritten_during_an_answer_end_the_answers(miniature, tmp_path, monkeypatch):
    release = read_release(shutil.copytree(miniature, tmp_path / "own"))
    arguments = parse_arguments([str(release.folder), "--device", "cpu"])
    predictor = load_predictor(release, (miniature / HEAD_CODE).read_bytes(), arguments)
    assert predictor.ready
    monkeypatch.setattr(Clef, "answer", lambda *_: flip_a_bit_in_place(release.folder / release.backbone[LM_HEAD].file))
    with pytest.raises(ServeError, match="changed after the server hashed it"):
        predictor.respond(json.dumps(TEXT_REQUEST).encode())
    assert not predictor.ready


def test_describe_counts_each_part_without_torch_or_the_converters_packages(copy_of):
    absent = "sys.modules.update(dict.fromkeys(['torch', 'numba', 'xxhash', 'filelock']))"  # so importing them fails
    program = f"import sys; {absent}; import serve_clef; sys.exit(serve_clef.main(sys.argv[1:]))"
    folder = copy_of("recipe")
    printed = subprocess.check_output([sys.executable, "-c", program, folder, "--describe"], cwd=ROOT, text=True)
    rows = [line.replace(",", "").split() for line in printed.splitlines()]
    tensors = [tensor for path in folder.glob("*.safetensors") for tensor in load_file(path).values()]
    fp8_bytes = sum(tensor.nbytes for tensor in tensors if tensor.dtype == torch.float8_e4m3fn)
    assert ["scheme", "fp8-block", "(compressed-tensors", "format)"] in rows
    assert ["language", "F8_E4M3", "25", str(fp8_bytes)] in rows
    assert ["total", str(len(tensors)), str(sum(tensor.nbytes for tensor in tensors))] in rows
    assert [row[0] for row in rows[5:-1]] == ["language", "language", "vision", "lm_head", "head"]


@pytest.mark.parametrize("variable", FOLDER_VARIABLES)
def test_describe_narrows_to_layers_of_a_folder_from_the_environment(miniature, variable, monkeypatch, capsys):
    for other in FOLDER_VARIABLES:
        monkeypatch.setenv(other, str(miniature) if other == variable else "")
    assert serve_clef.main(["--describe", "--layers", "0-1,3"]) == 0
    rows = [line.split()[:4] for line in capsys.readouterr().out.splitlines() if line.startswith("layer")]
    assert rows == [["layer", "0", "BF16", "14"], ["layer", "1", "BF16", "14"], ["layer", "3", "BF16", "11"]]


# ---- Refusals ----


def test_changed_head_code_runs_only_when_trusted(snapshot, refusal, monkeypatch):
    monkeypatch.delenv("CLEF_TRACEBACK")
    replace_file(snapshot / HEAD_CODE, b"raise RuntimeError('the changed code ran')")
    untrusted = refusal(snapshot)
    assert "--trust-remote-code" in untrusted
    assert "the changed code ran" not in untrusted
    assert "the changed code ran" in refusal(snapshot, "--trust-remote-code")


def test_a_model_that_cannot_answer_never_becomes_ready(snapshot, refusal, monkeypatch):
    monkeypatch.delenv("CLEF_TRACEBACK")
    edit_tensors(snapshot / HEAD_WEIGHTS, lambda tensors: tensors["residual_gate"].fill_(torch.nan))
    assert "NaN" in refusal(snapshot)


def test_a_missing_tensor_is_not_filled_with_random_values(snapshot, refusal):
    name = "model.language_model.norm.weight"
    edit_tensors(snapshot / read_release(snapshot).backbone[name].file, lambda tensors: tensors.pop(name))
    assert f"names {name}, which no shard holds" in refusal(snapshot)
    edit_json(snapshot / INDEX, lambda index: index["weight_map"].pop(name))
    assert f"1 missing tensors in {snapshot}: {name}" in refusal(snapshot)


def test_copies_that_transformers_would_misread_are_refused(copy_of, tmp_path, refusal):
    assert "ignores the per-tensor scales" in refusal(copy_of("fp8-tensor"))
    ragged = link_files(copy_of("fp8-format"), tmp_path / "ragged")
    edit_json(ragged / CONFIG, lambda config: config["quantization_config"].update(weight_block_size=[192, 128]))
    assert "does not divide into 192x128 blocks" in refusal(ragged)


@pytest.mark.parametrize(
    ("cause", "file", "edit"),
    [
        ("says bf16, but 25 weights are 8-bit", CONFIG, lambda config: config.pop("quantization_config")),
        ("not one FP8 or INT8 scheme", CONFIG, lambda config: config.update(quantization_config={"quant_method": 4})),
        ("model_type 'llama'", CONFIG, lambda config: config.update(model_type="llama")),
        ("not a plain file name", INDEX, lambda index: index["weight_map"].update(x="../x.safetensors")),
    ],
)
def test_a_folder_that_contradicts_itself_is_refused(copy_of, tmp_path, refusal, cause, file, edit):
    folder = link_files(copy_of("recipe"), tmp_path / "copy")
    edit_json(folder / file, edit)
    assert cause in refusal(folder)


@pytest.mark.parametrize(
    ("cause", "name"),
    [("no unquantized lm_head", LM_HEAD), ("has no scale", "model.language_model.layers.0.mlp.up_proj.weight_scale")],
)
def test_a_copy_without_a_tensor_that_it_needs_is_refused(copy_of, tmp_path, refusal, cause, name):
    folder = link_files(copy_of("recipe"), tmp_path / "copy")
    edit_tensors(folder / read_release(folder).backbone[name].file, lambda tensors: tensors.pop(name))
    edit_json(folder / INDEX, lambda index: index["weight_map"].pop(name))
    assert cause in refusal(folder)


def test_a_tensor_of_a_foreign_dtype_is_refused(snapshot, refusal):
    edit_tensors(snapshot / HEAD_WEIGHTS, lambda tensors: tensors.update(packed=torch.zeros(4, dtype=torch.uint8)))
    assert "is U8, which no Clef release or copy uses" in refusal(snapshot)


@pytest.mark.parametrize("name", ["model.safetensors", "consolidated.safetensors", "adapter_config.json"])
def test_weights_that_an_engine_would_load_and_the_fingerprint_would_miss_are_refused(snapshot, refusal, name):
    (snapshot / "old_head.safetensors").symlink_to(snapshot / HEAD_WEIGHTS)  # no engine looks past the index for it
    read_release(snapshot)
    (snapshot / name).symlink_to(snapshot / HEAD_WEIGHTS)
    assert f"{name} is not one of the release's weight files" in refusal(snapshot)


def test_with_no_index_any_other_weight_file_is_refused(snapshot, refusal):
    tensors = {name: value for path in snapshot.glob("model-*") for name, value in load_file(path).items()}
    (snapshot / "model.safetensors").write_bytes(save(tensors))
    (snapshot / INDEX).unlink()
    assert "model-00001-of" in refusal(snapshot)
    for path in snapshot.glob("model-*"):
        path.unlink()
    assert read_release(snapshot).weight_files == [HEAD_WEIGHTS, "model.safetensors"]


def test_a_damaged_folder_is_refused_by_file(snapshot, refusal):
    replace_file(snapshot / HEAD_WEIGHTS, b"version https://git-lfs.github.com/spec/v1\n")
    assert "git lfs pull" in refusal(snapshot)
    replace_file(snapshot / CONFIG, b"{")
    assert "config.json is not valid JSON" in refusal(snapshot)
    (snapshot / HEAD_WEIGHTS).unlink()
    assert f"lacks {HEAD_WEIGHTS}" in refusal(snapshot)
    assert "is not a folder" in refusal(snapshot / "absent")


@pytest.mark.parametrize(
    ("cause", "options"),
    [
        ("There is no layer 4", ["--describe", "--layers", "2-4"]),
        ("not a list of layers", ["--describe", "--layers", "3-1"]),
        ("goes with --describe", ["--layers", "1"]),
        ("not a port", ["--port", "65536"]),
        ("cannot be part of a URL", ["--name", "a/b"]),
        ("not a JSON object", ["--vllm-args", "[]"]),
        ("goes with --backend vllm", ["--vllm-args", '{"seed": 1}']),
        ("needs vllm", ["--backend", "vllm"]),
        ("device 'abacus' cannot be used", ["--device", "abacus"]),
    ],
)
def test_a_bad_option_is_refused(miniature, refusal, cause, options):
    assert cause in refusal(miniature, *options)


def test_a_busy_port_is_refused_before_loading(miniature, refusal):
    with socket.create_server(("127.0.0.1", 0)) as holder:
        message = refusal(miniature, "--port", holder.getsockname()[1])
    assert message.startswith("error: Cannot listen on 127.0.0.1")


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
@pytest.mark.parametrize(("scheme", "options"), [("bf16", []), ("int8", ["--vllm-args", json.dumps(SHORT_PROMPTS)])])
def test_vllm_answers_through_kserve(miniature, copy_of, systemone, tmp_path, scheme, options):
    command = [VLLM_PYTHON, ROOT / "serve_clef.py", miniature if scheme == "bf16" else copy_of(scheme), *options]
    with running_server(command, tmp_path / "server.log", **VLLM_ON_A_CPU) as server:
        for request, images in [(TEXT_REQUEST, []), (image_request(), sample_images())]:
            served, expected = http.post(server.url, json=request).json(), systemone(request | {"images": images})
            change = max(abs(a - b) for a, b in zip(probabilities(served), probabilities(expected), strict=True))
            print(f"{scheme}, {len(images)} images: largest difference from the release's BF16 answer {change:.4f}")
            assert (served["serving"]["backend"], served["serving"]["scheme"]) == ("vllm", scheme)
            assert served["usage"] == expected["usage"]
            assert change < (0.005 if scheme == "bf16" else 0.03)
    assert server.process.returncode == 0
