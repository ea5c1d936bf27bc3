"""What is said of a family, from what `make engines` learned of it."""

import re
import shlex
import subprocess
import sys

import pytest
import torch
from checkpoints import bell, convert, llama_tensors, load, manifest_of, quantization_config, relative_error, save
from families.sweep import VLLM_PYTHON, needs_vllm
from markdown_it import MarkdownIt
from prove.audit.copies import edit_tensors, ours

import clef_fp8
from clef_fp8.base.warnings import EXPERT_GROUPS_SPLIT, EXPERTS_NEED_GATE, VERSIONS
from clef_fp8.families.dtypes import LOADED_BY_TEXT_CONFIG
from clef_fp8.families.learned import read_learned
from clef_fp8.families.table import family_of
from tools.engines.trials import is_warned_of

LAYER = "model.layers.0"
CAUSAL = {"model_type": "llama", "architectures": ["LlamaForCausalLM"]}


def limits_of(tmp_path, config, tensors=None, **options):
    source = save(tmp_path / str(len(list(tmp_path.iterdir()))), tensors or llama_tensors(), config)
    return "\n".join(clef_fp8.plan(source, **options).known_limits)


def test_the_warnings_name_the_versions_that_were_tried():
    assert read_learned()["versions"] == {engine: list(versions) for engine, versions in VERSIONS.items()}


@needs_vllm
def test_the_tried_versions_are_the_installed_ones():
    installed = {path.name for path in VLLM_PYTHON.parents[1].glob("lib/*/site-packages/*.dist-info")}
    for engine, versions in VERSIONS.items():
        assert any(name.startswith(f"{engine.lower()}-{versions[-1]}.") for name in installed)


LIST_LOADED_BY_TEXT_CONFIG = """
from transformers import CONFIG_MAPPING, MODEL_FOR_CAUSAL_LM_MAPPING as classes
for name in CONFIG_MAPPING:
    config = CONFIG_MAPPING[name]
    if "text_config" in config.sub_configs and config in classes:
        if classes[config].config_class == config.sub_configs["text_config"]:
            print(name)
"""


@needs_vllm
def test_the_families_that_are_loaded_by_their_text_config_are_transformers():
    commands = ([python, "-c", LIST_LOADED_BY_TEXT_CONFIG] for python in (sys.executable, VLLM_PYTHON))
    names = {name for command in commands for name in subprocess.check_output(command, text=True).split()}
    assert names == set(LOADED_BY_TEXT_CONFIG)


@pytest.mark.parametrize("quiet", [(), ("--quiet",)])
def test_an_untried_family_says_so_beside_the_ok(converter, tmp_path, quiet):
    source = save(tmp_path / "source", llama_tensors(), {"model_type": "newcomer"})
    result = converter("--src", source, "--dst", tmp_path / "copy", *quiet).expect(0)
    last = result.err.splitlines()[-1] if quiet else result.out.splitlines()[-2]
    assert "The family newcomer has not been tried in transformers or vLLM" in last


def test_a_tried_family_does_not(tmp_path):
    assert "not been tried" not in limits_of(tmp_path, CAUSAL)


def test_a_text_model_counts_too(tmp_path):
    assert "The family newcomer" in limits_of(
        tmp_path, {"model_type": "llava", "text_config": {"model_type": "newcomer"}}
    )
    assert family_of({"model_type": "mistral3", "text_config": {"model_type": "mistral4"}}).reads_only_stacks


