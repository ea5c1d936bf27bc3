"""Convert a real model with every scheme, and print what compare-models says of each copy, as a table.

python -m tools.quality [ROW ...]
"""

import contextlib
import sys
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path

from clef_fp8.base.jsonfile import Json, read_json
from clef_fp8.cli import compare_models as cli, convert_weights as converter

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct@12fd25f77366fa6b3b4b768ec3050bf629380bac"
BLOCKS, GROUPS = ("--block-size", "64", "64"), ("--group-size", "64")  # the model's width is 576
# What follows --scheme, and the flags that this model needs with it.
ROWS: dict[str, Sequence[str]] = {
    "fp8-block": BLOCKS, "fp8-channel": (), "fp8-tensor": (), "int8": (), "FP8_BLOCK": BLOCKS, "FP8_DYNAMIC": (),
    "W8A8": (), "W8A16": GROUPS, "W4A16": GROUPS, "NVFP4A16": (), "NVFP4A16 --search-scales": (), "MXFP4": (),
    "MXFP4A16": (), "MXFP8": (), "MXFP8A16": (),
}  # fmt: skip


def call(main: Callable[[list[str]], int], *arguments: object) -> None:
    with contextlib.redirect_stdout(sys.stderr):
        if status := main(list(map(str, arguments))):
            sys.exit(status)


def measure(row: str, *flags: str) -> Json:
    with tempfile.TemporaryDirectory() as work:
        copy, result = Path(work, "copy"), Path(work, "result.json")
        call(converter.main, "--src", MODEL, "--dst", copy, "--quiet", "--scheme", *row.split(), *ROWS[row])
        call(cli.main, MODEL, copy, "--json", result, *flags)
        return read_json(result)


def print_row(name: str, size: int, rounded: str, figures: Json) -> None:
    low, high = figures["kl_interval"]
    kl = f"{figures['kl_mean']:.4f} | {low:.4f} to {high:.4f}"
    print(f"| {name} | {size / 1e6:.0f} MB | {rounded} | {kl} | {figures['same_top_token']:.1%} |", flush=True)


def main(rows: Sequence[str]) -> None:
    if unknown := [row for row in rows if row not in ROWS]:
        sys.exit(f"There is no row {unknown[0]!r}. Choose from: {', '.join(ROWS)}")
    for row in rows:
        is_first = row == next(iter(ROWS))
        result = measure(row) if is_first else measure(row, "--no-noise")
        if is_first:
            print("| Scheme | Size | Activations | KL | 95% interval | Same top token |\n|---|--:|---|--:|--:|--:|")
            print_row("the original in BF16", result["original"]["bytes"], "", result["noise"])
        rounded = "rounded" if result["copy"]["rounds_activations"] else ""
        print_row(f"`{row}`", result["copy"]["bytes"], rounded, result)


if __name__ == "__main__":
    main(sys.argv[1:] or list(ROWS))
