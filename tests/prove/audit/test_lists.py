"""Ignore lists and targets in any spelling that the audit accepts, tried in the engines. `make engines` tries all."""

import pytest
from checkpoints import read
from families.miniatures import FAMILIES, save_for_engines
from families.sweep import NEWEST, needs_vllm, run_newest
from presets import EXHAUSTIVE

from tools.engines.lists import KINDS, list_misread, make_respelled


@needs_vllm
@pytest.mark.parametrize("families", [list(FAMILIES) if EXHAUSTIVE else ["Qwen3.5, Clef", "Gemma 3", "Mixtral"]])
def test_no_engine_misreads_a_list_that_the_audit_accepts(tmp_path, families):
    folders = [save_for_engines(family, tmp_path) for family in families]
    places = [folder / "lists" for folder in folders]
    run_newest("vllm", "ask", folders)
    for folder, place in zip(folders, places, strict=True):
        make_respelled(folder, place)
    for engine in ("vllm", "transformers"):
        run_newest(engine, "try", places)
    assert [fault for place in places for fault in list_misread(place)] == []
    cells = [read(place / f"try-vllm-{NEWEST['vllm']}.json").get("cells", {}) for place in places]
    loaded = {name for each in cells for name, cell in each.items() if not cell["faults"]}
    assert loaded >= {f"{kind}-{name}" for kind in KINDS for name in ("longest", "shortest0")}
