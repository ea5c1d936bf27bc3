"""A checkpoint's config and tensors, read from a store's JSON files and headers."""

from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any

from clef_fp8.base.errors import ConversionError, DamagedError
from clef_fp8.base.jsonfile import Json, parse_json_object, require_json_size
from clef_fp8.base.log import some_of
from clef_fp8.checkpoint.files import CONFIG, INDEX, LONE_SHARD
from clef_fp8.checkpoint.store import Store, read_range, require_safe_names
from clef_fp8.checkpoint.tensors import Tensor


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
