"""A conversion in parts, for many machines that share a file system.

A part is a conversion of its own, of some of the source's files, into DST/.parts/I-of-N. It ends with a receipt where
a copy has its manifest. The merge checks the receipts against each other, and moves the files up.
"""

import hashlib
import re
import shutil
from collections import Counter
from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from clef_fp8.base.disk import require_room
from clef_fp8.base.errors import ConversionError, DamagedError, MismatchError
from clef_fp8.base.jsonfile import Json, encode_json, read_json
from clef_fp8.base.log import some_of
from clef_fp8.checkpoint.files import CARD, CONFIG, MANIFEST
from clef_fp8.checkpoint.hashes import changed_files, hash_files
from clef_fp8.checkpoint.origin import refuse_source
from clef_fp8.checkpoint.store import Folder
from clef_fp8.make.commands import Request, describe_made_copy, fetch_if_room, preview_plan
from clef_fp8.make.output import flush_file
from clef_fp8.make.plan import Plan
from clef_fp8.make.readme import write_card
from clef_fp8.make.results import Copy, Preview
from clef_fp8.make.run import STREAM_BACKEND, describe_run, fill_work, make_manifest
from clef_fp8.make.stream import FileResult, find_stale
from clef_fp8.make.workdir import JOURNAL, PARTIAL, WorkDir, list_destination, read_file_result

PARTS = ".parts"
RECEIPT = MANIFEST  # so that it is published last


class Share(NamedTuple):
    number: int  # from 0
    total: int

    def __str__(self) -> str:
        return f"{self.number}/{self.total}"

    def folder(self, destination: Path) -> Path:
        return destination / PARTS / f"{self.number}-of-{self.total}"


def share_out(plan: Plan, total: int) -> dict[str, int]:
    """The part of each source file. The largest go first, each to the part that has the fewest bytes so far."""
    stats, parts = plan.source.stats, {}
    loads = [0] * min(total, len(stats))
    for name in sorted(stats, key=lambda name: (-stats[name].size, name)):
        parts[name] = loads.index(min(loads))
        loads[parts[name]] += stats[name].size
    return parts


def narrow_plan(plan: Plan, names: Collection[str]) -> Plan:
    """The plan for these source files. The small files that we write go with the source's config."""
    source, conversion = plan.source, plan.conversion
    jobs = [job for job in conversion.jobs if job.source.file in names]
    copied = [name for name in source.copied if name in names]
    outputs = {tensor.file for job in jobs for tensor in job.outputs}.union(copied)
    if CONFIG in names:
        outputs |= plan.texts.keys() - set(plan.shards)
    skipped = {name: reason for name, reason in conversion.skipped.items() if source.tensors[name].file in names}
    return replace(
        plan,
        source=replace(source, stats={name: source.stats[name] for name in sorted(names)}, copied=copied),
        conversion=replace(conversion, jobs=jobs, skipped=skipped),
        texts={name: text for name, text in plan.texts.items() if name in outputs},
        sizes={name: size for name, size in plan.sizes.items() if name in outputs},
    )


def identify(plan: Plan) -> str:
    """The same for all the parts of one conversion.

    A fine-tune has its parent's headers. Where no expected hash tells the two apart, only the files' times can.
    """
    source = plan.source
    inputs = {name: source.origin.expected.get(name) or stat for name, stat in source.stats.items()}
    identity = {"plan": plan.digest(), "run": describe_run(plan, STREAM_BACKEND), "inputs": inputs}
    return hashlib.sha256(encode_json(identity, sort_keys=True)).hexdigest()


def list_shares(destination: Path) -> list[Share]:
    names = (path.name for path in (destination / PARTS).glob("*"))
    matches = (re.fullmatch(r"(\d+)-of-(\d+)", name) for name in names)
    return sorted(Share(int(match[1]), int(match[2])) for match in matches if match)


