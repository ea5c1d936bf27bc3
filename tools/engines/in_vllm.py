"""Run with a vLLM's Python: in_vllm.py architectures | ask|try REPORT FOLDER...

vLLM builds each model as for a CPU, and runs its own weight loader. The choice of kernels, which needs a GPU, is taken
out, so the official wheel will do.
"""
# ruff: noqa: E402

import contextlib
import copy
import importlib
import json
import os
import pkgutil
import re
import sys
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any
from unittest import mock

os.environ |= {"VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo", "VLLM_NO_USAGE_STATS": "1"}
os.environ |= {"VLLM_CPU_KVCACHE_SPACE": "1", "VLLM_LOGGING_LEVEL": "ERROR", "HF_HUB_OFFLINE": "1"}

import torch
import vllm.platforms

vllm.platforms.builtin_platform_plugins = {"cpu": lambda: "vllm.platforms.cpu.CpuPlatform"}
vllm.platforms._current_platform = None

from vllm import distributed
from vllm.config import set_current_vllm_config
from vllm.engine.arg_utils import EngineArgs
from vllm.model_executor.layers import quantization
from vllm.model_executor.layers.linear import LinearBase
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead
from vllm.model_executor.model_loader import get_model_loader
from vllm.model_executor.model_loader.utils import configure_quant_config, initialize_model
from vllm.model_executor.models import registry
from vllm.transformers_utils.config import _CONFIG_REGISTRY, get_config
from vllm.utils.torch_utils import set_default_torch_dtype

from clef_fp8.families.mappers import with_values, within_layers
from tools.engines.held_by_vllm import compare_weights
from tools.engines.jobs import Json, describe_error, read_report, run_each
from tools.engines.tags import EXPERT_NAMES, find_tags, read_tensors, split_stacks, tag_matrices

QUANTIZATION = quantization.__name__
COMPRESSED = f"{QUANTIZATION}.compressed_tensors"
KERNEL_CHOICES = {
    r"init_\w+_linear_kernel|choose_mp_linear_kernel": lambda *_, **__: mock.MagicMock(
        __name__="none", input_quant_key=lambda: None
    ),
    r"select_\w+_moe_backend": lambda *_, **__: (None, None),
    r"check_moe_marlin_supports_\w+": lambda *_, **__: False,
}
RENDEZVOUS = tempfile.TemporaryDirectory()
FUSION_TABLES = contextlib.ExitStack()  # closing it restores them
INT8 = {"num_bits": 8, "type": "int", "symmetric": True}
INT8_GROUP = {
    "weights": INT8 | {"strategy": "channel"},
    "input_activations": INT8 | {"strategy": "token", "dynamic": True},
}
# For each format: a config, the attribute that holds its ignore list, and the function that reads that list.
FORMATS: list[tuple[Json, str, str]] = [
    (
        {"quant_method": "compressed-tensors", "format": "int-quantized", "ignore": []}
        | {"config_groups": {"group_0": INT8_GROUP | {"targets": ["Linear"]}}},
        "ignore",
        f"{COMPRESSED}.compressed_tensors.should_ignore_layer",
    ),
    (
        {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]},
        "ignored_layers",
        f"{QUANTIZATION}.fp8.is_layer_skipped",
    ),
]


