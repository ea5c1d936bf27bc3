"""A miniature's copies, and how far from it compare-models' arithmetic puts each."""

import shutil
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

import clef_fp8
from clef_fp8.measure.running.model import open_model
from clef_fp8.measure.running.streamed import StreamedModel
from clef_fp8.measure.running.weights import open_files
from tools.engines.jobs import Json, read_report
from tools.served.in_vllm import ORIGINAL, TOKENS

SCHEMES = "fp8-block FP8_BLOCK FP8_DYNAMIC fp8-tensor int8 W8A16 W4A16 NVFP4A16 MXFP4A16 MXFP8A16"
OPTIONS: dict[str, dict[str, Any]] = {scheme: {"scheme": scheme} for scheme in SCHEMES.split()}
OPTIONS["ue8m0"] = {"scheme": "fp8-block", "scale_fmt": "ue8m0"}


def make_copy(trial: Path) -> Json:
    """`trial` is FAMILY/served/NAME, and gets a folder `model`."""
    original = trial.parents[1] / ORIGINAL
    shutil.rmtree(trial / "model", ignore_errors=True)
    if trial.name == ORIGINAL:
        shutil.copytree(original, trial / "model")
    else:
        clef_fp8.convert(original, trial / "model", **OPTIONS[trial.name])
    return {}


@torch.no_grad()
def compute_logits(folder: Path, dtype: torch.dtype, *, in_deep_gemm: bool = False) -> torch.Tensor:
    files = replace(open_files(str(folder)), in_deep_gemm=in_deep_gemm)
    model = open_model(files, trust_remote_code=False, weights_only=False)
    hidden, predict = StreamedModel(model, dtype, torch.device("cpu")).run_backbone(input_ids=torch.tensor([TOKENS]))
    return predict(hidden[0])


def measure_loss(original: torch.Tensor, copy: torch.Tensor) -> float:
    """The logits' squared relative error, at the median token.

    With random weights, KL may be nil whatever the layers do, and a router's near ties would decide a mean.
    """
    errors = (copy.float() - original).square().sum(-1) / original.square().sum(-1)
    return float(errors.median())


def predict_loss(trial: Path) -> Json:
    """For the original, that is the noise of BF16."""
    original = compute_logits(trial.parents[1] / ORIGINAL, torch.float32)
    dtype = torch.bfloat16 if trial.name == ORIGINAL else torch.float32
    in_deep_gemm = any("deepgemm" in kernel.lower() for kernel in read_report(trial, "served")["kernels"])
    return {"loss": measure_loss(original, compute_logits(trial / "model", dtype, in_deep_gemm=in_deep_gemm))}
