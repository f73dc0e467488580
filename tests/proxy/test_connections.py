"""What a connection carries from one message to the next, at both ends. These hold aiohttp's parser to our reading."""

import http.client
import json
import os
import random
import socket
import threading
from contextlib import contextmanager, suppress

import pytest

from tests.harness import HEADERS, settings_for, wait_for
from tests.wire import (
    END,
    SSE,
    answer,
    begin,
    call,
    chunk,
    connect,
    event,
    exchange,
    response,
    result,
    rpc,
    send,
)

HEAD = b"POST /mcp/servers/main HTTP/1.1\r\nHost: localhost\r\n" + "".join(
    f"{name}: {value}\r\n" for name, value in HEADERS.items()
).encode("ascii")
CHUNKED = b"HTTP/1.1 200 OK\r\nContent-Type: application/json\r\nTransfer-Encoding: chunked\r\n\r\n"


def post(number, more=b"", size=0):
    body = json.dumps(rpc("ping", number, pad="x" * size)).encode()
    return HEAD + more + b"Content-Length: %d\r\n\r\n%b" % (len(body), body)


def chunked_post(number, trailer=b""):
    body = json.dumps(rpc("ping", number)).encode()
    return HEAD + b"Transfer-Encoding: chunked\r\n\r\n" + chunk(body) + b"0\r\n%b\r\n" % trailer


@contextmanager
def talking(sidecar):
    """A connection, and a function that gives the id in its next reply, or None once it is closed."""

    def next_id():
        if not reader.readline():
            return None
        return json.loads(reader.read(int(http.client.parse_headers(reader)["Content-Length"])))["id"]

    with connect(sidecar.url) as connection, connection.makefile("rb") as reader:
        yield connection, next_id


def test_pipelined_requests_are_answered_in_order_however_they_are_split(sidecar, server):
    chance = random.Random(3)
    for count in (2, 7, 8, 9, 10, 17):
        for _ in range(2):
            requests = [post(number, size=chance.choice([0] * 20 + [600_000])) for number in range(count)]
            data, cut = b"".join(requests), len(b"".join(requests[: chance.randrange(count) + 1]))
            cut -= chance.choice([0, 5, 100])
            with talking(sidecar) as (connection, next_id):
                server.seen.clear()
                connection.sendall(data[:cut])
                wait_for(lambda cut=cut, first=requests[0]: server.seen or cut < len(first))
                connection.sendall(data[cut:])
                assert [next_id() for _ in requests] == list(range(count))


def test_requests_that_pile_up_behind_a_slow_one_are_all_answered(sidecar, server):
    released = threading.Event()
    server.script = lambda seen: released.wait(20) and answer(seen)
    with talking(sidecar) as (connection, next_id):
        connection.sendall(post(0))
        wait_for(lambda: server.seen)
        connection.sendall(b"".join(map(post, range(1, 12))))
        sidecar.metrics()  # The loop has turned.
        released.set()
        assert [next_id() for _ in range(12)] == list(range(12))


def test_half_sent_request_at_the_end_of_a_full_queue_is_read(sidecar):
    with talking(sidecar) as (connection, next_id):
        data = b"".join(map(post, range(8)))
        connection.sendall(data[:-5])
        assert [next_id() for _ in range(7)] == list(range(7))
        connection.sendall(data[-5:])
        assert next_id() == 7


def test_trailer_of_a_request_never_joins_the_next(sidecar, server):
    with talking(sidecar) as (connection, next_id):
        for number, trailer in enumerate([b"", b"", b"X-Checksum: 0\r\n"]):
            connection.sendall(chunked_post(number, trailer))
            assert next_id() == number
        with suppress(ConnectionError):
            connection.sendall(post(3))
            next_id()
    with talking(sidecar) as (connection, next_id):
        connection.sendall(chunked_post(4, b"X-Checksum: 0\r\n") + chunked_post(5))
        assert next_id() == 4
        next_id()
    assert {seen.header("X-Checksum") for seen in server.seen} == {None}


