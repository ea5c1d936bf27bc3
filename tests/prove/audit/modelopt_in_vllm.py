"""Run with a vLLM's Python: which of the given algorithms it builds unquantized in a mix, in Linears and in experts."""

import contextlib
import json
import sys
from unittest import mock

from vllm.model_executor.layers.quantization import modelopt


def is_skipped(algorithm, layer_class):
    layers = {"a.b": {"quant_algo": algorithm, "group_size": 16}}
    config = {"quant_algo": "MIXED_PRECISION", "quantized_layers": layers}
    config = modelopt.ModelOptMixedPrecisionConfig.from_config(config)
    with contextlib.suppress(Exception):  # a method that it has needs a real layer
        method = config.get_quant_method(mock.Mock(spec=layer_class), "a.b")
        return method is None or isinstance(method, modelopt.UnquantizedLinearMethod)
    return False


classes = modelopt.LinearBase, modelopt.RoutedExperts
print(json.dumps([[name for name in sys.argv[1:] if is_skipped(name, each)] for each in classes]))
