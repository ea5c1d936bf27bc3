"""Make a miniature Clef release that can be served: the real architecture, processor and head code, random weights.

python -m tools.make_miniature FOLDER
"""

import argparse
import json
import shutil
from importlib.metadata import distribution
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from safetensors.torch import save_file
from tokenizers import Tokenizer, pre_tokenizers, trainers
from transformers import Qwen3_5Tokenizer

import parity
from clef_fp8.serve.release import HEAD_CODE, HEAD_CONFIG, HEAD_WEIGHTS, import_head_code
from tools.make_standin import clef_config, write_backbone

LAYERS = 4  # one period of Clef's pattern: three layers of linear attention, then one of full attention
SHARD_BYTES = 2_900_000  # four shards, as the real release has
VOCABULARY = 5120
SPECIAL_TOKENS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>", "<think>", "</think>"]
MEDIA_TOKENS = {
    "vision_start_token_id": "<|vision_start|>",
    "vision_end_token_id": "<|vision_end|>",
    "image_token_id": "<|image_pad|>",
    "video_token_id": "<|video_pad|>",
}


def write_json(path: Path, value: dict[str, Any]) -> None:
    path.write_text(json.dumps(value, indent=2) + "\n")


def collect_prompt_text(code: Any) -> list[str]:
    """Each piece of text that the release's encoder tokenizes for parity.py's built-in requests."""
    pieces = []

    def record(text: str, add_special_tokens: bool) -> SimpleNamespace:
        pieces.append(text)
        return SimpleNamespace(input_ids=[0])

    for request in parity.built_in_text_requests():
        code.encode_record(record, request.body)
    return pieces


def write_tokenizer(folder: Path, corpus: list[str]) -> Tokenizer:
    """Byte-level BPE, so it reads any text, of the class that newer versions of transformers impose on Qwen3.5."""
    special_tokens = [*SPECIAL_TOKENS, *MEDIA_TOKENS.values()]
    tokenizer = Qwen3_5Tokenizer().backend_tokenizer
    trainer = trainers.BpeTrainer(
        vocab_size=VOCABULARY,
        special_tokens=special_tokens,
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator(corpus, trainer)
    tokenizer.save(str(folder / "tokenizer.json"))
    write_json(
        folder / "tokenizer_config.json",
        {"tokenizer_class": "Qwen3_5Tokenizer", "eos_token": "<|im_end|>", "pad_token": "<|endoftext|>"},
    )
    return tokenizer


def write_processor(folder: Path, vision: dict[str, Any]) -> None:
    shared = {
        "image_mean": [0.5] * 3,
        "image_std": [0.5] * 3,
        "merge_size": vision["spatial_merge_size"],
        "patch_size": vision["patch_size"],
        "temporal_patch_size": vision["temporal_patch_size"],
        "size": {"shortest_edge": 256**2, "longest_edge": 4096**2},  # despite the names, areas in pixels
    }
    write_json(
        folder / "processor_config.json",
        {
            "processor_class": "Qwen3VLProcessor",
            "image_processor": {"image_processor_type": "Qwen2VLImageProcessor"} | shared,
            "video_processor": {"video_processor_type": "Qwen3VLVideoProcessor"} | shared,
        },
    )


def write_head(folder: Path, code: Any, hidden_size: int, seed: int) -> None:
    config = {"hidden_size": hidden_size, "width": 64, "routing_layers": 2, "layers": 4, "heads": 4, "feedforward": 256}
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        head = code.JointSchemaHead(**config).to(torch.bfloat16)
    save_file(head.state_dict(), folder / HEAD_WEIGHTS)
    shutil.copymode(folder / HEAD_CODE, folder / HEAD_WEIGHTS)  # safetensors writes 0600
    write_json(folder / HEAD_CONFIG, config)


def make_miniature(folder: Path, seed: int = 0) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    source = distribution("clef-finetune").locate_file(f"clef_finetune/_vendor/{HEAD_CODE}")
    shutil.copyfile(str(source), folder / HEAD_CODE)
    code = import_head_code((folder / HEAD_CODE).read_bytes(), folder / HEAD_CODE)
    tokenizer = write_tokenizer(folder, collect_prompt_text(code))

    config = clef_config("tiny") | {key: tokenizer.token_to_id(token) for key, token in MEDIA_TOKENS.items()}
    config["text_config"] |= {
        "eos_token_id": tokenizer.token_to_id("<|endoftext|>"),
        "layer_types": config["text_config"]["layer_types"][:LAYERS],
        "num_hidden_layers": LAYERS,
        "vocab_size": VOCABULARY,
    }
    config["random_weights"] = True  # copies inherit it, the server repeats it, and the report warns of it
    write_processor(folder, config["vision_config"])
    write_head(folder, code, config["text_config"]["hidden_size"], seed)
    write_backbone(folder, config, max_shard_size=SHARD_BYTES, seed=seed)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        parser.error(f"{folder} is not an empty folder")
    make_miniature(folder)


if __name__ == "__main__":
    main()
