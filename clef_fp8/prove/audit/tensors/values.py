"""Comparing a copy's tensors with the original's, a strip at a time."""

from collections.abc import Generator, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy import float32 as f32

from clef_fp8.base.errors import ConversionError
from clef_fp8.base.threads import Array, Task, Workspace, no_task
from clef_fp8.base.warnings import GLOBAL_SCALE_UNSHARED, SCALES_ZEROED, CopyWarning
from clef_fp8.checkpoint.hashes import checksum
from clef_fp8.checkpoint.quantization import NVFP4, TENSOR
from clef_fp8.checkpoint.store import Store, chunks
from clef_fp8.checkpoint.tensors import Tensor
from clef_fp8.formats.nvfp4 import SEARCH_TOP
from clef_fp8.kernels.blocks import BlockQuantizer, FirstPass
from clef_fp8.kernels.elements import E2M1_MAX, unpack
from clef_fp8.kernels.floats import FLOAT_DECODERS, store_as
from clef_fp8.kernels.groups import GroupQuantizer, measure_absmax
from clef_fp8.kernels.jobs import STRIP_VALUES, Job, count_blocks
from clef_fp8.kernels.scalars import E4M3_MAX
from clef_fp8.prove.audit.layout import QuantizedWeight
from clef_fp8.prove.audit.tensors import faithful
from clef_fp8.prove.audit.tensors.arithmetic import OURS_SEARCHED, Arithmetic, list_arithmetics
from clef_fp8.prove.audit.tensors.spans import Original, Span, as_f32, in_bytes, read_spans, read_whole

MAX_BAND_VALUES = 1 << 24  # a row of blocks is held whole
SMALLEST_NORMAL, ONE_QUARTER = 8, 40  # as E4M3 bytes, which sort as their values do
MAGNITUDES = 0x77  # the bits of two E2M1 values that are not signs
PLAUSIBLE_ABSMAX = 64  # times a sampled strip's own. If a weight's scale implies more, the whole weight is read.
F16_MAX = 65504
UNSHARED = "its global scale is not that of the layers that engines fuse it with"
ZEROED = "vLLM's Marlin kernel zeroes its subnormal scales, which are not far below the others"


class Outcome(NamedTuple):
    makers: frozenset[str] = frozenset()  # of a quantized weight, whose arithmetic gives it bit for bit
    fault: str | None = None
    error: float | None = None
    warnings: tuple[CopyWarning, ...] = ()  # an engine misreads it, though its arithmetic is a known one
    may_be_calibrated: bool = False  # its error is one that GPTQ might leave


def judge(far_values: int, unfit_scales: int, error: faithful.Error) -> Outcome:
    """Of a weight that no known arithmetic gives."""
    counts = {"values that are no neighbour of original ÷ scale": far_values, "unfit scales": unfit_scales}
    faults = "; ".join(f"{what}: {count:,}" for what, count in counts.items() if count)
    if not faults and abs(error.drift) > faithful.LARGEST_DRIFT:
        faults = f"as a whole it is {abs(error.drift):.1%} too {'large' if error.drift > 0 else 'small'}"
    return Outcome(fault=faults or None, error=error.relative, may_be_calibrated=error.may_be_calibrated)


# It yields after each strip, so that the thread can stop.
Comparison: TypeAlias = Generator[Task, None, Outcome]


@dataclass(frozen=True)
class UnquantizedPair:
    """A tensor, or a whole file, that must have the original's bytes. Its strips count bytes."""

    source: Original
    original: Tensor
    store: Store
    stored: Tensor

    def strips(self) -> list[Span]:
        return list(chunks(self.original.size))

    def read(self, strips: Sequence[Span]) -> Iterator[tuple[Array, Array]]:
        return zip(read_spans(self.store, self.stored, strips), self.source.read(self.original, strips), strict=True)

    def compare(self, strips: Sequence[Span], space: Workspace, *, sampling: bool) -> Comparison:
        for stored, original in self.read(strips):
            if not np.array_equal(stored, original):
                break
            yield no_task
        else:
            return Outcome()
        if self.original.dtype not in FLOAT_DECODERS:
            return Outcome(fault="other bytes")
        error = faithful.Error()
        for both in self.read(strips):
            error.add(*(as_f32(self.original.dtype, data) for data in both))
            yield no_task
        return Outcome(fault="not quantized, yet other values", error=error.relative)


class Rows(NamedTuple):
    """One strip, as bytes. It begins with a row of blocks, so kernels may take it for a weight's first."""

    original: Array
    stored: Sequence[Array]  # its quantized values, its scales, and the weight's constants


