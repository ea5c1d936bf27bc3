"""Tensors, and the safetensors files that hold them."""

import itertools
import json
import math
import re
import sys
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import safetensors

from clef_fp8.base.errors import ConversionError, DamagedError
from clef_fp8.base.jsonfile import Json
from clef_fp8.base.log import format_size
from clef_fp8.checkpoint.files import LONE_SHARD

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
