"""QUANTIZATION.md, the notice of changes. It depends on the design alone, so its hash is the same anywhere."""

from clef_fp8.base.jsonfile import Json
from clef_fp8.checkpoint.clef import CLEF_CODE
from clef_fp8.checkpoint.files import CONFIG, MANIFEST
from clef_fp8.checkpoint.source import Source
from clef_fp8.make.decide.conversion import Conversion

# By the edition of the rules.
HOW_TO_CHECK = {
    1: "Check this folder against it with `python {script} --verify .`\n",
    2: (
        "To check this folder, install clef-fp8 from a place that you trust: code in the folder cannot vouch for it.\n"
        "`{command} --verify FOLDER` holds the files against the manifest, and with `--src ORIGINAL` against what\n"
        "the original gives.\n"
    ),
}
LOADING_CLEF = """
## Loading with Clef's code

Clef calls the inner model directly, and so passes by the hook in which transformers would unpack these
weights. Have them unpacked while loading, or every request fails. This saves no memory; vLLM does.

```python
from joint_schema_model import load_release_model
from transformers import {config}

model, processor = load_release_model(".", quantization_config={unpacking})
```
"""
LOADING = """
## Loading with {library}

```python
{imports}

model = {call}
```
"""
SAVES_NO_MEMORY = "\nThis unpacks the weights while it loads them, and so saves no memory. vLLM does.\n"
NOT_LOADING = """
## Loading with transformers

It cannot use this copy; see the known limits. It reads what
`convert-weights --src FOLDER --dst PLAIN --scheme bf16` makes of it.
"""
UNUSABLE = "transformers 5.12 "  # begins each warning that means so


def command_of(script: str) -> str:
    return script.removesuffix(".py").replace("_", "-")


def name_loader(config: Json) -> str:
    """The model's class, or for a model that brings its own code, the Auto class that finds it."""
    classes, own_code = config.get("architectures"), config.get("auto_map")
    name = classes[0] if isinstance(classes, list) and classes else "AutoModel"
    if isinstance(own_code, dict):
        name = next((auto for auto, path in own_code.items() if str(path).endswith(f".{name}")), name)
    return name if isinstance(name, str) and name.isascii() and name.isidentifier() else "AutoModel"


def describe_loading(source: Source, conversion: Conversion) -> str:
    unpacking, config = conversion.unpacking, str(conversion.unpacking).partition("(")[0]
    if conversion.rules > 1 and any(warning.startswith(UNUSABLE) for warning in conversion.warnings):
        return NOT_LOADING
    if unpacking and CLEF_CODE in source.copied:
        return LOADING_CLEF.format(config=config, unpacking=unpacking)
    if conversion.rules == 1:
        return ""
    library, loader = "transformers", name_loader(source.config)
    call, option = f"{loader}.from_pretrained", f"quantization_config={unpacking}"
    if "modules.json" in source.copied:
        library, loader = "sentence_transformers", "SentenceTransformer"
        call, option = loader, f'model_kwargs={{"quantization_config": {unpacking}}}'
    imports = f"from {library} import {loader}"
    if not unpacking:
        return LOADING.format(library=library, imports=imports, call=f'{call}(".")')
    imports += f"\nfrom transformers import {config}"
    return LOADING.format(library=library, imports=imports, call=f'{call}(".", {option})') + SAVES_NO_MEMORY


def write_quantization_md(source: Source, conversion: Conversion) -> bytes:
    text = (
        f"# Changes to the original model\n\n"
        f"This is a modified copy, made with `{conversion.script}` of clef-fp8 and no calibration data.\n\n"
        f"- {len(conversion.converting):,} weights {conversion.summary}.\n"
        f"- The other {len(conversion.kept):,} tensors are the original's, bit for bit.\n"
        f"- `{CONFIG}` and the index describe the new weights. The files that were copied are unchanged.\n\n"
        f"`{MANIFEST}` names the source and gives the options, the measured error and each file's SHA-256.\n"
    )
    text += HOW_TO_CHECK[conversion.rules].format(script=conversion.script, command=command_of(conversion.script))
    text += describe_loading(source, conversion)
    if conversion.parallelism:
        text += f"\n## Several GPUs\n\n{conversion.parallelism}\n"
    if conversion.warnings:
        text += "\n## Known limits\n\n" + "".join(f"- {warning}\n" for warning in conversion.warnings)
    return text.encode(errors="backslashreplace")