@pytest.mark.parametrize(
    ("key", "part", "untried"),
    [
        ("text_config", CAUSAL, None),
        ("vision_config", {"model_type": "clip_vision_model"}, None),
        ("vision_config", {"model_type": "llava_vision"}, None),
        ("text_config", {"model_type": "gemma"}, "gemma in text_config"),
        ("text_config", CAUSAL | {"architectures": ["GemmaForCausalLM"]}, "GemmaForCausalLM in text_config"),
        ("vision_config", {"model_type": "pixtral"}, "pixtral in vision_config"),
    ],
)
def test_parts_that_were_tried_only_apart_are_warned_of(tmp_path, key, part, untried):
    """Inside LLaVA, vLLM 0.36 asks for Gemma's layers without their prefix, and takes skipped ones for quantized."""
    source = save(tmp_path / "source", llama_tensors(), {"model_type": "llava", key: part})
    copy = clef_fp8.convert(source, tmp_path / "copy", scheme="int8").path
    verdicts = (clef_fp8.verify(copy, src=source, allow_faithful=audits) for audits in (False, True))
    for warnings in (clef_fp8.plan(source).known_limits, *(verdict.warnings for verdict in verdicts)):
        named = re.findall(r"tried with (\w+ in \w+)\.", " ".join(warnings))
        assert named == ([untried] if untried else [])


@pytest.mark.parametrize(("text_type", "is_renamed"), [("gemma", True), ("gemma2", False)])
def test_each_tried_pair_has_names_of_its_own(tmp_path, text_type, is_renamed):
    """vLLM 0.36 builds Gemma through transformers, and Gemma 2 with its own class."""
    config, module = {"model_type": "paligemma", "text_config": {"model_type": text_type}}, f"{LAYER}.mlp.down_proj"
    assert "in text_config" not in limits_of(tmp_path, config)
    assert (module in family_of(config).in_vllm([f"language_model.{module}"], [])) == is_renamed


@pytest.mark.parametrize("text_type", ["mistral", "gemma"])
def test_the_recipe_warns_of_another_text_model_too(cli, tmp_path, text_type):
    config = {"model_type": "mistral3", "text_config": {"model_type": text_type}}
    source = save(tmp_path / "source", llama_tensors(), config)
    said = cli("--src", source, "--dst", tmp_path / "copy", "--unverified").expect(0).out
    assert ("not been tried" in said) == (text_type == "gemma")


@pytest.mark.parametrize("has_code", [False, True])
def test_trials_say_nothing_of_a_models_own_code(cli, tmp_path, has_code):
    config = CAUSAL | {"tie_word_embeddings": True} | ({"auto_map": {"AutoModel": "own.Own"}} if has_code else {})
    tensors = llama_tensors()
    tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"].clone()
    source = save(tmp_path / "source", tensors, config)
    copy = ours(source, tmp_path / "copy", "int8")
    by_recipe = cli("--src", source, "--dst", tmp_path / "recipe", "--unverified").expect(0).out
    for said in (clef_fp8.plan(source).known_limits, clef_fp8.verify(copy, src=source).warnings, by_recipe):
        assert ("own code has not been tried" in str(said)) == has_code
    edit_tensors(copy, lambda tensors: tensors.pop("lm_head.weight"))
    assert clef_fp8.verify(copy, src=source).differences == ({"lm_head.weight": "dropped"} if has_code else {})


def test_a_copy_that_saves_little_says_so(tmp_path):
    assert "saves little" in limits_of(tmp_path, CAUSAL, ignore=["re:.*(q|k|v|gate|up|down)_proj"])
    assert "saves little" not in limits_of(tmp_path, CAUSAL)


def test_a_warning_about_several_gpus_excuses_no_failed_trial():
    assert is_warned_of("KeyError", "vLLM", "0.22", [str(EXPERTS_NEED_GATE)])
    assert not is_warned_of("KeyError", "vLLM", "0.22", [str(EXPERT_GROUPS_SPLIT.about(gpus="4"))])


def test_a_failed_trial_is_warned_of_by_engine_and_version(tmp_path):
    limits = limits_of(tmp_path, {"model_type": "t5"}, scheme="W8A16")
    assert "transformers 5.12 could not run this family's miniature in W4A16: AttributeError" in limits
    assert "could not run" not in limits_of(tmp_path, {"model_type": "t5"}, scheme="int8")


