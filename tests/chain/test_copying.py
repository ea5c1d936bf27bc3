"""What becomes of a copy that an earlier run left, with the real converter."""

import json
import shutil
import subprocess
import sys

import filelock
import pytest
from checkpoints import llama_tensors, quantize, save
from serve_support import ROOT

import clef_fp8
from clef_fp8 import ConversionError
from clef_fp8.chain import ChainError
from clef_fp8.chain.copying import is_earlier_edition, make_copy, tidy_replacement
from clef_fp8.chain.jobs import Runner

RELEASED = "532b939"


class Bench:
    def __init__(self, folder):
        self.source, self.copy = save(folder / "source", llama_tensors()), folder / "out-weights"
        self.runner = Runner(folder / "out", dry_run=False)
        self.runner.state.mkdir(parents=True)
        self.runner.log_of("").parent.mkdir()

    def made_earlier(self):
        quantize(self.source, self.copy)
        (self.runner.state / "made-weights").touch()
        return contents(self.copy)

    def make_copy(self, *options, copy=None):
        converter = [sys.executable, ROOT / "quantize_fp8.py", "--src", self.source, *(options or ["--unverified"])]
        make_copy(self.runner, list(map(str, converter)), ["--engine", "stream"], copy or self.copy)


@pytest.fixture
def bench(tmp_path):
    return Bench(tmp_path)


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def weights(folder):
    return {path.name: path.read_bytes() for path in folder.glob("*.safetensors")}


def flip_last_bit(folder):
    path = next(folder.glob("*.safetensors"))
    content = bytearray(path.read_bytes())
    content[-2] ^= 1
    path.write_bytes(content)


def test_a_good_copy_outlives_a_damaged_source(bench, tmp_path):
    before = bench.made_earlier()
    shutil.copy(bench.copy / "MANIFEST.json", tmp_path)
    flip_last_bit(bench.source)
    with pytest.raises(ChainError, match="the step quantize failed"):
        bench.make_copy("--expect", tmp_path / "MANIFEST.json")
    assert contents(bench.copy) == before
    assert list(tmp_path.glob("out-*")) == [bench.copy]


def test_a_damaged_copy_of_ours_is_replaced(bench, tmp_path):
    before = bench.made_earlier()
    flip_last_bit(bench.copy)
    bench.make_copy()
    assert weights(bench.copy) == {"model.safetensors": before["model.safetensors"]}
    assert list(tmp_path.glob("out-*")) == [bench.copy]


def test_a_copy_that_is_not_ours_is_never_replaced(bench):
    quantize(bench.source, bench.copy, "--block-size", "64", "64")
    before = contents(bench.copy)
    with pytest.raises(ChainError, match="left as it is"):
        bench.make_copy()
    assert contents(bench.copy) == before


@pytest.mark.parametrize("swapped", [False, True])
def test_a_swap_that_was_cut_short_leaves_one_whole_copy(tmp_path, swapped):
    for name, place in {"old": "copy.replacing/old", "new": "copy" if swapped else "copy.replacing/new"}.items():
        (tmp_path / place).mkdir(parents=True)
        (tmp_path / place / name).touch()
    tidy_replacement(tmp_path / "copy")
    assert list(tmp_path.glob("*/*")) == [tmp_path / "copy" / ("new" if swapped else "old")]


@pytest.fixture
def released_converter(bench, tmp_path):
    script = subprocess.run(["git", "-C", ROOT, "show", f"{RELEASED}:quantize_fp8.py"], capture_output=True)
    if script.returncode:
        pytest.skip("the released version is not in this checkout's history")
    (tmp_path / "quantize_fp8.py").write_bytes(script.stdout)

    def run(copy, patch="pass"):
        program = f"import os, quantize_fp8 as q; {patch}; q.main()"
        subprocess.run([sys.executable, "-c", program, "--src=source", "--unverified", "--dst", copy], cwd=tmp_path)

    return run


def test_the_released_versions_finished_copy_is_used_as_it_is(bench, released_converter, tmp_path):
    released_converter(tmp_path / "named")
    before = contents(tmp_path / "named")
    plan = bench.runner.state / "plan.json"
    plan.write_text(json.dumps({"options": clef_fp8.plan(bench.source, scheme="FP8_BLOCK").options}))
    bench.make_copy(copy=tmp_path / "named")
    assert contents(tmp_path / "named") == before

    plan.write_text(json.dumps({"options": clef_fp8.plan(bench.source, scheme="int8").options}))
    assert not is_earlier_edition(tmp_path / "named", plan)


def test_its_unfinished_copy_is_started_again_unless_it_is_being_written(bench, released_converter, tmp_path):
    released_converter(tmp_path / "named", patch="q.publish = lambda *_: os._exit(9)")
    work = tmp_path / "named/.partial"
    with filelock.FileLock(work / ".lock"), pytest.raises(ConversionError, match="Another run is writing"):
        bench.make_copy(copy=tmp_path / "named")
    assert weights(work)
    bench.make_copy(copy=tmp_path / "named")
    assert weights(tmp_path / "named") == weights(quantize(bench.source, tmp_path / "expected"))
