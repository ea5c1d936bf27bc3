#!/usr/bin/env python3
# /// script
# requires-python = ">=3.11"
# dependencies = [
#     "filelock>=3.12",
#     "huggingface-hub>=0.34",
#     "numba>=0.60",
#     "numpy>=1.26",
#     "pyyaml>=6.0.1",
#     "safetensors>=0.6",
#     "tqdm>=4.66",
#     "xxhash>=3.4",
# ]
# ///
# SPDX-License-Identifier: Apache-2.0
"""Verify a BF16 checkpoint, make its block-FP8 copy with llm-compressor's exact bytes, and prove the copy right.

    quantize_fp8.py --src Cloudflare/clef-flash --dst clef-flash-fp8
    quantize_fp8.py --reproduce MANIFEST.json [--src DIR] [--dst DIR]
    quantize_fp8.py --verify DIR [--manifest FILE] [--src DIR]
    quantize_fp8.py --diff A.json B.json

Exit status: 0 done or the same, 1 something differs, 2 the job could not be done.
"""

# The file follows the data:  source -> headers -> plan -> stream -> read back -> publish.

from __future__ import annotations

import argparse
import contextlib
import hashlib
import importlib
import importlib.metadata
import io
import json
import math
import os
import queue
import re
import shutil
import signal
import sys
import tempfile
import threading
import time
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import asdict, dataclass, field, fields, replace
from functools import cache, cached_property, partial
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, Protocol, TypeAlias, TypeVar, cast
from unittest import mock

import filelock
import numba
import numpy as np
import safetensors
import xxhash
import yaml
from numpy import float32 as f32, int32 as i32, uint32 as u32, uint64 as u64
from numpy.typing import NDArray
from tqdm import tqdm

__all__ = ["main"]

Array: TypeAlias = NDArray[Any]
Json: TypeAlias = dict[str, Any]

CONFIG, INDEX, LONE_SHARD = "config.json", "model.safetensors.index.json", "model.safetensors"
RECIPE, NOTICE, MANIFEST = "recipe.yaml", "QUANTIZATION.md", "MANIFEST.json"
MANIFEST_VERSION = 1


class ConversionError(Exception):
    """The job could not be done. The message names the cause and the way on."""

    exit_status = 2


class DamagedError(ConversionError):
    """A file's content makes no sense. Where its hash is known, a wrong hash is the better explanation."""


class MismatchError(ConversionError):
    """Bytes are not what they should be."""

    exit_status = 1


# ───────────────────────────────────────────── Kernels ─────────────────────────────────────────────
# Functions of one value, then loops over a strip of rows. They have no branches and stay within 32 bits so that LLVM
# vectorizes them, and they use only IEEE operations, with no fast-math, so that every CPU gives the same bits.

Function = TypeVar("Function", bound=Callable[..., Any])
E4M3_MAX = f32(448)


def scalar(function: Function) -> Function:
    return cast(Function, numba.njit(function, error_model="numpy", no_cpython_wrapper=True, no_cfunc_wrapper=True))


def loop(function: Function) -> Function:
    return cast(Function, numba.njit(function, error_model="numpy", nogil=True, no_cfunc_wrapper=True))


@scalar
def from_bf16(bits: Any) -> f32:
    return u32(u32(bits) << 16).view(f32)


@scalar
def from_e4m3(code: Any) -> f32:
    """The sign and the other seven bits go to their places in a float; the product corrects the exponent's bias."""
    return f32(u32((np.int8(code) << 20) & 0x87F00000).view(f32) * f32(2.0**120))


@scalar
def to_e4m3(value: f32) -> np.uint8:
    """Clamp to ±448 and round to nearest, ties to even."""
    bits: Any = f32(value).view(u32)
    magnitude = min(i32(bits & 0x7FFFFFFF), i32(0x43E00000))
    exponent: Any = max(i32(magnitude & 0x7F800000), i32(121 << 23))  # subnormals share the exponent of 2⁻⁶
    # Beside a number 2²⁰ times as large, only three mantissa bits survive: the addition does the rounding.
    steps: Any = f32(i32(magnitude).view(f32) + i32(exponent + (20 << 23)).view(f32)).view(u32)
    return np.uint8(u32(steps + (u32(exponent) >> 20) - (121 << 3)) | ((bits >> 24) & 0x80))


@scalar
def encode_recipe(weight: f32, scale: f32) -> np.uint8:
    """llm-compressor divides in BF16, and adds a zero point of 0, which turns −0 into +0."""
    # A quotient of two BF16 numbers is never a tie unless it is subnormal. There only the tie with zero reaches the
    # code, and it goes down, so rounding every tie down, which is cheaper, gives the same bytes as ties to even.
    bits: Any = f32(weight / scale).view(u32)
    return to_e4m3(u32((bits + 0x7FFF) & 0xFFFF0000).view(f32) + f32(0))


def narrow(values: Array) -> Array:
    """From F32 to BF16: to nearest, ties to even."""
    bits = values.view(u32)
    return np.asarray((bits + u32(0x7FFF) + ((bits >> u32(16)) & u32(1))) >> u32(16), np.uint16)


def widen(stored: Array) -> Array:
    """To F32. numpy has no BF16, so that is held as uint16."""
    return (stored.astype(u32) << u32(16)).view(f32) if stored.dtype == np.uint16 else stored.astype(f32)


def choose_recipe_scales(peaks: Array) -> Array:
    scales = narrow(peaks / E4M3_MAX)
    return np.where(scales == 0, narrow(np.array([2**-7], f32)), scales)


class Codec(NamedTuple):
    """One way of storing a weight as code × scale."""

    dtype: str
    scale_dtype: str
    choose_scales: Callable[[Array], Array]  # from each block's largest magnitude to its scale as stored
    encode: Callable[[f32, f32], Any]
    decode: Callable[[Any], f32]


RECIPE_CODEC = Codec("F8_E4M3", "BF16", choose_recipe_scales, encode_recipe, from_e4m3)


class Loops(NamedTuple):
    find_peaks: Callable[..., None]
    encode: Callable[..., None]
    measure: Callable[..., None]


