"""Ignore lists and targets in any spelling that the audit accepts, tried in the engines. `make engines` tries all."""

import subprocess

import pytest
from checkpoints import ROOT, read
from families.miniatures import FAMILIES, save_for_engines
from families.sweep import VLLM_PYTHON, needs_vllm
from presets import EXHAUSTIVE

from tools.engines.lists import KINDS, list_misread, make_respelled


def run(engine, command, folders):
    arguments = [VLLM_PYTHON, "-m", f"tools.engines.in_{engine}", command, f"{command}-{engine}-newest", *folders]
    result = subprocess.run(arguments, cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-3000:]


@needs_vllm
@pytest.mark.parametrize("families", [list(FAMILIES) if EXHAUSTIVE else ["Qwen3.5, Clef", "Gemma 3", "Mixtral"]])
def test_no_engine_misreads_a_list_that_the_audit_accepts(tmp_path, families):
    folders = [save_for_engines(family, tmp_path) for family in families]
    places = [folder / "lists" for folder in folders]
    run("vllm", "ask", folders)
    for folder, place in zip(folders, places, strict=True):
        make_respelled(folder, place)
    for engine in ("vllm", "transformers"):
        run(engine, "try", places)
    assert [fault for place in places for fault in list_misread(place)] == []
    cells = [read(place / "try-vllm-newest.json").get("cells", {}) for place in places]
    loaded = {name for each in cells for name, cell in each.items() if not cell["faults"]}
    assert loaded >= {f"{kind}-{name}" for kind in KINDS for name in ("longest", "shortest0")}
