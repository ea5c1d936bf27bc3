"""One read of each source file, from start to end: the bytes that are hashed are the bytes that are converted."""

import math
import os
import threading
from collections import defaultdict, deque
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple, TypeAlias

import numpy as np
import xxhash

from clef_fp8.base.errors import ConversionError, DamagedError, MismatchError
from clef_fp8.base.log import Advance, log, progress, some_of
from clef_fp8.base.options import Tuning
from clef_fp8.base.threads import Array, Stream, Task, Workspace, Workspaces, run_streams, wait_for
from clef_fp8.checkpoint.hashes import Hasher, Hashes, HashingReader, changed_files, checksum
from clef_fp8.checkpoint.origin import refuse_source
from clef_fp8.checkpoint.store import read_range
from clef_fp8.checkpoint.tensors import Tensor
from clef_fp8.kernels.jobs import Job, Part, Statistic, Step, keeping_steps
from clef_fp8.make.lookahead import Aside, changed_meanwhile
from clef_fp8.make.plan import Plan

REMOTE_FILES_AT_ONCE = 4
MAX_ROUNDS = 3  # a file that is fetched again can make the output of another stale


class Piece(NamedTuple):
    """Proof of what was computed for one range of an output file."""

    file: str
    offset: int
    size: int
    checksum: int


class Record(NamedTuple):
    """All that came of one source file."""

    name: str
    hashes: Hashes
    errors: dict[str, float]  # ‖restored − original‖ / ‖original‖ for each converted weight
    pieces: list[Piece]
    used: dict[str, int]  # the checksum of each tensor, of any file, that its jobs read out of turn
    passed: dict[str, int]  # that of each such tensor in this file, from the bytes that were hashed


Sink: TypeAlias = Callable[[Part], Piece | None]
kernels_compiled = threading.Event()


@dataclass(frozen=True)
class Passage:
    """What the streams of one round share."""

    plan: Plan
    tuning: Tuning
    sink: Sink
    done: Callable[[Record, ConversionError | None], None]
    advance: Advance
    once: bool  # the source need not stay in the page cache
    spaces: Workspaces = field(default_factory=Workspaces)
    surveyed: dict[Statistic, tuple[float, int]] = field(default_factory=dict)
    compiling: threading.Lock = field(default_factory=threading.Lock)  # taken by the first step, and never released


class FileStream:
    def __init__(self, passage: Passage, name: str, jobs: Sequence[Job], watched: Iterable[Tensor]) -> None:
        self.passage, self.source, self.name = passage, passage.plan.source, name
        self.jobs, self.watched = jobs, set(watched)
        self.aside = Aside(self.source.store, passage.surveyed)
        self.pieces: list[Piece] = []
        self.sums: dict[str, list[tuple[float, float]]] = {}
        self.passed: dict[str, int] = {}
        self.failure: ConversionError | None = None
        # The kernels take seconds to compile. Meanwhile the hash goes on, and the steps are put off: each reads its
        # bytes again later, from the page cache, and holds them against their checksum.
        self.may_put_off = passage.tuning.threads > 1 and not passage.once and not self.source.store.is_remote(name)
        self.put_off: deque[Task] = deque()
        self.put_off_count, self.caught_up = 0, threading.Semaphore(0)

    def stream(self) -> Stream:
        passage, size = self.passage, self.source.stamps[self.name].size
        hasher = Hasher(size, self.source.origin.pins.get(self.name))
        with self.source.store.open(self.name, 0, size, once=passage.once) as opened:
            reader = HashingReader(opened, hasher, passage.spaces, passage.advance)
            try:
                yield from self.walk(reader)
            except (DamagedError, MismatchError) as error:
                self.fail(error)
            yield from reader.pass_to(size)
        while self.put_off:
            yield self.put_off.popleft()
        yield from wait_for(self.caught_up, self.put_off_count)
        hashes = yield from reader.finish()

        errors = {}
        for weight, strips in self.sums.items():
            squared_error = math.fsum(error for error, _ in strips)  # exact, so the order does not matter
            squared_norm = math.fsum(norm for _, norm in strips)
            errors[weight] = math.sqrt(squared_error / squared_norm) if squared_norm else squared_error
        passage.done(Record(self.name, hashes, errors, self.pieces, self.aside.used, self.passed), self.failure)

    def fail(self, error: ConversionError) -> None:
        """A flipped byte may first show as a NaN. Where there is a pin, the hash goes on, to tell which it is."""
        if self.name not in self.source.origin.pins:
            raise error
        self.failure = self.failure or error

    def walk(self, reader: HashingReader) -> Stream:
        if self.name in self.source.beginnings:
            size, planned = self.source.beginnings[self.name]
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
        steps = keeping_steps(job)
        if job.kernel:
            sides = yield from self.aside.gather(job)
            steps = job.kernel.steps(job, sides, self.source.store, self.passage.tuning.strip_rows)
        for step in steps:
            if job.kernel and self.may_put_off and not kernels_compiled.is_set():
                offset, seen = reader.position, xxhash.xxh3_64()
                yield from reader.read(step.size, None, [*watchers, seen])
                self.put_off.append(partial(self.catch_up, job, step, offset, seen.intdigest()))
                self.put_off_count += 1
                if job.converts and self.passage.compiling.acquire(blocking=False):
                    yield self.put_off.pop()
                continue
            yield from reader.read(step.size, partial(self.run_step, job, step), watchers)
            if self.put_off and kernels_compiled.is_set():
                yield self.put_off.popleft()
        if watchers:
            self.passed[job.source.name] = watchers[0].intdigest()

    def catch_up(self, job: Job, step: Step, offset: int, seen: int) -> None:
        space = self.passage.spaces.take()
        data = read_range(self.source.store, self.name, offset, step.size, space.buffer("read", step.size))
        if checksum(data) != seen:
            self.fail(changed_meanwhile(self.name))
        self.run_step(job, step, data, space)
        self.passage.spaces.give_back(space)
        self.caught_up.release()

    def run_step(self, job: Job, step: Step, data: Array, space: Workspace) -> None:
        if self.failure:
            return
        try:
            converted = step.convert(data, space)
        except (DamagedError, MismatchError) as error:
            return self.fail(error)
        for tensor, start, values in converted.parts:
            if piece := self.passage.sink(Part(tensor, start, values.reshape(-1).view(np.uint8))):
                self.pieces.append(piece)
        if job.converts:
            self.sums.setdefault(job.source.name, []).append((converted.squared_error, converted.squared_norm))
            kernels_compiled.set()


