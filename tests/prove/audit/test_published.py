"""Copies in layouts that we do not write: zero points, several groups, stacks of experts, ModelOpt's blocks."""

import contextlib
import copy as copying
import itertools
import shutil
import subprocess

import formulas
import pytest
import torch
import transformers
from checkpoints import bell, edit_json, load, quantization_config, relative_error, save
from compressed_tensors.quantization import QuantizationConfig, preset_name_to_scheme
from compressed_tensors.utils import match_targets
from families.sweep import VLLM_PYTHON, needs_vllm
from hypothesis import given, strategies
from presets import decompress
from prove.audit.copies import (
    DOWN,
    LAYER,
    Q,
    assert_different,
    edit_quantization,
    edit_tensors,
    move_code,
    ours,
    stack_up,
    tiny_llama,
    with_data,
    with_tokenizer,
)

from clef_fp8 import ConversionError, verify
from clef_fp8.checkpoint.patterns import match_each
from clef_fp8.formats.targeting import choose_in_transformers

EXPERTS = f"{LAYER}.mlp.experts"
LOADS_ALIKE = """
import sys, torch, transformers as t
def answer(folder, **options):
    return t.AutoModelForCausalLM.from_pretrained(folder, **options)(torch.arange(8)[None]).logits
told = dict(quantization_config=t.CompressedTensorsConfig(dequantize=True))
print(*[torch.equal(answer(folder), answer(folder, **told)) for folder in sys.argv[1:]])
"""


def oneshot(original, destination, *groups):
    """Each group is a preset, its targets, and changes to its weights."""
    import llmcompressor
    from llmcompressor.modifiers.quantization import QuantizationModifier

    schemes = {}
    for number, (preset, targets, changes) in enumerate(groups):
        scheme = schemes[f"group_{number}"] = preset_name_to_scheme(preset, targets)
        scheme.weights = scheme.weights.model_copy(update=changes)
    model = transformers.AutoModelForCausalLM.from_pretrained(original, dtype="auto")
    llmcompressor.oneshot(model=model, recipe=QuantizationModifier(config_groups=schemes, ignore=["lm_head"]))
    model.save_pretrained(destination, save_compressed=True)
    return with_tokenizer(original, destination)


@pytest.mark.parametrize("bits", [4, 8])
def test_asymmetric_integers_are_exact_and_each_part_is_checked(original, tmp_path, monkeypatch, bits):
    monkeypatch.setattr("clef_fp8.prove.audit.tensors.values.STRIP_VALUES", 21 * 256)
    honest, name = oneshot(original, tmp_path / "honest", ("W4A16_ASYM", ["Linear"], {"num_bits": bits})), f"{Q}.weight"
    verdict = verify(honest, src=original)
    assert verdict.grade == "EXACT", verdict.differences
    recast, shape = shutil.copytree(honest, tmp_path / "recast"), f"{name}_shape"
    edit_tensors(recast, lambda tensors: tensors.update({shape: tensors[shape].int()}))
    assert verify(recast, src=original).grade == "FAITHFUL"

    def waste_the_levels(tensors):  # every value is then within a step of the original
        tensors[f"{name}_scale"].fill_(1)
        tensors[f"{name}_packed"].zero_()
        tensors[f"{name}_zero_point"].zero_()

    edits = {
        "no neighbour of original ÷ scale: 1": lambda tensors: move_code(tensors, Q, 54321, 3),
        "no neighbour of original ÷ scale: 128": lambda tensors: tensors[f"{name}_zero_point"][-1, 1].bitwise_xor_(4),
        "unfit scales: 512": waste_the_levels,
    }
    for number, (words, edit) in enumerate(edits.items()):
        copy = edit_tensors(shutil.copytree(honest, tmp_path / str(number)), edit)
        verdict = verify(copy, src=original, allow_faithful=True)
        assert_different(verdict, name, words)
        assert verdict.errors[name] == pytest.approx(relative_error(decompress(copy)[name], load(original)[name]), 1e-4)
    widened = edit_tensors(honest, lambda tensors: tensors.update({f"{name}_scale": tensors[f"{name}_scale"].float()}))
    assert verify(widened, src=original).grade == "FAITHFUL"


def test_the_padding_of_packed_zero_points_counts(tmp_path):
    original, name = tiny_llama(tmp_path / "original", intermediate_size=132), f"{LAYER}.mlp.up_proj.weight_zero_point"
    copy = oneshot(original, tmp_path / "copy", ("W4A16_ASYM", ["re:.*(gate|up)_proj$"], {}))
    assert verify(copy, src=original).grade == "EXACT"
    edit_tensors(copy, lambda tensors: tensors[name][-1, 0].bitwise_xor_(1 << 16))
    assert verify(copy, src=original).grade == "FAITHFUL"


