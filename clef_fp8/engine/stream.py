"""One read of each source file, from start to end: the bytes that are hashed are the bytes that are converted.

Headers and side inputs are needed out of turn. They are checksummed then, and again when the stream passes them.
"""

import math
import os
import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple, TypeAlias

import numpy as np
import xxhash

from clef_fp8.engine.errors import ConversionError, MismatchError
from clef_fp8.engine.hashes import Hasher, Hashes, changed_files, checksum
from clef_fp8.engine.jobs import Job, Part, Step, keeping_steps
from clef_fp8.engine.options import Tuning
from clef_fp8.engine.origin import refuse_source
from clef_fp8.engine.plan import Plan
from clef_fp8.engine.report import Advance, log, progress, some_of
from clef_fp8.engine.source import blaming_hashes
from clef_fp8.engine.store import Array, Reader, chunks, read_range
from clef_fp8.engine.tensors import Tensor
from clef_fp8.engine.threads import Stream, Workspace, Workspaces, no_task, run_streams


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
    used: dict[str, int]  # the checksum of each side input, of any file, that its jobs were given
    passed: dict[str, int]  # that of each side input in this file, from the bytes that were hashed


Sink: TypeAlias = Callable[[Part], Piece | None]


@dataclass(frozen=True)
class Passage:
    """What the streams of one run share."""

    plan: Plan
    tuning: Tuning
    sink: Sink
    done: Callable[[Record], None]
    advance: Advance
    spaces: Workspaces


class FileStream:
    def __init__(self, passage: Passage, name: str, jobs: Sequence[Job], watched: Iterable[Tensor]) -> None:
        self.passage, self.source, self.name = passage, passage.plan.source, name
        self.jobs, self.watched = jobs, set(watched)
        self.size, self.position = self.source.stamps[name].size, 0
        self.hasher = Hasher(self.size, self.source.origin.pins.get(name))
        self.pieces: list[Piece] = []
        self.sums: dict[str, list[tuple[float, float]]] = {}
        self.used: dict[str, int] = {}
        self.passed: dict[str, int] = {}
        self.unfinished, self.lock = 1, threading.Lock()  # the stream, and each of its tasks

    def stream(self, once: bool) -> Stream:
        only_watched = self.watched.difference(job.source for job in self.jobs)
        jobs = [*self.jobs, *(Job(tensor, ()) for tensor in only_watched)]
        with self.source.store.open(self.name, 0, self.size, once=once) as reader:
            if self.name in self.source.beginnings:
                size, planned = self.source.beginnings[self.name]
                watcher = xxhash.xxh3_64()
                yield from self.pass_to(size, reader, watcher)
                if watcher.intdigest() != planned:
                    raise MismatchError(f"{self.name} changed during the run. Run again when it is at rest.")
            for job in sorted(jobs, key=lambda job: (job.source.offset, job.source.size)):
                yield from self.pass_to(job.source.offset, reader)
                yield from self.convert(job, reader)
            yield from self.pass_to(self.size, reader)
        self.count_down()

    def read(self, size: int, reader: Reader, space: Workspace, watcher: xxhash.xxh3_64 | None) -> Array:
        data = reader.fill(space.buffer("read", size))
        self.hasher.update(data)
        if watcher:
            watcher.update(data.data)
        self.position += size
        self.passage.advance(size)
        return data

    def pass_to(self, offset: int, reader: Reader, watcher: xxhash.xxh3_64 | None = None) -> Stream:
        for _, size in chunks(offset - self.position):
            space = self.passage.spaces.take()
            self.read(size, reader, space, watcher)
            self.passage.spaces.give_back(space)
            yield no_task

    def read_side_input(self, tensor: Tensor) -> Array:
        data = read_range(self.source.store, tensor.file, tensor.offset, tensor.size)
        if self.used.setdefault(tensor.name, checksum(data)) != checksum(data):
            raise MismatchError(f"{tensor.file} changed during the run. Run again when it is at rest.")
        return data

    def convert(self, job: Job, reader: Reader) -> Stream:
        watcher = xxhash.xxh3_64() if job.source in self.watched else None
        steps = keeping_steps(job)
        if job.kernel:
            sides = [self.read_side_input(tensor) for tensor in job.side_inputs]
            steps = job.kernel.steps(job, sides, self.source.store, self.passage.tuning.strip_rows)
            self.sums[job.source.name] = []
        for step in steps:
            space = self.passage.spaces.take()
            data = self.read(step.size, reader, space, watcher)
            with self.lock:
                self.unfinished += 1
            yield partial(self.run_step, job, step, data, space)
        if watcher:
            self.passed[job.source.name] = watcher.intdigest()

    def run_step(self, job: Job, step: Step, data: Array, space: Workspace) -> None:
        converted = step.convert(data, space)
        for tensor, start, values in converted.parts:
            if piece := self.passage.sink(Part(tensor, start, values.reshape(-1).view(np.uint8))):
                self.pieces.append(piece)
        self.passage.spaces.give_back(space)
        if job.kernel:
            self.sums[job.source.name].append((converted.squared_error, converted.squared_norm))
        self.count_down()

    def count_down(self) -> None:
        """The last to finish gives the record."""
        with self.lock:
            self.unfinished -= 1
            if self.unfinished:
                return
        errors = {}
        for weight, strips in self.sums.items():
            squared_error, squared_norm = map(math.fsum, zip(*strips, strict=True))  # exact, so in any order
            errors[weight] = math.sqrt(squared_error / squared_norm) if squared_norm else squared_error
        self.passage.done(Record(self.name, self.hasher.finish(), errors, self.pieces, self.used, self.passed))


