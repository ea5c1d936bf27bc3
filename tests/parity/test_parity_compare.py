"""The verdict, the statistics, and the runs that `compare` refuses."""

import json
from pathlib import Path

import numpy as np
import pytest
from parity_support import (
    QUESTIONS,
    SERVING,
    SHARED,
    answer,
    ask,
    cli,
    compare,
    make_run,
    needs_shared,
    read_json,
    serve,
    workspace,  # noqa: F401
    write_requests,
)
from scipy import stats

NEAR_TIE, FLIPPED = [0.505, 0.495], [0.495, 0.505]


def sst5(name):
    return np.loadtxt(SHARED / f"sst5-{name}.csv", delimiter=",", skiprows=1, usecols=range(1, 6)).tolist()


def jitter(rows, spread, rng):
    moved = [row * np.exp(rng.normal(0, spread, len(row))) for row in map(np.array, rows)]
    return [(row / row.sum()).tolist() for row in moved]


@needs_shared
def test_real_probabilities_give_the_published_figures():
    status, result = compare(sst5("bf16-srv"), sst5("fp8"), noise=sst5("ref"))
    noise = result["noise"]
    assert (status, result["answers"]) == (1, 120)
    assert (result["changed"], result["max_change"], result["over_limit"]) == (5, 0.0782, 16)
    assert (noise["changed"], noise["max_change"], noise["over_limit"]) == (1, 0.0124, 0)
    assert (noise["stands_out"], noise["verdict"]) == (True, "PASS")


def test_statistics_agree_with_scipy():
    rng = np.random.default_rng(0)
    before = [rng.dirichlet(np.full(size, 5)).tolist() for size in rng.integers(2, 9, 600)]
    after, again = jitter(before, 0.105, rng), jitter(before, 0.1, rng)
    runs = [make_run("run", rows, per_request=4) for rows in (before, after, again)]
    _, result = compare(runs[0], runs[1], noise=runs[2])
    change, noise = (
        np.array([np.abs(np.subtract(p, q)).max() for p, q in zip(before, rows, strict=True)])
        for rows in (after, again)
    )
    divergence = [stats.entropy(p, q) for p, q in zip(before, after, strict=True)]
    further = int(((change - noise).reshape(-1, 4).sum(axis=1) > 0).sum())
    expected = {
        "changed": sum(np.argmax(p) != np.argmax(q) for p, q in zip(before, after, strict=True)),
        "mean_change": change.mean(),
        "median_change": stats.scoreatpercentile(change, 50),
        "p99_change": stats.scoreatpercentile(change, 99),
        "max_change": change.max(),
        "mean_kl": np.mean(divergence),
        "max_kl": max(divergence),
    }
    assert {key: result[key] for key in expected} == pytest.approx(expected, rel=1e-9)
    assert result["noise"]["p_value"] == pytest.approx(stats.binomtest(further, 150, alternative="greater").pvalue)
    assert result["noise"]["answers_beyond_noise"] == (change > noise.max()).sum()


@pytest.mark.parametrize(("answers", "changed"), [(1, 0), (1, 1), (59, 0), (120, 5), (40, 40), (5000, 105)])
def test_the_interval_agrees_with_scipy(answers, changed):
    _, result = compare([NEAR_TIE] * answers, [FLIPPED] * changed + [NEAR_TIE] * (answers - changed))
    expected = stats.binomtest(answers - changed, answers).proportion_ci()
    assert result["agreement_interval"] == pytest.approx(list(expected), abs=1e-9)


def test_a_probability_rounded_to_zero_gives_a_finite_divergence():
    _, result = compare([[0.99, 0.01]], [[1, 0]])
    assert result["max_kl"] == pytest.approx(stats.entropy([0.99, 0.01], [1, 0.00005]))


@pytest.mark.parametrize(("after", "status"), [([0.53, 0.47], 0), ([0.5301, 0.4699], 1)])
def test_a_change_exactly_at_the_limit_passes(after, status):
    assert compare([[0.5, 0.5]], [after])[0] == status


@pytest.mark.parametrize(
    ("before", "after", "changed"),
    [
        ([0.4, 0.4, 0.2], [0.39, 0.41, 0.2], 0),
        ([0.39, 0.41, 0.2], [0.4, 0.4, 0.2], 0),
        ([0.34, 0.34, 0.32], [0.33, 0.33, 0.34], 1),
        ([0.5001, 0.4999], [0.4999, 0.5001], 1),
        ([1], [1], 0),
    ],
)
def test_an_answer_is_the_same_when_the_top_options_overlap(before, after, changed):
    status, result = compare([before], [after])
    assert (status, result["changed"]) == (changed, changed)


