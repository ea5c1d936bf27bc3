"""The calibration file of docs/calibration.md: safetensors, under another suffix so that no engine loads it."""

import hashlib
import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import safetensors.numpy

from clef_fp8.base.errors import ConversionError
from clef_fp8.base.jsonfile import Json
from clef_fp8.base.log import printable
from clef_fp8.base.threads import Array

CALIBRATION, CALIBRATION_VERSION = "quantization.calibration", 1  # its name in a copy
# Directions of an input, at most. In W4A16, SmolLM2-135M has a KL of 0.20 with 8, 0.18 with 16, and 0.17 with 32.
RANK = 32
EXPERT = re.compile(r"(?P<layer>.*)\.experts\.(?P<number>\d+)\.((?P<down>down_proj|w2|output_linear)|\w+)")


class Sensitivity(NamedTuple):
    """The mean KL that a layer adds, for an error of unit variance in the unit that each field names."""

    group_absmax: float  # of its weights, after error feedback
    row_absmax: float
    own_value: float
    # And the KL that it adds when its input is rounded so.
    int8_inputs: float
    fp8_inputs: float
    nvfp4_inputs: float


class Inputs(NamedTuple):
    """H, the mean of x xᵀ over a Linear's inputs, as its diagonal and the leading part of the rest."""

    rms: Array  # [columns]
    directions: Array  # [columns, rank], in 127ths: eigenvectors of the correlations, times their eigenvalues' roots


def name_keys(module: str) -> tuple[str, str]:
    """Of its `Inputs`, and of the rest. A layer's experts share all but the inputs of their down projections."""
    if not (expert := EXPERT.fullmatch(module)):
        return module, module
    layer = f"{expert['layer']}.experts"
    return (f"{layer}.{expert['number']}.down", f"{layer}.down") if expert["down"] else (f"{layer}.gate_up",) * 2


@dataclass(frozen=True)
class Calibration:
    data: bytes
    about: Json
    tensors: Mapping[str, Array]

    @property
    def sha256(self) -> str:
        return hashlib.sha256(self.data).hexdigest()

    def inputs(self, module: str) -> Inputs | None:
        key = name_keys(module)[0]
        if f"{key}.rms" not in self.tensors:
            return None
        return Inputs(self.tensors[f"{key}.rms"], self.tensors[f"{key}.directions"])

    def absmax(self, module: str) -> float | None:
        found = self.tensors.get(f"{name_keys(module)[1]}.absmax")
        return None if found is None else float(found[0])

    def sensitivity(self, key: str) -> Sensitivity:
        found = self.tensors.get(f"{key}.sensitivity", np.zeros(len(Sensitivity._fields)))
        return Sensitivity(*found.tolist())


def hash_tensors(tensors: Mapping[str, Array]) -> bytes:
    hasher = hashlib.sha256()
    for name in sorted(tensors):
        hasher.update(name.encode() + tensors[name].tobytes())
    return hasher.digest()


def encode_calibration(about: Json, tensors: Mapping[str, Array]) -> bytes:
    text = json.dumps({"format_version": CALIBRATION_VERSION, **about}).encode()
    content = {name: np.ascontiguousarray(tensor) for name, tensor in tensors.items()}
    content["about"] = np.frombuffer(text, np.uint8)
    return bytes(safetensors.numpy.save(content | {"sha256": np.frombuffer(hash_tensors(content), np.uint8)}))


def is_sound(name: str, tensors: Mapping[str, Array]) -> bool:
    (key, _, kind), tensor = name.rpartition("."), tensors[name]
    if kind == "directions":
        return tensor.dtype == np.int8 and tensor.ndim == 2 and tensor.shape[1] <= RANK
    lengths = {"rms": tensors.get(f"{key}.directions", np.empty(())).shape[:1], "absmax": (1,)}
    lengths["sensitivity"] = (len(Sensitivity._fields),)
    is_vector = tensor.ndim == 1 and tensor.shape == lengths.get(kind) and tensor.dtype == np.float32
    return bool(
        is_vector and np.isfinite(tensor).all() and (tensor >= 0).all() and (tensor.any() or kind == "sensitivity")
    )


def parse_calibration(data: bytes, where: object) -> Calibration:
    try:
        tensors = safetensors.numpy.load(data)
        stated, found = tensors.pop("sha256").tobytes(), hash_tensors(tensors)
        about = json.loads(tensors.pop("about").tobytes())
        version, _ = about["format_version"], dict(about["shards"])
    except (safetensors.SafetensorError, KeyError, TypeError, ValueError):
        raise ConversionError(f"{where} is no calibration file, or is cut off. calibrate-model makes one.") from None
    if stated != found:
        raise ConversionError(f"{where} is damaged: its content does not have its own hash. Fetch or make it again.")
    if version != CALIBRATION_VERSION:
        raise ConversionError(f"{where} has format version {version!r:.20}; we read {CALIBRATION_VERSION}. Update.")
    if wrong := [name for name in sorted(tensors) if not is_sound(name, tensors)]:
        raise ConversionError(f"In {where}, {printable(wrong[0])} holds NaN, or values or a shape that it cannot have.")
    return Calibration(data, about, tensors)
