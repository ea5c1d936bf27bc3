"""Convert a real model with every scheme, and print what compare-models says of each copy, as a table.

python -m tools.quality [--model NAME] [ROW ...]
"""

import argparse
import contextlib
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path

from clef_fp8.base.jsonfile import Json, read_json
from clef_fp8.base.options import CALIBRATION_TOKENS, DEFAULT_CONTEXT
from clef_fp8.cli import calibrate_model, compare_models, convert_weights

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct@12fd25f77366fa6b3b4b768ec3050bf629380bac"
CALIBRATED, PEER = "--calibration", "GPTQ"
BLOCKS = "--block-size 64 64"  # the model's width is 576
# What follows --scheme.
ROWS = [f"fp8-block {BLOCKS}", "fp8-channel", "fp8-tensor", "int8", f"FP8_BLOCK {BLOCKS}", "FP8_DYNAMIC", "W8A8"]
ROWS += ["W8A16", "W4A16", "NVFP4A16", "NVFP4A16 --search-scales", "MXFP4", "MXFP4A16", "MXFP8", "MXFP8A16"]
ROWS += [f"{scheme} {CALIBRATED}" for scheme in ("FP8", "W8A16", "W4A16", "NVFP4A16", "NVFP4")]
ROWS += [f"W4A16 {CALIBRATED} --max-size {size}" for size in ("120MB", "130MB", "130MB --upgrade-to W8A8", "145MB")]


def call(main: Callable[[list[str]], int], *arguments: object) -> None:
    with contextlib.redirect_stdout(sys.stderr):
        if status := main(list(map(str, arguments))):
            sys.exit(status)


def run_gptq(name: str, copy: Path, tokens: int) -> None:
    """llm-compressor's best recipe for W4A16, on the text that calibrate-model uses."""
    import transformers
    from compressed_tensors.quantization import preset_name_to_scheme
    from datasets import Dataset
    from llmcompressor import oneshot
    from llmcompressor.modifiers.gptq import GPTQModifier

    from clef_fp8.measure.running.weights import open_files
    from clef_fp8.measure.text import built_in_documents, cut_passages

    folder = open_files(name).folder
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    documents = built_in_documents("clef_fp8.measure.calibration", has_template=True)
    rows = [list(passage.tokens) for passage in cut_passages(documents, tokenizer, tokens, DEFAULT_CONTEXT)]
    text = Dataset.from_dict({"input_ids": rows, "attention_mask": [[1] * len(row) for row in rows]})
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype="float32")  # many CPUs are slow at BF16
    scheme = preset_name_to_scheme("W4A16", ["Linear"])
    scheme.weights.observer, scheme.weights.group_size = "imatrix_mse", 64 if model.config.hidden_size % 128 else 128
    recipe = GPTQModifier(config_groups={"group_0": scheme}, ignore=["lm_head", "re:.*router.*"])
    with contextlib.redirect_stdout(sys.stderr):
        oneshot(model=model, processor=tokenizer, recipe=recipe, dataset=text, num_calibration_samples=len(rows))
    model.save_pretrained(copy)


def measure(row: str, args: argparse.Namespace, *flags: str) -> tuple[Json, float]:
    """And the seconds that making the copy took."""
    with tempfile.TemporaryDirectory() as work:
        copy, result, started = Path(work, "copy"), Path(work, "result.json"), time.monotonic()
        if row == PEER:
            run_gptq(args.model, copy, args.tokens)
        else:
            words = [f"{word}={args.calibration}" if word == CALIBRATED else word for word in row.split()]
            call(convert_weights.main, "--src", args.model, "--dst", copy, "--quiet", "--scheme", *words)
        seconds = time.monotonic() - started
        call(compare_models.main, args.model, copy, "--json", result, *(f"--text={each}" for each in args.text), *flags)
        return read_json(result), seconds


def print_row(name: str, size: int, figures: Json, seconds: str = "") -> None:
    low, high = figures["kl_interval"]
    kl = f"{figures['kl_mean']:.4f} ({low:.4f}–{high:.4f})"
    print(f"| {name} | {size / 1e6:.0f} | {kl} | {figures['same_top_token']:.1%} | {seconds} |", flush=True)


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("rows", nargs="*", metavar="ROW", help=f"what follows --scheme, or {PEER} for llm-compressor's")
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--calibration", type=Path, metavar="FILE", help="keep the calibration here, or use it again")
    parser.add_argument("--tokens", type=int, default=CALIBRATION_TOKENS, help="to calibrate on")
    parser.add_argument("--text", type=Path, action="append", default=[], help="to judge by, in place of the built-in")
    args = parser.parse_args(argv)
    rows = args.rows or [*ROWS, PEER]
    with tempfile.TemporaryDirectory() as work:
        args.calibration, started = args.calibration or Path(work, "calibration"), time.monotonic()
        if any(CALIBRATED in row for row in rows) and not args.calibration.exists():
            call(calibrate_model.main, args.model, "--out", args.calibration, "--tokens", args.tokens)
            print(f"Calibrating took {time.monotonic() - started:.0f} s.\n")
        print("| Scheme | MB | KL (95% interval) | Same top token | Seconds |\n|---|--:|--:|--:|--:|")
        for row in rows:
            result, seconds = measure(row, args) if row == ROWS[0] else measure(row, args, "--no-noise")
            if result["noise"]:
                print_row("the original in BF16", result["original"]["bytes"], result["noise"])
            print_row(f"`{row.removesuffix(BLOCKS).strip()}`", result["copy"]["bytes"], result, f"{seconds:.0f}")


if __name__ == "__main__":
    main()
