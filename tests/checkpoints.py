"""Small checkpoints, written and read with torch and safetensors rather than with our code."""

import hashlib
import json
import re
import shutil
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors.torch import load_file, save_file

import convert_weights
from clef_fp8.cli import quantize_fp8 as quantizer

ROOT = Path(__file__).parent.parent
INDEX = "model.safetensors.index.json"
SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct@12fd25f77366fa6b3b4b768ec3050bf629380bac"


class Result(NamedTuple):
    status: int
    out: str
    err: str

    def expect(self, status, err="", out=""):
        """Require the status, and these words on either stream. A failure shows all of the output."""
        shown = f"exit status {self.status}\n{self.out}{self.err}"
        assert self.status == status, shown
        assert err in self.err, shown
        assert out in self.out, shown
        assert status == 0 or "OK:" not in self.out, shown
        return self


def run_cli(main, arguments, capsys):
    capsys.readouterr()
    try:
        status = main([str(argument) for argument in arguments])
    except SystemExit as stop:
        status = stop.code
    return Result(status, *capsys.readouterr())


def run_script(script, *arguments, **settings):
    """As a program of its own, which is the only way that the assembled script is run."""
    command = [sys.executable, ROOT / script, *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, **settings)
    assert "Traceback" not in done.stderr, done.stderr
    return Result(done.returncode, done.stdout, done.stderr)


def edit_package(folder, edits):
    """The convert_weights.py of a version in whose files one text is replaced by another."""
    shutil.copytree(ROOT / "clef_fp8", folder / "clef_fp8")
    for name, (old, new) in edits.items():
        text = (folder / "clef_fp8" / name).read_text()
        assert old in text
        (folder / "clef_fp8" / name).write_text(text.replace(old, new))
    return shutil.copy(ROOT / "convert_weights.py", folder)


def quantize(source, destination, *options):
    assert quantizer.main(["--src", str(source), "--dst", str(destination), "--unverified", *map(str, options)]) == 0
    return destination


def convert(source, destination, *options):
    assert convert_weights.main(["--src", str(source), "--dst", str(destination), *map(str, options)]) == 0
    return destination


def bell(*shape, dtype=torch.bfloat16, seed=0):
    return (torch.randn(shape, generator=torch.Generator().manual_seed(seed)) * 0.02).to(dtype)


def llama_tensors(width=128, layers=1, dtype=torch.bfloat16):
    names = [f"self_attn.{x}_proj" for x in "qkvo"] + [f"mlp.{x}_proj" for x in ("gate", "up", "down")]
    shapes = {f"model.layers.{layer}.{name}.weight": (width, width) for layer in range(layers) for name in names}
    shapes |= {"model.embed_tokens.weight": (16, width), "lm_head.weight": (16, width), "model.norm.weight": (width,)}
    return {name: bell(*shape, dtype=dtype, seed=seed) for seed, (name, shape) in enumerate(shapes.items())}


def save(folder, tensors, config=None, shards=1):
    """With several shards, neighbours are dealt to different ones."""
    folder.mkdir(parents=True)
    (folder / "config.json").write_text(json.dumps(config or {"model_type": "llama"}))
    if shards == 1:
        save_file(tensors, folder / "model.safetensors")
        return folder
    weight_map = {name: f"part-{n % shards}.safetensors" for n, name in enumerate(tensors)}
    for file in set(weight_map.values()):
        save_file({name: tensors[name] for name in tensors if weight_map[name] == file}, folder / file)
    (folder / INDEX).write_text(json.dumps({"weight_map": weight_map}))
    return folder


def load(folder):
    files = set(read(folder / INDEX)["weight_map"].values()) if (folder / INDEX).exists() else {"model.safetensors"}
    return {name: tensor for file in files for name, tensor in load_file(folder / file).items()}


def read(path):
    return json.loads(path.read_text())


def manifest_of(folder):
    return read(folder / "MANIFEST.json")


def quantization_config(folder):
    return read(folder / "config.json")["quantization_config"]


def edit_json(path, **changes):
    path.write_text(json.dumps(read(path) | changes))


def same_bits(a, b):
    def raw(tensor):
        return tensor.contiguous().reshape(-1).view(torch.uint8)

    return a.dtype == b.dtype and a.shape == b.shape and (a.numel() == 0 or torch.equal(raw(a), raw(b)))


def flip_byte(path, offset=-1, mask=0x01):
    with path.open("r+b") as file:
        file.seek(offset, 2 if offset < 0 else 0)
        byte = file.read(1)[0]
        file.seek(-1, 1)
        file.write(bytes([byte ^ mask]))


def sha256(path):
    return hashlib.sha256(path.read_bytes()).hexdigest()


def git_blob_hash(path):
    return hashlib.sha1(b"blob %d\0%s" % (path.stat().st_size, path.read_bytes())).hexdigest()


def hashes_of(folder):
    """The card names its folder, so those lines are left out."""
    hashes = {path.name: sha256(path) for path in folder.iterdir() if path.is_file()}
    if "README.md" in hashes:
        hashes["README.md"] = re.sub(r"(?m)^(vllm serve|model|tokenizer)\b.*", "", (folder / "README.md").read_text())
    return hashes


def mend_manifest(copy):
    """As a forger would: make `files` list what the folder now holds."""
    paths = (path for path in copy.rglob("[!.]*") if path.is_file() and path != copy / "MANIFEST.json")
    paths = (path for path in paths if not path.parent.name.startswith(".") and path != copy / "README.md")
    edit_json(copy / "MANIFEST.json", files={path.relative_to(copy).as_posix(): sha256(path) for path in paths})


def relative_error(restored, original):
    return float((restored.double() - original.double()).norm() / original.double().norm())
