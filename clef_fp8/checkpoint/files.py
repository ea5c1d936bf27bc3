"""What the files of a model's folder are, by their names."""

import re
from collections.abc import Collection

CONFIG, INDEX, LONE_SHARD = "config.json", "model.safetensors.index.json", "model.safetensors"
RECIPE, QUANTIZATION_MD, MANIFEST, CARD = "recipe.yaml", "QUANTIZATION.md", "MANIFEST.json", "README.md"
QUANTIZER_SCRIPT, CONVERTER_SCRIPT = "quantize_fp8.py", "convert_weights.py"
SCRIPTS = (QUANTIZER_SCRIPT, CONVERTER_SCRIPT, "parity.py")  # people publish these beside a copy

# Loaders search a folder's names for these, transformers even across two names.
SOUGHT = (
    r"tekken|token\w*(.model|.?(j\w*)?/?$)|(izer|^).json|(merges|vocab|spm|izer)_file|\.json/"
    r"|consolidated.*safetensors|quant_config\.json"
)
NOT_SOUGHT = f"(?!.*({SOUGHT}))"
# What people publish beside a copy, or their tools leave there, and no loader reads. Anything else fails a check.
HARMLESS = re.compile(
    rf"""{NOT_SOUGHT} (?: README\.md | MANIFEST\.json | (parity[-.]([^/]*\.)? | report(-[\w-]+)?\.) (md|json|png)
    | (?i: (LICEN[CS]E|NOTICE|COPYING) (-[\w-]+)? (\.md|\.txt)? )
    | (\.[^/]* | lost\+found/.*) (?<!\.safetensors) (?<!\.bin) (?<!\.pt) (?<!\.gguf) /? )""",
    re.VERBOSE | re.DOTALL,
)
OF_A_TOKENIZER = r"""[^/]*(token|vocab|merges|chat_template|tekken)[^/]* | [^/]*\.(model|spm|jinja)
    | bpe\.codes | dict\.txt | (byte_maps|emoji|normalizer|word_shape|word_pronunciation)\.json"""
# A report and its figure, under a name of the user's. With no other dot, it cannot pass for tokenizer.model.v3.
REPORT = re.compile(rf"{NOT_SOUGHT}(?!QUANTIZATION\.md)[\w -]+\.(md|png)")
# Files whose absence changes how a model loads or answers.
READ_BY_LOADERS = re.compile(
    rf"""(.*/)? ( [^/]*config[^/]*\.json | modules\.json | {OF_A_TOKENIZER}
    | (?!training_args\.bin\Z) [^/]*\.(safetensors|pt|pth|bin|py) )""",
    re.VERBOSE | re.DOTALL,
)


def list_unexcused(names: Collection[str]) -> list[str]:
    """The files of a copy that a check must account for. A model's own code could read what looks like a report."""
    has_code = any(name.endswith(".py") and name not in SCRIPTS for name in names)
    return [name for name in names if not HARMLESS.fullmatch(name) and (has_code or not REPORT.fullmatch(name))]
