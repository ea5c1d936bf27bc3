"""--keep-shards, --part and --merge."""

import itertools
import os
import shutil
import subprocess
import sys
from pathlib import Path
from unittest.mock import Mock

import pytest
from checkpoints import (
    INDEX,
    ROOT,
    convert,
    flip_byte,
    hashes_of,
    llama_tensors,
    load,
    manifest_of,
    read,
    same_bits,
    save,
)
from safetensors.torch import load_file

from clef_fp8.checkpoint import store
from clef_fp8.make import lookahead, parts, workdir

SHARDS = [f"part-{number}.safetensors" for number in range(5)]


@pytest.fixture
def source(tmp_path):
    folder = save(tmp_path / "source", llama_tensors(layers=2), shards=5)
    (folder / "1_Pooling").mkdir()
    for name in ("tokenizer.json", "1_Pooling/config.json"):
        (folder / name).write_text("{}")
    return folder


@pytest.fixture
def fp8(source, tmp_path):
    """Weights and their scales lie in different shards."""
    return convert(source, tmp_path / "fp8", "--scheme", "fp8-block", "--max-shard-size", 128 * 128)


@pytest.fixture
def copy(tmp_path):
    return tmp_path / "copy"


@pytest.fixture
def run(converter, source, copy):
    return lambda *options, src=source: converter("--src", src, "--dst", copy, *options)


def run_parts(run, total, *options, **settings):
    for number in reversed(range(total)):
        run("--part", f"{number}/{total}", *options, **settings).expect(0)


def test_keep_shards_gives_a_shard_for_each_and_is_recorded(converter, source, tmp_path):
    kept, plain = convert(source, tmp_path / "kept", "--keep-shards"), convert(source, tmp_path / "plain")
    assert sorted(path.name for path in kept.glob("*.safetensors")) == SHARDS
    assert read(kept / INDEX)["weight_map"].items() > read(source / INDEX)["weight_map"].items()
    assert load(kept).keys() == load(plain).keys()
    assert all(same_bits(tensor, load(plain)[name]) for name, tensor in load_file(kept / SHARDS[1]).items())
    assert manifest_of(kept)["options"]["keep_shards"] is True
    converter("--reproduce", kept, "--src", source).expect(0)


@pytest.mark.parametrize("total", [1, 2, 3, 20])
def test_any_number_of_parts_gives_one_machines_copy(converter, run, source, copy, tmp_path, total):
    whole = convert(source, tmp_path / "whole", "--keep-shards")
    run_parts(run, total)
    assert [path.name for path in copy.iterdir()] == [".parts"]
    run("--merge").expect(0)
    assert hashes_of(copy) == hashes_of(whole)
    assert sorted(path.name for path in copy.iterdir()) == sorted(path.name for path in whole.iterdir())
    converter("--verify", copy, "--src", source).expect(0)
    run("--merge").expect(2, err="is merged already")


@pytest.mark.parametrize("scheme", ["FP8_BLOCK", "fp8-tensor", "int8", "bf16"])
def test_parts_work_for_each_kind_of_scheme(run, source, fp8, copy, tmp_path, scheme):
    src = fp8 if scheme in ("int8", "bf16") else source
    run_parts(run, 3, "--scheme", scheme, src=src)
    run("--merge", "--scheme", scheme, src=src).expect(0)
    assert manifest_of(copy) == manifest_of(convert(src, tmp_path / "whole", "--keep-shards", "--scheme", scheme))


def test_shares_are_balanced_by_bytes(run, source, tmp_path):
    loads = []
    for number in range(2):
        run("--part", f"{number}/2", "--dry-run", "--json", tmp_path / "plan.json").expect(0)
        loads.append(read(tmp_path / "plan.json")["source_bytes"])
    assert sum(loads) == sum(path.stat().st_size for path in source.rglob("*") if path.is_file())
    assert max(loads) - min(loads) < max(path.stat().st_size for path in source.glob("part-*"))


def test_parts_run_at_once(run, source, copy, tmp_path):
    command = [sys.executable, ROOT / "convert_weights.py", "--src", source, "--dst", copy, "--quiet", "--part"]
    processes = [subprocess.Popen([*command, f"{number}/2"]) for number in range(2)]
    assert [process.wait() for process in processes] == [0, 0]
    run("--merge").expect(0)
    assert manifest_of(copy) == manifest_of(convert(source, tmp_path / "whole", "--keep-shards"))


def test_the_merge_reads_no_weights_and_a_part_fetches_only_its_own(run, hub, tmp_path, monkeypatch):
    hub.publish("org/model", save(tmp_path / "wide", llama_tensors(width=256, layers=2), shards=5))
    fetched = []
    for number in range(3):
        hub.downloads.clear()
        run("--part", f"{number}/3", "--no-cache", src="org/model").expect(0)
        fetched += [name for name in hub.downloads if name in SHARDS]
    assert sorted(fetched) == SHARDS
    hub.downloads.clear()
    monkeypatch.setattr(store.Folder, "open", Mock(side_effect=AssertionError))
    run("--merge", src="org/model").expect(0)
    assert not hub.downloads.intersection(SHARDS)


def interrupt_at_move(monkeypatch, step):
    replace, calls = Path.replace, itertools.count()

    def move_or_stop(path, target):
        if next(calls) == step:
            raise KeyboardInterrupt
        return replace(path, target)

    monkeypatch.setattr(Path, "replace", move_or_stop)


