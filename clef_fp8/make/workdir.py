"""The copy grows in a hidden folder inside the destination, which may be a mount point.

A journal lists the source files that are done. Files move up once all is proven, config.json and MANIFEST.json last.
"""

import contextlib
import json
import os
import re
import shutil
import sys
import threading
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import filelock

from clef_fp8.base.errors import ConversionError
from clef_fp8.base.jsonfile import Json, encode_json, list_changed_keys
from clef_fp8.base.log import log, some_of
from clef_fp8.checkpoint.files import CARD, CONFIG, MANIFEST
from clef_fp8.checkpoint.hashes import Hashes, checksum, hash_files
from clef_fp8.checkpoint.source import Source
from clef_fp8.checkpoint.store import FileStat, Folder
from clef_fp8.make.output import UNSUPPORTED, flush_file
from clef_fp8.make.plan import Plan
from clef_fp8.make.stream import FileResult, Piece

PARTIAL, JOURNAL, LOCK = ".partial", ".journal", ".lock"


def list_destination(destination: Path) -> set[str]:
    return {path.name for path in destination.iterdir()} - {"lost+found"} if destination.exists() else set()


def require_apart(destination: Path, source: Path) -> None:
    if destination.resolve().is_relative_to(source.resolve()) or source.resolve().is_relative_to(destination.resolve()):
        raise ConversionError(f"{destination} and the source {source} must not lie one inside the other.")


def check_destination(destination: Path, *, resume: bool) -> None:
    if destination.exists() and not destination.is_dir():
        raise ConversionError(f"{destination} is a file. Name a new or empty folder.")
    names = list_destination(destination)
    if PARTIAL in names and not resume:
        with WorkDir(destination).locked():
            raise ConversionError(f"{destination} holds an unfinished run. Add --resume to carry on, or remove it.")
    if names and not (resume and names & {PARTIAL, MANIFEST}):
        raise ConversionError(f"{destination} is not empty. Name a new or empty folder.")


def require_same_run(destination: Path, before: Json, now: Json, other_files: Sequence[str] = ()) -> None:
    """`before` must have each of the keys of `now`, with the same value."""
    labels = {"source": "source", "scripts": "script", "engine": "engine", "rules": "edition of the rules"}
    changes = [f"the {label}" for key, label in labels.items() if key in now and before.get(key) != now[key]]
    changes += [f"the option {key}" for key in list_changed_keys(before.get("options") or {}, now["options"])]
    changes += [f"the source file {name}" for name in other_files]
    if changes:
        raise ConversionError(
            f"Cannot resume in {destination}: {some_of(changes)} changed since that run. "
            "Put things back as they were, or remove the folder to start afresh."
        )


def read_file_result(entry: Sequence[Any]) -> FileResult:
    name, hashes, errors, pieces, used, passed = entry
    pieces = [Piece(sys.intern(file), *rest) for file, *rest in pieces]
    return FileResult(name, Hashes(*hashes), errors, pieces, used, passed)


def in_publishing_order(names: Iterable[str]) -> list[str]:
    """The top-level files and folders that hold `names`."""
    tops = {name.partition("/")[0] for name in names}
    return sorted(tops, key=lambda name: (name == MANIFEST, name == CONFIG, name))


