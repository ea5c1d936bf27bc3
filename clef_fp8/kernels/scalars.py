"""Kernels: functions of one value, and the loops that run them over a strip of rows.

They have no branches and stay within 32 bits so that LLVM vectorizes them. They use only IEEE operations, with no
fast-math, so that every CPU gives the same bits.
"""

import threading
from collections.abc import Callable
from typing import Any, TypeAlias, TypeVar, cast

import numba
import numpy as np
from numpy import float32 as f32, int32 as i32, uint32 as u32

from clef_fp8.base.threads import Array
from clef_fp8.kernels.caching import KernelCache, name_uniquely

Function = TypeVar("Function", bound=Callable[..., Any])
Load: TypeAlias = Callable[[Any], f32]  # from a stored value, quantized or not, to F32
Encode: TypeAlias = Callable[[f32, f32], Any]  # from a weight and its scale to its quantized value

E4M3_MAX = f32(448)
STORAGE = {"F8_E4M3": np.uint8, "I8": np.int8, "BF16": np.uint16, "F16": np.uint16, "F32": f32}
compiling = threading.Lock()  # or two threads would each compile the same loops


def scalar(function: Function) -> Function:
    name_uniquely(function)
    return cast(Function, numba.njit(function, error_model="numpy", no_cpython_wrapper=True, no_cfunc_wrapper=True))


def loop(function: Function) -> Function:
    name_uniquely(function)
    compiled = numba.njit(function, error_model="numpy", nogil=True, no_cfunc_wrapper=True)
    compiled._cache = KernelCache(function)
    return cast(Function, compiled)


@scalar
def from_bf16(bits: Any) -> f32:
    return u32(u32(bits) << 16).view(f32)


@scalar
def from_e4m3(qvalue: Any) -> f32:
    """The sign and the other seven bits go to their places in a float; the product corrects the exponent's bias."""
    return f32(u32((np.int8(qvalue) << 20) & 0x87F00000).view(f32) * f32(2.0**120))


@scalar
def to_e4m3(value: f32) -> np.uint8:
    """Clamp to ±448 and round to nearest, ties to even."""
    bits: Any = f32(value).view(u32)
    magnitude = min(i32(bits & 0x7FFFFFFF), i32(0x43E00000))
    exponent: Any = max(i32(magnitude & 0x7F800000), i32(121 << 23))  # subnormals share the exponent of 2⁻⁶
    # Beside a number 2²⁰ times as large, only three mantissa bits survive: the addition does the rounding.
    steps: Any = f32(i32(magnitude).view(f32) + i32(exponent + (20 << 23)).view(f32)).view(u32)
    return np.uint8(u32(steps + (u32(exponent) >> 20) - (121 << 3)) | ((bits >> 24) & 0x80))


def narrow(values: Array) -> Array:
    """From F32 to BF16: to nearest, ties to even."""
    bits = values.view(u32)
    return np.asarray((bits + u32(0x7FFF) + ((bits >> u32(16)) & u32(1))) >> u32(16), np.uint16)


def widen(stored: Array) -> Array:
    """To F32. numpy has no BF16, so that is held as uint16."""
    return (stored.astype(u32) << u32(16)).view(f32) if stored.dtype == np.uint16 else stored.astype(f32)
