"""Edits that look like nothing, and that an engine acts on."""

import copy as copying
import json
import random
import re
import shutil
from collections import Counter
from itertools import combinations, pairwise, product

import pytest
import torch
import transformers
from checkpoints import INDEX, bell, edit_json, load, save
from compare_support import make_model
from families.miniatures import FAMILIES, save_miniature
from prove.audit.copies import (
    DOWN,
    assert_different,
    beside_squares,
    edit_file,
    edit_quantization,
    edit_tensors,
    model_free,
    ours,
    tiny_llama,
)
from safetensors.torch import save_file
from transformers.quantizers.quantizer_finegrained_fp8 import FineGrainedFP8HfQuantizer

from clef_fp8 import ConversionError, plan, verify
from clef_fp8.checkpoint.files import HARMLESS
from clef_fp8.families.side_files import may_spell_tokenizer
from clef_fp8.formats.fp8 import Fp8Block
from clef_fp8.prove.audit.files.comparison import FOR_PEOPLE

SOUGHT = ["tekken.json.md", ".tokenizer.model", ".x/consolidated.safetensors", "lost+found/consolidated.safetensors"]
SOUGHT += ["tokenizer_json.md", ".tokenizer", "merges_file.md", "adapter_config.json/a.md"]
SOUGHT += ["report-hf_quant_config.json"]


def list_modelopt_layers(copy, algorithm):
    modules = [name.removesuffix(".weight_scale") for name in load(copy) if name.endswith(".weight_scale")]
    return {module: {"quant_algo": algorithm} for module in modules}


def add_int8_group(target):
    def edit(quantization, group):
        other = copying.deepcopy(group) | {"targets": [target], "format": "int-quantized"}
        other["weights"]["type"] = other["input_activations"]["type"] = "int"
        quantization["config_groups"] = {"first": other} | quantization["config_groups"]

    return edit


def add_attention_group(quantization, _):
    inputs = {"num_bits": 8, "type": "float", "strategy": "tensor"}
    group = {"targets": ["re:.*down_proj$|Attention"], "weights": None, "input_activations": inputs}
    quantization["config_groups"]["attention"] = group


@pytest.mark.parametrize(
    ("edit", "words"),
    [
        (lambda quantization, _: quantization.update(quantization_config={}), "quantization_config is {}"),
        (add_int8_group("re:.*ParallelLinear"), "targets the class"),
        (add_int8_group("re:nothing"), "no module gets its group first"),
        (lambda _, group: group["targets"].append("re:.*Embedding"), "the class VocabParallelEmbedding"),
        (lambda _, group: group["targets"].append("re:.*self_attn$"), "as quantized: model.layers.0.self_attn"),
        (lambda _, group: group["targets"].append("re:.*norm$"), "as quantized: model.layers.0.input_layernorm"),
        (lambda _, group: group.update(targets=["re:.*_proj$|Attention"]), "vLLM drops its group"),
        (add_attention_group, "its target may match more than attention"),
    ],
)
def test_in_the_quantization_config(original, own, edit, words):
    copy = own("FP8_DYNAMIC")
    edit_quantization(copy, edit)
    assert_different(verify(copy, src=original), "config.json", words)


def test_a_null_scale_fmt(original, tmp_path):
    copy = ours(original, tmp_path / "copy", "fp8-block", block_size=(32, 32))
    edit_file(copy / "config.json", lambda config: config["quantization_config"].update(scale_fmt=None))
    assert_different(verify(copy, src=original), "config.json", "scale_fmt is null")


@pytest.mark.parametrize(
    ("family", "edit"),
    [
        ("Qwen3-MoE", lambda config: config.update(expert_dtype="fp4")),
        ("DeepSeek-V4", lambda config: config.pop("expert_dtype")),
    ],
)
def test_the_dtype_of_experts(tmp_path, family, edit):
    source = make_model(family, tmp_path / "source")
    copy = ours(source, tmp_path / "copy", "fp8-block")
    assert verify(copy, src=source).ok
    edit_file(copy / "config.json", edit)
    assert_different(verify(copy, src=source), "config.json", "experts for FP4")


def test_a_head_that_only_text_config_ties_may_not_go(tmp_path):
    source, embedding = make_model("Qwen3-VL", tmp_path / "source"), "model.language_model.embed_tokens.weight"
    edit_file(source / "config.json", lambda config: config.pop("tie_word_embeddings"))
    edit_file(source / "config.json", lambda config: config["text_config"].update(tie_word_embeddings=True))
    edit_tensors(source, lambda tensors: tensors.update({"lm_head.weight": tensors[embedding].clone()}))
    copy = edit_tensors(ours(source, tmp_path / "copy", "W8A16"), lambda tensors: tensors.pop("lm_head.weight"))
    report = transformers.AutoModelForImageTextToText.from_pretrained(copy, output_loading_info=True)[1]
    assert verify(copy, src=source).ok == (not report["missing_keys"])


def test_a_head_that_is_tied_by_default_may_not_be_quantized(tmp_path):
    source = make_model("Gemma 2", tmp_path / "source")
    edit_file(source / "config.json", lambda config: config.pop("tie_word_embeddings"))
    edit_tensors(source, lambda tensors: tensors.update({"lm_head.weight": tensors["model.embed_tokens.weight"] + 0}))
    copy = model_free(source, tmp_path / "copy", "FP8_DYNAMIC", ["re:.*embed_tokens"])
    assert_different(verify(copy, src=source), "config.json", "its head is quantized")


def test_the_processors_own_template_may_not_go(tmp_path):
    source = make_model("Mistral Small 3", tmp_path / "source")
    tokenizer = transformers.AutoTokenizer.from_pretrained(source)
    transformers.LlavaProcessor(transformers.CLIPImageProcessor(), tokenizer, patch_size=14).save_pretrained(source)
    edit_json(source / "processor_config.json", chat_template="Be careful: {{ messages[0].content }}")
    copy = ours(source, tmp_path / "copy", "FP8_DYNAMIC")
    edit_file(copy / "processor_config.json", lambda config: config.pop("chat_template"))
    assert_different(verify(copy, src=source), "processor_config.json", "the processor's chat template")


