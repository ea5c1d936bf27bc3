"""No wrong PASS, and a clear refusal of what cannot be compared."""

import json
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import formulas
import pytest
import torch
import transformers
from checkpoints import ROOT
from compare_support import edit_json, make_model, save_tokenizer, with_tensors
from families.miniatures import FAMILIES, TEXT, save_miniature
from huggingface_hub import hf_hub_download
from prove.audit.copies import edit_quantization, edit_tensors, ours, stack_up
from safetensors.torch import load_file

import clef_fp8
from clef_fp8.checkpoint.store import Folder
from clef_fp8.families import table
from clef_fp8.measure.differences import same_values
from clef_fp8.measure.running.model import open_model
from clef_fp8.measure.running.weights import Weight, open_files
from clef_fp8.measure.second_run import choose_dtype, start_second_run

LAX = ("--tokens", 260, "--no-noise", "--max-kl", 10)
DOWN = "model.layers.1.mlp.down_proj"
OWN_CODE = """
import transformers

class Config(transformers.LlamaConfig):
    model_type = "own"

class Own(transformers.LlamaForCausalLM):
    config_class = Config

    def forward(self, **inputs):
        output = super().forward(**inputs)
        output.logits *= 2
        return output
"""
SPARE_MODULE = """
import torch
import transformers

class WithSpare(Own):
    def __init__(self, config):
        super().__init__(config)
        self.model.layers[1].spare = torch.nn.Linear(4, 4, bias=False)
"""
PLACES = "spare", "idle", "experts.0", "experts.1"
SPARE_PLACES = """
import torch

class WithSpares(Own):
    def __init__(self, config):
        super().__init__(config)
        layer = self.model.layers[1]
        layer.spare, layer.idle, *experts = (
            torch.nn.ModuleDict({"up_proj": torch.nn.Linear(128, 128, bias=False)}) for _ in range(4)
        )
        layer.experts = torch.nn.ModuleList(experts)

        def call_some(_, inputs):
            layer.idle.up_proj(inputs[0].new_ones(0, 128))
            layer.experts[0].up_proj(inputs[0].new_ones(1, 128))

        layer.mlp.register_forward_pre_hook(call_some)
"""


@pytest.fixture
def original(miniature):
    return miniature("Llama 3")


@pytest.fixture
def copy(miniature, tmp_path):
    return shutil.copytree(miniature("Llama 3", "int8"), tmp_path / "copy")


def test_each_limit_decides_at_its_value(compare, original, copy, tmp_path):
    status, result, _ = compare(original, copy, *LAX[:3])
    assert (status, result["verdict"]) == (0, None)
    kl, same = result["kl_mean"], result["same_top_token"]
    assert compare(original, copy, *LAX[:3], "--max-kl", kl, "--min-agreement", same - 1e-9)[0] == 0
    assert compare(original, copy, *LAX, "--min-agreement", same + 0.001)[0] == 1
    status, result, said = compare(original, copy, *LAX[:3], "--max-kl", kl * 0.999, "--report", tmp_path / "a b.md")
    assert (status, result["verdict"]) == (1, "FAIL")
    assert "--suggest 5%" in said
    report = (tmp_path / "a b.md").read_text()
    assert report.startswith("# FAIL: ")
    assert "(a%20b.png)" in report
    assert (tmp_path / "a b.png").read_bytes().startswith(b"\x89PNG")


def set_in(file, **changes):
    return lambda copy: edit_json(copy / file, lambda document: document.update(changes))


def in_quantization(**changes):
    return lambda copy: edit_json(copy / "config.json", lambda config: config["quantization_config"].update(changes))


def use_old_key(config):
    config["compression_config"] = config.pop("quantization_config")


def with_bare_index(copy):
    shard = (copy / "model.safetensors").rename(copy / "part.safetensors")
    index = {"weight_map": dict.fromkeys(load_file(shard), shard.name)}
    (copy / "model.safetensors.index.json").write_text(json.dumps(index))


def swap_tokens(document):
    vocabulary = document["model"]["vocab"]
    vocabulary["Q"], vocabulary["Z"] = vocabulary["Z"], vocabulary["Q"]


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (set_in("config.json", max_position_embeddings=128), "max_position_embeddings is 128, and in the original 256"),
        (set_in("config.json", dtype="float16"), 'dtype is "float16"'),
        (set_in("generation_config.json", eos_token_id=7), "eos_token_id is 7, and in the original 2"),
        (set_in("tokenizer_config.json", eos_token="<pad>"), "eos_token is"),
        (set_in("tokenizer_config.json", split_special_tokens=True), "split_special_tokens is true"),
        (set_in("tokenizer_config.json", model_max_length=4), "model_max_length is 4"),
        (set_in("tokenizer_config.json", pad_token="<s>"), "pad_token is"),
        (set_in("tokenizer_config.json", truncation_side="left"), "truncation_side is"),
        (with_bare_index, "has no metadata"),
        (lambda copy: (copy / "video_preprocessor_config.json").write_text("{}"), "not in the original"),
        (lambda copy: (copy / "modeling.py").touch(), "modeling.py: new code"),
        (set_in("config.json", output_router_logits=True), "output_router_logits is true"),
        (lambda copy: (copy / "generation_config.json").write_text("{}"), "eos_token_id is absent"),
        (lambda copy: (copy / "chat_template.jinja").write_text("{{ messages }}"), "chat template"),
        (lambda copy: (copy / "chat_template.jinja").unlink(), "chat template"),
        (lambda copy: edit_json(copy / "tokenizer.json", swap_tokens), "model.vocab.Q is"),
        (lambda copy: (copy / "adapter_config.json").write_text("{}"), "adapter_config.json: not in the original"),
        (in_quantization(ignore=["lm_head", "re:.*1.mlp.down"]), f"covers quantized ones: {DOWN}"),
        (in_quantization(ignore=[]), "transformers would take unquantized modules as quantized: lm_head"),
        (in_quantization(ignore=["lm_head", "Linear"]), "names the class Linear"),
        (in_quantization(quantization_status="frozen"), 'quantization_status is "frozen"'),
        (in_quantization(format="dense"), "its format does not describe"),
        (lambda copy: edit_json(copy / "config.json", use_old_key), "no quantization_config at its top level"),
    ],
)
def test_what_the_figures_cannot_show_bars_a_pass(compare, original, copy, change, words):
    change(copy)
    status, result, said = compare(original, copy, *LAX)
    assert (status, result["verdict"], len(result["unmeasured"])) == (1, "FAIL", 1)
    assert words in result["unmeasured"][0]
    assert words in said


