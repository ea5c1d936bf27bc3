"""The command line of compare-models."""

import argparse
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from clef_fp8.base.options import DEFAULT_BATCH, DEFAULT_CONTEXT, DEFAULT_TOKENS
from parity import between, parse_share

USAGE = """Run a model and a copy of it, a layer at a time, and say how far the copy's answers move.

    compare-models ORIGINAL COPY                    report
    compare-models ORIGINAL COPY --max-kl 0.02      PASS or FAIL
    compare-models ORIGINAL COPY --suggest 5%       which layers should stay unquantized

Each is a folder or a Hub model (org/name[@revision]): a causal language model, or a Clef release.
Exit status: 0 done or PASS, 1 FAIL, 2 the job could not be done.
"""


def parse_budget(text: str) -> float:
    """A bare 1 could be 1% or all."""
    if text.strip() == "1" or not 0 < parse_share(text) <= 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a share such as 5%")
    return parse_share(text)


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "compare-models", description=USAGE, formatter_class=argparse.RawDescriptionHelpFormatter, allow_abbrev=False
    )
    file, count = {"type": Path, "metavar": "FILE"}, {"type": between(int, 2, 10**9), "metavar": "N"}
    files, switch = file | {"action": "append", "default": []}, {"action": "store_true"}
    parser.add_argument("original", metavar="ORIGINAL")
    parser.add_argument("copy", metavar="COPY")

    def group(title: str, *flags: tuple[str, str, Mapping[str, Any]]) -> None:
        arguments = parser.add_argument_group(title)
        for flag, purpose, settings in flags:
            arguments.add_argument(flag, help=purpose, **settings)

    group(
        "results",
        ("--max-kl", "FAIL above this mean KL divergence", {"type": between(float, 0, 1000), "metavar": "NATS"}),
        ("--min-agreement", "FAIL below this share of same top tokens", {"type": parse_share, "metavar": "SHARE"}),
        ("--accept-unmeasured", "PASS despite the differences that the report lists as not measured", switch),
        ("--suggest", "name layers to ignore, up to this share", {"type": parse_budget, "metavar": "SHARE"}),
        ("--report", "write a Markdown report, and its figure beside it", file),
        ("--json", "write the result as JSON", file),
    )
    group(
        "for a language model",
        ("--text", "plain text, or chats in JSON or JSON Lines, in place of the built-in text", files),
        ("--tokens", f"how much of the text to use, from its start ({DEFAULT_TOKENS})", count),
        ("--context", f"the longest passage, in tokens ({DEFAULT_CONTEXT})", count),
    )
    group(
        "for a Clef release, as in parity.py",
        ("--requests", "your own request bodies, one a line", files),
        ("--no-built-in", "leave out the built-in requests", switch),
        ("--text-only", "leave out every request that has images", switch),
        ("--image-dir", "the cache of the built-in requests' images", file | {"metavar": "DIR"}),
        ("--runs", "write original.json, copy.json and noise.json for `parity.py compare`", file | {"metavar": "DIR"}),
    )
    group(
        "running",
        ("--device", "a torch device (a GPU if there is one)", {}),
        ("--batch", "tokens that share one reading of the model (%(default)s)", count | {"default": DEFAULT_BATCH}),
        ("--weights-only", "leave activations unrounded, as engines do on cards that lack the format", switch),
        ("--no-deep-gemm", "leave out the run of block FP8 as vLLM rounds it again on Hopper and Blackwell", switch),
        ("--no-noise", "leave out the original's run in BF16, which is slow on older CPUs", switch),
        ("--trust-remote-code", "run the code that either model brings", switch),
    )
    return parser