def test_a_value_near_the_end_of_the_range_may_not_be_moved_there(original, tmp_path):
    def push(tensors):
        codes = tensors[f"{Q}.weight_packed"].view(torch.uint8)
        codes[codes == 252] = 255

    copy = edit_tensors(oneshot(original, tmp_path / "copy", ("W4A16_ASYM", ["Linear"], {"num_bits": 8})), push)
    assert_different(verify(copy, src=original, allow_faithful=True), f"{Q}.weight", "no neighbour")


@pytest.fixture(scope="module")
def mixed(original):
    """The two groups overlap, and their tensors have headers of the same shapes."""
    groups = ("W8A16", ["re:.*down_proj"], {"group_size": 64}), ("W4A16", ["re:.*proj"], {})
    return oneshot(original, original.with_name("mixed"), *groups)


@needs_vllm
def test_a_mix_is_warned_of_as_the_newest_transformers_misreads_it(original, own, tmp_path):
    groups = ("W4A16", ["re:.*mlp.*proj"], {}), ("W8A16", ["re:.*attn.*proj"], {})
    copies = oneshot(original, tmp_path / "mix", *groups), own("W4A16")
    said = subprocess.check_output([VLLM_PYTHON, "-c", LOADS_ALIKE, *copies], text=True)
    assert said.split()[-2:] == ["False", "True"]
    assert ["of a mix" in str(verify(copy, src=original).warnings) for copy in copies] == [True, False]


def with_groups(mixed, folder, *groups):
    """Each is a number of bits, and the targets of the copy's group of that many."""
    config = quantization_config(mixed)
    by_bits = {group["weights"]["num_bits"]: group for group in config["config_groups"].values()}
    config["config_groups"] = {str(n): by_bits[bits] | {"targets": targets} for n, (bits, targets) in enumerate(groups)}
    edit_json(shutil.copytree(mixed, folder) / "config.json", quantization_config=config)
    return folder


@pytest.mark.parametrize(
    ("groups", "words"),
    [
        ([(8, ["re:.*down_proj"]), (4, ["re:.*proj"])], None),
        ([(4, ["Linear"]), (8, [DOWN])], None),
        ([(4, [DOWN, "Linear"]), (8, [DOWN])], None),
        ([(4, ["re:.*proj"]), (8, ["re:.*down_proj"])], f"choose different groups for {DOWN}"),
        ([(8, [DOWN, "re:.*qkv_proj"]), (4, ["re:.*proj"])], f"choose different groups for {LAYER}.self_attn.k_proj"),
    ],
)
def test_groups_may_overlap_where_the_engines_agree(original, mixed, tmp_path, groups, words):
    verdict = verify(with_groups(mixed, tmp_path / "copy", *groups), src=original)
    if words:
        assert_different(verdict, "config.json", words)
    else:
        assert verdict.grade == "EXACT", verdict.differences


def test_the_group_that_the_targets_give_is_the_one_that_is_checked(original, mixed, tmp_path):
    copy = with_groups(mixed, tmp_path / "copy", (4, [DOWN]), (8, ["Linear"]))
    assert_different(verify(copy, src=original), f"{DOWN}.weight", "holds [256, 512]")


def test_the_members_of_a_fused_layer_need_one_scheme(original, tmp_path):
    copy = oneshot(
        original, tmp_path / "copy", ("W8A16", [Q], {}), ("W4A16", [r"re:.*\.([kvo]|gate|up|down)_proj"], {})
    )
    assert_different(verify(copy, src=original), "config.json", f"not quantized alike: {LAYER}.self_attn.q_proj/k")


def test_a_group_may_quantize_attention_alone(original, own):
    copy, scale = own("FP8", "static"), f"{LAYER}.self_attn.q_scale"

    def add_group(config, _):
        config["config_groups"]["more"] = {
            "targets": ["LlamaAttention"],
            "input_activations": config["kv_cache_scheme"],
        }

    edit_quantization(copy, add_group)
    assert_different(verify(copy, src=original), "config.json", "needs one q_scale")
    verdict = verify(edit_tensors(copy, lambda tensors: tensors.update({scale: torch.ones(1)})), src=original)
    assert (verdict.grade, scale in verdict.unchecked) == ("EXACT", True), verdict.differences
    assert ("KV cache" in str(verdict.activations), "pass over the group" in str(verdict.warnings)) == (True, False)
    edit_quantization(copy, lambda config, _: config.update(kv_cache_scheme=None))
    verdict = verify(copy, src=original)
    assert ("KV cache" in str(verdict.activations), "pass over the group" in str(verdict.warnings)) == (False, True)


