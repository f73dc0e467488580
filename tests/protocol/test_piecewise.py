import json
import random
from collections import Counter

import pytest

from sidecar.protocol import piecewise
from sidecar.protocol.digests import digest_of_arguments
from sidecar.protocol.strict import Ambiguous
from tests.protocol.reading import compare_with_pieces, in_pieces
from tests.wire import call

TEXTS = ["", "a", "A", "b", "c", "d", "params", "arguments", ",", '","', "],[", "{", "\\", '\\"', "\\\\,", "é\n"]
TEXTS += ["k" * 60, "K" * 60]
EDITS = [
    *b' " , : [ ] { } ],[ },{ \\ a 0 "a":1, "A":1, "\\u0061":1, \xff \\ud800 NaN e999 \0'.split(b" "),
    b" ",
]


def any_value(chance, depth):
    kind, count = chance.randrange(4 if depth else 2), chance.randrange(5)
    if kind == 2:
        return [any_value(chance, depth - 1) for _ in range(count)]
    if kind == 3:
        return {key: any_value(chance, depth - 1) for key in chance.sample(TEXTS, count)}
    return chance.choice(TEXTS if kind else [0, 12, -2.5, True, None])


def test_pieces_read_what_one_parse_reads():
    chance, seen = random.Random(9), Counter()
    for _ in range(6000):
        message = call(**{key: any_value(chance, 3) for key in chance.sample(TEXTS, 3)})
        message = chance.choice([message, message, message | {"a": any_value(chance, 2)}, any_value(chance, 4)])
        body = bytearray(json.dumps(message, separators=chance.choice([",:", (" , ", " : ")])).encode())
        for _ in range(chance.randrange(3)):
            at = chance.randint(0, len(body))
            body[at : at + chance.randrange(2)] = chance.choice(EDITS)
        drops = chance.choice([(), (list,), (list, dict)])
        if body and (pieces := compare_with_pieces(bytes(body), chance.choice([2, 3, 7, 20, 60]), drops)):
            seen.update(accepted=1, dropped=bool(pieces.dropped), like_keys=pieces.like_keys)
    assert 1500 < seen["accepted"] < 4500 and min(seen.values()) > 50, seen


@pytest.mark.parametrize(
    "body",
    [b"[   ,1]", b"[100,]", b"[100,,2]", b"[100],2", b'{   ,"a":1}', b'{"a":,1}', b'{"a",1}', b"[100,2", b"[[100,2}]"],
)
def test_misplaced_comma_or_bracket_is_refused_wherever_the_cut_is(body):
    assert not any(compare_with_pieces(body, size) for size in range(2, len(body)))


def test_what_is_far_apart_is_still_compared():
    keys = b",".join(b'"k%d":[0,0]' % number for number in range(100))
    body = json.dumps(call(index="KEYS")).encode().replace(b'"KEYS"', b"{%b,%b}" % (keys, b'"K0":1e999'))
    pieces = compare_with_pieces(body, 50, (dict,))
    assert pieces.like_keys and pieces.overflowing and pieces.dropped == {"index"}
    with pytest.raises(Ambiguous, match="duplicate key"):
        in_pieces(body.replace(b"K0", b"k0"), 50, (dict,))


def test_fault_is_placed_in_the_body_and_not_in_its_piece():
    with pytest.raises(Ambiguous, match=r"expected value between bytes 110 and 210\.$"):
        in_pieces(b"[" + b"1234567890," * 18 + b"123,oops,1]", 100)


def test_limit_on_nesting_is_the_same():
    accepted = [bool(compare_with_pieces(b"[0," * depth + b"0" + b"]" * depth, 10)) for depth in range(195, 205)]
    assert accepted[0] and not accepted[-1]


@pytest.fixture
def sizes(monkeypatch):
    sizes, parse = [], piecewise.parse_json
    monkeypatch.setattr(piecewise, "parse_json", lambda piece: sizes.append(len(piece)) or parse(piece))
    return sizes


@pytest.mark.parametrize("keyed", [False, True])
@pytest.mark.parametrize("item", [0, "a, b", [0, 1], {"a": 0, "b": '\\"],['}])
def test_no_piece_is_much_larger_than_asked(sizes, item, keyed):
    items = ["first", *[item] * 5000]
    values = {f"k,{number}": each for number, each in enumerate(items)} if keyed else items
    assert in_pieces(json.dumps(call(deep=[[[[values]]]])).encode(), 1000, (list,)).dropped == {"deep"}
    assert len(sizes) > 10 and max(sizes) < 1200


def test_long_key_is_not_repeated_in_later_pieces(sizes):
    in_pieces(json.dumps(call(deep={"long" * 1000: [0] * 5000})).encode(), 1000)
    assert len(sizes) > 10 and max(sizes[1:]) < 1200


def test_digest_is_of_the_arguments_alone():
    def digest(arguments, **more):
        return digest_of_arguments(json.dumps({"params": {"arguments": arguments, **more}}).encode())

    large = [0] * piecewise.PIECE_BYTES
    assert digest({"a": 1, "b": 2}) == digest({"b": 2, "a": 1}, inputResponses=large) != digest({"a": 1})
    assert digest({"a": large}) == digest({"a": large}, requestState="x") != digest({"b": large})
    assert digest({}) == digest(None) == digest_of_arguments(b'{"server": "main", "tool": "echo"}')
    assert digest({"a": 1}) == digest_of_arguments(b'{"tool": "echo", "arguments": {"a":1}}')
