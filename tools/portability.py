"""Reproduce the stored manifests, one for each scheme and dtype, under all that must not change a byte.

python -m tools.portability [--python EXECUTABLE...] [--command COMMAND...]
"""

from __future__ import annotations

import argparse
import contextlib
import io
import os
import platform
import shlex
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import llvmlite.binding
import numba
import numpy as np

import convert_weights
from clef_fp8.base.jsonfile import Json, read_json
from clef_fp8.base.threads import Array
from clef_fp8.checkpoint.tensors import Tensor
from tools import make_standin

ROOT = Path(__file__).parent.parent
# Named SOURCE.SCHEME.json. Each was written by a release, and every later release must reproduce it.
MANIFESTS = ROOT / "tests" / "released"
SAME_FIGURES = ("files", "relative_error_mean", "relative_error_max", "worst_weight")


class Setting(NamedTuple):
    name: str
    variables: Mapping[str, str] = {}
    threads: int = 2
    umask: int = 0o022
    folder: str = "work"
    python: Sequence[str] = (sys.executable,)


def awkward_values(tensor: Tensor, seed: int) -> Iterator[Array]:
    """Bell-shaped values whose size changes every 128 rows, from below the smallest subnormal to near the largest."""
    noise = np.concatenate(list(make_standin.random_values(tensor._replace(dtype="F32"), seed))).reshape(tensor.shape)
    exponents = [0, -30, -16, -9, 12, 19] if tensor.dtype == "F16" else [0, -170, -126, -116, -38, 130]
    by_row = np.resize(np.repeat(exponents, 128), (len(noise), 1))
    values = np.ldexp(noise.astype(np.float64), by_row).astype(np.float32)
    yield make_standin.store_as(tensor.dtype, values)


def write_sources(folder: Path) -> None:
    make_standin.make_standin(folder / "clef", "tiny", max_shard_size=10_000_000)
    make_standin.write_minimax(folder / "minimax", layers=2, experts=2, width=200, max_shard_size=200_000)
    for dtype in ("BF16", "F16", "F32"):
        tensors = [Tensor(f"model.layers.{n}.mlp.down_proj.weight", dtype, (768, 384)) for n in range(3)]
        make_standin.write_checkpoint(folder / dtype.lower(), {}, tensors, 1_500_000, make_values=awkward_values)


def list_manifests() -> list[Path]:
    """Those of one calibration file lie beside it."""
    return sorted([*MANIFESTS.glob("*.json"), *MANIFESTS.glob("calibrated-*/*.json")])


def has_same_figures(stored: Json, repeated: Json) -> bool:
    for manifest in (stored, repeated) if "decisions" in stored else ():  # from that format on, the advice is today's
        del manifest["files"]["QUANTIZATION.md"]
    return all(stored[key] == repeated[key] for key in SAME_FIGURES)


def reproduce_all(sources: Path, work: Path, threads: int) -> list[str]:
    """The manifests whose files or error figures come out otherwise."""
    differing = []
    for path in list_manifests():
        source, copy = sources / path.name.partition(".")[0], work / f"{path.parent.name}.{path.stem}"
        with contextlib.redirect_stdout(io.StringIO()):
            status = convert_weights.main(
                ["--reproduce", str(path), "--src", str(source), "--dst", str(copy), "--threads", str(threads)]
            )
        if status or not has_same_figures(read_json(path), read_json(copy / "MANIFEST.json")):
            differing.append(copy.name)
    return differing


def report_this_process(sources: Path, work: Path, threads: int) -> int:
    differing, count = reproduce_all(sources, work, threads), len(list_manifests())
    target = numba.config.CPU_NAME or llvmlite.binding.get_host_cpu_name()
    versions = f"Python {platform.python_version()}, numpy {np.__version__}, numba {numba.__version__}"
    verdict = f"DIFFERENT: {', '.join(differing)}" if differing else f"{count} of {count} the same"
    print(f"{platform.machine()} {target}, {versions} | {verdict}")
    return 1 if differing or not count else 0


ASCII_LOCALE = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0", "PYTHONHASHSEED": "2"}
QUICK_SETTINGS = (  # the tests run these
    Setting("generic CPU, 1 thread", {"NUMBA_CPU_NAME": "generic", "PYTHONHASHSEED": "1"}, threads=1),
    Setting("7 threads, C locale, umask 077, odd path", ASCII_LOCALE, 7, 0o077, "wörk 'ş' $x"),
)


def settings_of_this_python() -> Iterator[Setting]:
    yield from QUICK_SETTINGS
    features = llvmlite.binding.get_host_cpu_features()
    for label, feature, cpu, extra in (
        ("AVX2", "avx2", "haswell", ""),
        ("AVX-512", "avx512vl", "skylake-avx512", "-prefer-256-bit"),
    ):
        if features.get(feature):
            yield Setting(label, {"NUMBA_CPU_NAME": cpu, "NUMBA_CPU_FEATURES": extra, "LC_ALL": "C.UTF-8"})
        else:
            print(f"| {label} | this CPU lacks it | not compared |", flush=True)


def install(python: str, resolution: str, folder: Path) -> Setting:
    """An environment with the oldest or the newest dependencies that pyproject.toml admits."""
    uv = shutil.which("uv", path=Path(sys.executable).parent) or "uv"
    subprocess.run([uv, "venv", "--quiet", "--python", python, folder], check=True)
    options = ["--quiet", "--only-binary", ":all:", "--resolution", resolution, "--python", str(folder)]
    subprocess.run([uv, "pip", "install", *options, "--requirements", ROOT / "pyproject.toml"], check=True)
    age = "newest" if resolution == "highest" else "oldest"
    return Setting(f"{age} dependencies", python=[str(folder / "bin" / "python")])


def check(setting: Setting, sources: Path) -> bool:
    with tempfile.TemporaryDirectory() as folder:
        work = Path(folder, setting.folder)
        command = [*setting.python, "-m", "tools.portability", "--here", str(sources), str(work), str(setting.threads)]
        result = subprocess.run(
            command, cwd=ROOT, env=os.environ | dict(setting.variables), umask=setting.umask, stdout=subprocess.PIPE
        )
    print(f"| {setting.name} | {result.stdout.decode().strip() or 'did not run'} |", flush=True)
    return result.returncode == 0


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--python", nargs="+", default=[], help="install the newest dependencies for each, and try it")
    parser.add_argument("--oldest", nargs="+", default=[], metavar="PYTHON", help="the same with the oldest")
    parser.add_argument(
        "--command", nargs="+", default=[], help="a Python that has them already, such as an emulated one"
    )
    parser.add_argument("--here", nargs=3, help=argparse.SUPPRESS)
    args = parser.parse_args(argv)
    if args.here:
        return report_this_process(Path(args.here[0]), Path(args.here[1]), int(args.here[2]))
    print("| Setting | Ran on | Manifests |\n|---|---|---|", flush=True)
    with tempfile.TemporaryDirectory() as name:
        work = Path(name)
        write_sources(work)
        settings = list(settings_of_this_python())
        wanted = [(python, "lowest-direct") for python in args.oldest] + [(python, "highest") for python in args.python]
        settings += [install(*choice, work / f"venv-{number}") for number, choice in enumerate(wanted)]
        settings += [Setting(Path(words[0]).name, python=words) for words in map(shlex.split, args.command)]
        passed = [check(setting, work) for setting in settings]
    return 0 if all(passed) else 1


if __name__ == "__main__":
    sys.exit(main())
