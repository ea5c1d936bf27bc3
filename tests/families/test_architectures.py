"""Which weights are quantized, held against the module types of transformers' own models."""

import os
import re

import pytest
import torch
import transformers
from checkpoints import ROOT, bell, convert, llama_tensors, load, quantization_config, same_bits, save
from formulas import FP8
from transformers.core_model_loading import revert_weight_conversion
from transformers.models.auto import modeling_auto

from clef_fp8.base.errors import ConversionError
from clef_fp8.base.options import Options
from clef_fp8.checkpoint.origin import Origin, Trust
from clef_fp8.checkpoint.source import Source
from clef_fp8.checkpoint.store import Folder
from clef_fp8.checkpoint.tensors import Tensor
from clef_fp8.make.decide.choice import decide_any
from clef_fp8.make.rules import Rules

TASKS = ("SPEECH_SEQ_2_SEQ", "SEQ_TO_SEQ_CAUSAL_LM", "MASKED_LM", "IMAGE_TEXT_TO_TEXT")
# A class for each model type: the later tasks' come first.
CLASSES = {
    model_type: name
    for task in ("CAUSAL_LM", *TASKS)
    for model_type, name in getattr(modeling_auto, f"MODEL_FOR_{task}_MAPPING_NAMES").items()
}
# Most of these models' Linears must be quantized.
COMMON = """albert bamba bart bert biogpt bloom codegen cohere deberta-v2 deepseek_v3 distilbert electra falcon gemma2
gemma3 gemma3_text glm4 glm4_moe gpt_bigcode gpt_neo gpt_neox gptj granite llama llava m2m_100 marian minimax minimax_m2
mistral mistral3 mixtral modernbert mpnet mpt mt5 olmo2 olmoe opt pegasus phi phi3 qwen2 qwen2_5_vl qwen2_moe qwen3
qwen3_5 qwen3_5_moe qwen3_moe qwen3_next qwen3_vl recurrent_gemma roberta smollm3 stablelm starcoder2 t5 whisper xglm
xlm-roberta"""
REFUSED = """aria aria_text cohere_asr cpmant falcon_mamba funnel gpt-sw3 gpt2 gpt_oss ibert jetmoe mamba openai-gpt
squeezebert xlnet"""
REGROUPED = "hrm_text", "minimax_m3_vl"  # transformers splits or joins their Linears as it loads them
BLOCKS = ("--scheme", "fp8-block")
LAYER = "model.layers.0"


def build(model_type):
    """The model; a source with the names that it is saved under; and the model's own name for each of those."""
    config = transformers.AutoConfig.for_model(model_type)
    for experts in ("num_experts", "num_local_experts", "n_routed_experts"):
        if getattr(config.get_text_config(), experts, None):
            setattr(config.get_text_config(), experts, 2)
    with torch.device("meta"):
        model = getattr(transformers, CLASSES[model_type])(config)
    weights = {name: value for name, value in model.state_dict().items() if name not in model.all_tied_weights_keys}
    name_of = {value: name for name, value in weights.items()}
    tensors, own_names = {}, {}
    for name, value in revert_weight_conversion(model, weights).items():
        name = name.replace(".model.model.", ".model.")  # as transformers writes audio models; no release has it
        tensors[name] = Tensor(name, "BF16", tuple(value.shape))
        own_names[name] = name_of.get(value, name)
    stated = {"model_type": model_type, "tie_word_embeddings": False}  # or it would read a stored head
    return model, Source(Folder(ROOT), Origin(Trust.UNVERIFIED), stated, tensors), own_names


def require_only_linears_quantized_and_the_rest_listed(model, conversion, own_names):
    stored = [job.source.name for job in conversion.converting if ".experts." not in job.source.name]
    quantized = {own_names[name].removesuffix(".weight") for name in stored}
    linears = {name for name, module in model.named_modules() if isinstance(module, torch.nn.Linear)}
    linears = {name for name in linears if ".experts." not in name}
    listed = set(conversion.config["quantization_config"]["ignore"])
    assert quantized <= linears
    assert linears - quantized <= listed
    assert not quantized & listed
    if any(own_names[name] != name for name in stored):
        assert conversion.converting[0].outputs[1].dtype == "BF16", "transformers would leave an F32 scale in F32"
    return quantized, linears


@pytest.mark.parametrize("model_type", COMMON.split())
def test_only_linears_are_quantized_and_every_other_linear_is_listed(model_type):
    model, source, own_names = build(model_type)
    conversion = decide_any(source, Options(scheme="int8"), Rules())
    quantized, linears = require_only_linears_quantized_and_the_rest_listed(model, conversion, own_names)
    assert not any(word in module for module in quantized for word in ("vis", "lm_head", "router"))
    has_experts = any(".experts." in name for name in source.tensors)
    assert any(".experts." in job.source.name for job in conversion.converting) == has_experts
    in_layers = {name for name in linears if re.search(r"\.\d+\.", name) and "vis" not in name}
    assert len(quantized & in_layers) > 0.6 * len(in_layers)


