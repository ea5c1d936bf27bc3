"""Serve Clef, or a quantized copy of it, with KServe. The code is in clef_fp8/serve/."""

import sys

from clef_fp8.serve.cli import main

__all__ = ["main"]

if __name__ == "__main__":
    sys.exit(main())
