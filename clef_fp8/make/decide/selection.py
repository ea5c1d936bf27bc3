"""Which weights are quantized, and why each of the others is skipped."""

import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence

from clef_fp8.base.errors import ConversionError
from clef_fp8.checkpoint.tensors import Tensor, mismatch_reason
from clef_fp8.families.modules import ModuleRules

# The reasons are keys of `Preview.kept`, so their words stay.
NOT_A_MATRIX, IGNORED, UNKNOWN = "not a matrix", "--ignore", "not a known projection"
FUSED_WITH_SKIPPED = "fused with a kept weight"


def list_skipped(
    tensors: Sequence[Tensor], ignored: set[str], modules: ModuleRules, why_skip: Callable[[Tensor], str | None]
) -> dict[str, str]:
    """The reason for each tensor that is skipped; the others are to be quantized. `why_skip` judges the candidates."""
    skipped = {}
    for tensor in tensors:
        module = tensor.module
        if module in ignored:
            reason: str | None = IGNORED
        elif len(tensor.shape) != 2 or 0 in tensor.shape:
            reason = NOT_A_MATRIX
        elif modules.embeddings.search(module):
            reason = "embedding"
        elif match := modules.always_skipped.search(module):
            reason = str(match.lastgroup).replace("_", " ")
        else:
            reason = why_skip(tensor) if tensor.is_weight else UNKNOWN
        if reason:
            skipped[tensor.name] = reason
    matrices = (tensor for tensor in tensors if len(tensor.shape) == 2 and tensor.is_weight)
    skipped_groups = {modules.fused_group(tensor.module) for tensor in matrices if tensor.name in skipped}
    for tensor in tensors:
        if tensor.name not in skipped and modules.fused_group(tensor.module) in skipped_groups:
            skipped[tensor.name] = FUSED_WITH_SKIPPED
    return skipped


def require_something_to_quantize(tensors: Sequence[Tensor], skipped: Mapping[str, str], block: Sequence[int]) -> None:
    if len(skipped) < len(tensors):
        return
    if mismatched := [tensor for tensor in tensors if skipped[tensor.name] == mismatch_reason(block)]:
        side = math.gcd(128, *(length for tensor in mismatched for length in tensor.shape))
        raise ConversionError(
            f"No weight fits {block[0]}×{block[1]} blocks ({mismatched[0].name} is {list(mismatched[0].shape)}). "
            f"--block-size {side} {side} would fit."
        )
    counts = ", ".join(f"{reason}: {count}" for reason, count in Counter(skipped.values()).most_common())
    raise ConversionError(f"Nothing would be quantized: every tensor is skipped ({counts or 'there is none'}).")