def test_oneshots_own_group_for_attention_is_exact(original, tmp_path):
    from llmcompressor.modifiers.quantization import QuantizationModifier

    cache = {"num_bits": 8, "type": "float", "strategy": "tensor", "dynamic": False}
    groups = {
        "attention": {"targets": ["LlamaAttention"], "input_activations": cache},
        "linears": preset_name_to_scheme("FP8_DYNAMIC", ["Linear"]),
    }
    modifier = QuantizationModifier(config_groups=groups, ignore=["lm_head"], kv_cache_scheme=cache)
    copy = with_data(original, tmp_path / "copy", modifier)
    assert quantization_config(copy)["config_groups"]["group_0"]["format"] == "dense"
    verdict = verify(copy, src=original)
    assert verdict.grade == "EXACT", verdict.differences
    assert verdict.unchecked == [f"{LAYER}.self_attn.{part}_scale" for part in "kqv"]
    zero_point = f"{LAYER}.self_attn.k_zero_point"
    edit_tensors(copy, lambda tensors: tensors[zero_point].fill_(1))
    assert_different(verify(copy, src=original), zero_point, "not zero")
    edit_quantization(copy, lambda config, _: config["config_groups"]["group_1"].update(format="dense"))
    assert_different(verify(copy, src=original), "config.json", 'format is "dense"')


@pytest.mark.parametrize(("target", "reaches_tower"), [("LlamaAttention", False), ("Llama4VisionAttention", True)])
def test_a_group_that_may_reach_a_towers_attention_needs_its_scales(original, own, tmp_path, target, reaches_tower):
    source, copy = shutil.copytree(original, tmp_path / "source"), own("FP8", "static")
    tower = "vision_model.layers.0.self_attn"
    for folder in (source, copy):
        edit_tensors(folder, lambda tensors: tensors.update({f"{tower}.qkv_proj.weight": torch.ones(8, 8).bfloat16()}))
    edit_tensors(copy, lambda tensors: tensors.update({f"{LAYER}.self_attn.q_scale": torch.ones(1)}))

    def add_group(config, _):
        config["ignore"].append(f"{tower}.qkv_proj")
        config["config_groups"]["more"] = {"targets": [target], "input_activations": config["kv_cache_scheme"]}

    edit_quantization(copy, add_group)
    verdict = verify(copy, src=source)
    assert (verdict.ok, f"v_scale in {tower}" in str(verdict.differences)) == (not reaches_tower, reaches_tower)
    scales = {f"{tower}.{part}_scale": torch.ones(1) for part in "qkv"}
    assert verify(edit_tensors(copy, lambda tensors: tensors.update(scales)), src=source).ok == reaches_tower


def pieces(*choices):
    return strategies.lists(strategies.sampled_from(choices), min_size=1, max_size=5).map("".join)


NAMES = pieces("1", "12", "2", ".", "a", "_")
EXPRESSIONS = strategies.tuples(
    strategies.sampled_from(["re:", "re:.*", "re:^", "re:^.*"]),
    pieces("1", "12", "2", ".", r"\.", "a"),
    strategies.sampled_from(["", "$", ".*", ".*$"]),
).map("".join)


@given(strategies.lists(NAMES | EXPRESSIONS, max_size=12), strategies.sets(NAMES, max_size=12))
def test_targets_match_and_rank_as_in_compressed_tensors(targets, names):
    found = match_each(targets, names)
    for name in names:
        expected = match_targets(name, torch.nn.Linear(1, 1), [*targets, "Linear"])
        assert {*found.get(name, ()), "Linear"} == set(expected)
        assert choose_in_transformers(found.get(name, ())) == expected[0]


ODD_VALUES = [None, {}, [], "", "other", True, False, 0, -2, 1.5, 64, [64, 64], {"a": 1}, "local", "group", "token"]
ODD_VALUES += ["block", "channel", "weight", "mixed-precision"]


def is_refused(config):
    try:
        QuantizationConfig.model_validate(config)
    except (ValueError, TypeError, NotImplementedError):
        return True
    return False