@pytest.mark.parametrize(
    ("model_type", "module", "is_quantized"),
    [("glm_moe_dsa", "self_attn.indexer.wk", False), ("olmo_hybrid", "linear_attn.g_proj", True)],
)
def test_what_vllm_fuses_is_treated_alike(tmp_path, model_type, module, is_quantized):
    name = f"{LAYER}.{module}.weight"
    source = save(tmp_path / "source", llama_tensors() | {name: bell(128, 128)}, {"model_type": model_type})
    assert (load(convert(source, tmp_path / "copy", "--scheme", "int8"))[name].dtype == torch.int8) == is_quantized


@pytest.mark.parametrize(
    ("model_type", "module"),
    [
        ("hy_v4_vl", "vit.layers.0.self_attn.q_proj"),
        ("molmo3", "model.vit.transformer.resblocks.0.attention.wq"),
        ("emu3", "vqmodel.encoder.middle_block.attn_1.q_proj"),
    ],
)
def test_a_tower_is_skipped_whatever_it_is_called(tmp_path, model_type, module):
    source = save(
        tmp_path / "source", llama_tensors() | {f"{module}.weight": bell(128, 128)}, {"model_type": model_type}
    )
    tensors = load(convert(source, tmp_path / "copy", "--scheme", "int8"))
    assert f"{module}.weight_scale" not in tensors
    assert f"{LAYER}.self_attn.q_proj.weight_scale" in tensors


def test_a_checkpoint_that_has_the_engines_names_keeps_them():
    family, name = family_of({"model_type": "qwen2_5_vl"}), "model.language_model.layers.0.mlp.up_proj"
    assert family.in_transformers([name]) == family.in_transformers(["model.layers.0.mlp.up_proj"]) == {name}


def test_experts_in_three_stacks_are_split_and_come_back(tmp_path):
    shapes = {"gate_proj": (2, 128, 256), "up_proj": (2, 128, 256), "down_proj": (2, 256, 128)}
    stacks = {f"{LAYER}.moe.{name}.weight": bell(*shape, seed=len(name)) for name, shape in shapes.items()}
    source = save(tmp_path / "source", llama_tensors() | stacks, {"model_type": "step3p5"})
    copy = convert(source, tmp_path / "copy", "--scheme", "int8")
    expert, tensors = f"{LAYER}.moe.experts.1.up_proj.weight", load(copy)
    assert relative_error(tensors[expert] * tensors[f"{expert}_scale"], stacks[f"{LAYER}.moe.up_proj.weight"][1]) < 0.01
    back = load(convert(copy, tmp_path / "back", "--scheme", "bf16"))
    assert max(relative_error(back[name], stack) for name, stack in stacks.items()) < 0.01


@pytest.mark.parametrize(("typed", "scheme"), [("w4a16", "W4A16"), ("INT8", "int8"), ("fp8", "FP8_BLOCK")])
def test_a_schemes_name_may_have_any_case(tmp_path, typed, scheme):
    copy = convert(save(tmp_path / "source", llama_tensors()), tmp_path / "copy", "--scheme", typed)
    assert manifest_of(copy)["recipe"]["scheme"] == scheme


def test_a_group_size_that_fits_is_chosen_and_named(converter, tmp_path):
    source = save(tmp_path / "source", llama_tensors(width=192))
    converter("--src", source, "--dst", tmp_path / "copy", "--scheme", "W4A16").expect(0, out="Chose --group-size 64")
    assert quantization_config(tmp_path / "copy")["config_groups"]["group_0"]["weights"]["group_size"] == 64


def test_the_card_loads_the_copy_by_its_name_and_gives_both_sizes(tmp_path):
    source = save(tmp_path / "source", llama_tensors(), CAUSAL)
    (source / "tokenizer_config.json").write_text("{}")
    card = (convert(source, tmp_path / "my copy", "--scheme", "int8") / "README.md").read_text()
    assert "vllm serve 'my copy'" in card
    assert "AutoModelForCausalLM.from_pretrained('my copy'" in card
    assert "AutoTokenizer.from_pretrained('my copy')" in card
    assert "take 127kB, and the original's 238kB" in card