def test_generation_settings_may_not_go_though_the_config_repeats_them(original, tmp_path):
    source = shutil.copytree(original, tmp_path / "source")
    for name in ("config.json", "generation_config.json"):
        edit_json(source / name, do_sample=True, temperature=0.3)
    copy = ours(source, tmp_path / "copy", "FP8_DYNAMIC")
    (copy / "generation_config.json").unlink()
    assert_different(verify(copy, src=source), "generation_config.json")


@pytest.mark.parametrize("name", SOUGHT)
@pytest.mark.parametrize("has_manifest", [False, True])
def test_a_file_whose_name_a_loader_searches_for(converter, original, tmp_path, name, has_manifest):
    copy = tmp_path / "copy"
    converter("--src", original, "--dst", copy, "--scheme", "W8A8").expect(0)
    (copy / name).parent.mkdir(exist_ok=True)
    (copy / name).touch()
    converter("--verify", copy, "--src", original, *(() if has_manifest else ["--allow-faithful"])).expect(1, out=name)


@pytest.mark.parametrize(
    ("folder", "is_ok"),
    [
        ("additional_chat_templates/a.jinja", False),
        ("vocab.txt", False),
        ("a.safetensors/figures", False),
        ("figures/Llama-3.1-8B/v1.5", True),
    ],
)
def test_a_card_may_not_bring_a_folder_that_is_named_as_a_file(original, tmp_path, folder, is_ok):
    copy = ours(original, tmp_path / "copy", "W8A8")
    (copy / folder).mkdir(parents=True)
    (copy / folder / "README.md").touch()
    assert verify(copy, src=original).ok == is_ok


@pytest.mark.parametrize("dot", ".-_ x")
def test_no_excused_names_spell_the_tokenizers_when_they_are_joined(dot):
    """transformers 5.12 takes its name for an expression, and searches a folder's names with nothing between them."""
    text = f"tokenizer{dot}json"
    for cuts in (*combinations(range(len(text) + 1), 1), *combinations(range(len(text) + 1), 2)):
        first, *between, last = (text[start:end] for start, end in pairwise([0, *cuts, len(text)]))
        for start, end in product([f".{first}", f".{first}/"], [f"{last}.md", last]):
            names = [start, *between, end]
            assert not all(HARMLESS.fullmatch(name) or FOR_PEOPLE.fullmatch(name) for name in names), names


def test_folders_may_not_spell_the_tokenizers_name(tmp_path):
    source = save(tmp_path / "source", {f"{DOWN}.weight": bell(128, 128)})
    copy = ours(source, tmp_path / "copy", "W8A8")
    for name in ("en/notes.md", "a_tok/notes.md", "r_json.md", "ize/notes.md"):
        assert verify(copy, src=source).ok
        (copy / name).parent.mkdir(exist_ok=True)
        (copy / name).touch()
    assert_different(verify(copy, src=source), "tokenizer.json", "other names spell")


def test_whether_names_can_spell_it_agrees_with_trying_every_order():
    chance, text, found = random.Random(0), "a_tokenizer_json_b", Counter()
    for _ in range(200):
        cuts = sorted(chance.sample(range(1, len(text)), 3))
        entries = [text[start:end] + chance.choice(["", "", "", "x"]) for start, end in pairwise([0, *cuts, len(text)])]
        orders = product(entries, repeat=5)  # to be safe, an entry may serve twice
        spells = any(re.search("tokenizer.json", "".join(order)) for order in orders)
        assert may_spell_tokenizer(f"{entry}/a.md" for entry in entries) == spells, entries
        found[spells] += 1
    assert min(found.values()) > 40


@pytest.mark.parametrize("name", ["sub/consolidated.safetensors", "model-00002-of-00002.safetensors"])
def test_an_empty_shard_passes_only_under_a_shards_name(original, own, name):
    copy = own("FP8_DYNAMIC")
    (copy / name).parent.mkdir(exist_ok=True)
    save_file({}, copy / name)
    assert verify(copy, src=original).ok == name.startswith("model-")


@pytest.mark.parametrize("family", ["Qwen3-VL-MoE", "Qwen3.5-MoE", "Qwen3-MoE", "Llama 4"])
@pytest.mark.parametrize("scheme", ["fp8-block", "W4A16"])
def test_experts_that_transformers_misreads_are_warned_of(tmp_path, family, scheme):
    source = make_model(family, tmp_path / "source")
    copy = ours(source, tmp_path / "copy", scheme)
    verdict = verify(copy, src=source)
    assert verdict.ok
    is_warned = any(warning.startswith("transformers 5.12") for warning in verdict.warnings)
    auto = getattr(transformers, FAMILIES[family].auto)
    assert is_warned == bool(auto.from_pretrained(copy, output_loading_info=True)[1]["missing_keys"])


def test_a_stack_may_not_stay_whole_beside_one_that_was_split(tmp_path):
    source = make_model("Qwen3.5-MoE", tmp_path / "source")

    def split(tensors):
        for name in [name for name in tensors if name.endswith("experts.down_proj")]:
            layer = name.removesuffix(".down_proj")
            tensors |= {f"{layer}.{n}.down_proj.weight": each.clone() for n, each in enumerate(tensors.pop(name))}

    copy = edit_tensors(ours(source, tmp_path / "copy", "fp8-block", ignore=["re:.*experts.*"]), split)
    assert "left a stack" in str(verify(copy, src=source).differences)


