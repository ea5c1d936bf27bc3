"""Following tensors through a loader: each is filled with a number of its own, and looked for in the loaded model."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file

FIRST_TAG = 0x4100  # the bits of 8.0 in BF16, whose next thousand values F16 holds too
EXPERT_NAMES = "gate_proj up_proj down_proj", "w1 w3 w2"
# Which of an expert's three matrices a stack holds.
STACKS = {"gate_up_proj": (0, 1), "input_linear": (0, 1), "gate_proj": (0,), "up_proj": (1,), "down_proj": (2,)}
STACKS |= {"output_linear": (2,)}


def read_tensors(folder: Path) -> dict[str, Any]:
    return {name: tensor for path in sorted(folder.glob("*.safetensors")) for name, tensor in load_file(path).items()}


def tag_matrices(tensors: dict[str, Any]) -> dict[str, Any]:
    def tag(number: int, tensor: Any) -> Any:
        value = torch.tensor(FIRST_TAG + number, dtype=torch.int16).view(torch.bfloat16).item()
        return torch.full_like(tensor, value) if tensor.ndim > 1 and tensor.is_floating_point() else tensor

    return {name: tag(number, tensor) for number, (name, tensor) in enumerate(tensors.items())}


def split_stacks(tensors: dict[str, Any], expert_names: str) -> Iterator[tuple[str, Any]]:
    """Under the names of single experts. Only the names and shapes matter."""
    for name, tensor in tensors.items():
        match = re.fullmatch(rf"(.*?)\.(?:experts\.)?({'|'.join(STACKS)})(\.weight)?", name)
        if not (match and tensor.ndim == 3):
            yield name, tensor
            continue
        members = [expert_names.split()[index] for index in STACKS[match[2]]]
        for number, expert in enumerate(tensor):
            for member, part in zip(members, expert.chunk(len(members)), strict=True):
                yield f"{match[1]}.experts.{number}.{member}.weight", part.clone()


def find_tags(model: Any, names: Sequence[str]) -> Iterator[tuple[str, Any, list[str]]]:
    """Each module that holds tagged tensors, by name and itself, and their stored names."""
    for module_name, module in model.named_modules():
        matrices = [weight for weight in module.parameters(recurse=False) if weight.ndim > 1]
        bits = {bits for weight in matrices for bits in weight.data.bfloat16().view(torch.int16).unique().tolist()}
        if found := [name for number, name in enumerate(names) if FIRST_TAG + number in bits]:
            yield module_name, module, found
