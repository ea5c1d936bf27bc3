"""What the server says that it serves: the fingerprint, and --describe."""

import json
import os
import shutil
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file
from serve_support import ROOT, TEXT_REQUEST, edit_json, replace_file

import serve_clef
from clef_fp8.checkpoint.files import CONFIG
from clef_fp8.serve import release as clef_release
from clef_fp8.serve.cli import FOLDER_VARIABLES, load_predictor, parse_arguments
from clef_fp8.serve.model import Clef
from clef_fp8.serve.release import HEAD_CODE, LM_HEAD, ServeError, read_release
from clef_fp8.serve.watch import WeightWatch


@pytest.mark.parametrize(
    ("manifest", "words"),
    [
        ({"source": "org/name@abc"}, "a copy of org/name@abc, by its manifest (not verified)"),
        ({"source": None, "source_claim": "org/name@abc"}, "claimed to be org/name@abc; the converter did not check"),
        ({"source": None, "source_claim": None}, "a source that its manifest does not name"),
    ],
)
def test_describe_tells_a_checked_source_from_a_claim(snapshot, manifest, words, capsys):
    edit_json(snapshot / CONFIG, lambda config: config.pop("random_weights"))
    (snapshot / "MANIFEST.json").write_text(json.dumps(manifest))
    assert serve_clef.main([str(snapshot), "--describe"]) == 0
    printed = capsys.readouterr().out
    assert words in printed
    assert "head code  as published" in printed


def test_one_changed_bit_of_any_weight_file_changes_the_fingerprint(snapshot):
    release = read_release(snapshot)
    fingerprints = {clef_release.fingerprint(release, clef_release.hash_weights(release))}
    for path in sorted(snapshot.glob("*.safetensors")):
        content = bytearray(path.read_bytes())
        content[len(content) // 2] ^= 1
        replace_file(path, bytes(content))
        fingerprints.add(clef_release.fingerprint(release, clef_release.hash_weights(release)))
    assert len(fingerprints) == 1 + 5


def flip_a_bit_in_place(path):
    """As `rsync --inplace --times` would: the size, the inode and the time of modification stay."""
    before = path.stat()
    with path.open("r+b") as file:
        last = os.pread(file.fileno(), 1, before.st_size - 2)
        os.pwrite(file.fileno(), bytes([last[0] ^ 1]), before.st_size - 2)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


@pytest.mark.parametrize("change", [flip_a_bit_in_place, os.unlink, lambda path: os.truncate(path, 100)])
def test_a_change_to_any_weight_file_is_noticed_and_a_chmod_is_not(miniature, tmp_path, change):
    release = read_release(shutil.copytree(miniature, tmp_path / "own"))
    for file in release.weight_files:
        path, watch = release.folder / file, WeightWatch(release)
        path.chmod(0o600)
        watch.check()
        change(path)
        with pytest.raises(ServeError, match=f"{file} changed"):
            watch.check()
        shutil.copyfile(miniature / file, path)
        with pytest.raises(ServeError, match="Restart"):  # rows of the other weights may be in the cache
            watch.check()


def test_weights_overwritten_during_an_answer_end_the_answers(miniature, tmp_path, monkeypatch):
    release = read_release(shutil.copytree(miniature, tmp_path / "own"))
    arguments = parse_arguments([str(release.folder), "--device", "cpu"])
    predictor = load_predictor(release, (miniature / HEAD_CODE).read_bytes(), arguments)
    assert predictor.ready
    monkeypatch.setattr(Clef, "answer", lambda *_: flip_a_bit_in_place(release.folder / release.backbone[LM_HEAD].file))
    with pytest.raises(ServeError, match="changed after the server hashed it"):
        predictor.respond(json.dumps(TEXT_REQUEST).encode())
    assert not predictor.ready


def test_describe_counts_each_part_without_torch_or_the_converters_packages(copy_of):
    absent = "sys.modules.update(dict.fromkeys(['torch', 'numba', 'xxhash', 'filelock']))"  # so importing them fails
    program = f"import sys; {absent}; import serve_clef; sys.exit(serve_clef.main(sys.argv[1:]))"
    folder = copy_of("recipe")
    printed = subprocess.check_output([sys.executable, "-c", program, folder, "--describe"], cwd=ROOT, text=True)
    rows = [line.replace(",", "").split() for line in printed.splitlines()]
    tensors = [tensor for path in folder.glob("*.safetensors") for tensor in load_file(path).values()]
    fp8_bytes = sum(tensor.nbytes for tensor in tensors if tensor.dtype == torch.float8_e4m3fn)
    assert ["scheme", "fp8-block", "(compressed-tensors", "format)"] in rows
    assert ["language", "F8_E4M3", "25", str(fp8_bytes)] in rows
    assert ["total", str(len(tensors)), str(sum(tensor.nbytes for tensor in tensors))] in rows
    assert [row[0] for row in rows[5:-1]] == ["language", "language", "vision", "lm_head", "head"]


@pytest.mark.parametrize("variable", FOLDER_VARIABLES)
def test_describe_narrows_to_layers_of_a_folder_from_the_environment(miniature, variable, monkeypatch, capsys):
    for other in FOLDER_VARIABLES:
        monkeypatch.setenv(other, str(miniature) if other == variable else "")
    assert serve_clef.main(["--describe", "--layers", "0-1,3"]) == 0
    rows = [line.split()[:4] for line in capsys.readouterr().out.splitlines() if line.startswith("layer")]
    assert rows == [["layer", "0", "BF16", "14"], ["layer", "1", "BF16", "14"], ["layer", "3", "BF16", "11"]]
