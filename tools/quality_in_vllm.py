"""Generate from copies in a real vLLM, and measure their KL there as compare-models does, on the built-in text.

VLLM_PYTHON -m tools.quality_in_vllm ORIGINAL COPY
"""

import argparse
import os
from collections.abc import Sequence
from typing import Any
from unittest import mock

import torch
import transformers

from clef_fp8.base.options import DEFAULT_CONTEXT, DEFAULT_TOKENS
from clef_fp8.measure.text import built_in_documents, cut_passages

# The engine runs in this process, where its logits can be seen, and talks only to itself.
VARIABLES = {"VLLM_ENABLE_V1_MULTIPROCESSING": "0", "VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": "127.0.0.1"}
VARIABLES |= {"GLOO_SOCKET_IFNAME": "lo", "VLLM_CPU_KVCACHE_SPACE": "1", "VLLM_CPU_OMP_THREADS_BIND": "nobind"}
QUESTION = [{"role": "user", "content": "What is the capital of France?"}]


def read_logits(engine: Any, tokens: Sequence[int]) -> torch.Tensor:
    """From inside the model. Asked for every token's probability, vLLM would make a Python object of each."""
    from vllm import SamplingParams

    (model,) = engine.apply_model(lambda model: model)
    compute_logits, seen = model.compute_logits, []

    def watch(hidden: torch.Tensor) -> torch.Tensor:
        logits = compute_logits(hidden)
        seen.append(logits.float().cpu().clone())
        return logits

    with mock.patch.object(model, "compute_logits", watch):
        settings = SamplingParams(temperature=0, max_tokens=1, prompt_logprobs=0, detokenize=False)
        engine.generate({"prompt_token_ids": list(tokens)}, settings, use_tqdm=False)
    last, earlier = seen  # the token that is generated is asked for first
    return torch.cat([earlier[: len(tokens) - 1], last])


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("original")
    parser.add_argument("copy")
    args = parser.parse_args()
    os.environ.update(VARIABLES)
    from vllm import LLM, SamplingParams

    engine = LLM(args.copy, enforce_eager=True, enable_prefix_caching=False, max_model_len=2 * DEFAULT_CONTEXT)
    (answer,) = engine.chat(QUESTION, SamplingParams(temperature=0, max_tokens=12), use_tqdm=False)

    tokenizer = transformers.AutoTokenizer.from_pretrained(args.original)
    original = transformers.AutoModelForCausalLM.from_pretrained(args.original, dtype="float32")
    divergences = []
    for passage in cut_passages(built_in_documents(has_template=True), tokenizer, DEFAULT_TOKENS, DEFAULT_CONTEXT):
        log_q = read_logits(engine, passage.tokens).log_softmax(-1)
        log_p = original(torch.tensor([passage.tokens])).logits[0].log_softmax(-1)
        divergences.append((log_p.exp() * (log_p - log_q)).sum(-1))
    kl = torch.cat(divergences)
    print(f"{args.copy}: KL {kl.mean():.4f} over {len(kl):,} tokens; it answers {answer.outputs[0].text!r}")


if __name__ == "__main__":
    main()
