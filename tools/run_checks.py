"""The checks of run_all.sh that a shell cannot make well."""

import argparse
import json
import os
import shutil
import socket
import sys
import time
from collections import Counter
from pathlib import Path

import requests

from clef_fp8.serve.release import ServeError, fingerprint, read_release

COPY_TO_SOURCE_SIZE = 2 / 3  # Clef-Flash's 8-bit copies are 0.64 of it; the converter checks the exact size later


class CheckError(Exception):
    pass


def check_port(port: int) -> None:
    """Print the port if it is free on loopback. For 0, choose one that is."""
    try:
        with socket.create_server(("127.0.0.1", port)) as listener:
            print(listener.getsockname()[1])
    except OSError as error:
        cause = os.strerror(error.errno or 0)
        raise CheckError(f"Port {port} cannot be used: {cause}. Choose another with --port.") from error


def size_of(folder: Path, pattern: str) -> int:
    return sum(path.stat().st_size for path in folder.glob(pattern) if path.is_file())


def nearest_existing(path: Path) -> Path:
    return next(folder for folder in (path.absolute(), *path.absolute().parents) if folder.exists())


def measure_hub_source(source: str) -> tuple[int, int]:
    """The bytes of a Hub model, and how many of them are not in the cache."""
    import clef_fp8

    try:
        plan = clef_fp8.plan(source)
    except clef_fp8.ConversionError as error:
        raise CheckError(error) from error
    return plan.source_bytes, plan.download_bytes


def check_disk(source: str, copy: Path) -> None:
    """The download and the copy often share a disk, and each may fit alone."""
    from huggingface_hub.constants import HF_HUB_CACHE

    size, download = (size_of(Path(source), "*"), 0) if Path(source).is_dir() else measure_hub_source(source)
    needs = [
        (nearest_existing(Path(HF_HUB_CACHE)), download),
        (nearest_existing(copy), max(0, int(size * COPY_TO_SOURCE_SIZE) - size_of(copy, "**/*"))),
    ]
    by_disk: Counter[int] = Counter()
    for folder, need in needs:
        by_disk[folder.stat().st_dev] += need
    for folder, need in needs:
        total, free = by_disk[folder.stat().st_dev], shutil.disk_usage(folder).free
        if need and total > free:
            raise CheckError(
                f"The disk of {folder} has {free / 1e9:.1f} GB free, and the run needs about {total / 1e9:.1f} GB. "
                "Make room, or move the download with HF_HUB_CACHE or the copy with --dst."
            )


def read_hashes(manifest: Path, side: str) -> dict[str, str]:
    document = json.loads(manifest.read_bytes())
    if side == "source":
        return {name: entry["sha256"] for name, entry in document["inputs"].items()}
    return dict(document["files"])


def confirm_server(url: str, folder: Path, hashes: dict[str, str]) -> None:
    """Wait for the server, however long it takes, and hold its fingerprint against the one the manifest predicts."""
    expected = fingerprint(read_release(folder), hashes)
    with requests.Session() as session:
        session.trust_env = False  # loopback is never reached through a proxy
        while True:
            try:
                reply = session.post(url, json={"state": "Who is serving?", "questions": {"ready": {"type": "noul"}}})
                break
            except requests.ConnectionError:  # refused, or accepted and dropped by Docker's port proxy
                time.sleep(0.2)
    try:
        serving = reply.json()["serving"]
        found = serving["fingerprint"]
    except (ValueError, KeyError, TypeError):
        raise CheckError(f"{url} does not say what it serves: HTTP {reply.status_code}, {reply.text!r:.200}") from None
    if found != expected:
        raise CheckError(f"{url} serves other weights than {folder}: fingerprint {found}, not {expected}.")
    print(json.dumps(serving))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("port").add_argument("port", type=int)
    disk = commands.add_parser("disk")
    disk.add_argument("source")
    disk.add_argument("copy", type=Path)
    hashes, confirm = commands.add_parser("hashes"), commands.add_parser("confirm")
    for command in hashes, confirm:
        command.add_argument("manifest", type=Path)
        command.add_argument("side", choices=["source", "copy"])
    confirm.add_argument("folder", type=Path)
    confirm.add_argument("url")
    args = parser.parse_args()
    try:
        match args.command:
            case "port":
                check_port(args.port)
            case "disk":
                check_disk(args.source, args.copy)
            case "hashes":
                print(json.dumps(read_hashes(args.manifest, args.side)))
            case "confirm":
                confirm_server(args.url, args.folder, read_hashes(args.manifest, args.side))
    except (CheckError, ServeError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    return 0


if __name__ == "__main__":
    sys.exit(main())
