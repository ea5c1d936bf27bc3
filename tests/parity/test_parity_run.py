"""`run` against real HTTP servers on loopback: dialects, errors, secrets, and keeping answers."""

import base64
import json
import shutil
import signal
import subprocess
import sys
import threading
from pathlib import Path

import pytest
from parity_support import (
    AI_GATEWAY,
    KSERVE,
    QUESTIONS,
    SERVING,
    SHARED,
    SYSTEMONE,
    WORKERS_AI,
    Reply,
    answer,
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

DIALECTS = read_json(SHARED / "dialects.json") if SHARED.is_dir() else {"responses": [], "errors": []}
ROUTES = {"workers": WORKERS_AI, "vllm": SYSTEMONE}


def route_of(example):
    return ROUTES.get(example["name"].split("-")[0], KSERVE)


def answered():
    return [record["id"] for record in read_json()["requests"] if "response" in record]


def failing_on(state, reply):
    return lambda call: reply if call.state == state else answer(call)


@needs_shared
@pytest.mark.parametrize("example", DIALECTS["responses"], ids=lambda example: example["name"])
def test_each_published_response_is_read(example, capsys):
    body = example["body"].get("result", example["body"])
    questions = {}
    for key, given in body["answers"].items():
        options = given.get("probabilities", {})
        criteria = {"noul": None, "choice": dict.fromkeys(options), "score": list(options)}[given["type"]]
        questions[key] = {"type": given["type"], "instructions": key, "criteria": criteria}
    write_requests({"state": "x", "questions": questions})
    with serve(lambda call: example["body"]) as server:
        assert ask(server.origin + route_of(example)) == 0
    assert read_json()["requests"][0]["response"]["answers"] == body["answers"]
    errors = capsys.readouterr().err
    if body["usage"]["output_tokens"]:
        assert "output tokens" in errors
    else:
        assert "output tokens" not in errors
    assert cli("compare", "run.json", "run.json", "--json", "result.json") == 0
    assert read_json("result.json")["answers"] == len(questions)


@needs_shared
@pytest.mark.parametrize("example", DIALECTS["errors"], ids=lambda example: example["name"])
@pytest.mark.parametrize("from_the_start", [True, False])
def test_each_published_error_is_reported_in_the_servers_words(example, from_the_start, monkeypatch, capsys):
    message = {
        "kserve-bad-input": "too many questions: 33, limit 32",
        "kserve-wrong-route": "Not Found",
        "kserve-not-ready": "model not ready",
        "liftwing-rate-limit": "slow down; it asks for a pause of 1347 s",
        "workers-ai-auth": "bad token",
        "workers-ai-unknown-model": "unknown route",
        "vllm-bad-request": "too many questions",
    }[example["name"]]
    record_pauses(monkeypatch)
    write_requests()
    reply = Reply(
        example.get("body") or example["text"].encode(), example["status"], example.get("headers", {}).items()
    )
    with serve((lambda call: reply) if from_the_start else failing_on("case 3", reply)) as server:
        assert ask(server.origin + route_of(example)) == 2
    expected = f"HTTP {example['status']}: {message}"
    assert expected in capsys.readouterr().err.splitlines()[-1]
    if not from_the_start:
        assert answered() == ["request-1", "request-2"]
        assert read_json()["requests"][2]["error"].startswith(expected)


@pytest.mark.parametrize(
    ("path", "options", "dialect", "model"),
    [
        ("/v1/models/clef-27b:predict", [], "kserve", "clef-27b"),
        ("/gateway/decide", [], "kserve", "clef-flash"),
        (SYSTEMONE, ["--model", "Cloudflare/clef"], "systemone", "Cloudflare/clef"),
        (WORKERS_AI, [], "workers-ai", "clef-flash"),
        (AI_GATEWAY, [], "workers-ai", "clef"),
        (AI_GATEWAY.replace("/@", "/run/%40"), [], "workers-ai", "clef"),
        ("/workers-ai/v1/models/mine:predict", [], "kserve", "mine"),
    ],
)
def test_the_url_gives_the_dialect_and_model(path, options, dialect, model):
    write_requests(count=1)
    with serve(lambda call: {"result": answer(call)} if dialect == "workers-ai" else answer(call)) as server:
        assert ask(server.origin + path, "--label", "bf16", *options) == 0
    (call,), run = server.asked, read_json()
    assert (call.path, call.body["model"], call.headers["Content-Type"]) == (path, model, "application/json")
    assert (run["version"], run["label"], run["dialect"], run["serving"]) == (1, "bf16", dialect, None)
    assert call.headers.get("cf-aig-skip-cache") == ("true" if dialect == "workers-ai" else None)


def test_vllms_404_names_the_model_flag(capsys):
    write_requests({"model": "mine", "state": "x", "questions": QUESTIONS})
    unknown = Reply({"error": {"message": "The model does not exist.", "code": 404}}, 404)
    with serve(lambda call: answer(call) if call.body["model"] == "mine" else unknown) as server:
        assert ask(server.origin + SYSTEMONE) == 0
        assert ask(server.origin + SYSTEMONE, "--model", "other") == 2
        assert "give --model the name that it serves (it was asked for 'other')" in capsys.readouterr().err
        assert ask(server.url, "--model", "other") == 2
        assert "--model" not in capsys.readouterr().err


def response_with(**answers):
    good = {
        "pick": {"probabilities": {"a": 0.5, "b": 0.5}},
        "flag": {"noul": 0.5},
        "level": {"probabilities": {"0": 1, "1": 0, "2": 0}},
    }
    return {"answers": {key: value for key, value in (good | answers).items() if value}}


@pytest.mark.parametrize(
    ("reply", "cause"),
    [
        (response_with(flag=None), "question 'flag': no answer"),
        (response_with(flag={"noul": float("nan")}), "NaN is not a finite number"),
        (response_with(flag={"noul": None}), "not a number from 0 to 1"),
        (response_with(flag={"noul": True}), "not a number from 0 to 1"),
        (response_with(flag={"type": "score", "noul": 0.5}), "another type"),
        (response_with(pick={"probabilities": {"a": 1.5, "b": -0.5}}), "not a number from 0 to 1"),
        (response_with(pick={"probabilities": {"a": 0.5, "b": 0.49}}), "sum to 0.9900"),
        (response_with(pick={"probabilities": {"a": 0.5, "c": 0.5}}), "do not match the options"),
        (b"<html>\n<title>Proxy sign-in</title>", "<html> <title>Proxy sign-in"),
        ({"predictions": []}, 'no "answers"'),
        (Reply(b"", 302, [("Location", "/login")]), "HTTP 302"),
        (None, "the connection failed"),
        pytest.param(b" " * (17 << 20), "exceeds 16 MiB", id="huge"),
    ],
)
def test_a_malformed_answer_is_that_requests_failure(reply, cause):
    write_requests()
    with serve(failing_on("case 2", reply)) as server:
        assert ask(server.url, "--retries", 0) == 2
    assert answered() == ["request-1", "request-3"]
    assert cause in read_json()["requests"][1]["error"]


def test_one_cause_is_logged_once_and_recorded_for_every_request(capsys):
    write_requests(count=20)
    with serve(lambda call: Reply(b"too many questions", 400) if server.asked else answer(call)) as server:
        assert ask(server.url) == 2
    cause, _, summary = capsys.readouterr().err.splitlines()[1:]
    assert cause == "request-1: HTTP 400: too many questions"
    assert "20 of 20 requests" in summary
    assert {record["error"] for record in read_json()["requests"]} == {"HTTP 400: too many questions"}


@pytest.mark.parametrize("status", [500, 529])
def test_retries_are_bounded_and_back_off(status, monkeypatch):
    pauses = record_pauses(monkeypatch)
    write_requests(count=2)
    with serve(lambda call: Reply(b"", {"case 1": status, "case 2": 400}.get(call.state, 200))) as server:
        assert ask(server.url) == 2
    assert [call.state for call in server.asked] == ["case 1"] * 4 + ["case 2"]
    assert pauses == [0.5, 1, 2]


@pytest.mark.parametrize(("header", "pause"), [("1347", 1347), ("soon", 0.5), ("Wed, 21 Oct 2015 07:28:00 GMT", 0.5)])
def test_retry_after_is_obeyed_and_stays_out_of_the_latency(header, pause, monkeypatch):
    pauses = record_pauses(monkeypatch)
    write_requests(count=1)
    refusals = iter([Reply(b"slow down", 429, [("Retry-After", header)])])
    with serve(lambda call: next(refusals, answer(call)) if call.state == "case 1" else answer(call)) as server:
        assert ask(server.url, "--max-retry-after", 1500) == 0
    assert pauses == [pause]
    assert read_json()["requests"][0]["latency_s"] == 0


def test_the_warm_up_covers_images_and_stays_out_of_the_latencies(monkeypatch):
    clock = record_pauses(monkeypatch)
    write_requests({"state": "x", "questions": QUESTIONS, "images": [base64.b64encode(image_bytes()).decode()]})

    def slow_at_first(call):
        clock.append(20 if len(server.calls) <= 2 else 0.25)
        return answer(call)

    with serve(slow_at_first) as server:
        assert ask(server.url) == 0
    assert ["images" in call.body for call in server.calls] == [False, True, True]
    assert [record["latency_s"] for record in read_json()["requests"]] == [0.25]


def test_wait_outlasts_a_closed_port_and_then_a_loading_model(monkeypatch, capsys):
    pauses = record_pauses(monkeypatch)
    write_requests()
    with serve(lambda call: answer(call) if sum(pauses) > 60 else Reply({"error": "model not ready"}, 503)) as server:
        assert ask(server.url, "--wait", 20) == 2
        assert 20 <= sum(pauses) < 25
        assert ask(server.url, "--wait", 60) == 0
    pauses.clear()
    assert ask(server.url, "--wait", 30) == 2
    assert 30 <= sum(pauses) < 35
    assert "--wait SECONDS" in capsys.readouterr().err.splitlines()[-1]


def test_a_silent_server_times_out():
    write_requests(count=1)
    release = threading.Event()
    with serve(lambda call: release.wait(30) if call.state == "case 1" else answer(call)) as server:
        assert ask(server.url, "--timeout", 0.5, "--retries", 0) == 2
        release.set()
    assert "no answer in 0.5 s" in read_json()["requests"][0]["error"]


@pytest.mark.parametrize("opening", [b"HTTP/1.1 200 OK\r\nX-Slow: ", b"HTTP/1.1 200 OK\r\nContent-Length: 600\r\n\r\n"])
def test_a_server_that_trickles_its_headers_or_its_body_times_out(opening):
    write_requests(count=1)
    release = threading.Event()

    def trickle():
        yield opening
        for _ in range(600):
            release.wait(0.05)
            yield b" "

    with serve(lambda call: trickle() if call.state == "case 1" else answer(call)) as server:
        assert ask(server.url, "--timeout", 0.5, "--retries", 0) == 2
        release.set()
    assert "no answer in 0.5 s" in read_json()["requests"][0]["error"]


def test_a_server_that_dies_ends_the_run_early():
    write_requests(count=50)
    with serve(lambda call: answer(call) if len(server.calls) <= 3 else None) as server:
        assert ask(server.url, "--retries", 0) == 2
    assert answered() == ["request-1", "request-2"]
    assert sum("error" in record for record in read_json()["requests"]) == 3


def test_concurrent_answers_are_filed_under_their_own_requests():
    write_requests(count=8)
    together = threading.Barrier(4, timeout=20)

    def in_fours(call):
        if call.state.startswith("case"):
            together.wait()
        return answer(call)

    with serve() as single, serve(in_fours) as batching:
        assert ask(single.url) == ask(batching.url, "--concurrency", 4, "--retries", 0, out="four.json") == 0
    assert cli("compare", "run.json", "four.json", "--max-change", 0, "--json", "result.json") == 0
    assert "different concurrency" in " ".join(read_json("result.json")["warnings"])


@pytest.mark.parametrize(
    ("variable", "path", "options"),
    [
        ("CLEF_API_TOKEN", KSERVE, []),
        ("CLOUDFLARE_API_TOKEN", WORKERS_AI, []),
        ("CLOUDFLARE_API_TOKEN", AI_GATEWAY, []),
        ("KEY", KSERVE, ["--token-env", "KEY"]),
    ],
)
def test_a_token_is_sent_but_never_stored_or_printed(variable, path, options, monkeypatch, capsys):
    monkeypatch.setenv(variable, "s3cret-token\n")
    write_requests()

    def echo(call):
        replies = {"case 1": Reply({"error": f"bad {call.headers['Authorization']}"}, 400), "case 2": call.headers}
        return replies.get(call.state, answer(call, debug=call.headers))

    with serve(echo) as server:
        assert ask(server.origin + path, *options) == 2
    assert server.calls[0].headers["Authorization"] == "Bearer s3cret-token"
    assert "s3cret" not in Path("run.json").read_text() + str(capsys.readouterr())


def test_cloudflares_token_goes_only_to_workers_ai(monkeypatch):
    monkeypatch.setenv("CLOUDFLARE_API_TOKEN", "s3cret")
    write_requests()
    with serve() as server:
        assert ask(server.url) == 0
    assert "Authorization" not in server.calls[0].headers


def test_credentials_in_a_url_are_sent_but_never_stored_or_printed(capsys):
    write_requests()
    with serve(
        lambda call: Reply([call.path, call.headers], 400) if call.state == "case 1" else answer(call)
    ) as server:
        url = server.url.replace("//", "//me:s3cret%21@") + "?key=s3cret-key"
        assert ask(url) == 2
    basic = base64.b64encode(b"me:s3cret!").decode()
    assert server.calls[0].headers["Authorization"] == f"Basic {basic}"
    assert server.calls[0].path.endswith("?key=s3cret-key")
    assert ask(url, "--retries", 0) == ask(url.replace("http://", "")) == ask("http://me:s3cret@127.0.0.1:port/") == 2
    shown = Path("run.json").read_text() + str(capsys.readouterr())
    assert "s3cret" not in shown
    assert basic not in shown


def test_resume_asks_only_what_is_missing():
    write_requests()
    with serve(failing_on("case 2", Reply(b"", 400))) as server:
        assert ask(server.url, "--resume") == 2
        server.respond, server.calls = answer, []
        assert ask(server.url, "--resume") == ask(server.url, "--resume") == 0
    assert [call.state for call in server.asked] == ["case 2"]
    assert len(answered()) == 3
    assert "error" not in Path("run.json").read_text()


def test_resume_refuses_another_label_address_or_set_of_requests(capsys):
    write_requests()
    with serve(failing_on("case 2", Reply(b"", 400))) as server:
        ask(server.url)
        saved = Path("run.json").read_bytes()
        assert ask(server.url, "--resume", "--label", "fp8") == ask(server.origin + SYSTEMONE, "--resume") == 2
        write_requests(count=4)
        assert ask(server.url, "--resume") == 2
    errors = capsys.readouterr().err
    for cause in ("its label is 'run'", "was started on", "only one run has"):
        assert cause in errors
    assert Path("run.json").read_bytes() == saved


@pytest.mark.parametrize("from_the_first_release", [False, True])
def test_resume_refuses_another_model(from_the_first_release, capsys):
    write_requests()
    with serve(failing_on("case 2", Reply(b"", 400))) as server:
        assert ask(server.url, "--model", "clef") == 2
        if from_the_first_release:  # which did not record the model that it asked for
            run = read_json()
            for record in run["requests"]:
                record.pop("model", None)
            Path("run.json").write_text(json.dumps(run))
        server.respond = answer
        for options in (["--model", "clef-flash"], []):
            assert ask(server.url, "--resume", *options) == 2
            assert "answered by the model 'clef', not 'clef-flash'" in capsys.readouterr().err
        assert answered() == ["request-1", "request-3"]
        assert ask(server.url, "--resume", "--model", "clef") == 0


def test_resume_knows_the_model_when_the_server_calls_it_something_else(capsys):
    bodies = [{"model": "clef", "state": f"case {number}", "questions": QUESTIONS} for number in (1, 2)]
    write_requests(*bodies)
    with serve(lambda call: Reply(b"", 400) if call.state == "case 2" else answer(call, model="default")) as server:
        assert ask(server.url) == 2
        server.respond = answer
        write_requests(*(body | {"model": "default"} for body in bodies))
        assert ask(server.url, "--resume") == 2
        assert "answered by the model 'clef'" in capsys.readouterr().err
        write_requests(*bodies)
        assert ask(server.url, "--resume") == 0


@pytest.mark.parametrize("other", [SERVING | {"fingerprint": "bbbb2222"}, None])
def test_a_server_that_changes_midway_or_before_a_resume_is_refused(other, capsys):
    write_requests()
    with serve(lambda call: answer(call, serving=SERVING if call.state == "case 1" else other)) as server:
        for options in ([], ["--resume"]):
            assert ask(server.url, *options) == 2
            assert "the server changed from (bf16 on transformers" in capsys.readouterr().err
            assert answered() == ["request-1"]
    with serve(lambda call: answer(call, serving=SERVING)) as moved:
        assert ask(moved.url, "--resume") == 0
    assert read_json()["serving"] == SERVING


def test_earlier_answers_are_never_overwritten():
    write_requests()
    with serve() as server:
        assert ask(server.url) == 0
        good = Path("run.json").read_bytes()
        assert ask(server.url, out="requests.jsonl") == 2
        server.respond = lambda call: Reply(b"", 401)
        assert ask(server.url) == 2
        assert Path("run.json").read_bytes() == good
        server.respond = lambda call: Reply(b"", 400)
        assert ask(server.url) == ask(server.url) == 2
    assert Path("run.json.1.bak").read_bytes() == good


def test_an_unwritable_output_is_found_before_the_requests_are_sent(capsys):
    write_requests()
    with serve() as server:
        assert ask(server.url, out="requests.jsonl/run.json") == 2
    assert not server.asked
    assert "error: requests.jsonl/run.json: " in capsys.readouterr().err


@pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals")
@pytest.mark.parametrize("stop", ["SIGINT", "SIGTERM", "SIGKILL"])
def test_the_script_alone_keeps_its_answers_when_stopped_mid_request(stop):
    write_requests()
    script, release = shutil.copy(parity.__file__, "alone.py"), threading.Event()
    with serve(lambda call: release.wait(60) if call.state == "case 2" else answer(call)) as server:
        command = [sys.executable, script, "run", "--url", server.url, "--out", "run.json", "--no-built-in"]
        with subprocess.Popen(
            [*command, "--requests", "requests.jsonl"],
            stderr=subprocess.PIPE,
            text=True,
        ) as process:
            try:
                while process.poll() is None and not (Path("run.json").exists() and answered()):
                    release.wait(0.02)
                process.send_signal(getattr(signal, stop))
                errors = process.communicate(timeout=30)[1]
            finally:
                process.kill()
                release.set()
        assert answered() == ["request-1"]
        if stop != "SIGKILL":
            assert process.returncode == 130
            assert "--resume" in errors
            assert "Traceback" not in errors
        server.respond = answer
        assert ask(server.url, "--resume") == 0
    assert len(answered()) == 3


def test_any_text_survives_the_run_file():
    name = 'a\ud800\u2028"\\é'
    Path("requests.jsonl").write_text(json.dumps({"id": name, "state": name, "questions": {name: {"type": "noul"}}}))
    with serve() as server:
        assert ask(server.url, "--label", name) == 0
    assert answered() == [name] == [server.asked[0].state]
