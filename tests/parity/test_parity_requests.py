"""The built-in requests, the user's own, and the image cache."""

import base64
import hashlib
import json
import re
from collections import Counter
from pathlib import Path

import pytest
from parity_support import (
    QUESTIONS,
    SHARED,
    SYSTEMONE,
    Reply,
    ask,
    cli,
    image_bytes,
    needs_shared,
    read_json,
    record_pauses,
    serve,
    workspace,  # noqa: F401
    write_requests,
)

import parity

COMMONS_URLS = list(parity.IMAGES.values())
BODIES = [
    {"state": {"z": "Grüße\u2028日本語", "a": [1, None]}, "questions": QUESTIONS},
    {"model": "mine", "questions": dict(reversed(QUESTIONS.items())), "state": "second"},
]
LINES = [json.dumps(body, ensure_ascii=False) for body in BODIES]


def prepare(text):
    Path("requests.jsonl").write_bytes(text if isinstance(text, bytes) else text.encode())
    return cli("prepare", "--no-built-in", "--requests", "requests.jsonl")


def fill_cache():
    Path("images").mkdir()
    for name in parity.IMAGES:
        Path("images", name).write_bytes(image_bytes())


def host_images(monkeypatch, origin):
    monkeypatch.setattr(parity, "IMAGES", {name: f"{origin}/{name}" for name in parity.IMAGES})


def test_built_in_requests_are_varied_and_inside_every_servers_limits():
    fill_cache()
    with serve() as server:
        assert cli("run", "--url", server.url, "--out", "run.json", "--image-dir", "images") == 0
    bodies, records = [call.body for call in server.asked], read_json()["requests"]
    questions = [question for body in bodies for question in body["questions"].values()]
    assert Counter(len(body.get("images", [])) for body in bodies) == {0: 54, 1: 5}
    assert len({record["sha256"] for record in records}) == len({record["id"] for record in records}) == 59
    assert {record["language"] for record in records} == {"en", "de", "es", "ru", "ja"}
    assert len(questions) >= 300
    assert {question["type"] for question in questions} == {"noul", "choice", "score"}
    assert {type(body["state"]) for body in bodies} == {str, dict}
    lengths = [len(json.dumps(body["state"])) for body in bodies]
    assert min(lengths) < 50
    assert 1500 < max(lengths) < 60_000
    for body in bodies:
        assert body.keys() <= {"model", "state", "questions", "images"}
        assert len(body["questions"]) <= 32
    for question in questions:
        assert question["instructions"]
        assert 2 <= len(question.get("criteria", ["true", "false"])) <= 10


@needs_shared
def test_image_addresses_are_the_published_ones():
    paths = re.findall(r"^\| `(\S+\.(?:jpg|png))` \|", (SHARED / "README.md").read_text(encoding="utf-8"), re.MULTILINE)
    assert [f"https://upload.wikimedia.org/wikipedia/commons/{path}" for path in paths] == COMMONS_URLS


@pytest.mark.parametrize(
    "data",
    [
        pytest.param("\n".join(LINES).encode("utf-8-sig"), id="bom"),
        pytest.param("\r\n".join(["", LINES[0], " ", "", LINES[1], ""]).encode(), id="crlf-and-blank-lines"),
        pytest.param("\r".join(LINES).encode(), id="cr"),
        pytest.param("\r\n".join(LINES).encode("utf-16"), id="powershell"),
        pytest.param("\n".join(LINES).encode("utf-16-be"), id="utf-16-without-bom"),
        pytest.param(b"".join(f"{line}\n".encode("utf-8-sig") for line in LINES), id="joined-with-cat"),
        pytest.param(json.dumps(BODIES, indent=2).encode(), id="array"),
        pytest.param("\n".join(json.dumps(body, indent=2) for body in BODIES).encode(), id="jq"),
    ],
)
def test_a_file_reads_the_same_however_it_was_saved_and_key_order_is_kept(data):
    with serve() as server:
        write_requests(*BODIES)
        assert ask(server.url, out="plain.json") == 0
        Path("requests.jsonl").write_bytes(data)
        assert ask(server.url) == 0
    expected = [{"model": "clef-flash"} | BODIES[0], BODIES[1]]
    assert json.dumps([call.body for call in server.asked[2:]]) == json.dumps(expected)
    assert cli("compare", "plain.json", "run.json") == 0


def test_the_hash_follows_key_order_but_not_the_model_name():
    body = {"state": "x", "questions": QUESTIONS}
    write_requests(body, body | {"model": "other"}, body | {"questions": dict(reversed(QUESTIONS.items()))})
    with serve() as server:
        assert ask(server.url) == 0
    plain, renamed, reordered = (record["sha256"] for record in read_json()["requests"])
    assert plain == renamed != reordered


