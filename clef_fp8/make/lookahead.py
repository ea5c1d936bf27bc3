"""What a job needs ahead of the stream is read early. It is checksummed, and again when the stream passes it."""

import math
from collections.abc import Generator, Sequence
from dataclasses import dataclass, field

import numpy as np
import xxhash

from clef_fp8.base.errors import changed_meanwhile
from clef_fp8.base.threads import Array, Task, Workspace, no_task
from clef_fp8.checkpoint.hashes import checksum
from clef_fp8.checkpoint.store import Store, chunks, read_range
from clef_fp8.checkpoint.tensors import Tensor
from clef_fp8.kernels.jobs import Job, Statistic


@dataclass
class Lookahead:
    """For the jobs of one source file."""

    store: Store
    measured: dict[Statistic, tuple[float, int]]  # for one tensor, with its checksum; shared by all files
    used: dict[str, int] = field(default_factory=dict)

    def gather(self, job: Job) -> Generator[Task, None, Sequence[Array]]:
        """What the job's kernel gets as `sides`."""
        sides = []
        for tensor in job.side_inputs:
            sides.append(read_range(self.store, tensor.file, tensor.offset, tensor.size))
            self.note_use(tensor, checksum(sides[-1]))
        for tensor in sorted(job.statistic.tensors, key=lambda tensor: tensor.offset):
            key = job.statistic._replace(tensors=(tensor,))
            if key not in self.measured:
                self.measured[key] = yield from self.measure(job.statistic, tensor)
            largest, seen = self.measured[key]
            self.note_use(tensor, seen)
            sides.append(np.array(largest))
        return sides

    def note_use(self, tensor: Tensor, seen: int) -> None:
        if self.used.setdefault(tensor.name, seen) != seen:
            raise changed_meanwhile(tensor.file)

    def measure(self, statistic: Statistic, tensor: Tensor) -> Generator[Task, None, tuple[float, int]]:
        largest, watcher, space = -math.inf, xxhash.xxh3_64(), Workspace()
        with self.store.open(tensor.file, tensor.offset, tensor.size) as reader:
            for _, size in chunks(tensor.size):
                data = reader.fill(space.buffer("read", size))
                watcher.update(data.data)
                largest = max(largest, statistic.measure(tensor, data))
                yield no_task
        return largest, watcher.intdigest()
