"""As in llm-compressor: a whole module name, or `re:` and an expression for its start."""

import json
import re
import subprocess
import sys
from collections.abc import Collection, Iterable, Sequence

from clef_fp8.base.errors import ConversionError

DEFAULT_IGNORE = ("lm_head", "re:.*visual.*", "re:.*linear_attn.in_proj_a$", "re:.*linear_attn.in_proj_b$")

MATCH_SECONDS = 4
MATCH_PROGRAM = """
import json, re, sys
expressions, names = json.load(sys.stdin)
json.dump([list(filter(re.compile(expression).match, names)) for expression in expressions], sys.stdout)
"""


def match_apart(expressions: Sequence[str], names: Collection[str]) -> list[list[str]]:
    """The names that each expression matches. `re` can backtrack for ever, and only a process can be stopped."""
    if not expressions:
        return []
    command = [sys.executable, "-I", "-S", "-c", MATCH_PROGRAM]
    given = json.dumps([expressions, list(names)]).encode()
    patience = MATCH_SECONDS + len(expressions) * len(names) / 50_000
    try:
        done = subprocess.run(command, input=given, capture_output=True, timeout=patience, check=True)
    except subprocess.SubprocessError:
        raise ConversionError(
            f"Matching re:{' re:'.join(expressions):.200} did not end in {patience:.0f} s, and would hold up "
            "llm-compressor too. Avoid a repeat inside a repeat, such as (.*)*."
        ) from None
    return list(json.loads(done.stdout))


def find_modules(modules: Iterable[str], patterns: Sequence[str], flag: str = "--ignore") -> set[str]:
    """A pattern that matches nothing is refused, unless it is one of the recipe's own."""
    names = {*modules, "lm_head"}
    foreign = [pattern for pattern in patterns if pattern.startswith("re:") and pattern not in DEFAULT_IGNORE]
    matches = dict(zip(foreign, match_apart([pattern[3:] for pattern in foreign], names), strict=True))
    found: set[str] = set()
    for pattern in patterns:
        if pattern not in matches and pattern.startswith("re:"):
            found.update(filter(re.compile(pattern[3:]).match, names))
        elif pattern in names:
            found.add(pattern)
        elif matches.get(pattern):
            found.update(matches[pattern])
        else:
            raise ConversionError(
                f"{flag} {pattern!r} matches no module. Give a tensor's whole name without `.weight`, "
                r"or a regular expression such as 're:.*layers\.0\.'."
            )
    return found
