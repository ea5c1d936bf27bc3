"""The two places where a server can run. Both run a copy of the package that is taken when the run starts."""

import csv
import io
import os
import secrets
import shutil
import subprocess
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from clef_fp8.chain import ChainError, platforms
from clef_fp8.chain.finished import digest, digest_files
from clef_fp8.chain.jobs import Command, Runner, say

PACKAGE = Path(__file__).parent.parent
PROBE = ("-m", "clef_fp8.chain.probe")
MODEL_NAME = "clef-flash"
CONTAINER_PORT = 8080
PROXY_VARIABLES = ("HTTP_PROXY", "HTTPS_PROXY", "ALL_PROXY", "NO_PROXY")


class Runtime(Protocol):
    def check(self) -> None:
        """Refuse a host that cannot run it."""

    def prepare(self, runner: Runner) -> list[str]:
        """Make it ready, and return what versions.txt says of it."""

    def probe(self, question: str, folder: Path) -> Command: ...

    def server(self, folder: Path, port: int) -> Command: ...


def stage_code(folder: Path) -> None:
    """The package alone. A checkout may hold gigabytes, and site-packages would hide the server's own libraries."""
    shutil.rmtree(folder, ignore_errors=True)
    no_caches = shutil.ignore_patterns("__pycache__")
    shutil.copytree(PACKAGE, folder / PACKAGE.name, ignore=no_caches, copy_function=shutil.copyfile)
    shutil.copyfile(PACKAGE.parent / "serve_clef.py", folder / "serve_clef.py")
    for path in (folder, *folder.rglob("*")):  # whatever the umask, an image's user must be able to read them
        path.chmod(0o755 if path.is_dir() else 0o644)


@dataclass(frozen=True)
class Local:
    code: Path
    server_args: Sequence[str]
    gpu: int | None
    python: str

    def check(self) -> None:
        if not shutil.which(self.python):
            raise ChainError(f"there is no Python at {self.python}.")

    def prepare(self, runner: Runner) -> list[str]:
        return []

    def probe(self, question: str, folder: Path) -> Command:
        return self.command(*PROBE, question, str(folder), *self.server_args)

    def server(self, folder: Path, port: int) -> Command:
        address = ("--host", "127.0.0.1", "--port", str(port), "--name", MODEL_NAME)
        return self.command(str(self.code / "serve_clef.py"), str(folder), *self.server_args, *address)

    def command(self, *arguments: str) -> Command:
        search_path = os.pathsep.join(filter(None, [str(self.code), os.environ.get("PYTHONPATH")]))
        variables = [f"PYTHONPATH={search_path}", "PYTHONDONTWRITEBYTECODE=1"]  # `code` is hashed
        if self.gpu is not None:  # vLLM on ROCm refuses to start if the two differ
            variables += [f"HIP_VISIBLE_DEVICES={self.gpu}", *platforms.cuda_variables(self.gpu)]
        return Command(["env", *variables, self.python, *arguments])


@dataclass(frozen=True)
class Docker:
    code: Path
    server_args: Sequence[str]
    gpu: int
    platform: str
    base_image: str
    devices: Sequence[str]
    docker_args: Sequence[str]

    @property
    def image(self) -> str:
        """The tag follows what goes into the image, so an image that has it is current."""
        return f"clef-fp8-server:{digest(self.base_image, digest_files(self.code))}"

    def check(self) -> None:
        if not shutil.which("docker"):
            raise ChainError("docker is not installed. Install it, or use --runtime local.")
        if (info := ask_docker("info")).returncode != 0:
            raise ChainError(f"Docker does not answer: {info.stderr.strip()}")
        platforms.require_devices(self.devices)

    def prepare(self, runner: Runner) -> list[str]:
        if not runner.dry_run and ask_docker("image", "inspect", self.image).returncode == 0:
            say(f"Image {self.image}: already built")
        else:
            say(f"Building {self.image} from {self.base_image}")
            build = ["docker", "build", "--file", str(self.code / PACKAGE.name / "serve" / "Dockerfile")]
            build += ["--build-arg", f"BASE_IMAGE={self.base_image}", *proxy_options("--build-arg")]
            runner.step("image", Command([*build, "--tag", self.image, str(self.code)]))
        if runner.dry_run:
            return []
        image_id = ask_docker("image", "inspect", "--format", "{{.Id}}", self.image).stdout.strip()
        return [ask_docker("--version").stdout.strip(), f"image {self.image} from {self.base_image}, {image_id}"]

    def probe(self, question: str, folder: Path) -> Command:
        options = ("--interactive", "--entrypoint", "python3")
        return self.command(folder, options, [*PROBE, question, "/model", *self.server_args])

    def server(self, folder: Path, port: int) -> Command:
        options = ("--publish", f"127.0.0.1:{port}:{CONTAINER_PORT}")
        address = ("--port", str(CONTAINER_PORT), "--name", MODEL_NAME)
        return self.command(folder, options, ["/model", *self.server_args, *address])

    def command(self, folder: Path, options: Sequence[str], arguments: Sequence[str]) -> Command:
        name = f"clef-fp8-{secrets.token_hex(6)}"
        words = ["docker", "run", "--rm", "--init", "--name", name, "--ipc=host"]
        words += platforms.device_options(self.devices)
        words += platforms.card_options(self.platform, self.gpu, self.docker_args)
        words += [*proxy_options("--env"), *self.docker_args, *mount_options(folder), *options]
        # The client passes SIGTERM on. The removal is for a container that was deaf, or still being created.
        return Command([*words, self.image, *arguments], clean_up=["docker", "rm", "--force", name])


def ask_docker(*arguments: str) -> "subprocess.CompletedProcess[str]":
    return subprocess.run(["docker", *arguments], capture_output=True, text=True, errors="replace", check=False)


def proxy_options(option: str) -> list[str]:
    """A name with no value makes Docker read the value itself, so a proxy's password is on no command line."""
    names = [*PROXY_VARIABLES, *map(str.lower, PROXY_VARIABLES)]
    return [word for name in names if os.environ.get(name) for word in (option, name)]


def mount_options(folder: Path) -> list[str]:
    """A Hub snapshot's files are links out of its folder, so there each link's target is mounted in its place."""
    files = sorted(path for path in folder.glob("*") if path.is_file())
    mounts = {"/model": folder}
    if any(file.is_symlink() for file in files):
        mounts = {f"/model/{file.name}": file.resolve() for file in files}
    options = []
    for target, source in mounts.items():
        line = io.StringIO()  # Docker reads --mount as a line of CSV
        csv.writer(line).writerow(["type=bind", f"source={source}", f"target={target}", "readonly"])
        options += ["--mount", line.getvalue().removesuffix("\r\n")]
    return options
