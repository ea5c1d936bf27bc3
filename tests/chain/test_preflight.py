"""What run_all.sh refuses before it downloads or converts anything."""

import json
import shutil
import socket
from types import SimpleNamespace

import pytest
from chain_support import REQUEST
from hub_server import serve_hub
from PIL import Image
from serve_support import encode_image, link_files, replace_file

import parity
from clef_fp8 import ConversionError
from clef_fp8.chain import ChainError, checks
from clef_fp8.chain.compatibility import check_host
from clef_fp8.chain.host import Card, Host
from clef_fp8.serve.release import NEEDED_FILES
from tools.make_standin import clef_config

CLEF_FLASH, CLEF_FLASH_BYTES = clef_config("full"), 19_063_000_000
GIB = 2**30


def assert_refused_before_any_work(host, run, cause):
    assert cause in run.err
    assert run.status == 2
    assert [call for call in run.calls if call != ["info"]] == []
    assert not list(host.folder.glob("*-weights"))


@pytest.mark.parametrize(
    ("cause", "options"),
    [
        ("absent-card does not exist", ["--device", "absent-card"]),
        ("absent.jsonl", ["--requests", "absent.jsonl"]),
        ("--min-agreement", ["--min-agreement", "most"]),
        ("no Python at", ["--python", "absent-python"]),
        ("no Python at", ["--runtime", "local", "--server-python", "absent-python"]),
        ("holds files that are not ours", ["--out", "bin"]),
        ("unknown option --colour", ["--colour"]),
        ("--gpu needs a value", ["--gpu", "--dry-run"]),
        ("--ignore needs a value", ["--ignore"]),
        ("--port: must be a whole number", ["--port=x[$(touch my-weights)]"]),
        ("--port: must be from 0 to 65535", ["--port", "65536"]),
        ("--platform: invalid choice", ["--platform", "tpu"]),
        ("--runtime: invalid choice", ["--runtime", "slurm"]),
        ("--scheme must be", ["--scheme", "int4"]),
        ("Give --calibration", ["--scheme", "NVFP4"]),
        ("--search-scales does not go with --scheme fp8", ["--search-scales"]),
        ("makes FP8 only", ["--scheme", "int8", "--engine", "llmcompressor"]),
        ("takes no --src", ["--demo"]),
        ("is not empty", ["--dst", "bin"]),
        ("no_such_module", ["--ignore", "no_such_module"]),
    ],
)
def test_a_bad_option_is_refused(host, cause, options):
    assert_refused_before_any_work(host, host.run(*options), cause)
    assert host.docker.exists()


def test_a_busy_port_is_refused(host):
    with socket.create_server(("127.0.0.1", host.port)):
        assert_refused_before_any_work(host, host.run(), f"Port {host.port} cannot be used")


def test_a_silent_daemon_is_refused(host):
    assert_refused_before_any_work(host, host.run(FAKE_DOCKER_FAULT="no daemon"), "Cannot connect to the Docker daemon")


# ---- Requests ----


def test_each_of_the_users_requests_is_held_against_the_servers_limits(host):
    own = [
        REQUEST | {"id": "sound"},
        REQUEST | {"id": "scan", "images": [encode_image(Image.new("1", (2888, 4636)))]},
        REQUEST | {"id": "bitmap", "images": [encode_image(Image.new("L", (8, 8)), "BMP")]},
        REQUEST | {"id": "survey", "questions": {f"q{number}": {"type": "noul"} for number in range(65)}},
    ]
    (host.folder / "my requests.jsonl").write_text("\n".join(map(json.dumps, own)))
    run = host.run()
    assert_refused_before_any_work(host, run, "would refuse 3 of the 4 requests")
    assert "'scan': image 1 has too many pixels: 2888x4636" in run.err
    assert "'bitmap': image 1 is not one of" in run.err
    assert "'survey': too many questions" in run.err


def test_built_in_images_are_checked_and_the_bodies_are_kept_for_counting_tokens(tmp_path):
    (tmp_path / "own.jsonl").write_text(json.dumps(REQUEST | {"id": "tab\tand\nline"}))
    selection = ["--image-dir", str(tmp_path), "--requests", str(tmp_path / "own.jsonl")]
    for name in parity.IMAGES:
        Image.new("L", (500, 400)).save(tmp_path / name)
    digests = {checks.check_requests(selection, tmp_path / "bodies")}
    bodies = [json.loads(line.split(b"\t")[1]) for line in (tmp_path / "bodies").read_bytes().splitlines()]
    assert (len(bodies), [body["state"] for body in bodies].count("mine")) == (60, 1)

    Image.new("L", (500, 401)).save(tmp_path / name)
    digests.add(checks.check_requests(selection, tmp_path / "bodies"))
    assert len(digests) == 2
    Image.new("L", (2888, 4636)).save(tmp_path / name)
    with pytest.raises(ChainError, match=r"origin-of-species.*: image 1 has too many pixels"):
        checks.check_requests(selection, tmp_path / "bodies")


# ---- The source ----


def test_a_release_that_cannot_be_served_is_refused_before_its_download(host):
    omni = link_files(host.source, host.folder / "omni")
    replace_file(omni / "config.json", clef_config("tiny") | {"model_type": "qwen3_5_omni"})
    cache = host.folder / "hub cache"
    with serve_hub() as hub:
        hub.publish("org/clef-omni", omni)
        settings = {"HF_ENDPOINT": hub.url, "HF_HUB_CACHE": str(cache), "HF_HUB_OFFLINE": "0"}
        run = host.run("--src", "org/clef-omni", HF_HOME=str(host.folder / "hf"), **settings)
    assert_refused_before_any_work(host, run, "org/clef-omni has model_type 'qwen3_5_omni'")
    assert not [name for name in hub.downloads if name.startswith("model-")]


