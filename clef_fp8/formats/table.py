"""The schemes of convert_weights.py. A new format is a new file and a row here."""

import re

from clef_fp8.base.errors import ConversionError
from clef_fp8.base.options import Options
from clef_fp8.formats import bf16, channel, fp8, int8, mx, nvfp4, packed_int
from clef_fp8.formats.base import Scheme
from clef_fp8.formats.compressed_tensors import RECIPE_SCHEME
from clef_fp8.formats.stored import read_bytes

GROUP_SIZE, SEARCH = ("group_size",), ("search_scales",)
SCHEMES = {
    "fp8-block": Scheme("FP8, a scale for 128×128 weights, as DeepSeek and Qwen publish", fp8.by_block, read_bytes),
    "fp8-channel": Scheme("FP8, a scale for each row; it fits any shape", fp8.by_row, read_bytes),
    "fp8-tensor": Scheme("FP8, a scale for each matrix; not for transformers", fp8.by_tensor, read_bytes),
    "int8": Scheme("INT8 weights and activations; the fast one on an AMD MI210", int8.by_row, read_bytes),
    "bf16": Scheme("plain again, from any of these or from a 4-bit release", bf16.plain),
    "FP8_DYNAMIC": Scheme("fp8-channel, as llm-compressor rounds it", channel.fp8_dynamic, read_bytes),
    "W8A8": Scheme("int8, as llm-compressor rounds it", channel.w8a8, read_bytes),
    "W8A16": Scheme("INT8 weights in groups, and plain activations", packed_int.w8a16, packed_int.read, GROUP_SIZE),
    "W4A16": Scheme("the same in INT4; the 4 bits that an MI210 runs", packed_int.w4a16, packed_int.read, GROUP_SIZE),
    "NVFP4A16": Scheme("FP4 weights for NVIDIA cards; add --search-scales", nvfp4.write, nvfp4.read, SEARCH),
    "MXFP4": Scheme("FP4 weights and activations, with powers of two as scales", mx.mxfp4, mx.read),
    "MXFP4A16": Scheme("the same weights, and plain activations", mx.mxfp4, mx.read),
    "MXFP8": Scheme("FP8 weights and activations, with powers of two as scales", mx.mxfp8, read_bytes),
    "MXFP8A16": Scheme("the same weights, and plain activations", mx.mxfp8, read_bytes),
}
# Bytes come last: DeepSeek-V4 stores FP4 as I8.
READERS = sorted(
    dict.fromkeys(scheme.read for scheme in SCHEMES.values() if scheme.read), key=lambda read: read is read_bytes
)
NAMES = (*SCHEMES, RECIPE_SCHEME)
CALIBRATED = {"NVFP4": "NVFP4A16", "FP8": "FP8_DYNAMIC"}  # each with the nearest preset that needs no data
OTHER_PRESET = re.compile(r"W\dA(\d+|FP8)(_ASYM)?")


def require_known(options: Options) -> None:
    """That there is such a scheme, and that it has a use for each option which only some schemes have."""
    name = options.scheme
    if name in CALIBRATED:
        raise ConversionError(
            f"{name} needs calibration data for the scales of its activations. Make it with llm-compressor's "
            f"oneshot, or choose {CALIBRATED[name]}, which needs none."
        )
    if name is not None and name not in NAMES:
        others = " llm-compressor has more presets." if OTHER_PRESET.fullmatch(name) else ""
        raise ConversionError(f"There is no scheme {name!r:.50}. Choose one of {', '.join(NAMES)}.{others}")
    for option in sorted({option for scheme in SCHEMES.values() for option in scheme.own_options}):
        takers = [taker for taker, scheme in SCHEMES.items() if option in scheme.own_options]
        if getattr(options, option) and name not in takers:
            raise ConversionError(f"--{option.replace('_', '-')} goes with --scheme {' or '.join(takers)}.")
