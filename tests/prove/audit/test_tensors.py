"""The three verdicts, on copies that llm-compressor made, as they are and altered."""

import json
import math
import random
import shutil

import pytest
import torch
from checkpoints import edit_json, load, quantization_config, relative_error
from presets import EXHAUSTIVE, PRESETS, awkward_llama, decompress, oneshot
from prove.audit.copies import (
    DOWN,
    LAYER,
    K,
    Q,
    assert_different,
    beside_squares,
    edit_quantization,
    edit_tensors,
    model_free,
    move_code,
    ours,
    tiny_llama,
)

from clef_fp8 import ConversionError, verify
from clef_fp8.checkpoint.quantization import QuantizationConfig

ONESHOT, MODEL_FREE = "llm-compressor's oneshot", "llm-compressor's model_free_ptq"
SCHEMES = ["FP8_BLOCK", "FP8_DYNAMIC", "W8A8", "W8A16", "W4A16", "NVFP4A16", "MXFP4", "MXFP8"]
FP8 = torch.float8_e4m3fn


@pytest.mark.parametrize("scheme", SCHEMES)
@pytest.mark.parametrize(("maker", "name"), [("oneshot", ONESHOT), ("model_free", MODEL_FREE)])
def test_llmcompressors_copies_are_exact(original, made, maker, name, scheme):
    verdict = verify(made(maker, scheme), src=original)
    assert (verdict.grade, verdict.ok, verdict.differences) == ("EXACT", True, {})
    of_saved_files = ["give the copy the original's files" in warning for warning in beside_squares(verdict)]
    assert of_saved_files == ([True] if maker == "oneshot" else [])  # model_free_ptq copies them
    assert verdict.tensors == {"exact": 7, "faithful": 0, "kept": 4, "different": 0, "unread": 0}
    assert name in verdict.arithmetics
    if "FP8" in scheme:  # minus zero tells the two apart
        assert not {ONESHOT, MODEL_FREE} <= set(verdict.arithmetics)


@pytest.mark.skipif(not EXHAUSTIVE, reason="CLEF_PRESETS is not `all`")
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize("scheme", ["FP8_BLOCK", *PRESETS])
def test_llmcompressors_copies_of_awkward_values_are_exact(tmp_path, scheme, dtype):
    source = edit_tensors(awkward_llama(tmp_path / "source", dtype), len)  # model_free_ptq fails on its shards
    for make in (oneshot, model_free):
        verdict = verify(make(source, tmp_path / make.__name__, scheme), src=source)
        assert verdict.grade == "EXACT", verdict.differences


@pytest.mark.parametrize(
    ("scheme", "options", "arithmetic"),
    [
        ("fp8-block", {}, "slime's converter"),
        ("fp8-channel", {}, "slime's converter"),
        ("fp8-tensor", {}, "slime's converter"),
        ("fp8-block", {"scale_fmt": "ue8m0", "block_size": (64, 128)}, "convert-weights"),
        ("int8", {"ignore": [DOWN]}, "convert-weights"),
        ("NVFP4A16", {"search_scales": True}, "convert-weights --search-scales"),
    ],
)
def test_our_copies_are_exact_without_their_manifest(original, tmp_path, scheme, options, arithmetic):
    verdict = verify(ours(original, tmp_path / "copy", scheme, **options), src=original)
    assert (verdict.grade, verdict.arithmetics[0]) == ("EXACT", arithmetic)


@pytest.mark.parametrize(("scheme", "scales"), [("FP8", 9), ("NVFP4", 7)])
def test_calibrated_scales_of_activations_are_reported_as_unchecked(original, own, converter, scheme, scales):
    copy = own(scheme, "static")
    verdict = verify(copy, src=original)
    assert (verdict.grade, len(verdict.unchecked)) == ("EXACT", scales), verdict.differences
    converter("--verify", copy, "--src", original).expect(0, out=f"{scales} calibrated scales of activations are unch")
    name = verdict.unchecked[0]
    edit_tensors(copy, lambda tensors: tensors[name].fill_(torch.nan))
    assert_different(verify(copy, src=original), name, "is nan, which is no usable scale")
    edit_tensors(copy, lambda tensors: tensors.pop(name))
    assert_different(verify(copy, src=original), "config.json", "static activations need")


