"""Each scheme's arithmetic, stated in torch with none of our code."""

import torch

FP8 = torch.float8_e4m3fn


def block_peaks(weight, block):
    bands = weight.abs().split(block[0])
    return torch.stack([torch.stack([tile.max() for tile in band.split(block[1], dim=1)]) for band in bands])


def spread(scales, block, shape):
    rows, columns = torch.arange(shape[0]) // block[0], torch.arange(shape[1]) // block[1]
    return scales[rows][:, columns]


def llmcompressor_block(weight, block):
    scales = block_peaks(weight, block) / 448
    scales = torch.where(scales == 0, torch.finfo(weight.dtype).eps, scales)
    return (weight / spread(scales, block, weight.shape) + 0).clamp(-448, 448).to(FP8), scales


def fp8_scales(peaks):
    # In F16, 1e-12 is 0.
    return (peaks.float() if peaks.dtype == torch.float16 else peaks).clamp(min=1e-12).float() / 448


def fp8_block(weight, block, power_of_two=False):
    scales = fp8_scales(block_peaks(weight, block))
    if power_of_two:
        scales = scales.double().log2().ceil().exp2().float()
    return (weight.float() / spread(scales, block, weight.shape)).clamp(-448, 448).to(FP8), scales


def fp8_channel(weight):
    scales = fp8_scales(weight.abs().amax(dim=1, keepdim=True))
    return (weight.float() / scales).clamp(-448, 448).to(FP8), scales


def fp8_tensor(weight):
    scale = fp8_scales(weight.abs().max())
    return (weight.float() / scale).to(weight.dtype).clamp(-448, 448).to(FP8), scale.reshape(1)


def int8(weight):
    peaks = weight.float().abs().amax(dim=1, keepdim=True)
    scales = torch.where(peaks == 0, 1.0, (peaks / 127).clamp(min=torch.finfo(torch.float32).tiny))
    return (weight.float() / scales).round().clamp(-127, 127).to(torch.int8), scales


def restore(codes, scales, block=None):
    return codes.float() * (spread(scales, block, codes.shape) if block else scales).float()
