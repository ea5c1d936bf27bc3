"""Save vLLM's hidden states for the test requests. Run by vLLM's own Python: FOLDER OUTPUT.safetensors"""

import json
import sys
from pathlib import Path

import torch
from safetensors.torch import save_file
from serve_support import SHORT_PROMPTS, TEXT_REQUEST, image_request

from clef_fp8.serve.backends import VllmBackend
from clef_fp8.serve.limits import parse_request
from clef_fp8.serve.model import Clef
from clef_fp8.serve.release import read_head_code, read_release


class Recorder:
    def __init__(self, backend):
        self.backend = backend

    def hidden_states(self, batch, images):
        self.latest = self.backend.hidden_states(batch, images)
        return self.latest


def record_hidden_states(release, backend):
    recorder = Recorder(backend)
    clef = Clef(release, read_head_code(release, trust_remote_code=False), recorder, torch.device("cpu"))
    states = {}
    for name, request in {"text": TEXT_REQUEST, "images": image_request()}.items():
        clef.answer(parse_request(json.dumps(request).encode(), "clef-flash"))
        states[name] = recorder.latest.float()
    return states


if __name__ == "__main__":
    release = read_release(Path(sys.argv[1]))
    save_file(record_hidden_states(release, VllmBackend(release, SHORT_PROMPTS)), sys.argv[2])
