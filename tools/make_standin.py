"""Make a checkpoint with the names and shapes of a real one and random weights. A seed always gives the same bytes.

python -m tools.make_standin FOLDER --size tiny|medium|full
"""

from __future__ import annotations

import argparse
import hashlib
import math
import statistics
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from pathlib import Path

import numpy as np

from clef_fp8.base.jsonfile import Json, encode_json
from clef_fp8.base.threads import Array
from clef_fp8.checkpoint.files import CONFIG, INDEX
from clef_fp8.checkpoint.store import chunks
from clef_fp8.checkpoint.tensors import Tensor, count_totals, fill_shards, lay_out_shard
from clef_fp8.cli.arguments import parse_size
from clef_fp8.kernels.scalars import narrow

SHARD_BYTES = 5_000_000_000
TEXT_SIZES = {
    # Clef-Flash itself.
    "full": {},
    # Clef-Flash's widths, in 8 GB.
    "medium": {"num_hidden_layers": 16, "vocab_size": 32768},
    "tiny": {
        "hidden_size": 256, "intermediate_size": 256, "vocab_size": 512, "num_attention_heads": 2,
        "num_key_value_heads": 1, "linear_num_key_heads": 1, "linear_num_value_heads": 2,
    },
}  # fmt: skip
TINY_VISION = {"depth": 2, "hidden_size": 64, "intermediate_size": 128, "num_heads": 2, "out_hidden_size": 256}


