"""The whole chain, from the command line, against the recording `docker`."""

import json
import shutil
import signal
import subprocess
import sys
import sysconfig

import psutil
import pytest
from chain_support import Host, commands_of, mounts_of, values_of, write_program
from hub_server import serve_hub
from serve_support import ROOT, wait_until


@pytest.fixture(scope="module")
def faulty_host(tmp_path_factory, source):
    """Shared by runs that never get an answer, so that the copy is made once."""
    host = Host(tmp_path_factory.mktemp("faults"), source)
    host.crashed = host.run(FAKE_DOCKER_FAULT="crash")
    return host


def start_asking(host, *options, client="true", **environment):
    """One round alone, in a folder that a whole run has prepared."""
    command = [sys.executable, "-m", "clef_fp8.chain", "--out", host.out, "--port", 0, *options]
    return host.launch([*command, "ask", "bf16", "source", host.source, client], PYTHONPATH=str(ROOT), **environment)


def assert_only_its_containers_were_removed(run):
    started = [values_of("--name", call)[0] for call in run.calls if call[0] == "run"]
    assert [call[-1] for call in run.calls if call[0] in ("stop", "rm", "kill")] == started


def test_the_chain_on_rocm_and_what_later_runs_repeat(host):
    options = ["--gpu", "3", "--image", "example/vllm:1", "--docker-arg", "--cap-add=SYS_PTRACE"]
    run = host.run(*options)
    assert (run.status, run.out) == (0, f"{host.out}/parity-report.md\n"), run.err
    kept = {"parity-report.md", "bf16.json", "bf16-again.json", "fp8.json", "MANIFEST.json", "versions.txt", "logs"}
    assert kept <= {path.name for path in host.out.iterdir()}
    assert "vllm 0.0.fake" in (host.out / "versions.txt").read_text()
    assert run.err.index("10 to 15 times slower") < run.err.index("== Making the copy")
    assert b'"state": "mine"' in (host.state / "counted requests").read_bytes()

    [build] = [call for call in run.calls if call[0] == "build"]
    [image] = values_of("--tag", build)
    assert values_of("--build-arg", build) == ["BASE_IMAGE=example/vllm:1", "HTTPS_PROXY"]
    assert values_of("--file", build) == [f"{build[-1]}/clef_fp8/serve/Dockerfile"]
    assert (host.state / image / "clef_fp8/serve/Dockerfile").is_file()
    for call, folder in zip(run.servers, [f"{host.out}-weights", host.source, host.source], strict=True):
        assert mounts_of(call) == [["type=bind", f"source={folder}", "target=/model", "readonly"]]
        assert values_of("--publish", call) == [f"127.0.0.1:{host.port}:8080"]
        assert values_of("--env", call) == ["HIP_VISIBLE_DEVICES=3", "HTTPS_PROXY"]
        assert values_of("--device", call) == [str(host.folder / "kfd")]
        assert values_of("--group-add", call) == [str((host.folder / "kfd").stat().st_gid)]
        assert call.index("--cap-add=SYS_PTRACE") < call.index(image) == call.index("/model") - 1
    assert_only_its_containers_were_removed(run)
    written = [path.read_bytes() for path in host.out.rglob("*") if path.is_file()]
    assert not any(b"hunter2" in content for content in [*written, repr(run).encode()])

    # Other limits change the verdict alone, and a damaged run is the only one that is asked again.
    shard = next(host.folder.glob("*-weights/model*.safetensors"))
    made_at = shard.stat().st_mtime_ns
    (host.out / "bf16-again.json").write_text("{}")
    run = host.run(*options, "--max-change", "0.01", FAKE_DOCKER_CARD=json.dumps({"free_bytes": 50 << 30}))
    assert (run.status, len(run.servers), shard.stat().st_mtime_ns) == (1, 1, made_at), run.err
    assert not any(call[0] == "build" for call in run.calls)

    # The next step after a FAIL makes another copy to ask, and a run that then fails leaves no verdict behind.
    ignore = ["--ignore", "re:.*down_proj", "re:.*out_proj", "--ignore=re:.*o_proj"]
    run = host.run(*ignore, *options, FAKE_DOCKER_FAULT="no start")
    assert (run.status, len(run.servers)) == (2, 1), run.err
    assert "  | out of memory while loading" in run.err
    ignored = json.loads((shard.parent / "config.json").read_text())["quantization_config"]["ignore"]
    assert {"down_proj", "out_proj", "o_proj"} <= {name.rpartition(".")[2] for name in ignored}
    assert not list(host.out.glob("parity-report*"))


def test_the_chain_on_cuda_in_int8_from_a_hub_snapshot_by_the_script_alone(host):
    """The project is installed as a wheel would put it: its top-level modules and its package in site-packages."""
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", host.folder / "venv"], check=True)
    [site_packages] = host.folder.glob("venv/lib/*/site-packages")
    (site_packages / "libraries.pth").write_text(sysconfig.get_path("purelib"))
    shutil.copytree(ROOT / "clef_fp8", site_packages / "clef_fp8")
    for module in ROOT.glob("*.py"):
        shutil.copy(module, site_packages)
    host.script, host.python = shutil.copy(ROOT / "run_all.sh", host.folder / "bin"), "venv/bin/python"
    host.platform = ["--platform", "cuda"]
    host.environment.pop("PYTHONPATH", None)
    (host.folder / "json.py").write_text("raise SystemExit('a file in the working folder was imported')")

    with serve_hub() as hub:
        hub.publish("org/clef", host.source)
        cache = host.folder / "hub cache"
        settings = {"HF_ENDPOINT": hub.url, "HF_HUB_CACHE": str(cache), "HF_HUB_OFFLINE": "0"}
        settings |= {"HF_HOME": str(host.folder / "hf"), "FAKE_DOCKER_CARD": '{"architecture": "sm_90"}'}
        run = host.run("--scheme", "int8", "--src", "org/clef", "--gpu", "1", **settings)
    assert run.status == 0, run.err
    assert "int-quantized" in (host.folder / "my results-weights/config.json").read_text()
    assert (host.out / "int8.json").exists()
    [build] = [call for call in run.calls if call[0] == "build"]
    assert "BASE_IMAGE=vllm/vllm-openai:v0.22.1" in build
    for call in [call for call in run.calls if call[0] == "run"]:
        assert (values_of("--gpus", call), values_of("--device", call)) == (["device=1"], [])
    mounts = mounts_of(run.servers[1])
    assert len(mounts) == len(list(host.source.iterdir()))
    assert all(source.startswith(f"source={cache}") and mode == "readonly" for _, source, _, mode in mounts)
    assert_only_its_containers_were_removed(run)


