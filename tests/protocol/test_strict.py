import json
import random

import pytest

from sidecar.protocol.strict import Ambiguous, check_plain
from tests.protocol.reading import parse_message

CALL = '{"jsonrpc":"2.0","id":1,"method":"tools/call","params":{"name":"echo","arguments":{"a":"b"}}}'


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ('"id":1', '"id":1,"\\u0069d":2'),
        ('"a":"b"', '"a":"b","a":"c"'),
        ('"id":1', '"id":1,"METHOD":"x"'),
        ('"id":1', '"id":1,"param\u017f":{}'),
        ('"id":1', '"id":1,"\u0131d":2'),
        ('"method"', '"method\\u0000x"'),
        ('"arguments"', '"Arguments"'),
        ("tools/call", "Tools/Call"),
        ("tools/call", "tools/call "),
        ("tools/call", "tools/call\\u0000"),
        ('"tools/call"', '["tools/call"]'),
        ('"id":1', '"id":9007199254740993'),
        ('"id":1', '"id":1.5'),
        ('"id":1', '"id":true'),
        ('"id":1', '"id":null'),
        ('"echo"', '["echo"]'),
        ('"echo"', '""'),
        ('"echo"', '"echo "'),
        ('"echo"', '"delete\\u0000echo"'),
        ('"echo"', f'"{"x" * 257}"'),
        ('{"a":"b"}', '"{}"'),
        ('"b"', "NaN"),
        ('"b"', "[-1.8E+308]"),
        ('"b"', "9" * 210 + "e99"),
        ('"a"', '"\\u005f_proto__"'),
        ('"b"', '"\\ud800"'),
        (CALL, CALL + CALL),
        (CALL, f"[[{CALL}]]"),
        (CALL, json.dumps(CALL)),
    ],
)
def test_body_with_two_readings_is_refused(old, new):
    with pytest.raises(Ambiguous):
        parse_message(CALL.replace(old, new).encode())


@pytest.mark.parametrize("value", ["1.7e308", "1e-999", "9" * 400, '"1e999"', '{"__proto__":1}'])
def test_value_near_one_with_two_readings_passes(value):
    assert parse_message(CALL.replace('"b"', value).encode()).params["arguments"] == {"a": json.loads(value)}


def test_damaged_body_is_refused_or_read_as_python_reads_it():
    chance, accepted = random.Random(7), 0
    for _ in range(20_000):
        body = bytearray(CALL.encode())
        for _ in range(chance.randint(1, 3)):
            at = chance.randrange(len(body))
            body[at : at + chance.randint(0, 2)] = bytes(
                chance.choices(b'{}[]",:\\u0aA1 \0\xff', k=chance.randint(0, 2))
            )
        try:
            message = parse_message(bytes(body))
        except Ambiguous:
            continue
        accepted += 1
        value = json.loads(body)
        assert message.tool == (value["params"]["name"] if value.get("method") == "tools/call" else None)
    assert accepted > 1000


@pytest.mark.parametrize("form", [b"jsonrpc=2.0", b"a=1&%6dethod=x", b"[method]=x", b"method[0]=x", b'1 {"a":1}'])
def test_form_cannot_carry_json_rpc(form):
    with pytest.raises(Ambiguous):
        check_plain(form, b"application/x-www-form-urlencoded")
