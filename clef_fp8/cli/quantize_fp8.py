"""The command quantize-fp8, which makes the recipe's copy and no other."""

from clef_fp8.prove.reference import BACKENDS

from collections.abc import Sequence

from clef_fp8.cli.arguments import make_parser
from clef_fp8.cli.run import run_cli
from clef_fp8.make.commands import Program
from clef_fp8.formats.compressed_tensors import RECIPE_SCHEME
from clef_fp8.make.decide.recipe import decide_recipe
from clef_fp8.checkpoint.files import QUANTIZER_SCRIPT

USAGE = """Make the block-FP8 copy of a BF16 checkpoint with llm-compressor's exact bytes, and prove the copy right.

    quantize_fp8.py --src Cloudflare/clef-flash --dst clef-flash-fp8
    quantize_fp8.py --reproduce MANIFEST.json [--src DIR] [--dst DIR]
    quantize_fp8.py --verify COPY [--manifest FILE] [--src DIR]
    quantize_fp8.py --diff A.json B.json

This is the recipe for Clef-Flash, in one file. convert-weights takes more models, makes the other schemes, and
proves copies that others made.

Exit status: 0 done or the same, 1 something differs, 2 the job could not be done.
"""
CONVERTER_FLAGS = """--scheme --strategy --format --scale-fmt --group-size --search-scales --include --keep-shards
    --part --merge --allow-faithful --sample --calibration --max-size --upgrade-to"""
QUANTIZE_FP8 = Program(decide_recipe, {QUANTIZER_SCRIPT: RECIPE_SCHEME}, BACKENDS, clef_by_default=True)


def main(argv: Sequence[str] | None = None) -> int:
    parser = make_parser(USAGE)
    parser.add_argument("--engine", choices=BACKENDS, help="stream (the default), or the original route")
    args, unknown = parser.parse_known_args(argv)
    for word in unknown:
        if word.partition("=")[0] in CONVERTER_FLAGS.split():
            parser.error(f"{word} is a flag of convert-weights (convert_weights.py), which makes the other schemes")
    if unknown:
        parser.error(f"unrecognized arguments: {' '.join(unknown)}")
    return run_cli(args, QUANTIZE_FP8)
