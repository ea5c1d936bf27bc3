"""Folders and options with which the server does not start."""

import socket

import pytest
import torch
from safetensors.torch import load_file, save
from serve_support import edit_json, free_port, link_files, replace_file

import serve_clef
from clef_fp8.checkpoint.files import CONFIG, INDEX
from clef_fp8.serve.release import HEAD_CODE, HEAD_WEIGHTS, LM_HEAD, read_release

UP = "model.language_model.layers.0.mlp.up_proj.weight"


@pytest.fixture
def refusal(capsys):
    def run(*arguments):
        capsys.readouterr()
        try:
            status = serve_clef.main(["--port", str(free_port()), *map(str, arguments)])
        except SystemExit as stop:
            status = stop.code
        assert status == 2
        return capsys.readouterr().err

    return run


def edit_tensors(path, edit):
    tensors = load_file(path)
    edit(tensors)
    replace_file(path, save(tensors, {"format": "pt"}))


def test_changed_head_code_runs_only_when_trusted(snapshot, refusal, monkeypatch):
    monkeypatch.delenv("CLEF_TRACEBACK")
    replace_file(snapshot / HEAD_CODE, b"raise RuntimeError('the changed code ran')")
    untrusted = refusal(snapshot)
    assert "--trust-remote-code" in untrusted
    assert "the changed code ran" not in untrusted
    assert "the changed code ran" in refusal(snapshot, "--trust-remote-code")


def test_a_model_that_cannot_answer_never_becomes_ready(snapshot, refusal, monkeypatch):
    monkeypatch.delenv("CLEF_TRACEBACK")
    edit_tensors(snapshot / HEAD_WEIGHTS, lambda tensors: tensors["residual_gate"].fill_(torch.nan))
    assert "NaN" in refusal(snapshot)


def test_a_missing_tensor_is_not_filled_with_random_values(snapshot, refusal):
    name = "model.language_model.norm.weight"
    edit_tensors(snapshot / read_release(snapshot).backbone[name].file, lambda tensors: tensors.pop(name))
    assert f"names {name}, which no shard holds" in refusal(snapshot)
    edit_json(snapshot / INDEX, lambda index: index["weight_map"].pop(name))
    assert f"1 missing tensors in {snapshot}: {name}" in refusal(snapshot)


def test_copies_that_transformers_would_misread_are_refused(copy_of, tmp_path, refusal):
    assert "ignores the per-tensor scales" in refusal(copy_of("fp8-tensor"))
    ragged = link_files(copy_of("fp8-format"), tmp_path / "ragged")
    edit_json(ragged / CONFIG, lambda config: config["quantization_config"].update(weight_block_size=[192, 128]))
    assert "does not divide into 192x128 blocks" in refusal(ragged)


@pytest.mark.parametrize(
    ("cause", "file", "edit"),
    [
        ("says bf16, but 25 weights are quantized", CONFIG, lambda config: config.pop("quantization_config")),
        ("not one of the schemes", CONFIG, lambda config: config.update(quantization_config={"quant_method": 4})),
        ("model_type 'llama'", CONFIG, lambda config: config.update(model_type="llama")),
        ("not a plain file name", INDEX, lambda index: index["weight_map"].update(x="../x.safetensors")),
    ],
)
def test_a_folder_that_contradicts_itself_is_refused(copy_of, tmp_path, refusal, cause, file, edit):
    folder = link_files(copy_of("recipe"), tmp_path / "copy")
    edit_json(folder / file, edit)
    assert cause in refusal(folder)


@pytest.mark.parametrize(
    ("cause", "kind", "changes"),
    [
        ("says W4A16, which does not store", "NVFP4A16", {"type": "int", "strategy": "group"}),
        ("says MXFP8A16, which does not store", "MXFP4A16", {"num_bits": 8}),
        ("says int8, which does not store", "fp8-channel", {"type": "int"}),
        ("not one of the schemes", "W4A16", {"symmetric": False}),
        ("not one of the schemes", "W4A16", {"num_bits": 3}),
    ],
)
def test_a_config_of_another_scheme_than_the_tensors_is_refused(copy_of, tmp_path, refusal, cause, kind, changes):
    def edit(config):
        config["quantization_config"]["config_groups"]["group_0"]["weights"].update(changes)

    folder = link_files(copy_of(kind), tmp_path / "copy")
    edit_json(folder / CONFIG, edit)
    assert cause in refusal(folder)