@pytest.mark.parametrize(
    ("before", "after", "near_tie"),
    [
        ([0.55, 0.45], [0.45, 0.55], True),
        ([0.5501, 0.4499], [0.49, 0.51], False),
        ([0.51, 0.49], [0.1, 0.9], False),  # only the reference was undecided
        ([0.45, 0.44, 0.11], [0.33, 0.32, 0.35], False),  # the new answer was far behind the two that were tied
        ([0.45, 0.44, 0.11], [0.48, 0.51, 0.01], True),
    ],
)
def test_a_change_is_a_near_tie_when_both_runs_put_both_answers_close(before, after, near_tie):
    _, result = compare([before, NEAR_TIE], [after, NEAR_TIE], "--max-change", 1)
    assert (result["near_ties"], result["clear_changes"]) == ((1, 0) if near_tie else (0, 1))
    assert [row["near_tie"] for row in result["changed_answers"]] == [near_tie]


def test_clear_changes_are_listed_first():
    _, result = compare([[0.54, 0.46], NEAR_TIE], [FLIPPED, [0.1, 0.9]])
    assert [row["request"] for row in result["changed_answers"]] == ["r1", "r0"]


def test_a_noul_is_compared_by_its_probability_and_confidence_is_ignored():
    write_requests({"state": "x", "questions": {"flag": QUESTIONS["flag"]}})
    for name, given in {"a": {"noul": 0.51, "confidence": 0.9}, "b": {"noul": 0.48, "confidence": 0.1}}.items():
        with serve(lambda call, given=given: answer(call, answers={"flag": given})) as server:
            assert ask(server.url, out=f"{name}.json") == 0
    _, result = compare(read_json("a.json"), read_json("b.json"))
    (row,) = result["changed_answers"]
    assert (row["was"], row["now"], row["reference_lead"], result["max_change"]) == ("true", "false", 0.02, 0.03)


@pytest.mark.parametrize(
    ("limit", "changed", "status"),
    [(limit, changed, status) for limit in ("0.99", "99", "99%") for changed, status in ((10, 0), (11, 1))]
    + [("99.9", 1, 0), ("99.9%", 2, 1), ("1", 1, 1), ("1%", 990, 0)],
)
def test_min_agreement_in_every_spelling(limit, changed, status):
    after = [FLIPPED] * changed + [NEAR_TIE] * (1000 - changed)
    assert compare([NEAR_TIE] * 1000, after, "--min-agreement", limit)[0] == status


@pytest.mark.parametrize("option", ["--min-agreement=101", "--min-agreement=nan", "--max-change=3", "--max-change=-1"])
def test_a_senseless_limit_is_refused(option):
    assert compare([NEAR_TIE], [NEAR_TIE], option) == (2, None)


@pytest.mark.parametrize(
    ("spread", "words"), [(0.5, "The change stands out"), (0.1, "does not stand out"), (0.02, "does not stand out")]
)
def test_noise_is_weighed_in_words_and_never_alters_the_verdict(spread, words, capsys):
    rng = np.random.default_rng(1)
    before = rng.dirichlet([1, 1, 1], 200).tolist()
    after, again = jitter(before, spread, rng), jitter(before, 0.1, rng)
    assert compare(before, after, noise=again)[0] == compare(before, after)[0]
    out = capsys.readouterr().out
    assert words in out
    assert "fails these limits against itself" in out


def test_silent_noise_and_tiny_samples_are_not_overread(capsys):
    compare([NEAR_TIE], [FLIPPED], noise=[NEAR_TIE])
    assert "repeated its answers to the last digit" in capsys.readouterr().out
    compare([NEAR_TIE], [[0.9, 0.1]], noise=[FLIPPED])
    assert "too few to tell" in capsys.readouterr().out


def test_the_breakdown_splits_by_language_type_and_images():
    runs = make_run("a", [NEAR_TIE] * 3), make_run("b", [FLIPPED, NEAR_TIE, [0.705, 0.295]])
    for run in runs:
        run["requests"][0] |= {"language": "de", "images": ["ab"]}
    rows = compare(*runs)[1]["breakdown"]
    assert [(row["group"], row["answers"], row["changed"], row["max_change"]) for row in rows] == [
        ("de", 1, 1, 0.01),
        ("en", 2, 0, 0.2),
        ("choice", 3, 1, 0.2),
        ("no", 2, 0, 0.2),
        ("yes", 1, 1, 0.01),
    ]


