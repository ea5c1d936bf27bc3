"""The least that a verified conversion must do: read and hash the input; write, flush, read back and hash the output.

python -m tools.floor SOURCE DESTINATION SIZE...

It shares no code with the converters, and gives every file a thread, so that no core waits for another.
"""

import argparse
import hashlib
import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

CHUNK_BYTES = 2 << 20


def read_and_hash(path: Path, *, forget: bool = False) -> None:
    hasher, buffer = hashlib.sha256(), memoryview(bytearray(CHUNK_BYTES))
    with path.open("rb", buffering=0) as file:
        while count := file.readinto(buffer):
            hasher.update(buffer[:count])
            if forget:
                os.posix_fadvise(file.fileno(), file.tell() - count, count, os.POSIX_FADV_DONTNEED)


def write(path: Path, size: int) -> None:
    noise = memoryview(os.urandom(CHUNK_BYTES))  # a disk may be quicker with zeros
    with path.open("wb") as file:
        file.writelines(noise[: size - start] for start in range(0, size, CHUNK_BYTES))


def flush(path: Path) -> None:
    with path.open("rb") as file:
        os.fsync(file.fileno())


def run_together(tasks: Sequence[Callable[[], None]]) -> None:
    with ThreadPoolExecutor(len(tasks)) as pool:
        for future in [pool.submit(task) for task in tasks]:
            future.result()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("source", type=Path)
    parser.add_argument("destination", type=Path)
    parser.add_argument("sizes", type=int, nargs="+")
    args = parser.parse_args()
    args.destination.mkdir()
    inputs = list(args.source.iterdir())
    outputs = {args.destination / str(number): size for number, size in enumerate(args.sizes)}
    # Where both would crowd the page cache, it is faster to forget the source, so that the output stays there.
    traffic = sum(path.stat().st_size for path in inputs) + sum(args.sizes)
    forget = traffic > os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / 3
    reads = [partial(read_and_hash, path, forget=forget) for path in inputs]
    run_together(reads + [partial(write, path, size) for path, size in outputs.items()])
    run_together([partial(step, path) for path in outputs for step in (read_and_hash, flush)])


if __name__ == "__main__":
    main()
