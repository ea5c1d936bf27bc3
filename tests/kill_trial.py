"""Kill a conversion again and again, and resume it: kill_trial.py SOURCE WORK random|every-step

It is a program of its own so that each run can be a fork of one process that has compiled the kernels.
"""

import contextlib
import functools
import io
import itertools
import os
import random
import shutil
import signal
import sys
import time
from pathlib import Path

from clef_fp8.cli import quantize_fp8 as quantizer

source, work, mode = Path(sys.argv[1]), Path(sys.argv[2]), sys.argv[3]
copy = work / "copy"


def run(*options):
    with contextlib.redirect_stdout(io.StringIO()):
        return quantizer.main(["--src", str(source), "--dst", str(copy), "--unverified", *options])


def contents():
    return {path.name: path.is_file() and path.read_bytes() for path in copy.glob("*")}


def was_killed(before_run=None, after_fork=None):
    if not (child := os.fork()):
        if before_run:
            before_run()
        os._exit(run("--resume"))
    if after_fork:
        after_fork(child)
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    assert status in (0, -signal.SIGKILL), status
    left = contents()
    if "config.json" in left or "MANIFEST.json" in left:
        assert all(left.get(name) == data for name, data in expected.items() if name != "MANIFEST.json")
    assert all(data == expected[name] for name, data in left.items() if name != ".partial")
    return status != 0


def finish():
    assert run("--resume") == 0
    assert contents() == expected
    shutil.rmtree(copy)


def kill_soon(child):
    time.sleep(moments.uniform(0, duration))
    os.kill(child, signal.SIGKILL)


def die_at_step(step):
    """At that call of those that change a folder."""
    calls = itertools.count()

    def hook(event, _):
        if event in {"os.mkdir", "os.truncate", "os.rename", "os.remove", "os.rmdir"} and next(calls) == step:
            os.kill(os.getpid(), signal.SIGKILL)

    sys.addaudithook(hook)


assert run() == 0
expected = contents()
shutil.rmtree(copy)
started = time.monotonic()
was_killed()
duration = time.monotonic() - started
finish()

kills, moments = 0, random.Random(0)
if mode == "random":
    while kills < 12:
        kills += was_killed(after_fork=kill_soon)
        if moments.random() < 0.7:  # or else the next kill strikes a resumed run
            finish()
else:
    while was_killed(before_run=functools.partial(die_at_step, kills)):
        kills += 1
        finish()
finish()
print(kills)