@pytest.mark.parametrize("entry", ["experts_bias", "experts.99.down_proj", "shared_experts.down_proj.bias"])
def test_vllm_skips_experts_whose_name_is_a_part_of_an_entry(tmp_path, entry):
    source = make_model("GLM-4.5", tmp_path / "source")
    copy = ours(source, tmp_path / "copy", "fp8-block")
    assert verify(copy, src=source).ok
    entry = f"model.layers.1.mlp.{entry}"
    edit_file(
        copy / "config.json", lambda config: config["quantization_config"]["modules_to_not_convert"].append(entry)
    )
    assert_different(verify(copy, src=source), "config.json", "its ignore list covers quantized ones")


def test_modelopts_config_has_nothing_beside_its_settings(original, tmp_path):
    copy = ours(original, tmp_path / "copy", "fp8-channel")
    settings = {"quant_algo": "FP8_PER_CHANNEL_PER_TOKEN", "exclude_modules": ["lm_head"]}
    quantization = {"quant_method": "modelopt", "quantization": settings}
    edit_json(copy / "config.json", quantization_config=quantization)
    verdict = verify(copy, src=original)
    assert (verdict.ok, "does not read ModelOpt's format" in verdict.warnings[0]) == (True, True)
    for entry in ("down_proj*", "layers.0*"):  # vLLM looks for these anywhere in a name
        excluding = {"quantization": settings | {"exclude_modules": ["lm_head", entry]}}
        edit_json(copy / "config.json", quantization_config=quantization | excluding)
        assert_different(verify(copy, src=original), "config.json", "covers quantized ones")
    edit_json(copy / "config.json", quantization_config=quantization | {"kv_cache_quant_algo": "FP8"})
    assert_different(verify(copy, src=original), "config.json", "kv_cache_quant_algo")


def test_scales_that_transformers_ignores_are_warned_of(original, tmp_path):
    assert "ignores these scales" in verify(ours(original, tmp_path / "copy", "fp8-tensor"), src=original).warnings[0]


@pytest.mark.parametrize("family", ["Qwen3.5, Clef", "Llama 4"])
def test_a_config_that_misleads_the_text_model_is_warned_of(tmp_path, family):
    source = save_miniature(FAMILIES[family], tmp_path / "source")
    copy = ours(source, tmp_path / "copy", "FP8_DYNAMIC")
    assert not transformers.AutoModelForCausalLM.from_pretrained(copy, output_loading_info=True)[1]["missing_keys"]
    verdict = verify(copy, src=source)
    assert (verdict.grade, beside_squares(verdict)) == ("EXACT", [])
    edit_quantization(copy, lambda q, _: q.update(ignore=[x for x in q["ignore"] if not x.startswith("model.layers")]))
    assert transformers.AutoModelForCausalLM.from_pretrained(copy, output_loading_info=True)[1]["missing_keys"]
    assert "Loaded as a text model" in beside_squares(verify(copy, src=source))[0]


def test_llama_4s_single_experts_are_not_warned_of_where_they_load(tmp_path):
    source = make_model("Llama 4", tmp_path / "source")
    copy = ours(source, tmp_path / "copy", "FP8_DYNAMIC", ignore=[r"re:.*\.experts.*"])
    assert verify(copy, src=source).warnings == []


@pytest.mark.parametrize("ending", [r".block_sparse_moe.(?<=mlp\.)", "_block_sparse_moe_experts", "/block_sparse_moe/"])
def test_an_entry_that_matches_only_once_transformers_has_renamed_it(tmp_path, ending):
    source = make_model("Mixtral", tmp_path / "source")
    copy, entry = ours(source, tmp_path / "copy", "fp8-block"), f"model.layers.0{ending}"
    edit_file(
        copy / "config.json", lambda config: config["quantization_config"]["modules_to_not_convert"].append(entry)
    )
    assert_different(verify(copy, src=source), "config.json", "once it is renamed")


@pytest.mark.parametrize("width", [192, 256])
def test_partial_blocks_are_warned_of(tmp_path, width):
    source = tiny_llama(tmp_path / "source", hidden_size=width)
    ignore = ["lm_head", "re:.*(embed|attn|gate|up).*"]
    verdict = verify(model_free(source, tmp_path / "copy", "FP8_BLOCK", ignore), src=source)
    assert verdict.ok, verdict.differences
    assert any("partial blocks" in warning for warning in verdict.warnings) == (width == 192)


def test_a_key_may_not_be_left_to_its_default(original, own):
    """For some types, vLLM's defaults are not transformers'."""
    copy = own("W8A8")
    edit_file(copy / "config.json", lambda config: config.pop("hidden_act"))
    assert_different(verify(copy, src=original), "config.json", "with other defaults")


@pytest.mark.parametrize(
    ("family", "target"), [("Qwen3.5, Clef", "re:.*lm_head"), ("Mistral Small 3", "language_model.lm_head")]
)
def test_a_targeted_head_must_be_ignored_under_vllms_name(tmp_path, family, target):
    def edit(quantization, group):
        group["targets"].append(target)
        quantization["ignore"] = [name for name in quantization["ignore"] if "lm_head" not in name] + ["lm_head"]

    source = make_model(family, tmp_path / "source")
    copy = ours(source, tmp_path / "copy", "FP8_DYNAMIC")
    edit_quantization(copy, edit)
    assert_different(verify(copy, src=source), "config.json", "vLLM would take unquantized")
    edit_quantization(copy, lambda quantization, _: quantization["ignore"].append("re:.*lm_head"))
    assert verify(copy, src=source).ok


@pytest.mark.parametrize(("block", "is_ok"), [((64, 64), False), ((1, 128), False), ((128, 128), True)])
def test_llama_4s_blocks_must_hold_whole_heads(tmp_path, monkeypatch, block, is_ok):
    source = make_model("Llama 4", tmp_path / "source")
    monkeypatch.setattr(Fp8Block, "find_mismatch", lambda *_: None)  # as another converter would
    copy = ours(source, tmp_path / "copy", "fp8-block", block_size=block)
    assert ("vLLM reorders the rows" not in str(verify(copy, src=source).differences)) == is_ok


