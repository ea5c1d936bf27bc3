"""How many weights a release of a mixture of experts must have."""

from clef_fp8.base.errors import DamagedError
from clef_fp8.checkpoint.headers import quantization_of
from clef_fp8.checkpoint.source import Source
from clef_fp8.checkpoint.tensors import leaf
from clef_fp8.families.layers import PROJECTIONS


def check_minimax_count(source: Source, quantized: int) -> None:
    config = source.config
    if config.get("model_type") != "minimax_m2" and config.get("architectures") != ["MiniMaxM2ForCausalLM"]:
        return
    layers, experts = config.get("num_hidden_layers"), config.get("num_local_experts")
    if type(layers) is not int or type(experts) is not int:
        raise DamagedError("A MiniMax M2 config.json needs num_hidden_layers and num_local_experts.")
    quantization = quantization_of(config)
    listed = quantization.get("modules_to_not_convert") or quantization.get("ignore")
    # The list may also give a kept weight's names in the engines.
    stored = [str(name) for name in listed if f"{name}.weight" in source.tensors] if isinstance(listed, list) else []
    exempt = sum(leaf(name) in PROJECTIONS for name in stored)
    expected = layers * (4 + 3 * experts) - exempt
    if quantized != expected:
        raise DamagedError(
            f"MiniMax M2 with {layers} layers of {experts} experts has {expected:,} FP8 weights, "
            f"but {source.store} has {quantized:,}. Is the download complete?"
        )