def take_out_kernels() -> None:
    package = importlib.import_module(COMPRESSED)
    names = [each.name for each in pkgutil.walk_packages(package.__path__, f"{COMPRESSED}.")]
    names = [name for name in names if not re.search("flydsl|rdna", name)]  # these import AMD's libraries
    names += [f"{QUANTIZATION}.fp8", f"{QUANTIZATION}.modelopt", f"{QUANTIZATION}.mxfp4"]
    names += ["vllm.model_executor.layers.fused_moe.unquantized_fused_moe_method"]
    for module in map(importlib.import_module, names):
        for pattern, stand_in in KERNEL_CHOICES.items():
            for name in filter(re.compile(pattern).fullmatch, dir(module)):
                setattr(module, name, stand_in)
    mock.patch(f"{COMPRESSED}.compressed_tensors.CompressedTensorsConfig._check_scheme_supported").start()
    torch.ops._C = mock.MagicMock()
    for name in ("torch.cuda.Stream", "torch.cuda.Event", "vllm.model_executor.layers.mla.MLAAttention"):
        mock.patch(name).start()  # none holds a weight of its own
    mock.patch("vllm.platforms.cpu.CpuPlatform.check_and_update_config").start()  # it asks for Triton
    # 0.22 refuses Nemotron's experts, which have no gate, for a CPU.
    mock.patch("vllm.model_executor.layers.fused_moe.layer.current_platform", create=True).start()
    mock.patch("vllm.triton_utils.triton.set_allocator", create=True).start()
    mock.patch.object(registry, "_run_in_subprocess", lambda run: run()).start()  # or a new Python for each class


def configure_reversibly(quant_config: Any, model_class: Any) -> None:
    """An inner model adds to its wrapper's table, which classes share. A new server has no such additions."""
    if (table := getattr(model_class, "packed_modules_mapping", None)) is not None:
        FUSION_TABLES.enter_context(mock.patch.dict(table))
    configure_quant_config(quant_config, model_class)


@mock.patch("vllm.model_executor.model_loader.utils.configure_quant_config", configure_reversibly)
def build(folder: Path, gpus: int = 1) -> tuple[Any, Any]:
    """The model as the first GPU holds it, and its config."""
    FUSION_TABLES.close()
    settings = {"skip_tokenizer_init": True, "enforce_eager": True, "max_model_len": 32, "dtype": "bfloat16"}
    family = folder.parents[1] if folder.parent.name == "copies" else folder.parent
    settings |= read_report(family, "built").get("vllm_settings", {})
    config = EngineArgs(model=str(folder), **settings).create_engine_config()
    with set_current_vllm_config(config), set_default_torch_dtype(torch.bfloat16):
        distributed.init_distributed_environment(1, 0, f"file://{RENDEZVOUS.name}/{os.getpid()}", 0, "gloo")
        distributed.destroy_model_parallel()  # a mixture of experts needs other groups than a dense model
        distributed.initialize_model_parallel(1, 1)
        with mock.patch.object(distributed.get_tp_group(), "world_size", gpus):
            return initialize_model(config), config


def load(folder: Path, weights: Iterable[tuple[str, Any]] | None = None) -> Any:
    model, config = build(folder)
    model.engine_config = config
    for weight in model.parameters():
        weight.data.fill_(torch.nan if weight.is_floating_point() else 0)  # so that what is never loaded shows
    with set_current_vllm_config(config), torch.no_grad():
        model.load_weights(weights or get_model_loader(config.load_config).get_all_weights(config.model_config, model))
    return model


def load_original(folder: Path, weights: Iterable[tuple[str, Any]] | None = None) -> Any:
    model = load(folder / "original", weights)
    if empty := [name for name, weight in model.named_parameters() if weight.ndim > 1 and weight.isnan().all()]:
        raise ValueError(f"The original leaves {empty[0]} empty.")
    return model


def list_spellings(stored: str, asked: str) -> Iterator[str]:
    """Names between the two, as the mapper of vLLM's class may do a part of the renaming."""
    ours, theirs = stored.split("."), asked.split(".")
    yield asked
    for kept in range(len(ours) + 1):
        for dropped in range(len(theirs)):
            yield ".".join(ours[:kept] + theirs[dropped:])


def list_rules(mapper: Any) -> Iterator[tuple[str, str, str]]:
    """In the order in which the mapper applies them."""
    for renaming in getattr(mapper, "orig_to_new_renaming", ()):
        yield "regex", "|".join(renaming.source_patterns), renaming.target_patterns[0]
    for kind in ("regex", "substr", "prefix", "suffix"):
        for old, new in getattr(mapper, f"orig_to_new_{kind}").items():
            if new is not None:  # what it drops is not loaded either
                yield kind, getattr(old, "pattern", old), new


