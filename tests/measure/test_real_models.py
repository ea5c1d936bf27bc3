"""What docs/compare.md says of real models. These take about a quarter of an hour: make test-quality"""

import os
import random
import subprocess
import sys

import pytest
import torch
import transformers
from checkpoints import ROOT
from compare_support import PROSE, reference_figures

import clef_fp8
from clef_fp8.base.options import DEFAULT_BATCH, DEFAULT_CONTEXT, DEFAULT_TOKENS
from clef_fp8.measure.language import LanguageEvalSet
from clef_fp8.measure.metrics import pooled
from clef_fp8.measure.run import load_tokenizer
from clef_fp8.measure.running.model import open_model
from clef_fp8.measure.running.streamed import StreamedModel
from clef_fp8.measure.running.weights import open_files
from clef_fp8.measure.suggest import advise, fill_budget, with_unquantized
from clef_fp8.measure.text import built_in_documents, cut_passages

pytestmark = pytest.mark.skipif(not os.environ.get("CLEF_TEST_QUALITY"), reason="slow: make test-quality")
SMALL = "HuggingFaceTB/SmolLM2-135M@93efa2f097d58c2a74874c7e644dbc9b0cee75a2"
LARGE = "HuggingFaceTB/SmolLM2-1.7B@effd688a12921b4cc83e3312b6feb579f70f9c71"
CPU = torch.device("cpu")


@pytest.mark.parametrize(("scheme", "least_gain"), [("int8", 0.25), ("fp8-block", 0), ("NVFP4A16", 0)])
def test_the_advice_beats_random_choices(tmp_path, scheme, least_gain):
    clef_fp8.convert(SMALL, tmp_path, scheme=scheme, block_size=(64, 64) if scheme == "fp8-block" else None)
    original, copy = (
        open_model(open_files(name), trust_remote_code=False, weights_only=False) for name in (SMALL, str(tmp_path))
    )
    tokenizer = load_tokenizer(original.files, False)
    passages = cut_passages(list(built_in_documents(has_template=False)), tokenizer, DEFAULT_TOKENS, DEFAULT_CONTEXT)
    advice = advise(original, copy, LanguageEvalSet(passages, tokenizer, DEFAULT_BATCH), 0.05, CPU)

    choices = {"copy": [], "advised": advice.ignored}
    for seed in range(5):
        groups = sorted(advice.ranking)
        choices[f"random {seed}"] = fill_budget(random.Random(seed).sample(groups, len(groups)), 0.05 * advice.size)
    models = {"original": original} | {
        role: with_unquantized(original, copy, ignored) for role, ignored in choices.items()
    }
    unseen = [passage for number, passage in enumerate(passages) if number not in advice.seen]
    running = {role: StreamedModel(model, torch.float32, CPU) for role, model in models.items()}
    metrics = LanguageEvalSet(unseen, tokenizer, DEFAULT_BATCH).measure(running)
    kl = {role: float(pooled(found, "kl").mean()) for role, found in metrics.items()}

    tokens = [sum(len(passage.tokens) for passage in each) for each in (passages, unseen)]
    estimate = sum(group.score for group in advice.ranking) / (tokens[0] - tokens[1])
    print(f"\n{scheme}: {kl}; the scores sum to {estimate:.4f}; {tokens[1]} of {tokens[0]} tokens unseen")
    advised = kl.pop("advised")
    assert advised < (1 - least_gain) * kl["copy"]
    assert advised < min(kl.values())


@pytest.mark.parametrize("scheme", ["int8", "FP8_DYNAMIC"])
def test_the_figures_are_those_of_transformers(compare, prose, tmp_path, scheme):
    original, copy = open_files(SMALL).folder, clef_fp8.convert(SMALL, tmp_path / "copy", scheme=scheme).path
    _, result, _ = compare(SMALL, copy, "--text", prose, "--no-noise", "--device", "cpu")
    tokens = transformers.AutoTokenizer.from_pretrained(original)(PROSE).input_ids
    expected = reference_figures("SmolLM2", original, copy, [tokens])
    print(f"\n{scheme}: {result['kl_mean']} here, {expected['kl_mean']} in transformers")
    assert {key: result[key] for key in expected} == pytest.approx(expected, rel=0.001)


def test_a_model_larger_than_3_gib_is_compared_in_less(tmp_path):
    clef_fp8.convert(LARGE, tmp_path, scheme="int8")
    command = [sys.executable, "-m", "clef_fp8.quality", LARGE, tmp_path, "--tokens", "2048", "--device", "cpu"]
    _, status, usage = os.wait4(subprocess.Popen(command, cwd=ROOT).pid, 0)
    print(f"\nPeak resident memory: {usage.ru_maxrss / 2**20:.2f} GiB")
    assert status == 0
    assert usage.ru_maxrss < 3 * 2**20
