"""How engines share a layer among GPUs. A block of weights cannot be cut in two."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

SIZES = (1, 2, 4, 8, 16)
ON_EVERY_GPU = re.compile(r"\.(q_a_proj|kv_a_proj_with_mqa|wq_a|wkv|per_layer_\w+|indexer\.\w+)$")
# Any other weight is cut between its rows.
CUT_BETWEEN_COLUMNS = re.compile(
    r"\.(o_proj|out_proj|down_proj|w2|[wW]?o|wo_b|output_linear|fc2|fc_out|c_proj|dense_4h_to_h|out_lin|lin2"
    r"|(output|attention|attn)\.dense)$"
)


def allows_split(module: str, shape: Sequence[int], block: Sequence[int], config: Mapping[str, Any], size: int) -> bool:
    rows, columns = shape
    heads, key_heads = config.get("num_attention_heads"), config.get("num_key_value_heads")
    if size == 1 or ON_EVERY_GPU.search(module):
        return True
    if CUT_BETWEEN_COLUMNS.search(module):
        return columns % (size * block[1]) == 0
    if module.endswith(".in_proj"):  # Mamba's ends in one row a head, and each GPU takes a few of those
        return False
    if type(heads) is int and type(key_heads) is int and min(heads, key_heads) > 0:
        if module.endswith(".qkv_proj"):  # its keys are its narrowest part
            rows = rows * key_heads // (heads + 2 * key_heads)
        if module.endswith((".k_proj", ".v_proj", ".qkv_proj")):  # beyond this, each GPU repeats one head
            size = min(size, key_heads)
    return rows % (size * block[0]) == 0
