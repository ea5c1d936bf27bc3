"""What `make engines` learned from transformers and vLLM themselves. It rewrites learned.json, so do not edit that."""

import json
import re
from collections.abc import Iterator
from dataclasses import replace
from functools import cache, partial
from importlib.resources import files

from clef_fp8.base.jsonfile import Json
from clef_fp8.base.options import Options
from clef_fp8.base.warnings import FAILED_QUANTIZED, FAILED_TRIAL, UNLESS_DEQUANTIZED, VERSIONS, VLLM, CopyWarning
from clef_fp8.checkpoint.quantization import COMPRESSED, FP8
from clef_fp8.families.family import Family, Limit, Stacks, merge_groups
from clef_fp8.families.mappers import Renaming, VllmNames

EXPERTS_SKIPPED = "int8 with its experts skipped"
NEVER_IN_VLLM = "vLLM never quantizes it"
TRIALS = {"fp8-channel": "fp8-channel|FP8", "W4A16": r"W\dA16", "NVFP4A16": "NV|MXFP8", "MXFP4A16": "MXFP4"}


@cache
def read_learned() -> Json:
    return dict(json.loads(files("clef_fp8.families").joinpath("learned.json").read_bytes()))


def learned_row(model_type: object) -> Json:
    return dict(read_learned()["families"].get(model_type, {})) if isinstance(model_type, str) else {}


def with_learned_layers(family: Family, row: Json) -> Family:
    """What holds wherever the layers are, and so for a text model inside another too."""
    skipped = {re.escape(name).replace(r"\*", r"\d+"): reason for name, reason in row.get("skipped", {}).items()}
    return family.extended(
        linears=set(row.get("linears", ())),
        not_linears=set(row.get("not_linears", ())),
        module_kinds=set(row.get("module_kinds", "").split()),
        skipped={rf"(^|\.){pattern}$": reason for pattern, reason in skipped.items()},
        fused=merge_groups([*family.fused, *row.get("fused", ())]),
        joined=[*family.joined, *row.get("joined", ())],
        biases_apart=set(row.get("biases_apart", ())),
        needs_stored_head=family.needs_stored_head or "needs_stored_head" in row,
        ends_in_linear=family.ends_in_linear or "ends_in_linear" in row,
        stacks=Stacks(**row["stacks"]) if "stacks" in row else family.stacks,
        reads_only_stacks=family.reads_only_stacks or "reads_only_stacks" in row,
    )


def name_trial(options: Options) -> str:
    """The scheme that was tried in place of this one, as engines load the two alike."""
    if options.format == FP8:
        return "fp8-block"
    return next((trial for trial, like in TRIALS.items() if re.match(like, str(options.scheme))), "int8")


def warn_of_trial(trial: str, by_engine: Json) -> Iterator[CopyWarning]:
    """A copy's own lines dequantize, so they still hold where only the other way fails."""
    for engine, errors in by_engine.items():
        partly = sorted(version for version in errors if errors[version].startswith(UNLESS_DEQUANTIZED))
        if wholly := sorted(errors.keys() - partly):
            yield replace(FAILED_TRIAL, engine=engine, versions=wholly).about(scheme=trial, error=errors[wholly[-1]])
        if partly:
            error = errors[partly[-1]].removeprefix(UNLESS_DEQUANTIZED)
            yield FAILED_QUANTIZED.about(tried=" to ".join(partly), scheme=trial, error=error)


def list_failures(row: Json) -> Iterator[Limit]:
    for trial, by_engine in row.get("fails", {}).items():
        for warning in warn_of_trial(trial, by_engine):
            if trial == EXPERTS_SKIPPED:
                yield Limit(warning, lambda options: options.format == COMPRESSED, "skipped experts")
            else:
                yield Limit(warning, partial(lambda trial, options: name_trial(options) == trial, trial))


def list_untried(row: Json) -> list[str]:
    """The engines of which no version ran the family's miniature."""
    return [engine for engine in VERSIONS if not row.get("tried_in", {}).get(engine)]


def list_parts(config: Json) -> Iterator[str]:
    """The models inside this one that the config chooses, such as a tower. Those named for it are no choice."""
    for key, part in config.items():
        kind = part.get("model_type") if isinstance(part, dict) else None
        if kind and not f"{kind}_".startswith(f"{config.get('model_type')}_"):
            yield f"{kind} in {key}"


def list_untried_parts(config: Json, text_config: Json, row: Json, text_row: Json) -> list[str]:
    """vLLM gives a part's layers other names than it does alone, and may take its class from `architectures`."""
    if not row:
        return []
    untried = [part for part in list_parts(config) if part not in row.get("parts", ())]
    spellings = [*row.get("spellings", ()), *text_row.get("spellings", ())]
    if isinstance(classes := text_config.get("architectures"), list):
        tried = {spelling.partition(" in ")[2] for spelling in spellings}
        untried += [f"{name} in text_config" for name in map(str, classes) if name not in tried]
    return untried


def with_learned_names(family: Family, row: Json) -> Family:
    def read_tables(key: str) -> list[Json]:
        """A checkpoint may have the engine's names already."""
        return [{name: name for name in table.values()} | table for table in row.get(key, ())]

    return family.extended(
        tied_heads=set(row.get("tied_heads", ())),
        ties_by_default=row.get("ties_by_default", False),
        transformers_prefixes=read_tables("transformers_prefixes"),
        vllm_prefixes=read_tables("vllm_prefixes"),
        spellings=set(row.get("spellings", ())),
        saved_as=row.get("saved_as", {}),
        renamings={
            version: [Renaming(*each) for each in renamings]
            for versions, renamings in row.get("renamings", {}).items()
            for version in versions.split()
        },
        unstored_modules=row.get("unstored_modules", ()),
        own_routers=row.get("own_routers", ()),
        names_kept_in=row.get("names_kept_in", ()),
        own_config_in=row.get("own_config_in", ()),
        vllm_versions=row.get("tried_in", {}).get(VLLM, ()),
        vllm_layers={key: VllmNames(**names) for key, names in row.get("in_vllm", {}).items()},
    )
