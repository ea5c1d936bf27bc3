"""Hashes of files, and those that they are expected to have."""

import hashlib
import threading
from collections.abc import Callable, Generator, Iterable, Mapping, Sequence
from functools import partial
from typing import NamedTuple, TypeAlias

import xxhash

from clef_fp8.base.log import Advance, progress
from clef_fp8.base.threads import Array, Stream, Task, Workspace, Workspaces, run_streams, wait_for
from clef_fp8.checkpoint.store import Reader, Store, chunks

SHA256_DIGITS, GIT_BLOB_DIGITS = 64, 40
READ_AHEAD = 4  # chunks of one file that are in memory at once


class Hashes(NamedTuple):
    sha256: str
    git_blob: str | None


class ExpectedHash(NamedTuple):
    """What a file must be. Each digest is a SHA-256, or the git blob hash that the Hub publishes for a small file."""

    size: int | None
    digests: tuple[str, ...]

    def digest(self, digits: int) -> str | None:
        return next((digest for digest in self.digests if len(digest) == digits), None)

    @property
    def is_impossible(self) -> bool:
        return any(self.digest(len(digest)) != digest for digest in self.digests)

    def contradicts(self, other: "ExpectedHash") -> bool:
        other_size = None not in (self.size, other.size) and self.size != other.size
        return other_size or self.join(other).is_impossible

    def join(self, other: "ExpectedHash") -> "ExpectedHash":
        size = other.size if self.size is None else self.size
        return ExpectedHash(size, tuple(sorted({*self.digests, *other.digests})))


Expected: TypeAlias = Mapping[str, ExpectedHash]  # by the file's name


class Hasher:
    def __init__(self, size: int, expected_hash: ExpectedHash | None) -> None:
        self.sha256 = hashlib.sha256()
        self.git_blob = None
        if expected_hash and expected_hash.digest(GIT_BLOB_DIGITS):
            self.git_blob = hashlib.sha1(b"blob %d\0" % size, usedforsecurity=False)

    def update(self, data: Array) -> None:
        self.sha256.update(data.data)
        if self.git_blob:
            self.git_blob.update(data.data)

    def finish(self) -> Hashes:
        return Hashes(self.sha256.hexdigest(), self.git_blob.hexdigest() if self.git_blob else None)


Use: TypeAlias = Callable[[Array, Workspace], None]


class HashingReader:
    """Reads a file from its start, and hashes it in order on whichever thread is free.

    One file's hash cannot be shared out, so the others read ahead and use the bytes, and it never waits for them.
    """

    def __init__(self, reader: Reader, hasher: Hasher, spaces: Workspaces, advance: Advance) -> None:
        self.reader, self.hasher, self.spaces, self.advance = reader, hasher, spaces, advance
        self.position = self.reads = self.hashed = 0
        self.waiting: dict[int, tuple[Array, Workspace]] = {}  # by the read's number: used, and not yet hashed
        self.is_hashing, self.lock = False, threading.Lock()
        self.room = threading.Semaphore(READ_AHEAD)

    def read(self, size: int, use: Use | None = None, watchers: Sequence[xxhash.xxh3_64] = ()) -> Stream:
        yield from wait_for(self.room)
        space = self.spaces.take()
        data = self.reader.fill(space.buffer("read", size))
        for watcher in watchers:
            watcher.update(data.data)
        number, self.reads = self.reads, self.reads + 1
        self.position += size
        yield partial(self.use_and_hash, number, use, data, space)

    def pass_to(self, offset: int, watchers: Sequence[xxhash.xxh3_64] = ()) -> Stream:
        if offset < self.position:
            raise ValueError("a stream cannot go back")
        for _, size in chunks(offset - self.position):
            yield from self.read(size, None, watchers)

    def use_and_hash(self, number: int, use: Use | None, data: Array, space: Workspace) -> None:
        if use:
            use(data, space)
        with self.lock:
            self.waiting[number] = data, space
            if self.is_hashing:
                return
            self.is_hashing = True
        while True:
            with self.lock:
                if self.hashed not in self.waiting:
                    self.is_hashing = False
                    return
                data, space = self.waiting.pop(self.hashed)
                self.hashed += 1
            self.hasher.update(data)
            self.advance(data.size)
            self.spaces.give_back(space)
            self.room.release()

    def finish(self) -> Generator[Task, None, Hashes]:
        """Wait for every task."""
        yield from wait_for(self.room, READ_AHEAD)
        return self.hasher.finish()


def hash_files(store: Store, names: Iterable[str], expected: Expected, threads: int = 1) -> dict[str, Hashes]:
    sizes = {name: store.stat(name).size for name in names}
    hashes: dict[str, Hashes] = {}
    spaces = Workspaces()

    def stream(name: str, size: int) -> Stream:
        with store.open(name, 0, size) as opened:
            reader = HashingReader(opened, Hasher(size, expected.get(name)), spaces, advance)
            yield from reader.pass_to(size)
        hashes[name] = yield from reader.finish()

    with progress("Hashing", sum(sizes.values())) as advance:
        run_streams([(size, stream(name, size)) for name, size in sizes.items()], threads)
    return hashes


def changed_files(hashes: Mapping[str, Hashes], expected: Expected) -> dict[str, str]:
    digests = ((name, digest) for name in hashes.keys() & expected.keys() for digest in expected[name].digests)
    return {name: f"changed (its hash is not {digest})" for name, digest in digests if digest not in hashes[name]}


def checksum(data: Array | bytes) -> int:
    """Quick, and proof against accidents only: what a stranger could have chosen is compared byte by byte."""
    hasher = xxhash.xxh3_64()
    hasher.update(data if isinstance(data, bytes) else data.data)  # unlike the one-call form, this releases the GIL
    return hasher.intdigest()