@pytest.mark.parametrize("scheme", ["W4A16", "W4A16_ASYM"])
def test_llama_4s_zero_points_stay_behind_in_vllm(tmp_path, scheme):
    source = make_model("Llama 4", tmp_path / "source")
    copy = model_free(source, tmp_path / "copy", scheme, [r"re:(?!language_model.*self_attn)"])
    assert ("vLLM reorders the rows" in str(verify(copy, src=source).differences)) == ("ASYM" in scheme)


@pytest.mark.parametrize("value", [False, 0, "", []])
def test_the_cache_may_not_be_switched_off(original, own, value):
    copy = own("W8A8")
    edit_json(copy / "generation_config.json", use_cache=value)
    assert_different(verify(copy, src=original), "generation_config.json", "use_cache")


@pytest.mark.parametrize("key", ["model.layers.0.mlp.down_proj.weight", "model.layers.0.self_attn.qkv_proj"])
def test_modelopt_lists_only_quantized_modules(original, tmp_path, key):
    copy = ours(original, tmp_path / "copy", "fp8-tensor", ignore=["lm_head", "model.layers.0.mlp.down_proj"])
    layers = list_modelopt_layers(copy, "W8A16_FP8")
    quantization = {"quant_method": "modelopt", "quant_algo": "MIXED_PRECISION", "quantized_layers": layers}
    edit_json(copy / "config.json", quantization_config=quantization)
    assert verify(copy, src=original).ok
    layers[key] = {"quant_algo": "W8A16_FP8"}
    edit_json(copy / "config.json", quantization_config=quantization)
    assert_different(verify(copy, src=original), "config.json", "no quantized module")


@pytest.mark.parametrize("ignore", [["lm_head"], ["lm_head", "re:.*wo$"]])
def test_linears_that_transformers_keeps_in_f32_are_warned_of(tmp_path, monkeypatch, ignore):
    source = make_model("T5", tmp_path / "source")
    copy = ours(source, tmp_path / "copy", "fp8-block", ignore=ignore)
    monkeypatch.setattr(FineGrainedFP8HfQuantizer, "validate_environment", lambda *_, **__: None)  # as on a GPU
    dropped = transformers.AutoModelForSeq2SeqLM.from_pretrained(copy, output_loading_info=True)[1]["unexpected_keys"]
    assert bool(dropped) == (len(ignore) == 1)
    for result in (verify(copy, src=source), plan(source, scheme="fp8-block", ignore=ignore)):
        assert any("drops the scales" in warning for warning in result.warnings) == bool(dropped)


@pytest.mark.parametrize(
    ("entry", "is_ok"),
    [
        (r"re:model\.language_model\.(?<=l\.model\.).*down_proj", False),  # it matches once vLLM 0.36 has renamed it
        (r"re:language_model\.model.*down_proj", False),
        ("re:(?!.*layers)x", True),
    ],
)
def test_an_expression_counts_as_vllm_renames_it(tmp_path, entry, is_ok):
    source = make_model("Qwen3.5, Clef", tmp_path / "source")
    copy = ours(source, tmp_path / "copy", "FP8_DYNAMIC")
    edit_quantization(copy, lambda quantization, _: quantization["ignore"].append(entry))
    verdict = verify(copy, src=source)
    assert (verdict.ok, "covers quantized ones" in str(verdict.differences)) == (is_ok, not is_ok)


def test_modelopts_two_configs_must_agree(original, tmp_path):
    copy = ours(original, tmp_path / "copy", "fp8-tensor")

    def config(algorithm):
        settings = {"quant_algo": "MIXED_PRECISION", "quantized_layers": list_modelopt_layers(copy, algorithm)}
        return {"producer": {"name": "modelopt"}, "quantization": settings}

    scales = {f"{module}.input_scale": torch.tensor(1e-9) for module in list_modelopt_layers(copy, "FP8")}
    edit_tensors(copy, lambda tensors: tensors.update(scales))
    (copy / "hf_quant_config.json").write_text(json.dumps(config("FP8")))
    edit_json(copy / "config.json", quantization_config=config("FP8") | {"quant_method": "modelopt"})
    assert verify(copy, src=original).ok
    edit_json(copy / "config.json", quantization_config=config("W8A16_FP8") | {"quant_method": "modelopt"})
    assert_different(verify(copy, src=original), "hf_quant_config.json", "otherwise than config.json")


@pytest.mark.parametrize("factor", [1, 2])
def test_a_tied_head_may_be_stored_with_the_embeddings_bytes(tmp_path, factor):
    source = tiny_llama(tmp_path / "source", tie_word_embeddings=True)
    head = {"lm_head.weight": load(source)["model.embed_tokens.weight"] * factor}
    copy = edit_tensors(ours(source, tmp_path / "copy", "FP8_DYNAMIC"), lambda tensors: tensors.update(head))
    assert verify(copy, src=source).ok == (factor == 1)


@pytest.mark.parametrize("ignore", [[], ["model.layers.1.mlp.experts*"]])
def test_modelopts_experts_take_the_algorithm_of_the_shared_ones(tmp_path, ignore):
    source = make_model("GLM-4.5", tmp_path / "source")
    copy = ours(source, tmp_path / "copy", "fp8-tensor", ignore=["re:(?!.*shared_experts)"])
    layers = list_modelopt_layers(copy, "W8A16_FP8")
    settings = {"quant_algo": "MIXED_PRECISION", "quantized_layers": layers, "ignore": ignore}
    edit_json(copy / "config.json", quantization_config=settings | {"quant_method": "modelopt"})
    verdict = verify(copy, src=source)
    assert (verdict.ok, "vLLM would take unquantized" in str(verdict.differences)) == (bool(ignore), not ignore)


