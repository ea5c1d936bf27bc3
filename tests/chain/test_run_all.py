"""run_all.sh with the real converters and parity.py, and a recording `docker` on the PATH."""

import csv
import json
import os
import shlex
import shutil
import signal
import socket
import subprocess
import sys
from types import SimpleNamespace

import psutil
import pytest
from hub_server import serve_hub
from serve_support import ROOT, free_port, wait_until

from tools import run_checks

PROXY = "http://operator:hunter2@127.0.0.1:9"
REQUEST = {"state": "mine", "questions": {"q": {"type": "noul", "instructions": "Is it?"}}}


@pytest.fixture(scope="module")
def source(tiny_clef, tmp_path_factory):
    """Real weights for the converters. Only the fake server would read the rest."""
    folder = shutil.copytree(tiny_clef, tmp_path_factory.mktemp("source") / 'Clef, "the $(original)"')
    for name in ("joint_head_config.json", "joint_schema_model.py", "tokenizer.json", "processor_config.json"):
        (folder / name).write_text("{}")
    return folder


class Host:
    def __init__(self, folder, source):
        self.folder, self.source, self.port = folder, source, free_port()
        self.out, self.state, self.docker = folder / "my results", folder / "docker-state", folder / "bin/docker"
        self.state.mkdir()
        self.docker.parent.mkdir()
        fake = shlex.join([sys.executable, "-I", "-S", str(ROOT / "tests/serve_fake_docker.py")])
        self.docker.write_text(f'#!/bin/sh\nexec {fake} "$@"\n')
        self.docker.chmod(0o755)
        (folder / "kfd").touch()
        (folder / "my requests.jsonl").write_text(json.dumps(REQUEST))
        self.environment = {name: value for name, value in os.environ.items() if not name.lower().endswith("_proxy")}
        self.environment |= {"FAKE_DOCKER_STATE": str(self.state), "HTTPS_PROXY": PROXY}
        self.environment["PATH"] = f"{self.docker.parent}{os.pathsep}{os.environ['PATH']}"

    def start(self, *options, **environment):
        (self.state / "calls.jsonl").write_text("")
        command = [ROOT / "run_all.sh", "--python", sys.executable, "--src", self.source, "--unverified"]
        command += ["--out", self.out.name, "--port", self.port, "--device", self.folder / "kfd"]
        command += ["--no-built-in", "--requests", "my requests.jsonl", *options]
        return subprocess.Popen(
            list(map(str, command)),
            cwd=self.folder,
            env=self.environment | environment,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # ignored if pytest runs in the background
        )

    def finish(self, process):
        out, err = process.communicate()
        calls = [json.loads(line) for line in (self.state / "calls.jsonl").read_text().splitlines()]
        servers = [call for call in calls if "--port" in call]
        assert "Traceback" not in err
        if servers and (pid := self.state / "server.pid").exists():
            assert not psutil.pid_exists(int(pid.read_text()))
        return SimpleNamespace(status=process.returncode, out=out, err=err, calls=calls, servers=servers)

    def run(self, *options, **environment):
        return self.finish(self.start(*options, **environment))


@pytest.fixture
def host(tmp_path, source):
    return Host(tmp_path, source)


@pytest.fixture(scope="module")
def faulty_host(tmp_path_factory, source):
    """Shared by runs that never get an answer, so that the copy is made once."""
    return Host(tmp_path_factory.mktemp("faults"), source)


def values_of(option, call):
    return [call[index + 1] for index, argument in enumerate(call) if argument == option]


def mounts_of(call):
    return list(csv.reader(values_of("--mount", call)))


def assert_only_its_containers_were_stopped(run):
    started = {values_of("--name", call)[0] for call in run.servers}
    assert {call[-1] for call in run.calls if call[0] in ("stop", "rm", "kill")} == started


