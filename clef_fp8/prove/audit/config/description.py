"""Whether the quantization_config describes the copy's tensors, and asks for nothing more."""

import itertools
import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from clef_fp8.base.jsonfile import Json, list_sections
from clef_fp8.base.log import printable, some_of
from clef_fp8.checkpoint.quantization import (
    COMPRESSED,
    FP8,
    MODELOPT,
    MXFP8,
    NVFP4,
    TENSOR,
    QuantizationConfig,
    read_group,
    read_modelopt_scheme,
    with_defaults,
)
from clef_fp8.checkpoint.tensors import leaf
from clef_fp8.families.table import ORDINARY
from clef_fp8.formats.targeting import ANY_LINEAR
from clef_fp8.kernels.floats import FLOAT_DECODERS
from clef_fp8.prove.audit.config import settings as may_have
from clef_fp8.prove.audit.config.modules import Modules
from clef_fp8.prove.audit.config.settings import Allowed, check_weights, layout_of, list_activations, unexpected
from clef_fp8.prove.audit.config.targets import CLASS_NAME, Targeting
from clef_fp8.prove.audit.files.json_diff import ABSENT
from clef_fp8.prove.audit.layout import Layout, QuantizedWeight

UNQUANTIZED = "not quantized"  # of activations
CACHE_SCALE = re.compile(r"\.\w*att\w*(\.[kv]_proj)?\.[kv]_scale$")
# A layer that reads another's cache has only queries, and vLLM takes 1 for a scale that it lacks.
IN_ATTENTION = {"q_proj", "k_proj", "qkv_proj", "kv_a_proj_with_mqa", "query_key_value", "c_attn", "W_pack", "wk"}
IN_ATTENTION |= {"wkv", "wqkv", "Wqkv"}
MODELOPT_SCALE_DTYPES = {MXFP8: ["U8"], NVFP4: ["F8_E4M3"]}  # vLLM 0.22 casts any other by value
MODELOPT_CACHE = {"type": "float", "num_bits": 8, "dynamic": False}  # vLLM fills in no default
FP8_LISTS = "modules_to_not_convert", "ignored_layers"
MISDESCRIBED = "it does not describe the tensors of"
CACHE_IN_FP8, ATTENTION_IN_FP8 = "KV cache in 8-bit float", "attention declared in 8-bit float"