@pytest.mark.parametrize("empty_columns", [0, 160])
def test_subnormal_nvfp4_scales_are_not_faithful(tmp_path, empty_columns):
    """However many empty blocks have larger ones."""
    original = tiny_llama(tmp_path / "source")
    edit_tensors(original, lambda tensors: tensors[f"{DOWN}.weight"][:, :empty_columns].zero_())

    def round_again(tensors):
        name, values = "model.layers.0.mlp.down_proj.weight", torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
        weight = load(original)[name].float()
        tensors[f"{name}_global_scale"] /= 2**15
        blocks = weight.view(len(weight), -1, 16) * tensors[f"{name}_global_scale"]
        scales = (blocks.abs().amax(-1) / 6 * 2**9).ceil() / 2**9
        scales[scales == 0] = 0.25
        nearest = ((blocks / scales[..., None]).abs()[..., None] - values).abs().argmin(-1)
        codes = (nearest + 8 * (blocks < 0)).to(torch.uint8).view(len(weight), -1)
        tensors[f"{name}_packed"] = codes[:, ::2] | codes[:, 1::2] << 4
        tensors[f"{name}_scale"] = scales.to(torch.float8_e4m3fn)

    copy = edit_tensors(ours(original, tmp_path / "copy", "NVFP4A16"), round_again)
    for sample in (None, 1000):
        verdict = verify(copy, src=original, allow_faithful=True, sample=sample)
        assert_different(verdict, "model.layers.0.mlp.down_proj.weight", "Marlin")


@pytest.mark.parametrize(("factor", "is_zeroed"), [(1, False), (1 / 5, True)])
def test_an_exact_f16_copy_whose_global_scale_overflowed_is_warned_of(tmp_path, factor, is_zeroed):
    source = edit_tensors(
        tiny_llama(tmp_path / "source", torch.float16), lambda tensors: tensors[f"{DOWN}.weight"].mul_(factor)
    )
    copy = ours(source, tmp_path / "copy", "NVFP4A16")
    assert (load(copy)[f"{DOWN}.weight_global_scale"] == 1) == is_zeroed
    for verdict in (verify(copy, src=source), verify(copy, src=source, sample=1000)):
        assert (verdict.grade, f"subnormal scales of {DOWN}" in str(verdict.warnings)) == ("EXACT", is_zeroed)
    assert "Marlin" in str(plan(source, scheme="NVFP4A16").warnings)


@pytest.mark.parametrize(
    ("scheme", "ignore", "crashes"), [("int8", [], True), ("int8", ["re:.*kv_b_proj"], False), ("W8A16", [], False)]
)
def test_kv_b_proj_in_int8_is_warned_of(tmp_path, scheme, ignore, crashes):
    source = make_model("DeepSeek-V3", tmp_path / "source")
    verdict = verify(ours(source, tmp_path / "copy", scheme, ignore=ignore), src=source)
    for warnings in (verdict.warnings, plan(source, scheme=scheme, ignore=ignore).known_limits):
        assert ("kv_b_proj to INT8" in str(warnings)) == crashes


@pytest.mark.parametrize(
    ("scheme", "ignore", "is_misread"),
    [
        ("FP8_DYNAMIC", [], True),
        ("fp8-tensor", [], True),
        ("FP8_DYNAMIC", ["re:.*(o|down)_proj"], False),  # q_proj is square too, but not once it is fused
        ("FP8_BLOCK", [], False),
        ("W8A8", [], False),
    ],
)
def test_square_fp8_layers_that_marlin_transposes_are_warned_of(original, tmp_path, scheme, ignore, is_misread):
    verdict = verify(ours(original, tmp_path / "copy", scheme, ignore=ignore), src=original)
    for warnings in (verdict.warnings, plan(original, scheme=scheme, ignore=ignore).known_limits):
        assert (f"no error: {DOWN}, model.layers.0.self_attn.o_proj." in str(warnings)) == is_misread
        assert ("square FP8 layers" in str(warnings)) == is_misread


@pytest.mark.parametrize(
    ("width", "options", "actorder", "gpus"),
    [
        (768, {"scheme": "W4A16"}, None, "4, 8, 16"),  # Qwen3-30B-A3B's
        (768, {"scheme": "W8A16", "group_size": 32}, None, "16"),
        (768, {"scheme": "MXFP4A16"}, None, "16"),
        (768, {"scheme": "W8A8"}, None, None),
        (2048, {"scheme": "W4A16"}, None, None),
        (2048, {"scheme": "W4A16"}, "static", "2, 4, 8, 16"),
    ],
)
def test_experts_whose_groups_do_not_split_over_gpus_are_warned_of(tmp_path, width, options, actorder, gpus):
    experts = "model.layers.0.mlp.experts.0"
    tensors = {f"{experts}.{name}_proj.weight": bell(width, 128) for name in ("gate", "up")}
    source = save(
        tmp_path / "source", tensors | {f"{experts}.down_proj.weight": bell(128, width)}, {"model_type": "olmoe"}
    )
    copy = ours(source, tmp_path / "copy", **options)
    edit_quantization(copy, lambda _, group: group["weights"].update(actorder=actorder))
    verdict = verify(copy, src=source)
    assert verdict.ok
    for warnings in [verdict.warnings] if actorder else [verdict.warnings, plan(source, **options).known_limits]:
        assert re.findall(r"these tensor-parallel sizes: (.*?)\.", str(warnings)) == ([gpus] if gpus else [])


def test_a_calibrated_input_of_kv_b_proj_is_warned_of(tmp_path):
    source = make_model("DeepSeek-V3", tmp_path / "source")
    copy = ours(source, tmp_path / "copy", "fp8-tensor")
    assert "passing ones" not in str(verify(copy, src=source).warnings)
    scales = {f"{module}.input_scale": torch.ones(1) for module in list_modelopt_layers(copy, "FP8")}
    edit_tensors(copy, lambda tensors: tensors.update(scales))
    edit_quantization(copy, lambda quantization, _: quantization.update(activation_scheme="static"))
    assert "kv_b_proj by passing ones" in str(verify(copy, src=source).warnings)


