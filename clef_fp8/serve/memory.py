"""How much of a card the vLLM backend needs, from the config and the size of the weights. Needs no torch."""

from clef_fp8.base.jsonfile import Json
from clef_fp8.serve.limits import MAX_TOKENS

BF16_BYTES, F32_BYTES = 2, 4
CONTEXT_TOKENS = MAX_TOKENS + 1  # vLLM keeps one position free for a generated token
RUNTIME_BYTES = 2 * 2**30  # the driver's context, compiled kernels and the libraries' workspaces
VLLM_DEFAULT_SHARE = 0.92


def needed_bytes(config: Json, weight_bytes: int) -> int:
    """The free card memory to start the server with: an estimate. `config` must have passed `check_config`."""
    return weight_bytes + cache_bytes(config) + activation_bytes(config) + RUNTIME_BYTES


def cache_bytes(config: Json, tokens: int = CONTEXT_TOKENS) -> int:
    """Twice what one sequence holds, since vLLM rounds each layer's part up to whole pages and keeps one spare."""
    text = config["text_config"]
    keys_and_values = 2 * tokens * text["num_key_value_heads"] * text["head_dim"] * BF16_BYTES
    key_width = text["linear_num_key_heads"] * text["linear_key_head_dim"]
    value_width = text["linear_num_value_heads"] * text["linear_value_head_dim"]
    convolution_state = (2 * key_width + value_width) * text["linear_conv_kernel_dim"] * BF16_BYTES
    recurrent_state = value_width * text["linear_key_head_dim"] * F32_BYTES

    full_layers = text["layer_types"].count("full_attention")
    linear_layers = len(text["layer_types"]) - full_layers
    return int(2 * (full_layers * keys_and_values + linear_layers * (convolution_state + recurrent_state)))


def activation_bytes(config: Json) -> int:
    """Twice the peak memory of one MLP on the longest prompt. The rest is for images, the head and fragmentation."""
    text = config["text_config"]
    values_per_token = 3 * text["intermediate_size"] + 4 * text["hidden_size"]
    return int(2 * CONTEXT_TOKENS * values_per_token * BF16_BYTES)


def memory_args(config: Json, weight_bytes: int, card_bytes: int | None, user_args: Json) -> Json:
    """The arguments that keep vLLM from filling the card with a cache that one sequence cannot use."""
    if "gpu_memory_utilization" in user_args:
        return {}  # vLLM would ignore the user's share if we sized the cache
    tokens = user_args.get("max_model_len")
    if not isinstance(tokens, int) or tokens < CONTEXT_TOKENS:
        tokens = CONTEXT_TOKENS
    args: Json = {"kv_cache_memory_bytes": cache_bytes(config, tokens)}
    if card_bytes:
        # With the cache sized, the share only says how much must be free at the start. By then we hold the runtime.
        share = (needed_bytes(config, weight_bytes) - RUNTIME_BYTES) / card_bytes
        args["gpu_memory_utilization"] = min(share, VLLM_DEFAULT_SHARE)
    return args
