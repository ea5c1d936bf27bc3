"""Print the versions of Python and of the packages that shape a run, and fail if a needed one is absent.

Standard library only: run_all.sh runs this in every environment that it uses, the container included.
"""

import argparse
import platform
import sys
from importlib.metadata import distributions
from importlib.util import find_spec

PACKAGES = (
    "compressed-tensors",
    "kserve",
    "llmcompressor",
    "numba",
    "numpy",
    "pillow",
    "torch",
    "transformers",
    "vllm",
)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("needed", nargs="*", metavar="MODULE", help="a module that must be installed")
    parser.add_argument("--gpu", action="store_true", help="also name the GPU, and fail if torch sees none")
    args = parser.parse_args()
    if absent := [module for module in args.needed if not find_spec(module)]:
        sys.exit(f"error: {sys.executable} lacks {', '.join(absent)}.")

    print("python", platform.python_version(), platform.system(), platform.machine())
    installed = {(package.name.lower().replace("_", "-"), package.version) for package in distributions()}
    for name, version in sorted(installed):
        if name.startswith(PACKAGES):
            print(name, version)
    if args.gpu:
        import torch

        if not torch.cuda.is_available():
            sys.exit("error: torch sees no GPU. Check --gpu and --device.")
        print("gpu", torch.cuda.get_device_name())


if __name__ == "__main__":
    main()
