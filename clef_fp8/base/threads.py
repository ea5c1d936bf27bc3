"""Threads: streams that read in order, and tasks that own their buffers."""

import queue
import threading
import traceback
from collections import deque
from collections.abc import Callable, Generator, Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from clef_fp8.base.errors import ConversionError

Array: TypeAlias = NDArray[Any]
Task: TypeAlias = Callable[[], object]
# A stream walks one file. Its body does what must be done in order (read, hash), and yields the rest as tasks.
Stream: TypeAlias = Generator[Task, None, None]


def no_task() -> None:
    pass


class Workspace:
    """Buffers that belong to one task at a time. Fresh memory for each strip would cost more than the kernels."""

    def __init__(self) -> None:
        self.buffers: dict[str, Array] = {}

    def buffer(self, purpose: str, size: int) -> Array:
        if purpose not in self.buffers or self.buffers[purpose].size < size:
            self.buffers[purpose] = np.empty(size, np.uint8)
        return self.buffers[purpose][:size]


class Workspaces:
    """A stream takes one to read into. It comes back when its bytes are used and hashed."""

    def __init__(self) -> None:
        self.idle: deque[Workspace] = deque()

    def take(self) -> Workspace:
        try:
            return self.idle.pop()
        except IndexError:
            return Workspace()

    def give_back(self, space: Workspace) -> None:
        self.idle.append(space)


def wait_for(semaphore: threading.Semaphore, count: int = 1) -> Stream:
    """It yields now and then, so that the thread can serve another file, or stop."""
    for _ in range(count):
        while not semaphore.acquire(timeout=0.01):
            yield no_task


def start_thread(target: Task) -> threading.Thread:
    """As a daemon, which does not hold up Ctrl-C."""
    thread = threading.Thread(target=target, daemon=True)
    try:
        thread.start()
    except RuntimeError:
        raise ConversionError("The system allows no more threads. Lower --threads, or raise its limit.") from None
    return thread


def run_streams(streams: Sequence[tuple[int, Stream]], threads: int) -> None:
    """Run streams, each given with its size, the largest first.

    Each thread advances a stream, hands it back, and runs the task itself, while the strip is still in its cache.
    """
    ready: queue.SimpleQueue[Stream | None] = queue.SimpleQueue()
    outcomes: queue.SimpleQueue[BaseException | None] = queue.SimpleQueue()
    stop = threading.Event()

    def work() -> None:
        try:
            while (stream := ready.get()) and not stop.is_set():
                if task := next(stream, None):
                    ready.put(stream)
                    task()
                else:
                    outcomes.put(None)
        except BaseException as error:
            traceback.clear_frames(error.__traceback__)  # they hold readers; see `close_streams`
            outcomes.put(error)

    waiting = deque(sorted(streams, key=lambda pair: -pair[0]))
    waiting_bytes = sum(size for size, _ in streams)
    workers: list[threading.Thread] = []
    running, is_interrupted = 0, False

    def has_room() -> bool:
        # Few files at a time, so that an interrupted run has finished some. The last large ones go together, though,
        # or one would be left to end alone, on one core.
        is_near_the_end = waiting_bytes <= threads * waiting[0][0] + waiting[0][0] // 2
        return running < (2 * threads if is_near_the_end and threads > 1 else threads)

    def close_streams() -> None:
        # Left to the garbage collector, a connection could be closed inside its pool's lock, and deadlock.
        for worker in workers:
            worker.join()
        for _, stream in streams:
            stream.close()

    try:
        for _ in range(threads if streams else 0):
            workers.append(start_thread(work))
        for _ in streams:
            while waiting and has_room():
                size, stream = waiting.popleft()
                ready.put(stream)
                waiting_bytes -= size
                running += 1
            if error := outcomes.get():
                raise error
            running -= 1
    except KeyboardInterrupt:
        is_interrupted = True
        raise
    finally:
        stop.set()
        for _ in range(threads):
            ready.put(None)
        if is_interrupted:  # time enough for a strip; a thread that is compiling the kernels is not waited for
            start_thread(close_streams).join(0.3)
        else:
            close_streams()
    # A stream can end before its last task does.
    if not outcomes.empty() and (error := outcomes.get()):
        raise error
