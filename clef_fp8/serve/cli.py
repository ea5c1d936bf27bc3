"""Serve Clef, or a quantized copy of it, with KServe at /v1/models/NAME:predict."""

import argparse
import json
import os
import re
import socket
import sys
from collections.abc import Sequence
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

from clef_fp8.base.errors import ConversionError
from clef_fp8.base.jsonfile import Json
from clef_fp8.serve.describe import describe
from clef_fp8.serve.release import Release, ServeError, read_head_code, read_release
from clef_fp8.serve.watch import WeightWatch

if TYPE_CHECKING:
    from clef_fp8.serve.predictor import ClefPredictor

FOLDER_VARIABLES = ("MODEL_PATH", "CLEF_MODEL", "HF_MODEL")
PACKAGES = ("kserve", "torch", "torchvision", "transformers")
BACKEND_PACKAGES = {"vllm": ("vllm",), "transformers": ("accelerate", "compressed_tensors")}


def serve(release: Release, args: argparse.Namespace) -> None:
    # What can be refused at once is, before the slow imports and the load.
    head_code = read_head_code(release, trust_remote_code=args.trust_remote_code)
    check_installed(args.backend)
    check_address(args.host, args.port)
    try:
        predictor = load_predictor(release, head_code, args)
    except ServeError:
        raise
    except Exception as error:  # the inference engines have no error type of their own
        if os.environ.get("CLEF_TRACEBACK"):
            raise
        failure = f"The {args.backend} backend cannot serve {release.folder} ({release.scheme})"
        raise ServeError(f"{failure}. {type(error).__name__}: {error}\nSet CLEF_TRACEBACK=1 to see where.") from error

    from clef_fp8.serve.predictor import ClefServer

    print(f"Serving {json.dumps(predictor.serving)}", file=sys.stderr)
    ClefServer(args.host, args.port).start([predictor])


def load_predictor(release: Release, head_code: bytes, args: argparse.Namespace) -> "ClefPredictor":
    print(f"Loading {release.folder} ({release.scheme}) with {args.backend}", file=sys.stderr)
    # Read when torch loads. Threads that spin while they wait are many times slower on cores that are shared.
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
    from clef_fp8.serve.backends import TransformersBackend, VllmBackend, describe_serving
    from clef_fp8.serve.model import Clef, choose_device
    from clef_fp8.serve.predictor import ClefPredictor

    device = choose_device(args.device)
    weights = WeightWatch(release)
    backend = VllmBackend(release, args.vllm_args) if args.backend == "vllm" else TransformersBackend(release, device)
    clef = Clef(release, head_code, backend, device)

    def answer(request: Json) -> Json:
        weights.check()  # to read a mapped file that was cut short would kill the process
        response: Json = clef.answer(request)
        weights.check()
        return response

    predictor = ClefPredictor(args.name, answer, describe_serving(release, weights.sha256_by_file, backend))
    predictor.load()
    return predictor


def check_installed(backend: str) -> None:
    if missing := [package for package in PACKAGES + BACKEND_PACKAGES[backend] if not find_spec(package)]:
        fix = (
            "Install vllm (0.22.1 or later) and kserve"
            if backend == "vllm"
            else "Install clef-fp8 with its `serve` extra"
        )
        raise ServeError(f"The {backend} backend needs {', '.join(missing)}. {fix}.")


def check_address(host: str, port: int) -> None:
    """Without listening, as whoever waits for the port would take that for the server."""
    try:
        with socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET) as trial:
            trial.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            trial.bind((host, port))
    except OSError as error:
        failure = f"Cannot listen on {host}:{port}: {error.strerror}"
        raise ServeError(f"{failure}. Choose another --host or --port.") from error


# ---- Command line ----


def parse_port(text: str) -> int:
    if not (text.isdecimal() and 0 < int(text) < 65536):
        raise argparse.ArgumentTypeError(f"{text!r} is not a port from 1 to 65535")
    return int(text)


def parse_name(text: str) -> str:
    if not re.fullmatch(r"[\w.-]+", text):
        raise argparse.ArgumentTypeError(f"{text!r} cannot be part of a URL; use letters, digits, '.', '_' and '-'")
    return text


def parse_layers(text: str) -> list[range]:
    spans = []
    for part in text.split(","):
        match = re.fullmatch(r"(\d+)(?:-(\d+))?", part.strip())
        span = range(int(match[1]), int(match[2] or match[1]) + 1) if match else None
        if not span:
            raise argparse.ArgumentTypeError(f"{text!r} is not a list of layers like 0-3,31")
        spans.append(span)
    return spans


def parse_json_object(text: str) -> Json:
    with suppress(ValueError):
        if isinstance(value := json.loads(text), dict):
            return value
    raise argparse.ArgumentTypeError(f"{text!r} is not a JSON object")


def parse_arguments(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="serve-clef", description=__doc__, allow_abbrev=False)
    parser.set_defaults(
        folder=next(filter(None, map(os.environ.get, FOLDER_VARIABLES)), None),
        backend="vllm" if find_spec("vllm") else "transformers",
        device=os.environ.get("DEVICE"),
        name=os.environ.get("MODEL_NAME") or "clef-flash",
    )
    add = parser.add_argument
    add("folder", nargs="?", type=Path, help="the release or a copy (default: $MODEL_PATH, $CLEF_MODEL or $HF_MODEL)")
    add("--backend", choices=BACKEND_PACKAGES, help="what runs the backbone (default: vllm where it is installed)")
    device = "the torch device of the head, and of the transformers backend (default: $DEVICE, or a GPU if present)"
    add("--device", help=device)
    add("--host", default="127.0.0.1", help="the address to listen on (default: %(default)s)")
    add("--port", type=parse_port, default=8080, help="default: %(default)s")
    add("--name", type=parse_name, help="the model's name in the URL (default: $MODEL_NAME, or clef-flash)")
    add("--vllm-args", type=parse_json_object, default={}, metavar="JSON", help="more arguments for vllm.LLM")
    add("--trust-remote-code", action="store_true", help="run a joint_schema_model.py that is not the published one")
    add("--describe", action="store_true", help="print what the folder holds, from its headers, and exit")
    add("--layers", type=parse_layers, default=[], metavar="0-3,31", help="describe only these language layers")
    args = parser.parse_args(argv)
    if args.folder is None:
        parser.error(f"name the model's folder, or set one of {', '.join(FOLDER_VARIABLES)}")
    if args.layers and not args.describe:
        parser.error("--layers goes with --describe")
    if args.vllm_args and args.backend != "vllm":
        parser.error("--vllm-args goes with --backend vllm")
    return args


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command. Return 0 after a clean stop or a description, and 2 if the server could not start."""
    args = parse_arguments(argv)
    try:
        release = read_release(args.folder)
        if args.describe:
            print(describe(release, args.layers))
        else:
            serve(release, args)
    except (ConversionError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
    return 0
