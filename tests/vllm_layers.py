"""Run with vLLM's Python: vllm_layers.py REPORT FOLDER...

vLLM builds each model, without weights, so the layers have the names that they have when it serves. For each layer the
report says which scheme vLLM's own config classes chose, and which of the checkpoint's tensors it would be given.
"""

import json
import re
import sys
from pathlib import Path
from unittest import mock

import torch
from safetensors import safe_open
from vllm.config import set_current_vllm_config
from vllm.distributed import destroy_model_parallel, init_distributed_environment, initialize_model_parallel
from vllm.engine.arg_utils import EngineArgs
from vllm.model_executor.layers.fused_moe import FusedMoE, UnquantizedFusedMoEMethod
from vllm.model_executor.layers.linear import LinearBase, UnquantizedLinearMethod
from vllm.model_executor.layers.quantization import fp8
from vllm.model_executor.model_loader.utils import initialize_model
from vllm.model_executor.models.utils import WeightsMapper


def resolve(config, get_quant_method, layer, prefix):
    """(type, strategy, block), or None for a layer that stays plain."""
    if isinstance(config, fp8.Fp8Config):
        # Choosing a kernel needs a GPU; choosing the method does not.
        with mock.patch.multiple(fp8, Fp8LinearMethod=mock.DEFAULT, Fp8MoEMethod=mock.DEFAULT):
            if not isinstance(get_quant_method(config, layer, prefix), mock.Mock):
                return None
        return "float", "block" if config.weight_block_size else "tensor", config.weight_block_size
    names = [prefix]
    if isinstance(layer, FusedMoE):
        config._add_fused_moe_to_target_scheme_map()
        names = [f"{prefix}.0.{name}_proj" for name in ("gate", "up", "down")]
    first, *others = (config.get_scheme_dict(layer, name) for name in names)
    assert all(other == first for other in others)
    return first and (first["weights"].type, first["weights"].strategy, first["weights"].block_structure)


def build(folder):
    settings = {"skip_tokenizer_init": True, "enforce_eager": True, "max_model_len": 128, "dtype": "bfloat16"}
    config = EngineArgs(model=str(folder), **settings).create_engine_config()
    kind, schemes = type(config.quant_config), {}
    get_quant_method = kind.get_quant_method

    def record(self, layer, prefix):
        if isinstance(layer, LinearBase | FusedMoE):
            schemes[layer] = resolve(self, get_quant_method, layer, prefix)
            is_moe = isinstance(layer, FusedMoE)
            return UnquantizedFusedMoEMethod(layer.moe_config) if is_moe else UnquantizedLinearMethod()
        return None

    with set_current_vllm_config(config), mock.patch.object(kind, "get_quant_method", record):
        init_distributed_environment(1, 0, f"file://{sys.argv[1]}.rendezvous", 0, "gloo")
        destroy_model_parallel()  # a mixture of experts needs other groups than a dense model
        initialize_model_parallel(1, 1)
        # The CPU build has no kernel for DeepSeek's attention, which holds no Linear of its own.
        with torch.device("meta"), mock.patch("vllm.model_executor.layers.mla.MLAAttention"):
            return initialize_model(config), schemes


def describe(folder):
    model, schemes = build(folder)
    with safe_open(folder / "model.safetensors", "pt") as file:
        stored = {name: (file.get_slice(name).get_dtype(), file.get_slice(name).get_shape()) for name in file.keys()}  # noqa: SIM118
    stored = dict((getattr(model, "hf_to_vllm_mapper", None) or WeightsMapper()).apply(stored.items()))
    layers = {}
    for name, layer in model.named_modules():
        if isinstance(layer, LinearBase | FusedMoE):
            parent, _, leaf = name.rpartition(".")
            members = "|".join([leaf, *model.packed_modules_mapping.get(leaf, [])])
            own = re.compile(rf"{re.escape(parent)}\.({members})\.(\d+\.\w+\.)?weight\w*").fullmatch
            layers[name] = {"scheme": schemes.get(layer), "tensors": {k: v for k, v in stored.items() if own(k)}}
    return layers


if __name__ == "__main__":
    Path(sys.argv[1]).write_text(json.dumps({folder: describe(Path(folder)) for folder in sys.argv[2:]}))
