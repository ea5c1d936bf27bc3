"""Calibrated rounding: each group's scale is searched, and each error is made up for in the columns that follow.

That is GPTQ, for a Hessian that is a diagonal and RANK directions, which needs no matrix of columns × columns. A
vector's lanes are rows, so no sum is reordered, and every CPU and every cut into strips gives the same bytes.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache, partial
from typing import NamedTuple

import numpy as np
from numpy import float32 as f32, uint8 as u8, uint32 as u32, uint64 as u64

from clef_fp8.base.threads import Array, Workspace
from clef_fp8.checkpoint.calibration import RANK, Inputs
from clef_fp8.checkpoint.store import Store, chunks
from clef_fp8.kernels.elements import Element
from clef_fp8.kernels.floats import FLOAT_DECODERS
from clef_fp8.kernels.groups import Scales, Strip, find_absmax, list_parts
from clef_fp8.kernels.jobs import MAX_STRIP_VALUES, STRIP_VALUES, Converted, Job, Step
from clef_fp8.kernels.scalars import STORAGE, Encode, Load, compiling, loop, scalar

LANES, AT_ONCE = 128, 4  # rows of a tile; directions that one pass over them takes
# Places in the work of `feed_back`, which has each of these for each lane. The last is the first of RANK.
LAST_ERRORS, CORRECTIONS, ERRORS, NORMS, UNITS, SUMS = range(0, 6 * LANES, LANES)
DAMPING = 0.01
LARGEST_CORRECTION = {4: 1 / 4, 8: 1 / 64}  # by the bits, as a share of the group's absmax, whatever the file says


class Feedback(NamedTuple):
    """For one input. H is taken as D + U Uᵀ, in units of its largest entry."""

    order: Array  # of the columns, the busiest first
    loadings: Array  # U
    gains: Array  # a column's correction is its gains times the sum of loadings × error over the columns before it
    residual: Array  # what an error in each column still costs, once the later ones have made up for it


@loop
def find_gains(order: Array, loadings: Array, diagonal: Array, gains: Array, residual: Array, left: Array) -> None:
    """From the last column back. `left`, at first the identity, is what the later columns cannot make up for."""
    rank = u64(len(left))
    for column in order[::-1]:
        total, gain, loading = diagonal[column], gains[column], loadings[column]
        for row in range(rank):
            for other in range(rank):
                gain[other] += loading[row] * left[row, other]
        for row in range(rank):
            total += gain[row] * loading[row]
        for row in range(rank):
            share = gain[row] / total
            for other in range(rank):
                left[row, other] -= share * gain[other]
        for row in range(rank):
            gain[row] /= total
        residual[column] = total


def split_hessian(inputs: Inputs) -> tuple[Array, Array]:
    """D and U."""
    rms = inputs.rms.astype(np.float64) / inputs.rms.max()
    directions = np.pad(inputs.directions, ((0, 0), (0, -inputs.directions.shape[1] % AT_ONCE))) / 127
    unexplained = 1 - np.square(inputs.directions, dtype=np.int32).sum(1) / 127**2
    squares = rms * rms
    diagonal = squares * np.maximum(unexplained, DAMPING) + DAMPING * max(np.median(squares), 1e-20)
    return diagonal, rms[:, None] * directions


def prepare_feedback(inputs: Inputs) -> Feedback:
    (diagonal, loadings), order = split_hessian(inputs), np.argsort(-inputs.rms, kind="stable")
    gains, residual = np.zeros_like(loadings), np.empty_like(diagonal)
    find_gains(order, loadings, diagonal, gains, residual, np.eye(loadings.shape[1]))
    return Feedback(order, loadings.astype(f32), gains.astype(f32), residual.astype(f32))


@scalar
def take_four(matrix: Array, row: u64, first: u64) -> tuple[f32, ...]:
    """As a tuple, they stay in registers."""
    return matrix[row, first], matrix[row, first + u64(1)], matrix[row, first + u64(2)], matrix[row, first + u64(3)]


class Grid(NamedTuple):
    """The values that a format holds, for a scale of 1."""

    element: Element
    nearest: Load  # from any value to the nearest of them
    encode: Encode


class FeedbackLoops(NamedTuple):
    transpose: Callable[..., None]
    search: Callable[..., None]
    feed_back: Callable[..., None]
    pack: Callable[..., None]


@cache
def compile_feedback(load: Load, grid: Grid) -> FeedbackLoops:
    """A tile has a row for each column of the weight, and a column for each of up to LANES of its rows."""
    nearest, encode, bits, per_byte = grid.nearest, grid.encode, u64(grid.element.bits), u64(8 // grid.element.bits)

    def transpose(values: Array, tile: Array) -> None:
        for first in range(0, values.shape[1], 8):
            for lane in range(u64(len(values))):
                for column in range(u64(8)):
                    tile[u64(first) + column, lane] = load(values[lane, u64(first) + column])

    def search(tile: Array, importance: Array, candidates: Array, chosen: Array, work: Array) -> None:
        """Of equals, the earlier candidate wins."""
        group, lanes = len(tile) // len(chosen), u64(tile.shape[1])
        inverses, totals, least = work[0], work[1], work[2]
        for number in range(len(chosen)):
            for choice in range(len(candidates)):
                scales, usual = candidates[choice, number], candidates[0, number]
                for lane in range(lanes):
                    inverses[lane], totals[lane] = f32(1) / scales[lane], 0
                for first in range(number * group, (number + 1) * group, 8):
                    for lane in range(lanes):
                        total = totals[lane]
                        for column in range(u64(8)):
                            wanted = tile[u64(first) + column, lane] * inverses[lane]
                            error = nearest(wanted) - wanted
                            total += importance[u64(first) + column] * (error * error)
                        totals[lane] = total
                for lane in range(lanes):
                    ratio = scales[lane] / usual[lane]
                    total = totals[lane] * ratio * ratio
                    is_better = (choice == 0) | (total < least[lane])
                    least[lane] = total if is_better else least[lane]
                    chosen[number, lane] = choice if is_better else chosen[number, lane]

    def feed_back(
        tile: Array, order: Array, loadings: Array, gains: Array, scales: Array, limits: Array, work: Array
    ) -> None:
        """In place, each weight becomes a value of the grid. `work` starts at zero, but for its units."""
        group, lanes, last = len(tile) // len(scales), u64(tile.shape[1]), u64(0)
        for place in range(len(order)):
            column = u64(order[place])
            # One pass adds the last column's error to the sums, and finds this column's correction.
            for first in range(0, gains.shape[1], AT_ONCE):
                loading, gain = take_four(loadings, last, u64(first)), take_four(gains, column, u64(first))
                sums = work[SUMS + first * LANES :]
                for lane in range(u64(LANES)):  # a constant, so that LLVM sees that nothing overlaps
                    error, correction = work[u64(LAST_ERRORS) + lane], work[u64(CORRECTIONS) + lane]
                    for direction in range(AT_ONCE):
                        total = sums[u64(direction * LANES) + lane] + loading[direction] * error
                        sums[u64(direction * LANES) + lane] = total
                        correction += gain[direction] * total
                    work[u64(CORRECTIONS) + lane] = correction
            number, last = column // u64(group), column
            for lane in range(lanes):
                weight, scale, limit = tile[column, lane], scales[number, lane], limits[number, lane]
                correction, unit = work[u64(CORRECTIONS) + lane], work[u64(UNITS) + lane]
                correction = correction if correction < limit else limit  # and so a NaN does not pass
                correction = correction if correction > -limit else -limit
                rounded = nearest((weight - correction) / scale)
                error = rounded * scale - weight
                work[u64(LAST_ERRORS) + lane], work[u64(CORRECTIONS) + lane] = error, 0
                work[u64(ERRORS) + lane] += (error * unit) * (error * unit)
                work[u64(NORMS) + lane] += (weight * unit) * (weight * unit)
                tile[column, lane] = rounded

    def pack(tile: Array, packed: Array, pieces: Array) -> None:
        lanes = u64(tile.shape[1])
        for first in range(0, packed.shape[1], 4):
            for place in range(u64(4)):
                for lane in range(lanes):
                    byte = u32(0)
                    for member in range(per_byte):
                        qvalue = encode(tile[(u64(first) + place) * per_byte + member, lane], f32(1))
                        byte = u32(byte | (u32(qvalue) << u32(bits * member)))
                    pieces[place, lane] = byte
            for lane in range(lanes):
                for place in range(u64(4)):
                    packed[lane, u64(first) + place] = pieces[place, lane]

    return FeedbackLoops(loop(transpose), loop(search), loop(feed_back), loop(pack))


@dataclass(frozen=True)
class FeedbackQuantizer:
    """From an unquantized weight, to the outputs of a `GroupQuantizer`."""

    grid: Grid
    group: int  # a multiple of 8
    list_scales: Callable[[Strip], Scales]  # the candidates for each group, along a first axis
    inputs: Inputs

    def steps(self, job: Job, sides: Sequence[Array], store: Store, strip_rows: int | None) -> Iterator[Step]:
        (rows, columns), feedback = job.source.shape, prepare_feedback(self.inputs)
        usual = max(1, STRIP_VALUES // (columns * LANES)) * LANES
        for first, count in chunks(rows, max(1, min(strip_rows or usual, MAX_STRIP_VALUES // columns))):
            yield Step(count * job.source.size // rows, partial(self.convert, job, sides, first, feedback))

    def convert(
        self, job: Job, sides: Sequence[Array], first_row: int, earlier: Feedback | None, data: Array, space: Workspace
    ) -> Converted:
        weight, feedback, bits = job.source, earlier or prepare_feedback(self.inputs), self.grid.element.bits
        with compiling:
            loops = compile_feedback(FLOAT_DECODERS[weight.dtype].load, self.grid)
        strip = data.view(STORAGE[weight.dtype]).reshape(-1, weight.shape[1])
        packed = space.buffer("packed", strip.size * bits // 8).reshape(len(strip), -1)
        stored, sums = [], []
        for first, count in chunks(len(strip), LANES):
            values, work = strip[first : first + count], np.zeros(SUMS + RANK * LANES, f32)
            absmaxes = find_absmax(weight, values.reshape(-1), self.group, space).reshape(count, -1).T.copy()
            candidates = self.list_scales(Strip(weight, values, absmaxes, sides))
            tile = space.buffer("tile", 4 * values.size).view(f32).reshape(-1, count)
            loops.transpose(values, tile)
            chosen = np.zeros((1, *absmaxes.shape), np.int32)
            loops.search(tile, feedback.residual, candidates.values, chosen[0], np.empty((3, count), f32))
            scales, as_stored = (np.take_along_axis(each, chosen, 0)[0] for each in candidates[1::-1])
            stored.append(as_stored.T)

            # In units of a row's largest value, squares neither overflow nor vanish.
            units = np.ldexp(1.0, -np.frexp(absmaxes.max(0))[1].clip(-126, 126))
            work[UNITS : UNITS + count] = units
            loops.feed_back(tile, *feedback[:3], scales, absmaxes * f32(LARGEST_CORRECTION[bits]), work)
            loops.pack(tile, packed[first : first + count], np.empty((4, count), u8))
            sums.append(work[ERRORS:UNITS].reshape(2, -1)[:, :count] / units**2)
        parts = list_parts(job, first_row, packed, candidates._replace(stored=np.concatenate(stored).copy("C")))
        return Converted(parts, *map(math.fsum, np.concatenate(sums, axis=1)))
