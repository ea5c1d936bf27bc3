"""The original route: llm-compressor makes the files, which are then proven as ours."""

import contextlib
import importlib
import importlib.metadata
import os
import shutil
import sys
from collections.abc import Sequence
from pathlib import Path
from unittest import mock

from clef_fp8.base.errors import ConversionError, MismatchError
from clef_fp8.base.jsonfile import encode_json, read_json
from clef_fp8.base.log import some_of
from clef_fp8.base.options import Tuning
from clef_fp8.checkpoint.files import CONFIG, INDEX, LONE_SHARD, QUANTIZATION_MD, RECIPE
from clef_fp8.checkpoint.hashes import hash_files
from clef_fp8.checkpoint.source import check_hashes, fetch_files
from clef_fp8.checkpoint.store import Folder
from clef_fp8.formats.compressed_tensors import RECIPE_SCHEME, REFERENCE_VERSIONS
from clef_fp8.make.decide.recipe import recipe_modifier
from clef_fp8.make.output import flushing
from clef_fp8.make.plan import Plan
from clef_fp8.make.run import STREAM_BACKEND, Backend, Outcome
from clef_fp8.make.stream import FileResult
from clef_fp8.make.workdir import JOURNAL, WorkDir
from clef_fp8.prove.check import Findings, check_against_plan


def check_reference_backend(plan: Plan) -> None:
    if plan.conversion.recipe["scheme"] != RECIPE_SCHEME:
        raise ConversionError("There is no --engine 'llmcompressor' for this scheme.")
    if plan.conversion.options.get("keep_shards"):
        raise ConversionError("llm-compressor cannot keep the source's shards. Use --engine stream.")
    for package, expected in REFERENCE_VERSIONS.items():
        try:
            found = importlib.metadata.version(package)
        except importlib.metadata.PackageNotFoundError:
            found = "none"
        if found.partition("+")[0] != expected:
            raise ConversionError(
                f"--engine llmcompressor needs {package} {expected}, and found {found}. "
                "Install the extra `reference`, or pass --engine stream for the same files."
            )
    is_tied = plan.source.config.get("tie_word_embeddings")
    for tensor in plan.source.tensors.values():
        if tensor.name.startswith("mtp.") or (is_tied and tensor.name == "lm_head.weight"):
            raise ConversionError(f"llm-compressor would drop {tensor.name}. --engine stream keeps it.")
        if tensor.dtype in {"F16", "F32", "F64"}:
            raise ConversionError(f"llm-compressor would cast {tensor.name} to BF16. --engine stream keeps it.")


def call_llmcompressor(plan: Plan, source: Path, saved: Path) -> None:
    """Load the whole model on the CPU, run `oneshot`, and save."""
    os.environ.update(CUDA_VISIBLE_DEVICES="", HIP_VISIBLE_DEVICES="")
    import torch
    import transformers
    from llmcompressor import oneshot
    from llmcompressor.modifiers.quantization import QuantizationModifier

    conversion = plan.conversion
    architecture = getattr(transformers, (conversion.config.get("architectures") or ["AutoModelForCausalLM"])[0])
    model, loading = architecture.from_pretrained(source, dtype=torch.bfloat16, output_loading_info=True)
    for kind, harm in (("unexpected_keys", "drop"), ("missing_keys", "invent")):
        if loading[kind]:
            raise ConversionError(f"llm-compressor would {harm} {some_of(sorted(loading[kind]))}. Use --engine stream.")
    modifier = QuantizationModifier(**recipe_modifier(conversion.options["block_size"], conversion.recipe["ignore"]))
    # This context would rewrite Qwen's norm weights as 1 + w and back, which rounds them.
    module = importlib.import_module("llmcompressor.entrypoints.oneshot")
    with mock.patch.object(module, "norm_calibration_context", contextlib.nullcontext):
        oneshot(model=model, recipe=modifier)
    model.save_pretrained(saved, save_compressed=True, max_shard_size=conversion.options["max_shard_size"])


def gather_files(plan: Plan, source: Path, saved: Path, work: Path) -> None:
    """As the original recipe does after saving."""
    shards = [path.name for path in saved.glob("*.safetensors")]
    if shards == [LONE_SHARD]:
        weight_map = {tensor.name: LONE_SHARD for tensor in Folder(saved).header(LONE_SHARD).tensors}
        (saved / INDEX).write_bytes(encode_json({"metadata": {}, "weight_map": weight_map}, sort_keys=True))
    config = plan.source.config | {"quantization_config": read_json(saved / CONFIG)["quantization_config"]}
    (work / CONFIG).write_bytes(encode_json(config))
    (work / QUANTIZATION_MD).write_bytes(plan.texts[QUANTIZATION_MD])
    for name in [*shards, INDEX, RECIPE]:
        shutil.copymode(work / CONFIG, saved / name)  # it saves shards as 0600, whatever the umask
        (saved / name).replace(work / name)
    for name in plan.source.copied:
        (work / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(source / name, work / name)


def run_reference_backend(plan: Plan, work: WorkDir, tuning: Tuning, earlier: Sequence[FileResult]) -> Outcome:
    source, saved = fetch_files(plan.source.store, plan.source.stats), work.path / ".llmcompressor"
    check_hashes(plan.source.store, plan.source.origin, plan.source.stats, tuning.threads)
    work.clear(sparing=[JOURNAL])
    try:
        with contextlib.redirect_stdout(sys.stderr):
            call_llmcompressor(plan, source, saved)
    except (ConversionError, OSError):
        raise
    except Exception as error:
        cause = f"{type(error).__name__}: {error}"
        raise ConversionError(f"llm-compressor failed ({cause}). Use --engine stream.") from None
    gather_files(plan, source, saved, work.path)

    findings = Findings()
    results = check_against_plan(plan, Folder(work.path), findings, tuning)
    if findings.differences:
        raise MismatchError(f"llm-compressor's output is not the recipe's in {some_of(list(findings.differences))}.")
    with flushing([work.path / name for name in plan.sizes]):
        hashes = hash_files(Folder(work.path), plan.sizes, {}, tuning.threads)
    return results, {name: hashes[name].sha256 for name in plan.sizes}


REFERENCE_BACKEND = Backend("llmcompressor", run_reference_backend, check_reference_backend, tuple(REFERENCE_VERSIONS))
BACKENDS = {backend.name: backend for backend in (STREAM_BACKEND, REFERENCE_BACKEND)}
