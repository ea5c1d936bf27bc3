"""The warnings about a copy. No proof compares these words, so correct them freely."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

from clef_fp8.base.log import some_of


@dataclass(frozen=True)
class CopyWarning:
    code: str
    text: str  # a template of `modules` and the details
    engine: str | None = None
    versions: Sequence[str] = ()  # of the engine, that cannot use the copy. The text then follows the two.
    modules: Sequence[str] = ()
    details: Mapping[str, object] = field(default_factory=dict)

    def about(self, modules: Iterable[str] = (), **details: object) -> "CopyWarning":
        return replace(self, modules=sorted(modules), details=details)

    @property
    def is_requirement(self) -> bool:
        """It says what the scheme needs, and nothing against this copy."""
        return self.code in ("hardware", "cpu-experts", "old-readers", "sglang")

    def __str__(self) -> str:
        text = self.text.format(modules=some_of(self.modules, 3), **self.details)
        return f"{self.engine} {' to '.join(self.versions)} {text}" if self.versions else text


TRANSFORMERS, VLLM = "transformers", "vLLM"
VERSIONS = {TRANSFORMERS: ("5.12", "5.27"), VLLM: ("0.22", "0.36")}  # which `make engines` tries
fails_in_transformers = partial(CopyWarning, engine=TRANSFORMERS, versions=VERSIONS[TRANSFORMERS])
fails_in_vllm = partial(CopyWarning, engine=VLLM, versions=VERSIONS[VLLM])
in_vllm = partial(CopyWarning, engine=VLLM)

EXPERT_SCALES_DROPPED = fails_in_transformers(
    "expert-scales", "drops the scales of experts in this format and loads wrong weights. Use vLLM."
)
ONE_BLOCK_WIDE = fails_in_transformers(
    "one-block-wide", "cannot unpack a weight that is only one block wide. Use vLLM, or narrower blocks."
)
MODULES_RENAMED = fails_in_transformers(
    "renamed", "renames this family's modules, and may take skipped ones as quantized. It reads the fp8 format."
)
PARTIAL_BLOCKS = fails_in_transformers(
    "partial-blocks", "refuses or misreads partial blocks, as in {modules}. Use vLLM or SGLang."
)
UNLESS_DEQUANTIZED = "Unless it dequantizes while loading, "
KEPT_IN_F32 = CopyWarning(
    "kept-in-f32",
    UNLESS_DEQUANTIZED + "transformers drops the scales of {modules}, with no error. Skip them, or use "
    "compressed-tensors' format.",
)
LIST_COVERS_MORE = CopyWarning(
    "list-covers-more",
    "In the fp8 format, transformers takes an entry of the ignore list for the start or end of a name too. So it may "
    "drop the scales of {modules}, with no error. Skip them, or use compressed-tensors' format.",
)
LAST_LINEAR_SKIPPED = CopyWarning(
    "last-linear",
    UNLESS_DEQUANTIZED + "transformers drops the scales of the last Linear of a model with no head or a tied one, with "
    "no error. It skips that module where the config has no modules_to_not_convert.",
)
TENSOR_SCALES_IGNORED = fails_in_transformers(
    "tensor-scales", "ignores these scales and loads wrong weights, with no error. Use vLLM or SGLang."
)
MODELOPT_IGNORED = fails_in_transformers(
    "modelopt", "does not read ModelOpt's format, and may load wrong weights with no error."
)
STACKS_ONLY = fails_in_transformers(
    "stacks-only", "reads these experts only in stacks, and loads random ones, with no error. Use vLLM."
)
STACK_SCALES_DROPPED = fails_in_transformers(
    "stack-scales", "may drop the scales of stacked experts when it dequantizes, as on a CPU, with no error."
)
SHARED_WEIGHTS = fails_in_transformers(
    "shared-weights", "may take skipped layers that share their weights as quantized (read, not run)."
)
SCALES_UNSHARED = fails_in_transformers(
    "scales-unshared", "gives the encoder the decoder's weights without their scales, with no error. Use vLLM."
)
NEEDS_SCALE_FMT = fails_in_vllm(
    "scale-fmt", "needs a scale_fmt for DeepSeek-V4. Use convert-weights --scheme fp8-block --scale-fmt ue8m0."
)
BLOCKS_REFUSED = fails_in_vllm(
    "blocks-refused", "refuses this architecture's blocks in the fp8 format. Use --format compressed-tensors."
)
EXPERTS_NEED_GATE = in_vllm(
    "expert-gate", "takes these experts to have a gate in the fp8 format. Use --scheme fp8-channel.", versions=["0.22"]
)
MXFP4_EXPERTS_NEED_GATE = replace(EXPERTS_NEED_GATE, text="takes these experts to have a gate in MXFP4, with no error.")
ONE_SCALE_REFUSED = in_vllm(
    "one-scale-refused", "refuses one scale for a whole query_key_value. Use --scheme fp8-channel.", versions=["0.36"]
)

# Of the recipe's copies.
RANDOM_EXPERTS = fails_in_transformers("random-experts", "loads random experts from this copy.")
REORDERED_ROWS = fails_in_vllm("reordered-rows", "refuses its q_proj and k_proj. Use the scheme fp8-channel.")
QUANTIZED_MIXERS = fails_in_vllm("mixers", "cannot load these mixers quantized. The scheme fp8-block skips them.")
NOT_AS_TEXT_MODEL = CopyWarning(
    "text-model",
    "The config suits only the whole model's names. Loaded as a text model (AutoModelForCausalLM), this copy gets "
    "wrong weights in some layers, with no error. Load the whole model, or use the default scheme of convert-weights.",
)
OLD_READERS = CopyWarning(
    "old-readers", "Readers with compressed-tensors 0.12 or older refuse llm-compressor's scale_dtype and zp_dtype."
)

# Of hardware and kernels.
on_hardware = partial(in_vllm, "hardware")
TURING = "On NVIDIA cards, vLLM 0.22 to 0.36 needs Turing or later"
BLOCK_FP8_HARDWARE = on_hardware(
    "On NVIDIA cards, vLLM 0.22 to 0.36 computes in FP8 from Ada on. From Hopper on it rounds 128×128 blocks again, "
    "which can double the KL, unless they were made with --scale-fmt ue8m0 or VLLM_USE_DEEP_GEMM_E8M0=0 is set. It is "
    "slow on an AMD MI210, and on a CPU it needs Intel AMX."
)
FP8_HARDWARE = on_hardware(
    f"{TURING}, and before Ada leaves the activations in 16 bits. There 0.22 misreads a layer, or a GPU's share of "
    "one, that is square. 0.22 crashes on this on an AMD MI210, where int8 runs. Its CPU build "
    "refuses this; that of 0.32 runs it."
)
INT8_HARDWARE = on_hardware(
    f"{TURING}, and has no INT8 kernel from Blackwell on. On AMD cards, 0.22 has none for experts. On a CPU with only "
    "AVX2, 0.32 adds error."
)
W4A16_HARDWARE = on_hardware(
    f"{TURING}. On an x86 CPU it needs AVX-512, and with Intel AMX, 0.36 rounds the activations to 8 bits."
)
W8A16_HARDWARE = on_hardware(
    f"{TURING}, and refuses this on a CPU. On an AMD MI210, 0.22 runs it only in F16, or with Conch; 0.35 runs it."
)
NVFP4_HARDWARE = on_hardware(f"{TURING}. 0.22 refuses this on an AMD MI210 and on a CPU, where W4A16 runs.")
NVFP4_INPUTS_HARDWARE = on_hardware("Before Blackwell, vLLM 0.22 to 0.36 leaves NVFP4's activations in 16 bits.")
MXFP4_HARDWARE = on_hardware(
    "On NVIDIA cards, vLLM 0.22 to 0.36 needs Ampere or later, and on Blackwell rounds the activations to 4 bits even "
    "for MXFP4A16. On an AMD MI210, 0.22 refuses this and 0.35 emulates it. On a CPU it needs 0.36 and Intel AMX."
)
MXFP8_HARDWARE = on_hardware(
    f"{TURING}, and before Blackwell leaves the activations in 16 bits. On Blackwell it rounds them even for MXFP8A16. "
    "0.22 emulates this on an AMD MI210, and refuses it on a CPU."
)
EXPERTS_NEED_AMX = in_vllm("cpu-experts", "On a CPU, vLLM 0.32 has no kernel for these experts without Intel AMX.")
MX_INPUTS_ROUNDED = in_vllm(
    "mx-inputs", "On Blackwell, vLLM rounds the activations of MX weights all the same. That was not measured."
)
NOT_IN_SGLANG = CopyWarning("sglang", "SGLang 1.0.1 has no scheme for this (read in its code, not run).", "SGLang")
ODD_GROUP_SIZE = in_vllm("group-size", "The GPU kernels of vLLM 0.22 take groups of 32, 64 or 128, not {group}.")
ODD_EXPERT_BLOCKS = in_vllm(
    "expert-blocks", "For experts, vLLM 0.22 chooses kernels as if blocks were 128×128 (read in its code, not run)."
)
SQUARES_TRANSPOSED = in_vllm(
    "square-fp8",
    "Before Ada, or with activations in 16 bits, vLLM 0.22 runs square FP8 layers transposed, with no error: "
    "{modules}. 0.36 does not.",
)
EXPERT_GROUPS_SPLIT = in_vllm(
    "expert-groups",
    "may give the experts wrong scales, with no error, at these tensor-parallel sizes: {gpus}. There, serve with "
    "--enable-expert-parallel.",
    versions=["0.22"],
)
BIASES_REORDERED = in_vllm(
    "biases-reordered",
    "vLLM's Marlin kernel reorders the biases of {modules}, and this family's class adds them in that order, with no "
    "error. Marlin may run any scheme but int8, W8A8 and, from Ada on, FP8.",
)
OBLONG_BLOCKS = fails_in_vllm(
    "oblong-blocks",
    "needs square blocks to compute in FP8: it groups activations by a block's rows (read in its code, not run).",
)
STATIC_LATENTS = in_vllm(
    "static-latents",
    "vLLM reads {modules} by passing ones through it. A calibrated input scale rounds or clips those, and so scales "
    "the whole weight, with no error. Skip kv_b_proj, or use dynamic activations.",
)
INT8_LATENTS = in_vllm(
    "int8-latents",
    "On a GPU, vLLM casts the input of {modules} to INT8 when it continues a prompt from its cache, and then crashes "
    "(read in its code, not run). Skip kv_b_proj.",
)
F16_GLOBAL_SCALE = in_vllm(
    "f16-global-scale",
    "In F16, the global scale of a weight with no value above 0.041 overflows and is left at 1, as in llm-compressor. "
    "vLLM's Marlin kernel then zeroes most of its blocks. --verify --allow-faithful names such weights.",
)

# These stand beside the OK.
CAUTION = "caution"
SAVES_LITTLE = CopyWarning(CAUTION, "This copy saves little: its weights take {after}, and the original's {before}.")
UNTRIED = CopyWarning(CAUTION, "The family {family} has not been tried in {engines}, so this copy may not run there.")
PREFIX_UNTRIED = CopyWarning(
    CAUTION,
    "The family has not been tried with its layers under {modules}. An engine that renames them may misread the ignore "
    "list and load wrong weights, with no error.",
)
PARTS_UNTRIED = CopyWarning(
    CAUTION, "The family has not been tried with {modules}. An engine may misread the ignore list, with no error."
)
OWN_CODE_UNTRIED = CopyWarning(
    CAUTION, "The model's own code has not been tried. With trust_remote_code it may misread this copy, with no error."
)
MODULES_UNTRIED = CopyWarning(
    CAUTION,
    "No trial of this family had modules such as {modules}, or none had them quantized. An engine may build them "
    "otherwise than the config says, and load wrong weights with no error.",
)
REDIRECTED = CopyWarning(CAUTION, "By {modules} in the config, transformers loads other files than those written here.")
OUTSIDE_INDEX = CopyWarning(
    CAUTION, "The original has no index. In the copy, vLLM no longer reads {modules}, and gives no error."
)
INDEX_DROPPED = CopyWarning(
    CAUTION, "The original has an index, and the copy none. So vLLM now reads {modules} too, maybe over the weights."
)
ADAPTER_APPLIED = CopyWarning(
    CAUTION,
    "By {modules}, transformers applies an adapter, which may act otherwise on quantized weights. Merge it into the "
    "original first.",
)
NEWLY_INDEXED = CopyWarning(
    CAUTION,
    "The original has {modules} outside its shards. The copy's index lists them, so an engine may take them for the "
    "model's own weights.",
)
MISTRAL_FORMAT = CopyWarning(
    CAUTION,
    "Seeing {modules}, vLLM serves the original by params.json and Mistral's own tokenizer. It serves the copy by "
    "transformers' files, and then takes [INST] or </s> in a user's text for control tokens. Give it --tokenizer-mode "
    "mistral.",
)
UNLIKE_HEAD = CopyWarning(
    CAUTION,
    "The config, or its default, may tie {modules} to the embedding, yet the two differ. vLLM may keep whichever it "
    "loads last, so a copy with other shards may answer otherwise. Set tie_word_embeddings to false in the original, "
    "or remove that head.",
)
SETTINGS_DROPPED = CopyWarning(
    "settings-dropped",
    "The source's quantization_config has {modules}, which is unknown here and not carried over. If an engine acts on "
    "it, the copy answers otherwise.",
)
DTYPE_UNSTATED = CopyWarning(
    "dtype-unstated",
    "A config, or its text_config, states no dtype, and the model's files have {dtypes}. Engines then choose by those, "
    "and may run the copy in another dtype than the original. Give them the dtype.",
)

CANNOT_BE_SKIPPED = fails_in_vllm(
    "cannot-be-skipped", "may take {modules} as quantized despite the ignore list, with no error."
)
TAKEN_FOR_ANOTHER = fails_in_vllm(
    "taken-for-another", "refuses it: it looks up {modules} by the name of a layer that is not quantized alike."
)
OWN_CONFIG_CLASS = fails_in_vllm(
    "own-config", "reads this config with a class of its own, which may misread the changes to {modules}."
)
CONFIG_UNTRIED = CopyWarning(
    "config-untried",
    "Versions of transformers were not compared for this family. One may misread the changes to {modules}, with no "
    "error.",
)
SPLITS_BY_TAGS = CopyWarning(
    "splits-by-tags",
    "The tokenizer sets fix_mistral_regex. Loaded by a Hub name, it may then split text by a rule that the card's "
    "base_model and the config's transformers_version choose, so otherwise than the original. Load both from folders.",
)
REGEX_MENDED_IN_ONE = CopyWarning(
    "regex-mended-in-one",
    "Only one of the two configs has a transformers_version below 5, which transformers needs to obey "
    "fix_mistral_regex=True. If you pass that, give the copy the original's transformers_version.",
)
UNUSUAL_SHARDS = in_vllm(
    "unusual-shards", "A class of vLLM 0.36 reads only shards named model-*, and may skip {modules} with no error."
)
READ_BESIDE_SHARD = in_vllm(
    "beside-shard", "With no index, vLLM may take {modules} for the model's own weights, by the order of the files."
)
ALGORITHM_SKIPPED = in_vllm(
    "algorithm-skipped", "lacks the quant_algo of {modules} in a mix, and may load wrong weights with no error."
)
EXCLUSIONS_UNREAD = in_vllm(
    "exclusions-unread", "reads only ignore here, and takes the exclude_modules for quantized.", versions=["0.22"]
)
INPUT_SCALES_AWAITED = in_vllm(
    "input-scales-awaited", "quantizes this copy's activations, with scales that it never loads.", versions=["0.22"]
)
KEYS_AWAITED = in_vllm(
    "keys-awaited",
    "builds a k_proj and a v_proj that {modules} lack. It then refuses a skipped q_proj there, and may misread one in "
    "NVFP4, with no error.",
    versions=["0.22"],
)
NEVER_QUANTIZED = in_vllm("never-quantized", "vLLM builds {modules} unquantized, and may refuse or misread them.")
FAILED_TRIAL = CopyWarning("failed-trial", "could not run this family's miniature in {scheme}: {error}")
FAILED_QUANTIZED = CopyWarning(
    "failed-quantized",
    UNLESS_DEQUANTIZED + "transformers {tried} misreads this family's miniature in {scheme}, with no error: {error}.",
)

# Of what was decided.
GLOBAL_SCALE_SHARED = CopyWarning(
    "global-scale",
    "Here {names} share the global scale of their fused layer, as vLLM needs. llm-compressor gives each its own, so "
    "its copy differs in those weights, and vLLM would make some of them too small.",
)
INCLUDED = CopyWarning("included", "Taken for Linears on the word of --include, and not checked: {modules}.")
ERROR_ADDS_UP = CopyWarning(
    "error-adds-up", "The error is measured against the quantized source, and comes on top of that source's own."
)
QUANTIZED_TWICE = CopyWarning(
    "quantized-twice", "{target} made from the BF16 original would have less error than this, made from {origin}."
)
DEQUANTIZED = CopyWarning("dequantized", "Restored to BF16, as they are ignored or cannot be quantized: {modules}.")
SCALES_DROPPED = CopyWarning("scales-dropped", "The source's activation scales are left out: {modules}.")
MUCH_MISMATCHED = CopyWarning(
    "shape-mismatch",
    "{share:.0%} of the Linears' bytes stay unquantized: {example} {reason}, or is fused with one that does not. "
    "convert-weights --scheme fp8-channel would convert them{or_blocks}.",
)
MUCH_UNKNOWN = CopyWarning(
    "unknown-linears",
    "{share:.0%} of the layers' bytes stay unquantized, as they are not known to be Linears. {remedy}",
)

UNREACHED = CopyWarning(
    "unreached", "The calibration text hardly reached {count:,} weights, which are rounded to nearest: {modules}."
)
CALIBRATION_UNPROVEN = CopyWarning(
    "calibration-unproven",
    "Nothing proves that the copy's calibration file came from the original. It steers the rounding, and sets any "
    "static activation scales. Unless you made it, run compare-models.",
)
MIX_MISREAD = CopyWarning(
    "mix-misread",
    "With dequantize=True or run_compressed=False, transformers 5.27 reads every layer of a mix by one of its schemes, "
    "often with no error. Load it without them.",
)
MIXED = CopyWarning("mixed", "This mix runs only where both {first} and {second} do{where}.")

# Of a copy whose manifest has other decisions than today's tables give.
REFUSED_TODAY = CopyWarning("refused-today", "This version would refuse to make this copy: {error}")
OTHER_SCHEMES = CopyWarning("other-schemes", "This version would give other tensors, such as {modules}.")
UNLISTED = CopyWarning("unlisted", "An engine may take skipped layers as quantized: the ignore list lacks {modules}.")
OTHER_DECISIONS = CopyWarning("other-decisions", "This version would decide otherwise on the manifest's {names}.")
HUB_UNASKED = CopyWarning(
    "hub-unasked", "The Hub did not list the source's files, so the manifest and the copy may lack some of them."
)
NOT_ON_MAIN = CopyWarning(
    "not-on-main",
    "{name} is not known to have the main branch's {modules}. It may be older, or anybody's pull request.",
)
OTHER_FILES = CopyWarning("other-files", "This version would decide otherwise whether to copy {modules}.")

# Of anybody's copy.
GLOBAL_SCALE_UNSHARED = in_vllm(
    "unshared-scale",
    "Layers that vLLM fuses do not share their global scale, so it makes some of them too small: {modules}. "
    "A new copy with --scheme NVFP4A16 avoids that.",
)
TABLES_REORDERED = in_vllm(
    "tables-reordered", "The entries of {modules} are in another order. Of several ropes, vLLM takes the last's length."
)
FILES_REWRITTEN = CopyWarning(
    "files-rewritten",
    "The copy differs from the original in {names}. Another version of transformers, or vLLM, may read those "
    "otherwise. To rule that out, give the copy the original's files and no others, with only its quantization_config "
    "added.",
)
ATTENTION_PASSED_OVER = in_vllm(
    "attention-passed-over",
    "With no kv_cache_scheme, vLLM and transformers 5.27 pass over the group that quantizes attention, and leave the "
    "KV cache unquantized.",
)
CACHE_SHARED = in_vllm(
    "cache-shared", "vLLM scales an earlier layer's KV cache by {modules}. They must be the scales of that layer."
)
SCALES_ZEROED = in_vllm("scales-zeroed", "vLLM's Marlin kernel zeroes the many subnormal scales of {modules}.")
STACKS_UNTRIED = in_vllm("stacks-untried", "Not every class of vLLM reads the scales of stacked experts.")
NAMES_UNKNOWN = CopyWarning(
    "names-unknown",
    "transformers renames this family's modules in ways not known here. It may misread the ignore list.",
)
NOT_KNOWN_LINEARS = CopyWarning(
    "not-known-linears", "Engines decode only Linears, and these quantized modules are not known to be such: {modules}."
)
