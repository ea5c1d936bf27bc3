"""The checks of run_all.sh that run beside the converter and parity.py. Each prints its result, or exits 2."""

import json
import sys
import time
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path

import requests

from clef_fp8.base.disk import require_room
from clef_fp8.base.errors import ConversionError
from clef_fp8.chain import ChainError
from clef_fp8.chain.compatibility import check_host
from clef_fp8.chain.finished import digest, digest_files
from clef_fp8.chain.host import list_versions, read_host
from clef_fp8.chain.runtimes import MODEL_NAME
from clef_fp8.chain.serving import read_hashes
from clef_fp8.serve import limits
from clef_fp8.serve.release import NEEDED_FILES, check_config, fingerprint, read_release

MODULES = ("huggingface_hub", "matplotlib", "numba", "xxhash")  # those that this program has not imported by now
LISTED_FAULTS = 10


def check_packages(extras: Sequence[str]) -> str:
    if absent := [module for module in (*MODULES, *extras) if not find_spec(module)]:
        raise ChainError(f"{sys.executable} lacks {', '.join(absent)}. In a clone, leave out --python.")
    return "\n".join(list_versions())


def check_requests(selection: Sequence[str], bodies_file: Path) -> str:
    """Fetch the images, check each body that parity.py will send against the server's limits, and return a digest.

    If some are the user's own, they are written to `bodies_file`: the probe counts their tokens once it can.
    """
    import parity

    url = f"http://127.0.0.1/v1/models/{MODEL_NAME}:predict"
    args = parity.build_parser().parse_args(["run", "--url", url, "--out", "unused", *selection])
    try:
        server, gathered = parity.Server(args), parity.gather_requests(args)
    except parity.ParityError as error:
        raise ChainError(error) from error

    faults = []
    with bodies_file.open("wb") as bodies:
        for request in gathered:
            body = server.payload(request)
            if fault := find_fault(body):
                faults.append(f"  request {request.id!a}: {fault}")
            if args.requests:
                bodies.write(b"%s\t%s\n" % (ascii(request.id).encode(), body))
    if faults:
        heading = f"The server would refuse {len(faults):,} of the {len(gathered):,} requests:"
        raise ChainError("\n".join([heading, *faults[:LISTED_FAULTS]]))
    print(f"Requests: {len(gathered):,}, all within the server's limits.", file=sys.stderr)
    return digest([request.identity() for request in gathered], digest_files(Path(parity.__file__)))


def find_fault(body: bytes) -> str | None:
    if len(body) > limits.MAX_BODY_BYTES:
        return f"the body is too large: {len(body)} bytes, limit {limits.MAX_BODY_BYTES}"
    try:
        limits.parse_request(body, MODEL_NAME)
    except limits.BadRequest as error:
        return str(error)
    return None


def check_plan(plan_file: Path, source: str, copy: Path) -> str:
    """From the converter's dry run: the source is a release that we can serve, and all of it fits on the disks."""
    from huggingface_hub.constants import HF_HUB_CACHE

    plan = json.loads(plan_file.read_bytes())
    check_config(plan["source_config"], source)
    if missing := [name for name in NEEDED_FILES if name not in plan["source_files"]]:
        raise ChainError(f"{source} is not a whole Clef release: it lacks {', '.join(missing)}.")
    needs = {Path(HF_HUB_CACHE): plan["download_bytes"]}
    if not any(copy.rglob("*.safetensors")):  # otherwise the converter knows how much of it is still to write
        needs[copy] = plan["output_bytes"]
    require_room(needs)
    return f"{source} can be served, and the disk has room."


def check_card(plan_file: Path, host_file: Path, scheme: str) -> str:
    plan = json.loads(plan_file.read_bytes())
    host, upgrade = read_host(host_file), plan["options"].get("upgrade_to")
    return "\n".join(check_host(host, scheme, plan["source_config"], plan["source_bytes"], upgrade))


def confirm_server(url: str, folder: Path, hashes: dict[str, str]) -> str:
    """Wait for the server, however long it takes, and compare its fingerprint with the one the manifest predicts."""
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
        raise ChainError(f"{url} does not say what it serves: HTTP {reply.status_code}, {reply.text!r:.200}") from None
    if found != expected:
        raise ChainError(f"{url} serves other weights than {folder}: fingerprint {found}, not {expected}.")
    return json.dumps(serving)


def run_check(words: list[str]) -> str:
    match words:
        case ["packages", *extras]:
            return check_packages(extras)
        case ["requests", bodies_file, *selection]:
            return check_requests(selection, Path(bodies_file))
        case ["plan", plan_file, source, copy]:
            return check_plan(Path(plan_file), source, Path(copy))
        case ["card", plan_file, host_file, scheme]:
            return check_card(Path(plan_file), Path(host_file), scheme)
        case ["confirm", manifest, side, folder, url]:
            return confirm_server(url, Path(folder), read_hashes(Path(manifest), side))
    raise ChainError(f"There is no check {words}. Are run_all.sh and the package of the same version?")


def main(argv: Sequence[str]) -> int:
    try:
        print(run_check(list(argv)))
    except (ChainError, ConversionError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    return 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
