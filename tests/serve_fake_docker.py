"""A `docker` that records its arguments. Its `run` serves made-up answers for whatever was mounted at /model.

FAKE_DOCKER_STATE names its folder, FAKE_DOCKER_CARD describes its GPU, and FAKE_DOCKER_FAULT makes it misbehave.
It doubles as the Python of a local server.
"""

import csv
import hashlib
import json
import os
import shutil
import sys
import time
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

STATE, FAULT = Path(os.environ["FAKE_DOCKER_STATE"]), os.environ.get("FAKE_DOCKER_FAULT")
CARD = {"name": "AMD Instinct MI210", "architecture": "gfx90a", "free_bytes": 63 << 30, "total_bytes": 64 << 30}
arguments = sys.argv[1:]


def values_of(option):
    return [arguments[index + 1] for index, argument in enumerate(arguments) if argument == option]


def mounted_files():
    """As in a container, a link out of a mounted folder leads nowhere."""
    files = {}
    for fields in csv.reader(values_of("--mount")):
        mount = dict(field.partition("=")[::2] for field in fields)
        source = Path(mount["source"])
        if mount["target"] == "/model":
            files |= {path.name: path for path in source.iterdir() if not path.is_symlink()}
        else:
            files[mount["target"].removeprefix("/model/")] = source
    return files


def serve(files, port):
    weights = sorted(name for name in files if name.endswith(".safetensors"))
    listing = "".join(f"{hashlib.sha256(files[name].read_bytes()).hexdigest()}  {name}\n" for name in weights)
    is_copy = "quantization_config" in files["config.json"].read_text()
    serving = {"fingerprint": hashlib.sha256((listing + "x" * (FAULT == "other weights")).encode()).hexdigest()}

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            if request["state"] == "mine" and FAULT == "crash":
                print("HIP error: the card fell over", flush=True)
                os._exit(139)
            if request["state"] == "mine" and FAULT == "hang":
                (STATE / "hanging").touch()
                time.sleep(600)
            answers = {name: {"type": "noul", "noul": 0.82 if is_copy else 0.8} for name in request["questions"]}
            usage = {"input_tokens": 9, "output_tokens": 0}
            body = json.dumps({"model": "m", "answers": answers, "usage": usage, "serving": serving}).encode()
            self.send_response(200)
            self.send_header("Content-Type", "application/json")
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

    (STATE / f"{os.getpid()}.pid").touch()
    if FAULT == "no start":
        sys.exit("out of memory while loading")
    if FAULT == "slow start":
        time.sleep(600)
    HTTPServer(("127.0.0.1", port), Handler).serve_forever()


def probe(question):
    if question == "release":
        (STATE / "counted requests").write_bytes(sys.stdin.buffer.read())
        print("release    made up")
        return
    card = None if FAULT == "no card" else CARD | json.loads(os.environ.get("FAKE_DOCKER_CARD", "{}"))
    host = {"versions": ["vllm 0.0.fake"], "backend": "vllm", "device": None, "card": card, "sizes_own_memory": False}
    print("INFO vLLM logs to standard output", json.dumps(host), "INFO and again as it ends", sep="\n")


with (STATE / "calls.jsonl").open("a") as calls:
    print(json.dumps(arguments), file=calls)

match arguments:
    case ["info"] if FAULT == "no daemon":
        sys.exit("Cannot connect to the Docker daemon")
    case ["build", *_, context]:
        shutil.copytree(context, STATE / values_of("--tag")[0])
    case ["image", "inspect", *_, image]:
        sys.exit(not (STATE / image).exists())
    case _ if "clef_fp8.chain.probe" in arguments:
        probe(*values_of("clef_fp8.chain.probe"))
    case ["run", *_]:
        serve(mounted_files(), int(values_of("--publish")[0].split(":")[1]))
    case [script, folder, *_] if script.endswith("serve_clef.py"):
        serve({path.name: path for path in Path(folder).iterdir()}, int(values_of("--port")[0]))
