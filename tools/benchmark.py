"""Time and peak memory, side by side with the floor and with other converters. It needs Linux.

python -m tools.benchmark [recipe] [real] [hub] [schemes] [presets] [start] [scaling] [--work FOLDER] [--slime FILE]
"""

# Only the standard library is imported: a child's peak memory starts from its parent's.

from __future__ import annotations

import argparse
import os
import re
import shutil
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from tools.slow_hub import MODEL, serve_slowly

ROOT = Path(__file__).parent.parent
GIB = 2**30
OURS, FLOOR, BASELINE = "`quantize_fp8.py`", "the floor", "the baseline"
REAL_MODEL = "HuggingFaceTB/SmolLM2-1.7B-Instruct@31b70e2e869a7173562077fd711b654946d38674"
MODEL_FREE_PTQ = """
import sys, llmcompressor
ignore = ["lm_head", "re:.*visual.*", "re:.*in_proj_[ab]$", "re:.*embed_tokens", "re:.*conv1d"]
llmcompressor.model_free_ptq(sys.argv[1], sys.argv[2], sys.argv[3], ignore=ignore, max_workers=1, device="cpu")
"""
# MXFP4A16 and MXFP8A16 have the weights of MXFP4 and MXFP8.
PRESETS = (
    "FP8_BLOCK",
    "FP8_DYNAMIC",
    "W8A8",
    "W8A16",
    "W4A16",
    "NVFP4A16",
    "NVFP4A16 --search-scales",
    "MXFP4",
    "MXFP8",
    "W4A16 --calibration",
    "NVFP4A16 --calibration",
)
WRITE_MINIMAX = """
import pathlib, sys, tools.make_standin as maker
layers, experts, width, shard = map(int, sys.argv[2:])
maker.write_minimax(pathlib.Path(sys.argv[1]), layers=layers, experts=experts, width=width, max_shard_size=shard)
"""
WRITE_ONE_TENSOR = """
import pathlib, sys, tools.make_standin as maker
tensor = maker.Tensor("model.layers.0.mlp.down_proj.weight", "BF16", tuple(map(int, sys.argv[2:])))
maker.write_checkpoint(pathlib.Path(sys.argv[1]), {}, [tensor], maker.SHARD_BYTES)
"""

Command = Sequence[object]


class Measurement(NamedTuple):
    seconds: float
    resident: int  # peak bytes, mapped files included
    anonymous: int  # peak bytes that the kernel cannot take back, sampled
    failure: str | None


class Bench(NamedTuple):
    work: Path
    rounds: int
    memory_cap: int
    baseline: Path | None = None  # another checkout
    settle_seconds: float = 0

    @property
    def output(self) -> Path:
        return self.work / "output"

    def measure(self, command: Command, source: Path, **variables: str) -> Measurement:
        """Every run starts alike: no output, nothing waiting to be written, and the source just read."""
        shutil.rmtree(self.output, ignore_errors=True)
        os.sync()
        for path in source.iterdir():
            with path.open("rb", buffering=0) as file:
                while file.read(1 << 20):
                    pass
        # A virtual machine may hand freed memory back to its host, after which writing to it is far slower.
        # Without a pause, whichever program writes soonest gets the memory that the last output had.
        time.sleep(self.settle_seconds)
        with tempfile.TemporaryFile() as log:
            started = time.monotonic()
            process = subprocess.Popen(
                [sys.executable, *map(str, command)], cwd=ROOT, env=os.environ | variables, stdout=log, stderr=log
            )
            ended, samples = threading.Event(), [0]
            threading.Thread(target=self.watch_memory, args=(process, ended, samples), daemon=True).start()
            _, status, usage = os.wait4(process.pid, 0)
            seconds = time.monotonic() - started
            ended.set()
            process.returncode = os.waitstatus_to_exitcode(status)
            log.seek(0)
            last_words = log.read().decode(errors="replace").strip().rpartition("\n")[2]
        cause = "over the memory cap" if max(samples) > self.memory_cap else last_words[:100] or "killed"
        result = Measurement(seconds, usage.ru_maxrss * 1024, max(samples), cause if process.returncode else None)
        print(f"{seconds:6.1f} s  {' '.join(' '.join(map(str, command)).split())[:150]}", file=sys.stderr)
        return result

    def watch_memory(self, process: subprocess.Popen[bytes], ended: threading.Event, samples: list[int]) -> None:
        """An address-space limit would count the model that peers map, so the cap is on what they really hold."""
        while not ended.wait(0.1):
            try:
                held = re.search(r"RssAnon:\s*(\d+)", Path(f"/proc/{process.pid}/status").read_text())
            except OSError:
                return
            samples.append(int(held[1]) * 1024 if held else 0)
            if samples[-1] > self.memory_cap:
                process.kill()

    def against_floor(self, command: Command, source: Path) -> dict[str, list[Measurement]]:
        """Turn by turn, so that a slow spell of the machine strikes all alike."""
        script, *flags = [*command, "--src", source, "--dst", self.output]
        results = defaultdict(list)
        for _ in range(self.rounds):
            results[OURS].append(self.measure([script, *flags], source))
            if failure := results[OURS][-1].failure:
                sys.exit(f"error: {failure}")
            sizes = [path.stat().st_size for path in self.output.iterdir()]
            results[FLOOR].append(self.measure(["-m", "tools.floor", source, self.output, *sizes], source))
            if self.baseline:
                results[BASELINE].append(self.measure([self.baseline / str(script), *flags], source))
        return results