def test_each_suspicious_pair_of_runs_gets_its_warning():
    def warnings(candidate, noise=None):
        return " ".join(compare(make_run("bf16", [NEAR_TIE], serving=SERVING), candidate, noise=noise)[1]["warnings"])

    def fp8(rows=(FLIPPED,), usage=(), **serving):
        run = make_run("fp8", rows, serving=SERVING | {"fingerprint": "bbbb2222"} | serving)
        run["requests"][0]["response"]["usage"].update(usage)
        return run

    assert warnings(fp8(), noise=make_run("again", [NEAR_TIE], serving=SERVING)) == ""
    assert "identical to the last digit" in warnings(fp8([NEAR_TIE]))
    assert "name the same weights" in warnings(fp8(fingerprint=SERVING["fingerprint"]))
    assert "weights are random" in warnings(fp8(random_weights=True))
    assert "different input tokens for 1 request" in warnings(fp8(usage={"input_tokens": 10}))
    assert "fp8 reports output tokens" in warnings(fp8(usage={"output_tokens": 3}))
    assert "does not name the reference's weights" in warnings(fp8(), noise=fp8([NEAR_TIE]))
    assert "is a copy" in warnings(fp8(), noise=make_run("bf16", [NEAR_TIE], serving=SERVING))


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda run, first: run["requests"].pop(), "only one run has the request 'r1'"),
        (lambda run, first: run["requests"].clear(), "a run holds 1 to"),
        (lambda run, first: run["requests"].append(first), "share an id"),
        (lambda run, first: first.update(sha256="0"), "'r0' differs"),
        (lambda run, first: first.update(images=["0"]), "other images"),
        (lambda run, first: first.pop("response"), "no answer to 1 of 2 requests"),
        (lambda run, first: first["response"]["answers"].clear(), "question 'q0': no answer"),
        (lambda run, first: first["response"].update(serving=SERVING), "another model"),
        (lambda run, first: first.update(latency_s=True), '"latency_s" is not a number'),
        (lambda run, first: first.update(extra=json.loads("[" * 65 + "]" * 65)), "more than 67 levels"),
        (lambda run, first: first["questions"]["q0"].update(type="noul"), "is damaged"),
        (lambda run, first: run.update(version=2), "run format 2"),
        (lambda run, first: run.pop("format"), "not a run file"),
    ],
)
@pytest.mark.parametrize("position", range(3))
def test_runs_that_cannot_be_compared_get_no_verdict(damage, cause, position, capsys):
    runs = [make_run("run", [NEAR_TIE] * 2) for _ in range(3)]
    damage(runs[position], runs[position]["requests"][0])
    assert compare(runs[0], runs[1], noise=runs[2]) == (2, None)
    out, err = capsys.readouterr()
    assert not out
    assert cause in err
    assert ["bf16.json", "fp8.json", "again.json"][position] in err


def test_a_run_file_still_compares_after_a_trip_through_other_tools():
    before = make_run("a", [NEAR_TIE, [0.1, 0.2, 0.7]] * 12, per_request=12)
    Path("a.json").write_text(json.dumps(before))
    before["requests"].reverse()
    Path("b.json").write_text(json.dumps(before, sort_keys=True, indent=2), encoding="utf-16", newline="\r\n")
    assert cli("compare", "a.json", "b.json", "--max-change", 0) == 0


@pytest.mark.parametrize("options", [["--json", "fp8.json"], ["--report", "./bf16.json"], ["--report", "report.png"]])
def test_an_output_never_replaces_an_input_or_another_output(options, capsys):
    assert compare([NEAR_TIE], [NEAR_TIE], *options)[0] == 2
    assert "would be overwritten" in capsys.readouterr().err
    assert cli("compare", "bf16.json", "fp8.json") == 0


@pytest.mark.parametrize(
    "refused",
    [["bf16.json", "absent.json"], ["bf16.json", "other.json"], ["bf16.json", "fp8.json", "--max-change", 3], []],
)
def test_a_refused_comparison_leaves_no_earlier_verdict(refused):
    Path("other.json").write_text(json.dumps(make_run("other", [NEAR_TIE] * 2)))
    assert compare([NEAR_TIE], [NEAR_TIE], "--report", "report.md")[0] == 0
    assert cli("compare", "--report", "report.md", "--json", "result.json", "--help") == 0
    assert len(list(Path().glob("re*"))) == 3
    assert cli("compare", *refused, "--report", "report.md", "--json=result.json") == 2
    assert list(Path().glob("re*")) == []


def test_a_refused_comparison_removes_nothing_but_verdicts():
    compare([NEAR_TIE], [NEAR_TIE])
    Path("notes.md").write_text("# PASSAGES")
    Path("notes.png").write_text("a drawing")
    before = sorted(Path().iterdir())
    assert cli("compare", "bf16.json", "--json", "fp8.json") == 2
    assert cli("compare", "bf16.json", "absent.json", "--json", "fp8.json", "--report", "notes.md") == 2
    assert sorted(Path().iterdir()) == before
