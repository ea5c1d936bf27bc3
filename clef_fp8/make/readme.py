"""QUANTIZATION.md and the model card: advice, on whose words no proof depends."""

from clef_fp8.base.jsonfile import Json
from clef_fp8.base.warnings import TRANSFORMERS
from clef_fp8.checkpoint.clef import CLEF_CODE
from clef_fp8.checkpoint.files import QUANTIZATION_MD
from clef_fp8.checkpoint.quantization import COMPRESSED, FP8
from clef_fp8.checkpoint.source import Source
from clef_fp8.make.decide.conversion import Conversion

OPENING = """# Changes to the original model

This is a modified copy, made with `{script}` of clef-fp8 and no calibration data.

- {converted:,} weights {summary}.
- The other {skipped:,} tensors are the original's, bit for bit.
- `config.json` and the index describe the new weights. The files that were copied are unchanged.

`MANIFEST.json` names the source and gives the options, the measured error and each file's SHA-256.
To check this folder, install clef-fp8 from a place that you trust: code in the folder cannot vouch for it.
`{command} --verify FOLDER` checks the files against the manifest, and with `--src ORIGINAL` against the original.
"""
LOADING = "\n## Loading with {library}\n\n```python\n{imports}\n\n{call}\n```\n"
SAVES_NO_MEMORY = "\nThis dequantizes the weights, and so saves no memory. vLLM leaves them quantized.\n"
CLEF_NEEDS_IT = "Clef's code bypasses the hook that would do it later, so without this every request fails.\n"
NOT_LOADING = (
    "\n## Loading with transformers\n\nIt cannot use this copy; see the known limits. It reads what\n"
    "`convert-weights --src FOLDER --dst BF16_FOLDER --scheme bf16` makes of it.\n"
)
DEQUANTIZE = {COMPRESSED: "CompressedTensorsConfig(run_compressed=False)", FP8: "FineGrainedFP8Config(dequantize=True)"}


def name_loader(source: Source) -> str:
    """The model's class, or for a model that brings its own code, the Auto class that finds it."""
    classes, own_code = source.config.get("architectures"), source.config.get("auto_map")
    name = classes[0] if isinstance(classes, list) and classes else "AutoModel"
    if isinstance(own_code, dict):
        name = next((auto for auto, path in own_code.items() if str(path).endswith(f".{name}")), name)
    return name if isinstance(name, str) and name.isascii() and name.isidentifier() else "AutoModel"


def describe_loading(source: Source, conversion: Conversion) -> str:
    if any(limit.engine == TRANSFORMERS and limit.version for limit in conversion.limits):
        return NOT_LOADING
    config, library, loader = DEQUANTIZE.get(str(conversion.method)), "transformers", name_loader(source)
    call, option, note = f"model = {loader}.from_pretrained", f"quantization_config={config}", SAVES_NO_MEMORY
    if config and CLEF_CODE in source.copied:
        library, loader, note = "joint_schema_model", "load_release_model", note + CLEF_NEEDS_IT
        call = f"model, processor = {loader}"
    elif "modules.json" in source.copied:
        library, loader, call = "sentence_transformers", "SentenceTransformer", "model = SentenceTransformer"
        option = f'model_kwargs={{"quantization_config": {config}}}'
    imports = f"from {library} import {loader}"
    if not config:
        return LOADING.format(library=library, imports=imports, call=f'{call}(".")')
    imports += f"\nfrom transformers import {config.partition('(')[0]}"
    return LOADING.format(library=library, imports=imports, call=f'{call}(".", {option})') + note


def write_quantization_md(source: Source, conversion: Conversion) -> str:
    script, counts = conversion.script, {"converted": len(conversion.converting), "skipped": len(conversion.skipped)}
    command = script.removesuffix(".py").replace("_", "-")
    text = OPENING.format(script=script, command=command, summary=conversion.summary, **counts)
    text += describe_loading(source, conversion)
    text += f"\n## Several GPUs\n\n{conversion.parallelism}\n" if conversion.parallelism else ""
    if conversion.limits:
        text += "\n## Known limits\n\n" + "".join(f"- {limit}\n" for limit in conversion.limits)
    return text


# These name formats of the source's files, which the copy does not have.
STALE_TAGS = {"onnx", "openvino", "gguf", "coreml", "transformers.js", "fp8", "int8", "compressed-tensors"}


def write_card(source: Source, conversion: Conversion) -> bytes:
    """It stays out of a manifest's `files`, so people may edit it."""
    from huggingface_hub import ModelCardData  # slow to import

    repo, _, revision = (source.origin.name or "").partition("@")
    method, tags = conversion.method, source.card.get("tags", [])
    tags = [tag for tag in ([tags] if isinstance(tags, str) else tags) if tag.lower() not in STALE_TAGS]
    metadata: Json = source.card | {"tags": [*tags, method] if method else tags or None}
    if repo:
        metadata |= {"base_model": repo, "base_model_relation": "quantized" if method else None}
        about = f"A copy of [{repo}](https://huggingface.co/{repo}) at revision `{revision}`, under its licence."
    else:
        about = "The original was a folder with no checked name. Before you publish this, add its name as `base_model`."
    changes = conversion.texts[QUANTIZATION_MD].partition("\n\n")[2]
    title = f"{repo.partition('/')[2] or 'A model'} in {conversion.recipe['scheme']}"
    text = f"---\n{ModelCardData(**metadata).to_yaml()}\n---\n\n# {title}\n\n{about}\n\n{changes}"
    return text.encode(errors="backslashreplace")
