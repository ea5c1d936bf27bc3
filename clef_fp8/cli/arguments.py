"""The flags that both converters have."""

import argparse
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from clef_fp8.base.errors import ConversionError
from clef_fp8.base.options import MAX_DEFAULT_THREADS, RECORDED_IF_SET
from clef_fp8.checkpoint.manifest import VERSION
from clef_fp8.checkpoint.store import local_path

OPTION_FLAGS = ("block_size", "ignore", "max_shard_size", "scheme", "format", "scale_fmt", *RECORDED_IF_SET)
SOURCE_FLAGS = ("src", "expect", "unverified", "no_cache")
RUN_FLAGS = ("dst", "resume", "engine", "dry_run", "download_only", "part", "merge")
# The flags that a command would ignore. It refuses them, or the user would believe in a check that was not made.
IGNORED_FLAGS = {
    "diff": (*SOURCE_FLAGS, *RUN_FLAGS),
    "verify": RUN_FLAGS,
    "download_only": ("dry_run", "no_cache", "part", "merge"),
    "reproduce": ("part", "merge"),
    "merge": ("dry_run",),
}


def parse_size(text: str) -> int:
    match = re.fullmatch(r"(?P<number>\d+(\.\d+)?) ?((?P<prefix>[KMGT])(?P<binary>I)?)?B?", text.strip().upper())
    if not match:
        raise argparse.ArgumentTypeError(f"{text!r} is not a size such as 5GB, 8MB or 512MiB")
    power = "KMGT".index(match["prefix"]) + 1 if match["prefix"] else 0
    return int(float(match["number"]) * (1024 if match["binary"] else 1000) ** power)


def parse_count(text: str) -> int:
    if not (text.isdecimal() and int(text) > 0):
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive whole number")
    return int(text)


def parse_path(text: str) -> Path:
    try:
        return local_path(text)
    except ConversionError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def make_parser(description: str, aliases: Mapping[str, Sequence[str]] | None = None) -> argparse.ArgumentParser:
    formatter = argparse.RawDescriptionHelpFormatter
    parser = argparse.ArgumentParser(description=description, formatter_class=formatter, allow_abbrev=False)
    parser.set_defaults(engine=None, strip_rows=None, **dict.fromkeys(OPTION_FLAGS))
    trust, mode = parser.add_mutually_exclusive_group(), parser.add_mutually_exclusive_group()

    def add(flag: str, help: str, group: Any = parser, **settings: Any) -> None:
        group.add_argument(flag, *(aliases or {}).get(flag, ()), help=help, **settings)

    patterns: dict[str, Any] = {"nargs": "+", "action": "extend", "metavar": "PATTERN"}
    add("--src", "a folder, or org/name[@revision] on the Hugging Face Hub")
    add("--dst", "a new or empty folder for the copy", type=parse_path)
    add("--expect", "check the source against org/name@revision or a MANIFEST.json", trust, metavar="WHAT")
    add("--unverified", "accept any folder; the manifest says so", trust, action="store_true")
    add("--ignore", "also skip these modules: whole names, or re:EXPRESSION", **patterns)
    add("--block-size", "rows and columns that share a scale (128 128)", nargs=2, type=parse_count, metavar=("R", "C"))
    add("--max-shard-size", "the largest output shard (5GB)", type=parse_size, metavar="SIZE")
    add("--threads", f"one a core by default, up to {MAX_DEFAULT_THREADS}", type=parse_count, metavar="N")
    add("--dry-run", "print the plan from the headers, and write nothing", action="store_true")
    add("--download-only", "fetch a Hub source into the Hub cache, and print its folder", action="store_true")
    add("--no-cache", "read a Hub source as it arrives, and store none of it", action="store_true")
    add("--resume", "carry on an interrupted run", action="store_true")
    add("--reproduce", "repeat a manifest's run and compare the files", mode, type=parse_path, metavar="MANIFEST")
    add("--verify", "check a folder or a Hub model against its manifest, and against --src", mode, metavar="COPY")
    add("--manifest", "the manifest for --verify (COPY/MANIFEST.json)", type=parse_path, metavar="FILE")
    add("--diff", "compare the files of two manifests", mode, nargs=2, type=parse_path, metavar=("A", "B"))
    add("--json", "also write the plan, the result or the verdict as JSON", type=parse_path, metavar="FILE")
    add("--quiet", "print only warnings, errors and what fails a check", action="store_true")
    parser.add_argument("--version", action="version", version=f"clef-fp8 {VERSION}")
    return parser


def as_flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def check_arguments(args: argparse.Namespace) -> None:
    given = {name for name, value in vars(args).items() if value}
    for command, ignored in IGNORED_FLAGS.items():
        if command in given and (flags := given.intersection(ignored)):
            raise ConversionError(f"{as_flag(min(flags))} does not go with {as_flag(command)}, which would ignore it.")
    from_manifest = given & {"diff", "verify", "reproduce"}
    if from_manifest and (options := given.intersection(OPTION_FLAGS)):
        raise ConversionError(f"{as_flag(min(options))} cannot be set here: the manifest decides the options.")
    if args.manifest and not args.verify:
        raise ConversionError("--manifest goes with --verify.")
    if args.expect and not (args.src or args.reproduce):
        raise ConversionError("--expect is about the source, so it needs --src.")
    if not from_manifest and not (args.src and (args.dst or args.dry_run or args.download_only)):
        raise ConversionError("Give --src and --dst, or one of --reproduce, --verify and --diff. See --help.")


def check_json_file(args: argparse.Namespace) -> None:
    used = [args.src, args.dst, args.expect, args.verify, args.manifest, args.reproduce, *(args.diff or ())]
    for path in filter(None, used):
        if args.json.resolve().is_relative_to(Path(path).resolve()):
            raise ConversionError(f"--json {args.json} would change {path}. Name a file elsewhere.")