@pytest.mark.skipif(os.environ.get("CLEF_SWEEP") != "all", reason="`make models` runs it")
@pytest.mark.parametrize("model_type", sorted(CLASSES.keys() - set(COMMON.split())))
def test_only_linears_are_quantized_in_every_other_language_model_of_transformers(model_type):
    try:
        model, source, own_names = build(model_type)
    except Exception as error:
        pytest.skip(f"its default config makes no model: {error!r:.100}")
    try:
        conversion = decide_any(source, Options(scheme="int8"), Rules())
    except ConversionError as error:
        assert model_type in REFUSED.split(), error
        return
    assert model_type not in REFUSED.split()
    if any(limit.code == "renamed" for limit in conversion.limits):
        assert any(name != own for name, own in own_names.items()), "the warning is no longer true"
    elif any(limit.code == "shared-weights" for limit in conversion.limits):
        assert any("shared_transf" in name for name in model.all_tied_weights_keys), "the warning is no longer true"
    elif model_type in REGROUPED:
        assert any(limit.engine == "transformers" and limit.versions for limit in conversion.limits)
    else:
        require_only_linears_quantized_and_the_rest_listed(model, conversion, own_names)


@pytest.mark.parametrize("model_type", ["gpt2", "openai-gpt"])
def test_conv1d_is_never_taken_for_a_linear(model_type):
    with pytest.raises(ConversionError, match=r"Nothing would be quantized.*a Conv1D, not a Linear"):
        decide_any(build(model_type)[1], Options(scheme="int8"), Rules())


@pytest.mark.parametrize(
    ("skipped", "is_refused"), [("down_proj", True), ("(gate|up)_proj", True), (r"\w+_proj", False)]
)
def test_vllm_takes_bambas_mlp_only_whole(skipped, is_refused):
    options = Options(scheme="int8", ignore=(rf"re:.*\.feed_forward\.{skipped}",))
    limits = decide_any(build("bamba")[1], options, Rules()).limits
    assert any(limit.code == "taken-for-another" for limit in limits) == is_refused


def stacked_experts(inner=128):
    return {
        f"{LAYER}.mlp.experts.gate_up_proj": bell(3, 2 * inner, 256, seed=1),
        f"{LAYER}.mlp.experts.down_proj": bell(3, 256, inner, seed=2),
        f"{LAYER}.mlp.gate.weight": bell(3, 256),
        f"{LAYER}.self_attn.o_proj.weight": bell(256, 256),
    }


def test_fused_experts_are_split_as_llmcompressor_splits_them(tmp_path):
    from llmcompressor import model_free_ptq

    source = save(tmp_path / "source", stacked_experts())
    ours = convert(source, tmp_path / "ours", "--format", "compressed-tensors")
    model_free_ptq(source, tmp_path / "theirs", "FP8_BLOCK", ignore=["re:.*gate$"], device="cpu")
    found, expected = load(ours), load(tmp_path / "theirs")
    assert (found.keys(), len(found)) == (expected.keys(), 21)
    assert all(same_bits(found[name], expected[name]) for name in expected)
    assert quantization_config(ours)["ignore"] == [f"{LAYER}.mlp.gate", "lm_head"]


def test_fused_experts_are_never_silently_left(converter, tmp_path):
    ragged = save(tmp_path / "ragged", stacked_experts(inner=96))
    converter("--src", ragged, *BLOCKS, "--dry-run").expect(2, "does not fit 128×128 blocks. Choose")
    swapped = {name: t.transpose(1, 2).contiguous() if t.ndim == 3 else t for name, t in stacked_experts().items()}
    assert "stacks its experts as" in converter("--src", save(tmp_path / "swapped", swapped), "--dry-run").err

    copy = convert(ragged, tmp_path / "copy", "--ignore", f"{LAYER}.mlp.experts.down_proj")
    assert all(same_bits(load(copy)[name], t) for name, t in stacked_experts(inner=96).items() if "mlp" in name)
    assert f"{LAYER}.mlp.experts.2.up_proj" in quantization_config(copy)["modules_to_not_convert"]


def test_the_experts_of_a_layer_are_kept_together(tmp_path):
    names = [f"model.layers.{layer}.moe.experts.{n}.w{w}" for layer in (0, 1) for n in (0, 1) for w in (1, 2, 3)]
    source = save(tmp_path / "source", {f"{name}.weight": bell(8, 8) for name in names})
    copy = convert(source, tmp_path / "copy", "--scheme", "int8", "--ignore", names[1])
    as_vllm_asks = [f"model.layers.0.moe.experts.0.{x}_proj" for x in ("gate", "up", "down")]
    assert quantization_config(copy)["ignore"] == ["model.layers.0.moe.experts", *as_vllm_asks, *names[:6], "lm_head"]


@pytest.mark.parametrize(
    ("module", "shape", "in_fp8_format"),
    [
        ("self_attn.o_proj", (192, 128), True),
        ("self_attn.kv_a_proj_with_mqa", (576, 128), True),
        ("self_attn.o_proj", (128, 192), False),
        ("self_attn.o_proj", (32, 128), False),
        ("self_attn.k_proj", (192, 128), False),
    ],
)
def test_only_a_lone_layer_may_have_ragged_rows(converter, tmp_path, module, shape, in_fp8_format):
    name = f"{LAYER}.{module}.weight"
    source = save(tmp_path / "source", llama_tensors() | {name: bell(*shape)})
    assert (load(convert(source, tmp_path / "fp8", *BLOCKS))[name].dtype == FP8) == in_fp8_format
    assert ("refuses or misreads partial" in converter("--src", source, *BLOCKS, "--dry-run").out) == in_fp8_format
    assert load(convert(source, tmp_path / "compressed", *BLOCKS, "--format", "compressed-tensors"))[name].dtype != FP8
