"""The command line: flags that must not be ignored, hostile surroundings, --json and --quiet."""

import errno
import fcntl
import json
import os
import re
import resource
import subprocess
import sys
import threading

import pytest
from checkpoints import ROOT, flip_byte, llama_tensors, manifest_of, quantize, read, run_script, save

from clef_fp8.checkpoint import patterns
from clef_fp8.formats.table import NAMES
from clef_fp8.prove import commands as verdicts

SCRIPTS = ["quantize_fp8.py", "convert_weights.py"]


@pytest.fixture
def source(tmp_path):
    return save(tmp_path / "source", llama_tensors())


@pytest.fixture
def copy(source, tmp_path):
    return quantize(source, tmp_path / "copy")


@pytest.mark.parametrize("flag", ["--dst", "--json", "--src"])
@pytest.mark.parametrize("url", ["s3://bucket/x", "gs://bucket", "https://example.invalid/org/name"])
def test_a_url_is_no_local_path(cli, source, tmp_path, monkeypatch, flag, url):
    monkeypatch.chdir(tmp_path)
    cli("--src", source, "--dst", "x", "--unverified", flag, url).expect(2, err=f"{url} is a URL")
    assert list(tmp_path.iterdir()) == [source]


@pytest.mark.parametrize(
    "flags", [("--src", "x"), ("--expect", "a/b"), ("--unverified",), ("--dst", "x"), ("--resume",), ("--dry-run",)]
)
def test_diff_refuses_what_it_would_ignore(cli, copy, flags):
    cli("--diff", copy, copy, *flags).expect(2, err=f"{flags[0]} does not go with --diff")


@pytest.mark.parametrize("flags", [("--dst", "x"), ("--resume",), ("--dry-run",), ("--engine", "llmcompressor")])
def test_verify_refuses_what_it_would_ignore(cli, copy, flags):
    cli("--verify", copy, *flags).expect(2, err=f"{flags[0]} does not go with --verify")


def test_an_empty_source_is_not_taken_for_none(cli, source, copy):
    cli("--verify", copy, "--src", "").expect(2, err="cannot be empty")
    cli("--verify", copy, "--src", source, "--expect", "").expect(2, err="cannot be empty")


def limit_address_space():
    resource.setrlimit(resource.RLIMIT_AS, (4_000_000 * 1024, resource.RLIM_INFINITY))


def test_a_shard_larger_than_the_address_space_gets_a_sentence(source):
    header = json.dumps({"a": {"dtype": "U8", "shape": [5 * 10**9], "data_offsets": [0, 5 * 10**9]}}).encode()
    (source / "model.safetensors").write_bytes(len(header).to_bytes(8, "little") + header)
    os.truncate(source / "model.safetensors", 8 + len(header) + 5 * 10**9)
    result = run_script("quantize_fp8.py", "--src", source, "--unverified", "--dry-run", preexec_fn=limit_address_space)
    result.expect(2, err="ulimit -v")


@pytest.mark.parametrize("script", SCRIPTS)
def test_a_process_that_can_have_no_threads_gets_a_sentence(script, source, tmp_path):
    def forbid_threads():  # each would need a stack larger than the address space
        limit_address_space()
        resource.setrlimit(resource.RLIMIT_STACK, (8 * 10**9, resource.RLIM_INFINITY))

    environment = {name: value for name, value in os.environ.items() if not name.endswith("_NUM_THREADS")}
    arguments = ("--src", source, "--dst", tmp_path / "x", "--unverified")
    run_script(script, *arguments, preexec_fn=forbid_threads, env=environment).expect(2, err="no more threads")


@pytest.mark.parametrize("allowed", range(6))
def test_running_out_of_threads_at_any_point_gets_a_sentence(cli, source, tmp_path, monkeypatch, allowed):
    start, left = threading.Thread.start, iter(range(allowed))

    def start_if_allowed(thread):
        if next(left, None) is None:
            raise RuntimeError("can't start new thread")
        start(thread)

    monkeypatch.setattr(threading.Thread, "start", start_if_allowed)
    cli("--src", source, "--dst", tmp_path / "x", "--unverified", "--threads", 3).expect(2, err="no more threads")


@pytest.mark.parametrize("script", SCRIPTS)
def test_a_missing_library_is_not_taken_for_a_difference(script, tmp_path):
    (tmp_path / "numba.py").write_text("raise ImportError('no numba')")
    run_script(script, "--version", env=os.environ | {"PYTHONPATH": str(tmp_path)}).expect(2, err="no numba")


@pytest.mark.parametrize(
    ("redirection", "status"), [(">&-", 0), (">&- 2>&-", 0), ("| true", 0), ("2>&1 | true", 0), (">/dev/full", 2)]
)
def test_output_that_nobody_reads_changes_nothing(source, copy, redirection, status):
    (source / "unlisted").touch()  # for a warning on standard error
    command = [sys.executable, ROOT / "quantize_fp8.py", "--src", source, "--expect", copy, "--dry-run"]
    done = subprocess.run(["bash", "-o", "pipefail", "-c", f'"$@" {redirection}', "-", *command], capture_output=True)
    assert done.returncode == status, done.stderr
    assert b"Traceback" not in done.stderr


