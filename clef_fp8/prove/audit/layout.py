"""How a copy stores its weights, from its config and its headers. A shape mismatch is a finding, not an error."""

import contextlib
import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from clef_fp8.base.errors import ConversionError
from clef_fp8.base.log import some_of
from clef_fp8.checkpoint.quantization import COMPRESSED, FP8, MODELOPT, READABLE, QuantizationArgs, QuantizationConfig
from clef_fp8.checkpoint.source import Source, find_quantization
from clef_fp8.checkpoint.tensors import Tensor
from clef_fp8.families.table import ORDINARY
from clef_fp8.formats.reading import FOREIGN, is_quantized_tensor, read_declared, read_quantized, read_weight
from clef_fp8.formats.stored import Declared, StoredWeight
from clef_fp8.kernels.decoding import ScaledDecoder

STACK = "is a stack of quantized experts, which cannot be checked here."
CHECKED = (
    "Symmetric FP8, INT8, packed INT4 or INT8, NVFP4, MXFP4 and MXFP8 can be, in the compressed-tensors, fp8 or "
    "ModelOpt format."
)


class QuantizedWeight(NamedTuple):
    kind: str
    weight: Tensor  # its unquantized name and shape
    tensors: tuple[Tensor, ...]  # its quantized values, its scales, and any constants
    decoder: ScaledDecoder

    @property
    def args(self) -> QuantizationArgs:
        return QuantizationArgs("int" if "INT" in self.kind else "float", self.decoder.element.bits, self.decoder.block)

    @property
    def scheme(self) -> str:
        kind = "MXFP8" if (self.kind, self.tensors[1].dtype) == ("FP8", "U8") else self.kind
        return f"{kind}, with a scale for each {self.args.unit}"


@dataclass
class Layout:
    original: Source  # seen as unquantized
    decoded: Mapping[str, StoredWeight]  # its weights that are not stored so
    method: str | None = None
    quantized: dict[str, QuantizedWeight] = field(default_factory=dict)  # by the unquantized weight's name
    unread: dict[str, str] = field(default_factory=dict)  # the same, with why its tensors cannot be decoded
    unquantized: dict[str, Tensor] = field(default_factory=dict)  # all the rest
    calibration: str | None = None  # what in the config rules out round-to-nearest


def describe(tensor: Tensor) -> str:
    return f"{tensor.dtype} {list(tensor.shape)}"


def declare(copy: Source, quantization: QuantizationConfig) -> Declared:
    unreadable = f"{copy.store} cannot be checked here:"
    if quantization.method not in (COMPRESSED, FP8, MODELOPT):
        raise ConversionError(f"{unreadable} its quant_method is {quantization.method:.50}. {CHECKED}")
    try:
        return read_declared(copy, quantization)
    except ConversionError as error:
        cause = str(error).removesuffix(f" {READABLE}").replace("The source's", "its")
        raise ConversionError(f"{unreadable} {cause} {CHECKED}") from None


def group_by_module(tensors: Mapping[str, Tensor]) -> dict[str, list[Tensor]]:
    """A bias is never quantized, so it stands apart."""
    modules = defaultdict(list)
    for name, tensor in tensors.items():
        if not name.endswith(".bias"):
            modules[name.rpartition(".")[0]].append(tensor)
    return modules


def see_as_unquantized(original: Source) -> tuple[Source, dict[str, StoredWeight]]:
    """An original that was released quantized, with F32 weights in the place of its quantized values and scales."""
    if not (quantization := find_quantization(original)):
        return original, {}
    found = read_quantized(original, quantization)
    if stacks := [name for name, stored in found.items() if len(stored.weight.shape) != 2]:
        raise ConversionError(f"{stacks[0]} of {original.store} {STACK}")
    used = {*found, *(side.name for stored in found.values() for side in stored.side_inputs)}
    used.update(filter(ORDINARY.calibrated_scales.search, original.tensors))
    tensors = {name: each for name, each in original.tensors.items() if name not in used}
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
    layout = Layout(original, decoded, unquantized=dict(copy.tensors))
    if not (quantization := find_quantization(copy)):
        return layout
    layout.method, layout.calibration = quantization.method, quantization.find_calibration()
    declared = None if layout.calibration else declare(copy, quantization)

    for module, members in group_by_module(copy.tensors).items():
        # What the original has as well is unquantized, whatever its dtype. A scale may be FP8 too.
        new = [each for each in members if original.tensors.get(each.name, ())[:3] != each[:3]]
        qvalues = [each for each in new if is_quantized_tensor(each) and not re.search(r"scale\w*$", each.name)]
        foreign = any(FOREIGN.search(each.name) for each in new)
        if not (qvalues or foreign):
            continue
        stored = None
        with contextlib.suppress(ConversionError):
            if declared and not foreign and 0 not in qvalues[0].shape:
                stored = read_weight(declared, qvalues[0])
        if stored:
            if len(stored.weight.shape) != 2 or not isinstance(stored.decoder, ScaledDecoder):
                raise ConversionError(f"{qvalues[0].name} of {copy.store} {STACK}")
            members, weight = [qvalues[0], *stored.side_inputs], stored.weight
            layout.quantized[weight.name] = QuantizedWeight(stored.kind, weight, tuple(members), stored.decoder)
        else:
            held = some_of([f"{each.name.removeprefix(f'{module}.')} {describe(each)}" for each in members])
            cause = "calibrated, and not decoded" if layout.calibration else "not as the config describes it"
            layout.unread[f"{module}.weight"] = f"{cause}: {held}"
        for tensor in members:
            layout.unquantized.pop(tensor.name, None)
    return layout
