"""The scheme and the block size for a plain source, where the user names neither."""

from collections.abc import Sequence
from dataclasses import replace

from clef_fp8.base.options import DEFAULT_BLOCK, Options
from clef_fp8.checkpoint.source import Source
from clef_fp8.checkpoint.tensors import Tensor, leaf
from clef_fp8.families.architectures import Architecture
from clef_fp8.formats.fp8 import FP8
from clef_fp8.formats.table import SCHEMES
from clef_fp8.make.advice import MUCH, NARROWEST_BLOCK, share_of
from clef_fp8.make.decide.quantize import select
from clef_fp8.make.decide.selection import fused_group

BY_BLOCK, BY_ROW = "fp8-block", "fp8-channel"


def find_mismatched(weights: Sequence[Tensor], side: int, layout: str | None) -> list[Tensor]:
    """Partial blocks count too, as transformers refuses them; but not DeepSeek's, which its own releases have."""

    def fits(weight: Tensor) -> bool:
        rows, columns = weight.shape
        is_deepseeks = layout in (None, FP8) and leaf(weight.module) == "kv_a_proj_with_mqa" and rows > side
        return columns % side == 0 and (rows % side == 0 or is_deepseeks)

    groups = {fused_group(weight.module) for weight in weights if not fits(weight)}
    return [weight for weight in weights if fused_group(weight.module) in groups]


def choose_options(source: Source, options: Options, model: Architecture) -> tuple[Options, str | None]:
    """The options with a scheme, and the reason for a choice that may surprise."""
    if options.scheme or options.block_size:
        return replace(options, scheme=options.scheme or BY_BLOCK), None
    by_row = replace(options, scheme=BY_ROW, format=None, scale_fmt=None)
    chosen, said = replace(options, scheme=BY_BLOCK), None
    if model.preference and not (options.format or options.scale_fmt):
        reason, (scheme, layout, scale_fmt) = model.preference
        chosen = replace(options, scheme=scheme, format=layout, scale_fmt=scale_fmt)
        flags = {"--scheme": scheme, "--format": layout, "--scale-fmt": scale_fmt}
        said = f"Chose {' '.join(f'{flag} {value}' for flag, value in flags.items() if value)}, as {reason}."
    weights = select(source, SCHEMES[BY_ROW].write(by_row, model), model).weights
    if chosen.scheme != BY_BLOCK or not weights:
        return chosen, said

    side = DEFAULT_BLOCK[0]
    share = share_of(find_mismatched(weights, side, chosen.format), weights)
    if share <= MUCH:
        return chosen, said
    reason = f"as {share:.0%} of the Linears' bytes do not fit {side}×{side} blocks"
    # Engines have fast kernels for rows, and for no other size of block; but these two options are about blocks.
    if not (options.format or chosen.scale_fmt):
        return by_row, f"Chose --scheme {BY_ROW}, {reason}."
    while (side := side // 2) >= NARROWEST_BLOCK:
        if share_of(find_mismatched(weights, side, chosen.format), weights) <= MUCH:
            return replace(chosen, block_size=(side, side)), f"Chose --block-size {side} {side}, {reason}."
    return chosen, said
