"""A model on the Hub as a store. Its client is slow to import, so that is put off."""

import contextlib
import itertools
import re
import tempfile
import time
from collections.abc import Callable, Generator, Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from clef_fp8.base.disk import find_shortage
from clef_fp8.base.errors import ConversionError
from clef_fp8.base.jsonfile import MAX_JSON_BYTES
from clef_fp8.base.log import format_size, log, shows_bars
from clef_fp8.base.threads import Array
from clef_fp8.checkpoint.hashes import Expected, ExpectedHash
from clef_fp8.checkpoint.hub.cursors import CursorReader, Cursors
from clef_fp8.checkpoint.store import FileStat, Folder, Reader, Store, read_range
from clef_fp8.checkpoint.tensors import Header, parse_header

HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*(@\w[\w./-]*)?", re.ASCII)
COMMIT_HASH = re.compile("[0-9a-f]{40}")
LOG_IN = "A private or gated model needs `hf auth login`, or HF_TOKEN."
RETRIES, FIRST_PAUSE = 6, 0.5  # in seconds, and then doubled
Answer = TypeVar("Answer")


class HubError(ConversionError):
    """The Hub did not supply something."""


def ask_hub(what: str, request: Callable[[], Answer], *, retries: int = RETRIES, if_busy: int = RETRIES) -> Answer:
    """Make a request, and again while the connection fails or the Hub is busy."""
    from huggingface_hub import constants
    from huggingface_hub.utils import parse_ratelimit_headers

    if constants.HF_HUB_OFFLINE:
        raise HubError(f"{what} is not here, and HF_HUB_OFFLINE forbids asking the Hugging Face Hub for it.")
    for attempt in itertools.count():
        try:
            return request()
        except Exception as error:  # the client raises its HTTP library's errors, and which library varies
            response: Any = getattr(error, "response", None)
            cause, pause = " ".join(str(error).split())[:300] or type(error).__name__, FIRST_PAUSE * 2**attempt
            allowed = 0 if getattr(error, "errno", None) else retries  # an errno is the disk's
            advice = f"Check the name and the network. {LOG_IN}"
            if response is not None:
                allowed = if_busy if response.status_code in (408, 429) or response.status_code >= 500 else 0
                limit = parse_ratelimit_headers(response.headers)
                if response.status_code == 429:
                    cause, advice = "its limit on requests is reached", "Try later. With HF_TOKEN the limit is higher."
                    pause += limit.reset_in_seconds if limit else 0
            if attempt >= allowed:
                raise HubError(f"{what} is not here, and the Hub did not supply it ({cause}). {advice}") from None
            log.warning("The Hub did not supply %s (%s); trying again in %g s.", what, cause, pause)
            time.sleep(pause)
    raise AssertionError


class RemoteReader:
    """A range of a file over HTTP. A connection that is cut or stalls carries on from its offset."""

    def __init__(self, model: "HubModel", name: str, offset: int, size: int) -> None:
        self.model, self.name = model, name
        self.offset, self.end = offset, offset + size
        self.blocks: Generator[bytes, None, None] | None = None
        self.block = memoryview(b"")

    def download_rest(self) -> Generator[bytes, None, None]:
        from huggingface_hub import constants, hf_hub_url, utils

        url = hf_hub_url(self.model.repo, self.name, revision=self.model.revision)
        span, size = f"{self.offset}-{self.end - 1}", self.model.stat(self.name).size
        headers = utils.build_hf_headers() | {"Accept-Encoding": "identity"}
        headers |= {"Range": f"bytes={span}"} if self.end - self.offset < size else {}
        # The client waits for a Hub that is busy. After a broken connection it would start afresh, so that is ours.
        timeout = constants.HF_HUB_DOWNLOAD_TIMEOUT
        with utils.http_stream_backoff("GET", url, headers=headers, timeout=timeout, retry_on_exceptions=()) as reply:
            utils.hf_raise_for_status(reply)
            key, due, unwanted = "Content-Range", f"bytes {span}/{size}", 0
            if reply.status_code != 206:  # a server may ignore Range
                key, due, unwanted = "Content-Length", str(size), self.offset
            if reply.headers.get(key, str(size)) != due:
                raise ConnectionError(f"the reply's {key} is {reply.headers.get(key)!r:.80}, not {due}")
            for block in reply.iter_bytes():
                if len(block) > unwanted:
                    yield block[unwanted:]
                unwanted = max(0, unwanted - len(block))
        raise ConnectionError("the answer ended early")

    def next_block(self) -> bytes:
        blocks, self.blocks = self.blocks or self.download_rest(), None  # after a failure, connect again
        block = next(blocks)
        self.blocks = blocks
        return block

    def fill(self, buffer: Array) -> Array:
        filled = 0
        while filled < buffer.size:
            if not self.block:
                self.block = memoryview(ask_hub(f"{self.model}/{self.name}", self.next_block, if_busy=0))
            count = min(len(self.block), buffer.size - filled)
            buffer[filled : filled + count] = np.frombuffer(self.block[:count], np.uint8)
            self.block = self.block[count:]
            self.offset += count
            filled += count
        return buffer

    def close(self) -> None:
        if self.blocks:
            self.blocks.close()