def test_a_part_or_a_merge_that_was_interrupted_finishes_when_run_again(run, source, copy, tmp_path, monkeypatch):
    right = hashes_of(convert(source, tmp_path / "whole", "--keep-shards"))
    for step in range(15):
        for command in (("--part", "0/1"), ("--merge",)):
            with monkeypatch.context() as patch:
                interrupt_at_move(patch, step)
                status = run(*command).status
            if status:
                assert "MANIFEST.json" not in hashes_of(copy) or hashes_of(copy) == right
                run(*command).expect(0)
        assert hashes_of(copy) == right
        shutil.rmtree(copy)
    assert status == 0, "the later steps were never tried"


def test_the_merge_names_what_is_missing_or_from_another_plan(run, copy, monkeypatch):
    run("--merge").expect(2, err="holds no parts")
    run("--part", "0/4").expect(0)
    run("--part", "2/4", "--scheme", "int8").expect(0)
    with monkeypatch.context() as patch:
        patch.setattr(workdir.WorkDir, "publish", Mock(side_effect=KeyboardInterrupt))
        run("--part", "3/4").expect(130)
    result = run("--merge").expect(2, err="Missing or unfinished: --part 1/4, --part 3/4.")
    assert "From another plan: --part 2/4." in result.err
    assert [path.name for path in copy.iterdir()] == [".parts"]
    run("--part", "2/4").expect(2, err="is of another source, other options or another version")
    run("--part", "0/2").expect(2, err="Use the same N")


def test_parts_of_two_sources_with_the_same_headers_are_not_merged(run, source, tmp_path):
    tuned = shutil.copytree(source, tmp_path / "tuned")
    for name in SHARDS:
        flip_byte(tuned / name)
        os.utime(tuned / name, ns=(0, (source / name).stat().st_mtime_ns))
    run("--part", "0/2").expect(0)
    run("--part", "1/2", src=tuned).expect(0)
    run("--merge").expect(2, err="From another plan: --part 1/2")


def test_a_file_that_changed_after_its_part_is_made_again(run, source, copy, tmp_path):
    run_parts(run, 2)
    flip_byte(next(copy.glob(".parts/1-of-2/*.safetensors")))
    next(copy.glob(".parts/0-of-2/*.safetensors")).touch()
    run("--merge").expect(1, err="Files changed during or after --part 0/2, --part 1/2")
    run("--part", "0/2").expect(0, out="was finished already")
    run("--part", "1/2").expect(0, out="is converted")
    run("--merge").expect(0)
    assert hashes_of(copy) == hashes_of(convert(source, tmp_path / "whole", "--keep-shards"))


def test_a_scale_that_one_part_misread_from_anothers_file_is_caught(run, fp8, copy, tmp_path, monkeypatch):
    def misread(*arguments):
        data = store.read_range(*arguments)
        data[0] ^= 1
        return data

    run_parts(run, 40, src=fp8)  # a file each
    number = next(n for n in range(40) if any(copy.glob(f".parts/{n}-of-40/*.safetensors")))
    shutil.rmtree(copy / f".parts/{number}-of-40")
    with monkeypatch.context() as patch:
        patch.setattr(lookahead, "read_range", misread)
        run("--part", f"{number}/40", src=fp8).expect(0)
    run("--merge", src=fp8).expect(1, err=f"--part {number}/40")
    run("--part", f"{number}/40", src=fp8).expect(0, out="is converted")
    run("--merge", src=fp8).expect(0)
    assert manifest_of(copy) == manifest_of(convert(fp8, tmp_path / "whole", "--keep-shards"))


@pytest.mark.parametrize(
    ("options", "words"),
    [
        (("--part", "2/2"), "I from 0 to N - 1"),
        (("--part", "1"), "I from 0 to N - 1"),
        (("--part", "0/2", "--max-shard-size", "1GB"), "--max-shard-size does not go with"),
        (("--part", "0/2", "--reproduce", "x"), "--part does not go with --reproduce"),
        (("--merge", "--dry-run"), "--dry-run does not go with --merge"),
    ],
)
def test_what_does_not_go_with_parts_is_refused(run, options, words):
    run(*options).expect(2, err=words)


@pytest.mark.parametrize("name", ["thesis.tex", "README.md", "MANIFEST.json", "tokenizer.json", ".partial-notes"])
def test_other_peoples_files_are_left_alone(run, copy, monkeypatch, name):
    def is_left_alone(*command):
        (copy / name).write_text("mine")
        run(*command).expect(2, err=name)
        assert (copy / name).read_text() == "mine"
        (copy / name).unlink()

    run_parts(run, 1)
    is_left_alone("--merge")
    is_left_alone("--part", "0/1")
    run("--merge").expect(0)

    shutil.rmtree(copy)
    with monkeypatch.context() as patch:
        interrupt_at_move(patch, 0)
        run().expect(130)
    is_left_alone("--resume")
    run("--resume").expect(0)


def test_a_part_is_not_taken_for_a_copy(converter, run, source, copy):
    run_parts(run, 2)
    part = copy / ".parts/0-of-2"
    for command in [
        ("--verify", part),
        ("--verify", part, "--src", source),
        ("--verify", part, "--manifest", part / "MANIFEST.json"),
        ("--diff", part, part),
        ("--reproduce", part, "--src", source),
    ]:
        converter(*command).expect(2, err="is the receipt of one part")


def test_the_loser_of_two_merges_is_told_so(converter, run, copy, monkeypatch):
    def plan_while_another_merges(request):
        monkeypatch.undo()
        run("--merge").expect(0)
        return parts.plan_whole(request)

    run_parts(run, 2)
    with workdir.WorkDir(copy).claimed():
        run("--merge").expect(2, err="Another run is writing")
    monkeypatch.setattr(parts, "plan_whole", plan_while_another_merges)
    run("--merge").expect(2, err="is merged already")
    converter("--verify", copy).expect(0)
