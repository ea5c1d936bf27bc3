"""Reading and comparing manifests. All that one says is a claim until it is checked."""

import hashlib
import json
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

from clef_fp8.base.errors import ConversionError
from clef_fp8.base.jsonfile import Json, list_changed_keys, read_json
from clef_fp8.base.log import some_of
from clef_fp8.base.options import Options
from clef_fp8.checkpoint.files import MANIFEST, QUANTIZATION_MD, QUANTIZER_SCRIPT, SCRIPTS
from clef_fp8.checkpoint.hashes import Expected, ExpectedHash
from clef_fp8.checkpoint.store import require_safe_names

MANIFEST_VERSION = 3
VERSION = "0.3.0"
# What a conversion finds out. The same source and options give the same values anywhere.
FINDINGS = ("recipe", "converted_weights", "fp8_weights", "relative_error_mean", "relative_error_max", "worst_weight")


@dataclass(frozen=True)
class Manifest:
    """One of ours, or one of the original recipe, which has no format_version, inputs or options."""

    path: Path
    document: Json

    @property
    def files(self) -> dict[str, str]:
        return {name: sha256.lower() for name, sha256 in self.document["files"].items()}

    @property
    def outputs(self) -> Expected:
        return {name: ExpectedHash(None, (sha256,)) for name, sha256 in self.files.items()}

    @property
    def inputs(self) -> dict[str, ExpectedHash]:
        entries = self.document.get("inputs", {})
        return {name: ExpectedHash(entry["size"], (entry["sha256"].lower(),)) for name, entry in entries.items()}

    @property
    def source(self) -> str | None:
        """The source's name, whether or not the run that wrote the manifest had checked it."""
        source = self.document.get("source") or self.document.get("source_claim")
        if isinstance(source, dict):
            return f"{source.get('repo') or source.get('repo_id')}@{source.get('revision')}"
        return str(source) if source else None

    @property
    def script(self) -> str:
        return self.document.get("script") or QUANTIZER_SCRIPT

    @property
    def scripts(self) -> Mapping[str, Any]:
        scripts = self.document.get("scripts") or {self.script: self.document.get("script_sha256")}
        return {**self.document.get("release_scripts", {}), **scripts}

    @property
    def is_original(self) -> bool:
        return "format_version" not in self.document

    @property
    def rules(self) -> Any:
        return self.document.get("rules", 1)

    def options(self) -> Options:
        options = self.document.get("options")
        if options is None:
            options = {"ignore": self.document.get("recipe", {}).get("ignore", [])}
        known = {option.name for option in fields(Options)}
        if unknown := sorted(options.keys() - known):
            raise ConversionError(f"The manifest has options that this version does not know: {some_of(unknown)}.")
        return Options(**options)


def read_manifest(path: Path) -> Manifest:
    path = path / MANIFEST if path.is_dir() else path
    return parse_manifest(read_json(path), path)


def parse_manifest(document: Json, path: Path) -> Manifest:
    def require(holds: object, what: str) -> None:
        if not holds:
            raise ConversionError(f"{path} is not a manifest: {what}.")

    def require_sha256(value: object, name: str) -> None:
        require(isinstance(value, str) and re.fullmatch("[0-9a-fA-F]{64}", value), f"{name!r} has no valid SHA-256")

    version = document.get("format_version", 1)
    require(type(version) is int, "`format_version` must be a whole number")
    if not 1 <= version <= MANIFEST_VERSION:
        raise ConversionError(f"{path} has format version {version!r:.20}; we read up to {MANIFEST_VERSION}. Update.")
    for key in ("files", "inputs", "options", "recipe", "decisions", "scripts", "release_scripts"):
        require(isinstance(document.get(key, {}), dict), f"`{key}` must be an object")
    for key in ("source_claim", "script", "engine"):
        require(isinstance(document.get(key), str | None), f"`{key}` must be a text")
    require(isinstance(document.get("source"), str | dict | None), "`source` must be a text")
    require(type(document.get("rules", 1)) is int, "`rules` must be a whole number")
    files, inputs = document.get("files", {}), document.get("inputs", {})
    require(files.keys() - {QUANTIZATION_MD}, "it lists no `files`")
    require_safe_names([*files, *inputs], path)
    for name, sha256 in files.items():
        require_sha256(sha256, name)
    for name, entry in inputs.items():
        require(isinstance(entry, dict) and type(entry.get("size")) is int, f"{name!r} has no whole-number size")
        require_sha256(entry.get("sha256"), name)
    return Manifest(path, document)


def note_differences(first: Manifest, second: Manifest, keys: tuple[str, ...]) -> Iterator[str]:
    """A line for each way in which two manifests disagree, besides their files."""
    ours, theirs = (each.document | {"source": each.source, "rules": each.rules} for each in (first, second))
    for key in ("source", *keys):
        if (first.is_original or second.is_original) and (key == "rules" or key not in ours or key not in theirs):
            continue
        if ours.get(key) != theirs.get(key):
            yield f"{key}: {json.dumps(ours.get(key)):.300} against {json.dumps(theirs.get(key)):.300}"
    others = list_changed_keys(first.inputs, second.inputs)
    if others and not (first.is_original or second.is_original):
        yield f"inputs: not the same in {some_of(others)}"


def hash_paths(paths: Iterable[Path], root: Path) -> dict[str, str]:
    return {path.relative_to(root).as_posix(): hashlib.sha256(path.read_bytes()).hexdigest() for path in paths}


def hash_own_scripts() -> dict[str, str]:
    """This script, or those that were installed with this package."""
    here = Path(__file__).resolve()
    if not __package__:
        return {QUANTIZER_SCRIPT: hashlib.sha256(here.read_bytes()).hexdigest()}
    root = here.parents[2]
    return hash_paths(filter(Path.is_file, (root / name for name in SCRIPTS)), root)


def describe_code(script: str) -> Json:
    """The code that is running: this script, or the package's modules."""
    scripts = hash_own_scripts()
    if not __package__:
        return {"script": script, "script_sha256": scripts[script], "scripts": scripts}
    package = Path(__file__).resolve().parents[1]
    modules = hash_paths(sorted(package.rglob("*.py")), package.parent)
    listing = "".join(f"{sha256}  {name}\n" for name, sha256 in modules.items())
    whole = hashlib.sha256(listing.encode()).hexdigest()
    return {"script": script, "script_sha256": whole, "scripts": modules, "release_scripts": scripts}