def prepare(*command: object) -> None:
    subprocess.run([sys.executable, *map(str, command)], cwd=ROOT, check=True, stdout=subprocess.DEVNULL)


def median_seconds(runs: Sequence[Measurement]) -> float:
    return statistics.median(run.seconds for run in runs)


def format_seconds(runs: Sequence[Measurement]) -> str:
    times = [run.seconds for run in runs]
    return f"{median_seconds(runs):.1f} s" + (f" ({min(times):.1f}–{max(times):.1f})" if len(runs) > 1 else "")


def format_memory(runs: Sequence[Measurement]) -> str:
    return f"{max(run.resident for run in runs) / GIB:.2f} GiB"


def print_row(*cells: str) -> None:
    print("| " + " | ".join(cells) + " |", flush=True)


def print_heading(*cells: str) -> None:
    print()
    print_row(*cells)
    print("|---|" + "--:|" * (len(cells) - 1))


def print_comparison(title: str, results: Mapping[str, Sequence[Measurement]], against: str) -> None:
    print_heading(title, "Time", f"Against {against}", "Peak resident", "Of which not mapped files")
    for name, runs in results.items():
        ratio = median_seconds(runs) / median_seconds(results[against])
        anonymous = f"{max(run.anonymous for run in runs) / GIB:.2f} GiB"
        outcome = f"failed: {runs[0].failure}" if runs[0].failure else f"{ratio:.2f}×"
        print_row(name, format_seconds(runs), outcome, format_memory(runs), anonymous)


def bench_recipe(bench: Bench, title: str, source: Path, *, with_peers: bool, slime: Path | None) -> None:
    ours = ["quantize_fp8.py", "--unverified"]
    results = bench.against_floor(ours, source)
    backbone = bench.work / "backbone"  # the peers take Clef's head for a shard
    backbone.mkdir()
    for path in source.iterdir():
        if path.name != "joint_head.safetensors":
            (backbone / path.name).symlink_to(path.resolve())
    peers: dict[str, Command] = {}
    if with_peers:
        peers["`--engine llmcompressor`"] = [*ours, "--engine", "llmcompressor", "--src", source, "--dst", bench.output]
        peers["`model_free_ptq`"] = ["-c", MODEL_FREE_PTQ, backbone, bench.output, "FP8_BLOCK"]
    if slime:
        folders = ["--model-dir", backbone, "--save-dir", bench.output]
        peers["slime"] = [slime.resolve(), *folders, "--block-size", 128, 128]
    results |= {name: [bench.measure(command, source)] for name, command in peers.items()}
    print_comparison(title, results, FLOOR)


def fetch_real_model() -> Path:
    command = [sys.executable, "quantize_fp8.py", "--src", REAL_MODEL, "--download-only"]
    return Path(subprocess.check_output(command, cwd=ROOT, text=True).strip())


