"""QUANTIZATION.md and the model card: advice, on whose words no proof depends."""

import re
import shlex
from collections.abc import Mapping
from pathlib import Path

from clef_fp8.base.jsonfile import Json
from clef_fp8.base.log import format_size, printable
from clef_fp8.base.warnings import TRANSFORMERS, VERSIONS, VLLM
from clef_fp8.checkpoint.clef import CLEF_CODE
from clef_fp8.checkpoint.quantization import COMPRESSED, FP8
from clef_fp8.checkpoint.source import Source
from clef_fp8.formats.compressed_tensors import MIXED_FORMAT
from clef_fp8.kernels.jobs import count_output
from clef_fp8.make.decide.conversion import Conversion

OPENING = """# Changes to the original model

This is a modified copy, made with `{script}` of clef-fp8 and {data}.

- {converted:,} weights {summary}.
- The other {skipped:,} tensors are the original's, bit for bit.
- The weights take {1}, and the original's {0}.
- `config.json` and the index describe the new weights. The files that were copied are unchanged.

`MANIFEST.json` names the source and gives the options, the measured error and each file's SHA-256.
To check this folder, install clef-fp8 from a place that you trust: code in the folder cannot vouch for it.
`{command} --verify FOLDER` checks the files against the manifest, and with `--src ORIGINAL` against the original.
"""
LOADING = "\n## Loading with {library}\n\n```python\n{lines}\n```\n{note}"
SERVING = "\n## Serving with vLLM\n\n```sh\nvllm serve {name}\n```\n"
SAVES_NO_MEMORY = "\nThis dequantizes the weights, and so saves no memory. vLLM leaves them quantized.\n"
CLEF_NEEDS_IT = "Clef's code bypasses the hook that would do it later, so without this every request fails.\n"
NOT_LOADING = (
    "\n## Loading with transformers\n\nIt cannot use this copy; see the known limits. It reads what\n"
    "`convert-weights --src FOLDER --dst BF16_FOLDER --scheme bf16` makes of it.\n"
)
DEQUANTIZE = {COMPRESSED: "CompressedTensorsConfig(run_compressed=False)", FP8: "FineGrainedFP8Config(dequantize=True)"}
MARKUP = re.compile(r"[\\`*~$&<>[\]]|(?<!\w)_|:(?=//)|(?<=www)\.|@")


def is_causal_lm(config: Mapping[str, object]) -> bool:
    has_head = re.search("CausalLM|LMHeadModel|ConditionalGeneration", str(config.get("architectures")))
    return bool(has_head) and not config.get("is_encoder_decoder")


def list_failing(conversion: Conversion, engine: str) -> list[str]:
    return sorted({version for limit in conversion.limits if limit.engine == engine for version in limit.versions})


def name_loader(source: Source) -> str:
    """The model's class; or the Auto class that finds it, for its own code or a name that transformers respells."""
    classes, own_code = source.config.get("architectures"), source.config.get("auto_map")
    name = str(classes[0]) if isinstance(classes, list) and classes else "AutoModel"
    if isinstance(own_code, dict):
        name = next((auto for auto, path in own_code.items() if str(path).endswith(f".{name}")), name)
    if name.endswith("ForConditionalGeneration") and "vision_config" in source.config:
        return "AutoModelForImageTextToText"
    name = "AutoModelForCausalLM" if name.endswith("ForCausalLM") else name
    return name if name.isascii() and name.isidentifier() else "AutoModel"


