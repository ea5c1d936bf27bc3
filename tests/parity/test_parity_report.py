"""The Markdown report and its figure."""

import re
from pathlib import Path

import numpy as np
import pytest
from markdown_it import MarkdownIt
from parity_support import SERVING, compare, make_run, workspace  # noqa: F401
from PIL import Image

NEAR_TIE, FLIPPED = [0.505, 0.495], [0.495, 0.505]


def report(*runs, noise=None, name="report.md"):
    result = compare(*runs, "--report", name, noise=noise)[1]
    return Path(name).read_text(encoding="utf-8"), result


def test_the_report_leads_with_the_verdict_and_puts_noise_beside_each_figure():
    serving = SERVING | {"fingerprint": "bbbb2222", "scheme": "fp8-block", "simulated": True, "random_weights": True}
    before = [NEAR_TIE, [0.9, 0.1], [0.7, 0.3]]
    candidate = make_run("fp8", [FLIPPED, [0.85, 0.15], [0.7, 0.3]], serving=serving)
    text, _ = report(before, candidate, noise=[[0.506, 0.494], *before[1:]], name="out dir/my report.md")
    title, reason, warning = text.split("\n\n")[:3]
    assert title == "# FAIL: fp8 against bf16"
    assert reason.startswith("1 answer moved by more than the limit of 0.03 (the largest change is 0.0500)")
    assert "weights are random" in warning and "nothing about Clef" in warning
    for row in [
        "| Answers changed | 1 of 3 | 0 of 3 |",
        "| language: en | 3 | 1 (0) | 0.0200 (0.0003) | 0.0500 (0.0010) |",
        "| r0 | q0 | o0 | o1 | 0.5050, 0.0100 | 0.0100 (0.0010) |",
        "| r1 | q0 | o0 | 0.9000 → 0.8500 | 0.0500 (0.0000) |",
        "fp8-block on transformers 5.12.1, simulated, random weights, fingerprint bbbb2222 | 100 ms, 100 ms |",
        "](my%20report.png)",
    ]:
        assert row in text
    with Image.open("out dir/my report.png") as figure:
        colors = {color for _, color in figure.convert("RGB").crop((0, 0, 800, 440)).getcolors(1 << 20)}
    assert (0xD5, 0x5E, 0x00) in colors, "the changed answer is marked inside the plot"


def test_the_report_says_how_little_a_small_sample_shows():
    text, _ = report([NEAR_TIE] * 59, [NEAR_TIE] * 59)
    assert text.startswith("# PASS") and "at least 95.04%" in text and "Showing 99% takes 299 answers" in text


def test_the_tightest_limits_pass_and_nothing_tighter_does():
    before, after = [NEAR_TIE] * 3, [FLIPPED, NEAR_TIE, [0.54501, 0.45499]]
    limits = re.search(r"--max-change (\S+) --min-agreement (\S+)", report(before, after)[0])
    assert limits.groups() == ("0.0401", "66.66%")
    assert compare(before, after, *limits[0].split())[0] == 0
    assert compare(before, after, *limits[0].replace("0.0401", "0.04").split())[0] == 1
    assert compare(before, after, *limits[0].replace("66.66", "66.67").split())[0] == 1


@pytest.mark.filterwarnings("error::UserWarning")  # matplotlib warns of a glyph that it cannot draw
@pytest.mark.parametrize(
    "text", ["a|b\\|`c` <b>*x*</b> &amp;", "$\\frac$ _a_ [l](u) ~~s~~ #", "日本語\n# x\x1b[2J\ud800"]
)
def test_users_text_stays_text(text):
    runs = [make_run(text, rows) for rows in ([NEAR_TIE], [FLIPPED], [[0.6, 0.4]])]
    for run in runs:
        (record,) = run["requests"]
        probabilities = record["response"]["answers"]["q0"]["probabilities"].values()
        record |= {"id": text, "language": text, "questions": {text: {"type": "choice", "options": [text, "z"]}}}
        record["response"]["answers"] = {text: {"probabilities": dict(zip([text, "z"], probabilities, strict=True))}}
        record["response"]["usage"]["output_tokens"] = 1
    source, result = report(runs[0], runs[1], noise=runs[2])
    tokens = MarkdownIt().enable(["table", "strikethrough"]).parse(source)
    inlines = [token.children for token in tokens if token.type == "inline"]
    texts = ["".join(child.content for child in children) for children in inlines]
    shown = text.replace("\n", "\\n").replace("\x1b", "\\x1b").replace("\ud800", "\\ud800")
    assert texts[0] == f"FAIL: {shown} against {shown}"
    assert texts[texts.index("Was") + 4 :][:4] == [shown, shown, shown, "z"]
    assert {child.type for children in inlines for child in children} == {
        "text",
        "image",
        "strong_open",
        "strong_close",
    }
    assert result["changed_answers"][0]["request"] == text


def test_a_large_comparison_gives_a_short_report_and_a_full_json():
    rng = np.random.default_rng(2)
    runs = [make_run("run", rng.dirichlet([1, 1, 1], 3000).tolist(), per_request=5) for _ in range(2)]
    for run in runs:
        for number, record in enumerate(run["requests"]):
            record["language"] = f"language-{number}"
    text, result = report(*runs)
    assert len(text.splitlines()) < 90
    assert len(result["changed_answers"]) == result["changed"] > 1500
    assert f"first 20 of {result['changed']:,}" in text
    assert sum(row["answers"] for row in result["breakdown"] if row["by"] == "language") == 3000
