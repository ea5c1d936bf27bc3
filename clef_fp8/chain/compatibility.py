"""Whether the backend and the card that the probe found can serve this model, in BF16 and in this scheme."""

from typing import Any

from clef_fp8.chain import ChainError
from clef_fp8.chain.host import Card, Host
from clef_fp8.serve.memory import needed_bytes

MI210 = "gfx90a"
AMPERE, ADA, BLACKWELL = 80, 89, 100  # NVIDIA's compute capabilities
INT8_SCHEMES, MXFP4_SCHEMES = ("int8", "W8A8"), ("MXFP4", "MXFP4A16")
UNBLOCKED_FP8_SCHEMES = "fp8-channel", "fp8-tensor", "FP8_DYNAMIC", "FP8"


def check_host(
    host: Host, scheme: str, config: dict[str, Any], weight_bytes: int, upgrade: str | None = None
) -> list[str]:
    """Raise if the run would fail. Otherwise return what the operator should know before it goes on."""
    notes = [f"The {host.backend} backend will answer, on {host.card.name if host.card else 'the CPU'}."]
    if host.backend == "transformers":
        if scheme == "fp8-tensor":
            raise ChainError("The transformers backend cannot serve fp8-tensor. Use vLLM, or another --scheme.")
        notes.append(
            "It expands the copy to BF16, so the report shows the rounding, and not a GPU's kernels or their speed. "
            "For vLLM, use --runtime docker, or name a Python that has vllm==0.22.1 and kserve with --server-python."
        )
        if not host.card and host.device != "cpu":
            notes.append("Warning: this torch sees no GPU. An AMD card needs torch's ROCm build.")
    elif host.card:
        notes += [note for each in filter(None, (scheme, upgrade)) for note in check_kernels(host.card, each)]
    if host.card:
        notes += check_memory(host, host.card, needed_bytes(config, weight_bytes), weight_bytes)
    return notes


def check_kernels(card: Card, scheme: str) -> list[str]:
    """What is known of vLLM 0.22.1 on each card."""
    if card.architecture.startswith("sm_"):
        return check_nvidia(card, int(card.architecture.removeprefix("sm_")), scheme)
    is_mi210 = card.architecture == MI210
    if scheme in ("NVFP4", "NVFP4A16", *MXFP4_SCHEMES):
        raise ChainError(f"vLLM 0.22 has no {scheme} kernel for {card.name}. Use --scheme W4A16.")
    if scheme in UNBLOCKED_FP8_SCHEMES and is_mi210:
        raise ChainError(f"{scheme} needs FP8 matrix units, which {card.name} lacks. Use --scheme int8 or fp8.")
    if scheme in ("MXFP8", "MXFP8A16"):
        return [f"Warning: vLLM only emulates {scheme} on {card.name}."]
    if scheme == "W8A16":
        return [f"Warning: on {card.name}, vLLM 0.22 runs W8A16 in BF16 only if conch-triton-kernels is installed."]
    if scheme in ("fp8", "fp8-block", "FP8_BLOCK") and is_mi210:
        return [
            f"Warning: {card.name} has no FP8 matrix units. Block FP8 saves memory there, but others have measured it "
            "at 10 to 15 times slower than BF16. --scheme int8 is the fast one."
        ]
    return []


def check_nvidia(card: Card, capability: int, scheme: str) -> list[str]:
    if capability < AMPERE:
        raise ChainError(f"vLLM cannot run BF16 on {card.name}. It takes an Ampere card or a later one.")
    if capability < ADA and scheme in UNBLOCKED_FP8_SCHEMES:
        raise ChainError(f"On {card.name}, vLLM 0.22 runs square {scheme} weights transposed. Use --scheme int8.")
    if capability >= BLACKWELL and scheme in INT8_SCHEMES:
        raise ChainError(f"vLLM has no INT8 kernel for {card.name}. Use --scheme fp8.")
    if capability >= BLACKWELL and scheme in ("MXFP4A16", "MXFP8A16"):
        return [f"Warning: on {card.name}, vLLM rounds the activations too, as for {scheme.removesuffix('A16')}."]
    return []


def check_memory(host: Host, card: Card, needed: int, weight_bytes: int) -> list[str]:
    sizes = f"{gib(card.free_bytes)} of {gib(card.total_bytes)} free, and the BF16 model needs about {gib(needed)}"
    if card.free_bytes >= needed:
        return [f"The card has {sizes}."]
    # vLLM claims at the start what the longest prompt needs. transformers takes it only if that prompt comes.
    if host.sizes_own_memory or (host.backend == "transformers" and card.free_bytes >= weight_bytes):
        return [f"Warning: the card has {sizes} for the longest prompt."]
    raise ChainError(f"{card.name} has {sizes}. Stop what else is using it, or choose another card with --gpu.")


def gib(size: int) -> str:
    return f"{size / 2**30:.1f} GiB"
