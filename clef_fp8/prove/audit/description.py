"""Whether the quantization_config describes the copy's tensors, and asks for nothing more."""

import itertools
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from clef_fp8.base.jsonfile import Json
from clef_fp8.base.log import printable, some_of
from clef_fp8.base.warnings import TRANSFORMERS, VLLM
from clef_fp8.checkpoint.quantization import (
    COMPRESSED,
    FP8,
    MODELOPT,
    NVFP4,
    ROW,
    TENSOR,
    QuantizationConfig,
    read_args,
    read_group,
    read_modelopt_scheme,
    with_defaults,
)
from clef_fp8.checkpoint.tensors import Tensor, leaf
from clef_fp8.families.table import ORDINARY
from clef_fp8.formats.nvfp4 import Nvfp4
from clef_fp8.formats.packed_int import PackedInt
from clef_fp8.formats.table import SCHEMES
from clef_fp8.formats.targeting import ANY_LINEAR
from clef_fp8.kernels.floats import FLOAT_DECODERS
from clef_fp8.prove.audit.files.json_diff import ABSENT
from clef_fp8.prove.audit.layout import Layout, QuantizedWeight
from clef_fp8.prove.audit.targets import (
    CLASS_NAME,
    Modules,
    match_globs,
    match_in_vllm,
    match_loosely,
    match_names,
)
from clef_fp8.prove.audit.validation import list_refusals

UNREAD_ARGS = ("observer", "observer_kwargs", "zp_dtype")  # when a symmetric layer runs
SCALE_DTYPES: dict[str, list[Any]] = {"U8": ["torch.uint8"], "F8_E4M3": [None, "torch.float8_e4m3fn"]}
FP8_CACHE: dict[str, list[Any]] = {
    "type": ["float"], "num_bits": [8], "dynamic": [False], "symmetric": [True], "strategy": ["tensor"]
}  # fmt: skip
CACHE_SCALE = re.compile(r"\.\w*att\w*(\.[kv]_proj)?\.[kv]_scale$")
VLLM_CLASSES = {f"{kind}ParallelLinear" for kind in ("Row", "Column", "MergedColumn", "QKV")} | {"ReplicatedLinear"}
VLLM_CLASSES |= {"VocabParallelEmbedding", "ParallelLMHead", "FusedMoE", "RoutedExperts", "Attention"}
KEY_PROJECTIONS = {"k_proj", "qkv_proj", "kv_a_proj_with_mqa", "query_key_value", "c_attn", "W_pack", "wk", "wkv"}
KEY_PROJECTIONS |= {"wqkv", "Wqkv"}
# Any other key that we do not know may mean something even when it is empty.
MAY_BE_EMPTY = {"sparsity_config", "transform_config", "modules_to_convert", "group_size", "block_structure"}
MAY_BE_EMPTY |= {"actorder", "scale_dtype"}
# In a lookaround or a class of characters, a word that vLLM renames can change what else the expression matches.
CHANGED_BY_RENAMING = re.compile(r"\(\?<?[=!]|\[[^\]]*(\.|\w{5})|\[\^?\]|\\\]")
MISDESCRIBED = "it does not describe the tensors of"


def identify(qvalues: Tensor, scale: Tensor) -> tuple[str, ...]:
    return leaf(qvalues.name), qvalues.dtype, "float" if scale.dtype in FLOAT_DECODERS else scale.dtype


SAMPLE = Tensor("a.weight", "BF16", (128, 128))
LAYOUTS = {identify(*each.outputs(SAMPLE)[:2]): each.layout for each in SCHEMES.values() if each.method == COMPRESSED}


def layout_of(qweight: QuantizedWeight) -> str | None:
    """The `format` under which compressed-tensors looks for tensors of these names and dtypes."""
    qvalues, scale = qweight.tensors[:2]
    if scale.name != f"{qweight.weight.name}_scale" or len(scale.shape) != (1 if qweight.args.block == TENSOR else 2):
        return None
    return LAYOUTS.get(identify(qvalues, scale))