@pytest.fixture
def check_plan(tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=25 * 10**9))
    plan = {"source_config": CLEF_FLASH, "source_files": NEEDED_FILES, "output_bytes": 12 * 10**9, "download_bytes": 0}

    def check(**changes):
        (tmp_path / "plan.json").write_text(json.dumps(plan | changes))
        return checks.check_plan(tmp_path / "plan.json", "org/clef", tmp_path / "copy")

    return check


def test_a_backbone_without_clefs_head_is_refused(check_plan):
    with pytest.raises(ChainError, match=r"not a whole Clef release: it lacks joint_head\.safetensors"):
        check_plan(source_files=["config.json", "tokenizer.json"])


def test_the_download_and_a_copy_yet_to_be_made_must_fit_together(check_plan, tmp_path):
    assert "has room" in check_plan()
    with pytest.raises(ConversionError, match=r"needs 31(\.0)?GB of disk and has 25(\.0)?GB free"):
        check_plan(download_bytes=19 * 10**9)
    (tmp_path / "copy").mkdir()
    (tmp_path / "copy/model.safetensors").touch()
    assert "has room" in check_plan(download_bytes=19 * 10**9)


# ---- The card ----


@pytest.mark.parametrize(
    ("platform", "fault", "cause"),
    [
        ("rocm", {"FAKE_DOCKER_CARD": '{"free_bytes": 1073741824}'}, "1.0 GiB of 64.0 GiB free"),
        ("cuda", {"FAKE_DOCKER_FAULT": "no card"}, "torch sees no GPU"),
    ],
)
def test_a_full_or_absent_card_is_refused(host, platform, fault, cause):
    run = host.run("--platform", platform, **fault)
    assert cause in run.err
    assert (run.status, run.servers, list(host.folder.glob("*-weights"))) == (2, [], [])


def notes_on(
    scheme="fp8", architecture="sm_90", free_gib=60, backend="vllm", device=None, sizes_own_memory=False, upgrade=None
):
    card = Card("the card", architecture, free_gib * GIB, 64 * GIB) if architecture else None
    return "\n".join(
        check_host(Host([], backend, device, card, sizes_own_memory), scheme, CLEF_FLASH, CLEF_FLASH_BYTES, upgrade)
    )


@pytest.mark.parametrize(
    ("cause", "case"),
    [
        ("20.0 GiB of 64.0 GiB free", {"free_gib": 20}),
        ("17.0 GiB of 64.0 GiB free", {"free_gib": 17, "backend": "transformers"}),
        ("needs FP8 matrix units", {"architecture": "gfx90a", "scheme": "fp8-channel"}),
        ("needs FP8 matrix units", {"architecture": "gfx90a", "scheme": "fp8-tensor"}),
        ("no INT8 kernel", {"architecture": "sm_120", "scheme": "int8"}),
        ("weights transposed", {"architecture": "sm_86", "scheme": "FP8_DYNAMIC"}),
        ("cannot run BF16", {"architecture": "sm_75"}),
        ("no INT8 kernel", {"architecture": "sm_100", "scheme": "W8A8"}),
        ("needs FP8 matrix units", {"architecture": "gfx90a", "scheme": "FP8_DYNAMIC"}),
        ("Use --scheme W4A16", {"architecture": "gfx90a", "scheme": "NVFP4A16"}),
        ("Use --scheme W4A16", {"architecture": "gfx942", "scheme": "MXFP4A16"}),
        ("cannot serve fp8-tensor", {"backend": "transformers", "scheme": "fp8-tensor"}),
    ],
)
def test_what_would_fail_on_the_card_is_refused(cause, case):
    with pytest.raises(ChainError, match=cause):
        notes_on(**case)


def test_both_schemes_of_a_mix_are_held_against_the_card():
    with pytest.raises(ChainError, match="no INT8 kernel"):
        notes_on(architecture="sm_100", scheme="W4A16", upgrade="W8A8")


@pytest.mark.parametrize(
    ("warning", "case"),
    [
        ("--scheme int8 is the fast one", {"architecture": "gfx90a"}),
        ("--scheme int8 is the fast one", {"architecture": "gfx90a", "scheme": "fp8-block"}),
        ("only emulates MXFP8", {"architecture": "gfx90a", "scheme": "MXFP8"}),
        ("conch-triton-kernels", {"architecture": "gfx90a", "scheme": "W8A16"}),
        ("rounds the activations too", {"architecture": "sm_100", "scheme": "MXFP4A16"}),
        ("for the longest prompt", {"free_gib": 20, "backend": "transformers"}),
        ("for the longest prompt", {"free_gib": 12, "sizes_own_memory": True}),
        ("needs torch's ROCm build", {"architecture": None, "backend": "transformers"}),
    ],
)
def test_what_may_disappoint_is_warned_of(warning, case):
    assert warning in notes_on(**case).partition("Warning:")[2]


@pytest.mark.parametrize(
    "case",
    [
        {"architecture": "gfx90a", "scheme": "int8"},
        {"architecture": "gfx90a", "scheme": "W4A16"},
        {"architecture": "sm_80", "scheme": "NVFP4A16"},
        {"architecture": "gfx942", "scheme": "fp8-channel"},
        {"architecture": "sm_80", "scheme": "int8", "free_gib": 39},
        {"architecture": "sm_89", "scheme": "FP8_DYNAMIC"},
        {"architecture": "sm_100"},
        {"architecture": None, "backend": "transformers", "device": "cpu"},
    ],
)
def test_a_fit_host_gets_no_warning(case):
    assert "Warning" not in notes_on(**case)
