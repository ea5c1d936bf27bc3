"""Loopback servers and small files for the parity tests."""

import io
import json
import random
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple

import pytest
from PIL import Image

import parity

SHARED = Path(__file__).resolve().parents[2] / "shared" / "systemone"
needs_shared = pytest.mark.skipif(not SHARED.is_dir(), reason="the reference data in ../shared is absent")

KSERVE = "/v1/models/clef-flash:predict"
SYSTEMONE = "/v1/systemone"
WORKERS_AI = "/client/v4/accounts/abc/ai/run/@cf/cloudflare/clef-flash"
AI_GATEWAY = "/v1/abc/my-gateway/workers-ai/@cf/cloudflare/clef"
QUESTIONS = {
    "pick": {"type": "choice", "instructions": "Which?", "criteria": {"b": None, "a": "the first"}},
    "flag": {"type": "noul", "instructions": "Is it?"},
    "level": {"type": "score", "instructions": "How much?", "criteria": ["low", "mid", "high"]},
}
SERVING = {
    "fingerprint": "aaaa1111",
    "scheme": "bf16",
    "backend": "transformers",
    "backend_version": "5.12.1",
    "simulated": False,
    "random_weights": False,
}


class Call(NamedTuple):
    path: str
    headers: dict
    body: dict | None

    @property
    def state(self):
        return self.body["state"]


class Reply(NamedTuple):
    body: object
    status: int = 200
    headers: tuple = ()


def answer(call, **extra):
    """A valid response that depends only on the request's state and questions."""
    answers = {}
    for key, question in call.body["questions"].items():
        rng = random.Random(json.dumps([call.state, key]))
        if question["type"] == "noul":
            answers[key] = {"type": "noul", "noul": round(rng.random(), 4)}
            continue
        criteria = question["criteria"]
        options = list(criteria) if question["type"] == "choice" else [str(level) for level in range(len(criteria))]
        weights = {option: rng.random() ** 3 for option in options}
        probabilities = {option: round(weight / sum(weights.values()), 4) for option, weight in weights.items()}
        answers[key] = {"type": question["type"], "probabilities": probabilities}
    return {"model": call.body["model"], "answers": answers, "usage": {"input_tokens": 9, "output_tokens": 0}} | extra


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        data = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        call = Call(self.path, dict(self.headers), json.loads(data) if data else None)
        self.server.calls.append(call)
        reply = self.server.respond(call)
        if reply is None:  # hang up
            return
        if isinstance(reply, Iterator):  # raw bytes, a piece at a time
            self.wfile.writelines(reply)
            return
        body, status, headers = reply if isinstance(reply, Reply) else Reply(reply)
        data = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        for name, value in [*headers, ("Content-Length", len(data))]:
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(data)

    do_GET = do_CONNECT = do_POST

    def log_message(self, *_):
        pass


class Server(ThreadingHTTPServer):
    request_queue_size = 64

    @property
    def origin(self):
        return f"http://127.0.0.1:{self.server_port}"

    @property
    def url(self):
        return self.origin + KSERVE

    @property
    def asked(self):
        """The calls other than warm-ups."""
        return [call for call in self.calls if "arrived" not in call.body["questions"]]

    def handle_error(self, request, client_address):
        pass  # several tests hang up on purpose


@contextmanager
def serve(respond=answer, port=0):
    with Server(("127.0.0.1", port), Handler) as server:
        server.respond, server.calls = respond, []
        threading.Thread(target=server.serve_forever, args=(0.005,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()


def cli(*arguments):
    return parity.main([str(argument) for argument in arguments])


def ask(url, *options, out="run.json"):
    """Run the requests of `write_requests`."""
    return cli("run", "--url", url, "--out", out, "--no-built-in", "--requests", "requests.jsonl", *options)


def write_requests(*bodies, count=3):
    bodies = bodies or [{"state": f"case {number}", "questions": QUESTIONS} for number in range(1, count + 1)]
    write_json_lines("requests.jsonl", bodies)


def write_json_lines(path, values):
    Path(path).write_text("".join(json.dumps(value, ensure_ascii=False) + "\n" for value in values), encoding="utf-8")


def read_json(path="run.json"):
    return json.loads(Path(path).read_text(encoding="utf-8"))


def image_bytes(color="red", kind="PNG", size=(8, 8)):
    data = io.BytesIO()
    Image.new("RGB", size, color).save(data, kind)
    return data.getvalue()


def make_run(label, distributions, per_request=1, serving=None):
    """A version 1 run file, written out here so that a change to the format breaks a test."""
    records = []
    for start in range(0, len(distributions), per_request):
        questions, answers = {}, {}
        for number, values in enumerate(distributions[start : start + per_request]):
            options = [f"o{index}" for index in range(len(values))]
            questions[f"q{number}"] = {"type": "choice", "options": options}
            answers[f"q{number}"] = {"type": "choice", "probabilities": dict(zip(options, values, strict=True))}
        response = {"answers": answers, "usage": {"input_tokens": 9, "output_tokens": 0}, "serving": serving}
        identity = {"id": f"r{start}", "language": "en", "sha256": f"{start:064x}", "images": []}
        records.append(identity | {"questions": questions, "response": response, "latency_s": 0.1})
    header = {"format": "clef-parity-run", "version": 1, "label": label, "url": "http://localhost/", "concurrency": 1}
    return header | {"started": "2026-01-01T00:00:00+00:00", "serving": serving, "requests": records}


def compare(reference, candidate, *options, noise=None):
    """Compare runs, given whole or as lists of distributions. Returns the exit status and what --json wrote."""
    for name, run in {"bf16": reference, "fp8": candidate, "again": noise}.items():
        if run is not None:
            Path(f"{name}.json").write_text(json.dumps(run if isinstance(run, dict) else make_run(name, run)))
    Path("result.json").unlink(missing_ok=True)
    with_noise = [] if noise is None else ["--noise", "again.json"]
    status = cli("compare", "bf16.json", "fp8.json", "--json", "result.json", *with_noise, *options)
    return status, read_json("result.json") if Path("result.json").exists() else None


@pytest.fixture(autouse=True)
def workspace(tmp_path, monkeypatch):
    """An empty folder, no proxy or token, and no way to reach Wikimedia."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    for name in ("http_proxy", "https_proxy", "all_proxy", "no_proxy", "clef_api_token", "cloudflare_api_token"):
        monkeypatch.delenv(name, raising=False)
        monkeypatch.delenv(name.upper(), raising=False)
    monkeypatch.setattr(parity, "IMAGES", dict.fromkeys(parity.IMAGES, "unset://"))


def record_pauses(monkeypatch):
    """Collect the pauses that parity asks for, and move its clock instead of waiting."""
    pauses = []
    clock = SimpleNamespace(sleep=pauses.append, monotonic=lambda: sum(pauses), perf_counter=lambda: sum(pauses))
    monkeypatch.setattr(parity, "time", clock)
    return pauses
