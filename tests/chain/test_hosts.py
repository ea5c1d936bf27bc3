"""Platforms, the image, and the Python that a clone sets itself up with."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from chain_support import values_of, write_program
from packaging.requirements import Requirement
from serve_support import ROOT

from clef_fp8.chain import cli, platforms
from clef_fp8.chain.host import list_versions
from clef_fp8.chain.jobs import Runner
from clef_fp8.chain.runtimes import stage_code


def runtime_for(*options):
    args = cli.build_parser().parse_args(["--out=/out", *options, "prepare-server"])
    return cli.choose_runtime(Runner(args.out, dry_run=True), args)


def server_command(*options):
    return runtime_for(*options).server(Path("/copy"), 8080).words


@pytest.mark.parametrize(
    ("signs", "platform"),
    [
        ([], "rocm"),
        (["dev/kfd"], "rocm"),
        (["dev/nvidiactl", "dev/dri"], "cuda"),
        (["proc/driver/nvidia"], "cuda"),
        (["dev/kfd", "dev/nvidiactl"], "rocm"),
    ],
)
def test_the_platform_follows_the_devices(tmp_path, capsys, signs, platform):
    for sign in signs:
        (tmp_path / sign).mkdir(parents=True)
    assert platforms.choose_platform(tmp_path) == platform
    platforms.explain_choice(tmp_path)
    assert ("--platform cuda" in capsys.readouterr().err) == (signs == ["dev/kfd", "dev/nvidiactl"])


@pytest.mark.parametrize(
    ("platform", "nvidia_smi", "image", "devices"),
    [
        ("rocm", "echo 570.86.15", "vllm/vllm-openai-rocm:v0.22.1", ["/dev/kfd", "/dev/dri"]),
        ("cuda", "echo 570.86.15; echo 570.86.15", "vllm/vllm-openai:v0.22.1-cu129", []),
        ("cuda", "echo NVIDIA-SMI has failed; exit 9", "vllm/vllm-openai:v0.22.1", []),
    ],
)
def test_the_platform_and_the_driver_choose_the_image(tmp_path, monkeypatch, platform, nvidia_smi, image, devices):
    write_program(tmp_path / "nvidia-smi", nvidia_smi)
    monkeypatch.setenv("PATH", str(tmp_path))
    assert runtime_for("--platform", platform).base_image == image
    assert values_of("--device", server_command("--platform", platform)) == devices


def test_a_card_is_chosen_among_those_that_the_user_passes_in():
    server = server_command("--platform", "cuda", "--docker-arg=--gpus=all", "--gpu", "1")
    assert "--gpus" not in server
    assert {"CUDA_DEVICE_ORDER=PCI_BUS_ID", "CUDA_VISIBLE_DEVICES=1"} <= set(values_of("--env", server))


def test_a_local_server_is_shown_one_card_on_either_platform():
    server = server_command("--runtime", "local", "--gpu", "2")
    assert {"HIP_VISIBLE_DEVICES=2", "CUDA_DEVICE_ORDER=PCI_BUS_ID", "CUDA_VISIBLE_DEVICES=2"} <= set(server)


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can give a file to any group")
def test_the_groups_of_the_devices_are_passed_by_number(tmp_path):
    (tmp_path / "dri/by-path").mkdir(parents=True)
    for name, group in {"kfd": 105, "dri/card0": 44, "dri/renderD128": 105}.items():
        (tmp_path / name).touch()
        os.chown(tmp_path / name, -1, group)
    options = platforms.device_options([f"{tmp_path}/kfd:/dev/kfd", f"{tmp_path}/dri"])
    assert values_of("--group-add", options) == ["44", "105"]


# ---- The image ----


def test_any_user_can_read_the_images_code_and_it_runs_without_the_converters_libraries(tmp_path):
    umask = os.umask(0o077)
    try:
        stage_code(tmp_path / "code")
    finally:
        os.umask(umask)
    assert {path.stat().st_mode & 0o777 for path in tmp_path.rglob("*")} == {0o644, 0o755}
    program = (
        "import sys; sys.modules.update(dict.fromkeys(['numba', 'xxhash', 'matplotlib', 'parity']));"
        "import serve_clef, clef_fp8.chain.probe as probe; print(probe.__file__)"
    )
    environment = os.environ | {"PYTHONPATH": str(tmp_path / "code")}
    assert str(tmp_path) in subprocess.check_output([sys.executable, "-Pc", program], env=environment, text=True)


@pytest.mark.parametrize(("found", "wanted"), [("5.9.0", "5.12.1"), ("5.27.1", "5.27.1")])
def test_the_install_line_needs_only_pip_and_holds_it_to_what_vllm_requires(tmp_path, found, wanted):
    (tmp_path / f"transformers-{found}.dist-info").mkdir()
    (tmp_path / f"transformers-{found}.dist-info/METADATA").write_text(f"Name: transformers\nVersion: {found}")
    required = ["grpcio==1.78.0", "fastapi[standard]>=0.115.0", 'six>=1.16.0; python_version > "3.11"']
    (tmp_path / "vllm-0.22.1.dist-info").mkdir()
    metadata = ["Name: vllm", "Version: 0.22.1", *(f"Requires-Dist: {line}" for line in required)]
    (tmp_path / "vllm-0.22.1.dist-info/METADATA").write_text("\n".join(metadata))
    (tmp_path / "pip.py").write_text("import sys; print(*sys.argv[1:], sep='\\n')")
    write_program(tmp_path / "python3", f'exec {sys.executable} -S "$@"')
    for tool in ("sed", "sort", "tail"):
        (tmp_path / tool).symlink_to(shutil.which(tool))

    [line] = re.findall(r"(?m)^RUN ((?:.*\\\n)*.*)", (ROOT / "clef_fp8/serve/Dockerfile").read_text())
    shell = ["/bin/sh", "-c", line.replace("/tmp/", f"{tmp_path}/")]
    pip = subprocess.check_output(shell, env={"PATH": tmp_path, "PYTHONPATH": tmp_path}, text=True).splitlines()
    constraints = map(Requirement, Path(*values_of("--constraint", pip)).read_text().splitlines())
    assert {(each.name, str(each.specifier), *each.extras) for each in constraints} == {
        ("grpcio", "==1.78.0"),
        ("fastapi", ">=0.115.0"),
        ("six", ">=1.16.0"),
    }
    tested = (ROOT / "requirements/dev.txt").read_text().split()
    assert [word for word in pip if word.startswith("kserve") and word in tested]
    assert f"transformers=={wanted}" in pip


# ---- A clone's own environment ----


def test_a_newer_python_is_found_beside_an_old_python3(tmp_path):
    for name in ("python3", "python3.13"):
        write_program(tmp_path / name, "exit 1")  # as the version check answers on 3.10, or a shim for an absent one
    (tmp_path / "python3.12").symlink_to(sys.executable)
    environment = {"PATH": f"{tmp_path}{os.pathsep}{os.environ['PATH']}"}
    command = [ROOT / "tools/setup_env.sh", "base"]
    assert subprocess.check_output(command, env=environment, text=True) == "python3.12\n"

    named = subprocess.run(command, env=environment | {"PYTHON": "python3"}, capture_output=True, text=True)
    assert "found no Python 3.11 or newer as python3." in named.stderr
    assert named.returncode == 2


def test_a_package_that_another_hides_is_not_listed(tmp_path, monkeypatch):
    (tmp_path / "numpy-9.9.dist-info").mkdir()
    (tmp_path / "numpy-9.9.dist-info" / "METADATA").write_text("Name: numpy\nVersion: 9.9\n")
    monkeypatch.syspath_prepend(tmp_path)
    assert [line for line in list_versions() if line.startswith("numpy ")] == ["numpy 9.9"]
