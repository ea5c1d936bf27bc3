"""What run_all.sh calls. Three programs, each for the environment that it runs in:

`clef_fp8.chain` starts, logs and stops commands. Its dry run needs only the standard library, and so no install.
`clef_fp8.chain.checks` runs beside the converter and parity.py.
`clef_fp8.chain.probe` runs where the server will: in its container, or with its Python.
"""


class ChainError(Exception):
    """The run cannot go on. The message names the cause and the fix."""