@cache
def compile_loops(load: Callable[[Any], f32], encode: Callable[[f32, f32], Any], decode: Callable[[Any], f32]) -> Loops:
    """The three passes over a strip [rows, columns] that is cut into blocks of height × width.

    Columns count in u64: with a signed index numba allows for negative ones, and the loop is not vectorized.
    """

    def find_peaks(strip: Array, height: int, width: int, peaks: Array) -> None:
        # As integers, magnitudes order as they do as floats, with infinity and NaN above them all.
        for row in range(strip.shape[0]):
            for block in range(peaks.shape[1]):
                peak = peaks[row // height, block]
                for column in range(u64(block * width), u64(min(block * width + width, strip.shape[1]))):
                    peak = max(peak, i32(f32(load(strip[row, column])).view(i32) & 0x7FFFFFFF))
                peaks[row // height, block] = peak

    def encode_strip(strip: Array, height: int, width: int, scales: Array, codes: Array) -> None:
        for row in range(strip.shape[0]):
            for block in range(scales.shape[1]):
                scale = scales[row // height, block]
                for column in range(u64(block * width), u64(min(block * width + width, strip.shape[1]))):
                    codes[row, column] = encode(load(strip[row, column]), scale)

    def measure(strip: Array, height: int, width: int, scales: Array, codes: Array, unit: f32, sums: Array) -> None:
        # One sum a column needs no reordering to be vectorized, so the figures too are the same on every CPU.
        errors, norms = sums[0], sums[1]
        for row in range(strip.shape[0]):
            for block in range(scales.shape[1]):
                scale = scales[row // height, block] * unit
                for column in range(u64(block * width), u64(min(block * width + width, strip.shape[1]))):
                    original = load(strip[row, column]) * unit
                    error = decode(codes[row, column]) * scale - original
                    errors[column] += error * error
                    norms[column] += original * original

    return Loops(loop(find_peaks), loop(encode_strip), loop(measure))


# ────────────────────────────────────────────── Files ──────────────────────────────────────────────

# Bits a value, in the order of the safetensors library, which writes later dtypes first.
DTYPE_BITS = {
    "BOOL": 8, "F4": 4, "F6_E2M3": 6, "F6_E3M2": 6, "U8": 8, "I8": 8, "F8_E5M2": 8, "F8_E4M3": 8, "F8_E8M0": 8,
    "F8_E4M3FNUZ": 8, "F8_E5M2FNUZ": 8, "I16": 16, "U16": 16, "F16": 16, "BF16": 16, "I32": 32, "U32": 32, "F32": 32,
    "C64": 64, "F64": 64, "I64": 64, "U64": 64,
}  # fmt: skip
DTYPE_RANK = {dtype: rank for rank, dtype in enumerate(DTYPE_BITS)}
MAX_JSON_BYTES = 100_000_000  # as for a safetensors header
MAX_JSON_DEPTH = 64
CHUNK_BYTES = 2 << 20  # small enough to stay in the CPU's cache from reading to writing
FETCH_AGAIN = "Fetch it again: hf download ORG/NAME FILE --force-download --local-dir FOLDER"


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


def read_header(path: Path) -> list[Tensor]:
    """The tensors of a safetensors file, in file order. The library alone decides what is valid."""
    try:
        with safetensors.safe_open(path, framework="numpy") as file:
            views = ((name, file.get_slice(name)) for name in file.offset_keys())
            described = [(name, view.get_dtype(), tuple(view.get_shape())) for name, view in views]
    except safetensors.SafetensorError as error:
        cut_off = re.search("not fully covered|header too small|invalid header length", str(error))
        cause = "is cut off, or its header is wrong" if cut_off else "is not valid safetensors"
        raise DamagedError(f"{path} {cause} ({str(error)[:300]}). {FETCH_AGAIN}") from None
    tensors, offset = [], 8 + int.from_bytes(read_range(path, 0, 8).tobytes(), "little")
    shapes: dict[tuple[int, ...], tuple[int, ...]] = {}
    for name, dtype, shape in described:
        if dtype not in DTYPE_BITS:
            raise ConversionError(f"{name} in {path} has the dtype {dtype}, which this version does not know.")
        # With 100,000 tensors, sharing these saves megabytes.
        tensors.append(Tensor(name, sys.intern(dtype), shapes.setdefault(shape, shape), path.name, offset))
        offset += tensors[-1].size  # a valid file has no gaps
    return tensors


def lay_out_shard(file: str, tensors: Iterable[Tensor]) -> tuple[bytes, list[Tensor]]:
    """The header that the safetensors library would write, and each tensor's place behind it."""
    ordered = sorted(tensors, key=lambda tensor: (-DTYPE_RANK[tensor.dtype], tensor.name))
    entries: Json = {"__metadata__": {"format": "pt"}}
    end = 0
    for tensor in ordered:
        start, end = end, end + tensor.size
        entries[tensor.name] = {"dtype": tensor.dtype, "shape": tensor.shape, "data_offsets": (start, end)}
    text = json.dumps(entries, separators=(",", ":"), ensure_ascii=False).encode()
    text += b" " * (-len(text) % 8)
    header = len(text).to_bytes(8, "little") + text
    return header, [Tensor(*t[:3], file, len(header) + entries[t.name]["data_offsets"][0]) for t in ordered]


def read_json(path: Path) -> Json:
    """A JSON object, however an editor or a shell saved it."""

    def without_conflicts(pairs: list[tuple[str, Any]]) -> Json:
        result = dict(pairs)
        if len(result) < len(pairs) and (twice := [key for key, value in pairs if result[key] != value]):
            raise ValueError(f"the key {twice[0]!r} has two values")
        return result

    size = path.stat().st_size or MAX_JSON_BYTES  # a pipe has no size
    with path.open("rb") as file:
        data = file.read(size + 1) if size <= MAX_JSON_BYTES else b""
    if max(size, len(data)) > MAX_JSON_BYTES:
        raise DamagedError(f"{path} is larger than the limit for a JSON file, {format_size(MAX_JSON_BYTES)}.")
    too_deep = DamagedError(f"{path} is nested deeper than the limit, {MAX_JSON_DEPTH} levels.")
    try:
        document = json.loads(data, object_pairs_hook=without_conflicts)
    except UnicodeDecodeError as error:
        raise DamagedError(f"{path} is not UTF-8 or UTF-16 text (byte {error.start}). Save it as UTF-8.") from None
    except ValueError as error:
        raise DamagedError(f"{path} is not valid JSON: {error}.") from None
    except RecursionError:
        raise too_deep from None
    if not isinstance(document, dict):
        raise DamagedError(f"{path} must hold a JSON object.")
    level: list[Any] = [document]
    for _ in range(MAX_JSON_DEPTH):
        children = (item.values() if isinstance(item, dict) else item for item in level)
        level = [child for values in children for child in values if isinstance(child, dict | list)]
    if level:
        raise too_deep
    return document


def encode_json(document: Json, *, sort_keys: bool = False) -> bytes:
    return (json.dumps(document, indent=2, sort_keys=sort_keys) + "\n").encode()


def require_plain_names(names: Iterable[Any], listed_in: object) -> None:
    """An index or a manifest may only name files of its own folder."""
    for name in names:
        if not (
            isinstance(name, str) and re.fullmatch(r"[^./\\\0-\x1f\ud800-\udfff][^/\\\0-\x1f\ud800-\udfff]*", name)
        ):
            raise DamagedError(f"{listed_in} names {name!r:.200}, which is not a plain file name inside the folder.")


thread_buffers = threading.local()


def scratch(purpose: str, size: int) -> Array:
    """Bytes that this thread uses again and again; fresh memory for each strip would cost more than the kernels."""
    buffer: Array | None = getattr(thread_buffers, purpose, None)
    if buffer is None or buffer.size < size:
        buffer = np.empty(size, np.uint8)
        setattr(thread_buffers, purpose, buffer)
    return buffer[:size]


def read_exactly(file: io.FileIO, size: int, purpose: str = "read") -> Array:
    buffer, filled = scratch(purpose, size), 0
    while filled < size:
        count = file.readinto(buffer[filled:].data)
        if not count:
            raise ConversionError(f"{file.name} became shorter while it was being read.")
        filled += count
    return buffer


def read_range(path: Path, offset: int, size: int, purpose: str = "aside") -> Array:
    with path.open("rb", buffering=0) as file:
        file.seek(offset)
        return read_exactly(file, size, purpose)


def release_cache(file: io.FileIO, size: int) -> None:
    """Let the system forget the bytes just read. The range reaches back, as it only frees whole runs of pages."""
    if hasattr(os, "posix_fadvise"):
        start = max(0, file.tell() - size - 2 * CHUNK_BYTES)
        os.posix_fadvise(file.fileno(), start, file.tell() - start, os.POSIX_FADV_DONTNEED)


def write_range(path: Path, offset: int, data: Array) -> None:
    descriptor = os.open(path, os.O_WRONLY)
    try:
        while data.size:
            count = os.pwrite(descriptor, data.data, offset)
            data, offset = data[count:], offset + count
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from None
    finally:
        os.close(descriptor)


def chunks(size: int, limit: int = CHUNK_BYTES) -> Iterator[tuple[int, int]]:
    """The start and length of each part, when `size` is cut into parts of at most `limit`."""
    return ((start, min(limit, size - start)) for start in range(0, size, limit))


def format_size(size: float) -> str:
    return tqdm.format_sizeof(size, "B") if size >= 1000 else f"{size:.0f}B"


def some_of(items: Sequence[str], limit: int = 5) -> str:
    return ", ".join(items[:limit]) + (f" and {len(items) - limit:,} more" if len(items) > limit else "")


def tell(message: str) -> None:
    tqdm.write(message, file=sys.stderr)


# ───────────────────────────────────────────── Threads ─────────────────────────────────────────────

Task: TypeAlias = Callable[[], object]
# A stream walks one file. Its body does what must be done in order (read, hash), and yields the rest as tasks.
Stream: TypeAlias = Generator[Task, None, None]


def no_task() -> None:
    pass


def run_streams(streams: Sequence[Stream], threads: int) -> None:
    """Each thread advances a stream, hands it back, and runs the task itself, while the strip is still in its cache."""
    ready: queue.SimpleQueue[Stream | None] = queue.SimpleQueue()
    outcomes: queue.SimpleQueue[BaseException | None] = queue.SimpleQueue()
    stop = threading.Event()

    def work() -> None:
        try:
            while (stream := ready.get()) is not None and not stop.is_set():
                if task := next(stream, None):
                    ready.put(stream)
                    task()
                else:
                    outcomes.put(None)
        except BaseException as error:
            outcomes.put(error)

    workers = [threading.Thread(target=work, daemon=True) for _ in range(threads)]
    # One stream more than there are threads, so that the last files end together rather than on one core.
    window = threads + (threads > 1)
    waiting = deque(streams[window:])
    patience = None
    try:
        for stream in streams[:window]:
            ready.put(stream)
        for worker in workers:
            worker.start()
        for _ in streams:
            if error := outcomes.get():
                raise error
            if waiting:
                ready.put(waiting.popleft())
    except KeyboardInterrupt:
        patience = 0.3 / threads  # enough for a strip; a thread that is compiling the kernels is not waited for
        raise
    finally:
        stop.set()
        for _ in workers:
            ready.put(None)
        for worker in workers:
            if worker.is_alive():
                worker.join(patience)
    # A stream can end before its last task does.
    if not outcomes.empty() and (error := outcomes.get()):
        raise error


@contextlib.contextmanager
def progress(label: str, total: int) -> Iterator[Callable[[int], None]]:
    """A bar on a terminal; a line every ten seconds in a log."""
    lock, started = threading.Lock(), time.monotonic()
    done, last_line = 0, started
    with tqdm(desc=label, total=total, unit="B", unit_scale=True, leave=False, delay=0.5, disable=None) as bar:

        def advance(size: int) -> None:
            nonlocal done, last_line
            with lock:
                done += size
                bar.update(size)
                if bar.disable and (now := time.monotonic()) - last_line >= 10:
                    last_line = now
                    tell(tqdm.format_meter(done, total, now - started, 0, label, unit="B", unit_scale=True))

        yield advance


# ────────────────────────────────────────────── Source ─────────────────────────────────────────────


class Pin(NamedTuple):
    size: int | None
    digest: str  # SHA-256, or the git blob hash that the Hub publishes for a small file


CLEF_FLASH = "Cloudflare/clef-flash@41318bf2106d135c7a92da745fec4b255279b4de"
CLEF_FLASH_FP8_WEIGHTS = 200
CLEF_FLASH_PINS = {
    "model-00001-of-00004.safetensors":
        Pin(4942706120, "8b45a8e968141cdcc58fb71c9adfc258e2c77b5f062bc636c1fd5bc5d916b565"),
    "model-00002-of-00004.safetensors":
        Pin(4987757928, "7590856c713eed844a2dcf48e6c43c4de165b788bc3f80e328311183cdbc7db8"),
    "model-00003-of-00004.safetensors":
        Pin(4954810240, "e6eac2467952c33361ed7dcb3c7959d1086bbe57201cd3749c3d769fdc17fe63"),
    "model-00004-of-00004.safetensors":
        Pin(3934446832, "9fcecc6556b39171238373a465f409794b7f821fb4cd1e6459e3a9c0fe317af7"),
    "joint_head.safetensors": Pin(243538016, "19cdcec8c81dc9212be320fff47462ab342fbc1278be4368fb3da71241cf5ba0"),
    "tokenizer.json": Pin(19989325, "06b9509352d2af50381ab2247e083b80d32d5c0aba91c272ca9ff729b6a0e523"),
    "joint_schema_model.py": Pin(23263, "6a3ac5fc030a3f33f7fa860a1271886b64a6606d"),
    "joint_head_config.json": Pin(119, "52467b6c7f7d1a7e628b518eb7a6cd7e9bdb9a57"),
    "config.json": Pin(2832, "aff766f2ab6e0e48b6aa297265689b981bdd2042"),
    "model.safetensors.index.json": Pin(69253, "778b7bbb7ebec3f1e100b1059b1c6d54bd00e3c1"),
    "processor_config.json": Pin(1191, "33818c7f9e991ad735fd240209f4fa73e6c28c50"),
    "tokenizer_config.json": Pin(1075, "0f19934ef65115549ff9629ff2c83d15e40e32d8"),
}  # fmt: skip
# Copied when present. These hashes are those of revision 17f0b0ad, so a difference is only a warning.
CLEF_FLASH_EXTRAS = {
    "LICENSE": Pin(None, "f938136e3adacfd92be087f6e113b5d6d97f678f"),
    "chat_template.jinja": Pin(None, "a585dec894e63da457d9440ec6aa7caa16d20860"),
    "generation_config.json": Pin(None, "54056568766c020050fab57761fea673becbc131"),
}

HUB_NAME = re.compile(r"(\w[\w.-]*/\w[\w.-]*)(?:@(\w[\w./-]*))?", re.ASCII)
LEFT_BEHIND = re.compile(
    r"""\..* | README\.md | MANIFEST\.json | QUANTIZATION\.md | recipe\.yaml
    | (hf_quant|quantize|quantization)_config\.json
    | (?!training_args).*\.(bin|ckpt|ggml|gguf|h5|keras|msgpack|onnx|onnx_data|ot|pt|pth|tflite)(\.index\.json)?""",
    re.VERBOSE | re.DOTALL,
)
QUICK_HASH_BYTES = 200_000_000  # what can be hashed well within a second


@dataclass(frozen=True)
class Origin:
    """What a source claims to be, and the hashes that hold it to the claim."""

    check: str  # "pinned", "hub", "manifest" or "unverified"
    name: str | None = None
    pins: Mapping[str, Pin] = field(default_factory=dict)

    @property
    def is_clef_flash(self) -> bool:
        """By content, since several revisions hold the same files."""
        large = {name: pin for name, pin in CLEF_FLASH_PINS.items() if len(pin.digest) == 64}
        return all(self.pins.get(name) == pin for name, pin in large.items())


UNVERIFIED = Origin("unverified")


class Stamp(NamedTuple):
    size: int
    modified: int
    status_changed: int  # moves even when a writer puts the modification time back


@dataclass(frozen=True)
class Source:
    folder: Path
    origin: Origin
    stamps: Mapping[str, Stamp]  # every file that is read, as it was before the first read
    config: Json
    tensors: Mapping[str, Tensor]
    copied: tuple[str, ...]


class Hashes(NamedTuple):
    sha256: str
    git_blob: str | None


class Hasher:
    def __init__(self, size: int, pin: Pin | None) -> None:
        self.sha256 = hashlib.sha256()
        wants_blob = pin is not None and len(pin.digest) == 40
        self.git_blob = hashlib.sha1(b"blob %d\0" % size, usedforsecurity=False) if wants_blob else None

    def update(self, data: Array) -> None:
        self.sha256.update(data.data)
        if self.git_blob:
            self.git_blob.update(data.data)

    def finish(self) -> Hashes:
        return Hashes(self.sha256.hexdigest(), self.git_blob.hexdigest() if self.git_blob else None)


def hash_files(folder: Path, names: Iterable[str], pins: Mapping[str, Pin], threads: int = 1) -> dict[str, Hashes]:
    sizes = {name: (folder / name).stat().st_size for name in names}
    hashes: dict[str, Hashes] = {}

    def stream(name: str) -> Stream:
        hasher = Hasher(sizes[name], pins.get(name))
        with (folder / name).open("rb", buffering=0) as file:
            for _, size in chunks(sizes[name]):
                hasher.update(read_exactly(file, size))
                yield partial(advance, size)
        hashes[name] = hasher.finish()

    with progress("Hashing", sum(sizes.values())) as advance:
        run_streams([stream(name) for name in sizes], threads)
    return hashes


def changed_files(hashes: Mapping[str, Hashes], pins: Mapping[str, Pin]) -> dict[str, str]:
    wrong = [name for name in hashes if name in pins and pins[name].digest not in hashes[name]]
    return {name: f"changed (its hash is not {pins[name].digest})" for name in wrong}


def refuse_source(folder: Path | str, origin: Origin, problems: Mapping[str, str]) -> None:
    if problems:
        lines = "".join(f"\n  {name}: {problem}" for name, problem in sorted(problems.items()))
        raise MismatchError(
            f"{folder} is not {origin.name or 'the source that the manifest describes'}:{lines}\n{FETCH_AGAIN}\n"
            "For another model, pass --expect ORG/NAME@REVISION or --expect MANIFEST.json; "
            "--unverified accepts any folder."
        )


def verify_hashes(folder: Path, origin: Origin, threads: int) -> None:
    refuse_source(folder, origin, changed_files(hash_files(folder, origin.pins, origin.pins, threads), origin.pins))


def stamp_file(path: Path) -> Stamp:
    status = path.stat()
    return Stamp(status.st_size, status.st_mtime_ns, status.st_ctime_ns)


def diagnose_file(path: Path, pin: Pin | None) -> str | None:
    """What is wrong with a file, as far as its name and size can tell."""
    if not path.is_file():
        return "not a regular file" if path.exists() else "missing"
    size = path.stat().st_size
    if size < 1024 and path.read_bytes().startswith(b"version https://git-lfs"):
        return "a git-lfs pointer, not the file; run `git lfs install && git lfs pull` in the folder"
    if pin and pin.size is not None and size != pin.size:
        return f"{'cut off or changed' if size < pin.size else 'changed'} ({size:,} bytes, not {pin.size:,})"
    return None


def list_inputs(folder: Path, origin: Origin) -> list[str]:
    """The files to read. All that can be found wrong with them in a moment is refused here."""
    present = {path.name for path in folder.iterdir() if not (path.is_dir() or LEFT_BEHIND.fullmatch(path.name))}
    extras = sorted(present & CLEF_FLASH_EXTRAS.keys()) if origin.check == "pinned" else []
    names = sorted([*origin.pins, *extras] if origin.pins else present)
    require_plain_names(names, folder)
    problems = {name: problem for name in names if (problem := diagnose_file(folder / name, origin.pins.get(name)))}
    if problems and not origin.pins:
        raise ConversionError(f"In {folder}:" + "".join(f"\n  {name}: {why}" for name, why in problems.items()))

    # The plan is made from these two, so they are checked before it is. A refusal lists all that is quick to find.
    sizes = {name: (folder / name).stat().st_size for name in origin.pins if name not in problems}
    problems |= changed_files(hash_files(folder, sizes.keys() & {CONFIG, INDEX}, origin.pins), origin.pins)
    if problems:
        quick = [name for name, size in sizes.items() if size <= QUICK_HASH_BYTES / len(sizes)]
        problems |= changed_files(hash_files(folder, quick, origin.pins), origin.pins)
        refuse_source(folder, origin, problems)

    for name in changed_files(hash_files(folder, extras, CLEF_FLASH_EXTRAS), CLEF_FLASH_EXTRAS):
        tell(f"warning: {name} is not the version that we know; it is copied as it is.")
    if unlisted := sorted(present.difference(names)):
        tell(f"warning: not copied, as no hash vouches for them: {some_of(unlisted)}")
    return names


def read_tensors(folder: Path, names: Sequence[str]) -> tuple[set[str], dict[str, Tensor]]:
    """The shards among `names`, and their tensors."""
    weight_map: Any = read_json(folder / INDEX).get("weight_map") if INDEX in names else {}
    if not isinstance(weight_map, dict) or (INDEX in names and not weight_map):
        raise DamagedError(f"{folder / INDEX} has no weight_map from tensor names to files.")
    if not all(isinstance(shard, str) for shard in weight_map.values()):
        raise DamagedError(f"{folder / INDEX} maps a tensor to something that is not a file name.")
    shards = set(weight_map.values()) or {LONE_SHARD}
    require_plain_names(shards, folder / INDEX)
    if missing := sorted(shards.difference(names)):
        if not weight_map:
            raise ConversionError(f"{folder} has neither {LONE_SHARD} nor {INDEX}. Only safetensors weights are read.")
        raise ConversionError(f"{folder} lacks {some_of(missing)}, which its index names. {FETCH_AGAIN}")
    tensors: dict[str, Tensor] = {}
    for shard in sorted(shards):
        for tensor in read_header(folder / shard):
            if (first := tensors.setdefault(tensor.name, tensor)) is not tensor:
                raise DamagedError(f"{tensor.name} is in both {first.file} and {shard} of {folder}.")
    if missing := [name for name in weight_map if name not in tensors]:
        raise DamagedError(f"{folder / INDEX} names {some_of(missing)}, which no shard holds.")
    return shards, tensors


def open_source(folder: Path, origin: Origin, threads: int) -> Source:
    names = list_inputs(folder, origin)
    if CONFIG not in names:
        raise ConversionError(f"{folder} has no {CONFIG}, so it is not a model's folder.")
    stamps = {name: stamp_file(folder / name) for name in names}
    with blaming_hashes(folder, origin, threads):
        config = read_json(folder / CONFIG)
        shards, tensors = read_tensors(folder, names)
    copied = tuple(name for name in names if name not in {CONFIG, INDEX} and name not in shards)
    return Source(folder, origin, stamps, config, tensors, copied)


@contextlib.contextmanager
def blaming_hashes(folder: Path, origin: Origin, threads: int) -> Iterator[None]:
    """A flipped byte may first show as a broken header or a NaN. Report it as the changed file that it is."""
    try:
        yield
    except DamagedError:
        verify_hashes(folder, origin, threads)
        raise


# ─────────────────────────────────────────────── Hub ───────────────────────────────────────────────


@contextlib.contextmanager
def asking_hub(name: str) -> Iterator[Any]:
    import huggingface_hub  # slow to import, and a folder does not need it

    try:
        yield huggingface_hub.HfApi()
    except ConversionError:
        raise
    except Exception as error:  # the client raises its HTTP library's errors, and which library depends on its version
        cause = " ".join(str(error).split())[:300] or type(error).__name__
        raise ConversionError(
            f"{name} is not here as a folder or file, and the Hugging Face Hub did not supply it ({cause}). "
            "Check the name and the network; a private or gated model needs `hf auth login`."
        ) from None


def names_pinned_release(name: str) -> bool:
    return name.lower() in {CLEF_FLASH.lower(), CLEF_FLASH.partition("@")[0].lower()}


def list_hub_files(name: str) -> Origin:
    """The files that a conversion needs of `org/name[@revision]`, with the hashes that the Hub publishes."""
    repo, _, revision = (CLEF_FLASH if names_pinned_release(name) else name).partition("@")
    with asking_hub(name) as hub:
        if not re.fullmatch("[0-9a-f]{40}", revision):
            revision = hub.model_info(repo, revision=revision or None).sha
        pins = {
            entry.path: Pin(entry.size, entry.lfs.sha256 if entry.lfs else entry.blob_id)
            for entry in hub.list_repo_tree(repo, revision=revision)
            if hasattr(entry, "blob_id") and not LEFT_BEHIND.fullmatch(entry.path)
        }
    if CONFIG not in pins or not pins.keys() & {INDEX, LONE_SHARD}:
        raise ConversionError(f"{name} has no {CONFIG} or no safetensors weights at its top level.")
    require_plain_names(pins, name)
    origin = Origin("hub", f"{repo}@{revision}", pins)
    if origin.is_clef_flash or origin.name == CLEF_FLASH:
        return replace(origin, pins={name: pins[name] for name in CLEF_FLASH_EXTRAS if name in pins} | CLEF_FLASH_PINS)
    return origin


def download(origin: Origin, names: Iterable[str]) -> Path:
    """Fetch files into the Hub cache, and return the snapshot's folder."""
    repo, _, revision = str(origin.name).partition("@")
    with asking_hub(repo) as hub:
        from huggingface_hub import constants, try_to_load_from_cache

        absent = [name for name in names if not isinstance(try_to_load_from_cache(repo, name, revision=revision), str)]
        require_disk(Path(constants.HF_HUB_CACHE), sum(origin.pins[name].size or 0 for name in absent), "HF_HUB_CACHE")
        for name in absent:
            tell(f"Downloading {name} ({format_size(origin.pins[name].size or 0)})")
            hub.hf_hub_download(repo, name, revision=revision)
        return Path(hub.hf_hub_download(repo, CONFIG, revision=revision)).parent


def download_headers(origin: Origin, folder: Path) -> None:
    """Give a dry run all that it reads: the config, the index, and sparse files that hold only their headers."""
    repo, _, revision = str(origin.name).partition("@")
    snapshot = download(origin, origin.pins.keys() & {CONFIG, INDEX})
    with asking_hub(repo) as hub:
        for name, pin in origin.pins.items():
            if (snapshot / name).is_file():
                (folder / name).symlink_to(snapshot / name)
                continue
            header, size = b"", pin.size or 0
            if name.endswith(".safetensors"):
                found = hub.parse_safetensors_file_metadata(repo, name, revision=revision).tensors
                tensors = [Tensor(key, info.dtype, tuple(info.shape)) for key, info in found.items()]
                header = lay_out_shard(name, tensors)[0]
                size = len(header) + sum(tensor.size for tensor in tensors)
            (folder / name).write_bytes(header)
            os.truncate(folder / name, size)


# ─────────────────────────────────────────────── Jobs ──────────────────────────────────────────────

STRIP_VALUES = 1 << 20
MAX_STRIP_VALUES = 1 << 22  # a row of blocks beyond this is read twice rather than held
STORAGE = {"F8_E4M3": np.uint8, "I8": np.int8, "BF16": np.uint16, "F16": np.uint16, "F32": f32}


class Part(NamedTuple):
    """Some bytes of an output tensor."""

    tensor: Tensor
    start: int
    data: Array


class Converted(NamedTuple):
    parts: list[Part]
    squared_error: float = 0.0
    squared_norm: float = 0.0


class Step(NamedTuple):
    """How many bytes of the source tensor come next, and what to make of them."""

    size: int
    convert: Callable[[Array], Converted]


class Kernel(Protocol):
    def steps(self, job: Job, folder: Path, strip_rows: int | None) -> Iterator[Step]: ...


class Job(NamedTuple):
    source: Tensor  # read in file order, and hashed on the way
    outputs: tuple[Tensor, ...]
    kernel: Kernel | None = None  # without one, the bytes are kept
    side_inputs: tuple[Tensor, ...] = ()  # small tensors that the kernel reads for itself, wherever they are


def keep(tensor: Tensor) -> Job:
    return Job(tensor, (tensor,))


def steps_of(job: Job, folder: Path, strip_rows: int | None) -> Iterator[Step]:
    def keep_bytes(start: int, data: Array) -> Converted:
        return Converted([Part(job.outputs[0], start, data)])

    if job.kernel:
        return job.kernel.steps(job, folder, strip_rows)
    return (Step(size, partial(keep_bytes, start)) for start, size in chunks(job.source.size))


def count_blocks(shape: Sequence[int], block: Sequence[int]) -> tuple[int, int]:
    return -(-shape[0] // block[0]), -(-shape[1] // block[1])


@dataclass(frozen=True)
class Quantizer:
    """The kernel that encodes a matrix with one scale a block. A block may be a row, or the whole matrix."""

    codec: Codec
    block: tuple[int, int]
    load: Callable[[Any], f32] = from_bf16  # reads one of `values`

    def values(self, job: Job, folder: Path, first_row: int, data: Array) -> Array:
        """The rows that `data` holds."""
        return data.view(STORAGE[job.source.dtype]).reshape(-1, job.source.shape[1])

    def steps(self, job: Job, folder: Path, strip_rows: int | None) -> Iterator[Step]:
        source = job.source
        rows, columns = source.shape
        row_bytes, height = source.size // rows, min(self.block[0], rows)
        strip_rows = max(1, min(strip_rows or STRIP_VALUES // columns, MAX_STRIP_VALUES // columns))
        if height * columns <= MAX_STRIP_VALUES:
            for first, count in chunks(rows, max(height, strip_rows - strip_rows % height)):
                yield Step(count * row_bytes, partial(self.convert, job, folder, first, None))
            return
        for top, band_rows in chunks(rows, height):
            strips = [(top + first, count) for first, count in chunks(band_rows, strip_rows)]
            peaks = np.zeros(count_blocks((1, columns), self.block), f32)
            for first, count in strips:
                data = read_range(folder / source.file, source.offset + first * row_bytes, count * row_bytes, "read")
                peaks = np.maximum(peaks, self.find_peaks(job, self.values(job, folder, first, data)))
                yield Step(0, lambda _: Converted([]))  # a long first pass must not hold up Ctrl-C
            for first, count in strips:
                yield Step(count * row_bytes, partial(self.convert, job, folder, first, peaks))

    def loops(self) -> Loops:
        with compiling:
            return compile_loops(self.load, self.codec.encode, self.codec.decode)

    def find_peaks(self, job: Job, strip: Array) -> Array:
        peaks = np.zeros(count_blocks(strip.shape, self.block), i32)
        self.loops().find_peaks(strip, *self.block, peaks)
        if peaks.max() >= 0x7F800000:
            raise DamagedError(f"{job.source.name} in {job.source.file} holds NaN or infinity; the source is broken.")
        return peaks.view(f32)

    def convert(self, job: Job, folder: Path, first_row: int, peaks: Array | None, data: Array) -> Converted:
        strip = self.values(job, folder, first_row, data)
        loops, storage = self.loops(), np.dtype(STORAGE[self.codec.dtype])
        peaks = self.find_peaks(job, strip) if peaks is None else peaks
        stored_scales = self.codec.choose_scales(peaks)
        scales = widen(stored_scales)
        codes = scratch("codes", strip.size * storage.itemsize).view(storage).reshape(strip.shape)
        loops.encode(strip, *self.block, scales, codes)
        parts = [Part(job.outputs[0], first_row * codes.strides[0], codes)]
        block_row, row_in_block = divmod(first_row, self.block[0])
        if row_in_block == 0:
            parts += [Part(tensor, block_row * stored_scales[0].nbytes, stored_scales) for tensor in job.outputs[1:]]

        # In units of the strip's largest value, squares neither overflow nor vanish.
        unit = 2.0 ** -min(max(math.frexp(peaks.max())[1], -126), 126)
        sums = np.zeros((2, strip.shape[1]), f32)
        loops.measure(strip, *self.block, scales, codes, f32(unit), sums)
        squared_error, squared_norm = sums.sum(axis=1, dtype=np.float64) / unit**2
        return Converted(parts, float(squared_error), float(squared_norm))


compiling = threading.Lock()  # or two threads would each compile the same loops


# ──────────────────────────────────────────── Selection ────────────────────────────────────────────

DEFAULT_IGNORE = ("lm_head", "re:.*visual.*", "re:.*linear_attn.in_proj_a$", "re:.*linear_attn.in_proj_b$")
# Engines run each of these as one matrix, so a group is quantized whole or not at all.
FUSED_GROUPS = (
    ("q_proj", "k_proj", "v_proj"), ("gate_proj", "up_proj"), ("in_proj_qkv", "in_proj_z"), ("w1", "w3"),
    ("q_a_proj", "kv_a_proj_with_mqa"), ("query", "key", "value"), ("wq", "wk", "wv"), ("q_lin", "k_lin", "v_lin"),
)  # fmt: skip
GROUP_OF = {member: "/".join(group) for group in FUSED_GROUPS for member in group}
PROJECTIONS = frozenset(
    {"q_proj", "k_proj", "v_proj", "o_proj", "qkv_proj", "gate_proj", "up_proj", "down_proj", "gate_up_proj"}
    | {"in_proj_qkv", "in_proj_z", "in_proj_qkvz", "out_proj", "w1", "w2", "w3"}
    | {"q_a_proj", "q_b_proj", "kv_a_proj_with_mqa", "kv_b_proj"}
)
EMBEDDING = re.compile(r"(^|\.)(embed_(tokens|positions)\w*|pos_embed|wte|wpe|shared|\w*embeddings?)$")
# Modules that stay as they are whatever their last name, each with the reason that is reported.
ALWAYS_KEPT = re.compile(
    r"""(?P<output_head> (^|\.)lm_head($|\.) )
    | (?P<vision_or_audio_tower> visual | (^|[._])(vision|audio|image|video|speech)[._]
        | (?<!vocab_)projector | connector\. )
    | (?P<narrow_projection> \.in_proj_(a|b|ba)$ )
    | (?P<router> (^|\.)(router|gate|shared_expert_gate)($|\.) )
    | (?P<speculative_decoding_layer> (^|\.)mtp\. )""",
    re.VERBOSE,
)
NOT_A_MATRIX, IS_EMBEDDING, IGNORED, UNKNOWN = "not a matrix", "embedding", "--ignore", "not a known projection"
# The order in which transformers declares modules, which is the order of llm-compressor's ignore list.
MODULE_ORDER = (
    "model visual blocks attn qkv proj language_model layers linear_attn norm out_proj in_proj_qkv in_proj_z in_proj_b "
    "in_proj_a self_attn q_proj k_proj v_proj o_proj mlp gate_proj up_proj down_proj merger"
)
MODULE_RANK = {name: rank for rank, name in enumerate(MODULE_ORDER.split())}


def leaf(module: str) -> str:
    return module.rpartition(".")[2]


def fused_group(module: str) -> str:
    """A name that the modules of one fused layer share. The experts of a layer are fused too."""
    layer, found, _ = module.partition(".experts.")
    if found:
        return f"{layer}.experts"
    parent, _, name = module.rpartition(".")
    return f"{parent}.{GROUP_OF[name]}" if name in GROUP_OF else module


def is_stacked_experts(tensor: Tensor) -> bool:
    return len(tensor.shape) == 3 and re.search("expert|moe", tensor.name) is not None and "conv" not in tensor.name


def find_ignored(modules: Iterable[str], patterns: Sequence[str]) -> set[str]:
    """As in llm-compressor, a pattern is a module's whole name, or `re:` and an expression that matches its start."""
    modules, ignored = {*modules, "lm_head"}, set()
    for pattern in patterns:
        matches = set(filter(re.compile(pattern[3:]).match, modules)) if pattern[:3] == "re:" else modules & {pattern}
        if not matches and pattern not in DEFAULT_IGNORE:
            raise ConversionError(
                f"--ignore {pattern!r} matches no module. Give a tensor's whole name without `.weight`, "
                r"or a regular expression such as 're:.*layers\.0\.'."
            )
        ignored |= matches
    return ignored


def select_weights(
    tensors: Sequence[Tensor], ignored: set[str], why_not: Callable[[Tensor], str | None]
) -> dict[str, str]:
    """The reason for each tensor that is kept; the others are to be quantized. `why_not` judges the candidates."""
    kept, kept_groups = {}, set()
    for tensor in tensors:
        module = tensor.module
        if module in ignored:
            reason: str | None = IGNORED
        elif len(tensor.shape) != 2 or 0 in tensor.shape:
            reason = NOT_A_MATRIX
        elif EMBEDDING.search(module):
            reason = IS_EMBEDDING
        elif match := ALWAYS_KEPT.search(module):
            reason = str(match.lastgroup).replace("_", " ")
        else:
            reason = why_not(tensor) if module != tensor.name else UNKNOWN
        if reason:
            kept[tensor.name] = reason
            if len(tensor.shape) == 2 and module != tensor.name:
                kept_groups.add(fused_group(module))
    fused = (tensor for tensor in tensors if tensor.name not in kept and fused_group(tensor.module) in kept_groups)
    return kept | {tensor.name: "fused with a kept weight" for tensor in fused}


def misfit_reason(block: Sequence[int]) -> str:
    return f"does not fit {block[0]}×{block[1]} blocks"


def require_something_to_quantize(tensors: Sequence[Tensor], kept: Mapping[str, str], block: Sequence[int]) -> None:
    if len(kept) < len(tensors):
        return
    if misfits := [tensor for tensor in tensors if kept[tensor.name] == misfit_reason(block)]:
        side = math.gcd(128, *(length for tensor in misfits for length in tensor.shape))
        raise ConversionError(
            f"No weight fits {block[0]}×{block[1]} blocks ({misfits[0].name} is {list(misfits[0].shape)}). "
            f"--block-size {side} {side} would fit."
        )
    counts = ", ".join(f"{reason}: {count}" for reason, count in Counter(kept.values()).most_common())
    raise ConversionError(f"Nothing would be quantized: every tensor is kept ({counts or 'there is none'}).")


def list_kept_linears(tensors: Iterable[Tensor], kept: Mapping[str, str]) -> set[str]:
    """Engines take every Linear that is not listed as quantized, so what may be one is listed, and a tied head too."""
    matrices = (t for t in tensors if t.name in kept and len(t.shape) == 2 and t.module != t.name)
    linears = {tensor.module for tensor in matrices if not EMBEDDING.search(tensor.module)}
    # vLLM looks up w1, w2 and w3 experts under other names, and MiniMax's under another parent too.
    experts = {module.removesuffix(".w1") for module in linears if module.endswith(".experts.0.w1")}
    experts |= {expert.replace(".block_sparse_moe.", ".mlp.") for expert in experts}
    return {*linears, "lm_head", *(f"{expert}.{name}_proj" for expert in experts for name in ("gate", "up", "down"))}


def natural_key(name: str, rank: Mapping[str, int] | None = None) -> list[Any]:
    """Split at dots, numbers as numbers, and before words."""
    key: list[Any] = []
    for part in name.split("."):
        if part.isdecimal() and len(part) < 100:
            key += 0, int(part)
        else:
            key += 1 + (rank.get(part, len(rank)) if rank else 0), part
    return key


def in_module_order(modules: Iterable[str]) -> list[str]:
    return sorted(modules, key=lambda module: (natural_key(module, MODULE_RANK), module))


# ───────────────────────────────────────────── Schemes ─────────────────────────────────────────────


@dataclass(frozen=True)
class Design:
    """What a scheme makes of a source, before any file is laid out."""

    scheme: Scheme  # with all that was left open now decided
    summary: str  # completes "200 weights ..."
    jobs: Sequence[Job]
    kept: Mapping[str, str]  # the reason for each kept tensor
    config: Json
    recipe: Json  # targets, scheme and ignore, in llm-compressor's terms
    texts: Mapping[str, bytes] = field(default_factory=dict)
    warnings: Sequence[str] = ()


@dataclass(frozen=True)
class Scheme:
    """The options that decide the output's bytes; a manifest records them. This one is the FP8_BLOCK recipe."""

    script: ClassVar[str] = "quantize_fp8.py"  # its name in a manifest, whatever the file is called
    path: ClassVar[Path] = Path(__file__)
    needs_pins: ClassVar[bool] = True

    block_size: Sequence[int] = (128, 128)
    ignore: Sequence[str] = ()
    max_shard_size: int = 5_000_000_000

    def __post_init__(self) -> None:
        def is_count(value: object, limit: int) -> bool:
            return type(value) is int and 0 < value < limit

        block = self.block_size
        if not (isinstance(block, list | tuple) and len(block) == 2 and all(is_count(side, 2**31) for side in block)):
            raise ConversionError(f"The block size must be two positive whole numbers, not {block!r:.100}.")
        if not is_count(self.max_shard_size, 2**63):
            raise ConversionError(f"The shard size must be a positive whole number, not {self.max_shard_size!r:.100}.")
        if not (isinstance(self.ignore, list | tuple) and all(isinstance(pattern, str) for pattern in self.ignore)):
            raise ConversionError(f"The ignore list must be a list of texts, not {self.ignore!r:.100}.")
        for pattern in self.ignore:
            try:
                re.compile(pattern[3:] if pattern.startswith("re:") else "")
            except (re.error, RecursionError, OverflowError) as error:
                raise ConversionError(f"--ignore {pattern!r:.200} is not a regular expression: {error}.") from None

    def why_not(self, weight: Tensor) -> str | None:
        if leaf(weight.module) not in PROJECTIONS:
            return UNKNOWN
        if weight.dtype != "BF16":
            raise ConversionError(f"{weight.name} is {weight.dtype}, and this recipe is for BF16. {USE_CONVERTER}")
        fits = all(length % side == 0 for length, side in zip(weight.shape, self.block_size, strict=True))
        return None if fits else misfit_reason(self.block_size)

    def design(self, source: Source) -> Design:
        tensors = list(source.tensors.values())
        if quantization_of(source.config):
            raise ConversionError(
                f"{source.folder} is already quantized (see its quantization_config). {USE_CONVERTER}"
            )
        ignored = find_ignored((tensor.module for tensor in tensors), self.ignore)
        for tensor in filter(is_stacked_experts, tensors):
            if tensor.module not in ignored:
                raise ConversionError(f"{tensor.name} holds fused 3-D experts. {USE_CONVERTER}")
        kept = select_weights(tensors, ignored, self.why_not)
        require_something_to_quantize(tensors, kept, self.block_size)
        count = len(tensors) - len(kept)
        if source.origin.is_clef_flash and not self.ignore and count != CLEF_FLASH_FP8_WEIGHTS:
            raise MismatchError(f"Clef-Flash must get {CLEF_FLASH_FP8_WEIGHTS} FP8 weights, and would get {count}.")

        rows, columns = self.block_size
        quantizer = Quantizer(RECIPE_CODEC, (rows, columns))

        def quantize(weight: Tensor) -> Job:
            scale = Tensor(f"{weight.name}_scale", "BF16", count_blocks(weight.shape, quantizer.block))
            return Job(weight, (weight._replace(dtype="F8_E4M3"), scale), quantizer)

        linears = list_kept_linears(tensors, kept)
        patterns = list(dict.fromkeys([*DEFAULT_IGNORE, *self.ignore]))
        patterns += in_module_order(linears - ignored - find_ignored(linears, DEFAULT_IGNORE))
        # llm-compressor takes any class with "Gate" in its name for a router, and so lists these two as well.
        delta_nets = {t.module.removesuffix(".norm") for t in tensors if t.name.endswith(".linear_attn.norm.weight")}
        listed = in_module_order(linears | delta_nets | {f"{module}.norm" for module in delta_nets})
        group = block_config_group(rows, columns)
        jobs = [keep(tensor) if tensor.name in kept else quantize(tensor) for tensor in tensors]
        return Design(
            scheme=self,
            summary=f"become FP8 (E4M3), with one BF16 scale for each {rows}×{columns} block",
            jobs=jobs,
            kept=kept,
            config=source.config | {"quantization_config": recipe_quantization_config(group, listed)},
            recipe={"targets": "Linear", "scheme": "FP8_BLOCK", "ignore": patterns},
            texts={RECIPE: recipe_yaml(recipe_modifier(rows, columns, patterns))},
            warnings=list(compressed_tensors_limits(jobs)),
        )


USE_CONVERTER = "convert_weights.py converts such a source."


def quantization_of(config: Json) -> Any:
    text_config = config.get("text_config")
    nested = text_config.get("quantization_config") if isinstance(text_config, dict) else None
    return config.get("quantization_config") or config.get("compression_config") or nested


def compressed_tensors_limits(jobs: Sequence[Job]) -> Iterator[str]:
    """What the pinned transformers gets wrong in this format, whoever wrote it."""
    scaled = [job.outputs for job in jobs if len(job.outputs) == 2]
    if any(".experts." in weight.name for weight, _ in scaled):
        yield "transformers 5.12 drops the scales of experts in this format and loads wrong weights. Use vLLM."
    if any(scale.shape[1] == 1 and 1 < scale.shape[0] < weight.shape[0] for weight, scale in scaled):
        yield "transformers 5.12 cannot unpack a weight that is only one block wide. Use vLLM, or narrower blocks."


def quantization_args(kind: str, strategy: str, **changes: Any) -> Json:
    """compressed-tensors' QuantizationArgs, in the order of its fields."""
    return {
        "num_bits": 8, "type": kind, "symmetric": True, "group_size": None, "strategy": strategy,
        "block_structure": None, "dynamic": False, "actorder": None, "scale_dtype": None, "zp_dtype": None,
        "observer": None, "observer_kwargs": {},
    } | changes  # fmt: skip


def block_config_group(rows: int, columns: int) -> Json:
    return {
        "targets": ["Linear"],
        "weights": quantization_args("float", "block", block_structure=[rows, columns], observer="memoryless_minmax"),
        "input_activations": quantization_args("float", "group", group_size=columns, dynamic=True),
        "output_activations": None,
        "format": None,
    }


def recipe_quantization_config(group: Json, ignore: Sequence[str]) -> Json:
    config = {
        "config_groups": {"group_0": group | {"format": "float-quantized"}},
        "format": "float-quantized",
        "global_compression_ratio": None,
        "ignore": ignore,
        "kv_cache_scheme": None,
        "quant_method": "compressed-tensors",
        "quantization_status": "compressed",
        "sparsity_config": {},
        "transform_config": {},
        "version": REFERENCE_VERSIONS["compressed_tensors"],
    }
    return dict(json.loads(encode_json(config, sort_keys=True)))


def recipe_modifier(rows: int, columns: int, ignore: Sequence[str]) -> Json:
    """The arguments of llm-compressor's QuantizationModifier."""
    if (rows, columns) == (128, 128):
        return {"targets": ["Linear"], "ignore": ignore, "scheme": "FP8_BLOCK"}
    return {"config_groups": {"group_0": block_config_group(rows, columns)}, "targets": ["Linear"], "ignore": ignore}


def recipe_yaml(modifier: Json) -> bytes:
    modifier = modifier | {"bypass_divisibility_checks": False, "requires_calibration_data": False}
    stage = {"default_stage": {"default_modifiers": {"QuantizationModifier": modifier}}}
    return bytes(
        yaml.dump(stage, encoding="utf-8", allow_unicode=True, sort_keys=False, default_flow_style=None, width=88)
    )


# ─────────────────────────────────────────────── Plan ──────────────────────────────────────────────


@dataclass(frozen=True)
class Plan:
    """Every output byte's place, known from the headers alone."""

    source: Source
    design: Design
    jobs: Mapping[str, Sequence[Job]]  # by source file, in file order, with their outputs placed
    texts: Mapping[str, bytes]  # how output files begin: the small ones whole, and each shard's header
    sizes: Mapping[str, int]  # of every output file

    @cached_property
    def crowds_the_cache(self) -> bool:
        """If so, a cached source would push out the output, and reading that back would wait for the disk."""
        traffic = sum(stamp.size for stamp in self.source.stamps.values()) + sum(self.sizes.values())
        return traffic > os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / 3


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
    shards += [filling] if filling else []
    if len(shards) == 1:
        return {LONE_SHARD: shards[0]}
    return {f"model-{number:05}-of-{len(shards):05}.safetensors": shard for number, shard in enumerate(shards, 1)}


def count_totals(tensors: Sequence[Tensor]) -> Json:
    return {"total_parameters": sum(math.prod(t.shape) for t in tensors), "total_size": sum(t.size for t in tensors)}


def write_notice(source: Source, design: Design) -> bytes:
    """The notice of changes. It depends on the plan alone, so that its hash is the same wherever it is made."""
    converted = sum(job.kernel is not None for job in design.jobs)
    text = (
        f"# Changes to the original model\n\n"
        f"This is a modified copy, made with `{design.scheme.script}` of clef-fp8 and no calibration data.\n\n"
        f"- {converted:,} weights {design.summary}.\n"
        f"- The other {len(design.kept):,} tensors are the original's, bit for bit.\n"
        f"- `{CONFIG}` and the index describe the new weights. The files that were copied are unchanged.\n\n"
        f"`{MANIFEST}` names the source and gives the options, the measured error and each file's SHA-256.\n"
        f"Check this folder against it with `python {design.scheme.script} --verify .`\n"
    )
    method = design.config.get("quantization_config", {}).get("quant_method")
    if method and "joint_schema_model.py" in source.copied:
        name, option = (
            ("FineGrainedFP8", "dequantize=True") if method == "fp8" else ("CompressedTensors", "run_compressed=False")
        )
        text += (
            "\n## Loading with Clef's code\n\n"
            "Clef calls the inner model directly, and so passes by the hook in which transformers would unpack these\n"
            "weights. Have them unpacked while loading, or every request fails. This saves no memory; vLLM does.\n\n"
            "```python\n"
            "from joint_schema_model import load_release_model\n"
            f"from transformers import {name}Config\n\n"
            f'model, processor = load_release_model(".", quantization_config={name}Config({option}))\n'
            "```\n"
        )
    if design.warnings:
        text += "\n## Known limits\n\n" + "".join(f"- {warning}\n" for warning in design.warnings)
    return text.encode(errors="backslashreplace")


def make_plan(source: Source, scheme: Scheme) -> Plan:
    design = scheme.design(source)
    outputs = [tensor for job in design.jobs for tensor in job.outputs]
    texts, sizes = dict(design.texts), {}
    placed: dict[str, Tensor] = {}
    for file, tensors in fill_shards(outputs, scheme.max_shard_size).items():
        texts[file], tensors = lay_out_shard(file, tensors)
        sizes[file] = tensors[-1].offset + tensors[-1].size
        placed |= {tensor.name: tensor for tensor in tensors}
    if len(placed) < len(outputs):
        name = Counter(tensor.name for tensor in outputs).most_common(1)[0][0]
        raise ConversionError(f"The source already has a tensor {name}, so it seems to be quantized. {USE_CONVERTER}")
    if clashes := [name for name in source.copied if name in sizes or name == LONE_SHARD]:
        raise ConversionError(f"{source.folder / clashes[0]} is not in the index, yet named as a shard. Move it away.")

    weight_map = {tensor.name: tensor.file for tensor in placed.values()}
    bare = LONE_SHARD in sizes and RECIPE in texts  # as in the original recipe's index of a lone shard
    index = {"metadata": {} if bare else count_totals(outputs), "weight_map": weight_map}
    texts |= {INDEX: encode_json(index, sort_keys=True), CONFIG: encode_json(design.config)}
    texts[NOTICE] = write_notice(source, design)

    jobs: dict[str, list[Job]] = {name: [] for name in source.stamps}
    for job in sorted(design.jobs, key=lambda job: (job.source.offset, job.source.size)):
        jobs[job.source.file].append(job._replace(outputs=tuple(placed[tensor.name] for tensor in job.outputs)))
    for name in source.copied:
        sizes[name] = source.stamps[name].size
        jobs[name].append(keep(Tensor(name, "U8", (sizes[name],), name)))
    return Plan(source, design, jobs, texts, {name: len(text) for name, text in texts.items()} | sizes)


def describe_plan(plan: Plan, *, in_full: bool) -> None:
    def show(heading: str, tensors: Sequence[Tensor], *, with_names: bool) -> None:
        print(f"{heading} ({format_size(sum(tensor.size for tensor in tensors))})")
        families = Counter(re.sub(r"(?<=\.)\d+(?=\.)", "*", tensor.name) for tensor in tensors if with_names)
        for family, count in sorted(families.items()):
            print(f"    {family}" + (f"  ×{count:,}" if count > 1 else ""))

    source, design = plan.source, plan.design
    print(f"Source: {source.origin.name or source.folder} ({source.origin.check})")
    converted = [job.source for job in design.jobs if job.kernel]
    show(f"{len(converted):,} weights {design.summary}", converted, with_names=in_full)
    by_reason = defaultdict(list)
    for name, reason in design.kept.items():
        by_reason[reason].append(source.tensors[name])
    for reason, tensors in sorted(by_reason.items()):
        surprising = reason == UNKNOWN or reason.startswith(("does not fit", "fused"))
        show(f"{len(tensors):,} kept: {reason}", tensors, with_names=surprising or (in_full and reason != NOT_A_MATRIX))
    print(
        f"{len(source.copied):,} files copied" + (f": {', '.join(source.copied)}" if in_full and source.copied else "")
    )
    print(f"Output: {format_size(sum(plan.sizes.values()))} in {len(plan.sizes):,} files")
    for warning in design.warnings:
        print(f"Warning: {warning}")
    sys.stdout.flush()


# ────────────────────────────────────────────── Stream ─────────────────────────────────────────────

ABSURD_ERROR = 0.25  # rounding to E4M3 costs at most 1/16


class Tuning(NamedTuple):
    """Settings that change no output byte."""

    threads: int
    strip_rows: int | None = None


class Piece(NamedTuple):
    """Proof of what was computed for one range of an output file."""

    file: str
    offset: int
    size: int
    checksum: int


class Record(NamedTuple):
    """All that came of one source file."""

    name: str
    hashes: Hashes
    errors: dict[str, float]  # ‖restored − original‖ / ‖original‖ for each converted weight
    pieces: list[Piece]


Sink: TypeAlias = Callable[[Part], Piece | None]


def checksum(data: Array | bytes) -> int:
    hasher = xxhash.xxh3_64()
    hasher.update(data if isinstance(data, bytes) else data.data)  # unlike the one-call form, this releases the GIL
    return hasher.intdigest()


def write_part(folder: Path, part: Part) -> Piece:
    file, offset = part.tensor.file, part.tensor.offset + part.start
    piece = Piece(file, offset, part.data.size, checksum(part.data))
    write_range(folder / file, offset, part.data)
    return piece


def stream_file(
    plan: Plan, name: str, tuning: Tuning, sink: Sink, advance: Callable[[int], None], done: Callable[[Record], None]
) -> Stream:
    """Read a source file once, from start to end: the bytes that are hashed are the bytes that are converted."""
    source = plan.source
    hasher = Hasher(source.stamps[name].size, source.origin.pins.get(name))
    pieces: list[Piece] = []
    sums: dict[str, list[tuple[float, float]]] = {job.source.name: [] for job in plan.jobs[name] if job.kernel}
    finished_tasks = threading.Semaphore(0)
    tasks = 0

    def read(size: int) -> Array:
        data = read_exactly(file, size)
        hasher.update(data)
        advance(size)
        if plan.crowds_the_cache:
            release_cache(file, size)
        return data

    def hash_up_to(offset: int) -> Stream:
        for _, size in chunks(offset - file.tell()):
            read(size)
            yield no_task

    def run(job: Job, step: Step, data: Array) -> None:
        converted = step.convert(data)
        for part in converted.parts:
            if piece := sink(part._replace(data=part.data.reshape(-1).view(np.uint8))):
                pieces.append(piece)
        if job.kernel:
            sums[job.source.name].append(converted[1:])
        finished_tasks.release()

    with (source.folder / name).open("rb", buffering=0) as file:
        for job in plan.jobs[name]:
            yield from hash_up_to(job.source.offset)
            for step in steps_of(job, source.folder, tuning.strip_rows):
                tasks += 1
                yield partial(run, job, step, read(step.size))
        yield from hash_up_to(source.stamps[name].size)
    for _ in range(tasks):
        while not finished_tasks.acquire(timeout=0.01):
            yield no_task

    errors = {}
    for weight, strips in sums.items():
        squared_error, squared_norm = map(math.fsum, zip(*strips, strict=True))  # exact, so the order does not matter
        errors[weight] = math.sqrt(squared_error / squared_norm) if squared_norm else squared_error
    done(Record(name, hasher.finish(), errors, pieces))


def stream_source(
    plan: Plan, tuning: Tuning, sink: Sink, earlier: Iterable[Record] = (), save: Callable[[Record], None] | None = None
) -> dict[str, Record]:
    """Pass every output byte to `sink`, and return only if the source was what it should be."""
    source, records = plan.source, {record.name: record for record in earlier}
    if f32(1e-40) * f32(1) == 0:
        raise ConversionError("A library in this process makes the CPU flush tiny numbers to 0, which changes bytes.")

    def done(record: Record) -> None:
        records[record.name] = record
        if save:
            save(record)

    # Largest first, so that the threads run out of work together.
    names = sorted(source.stamps.keys() - records.keys(), key=lambda name: (-source.stamps[name].size, name))
    with (
        blaming_hashes(source.folder, source.origin, tuning.threads),
        progress("Converting", sum(source.stamps[name].size for name in names)) as advance,
    ):
        run_streams([stream_file(plan, name, tuning, sink, advance, done) for name in names], tuning.threads)

    hashes = {name: record.hashes for name, record in records.items()}
    refuse_source(source.folder, source.origin, changed_files(hashes, source.origin.pins))
    # Headers, side inputs and first passes are read apart from the hashing, so the files must have stood still.
    if moved := [name for name, stamp in source.stamps.items() if stamp_file(source.folder / name) != stamp]:
        raise MismatchError(
            f"{some_of(moved)} in {source.folder} changed during the run. Run again when it is at rest."
        )
    for weight, error in sorted(weight_errors(records).items()):
        if not error <= ABSURD_ERROR:
            raise MismatchError(
                f"{weight} comes back with a relative error of {error:.0%}: this format cannot hold its values. "
                "Keep it with --ignore."
            )
    return records


def weight_errors(records: Mapping[str, Record]) -> dict[str, float]:
    return {weight: error for record in records.values() for weight, error in record.errors.items()}


# ───────────────────────────────────────────── Read back ───────────────────────────────────────────


def read_back(folder: Path, sizes: Mapping[str, int], pieces: Iterable[Piece], threads: int) -> dict[str, str]:
    """Each output file's SHA-256, taken from the same read that proves it to be its pieces and nothing else."""
    by_file: dict[str, list[Piece]] = {name: [] for name in sorted(sizes, key=sizes.__getitem__, reverse=True)}
    for piece in pieces:
        by_file[piece.file].append(piece)
    hashes = {}

    def require(holds: bool, name: str, offset: int) -> None:
        if not holds:
            raise MismatchError(f"{name} does not hold what was written, from byte {offset:,}. Suspect the disk.")

    def check(piece: Piece, data: Array) -> None:
        require(checksum(data) == piece.checksum, piece.file, piece.offset)
        advance(piece.size)

    def stream(name: str) -> Stream:
        hasher = hashlib.sha256()
        with (folder / name).open("rb", buffering=0) as file:
            for piece in sorted(by_file[name]):
                require(file.tell() == piece.offset, name, file.tell())
                data = read_exactly(file, piece.size)
                hasher.update(data.data)
                yield partial(check, piece, data)
            require(file.tell() == sizes[name] and not file.read(1), name, file.tell())
        hashes[name] = hasher.hexdigest()

    with progress("Checking", sum(sizes.values())) as advance:
        run_streams([stream(name) for name in by_file], threads)
    return hashes


def in_any_order(config: Json) -> bytes:
    """For architectures that MODULE_ORDER does not cover, llm-compressor orders the same ignore list otherwise."""
    quantization = config.get("quantization_config")
    if isinstance(quantization, dict) and isinstance(quantization.get("ignore"), list):
        config = config | {"quantization_config": quantization | {"ignore": sorted(quantization["ignore"], key=str)}}
    return encode_json(config, sort_keys=True)


def compare_with_source(plan: Plan, copy: Path, tuning: Tuning) -> tuple[dict[str, Record], dict[str, str]]:
    """Convert again, and hold a copy that anything may have made against the result. Returns what differs, and how."""
    expected = {tensor.name: tensor for job in plan.design.jobs for tensor in job.outputs}
    found = read_tensors(copy, [path.name for path in copy.iterdir()])[1]
    differences = dict.fromkeys(expected.keys() - found.keys(), "missing")
    differences |= dict.fromkeys(found.keys() - expected.keys(), "not from the source")
    for name in expected.keys() & found.keys():
        if found[name][:3] != expected[name][:3]:
            differences[name] = "{} {}, not {} {}".format(*found[name][1:3], *expected[name][1:3])
    for name in plan.source.copied:
        if not (copy / name).is_file() or (copy / name).stat().st_size != plan.sizes[name]:
            differences[name] = "not the source's file"

    if in_any_order(read_json(copy / CONFIG)) != in_any_order(plan.design.config):
        differences[CONFIG] = "not what the source's config becomes"

    def compare(part: Part) -> None:
        if (name := part.tensor.name) not in differences:
            stored = found.get(name, part.tensor)
            if not np.array_equal(
                read_range(copy / stored.file, stored.offset + part.start, part.data.size), part.data
            ):
                differences[name] = "other values"

    records = stream_source(plan, tuning, compare)
    return records, {name: differences[name] for name in sorted(differences, key=natural_key)}


# ──────────────────────────────────────────── Destination ──────────────────────────────────────────
# The copy grows in a hidden folder inside the destination, which may be a mount point, beside a journal of the source
# files that are done. Files move up only when all is proven, config.json and MANIFEST.json last.

PARTIAL, JOURNAL, LOCK = ".partial", ".journal", ".lock"


def list_destination(destination: Path) -> set[str]:
    return {path.name for path in destination.iterdir()} - {"lost+found"} if destination.exists() else set()


def check_destination(destination: Path, source: Path | None, *, resume: bool) -> None:
    inside = destination.resolve()
    if source and (inside.is_relative_to(source.resolve()) or source.resolve().is_relative_to(inside)):
        raise ConversionError(f"{destination} and the source {source} must not lie one inside the other.")
    if destination.exists() and not destination.is_dir():
        raise ConversionError(f"{destination} is a file. Name a new or empty folder.")
    names = list_destination(destination)
    if PARTIAL in names and not resume:
        with lock_work(destination / PARTIAL):
            raise ConversionError(f"{destination} holds an unfinished run. Add --resume to carry on, or remove it.")
    if names and not (resume and names & {PARTIAL, MANIFEST}):
        raise ConversionError(f"{destination} is not empty. Name a new or empty folder.")


def free_disk(path: Path) -> int:
    return shutil.disk_usage(
        next(folder for folder in (path.resolve(), *path.resolve().parents) if folder.exists())
    ).free


def require_disk(path: Path, needed: int, setting: str) -> None:
    if needed > (free := free_disk(path)):
        raise ConversionError(
            f"{path} needs {format_size(needed)} of disk and has {format_size(free)} free. "
            f"Make room, or point {setting} elsewhere."
        )


def clear_work(work: Path) -> None:
    for path in work.iterdir():
        if path.is_dir() and not path.is_symlink():
            shutil.rmtree(path)
        elif path.name != LOCK:
            path.unlink()


def lock_work(work: Path) -> contextlib.AbstractContextManager[object]:
    if work.is_symlink():
        raise ConversionError(f"{work} is a link, which no run of ours makes. Remove it.")
    try:
        return filelock.FileLock(work / LOCK, mode=0o666).acquire(timeout=0)
    except filelock.Timeout:
        raise ConversionError(f"Another run is writing to {work.parent}. Wait, or name another folder.") from None


@contextlib.contextmanager
def claim_destination(destination: Path) -> Iterator[Path]:
    """The work folder, for this process alone. It goes away unless it holds something to resume."""
    created, work = not destination.exists(), destination / PARTIAL
    work.mkdir(parents=True, exist_ok=True)
    with lock_work(work):
        try:
            yield work
        finally:
            if not (work / JOURNAL).exists():
                shutil.rmtree(work, ignore_errors=True)
                if created and not any(destination.iterdir()):
                    destination.rmdir()


def append_to_journal(work: Path, entry: object) -> None:
    text = json.dumps(entry).encode()
    with (work / JOURNAL).open("ab") as journal:
        journal.write(b"\n%016x %s" % (checksum(text), text))  # the line break ends a line that a crash left torn


def read_journal(work: Path) -> Iterator[Any]:
    """The entries that are undamaged."""
    if (work / JOURNAL).is_file():
        with (work / JOURNAL).open("rb") as journal:
            for line in journal:
                claimed, _, text = line.rstrip(b"\n").partition(b" ")
                if claimed == b"%016x" % checksum(text):
                    yield json.loads(text)


def describe_run(plan: Plan, engine: str) -> Json:
    """What a manifest says of how a copy is made, and what a resumed run must share with the first."""
    scheme = plan.design.scheme
    scripts = {kind.script: hashlib.sha256(kind.path.read_bytes()).hexdigest() for kind in (Scheme, type(scheme))}
    return {
        "source": plan.source.origin.name,
        "source_check": plan.source.origin.check,
        "script": scheme.script,
        "script_sha256": scripts[scheme.script],
        "scripts": scripts,
        "engine": engine,
        "options": json.loads(json.dumps(asdict(scheme))),
    }


def require_same_run(destination: Path, before: Json, now: Json, changed_files: Sequence[str]) -> None:
    labels = {"source": "source", "source_check": "source check", "scripts": "script", "engine": "engine"}
    changes = [f"the {label}" for key, label in labels.items() if before.get(key) != now[key]]
    options = before.get("options") or {}
    changes += [f"the option {key}" for key, value in now["options"].items() if options.get(key) != value]
    if changes := changes + [f"the source file {name}" for name in changed_files]:
        raise ConversionError(
            f"Cannot resume in {destination}: {some_of(changes)} changed since that run. "
            "Put things back as they were, or remove the folder to start afresh."
        )


def recover_records(plan: Plan, work: Path, run: Json, threads: int) -> list[Record]:
    """The source files that an interrupted run finished. It starts the journal if there is none to go on from."""
    source, destination = plan.source, work.parent
    entries = read_journal(work)
    first = next(entries, None)
    if not isinstance(first, dict):
        if list_destination(destination) - {PARTIAL}:
            raise ConversionError(f"{destination} is not empty, and holds no run to resume. Name an empty folder.")
        clear_work(work)
        append_to_journal(work, run | {"stamps": source.stamps})
        return []

    records = {
        name: Record(name, Hashes(*hashes), errors, [Piece(sys.intern(file), *rest) for file, *rest in pieces])
        for name, hashes, errors, pieces in entries
    }
    before = {name: Stamp(*stamp) for name, stamp in first["stamps"].items()}
    touched = {name for name in before.keys() | source.stamps.keys() if before.get(name) != source.stamps.get(name)}
    # A file that was only touched is innocent if a hash can show it: the journal's, or a pin yet to be checked.
    hashes = hash_files(source.folder, touched & records.keys() & source.stamps.keys(), {}, threads)
    innocent = {name for name in hashes if hashes[name].sha256 == records[name].hashes.sha256}
    innocent |= (source.origin.pins.keys() & before.keys()) - records.keys()
    require_same_run(destination, first, run, sorted(touched - innocent))

    published = list_destination(destination) - {PARTIAL}
    if foreign := sorted(published - {MANIFEST, *plan.sizes}):
        raise ConversionError(f"{destination} holds {some_of(foreign)}, which the run did not write. Move that away.")
    for name in reversed(in_publishing_order(published)):
        (destination / name).replace(work / name)
    return list(records.values())


def is_intact(work: Path, record: Record) -> bool:
    return all(checksum(read_range(work / file, offset, size)) == value for file, offset, size, value in record.pieces)


def in_publishing_order(names: Iterable[str]) -> list[str]:
    return sorted(names, key=lambda name: (name == MANIFEST, name == CONFIG, name))


@contextlib.contextmanager
def flushing(paths: Sequence[Path]) -> Iterator[None]:
    """Flush files to the disk while the block runs, and wait for that at its end. A daemon does not hold up Ctrl-C."""
    flushed: Future[None] = Future()

    def flush() -> None:
        try:
            for path in paths:
                with path.open("rb") as file:
                    os.fsync(file.fileno())
            flushed.set_result(None)
        except OSError as error:
            flushed.set_exception(OSError(error.errno, error.strerror, str(path)))

    threading.Thread(target=flush, daemon=True).start()
    yield
    flushed.result()


def publish(work: Path, manifest: Json) -> None:
    with (work / MANIFEST).open("wb") as file:
        file.write(encode_json(manifest))
        file.flush()
        os.fsync(file.fileno())
    for name in in_publishing_order([*manifest["files"], MANIFEST]):
        (work / name).replace(work.parent / name)
    (work / JOURNAL).unlink()


# ────────────────────────────────────────────── Engines ────────────────────────────────────────────

Outcome: TypeAlias = tuple[dict[str, Record], dict[str, str]]  # by source file; SHA-256 by output file
REFERENCE_VERSIONS = {
    "llmcompressor": "0.13.0", "compressed_tensors": "0.18.0", "transformers": "5.12.1", "torch": "2.10.0"
}  # fmt: skip


def run_stream_engine(plan: Plan, work: Path, tuning: Tuning, earlier: Sequence[Record]) -> Outcome:
    for name, size in plan.sizes.items():
        if (work / name).is_symlink():
            (work / name).unlink()
        (work / name).touch()
        os.truncate(work / name, size)
    pieces = [
        write_part(work, Part(Tensor(name, "U8", (), name), start, np.frombuffer(text, np.uint8, size, start)))
        for name, text in plan.texts.items()
        for start, size in chunks(len(text))
    ]
    intact = [record for record in earlier if is_intact(work, record)]
    if earlier:
        tell(f"Resuming: {len(intact):,} of {len(plan.jobs):,} source files are done and their output is intact.")
    journal_lock = threading.Lock()

    def save(record: Record) -> None:
        with journal_lock:
            append_to_journal(work, record)

    records = stream_source(plan, tuning, partial(write_part, work), intact, save)
    pieces += (piece for record in records.values() for piece in record.pieces)
    with flushing([work / name for name in plan.sizes]):
        files = read_back(work, plan.sizes, pieces, tuning.threads)
        for shard in (name for name in plan.texts if name.endswith(".safetensors")):
            read_header(work / shard)  # the safetensors library, too, must accept it
    return records, files


def check_reference_engine(plan: Plan) -> None:
    for package, pinned in REFERENCE_VERSIONS.items():
        try:
            found = importlib.metadata.version(package)
        except importlib.metadata.PackageNotFoundError:
            found = "none"
        if found.partition("+")[0] != pinned:
            raise ConversionError(
                f"--engine llmcompressor needs {package} {pinned}, and found {found}. "
                "Install the extra `reference`, or pass --engine stream for the same files."
            )
    for tensor in plan.source.tensors.values():
        if tensor.name.startswith("mtp.") or (
            tensor.name == "lm_head.weight" and plan.source.config.get("tie_word_embeddings")
        ):
            raise ConversionError(f"llm-compressor would drop {tensor.name}. --engine stream keeps it.")
        if tensor.dtype in {"F16", "F32", "F64"}:
            raise ConversionError(f"llm-compressor would cast {tensor.name} to BF16. --engine stream keeps it.")


def call_llmcompressor(plan: Plan, folder: Path) -> None:
    """The original route: load the whole model on the CPU, run `oneshot`, and save."""
    os.environ.update(CUDA_VISIBLE_DEVICES="", HIP_VISIBLE_DEVICES="")
    import torch
    import transformers
    from llmcompressor import oneshot
    from llmcompressor.modifiers.quantization import QuantizationModifier

    source, scheme = plan.source, plan.design.scheme
    architecture = getattr(transformers, (source.config.get("architectures") or ["AutoModelForCausalLM"])[0])
    model, loading = architecture.from_pretrained(source.folder, dtype=torch.bfloat16, output_loading_info=True)
    for kind, harm in (("unexpected_keys", "drop"), ("missing_keys", "invent")):
        if loading[kind]:
            raise ConversionError(f"llm-compressor would {harm} {some_of(sorted(loading[kind]))}. Use --engine stream.")
    rows, columns = scheme.block_size
    modifier = QuantizationModifier(**recipe_modifier(rows, columns, plan.design.recipe["ignore"]))
    # This context would rewrite Qwen's norm weights as 1 + w and back, which rounds them.
    module = importlib.import_module("llmcompressor.entrypoints.oneshot")
    with mock.patch.object(module, "norm_calibration_context", contextlib.nullcontext):
        oneshot(model=model, recipe=modifier)
    model.save_pretrained(folder, save_compressed=True, max_shard_size=scheme.max_shard_size)


def run_reference_engine(plan: Plan, work: Path, tuning: Tuning, earlier: Sequence[Record]) -> Outcome:
    source, saved = plan.source, work / ".llmcompressor"
    verify_hashes(source.folder, source.origin, tuning.threads)
    shutil.rmtree(saved, ignore_errors=True)
    try:
        with contextlib.redirect_stdout(sys.stderr):
            call_llmcompressor(plan, saved)
    except (ConversionError, OSError):
        raise
    except Exception as error:
        raise ConversionError(
            f"llm-compressor failed ({type(error).__name__}: {error}). Use --engine stream."
        ) from None

    shards = [path.name for path in saved.glob("*.safetensors")]
    if shards == [LONE_SHARD]:
        weight_map = {tensor.name: LONE_SHARD for tensor in read_header(saved / LONE_SHARD)}
        (saved / INDEX).write_bytes(encode_json({"metadata": {}, "weight_map": weight_map}, sort_keys=True))
    config = source.config | {"quantization_config": read_json(saved / CONFIG)["quantization_config"]}
    (work / CONFIG).write_bytes(encode_json(config))
    (work / NOTICE).write_bytes(plan.texts[NOTICE])
    for name in [*shards, INDEX, RECIPE]:
        shutil.copymode(work / CONFIG, saved / name)  # it saves shards as 0600, whatever the umask
        (saved / name).replace(work / name)
    for name in source.copied:
        shutil.copyfile(source.folder / name, work / name)

    records, differences = compare_with_source(plan, work, tuning)
    if differences:
        raise MismatchError(f"llm-compressor's output is not the recipe's in {some_of(list(differences))}.")
    names = [*shards, INDEX, RECIPE, CONFIG, NOTICE, *source.copied]
    with flushing([work / name for name in names]):
        hashes = hash_files(work, names, {}, tuning.threads)
    return records, {name: hashes[name].sha256 for name in names}


ENGINES = {"stream": run_stream_engine, "llmcompressor": run_reference_engine}


def convert(plan: Plan, destination: Path, engine: str, tuning: Tuning, *, resume: bool) -> Json:
    """Make the copy, prove it, publish it, and return its manifest."""
    run = describe_run(plan, engine)
    with claim_destination(destination) as work:
        if resume and (destination / MANIFEST).exists() and not (work / JOURNAL).exists():
            return confirm_finished(plan, destination, run, tuning.threads)
        earlier = recover_records(plan, work, run, tuning.threads)
        try:
            written = sum(path.lstat().st_blocks * 512 for path in work.iterdir())
            require_disk(destination, sum(plan.sizes.values()) - written, "--dst")
            manifest = make_manifest(plan, run, *ENGINES[engine](plan, work, tuning, earlier))
            publish(work, manifest)
        except ConversionError as error:
            if not earlier or isinstance(error, MismatchError | DamagedError):
                clear_work(work)
            raise
        except OSError as error:
            raise ConversionError(f"{describe_os_error(error)} Mend that, and add --resume to carry on.") from None
    return manifest


def confirm_finished(plan: Plan, destination: Path, run: Json, threads: int) -> Json:
    """Resuming a run that turns out to be finished changes nothing, and succeeds if it is this very run."""
    source, manifest = plan.source, read_manifest(destination / MANIFEST)
    inputs = hash_files(source.folder, source.stamps, source.origin.pins, threads)
    refuse_source(source.folder, source.origin, changed_files(inputs, source.origin.pins))
    now = {(name, hashes.sha256) for name, hashes in inputs.items()}
    before = {(name, entry["sha256"]) for name, entry in manifest.get("inputs", {}).items()}
    require_same_run(destination, manifest, run, sorted({name for name, _ in now ^ before}))
    if not report_files(manifest["files"], hash_copy(destination, manifest, threads)):
        raise MismatchError(f"{destination} no longer matches its manifest. Remove it and run again.")
    return manifest


# ───────────────────────────────────────────── Manifests ───────────────────────────────────────────

# What people publish beside a copy, and no engine loads.
HARMLESS_EXTRAS = re.compile(r"\..*|README\.md|MANIFEST\.json|quantize_fp8\.py|convert_weights\.py|parity[-.].*")


def make_manifest(plan: Plan, run: Json, records: Mapping[str, Record], files: Mapping[str, str]) -> Json:
    errors, stamps = weight_errors(records), plan.source.stamps
    worst = max(sorted(errors), key=errors.__getitem__)
    packages = ["numba", "numpy", "safetensors", *(REFERENCE_VERSIONS if run["engine"] == "llmcompressor" else ())]
    return {
        "format_version": MANIFEST_VERSION,
        **run,
        "versions": {package: importlib.metadata.version(package) for package in packages},
        "recipe": plan.design.recipe,
        "converted_weights": len(errors),
        "fp8_weights": sum(bool(job.kernel) and job.outputs[0].dtype == "F8_E4M3" for job in plan.design.jobs),
        "relative_error_mean": round(math.fsum(errors.values()) / len(errors), 6),
        "relative_error_max": round(errors[worst], 6),
        "worst_weight": worst,
        "inputs": {name: {"size": stamps[name].size, "sha256": records[name].hashes.sha256} for name in sorted(stamps)},
        "files": dict(sorted(files.items())),
    }


def read_manifest(path: Path) -> Json:
    """One of ours, or one from the original recipe, which has no format_version, inputs or options."""
    path = path / MANIFEST if path.is_dir() else path
    manifest = read_json(path)

    def require(holds: object, what: str) -> None:
        if not holds:
            raise ConversionError(f"{path} is not a manifest: {what}.")

    def as_sha256(value: Any, name: str) -> str:
        require(isinstance(value, str) and re.fullmatch("[0-9a-fA-F]{64}", value), f"{name!r} has no valid SHA-256")
        return str(value.lower())

    version = manifest.get("format_version", MANIFEST_VERSION)
    require(type(version) is int, "`format_version` must be a whole number")
    if version != MANIFEST_VERSION:
        raise ConversionError(
            f"{path} has format version {version!r:.50}, and this script reads {MANIFEST_VERSION}. Update it."
        )
    for key in ("files", "inputs", "options", "recipe"):
        require(isinstance(manifest.get(key, {}), dict), f"`{key}` must be an object")
    files, inputs = manifest.get("files", {}), manifest.get("inputs", {})
    require(files.keys() - {NOTICE}, "it lists no `files`")
    require_plain_names([*files, *inputs], path)
    manifest["files"] = {name: as_sha256(value, name) for name, value in files.items()}
    for name, entry in inputs.items():
        require(isinstance(entry, dict) and type(entry.get("size")) is int, f"{name!r} has no whole-number size")
        entry["sha256"] = as_sha256(entry.get("sha256"), name)
    if isinstance(source := manifest.get("source"), dict):
        manifest["source"] = f"{source.get('repo') or source.get('repo_id')}@{source.get('revision')}"
    for key in ("source", "script", "engine"):
        require(isinstance(manifest.get(key), str | None), f"`{key}` must be a text")
    return manifest


def scheme_of(manifest: Json, schemes: Sequence[type[Scheme]]) -> Scheme:
    script = manifest.get("script") or Scheme.script
    if not (kind := next((kind for kind in schemes if kind.script == script), None)):
        raise ConversionError(f"This manifest was made by {script:.100}. Run that script with the same arguments.")
    options = manifest.get("options")
    if options is None:
        options = {"ignore": manifest.get("recipe", {}).get("ignore", [])}
    if unknown := sorted(options.keys() - {option.name for option in fields(kind)}):
        raise ConversionError(f"The manifest has options that this version does not know: {some_of(unknown)}.")
    return kind(**options)


def origin_of(manifest: Json) -> Origin:
    """The source that a manifest's run read."""
    name = manifest.get("source")
    if inputs := manifest.get("inputs"):
        return Origin("manifest", name, {file: Pin(entry["size"], entry["sha256"]) for file, entry in inputs.items()})
    return published_origin(name) if name and HUB_NAME.fullmatch(name) else UNVERIFIED


def hash_copy(copy: Path, manifest: Json, threads: int) -> dict[str, str]:
    present = [path.name for path in copy.iterdir() if path.is_file()]
    names = [name for name in present if name in manifest["files"] or not HARMLESS_EXTRAS.fullmatch(name)]
    return {name: hashes.sha256 for name, hashes in hash_files(copy, names, {}, threads).items()}


def report_files(expected: Mapping[str, str], found: Mapping[str, str], lenient: Sequence[str] = ()) -> bool:
    """Print a line a file, and return whether all are the same."""
    same = True
    for name in sorted(expected.keys() | found.keys()):
        if expected.get(name) == found.get(name):
            print(f"same     {name}")
        elif name in lenient:
            print(f"note     {name} differs, and holds no part of the model")
        else:
            same = False
            print(f"{'MISSING' if name not in found else 'EXTRA' if name not in expected else 'DIFFERS':8} {name}")
    return same


def report_manifests(expected: Json, found: Json) -> bool:
    same = report_files(expected["files"], found["files"], lenient=[NOTICE])
    for key in ("source", "script_sha256", "versions", "options", "relative_error_mean", "relative_error_max"):
        if key in expected and key in found and expected[key] != found[key]:
            print(f"note     {key}: {json.dumps(expected[key]):.300} against {json.dumps(found[key]):.300}")
    return same


# ───────────────────────────────────────────── Commands ────────────────────────────────────────────


def published_origin(name: str) -> Origin:
    """What a folder must hold to be `org/name[@revision]`. The pinned release needs no network."""
    if names_pinned_release(name):
        return Origin("pinned", CLEF_FLASH, CLEF_FLASH_PINS)
    origin = list_hub_files(name)
    return Origin("pinned", origin.name, CLEF_FLASH_PINS) if origin.is_clef_flash else origin


def expected_origin(expect: str, folder: Path | None) -> Origin:
    if not Path(expect).exists() and HUB_NAME.fullmatch(expect) and not expect.endswith(".json"):
        return published_origin(expect)
    manifest = read_manifest(Path(expect))
    # The folder may be the copy that the manifest describes rather than its source. A conversion changes the config.
    config = hash_files(folder, [CONFIG], {})[CONFIG].sha256 if folder and (folder / CONFIG).is_file() else ""
    if config == manifest["files"].get(CONFIG):
        pins = {name: Pin(None, value) for name, value in manifest["files"].items() if not LEFT_BEHIND.fullmatch(name)}
        return Origin("manifest", None, pins)
    if (origin := origin_of(manifest)) is UNVERIFIED:
        raise ConversionError(f"{expect} has no hashes of its source, and names none on the Hub.")
    return origin


def locate_source(args: argparse.Namespace, scheme: Scheme, manifest: Json | None) -> tuple[Path | None, Origin]:
    """The source's folder, or None if it is on the Hub, and what it is held against."""
    name = args.src or (manifest or {}).get("source") or ""
    folder = Path(name) if args.src and Path(name).is_dir() else None
    if not folder and not HUB_NAME.fullmatch(name):
        if not args.src:
            raise ConversionError("The manifest names no source on the Hub. Give its folder with --src.")
        raise ConversionError(f"--src {name} is neither a folder nor a Hub model (org/name[@revision]).")
    if args.expect:
        origin = expected_origin(args.expect, folder)
    elif args.unverified:
        origin = UNVERIFIED
    elif manifest and (folder or manifest.get("inputs")):
        origin = origin_of(manifest)
    else:
        origin = published_origin(CLEF_FLASH) if folder and scheme.needs_pins else UNVERIFIED
    if folder:
        return folder, origin
    published = list_hub_files(name)
    if origin.check != "manifest" and not args.expect:
        return None, published
    refuse_source(name, origin, dict.fromkeys(origin.pins.keys() - published.pins.keys(), "missing"))
    return None, replace(origin, name=published.name, check=origin.check.replace("pinned", "hub"))


def load_plan(folder: Path | None, origin: Origin, scheme: Scheme, threads: int) -> Plan:
    return make_plan(open_source(folder or download(origin, origin.pins), origin, threads), scheme)


def dry_run(args: argparse.Namespace, scheme: Scheme, manifest: Json | None) -> int:
    folder, origin = locate_source(args, scheme, manifest)
    if args.dst:
        check_destination(args.dst, folder, resume=args.resume)
    with contextlib.ExitStack() as stack:
        if not folder:
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
            download_headers(origin, folder)
            origin = replace(origin, pins={})
        plan = load_plan(folder, origin, scheme, args.threads)
    describe_plan(plan, in_full=True)
    free = free_disk(args.dst or Path())
    print(f"Free disk: {format_size(free)}" + (", which is not enough" if free < sum(plan.sizes.values()) else ""))
    print("Dry run: only headers were read, and nothing was written.")
    return 0


def make_copy(args: argparse.Namespace, scheme: Scheme, destination: Path, repeated: Json | None) -> Json:
    engine = args.engine or (repeated or {}).get("engine") or "stream"
    if engine not in ENGINES or (engine != "stream" and type(scheme) is not Scheme):
        raise ConversionError(f"There is no engine {engine!r:.100} for this scheme.")
    check_destination(destination, Path(args.src) if args.src and Path(args.src).is_dir() else None, resume=args.resume)
    plan = load_plan(*locate_source(args, scheme, repeated), scheme, args.threads)
    check_destination(destination, plan.source.folder, resume=args.resume)
    if engine == "llmcompressor":
        check_reference_engine(plan)
    describe_plan(plan, in_full=False)
    manifest = convert(plan, destination, engine, Tuning(args.threads, args.strip_rows), resume=args.resume)
    print(
        f"Relative error: mean {manifest['relative_error_mean']:.4%}, "
        f"maximum {manifest['relative_error_max']:.4%} in {manifest['worst_weight']}"
    )
    return manifest


def reproduce(args: argparse.Namespace, scheme: Scheme, manifest: Json) -> int:
    with contextlib.ExitStack() as stack:
        destination = args.dst or Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="clef-fp8-")))
        repeated = make_copy(args, scheme, destination, manifest)
    return conclude(report_manifests(manifest, repeated), "the run", args.reproduce)


def verify(args: argparse.Namespace, schemes: Sequence[type[Scheme]]) -> int:
    if not args.verify.is_dir():
        raise ConversionError(f"--verify {args.verify} is not a folder.")
    path = args.manifest or args.verify / MANIFEST
    if not path.exists():
        raise ConversionError(f"There is no {path}, so the copy is unfinished or not ours. --manifest names another.")
    manifest = read_manifest(path)
    scheme = scheme_of(manifest, schemes) if args.src else None
    same = report_files(manifest["files"], hash_copy(args.verify, manifest, args.threads))
    if scheme:
        plan = load_plan(*locate_source(args, scheme, manifest), scheme, args.threads)
        try:
            differences = compare_with_source(plan, args.verify, Tuning(args.threads, args.strip_rows))[1]
        except (ConversionError, FileNotFoundError) as error:
            if same or isinstance(error, MismatchError):
                raise
            differences = {"tensors": f"cannot be compared: {error}"}
        for name, difference in list(differences.items())[:10]:
            print(f"DIFFERS  {name}: {difference}")
        print(f"{len(differences):,} differences from what the source gives, tensor by tensor")
        same = same and not differences
    return conclude(same, args.verify, path)


def conclude(same: bool, subject: object, reference: object) -> int:
    print(f"OK: {subject} matches {reference}" if same else f"FAILED: {subject} does not match {reference}")
    return 0 if same else 1


def run_command(args: argparse.Namespace, schemes: Sequence[type[Scheme]]) -> int:
    """`schemes` are those whose manifests the calling script can repeat, its own first."""
    options = {f.name: value for f in fields(schemes[0]) if (value := getattr(args, f.name)) is not None}
    if options and (args.diff or args.verify or args.reproduce):
        raise ConversionError(
            f"--{min(options).replace('_', '-')} cannot be set here: the manifest decides the options."
        )
    if args.manifest and not args.verify:
        raise ConversionError("--manifest goes with --verify.")
    if args.expect and not (args.src or args.reproduce):
        raise ConversionError("--expect is about the source, so it needs --src.")
    if args.diff:
        return conclude(report_manifests(*map(read_manifest, args.diff)), args.diff[1], args.diff[0])
    if args.verify:
        return verify(args, schemes)
    manifest = read_manifest(args.reproduce) if args.reproduce else None
    scheme = scheme_of(manifest, schemes) if manifest else schemes[0](**options)
    if not manifest and not (args.src and (args.dst or args.dry_run or args.download_only)):
        raise ConversionError("Give --src and --dst, or one of --reproduce, --verify and --diff. See --help.")
    if args.dry_run:
        return dry_run(args, scheme, manifest)
    if args.download_only:
        folder, origin = locate_source(args, scheme, manifest)
        print(folder or download(origin, origin.pins))
        return 0
    if manifest:
        return reproduce(args, scheme, manifest)
    make_copy(args, scheme, args.dst, None)
    print(f"OK: {args.dst} holds every tensor as planned, read back and hashed in {MANIFEST}")
    return 0


# ─────────────────────────────────────────── Command line ──────────────────────────────────────────

MAX_DEFAULT_THREADS = 8  # hashing a file cannot be shared out, so more threads add memory and no speed


def parse_size(text: str) -> int:
    match = re.fullmatch(r"(\d+(?:\.\d+)?) ?(?:([KMGT])(I?))?B?", text.strip().upper())
    if not match:
        raise argparse.ArgumentTypeError(f"{text!r} is not a size such as 5GB, 8MB or 512MiB")
    return int(float(match[1]) * (1024 if match[3] else 1000) ** " KMGT".index(match[2] or " "))


def parse_count(text: str) -> int:
    if not (text.isdecimal() and int(text) > 0):
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive whole number")
    return int(text)


def make_parser(description: str | None, aliases: Mapping[str, Sequence[str]] | None = None) -> argparse.ArgumentParser:
    """The arguments that every scheme has."""
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter, allow_abbrev=False
    )
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    parser.set_defaults(threads=min(cores, MAX_DEFAULT_THREADS), engine=None, strip_rows=None)
    trust, mode = parser.add_mutually_exclusive_group(), parser.add_mutually_exclusive_group()

    def add(flag: str, help: str, group: Any = parser, **settings: Any) -> None:
        group.add_argument(flag, *(aliases or {}).get(flag, ()), help=help, **settings)

    add("--src", "a folder, or org/name[@revision] on the Hugging Face Hub")
    add("--dst", "a new or empty folder for the copy", type=Path)
    add("--expect", "hold the source against org/name@revision or a MANIFEST.json", trust, metavar="WHAT")
    add("--unverified", "accept any folder; the manifest says so", trust, action="store_true")
    add(
        "--ignore",
        "also keep these modules: whole names, or re:EXPRESSION",
        nargs="+",
        action="extend",
        metavar="PATTERN",
    )
    add("--block-size", "rows and columns that share a scale (128 128)", nargs=2, type=parse_count, metavar=("R", "C"))
    add("--max-shard-size", "the largest output shard (5GB)", type=parse_size, metavar="SIZE")
    add("--threads", f"one a core by default, up to {MAX_DEFAULT_THREADS}", type=parse_count, metavar="N")
    add("--dry-run", "print the plan from the headers, and write nothing", action="store_true")
    add("--download-only", "fetch a Hub source into the Hub cache, and print its folder", action="store_true")
    add("--resume", "carry on an interrupted run", action="store_true")
    add("--reproduce", "repeat a manifest's run and compare the files", mode, type=Path, metavar="MANIFEST")
    add("--verify", "check a copy against its manifest and, with --src, each tensor", mode, type=Path, metavar="DIR")
    add("--manifest", "the manifest for --verify (DIR/MANIFEST.json)", type=Path, metavar="FILE")
    add("--diff", "compare the files of two manifests", mode, nargs=2, type=Path, metavar=("A", "B"))
    return parser


def describe_os_error(error: OSError) -> str:
    return f"{error.filename}: {error.strerror}." if error.filename else f"{error}."


def run_cli(args: argparse.Namespace, schemes: Sequence[type[Scheme]]) -> int:
    """Run a command, with every foreseeable failure as a sentence and an exit status."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # for any name in any locale
    with contextlib.ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            stack.callback(signal.signal, signal.SIGTERM, signal.signal(signal.SIGTERM, signal.default_int_handler))
        try:
            return run_command(args, schemes)
        except ConversionError as error:
            tell(f"error: {error}")
            return error.exit_status
        except OSError as error:
            tell(f"error: {describe_os_error(error)}")
            return 2
        except KeyboardInterrupt:
            tell("Interrupted." + (" Run the same command with --resume to carry on." if args.dst else ""))
            return 130


def main(argv: Sequence[str] | None = None) -> int:
    parser = make_parser(__doc__)
    parser.add_argument("--engine", choices=list(ENGINES), help="stream (the default), or the original route")
    return run_cli(parser.parse_args(argv), [Scheme])


if __name__ == "__main__":
    sys.exit(main())