def values_near(dtype: str, value: float) -> list[float]:
    """Enough of them to undo the two roundings between an absmax and its scale."""
    stored = store_as(dtype, np.array([value], f32))
    bits = stored.view(f"i{stored.itemsize}")
    return [float(as_f32(dtype, bits + step)[0]) for step in (0, 1, -1, 2, -2, 3, -3)]


@dataclass(frozen=True)
class QuantizedPair:
    """Its strips count rows."""

    source: Original
    original: Tensor
    store: Store
    qweight: QuantizedWeight
    fused: tuple[Tensor, ...]  # the original's weights that engines run as one with this, itself too
    global_scales: tuple[Tensor, ...]  # the copy's, of those
    ue8m0: bool  # the config says that every scale is a power of two

    @property
    def has_one_float_scale(self) -> bool:
        """Floats keep their precision under too large a scale, so a sample may believe it. Integers do not."""
        args = self.qweight.args
        return args == NVFP4 or (args.block == TENSOR and args.type == "float")

    def strips(self) -> list[Span]:
        (rows, columns), block = self.original.shape, self.qweight.args.block
        height = 1 if block == TENSOR else min(block[0], rows)
        if height * columns > MAX_BAND_VALUES:
            raise ConversionError(f"{self.original.name} has blocks of {height:,} rows, too many to be checked here.")
        return list(chunks(rows, max(1, STRIP_VALUES // columns // height) * height))

    def read(self, strips: Sequence[Span]) -> Iterator[Rows]:
        qvalues, scale, *constants = self.qweight.tensors
        rows, block = self.original.shape[0], self.qweight.args.block
        bands = [(first // block[0], -(-count // block[0])) for first, count in strips]
        wholes = [read_whole(self.store, tensor) for tensor in constants]
        originals = self.source.read(self.original, in_bytes(self.original, rows, strips))
        quantized = read_spans(self.store, qvalues, in_bytes(qvalues, rows, strips))
        scales = read_spans(self.store, scale, in_bytes(scale, count_blocks(self.original.shape, block)[0], bands))
        for original, *stored in zip(originals, quantized, scales, strict=True):
            yield Rows(original, [*stored, *wholes])

    def find_absmax(self, spanned: Sequence[Tensor], rows: Rows, implied: float | None) -> list[float]:
        """What the largest value of whole weights may be. A sample believes what their scale implies, within reason."""
        is_part = sum(weight.size for weight in spanned) > rows.original.nbytes
        if implied is not None and is_part and self.has_one_float_scale:
            own = measure_absmax(self.original, rows.original)
            if implied <= own * PLAUSIBLE_ABSMAX:
                near = values_near(self.original.dtype, implied)
                return [absmax for absmax in near if own <= absmax < np.inf] or [own]
        return [max(map(self.source.absmax, spanned))]

    def gives(self, arithmetic: Arithmetic, rows: Rows, space: Workspace, *, sampling: bool) -> bool:
        job, kernel = arithmetic.job, arithmetic.job.kernel
        assert isinstance(kernel, BlockQuantizer | GroupQuantizer)

        def is_same(sides: Sequence[Array] = (), first: Any = None) -> bool:
            parts = kernel.convert(job, sides, 0, first, rows.original, space).parts
            made = (part.data.reshape(-1).view(np.uint8) for part in parts)
            return all(np.array_equal(ours, theirs) for ours, theirs in zip(made, rows.stored, strict=True))

        if arithmetic.spanned:
            top = E2M1_MAX * (SEARCH_TOP if OURS_SEARCHED in arithmetic.makers else E4M3_MAX)
            implied = float(top / rows.stored[2].view(f32)[0]) if sampling else None
            absmaxes = self.find_absmax(arithmetic.spanned, rows, implied)
            return any(is_same([np.array(absmax)]) for absmax in absmaxes)
        if self.qweight.args.block == TENSOR:
            implied = float(as_f32(job.outputs[1].dtype, rows.stored[1])[0] * E4M3_MAX) if sampling else None
            absmaxes, seen = self.find_absmax([self.original], rows, implied), checksum(rows.original)
            return any(is_same(first=FirstPass(seen, np.full((1, 1), absmax, f32))) for absmax in absmaxes)
        return is_same()

    def is_unshared(self) -> bool:
        return len({read_whole(self.store, tensor).tobytes() for tensor in self.global_scales}) > 1

    def loses_blocks(self, strips: Sequence[Span]) -> bool:
        """A subnormal scale does little harm where most blocks with values have one 16 times as large, or more."""
        if self.qweight.args != NVFP4:
            return False
        rows = self.original.shape[0]
        qvalues, stored = (read_spans(self.store, it, in_bytes(it, rows, strips)) for it in self.qweight.tensors[:2])
        scales = np.concatenate([*stored])
        if not ((scales > 0) & (scales < SMALLEST_NORMAL)).any():
            return False
        has_values = np.concatenate([(strip.reshape(-1, 8) & MAGNITUDES).any(axis=1) for strip in qvalues])
        scales = scales[has_values & (scales > 0)]
        return bool((scales < SMALLEST_NORMAL).any() and 2 * np.count_nonzero(scales < ONE_QUARTER) > scales.size)

    def find_misread_scales(self) -> str | None:
        """For a caller that does not compare the values: why an engine would not use the scales as they are stored."""
        scales = self.read_scales([read_whole(self.store, tensor) for tensor in self.qweight.tensors[1:]])
        if self.ue8m0 and not faithful.is_power_of_two(scales).all():
            return "engines round its scales, which the config calls powers of two"
        # Kernels move a part of the values' range into the scale: Marlin multiplies FP8's by 256, or in BF16 by 2¹²⁰.
        if (np.abs(scales) > F16_MAX / faithful.neighbours_of(self.qweight.decoder.element).top).any():
            return "its scales may overflow in 16 bits"
        if self.loses_blocks(self.strips()):
            return ZEROED
        return UNSHARED if self.is_unshared() else None

    def compare(self, strips: Sequence[Span], space: Workspace, *, sampling: bool) -> Comparison:
        possible = list_arithmetics(self.qweight.args, self.original, self.qweight.tensors, self.fused)
        is_unshared = self.is_unshared()
        if is_unshared and sampling:
            possible = [each for each in possible if each.spanned != self.fused]
        for rows in self.read(strips) if possible else ():
            with np.errstate(all="ignore"):
                possible = [each for each in possible if self.gives(each, rows, space, sampling=sampling)]
            if self.ue8m0 and not faithful.is_power_of_two(self.read_scales(rows.stored[1:])).all():
                possible = []
            if not possible:
                break
            yield no_task
        if possible:
            misread = [GLOBAL_SCALE_UNSHARED] * is_unshared + [SCALES_ZEROED] * self.loses_blocks(strips)
            return Outcome(frozenset().union(*(each.makers for each in possible)), warnings=tuple(misread))
        outcome = yield from self.compare_roughly(strips, space, sampling=sampling)
        if not outcome.fault and self.loses_blocks(strips):
            return Outcome(fault=ZEROED, error=outcome.error)
        return Outcome(fault=outcome.fault or UNSHARED, error=outcome.error) if is_unshared else outcome

    def read_scales(self, sides: Sequence[Array]) -> Array:
        """In F32, as a loader gets them."""
        job = Job(self.qweight.weight, (), None, self.qweight.tensors[1:])
        with np.errstate(all="ignore"):
            scales = self.qweight.decoder.read_scales(job, sides, sides[0])
        return scales.reshape(-1, count_blocks(self.original.shape, self.qweight.args.block)[1])

    def compare_roughly(self, strips: Sequence[Span], space: Workspace, *, sampling: bool) -> Comparison:
        decoder, error, far_values, unfit_scales = self.qweight.decoder, faithful.Error(), 0, 0
        for rows in self.read(strips):
            try:
                scales = self.read_scales(rows.stored[1:])
            except ConversionError as fault:
                return Outcome(fault=str(fault).removesuffix("."))
            original = as_f32(self.original.dtype, rows.original).reshape(-1, self.original.shape[1])
            qvalues = unpack(rows.stored[0], decoder.element.bits, space).reshape(original.shape)
            far, (absmaxes, restored) = faithful.survey(decoder, original, qvalues, scales, error)
            if decoder.block == TENSOR:
                implied = float(scales[0, 0]) * faithful.neighbours_of(decoder.element).top if sampling else None
                absmaxes[:] = self.find_absmax([self.original], rows, implied)[0]
            sizes = np.abs(scales) if decoder.signed_scales else scales
            unfit = faithful.find_unfit_scales(
                decoder.element, sizes, absmaxes, restored, self.qweight.tensors[1].dtype
            )
            far_values += far
            unfit_scales += int(np.count_nonzero(unfit | ~faithful.is_power_of_two(scales) if self.ue8m0 else unfit))
            yield no_task
        if decoder.block == TENSOR:
            unfit_scales = min(unfit_scales, 1)  # every strip met the same one
        return judge(far_values, unfit_scales, error)


Pair: TypeAlias = UnquantizedPair | QuantizedPair
