"""The files that a conversion reads, checked as far as can be done in a moment."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from clef_fp8.base.disk import require_room
from clef_fp8.base.errors import ConversionError, DamagedError, MismatchError
from clef_fp8.base.jsonfile import Json
from clef_fp8.base.log import printable, some_of
from clef_fp8.checkpoint.card import LICENCE_FILE, read_card
from clef_fp8.checkpoint.files import CARD, CONFIG, INDEX
from clef_fp8.checkpoint.hashes import Expected, ExpectedHash, changed_files, checksum, hash_files
from clef_fp8.checkpoint.headers import Checkpoint, explain_absence, read_checkpoint
from clef_fp8.checkpoint.hub.model import HubModel, hub_cache, hub_snapshot
from clef_fp8.checkpoint.inventory import (
    FILE_RULES,
    NO_HASH,
    SECOND_SET,
    TOO_LARGE,
    FileRules,
    choose_inputs,
    sort_unindexed,
)
from clef_fp8.checkpoint.origin import (
    Origin,
    Trust,
    advise_fetching,
    clef_flash_extras,
    names_clef_flash,
    refuse_source,
)
from clef_fp8.checkpoint.quantization import MODELOPT, MODELOPT_CONFIG, QuantizationConfig, quantization_of
from clef_fp8.checkpoint.store import FileStat, Folder, Store, require_safe_names
from clef_fp8.checkpoint.tensors import Tensor

QUICK_HASH_BYTES = 200_000_000  # what can be hashed well within a second
NOT_AS_RELEASED = "missing, or not as in Clef-Flash's release, and so too in the copy"


@dataclass(frozen=True)
class Source:
    store: Store
    origin: Origin
    config: Json
    tensors: Mapping[str, Tensor]
    stats: Mapping[str, FileStat] = field(default_factory=dict)  # every file that is read, before the first read
    # The size and checksum of what planning read at a file's start. The stream must find the same there.
    prefixes: Mapping[str, tuple[int, int]] = field(default_factory=dict)
    copied: Sequence[str] = ()
    left_behind: Mapping[str, str] = field(default_factory=dict)  # the reason for each file
    card: Json = field(default_factory=dict)  # the metadata of its model card
    warnings: Sequence[str] = ()
    weight_map: Mapping[str, str] = field(default_factory=dict)  # empty without an index

    @property
    def is_sentence_transformer(self) -> bool:
        """That library loads the class with no head, whichever the config names."""
        return "modules.json" in self.copied


def open_source(store: Store, origin: Origin, threads: int, rules: FileRules = FILE_RULES) -> Source:
    try:
        return read_source(store, origin, rules, threads)
    except (DamagedError, MismatchError):
        if not isinstance(store, HubModel):
            raise
        # The cache may be to blame, or the network.
        check_hashes(store, origin, [name for name in store.names() if store.cached(name)], threads)
        return read_source(store, origin, rules, threads)


def read_source(store: Store, origin: Origin, rules: FileRules, threads: int) -> Source:
    names, left_behind = choose_inputs(store, origin, rules)
    require_safe_names(names, store)
    refuse_early(store, origin, names)
    stats = {name: store.stat(name) for name in sorted(names)}
    warnings = []
    try:
        checkpoint = read_checkpoint(store, names)
        kinds = {} if origin.is_clef_flash else sort_unindexed(checkpoint, names, rules)
    except DamagedError as error:
        if isinstance(store, Folder):  # a flipped byte may first show as a broken header: report the changed file
            check_hashes(store, origin, names, threads)
        raise DamagedError(f"{error} {advise_fetching(store, origin, ())}") from None
    for name, kind in kinds.items():
        if kind == SECOND_SET:
            if isinstance(store, Folder):  # or a head could be swapped for a file that is then never hashed
                check_hashes(store, origin, [name], threads)
            left_behind[name] = kind
            del stats[name]
        else:
            warnings.append(f"{name} is not in the index, yet holds {kind}. It is treated as the shards are.")

    known = clef_flash_extras()
    stands_in = origin.kind is Trust.PINNED or (origin.is_clef_flash and not names_clef_flash(origin.name or ""))
    if stands_in and (odd := (known.keys() - names).union(find_changed(store, names, known))):
        warnings.append(f"{NOT_AS_RELEASED}: {', '.join(sorted(odd))}")
    for reason in (NO_HASH, SECOND_SET, TOO_LARGE):
        if left := [name for name in sorted(left_behind) if left_behind[name] == reason]:
            warnings.append(f"not copied, as {reason}: {some_of(left)}")
    card = read_card(store)
    if not card.get("license") and not any(map(LICENCE_FILE.fullmatch, stats)):
        warnings.append(f"{store} names no licence. Find out whether you may publish the copy.")
    prefixes = {name: (len(text), checksum(text)) for name, text in checkpoint.prefixes.items()}
    copied = [name for name in stats if name not in prefixes]
    config, tensors, weight_map = checkpoint.config, checkpoint.tensors, checkpoint.weight_map
    return Source(store, origin, config, tensors, stats, prefixes, copied, left_behind, card, warnings, weight_map)


def find_fault(store: Store, name: str, expected: ExpectedHash | None) -> str | None:
    if fault := store.fault(name):
        return fault
    size = store.stat(name).size
    if expected and expected.size is not None and size != expected.size:
        return f"{'cut off or changed' if size < expected.size else 'changed'} ({size:,} bytes, not {expected.size:,})"
    if expected and expected.is_impossible:
        return "changed (the Hub lists another hash)"
    return None


def refuse_early(store: Store, origin: Origin, names: Collection[str]) -> None:
    """Refuse missing files, wrong sizes, and a changed config or index, since the plan is made from those two."""
    problems = {name: fault for name in sorted(names) if (fault := find_fault(store, name, origin.expected.get(name)))}
    if problems and origin.kind is Trust.UNVERIFIED:
        lines = "".join(f"\n  {printable(name)}: {problem}" for name, problem in problems.items())
        raise ConversionError(f"In {store}:{lines}")
    if store.fault(CONFIG) and len(problems) == len(names):
        raise explain_absence(store)
    backbone = {name for name in origin.expected if name.startswith(("model", CONFIG))}
    if origin.kind is Trust.PINNED and backbone <= problems.keys() and not store.fault(CONFIG):
        raise MismatchError(f"{store} is not Clef-Flash; for another model, pass --unverified, or --expect its name.")
    sizes = {name: store.stat(name).size for name in names if name in origin.expected and name not in problems}
    problems |= find_changed(store, sizes.keys() & {CONFIG, INDEX}, origin.expected)
    if problems:  # a refusal lists all that is quick to find
        limit = QUICK_HASH_BYTES / max(1, len(sizes))
        quick = [name for name, size in sizes.items() if size <= limit and not store.is_remote(name)]
        refuse_source(store, origin, problems | find_changed(store, quick, origin.expected))


def find_changed(store: Store, names: Iterable[str], expected: Expected, threads: int = 1) -> dict[str, str]:
    return changed_files(hash_files(store, expected.keys() & names, expected, threads), expected)


def check_hashes(store: Store, origin: Origin, names: Collection[str], threads: int) -> None:
    changed = find_changed(store, names, origin.expected, threads)
    if changed and all(map(store.refetch, sorted(changed))):
        changed = find_changed(store, changed, origin.expected, threads)
    refuse_source(store, origin, changed)


def count_download(store: Store, names: Iterable[str]) -> int:
    return sum(store.stat(name).size for name in names if store.is_remote(name))


def fetch_files(store: Store, names: Collection[str]) -> Path:
    """Have the files on this machine, with the model card, and say where."""
    if not isinstance(store, HubModel):
        return Path(str(store))
    require_room({hub_cache(): count_download(store, names)})
    for name in [*names, CARD]:
        if not store.fault(name) and store.is_remote(name):
            store.download(name)
    return hub_snapshot(store.repo, store.revision).path


def find_quantization(source: Source) -> QuantizationConfig | None:
    """From config.json, or else from ModelOpt's own file, which is no input of the run, and so is not hashed.

    That file can only get a source refused: how a weight is read follows from its tensors' dtypes and shapes.
    """
    if quantization := quantization_of(source.config):
        return quantization
    if MODELOPT_CONFIG in source.left_behind and any(name.endswith("weight_scale") for name in source.tensors):
        return QuantizationConfig(Checkpoint(source.store).read_object(MODELOPT_CONFIG) | {"quant_method": MODELOPT})
    return None
