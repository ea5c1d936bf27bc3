#!/usr/bin/env python3
"""Make the block-FP8 copy of a BF16 checkpoint with llm-compressor's exact bytes, and prove the copy right.

Contents, by line. The data goes: store -> origin -> decide -> plan -> stream -> read back -> publish.

The recipe, 330 lines:
  2164  kernels/scalars               rounding to E4M3
  2312  kernels/blocks                the loops over a block
  2429  kernels/recipe                each block's scale, and each value
  2659  make/decide/selection         which weights are skipped
  3057  make/decide/recipe            the tensors, config.json and recipe.yaml

The rest. Each part needs only those before it; make/commands and prove/commands are the outline:
   107  base/errors                     1751  checkpoint/headers              3551  make/workdir
   142  base/threads                    1817  checkpoint/inventory            3736  make/run
   265  base/log                        1924  checkpoint/quantization         3817  make/results
   335  base/jsonfile                   1982  checkpoint/source               3867  make/commands
   396  checkpoint/files                2125  kernels/caching                 4012  make/editions/quantization_md
   433  checkpoint/tensors              2221  kernels/jobs                    4112  make/editions/rules
   571  checkpoint/store                2447  checkpoint/patterns             4158  prove/results
   705  base/warnings                   2497  families/modules                4177  prove/check
   803  checkpoint/clef                 2616  formats/compressed_tensors      4353  prove/record
   836  checkpoint/hashes               2705  make/editions/tables            4394  prove/resume
   973  base/disk                       2802  make/decide/advice              4426  prove/commands
  1001  checkpoint/hub/cursors          2861  make/decide/conversion          4568  prove/reference
  1065  checkpoint/hub/model            2919  make/readme                     4658  cli/arguments
  1276  base/options                    3039  make/rules                      4752  cli/display
  1365  checkpoint/manifest             3159  make/plan                       4838  cli/run
  1499  checkpoint/origin               3245  make/stream                     4942  cli/quantize_fp8
  1724  checkpoint/card                 3444  make/output
"""

# Generated from the modules of clef_fp8/ by tools/assemble.py. Edit those, and run `make script`.
# SPDX-License-Identifier: Apache-2.0
# /// script
# requires-python = ">=3.11"
# dependencies = [
#     "filelock>=3.12",
#     "huggingface-hub>=1.3",
#     "numba>=0.60",
#     "numpy>=1.26",
#     "pyyaml>=6.0.1",
#     "safetensors>=0.6",
#     "tqdm>=4.66",
#     "xxhash>=3.4",
# ]
# ///

import argparse
import contextlib
import dataclasses
import enum
import errno
import hashlib
import importlib.metadata
import io
import itertools
import json
import logging
import math
import os
import pickle
import queue
import re
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
import traceback
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Collection, Generator, Hashable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass, field, fields, replace
from functools import cache, cached_property, partial
from pathlib import Path
from typing import Any, Literal, NamedTuple, Protocol, Self, TextIO, TypeAlias, TypeVar, cast
from unittest import mock

if __name__ == "__main__":
    # numpy would start a thread for each core, and crash where it may not. We multiply no matrices.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
try:
    import filelock
    import numba
    import numpy as np
    import safetensors
    import xxhash
    import yaml
    from numba.core import caching, compiler, runtime, serialize
    from numpy import float32 as f32, int32 as i32, uint32 as u32, uint64 as u64
    from numpy.typing import NDArray
    from tqdm import tqdm
except (ImportError, MemoryError, OSError) as error:  # uncaught, these would exit with 1, which means "differs"
    if __name__ != "__main__":
        raise
    print(f"error: A library could not be loaded ({error!r}). Use `uv run`, and check ulimit -v.", file=sys.stderr)
    sys.exit(2)

__all__ = ["main"]


# ──── base/errors.py ──── Errors, and the exit status of each.
class ConversionError(Exception):
    """The job could not be done. The message names the cause and what to do."""

    exit_status = 2


class DamagedError(ConversionError):
    """A file's content makes no sense. Where its hash is known, a wrong hash is the better explanation."""


class MismatchError(ConversionError):
    """Bytes are not what they should be."""

    exit_status = 1


def describe_os_error(error: OSError) -> str:
    return f"{error.filename}: {error.strerror}." if error.filename else f"{error}."


@contextlib.contextmanager
def explaining_system_errors() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise ConversionError(describe_os_error(error)) from error
    except MemoryError as error:
        raise ConversionError("There is not enough memory. Raise the limit (ulimit -v), or lower --threads.") from error


def changed_meanwhile(file: str) -> MismatchError:
    return MismatchError(f"{file} changed during the run. Run again when it is at rest.")


# ──── base/threads.py ──── Threads: streams that read in order, and tasks that own their buffers.
Array: TypeAlias = NDArray[Any]
Task: TypeAlias = Callable[[], object]
# A stream walks one file. Its body does what must be done in order (read, hash), and yields the rest as tasks.
Stream: TypeAlias = Generator[Task, None, None]


def no_task() -> None:
    pass


class Workspace:
    """Buffers that belong to one task at a time. Fresh memory for each strip would cost more than the kernels."""

    def __init__(self) -> None:
        self.buffers: dict[str, Array] = {}

    def buffer(self, purpose: str, size: int) -> Array:
        if purpose not in self.buffers or self.buffers[purpose].size < size:
            self.buffers[purpose] = np.empty(size, np.uint8)
        return self.buffers[purpose][:size]


class Workspaces:
    """A stream takes one to read into. It comes back when its bytes are used and hashed."""

    def __init__(self) -> None:
        self.idle: deque[Workspace] = deque()

    def take(self) -> Workspace:
        try:
            return self.idle.pop()
        except IndexError:
            return Workspace()

    def give_back(self, space: Workspace) -> None:
        self.idle.append(space)


def wait_for(semaphore: threading.Semaphore, count: int = 1) -> Stream:
    """It yields now and then, so that the thread can serve another file, or stop."""
    for _ in range(count):
        while not semaphore.acquire(timeout=0.01):
            yield no_task


def start_thread(target: Task) -> threading.Thread:
    """As a daemon, which does not hold up Ctrl-C."""
    thread = threading.Thread(target=target, daemon=True)
    try:
        thread.start()
    except RuntimeError:
        raise ConversionError("The system allows no more threads. Lower --threads, or raise its limit.") from None
    return thread


def run_streams(streams: Sequence[tuple[int, Stream]], threads: int) -> None:
    """Run streams, each given with its size, the largest first.

    Each thread advances a stream, hands it back, and runs the task itself, while the strip is still in its cache.
    """
    ready: queue.SimpleQueue[Stream | None] = queue.SimpleQueue()
    outcomes: queue.SimpleQueue[BaseException | None] = queue.SimpleQueue()
    stop = threading.Event()

    def work() -> None:
        try:
            while (stream := ready.get()) and not stop.is_set():
                if task := next(stream, None):
                    ready.put(stream)
                    task()
                else:
                    outcomes.put(None)
        except BaseException as error:
            traceback.clear_frames(error.__traceback__)  # they hold readers; see `close_streams`
            outcomes.put(error)

    waiting = deque(sorted(streams, key=lambda pair: -pair[0]))
    waiting_bytes = sum(size for size, _ in streams)
    workers: list[threading.Thread] = []
    running, is_interrupted = 0, False

    def has_room() -> bool:
        # Few files at a time, so that an interrupted run has finished some. The last large ones go together, though,
        # or one would be left to end alone, on one core.
        is_near_the_end = waiting_bytes <= threads * waiting[0][0] + waiting[0][0] // 2
        return running < (2 * threads if is_near_the_end and threads > 1 else threads)

    def close_streams() -> None:
        # Left to the garbage collector, a connection could be closed inside its pool's lock, and deadlock.
        for worker in workers:
            worker.join()
        for _, stream in streams:
            stream.close()

    try:
        for _ in range(threads if streams else 0):
            workers.append(start_thread(work))
        for _ in streams:
            while waiting and has_room():
                size, stream = waiting.popleft()
                ready.put(stream)
                waiting_bytes -= size
                running += 1
            if error := outcomes.get():
                raise error
            running -= 1
    except KeyboardInterrupt:
        is_interrupted = True
        raise
    finally:
        stop.set()
        for _ in range(threads):
            ready.put(None)
        if is_interrupted:  # time enough for a strip; a thread that is compiling the kernels is not waited for
            start_thread(close_streams).join(0.3)
        else:
            close_streams()
    # A stream can end before its last task does.
    if not outcomes.empty() and (error := outcomes.get()):
        raise error


# ──── base/log.py ──── Words for people: the log, progress and sizes.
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


# ──── base/jsonfile.py ──── JSON as configs, indexes and manifests hold it.
Json: TypeAlias = dict[str, Any]

MAX_JSON_BYTES = 100_000_000  # as for a safetensors header
MAX_JSON_DEPTH = 64


def is_too_deep(value: Any) -> bool:
    level = [value] if isinstance(value, dict | list) else []
    for _ in range(MAX_JSON_DEPTH):
        containers = (each.values() if isinstance(each, dict) else each for each in level)
        level = [member for members in containers for member in members if isinstance(member, dict | list)]
    return bool(level)


def require_json_size(size: int, where: object) -> None:
    if size > MAX_JSON_BYTES:
        raise DamagedError(f"{where} is larger than the limit for a JSON file, {format_size(MAX_JSON_BYTES)}.")


def without_conflicts(pairs: list[tuple[str, Any]]) -> Json:
    members = dict(pairs)
    if len(members) < len(pairs):
        for key, value in pairs:
            if members[key] != value:
                raise ValueError(f"the key {key!r} has two values")
    return members


def parse_json_object(data: bytes, where: object) -> Json:
    too_deep = DamagedError(f"{where} is nested deeper than the limit, {MAX_JSON_DEPTH} levels.")
    try:
        document = json.loads(data, object_pairs_hook=without_conflicts)
    except UnicodeDecodeError as error:
        raise DamagedError(f"{where} is not UTF-8 or UTF-16 text (byte {error.start}). Save it as UTF-8.") from None
    except ValueError as error:
        raise DamagedError(f"{where} is not valid JSON: {error}.") from None
    except RecursionError:
        raise too_deep from None
    if not isinstance(document, dict):
        raise DamagedError(f"{where} must hold a JSON object.")
    if is_too_deep(document):
        raise too_deep
    return document


def read_json(path: Path) -> Json:
    with path.open("rb") as file:
        data = file.read(MAX_JSON_BYTES + 1)
    require_json_size(len(data), path)
    return parse_json_object(data, path)


def encode_json(document: Json, *, sort_keys: bool = False) -> bytes:
    return (json.dumps(document, indent=2, sort_keys=sort_keys) + "\n").encode()


def list_changed_keys(first: Mapping[str, object], second: Mapping[str, object]) -> list[str]:
    return sorted(key for key in {*first, *second} if first.get(key) != second.get(key))


# ──── checkpoint/files.py ──── What the files of a model's folder are, by their names.
CONFIG, INDEX, LONE_SHARD = "config.json", "model.safetensors.index.json", "model.safetensors"
RECIPE, QUANTIZATION_MD, MANIFEST, CARD = "recipe.yaml", "QUANTIZATION.md", "MANIFEST.json", "README.md"
QUANTIZER_SCRIPT, CONVERTER_SCRIPT = "quantize_fp8.py", "convert_weights.py"
SCRIPTS = (QUANTIZER_SCRIPT, CONVERTER_SCRIPT, "parity.py")  # people publish these beside a copy

# Loaders search a folder's names for these, transformers even across two names.
SOUGHT = (
    r"tekken|token\w*(.model|.?(j\w*)?/?$)|(izer|^).json|(merges|vocab|spm|izer)_file|\.json/"
    r"|consolidated.*safetensors|quant_config\.json"
)
NOT_SOUGHT = f"(?!.*({SOUGHT}))"
# What people publish beside a copy, or their tools leave there, and no loader reads. Anything else fails a check.
HARMLESS = re.compile(
    rf"""{NOT_SOUGHT} (?: README\.md | MANIFEST\.json | (parity[-.]([^/]*\.)? | report(-[\w-]+)?\.) (md|json|png)
    | (?i: (LICEN[CS]E|NOTICE|COPYING) (-[\w-]+)? (\.md|\.txt)? )
    | (\.[^/]* | lost\+found/.*) (?<!\.safetensors) (?<!\.bin) (?<!\.pt) (?<!\.gguf) /? )""",
    re.VERBOSE | re.DOTALL,
)
OF_A_TOKENIZER = r"""[^/]*(token|vocab|merges|chat_template|tekken)[^/]* | [^/]*\.(model|spm|jinja)
    | bpe\.codes | dict\.txt | (byte_maps|emoji|normalizer|word_shape|word_pronunciation)\.json"""
# A report and its figure, under a name of the user's. With no other dot, it cannot pass for tokenizer.model.v3.
REPORT = re.compile(rf"{NOT_SOUGHT}(?!QUANTIZATION\.md)[\w -]+\.(md|png)")
# Files whose absence changes how a model loads or answers.
READ_BY_LOADERS = re.compile(
    rf"""(.*/)? ( [^/]*config[^/]*\.json | modules\.json | {OF_A_TOKENIZER}
    | (?!training_args\.bin\Z) [^/]*\.(safetensors|pt|pth|bin|py) )""",
    re.VERBOSE | re.DOTALL,
)


def list_unexcused(names: Collection[str]) -> list[str]:
    """The files of a copy that a check must account for. A model's own code could read what looks like a report."""
    has_code = any(name.endswith(".py") and name not in SCRIPTS for name in names)
    return [name for name in names if not HARMLESS.fullmatch(name) and (has_code or not REPORT.fullmatch(name))]


# ──── checkpoint/tensors.py ──── Tensors, and the safetensors files that hold them.
# Bits a value, in the order of the safetensors library, which writes later dtypes first.
DTYPE_BITS = {
    "BOOL": 8, "F4": 4, "F6_E2M3": 6, "F6_E3M2": 6, "U8": 8, "I8": 8, "F8_E5M2": 8, "F8_E4M3": 8, "F8_E8M0": 8,
    "F8_E4M3FNUZ": 8, "F8_E5M2FNUZ": 8, "I16": 16, "U16": 16, "F16": 16, "BF16": 16, "I32": 32, "U32": 32, "F32": 32,
    "C64": 64, "F64": 64, "I64": 64, "U64": 64, "U4": 4,  # no file has U4, but packed integers are read as that
}  # fmt: skip
FLOAT_DTYPES = {"BF16": "bfloat16", "F16": "float16", "F32": "float32"}  # of unquantized weights, with torch's names
SHAPE_MISMATCH = "does not fit"
DTYPE_RANK = {dtype: rank for rank, dtype in enumerate(DTYPE_BITS)}


class Tensor(NamedTuple):
    name: str
    dtype: str
    shape: tuple[int, ...]
    file: str = ""
    offset: int = 0  # from the start of the file

    @property
    def size(self) -> int:
        return math.prod(self.shape) * DTYPE_BITS[self.dtype] // 8

    @property
    def module(self) -> str:
        return self.name.removesuffix(".weight")

    @property
    def is_weight(self) -> bool:
        return self.name.endswith(".weight")


class Header(NamedTuple):
    text: bytes  # all that precedes the first tensor
    tensors: list[Tensor]  # in file order


def parse_header(path: Path, file: str, where: object) -> Header:
    """The header at `path`, for the shard called `file`. The library alone decides what is valid."""
    try:
        with safetensors.safe_open(path, framework="numpy") as opened:
            views = ((name, opened.get_slice(name)) for name in opened.offset_keys())
            described = [(name, view.get_dtype(), tuple(view.get_shape())) for name, view in views]
    except safetensors.SafetensorError as error:
        cut_off = re.search("not fully covered|header too small|invalid header length", str(error))
        cause = "is cut off, or its header is wrong" if cut_off else "is not valid safetensors"
        raise DamagedError(f"{where} {cause} ({str(error)[:300]}).") from None
    except MemoryError:
        raise ConversionError(
            f"The safetensors library maps all {format_size(path.stat().st_size)} of {where} to check its header, "
            "and the limit on address space forbids that. Raise it: ulimit -v unlimited"
        ) from None
    with path.open("rb") as opened_again:
        length = opened_again.read(8)
        text = length + opened_again.read(int.from_bytes(length, "little"))

    tensors, offset = [], len(text)
    shapes: dict[tuple[int, ...], tuple[int, ...]] = {}
    for name, dtype, shape in described:
        if dtype not in DTYPE_BITS:
            raise ConversionError(f"{name} in {where} has the dtype {dtype}, which this version does not know.")
        # With 100,000 tensors, sharing dtypes and shapes saves megabytes.
        tensors.append(Tensor(name, sys.intern(dtype), shapes.setdefault(shape, shape), file, offset))
        offset += tensors[-1].size  # a valid file has no gaps
    return Header(text, tensors)


def lay_out_shard(file: str, tensors: Iterable[Tensor]) -> Header:
    """The header that the safetensors library would write, and each tensor's place behind it."""
    ordered = sorted(tensors, key=lambda tensor: (-DTYPE_RANK[tensor.dtype], tensor.name))
    entries: Json = {"__metadata__": {"format": "pt"}}
    offsets = list(itertools.accumulate((tensor.size for tensor in ordered), initial=0))
    for tensor, span in zip(ordered, itertools.pairwise(offsets), strict=True):
        entries[tensor.name] = {"dtype": tensor.dtype, "shape": tensor.shape, "data_offsets": span}
    text = json.dumps(entries, separators=(",", ":"), ensure_ascii=False).encode()
    text += b" " * (-len(text) % 8)
    text = len(text).to_bytes(8, "little") + text
    starts = zip(ordered, offsets, strict=False)
    return Header(text, [Tensor(name, dtype, shape, file, len(text) + at) for (name, dtype, shape, _, _), at in starts])


def natural_key(name: str, rank: Mapping[str, int] | None = None) -> list[Any]:
    """Split at dots. Numbers sort as numbers and before words; words by their `rank`, then by the alphabet."""
    key: list[Any] = []
    for part in name.split("."):
        if part.isdecimal() and len(part) < 100:
            key += 0, int(part)
        elif rank:
            key += 1 + rank.get(part, len(rank)), part
        else:
            key += 1, part
    return key


def fill_shards(tensors: Iterable[Tensor], limit: int) -> dict[str, list[Tensor]]:
    """Split as transformers does: greedily, with an oversized tensor alone and ahead of the shard being filled."""
    shards: list[list[Tensor]] = []
    filling: list[Tensor] = []
    filled = 0
    for tensor in sorted(tensors, key=lambda tensor: natural_key(tensor.name)):
        size = tensor.size
        if size > limit:
            shards.append([tensor])
            continue
        if filled + size > limit:
            shards.append(filling)
            filling, filled = [], 0
        filling.append(tensor)
        filled += size
    if filling:
        shards.append(filling)
    if len(shards) == 1:
        return {LONE_SHARD: shards[0]}
    return {f"model-{number:05}-of-{len(shards):05}.safetensors": shard for number, shard in enumerate(shards, 1)}


def count_totals(tensors: Sequence[Tensor]) -> Json:
    """An index's metadata."""
    parameters = sum(math.prod(tensor.shape) for tensor in tensors)
    return {"total_parameters": parameters, "total_size": sum(tensor.size for tensor in tensors)}


def leaf(module: str) -> str:
    return module.rpartition(".")[2]


def is_expert_stack(tensor: Tensor) -> bool:
    return len(tensor.shape) == 3 and re.search("expert|moe", tensor.name) is not None and "conv" not in tensor.name


def with_wildcards(name: str) -> str:
    return re.sub(r"(?<=\.)\d+(?=\.)", "*", name)


def mismatch_reason(block: Sequence[int]) -> str:
    return f"{SHAPE_MISMATCH} {block[0]}×{block[1]} blocks"


# ──── checkpoint/store.py ──── A store gives a model's names, sizes, headers and ranges. This one is a folder.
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


# ──── base/warnings.py ──── The warnings about a copy. No proof compares these words, so correct them freely.
@dataclass(frozen=True)
class CopyWarning:
    code: str
    text: str  # a template of `modules` and the details
    engine: str | None = None
    versions: Sequence[str] = ()  # of the engine, that cannot use the copy. The text then follows the two.
    modules: Sequence[str] = ()
    details: Mapping[str, object] = field(default_factory=dict)

    def about(self, modules: Iterable[str] = (), **details: object) -> "CopyWarning":
        return replace(self, modules=sorted(modules), details=details)

    @property
    def is_requirement(self) -> bool:
        """It says what the scheme needs, and nothing against this copy."""
        return self.code in ("hardware", "cpu-experts", "old-readers", "sglang")

    def __str__(self) -> str:
        text = self.text.format(modules=some_of(self.modules, 3), **self.details)
        return f"{self.engine} {' to '.join(self.versions)} {text}" if self.versions else text


TRANSFORMERS, VLLM = "transformers", "vLLM"
VERSIONS = {TRANSFORMERS: ("5.12", "5.27"), VLLM: ("0.22", "0.36")}  # which `make engines` tries
fails_in_transformers = partial(CopyWarning, engine=TRANSFORMERS, versions=VERSIONS[TRANSFORMERS])
fails_in_vllm = partial(CopyWarning, engine=VLLM, versions=VERSIONS[VLLM])
in_vllm = partial(CopyWarning, engine=VLLM)

EXPERT_SCALES_DROPPED = fails_in_transformers(
    "expert-scales", "drops the scales of experts in this format and loads wrong weights. Use vLLM."
)
ONE_BLOCK_WIDE = fails_in_transformers(
    "one-block-wide", "cannot unpack a weight that is only one block wide. Use vLLM, or narrower blocks."
)
MODULES_RENAMED = fails_in_transformers(
    "renamed", "renames this family's modules, and may take skipped ones as quantized. It reads the fp8 format."
)
NEEDS_SCALE_FMT = fails_in_vllm(
    "scale-fmt", "needs a scale_fmt for DeepSeek-V4. Use convert-weights --scheme fp8-block --scale-fmt ue8m0."
)

# Of the recipe's copies.
RANDOM_EXPERTS = fails_in_transformers("random-experts", "loads random experts from this copy.")
REORDERED_ROWS = fails_in_vllm("reordered-rows", "refuses its q_proj and k_proj. Use the scheme fp8-channel.")
QUANTIZED_MIXERS = fails_in_vllm("mixers", "cannot load these mixers quantized. The scheme fp8-block skips them.")
NOT_AS_TEXT_MODEL = CopyWarning(
    "text-model",
    "The config suits only the whole model's names. Loaded as a text model (AutoModelForCausalLM), this copy gets "
    "wrong weights in some layers, with no error. Load the whole model, or use the default scheme of convert-weights.",
)
OLD_READERS = CopyWarning(
    "old-readers", "Readers with compressed-tensors 0.12 or older refuse llm-compressor's scale_dtype and zp_dtype."
)

# Of hardware and kernels.
on_hardware = partial(in_vllm, "hardware")
BLOCK_FP8_HARDWARE = on_hardware(
    "On NVIDIA cards, vLLM 0.22 to 0.36 computes in FP8 from Ada on. From Hopper on it rounds 128×128 blocks again, "
    "which can double the KL, unless they were made with --scale-fmt ue8m0 or VLLM_USE_DEEP_GEMM_E8M0=0 is set. It is "
    "slow on an AMD MI210, and on a CPU it needs Intel AMX."
)

# These stand beside the OK.
CAUTION = "caution"
SAVES_LITTLE = CopyWarning(CAUTION, "This copy saves little: its weights take {after}, and the original's {before}.")
UNTRIED = CopyWarning(CAUTION, "The family {family} has not been tried in {engines}, so this copy may not run there.")
PARTS_UNTRIED = CopyWarning(
    CAUTION, "The family has not been tried with {modules}. An engine may misread the ignore list, with no error."
)
OWN_CODE_UNTRIED = CopyWarning(
    CAUTION, "The model's own code has not been tried. With trust_remote_code it may misread this copy, with no error."
)
MUCH_MISMATCHED = CopyWarning(
    "shape-mismatch",
    "{share:.0%} of the Linears' bytes stay unquantized: {example} {reason}, or is fused with one that does not. "
    "convert-weights --scheme fp8-channel would convert them{or_blocks}.",
)
MUCH_UNKNOWN = CopyWarning(
    "unknown-linears",
    "{share:.0%} of the layers' bytes stay unquantized, as they are not known to be Linears. {remedy}",
)
CALIBRATION_UNPROVEN = CopyWarning(
    "calibration-unproven",
    "Nothing proves that the copy's calibration file came from the original. It steers the rounding, and sets any "
    "static activation scales. Unless you made it, run compare-models.",
)
UNLISTED = CopyWarning("unlisted", "An engine may take skipped layers as quantized: the ignore list lacks {modules}.")
HUB_UNASKED = CopyWarning(
    "hub-unasked", "The Hub did not list the source's files, so the manifest and the copy may lack some of them."
)
NOT_ON_MAIN = CopyWarning(
    "not-on-main",
    "{name} is not known to have the main branch's {modules}. It may be older, or anybody's pull request.",
)
OTHER_FILES = CopyWarning("other-files", "This version would decide otherwise whether to copy {modules}.")


# ──── checkpoint/clef.py ──── Cloudflare's Clef-Flash release.
CLEF_FLASH_REPO, CLEF_FLASH_REVISION = "Cloudflare/clef-flash", "41318bf2106d135c7a92da745fec4b255279b4de"
CLEF_FLASH = f"{CLEF_FLASH_REPO}@{CLEF_FLASH_REVISION}"
CLEF_FLASH_FP8_WEIGHTS = 200
CLEF_CODE = "joint_schema_model.py"

