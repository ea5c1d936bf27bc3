"""What people should know of a design: why much of it stays plain, and over how many GPUs it can be split."""

import math
import re
import shlex
from collections.abc import Iterator, Mapping, Sequence

from clef_fp8.base.jsonfile import Json
from clef_fp8.checkpoint.headers import quantization_of
from clef_fp8.checkpoint.source import Source
from clef_fp8.checkpoint.tensors import Tensor, is_stacked_experts, leaf
from clef_fp8.families.layers import ALWAYS_KEPT
from clef_fp8.families.linears import is_linear
from clef_fp8.families.parallel import SIZES, allows_split
from clef_fp8.make.decide.selection import FUSED_WITH_SKIPPED, SHAPE_MISMATCH, UNKNOWN, fused_group, mismatch_reason

READABLE_METHODS = ("fp8", "fbgemm_fp8", "mxfp8", "mxfp4", "compressed-tensors", "modelopt")
UNREADABLE_TENSORS = ("weight_zero_point", "g_idx", "pre_quant_scale", "bitmask")
MODELOPT_CONFIG = "hf_quant_config.json"
KNOWN_STACKS = ("gate_up_proj", "down_proj", "input_linear", "output_linear")
MUCH = 0.05  # of the bytes that could be quantized
NARROWEST_BLOCK = 32  # that GPU kernels take


def share_of(some: Sequence[Tensor], whole: Sequence[Tensor]) -> float:
    return sum(tensor.size for tensor in some) / sum(tensor.size for tensor in whole)


def advise_on_plain(
    tensors: Sequence[Tensor], kept: Mapping[str, str], block: Sequence[int], *, can_include: bool
) -> Iterator[str]:
    quantized = [tensor for tensor in tensors if tensor.name not in kept]
    groups = {fused_group(tensor.module) for tensor in tensors if kept.get(tensor.name, "").startswith(SHAPE_MISMATCH)}
    mismatched = [
        tensor
        for tensor in tensors
        if kept.get(tensor.name, "").startswith((SHAPE_MISMATCH, FUSED_WITH_SKIPPED))
        and fused_group(tensor.module) in groups
    ]
    if (share := share_of(mismatched, quantized + mismatched)) > MUCH:
        side = math.gcd(128, *(length for tensor in quantized + mismatched for length in tensor.shape))
        blocks = f", and so would --block-size {side} {side}" if side >= NARROWEST_BLOCK else ""
        yield (
            f"{share:.0%} of the Linears' bytes stay plain: {mismatched[0].name} {mismatch_reason(block)}, or is "
            f"fused with one that does not. convert-weights --scheme fp8-channel would convert them{blocks}."
        )
    in_layers = (tensor for tensor in tensors if tensor.is_weight and re.search(r"\.\d+\.", tensor.name))
    unknown = [tensor for tensor in in_layers if kept.get(tensor.name) == UNKNOWN]
    if (share := share_of(unknown, quantized + unknown)) > MUCH:
        names = "|".join(sorted({re.escape(leaf(tensor.module)) for tensor in unknown}))
        pattern = shlex.quote(rf"re:.*\.\d+\.(.*\.)?({names})$")
        remedy = f"If they are, --include {pattern} converts them." if can_include else "convert-weights knows more."
        yield f"{share:.0%} of the layers' bytes stay plain, as they are not known to be Linears. {remedy}"


def has_modelopt_file(source: Source) -> bool:
    """ModelOpt used to describe a copy in a file of its own, and not in config.json."""
    return MODELOPT_CONFIG in source.left_behind and any(name.endswith("weight_scale") for name in source.tensors)


def is_quantized(source: Source) -> bool:
    return bool(quantization_of(source.config)) or has_modelopt_file(source)


def converter_unpacks(source: Source) -> bool:
    quantization = quantization_of(source.config) or {"quant_method": "modelopt"}
    if not isinstance(quantization, dict) or quantization.get("transform_config"):
        return False
    producer = quantization.get("producer")
    method = quantization.get("quant_method") or (isinstance(producer, dict) and producer.get("name"))
    return method in READABLE_METHODS and not any(name.endswith(UNREADABLE_TENSORS) for name in source.tensors)


def converter_takes(source: Source) -> bool:
    """As far as names and dtypes tell. quantize_fp8.py does not hold the code that would know."""
    tensors, model_type = source.tensors.values(), source.config.get("model_type")
    if is_quantized(source):
        return converter_unpacks(source)
    if any(tensor.dtype.startswith("F8") for tensor in tensors):
        return False
    if stacks := list(filter(is_stacked_experts, tensors)):
        return model_type != "gpt_oss" and all(leaf(stack.module) in KNOWN_STACKS for stack in stacks)
    matrices = (tensor for tensor in tensors if len(tensor.shape) == 2 and tensor.dtype in ("BF16", "F16", "F32"))
    return any(is_linear(leaf(each.module), model_type) and not ALWAYS_KEPT.search(each.module) for each in matrices)


def point_to_converter(source: Source) -> str:
    if not converter_takes(source):
        return ""
    scheme = ["--scheme", "bf16"] if is_quantized(source) else []
    command = shlex.join(["convert-weights", "--src", str(source.store), "--dst", "FOLDER", *scheme])
    return f" convert_weights.py {'unpacks' if scheme else 'converts'} it: {command}"


def describe_parallelism(weights: Sequence[Tensor], block: Sequence[int], config: Json) -> str:
    text_config = config["text_config"] if isinstance(config.get("text_config"), dict) else config
    kinds = {(re.sub(r"\.\d+\.", ".0.", weight.module), weight.shape) for weight in weights}

    def list_sizes(kinds: set[tuple[str, tuple[int, ...]]]) -> str:
        sizes = (size for size in SIZES if all(allows_split(*kind, block, text_config, size) for kind in kinds))
        return ", ".join(map(str, sizes))

    sizes, without_experts = list_sizes(kinds), list_sizes({kind for kind in kinds if ".experts." not in kind[0]})
    more = f" ({without_experts} with expert parallelism)" if without_experts != sizes else ""
    return f"Tensor-parallel sizes that the blocks allow, of the powers of two up to {SIZES[-1]}: {sizes}{more}."
