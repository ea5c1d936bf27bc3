"""One read of each file: the bytes that are hashed are the bytes that are converted."""

import math
import os
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple, TypeAlias

import numpy as np
import xxhash

from clef_fp8.base.errors import ConversionError, DamagedError, MismatchError, changed_meanwhile
from clef_fp8.base.log import Advance, log, progress, some_of
from clef_fp8.base.options import Tuning
from clef_fp8.base.threads import Array, Stream, Workspace, Workspaces, run_streams
from clef_fp8.checkpoint.hashes import Hasher, Hashes, HashingReader, changed_files
from clef_fp8.checkpoint.hub.model import for_walking
from clef_fp8.checkpoint.origin import refuse_source
from clef_fp8.checkpoint.store import Store
from clef_fp8.checkpoint.tensors import Tensor
from clef_fp8.kernels.jobs import Job, Part, Statistic, Step, copying_steps
from clef_fp8.make.plan import Plan

REMOTE_FILES_AT_ONCE = 4
MAX_ROUNDS = 3  # a file that is fetched again can make the output of another stale


class Piece(NamedTuple):
    """Proof of what was computed for one range of an output file."""

    file: str
    offset: int
    size: int
    checksum: int


class FileResult(NamedTuple):
    """All that came of one source file."""

    name: str
    hashes: Hashes
    errors: dict[str, float]  # ‖restored − original‖ / ‖original‖ for each converted weight
    pieces: list[Piece]
    used: dict[str, int]  # the checksum of each tensor, of any file, that its jobs read ahead
    passed: dict[str, int]  # that of each such tensor in this file, from the bytes that were hashed


Sink: TypeAlias = Callable[[Part], Piece | None]
Done: TypeAlias = Callable[[FileResult, ConversionError | None], None]


@dataclass(frozen=True)
class StreamContext:
    """What the streams of one round share."""

    plan: Plan
    tuning: Tuning
    sink: Sink
    done: Done
    advance: Advance
    once: bool  # the source need not stay in the page cache
    ahead: Store  # the source, for what is read out of turn
    spaces: Workspaces = field(default_factory=Workspaces)
    measured: dict[Statistic, tuple[float, int]] = field(default_factory=dict)


class FileStream:
    def __init__(self, context: StreamContext, name: str, jobs: Sequence[Job], watched: Iterable[Tensor]) -> None:
        self.context, self.source, self.name = context, context.plan.source, name
        self.jobs, self.watched = jobs, set(watched)
        self.used: dict[str, int] = {}
        lookahead = context.plan.conversion.lookahead
        self.gather = lookahead(context.ahead, context.measured, self.used).gather if lookahead else None
        self.pieces: list[Piece] = []
        self.sums: dict[str, list[tuple[float, float]]] = {}
        self.passed: dict[str, int] = {}
        self.failure: ConversionError | None = None

    def stream(self) -> Stream:
        context, size = self.context, self.source.stats[self.name].size
        hasher = Hasher(size, self.source.origin.expected.get(self.name))
        with self.source.store.open(self.name, 0, size, once=context.once) as opened:
            reader = HashingReader(opened, hasher, context.spaces, context.advance)
            try:
                yield from self.walk(reader)
            except (DamagedError, MismatchError) as error:
                self.fail(error)
            yield from reader.pass_to(size)
        hashes = yield from reader.finish()

        errors = {}
        for weight, strips in self.sums.items():
            squared_error = math.fsum(error for error, _ in strips)  # exact, so the order does not matter
            squared_norm = math.fsum(norm for _, norm in strips)
            errors[weight] = math.sqrt(squared_error / squared_norm) if squared_norm else squared_error
        context.done(FileResult(self.name, hashes, errors, self.pieces, self.used, self.passed), self.failure)

    def fail(self, error: ConversionError) -> None:
        """A flipped byte may first show as a NaN. Where a hash is expected, hashing goes on, to tell which it is."""
        if self.name not in self.source.origin.expected:
            raise error
        self.failure = self.failure or error

    def walk(self, reader: HashingReader) -> Stream:
        if self.name in self.source.prefixes:
            size, planned = self.source.prefixes[self.name]
            watcher = xxhash.xxh3_64()
            yield from reader.pass_to(size, [watcher])
            if watcher.intdigest() != planned:
                raise changed_meanwhile(self.name)
        only_watched = self.watched.difference(job.source for job in self.jobs)
        jobs = [*self.jobs, *(Job(tensor, ()) for tensor in only_watched)]
        for job in sorted(jobs, key=lambda job: (job.source.offset, job.source.size)):
            yield from reader.pass_to(job.source.offset)
            yield from self.convert(job, reader)

    def convert(self, job: Job, reader: HashingReader) -> Stream:
        watchers = [xxhash.xxh3_64()] if job.source in self.watched else []
        steps = copying_steps(job)
        if job.kernel:
            sides = (yield from self.gather(job)) if self.gather else ()
            steps = job.kernel.steps(job, sides, self.context.ahead, self.context.tuning.strip_rows)
        for step in steps:
            yield from reader.read(step.size, partial(self.run_step, job, step), watchers)
        if watchers:
            self.passed[job.source.name] = watchers[0].intdigest()

    def run_step(self, job: Job, step: Step, data: Array, space: Workspace) -> None:
        if self.failure:
            return
        try:
            converted = step.convert(data, space)
        except (DamagedError, MismatchError) as error:
            return self.fail(error)
        for tensor, start, values in converted.parts:
            if piece := self.context.sink(Part(tensor, start, values.reshape(-1).view(np.uint8))):
                self.pieces.append(piece)
        if job.converts:
            self.sums.setdefault(job.source.name, []).append((converted.squared_error, converted.squared_norm))


