"""How many FP8 weights a release of MiniMax M2 must have."""

from clef_fp8.base.errors import DamagedError
from clef_fp8.checkpoint.quantization import QuantizationConfig
from clef_fp8.checkpoint.source import Source
from clef_fp8.checkpoint.tensors import leaf


def check_minimax_count(source: Source, quantization: QuantizationConfig, quantized: int) -> None:
    config = source.config
    if config.get("model_type") != "minimax_m2" and config.get("architectures") != ["MiniMaxM2ForCausalLM"]:
        return
    layers, experts = config.get("num_hidden_layers"), config.get("num_local_experts")
    if type(layers) is not int or type(experts) is not int:
        raise DamagedError("A MiniMax M2 config.json needs num_hidden_layers and num_local_experts.")
    # The list may also give a skipped weight's names in the engines.
    stored = [name for name in quantization.ignore if f"{name}.weight" in source.tensors]
    exempt = sum(leaf(name) in ("q_proj", "k_proj", "v_proj", "o_proj", "w1", "w2", "w3") for name in stored)
    expected = layers * (4 + 3 * experts) - exempt
    if quantized != expected:
        raise DamagedError(
            f"MiniMax M2 with {layers} layers of {experts} experts has {expected:,} FP8 weights, "
            f"but {source.store} has {quantized:,}. Is the download complete?"
        )
