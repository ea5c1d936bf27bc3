"""Running a command: every failure is a sentence and an exit status, and 1 is never a crash."""

import argparse
import contextlib
import io
import json
import logging
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from functools import partial

from clef_fp8.base.errors import ConversionError, explaining_system_errors
from clef_fp8.base.jsonfile import Json
from clef_fp8.base.log import Console, log
from clef_fp8.base.options import Options, Tuning, default_threads
from clef_fp8.checkpoint.manifest import read_manifest
from clef_fp8.checkpoint.origin import SourceRequest
from clef_fp8.cli.arguments import OPTION_FLAGS, check_arguments, check_json_file
from clef_fp8.cli.display import as_json, describe_copy, describe_preview, describe_verdict, print_lines
from clef_fp8.make.commands import Program, Request, download_source, preview_request
from clef_fp8.make.results import Copy, Preview
from clef_fp8.prove.commands import diff_manifests, repeating, reproduce_run, verify_copy
from clef_fp8.prove.results import Verdict
from clef_fp8.prove.resume import make_or_prove

INTERRUPTED = 130


def read_request(args: argparse.Namespace, program: Program) -> Request:
    options = {name: getattr(args, name) for name in OPTION_FLAGS if getattr(args, name) is not None}
    source = SourceRequest(args.src, args.expect, args.unverified, args.no_cache, program.clef_by_default)
    tuning = Tuning(args.threads or default_threads(), args.strip_rows)
    return Request(program, source, Options(**options), args.dst, args.resume, args.engine, tuning)


def announce_plan(args: argparse.Namespace, preview: Preview) -> None:
    if args.quiet:
        for warning in preview.known_limits:
            log.warning("%s", warning)
    else:
        print_lines(*describe_preview(preview, in_full=args.dry_run))


def report_copy(args: argparse.Namespace, copy: Copy) -> Json:
    if not args.quiet:
        print_lines(*describe_copy(copy))
    return as_json(copy) if args.json else {"ok": True}


def run_command(args: argparse.Namespace, request: Request) -> Json:
    """Run it and print its result. Returns what --json writes."""
    announce = partial(announce_plan, args)

    def report(verdict: Verdict) -> Json:
        if not (args.quiet and verdict.ok):
            print_lines(*describe_verdict(verdict, in_full=not args.quiet))
        return as_json(verdict)

    if args.diff:
        return report(diff_manifests(*args.diff))
    if args.verify:
        return report(verify_copy(request, args.verify, args.manifest))
    if args.reproduce and not (args.dry_run or args.download_only):
        return report(reproduce_run(request, args.reproduce, announce))
    if args.reproduce:
        request = repeating(request, read_manifest(args.reproduce))
    if args.dry_run:
        preview = preview_request(request)
        announce(preview)
        return as_json(preview) if args.json else {"ok": True}
    if args.download_only:
        folder = download_source(request)
        print_lines(str(folder))
        return {"ok": True, "path": str(folder)}
    return report_copy(args, make_or_prove(request, args.dst, announce)[0])


@contextlib.contextmanager
def as_a_command(*, quiet: bool) -> Iterator[None]:
    """Log to standard error, and take SIGTERM as Ctrl-C."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # for any name in any locale
    with contextlib.ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            stack.callback(signal.signal, signal.SIGTERM, signal.signal(signal.SIGTERM, signal.default_int_handler))
        console = Console()
        stack.callback(log.removeHandler, console)
        stack.callback(log.setLevel, log.level)
        stack.callback(setattr, log, "propagate", log.propagate)
        log.addHandler(console)
        log.setLevel(logging.WARNING if quiet else logging.INFO)
        log.propagate = False
        yield


def run_cli(args: argparse.Namespace, program: Program, run: Callable[..., Json] = run_command) -> int:
    json_file = None
    with as_a_command(quiet=args.quiet):
        try:
            with explaining_system_errors():
                if args.json:  # emptied first, so that no failure leaves an earlier run's OK in it
                    check_json_file(args)
                    json_file = args.json.open("w")
                check_arguments(args)
                outcome = run(args, read_request(args, program))
            status = 0 if outcome["ok"] else 1
        except KeyboardInterrupt:
            advice = " Run the same command with --resume to carry on." if args.dst else ""
            status, outcome = INTERRUPTED, {"ok": False, "error": f"Interrupted.{advice}"}
        except ConversionError as error:
            status, outcome = error.exit_status, {"ok": False, "error": str(error)}
        except Exception as error:
            if os.environ.get("CLEF_TRACEBACK"):
                raise
            cause = f"{type(error).__name__}: {error}"
            status, outcome = 2, {"ok": False, "error": f"Unforeseen {cause}. CLEF_TRACEBACK=1 shows where."}
        if "error" in outcome:
            log.error("%s", outcome["error"])
        if json_file:
            try:
                with json_file:
                    json_file.write(json.dumps(outcome | {"exit_status": status}, indent=2) + "\n")
            except OSError as error:
                log.error("%s: %s.", args.json, error.strerror)
                return 2
    return status
