"""Enough of the Hugging Face Hub, on loopback, for its real client to talk to; and the ways in which a Hub fails."""

import contextlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote

from checkpoints import git_blob_hash, sha256

COMMIT, PROPOSED = "c0ffee" * 6 + "abcd", "bad0" * 10
LIMIT = 3000  # requests for files in five minutes, as on the real Hub


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def reply(self, status, body, fault=None, **headers):
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name.replace("_", "-"), str(value))
        self.end_headers()
        if self.command != "GET":
            return
        if fault == "corrupt":
            body = bytes(body[:-1]) + bytes([body[-1] ^ 1])
        with contextlib.suppress(ConnectionError):
            self.wfile.write(body[: len(body) * 2 // 3] if fault in ("cut", "stall") else body)
        if fault == "stall":
            self.server.closing.wait(10)

    def do_GET(self):
        route = r"(?:/api/models)?/([^/]+/[^/]+)(?:/(revision|tree|resolve)/([^/]+))?(?:/(.+))?"
        match = re.fullmatch(route, unquote(self.path.partition("?")[0]))
        if not match or match[1] not in self.server.repos:
            return self.reply(404, b"{}", X_Error_Code="RepoNotFound")
        repo, action, revision, name = match.groups()
        folder, commit = self.server.proposals.get((repo, revision)) or self.server.repos[repo]
        self.server.tokens.add(self.headers.get("Authorization"))
        wanted = re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", ""))
        fault = (
            self.server.fault(name or action or "revision", wanted and int(wanted[1]))
            if self.command == "GET"
            else None
        )
        if action == "resolve" and not self.server.admit():
            return self.reply(429, b"{}", RateLimit='"resolvers";r=0;t=290')
        if fault == 429:
            return self.reply(429, b"{}", RateLimit='"api";r=0;t=200')
        if isinstance(fault, int):
            return self.reply(fault, b"{}", Retry_After=0)
        if revision not in (None, "main", commit):
            return self.reply(404, b"{}", X_Error_Code="RevisionNotFound")
        if action == "tree":
            entries = [describe(folder, path, masked=fault == "mask") for path in folder.rglob("*")]
            return self.reply(200, json.dumps(entries).encode())
        if action != "resolve":
            return self.reply(200, json.dumps({"id": repo, "sha": commit}).encode())
        data = memoryview((folder / name).read_bytes())
        if wanted and not self.server.ignores_range:
            start, end = int(wanted[1]), int(wanted[2] or len(data) - 1)
            start, end = (start - 1, end - 1) if fault == "shift" and start else (start, end)
            return self.reply(206, data[start : end + 1], fault, Content_Range=f"bytes {start}-{end}/{len(data)}")
        if self.command == "GET":
            self.server.downloads.add(name)
        return self.reply(200, data, fault, ETag=f'"{sha256(folder / name)}"', X_Repo_Commit=commit)

    do_HEAD = do_GET


def describe(folder, path, masked):
    name = path.relative_to(folder).as_posix()
    if path.is_dir():
        return {"type": "directory", "path": name, "oid": "0" * 40}
    entry = {"type": "file", "path": name, "size": path.stat().st_size, "oid": git_blob_hash(path)}
    if path.suffix == ".safetensors" or name == "tokenizer.json":
        digest = "*" * 64 if masked else sha256(path)
        entry |= {"oid": "0" * 40, "lfs": {"oid": digest, "size": entry["size"], "pointerSize": 130}}
    return entry


class Hub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.repos, self.downloads, self.tokens = {}, set(), set()
        self.proposals = {}
        self.ignores_range, self.closing = False, threading.Event()
        # From a file's name or "tree", and an offset: a status, "cut", "stall", "corrupt", "shift", "mask" or None.
        self.fault = lambda name, start: None
        self.requests, self.allowed, self.pauses = 0, LIMIT, []

    def admit(self):
        self.requests, self.allowed = self.requests + 1, self.allowed - 1
        return self.allowed >= 0

    def pass_time(self, seconds):
        """In place of a client's sleep."""
        self.pauses.append(seconds)
        self.allowed = LIMIT if seconds >= 290 else self.allowed

    def publish(self, repo, folder, commit=COMMIT):
        self.repos[repo] = folder, commit

    def propose(self, repo, folder):
        """As a pull request does. Returns its name."""
        self.proposals[repo, PROPOSED] = folder, PROPOSED
        return f"{repo}@{PROPOSED}"


@contextlib.contextmanager
def serve_hub():
    with Hub() as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.closing.set()
            server.shutdown()