def crowds_the_cache(plan: Plan) -> bool:
    """If so, a cached source would push out the output, and reading that back would wait for the disk."""
    traffic = sum(stamp.size for stamp in plan.source.stamps.values()) + sum(plan.sizes.values())
    return traffic > os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / 3


def stream_files(plan: Plan, names: Iterable[str], tuning: Tuning, sink: Sink, done: Callable[[Record], None]) -> None:
    source, jobs, once = plan.source, plan.jobs_by_source_file(), crowds_the_cache(plan)
    watched: dict[str, list[Tensor]] = {name: [] for name in jobs}
    for job in plan.design.jobs:
        for tensor in job.side_inputs:
            watched[tensor.file].append(tensor)
    # Largest first, so that the threads run out of work together.
    names = sorted(names, key=lambda name: (-source.stamps[name].size, name))
    with (
        blaming_hashes(source.store, source.origin, source.stamps, tuning.threads),
        progress("Converting", sum(source.stamps[name].size for name in names)) as advance,
    ):
        passage = Passage(plan, tuning, sink, done, advance, Workspaces())
        streams = [FileStream(passage, name, jobs[name], watched[name]).stream(once) for name in names]
        run_streams(streams, tuning.threads)


def find_stale(records: Mapping[str, Record]) -> list[str]:
    """The files whose output was made with a side input other than the one that was hashed."""
    passed = {tensor: value for record in records.values() for tensor, value in record.passed.items()}
    return sorted(name for name, record in records.items() if not record.used.items() <= passed.items())


def stream_source(
    plan: Plan, tuning: Tuning, sink: Sink, earlier: Iterable[Record] = (), save: Callable[[Record], None] | None = None
) -> dict[str, Record]:
    """Pass every output byte to `sink`, and return only if the source was what it should be."""
    source, records = plan.source, {record.name: record for record in earlier}
    if np.float32(1e-40) * np.float32(1) == 0:
        raise ConversionError("A library in this process makes the CPU flush tiny numbers to 0, which changes bytes.")

    def done(record: Record) -> None:
        records[record.name] = record
        if save and not changed_files({record.name: record.hashes}, source.origin.pins):
            save(record)

    def stream_and_check(names: Iterable[str]) -> None:
        stream_files(plan, names, tuning, sink, done)
        hashes = {name: record.hashes for name, record in records.items()}
        refuse_source(source.store, source.origin, changed_files(hashes, source.origin.pins))

    stream_and_check(source.stamps.keys() - records.keys())
    if stale := find_stale(records):
        log.info("Converting %s again: a tensor that it depends on has changed.", some_of(stale))
        stream_and_check(stale)
    moved = [name for name, stamp in source.stamps.items() if source.store.stamp(name) != stamp]
    if moved := moved or find_stale(records):
        raise MismatchError(f"{some_of(moved)} in {source.store} changed during the run. Run again when it is at rest.")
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
