"""What is now known to be wrong with a copy that was made under an earlier edition of the rules."""

from collections.abc import Iterable, Iterator, Sequence

from clef_fp8.base.jsonfile import Json
from clef_fp8.base.log import some_of
from clef_fp8.checkpoint.headers import quantization_of
from clef_fp8.checkpoint.source import Source
from clef_fp8.checkpoint.tensors import Tensor
from clef_fp8.make.decide.conversion import Conversion
from clef_fp8.make.decide.selection import list_for_engines


def faults_in_files(names: Iterable[str]) -> Iterator[str]:
    for name in names:
        if name.startswith("consolidated") and name.endswith(".safetensors"):
            yield f"vLLM loads {name}, which is not quantized, in place of its weights."
        elif name.endswith(".safetensors") and "mtp" in name:
            yield f"{name} was copied as it is, and the config does not describe it."
        elif name == "modules.json":
            yield "It lacks the subfolders that modules.json names, so it fails to load or pools otherwise."


def faults_in_names(config: Json, tensors: Sequence[Tensor]) -> Iterator[str]:
    quantization = quantization_of(config)
    if not isinstance(quantization, dict):
        return
    listed = quantization.get("ignore") or quantization.get("modules_to_not_convert")
    if isinstance(listed, list):
        names = set(map(str, listed))
        if unlisted := sorted(list_for_engines(names, tensors, config.get("model_type")) - names):
            yield f"An engine may take kept layers for quantized, as its ignore list lacks {some_of(unlisted, 3)}."


def faults_in_design(old: tuple[Source, Conversion], new: tuple[Source, Conversion]) -> Iterator[str]:
    """From what today's rules make of the same source and options."""
    (old_source, old_design), (new_source, new_design) = old, new
    if lacking := sorted(new_source.stats.keys() - old_source.stats.keys()):
        yield f"It lacks {some_of(lacking)}."

    def outputs_of(conversion: Conversion) -> set[tuple[str, str]]:
        return {(tensor.name, tensor.dtype) for job in conversion.jobs for tensor in job.outputs}

    if others := sorted(name for name, _ in outputs_of(new_design) - outputs_of(old_design)):
        yield f"Today's rules give other tensors, such as {others[0]}."
    yield from (warning for warning in (*new_design.advice, *new_design.warnings) if warning not in old_design.warnings)
