"""Trust: what a source is checked against. `decide_origin` alone decides it."""

import contextlib
import enum
import shlex
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

from clef_fp8.base.errors import ConversionError, MismatchError
from clef_fp8.base.log import log, printable, some_of
from clef_fp8.base.warnings import NOT_ON_MAIN, CopyWarning
from clef_fp8.checkpoint.clef import (
    CLEF_FLASH,
    CLEF_FLASH_EXTRAS,
    CLEF_FLASH_FILES,
    CLEF_FLASH_REPO,
    CLEF_FLASH_REVISION,
)
from clef_fp8.checkpoint.files import CONFIG, READ_BY_LOADERS, list_unexcused
from clef_fp8.checkpoint.hashes import Expected, ExpectedHash, hash_files
from clef_fp8.checkpoint.hub.model import COMMIT_HASH, HUB_NAME, HubError, HubModel, hub_snapshot, list_hub_model
from clef_fp8.checkpoint.manifest import Manifest, read_manifest
from clef_fp8.checkpoint.store import Folder, Store, local_path


class Trust(enum.StrEnum):
    PINNED = "pinned"  # the hashes in this code
    HUB = "hub"  # those that the Hub publishes
    MANIFEST = "manifest"  # those in a manifest, which prove no name
    UNVERIFIED = "unverified"


@dataclass(frozen=True)
class Origin:
    kind: Trust
    expected: Expected = field(default_factory=dict)
    name: str | None = None  # only if the hashes prove it
    claim: str | None = None  # a name that nothing has checked
    unhashed: frozenset[str] = frozenset()  # files that are read too if they are there

    @property
    def is_clef_flash(self) -> bool:
        """By content, since several revisions hold the same files. One more that loaders read makes another model."""
        has_more = any(map(READ_BY_LOADERS.fullmatch, self.expected.keys() - clef_flash_digests().keys()))
        return not has_more and not find_contradictions(clef_flash_hashes(), self.expected)


@dataclass(frozen=True)
class SourceRequest:
    """What the user said of the source."""

    src: str | Path | None = None  # a Path is never a name on the Hub
    expect: str | Path | None = None
    unverified: bool = False
    no_cache: bool = False
    clef_by_default: bool = False  # a folder must be Clef-Flash unless something else is said

    def __post_init__(self) -> None:
        if "" in (self.src, self.expect):  # as from a variable that is not set; a check would silently be left out
            raise ConversionError("--src and --expect cannot be empty.")


def decide_origin(request: SourceRequest, manifest: Manifest | None, *, distrust: bool = False) -> tuple[Store, Origin]:
    """Find the source and its expected hashes. With `distrust`, a manifest cannot hide a file by omitting it."""
    try:
        store = open_store(request.src, manifest)
    except HubError:
        if not (offline := find_in_cache(request.src, manifest)):
            raise
        log.warning("The Hub did not answer. Its cache has every file whose hash is known.")
        store, request = offline, replace(request, unverified=False, clef_by_default=True)
    if request.expect:
        origin = expected_origin(request.expect, store)
    elif manifest and not request.unverified:
        origin = manifest_origin(manifest)
        if distrust:
            candidates = CLEF_FLASH_EXTRAS if stands_for_clef_flash(store, origin) else store.names()
            origin = replace(origin, unhashed=origin.unhashed.union(filter(READ_BY_LOADERS.fullmatch, candidates)))
    elif request.clef_by_default and isinstance(store, Folder) and not request.unverified:
        origin = published_origin(CLEF_FLASH)
    else:
        origin = Origin(Trust.UNVERIFIED)

    if not isinstance(store, HubModel):
        return store, origin
    published = hub_origin(store)
    if origin.kind is Trust.UNVERIFIED:
        return store, published
    wanted = origin.expected.keys() | origin.unhashed
    listed = {name: published.expected.get(name, each) for name, each in store.expected.items() if name in wanted}
    return store, replace(published, expected=join_hashes(origin.expected, listed), unhashed=origin.unhashed)