def crowds_the_cache(plan: Plan) -> bool:
    """If so, a cached source would push out the output, and reading that back would wait for the disk."""
    traffic = sum(stamp.size for stamp in plan.source.stamps.values()) + sum(plan.sizes.values())
    return traffic > os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / 3


def stream_files(
    plan: Plan,
    names: Collection[str],
    tuning: Tuning,
    sink: Sink,
    done: Callable[[Record, ConversionError | None], None],
) -> None:
    source, jobs = plan.source, plan.jobs_by_source_file()
    watched = defaultdict(list)
    for tensor in plan.watched:
        watched[tensor.file].append(tensor)
    threads, crowded = tuning.threads, crowds_the_cache(plan)
    if any(map(source.store.is_remote, names)):  # these threads mostly wait
        threads = max(threads, REMOTE_FILES_AT_ONCE)
    elif crowded and threads > 1:  # at any moment, about one waits for the disk
        threads += 1
    sizes = {name: source.stamps[name].size for name in sorted(names)}
    with progress("Converting", sum(sizes.values())) as advance:
        passage = Passage(plan, tuning, sink, done, advance, crowded)
        streams = [(sizes[name], FileStream(passage, name, jobs[name], watched[name]).stream()) for name in sizes]
        run_streams(streams, threads)


def find_stale(plan: Plan, records: Mapping[str, Record]) -> set[str]:
    """The files whose output was made with a tensor other than the one that was hashed."""
    passed = {tensor: value for record in records.values() for tensor, value in record.passed.items()}
    elsewhere = {tensor.name for tensor in plan.watched if tensor.file not in plan.source.stamps}  # in another part
    return {
        name
        for name, record in records.items()
        if any(passed.get(tensor) != value and tensor not in elsewhere for tensor, value in record.used.items())
    }


def stream_source(
    plan: Plan, tuning: Tuning, sink: Sink, earlier: Iterable[Record] = (), save: Callable[[Record], None] | None = None
) -> dict[str, Record]:
    """Pass every output byte to `sink`, and return only if the source was what it should be.

    The output of a file is passed again if the file was fetched again, or depended on one that changed.
    """
    source, store = plan.source, plan.source.store
    records = {record.name: record for record in earlier}
    failures: dict[str, ConversionError] = {}
    if np.float32(1e-40) * np.float32(1) == 0:
        raise ConversionError("A library in this process makes the CPU flush tiny numbers to 0, which changes bytes.")

    def done(record: Record, failure: ConversionError | None) -> None:
        records[record.name] = record
        if changed_files({record.name: record.hashes}, source.origin.pins):
            return
        if failure and not record.used and not store.is_remote(record.name):
            raise failure  # there is nothing else to blame
        if failure:
            failures[record.name] = failure
        elif save:
            save(record)

    names, refetched = source.stamps.keys() - records.keys(), set[str]()
    for _ in range(MAX_ROUNDS):
        failures.clear()
        stream_files(plan, names, tuning, sink, done)
        changed = changed_files({name: record.hashes for name, record in records.items()}, source.origin.pins)
        if refetched & changed.keys() or not all(map(store.refetch, sorted(changed))):
            refuse_source(store, source.origin, changed)
        refetched.update(changed)
        names = find_stale(plan, records).union(changed, failures)
        if not names:
            break
        log.info("Converting %s again: bytes that it depends on were wrong.", some_of(sorted(names)))
    if failures:
        raise failures[min(failures)]
    names |= {name for name, stamp in source.stamps.items() if store.stamp(name) != stamp}
    if names:
        raise changed_meanwhile(f"{some_of(sorted(names))} in {store}")
    require_sane_errors(plan, records)
    return records


def weight_errors(records: Mapping[str, Record]) -> dict[str, float]:
    return {weight: error for record in records.values() for weight, error in record.errors.items()}


def require_sane_errors(plan: Plan, records: Mapping[str, Record]) -> None:
    for weight, error in sorted(weight_errors(records).items()):
        if not error <= plan.design.largest_error:
            raise MismatchError(
                f"{weight} comes back with a relative error of {error:.0%}: this format cannot hold its values. "
                "Keep it with --ignore."
            )
