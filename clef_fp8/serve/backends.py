"""Two ways to run Clef's backbone: each turns a prompt into the last hidden state of every token."""

import os
import warnings
from itertools import groupby
from typing import Any, Protocol

import torch
import transformers
from PIL.Image import Image

from clef_fp8.base.jsonfile import Json
from clef_fp8.checkpoint.quantization import COMPRESSED
from clef_fp8.serve.limits import MAX_IMAGE_SIDE, MAX_IMAGES
from clef_fp8.serve.memory import CONTEXT_TOKENS, memory_args
from clef_fp8.serve.release import LM_HEAD, Release, ServeError, fingerprint


class Backend(Protocol):
    name: str
    version: str
    simulated: bool  # quantized weights were expanded to BF16: their rounding is kept, and no memory is saved

    def hidden_states(self, batch: dict[str, Any], images: list[Image]) -> torch.Tensor:
        """Return [tokens, hidden size] for a batch of one from the release's `collate_records`."""


def describe_serving(release: Release, sha256_by_file: dict[str, str], backend: Backend) -> Json:
    """The `serving` field of a response."""
    return {
        "fingerprint": fingerprint(release, sha256_by_file),
        "scheme": release.scheme,
        "backend": backend.name,
        "backend_version": backend.version,
        "simulated": backend.simulated,
        "random_weights": release.has_random_weights,
    }


# ---- transformers ----


class BackboneWithoutLmHead(transformers.Qwen3_5ForConditionalGeneration):
    """Leaves the 2 GB table on disk. The bare Qwen3_5Model would not do: ignore lists name this class's modules."""

    _keys_to_ignore_on_load_unexpected = (LM_HEAD, r"^mtp\.")

    def __init__(self, config: Any) -> None:
        super().__init__(config)
        self.lm_head = torch.nn.Identity()


class TransformersBackend:
    name = "transformers"

    def __init__(self, release: Release, device: torch.device) -> None:
        self.version: str = transformers.__version__
        self.simulated = release.scheme != "bf16"
        options = {"dtype": torch.bfloat16, "device_map": {"": str(device)}, "output_loading_info": True}
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "You passed `quantization_config`")
            model, report = BackboneWithoutLmHead.from_pretrained(release.folder, **options | choose_expansion(release))
        # transformers only logs these, and fills a missing weight with random values.
        for fault in ("missing", "unexpected"):
            if names := sorted(report[f"{fault}_keys"]):
                raise ServeError(f"transformers found {len(names)} {fault} tensors in {release.folder}: {names[0]}.")
        if "+" in release.scheme:
            model.hf_quantizer.compressor.decompress_model(model)
        self.model = model.model

    def hidden_states(self, batch: dict[str, Any], images: list[Image]) -> torch.Tensor:
        model = self.model if images else self.model.language_model
        text = {name: batch[name] for name in ("input_ids", "attention_mask")}
        return model(**text, **batch["media"], use_cache=False).last_hidden_state[0]


def choose_expansion(release: Release) -> dict[str, Any]:
    """The `from_pretrained` arguments that expand quantized weights to BF16 while loading."""
    # While loading, transformers 5.27 would read all of a mix by its first scheme.
    if not (scheme := release.quantization) or "+" in release.scheme:
        return {}
    if scheme.strategy == "block":
        check_whole_blocks(release, *scheme.weights.block)
    if scheme.method == COMPRESSED:
        # Otherwise they are expanded by a hook on the root module, which Clef never calls. The option was renamed.
        return {"quantization_config": transformers.CompressedTensorsConfig(run_compressed=False, dequantize=True)}
    if scheme.strategy == "block":
        return {"quantization_config": transformers.FineGrainedFP8Config(dequantize=True)}
    raise ServeError(
        f"transformers ignores the per-tensor scales of {release.folder}, and would answer wrongly. "
        "Use --backend vllm, or a copy made with another scheme."
    )


def check_whole_blocks(release: Release, rows: int, columns: int) -> None:
    for name, weight in release.quantized_weights.items():
        if weight.shape[-2] % rows or weight.shape[-1] % columns:
            raise ServeError(
                f"{name} does not divide into {rows}x{columns} blocks, and transformers misreads partial blocks. "
                "Use --backend vllm, or a copy made with a block size that fits."
            )


# ---- vLLM ----


class VllmBackend:
    name = "vllm"
    simulated = False

    def __init__(self, release: Release, engine_args: Json) -> None:
        # An engine in a process of its own would copy every hidden state over a socket, and take Ctrl-C before us.
        os.environ.setdefault("VLLM_ENABLE_V1_MULTIPROCESSING", "0")
        os.environ.setdefault("VLLM_NO_USAGE_STATS", "1")
        os.environ.setdefault("VLLM_HOST_IP", "127.0.0.1")
        import vllm
        from vllm.config import PoolerConfig

        self.version: str = vllm.__version__
        self.image_token_id = release.config["image_token_id"]
        images = {"count": MAX_IMAGES, "width": MAX_IMAGE_SIDE, "height": MAX_IMAGE_SIDE}
        defaults = {
            "dtype": "bfloat16",
            "runner": "pooling",
            # With the activation on, every row would come back normalized.
            "pooler_config": PoolerConfig(task="token_embed", tok_pooling_type="ALL", use_activation=False),
            # A cached prefix has no hidden states to return.
            "enable_prefix_caching": False,
            "mm_processor_cache_gb": 0,
            "max_model_len": CONTEXT_TOKENS,
            # One whole prompt a step, so that no answer depends on batching.
            "max_num_batched_tokens": CONTEXT_TOKENS,
            "max_num_seqs": 1,
            "enforce_eager": True,
            "limit_mm_per_prompt": {"image": images, "video": 0},
        }
        card_bytes = torch.cuda.mem_get_info(0)[1] if torch.cuda.is_available() else None
        defaults |= memory_args(release.config, release.weight_bytes, card_bytes, engine_args)
        self.engine = vllm.LLM(str(release.folder), **defaults | engine_args)

    def hidden_states(self, batch: dict[str, Any], images: list[Image]) -> torch.Tensor:
        token_ids = batch["input_ids"][0].tolist()
        # vLLM expands one placeholder into an image's run of tokens itself.
        collapsed: list[int] = []
        for token, run in groupby(token_ids):
            collapsed += [token] if token == self.image_token_id else run
        prompt: dict[str, Any] = {"prompt_token_ids": collapsed}
        if images:
            prompt["multi_modal_data"] = {"image": images}
        [output] = self.engine.encode(prompt, pooling_task="token_embed", use_tqdm=False)
        if list(output.prompt_token_ids) != token_ids:
            raise RuntimeError("vLLM built another prompt than the release's processor, so the head would misread it")
        return output.outputs.data
