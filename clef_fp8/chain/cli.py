"""The steps of run_all.sh that start processes. It passes its own options before each one."""

import argparse
import fcntl
import shutil
import sys
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

from clef_fp8.base.errors import ConversionError
from clef_fp8.chain import ChainError, platforms
from clef_fp8.chain.finished import DoneMarker, digest, digest_files
from clef_fp8.chain.jobs import Command, Interrupted, Runner, say
from clef_fp8.chain.records import record_origins, remove_verdict
from clef_fp8.chain.runtimes import Docker, Local, Runtime
from clef_fp8.chain.serving import ask, claim_port, prepare_runtime

Handler = Callable[[Runner, argparse.Namespace], int | None]


def choose_runtime(runner: Runner, args: argparse.Namespace) -> Runtime:
    if args.runtime == "local":
        device = ["--device=cpu"] if args.prefer_cpu and args.gpu is None else []
        return Local(runner.code, [*device, *args.server_arg], args.gpu, args.server_python or sys.executable)
    platform = args.platform or platforms.choose_platform()
    image, devices = args.image or platforms.choose_image(platform), args.device or platforms.DEVICES[platform]
    return Docker(runner.code, args.server_arg, args.gpu or 0, platform, image, devices, args.docker_arg)


def claim_host(runner: Runner, args: argparse.Namespace) -> None:
    holder = runner.state / "holder"
    try:
        # The shell keeps this descriptor open, so the lock ends with the shell, however that ends.
        fcntl.flock(args.descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        raise ChainError(f"process {holder.read_text()} is using {runner.out}. Wait, or name another --out.") from None
    except OSError as error:
        print(f"Warning: nothing keeps a second run out of {runner.out}: {error.strerror}.", file=sys.stderr)
    holder.write_text(str(args.process))
    if args.runtime == "docker" and not args.platform:
        platforms.explain_choice()
    choose_runtime(runner, args).check()
    claim_port(args.port)


def run_step(runner: Runner, args: argparse.Namespace) -> None:
    runner.step(args.name, Command(args.command, capture=args.capture))


def attempt_step(runner: Runner, args: argparse.Namespace) -> int:
    return runner.attempt(args.name, Command(args.command), seconds=args.seconds)


def make_once(runner: Runner, args: argparse.Namespace) -> None:
    marker = DoneMarker(runner.state / f"{args.name}.done", digest(*map(digest_files, args.input)), args.folder)
    if runner.dry_run:
        runner.step(args.name, Command(args.command))
    elif not marker.is_done():
        say(f"Making the {args.name}")
        shutil.rmtree(args.folder, ignore_errors=True)
        runner.step(args.name, Command(args.command))
        marker.mark_done()


def prepare_server(runner: Runner, args: argparse.Namespace) -> None:
    prepare_runtime(runner, choose_runtime(runner, args), needs_card=args.runtime == "docker" or args.gpu is not None)


def check_release(runner: Runner, args: argparse.Namespace) -> None:
    probe = choose_runtime(runner, args).probe("release", args.folder)
    runner.step("describe", replace(probe, capture=True, feed=args.requests))


def quantize(runner: Runner, args: argparse.Namespace) -> None:
    say(f"Making the copy in {args.folder}")
    if runner.dry_run:
        runner.step("quantize", Command([*args.command, *args.recipe, "--dst", str(args.folder), "--resume"]))
        return
    from clef_fp8.chain.copying import make_copy  # it needs the converter's libraries

    remove_verdict(runner)
    make_copy(runner, args.command, args.recipe, args.folder)
    record_origins(runner, args.folder, args.runtime)


def ask_server(runner: Runner, args: argparse.Namespace) -> None:
    ask(runner, choose_runtime(runner, args), args)


def whole_number(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"must be a whole number, not {text}")
    return int(text)


def port_number(text: str) -> int:
    if whole_number(text) > 65535:
        raise argparse.ArgumentTypeError(f"must be from 0 to 65535, not {text}")
    return int(text)


def build_parser() -> argparse.ArgumentParser:
    # The options are the user's own, so a complaint is in run_all.sh's name.
    parser = argparse.ArgumentParser("run_all.sh", "%(prog)s [OPTION...]; see --help", __doc__, allow_abbrev=False)
    add = parser.add_argument
    add("--out", type=Path, required=True)
    add("--dry-run", action="store_true")
    add("--runtime", choices=["docker", "local"], default="docker")
    add("--platform", choices=platforms.IMAGES)
    add("--port", type=port_number, default=8080)
    add("--gpu", type=whole_number)
    add("--prefer-cpu", action="store_true", help="serve locally on the CPU, unless --gpu names a card")
    add("--start-timeout", type=whole_number, default=1800)
    add("--image")
    add("--server-python")
    for repeatable in ("--device", "--docker-arg", "--server-arg"):
        add(repeatable, action="append", default=[])
    steps = parser.add_subparsers(required=True)

    def step(name: str, handler: Handler, purpose: str, /, **operands: type) -> argparse.ArgumentParser:
        subparser = steps.add_parser(name, help=purpose, allow_abbrev=False)
        subparser.set_defaults(handler=handler)
        for operand, kind in operands.items():
            subparser.add_argument(operand, type=kind, nargs=argparse.REMAINDER if operand == "command" else None)
        return subparser

    step("claim", claim_host, "lock the folder, and check the runtime and the port", descriptor=int, process=int)
    run = step("run", run_step, "run a command that must succeed", name=str, command=str)
    run.add_argument("--capture", action="store_true", help="keep its standard output in .state/NAME")
    attempt = step("attempt", attempt_step, "run a command, and exit with its status", name=str, command=str)
    attempt.add_argument("--seconds", type=int, help="a time limit")
    once = step("once", make_once, "make a folder, unless it is made and current", name=str, folder=Path, command=str)
    once.add_argument("--input", type=Path, action="append", default=[], help="a file that the folder depends on")
    step("prepare-server", prepare_server, "build the image, and ask what a server would find")
    step("check-release", check_release, "check a model where it will be served", folder=Path, requests=Path)
    copy = step("quantize", quantize, "run a converter, unless its copy is there", folder=Path, command=str)
    copy.add_argument("--recipe", action="append", default=[], help="a word of the options that shape the copy")
    step("ask", ask_server, "run `parity.py run` against a new server", label=str, side=str, folder=Path, command=str)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    args = build_parser().parse_args(argv)
    runner = Runner(args.out, dry_run=args.dry_run)
    runner.catch_signals()
    try:
        return args.handler(runner, args) or 0
    except Interrupted as interruption:
        return interruption.status
    except (ChainError, ConversionError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