def open_store(src: str | Path | None, manifest: Manifest | None) -> Store:
    name = src or (manifest and manifest.source)
    if src and local_path(src).is_dir():
        return Folder(Path(src))
    if isinstance(name, str) and HUB_NAME.fullmatch(name):
        return list_hub_model(CLEF_FLASH if names_clef_flash(name) else name)
    if src:
        raise ConversionError(f"--src {src} is neither a folder nor a Hub model (org/name[@revision]).")
    raise ConversionError("The manifest names no source on the Hub. Give its folder with --src.")


def find_in_cache(src: str | Path | None, manifest: Manifest | None) -> Folder | None:
    """A commit's snapshot, if it holds all the files of which we or the manifest have hashes."""
    name = str(src or (manifest and manifest.source))
    needed = manifest.inputs.keys() if manifest else set[str]()
    if names_clef_flash(name):
        name, needed = CLEF_FLASH, needed | CLEF_FLASH_FILES.keys()
    repo, _, revision = name.partition("@")
    if not (needed and COMMIT_HASH.fullmatch(revision)):
        return None
    snapshot = hub_snapshot(repo, revision)
    return None if any(map(snapshot.fault, needed)) else snapshot


def names_clef_flash(name: str) -> bool:
    repo, _, revision = name.strip().lower().partition("@")
    return repo == CLEF_FLASH_REPO.lower() and CLEF_FLASH_REVISION.startswith(revision)


def clef_flash_hashes() -> dict[str, ExpectedHash]:
    return {name: ExpectedHash(size, (digest,)) for name, (size, digest) in CLEF_FLASH_FILES.items()}


def clef_flash_extras() -> dict[str, ExpectedHash]:
    return {name: ExpectedHash(None, (digest,)) for name, digest in CLEF_FLASH_EXTRAS.items()}


def clef_flash_digests() -> dict[str, tuple[str, ...]]:
    return {name: each.digests for name, each in (clef_flash_hashes() | clef_flash_extras()).items()}


def hub_origin(model: HubModel) -> Origin:
    """Of Clef-Flash, only the recipe's files are read. Under its pinned name, our hashes outrank the Hub's."""
    origin = Origin(Trust.HUB, model.expected, str(model))
    of_recipe = {name: model.expected[name] for name in clef_flash_digests() if name in model.expected}
    if names_clef_flash(str(model)):
        return replace(origin, expected=of_recipe | clef_flash_hashes())
    return replace(origin, expected=of_recipe) if origin.is_clef_flash else origin


def stands_for_clef_flash(store: Store, origin: Origin) -> bool:
    """A verdict names a Hub model itself, so that must be the release too."""
    return origin.is_clef_flash and (not isinstance(store, HubModel) or hub_origin(store).is_clef_flash)


def published_origin(name: str) -> Origin:
    """What a folder must hold to be `org/name[@revision]`. The pinned release needs no network."""
    if names_clef_flash(name):
        name = CLEF_FLASH
    else:
        origin = hub_origin(list_hub_model(name))
        if {file: each.digests for file, each in origin.expected.items()} != clef_flash_digests():
            return origin
        name = str(origin.name)
    return Origin(Trust.PINNED, clef_flash_hashes(), name, unhashed=frozenset(CLEF_FLASH_EXTRAS))


def manifest_origin(manifest: Manifest) -> Origin:
    """The source that a manifest's run read."""
    name, inputs = manifest.source, manifest.inputs
    if name and names_clef_flash(name):
        refuse_false_name(manifest)
        origin = published_origin(name)
        if not inputs:
            return origin
        return replace(origin, expected=join_hashes(origin.expected, inputs), unhashed=frozenset())
    if inputs:
        return Origin(Trust.MANIFEST, inputs, claim=name)
    if name and HUB_NAME.fullmatch(name):
        return published_origin(name)
    return Origin(Trust.UNVERIFIED, claim=name)