def test_a_gptq_copy_is_different_and_its_errors_are_the_true_ones(original, made, converter):
    copy = made("gptq", "static")
    verdict, weights = verify(copy, src=original, allow_faithful=True), load(original)
    assert_different(verdict, f"{DOWN}.weight", "no neighbour")
    true = {name: relative_error(restored, weights[name]) for name, restored in decompress(copy).items()}
    assert verdict.errors == pytest.approx(true, rel=1e-5)
    words = f"{DOWN}.weight: relative error {true[f'{DOWN}.weight']:.2%}"
    converter("--verify", copy, "--src", original, "--allow-faithful").expect(1, out=words)


def test_its_last_line_tells_it_from_one_with_swapped_weights(original, own):
    copy, up = own("static", "gptq"), f"{LAYER}.mlp.up_proj"
    honest = verify(copy, src=original).summary
    assert "as near to the original's as calibrated rounding" in honest
    assert "proves nothing" in honest and "compare-models" in honest

    def swap(tensors):
        for part in ("weight_packed", "weight_scale"):
            tensors[f"{DOWN}.{part}"], tensors[f"{up}.{part}"] = tensors[f"{up}.{part}"], tensors[f"{DOWN}.{part}"]

    claim, _, outliers = verify(edit_tensors(copy, swap), src=original).summary.partition(" does not explain ")
    assert set(outliers.split(", ")) == {f"{DOWN}.weight", f"{up}.weight"}
    assert "as near" not in claim
    edit_tensors(edit_tensors(copy, swap), lambda tensors: tensors["model.norm.weight"].mul_(1.01))
    assert verify(copy, src=original).summary.endswith("does not explain model.norm.weight")


def test_a_copy_with_reordered_columns_is_different(original, own):
    copy = own("group", "gptq")
    assert_different(verify(copy, src=original), f"{DOWN}.weight", "weight_g_idx")
    edit_quantization(copy, lambda _, group: group["weights"].update(actorder=None))
    assert_different(verify(copy, src=original), f"{DOWN}.weight", "weight_g_idx")
    edit_json(copy / "config.json", quantization_config={"quant_method": "gptq", "bits": 4})
    assert_different(verify(copy, src=original), "config.json", "gptq, which calibrates")


@pytest.mark.parametrize("scheme", SCHEMES)
def test_one_code_that_is_two_steps_off_is_different(original, own, scheme):
    copy = edit_tensors(own(scheme, "oneshot"), lambda tensors: move_code(tensors, DOWN, 12345, 2))
    verdict = verify(copy, src=original, allow_faithful=True)
    assert_different(verdict, f"{DOWN}.weight", "no neighbour of original ÷ scale: 1")
    assert list(verdict.differences) == [f"{DOWN}.weight"]
    assert "unfit" not in verdict.differences[f"{DOWN}.weight"]


def alter(tensors, chance):
    """Returns the weight that it concerns, and whether the copy may still be faithful."""
    name = chance.choice(sorted(tensors))
    module, tensor = name.rpartition(".")[0], tensors[name]
    how = chance.choice(["bit", "bit", "bit", "code", "rows", "drop", "recast", "factor"])
    data = tensor.view(torch.uint8)
    if how == "code" and "proj" in name:
        move_code(tensors, module, chance.randrange(2**15), chance.choice([2, 3]))
    elif how == "rows" and tensor.ndim == 2 and not torch.equal(data[0], data[-1]):
        data[:] = data.roll(1, 0)
    elif how == "drop":
        del tensors[name]
    elif how == "recast" and "proj" not in name:
        tensors[name] = tensor.float()
    elif how == "factor" and tensor.dtype in (torch.bfloat16, torch.float32):
        tensor.view(-1)[chance.randrange(min(tensor.numel(), 200))] *= chance.choice([-1, 0, 2, 0.5, torch.inf])
    else:
        data.view(-1)[chance.randrange(data.numel())] ^= 1 << chance.randrange(8)
        return module, "proj" in name
    return module, False