def test_own_requests_add_to_the_built_in_ones_and_id_and_language_stay_here():
    write_requests({"id": 7, "language": " FR", "state": "x", "questions": QUESTIONS, "media_kwargs": {}})
    with serve() as server:
        assert cli("run", "--url", server.url, "--out", "run.json", "--text-only", "--requests", "requests.jsonl") == 0
    records = read_json()["requests"]
    assert (len(records), records[-1]["id"], records[-1]["language"]) == (55, "7", "fr")
    assert list(server.asked[-1].body) == ["model", "state", "questions", "media_kwargs"]


def with_fields(**fields):
    return json.dumps({"state": "x", "questions": QUESTIONS} | fields)


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ('{"state": "x", "questions": ', "not valid JSON"),
        ('"text"', "must be a JSON object"),
        (json.dumps({"questions": QUESTIONS}), '"state" is missing'),
        (with_fields(questions={}), '"questions" must be a non-empty object'),
        (with_fields(questions={"q": {"type": "bool"}}), "question 'q': \"type\" must be"),
        (with_fields(questions={"q": {"type": "choice", "criteria": ["a"]}}), "an object of options"),
        (with_fields(questions={"q": {"type": "score", "criteria": {"a": 1}}}), "a list of levels"),
        (with_fields(questions={"q": {"type": "noul", "criteria": {"yes": "y"}}}), '"true" and "false"'),
        ('{"state": 1, "questions": {"q": {"type": "noul"}, "q": {"type": "noul"}}}', "'q' appears twice"),
        (with_fields(state=float("nan")), "NaN is not a finite number"),
        ('{"state": 1e999}', "1e999 is not a finite number"),
        pytest.param('{"state": ' + "9" * 5000 + "}", "too many digits", id="digits"),
        pytest.param('{"state": ' + "[" * 64 + "]" * 64 + "}", "more than 64 levels", id="deep"),
        pytest.param('{"state": ' + "[" * 200_000, "more than 64 levels", id="very-deep"),
        (with_fields(id="request-1"), "already in use"),
        (with_fields(images=["cat.jpg"]), "image 1: must be base64"),
        (with_fields(images=[base64.b64encode(image_bytes()[:45]).decode()]), "image 1: not a whole"),
    ],
)
def test_a_bad_request_is_named_by_line_before_anything_is_sent(line, cause, capsys):
    Path("requests.jsonl").write_text(f"{with_fields()}\n\n{line}\n{with_fields()}\n[]\n")
    with serve() as server:
        assert ask(server.url) == 2
    first, *others = capsys.readouterr().err.splitlines()
    assert first.startswith("requests.jsonl, line 3: ")
    assert cause in first
    assert "line 5: a request must be a JSON object" in "\n".join(others)
    assert not server.calls
    assert not Path("run.json").exists()


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("\n\n", "holds no requests"),
        ("[]", "holds no requests"),
        (f"[{with_fields()},", "does not end with ]"),
        ('\n{"state": "café"}'.encode("cp1252"), "line 2 is not valid UTF-8"),
    ],
)
def test_an_unusable_file_is_refused(text, cause, capsys):
    assert prepare(text) == 2
    assert cause in capsys.readouterr().err


@pytest.mark.parametrize(
    ("limit", "value", "cause"),
    [
        ("MAX_REQUESTS", 7, "at most 7 requests"),
        ("MAX_QUESTIONS", 20, "limit of 20"),
        ("MAX_IMAGE_PIXELS", 63, "more than 63 pixels"),
    ],
)
def test_limits_on_count_are_enforced(limit, value, cause, monkeypatch, capsys):
    text = "\n".join([with_fields(images=[base64.b64encode(image_bytes()).decode()])] * 8)
    assert prepare(text) == 0
    monkeypatch.setattr(parity, limit, value)
    assert prepare(text) == 2
    assert cause in capsys.readouterr().err


def test_brackets_inside_strings_are_not_nesting():
    state = ["\\", "[" * 99, '\\"{' * 99]
    for _ in range(62):
        state = [state]
    assert prepare(with_fields(state=state)) == 0
    assert prepare(with_fields(state=[state])) == 2


def test_an_oversized_file_is_refused_unread(capsys):
    with Path("huge").open("wb") as file:
        file.truncate(parity.MAX_FILE_BYTES + 1)
    assert cli("prepare", "--requests", "huge") == cli("compare", "huge", "huge") == 2
    assert capsys.readouterr().err.count("limit of 512 MiB") == 2


