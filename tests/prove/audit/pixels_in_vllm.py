"""Run with the newest vLLM's Python: how it scales the pixels of each folder's model, or null if it refuses to."""

import json
import sys
from types import SimpleNamespace

from vllm.model_executor.layers.fusion.mm_input_norm import _load_norm_params
from vllm.transformers_utils.config import get_hf_image_processor_config


def read_scaling(folder):
    config = SimpleNamespace(model=folder, revision=None)
    config.hf_image_processor_config = get_hf_image_processor_config(folder)
    try:
        found = _load_norm_params(config)
    except AssertionError:
        return None
    return [found.rescale_factor, found.image_mean, found.image_std]


print(json.dumps(list(map(read_scaling, sys.argv[1:]))))