@dataclass
class Description:
    layout: Layout
    modules: Modules
    activation_scales: set[str] = field(default_factory=set)  # that the config calls for, and their zero points
    activations: set[str] = field(default_factory=set)  # what it says of them
    faults: dict[str, set[str]] = field(default_factory=dict)  # the modules that each concerns
    misleads_text_model: bool = False  # it holds only if the whole model is loaded
    has_actorder: bool = False  # for experts
    algorithms: dict[str, tuple[str, str]] = field(default_factory=dict)  # ModelOpt's: the config's, and each module's
    modelopt_configs: list[QuantizationConfig] = field(default_factory=list)  # vLLM may read any of them

    def check(self, quantization: Any) -> list[str]:
        """What is wrong with it."""
        if self.layout.calibration:
            return [self.layout.calibration]
        self.faults = {}
        for module in self.modules.never_decoded:
            self.add("engines decode only Linears, and would misread", module)
        for qweight in filter(self.is_misordered, self.layout.quantized.values()):
            self.add("vLLM reorders the rows, but not the blocks' scales or the zero points, of", qweight.weight.module)
        for module in (each.weight.module for each in filter(self.shifts_blocks, self.layout.quantized.values())):
            self.add("vLLM refuses or misplaces a fused layer's scales after a partial block, as in", module)
        checks = {COMPRESSED: self.check_compressed, FP8: self.check_fp8, MODELOPT: self.check_modelopt}
        try:
            general = list(checks[str(self.layout.method)](quantization))
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            general = [f"it is malformed ({type(error).__name__}: {error})"]
        return general + [f"{fault} {some_of(sorted(modules), 3)}" for fault, modules in self.faults.items()]

    def add(self, fault: str, module: str) -> None:
        self.faults.setdefault(fault, set()).add(module)

    def is_misordered(self, qweight: QuantizedWeight) -> bool:
        """Rows move within a head of the text model. Only a `weight_scale` for each row moves with them."""
        module, args, config = qweight.weight.module, qweight.args, self.layout.original.config
        if leaf(module) not in self.modules.family.reordered_rows or "vision" in module:
            return False
        head = config.get("text_config", config).get("head_dim")
        fits = head and args.block[0] % head == 0 if self.layout.method == FP8 else args.block[0] == 1
        return not (args.symmetric and (fits or args.block == TENSOR))

    def shifts_blocks(self, qweight: QuantizedWeight) -> bool:
        is_ragged = qweight.args.block != TENSOR and qweight.weight.shape[-2] % qweight.args.block[0]
        return bool(is_ragged) and not self.modules.family.may_end_in_partial_block(qweight.weight.module)

    def is_one_number(self, name: str) -> bool:
        tensor = self.layout.unquantized.get(name)
        return bool(tensor and tensor.dtype in FLOAT_DECODERS and tensor.shape in {(), (1,)})

    def take_activations(self, qweight: QuantizedWeight, scales: Sequence[str]) -> None:
        self.activations.add(f"{'static' if scales else 'dynamic'} {qweight.args.bits}-bit {qweight.args.type}")
        for scale in scales:
            if self.is_one_number(name := f"{qweight.weight.module}.{scale}"):
                self.activation_scales.add(name)
            else:
                self.add(f"its static activations need one {scale} in", qweight.weight.module)

    def may_reach_towers(self, attention_class: str) -> bool:
        """The text model's own class is named after its type."""
        model_type = list_sections(self.layout.original.config)[-1].get("model_type")
        own, named = (re.sub("_|text", "", name.lower()) for name in (f"{model_type}Attention", attention_class))
        return named != own

    def take_cache(self, scheme: Json | None, attention_class: str | None = None) -> Iterator[str]:
        """`scheme` is the kv_cache_scheme, or that of a group whose target is `attention_class`."""
        if scheme is None:
            return
        key, parts = ("attention", "qkv") if attention_class else ("kv_cache_scheme", "kv")
        yield from (f"in {key}, {each}" for each in unexpected(with_defaults(scheme), may_have.FP8_CACHE))
        self.activations.add(ATTENTION_IN_FP8 if attention_class else CACHE_IN_FP8)
        holders = {module[: end.start()] for module in self.modules.linears for end in re.finditer(r"\.|$", module)}
        named = (name for name in filter(CACHE_SCALE.search, self.layout.unquantized) if self.is_one_number(name))
        self.activation_scales.update(name for name in named if name.rpartition(".")[0] in holders)
        # Those of a tower or a draft layer need none, and some modules have keys but no KV cache.
        keys = (module for module in self.modules.linears if leaf(module) in IN_ATTENTION)
        if not (attention_class and self.may_reach_towers(attention_class)):
            keys = (module for module in keys if not ORDINARY.always_skipped.search(module))
        layers = {module.rpartition(".")[0] for module in keys}
        layers = {layer for layer in layers if leaf(layer) not in ("linear_attn", "indexer")}
        if not layers:
            yield "it quantizes the KV cache, and no attention layer is known here to hold its scales"
        for layer, part in itertools.product(layers, parts):
            places = [layer, f"{layer}.{part}_proj"] if self.layout.method == MODELOPT else [layer]
            scales = set(filter(self.is_one_number, (f"{place}.{part}_scale" for place in places)))
            self.activation_scales |= scales
            zero_point = self.layout.unquantized.get(f"{layer}.{part}_zero_point")  # oneshot saves one for a group
            if attention_class and zero_point and (zero_point.dtype, zero_point.shape) == ("F8_E4M3", (1,)):
                self.activation_scales.add(zero_point.name)
            if not scales:
                self.add(f"its {key} needs one {' and one '.join(f'{each}_scale' for each in parts)} in", layer)

    def check_fp8(self, quantization: Json) -> Iterator[str]:
        block: Any = tuple(quantization.get("weight_block_size") or TENSOR)
        allowed: Allowed = {
            **may_have.UNUSED,
            **dict.fromkeys((*FP8_LISTS, "weight_block_size"), (None, list)),
            "quant_method": [FP8],
            "fmt": [None, "e4m3", "float8_e4m3fn"],
            "activation_scheme": ["dynamic", "static"] if block == TENSOR else ["dynamic"],
            "scale_fmt": [ABSENT, "float"] if block == TENSOR else [ABSENT, "float", "ue8m0"],
            "dequantize": [None, False],
        }
        yield from unexpected(quantization, allowed)
        lists = {tuple(quantization[key]) for key in FP8_LISTS if quantization.get(key) is not None}
        for listed in sorted(lists) or [("lm_head",)]:
            targeting = Targeting(self.modules, FP8, [ANY_LINEAR], listed)
            yield from targeting.list_faults()
        # In this format vLLM dequantizes an indexer's keys, which it fuses with an unquantized Linear.
        kept = (name for name in self.modules.quantized if not name.endswith(".indexer.wk"))
        yield from targeting.find_fused_unlike(dict.fromkeys(kept, FP8))

        for name, qweight in self.layout.quantized.items():
            module, args, scale = qweight.weight.module, qweight.args, qweight.tensors[1]
            is_named = scale.name == name + ("_scale" if block == TENSOR else "_scale_inv")
            is_grid = scale.dtype in FLOAT_DECODERS and (
                block == TENSOR or len(scale.shape) == len(qweight.weight.shape)
            )
            is_fp8 = (args.type, args.bits, args.block) == ("float", 8, block)
            if not (is_fp8 and is_named and is_grid) or "lm_head" in name:
                self.add(MISDESCRIBED, module)
            self.take_activations(qweight, ["input_scale"] if quantization["activation_scheme"] == "static" else [])

    def check_modelopt(self, quantization: Json) -> Iterator[str]:
        config, modules = QuantizationConfig(quantization | {"quant_method": MODELOPT}), self.modules
        settings, layers = config.settings, config.layers
        self.modelopt_configs.append(config)
        heading = may_have.modelopt_heading(settings.get("quant_algo"))
        yield from unexpected(quantization.get("quantization", quantization), {**heading, **may_have.MODELOPT_SETTINGS})
        names_producer = "quantization" in quantization and QuantizationConfig(quantization).method == MODELOPT
        if not (quantization.get("quant_method") or names_producer):
            yield "it has no quant_method, so vLLM would take the model for unquantized"
        if "quantization" in quantization:  # vLLM reads beside it too
            yield from unexpected(quantization, {**heading, "quantization": [dict]})
        if layers is not None and settings.get("group_size") not in (None, NVFP4.block[1]):
            yield f"group_size is {settings['group_size']}"
        cache = settings.get("kv_cache_scheme") or (MODELOPT_CACHE if settings.get("kv_cache_quant_algo") else None)
        yield from self.take_cache(cache)
        if cache and not cache.items() >= MODELOPT_CACHE.items():
            yield f"its kv_cache_scheme does not state {json.dumps(MODELOPT_CACHE)}, so vLLM quantizes no cache"
        is_new_style = "ignore" in quantization and "quantization" not in quantization
        listed = settings.get("ignore" if is_new_style else "exclude_modules") or []
        # vLLM gives a layer's experts the algorithm of any module under their parent.
        experts = [f"{key[: dot.start()]}.experts" for key in layers or () for dot in re.finditer(r"\.", key)]
        targets = [ANY_LINEAR] if layers is None else [*layers, *experts]
        targeting = Targeting(modules, MODELOPT, targets, listed)
        yield from targeting.list_faults()

        chosen, unused = {}, set(layers or ())
        for name, qweight in self.layout.quantized.items():
            module, scale = qweight.weight.module, qweight.tensors[1]
            keys = [modules.family.fused_group(module), module] if ".experts." in module else [module]
            unused -= set(keys)
            entries = [settings] if layers is None else [layers[key] for key in keys if key in layers]
            if any(entry != entries[0] for entry in entries):  # vLLM takes some settings from each
                self.add("its quantized_layers has entries that disagree on", module)
            layer = entries[0] if entries else None
            scheme = chosen[module] = read_modelopt_scheme(layer) if layer else None
            if layer:
                self.algorithms[module] = settings["quant_algo"].upper(), layer["quant_algo"].upper()
            wanted = [name, f"{name}_scale", f"{name}_scale_2"][: 3 if qweight.args == NVFP4 else 2]
            is_named = [tensor.name for tensor in qweight.tensors] == wanted and len(qweight.weight.shape) == 2
            is_sized = (layer or {}).get("group_size") in (None, NVFP4.block[1], qweight.args.block[1])
            is_typed = scale.dtype in MODELOPT_SCALE_DTYPES.get(qweight.args, FLOAT_DECODERS)
            if not (scheme and scheme.weights == qweight.args and is_named and is_sized and is_typed):
                self.add(MISDESCRIBED, module)
            elif layers and (odd := unexpected(layer or {}, may_have.MODELOPT_LAYER)):
                self.add(f"{odd[0]} for", module)
            elif (scheme.strategy == "block") != (len(scale.shape) == 4):
                self.add("vLLM expects scales of another shape in", module)
            elif scheme.activations:
                is_static = scheme.activations.scaling in ("static", "nvfp4")
                self.take_activations(qweight, ["input_scale"] if is_static else [])
            else:
                self.activations.add(UNQUANTIZED)
        yield from targeting.find_fused_unlike(chosen)
        if unused:  # vLLM also reads a fused layer's name, and any that begins with a module's
            yield printable(f"its quantized_layers has {min(unused):.80}, which is no quantized module of the copy")

    def check_compressed(self, quantization: Json) -> Iterator[str]:
        yield from unexpected(quantization, may_have.COMPRESSED_CONFIG)
        yield from self.take_cache(quantization.get("kv_cache_scheme"))
        groups = dict[str, Json]()
        for name, group in quantization["config_groups"].items():
            yield from unexpected(group, may_have.GROUP if group.get("weights") else may_have.GROUP_WITHOUT_WEIGHTS)
            is_of_attention = len(group["targets"]) == 1 and group["targets"][0].endswith("Attention")
            if is_of_attention == (group.get("weights") is not None):
                how = "drops" if is_of_attention else "refuses"
                yield printable(f"vLLM {how} its group {name}, which has {'' if is_of_attention else 'no '}weights")
            elif is_of_attention and not CLASS_NAME.fullmatch(group["targets"][0]):
                yield printable(f"its group {name} has no weights, and its target may match more than attention")
            elif is_of_attention:
                yield from self.take_cache(group.get("input_activations") or {}, group["targets"][0])
            else:
                groups |= dict.fromkeys(group["targets"], group)  # of two with the same target, the later counts
        targeting = Targeting(self.modules, COMPRESSED, list(groups), quantization.get("ignore") or [])
        yield from targeting.list_faults()

        chosen = {}
        for qweight in self.layout.quantized.values():
            module = qweight.weight.module
            found: list[Json] = [groups[target] | {"targets": None} for target in targeting.chosen[module]]
            if any(group != found[0] for group in found):
                self.add("transformers and vLLM choose different groups for", module)
            elif found:
                chosen[module] = read_group("", found[0])
                self.has_actorder |= ".experts" in module and bool(found[0]["weights"].get("actorder"))
                for fault in self.check_group(quantization.get("format"), found[0], qweight):
                    self.add(fault, module)
        if len(chosen) == len(self.layout.quantized):
            yield from targeting.find_fused_unlike(chosen)
            used = {id(groups[target]) for targets in targeting.chosen.values() for target in targets}
            for name, group in quantization["config_groups"].items():
                if group.get("weights") is not None and id(group) not in used:  # an engine could yet find it a module
                    yield printable(f"no module gets its group {name}")

    def check_group(self, common_layout: object, group: Json, qweight: QuantizedWeight) -> Iterator[str]:
        yield from check_weights(common_layout, group, qweight)
        activations = group.get("input_activations")
        if activations is None and layout_of(qweight) != "int-quantized":
            self.activations.add(UNQUANTIZED)
            return
        for allowed, scales in list_activations(qweight):
            if activations and not unexpected(with_defaults(activations), allowed):
                self.take_activations(qweight, scales)
                return
        yield "its input_activations are none that go with the weights of"
