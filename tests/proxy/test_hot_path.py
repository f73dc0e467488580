"""The shortcuts on a call's path change nothing that a client or a server sees."""

import json
import os
import random
import tracemalloc

import pytest

from sidecar.policy.arguments import check_argument_keys
from sidecar.protocol import piecewise
from sidecar.protocol.strict import parse_message
from tests.harness import settings_for
from tests.proxy.test_connections import ODD_REPLIES, post
from tests.wire import answer, call, exchange, response, result, send


def check_in_pieces(body):
    for _ in piecewise.without_arguments(body, (), check_argument_keys):
        pass


def check_whole(body):
    check_argument_keys(parse_message(body, None).params["arguments"])


def passes(check, body):
    try:
        check(body)
    except ValueError:
        return False
    return True


@pytest.mark.parametrize("item", [0, "a", [0, 1], {"a": 0, "b": 1}])
def test_long_list_of_small_values_takes_little_memory(monkeypatch, item):
    monkeypatch.setattr(piecewise, "PIECE_BYTES", 1000)
    body = json.dumps(call(values=[item] * 50_000)).encode()
    tracemalloc.start()
    try:
        check_in_pieces(body)
        assert tracemalloc.get_traced_memory()[1] < 2 * len(body)
    finally:
        tracemalloc.stop()


def test_list_that_is_checked_in_runs_is_judged_as_a_whole_one(monkeypatch):
    chance, accepted = random.Random(4), 0
    items = [1, 2.5, None, "a", '","', ",[", "],[", ",{", "\\", [], [1, [2], [3]], {"a": 1, "b": [{}, {}]}]
    edits = [b"", b",", b'"', b"[", b"]", b"],[", b" ", b"e999", b"\xff", b"\\ud800", b'"a":1,', b'"A":1,']
    for _ in range(10_000):
        monkeypatch.setattr(piecewise, "PIECE_BYTES", chance.choice([3, 8, 20, 50]))
        values = chance.choices(chance.sample(items, chance.randint(1, 3)), k=20)
        text = bytearray(json.dumps(values, separators=(chance.choice([",", ", "]), ":")).encode())
        at = chance.randrange(len(text))
        text[at : at + chance.randint(0, 1)] = chance.choice(edits)
        body = json.dumps(call(values=None)).encode().replace(b"null", text)
        if passes(check_in_pieces, body):
            accepted += 1
            assert passes(check_whole, body), body
    assert accepted > 1000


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
