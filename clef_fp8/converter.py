"""The command convert-weights, which makes every scheme."""

from collections.abc import Sequence

from clef_fp8.designer import design_any
from clef_fp8.engine.arguments import make_parser, parse_count
from clef_fp8.engine.cli import as_a_command, run_cli
from clef_fp8.engine.commands import Converter
from clef_fp8.engine.convert import STREAM_ENGINE
from clef_fp8.engine.report import log
from clef_fp8.formats.compressed_tensors import COMPRESSED
from clef_fp8.formats.fp8 import FP8
from clef_fp8.formats.recipe import RECIPE_SCHEME
from clef_fp8.formats.table import SCHEMES
from clef_fp8.models.files import CONVERTER_SCRIPT, QUANTIZER_SCRIPT
from clef_fp8.reference import REFERENCE_ENGINE

USAGE = f"""Convert a checkpoint to FP8 or INT8, or back to BF16, and prove the copy right.

    convert-weights --src FOLDER|ORG/NAME --dst FOLDER [--scheme SCHEME]

With no scheme, an FP8 source becomes int8 and a plain one fp8-block. {RECIPE_SCHEME} is what quantize-fp8 makes.
Exit status: 0 done or the same, 1 something differs, 2 the job could not be done.
"""
CONVERTER = Converter(
    design_any, {CONVERTER_SCRIPT: None, QUANTIZER_SCRIPT: RECIPE_SCHEME}, (STREAM_ENGINE, REFERENCE_ENGINE)
)
# The flags of slime's converter and of the MiniMax INT8 converter, so that their command lines work as they are.
ALIASES = {"--src": ["--model-dir", "--source"], "--dst": ["--save-dir", "--output"], "--threads": ["--max-workers"]}


def main(argv: Sequence[str] | None = None) -> int:
    parser = make_parser(USAGE, ALIASES)
    which = parser.add_mutually_exclusive_group()
    which.add_argument("--scheme", choices=[*SCHEMES, RECIPE_SCHEME], help="what to make")
    which.add_argument("--strategy", choices=["block", "channel", "tensor"], help="short for --scheme fp8-STRATEGY")
    parser.add_argument("--format", choices=[FP8, COMPRESSED], help="the layout of fp8-block (fp8)")
    parser.add_argument("--scale-fmt", choices=["ue8m0"], help="round fp8-block's scales up to powers of two")
    parser.add_argument("--chunk-rows", dest="strip_rows", type=parse_count, metavar="N", help="rows at a time")
    args = parser.parse_args(argv)
    if args.strategy:
        args.scheme = f"fp8-{args.strategy}"
        if args.strategy != "block" and (args.block_size or args.scale_fmt):
            with as_a_command(quiet=args.quiet):
                log.warning("--block-size and --scale-fmt have no effect with --strategy %s.", args.strategy)
            args.block_size = args.scale_fmt = None
    return run_cli(args, CONVERTER)