def test_a_missing_tokenizer_bars_a_pass(compare, original, copy):
    for path in [*copy.glob("tokenizer*"), *copy.glob("*.jinja")]:
        path.unlink()
    status, result, said = compare(original, copy, *LAX)
    assert (status, result["judged_by"]) == (1, f"transformers {transformers.__version__}")
    assert "The copy lacks tokenizer.json" in said


def test_global_scales_that_fused_layers_do_not_share_bar_a_pass(compare, original, miniature, tmp_path):
    def double(tensors):  # the weight stays as it is, for a reader that takes each layer by itself
        tensors[f"{up}_global_scale"] /= 2
        tensors[f"{up}_scale"] = (tensors[f"{up}_scale"].float() / 2).to(torch.float8_e4m3fn)

    up, honest = "model.layers.1.mlp.up_proj.weight", miniature("Llama 3", "NVFP4A16")
    assert compare(original, honest, *LAX)[0] == 0
    status, _, said = compare(original, with_tensors(honest, tmp_path / "copy", double), *LAX)
    assert status == 1
    assert f"{up} (its global scale is not that of the layers that engines fuse it with" in said


def test_a_quantized_cache_bars_a_pass(compare, original, copy):
    in_quantization(kv_cache_scheme={"num_bits": 8})(copy)
    status, _, said = compare(original, copy, *LAX)
    assert status == 1
    assert "its KV cache, which is not simulated" in said


def test_an_original_that_quantizes_its_outputs_bars_a_pass(compare, copy, tmp_path):
    plain = ours(copy, tmp_path / "plain", "bf16")
    outputs = {"num_bits": 4, "type": "int", "strategy": "token", "dynamic": True}
    edit_quantization(copy, lambda _, group: group.update(output_activations=outputs))
    status, _, said = compare(copy, plain, *LAX)
    assert (status, "The original also quantizes the outputs" in said) == (1, True)


def test_a_format_whose_config_cannot_be_checked_is_measured_and_bars_a_pass(compare, original, miniature, tmp_path):
    copy = shutil.copytree(miniature("Llama 3", "fp8-channel"), tmp_path / "copy")
    set_in("config.json", quantization_config={"quant_method": "fbgemm_fp8"})(copy)
    status, result, said = compare(original, copy, *LAX)
    assert (status, len(result["unmeasured"])) == (1, 1)
    assert result["kl_mean"] > 0
    assert "its quant_method is fbgemm_fp8" in said


def test_an_unused_tensor_bars_a_pass_until_it_is_accepted(compare, original, copy, tmp_path):
    changed = with_tensors(copy, tmp_path / "changed", lambda each: each.update({f"{DOWN}.bias": torch.ones(256)}))
    assert compare(original, changed, *LAX)[0] == 1
    status, _, said = compare(original, changed, *LAX, "--accept-unmeasured")
    assert status == 0
    assert f"Not measured: The copy is not just quantized. It differs in {DOWN}.bias (added)" in said
    status, _, said = compare(changed, copy, *LAX)
    assert status == 1
    assert f"{DOWN}.bias (dropped)" in said


@pytest.mark.parametrize("name", ["model.visual.merger.linear_fc1.weight", "model.visual.blocks.0.attn.qkv.weight"])
def test_a_damaged_tower_bars_a_pass(compare, miniature, tmp_path, name):
    original = miniature("Qwen3.5-MoE")
    status, result, _ = compare(original, with_tensors(original, tmp_path / "c", lambda each: each[name].neg_()), *LAX)
    assert (status, result["kl_mean"]) == (1, 0)
    assert name in result["unmeasured"][0]


