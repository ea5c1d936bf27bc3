"""A proof follows the manifest's `decisions`: it outlives a change of tables, and a forged record gains nothing."""

import re
import shutil
from dataclasses import replace

import pytest
from checkpoints import (
    bell,
    convert,
    edit_json,
    edit_package,
    llama_tensors,
    load,
    manifest_of,
    mend_manifest,
    quantization_config,
    quantize,
    run_script,
    save,
)
from safetensors.torch import save_file

from clef_fp8.checkpoint.inventory import FILE_RULES
from clef_fp8.checkpoint.quantization import quantization_of
from clef_fp8.families import table
from clef_fp8.formats.table import SCHEMES
from clef_fp8.make.rules import Rules

NEW_LINEAR, O_PROJ = "model.layers.0.mlp.side_proj", "model.layers.0.self_attn.o_proj"
NOT_FOLLOWED = "its decisions are not those of this conversion"


@pytest.fixture
def source(tmp_path):
    folder = save(tmp_path / "source", llama_tensors() | {f"{NEW_LINEAR}.weight": bell(128, 128)}, {"model_type": "x"})
    (folder / "tokenizer.json").write_text("{}")
    return folder


def test_a_copy_outlives_a_reworded_warning_and_a_new_row(source, tmp_path):
    copy, rows = convert(source, tmp_path / "copy", "--scheme", "W8A8"), "FAMILIES: Mapping[str, Json] = {"
    assert "Turing" in (copy / "QUANTIZATION.md").read_text()
    edits = {
        "base/warnings.py": ("Turing", "the T4"),
        "families/table.py": (rows, rows + '"x": {"linears": {"side_proj"}},'),
    }
    done = run_script(edit_package(tmp_path / "later", edits), "--verify", copy, "--src", source).expect(0, "the T4")
    assert f"would give other tensors, such as {NEW_LINEAR}.weight" in done.err
    assert done.out.endswith("except for QUANTIZATION.md; but see the warnings\n")


@pytest.fixture
def with_family(monkeypatch):
    """Makes a copy as a version with another table would, or a forger. Nothing in it is amiss but the decisions."""

    def make(source, copy, *flags, **changes):
        with monkeypatch.context() as patch:
            patch.setitem(table.FAMILIES, "x", changes)
            return convert(source, copy, "--scheme", "int8", *flags)

    return make


def test_a_copy_outlives_a_row_that_is_taken_away(converter, source, tmp_path, with_family):
    copy = with_family(source, tmp_path / "copy", linears=table.ORDINARY.linears | {"side_proj"})
    converter("--verify", copy, "--src", source).expect(0, NEW_LINEAR, "but see the warnings")
    converter("--reproduce", copy / "MANIFEST.json", "--src", source).expect(0, NEW_LINEAR, "but see the warnings")


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"more_config": {"rope_theta": "1"}}, "config.json: not what the source gives"),
        ({"vllm_names": {"side_proj": "up_proj"}}, "may cover quantized layers"),
        ({"vllm_names": {".*side_proj": "re:.*"}}, "may cover quantized layers"),
        ({"vllm_names": {".*side_proj": "re:model.layers.0.mlp.down.proj$"}}, "may cover quantized layers"),
        ({"vllm_names": {".*side_proj": "re:Line.r$"}}, "may cover quantized layers"),
        ({"vllm_names": {".*side_proj": "Linear"}}, "may cover quantized layers"),
        ({"fused": (), "skipped": {"q_proj": "alone"}}, "cannot be had to model.layers.0.self_attn.k_proj"),
    ],
)
def test_a_record_brings_in_no_config_value(converter, source, tmp_path, with_family, changes, words):
    result = converter("--verify", with_family(source, tmp_path / "copy", **changes), "--src", source).expect(1)
    assert words in result.out + result.err


@pytest.mark.parametrize("module", ["model.embed_tokens", "lm_head"])
def test_a_record_quantizes_nothing_that_engines_would_not_decode(converter, source, tmp_path, with_family, module):
    nothing = re.compile("(?P<nothing>^$)")
    linears = table.ORDINARY.linears | {module.rpartition(".")[2]}
    copy = with_family(source, tmp_path / "copy", linears=linears, embeddings=nothing, always_skipped=nothing)
    assert f"{module}.weight_scale" in load(copy)
    converter("--verify", copy, "--src", source).expect(1, f"cannot be had to {module}.weight")