def test_the_script_alone_says_how_to_install_the_project(host):
    host.script = shutil.copy(ROOT / "run_all.sh", host.folder)
    host.python = write_program(host.folder / "bare python", f'exec {sys.executable} -I -S "$@"')
    run = host.run()
    assert run.status == 2
    assert run.err.endswith(f"PROJECT:\n  {host.folder}/bare\\ python -m pip install PROJECT\n")
    assert not host.out.exists()


def test_a_server_that_dies_ends_the_run_with_its_last_words(faulty_host):
    run = faulty_host.crashed
    assert "  | HIP error: the card fell over\nerror: the server ended with status 139 during ask-fp8." in run.err
    assert (run.status, len(run.servers)) == (2, 1)
    assert_only_its_containers_were_removed(run)


@pytest.mark.parametrize(
    ("fault", "seconds", "message"),
    [("other weights", 300, "serves other weights"), ("slow start", 1, "took more than 1 seconds")],
)
def test_a_server_that_is_not_confirmed_is_asked_nothing(faulty_host, fault, seconds, message):
    run = faulty_host.finish(start_asking(faulty_host, "--start-timeout", seconds, FAKE_DOCKER_FAULT=fault))
    assert message in run.err
    assert "== Asking" not in run.err
    assert run.status == 2
    assert run.calls[-1][:2] == ["rm", "--force"]


def test_answers_are_kept_until_the_requests_or_the_servers_settings_change(faulty_host):
    def servers_started(*options):
        run = faulty_host.finish(start_asking(faulty_host, *options))
        assert run.status == 0, run.err
        return len(run.servers)

    assert [servers_started(), servers_started()] == [1, 0]
    (faulty_host.out / ".state/requests").write_text("the digest of other requests")
    assert [servers_started(), servers_started("--gpu", 1)] == [1, 1]


def interrupt(host, process, number, when_waiting=lambda: None):
    hanging = host.state / "hanging"
    wait_until(lambda: hanging.exists() or process.poll() is not None)
    hanging.unlink()
    started = psutil.Process(process.pid).children(recursive=True)
    when_waiting()
    process.send_signal(number)
    run = host.finish(process)
    assert run.status == 128 + number, run.err
    assert [each for each in started if each.is_running() and each.status() != psutil.STATUS_ZOMBIE] == []
    return run


def test_a_run_keeps_a_second_one_out_and_ctrl_c_stops_what_it_started(faulty_host):
    def start_rival():
        rival = subprocess.run(process.args, cwd=faulty_host.folder, capture_output=True, text=True)
        assert f"process {process.pid} is using" in rival.stderr
        assert rival.returncode == 2

    process = faulty_host.start(FAKE_DOCKER_FAULT="hang")
    assert_only_its_containers_were_removed(interrupt(faulty_host, process, signal.SIGINT, start_rival))


def test_a_local_server_listens_on_loopback_and_is_stopped_with_its_clients_children(faulty_host):
    client = write_program(faulty_host.folder / "client", 'sleep 600 & touch "$FAKE_DOCKER_STATE/hanging"; wait')
    process = start_asking(faulty_host, "--runtime=local", "--server-python", faulty_host.docker, client=client)
    run = interrupt(faulty_host, process, signal.SIGTERM)
    assert [values_of("--host", call) for call in run.calls] == [["127.0.0.1"]]


def test_a_dry_run_needs_no_install_does_nothing_and_prints_what_a_shell_reads_back(host):
    host.python = write_program(host.folder / "bare python", f'exec {sys.executable} -S "$@"')
    run = host.run("--dry-run", "--engine", "llmcompressor", "--", "--vllm-args", '{"seed": 1}')
    commands = commands_of(run)
    assert (run.calls, host.out.exists()) == ([], False)
    # The server's options are judged in the container, where vLLM is, and at first before the download.
    containers = [command for command in commands if command[:2] == ["docker", "run"]]
    assert [values_of("--vllm-args", command) for command in containers] == [['{"seed": 1}']] * 5
    assert any(f"--src={host.source}" in command and "llmcompressor" in command for command in commands)
    assert "hunter2" not in run.out + run.err


@pytest.mark.parametrize("flags", ["fp8-channel", "W4A16 --group-size 64", "NVFP4A16 --search-scales"])
def test_another_scheme_reaches_its_converter_and_names_its_run(host, flags):
    scheme = flags.split()[0]
    commands = commands_of(host.run("--dry-run", "--scheme", *flags.split()))
    conversions = [command for command in commands if "--dst" in command]
    assert {(command[1], *values_of("--scheme", command)) for command in conversions} == {
        (f"{ROOT}/convert_weights.py", scheme)
    }
    assert all(flags in " ".join(command) for command in conversions)
    assert f"{host.out}/{scheme}.json" in commands[-1]
