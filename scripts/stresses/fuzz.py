"""What our own parsers must do with any input: agree with a plainer reader, or refuse it with their own error."""

import json
import re
import shutil
from contextlib import suppress
from functools import partial
from itertools import pairwise

import orjson
from hypothesis import strategies as st

from scripts.stresses.inputs import EDITS, SPLINTERS, VALUES, check, edited, one_of, requests
from sidecar.protocol.lists import filter_list
from sidecar.protocol.mirrors import check_mirrors, trace_parent
from sidecar.protocol.outcome import answer_in, read_messages, task_news
from sidecar.protocol.scan import EventScanner, Hold
from sidecar.protocol.strict import Ambiguous, check_plain, named_tasks
from sidecar.receipts.checks import CannotCheck, NotIntact
from sidecar.receipts.log_verifier import verify_export, verify_proof_file
from sidecar.receipts.reader import read_lines
from sidecar.receipts.verifier import verify_path
from tests.protocol.reading import compare_with_pieces, parse_message
from tests.receipts.chains import VECTOR, payloads, segments, signed
from tests.receipts.logs import sample


def fuzz(target, folder, examples, seed):
    """Raises, with the smallest input found, if the target fails."""
    strategy, prop = TARGETS[target](folder)
    check(lambda value: prop(*value), strategy, examples, seed)


def _forgiving(pairs):
    return {key.partition("\0")[0].casefold(): value for key, value in pairs}


_READERS = (
    json.loads,
    partial(json.loads, object_pairs_hook=_forgiving),
    partial(json.loads, object_pairs_hook=lambda pairs: _forgiving(reversed(pairs))),
)


def _tools_called(value):
    messages = value if isinstance(value, list) else [value]
    return [message["params"]["name"] for message in messages if message.get("method") == "tools/call"]


def classifier(folder):
    def prop(body, fields):
        if body:
            compare_with_pieces(body, 2 + len(body) % 30, (list, dict))
        with suppress(Ambiguous):
            check_plain(body, None)
            assert not isinstance(value := json.loads(body), dict) or "method" not in _forgiving(value.items())
        with suppress(Ambiguous):
            check_plain(body, b"application/x-www-form-urlencoded")
        with suppress(Ambiguous):
            message = parse_message(body)
            for read in _READERS:
                assert _tools_called(read(body)) == ([] if message.tool is None else [message.tool])
            assert message.tool is None or message.params == json.loads(body)["params"]
            named_tasks(message), trace_parent(fields, message)
            check_mirrors({b"mcp-method": b"tools/call"} | fields, message)

    names = one_of("mcp-name mcp-param-a mcp-param-b mcp-protocol-version traceparent").map(str.encode)
    values = SPLINTERS | one_of("echo 1 nan =?base64?ZWNobw==?= =?base64?= =?base64?/w==?=").map(str.encode)
    return st.tuples(requests(), st.dictionaries(names, values, max_size=2)), prop


def _events_of(stream):
    """WHATWG HTML, 9.2.6, over a whole stream. Events with no data are left out."""
    events, name, data = [], b"", []
    for line in re.split(rb"\r\n|\r|\n", stream.removeprefix(b"\xef\xbb\xbf"))[:-1]:
        field, _, value = line.partition(b":")
        if not line:
            events.append((name or b"message", b"\n".join(data)))
            name, data = b"", []
        elif field == b"data":
            data.append(value.removeprefix(b" "))
        elif field == b"event":
            name = value.removeprefix(b" ")
    return [event for event in events if event[1]]


def events(folder):
    def scan(chunks, hold, replacement=None):
        seen, scanner = [], EventScanner(10**6, hold)

        def visit(event):
            seen.append((event.name, event.data))
            return replacement if event.data else None

        passed = b"".join(scanner.feed(chunk, visit) for chunk in chunks)
        return passed, [event for event in seen if event[1]]

    def prop(parts, cuts):
        stream = b"".join(parts)
        chunks = [stream[a:b] for a, b in pairwise([0, *sorted(cut % (len(stream) + 1) for cut in cuts), None])]
        expected = _events_of(stream)
        assert scan(chunks, Hold.NOTHING) == (stream, expected)
        passed, seen = scan(chunks, Hold.ALL)
        assert stream.startswith(passed) and _events_of(passed) == seen == expected
        assert _events_of(scan(chunks, Hold.ALL, b"new")[0]) == [(name, b"new") for name, _ in expected]
        assert _events_of(scan(chunks, Hold.ALL, b"")[0]) == []

    words = [b"data:", b"data: a\n", b"data", b"event:", b"id: 1", b":", b" ", b"x", b"y" * 1100, b"\xef\xbb\xbf"]
    parts = st.lists(st.sampled_from([*words, b"\n", b"\n\n", b"\r", b"\r\n", b"\r\n\r\n"]), min_size=4, max_size=24)
    return st.tuples(parts, st.lists(st.integers(0, 2**12), max_size=8)), prop


