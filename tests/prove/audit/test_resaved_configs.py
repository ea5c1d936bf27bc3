"""oneshot saves the config anew with its own transformers, and another release may read that otherwise."""

import json
import subprocess
import sys

import pytest
import transformers
from checkpoints import ROOT, edit_json, read
from families.sweep import VLLM_PYTHON, needs_vllm
from presets import EXHAUSTIVE
from prove.audit.copies import assert_different, ours, tiny_llama

from clef_fp8 import verify
from clef_fp8.families.learned import read_learned
from clef_fp8.prove.audit.files.judge import Judge
from clef_fp8.prove.audit.files.other_versions import (
    ALIASES,
    CHANGED_DEFAULTS,
    OVERRIDDEN_ALIKE,
    TIED,
    TIED_BY_TEXT_CONFIG,
    UNSAVED_DEFAULTS,
)

# As releases from before transformers 5 spell them.
ROPES = {
    "usual": {"rope_theta": 500_000.0},
    "rebased": {"rope_theta": 123_456.0},
    "yarn": {"rope_theta": 500_000.0, "rope_scaling": {"rope_type": "yarn", "factor": 8.0}},
    "partial": {"rope_theta": 500_000.0, "rotary_dim": 32},
    "partial twice": {"rope_theta": 500_000.0, "rotary_dim": 32, "partial_rotary_factor": 0.25},
}
SAVE_ANEW = """
import contextlib, sys, transformers
for folder in sys.argv[1:]:
    with contextlib.suppress(Exception):
        transformers.AutoConfig.from_pretrained(f"{folder}/original").save_pretrained(f"{folder}/copy")
"""
# Without what stands beside the layers' own ropes, which no layer reads.
READ_ROPES = """
import json, sys, transformers
def read(folder):
    try:
        rope = transformers.AutoConfig.from_pretrained(folder).get_text_config().rope_parameters
    except Exception:
        return None
    return {key: each for key, each in rope.items() if isinstance(each, dict)} or rope
print(json.dumps(list(map(read, sys.argv[1:]))))
"""

JUDGE = """
import json, pathlib, sys
from clef_fp8.prove.audit.files.judge import Judge
def judge(folder):
    sides = ({"config.json": pathlib.Path(folder, side, "config.json").read_bytes()} for side in ("original", "copy"))
    return [fault for _, fault in Judge(*sides, "bfloat16", False).find_faults(["config.json"])]
print(json.dumps(list(map(judge, sys.argv[1:]))))
"""

# For each plain setting of each config: its default, and of another value, what is loaded and what else it changes.
ASK_OF_SETTINGS = """
import copy, json, sys, transformers
def load(config):
    try:
        return vars(transformers.CONFIG_MAPPING[config["model_type"]].from_dict(copy.deepcopy(config)))
    except Exception:
        return {}
def ask(config, key):
    rest = {name: value for name, value in config.items() if name != key}
    value = config[key]
    other = not value if isinstance(value, bool) else 2 * value or 2
    before, after = load(config), load(rest | {key: other})
    overridden = [name for name in rest if type(rest[name]) is not dict and before.get(name) != after.get(name)]
    answer = {"default": load(rest).get(key), "loaded": after.get(key, other)}
    return answer | {"overrides": overridden if before and after else []}
print(json.dumps([ask(config, key) for config, key in json.load(sys.stdin)]))
"""
# For every way to state the tie at the top and in text_config. The first states it in neither.
READ_TIES = """
import itertools, json, sys, transformers
def is_tied(model_type, ties):
    try:
        config = transformers.AutoConfig.for_model(model_type).to_dict()
        for section, tie in zip((config, config.get("text_config") or {}), ties):
            section.pop("tie_word_embeddings", None)
            section |= {} if tie is None else {"tie_word_embeddings": tie}
        return transformers.CONFIG_MAPPING[model_type].from_dict(config).tie_word_embeddings
    except Exception:
        return None
ways = list(itertools.product((None, True, False), repeat=2))
print(json.dumps({each: [is_tied(each, ties) for ties in ways] for each in sys.argv[1:]}))
"""


def write_pair(folder, original, copy=None):
    for side, config in {"original": original, "copy": copy}.items():
        (folder / side).mkdir(parents=True)
        if config:
            (folder / side / "config.json").write_text(json.dumps(config))
    return folder


def save_as_released(model_type, rope, folder):
    try:
        config = json.loads(transformers.AutoConfig.for_model(model_type).to_json_string())
        text_config = config.get("text_config") or config
        del text_config["rope_parameters"]
    except Exception:  # the family has no such config
        return
    text_config |= rope
    write_pair(folder, config)


