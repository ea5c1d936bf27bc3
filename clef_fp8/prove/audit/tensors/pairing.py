"""Which of the copy's tensors stand for which of the original's, from the headers alone."""

import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field

from clef_fp8.base.log import some_of
from clef_fp8.checkpoint.quantization import NVFP4
from clef_fp8.checkpoint.source import Source
from clef_fp8.checkpoint.tensors import Tensor, is_expert_stack
from clef_fp8.families.family import Family
from clef_fp8.families.heads import is_head, is_untied_in_vllm, list_embeddings
from clef_fp8.families.shared_cache import is_unused
from clef_fp8.formats.nvfp4 import list_fused_layers
from clef_fp8.formats.reading import list_experts, one_expert
from clef_fp8.formats.stored import StoredWeight
from clef_fp8.kernels.floats import FLOAT_DECODERS
from clef_fp8.make.decide.stacking import Split, split_stack
from clef_fp8.prove.audit.config.misreading import find_stacks_left
from clef_fp8.prove.audit.files.judge import read_ties
from clef_fp8.prove.audit.layout import Layout, QuantizedWeight, describe
from clef_fp8.prove.audit.tensors.asymmetric import AsymmetricPair
from clef_fp8.prove.audit.tensors.spans import Member, Original
from clef_fp8.prove.audit.tensors.values import Pair, QuantizedPair, UnquantizedPair

# Old checkpoints hold these. Engines compute them in each family that was tried, but load ESM's and CLAP's.
COMPUTED = re.compile(r"\.(rotary_emb\.inv_freq|position_ids|(attn|attention)\.(masked_)?bias)$")


@dataclass
class Pairing:
    pairs: list[Pair] = field(default_factory=list)
    differences: dict[str, str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)


