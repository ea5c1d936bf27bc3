"""Words for people: the log, progress and sizes."""

import contextlib
import logging
import os
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from typing import TextIO, TypeAlias

from tqdm import tqdm

log = logging.getLogger("clef_fp8")
Advance: TypeAlias = Callable[[int], None]


def format_size(size: float) -> str:
    return tqdm.format_sizeof(size, "B") if size >= 1000 else f"{size:.0f}B"


def some_of(items: Sequence[str], limit: int = 5) -> str:
    shown = ", ".join(items[:limit])
    return f"{shown} and {len(items) - limit:,} more" if len(items) > limit else shown


def printable(text: str) -> str:
    """Spell out control characters, so that a stranger's file name cannot forge a line of our output."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def discard_rest(stream: TextIO) -> None:
    """For a stream that cannot be written to. Python would fail to flush it at exit, and end with status 120."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


class Console(logging.Handler):
    """The log on standard error, as the commands show it."""

    def emit(self, record: logging.LogRecord) -> None:
        label = f"{record.levelname.lower()}: " if record.levelno > logging.INFO else ""
        lines = map(printable, record.getMessage().split("\n"))
        try:
            if sys.stderr:
                tqdm.write(label + "\n  ".join(lines), file=sys.stderr)  # indented, so that no name forges a line
        except OSError:  # a log that nobody reads must not stop the work
            discard_rest(sys.stderr)


def shows_bars() -> bool:
    on_console = any(isinstance(handler, Console) for handler in log.handlers)
    return on_console and log.isEnabledFor(logging.INFO) and bool(sys.stderr) and sys.stderr.isatty()


@contextlib.contextmanager
def progress(label: str, total: int) -> Iterator[Advance]:
    """A bar on a terminal; otherwise a line in the log every ten seconds."""
    lock = threading.Lock()
    started = last_line = time.monotonic()
    done = 0

    def log_progress(size: int) -> None:
        nonlocal done, last_line
        done += size
        now = time.monotonic()
        if now - last_line >= 10:
            last_line = now
            log.info("%s", tqdm.format_meter(done, total, now - started, 0, label, unit="B", unit_scale=True))

    with contextlib.ExitStack() as stack:
        update: Callable[[int], object] = log_progress
        if shows_bars():
            bar = tqdm(desc=label, total=total, unit="B", unit_scale=True, leave=False, delay=0.5)
            update = stack.enter_context(bar).update

        def advance(size: int) -> None:
            with lock:
                update(size)

        yield advance