# Each file's size and hash, as the Hub publishes it: SHA-256 for a large file, the git blob hash for a small one.
CLEF_FLASH_FILES = {
    "model-00001-of-00004.safetensors":
        (4942706120, "8b45a8e968141cdcc58fb71c9adfc258e2c77b5f062bc636c1fd5bc5d916b565"),
    "model-00002-of-00004.safetensors":
        (4987757928, "7590856c713eed844a2dcf48e6c43c4de165b788bc3f80e328311183cdbc7db8"),
    "model-00003-of-00004.safetensors":
        (4954810240, "e6eac2467952c33361ed7dcb3c7959d1086bbe57201cd3749c3d769fdc17fe63"),
    "model-00004-of-00004.safetensors":
        (3934446832, "9fcecc6556b39171238373a465f409794b7f821fb4cd1e6459e3a9c0fe317af7"),
    "joint_head.safetensors": (243538016, "19cdcec8c81dc9212be320fff47462ab342fbc1278be4368fb3da71241cf5ba0"),
    "tokenizer.json": (19989325, "06b9509352d2af50381ab2247e083b80d32d5c0aba91c272ca9ff729b6a0e523"),
    "joint_schema_model.py": (23263, "6a3ac5fc030a3f33f7fa860a1271886b64a6606d"),
    "joint_head_config.json": (119, "52467b6c7f7d1a7e628b518eb7a6cd7e9bdb9a57"),
    "config.json": (2832, "aff766f2ab6e0e48b6aa297265689b981bdd2042"),
    "model.safetensors.index.json": (69253, "778b7bbb7ebec3f1e100b1059b1c6d54bd00e3c1"),
    "processor_config.json": (1191, "33818c7f9e991ad735fd240209f4fa73e6c28c50"),
    "tokenizer_config.json": (1075, "0f19934ef65115549ff9629ff2c83d15e40e32d8"),
}  # fmt: skip
# Copied when present. These git blob hashes are those of revision 17f0b0ad, so a difference is only a warning.
CLEF_FLASH_EXTRAS = {
    "LICENSE": "f938136e3adacfd92be087f6e113b5d6d97f678f",
    "chat_template.jinja": "a585dec894e63da457d9440ec6aa7caa16d20860",
    "generation_config.json": "54056568766c020050fab57761fea673becbc131",
}


# ──── checkpoint/hashes.py ──── Hashes of files, and those that they are expected to have.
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


# ──── base/disk.py ──── Room on the disk.
def nearest_existing(path: Path) -> Path:
    return next(folder for folder in (path.resolve(), *path.resolve().parents) if folder.exists())


def free_disk(path: Path) -> int:
    return shutil.disk_usage(nearest_existing(path)).free


def find_shortage(needs: Mapping[Path, int]) -> str | None:
    """Why these bytes cannot be added to these folders. Folders on one disk must fit together."""
    by_disk = defaultdict(list)
    for path, size in needs.items():
        if size > 0:
            by_disk[nearest_existing(path).stat().st_dev].append(path)
    for paths in by_disk.values():
        needed, free = sum(needs[path] for path in paths), free_disk(paths[0])
        if needed > free:
            folders = " with ".join(map(str, paths))
            return f"{folders} needs {format_size(needed)} of disk and has {format_size(free)} free"
    return None


def require_room(needs: Mapping[Path, int]) -> None:
    if shortage := find_shortage(needs):
        raise ConversionError(f"{shortage}. Make room, or move the copy with --dst or the download with HF_HUB_CACHE.")


# ──── checkpoint/hub/cursors.py ────
# Many small reads from a few long ones. Each cursor reads on to its file's end, and keeps what it last read.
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


# ──── checkpoint/hub/model.py ──── A model on the Hub as a store. Its client is slow to import, so that is put off.
HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*(@\w[\w./-]*)?", re.ASCII)
COMMIT_HASH = re.compile("[0-9a-f]{40}")
LOG_IN = "A private or gated model needs `hf auth login`, or HF_TOKEN."
RETRIES, FIRST_PAUSE = 6, 0.5  # in seconds, and then doubled
Answer = TypeVar("Answer")


class HubError(ConversionError):
    """The Hub did not supply something."""


def ask_hub(what: str, request: Callable[[], Answer], *, retries: int = RETRIES, if_busy: int = RETRIES) -> Answer:
    """Make a request, and again while the connection fails or the Hub is busy."""
    from huggingface_hub import constants
    from huggingface_hub.utils import parse_ratelimit_headers

    if constants.HF_HUB_OFFLINE:
        raise HubError(f"{what} is not here, and HF_HUB_OFFLINE forbids asking the Hugging Face Hub for it.")
    for attempt in itertools.count():
        try:
            return request()
        except Exception as error:  # the client raises its HTTP library's errors, and which library varies
            response: Any = getattr(error, "response", None)
            cause, pause = " ".join(str(error).split())[:300] or type(error).__name__, FIRST_PAUSE * 2**attempt
            allowed = 0 if getattr(error, "errno", None) else retries  # an errno is the disk's
            advice = f"Check the name and the network. {LOG_IN}"
            if response is not None:
                allowed = if_busy if response.status_code in (408, 429) or response.status_code >= 500 else 0
                limit = parse_ratelimit_headers(response.headers)
                if response.status_code == 429:
                    cause, advice = "its limit on requests is reached", "Try later. With HF_TOKEN the limit is higher."
                    pause += limit.reset_in_seconds if limit else 0
            if attempt >= allowed:
                raise HubError(f"{what} is not here, and the Hub did not supply it ({cause}). {advice}") from None
            log.warning("The Hub did not supply %s (%s); trying again in %g s.", what, cause, pause)
            time.sleep(pause)
    raise AssertionError


class RemoteReader:
    """A range of a file over HTTP. A connection that is cut or stalls carries on from its offset."""

    def __init__(self, model: "HubModel", name: str, offset: int, size: int) -> None:
        self.model, self.name = model, name
        self.offset, self.end = offset, offset + size
        self.blocks: Generator[bytes, None, None] | None = None
        self.block = memoryview(b"")

    def download_rest(self) -> Generator[bytes, None, None]:
        from huggingface_hub import constants, hf_hub_url, utils

        url = hf_hub_url(self.model.repo, self.name, revision=self.model.revision)
        span, size = f"{self.offset}-{self.end - 1}", self.model.stat(self.name).size
        headers = utils.build_hf_headers() | {"Accept-Encoding": "identity"}
        headers |= {"Range": f"bytes={span}"} if self.end - self.offset < size else {}
        # The client waits for a Hub that is busy. After a broken connection it would start afresh, so that is ours.
        timeout = constants.HF_HUB_DOWNLOAD_TIMEOUT
        with utils.http_stream_backoff("GET", url, headers=headers, timeout=timeout, retry_on_exceptions=()) as reply:
            utils.hf_raise_for_status(reply)
            key, due, unwanted = "Content-Range", f"bytes {span}/{size}", 0
            if reply.status_code != 206:  # a server may ignore Range
                key, due, unwanted = "Content-Length", str(size), self.offset
            if reply.headers.get(key, str(size)) != due:
                raise ConnectionError(f"the reply's {key} is {reply.headers.get(key)!r:.80}, not {due}")
            for block in reply.iter_bytes():
                if len(block) > unwanted:
                    yield block[unwanted:]
                unwanted = max(0, unwanted - len(block))
        raise ConnectionError("the answer ended early")

    def next_block(self) -> bytes:
        blocks, self.blocks = self.blocks or self.download_rest(), None  # after a failure, connect again
        block = next(blocks)
        self.blocks = blocks
        return block

    def fill(self, buffer: Array) -> Array:
        filled = 0
        while filled < buffer.size:
            if not self.block:
                self.block = memoryview(ask_hub(f"{self.model}/{self.name}", self.next_block, if_busy=0))
            count = min(len(self.block), buffer.size - filled)
            buffer[filled : filled + count] = np.frombuffer(self.block[:count], np.uint8)
            self.block = self.block[count:]
            self.offset += count
            filled += count
        return buffer

    def close(self) -> None:
        if self.blocks:
            self.blocks.close()


@dataclass(frozen=True)
class HubModel:
    """One commit. A file is read from the Hub cache if it is there, and otherwise over HTTP."""

    repo: str
    revision: str
    expected: Expected  # every file, as the Hub lists it
    spoiled: set[str] = field(default_factory=set)  # files whose cached bytes are wrong
    cursors: Cursors | None = None  # see `for_walking`

    def __str__(self) -> str:
        return f"{self.repo}@{self.revision}"

    def names(self) -> list[str]:
        return sorted(self.expected)

    def stat(self, name: str) -> FileStat:
        return FileStat(self.expected[name].size or 0)

    def fault(self, name: str) -> str | None:
        return None if name in self.expected else "missing"

    def cached(self, name: str) -> Folder | None:
        snapshot = hub_snapshot(self.repo, self.revision)
        whole = (snapshot.path / name).is_file() and snapshot.stat(name).size == self.stat(name).size
        return snapshot if whole and name not in self.spoiled else None

    def is_remote(self, name: str) -> bool:
        return not self.cached(name)

    def refetch(self, name: str) -> bool:
        log.warning("%s of %s is not what the Hub lists. Fetching it again.", name, self)
        if self.cached(name):
            self.spoiled.add(name)
            if not find_shortage({hub_cache(): self.stat(name).size}):
                self.download(name)
        return True

    def header(self, name: str) -> Header:
        if snapshot := self.cached(name):
            return snapshot.header(name)
        size = self.stat(name).size
        text = read_range(self, name, 0, min(size, 100_000)).tobytes()
        length = min(size, 8 + int.from_bytes(text[:8], "little"))
        if len(text) < length <= 8 + MAX_JSON_BYTES:
            text += read_range(self, name, len(text), length - len(text)).tobytes()
        # The library judges only whole files, so it gets a sparse one.
        with tempfile.NamedTemporaryFile() as sparse:
            sparse.write(text[:length])
            sparse.truncate(size)
            return parse_header(Path(sparse.name), name, f"{self}/{name}")

    @contextlib.contextmanager
    def open(self, name: str, offset: int, size: int, *, once: bool = False) -> Iterator[Reader]:
        if snapshot := self.cached(name):
            with snapshot.open(name, offset, size, once=once) as reader:
                yield reader
        elif self.cursors:
            yield CursorReader(self.cursors, name, offset)
        else:
            with contextlib.closing(RemoteReader(self, name, offset, size)) as reader:
                yield reader

    def download(self, name: str) -> None:
        """Into the Hub cache, in place of whatever is there."""
        from huggingface_hub import hf_hub_download, utils

        log.info("Downloading %s (%s)", name, format_size(self.stat(name).size))
        again = (hub_snapshot(self.repo, self.revision).path / name).exists()
        with contextlib.ExitStack() as stack:
            if not shows_bars() and not utils.are_progress_bars_disabled():
                utils.disable_progress_bars()
                stack.callback(utils.enable_progress_bars)
            request = partial(hf_hub_download, self.repo, name, revision=self.revision, force_download=again)
            ask_hub(f"{self}/{name}", request)
        self.spoiled.discard(name)


@contextlib.contextmanager
def for_walking(store: Store) -> Iterator[Store]:
    """For many small reads that mostly move forward. The Hub limits requests, so they share a few long ones."""
    with contextlib.closing(Cursors(store)) as cursors:
        yield replace(store, cursors=cursors) if isinstance(store, HubModel) else store


def hub_cache() -> Path:
    from huggingface_hub import constants

    return Path(constants.HF_HUB_CACHE)


def hub_snapshot(repo: str, commit: str) -> Folder:
    """Where the cache keeps a commit's files. The layout is documented, and shared by all clients."""
    return Folder(hub_cache() / f"models--{repo.replace('/', '--')}" / "snapshots" / commit)


def list_hub_model(name: str) -> HubModel:
    """`org/name[@revision]`, with the hashes that the Hub publishes."""
    from huggingface_hub import HfApi

    repo, _, revision = name.partition("@")

    def list_files() -> HubModel:
        commit = revision
        if not COMMIT_HASH.fullmatch(commit):
            commit = str(HfApi().model_info(repo, revision=revision or None).sha)
        entries: Iterable[Any] = HfApi().list_repo_tree(repo, revision=commit, recursive=True)
        files = (entry for entry in entries if hasattr(entry, "blob_id"))
        found = {each.path: ExpectedHash(each.size, (each.lfs.sha256 if each.lfs else each.blob_id,)) for each in files}
        return HubModel(repo, commit, found)

    model = ask_hub(name, list_files, retries=1)
    if any("*" in expected_hash.digests[0] for expected_hash in model.expected.values()):
        raise HubError(f"{repo} is gated, and the Hub hides its hashes from you. Ask for access, and log in. {LOG_IN}")
    return model


# ──── base/options.py ──── The options that decide the output's bytes, and the settings that do not.
DEFAULT_BLOCK = (128, 128)
DEFAULT_SHARD_BYTES = 5_000_000_000
# A manifest has these only if they are set, so that older versions read all the others.
RECORDED_IF_SET = ("keep_shards", "include", "group_size", "search_scales", "calibration", "max_size", "upgrade_to")
MAX_DEFAULT_THREADS = 8  # hashing a file cannot be shared out, so more threads add memory and no speed


def is_count(value: object, limit: int) -> bool:
    return type(value) is int and 0 < value < limit


def require_patterns(patterns: Sequence[str], flag: str) -> None:
    if not (isinstance(patterns, list | tuple) and all(isinstance(pattern, str) for pattern in patterns)):
        raise ConversionError(f"{flag} must be a list of texts, not {patterns!r:.100}.")
    for pattern in patterns:
        try:
            if pattern.startswith("re:"):
                re.compile(pattern.removeprefix("re:"))
        except (re.error, RecursionError, OverflowError) as error:
            raise ConversionError(f"{flag} {pattern!r:.200} is not a regular expression: {error}.") from None


@dataclass(frozen=True)
class Options:
    """All that decides the output's bytes. None leaves the choice to the scheme."""

    block_size: Sequence[int] | None = None
    ignore: Sequence[str] = ()
    max_shard_size: int = DEFAULT_SHARD_BYTES
    scheme: str | None = None
    format: str | None = None
    scale_fmt: str | None = None
    keep_shards: bool = False
    include: Sequence[str] = ()
    group_size: int | None = None
    search_scales: bool = False
    calibration: str | None = None  # the file's path; in a manifest, its SHA-256
    max_size: int | None = None
    upgrade_to: str | None = None

    def __post_init__(self) -> None:
        block = DEFAULT_BLOCK if self.block_size is None else self.block_size
        if not (isinstance(block, list | tuple) and len(block) == 2 and all(is_count(side, 2**31) for side in block)):
            raise ConversionError(f"The block size must be two positive whole numbers, not {block!r:.100}.")
        for name, size in {"shard": self.max_shard_size, "group": self.group_size, "largest": self.max_size}.items():
            if not (is_count(size, 2**31 if name == "group" else 2**63) or (size is None and name != "shard")):
                raise ConversionError(f"The {name} size must be a positive whole number, not {size!r:.100}.")
        for name in ("search_scales", "keep_shards"):
            if not isinstance(switch := getattr(self, name), bool):
                raise ConversionError(f"{name} must be true or false, not {switch!r:.100}.")
        for choice in (self.scheme, self.format, self.scale_fmt, self.calibration, self.upgrade_to):
            if not isinstance(choice, str | None):
                raise ConversionError(f"A scheme, a format or a file must be a text, not {choice!r:.100}.")
        if self.keep_shards and self.max_shard_size != DEFAULT_SHARD_BYTES:
            raise ConversionError("--max-shard-size does not go with --keep-shards, --part or --merge.")
        require_patterns(self.ignore, "--ignore")
        require_patterns(self.include, "--include")

    @property
    def block(self) -> tuple[int, int]:
        rows, columns = self.block_size or DEFAULT_BLOCK
        return rows, columns

    def record(self, *more: str) -> dict[str, Any]:
        """As a manifest holds them: those that every scheme has, and `more`."""
        record = {"block_size": self.block, "ignore": self.ignore, "max_shard_size": self.max_shard_size}
        record |= {name: getattr(self, name) for name in more}
        record |= {name: value for name in RECORDED_IF_SET if (value := getattr(self, name))}
        return dict(json.loads(json.dumps(record)))


def default_threads() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(cores, MAX_DEFAULT_THREADS)


@dataclass(frozen=True)
class Tuning:
    """Settings that change no output byte."""

    threads: int = field(default_factory=default_threads)
    strip_rows: int | None = None

    def __post_init__(self) -> None:
        if not is_count(self.threads, 2**20):
            raise ConversionError(f"The number of threads must be a positive whole number, not {self.threads!r:.50}.")


# ──── checkpoint/manifest.py ──── Reading and comparing manifests. All that one says is a claim until it is checked.
MANIFEST_VERSION = 3
VERSION = "0.3.0"
# What a conversion finds out. The same source and options give the same values anywhere.
FINDINGS = ("recipe", "converted_weights", "fp8_weights", "relative_error_mean", "relative_error_max", "worst_weight")


@dataclass(frozen=True)
class Manifest:
    """One of ours, or one of the original recipe, which has no format_version, inputs or options."""

    path: Path
    document: Json

    @property
    def files(self) -> dict[str, str]:
        return {name: sha256.lower() for name, sha256 in self.document["files"].items()}

    @property
    def outputs(self) -> Expected:
        return {name: ExpectedHash(None, (sha256,)) for name, sha256 in self.files.items()}

    @property
    def inputs(self) -> dict[str, ExpectedHash]:
        entries = self.document.get("inputs", {})
        return {name: ExpectedHash(entry["size"], (entry["sha256"].lower(),)) for name, entry in entries.items()}

    @property
    def source(self) -> str | None:
        """The source's name, whether or not the run that wrote the manifest had checked it."""
        source = self.document.get("source") or self.document.get("source_claim")
        if isinstance(source, dict):
            return f"{source.get('repo') or source.get('repo_id')}@{source.get('revision')}"
        return str(source) if source else None

    @property
    def script(self) -> str:
        return self.document.get("script") or QUANTIZER_SCRIPT

    @property
    def scripts(self) -> Mapping[str, Any]:
        scripts = self.document.get("scripts") or {self.script: self.document.get("script_sha256")}
        return {**self.document.get("release_scripts", {}), **scripts}

    @property
    def is_original(self) -> bool:
        return "format_version" not in self.document

    @property
    def rules(self) -> Any:
        return self.document.get("rules", 1)

    def options(self) -> Options:
        options = self.document.get("options")
        if options is None:
            options = {"ignore": self.document.get("recipe", {}).get("ignore", [])}
        known = {option.name for option in fields(Options)}
        if unknown := sorted(options.keys() - known):
            raise ConversionError(f"The manifest has options that this version does not know: {some_of(unknown)}.")
        return Options(**options)


def read_manifest(path: Path) -> Manifest:
    path = path / MANIFEST if path.is_dir() else path
    return parse_manifest(read_json(path), path)


def parse_manifest(document: Json, path: Path) -> Manifest:
    def require(holds: object, what: str) -> None:
        if not holds:
            raise ConversionError(f"{path} is not a manifest: {what}.")

    def require_sha256(value: object, name: str) -> None:
        require(isinstance(value, str) and re.fullmatch("[0-9a-fA-F]{64}", value), f"{name!r} has no valid SHA-256")

    version = document.get("format_version", 1)
    require(type(version) is int, "`format_version` must be a whole number")
    if not 1 <= version <= MANIFEST_VERSION:
        raise ConversionError(f"{path} has format version {version!r:.20}; we read up to {MANIFEST_VERSION}. Update.")
    for key in ("files", "inputs", "options", "recipe", "decisions", "scripts", "release_scripts"):
        require(isinstance(document.get(key, {}), dict), f"`{key}` must be an object")
    for key in ("source_claim", "script", "engine"):
        require(isinstance(document.get(key), str | None), f"`{key}` must be a text")
    require(isinstance(document.get("source"), str | dict | None), "`source` must be a text")
    require(type(document.get("rules", 1)) is int, "`rules` must be a whole number")
    files, inputs = document.get("files", {}), document.get("inputs", {})
    require(files.keys() - {QUANTIZATION_MD}, "it lists no `files`")
    require_safe_names([*files, *inputs], path)
    for name, sha256 in files.items():
        require_sha256(sha256, name)
    for name, entry in inputs.items():
        require(isinstance(entry, dict) and type(entry.get("size")) is int, f"{name!r} has no whole-number size")
        require_sha256(entry.get("sha256"), name)
    return Manifest(path, document)


def note_differences(first: Manifest, second: Manifest, keys: tuple[str, ...]) -> Iterator[str]:
    """A line for each way in which two manifests disagree, besides their files."""
    ours, theirs = (each.document | {"source": each.source, "rules": each.rules} for each in (first, second))
    for key in ("source", *keys):
        if (first.is_original or second.is_original) and (key == "rules" or key not in ours or key not in theirs):
            continue
        if ours.get(key) != theirs.get(key):
            yield f"{key}: {json.dumps(ours.get(key)):.300} against {json.dumps(theirs.get(key)):.300}"
    others = list_changed_keys(first.inputs, second.inputs)
    if others and not (first.is_original or second.is_original):
        yield f"inputs: not the same in {some_of(others)}"


def hash_paths(paths: Iterable[Path], root: Path) -> dict[str, str]:
    return {path.relative_to(root).as_posix(): hashlib.sha256(path.read_bytes()).hexdigest() for path in paths}


def hash_own_scripts() -> dict[str, str]:
    """This script, or those that were installed with this package."""
    here = Path(__file__).resolve()
    if not __package__:
        return {QUANTIZER_SCRIPT: hashlib.sha256(here.read_bytes()).hexdigest()}
    root = here.parents[2]
    return hash_paths(filter(Path.is_file, (root / name for name in SCRIPTS)), root)


def describe_code(script: str) -> Json:
    """The code that is running: this script, or the package's modules."""
    scripts = hash_own_scripts()
    if not __package__:
        return {"script": script, "script_sha256": scripts[script], "scripts": scripts}
    package = Path(__file__).resolve().parents[1]
    modules = hash_paths(sorted(package.rglob("*.py")), package.parent)
    listing = "".join(f"{sha256}  {name}\n" for name, sha256 in modules.items())
    whole = hashlib.sha256(listing.encode()).hexdigest()
    return {"script": script, "script_sha256": whole, "scripts": modules, "release_scripts": scripts}


# ──── checkpoint/origin.py ──── Trust: what a source is checked against. `decide_origin` alone decides it.
class Trust(enum.StrEnum):
    PINNED = "pinned"  # the hashes in this code
    HUB = "hub"  # those that the Hub publishes
    MANIFEST = "manifest"  # those in a manifest, which prove no name
    UNVERIFIED = "unverified"


@dataclass(frozen=True)
class Origin:
    kind: Trust
    expected: Expected = field(default_factory=dict)
    name: str | None = None  # only if the hashes prove it
    claim: str | None = None  # a name that nothing has checked
    unhashed: frozenset[str] = frozenset()  # files that are read too if they are there

    @property
    def is_clef_flash(self) -> bool:
        """By content, since several revisions hold the same files. One more that loaders read makes another model."""
        has_more = any(map(READ_BY_LOADERS.fullmatch, self.expected.keys() - clef_flash_digests().keys()))
        return not has_more and not find_contradictions(clef_flash_hashes(), self.expected)


@dataclass(frozen=True)
class SourceRequest:
    """What the user said of the source."""

    src: str | Path | None = None  # a Path is never a name on the Hub
    expect: str | Path | None = None
    unverified: bool = False
    no_cache: bool = False
    clef_by_default: bool = False  # a folder must be Clef-Flash unless something else is said

    def __post_init__(self) -> None:
        if "" in (self.src, self.expect):  # as from a variable that is not set; a check would silently be left out
            raise ConversionError("--src and --expect cannot be empty.")


def decide_origin(request: SourceRequest, manifest: Manifest | None, *, distrust: bool = False) -> tuple[Store, Origin]:
    """Find the source and its expected hashes. With `distrust`, a manifest cannot hide a file by omitting it."""
    try:
        store = open_store(request.src, manifest)
    except HubError:
        if not (offline := find_in_cache(request.src, manifest)):
            raise
        log.warning("The Hub did not answer. Its cache has every file whose hash is known.")
        store, request = offline, replace(request, unverified=False, clef_by_default=True)
    if request.expect:
        origin = expected_origin(request.expect, store)
    elif manifest and not request.unverified:
        origin = manifest_origin(manifest)
        if distrust:
            candidates = CLEF_FLASH_EXTRAS if stands_for_clef_flash(store, origin) else store.names()
            origin = replace(origin, unhashed=origin.unhashed.union(filter(READ_BY_LOADERS.fullmatch, candidates)))
    elif request.clef_by_default and isinstance(store, Folder) and not request.unverified:
        origin = published_origin(CLEF_FLASH)
    else:
        origin = Origin(Trust.UNVERIFIED)

    if not isinstance(store, HubModel):
        return store, origin
    published = hub_origin(store)
    if origin.kind is Trust.UNVERIFIED:
        return store, published
    wanted = origin.expected.keys() | origin.unhashed
    listed = {name: published.expected.get(name, each) for name, each in store.expected.items() if name in wanted}
    return store, replace(published, expected=join_hashes(origin.expected, listed), unhashed=origin.unhashed)


def open_store(src: str | Path | None, manifest: Manifest | None) -> Store:
    name = src or (manifest and manifest.source)
    if src and local_path(src).is_dir():
        return Folder(Path(src))
    if isinstance(name, str) and HUB_NAME.fullmatch(name):
        return list_hub_model(CLEF_FLASH if names_clef_flash(name) else name)
    if src:
        raise ConversionError(f"--src {src} is neither a folder nor a Hub model (org/name[@revision]).")
    raise ConversionError("The manifest names no source on the Hub. Give its folder with --src.")


def find_in_cache(src: str | Path | None, manifest: Manifest | None) -> Folder | None:
    """A commit's snapshot, if it holds all the files of which we or the manifest have hashes."""
    name = str(src or (manifest and manifest.source))
    needed = manifest.inputs.keys() if manifest else set[str]()
    if names_clef_flash(name):
        name, needed = CLEF_FLASH, needed | CLEF_FLASH_FILES.keys()
    repo, _, revision = name.partition("@")
    if not (needed and COMMIT_HASH.fullmatch(revision)):
        return None
    snapshot = hub_snapshot(repo, revision)
    return None if any(map(snapshot.fault, needed)) else snapshot


def names_clef_flash(name: str) -> bool:
    repo, _, revision = name.strip().lower().partition("@")
    return repo == CLEF_FLASH_REPO.lower() and CLEF_FLASH_REVISION.startswith(revision)


def clef_flash_hashes() -> dict[str, ExpectedHash]:
    return {name: ExpectedHash(size, (digest,)) for name, (size, digest) in CLEF_FLASH_FILES.items()}


def clef_flash_extras() -> dict[str, ExpectedHash]:
    return {name: ExpectedHash(None, (digest,)) for name, digest in CLEF_FLASH_EXTRAS.items()}


def clef_flash_digests() -> dict[str, tuple[str, ...]]:
    return {name: each.digests for name, each in (clef_flash_hashes() | clef_flash_extras()).items()}


def hub_origin(model: HubModel) -> Origin:
    """Of Clef-Flash, only the recipe's files are read. Under its pinned name, our hashes outrank the Hub's."""
    origin = Origin(Trust.HUB, model.expected, str(model))
    of_recipe = {name: model.expected[name] for name in clef_flash_digests() if name in model.expected}
    if names_clef_flash(str(model)):
        return replace(origin, expected=of_recipe | clef_flash_hashes())
    return replace(origin, expected=of_recipe) if origin.is_clef_flash else origin


