"""A store gives a model's names, sizes, headers and ranges. This one is a folder."""

import io
import os
import re
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, Protocol

import numpy as np

from clef_fp8.base.errors import ConversionError, DamagedError
from clef_fp8.base.threads import Array
from clef_fp8.checkpoint.tensors import Header, parse_header

CHUNK_BYTES = 2 << 20  # small enough to stay in the CPU's cache from reading to writing
MAX_FOLDER_DEPTH = 4
SAFE_NAME = re.compile(r"[^./\\\0-\x1f\ud800-\udfff][^/\\\0-\x1f\ud800-\udfff]*")


class FileStat(NamedTuple):
    size: int
    modified: int = 0
    status_changed: int = 0  # moves even when a writer puts the modification time back


class Reader(Protocol):
    def fill(self, buffer: Array) -> Array:
        """Read the next bytes into all of `buffer`, and return it."""


class Store(Protocol):
    def names(self) -> list[str]:
        """Every file, as `a/b` in a subfolder. A folder that is empty or is not entered appears as `a/`."""

    def stat(self, name: str) -> FileStat: ...

    def fault(self, name: str) -> str | None:
        """Why the file cannot be what its name says, as far as a quick look can tell."""

    def header(self, name: str) -> Header: ...

    def is_remote(self, name: str) -> bool: ...

    def refetch(self, name: str) -> bool:
        """The file came out wrong. Returns whether another read may give other bytes."""

    def open(self, name: str, offset: int, size: int, *, once: bool = False) -> AbstractContextManager[Reader]:
        """A range as a stream. `once` says that the bytes need not be cached."""


def list_tensor_files(store: Store) -> list[str]:
    """Those at the top, which vLLM finds whatever the index names."""
    return [name for name in store.names() if name.endswith(".safetensors") and "/" not in name]


def read_range(store: Store, name: str, offset: int, size: int, buffer: Array | None = None) -> Array:
    with store.open(name, offset, size) as reader:
        return reader.fill(np.empty(size, np.uint8) if buffer is None else buffer)


def chunks(size: int, limit: int = CHUNK_BYTES) -> Iterator[tuple[int, int]]:
    """The start and length of each part, when `size` is cut into parts of at most `limit`."""
    return ((start, min(limit, size - start)) for start in range(0, size, limit))


def require_safe_names(names: Iterable[str], listed_in: object, *, nested: bool = True) -> None:
    """An index or a manifest may only name files inside its own folder."""
    for name in names:
        parts = name.split("/") if nested else [name]
        if not all(map(SAFE_NAME.fullmatch, parts)):
            raise DamagedError(f"{listed_in} names {name!r:.200}, which is not a plain file name inside the folder.")


def local_path(given: str | os.PathLike[str]) -> Path:
    path = Path(given)
    # pathlib has already made s3://bucket into s3:/bucket, which is a valid local path.
    if re.match(r"[A-Za-z][A-Za-z0-9+.-]*:/", str(path)):
        raise ConversionError(f"{given} is a URL, and this must be a local path. Mount that storage, or copy to it.")
    return path


@dataclass(frozen=True)
class FileReader:
    file: io.FileIO
    once: bool

    def fill(self, buffer: Array) -> Array:
        filled = 0
        while filled < buffer.size:
            count = self.file.readinto(buffer[filled:].data)
            if not count:
                raise ConversionError(f"{self.file.name} became shorter while it was being read.")
            filled += count
        if self.once and hasattr(os, "posix_fadvise"):
            # The range reaches back, as the system only frees whole runs of pages.
            end = self.file.tell()
            start = max(0, end - filled - 2 * CHUNK_BYTES)
            os.posix_fadvise(self.file.fileno(), start, end - start, os.POSIX_FADV_DONTNEED)
        return buffer


def list_folder(folder: Path, prefix: str = "") -> Iterator[str]:
    for path in sorted(folder.iterdir()):
        name = prefix + path.name
        if not path.is_dir():
            yield name
            continue
        enters = not path.name.startswith(".") and name.count("/") < MAX_FOLDER_DEPTH and os.access(path, os.R_OK)
        # vLLM looks everywhere for Mistral's own format, and then loads nothing else.
        sought = (f"{name}/{each.relative_to(path)}" for each in path.rglob("consolidated*.safetensors"))
        inside = list(list_folder(path, f"{name}/") if enters else sought)
        yield from inside or [f"{name}/"]


@dataclass(frozen=True)
class Folder:
    path: Path

    def __str__(self) -> str:
        return str(self.path)

    def names(self) -> list[str]:
        return list(list_folder(self.path))

    def stat(self, name: str) -> FileStat:
        status = (self.path / name).stat()
        return FileStat(status.st_size, status.st_mtime_ns, status.st_ctime_ns)

    def fault(self, name: str) -> str | None:
        path = self.path / name
        if not path.is_file():
            return "not a regular file" if path.exists() else "missing"
        if path.stat().st_size < 1024 and path.read_bytes().startswith(b"version https://git-lfs"):
            return "a git-lfs pointer, not the file; run `git lfs install && git lfs pull` in the folder"
        return None

    def header(self, name: str) -> Header:
        return parse_header(self.path / name, name, self.path / name)

    def is_remote(self, name: str) -> bool:
        return False

    def refetch(self, name: str) -> bool:
        return False

    @contextmanager
    def open(self, name: str, offset: int, size: int, *, once: bool = False) -> Iterator[Reader]:
        with (self.path / name).open("rb", buffering=0) as file:
            file.seek(offset)
            yield FileReader(file, once)
