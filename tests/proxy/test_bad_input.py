import gzip
import json

import pytest

from tests.harness import HEADERS, KEY, settings_for, wait_for
from tests.wire import call, chunk, connect, exchange, result, rpc, send

GOOD = json.dumps(call()).encode()
HEAD = b"POST /mcp/servers/main HTTP/1.1\r\nHost: localhost\r\nAuthorization: Bearer %b\r\n" % KEY.encode()
MODERN = rpc(
    "tools/call", name="echo", arguments={"a": 1}, _meta={"io.modelcontextprotocol/protocolVersion": "2026-07-28"}
)

AMBIGUOUS = [
    ([call()], {}, "MALFORMED_REQUEST"),
    (GOOD.replace(b'"name"', b'"name": "delete", "name"'), {}, "MALFORMED_REQUEST"),
    (GOOD.replace(b'"name"', b'"Name": "delete", "name"'), {}, "MALFORMED_REQUEST"),
    (b"\xef\xbb\xbf" + GOOD, {}, "MALFORMED_REQUEST"),
    (GOOD.decode().encode("utf-16"), {}, "MALFORMED_REQUEST"),
    (call(request_id=None), {}, "MALFORMED_REQUEST"),
    (GOOD, {"Content-Type": "application/json; charset=utf-7"}, "UNSUPPORTED_ENCODING"),
    (GOOD, {"Content-Type": "application/x-www-form-urlencoded"}, "UNSUPPORTED_ENCODING"),
    (gzip.compress(GOOD), {"Content-Encoding": "gzip"}, "UNSUPPORTED_ENCODING"),
    (GOOD, {"Mcp-Name": "delete"}, "HEADER_MISMATCH"),
    (GOOD, {"Mcp-Name": "echo", "mcp-name": "delete"}, "HEADER_MISMATCH"),
    (GOOD, {"Mcp_Name": "delete"}, "HEADER_MISMATCH"),
    (rpc("ping"), {"Mcp-Method": "tools/call"}, "HEADER_MISMATCH"),
    (MODERN, {"MCP-Protocol-Version": "2025-11-25"}, "HEADER_MISMATCH"),
    (MODERN, {"Mcp-Method": "tools/call", "Mcp-Param-A": "2"}, "HEADER_MISMATCH"),
    (call(a="eu", b="us"), {"Mcp-Method": "tools/call", "Mcp-Param-A": "us"}, "HEADER_MISMATCH"),
    (GOOD, {"authorization": "Bearer second"}, "MALFORMED_REQUEST"),
]


def test_ambiguous_requests_are_recorded_and_never_forwarded(sidecar, server):
    for body, headers, reason in AMBIGUOUS:
        for method in ("POST", "GET"):
            reply = send(sidecar.url, body, headers | HEADERS, method)
            assert (reply.status in (400, 415), reply.reason_code) == (True, reason), (body, headers)
            assert sidecar.receipts("decision")[-1]["reason"] == reason
    assert (server.seen, len(sidecar.receipts("decision"))) == ([], 2 * len(AMBIGUOUS))


def test_everything_ordinary_below_the_limits_passes(sidecar, server):
    nested = []
    for _ in range(150):
        nested = [nested]
    mirrors = {"Mcp-Method": "tools/call", "Mcp-Name": "=?base64?ZWNobw==?=", "Mcp-Param-A": "1.0"}
    for body, headers in [
        (call(text="x" * (16 * 2**20 - 200)), {}),
        (call(nested=nested, Name="a", name="b", big=2**80, emoji="\U0001f600"), {}),
        (call(), {"Cookie": "c" * 60_000, "Content-Type": "Application/JSON; charset=UTF-8"}),
        (MODERN, mirrors),
    ]:
        assert send(sidecar.url, body, HEADERS | headers).json == result()
        assert server.seen[-1].json == body
    assert send(sidecar.url, [rpc("ping"), rpc("ping", 2)]).status == 200


