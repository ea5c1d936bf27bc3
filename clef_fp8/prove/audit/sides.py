"""Finding the copy and its original, and making sure that what is read is what they are."""

import contextlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

from clef_fp8.base.errors import ConversionError, DamagedError
from clef_fp8.base.jsonfile import Json, parse_json_object, require_json_size
from clef_fp8.base.threads import Stream, no_task, run_streams
from clef_fp8.checkpoint.card import read_card
from clef_fp8.checkpoint.files import CARD, HARMLESS, LONE_SHARD
from clef_fp8.checkpoint.hub.model import HUB_NAME, HubModel, for_walking
from clef_fp8.checkpoint.origin import Origin, Trust, clef_flash_extras, decide_origin, join_hashes
from clef_fp8.checkpoint.source import Source, check_hashes, open_source
from clef_fp8.checkpoint.store import Store, list_tensor_files, read_range
from clef_fp8.checkpoint.tensors import Header
from clef_fp8.families.side_files import list_outside_shards
from clef_fp8.make.commands import Request, fetch_if_room
from clef_fp8.prove.check import stat_files

SMALL_BYTES = 40_000_000  # a file that is read whole even in a sample. The largest tokenizers are a little less.
CONNECTIONS = 8  # for small reads, whose time goes in waiting


@dataclass(frozen=True)
class PrefetchedModel(HubModel):
    """A model whose headers were fetched side by side. One after another, a terabyte's would take minutes."""

    headers: dict[str, Header] = field(default_factory=dict)

    def header(self, name: str) -> Header:
        return self.headers[name] if name in self.headers and self.is_remote(name) else super().header(name)


def prefetch_headers(store: Store, *, sampling: bool) -> Store:
    if not isinstance(store, HubModel):
        return store
    shards = list_tensor_files(store)
    # A sample has no time to hash what is cached, so it asks the Hub.
    uncached = {name for name in store.names() if sampling and (name in shards or store.stat(name).size > SMALL_BYTES)}
    model = PrefetchedModel(store.repo, store.revision, store.expected, uncached)

    def fetch(name: str) -> Stream:
        with contextlib.suppress(DamagedError):  # it is reported if it is needed
            model.headers[name] = model.header(name)
        yield no_task

    run_streams([(1, fetch(name)) for name in shards if model.is_remote(name)], CONNECTIONS)
    return model


@dataclass(frozen=True)
class Side:
    source: Source
    stats: Mapping[str, object]  # from before anything was read
    others: set[str]  # the files that are not the config, the index or a shard

    @property
    def name(self) -> str:
        return self.source.origin.name or str(self.source.store)

    @property
    def weight_map(self) -> Mapping[str, str]:
        return self.source.weight_map

    def read(self, name: str) -> bytes:
        store = self.source.store
        require_json_size(store.stat(name).size, f"{store}/{name}")
        return read_range(store, name, 0, store.stat(name).size).tobytes()

    def read_object(self, name: str) -> Json:
        return parse_json_object(self.read(name), f"{self.source.store}/{name}")

    def list_unlisted(self) -> set[str]:
        """The tensors that the index lacks or, with no index, that are outside the lone shard."""
        return self.source.tensors.keys() - self.weight_map.keys() if self.weight_map else self.list_unread()

    def list_unread(self) -> set[str]:
        return list_outside_shards(self.source)

    @contextlib.contextmanager
    def for_walking(self) -> Iterator["Side"]:
        with for_walking(self.source.store) as store:
            yield replace(self, source=replace(self.source, store=store))

    def require_unchanged(self) -> None:
        if stat_files(store := self.source.store) != self.stats:
            raise ConversionError(f"{store} changed while it was being checked. Check it when it is at rest.")


def open_side(store: Store, origin: Origin, threads: int) -> Side:
    stats = stat_files(store)
    source = open_source(store, origin, threads)
    # A folder stands for the model that the verdict names, whatever else it holds and whatever it lacks.
    stands_in = origin.name and not isinstance(store, HubModel)
    return Side(source, stats, set(origin.expected if stands_in else store.names()) - source.prefixes.keys())


def open_copy_side(store: Store, threads: int, *, sampling: bool) -> Side:
    store = prefetch_headers(store, sampling=sampling)
    origin = Origin(Trust.HUB, store.expected, str(store)) if isinstance(store, HubModel) else Origin(Trust.UNVERIFIED)
    return open_side(store, origin, threads)


def read_base_model(copy: Store) -> str:
    named = read_card(copy, ["base_model"]).get("base_model", [])
    names = [named] if isinstance(named, str) else named
    if len(names) != 1:
        found = f"{len(names)} models as its base_model" if names else "no base_model"
        raise ConversionError(f"The {CARD} of {copy} names {found}. Give the original with --src.")
    # A stranger's card must not choose a folder of this machine.
    if not HUB_NAME.fullmatch(names[0]) or Path(names[0]).exists():
        raise ConversionError(
            f"The base_model of {copy}, {names[0]!r:.200}, is a path or no name on the Hub. Give --src."
        )
    return str(names[0])


def open_original_side(copy: Store, request: Request, *, sampling: bool) -> Side:
    source = request.source if request.source.src else replace(request.source, src=read_base_model(copy))
    store, origin = decide_origin(source, None)
    if origin.kind is Trust.PINNED or origin.unhashed:
        # A conversion does not insist on these, but the verdict stands for the release.
        extras = {name: each for name, each in clef_flash_extras().items() if not HARMLESS.fullmatch(name)}
        origin = replace(origin, expected=join_hashes(origin.expected, extras))
    original = open_side(prefetch_headers(store, sampling=sampling), origin, request.tuning.threads)
    if LONE_SHARD in original.others:
        raise ConversionError(f"{store} has {LONE_SHARD} beside an index. Engines disagree on which is the model.")
    return original


def fetch_and_check(side: Side, compared: set[str], request: Request, *, sampling: bool) -> Side:
    """Fetch it, and hold what is on this machine against the hashes that are known."""
    store, origin = side.source.store, side.source.origin
    if not sampling:
        fetch_if_room(request, store, side.source.stats, {})

    def is_hashed(name: str) -> bool:
        is_small = store.stat(name).size <= SMALL_BYTES and not name.endswith(".safetensors")
        return not store.is_remote(name) or (is_small and name in side.source.stats)

    expected = {**(store.expected if isinstance(store, HubModel) else {}), **origin.expected}
    read = {name for name in compared if not store.fault(name)} | side.source.stats.keys()
    names = list(filter(is_hashed, read & expected.keys()))
    check_hashes(store, replace(origin, expected=expected), names, request.tuning.threads)
    if isinstance(store, HubModel) and not sampling:  # a header may have come from a file that was then replaced
        return open_side(store, origin, request.tuning.threads)
    return side