def describe_loading(source: Source, conversion: Conversion, name: str) -> str:
    if (failing := list_failing(conversion, TRANSFORMERS)) == list(VERSIONS[TRANSFORMERS]):
        return NOT_LOADING
    config, library, loader = DEQUANTIZE.get(str(conversion.method)), "transformers", name_loader(source)
    if conversion.config.get("quantization_config", {}).get("format") == MIXED_FORMAT:
        config = None  # told to dequantize, transformers 5.27 reads it all by its first scheme
    call, note = f"model = {loader}.from_pretrained", SAVES_NO_MEMORY if config else ""
    options = {"quantization_config": config} if config else {}
    if conversion.dequantizes_to_bf16:  # or the other weights would have another dtype
        options["dtype"] = '"bfloat16"'
    arguments = "".join(f", {key}={value}" for key, value in options.items())
    imports, more = {config.partition("(")[0]} if config else set(), []
    if conversion.method and CLEF_CODE in source.copied:
        library, loader, note = "joint_schema_model", "load_release_model", note + CLEF_NEEDS_IT
        more = [] if config else ["model.language_model.hf_quantizer.compressor.decompress_model(model.language_model)"]
        call = f"model, processor = {loader}"
    elif source.is_sentence_transformer:
        library, loader, call = "sentence_transformers", "SentenceTransformer", "model = SentenceTransformer"
        arguments = arguments and f", model_kwargs=dict({arguments[2:]})"
    elif "tokenizer_config.json" in source.copied:
        imports, more = imports | {"AutoTokenizer"}, [f"tokenizer = AutoTokenizer.from_pretrained({name!r})"]
    lines = [f"from {library} import {loader}", *(f"from transformers import {each}" for each in sorted(imports))]
    lines += ["", f"{call}({name!r}{arguments})", *more]
    note += "".join(f"\nNot with transformers {version}: see the known limits.\n" for version in failing)
    return LOADING.format(library=library, lines="\n".join(lines), note=note)


def write_quantization_md(source: Source, conversion: Conversion, name: str = ".") -> str:
    script = conversion.script
    counts: Json = {"converted": len(conversion.converting), "skipped": len(conversion.skipped)}
    counts |= {"data": "the calibration file beside it" if conversion.calibrated_on else "no calibration data"}
    command = script.removesuffix(".py").replace("_", "-")
    sizes = sum(each.size for each in source.tensors.values()), count_output(conversion.jobs)
    text = OPENING.format(
        *map(format_size, sizes), script=script, command=command, summary=conversion.summary, **counts
    )
    is_served = is_causal_lm(source.config) and CLEF_CODE not in source.copied
    if is_served and list_failing(conversion, VLLM) != list(VERSIONS[VLLM]):
        text += SERVING.format(name=shlex.quote(name))
    text += describe_loading(source, conversion, name)
    text += f"\n## Several GPUs\n\n{conversion.parallelism}\n" if conversion.parallelism else ""
    limits = [MARKUP.sub(r"\\\g<0>", printable(str(limit))) for limit in conversion.limits]
    return text + ("\n## Known limits\n\n" if limits else "") + "".join(f"- {limit}\n" for limit in limits)


# These name formats of the source's files, which the copy does not have.
STALE_TAGS = {"onnx", "openvino", "gguf", "coreml", "transformers.js", "fp8", "int8", "compressed-tensors"}


def write_card(source: Source, conversion: Conversion, destination: Path) -> bytes:
    """It stays out of a manifest's `files`, so people may edit it."""
    from huggingface_hub import ModelCardData  # slow to import

    repo, _, revision = (source.origin.name or "").partition("@")
    method, tags = conversion.method, source.card.get("tags", [])
    tags = [tag for tag in ([tags] if isinstance(tags, str) else tags) if tag.lower() not in STALE_TAGS]
    metadata: Json = dict(source.card)
    if list_failing(conversion, TRANSFORMERS) == list(VERSIONS[TRANSFORMERS]):
        metadata["library_name"] = "vllm" if list_failing(conversion, VLLM) != list(VERSIONS[VLLM]) else None
        tags = [tag for tag in tags if not tag.endswith("transformers")]
    metadata["tags"] = [*tags, method] if method else tags or None
    if repo:
        metadata |= {"base_model": repo, "base_model_relation": "quantized" if method else None}
        about = f"A copy of [{repo}](https://huggingface.co/{repo}) at revision `{revision}`, under its licence."
    else:
        about = "The original was a folder with no checked name. Before you publish this, add its name as `base_model`."
    name = printable(destination.absolute().name)
    changes = write_quantization_md(source, conversion, name).partition("\n\n")[2]
    title = f"{repo.partition('/')[2] or 'A model'} in {conversion.recipe['scheme']}"
    text = f"---\n{ModelCardData(**metadata).to_yaml()}\n---\n\n# {title}\n\n{about}\n\n{changes}"
    return text.encode(errors="backslashreplace")
