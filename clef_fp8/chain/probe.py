"""Find out what a server would find, without loading a model. Runs in the server's container, or with its Python.

python -m clef_fp8.chain.probe host FOLDER [SERVER-OPTION...]      prints a line of JSON
python -m clef_fp8.chain.probe release FOLDER [SERVER-OPTION...]   takes request bodies on standard input
"""

import argparse
import importlib
import json
import sys
from collections.abc import Iterable, Sequence
from dataclasses import asdict
from pathlib import Path

from clef_fp8.base.errors import ConversionError
from clef_fp8.chain import ChainError
from clef_fp8.chain.host import Card, Host, list_versions
from clef_fp8.serve.cli import check_installed, parse_arguments
from clef_fp8.serve.describe import describe
from clef_fp8.serve.limits import MAX_TOKENS, decode_images, parse_request
from clef_fp8.serve.release import HEAD_CODE, Release, import_head_code, read_head_code, read_release

# With any of these the user has taken the sizing of vLLM's memory in hand.
MEMORY_ARGS = {"cpu_offload_gb", "gpu_memory_utilization", "max_model_len", "tensor_parallel_size"}


def probe_host(args: argparse.Namespace) -> Host:
    check_installed(args.backend)
    require_readable(args.folder)
    card = None
    if args.backend == "vllm" or args.device != "cpu":  # otherwise there is no call to wait for torch
        card = probe_card(args.device if args.backend == "transformers" else None)
    versions = list_versions()
    if card:
        import_server(args.backend)
        versions.append(f"gpu {card.name} ({card.architecture})")
    return Host(versions, args.backend, args.device, card, bool(args.vllm_args.keys() & MEMORY_ARGS))


def require_readable(folder: Path) -> None:
    try:
        for path in folder.iterdir():
            if path.is_file():
                path.open("rb").close()
    except PermissionError as error:
        raise ChainError(
            f"The server's user cannot read {error.filename}, which stands for a file of yours. Run `umask 022` first, "
            "and `chmod -R a+rX` on a model that is here already. SELinux or an NFS mount can also be the cause."
        ) from error


def probe_card(device: str | None) -> Card | None:
    import torch

    if not torch.cuda.is_available():
        return None
    try:
        properties = torch.cuda.get_device_properties(device or "cuda")
        free, total = torch.cuda.mem_get_info(device or "cuda")
        torch.ones(8, device=device or "cuda").sum().item()  # a build with no kernels for the card fails only here
    except (AssertionError, RuntimeError, ValueError) as error:
        raise ChainError(f"torch cannot use the GPU: {error}") from error
    if torch.version.hip:
        return Card(properties.name, properties.gcnArchName.partition(":")[0], free, total)
    return Card(properties.name, f"sm_{properties.major}{properties.minor}", free, total)


def import_server(backend: str) -> None:
    """Packages that are installed may still not work together."""
    engine = ["vllm.entrypoints.llm"] if backend == "vllm" else []
    for module in ("clef_fp8.serve.predictor", "clef_fp8.serve.model", *engine):
        try:
            importlib.import_module(module)
        except Exception as error:  # a broken installation raises anything
            raise ChainError(f"{module} cannot be imported. {type(error).__name__}: {error}") from error


def probe_release(args: argparse.Namespace, lines: Iterable[bytes]) -> str:
    require_readable(args.folder)
    release = read_release(args.folder)
    head_code = read_head_code(release, trust_remote_code=args.trust_remote_code)
    check_token_counts(release, head_code, lines)
    return describe(release)


def check_token_counts(release: Release, head_code: bytes, lines: Iterable[bytes]) -> None:
    """The one limit that takes the release's tokenizer. Each line is a request's id, a tab, and its body."""
    if not (lines := list(lines)):
        return
    from clef_fp8.serve.processor import load_processor

    code = import_head_code(head_code, release.folder / HEAD_CODE)
    processor = load_processor(release.folder)
    faults = []
    for line in lines:
        name, _, body = line.partition(b"\t")
        request = parse_request(body, "")
        request["images"] = decode_images(request["images"])
        record = code.encode_record(processor.tokenizer, request, max_length=sys.maxsize, processor=processor)
        if len(record.input_ids) > MAX_TOKENS:
            faults.append(f"  request {name.decode()}: {len(record.input_ids):,} tokens")
    if faults:
        raise ChainError("\n".join([f"The server takes {MAX_TOKENS:,} tokens a request. Shorten these:", *faults]))


def main(argv: Sequence[str]) -> int:
    question, args = argv[0], parse_arguments(argv[1:])
    try:
        if question == "host":
            print(json.dumps(asdict(probe_host(args))))
        else:
            print(probe_release(args, sys.stdin.buffer))
    except (ChainError, ConversionError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    return 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
