"""Which files a copy takes, which it leaves, and its model card."""

import shutil

import formulas
import pytest
from checkpoints import INDEX, bell, convert, flip_byte, llama_tensors, load, manifest_of, quantize, read, save
from huggingface_hub import ModelCard
from safetensors.torch import save_file

WRITTEN = {"config.json", INDEX, "model.safetensors", "QUANTIZATION.md"}
CARD = """\
---
license: other
license_name: some-licence
language: [en, no]
base_model: org/its-own-parent
pipeline_tag: text-generation
tags:
- chat
- onnx
---
# The original
"""


@pytest.fixture
def source(tmp_path):
    return save(tmp_path / "source", llama_tensors())


def add_files(folder, names, size=10):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(name.ljust(size))


def copied(copy):
    return manifest_of(copy)["files"].keys() - WRITTEN


def test_what_loaders_read_is_copied_hashed_and_verified(converter, hub, source, tmp_path):
    taken = ["modules.json", "1_Pooling/config.json", "2_Dense/config.json", "2_Dense/pytorch_model.bin"]
    taken += ["3_Dense/model.safetensors", "additional_chat_templates/tool.jinja", "code/layers/x.py", "code/table.dat"]
    taken += ["sparse_linear.pt", "training_args.bin"]
    left = ["onnx/config.json", "onnx/model.onnx", "original/tokenizer.model", "openvino/openvino_model.bin"]
    left += ["3_Dense/pytorch_model.bin", "assets/logo.png", "checkpoint-500/config.json", "optimizer.pt"]
    left += ["pytorch_model-00001-of-00002.bin", "tf_model.h5", "code/__pycache__/x.pyc", ".cache/x.json"]
    add_files(source, taken + left)
    (source / "2_Normalize").mkdir()
    hub.publish("org/model", source)
    for name, src in (("folder", source), ("hub", "org/model")):
        copy = tmp_path / name
        result = converter("--src", src, "--dst", copy).expect(0, out="Left behind: assets/ (read by no loader)")
        assert "3_Dense/pytorch_model.bin, onnx/, openvino/, original/" in result.out
        assert copied(copy) == set(taken)
        assert all((copy / name).read_bytes() == (source / name).read_bytes() for name in taken)
        for command in ("--verify", "--reproduce"):
            assert "note" not in converter(command, copy, "--src", "org/model").expect(0).out.replace(
                "note     source", ""
            )
    assert not hub.downloads & set(left)
    flip_byte(copy / "1_Pooling/config.json")
    converter("--verify", copy).expect(1, out="DIFFERS  1_Pooling/config.json")


def test_weights_of_unknown_use_that_are_as_large_as_the_model_are_left_with_a_warning(converter, source, tmp_path):
    add_files(source, ["ema.pt", "fp32/model.safetensors", "fp32/config.json", "2_Dense/model.safetensors"], 200_000)
    result = converter("--src", source, "--dst", tmp_path / "copy")
    result.expect(0, err="too large to be a head: ema.pt, fp32/config.json, fp32/model.safetensors")
    assert copied(tmp_path / "copy") == {"2_Dense/model.safetensors"}
    converter("--verify", tmp_path / "copy", "--src", source).expect(0)


def test_mistrals_second_set_of_weights_is_neither_fetched_nor_missed(cli, hub, source, tmp_path):
    without = shutil.copytree(source, tmp_path / "without")
    save_file({"layers.0.attention.wq.weight": bell(128, 128)}, source / "consolidated.safetensors")
    add_files(source, ["params.json"])
    hub.publish("org/model", source)
    cli("--src", "org/model", "--dst", tmp_path / "a").expect(0, err="second set of weights: consolidated.safetensors")
    assert "consolidated.safetensors" not in hub.downloads
    assert copied(tmp_path / "a") == {"recipe.yaml"}
    cli("--src", without, "--dst", tmp_path / "b", "--expect", "org/model").expect(0)
    assert manifest_of(tmp_path / "a") == manifest_of(tmp_path / "b")


def test_a_second_set_under_any_name_is_known_by_its_tensors(converter, source, tmp_path):
    shutil.copy(source / "model.safetensors", source / "backup.safetensors")
    save_file({"layers.0.weight": bell(8, 8)}, source / "head.safetensors")
    converter("--src", source, "--dst", tmp_path / "copy").expect(0, err="second set of weights: backup.safetensors")
    assert copied(tmp_path / "copy") == {"head.safetensors"}
    converter("--verify", tmp_path / "copy", "--src", source).expect(0)
    converter("--reproduce", tmp_path / "copy", "--src", source).expect(0)


def test_a_pinned_head_cannot_be_swapped_for_a_second_set(converter, source, tmp_path):
    save_file({"model.form.weight": bell(128)}, source / "head.safetensors")
    copy = convert(source, tmp_path / "copy")
    save_file({"model.norm.weight": bell(128)}, source / "head.safetensors")
    converter("--src", source, "--expect", copy, "--dry-run").expect(1, err="head.safetensors: changed")


