"""Run with a transformers' Python: in_transformers.py ask|try REPORT FOLDER..."""

import contextlib
import json
import re
import sys
from collections.abc import Iterator
from copy import deepcopy
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import transformers
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightTransform
from transformers.quantizers.base import get_keys_to_not_convert
from transformers.quantizers.quantizer_finegrained_fp8 import FineGrainedFP8HfQuantizer

from clef_fp8.base.warnings import UNLESS_DEQUANTIZED
from tools.engines.held_by_vllm import LARGEST_ERROR
from tools.engines.jobs import Json, describe_error, read_report, run_each
from tools.engines.tags import EXPERT_NAMES, find_tags, read_tensors, split_stacks, tag_matrices

BF16_ROUNDING = 2**-7  # of a scale, and then of value × scale
TOKENS = torch.randint(3, 250, (1, 16), generator=torch.Generator().manual_seed(0))


def class_of(folder: Path) -> Any:
    return getattr(transformers, read_report(folder, "built")["class"])


@torch.no_grad()
def answer(model: Any) -> Any:
    config, inputs = model.config, {"input_ids": TOKENS}
    if model.main_input_name == "input_features":
        inputs = {"input_features": torch.ones(1, config.num_mel_bins, 2 * config.max_source_positions).to(model.dtype)}
    elif model.main_input_name == "pixel_values" and not model.can_generate():
        inputs = {"pixel_values": torch.ones(1, 3, config.image_size, config.image_size).to(model.dtype)}
    return model(**inputs, **({"decoder_input_ids": TOKENS} if config.is_encoder_decoder else {}))[0]


def load_original(folder: Path) -> tuple[Any, bool]:
    """And whether it answers to tokens alone."""
    transformers.AutoConfig.from_pretrained(folder / "original")  # the class alone would take a type that is unknown
    model, report = class_of(folder).from_pretrained(folder / "original", output_loading_info=True)
    if report["missing_keys"]:
        raise ValueError(f"The original lacks {min(report['missing_keys'])}.")
    try:
        return model, bool(answer(model).isfinite().all())
    except Exception as error:
        describe_error(error)
        return model, False


def ties_head(model_class: Any, config: Any) -> bool:
    """Where the config asks for that. Some classes ignore it."""
    config = deepcopy(config)
    config.tie_word_embeddings = config.get_text_config().tie_word_embeddings = True
    try:
        with torch.device("meta"):
            model = model_class(config)
        head = model.get_output_embeddings()
        return head is None or head.weight is model.get_input_embeddings().weight
    except Exception as error:
        describe_error(error)
        return False


def ties_by_default(folder: Path) -> bool:
    config = transformers.AutoConfig.from_pretrained(folder / "original")  # a model's class may name another
    return any(getattr(type(each), "tie_word_embeddings", False) for each in (config, config.get_text_config()))


def list_skipped_by_default(model: Any) -> Iterator[str]:
    """What this class or its base skips where an fp8 config has no list, and would otherwise quantize."""
    for each in (model, model.base_model):
        linears = {name for name, module in each.named_modules() if isinstance(module, torch.nn.Linear)}
        yield from linears.intersection(get_keys_to_not_convert(each))


def list_beside_text(model: Any) -> set[Any]:
    """The modules of towers and their projections, whatever they are called."""
    if model.config.get_text_config() is model.config or model.config.is_encoder_decoder:
        return set()
    in_text = set(model.get_decoder().parameters())  # DiffusionGemma has them twice, and tied
    return {module for module in model.modules() if in_text.isdisjoint(module.parameters())}


def list_renamings(model: Any) -> list[Any] | None:
    """As `Renaming`s. None if one has code of its own."""
    renamings = []
    for each in get_model_conversion_mapping(model):
        if re.search(r"LayerNorm|weight_[gv]", each.source_patterns[0]):  # every class has these, and none is a module
            continue
        if type(each).rename_source_key is not WeightTransform.rename_source_key:
            return None
        scopes = [""]
        if each.scope_prefix is not None:
            base, scope = (f"{prefix}." if prefix else "" for prefix in (each.base_model_prefix, each.scope_prefix))
            scopes = [base + scope, scope]
        renamings.append([scopes, each.compiled_sources.pattern, each.target_patterns[0]])
    return renamings


def ask(folder: Path) -> Json:
    original, _ = load_original(folder)
    tensors = tag_matrices(read_tensors(folder / "original"))

    def load(tensors: dict[str, Any]) -> Any:
        options = {"config": original.config, "output_loading_info": True, "ignore_mismatched_sizes": True}
        return class_of(folder).from_pretrained(None, state_dict=dict(tensors), **options)

    model, _ = load(tensors)
    beside_text = list_beside_text(model)
    modules = [
        {"name": name, "class": "Linear" if isinstance(module, torch.nn.Linear) else type(module).__name__}
        | {
            "stored": stored,
            "is_head": module is model.get_output_embeddings(),
            "is_beside_text": module in beside_text,
        }
        for name, module, stored in find_tags(model, list(tensors))
    ]
    single = dict(split_stacks(tensors, EXPERT_NAMES[0]))
    reads_only_stacks = single.keys() != tensors.keys() and bool(load(single)[1]["missing_keys"])
    shapes = {name: tensor.shape for name, tensor in tensors.items() if tensor.ndim > 1}
    prefix, saved_as = original.base_model_prefix, {}
    if {f"{prefix}.{name}" for name in tensors} <= original.state_dict().keys():
        saved_as = {part: f"{prefix}.{part}" for part in sorted({name.partition(".")[0] for name in tensors})}
    report = {"modules": modules, "shapes": shapes, "reads_only_stacks": reads_only_stacks, "saved_as": saved_as}
    matrices = [name for name, each in model.named_modules() if isinstance(each, torch.nn.Linear | torch.nn.Embedding)]
    report |= {"renamings": list_renamings(original), "matrices": matrices}
    return report | {
        "ties_head": ties_head(type(original), original.config),
        "ties_by_default": ties_by_default(folder),
        "skipped_by_default": sorted(list_skipped_by_default(original)),
    }