def ask(python, script, folders):
    return json.loads(subprocess.check_output([python, "-c", script, *folders], cwd=ROOT))


@needs_vllm
@pytest.mark.parametrize("newest_saves", [False, True])
def test_a_resaved_rope_is_rejected_where_the_other_transformers_reads_another(tmp_path, newest_saves):
    saver, reader = (VLLM_PYTHON, sys.executable) if newest_saves else (sys.executable, VLLM_PYTHON)
    for family in read_learned()["families"]:
        for name, rope in ROPES.items():
            save_as_released(family, rope, tmp_path / f"{family}, {name}")
    subprocess.run([saver, "-c", SAVE_ANEW, *tmp_path.iterdir()], check=True)
    folders = [path.parent.parent for path in tmp_path.glob("*/copy/config.json")]
    ropes = ask(reader, READ_ROPES, [folder / side for folder in folders for side in ("original", "copy")])
    misread = {
        folder.name
        for folder, wanted, found in zip(folders, ropes[::2], ropes[1::2], strict=True)
        if found not in (wanted, None)  # a refusal misleads nobody
    }
    assert len(folders) > 300  # saving passes over any error
    if not EXHAUSTIVE:  # judging takes longest
        always = "llama,", "gemma3,", "minimax_m2,", "olmo3,"
        folders = [each for each in folders if each.name in misread or each.name.startswith(always)]
    faults = dict(zip((folder.name for folder in folders), ask(saver, JUDGE, folders), strict=True))
    assert "olmo3, yarn" in misread
    unread = "vision_config.", "qk_rope_head_dim"  # by READ_ROPES
    rejected = {name for name in faults for each in faults[name] if "rope" in each and not each.startswith(unread)}
    assert rejected == misread | {"olmo3, partial twice"}  # Olmo 3 may be respelled only if its rope is the usual one


YARN = {"type": "yarn", "factor": 8.0}
OLMO_3 = {"model_type": "olmo3", "bos_token_id": None, "eos_token_id": 2, "pad_token_id": 1}


@needs_vllm
@pytest.mark.parametrize(
    ("before", "after"),
    [
        ({}, {"rope_theta": 10_000.0}),
        ({}, {"rope_theta": 500_000.0}),
        (
            {"rope_theta": 500_000.0, "rope_scaling": YARN | {"rope_type": "yarn"}},
            {"rope_theta": 500_000.0, "rope_parameters": YARN},
        ),
    ],
)
def test_neither_version_accepts_a_rope_of_olmo3_that_one_reads_otherwise(tmp_path, before, after):
    write_pair(tmp_path, OLMO_3 | before, OLMO_3 | after)
    pythons = sys.executable, VLLM_PYTHON
    ropes = [ask(python, READ_ROPES, [tmp_path / "original", tmp_path / "copy"]) for python in pythons]
    assert sorted(wanted == found for wanted, found in ropes) == [False, True]
    for python in pythons:
        assert "rope" in str(ask(python, JUDGE, [tmp_path]))


