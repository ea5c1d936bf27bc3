"""A made-up calibration file, for a source that cannot be run.

python -m tools.standin_calibration SOURCE FILE
"""

import sys
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from clef_fp8.base.threads import Array
from clef_fp8.checkpoint.calibration import RANK, encode_calibration, name_keys
from clef_fp8.checkpoint.hashes import hash_files
from clef_fp8.checkpoint.headers import read_checkpoint
from clef_fp8.checkpoint.store import Folder


def make_up(widths: Mapping[str, int], seed: int = 0, rank: int = RANK) -> dict[str, Array]:
    random, tensors = np.random.default_rng(seed), dict[str, Array]()
    for module, columns in widths.items():
        inputs, shared = name_keys(module)
        tensors[f"{inputs}.rms"] = np.exp(random.normal(size=columns)).astype(np.float32)
        tensors[f"{inputs}.directions"] = random.normal(0, 90 / rank**0.5, (columns, rank)).clip(-127, 127).astype("i1")
        tensors[f"{shared}.absmax"] = random.uniform(4, 40, 1).astype(np.float32)
        tensors[f"{shared}.sensitivity"] = (random.uniform(0.1, 1, 6) * [1, 1, 1, 1e-5, 1e-5, 1e-3]).astype(np.float32)
    return tensors


def list_widths(source: Path) -> dict[str, int]:
    tensors = read_checkpoint(Folder(source), Folder(source).names()).tensors.values()
    return {tensor.module: tensor.shape[1] for tensor in tensors if len(tensor.shape) == 2}


def write_calibration(path: Path, source: Path, tensors: Mapping[str, Array] | None = None) -> Path:
    store = Folder(source)
    hashes = hash_files(store, {each.file for each in read_checkpoint(store, store.names()).tensors.values()}, {})
    about = {"source": None, "shards": {name: hashes[name].sha256 for name in sorted(hashes)}, "tokens": 1000}
    path.write_bytes(encode_calibration(about, make_up(list_widths(source)) if tensors is None else tensors))
    return path


if __name__ == "__main__":
    write_calibration(Path(sys.argv[2]), Path(sys.argv[1]))
