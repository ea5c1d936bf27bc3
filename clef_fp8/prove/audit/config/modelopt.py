"""ModelOpt's configs that describe their tensors truly, and that a version of vLLM misreads with no error."""

from collections.abc import Iterator
from dataclasses import replace

from clef_fp8.base.log import printable
from clef_fp8.base.warnings import ALGORITHM_SKIPPED, EXCLUSIONS_UNREAD, INPUT_SCALES_AWAITED, CopyWarning
from clef_fp8.checkpoint.quantization import QuantizationConfig

NEWER_ALGORITHMS = {"W8A16_FP8", "FP8_PER_CHANNEL_PER_TOKEN", "FP8_PB_WO", "FP8_BLOCK_SCALES", "MXFP8", "INT8_PB_WO"}
# Under MIXED_PRECISION vLLM builds these unquantized: in Linears, and in experts. A test asks each version.
SKIPPED_IF_MIXED = {
    "0.22": (NEWER_ALGORITHMS, NEWER_ALGORITHMS),
    "0.36": ({"FP8_BLOCK_SCALES"}, {"FP8_PER_CHANNEL_PER_TOKEN"}),
}


def list_modelopt_limits(config: QuantizationConfig) -> Iterator[CopyWarning]:
    algorithms = {printable(name): str(layer["quant_algo"]).upper() for name, layer in (config.layers or {}).items()}
    for version, (linears, experts) in SKIPPED_IF_MIXED.items():
        if skipped := [name for name in algorithms if algorithms[name] in (experts if ".experts" in name else linears)]:
            yield replace(ALGORITHM_SKIPPED, versions=[version]).about(skipped)
    if "quantization" in config.raw:
        return
    if config.raw.get("exclude_modules") and "ignore" not in config.raw:
        yield EXCLUSIONS_UNREAD
    if config.settings.get("quant_algo") != config.raw.get("quant_algo"):
        yield INPUT_SCALES_AWAITED