@dataclass(frozen=True)
class HubModel:
    """One commit. A file is read from the Hub cache if it is there, and otherwise over HTTP."""

    repo: str
    revision: str
    expected: Expected  # every file, as the Hub lists it
    spoiled: set[str] = field(default_factory=set)  # files whose cached bytes are wrong
    cursors: Cursors | None = None  # see `for_walking`

    def __str__(self) -> str:
        return f"{self.repo}@{self.revision}"

    def names(self) -> list[str]:
        return sorted(self.expected)

    def stat(self, name: str) -> FileStat:
        return FileStat(self.expected[name].size or 0)

    def fault(self, name: str) -> str | None:
        return None if name in self.expected else "missing"

    def cached(self, name: str) -> Folder | None:
        snapshot = hub_snapshot(self.repo, self.revision)
        whole = (snapshot.path / name).is_file() and snapshot.stat(name).size == self.stat(name).size
        return snapshot if whole and name not in self.spoiled else None

    def is_remote(self, name: str) -> bool:
        return not self.cached(name)

    def refetch(self, name: str) -> bool:
        log.warning("%s of %s is not what the Hub lists. Fetching it again.", name, self)
        if self.cached(name):
            self.spoiled.add(name)
            if not find_shortage({hub_cache(): self.stat(name).size}):
                self.download(name)
        return True

    def header(self, name: str) -> Header:
        if snapshot := self.cached(name):
            return snapshot.header(name)
        size = self.stat(name).size
        text = read_range(self, name, 0, min(size, 100_000)).tobytes()
        length = min(size, 8 + int.from_bytes(text[:8], "little"))
        if len(text) < length <= 8 + MAX_JSON_BYTES:
            text += read_range(self, name, len(text), length - len(text)).tobytes()
        # The library judges only whole files, so it gets a sparse one.
        with tempfile.NamedTemporaryFile() as sparse:
            sparse.write(text[:length])
            sparse.truncate(size)
            return parse_header(Path(sparse.name), name, f"{self}/{name}")

    @contextlib.contextmanager
    def open(self, name: str, offset: int, size: int, *, once: bool = False) -> Iterator[Reader]:
        if snapshot := self.cached(name):
            with snapshot.open(name, offset, size, once=once) as reader:
                yield reader
        elif self.cursors:
            yield CursorReader(self.cursors, name, offset)
        else:
            with contextlib.closing(RemoteReader(self, name, offset, size)) as reader:
                yield reader

    def download(self, name: str) -> None:
        """Into the Hub cache, in place of whatever is there."""
        from huggingface_hub import hf_hub_download, utils

        log.info("Downloading %s (%s)", name, format_size(self.stat(name).size))
        again = (hub_snapshot(self.repo, self.revision).path / name).exists()
        with contextlib.ExitStack() as stack:
            if not shows_bars() and not utils.are_progress_bars_disabled():
                utils.disable_progress_bars()
                stack.callback(utils.enable_progress_bars)
            request = partial(hf_hub_download, self.repo, name, revision=self.revision, force_download=again)
            ask_hub(f"{self}/{name}", request)
        self.spoiled.discard(name)


@contextlib.contextmanager
def for_walking(store: Store) -> Iterator[Store]:
    """For many small reads that mostly move forward. The Hub limits requests, so they share a few long ones."""
    with contextlib.closing(Cursors(store)) as cursors:
        yield replace(store, cursors=cursors) if isinstance(store, HubModel) else store


def hub_cache() -> Path:
    from huggingface_hub import constants

    return Path(constants.HF_HUB_CACHE)


def hub_snapshot(repo: str, commit: str) -> Folder:
    """Where the cache keeps a commit's files. The layout is documented, and shared by all clients."""
    return Folder(hub_cache() / f"models--{repo.replace('/', '--')}" / "snapshots" / commit)


def list_hub_model(name: str) -> HubModel:
    """`org/name[@revision]`, with the hashes that the Hub publishes."""
    from huggingface_hub import HfApi

    repo, _, revision = name.partition("@")

    def list_files() -> HubModel:
        commit = revision
        if not COMMIT_HASH.fullmatch(commit):
            commit = str(HfApi().model_info(repo, revision=revision or None).sha)
        entries: Iterable[Any] = HfApi().list_repo_tree(repo, revision=commit, recursive=True)
        files = (entry for entry in entries if hasattr(entry, "blob_id"))
        found = {each.path: ExpectedHash(each.size, (each.lfs.sha256 if each.lfs else each.blob_id,)) for each in files}
        return HubModel(repo, commit, found)

    model = ask_hub(name, list_files, retries=1)
    if any("*" in expected_hash.digests[0] for expected_hash in model.expected.values()):
        raise HubError(f"{repo} is gated, and the Hub hides its hashes from you. Ask for access, and log in. {LOG_IN}")
    return model