def test_an_unforeseen_error_is_not_taken_for_a_difference(cli, copy, monkeypatch):
    monkeypatch.delenv("CLEF_TRACEBACK")
    monkeypatch.setattr(verdicts, "refuse_false_name", lambda manifest: 1 / 0)
    cli("--verify", copy).expect(2, err="Unforeseen ZeroDivisionError")


@pytest.mark.parametrize(
    ("module", "call", "number", "words"),
    [
        (fcntl, "flock", errno.ENOLCK, "has no locks"),
        (fcntl, "flock", errno.EOPNOTSUPP, "has no locks"),
        (os, "fsync", errno.EINVAL, "cannot flush"),
    ],
)
def test_a_file_system_without_locks_or_flushes_gets_a_warning(
    cli, source, copy, tmp_path, monkeypatch, module, call, number, words
):
    def refuse(*_):
        raise OSError(number, os.strerror(number))

    monkeypatch.setattr(module, call, refuse)
    cli("--src", source, "--dst", tmp_path / "x", "--unverified", "--json", tmp_path / "out.json").expect(0, err=words)
    assert manifest_of(tmp_path / "x") == manifest_of(copy)
    assert any(words in warning for warning in read(tmp_path / "out.json")["warnings"])


def test_an_expression_that_would_never_end_is_refused(cli, source, copy, monkeypatch):
    monkeypatch.setattr(patterns, "MATCH_SECONDS", 0.5)
    cli("--src", source, "--unverified", "--dry-run", "--ignore", "re:(.*.*)*visual").expect(2, err="did not end")
    manifest = manifest_of(copy)
    manifest["options"]["ignore"] = ["re:(.*.*)*visual"]
    (copy / "MANIFEST.json").write_text(json.dumps(manifest))
    cli("--verify", copy, "--src", source).expect(2, err="re:(.*.*)*visual did not end")


def test_a_folder_that_is_plainly_not_clef_gets_one_sentence(cli, source, tiny_clef, tmp_path):
    for folder in (source, tiny_clef):
        result = cli("--src", folder, "--dst", tmp_path / "x").expect(1, err="is not Clef-Flash; for another model")
        assert result.err.count("\n") == 1
    cli("--src", source, "--dst", tmp_path / "x", "--unverified").expect(0)
    (tmp_path / "empty").mkdir()
    cli("--src", tmp_path / "empty", "--dry-run").expect(2, err="has no config.json")


def test_json_holds_the_plan_the_result_and_the_verdict(converter, source, tmp_path):
    out, copy = tmp_path / "out.json", tmp_path / "copy"
    converter("--src", source, "--dry-run", "--json", out).expect(0)
    plan = read(out)
    assert len(plan["converted"]["names"]) == 7
    assert plan["kept"]["embedding"] == {"names": ["model.embed_tokens.weight"], "size": 16 * 128 * 2}
    assert any("on a CPU it needs Intel AMX" in warning for warning in plan["warnings"])

    converter("--src", source, "--dst", copy, "--json", out).expect(0)
    assert read(out)["files"] == manifest_of(copy)["files"]
    assert plan["output_bytes"] == sum((copy / name).stat().st_size for name in read(out)["files"])
    assert (read(out)["ok"], read(out)["path"], read(out)["warnings"]) == (True, str(copy), plan["warnings"])

    flip_byte(copy / "model.safetensors")
    converter("--verify", copy, "--src", source, "--json", out).expect(1)
    verdict = read(out)
    assert (verdict["ok"], verdict["exit_status"], verdict["files"]["model.safetensors"]) == (False, 1, "differs")
    assert verdict["differences"] == {"model.layers.0.self_attn.v_proj.weight": "other values"}


@pytest.mark.parametrize("flags", [("--verify", "absent"), ("--verify", "absent", "--resume")])
def test_a_refusal_leaves_no_earlier_ok_in_the_json(cli, copy, tmp_path, flags):
    out = tmp_path / "out.json"
    cli("--verify", copy, "--json", out).expect(0)
    result = cli(*flags, "--json", out).expect(2)
    assert read(out) == {"ok": False, "error": result.err.removeprefix("error: ").strip(), "exit_status": 2}


def test_json_overwrites_nothing_that_the_command_reads(cli, source, copy):
    before = manifest_of(copy)
    for command in (("--verify", copy), ("--reproduce", copy / "MANIFEST.json", "--src", source)):
        cli(*command, "--json", copy / "MANIFEST.json").expect(2, err="would change")
    assert manifest_of(copy) == before


def test_quiet_prints_only_warnings_and_what_fails(converter, source, tmp_path):
    copy = tmp_path / "copy"
    result = converter("--src", source, "--dst", copy, "--quiet").expect(0)
    assert result.out == ""
    assert all(line.startswith("warning: ") for line in result.err.splitlines())
    assert "Intel AMX" in result.err
    assert converter("--verify", copy, "--quiet") == (0, "", "")
    flip_byte(copy / "config.json")
    assert "same" not in converter("--verify", copy, "--quiet").expect(1, out="DIFFERS  config.json").out


def test_both_converters_give_the_version_that_manifests_record(cli, converter, copy):
    for command in (cli, converter):
        assert command("--version") == (0, f"clef-fp8 {manifest_of(copy)['versions']['clef-fp8']}\n", "")


def test_the_help_explains_every_scheme():
    shown = run_script("convert_weights.py", "--help").expect(0).out
    assert [name for name in NAMES if not re.search(rf"^  {name} +\S+ \S+", shown, re.MULTILINE)] == []