@pytest.mark.parametrize("protocol", [b"h2c", b"websocket"])
def test_request_to_upgrade_is_answered_as_it_is_and_ends_the_connection(sidecar, server, protocol):
    with talking(sidecar) as (connection, next_id):
        connection.sendall(post(0) + post(1, b"Connection: Upgrade\r\nUpgrade: %b\r\n" % protocol) + post(2))
        assert [next_id(), next_id(), next_id()] == [0, 1, None]
    assert [seen.header("Upgrade") for seen in server.seen] == [None, None]


def test_request_that_is_left_half_sent_is_not_forwarded(sidecar, server):
    for data in (post(1)[:-1], chunked_post(1)[:-2], post(1)[:40]):
        with talking(sidecar) as (connection, next_id):
            connection.sendall(data)
            connection.shutdown(socket.SHUT_WR)
            assert next_id() is None
    assert server.seen == []


def test_no_tunnel_is_asked_of_a_server(run_sidecar, server):
    sidecar = run_sidecar(settings_for(server.url, default_server="main"))
    for target in (b"127.0.0.1:%d" % server.port, b"/mcp/servers/main"):
        with connect(sidecar.url) as connection:
            connection.sendall(HEAD.replace(b"POST /mcp/servers/main", b"CONNECT " + target) + b"\r\n")
            assert connection.recv(10) == b"HTTP/1.1 4"
    assert server.seen == []


GOOD = json.dumps(result()).encode()
ODD_REPLIES = {
    "trailer": CHUNKED + chunk(GOOD) + b"0\r\nX-Stale: 1\r\n\r\n",
    "second reply": response(GOOD) + response(result(0), headers=["X-Stale: 1"]),
    "half a second reply": response(GOOD) + b"HTTP/1.1 200 OK\r\nX-Stale: 1\r\nX-Rest: ",
    "one byte of a second reply": response(GOOD) + b"H",
    "a second reply's encoding": response(GOOD) + b"HTTP/1.1 200 OK\r\nContent-Encoding: gzip\r\nX-Stale: 1",
    "blank lines": response(GOOD) + b"\r\n\r\n",
    "short length": response(GOOD) + b"more",
    "body after 204": b"HTTP/1.1 204 None\r\nContent-Length: 2\r\n\r\n{}",
    "interim with a header": b"HTTP/1.1 100 Go\r\nX-Stale: 1\r\n\r\n" + response(GOOD),
    "upgrade": b"HTTP/1.1 101 Go\r\nConnection: upgrade\r\nUpgrade: websocket\r\n\r\n",
    "both lengths": CHUNKED[:-2] + b"Content-Length: 3\r\n\r\n" + chunk(GOOD) + END,
    "old version": response(GOOD).replace(b"HTTP/1.1", b"HTTP/1.0"),
}


def test_nothing_of_an_odd_reply_reaches_the_next_caller(sidecar, server):
    for name, odd in ODD_REPLIES.items():
        server.script = lambda seen, odd=odd: odd if seen.json["id"] == 1 else answer(seen)
        send(sidecar.url, call())
        reply = send(sidecar.url, call(request_id=2))
        assert (reply.json, reply.getheader("X-Stale")) == (result(2), None), name


def test_rest_of_an_abandoned_reply_reaches_nobody(sidecar, server):
    server.script = lambda seen: SSE + chunk(event(rpc("ping"))) if seen.json["id"] == 1 else answer(seen)
    abandoned = begin(sidecar.url, call())
    abandoned.getresponse().close()
    abandoned.close()
    sidecar.receipts("outcome", 1)
    assert send(sidecar.url, call(request_id=2)).json == result(2)
    assert server.seen[0].socket is not server.seen[1].socket


def test_sloppy_header_of_a_server_cannot_reframe_the_reply(sidecar, server):
    for line in (b"Content-Length : 1", b"Transfer-Encoding : chunked", b"A: 1\r\n Content-Length: 1", b"A: 1\rB: 2"):
        server.script = lambda seen, line=line: [b"HTTP/1.1 200 OK\r\n%b\r\n\r\n" % line + chunk(b"x") + END, None]
        head = exchange(sidecar.url, post(1, b"Connection: close\r\n")).partition(b"\r\n\r\n")[0]
        names = [field.partition(b":")[0] for field in head.lower().splitlines()[1:]]
        assert all(name == name.strip() for name in names) and b"b" not in names
        assert names.count(b"content-length") + names.count(b"transfer-encoding") == 1


