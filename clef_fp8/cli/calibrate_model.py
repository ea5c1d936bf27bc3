"""The command calibrate-model. It loads torch only once the command line is known to be right."""

import argparse
import shlex
from collections.abc import Sequence
from pathlib import Path

import parity
from clef_fp8.base.errors import ConversionError
from clef_fp8.base.log import format_size, log, some_of
from clef_fp8.base.options import CALIBRATION_TOKENS
from clef_fp8.cli.with_torch import require_torch, run_explaining
from clef_fp8.measure.results import CalibrationSummary

USAGE = """Run a model once, a layer at a time, and save the statistics by which convert-weights rounds better.

    calibrate-model ORIGINAL --out model.calibration
    convert-weights --src ORIGINAL --dst COPY --scheme W4A16 --calibration model.calibration [--max-size 130MB]

ORIGINAL is a folder or a Hub model (org/name[@revision]): a causal language model, or a Clef release.
One file serves every scheme and size. It holds none of the text.
"""


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "calibrate-model", description=USAGE, formatter_class=argparse.RawDescriptionHelpFormatter, allow_abbrev=False
    )
    add, count = parser.add_argument, parity.between(int, 2, 10**9)
    add("original", metavar="ORIGINAL")
    add("--out", type=Path, required=True, metavar="FILE", help="the calibration file to write; it must be new")
    for flag, purpose in (
        ("--text", "plain text, or chats in JSON or JSON Lines, in place of the built-in text"),
        ("--requests", "for a Clef release: request bodies, one a line, in place of the built-in ones"),
    ):
        add(flag, type=Path, action="append", default=[], metavar="FILE", help=purpose)
    add("--tokens", type=count, metavar="N", help=f"how much of the text to use, from its start ({CALIBRATION_TOKENS})")
    add("--device", help="a torch device (a GPU if there is one)")
    add("--trust-remote-code", action="store_true", help="run the code that the model brings")
    return parser


def calibrate_by(args: argparse.Namespace) -> CalibrationSummary:
    if args.out.exists() or args.out.is_symlink():
        raise ConversionError(f"{args.out} is there already, and copies may depend on it. Name a new file.")
    if args.out.suffix == ".safetensors" or args.out.resolve().is_relative_to(Path(args.original).resolve()):
        raise ConversionError(f"{args.out} would be taken for a part of a model. Name it, elsewhere, NAME.calibration.")
    for path in args.text:
        path.stat()  # one that the tokens do not reach is never opened
    args.out.parent.mkdir(parents=True, exist_ok=True)
    parity.write_file(args.out, b"")  # before the long part
    args.out.unlink()
    require_torch("calibrate-model")
    from clef_fp8.measure.calibration.run import calibrate

    summary = calibrate(args)
    if unreached := summary.unreached:
        log.warning("The text hardly reached %s. Such weights are rounded to nearest.", some_of(unreached, 3))
    return summary


def run(args: argparse.Namespace) -> int:
    summary = calibrate_by(args)
    from clef_fp8.cli.display import print_lines

    inputs = f"{summary.calibrated:,} of {summary.calibrated + len(summary.unreached):,} inputs of Linears"
    flags = ["--src", args.original, "--dst", "COPY", "--scheme", "W4A16", "--calibration", str(summary.path)]
    print_lines(
        f"Done: {summary.path} ({format_size(summary.size)}) describes {inputs}, from {summary.tokens:,} tokens",
        f"Next: convert-weights {shlex.join(flags)}",
    )
    return 0


def main(argv: Sequence[str] | None = None) -> int:
    return run_explaining(run, make_parser().parse_args(argv))
