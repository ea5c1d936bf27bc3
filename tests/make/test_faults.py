"""Whatever goes wrong, a run ends in the right bytes or a clear refusal, and never looks finished."""

import errno
import os
import random
import resource
import shutil
import signal
import subprocess
import sys
import threading

import pytest
from checkpoints import ROOT, flip_byte, hashes_of, llama_tensors, manifest_of, quantize, run_script, save, sha256

from clef_fp8.base import disk
from clef_fp8.kernels import blocks
from clef_fp8.make import run as convert, stream, workdir


@pytest.fixture
def source(tmp_path):
    return save(tmp_path / "source", llama_tensors(layers=4), shards=4)


@pytest.fixture
def expected(source, tmp_path):
    return hashes_of(quantize(source, tmp_path / "expected"))


@pytest.fixture
def copy(tmp_path):
    return tmp_path / "copy"


@pytest.fixture
def run(cli, source, copy):
    return lambda *options: cli("--src", source, "--dst", copy, "--unverified", "--threads", 1, *options)


@pytest.fixture
def interrupted(run, copy, monkeypatch):
    """Stop a run when two shards are done, and give their names."""
    done, append = [], workdir.WorkDir.append_to_journal

    def append_then_stop(work, entry):
        append(work, entry)
        done.extend([entry.name] if isinstance(entry, stream.FileResult) else [])
        if len(done) == 2:
            raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(workdir.WorkDir, "append_to_journal", append_then_stop)
        run().expect(130, err="--resume")
    assert names_in(copy) == [".partial"]
    return done


@pytest.fixture
def small_disk(tmp_path):
    mount = tmp_path / "disk"
    mount.mkdir()
    command = ["mount", "-t", "tmpfs", "-o", "size=1m", "tmpfs", mount]
    if not shutil.which("mount") or subprocess.run(command, capture_output=True).returncode:
        pytest.skip("mounting a small disk needs root")
    yield mount
    subprocess.run(["umount", mount], check=True)


def names_in(folder):
    return sorted(path.name for path in folder.iterdir())


def before_first_call(monkeypatch, owner, name, action):
    original, pending = getattr(owner, name), [action]

    def wrapper(*arguments):
        if pending:
            pending.pop()()
        return original(*arguments)

    monkeypatch.setattr(owner, name, wrapper)


@pytest.mark.parametrize(("mode", "least"), [("random", 12), ("every-step", 15)])
def test_a_killed_run_resumes_to_the_right_bytes(source, tiny_clef, tmp_path, mode, least):
    source = tiny_clef if mode == "random" else source
    before = hashes_of(source)
    command = [sys.executable, ROOT / "tests" / "kill_trial.py", source, tmp_path, mode]
    trial = subprocess.run(command, env=os.environ | {"PYTHONPATH": str(ROOT)}, capture_output=True, text=True)
    assert trial.returncode == 0, trial.stderr
    assert int(trial.stdout) >= least
    assert hashes_of(source) == before


def test_resume_reads_only_the_files_that_are_left(run, interrupted, copy, expected, source, monkeypatch):
    assert "Add --resume" in run().err
    streamed, file_stream = [], stream.FileStream
    monkeypatch.setattr(stream, "FileStream", lambda *given: streamed.append(given[1]) or file_stream(*given))
    run("--resume").expect(0, out="what the interrupted run had made was checked against its journal")
    assert sorted(streamed + interrupted) == names_in(source)
    assert (hashes_of(copy), names_in(copy)) == (expected, sorted(expected))


def test_resume_starts_afresh_or_confirms_a_finished_copy(run, copy, source, expected):
    run("--resume").expect(0)
    run("--resume").expect(0, out="was finished already, and is what the source gives")
    assert (hashes_of(copy), names_in(copy)) == (expected, sorted(expected))
    assert "the option block_size changed" in run("--resume", "--block-size", 64, 64).err
    flip_byte(copy / "model.safetensors")
    run("--resume").expect(1)
    flip_byte(source / "part-1.safetensors")
    assert "the source file part-1.safetensors changed" in run("--resume").err