def load_copy(folder: Path, copy: Path) -> Any:
    """By its own lines. One that has none, as it is warned of, is tried all the same."""
    advice = "".join(path.read_text() for path in copy.glob("QUANTIZATION.md"))
    if lines := re.search(r"```python\n(.*?)```", advice, re.DOTALL):
        names: dict[str, Any] = {}
        with contextlib.chdir(copy):
            exec(lines[1], names)
        return names["model"]
    dequantize = transformers.CompressedTensorsConfig(run_compressed=False)
    if json.loads((copy / "config.json").read_bytes())["quantization_config"]["quant_method"] == "fp8":
        dequantize = transformers.FineGrainedFP8Config(dequantize=True)
    return class_of(folder).from_pretrained(copy, quantization_config=dequantize)


def stack_experts(weights: dict[str, Any], stack: str, count: int) -> Any:
    """transformers holds Llama 4's experts one by one when they are quantized."""
    parent, name = stack.removesuffix("_proj").rsplit(".", 1)
    experts = ([weights[f"{parent}.{n}.{part}_proj.weight"] for part in name.split("_")] for n in range(count))
    return torch.stack([torch.cat(expert).T for expert in experts])


def find_faults(model: Any, original: Any, limit: float) -> Iterator[str]:
    """Every weight is held against the original's, so a tower that no token passes is checked too."""
    found = model.state_dict()
    for name, weight in original.state_dict().items():
        loaded = found[name] if name in found else stack_experts(found, name, len(weight))
        error = float((loaded.float() - weight.float()).norm() / weight.float().norm().clamp(min=1e-20))
        if not (error <= limit + BF16_ROUNDING or torch.equal(loaded, weight)):
            yield f"{name} is off by {error:.3g}"


def list_missing_as_text(model: Path) -> list[str]:
    return sorted(transformers.AutoModelForCausalLM.from_pretrained(model, output_loading_info=True)[1]["missing_keys"])


def loads_as_text(folder: Path, original: Any) -> bool:
    """Whether a second class takes the text model out of the whole, and so names its modules otherwise."""
    second = transformers.MODEL_FOR_CAUSAL_LM_MAPPING.get(type(original.config), type(original))
    return second is not type(original) and not list_missing_as_text(folder / "original")


def list_unloaded(model_class: Any, copy: Path) -> list[str]:
    """As a GPU loads it. Dequantizing reads no ignore list in the fp8 format, and may take 1 for a missing scale."""
    try:
        with mock.patch.object(FineGrainedFP8HfQuantizer, "validate_environment"):
            report = model_class.from_pretrained(copy, output_loading_info=True)[1]
    except Exception as error:  # no wrong weights, then
        describe_error(error)
        return []
    unread = sorted(report["unexpected_keys"])
    absent = {name.rpartition(".")[0] for name in unread if name.endswith((".weight", ".weight_packed"))}  # a tower
    dropped = [f"drops {name}" for name in unread if "_scale" in name and name.rpartition(".")[0] not in absent]
    return dropped + [f"lacks {name}" for name in sorted(report["missing_keys"])]


def try_copies(folder: Path) -> Json:
    (original, answers), cells = load_original(folder), {}
    has_text_model = loads_as_text(folder, original)
    for copy in sorted(folder.glob("copies/*/")):
        try:
            model = load_copy(folder, copy)
            is_ours = (copy / "MANIFEST.json").exists()
            limit = read_report(copy, "MANIFEST")["relative_error_max"] if is_ours else LARGEST_ERROR[4]
            is_finite = not answers or answer(model).isfinite().all()  # first, as that dequantizes a mix
            faults = list(find_faults(model, original, limit)) or ([] if is_finite else ["Its answer is not finite."])
            if has_text_model and not faults:
                faults = [f"lacks {name}" for name in list_missing_as_text(copy)]
                faults += list_unloaded(transformers.AutoModelForCausalLM, copy)
                faults = [f"As a text model, it {each}." for each in faults]
            faults = faults or [f"{UNLESS_DEQUANTIZED}it {each}" for each in list_unloaded(class_of(folder), copy)]
        except Exception as error:
            faults = [describe_error(error)]
        cells[copy.name] = {"faults": faults}
    return {"cells": cells, "has_forward_pass": answers}


def main(command: str, report: str, *folders: str) -> None:
    run_each({"ask": ask, "try": try_copies}[command], map(Path, folders), report)


if __name__ == "__main__":
    main(*sys.argv[1:])
