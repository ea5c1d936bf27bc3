"""The KServe layer by itself, over loopback."""

import json
import signal
import sys
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
from serve_support import PATIENCE, ROOT, TEXT_REQUEST, http, is_listening, running_server, wait_until

from clef_fp8.serve.limits import MAX_BODY_BYTES

CONTENT_TYPES = ["application/json", "application/json; charset=utf-8", "application/x-www-form-urlencoded", None]


def scripted_server(folder):
    return running_server([sys.executable, ROOT / "tests/serve_scripted.py", folder], folder / "server.log")


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with scripted_server(tmp_path_factory.mktemp("scripted")) as server:
        yield server


def test_it_listens_on_one_loopback_port(server):
    connections = psutil.Process(server.process.pid).connections()
    assert [tuple(each.laddr) for each in connections if each.status == "LISTEN"] == [("127.0.0.1", server.port)]


@pytest.mark.parametrize("content_type", CONTENT_TYPES)
def test_every_content_type_reads_the_same(server, content_type):
    headers = {"Content-Type": content_type}
    good = http.post(server.url, json.dumps(TEXT_REQUEST | {"state": 2**70 + 1}), headers=headers)
    assert (good.headers["Content-Type"], good.json()["state"]) == ("application/json", 2**70 + 1)
    for body, cause in [("{", "not valid JSON"), ('{"state": 1}', "at least one question")]:
        bad = http.post(server.url, body, headers=headers)
        assert bad.status_code == 400
        assert cause in bad.json()["error"]
    assert "Refused a request" in server.log.read_text()
    assert "Traceback" not in server.log.read_text()


@pytest.mark.parametrize("chunked", [False, True])
def test_a_body_past_the_limit_is_refused(server, chunked):
    body = b" " * (MAX_BODY_BYTES + 1)
    reply = http.post(server.url, iter([body]) if chunked else body)
    assert (reply.status_code, reply.json()) == (400, {"error": f"the body is too large: limit {MAX_BODY_BYTES} bytes"})


def test_a_tensor_request_is_sent_to_the_right_route(server):
    tensors = {"inputs": [{"name": "x", "shape": [1], "datatype": "INT32", "data": [1]}]}
    reply = http.post(server.ready_url.replace("v1", "v2") + "/infer", json=tensors)
    assert reply.status_code == 400
    assert "/v1/models/clef-flash:predict" in reply.json()["error"]


def test_a_long_request_blocks_no_probe_or_refusal_and_survives_sigterm(tmp_path):
    with scripted_server(tmp_path) as server, ThreadPoolExecutor() as pool:
        held = pool.submit(http.post, server.url, json=TEXT_REQUEST | {"state": "hold"})
        try:
            wait_until(lambda: held.done() or (tmp_path / "holding").exists())
            assert http.get(server.ready_url, timeout=PATIENCE).json() == {"name": "clef-flash", "ready": True}
            assert http.post(server.url, "[]", timeout=PATIENCE).status_code == 400
            server.process.send_signal(signal.SIGTERM)
            wait_until(lambda: not is_listening(server.port))
            assert not held.done()
        finally:
            (tmp_path / "release").touch()
        assert held.result().json()["state"] == "hold"
        assert server.process.wait(PATIENCE) == 0
        assert "Traceback" not in server.log.read_text()


def test_readiness_survives_one_failure_but_not_a_broken_back_end(tmp_path):
    def fail_then_probe():
        failed = http.post(server.url, json=TEXT_REQUEST | {"state": "fail"}, headers={"Connection": "close"})
        return failed.status_code, http.get(server.ready_url).status_code

    with scripted_server(tmp_path) as server:
        assert fail_then_probe() == (500, 200)
        (tmp_path / "broken").touch()
        assert fail_then_probe() == (500, 503)
