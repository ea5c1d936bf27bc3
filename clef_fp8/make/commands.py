"""The commands that make a copy, as typed functions. They log and return; the command line prints."""

from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from clef_fp8.base.disk import find_shortage, free_disk, require_room
from clef_fp8.base.errors import ConversionError
from clef_fp8.base.jsonfile import Json
from clef_fp8.base.log import log
from clef_fp8.base.options import Options, Tuning
from clef_fp8.checkpoint.files import MANIFEST
from clef_fp8.checkpoint.hub import HubModel, hub_cache, hub_snapshot
from clef_fp8.checkpoint.manifest import Manifest
from clef_fp8.checkpoint.origin import SourceRequest, decide_origin
from clef_fp8.checkpoint.source import Source, count_download, fetch_files, hold_to_pins, open_source
from clef_fp8.checkpoint.store import Store
from clef_fp8.checkpoint.tensors import Tensor
from clef_fp8.make.decide.conversion import Design
from clef_fp8.make.plan import Plan, make_plan
from clef_fp8.make.results import Copy, Preview, TensorGroup
from clef_fp8.make.run import STREAM_ENGINE, Engine, convert_plan
from clef_fp8.make.workdir import Work, check_destination, require_apart


@dataclass(frozen=True)
class Converter:
    """What a command can make."""

    design: Callable[[Source, Options], Design]
    schemes: Mapping[str, str | None]  # for each script whose manifests it can repeat, the scheme that goes unsaid
    engines: Sequence[Engine]

    def options_of(self, manifest: Manifest) -> Options:
        if manifest.script not in self.schemes:
            raise ConversionError(f"This manifest was made by {manifest.script:.100}. Give it the same arguments.")
        options = manifest.options()
        return replace(options, scheme=options.scheme or self.schemes[manifest.script])

    def engine(self, name: str | None) -> Engine:
        for engine in self.engines:
            if engine.name == (name or STREAM_ENGINE.name):
                return engine
        raise ConversionError(f"There is no engine {name!r:.100} for this scheme.")


@dataclass(frozen=True)
class Order:
    """A conversion, as the user asked for it."""

    converter: Converter
    source: SourceRequest
    options: Options
    destination: Path | None = None
    resume: bool = False
    engine: str | None = None
    tuning: Tuning = field(default_factory=Tuning)
    manifest: Manifest | None = None  # of the run that this one repeats

    def repeating(self, manifest: Manifest) -> "Order":
        engine = self.engine or manifest.document.get("engine")
        return replace(self, options=self.converter.options_of(manifest), engine=engine, manifest=manifest)

    def open_source(self, *, distrust: bool = False) -> Source:
        store, origin = decide_origin(self.source, self.manifest, distrust=distrust)
        return open_source(store, origin, self.options.rules, self.tuning.threads)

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
        return make_plan(source, self.converter.design(source, self.options))


def count_disk(plan: Plan, destination: Path) -> dict[Path, int]:
    """The bytes that a conversion has yet to write."""
    output = 0 if (destination / MANIFEST).exists() else sum(plan.sizes.values()) - Work(destination).bytes_written()
    return {destination: output}


def fetch_if_room(order: Order, store: Store, names: Collection[str], other_needs: Mapping[Path, int]) -> None:
    download = count_download(store, names)
    if not download or order.source.no_cache:
        return
    if shortage := find_shortage({**other_needs, hub_cache(): download}):
        log.warning("%s, so %s is read as it arrives and not stored, as with --no-cache.", shortage, store)
    else:
        fetch_files(store, names)


def preview_plan(plan: Plan, destination: Path) -> Preview:
    def group(tensors: Sequence[Tensor]) -> TensorGroup:
        return TensorGroup([tensor.name for tensor in tensors], sum(tensor.size for tensor in tensors))

    source, design = plan.source, plan.design
    by_reason = defaultdict(list)
    for name, reason in design.kept.items():
        by_reason[reason].append(source.tensors[name])
    converted = group([job.source for job in design.converting])
    return Preview(
        source=source.origin.name or str(source.store),
        source_check=source.origin.kind.value,
        source_claim=source.origin.claim,
        source_config=source.config,
        source_files=list(source.stamps),
        options=design.options,
        summary=f"{len(converted.names):,} weights {design.summary}",
        converted=converted,
        kept={reason: group(tensors) for reason, tensors in sorted(by_reason.items())},
        copied=source.copied,
        left_behind=dict(sorted(source.left_behind.items())),
        output_files=plan.sizes,
        source_bytes=sum(stamp.size for stamp in source.stamps.values()),
        download_bytes=count_download(source.store, source.stamps),
        output_bytes=sum(plan.sizes.values()),
        free_bytes=free_disk(destination),
        disk_shortage=find_shortage(count_disk(plan, destination)),
        notes=[note for note in (design.choice, design.parallelism) if note],
        advice=design.advice,
        known_limits=design.warnings,
        warnings=plan.warnings,
    )


def preview_order(order: Order) -> Preview:
    plan = order.plan()
    order.converter.engine(order.engine).check(plan)
    return preview_plan(plan, order.destination or Path())


def download_source(order: Order) -> Path:
    source = order.open_source()
    folder = fetch_files(source.store, source.stamps)
    hold_to_pins(source.store, source.origin, source.stamps, order.tuning.threads)
    if count_download(source.store, source.stamps):
        raise ConversionError(f"The Hub cache holds a damaged file of {source.store}, and has no room to replace it.")
    return folder


def carry_out(order: Order, destination: Path, announce: Callable[[Preview], None]) -> tuple[Copy, Json, Plan]:
    engine = order.converter.engine(order.engine)
    if engine is not STREAM_ENGINE and order.source.no_cache:
        raise ConversionError(f"--engine {engine.name} reads its source from the disk. Drop --no-cache, or the engine.")
    plan = replace(order, destination=destination).plan()
    engine.check(plan)
    preview = preview_plan(plan, destination)
    announce(preview)
    require_room(count_disk(plan, destination))
    fetch_if_room(order, plan.source.store, plan.source.stamps, count_disk(plan, destination))
    work = Work(destination)
    # A reproduction takes nothing on trust, not even a journal.
    manifest, checked = convert_plan(plan, work, engine, order.tuning, reuse=not order.manifest)
    return describe_made_copy(plan, work, preview, manifest, checked), manifest, plan


def describe_made_copy(plan: Plan, work: Work, preview: Preview, manifest: Json, checked: str) -> Copy:
    return Copy(
        path=work.destination,
        summary=f"{work.destination} {checked}",
        plan=preview,
        files=manifest["files"],
        converted_weights=manifest["converted_weights"],
        relative_error_mean=manifest["relative_error_mean"],
        relative_error_max=manifest["relative_error_max"],
        worst_weight=manifest["worst_weight"],
        warnings=[*plan.warnings, *work.warnings],
    )


def make_copy(order: Order, destination: Path, announce: Callable[[Preview], None]) -> Copy:
    return carry_out(order, destination, announce)[0]
