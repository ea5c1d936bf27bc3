"""The kernels against torch, value by value."""

import math
import re

import formulas
import llvmlite.binding
import numba
import numpy as np
import pytest
import torch
from checkpoints import bell, same_bits

from clef_fp8.base.threads import Workspace
from clef_fp8.checkpoint.tensors import Tensor
from clef_fp8.formats.fp8 import llmcompressor_codec
from clef_fp8.kernels.blocks import BlockQuantizer, compile_loops
from clef_fp8.kernels.decoding import compile_restore
from clef_fp8.kernels.floats import from_f16
from clef_fp8.kernels.jobs import FloatDecoder, Job
from clef_fp8.kernels.recipe import RECIPE_CODEC, choose_recipe_scales, encode_recipe
from clef_fp8.kernels.scalars import from_bf16, from_e4m3

EVERY_16_BITS = torch.arange(-(2**15), 2**15, dtype=torch.int32).to(torch.int16)


def finite(dtype):
    values = EVERY_16_BITS.view(dtype)
    return values[values.isfinite()]


def encode(codec, load, weights, scales):
    """Row n of the result is all the weights under scale n."""
    strip = np.tile(weights.view(torch.int16).numpy().view(np.uint16), (len(scales), 1))
    codes = np.empty(strip.shape, np.uint8)
    _, encode_strip = compile_loops(load, codec.encode, codec.decode)
    sums = np.zeros((2, strip.shape[1]), np.float32)
    encode_strip(strip, 1, strip.shape[1], scales.float().numpy().reshape(-1, 1), codes, np.float32(1), *sums)
    return torch.from_numpy(codes).view(formulas.FP8)


def test_recipe_equals_torch_on_every_finite_bf16_value_over_a_sweep_of_scales():
    weights = finite(torch.bfloat16)
    # Every mantissa at three exponents, subnormals among them, and every exponent with four mantissas.
    bits = [exponent << 7 | mantissa for exponent in (0, 113, 127) for mantissa in range(128)]
    bits += [exponent << 7 | mantissa for exponent in range(255) for mantissa in (0, 1, 73, 127)]
    for scales in torch.tensor(bits).unique()[1:].to(torch.int16).view(torch.bfloat16).split(128):
        expected = (weights / scales[:, None] + 0).clamp(-448, 448).to(formulas.FP8)
        assert same_bits(encode(RECIPE_CODEC, from_bf16, weights, scales), expected)


def test_recipe_scale_equals_compressed_tensors_for_every_peak():
    from compressed_tensors.quantization import preset_name_to_scheme
    from compressed_tensors.quantization.utils import calculate_qparams

    peaks = finite(torch.bfloat16).abs()
    expected, _ = calculate_qparams(-peaks, peaks, preset_name_to_scheme("FP8_BLOCK", ["Linear"]).weights)
    stored = choose_recipe_scales(peaks.float().numpy())
    assert same_bits(torch.from_numpy(stored.view(np.int16)).view(torch.bfloat16), expected)


def test_f16_arithmetic_equals_torch_on_every_finite_value():
    weights = finite(torch.float16)
    scales = finite(torch.float16).abs().unique()[1::211]
    codec = llmcompressor_codec("F16")
    expected = (weights / scales[:, None] + 0).clamp(-448, 448).to(formulas.FP8)
    assert same_bits(encode(codec, from_f16, weights, scales), expected)


def test_every_e4m3_code_decodes_as_in_torch():
    codes = np.array([[code for code in range(256) if code & 0x7F != 0x7F]], np.uint8)
    values = np.empty(codes.shape, np.float32)
    compile_restore(from_e4m3)(codes, 0, 1, 256, np.ones((1, 1), np.float32), np.zeros((1, 1), np.float32), values)
    assert same_bits(torch.from_numpy(values), torch.from_numpy(codes).view(formulas.FP8).float())


@pytest.mark.parametrize("magnitude", [1e-33, 1.0, 3e39])
def test_the_error_figure_is_right_at_any_magnitude(magnitude):
    weight = (bell(128, 256).double() * magnitude).to(torch.bfloat16)
    tensor = Tensor("w", "BF16", (128, 256))
    quantizer = BlockQuantizer(FloatDecoder(from_bf16), RECIPE_CODEC, (128, 128))
    job = Job(tensor, (tensor, tensor), quantizer)
    converted = quantizer.convert(job, (), 0, None, weight.view(torch.uint8).numpy().reshape(-1), Workspace())

    codes, scales = formulas.llmcompressor_block(weight, (128, 128))
    restored = codes.double() * formulas.spread(scales, (128, 128), weight.shape).double()
    expected = (restored - weight.double()).norm() / weight.double().norm()
    assert math.sqrt(converted.squared_error / converted.squared_norm) == pytest.approx(float(expected), rel=1e-5)


def test_the_loops_use_wide_vectors(tmp_path, monkeypatch):
    if numba.config.CPU_NAME or numba.config.DISABLE_JIT:
        pytest.skip("numba is not compiling for this CPU")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))  # cached code cannot be inspected
    loops = find_absmax, encode_strip = compile_loops.__wrapped__(from_bf16, encode_recipe, from_e4m3)
    strip, scales, codes = np.zeros((1, 8), np.uint16), np.ones((1, 1), np.float32), np.zeros((1, 8), np.uint8)
    find_absmax(strip, 1, 8, np.zeros((1, 1), np.int32))
    encode_strip(strip, 1, 8, scales, codes, np.float32(1), *np.zeros((2, 8), np.float32))
    for loop in loops:
        assert "vector.body" in loop.inspect_llvm(loop.signatures[0])
        if llvmlite.binding.get_host_cpu_features().get("avx2"):
            assert re.search("%[yz]mm", loop.inspect_asm(loop.signatures[0]))
