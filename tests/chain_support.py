"""A host for run_all.sh: the real converters and parity.py, and a recording `docker` on the PATH."""

import csv
import json
import os
import shlex
import subprocess
import sys
from types import SimpleNamespace

import psutil
from serve_support import ROOT, free_port

PROXY = "http://operator:hunter2@127.0.0.1:9"
REQUEST = {"state": "mine", "questions": {"q": {"type": "noul", "instructions": "Is it?"}}}


def write_program(path, script):
    path.write_text(f"#!/bin/sh\n{script}\n")
    path.chmod(0o755)
    return path


class Host:
    def __init__(self, folder, source):
        self.folder, self.source, self.port = folder, source, free_port()
        self.out, self.state, self.docker = folder / "my results", folder / "docker-state", folder / "bin/docker"
        self.script, self.python = ROOT / "run_all.sh", sys.executable
        self.platform = ["--platform", "rocm", "--device", folder / "kfd"]
        self.state.mkdir()
        self.docker.parent.mkdir()
        fake = shlex.join([sys.executable, "-I", "-S", str(ROOT / "tests/serve_fake_docker.py")])
        write_program(self.docker, f'exec {fake} "$@"')
        write_program(folder / "bin/nvidia-smi", "echo 580.65.06")
        (folder / "kfd").touch()
        (folder / "my requests.jsonl").write_text(json.dumps(REQUEST))
        self.environment = {name: value for name, value in os.environ.items() if not name.lower().endswith("_proxy")}
        self.environment |= {"FAKE_DOCKER_STATE": str(self.state), "HTTPS_PROXY": PROXY}
        self.environment["NUMBA_OPT"] = "0"  # the models are tiny, and compiling is most of a conversion's time
        self.environment["PATH"] = f"{self.docker.parent}{os.pathsep}{os.environ['PATH']}"

    def start(self, *options, **environment):
        command = [self.script, "--python", self.python, "--src", self.source, "--unverified"]
        command += ["--out", self.out.name, "--port", self.port, *self.platform]
        command += ["--no-built-in", "--requests", "my requests.jsonl", *options]
        return self.launch(command, **environment)

    def launch(self, command, **environment):
        (self.state / "calls.jsonl").write_text("")
        return subprocess.Popen(
            list(map(str, command)),
            cwd=self.folder,
            env=self.environment | environment,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )

    def finish(self, process):
        out, err = process.communicate()
        calls = [json.loads(line) for line in (self.state / "calls.jsonl").read_text().splitlines()]
        servers = [call for call in calls if "--port" in call]
        assert "Traceback" not in err, err
        for path in self.state.glob("*.pid"):
            assert not psutil.pid_exists(int(path.stem))
            path.unlink()
        return SimpleNamespace(status=process.returncode, out=out, err=err, calls=calls, servers=servers)

    def run(self, *options, **environment):
        return self.finish(self.start(*options, **environment))


def values_of(option, call):
    return [call[index + 1] for index, argument in enumerate(call) if argument == option]


def mounts_of(call):
    return list(csv.reader(values_of("--mount", call)))


def commands_of(dry_run):
    assert dry_run.status == 0, dry_run.err
    return [shlex.split(line) for line in dry_run.out.splitlines()]