def stands_for_clef_flash(store: Store, origin: Origin) -> bool:
    """A verdict names a Hub model itself, so that must be the release too."""
    return origin.is_clef_flash and (not isinstance(store, HubModel) or hub_origin(store).is_clef_flash)


def published_origin(name: str) -> Origin:
    """What a folder must hold to be `org/name[@revision]`. The pinned release needs no network."""
    if names_clef_flash(name):
        name = CLEF_FLASH
    else:
        origin = hub_origin(list_hub_model(name))
        if {file: each.digests for file, each in origin.expected.items()} != clef_flash_digests():
            return origin
        name = str(origin.name)
    return Origin(Trust.PINNED, clef_flash_hashes(), name, unhashed=frozenset(CLEF_FLASH_EXTRAS))


def manifest_origin(manifest: Manifest) -> Origin:
    """The source that a manifest's run read."""
    name, inputs = manifest.source, manifest.inputs
    if name and names_clef_flash(name):
        refuse_false_name(manifest)
        origin = published_origin(name)
        if not inputs:
            return origin
        return replace(origin, expected=join_hashes(origin.expected, inputs), unhashed=frozenset())
    if inputs:
        return Origin(Trust.MANIFEST, inputs, claim=name)
    if name and HUB_NAME.fullmatch(name):
        return published_origin(name)
    return Origin(Trust.UNVERIFIED, claim=name)


def expected_origin(expect: str | Path, store: Store) -> Origin:
    if isinstance(expect, str) and HUB_NAME.fullmatch(expect) and not expect.endswith(".json"):
        if not Path(expect).exists():
            return published_origin(expect)
        log.warning("--expect %s is a path here, so its manifest is believed. For the Hub's model, add @main.", expect)
    manifest = read_manifest(local_path(expect))
    # The store may hold the copy that the manifest describes rather than its source. A conversion changes the config.
    if not store.fault(CONFIG) and hash_files(store, [CONFIG], {})[CONFIG].sha256 == manifest.files.get(CONFIG):
        return Origin(Trust.MANIFEST, manifest.outputs)
    origin = manifest_origin(manifest)
    if origin.kind is Trust.UNVERIFIED:
        raise ConversionError(f"{expect} has no hashes of its source, and names none on the Hub.")
    return origin


def join_hashes(first: Expected, second: Expected) -> dict[str, ExpectedHash]:
    both = {name: first[name].join(second[name]) for name in first.keys() & second.keys()}
    return {**first, **second, **both}


def find_contradictions(wanted: Expected, listed: Expected) -> set[str]:
    return {name for name, each in wanted.items() if name not in listed or each.contradicts(listed[name])}


def refuse_false_name(manifest: Manifest) -> None:
    """We hold Clef-Flash's hashes, so a manifest that names it must agree with them."""
    if not names_clef_flash(manifest.source or ""):
        return
    expected, inputs = clef_flash_hashes(), manifest.inputs
    wrong = find_contradictions(expected, inputs) if inputs else set()
    wrong.update(inputs.keys() - clef_flash_digests().keys())
    # All but the backbone is copied as it is.
    known = join_hashes(expected, inputs)
    copied = {name: each for name, each in known.items() if not name.startswith(("model", CONFIG))}
    wrong |= find_contradictions(copied, manifest.outputs)
    if wrong:
        files = some_of(sorted(wrong))
        raise MismatchError(f"The source of {manifest.path} is not {CLEF_FLASH}, as it claims: they differ in {files}.")


def warn_of_commit(origin: Origin) -> Iterator[CopyWarning]:
    """Of one that the copy names. The Hub serves a pull request's commits under the repository's name."""
    if not origin.name or names_clef_flash(origin.name):
        return
    named, newest = origin.expected, dict[str, ExpectedHash]()
    with contextlib.suppress(HubError):  # a mirror may have only the one commit
        named = list_hub_model(origin.name).expected
        newest = dict(list_hub_model(origin.name.partition("@")[0]).expected)
    names = list_unexcused(named.keys() | newest.keys())
    if others := [printable(name) for name in names if named.get(name) != newest.get(name)]:
        yield NOT_ON_MAIN.about(others, name=origin.name)


def advise_fetching(store: Store, origin: Origin, names: Iterable[str]) -> str:
    if not origin.name:
        return "Fetch it again: `hf download` replaces a damaged file with --force-download."
    repo, _, revision = origin.name.partition("@")
    command = ["hf", "download", repo, *sorted(names), "--revision", revision, "--force-download"]
    if isinstance(store, Folder):
        command += ["--local-dir", str(store)]
    return f"Fetch it again: {shlex.join(command)}"


def refuse_source(store: Store, origin: Origin, problems: Mapping[str, str]) -> None:
    if problems:
        lines = "".join(f"\n  {printable(name)}: {problem}" for name, problem in sorted(problems.items()))
        name, advice = origin.name or "the source that the manifest describes", advise_fetching(store, origin, problems)
        raise MismatchError(
            f"{store} is not {'as expected' if name == str(store) else name}:{lines}\n{advice}\n"
            "For another model, --expect takes its name on the Hub or a manifest; --unverified accepts any folder."
        )


# ──── checkpoint/card.py ──── The metadata of a model card.
MAX_CARD_BYTES = 1_000_000
FRONT_MATTER = re.compile(r"\s*---[ \t]*\r?\n(.*?)\n---[ \t]*(\r?\n|$)", re.DOTALL)
LICENCE_FILE = re.compile(r"(?i)(LICEN[CS]E|COPYING)[^/]*")
CARRIED_KEYS = ("license", "license_name", "license_link", "language", "library_name", "pipeline_tag", "tags")


def read_card(store: Store, keys: Iterable[str] = CARRIED_KEYS) -> Json:
    """What a copy carries over of the source's metadata: texts, and lists of them. A broken card gives nothing."""
    if store.fault(CARD):
        return {}
    data = read_range(store, CARD, 0, min(store.stat(CARD).size, MAX_CARD_BYTES)).tobytes()
    match = FRONT_MATTER.match(data.decode("utf-8-sig", errors="replace"))
    try:
        # This loader leaves all as text: Norwegian, `no`, does not become False.
        metadata = yaml.load(match[1], yaml.BaseLoader) if match else None
    except (yaml.YAMLError, RecursionError):
        return {}
    card = {}
    for key in keys:
        value = metadata.get(key) if isinstance(metadata, dict) else None
        members = value if isinstance(value, list) else [value]
        if value and all(isinstance(member, str) for member in members):
            card[key] = value
    return card


# ──── checkpoint/headers.py ──── A checkpoint's config and tensors, read from a store's JSON files and headers.
@dataclass
class Checkpoint:
    store: Store
    config: Json = field(default_factory=dict)
    weight_map: dict[str, str] = field(default_factory=dict)  # empty without an index
    tensors: dict[str, Tensor] = field(default_factory=dict)
    prefixes: dict[str, bytes] = field(default_factory=dict)  # what was read of each file: the JSON, or the header

    def read_object(self, name: str) -> Json:
        size = self.store.stat(name).size
        require_json_size(size, f"{self.store}/{name}")
        self.prefixes[name] = read_range(self.store, name, 0, size).tobytes()
        return parse_json_object(self.prefixes[name], f"{self.store}/{name}")

    def read_index(self) -> None:
        where = f"{self.store}/{INDEX}"
        weight_map: Any = self.read_object(INDEX).get("weight_map")
        if not isinstance(weight_map, dict) or not weight_map:
            raise DamagedError(f"{where} has no weight_map from tensor names to files.")
        if not all(isinstance(shard, str) for shard in weight_map.values()):
            raise DamagedError(f"{where} maps a tensor to something that is not a file name.")
        require_safe_names(set(weight_map.values()), where, nested=False)
        self.weight_map = weight_map

    def add_shard(self, shard: str) -> None:
        self.prefixes[shard], tensors = self.store.header(shard)
        for tensor in tensors:
            if tensor.name in self.tensors:
                first = self.tensors[tensor.name].file
                raise DamagedError(f"{tensor.name} is in both {first} and {shard} of {self.store}.")
            self.tensors[tensor.name] = tensor


def explain_absence(store: Store) -> ConversionError:
    """Why there is no checkpoint here."""
    names = store.names()
    if any("diffusion_pytorch_model" in name or name == "model_index.json" for name in names):
        return ConversionError(f"{store} is a diffusers model. Only models in the layout of transformers are read.")
    if CONFIG not in names:
        inner = [name.removesuffix(CONFIG) for name in names if name.endswith(f"/{CONFIG}")]
        hint = f" {inner[0]} has one." if inner else ""
        return ConversionError(f"{store} has no {CONFIG}, so it is not a model's folder.{hint}")
    others = [name for name in names if name.endswith(".safetensors")]
    cause = f"Nothing says how to read {some_of(others)}." if others else "Only safetensors weights are read."
    return ConversionError(f"{store} has neither {LONE_SHARD} nor {INDEX}. {cause}")


def read_checkpoint(store: Store, names: Collection[str]) -> Checkpoint:
    """From those of the store's files that `names` lists."""
    if CONFIG not in names or not (INDEX in names or LONE_SHARD in names):
        raise explain_absence(store)
    checkpoint = Checkpoint(store)
    checkpoint.config = checkpoint.read_object(CONFIG)
    if INDEX in names:
        checkpoint.read_index()
    shards = set(checkpoint.weight_map.values()) or {LONE_SHARD}
    if missing := sorted(shards.difference(names)):
        raise DamagedError(f"{store} lacks {some_of(missing)}, which its index names.")
    for shard in sorted(shards):
        checkpoint.add_shard(shard)
    if missing := [name for name in checkpoint.weight_map if name not in checkpoint.tensors]:
        raise DamagedError(f"{store}/{INDEX} names {some_of(missing)}, which no shard holds.")
    return checkpoint


# ──── checkpoint/inventory.py ──── Which of a source's files are read, and why each of the others is left behind.
PICKLES = (".bin", ".pt", ".pth")
SHARD = re.compile(r"model\.safetensors|[^/]*-\d+-of-\d+\.safetensors")
SENTENCE_MODULE = re.compile(r"(\w+_)?\d+_\w+")  # a folder of sentence-transformers, such as 2_Dense

HIDDEN, NO_HASH, SECOND_SET = "hidden", "no hash vouches for them", "a second set of weights"
NOT_OF_RECIPE = "not of the recipe"
TOO_LARGE, UNREAD, MORE_LAYERS = "too large to be a head", "read by no loader", "more layers of the model"


@dataclass(frozen=True)
class FileRules:
    """Regular expressions, in the verbose syntax. Editions share the methods, and have expressions of their own."""

    left_behind: str  # each group's name is the reason that is reported
    read_by_loaders: str
    layer_tensor: str  # of one more layer of the model, as a draft layer for speculative decoding is

    def leave_by_name(self, names: Iterable[str]) -> dict[str, str]:
        matches = map(re.compile(self.left_behind, re.VERBOSE | re.DOTALL).fullmatch, names)
        return {match[0]: str(match.lastgroup).replace("_", " ") for match in matches if match}

    def leave_behind(self, sizes: Mapping[str, int]) -> dict[str, str]:
        """The reason for each file that is not taken, from the names and sizes alone."""
        left = self.leave_by_name(sizes)
        # A head is small beside the model. Weights of unknown use that are not are the model again.
        shards = [size for name, size in sizes.items() if name not in left and SHARD.fullmatch(name)]
        largest_head = sum(shards) / 2 if shards else float("inf")
        folders = defaultdict(list)
        for name in sizes.keys() - left.keys():
            top, slash, _ = name.partition("/")
            if name.endswith("/pytorch_model.bin") and name.replace("pytorch_model.bin", LONE_SHARD) in sizes:
                left[name] = "weights in another format"
            elif slash:
                folders[top].append(name)
            elif name.endswith(PICKLES) and sizes[name] > largest_head:
                left[name] = TOO_LARGE
        for folder, names in folders.items():
            weights = sum(sizes[name] for name in names if name.endswith((*PICKLES, ".safetensors")))
            if not any(re.fullmatch(self.read_by_loaders, name, re.VERBOSE | re.DOTALL) for name in names):
                left |= dict.fromkeys(names, UNREAD)
            elif weights > largest_head and not SENTENCE_MODULE.fullmatch(folder):
                left |= dict.fromkeys(names, TOO_LARGE)
        return left

    def classify(self, name: str, tensors: Sequence[str], checkpoint: Checkpoint) -> str | None:
        """What a safetensors file outside the index is. None for a head of its own, which is copied."""
        if sum(tensor in checkpoint.tensors for tensor in tensors) > len(tensors) / 2:
            return SECOND_SET
        return MORE_LAYERS if any(re.match(self.layer_tensor, tensor) for tensor in tensors) else None


FILE_RULES = FileRules(
    left_behind=r"""(?P<hidden> (.*/)? \..* | .*/ | (.*/)? __pycache__/.* )
    | (?P<describes_the_source> README\.md | MANIFEST\.json | QUANTIZATION\.md | recipe\.yaml
        | (hf_quant|quantize|quantization)_config\.json | quantize_fp8\.py | convert_weights\.py | parity\.py
        | quantization\.calibration )
    | (?P<a_second_set_of_weights> consolidated[^/]*\.(safetensors|pth)(\.index\.json)? | params\.json
        | model\.(fp16|bf16|fp32) [^/]* \.(safetensors|json) | model\.safetensors\.index\.[^/]+\.json )
    | (?P<weights_in_another_format> (onnx|openvino|original|coreml|metal|mlx|gguf|tflite|nemo) / .*
        | (pytorch_)?model([-.][^/]*)? \.(bin|pt|pth) (\.index\.json)? | (.*/)? openvino_[^/]*
        | .* \.(ckpt|ggml|gguf|h5|keras|mlmodel|msgpack|nemo|onnx|onnx_data|ot|tflite) (\.(index|data|meta)[^/]*)? )
    | (?P<the_state_of_training> (checkpoint-\d+|global_step\d+|runs) / .*
        | (optimizer|scheduler|scaler|rng_state(_\d+)?) \.(bin|pt|pth) )""",
    read_by_loaders=READ_BY_LOADERS.pattern,
    layer_tensor=r"(.*\.)?(mtp|nextn)[._]|model\.(language_model\.)?layers\.\d+\.",
)


def choose_inputs(store: Store, origin: Origin, rules: FileRules) -> tuple[set[str], dict[str, str]]:
    """The files to read, and the reason for each that is not read, be it here or only expected."""

    def size_of(name: str) -> int:
        size = origin.expected[name].size if name in origin.expected else None
        return size or (0 if store.fault(name) else store.stat(name).size)

    listed = dict.fromkeys([*store.names(), *origin.expected])
    by_name = rules.leave_by_name(listed)  # spares a look at what may not even be readable
    left = rules.leave_behind({name: 0 if name in by_name else size_of(name) for name in listed})
    names = listed.keys() - left.keys()
    if origin.kind is Trust.UNVERIFIED:
        return names, left
    # What is chosen of the expected files must not depend on what else lies in the folder.
    left_of_expected = rules.leave_behind({name: size_of(name) for name in origin.expected})
    chosen = (origin.expected.keys() - left_of_expected.keys()) | (origin.unhashed & names)
    unchosen = NOT_OF_RECIPE if stands_for_clef_flash(store, origin) and not isinstance(store, Folder) else NO_HASH
    return chosen, {name: left_of_expected.get(name, left.get(name, unchosen)) for name in listed if name not in chosen}


def sort_unindexed(checkpoint: Checkpoint, names: Collection[str], rules: FileRules) -> dict[str, str]:
    """Classify the safetensors files outside the index. Those with more layers join the checkpoint."""
    kinds = {}
    for name in sorted(set(names) - checkpoint.prefixes.keys()):
        # The plan refuses a lone shard beside an index: engines disagree on which of the two is the model.
        if "/" in name or not name.endswith(".safetensors") or name == LONE_SHARD:
            continue
        try:
            tensors = [tensor.name for tensor in checkpoint.store.header(name).tensors]
        except DamagedError:
            continue  # we cannot tell what it is, so it is copied
        if kind := rules.classify(name, tensors, checkpoint):
            kinds[name] = kind
        if kind == MORE_LAYERS:
            checkpoint.add_shard(name)
    return kinds


# ──── checkpoint/quantization.py ──── Schemes, and the one reader of `quantization_config`, whoever wrote it.
COMPRESSED, FP8, MODELOPT = "compressed-tensors", "fp8", "modelopt"  # values of quant_method
QUARK = "quark"
WITH_TARGETS = COMPRESSED, MODELOPT, QUARK
READABLE_METHODS = (*WITH_TARGETS, FP8, "fbgemm_fp8", "mxfp8", "mxfp4", "gpt_oss_mxfp4", "deepseek_v4_fp8")
MODELOPT_CONFIG = "hf_quant_config.json"


class QuantizationArgs(NamedTuple):
    """How weights or activations are quantized. A row of activations is a token."""

    type: str  # "int" or "float"
    bits: int
    block: tuple[int, int]  # the rows and columns that share a scale
    # Of these, weights have only `symmetric`. Their tensors show what their scales are.
    scaling: Literal["absmax", "ue8m0", "mx", "nvfp4", "static"] = "absmax"
    symmetric: bool = True
    absmax_limit: float | None = None


@dataclass(frozen=True)
class QuantizationConfig:
    raw: Any

    @property
    def settings(self) -> Json:
        """ModelOpt's own file has them one level down."""
        settings = self.raw if isinstance(self.raw, dict) else {}
        if self.method != MODELOPT:
            return settings
        groups: Any = settings.get("config_groups")
        is_nvfp4 = str(settings.get("quant_algo")).upper() == "NVFP4" and isinstance(groups, dict) and groups
        if is_nvfp4 and all(isinstance(it, dict) and it.get("input_activations") is None for it in groups.values()):
            settings = settings | {"quant_algo": "W4A16_NVFP4"}  # as vLLM 0.36 takes it
        return cast(Json, settings.get("quantization", settings))

    @property
    def method(self) -> str:
        match self.raw:
            case {"quant_method": str(method)} if method:
                return MODELOPT if method.startswith(MODELOPT) else method
            case {"producer": {"name": "modelopt"}}:
                return MODELOPT
        return "None"

    @property
    def ignore(self) -> list[str]:
        listed = self.settings.get("ignore") or self.settings.get("modules_to_not_convert")
        return list(map(str, listed)) if isinstance(listed, list) else []


def quantization_of(config: Json) -> QuantizationConfig | None:
    text_config = config.get("text_config")
    nested = text_config.get("quantization_config") if isinstance(text_config, dict) else None
    raw = config.get("quantization_config") or config.get("compression_config") or nested
    return QuantizationConfig(raw) if raw else None


# ──── checkpoint/source.py ──── The files that a conversion reads, checked as far as can be done in a moment.
QUICK_HASH_BYTES = 200_000_000  # what can be hashed well within a second
NOT_AS_RELEASED = "missing, or not as in Clef-Flash's release, and so too in the copy"


@dataclass(frozen=True)
class Source:
    store: Store
    origin: Origin
    config: Json
    tensors: Mapping[str, Tensor]
    stats: Mapping[str, FileStat] = field(default_factory=dict)  # every file that is read, before the first read
    # The size and checksum of what planning read at a file's start. The stream must find the same there.
    prefixes: Mapping[str, tuple[int, int]] = field(default_factory=dict)
    copied: Sequence[str] = ()
    left_behind: Mapping[str, str] = field(default_factory=dict)  # the reason for each file
    card: Json = field(default_factory=dict)  # the metadata of its model card
    warnings: Sequence[str] = ()
    weight_map: Mapping[str, str] = field(default_factory=dict)  # empty without an index

    @property
    def is_sentence_transformer(self) -> bool:
        """That library loads the class with no head, whichever the config names."""
        return "modules.json" in self.copied


def open_source(store: Store, origin: Origin, threads: int, rules: FileRules = FILE_RULES) -> Source:
    try:
        return read_source(store, origin, rules, threads)
    except (DamagedError, MismatchError):
        if not isinstance(store, HubModel):
            raise
        # The cache may be to blame, or the network.
        check_hashes(store, origin, [name for name in store.names() if store.cached(name)], threads)
        return read_source(store, origin, rules, threads)


def read_source(store: Store, origin: Origin, rules: FileRules, threads: int) -> Source:
    names, left_behind = choose_inputs(store, origin, rules)
    require_safe_names(names, store)
    refuse_early(store, origin, names)
    stats = {name: store.stat(name) for name in sorted(names)}
    warnings = []
    try:
        checkpoint = read_checkpoint(store, names)
        kinds = {} if origin.is_clef_flash else sort_unindexed(checkpoint, names, rules)
    except DamagedError as error:
        if isinstance(store, Folder):  # a flipped byte may first show as a broken header: report the changed file
            check_hashes(store, origin, names, threads)
        raise DamagedError(f"{error} {advise_fetching(store, origin, ())}") from None
    for name, kind in kinds.items():
        if kind == SECOND_SET:
            if isinstance(store, Folder):  # or a head could be swapped for a file that is then never hashed
                check_hashes(store, origin, [name], threads)
            left_behind[name] = kind
            del stats[name]
        else:
            warnings.append(f"{name} is not in the index, yet holds {kind}. It is treated as the shards are.")

    known = clef_flash_extras()
    stands_in = origin.kind is Trust.PINNED or (origin.is_clef_flash and not names_clef_flash(origin.name or ""))
    if stands_in and (odd := (known.keys() - names).union(find_changed(store, names, known))):
        warnings.append(f"{NOT_AS_RELEASED}: {', '.join(sorted(odd))}")
    for reason in (NO_HASH, SECOND_SET, TOO_LARGE):
        if left := [name for name in sorted(left_behind) if left_behind[name] == reason]:
            warnings.append(f"not copied, as {reason}: {some_of(left)}")
    card = read_card(store)
    if not card.get("license") and not any(map(LICENCE_FILE.fullmatch, stats)):
        warnings.append(f"{store} names no licence. Find out whether you may publish the copy.")
    prefixes = {name: (len(text), checksum(text)) for name, text in checkpoint.prefixes.items()}
    copied = [name for name in stats if name not in prefixes]
    config, tensors, weight_map = checkpoint.config, checkpoint.tensors, checkpoint.weight_map
    return Source(store, origin, config, tensors, stats, prefixes, copied, left_behind, card, warnings, weight_map)


def find_fault(store: Store, name: str, expected: ExpectedHash | None) -> str | None:
    if fault := store.fault(name):
        return fault
    size = store.stat(name).size
    if expected and expected.size is not None and size != expected.size:
        return f"{'cut off or changed' if size < expected.size else 'changed'} ({size:,} bytes, not {expected.size:,})"
    if expected and expected.is_impossible:
        return "changed (the Hub lists another hash)"
    return None


def refuse_early(store: Store, origin: Origin, names: Collection[str]) -> None:
    """Refuse missing files, wrong sizes, and a changed config or index, since the plan is made from those two."""
    problems = {name: fault for name in sorted(names) if (fault := find_fault(store, name, origin.expected.get(name)))}
    if problems and origin.kind is Trust.UNVERIFIED:
        lines = "".join(f"\n  {printable(name)}: {problem}" for name, problem in problems.items())
        raise ConversionError(f"In {store}:{lines}")
    if store.fault(CONFIG) and len(problems) == len(names):
        raise explain_absence(store)
    backbone = {name for name in origin.expected if name.startswith(("model", CONFIG))}
    if origin.kind is Trust.PINNED and backbone <= problems.keys() and not store.fault(CONFIG):
        raise MismatchError(f"{store} is not Clef-Flash; for another model, pass --unverified, or --expect its name.")
    sizes = {name: store.stat(name).size for name in names if name in origin.expected and name not in problems}
    problems |= find_changed(store, sizes.keys() & {CONFIG, INDEX}, origin.expected)
    if problems:  # a refusal lists all that is quick to find
        limit = QUICK_HASH_BYTES / max(1, len(sizes))
        quick = [name for name, size in sizes.items() if size <= limit and not store.is_remote(name)]
        refuse_source(store, origin, problems | find_changed(store, quick, origin.expected))


def find_changed(store: Store, names: Iterable[str], expected: Expected, threads: int = 1) -> dict[str, str]:
    return changed_files(hash_files(store, expected.keys() & names, expected, threads), expected)


def check_hashes(store: Store, origin: Origin, names: Collection[str], threads: int) -> None:
    changed = find_changed(store, names, origin.expected, threads)
    if changed and all(map(store.refetch, sorted(changed))):
        changed = find_changed(store, changed, origin.expected, threads)
    refuse_source(store, origin, changed)


def count_download(store: Store, names: Iterable[str]) -> int:
    return sum(store.stat(name).size for name in names if store.is_remote(name))


def fetch_files(store: Store, names: Collection[str]) -> Path:
    """Have the files on this machine, with the model card, and say where."""
    if not isinstance(store, HubModel):
        return Path(str(store))
    require_room({hub_cache(): count_download(store, names)})
    for name in [*names, CARD]:
        if not store.fault(name) and store.is_remote(name):
            store.download(name)
    return hub_snapshot(store.repo, store.revision).path


def find_quantization(source: Source) -> QuantizationConfig | None:
    """From config.json, or else from ModelOpt's own file, which is no input of the run, and so is not hashed.

    That file can only get a source refused: how a weight is read follows from its tensors' dtypes and shapes.
    """
    if quantization := quantization_of(source.config):
        return quantization
    if MODELOPT_CONFIG in source.left_behind and any(name.endswith("weight_scale") for name in source.tensors):
        return QuantizationConfig(Checkpoint(source.store).read_object(MODELOPT_CONFIG) | {"quant_method": MODELOPT})
    return None


# ──── kernels/caching.py ────
# Compiled kernels on disk. numba's own cache goes by file times, cannot tell closures apart, and trusts its files.
SOURCE_HASH = describe_code(QUANTIZER_SCRIPT)["script_sha256"]  # the manifest's, so what runs is what that names


def name_uniquely(function: Callable[..., Any]) -> None:
    """By what it closes over. Machine code is linked by name, so two of one name could stand in for each other."""
    cells = [cell.cell_contents for cell in function.__closure__ or ()]
    names = [f"{each.__module__}.{each.__qualname__}" if callable(each) else repr(each) for each in cells]
    function.__qualname__ += "_" + hashlib.sha256(repr(names).encode()).hexdigest()[:16]