def expected_origin(expect: str | Path, store: Store) -> Origin:
    if isinstance(expect, str) and HUB_NAME.fullmatch(expect) and not expect.endswith(".json"):
        if not Path(expect).exists():
            return published_origin(expect)
        log.warning("--expect %s is a path here, so its manifest is believed. For the Hub's model, add @main.", expect)
    manifest = read_manifest(local_path(expect))
    # The store may hold the copy that the manifest describes rather than its source. A conversion changes the config.
    if not store.fault(CONFIG) and hash_files(store, [CONFIG], {})[CONFIG].sha256 == manifest.files.get(CONFIG):
        return Origin(Trust.MANIFEST, manifest.outputs)
    origin = manifest_origin(manifest)
    if origin.kind is Trust.UNVERIFIED:
        raise ConversionError(f"{expect} has no hashes of its source, and names none on the Hub.")
    return origin


def join_hashes(first: Expected, second: Expected) -> dict[str, ExpectedHash]:
    both = {name: first[name].join(second[name]) for name in first.keys() & second.keys()}
    return {**first, **second, **both}


def find_contradictions(wanted: Expected, listed: Expected) -> set[str]:
    return {name for name, each in wanted.items() if name not in listed or each.contradicts(listed[name])}


def refuse_false_name(manifest: Manifest) -> None:
    """We hold Clef-Flash's hashes, so a manifest that names it must agree with them."""
    if not names_clef_flash(manifest.source or ""):
        return
    expected, inputs = clef_flash_hashes(), manifest.inputs
    wrong = find_contradictions(expected, inputs) if inputs else set()
    wrong.update(inputs.keys() - clef_flash_digests().keys())
    # All but the backbone is copied as it is.
    known = join_hashes(expected, inputs)
    copied = {name: each for name, each in known.items() if not name.startswith(("model", CONFIG))}
    wrong |= find_contradictions(copied, manifest.outputs)
    if wrong:
        files = some_of(sorted(wrong))
        raise MismatchError(f"The source of {manifest.path} is not {CLEF_FLASH}, as it claims: they differ in {files}.")


def warn_of_commit(origin: Origin) -> Iterator[CopyWarning]:
    """Of one that the copy names. The Hub serves a pull request's commits under the repository's name."""
    if not origin.name or names_clef_flash(origin.name):
        return
    named, newest = origin.expected, dict[str, ExpectedHash]()
    with contextlib.suppress(HubError):  # a mirror may have only the one commit
        named = list_hub_model(origin.name).expected
        newest = dict(list_hub_model(origin.name.partition("@")[0]).expected)
    names = list_unexcused(named.keys() | newest.keys())
    if others := [printable(name) for name in names if named.get(name) != newest.get(name)]:
        yield NOT_ON_MAIN.about(others, name=origin.name)


def advise_fetching(store: Store, origin: Origin, names: Iterable[str]) -> str:
    if not origin.name:
        return "Fetch it again: `hf download` replaces a damaged file with --force-download."
    repo, _, revision = origin.name.partition("@")
    command = ["hf", "download", repo, *sorted(names), "--revision", revision, "--force-download"]
    if isinstance(store, Folder):
        command += ["--local-dir", str(store)]
    return f"Fetch it again: {shlex.join(command)}"


def refuse_source(store: Store, origin: Origin, problems: Mapping[str, str]) -> None:
    if problems:
        lines = "".join(f"\n  {printable(name)}: {problem}" for name, problem in sorted(problems.items()))
        name, advice = origin.name or "the source that the manifest describes", advise_fetching(store, origin, problems)
        raise MismatchError(
            f"{store} is not {'as expected' if name == str(store) else name}:{lines}\n{advice}\n"
            "For another model, --expect takes its name on the Hub or a manifest; --unverified accepts any folder."
        )
