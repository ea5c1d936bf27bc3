"""Run with a vLLM's Python: requantize_in_vllm.py SOURCE DESTINATION. Two files of block FP8 weights."""

import sys

from safetensors.torch import load_file, save_file
from vllm.model_executor.layers.quantization.utils.fp8_utils import requant_weight_ue8m0_inplace

tensors = load_file(sys.argv[1])
for name, scales in tensors.items():
    if name.endswith("_scale_inv"):
        requant_weight_ue8m0_inplace(tensors[name.removesuffix("_scale_inv")], scales)
save_file(tensors, sys.argv[2], {"format": "pt"})
