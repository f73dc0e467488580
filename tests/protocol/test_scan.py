import json
import random

import pytest

from sidecar.protocol.outcome import Observation, Outcome, answer_in, read_messages
from sidecar.protocol.scan import BodyScanner, EventScanner, Hold, PastLimit
from sidecar.protocol.sse import Event, EventReader, encode_event

ANSWERS = [
    ({"id": 1, "result": {"content": "caf\u00e9 \u2028 data: x"}}, Outcome.RESULT),
    ({"result": {"isError": True}, "id": 1}, Outcome.TOOL_ERROR),
    ({"id": 1, "error": {"code": 5}}, Outcome.RPC_ERROR),
    ({"id": 1, "result": {"text": "x" * 900}}, Outcome.TOO_LARGE),
    ({"id": "1", "result": {}}, Outcome.UNANSWERED),
    ({"id": True, "result": {}}, Outcome.UNANSWERED),
    ({"id": 1, "method": "ping"}, Outcome.UNANSWERED),
]
NOISE = [b": comment\n\n", b"id: 4\ndata:\n\n", b'event: other\ndata: {"id":1,"result":{}}\n\n', b"\n", b"data: {\n\n"]


def split(data, chance):
    cuts = sorted(chance.sample(range(len(data) + 1), chance.choice([0, 1, 5, len(data)])))
    return [data[start:end] for start, end in zip([0, *cuts], [*cuts, len(data)], strict=True)]


def scan(scanner, chunks, replacement=None):
    """The bytes passed on, and the outcome of the request with id 1."""
    seen = []

    def visit(event):
        if event.data is None:
            seen.append(Observation(Outcome.TOO_LARGE))
        elif event.name == b"message":
            answers = [message for message in read_messages(event.data) if message.id == 1 and not message.method]
            seen.extend(answer_in(message, event.data) for message in answers)
            return replacement if answers else None
        return None

    passed = b"".join([*(scanner.feed(chunk, visit) for chunk in chunks), scanner.end(visit)])
    return passed, seen[0] if seen else Observation(Outcome.UNANSWERED)


def test_any_split_of_a_reply_gives_the_same_bytes_and_outcome():
    chance = random.Random(5)
    for _ in range(2000):
        answer, outcome = chance.choice(ANSWERS)
        body = json.dumps(answer, indent=chance.choice([None, 1]), ensure_ascii=False).encode()
        stream = b"".join([*chance.sample(NOISE, chance.randint(0, 3)), encode_event(body), chance.choice(NOISE)])
        stream = chance.choice([b"", b"\xef\xbb\xbf"]) + stream.replace(b"\n", chance.choice([b"\n", b"\r", b"\r\n"]))
        answered = outcome not in (Outcome.TOO_LARGE, Outcome.UNANSWERED)
        expected = Observation(outcome, body if answered else None, 5 if outcome is Outcome.RPC_ERROR else None)
        assert scan(BodyScanner(500, Hold.NOTHING), split(body, chance)) == (body, expected)
        for hold in (Hold.NOTHING, Hold.WHAT_FITS):
            assert scan(EventScanner(500, hold), split(stream, chance)) == (stream, expected)
        if answered:
            passed, _ = scan(EventScanner(500, Hold.ALL), split(stream, chance), b"new")
            before, after = (
                [e.data for e in EventReader(500).feed(data) if e.data != b""] for data in (stream, passed)
            )
            assert after == [b"new" if data == body else data for data in before]


def test_long_lines_are_read_like_short_ones():
    chance = random.Random(6)
    for _ in range(300):
        sent = [b"x" * chance.choice([0, 1, 490 + chance.randrange(30), 5000]) for _ in range(3)]
        stream = b"".join(b"data: %b\n\n" % data for data in sent).replace(
            b"\n", chance.choice([b"\n", b"\r", b"\r\n"])
        )
        reader, cut = EventReader(6000), chance.randrange(len(stream))
        assert [event.data for part in (stream[:cut], stream[cut:]) for event in reader.feed(part)] == sent


def test_dropping_the_first_event_makes_no_event_of_an_unread_line():
    passed = EventScanner(100, Hold.ALL).feed(
        b"data: a\n\n\xef\xbb\xbfdata: unread\n\n", lambda event: b"" if event.data else None
    )
    assert b"unread" in passed and [event.data for event in EventReader(100).feed(passed)] == [b""]


def test_nothing_too_large_to_check_is_passed_on():
    for scanner in (BodyScanner(10, Hold.ALL), EventScanner(10, Hold.ALL)):
        assert scanner.feed(b"data: 1", None) == b""
        with pytest.raises(PastLimit):
            scanner.feed(b"234567\n\n", None)


def test_event_counts_only_once_it_has_ended():
    reader = EventReader(100)
    assert (reader.feed(b"id: 7\r\ndata: a\r\ndata:b\r\n"), reader.mid_event) == ([], True)
    assert (reader.feed(b"\r"), reader.feed(b"\n"), reader.mid_event) == (
        [Event(b"message", b"a\nb", b"7", 1)],
        [],
        False,
    )