def test_what_runs_on_zeros_or_beside_the_text_is_not_measured(compare, tmp_path, monkeypatch):
    """Gemma 3n projects dummy audio in every pass. A new one also scales its layers' second input by zero."""
    gemma, build = transformers.models.gemma3n.modeling_gemma3n, transformers.AutoModel.from_config

    def build_without_towers(config):  # the one for images needs timm
        return build(config) if config.model_type == "gemma3n_text" else torch.nn.Identity()

    monkeypatch.setattr(gemma, "AutoModel", SimpleNamespace(from_config=build_without_towers))
    text = TEXT | {"vocab_size": 768, "vocab_size_per_layer_input": 512, "num_kv_shared_layers": 0}
    towers = {"vision_config": {"vocab_offset": 512}, "audio_config": {"vocab_offset": 640}}
    original = tmp_path / "source"
    gemma.Gemma3nForConditionalGeneration(gemma.Gemma3nConfig(text_config=text, **towers)).save_pretrained(original)
    save_tokenizer(original)
    for module in ("audio.embedding_projection", "0.per_layer_input_gate", "layers.0.mlp.up_proj"):

        def change(tensors, module=module):
            next(tensors[name] for name in tensors if name.endswith(f"{module}.weight")).mul_(1.1)

        result = compare(original, with_tensors(original, tmp_path / module, change), *LAX)[1]
        assert ("did not run" not in str(result["unmeasured"])) == (result["kl_mean"] > 0) == ("mlp" in module)


@pytest.mark.parametrize("name", ["model.embed_tokens.weight", "lm_head.weight"])
def test_any_change_to_a_row_of_an_unquantized_tensor_bars_a_pass(compare, original, copy, tmp_path, name):
    changed = with_tensors(copy, tmp_path / "changed", lambda each: each[name][400].mul_(1.1))
    status, result, _ = compare(original, changed, *LAX)
    assert status == 1
    assert f"{name} (relative error" in result["unmeasured"][0]


@pytest.mark.parametrize(("scheme", "matrix"), [(None, "down"), ("int8", "down"), ("int8", "up")])
def test_a_damaged_expert_that_no_token_reaches_bars_a_pass(compare, miniature, tmp_path, scheme, matrix):
    weight = f"model.layers.1.mlp.experts.21.{matrix}_proj.weight"

    def never_route(tensors):  # of equal scores, the same one always wins
        for layer in (0, 1):
            tensors[f"model.layers.{layer}.mlp.gate.weight"].zero_()

    def damage(tensors):
        never_route(tensors)
        tensors[f"{weight}_scale" if scheme else weight].mul_(0.4)

    original = with_tensors(miniature("sparse"), tmp_path / "original", never_route)
    status, _, said = compare(original, with_tensors(miniature("sparse", scheme), tmp_path / "a", never_route), *LAX)
    assert status == 0
    assert "No token reached 94 experts" in said
    status, _, said = compare(original, with_tensors(miniature("sparse", scheme), tmp_path / "b", damage), *LAX)
    assert status == 1
    assert f"{weight} is far" in said


def test_a_damaged_expert_that_is_called_with_no_tokens_bars_a_pass(compare, miniature, tmp_path):
    def never_route(tensors):  # of equal scores, the same ones always win
        tensors[f"{moe}.router.layer.weight"].zero_()

    moe = "model.layers.1.block_sparse_moe"
    original = with_tensors(miniature("Granite 4 MoE"), tmp_path / "original", never_route)
    set_in("config.json", num_experts_per_tok=1)(original)
    assert compare(original, original, *LAX)[0] == 0
    idle = 1 - torch.zeros(2).topk(1).indices.item()
    copy = with_tensors(original, tmp_path / "c", lambda each: each[f"{moe}.output_linear.weight"][idle].neg_())
    status, result, said = compare(original, copy, *LAX)
    assert (status, result["kl_mean"]) == (1, 0)
    assert f"expert {idle} of {moe}." in said


