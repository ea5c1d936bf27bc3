"""Make quantized copies of open models, prove where a copy came from, and compare its answers.

Paths may be strings or path objects. A source that is a string and no folder is `org/name[@revision]` on the Hugging
Face Hub. Progress and warnings go to the logger `clef_fp8`, and each result lists its warnings too.

Every function raises `ConversionError` when the job cannot be done, and its subclass `MismatchError` when a source or
an output is not what it should be. A check that finds a difference returns a false `Verdict`.
"""

import logging

from clef_fp8.api import calibrate, compare, convert, plan, reproduce, verify
from clef_fp8.base.errors import ConversionError, MismatchError
from clef_fp8.make.results import Copy, Preview
from clef_fp8.measure.results import CalibrationSummary, Comparison
from clef_fp8.prove.results import Audit, Verdict

__all__ = [
    "Audit",
    "CalibrationSummary",
    "Comparison",
    "ConversionError",
    "Copy",
    "MismatchError",
    "Preview",
    "Verdict",
    "calibrate",
    "compare",
    "convert",
    "plan",
    "reproduce",
    "verify",
]

logging.getLogger(__name__).addHandler(logging.NullHandler())
