"""Run with vLLM's Python: vllm_loader.py ORDERS REPORT

vLLM builds each model and runs its own weight loader over the files. Only the choice of kernels, which needs a GPU, is
taken out. ORDERS lists originals with their copies and settings. The report gives the faults found by holding what was
loaded of a copy against its original, and the tensor-parallel sizes at which each model can be built.
"""

import contextlib
import json
import sys
import traceback
from pathlib import Path
from unittest import mock

import torch
from vllm.config import set_current_vllm_config
from vllm.distributed import (
    destroy_model_parallel,
    get_tp_group,
    init_distributed_environment,
    initialize_model_parallel,
)
from vllm.engine.arg_utils import EngineArgs
from vllm.model_executor.model_loader import get_model_loader
from vllm.model_executor.model_loader.utils import initialize_model
from vllm.utils.torch_utils import set_default_torch_dtype

QUANTIZATION = "vllm.model_executor.layers.quantization"
COMPRESSED = f"{QUANTIZATION}.compressed_tensors"
NO_BACKEND = (None, None)
KERNEL_CHOICES = {
    f"{QUANTIZATION}.fp8.init_fp8_linear_kernel": None,
    f"{QUANTIZATION}.fp8.select_fp8_moe_backend": NO_BACKEND,
    f"{COMPRESSED}.schemes.compressed_tensors_w8a8_fp8.init_fp8_linear_kernel": None,
    f"{COMPRESSED}.schemes.compressed_tensors_w8a8_int8.init_int8_linear_kernel": None,
    f"{COMPRESSED}.compressed_tensors_moe.compressed_tensors_moe_w8a8_fp8.select_fp8_moe_backend": NO_BACKEND,
    f"{COMPRESSED}.compressed_tensors_moe.compressed_tensors_moe_w8a8_int8.select_int8_moe_backend": NO_BACKEND,
    f"{COMPRESSED}.compressed_tensors.CompressedTensorsConfig._check_scheme_supported": True,
    "vllm.model_executor.layers.mla.MLAAttention": None,  # it holds no weight of its own
}
LARGEST_ERROR = 0.04  # FP8 leaves 0.027


def build(folder, settings, size=1):
    """The model as the first of `size` GPUs holds it."""
    settings = settings | {"skip_tokenizer_init": True, "enforce_eager": True, "max_model_len": 32, "dtype": "bfloat16"}
    config = EngineArgs(model=folder, **settings).create_engine_config()
    with set_current_vllm_config(config), set_default_torch_dtype(torch.bfloat16):
        init_distributed_environment(1, 0, f"file://{sys.argv[2]}.rendezvous", 0, "gloo")
        destroy_model_parallel()  # a mixture of experts needs other groups than a dense model
        initialize_model_parallel(1, 1)
        with mock.patch.object(get_tp_group(), "world_size", size):
            return initialize_model(config), config


def find_sizes(folder, settings):
    sizes = [1]
    for size in (2, 4):
        with contextlib.suppress(AssertionError, ValueError, ZeroDivisionError):
            build(folder, settings, size)
            sizes.append(size)
    return sizes


def load(folder, settings):
    model, config = build(folder, settings)
    for weight in model.parameters():
        weight.fill_(torch.nan if weight.is_floating_point() else 0)  # so that what is never loaded shows
    model.load_weights(get_model_loader(config.load_config).get_all_weights(config.model_config, model))
    return model


def restore(layer, name, codes):
    """Code × scale, by the meaning that vLLM gives to the shape of the scale."""
    scale = getattr(layer, f"{name}_scale_inv", getattr(layer, f"{name}_scale", None)).float()
    if scale.ndim < codes.ndim:  # one scale for each of the matrices that were fused
        scale = scale.reshape(*codes.shape[:-2], -1)
        widths = getattr(layer, "logical_widths", None) or [codes.shape[-2] // scale.shape[-1]] * scale.shape[-1]
        # A matrix that was stored whole has a single scale, and vLLM leaves the other places empty.
        if codes.ndim == 2 and scale[1:].isnan().all():
            scale = scale[:1].expand(len(widths))
        scale = scale.repeat_interleave(torch.tensor(widths), -1)[..., None]
    elif block := getattr(layer, "weight_block_size", None):
        scale = scale.repeat_interleave(block[0], -2).repeat_interleave(block[1], -1)
        scale = scale[..., : codes.shape[-2], : codes.shape[-1]]
    return codes.float() * scale


def compare(model, original):
    faults, quantized = [], 0
    for name, expected in original.named_parameters():
        parent, _, leaf = name.rpartition(".")
        found = model.get_parameter(name)
        is_coded = found.element_size() == 1
        if is_coded:
            quantized += found.numel()
            found = restore(model.get_submodule(parent), leaf, found)
        error = float((found.float() - expected.float()).norm() / expected.float().norm().clamp(min=1e-20))
        if not error < LARGEST_ERROR:
            faults.append(f"{name}, {'quantized' if is_coded else 'plain'}, is off by {error:.3g}")
    return {"faults": faults, "quantized_values": quantized}


def describe(source, copies, settings):
    original = load(source, settings)
    yield source, {"sizes": find_sizes(source, settings)}
    for copy in copies:
        try:
            model = load(copy, settings)
            found = compare(model, original)
        except Exception:
            yield copy, {"faults": [traceback.format_exc()]}
        else:
            has_blocks = any(getattr(layer, "weight_block_size", None) for layer in model.modules())
            yield copy, found | {"sizes": find_sizes(copy, settings) if has_blocks else None}


def main(orders, report):
    with contextlib.ExitStack() as patches, torch.no_grad():
        for name, result in KERNEL_CHOICES.items():
            patches.enter_context(mock.patch(name, return_value=result))
        # Nemotron's experts have no kernel for a CPU either.
        patches.enter_context(mock.patch("vllm.model_executor.layers.fused_moe.layer.current_platform"))
        # Or a new Python would be started to look at each model's class.
        patches.enter_context(mock.patch("vllm.model_executor.models.registry._run_in_subprocess", lambda run: run()))
        groups = json.loads(Path(orders).read_text())
        Path(report).write_text(json.dumps({folder: found for group in groups for folder, found in describe(*group)}))


if __name__ == "__main__":
    main(*sys.argv[1:])
