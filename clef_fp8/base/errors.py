"""Errors, and the exit status of each."""

import contextlib
from collections.abc import Iterator


class ConversionError(Exception):
    """The job could not be done. The message names the cause and what to do."""

    exit_status = 2


class DamagedError(ConversionError):
    """A file's content makes no sense. Where its hash is known, a wrong hash is the better explanation."""


class MismatchError(ConversionError):
    """Bytes are not what they should be."""

    exit_status = 1


def describe_os_error(error: OSError) -> str:
    return f"{error.filename}: {error.strerror}." if error.filename else f"{error}."


@contextlib.contextmanager
def explaining_system_errors() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise ConversionError(describe_os_error(error)) from error
    except MemoryError as error:
        raise ConversionError("There is not enough memory. Raise the limit (ulimit -v), or lower --threads.") from error


def changed_meanwhile(file: str) -> MismatchError:
    return MismatchError(f"{file} changed during the run. Run again when it is at rest.")