def ask_in_format(folder: Path, settings: Json, list_attribute: str, reader: str) -> list[Json]:
    """For each layer: the stored modules that fill it, and how an ignore list is renamed and reaches it."""
    config_class = quantization.get_quantization_config(settings["quant_method"])
    choose, apply_mapper = config_class.get_quant_method, config_class.apply_vllm_mapper
    tensors, asked = tag_matrices(read_tensors(folder / "original")), dict[str, Any]()

    def note_question(config: Any, layer: Any, prefix: str) -> Any:
        # As it is now: a tower may be built before the text model's class adds its fused layers and its mapper.
        now = copy.copy(config)
        now.packed_modules_mapping = dict(config.packed_modules_mapping)
        asked[layer] = now, prefix, [call.args[1] for call in mapped.call_args_list]
        return choose(config, layer, prefix)

    with tempfile.TemporaryDirectory(dir=folder) as place, contextlib.ExitStack() as patches:
        config = json.loads((folder / "original" / "config.json").read_bytes())
        Path(place, "config.json").write_text(json.dumps(config | {"quantization_config": settings}))
        patches.enter_context(mock.patch(reader, return_value=True))
        patches.enter_context(mock.patch.object(config_class, "get_quant_method", note_question))
        mapped = patches.enter_context(mock.patch.object(config_class, "apply_vllm_mapper", autospec=True))
        mapped.side_effect = apply_mapper
        model = load(Path(place), tensors.items())

    def reaches(layer: Any, names: list[str]) -> bool:
        config, prefix, mappers = asked[layer]
        config = copy.copy(config)
        members = ("", ".0.gate_proj", ".0.up_proj", ".0.down_proj", ".0.w1", ".0.w2", ".0.w3")
        listed = names if isinstance(layer, LinearBase) else [name + member for name in names for member in members]
        setattr(config, list_attribute, listed)
        for mapper in mappers:
            apply_mapper(config, mapper)
        # A ValueError says that only a part of a fused layer is listed.
        with contextlib.suppress(ValueError), set_current_vllm_config(model.engine_config):
            return "Unquantized" in type(choose(config, layer, prefix)).__name__
        return False

    def find_names(layer: Any, stored: list[str]) -> list[str] | None:
        config, prefix, _ = asked[layer]
        parent, _, name = prefix.rpartition(".")
        for leaves in (
            [each.rpartition(".")[2] for each in stored],
            config.packed_modules_mapping.get(name, [name] * len(stored)),
            [name] * len(stored),
        ):
            parents = [stored[0].rpartition(".")[0], *list_spellings(stored[0].rpartition(".")[0], parent)]
            for names in ([f"{each}.{leaf}" if each else leaf for leaf in leaves] for each in parents):
                if len(names) == len(stored) and reaches(layer, [*with_values(names)]):
                    return names
        return None

    def list_as_built() -> Iterator[tuple[Any, list[str], list[str]]]:
        """Each layer and what fills it. If it was built apart and then fused, also the members of the whole."""
        kept = set(model.modules())
        replaced = {within_layers(asked[layer][1]) + ".weight": layer for layer in asked if layer not in kept}
        for _, layer, names in find_tags(model, list(tensors)):
            apart = [name for name in names if len(names) > 1 and within_layers(name) in replaced]
            for name in apart:
                yield replaced[within_layers(name)], [name], [each.removesuffix(".weight") for each in names]
            yield layer, [name for name in names if name not in apart], []

    layers = []
    for layer, names, joined in list_as_built():
        is_experts = hasattr(layer, "w2_weight")
        if is_experts:
            stored = [re.sub(r"(\.experts\..*|\.\w+(\.weight)?)$", ".experts", names[0], count=1)]
        else:
            stored = [name.removesuffix(".weight") for name in names]
        is_quantizable = layer in asked and (is_experts or isinstance(layer, LinearBase))
        listed = find_names(layer, stored) if is_quantizable else None
        layers.append({"stored": stored, "is_quantizable": is_quantizable, "listed_as": listed, "joined": joined})
        if is_quantizable:
            _, prefix, mappers = asked[layer]
            rules = [rule for mapper in mappers for rule in list_rules(mapper)]
            layers[-1] |= {"name": prefix, "rules": rules, "has_mapper": bool(mappers)}
            layers[-1] |= {"class": type(layer).__name__, "returns_bias": getattr(layer, "skip_bias_add", False)}
    heads = [prefix for layer, (_, prefix, _) in asked.items() if isinstance(layer, ParallelLMHead)]
    return layers + [{"stored": [], "is_quantizable": False, "listed_as": None, "head": name} for name in heads]


