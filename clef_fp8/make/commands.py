"""The outline of making a copy. These functions log and return; cli/ prints."""

from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

from clef_fp8.base.disk import find_shortage, free_disk, require_room
from clef_fp8.base.errors import ConversionError
from clef_fp8.base.jsonfile import Json
from clef_fp8.base.log import log
from clef_fp8.base.options import Options, Tuning
from clef_fp8.base.warnings import CAUTION
from clef_fp8.checkpoint.files import MANIFEST
from clef_fp8.checkpoint.hub.model import HubModel, hub_cache, hub_snapshot
from clef_fp8.checkpoint.manifest import Manifest
from clef_fp8.checkpoint.origin import SourceRequest, decide_origin
from clef_fp8.checkpoint.source import Source, check_hashes, count_download, fetch_files, open_source
from clef_fp8.checkpoint.store import Store
from clef_fp8.checkpoint.tensors import Tensor
from clef_fp8.make.decide.conversion import Conversion
from clef_fp8.make.plan import Plan, make_plan
from clef_fp8.make.readme import write_card
from clef_fp8.make.results import Copy, Preview, TensorGroup
from clef_fp8.make.rules import Rules
from clef_fp8.make.run import STREAM_BACKEND, Backend, describe_run, fill_work, make_manifest
from clef_fp8.make.workdir import WorkDir, check_destination, require_apart


@dataclass(frozen=True)
class Program:
    """What a command can make."""

    make_conversion: Callable[[Source, Options, Rules], Conversion]
    schemes: Mapping[str, str | None]  # for each script whose manifests it can repeat, the scheme that goes unsaid
    backends: Mapping[str, Backend]
    clef_by_default: bool = False


@dataclass(frozen=True)
class Request:
    """A conversion, as the user asked for it."""

    program: Program
    source: SourceRequest
    options: Options
    destination: Path | None = None
    resume: bool = False
    backend: str | None = None
    tuning: Tuning = field(default_factory=Tuning)
    manifest: Manifest | None = None  # of the run that this one repeats
    rules: Rules = field(default_factory=Rules)

    def find_backend(self) -> Backend:
        if backend := self.program.backends.get(self.backend or STREAM_BACKEND.name):
            return backend
        raise ConversionError(f"There is no --engine {self.backend!r:.100}.")

    def open_source(self, *, distrust: bool = False) -> Source:
        store, origin = decide_origin(self.source, self.manifest, distrust=distrust)
        return open_source(store, origin, self.tuning.threads, self.rules.files)

    def plan(self, *, distrust: bool = False, alone: bool = True) -> Plan:
        if self.destination:
            if self.source.src and Path(self.source.src).is_dir():
                require_apart(self.destination, Path(self.source.src))
            if alone:
                check_destination(self.destination, resume=self.resume)
        source = self.open_source(distrust=distrust)
        if self.destination and isinstance(source.store, HubModel):
            require_apart(self.destination, hub_snapshot(source.store.repo, source.store.revision).path)
        for warning in source.warnings:
            log.warning("%s", warning)
        return make_plan(source, self.program.make_conversion(source, self.options, self.rules))


def count_disk(plan: Plan, destination: Path) -> dict[Path, int]:
    """The bytes that a conversion has yet to write."""
    output = 0 if (destination / MANIFEST).exists() else sum(plan.sizes.values()) - WorkDir(destination).bytes_written()
    return {destination: output}


def fetch_if_room(request: Request, store: Store, names: Collection[str], other_needs: Mapping[Path, int]) -> None:
    download = count_download(store, names)
    if not download or request.source.no_cache:
        return
    if shortage := find_shortage({**other_needs, hub_cache(): download}):
        log.warning("%s, so %s is read as it arrives and not stored, as with --no-cache.", shortage, store)
    else:
        fetch_files(store, names)


