import json
import random

from sidecar.proxy.client.envelopes import EDGE_BYTES, Mirrors, ids_awaited, items_in
from sidecar.proxy.client.pipes import Splitter
from tests.wire import rpc


def test_lines_keep_their_ids_and_their_bound_however_they_are_split():
    rng, limit = random.Random(7), 500
    for _ in range(100):
        messages = []
        for number in range(5):
            params = {"id": -1, "text": '"id":0}' * rng.choice([0, 50, 100, 1000, 5000])}
            pairs = [
                ("jsonrpc", "2.0"),
                ("id", rng.choice([number, f'"{number}'])),
                ("method", "m"),
                ("params", params),
            ]
            messages.append(dict(rng.sample(pairs, 4)))
        sent = [json.dumps(message).encode() for message in messages]
        data, splitter, lines = rng.choice([b"\n", b"\r\n", b"\n\n"]).join([*sent, b""]), Splitter(), []
        while data:
            size = rng.choice([1, 100, 30_000])
            lines, data = lines + splitter.feed(data[:size], limit), data[size:]
        for line, original, message in zip(lines, sent, messages, strict=True):
            assert line == original or (limit < len(line) <= limit + 2 * EDGE_BYTES + 1 and not items_in(line))
            assert ids_awaited(line, items_in(line)) == [message["id"]]


def test_arguments_are_mirrored_as_the_latest_list_says():
    def header(name):
        return {"x-mcp-header": name}

    properties = {"a": header("A"), "in": {"properties": {"b": header("B")}}, "c": header("C"), "d": header("x\r\ny")}
    mirrors = Mirrors()
    mirrors.learn([None, {"name": " t", "inputSchema": {"properties": properties}}])
    message = rpc("tools/call", name=" t", arguments={"a": True, "in": {"b": 42}, "c": None, "d": "v"})
    named = {b"mcp-method": b"tools/call", b"mcp-name": b"=?base64?IHQ=?="}
    assert mirrors.fields(message) == named | {b"mcp-param-a": b"true", b"mcp-param-b": b"42"}
    message["params"]["arguments"]["rows"] = [[0]] * 100_000
    [large] = items_in(json.dumps(message).encode())
    assert mirrors.fields(large) == mirrors.fields(message)
    mirrors.learn([{"name": " t"}])
    assert mirrors.fields(message) == named


def test_bulk_of_a_large_result_is_checked_and_not_built():
    rows = [[0]] * 100_000
    data = json.dumps({"id": 7, "result": {"content": ["\ud800"], "structuredContent": rows, "tools": rows}}).encode()
    [item] = items_in(data.replace(b"\\ud800", b""))
    assert (item["id"], item["result"]["tools"]) == (7, rows)
    assert json.loads(bytes(item["result"]["structuredContent"])) == rows
    assert items_in(data)[0]["id"] == 7
    assert items_in(data.replace(b"[0]", b"[0", 1)) == []
