"""Which of a config's groups a module gets. Where several target it, the engines choose by different rules."""

from collections.abc import Collection, Mapping

from clef_fp8.base.errors import ConversionError
from clef_fp8.base.log import printable, some_of
from clef_fp8.checkpoint.patterns import match_each
from clef_fp8.checkpoint.quantization import QuantizationConfig, Scheme
from clef_fp8.families.family import Family

ANY_LINEAR = "Linear"  # the target of a module that no other matches
FUSED_NAMES = {
    "q_proj": "qkv_proj", "k_proj": "qkv_proj", "v_proj": "qkv_proj", "gate_proj": "gate_up_proj",
    "up_proj": "gate_up_proj", "in_proj_qkv": "in_proj_qkvz", "in_proj_z": "in_proj_qkvz",
}  # fmt: skip


def name_fused_layer(module: str) -> set[str]:
    """vLLM asks for this before it asks for the members. For a layer's experts, it asks for the first."""
    layer, is_expert, _ = f"{module}.".partition(".experts.")
    parent, _, name = module.rpartition(".")
    if is_expert:
        return {f"{layer}.experts.0.gate_proj"}
    return {f"{parent}.{FUSED_NAMES[name]}"} if name in FUSED_NAMES else set()


def choose_in_transformers(matching: Collection[str]) -> str:
    """A name outranks an expression, and then the alphabet decides."""
    return min(matching, key=lambda target: ("re:" in target, target), default=ANY_LINEAR)


def choose_in_vllm(matching: Collection[str], order: Mapping[str, int]) -> str:
    """The first in the config."""
    return min(matching, key=order.__getitem__, default=ANY_LINEAR)


def assign_schemes(
    quantization: QuantizationConfig, modules: Collection[str], family: Family
) -> dict[str, list[Scheme]]:
    """What transformers chooses, and then vLLM, under any name of the module. The audit checks that they agree."""
    schemes = {target: scheme for targets, scheme in quantization.list_groups() for target in targets}
    order, aliases = {target: number for number, target in enumerate(schemes)}, {}
    for module in modules:
        whole = {family.fused_group(module)} if quantization.layers else set()  # as ModelOpt names a layer's experts
        kinds = {module}, name_fused_layer(module) | whole
        aliases[module] = [names | family.in_transformers(names) | family.in_vllm(names, ()) for names in kinds]
    matches, assigned = match_each(schemes, {name for kinds in aliases.values() for name in set().union(*kinds)}), {}
    for module in modules:
        own, fused = ({target for name in names for target in matches.get(name, ())} for names in aliases[module])
        chosen = choose_in_transformers(own), choose_in_vllm(fused or own, order)
        assigned[module] = [schemes[target] for target in chosen if target in schemes]
    if untargeted := [printable(module) for module in modules if not assigned[module]]:
        raise ConversionError(f"No group of the quantization_config targets the quantized {some_of(untargeted)}.")
    return assigned