def locate_members(split: Split) -> Iterator[tuple[Tensor, Member]]:
    for number, matrix in enumerate(split.matrices):
        expert, member = divmod(number, len(split.matrices) // split.stack.shape[0])
        yield matrix, Member(one_expert(split.stack, expert), member * matrix.shape[0], split.transposed)


def list_matrices(original: Tensor, qweight: QuantizedWeight) -> Iterator[tuple[Tensor, QuantizedWeight]]:
    """The weight itself, or each expert of a stack, with its tensors named as those of a single weight would be."""
    if len(original.shape) == 2:
        yield original, qweight
        return
    stack = StoredWeight(qweight.kind, qweight.weight, qweight.decoder, qweight.tensors[1:])
    for number, (weight, sides) in enumerate(list_experts(stack)):
        parts = zip((one_expert(qweight.tensors[0], number), *sides), qweight.tensors, strict=True)
        tensors = tuple(part._replace(name=whole.name.replace(original.name, weight.name)) for part, whole in parts)
        yield one_expert(original, number), qweight._replace(weight=weight, tensors=tensors)


def unstack(layout: Layout, copy: Source, family: Family) -> tuple[dict[str, Tensor], Original]:
    """The original's tensors, with each stack of experts that the copy has split seen as its matrices."""
    original = layout.original
    tensors, parents = dict(original.tensors), {name.rpartition(".")[0] for name in copy.tensors}
    members, decoded = dict[Tensor, Member](), dict(layout.decoded)
    for stored in layout.decoded.values():
        for expert, sides in list_experts(stored) if len(stored.weight.shape) == 3 else ():
            decoded[expert.name] = stored._replace(weight=expert, side_inputs=sides)
    for stack in filter(is_expert_stack, original.tensors.values()):
        is_whole = stack.name in copy.tensors or stack.name in layout.quantized
        split = None if is_whole else split_stack(stack, original.tensors, family.stacks)
        if split and split.matrices[0].module in parents and not any(each.name in tensors for each in split.matrices):
            del tensors[stack.name]
            tensors |= {matrix.name: matrix for matrix in split.matrices}
            members.update(locate_members(split) if split.transposed or stack.name in decoded else ())
    return tensors, Original(original.store, decoded, members)


def find_tied_embedding(head: Tensor, copy: Source, layout: Layout) -> Tensor | None:
    """The copy's tensor that some engine puts in the place of this one of the original's."""
    if not (is_head(head) and True in read_ties(copy.config)):
        return None
    alike = [each for each in list_embeddings(head, layout.unquantized.values()) if each.dtype == head.dtype]
    return alike[0] if len(alike) == 1 and head.name not in layout.decoded else None


def is_tied_in_every_engine(copy: Source, family: Family) -> bool:
    return not family.needs_stored_head and False not in read_ties(copy.config) and not is_untied_in_vllm(copy.store)


def find_repeated_embedding(head: Tensor, copy: Source, layout: Layout) -> Tensor | None:
    """The original's tensor that a head must equal, if only the copy stores one."""
    embedding = find_tied_embedding(head, copy, layout) if head.module == "lm_head" else None
    if not embedding or embedding.name in layout.decoded:
        return None
    others = (each for each in layout.original.tensors.values() if each.is_weight and each.name != embedding.name)
    if any(is_head(each) or each.shape == head.shape for each in others):
        return None  # an engine may load both into one parameter
    original = layout.original.tensors.get(embedding.name)
    return original if original and describe(original) == describe(head) else None


def is_unneeded(name: str, original: Source, family: Family) -> bool:
    """A bias that has a weight beside it is no mask. A model's own code may load any of them."""
    if "auto_map" in original.config:
        return False
    is_buffer = bool(COMPUTED.search(name)) and f"{name.rpartition('.')[0]}.weight" not in original.tensors
    return (is_buffer and bool(family.module_kinds)) or is_unused(name, original.config)


def pair_tensors(
    copy: Source, family: Family, layout: Layout, activation_scales: Collection[str], *, may_dequantize: bool = False
) -> Pairing:
    unpaired, source = unstack(layout, copy, family)
    pairing, weights = Pairing(differences=dict(layout.unread)), {}
    pairing.differences |= dict.fromkeys(find_stacks_left(layout), "left a stack, though other experts were split")
    unpaired = {name: tensor for name, tensor in unpaired.items() if name not in layout.unread}
    for name, qweight in layout.quantized.items():
        if not (weight := unpaired.pop(name, None)):
            pairing.differences[name] = "added"
        elif weight.shape != qweight.weight.shape or weight.dtype not in FLOAT_DECODERS:
            pairing.differences[name] = f"holds {list(qweight.weight.shape)}, and the original {describe(weight)}"
        elif len(weight.shape) == 3 and not split_stack(weight, layout.original.tensors, family.stacks):
            pairing.differences[name] = "a stack that engines are not known to read quantized"
        else:
            weights[name] = weight

    nvfp4 = [weight for name, weight in weights.items() if layout.quantized[name].args == NVFP4]
    layers = list_fused_layers(family.joined_groups, nvfp4)
    for name, weight in weights.items():
        fused = layers.get(name, ())
        global_scales = tuple(layout.quantized[each.name].tensors[2] for each in fused) if len(fused) > 1 else ()
        for matrix, qweight in list_matrices(weight, layout.quantized[name]):
            kind = QuantizedPair if qweight.args.symmetric else AsymmetricPair
            pairing.pairs.append(
                kind(source, matrix, copy.store, qweight, fused, global_scales, bool(layout.scale_fmt))
            )

    for name, tensor in layout.unquantized.items():
        wanted = unpaired.pop(name, None)
        if wanted and (stored := source.find_quantized(wanted)):
            if not (may_dequantize and wanted.shape == tensor.shape):
                pairing.differences[name] = f"recast: {describe(tensor)}, and in the original {stored.kind}"
        elif wanted and describe(wanted) == describe(tensor):
            pairing.pairs.append(UnquantizedPair(source, wanted, copy.store, tensor))
        elif wanted:
            how = "recast" if wanted.shape == tensor.shape else "reshaped"
            pairing.differences[name] = f"{how}: {describe(tensor)}, and in the original {describe(wanted)}"
        elif embedding := find_repeated_embedding(tensor, copy, layout):
            pairing.pairs.append(UnquantizedPair(source, embedding._replace(name=name), copy.store, tensor))
            pairing.notes.append(f"{name} is tied, yet stored. It was held against the original's {embedding.name}.")
        elif name not in activation_scales:
            pairing.differences[name] = "added"

    unneeded = []
    for name, tensor in unpaired.items():
        embedding = find_tied_embedding(tensor, copy, layout)
        if embedding and is_tied_in_every_engine(copy, family):
            pairing.pairs.append(UnquantizedPair(source, tensor, copy.store, embedding))
            pairing.notes.append(f"{name} is tied and left out. The original's was held against {embedding.name}.")
        elif is_unneeded(name, layout.original, family):
            unneeded.append(name)
        else:
            pairing.differences[name] = "dropped"
    if unneeded:
        pairing.notes.append(f"The copy leaves out what engines compute or never use: {some_of(unneeded, 3)}.")
    return pairing