@pytest.mark.parametrize("scheme", SCHEMES)
def test_no_altered_copy_is_exact_and_none_that_is_faithful_has_strayed(original, made, tmp_path, scheme):
    honest, chance, weights = made("oneshot", scheme), random.Random(scheme), load(original)
    errors = {name: relative_error(restored, weights[name]) for name, restored in decompress(honest).items()}
    for number in range(200 if EXHAUSTIVE else 15):
        copy, altered = shutil.copytree(honest, tmp_path / str(number)), []
        edit_tensors(copy, lambda tensors, altered=altered: altered.extend(alter(tensors, chance)))
        module, may_be_faithful = altered
        verdict = verify(copy, src=original, threads=1)
        assert not verdict.ok
        if verdict.grade == "FAITHFUL":
            name = f"{module}.weight"
            assert may_be_faithful
            assert relative_error(decompress(copy)[name], weights[name]) < math.hypot(errors[name], 0.06)
        else:
            assert any(name.startswith(module) for name in verdict.differences), (module, verdict.differences)
        shutil.rmtree(copy)


def requantize_rows(original, copy, choose_scales, rounding=torch.round):
    def edit(tensors):
        weight = load(original)[f"{DOWN}.weight"].float()
        scales = choose_scales(weight.abs().amax(1, keepdim=True).clamp(min=1e-8) / 127).bfloat16()
        tensors[f"{DOWN}.weight"] = rounding(weight / scales).clamp(-128, 127).to(torch.int8)
        tensors[f"{DOWN}.weight_scale"] = scales

    return edit_tensors(copy, edit)


@pytest.mark.parametrize("rounding", [torch.round, torch.floor])
def test_an_unknown_rounding_is_faithful_which_passes_only_if_allowed(original, own, converter, tmp_path, rounding):
    copy, out = requantize_rows(original, own("W8A8"), lambda scales: scales * 1.05, rounding), tmp_path / "out.json"
    converter("--verify", copy, "--src", original).expect(1, out="FAITHFUL: ")
    converter("--verify", copy, "--src", original, "--allow-faithful", "--json", out).expect(0, out="FAITHFUL: ")
    written = json.loads(out.read_text())
    assert (written["grade"], written["ok"], written["exit_status"], written["arithmetics"]) == (
        "FAITHFUL",
        True,
        0,
        [],
    )
    assert list(written["errors"]) == [f"{DOWN}.weight"]


@pytest.mark.parametrize("factor", [0.7, 3, 1e30, -1, torch.nan, torch.inf, 0])
def test_codes_that_fit_an_insane_scale_are_not(original, own, factor):
    copy = requantize_rows(original, own("W8A8"), lambda scales: scales * factor)
    verdict = verify(copy, src=original, allow_faithful=True)
    assert_different(verdict, f"{DOWN}.weight", "unfit scales")
    json.dumps(verdict.errors, allow_nan=False)


@pytest.mark.parametrize("value", [1e38, -1, torch.nan])
def test_an_insane_scale_on_a_row_of_zeros_is_different(original, own, value):
    copy = edit_tensors(own("W8A8"), lambda tensors: tensors[f"{DOWN}.weight_scale"][-1].fill_(value))
    assert_different(verify(copy, src=original, allow_faithful=True), f"{DOWN}.weight", "unfit scales: 1")


def test_a_weight_that_its_scales_make_larger_is_different(original, own):
    copy = edit_tensors(own("NVFP4A16"), lambda tensors: tensors[f"{DOWN}.weight_global_scale"].div_(1.1))
    assert_different(verify(copy, src=original, allow_faithful=True), f"{DOWN}.weight", "% too large")


def test_a_nan_code_is_no_neighbour_of_zero(original, own):
    copy = edit_tensors(own("FP8_DYNAMIC"), lambda tensors: tensors[f"{DOWN}.weight"].view(torch.uint8)[-1].fill_(0x7F))
    assert_different(verify(copy, src=original, allow_faithful=True), f"{DOWN}.weight", "scale: 256")


@pytest.mark.parametrize("sample", [None, 100])
def test_a_global_scale_that_fused_layers_do_not_share_is_different(original, own, sample):
    def halve(tensors):  # the weight that it decodes to stays the same
        tensors[f"{K}.weight_global_scale"] /= 2
        tensors[f"{K}.weight_scale"] = (tensors[f"{K}.weight_scale"].float() / 2).to(FP8)

    verdict = verify(edit_tensors(own("NVFP4A16"), halve), src=original, allow_faithful=True, sample=sample)
    assert_different(verdict, f"{K}.weight", "global scale is not that of the layers")


