"""What a Clef folder holds, read from its configs and safetensors headers. Needs no torch."""

import hashlib
import json
import math
import re
import sys
from collections import defaultdict
from collections.abc import Collection, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any

from safetensors import SafetensorError, safe_open

CONFIG = "config.json"
INDEX = "model.safetensors.index.json"
HEAD_WEIGHTS = "joint_head.safetensors"
HEAD_CONFIG = "joint_head_config.json"
HEAD_CODE = "joint_schema_model.py"
LM_HEAD = "lm_head.weight"

# Git blob hashes of Cloudflare/clef-flash. The larger Cloudflare/clef has the same head code.
PUBLISHED = {
    CONFIG: "aff766f2ab6e0e48b6aa297265689b981bdd2042",
    INDEX: "778b7bbb7ebec3f1e100b1059b1c6d54bd00e3c1",
    HEAD_CODE: "6a3ac5fc030a3f33f7fa860a1271886b64a6606d",
}
BYTES_PER_VALUE = {"F8_E4M3": 1, "I8": 1, "BF16": 2, "F16": 2, "F32": 4}
LANGUAGE_LAYER = re.compile(r"model\.language_model\.layers\.(\d+)\.")


class ServeError(Exception):
    """The server cannot start. The message names the cause and the way on."""


@dataclass(frozen=True)
class Tensor:
    file: str
    dtype: str
    shape: tuple[int, ...]

    @property
    def size(self) -> int:
        return math.prod(self.shape) * BYTES_PER_VALUE[self.dtype]


@dataclass(frozen=True)
class Release:
    """The BF16 release or a quantized copy of it."""

    folder: Path
    config: dict[str, Any]
    scheme: str
    backbone: dict[str, Tensor]
    head: dict[str, Tensor]

    @property
    def quantization(self) -> dict[str, Any]:
        return self.config.get("quantization_config") or {}

    @property
    def quantized_weights(self) -> dict[str, Tensor]:
        return {name: tensor for name, tensor in self.backbone.items() if BYTES_PER_VALUE[tensor.dtype] == 1}

    @property
    def has_random_weights(self) -> bool:
        return self.config.get("random_weights") is True

    @property
    def weight_files(self) -> list[str]:
        return sorted({tensor.file for tensor in self.backbone.values()} | {HEAD_WEIGHTS})


# ---- Reading ----


def read_release(folder: Path) -> Release:
    if not folder.is_dir():
        raise ServeError(
            f"{folder} is not a folder. To fetch the release and print its folder: "
            "quantize-fp8 --src Cloudflare/clef-flash --download-only"
        )
    needed = (CONFIG, HEAD_WEIGHTS, HEAD_CONFIG, HEAD_CODE, "tokenizer.json", "processor_config.json")
    if missing := [name for name in needed if not (folder / name).is_file()]:
        raise ServeError(f"{folder} is not a whole Clef release: it lacks {', '.join(missing)}.")
    config = read_json_object(folder / CONFIG)
    if config.get("model_type") != "qwen3_5":
        raise ServeError(f"{folder / CONFIG} has model_type {config.get('model_type')!r}; Clef's is 'qwen3_5'.")
    release = Release(folder, config, name_scheme(config), read_backbone(folder), read_header(folder, HEAD_WEIGHTS))
    check_tensors(release)
    return release


def read_json_object(path: Path) -> dict[str, Any]:
    try:
        value = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise ServeError(f"{path} is not valid JSON: {error}.") from error
    if not isinstance(value, dict):
        raise ServeError(f"{path} must hold a JSON object.")
    return value


def read_header(folder: Path, file: str) -> dict[str, Tensor]:
    try:
        with safe_open(folder / file, framework="numpy") as reader:
            views = {name: reader.get_slice(name) for name in reader.offset_keys()}
            tensors = {name: Tensor(file, view.get_dtype(), tuple(view.get_shape())) for name, view in views.items()}
    except (OSError, SafetensorError) as error:
        raise ServeError(
            f"{folder / file} cannot be read as safetensors ({error}). Download it again; in a clone, `git lfs pull`."
        ) from error
    for name, tensor in tensors.items():
        if tensor.dtype not in BYTES_PER_VALUE:
            raise ServeError(f"{name} in {folder / file} is {tensor.dtype}, which no Clef release or copy uses.")
    return tensors


def read_backbone(folder: Path) -> dict[str, Tensor]:
    if not (folder / INDEX).is_file():
        return read_header(folder, "model.safetensors")
    weight_map = read_json_object(folder / INDEX).get("weight_map")
    if not isinstance(weight_map, dict):
        raise ServeError(f"{folder / INDEX} has no weight_map.")
    for file in weight_map.values():
        if not isinstance(file, str) or Path(file).name != file:
            raise ServeError(f"{folder / INDEX} names {file!r}, which is not a file of its own folder.")
    headers = {file: read_header(folder, file) for file in set(weight_map.values())}
    for name, file in weight_map.items():
        if name not in headers[file]:
            raise ServeError(f"{folder / INDEX} puts {name} in {file}, which does not hold it.")
    return {name: headers[file][name] for name, file in weight_map.items()}


