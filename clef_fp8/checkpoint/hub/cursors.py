"""Many small reads from a few long ones. Each cursor reads on to its file's end, and keeps what it last read."""

import threading
from contextlib import ExitStack
from dataclasses import dataclass, field

import numpy as np

from clef_fp8.base.threads import Array
from clef_fp8.checkpoint.store import Store, chunks

BEHIND, AHEAD = 4 << 20, 8 << 20  # how far from its position a cursor serves a read
MAX_CURSORS = 32  # a copy's values, scales and global scales each need one, in each file that is being read


class Cursor:
    def __init__(self, store: Store, name: str, position: int) -> None:
        self.name, self.position, self.recent = name, position, bytearray()
        self.lock, self.connection = threading.Lock(), ExitStack()
        self.reader = self.connection.enter_context(store.open(name, position, store.stat(name).size - position))

    def distance(self, name: str, offset: int) -> float:
        is_near = name == self.name and -min(len(self.recent), BEHIND) <= offset - self.position <= AHEAD
        return abs(offset - self.position) if is_near else np.inf

    def fill(self, offset: int, buffer: Array) -> None:
        for _, size in chunks(offset + buffer.size - self.position):
            self.recent += self.reader.fill(np.empty(size, np.uint8)).data
            self.position += size
        buffer[:] = np.frombuffer(self.recent, np.uint8, buffer.size, len(self.recent) - (self.position - offset))
        del self.recent[:-BEHIND]

    def close(self) -> None:
        with self.lock, self.connection:
            self.name = ""  # so nothing is near it


@dataclass
class Cursors:
    store: Store
    cursors: list[Cursor] = field(default_factory=list)  # the last was used last
    lock: threading.Lock = field(default_factory=threading.Lock)

    def fill(self, name: str, offset: int, buffer: Array) -> None:
        while True:
            with self.lock:
                cursor = min(self.cursors, key=lambda each: each.distance(name, offset), default=None)
                if not cursor or cursor.distance(name, offset) == np.inf:
                    cursor = Cursor(self.store, name, offset)
                self.cursors = [*(each for each in self.cursors if each is not cursor), cursor]
                if len(self.cursors) > MAX_CURSORS:
                    self.cursors.pop(0).close()
            with cursor.lock:
                if cursor.distance(name, offset) < np.inf:  # or another thread has moved it meanwhile
                    return cursor.fill(offset, buffer)

    def close(self) -> None:
        for cursor in self.cursors:
            cursor.close()


@dataclass
class CursorReader:
    cursors: Cursors
    name: str
    offset: int

    def fill(self, buffer: Array) -> Array:
        self.cursors.fill(self.name, self.offset, buffer)
        self.offset += buffer.size
        return buffer
