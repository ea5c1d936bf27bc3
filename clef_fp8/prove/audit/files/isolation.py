"""Each folder is loaded in a new process. Some classes of transformers keep what they have loaded as their defaults,
so in one process a copy would inherit what it leaves out.

Importing transformers takes seconds, so a server does that once, loads nothing, and forks for each request.
multiprocessing's own would run the caller's main module again.
"""

import contextlib
import gc
import importlib
import json
import os
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterable, Mapping
from functools import cache
from pathlib import Path
from typing import Any

from clef_fp8.base.errors import ConversionError
from clef_fp8.prove.audit.files import loading
from clef_fp8.prove.audit.files.loading import Loaded, Loader, explain

FILES, ANSWERS = "model", "answers.json"
ONE_AT_A_TIME = threading.Lock()
PRELOADED = "configuration_auto", "processing_auto", "tokenization_auto"


@cache
def start_server(owner: int) -> "subprocess.Popen[str]":
    """It ends when its owner does. A stranger's config may name other models, so it is offline."""
    return subprocess.Popen(
        [sys.executable, "-P", "-m", __name__],  # -P imports nothing from the working folder, which may be the copy
        env=os.environ | {"HF_HUB_OFFLINE": "1", "PYTHONPATH": os.pathsep.join(map(str, sys.path))},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        text=True,
        start_new_session=True,
    )


def load_alone(loaders: Iterable[Loader], texts: Mapping[str, bytes]) -> list[Loaded | str]:
    """What each loader gave, or its error."""
    with ONE_AT_A_TIME, tempfile.TemporaryDirectory() as folder:
        for name, text in texts.items():
            Path(folder, FILES, name).parent.mkdir(parents=True, exist_ok=True)
            Path(folder, FILES, name).write_bytes(text)
        server = start_server(os.getpid())
        assert server.stdin and server.stdout
        try:
            print(json.dumps([[loader.__name__ for loader in loaders], folder]), file=server.stdin, flush=True)
            server.stdout.readline()
            answers = json.loads(Path(folder, ANSWERS).read_bytes())
        except BaseException as error:  # after an interrupt too, the server's next line would answer this request
            server.kill()
            start_server.cache_clear()
            if isinstance(error, Exception):
                raise ConversionError("transformers crashed on a config or tokenizer. Is memory short?") from error
            raise
    return [answer if isinstance(answer, str) else Loaded(*answer) for answer in answers]


def try_loader(name: str, folder: Path) -> Any:
    try:
        return getattr(loading, name)(folder)
    except MemoryError:
        raise
    except Exception as error:  # loaders raise any kind
        return explain(error)


def serve() -> None:
    replies = os.dup(sys.stdout.fileno())
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # libraries print
    with contextlib.suppress(Exception):  # a load will report it
        for name in PRELOADED:
            importlib.import_module(f"transformers.models.auto.{name}")
    gc.freeze()
    for request in sys.stdin:
        if not (child := os.fork()):
            try:
                names, folder = json.loads(request)
                Path(folder, ANSWERS).write_text(json.dumps([try_loader(name, Path(folder, FILES)) for name in names]))
            finally:
                os._exit(0)
        os.waitpid(child, 0)
        os.write(replies, b"\n")


if __name__ == "__main__":
    serve()
