"""What the files of a model's folder are, by their names."""

import re

CONFIG, INDEX, LONE_SHARD = "config.json", "model.safetensors.index.json", "model.safetensors"
RECIPE, QUANTIZATION_MD, MANIFEST = "recipe.yaml", "QUANTIZATION.md", "MANIFEST.json"
QUANTIZER_SCRIPT, CONVERTER_SCRIPT = "quantize_fp8.py", "convert_weights.py"
SCRIPTS = (QUANTIZER_SCRIPT, CONVERTER_SCRIPT, "parity.py")  # people publish these beside a copy

CARD = "README.md"

# The files that a copy does not take, by the edition of the rules. Each group's name is the reason that is reported.
LEFT_BEHIND = {
    1: r"""(?P<hidden> \..* )
    | (?P<in_a_subfolder> .*/.* )
    | (?P<describes_the_source> README\.md | MANIFEST\.json | QUANTIZATION\.md | recipe\.yaml
        | (hf_quant|quantize|quantization)_config\.json )
    | (?P<weights_in_another_format> (?!training_args).*
        \.(bin|ckpt|ggml|gguf|h5|keras|msgpack|onnx|onnx_data|ot|pt|pth|tflite) (\.index\.json)? )""",
    2: r"""(?P<hidden> (.*/)? \..* | .*/ | (.*/)? __pycache__/.* )
    | (?P<describes_the_source> README\.md | MANIFEST\.json | QUANTIZATION\.md | recipe\.yaml
        | (hf_quant|quantize|quantization)_config\.json | quantize_fp8\.py | convert_weights\.py | parity\.py )
    | (?P<a_second_set_of_weights> consolidated[^/]*\.(safetensors|pth)(\.index\.json)? | params\.json
        | model\.(fp16|bf16|fp32) [^/]* \.(safetensors|json) | model\.safetensors\.index\.[^/]+\.json )
    | (?P<weights_in_another_format> (onnx|openvino|original|coreml|metal|mlx|gguf|tflite|nemo) / .*
        | (pytorch_)?model([-.][^/]*)? \.(bin|pt|pth) (\.index\.json)? | (.*/)? openvino_[^/]*
        | .* \.(ckpt|ggml|gguf|h5|keras|mlmodel|msgpack|nemo|onnx|onnx_data|ot|tflite) (\.(index|data|meta)[^/]*)? )
    | (?P<the_state_of_training> (checkpoint-\d+|global_step\d+|runs) / .*
        | (optimizer|scheduler|scaler|rng_state(_\d+)?) \.(bin|pt|pth) )""",
}
PICKLES = (".bin", ".pt", ".pth")
SHARD = re.compile(r"model\.safetensors|[^/]*-\d+-of-\d+\.safetensors")
SENTENCE_MODULE = re.compile(r"(\w+_)?\d+_\w+")  # a folder of sentence-transformers, such as 2_Dense
# What people publish beside a copy, or their tools leave there, and no loader reads. Anything else fails a check.
HARMLESS = re.compile(
    r"""README\.md | MANIFEST\.json | parity[-.]([^/]*\.)?(md|json|png) | lost\+found/.*
    | (?i: (LICEN[CS]E|NOTICE|COPYING) (-[\w-]+)? (\.md|\.txt)? )
    | \.[^/]* (?<!\.safetensors) (?<!\.bin) (?<!\.pt) (?<!\.gguf) /?""",
    re.VERBOSE | re.DOTALL,
)
OF_A_TOKENIZER = r"""[^/]*(token|vocab|merges|chat_template|tekken)[^/]* | [^/]*\.(model|spm|jinja)
    | bpe\.codes | dict\.txt | (byte_maps|emoji|normalizer|word_shape|word_pronunciation)\.json"""
# Files whose absence changes how a model loads or answers.
READ_BY_LOADERS = re.compile(
    rf"""(.*/)? ( [^/]*config[^/]*\.json | modules\.json | {OF_A_TOKENIZER}
    | (?!training_args) [^/]*\.(safetensors|pt|pth|bin|py) )""",
    re.VERBOSE | re.DOTALL,
)
# A tensor of one more layer of the model, as a draft layer for speculative decoding is.
LAYER_TENSOR = re.compile(r"(.*\.)?(mtp|nextn)[._]|model\.(language_model\.)?layers\.\d+\.")
