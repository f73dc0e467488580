import json
import random

import pytest

from sidecar.policy.arguments import check_argument_keys
from sidecar.protocol import piecewise
from sidecar.protocol.strict import Ambiguous, parse_message
from tests.wire import call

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


def lightened(body, inspect=check_argument_keys):
    steps = piecewise.without_arguments(body, lambda name, _: name == "b", inspect)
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


@pytest.mark.parametrize("keyed", [False, True])
@pytest.mark.parametrize("item", [0, "a", [0, 1], {"a": 0, "b": 1}])
def test_many_small_items_are_never_split_all_at_once(monkeypatch, item, keyed):
    def spied(split):
        return lambda data: sizes.append(len(found := split(data))) or found

    sizes = []
    monkeypatch.setattr(piecewise, "PIECE_BYTES", 1000)
    for name in ("_array", "_object"):
        monkeypatch.setattr(piecewise, name, spied(getattr(piecewise, name)))
    values = {f"k,{number}": item for number in range(20_000)} if keyed else [item] * 20_000
    assert lightened(json.dumps(call(values=values)).encode())
    assert max(sizes) < 1000


@pytest.mark.parametrize("inspect", [None, check_argument_keys])
def test_what_is_checked_in_runs_is_judged_as_a_whole(monkeypatch, inspect):
    chance, accepted = random.Random(4), 0
    items = [1, 2.5, None, "a", '","', ",[", "],[", ',"k":', "\\", [], [1, [2], [3]], {"a": 1, "b": [{}, {}]}]
    keys = [*(f"k{number}" for number in range(300)), "K1", "K2", *[",", "\\u002c", "a,b"] * 5]
    for _ in range(5000):
        monkeypatch.setattr(piecewise, "PIECE_BYTES", chance.choice([3, 8, 20, 50, 300]))
        values = [json.dumps(value) for value in chance.choices(chance.sample(items, chance.randint(1, 3)), k=20)]
        members, comma = [f'"{chance.choice(keys)}":{value}' for value in values], chance.choice([",", ", "])
        text = bytearray(chance.choice([f"[{comma.join(values)}]", f"{{{comma.join(members)}}}"]).encode())
        if chance.random() < 0.5:
            at = chance.randrange(len(text))
            text[at : at + chance.randint(0, 1)] = chance.choice([*EDITS, b"[", b"]", b"],[", b"},{"])
        body = json.dumps(call(values=None)).encode().replace(b"null", text)
        if light := lightened(body, inspect):
            accepted += 1
            assert tool_in(light) == tool_in(body), body
            if inspect:
                inspect(json.loads(body)["params"]["arguments"])
    assert accepted > 1000
