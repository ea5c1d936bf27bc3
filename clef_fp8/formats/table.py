"""The schemes of convert-weights. A new format is a new file and a row here."""

import re
from dataclasses import replace

from clef_fp8.base.errors import ConversionError
from clef_fp8.base.options import DEFAULT_BLOCK, Options
from clef_fp8.checkpoint.quantization import (
    COMPRESSED,
    FP8,
    FP8_ROWS,
    FP8_TENSORS,
    MXFP4,
    MXFP8,
    NVFP4,
    ROW,
    QuantizationArgs,
)
from clef_fp8.formats.bf16 import Bf16
from clef_fp8.formats.compressed_tensors import RECIPE_SCHEME
from clef_fp8.formats.fp8 import Fp8Block, Fp8Channel, Fp8Preset, Fp8Tensor
from clef_fp8.formats.int8 import W8A8, Int8
from clef_fp8.formats.mx import Mx
from clef_fp8.formats.nvfp4 import Nvfp4
from clef_fp8.formats.packed_int import PackedInt

INT8_ROWS = QuantizationArgs("int", 8, ROW)
INT8_GROUPS, INT4_GROUPS = QuantizationArgs("int", 8, (1, 128)), QuantizationArgs("int", 4, (1, 128))
MXFP4_INPUTS, MXFP8_INPUTS = MXFP4._replace(scaling="mx"), MXFP8._replace(scaling="mx")
FP8_BLOCKS, FP8_GROUPS = QuantizationArgs("float", 8, DEFAULT_BLOCK), QuantizationArgs("float", 8, (1, 128))
STATIC_FP8, NVFP4_INPUTS = FP8_TENSORS._replace(scaling="static"), NVFP4._replace(scaling="nvfp4")
# Each row has the quant_method, the strategy, the weights, and the activations if they are quantized.
ROWS = {
    "fp8-block": Fp8Block(FP8, "block", FP8_BLOCKS, FP8_GROUPS, about="FP8 in 128×128 blocks, as DeepSeek publishes"),
    "fp8-channel": Fp8Channel(COMPRESSED, "channel", FP8_ROWS, FP8_ROWS, about="FP8 by row; it fits any shape"),
    "fp8-tensor": Fp8Tensor(FP8, "tensor", FP8_TENSORS, FP8_TENSORS, about="FP8 by matrix; not for transformers"),
    "int8": Int8(COMPRESSED, "channel", INT8_ROWS, INT8_ROWS, about="INT8 by row; the fast one on an AMD MI210"),
    "bf16": Bf16(None, "channel", QuantizationArgs("float", 16, ROW), about="dequantize any of these, or a release"),
    "FP8_DYNAMIC": Fp8Preset(COMPRESSED, "channel", FP8_ROWS, FP8_ROWS, about="fp8-channel, as llm-compressor has it"),
    "FP8": Fp8Preset(COMPRESSED, "tensor", FP8_TENSORS, STATIC_FP8, about="FP8 by matrix; needs --calibration"),
    "W8A8": W8A8(COMPRESSED, "channel", INT8_ROWS, INT8_ROWS, about="int8, as llm-compressor has it"),
    "W8A16": PackedInt(COMPRESSED, "group", INT8_GROUPS, about="INT8 weights in groups, and unquantized activations"),
    "W4A16": PackedInt(COMPRESSED, "group", INT4_GROUPS, about="the same in INT4; the 4 bits that an MI210 runs"),
    "NVFP4A16": Nvfp4(COMPRESSED, "tensor_group", NVFP4, about="FP4 weights for NVIDIA cards; add --search-scales"),
    "NVFP4": Nvfp4(COMPRESSED, "tensor_group", NVFP4, NVFP4_INPUTS, about="FP4 activations too; needs --calibration"),
    "MXFP4": Mx(COMPRESSED, "group", MXFP4, MXFP4_INPUTS, about="FP4 weights and activations; power-of-two scales"),
    "MXFP4A16": Mx(COMPRESSED, "group", MXFP4, about="the same weights, and unquantized activations"),
    "MXFP8": Mx(COMPRESSED, "group", MXFP8, MXFP8_INPUTS, about="FP8 weights and activations; power-of-two scales"),
    "MXFP8A16": Mx(COMPRESSED, "group", MXFP8, about="the same weights, and unquantized activations"),
}
SCHEMES = {name: replace(row, name=name) for name, row in ROWS.items()}
NAMES = (*SCHEMES, RECIPE_SCHEME)
WITHOUT_DATA = {"NVFP4": "NVFP4A16", "FP8": "FP8_DYNAMIC"}  # the nearest preset that needs no calibration
OTHER_PRESET = re.compile(r"W\dA(\d+|FP8)(_ASYM)?")


def respell(name: str | None) -> str | None:
    """A scheme's name, from any letter case."""
    return next((known for known in NAMES if name and known.lower() == name.lower()), name)


def require_known(options: Options) -> None:
    """That there is such a scheme, and that it has a use for each option which only some schemes have."""
    name = options.scheme
    if name in WITHOUT_DATA and not options.calibration:
        raise ConversionError(
            f"{name} needs the scales of its activations. Give --calibration the file that calibrate-model makes, "
            f"or choose {WITHOUT_DATA[name]}, which needs none."
        )
    if (options.max_size and not options.calibration) or (options.upgrade_to and not options.max_size):
        raise ConversionError("--upgrade-to goes with --max-size, and that needs --calibration, from calibrate-model.")
    if name is not None and name not in NAMES:
        others = " llm-compressor has more presets." if OTHER_PRESET.fullmatch(name) else ""
        raise ConversionError(f"There is no scheme {name!r:.50}. Choose one of {', '.join(NAMES)}.{others}")
    for option in ("group_size", "search_scales"):
        takers = [taker for taker, scheme in SCHEMES.items() if option in scheme.takes]
        if getattr(options, option) and name not in takers:
            raise ConversionError(f"--{option.replace('_', '-')} goes with --scheme {' or '.join(takers)}.")
