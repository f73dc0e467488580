import json
import random

from sidecar.policy.arguments import check_argument_keys
from sidecar.protocol import piecewise
from sidecar.protocol.strict import Ambiguous, parse_message

ARGUMENTS = {"a": [{"a": "x,y", "b": [1, 2.5, {"a": None, "b": {}}]}] * 3, "b": {"a": [], "b": "\\,", "c": {"a": 1}}}
BODY = json.dumps({"id": 1, "method": "tools/call", "params": {"name": "echo", "arguments": ARGUMENTS}}).encode()
EDITS = [
    b"",
    b'"',
    b",",
    b"a",
    b"b",
    b'"A":1,',
    b"\xff",
    b"\\ud800",
    b"\\u002c",
    b"NaN",
    b"e999",
    b'"a":1,',
    b'"\\u0061":1,',
    b"\0",
    b" ",
]


def tool_in(body):
    try:
        return parse_message(body, None).tool
    except Ambiguous:
        return "refused"


def lightened(body):
    steps = piecewise.without_arguments(body, ["b"], check_argument_keys)
    try:
        while True:
            next(steps)
    except StopIteration as done:
        return done.value
    except ValueError:
        return None


def test_pieces_accept_nothing_that_the_whole_would_refuse(monkeypatch):
    chance, accepted = random.Random(9), 0
    for _ in range(20_000):
        monkeypatch.setattr(piecewise, "PIECE_BYTES", chance.choice([1, 10, 60]))
        body = bytearray(BODY)
        for _ in range(chance.randint(1, 2)):
            at = chance.randrange(len(body))
            body[at : at + chance.randint(0, 1)] = chance.choice(EDITS)
        if light := lightened(bytes(body)):
            accepted += 1
            assert tool_in(light) == tool_in(bytes(body)), body
        if light and tool_in(light) != "refused":
            whole, part = (json.loads(text)["params"]["arguments"] for text in (body, light))
            assert part == {name: value if name == "b" else None for name, value in whole.items()}
            check_argument_keys(list(whole.values()))
    assert accepted > 1000


def test_limit_on_nesting_is_the_same(monkeypatch):
    monkeypatch.setattr(piecewise, "PIECE_BYTES", 10)
    for depth in range(190, 205):
        body = BODY.replace(b"null", b"[" * depth + b"]" * depth)
        assert (lightened(body) is None) == (tool_in(body) == "refused")
