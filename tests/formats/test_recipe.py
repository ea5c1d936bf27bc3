"""The default engine's files against llm-compressor's, and against what is known of the real copy."""

import hashlib
import re

import formulas
import pytest
import torch
import transformers
from checkpoints import INDEX, ROOT, bell, hashes_of, load, manifest_of, quantize, read, same_bits, save
from safetensors.torch import load_file, save_file

from clef_fp8.base.errors import MismatchError
from clef_fp8.base.jsonfile import encode_json
from clef_fp8.base.options import Options
from clef_fp8.checkpoint.clef import CLEF_FLASH_FILES
from clef_fp8.checkpoint.origin import published_origin
from clef_fp8.checkpoint.source import Source
from clef_fp8.checkpoint.store import Folder
from clef_fp8.make.decide.recipe import decide_recipe
from clef_fp8.make.plan import make_plan
from clef_fp8.make.rules import Rules
from tools import make_standin

SMALL = {"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 2, "vocab_size": 300, "head_dim": 64}
SMALL |= {"num_attention_heads": 4, "num_key_value_heads": 2}


def add_awkward_values(folder):
    tiny, huge = torch.finfo(torch.bfloat16).tiny, torch.finfo(torch.bfloat16).max
    blocks = [
        torch.zeros(128, 128),
        -torch.zeros(128, 128),
        bell(128, 128).float() * tiny,  # the scale rounds to zero
        bell(128, 128).float() * tiny * 3000,  # the scale is subnormal
        bell(128, 128).float().fill_diagonal_(-huge),
        -bell(128, 128).float().abs().fill_diagonal_(1e6),  # negative values that round to zero
        (torch.arange(128 * 128).reshape(128, 128) % 897 - 448).float(),  # ties
    ]
    for shard in folder.glob("model*.safetensors"):
        tensors = load_file(shard)
        weights = [tensor for name, tensor in tensors.items() if re.search(r"(up|down|_o|out)_proj\.weight", name)]
        for weight, block in zip(weights, blocks, strict=False):
            weight[:128, :128] = block
        save_file(tensors, shard, {"format": "pt"})


def assert_engines_agree(source, tmp_path, *options):
    ours = quantize(source, tmp_path / "stream", *options)
    theirs = quantize(source, tmp_path / "reference", "--engine", "llmcompressor", *options)
    assert manifest_of(ours)["files"] == manifest_of(theirs)["files"]
    assert hashes_of(theirs).items() > manifest_of(theirs)["files"].items()
    different = {key for key, value in manifest_of(ours).items() if manifest_of(theirs)[key] != value}
    assert different == {"engine", "versions"}
    assert len({path.stat().st_mode for folder in (ours, theirs) for path in folder.iterdir()}) == 1
    return manifest_of(theirs)


def test_engines_agree_on_clef_with_awkward_values_and_several_shards(own_clef, tmp_path):
    add_awkward_values(own_clef)
    manifest = assert_engines_agree(own_clef, tmp_path, "--max-shard-size", "4MB")
    assert manifest["fp8_weights"] == 200
    assert sum(name.startswith("model-") for name in manifest["files"]) == 5
    assert manifest["versions"]["llmcompressor"] == "0.13.0"


@pytest.mark.parametrize(
    "options",
    [
        ("--max-shard-size", "200KB"),  # the embeddings are larger than a shard
        ("--block-size", 64, 32),
        ("--ignore", r"re:.*layers\.[03]\.", "model.language_model.layers.1.mlp.up_proj"),
    ],
)
def test_engines_agree_with_options(tmp_path, options):
    config = make_standin.clef_config("tiny")
    config["text_config"] |= {"num_hidden_layers": 4, "layer_types": config["text_config"]["layer_types"][:4]}
    make_standin.write_backbone(tmp_path / "source", config)
    assert_engines_agree(tmp_path / "source", tmp_path, *options)


@pytest.mark.parametrize(
    ("model_type", "settings"),
    [
        ("llama", {"tie_word_embeddings": True}),
        ("mistral", {}),
        ("qwen2", {}),
        ("gemma2", {}),
        ("qwen3_5_text", {"num_hidden_layers": 4, "linear_num_key_heads": 1, "linear_num_value_heads": 2}),
    ],
)
def test_engines_agree_on_other_language_models(tmp_path, model_type, settings):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(model_type, **SMALL | settings)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.save_pretrained(tmp_path / "source", max_shard_size="400KB" if model_type == "mistral" else "1GB")
    assert_engines_agree(tmp_path / "source", tmp_path)


@pytest.mark.parametrize(
    ("name", "tensor", "harm"),
    [("mtp.fc.weight", bell(128, 128), "drop"), ("model.A_log", bell(4, dtype=torch.float32), "cast")],
)
def test_what_llmcompressor_would_damage_is_refused_there_and_kept_here(cli, tiny_clef, tmp_path, name, tensor, harm):
    source = save(tmp_path / "source", load(tiny_clef) | {name: tensor}, read(tiny_clef / "config.json"))
    result = cli("--src", source, "--dst", tmp_path / "copy", "--unverified", "--engine", "llmcompressor")
    result.expect(2)
    assert f"would {harm} {name}" in result.err
    assert same_bits(load(quantize(source, tmp_path / "copy"))[name], tensor)


def test_the_reference_engine_refuses_a_tensor_that_the_model_has_no_place_for(cli, tiny_clef, tmp_path):
    source = save(tmp_path / "source", load(tiny_clef) | {"stray": bell(3)}, read(tiny_clef / "config.json"))
    result = cli("--src", source, "--dst", tmp_path / "copy", "--unverified", "--engine", "llmcompressor")
    result.expect(2, err="would drop stray")
    assert not (tmp_path / "copy").exists()


def test_the_copy_holds_the_formula_and_every_other_tensor_unchanged(tiny_clef, tiny_copy):
    source, copy = load(tiny_clef), load(tiny_copy)
    errors = []
    for name, weight in source.items():
        if f"{name}_scale" in copy:
            codes, scales = formulas.llmcompressor_block(weight, (128, 128))
            assert same_bits(copy.pop(name), codes)
            assert same_bits(copy.pop(f"{name}_scale"), scales)
            errors.append(float((formulas.restore(codes, scales, (128, 128)) - weight).norm() / weight.float().norm()))
        else:
            assert same_bits(copy.pop(name), weight)
    manifest = manifest_of(tiny_copy)
    assert (copy, len(errors)) == ({}, 200)
    assert manifest["relative_error_mean"] == pytest.approx(sum(errors) / 200, abs=2e-6)
    assert manifest["relative_error_max"] == pytest.approx(max(errors), abs=2e-6)


@pytest.fixture(scope="module")
def full_size_plan():
    config = make_standin.clef_config("full")
    tensors = {tensor.name: tensor._replace(file="shard") for tensor in make_standin.clef_tensors(config)}
    origin = published_origin("Cloudflare/clef-flash")
    source = Source(Folder(ROOT), origin, config, tensors)
    return make_plan(source, decide_recipe(source, Options(), Rules()))


def test_the_full_size_plan_has_the_real_copys_hashes_and_sizes(full_size_plan):
    digests = {name: hashlib.sha256(text).hexdigest() for name, text in full_size_plan.texts.items()}
    assert digests["config.json"] == "847a278d3d347bf52235f0b60cf6f53bb24b23857120d181f6aeb8f2c7bbf767"
    assert digests[INDEX] == "7dde5d5b64eb6439d031c5cd56845e608a9233e2a35f1ed4a09f58487b53462e"
    sizes = [size for name, size in full_size_plan.sizes.items() if name.endswith(".safetensors")]
    assert sizes == [4985392408, 4985524384, 1937459768]


def test_the_full_size_stand_in_has_the_releases_config_and_shapes(full_size_plan):
    text = encode_json(full_size_plan.source.config)
    assert hashlib.sha1(b"blob %d\0%s" % (len(text), text)).hexdigest() == CLEF_FLASH_FILES["config.json"][1]
    facts = ROOT.parent / "shared" / "clef-flash"
    if not facts.is_dir():
        pytest.skip("the release's shapes and recipe are not beside this checkout")
    shapes = {name: list(tensor.shape) for name, tensor in full_size_plan.source.tensors.items()}
    assert shapes == read(facts / "shapes.json")
    assert full_size_plan.texts["recipe.yaml"] == (facts / "fp8-recipe.yaml").read_bytes()


def test_clef_flash_fails_without_exactly_200_fp8_weights(full_size_plan):
    with pytest.raises(MismatchError, match="must get 200 FP8 weights, and would get 176"):
        decide_recipe(full_size_plan.source, Options(block_size=(2048, 128)), Rules())


def test_a_stand_in_is_the_same_every_time(tiny_clef, tmp_path):
    make_standin.make_standin(tmp_path / "again", "tiny", max_shard_size=10_000_000)
    make_standin.make_standin(tmp_path / "other", "tiny", max_shard_size=10_000_000, seed=1)
    assert hashes_of(tmp_path / "again") == hashes_of(tiny_clef) != hashes_of(tmp_path / "other")
