"""Convert a real model with every scheme, and print how far each copy's next-token distribution moves from BF16's.

python -m tools.quality
"""

from __future__ import annotations

import contextlib
import sys
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path

import torch
import transformers

import convert_weights
from clef_fp8 import quantizer
from clef_fp8.engine.jsonfile import read_json
from clef_fp8.engine.manifest import read_manifest
from clef_fp8.engine.origin import SourceRequest, decide_origin
from clef_fp8.engine.source import fetch_files, open_source
from clef_fp8.models.files import CONFIG, LONE_SHARD

ROOT = Path(__file__).parent.parent
WINDOW = 512
BLOCKS = ("--block-size", "64", "64")  # the model's width is 576
# Each row's name, its script, and its flags.
SCHEMES: Sequence[tuple[str, Callable[[list[str]], int], Sequence[str]]] = (
    ("`quantize_fp8.py`", quantizer.main, ("--unverified", *BLOCKS)),
    ("`fp8-block --format compressed-tensors`", convert_weights.main, ("--format", "compressed-tensors", *BLOCKS)),
    ("`fp8-block`", convert_weights.main, BLOCKS),
    ("`fp8-block --scale-fmt ue8m0`", convert_weights.main, ("--scale-fmt", "ue8m0", *BLOCKS)),
    ("`fp8-channel`", convert_weights.main, ("--scheme", "fp8-channel")),
    ("`fp8-tensor`", convert_weights.main, ("--scheme", "fp8-tensor")),
    ("`int8`", convert_weights.main, ("--scheme", "int8")),
)


def fetch_model() -> Path:
    """The source of the top-level manifest."""
    source = open_source(*decide_origin(SourceRequest(), read_manifest(ROOT)), rules=1, threads=1)
    return fetch_files(source.store, source.stamps)


def read_tokens(model: Path, count: int) -> torch.Tensor:
    """The start of this project's licence, as rows of at most WINDOW tokens."""
    text = " ".join((ROOT / "LICENSE").read_text().split())
    tokens = transformers.AutoTokenizer.from_pretrained(model)(text, return_tensors="pt").input_ids[0]
    return tokens[:count].reshape(-1, min(count, WINDOW))


def predict(folder: Path, tokens: torch.Tensor) -> torch.Tensor:
    """Log-probabilities [tokens, vocabulary], in F32. In the compressed-tensors format activations are rounded too."""
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    with torch.no_grad():
        return torch.cat([model(row[None]).logits[0].log_softmax(-1) for row in tokens])


def compare(reference: torch.Tensor, candidate: torch.Tensor) -> tuple[float, float]:
    """The mean KL divergence in nats, and the share of positions with the same top token."""
    divergence = (reference.exp() * (reference - candidate)).sum(-1).mean()
    return float(divergence), float((reference.argmax(-1) == candidate.argmax(-1)).float().mean())


def run(script: Callable[[list[str]], int], source: Path, destination: Path, *flags: str) -> Path:
    with contextlib.redirect_stdout(sys.stderr):
        if status := script(["--src", str(source), "--dst", str(destination), *flags]):
            sys.exit(status)
    return destination


def weight_error(source: Path, decoded: Path) -> float:
    """The mean over the weights that changed. Unlike a manifest's figure, it spans a chain of conversions."""
    from safetensors.torch import load_file

    before, after = (load_file(folder / LONE_SHARD) for folder in (source, decoded))
    errors = [(after[name].float() - weight.float()).norm() / weight.float().norm() for name, weight in before.items()]
    return float(torch.stack([error for error in errors if error]).mean())


def main() -> None:
    source = fetch_model()
    tokens = read_tokens(source, 4 * WINDOW)
    reference = predict(source, tokens)
    print(
        "| Scheme | Size | Weight error | KL, weights only | Same top token | KL, with activations | Same top token |"
    )
    print("|---|--:|--:|--:|--:|--:|--:|")
    print(f"| the original | {(source / LONE_SHARD).stat().st_size / 1e6:.0f} MB | | | | | |")
    with tempfile.TemporaryDirectory() as name:
        work = Path(name)
        copies = {label: run(script, source, work / str(n), *flags) for n, (label, script, flags) in enumerate(SCHEMES)}
        for scheme in ("int8", "bf16"):
            copy = run(convert_weights.main, copies["`fp8-block`"], work / scheme, "--scheme", scheme)
            copies[f"`{scheme}` from `fp8-block`"] = copy
        for label, copy in copies.items():
            config = read_json(copy / CONFIG).get("quantization_config", {})
            decoded = run(convert_weights.main, copy, copy.with_suffix(".bf16"), "--scheme", "bf16") if config else copy
            cells = [label, f"{(copy / LONE_SHARD).stat().st_size / 1e6:.0f} MB"]
            cells += [f"{weight_error(source, decoded):.2%}"]
            for folder in (decoded, copy) if "config_groups" in config else (decoded,):
                divergence, same = compare(reference, predict(folder, tokens))
                cells += [f"{divergence:.4f}", f"{same:.1%}"]
            print("| " + " | ".join(cells + [""] * (7 - len(cells))) + " |", flush=True)


if __name__ == "__main__":
    main()
