"""The command convert-weights, which makes every scheme."""

import argparse
import re
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

from clef_fp8.base.errors import ConversionError
from clef_fp8.base.jsonfile import Json
from clef_fp8.base.log import log
from clef_fp8.checkpoint.files import CONVERTER_SCRIPT, QUANTIZER_SCRIPT
from clef_fp8.checkpoint.quantization import COMPRESSED, FP8
from clef_fp8.cli.arguments import make_parser, parse_count, parse_size
from clef_fp8.cli.audit_display import describe_audit
from clef_fp8.cli.display import as_json, describe_verdict, print_lines
from clef_fp8.cli.run import announce_plan, as_a_command, report_copy, run_cli, run_command
from clef_fp8.formats.compressed_tensors import RECIPE_SCHEME
from clef_fp8.formats.table import SCHEMES
from clef_fp8.make.commands import Program, Request, preview_plan
from clef_fp8.make.decide.choice import RECIPE_ALIAS, decide_any
from clef_fp8.make.parts import Share, make_part, merge_parts, plan_part
from clef_fp8.prove.audit.verdict import verify_any
from clef_fp8.prove.reference import BACKENDS
from clef_fp8.prove.results import Audit

SCHEME_LINES = "\n".join(f"  {name:12} {scheme.about}" for name, scheme in SCHEMES.items())
USAGE = f"""Convert a checkpoint to 8 or 4 bits, or back to BF16, and prove the copy right.

    convert-weights --src FOLDER|ORG/NAME --dst FOLDER [--scheme SCHEME]
    convert-weights --verify FOLDER|ORG/NAME [--src ORIGINAL]

Use this for any model. quantize-fp8 is the one-file script for Clef-Flash; compare-models measures what a copy lost.

Schemes (those in capitals are llm-compressor's presets, byte for byte):
{SCHEME_LINES}
  {RECIPE_SCHEME:12} what quantize-fp8 makes; {RECIPE_ALIAS} for short
With no scheme, a quantized source becomes int8, and any other fp8-block or, where blocks do not fit, fp8-channel.

Exit status: 0 done or the same, 1 something differs, 2 the job could not be done.
"""
CONVERT_WEIGHTS = Program(decide_any, {CONVERTER_SCRIPT: None, QUANTIZER_SCRIPT: RECIPE_SCHEME}, BACKENDS)
# The flags of slime's converter and of the MiniMax INT8 converter, so that their command lines work as they are.
ALIASES = {"--src": ["--model-dir", "--source"], "--dst": ["--save-dir", "--output"], "--threads": ["--max-workers"]}


def parse_share(text: str) -> Share:
    match = re.fullmatch(r"(\d{1,6})/(\d{1,6})", text)
    if not match or int(match[1]) >= int(match[2]):
        raise argparse.ArgumentTypeError(f"{text!r} is not I/N with I from 0 to N - 1, such as 0/8")
    return Share(int(match[1]), int(match[2]))


def run_verify(args: argparse.Namespace, request: Request) -> Json:
    verdict = verify_any(request, args.verify, args.manifest, allow_faithful=args.allow_faithful, sample=args.sample)
    if args.quiet and verdict.ok:
        return as_json(verdict)
    if isinstance(verdict, Audit):
        print_lines(*describe_audit(verdict, in_full=not args.quiet))
    else:
        print_lines(*describe_verdict(verdict, in_full=not args.quiet))
    return as_json(verdict)


def run_any(args: argparse.Namespace, request: Request) -> Json:
    if args.verify:
        return run_verify(args, request)
    if args.allow_faithful or args.sample:
        raise ConversionError("--allow-faithful and --sample go with --verify.")
    announce = partial(announce_plan, args)
    if args.merge:
        return report_copy(args, merge_parts(request, args.dst, announce))
    if not args.part:
        return run_command(args, request)
    if args.dry_run:
        preview = preview_plan(plan_part(request, args.part)[1], args.dst or Path())
        announce(preview)
        return as_json(preview)
    summary = make_part(request, args.dst, args.part, announce)
    if not args.quiet:
        print_lines(f"Done: {summary}")
    return {"ok": True, "summary": summary}


def main(argv: Sequence[str] | None = None) -> int:
    parser = make_parser(USAGE, ALIASES)
    which = parser.add_mutually_exclusive_group()
    which.add_argument("--scheme", help="what to make; see above")
    which.add_argument("--strategy", choices=["block", "channel", "tensor"], help="short for --scheme fp8-STRATEGY")
    add, count = parser.add_argument, dict[str, Any](type=parse_count, metavar="N")
    switch = dict[str, Any](action="store_true", default=None)
    add("--format", choices=[FP8, COMPRESSED], help="the layout of fp8-block (fp8)")
    add("--scale-fmt", choices=["ue8m0"], help="round fp8-block's scales up to powers of two")
    add("--group-size", help="columns that share a scale in W4A16 and W8A16 (128, or what fits)", **count)
    add("--search-scales", help="choose each of NVFP4A16's scales by least error", **switch)
    add("--include", nargs="+", action="extend", metavar="PATTERN", help="take these unknown modules for Linears")
    add("--chunk-rows", dest="strip_rows", help="rows at a time", **count)
    calibrated = parser.add_argument_group("with a file from calibrate-model")
    calibrated.add_argument("--calibration", metavar="FILE", help="round by the statistics of the original's inputs")
    calibrated.add_argument("--max-size", type=parse_size, metavar="SIZE", help="spend up to this on the weight files")
    calibrated.add_argument("--upgrade-to", metavar="SCHEME", help="the 8-bit scheme that --max-size may give a layer")
    cluster = parser.add_argument_group("on many machines")
    cluster.add_argument("--keep-shards", help="an output shard for each source shard", **switch)
    step = cluster.add_mutually_exclusive_group()
    step.add_argument("--part", type=parse_share, metavar="I/N", help="convert one share of the shards; I is from 0")
    step.add_argument("--merge", action="store_true", help="publish the parts; give the same source and options")
    about = "With no manifest, --verify checks a copy against --src, or else its card's base_model."
    proving = parser.add_argument_group("anybody's copy", about)
    proving.add_argument("--allow-faithful", action="store_true", help="accept rounding by an unknown arithmetic")
    proving.add_argument("--sample", help="read only N random strips; this is no proof", **count)
    args = parser.parse_args(argv)
    if args.strategy:
        args.scheme = f"fp8-{args.strategy}"
        if args.strategy != "block" and (args.block_size or args.scale_fmt):
            with as_a_command(quiet=args.quiet):
                log.warning("--block-size and --scale-fmt have no effect with --strategy %s.", args.strategy)
            args.block_size = args.scale_fmt = None
    return run_cli(args, CONVERT_WEIGHTS, run_any)
