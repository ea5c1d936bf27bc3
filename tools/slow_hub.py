"""For the benchmark: a folder as a Hub model on loopback, at a limited rate; and a plain download of it.

python -m tools.slow_hub URL FOLDER
"""

import contextlib
import hashlib
import json
import re
import shutil
import sys
import threading
import time
import urllib.request
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any

COMMIT = "0" * 40
MODEL = f"bench/model@{COMMIT}"
BLOCK_BYTES = 1 << 20
BURST_SECONDS = 0.05  # an idle link saves up no more than this


def list_file(path: Path) -> dict[str, Any]:
    with path.open("rb") as file:
        sha256, size = hashlib.file_digest(file, "sha256").hexdigest(), path.stat().st_size
    lfs = {"oid": sha256, "size": size, "pointerSize": 130}
    return {"type": "file", "path": path.name, "size": size, "oid": COMMIT, "lfs": lfs}


@contextlib.contextmanager
def serve_slowly(folder: Path, bytes_per_second: float) -> Iterator[str]:
    """All connections share the rate. Yields the URL."""
    listing = json.dumps([list_file(path) for path in folder.iterdir()]).encode()
    lock, free_at = threading.Lock(), 0.0

    def wait_for_the_link(size: int) -> None:
        nonlocal free_at
        with lock:
            free_at = max(free_at, time.monotonic() - BURST_SECONDS) + size / bytes_per_second
            pause = free_at - time.monotonic()
        time.sleep(max(0, pause))

    class Handler(BaseHTTPRequestHandler):
        def log_message(self, format: str, *args: Any) -> None:
            pass

        def begin(self, status: int, size: int, span: str = "") -> None:
            self.send_response(status)
            if status == 206:
                self.send_header("Content-Range", f"bytes {span}")
            self.send_header("Content-Length", str(size))
            self.end_headers()

        def do_GET(self) -> None:
            if "/tree/" in self.path:
                self.begin(200, len(listing))
                self.wfile.write(listing)
                return
            path = folder / Path(self.path).name
            if not path.is_file():
                return self.begin(404, 0)
            wanted = re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))
            start, end = (int(wanted[1]), int(wanted[2]) + 1) if wanted else (0, path.stat().st_size)
            self.begin(206 if wanted else 200, end - start, f"{start}-{end - 1}/{path.stat().st_size}")
            with path.open("rb") as file:
                for offset in range(start, end, BLOCK_BYTES):
                    size = min(BLOCK_BYTES, end - offset)
                    wait_for_the_link(size)
                    self.connection.sendfile(file, offset, size)

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def download(url: str, folder: Path) -> None:
    """It hashes nothing, and flushes nothing."""
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def fetch(name: str) -> None:
        with opener.open(f"{url}/{name}") as response, (folder / name).open("wb") as file:
            shutil.copyfileobj(response, file, BLOCK_BYTES)

    folder.mkdir()
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(fetch, [entry["path"] for entry in json.load(opener.open(f"{url}/tree/"))]))


if __name__ == "__main__":
    download(sys.argv[1], Path(sys.argv[2]))
