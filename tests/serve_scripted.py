"""The real KServe layer over a model that a test steers through the request's state and files in a folder."""

import sys
from pathlib import Path

from serve_support import wait_until

from clef_fp8.serve.predictor import ClefPredictor, ClefServer

folder, port = Path(sys.argv[1]), int(sys.argv[3])


def answer(request):
    if request["state"] == "hold":
        (folder / "holding").touch()
        wait_until((folder / "release").exists)
    if request["state"] == "fail" or (folder / "broken").exists():
        raise RuntimeError("the engine failed")
    return {"state": request["state"]}


predictor = ClefPredictor("clef-flash", answer, {})
predictor.load()
ClefServer("127.0.0.1", port).start([predictor])
