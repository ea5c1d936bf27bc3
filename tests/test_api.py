"""The Python API."""

import logging
import subprocess
import sys
from pathlib import Path

import pytest
from checkpoints import ROOT, convert, flip_byte, llama_tensors, manifest_of, quantize, save

import clef_fp8


@pytest.fixture
def source(tmp_path):
    return save(tmp_path / "source", llama_tensors())


@pytest.mark.parametrize("kind", [str, Path])
def test_plan_convert_verify_and_reproduce(source, tmp_path, kind):
    src, dst = kind(source), kind(tmp_path / "copy")
    preview = clef_fp8.plan(src, scheme="int8")
    copy = clef_fp8.convert(src, dst, scheme="int8", threads=1)
    assert copy.files == manifest_of(convert(source, tmp_path / "by-command", "--scheme", "int8"))["files"]
    assert (copy.path, copy.converted_weights) == (Path(dst), len(preview.converted.names))
    assert preview.output_files == {name: (copy.path / name).stat().st_size for name in copy.files}
    assert clef_fp8.verify(dst, src=src, expect=dst).ok
    assert clef_fp8.reproduce(kind(copy.path / "MANIFEST.json"), src=src).ok

    flip_byte(copy.path / "config.json")
    verdict = clef_fp8.verify(dst)
    assert not verdict
    assert verdict.files["config.json"] == "differs"


def test_the_recipe_is_a_scheme(source, tmp_path):
    options = {"block_size": (64, 32), "ignore": ["re:.*o_proj"], "max_shard_size": 50_000}
    copy = clef_fp8.convert(source, tmp_path / "api", scheme="FP8_BLOCK", **options)
    flags = ("--block-size", 64, 32, "--ignore", "re:.*o_proj", "--max-shard-size", "50KB")
    assert copy.files == manifest_of(quantize(source, tmp_path / "command", *flags))["files"]


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"scheme": "fp7"}, "There is no scheme 'fp7'"),
        ({"ignore": "lm_head"}, "must be a list"),
        ({"block_size": 128}, "two positive whole numbers"),
        ({"threads": 0}, "number of threads"),
        ({"dst": "s3://bucket/x"}, "is a URL"),
        ({"src": Path("org/name")}, "neither a folder"),
        ({"expect": "absent.json"}, "No such file"),
    ],
)
def test_bad_arguments_raise_the_documented_error(source, tmp_path, options, words):
    with pytest.raises(clef_fp8.ConversionError, match=words):
        clef_fp8.convert(**{"src": source, "dst": tmp_path / "copy"} | options)


def test_a_changed_source_raises_a_mismatch(source, tmp_path):
    copy = clef_fp8.convert(source, tmp_path / "copy")
    flip_byte(source / "model.safetensors")
    with pytest.raises(clef_fp8.MismatchError, match=r"model\.safetensors: changed"):
        clef_fp8.reproduce(copy.path, src=source)
    with pytest.raises(clef_fp8.ConversionError, match="needs `src`"):
        clef_fp8.verify(copy.path, expect="org/name")


def test_it_logs_and_prints_nothing(source, tmp_path, capfd, caplog):
    with caplog.at_level(logging.INFO, "clef_fp8"):
        copy = clef_fp8.convert(source, tmp_path / "copy", scheme="fp8-tensor")
    assert capfd.readouterr() == ("", "")
    assert copy.warnings
    assert [record.message for record in caplog.records if record.levelname == "WARNING"] == copy.warnings


def test_importing_the_package_is_light_and_exports_only_the_api():
    program = "import sys, clef_fp8; print(*clef_fp8.__all__, *{'numba', 'numpy', 'torch'} & sys.modules.keys())"
    printed = subprocess.check_output([sys.executable, "-c", program], cwd=ROOT, text=True).split()
    functions, results = ["convert", "plan", "reproduce", "verify"], ["Audit", "Copy", "Preview", "Verdict"]
    functions, results = [*functions, "calibrate", "compare"], [*results, "CalibrationSummary", "Comparison"]
    assert sorted(printed) == sorted([*functions, *results, "ConversionError", "MismatchError"])
