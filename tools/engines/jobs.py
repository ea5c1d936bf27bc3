"""Running a job for each family in a fork, so that an engine's crash spoils one job and costs no second import."""

import gc
import json
import multiprocessing
import os
import re
import signal
import traceback
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

Json = dict[str, Any]
SECONDS_A_JOB = 600


def describe_error(error: BaseException) -> str:
    """In one line, with no path of this machine. The log has the rest."""
    traceback.print_exception(error)
    text = re.sub(r"(?<![\w.])/\w[\w./-]+", "…", " ".join(str(error).split()))
    return f"{type(error).__name__}: {text}"[:200]


def is_error(fault: str) -> bool:
    """Whether the engine said so itself, and loaded no wrong weights."""
    return bool(re.match(r"\w+Error:", fault))


def work_through(job: Callable[[Path], Json], reports: Sequence[Path]) -> None:
    for report in reports:
        report.parent.mkdir(parents=True, exist_ok=True)
        with report.with_suffix(".log").open("w") as log:
            os.dup2(log.fileno(), 1)
            os.dup2(log.fileno(), 2)
        gc.freeze()  # or each collection walks all that was ever imported
        signal.alarm(SECONDS_A_JOB)
        try:
            result = job(report.parent)
        except Exception as error:
            result = {"error": describe_error(error)}
        report.write_text(json.dumps(result, indent=1))
        gc.collect()


def run_each(job: Callable[[Path], Json], folders: Iterable[Path], name: str) -> None:
    """Each folder gets NAME.json and NAME.log. One that has the first is left as it is."""
    reports = [folder.absolute() / f"{name}.json" for folder in folders]
    while reports := [report for report in reports if not report.exists()]:
        process = multiprocessing.get_context("fork").Process(target=work_through, args=(job, reports))
        process.start()
        process.join()
        if crashed := next((report for report in reports if not report.exists()), None):
            crashed.write_text(json.dumps({"error": f"The process ended with status {process.exitcode}."}))


def read_report(folder: Path, name: str) -> Json:
    return dict(json.loads((folder / f"{name}.json").read_bytes()))