def stream_files(plan: Plan, names: Collection[str], tuning: Tuning, sink: Sink, done: Done) -> None:
    source, jobs = plan.source, plan.jobs_by_source_file()
    watched = defaultdict(list)
    for tensor in plan.watched:
        watched[tensor.file].append(tensor)
    # Where memory is crowded, a cached source would push out the output, and reading that back would wait for the disk.
    traffic = sum(stat.size for stat in source.stats.values()) + sum(plan.sizes.values())
    threads, crowded = tuning.threads, traffic > os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / 3
    if any(map(source.store.is_remote, names)):  # these threads mostly wait
        threads = max(threads, REMOTE_FILES_AT_ONCE)
    elif crowded and threads > 1:  # at any moment, about one waits for the disk
        threads += 1
    sizes = {name: source.stats[name].size for name in sorted(names)}
    with progress("Converting", sum(sizes.values())) as advance, for_walking(source.store) as ahead:
        context = StreamContext(plan, tuning, sink, done, advance, crowded, ahead)
        streams = [(sizes[name], FileStream(context, name, jobs[name], watched[name]).stream()) for name in sizes]
        run_streams(streams, threads)


def find_stale(plan: Plan, results: Mapping[str, FileResult]) -> set[str]:
    """The files whose output was made with a tensor other than the one that was hashed."""
    passed = {tensor: value for result in results.values() for tensor, value in result.passed.items()}
    elsewhere = {tensor.name for tensor in plan.watched if tensor.file not in plan.source.stats}  # in another part
    uses = ((name, *use) for name, result in results.items() for use in result.used.items())
    return {name for name, tensor, seen in uses if passed.get(tensor) != seen and tensor not in elsewhere}


def stream_source(
    plan: Plan, tuning: Tuning, sink: Sink, earlier: Iterable[FileResult] = (), save: Callable[..., None] | None = None
) -> dict[str, FileResult]:
    """Pass every output byte to `sink`, and return only if the source was what it should be.

    The output of a file is passed again if the file was fetched again, or depended on one that changed.
    """
    source, store = plan.source, plan.source.store
    results = {result.name: result for result in earlier}
    failures: dict[str, ConversionError] = {}
    if np.float32(1e-40) * np.float32(1) == 0:
        raise ConversionError("A library in this process makes the CPU flush tiny numbers to 0, which changes bytes.")

    def done(result: FileResult, failure: ConversionError | None) -> None:
        results[result.name] = result
        if changed_files({result.name: result.hashes}, source.origin.expected):
            return
        if plan.conversion.calibrated_on.get(result.name, result.hashes.sha256) != result.hashes.sha256:
            raise ConversionError(f"The calibration file is of another model: {store}/{result.name} has another hash.")
        if failure and not result.used and not store.is_remote(result.name):
            raise failure  # there is nothing else to blame
        if failure:
            failures[result.name] = failure
        elif save:
            save(result)

    names, refetched = source.stats.keys() - results.keys(), set[str]()
    for _ in range(MAX_ROUNDS):
        failures.clear()
        stream_files(plan, names, tuning, sink, done)
        changed = changed_files({name: result.hashes for name, result in results.items()}, source.origin.expected)
        if refetched & changed.keys() or not all(map(store.refetch, sorted(changed))):
            refuse_source(store, source.origin, changed)
        refetched.update(changed)
        names = find_stale(plan, results).union(changed, failures)
        if not names:
            break
        log.info("Converting %s again: bytes that it depends on were wrong.", some_of(sorted(names)))
    if failures:
        raise failures[min(failures)]
    names |= {name for name, stat in source.stats.items() if store.stat(name) != stat}
    if names:
        raise changed_meanwhile(f"{some_of(sorted(names))} in {store}")
    for weight, error in sorted(weight_errors(results).items()):
        if not error <= plan.conversion.largest_error:
            raise MismatchError(f"This format cannot hold {weight}: its error is {error:.0%}. Skip it with --ignore.")
    return results


def weight_errors(results: Mapping[str, FileResult]) -> dict[str, float]:
    return {weight: error for result in results.values() for weight, error in result.errors.items()}
