"""calibrate-model, against transformers' own forward pass and llm-compressor's static scales."""

import json
import tomllib
from functools import cache

import numpy as np
import pytest
import torch
import transformers
from checkpoints import ROOT, convert, load, quantization_config, run_cli, same_bits, sha256
from compare_support import PROSE, passages_of, with_tensors

import clef_fp8
from clef_fp8.checkpoint.calibration import parse_calibration
from clef_fp8.cli import calibrate_model
from clef_fp8.measure.calibration.statistics import InputSums

DOWN = "model.layers.1.mlp.down_proj"


@pytest.fixture(scope="module")
def calibration(miniature, tmp_path_factory):
    folder = tmp_path_factory.mktemp("calibrations")
    (folder / "prose.txt").write_text(PROSE)
    return cache(lambda family: clef_fp8.calibrate(miniature(family), folder / family, text=[folder / "prose.txt"]))


def read(summary):
    return parse_calibration(summary.path.read_bytes(), summary.path)


def test_the_statistics_are_those_of_the_whole_model_in_memory(miniature, prose, tmp_path):
    original, seen = miniature("Llama 3"), {}
    model = transformers.AutoModelForCausalLM.from_pretrained(original, dtype=torch.float32)

    def keep(_, inputs, output):
        seen.update(inputs=inputs[0][0].detach(), output=output)
        output.retain_grad()

    model.get_submodule(DOWN).register_forward_hook(keep)
    logits = model(torch.tensor(passages_of(original, 256)[:1])).logits[0]
    found = read(clef_fp8.calibrate(original, tmp_path / "file", text=[prose], tokens=256))
    drawn = torch.multinomial(logits.detach().softmax(-1), 1, generator=torch.Generator().manual_seed(0))[:, 0]
    torch.nn.functional.cross_entropy(logits, drawn, reduction="sum").backward()
    weights = seen["output"].grad[0].norm(dim=1)
    squares = weights @ seen["inputs"].square() / weights.sum()
    assert found.about == {"format_version": 1, "source": None, "tokens": 256} | {
        "shards": {"model.safetensors": sha256(original / "model.safetensors")}
    }
    assert found.absmax(DOWN) == pytest.approx(float(seen["inputs"].abs().max()), rel=1e-4)
    expected = ((256 * squares + 32 * squares.median()) / 288).sqrt()
    np.testing.assert_allclose(found.inputs(DOWN).rms, expected, rtol=1e-3)


def test_the_sketch_finds_the_leading_directions_of_the_correlations():
    torch.manual_seed(0)
    inputs = (torch.randn(4096, 4) @ torch.randn(4, 300) + 2 * torch.randn(4096, 300)) * torch.randn(300).exp()
    sums = InputSums()
    for batch in inputs.split(500):
        sums.add(batch, torch.ones(len(batch)))
    found = torch.from_numpy(sums.finish().directions)[:, :4].float() / 127
    normalized = inputs / inputs.norm(dim=0)
    values, vectors = torch.linalg.eigh(normalized.T @ normalized)
    expected = vectors[:, -4:] * values[-4:] @ vectors[:, -4:].T
    assert (found @ found.T - expected).norm() < 0.03 * expected.norm()


@pytest.mark.parametrize("family", ["Llama 3", "Mixtral", "Llama 4", "Qwen3.5-MoE", "Granite 4 MoE"])
def test_every_weight_is_calibrated_and_the_copy_is_nearer(converter, miniature, calibration, prose, tmp_path, family):
    original, flags = miniature(family), ("--scheme", "W4A16", "--calibration", calibration(family).path)
    assert calibration(family).unreached == []
    assert "hardly reached" not in converter("--src", original, "--dst", tmp_path / "copy", *flags).expect(0).out
    plain, calibrated = (
        clef_fp8.compare(original, each, text=prose) for each in (miniature(family, "W4A16"), tmp_path / "copy")
    )
    assert calibrated.unmeasured == []
    assert calibrated.kl_mean < 0.8 * plain.kl_mean


