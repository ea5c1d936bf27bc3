"""What a Clef folder holds, read from its configs and safetensors headers. Needs no torch."""

import contextlib
import fnmatch
import hashlib
import re
import sys
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any

from clef_fp8.base.errors import ConversionError
from clef_fp8.base.jsonfile import Json, read_json
from clef_fp8.checkpoint.clef import CLEF_CODE, CLEF_FLASH_FILES
from clef_fp8.checkpoint.files import CONFIG, INDEX, LONE_SHARD
from clef_fp8.checkpoint.headers import read_checkpoint
from clef_fp8.checkpoint.quantization import COMPRESSED, QuantizationConfig, Scheme
from clef_fp8.checkpoint.store import Folder
from clef_fp8.checkpoint.tensors import FLOAT_DTYPES, Tensor

HEAD_WEIGHTS, HEAD_CONFIG, HEAD_CODE = "joint_head.safetensors", "joint_head_config.json", CLEF_CODE
LM_HEAD, TOKENIZER = "lm_head.weight", "tokenizer.json"
NEEDED_FILES = (CONFIG, HEAD_WEIGHTS, HEAD_CONFIG, HEAD_CODE, TOKENIZER, "processor_config.json")

MODULE = re.compile(r"\w+(\.\w+)+")
# The sizes in text_config from which the server works out its memory.
TEXT_SIZES = (
    "hidden_size", "intermediate_size", "head_dim", "num_key_value_heads", "linear_conv_kernel_dim",
    "linear_key_head_dim", "linear_num_key_heads", "linear_num_value_heads", "linear_value_head_dim",
)  # fmt: skip


class ServeError(ConversionError):
    """The server cannot start, or cannot go on. The message names the cause and the fix."""


@dataclass(frozen=True)
class Release:
    """The BF16 release or a quantized copy of it."""

    folder: Path
    config: Json
    scheme: str
    backbone: dict[str, Tensor]
    head: dict[str, Tensor]

    @property
    def quantization(self) -> Scheme | None:
        """Of a mix, the first."""
        return next(iter(read_schemes(self.config).values()), None)

    @property
    def quantized_weights(self) -> dict[str, Tensor]:
        """The quantized values of each, by the name of the weight."""
        qvalues = (tensor for tensor in self.backbone.values() if tensor.dtype not in FLOAT_DTYPES)
        by_name = {tensor.name.removesuffix("_packed"): tensor for tensor in qvalues}
        return {name: tensor for name, tensor in by_name.items() if name.endswith(".weight")}

    @property
    def has_random_weights(self) -> bool:
        return self.config.get("random_weights") is True

    @property
    def weight_files(self) -> list[str]:
        return sorted({tensor.file for tensor in self.backbone.values()} | {HEAD_WEIGHTS})

    @property
    def weight_bytes(self) -> int:
        return sum(tensor.size for tensor in [*self.backbone.values(), *self.head.values()])


# ---- Reading ----


def read_release(folder: Path) -> Release:
    if not folder.is_dir():
        fetch = "quantize-fp8 --src Cloudflare/clef-flash --download-only"
        raise ServeError(f"{folder} is not a folder. To fetch the release and print its folder: {fetch}")
    if missing := [name for name in NEEDED_FILES if not (folder / name).is_file()]:
        raise ServeError(f"{folder} is not a whole Clef release: it lacks {', '.join(missing)}.")
    store, config = Folder(folder), read_json(folder / CONFIG)
    check_config(config, str(folder / CONFIG))
    names = [path.name for path in folder.iterdir() if path.is_file()]
    for name in fnmatch.filter(names, "*.safetensors"):
        if fault := store.fault(name):
            raise ServeError(f"{folder / name} is {fault}.")
    backbone = read_checkpoint(store, names).tensors
    head = {tensor.name: tensor for tensor in store.header(HEAD_WEIGHTS).tensors}
    release = Release(folder, config, name_schemes(config), backbone, head)
    check_tensors(release)
    check_no_other_weights(release)
    return release


def check_config(config: Json, where: str) -> None:
    """Refuse a release that its config.json alone shows we cannot serve. `where` names it in the message."""
    if config.get("model_type") != "qwen3_5":
        raise ServeError(
            f"{where} has model_type {config.get('model_type')!r}. The server runs only 'qwen3_5', "
            "the architecture of Cloudflare/clef-flash and Cloudflare/clef."
        )
    for key, kind in {"text_config": dict, "vision_config": dict, "image_token_id": int}.items():
        if not isinstance(config.get(key), kind):
            raise ServeError(f"{where} has no valid {key}, which every Clef release has.")
    for key, kind in (dict.fromkeys(TEXT_SIZES, int) | {"layer_types": list}).items():
        if not isinstance(config["text_config"].get(key), kind):
            raise ServeError(f"{where} has no valid text_config.{key}, which every Clef release has.")
    if "transformers_weights" in config:
        raise ServeError(f"{where} sets transformers_weights, which would load other weights than the index names.")
    if not name_schemes(config):
        raise ServeError(f"The quantization_config of {where} is not one of the schemes that our converters write.")


def read_schemes(config: Json) -> dict[str, Scheme]:
    """By their targets. Empty unless the config has some, at its top level and in a way that we write them."""
    quantization = QuantizationConfig(config.get("quantization_config"))
    with contextlib.suppress(ConversionError):
        groups = quantization.list_groups()
        if quantization.method == "fp8" or (quantization.method == COMPRESSED and len(groups) == 1):
            return {"Linear": groups[0][1]}
        by_name = {target: scheme for targets, scheme in groups for target in targets}
        is_ours = len(by_name) == sum(len(targets) for targets, _ in groups) and all(map(MODULE.fullmatch, by_name))
        return by_name if quantization.method == COMPRESSED and is_ours else {}
    return {}