class KernelCache(caching.NullCache):
    """Whatever is wrong with it costs only the time to compile."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.name = f"{function.__module__}.{function.__qualname__}"

    def locate(self, signature: object, codegen: Any) -> Path:
        key = SOURCE_HASH, self.name, str(signature), codegen.magic_tuple(), numba.__version__, sys.version
        home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
        return home / "clef-fp8" / "kernels" / hashlib.sha256(repr(key).encode()).hexdigest()

    def load_overload(self, signature: object, context: Any) -> Any:
        with contextlib.suppress(Exception):
            path = self.locate(signature, context.codegen())
            data = path.read_bytes()
            if hashlib.sha256(path.name.encode() + data[32:]).digest() == data[:32]:
                runtime.rtsys.initialize(context)
                return compiler.CompileResult._rebuild(context, *pickle.loads(data[32:]))
        return None

    def save_overload(self, signature: object, compiled: Any) -> None:
        with contextlib.suppress(Exception):
            path, data = self.locate(signature, compiled.codegen), serialize.dumps(compiled._reduce())
            path.parent.mkdir(0o700, parents=True, exist_ok=True)
            path.write_bytes(hashlib.sha256(path.name.encode() + data).digest() + data)  # a torn write fails the hash


# ──── kernels/scalars.py ──── Kernels: functions of one value, and the loops that run them over a strip of rows.
# They have no branches and stay within 32 bits so that LLVM vectorizes them. They use only IEEE operations, with no
# fast-math, so that every CPU gives the same bits.
Function = TypeVar("Function", bound=Callable[..., Any])
Load: TypeAlias = Callable[[Any], f32]  # from a stored value, quantized or not, to F32
Encode: TypeAlias = Callable[[f32, f32], Any]  # from a weight and its scale to its quantized value

E4M3_MAX = f32(448)
STORAGE = {"F8_E4M3": np.uint8, "I8": np.int8, "BF16": np.uint16, "F16": np.uint16, "F32": f32}
compiling = threading.Lock()  # or two threads would each compile the same loops


def scalar(function: Function) -> Function:
    name_uniquely(function)
    return cast(Function, numba.njit(function, error_model="numpy", no_cpython_wrapper=True, no_cfunc_wrapper=True))


def loop(function: Function) -> Function:
    name_uniquely(function)
    compiled = numba.njit(function, error_model="numpy", nogil=True, no_cfunc_wrapper=True)
    compiled._cache = KernelCache(function)
    return cast(Function, compiled)


@scalar
def from_bf16(bits: Any) -> f32:
    return u32(u32(bits) << 16).view(f32)


@scalar
def from_e4m3(qvalue: Any) -> f32:
    """The sign and the other seven bits go to their places in a float; the product corrects the exponent's bias."""
    return f32(u32((np.int8(qvalue) << 20) & 0x87F00000).view(f32) * f32(2.0**120))


@scalar
def to_e4m3(value: f32) -> np.uint8:
    """Clamp to ±448 and round to nearest, ties to even."""
    bits: Any = f32(value).view(u32)
    magnitude = min(i32(bits & 0x7FFFFFFF), i32(0x43E00000))
    exponent: Any = max(i32(magnitude & 0x7F800000), i32(121 << 23))  # subnormals share the exponent of 2⁻⁶
    # Beside a number 2²⁰ times as large, only three mantissa bits survive: the addition does the rounding.
    steps: Any = f32(i32(magnitude).view(f32) + i32(exponent + (20 << 23)).view(f32)).view(u32)
    return np.uint8(u32(steps + (u32(exponent) >> 20) - (121 << 3)) | ((bits >> 24) & 0x80))


def narrow(values: Array) -> Array:
    """From F32 to BF16: to nearest, ties to even."""
    bits = values.view(u32)
    return np.asarray((bits + u32(0x7FFF) + ((bits >> u32(16)) & u32(1))) >> u32(16), np.uint16)


def widen(stored: Array) -> Array:
    """To F32. numpy has no BF16, so that is held as uint16."""
    return (stored.astype(u32) << u32(16)).view(f32) if stored.dtype == np.uint16 else stored.astype(f32)


# ──── kernels/jobs.py ──── A job makes output tensors of one source tensor, in steps of a few megabytes.
ABSURD_ERROR = 0.25  # for 8 bits; rounding to E4M3 costs at most 1/16

STRIP_VALUES = 1 << 20
MAX_STRIP_VALUES = 1 << 22  # a row of blocks beyond this is read twice rather than held


class Part(NamedTuple):
    """Some bytes of an output tensor."""

    tensor: Tensor
    start: int
    data: Array


class Converted(NamedTuple):
    parts: Sequence[Part] = ()
    squared_error: float = 0.0
    squared_norm: float = 0.0


class Step(NamedTuple):
    """How many bytes of the source tensor come next, and what to make of them."""

    size: int
    convert: Callable[[Array, Workspace], Converted]


class Statistic(NamedTuple):
    """A number that spans tensors of any size, wherever they are: the largest that `measure` finds in any chunk."""

    tensors: tuple[Tensor, ...] = ()
    measure: Callable[[Tensor, Array], float] = lambda tensor, data: 0


class Job(NamedTuple):
    source: Tensor  # read in file order, and hashed on the way
    outputs: tuple[Tensor, ...]
    kernel: "Kernel | None" = None  # without one, the bytes are copied
    side_inputs: tuple[Tensor, ...] = ()  # small tensors that the kernel needs whole, wherever they are
    statistic: Statistic = Statistic()

    @property
    def converts(self) -> bool:
        """A kernel that keeps the dtype only moves values."""
        return self.kernel is not None and self.outputs[0].dtype != self.source.dtype


class Kernel(Protocol):
    def steps(self, job: Job, sides: Sequence[Array], store: Store, strip_rows: int | None) -> Iterator[Step]:
        """`sides` holds the bytes of the job's side inputs, and then its statistic for each tensor, in any order."""


class Decoder(Hashable, Protocol):
    """How a source stores a weight."""

    @property
    def load(self) -> Load:
        """Reads one value of what `rows` returns."""

    def rows(self, job: Job, sides: Sequence[Array], first_row: int, data: Array, space: Workspace) -> Array: ...


@dataclass(frozen=True)
class FloatDecoder:
    load: Load

    def rows(self, job: Job, sides: Sequence[Array], first_row: int, data: Array, space: Workspace) -> Array:
        return data.view(STORAGE[job.source.dtype]).reshape(-1, job.source.shape[1])


def count_output(jobs: Iterable[Job]) -> int:
    """In bytes. Several jobs may fill one stack."""
    return sum(tensor.size for tensor in {output for job in jobs for output in job.outputs})


def copy_tensor(tensor: Tensor) -> Job:
    return Job(tensor, (tensor,))


def copying_steps(job: Job) -> Iterator[Step]:
    def copy_bytes(start: int, data: Array, space: Workspace) -> Converted:
        return Converted([Part(output, start, data) for output in job.outputs])

    return (Step(size, partial(copy_bytes, start)) for start, size in chunks(job.source.size))