def test_the_docker_chain_and_what_later_runs_repeat(host):
    options = ["--gpu", "3", "--image", "example/vllm:1", "--docker-arg", "--cap-add=SYS_PTRACE"]
    run = host.run(*options)
    assert (run.status, run.out) == (0, f"{host.out}/parity-report.md\n"), run.err
    kept = {"parity-report.md", "bf16.json", "bf16-again.json", "fp8.json", "MANIFEST.json", "versions.txt", "logs"}
    assert kept <= {path.name for path in host.out.iterdir()}
    assert "vllm 0.0.fake" in (host.out / "versions.txt").read_text()

    [build] = [call for call in run.calls if call[0] == "build"]
    [image] = values_of("--tag", build)
    assert values_of("--build-arg", build) == ["BASE_IMAGE=example/vllm:1", "HTTPS_PROXY"]
    assert {"Dockerfile", "serve_clef.py", "clef_fp8"} <= set((host.state / image).read_text().split())
    for call, folder in zip(run.servers, [host.source, host.source, f"{host.out}-weights"], strict=True):
        assert mounts_of(call) == [["type=bind", f"source={folder}", "target=/model", "readonly"]]
        assert values_of("--publish", call) == [f"127.0.0.1:{host.port}:8080"]
        assert values_of("--env", call) == ["HIP_VISIBLE_DEVICES=3", "HTTPS_PROXY"]
        assert values_of("--device", call) == [str(host.folder / "kfd")]
        assert call.index("--cap-add=SYS_PTRACE") < call.index(image) == call.index("/model") - 1
    assert_only_its_containers_were_stopped(run)
    written = [path.read_bytes() for path in host.out.rglob("*") if path.is_file()]
    assert not any(b"hunter2" in content for content in [*written, repr(run).encode()])

    # Other limits change the verdict alone.
    shard = next(host.folder.glob("*-weights/model*.safetensors"))
    made_at = shard.stat().st_mtime_ns
    run = host.run(*options, "--max-change", "0.01")
    assert (run.status, run.servers, shard.stat().st_mtime_ns) == (1, [], made_at), run.err
    assert not any(call[0] == "build" for call in run.calls)

    # Damaged outputs are made again, and nothing else is.
    shard.write_bytes(shard.read_bytes()[:-1])
    (host.out / "bf16-again.json").write_text("{}")
    run = host.run(*options)
    assert (run.status, len(run.servers)) == (0, 1), run.err
    assert shard.stat().st_mtime_ns != made_at

    # Other requests make every run stale, and a run that then fails leaves no verdict behind.
    (host.folder / "my requests.jsonl").write_text(json.dumps(REQUEST | {"state": "another"}))
    run = host.run(*options, FAKE_DOCKER_FAULT="no start")
    assert (run.status, len(run.servers)) == (2, 1)
    assert "  | out of memory while loading" in run.err
    assert not list(host.out.glob("parity-report*"))


def test_int8_from_a_hub_snapshot(host):
    with serve_hub() as hub:
        hub.publish("org/clef", host.source)
        cache = host.folder / "hub cache"
        hub_settings = {"HF_ENDPOINT": hub.url, "HF_HUB_CACHE": str(cache), "HF_HUB_OFFLINE": "0"}
        run = host.run("--scheme", "int8", "--src", "org/clef", HF_HOME=str(host.folder / "hf"), **hub_settings)
    assert run.status == 0, run.err
    assert "int-quantized" in (host.folder / "my results-weights/config.json").read_text()
    assert (host.out / "int8.json").exists()
    mounts = mounts_of(run.servers[0])
    assert len(mounts) == len(list(host.source.iterdir()))
    assert all(source.startswith(f"source={cache}") and mode == "readonly" for _, source, _, mode in mounts)


@pytest.mark.parametrize(
    ("fault", "options", "message"),
    [
        ("crash", [], "  | HIP error: the card fell over\nerror: the server ended with status 139 during ask-bf16."),
        ("other weights", [], "serves other weights"),
        ("slow start", ["--start-timeout", "1"], "took more than 1 seconds"),
    ],
)
def test_a_faulty_server_ends_the_run(faulty_host, fault, options, message):
    run = faulty_host.run(*options, FAKE_DOCKER_FAULT=fault)
    assert (run.status, len(run.servers)) == (2, 1)
    assert message in run.err
    assert ("== Asking" in run.err) == (fault == "crash")
    assert_only_its_containers_were_stopped(run)


