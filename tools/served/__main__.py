"""Serve the miniatures' copies in a whole vLLM, and hold the loss of each against what compare-models would say.

    python -m tools.served VLLM_PYTHON FAMILY...

Each FAMILY is a folder that `make engines` left in build/engines. A step whose report is there is skipped.
"""

import os
import subprocess
import sys
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import torch

from tools.engines.jobs import Json, read_report, run_each
from tools.served.copies import OPTIONS, make_copy, measure_loss, predict_loss
from tools.served.in_vllm import LOGITS, ORIGINAL

STEPS = ("made", "served", "predicted")
MOST_RATIO = 1.5  # of the loss in vLLM to the prediction and the noise of two runs


def find_error(trial: Path, steps: Sequence[str]) -> str | None:
    errors = (read_report(trial, step).get("error") for step in steps)
    return next(filter(None, errors), None)


def list_passed(trials: Sequence[Path], *steps: str) -> list[Path]:
    return [trial for trial in trials if not find_error(trial, steps)]


def in_parallel(work: Callable[[Sequence[Path]], None], trials: Sequence[Path]) -> None:
    cores = len(os.sched_getaffinity(0))
    with ProcessPoolExecutor(cores) as pool:
        list(pool.map(work, [trials[start::cores] for start in range(cores)]))


def run_step(job: Callable[[Path], Json], name: str, trials: Sequence[Path]) -> None:
    in_parallel(partial(run_each, job, name=name), trials)


def serve_with(python: str, trials: Sequence[Path]) -> None:
    subprocess.run([python, "-m", "tools.served.in_vllm", *map(str, trials)], check=True)


def is_as_predicted(trial: Path, original: Path) -> bool:
    loss = measure_loss(torch.load(original / LOGITS), torch.load(trial / LOGITS))
    expected = read_report(trial, "predicted")["loss"] + 2 * read_report(original, "predicted")["loss"]
    kernels = ", ".join(read_report(trial, "served")["kernels"])
    print(f"{trial.parents[1].name}, {trial.name}: {loss:.3g} against {expected:.3g} predicted, in {kernels}")
    return bool(loss <= MOST_RATIO * expected)


def main(python: str, *families: str) -> int:
    trials = [Path(family) / "served" / name for family in families for name in (ORIGINAL, *OPTIONS)]
    run_step(make_copy, "made", trials)
    in_parallel(partial(serve_with, python), list_passed(trials, "made"))
    run_step(predict_loss, "predicted", list_passed(trials, "made", "served"))
    outcomes = {}
    for trial in trials:
        original = trial.with_name(ORIGINAL)
        if error := find_error(trial, STEPS):
            print(f"{trial.parents[1].name}, {trial.name}: {error}")
        elif trial != original and not find_error(original, STEPS):
            outcomes[trial] = is_as_predicted(trial, original)
    worse = [trial for trial, is_good in outcomes.items() if not is_good]
    print(f"{len(worse)} of {len(outcomes)} copies that ran lost more than predicted.", *worse, sep="\n")
    return 0 if outcomes and not worse else 1


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