def test_experts_that_no_token_reached_are_counted(converter, miniature, calibration, tmp_path):
    summary, flags = calibration("sparse"), ("--src", miniature("sparse"), "--dst", tmp_path / "copy")
    assert summary.unreached and all(name.endswith(".down") for name in summary.unreached)
    result = converter(*flags, "--scheme", "NVFP4", "--calibration", summary.path).expect(0)
    assert f"hardly reached {len(summary.unreached)} weights" in result.out
    scales = [each for name, each in load(tmp_path / "copy").items() if name.endswith("input_global_scale")]
    assert len(scales) == 2 * (4 + 3 * 48) and all(0 < each < torch.inf for each in scales)


@pytest.mark.parametrize("scheme", ["FP8", "NVFP4"])
def test_static_scales_have_llmcompressors_layout(miniature, calibration, tmp_path, scheme):
    from datasets import Dataset
    from llmcompressor import oneshot
    from llmcompressor.modifiers.quantization import QuantizationModifier

    original = miniature("Llama 3")
    ours = convert(original, tmp_path / "ours", "--scheme", scheme, "--calibration", calibration("Llama 3").path)
    model, tokens = transformers.AutoModelForCausalLM.from_pretrained(original), passages_of(original, 256)
    data = Dataset.from_dict({"input_ids": tokens, "attention_mask": [[1] * len(each) for each in tokens]})
    recipe, tokenizer = (
        QuantizationModifier(scheme=scheme, ignore=["lm_head"]),
        transformers.AutoTokenizer.from_pretrained(original),
    )
    oneshot(model=model, processor=tokenizer, recipe=recipe, dataset=data, pipeline="basic", num_calibration_samples=2)
    model.save_pretrained(tmp_path / "theirs")
    assert json.dumps(quantization_config(ours)) == json.dumps(quantization_config(tmp_path / "theirs"))
    found, expected = load(ours), load(tmp_path / "theirs")
    assert {name: (t.dtype, t.shape) for name, t in found.items()} == {
        n: (t.dtype, t.shape) for n, t in expected.items()
    }
    assert scheme != "FP8" or all(same_bits(found[name], expected[name]) for name in found if "input_scale" not in name)
    ratios = torch.cat([found[name] / expected[name] for name in found if ".input_" in name and "scale" in name])
    assert 0.7 < ratios.min() <= ratios.max() < 1.4  # its layers see quantized inputs
    assert float(ratios.median()) == pytest.approx(1, abs=0.05)


def test_the_file_holds_none_of_the_text_and_the_built_in_is_not_the_judges(calibration):
    assert b"lighthouse" not in calibration("Llama 3").path.read_bytes()
    texts = [str(tomllib.loads(path.read_text())).split() for path in (ROOT / "clef_fp8" / "measure").rglob("*.toml")]
    first, second = ({" ".join(words[n : n + 8]) for n in range(len(words) - 8)} for words in texts)
    assert not first & second


def test_what_cannot_be_calibrated_is_refused(miniature, prose, tmp_path, capsys):
    def run(model, out, *flags):
        return run_cli(calibrate_model.main, (model, "--out", out, *flags), capsys)

    original, out = miniature("Llama 3"), tmp_path / "out"
    run(miniature("Llama 3", "int8"), out).expect(2, "is quantized")
    run(original, out, "--tokens", 100).expect(2, "takes 256 or more")
    run(original, prose).expect(2, "is there already")
    run(original, original / "out").expect(2, "a part of a model")
    run(original, out, "--text", tmp_path / "absent").expect(2, "absent")
    broken = with_tensors(original, tmp_path / "broken", lambda tensors: tensors[f"{DOWN}.weight"].fill_(torch.nan))
    run(broken, out, "--tokens", 300).expect(2, "NaN")
    assert (out.exists(), prose.read_text()) == (False, PROSE)
    run(original, out, "--tokens", 300).expect(0, out="14 of 14 inputs of Linears, from 300 tokens")


def test_a_pipeline_can_gate_on_the_api(miniature, prose):
    original, copy = miniature("Llama 3"), miniature("Llama 3", "int8")
    measured = clef_fp8.compare(original, copy, text=[prose])
    assert (bool(measured), measured.verdict, measured.details["tokens"] > 250) == (False, None, True)
    assert clef_fp8.compare(original, copy, text=[prose], max_kl=2 * measured.kl_mean)
    assert clef_fp8.compare(original, copy, text=[prose], max_kl=measured.kl_mean / 2).verdict == "FAIL"
    with pytest.raises(clef_fp8.ConversionError, match="--max-kl"):
        clef_fp8.compare(original, copy, max_kl=-1)
