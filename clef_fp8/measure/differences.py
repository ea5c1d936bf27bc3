"""Ways in which a copy differs from its original that running the two does not measure. Each one bars a PASS."""

import re
from collections.abc import Iterator, Mapping

import torch

from clef_fp8.base.log import some_of
from clef_fp8.families.shared_cache import is_unused
from clef_fp8.kernels.jobs import STRIP_VALUES
from clef_fp8.measure.running.streamed import StreamedModel, holds_experts
from clef_fp8.measure.running.weights import ModelFiles, Weight
from clef_fp8.prove.audit.verdict import check_around_weights

BEYOND_ROUNDING = 0.5  # a relative error that no format that we read reaches
USUAL_LINES = 2  # by how many a row's or column's error may exceed its own norm
NEGLIGIBLE = 1e-5  # the rows of unused tokens may be too small for a format to hold
EXPERT = re.compile(r"(.*experts)\.(\d+)\.")  # where each is a module of its own
# These always run, but an indexer picks among the tokens only once there are thousands, and a compressor waits for 128.
FOR_LONG_PASSAGES = re.compile(r"\.(indexer|compressor)\.")


def compare_around_weights(original: ModelFiles, copy: ModelFiles) -> tuple[list[str], list[str], str | None]:
    """By the checks of --verify. Also returns their warnings, and the version of transformers, if that had to judge."""
    files, tensors, warnings = check_around_weights(original.source.store, copy.source.store)
    differences = [
        f"The copy {'lacks' if files.findings.files[name] == 'missing' else 'differs in'} {name}: {how}."
        for name, how in files.findings.differences.items()
    ]
    if tensors:
        listed = some_of([f"{name} ({fault})" for name, fault in tensors.items()], 3)
        differences.append(f"The copy is not just quantized. It differs in {listed}.")
    for side, quantization in (("original", original.quantization), ("copy", copy.quantization)):
        for part in quantization.list_other_parts() if quantization else ():
            differences.append(f"The {side} also quantizes {part}, which is not simulated here.")
    return differences, warnings, files.judged_by


def same_values(first: Weight | None, second: Weight) -> bool:
    """Or as near as a cast to the second's type of float leaves them."""
    if not first or first.shape != second.shape or first.rounding != second.rounding:
        return False
    before, after = first.read(), second.read()
    is_comparable = after.is_floating_point() or after.dtype == before.dtype
    return bool(is_comparable and torch.equal(before.to(after.dtype), after))


def compare_unused(original: StreamedModel, copy: StreamedModel) -> Iterator[str]:
    """What never ran, such as a vision tower or a draft layer, is compared with the original's values."""
    before, after = ({**each.model.weights, **each.model.unexpected} for each in (original, copy))
    measured = {name for name in copy.ran | find_idle_experts(copy).keys() if not FOR_LONG_PASSAGES.search(name)}
    if not copy.saw_media:
        measured -= copy.list_beside_text()
    never_used = {name for name in after if is_unused(name, original.model.files.source.config)}
    unused = sorted(after.keys() - measured - never_used)
    if changed := [after[name].stored_as[0] for name in unused if not same_values(before.get(name), after[name])]:
        yield f"These tensors differ from the original's, and did not run or could not tell: {some_of(changed, 3)}."
    yield from compare_unreached(before, after, copy, never_used)


def compare_unreached(
    before: Mapping[str, Weight], after: Mapping[str, Weight], copy: StreamedModel, never_used: set[str]
) -> Iterator[str]:
    """Text reaches few rows of an embedding, and only some experts, which are slices of a stack or whole modules.

    And in F32 one weight may make up for another that is far off, where 16 bits would overflow.
    """
    parts: dict[str, str | None] = dict.fromkeys(sorted((copy.loaded - copy.ran) | never_used))
    quantized = {name for weights in (before, after) for name in weights if weights[name].quantized}
    parts |= dict.fromkeys(sorted(copy.loaded & quantized))
    parts |= {name: "expert" for name in copy.model.weights if holds_experts(name, after[name])}
    parts |= {f"{path}.weight": "row" for path in copy.embeddings}
    for name, part in parts.items():
        if name not in before or before[name].shape != after[name].shape:
            continue
        if which := next(list_far(name, part, before[name], after[name]), None):
            yield f"The copy's {which} is far from the original's, and this run may not show what that does."


def list_far(name: str, part: str | None, original: Weight, copy: Weight) -> Iterator[str]:
    """Weights that transformers joins are compared as they are stored, or a true one would dilute a false one."""
    before, after = ([(each.stored_as, each.shape) for each in weight.members] for weight in (original, copy))
    if len(before) > 1 and before == after:
        for pair in zip(original.members, copy.members, strict=True):
            yield from list_far(pair[1].stored_as[0], "expert" if part and len(pair[1].shape) == 3 else None, *pair)
        return
    values = original.read(), copy.read()
    far = find_far(*(each if part else each.reshape(1, -1) for each in values))
    if far is not None:
        yield f"{part} {far} of {name}" if part else name
    elif part != "row" and len(copy.shape) > 1:
        matrices = (each.reshape(-1, *copy.shape[-2:]) for each in values)
        yield from (f"{line} of {name}" for line in map(find_foreign_line, *matrices) if line)


def find_foreign_line(original: torch.Tensor, copy: torch.Tensor) -> str | None:
    """A few rows or columns could hold all the error that a weight is allowed, and be huge neurons that cancel.

    Rounding at worst turns a line to zeros. Calibration may add to a small one.
    """
    original = original.float()
    errors = copy - original
    for dim, line in ((1, "row"), (0, "column")):
        norms = original.norm(dim=dim)
        allowed = norms + USUAL_LINES * norms.square().mean().sqrt() + NEGLIGIBLE
        if not (near := errors.norm(dim=dim) <= allowed).all():
            return f"{line} {int(near.int().argmin())}"
    return None


def find_far(original: torch.Tensor, copy: torch.Tensor) -> int | None:
    """The first row or expert that differs by more than rounding explains."""
    step = max(1, STRIP_VALUES // max(1, original[0].numel()))
    for start in range(0, len(original), step):
        before, after = (each[start : start + step].float().flatten(1) for each in (original, copy))
        near = (after - before).norm(dim=1) <= BEYOND_ROUNDING * before.norm(dim=1) + NEGLIGIBLE
        if not near.all():
            return start + int(near.int().argmin())
    return None


def find_idle_experts(copy: StreamedModel) -> dict[str, tuple[str, int]]:
    """The weights of experts that are modules, and were passed over for others. Each with its list and its number."""
    in_use = {found[1] for found in map(EXPERT.match, copy.ran) if found}
    idle = filter(None, map(EXPERT.match, copy.loaded - copy.ran))
    return {found.string: (found[1], int(found[2])) for found in idle if found[1] in in_use}


def count_unreached_experts(copy: StreamedModel) -> int:
    """Where the model picks experts one by one."""
    unreached = set(find_idle_experts(copy).values())
    for name, reached in copy.reached.items():
        every = range(copy.model.weights[name].shape[0] if reached else 0)
        unreached |= {(name.rpartition(".")[0], expert) for expert in every if expert not in reached}
    return len(unreached)
