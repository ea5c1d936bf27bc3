"""Every quantization config of a copy, held against its tensors. Proving and comparing both rely on this."""

from collections.abc import Iterator
from dataclasses import replace

from clef_fp8.base.jsonfile import Json, list_sections
from clef_fp8.checkpoint.files import CONFIG
from clef_fp8.checkpoint.quantization import MODELOPT, MODELOPT_CONFIG
from clef_fp8.checkpoint.tensors import leaf
from clef_fp8.families.family import Family
from clef_fp8.families.heads import HEADS
from clef_fp8.families.table import family_of
from clef_fp8.prove.audit.config.description import Description
from clef_fp8.prove.audit.config.modules import list_modules
from clef_fp8.prove.audit.files.judge import read_ties
from clef_fp8.prove.audit.layout import Layout
from clef_fp8.prove.audit.sides import Side

UNDECLARED = "it has no quantization_config"


def list_config_faults(config: Json, description: Description) -> Iterator[str]:
    sections, keys = list_sections(config), ("quantization_config", "compression_config")  # where any loader looks
    found = [section[key] for section in sections for key in keys if section.get(key)]
    if any(each != found[0] for each in found):
        yield "it has several quantization configs, which disagree"
    empty = [key for section in sections for key in keys if section.get(key) is not None and not section[key]]
    if empty and description.layout.method:  # vLLM looks further only after a null
        yield f"its {empty[0]} is empty, which may hide the true one"
    if found and not config.get("quantization_config"):
        yield "it has no quantization_config at its top level, and transformers reads no other key"
    if found:
        yield from description.check(found[0])
    layout = description.layout
    if not (layout.quantized or layout.unread):
        yield "no weight is quantized" if layout.method else UNDECLARED
    has_quantized_head = any(leaf(module) in HEADS for module in description.modules.quantized)
    if has_quantized_head and read_ties(config) != {False}:
        yield "its head is quantized, yet tie_word_embeddings, or its default, may put the embedding in its place"
    expert_bits = {each.args.bits for name, each in layout.quantized.items() if ".experts." in name}
    # vLLM takes DeepSeek-V4's experts for 4 bits unless it is told otherwise.
    default = "fp4" if expert_bits and "expert_dtype" in description.modules.family.more_config else None
    stated = {section["expert_dtype"] for section in sections if isinstance(section.get("expert_dtype"), str)}
    if "fp4" in (stated or {default}) and expert_bits != {4}:
        yield "by its expert_dtype, or that key's default, engines take its experts for FP4"


def check_declarations(copy: Side, family: Family, layout: Layout) -> tuple[Description, dict[str, list[str]]]:
    """What the configs say, and what is wrong in each file that holds one."""
    weights = (qweight.weight for qweight in layout.quantized.values())
    modules = list_modules(copy.source, family, weights, layout.unquantized.values())
    description = Description(layout, modules)
    faults = {CONFIG: list(list_config_faults(copy.source.config, description))}
    if layout.method == MODELOPT and MODELOPT_CONFIG in copy.others:
        first, description = description, Description(layout, modules)
        faults[MODELOPT_CONFIG] = description.check(copy.read_object(MODELOPT_CONFIG))
        said = [(each.activations, each.activation_scales) for each in (first, description)]
        if first.activations and said[0] != said[1]:  # vLLM may read either
            faults[MODELOPT_CONFIG].append(f"it quantizes activations or the KV cache otherwise than {CONFIG}")
        if first.algorithms and first.algorithms != description.algorithms:
            fault = f"it names other algorithms than {CONFIG}, and vLLM may take some settings from each"
            faults[MODELOPT_CONFIG].append(fault)
        description.modelopt_configs += first.modelopt_configs
    if family.renamed_only_as_text and layout.method != MODELOPT:
        renamings = family_of(list_sections(copy.source.config)[-1]).renamings  # only these reach the list's entries
        as_text = replace(family, renamed_only_as_text=False, renamings=renamings, unstored_modules=())
        _, faults_as_text = check_declarations(copy, as_text, layout)
        description.misleads_text_model = faults_as_text != faults
    return description, faults