def preview_plan(plan: Plan, destination: Path) -> Preview:
    def group(tensors: Sequence[Tensor]) -> TensorGroup:
        return TensorGroup([tensor.name for tensor in tensors], sum(tensor.size for tensor in tensors))

    source, conversion = plan.source, plan.conversion
    by_reason = defaultdict(list)
    for name, reason in conversion.skipped.items():
        by_reason[reason].append(source.tensors[name])
    converted = group([job.source for job in conversion.converting])
    return Preview(
        source=source.origin.name or str(source.store),
        source_check=source.origin.kind.value,
        source_claim=source.origin.claim,
        source_config=source.config,
        source_files=list(source.stats),
        options=conversion.options,
        summary=f"{len(converted.names):,} weights {conversion.summary}",
        converted=converted,
        kept={reason: group(tensors) for reason, tensors in sorted(by_reason.items())},
        copied=source.copied,
        left_behind=dict(sorted(source.left_behind.items())),
        output_files=plan.sizes,
        source_bytes=sum(stat.size for stat in source.stats.values()),
        download_bytes=count_download(source.store, source.stats),
        output_bytes=sum(plan.sizes.values()),
        free_bytes=free_disk(destination),
        disk_shortage=find_shortage(count_disk(plan, destination)),
        notes=[note for note in (conversion.choice, conversion.parallelism) if note],
        advice=list(map(str, conversion.advice)),
        known_limits=list(map(str, conversion.limits)),
        warnings=plan.warnings,
        cautions=[str(limit) for limit in conversion.limits if limit.code == CAUTION],
    )


def preview_request(request: Request) -> Preview:
    plan = request.plan()
    request.find_backend().check(plan)
    return preview_plan(plan, request.destination or Path())


def download_source(request: Request) -> Path:
    source = request.open_source()
    folder = fetch_files(source.store, source.stats)
    check_hashes(source.store, source.origin, source.stats, request.tuning.threads)
    if count_download(source.store, source.stats):
        raise ConversionError(f"The Hub cache holds a damaged file of {source.store}, and has no room to replace it.")
    return folder


def describe_made_copy(plan: Plan, work: WorkDir, preview: Preview, manifest: Json, checked: str) -> Copy:
    keys = "files", "converted_weights", "relative_error_mean", "relative_error_max", "worst_weight"
    figures, warnings = {key: manifest[key] for key in keys}, [*plan.warnings, *work.warnings]
    return Copy(work.destination, f"{work.destination} {checked}", preview, warnings=warnings, **figures)


def prepare_copy(request: Request, destination: Path, announce: Callable[[Preview], None]) -> tuple[Plan, Preview]:
    backend = request.find_backend()
    if backend is not STREAM_BACKEND and request.source.no_cache:
        raise ConversionError(f"--engine {backend.name} reads its source from the disk. Drop it, or --no-cache.")
    plan = replace(request, destination=destination).plan()
    backend.check(plan)
    preview = preview_plan(plan, destination)
    announce(preview)
    require_room(count_disk(plan, destination))
    fetch_if_room(request, plan.source.store, plan.source.stats, count_disk(plan, destination))
    return plan, preview


def make_copy(request: Request, plan: Plan, work: WorkDir) -> tuple[Json, str]:
    """In a folder that has been claimed. Returns the manifest, and what was checked."""
    backend = request.find_backend()
    if request.rules.has_card:
        work = replace(work, card=write_card(plan.source, plan.conversion, work.destination))
    earlier = work.recover(plan, describe_run(plan, backend), plan.digest(), request.tuning.threads)
    earlier = [] if request.manifest else earlier  # a reproduction takes nothing on trust, not even a journal
    manifest = fill_work(plan, work, backend, request.tuning, earlier, partial(make_manifest, plan, backend))
    resumed = "; what the interrupted run had made was checked against its journal" if earlier else ""
    return manifest, f"holds every tensor as planned, read back and hashed in {MANIFEST}{resumed}"
