"""Run with the Python of a vLLM that has its kernels: in_vllm.py TRIAL...

Each TRIAL/model is served by a whole engine, with the kernels that it chooses, and leaves TRIAL/logits.pt.
"""

import os
import random
import sys
from pathlib import Path
from typing import Any
from unittest import mock

import torch

from tools.engines.jobs import Json, run_each
from tools.quality_in_vllm import VARIABLES, read_logits

ORIGINAL, LOGITS = "original", "logits.pt"
TRIALS_A_PROCESS = 30  # an engine does not give all its memory back
TOKENS = random.Random(0).choices(range(10, 250), k=96)  # below the special tokens of the miniatures
SETTINGS = {"skip_tokenizer_init": True, "enforce_eager": True, "enable_prefix_caching": False, "dtype": "bfloat16"}
SETTINGS |= {"max_model_len": 128, "max_num_batched_tokens": 128, "max_num_seqs": 1, "language_model_only": True}
SETTINGS |= {"kv_cache_memory_bytes": 2**25, "gpu_memory_utilization": 0.02}  # so that many can share a card


def list_kernels(model: Any) -> list[str]:
    """The classes of what each quantized layer was given to compute with."""
    methods = [getattr(layer, name, None) for layer in model.modules() for name in ("quant_method", "scheme")]
    parts = [part for method in filter(None, methods) for part in vars(method).values()]
    parts += [getattr(part, "fused_experts", None) for part in parts]
    return sorted({name for part in parts if (name := type(part).__name__).endswith(("Kernel", "Experts"))})


def serve(trial: Path) -> Json:
    # Not before the fork, as importing vLLM may start CUDA.
    from vllm import LLM
    from vllm.distributed import cleanup_dist_env_and_memory
    from vllm.model_executor.models import registry

    try:
        with mock.patch.object(registry, "_run_in_subprocess", lambda run: run()):  # or a new Python for each class
            engine = LLM(str(trial / "model"), **SETTINGS)
        torch.save(read_logits(engine, TOKENS), trial / LOGITS)
        return {"kernels": engine.apply_model(list_kernels)[0]}
    finally:
        try:
            cleanup_dist_env_and_memory()
        except RuntimeError as error:  # after a kernel's fault, every later trial of this process would fail
            print(error, flush=True)
            os._exit(1)


def main(*trials: str) -> None:
    os.environ.update(VARIABLES)
    for start in range(0, len(trials), TRIALS_A_PROCESS):
        run_each(serve, map(Path, trials[start : start + TRIALS_A_PROCESS]), "served")


if __name__ == "__main__":
    main(*sys.argv[1:])
