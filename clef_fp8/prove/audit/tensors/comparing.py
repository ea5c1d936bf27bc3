"""Running the comparisons: of every strip, or of some that chance picks."""

import bisect
import itertools
import math
import random
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence

import numpy as np

from clef_fp8.base.log import progress
from clef_fp8.base.threads import Stream, Workspaces, run_streams
from clef_fp8.checkpoint.hub.model import for_walking
from clef_fp8.checkpoint.quantization import MODELOPT
from clef_fp8.checkpoint.store import Store
from clef_fp8.checkpoint.tensors import FLOAT_DTYPES
from clef_fp8.families.dtypes import list_dtypes
from clef_fp8.kernels.floats import round_to
from clef_fp8.prove.audit.layout import Layout
from clef_fp8.prove.audit.tensors.spans import as_f32, read_whole
from clef_fp8.prove.audit.tensors.values import Outcome, Pair, QuantizedPair
from clef_fp8.prove.results import Sample

CHANCE = random.SystemRandom()  # whoever made the copy must not be able to tell which strips will be read
MISSED = 0.05
STORED_DTYPES = {in_torch: stored for stored, in_torch in FLOAT_DTYPES.items()}


def draw_sample(pairs: Sequence[Pair], size: int) -> tuple[dict[int, list[int]], Sample]:
    """Each strip is as likely as any other. Returns the numbers of the strips, by the number of their pair."""
    starts = [0, *itertools.accumulate(len(pair.strips()) for pair in pairs)]
    total, size = starts[-1], min(size, starts[-1])
    drawn: dict[int, list[int]] = {}
    strips = CHANCE.sample(range(total), size)
    quantized = starts[sum(isinstance(pair, QuantizedPair) for pair in pairs)]  # these pairs come first
    if quantized and min(strips) >= quantized:  # one more, or nothing could be said of the arithmetic
        strips.append(CHANCE.randrange(quantized))
    for strip in sorted(strips):
        pair = bisect.bisect_right(starts, strip) - 1
        drawn.setdefault(pair, []).append(strip - starts[pair])
    return drawn, Sample(len(strips), total, find_detected_share(size, total))


def find_detected_share(size: int, total: int) -> float:
    """The fewest changed strips that a sample of this size misses at most once in twenty, as a share of all."""
    missed = 1.0
    for changed in range(1, total + 1):
        missed *= max(0, total - size - changed + 1) / (total - changed + 1)
        if missed <= MISSED:
            return changed / total
    return 1


def compare_pairs(
    pairs: Sequence[Pair], drawn: Mapping[int, Sequence[int]] | None, threads: int, *, by_file: bool = False
) -> dict[int, Outcome]:
    """The outcomes, by the number of the pair. `by_file` walks each file in order, as the Hub must be read."""
    outcomes: dict[int, Outcome] = {}
    spaces = Workspaces()

    def count_bytes(number: int) -> int:
        pair = pairs[number]
        return pair.original.size * len(drawn[number]) // len(pair.strips()) if drawn else pair.original.size

    def stream(number: int) -> Stream:
        strips, space = pairs[number].strips(), spaces.take()
        if drawn is not None:
            strips = [strips[each] for each in drawn[number]]
        outcomes[number] = yield from pairs[number].compare(strips, space, sampling=drawn is not None)
        spaces.give_back(space)
        advance(count_bytes(number))

    def walk(batch: Sequence[int]) -> Stream:
        for number in batch:
            yield from stream(number)

    numbers, batches = range(len(pairs)) if drawn is None else drawn, defaultdict(list)
    for number in sorted(numbers, key=lambda number: pairs[number].original.offset):
        batches[pairs[number].original.file if by_file else number].append(number)
    with progress("Comparing", sum(map(count_bytes, numbers))) as advance:
        run_streams([(sum(map(count_bytes, batch)), walk(batch)) for batch in batches.values()], threads)
    return outcomes


def find_unusable(store: Store, layout: Layout, names: Iterable[str]) -> Iterator[tuple[str, str]]:
    """An activation's scale must be a positive number, also once transformers has cast it to the model's dtype."""
    dtypes = sorted(list_dtypes(layout.original) & STORED_DTYPES.keys()) if layout.method != MODELOPT else []
    scales = (layout.unquantized[name] for name in names)
    with for_walking(store) as walked, np.errstate(all="ignore"):
        for tensor in sorted(scales, key=lambda tensor: (tensor.file, tensor.offset)):
            data = read_whole(walked, tensor)
            if tensor.name.endswith("zero_point"):
                if data.any():
                    yield tensor.name, "is not zero, though the scheme is symmetric"
                continue
            values = as_f32(tensor.dtype, data)
            for dtype in ["float32"] if tensor.name.endswith("global_scale") else ["float32", *dtypes]:
                if not 0 < round_to(STORED_DTYPES[dtype], values)[0] < math.inf:
                    yield tensor.name, f"is {values[0]:g}, which is no usable scale in {dtype}"
                    break
