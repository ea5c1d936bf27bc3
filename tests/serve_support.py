"""What the server's tests share: requests, images, and a server in a process of its own."""

import base64
import contextlib
import io
import itertools
import json
import os
import socket
import subprocess
import time
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

import requests
from PIL import Image

ROOT = Path(__file__).resolve().parent.parent
PATIENCE = 300  # seconds; only ends a hang
QUESTIONS = {
    "urgent": {"type": "noul", "instructions": "Is this urgent?"},
    "team": {"type": "choice", "instructions": "Who answers?", "criteria": {"sales": None, "billing": "Счета"}},
    "anger": {"type": "score", "instructions": "How angry?", "criteria": ["calm", "annoyed", "furious"]},
}
TEXT_REQUEST = {"model": "clef-flash", "state": {"ticket": "I was charged twice. 请退款"}, "questions": QUESTIONS}
# vLLM starts by running its longest prompt, which takes a CPU minutes.
SHORT_PROMPTS = {"max_model_len": 1024, "max_num_batched_tokens": 1024, "skip_mm_profiling": True}

http = requests.Session()
http.trust_env = False


def encode_image(image, kind="PNG"):
    content = io.BytesIO()
    image.save(content, kind)
    return base64.b64encode(content.getvalue()).decode()


def sample_images():
    """Two shapes, one of them half transparent."""
    grey = Image.linear_gradient("L")
    return [Image.merge("RGBA", [grey, grey.rotate(90), grey.rotate(180), grey]), grey.resize((320, 200))]


def image_request():
    first, second = map(encode_image, sample_images())
    return TEXT_REQUEST | {"images": [first, f"data:image/png;base64,{second}"]}


def link_files(source, folder):
    """A folder of links, as a Hub snapshot is."""
    folder.mkdir()
    for path in source.iterdir():
        (folder / path.name).symlink_to(path)
    return folder


def replace_file(path, content):
    path.unlink()  # it may be a link to a file that other tests share
    path.write_bytes(content if isinstance(content, bytes) else json.dumps(content).encode())


def edit_json(path, edit):
    document = json.loads(path.read_text())
    edit(document)
    replace_file(path, document)


# Below those that the system hands out, one of which another worker's connection could take meanwhile.
PORTS = itertools.cycle(range(first := 10_000 + os.getpid() % 200 * 100, first + 100))


def free_port():
    for port in PORTS:
        with contextlib.suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port


def wait_until(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@contextmanager
def running_server(command, log, **environment):
    port = free_port()
    with log.open("w") as output:
        process = subprocess.Popen(
            [*map(str, command), "--port", str(port)],
            stdout=output,
            stderr=output,
            env=os.environ | {"PYTHONPATH": str(ROOT), "OMP_NUM_THREADS": "1"} | environment,
        )
    try:
        wait_until(lambda: process.poll() is not None or is_listening(port))
        assert process.poll() is None, log.read_text()
        ready_url = f"http://127.0.0.1:{port}/v1/models/clef-flash"
        yield SimpleNamespace(process=process, port=port, log=log, ready_url=ready_url, url=f"{ready_url}:predict")
    finally:
        process.terminate()
        try:
            process.wait(30)
        except subprocess.TimeoutExpired:
            process.kill()
            process.wait()


def probabilities(response):
    answers = response["answers"].values()
    return [value for answer in answers for value in answer.get("probabilities", {"": answer.get("noul")}).values()]