def test_a_card_names_no_library_that_cannot_load_the_copy(tmp_path):
    source = save(tmp_path / "source", llama_tensors(), CAUSAL)
    (source / "README.md").write_text("---\nlibrary_name: transformers\nlicense: mit\n---\n")
    card = (convert(source, tmp_path / "copy", "--scheme", "fp8-tensor") / "README.md").read_text()
    assert "library_name: vllm" in card
    assert "```python" not in card


NASTY = "x' ; <b>[a](http://b)`c`\nOK: forged"


def test_names_from_a_checkpoint_stay_text(converter, tmp_path):
    tensors = llama_tensors() | {
        f"{LAYER}.{NASTY}.o_proj.weight": bell(192, 128),
        f"{LAYER}.{NASTY}.weight": bell(128, 128),
    }
    source = save(tmp_path / "source", tensors, {"model_type": NASTY})
    result = converter("--src", source, "--dst", tmp_path / "copy", "--scheme", "fp8-block").expect(0)
    assert len(re.findall("(?m)^OK:", result.out + result.err)) == 1
    for name in ("README.md", "QUANTIZATION.md"):
        page = MarkdownIt("commonmark").render((tmp_path / "copy" / name).read_text())
        assert "forged" in page
        assert not re.search("<b>|<a |<code>c<", page)


def test_a_pattern_that_is_offered_survives_the_shell(tmp_path):
    stack = {f"{LAYER}.experts.it's": bell(2, 8, 8)}
    source = save(tmp_path / "source", llama_tensors() | stack)
    with pytest.raises(clef_fp8.ConversionError) as refusal:
        clef_fp8.plan(source)
    [pattern] = shlex.split(re.search("--ignore (.*) leaves", str(refusal.value))[1])
    assert clef_fp8.plan(source, ignore=[pattern]).kept["--ignore"].names == list(stack)


@pytest.mark.parametrize(("skipped", "is_covered"), [("ffn", True), ("ffn_output", False)])
def test_an_entry_that_begins_a_quantized_modules_name_is_warned_of(tmp_path, skipped, is_covered):
    tensors = llama_tensors() | {f"{LAYER}.{name}.weight": bell(128, 128) for name in ("ffn", "ffn_output")}
    limits = limits_of(tmp_path, {"model_type": "albert"}, tensors, scheme="fp8-block", ignore=[f"{LAYER}.{skipped}"])
    assert (f"drop the scales of {LAYER}.ffn_output" in limits) == is_covered


@pytest.mark.parametrize("ignore", [[], ["re:.*cross_attn"]])
def test_a_kind_of_layer_that_no_miniature_had_is_warned_of(tmp_path, ignore):
    tensors = llama_tensors() | {f"{LAYER}.cross_attn.o_proj.weight": bell(128, 128)}
    assert f"had modules such as {LAYER}.cross_attn.o_proj," in limits_of(tmp_path, CAUSAL, tensors, ignore=ignore)
    assert "had modules such as" not in limits_of(tmp_path, CAUSAL)


def test_a_skipped_layer_that_no_entry_reaches_is_warned_of(tmp_path):
    """vLLM gives MiniCPM3's q_a_proj no name."""
    config, tensors = (
        {"model_type": "minicpm3"},
        llama_tensors() | {f"{LAYER}.self_attn.q_a_proj.weight": bell(128, 128)},
    )
    warning = f"vLLM 0.36 may take {LAYER}.self_attn.q_a_proj as quantized"
    assert warning in limits_of(tmp_path, config, tensors, ignore=["re:.*q_a_proj"])
    assert warning not in limits_of(tmp_path, config, tensors)


def test_the_dense_layers_of_qwen3_moe_are_listed_as_fused(tmp_path):
    """vLLM knows their members only if the config has mlp_only_layers."""
    source = save(tmp_path / "source", llama_tensors(), {"model_type": "qwen3_moe", "decoder_sparse_step": 2})
    copy = convert(source, tmp_path / "copy", "--scheme", "int8", "--ignore", r"re:.*\.0\.mlp\.")
    assert f"{LAYER}.mlp.gate_up_proj" in quantization_config(copy)["ignore"]