def test_a_damaged_module_that_is_never_called_bars_a_pass(compare, original, tmp_path):
    """As an expert is in most models that bring their own code."""
    spare = "model.layers.1.spare.weight"
    folders = [
        with_tensors(original, tmp_path / name, lambda each, sign=sign: each.update({spare: sign * torch.eye(4)}))
        for name, sign in (("a", 1), ("b", -1))
    ]
    for folder in folders:
        (folder / "own.py").write_text(OWN_CODE + SPARE_MODULE)
        classes = {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.WithSpare"}
        set_in("config.json", model_type="own", auto_map=classes)(folder)
    assert compare(folders[0], folders[0], *LAX, "--trust-remote-code")[0] == 0
    status, result, _ = compare(*folders, *LAX, "--trust-remote-code")
    assert (status, result["kl_mean"]) == (1, 0)
    assert spare in result["unmeasured"][0]


@pytest.mark.parametrize(("place", "status"), [("spare", 1), ("idle", 1), ("experts.1", 0)])
def test_a_quantized_module_that_gets_no_tokens_is_unmeasured_unless_it_is_an_expert(
    compare, original, tmp_path, place, status
):
    spares = {f"model.layers.1.{each}.up_proj.weight": torch.eye(128) for each in PLACES}
    source = with_tensors(original, tmp_path / "source", lambda each: each.update(spares))
    (source / "own.py").write_text(OWN_CODE + SPARE_PLACES)
    classes = {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.WithSpares"}
    set_in("config.json", model_type="own", auto_map=classes)(source)
    others = [f"model.layers.1.{each}.up_proj" for each in PLACES if each != place]
    copy = ours(source, tmp_path / "copy", "int8", ignore=["lm_head", *others])
    found, result, said = compare(source, copy, *LAX, "--trust-remote-code")
    assert (found, place in str(result["unmeasured"])) == (status, bool(status))
    assert "No token reached 1 expert." in said


def test_a_draft_layers_experts_are_not_excused_by_being_split(compare, miniature, tmp_path):
    layer, draft = "model.language_model.layers.1.mlp.experts.", "mtp.layers.0.mlp.experts."

    def add_draft(tensors):
        tensors |= {name.replace(layer, draft): tensors[name].clone() for name in tensors if name.startswith(layer)}

    original = with_tensors(miniature("Qwen3.5-MoE"), tmp_path / "original", add_draft)
    copy = with_tensors(miniature("Qwen3.5-MoE", "int8"), tmp_path / "copy", add_draft)
    status, result, _ = compare(original, copy, *LAX)
    assert status == 1
    assert f"did not run or could not tell: {draft}0." in str(result["unmeasured"])


def test_a_weight_is_not_the_same_as_its_cast_to_integers():
    def holding(values):
        return Weight(values.shape, lambda: values, ("a",))

    values = torch.full((2, 2), 0.3)
    assert same_values(holding(values), holding(values.bfloat16()))
    assert not same_values(holding(values), holding(values.long()))


def test_another_sentencepiece_model_bars_a_pass(compare, original, tmp_path):
    folders = [shutil.copytree(original, tmp_path / name) for name in "ab"]
    for folder in folders:
        (folder / "sentencepiece.bpe.model").write_text(folder.name)
    status, result, _ = compare(*folders, *LAX)
    assert status == 1
    assert "sentencepiece.bpe.model" in result["unmeasured"][0]


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda each: each.pop("model.norm.weight"), "lacks model.norm.weight"),
        (lambda each: each.pop("lm_head.weight"), "lacks lm_head.weight"),
        (lambda each: each.pop(f"{DOWN}.weight_scale"), "no shard holds its weight_scale"),
        (lambda each: each.update({"model.norm.weight": torch.ones(1)}), "is [1], but by the config [256]"),
        (lambda each: each.update({"norm.weight": torch.ones(256)}), "are the same parameter"),
        (lambda each: each[f"{DOWN}.weight_scale"].fill_(torch.nan), "non-finite scale"),
    ],
)
def test_a_copy_that_is_not_whole_is_refused(compare, original, copy, tmp_path, change, words):
    (tmp_path / "result.json").write_text(json.dumps({"verdict": "PASS"}, indent=2))
    status, result, said = compare(original, with_tensors(copy, tmp_path / "changed", change), *LAX)
    assert (status, result) == (2, None)
    assert words in said


def test_square_experts_whose_layout_transformers_guesses_are_refused(compare, tmp_path):
    family = FAMILIES["Qwen3-VL-MoE"]
    square = family.settings["text_config"] | {"moe_intermediate_size": family.settings["text_config"]["hidden_size"]}
    original = save_miniature(replace(family, settings=family.settings | {"text_config": square}), tmp_path / "source")
    save_tokenizer(original)
    status, _, said = compare(original, ours(original, tmp_path / "copy", "int8"), *LAX)
    assert (status, "down_proj is square" in said) == (2, True)


def test_a_missing_expert_is_refused(compare, miniature, tmp_path):
    def drop(tensors):
        del tensors["model.layers.0.block_sparse_moe.experts.1.w3.weight"]

    status, _, said = compare(miniature("Mixtral"), with_tensors(miniature("Mixtral"), tmp_path / "c", drop), *LAX)
    assert status == 2
    assert "model.layers.0.mlp.experts.gate_up_proj is missing" in said


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
@pytest.mark.parametrize("name", ["lm_head.weight", "model.layers.0.input_layernorm.weight"])
def test_nan_fails_a_copy_even_with_no_limit(compare, original, copy, tmp_path, name, value):
    broken = with_tensors(copy, tmp_path / "broken", lambda each: each[name][-1].fill_(value))
    status, result, _ = compare(original, broken, *LAX[:3], "--suggest", "20%", "--context", 64)
    assert (status, result["verdict"], result["kl_mean"]) == (1, "FAIL", None)
    status, result, said = compare(broken, broken, *LAX)
    assert (status, result) == (2, None)
    assert "The original gives NaN" in said


def test_too_little_text_cannot_pass(compare, original, copy, tmp_path):
    (tmp_path / "echo.jsonl").write_text('{"text": "The same few words."}\n' * 500)
    status, result, said = compare(original, copy, "--text", tmp_path / "echo.jsonl", "--max-kl", 10)
    assert (status, result) == (2, None)
    assert "on 20 tokens, and a PASS takes 250" in said
    assert "20 tokens are too few" in compare(original, copy, "--tokens", 20)[2]


@pytest.mark.parametrize("side", [0, 1])
@pytest.mark.parametrize("model_type", ["own", "llama"])
def test_a_models_own_code_runs_only_when_asked(compare, original, tmp_path, model_type, side):
    own = shutil.copytree(original, tmp_path / "own")
    (own / "code.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w').close()\n")
    auto_map = {"AutoConfig": "code.Config", "AutoModelForCausalLM": "code.Model"}
    set_in("config.json", model_type=model_type, auto_map=auto_map)(own)
    set_in("tokenizer_config.json", auto_map={"AutoTokenizer": ["code.Tokenizer", None]})(own)
    status, _, said = compare(*[own, original][:: 1 - 2 * side], *LAX)
    assert not (tmp_path / "ran").exists()
    assert status == (2 if model_type == "own" else 1)
    assert ("--trust-remote-code" if model_type == "own" else "auto_map") in said