def test_where_llmcompressor_itself_does_not_share_one_the_verdict_warns(tmp_path, converter):
    source = tiny_llama(tmp_path / "source")
    names = {Q: f"{LAYER}.linear_attn.in_proj_qkv", K: f"{LAYER}.linear_attn.in_proj_z"}

    def rename(tensors):
        tensors.update({f"{new}.weight": tensors.pop(f"{old}.weight") for old, new in names.items()})
        del tensors[f"{LAYER}.self_attn.v_proj.weight"]

    copy = model_free(edit_tensors(source, rename), tmp_path / "copy", "NVFP4A16")
    converter("--verify", copy, "--src", source).expect(0, out="but see the warnings", err="makes some of them too")
    verdict = verify(ours(source, tmp_path / "ours", "NVFP4A16"), src=source)
    assert (verdict.grade, "too small" in str(verdict.warnings)) == ("EXACT", False)


@pytest.mark.parametrize(
    ("edit", "name", "words"),
    [
        (lambda t: t.pop("model.norm.weight"), "model.norm.weight", "dropped"),
        (lambda t: t.update({f"{DOWN}.bias": torch.ones(256)}), f"{DOWN}.bias", "added"),
        (lambda t: t.update({"lm_head.weight": t["model.embed_tokens.weight"] * 2}), "lm_head.weight", "other values"),
        (lambda t: t.update({"model.norm.weight": t["model.norm.weight"].float()}), "model.norm.weight", "recast"),
        (lambda t: t["model.embed_tokens.weight"][7].mul_(2), "model.embed_tokens.weight", "relative error 5."),
        (lambda t: t.update({f"{DOWN}.weight_zero_point": torch.ones(256, 1)}), f"{DOWN}.weight_zero_point", "added"),
        (lambda t: t.update({f"{DOWN}.input_scale": torch.ones(1)}), f"{DOWN}.input_scale", "added"),
        (lambda t: t.update({f"{DOWN}.weight_g_idx": torch.ones(256)}), f"{DOWN}.weight", "weight_g_idx"),
        (
            lambda t: t.update({f"{DOWN}.weight_scale_inv": t[f"{DOWN}.weight_scale"] * 1}),
            f"{DOWN}.weight_scale",
            "add",
        ),
        (lambda t: t.update({f"{DOWN}.weight_scale": t[f"{DOWN}.weight_scale"].view(-1)}), "config.json", "format"),
    ],
)
def test_tensors_that_were_dropped_added_or_recast_count(original, own, edit, name, words):
    assert_different(verify(edit_tensors(own("W8A8"), edit), src=original, allow_faithful=True), name, words)


def test_a_plain_weight_beside_its_packed_codes_counts(original, own):
    copy = edit_tensors(own(), lambda tensors: tensors.update({f"{DOWN}.weight": load(original)[f"{DOWN}.weight"]}))
    assert_different(verify(copy, src=original), f"{DOWN}.weight", "added")


def change_args(part, **changes):
    return lambda _, group: group[part].update(changes)


@pytest.mark.parametrize(
    ("scheme", "edit", "words"),
    [
        ("W4A16", lambda q, g: q["ignore"].append(DOWN), "covers quantized ones"),
        ("W4A16", lambda q, g: q["ignore"].append("re:.*qkv_proj"), "covers quantized ones"),
        ("W4A16", lambda q, g: q["ignore"].append("Linear"), "names the class"),
        ("W4A16", lambda q, g: q["ignore"].remove("lm_head"), "take unquantized modules as quantized: lm_head"),
        ("W4A16", lambda q, g: g.update(targets=["re:.*attn.*"]), "none of its groups"),
        ("W4A16", lambda q, g: g["targets"].append("Embedding"), "targets Embedding"),
        ("W4A16", lambda q, g: q["config_groups"].update(more={"targets": ["Linear"]}), "has no weights"),
        ("W4A16", lambda q, g: q.update(quantization_status="frozen"), "quantization_status"),
        ("W4A16", lambda q, g: q.update(format="dense"), "its format"),
        ("W4A16", lambda q, g: q.update(sparsity_config={"format": "sparse-24-bitmask"}), "sparsity_config"),
        ("W4A16", lambda q, g: q.update(transform_config={"config_groups": {"R1": {}}}), "rotates"),
        ("W4A16", lambda q, g: q.update(kv_cache_scheme={"type": "int", "num_bits": 2}), "kv_cache_scheme"),
        ("W4A16", lambda q, g: g.update(input_activations=g["weights"] | {"dynamic": True}), "input_activations"),
        ("W4A16", lambda q, g: g.update(output_activations=g["weights"]), "output_activations"),
        ("W4A16", change_args("weights", dynamic=True), "dynamic is true"),
        ("W8A8", change_args("input_activations", num_bits=4), "input_activations"),
        ("W8A8", change_args("input_activations", dynamic=False, strategy="tensor"), "need one input_scale"),
        ("W8A8", lambda q, g: g.update(input_activations=None), "input_activations"),
        ("FP8_BLOCK", change_args("input_activations", group_size=64), "input_activations"),
        ("NVFP4A16", change_args("weights", strategy="group"), "its type, bits or blocks"),
        ("MXFP8", change_args("weights", scale_dtype=None), "scale_dtype"),
        ("fp8-block", lambda q, g: q["modules_to_not_convert"].append("down_proj"), "covers quantized ones"),
        ("fp8-block", lambda q, g: q.update(ignored_layers=[DOWN]), "covers quantized ones"),
        ("fp8-block", lambda q, g: q.update(fmt="e5m2"), "fmt"),
        ("fp8-block", lambda q, g: q.update(activation_scheme="static"), "activation_scheme"),
    ],
)
def test_a_quantization_config_must_describe_the_tensors(original, own, scheme, edit, words):
    copy = own(scheme, "ours" if scheme.islower() else "oneshot")
    edit_quantization(copy, edit)
    assert_different(verify(copy, src=original, allow_faithful=True), "config.json", words)