def test_layers_outside_the_index_are_treated_as_the_shards_are(converter, tmp_path):
    source = save(tmp_path / "source", llama_tensors(), shards=2)
    draft, kept = "model.layers.1.mlp.down_proj", "mtp.layers.0.mlp.down_proj"
    save_file({f"{name}.weight": bell(128, 128) for name in (draft, kept)}, source / "mtp.safetensors")
    copy = tmp_path / "copy"
    converter("--src", source, "--dst", copy, "--scheme", "fp8-block").expect(0, err="mtp.safetensors is not in the")
    assert not copied(copy)
    assert load(copy)[f"{draft}.weight"].dtype == formulas.FP8
    assert kept in read(copy / "config.json")["quantization_config"]["modules_to_not_convert"]

    # And back, when that file holds FP8.
    tensors = load(copy)
    inside = {name: tensor for name, tensor in tensors.items() if not name.startswith(draft)}
    fp8 = save(tmp_path / "fp8", inside, read(copy / "config.json"), shards=2)
    save_file({name: tensors[name] for name in tensors.keys() - inside.keys()}, fp8 / "mtp.safetensors")
    assert load(convert(fp8, tmp_path / "back", "--scheme", "bf16"))[f"{draft}.weight"].dtype == bell(1).dtype


@pytest.mark.parametrize(
    ("names", "words"),
    [
        (["model_index.json", "unet/config.json"], "is a diffusers model"),
        (["config.json", "diffusion_pytorch_model.safetensors"], "is a diffusers model"),
        (["config.json", "pytorch_model.bin"], "Only safetensors weights are read"),
        (["config.json", "weights.safetensors"], "Nothing says how to read weights.safetensors"),
        (["inner/config.json"], "not a model's folder. inner/ has one"),
    ],
)
def test_what_is_no_checkpoint_is_called_what_it_is(converter, hub, tmp_path, names, words):
    add_files(tmp_path / "source", names)
    hub.publish("org/model", tmp_path / "source")
    for src in (tmp_path / "source", "org/model"):
        converter("--src", src, "--dry-run").expect(2, err=words)


@pytest.mark.parametrize("saved", [CARD.encode(), CARD.replace("\n", "\r\n").encode("utf-8-sig")])
def test_the_card_carries_the_licence_and_names_the_base_model(converter, hub, source, tmp_path, saved):
    (source / "README.md").write_bytes(saved)
    hub.publish("org/model", source)
    copy = tmp_path / "copy"
    assert "licence" not in converter("--src", "org/model", "--dst", copy, "--scheme", "int8").expect(0).err
    card = ModelCard.load(copy / "README.md")
    assert card.data.to_dict() == {
        "license": "other", "license_name": "some-licence", "language": ["en", "no"], "base_model": "org/model",
        "base_model_relation": "quantized", "pipeline_tag": "text-generation", "tags": ["chat", "compressed-tensors"],
    }  # fmt: skip
    for words in ("become INT8", "convert-weights --verify"):
        assert words in card.text
    assert "README.md" not in manifest_of(copy)["files"]
    (copy / "README.md").write_text("My own words.")
    converter("--verify", copy, "--src", "org/model").expect(0)


@pytest.mark.parametrize("text", [None, "No metadata.", "---\n[broken\n---\n", "---\nlicense: {a: b}\n---\n"])
def test_a_source_that_names_no_licence_gets_a_warning(cli, source, tmp_path, text):
    if text:
        (source / "README.md").write_text(text)
    cli("--src", source, "--dst", tmp_path / "copy", "--unverified").expect(0, err="names no licence")
    card = ModelCard.load(tmp_path / "copy" / "README.md")
    assert (card.data.license, card.data.base_model) == (None, None)
    (source / "LICENSE.txt").touch()
    assert "licence" not in cli("--src", source, "--dry-run", "--unverified").err


def test_a_run_with_subfolders_resumes_after_an_interrupted_publication(cli, source, tmp_path):
    add_files(source, ["1_Pooling/config.json"])
    expected, copy = manifest_of(quantize(source, tmp_path / "expected")), tmp_path / "copy"
    with pytest.MonkeyPatch.context() as patch:
        replace = type(copy).replace
        patch.setattr(type(copy), "replace", lambda a, b: replace(a, b / "x" if b.name == "config.json" else b))
        cli("--src", source, "--dst", copy, "--unverified").expect(2, err="--resume")
    assert (copy / "1_Pooling").is_dir()
    cli("--src", source, "--dst", copy, "--unverified", "--resume").expect(0)
    assert manifest_of(copy) == expected
    cli("--verify", copy, "--src", source).expect(0)
