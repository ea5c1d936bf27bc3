"""The commands in examples/, run as written. The Slurm script runs on real Slurm, and is opt-in: `make test-slurm`."""

import os
import re
import shlex
import socket
import subprocess
import sys
import time

import pytest
import yaml
from checkpoints import ROOT, convert, flip_byte, hashes_of, llama_tensors, manifest_of, mend_manifest, save

EXAMPLES = ROOT / "examples"
SLURM_CONF = """\
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
SlurmctldPort={ports[0]}
SlurmdPort={ports[1]}
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
AuthType=auth/none
CredType=cred/none
SlurmUser=root
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool
SlurmctldPidFile={folder}/controller.pid
SlurmdPidFile={folder}/node.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
ReturnToService=2
NodeName={host} NodeAddr=127.0.0.1 CPUs=4
PartitionName=test Nodes=ALL Default=YES State=UP
"""


@pytest.fixture
def source(hub, tmp_path):
    hub.publish("org/model", save(tmp_path / "source", llama_tensors(layers=2), shards=5))
    return tmp_path / "source"


def test_the_kubernetes_jobs_commands_make_the_copy(converter, source, tmp_path):
    settings, parts, merge = yaml.safe_load_all((EXAMPLES / "kubernetes.yaml").read_text())
    variables = settings["data"] | {"SRC": "org/model", "DST": str(tmp_path / "copy")}

    def run_pod(job, **more):
        [container] = job["spec"]["template"]["spec"]["containers"]
        program, *words = container["command"] + container.get("args", [])
        assert program == "convert-weights"
        converter(*(re.sub(r"\$\((\w+)\)", lambda name: (variables | more)[name[1]], word) for word in words)).expect(0)

    for index in range(parts["spec"]["completions"]):
        run_pod(parts, JOB_COMPLETION_INDEX=str(index))
    run_pod(merge)
    whole = convert(source, tmp_path / "whole", "--keep-shards", "--scheme", variables["SCHEME"])
    assert manifest_of(tmp_path / "copy")["files"] == manifest_of(whole)["files"]


def test_the_workflows_commands_pass_an_honest_copy_and_no_other(cli, hub, source, tmp_path, monkeypatch):
    copy = tmp_path / "copy"
    cli("--src", "org/model", "--dst", copy).expect(0)
    hub.publish("org/copy", copy)
    monkeypatch.chdir(tmp_path)
    steps = yaml.safe_load((EXAMPLES / "github-actions.yml").read_text())["jobs"]["prove"]["steps"]
    lines = [step["run"].replace("$COPY", "org/copy") for step in steps if "quantize_fp8.py" in step.get("run", "")]

    def statuses():
        return [cli(*shlex.split(line)[3:]).status for line in lines]

    (tmp_path / "MANIFEST.json").write_bytes((copy / "MANIFEST.json").read_bytes())
    assert statuses() == [0, 0]
    flip_byte(copy / "model.safetensors")
    mend_manifest(copy)
    assert statuses() == [1, 0]
    (tmp_path / "MANIFEST.json").write_bytes((copy / "MANIFEST.json").read_bytes())
    assert statuses() == [0, 1]


def wait_until(condition, what):
    deadline = time.monotonic() + 300
    while not condition():
        assert time.monotonic() < deadline, what
        time.sleep(0.05)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


@pytest.fixture
def slurm(tmp_path):
    """Runs a command on a cluster of this machine alone, which listens on loopback."""
    if not os.environ.get("CLEF_TEST_SLURM"):
        pytest.skip("opt-in: make test-slurm")
    host, ports = socket.gethostname().partition(".")[0], (free_port(), free_port())
    (tmp_path / "slurm.conf").write_text(SLURM_CONF.format(host=host, ports=ports, folder=tmp_path))
    launcher = tmp_path / "convert-weights"
    launcher.write_text(f'#!/bin/sh\nexec {shlex.join([sys.executable, str(ROOT / "convert_weights.py")])} "$@"\n')
    launcher.chmod(0o755)
    variables = {"SLURM_CONF": str(tmp_path / "slurm.conf"), "PATH": f"{tmp_path}:{os.environ['PATH']}"}
    settings = {"env": os.environ | variables | {"CPUS_PER_PART": "2"}, "cwd": tmp_path}
    daemons = [subprocess.Popen([name, "-D"], **settings) for name in ("slurmctld", "slurmd")]

    def run(*command):
        return subprocess.run(list(map(str, command)), stdout=subprocess.PIPE, text=True, **settings).stdout

    try:
        wait_until(lambda: "idle" in run("sinfo", "--noheader"), "the node did not come up")
        yield run
    finally:
        run("scancel", "--partition=test")
        for daemon in daemons:
            daemon.terminate()
            daemon.wait()


def test_the_slurm_script_survives_a_killed_part(slurm, source, tmp_path):
    copy = tmp_path / "a copy, with $odd 'words'"

    def submit():
        return re.search(r"job (\d+)", slurm(EXAMPLES / "slurm.sh", 3, "--src", source, "--dst", copy))[1]

    def wait_for_the_queue():
        wait_until(lambda: not slurm("squeue", "--noheader"), "the jobs did not end")

    array, journal = submit(), copy / ".parts/1-of-3/.partial/.journal"
    wait_until(journal.exists, "part 1 did not start")
    slurm("scancel", "--signal=KILL", "--full", f"{array}_1")  # while it compiles its kernels
    wait_for_the_queue()
    assert journal.exists()
    assert sorted(path.parent.name for path in copy.glob(".parts/*/MANIFEST.json")) == ["0-of-3", "2-of-3"]
    assert hashes_of(copy) == {}

    submit()
    wait_for_the_queue()
    assert hashes_of(copy) == hashes_of(convert(source, tmp_path / "whole", "--keep-shards"))