def replies(folder):
    def prop(shape, value, edits):
        data = edited(shape.replace("$", value).encode(), edits)
        for message in read_messages(data):
            answer_in(message, data), task_news(message, data)
            if message.result is not None and message.result.tools:
                with suppress(ValueError):
                    kept = filter_list(data, "tools", lambda tool: tool.get("name") == "echo")
                    assert all(tool["name"] == "echo" for tool in json.loads(kept, parse_int=str)["result"]["tools"])

    shapes = one_of(
        '{"id":$,"result":{}} {"id":1,"result":$} {"id":1,"error":$} [{"id":1,"error":{"code":$}}] '
        '{"id":1,"result":{"resultType":"task","taskId":$}} {"id":1,"result":{"task":$,"isError":$}} '
        '{"id":1,"result":{"taskId":"t","status":"completed","result":$}} {"method":"notifications/tasks","params":$} '
        '{"method":"notifications/tasks","params":{"taskId":"t","status":"failed","error":$}} '
        '{"id":1,"result":{"tools":[{"name":"echo","a":$},$,{"name":"delete"}],"ttlMs":1}} '
        '{"id":1,"result":{"tools":[],"ttlMs":$}} {"id":1,"result":{"tools":$}}'
    )
    return st.tuples(shapes, VALUES, st.just([]) | EDITS), prop


def receipts(folder):
    """Damage is found. A receipt that the key did sign may hold anything, and still crashes no reader."""
    state = shutil.copytree(VECTOR, folder / "state")
    [segment], fields = segments(state), payloads(state)
    whole = segment.read_bytes()

    def resigned(seq, name, value):
        changed = [dict(payload) for payload in fields]
        for payload in changed:
            del payload["prev"]
        with suppress(ValueError):
            changed[seq][name] = orjson.loads(value)
            return b"".join(signed(*changed)), True
        return whole, True

    def prop(data, is_signed):
        segment.write_bytes(data.rstrip(b"\n") + b"\n")  # The verifier would wait for the rest of a torn line.
        with suppress(NotIntact, CannotCheck):
            verify_path(state, state / "public.pem")
            assert is_signed or whole.startswith(segment.read_bytes())
        with suppress(NotIntact, CannotCheck):
            list(read_lines(state))

    names = st.sampled_from(sorted({name for payload in fields for name in payload}))
    damaged = EDITS.map(lambda edits: (edited(whole, edits), False))
    return damaged | st.builds(resigned, st.integers(0, len(fields) - 1), names, VALUES), prop


def checkpoints(folder):
    """Whatever is done to an export, a checkpoint, a proof or a key, it is refused or says what it said."""
    log = sample()
    export = log.export(folder / "export", 6, 12)
    key, proof, earlier = folder / "log.key", folder / "proof", folder / "earlier"
    for file, data in ((key, (export / "log.key").read_bytes()), (proof, log.proof(4)), (earlier, log.checkpoint(8))):
        file.write_bytes(data)

    def read(file):
        return verify_proof_file(proof, key) if file == proof else verify_export(export, key, earlier)

    def prop(file, edits):
        whole = file.read_bytes()
        file.write_bytes(edited(whole, edits))
        with suppress(NotIntact, CannotCheck):
            assert read(file) == reports[file]
        file.write_bytes(whole)

    reports = {file: read(file) for file in sorted(folder.rglob("*")) if file.is_file()}
    return st.tuples(st.sampled_from(list(reports)), EDITS), prop


TARGETS = {target.__name__: target for target in (classifier, events, replies, receipts, checkpoints)}
