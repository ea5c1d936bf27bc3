"""How a copy stores its weights, from its config and its headers. A shape mismatch is a finding, not an error."""

import contextlib
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from clef_fp8.base.errors import ConversionError
from clef_fp8.base.log import some_of
from clef_fp8.checkpoint.quantization import COMPRESSED, FP8, MODELOPT, READABLE, QuantizationArgs, QuantizationConfig
from clef_fp8.checkpoint.source import Source, find_quantization
from clef_fp8.checkpoint.tensors import Tensor
from clef_fp8.families.family import rename_prefix
from clef_fp8.families.table import ORDINARY, family_of
from clef_fp8.formats.reading import (
    BIASES,
    FOREIGN,
    SCALE,
    is_quantized_tensor,
    list_others,
    module_of,
    read_declared,
    read_quantized,
    read_weight,
    refuse_pruned,
    refuse_unaccounted,
)
from clef_fp8.formats.stored import Declared, StoredWeight
from clef_fp8.kernels.decoding import ScaledDecoder

CHECKED = (
    "FP8, INT8, packed INT4 or INT8, NVFP4, MXFP4 and MXFP8 can be, in the compressed-tensors, fp8 or ModelOpt format."
)


class QuantizedWeight(NamedTuple):
    kind: str
    weight: Tensor  # its unquantized name and shape
    tensors: tuple[Tensor, ...]  # its quantized values, its scales, and any constants
    decoder: ScaledDecoder

    @property
    def args(self) -> QuantizationArgs:
        kind, decoder = "int" if "INT" in self.kind else "float", self.decoder
        return QuantizationArgs(kind, decoder.element.bits, decoder.block, symmetric=decoder.symmetric)

    @property
    def scheme(self) -> str:
        kind = "MXFP8" if (self.kind, self.tensors[1].dtype) == ("FP8", "U8") else self.kind
        return f"{kind}, with a scale {'' if self.args.symmetric else 'and a zero point '}for each {self.args.unit}"


@dataclass
class Layout:
    original: Source  # seen as unquantized
    decoded: Mapping[str, StoredWeight]  # its weights that are not stored so
    method: str | None = None
    quantized: dict[str, QuantizedWeight] = field(default_factory=dict)  # by the unquantized weight's name
    unread: dict[str, str] = field(default_factory=dict)  # the same, with why its tensors cannot be decoded
    unquantized: dict[str, Tensor] = field(default_factory=dict)  # all the rest
    scale_fmt: str | None = None  # of the fp8 format
    calibration: str | None = None  # what in the config rules out round-to-nearest


def describe(tensor: Tensor) -> str:
    return f"{tensor.dtype} {list(tensor.shape)}"


def declare(copy: Source, quantization: QuantizationConfig, modules: Iterable[str]) -> dict[str, list[Declared]]:
    unreadable = f"{copy.store} cannot be checked here:"
    if quantization.method not in (COMPRESSED, FP8, MODELOPT):
        raise ConversionError(f"{unreadable} its quant_method is {quantization.method:.50}. {CHECKED}")
    try:
        return read_declared(copy, quantization, modules)
    except ConversionError as error:
        cause = str(error).removesuffix(f" {READABLE}").replace("The source's", "its")
        raise ConversionError(f"{unreadable} {cause} {CHECKED}") from None


def group_by_module(tensors: Mapping[str, Tensor]) -> dict[str, list[Tensor]]:
    """A bias is never quantized, so it stands apart."""
    modules = defaultdict(list)
    for name, tensor in tensors.items():
        if not name.endswith(BIASES):
            modules[module_of(tensor)].append(tensor)
    return modules


def see_as_unquantized(original: Source) -> tuple[Source, dict[str, StoredWeight]]:
    """An original that was released quantized, with F32 weights in the place of its quantized values and scales."""
    if not (quantization := find_quantization(original)):
        return original, {}
    found = read_quantized(original, quantization)
    if stacks := [name for name, stored in found.items() if stored.transposes]:
        raise ConversionError(f"{stacks[0]} of {original.store} is in gpt-oss's MXFP4, which cannot be checked here.")
    others = (each for each in list_others(original, found) if not ORDINARY.calibrated_scales.search(each.name))
    tensors = {each.name: each for each in others}
    refuse_pruned(quantization)
    refuse_unaccounted(tensors.values(), found.values())
    quantized = {stored.weight.name: stored for stored in found.values()}
    tensors |= {name: stored.weight._replace(dtype="F32") for name, stored in quantized.items()}
    return replace(original, tensors=tensors), quantized


def see_as_saved(original: Source, copy: Source) -> Source:
    """Under the names that transformers saves, such as transformer.h.0 for BLOOM's h.0, if the copy has only those."""
    table = family_of(original.config).saved_as
    renamed = (each._replace(name=rename_prefix(each.name, table)) for each in original.tensors.values() if table)
    tensors = {each.name: each for each in renamed}
    if len(tensors) != len(original.tensors) or any(rename_prefix(name, table) != name for name in copy.tensors):
        return original
    return replace(original, tensors=tensors)


def read_layout(copy: Source, released: Source) -> Layout:
    layout = read_beside(copy, *see_as_unquantized(released))
    if {each.kind for each in layout.decoded.values()} & {each.kind for each in layout.quantized.values()}:
        raise ConversionError(  # or any copy would be true to itself
            f"{released.store} is quantized itself, in the copy's own way. Give --src the model that it came from."
        )
    return layout


def read_beside(copy: Source, original: Source, decoded: Mapping[str, StoredWeight]) -> Layout:
    original = original if decoded else see_as_saved(original, copy)
    layout = Layout(original, decoded, unquantized=dict(copy.tensors))
    if not (quantization := find_quantization(copy)):
        return layout
    layout.method, layout.calibration = quantization.method, quantization.find_calibration()
    if layout.method == FP8 and quantization.settings.get("scale_fmt") == "ue8m0":
        layout.scale_fmt = "ue8m0"
    modules, qvalues = group_by_module(copy.tensors), dict[str, Tensor | None]()
    for module, members in modules.items():
        # What the original has as well is unquantized, whatever its dtype.
        new = [each for each in members if original.tensors.get(each.name, ())[:3] != each[:3]]
        if any(FOREIGN.search(each.name) for each in new):
            qvalues[module] = None
        elif found := [each for each in new if is_quantized_tensor(each) and not SCALE.search(each.name)]:
            qvalues[module] = found[0]
    declared = {} if layout.calibration else declare(copy, quantization, qvalues)

    for module, values in qvalues.items():
        stored, members = None, modules[module]
        with contextlib.suppress(ConversionError):
            stored = values and read_weight(declared.get(module, ()), values)
        if values and stored and (stored.kind, values.dtype) == ("INT4", "I8"):  # nothing here bounds them to 4 bits
            raise ConversionError(f"{copy.store} cannot be checked here: its INT4 is not packed, as in W4A8. {CHECKED}")
        if values and stored:
            assert isinstance(stored.decoder, ScaledDecoder)
            members, weight = [values, *stored.side_inputs], stored.weight
            layout.quantized[weight.name] = QuantizedWeight(stored.kind, weight, tuple(members), stored.decoder)
        else:
            held = some_of([f"{each.name.removeprefix(f'{module}.')} {describe(each)}" for each in members])
            cause = "calibrated, and not decoded" if layout.calibration else "not as the config describes it"
            layout.unread[module if module in original.tensors else f"{module}.weight"] = f"{cause}: {held}"
        for tensor in members:
            layout.unquantized.pop(tensor.name, None)
    return layout
