"""The commands as users get them: from a wheel, from a git URL, and as lone scripts under `uv run`."""

import os
import re
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
from checkpoints import ROOT, llama_tensors, manifest_of, quantize, save, sha256

UV = shutil.which("uv", path=Path(sys.executable).parent) or shutil.which("uv")
pytestmark = pytest.mark.skipif(not UV, reason="uv is not installed")
PINNED = {"UV_CONSTRAINT": str(ROOT / "requirements" / "core.txt"), "UV_PYTHON": sys.executable, "PYTHONPATH": ""}


def run(*command, cwd, status=0):
    result = subprocess.run(command, cwd=cwd, env=os.environ | PINNED, capture_output=True, text=True)
    assert result.returncode == status, result.stderr
    return result


@pytest.fixture
def work(tmp_path):
    quantize(save(tmp_path / "source", llama_tensors()), tmp_path / "expected")
    return tmp_path


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """The project's top-level files as they are now, committed or not."""
    folder = tmp_path_factory.mktemp("repository")
    for path in filter(Path.is_file, ROOT.iterdir()):
        if path.name != ".git":
            shutil.copy(path, folder)
    shutil.copytree(ROOT / "clef_fp8", folder / "clef_fp8", ignore=shutil.ignore_patterns("__pycache__"))
    identity = ("-c", "user.name=test", "-c", "user.email=test@example.invalid", "-c", "commit.gpgsign=false")
    for arguments in (("init",), ("add", "."), (*identity, "commit", "-m", "Test")):
        run("git", *arguments, cwd=folder)
    return folder


@pytest.mark.parametrize("way", ["wheel", "git"])
def test_each_installed_command_works(repository, work, way):
    requirement = f"git+file://{repository}"
    if way == "wheel":
        run(UV, "build", "--wheel", "--out-dir", "dist", repository, cwd=work)
        (requirement,) = (work / "dist").glob("*.whl")
    run(UV, "venv", "venv", cwd=work)
    run(UV, "pip", "install", "--python", "venv", requirement, cwd=work)
    commands = work / "venv" / "bin"

    run(commands / "quantize-fp8", "--src", "source", "--dst", "fp8", "--expect", "expected/MANIFEST.json", cwd=work)
    assert manifest_of(work / "fp8")["files"] == manifest_of(work / "expected")["files"]
    assert manifest_of(work / "fp8")["script_sha256"] == sha256(ROOT / "quantize_fp8.py")
    assert "become INT8" in run(commands / "convert-weights", "--src", "fp8", "--dry-run", cwd=work).stdout
    run(commands / "clef-parity", "prepare", "--text-only", cwd=work)
    without_extra = ("--src", "source", "--dst", "x", "--unverified", "--engine", "llmcompressor")
    assert "extra `reference`" in run(commands / "quantize-fp8", *without_extra, cwd=work, status=2).stderr
    assert list(work.glob("venv/lib/*/site-packages/clef_fp8/serve/Dockerfile"))
    assert "--backend" in run(commands / "serve-clef", "--help", cwd=work).stdout


def test_the_standalone_scripts_run_alone(work):
    for script in ("quantize_fp8.py", "parity.py"):
        shutil.copy(ROOT / script, work)
    run(UV, "run", "quantize_fp8.py", "--reproduce", "expected/MANIFEST.json", "--src", "source", cwd=work)
    run(UV, "run", "parity.py", "prepare", "--text-only", cwd=work)


def test_the_scripts_ask_for_the_versions_that_the_project_does():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    wanted = set()
    for script in ("quantize_fp8.py", "parity.py"):
        block = re.search(r"# /// script\n(.*?)# ///\n", (ROOT / script).read_text(), re.DOTALL)[1]
        wanted.update(tomllib.loads(re.sub(r"(?m)^# ?", "", block))["dependencies"])
    assert wanted <= set(project["dependencies"])
