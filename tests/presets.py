"""llm-compressor's own copies, and sources that try a format's corners."""

import json
import math
import os
from pathlib import Path

import torch
import transformers
from checkpoints import INDEX, bell, edit_json, load, quantization_config, same_bits, save, sha256

EXHAUSTIVE = os.environ.get("CLEF_PRESETS") == "all"  # as `make presets` sets it
SMOLLM = "HuggingFaceTB/SmolLM2-135M@93efa2f097d58c2a74874c7e644dbc9b0cee75a2"
PRESETS = ["FP8_DYNAMIC", "W8A8", "W8A16", "W4A16", "NVFP4A16", "MXFP4", "MXFP4A16", "MXFP8", "MXFP8A16"]
DTYPES = {"BF16": torch.bfloat16, "F16": torch.float16, "F32": torch.float32}


def smollm():
    from huggingface_hub import snapshot_download

    repo, revision = SMOLLM.split("@")
    return Path(snapshot_download(repo, revision=revision, allow_patterns=["config.json", "model.safetensors"]))


def decompress(copy):
    """Each quantized weight as compressed-tensors restores it: FP4 and MX in BF16, the others in F32."""
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.quantization import QuantizationScheme

    [group] = quantization_config(copy)["config_groups"].values()
    compressor, scheme = BaseCompressor.get_value_from_registry(group["format"]), QuantizationScheme(**group)
    tensors, weights = load(copy), {}
    for module in (name.removesuffix("weight_scale") for name in tensors if name.endswith(".weight_scale")):
        state = {name.removeprefix(module): tensor for name, tensor in tensors.items() if name.startswith(module)}
        if state["weight_scale"].element_size() > 1:
            state["weight_scale"] = state["weight_scale"].float()
        weights[f"{module}weight"] = compressor.decompress(state, scheme)["weight"]
    return weights


def oneshot(source, destination, scheme, group_size=None, ignore=("lm_head",), auto=transformers.AutoModelForCausalLM):
    import llmcompressor
    from compressed_tensors.quantization import preset_name_to_scheme
    from llmcompressor.modifiers.quantization import QuantizationModifier

    group = preset_name_to_scheme(scheme, ["Linear"])
    if group_size:
        group.weights.group_size = group_size
    model = auto.from_pretrained(source, dtype="auto")
    recipe = QuantizationModifier(config_groups={"group_0": group}, ignore=list(ignore))
    llmcompressor.oneshot(model=model, recipe=recipe)
    model.save_pretrained(destination, save_compressed=True)
    return destination


def every_value(dtype):
    """In order, each 16-bit value whose scale no format lets overflow. For F32, BF16's, with more bits below."""
    bits = torch.arange(2**16, dtype=torch.int32).to(torch.int16)
    values = bits.view(torch.float16 if dtype == torch.float16 else torch.bfloat16).to(dtype)
    if dtype == torch.float32:
        values = (values.view(torch.int32) | (torch.arange(2**16, dtype=torch.int32) * 2**13 + 1) % 2**16 // 3).view(
            dtype
        )
    limit = 1.75 * 2.0 ** (15 if dtype == torch.float16 else 127)
    return torch.where(values.abs() < limit, values, 0)


def awkward_llama(folder, dtype):
    """Members of a fused layer differ in size, and lie in different shards."""
    config = transformers.LlamaConfig(
        hidden_size=256, intermediate_size=256, num_hidden_layers=2, vocab_size=16, num_attention_heads=4, dtype=dtype
    )
    with torch.device("meta"):
        shapes = {name: tensor.shape for name, tensor in transformers.LlamaForCausalLM(config).state_dict().items()}
    tensors = {
        name: (bell(*shape, dtype=torch.float32, seed=seed) * (1 + seed % 3)).to(dtype)
        for seed, (name, shape) in enumerate(shapes.items())
    }

    def weight(name):
        return tensors[f"model.layers.{name}_proj.weight"]

    values = every_value(dtype)
    shuffled = values[torch.randperm(2**16, generator=torch.Generator().manual_seed(0))]
    weight("0.mlp.down")[:] = values.reshape(256, 256)
    weight("0.self_attn.o")[:] = shuffled.reshape(256, 256)
    weight("1.self_attn.o")[:] = 0
    # Peaks that give each format a scale of 1, above quarters, which are full of ties.
    ties = weight("1.mlp.down")
    for row, peak in enumerate([6, 7.5, 127.5, 448] * 64):
        ties[row] = ((torch.arange(256) + 64 * row) * math.ceil(peak) // 6 % (8 * peak) / 4 - peak).to(dtype)
        ties[row, ::16] = peak
    tiny = torch.finfo(dtype).tiny
    for rows, factor in enumerate([0, -0.0, tiny, 50 * tiny, 3000 * tiny, 1e-3, 1e-5]):
        weight("0.mlp.up")[8 * rows : 8 * rows + 8] *= factor
    weight("0.mlp.gate")[:8] *= -1e-4  # beside a peak, these round to zeros of either sign
    weight("0.mlp.gate")[:8, ::16] = 0.1
    save(folder, tensors, config.to_diff_dict() | {"architectures": ["LlamaForCausalLM"]}, shards=3)
    edit_json(folder / INDEX, metadata={})
    return folder


def assert_same_copy(ours, theirs):
    """Tensor by tensor first, to name the one that differs."""
    our_tensors, their_tensors = load(ours), load(theirs)
    assert our_tensors.keys() == their_tensors.keys()
    assert [name for name in our_tensors if not same_bits(our_tensors[name], their_tensors[name])] == []
    assert sha256(ours / "model.safetensors") == sha256(theirs / "model.safetensors")
    assert json.dumps(quantization_config(ours)) == json.dumps(quantization_config(theirs))
