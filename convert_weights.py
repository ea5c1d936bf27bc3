#!/usr/bin/env python3
# SPDX-License-Identifier: Apache-2.0
"""Convert a checkpoint to 8 or 4 bits, or back to BF16. The code is in clef_fp8/."""

import sys

from clef_fp8.cli import launch

if __name__ == "__main__":
    sys.exit(launch.convert_weights())

from clef_fp8.cli.convert_weights import main

__all__ = ["main"]
