"""What is chosen when the user names nothing, and the advice given when much stays plain. Advice is followed here."""

import re
import shlex

import pytest
import torch
from checkpoints import bell, convert, llama_tensors, load, manifest_of, quantization_config, read, same_bits, save
from formulas import FP8

import clef_fp8

LAYER = "model.layers.0"


def nemotron_tensors():
    """Its experts are 1,856 = 14.5 × 128 wide."""
    tensors = {"backbone.layers.0.mixer.out_proj.weight": bell(256, 512)}
    for expert in range(8):
        name = f"backbone.layers.1.mixer.experts.{expert}"
        tensors |= {f"{name}.up_proj.weight": bell(192, 256), f"{name}.down_proj.weight": bell(256, 192)}
    return tensors


def count_fp8(copy):
    return sum(tensor.dtype == FP8 for tensor in load(copy).values())


@pytest.mark.parametrize(
    ("width", "flags", "scheme", "side", "said"),
    [
        (128, [], "fp8-block", 128, None),
        (192, [], "fp8-channel", 128, "Chose --scheme fp8-channel, as 100% of the Linears' bytes do not fit 128×128"),
        (192, ["--format", "compressed-tensors"], "fp8-block", 64, "Chose --block-size 64 64"),
        (96, ["--scale-fmt", "ue8m0"], "fp8-block", 32, "Chose --block-size 32 32"),
        (192, ["--block-size", 32, 64], "fp8-block", 32, None),
    ],
)
def test_what_is_left_open_is_chosen_to_convert_the_model(converter, tmp_path, width, flags, scheme, side, said):
    source, copy = save(tmp_path / "source", llama_tensors(width)), tmp_path / "copy"
    result = converter("--src", source, "--dst", copy, *flags).expect(0, out=said or "")
    assert said or "Chose" not in result.out, result.out
    options = manifest_of(copy)["options"]
    assert (options["scheme"], options["block_size"][0], count_fp8(copy)) == (scheme, side, 7)
    # The repeat has nothing left to choose, and must give the same notice too.
    converter("--verify", copy, "--src", source).expect(0)


def test_a_small_misfit_leaves_the_default_at_blocks(tmp_path):
    tensors = llama_tensors(256, layers=2) | {f"{LAYER}.extra.o_proj.weight": bell(128, 96)}
    plan = clef_fp8.plan(save(tmp_path / "source", tensors))
    assert (plan.options["scheme"], plan.advice) == ("fp8-block", [])


@pytest.mark.parametrize("scheme", ["fp8-block", "FP8_BLOCK"])
def test_a_named_scheme_is_obeyed_with_flags_that_would_convert_the_rest(converter, tmp_path, scheme):
    source = save(tmp_path / "source", nemotron_tensors(), {"model_type": "nemotron_h"})
    said = converter("--src", source, "--dst", tmp_path / "copy", "--scheme", scheme).expect(0).out
    assert count_fp8(tmp_path / "copy") == 1
    [warning] = [line for line in said.splitlines() if "86% of the Linears' bytes stay unquantized" in line]
    by_row, blocks = re.findall(r"--scheme [\w-]+|--block-size \d+ \d+", warning)
    assert count_fp8(convert(source, tmp_path / "rows", *by_row.split())) == 17
    assert count_fp8(convert(source, tmp_path / "blocks", "--scheme", scheme, *blocks.split())) == 17


