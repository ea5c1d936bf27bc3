"""NVFP4: E2M1 values, an E4M3 scale for each 16 columns, and one global scale for all the layers that engines fuse."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import cache
from typing import Self

import numpy as np
from numpy import float32 as f32, int32 as i32, uint64 as u64

from clef_fp8.base.errors import DamagedError
from clef_fp8.base.options import Options
from clef_fp8.base.threads import Array
from clef_fp8.base.warnings import F16_GLOBAL_SCALE, CopyWarning
from clef_fp8.checkpoint.calibration import Inputs
from clef_fp8.checkpoint.quantization import NVFP4
from clef_fp8.checkpoint.tensors import Tensor
from clef_fp8.families.family import split_member
from clef_fp8.formats.base import Format
from clef_fp8.formats.stored import Declared, StoredWeight, as_weight, find_scale, fits
from clef_fp8.kernels.decoding import ScaledDecoder
from clef_fp8.kernels.elements import E2M1, E2M1_MAX, rounder_for_e2m1, to_e2m1
from clef_fp8.kernels.feedback import FeedbackQuantizer, Grid
from clef_fp8.kernels.floats import FLOAT_DECODERS, ROUND_THROUGH, round_to
from clef_fp8.kernels.groups import GroupQuantizer, Scales, Strip
from clef_fp8.kernels.jobs import ABSURD_ERROR, Decoder, Job, MatrixKernel
from clef_fp8.kernels.scalars import E4M3_MAX, Load, compiling, from_e4m3, loop, scalar, to_e4m3

GROUP = 16
ONE_EIGHTH, LARGEST_SCALE = 0x20, 0x7E
CANDIDATES = (0, -1, 1, -2, 2, 3, 4, 5, 6)  # steps from the absmax scale, in E4M3; of equals, the earlier wins
SEARCH_TOP = f32(256)  # six steps below 448, which leaves the largest group all of its candidates
TILE = 256  # groups that are searched at a time, within the CPU's first cache
LLMCOMPRESSOR_FUSES = {
    "q_proj", "k_proj", "v_proj", "gate_proj", "up_proj", "w1", "w3", "q_a_proj", "kv_a_proj_with_mqa"
}  # fmt: skip


def choose_global_scale(strip: Strip, top: f32) -> f32:
    """It takes the largest group's scale to `top`. torch multiplies by the reciprocal, and so rounds twice."""
    dtype, absmax = strip.weight.dtype, np.array([np.max(strip.sides)], f32)
    with np.errstate(divide="ignore", over="ignore"):
        scale = round_to(dtype, round_to(dtype, f32(1) / absmax) * (top * E2M1_MAX))[0]
    return f32(scale if np.isfinite(scale) else 1)


@cache
def compile_absmax_scales(rounded: Load) -> Callable[..., None]:
    def encode_scales(absmaxes: Array, global_scale: f32, qvalues: Array) -> None:
        for number in range(len(absmaxes)):
            qvalues[number] = to_e4m3(rounded(absmaxes[number] / E2M1_MAX) * global_scale)

    return loop(encode_scales)


@loop
def decode_scales(qvalues: Array, values: Array) -> None:
    for number in range(len(qvalues)):
        values[number] = from_e4m3(qvalues[number])


def widen_scales(qvalues: Array) -> Array:
    values = np.empty(qvalues.shape, f32)
    decode_scales(qvalues.reshape(-1), values.reshape(-1))
    return values


def absmax_scales(strip: Strip, global_scale: f32) -> Array:
    with compiling:
        encode_scales = compile_absmax_scales(ROUND_THROUGH[strip.weight.dtype])
    qvalues = np.empty(strip.absmaxes.shape, np.uint8)
    encode_scales(strip.absmaxes.reshape(-1), global_scale, qvalues.reshape(-1))
    return qvalues


def scales_of(qvalues: Array, global_scale: f32) -> Scales:
    return Scales(qvalues, widen_scales(qvalues) / global_scale, [np.array([global_scale])])


def choose_scales(strip: Strip) -> Scales:
    global_scale = choose_global_scale(strip, E4M3_MAX)
    qvalues = absmax_scales(strip, global_scale)
    qvalues[qvalues == 0] = ONE_EIGHTH
    return scales_of(qvalues, global_scale)


@cache
def compile_search(load: Load) -> Callable[..., None]:
    def search(values: Array, global_scale: f32, usual: Array, best: Array, tile: Array, work: Array) -> None:
        # A tile has a column for each group. So a vector holds several groups, each of which adds its errors in
        # one fixed order, and every CPU chooses alike.
        scales, totals, least, chosen = work[0], work[1], work[2], work[3]
        for start in range(0, len(usual), TILE):
            first, count = u64(start), u64(min(TILE, len(usual) - start))
            for group in range(count):
                least[group], chosen[group] = np.inf, from_e4m3(max(usual[first + group], 1))
                for member in range(u64(GROUP)):
                    value = load(values[(first + u64(group)) * u64(GROUP) + member])
                    tile[member * u64(TILE) + group] = abs(value) * global_scale
            for step in CANDIDATES:
                for group in range(count):
                    scales[group] = from_e4m3(min(max(i32(usual[first + group] + step), i32(1)), i32(LARGEST_SCALE)))
                for group in range(count):
                    inverse, total = f32(1) / scales[group], f32(0)
                    for member in range(u64(GROUP)):
                        wanted = tile[member * u64(TILE) + group] * inverse
                        clamped = wanted if wanted < E2M1_MAX else E2M1_MAX
                        rounder = rounder_for_e2m1(clamped)
                        error = clamped + rounder - rounder - wanted
                        total += error * error
                    totals[group] = total * (scales[group] * scales[group])
                for group in range(count):
                    is_better = totals[group] < least[group]
                    chosen[group] = scales[group] if is_better else chosen[group]
                    least[group] = totals[group] if is_better else least[group]
            for group in range(count):
                best[first + group] = to_e4m3(chosen[group])

    return loop(search)


