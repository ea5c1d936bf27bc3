"""As editions 1 and 2 wrote it. Never edit these words: they are hashed."""

from collections.abc import Iterator, Sequence

from clef_fp8.base.log import some_of
from clef_fp8.base.options import Options
from clef_fp8.checkpoint.clef import CLEF_CODE
from clef_fp8.checkpoint.quantization import COMPRESSED, FP8
from clef_fp8.checkpoint.source import Source
from clef_fp8.checkpoint.tensors import Tensor
from clef_fp8.families.family import Family, Stacks
from clef_fp8.families.modules import ModuleRules, find_row, list_gpus
from clef_fp8.make.decide.conversion import Conversion, Decisions
from clef_fp8.make.decide.converter import Converter
from clef_fp8.make.decide.requantize import Requantizer
from clef_fp8.make.decide.stacking import expert_pattern

OLD_OPENING = """# Changes to the original model

This is a modified copy, made with `{script}` of clef-fp8 and no calibration data.

- {converted:,} weights {summary}.
- The other {skipped:,} tensors are the original's, bit for bit.
- `config.json` and the index describe the new weights. The files that were copied are unchanged.

`MANIFEST.json` names the source and gives the options, the measured error and each file's SHA-256.
"""
HOW_TO_CHECK = {
    1: "Check this folder against it with `python {script} --verify .`\n",
    2: "To check this folder, install clef-fp8 from a place that you trust: code in the folder cannot vouch for it.\n"
    "`{command} --verify FOLDER` holds the files against the manifest, and with `--src ORIGINAL` against what\n"
    "the original gives.\n",
}
OLD_LOADING_CLEF = (
    "\n## Loading with Clef's code\n\nClef calls the inner model directly, and so passes by the hook in which "
    "transformers would unpack these\nweights. Have them unpacked while loading, or every request fails. This saves no "
    "memory; vLLM does.\n\n```python\nfrom joint_schema_model import load_release_model\nfrom transformers import {}\n"
    '\nmodel, processor = load_release_model(".", quantization_config={})\n```\n'
)
OLD_NOT_LOADING = (
    "\n## Loading with transformers\n\nIt cannot use this copy; see the known limits. It reads what\n"
    "`convert-weights --src FOLDER --dst PLAIN --scheme bf16` makes of it.\n"
)
T5_12, V0_22, TURING = "transformers 5.12 ", "vLLM 0.22 ", "On NVIDIA cards vLLM needs Turing or later"
OLD_KEYS = "Readers with compressed-tensors 0.12 or older refuse llm-compressor's keys scale_dtype and zp_dtype."
OLD_RENAMED = (
    f"{T5_12}renames this architecture's modules, and in this format may take kept ones as quantized. "
    "It reads convert-weights' fp8 format."
)
OLD_RECIPE_LIMITS = {
    "qwen3_5": "The ignore list is llm-compressor's. Loaded as a text model (AutoModelForCausalLM), this copy gets "
    "wrong in_proj_a and in_proj_b, with no error. Load the whole model, or use convert-weights.",
    "llama4": f"{T5_12}loads random experts from this copy.\n{V0_22}refuses its q_proj and k_proj. "
    "Use convert-weights.",
    "deepseek_v4": f"{V0_22}needs a scale_fmt for DeepSeek-V4. Use convert-weights.",
    "jamba lfm2 lfm2_moe lfm2_vl": f"{V0_22}cannot load this architecture's mixers quantized. Use convert-weights, "
    "which keeps them.",
}


def name_class(source: Source) -> str:
    classes, own_code = source.config.get("architectures"), source.config.get("auto_map")
    name = classes[0] if isinstance(classes, list) and classes else "AutoModel"
    if isinstance(own_code, dict):
        name = next((auto for auto, path in own_code.items() if str(path).endswith(f".{name}")), name)
    return name if isinstance(name, str) and name.isascii() and name.isidentifier() else "AutoModel"


def describe_old_loading(edition: int, source: Source, method: str | None, limits: Sequence[str]) -> str:
    config, loader = "CompressedTensorsConfig" if method == COMPRESSED else "FineGrainedFP8Config", name_class(source)
    unpacking = f"{config}(run_compressed=False)" if method == COMPRESSED else f"{config}(dequantize=True)"
    if edition == 2 and any(limit.startswith(T5_12) for limit in limits):
        return OLD_NOT_LOADING
    if method and CLEF_CODE in source.copied:
        return OLD_LOADING_CLEF.format(config, unpacking)
    library, call, option = "transformers", f"{loader}.from_pretrained", f"quantization_config={unpacking}"
    if source.is_sentence_transformer:
        library, loader, call = "sentence_transformers", "SentenceTransformer", "SentenceTransformer"
        option = f'model_kwargs={{"quantization_config": {unpacking}}}'
    text = f"\n## Loading with {library}\n\n```python\nfrom {library} import {loader}\n"
    if method:
        text += f'from transformers import {config}\n\nmodel = {call}(".", {option})\n```\n'
        text += "\nThis unpacks the weights while it loads them, and so saves no memory. vLLM does.\n"
    else:
        text += f'\nmodel = {call}(".")\n```\n'
    return text if edition == 2 else ""