@pytest.mark.parametrize(
    ("cause", "kind", "name"),
    [
        ("no unquantized lm_head", "recipe", LM_HEAD),
        ("has no scale", "recipe", f"{UP}_scale"),
        ("has no scale", "MXFP4", f"{UP}_scale"),
        ("has no shape", "W4A16", f"{UP}_shape"),
        ("has no global_scale", "NVFP4A16", f"{UP}_global_scale"),
        (f"{UP}_shape in", "W4A16", f"{UP}_packed"),
    ],
)
def test_a_copy_without_a_tensor_that_it_needs_is_refused(copy_of, tmp_path, refusal, cause, kind, name):
    folder = link_files(copy_of(kind), tmp_path / "copy")
    edit_tensors(folder / read_release(folder).backbone[name].file, lambda tensors: tensors.pop(name))
    edit_json(folder / INDEX, lambda index: index["weight_map"].pop(name))
    assert cause in refusal(folder)


def test_a_tensor_of_a_foreign_dtype_is_refused(snapshot, refusal):
    edit_tensors(snapshot / HEAD_WEIGHTS, lambda tensors: tensors.update(packed=torch.zeros(4, dtype=torch.uint8)))
    assert "is U8, which no Clef release or copy uses" in refusal(snapshot)


@pytest.mark.parametrize("name", ["model.safetensors", "consolidated.safetensors", "adapter_config.json"])
def test_weights_that_an_engine_would_load_and_the_fingerprint_would_miss_are_refused(snapshot, refusal, name):
    (snapshot / "old_head.safetensors").symlink_to(snapshot / HEAD_WEIGHTS)  # no engine looks past the index for it
    read_release(snapshot)
    (snapshot / name).symlink_to(snapshot / HEAD_WEIGHTS)
    assert f"{name} is not one of the release's weight files" in refusal(snapshot)


def test_with_no_index_any_other_weight_file_is_refused(snapshot, refusal):
    tensors = {name: value for path in snapshot.glob("model-*") for name, value in load_file(path).items()}
    (snapshot / "model.safetensors").write_bytes(save(tensors))
    (snapshot / INDEX).unlink()
    assert "model-00001-of" in refusal(snapshot)
    for path in snapshot.glob("model-*"):
        path.unlink()
    assert read_release(snapshot).weight_files == [HEAD_WEIGHTS, "model.safetensors"]


def test_a_damaged_folder_is_refused_by_file(snapshot, refusal):
    replace_file(snapshot / HEAD_WEIGHTS, b"version https://git-lfs.github.com/spec/v1\n")
    assert "git lfs pull" in refusal(snapshot)
    replace_file(snapshot / CONFIG, b"{")
    assert "config.json is not valid JSON" in refusal(snapshot)
    (snapshot / HEAD_WEIGHTS).unlink()
    assert f"lacks {HEAD_WEIGHTS}" in refusal(snapshot)
    assert "is not a folder" in refusal(snapshot / "absent")


@pytest.mark.parametrize(
    ("cause", "options"),
    [
        ("There is no layer 4", ["--describe", "--layers", "2-4"]),
        ("not a list of layers", ["--describe", "--layers", "3-1"]),
        ("goes with --describe", ["--layers", "1"]),
        ("not a port", ["--port", "65536"]),
        ("cannot be part of a URL", ["--name", "a/b"]),
        ("not a JSON object", ["--vllm-args", "[]"]),
        ("goes with --backend vllm", ["--vllm-args", '{"seed": 1}']),
        ("needs vllm", ["--backend", "vllm"]),
        ("device 'abacus' cannot be used", ["--device", "abacus"]),
    ],
)
def test_a_bad_option_is_refused(miniature, refusal, cause, options):
    assert cause in refusal(miniature, *options)


def test_a_busy_port_is_refused_before_loading(miniature, refusal):
    with socket.create_server(("127.0.0.1", 0)) as holder:
        message = refusal(miniature, "--port", holder.getsockname()[1])
    assert message.startswith("error: Cannot listen on 127.0.0.1")
