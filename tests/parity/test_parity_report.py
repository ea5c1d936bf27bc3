"""The Markdown report and its figure."""

import re
import shlex
from pathlib import Path

import numpy as np
import pytest
from checkpoints import quantize
from markdown_it import MarkdownIt
from matplotlib.figure import Figure
from parity_support import SERVING, ask, cli, compare, make_run, read_json, serve, workspace, write_requests  # noqa: F401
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
    title, warning, ties, reason = text.split("\n\n")[:4]
    assert title == "# FAIL: fp8 against bf16 (random weights)"
    assert ties.startswith("What changed: 1 near tie and 0 clear changes.")
    assert reason.startswith("1 answer moved by more than the limit of 0.03 (the largest change is 0.0500)")
    assert "weights are random" in warning
    assert "nothing about Clef" in warning
    for row in [
        "| Answers changed | 1 of 3 | 0 of 3 |",
        "| language: en | 3 | 1 (0) | 0.0200 (0.0003) | 0.0500 (0.0010) |",
        "| r0 | q0 | o0 | o1 | 0.5050, 0.0100 | 0.0100 (0.0010) | near tie |",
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
    assert text.startswith("# PASS")
    assert "at least 95.04%" in text
    assert "Showing 99% takes 299 answers" in text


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
    assert texts[texts.index("Was") + 5 :][:4] == [shown, shown, shown, "z"]
    assert {child.type for children in inlines for child in children} == {
        "text",
        "image",
        "strong_open",
        "strong_close",
        "code_inline",
    }
    code = [child.content for children in inlines for child in children if child.type == "code_inline"]
    assert all(span.startswith(("--", "run")) for span in code), code
    assert result["changed_answers"][0]["request"] == text


def test_a_large_comparison_gives_a_short_report_and_a_full_json():
    rng = np.random.default_rng(2)
    runs = [make_run("run", rng.dirichlet([1, 1, 1], 3000).tolist(), per_request=5) for _ in range(2)]
    for run in runs:
        for number, record in enumerate(run["requests"]):
            record["language"] = f"language-{number}"
    text, result = report(*runs)
    assert len(text.splitlines()) < 100
    assert len(result["changed_answers"]) == result["changed"] > 1500
    assert f"first 20 of {result['changed']:,}" in text
    assert sum(row["answers"] for row in result["breakdown"] if row["by"] == "language") == 3000


def steps(*runs, noise=None):
    return "\n".join(compare(*runs, noise=noise)[1]["next_steps"])


def flags_in(text, opening):
    """The flags that a step names, as a shell would split them."""
    return shlex.split(re.search(f"`({opening}[^`]*)`", text)[1])


def test_a_fail_ends_with_next_steps_and_a_pass_has_none(capsys):
    text, result = report([NEAR_TIE], [FLIPPED])
    listed = [f"{number}. {step}" for number, step in enumerate(result["next_steps"], 1)]
    assert text.split("## Next steps\n\n")[1].splitlines() == listed
    assert capsys.readouterr().out.split("Next steps:\n")[1].splitlines() == listed
    assert "Next steps" not in report([NEAR_TIE], [[0.51, 0.49]])[0]


def test_only_the_steps_that_fit_are_given():
    def served(rows, **serving):
        return make_run("copy", rows, serving=SERVING | serving)

    before, flipped, steady = [NEAR_TIE] * 20, [FLIPPED] + [[0.51, 0.49]] * 19, [[0.506, 0.494]] * 20
    cases = {  # each phrase, with a comparison that calls for it and one that does not
        "real release": (steps(before, served(flipped, random_weights=True)), steps(before, flipped)),
        "Settle the warnings": (steps(before, make_run("a", flipped) | {"concurrency": 8}), steps(before, flipped)),
        "Measure the noise": (steps(before, flipped), steps(before, flipped, noise=steady)),
        "Expect no copy": (steps(before, flipped, noise=flipped[::-1]), steps(before, flipped, noise=steady)),
        "Read the 1 clear change": (steps(before, [[0.1, 0.9], *before[1:]]), steps(before, flipped)),
        "Ask more questions": (steps(before, flipped), steps(before, [FLIPPED] * 20)),
        "--ignore": (steps(before, flipped, noise=steady), steps(before, flipped, noise=flipped[::-1])),
        "compare-models": (steps(before, flipped, noise=steady), steps(before, flipped, noise=flipped[::-1])),
        "--scheme int8": (steps(before, served(flipped, scheme="fp8-block")), steps(before, served(flipped))),
        "--scheme fp8": (steps(before, served(flipped, scheme="int8")), steps(before, flipped)),
        "than four": (steps(before, served(flipped, scheme="W4A16")), steps(before, served(flipped, scheme="W8A16"))),
    }
    for phrase, (fitting, other) in cases.items():
        assert phrase in fitting
        assert phrase not in other


def test_the_steps_work_when_pasted(tiny_clef, tiny_copy, tmp_path):
    before, after = [NEAR_TIE] * 3, [FLIPPED, NEAR_TIE, [0.7, 0.3]]
    text = steps(before, after)
    assert compare(before, after, "--max-change", 0.01, *flags_in(text, "--max-change"))[0] == 0

    write_requests()
    with serve() as server:
        assert ask(server.url, "--label", "bf16") == ask(server.url, "--label", "bf16", *flags_in(text, "--label")) == 0
    assert cli("compare", "run.json", "run.json", *flags_in(text, "--noise")) == 0

    larger = quantize(tiny_clef, tmp_path / "larger", *flags_in(text, "--ignore"))
    counts = [read_json(folder / "MANIFEST.json")["fp8_weights"] for folder in (tiny_copy, larger)]
    assert counts == [200, 200 - 3 * 24]


@pytest.mark.parametrize(("scale", "limit_shows"), [(0.1, False), (1, True), (8, True)])
def test_the_figures_axes_fit_the_data(scale, limit_shows, monkeypatch):
    figures = []
    monkeypatch.setattr(Figure, "savefig", lambda figure, *_, **__: figures.append(figure))
    before = [0.5 + 0.05 * scale, 0.5 - 0.05 * scale]
    after = [0.5 + 0.025 * scale, 0.5 - 0.025 * scale]
    report([[0.5, 0.5], before], [[0.5, 0.5], after])
    [figure] = figures
    right, top = figure.axes[0].get_xlim()[1], figure.axes[0].get_ylim()[1]
    assert 0.9 < 0.1 * scale / right < 1
    assert 0.6 < 0.025 * scale / top < 1
    names = [text.get_text() for text in figure.legends[0].get_texts()]
    assert (top > 0.03) == limit_shows
    assert ("Limit (0.03)" if limit_shows else "Limit (0.03, above the plot)") in names
