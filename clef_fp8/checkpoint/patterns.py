"""As in llm-compressor: a whole module name, or `re:` and an expression for its start."""

import json
import re
import subprocess
import sys
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence

from clef_fp8.base.errors import ConversionError
from clef_fp8.base.options import require_patterns

DEFAULT_IGNORE = ("lm_head", "re:.*visual.*", "re:.*linear_attn.in_proj_a$", "re:.*linear_attn.in_proj_b$")

MATCH_SECONDS = 4
MATCH_PROGRAM = """
import json, re, sys
expressions, names = json.load(sys.stdin)
json.dump([list(filter(re.compile(expression).match, names)) for expression in expressions], sys.stdout)
"""
# Text of a fixed width, which may follow or precede anything. It cannot backtrack.
FIXED_WIDTH = re.compile(r"re:\^?(\.\*)?((?:\w|\\?\.)+)(?:(\$)|\.\*\$?)?", re.ASCII)


def match_apart(expressions: Sequence[str], names: Collection[str]) -> list[list[str]]:
    """The names that each expression matches. `re` can backtrack for ever, and only a process can be stopped."""
    if not expressions:
        return []
    require_patterns([f"re:{expression}" for expression in expressions], "As an engine reads it,")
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


def match_each(patterns: Iterable[str], names: Collection[str]) -> dict[str, set[str]]:
    """The patterns that match each name, if any do.

    A list may have an entry for every expert. Those that differ only in their digits are tried as one, or the time
    would be quadratic.
    """
    found, others = defaultdict(set), []
    templates: dict[tuple[str, str], dict[tuple[str, ...], list[str]]] = defaultdict(lambda: defaultdict(list))
    for pattern in dict.fromkeys(patterns):
        if fixed := FIXED_WIDTH.fullmatch(pattern):
            lead, text, end = fixed.groups("")
            templates[lead, re.sub(r"\d", "(.)", text) + end][tuple(re.findall(r"\d", text))].append(pattern)
        elif pattern.startswith("re:"):
            others.append(pattern)
        elif pattern in names:
            found[pattern].add(pattern)
    for (lead, template), by_digits in templates.items():
        expression = re.compile(template)
        find = expression.search if lead else expression.match
        for name in filter(find, names):
            start = 0
            while (lead or not start) and (match := find(name, start)):
                found[name].update(by_digits.get(match.groups(), ()))
                start = match.start() + 1
    for pattern, matched in zip(others, match_apart([pattern[3:] for pattern in others], names), strict=True):
        for name in matched:
            found[name].add(pattern)
    return {name: matching for name, matching in found.items() if matching}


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
