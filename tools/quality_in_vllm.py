"""Generate from copies in a real vLLM, and measure their KL there as compare-models does, on the built-in text.

VLLM_PYTHON -m tools.quality_in_vllm ORIGINAL COPY
"""

import argparse
import os
from typing import Any

import torch
import transformers

from clef_fp8.base.options import DEFAULT_CONTEXT, DEFAULT_TOKENS
from clef_fp8.measure.text import built_in_documents, cut_passages

# The engine runs in this process, where its logits can be seen, and talks only to itself.
VARIABLES = {"VLLM_ENABLE_V1_MULTIPROCESSING": "0", "VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": "127.0.0.1"}
VARIABLES |= {"GLOO_SOCKET_IFNAME": "lo", "VLLM_CPU_KVCACHE_SPACE": "1", "VLLM_CPU_OMP_THREADS_BIND": "nobind"}
QUESTION = [{"role": "user", "content": "What is the capital of France?"}]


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

    # Asked for every token's probability, vLLM would make a Python object of each.
    seen: list[torch.Tensor] = []

    def watch(model: Any) -> None:
        model.logits_processor.register_forward_hook(lambda _, __, logits: seen.append(logits.float().cpu().clone()))

    engine.apply_model(watch)
    tokenizer = transformers.AutoTokenizer.from_pretrained(args.original)
    original = transformers.AutoModelForCausalLM.from_pretrained(args.original, dtype="float32")
    divergences = []
    for passage in cut_passages(built_in_documents(has_template=True), tokenizer, DEFAULT_TOKENS, DEFAULT_CONTEXT):
        seen.clear()
        prompt = {"prompt_token_ids": list(passage.tokens)}
        engine.generate(prompt, SamplingParams(max_tokens=1, prompt_logprobs=0), use_tqdm=False)
        last, earlier = seen  # the token that is generated is asked for first
        log_q = torch.cat([earlier, last]).log_softmax(-1)
        log_p = original(torch.tensor([passage.tokens])).logits[0].log_softmax(-1)
        divergences.append((log_p.exp() * (log_p - log_q)).sum(-1))
    kl = torch.cat(divergences)
    print(f"{args.copy}: KL {kl.mean():.4f} over {len(kl):,} tokens; it answers {answer.outputs[0].text!r}")


if __name__ == "__main__":
    main()