def name_schemes(config: Json) -> str:
    """Empty if the server does not know one of them."""
    if config.get("quantization_config") is None:
        return "bf16"
    names = [name_scheme(scheme) for scheme in dict.fromkeys(read_schemes(config).values())]
    return "+".join(names) if all(names) else ""


def name_scheme(scheme: Scheme) -> str:
    """To an engine, FP8_DYNAMIC is fp8-channel, and so on."""
    if not scheme.weights.symmetric:
        return ""
    weights, suffix = scheme.weights, "" if scheme.activations else "A16"
    match weights.type, weights.bits, scheme.strategy, suffix:
        case "float", 8, "tensor", "" if scheme.method == COMPRESSED and is_static(scheme):
            return "FP8"
        case "float", 8, "block" | "channel" | "tensor", _:
            return f"fp8-{scheme.strategy}"
        case "float", bits, "group", _ if weights.block == (1, 32):
            return f"MXFP{bits}{suffix}"
        case "float", 4, "tensor_group", _:
            return f"NVFP4{suffix}"
        case "int", 8, _, "":
            return "int8"
        case "int", bits, _, "A16":
            return f"W{bits}A16"
    return ""


def is_static(scheme: Scheme) -> bool:
    return scheme.activations is not None and scheme.activations.scaling in ("static", "nvfp4")


def storage_of(scheme: Scheme) -> tuple[str, str, tuple[str, ...]]:
    """The dtype of a weight's quantized values, their suffix, and the suffixes of the tensors that go with them."""
    weights = scheme.weights
    if weights.type == "int":
        return ("I8", "", ("_scale",)) if scheme.activations else ("I32", "_packed", ("_scale", "_shape"))
    if weights.bits == 8:
        return "F8_E4M3", "", ("_scale",)
    return "U8", "_packed", ("_scale", "_global_scale") if scheme.strategy == "tensor_group" else ("_scale",)


def check_tensors(release: Release) -> None:
    """Refuse what the engines would load without an error and then misread."""
    quantized, says = release.quantized_weights, f"{release.folder / CONFIG} says {release.scheme}"
    if bool(quantized) != bool(release.quantization):
        raise ServeError(f"{says}, but {len(quantized)} weights are quantized.")
    if LM_HEAD not in release.backbone or LM_HEAD in quantized:
        raise ServeError(f"{release.folder} has no unquantized {LM_HEAD}, whose rows Clef's head reads.")
    expected, schemes = set(), read_schemes(release.config)
    for name, qvalues in quantized.items():
        module = name.removesuffix(".weight")
        if not (scheme := schemes.get(module, schemes.get("Linear"))):
            raise ServeError(f"{says}, but none of its groups targets {module}.")
        dtype, packed, others = storage_of(scheme)
        if (qvalues.name, qvalues.dtype) != (name + packed, dtype):
            raise ServeError(f"{says}, which does not store {qvalues.name} as {qvalues.dtype}.")
        needed = [f"weight{suffix}" for suffix in others]
        needed += ["input_global_scale" if packed else "input_scale"] if is_static(scheme) else []
        for part in needed:
            if f"{module}.{part}" not in release.backbone and f"{module}.{part}_inv" not in release.backbone:
                lack = f"{qvalues.name} in {release.folder} has no {part.removeprefix('weight_')}"
                raise ServeError(f"{lack}. Convert the source again.")
        expected |= {name + suffix for suffix in (packed, *others)}
    for tensor in [*release.backbone.values(), *release.head.values()]:
        if tensor.dtype not in FLOAT_DTYPES and tensor.name not in expected:
            where = release.folder / tensor.file
            raise ServeError(f"{tensor.name} in {where} is {tensor.dtype}, which no Clef release or copy uses.")


def check_no_other_weights(release: Release) -> None:
    """Refuse files that an engine would load in place of, or on top of, those that the fingerprint covers."""
    # transformers prefers the first to an index and applies the second; vLLM prefers the third.
    patterns = [LONE_SHARD, "adapter_config.json", "consolidated*.safetensors"]
    if not (release.folder / INDEX).is_file():
        patterns.append("[!.]*.safetensors")  # vLLM loads them all
    found = (path for pattern in patterns for path in sorted(release.folder.glob(pattern)))
    if others := [path for path in found if path.name not in release.weight_files]:
        fault = f"{others[0]} is not one of the release's weight files, yet an inference engine would load it"
        raise ServeError(f"{fault}. Move it out of the folder.")


# ---- Identity ----


def is_published(file: str, content: bytes) -> bool:
    """For a small file of Cloudflare/clef-flash. The larger Cloudflare/clef has the same head code."""
    _, git_blob_hash = CLEF_FLASH_FILES[file]
    return hashlib.sha1(b"blob %d\0" % len(content) + content).hexdigest() == git_blob_hash


def read_head_code(release: Release, *, trust_remote_code: bool, doing: str = "serving") -> bytes:
    """Return the very bytes that were checked, so that the file cannot change between the check and its use."""
    path = release.folder / HEAD_CODE
    code = path.read_bytes()
    if not is_published(HEAD_CODE, code) and not trust_remote_code:
        risk = f"{path} is not the file that Cloudflare published, and {doing} runs it"
        raise ServeError(f"{risk}. Read it, then pass --trust-remote-code.")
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
