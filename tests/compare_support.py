"""Miniatures with a tokenizer, ways to damage them, and the reference computation that compare-models must equal."""

import json
import shutil

import torch
import transformers
from families.miniatures import FAMILIES, Family, save_miniature
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

PROSE = (
    "The lighthouse keeper counted the steps every evening, although their number had never changed. There were a "
    "hundred and twelve, and the ninetieth creaked.\nAt the top he trimmed the wick, wiped the salt from the glass, "
    "and wrote the weather in a book that nobody had asked to see for years."
)
TEMPLATE = "{{ bos_token }}{% for each in messages %}[{{ each.role }}] {{ each.content }}{{ eos_token }}{% endfor %}"
GPT_2 = {"n_embd": 128, "n_layer": 2, "n_head": 2, "vocab_size": 512, "n_positions": 128}
SPARSE = FAMILIES["Qwen3-MoE"].settings | {"num_experts": 48, "num_experts_per_tok": 1, "moe_intermediate_size": 32}
MANY_EXPERTS = {"num_local_experts": 32, "num_experts_per_tok": 1, "intermediate_size": 32}
GRANITE_FACTORS = {"attention_multiplier": 0.125, "logits_scaling": 0.5}
MORE_FAMILIES = {
    "GPT-2": Family("gpt2", GPT_2, "transformer.h.0.attn.c_attn.weight", dtype=torch.float32),
    "Gemma 2": Family("gemma2", FAMILIES["Llama 3"].settings | {"final_logit_softcapping": 0.5}, ""),
    "sparse": Family("qwen3_moe", SPARSE, ""),
    "sparse Granite": Family("granitemoe", FAMILIES["Mixtral"].settings | GRANITE_FACTORS | MANY_EXPERTS, ""),
}


def save_tokenizer(folder):
    """A token a byte, after one that opens the text."""
    tokens = ["<pad>", "<s>", "</s>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    tokenizer = Tokenizer(models.BPE({token: number for number, token in enumerate(tokens)}, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    special = {"pad_token": "<pad>", "bos_token": "<s>", "eos_token": "</s>"}
    wrapped = transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, chat_template=TEMPLATE, **special)
    wrapped.save_pretrained(folder)


def make_model(family, folder):
    save_tokenizer(save_miniature((FAMILIES | MORE_FAMILIES)[family], folder))
    return folder


def with_tensors(folder, destination, change):
    shutil.copytree(folder, destination)
    tensors = load_file(folder / "model.safetensors")
    change(tensors)
    save_file(tensors, destination / "model.safetensors", {"format": "pt"})
    (destination / "model.safetensors.index.json").unlink(missing_ok=True)
    return destination


def edit_json(path, change):
    document = json.loads(path.read_text())
    change(document)
    path.write_text(json.dumps(document))


def reference_figures(family, original, copy, passages, **loading):
    """transformers alone, with each whole model in memory, on one passage at a time."""
    auto = getattr(transformers, (FAMILIES | MORE_FAMILIES)[family].auto)

    @torch.no_grad()
    def predict(folder, **loading):
        model = auto.from_pretrained(folder, **{"dtype": torch.float32} | loading)
        return [model(input_ids=torch.tensor([tokens])).logits[0].double().log_softmax(-1) for tokens in passages]

    before, after = predict(original), predict(copy, **loading)
    gaps = [(p - q)[range(len(p) - 1), tokens[1:]] for p, q, tokens in zip(before, after, passages, strict=True)]
    before, after = torch.cat(before), torch.cat(after)
    kl = torch.nn.functional.kl_div(after, before, log_target=True, reduction="none").sum(-1)
    return {
        "kl_mean": float(kl.mean()),
        "kl_p99": float(kl.quantile(0.99)),
        "kl_max": float(kl.max()),
        "same_top_token": float((before.argmax(-1) == after.argmax(-1)).double().mean()),
        "perplexity_ratio": float(torch.cat(gaps).mean().exp()),
    }


def passages_of(folder, context):
    tokens = transformers.AutoTokenizer.from_pretrained(folder)(PROSE, add_special_tokens=False).input_ids
    return [[1, *tokens[start : start + context - 1]] for start in range(0, len(tokens), context - 1)]
