"""The copy in 16 bits and with the original's activations, which must meet the limits too.

Weights that cancel in F32 need not in 16 bits. And rounding may turn an input to zeros, and so hide a weight that acts
on a GPU that lacks the format.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import torch

from clef_fp8.base.jsonfile import Json
from clef_fp8.measure.eval_set import NOISE, SERVED
from clef_fp8.measure.metrics import CaseMetrics, summarize
from clef_fp8.measure.running.model import Model
from clef_fp8.measure.running.streamed import StreamedModel

NOISE_ALLOWED = 2  # times the original's. The copy's own is as large, but is another draw.
DTYPE_NAMES = {torch.float32: "F32", torch.bfloat16: "BF16", torch.float16: "F16"}


def with_activations_of(original: Model, copy: Model) -> Model:
    weights = dict(copy.weights)
    for name in weights.keys() & original.weights.keys():
        if weights[name].rounding:
            weights[name] = weights[name]._replace(rounding=original.weights[name].rounding)
    return replace(copy, weights=weights)


def start_second_run(original: Model, copy: Model, device: torch.device, *, has_noise: bool) -> StreamedModel | None:
    """Without the noise, the cost of 16 bits is unknown, so it stays in F32. None if it would then repeat the first."""
    unrounded = with_activations_of(original, copy)
    if has_noise:
        return StreamedModel(unrounded, torch.float16 if copy.config.dtype == torch.float16 else torch.bfloat16, device)
    return StreamedModel(unrounded, torch.float32, device) if unrounded != copy else None


def describe_second_run(model: StreamedModel, metrics: Mapping[str, Sequence[CaseMetrics]]) -> Json:
    figures = summarize(metrics[SERVED])
    kl, same = figures["kl_mean"], figures["same_top_token"]
    if NOISE in metrics:
        noise = summarize(metrics[NOISE])
        kl = max(0, kl - NOISE_ALLOWED * noise["kl_mean"])
        same = min(1, same + NOISE_ALLOWED * (1 - noise["same_top_token"]))
    return {"dtype": DTYPE_NAMES[model.dtype], "kl_mean": kl, "same_top_token": same}