def test_unknown_linears_are_converted_by_the_include_that_the_warning_gives(converter, tmp_path):
    new = {f"{LAYER}.{name}.weight": bell(128, 128) for name in ("mixer.widen", "narrow")}
    source = save(tmp_path / "source", llama_tensors() | new | {"model.widen.weight": bell(128, 128)})
    said = converter("--src", source, "--dry-run").expect(0, out="22% of the layers' bytes stay unquantized").out
    copy = tmp_path / "copy"
    flags = shlex.split(re.search("--include '.*'", said)[0])
    converter("--src", source, "--dst", copy, *flags).expect(0, out="on the word of --include")
    assert count_fp8(copy) == 9
    assert quantization_config(copy)["modules_to_not_convert"] == ["model.widen", "lm_head"]
    converter("--reproduce", copy / "MANIFEST.json", "--src", source).expect(0)
    assert len(clef_fp8.plan(source, include=[f"{LAYER}.narrow"]).converted.names) == 8


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["nothing"], "--include 'nothing' matches no module"),
        (["re:("], "--include 're:(' is not a regular expression"),
        (["lm_head"], "is skipped all the same, such as lm_head.weight (output head)"),
        (["re:.*c_attn"], "(not a Linear)"),
        (["re:.*c_attn", "--scheme", "bf16"], "--include goes only with quantizing an unquantized source"),
        (["re:.*c_attn", "--scheme", "FP8_BLOCK"], "takes no other scheme"),
    ],
)
def test_an_include_that_would_do_nothing_is_refused(converter, tmp_path, flags, words):
    source = save(tmp_path / "source", llama_tensors() | {"h.0.c_attn.weight": bell(128, 128)}, {"model_type": "gpt2"})
    converter("--src", source, "--dry-run", "--include", *flags).expect(2, words)


@pytest.mark.parametrize(
    ("shapes", "sizes"),
    [
        ({"mlp.up_proj": (384, 128), "mlp.down_proj": (128, 384)}, "1"),
        ({"mlp.up_proj": (512, 128), "mlp.down_proj": (128, 512), "self_attn.q_a_proj": (128, 128)}, "1, 2, 4"),
        ({"self_attn.k_proj": (256, 128), "self_attn.o_proj": (128, 1024)}, "1, 2, 4, 8"),
        (
            {"mlp.experts.0.up_proj": (256, 128), "self_attn.q_proj": (512, 128)},
            "1, 2 (1, 2, 4 with expert parallelism)",
        ),
    ],
)
def test_the_summary_and_the_notice_give_the_tensor_parallel_sizes(converter, tmp_path, shapes, sizes):
    tensors = {f"{LAYER}.{name}.weight": bell(*shape) for name, shape in shapes.items()}
    source = save(tmp_path / "source", tensors, {"num_attention_heads": 8, "num_key_value_heads": 2})
    converter("--src", source, "--dst", tmp_path / "copy").expect(0, out=f"up to 16: {sizes}.\n")
    assert f"up to 16: {sizes}.\n" in (tmp_path / "copy" / "QUANTIZATION.md").read_text()
    assert "Tensor-parallel" not in converter("--src", source, "--scheme", "int8", "--dry-run").out


def test_deepseek_v4_gets_its_releases_selection(tmp_path):
    coded = [f"attn.{name}" for name in ("wq_a", "wq_b", "wkv", "wo_a", "wo_b", "indexer.wq_b")] + ["ffn.experts.0.w1"]
    plain = ["attn.compressor.wkv", "attn.compressor.wgate", "attn.indexer.weights_proj", "ffn.gate"]
    tensors = {f"layers.0.{name}.weight": bell(128, 128) for name in coded + plain}
    source = save(tmp_path / "source", tensors, {"model_type": "deepseek_v4", "expert_dtype": "fp4"})
    copy = convert(source, tmp_path / "copy")
    assert {name for name, t in load(copy).items() if t.dtype == FP8} == {f"layers.0.{n}.weight" for n in coded}
    assert (read(copy / "config.json")["expert_dtype"], quantization_config(copy)["scale_fmt"]) == ("fp8", "ue8m0")
    kept = load(convert(source, tmp_path / "kept", "--ignore", "layers.0.attn.wkv"))
    assert same_bits(kept["layers.0.attn.wq_a.weight"], tensors["layers.0.attn.wq_a.weight"]), "they are fused"


@pytest.mark.parametrize(
    ("config", "line"),
    [
        ({"architectures": ["NewModel"], "auto_map": {"AutoModelForCausalLM": "new.NewModel"}}, "AutoModelForCausalLM"),
        ({"architectures": ["os; os.remove('x')"]}, "AutoModel"),
        ({"architectures": 7}, "AutoModel"),
    ],
)
def test_the_notice_names_a_class_that_transformers_has_and_holds_no_strangers_code(tmp_path, config, line):
    copy = convert(save(tmp_path / "source", llama_tensors(dtype=torch.float32), config), tmp_path / "copy")
    assert f"\nmodel = {line}.from_pretrained(" in (copy / "QUANTIZATION.md").read_text()