def find_expert_names(folder: Path) -> str | None:
    """Under which it reads the original's stacks one by one."""
    tensors = read_tensors(folder / "original")
    for names in EXPERT_NAMES:
        if (single := dict(split_stacks(tensors, names))).keys() != tensors.keys():
            try:
                load_original(folder, single.items())
            except Exception as error:
                describe_error(error)
            else:
                return names
    return None


def ties_head(folder: Path) -> bool:
    """Where the config asks for that. Some classes ignore it, and wait for a stored head."""
    config = json.loads((folder / "original" / "config.json").read_bytes())
    for section in (config, config.get("text_config") or {}):
        section["tie_word_embeddings"] = True
    with tempfile.TemporaryDirectory(dir=folder) as place:
        Path(place, "config.json").write_text(json.dumps(config))
        try:
            layers = list(build(Path(place))[0].modules())
        except Exception as error:  # no wrong weights, then
            describe_error(error)
            return True
    others = {id(getattr(each, "weight", None)) for each in layers if not isinstance(each, ParallelLMHead)}
    return all(id(each.weight) in others for each in layers if isinstance(each, ParallelLMHead))


def has_own_config(original: Path) -> bool:
    """Or it borrows another type's class."""
    model_type = json.loads((original / "config.json").read_bytes())["model_type"]
    try:
        return model_type in _CONFIG_REGISTRY or type(get_config(original, False)).model_type != model_type
    except Exception as error:
        describe_error(error)
        return False


def ask(folder: Path) -> Json:
    report = {"has_own_config": has_own_config(folder / "original")}  # known even of a model that only a GPU builds
    try:
        load_original(folder)
    except Exception as error:
        return report | {"error": describe_error(error)}
    layers: dict[str, list[Json]] = {}
    for settings, *rest in FORMATS:
        try:
            layers[str(settings["quant_method"])] = ask_in_format(folder, settings, *rest)
        except Exception as error:  # a copy in that format will fail likewise, and be warned of
            describe_error(error)
    return report | {"layers": layers, "expert_names": find_expert_names(folder), "ties_head": ties_head(folder)}


def can_split(folder: Path, gpus: int) -> bool:
    try:
        build(folder, gpus)
    except (AssertionError, ValueError, ZeroDivisionError):
        return False
    return True


def try_copies(folder: Path) -> Json:
    original, cells = load_original(folder), {}
    for path in sorted(folder.glob("copies/*/")):
        try:
            cells[path.name] = compare_weights(load(path), original)
        except Exception as error:
            cells[path.name] = {"faults": [describe_error(error)]}
    splits = [path.parent for path in folder.glob("**/try-splitting")]
    return {"cells": cells, "gpus": {path.name: [1] + [n for n in (2, 4) if can_split(path, n)] for path in splits}}


def main(command: str, report: str = "", *folders: str) -> None:
    if command == "architectures":
        Path(report).write_text("\n".join(sorted(registry.ModelRegistry.get_supported_archs())))
        return
    take_out_kernels()
    run_each({"ask": ask, "try": try_copies}[command], map(Path, folders), report)


if __name__ == "__main__":
    main(*sys.argv[1:])
