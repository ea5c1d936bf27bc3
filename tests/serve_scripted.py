"""The real KServe layer over a model that a test steers through the request's state and files in a folder."""

import json
import os
import sys
from pathlib import Path

from serve_support import wait_until

from clef_fp8.serve import admission
from clef_fp8.serve.predictor import ClefPredictor, ClefServer
from clef_fp8.serve.release import ServeError

folder, port = Path(sys.argv[1]), int(sys.argv[3])
vars(admission).update(json.loads(os.environ["ADMISSION_LIMITS"]))


def answer(request):
    with (folder / "answered").open("a") as answered:
        print(request["state"], file=answered)
    if request["state"] == "hold":
        (folder / "holding").touch()
        wait_until((folder / "release").exists)
    if request["state"] == "fail" or (folder / "broken").exists():
        raise RuntimeError("the engine failed")
    if request["state"] == "overwritten":
        raise ServeError("the weights changed")
    return {"state": request["state"]}


predictor = ClefPredictor("clef-flash", answer, {})
predictor.load()
ClefServer("127.0.0.1", port).start([predictor])
