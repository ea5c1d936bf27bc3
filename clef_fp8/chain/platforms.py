"""What differs between an AMD host and an NVIDIA one: the image, the devices and the way to select a card."""

import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

from clef_fp8.chain import ChainError

IMAGES = {"rocm": "vllm/vllm-openai-rocm:v0.22.1", "cuda": "vllm/vllm-openai:v0.22.1"}
CUDA_13_DRIVER = 580  # the default CUDA image needs it; vLLM publishes one on CUDA 12.9 for older drivers
DEVICES = {"rocm": ["/dev/kfd", "/dev/dri"], "cuda": []}  # NVIDIA's container toolkit passes in its own
# NVIDIA's driver makes its device files only when a program first uses it.
DRIVER_FILES = {"rocm": ["dev/kfd"], "cuda": ["dev/nvidiactl", "proc/driver/nvidia"]}


def find_platforms(root: Path = Path("/")) -> list[str]:
    return [platform for platform, files in DRIVER_FILES.items() if any((root / file).exists() for file in files)]


def choose_platform(root: Path = Path("/")) -> str:
    return "cuda" if find_platforms(root) == ["cuda"] else "rocm"


def explain_choice(root: Path = Path("/")) -> None:
    if len(find_platforms(root)) > 1:
        print("Warning: this host has AMD and NVIDIA devices. To use NVIDIA's, add --platform cuda.", file=sys.stderr)


def choose_image(platform: str) -> str:
    driver = read_nvidia_driver() if platform == "cuda" else None
    return IMAGES[platform] + ("-cu129" if driver is not None and driver < CUDA_13_DRIVER else "")


def read_nvidia_driver() -> int | None:
    """Its major version, where nvidia-smi tells it."""
    query = ["nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader"]
    try:
        return int(subprocess.run(query, capture_output=True, text=True, check=True).stdout.partition(".")[0])
    except (OSError, ValueError, subprocess.CalledProcessError):
        return None


def require_devices(devices: Sequence[str]) -> None:
    for device in map(host_path, devices):
        if not device.exists():
            raise ChainError(
                f"{device} does not exist. Is the GPU's driver loaded? "
                "--platform rocm|cuda names the kind of card, and --device other devices."
            )


def host_path(device: str) -> Path:
    """Docker reads --device as HOST[:CONTAINER[:PERMISSIONS]]."""
    return Path(device.partition(":")[0])


def device_options(devices: Sequence[str]) -> list[str]:
    """A user that is not root needs the devices' groups, and by number: the image's names stand for other numbers."""
    paths = [host_path(device) for device in devices]
    nodes = [node for path in paths for node in (path, *path.glob("*")) if node.exists() and not node.is_dir()]
    options = [word for device in devices for word in ("--device", device)]
    for group in sorted({node.stat().st_gid for node in nodes}):
        options += ["--group-add", str(group)]
    return options


def card_options(platform: str, gpu: int, docker_args: Sequence[str]) -> list[str]:
    if platform == "rocm":
        return ["--env", f"HIP_VISIBLE_DEVICES={gpu}"]
    if any(argument.partition("=")[0] == "--gpus" for argument in docker_args):  # choose among the user's cards
        return [word for variable in cuda_variables(gpu) for word in ("--env", variable)]
    return ["--gpus", f"device={gpu}"]


def cuda_variables(gpu: int) -> list[str]:
    """Left alone, CUDA counts from the fastest card, and nvidia-smi by the bus."""
    return ["CUDA_DEVICE_ORDER=PCI_BUS_ID", f"CUDA_VISIBLE_DEVICES={gpu}"]
