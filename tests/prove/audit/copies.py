"""A tiny model as transformers 4 saved them, other people's copies of it, and ways to alter those."""

import json

import presets
import tokenizers
import torch
import transformers
from checkpoints import INDEX, bell, edit_json, load, read, save
from safetensors.torch import save_file

import clef_fp8

LAYER = "model.layers.0"
DOWN, Q, K = f"{LAYER}.mlp.down_proj", f"{LAYER}.self_attn.q_proj", f"{LAYER}.self_attn.k_proj"
TEMPLATE = "{% for message in messages %}<s>{{ message.content }}</s>{% endfor %}"
CONFIG = {
    "architectures": ["LlamaForCausalLM"], "model_type": "llama", "hidden_size": 256, "intermediate_size": 256,
    "num_hidden_layers": 1, "num_attention_heads": 4, "num_key_value_heads": 2, "vocab_size": 320,
    "hidden_act": "silu", "max_position_embeddings": 64, "rms_norm_eps": 1e-5, "rope_theta": 50000,
    "rope_scaling": None, "bos_token_id": 0, "eos_token_id": 1, "tie_word_embeddings": True,
    "torch_dtype": "bfloat16", "transformers_version": "4.40.0",
}  # fmt: skip


def save_tokenizer(folder, kind="GPT2Tokenizer"):
    steps = tokenizers.pre_tokenizers
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE())
    tokenizer.pre_tokenizer = steps.Sequence([steps.Digits(True), steps.ByteLevel(add_prefix_space=False)])
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=300, special_tokens=["<s>", "</s>"], initial_alphabet=steps.ByteLevel.alphabet(), show_progress=False
    )
    tokenizer.train_from_iterator([__doc__, TEMPLATE], trainer)
    tokenizer.model.save(str(folder))
    whole = json.loads(tokenizer.to_str())
    whole["model"]["merges"] = [" ".join(merge) for merge in whole["model"]["merges"]]
    special = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "</s>", "pad_token": "</s>"}
    added = {token["id"]: {key: token[key] for key in token.keys() - {"id"}} for token in whole["added_tokens"]}
    settings = {"tokenizer_class": kind, "added_tokens_decoder": added, "chat_template": TEMPLATE, **special}
    for name, content in {"tokenizer": whole, "tokenizer_config": settings, "special_tokens_map": special}.items():
        (folder / f"{name}.json").write_text(json.dumps(content))


def tiny_llama(folder, dtype=torch.bfloat16, **changes):
    """In three shards. Members of a fused layer differ in size, and there are zeros of both signs."""
    config = CONFIG | {"torch_dtype": str(dtype).removeprefix("torch.")} | changes
    with torch.device("meta"):
        shapes = transformers.LlamaForCausalLM(transformers.LlamaConfig(**config)).state_dict()
    names = [name for name in shapes if name != "lm_head.weight" or not config["tie_word_embeddings"]]
    tensors = {name: bell(*shapes[name].shape, dtype=dtype, seed=n) * (1 + n % 3) for n, name in enumerate(names)}
    tensors[f"{DOWN}.weight"][-2:] *= 0
    save(folder, tensors, config, shards=3)
    edit_json(folder / INDEX, metadata={})
    save_tokenizer(folder)
    (folder / "generation_config.json").write_text(json.dumps({"bos_token_id": 0, "eos_token_id": 1}))
    return folder


def with_tokenizer(source, copy):
    transformers.AutoTokenizer.from_pretrained(source).save_pretrained(copy)
    return copy


def oneshot(source, destination, scheme):
    return with_tokenizer(source, presets.oneshot(source, destination, scheme))


def model_free(source, destination, scheme, ignore=("lm_head", "re:.*embed_tokens")):
    from llmcompressor import model_free_ptq

    model_free_ptq(source, destination, scheme, ignore=list(ignore), device="cpu")
    return destination


