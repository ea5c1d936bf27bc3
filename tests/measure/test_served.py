"""The judgement of `make served`, with transformers in the place of a vLLM that has its kernels."""

import json
import shutil

import pytest
import torch
import transformers

from tools.served import __main__ as served
from tools.served.in_vllm import LOGITS, TOKENS


def run_each(job, trials, name):
    """With no fork, which torch's threads would not survive."""
    for trial in trials:
        trial.mkdir(parents=True, exist_ok=True)
        (trial / f"{name}.json").write_text(json.dumps(job(trial)))


def run_rightly(model):
    pass


def reorder_a_layer(model):
    weight = model.model.layers[0].self_attn.o_proj.weight
    weight.copy_(weight.flip(0))


def give_nan(model):
    model.model.norm.weight.fill_(torch.nan)


def refuse(model):
    return {"error": "no kernel"}


@pytest.mark.parametrize(
    ("engine", "status", "words"),
    [
        (run_rightly, 0, "0 of 1 copies"),
        (reorder_a_layer, 1, "1 of 1 copies"),
        (give_nan, 1, "nan against"),
        (refuse, 1, "W8A16: no kernel"),
    ],
)
def test_it_passes_only_if_copies_ran_as_predicted(miniature, tmp_path, monkeypatch, capsys, engine, status, words):
    @torch.no_grad()
    def serve(trial):
        model = transformers.AutoModelForCausalLM.from_pretrained(trial / "model", dtype="bfloat16")
        model(torch.tensor([TOKENS]))  # the first call dequantizes
        if trial.name != "original" and (refusal := engine(model)):
            return refusal
        torch.save(model(torch.tensor([TOKENS])).logits[0].float(), trial / LOGITS)
        return {"kernels": []}

    shutil.copytree(miniature("Llama 3"), tmp_path / "original")
    monkeypatch.setattr(served, "OPTIONS", ["W8A16"])
    monkeypatch.setattr(served, "run_each", run_each)
    monkeypatch.setattr(served, "in_parallel", lambda work, trials: work(trials))
    monkeypatch.setattr(served, "serve_with", lambda _, trials: run_each(serve, trials, "served"))
    assert served.main("unused", str(tmp_path)) == status
    assert words in capsys.readouterr().out
