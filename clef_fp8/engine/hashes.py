"""Hashes of files, and the pins that they are held against."""

import hashlib
from collections.abc import Iterable, Mapping
from functools import partial
from typing import NamedTuple

import xxhash

from clef_fp8.engine.report import progress
from clef_fp8.engine.store import Array, Store, chunks
from clef_fp8.engine.threads import Stream, Workspace, run_streams

SHA256_DIGITS, GIT_BLOB_DIGITS = 64, 40


class Hashes(NamedTuple):
    sha256: str
    git_blob: str | None


class Pin(NamedTuple):
    """What a file must be. Each digest is a SHA-256, or the git blob hash that the Hub publishes for a small file."""

    size: int | None
    digests: tuple[str, ...]

    def digest(self, digits: int) -> str | None:
        return next((digest for digest in self.digests if len(digest) == digits), None)

    @property
    def is_impossible(self) -> bool:
        return any(self.digest(len(digest)) != digest for digest in self.digests)

    def contradicts(self, other: "Pin") -> bool:
        other_size = None not in (self.size, other.size) and self.size != other.size
        return other_size or self.join(other).is_impossible

    def join(self, other: "Pin") -> "Pin":
        return Pin(other.size if self.size is None else self.size, tuple(sorted({*self.digests, *other.digests})))


class Hasher:
    def __init__(self, size: int, pin: Pin | None) -> None:
        self.sha256 = hashlib.sha256()
        self.git_blob = None
        if pin and pin.digest(GIT_BLOB_DIGITS):
            self.git_blob = hashlib.sha1(b"blob %d\0" % size, usedforsecurity=False)

    def update(self, data: Array) -> None:
        self.sha256.update(data.data)
        if self.git_blob:
            self.git_blob.update(data.data)

    def finish(self) -> Hashes:
        return Hashes(self.sha256.hexdigest(), self.git_blob.hexdigest() if self.git_blob else None)


def hash_files(store: Store, names: Iterable[str], pins: Mapping[str, Pin], threads: int = 1) -> dict[str, Hashes]:
    sizes = {name: store.stamp(name).size for name in names}
    hashes: dict[str, Hashes] = {}

    def stream(name: str) -> Stream:
        hasher, space = Hasher(sizes[name], pins.get(name)), Workspace()
        with store.open(name, 0, sizes[name]) as reader:
            for _, size in chunks(sizes[name]):
                hasher.update(reader.fill(space.buffer("read", size)))
                yield partial(advance, size)
        hashes[name] = hasher.finish()

    with progress("Hashing", sum(sizes.values())) as advance:
        run_streams([stream(name) for name in sizes], threads)
    return hashes


def changed_files(hashes: Mapping[str, Hashes], pins: Mapping[str, Pin]) -> dict[str, str]:
    changed = {}
    for name in hashes.keys() & pins.keys():
        for digest in pins[name].digests:
            if digest not in hashes[name]:
                changed[name] = f"changed (its hash is not {digest})"
    return changed


def checksum(data: Array | bytes) -> int:
    """Quick, and proof against accidents only: what a stranger could have chosen is compared byte by byte."""
    hasher = xxhash.xxh3_64()
    hasher.update(data if isinstance(data, bytes) else data.data)  # unlike the one-call form, this releases the GIL
    return hasher.intdigest()
