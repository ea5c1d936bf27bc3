"""Starting the two converters as programs."""

import importlib
import os
import sys


def launch(module: str) -> int:
    # numpy would start a thread for each core, and crash where it may not. We multiply no matrices.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    try:
        main = importlib.import_module(module).main
    except (ImportError, MemoryError, OSError) as error:  # uncaught, these would exit with 1, which means "differs"
        print(f"error: A library could not be loaded ({error!r}). Check the install, and ulimit -v.", file=sys.stderr)
        return 2
    return int(main())


def quantize_fp8() -> int:
    return launch("quantize_fp8")


def convert_weights() -> int:
    return launch("clef_fp8.cli.convert_weights")