@pytest.mark.parametrize(
    ("model_type", "words"), [("newcomer", "not been tried"), ("flex_olmo", "vLLM 0.22 could not")]
)
def test_what_the_engines_did_with_the_family_is_said(original, own, tmp_path, model_type, words):
    source, copy = shutil.copytree(original, tmp_path / "source"), own("W8A8")
    for folder in (source, copy):
        edit_json(folder / "config.json", model_type=model_type)
    assert words in str(verify(copy, src=source).warnings)


def test_in_vllm_0_22_the_class_outranks_a_fused_layers_members(original, own):
    def add_group(quantization, group):
        weights_only = group | {"targets": ["re:.*[qkv]_proj$"], "input_activations": None}
        quantization["config_groups"] = {"first": weights_only} | quantization["config_groups"]

    copy = own("FP8_DYNAMIC")
    edit_quantization(copy, add_group)
    assert verify(copy, src=original).ok  # that expression reaches qkv_proj too
    edit_quantization(copy, lambda _, group: group.update(targets=[r"re:.*\.[qkv]_proj$"]))
    assert_different(verify(copy, src=original), "config.json", "choose different groups")


def test_what_vllm_fuses_needs_one_scheme_even_where_we_would_skip_it(tmp_path):
    source = make_model("Qwen3.5, Clef", tmp_path / "source")
    copy = model_free(source, tmp_path / "copy", "FP8_DYNAMIC", ["lm_head", "re:.*(embed|visual|conv1d|in_proj_b)"])
    assert_different(verify(copy, src=source), "config.json", "not quantized alike: language_model.model.layers.0")


def test_modelopts_file_must_name_its_own_method(original, tmp_path):
    copy = ours(original, tmp_path / "copy", "fp8-channel")
    edit_file(copy / "config.json", lambda config: config.pop("quantization_config"))
    settings = {"producer": {"name": "modelopt"}, "quant_algo": "FP8_PER_CHANNEL_PER_TOKEN", "ignore": ["lm_head"]}
    (copy / "hf_quant_config.json").write_text(json.dumps(settings))
    assert_different(verify(copy, src=original), "hf_quant_config.json", "no quant_method")
    edit_json(copy / "hf_quant_config.json", quant_method="modelopt")
    assert verify(copy, src=original).ok
    edit_json(copy / "hf_quant_config.json", quant_method="compressed-tensors")
    assert_different(verify(copy, src=original), "hf_quant_config.json", "quant_method")


@pytest.mark.parametrize("dtype", [torch.float32, torch.float8_e8m0fnu])
def test_modelopts_mxfp8_needs_exponents_for_scales(original, own, dtype):
    def recast(tensors):
        for name in [name for name in tensors if name.endswith("_scale")]:
            tensors[name] = tensors[name].view(torch.float8_e8m0fnu).to(dtype)

    copy, settings = own("MXFP8"), {"quant_method": "modelopt", "quant_algo": "MXFP8", "ignore": ["lm_head"]}
    edit_json(copy / "config.json", quantization_config=settings)
    assert verify(copy, src=original).ok
    assert_different(verify(edit_tensors(copy, recast), src=original), "config.json", "does not describe the tensors")


def test_a_shard_may_not_be_named_like_a_vocabulary(original, own):
    copy, name = edit_tensors(own("W8A8"), lambda _: None), "tekken.json.safetensors"
    index = {"metadata": {}, "weight_map": dict.fromkeys(load(copy), name)}
    (copy / "model.safetensors").rename(copy / name)
    (copy / INDEX).write_text(json.dumps(index))
    assert_different(verify(copy, src=original), INDEX, name)


def test_transformers_own_fp8_config_passes(original, tmp_path):
    copy = ours(original, tmp_path / "copy", "fp8-block")
    config = transformers.FineGrainedFP8Config(modules_to_not_convert=["lm_head"])
    edit_json(copy / "config.json", quantization_config=json.loads(config.to_json_string(use_diff=False)))
    assert verify(copy, src=original).differences == {}


@pytest.mark.parametrize("format", ["fp8", "compressed-tensors"])
@pytest.mark.parametrize(("key_heads", "is_ok"), [(1, False), (2, True)])
def test_members_of_a_fused_layer_must_fill_their_blocks(tmp_path, monkeypatch, format, key_heads, is_ok):
    source = tiny_llama(tmp_path / "source", num_key_value_heads=key_heads)
    monkeypatch.setattr(Fp8Block, "find_mismatch", lambda *_: None)  # as another converter would
    verdict = verify(ours(source, tmp_path / "copy", "fp8-block", format=format), src=source)
    assert (verdict.ok, "after a partial block" in str(verdict.differences)) == (is_ok, not is_ok)


@pytest.mark.parametrize(("family", "is_ok"), [("GLM-4.5", False), ("Qwen3", True)])
def test_a_tied_head_may_go_only_where_vllm_ties_it(tmp_path, family, is_ok):
    source = make_model(family, tmp_path / "source")
    edit_json(source / "config.json", tie_word_embeddings=True)
    edit_tensors(source, lambda tensors: tensors.update({"lm_head.weight": tensors["model.embed_tokens.weight"] + 0}))
    copy = edit_tensors(ours(source, tmp_path / "copy", "FP8_DYNAMIC"), lambda tensors: tensors.pop("lm_head.weight"))
    assert verify(copy, src=source).differences == ({} if is_ok else {"lm_head.weight": "dropped"})


@pytest.mark.parametrize("is_text_tied", [True, False])
def test_a_head_may_go_only_if_text_config_ties_it_too(tmp_path, is_text_tied):
    """Otherwise vLLM leaves it unfilled, with no error."""
    source = save_miniature(FAMILIES["Qwen3.5, Clef"], tmp_path / "source")
    edit_file(source / "config.json", lambda config: config["text_config"].update(tie_word_embeddings=is_text_tied))
    edit_json(source / "config.json", tie_word_embeddings=True)
    edit_tensors(source, lambda it: it["lm_head.weight"].copy_(it["model.language_model.embed_tokens.weight"]))
    copy = edit_tensors(ours(source, tmp_path / "copy", "W8A8"), lambda tensors: tensors.pop("lm_head.weight"))
    assert verify(copy, src=source).differences == ({} if is_text_tied else {"lm_head.weight": "dropped"})


