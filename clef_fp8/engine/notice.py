"""QUANTIZATION.md, the notice of changes. It depends on the design alone, so its hash is the same anywhere."""

from clef_fp8.engine.design import Design
from clef_fp8.engine.source import Source
from clef_fp8.models.clef import CLEF_CODE
from clef_fp8.models.files import CONFIG, MANIFEST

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

model, processor = load_release_model(".", quantization_config={config}({option}))
```
"""


def command_of(script: str) -> str:
    return script.removesuffix(".py").replace("_", "-")


def write_notice(source: Source, design: Design) -> bytes:
    text = (
        f"# Changes to the original model\n\n"
        f"This is a modified copy, made with `{design.script}` of clef-fp8 and no calibration data.\n\n"
        f"- {len(design.converting):,} weights {design.summary}.\n"
        f"- The other {len(design.kept):,} tensors are the original's, bit for bit.\n"
        f"- `{CONFIG}` and the index describe the new weights. The files that were copied are unchanged.\n\n"
        f"`{MANIFEST}` names the source and gives the options, the measured error and each file's SHA-256.\n"
    )
    text += HOW_TO_CHECK[design.rules].format(script=design.script, command=command_of(design.script))
    method = design.config.get("quantization_config", {}).get("quant_method")
    if method == "fp8" and CLEF_CODE in source.copied:
        text += LOADING_CLEF.format(config="FineGrainedFP8Config", option="dequantize=True")
    elif method and CLEF_CODE in source.copied:
        text += LOADING_CLEF.format(config="CompressedTensorsConfig", option="run_compressed=False")
    if design.warnings:
        text += "\n## Known limits\n\n" + "".join(f"- {warning}\n" for warning in design.warnings)
    return text.encode(errors="backslashreplace")
