"""What the commands that run a model have in common."""

import argparse
import os
from collections.abc import Callable, Mapping, Sequence
from importlib.util import find_spec
from typing import TypeVar

import parity
from clef_fp8.base.errors import ConversionError, describe_os_error
from clef_fp8.base.log import log

Result = TypeVar("Result")
NEEDED = ("torch", "transformers", "accelerate")
INSTALL = "Install the extra, in a clone of the project: pip install '.[quality]'"


def require_torch(command: str) -> None:
    if missing := [name for name in NEEDED if not find_spec(name)]:
        raise ConversionError(f"{command} needs {', '.join(missing)}. {INSTALL}")
    import transformers

    transformers.logging.set_verbosity_error()


def explain(error: Exception) -> str:
    if isinstance(error, ConversionError | parity.ParityError | argparse.ArgumentError):
        return str(error)
    if isinstance(error, OSError):
        return describe_os_error(error)
    if isinstance(error, ImportError):
        return f"A library could not be loaded ({str(error).strip():.300}). {INSTALL}"
    if isinstance(error, MemoryError) or any(sign in str(error) for sign in ("out of memory", "allocate memory")):
        return "One layer in F32 and its activations need more memory. compare-models takes a smaller --batch."
    if os.environ.get("CLEF_TRACEBACK"):
        raise error
    return f"Unforeseen {type(error).__name__}: {error}. CLEF_TRACEBACK=1 shows where."


def call_with(
    run: Callable[[argparse.Namespace], Result],
    parser: argparse.ArgumentParser,
    operands: Sequence[str | os.PathLike[str]],
    flags: Mapping[str, object],
) -> Result:
    """For the API, whose arguments the command's own parser checks."""
    words = []
    for name, value in flags.items():
        flag = f"--{name.replace('_', '-')}"
        if isinstance(value, bool):
            words += [flag] if value else []
        elif value is not None:
            words += [f"{flag}={each}" for each in (value if isinstance(value, list | tuple) else [value])]
    parser.exit_on_error = False
    try:
        return run(parser.parse_args([*words, "--", *(os.fspath(each) for each in operands)]))
    except ConversionError:
        raise
    except Exception as error:
        raise ConversionError(explain(error)) from error


def run_explaining(run: Callable[[argparse.Namespace], int], args: argparse.Namespace) -> int:
    from clef_fp8.cli.run import INTERRUPTED, as_a_command

    with as_a_command(quiet=False):
        try:
            return run(args)
        except KeyboardInterrupt:
            log.error("Interrupted.")
            return INTERRUPTED
        except Exception as error:  # uncaught, it would exit with 1, which means FAIL
            log.error("%s", explain(error))
            return 2