def read_receipt(folder: Path) -> Json | None:
    """None unless the part has finished."""
    if (folder / PARTIAL / JOURNAL).exists() or not (folder / RECEIPT).is_file():
        return None
    try:
        receipt = read_json(folder / RECEIPT)
    except DamagedError:
        return None
    return receipt if receipt.keys() == {"identity", "records", "files", "stamps"} else None


def stat_outputs(folder: Path, names: Collection[str]) -> dict[str, list[int]]:
    """Of those that are there. The time of the last status change is left out, as moving a file changes it."""
    store = Folder(folder)
    return {name: list(store.stat(name)[:2]) for name in names if not store.fault(name)}


def plan_whole(request: Request) -> Plan:
    """With none of a whole run's demands on the destination, where other parts may be at work."""
    return replace(request, options=replace(request.options, keep_shards=True)).plan(alone=False)


def plan_part(request: Request, share: Share) -> tuple[Plan, Plan]:
    whole = plan_whole(request)
    parts = share_out(whole, share.total)
    return whole, narrow_plan(whole, {name for name in parts if parts[name] == share.number})


def make_part(request: Request, destination: Path, share: Share, announce: Callable[[Preview], None]) -> str:
    """Convert a share of the files, or finish doing so. Returns what was checked."""
    if others := sorted(list_destination(destination) - {PARTS, PARTIAL}):
        raise ConversionError(f"{destination} holds {some_of(others)}. Parts need a new or empty folder.")
    if others := [str(other) for other in list_shares(destination) if other.total != share.total]:
        raise ConversionError(f"{destination} holds the parts {some_of(others)}. Use the same N, or another folder.")
    whole, plan = plan_part(request, share)
    identity, work = identify(whole), WorkDir(share.folder(destination))
    announce(preview_plan(plan, work.destination))

    def write_receipt(results: Mapping[str, FileResult], files: Mapping[str, str]) -> Json:
        entries = [result._replace(pieces=[]) for result in results.values()]
        return {"identity": identity, "records": entries, "files": files, "stamps": stat_outputs(work.path, files)}

    with work.claimed():
        if receipt := read_receipt(work.destination):
            if receipt["identity"] != identity:
                raise ConversionError(f"{work.destination} is of another source, other options or another version.")
            if confirm_part(work, receipt, request.tuning.threads):
                return f"part {share} was finished already, and its files have the hashes in its receipt"
        if not (work.path / JOURNAL).exists():
            discard_files(work.destination)
        needs = {work.destination: sum(plan.sizes.values()) - work.bytes_written()}
        require_room(needs)
        fetch_if_room(request, plan.source.store, plan.source.stats, needs)
        earlier = work.recover(plan, describe_run(plan, STREAM_BACKEND), identity, request.tuning.threads)
        fill_work(plan, work, STREAM_BACKEND, request.tuning, earlier, write_receipt)
    return f"part {share} is converted, read back and hashed. Once all {share.total} are, --merge publishes the copy"


def confirm_part(work: WorkDir, receipt: Json, threads: int) -> bool:
    stats = stat_outputs(work.destination, receipt["files"])
    hashes = hash_files(Folder(work.destination), stats, {}, threads)
    if {name: found.sha256 for name, found in hashes.items()} != receipt["files"]:
        return False
    write_in_one_step(work, RECEIPT, encode_json(receipt | {"stamps": stats}))
    return True


def discard_files(folder: Path) -> None:
    (folder / RECEIPT).unlink(missing_ok=True)
    for path in (folder / name for name in list_destination(folder) - {PARTIAL}):
        if path.is_dir() and not path.is_symlink():
            shutil.rmtree(path)
        else:
            path.unlink()


def write_in_one_step(work: WorkDir, name: str, data: bytes) -> None:
    (work.path / name).write_bytes(data)
    flush_file(work.path / name)
    (work.path / name).replace(work.destination / name)