def with_data(source, destination, modifier):
    import llmcompressor

    model = transformers.AutoModelForCausalLM.from_pretrained(source, dtype="auto")
    tokens = torch.randint(0, 300, (4, 32), generator=torch.Generator().manual_seed(0))
    data = torch.utils.data.DataLoader([{"input_ids": row} for row in tokens])
    llmcompressor.oneshot(
        model=model, recipe=modifier, dataset=data, pipeline="basic" if modifier.kv_cache_scheme else None
    )
    model.save_pretrained(destination, save_compressed=True)
    return with_tokenizer(source, destination)


def gptq(source, destination, actorder, scheme="W4A16"):
    from llmcompressor.modifiers.gptq import GPTQModifier

    return with_data(source, destination, GPTQModifier(scheme=scheme, ignore=["lm_head"], actorder=actorder))


def static(source, destination, scheme):
    """With calibrated scales for activations and, in FP8, for the KV cache."""
    from llmcompressor.modifiers.quantization import QuantizationModifier

    cache = {"num_bits": 8, "type": "float", "strategy": "tensor", "dynamic": False} if scheme == "FP8" else None
    modifier = QuantizationModifier(scheme=scheme, ignore=["lm_head"], kv_cache_scheme=cache)
    return with_data(source, destination, modifier)


def ours(source, destination, scheme, **options):
    clef_fp8.convert(source, destination, scheme=scheme, **options)
    (destination / "MANIFEST.json").unlink()
    return destination


MAKERS = {"oneshot": oneshot, "model_free": model_free, "gptq": gptq, "static": static, "ours": ours}


def edit_tensors(folder, edit):
    """`edit` changes the tensors in place. They are saved again in one file, with no index."""
    tensors = {name: tensor.clone() for name, tensor in load(folder).items()}
    edit(tensors)
    for path in [*folder.glob("*.safetensors"), *folder.glob(INDEX)]:
        path.unlink()
    save_file(tensors, folder / "model.safetensors")
    return folder


def edit_file(path, edit):
    document = read(path)
    edit(document)
    path.write_text(json.dumps(document))


def edit_quantization(folder, edit):
    """`edit` gets the quantization_config, and its first group."""

    def edit_config(config):
        quantization = config["quantization_config"]
        edit(quantization, next(iter(quantization.get("config_groups", {None: None}).values())))

    edit_file(folder / "config.json", edit_config)


def stack_up(tensors, quantize):
    quantized = {}
    for name, stack in tensors.items():
        codes, scales = zip(*(quantize(expert, (128, 128)) for expert in stack), strict=True)
        quantized |= {name: torch.stack(codes), f"{name}_scale_inv": torch.stack(scales)}
    return quantized


def move_code(tensors, module, place, steps):
    """Move one code along the values that there are, in whichever direction has room."""
    packed = tensors.get(f"{module}.weight_packed")
    codes = tensors[f"{module}.weight"] if packed is None else packed
    bits = 8 if packed is None else 4
    if codes.dtype == torch.int32:
        bits = 32 * codes.shape[1] // int(tensors[f"{module}.weight_shape"][1])
    data, (byte, shift) = codes.view(torch.uint8).view(-1), divmod(place * bits % (codes.nbytes * 8), 8)
    code, half = int(data[byte]) >> shift & (2**bits - 1), 2 ** (bits - 1)
    if codes.dtype == torch.int8:
        new = (code ^ half) + (steps if code ^ half < half else -steps) ^ half
    elif codes.dtype == torch.int32:
        new = code + (steps if code < half else -steps)
    else:  # a sign and a magnitude
        new = code + (steps if code % half < half // 2 else -steps)
    data[byte] ^= (code ^ new) << shift


def beside_squares(verdict):
    """Its warnings, but for the one that most copies in FP8 by row get."""
    return [warning for warning in verdict.warnings if "square FP8 layers" not in warning]


def assert_different(verdict, name, words=""):
    assert (verdict.grade, verdict.ok) == ("DIFFERENT", False)
    assert words in verdict.differences.get(name, "nothing of it") and name in verdict.differences, verdict.differences
