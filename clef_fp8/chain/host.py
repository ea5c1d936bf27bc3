"""What an environment has that shapes a run: its packages, its backend and its card."""

import json
import platform
from dataclasses import dataclass
from importlib.metadata import distributions, version
from pathlib import Path

PREFIXES = "compressed-tensors", "kserve", "llmcompressor", "numba", "numpy", "pillow", "torch", "transformers", "vllm"


@dataclass(frozen=True)
class Card:
    name: str
    architecture: str  # gfx90a, sm_90
    free_bytes: int
    total_bytes: int


@dataclass(frozen=True)
class Host:
    versions: list[str]
    backend: str
    device: str | None  # as the user named it
    card: Card | None
    sizes_own_memory: bool


def read_host(path: Path) -> Host:
    """From the probe's output, in which vLLM's log has lines of its own."""
    fields = json.loads(next(line for line in path.read_bytes().splitlines() if line.startswith(b'{"versions"')))
    card = fields.pop("card")
    return Host(**fields, card=Card(**card) if card else None)


def list_versions() -> list[str]:
    """Of a package that is installed twice, the one that is imported."""
    installed = {package.name.lower().replace("_", "-") for package in distributions()}
    lines = [f"python {platform.python_version()} {platform.system()} {platform.machine()}"]
    return lines + [f"{name} {version(name)}" for name in sorted(installed) if name.startswith(PREFIXES)]
