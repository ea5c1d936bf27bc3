"""Enough of the Hugging Face Hub, on loopback, for its real client to talk to."""

import contextlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from checkpoints import git_blob_hash, sha256

COMMIT = "c0ffee" * 6 + "abcd"


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def reply(self, status, body, **headers):
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name.replace("_", "-"), str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def do_GET(self):
        route = r"(?:/api/models)?/([^/]+/[^/]+)(?:/(revision|tree|resolve)/([^/]+))?(?:/(.+))?"
        match = re.fullmatch(route, self.path.partition("?")[0])
        if not match or match[1] not in self.server.repos:
            return self.reply(404, b"{}", X_Error_Code="RepoNotFound")
        repo, action, revision, name = match.groups()
        folder, commit = self.server.repos[repo]
        if revision not in (None, "main", commit):
            return self.reply(404, b"{}", X_Error_Code="RevisionNotFound")
        if action == "tree":
            return self.reply(200, json.dumps([describe(path) for path in folder.iterdir()]).encode())
        if action != "resolve":
            return self.reply(200, json.dumps({"id": repo, "sha": commit}).encode())
        data = (folder / name).read_bytes()
        if wanted := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", "")):
            return self.reply(206, data[int(wanted[1]) : int(wanted[2]) + 1])
        if self.command == "GET":
            self.server.downloads.add(name)
        return self.reply(200, data, ETag=f'"{sha256(folder / name)}"', X_Repo_Commit=commit)

    do_HEAD = do_GET


def describe(path):
    entry = {"type": "file", "path": path.name, "size": path.stat().st_size, "oid": git_blob_hash(path)}
    if path.suffix == ".safetensors" or path.name == "tokenizer.json":
        entry |= {"oid": "0" * 40, "lfs": {"oid": sha256(path), "size": entry["size"], "pointerSize": 130}}
    return entry


class Hub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.repos, self.downloads = {}, set()

    def publish(self, repo, folder, commit=COMMIT):
        self.repos[repo] = folder, commit


@contextlib.contextmanager
def serve_hub():
    with Hub() as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
