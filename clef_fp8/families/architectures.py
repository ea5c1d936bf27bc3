"""What sets an architecture apart, by its `model_type`. tests/models/ holds these tables against the engines."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple


class Stacks(NamedTuple):
    """How a release stores a layer's experts in two tensors. Gate is the first half of the first."""

    gate_up: str = "experts.gate_up_proj"
    down: str = "experts.down_proj"
    transposed: bool = False  # as [experts, in, out]


class Layout(NamedTuple):
    """The options that an engine may mind."""

    scheme: str | None = "fp8-block"
    format: str | None = None
    scale_fmt: str | None = None


class Limit(NamedTuple):
    applies: Callable[[Layout], bool]
    warning: str
    is_of_experts: bool = False  # and so holds only where they are quantized


class Preference(NamedTuple):
    """What to choose when the user names nothing."""

    reason: str
    layout: Layout


@dataclass(frozen=True)
class Architecture:
    linears: frozenset[str] = frozenset()  # more than those that every architecture has
    kept: Mapping[str, str] = field(default_factory=dict)  # the reason for the modules that each expression finds
    tied_heads: frozenset[str] = frozenset()  # Linears that leave no trace in a checkpoint
    fused: frozenset[str] = frozenset()  # Linears of one parent that engines run as one
    stacks: Stacks = field(default_factory=Stacks)
    reads_only_stacks: bool = False  # said of transformers
    unstacks_compressed: bool = False  # in the compressed-tensors format, transformers reads only single experts
    reordered_rows: frozenset[str] = frozenset()  # vLLM moves these Linears' rows, but not their blocks' scales
    scale_dtype: str = "F32"  # of one scale a row
    more_config: Mapping[str, str] = field(default_factory=dict)  # keys for the config.json of a quantized copy
    limits: tuple[Limit, ...] = ()
    preference: Preference | None = None


ORDINARY = Architecture()
MAMBA_2 = Architecture(linears=frozenset({"in_proj"}))
PLAIN_MIXER = Architecture(kept={r"\.(mamba|conv)\.": "a mixer that vLLM cannot quantize"})
BLIP_2 = Architecture(tied_heads=frozenset({"language_model.lm_head"}))
KOSMOS = Architecture(tied_heads=frozenset({"text_model.lm_head"}))
STACKED = Architecture(reads_only_stacks=True)
GEMMA_4 = replace(STACKED, linears=frozenset({"per_layer_input_gate", "per_layer_projection"}))
GRANITE_MLP = frozenset({"input_linear", "output_linear"})
QWEN3_VL_MOE = replace(STACKED, stacks=Stacks(transposed=True))
LLAMA_4 = replace(
    QWEN3_VL_MOE,
    unstacks_compressed=True,
    reordered_rows=frozenset({"q_proj", "k_proj"}),
    preference=Preference("transformers reads no other FP8 copy of Llama 4", Layout("fp8-channel")),
)
DEEPSEEK_V4 = Architecture(
    linears=frozenset({"wq_a", "wkv", "wo_a", "wo_b", "o_a_proj", "o_b_proj"}),
    kept={
        "compressor": "attention compressor",
        "weights_proj": "narrow projection",
        "^head$": "output head",
        "^embed$": "embedding",
    },
    fused=frozenset({"wq_a", "wkv"}),
    more_config={"expert_dtype": "fp8"},  # or vLLM takes the experts for 4 bits
    limits=(
        Limit(
            lambda layout: not layout.scale_fmt,
            "vLLM 0.22 needs a scale_fmt for DeepSeek-V4. Use --scheme fp8-block --scale-fmt ue8m0.",
        ),
    ),
    preference=Preference("vLLM reads DeepSeek-V4 only so", Layout(scale_fmt="ue8m0")),
)
MISTRAL_3 = Architecture(
    limits=(
        Limit(
            lambda layout: (layout.scheme, layout.format) == ("fp8-block", "fp8"),
            "vLLM 0.22 refuses this architecture's blocks in the fp8 format. Use --format compressed-tensors.",
        ),
    ),
    preference=Preference(
        "vLLM refuses this architecture's blocks in the fp8 format", Layout(format="compressed-tensors")
    ),
)
NEMOTRON_H = replace(
    MAMBA_2,
    limits=(
        Limit(
            lambda layout: layout.format == "fp8",
            "vLLM 0.22 takes these experts to have a gate in the fp8 format. Use --scheme fp8-channel.",
            is_of_experts=True,
        ),
    ),
    preference=Preference("vLLM misreads Nemotron's experts in the fp8 format", Layout("fp8-channel")),
)
ZAMBA = Architecture(
    limits=(
        Limit(
            lambda layout: layout.format == "compressed-tensors",
            "transformers 5.12 may take kept layers that share their weights as quantized (read, not run).",
        ),
    )
)

# By the edition of the rules.
ARCHITECTURES: Mapping[int, Mapping[str, Architecture]] = {
    1: {},
    2: {
        "albert": Architecture(linears=frozenset({"ffn", "ffn_output"})),
        "bamba": MAMBA_2,
        "blip-2": BLIP_2,
        "deberta": Architecture(linears=frozenset({"in_proj"})),
        "deepseek_v4": DEEPSEEK_V4,
        "falcon_h1": MAMBA_2,
        "gemma4": GEMMA_4,
        "gemma4_text": GEMMA_4,
        "granitemoehybrid": replace(
            STACKED, linears=MAMBA_2.linears | GRANITE_MLP, stacks=Stacks("input_linear", "output_linear")
        ),
        "granitemoeshared": Architecture(linears=GRANITE_MLP),
        "instructblip": BLIP_2,
        "instructblipvideo": BLIP_2,
        "jamba": PLAIN_MIXER,
        "kosmos-2": KOSMOS,
        "kosmos-2.5": KOSMOS,
        "lfm2": PLAIN_MIXER,
        "lfm2_moe": PLAIN_MIXER,
        "lfm2_vl": PLAIN_MIXER,
        "llama4": LLAMA_4,
        "llama4_text": LLAMA_4,
        "luke": Architecture(tied_heads=frozenset({"entity_predictions.decoder"})),
        "mamba2": MAMBA_2,
        "minimax": Architecture(linears=frozenset({"output_gate"})),
        "minimax_m3_vl_text": STACKED,
        "mistral3": MISTRAL_3,
        "mistral4": STACKED,
        "nemotron_h": NEMOTRON_H,
        "qwen3_vl_moe": QWEN3_VL_MOE,
        "qwen3_vl_moe_text": QWEN3_VL_MOE,
        "recurrent_gemma": Architecture(linears=frozenset({"linear_x", "linear_y", "linear_out"})),
        "speecht5": Architecture(tied_heads=frozenset({"text_decoder_postnet.lm_head"})),
        "zamba": ZAMBA,
        "zamba2": ZAMBA,
    },
}
