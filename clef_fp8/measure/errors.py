"""What can go wrong in a comparison, beyond a conversion's errors."""

from clef_fp8.base.errors import ConversionError


class BrokenCopy(ConversionError):
    """The copy ran, and what it gave is no distribution. That is a FAIL, whatever the limits."""


def first_line(error: BaseException) -> str:
    """Of a library's message, which may go on to list every architecture."""
    return (str(error).strip().splitlines() or [type(error).__name__])[0][:300]
