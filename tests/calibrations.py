"""Made-up calibration files, for sources that cannot be run."""

import numpy as np
from checkpoints import load, sha256

from clef_fp8.checkpoint.calibration import encode_calibration, name_keys


def make_up(modules, seed=0, rank=8):
    """`modules` gives each one's width."""
    random, tensors = np.random.default_rng(seed), {}
    for module, columns in modules.items():
        inputs, shared = name_keys(module)
        tensors[f"{inputs}.rms"] = np.exp(random.normal(size=columns)).astype(np.float32)
        tensors[f"{inputs}.directions"] = random.normal(0, 90 / rank**0.5, (columns, rank)).clip(-127, 127).astype("i1")
        tensors[f"{shared}.absmax"] = random.uniform(4, 40, 1).astype(np.float32)
        tensors[f"{shared}.sensitivity"] = (random.uniform(0.1, 1, 6) * [1, 1, 1, 1e-5, 1e-5, 1e-3]).astype(np.float32)
    return tensors


def list_widths(source):
    return {name.removesuffix(".weight"): each.shape[1] for name, each in load(source).items() if each.ndim == 2}


def write_calibration(path, source, tensors=None):
    shards = {shard.name: sha256(shard) for shard in source.glob("*.safetensors")}
    about = {"source": None, "shards": shards, "tokens": 1000}
    path.write_bytes(encode_calibration(about, make_up(list_widths(source)) if tensors is None else tensors))
    return path