@needs_vllm
def test_the_newest_transformers_rejects_its_own_saves_where_an_older_one_does(tmp_path):
    misread = [
        {"model_type": "phi", "partial_rotary_factor": 0.375},
        {"model_type": "stablelm", "partial_rotary_factor": 1.0},
        {"model_type": "gemma4_text", "global_head_dim": 128},
        {"model_type": "granitemoehybrid", "num_hidden_layers": 2, "layer_types": ["mamba", "attention"]},
        {"model_type": "zamba2"},
    ]
    alike = [{"model_type": "phi", "partial_rotary_factor": 0.5}, {"model_type": "llama", "partial_rotary_factor": 0.5}]
    tokens = {"bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0}
    folders = [write_pair(tmp_path / str(number), config | tokens) for number, config in enumerate(misread + alike)]
    subprocess.run([VLLM_PYTHON, "-c", SAVE_ANEW, *folders], check=True)
    faults = ask(VLLM_PYTHON, JUDGE, folders)
    assert list(map(bool, faults)) == [True] * len(misread) + [False] * len(alike), faults
    assert all(ask(sys.executable, JUDGE, folders[: len(misread)]))


@needs_vllm
@pytest.mark.parametrize(
    ("model_type", "key", "value", "is_needed"),
    [
        ("qwen2_vl", "tie_word_embeddings", True, True),
        ("glm4v", "tie_word_embeddings", True, True),
        ("gemma3", "tie_word_embeddings", True, False),
        ("llava", "tie_word_embeddings", True, False),
        ("qwen2_5_vl", "rms_norm_eps", 1e-5, True),
        ("qwen2_5_vl", "rms_norm_eps", 1e-6, False),
    ],
)
def test_a_key_that_text_config_repeats_may_be_needed_at_the_top(tmp_path, model_type, key, value, is_needed):
    config = json.loads(transformers.AutoConfig.for_model(model_type).to_json_string())
    config.pop(key, None)
    config["text_config"][key] = value
    write_pair(tmp_path, config | {key: value}, config)
    [old], [new] = (ask(python, JUDGE, [tmp_path]) for python in (sys.executable, VLLM_PYTHON))
    assert bool(old) == is_needed, old
    assert new or not is_needed


@needs_vllm
def test_the_table_holds_every_family_that_only_the_newest_transformers_ties_by_its_text_config():
    families = read_learned()["families"] if EXHAUSTIVE else ["llava", *TIED_BY_TEXT_CONFIG]
    old, new = (ask(python, READ_TIES, families) for python in (sys.executable, VLLM_PYTHON))
    pairs = {family: set(zip(old[family], new[family], strict=True)) for family in families}
    differing = [family for family in families if pairs[family] & {(True, False), (False, True)}]
    assert {family: old[family][0] for family in differing} == TIED_BY_TEXT_CONFIG


@needs_vllm
@pytest.mark.parametrize(
    ("model_type", "key", "before", "after"),
    [
        ("paddleocr_vl", TIED, False, True),
        ("gemma", "hidden_act", "gelu", "gelu_pytorch_tanh"),
        ("gemma", "hidden_act", None, "gelu"),
        ("gemma2", "_attn_implementation", "eager", None),
        ("qwen3_5_text", "layer_types", None, ["mamba", "mamba", "mamba", "full_attention"] * 8),
        ("deepseek_v32", "layer_types", None, ["qwen_sparse_attention"] * 61),
        ("deepseek_v32", "layer_types", ["deepseek_sparse_attention"] * 61, ["indexed_attention"] * 61),
    ],
)
def test_neither_version_accepts_a_value_that_only_one_overrides(tmp_path, model_type, key, before, after):
    config = json.loads(transformers.AutoConfig.for_model(model_type).to_json_string())
    config.pop(key, None)
    write_pair(tmp_path, config if before is None else config | {key: before}, config | {key: after})
    for python in (sys.executable, VLLM_PYTHON):
        assert key in str(ask(python, JUDGE, [tmp_path]))


@needs_vllm
def test_a_null_may_not_hide_the_originals_attention(tmp_path):
    config = {"model_type": "gemma2", "attn_implementation": "eager"}
    write_pair(tmp_path, config, config | {"_attn_implementation": None})
    assert "5.12 obeys it" in str(ask(VLLM_PYTHON, JUDGE, [tmp_path]))


@needs_vllm
def test_the_originals_attention_may_not_be_dropped(tmp_path):
    write_pair(tmp_path, {"model_type": "gemma2", "_attn_implementation": "eager"}, {"model_type": "gemma2"})
    assert "5.12 obeys it" in str(ask(VLLM_PYTHON, JUDGE, [tmp_path]))


@needs_vllm
def test_a_flat_fuyu_may_not_gain_a_text_config(tmp_path):
    write_pair(tmp_path, {"model_type": "fuyu", "rope_theta": 25_000.0})
    subprocess.run([sys.executable, "-c", SAVE_ANEW, tmp_path], check=True)
    ropes = ask(VLLM_PYTHON, READ_ROPES, [tmp_path / "original", tmp_path / "copy"])
    assert [rope["rope_theta"] for rope in ropes] == [25_000, 10_000]
    assert "from a flat config" in str(ask(sys.executable, JUDGE, [tmp_path]))


@pytest.mark.parametrize("mends", [False, True])
def test_the_version_may_not_be_dropped_beside_fix_mistral_regex(tmp_path, mends):
    source = tiny_llama(tmp_path / "source")
    edit_json(source / "config.json", transformers_version="4.57.0")
    edit_json(source / "tokenizer_config.json", **{"fix_mistral_regex": True} if mends else {})
    copy = ours(source, tmp_path / "copy", "int8")
    edit_json(copy / "config.json", transformers_version=None)
    assert verify(copy, src=source).ok != mends


@pytest.mark.parametrize(("model_type", "is_tried"), [("llama", True), ("helium", False)])
def test_a_respelled_config_of_an_untried_family_gets_its_own_warning(tmp_path, model_type, is_tried):
    source = tiny_llama(tmp_path / "source", model_type=model_type)
    copy = ours(source, tmp_path / "copy", "int8")
    edit_json(copy / "config.json", mlp_bias=False)
    verdict = verify(copy, src=source)
    assert (verdict.ok, "misread the changes to mlp_bias" in str(verdict.warnings)) == (True, not is_tried)


@needs_vllm
def test_both_versions_accept_what_releases_state_and_saving_overrides(tmp_path):
    released = [
        {"model_type": "qwen2", "sliding_window": 32_768, "use_sliding_window": False},
        {"model_type": "jamba", "mamba_dt_rank": "auto"},
        {"model_type": "llama4_text", "no_rope_layers": []},
        {"model_type": "deepseek_v32"},
        {"model_type": "glm_moe_dsa"},
        {"model_type": "zamba2", "time_step_limit": None},
        {"model_type": "nemotron_h"},
        {"model_type": "qwen3_5", "text_config": {"rope_parameters": {"partial_rotary_factor": 0.25}}},
        {"model_type": "pixtral", "rope_theta": 10_000.0},
    ]
    tokens = {"bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0}
    folders = [write_pair(tmp_path / config["model_type"], config | tokens) for config in released]
    subprocess.run([sys.executable, "-c", SAVE_ANEW, *folders], check=True)
    for python in (sys.executable, VLLM_PYTHON):
        assert ask(python, JUDGE, folders) == [[]] * len(released)


@needs_vllm
def test_a_head_is_not_surely_tied_if_only_the_newest_transformers_ties_it():
    config = {"model_type": "qwen2_vl", "text_config": {"tie_word_embeddings": True}}
    script = f"from clef_fp8.prove.audit.files.judge import read_ties; print(sorted(map(int, read_ties({config}))))"
    assert [ask(python, script, []) for python in (sys.executable, VLLM_PYTHON)] == [[0, 1], [0, 1]]


@needs_vllm
def test_the_newest_transformers_accepts_the_defaults_that_only_an_older_one_saves(tmp_path):
    families = ["bamba", "falcon_h1", "granitemoehybrid"]
    saved = {family: transformers.AutoConfig.for_model(family) for family in families}
    saved["edited"] = transformers.AutoConfig.for_model("bamba", time_step_max=0.5)
    for name, config in saved.items():
        config.save_pretrained(tmp_path / name / "copy")
        released = read(tmp_path / name / "copy" / "config.json")
        del released["time_step_min"], released["time_step_max"]
        (tmp_path / name / "original").mkdir()
        (tmp_path / name / "original" / "config.json").write_text(json.dumps(released))
    faults = ask(VLLM_PYTHON, JUDGE, [tmp_path / name for name in saved])
    assert faults == [[], [], [], ["time_step_max is 0.5, and in the original absent"]]


def list_default_configs(model_types):
    """With those of their parts."""
    for model_type in model_types:
        try:
            config = json.loads(transformers.AutoConfig.for_model(model_type).to_json_string())
        except Exception:
            continue
        yield config
        parts = (part.get("model_type") for part in config.values() if isinstance(part, dict))
        yield from list_default_configs(part for part in parts if part != model_type)


@needs_vllm
def test_the_tables_hold_every_number_that_the_versions_read_otherwise():
    listed = [model_type for model_type, _ in (*ALIASES, *CHANGED_DEFAULTS)]
    configs = list_default_configs(read_learned()["families"] if EXHAUSTIVE else ["llama", *listed])
    settings = {
        (config["model_type"], key): (config, key)
        for config in configs
        for key, value in config.items()
        if isinstance(value, int | float)
    }
    asked = json.dumps(list(settings.values()))
    answers = (
        json.loads(subprocess.check_output([python, "-c", ASK_OF_SETTINGS], input=asked, text=True))
        for python in (sys.executable, VLLM_PYTHON)
    )
    aliases, defaults = {}, set()
    for setting, old, new in zip(settings, *answers, strict=True):
        if overridden := set(old["overrides"]) ^ set(new["overrides"]):
            aliases[setting] = overridden
        if None not in (old["default"], new["default"]) and old["default"] != new["default"]:
            defaults.add(setting)
        if setting[1] in OVERRIDDEN_ALIKE - {TIED} and None not in (old["default"], new["default"]):
            assert old["loaded"] == new["loaded"], setting
    assert aliases == {setting: {key} for setting, (key, _) in ALIASES.items()}
    assert defaults == CHANGED_DEFAULTS


@needs_vllm
def test_the_table_holds_every_setting_that_only_the_older_version_saves(tmp_path):
    listed = {model_type for model_type, _ in UNSAVED_DEFAULTS}
    configs = list(list_default_configs(read_learned()["families"] if EXHAUSTIVE else ["llama", *listed]))
    folders = [write_pair(tmp_path / str(number), config) for number, config in enumerate(configs)]
    subprocess.run([VLLM_PYTHON, "-c", SAVE_ANEW, *folders], check=True)
    unsaved = {
        (config["model_type"], key): config[key]
        for config, folder in zip(configs, folders, strict=True)
        for saved in folder.glob("copy/config.json")
        for key in config.keys() - read(saved).keys()
    }
    assert unsaved == UNSAVED_DEFAULTS


@pytest.mark.parametrize(
    ("config", "fault"),
    [
        ({"model_type": "longcat_flash", "num_layers": 28}, None),
        ({"model_type": "longcat_flash", "num_layers": 30}, "5.27 sets num_layers by it"),
        ({"model_type": "glm_moe_dsa", "n_routed_experts": 256}, None),
        ({"model_type": "glm_moe_dsa", "n_routed_experts": 128}, "5.27 sets n_routed_experts by it"),
        ({"model_type": "deepseek_v2", "vocab_size": 320}, None),
        ({"model_type": "deepseek_v2"}, "have other defaults"),
        ({"model_type": "qwen3_omni_moe_thinker", "audio_config": {"n_window_infer": 800}}, "audio_config.n_window is"),
    ],
)
def test_a_default_may_be_written_out_only_if_the_other_version_agrees(config, fault):
    config = config | {"bos_token_id": 1, "eos_token_id": 2}  # some readers take no default for these
    saved = transformers.AutoConfig.for_model(**config).to_json_string()
    sides = ({"config.json": text.encode()} for text in (json.dumps(config), saved))
    faults = Judge(*sides, "bfloat16", has_own_class=False).find_faults(["config.json"])
    assert len(faults) == bool(fault), faults
    assert all(fault in text for _, text in faults)


@pytest.mark.parametrize(("limit", "is_same"), [(float("inf"), True), (100.0, False)])
def test_an_infinity_may_be_saved_in_its_newer_spelling(tmp_path, limit, is_same):
    source = tiny_llama(tmp_path / "source")
    edit_json(source / "config.json", model_type="bamba", time_step_limit=[0.0, limit])
    copy = ours(source, tmp_path / "copy", "int8")
    transformers.AutoConfig.from_pretrained(copy, time_step_limit=[0.0, float("inf")]).save_pretrained(copy)
    assert "__float__" in (copy / "config.json").read_text()
    assert verify(copy, src=source).ok == is_same


@pytest.mark.parametrize(("setting", "is_warned_of"), [({"mlp_bias": False}, True), ({"use_cache": True}, False)])
def test_a_config_that_passes_in_another_spelling_gets_a_warning(tmp_path, setting, is_warned_of):
    source = tiny_llama(tmp_path / "source")
    config = read(source / "config.json")
    (source / "config.json").write_text(json.dumps({key: config[key] for key in config.keys() - setting}))
    copy = ours(source, tmp_path / "copy", "int8")
    edit_json(copy / "config.json", **setting)
    verdict = verify(copy, src=source)
    assert verdict.ok
    assert any(f"original in config.json ({min(setting)})" in each for each in verdict.warnings) == is_warned_of


def test_a_key_that_saving_would_move_may_not_be_left_to_its_default(tmp_path):
    """For Olmo 3 the default is 10,000 in transformers 5.12, and 500,000 in 5.27."""
    source = tiny_llama(tmp_path / "source", model_type="olmo3", rope_theta=10_000.0)
    copy = ours(source, tmp_path / "copy", "int8")
    config = read(copy / "config.json")
    del config["rope_theta"]
    (copy / "config.json").write_text(json.dumps(config))
    assert_different(verify(copy, src=source), "config.json", "rope_theta is absent")


def test_the_order_of_two_names_for_one_setting_counts(tmp_path):
    def name_last(folder, key):
        config = read(folder / "config.json")
        (folder / "config.json").write_text(json.dumps({k: config[k] for k in sorted(config, key=lambda k: k == key)}))
        return transformers.AutoConfig.from_pretrained(folder).head_dim

    source = tiny_llama(tmp_path / "source")
    (source / "config.json").write_text(json.dumps({"model_type": "zamba2", "head_dim": 64, "attention_head_dim": 32}))
    copy = ours(source, tmp_path / "copy", "int8")
    wanted = name_last(source, "head_dim")
    for key in ("head_dim", "attention_head_dim"):
        is_same = name_last(copy, key) == wanted
        assert verify(copy, src=source).ok == is_same == (key == "head_dim")