def write_old_text(source: Source, made: Conversion, summary: str, limits: Sequence[str], gpus: str | None) -> str:
    counts = {"converted": len(made.converting), "skipped": len(made.skipped)}
    text = OLD_OPENING.format(script=made.script, summary=summary, **counts)
    text += HOW_TO_CHECK[made.edition].format(script=made.script, command=made.script[:-3].replace("_", "-"))
    text += describe_old_loading(made.edition, source, made.method, limits)
    if gpus and made.edition == 2:
        text += "\n## Several GPUs\n\n"
        text += f"Tensor-parallel sizes that the blocks allow, of the powers of two up to 16: {gpus}.\n"
    return text + ("\n## Known limits\n\n" if limits else "") + "".join(f"- {limit}\n" for limit in limits)


def list_old_compressed_limits(weights: Sequence[Tensor], block: Sequence[int], reads_experts: bool) -> Iterator[str]:
    if not reads_experts and any(".experts." in weight.name or len(weight.shape) == 3 for weight in weights):
        yield f"{T5_12}drops the scales of experts in this format and loads wrong weights. Use vLLM."
    if any(1 < block[0] < weight.shape[0] and weight.shape[1] <= block[1] for weight in weights):
        yield f"{T5_12}cannot unpack a weight that is only one block wide. Use vLLM, or narrower blocks."


def describe_old_recipe(source: Source, made: Conversion, modules: ModuleRules) -> str:
    weights, (rows, columns) = [job.source for job in made.converting], made.options["block_size"]
    limits = list(list_old_compressed_limits(weights, (rows, columns), False))
    if made.edition == 2:
        limits += [OLD_RENAMED] * modules.renamed_otherwise
        limits += [*find_row(OLD_RECIPE_LIMITS, source.config, "").splitlines(), OLD_KEYS]
    summary = f"become FP8 (E4M3), with one BF16 scale for each {rows}×{columns} block"
    return write_old_text(source, made, summary, limits, list_gpus(modules, weights, (rows, columns), source.config))


OLD_CPU = "vLLM's CPU build refuses this. It runs W4A16 and W8A8."
OLD_MI210 = "vLLM crashes on this scheme on an AMD MI210 (gfx90a). int8 and fp8-block run there."
# Each scheme's summary, and then its limits.
OLD_SCHEMES = {
    "fp8-block": ["FP8 (E4M3), with one {power}scale for each {rows}×{columns} block, in the {format} format",
        "vLLM's CPU build refuses block FP8 without Intel AMX."],
    "fp8-channel": ["FP8 (E4M3), with one scale for each row, in the compressed-tensors format", OLD_MI210],
    "fp8-tensor": ["FP8 (E4M3), with one scale for each weight, in the fp8 format", OLD_MI210,
        f"{T5_12}ignores these scales and loads wrong weights, with no error. Use vLLM or SGLang."],
    "int8": ["INT8, with one scale for each row, in the compressed-tensors format"],
    "bf16": ["BF16"],
    "FP8_DYNAMIC": ["FP8 (E4M3), with one scale for each row",
        f"{TURING}, and before Ada it leaves the activations in 16 bits.", OLD_MI210, OLD_CPU],
    "W8A8": ["INT8, with one scale for each row", f"{TURING}, and has no INT8 kernel from Blackwell on."],
    "W4A16": ["packed INT4, with one scale for each {group_size} columns of a row", f"{TURING}."],
    "W8A16": ["packed INT8, with one scale for each {group_size} columns of a row", f"{TURING}.",
        "On an AMD MI210, vLLM 0.22 runs this only in F16, or with Conch. 0.35 runs it.", OLD_CPU],
    "NVFP4A16": ["NVFP4, with one FP8 scale{searched} for each 16 columns of a row",
        f"{TURING}. It refuses this on an AMD MI210, where W4A16 runs.", OLD_CPU],
    "MXFP4": ["MXFP4, with one power-of-two scale for each 32 columns of a row",
        "On NVIDIA cards vLLM needs Ampere or later, and on Blackwell it rounds the activations to 4 bits even for "
        "MXFP4A16. On an AMD MI210, vLLM 0.22 refuses this, and 0.35 emulates it; W4A16 runs there.", OLD_CPU],
    "MXFP8": ["MXFP8, with one power-of-two scale for each 32 columns of a row",
        f"{TURING}, and before Blackwell it leaves the activations in 16 bits. On Blackwell it rounds them even for "
        "MXFP8A16. On an AMD MI210 it emulates this.", OLD_CPU],
}  # fmt: skip