@pytest.mark.parametrize("finished", [True, False])
def test_resume_refuses_a_changed_source_file(run, interrupted, source, copy, finished):
    shard = next(path for path in source.glob("part-*") if (path.name in interrupted) == finished)
    before, work = shard.stat(), hashes_of(copy / ".partial")
    flip_byte(shard)
    os.utime(shard, ns=(before.st_atime_ns, before.st_mtime_ns))
    run("--resume").expect(2, err=f"the source file {shard.name} changed")
    assert hashes_of(copy / ".partial") == work


def test_resume_accepts_a_finished_file_that_was_only_touched(run, interrupted, source, copy, expected):
    (source / interrupted[0]).touch()
    run("--resume").expect(0)
    assert hashes_of(copy) == expected


def test_resume_refuses_other_options_or_another_script(run, interrupted, source, copy):
    assert "the option max_shard_size changed" in run("--resume", "--max-shard-size", "1GB").err
    other = run_script("quantize_fp8.py", "--src", source, "--dst", copy, "--unverified", "--resume")
    other.expect(2, err="the script changed")


@pytest.mark.parametrize("name", ["model.safetensors", "config.json", ".journal"])
@pytest.mark.parametrize("damage", ["scribble", "cut", "extend", "delete"])
def test_resume_mends_a_damaged_partial_output(run, interrupted, copy, expected, name, damage):
    path = copy / ".partial" / name
    size = path.stat().st_size
    if damage == "scribble":
        for offset in random.Random(0).sample(range(size // 3, size), 20):
            flip_byte(path, offset)
    elif damage == "delete":
        path.unlink()
    else:
        os.truncate(path, size // 2 if damage == "cut" else size + 9)
    run("--resume").expect(0)
    assert hashes_of(copy) == expected


def test_resume_never_writes_through_a_link(run, interrupted, source, copy, expected):
    before = hashes_of(source)
    (copy / ".partial" / "model.safetensors").unlink()
    (copy / ".partial" / "model.safetensors").symlink_to(source / "part-0.safetensors")
    run("--resume").expect(0)
    assert (hashes_of(copy), hashes_of(source)) == (expected, before)


@pytest.mark.parametrize(
    ("change", "status"), [(flip_byte, 1), (lambda path: os.truncate(path, 5000), 2), (os.unlink, 2)]
)
def test_a_source_that_changes_mid_run_is_refused(run, source, copy, monkeypatch, change, status):
    before_first_call(monkeypatch, convert, "write_part", lambda: change(source / "part-3.safetensors"))
    run().expect(status, err="part-3.safetensors")
    assert not (copy / "config.json").exists()


@pytest.mark.parametrize("fault", ["lost", "flipped"])
def test_a_disk_that_lies_is_caught_on_read_back(run, copy, monkeypatch, fault):
    pwrite, calls = os.pwrite, []

    def lie(descriptor, data, offset):
        calls.append(offset)
        if len(calls) != 12:
            return pwrite(descriptor, data, offset)
        return len(data) if fault == "lost" else pwrite(descriptor, bytes([data[0] ^ 1]), offset)

    monkeypatch.setattr(os, "pwrite", lie)
    run().expect(1, err="does not hold what was written")
    assert not copy.exists()


def test_short_writes_are_completed(run, copy, expected, monkeypatch):
    pwrite = os.pwrite
    monkeypatch.setattr(os, "pwrite", lambda descriptor, data, offset: pwrite(descriptor, data[:999], offset))
    run().expect(0)
    assert hashes_of(copy) == expected


@pytest.mark.parametrize("call", ["pwrite", "fsync", "replace"])
def test_a_failed_write_is_named_and_can_be_resumed(run, copy, expected, monkeypatch, call):
    def fail():
        raise OSError(errno.EIO, os.strerror(errno.EIO))

    before_first_call(monkeypatch, os, call, fail)
    run().expect(2, err="Input/output error. Fix that, and add --resume")
    assert names_in(copy) == [".partial"]
    run("--resume").expect(0)
    assert hashes_of(copy) == expected


def test_a_limit_on_file_size_is_named(source, copy):
    def limit():
        resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))

    result = run_script("quantize_fp8.py", "--src", source, "--dst", copy, "--unverified", preexec_fn=limit)
    result.expect(2, err="model.safetensors: File too large")


def test_a_mount_point_works_and_a_disk_that_fills_up_can_be_resumed(cli, source, small_disk, expected, monkeypatch):
    filler = small_disk / "lost+found" / "filler"
    filler.parent.mkdir()
    before_first_call(monkeypatch, convert, "write_part", lambda: filler.write_bytes(bytes(700_000)))
    arguments = ("--src", source, "--dst", small_disk, "--unverified")
    cli(*arguments).expect(2, err="No space left on device")
    assert names_in(small_disk) == [".partial", "lost+found"]
    filler.unlink()
    cli(*arguments, "--resume").expect(0)
    assert hashes_of(small_disk) == expected


def test_the_disk_is_checked_first(run, copy, monkeypatch):
    monkeypatch.setattr(disk, "free_disk", lambda path: 1000)
    run().expect(2, err="of disk and has 1.00kB free")
    assert not copy.exists()


@pytest.mark.parametrize("options", [(), ("--resume",)])
def test_a_second_run_on_one_destination_is_refused(run, source, copy, expected, monkeypatch, options):
    command, second = ("quantize_fp8.py", "--src", source, "--dst", copy, "--unverified", *options), []
    before_first_call(monkeypatch, convert, "write_part", lambda: second.append(run_script(*command)))
    run().expect(0)
    assert hashes_of(copy) == expected
    second[0].expect(2, err="Another run is writing")


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_stops_the_run_and_says_how_to_resume(run, copy, expected, monkeypatch, signal_number):
    def send():
        signal.pthread_kill(threading.main_thread().ident, signal_number)

    before_first_call(monkeypatch, blocks.BlockQuantizer, "convert", send)
    run().expect(130, err="--resume")
    assert names_in(copy) == [".partial"]
    run("--resume").expect(0)
    assert hashes_of(copy) == expected


@pytest.mark.parametrize("options", [(), ("--resume",)])
def test_a_destination_in_use_is_left_alone(run, copy, options):
    copy.mkdir()
    (copy / "thesis.tex").write_text("mine")
    run(*options).expect(2, err="is not empty")
    assert names_in(copy) == ["thesis.tex"]


def test_resume_leaves_a_file_that_it_did_not_write(run, interrupted, copy):
    (copy / "thesis.tex").write_text("mine")
    assert "thesis.tex, which the run did not write" in run("--resume").err
    assert (copy / "thesis.tex").read_text() == "mine"


def test_source_and_destination_may_not_nest(cli, source, tmp_path):
    (tmp_path / "link").symlink_to(source)
    for destination in (source, source / "fp8", tmp_path, tmp_path / "link" / "fp8"):
        assert "one inside the other" in cli("--src", source, "--dst", destination, "--unverified").err
    assert not (source / "fp8").exists()


def test_the_script_runs_alone_from_a_read_only_folder_with_no_home_and_no_torch(source, small_disk, copy, expected):
    shutil.copy(ROOT / "quantize_fp8.py", small_disk / "renamed.py")
    inside = shutil.copytree(source, small_disk / "source", ignore=shutil.ignore_patterns("part-*"))
    for shard in source.glob("part-*"):
        (inside / shard.name).symlink_to(shard)
    subprocess.run(["mount", "-o", "remount,ro", small_disk], check=True)
    command = [sys.executable, "-X", "importtime", "renamed.py", "--src", "source", "--dst", copy, "--unverified"]
    environment = {"HOME": str(small_disk), "TMPDIR": str(small_disk)}
    result = subprocess.run(command, cwd=small_disk, env=environment, capture_output=True, text=True, check=True)
    assert "torch" not in result.stderr
    assert manifest_of(copy)["files"].items() < expected.items()
    assert manifest_of(copy)["scripts"] == {"quantize_fp8.py": sha256(ROOT / "quantize_fp8.py")}