@pytest.mark.parametrize(
    ("scheme", "edit"),
    [
        ("W4A16", change_args("weights", group_size=64)),
        ("W4A16", change_args("weights", num_bits=8)),
        ("W4A16", change_args("weights", symmetric=False)),
        ("W8A8", change_args("weights", type="float")),
        ("FP8_BLOCK", change_args("weights", block_structure=[128, 192])),  # as many blocks, but other ones
        ("fp8-block", lambda q, g: q.update(weight_block_size=[64, 64])),
        ("fp8-block", lambda q, g: q.update(scale_fmt="ue8m0")),
    ],
)
def test_tensors_are_read_as_the_quantization_config_says(original, own, scheme, edit):
    copy = own(scheme, "ours" if scheme.islower() else "oneshot")
    edit_quantization(copy, edit)
    assert_different(verify(copy, src=original, allow_faithful=True), f"{DOWN}.weight")


def test_two_quantization_configs_must_agree(original, own):
    copy = own()
    edit_json(copy / "config.json", compression_config=quantization_config(copy) | {"ignore": []})
    assert_different(verify(copy, src=original), "config.json", "disagree")


def test_a_copy_with_nothing_quantized_is_never_ok(original, made, tmp_path):
    copy = shutil.copytree(original, tmp_path / "copy")
    assert_different(verify(copy, src=original, allow_faithful=True), "config.json", "no quantization_config")
    quantization = quantization_config(made("oneshot", "W4A16")) | {"ignore": ["re:.*"]}
    edit_json(copy / "config.json", quantization_config=quantization)
    assert_different(verify(copy, src=original, allow_faithful=True), "config.json", "no weight is quantized")


def test_exact_codes_that_no_loader_would_decode_are_different(original, tmp_path):
    copy = model_free(original, tmp_path / "embedding", "W8A8", ignore=["lm_head"])
    assert_different(verify(copy, src=original), "config.json", "would misread model.embed_tokens")
    source = tiny_llama(tmp_path / "untied", tie_word_embeddings=False)
    copy = model_free(source, tmp_path / "head", "W8A8", ignore=["model.embed_tokens"])
    assert_different(verify(copy, src=source), "config.json", "in vLLM, none of its groups targets lm_head")
    edit_quantization(copy, lambda _, group: group["targets"].append("lm_head"))
    verdict = verify(copy, src=source)
    assert (verdict.grade, "had modules such as lm_head" in str(verdict.warnings)) == ("EXACT", True)
    for folder in (source, copy):
        edit_json(folder / "config.json", tie_word_embeddings=True)
    assert_different(verify(copy, src=source), "config.json", "tie_word_embeddings")


