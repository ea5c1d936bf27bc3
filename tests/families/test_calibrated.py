"""Calibrated, static and mixed copies in the engines."""

import pytest
from checkpoints import manifest_of, quantization_config
from families.sweep import NEWEST_TRANSFORMERS, TRANSFORMERS, VLLM, Sweep, needs_vllm, run

import convert_weights
from clef_fp8 import plan, verify
from clef_fp8.base.options import Options
from clef_fp8.checkpoint.origin import SourceRequest, decide_origin
from clef_fp8.checkpoint.source import open_source
from clef_fp8.make.decide.quantize import Quantizer
from tools.engines.in_transformers import try_copies
from tools.standin_calibration import make_up, write_calibration

FAMILIES = "Llama 3", "Qwen3.5, Clef", "Gemma 3", "Mixtral", "Qwen3-VL-MoE", "Granite 4"
SCHEMES = "W4A16", "NVFP4", "FP8", "W4A16 W8A16", "W4A16 int8", "NVFP4 FP8_DYNAMIC"


@pytest.fixture(scope="module")
def sweep(tmp_path_factory):
    return Sweep(tmp_path_factory.mktemp("calibrated"))


@pytest.fixture(scope="module")
def copies(sweep):
    outcomes = {}
    for family in FAMILIES:
        source = sweep.source(family)
        converter = Quantizer(open_source(*decide_origin(SourceRequest(source), None), 1), Options(scheme="int8"))
        widths = {weight.module: weight.shape[1] for weight in converter.list_weights(converter.todays_decisions)}
        statistics = make_up(widths, rank=1)  # mild, as the engines' checks allow only the usual error
        statistics |= {name: each // 8 for name, each in statistics.items() if name.endswith("directions")}
        statistics |= {name: each**0 for name, each in statistics.items() if name.endswith("rms")}
        file = write_calibration(source.with_name("calibration"), source, statistics)
        size = (plan(source, scheme="W4A16").output_bytes + plan(source, scheme="int8").output_bytes) // 2
        for label in SCHEMES:
            scheme, *upgrade = label.split()
            flags = ["--scheme", scheme, "--calibration", str(file)]
            flags += ["--max-size", str(size), "--upgrade-to", *upgrade] if upgrade else []
            outcomes[family, label] = run(convert_weights.main, source, sweep.place(family, label), *flags)
            assert len(quantization_config(outcomes[family, label].folder)["config_groups"]) == len(label.split())
    return outcomes


@needs_vllm
@pytest.mark.parametrize(("engine", "pattern"), [("vllm", VLLM), ("transformers", NEWEST_TRANSFORMERS)])
def test_the_newest_engines_load_every_weight(sweep, copies, engine, pattern):
    report = sweep.try_in(engine)
    faults = {cell: report[each.folder]["faults"] for cell, each in copies.items() if not each.warns_of(pattern)}
    assert len(faults) >= 4 * len(SCHEMES)
    assert {cell: found[0] for cell, found in faults.items() if found} == {}


@pytest.mark.parametrize("family", FAMILIES[:3])
def test_the_oldest_transformers_loads_every_weight(sweep, copies, family):
    assert not any(copies[family, label].warns_of(TRANSFORMERS) for label in SCHEMES)
    cells = try_copies(sweep.source(family).parent)["cells"]
    assert {name: cell["faults"][:1] for name, cell in cells.items() if cell["faults"]} == {}


@pytest.mark.parametrize("family", FAMILIES)
def test_a_mix_is_proven_and_the_audit_finds_its_config_true(sweep, copies, family):
    source, copy = sweep.source(family), copies[family, "W4A16 int8"].folder
    assert ("aliases" in manifest_of(copy)["decisions"]) == (family != "Llama 3")
    verdict = verify(copy, src=source)
    assert verdict.ok
    assert not any("This version" in warning for warning in verdict.warnings)
    assert "config.json" not in verify(copy, src=source, allow_faithful=True).differences


def test_a_static_input_of_kv_b_proj_is_warned_of(tmp_path):
    source = Sweep(tmp_path).source("DeepSeek-V3")
    converter = Quantizer(open_source(*decide_origin(SourceRequest(source), None), 1), Options(scheme="int8"))
    widths = {weight.module: weight.shape[1] for weight in converter.list_weights(converter.todays_decisions)}
    file = write_calibration(tmp_path / "calibration", source, make_up(widths, rank=1))
    assert "kv_b_proj by passing ones" in str(plan(source, scheme="FP8", calibration=file).known_limits)
    assert "passing ones" not in str(plan(source, scheme="FP8", calibration=file, ignore=["re:.*kv_b"]).known_limits)