def gather_receipts(destination: Path, identity: str) -> dict[Share, Json]:
    found = {share: read_receipt(share.folder(destination)) for share in list_shares(destination)}
    [(total, _)] = Counter(share.total for share in found).most_common(1)
    receipts = {share: receipt for share, receipt in found.items() if receipt}
    missing = [Share(number, total) for number in range(total) if Share(number, total) not in receipts]
    foreign = [share for share in receipts if share.total != total or receipts[share]["identity"] != identity]
    problems = []
    if missing:
        problems.append(f"Missing or unfinished: {name_parts(missing)}. Run that, and merge again.")
    if foreign:
        problems.append(
            f"From another plan: {name_parts(foreign)}. The source, the options and the version must be the merge's; "
            f"remove what is wrong from {destination / PARTS}."
        )
    if problems:
        raise ConversionError(f"The parts in {destination} cannot be merged. {' '.join(problems)}")
    return receipts


def name_parts(shares: Collection[Share]) -> str:
    return some_of([f"--part {share}" for share in shares], 64)


def check_receipts(plan: Plan, destination: Path, receipts: Mapping[Share, Json]) -> dict[str, FileResult]:
    """What no part could check alone."""
    results = {entry[0]: read_file_result(entry) for receipt in receipts.values() for entry in receipt["records"]}
    files = [name for receipt in receipts.values() for name in receipt["files"]]
    if sorted(files) != sorted(plan.sizes) or results.keys() != plan.source.stats.keys():
        raise DamagedError(f"The receipts in {destination / PARTS} do not add up to the plan. Remove that folder.")
    source, hashes = plan.source, {name: result.hashes for name, result in results.items()}
    refuse_source(source.store, source.origin, changed_files(hashes, source.origin.expected))

    stale, wrong = find_stale(plan, results), []
    for share, receipt in receipts.items():
        folder = share.folder(destination)
        # A merge that was interrupted has moved some up already.
        stats = stat_outputs(destination, receipt["files"]) | stat_outputs(folder, receipt["files"])
        if stale.intersection(entry[0] for entry in receipt["records"]):
            (folder / RECEIPT).unlink()
            wrong.append(share)
        elif stats != receipt["stamps"]:
            wrong.append(share)
    if wrong:
        raise MismatchError(f"Files changed during or after {name_parts(wrong)}. Run that again, and then merge.")
    return results


def require_parts(destination: Path) -> None:
    if not list_shares(destination):
        state = "is merged already; --verify checks it" if (destination / MANIFEST).exists() else "holds no parts"
        raise ConversionError(f"{destination} {state}.")


def merge_parts(request: Request, destination: Path, announce: Callable[[Preview], None]) -> Copy:
    """It reads no weights."""
    require_parts(destination)
    plan = plan_whole(request)
    card = write_card(plan.source, plan.conversion, destination)
    work = WorkDir(destination, card)
    with work.claimed():
        require_parts(destination)  # another merge may have finished meanwhile
        preview = replace(preview_plan(plan, destination), download_bytes=0, disk_shortage=None)
        announce(preview)
        receipts = gather_receipts(destination, identify(plan))
        results = check_receipts(plan, destination, receipts)
        places = {name: share.folder(destination) / name for share in receipts for name in receipts[share]["files"]}
        work.refuse_foreign(places)
        files = {name: sha256 for receipt in receipts.values() for name, sha256 in receipt["files"].items()}
        manifest = make_manifest(plan, STREAM_BACKEND, results, files)

        for name in sorted(places, key=lambda name: name == CONFIG):
            if places[name].exists():
                (destination / name).parent.mkdir(parents=True, exist_ok=True)
                places[name].replace(destination / name)
        write_in_one_step(work, CARD, card)
        write_in_one_step(work, MANIFEST, encode_json(manifest))
        (destination / PARTS).replace(work.path / PARTS)  # it goes with the work folder
    checked = f"holds the files of {len(receipts)} parts, each read back and hashed by its part, and not touched since"
    return describe_made_copy(plan, work, preview, manifest, checked)