def test_images_take_each_dialects_form_and_one_hash():
    png, jpeg = image_bytes(), image_bytes(kind="JPEG")
    bare = [base64.b64encode(data).decode() for data in (png, jpeg)]
    write_requests({"state": "x", "questions": QUESTIONS, "images": [f"data:image/png;base64,{bare[0]}", bare[1]]})
    with serve() as server:
        assert ask(server.url) == ask(server.origin + SYSTEMONE, out="other.json") == 0
    assert server.asked[0].body["images"] == bare
    assert server.asked[1].body["images"] == [f"data:image/png;base64,{bare[0]}", f"data:image/jpeg;base64,{bare[1]}"]
    assert read_json()["requests"][0]["images"] == [hashlib.sha256(data).hexdigest() for data in (png, jpeg)]
    assert cli("compare", "run.json", "other.json") == 0


def test_text_only_says_how_many_of_the_users_requests_it_leaves_out(capsys):
    prepare(with_fields() + with_fields(images=[base64.b64encode(image_bytes()).decode()]))
    assert cli("prepare", "--text-only", "--requests", "requests.jsonl") == 0
    out, err = capsys.readouterr()
    assert "55 requests" in out
    assert "leaves out 1 of your requests" in err


def test_images_are_fetched_once_politely_and_again_if_damaged(monkeypatch):
    pauses = record_pauses(monkeypatch)
    monkeypatch.setenv("CLEF_CONTACT", "ops@example.org")
    monkeypatch.setenv("CLEF_API_TOKEN", "not-for-commons")
    replies = iter([Reply(b"slow down", 429, [("Retry-After", 7)])])
    with serve(lambda call: next(replies, image_bytes())) as commons:
        host_images(monkeypatch, commons.origin)
        assert cli("prepare", "--image-dir", "images") == cli("prepare", "--image-dir", "images") == 0
        assert (len(commons.calls), pauses) == (6, [7])
        Path("images/minard.png").write_bytes(image_bytes()[:45])
        assert cli("prepare", "--image-dir", "images") == 0
    assert [call.path for call in commons.calls[6:]] == ["/minard.png"]
    assert commons.calls[0].headers["User-Agent"].startswith("clef-parity-bot/1 (ops@example.org) ")
    assert "Authorization" not in commons.calls[0].headers


def test_with_no_setting_the_user_agent_has_the_form_that_wikimedia_asks_for(monkeypatch):
    monkeypatch.delenv("CLEF_CONTACT", raising=False)
    with serve(lambda call: image_bytes()) as commons:
        host_images(monkeypatch, commons.origin)
        assert cli("prepare", "--image-dir", "images") == 0
    assert re.fullmatch(r"\S*bot/\S+ \([^()]*https://[^\s()]+\) \S+/\S+", commons.calls[0].headers["User-Agent"])


@pytest.mark.parametrize("reply", [Reply(b"gone", 404), Reply(b"<html>Sign in to the proxy</html>")])
def test_a_missing_image_stops_the_run_and_names_the_way_on(reply, monkeypatch, capsys):
    with serve(lambda call: reply) as commons, serve() as server:
        host_images(monkeypatch, commons.origin)
        assert cli("run", "--url", server.url, "--out", "run.json", "--image-dir", "images") == 2
    assert "--text-only" in capsys.readouterr().err
    assert not server.calls
    assert not list(Path().glob("images/*"))


@pytest.mark.parametrize("host", ["127.0.0.1", "localhost"])
def test_images_go_through_the_proxy_and_a_loopback_server_does_not(host, monkeypatch):
    host_images(monkeypatch, "http://commons.invalid")
    with serve(lambda call: image_bytes()) as proxy, serve() as server:
        monkeypatch.setenv("http_proxy", proxy.origin)
        monkeypatch.setenv("ALL_PROXY", proxy.origin)
        assert cli("run", "--url", server.url.replace("127.0.0.1", host), "--out", "run.json") == 0
    assert [call.path for call in proxy.calls] == list(parity.IMAGES.values())
    assert len(server.asked) == 59


def test_a_run_with_the_title_pages_original_compares_with_its_like_and_not_with_a_new_run(capsys):
    fill_cache()
    with serve() as server:
        assert cli("run", "--url", server.url, "--out", "new.json", "--image-dir", "images") == 0
    old = read_json("new.json")
    assert old["requests"][-1]["id"] == "origin-of-species.jpg"
    old["requests"][-1] |= {"sha256": "0" * 64, "images": ["1" * 64]}
    Path("old.json").write_text(json.dumps(old))
    assert cli("compare", "old.json", "old.json") == 0
    assert cli("compare", "old.json", "new.json") == 2
    assert "'origin-of-species.jpg' has other images" in capsys.readouterr().err
