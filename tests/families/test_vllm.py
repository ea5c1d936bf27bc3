"""The newest vLLM's own weight loader, run on our copies. `make models` and `make presets` run every cell."""

import re
import shutil

import pytest
import torch
from checkpoints import edit_json, load, quantization_config
from families.miniatures import FAMILIES
from families.sweep import IS_EXHAUSTIVE, SCHEMES, SOME_FAMILIES, VLLM, Sweep, needs_vllm
from presets import EXHAUSTIVE, PRESETS
from safetensors.torch import save_file

pytestmark = needs_vllm
CLEF = "Qwen3.5, Clef"
KNOWN = [name for name, family in FAMILIES.items() if family.vllm]
BY_BLOCK = ["recipe", "fp8-block", "compressed"]
CELLS = [(family, scheme) for family in KNOWN for scheme in ("default", "int8, most skipped")]
CELLS += [(family, scheme) for family in SOME_FAMILIES for scheme in ("W4A16", "NVFP4A16")]
CELLS += [("Llama 3", scheme) for scheme in (*SCHEMES, *PRESETS)] + [(CLEF, "recipe"), ("Mixtral", "MXFP4")]
CELLS += [(family, scheme) for family in KNOWN for scheme in SCHEMES if IS_EXHAUSTIVE]
CELLS += [(family, scheme) for family in SOME_FAMILIES for scheme in PRESETS if EXHAUSTIVE]
CELLS = list(dict.fromkeys(CELLS))


@pytest.fixture(scope="module")
def sweep(tmp_path_factory):
    return Sweep(tmp_path_factory.mktemp("vllm"))


@pytest.fixture(scope="module")
def misnamed(sweep):
    """A copy whose ignore list has only the checkpoint's own names."""
    copy = shutil.copytree(sweep.copy("Granite 4", "int8, most skipped").folder, sweep.place("Granite 4", "misnamed"))
    config = quantization_config(copy)
    config["ignore"] = [name for name in config["ignore"] if ".mixer." not in name]
    edit_json(copy / "config.json", quantization_config=config)
    return copy


@pytest.fixture(scope="module")
def unshared(sweep):
    """The same weights, but with a global scale of in_proj_z's own, as llm-compressor gives it."""
    copy = shutil.copytree(sweep.copy(CLEF, "NVFP4A16").folder, sweep.place(CLEF, "unshared"))
    tensors, name = load(copy), "model.language_model.layers.0.linear_attn.in_proj_z.weight"
    tensors[f"{name}_global_scale"] /= 2
    tensors[f"{name}_scale"] = (tensors[f"{name}_scale"].float() / 2).to(tensors[f"{name}_scale"].dtype)
    save_file(tensors, copy / "model.safetensors", {"format": "pt"})
    return copy


@pytest.fixture(scope="module")
def report(request, sweep, misnamed, unshared):
    for test in request.session.items:
        if test.module is request.module and hasattr(test, "callspec"):
            family, scheme = test.callspec.params["family"], test.callspec.params["scheme"]
            if (copy := sweep.copy(family, scheme).folder) and scheme in BY_BLOCK:
                (copy / "try-splitting").touch()
                (sweep.source(family) / "try-splitting").touch()
    return sweep.try_in("vllm")


@pytest.mark.parametrize(("family", "scheme"), CELLS)
def test_every_weight_and_scale_is_loaded_unless_a_warning_says_otherwise(sweep, report, family, scheme):
    outcome = sweep.copy(family, scheme)
    if not outcome.folder:
        assert "error: " in outcome.said  # test_sweep.py runs the flags that it offers
    elif outcome.warns_of(VLLM):
        assert report[outcome.folder]["faults"] or not outcome.is_sure_to_fail_in(VLLM), "the warning is no longer true"
    else:
        assert report[outcome.folder]["faults"] == []
        unused = FAMILIES[family].unused
        tensors = [(name, t) for name, t in load(outcome.folder).items() if not name.startswith(unused)]
        quantized = [
            t for name, t in tensors if "scale" not in name and (t.element_size() == 1 or t.dtype == torch.int32)
        ]
        assert report[outcome.folder]["quantized_values"] >= sum(tensor.numel() for tensor in quantized)


@pytest.mark.parametrize(("family", "scheme"), [cell for cell in CELLS if cell[1] in BY_BLOCK])
def test_the_tensor_parallel_sizes_are_those_that_vllm_accepts(sweep, report, family, scheme):
    outcome = sweep.copy(family, scheme)
    if not outcome.folder or outcome.warns_of(VLLM):
        pytest.skip("there is no copy for vLLM")
    said = {int(size) for size in re.search(r"up to 16: ([\d, ]+)", outcome.said)[1].split(",")}
    possible, accepted = (set(report[folder]["gpus"]) for folder in (sweep.source(family), outcome.folder))
    assert said & possible <= accepted
    assert accepted <= said or scheme == "fp8-block"  # in the fp8 format, vLLM lets a block be cut in two


def test_a_name_that_the_ignore_list_lacks_would_be_seen(report, misnamed):
    assert any("in_proj.weight is off" in fault for fault in report[misnamed]["faults"])


def test_a_global_scale_that_a_fused_layer_does_not_share_would_be_seen(report, unshared):
    [fault] = report[unshared]["faults"]
    assert "in_proj_qkvz" in fault
