"""The cache of compiled kernels saves time, and can cost nothing else."""

import os
import shutil

import pytest
from checkpoints import edit_package, flip_byte, llama_tensors, manifest_of, run_script, save


@pytest.fixture
def make(tmp_path):
    source = save(tmp_path / "source", llama_tensors())

    def run(script="convert_weights.py", scheme="W8A8", home=tmp_path / "cache"):
        shutil.rmtree(tmp_path / "copy", ignore_errors=True)
        variables = os.environ | {"XDG_CACHE_HOME": str(home)}
        run_script(script, "--src", source, "--dst", tmp_path / "copy", "--scheme", scheme, env=variables).expect(0)
        return manifest_of(tmp_path / "copy")["files"]["model.safetensors"]

    return run


def list_cached(tmp_path):
    return {path: path.stat().st_mtime_ns for path in (tmp_path / "cache").glob("clef-fp8/kernels/*")}


def test_a_second_run_compiles_nothing_and_a_broken_cache_changes_no_byte(make, tmp_path):
    right, cached = make(), list_cached(tmp_path)
    assert (make(), list_cached(tmp_path), len(cached)) == (right, cached, 2)
    first, second = cached
    shutil.copy(first, second)
    flip_byte(first, 5000)
    assert make() == right
    assert all(list_cached(tmp_path)[path] > cached[path] for path in cached)
    assert make(home=first) == right  # a file, in which no folder can be made


def test_changed_code_is_compiled_again(make, tmp_path):
    later = edit_package(tmp_path / "later", {"kernels/elements.py": ("rounded(weight / scale)", "weight / scale")})
    assert make() != make(later)
