"""The command compare-models. It loads torch only once the command line is known to be right."""

import argparse
import json
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import parity
from clef_fp8.base.errors import ConversionError
from clef_fp8.base.jsonfile import Json, read_json
from clef_fp8.checkpoint.files import CARD, MANIFEST, READ_BY_LOADERS, list_unexcused
from clef_fp8.checkpoint.store import Folder
from clef_fp8.cli.compare_arguments import make_parser
from clef_fp8.cli.with_torch import require_torch, run_explaining
from clef_fp8.measure.errors import BrokenCopy

RUN_FILES = ("original.json", "copy.json", "noise.json")


def require_excused(output: Path, model: Path) -> None:
    """An output inside a copy must leave it passing --verify."""
    output, folder = output.parent.resolve() / output.name, model.resolve()
    if not (output.is_relative_to(folder) and (folder / MANIFEST).is_file()):
        return
    name = output.relative_to(folder).as_posix()
    if name in read_json(folder / MANIFEST).get("files", ()) or name in list_unexcused([name, *Folder(folder).names()]):
        fault = f"Writing {name} would make {model} fail --verify"
        raise ConversionError(f"{fault}. Write it elsewhere, or there as report-NAME.md or report-NAME.json.")


def check_outputs(args: argparse.Namespace) -> None:
    """Before the long part. An earlier verdict goes first, so that no failure leaves its PASS behind."""
    parity.remove_earlier_verdict(args.report, args.json)
    outputs = [args.report, args.report and parity.figure_of(args.report), args.json]
    outputs += [args.runs / name for name in RUN_FILES] if args.runs else []
    in_models = [path for name in (args.original, args.copy) for path in Path(name).glob("*")]
    vital = [path for path in in_models if READ_BY_LOADERS.fullmatch(path.name) or path.name.endswith("index.json")]
    vital += [path for path in in_models if path.name in (MANIFEST, CARD)]
    parity.require_distinct(outputs, [*args.text, *args.requests, *vital])
    for path in args.text:
        path.stat()  # one that the tokens do not reach is never opened
    for path in filter(None, outputs):
        for model in (args.original, args.copy):
            require_excused(path, Path(model))
        path.parent.mkdir(parents=True, exist_ok=True)


def compare_by(args: argparse.Namespace) -> tuple[Json, dict[str, Any]]:
    check_outputs(args)
    require_torch("compare-models")
    from clef_fp8.measure.run import compare

    try:
        return compare(args)
    except BrokenCopy as error:
        return {"verdict": "FAIL", "error": str(error), "kl_mean": None, "same_top_token": None}, {}


def run(args: argparse.Namespace) -> int:
    result, metrics = compare_by(args)
    from clef_fp8.cli.compare_figure import draw_figure
    from clef_fp8.cli.compare_report import as_markdown, as_text
    from clef_fp8.cli.display import print_lines

    print_lines(*as_text(result).split("\n"))
    if args.report:
        figure = parity.figure_of(args.report)
        if metrics:
            parity.write_file(figure, draw_figure(result, metrics))
        parity.write_file(args.report, as_markdown(result, figure).encode(errors="backslashreplace"))
    if args.json:
        parity.write_file(args.json, json.dumps(result, indent=2, allow_nan=False).encode() + b"\n")
    return 1 if result["verdict"] == "FAIL" else 0


def main(argv: Sequence[str] | None = None) -> int:
    argv = sys.argv[1:] if argv is None else argv
    try:
        args = make_parser().parse_args(argv)
    except SystemExit as stop:
        if stop.code:
            parity.clear_outputs_of_bad_command(argv)
        return int(stop.code or 0)
    return run_explaining(run, args)
