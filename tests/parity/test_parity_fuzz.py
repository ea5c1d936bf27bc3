"""Seeded fuzzing of the three readers. Any exception that escapes `main` fails the test."""

import base64
import copy
import json
import random
from collections import Counter
from pathlib import Path

from parity_support import (
    QUESTIONS,
    SERVING,
    answer,
    ask,
    cli,
    image_bytes,
    read_json,
    serve,
    workspace,  # noqa: F401
    write_requests,
)

ODD_VALUES = [
    None,
    True,
    0,
    -1,
    0.5,
    2,
    10**400,
    1e308,
    float("nan"),
    "",
    "noul",
    "\ud800",
    [],
    [[]],
    ["a"],
    {},
    {"": {}},
]
ODD_BYTES = [b"", b"\0", b"\xff", b"\xff\xfe", b'"', b"\\", b"[", b"]", b"{", b"}", b",", b"\n", b"e999", b"[" * 5000]


def slots(value):
    if isinstance(value, dict | list):
        for key in list(value) if isinstance(value, dict) else range(len(value)):
            yield value, key
            yield from slots(value[key])


def damage_bytes(data, rng):
    at = rng.randrange(len(data))
    return data[:at] + rng.choice(ODD_BYTES) + data[at + rng.choice([0, 1, 9, len(data)]) :]


def damage(value, rng):
    """Serialize a value with one field replaced or removed, or with a few bytes spoiled."""
    if rng.random() < 0.25:
        return damage_bytes(json.dumps(value).encode(), rng)
    value = copy.deepcopy(value)
    parent, key = rng.choice(list(slots(value)))
    if rng.random() < 0.2:
        del parent[key]
    else:
        parent[key] = rng.choice(ODD_VALUES)
    return json.dumps(value).encode()


def assert_named_only_if_refused(name, status, errors):
    if status == 2:
        assert name in errors
    else:
        assert name not in errors


def test_damaged_request_files(capsys):
    rng, statuses = random.Random(1), Counter()
    for number in range(500):
        image = image_bytes(kind=rng.choice(["PNG", "JPEG", "GIF", "WEBP", "BMP"]))
        images = [base64.b64encode(damage_bytes(image, rng) if number % 4 == 0 else image).decode()]
        body = {"id": "a", "language": "en", "model": "m", "state": {"k": 1}, "questions": QUESTIONS, "images": images}
        Path("requests.jsonl").write_bytes(damage(body, rng))
        status = cli("prepare", "--no-built-in", "--requests", "requests.jsonl")
        statuses[status] += 1
        assert_named_only_if_refused("error: requests.jsonl", status, capsys.readouterr().err)
    assert statuses.keys() == {0, 2}


def test_damaged_run_files(capsys):
    write_requests(count=1)
    with serve(lambda call: answer(call, serving=SERVING)) as server:
        assert ask(server.url) == 0
        rng, run, statuses = random.Random(2), read_json(), Counter()
        for _ in range(500):
            Path("bad.json").write_bytes(damage(run, rng))
            pair = rng.choice([["run.json", "bad.json"], ["bad.json", "run.json"], ["bad.json", "bad.json"]])
            status = cli("compare", *pair)
            statuses[status] += 1
            assert_named_only_if_refused("bad.json", status, capsys.readouterr().err)
            if rng.random() < 0.2:
                assert ask(server.url, "--resume", "--label", "run", out="bad.json") in (0, 2)
                capsys.readouterr()
    assert statuses.keys() >= {0, 2}


def test_damaged_responses():
    rng = random.Random(3)
    write_requests(count=300)
    with serve(lambda call: damage(answer(call), rng)) as server:
        assert ask(server.url) == 2
    run = read_json()
    outcomes = Counter(("response" in record, "error" in record) for record in run["requests"])
    assert outcomes.keys() == {(True, False), (False, True)}
    run["requests"] = [record for record in run["requests"] if "response" in record]
    Path("accepted.json").write_text(json.dumps(run))
    assert cli("compare", "accepted.json", "accepted.json", "--report", "report.md") == 0