def name_scheme(config: dict[str, Any]) -> str:
    match config.get("quantization_config"):
        case None:
            return "bf16"
        case {"quant_method": "fp8", "weight_block_size": [int(), int()]}:
            return "fp8-block"
        case {"quant_method": "fp8"}:
            return "fp8-tensor"
        case {"quant_method": "compressed-tensors", "config_groups": dict(groups)}:
            match list(groups.values()):
                case [{"weights": {"num_bits": 8, "type": "float", "strategy": str(strategy)}}]:
                    return f"fp8-{strategy}"
                case [{"weights": {"num_bits": 8, "type": "int"}}]:
                    return "int8"
    raise ServeError(f"The quantization_config in {CONFIG} is not one FP8 or INT8 scheme, as our converters write it.")


def check_tensors(release: Release) -> None:
    """Refuse what the engines would load without an error and then misread."""
    quantized = release.quantized_weights
    if bool(quantized) == (release.scheme == "bf16"):
        raise ServeError(f"{release.folder / CONFIG} says {release.scheme}, but {len(quantized)} weights are 8-bit.")
    for name in quantized:
        if f"{name}_scale" not in release.backbone and f"{name}_scale_inv" not in release.backbone:
            raise ServeError(f"{name} in {release.folder} is 8-bit and has no scale. Convert the source again.")
    if LM_HEAD not in release.backbone or LM_HEAD in quantized:
        raise ServeError(f"{release.folder} has no unquantized {LM_HEAD}, whose rows Clef's head reads.")


# ---- Identity ----


def git_blob_hash(content: bytes) -> str:
    return hashlib.sha1(b"blob %d\0" % len(content) + content).hexdigest()


def is_published(release: Release, file: str) -> bool:
    path = release.folder / file
    return path.is_file() and git_blob_hash(path.read_bytes()) == PUBLISHED[file]


def read_head_code(release: Release, *, trust_remote_code: bool) -> bytes:
    """Return the very bytes that were checked, so that the file cannot change between the check and its use."""
    path = release.folder / HEAD_CODE
    code = path.read_bytes()
    if git_blob_hash(code) != PUBLISHED[HEAD_CODE] and not trust_remote_code:
        raise ServeError(
            f"{path} is not the file that Cloudflare published, and serving runs it. "
            "Read it, then pass --trust-remote-code."
        )
    return code


def import_head_code(source: bytes, path: Path) -> Any:
    """Run the checked bytes. An ordinary import would read the file again, or a stale .pyc beside it."""
    module = sys.modules["joint_schema_model"] = ModuleType("joint_schema_model")  # dataclasses look it up there
    exec(compile(source, path, "exec"), module.__dict__)
    return module


def hash_file(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def hash_weights(release: Release) -> dict[str, str]:
    with ThreadPoolExecutor() as pool:
        digests = pool.map(hash_file, [release.folder / file for file in release.weight_files])
        return dict(zip(release.weight_files, digests, strict=True))


def fingerprint(release: Release, sha256_by_file: Mapping[str, str]) -> str:
    """The hash of what `sha256sum` prints for the weight files, so a manifest's hashes predict it."""
    listing = "".join(f"{sha256_by_file[file]}  {file}\n" for file in release.weight_files)
    return hashlib.sha256(listing.encode()).hexdigest()


# ---- Describing ----


def name_release(release: Release) -> str:
    if release.has_random_weights:
        return "a miniature with random weights"
    if is_published(release, CONFIG) and is_published(release, INDEX):
        return "Cloudflare/clef-flash, by its config and index (the weights were not hashed)"
    if (manifest := release.folder / "MANIFEST.json").is_file():
        return f"a copy of {read_json_object(manifest).get('source')}, by its manifest (not verified)"
    return "a Clef release other than the published Cloudflare/clef-flash"


def group_by_part(release: Release) -> dict[str, list[Tensor]]:
    parts: dict[str, list[Tensor]] = {"language": [], "vision": [], "lm_head": [], "head": [*release.head.values()]}
    for name, tensor in release.backbone.items():
        parts["lm_head" if name == LM_HEAD else "vision" if ".visual." in name else "language"].append(tensor)
    return parts


def group_by_layer(release: Release, spans: Collection[range]) -> dict[str, list[Tensor]]:
    layers = defaultdict(list)
    for name, tensor in release.backbone.items():
        if match := LANGUAGE_LAYER.match(name):
            layers[int(match[1])].append(tensor)
    if absent := [span[-1] for span in spans if span[-1] not in layers]:
        raise ServeError(f"There is no layer {absent[0]}: the language model has {len(layers)}, counted from 0.")
    return {f"layer {number}": layers[number] for number in sorted(set[int]().union(*spans))}


def describe(release: Release, layers: Collection[range] = ()) -> str:
    def row(part: str, dtype: str, tensors: list[Tensor]) -> str:
        return f"{part:<10}{dtype:<9}{len(tensors):>8,}{sum(tensor.size for tensor in tensors):>17,}"

    storage = f" ({release.quantization['quant_method']} format)" if release.quantization else ""
    lines = [
        f"release    {name_release(release)}",
        f"scheme     {release.scheme}{storage}",
        f"head code  {'as published' if is_published(release, HEAD_CODE) else 'changed: needs --trust-remote-code'}",
        "",
        f"{'part':<10}{'dtype':<9}{'tensors':>8}{'bytes':>17}",
    ]
    parts = group_by_layer(release, layers) if layers else group_by_part(release)
    for part, tensors in parts.items():
        for dtype in sorted({tensor.dtype for tensor in tensors}):
            lines.append(row(part, dtype, [tensor for tensor in tensors if tensor.dtype == dtype]))
    lines.append(row("total", "", [tensor for tensors in parts.values() for tensor in tensors]))
    return "\n".join(lines)
