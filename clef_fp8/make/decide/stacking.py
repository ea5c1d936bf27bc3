"""Stacked experts. Engines read quantized experts one by one, and some unquantized ones only in stacks."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from functools import cache
from typing import NamedTuple

from clef_fp8.base.errors import DamagedError
from clef_fp8.checkpoint.tensors import Tensor
from clef_fp8.families.family import Stacks
from clef_fp8.kernels.jobs import Job
from clef_fp8.kernels.stacks import Stacker, Unstacker


@cache
def expert_pattern(layout: Stacks) -> re.Pattern[str]:
    return re.compile(rf"(?P<layer>.*)\.experts\.\d+\.({'|'.join(layout.members.split())})\.weight")


def list_members(layout: Stacks) -> dict[str, list[str]]:
    """For each stack, the matrices of an expert that it holds."""
    gate, up, down = layout.members.split()
    first = {layout.gate_up: [gate], layout.up: [up]} if layout.up else {layout.gate_up: [gate, up]}
    return first | {layout.down: [down]}


class Split(NamedTuple):
    """A stack, seen as its experts' matrices [out, in]. Where it is transposed, their offsets say nothing."""

    stack: Tensor
    matrices: Sequence[Tensor]
    transposed: bool

    def reading(self, jobs: Sequence[Job]) -> Iterator[Job]:
        """The jobs that read the stack, given one for each matrix."""
        if not self.transposed:
            yield from jobs
            return
        members = len(jobs) // self.stack.shape[0]
        for first in range(0, len(jobs), members):
            expert = jobs[first : first + members]
            name = expert[0].source.name.replace(".gate_proj.", ".gate_up_proj.")
            source = expert[0].source._replace(name=name, shape=self.stack.shape[1:])
            statistic = expert[0].statistic  # it spans the expert's members, which are all of `source`
            statistic = statistic._replace(tensors=(source,) if statistic.tensors else ())
            outputs = tuple(output for job in expert for output in job.outputs)
            yield Job(source, outputs, Unstacker(expert), statistic=statistic)


def split_stack(stack: Tensor, tensors: Mapping[str, Tensor], layout: Stacks) -> Split | None:
    """None if the layout is unknown. The stacks' shapes together tell whether they are transposed."""
    kind = next((name for name in list_members(layout) if stack.module.endswith(f".{name}")), None)
    layer, suffix = stack.module.removesuffix(f".{kind}"), stack.name.removeprefix(stack.module)
    *first, down = (tensors.get(f"{layer}.{name}{suffix}") for name in list_members(layout))
    if not (kind and down and len(down.shape) == 3 and 0 not in down.shape):
        return None
    count, rows, columns = down.shape
    shapes = {each and each.shape for each in first}
    transposed = layout.transposed and shapes == {(count, columns, 2 * rows)}
    if not transposed and shapes != {(count, 2 * columns // len(first), rows)}:
        return None
    hidden, inner = (columns, rows) if transposed else (rows, columns)
    members, shape = list_members(layout)[kind], (hidden, inner) if kind == layout.down else (inner, hidden)
    names = [f"{layer}.experts.{expert}.{member}.weight" for expert in range(count) for member in members]
    size = stack.size // len(names)
    matrices = [Tensor(name, stack.dtype, shape, stack.file, stack.offset + n * size) for n, name in enumerate(names)]
    return Split(stack, matrices, transposed)


def restack(jobs: Sequence[Job], layout: Stacks) -> Iterator[Job]:
    """The same jobs, but those that make a BF16 expert write it into a stack."""
    layers: dict[str, dict[str, Job]] = defaultdict(dict)
    for job in jobs:
        if match := expert_pattern(layout).fullmatch(job.source.name):
            layers[match["layer"]][job.source.name] = job
        else:
            yield job
    for layer, experts in layers.items():
        for name, members in list_members(layout).items():
            count = -(-len(experts) // 3)
            names = [f"{layer}.experts.{expert}.{member}.weight" for expert in range(count) for member in members]
            for each in names:
                if each not in experts or experts[each].source.shape != experts[names[0]].source.shape:
                    raise DamagedError(f"{each} is missing, or not of the others' shape, so they cannot be stacked.")
            suffix = "" if name.startswith("experts.") else ".weight"  # the first kind is no module of its own
            yield from fill_stack(f"{layer}.{name}{suffix}", [experts[each] for each in names], count, layout)


def fill_stack(name: str, jobs: Sequence[Job], count: int, layout: Stacks) -> Iterator[Job]:
    members, (rows, columns) = len(jobs) // count, jobs[0].source.shape
    shape = (count, columns, members * rows) if layout.transposed else (count, members * rows, columns)
    stack = Tensor(name, "BF16", shape)
    together = members if layout.transposed else 1  # there, each row holds a piece of gate and a piece of up
    for first in range(0, len(jobs), together):
        group = jobs[first : first + together]
        source, *sides = (tensor for job in group for tensor in (job.source, *job.side_inputs))
        yield Job(source, (stack,), Stacker(group, first * stack.size // len(jobs), layout.transposed), tuple(sides))
