"""Writing output files in pieces, and reading them back to prove that they hold those pieces."""

import contextlib
import errno
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from functools import partial
from pathlib import Path

import numpy as np

from clef_fp8.base.errors import MismatchError
from clef_fp8.base.log import progress
from clef_fp8.base.threads import Array, Stream, Workspace, Workspaces, run_streams, start_thread
from clef_fp8.checkpoint.hashes import Hasher, HashingReader, checksum
from clef_fp8.checkpoint.store import CHUNK_BYTES, Folder, chunks, read_range
from clef_fp8.checkpoint.tensors import Tensor
from clef_fp8.kernels.jobs import Part
from clef_fp8.make.plan import Plan
from clef_fp8.make.stream import Piece

UNSUPPORTED = {errno.EINVAL, errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP}  # as some mounts answer flock and fsync


def text_parts(plan: Plan) -> Iterator[Part]:
    for name, text in plan.texts.items():
        for start, size in chunks(len(text)):
            yield Part(Tensor(name, "U8", (), name), start, np.frombuffer(text, np.uint8, size, start))


def write_part(folder: Path, part: Part) -> Piece:
    path, offset, data = folder / part.tensor.file, part.tensor.offset + part.start, part.data
    piece = Piece(part.tensor.file, offset, data.size, checksum(data))
    descriptor = os.open(path, os.O_WRONLY)
    try:
        while data.size:
            count = os.pwrite(descriptor, data.data, offset)
            data, offset = data[count:], offset + count
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from None
    finally:
        os.close(descriptor)
    return piece


def is_intact(folder: Folder, pieces: Iterable[Piece]) -> bool:
    space = Workspace()
    reads = ((read_range(folder, file, at, size, space.buffer("read", size)), seen) for file, at, size, seen in pieces)
    return all(checksum(data) == seen for data, seen in reads)


def in_batches(pieces: Iterable[Piece]) -> Iterator[list[Piece]]:
    """Files take turns at being read. With turns of one size, no file of small pieces is left to end alone."""
    batch, size = [], 0
    for piece in pieces:
        batch.append(piece)
        size += piece.size
        if size >= CHUNK_BYTES:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


def read_back(folder: Folder, sizes: Mapping[str, int], pieces: Iterable[Piece], threads: int) -> dict[str, str]:
    """Each output file's SHA-256, taken from the same read that proves it to be its pieces and nothing else."""
    by_file: dict[str, list[Piece]] = {name: [] for name in sizes}
    for piece in pieces:
        by_file[piece.file].append(piece)
    hashes: dict[str, str] = {}
    spaces = Workspaces()

    def require(holds: bool, name: str, offset: int) -> None:
        if not holds:
            raise MismatchError(f"{name} does not hold what was written, from byte {offset:,}. Suspect the disk.")

    def check(batch: Sequence[Piece], data: Array, space: Workspace) -> None:
        position = batch[0].offset
        for piece in batch:
            written = data[position - batch[0].offset :][: piece.size]
            require(piece.offset == position and checksum(written) == piece.checksum, piece.file, position)
            position += piece.size

    def stream(name: str, size: int) -> Stream:
        with folder.open(name, 0, size) as opened:
            reader = HashingReader(opened, Hasher(size, None), spaces, advance)
            for batch in in_batches(sorted(by_file[name])):
                require(reader.position == batch[0].offset, name, reader.position)
                yield from reader.read(sum(piece.size for piece in batch), partial(check, batch))
        require(reader.position == size == folder.stat(name).size, name, reader.position)
        hashes[name] = (yield from reader.finish()).sha256

    with progress("Checking", sum(sizes.values())) as advance:
        run_streams([(size, stream(name, size)) for name, size in sizes.items()], threads)
    return hashes


def flush_file(path: Path) -> bool:
    """Whether the file system can do that."""
    try:
        with path.open("rb") as file:
            os.fsync(file.fileno())
    except OSError as error:
        if error.errno not in UNSUPPORTED:
            raise OSError(error.errno, error.strerror, str(path)) from None
        return False
    return True


@contextlib.contextmanager
def flushing(paths: Sequence[Path]) -> Iterator[None]:
    """Flush files to the disk while the block runs, and wait for that at its end."""
    flushed: Future[None] = Future()

    def flush() -> None:
        try:
            for path in paths:
                flush_file(path)
            flushed.set_result(None)
        except BaseException as error:
            flushed.set_exception(error)

    start_thread(flush)
    yield
    flushed.result()
