"""Get a runtime ready, and put the requests to a server of their own."""

import argparse
import json
import os
import shlex
import shutil
import socket
import sys
from dataclasses import replace
from pathlib import Path

from clef_fp8.chain import ChainError
from clef_fp8.chain.finished import DoneMarker, digest, digest_files
from clef_fp8.chain.host import read_host
from clef_fp8.chain.jobs import Command, Runner, say
from clef_fp8.chain.runtimes import MODEL_NAME, Runtime, stage_code

CHECKS = (sys.executable, "-m", "clef_fp8.chain.checks")


def claim_port(port: int) -> int:
    """The port, if it is free on loopback. For 0, one that is."""
    try:
        with socket.create_server(("127.0.0.1", port)) as listener:
            return int(listener.getsockname()[1])
    except OSError as error:
        cause = os.strerror(error.errno or 0)
        raise ChainError(f"Port {port} cannot be used: {cause}. Choose another with --port.") from error


def prepare_runtime(runner: Runner, runtime: Runtime, *, needs_card: bool) -> None:
    """Leaves the probe's report in `state`/server, and the lines for versions.txt in `state`/versions-server."""
    sample = runner.state / "sample"
    if runner.dry_run:
        print(f"# clef_fp8/ and serve_clef.py are copied into {shlex.quote(str(runner.code))}")
    else:
        stage_code(runner.code)
        # Made as the download and the copy will be, so that a container that could not read those cannot read this.
        shutil.rmtree(sample, ignore_errors=True)
        sample.mkdir()
        (sample / "file").touch()
    runtime_versions = runtime.prepare(runner)
    runner.step("server", replace(runtime.probe("host", sample), capture=True))
    if runner.dry_run:
        return
    host = read_host(runner.state / "server")
    if needs_card and not host.card and host.device != "cpu":
        raise ChainError("torch sees no GPU where the server will run. Check --platform, --gpu and --device.")
    (runner.state / "versions-server").write_text("\n".join([*host.versions, *runtime_versions]) + "\n")


def read_hashes(manifest: Path, side: str) -> dict[str, str]:
    """The SHA-256 of each file of the source, or of the copy."""
    document = json.loads(manifest.read_bytes())
    if side == "source":
        return {name: entry["sha256"] for name, entry in document["inputs"].items()}
    return dict(document["files"])


def ask(runner: Runner, runtime: Runtime, args: argparse.Namespace) -> None:
    """Start a server, confirm its weights, ask it everything, and stop it."""
    label, side, folder, port = args.label, args.side, args.folder, args.port
    manifest, run_file = runner.out / "MANIFEST.json", runner.out / f"{label}.json"
    marker = None
    if not runner.dry_run:
        # Everything that can change an answer: the model's files, the server and its settings, and the requests.
        shaping = runner.code, runner.state / "versions-server", runner.state / "requests"
        inputs = digest(read_hashes(manifest, side), runtime, [digest_files(path) for path in shaping])
        marker = DoneMarker(runner.state / f"{label}.done", inputs, run_file)
        if marker.is_done():
            say(f"Asking {label}: already done")
            return
        port = claim_port(port)

    url = f"http://127.0.0.1:{port}/v1/models/{MODEL_NAME}:predict"
    say(f"Serving {label} from {folder}")
    with runner.serving(f"serve-{label}", runtime.server(folder, port)):
        confirm = Command([*CHECKS, "confirm", str(manifest), side, str(folder), url])
        runner.step(f"confirm-{label}", confirm, seconds=args.start_timeout)
        say(f"Asking {label}")
        runner.step(f"ask-{label}", Command([*args.command, "--label", label, "--out", str(run_file), "--url", url]))
    if marker:
        marker.mark_done()
