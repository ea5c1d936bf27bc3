"""Presets under --resume, --part and --merge. NVFP4's global scale comes from shards that a run may not convert."""

import shutil

import pytest
import torch
from checkpoints import INDEX, convert, hashes_of, llama_tensors, load, manifest_of, read, save

from clef_fp8.make import lookahead, stream, workdir

Q, K, V = (f"model.layers.0.self_attn.{name}_proj.weight" for name in "qkv")
NVFP4 = ("--scheme", "NVFP4A16")
CHOICES = ["W8A8", "W4A16", "MXFP4", "NVFP4A16", "NVFP4A16 --search-scales"]


@pytest.fixture
def source(tmp_path):
    """Each tensor has a shard of its own, and V decides the scale that Q and K share with it."""
    tensors = llama_tensors()
    tensors[V] *= 4
    folder = save(tmp_path / "source", tensors, shards=len(tensors))
    assert len({read(folder / INDEX)["weight_map"][name] for name in (Q, K, V)}) == 3
    return folder


@pytest.fixture
def copy(tmp_path):
    return tmp_path / "copy"


@pytest.fixture
def run(converter, source, copy):
    return lambda *flags: converter("--src", source, "--dst", copy, "--threads", 1, *flags)


@pytest.fixture
def stop_after(run, source, monkeypatch):
    """Run until this weight's shard is in the journal."""
    append = workdir.WorkDir.append_to_journal

    def stop(weight, *flags):
        def append_then_stop(work, entry):
            append(work, entry)
            if isinstance(entry, stream.FileResult) and weight in entry.errors:
                raise KeyboardInterrupt

        with monkeypatch.context() as patch:
            patch.setattr(workdir.WorkDir, "append_to_journal", append_then_stop)
            run(*flags).expect(130)

    return stop


def global_scales(copy):
    return {float(load(copy)[f"{name}_global_scale"]) for name in (Q, K, V)}


@pytest.mark.parametrize("choice", CHOICES)
def test_a_resumed_run_gives_the_same_copy(run, stop_after, source, copy, tmp_path, choice):
    flags = ("--scheme", *choice.split())
    stop_after(K, *flags)
    run(*flags, "--resume").expect(0, out="checked against its journal")
    assert hashes_of(copy) == hashes_of(convert(source, tmp_path / "whole", *flags))


@pytest.mark.parametrize(("scheme", "option"), [("NVFP4A16", ["--search-scales"]), ("W4A16", ["--group-size", 64])])
def test_a_run_is_not_resumed_with_another_option(run, stop_after, scheme, option):
    stop_after(K, "--scheme", scheme)
    run("--scheme", scheme, *option, "--resume").expect(2, err="changed")


@pytest.mark.parametrize("choice", CHOICES)
def test_parts_give_one_machines_copy(run, source, copy, tmp_path, choice):
    flags = ("--scheme", *choice.split())
    for number in range(3):
        run(*flags, "--part", f"{number}/3").expect(0)
    run(*flags, "--merge").expect(0)
    assert manifest_of(copy) == manifest_of(convert(source, tmp_path / "whole", "--keep-shards", *flags))


def test_the_global_scale_spans_parts_and_one_that_was_misread_is_caught(run, source, copy, monkeypatch):
    total, files, survey = len(list(source.iterdir())), read(source / INDEX)["weight_map"], lookahead.Lookahead.measure

    def misread(self, statistic, tensor):
        peak, checksum = yield from survey(self, statistic, tensor)
        return (16 * peak, checksum ^ 1) if tensor.name == V else (peak, checksum)

    for number in range(total):
        run(*NVFP4, "--part", f"{number}/{total}").expect(0)
    [shard] = copy.glob(f".parts/*/{files[Q]}")
    part = ("--part", shard.parent.name.replace("-of-", "/"))
    shutil.rmtree(shard.parent)
    with monkeypatch.context() as patch:
        patch.setattr(lookahead.Lookahead, "measure", misread)
        run(*NVFP4, *part).expect(0)
    run(*NVFP4, "--merge").expect(1, err=" ".join(part))
    run(*NVFP4, *part).expect(0)
    run(*NVFP4, "--merge").expect(0)
    assert global_scales(copy) == {float(torch.reciprocal(load(source)[V].abs().max()) * 2688)}