def test_a_tied_head_is_listed_under_its_own_name(tmp_path):
    source = edit_tensors(make_model("Llama 4", tmp_path / "a"), lambda each: each.pop("language_model.lm_head.weight"))
    edit_file(
        source / "config.json", lambda it: [each.update(tie_word_embeddings=True) for each in (it, it["text_config"])]
    )
    copy = ours(source, tmp_path / "copy", "FP8_DYNAMIC")
    assert verify(copy, src=source).ok
    report = transformers.AutoModelForImageTextToText.from_pretrained(copy, output_loading_info=True)[1]
    assert not report["missing_keys"]
    edit_quantization(copy, lambda quantization, _: quantization["ignore"].remove("language_model.lm_head"))
    assert_different(verify(copy, src=source), "config.json", "as quantized: language_model.lm_head")


def test_a_layer_that_vllm_builds_unquantized_is_warned_of(tmp_path):
    source = make_model("LFM2", tmp_path / "source")
    copy = model_free(source, tmp_path / "copy", "FP8_DYNAMIC", ["lm_head", r"re:.*(embed|conv\.conv)"])
    assert "conv.in_proj" in str(verify(copy, src=source).warnings)


@pytest.mark.parametrize(
    ("ending", "is_ok"),
    [("[^[:alpha:]]*$", False), ("(?!x{e<=1})", False), (r"(?:\.\d{1,2}|[a-z_.]+)?(?<!x)\Z", True)],
)
@pytest.mark.filterwarnings("ignore:Possible nested set")
def test_an_expression_must_mean_the_same_to_vllms_regex_module(original, own, ending, is_ok):
    copy, entry = own("W8A8"), f"re:lm_head{ending}"
    edit_quantization(copy, lambda quantization, _: quantization["ignore"].append(entry))
    verdict = verify(copy, src=original)
    assert (verdict.ok, "may not read alike" in str(verdict.differences)) == (is_ok, not is_ok)


def test_an_expression_may_not_reach_a_class_of_the_familys_own(tmp_path):
    source = make_model("DeepSeek-V3", tmp_path / "source")
    copy = ours(source, tmp_path / "copy", "FP8_DYNAMIC")
    edit_quantization(copy, lambda _, group: group["targets"].append("re:DeepSeek.*"))
    assert_different(verify(copy, src=source), "config.json", "targets the class DeepSeek")


def test_a_text_model_that_was_saved_out_of_qwen3_5_keeps_its_skipped_layers(tmp_path):
    whole, source = make_model("Qwen3.5, Clef", tmp_path / "whole"), tmp_path / "source"
    transformers.AutoModelForCausalLM.from_pretrained(whole).save_pretrained(source)
    copy = ours(source, tmp_path / "copy", "FP8_DYNAMIC")
    assert not transformers.AutoModelForCausalLM.from_pretrained(copy, output_loading_info=True)[1]["missing_keys"]
    assert verify(copy, src=source).ok
    edit_quantization(copy, lambda q, _: q.update(ignore=[x for x in q["ignore"] if not x.startswith("model.layers")]))
    assert_different(verify(copy, src=source), "config.json", "transformers would take unquantized")


@pytest.mark.parametrize(
    ("prefix", "kind", "is_warned"),
    [
        ("model.", "ForCausalLM", False),
        ("", "ForCausalLM", False),
        ("x.", "ForCausalLM", True),
        ("model.", "Model", True),
        ("model.", "ForRanking", True),  # vLLM's JinaVLForRanking, a Qwen2-VL, asks for names that no list has
    ],
)
def test_layers_under_a_prefix_that_was_not_tried_are_warned_of(tmp_path, prefix, kind, is_warned):
    def respell(tensors):
        tensors |= {prefix + name.removeprefix("model."): tensors.pop(name) for name in list(tensors)}

    source = edit_tensors(tiny_llama(tmp_path / "source", architectures=[f"Llama{kind}"]), respell)
    for result in (verify(ours(source, tmp_path / "copy", "W8A8"), src=source), plan(source, scheme="W8A8")):
        assert ("with its layers under" in str(result.warnings)) == is_warned


def test_greedy_decoding_may_not_be_left_to_a_default(original, own, tmp_path):
    """The text-generation pipeline of transformers 5.27 samples unless it is told not to."""
    source = shutil.copytree(original, tmp_path / "source")
    edit_json(source / "generation_config.json", do_sample=False)
    assert_different(verify(own("W8A8"), src=source), "generation_config.json", "do_sample is absent")


def test_a_new_index_must_list_every_file(tmp_path):
    source, extra = edit_tensors(tiny_llama(tmp_path / "source"), lambda _: None), {"mtp.norm.weight": torch.ones(8)}
    copy = edit_tensors(ours(source, tmp_path / "copy", "W8A8"), lambda _: None)
    index = {"metadata": {}, "weight_map": dict.fromkeys(load(copy), "model.safetensors")}
    for folder in (source, copy):
        save_file(extra, folder / "mtp.safetensors")
    assert verify(copy, src=source).ok
    (copy / INDEX).write_text(json.dumps(index))
    assert_different(verify(copy, src=source), INDEX, "mtp.norm")


def test_a_huge_block_is_not_one_scale_for_each_weight(original, tmp_path):
    copy = ours(original, tmp_path / "copy", "fp8-tensor")
    edit_quantization(copy, lambda quantization, _: quantization.update(weight_block_size=[2**40, 2**40]))
    with pytest.raises(ConversionError, match="weight_block_size"):
        verify(copy, src=original)