def count_blocks(shape: Sequence[int], block: Sequence[int]) -> tuple[int, int]:
    return -(-shape[0] // block[0]), -(-shape[1] // block[1])


# ──── kernels/blocks.py ──── Quantizing with one scale for each block, which may be a row or the whole matrix.
class Codec(NamedTuple):
    """One way of storing a weight as quantized value × scale."""

    dtype: str
    scale_dtype: str
    choose_scales: Callable[[Array], Array]  # from each block's absmax to its scale as stored
    encode: Encode
    decode: Load


@cache
def compile_loops(load: Load, encode: Encode, decode: Load) -> tuple[Callable[..., None], Callable[..., None]]:
    """The two passes over a strip [rows, columns] that is cut into blocks of height × width.

    Columns count in u64: with a signed index numba allows for negative ones, and the loop is not vectorized.
    """

    def find_absmax(strip: Array, height: int, width: int, absmaxes: Array) -> None:
        # As integers, magnitudes order as they do as floats, with infinity and NaN above them all.
        for row in range(strip.shape[0]):
            for block in range(absmaxes.shape[1]):
                absmax = absmaxes[row // height, block]
                for column in range(u64(block * width), u64(min(block * width + width, strip.shape[1]))):
                    absmax = max(absmax, i32(f32(load(strip[row, column])).view(i32) & 0x7FFFFFFF))
                absmaxes[row // height, block] = absmax

    def encode_strip(
        strip: Array, height: int, width: int, scales: Array, qvalues: Array, unit: f32, errors: Array, norms: Array
    ) -> None:
        # A piece of a row is measured while it is in the first cache. In one loop with that, AVX2 is 15% slower.
        for row in range(strip.shape[0]):
            for block in range(scales.shape[1]):
                scale, end = scales[row // height, block], min(block * width + width, strip.shape[1])
                for column in range(u64(block * width), u64(end)):
                    qvalues[row, column] = encode(load(strip[row, column]), scale)
                # One sum a column needs no reordering to be vectorized, so the figures too are the same on every CPU.
                for column in range(u64(block * width), u64(end)):
                    original = load(strip[row, column]) * unit
                    error = decode(qvalues[row, column]) * (scale * unit) - original
                    errors[column] += error * error
                    norms[column] += original * original

    return loop(find_absmax), loop(encode_strip)


class FirstPass(NamedTuple):
    """What an earlier read of a strip found."""

    checksum: int
    absmaxes: Array  # of the whole row of blocks that it is a part of


@dataclass(frozen=True)
class BlockQuantizer:
    decoder: Decoder
    codec: Codec
    block: tuple[int, int]

    def steps(self, job: Job, sides: Sequence[Array], store: Store, strip_rows: int | None) -> Iterator[Step]:
        source = job.source
        rows, columns = source.shape
        row_bytes, height = source.size // rows, min(self.block[0], rows)
        strip_rows = max(1, min(strip_rows or STRIP_VALUES // columns, MAX_STRIP_VALUES // columns))
        if height * columns <= MAX_STRIP_VALUES:
            for first, count in chunks(rows, max(height, strip_rows - strip_rows % height)):
                yield Step(count * row_bytes, partial(self.convert, job, sides, first, None))
            return
        space = Workspace()
        for top, band_rows in chunks(rows, height):
            strips = [(top + first, count * row_bytes) for first, count in chunks(band_rows, strip_rows)]
            absmaxes, checksums = np.zeros(count_blocks((1, columns), self.block), f32), []
            for first, size in strips:
                data = space.buffer("read", size)
                read_range(store, source.file, source.offset + first * row_bytes, size, data)
                checksums.append(checksum(data))
                strip = self.decoder.rows(job, sides, first, data, space)
                absmaxes = np.maximum(absmaxes, self.find_absmax(job, strip))
                yield Step(0, lambda data, space: Converted())  # a long first pass must not hold up Ctrl-C
            for (first, size), seen in zip(strips, checksums, strict=True):
                yield Step(size, partial(self.convert, job, sides, first, FirstPass(seen, absmaxes)))

    def loops(self) -> tuple[Callable[..., None], Callable[..., None]]:
        with compiling:
            return compile_loops(self.decoder.load, self.codec.encode, self.codec.decode)

    def find_absmax(self, job: Job, strip: Array) -> Array:
        absmaxes = np.zeros(count_blocks(strip.shape, self.block), i32)
        find_absmax, _ = self.loops()
        find_absmax(strip, *self.block, absmaxes)
        if absmaxes.max() >= 0x7F800000:
            raise DamagedError(f"{job.source.name} in {job.source.file} holds NaN or infinity; the source is broken.")
        return absmaxes.view(f32)

    def convert(
        self, job: Job, sides: Sequence[Array], first_row: int, earlier: FirstPass | None, data: Array, space: Workspace
    ) -> Converted:
        if earlier and earlier.checksum != checksum(data):
            raise changed_meanwhile(job.source.file)
        strip = self.decoder.rows(job, sides, first_row, data, space)
        (_, encode), storage = self.loops(), np.dtype(STORAGE[self.codec.dtype])
        absmaxes = earlier.absmaxes if earlier else self.find_absmax(job, strip)
        stored_scales = self.codec.choose_scales(absmaxes)
        scales = widen(stored_scales)
        qvalues = space.buffer("quantized", strip.size * storage.itemsize).view(storage).reshape(strip.shape)
        # In units of the strip's largest value, squares neither overflow nor vanish.
        unit = 2.0 ** -min(max(math.frexp(absmaxes.max())[1], -126), 126)
        sums = np.zeros((2, strip.shape[1]), f32)
        encode(strip, *self.block, scales, qvalues, f32(unit), *sums)
        parts = [Part(job.outputs[0], first_row * qvalues.strides[0], qvalues)]
        block_row, row_in_block = divmod(first_row, self.block[0])
        if row_in_block == 0:
            parts += [Part(tensor, block_row * stored_scales[0].nbytes, stored_scales) for tensor in job.outputs[1:]]
        squared_error, squared_norm = sums.sum(axis=1, dtype=np.float64) / unit**2
        return Converted(parts, float(squared_error), float(squared_norm))


# ──── kernels/recipe.py ──── The recipe's arithmetic: FP8 from BF16, as llm-compressor rounds it.
def choose_recipe_scales(absmaxes: Array) -> Array:
    scales = narrow(absmaxes / E4M3_MAX)
    return np.where(scales == 0, narrow(np.array([2**-7], f32)), scales)


@scalar
def encode_recipe(weight: f32, scale: f32) -> np.uint8:
    """llm-compressor divides in BF16, and adds a zero point of 0, which turns −0 into +0."""
    # A quotient of two BF16 numbers is never a tie unless it is subnormal. There only the tie with zero reaches the
    # FP8 value, and it goes down, so rounding every tie down, being cheaper, gives the same bytes as ties to even.
    bits: Any = f32(weight / scale).view(u32)
    return to_e4m3(u32((bits + 0x7FFF) & 0xFFFF0000).view(f32) + f32(0))


RECIPE_CODEC = Codec("F8_E4M3", "BF16", choose_recipe_scales, encode_recipe, from_e4m3)


# ──── checkpoint/patterns.py ──── As in llm-compressor: a whole module name, or `re:` and an expression for its start.
DEFAULT_IGNORE = ("lm_head", "re:.*visual.*", "re:.*linear_attn.in_proj_a$", "re:.*linear_attn.in_proj_b$")

MATCH_SECONDS = 4
MATCH_PROGRAM = """
import json, re, sys
expressions, names = json.load(sys.stdin)
json.dump([list(filter(re.compile(expression).match, names)) for expression in expressions], sys.stdout)
"""


def match_apart(expressions: Sequence[str], names: Collection[str]) -> list[list[str]]:
    """The names that each expression matches. `re` can backtrack for ever, and only a process can be stopped."""
    if not expressions:
        return []
    require_patterns([f"re:{expression}" for expression in expressions], "As an engine reads it,")
    command = [sys.executable, "-I", "-S", "-c", MATCH_PROGRAM]
    given = json.dumps([expressions, list(names)]).encode()
    patience = MATCH_SECONDS + len(expressions) * len(names) / 50_000
    try:
        done = subprocess.run(command, input=given, capture_output=True, timeout=patience, check=True)
    except subprocess.SubprocessError:
        raise ConversionError(
            f"Matching re:{' re:'.join(expressions):.200} did not end in {patience:.0f} s, and would hold up "
            "llm-compressor too. Avoid a repeat inside a repeat, such as (.*)*."
        ) from None
    return list(json.loads(done.stdout))


def find_modules(modules: Iterable[str], patterns: Sequence[str], flag: str = "--ignore") -> set[str]:
    """A pattern that matches nothing is refused, unless it is one of the recipe's own."""
    names = {*modules, "lm_head"}
    foreign = [pattern for pattern in patterns if pattern.startswith("re:") and pattern not in DEFAULT_IGNORE]
    matches = dict(zip(foreign, match_apart([pattern[3:] for pattern in foreign], names), strict=True))
    found: set[str] = set()
    for pattern in patterns:
        if pattern not in matches and pattern.startswith("re:"):
            found.update(filter(re.compile(pattern[3:]).match, names))
        elif pattern in names:
            found.add(pattern)
        elif matches.get(pattern):
            found.update(matches[pattern])
        else:
            raise ConversionError(
                f"{flag} {pattern!r} matches no module. Give a tensor's whole name without `.weight`, "
                r"or a regular expression such as 're:.*layers\.0\.'."
            )
    return found


# ──── families/modules.py ──── What a model's modules are, by their names, and what each engine calls them.
@dataclass(frozen=True, kw_only=True)
class ModuleRules:
    """The part of a family that the recipe needs too."""

    embeddings: re.Pattern[str]
    linear_embeddings: re.Pattern[str]  # Linears, despite their names
    always_skipped: re.Pattern[str]  # each group's name is the reason that is reported
    fused: tuple[tuple[str, ...], ...]  # engines run each group as one matrix, so it is quantized whole or not at all
    module_order: str  # in which transformers declares modules, and so llm-compressor lists them
    replicated: re.Pattern[str]  # whole on every GPU
    row_parallel: re.Pattern[str]  # cut between its columns. Any other weight is cut between its rows.
    # Substitutions, made one after another, from the checkpoint's names to the engine's.
    transformers_names: Mapping[str, str] = field(default_factory=dict)
    vllm_names: Mapping[str, str] = field(default_factory=dict)  # only what the mapper of vLLM's class leaves undone
    numbers_mixers_last: bool = False  # vLLM numbers its Mamba mixers on from the last layer
    renamed_otherwise: bool = False  # transformers renames its modules in more ways than are worth a table
    lists_engine_names: bool = True

    def extended(self, **more: Any) -> Self:
        """Sets and mappings are added to. Any other field is replaced."""
        joined = {key: getattr(self, key) | value for key, value in more.items() if isinstance(value, set | dict)}
        return replace(self, **more | joined)

    @cached_property
    def group_names(self) -> dict[str, str]:
        return {member: "/".join(group) for group in self.fused for member in group}

    def fused_group(self, module: str) -> str:
        """A name that the modules of one fused layer share. The experts of a layer are fused too."""
        layer, found, _ = module.partition(".experts.")
        if found:
            return f"{layer}.experts"
        parent, _, name = module.rpartition(".")
        return f"{parent}.{self.group_names[name]}" if name in self.group_names else module

    def in_transformers(self, modules: Iterable[str]) -> set[str]:
        return rename(modules, self.transformers_names)

    def in_vllm(self, modules: Iterable[str], all_names: Iterable[str]) -> set[str]:
        modules = rename(modules, self.vllm_names)
        if not self.numbers_mixers_last:
            return modules
        layers = len({match[0] for name in all_names if (match := re.search(r"layers\.\d+", name))})
        return {re.sub(r"layers\.(\d+)\.mamba", lambda found: f"{layers + int(found[1])}.mixer", m) for m in modules}

    def list_linears(self, skipped: Iterable[Tensor]) -> set[str]:
        """Engines take any Linear outside the ignore list as quantized, so what may be one is listed."""
        matrices = (tensor.module for tensor in skipped if len(tensor.shape) == 2 and tensor.is_weight)
        linears = {module for module in matrices if not self.embeddings.search(module)}
        return self.with_expert_names(linears) | {"lm_head"}

    def with_expert_names(self, linears: set[str]) -> set[str]:
        """vLLM looks up w1, w2 and w3 experts under other names, and MiniMax's under another parent too."""
        experts = {module.removesuffix(".w1") for module in linears if module.endswith(".experts.0.w1")}
        experts |= {expert.replace(".block_sparse_moe.", ".mlp.") for expert in experts}
        return {*linears, *(f"{each}.{name}_proj" for each in experts for name in ("gate", "up", "down"))}

    def with_engine_names(self, linears: set[str], skipped: Sequence[Tensor], every: Sequence[Tensor] = ()) -> set[str]:
        """These Linears and experts, under every name by which an engine asks for them. It counts `every` layer."""
        if not self.lists_engine_names:
            return linears
        layers = {module.partition(".experts.")[0] for module in linears if ".experts." in module}
        layers |= {each.module.rpartition(".")[0].removesuffix(".experts") for each in filter(is_expert_stack, skipped)}
        # transformers asks for a layer's experts as a whole, and vLLM for three matrices of the first.
        members = ("", ".0.gate_proj", ".0.up_proj", ".0.down_proj")
        names = linears | {f"{layer}.experts{member}" for layer in layers for member in members}
        names |= {each.module for each in skipped if len(each.shape) == 2 and self.linear_embeddings.search(each.name)}
        return names | self.in_transformers(names) | self.in_vllm(names, (tensor.name for tensor in every or skipped))

    def in_module_order(self, modules: Iterable[str]) -> list[str]:
        ranks = {name: rank for rank, name in enumerate(self.module_order.split())}
        return sorted(modules, key=lambda module: (natural_key(module, ranks), module))

    def allows_split(self, module: str, shape: Sequence[int], block: Sequence[int], config: Json, gpus: int) -> bool:
        """Tensor parallelism cannot cut a block in two."""
        rows, columns = shape
        heads, key_heads = config.get("num_attention_heads"), config.get("num_key_value_heads")
        if gpus == 1 or self.replicated.search(module):
            return True
        if self.row_parallel.search(module):
            return columns % (gpus * block[1]) == 0
        if module.endswith(".in_proj"):  # Mamba's ends in one row a head, and each GPU takes a few of those
            return False
        if type(heads) is int and type(key_heads) is int and min(heads, key_heads) > 0:
            if module.endswith(".qkv_proj"):  # its keys are its narrowest part
                rows = rows * key_heads // (heads + 2 * key_heads)
            if module.endswith((".k_proj", ".v_proj", ".qkv_proj")):  # beyond this, each GPU repeats one head
                gpus = min(gpus, key_heads)
        return rows % (gpus * block[0]) == 0


def rename(modules: Iterable[str], substitutions: Mapping[str, str]) -> set[str]:
    for pattern, replacement in substitutions.items():
        modules = [re.sub(pattern, replacement, module) for module in modules]
    return set(modules)


Row = TypeVar("Row")


def find_row(table: Mapping[str, Row], config: Json, default: Row) -> Row:
    """Each key of the table lists values of `model_type`."""
    return next((row for model_types, row in table.items() if config.get("model_type") in model_types.split()), default)


def list_gpus(modules: ModuleRules, weights: Sequence[Tensor], block: Sequence[int], config: Json) -> str:
    """The tensor-parallel sizes that the blocks allow, of the powers of two up to 16."""
    text_config = config["text_config"] if isinstance(config.get("text_config"), dict) else config
    kinds = {(re.sub(r"\.\d+\.", ".0.", weight.module), weight.shape) for weight in weights}

    def list_sizes(kinds: set[tuple[str, tuple[int, ...]]]) -> str:
        allows = partial(modules.allows_split, block=block, config=text_config)
        return ", ".join(str(n) for n in (1, 2, 4, 8, 16) if all(allows(*kind, gpus=n) for kind in kinds))

    sizes, without_experts = list_sizes(kinds), list_sizes({kind for kind in kinds if ".experts." not in kind[0]})
    return sizes if without_experts == sizes else f"{sizes} ({without_experts} with expert parallelism)"


# ──── formats/compressed_tensors.py ──── The config that llm-compressor writes and vLLM reads.
RECIPE_SCHEME, MIXED_FORMAT = "FP8_BLOCK", "mixed-precision"
REFERENCE_VERSIONS = {
    "llmcompressor": "0.13.0", "compressed_tensors": "0.18.0", "transformers": "5.12.1", "torch": "2.10.0"
}  # fmt: skip


def write_args(args: QuantizationArgs, strategy: str, **changes: Any) -> Json:
    """In the order of the library's fields."""
    return {
        "num_bits": args.bits, "type": args.type, "symmetric": True,
        "group_size": args.block[1] if strategy.endswith("group") else None, "strategy": strategy,
        "block_structure": list(args.block) if strategy == "block" else None, "dynamic": False, "actorder": None,
        "scale_dtype": None, "zp_dtype": None, "observer": None, "observer_kwargs": {},
    } | changes  # fmt: skip


def write_group(weights: Json, activations: Json | None) -> Json:
    sides = {"weights": weights, "input_activations": activations, "output_activations": None}
    return {"targets": ["Linear"], **sides, "format": None}


def oneshot_config(layout: str, group: Json, ignore: Sequence[str]) -> Json:
    config = {
        "config_groups": {"group_0": group | {"format": layout}}, "format": layout, "global_compression_ratio": None,
        "ignore": ignore, "kv_cache_scheme": None, "quant_method": COMPRESSED, "quantization_status": "compressed",
        "sparsity_config": {}, "transform_config": {}, "version": REFERENCE_VERSIONS["compressed_tensors"],
    }  # fmt: skip
    return dict(json.loads(encode_json(config, sort_keys=True)))


def list_compressed_limits(
    weights: Sequence[Tensor], block: Sequence[int], modules: ModuleRules, dropping: Sequence[str]
) -> Iterator[CopyWarning]:
    """What transformers gets wrong in this format, whoever wrote it. Versions in `dropping` misread its experts."""
    if dropping and any(".experts." in weight.name or is_expert_stack(weight) for weight in weights):
        yield replace(EXPERT_SCALES_DROPPED, versions=dropping)
    if any(1 < block[0] < weight.shape[0] and weight.shape[1] <= block[1] for weight in weights):
        yield ONE_BLOCK_WIDE
    if modules.renamed_otherwise:
        yield MODULES_RENAMED


# ──── make/decide/selection.py ──── Which weights are quantized, and why each of the others is skipped.
# The reasons are keys of `Preview.kept`, so their words stay.
NOT_A_MATRIX, IGNORED, UNKNOWN = "not a matrix", "--ignore", "not a known projection"
FUSED_WITH_SKIPPED = "fused with a kept weight"


def list_skipped(
    tensors: Sequence[Tensor], ignored: set[str], modules: ModuleRules, why_skip: Callable[[Tensor], str | None]
) -> dict[str, str]:
    """The reason for each tensor that is skipped; the others are to be quantized. `why_skip` judges the candidates."""
    skipped = {}
    for tensor in tensors:
        module = tensor.module
        if module in ignored:
            reason: str | None = IGNORED
        elif len(tensor.shape) != 2 or 0 in tensor.shape:
            reason = NOT_A_MATRIX
        elif modules.embeddings.search(module):
            reason = "embedding"
        elif match := modules.always_skipped.search(module):
            reason = str(match.lastgroup).replace("_", " ")
        else:
            reason = why_skip(tensor) if tensor.is_weight else UNKNOWN
        if reason:
            skipped[tensor.name] = reason
    matrices = (tensor for tensor in tensors if len(tensor.shape) == 2 and tensor.is_weight)
    skipped_groups = {modules.fused_group(tensor.module) for tensor in matrices if tensor.name in skipped}
    for tensor in tensors:
        if tensor.name not in skipped and modules.fused_group(tensor.module) in skipped_groups:
            skipped[tensor.name] = FUSED_WITH_SKIPPED
    return skipped


def require_something_to_quantize(tensors: Sequence[Tensor], skipped: Mapping[str, str], block: Sequence[int]) -> None:
    if len(skipped) < len(tensors):
        return
    if mismatched := [tensor for tensor in tensors if skipped[tensor.name] == mismatch_reason(block)]:
        side = math.gcd(128, *(length for tensor in mismatched for length in tensor.shape))
        raise ConversionError(
            f"No weight fits {block[0]}×{block[1]} blocks ({mismatched[0].name} is {list(mismatched[0].shape)}). "
            f"--block-size {side} {side} would fit."
        )
    counts = ", ".join(f"{reason}: {count}" for reason, count in Counter(skipped.values()).most_common())
    raise ConversionError(f"Nothing would be quantized: every tensor is skipped ({counts or 'there is none'}).")


# ──── make/editions/tables.py ──── Never edit these tables. The recipe is fixed too, and has edition 2's for good.
PROJECTIONS = {
    "q_proj", "k_proj", "v_proj", "o_proj", "qkv_proj", "gate_proj", "up_proj", "down_proj", "gate_up_proj", "out_proj",
    "in_proj_qkv", "in_proj_z", "in_proj_qkvz", "w1", "w2", "w3", "q_a_proj", "q_b_proj", "kv_a_proj_with_mqa",
    "kv_b_proj",
}  # fmt: skip
OLD_LINEARS = PROJECTIONS | {
    "query", "key", "value", "dense", "query_proj", "key_proj", "value_proj", "q_lin", "k_lin", "v_lin", "out_lin",
    "q", "k", "v", "o", "wi", "wi_0", "wi_1", "wo", "wq", "wk", "wv", "wq_b", "wqkv", "Wqkv", "Wi", "Wo", "W_pack",
    "query_key_value", "dense_h_to_4h", "dense_4h_to_h", "kv_proj", "fc1", "fc2", "fc_in", "fc_out", "lin1", "lin2",
}  # fmt: skip
MODULES_1 = ModuleRules(
    embeddings=re.compile(r"(^|\.)(embed_(tokens|positions)\w*|pos_embed|wte|wpe|shared|\w*embeddings?)$"),
    linear_embeddings=re.compile(r"\.(patch_embedding|relative_pos_embeddings)\.weight$"),
    always_skipped=re.compile(
        r"""(?P<output_head> (^|\.)lm_head($|\.) ) | (?P<vision_or_audio_tower> visual
            | (^|[._])(vision|audio|image|video|speech)[._] | (?<!vocab_)projector | connector\. )
        | (?P<narrow_projection> \.in_proj_(a|b|ba)$ ) | (?P<router> (^|\.)(router|gate|shared_expert_gate)($|\.) )
        | (?P<speculative_decoding_layer> (^|\.)mtp\. )""", re.VERBOSE,
    ),
    fused=(
        ("q_proj", "k_proj", "v_proj"), ("gate_proj", "up_proj"), ("in_proj_qkv", "in_proj_z"), ("w1", "w3"),
        ("q_a_proj", "kv_a_proj_with_mqa"), ("query", "key", "value"), ("wq", "wk", "wv"), ("q_lin", "k_lin", "v_lin"),
    ),
    module_order="""model visual blocks attn qkv proj language_model layers linear_attn norm out_proj in_proj_qkv
        in_proj_z in_proj_b in_proj_a self_attn q_proj k_proj v_proj o_proj mlp gate_proj up_proj down_proj merger""",
    replicated=re.compile(r"\.(q_a_proj|kv_a_proj_with_mqa|wq_a|wkv|per_layer_\w+|indexer\.\w+)$"),
    row_parallel=re.compile(
        r"\.(o_proj|out_proj|down_proj|w2|[wW]?o|wo_b|output_linear|fc2|fc_out|c_proj|dense_4h_to_h|out_lin|lin2"
        r"|(output|attention|attn)\.dense)$"
    ),
    lists_engine_names=False,
)  # fmt: skip
OLD_PREFIXES = {r"^layers\.": "model.layers.", r"(?<=_tower\.)vision_model\.": ""}
MODULES_2 = MODULES_1.extended(transformers_names=OLD_PREFIXES, vllm_names=OLD_PREFIXES, lists_engine_names=True)
OLD_TRANSFORMERS_NAMES = {
    "audioflamingo3 aya_vision fuyu gemma3 glmasr got_ocr2 granite_speech granite_speech_plus internvl llava "
    "llava_next llava_next_video llava_onevision mistral3 mllama musicflamingo paligemma pp_chart2table qwen2_audio "
    "vibevoice_asr video_llava vipllava voxtral voxtral_realtime":
        {r"^language_model\.model\.": "language_model.", r"^(?!model\.|lm_head)": "model."},
    "qwen2_vl qwen2_5_vl": {r"^model\.(?=layers)": "model.language_model.", r"^visual\.": "model.visual."},
    "qwen3_5 qwen3_5_moe": {r"^model\.language_model\.": "model."},
    "nemotron_h": {r"^backbone\.": "model."},
    "phimoe": {r"\.block_sparse_moe\.gate$": ".mlp.router"},
    "hy_v3 laguna": {r"\.shared_(mlp|expert)\.": ".shared_experts."},
    "deepseek_v4": {
        r"\.attn\.": ".self_attn.", r"\.ffn\.": ".mlp.", r"attn\.indexer(\.compressor)?": "attn.compressor.indexer",
        r"indexer\.weights": "indexer.scorer.weights", r"\.w([qo]_[ab]|kv|gate)$": r".\1_proj",
        r"\.w1$": ".gate_proj", r"\.w2$": ".down_proj", r"\.w3$": ".up_proj",
    },
}  # fmt: skip
OLD_VLLM_NAMES = {
    "bamba granitemoehybrid jamba": {r"\.mamba\.": ".mixer."},
    "falcon_h1": {r"\.self_attn\.": "."},
    "gemma4 gemma4_text": {r"\.experts\b": ".moe.experts", r"\.k_proj$": ".v_proj"},
    "bert roberta xlm-roberta": {r"^encoder\.": "model.encoder.", r"^roberta\.": "bert.", r"\.self\.": ".output."},
    "whisper": {r"^model(\.\w+\.layers\.\d+)": r"\1.layers", r"\.(fc\d)$": r".mlp.\1"},
    "gpt_oss": {r".*\.down_proj$": r"re:\g<0>$"},
    "minimax_m2": {r"\.block_sparse_moe\.experts": ".mlp.experts"},
    "deepseek_v4": {r"\.(wq_a|wkv)$": ".fused_wqa_wkv", r"(?<=shared_experts\.)w[13]$": "gate_up_proj"},
}
RENAMED_OTHERWISE = """cohere_asr cosmos3_omni deepseek_ocr2 ernie4_5_vl_moe hrm_text jina_embeddings_v3 minimax_m3_vl
    nomic_bert paddleocr_vl pi0 qianfan_ocr shieldgemma2 t5gemma2"""


def modules_in_edition_2(config: Json) -> ModuleRules:
    return MODULES_2.extended(
        transformers_names=find_row(OLD_TRANSFORMERS_NAMES, config, {}),
        vllm_names=find_row(OLD_VLLM_NAMES, config, {}),
        numbers_mixers_last=config.get("model_type") == "falcon_h1",
        renamed_otherwise=config.get("model_type") in RENAMED_OTHERWISE.split(),
    )


LEFT_BEHIND_1 = r"""(?P<hidden> \..* ) | (?P<in_a_subfolder> .*/.* )
    | (?P<describes_the_source> README\.md | MANIFEST\.json | QUANTIZATION\.md | recipe\.yaml
        | (hf_quant|quantize|quantization)_config\.json )
    | (?P<weights_in_another_format> (?!training_args).*
        \.(bin|ckpt|ggml|gguf|h5|keras|msgpack|onnx|onnx_data|ot|pt|pth|tflite) (\.index\.json)? )"""
FILES_2 = FileRules(
    left_behind=r"""(?P<hidden> (.*/)? \..* | .*/ | (.*/)? __pycache__/.* )
    | (?P<describes_the_source> README\.md | MANIFEST\.json | QUANTIZATION\.md | recipe\.yaml
        | (hf_quant|quantize|quantization)_config\.json | quantize_fp8\.py | convert_weights\.py | parity\.py )
    | (?P<a_second_set_of_weights> consolidated[^/]*\.(safetensors|pth)(\.index\.json)? | params\.json
        | model\.(fp16|bf16|fp32) [^/]* \.(safetensors|json) | model\.safetensors\.index\.[^/]+\.json )
    | (?P<weights_in_another_format> (onnx|openvino|original|coreml|metal|mlx|gguf|tflite|nemo) / .*
        | (pytorch_)?model([-.][^/]*)? \.(bin|pt|pth) (\.index\.json)? | (.*/)? openvino_[^/]*
        | .* \.(ckpt|ggml|gguf|h5|keras|mlmodel|msgpack|nemo|onnx|onnx_data|ot|tflite) (\.(index|data|meta)[^/]*)? )
    | (?P<the_state_of_training> (checkpoint-\d+|global_step\d+|runs) / .*
        | (optimizer|scheduler|scaler|rng_state(_\d+)?) \.(bin|pt|pth) )""",
    read_by_loaders=r"""(.*/)? ( [^/]*config[^/]*\.json | modules\.json | [^/]*\.(model|spm|jinja) | bpe\.codes
    | [^/]*(token|vocab|merges|chat_template|tekken)[^/]* | (?!training_args) [^/]*\.(safetensors|pt|pth|bin|py)
    | dict\.txt | (byte_maps|emoji|normalizer|word_shape|word_pronunciation)\.json )""",
    layer_tensor=r"(.*\.)?(mtp|nextn)[._]|model\.(language_model\.)?layers\.\d+\.",
)


# ──── make/decide/advice.py ──── Why much of a copy stays unquantized, and over how many GPUs it can be split.
MUCH = 0.05  # of the bytes that could be quantized
LITTLE_SAVING = 0.85  # of the original's size. Large embeddings alone leave a small model at 0.8.
NARROWEST_BLOCK = 32  # that GPU kernels take


def share_of(some: Sequence[Tensor], whole: Sequence[Tensor]) -> float:
    return sum(tensor.size for tensor in some) / sum(tensor.size for tensor in whole)


def advise_on_skipped(
    tensors: Sequence[Tensor], skipped: Mapping[str, str], block: Sequence[int], modules: ModuleRules, remedy: str
) -> Iterator[CopyWarning]:
    """In `remedy`, {} stands for a pattern of the modules that are not known."""
    quantized, reason = [tensor for tensor in tensors if tensor.name not in skipped], mismatch_reason(block)
    groups = {modules.fused_group(tensor.module) for tensor in tensors if skipped.get(tensor.name) == reason}
    suspects = (tensor for tensor in tensors if skipped.get(tensor.name) in (reason, FUSED_WITH_SKIPPED))
    mismatched = [tensor for tensor in suspects if modules.fused_group(tensor.module) in groups]
    if (share := share_of(mismatched, quantized + mismatched)) > MUCH:
        side = math.gcd(128, *(length for tensor in quantized + mismatched for length in tensor.shape))
        or_blocks = f", and so would --block-size {side} {side}" if side >= NARROWEST_BLOCK else ""
        yield MUCH_MISMATCHED.about(share=share, example=mismatched[0].name, reason=reason, or_blocks=or_blocks)
    suspects = (tensor for tensor in tensors if skipped.get(tensor.name) == UNKNOWN)
    unknown = [tensor for tensor in suspects if tensor.is_weight and re.search(r"\.\d+\.", tensor.name)]
    if (share := share_of(unknown, quantized + unknown)) > MUCH:
        names = "|".join(sorted({re.escape(leaf(tensor.module)) for tensor in unknown}))
        yield MUCH_UNKNOWN.about(share=share, remedy=remedy.format(shlex.quote(rf"re:.*\.\d+\.(.*\.)?({names})$")))


def warn_of_little_saving(jobs: Sequence[Job]) -> Iterator[CopyWarning]:
    before, after = sum(job.source.size for job in jobs), count_output(jobs)
    if after > LITTLE_SAVING * before:
        yield SAVES_LITTLE.about(before=format_size(before), after=format_size(after))


def describe_parallelism(modules: ModuleRules, weights: Sequence[Tensor], block: Sequence[int], config: Json) -> str:
    sizes = list_gpus(modules, weights, block, config)
    return f"Tensor-parallel sizes that the blocks allow, of the powers of two up to 16: {sizes}."


def point_to_converter(source: Source, modules: ModuleRules) -> str:
    """Where convert-weights takes the source, as far as its names and dtypes tell."""
    tensors, quantization = source.tensors.values(), find_quantization(source)
    if quantization:
        unreadable = ("g_idx", "pre_quant_scale", "bitmask")
        takes = quantization.method in READABLE_METHODS and not quantization.settings.get("transform_config")
        takes &= not any(name.endswith(unreadable) for name in source.tensors)
    elif stacks := {leaf(stack.module) for stack in filter(is_expert_stack, tensors)}:
        known = {"gate_up_proj", "down_proj", "input_linear", "output_linear"}
        takes = stacks <= known and source.config.get("model_type") != "gpt_oss"  # which interleaves gate and up
    else:
        names = (each.module for each in tensors if len(each.shape) == 2 and each.dtype in FLOAT_DTYPES)
        takes = any(leaf(name) in OLD_LINEARS and not modules.always_skipped.search(name) for name in names)
    if not takes or (not quantization and any(tensor.dtype.startswith("F8") for tensor in tensors)):
        return ""
    command = shlex.join(["convert-weights", "--src", str(source.store), "--dst", "FOLDER"])
    return f" Dequantize it: {command} --scheme bf16" if quantization else f" Another scheme converts it: {command}"


# ──── make/decide/conversion.py ──── What is decided of a source, and the conversion that follows from that.
@dataclass(frozen=True)
class Decisions:
    """All that comes of the tables, as data. The manifest records it, but for the reasons."""

    schemes: Mapping[str, str]  # for each tensor that is converted, by name
    skipped: Mapping[str, str]  # the reason for each of the others. Both see a stack as its experts.
    ignore: Sequence[str] = ()  # the config's list
    scale_dtype: str | None = None
    fused: Sequence[Sequence[str]] = ()  # the Linears that share a global scale
    stacks: Any = None  # the family's `Stacks`, if the source or the copy has any
    split_skipped: Sequence[str] = ()  # stacks that are split, though not quantized
    restack: bool = False  # single experts are written as stacks
    dropped: Sequence[str] = ()  # the source's calibrated scales
    more_config: Mapping[str, str] = field(default_factory=dict)
    aliases: Mapping[str, Sequence[str]] = field(default_factory=dict)  # in a mix, engines' names of a scheme's modules

    def record(self) -> Json:
        """A `*` stands for each number in a name, and a whole name is an exception to that."""
        schemes = {with_wildcards(name): scheme for name, scheme in sorted(self.schemes.items())}
        names = (*self.schemes, *self.skipped)
        others = {name for name in names if schemes.get(with_wildcards(name)) != self.schemes.get(name)}
        record = vars(self) | {"skipped": None, "dropped": sorted(set(map(with_wildcards, self.dropped)))}
        record["schemes"] = schemes | {name: self.schemes.get(name) for name in sorted(others, key=natural_key)}
        return dict(json.loads(json.dumps({key: value for key, value in record.items() if value})))


@dataclass(frozen=True, kw_only=True)
class Conversion:
    """Every tensor and file of a copy, before they are laid out."""

    script: str  # the one that repeats the run
    options: Json  # as the manifest records them, with all that was left open now decided
    edition: int
    decisions: Decisions
    method: str | None
    summary: str  # completes "200 weights ..."
    jobs: Sequence[Job]
    skipped: Mapping[str, str]  # the reason for each of the source's tensors that is copied
    config: Json
    recipe: Json  # targets, scheme and ignore, in llm-compressor's terms
    largest_error: float = ABSURD_ERROR  # beyond this, a weight's values do not suit the format
    dequantizes_to_bf16: bool = False  # in transformers, whatever the model's dtype
    texts: Mapping[str, str | bytes] = field(default_factory=dict)  # more files
    calibrated_on: Mapping[str, str] = field(default_factory=dict)  # the SHA-256 that each shard must have
    lookahead: Callable[..., Any] | None = None  # `Lookahead`, for jobs that need other tensors than their source
    limits: Sequence[CopyWarning] = ()  # who refuses or misreads the copy
    parallelism: str | None = None
    # For whoever converts, and not for QUANTIZATION.md.
    choice: str | None = None  # why options that were left open are as they are
    advice: Sequence[CopyWarning] = ()
    departures: Sequence[CopyWarning] = ()  # of a manifest's decisions from today's

    @property
    def converting(self) -> list[Job]:
        return [job for job in self.jobs if job.converts]


# ──── make/readme.py ──── QUANTIZATION.md and the model card: advice, on whose words no proof depends.
OPENING = """# Changes to the original model

This is a modified copy, made with `{script}` of clef-fp8 and {data}.

- {converted:,} weights {summary}.
- The other {skipped:,} tensors are the original's, bit for bit.
- The weights take {1}, and the original's {0}.
- `config.json` and the index describe the new weights. The files that were copied are unchanged.

`MANIFEST.json` names the source and gives the options, the measured error and each file's SHA-256.
To check this folder, install clef-fp8 from a place that you trust: code in the folder cannot vouch for it.
`{command} --verify FOLDER` checks the files against the manifest, and with `--src ORIGINAL` against the original.
"""
LOADING = "\n## Loading with {library}\n\n```python\n{lines}\n```\n{note}"
SERVING = "\n## Serving with vLLM\n\n```sh\nvllm serve {name}\n```\n"
SAVES_NO_MEMORY = "\nThis dequantizes the weights, and so saves no memory. vLLM leaves them quantized.\n"
CLEF_NEEDS_IT = "Clef's code bypasses the hook that would do it later, so without this every request fails.\n"
NOT_LOADING = (
    "\n## Loading with transformers\n\nIt cannot use this copy; see the known limits. It reads what\n"
    "`convert-weights --src FOLDER --dst BF16_FOLDER --scheme bf16` makes of it.\n"
)
DEQUANTIZE = {COMPRESSED: "CompressedTensorsConfig(run_compressed=False)", FP8: "FineGrainedFP8Config(dequantize=True)"}
MARKUP = re.compile(r"[\\`*~$&<>[\]]|(?<!\w)_|:(?=//)|(?<=www)\.|@")


def is_causal_lm(config: Mapping[str, object]) -> bool:
    has_head = re.search("CausalLM|LMHeadModel|ConditionalGeneration", str(config.get("architectures")))
    return bool(has_head) and not config.get("is_encoder_decoder")


def list_failing(conversion: Conversion, engine: str) -> list[str]:
    return sorted({version for limit in conversion.limits if limit.engine == engine for version in limit.versions})


def name_loader(source: Source) -> str:
    """The model's class; or the Auto class that finds it, for its own code or a name that transformers respells."""
    classes, own_code = source.config.get("architectures"), source.config.get("auto_map")
    name = str(classes[0]) if isinstance(classes, list) and classes else "AutoModel"
    if isinstance(own_code, dict):
        name = next((auto for auto, path in own_code.items() if str(path).endswith(f".{name}")), name)
    if name.endswith("ForConditionalGeneration") and "vision_config" in source.config:
        return "AutoModelForImageTextToText"
    name = "AutoModelForCausalLM" if name.endswith("ForCausalLM") else name
    return name if name.isascii() and name.isidentifier() else "AutoModel"


def describe_loading(source: Source, conversion: Conversion, name: str) -> str:
    if (failing := list_failing(conversion, TRANSFORMERS)) == list(VERSIONS[TRANSFORMERS]):
        return NOT_LOADING
    config, library, loader = DEQUANTIZE.get(str(conversion.method)), "transformers", name_loader(source)
    if conversion.config.get("quantization_config", {}).get("format") == MIXED_FORMAT:
        config = None  # told to dequantize, transformers 5.27 reads it all by its first scheme
    call, note = f"model = {loader}.from_pretrained", SAVES_NO_MEMORY if config else ""
    options = {"quantization_config": config} if config else {}
    if conversion.dequantizes_to_bf16:  # or the other weights would have another dtype
        options["dtype"] = '"bfloat16"'
    arguments = "".join(f", {key}={value}" for key, value in options.items())
    imports, more = {config.partition("(")[0]} if config else set(), []
    if conversion.method and CLEF_CODE in source.copied:
        library, loader, note = "joint_schema_model", "load_release_model", note + CLEF_NEEDS_IT
        more = [] if config else ["model.language_model.hf_quantizer.compressor.decompress_model(model.language_model)"]
        call = f"model, processor = {loader}"
    elif source.is_sentence_transformer:
        library, loader, call = "sentence_transformers", "SentenceTransformer", "model = SentenceTransformer"
        arguments = arguments and f", model_kwargs=dict({arguments[2:]})"
    elif "tokenizer_config.json" in source.copied:
        imports, more = imports | {"AutoTokenizer"}, [f"tokenizer = AutoTokenizer.from_pretrained({name!r})"]
    lines = [f"from {library} import {loader}", *(f"from transformers import {each}" for each in sorted(imports))]
    lines += ["", f"{call}({name!r}{arguments})", *more]
    note += "".join(f"\nNot with transformers {version}: see the known limits.\n" for version in failing)
    return LOADING.format(library=library, lines="\n".join(lines), note=note)


def write_quantization_md(source: Source, conversion: Conversion, name: str = ".") -> str:
    script = conversion.script
    counts: Json = {"converted": len(conversion.converting), "skipped": len(conversion.skipped)}
    counts |= {"data": "the calibration file beside it" if conversion.calibrated_on else "no calibration data"}
    command = script.removesuffix(".py").replace("_", "-")
    sizes = sum(each.size for each in source.tensors.values()), count_output(conversion.jobs)
    text = OPENING.format(
        *map(format_size, sizes), script=script, command=command, summary=conversion.summary, **counts
    )
    is_served = is_causal_lm(source.config) and CLEF_CODE not in source.copied
    if is_served and list_failing(conversion, VLLM) != list(VERSIONS[VLLM]):
        text += SERVING.format(name=shlex.quote(name))
    text += describe_loading(source, conversion, name)
    text += f"\n## Several GPUs\n\n{conversion.parallelism}\n" if conversion.parallelism else ""
    limits = [MARKUP.sub(r"\\\g<0>", printable(str(limit))) for limit in conversion.limits]
    return text + ("\n## Known limits\n\n" if limits else "") + "".join(f"- {limit}\n" for limit in limits)


# These name formats of the source's files, which the copy does not have.
STALE_TAGS = {"onnx", "openvino", "gguf", "coreml", "transformers.js", "fp8", "int8", "compressed-tensors"}


def write_card(source: Source, conversion: Conversion, destination: Path) -> bytes:
    """It stays out of a manifest's `files`, so people may edit it."""
    from huggingface_hub import ModelCardData  # slow to import

    repo, _, revision = (source.origin.name or "").partition("@")
    method, tags = conversion.method, source.card.get("tags", [])
    tags = [tag for tag in ([tags] if isinstance(tags, str) else tags) if tag.lower() not in STALE_TAGS]
    metadata: Json = dict(source.card)
    if list_failing(conversion, TRANSFORMERS) == list(VERSIONS[TRANSFORMERS]):
        metadata["library_name"] = "vllm" if list_failing(conversion, VLLM) != list(VERSIONS[VLLM]) else None
        tags = [tag for tag in tags if not tag.endswith("transformers")]
    metadata["tags"] = [*tags, method] if method else tags or None
    if repo:
        metadata |= {"base_model": repo, "base_model_relation": "quantized" if method else None}
        about = f"A copy of [{repo}](https://huggingface.co/{repo}) at revision `{revision}`, under its licence."
    else:
        about = "The original was a folder with no checked name. Before you publish this, add its name as `base_model`."
    name = printable(destination.absolute().name)
    changes = write_quantization_md(source, conversion, name).partition("\n\n")[2]
    title = f"{repo.partition('/')[2] or 'A model'} in {conversion.recipe['scheme']}"
    text = f"---\n{ModelCardData(**metadata).to_yaml()}\n---\n\n# {title}\n\n{about}\n\n{changes}"
    return text.encode(errors="backslashreplace")


# ──── make/rules.py ──── All that decides a copy besides its source and options. An old run keeps its own.
class Rules:
    """Today's. The manifest records what they decide, so they can change with no new edition."""

    edition, files, has_card = 3, FILE_RULES, True

    def recipe_modules(self, config: Json) -> ModuleRules:
        return modules_in_edition_2(config)

    def describe_recipe(self, source: Source, conversion: Conversion) -> str:
        """Its QUANTIZATION.md."""
        return write_quantization_md(source, conversion)

    def list_faults(self, copy: Store) -> Iterable[str]:
        """What is now known to be wrong with a copy that these rules made, from the copy alone."""
        return ()


# ──── make/decide/recipe.py ──── The recipe: block FP8 from BF16, every file as llm-compressor writes it.
# It is fixed, tables and all: the same source and options always give the same decisions, whatever a manifest records.
RECIPE_LIMITS: dict[str, list[CopyWarning]] = {
    "qwen3_5": [NOT_AS_TEXT_MODEL], "llama4": [RANDOM_EXPERTS, REORDERED_ROWS], "deepseek_v4": [NEEDS_SCALE_FMT],
    "jamba": [QUANTIZED_MIXERS], "lfm2 lfm2_moe lfm2_vl": [replace(QUANTIZED_MIXERS, versions=["0.22"])],
    "deepseek_v3 falcon_h1 gemma3 gemma4 glm4_moe granitemoehybrid llama minimax_m2 mistral3 mixtral nemotron_h phi3 "
    "qwen2_5_vl qwen3 qwen3_moe qwen3_next qwen3_vl": [],
}  # fmt: skip
TRIED_TEXT_TYPES = {"mistral3": "mistral", "lfm2_vl": "lfm2"}  # of those, these may hold any text model


def skip_for_recipe(source: Source, ignored: set[str], block: tuple[int, int], modules: ModuleRules) -> dict[str, str]:
    def why_skip(weight: Tensor) -> str | None:
        if leaf(weight.module) not in PROJECTIONS:
            return UNKNOWN
        if weight.dtype != "BF16":
            raise ConversionError(f"{weight.name} is {weight.dtype}, and this recipe is for BF16.")
        return mismatch_reason(block) if weight.shape[0] % block[0] or weight.shape[1] % block[1] else None

    tensors = list(source.tensors.values())
    if find_quantization(source):
        raise ConversionError(f"{source.store} is already quantized (see its quantization config).")
    if stacks := [tensor.name for tensor in filter(is_expert_stack, tensors) if tensor.module not in ignored]:
        raise ConversionError(f"{stacks[0]} holds fused 3-D experts.")
    skipped = list_skipped(tensors, ignored, modules, why_skip)
    require_something_to_quantize(tensors, skipped, block)
    return skipped


def decide_recipe(source: Source, options: Options, rules: Rules) -> Conversion:
    if options.scheme not in (None, RECIPE_SCHEME) or options.format or options.scale_fmt or options.include:
        raise ConversionError(f"The {RECIPE_SCHEME} recipe takes no other scheme, --format, --scale-fmt or --include.")
    tensors, block, modules = list(source.tensors.values()), options.block, rules.recipe_modules(source.config)
    ignored = find_modules((tensor.module for tensor in tensors), options.ignore)
    try:
        skipped = skip_for_recipe(source, ignored, block, modules)
    except ConversionError as error:
        raise ConversionError(f"{error}{point_to_converter(source, modules)}") from None
    weights = [tensor for tensor in tensors if tensor.name not in skipped]
    if source.origin.is_clef_flash and not options.ignore and len(weights) != CLEF_FLASH_FP8_WEIGHTS:
        raise MismatchError(f"Clef-Flash must get {CLEF_FLASH_FP8_WEIGHTS} FP8 weights, and would get {len(weights)}.")

    kernel = BlockQuantizer(FloatDecoder(from_bf16), RECIPE_CODEC, block)

    def quantize(weight: Tensor) -> Job:
        scale = Tensor(f"{weight.name}_scale", "BF16", count_blocks(weight.shape, block))
        return Job(weight, (weight._replace(dtype="F8_E4M3"), scale), kernel)

    unquantized = [source.tensors[name] for name in skipped]
    linears = modules.list_linears(unquantized)
    patterns = list(dict.fromkeys([*DEFAULT_IGNORE, *options.ignore]))
    patterns += modules.in_module_order(linears - ignored - find_modules(linears, DEFAULT_IGNORE))
    if source.config.get("model_type") != "qwen3_5":  # Clef's config stays llm-compressor's
        linears = modules.with_engine_names(linears, unquantized)
    # llm-compressor takes any class with "Gate" in its name for a router, and so lists these two as well.
    norms = {tensor.module for tensor in tensors if tensor.name.endswith(".linear_attn.norm.weight")}
    ignore = modules.in_module_order(linears | norms | {module.removesuffix(".norm") for module in norms})
    jobs = [copy_tensor(tensor) if tensor.name in skipped else quantize(tensor) for tensor in tensors]
    untried = UNTRIED.about(family=source.config.get("model_type", "of this model"), engines="any engine in FP8_BLOCK")
    limits = [*list_compressed_limits(weights, block, modules, VERSIONS[TRANSFORMERS])]
    limits += find_row(RECIPE_LIMITS, source.config, [untried])
    limits += [OWN_CODE_UNTRIED] if "auto_map" in source.config else []
    tried, text_config = find_row(TRIED_TEXT_TYPES, source.config, ""), source.config.get("text_config")
    if tried and isinstance(text_config, dict) and text_config.get("model_type", tried) != tried:
        limits.append(PARTS_UNTRIED.about([f"{text_config['model_type']} in text_config"]))
    conversion = Conversion(
        script=QUANTIZER_SCRIPT,
        options=options.record(),
        edition=rules.edition,
        decisions=Decisions({weight.name: RECIPE_SCHEME for weight in weights}, skipped, ignore),
        method=COMPRESSED,
        summary=f"become FP8 (E4M3), with one BF16 scale for each {block[0]}×{block[1]} block",
        jobs=jobs,
        skipped=skipped,
        config=source.config | {"quantization_config": oneshot_config("float-quantized", recipe_group(block), ignore)},
        recipe={"targets": "Linear", "scheme": RECIPE_SCHEME, "ignore": patterns},
        limits=[*limits, BLOCK_FP8_HARDWARE, OLD_READERS, *warn_of_little_saving(jobs)],
        parallelism=describe_parallelism(modules, weights, block, source.config),
        advice=list(advise_on_skipped(tensors, skipped, block, modules, "The scheme fp8-block knows more.")),
    )
    texts = {RECIPE: recipe_yaml(block, patterns), QUANTIZATION_MD: rules.describe_recipe(source, conversion)}
    return replace(conversion, texts=texts)


def recipe_group(block: Sequence[int]) -> Json:
    weights = write_args(QuantizationArgs("float", 8, (block[0], block[1])), "block", observer="memoryless_minmax")
    return write_group(weights, write_args(QuantizationArgs("float", 8, (1, block[1])), "group", dynamic=True))


def recipe_modifier(block: Sequence[int], ignore: Sequence[str]) -> Json:
    """The arguments of llm-compressor's QuantizationModifier."""
    if tuple(block) == DEFAULT_BLOCK:
        return {"targets": ["Linear"], "ignore": ignore, "scheme": RECIPE_SCHEME}
    return {"config_groups": {"group_0": recipe_group(block)}, "targets": ["Linear"], "ignore": ignore}


def recipe_yaml(block: Sequence[int], ignore: Sequence[str]) -> str:
    flags = {"bypass_divisibility_checks": False, "requires_calibration_data": False}
    stage = {"default_stage": {"default_modifiers": {"QuantizationModifier": recipe_modifier(block, ignore) | flags}}}
    return yaml.dump(stage, allow_unicode=True, sort_keys=False, default_flow_style=None, width=88)


# ──── make/plan.py ──── The plan: every output byte's place, known from the headers alone.
@dataclass(frozen=True)
class Plan:
    source: Source
    conversion: Conversion  # with each job's outputs in their places
    texts: Mapping[str, bytes]  # how output files begin: the small ones whole, and each shard's header
    sizes: Mapping[str, int]  # of every output file
    watched: Sequence[Tensor]  # the source's tensors that jobs read ahead of the stream

    @property
    def shards(self) -> list[str]:
        return [name for name in self.texts if name.endswith(".safetensors")]

    @property
    def warnings(self) -> list[str]:
        return [*self.source.warnings, *map(str, (*self.conversion.advice, *self.conversion.limits))]

    def record(self) -> Json:
        """The manifest's `decisions`."""
        shards = sorted({tensor.file for tensor in self.source.tensors.values()})
        return self.conversion.decisions.record() | {"shards": shards, "copied": list(self.source.copied)}

    def jobs_by_source_file(self) -> dict[str, list[Job]]:
        """A file that is copied is one job."""
        jobs: dict[str, list[Job]] = {name: [] for name in self.source.stats}
        for job in self.conversion.jobs:
            jobs[job.source.file].append(job)
        for name in self.source.copied:
            jobs[name].append(copy_tensor(Tensor(name, "U8", (self.sizes[name],), name)))
        return jobs

    def digest(self) -> str:
        """The same for two plans that take the same bytes to the same places."""
        hasher = hashlib.sha256(repr(sorted(self.sizes.items())).encode())
        for name in sorted(self.texts):
            hasher.update(self.texts[name])
        hasher.update(repr(sorted(self.source.prefixes.items())).encode())
        return hasher.hexdigest()


def mirror_shards(jobs: Sequence[Job]) -> dict[str, list[Tensor]]:
    """One output shard for each source shard, under its name."""
    files: dict[Tensor, str] = {}
    for job in jobs:
        for tensor in job.outputs:
            if files.setdefault(tensor, job.source.file) != job.source.file:
                raise ConversionError(f"{tensor.name} is made from several shards, so --keep-shards cannot be used.")
    shards = defaultdict(list)
    for tensor, file in files.items():
        shards[file if file.endswith(".safetensors") else f"{file}.safetensors"].append(tensor)
    if LONE_SHARD in shards and len(shards) > 1:  # transformers would read that one alone
        shards["model-main.safetensors"] = shards.pop(LONE_SHARD)
    return shards


def as_bytes(text: str | bytes) -> bytes:
    return text if isinstance(text, bytes) else text.encode(errors="backslashreplace")


def make_plan(source: Source, conversion: Conversion) -> Plan:
    outputs = list(dict.fromkeys(tensor for job in conversion.jobs for tensor in job.outputs))  # jobs may share one
    texts = {name: as_bytes(text) for name, text in conversion.texts.items()}
    sizes, placed = {}, dict[str, Tensor]()
    keeps_shards, limit = conversion.options.get("keep_shards"), conversion.options["max_shard_size"]
    for file, tensors in (mirror_shards(conversion.jobs) if keeps_shards else fill_shards(outputs, limit)).items():
        texts[file], tensors = lay_out_shard(file, tensors)
        sizes[file] = tensors[-1].offset + tensors[-1].size
        placed |= {tensor.name: tensor for tensor in tensors}
    if len(placed) < len(outputs):
        [(name, _)] = Counter(tensor.name for tensor in outputs).most_common(1)
        raise ConversionError(f"The source already has a tensor {name}, yet no quantization_config to read it by.")
    if clashes := [name for name in source.copied if name in sizes or name == LONE_SHARD]:
        raise ConversionError(f"{source.store}/{clashes[0]} is not in the index, yet named as a shard. Move it away.")

    bare = LONE_SHARD in sizes and RECIPE in texts  # as in the original recipe's index of a lone shard
    weight_map = {tensor.name: tensor.file for tensor in placed.values()}
    index = {"metadata": {} if bare else count_totals(outputs), "weight_map": weight_map}
    texts[INDEX] = encode_json(index, sort_keys=True)
    texts[CONFIG] = encode_json(conversion.config)
    sizes = {name: len(text) for name, text in texts.items()} | sizes
    sizes |= {name: source.stats[name].size for name in source.copied}
    jobs = [job._replace(outputs=tuple(placed[tensor.name] for tensor in job.outputs)) for job in conversion.jobs]
    watched = list({tensor for job in jobs for tensor in (*job.side_inputs, *job.statistic.tensors)})
    return Plan(source, replace(conversion, jobs=jobs), texts, sizes, watched)


# ──── make/stream.py ──── One read of each file: the bytes that are hashed are the bytes that are converted.
REMOTE_FILES_AT_ONCE = 4
MAX_ROUNDS = 3  # a file that is fetched again can make the output of another stale


class Piece(NamedTuple):
    """Proof of what was computed for one range of an output file."""

    file: str
    offset: int
    size: int
    checksum: int


class FileResult(NamedTuple):
    """All that came of one source file."""

    name: str
    hashes: Hashes
    errors: dict[str, float]  # ‖restored − original‖ / ‖original‖ for each converted weight
    pieces: list[Piece]
    used: dict[str, int]  # the checksum of each tensor, of any file, that its jobs read ahead
    passed: dict[str, int]  # that of each such tensor in this file, from the bytes that were hashed


Sink: TypeAlias = Callable[[Part], Piece | None]
Done: TypeAlias = Callable[[FileResult, ConversionError | None], None]


@dataclass(frozen=True)
class StreamContext:
    """What the streams of one round share."""

    plan: Plan
    tuning: Tuning
    sink: Sink
    done: Done
    advance: Advance
    once: bool  # the source need not stay in the page cache
    ahead: Store  # the source, for what is read out of turn
    spaces: Workspaces = field(default_factory=Workspaces)
    measured: dict[Statistic, tuple[float, int]] = field(default_factory=dict)


class FileStream:
    def __init__(self, context: StreamContext, name: str, jobs: Sequence[Job], watched: Iterable[Tensor]) -> None:
        self.context, self.source, self.name = context, context.plan.source, name
        self.jobs, self.watched = jobs, set(watched)
        self.used: dict[str, int] = {}
        lookahead = context.plan.conversion.lookahead
        self.gather = lookahead(context.ahead, context.measured, self.used).gather if lookahead else None
        self.pieces: list[Piece] = []
        self.sums: dict[str, list[tuple[float, float]]] = {}
        self.passed: dict[str, int] = {}
        self.failure: ConversionError | None = None

    def stream(self) -> Stream:
        context, size = self.context, self.source.stats[self.name].size
        hasher = Hasher(size, self.source.origin.expected.get(self.name))
        with self.source.store.open(self.name, 0, size, once=context.once) as opened:
            reader = HashingReader(opened, hasher, context.spaces, context.advance)
            try:
                yield from self.walk(reader)
            except (DamagedError, MismatchError) as error:
                self.fail(error)
            yield from reader.pass_to(size)
        hashes = yield from reader.finish()

        errors = {}
        for weight, strips in self.sums.items():
            squared_error = math.fsum(error for error, _ in strips)  # exact, so the order does not matter
            squared_norm = math.fsum(norm for _, norm in strips)
            errors[weight] = math.sqrt(squared_error / squared_norm) if squared_norm else squared_error
        context.done(FileResult(self.name, hashes, errors, self.pieces, self.used, self.passed), self.failure)

    def fail(self, error: ConversionError) -> None:
        """A flipped byte may first show as a NaN. Where a hash is expected, hashing goes on, to tell which it is."""
        if self.name not in self.source.origin.expected:
            raise error
        self.failure = self.failure or error

    def walk(self, reader: HashingReader) -> Stream:
        if self.name in self.source.prefixes:
            size, planned = self.source.prefixes[self.name]
            watcher = xxhash.xxh3_64()
            yield from reader.pass_to(size, [watcher])
            if watcher.intdigest() != planned:
                raise changed_meanwhile(self.name)
        only_watched = self.watched.difference(job.source for job in self.jobs)
        jobs = [*self.jobs, *(Job(tensor, ()) for tensor in only_watched)]
        for job in sorted(jobs, key=lambda job: (job.source.offset, job.source.size)):
            yield from reader.pass_to(job.source.offset)
            yield from self.convert(job, reader)

    def convert(self, job: Job, reader: HashingReader) -> Stream:
        watchers = [xxhash.xxh3_64()] if job.source in self.watched else []
        steps = copying_steps(job)
        if job.kernel:
            sides = (yield from self.gather(job)) if self.gather else ()
            steps = job.kernel.steps(job, sides, self.context.ahead, self.context.tuning.strip_rows)
        for step in steps:
            yield from reader.read(step.size, partial(self.run_step, job, step), watchers)
        if watchers:
            self.passed[job.source.name] = watchers[0].intdigest()

    def run_step(self, job: Job, step: Step, data: Array, space: Workspace) -> None:
        if self.failure:
            return
        try:
            converted = step.convert(data, space)
        except (DamagedError, MismatchError) as error:
            return self.fail(error)
        for tensor, start, values in converted.parts:
            if piece := self.context.sink(Part(tensor, start, values.reshape(-1).view(np.uint8))):
                self.pieces.append(piece)
        if job.converts:
            self.sums.setdefault(job.source.name, []).append((converted.squared_error, converted.squared_norm))


def stream_files(plan: Plan, names: Collection[str], tuning: Tuning, sink: Sink, done: Done) -> None:
    source, jobs = plan.source, plan.jobs_by_source_file()
    watched = defaultdict(list)
    for tensor in plan.watched:
        watched[tensor.file].append(tensor)
    # Where memory is crowded, a cached source would push out the output, and reading that back would wait for the disk.
    traffic = sum(stat.size for stat in source.stats.values()) + sum(plan.sizes.values())
    threads, crowded = tuning.threads, traffic > os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / 3
    if any(map(source.store.is_remote, names)):  # these threads mostly wait
        threads = max(threads, REMOTE_FILES_AT_ONCE)
    elif crowded and threads > 1:  # at any moment, about one waits for the disk
        threads += 1
    sizes = {name: source.stats[name].size for name in sorted(names)}
    with progress("Converting", sum(sizes.values())) as advance, for_walking(source.store) as ahead:
        context = StreamContext(plan, tuning, sink, done, advance, crowded, ahead)
        streams = [(sizes[name], FileStream(context, name, jobs[name], watched[name]).stream()) for name in sizes]
        run_streams(streams, threads)


def find_stale(plan: Plan, results: Mapping[str, FileResult]) -> set[str]:
    """The files whose output was made with a tensor other than the one that was hashed."""
    passed = {tensor: value for result in results.values() for tensor, value in result.passed.items()}
    elsewhere = {tensor.name for tensor in plan.watched if tensor.file not in plan.source.stats}  # in another part
    uses = ((name, *use) for name, result in results.items() for use in result.used.items())
    return {name for name, tensor, seen in uses if passed.get(tensor) != seen and tensor not in elsewhere}


def stream_source(
    plan: Plan, tuning: Tuning, sink: Sink, earlier: Iterable[FileResult] = (), save: Callable[..., None] | None = None
) -> dict[str, FileResult]:
    """Pass every output byte to `sink`, and return only if the source was what it should be.

    The output of a file is passed again if the file was fetched again, or depended on one that changed.
    """
    source, store = plan.source, plan.source.store
    results = {result.name: result for result in earlier}
    failures: dict[str, ConversionError] = {}
    if np.float32(1e-40) * np.float32(1) == 0:
        raise ConversionError("A library in this process makes the CPU flush tiny numbers to 0, which changes bytes.")

    def done(result: FileResult, failure: ConversionError | None) -> None:
        results[result.name] = result
        if changed_files({result.name: result.hashes}, source.origin.expected):
            return
        if plan.conversion.calibrated_on.get(result.name, result.hashes.sha256) != result.hashes.sha256:
            raise ConversionError(f"The calibration file is of another model: {store}/{result.name} has another hash.")
        if failure and not result.used and not store.is_remote(result.name):
            raise failure  # there is nothing else to blame
        if failure:
            failures[result.name] = failure
        elif save:
            save(result)

    names, refetched = source.stats.keys() - results.keys(), set[str]()
    for _ in range(MAX_ROUNDS):
        failures.clear()
        stream_files(plan, names, tuning, sink, done)
        changed = changed_files({name: result.hashes for name, result in results.items()}, source.origin.expected)
        if refetched & changed.keys() or not all(map(store.refetch, sorted(changed))):
            refuse_source(store, source.origin, changed)
        refetched.update(changed)
        names = find_stale(plan, results).union(changed, failures)
        if not names:
            break
        log.info("Converting %s again: bytes that it depends on were wrong.", some_of(sorted(names)))
    if failures:
        raise failures[min(failures)]
    names |= {name for name, stat in source.stats.items() if store.stat(name) != stat}
    if names:
        raise changed_meanwhile(f"{some_of(sorted(names))} in {store}")
    for weight, error in sorted(weight_errors(results).items()):
        if not error <= plan.conversion.largest_error:
            raise MismatchError(f"This format cannot hold {weight}: its error is {error:.0%}. Skip it with --ignore.")
    return results


def weight_errors(results: Mapping[str, FileResult]) -> dict[str, float]:
    return {weight: error for result in results.values() for weight, error in result.errors.items()}


# ──── make/output.py ──── Writing output files in pieces, and reading them back to prove that they hold those pieces.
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


# ──── make/workdir.py ──── The copy grows in a hidden folder inside the destination, which may be a mount point.
# A journal lists the source files that are done. Files move up once all is proven, config.json and MANIFEST.json last.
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


# ──── make/run.py ──── From a plan to a published copy.
Outcome: TypeAlias = tuple[dict[str, FileResult], dict[str, str]]  # by source file; SHA-256 by output file
Describe: TypeAlias = Callable[[Mapping[str, FileResult], Mapping[str, str]], Json]


class Backend(NamedTuple):
    """What fills the work folder, and proves it."""

    name: str
    run: Callable[[Plan, WorkDir, Tuning, Sequence[FileResult]], Outcome]
    check: Callable[[Plan], None] = lambda plan: None  # refuses before any work
    packages: Sequence[str] = ()


def run_stream_backend(plan: Plan, work: WorkDir, tuning: Tuning, earlier: Sequence[FileResult]) -> Outcome:
    folder = Folder(work.path)
    work.make_files(plan.sizes)
    pieces = [write_part(work.path, part) for part in text_parts(plan)]
    for shard in plan.shards:
        folder.header(shard)  # the safetensors library must accept it; the read-back proves that it stays so
    intact = [result for result in earlier if is_intact(folder, result.pieces)]
    if earlier:
        log.info("Resuming: %d of %d source files are done, with intact output.", len(intact), len(plan.source.stats))
    results = stream_source(plan, tuning, partial(write_part, work.path), intact, work.append_to_journal)
    pieces += (piece for result in results.values() for piece in result.pieces)
    with flushing([work.path / name for name in plan.sizes]):
        files = read_back(folder, plan.sizes, pieces, tuning.threads)
    return results, files


STREAM_BACKEND = Backend("stream", run_stream_backend)


def describe_run(plan: Plan, backend: Backend) -> Json:
    """What a manifest says of how a copy is made, and what a resumed run must share with the first."""
    origin, conversion = plan.source.origin, plan.conversion
    source = {"source": origin.name, "source_claim": origin.claim, "source_check": origin.kind.value}
    how = {"engine": backend.name, "rules": conversion.edition, "options": conversion.options}
    return {**source, **describe_code(conversion.script), **how}


def make_manifest(plan: Plan, backend: Backend, results: Mapping[str, FileResult], files: Mapping[str, str]) -> Json:
    errors, stats = weight_errors(results), plan.source.stats
    outputs = (tensor for job in plan.conversion.converting for tensor in job.outputs)
    worst = max(sorted(errors), key=errors.__getitem__)
    packages = ["numba", "numpy", "safetensors", *backend.packages]
    return {
        "format_version": MANIFEST_VERSION,
        **describe_run(plan, backend),
        "versions": {"clef-fp8": VERSION} | {package: importlib.metadata.version(package) for package in packages},
        "recipe": plan.conversion.recipe,
        "decisions": plan.record(),
        "converted_weights": len(errors),
        "fp8_weights": sum(tensor.dtype == "F8_E4M3" and tensor.is_weight for tensor in outputs),
        "relative_error_mean": round(math.fsum(errors.values()) / len(errors), 6),
        "relative_error_max": round(errors[worst], 6),
        "worst_weight": worst,
        "inputs": {name: {"size": stats[name].size, "sha256": results[name].hashes.sha256} for name in sorted(stats)},
        "files": dict(sorted(files.items())),
    }


def fill_work(
    plan: Plan, work: WorkDir, backend: Backend, tuning: Tuning, earlier: Sequence[FileResult], describe: Describe
) -> Json:
    """Make the files, check them, and publish them with the manifest that `describe` gives."""
    try:
        manifest = describe(*backend.run(plan, work, tuning, earlier))
        work.publish(manifest)
    except ConversionError as error:
        # What came over the network is dear, so there a bad file costs only itself.
        is_wrong = isinstance(error, MismatchError | DamagedError) and isinstance(plan.source.store, Folder)
        if is_wrong or not any(isinstance(entry, list) for entry in work.read_journal()):  # or no file is done
            work.clear()
            raise
        raise type(error)(f"{error}\nThe files that are done are kept: --resume carries on.") from None
    except OSError as error:
        raise ConversionError(f"{describe_os_error(error)} Fix that, and add --resume to carry on.") from None
    return manifest


# ──── make/results.py ──── What the commands return. `--json` writes the same fields.
@dataclass(frozen=True)
class TensorGroup:
    names: Sequence[str]
    size: int  # in the source, in bytes


@dataclass(frozen=True)
class Preview:
    """What a conversion would do, judged from the headers."""

    source: str  # its name if that was checked, and otherwise where it is
    source_check: str
    source_claim: str | None  # a name that a manifest gives it, and nothing has checked
    source_config: Mapping[str, Any]
    source_files: Sequence[str]
    options: Mapping[str, Any]  # as the manifest will record them
    summary: str
    converted: TensorGroup
    kept: Mapping[str, TensorGroup]  # by the reason
    copied: Sequence[str]
    left_behind: Mapping[str, str]  # the reason for each file
    output_files: Mapping[str, int]
    source_bytes: int
    download_bytes: int
    output_bytes: int
    free_bytes: int
    disk_shortage: str | None
    notes: Sequence[str]  # why the scheme was chosen, and over how many GPUs the copy can be split
    advice: Sequence[str]  # what would convert weights that stay unquantized
    known_limits: Sequence[str]  # who refuses or misreads the result
    warnings: Sequence[str]  # those two, and the warnings about the source
    cautions: Sequence[str] = ()  # the known limits that stand beside the OK


@dataclass(frozen=True)
class Copy:
    """A copy that was made, read back and published."""

    path: Path
    summary: str  # says just what was checked
    plan: Preview
    files: Mapping[str, str]  # the SHA-256 of each
    converted_weights: int
    relative_error_mean: float
    relative_error_max: float
    worst_weight: str
    warnings: Sequence[str]


# ──── make/commands.py ──── The outline of making a copy. These functions log and return; cli/ prints.
@dataclass(frozen=True)
class Program:
    """What a command can make."""

    make_conversion: Callable[[Source, Options, Rules], Conversion]
    schemes: Mapping[str, str | None]  # for each script whose manifests it can repeat, the scheme that goes unsaid
    backends: Mapping[str, Backend]
    clef_by_default: bool = False


@dataclass(frozen=True)
class Request:
    """A conversion, as the user asked for it."""

    program: Program
    source: SourceRequest
    options: Options
    destination: Path | None = None
    resume: bool = False
    backend: str | None = None
    tuning: Tuning = field(default_factory=Tuning)
    manifest: Manifest | None = None  # of the run that this one repeats
    rules: Rules = field(default_factory=Rules)

    def find_backend(self) -> Backend:
        if backend := self.program.backends.get(self.backend or STREAM_BACKEND.name):
            return backend
        raise ConversionError(f"There is no --engine {self.backend!r:.100}.")

    def open_source(self, *, distrust: bool = False) -> Source:
        store, origin = decide_origin(self.source, self.manifest, distrust=distrust)
        return open_source(store, origin, self.tuning.threads, self.rules.files)

    def plan(self, *, distrust: bool = False, alone: bool = True) -> Plan:
        if self.destination:
            if self.source.src and Path(self.source.src).is_dir():
                require_apart(self.destination, Path(self.source.src))
            if alone:
                check_destination(self.destination, resume=self.resume)
        source = self.open_source(distrust=distrust)
        if self.destination and isinstance(source.store, HubModel):
            require_apart(self.destination, hub_snapshot(source.store.repo, source.store.revision).path)
        for warning in source.warnings:
            log.warning("%s", warning)
        return make_plan(source, self.program.make_conversion(source, self.options, self.rules))


def count_disk(plan: Plan, destination: Path) -> dict[Path, int]:
    """The bytes that a conversion has yet to write."""
    output = 0 if (destination / MANIFEST).exists() else sum(plan.sizes.values()) - WorkDir(destination).bytes_written()
    return {destination: output}


def fetch_if_room(request: Request, store: Store, names: Collection[str], other_needs: Mapping[Path, int]) -> None:
    download = count_download(store, names)
    if not download or request.source.no_cache:
        return
    if shortage := find_shortage({**other_needs, hub_cache(): download}):
        log.warning("%s, so %s is read as it arrives and not stored, as with --no-cache.", shortage, store)
    else:
        fetch_files(store, names)


def preview_plan(plan: Plan, destination: Path) -> Preview:
    def group(tensors: Sequence[Tensor]) -> TensorGroup:
        return TensorGroup([tensor.name for tensor in tensors], sum(tensor.size for tensor in tensors))

    source, conversion = plan.source, plan.conversion
    by_reason = defaultdict(list)
    for name, reason in conversion.skipped.items():
        by_reason[reason].append(source.tensors[name])
    converted = group([job.source for job in conversion.converting])
    return Preview(
        source=source.origin.name or str(source.store),
        source_check=source.origin.kind.value,
        source_claim=source.origin.claim,
        source_config=source.config,
        source_files=list(source.stats),
        options=conversion.options,
        summary=f"{len(converted.names):,} weights {conversion.summary}",
        converted=converted,
        kept={reason: group(tensors) for reason, tensors in sorted(by_reason.items())},
        copied=source.copied,
        left_behind=dict(sorted(source.left_behind.items())),
        output_files=plan.sizes,
        source_bytes=sum(stat.size for stat in source.stats.values()),
        download_bytes=count_download(source.store, source.stats),
        output_bytes=sum(plan.sizes.values()),
        free_bytes=free_disk(destination),
        disk_shortage=find_shortage(count_disk(plan, destination)),
        notes=[note for note in (conversion.choice, conversion.parallelism) if note],
        advice=list(map(str, conversion.advice)),
        known_limits=list(map(str, conversion.limits)),
        warnings=plan.warnings,
        cautions=[str(limit) for limit in conversion.limits if limit.code == CAUTION],
    )


def preview_request(request: Request) -> Preview:
    plan = request.plan()
    request.find_backend().check(plan)
    return preview_plan(plan, request.destination or Path())


def download_source(request: Request) -> Path:
    source = request.open_source()
    folder = fetch_files(source.store, source.stats)
    check_hashes(source.store, source.origin, source.stats, request.tuning.threads)
    if count_download(source.store, source.stats):
        raise ConversionError(f"The Hub cache holds a damaged file of {source.store}, and has no room to replace it.")
    return folder


def describe_made_copy(plan: Plan, work: WorkDir, preview: Preview, manifest: Json, checked: str) -> Copy:
    keys = "files", "converted_weights", "relative_error_mean", "relative_error_max", "worst_weight"
    figures, warnings = {key: manifest[key] for key in keys}, [*plan.warnings, *work.warnings]
    return Copy(work.destination, f"{work.destination} {checked}", preview, warnings=warnings, **figures)


def prepare_copy(request: Request, destination: Path, announce: Callable[[Preview], None]) -> tuple[Plan, Preview]:
    backend = request.find_backend()
    if backend is not STREAM_BACKEND and request.source.no_cache:
        raise ConversionError(f"--engine {backend.name} reads its source from the disk. Drop it, or --no-cache.")
    plan = replace(request, destination=destination).plan()
    backend.check(plan)
    preview = preview_plan(plan, destination)
    announce(preview)
    require_room(count_disk(plan, destination))
    fetch_if_room(request, plan.source.store, plan.source.stats, count_disk(plan, destination))
    return plan, preview


def make_copy(request: Request, plan: Plan, work: WorkDir) -> tuple[Json, str]:
    """In a folder that has been claimed. Returns the manifest, and what was checked."""
    backend = request.find_backend()
    if request.rules.has_card:
        work = replace(work, card=write_card(plan.source, plan.conversion, work.destination))
    earlier = work.recover(plan, describe_run(plan, backend), plan.digest(), request.tuning.threads)
    earlier = [] if request.manifest else earlier  # a reproduction takes nothing on trust, not even a journal
    manifest = fill_work(plan, work, backend, request.tuning, earlier, partial(make_manifest, plan, backend))
    resumed = "; what the interrupted run had made was checked against its journal" if earlier else ""
    return manifest, f"holds every tensor as planned, read back and hashed in {MANIFEST}{resumed}"


# ──── make/editions/quantization_md.py ──── As editions 1 and 2 wrote it. Never edit these words: they are hashed.
OLD_OPENING = """# Changes to the original model

This is a modified copy, made with `{script}` of clef-fp8 and no calibration data.

- {converted:,} weights {summary}.
- The other {skipped:,} tensors are the original's, bit for bit.
- `config.json` and the index describe the new weights. The files that were copied are unchanged.

`MANIFEST.json` names the source and gives the options, the measured error and each file's SHA-256.
"""
HOW_TO_CHECK = {
    1: "Check this folder against it with `python {script} --verify .`\n",
    2: "To check this folder, install clef-fp8 from a place that you trust: code in the folder cannot vouch for it.\n"
    "`{command} --verify FOLDER` holds the files against the manifest, and with `--src ORIGINAL` against what\n"
    "the original gives.\n",
}
OLD_LOADING_CLEF = (
    "\n## Loading with Clef's code\n\nClef calls the inner model directly, and so passes by the hook in which "
    "transformers would unpack these\nweights. Have them unpacked while loading, or every request fails. This saves no "
    "memory; vLLM does.\n\n```python\nfrom joint_schema_model import load_release_model\nfrom transformers import {}\n"
    '\nmodel, processor = load_release_model(".", quantization_config={})\n```\n'
)
OLD_NOT_LOADING = (
    "\n## Loading with transformers\n\nIt cannot use this copy; see the known limits. It reads what\n"
    "`convert-weights --src FOLDER --dst PLAIN --scheme bf16` makes of it.\n"
)
T5_12, V0_22, TURING = "transformers 5.12 ", "vLLM 0.22 ", "On NVIDIA cards vLLM needs Turing or later"
OLD_KEYS = "Readers with compressed-tensors 0.12 or older refuse llm-compressor's keys scale_dtype and zp_dtype."
OLD_RENAMED = (
    f"{T5_12}renames this architecture's modules, and in this format may take kept ones as quantized. "
    "It reads convert-weights' fp8 format."
)
OLD_RECIPE_LIMITS = {
    "qwen3_5": "The ignore list is llm-compressor's. Loaded as a text model (AutoModelForCausalLM), this copy gets "
    "wrong in_proj_a and in_proj_b, with no error. Load the whole model, or use convert-weights.",
    "llama4": f"{T5_12}loads random experts from this copy.\n{V0_22}refuses its q_proj and k_proj. "
    "Use convert-weights.",
    "deepseek_v4": f"{V0_22}needs a scale_fmt for DeepSeek-V4. Use convert-weights.",
    "jamba lfm2 lfm2_moe lfm2_vl": f"{V0_22}cannot load this architecture's mixers quantized. Use convert-weights, "
    "which keeps them.",
}


def name_class(source: Source) -> str:
    classes, own_code = source.config.get("architectures"), source.config.get("auto_map")
    name = classes[0] if isinstance(classes, list) and classes else "AutoModel"
    if isinstance(own_code, dict):
        name = next((auto for auto, path in own_code.items() if str(path).endswith(f".{name}")), name)
    return name if isinstance(name, str) and name.isascii() and name.isidentifier() else "AutoModel"


def describe_old_loading(edition: int, source: Source, method: str | None, limits: Sequence[str]) -> str:
    config, loader = "CompressedTensorsConfig" if method == COMPRESSED else "FineGrainedFP8Config", name_class(source)
    unpacking = f"{config}(run_compressed=False)" if method == COMPRESSED else f"{config}(dequantize=True)"
    if edition == 2 and any(limit.startswith(T5_12) for limit in limits):
        return OLD_NOT_LOADING
    if method and CLEF_CODE in source.copied:
        return OLD_LOADING_CLEF.format(config, unpacking)
    library, call, option = "transformers", f"{loader}.from_pretrained", f"quantization_config={unpacking}"
    if source.is_sentence_transformer:
        library, loader, call = "sentence_transformers", "SentenceTransformer", "SentenceTransformer"
        option = f'model_kwargs={{"quantization_config": {unpacking}}}'
    text = f"\n## Loading with {library}\n\n```python\nfrom {library} import {loader}\n"
    if method:
        text += f'from transformers import {config}\n\nmodel = {call}(".", {option})\n```\n'
        text += "\nThis unpacks the weights while it loads them, and so saves no memory. vLLM does.\n"
    else:
        text += f'\nmodel = {call}(".")\n```\n'
    return text if edition == 2 else ""


def write_old_text(source: Source, made: Conversion, summary: str, limits: Sequence[str], gpus: str | None) -> str:
    counts = {"converted": len(made.converting), "skipped": len(made.skipped)}
    text = OLD_OPENING.format(script=made.script, summary=summary, **counts)
    text += HOW_TO_CHECK[made.edition].format(script=made.script, command=made.script[:-3].replace("_", "-"))
    text += describe_old_loading(made.edition, source, made.method, limits)
    if gpus and made.edition == 2:
        text += "\n## Several GPUs\n\n"
        text += f"Tensor-parallel sizes that the blocks allow, of the powers of two up to 16: {gpus}.\n"
    return text + ("\n## Known limits\n\n" if limits else "") + "".join(f"- {limit}\n" for limit in limits)


def list_old_compressed_limits(weights: Sequence[Tensor], block: Sequence[int], reads_experts: bool) -> Iterator[str]:
    if not reads_experts and any(".experts." in weight.name or len(weight.shape) == 3 for weight in weights):
        yield f"{T5_12}drops the scales of experts in this format and loads wrong weights. Use vLLM."
    if any(1 < block[0] < weight.shape[0] and weight.shape[1] <= block[1] for weight in weights):
        yield f"{T5_12}cannot unpack a weight that is only one block wide. Use vLLM, or narrower blocks."


def describe_old_recipe(source: Source, made: Conversion, modules: ModuleRules) -> str:
    weights, (rows, columns) = [job.source for job in made.converting], made.options["block_size"]
    limits = list(list_old_compressed_limits(weights, (rows, columns), False))
    if made.edition == 2:
        limits += [OLD_RENAMED] * modules.renamed_otherwise
        limits += [*find_row(OLD_RECIPE_LIMITS, source.config, "").splitlines(), OLD_KEYS]
    summary = f"become FP8 (E4M3), with one BF16 scale for each {rows}×{columns} block"
    return write_old_text(source, made, summary, limits, list_gpus(modules, weights, (rows, columns), source.config))


# ──── make/editions/rules.py ──── Editions 1 and 2: today's code, with their tables and QUANTIZATION.md.
OLDER = "This copy was made under older rules."


class Edition2(Rules):
    edition, files = 2, FILES_2

    def describe_recipe(self, source: Source, conversion: Conversion) -> str:
        return describe_old_recipe(source, conversion, self.recipe_modules(source.config))


class FileRules1(FileRules):
    """By name alone, and no file outside the index was looked into."""

    def leave_behind(self, sizes: Mapping[str, int]) -> dict[str, str]:
        return self.leave_by_name(sizes)

    def classify(self, name: str, tensors: Sequence[str], checkpoint: Checkpoint) -> None:
        return None


class Edition1(Edition2):
    edition, files, has_card = 1, FileRules1(LEFT_BEHIND_1, "", ""), False

    def recipe_modules(self, config: Json) -> ModuleRules:
        return MODULES_1

    def list_faults(self, copy: Store) -> Iterator[str]:
        for name in copy.names():
            if name.startswith("consolidated") and name.endswith(".safetensors"):
                yield f"{OLDER} vLLM loads {name}, which is not quantized, in place of its weights."
            elif name.endswith(".safetensors") and "mtp" in name:
                yield f"{OLDER} {name} was copied as it is, and the config does not describe it."
            elif name == "modules.json":
                yield f"{OLDER} It lacks the subfolders that modules.json names, so it fails or pools otherwise."
        with contextlib.suppress(ConversionError):  # the verdict says what is damaged
            checkpoint = read_checkpoint(copy, [name for name in copy.names() if not copy.fault(name)])
            if quantization := quantization_of(checkpoint.config):
                listed, tensors = set(quantization.ignore), list(checkpoint.tensors.values())
                if unlisted := modules_in_edition_2(checkpoint.config).with_engine_names(listed, tensors) - listed:
                    yield f"{OLDER} {UNLISTED.about(unlisted)}"


EDITIONS = {1: Edition1(), 2: Edition2()}


# ──── prove/results.py ──── What the checks return. `--json` writes the same fields.
Status: TypeAlias = Literal["same", "differs", "missing", "extra"]


@dataclass(frozen=True)
class Verdict:
    """The answer of a check. It is true only if `ok` is."""

    ok: bool
    summary: str  # says just what was checked
    files: Mapping[str, Status]
    differences: Mapping[str, str] = field(default_factory=dict)  # how a file or tensor is not what the source gives
    notes: Sequence[str] = ()  # what is odd or unchecked, and does not change what a loader reads
    warnings: Sequence[str] = ()

    def __bool__(self) -> bool:
        return self.ok


# ──── prove/check.py ──── Checking a folder against a manifest or a plan: each file, each tensor, nothing more.
@dataclass
class Findings:
    files: dict[str, Status] = field(default_factory=dict)
    differences: dict[str, str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)

    @property
    def ok(self) -> bool:
        return not self.differences and all(status == "same" for status in self.files.values())

    def compare(self, expected: Mapping[str, str], found: Mapping[str, str | None]) -> None:
        for name in sorted(expected.keys() | found.keys()):
            if name in expected and name in found:
                self.files[name] = "same" if expected[name] == found[name] else "differs"
            else:
                self.files[name] = "missing" if name in expected else "extra"

    def fail(self, name: str, status: Status, how: str) -> None:
        self.files[name], self.differences[name] = status, how

    def excuse(self, name: str, note: str) -> None:
        if self.files.pop(name, None):
            self.notes.append(f"{name} {note}")


def hash_copy(copy: Store, names: Collection[str], threads: int) -> dict[str, str]:
    """The Hub's own hashes answer for a published copy's large files. The small ones are read."""
    expected = copy.expected if isinstance(copy, HubModel) else {}
    listed = {name: sha256 for name in expected.keys() & names if (sha256 := expected[name].digest(SHA256_DIGITS))}
    hashes = hash_files(copy, set(names) - listed.keys(), expected, threads)
    if changed := sorted(changed_files(hashes, expected)):
        raise ConversionError(f"{some_of(changed)} of {copy} is not what the Hub lists. Check the Hub cache.")
    return listed | {name: found.sha256 for name, found in hashes.items()}


def may_import(copy: Store, script: str) -> bool:
    """Whether the model's own code names it, or a config does, as in an auto_map."""
    own = (name for name in copy.names() if name.endswith((".py", CONFIG)) and name not in SCRIPTS)
    texts = (read_range(copy, name, 0, copy.stat(name).size).tobytes() for name in own if not copy.fault(name))
    return any(re.search(rb"\b%s\b" % script.removesuffix(".py").encode(), text) for text in texts)


def check_against_manifest(copy: Store, manifest: Manifest, threads: int) -> Findings:
    expected, findings = manifest.files, Findings()
    names = (expected.keys() & copy.names()).union(list_unexcused(copy.names()))
    wanted = [name for name in names if (name in expected or name in SCRIPTS) and not copy.fault(name)]
    hashes = hash_copy(copy, wanted, threads)
    findings.compare(expected, {name: hashes.get(name) for name in names})

    for name in sorted(hashes.keys() - expected.keys()):  # scripts that were published beside the copy
        if may_import(copy, name):
            findings.fail(name, "extra", "the model's own code or config names it, so a loader may run it")
        elif hashes[name] == hash_own_scripts().get(name):
            findings.files[name] = "same"
        elif name not in manifest.scripts:
            findings.excuse(name, "is code that no hash covers. No loader runs it; nor should you.")
        elif hashes[name] == manifest.scripts[name]:
            findings.excuse(name, "is the script that the manifest names, and not this release's.")
        else:
            findings.files[name] = "differs"
    return findings


def in_any_order(config: Json) -> tuple[bytes, bytes]:
    """For architectures that `module_order` does not cover, llm-compressor orders the same ignore list otherwise."""
    quantization = config.get("quantization_config")
    if isinstance(quantization, dict) and isinstance(quantization.get("ignore"), list):
        rest = encode_json(quantization | {"ignore": sorted(quantization["ignore"], key=str)}, sort_keys=True)
        return encode_json(config | {"quantization_config": quantization.get("config_groups")}), rest
    return encode_json(config), b""


def has_planned_config(plan: Plan, copy: Store) -> bool:
    """But for the order of the ignore list and of the settings, which no loader minds. That of the groups counts."""
    checkpoint, planned = Checkpoint(copy), plan.conversion.config
    try:
        config = checkpoint.read_object(CONFIG)
    except DamagedError:
        return False
    return checkpoint.prefixes[CONFIG] == encode_json(config) and in_any_order(config) == in_any_order(planned)


def check_layout(plan: Plan, copy: Store, findings: Findings, spared: Collection[str]) -> None:
    """The names and sizes of the files, and all of their bytes that the plan holds."""
    for name in set(list_unexcused(copy.names())).difference(plan.sizes, spared):
        findings.fail(name, "extra", "not from the source")
    for name, size in plan.sizes.items():
        text = plan.texts.get(name, b"")
        if (fault := copy.fault(name)) == "missing":
            findings.fail(name, "missing", "the source gives it. If it was left out with --expect, pass that again")
        elif fault:
            findings.fail(name, "differs", fault)
        elif copy.stat(name).size == size and read_range(copy, name, 0, len(text)).tobytes() == text:
            continue
        elif name != CONFIG or not has_planned_config(plan, copy):
            findings.fail(name, "differs", "not what the source gives")


def locate_tensors(plan: Plan, copy: Store, findings: Findings) -> dict[str, Tensor]:
    """The planned tensors that the copy holds with their dtype and shape. In a changed shard they may have moved."""
    planned = {tensor.name: tensor for job in plan.conversion.jobs for tensor in job.outputs}
    if not findings.differences.keys() & plan.shards:
        return planned
    found: dict[str, Tensor] = {}
    for shard in plan.shards:
        with contextlib.suppress(ConversionError):  # the file is reported already
            found |= {} if copy.fault(shard) else {tensor.name: tensor for tensor in copy.header(shard).tensors}
    for name in planned.keys() | found.keys():
        ours, theirs = planned.get(name), found.get(name)
        if not (ours and theirs):
            findings.differences[name] = "missing" if ours else "not from the source"
        elif (ours.dtype, ours.shape) != (theirs.dtype, theirs.shape):
            findings.differences[name] = f"{theirs.dtype} {list(theirs.shape)}, not {ours.dtype} {list(ours.shape)}"
    return {name: tensor for name, tensor in found.items() if name not in findings.differences}


def check_against_plan(
    plan: Plan, copy: Store, findings: Findings, tuning: Tuning, spared: Collection[str] = ()
) -> dict[str, FileResult]:
    """Convert again, and compare every byte of a copy that anything may have made."""
    check_layout(plan, copy, findings, spared)
    located = locate_tensors(plan, copy, findings)
    copied = {name for name in plan.source.copied if name not in findings.differences}

    unequal: set[tuple[Tensor, int]] = set()

    def compare(part: Part) -> None:
        stored = part.tensor if part.tensor.file in copied else located.get(part.tensor.name)
        if not stored:
            return
        if np.array_equal(read_range(walked, stored.file, stored.offset + part.start, part.data.size), part.data):
            unequal.discard((stored, part.start))  # it may have come from a source file that was then fetched again
        else:
            unequal.add((stored, part.start))

    with for_walking(copy) as walked:
        results = stream_source(plan, tuning, compare)
    for tensor, _ in unequal:
        findings.differences[tensor.name] = "other values"
        findings.files[tensor.file] = "differs"
    # Files first: an added one may matter more than any number of tensors.
    in_order = sorted(findings.differences, key=lambda name: (name not in findings.files, natural_key(name)))
    findings.differences = {name: findings.differences[name] for name in in_order}
    return results


def stat_files(store: Store) -> dict[str, object]:
    return {name: store.fault(name) or store.stat(name) for name in list_unexcused(store.names())}


def check_record(plan: Plan, manifest: Manifest, findings: Findings) -> None:
    """A record must be just what was followed, or it could claim what the copy does not hold."""
    followed = plan.record()
    if wrong := list_changed_keys(manifest.document.get("decisions", followed), followed):
        findings.fail(MANIFEST, "differs", f"its decisions are not those of this conversion, in {some_of(wrong)}")
    if unread := sorted(manifest.inputs.keys() - plan.source.stats.keys()):  # their stated sizes could hide others
        findings.fail(MANIFEST, "differs", f"it has inputs that this conversion does not read: {some_of(unread)}")


def prove_copy(plan: Plan, copy: Store, manifest: Manifest, tuning: Tuning) -> tuple[Findings, dict[str, FileResult]]:
    """Check a copy against its manifest and, trusting that in nothing, against what the source gives."""
    before = stat_files(copy)
    findings = check_against_manifest(copy, manifest, tuning.threads)
    is_listed = findings.files.get(QUANTIZATION_MD) == "same"
    results = check_against_plan(plan, copy, findings, tuning, spared=set(SCRIPTS) - manifest.files.keys())
    is_advice = plan.conversion.edition not in EDITIONS or manifest.is_original
    if is_advice and is_listed and findings.files[QUANTIZATION_MD] == "differs":
        del findings.differences[QUANTIZATION_MD]
        findings.excuse(QUANTIZATION_MD, "is not as this version words it. It is advice, and nothing proves it.")
    check_record(plan, manifest, findings)
    if stat_files(copy) != before:
        raise ConversionError(f"{copy} changed while it was being checked. Check again when it is at rest.")
    return findings, results


# ──── prove/record.py ──── Following a manifest's `decisions`, so that a proof outlives a change of tables.
# A record is not trusted. It may depart from today's tables, which get corrected, but not from what they and the frozen
# ones of edition 2 agree on. It only chooses: a config value, a file or a tensor never comes out of it.
@dataclass(frozen=True)
class RecordedFiles(FileRules):
    inputs: Collection[str]
    shards: Collection[str]

    def leave_behind(self, sizes: Mapping[str, int]) -> dict[str, str]:
        today, frozen = FILE_RULES.leave_behind(sizes), FILES_2.leave_behind(sizes)
        left = dict.fromkeys(frozen, NO_HASH) | today
        return {name: left[name] for name in left if name not in self.inputs or (name in today and name in frozen)}

    def classify(self, name: str, tensors: Sequence[str], checkpoint: Checkpoint) -> str | None:
        today, frozen = (rules.classify(name, tensors, checkpoint) for rules in (FILE_RULES, FILES_2))
        recorded = MORE_LAYERS if name in self.shards else None if name in self.inputs else SECOND_SET
        return recorded if recorded == frozen else today


class RecordedRules(Rules):
    def __init__(self, manifest: Manifest, copy: Store | None) -> None:
        self.path, self.record = manifest.path, manifest.document.get("decisions", {})
        lists = [self.record.get(key, []) for key in ("ignore", "shards")]
        if not (isinstance(self.record.get("schemes"), dict) and all(map(is_list_of_texts, lists))):
            raise ConversionError(f"{self.path} is not a manifest: its `decisions` are missing or malformed.")
        self.files = RecordedFiles("", "", "", manifest.inputs, lists[1])
        self.copy = copy or Folder(manifest.path.parent)


def is_list_of_texts(value: object) -> bool:
    return isinstance(value, list) and all(isinstance(member, str) for member in value)


def rules_of(manifest: Manifest, copy: Store | None) -> Rules:
    if manifest.rules == Rules.edition:
        return RecordedRules(manifest, copy)
    if manifest.rules not in EDITIONS:
        raise ConversionError(f"This version knows the rules 1 to {Rules.edition}, not {manifest.rules}. Update it.")
    return EDITIONS[manifest.rules]


# ──── prove/resume.py ──── Making a copy or, where --resume finds it finished, proving it and changing nothing.
def make_or_prove(request: Request, destination: Path, announce: Callable[[Preview], None]) -> tuple[Copy, Json, Plan]:
    plan, preview = prepare_copy(request, destination, announce)
    work = WorkDir(destination)
    with work.claimed():
        is_finished = (destination / MANIFEST).exists() and not (work.path / JOURNAL).exists()
        manifest, checked = (prove_finished if is_finished else make_copy)(request, plan, work)
    return describe_made_copy(plan, work, preview, manifest, checked), manifest, plan


def prove_finished(request: Request, plan: Plan, work: WorkDir) -> tuple[Json, str]:
    """The user asked for this run's copy, so the manifest's own decisions are not followed."""
    destination, backend = work.destination, request.find_backend()
    stored, run = read_manifest(destination), {"engine": backend.name, "options": plan.conversion.options}
    refuse_false_name(stored)
    require_same_run(destination, stored.document, run)
    findings, results = prove_copy(plan, Folder(destination), stored, request.tuning)
    files = {name: sha256 for name, sha256 in stored.files.items() if name in plan.sizes}
    fresh = Manifest(stored.path, make_manifest(plan, backend, results, files))
    require_same_run(destination, stored.document, run, list_changed_keys(stored.inputs, fresh.inputs))
    if not findings.ok:
        require_same_run(destination, stored.document | {"rules": stored.rules}, run | {"rules": fresh.rules})
        wrong = sorted(name for name, status in findings.files.items() if status != "same")
        raise MismatchError(
            f"{destination} is not what the source gives, or not what its manifest lists, in {some_of(wrong)}. "
            "Name another folder, or remove this one. If another version made it, --verify with --src checks it."
        )
    for note in [*findings.notes, *note_differences(stored, fresh, FINDINGS)]:
        work.warn(f"In {destination}, {note}")
    return fresh.document, "was finished already, and is what the source gives"


# ──── prove/commands.py ──── The commands that prove: --verify, --reproduce and --diff.
def conclude(
    findings: Findings,
    subject: object,
    reference: object,
    faults: Sequence[object] = (),
    warnings: Sequence[str] = (),
    limits: Sequence[CopyWarning] = (),
) -> Verdict:
    """`faults`, and the `limits` among the `warnings`, do not deny the copy's origin. But an OK must not hide them."""
    for fault in faults:
        log.warning("%s", fault)
    summary = f"{subject} {'matches' if findings.ok else 'does not match'} {reference}"
    summary += f", except for {QUANTIZATION_MD}" * any(note.startswith(QUANTIZATION_MD) for note in findings.notes)
    is_other_source = any(NOT_AS_RELEASED in warning or NO_HASH in warning for warning in warnings)
    is_doubtful = faults or is_other_source or not all(limit.is_requirement for limit in limits)
    summary += "; but see the warnings" if findings.ok and is_doubtful else ""
    files, warnings = dict(sorted(findings.files.items())), [*warnings, *map(str, faults)]
    return Verdict(findings.ok, summary, files, findings.differences, findings.notes, warnings)


def compare_manifests(expected: Manifest, found: Manifest) -> Findings:
    findings = Findings()
    findings.compare(expected.files, found.files)
    if findings.files.get(QUANTIZATION_MD) != "same":
        findings.excuse(QUANTIZATION_MD, "differs, and holds no part of the model")
    findings.notes += note_differences(expected, found, ("script_sha256", "versions", "rules", "options", *FINDINGS))
    return findings


def admit(manifest: Manifest) -> Manifest:
    if "stamps" in manifest.document:
        raise ConversionError(f"{manifest.path} is the receipt of one part, which is no model. --merge makes the copy.")
    refuse_false_name(manifest)
    return manifest


def diff_manifests(first: Path, second: Path) -> Verdict:
    return conclude(compare_manifests(admit(read_manifest(first)), admit(read_manifest(second))), second, first)


def find_copy(location: str | Path) -> Store:
    """A Path is never a name on the Hub."""
    if isinstance(location, str) and HUB_NAME.fullmatch(location) and not Path(location).exists():
        return list_hub_model(location)
    if not local_path(location).is_dir():
        raise ConversionError(f"--verify {location} is neither a folder nor a Hub model (org/name[@revision]).")
    return Folder(Path(location))


def read_own_manifest(copy: Store) -> Manifest:
    path = Path(str(copy), MANIFEST)
    if copy.fault(MANIFEST):
        raise ConversionError(
            f"There is no {path}, so the copy is unfinished or not ours. --manifest names another. "
            "`convert-weights --verify` needs none: it checks anybody's copy against its original."
        )
    return parse_manifest(Checkpoint(copy).read_object(MANIFEST), path)


def repeating(request: Request, manifest: Manifest, copy: Store | None = None) -> Request:
    """With the options and the rules of the manifest's run."""
    if manifest.script not in request.program.schemes:
        raise ConversionError(f"This manifest was made by {manifest.script:.100}. Give it the same arguments.")
    options, backend = manifest.options(), request.backend or manifest.document.get("engine")
    options = replace(options, scheme=options.scheme or request.program.schemes[manifest.script])
    return replace(request, options=options, backend=backend, manifest=manifest, rules=rules_of(manifest, copy))


def note_unchecked(source: Source) -> Iterable[str]:
    if source.origin.claim:
        yield f"That the source is {source.origin.claim} is the manifest's claim. --expect with that name checks it."
    if unhashed := sorted(name for name, reason in source.left_behind.items() if reason == NO_HASH):
        yield f"The source has files that the manifest does not name, and the copy lacks: {some_of(unhashed)}"


def list_caveats(request: Request, plan: Plan) -> Iterator[CopyWarning]:
    """What the manifest's run has that this version would not derive from the same source and options."""
    if plan.conversion.calibrated_on:
        yield CALIBRATION_UNPROVEN
    yield from plan.conversion.departures
    source, src = plan.source, request.source.src
    is_from_cache = isinstance(source.store, Folder) and not (src and local_path(src).is_dir())
    if is_from_cache and source.origin.kind is not Trust.PINNED:
        yield HUB_UNASKED
    yield from warn_of_commit(source.origin)
    left = choose_inputs(source.store, Origin(Trust.UNVERIFIED, source.origin.expected), FILE_RULES)[1]
    noted = NO_HASH, SECOND_SET, NOT_OF_RECIPE
    lacking = {name for name, reason in source.left_behind.items() if reason not in noted}
    if others := (lacking - left.keys()) | (left.keys() & source.copied):
        yield OTHER_FILES.about(others)


def reproduce_run(request: Request, path: Path, announce: Callable[[Preview], None]) -> Verdict:
    manifest = admit(read_manifest(path))
    request = repeating(request, manifest)
    with contextlib.ExitStack() as stack:
        destination = request.destination or Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="clef-fp8-")))
        copy, repeated, plan = make_or_prove(request, destination, announce)
        faults = [*request.rules.list_faults(Folder(destination)), *list_caveats(request, plan)]
    findings = compare_manifests(manifest, Manifest(destination, repeated))
    check_record(plan, manifest, findings)
    findings.notes += note_unchecked(plan.source)
    if isinstance(plan.source.store, HubModel):
        # This OK confirms the source's name, so the manifest must not hide a file of that model.
        for name in request.open_source(distrust=True).stats.keys() - plan.source.stats.keys():
            findings.fail(name, "missing", "loaders read it and the source has it, yet the manifest omits it")
    return conclude(findings, "the run", path, faults, copy.warnings, plan.conversion.limits)


def verify_copy(request: Request, location: str | Path, manifest_path: Path | None) -> Verdict:
    copy = find_copy(location)
    manifest = admit(read_manifest(manifest_path) if manifest_path else read_own_manifest(copy))
    faults = list(EDITIONS.get(manifest.rules, Rules()).list_faults(copy))
    if not request.source.src:
        findings = check_against_manifest(copy, manifest, request.tuning.threads)
        findings.notes.append(
            "Only the files' hashes were checked. The source, the recipe and the figures are the manifest's claims; "
            "--src ORIGINAL checks them."
        )
        if manifest.rules in EDITIONS:
            findings.notes.append("It was made under older rules. --src also finds all that is now known against it.")
        return conclude(findings, copy, f"the hashes in {manifest.path}", faults)

    request = repeating(request, manifest, copy)
    plan, threads = request.plan(distrust=True), request.tuning.threads
    fetch_if_room(request, plan.source.store, plan.source.stats, {})
    if isinstance(copy, HubModel):
        names = plan.sizes.keys() & copy.names()
        fetch_if_room(request, copy, names, {})
        cached = [name for name in names if copy.cached(name)]  # what is compared must be what is published
        check_hashes(copy, Origin(Trust.HUB, copy.expected, str(copy)), cached, threads)
    findings, results = prove_copy(plan, copy, manifest, request.tuning)
    fresh = Manifest(manifest.path, make_manifest(plan, STREAM_BACKEND, results, manifest.files))
    findings.notes += [*note_differences(manifest, fresh, FINDINGS), *note_unchecked(plan.source)]
    for warning in (*plan.conversion.advice, *plan.conversion.limits):
        log.warning("%s", warning)
    reference = f"{manifest.path}, and what {plan.source.origin.name or plan.source.store} gives"
    caveats = [*faults, *list_caveats(request, plan)]
    return conclude(findings, copy, reference, caveats, plan.warnings, plan.conversion.limits)


# ──── prove/reference.py ──── The original route: llm-compressor makes the files, which are then proven as ours.
def check_reference_backend(plan: Plan) -> None:
    if plan.conversion.recipe["scheme"] != RECIPE_SCHEME:
        raise ConversionError("There is no --engine 'llmcompressor' for this scheme.")
    if plan.conversion.options.get("keep_shards"):
        raise ConversionError("llm-compressor cannot keep the source's shards. Use --engine stream.")
    for package, expected in REFERENCE_VERSIONS.items():
        try:
            found = importlib.metadata.version(package)
        except importlib.metadata.PackageNotFoundError:
            found = "none"
        if found.partition("+")[0] != expected:
            raise ConversionError(
                f"--engine llmcompressor needs {package} {expected}, and found {found}. "
                "Install the extra `reference`, or pass --engine stream for the same files."
            )
    is_tied = plan.source.config.get("tie_word_embeddings")
    for tensor in plan.source.tensors.values():
        if tensor.name.startswith("mtp.") or (is_tied and tensor.name == "lm_head.weight"):
            raise ConversionError(f"llm-compressor would drop {tensor.name}. --engine stream keeps it.")
        if tensor.dtype in {"F16", "F32", "F64"}:
            raise ConversionError(f"llm-compressor would cast {tensor.name} to BF16. --engine stream keeps it.")


def call_llmcompressor(plan: Plan, source: Path, saved: Path) -> None:
    """Load the whole model on the CPU, run `oneshot`, and save."""
    os.environ.update(CUDA_VISIBLE_DEVICES="", HIP_VISIBLE_DEVICES="")
    import torch
    import transformers
    from llmcompressor import oneshot
    from llmcompressor.modifiers.quantization import QuantizationModifier

    conversion = plan.conversion
    architecture = getattr(transformers, (conversion.config.get("architectures") or ["AutoModelForCausalLM"])[0])
    model, loading = architecture.from_pretrained(source, dtype=torch.bfloat16, output_loading_info=True)
    for kind, harm in (("unexpected_keys", "drop"), ("missing_keys", "invent")):
        if loading[kind]:
            raise ConversionError(f"llm-compressor would {harm} {some_of(sorted(loading[kind]))}. Use --engine stream.")
    modifier = QuantizationModifier(**recipe_modifier(conversion.options["block_size"], conversion.recipe["ignore"]))
    # This context would rewrite Qwen's norm weights as 1 + w and back, which rounds them.
    module = importlib.import_module("llmcompressor.entrypoints.oneshot")
    with mock.patch.object(module, "norm_calibration_context", contextlib.nullcontext):
        oneshot(model=model, recipe=modifier)
    model.save_pretrained(saved, save_compressed=True, max_shard_size=conversion.options["max_shard_size"])


def gather_files(plan: Plan, source: Path, saved: Path, work: Path) -> None:
    """As the original recipe does after saving."""
    shards = [path.name for path in saved.glob("*.safetensors")]
    if shards == [LONE_SHARD]:
        weight_map = {tensor.name: LONE_SHARD for tensor in Folder(saved).header(LONE_SHARD).tensors}
        (saved / INDEX).write_bytes(encode_json({"metadata": {}, "weight_map": weight_map}, sort_keys=True))
    config = plan.source.config | {"quantization_config": read_json(saved / CONFIG)["quantization_config"]}
    (work / CONFIG).write_bytes(encode_json(config))
    (work / QUANTIZATION_MD).write_bytes(plan.texts[QUANTIZATION_MD])
    for name in [*shards, INDEX, RECIPE]:
        shutil.copymode(work / CONFIG, saved / name)  # it saves shards as 0600, whatever the umask
        (saved / name).replace(work / name)
    for name in plan.source.copied:
        (work / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(source / name, work / name)


def run_reference_backend(plan: Plan, work: WorkDir, tuning: Tuning, earlier: Sequence[FileResult]) -> Outcome:
    source, saved = fetch_files(plan.source.store, plan.source.stats), work.path / ".llmcompressor"
    check_hashes(plan.source.store, plan.source.origin, plan.source.stats, tuning.threads)
    work.clear(sparing=[JOURNAL])
    try:
        with contextlib.redirect_stdout(sys.stderr):
            call_llmcompressor(plan, source, saved)
    except (ConversionError, OSError):
        raise
    except Exception as error:
        cause = f"{type(error).__name__}: {error}"
        raise ConversionError(f"llm-compressor failed ({cause}). Use --engine stream.") from None
    gather_files(plan, source, saved, work.path)

    findings = Findings()
    results = check_against_plan(plan, Folder(work.path), findings, tuning)
    if findings.differences:
        raise MismatchError(f"llm-compressor's output is not the recipe's in {some_of(list(findings.differences))}.")
    with flushing([work.path / name for name in plan.sizes]):
        hashes = hash_files(Folder(work.path), plan.sizes, {}, tuning.threads)
    return results, {name: hashes[name].sha256 for name in plan.sizes}


REFERENCE_BACKEND = Backend("llmcompressor", run_reference_backend, check_reference_backend, tuple(REFERENCE_VERSIONS))
BACKENDS = {backend.name: backend for backend in (STREAM_BACKEND, REFERENCE_BACKEND)}


# ──── cli/arguments.py ──── The flags that both converters have.
OPTION_FLAGS = ("block_size", "ignore", "max_shard_size", "scheme", "format", "scale_fmt", *RECORDED_IF_SET)
SOURCE_FLAGS = ("src", "expect", "unverified", "no_cache")
RUN_FLAGS = ("dst", "resume", "engine", "dry_run", "download_only", "part", "merge")
# The flags that a command would ignore. It refuses them, or the user would believe in a check that was not made.
IGNORED_FLAGS = {
    "diff": (*SOURCE_FLAGS, *RUN_FLAGS),
    "verify": RUN_FLAGS,
    "download_only": ("dry_run", "no_cache", "part", "merge"),
    "reproduce": ("part", "merge"),
    "merge": ("dry_run",),
}


def parse_size(text: str) -> int:
    match = re.fullmatch(r"(?P<number>\d+(\.\d+)?) ?((?P<prefix>[KMGT])(?P<binary>I)?)?B?", text.strip().upper())
    if not match:
        raise argparse.ArgumentTypeError(f"{text!r} is not a size such as 5GB, 8MB or 512MiB")
    power = "KMGT".index(match["prefix"]) + 1 if match["prefix"] else 0
    return int(float(match["number"]) * (1024 if match["binary"] else 1000) ** power)


def parse_count(text: str) -> int:
    if not (text.isdecimal() and int(text) > 0):
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive whole number")
    return int(text)


def parse_path(text: str) -> Path:
    try:
        return local_path(text)
    except ConversionError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def make_parser(description: str, aliases: Mapping[str, Sequence[str]] | None = None) -> argparse.ArgumentParser:
    formatter = argparse.RawDescriptionHelpFormatter
    parser = argparse.ArgumentParser(description=description, formatter_class=formatter, allow_abbrev=False)
    parser.set_defaults(engine=None, strip_rows=None, **dict.fromkeys(OPTION_FLAGS))
    trust, mode = parser.add_mutually_exclusive_group(), parser.add_mutually_exclusive_group()

    def add(flag: str, help: str, group: Any = parser, **settings: Any) -> None:
        group.add_argument(flag, *(aliases or {}).get(flag, ()), help=help, **settings)

    patterns: dict[str, Any] = {"nargs": "+", "action": "extend", "metavar": "PATTERN"}
    add("--src", "a folder, or org/name[@revision] on the Hugging Face Hub")
    add("--dst", "a new or empty folder for the copy", type=parse_path)
    add("--expect", "check the source against org/name@revision or a MANIFEST.json", trust, metavar="WHAT")
    add("--unverified", "accept any folder; the manifest says so", trust, action="store_true")
    add("--ignore", "also skip these modules: whole names, or re:EXPRESSION", **patterns)
    add("--block-size", "rows and columns that share a scale (128 128)", nargs=2, type=parse_count, metavar=("R", "C"))
    add("--max-shard-size", "the largest output shard (5GB)", type=parse_size, metavar="SIZE")
    add("--threads", f"one a core by default, up to {MAX_DEFAULT_THREADS}", type=parse_count, metavar="N")
    add("--dry-run", "print the plan from the headers, and write nothing", action="store_true")
    add("--download-only", "fetch a Hub source into the Hub cache, and print its folder", action="store_true")
    add("--no-cache", "read a Hub source as it arrives, and store none of it", action="store_true")
    add("--resume", "carry on an interrupted run", action="store_true")
    add("--reproduce", "repeat a manifest's run and compare the files", mode, type=parse_path, metavar="MANIFEST")
    add("--verify", "check a folder or a Hub model against its manifest, and against --src", mode, metavar="COPY")
    add("--manifest", "the manifest for --verify (COPY/MANIFEST.json)", type=parse_path, metavar="FILE")
    add("--diff", "compare the files of two manifests", mode, nargs=2, type=parse_path, metavar=("A", "B"))
    add("--json", "also write the plan, the result or the verdict as JSON", type=parse_path, metavar="FILE")
    add("--quiet", "print only warnings, errors and what fails a check", action="store_true")
    parser.add_argument("--version", action="version", version=f"clef-fp8 {VERSION}")
    return parser


def as_flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def check_arguments(args: argparse.Namespace) -> None:
    given = {name for name, value in vars(args).items() if value}
    for command, ignored in IGNORED_FLAGS.items():
        if command in given and (flags := given.intersection(ignored)):
            raise ConversionError(f"{as_flag(min(flags))} does not go with {as_flag(command)}, which would ignore it.")
    from_manifest = given & {"diff", "verify", "reproduce"}
    if from_manifest and (options := given.intersection(OPTION_FLAGS)):
        raise ConversionError(f"{as_flag(min(options))} cannot be set here: the manifest decides the options.")
    if args.manifest and not args.verify:
        raise ConversionError("--manifest goes with --verify.")
    if args.expect and not (args.src or args.reproduce):
        raise ConversionError("--expect is about the source, so it needs --src.")
    if not from_manifest and not (args.src and (args.dst or args.dry_run or args.download_only)):
        raise ConversionError("Give --src and --dst, or one of --reproduce, --verify and --diff. See --help.")


def check_json_file(args: argparse.Namespace) -> None:
    used = [args.src, args.dst, args.expect, args.verify, args.manifest, args.reproduce, *(args.diff or ())]
    for path in filter(None, used):
        if args.json.resolve().is_relative_to(Path(path).resolve()):
            raise ConversionError(f"--json {args.json} would change {path}. Name a file elsewhere.")


# ──── cli/display.py ──── Results as text on standard output, and as JSON.
LISTED_DIFFERENCES = 10


def describe_group(heading: str, group: TensorGroup, *, with_names: bool) -> Iterator[str]:
    yield f"{heading} ({format_size(group.size)})"
    if with_names:
        families = Counter(map(with_wildcards, group.names))
        for family, count in sorted(families.items()):
            yield f"    {family}  ×{count:,}" if count > 1 else f"    {family}"


def describe_preview(preview: Preview, *, in_full: bool) -> Iterator[str]:
    claim = f", claimed to be {preview.source_claim}" if preview.source_claim else ""
    yield f"Source: {preview.source} ({preview.source_check}{claim})"
    yield from describe_group(preview.summary, preview.converted, with_names=in_full)
    for reason, group in preview.kept.items():
        surprising = reason.startswith((UNKNOWN, SHAPE_MISMATCH, FUSED_WITH_SKIPPED))
        with_names = surprising or (in_full and reason != NOT_A_MATRIX)
        yield from describe_group(f"{len(group.names):,} skipped: {reason}", group, with_names=with_names)
    names = f": {', '.join(preview.copied)}" if in_full and preview.copied else ""
    yield f"{len(preview.copied):,} files copied{names}"
    left = defaultdict(set)
    for name, reason in preview.left_behind.items():
        top, slash, _ = name.partition("/")
        is_whole_folder = not any(copied.startswith(top + slash) for copied in preview.copied)
        left[reason].add(top + slash if is_whole_folder else name)
    for reason in sorted(left.keys() - {HIDDEN}):
        yield f"Left behind: {some_of(sorted(left[reason]), 100 if in_full else 10)} ({reason})"
    if preview.download_bytes:
        yield f"Download: {format_size(preview.download_bytes)}"
    yield f"Output: {format_size(preview.output_bytes)} in {len(preview.output_files):,} files"
    yield from preview.notes
    for warning in (*preview.advice, *preview.known_limits):
        if in_full or warning not in preview.cautions:
            yield f"Warning: {warning}"
    if in_full:
        shortage = f", which is not enough: {preview.disk_shortage}" if preview.disk_shortage else ""
        yield f"Free disk: {format_size(preview.free_bytes)}{shortage}"
        yield "Dry run: only headers were read, and nothing was written."


def describe_copy(copy: Copy) -> Iterator[str]:
    mean, largest = copy.relative_error_mean, copy.relative_error_max
    yield f"Relative error: mean {mean:.4%}, maximum {largest:.4%} in {copy.worst_weight}"
    if is_causal_lm(copy.plan.source_config):
        yield "That is the weights' error. `compare-models ORIGINAL COPY` measures how far a model's answers move."
    yield from (f"Warning: {caution}" for caution in copy.plan.cautions)
    yield f"OK: {copy.summary}"


def describe_verdict(verdict: Verdict, *, in_full: bool) -> Iterator[str]:
    for name, status in verdict.files.items():
        how = f": {verdict.differences[name]}" if name in verdict.differences else ""
        if status != "same":
            yield f"{status.upper():8} {name}{how}"
        elif in_full:
            yield f"{status:8} {name}"
    tensors = [name for name in verdict.differences if name not in verdict.files]
    for name in tensors[:LISTED_DIFFERENCES]:
        yield f"DIFFERS  {name}: {verdict.differences[name]}"
    if verdict.differences:
        yield f"{len(verdict.differences):,} differences from what the source gives"
    for note in verdict.notes:
        yield f"note     {note}"
    yield f"{'OK' if verdict.ok else 'FAILED'}: {verdict.summary}"


def as_json(result: Preview | Copy | Verdict) -> Json:
    document = dataclasses.asdict(result)
    if isinstance(result, Copy):
        document["path"] = str(result.path)
    return {"ok": True} | document


def print_lines(*lines: str) -> None:
    """A reader that has left, as `head` does, changes neither the work nor the exit status."""
    try:
        for line in lines:
            print(printable(line), flush=True)
    except OSError as error:
        discard_rest(sys.stdout)
        if not isinstance(error, BrokenPipeError):
            raise OSError(error.errno, error.strerror, "standard output") from None


# ──── cli/run.py ──── Running a command: every failure is a sentence and an exit status, and 1 is never a crash.
INTERRUPTED = 130


def read_request(args: argparse.Namespace, program: Program) -> Request:
    options = {name: getattr(args, name) for name in OPTION_FLAGS if getattr(args, name) is not None}
    source = SourceRequest(args.src, args.expect, args.unverified, args.no_cache, program.clef_by_default)
    tuning = Tuning(args.threads or default_threads(), args.strip_rows)
    return Request(program, source, Options(**options), args.dst, args.resume, args.engine, tuning)


def announce_plan(args: argparse.Namespace, preview: Preview) -> None:
    if args.quiet:
        for warning in preview.known_limits:
            log.warning("%s", warning)
    else:
        print_lines(*describe_preview(preview, in_full=args.dry_run))


def report_copy(args: argparse.Namespace, copy: Copy) -> Json:
    if not args.quiet:
        print_lines(*describe_copy(copy))
    return as_json(copy) if args.json else {"ok": True}


def run_command(args: argparse.Namespace, request: Request) -> Json:
    """Run it and print its result. Returns what --json writes."""
    announce = partial(announce_plan, args)

    def report(verdict: Verdict) -> Json:
        if not (args.quiet and verdict.ok):
            print_lines(*describe_verdict(verdict, in_full=not args.quiet))
        return as_json(verdict)

    if args.diff:
        return report(diff_manifests(*args.diff))
    if args.verify:
        return report(verify_copy(request, args.verify, args.manifest))
    if args.reproduce and not (args.dry_run or args.download_only):
        return report(reproduce_run(request, args.reproduce, announce))
    if args.reproduce:
        request = repeating(request, read_manifest(args.reproduce))
    if args.dry_run:
        preview = preview_request(request)
        announce(preview)
        return as_json(preview) if args.json else {"ok": True}
    if args.download_only:
        folder = download_source(request)
        print_lines(str(folder))
        return {"ok": True, "path": str(folder)}
    return report_copy(args, make_or_prove(request, args.dst, announce)[0])


@contextlib.contextmanager
def as_a_command(*, quiet: bool) -> Iterator[None]:
    """Log to standard error, and take SIGTERM as Ctrl-C."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # for any name in any locale
    with contextlib.ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            stack.callback(signal.signal, signal.SIGTERM, signal.signal(signal.SIGTERM, signal.default_int_handler))
        console = Console()
        stack.callback(log.removeHandler, console)
        stack.callback(log.setLevel, log.level)
        stack.callback(setattr, log, "propagate", log.propagate)
        log.addHandler(console)
        log.setLevel(logging.WARNING if quiet else logging.INFO)
        log.propagate = False
        yield


def run_cli(args: argparse.Namespace, program: Program, run: Callable[..., Json] = run_command) -> int:
    json_file = None
    with as_a_command(quiet=args.quiet):
        try:
            with explaining_system_errors():
                if args.json:  # emptied first, so that no failure leaves an earlier run's OK in it
                    check_json_file(args)
                    json_file = args.json.open("w")
                check_arguments(args)
                outcome = run(args, read_request(args, program))
            status = 0 if outcome["ok"] else 1
        except KeyboardInterrupt:
            advice = " Run the same command with --resume to carry on." if args.dst else ""
            status, outcome = INTERRUPTED, {"ok": False, "error": f"Interrupted.{advice}"}
        except ConversionError as error:
            status, outcome = error.exit_status, {"ok": False, "error": str(error)}
        except Exception as error:
            if os.environ.get("CLEF_TRACEBACK"):
                raise
            cause = f"{type(error).__name__}: {error}"
            status, outcome = 2, {"ok": False, "error": f"Unforeseen {cause}. CLEF_TRACEBACK=1 shows where."}
        if "error" in outcome:
            log.error("%s", outcome["error"])
        if json_file:
            try:
                with json_file:
                    json_file.write(json.dumps(outcome | {"exit_status": status}, indent=2) + "\n")
            except OSError as error:
                log.error("%s: %s.", args.json, error.strerror)
                return 2
    return status


# ──── cli/quantize_fp8.py ──── The command quantize-fp8, which makes the recipe's copy and no other.
USAGE = """Make the block-FP8 copy of a BF16 checkpoint with llm-compressor's exact bytes, and prove the copy right.

    quantize_fp8.py --src Cloudflare/clef-flash --dst clef-flash-fp8
    quantize_fp8.py --reproduce MANIFEST.json [--src DIR] [--dst DIR]
    quantize_fp8.py --verify COPY [--manifest FILE] [--src DIR]
    quantize_fp8.py --diff A.json B.json

This is the recipe for Clef-Flash, in one file. convert-weights takes more models, makes the other schemes, and
proves copies that others made.

Exit status: 0 done or the same, 1 something differs, 2 the job could not be done.
"""
CONVERTER_FLAGS = """--scheme --strategy --format --scale-fmt --group-size --search-scales --include --keep-shards
    --part --merge --allow-faithful --sample --calibration --max-size --upgrade-to"""
QUANTIZE_FP8 = Program(decide_recipe, {QUANTIZER_SCRIPT: RECIPE_SCHEME}, BACKENDS, clef_by_default=True)


def main(argv: Sequence[str] | None = None) -> int:
    parser = make_parser(USAGE)
    parser.add_argument("--engine", choices=BACKENDS, help="stream (the default), or the original route")
    args, unknown = parser.parse_known_args(argv)
    for word in unknown:
        if word.partition("=")[0] in CONVERTER_FLAGS.split():
            parser.error(f"{word} is a flag of convert-weights (convert_weights.py), which makes the other schemes")
    if unknown:
        parser.error(f"unrecognized arguments: {' '.join(unknown)}")
    return run_cli(args, QUANTIZE_FP8)


if __name__ == "__main__":
    sys.exit(main())