def test_trusted_code_is_what_runs(compare, original, tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    own = shutil.copytree(original, tmp_path / "own")
    (own / "own.py").write_text(OWN_CODE)
    set_in("config.json", model_type="own", auto_map={"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Own"})(
        own
    )
    _, result, _ = compare(original, own, *LAX, "--trust-remote-code")
    assert (result["kl_mean"] > 0.01, result["same_top_token"]) == (True, 1)


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (("--device", "abacus"), "'abacus' cannot be used"),
        (("--runs", "runs"), "--runs goes with a Clef release"),
        (("--context", 9000), "the 256 positions"),
        (("--text", "absent.txt"), "absent.txt: No such file"),
        (("--suggest", "1"), "not a share"),
        (("--max-kl", "nan"), "not a number"),
        (("--suggest", "5%", "--tokens", 50), "needs two or more"),
        (("--report", "copy/config.json"), "would be overwritten"),
    ],
)
def test_a_wrong_command_is_explained(compare, original, copy, tmp_path, monkeypatch, flags, words):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "result.json").write_text(json.dumps({"verdict": "PASS"}, indent=2))
    status, result, said = compare(original, copy, *flags)
    assert (status, result) == (2, None)
    assert words in said


@pytest.mark.parametrize("family", ["T5", "MiniLM"])
def test_other_kinds_of_model_are_refused(compare, miniature, family):
    status, _, said = compare(miniature(family), miniature(family))
    assert status == 2
    assert "only causal language models" in said


def test_a_model_that_needs_an_image_is_refused(compare, original, tmp_path):
    model, part = shutil.copytree(original, tmp_path / "blip"), {"num_hidden_layers": 1}
    transformers.Blip2Config(vision_config=part, qformer_config=part, text_config=part).save_pretrained(model)
    status, _, said = compare(model, model)
    assert status == 2
    assert "does not run on text alone: missing a required argument: 'pixel_values'" in said


def test_a_config_from_which_no_model_can_be_built_is_refused(compare, original, tmp_path):
    model = shutil.copytree(original, tmp_path / "model")
    edit_json(model / "config.json", lambda config: config.update(hidden_act="unknown"))
    status, _, said = compare(model, model)
    assert (status, "from its config: 'unknown'" in said) == (2, True)


def test_without_torch_it_has_help_and_says_what_to_install():
    program = "import runpy, sys; sys.modules['torch'] = None; runpy.run_module('clef_fp8.quality')"

    def run(*arguments):
        return subprocess.run([sys.executable, "-c", program, *arguments], cwd=ROOT, capture_output=True, text=True)

    assert "--suggest" in run("--help").stdout
    done = run("a", "b")
    assert done.returncode == 2
    assert "needs torch" in done.stderr
    assert "[quality]" in done.stderr


@pytest.mark.parametrize(
    "change", [{"scale_dtype": "torch.int8"}, {"type": "float"}, {"strategy": "group", "group_size": 1}]
)
def test_activations_that_an_engine_rounds_otherwise_bar_a_pass(compare, original, copy, change):
    edit_quantization(copy, lambda _, group: group["input_activations"].update(change))
    status, result, _ = compare(original, copy, *LAX)
    assert (status, "input_activations" in result["unmeasured"][0]) == (1, True)


@pytest.mark.parametrize(("scheme", "scale"), [("FP8", "input_scale"), ("NVFP4", "input_global_scale")])
@pytest.mark.parametrize("module", ["self_attn.q_proj", "experts.1.down_proj"])
@pytest.mark.parametrize("factor", [1e-7, 1e7])
def test_one_static_scale_of_a_fused_layer_is_measured(compare, miniature, tmp_path, scheme, scale, module, factor):
    """vLLM may use it for all of the layer, or for its own expert alone."""
    original = miniature("Qwen3-MoE")
    file = clef_fp8.calibrate(original, tmp_path / "calibration", tokens=300).path
    copy = clef_fp8.convert(original, tmp_path / "copy", scheme=scheme, calibration=file).path
    honest = compare(original, copy, *LAX)[1]["kl_mean"]
    edit_tensors(copy, lambda tensors: [tensors[name].mul_(factor) for name in tensors if f"{module}.{scale}" in name])
    assert compare(original, copy, *LAX)[1]["kl_mean"] > 1.5 * honest


@pytest.mark.parametrize("limit", [("--max-kl", 0.01), ("--min-agreement", 70)])
@pytest.mark.parametrize("edit", [0, 64])
def test_a_static_scale_does_not_hide_an_edited_weight(compare, original, tmp_path, limit, edit):
    def add_unused_outlier(tensors):
        tensors["model.layers.1.mlp.up_proj.weight"][0] *= 2**16
        tensors["model.layers.1.mlp.up_proj.weight"][1:] /= 16
        tensors[f"{DOWN}.weight"][:, 0] = 0

    def use_outlier(tensors):
        tensors[f"{DOWN}.weight"][:, 0] = edit
        tensors[f"{DOWN}.input_scale"].fill_(2**30)

    source = with_tensors(original, tmp_path / "source", add_unused_outlier)
    file = clef_fp8.calibrate(source, tmp_path / "calibration", tokens=300).path
    copy = edit_tensors(clef_fp8.convert(source, tmp_path / "copy", scheme="FP8", calibration=file).path, use_outlier)
    status, result, said = compare(source, copy, *LAX[:3], *limit)
    assert (status, result["kl_mean"] < 0.01, result["unmeasured"]) == (1 if edit else 0, True, [])
    assert ("above the limit" in said or "is below the" in said) == bool(edit)


