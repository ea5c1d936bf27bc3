"""Mixtures of experts: stacks of matrices, and how many weights a release must have."""

from collections.abc import Mapping

from clef_fp8.engine.checkpoint import quantization_of
from clef_fp8.engine.errors import DamagedError
from clef_fp8.engine.selection import leaf
from clef_fp8.engine.source import Source
from clef_fp8.engine.tensors import Tensor
from clef_fp8.models.layers import PROJECTIONS


def split_experts(stack: Tensor, tensors: Mapping[str, Tensor]) -> list[Tensor]:
    """Each expert's matrices, as views of a stack [experts, out, in]; none if the stack has another layout."""
    parent, _, name = stack.module.rpartition(".")
    suffix = stack.name.removeprefix(stack.module)
    gate_up, down = (tensors.get(f"{parent}.{member}{suffix}") for member in ("gate_up_proj", "down_proj"))
    if not (gate_up and down and stack in (gate_up, down) and leaf(parent) == "experts"):
        return []
    if len(down.shape) != 3 or 0 in down.shape or gate_up.shape != (down.shape[0], 2 * down.shape[2], down.shape[1]):
        return []
    members = ("gate_proj", "up_proj") if name == "gate_up_proj" else ("down_proj",)
    names = [f"{parent}.{expert}.{member}.weight" for expert in range(stack.shape[0]) for member in members]
    shape, size = (stack.shape[1] // len(members), stack.shape[2]), stack.size // len(names)
    return [Tensor(name, stack.dtype, shape, stack.file, stack.offset + n * size) for n, name in enumerate(names)]


def check_minimax_count(source: Source, quantized: int) -> None:
    config = source.config
    if config.get("model_type") != "minimax_m2" and config.get("architectures") != ["MiniMaxM2ForCausalLM"]:
        return
    layers, experts = config.get("num_hidden_layers"), config.get("num_local_experts")
    if type(layers) is not int or type(experts) is not int:
        raise DamagedError("A MiniMax M2 config.json needs num_hidden_layers and num_local_experts.")
    quantization = quantization_of(config)
    listed = quantization.get("modules_to_not_convert") or quantization.get("ignore")
    exempt = sum(leaf(str(name)) in PROJECTIONS for name in listed) if isinstance(listed, list) else 0
    expected = layers * (4 + 3 * experts) - exempt
    if quantized != expected:
        raise DamagedError(
            f"MiniMax M2 with {layers} layers of {experts} experts has {expected:,} FP8 weights, "
            f"but {source.store} has {quantized:,}. Is the download complete?"
        )
