"""Each miniature's copies, and what the engines made of them."""

import json
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import clef_fp8
from clef_fp8.base.options import Options
from clef_fp8.base.warnings import NOT_AS_TEXT_MODEL, TRANSFORMERS, UNLESS_DEQUANTIZED, VERSIONS
from clef_fp8.checkpoint.headers import read_checkpoint
from clef_fp8.checkpoint.store import Folder
from clef_fp8.families.learned import EXPERTS_SKIPPED, name_trial
from clef_fp8.families.table import family_of
from clef_fp8.make.decide.limits import is_of_experts
from tools.engines.jobs import Json, read_report
from tools.engines.learn import read_answers

COLUMNS = "default", "fp8-channel", "int8", "W4A16", "NVFP4A16", "MXFP4A16", "experts-skipped"
ENGINES = [(engine, version) for engine, versions in VERSIONS.items() for version in versions]


class Cell(NamedTuple):
    folder: Path
    column: str
    engine: str
    version: str
    fault: str | None


def list_options(folder: Path) -> dict[str, dict[str, Any]]:
    options: dict[str, dict[str, Any]] = {"default": {}} | {scheme: {"scheme": scheme} for scheme in COLUMNS[1:-1]}
    store = Folder(folder / "original")
    if experts := [
        each.module for each in read_checkpoint(store, store.names()).tensors.values() if is_of_experts(each)
    ]:
        options["experts-skipped"] = {"scheme": "int8", "ignore": experts}
    return options


def make_copies(folders: Iterable[Path]) -> None:
    """copies.json gives each copy's refusal, or its warnings."""
    for folder in folders:
        if (folder / "copies.json").exists():
            continue
        outcomes: Json = {}
        for column, options in list_options(folder).items():
            try:
                plan = clef_fp8.convert(folder / "original", folder / "copies" / column, **options).plan
            except clef_fp8.ConversionError as error:
                outcomes[column] = {"refused": str(error)}
                continue
            trial = name_trial(Options(scheme=plan.options["scheme"], format=plan.options["format"]))
            outcomes[column] = {"trial": EXPERTS_SKIPPED if "ignore" in options else trial, "limits": plan.known_limits}
        (folder / "copies.json").write_text(json.dumps(outcomes, indent=1))


def read_trial(folder: Path, engine: str, version: str) -> Json:
    return read_report(folder, f"try-{engine.lower()}-{version}")


def list_cells(folders: Iterable[Path]) -> Iterator[Cell]:
    """Of the engines that ran the original."""
    for folder in folders:
        for engine, version in ENGINES:
            for column, cell in read_trial(folder, engine, version).get("cells", {}).items():
                yield Cell(folder, column, engine, version, next(iter(cell["faults"]), None))


def is_warned_of(fault: str, engine: str, version: str, warnings: Iterable[str]) -> bool:
    openings = [rf"{engine} ([\d.]+ to )?{re.escape(version)} "]
    if fault.startswith(UNLESS_DEQUANTIZED):
        openings += [UNLESS_DEQUANTIZED + openings[0], f"{UNLESS_DEQUANTIZED}{engine} drops"]
    if fault.startswith("As a text model"):
        openings.append(re.escape(str(NOT_AS_TEXT_MODEL)))
    on_one_gpu = (warning for warning in warnings if "tensor-parallel" not in warning)  # as the trials are
    return any(re.match("|".join(openings), warning, re.IGNORECASE) for warning in on_one_gpu)


def record_trials(folders: Sequence[Path]) -> Json:
    """Where the family was tried, and the failures of which no rule warns."""
    tried_in: dict[str, list[str]] = {}
    for engine, version in ENGINES:
        if any("cells" in read_trial(folder, engine, version) for folder in folders):
            tried_in.setdefault(engine, []).append(version)
    fails: Json = {}
    for cell in list_cells(folders):
        copy = read_report(cell.folder, "copies")[cell.column]
        if cell.fault and not is_warned_of(cell.fault, cell.engine, cell.version, copy["limits"]):
            errors = fails.setdefault(copy["trial"], {}).setdefault(cell.engine, {})
            versions = {cell.version}
            if cell.engine == TRANSFORMERS:  # a version that cannot load the original is no way out
                versions |= set(VERSIONS[TRANSFORMERS]).difference(tried_in[TRANSFORMERS])
            if cell.fault.startswith(UNLESS_DEQUANTIZED):  # the lesser fault, so it replaces none
                errors.setdefault(cell.version, cell.fault)
            else:
                errors |= dict.fromkeys(sorted(versions), cell.fault[:100])
    row = {"tried_in": tried_in, "fails": fails}
    return {key: value for key, value in row.items() if value}


def list_false_alarms(folders: Iterable[Path]) -> Iterator[str]:
    """Copies that every engine runs, and that the audit rejects. It may then be wrong about others' copies too."""
    for folder in folders:
        cells = list(list_cells([folder]))
        for column in sorted({cell.column for cell in cells} - {cell.column for cell in cells if cell.fault}):
            verdict = clef_fp8.verify(folder / "copies" / column, src=folder / "original", allow_faithful=True)
            if not (isinstance(verdict, clef_fp8.Audit) and verdict.grade == "EXACT"):
                yield f"{folder.name}, {column}: {next(iter(verdict.differences.values()), verdict.summary)}"


def list_unknown_fusions(folders: Iterable[Path]) -> Iterator[str]:
    """Layers of vLLM whose members the family's groups do not hold together, be they quantized by us or not."""
    for folder in folders:
        family = family_of(json.loads((folder / "original" / "config.json").read_bytes()))
        lists = (layers for answer in read_answers([folder], "vllm") for layers in answer["layers"].values())
        fusions = {tuple(it["joined"] or it["stored"]) for layers in lists for it in layers if it["is_quantizable"]}
        for members in sorted(fusions):
            if len(set(map(family.joined_group, members))) > 1:
                yield f"{folder.name}: vLLM fuses {', '.join(members)}"


def list_wrong_oks(folders: Iterable[Path]) -> Iterator[str]:
    """By what the converter says now."""
    for cell in list_cells(folders):
        if cell.fault:
            limits = clef_fp8.plan(cell.folder / "original", **list_options(cell.folder)[cell.column]).known_limits
            if not is_warned_of(cell.fault, cell.engine, cell.version, limits):
                yield f"{cell.folder.name}, {cell.column}, {cell.engine} {cell.version}: {cell.fault}"
