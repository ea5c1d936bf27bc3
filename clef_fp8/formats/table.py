"""The schemes of convert_weights.py. A new format is a new file and a row here."""

import re

from clef_fp8.engine.errors import ConversionError
from clef_fp8.engine.options import Options
from clef_fp8.formats import bf16, channel, fp8, int8, mx, nvfp4, packed_int
from clef_fp8.formats.base import Scheme
from clef_fp8.formats.recipe import RECIPE_SCHEME
from clef_fp8.formats.scaled import read_bytes

SCHEMES = {
    "fp8-block": Scheme(fp8.by_block, read_bytes),
    "fp8-channel": Scheme(fp8.by_row, read_bytes),
    "fp8-tensor": Scheme(fp8.by_tensor, read_bytes),
    "int8": Scheme(int8.by_row, read_bytes),
    "bf16": Scheme(bf16.plain),
    "FP8_DYNAMIC": Scheme(channel.fp8_dynamic, read_bytes),
    "W8A8": Scheme(channel.w8a8, read_bytes),
    "W8A16": Scheme(packed_int.w8a16, packed_int.read, own_options=("group_size",)),
    "W4A16": Scheme(packed_int.w4a16, packed_int.read, own_options=("group_size",)),
    "NVFP4A16": Scheme(nvfp4.write, nvfp4.read, own_options=("search_scales",)),
    "MXFP4": Scheme(mx.mxfp4, mx.read),
    "MXFP4A16": Scheme(mx.mxfp4, mx.read),
    "MXFP8": Scheme(mx.mxfp8, read_bytes),
    "MXFP8A16": Scheme(mx.mxfp8, read_bytes),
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
