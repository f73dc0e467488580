import http.client

import pytest

from tests.harness import settings_for, wait_for
from tests.wire import END, SSE, begin, call, chunk, event, hang, outcome_of, response, result, rpc, send

ERROR = {"jsonrpc": "2.0", "id": 1, "error": {"code": -32602, "message": "no"}}
BIG = result(text="x" * 300_000)

# What the server does; the receipt; and the sidecar's own error, where the client needs one.
CASES = [
    ([response(result())], ("PASS", "result", True), None),
    ([SSE, chunk(event(rpc("ping"))), chunk(event(result())), END], ("PASS", "result", True), None),
    ([response(result(isError=True))], ("FAIL", "tool_error", True), None),
    ([response(ERROR)], ("FAIL", "rpc_error", None), None),
    ([response(ERROR, 400)], ("FAIL", "rpc_error", None), None),
    ([response(b"oops", 500, content_type="text/plain")], ("FAIL", "http_error", None), None),
    ([response(result(2))], ("UNKNOWN", "unanswered", None), None),
    ([response(result("1"))], ("UNKNOWN", "unanswered", None), None),
    ([response(BIG)], ("UNKNOWN", "too_large", None), None),
    ([SSE, chunk(event(BIG)), END], ("UNKNOWN", "too_large", None), None),
    ([response(b"", 401, ["WWW-Authenticate: Bearer"])], ("FAIL", "http_error", None), "UPSTREAM_UNAUTHORIZED"),
    ([hang], ("UNKNOWN", "timeout", None), "UPSTREAM_TIMEOUT"),
    ([SSE, hang], ("UNKNOWN", "timeout", None), "UPSTREAM_TIMEOUT"),
    ([None], ("UNKNOWN", "cut", None), "UPSTREAM_CUT"),
    ([b"nonsense\r\n\r\n"], ("UNKNOWN", "cut", None), "UPSTREAM_CUT"),
    ([response(result())[:-3], None], ("UNKNOWN", "cut", None), "UPSTREAM_CUT"),
    ([SSE, chunk(event(result())[:-9]), None], ("UNKNOWN", "cut", None), "UPSTREAM_CUT"),
    ([SSE, chunk(b": hi\n\n"), b"zz\r\n", hang], ("UNKNOWN", "cut", None), "UPSTREAM_CUT"),
    ([SSE, chunk(b'data: {"id":1,"result":{"a":"\\ud83d","b":NaN}}\n\n'), END], ("PASS", "result", True), None),
    ([SSE, chunk(event(ERROR | {"id": None})), END], ("FAIL", "rpc_error", None), None),
    ([SSE.replace(b"text/event-stream", b"application/json"), hang], ("UNKNOWN", "timeout", None), "UPSTREAM_TIMEOUT"),
    ([SSE, END], ("UNKNOWN", "unanswered", None), "UPSTREAM_CUT"),
]


def test_outcomes_are_told_apart(run_sidecar, server):
    servers = {"main": {"url": server.url, "timeout_s": 0.7}}
    sidecar = run_sidecar(settings_for(servers=servers, max_observe_bytes=200_000))
    for number, (parts, outcome, reason) in enumerate(CASES, 1):
        server.script = lambda seen, parts=parts: (part(seen) if callable(part) else part for part in parts)
        reply = send(sidecar.url, call())
        assert (outcome_of(sidecar.receipts("outcome", number)[-1]), reply.reason_code) == (outcome, reason), parts
        assert len(server.seen) == number
        if reason:
            assert (reply.status, reply.json["id"], reply.json["error"]["code"]) == (200, 1, -31003)
            assert reply.getheader("WWW-Authenticate") is None
        elif outcome[1] == "too_large":
            assert reply.json == BIG


def test_any_request_whose_stream_is_cut_gets_an_error(sidecar, server):
    server.script = lambda seen: [SSE, None]
    assert send(sidecar.url, rpc("resources/read")).reason_code == "UPSTREAM_CUT"
    assert sidecar.logged("upstream_failed")[0]["reason"] == "UPSTREAM_CUT"


def test_answer_just_before_a_cut_is_kept(sidecar, server):
    server.script = lambda seen: [SSE + chunk(event(result())), None]
    with pytest.raises(http.client.IncompleteRead) as cut:
        send(sidecar.url, call())
    assert cut.value.partial == event(result())
    assert outcome_of(sidecar.receipts("outcome", 1)[0]) == ("PASS", "result", True)


def test_server_that_is_down_restarted_or_drops_idle_connections(sidecar, server, make_server):
    assert send(sidecar.url, call()).json == result()
    server.seen[0].socket.sendall(response(b"", 408))
    wait_for(lambda: 'sidecar_upstream_connections{state="idle"} 0.0' in sidecar.metrics())
    assert send(sidecar.url, call()).json == result()
    server.stop()
    sidecar.metrics()
    assert send(sidecar.url, call()).reason_code == "UPSTREAM_UNREACHABLE"
    assert outcome_of(sidecar.receipts("outcome", 3)[-1]) == ("FAIL", "unreachable", False)
    assert send(sidecar.url, rpc("notifications/initialized", None)).status == 502
    assert send(f"{sidecar.admin}/readyz").status == 200
    restarted = make_server(server.port)
    assert send(sidecar.url, call()).json == result()
    assert (len(server.seen), len(restarted.seen)) == (2, 1)


def test_client_that_leaves_disconnects_the_server(sidecar, server):
    server.script = hang
    connection = begin(sidecar.url, call())
    wait_for(lambda: server.seen)
    connection.close()
    wait_for(lambda: not server.connections)
    assert outcome_of(sidecar.receipts("outcome", 1)[0]) == ("UNKNOWN", "client_left", None)