def clef_config(size: str) -> Json:
    """At full size, this is Clef-Flash's config.json."""
    text: Json = {
        "attention_bias": False, "attention_dropout": 0.0, "attn_output_gate": True, "bos_token_id": None,
        "dtype": "bfloat16", "eos_token_id": 248044, "full_attention_interval": 4, "head_dim": 256,
        "hidden_act": "silu", "hidden_size": 4096, "initializer_range": 0.02, "intermediate_size": 12288,
        "layer_types": [], "linear_conv_kernel_dim": 4, "linear_key_head_dim": 128, "linear_num_key_heads": 16,
        "linear_num_value_heads": 32, "linear_value_head_dim": 128, "mamba_ssm_dtype": "float32",
        "max_position_embeddings": 262144, "mlp_only_layers": [], "model_type": "qwen3_5_text",
        "mtp_num_hidden_layers": 0, "mtp_use_dedicated_embeddings": False, "num_attention_heads": 16,
        "num_hidden_layers": 32, "num_key_value_heads": 4, "pad_token_id": None, "partial_rotary_factor": 0.25,
        "rms_norm_eps": 1e-06,
        "rope_parameters": {
            "mrope_interleaved": True, "mrope_section": [11, 11, 10], "partial_rotary_factor": 0.25,
            "rope_theta": 10000000, "rope_type": "default",
        },
        "tie_word_embeddings": False, "use_cache": True, "vocab_size": 248320,
    } | TEXT_SIZES[size]  # fmt: skip
    text["layer_types"] = (["linear_attention"] * 3 + ["full_attention"]) * (text["num_hidden_layers"] // 4)
    vision = {
        "deepstack_visual_indexes": [], "depth": 27, "dtype": "bfloat16", "hidden_act": "gelu_pytorch_tanh",
        "hidden_size": 1152, "in_channels": 3, "initializer_range": 0.02, "intermediate_size": 4304,
        "model_type": "qwen3_5_vision", "num_heads": 16, "num_position_embeddings": 2304, "out_hidden_size": 4096,
        "patch_size": 16, "spatial_merge_size": 2, "temporal_patch_size": 2,
    } | (TINY_VISION if size == "tiny" else {})  # fmt: skip
    shift = 0 if size == "full" else 248044 - 256  # in a small vocabulary, special tokens follow the 256 bytes
    text["eos_token_id"] -= shift
    return {
        "architectures": ["Qwen3_5ForConditionalGeneration"], "dtype": "bfloat16", "image_token_id": 248056 - shift,
        "model_type": "qwen3_5", "text_config": text, "tie_word_embeddings": False, "transformers_version": "5.10.2",
        "video_token_id": 248057 - shift, "vision_config": vision, "vision_end_token_id": 248054 - shift,
        "vision_start_token_id": 248053 - shift,
    }  # fmt: skip


def language_shapes(text: Json) -> Iterator[tuple[str, tuple[int, ...]]]:
    hidden, inner, head = text["hidden_size"], text["intermediate_size"], text["head_dim"]
    queries, keys = text["num_attention_heads"] * head, text["num_key_value_heads"] * head
    heads, value_head = text["linear_num_value_heads"], text["linear_value_head_dim"]
    mixed = 2 * text["linear_num_key_heads"] * text["linear_key_head_dim"] + heads * value_head
    every_layer = {
        "input_layernorm.weight": (hidden,), "post_attention_layernorm.weight": (hidden,),
        "mlp.gate_proj.weight": (inner, hidden), "mlp.up_proj.weight": (inner, hidden),
        "mlp.down_proj.weight": (hidden, inner),
    }  # fmt: skip
    by_type = {
        "full_attention": {
            "self_attn.q_proj.weight": (2 * queries, hidden), "self_attn.o_proj.weight": (hidden, queries),
            "self_attn.k_proj.weight": (keys, hidden), "self_attn.v_proj.weight": (keys, hidden),
            "self_attn.q_norm.weight": (head,), "self_attn.k_norm.weight": (head,),
        },
        "linear_attention": {
            "linear_attn.A_log": (heads,), "linear_attn.dt_bias": (heads,), "linear_attn.norm.weight": (value_head,),
            "linear_attn.conv1d.weight": (mixed, 1, text["linear_conv_kernel_dim"]),
            "linear_attn.in_proj_a.weight": (heads, hidden), "linear_attn.in_proj_b.weight": (heads, hidden),
            "linear_attn.in_proj_qkv.weight": (mixed, hidden),
            "linear_attn.in_proj_z.weight": (heads * value_head, hidden),
            "linear_attn.out_proj.weight": (hidden, heads * value_head),
        },
    }  # fmt: skip
    yield "embed_tokens.weight", (text["vocab_size"], hidden)
    yield "norm.weight", (hidden,)
    for number, kind in enumerate(text["layer_types"]):
        for name, shape in (*every_layer.items(), *by_type[kind].items()):
            yield f"layers.{number}.{name}", shape


def vision_shapes(vision: Json) -> Iterator[tuple[str, tuple[int, ...]]]:
    hidden, inner, patch = vision["hidden_size"], vision["intermediate_size"], vision["patch_size"]
    merged = hidden * vision["spatial_merge_size"] ** 2
    block = {
        "attn.qkv": (3 * hidden, hidden), "attn.proj": (hidden, hidden), "norm1": (hidden,), "norm2": (hidden,),
        "mlp.linear_fc1": (inner, hidden), "mlp.linear_fc2": (hidden, inner),
    }  # fmt: skip
    modules: dict[str, tuple[int, ...]] = {
        "patch_embed.proj": (hidden, vision["in_channels"], vision["temporal_patch_size"], patch, patch),
        "merger.norm": (hidden,),
        "merger.linear_fc1": (merged, merged),
        "merger.linear_fc2": (vision["out_hidden_size"], merged),
    } | {f"blocks.{number}.{name}": shape for number in range(vision["depth"]) for name, shape in block.items()}
    yield "pos_embed.weight", (vision["num_position_embeddings"], hidden)
    for name, shape in modules.items():
        yield f"{name}.weight", shape
        yield f"{name}.bias", shape[:1]


def clef_tensors(config: Json) -> list[Tensor]:
    text = config["text_config"]
    shapes = {f"model.language_model.{name}": shape for name, shape in language_shapes(text)}
    shapes |= {f"model.visual.{name}": shape for name, shape in vision_shapes(config["vision_config"])}
    if not config["tie_word_embeddings"]:
        shapes["lm_head.weight"] = (text["vocab_size"], text["hidden_size"])
    return [Tensor(name, "BF16", shape) for name, shape in shapes.items()]


def store_as(dtype: str, values: Array) -> Array:
    return narrow(values) if dtype == "BF16" else values.astype(np.float16 if dtype == "F16" else np.float32)


@cache
def bell_curve(dtype: str, mean: float) -> Array:
    """65,536 evenly spaced quantiles. Picking among them is fast, and does not depend on numpy's version."""
    normal = statistics.NormalDist(mean, 0.02)
    values = np.array([round(normal.inv_cdf((step + 0.5) / 65536), 9) for step in range(65536)], np.float32)
    if dtype == "F8_E4M3":
        bits = np.arange(127)
        magnitudes = np.ldexp(np.where(bits < 8, 2 * bits, 8 + bits % 8), bits // 8 - 10)
        nearest_above = np.searchsorted(magnitudes, np.abs(values) * 5000)
        return np.asarray(nearest_above + 128 * (values < 0), np.uint8)
    return store_as(dtype, values)


def random_values(tensor: Tensor, seed: int) -> Iterator[Array]:
    # These multiply their input; Qwen's other norms multiply by one plus their weight.
    centred_on_one = tensor.name.endswith(
        ("linear_attn.norm.weight", "norm1.weight", "norm2.weight", "merger.norm.weight")
    )
    table = bell_curve(tensor.dtype, 1.0 if centred_on_one or "scale" in tensor.name else 0.0)
    generator = np.random.PCG64([seed, int(hashlib.sha256(tensor.name.encode()).hexdigest()[:16], 16)])
    for _, count in chunks(math.prod(tensor.shape), 1 << 18):
        yield table.take(generator.random_raw(-(-count // 4)).view(np.uint16)[:count])


def write_checkpoint(
    folder: Path,
    config: Json,
    tensors: Sequence[Tensor],
    max_shard_size: int,
    seed: int = 0,
    make_values: Callable[[Tensor, int], Iterator[Array]] = random_values,
) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    weight_map = {}
    for name, shard in fill_shards(tensors, max_shard_size).items():
        header, placed = lay_out_shard(name, shard)
        with (folder / name).open("wb") as file:
            file.write(header)
            for tensor in placed:
                file.writelines(values.data for values in make_values(tensor, seed))
                weight_map[tensor.name] = name
    index = {"metadata": count_totals(tensors), "weight_map": weight_map}
    (folder / INDEX).write_bytes(encode_json(index, sort_keys=True))
    (folder / CONFIG).write_bytes(encode_json(config))


def write_backbone(folder: Path, config: Json, *, max_shard_size: int = SHARD_BYTES, seed: int = 0) -> None:
    write_checkpoint(folder, config, clef_tensors(config), max_shard_size, seed)


def write_head(folder: Path, size: int, seed: int = 0) -> None:
    """A file where Clef's head would be: safetensors that the index does not name. No head can be loaded from it."""
    tensor = Tensor("memory_projection.weight", "BF16", (size // 512, 256))
    with (folder / "joint_head.safetensors").open("wb") as file:
        file.write(lay_out_shard(file.name, [tensor])[0])
        file.writelines(values.data for values in random_values(tensor, seed))


def write_minimax(folder: Path, *, layers: int, experts: int, width: int, max_shard_size: int = SHARD_BYTES) -> None:
    """A block-FP8 mixture of experts, named as MiniMax M2 is."""
    tensors = [Tensor(f"{name}.weight", "BF16", (256, width)) for name in ("lm_head", "model.embed_tokens")]
    linears = [f"self_attn.{name}_proj" for name in "qkvo"]
    linears += [f"block_sparse_moe.experts.{expert}.w{number}" for expert in range(experts) for number in (1, 2, 3)]
    grid = -(-width // 128)
    for layer in range(layers):
        tensors.append(Tensor(f"model.layers.{layer}.block_sparse_moe.gate.weight", "F32", (experts, width)))
        for name in linears:
            tensors.append(Tensor(f"model.layers.{layer}.{name}.weight", "F8_E4M3", (width, width)))
            tensors.append(Tensor(f"model.layers.{layer}.{name}.weight_scale_inv", "F32", (grid, grid)))
    config = {
        "model_type": "minimax_m2",
        "num_hidden_layers": layers,
        "num_local_experts": experts,
        "quantization_config": {
            "activation_scheme": "dynamic",
            "fmt": "float8_e4m3fn",
            "quant_method": "fp8",
            "weight_block_size": [128, 128],
        },
    }
    write_checkpoint(folder, config, tensors, max_shard_size)


def make_standin(folder: Path, size: str, *, max_shard_size: int = SHARD_BYTES, seed: int = 0) -> None:
    write_backbone(folder, clef_config(size), max_shard_size=max_shard_size, seed=seed)
    write_head(folder, 243_538_016 if size == "full" else 65_536, seed)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--size", choices=list(TEXT_SIZES), default="tiny", help="tiny is 35 MB, full is 19 GB")
    parser.add_argument("--max-shard-size", type=parse_size, default=SHARD_BYTES)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    if args.folder.exists() and (not args.folder.is_dir() or any(args.folder.iterdir())):
        parser.error(f"{args.folder} is not an empty folder")
    make_standin(args.folder, args.size, max_shard_size=args.max_shard_size, seed=args.seed)


if __name__ == "__main__":
    main()
