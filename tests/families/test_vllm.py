"""vLLM's own weight loader, run on every cell of the sweep. Opt-in: see docs/models.md."""

import json
import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest
from checkpoints import edit_json, load, quantization_config, read
from families.miniatures import FAMILIES
from families.sweep import SCHEMES, VLLM, Sweep

VLLM_PYTHON = os.environ.get("CLEF_VLLM_PYTHON")
pytestmark = pytest.mark.skipif(not VLLM_PYTHON, reason="CLEF_VLLM_PYTHON does not name a Python that has vLLM")

CPU_SETTINGS = {"VLLM_CPU_KVCACHE_SPACE": "1", "VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo"}
CPU_SETTINGS |= {"VLLM_NO_USAGE_STATS": "1", "HF_HUB_OFFLINE": "1"}
KNOWN = [name for name, family in FAMILIES.items() if family.vllm]


@pytest.fixture(scope="module")
def sweep(tmp_path_factory):
    return Sweep(tmp_path_factory.mktemp("vllm"))


@pytest.fixture(scope="module")
def misnamed(sweep):
    """A copy whose ignore list has only the checkpoint's own names."""
    copy = shutil.copytree(sweep.copy("Granite 4", "int8, most kept").folder, sweep.place("misnamed"))
    config = quantization_config(copy)
    config["ignore"] = [name for name in config["ignore"] if ".mixer." not in name]
    edit_json(copy / "config.json", quantization_config=config)
    return copy


@pytest.fixture(scope="module")
def report(request, sweep, misnamed):
    """vLLM takes long to start, so it is given the folders of all the selected tests at once."""
    tests = [test for test in request.session.items if test.module is request.module and hasattr(test, "callspec")]
    orders = []
    for family in sorted({"Granite 4", *(test.callspec.params["family"] for test in tests)}):
        copies = [folder for scheme in SCHEMES if (folder := sweep.copy(family, scheme).folder)]
        copies += [misnamed] if family == "Granite 4" else []
        orders.append((sweep.source(family), copies, FAMILIES[family].vllm_settings))
    sweep.place("orders").write_text(json.dumps(orders, default=str))
    command = [VLLM_PYTHON, Path(__file__).with_name("vllm_loader.py"), sweep.place("orders"), sweep.place("report")]
    result = subprocess.run(command, env=os.environ | CPU_SETTINGS, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-3000:]
    return {Path(folder): found for folder, found in read(sweep.place("report")).items()}


@pytest.mark.parametrize("scheme", SCHEMES)
@pytest.mark.parametrize("family", KNOWN)
def test_every_weight_and_scale_is_loaded_unless_a_warning_says_otherwise(sweep, report, family, scheme):
    outcome = sweep.copy(family, scheme)
    if not outcome.folder:
        pytest.skip("refused, which test_sweep.py checks")
    found = report[outcome.folder]
    if outcome.warns_of(VLLM):
        assert found["faults"], "the warning is no longer true"
        return
    assert found["faults"] == []
    # vLLM holds the keys twice in a layer of Gemma 4 that stores no values.
    assert found["quantized_values"] >= sum(t.numel() for t in load(outcome.folder).values() if t.element_size() == 1)


@pytest.mark.parametrize("scheme", ["recipe", "fp8-block", "compressed"])
@pytest.mark.parametrize("family", KNOWN)
def test_the_tensor_parallel_sizes_are_those_that_vllm_accepts(sweep, report, family, scheme):
    outcome = sweep.copy(family, scheme)
    if not outcome.folder or outcome.warns_of(VLLM):
        pytest.skip("there is no copy for vLLM")
    said = {int(size) for size in re.search(r"up to 16: ([\d, ]+)", outcome.said)[1].split(",")}
    possible, accepted = (set(report[folder]["sizes"]) for folder in (sweep.source(family), outcome.folder))
    assert said & possible <= accepted
    assert accepted <= said or scheme == "fp8-block"  # in the fp8 format, vLLM lets a block be cut in two


def test_a_name_that_the_ignore_list_lacks_would_be_seen(report, misnamed):
    assert any("in_proj.weight, quantized" in fault for fault in report[misnamed]["faults"])