@pytest.mark.parametrize("scheme", ["fp8-channel", "fp8-tensor"])
def test_the_second_run_has_each_weights_own_scale_in_16_bits(miniature, original, scheme):
    folder = miniature("Llama 3", scheme)
    models = (
        open_model(open_files(str(each)), trust_remote_code=False, weights_only=False) for each in (original, folder)
    )
    second = start_second_run(*models, torch.device("cpu"), has_noise=True)
    stored = load_file(folder / "model.safetensors")
    for name in [name for name in stored if name.endswith("proj.weight")]:
        assert torch.equal(second.load(name), stored[name].bfloat16() * stored[f"{name}_scale"].bfloat16())


@pytest.mark.parametrize(
    ("stated", "tensors", "dtype"),
    [
        ({"text_config": {"dtype": "float16"}}, "F32", torch.float16),
        ({}, "F16", torch.float16),
        ({"torch_dtype": "bfloat16"}, "F16", torch.bfloat16),
        ({"dtype": "float32"}, "F32", torch.bfloat16),
    ],
)
def test_the_second_run_takes_f16_wherever_an_engine_finds_it(tmp_path, stated, tensors, dtype):
    source = SimpleNamespace(config=stated, tensors={"weight": SimpleNamespace(dtype=tensors)}, weight_map={})
    source.store = Folder(tmp_path)
    assert choose_dtype(SimpleNamespace(files=SimpleNamespace(source=source))) == dtype


@pytest.mark.parametrize(("line", "index"), [("row", 7), ("column", (slice(None), 7))])
def test_one_line_may_not_hold_all_the_error_that_a_weight_is_allowed(compare, original, tmp_path, line, index):
    def enlarge(tensors):
        tensors[f"{DOWN}.weight"][index] *= 6

    copy = ours(with_tensors(original, tmp_path / "edited", enlarge), tmp_path / "copy", "W8A16")
    status, result, _ = compare(original, copy, *LAX)
    assert (status, len(result["unmeasured"])) == (1, 1)
    assert f"{line} 7 of {DOWN}.weight is far" in result["unmeasured"][0]


@pytest.mark.parametrize(("dtype", "name"), [("bfloat16", "BF16"), ("float16", "F16")])
def test_weights_that_cancel_only_in_f32_fail(compare, original, tmp_path, dtype, name):
    """Two neurons, one three times the other. The original has one too large for a check of the norms to notice."""
    gate, up, down = (f"model.layers.1.mlp.{part}_proj.weight" for part in ("gate", "up", "down"))

    def add_unused_neuron(tensors):
        tensors[gate][2], tensors[up][2], tensors[down][:, :3] = 2**9, 0, 0
        tensors[gate][3], tensors[up][3], tensors[down][:, 3] = 0, 2**9, 2**3

    def add_cancelling_pair(tensors):
        signs = tensors[up][5].float().sign()
        for row, factor, weight in ((0, 1, 3), (1, 3, -1)):
            tensors[gate][row], tensors[up][row] = signs, signs * factor
            tensors[f"{gate}_scale"][row] = tensors[f"{up}_scale"][row] = 1
            tensors[down][:, row] = weight * tensors[down][:, 4].float().sign() * 8

    source = with_tensors(original, tmp_path / "source", add_unused_neuron)
    edit_json(source / "config.json", lambda config: config.update(dtype=dtype))
    copy, limit = ours(source, tmp_path / "copy", "FP8_DYNAMIC"), ("--tokens", 260, "--weights-only", "--max-kl", 0.002)
    assert compare(source, copy, *limit)[0] == 0
    status, result, said = compare(source, edit_tensors(copy, add_cancelling_pair), *limit)
    assert (status, result["kl_mean"] < 0.002, result["unmeasured"]) == (1, True, [])
    assert f"also ran in {name}" in said
    assert clef_fp8.compare(source, copy, tokens=260, max_kl=10).details["second_run"]["dtype"] == name
    status, _, said = compare(source, copy, *limit, "--no-noise")
    assert (status, "was not run in 16 bits" in said) == (0, True)


def test_experts_that_transformers_would_misread_are_warned_of(compare, miniature):
    result = compare(miniature("Qwen3-VL-MoE"), miniature("Qwen3-VL-MoE", "fp8-block"), *LAX)[1]
    assert any("only in stacks" in warning for warning in result["warnings"])


def test_the_weight_scale_of_one_member_is_that_of_its_fused_layer(compare, miniature, original, tmp_path):
    copy = shutil.copytree(miniature("Llama 3", "fp8-tensor"), tmp_path / "copy")

    def rescale(tensors):
        for name in [name for name in tensors if name.endswith("q_proj.weight")]:
            tensors[name] = (tensors[name].float() / 2**19).to(tensors[name].dtype)
            tensors[f"{name}_scale"] *= 2**19

    assert compare(original, copy, *LAX[:3], "--max-kl", 0.01)[0] == 0
    assert compare(original, edit_tensors(copy, rescale), *LAX[:3], "--max-kl", 0.01)[0] == 1


@pytest.mark.parametrize("scale_fmt", [None, "ue8m0"])
def test_scales_that_are_called_powers_of_two_must_be_so(compare, original, tmp_path, scale_fmt):
    copy = clef_fp8.convert(original, tmp_path / "copy", scheme="fp8-block", scale_fmt=scale_fmt).path
    edit_json(copy / "config.json", lambda config: config["quantization_config"].update(scale_fmt="ue8m0"))
    assert compare(original, copy, *LAX)[0] == (0 if scale_fmt else 1)


