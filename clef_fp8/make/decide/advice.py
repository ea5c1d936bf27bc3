"""Why much of a copy stays unquantized, and over how many GPUs it can be split."""

import math
import re
import shlex
from collections.abc import Iterator, Mapping, Sequence

from clef_fp8.base.jsonfile import Json
from clef_fp8.base.log import format_size
from clef_fp8.base.warnings import MUCH_MISMATCHED, MUCH_UNKNOWN, SAVES_LITTLE, CopyWarning
from clef_fp8.checkpoint.quantization import READABLE_METHODS
from clef_fp8.checkpoint.source import Source, find_quantization
from clef_fp8.checkpoint.tensors import FLOAT_DTYPES, Tensor, is_expert_stack, leaf, mismatch_reason
from clef_fp8.families.modules import ModuleRules, list_gpus
from clef_fp8.kernels.jobs import Job, count_output
from clef_fp8.make.decide.selection import FUSED_WITH_SKIPPED, UNKNOWN
from clef_fp8.make.editions.tables import OLD_LINEARS

MUCH = 0.05  # of the bytes that could be quantized
LITTLE_SAVING = 0.85  # of the original's size. Large embeddings alone leave a small model at 0.8.
NARROWEST_BLOCK = 32  # that GPU kernels take


def share_of(some: Sequence[Tensor], whole: Sequence[Tensor]) -> float:
    return sum(tensor.size for tensor in some) / sum(tensor.size for tensor in whole)


def advise_on_skipped(
    tensors: Sequence[Tensor], skipped: Mapping[str, str], block: Sequence[int], modules: ModuleRules, remedy: str
) -> Iterator[CopyWarning]:
    """In `remedy`, {} stands for a pattern of the modules that are not known."""
    quantized, reason = [tensor for tensor in tensors if tensor.name not in skipped], mismatch_reason(block)
    groups = {modules.fused_group(tensor.module) for tensor in tensors if skipped.get(tensor.name) == reason}
    suspects = (tensor for tensor in tensors if skipped.get(tensor.name) in (reason, FUSED_WITH_SKIPPED))
    mismatched = [tensor for tensor in suspects if modules.fused_group(tensor.module) in groups]
    if (share := share_of(mismatched, quantized + mismatched)) > MUCH:
        side = math.gcd(128, *(length for tensor in quantized + mismatched for length in tensor.shape))
        or_blocks = f", and so would --block-size {side} {side}" if side >= NARROWEST_BLOCK else ""
        yield MUCH_MISMATCHED.about(share=share, example=mismatched[0].name, reason=reason, or_blocks=or_blocks)
    suspects = (tensor for tensor in tensors if skipped.get(tensor.name) == UNKNOWN)
    unknown = [tensor for tensor in suspects if tensor.is_weight and re.search(r"\.\d+\.", tensor.name)]
    if (share := share_of(unknown, quantized + unknown)) > MUCH:
        names = "|".join(sorted({re.escape(leaf(tensor.module)) for tensor in unknown}))
        yield MUCH_UNKNOWN.about(share=share, remedy=remedy.format(shlex.quote(rf"re:.*\.\d+\.(.*\.)?({names})$")))


def warn_of_little_saving(jobs: Sequence[Job]) -> Iterator[CopyWarning]:
    before, after = sum(job.source.size for job in jobs), count_output(jobs)
    if after > LITTLE_SAVING * before:
        yield SAVES_LITTLE.about(before=format_size(before), after=format_size(after))


def describe_parallelism(modules: ModuleRules, weights: Sequence[Tensor], block: Sequence[int], config: Json) -> str:
    sizes = list_gpus(modules, weights, block, config)
    return f"Tensor-parallel sizes that the blocks allow, of the powers of two up to 16: {sizes}."


def point_to_converter(source: Source, modules: ModuleRules) -> str:
    """Where convert-weights takes the source, as far as its names and dtypes tell."""
    tensors, quantization = source.tensors.values(), find_quantization(source)
    if quantization:
        unreadable = ("g_idx", "pre_quant_scale", "bitmask")
        takes = quantization.method in READABLE_METHODS and not quantization.settings.get("transform_config")
        takes &= not any(name.endswith(unreadable) for name in source.tensors)
    elif stacks := {leaf(stack.module) for stack in filter(is_expert_stack, tensors)}:
        known = {"gate_up_proj", "down_proj", "input_linear", "output_linear"}
        takes = stacks <= known and source.config.get("model_type") != "gpt_oss"  # which interleaves gate and up
    else:
        names = (each.module for each in tensors if len(each.shape) == 2 and each.dtype in FLOAT_DTYPES)
        takes = any(leaf(name) in OLD_LINEARS and not modules.always_skipped.search(name) for name in names)
    if not takes or (not quantization and any(tensor.dtype.startswith("F8") for tensor in tensors)):
        return ""
    command = shlex.join(["convert-weights", "--src", str(source.store), "--dst", "FOLDER"])
    return f" Dequantize it: {command} --scheme bf16" if quantization else f" Another scheme converts it: {command}"
