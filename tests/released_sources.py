"""The sources of the manifests in released/COMMIT/. Each layout in released/sources/ always gives the same bytes."""

import json
from pathlib import Path

from clef_fp8.checkpoint.tensors import Tensor, lay_out_shard
from tools.make_standin import random_values

RELEASED = Path(__file__).parent / "released"


def write_shard(path, layout):
    """`layout` gives each tensor's dtype and shape, as in "BF16 256 128"."""
    described = ((name, *text.split()) for name, text in layout.items())
    tensors = [Tensor(name, dtype, tuple(map(int, shape))) for name, dtype, *shape in described]
    header, placed = lay_out_shard(path.name, tensors)
    with path.open("wb") as file:
        file.write(header)
        for tensor in placed:
            file.writelines(values.data for values in random_values(tensor, seed=0))


def write_source(name, folder):
    for file, content in json.loads((RELEASED / "sources" / f"{name}.json").read_text()).items():
        (folder / file).parent.mkdir(parents=True, exist_ok=True)
        if file.endswith(".safetensors"):
            write_shard(folder / file, content)
        else:
            (folder / file).write_text(json.dumps(content))
    return folder


def read_manifests(path):
    """By their labels, in order. `a > b` was made from the copy `a`, and any other from the source."""
    return dict(map(json.loads, path.read_text().splitlines()))