def test_scales_that_cancel_in_f32_bar_a_pass(compare, original, copy):
    def rescale(tensors):
        tensors["model.layers.0.mlp.up_proj.weight_scale"] *= 2**10
        tensors["model.layers.0.mlp.down_proj.weight_scale"] /= 2**10

    status, result, _ = compare(original, edit_tensors(copy, rescale), *LAX)
    assert (status, result["kl_mean"] < 0.01, len(result["unmeasured"])) == (1, True, 2)


@pytest.mark.parametrize("smaller", [1, 2**14])
def test_nvfp4_scales_that_marlin_would_zero_bar_a_pass(compare, original, tmp_path, smaller):
    def shrink(tensors):
        name = "model.layers.0.mlp.down_proj.weight"
        tensors[f"{name}_scale"] = (tensors[f"{name}_scale"].float() / smaller).to(torch.float8_e4m3fn)
        tensors[f"{name}_global_scale"] /= smaller

    copy = edit_tensors(ours(original, tmp_path / "nvfp4", "NVFP4A16"), shrink)
    status, result, _ = compare(original, copy, *LAX)
    assert (status, "Marlin" in str(result)) == ((0, False) if smaller == 1 else (1, True))


@pytest.mark.parametrize("scheme", ["MXFP4", "MXFP8", "NVFP4A16"])
def test_activations_that_vllm_would_round_by_the_weights_bar_a_pass(compare, original, tmp_path, scheme):
    in_fp8 = {"type": "float", "num_bits": 8, "strategy": "token", "dynamic": True}
    copy = ours(original, tmp_path / "copy", scheme)
    edit_quantization(copy, lambda _, group: group.update(input_activations=in_fp8))
    status, result, _ = compare(original, copy, *LAX)
    assert (status, "input_activations are none that go" in str(result["unmeasured"])) == (1, True)


@pytest.mark.parametrize("scheme", ["MXFP4", "MXFP4A16"])
def test_mx_weights_alone_pass_with_a_warning(compare, original, tmp_path, scheme):
    status, _, said = compare(original, ours(original, tmp_path / "copy", scheme), *LAX)
    assert (status, "On Blackwell" in said) == (0, scheme == "MXFP4A16")


@pytest.mark.parametrize("scheme", ["FP8_DYNAMIC", "W8A8"])
@pytest.mark.parametrize("change", [{"symmetric": False}, {"num_bits": 4}, {"strategy": "tensor"}])
def test_activations_of_no_known_scheme_bar_a_pass(compare, original, miniature, tmp_path, scheme, change):
    """With zero points, vLLM 0.22's ROCm kernel gives NaN in F16, and 0.36's experts ignore them."""
    copy = shutil.copytree(miniature("Llama 3", scheme), tmp_path / "copy")
    edit_quantization(copy, lambda _, group: group["input_activations"].update(change))
    status, result, _ = compare(original, copy, *LAX)
    assert (status, "input_activations are none that go" in str(result["unmeasured"])) == (1, True)


def test_static_zero_points_are_still_simulated(compare, original, copy):
    def add_scales(tensors):
        for module in [name.removesuffix(".weight_scale") for name in tensors if name.endswith(".weight_scale")]:
            tensors[f"{module}.input_scale"] = torch.tensor([0.05])
            tensors[f"{module}.input_zero_point"] = torch.tensor([-3], dtype=torch.int8)

    static = {"symmetric": False, "dynamic": False, "strategy": "tensor"}
    edit_quantization(edit_tensors(copy, add_scales), lambda _, group: group["input_activations"].update(static))
    status, result, _ = compare(original, copy, *LAX, "--accept-unmeasured")
    assert (status, result["copy"]["rounds_activations"], bool(result["unmeasured"])) == (0, True, True)
    edit_tensors(copy, lambda tensors: tensors["model.layers.0.self_attn.q_proj.input_zero_point"].fill_(127))
    status, _, said = compare(original, copy, *LAX)
    assert (status, "vLLM keeps one input scale and zero point" in said) == (2, True)


def test_a_dequantized_weight_must_be_near_the_quantized_originals(compare, copy, tmp_path):
    plain = ours(copy, tmp_path / "plain", "bf16")
    assert compare(copy, plain, *LAX)[0] == 0
    status, _, said = compare(copy, edit_tensors(plain, lambda tensors: tensors[f"{DOWN}.weight"].mul_(2)), *LAX)
    assert (status, f"{DOWN}.weight is far from" in said) == (1, True)


@pytest.mark.parametrize("how", ["split", "split and scaled", "left whole"])
def test_dequantized_experts_are_excused_only_for_their_dtype(compare, miniature, tmp_path, how):
    """vLLM 0.22 reads every layer's experts as it read the first, and leaves the others empty."""
    plain, split = miniature("Qwen3.5-MoE"), miniature("Qwen3.5-MoE", "fp8-block")
    stacks = {name: each for name, each in load_file(plain / "model.safetensors").items() if ".experts." in name}
    first = "layers.0.mlp.experts."

    def restack(tensors):
        for name in [name for name in tensors if ".experts." in name]:
            del tensors[name]
        tensors |= stack_up(stacks, formulas.fp8_block)

    def edit_first_layer(tensors):
        names = [name for name in tensors if first in name]
        if how == "split and scaled":
            tensors[names[0]].mul_(3)
        if how == "left whole":
            tensors |= {name: stacks[name] for name in stacks if first in name}
            for name in names:
                del tensors[name]

    original = with_tensors(split, tmp_path / "original", restack)
    copy = edit_tensors(ours(plain, tmp_path / "copy", "fp8-block", ignore=[f"re:.*{first}*"]), edit_first_layer)
    status, _, said = compare(original, copy, *LAX)
    assert status == (how != "split"), said
    assert ("is far from" in said, "left a stack" in said) == (how == "split and scaled", how == "left whole")


