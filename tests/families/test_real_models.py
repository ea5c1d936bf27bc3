"""Real models, converted as a new user would, and run by their cards' lines. `make models` runs these."""

import re
import shutil
import subprocess
import sys

import pytest
from checkpoints import ROOT, SMOLLM, manifest_of
from families.sweep import IS_EXHAUSTIVE, NEWEST_TRANSFORMERS, TRANSFORMERS, VLLM_PYTHON, run

import convert_weights

pytestmark = pytest.mark.skipif(not IS_EXHAUSTIVE, reason="`make models` runs these")
GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
MODELS = [SMOLLM, "HuggingFaceTB/SmolLM2-360M-Instruct", "HuggingFaceTB/SmolLM2-1.7B-Instruct", GRANITE]
MODELS += ["HuggingFaceTB/SmolVLM-256M-Instruct", "openai/whisper-tiny", "google/flan-t5-small"]
MODELS += [
    "sentence-transformers/all-MiniLM-L6-v2",
    "cross-encoder/ms-marco-MiniLM-L6-v2",
    "google/vit-base-patch16-224",
]
ANSWER = """
from tools.engines.in_transformers import answer
found = model.encode(["A cat."], convert_to_tensor=True) if "SentenceTransformer" in dir() else answer(model)
assert found.isfinite().all() and found.any()
"""


@pytest.mark.parametrize("model", MODELS)
def test_each_copy_runs_by_its_own_lines_or_is_warned_of(tmp_path, model):
    flags = {"default": (), "W4A16": ("--scheme", "W4A16"), "NVFP4A16": ("--scheme", "NVFP4A16")}
    outcomes = [run(convert_weights.main, model, tmp_path / name, *flags[name]) for name in flags]
    assert [outcome.said for outcome in outcomes if not outcome.folder] == []
    if model == GRANITE:
        assert (tmp_path / "default" / "model.safetensors").stat().st_size < 1.5e9
        assert manifest_of(tmp_path / "default")["converted_weights"] == 24 * (4 + 3 * 32)
    for python, engine in ((sys.executable, TRANSFORMERS), (VLLM_PYTHON, NEWEST_TRANSFORMERS)):
        cards = ((outcome.folder / "README.md").read_text() for outcome in outcomes if not outcome.warns_of(engine))
        program = "".join(re.search(r"```python\n(.*?)```", card, re.DOTALL)[1] + ANSWER for card in cards)
        if python == sys.executable or "sentence_transformers" not in program:  # vLLM's environment lacks that
            program = f"import sys; sys.path.append({str(ROOT)!r})\n{program}"
            done = subprocess.run([python, "-c", program], cwd=tmp_path, capture_output=True, text=True)
            assert done.returncode == 0, done.stderr[-2000:]
    shutil.rmtree(tmp_path)


def test_gpt2_is_refused_for_its_conv1d(converter):
    converter("--src", "openai-community/gpt2", "--dry-run").expect(2, "a Conv1D, not a Linear")