def unexpected(settings: Json, allowed: Mapping[str, Sequence[Any]], *free: str) -> list[str]:
    """The settings that have none of their allowed values. None stands for an absent one too."""

    def is_allowed(key: str) -> bool:
        values = allowed.get(key, [None, {}, []] if key in MAY_BE_EMPTY else [])
        return settings[key] in values if key in settings else None in values or ABSENT in values

    keys = sorted((settings.keys() | allowed.keys()).difference(free))
    return [f"{key} is {json.dumps(settings.get(key)):.80}" for key in keys if not is_allowed(key)]


def activation_options(block: tuple[int, int], layout: str) -> Iterator[tuple[str, Any, int | None, str | None]]:
    """The strategy, `dynamic` and group size that go with such weights, and the calibrated tensor that they need."""
    if layout == Nvfp4.layout:
        yield "tensor_group", "local", NVFP4.block[1], "input_global_scale"
    elif block in (ROW, TENSOR) and layout != PackedInt.layout:
        yield "token", True, None, None
        yield "tensor", False, None, "input_scale"
    elif layout != PackedInt.layout:
        yield "group", True, block[1], None


@dataclass
class Description:
    layout: Layout
    modules: Modules
    any_activations: bool = False  # may go with the weights, and not only those of a known scheme
    activation_scales: set[str] = field(default_factory=set)  # the tensors that the config calls for
    activations: set[str] = field(default_factory=set)  # what it says of them
    faults: dict[str, set[str]] = field(default_factory=dict)  # the modules that each concerns
    misleads_text_model: bool = False  # it holds only if the whole model is loaded

    def check(self, quantization: Any) -> list[str]:
        """What is wrong with it."""
        if self.layout.calibration:
            return [self.layout.calibration]
        self.faults = {}
        for module in self.modules.never_decoded:
            self.add("engines decode only Linears, and would misread", module)
        for qweight in filter(self.is_misordered, self.layout.quantized.values()):
            self.add("vLLM reorders the rows, but not the blocks' scales or the zero points, of", qweight.weight.module)
        checks = {COMPRESSED: self.check_compressed, FP8: self.check_fp8, MODELOPT: self.check_modelopt}
        try:
            general = list(checks[str(self.layout.method)](quantization))
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            general = [f"it is malformed ({type(error).__name__}: {error})"]
        return general + [f"{fault} {some_of(sorted(modules), 3)}" for fault, modules in self.faults.items()]

    def add(self, fault: str, module: str) -> None:
        self.faults.setdefault(fault, set()).add(module)

    def is_misordered(self, qweight: QuantizedWeight) -> bool:
        """Rows move within a head of the text model. In the fp8 format the scales stay, which suits whole heads."""
        module, args, config = qweight.weight.module, qweight.args, self.layout.original.config
        if leaf(module) not in self.modules.family.reordered_rows or "vision" in module:
            return False
        head = config.get("text_config", config).get("head_dim")
        has_whole_heads = self.layout.method == FP8 and head and args.block[0] % head == 0
        return not (args.symmetric and (args.block[0] == 1 or args.block == TENSOR or has_whole_heads))

    def is_one_number(self, name: str) -> bool:
        tensor = self.layout.unquantized.get(name)
        return bool(tensor and tensor.dtype in FLOAT_DECODERS and tensor.shape in {(), (1,)})

    def take_activations(self, qweight: QuantizedWeight, scale: str | None) -> None:
        self.activations.add(f"{'static' if scale else 'dynamic'} {qweight.args.bits}-bit {qweight.args.type}")
        if scale and self.is_one_number(name := f"{qweight.weight.module}.{scale}"):
            self.activation_scales.add(name)
        elif scale:
            self.add(f"its static activations need one {scale} in", qweight.weight.module)

    def take_cache(self, scheme: Json | None, key: str = "kv_cache_scheme", parts: str = "kv") -> Iterator[str]:
        if scheme is None:
            return
        yield from (f"in {key}, {each}" for each in unexpected(with_defaults(scheme), FP8_CACHE, *UNREAD_ARGS))
        self.activations.add("KV cache in 8-bit float")
        self.activation_scales.update(filter(self.is_one_number, filter(CACHE_SCALE.search, self.layout.unquantized)))
        # Those of a tower or a draft layer need none.
        keys = (module for module in self.modules.all if leaf(module) in KEY_PROJECTIONS)
        layers = {module.rpartition(".")[0] for module in keys if not ORDINARY.always_skipped.search(module)}
        if not layers:
            yield "it quantizes the KV cache, and no attention layer is known here to hold its scales"
        for layer, part in itertools.product(layers, parts):
            holders = [layer, f"{layer}.{part}_proj"] if self.layout.method == MODELOPT else [layer]
            scales = set(filter(self.is_one_number, (f"{holder}.{part}_scale" for holder in holders)))
            self.activation_scales |= scales
            if not scales:
                self.add(f"its {key} needs one {' and one '.join(f'{each}_scale' for each in parts)} in", layer)

    def check_fp8(self, quantization: Json) -> Iterator[str]:
        block: Any = tuple(quantization.get("weight_block_size") or TENSOR)
        allowed: dict[str, list[Any]] = {
            "quant_method": [FP8],
            "fmt": [None, "e4m3", "float8_e4m3fn"],
            "activation_scheme": ["dynamic", "static"] if block == TENSOR else ["dynamic"],
            "scale_fmt": [ABSENT] if block == TENSOR else [ABSENT, "ue8m0"],
        }
        keys = "modules_to_not_convert", "ignored_layers"
        yield from unexpected(quantization, allowed, "weight_block_size", *keys)
        modules = self.modules
        for listed in [quantization[key] for key in keys if quantization.get(key) is not None] or [["lm_head"]]:
            loosely, whole = modules.find(listed, match_loosely), modules.find(listed, match_in_vllm)
            yield from modules.wrongly_ignored(listed, modules.find_in_fp8(listed))
            for entry in modules.find_unknown(listed):
                yield printable(f"its ignore list has {entry:.80}, which may match otherwise once it is renamed")
            yield from modules.wrongly_targeted(TRANSFORMERS, modules.all, loosely.by_engine[TRANSFORMERS])
            yield from modules.wrongly_targeted(VLLM, modules.all, whole.by_engine[VLLM] | modules.unquantized_heads)
        yield from modules.fused_unlike(dict.fromkeys(modules.quantized, FP8))

        for name, qweight in self.layout.quantized.items():
            args, scale = qweight.args, qweight.tensors[1]
            is_named = scale.name == name + ("_scale" if block == TENSOR else "_scale_inv")
            is_grid = scale.dtype in FLOAT_DECODERS and (
                block == TENSOR or len(scale.shape) == len(qweight.weight.shape)
            )
            is_fp8 = (args.type, args.bits, args.block) == ("float", 8, block)
            if not (is_fp8 and is_named and is_grid) or "lm_head" in name:
                self.add(MISDESCRIBED, qweight.weight.module)
            self.take_activations(qweight, "input_scale" if quantization["activation_scheme"] == "static" else None)

    def check_modelopt(self, quantization: Json) -> Iterator[str]:
        config, modules = QuantizationConfig(quantization | {"quant_method": MODELOPT}), self.modules
        settings, layers = config.settings, config.layers
        allowed: dict[str, list[Any]] = {"kv_cache_quant_algo": [None, "FP8"]}
        allowed["group_size"] = [settings.get("group_size")] if layers is None else [None, NVFP4.block[1]]
        free = "quant_algo", "quantized_layers", "quant_method", "producer", "config_groups", "kv_cache_scheme"
        yield from unexpected(settings, allowed, *free, "exclude_modules", "ignore")
        if "quantization" in quantization:  # vLLM reads beside it too
            yield from unexpected(quantization, {}, "quantization", "quant_method", "producer")
        cache = {"type": "float", "num_bits": 8, "dynamic": False} if settings.get("kv_cache_quant_algo") else None
        yield from self.take_cache(settings.get("kv_cache_scheme") or cache)
        is_new_style = "ignore" in quantization and "quantization" not in quantization
        listed = settings.get("ignore" if is_new_style else "exclude_modules") or []
        ignored = modules.find(listed, match_globs)
        targeted = modules.all if layers is None else modules.find_in_modelopt(layers)
        yield from modules.wrongly_ignored(listed, ignored)
        # transformers does not read this format.
        yield from modules.wrongly_targeted(VLLM, targeted, ignored.by_engine[VLLM])

        chosen, unused = {}, set(layers or ())
        for name, qweight in self.layout.quantized.items():
            module, scale = qweight.weight.module, qweight.tensors[1]
            keys = [modules.family.fused_group(module), module] if ".experts." in module else [module]
            unused -= set(keys)
            layer = settings if layers is None else next(filter(None, map(layers.get, keys)), None)
            scheme = chosen[module] = read_modelopt_scheme(layer) if layer else None
            wanted = [name, f"{name}_scale", f"{name}_scale_2"][: 3 if qweight.args == NVFP4 else 2]
            is_named = [tensor.name for tensor in qweight.tensors] == wanted and len(qweight.weight.shape) == 2
            is_sized = (layer or {}).get("group_size") in (None, NVFP4.block[1], qweight.args.block[1])
            if not (scheme and scheme.weights == qweight.args and is_named and is_sized):
                self.add(MISDESCRIBED, module)
            elif (scheme.strategy == "block") != (len(scale.shape) == 4):
                self.add("vLLM expects scales of another shape in", module)
            elif scheme.activations:
                is_static = scheme.activations.scaling in ("static", "nvfp4")
                self.take_activations(qweight, "input_scale" if is_static else None)
            else:
                self.activations.add("not quantized")
        yield from modules.fused_unlike(chosen)
        if unused:  # vLLM also reads a fused layer's name, and any that begins with a module's
            yield printable(f"its quantized_layers has {min(unused):.80}, which is no quantized module of the copy")

    def check_compressed(self, quantization: Json) -> Iterator[str]:
        allowed = {"quant_method": [COMPRESSED], "quantization_status": ["compressed"]}
        free = "config_groups", "format", "ignore", "version", "kv_cache_scheme"
        yield from unexpected(quantization, allowed, *free, "global_compression_ratio", "provider")
        yield from list_refusals(quantization)
        yield from self.take_cache(quantization.get("kv_cache_scheme"))
        modules, groups = self.modules, dict[str, Json]()
        for name, group in quantization["config_groups"].items():
            yield from unexpected(
                group, {"output_activations": [None]}, "targets", "weights", "input_activations", "format"
            )
            is_of_attention = len(group["targets"]) == 1 and group["targets"][0].endswith("Attention")
            if is_of_attention == (group.get("weights") is not None):
                how = "drops" if is_of_attention else "refuses"
                yield printable(f"vLLM {how} its group {name}, which has {'' if is_of_attention else 'no '}weights")
            elif is_of_attention and not CLASS_NAME.fullmatch(group["targets"][0]):
                yield printable(f"its group {name} has no weights, and its target may match more than attention")
            elif is_of_attention:
                yield from self.take_cache(group.get("input_activations") or {}, "attention", "qkv")
            else:
                groups |= dict.fromkeys(group["targets"], group)  # of two with the same target, the later counts
        targets, listed = list(groups), quantization.get("ignore") or []
        ignored = modules.find(listed, match_names)
        yield from modules.wrongly_ignored(listed, ignored)
        targeted = modules.all if ANY_LINEAR in groups else modules.find(targets, match_names).by_any_name
        yield from modules.wrongly_targeted(TRANSFORMERS, targeted, ignored.by_engine[TRANSFORMERS])
        yield from modules.wrongly_targeted(VLLM, targeted, ignored.by_engine[VLLM] | modules.unquantized_heads)
        for entry in filter(CHANGED_BY_RENAMING.search, (*targets, *listed)):
            yield printable(f"its expression {entry:.80} may match otherwise once vLLM has renamed its words")
        for head in modules.find_targeted_heads(targets, listed):
            self.add("its ignore list may miss, in vLLM, the targeted but unquantized", head)
        if strays := [each for each in groups.keys() - modules.names - {ANY_LINEAR} if not each.startswith("re:")]:
            yield f"it targets {printable(min(strays))}, which is no Linear of the copy"
        if others := match_names(targets, modules.others) - match_names(listed, modules.others):
            yield f"it targets {min(others)}, which is unquantized"
        if classes := match_names([each for each in targets if each.startswith("re:")], VLLM_CLASSES):
            yield f"in vLLM, one of its expressions targets the class {min(classes)}"

        weights, chosen = {qweight.weight.module: qweight for qweight in self.layout.quantized.values()}, {}
        idle = {name: each for name, each in quantization["config_groups"].items() if each.get("weights") is not None}
        for module, *found in modules.choose(targets):
            idle = {name: each for name, each in idle.items() if each is not groups.get(str(found[0]))}
            first, second = (groups[each] | {"targets": None} if each in groups else None for each in found)
            if not (first and second):
                self.add(f"in {VLLM if first else TRANSFORMERS}, none of its groups targets", module)
            elif first != second:
                self.add("transformers and vLLM choose different groups for", module)
            else:
                chosen[module] = read_group("", first)
                for fault in self.check_group(quantization.get("format"), first, weights[module]):
                    self.add(fault, module)
        if len(chosen) == len(weights):
            yield from modules.fused_unlike(chosen)
            # An engine could yet find a module for it, by a rule that is not known here.
            yield from (printable(f"no module gets its group {name}") for name in idle)

    def check_group(self, common_layout: object, group: Json, qweight: QuantizedWeight) -> Iterator[str]:
        args, layout, weights = qweight.args, layout_of(qweight), with_defaults(group["weights"])
        if len(qweight.weight.shape) == 3:
            yield "in this format transformers reads no stack of experts, such as"
            return
        formats = (layout, "naive-quantized") if layout in ("int-quantized", "float-quantized") else (layout,)
        declared = group.get("format") or common_layout
        if not layout or declared not in formats or common_layout not in (*formats, "mixed-precision"):
            yield "its format does not describe the tensors of"
            return
        if read_args(weights) != args or (weights["strategy"] == "tensor_group") != (layout == Nvfp4.layout):
            yield "its type, bits or blocks do not describe the tensors of"
        common: dict[str, list[Any]] = {"type": [args.type], "num_bits": [args.bits], "symmetric": [True]}
        common["scale_dtype"] = SCALE_DTYPES.get(qweight.tensors[1].dtype, [None])
        allowed = common | {
            "symmetric": [args.symmetric or layout != PackedInt.layout],  # vLLM takes zero points only if packed
            "zp_dtype": [weights.get("zp_dtype")] if args.symmetric else [None, "torch.int8"],
            "dynamic": [False],
            "actorder": [None, False, "weight", "static"],
            "group_size": [args.block[1]] if weights["strategy"].endswith("group") else [None, -1],
            "block_structure": [list(args.block)] if weights["strategy"] == "block" else [None],
        }
        for setting in unexpected(weights, allowed, "strategy", "observer", "observer_kwargs"):
            yield f"{setting} for the weights of"

        activations = group.get("input_activations")
        if activations is None and layout != "int-quantized":
            self.activations.add("not quantized")
            return
        for strategy, dynamic, group_size, scale in activation_options(args.block, layout):
            allowed = common | {"strategy": [strategy], "dynamic": [dynamic], "group_size": [group_size]}
            if activations and not unexpected(with_defaults(activations), allowed, *UNREAD_ARGS):
                self.take_activations(qweight, scale)
                return
        # Other dtypes are not simulated, and in vLLM a kernel has its own type and groups, whatever the config says.
        allowed = {"scale_dtype": [None], "zp_dtype": [None, "torch.int8"], "strategy": ["token", "tensor"]}
        allowed["type"] = [args.type]
        simulated = "num_bits", "symmetric", "dynamic", "group_size", "observer", "observer_kwargs"
        if not (activations and self.any_activations) or unexpected(with_defaults(activations), allowed, *simulated):
            yield "its input_activations are none that go with the weights of"