def forge(copy, **changes):
    edit_json(copy / "MANIFEST.json", decisions=manifest_of(copy)["decisions"] | changes)
    mend_manifest(copy)


def test_a_record_takes_no_name_off_the_ignore_list(converter, source, tmp_path):
    copy = convert(source, tmp_path / "copy", "--scheme", "int8")
    edit_json(copy / "config.json", quantization_config=quantization_config(copy) | {"ignore": ["lm_head"]})
    forge(copy, ignore=["lm_head"])
    converter("--verify", copy, "--src", source).expect(1, f"leave out of the ignore list {NEW_LINEAR}")


def test_a_record_drops_no_tensor(converter, source, tmp_path):
    copy = convert(source, tmp_path / "copy", "--scheme", "int8")
    save_file({name: each for name, each in load(copy).items() if "norm" not in name}, copy / "model.safetensors")
    forge(copy, dropped=["model.norm.weight"])
    converter("--verify", copy, "--src", source).expect(1, out="model.norm.weight: missing")


def test_a_record_brings_in_no_tensor(converter, source, tmp_path):
    copy = convert(source, tmp_path / "copy", "--scheme", "int8")
    save_file(load(copy) | {f"{O_PROJ}.bias": bell(128)}, copy / "model.safetensors")
    forge(copy, schemes=manifest_of(copy)["decisions"]["schemes"] | {f"{O_PROJ}.bias": "bf16"})
    converter("--verify", copy, "--src", source).expect(1, out=f"{O_PROJ}.bias: not from the source")


@pytest.mark.parametrize("name", ["consolidated.safetensors", "modeling.py"])
def test_a_record_brings_in_no_file(converter, source, tmp_path, name):
    """The first is the source's own, and vLLM would load it in place of the copy's weights."""
    save_file(llama_tensors(), source / "consolidated.safetensors")
    copy = convert(source, tmp_path / "copy", "--scheme", "int8")
    shutil.copy(source / "consolidated.safetensors", copy / name)
    forge(copy, copied=[*manifest_of(copy)["decisions"]["copied"], name])
    converter("--verify", copy, "--src", source).expect(1, out=f"EXTRA    {name}")


def test_a_record_drops_no_file_that_loaders_read(converter, source, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(Rules, "files", replace(FILE_RULES, left_behind=r"(?P<hidden>tokenizer\.json)"))
        copy = convert(source, tmp_path / "copy", "--scheme", "int8")
    assert not (copy / "tokenizer.json").exists()
    result = converter("--verify", copy, "--src", source).expect(1)
    assert "tokenizer.json" in result.out + result.err


@pytest.mark.parametrize(
    "changes", [{"stacks": ["a", "b", True]}, {"scale_dtype": "F16"}, {"restack": True}, {"checked_by": "vLLM"}]
)
def test_a_record_claims_nothing_that_was_not_done(converter, source, tmp_path, changes):
    copy = convert(source, tmp_path / "copy", "--scheme", "int8")
    forge(copy, **changes)
    converter("--verify", copy, "--src", source).expect(1, out=NOT_FOLLOWED)


def test_the_recipe_follows_no_record(cli, source, tmp_path):
    copy = quantize(source, tmp_path / "copy")
    forge(copy, ignore=[])
    cli("--verify", copy, "--src", source).expect(1, out=NOT_FOLLOWED)


@pytest.mark.parametrize("changes", [{"schemes": []}, {"ignore": "lm_head"}, {"shards": [1]}])
def test_a_malformed_record_is_no_verdict(converter, source, tmp_path, changes):
    copy = convert(source, tmp_path / "copy", "--scheme", "int8")
    forge(copy, **changes)
    converter("--verify", copy, "--src", source).expect(2, "`decisions` are missing or malformed")


@pytest.mark.parametrize("name", [name for name, format in SCHEMES.items() if format.method])
def test_the_config_of_each_scheme_reads_back_as_that_scheme(name):
    format = SCHEMES[name]
    _, scheme = quantization_of({"quantization_config": format.config(["lm_head"])}).list_groups()[0]
    assert (scheme.weights, scheme.activations) == (format.weights, format.activations)
