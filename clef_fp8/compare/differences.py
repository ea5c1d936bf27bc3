"""Ways in which a copy differs from its original that running the two does not measure. Each one bars a PASS."""

import json
import re
from collections.abc import Iterator, Mapping

import torch

from clef_fp8.base.errors import ConversionError
from clef_fp8.base.jsonfile import Json
from clef_fp8.base.log import some_of
from clef_fp8.checkpoint.files import CONFIG, OF_A_TOKENIZER
from clef_fp8.compare.model import Model
from clef_fp8.compare.streamed import StreamedModel, holds_experts
from clef_fp8.compare.weights import ModelFiles, Weight
from clef_fp8.kernels.jobs import STRIP_VALUES
from clef_fp8.prove.audit.declarations import find_misdeclared
from clef_fp8.prove.audit.files.comparison import FileComparison
from clef_fp8.prove.audit.files.settings import OWN_PATH, list_changes, spell_out
from clef_fp8.prove.audit.sides import Side, read_weight_map
from clef_fp8.prove.audit.tensors.comparing import compare_pairs

# Quantizing a model changes these, and none changes an answer in any other way than the weights do.
INCIDENTAL = {"quantization_config", "compression_config", "dtype", "torch_dtype", "expert_dtype", OWN_PATH}
AROUND_THE_MODEL = re.compile(
    rf"""( generation_config\.json | [^/]*(token|process|chat_template).* | {OF_A_TOKENIZER} ) (?<!\.safetensors)""",
    re.VERBOSE,
)
SHADOWING = re.compile(r"model\.safetensors|adapter_config\.json|consolidated[^/]*\.safetensors")
BEYOND_ROUNDING = 0.5  # a relative error that no format that we read reaches
NEGLIGIBLE = 1e-5  # the rows of unused tokens may be too small for a format to hold


def without_incidental(settings: Json) -> Json:
    rest = {key: value for key, value in settings.items() if key not in INCIDENTAL}
    return {key: without_incidental(value) if isinstance(value, dict) else value for key, value in rest.items()}


def describe_config(model: Model) -> Json:
    """As it was loaded, which gives the defaults of any architecture."""
    return without_incidental(spell_out(json.loads(model.config.to_json_string(use_diff=False))))


def as_side(files: ModelFiles) -> Side:
    """With only those files that prepare the model's inputs, or choose among its outputs."""
    names = set(filter(AROUND_THE_MODEL.fullmatch, files.source.store.names()))
    return Side(files.source, {}, read_weight_map(files.source), names)


def compare_files(original: Model, copy: Model) -> Iterator[str]:
    """As a copy is audited."""
    files = FileComparison(as_side(original.files), as_side(copy.files))
    files.check_index()
    files.fail(CONFIG, list(list_changes(describe_config(original), describe_config(copy))))
    files.compare_others()
    outcomes = compare_pairs(files.queued, None, threads=1)
    files.take_outcomes([outcomes.get(number) for number in range(len(files.queued))], sampling=False)
    for name, how in files.findings.differences.items():
        verb = "lacks" if files.findings.files[name] == "missing" else "differs in"
        yield f"The copy {verb} {name}: {how}."


def list_shadowing_files(copy: ModelFiles) -> Iterator[str]:
    """transformers prefers a lone shard to an index and applies an adapter, and vLLM prefers Mistral's own layout."""
    read = {tensor.file for tensor in copy.source.tensors.values()}
    if others := [name for name in copy.source.store.names() if SHADOWING.fullmatch(name) and name not in read]:
        yield f"An inference engine may load the copy's {some_of(others, 3)}, which was not read here."


def compare_declarations(original: Model, copy: Model) -> Iterator[str]:
    if copy.config.dtype == torch.float16 and original.config.dtype != torch.float16:
        yield "The copy's config.json has engines run it in F16, which may overflow. The original's does not."
    yield from compare_files(original, copy)
    yield from list_shadowing_files(copy.files)
    if not (quantization := copy.files.quantization):
        return
    for part in quantization.list_other_parts():
        yield f"The copy also quantizes {part}, which is not simulated here."
    try:
        misdeclared = find_misdeclared(copy.files.source)
    except ConversionError as error:
        yield f"Whether engines would read the copy's tensors as they were read here is not known. {error}"
        return
    for file, faults in misdeclared.items():
        yield f"The tensors were believed here, and an engine would believe the copy's {file}: {'; '.join(faults[:3])}."


def same_values(first: Weight, second: Weight) -> bool:
    """Or as near as a cast to the second's dtype leaves them."""
    if first.shape != second.shape:
        return False
    before, after = first.read(), second.read()
    return bool(torch.equal(before.to(after.dtype), after)) and first.rounding == second.rounding


def compare_unused(original: StreamedModel, copy: StreamedModel) -> Iterator[str]:
    """What never ran, such as a vision tower or a draft layer, is compared with the original's values."""
    before, after = ({**each.model.weights, **each.model.unexpected} for each in (original, copy))
    if lost := [weight.stored_as[0] for name, weight in before.items() if name not in after]:
        yield f"The copy lacks the original's {some_of(lost, 3)}."
    unused = {name: weight for name, weight in after.items() if name not in copy.ran and name not in copy.loaded}
    if extra := [weight.stored_as[0] for name, weight in unused.items() if name not in before]:
        yield f"Nothing used the copy's {some_of(extra, 3)}, which the original does not have."
    shared = (name for name in unused if name in before)
    if changed := [after[name].stored_as[0] for name in shared if not same_values(before[name], after[name])]:
        yield f"These tensors differ from the original's, and did not run: {some_of(changed, 3)}."
    yield from compare_unreached(before, copy)


def compare_unreached(before: Mapping[str, Weight], copy: StreamedModel) -> Iterator[str]:
    """Text reaches few rows of an embedding, and only some experts, which are slices of a stack or whole modules."""
    after = copy.model.weights
    stacks = [name for name in after if holds_experts(name, after[name])]
    parts: dict[str, str | None] = dict.fromkeys(sorted(copy.loaded - copy.ran))
    parts |= {name: "expert" for name in stacks if len(copy.reached[name]) < after[name].shape[0]}
    parts |= {f"{path}.weight": "row" for path in copy.embeddings}
    for name, part in parts.items():
        if name not in before or before[name].shape != after[name].shape:
            continue
        values = before[name].read(), after[name].read()
        far = find_far(*(each if part else each.reshape(1, -1) for each in values))
        if far is not None:
            which = f"{part} {far} of {name}" if part else name
            yield f"The copy's {which} is far from the original's, and the text may not reach it."


def find_far(original: torch.Tensor, copy: torch.Tensor) -> int | None:
    """The first row or expert that differs by more than rounding explains."""
    step = max(1, STRIP_VALUES // max(1, original[0].numel()))
    for start in range(0, len(original), step):
        before, after = (each[start : start + step].float().flatten(1) for each in (original, copy))
        near = (after - before).norm(dim=1) <= BEYOND_ROUNDING * before.norm(dim=1) + NEGLIGIBLE
        if not near.all():
            return start + int(near.int().argmin())
    return None


def list_unused_experts(copy: StreamedModel) -> dict[str, list[int]]:
    """Of the stacks from which the model picks experts one by one."""
    counts = {name: copy.model.weights[name].shape[0] for name, reached in copy.reached.items() if reached}
    unused = {name: sorted(set(range(count)) - copy.reached[name]) for name, count in counts.items()}
    return {name: experts for name, experts in unused.items() if experts}