@pytest.mark.parametrize("secure", [False, True])
def test_large_reply_that_ends_with_its_connection_reaches_a_slow_client_whole(
    run_sidecar, make_server, authority, secure
):
    server, body = make_server(tls=authority.server_context if secure else None), random.Random(1).randbytes(12 * 2**20)
    sidecar = run_sidecar(settings_for(server.url, mode="permissive", outbound={"ca_file": "../ca.pem"}))
    for framing in (b"", b"Content-Length: %d\r\n" % len(body)):
        server.script = lambda seen, framing=framing: [b"HTTP/1.1 200 OK\r\n%b\r\n" % framing, body, None]
        reply, parts = begin(f"{sidecar.url}/file").getresponse(), []
        while part := reply.read(2**19):
            parts.append(part)
            sidecar.metrics()  # Lets every buffer fill again.
        assert b"".join(parts) == body


def test_body_in_very_many_chunks_is_read_to_its_end(sidecar, server):
    """aiohttp's reader asks for a pause at 16,385 unread chunks. Here that is where the bytes so far end."""
    body = json.dumps(rpc("ping", 1, pad="x" * 16_400)).encode()
    parts = [chunk(bytes([byte])) for byte in body]
    with talking(sidecar) as (connection, next_id):
        released = threading.Event()
        server.script = lambda seen: released.wait(20) and answer(seen)
        connection.sendall(post(0) + HEAD + b"Transfer-Encoding: chunked\r\n\r\n" + b"".join(parts[:16_385]))
        wait_for(lambda: server.seen and sidecar.metrics())
        released.set()
        assert next_id() == 0
        connection.sendall(b"".join(parts[16_385:]) + END)
        assert next_id() == 1


@pytest.mark.usefixtures("quick_reloads")
def test_stream_that_is_ended_short_of_its_length_ends_its_connection(run_sidecar, server):
    sidecar = run_sidecar(settings := settings_for(server.url))
    server.script = lambda seen: response(b"some text", content_type="text/plain")[:-5]
    reply = begin(sidecar.url).getresponse()
    settings["keys"]["ci"]["disabled"] = True
    sidecar.reload(settings)
    with pytest.raises(http.client.IncompleteRead):
        reply.read()


def test_every_connection_header_names_what_stops_here(sidecar, server):
    lines = ["Connection: X-Hop", "X-Hop: 1", "Connection: close", "X-End: 1"]
    server.script = lambda seen: response(result(), headers=lines)
    reply = exchange(sidecar.url, post(1, "".join(f"{line}\r\n" for line in lines).encode()))
    assert (server.seen[0].header("X-Hop"), server.seen[0].header("X-End")) == (None, "1")
    assert b"X-Hop" not in reply and b"X-End" in reply


def test_headers_of_a_reply_are_bounded_in_all(sidecar, server):
    server.script = lambda seen: response(result(), headers=[f"X-{n}{'a' * 30_000}: 1" for n in range(100)])
    assert "bytes of headers" in send(sidecar.url, call()).json["error"]["message"]
    server.script = lambda seen: response(result(), headers=[f"X-{n}: {'a' * 30_000}" for n in range(4)])
    assert [send(sidecar.url, call()).json for _ in range(5)] == [result()] * 5


def test_leftovers_reach_nobody_where_aiohttp_has_no_extension(run_sidecar, server):
    sidecar = run_sidecar(settings_for(server.url), env=os.environ | {"AIOHTTP_NO_EXTENSIONS": "1"})
    for name, odd in ODD_REPLIES.items():
        server.script = lambda seen, odd=odd: odd if seen.json["id"] == 1 else answer(seen)
        send(sidecar.url, call())
        reply = send(sidecar.url, call(request_id=2))
        assert (reply.json, reply.getheader("X-Stale")) == (result(2), None), name