@pytest.mark.parametrize(("runtime", "interrupt"), [("docker", signal.SIGINT), ("local", signal.SIGTERM)])
def test_an_interrupt_stops_what_was_started(faulty_host, runtime, interrupt):
    hanging = faulty_host.state / "hanging"
    hanging.unlink(missing_ok=True)
    process = faulty_host.start("--runtime", runtime, "--server-python", faulty_host.docker, FAKE_DOCKER_FAULT="hang")
    wait_until(lambda: hanging.exists() or process.poll() is not None)
    started = psutil.Process(process.pid).children(recursive=True)
    rival = subprocess.run(process.args, cwd=faulty_host.folder, env=faulty_host.environment, capture_output=True)
    process.send_signal(interrupt)
    run = faulty_host.finish(process)
    assert run.status == 128 + interrupt, run.err
    assert [each for each in started if each.is_running() and each.status() != psutil.STATUS_ZOMBIE] == []
    assert (rival.returncode, f"process {process.pid} is using".encode() in rival.stderr) == (2, True)
    if runtime == "docker":
        assert_only_its_containers_were_stopped(run)
    else:
        assert values_of("--host", run.servers[0]) == ["127.0.0.1"]
        assert not any(call[0] in ("run", "stop", "rm") for call in run.calls)


def assert_refused_before_any_work(host, run, cause):
    assert run.status == 2
    assert cause in run.err
    assert [call for call in run.calls if call != ["info"]] == []
    assert not list(host.folder.glob("*-weights"))


def test_a_busy_port_is_refused(host):
    with socket.create_server(("127.0.0.1", host.port)):
        assert_refused_before_any_work(host, host.run(), f"Port {host.port} cannot be used")


def test_a_silent_daemon_is_refused(host):
    assert_refused_before_any_work(host, host.run(FAKE_DOCKER_FAULT="no daemon"), "Cannot connect to the Docker daemon")


@pytest.mark.parametrize(
    ("cause", "options"),
    [
        ("absent-card does not exist", ["--device", "absent-card"]),
        ("absent.jsonl", ["--requests", "absent.jsonl"]),
        ("--min-agreement", ["--min-agreement", "most"]),
        ("no Python at", ["--python", "absent-python"]),
        ("holds files that are not ours", ["--out", "bin"]),
        ("unknown option --colour", ["--colour"]),
        ("--gpu needs a value", ["--gpu", "--dry-run"]),
        ("--port must be", ["--port=x[$(touch my-weights)]"]),
        ("--scheme must be", ["--scheme", "int4"]),
        ("makes FP8 only", ["--scheme", "int8", "--engine", "llmcompressor"]),
        ("takes no --src", ["--demo"]),
    ],
)
def test_preflight_refuses(host, cause, options):
    assert_refused_before_any_work(host, host.run(*options), cause)


def test_a_destination_that_the_user_named_is_never_cleared(host):
    run = host.run("--dst", "bin")
    assert_refused_before_any_work(host, run, "is not empty")
    assert host.docker.exists()


def test_the_download_and_the_copy_must_fit_on_their_disk_together(tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=25e9))
    monkeypatch.setattr(run_checks, "measure_hub_source", lambda source: (18e9, 0))
    run_checks.check_disk("org/clef", tmp_path / "copy")
    monkeypatch.setattr(run_checks, "measure_hub_source", lambda source: (18e9, 18e9))
    with pytest.raises(run_checks.CheckError, match=r"25\.0 GB free, and the run needs about 30\.0 GB"):
        run_checks.check_disk("org/clef", tmp_path / "copy")


def test_a_dry_run_prints_commands_that_a_shell_reads_back_and_does_nothing(host):
    run = host.run("--dry-run", "--engine", "llmcompressor", "--", "--vllm-args", '{"seed": 1}')
    assert (run.status, run.calls, host.out.exists()) == (0, [], False)
    commands = [shlex.split(line) for line in run.out.splitlines()]
    servers = [command for command in commands if "--publish" in command]
    assert [values_of("--vllm-args", command) for command in servers] == [['{"seed": 1}']] * 3
    assert any(f"--src={host.source}" in command and "llmcompressor" in command for command in commands)
    assert "hunter2" not in run.out + run.err
