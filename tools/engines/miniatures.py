"""Run with each transformers, the oldest first, as the newest reads what that saves: miniatures.py WORK [MODEL_TYPE...]

Each model type whose class vLLM knows gets WORK/TYPE/original, with random weights, saved as its releases are.
"""

import json
import re
import sys
from functools import partial
from itertools import cycle
from pathlib import Path

import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers.models.auto import modeling_auto

from tools.engines.configs import PAIRS, SETTINGS, make_config, merge
from tools.engines.jobs import Json, read_report, run_each

TASKS = modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
MOST_WEIGHTS = 40_000_000
SIZES = 0.02, 0.01, 0.028, 0.014, 0.007


def list_classes(work: Path) -> dict[str, tuple[str, str]]:
    """By model type, the class in transformers and in vLLM, which spells it as releases do: PhiMoE for Phimoe."""
    in_vllm = {name.lower(): name for path in work.glob("*.architectures") for name in path.read_text().split()}
    names = ((model_type, name) for task in TASKS for model_type, name in task.items())
    return {model_type: (name, in_vllm[name.lower()]) for model_type, name in names if name.lower() in in_vllm}


def respell_as_released(folder: Path, architecture: str) -> None:
    """Where save_pretrained writes what no release has, and vLLM cannot read."""
    config, tensors = json.loads((folder / "config.json").read_bytes()), load_file(folder / "model.safetensors")
    names = {r"^backbone\.embedding\.": "backbone.embeddings."}
    names[r"block_sparse_moe(?=\.(gate|up|down)_proj\.)"] = "mlp"  # a dense layer of Kimi Linear
    if re.match("clip|siglip", (config.get("vision_config") or {}).get("model_type", "")):
        names[r"(?<=vision_tower\.)(?!vision_model)"] = "vision_model."
    for pattern, replacement in names.items():
        tensors = {re.sub(pattern, replacement, name): tensor.clone() for name, tensor in tensors.items()}
    config = merge(config, SETTINGS.get(config["model_type"], {}))
    text_config = config.get("text_config") or config
    if any(name.endswith("gate.e_score_correction_bias") for name in tensors):
        text_config.setdefault("topk_method", "noaux_tc")
    if kinds := text_config.get("mlp_layer_types"):
        text_config["first_k_dense_replace"] = kinds.count("dense")
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    (folder / "config.json").write_text(json.dumps(config | {"architectures": [architecture]}, indent=2))


def build(classes: dict[str, tuple[str, str]], folder: Path) -> Json:
    class_name, architecture = classes[folder.name]
    model_class, config = getattr(transformers, class_name), make_config(folder.name)
    with torch.device("meta"):
        sizes = {name: weight.numel() for name, weight in model_class._from_config(config).named_parameters()}
    if sum(sizes.values()) > MOST_WEIGHTS:
        raise ValueError(f"It stays large, as in {max(sizes, key=sizes.__getitem__)}.")
    torch.manual_seed(0)
    model = model_class._from_config(config, dtype=torch.bfloat16)
    with torch.no_grad():
        matrices = (weight for weight in model.parameters() if weight.ndim > 1)
        # Matrices and rows of unlike sizes give unlike scales, so that a scale in the wrong place shows.
        for weight, size in zip(matrices, cycle(SIZES)):
            weight.normal_(std=size).mul_(0.5 + torch.rand(*weight.shape[:-1], 1))
        for name, bias in model.named_parameters():
            if name.endswith(".bias"):
                bias.normal_(std=0.1)  # they start as zeros, which look the same in any order
    model.save_pretrained(folder / "original")
    respell_as_released(folder / "original", architecture)
    return {"class": class_name}


def main(work: Path, model_types: list[str]) -> None:
    classes = list_classes(work)
    classes |= {pair: classes[pair.partition("+")[0]] for pair in PAIRS}
    folders = [work / name for name in sorted(classes) if name in model_types or not model_types]
    for folder in folders:
        if (folder / "built.json").exists() and "error" in read_report(folder, "built"):
            (folder / "built.json").unlink()  # by an older transformers
    run_each(partial(build, classes), folders, "built")


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2:])
