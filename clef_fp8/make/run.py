"""From a plan to a published copy."""

import importlib.metadata
import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import NamedTuple, TypeAlias

from clef_fp8.base.errors import ConversionError, DamagedError, MismatchError, describe_os_error
from clef_fp8.base.jsonfile import Json
from clef_fp8.base.log import log
from clef_fp8.base.options import Tuning
from clef_fp8.checkpoint.manifest import MANIFEST_VERSION, VERSION, describe_code
from clef_fp8.checkpoint.store import Folder
from clef_fp8.make.output import flushing, is_intact, read_back, text_parts, write_part
from clef_fp8.make.plan import Plan
from clef_fp8.make.stream import FileResult, stream_source, weight_errors
from clef_fp8.make.workdir import WorkDir

Outcome: TypeAlias = tuple[dict[str, FileResult], dict[str, str]]  # by source file; SHA-256 by output file
Describe: TypeAlias = Callable[[Mapping[str, FileResult], Mapping[str, str]], Json]


class Backend(NamedTuple):
    """What fills the work folder, and proves it."""

    name: str
    run: Callable[[Plan, WorkDir, Tuning, Sequence[FileResult]], Outcome]
    check: Callable[[Plan], None] = lambda plan: None  # refuses before any work
    packages: Sequence[str] = ()


def run_stream_backend(plan: Plan, work: WorkDir, tuning: Tuning, earlier: Sequence[FileResult]) -> Outcome:
    folder = Folder(work.path)
    work.make_files(plan.sizes)
    pieces = [write_part(work.path, part) for part in text_parts(plan)]
    for shard in plan.shards:
        folder.header(shard)  # the safetensors library must accept it; the read-back proves that it stays so
    intact = [result for result in earlier if is_intact(folder, result.pieces)]
    if earlier:
        log.info("Resuming: %d of %d source files are done, with intact output.", len(intact), len(plan.source.stats))
    results = stream_source(plan, tuning, partial(write_part, work.path), intact, work.append_to_journal)
    pieces += (piece for result in results.values() for piece in result.pieces)
    with flushing([work.path / name for name in plan.sizes]):
        files = read_back(folder, plan.sizes, pieces, tuning.threads)
    return results, files


STREAM_BACKEND = Backend("stream", run_stream_backend)


def describe_run(plan: Plan, backend: Backend) -> Json:
    """What a manifest says of how a copy is made, and what a resumed run must share with the first."""
    origin, conversion = plan.source.origin, plan.conversion
    source = {"source": origin.name, "source_claim": origin.claim, "source_check": origin.kind.value}
    how = {"engine": backend.name, "rules": conversion.edition, "options": conversion.options}
    return {**source, **describe_code(conversion.script), **how}


def make_manifest(plan: Plan, backend: Backend, results: Mapping[str, FileResult], files: Mapping[str, str]) -> Json:
    errors, stats = weight_errors(results), plan.source.stats
    outputs = (tensor for job in plan.conversion.converting for tensor in job.outputs)
    worst = max(sorted(errors), key=errors.__getitem__)
    packages = ["numba", "numpy", "safetensors", *backend.packages]
    return {
        "format_version": MANIFEST_VERSION,
        **describe_run(plan, backend),
        "versions": {"clef-fp8": VERSION} | {package: importlib.metadata.version(package) for package in packages},
        "recipe": plan.conversion.recipe,
        "decisions": plan.record(),
        "converted_weights": len(errors),
        "fp8_weights": sum(tensor.dtype == "F8_E4M3" and tensor.is_weight for tensor in outputs),
        "relative_error_mean": round(math.fsum(errors.values()) / len(errors), 6),
        "relative_error_max": round(errors[worst], 6),
        "worst_weight": worst,
        "inputs": {name: {"size": stats[name].size, "sha256": results[name].hashes.sha256} for name in sorted(stats)},
        "files": dict(sorted(files.items())),
    }


def fill_work(
    plan: Plan, work: WorkDir, backend: Backend, tuning: Tuning, earlier: Sequence[FileResult], describe: Describe
) -> Json:
    """Make the files, check them, and publish them with the manifest that `describe` gives."""
    try:
        manifest = describe(*backend.run(plan, work, tuning, earlier))
        work.publish(manifest)
    except ConversionError as error:
        # What came over the network is dear, so there a bad file costs only itself.
        is_wrong = isinstance(error, MismatchError | DamagedError) and isinstance(plan.source.store, Folder)
        if is_wrong or not any(isinstance(entry, list) for entry in work.read_journal()):  # or no file is done
            work.clear()
            raise
        raise type(error)(f"{error}\nThe files that are done are kept: --resume carries on.") from None
    except OSError as error:
        raise ConversionError(f"{describe_os_error(error)} Fix that, and add --resume to carry on.") from None
    return manifest
