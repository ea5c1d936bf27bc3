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
from checkpoints import ROOT, flip_byte, hashes_of, llama_tensors, manifest_of, quantize, save

import quantize_fp8 as engine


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
    done, append = [], engine.append_to_journal

    def append_then_stop(work, entry):
        append(work, entry)
        done.extend([entry.name] if isinstance(entry, engine.Record) else [])
        if len(done) == 2:
            raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(engine, "append_to_journal", append_then_stop)
        result = run()
    assert (result.status, "--resume" in result.err) == (130, True)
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


@pytest.mark.parametrize(("mode", "least"), [("random", 50), ("every-step", 15)])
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
    streamed, stream_file = [], engine.stream_file
    monkeypatch.setattr(engine, "stream_file", lambda *given: streamed.append(given[1]) or stream_file(*given))
    assert run("--resume").status == 0
    assert sorted(streamed + interrupted) == names_in(source)
    assert (hashes_of(copy), names_in(copy)) == (expected, sorted(expected))


def test_resume_starts_afresh_or_confirms_a_finished_copy(run, copy, source, expected):
    assert (run("--resume").status, run("--resume").status) == (0, 0)
    assert (hashes_of(copy), names_in(copy)) == (expected, sorted(expected))
    assert "the option block_size changed" in run("--resume", "--block-size", 64, 64).err
    flip_byte(copy / "model.safetensors")
    assert run("--resume").status == 1
    flip_byte(source / "part-1.safetensors")
    assert "the source file part-1.safetensors changed" in run("--resume").err


@pytest.mark.parametrize("finished", [True, False])
def test_resume_refuses_a_changed_source_file(run, interrupted, source, copy, finished):
    shard = next(path for path in source.glob("part-*") if (path.name in interrupted) == finished)
    before, work = shard.stat(), hashes_of(copy / ".partial")
    flip_byte(shard)
    os.utime(shard, ns=(before.st_atime_ns, before.st_mtime_ns))
    result = run("--resume")
    assert (result.status, f"the source file {shard.name} changed" in result.err) == (2, True)
    assert hashes_of(copy / ".partial") == work


def test_resume_accepts_a_finished_file_that_was_only_touched(run, interrupted, source, copy, expected):
    (source / interrupted[0]).touch()
    assert (run("--resume").status, hashes_of(copy)) == (0, expected)


def test_resume_refuses_other_options_or_another_script(run, interrupted, monkeypatch):
    assert "the option max_shard_size changed" in run("--resume", "--max-shard-size", "1GB").err
    monkeypatch.setattr(engine.Scheme, "path", ROOT / "LICENSE")
    assert "the script changed" in run("--resume").err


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
    assert (run("--resume").status, hashes_of(copy)) == (0, expected)


def test_resume_never_writes_through_a_link(run, interrupted, source, copy, expected):
    before = hashes_of(source)
    (copy / ".partial" / "model.safetensors").unlink()
    (copy / ".partial" / "model.safetensors").symlink_to(source / "part-0.safetensors")
    assert (run("--resume").status, hashes_of(copy), hashes_of(source)) == (0, expected, before)


@pytest.mark.parametrize("change", [flip_byte, lambda path: os.truncate(path, 5000), os.unlink])
def test_a_source_that_changes_mid_run_is_refused(run, source, copy, monkeypatch, change):
    before_first_call(monkeypatch, engine, "write_part", lambda: change(source / "part-3.safetensors"))
    result = run()
    assert (result.status != 0, "part-3.safetensors" in result.err, "OK" in result.out) == (True, True, False)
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
    result = run()
    assert (result.status, "does not hold what was written" in result.err, copy.exists()) == (1, True, False)


def test_short_writes_are_completed(run, copy, expected, monkeypatch):
    pwrite = os.pwrite
    monkeypatch.setattr(os, "pwrite", lambda descriptor, data, offset: pwrite(descriptor, data[:999], offset))
    assert (run().status, hashes_of(copy)) == (0, expected)


@pytest.mark.parametrize("call", ["pwrite", "fsync", "replace"])
def test_a_failed_write_is_named_and_can_be_resumed(run, copy, expected, monkeypatch, call):
    def fail():
        raise OSError(errno.EIO, os.strerror(errno.EIO))

    before_first_call(monkeypatch, os, call, fail)
    result = run()
    assert (result.status, "Input/output error" in result.err, "--resume" in result.err) == (2, True, True)
    assert names_in(copy) == [".partial"]
    assert (run("--resume").status, hashes_of(copy)) == (0, expected)


def test_a_limit_on_file_size_is_named(source, copy):
    def limit():
        resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))

    command = [sys.executable, ROOT / "quantize_fp8.py", "--src", source, "--dst", copy, "--unverified"]
    result = subprocess.run(command, preexec_fn=limit, capture_output=True, text=True)
    assert (result.returncode, "model.safetensors: File too large" in result.stderr) == (2, True)


def test_a_mount_point_works_and_a_disk_that_fills_up_can_be_resumed(cli, source, small_disk, expected, monkeypatch):
    filler = small_disk / "lost+found" / "filler"
    filler.parent.mkdir()
    before_first_call(monkeypatch, engine, "write_part", lambda: filler.write_bytes(bytes(700_000)))
    arguments = ("--src", source, "--dst", small_disk, "--unverified")
    result = cli(*arguments)
    assert (result.status, "No space left on device" in result.err) == (2, True)
    assert names_in(small_disk) == [".partial", "lost+found"]
    filler.unlink()
    assert (cli(*arguments, "--resume").status, hashes_of(small_disk)) == (0, expected)


def test_the_disk_is_checked_first(run, copy, monkeypatch):
    monkeypatch.setattr(engine, "free_disk", lambda path: 1000)
    result = run()
    assert (result.status, "of disk and has 1.00kB free" in result.err, copy.exists()) == (2, True, False)


@pytest.mark.parametrize("options", [(), ("--resume",)])
def test_a_second_run_on_one_destination_is_refused(run, source, copy, expected, monkeypatch, options):
    command = [sys.executable, ROOT / "quantize_fp8.py", "--src", source, "--dst", copy, "--unverified", *options]
    second = []
    before_first_call(
        monkeypatch, engine, "write_part", lambda: second.append(subprocess.run(command, capture_output=True))
    )
    assert (run().status, hashes_of(copy)) == (0, expected)
    assert (second[0].returncode, b"Another run is writing" in second[0].stderr) == (2, True)


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_stops_the_run_and_says_how_to_resume(run, copy, expected, monkeypatch, signal_number):
    def send():
        signal.pthread_kill(threading.main_thread().ident, signal_number)

    before_first_call(monkeypatch, engine.Quantizer, "convert", send)
    result = run()
    assert (result.status, "--resume" in result.err, names_in(copy)) == (130, True, [".partial"])
    assert (run("--resume").status, hashes_of(copy)) == (0, expected)


@pytest.mark.parametrize("options", [(), ("--resume",)])
def test_a_destination_in_use_is_left_alone(run, copy, options):
    copy.mkdir()
    (copy / "thesis.tex").write_text("mine")
    result = run(*options)
    assert (result.status, "is not empty" in result.err, names_in(copy)) == (2, True, ["thesis.tex"])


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
    assert hashes_of(copy) == expected
    assert manifest_of(copy)["script"] == "quantize_fp8.py"
