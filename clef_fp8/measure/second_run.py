"""The copy as transformers holds it in 16 bits, and with the original's activations. This must meet the limits too.

Weights that cancel in F32 need not in 16 bits. And rounding may turn an input to zeros, and so hide a weight that acts
on a GPU that lacks the format.
"""

from dataclasses import replace

import torch

from clef_fp8.base.jsonfile import Json
from clef_fp8.families.dtypes import list_dtypes, list_stated_dtypes
from clef_fp8.measure.running.model import Model, open_model
from clef_fp8.measure.running.streamed import StreamedModel

NOISE_ALLOWED = 2  # times the original's. The copy's own is as large, but is another draw.
DTYPE_NAMES = {torch.float32: "F32", torch.bfloat16: "BF16", torch.float16: "F16"}


def choose_dtype(original: Model) -> torch.dtype:
    """Of 16 bits. Where the config states none, engines go by its parts or by the tensors."""
    dtypes = list_stated_dtypes(original.files.source.config) or list_dtypes(original.files.source)
    return torch.float16 if {"float16", "half"}.intersection(dtypes) else torch.bfloat16


def start_second_run(original: Model, copy: Model, device: torch.device, *, has_noise: bool) -> StreamedModel:
    """Without the noise, the cost of 16 bits is unknown, so it stays in F32."""
    dtype = choose_dtype(original) if has_noise else torch.float32
    held = open_model(replace(copy.files, held_in=dtype), trust_remote_code=copy.trust_remote_code, weights_only=True)
    weights = dict(held.weights)
    for name in weights.keys() & original.weights.keys():
        if copy.weights[name].rounding:
            weights[name] = weights[name]._replace(rounding=original.weights[name].rounding)
    return StreamedModel(replace(held, weights=weights), dtype, device)


def describe_second_run(model: StreamedModel, figures: Json, noise: Json | None) -> Json:
    kl, same = figures["kl_mean"], figures["same_top_token"]
    if noise:
        kl = max(0, kl - NOISE_ALLOWED * noise["kl_mean"])
        same = min(1, same + NOISE_ALLOWED * (1 - noise["same_top_token"]))
    return {"dtype": DTYPE_NAMES[model.dtype], "kl_mean": kl, "same_top_token": same, "with_noise": figures}
