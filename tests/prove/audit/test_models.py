"""Other architectures than Llama and, with CLEF_PRESETS=all, every family and the real SmolLM2-135M."""

import json
import re
from pathlib import Path

import pytest
import transformers
from checkpoints import SMOLLM, read
from families.miniatures import FAMILIES, save_miniature
from families.sweep import Sweep
from huggingface_hub import snapshot_download
from presets import EXHAUSTIVE, oneshot as bare_oneshot
from prove.audit.copies import assert_different, edit_tensors, gptq, model_free, move_code, oneshot, ours
from prove.audit.spellings import SAVED_BY_5, spell_as_released

from clef_fp8 import plan, verify
from tools.engines.miniatures import build
from tools.engines.oneshot import make_with_oneshot

slow = pytest.mark.skipif(not EXHAUSTIVE, reason="CLEF_PRESETS is not `all`")
WRITTEN = [name for name in FAMILIES if "gpt-oss" not in name]
BASE = "HuggingFaceTB/SmolLM2-135M"


@pytest.mark.parametrize("family", WRITTEN if EXHAUSTIVE else ["Gemma 3", "DeepSeek-V3"])
def test_our_copy_of_each_family_is_exact(tmp_path, family):
    source = save_miniature(FAMILIES[family], tmp_path / "source")
    verdict = verify(ours(source, tmp_path / "copy", "NVFP4A16"), src=source)
    assert (verdict.grade, verdict.differences) == ("EXACT", {})
    assert set(verdict.warnings) <= set(plan(source, scheme="NVFP4A16").warnings)


@pytest.mark.parametrize("family", FAMILIES if EXHAUSTIVE else ["Qwen3", "Qwen2.5-VL", "BLOOM"])
def test_oneshots_copy_is_exact_unless_an_engine_misreads_it(tmp_path, family):
    def as_released(tensors):  # transformers loads these in F32, and the releases hold them so
        tensors |= {name: tensors[name].float() for name in tensors if name.endswith("e_score_correction_bias")}

    sweep = Sweep(tmp_path)
    source = edit_tensors(spell_as_released(sweep.source(family), family), as_released)
    auto = getattr(transformers, "AutoModel" if "Embedding" in family else FAMILIES[family].auto)
    ignore = ["lm_head", "proj_out", "re:.*(visual|vision|multi_modal|router).*", "re:.*gate$"]
    copy = bare_oneshot(source, sweep.place(family, "oneshot"), "FP8_DYNAMIC", None, ignore, auto)
    verdict = verify(copy, src=source)
    assert verdict.judged_by or family in SAVED_BY_5
    if verdict.ok:
        return
    fault = verdict.differences.get("config.json", "")
    if read(copy / "config.json")["architectures"] != read(source / "config.json")["architectures"]:
        assert re.fullmatch(r"architectures is \S+ and in the original \S+", fault)
        return
    # oneshot really does save MiniMax M2's F32 biases in BF16.
    faults = [each for each in verdict.differences.values() if not each.startswith("recast") or family != "MiniMax M2"]
    assert not re.search("in the original|cannot judge|cannot load", str(faults)), verdict.differences
    is_incomplete = auto.from_pretrained(copy, output_loading_info=True)[1]["missing_keys"]
    assert is_incomplete or sweep.try_in("vllm")[copy]["faults"], verdict.differences


@pytest.mark.parametrize(
    ("model_type", "class_name"),
    [
        ("hy_v3", "HYV3ForCausalLM"),  # transformers renames its router
        ("qwen3_omni_moe_thinker", "Qwen3OmniMoeThinkerForConditionalGeneration"),  # only 5.27 renames its router
        ("qwen2_5_omni_thinker", "Qwen2_5OmniThinkerForConditionalGeneration"),  # audio_bos_eos_token is an embedding
    ],
)
def test_oneshot_need_not_list_what_is_no_linear_under_every_name(tmp_path, model_type, class_name):
    folder = tmp_path / model_type
    built = build({model_type: (class_name, class_name)}, folder)
    (folder / "built.json").write_text(json.dumps(built))
    assert "fp8-all" not in make_with_oneshot(folder / "oneshot")
    assert "config.json" not in verify(folder / "oneshot" / "copies" / "fp8-all", src=folder / "original").differences


@pytest.mark.parametrize("family", ["Qwen3.5-MoE", "Qwen3-VL-MoE"])
def test_experts_that_oneshot_took_out_of_their_stacks(tmp_path, family):
    source = save_miniature(FAMILIES[family], tmp_path / "source")
    ignore = ["lm_head", "re:.*visual.*", "re:.*gate$"]
    copy = bare_oneshot(source, tmp_path / "copy", "W4A16", None, ignore, transformers.AutoModelForImageTextToText)
    assert verify(copy, src=source).grade == "EXACT"

    def swap(tensors):
        for name in [name for name in tensors if "layers.0.mlp.experts.1.up_proj" in name]:
            other = name.replace("up_proj", "gate_proj")
            tensors[name], tensors[other] = tensors[other], tensors[name]

    assert verify(edit_tensors(copy, swap), src=source).tensors["different"] == 2


@pytest.fixture(scope="module")
def instruct():
    repo, revision = SMOLLM.split("@")
    return Path(snapshot_download(repo, revision=revision, allow_patterns=["*.json", "*.txt", "model.safetensors"]))


@slow
@pytest.mark.parametrize("make", [oneshot, model_free])
@pytest.mark.parametrize("scheme", ["FP8_DYNAMIC", "NVFP4A16", "MXFP4A16", "W8A8"])
def test_real_copies_are_exact_of_their_own_model_only(instruct, tmp_path, make, scheme):
    copy, module = make(instruct, tmp_path / "copy", scheme), "model.layers.17.mlp.up_proj"
    assert verify(copy, src=SMOLLM).grade == "EXACT"
    assert verify(copy, src=BASE).tensors == {"exact": 0, "faithful": 0, "kept": 0, "different": 272, "unread": 0}
    edit_tensors(copy, lambda tensors: move_code(tensors, module, 400_000, 2))
    verdict = verify(copy, src=SMOLLM, allow_faithful=True)
    assert_different(verdict, f"{module}.weight", "no neighbour of original ÷ scale: 1")
    assert len(verdict.differences) == 1


@slow
def test_a_real_gptq_copy_is_different(instruct, tmp_path):
    verdict = verify(gptq(instruct, tmp_path / "copy", "static", "W8A8"), src=SMOLLM, allow_faithful=True)
    assert (verdict.grade, verdict.tensors["different"], verdict.tensors["kept"]) == ("DIFFERENT", 210, 62)