@dataclass(frozen=True)
class WorkDir:
    destination: Path
    card: bytes | None = None  # published with the copy
    warnings: list[str] = field(default_factory=list)
    journal_lock: threading.Lock = field(default_factory=threading.Lock)

    @property
    def path(self) -> Path:
        return self.destination / PARTIAL

    def warn(self, warning: str) -> None:
        self.warnings.append(warning)
        log.warning("%s", warning)

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        if self.path.is_symlink():
            raise ConversionError(f"{self.path} is a link, which no run of ours makes. Remove it.")
        with contextlib.ExitStack() as stack:
            try:
                stack.enter_context(filelock.FileLock(self.path / LOCK, mode=0o666).acquire(timeout=0))
            except filelock.Timeout:
                raise ConversionError(f"Another run is writing to {self.destination}. Wait for it.") from None
            except (OSError, NotImplementedError) as error:
                if isinstance(error, OSError) and error.errno not in UNSUPPORTED:
                    raise
                self.warn(f"The file system of {self.destination} has no locks, so nothing keeps a second run out.")
            yield

    @contextlib.contextmanager
    def claimed(self) -> Iterator[None]:
        """The work folder, for this process alone. It goes away unless it holds something to resume."""
        created = not self.destination.exists()
        self.path.mkdir(parents=True, exist_ok=True)
        with self.locked():
            try:
                yield
            finally:
                if not (self.path / JOURNAL).exists():
                    shutil.rmtree(self.path, ignore_errors=True)
                    if created and not any(self.destination.iterdir()):
                        self.destination.rmdir()

    def clear(self, sparing: Iterable[str] = ()) -> None:
        """Remove all but the lock and `sparing`, and every link, so that nothing is written through one."""
        spared = {self.path / name for name in (LOCK, *sparing)}
        for parent, folders, files in os.walk(self.path, topdown=False):
            for path in (Path(parent, name) for name in folders + files):
                if path.is_dir() and not path.is_symlink():
                    if not any(path.iterdir()):
                        path.rmdir()
                elif path not in spared or path.is_symlink() or not path.is_file() or path.stat().st_nlink > 1:
                    path.unlink()

    def make_files(self, sizes: Mapping[str, int]) -> None:
        self.clear(sparing=[JOURNAL, *sizes])
        for name, size in sizes.items():
            (self.path / name).parent.mkdir(parents=True, exist_ok=True)
            (self.path / name).touch()
            os.truncate(self.path / name, size)

    def bytes_written(self) -> int:
        return sum(path.lstat().st_blocks * 512 for path in self.path.rglob("*"))

    def append_to_journal(self, entry: object) -> None:
        text = json.dumps(entry).encode()
        with self.journal_lock, (self.path / JOURNAL).open("ab") as journal:
            journal.write(b"\n%016x %s" % (checksum(text), text))  # the line break ends a line that a crash left torn

    def read_journal(self) -> Iterator[Any]:
        """The entries that are undamaged."""
        if (self.path / JOURNAL).is_file():
            with (self.path / JOURNAL).open("rb") as journal:
                for line in journal:
                    claimed, _, text = line.rstrip(b"\n").partition(b" ")
                    if claimed == b"%016x" % checksum(text):
                        yield json.loads(text)

    def recover(self, plan: Plan, run: Json, digest: str, threads: int) -> list[FileResult]:
        """The source files that an interrupted run finished. It starts the journal if there is none to go on from."""
        entries = self.read_journal()
        first = next(entries, None)
        if isinstance(first, dict):
            require_same_run(self.destination, first, run)
            results = {result.name: result for result in map(read_file_result, entries)}
            before = {name: FileStat(*stat) for name, stat in first["stamps"].items()}
            changed = find_changed_inputs(plan.source, before, results, threads)
            require_same_run(self.destination, first, run, changed)
            published = self.refuse_foreign({name: self.path / name for name in plan.sizes})
            for name in reversed(in_publishing_order(published)):  # undo a publication that was interrupted
                (self.destination / name).replace(self.path / name)
            if first["plan"] == digest:  # if not, that run read a damaged header
                return list(results.values())
        elif list_destination(self.destination) - {PARTIAL}:
            raise ConversionError(f"{self.destination} is not empty, and holds no run to resume. Name an empty folder.")
        self.clear()
        self.append_to_journal(run | {"stamps": plan.source.stats, "plan": digest})
        return []

    def refuse_foreign(self, made: Mapping[str, Path]) -> set[str]:
        """Returns the files that were published. A name proves nothing: each has left the place where it was `made`."""
        ours = {name for name, place in made.items() if not place.exists()}
        if ours == made.keys():
            ours.add(MANIFEST)
        if (self.destination / CARD).is_file() and (self.destination / CARD).read_bytes() == self.card:
            ours.add(CARD)
        unpublished = re.compile(r".*/|(lost\+found|\.partial|\.parts)/.*")
        found = {name for name in Folder(self.destination).names() if not unpublished.fullmatch(name)}
        if foreign := sorted(found - ours):
            raise ConversionError(f"Move {some_of(foreign)}, which the run did not write, out of {self.destination}.")
        return found

    def publish(self, manifest: Json) -> None:
        self.refuse_foreign({name: self.path / name for name in manifest["files"]})
        self.clear(sparing=[JOURNAL, *manifest["files"]])
        if self.card:
            (self.path / CARD).write_bytes(self.card)
        (self.path / MANIFEST).write_bytes(encode_json(manifest))
        if not flush_file(self.path / MANIFEST):
            self.warn(f"The file system of {self.destination} cannot flush files, so a crash may yet lose the copy.")
        for name in in_publishing_order([*manifest["files"], MANIFEST] + ([CARD] if self.card else [])):
            (self.path / name).replace(self.destination / name)
        (self.path / JOURNAL).unlink()


def find_changed_inputs(source: Source, before: Json, results: Mapping[str, FileResult], threads: int) -> list[str]:
    """A file that was only touched is innocent if a hash can show it: the journal's, or an expected one."""
    touched = set(list_changed_keys(before, source.stats))
    hashes = hash_files(source.store, touched & results.keys() & source.stats.keys(), {}, threads)
    innocent = {name for name in hashes if hashes[name].sha256 == results[name].hashes.sha256}
    innocent |= (source.origin.expected.keys() & before.keys()) - results.keys()
    return sorted(touched - innocent)