def bench_hub(bench: Bench, megabytes_per_second: float) -> None:
    source, plain = fetch_real_model(), "a plain download"
    results = defaultdict(list)
    with serve_slowly(source, megabytes_per_second * 1e6) as url:
        variables = {"HF_ENDPOINT": url, "HF_HUB_CACHE": str(bench.work / "cache"), "no_proxy": "127.0.0.1"}
        variables["HF_HUB_DISABLE_IMPLICIT_TOKEN"] = "1"
        for _ in range(bench.rounds):
            command = ["quantize_fp8.py", "--src", MODEL, "--dst", bench.output, "--no-cache"]
            results["`--no-cache`"].append(bench.measure(command, source, **variables))
            results[plain].append(bench.measure(["-m", "tools.slow_hub", url, bench.output], source))
    print_comparison(f"SmolLM2-1.7B at {megabytes_per_second:g} MB/s", results, plain)


def describe_cpu() -> str:
    facts = Path("/proc/cpuinfo").read_text()
    name = re.search(r"model name\s*: (.*)", facts)
    has_sha = re.search(r"\b(sha_ni|sha2)\b", facts)
    return f"{name[1] if name else 'an unnamed CPU'}, {'with' if has_sha else 'without'} SHA instructions"


def print_scheme(bench: Bench, label: str, flags: Sequence[str], source: Path) -> None:
    command = ["convert_weights.py", "--max-shard-size", "2GB", "--scheme", *flags]
    ours, floor, *_ = bench.against_floor(command, source).values()
    ratio = f"{median_seconds(ours) / median_seconds(floor):.2f}×"
    print_row(label, format_seconds(ours), format_seconds(floor), ratio, format_memory(ours))


def bench_schemes(bench: Bench, size: str) -> None:
    bf16, fp8 = bench.work / "bf16", bench.work / "fp8"
    prepare("-m", "tools.make_standin", bf16, "--size", size, "--max-shard-size", "2GB")
    prepare("convert_weights.py", "--src", bf16, "--dst", fp8, "--max-shard-size", "2GB")
    from_bf16 = ["fp8-block", "fp8-block --scale-fmt ue8m0", "fp8-block --format compressed-tensors"]
    from_bf16 += ["fp8-channel", "fp8-tensor", "int8"]
    print_heading("Scheme", "Time", "The floor", "Ratio", "Peak resident")
    for flags, source in [*((flags, bf16) for flags in from_bf16), ("int8", fp8), ("bf16", fp8)]:
        print_scheme(bench, f"`{flags}`" + (" from FP8" if source == fp8 else ""), flags.split(), source)


def bench_presets(bench: Bench, source: Path, presets: Sequence[str]) -> None:
    print_heading("Preset", "Time", "The floor", "Ratio", "Peak resident")
    calibration = bench.work / "calibration"
    prepare("-m", "tools.standin_calibration", source, calibration)
    for preset in presets:
        flags = [f"{word}={calibration}" if word == "--calibration" else word for word in preset.split()]
        print_scheme(bench, f"`{preset}`", flags, source)


def bench_nvfp4_peer(bench: Bench, source: Path) -> None:
    ours, floor, *_ = bench.against_floor(["convert_weights.py", "--scheme", "NVFP4A16"], source).values()
    peer = bench.measure(["-c", MODEL_FREE_PTQ, source, bench.output, "NVFP4A16"], source)
    results = {"`convert-weights`": ours, FLOOR: floor, "`model_free_ptq`": [peer]}
    print_comparison("SmolLM2-1.7B to NVFP4A16", results, "`convert-weights`")


def bench_start(bench: Bench) -> None:
    source = bench.work / "source"
    prepare("-m", "tools.make_standin", source, "--size", "tiny")
    print_heading("A tiny model", "First run", "Later runs", *(["The baseline"] if bench.baseline else []))
    for number, scheme in enumerate(("FP8_BLOCK", "NVFP4A16 --search-scales")):
        command = ["convert_weights.py", "--scheme", *scheme.split()]
        whole = [*command, "--src", source, "--dst", bench.output]
        first = bench.measure(whole, source, XDG_CACHE_HOME=str(bench.work / f"empty-{number}"))
        prepare(*command, "--src", source, "--dst", bench.work / f"copy-{number}")
        ours, _, *baseline = bench.against_floor(command, source).values()
        print_row(f"`{scheme}`", *map(format_seconds, ([first], ours, *baseline)))


