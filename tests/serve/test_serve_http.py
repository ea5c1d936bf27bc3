"""The KServe layer by itself, over loopback."""

import json
import signal
import socket
import sys
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
from serve_support import PATIENCE, ROOT, TEXT_REQUEST, http, is_listening, running_server, wait_until

from clef_fp8.serve.limits import MAX_BODY_BYTES

CONTENT_TYPES = ["application/json", "application/json; charset=utf-8", "application/x-www-form-urlencoded", None]


def scripted_server(folder, **limits):
    command = [sys.executable, ROOT / "tests/serve_scripted.py", folder]
    return running_server(command, folder / "server.log", ADMISSION_LIMITS=json.dumps(limits))


def send_by_hand(server, state, unsent=0):
    """Send a request, less its last `unsent` bytes, and return the open connection once the server holds it."""
    body = json.dumps(TEXT_REQUEST | {"state": state}).encode()
    head = f"POST /v1/models/clef-flash:predict HTTP/1.1\r\nHost: test\r\nContent-Length: {len(body)}\r\n"
    connection = socket.create_connection(("127.0.0.1", server.port), timeout=PATIENCE)
    connection.sendall(f"{head}Expect: 100-continue\r\n\r\n".encode())
    assert connection.recv(25) == b"HTTP/1.1 100 Continue\r\n\r\n"
    connection.sendall(body[: len(body) - unsent])
    return connection


def status_from(connection):
    with connection, connection.makefile("rb") as reply:
        return int(reply.readline().split()[1])


def dropped(server):
    return server.log.read_text().count("its client left")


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
    assert dropped(server) == 0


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
    tensors["inputs"][0]["data"] *= 2**20
    assert "too large" in http.post(reply.url, json=tensors).json()["error"]


def test_a_server_that_cannot_go_on_says_why(server):
    reply = http.post(server.url, json=TEXT_REQUEST | {"state": "overwritten"})
    assert (reply.status_code, reply.json()) == (503, {"error": "the weights changed"})


def test_the_queue_is_bounded_and_keeps_nothing_for_clients_that_left(tmp_path):
    with scripted_server(tmp_path, MAX_HELD_REQUESTS=4, MAX_HELD_BYTES=10_000) as server:
        try:
            running = send_by_hand(server, "hold")
            wait_until((tmp_path / "holding").exists)
            large = json.dumps(TEXT_REQUEST).ljust(9_900).encode()
            too_much = [http.post(server.url, body) for body in (large, iter([large]))]
            leaves, uploading = send_by_hand(server, "leaves"), send_by_hand(server, "uploading", unsent=1)
            stays = send_by_hand(server, "stays")
            for reply in [*too_much, http.post(server.url, json=TEXT_REQUEST)]:
                assert reply.status_code == 503, reply.text
                assert reply.headers["Retry-After"] == "5"
                assert reply.json() == {"error": "the queue is full: limit 4 requests or 10000 bytes"}
            assert http.get(server.ready_url).status_code == 200

            for connection in (running, leaves, uploading):
                connection.close()
            wait_until(lambda: dropped(server) == 2)
            later = send_by_hand(server, "later")
        finally:
            (tmp_path / "release").touch()
        assert status_from(stays) == status_from(later) == 200
        assert (tmp_path / "answered").read_text().splitlines()[2:] == ["hold", "stays", "later"]
        assert http.post(server.url, large).status_code == 200
        assert "Traceback" not in server.log.read_text()


def test_a_long_request_blocks_no_probe_and_survives_sigterm_which_ends_a_stalled_upload(tmp_path):
    with scripted_server(tmp_path) as server, ThreadPoolExecutor() as pool:
        held = pool.submit(http.post, server.url, json=TEXT_REQUEST | {"state": "hold"})
        try:
            wait_until(lambda: held.done() or (tmp_path / "holding").exists())
            assert http.get(server.ready_url, timeout=PATIENCE).json() == {"name": "clef-flash", "ready": True}
            assert http.post(server.url, "[]", timeout=PATIENCE).status_code == 400
            stalled = send_by_hand(server, "never finished", unsent=1)
            server.process.send_signal(signal.SIGTERM)
            assert status_from(stalled) == 503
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


def test_an_upload_has_a_time_limit(tmp_path):
    with scripted_server(tmp_path, UPLOAD_SECONDS=0.3) as server:
        assert status_from(send_by_hand(server, "never finished", unsent=1)) == 408
