"""How a copy stores its weights, from its config and its headers. Here a misfit is a finding, and not an error."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from clef_fp8.base.errors import ConversionError
from clef_fp8.base.log import some_of
from clef_fp8.checkpoint.source import Source
from clef_fp8.checkpoint.tensors import Tensor
from clef_fp8.formats.base import ROW, TENSOR, Declared, QuantizationArgs, StoredWeight
from clef_fp8.formats.compressed_tensors import COMPRESSED
from clef_fp8.formats.declared import MODELOPT, find_quantization, read_declared
from clef_fp8.formats.fp8 import FP8
from clef_fp8.formats.table import READERS
from clef_fp8.kernels.decoding import ScaledDecoder
from clef_fp8.make.decide.requantize import ACTIVATION_SCALE, FOREIGN, is_quantized_tensor, read_quantized

CALIBRATING_METHODS = ("gptq", "awq")
STACK = "is a stack of quantized experts, which cannot be checked here."
CHECKED = (
    "Symmetric FP8, INT8, packed INT4 or INT8, NVFP4, MXFP4 and MXFP8 can be, in the compressed-tensors, fp8 or "
    "ModelOpt format."
)


class QuantizedWeight(NamedTuple):
    """One quantized weight."""

    kind: str
    weight: Tensor  # its plain name and shape
    tensors: tuple[Tensor, ...]  # its codes, its scales, and any constants
    decoder: ScaledDecoder

    @property
    def args(self) -> QuantizationArgs:
        return QuantizationArgs("int" if "INT" in self.kind else "float", self.decoder.element.bits, self.decoder.block)

    @property
    def scheme(self) -> str:
        rows, columns = block = self.decoder.block
        unit = f"{columns} columns of a row" if rows == 1 else f"{rows}×{columns} block"
        kind = "MXFP8" if (self.kind, self.tensors[1].dtype) == ("FP8", "U8") else self.kind
        return f"{kind}, with a scale for each {({ROW: 'row', TENSOR: 'weight'}).get(block, unit)}"


@dataclass
class Layout:
    original: Source  # seen as plain
    decoded: Mapping[str, StoredWeight]  # its weights that are not stored so
    method: str | None = None
    quantized: dict[str, QuantizedWeight] = field(default_factory=dict)  # by the plain weight's name
    unread: dict[str, str] = field(default_factory=dict)  # the same, with why its tensors cannot be decoded
    plain: dict[str, Tensor] = field(default_factory=dict)  # all the rest
    calibration: str | None = None  # what in the config rules out a plain rounding


def describe(tensor: Tensor) -> str:
    return f"{tensor.dtype} {list(tensor.shape)}"


def name_method(quantization: Any) -> str:
    settings = quantization if isinstance(quantization, dict) else {}
    method = str(settings.get("quant_method"))
    return MODELOPT if method.startswith(MODELOPT) or (method == "None" and "quant_algo" in settings) else method


def signs_of_calibration(method: str, quantization: Any) -> Iterator[str]:
    if method in CALIBRATING_METHODS:
        yield f"its quant_method is {method}, which calibrates"
    if method != COMPRESSED:
        return
    if quantization.get("transform_config"):
        yield "its transform_config rotates the weights"
    groups = quantization.get("config_groups")
    for group in groups.values() if isinstance(groups, dict) else ():
        weights = group.get("weights") if isinstance(group, dict) else None
        if isinstance(weights, dict) and weights.get("actorder") in ("group", "dynamic", True):
            yield "its actorder says that calibration chose the groups"


def declare(copy: Source, method: str) -> Declared:
    unreadable = f"{copy.store} cannot be checked here:"
    if method not in (COMPRESSED, FP8, MODELOPT):
        raise ConversionError(f"{unreadable} its quant_method is {method:.50}. {CHECKED}")
    try:
        return read_declared(copy)
    except ConversionError as error:
        cause = str(error).partition(" Sources may be")[0].replace("The source's", "its")
        raise ConversionError(f"{unreadable} {cause} {CHECKED}") from None


def read_weight(declared: Declared, qvalues: Tensor) -> StoredWeight | None:
    try:
        return next(filter(None, (read(declared, qvalues) for read in READERS)), None)
    except ConversionError:
        return None


def group_by_module(tensors: Mapping[str, Tensor]) -> dict[str, list[Tensor]]:
    """A bias is never quantized, so it stands apart."""
    modules = defaultdict(list)
    for name, tensor in tensors.items():
        if not name.endswith(".bias"):
            modules[name.rpartition(".")[0]].append(tensor)
    return modules


def see_as_unquantized(original: Source) -> tuple[Source, dict[str, StoredWeight]]:
    """An original that was released quantized, with F32 weights in the place of its codes and scales."""
    if not find_quantization(original):
        return original, {}
    found = read_quantized(original)
    if stacks := [name for name, stored in found.items() if len(stored.weight.shape) != 2]:
        raise ConversionError(f"{stacks[0]} of {original.store} {STACK}")
    used = {*found, *(side.name for stored in found.values() for side in stored.side_inputs)}
    tensors = {
        name: each for name, each in original.tensors.items() if not (name in used or ACTIVATION_SCALE.search(name))
    }
    quantized = {stored.weight.name: stored for stored in found.values()}
    tensors |= {name: stored.weight._replace(dtype="F32") for name, stored in quantized.items()}
    return replace(original, tensors=tensors), quantized


def read_layout(copy: Source, released: Source) -> Layout:
    layout = read_beside(copy, *see_as_unquantized(released))
    if {each.kind for each in layout.decoded.values()} & {each.kind for each in layout.quantized.values()}:
        raise ConversionError(  # or any copy would be true to itself
            f"{released.store} is quantized itself, in the copy's own way. Give --src the model that it came from."
        )
    return layout


def read_layout_alone(copy: Source) -> Layout:
    return read_beside(copy, replace(copy, tensors={}), {})


def read_beside(copy: Source, original: Source, decoded: Mapping[str, StoredWeight]) -> Layout:
    layout, declared = Layout(original, decoded, plain=dict(copy.tensors)), None
    if not (quantization := find_quantization(copy)):
        return layout
    layout.method = name_method(quantization)
    layout.calibration = next(signs_of_calibration(layout.method, quantization), None)
    if not layout.calibration:
        declared = declare(copy, layout.method)

    for module, members in group_by_module(copy.tensors).items():
        # What the original has as well is kept, whatever its dtype. A scale may be FP8 too.
        new = [each for each in members if original.tensors.get(each.name, ())[:3] != each[:3]]
        qvalues = [each for each in new if is_quantized_tensor(each) and not re.search(r"scale\w*$", each.name)]
        foreign = any(FOREIGN.search(each.name) for each in new)
        if not (qvalues or foreign):
            continue
        stored = read_weight(declared, qvalues[0]) if declared and not foreign and 0 not in qvalues[0].shape else None
        if stored and (len(stored.weight.shape) != 2 or not isinstance(stored.decoder, ScaledDecoder)):
            raise ConversionError(f"{qvalues[0].name} of {copy.store} {STACK}")
        if stored and isinstance(stored.decoder, ScaledDecoder):
            members = [qvalues[0], *stored.side_inputs]
            layout.quantized[stored.weight.name] = QuantizedWeight(
                stored.kind, stored.weight, tuple(members), stored.decoder
            )
        else:
            held = some_of([f"{each.name.removeprefix(f'{module}.')} {describe(each)}" for each in members])
            cause = "calibrated, and not decoded" if layout.calibration else "not as the config describes it"
            layout.unread[f"{module}.weight"] = f"{cause}: {held}"
        for tensor in members:
            layout.plain.pop(tensor.name, None)
    return layout