def test_modelopts_file_may_not_outlast_its_scales(compare, original, tmp_path):
    source = shutil.copytree(original, tmp_path / "source")
    (source / "hf_quant_config.json").write_text('{"quantization": {"quant_algo": "FP8"}}')
    status, _, said = compare(source, shutil.copytree(source, tmp_path / "copy"), *LAX)
    assert (status, "take the unquantized weights for quantized" in said) == (1, True)


@pytest.mark.parametrize(
    ("scheme", "harmless", "large"), [("FP8_DYNAMIC", 1, 256), ("W8A8", 256, 3e38), ("MXFP8", 127, 127 + 8)]
)
def test_a_scale_that_overflows_in_16_bits_bars_a_pass(compare, original, tmp_path, scheme, harmless, large):
    copy = ours(original, tmp_path / "copy", scheme)
    edit_tensors(copy, lambda tensors: tensors[f"{DOWN}.weight"].view(torch.uint8)[0].zero_())
    for scale in (harmless, large):
        edit_tensors(copy, lambda tensors, scale=scale: tensors[f"{DOWN}.weight_scale"][0].fill_(scale))
        status, _, said = compare(original, copy, *LAX)
        assert (status, "may overflow in 16 bits" in said) == (scale == large, scale == large)


def test_a_quantized_indexer_bars_a_pass(compare, tmp_path):
    family = FAMILIES["DeepSeek-V3"]
    settings = family.settings | {"index_topk": 512, "index_n_heads": 2, "mlp_layer_types": ["dense", "dense"]}
    source = save_miniature(replace(family, model_type="glm_moe_dsa", settings=settings, landmarks=""), tmp_path / "a")
    save_tokenizer(source)
    status, result, _ = compare(source, ours(source, tmp_path / "copy", "FP8_DYNAMIC"), *LAX)
    assert (status, ".indexer." in str(result["unmeasured"])) == (1, True)
    assert compare(source, ours(source, tmp_path / "skipped", "FP8_DYNAMIC", ignore=["re:.*indexer"]), *LAX)[0] == 0


def test_a_quantized_compressor_bars_a_pass(compare, tmp_path, monkeypatch):
    monkeypatch.delitem(table.FAMILIES["deepseek_v4"]["skipped"], "compressor")
    source = make_model("DeepSeek-V4", tmp_path / "source")
    copy = ours(source, tmp_path / "copy", "FP8_DYNAMIC", ignore=["re:.*indexer"], include=["re:.*compressor.wkv"])
    status, result, _ = compare(source, copy, *LAX)
    assert (status, "attn.compressor.wkv" in str(result["unmeasured"])) == (1, True)


def test_keys_that_a_shared_cache_leaves_unused_need_only_be_near(compare, tmp_path):
    source, keys = make_model("Gemma 4 E2B", tmp_path / "source"), "model.language_model.layers.2.self_attn.k_proj"
    copy = ours(source, tmp_path / "copy", "FP8_DYNAMIC")
    assert compare(source, copy, *LAX)[0] == 0
    edit_tensors(copy, lambda tensors: tensors[f"{keys}.weight_scale"].mul_(4))
    status, result, _ = compare(source, copy, *LAX)
    assert (status, f"{keys}.weight is far" in str(result["unmeasured"])) == (1, True)


def test_a_copy_with_no_quantized_weight_may_not_ask_for_quantization(compare, tmp_path):
    """By this key, vLLM quantizes the weights as it loads them."""
    original = make_model("Gemma 3", tmp_path / "original")
    copy = shutil.copytree(original, tmp_path / "copy")
    assert compare(original, copy, *LAX)[0] == 0
    edit_json(copy / "config.json", lambda it: it["text_config"].update(compression_config={"quant_method": "fp8"}))
    status, _, said = compare(original, copy, *LAX)
    assert status == 1
    assert "no quantization_config at its top level" in said


def test_an_adapter_that_both_have_is_not_measured(compare, original, copy, tmp_path):
    original = shutil.copytree(original, tmp_path / "original")
    for folder in (original, copy):
        (folder / "adapter_config.json").write_text("{}")
    status, _, said = compare(original, copy, *LAX)
    assert status == 1
    assert "was not applied here" in said


@pytest.mark.parametrize("name", ["chat_template.jinja", "model.safetensors"])
def test_a_hub_name_stands_for_what_is_published_and_not_for_its_cache(compare, miniature, hub, tmp_path, name):
    original, good = miniature("Llama 3"), miniature("Llama 3", "int8")
    published = shutil.copytree(good, tmp_path / "published")
    data = (good / name).read_bytes()
    (published / name).write_bytes(data[: -len(data) // 4].ljust(len(data), b"0"))
    hub.publish("org/copy", published)
    Path(hf_hub_download("org/copy", name)).write_bytes(data)
    assert compare(original, "org/copy", *LAX)[0] == 1
    assert Path(hf_hub_download("org/copy", name)).read_bytes() == (published / name).read_bytes()