def list_changed(config):
    """Each config that has one odd value, in its second group or at the top."""
    paths = [(key,) for key in ("format", "ignore", "kv_cache_scheme", "global_compression_ratio")]
    group = config["config_groups"]["second"]
    paths += [("config_groups", "second", key) for key in (*group, "more") if key != "targets"]
    for side in ("weights", "input_activations"):
        paths += [("config_groups", "second", side, key) for key in (*group[side], "more")]
    for (*parents, key), value in itertools.product(paths, ODD_VALUES):
        place = changed = copying.deepcopy(config)
        for parent in parents:
            place = place[parent]
        place[key] = value
        yield (*parents, key, value), changed


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("scheme", ["FP8_BLOCK", "W8A8"])
def test_a_config_that_compressed_tensors_refuses_is_not_exact(original, own, scheme):
    copy = own(scheme, "ours")
    edit_quantization(copy, lambda q, g: q["config_groups"].update(second=g | {"targets": ["re:.*down_proj"]}))
    config = quantization_config(copy)
    assert verify(copy, src=original).grade == "EXACT"
    refused = [(change, changed) for change, changed in list_changed(config) if is_refused(changed)]
    assert len(refused) > 300
    for change, changed in refused:
        edit_json(copy / "config.json", quantization_config=changed)
        with contextlib.suppress(ConversionError):  # no verdict
            assert "config.json" in verify(copy, src=original, sample=1).differences, change


@pytest.mark.parametrize("model_type", ["qwen3_5_moe", "qwen3_vl_moe"])
def test_stacks_of_fp8_experts_as_the_copy_and_as_the_original(tmp_path, model_type):
    """The second kind is transposed."""
    stacks = {f"{EXPERTS}.gate_up_proj": bell(3, 256, 384), f"{EXPERTS}.down_proj": bell(3, 384, 128, seed=1)}
    stacks = {name: stack.mT.contiguous() if "vl" in model_type else stack for name, stack in stacks.items()}
    config, down = {"model_type": model_type}, f"{EXPERTS}.down_proj"
    original = save(tmp_path / "original", stacks, config)
    blocks = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
    copy = save(tmp_path / "copy", stack_up(stacks, formulas.fp8_block), config | {"quantization_config": blocks})
    verdict = verify(copy, src=original)
    assert (verdict.grade, verdict.tensors["exact"]) == ("EXACT", 6), verdict.differences
    assert "scales of stacked experts" in verdict.warnings[0]
    int8 = ours(copy, tmp_path / "int8", "int8")
    verdict = verify(int8, src=copy)
    assert (verdict.grade, verdict.tensors["exact"]) == ("EXACT", 9), verdict.differences

    edit_tensors(copy, lambda tensors: tensors[f"{down}_scale_inv"][2, 0, 0].mul_(2))
    assert list(verify(copy, src=original, allow_faithful=True).differences) == [f"{down}.2"]
    assert list(verify(int8, src=copy, allow_faithful=True).differences) == [f"{EXPERTS}.2.down_proj.weight"]
    edit_tensors(copy, lambda tensors: tensors.pop(f"{down}_scale_inv"))
    assert list(verify(copy, src=original).differences) == [down]


def test_modelopts_blocks_are_faithful_if_their_scales_have_its_shape(original, tmp_path):
    def rename(tensors, shape):
        for name in [name for name in tensors if "_scale" in name]:
            scales = tensors.pop(name).squeeze()
            tensors[name.removesuffix("_inv")] = scales.reshape(shape)

    copy = edit_tensors(ours(original, tmp_path / "copy", "fp8-block"), lambda t: rename(t, (-1, 1, 2, 1)))
    settings = {"quant_method": "modelopt", "quant_algo": "FP8_PB_WO", "group_size": 128, "ignore": ["lm_head"]}
    edit_json(copy / "config.json", quantization_config=settings)
    assert verify(copy, src=original).grade == "FAITHFUL"
    edit_tensors(copy, lambda tensors: rename(tensors, (-1, 2)))
    assert_different(verify(copy, src=original), "config.json", "vLLM expects scales of another shape")


def test_gpt_osss_stacks_are_not_read_quantized(tmp_path):
    stacks = {f"{EXPERTS}.gate_up_proj": bell(2, 128, 256), f"{EXPERTS}.down_proj": bell(2, 128, 128, seed=1)}
    config = {"model_type": "gpt_oss"}
    blocks = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
    copy = save(tmp_path / "copy", stack_up(stacks, formulas.fp8_block), config | {"quantization_config": blocks})
    assert_different(
        verify(copy, src=save(tmp_path / "a", stacks, config)), f"{EXPERTS}.down_proj", "not known to read"
    )
