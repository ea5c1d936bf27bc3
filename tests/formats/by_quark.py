"""Run with a Python that has amd-quark: by_quark.py SOURCE FOLDER SCHEME...

Each scheme gets FOLDER/SCHEME, as Quark exports it, and FOLDER/SCHEME.pt with the weights as Quark decodes them.
"""

import sys

import torch
import transformers
from quark.torch import LLMTemplate, ModelQuantizer, export_safetensors, import_model_from_safetensors
from quark.torch.quantization import Int8PerChannelSpec, QLayerConfig
from quark.torch.utils.llm import preprocess_for_quantization

INT8_ROWS = Int8PerChannelSpec(ch_axis=0, symmetric=False, is_dynamic=False).to_quantization_spec()
MORE = {"fp8": {"kv_cache_scheme": "fp8", "attention_scheme": "fp8"}, "mxfp4": {"layer_config": {"*attn*": "ptpc_fp8"}}}


def load(source):
    model = transformers.AutoModelForCausalLM.from_pretrained(source)
    preprocess_for_quantization(model)
    return model


if __name__ == "__main__":
    source, folder, *schemes = sys.argv[1:]
    LLMTemplate.register_scheme("int8-rows", QLayerConfig(weight=INT8_ROWS))
    for scheme in schemes:
        model = load(source)
        quantizer = ModelQuantizer(LLMTemplate.get(model.config.model_type).get_config(scheme, **MORE.get(scheme, {})))
        tokens = torch.utils.data.DataLoader(torch.arange(3, 35).view(2, 16))
        export_safetensors(quantizer.freeze(quantizer.quantize_model(model, tokens)), f"{folder}/{scheme}")
        layers = import_model_from_safetensors(load(source), f"{folder}/{scheme}").named_modules()
        weights = {f"{name}.weight": it._get_qweight(it.weight) for name, it in layers if hasattr(it, "_get_qweight")}
        torch.save(weights, f"{folder}/{scheme}.pt")