@pytest.mark.parametrize("own_file", [False, True])
def test_modelopts_layout_is_faithful(original, own, own_file):
    def rename(tensors):
        for module in [name.removesuffix(".weight_packed") for name in tensors if name.endswith("_packed")]:
            tensors[f"{module}.weight"] = tensors.pop(f"{module}.weight_packed")
            tensors[f"{module}.weight_scale_2"] = 1 / tensors.pop(f"{module}.weight_global_scale")[0]
            tensors[f"{module}.input_scale"] = torch.tensor(0.1)

    def declare(*kept):
        settings = {"quant_algo": "NVFP4", "group_size": 16, "exclude_modules": kept, "kv_cache_quant_algo": None}
        (copy / "hf_quant_config.json").write_text(
            json.dumps({"producer": {"name": "modelopt"}, "quantization": settings})
        )
        inside = {"quant_method": "modelopt", "quant_algo": "NVFP4", "ignore": ["lm_head"]}
        edit_json(copy / "config.json", quantization_config=None if own_file else inside)
        return verify(copy, src=original, allow_faithful=True)

    copy = edit_tensors(own("NVFP4A16"), rename)
    verdict = declare("lm_head")
    assert (verdict.grade, verdict.ok, len(verdict.unchecked)) == ("FAITHFUL", True, 7)
    assert_different(declare("lm_head", "*.mlp*"), "hf_quant_config.json", "covers quantized ones")


def test_modelopts_groups_can_say_that_activations_stay():
    groups = {"group_0": {"weights": {"num_bits": 4}}}
    config = {"quant_method": "modelopt", "quant_algo": "NVFP4", "config_groups": groups}
    assert QuantizationConfig(config).list_groups()[0][1].activations is None
    groups["group_0"]["input_activations"] = {"num_bits": 4}
    assert QuantizationConfig(config).list_groups()[0][1].activations.bits == 4


@pytest.mark.parametrize(
    ("edit", "words"),
    [
        (change_args("weights", num_bits=3), "weights.num_bits is 3"),
        (lambda q, g: q.update(quant_method="bitsandbytes"), "its quant_method is bitsandbytes"),
        (lambda q, g: q.update(ignore="lm_head"), "must be a list"),
        (lambda q, g: q.update(ignore=["re:("]), "not a regular expression"),
    ],
)
def test_what_cannot_be_read_gets_no_verdict(original, own, converter, edit, words):
    copy = own()
    edit_quantization(copy, edit)
    converter("--verify", copy, "--src", original).expect(2, err=words)


@pytest.mark.parametrize("scheme", ["FP8_BLOCK", "W4A16"])
def test_an_original_may_be_quantized_but_not_as_the_copy_is(made, tmp_path, monkeypatch, scheme):
    monkeypatch.setattr("clef_fp8.prove.audit.tensors.values.STRIP_VALUES", 24 * 256)
    source = made("oneshot", scheme)
    copy = ours(source, tmp_path / "copy", "int8")
    assert verify(copy, src=source).arithmetics == ["convert-weights"]
    edit_tensors(copy, lambda tensors: move_code(tensors, DOWN, 50_000, 2))
    verdict, name = verify(copy, src=source), f"{DOWN}.weight"
    assert list(verdict.differences) == [name]
    restored = load(copy)[name] * load(copy)[f"{name}_scale"]
    assert verdict.errors[name] == pytest.approx(relative_error(restored, decompress(source)[name]), 1e-4)
    with pytest.raises(ConversionError, match="is quantized itself"):
        verify(source, src=source)


@pytest.mark.parametrize(
    ("maker", "scheme"),
    [
        ("oneshot", "NVFP4A16"),
        ("oneshot", "FP8_BLOCK"),
        ("static", "FP8"),
        ("ours", "fp8-tensor"),
        ("oneshot", "W4A16"),
    ],
)
@pytest.mark.parametrize("sample", [None, 10**6])
def test_the_size_of_a_strip_changes_nothing(original, own, monkeypatch, maker, scheme, sample):
    monkeypatch.setattr("clef_fp8.prove.audit.tensors.values.STRIP_VALUES", 24 * 256)
    copy = own(scheme, maker)
    assert verify(copy, src=original, sample=sample).grade == "EXACT"
    edit_tensors(copy, lambda tensors: move_code(tensors, Q, 256 * 256 - 1, 2))
    verdict = verify(copy, src=original, sample=sample)
    assert list(verdict.differences) == [f"{Q}.weight"]
    assert verdict.differences[f"{Q}.weight"].endswith("no neighbour of original ÷ scale: 1")