@pytest.mark.parametrize("family", ["BLOOM", "OPT-6.7B"])
def test_a_release_without_its_classs_prefix_keeps_its_skipped_layers(tmp_path, family):
    source = save_miniature(FAMILIES[family], tmp_path / "source")
    copy = ours(source, tmp_path / "copy", "FP8_DYNAMIC", ignore=[r"re:.*\.0\."])
    assert not transformers.AutoModelForCausalLM.from_pretrained(copy, output_loading_info=True)[1]["missing_keys"]
    verdict = verify(copy, src=source)
    assert (verdict.grade, beside_squares(verdict)) == ("EXACT", [])
    edit_quantization(copy, lambda q, _: q.update(ignore=[x for x in q["ignore"] if x.startswith(("h.", "dec", "lm"))]))
    assert_different(verify(copy, src=source), "config.json", "transformers would take unquantized")


@pytest.mark.parametrize(("left_bare", "is_ok"), [("nothing", True), ("ln_f", False), ("h.1", False)])
def test_the_prefix_that_saving_adds_must_be_on_every_name(tmp_path, left_bare, is_ok):
    def add_prefix(tensors):
        tensors |= {f"transformer.{name}": tensors.pop(name) for name in list(tensors) if left_bare not in name}

    source = save_miniature(FAMILIES["BLOOM"], tmp_path / "source")
    assert verify(edit_tensors(ours(source, tmp_path / "copy", "FP8_DYNAMIC"), add_prefix), src=source).ok == is_ok


def test_sentence_transformers_reads_the_list_by_the_inner_models_names(tmp_path):
    source = save_miniature(FAMILIES["Qwen3-Embedding"], tmp_path / "source")
    (source / "modules.json").write_text("[]")
    copy = ours(source, tmp_path / "copy", "FP8_DYNAMIC", ignore=[r"re:.*\.0\."])
    verdict = verify(copy, src=source)
    assert (verdict.grade, verdict.warnings) == ("EXACT", [])
    edit_quantization(copy, lambda q, _: q.update(ignore=[x for x in q["ignore"] if not x.startswith("layers.")]))
    assert transformers.AutoModel.from_pretrained(copy, output_loading_info=True)[1]["missing_keys"]
    assert_different(verify(copy, src=source), "config.json", "transformers would take unquantized")


def test_a_sentence_transformer_that_is_stored_with_a_prefix_is_warned_of(tmp_path):
    source = tiny_llama(tmp_path / "source")
    (source / "modules.json").write_text("[]")
    for result in (verify(ours(source, tmp_path / "copy", "W8A8"), src=source), plan(source, scheme="W8A8")):
        assert "with its layers under model.layers" in str(result.warnings)


@pytest.mark.parametrize("dtype", [None, "bfloat16"])
def test_scales_may_choose_the_dtype_where_the_config_does_not(tmp_path, dtype):
    source = tiny_llama(tmp_path / "source")
    edit_json(source / "config.json", dtype=dtype, torch_dtype=dtype)
    for result in (verify(ours(source, tmp_path / "copy", "int8"), src=source), plan(source, scheme="int8")):
        assert ("have bfloat16 and float32" in str(result.warnings)) == (dtype is None)


@pytest.mark.parametrize(("family", "is_warned"), [("Qwen3.5, Clef", True), ("Mistral Small 3", False)])
def test_scales_may_choose_the_dtype_of_a_model_that_is_loaded_by_its_text_config(tmp_path, family, is_warned):
    source = make_model(family, tmp_path / "source")
    edit_file(source / "config.json", lambda config: config["text_config"].pop("dtype", None))
    for result in (verify(ours(source, tmp_path / "copy", "NVFP4A16"), src=source), plan(source, scheme="NVFP4A16")):
        assert ("have bfloat16 and float32" in str(result.warnings)) == is_warned


def test_a_text_config_that_gains_another_dtype_than_its_tensors_is_warned_of(tmp_path):
    source = make_model("Qwen3.5, Clef", tmp_path / "source")
    edit_file(source / "config.json", lambda config: config["text_config"].pop("dtype", None))
    edit_json(source / "config.json", dtype="float16")
    assert transformers.AutoModelForCausalLM.from_pretrained(source).dtype == torch.bfloat16
    copy = ours(source, tmp_path / "copy", "W8A8")
    edit_file(copy / "config.json", lambda config: config["text_config"].update(dtype="float16"))
    assert "have bfloat16 and float16" in str(verify(copy, src=source).warnings)


def test_we_give_a_bf16_model_no_f16_scales(original, tmp_path, monkeypatch):
    monkeypatch.setattr("clef_fp8.make.decide.converter.choose_scale_dtype", lambda *_: "F16")
    assert verify(ours(original, tmp_path / "copy", "int8"), src=original).grade == "FAITHFUL"


@pytest.mark.parametrize("key", ["is_local", "_from_model_config", "special_tokens_map_file"])
def test_a_key_that_may_differ_may_not_hold_a_second_config(tmp_path, key):
    source = make_model("Llama 4", tmp_path / "source")
    copy = ours(source, tmp_path / "copy", "int8")
    edit_json(copy / "config.json", **{key: True})
    assert verify(copy, src=source).ok
    text_config = json.loads((copy / "config.json").read_text())["text_config"]
    edit_json(copy / "config.json", **{key: text_config | {"hidden_act": "tanh"}})
    assert transformers.Llama4TextConfig.from_pretrained(copy).hidden_act == "tanh"
    assert_different(verify(copy, src=source), "config.json", key)


def test_a_null_use_cache_is_not_the_default(tmp_path):
    source = tiny_llama(tmp_path / "source", model_type="ernie4_5", architectures=["Ernie4_5ForCausalLM"])
    copy = ours(source, tmp_path / "copy", "int8")
    for value in (True, None):
        edit_json(copy / "config.json", use_cache=value)
        assert transformers.AutoConfig.from_pretrained(copy).use_cache is value
        assert verify(copy, src=source).ok == bool(value)
