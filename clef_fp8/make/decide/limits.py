"""How engines may misread a copy because of the model that it is of, by today's tables and whichever converter."""

from collections.abc import Collection, Iterable, Iterator, Sequence

from clef_fp8.base.options import Options
from clef_fp8.base.warnings import NEWLY_INDEXED, REDIRECTED, CopyWarning
from clef_fp8.checkpoint.source import Source
from clef_fp8.checkpoint.tensors import Tensor, is_expert_stack
from clef_fp8.families.doubts import list_doubts
from clef_fp8.families.dtypes import warn_of_dtype
from clef_fp8.families.family import Family
from clef_fp8.families.heads import may_be_tied, pair_heads, warn_of_unlike_head
from clef_fp8.families.side_files import (
    list_outside_shards,
    list_redirections,
    warn_of_side_files,
    without_draft_layers,
)
from clef_fp8.formats.hardware import warn_of_latents
from clef_fp8.formats.reading import BIASES, warn_of_dropped_settings
from clef_fp8.kernels.jobs import Job


def is_of_experts(tensor: Tensor) -> bool:
    """In a layer of the model itself."""
    is_single = ".experts." in tensor.name and len(tensor.shape) == 2 and tensor.is_weight
    return (is_single or is_expert_stack(tensor)) and "mtp." not in tensor.name


def list_single_experts(jobs: Iterable[Job]) -> list[Job]:
    matrices = (job for job in jobs if len(job.outputs[0].shape) == 2 and not job.outputs[0].name.endswith(BIASES))
    return [job for job in matrices if ".experts." in job.outputs[0].name]


def list_source_limits(source: Source, jobs: Sequence[Job]) -> Iterator[CopyWarning]:
    stored = [tensor for job in jobs for tensor in job.outputs]
    yield from warn_of_latents(stored)
    yield from warn_of_dtype(stored, source)
    yield from warn_of_dropped_settings(source)
    yield from warn_of_side_files(source)
    if strays := without_draft_layers(list_outside_shards(source), source.config):
        yield NEWLY_INDEXED.about(strays)
    if may_be_tied(source.config):
        yield from warn_of_unlike_head(source.store, pair_heads(source.tensors.values()))
    if keys := list_redirections(source.config):
        yield REDIRECTED.about(keys)


def list_family_limits(
    source: Source,
    family: Family,
    jobs: Sequence[Job],
    used: Sequence[Options],
    tensors: Iterable[Tensor],
    quantized: Collection[str],
) -> Iterator[CopyWarning]:
    """`used` has each scheme, with the one format that they share."""
    skipped = {tensor.module for tensor in tensors if len(tensor.shape) == 2}.difference(quantized)
    yield from list_doubts(family, source, used[0].format, quantized, skipped)
    yield from family.list_limits(
        used,
        has_quantized_experts=any(job.converts for job in list_single_experts(jobs)),
        has_skipped_experts=any(is_of_experts(job.outputs[0]) for job in jobs if not job.converts),
    )


def without_repeats(limits: Iterable[CopyWarning]) -> list[CopyWarning]:
    return list({str(limit): limit for limit in limits}.values())