def search_scales(strip: Strip) -> Scales:
    """For each group, the candidate of least squared error."""
    global_scale = choose_global_scale(strip, SEARCH_TOP)
    usual = absmax_scales(strip, global_scale)
    best = np.empty_like(usual)
    with compiling:
        search = compile_search(FLOAT_DECODERS[strip.weight.dtype].load)
    search(strip.values, global_scale, usual, best, np.empty(GROUP * TILE, f32), np.empty((4, TILE), f32))
    return scales_of(best, global_scale)


def list_scales(strip: Strip) -> Scales:
    global_scale = choose_global_scale(strip, SEARCH_TOP)
    usual = absmax_scales(strip, global_scale)
    candidates = np.add.outer(np.array(CANDIDATES, np.int16), usual).clip(1, LARGEST_SCALE)
    return scales_of(candidates.astype(np.uint8), global_scale)


@scalar
def nearest_e2m1(value: f32) -> f32:
    magnitude = min(abs(value), E2M1_MAX)
    rounder = rounder_for_e2m1(magnitude)
    return f32(math.copysign(f32(magnitude + rounder) - rounder, value))


@scalar
def encode_nvfp4(weight: f32, scale: f32) -> np.uint8:
    return to_e2m1(weight / scale + f32(0))  # a zero point of 0 turns −0 into +0


def read_nvfp4_scales(job: Job, sides: Sequence[Array], qvalues: Array) -> Array:
    """compressed-tensors divides by its global scale, and ModelOpt multiplies by its own."""
    tensor, global_scale = job.side_inputs[1], sides[1].view(f32)
    divides = tensor.name.endswith("_global_scale")
    if not 0 <= global_scale[0] < np.inf or (divides and global_scale[0] == 0):
        raise DamagedError(f"{tensor.name} in {tensor.file} is {global_scale[0]}, which is no usable scale.")
    scales = widen_scales(qvalues)
    scales[qvalues > LARGEST_SCALE] = np.nan  # that, or negative
    return np.asarray(scales / global_scale if divides else scales * global_scale)


class Nvfp4(Format):
    takes, has_global_scale = ("search_scales",), True
    kind, layout, scale_type, largest_error = "NVFP4", "nvfp4-pack-quantized", "torch.float8_e4m3fn", ABSURD_ERROR

    def with_options(self, options: Options) -> Self:
        return replace(super().with_options(options), search_scales=options.search_scales)

    @property
    def scale_words(self) -> str:
        return "FP8 scale, chosen by least error," if self.search_scales else "FP8 scale"

    def outputs(self, weight: Tensor) -> tuple[Tensor, ...]:
        global_scale = Tensor(f"{weight.name}_global_scale", "F32", (1,))
        return self.packed_tensor(weight, "U8"), self.scale_tensor(weight, "F8_E4M3"), global_scale

    def kernel(self, decoder: Decoder, dtype: str) -> MatrixKernel:
        return GroupQuantizer(E2M1, GROUP, search_scales if self.search_scales else choose_scales, encode_nvfp4)

    def calibrated_kernel(self, inputs: Inputs) -> MatrixKernel:
        return FeedbackQuantizer(Grid(E2M1, nearest_e2m1, encode_nvfp4), GROUP, list_scales, inputs)

    def list_limits(self, weights: Sequence[Tensor]) -> Iterable[CopyWarning]:
        return [F16_GLOBAL_SCALE] if any(weight.dtype == "F16" for weight in weights) else []

    def scale_inputs(self, weight: Tensor, absmax: float) -> tuple[Tensor, Array]:
        scale = np.array([min(float(E4M3_MAX * E2M1_MAX) / absmax, 1e38)], f32)
        return Tensor(f"{weight.module}.input_global_scale", "F32", (1,)), scale

    @staticmethod
    def read(declared: Declared, qvalues: Tensor) -> StoredWeight | None:
        if declared.weights != NVFP4 or qvalues.dtype != "U8" or len(qvalues.shape) != 2:
            return None
        weight, scale = as_weight(qvalues, "F4"), find_scale(declared, qvalues)
        global_scale = declared.tensors.get(weight.name + ("_scale_2" if qvalues.is_weight else "_global_scale"))
        if not (scale and scale.dtype == "F8_E4M3" and fits(weight, scale, NVFP4.block)):
            return None
        if not (global_scale and global_scale.dtype == "F32" and global_scale.shape in {(), (1,)}):
            return None
        return StoredWeight("NVFP4", weight, ScaledDecoder(E2M1, NVFP4.block, read_nvfp4_scales), (scale, global_scale))


def list_fused_layers(groups: Iterable[Iterable[str]], weights: Iterable[Tensor]) -> dict[str, tuple[Tensor, ...]]:
    """Each weight's layer. vLLM keeps one global scale for it: a member encoded with another comes out too small."""
    numbers = {name: number for number, group in enumerate(groups) for name in group}
    layers = defaultdict(list)
    for weight in weights:
        parent, name = split_member(weight.module, numbers)
        layers[parent, numbers.get(name, name)].append(weight)
    return {weight.name: layer for layer in map(tuple, layers.values()) for weight in layer}
