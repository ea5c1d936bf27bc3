"""The weights that vLLM holds of a copy, decoded by the meaning that it gives them, against those of the original."""

from typing import Any

import torch

from tools.engines.jobs import Json

E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6])
LARGEST_ERROR = {4: 0.135, 8: 0.04}  # by the bits. INT4 and MXFP4 leave 0.12, and FP8 0.027.


def unpack(qvalues: Any, bits: int) -> Any:
    packed = qvalues.contiguous().view(torch.uint8)
    unsigned = torch.stack([packed & 15, packed >> 4], -1).flatten(-2) if bits == 4 else packed
    if qvalues.dtype == torch.int32:
        return unsigned.float() - 2 ** (bits - 1)
    return E2M1[unsigned.long()] if bits == 4 else qvalues.float()


def spread_scale(layer: Any, scale: Any, shape: Any) -> Any:
    """One for each weight, or for each row."""
    if scale.shape == shape[:-1]:
        return scale[..., None]
    if scale.ndim < len(shape):  # one for each of the matrices that were fused
        scale = scale.reshape(*shape[:-2], -1)
        widths = getattr(layer, "logical_widths", None) or [shape[-2] // scale.shape[-1]] * scale.shape[-1]
        # A matrix that was stored whole has a single scale, and vLLM leaves the other places empty.
        if len(shape) == 2 and scale[1:].isnan().all():
            scale = scale[:1].expand(len(widths))
        return scale.repeat_interleave(torch.tensor(widths), -1)[..., None]
    rows, columns = getattr(layer, "weight_block_size", None) or (1, shape[-1] // scale.shape[-1])
    return scale.repeat_interleave(rows, -2).repeat_interleave(columns, -1)[..., : shape[-2], : shape[-1]]


def decode(layer: Any, name: str, scale: Any, shape: Any) -> tuple[Any, int]:
    """The weight, and the bits of each value."""
    qvalues: Any = getattr(layer, f"{name}_packed", getattr(layer, name, None))
    if qvalues.dtype == torch.int32 and qvalues.shape[-2] != shape[-2]:  # some versions hold experts transposed
        qvalues, scale = qvalues.transpose(1, 2), scale.transpose(1, 2)
    bits = 8 * qvalues.nbytes // shape.numel()
    scale = (scale.float() - 127).exp2() if scale.dtype == torch.uint8 else scale.float()
    if (global_scale := getattr(layer, f"{name}_global_scale", None)) is not None:
        # vLLM keeps one for a fused layer, and one for each expert.
        per_expert = global_scale.reshape(len(global_scale), -1)[:, :1, None]
        scale = scale / (global_scale.nan_to_num(0).max() if qvalues.ndim == 2 else per_expert)
    return unpack(qvalues, bits) * spread_scale(layer, scale, shape), bits


@torch.no_grad()
def compare_weights(model: Any, original: Any) -> Json:
    faults, quantized = [], 0
    for name, expected in original.named_parameters():
        parent, _, leaf = name.rpartition(".")
        layer, is_loaded = model.get_submodule(parent), ~expected.isnan()
        scale = getattr(layer, f"{leaf}_scale_inv", getattr(layer, f"{leaf}_scale", None))
        if not is_loaded.any():
            continue
        if scale is None:
            found, bits = getattr(layer, leaf), 8
        else:
            found, bits = decode(layer, leaf, scale, expected.shape)
            quantized += found.numel()
        found, expected = found[is_loaded].float(), expected[is_loaded].float()
        error = float((found - expected).norm() / expected.norm().clamp(min=1e-20))
        if not error < LARGEST_ERROR[bits]:
            faults.append(f"{name} is off by {error:.3g}")
    return {"faults": faults, "quantized_values": quantized}
