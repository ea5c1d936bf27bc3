"""Run with vLLM's Python, as vllm_loader.py is. This one knows how vLLM holds packed and grouped weights."""

import sys
from unittest import mock

import torch
import vllm_loader
from vllm_loader import COMPRESSED, KERNEL_CHOICES, NO_BACKEND

SCHEMES, EXPERTS = (
    f"{COMPRESSED}.schemes.compressed_tensors",
    f"{COMPRESSED}.compressed_tensors_moe.compressed_tensors_moe",
)
KERNEL_CHOICES |= {
    f"{SCHEMES}_wNa16.choose_mp_linear_kernel": mock.Mock(__name__="none"),
    f"{SCHEMES}_w4a4_mxfp4.init_mxfp4_linear_kernel": None,
    f"{SCHEMES}_w8a8_mxfp8.init_mxfp8_linear_kernel": None,
    f"{EXPERTS}_w4a4_nvfp4.select_nvfp4_moe_backend": NO_BACKEND,
    f"{EXPERTS}_w8a8_mxfp8.select_mxfp8_moe_backend": NO_BACKEND,
    f"{EXPERTS}.check_moe_marlin_supports_layer": False,
}
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6])
LARGEST_ERROR = {4: 0.135, 8: vllm_loader.LARGEST_ERROR}  # INT4 and MXFP4 leave 0.12


def restore(layer, name, shape):
    """The weight, and the bits of a code."""
    codes, scale = getattr(layer, f"{name}_packed", getattr(layer, name, None)), getattr(layer, f"{name}_scale")
    if codes.dtype == torch.int32 and codes.ndim == 3:
        codes, scale = codes.transpose(1, 2), scale.transpose(1, 2)
    bits, packed = 8 * codes.nbytes // shape.numel(), codes.contiguous().view(torch.uint8)
    unsigned = torch.stack([packed & 15, packed >> 4], -1).flatten(-2) if bits == 4 else packed
    if codes.dtype == torch.int32:
        values = unsigned.float() - 2 ** (bits - 1)
    else:
        values = E2M1[unsigned.long()] if bits == 4 else codes.float()
    scale = (scale.float() - 127).exp2() if scale.dtype == torch.uint8 else scale.float()
    if (global_scale := getattr(layer, f"{name}_global_scale", None)) is not None:
        # vLLM keeps one for a fused layer, and one for each expert.
        per_expert = global_scale.reshape(len(global_scale), -1)[:, :1, None]
        scale /= global_scale.nan_to_num(0).max() if codes.ndim == 2 else per_expert
    return values * scale.repeat_interleave(shape[-1] // scale.shape[-1], -1), bits


def compare(model, original):
    faults, quantized = [], 0
    for name, expected in original.named_parameters():
        parent, _, leaf = name.rpartition(".")
        layer = model.get_submodule(parent)
        if hasattr(layer, f"{leaf}_scale"):
            found, bits = restore(layer, leaf, expected.shape)
            quantized += found.numel()
        else:
            found, bits = getattr(layer, leaf), 8
        error = float((found.float() - expected.float()).norm() / expected.float().norm().clamp(min=1e-20))
        if not error < LARGEST_ERROR[bits]:
            faults.append(f"{name} is off by {error:.3g}")
    return {"faults": faults, "quantized_values": quantized}


if __name__ == "__main__":
    with mock.patch.multiple(vllm_loader, compare=compare, find_sizes=lambda folder, settings: None):
        vllm_loader.main(*sys.argv[1:])