def list_old_source_limits(converter: Converter, decisions: Decisions) -> Iterator[str]:
    if not isinstance(converter, Requantizer):
        return
    yield "The error is measured against the quantized source, and comes on top of that source's own."
    if (scheme := converter.format.name) != "bf16":
        kinds = converter.kinds
        yield f"{scheme.upper()} made from the BF16 original would have less error than this, made from {kinds}."
    if restored := sorted(name for name, chosen in decisions.schemes.items() if chosen != scheme):
        yield f"Ignored, and so restored to BF16 instead: {some_of(restored)}."
    if decisions.dropped:
        yield f"The source's activation scales are left out: {some_of(decisions.dropped)}."


def list_old_family_limits(made: Conversion, options: Options, family: Family, model_type: object) -> Iterator[str]:
    experts = [job for job in made.jobs if expert_pattern(Stacks()).fullmatch(job.outputs[0].name)]
    has_quantized_experts = any(job.converts for job in experts)
    if options.format == COMPRESSED and family.renamed_otherwise:
        yield OLD_RENAMED
    if options.format == FP8 and experts and family.reads_only_stacks:
        yield f"{T5_12}reads these experts only in stacks, and loads random ones, with no error. Use vLLM."
    if options.block != (128, 128) and has_quantized_experts:
        yield "vLLM chooses its kernels for experts as if blocks were 128×128 (read in its code, not run)."
    if model_type == "deepseek_v4" and not options.scale_fmt:
        yield f"{V0_22}needs a scale_fmt for DeepSeek-V4. Use --scheme fp8-block --scale-fmt ue8m0."
    if (model_type, options.scheme, options.format) == ("mistral3", "fp8-block", FP8):
        yield f"{V0_22}refuses this architecture's blocks in the fp8 format. Use --format compressed-tensors."
    if (model_type, options.format) == ("nemotron_h", FP8) and has_quantized_experts:
        yield f"{V0_22}takes these experts to have a gate in the fp8 format. Use --scheme fp8-channel."
    if model_type in ("zamba", "zamba2") and options.format == COMPRESSED:
        yield f"{T5_12}may take kept layers that share their weights as quantized (read, not run)."


def describe_old_copy(converter: Converter, made: Conversion, family: Family) -> str:
    source, options, weights = converter.source, converter.options, converter.list_weights(made.decisions)
    scheme, (rows, columns) = str(options.scheme), options.block
    summary, *own_limits = OLD_SCHEMES.get(scheme) or OLD_SCHEMES[scheme.removesuffix("A16")]
    block = options.block if scheme == "fp8-block" else (1, 1)
    if options.group_size not in (None, 32, 64, 128):
        own_limits.insert(1, f"vLLM's GPU kernels take groups of 32, 64 or 128, not {options.group_size}.")
    limits = list(list_old_source_limits(converter, made.decisions))
    if options.format == COMPRESSED:
        limits += list_old_compressed_limits(weights, block, family.unstacks_compressed)
    limits += own_limits
    if ragged := sorted(weight.name for weight in weights if weight.shape and weight.shape[0] % block[0]):
        limits.append(f"{T5_12}refuses or misreads partial blocks, as in {some_of(ragged, 1)}. Use vLLM or SGLang.")
    theirs = {"q_proj", "k_proj", "v_proj", "gate_proj", "up_proj", "w1", "w3", "q_a_proj", "kv_a_proj_with_mqa"}
    if shared := sorted({name for group in made.decisions.fused for name in group} - theirs):
        limits.append(
            f"Here {', '.join(shared)} share the global scale of their fused layer, as vLLM needs. llm-compressor "
            "gives each its own, so its copy differs in those weights, and vLLM would make some of them too small."
        )
    limits += [OLD_KEYS] * scheme.isupper()
    if options.include and (included := sorted(each.module for each in weights if not family.is_linear(each.module))):
        limits.append(f"Taken for Linears on the word of --include, and not checked: {some_of(included)}.")
    if made.edition == 2 and made.method:
        limits += list_old_family_limits(made, options, family, source.config.get("model_type"))
    words = {
        "power": "power-of-two " * bool(options.scale_fmt),
        "searched": ", chosen by least error," * options.search_scales,
    }
    summary = summary.format(rows=rows, columns=columns, **words, **vars(options))
    gpus = list_gpus(family, weights, block, source.config) if scheme == "fp8-block" else None
    return write_old_text(source, made, f"become {summary}", limits, gpus)
