"""What the files of a model's folder are, by their names."""

import re

CONFIG, INDEX, LONE_SHARD = "config.json", "model.safetensors.index.json", "model.safetensors"
RECIPE, NOTICE, MANIFEST = "recipe.yaml", "QUANTIZATION.md", "MANIFEST.json"
QUANTIZER_SCRIPT, CONVERTER_SCRIPT = "quantize_fp8.py", "convert_weights.py"
SCRIPTS = (QUANTIZER_SCRIPT, CONVERTER_SCRIPT, "parity.py")  # people publish these beside a copy

LEFT_BEHIND = re.compile(
    r"""\..* | .*/.* | README\.md | MANIFEST\.json | QUANTIZATION\.md | recipe\.yaml
    | (hf_quant|quantize|quantization)_config\.json
    | (?!training_args).*\.(bin|ckpt|ggml|gguf|h5|keras|msgpack|onnx|onnx_data|ot|pt|pth|tflite)(\.index\.json)?""",
    re.VERBOSE | re.DOTALL,
)
# What people publish beside a copy, or their tools leave there, and no loader reads. Anything else fails a check.
HARMLESS = re.compile(
    r"""README\.md | MANIFEST\.json | parity[-.]([^/]*\.)?(md|json|png) | lost\+found/.*
    | (?i: (LICEN[CS]E|NOTICE|COPYING) (-[\w-]+)? (\.md|\.txt)? )
    | \.[^/]* (?<!\.safetensors) (?<!\.bin) (?<!\.pt) (?<!\.gguf) /?""",
    re.VERBOSE | re.DOTALL,
)
# Files whose absence changes how a model loads or answers.
READ_BY_LOADERS = re.compile(
    r"""(.*/)? ( [^/]*config[^/]*\.json | [^/]*(token|vocab|merges|chat_template|tekken)[^/]* | modules\.json
    | [^/]*\.(safetensors|pt|pth|bin|py|jinja|model|spm) )""",
    re.VERBOSE | re.DOTALL,
)
