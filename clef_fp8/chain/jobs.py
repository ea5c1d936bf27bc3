"""Run commands with a log each, and stop them, their children and nothing else."""

import os
import shlex
import signal
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from clef_fp8.chain import ChainError

POLL_SECONDS = 0.02
STOP_SECONDS = 30
SHOWN_LOG_LINES = 30


class Interrupted(Exception):
    def __init__(self, signal_number: int) -> None:
        self.status = 128 + signal_number


@dataclass(frozen=True)
class Command:
    words: Sequence[str]
    clean_up: Sequence[str] = ()  # ends what is no child of ours, as a container is not
    feed: Path | None = None  # its standard input
    capture: bool = False  # whether its standard output goes to `state`, under the step's name


@dataclass(frozen=True)
class Job:
    process: "subprocess.Popen[bytes]"
    log: Path
    log_start: int  # earlier runs wrote what lies before

    @property
    def status(self) -> int | None:
        """As a shell reports it, or None while it runs."""
        code = self.process.poll()
        return 128 - code if code is not None and code < 0 else code

    def show_end_of_log(self) -> None:
        lines = self.log.read_bytes()[self.log_start :].decode(errors="replace").splitlines()
        print(f"The end of {self.log}:", *lines[-SHOWN_LOG_LINES:], sep="\n  | ", file=sys.stderr)


def say(heading: str) -> None:
    print(f"== {heading}", file=sys.stderr)


class Runner:
    """Runs the steps of one --out folder. In a dry run it prints their commands instead."""

    def __init__(self, out: Path, *, dry_run: bool) -> None:
        self.out = out
        self.state = out / ".state"
        self.code = self.state / "code"  # what the servers run
        self.dry_run = dry_run
        self.server: Job | None = None
        self.signal_number: int | None = None

    def catch_signals(self) -> None:
        """A signal is only noted, and acted on at the next poll, so it cannot cut a start or a clean-up in two."""

        def note(number: int, frame: object) -> None:
            self.signal_number = number

        for number in (signal.SIGHUP, signal.SIGINT, signal.SIGTERM):
            if signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
                signal.signal(number, note)

    def step(self, name: str, command: Command, seconds: int | None = None) -> None:
        if self.attempt(name, command, seconds) != 0:
            if self.server:
                self.server.show_end_of_log()
            log = self.log_of(name)
            raise ChainError(f"the step {name} failed. See {log}. Once that is fixed, the same command carries on.")

    def attempt(self, name: str, command: Command, seconds: int | None = None) -> int:
        """Return the command's status. Its output, unless captured, goes to its log and to standard error."""
        if self.dry_run:
            print(shlex.join(command.words))
            return 0
        deadline = None if seconds is None else time.monotonic() + seconds
        with self.started(name, command) as job, job.log.open("rb") as log:
            log.seek(job.log_start)
            while True:
                status = job.status
                sys.stderr.buffer.write(log.read())
                sys.stderr.buffer.flush()
                if self.signal_number:
                    raise Interrupted(self.signal_number)
                if status != 0:
                    self.require_live_server(name)
                if status is not None:
                    return status
                if deadline and time.monotonic() > deadline:
                    print(f"The step {name} took more than {seconds} seconds.", file=sys.stderr)
                    return 2
                time.sleep(POLL_SECONDS)

    @contextmanager
    def serving(self, name: str, command: Command) -> Iterator[None]:
        """Keep a server up. If it ends, so does the step that is under way."""
        if self.dry_run:
            print(shlex.join(command.words))
            yield
            return
        with self.started(name, command) as self.server:
            yield
        self.server = None

    def require_live_server(self, step: str) -> None:
        if self.server and self.server.status is not None:
            self.server.show_end_of_log()
            raise ChainError(f"the server ended with status {self.server.status} during {step}.")

    def log_of(self, name: str) -> Path:
        return self.out / "logs" / f"{name}.log"

    @contextmanager
    def started(self, name: str, command: Command) -> Iterator[Job]:
        with ExitStack() as files:
            log = files.enter_context(self.log_of(name).open("ab", buffering=0))
            log.write(os.fsencode(f"$ {shlex.join(command.words)}\n"))
            log_start = log.tell()
            process = subprocess.Popen(
                command.words,
                stdin=files.enter_context(command.feed.open("rb")) if command.feed else subprocess.DEVNULL,
                stdout=files.enter_context((self.state / name).open("wb")) if command.capture else log,
                stderr=log,
                start_new_session=True,  # so that its children can be stopped with it
            )
        try:
            yield Job(process, self.log_of(name), log_start)
        finally:
            stop(process)
            if command.clean_up:
                subprocess.run(command.clean_up, capture_output=True, start_new_session=True, check=False)


def stop(process: "subprocess.Popen[bytes]") -> None:
    for number in (signal.SIGTERM, signal.SIGKILL):
        with suppress(ProcessLookupError, PermissionError):  # macOS refuses to signal a group that has ended
            os.killpg(process.pid, number)
        with suppress(subprocess.TimeoutExpired):
            process.wait(STOP_SECONDS)
