import json
import random

from sidecar.policy.facts import ANONYMOUS, Caller, denial
from sidecar.policy.reasons import Reason
from sidecar.proxy.exchange import Exchange
from sidecar.proxy.link.question import Question
from sidecar.proxy.messages import Request
from tests.protocol.reading import parse_message

SCALARS = ["1", "1.0", "1.00", "1e0", "1e-400", "2e-400", "null", "true", '"1"', '"\\u202e"', "9" * 30, "9" * 29 + "8"]
CI = Caller("ci")


def question(arguments, caller=CI, fields=None):
    body = b'{"id":1,"method":"tools/call","params":{"name":"pay","arguments":%b}}' % arguments.encode()
    request = Request("POST", "/", "", [], fields or {}, body)
    exchange = Exchange(request, None, server="main", caller=caller, tool="pay", message=parse_message(body))
    return Question(exchange, denial(Reason.APPROVAL_REQUIRED))


def random_object(rng, depth=2):
    def value():
        return rng.choice(SCALARS) if not depth or rng.random() < 0.7 else f"[{random_object(rng, depth - 1)}]"

    return "{" + ",".join(f'"{key}":{value()}' for key in rng.sample("abc", rng.randint(0, 2))) + "}"


def test_digest_and_view_keep_every_value_and_ignore_key_order():
    rng, seen = random.Random(6), set()
    for _ in range(3000):
        asked = question(text := random_object(rng))
        assert asked.shown().arguments == text
        meaning = json.dumps(json.loads(text, parse_float=lambda written: {"float": written}), sort_keys=True)
        seen.add((meaning, asked.call.digest))
    assert len(dict(seen)) == len({digest for _, digest in seen}) == len(seen) > 500


def test_limit_is_on_numbers_as_they_were_written():
    text = '{"a":[' + "1e15," * 52_000 + "0]}"
    assert question(text).shown().arguments == text


def test_anonymous_callers_differ_by_the_credential_that_they_pass_on():
    assert len({question("{}", ANONYMOUS, {b"authorization": each}).call.digest for each in (b"a", b"b")}) == 2