def bench_scaling(bench: Bench) -> None:
    source = bench.work / "source"
    cases: dict[str, Command] = {
        "10,000 FP8 tensors to INT8": [WRITE_MINIMAX, source, 7, 237, 128, 5_000_000],
        "100,000 FP8 tensors to INT8": [WRITE_MINIMAX, source, 70, 237, 128, 5_000_000],
        "one BF16 tensor of 524,288 × 4,096 to FP8": [WRITE_ONE_TENSOR, source, 524_288, 4096],
        "one BF16 tensor of 512 × 4,194,304 to FP8": [WRITE_ONE_TENSOR, source, 512, 4_194_304],
    }
    print_heading("Source", "`--dry-run`", "Peak resident", "Conversion", "Peak resident")
    for label, maker in cases.items():
        prepare("-c", *maker)
        cells = []
        for flags in (["--dry-run"], []):
            command = ["convert_weights.py", "--src", source, "--dst", bench.output, *flags]
            runs = [bench.measure(command, source) for _ in range(bench.rounds)]
            cells += [runs[0].failure or format_seconds(runs), format_memory(runs)]
        print_row(label, *cells)
        shutil.rmtree(source)


def main(argv: Sequence[str] | None = None) -> None:
    suites = ("recipe", "real", "hub", "schemes", "presets", "start", "scaling")
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("suites", nargs="*", metavar="SUITE", help=f"any of {', '.join(suites)} (all)")
    parser.add_argument("--work", type=Path, default=ROOT / "build", help="where the stand-ins are made and deleted")
    parser.add_argument("--size", choices=["tiny", "medium", "full"], help="full for the recipe, medium for the others")
    parser.add_argument("--rounds", type=int, default=3, help="runs of ours and of the floor; peers run once")
    parser.add_argument("--settle", type=float, default=20, metavar="SECONDS", help="the pause before each run (20)")
    parser.add_argument("--no-peers", action="store_true", help="leave out llm-compressor, which takes many minutes")
    parser.add_argument("--presets", nargs="+", choices=PRESETS, default=PRESETS, metavar="PRESET", help="only these")
    parser.add_argument("--baseline", type=Path, metavar="CHECKOUT", help="also run that checkout's converters")
    parser.add_argument("--rate", type=float, default=50, metavar="MB/S", help="of the loopback Hub (50)")
    parser.add_argument("--slime", type=Path, help="slime's convert_hf_to_fp8.py, with slime importable")
    parser.add_argument(
        "--memory-cap", type=float, metavar="GIB", help="kill a run beyond this (85%% of the machine's)"
    )
    args = parser.parse_args(argv)
    if unknown := set(args.suites).difference(suites):
        parser.error(f"there is no suite {unknown.pop()}")
    memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    print(f"{describe_cpu()}; {len(os.sched_getaffinity(0))} cores, {memory / GIB:.0f} GiB")
    print(f"Median and range of {args.rounds} runs")
    args.work.mkdir(parents=True, exist_ok=True)
    for suite in args.suites or suites:
        with tempfile.TemporaryDirectory(dir=args.work.resolve()) as folder:
            cap = int(args.memory_cap * GIB if args.memory_cap else 0.85 * memory)
            bench = Bench(Path(folder), args.rounds, cap, args.baseline and args.baseline.resolve(), args.settle)
            if suite == "recipe":
                prepare("-m", "tools.make_standin", bench.work / "source", "--size", args.size or "full")
                bench_recipe(
                    bench, "Clef's stand-in", bench.work / "source", with_peers=not args.no_peers, slime=args.slime
                )
            elif suite == "real":
                bench_recipe(bench, "SmolLM2-1.7B", fetch_real_model(), with_peers=not args.no_peers, slime=args.slime)
            elif suite == "hub":
                bench_hub(bench, args.rate)
            elif suite == "schemes":
                bench_schemes(bench, args.size or "medium")
            elif suite == "presets":
                source = bench.work / "source"
                prepare("-m", "tools.make_standin", source, "--size", args.size or "medium", "--max-shard-size", "2GB")
                bench_presets(bench, source, args.presets)
                if not args.no_peers:
                    bench_nvfp4_peer(bench, fetch_real_model())
            elif suite == "start":
                bench_start(bench)
            else:
                bench_scaling(bench)


if __name__ == "__main__":
    main()
