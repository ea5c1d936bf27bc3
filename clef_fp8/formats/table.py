"""The schemes of convert_weights.py. A new format is a new file and a row here."""

from clef_fp8.formats import bf16, fp8, int8
from clef_fp8.formats.base import Scheme
from clef_fp8.formats.scaled import read_scaled

SCHEMES = {
    "fp8-block": Scheme(fp8.by_block, read_scaled),
    "fp8-channel": Scheme(fp8.by_row, read_scaled),
    "fp8-tensor": Scheme(fp8.by_tensor, read_scaled),
    "int8": Scheme(int8.by_row, read_scaled),
    "bf16": Scheme(bf16.plain),
}