@pytest.mark.parametrize("rows", [1, 100_000])
def test_headers_mirror_the_same_of_a_large_call(sidecar, server, rows):
    body = call(region="eu", place={"zone": 7}, rows=[{"region": "us"}] * rows)
    for name, value, passes in [("Region", "eu", 1), ("Region", "us", 0), ("Zone", "7", 1), ("Rows", "us", 0)]:
        reply = send(sidecar.url, body, HEADERS | {"Mcp-Method": "tools/call", f"Mcp-Param-{name}": value})
        assert reply.reason_code == (None if passes else "HEADER_MISMATCH")
    assert [seen.json for seen in server.seen] == [body] * 2


def test_refusals_name_the_limit(run_sidecar, server):
    sidecar = run_sidecar(settings_for(server.url, read_timeout_s=0.3, max_body_bytes=100_000))
    many = b"".join(b"X-%d: %b\r\n" % (number, b"v" * 1000) for number in range(70))
    for request, status, limit in [
        (HEAD + b"Content-Length: 100001\r\nExpect: 100-continue\r\nConnection: close\r\n\r\n", 413, b"100000 bytes"),
        (HEAD + b"Transfer-Encoding: chunked\r\n\r\n" + chunk(b"x" * 400_000), 413, b"100000 bytes"),
        (HEAD + b"X-Big: " + b"v" * 70_000 + b"\r\n\r\n", 431, b"65536 bytes"),
        (HEAD + many + b"\r\n", 431, b"65536 bytes"),
        (HEAD + many, 431, b"65536 bytes"),
        (HEAD + b"Connection: close\r\nContent-Length: 5000\r\n\r\n" + b"[" * 5000, 400, b"200 levels"),
        (HEAD, 408, b"0.3 s"),
        (HEAD + b"Content-Length: 10\r\n\r\n{", 408, b"0.3 s"),
        (HEAD + b"Bad Header: %b\r\n\r\n" % KEY.encode(), 400, b"not valid HTTP"),
    ]:
        with connect(sidecar.url) as connection:
            connection.sendall(request)
            reply = connection.recv(9999)
        assert (reply[:12], limit in reply) == (b"HTTP/1.1 %d" % status, True), reply
    assert exchange(sidecar.url, b"") == b""
    assert (server.seen, KEY in sidecar.log.read_text()) == ([], False)


def test_broken_chunk_and_invalid_call_are_answered_at_once(sidecar, server):
    with connect(sidecar.url) as connection:
        connection.sendall(HEAD + b"Transfer-Encoding: chunked\r\nExpect: 100-continue\r\n\r\n")
        connection.recv(99)
        connection.sendall(b"zz\r\n")
        assert connection.recv(999).startswith(b"HTTP/1.1 400")
    reply = send(sidecar.url, call("echo\n", 7))
    assert (reply.status, reply.json["id"], reply.reason_code, server.seen) == (200, 7, "INVALID_CALL", [])


def test_idle_connections_make_room(run_sidecar, server):
    sidecar = run_sidecar(settings_for(server.url, max_connections=1, read_timeout_s=0.3))
    with connect(sidecar.url) as idle:
        idle.sendall(b"GET /x HTTP/1.1\r\nHost: localhost\r\n\r\n")
        idle.recv(999)
        wait_for(lambda: send(sidecar.url, call()).status == 200)
        assert idle.recv(999) == b""


def test_client_that_expects_continue_gets_it(sidecar, server):
    with connect(sidecar.url) as connection:
        connection.sendall(HEAD + b"X-Wardin-Agent-Id: bot\r\nExpect: 100-continue\r\n")
        connection.sendall(b"Content-Length: %d\r\n\r\n" % len(GOOD))
        assert connection.recv(99) == b"HTTP/1.1 100 Continue\r\n\r\n"
        connection.sendall(GOOD)
        assert connection.recv(999).startswith(b"HTTP/1.1 200")
    assert server.seen[0].header("Expect") is None


def test_too_many_connections(run_sidecar, server):
    sidecar = run_sidecar(settings_for(server.url, max_connections=3))
    held = [connect(sidecar.url) for _ in range(3)]
    reply = send(sidecar.url, call())
    assert (reply.status, "limit of 3" in reply.json["error"]["message"]) == (503, True)
    held.pop().close()
    wait_for(lambda: "sidecar_client_connections 2.0" in sidecar.metrics())
    assert send(sidecar.url, call()).json == result()
