"""Checks the arguments of a large call a piece at a time, so that small calls need not wait for the whole.

msgspec splits the JSON without building it, and each piece gets the strict parse and is then dropped. Whatever is in
doubt raises ValueError, and is left to one strict parse of the whole body, which decides and names the fault.
"""

import re
from collections.abc import Callable, Collection, Generator, Iterable, Iterator
from typing import Any

import msgspec
from msgspec import Raw

from sidecar.protocol.strict import overflows, parse_json

PIECE_BYTES = 256 * 1024
# Each level of splitting reads its part again.
_MAX_DEPTH = 8

_object = msgspec.json.Decoder(dict[str, Raw]).decode
_array = msgspec.json.Decoder(list[Raw]).decode
_OPENER = re.compile(rb'\s*([\[{"]?)')


Inspect = Callable[[Any], None]


def without_arguments(body: bytes, kept: Collection[str], inspect: Inspect) -> Generator[None, None, bytes]:
    """Yield between pieces. Return the message with null for each argument that is not `kept`. Raises ValueError.

    `inspect` is shown every object within the arguments: in a piece, or if it is too large for one, as its keys.
    """
    message = yield from _members(Raw(body))
    params = yield from _members(message.get("params", Raw()))
    arguments = yield from _members(params.get("arguments", Raw()))
    yield from _check(arguments.values(), 3, inspect)
    light = {name: value if name in kept else None for name, value in arguments.items()}
    return msgspec.json.encode({**message, "params": {**params, "arguments": light}})


def _members(data: Raw) -> Generator[None, None, dict[str, Raw]]:
    members = _object(data)
    yield
    # The decoder keeps the last of two equal keys. The one that it dropped leaves a comma unaccounted for.
    commas = max(len(members) - 1, 0) + sum(bytes(value).count(b",") for value in members.values())
    yield
    if bytes(data).count(b",") != commas:
        raise ValueError("A key is repeated, or holds a comma.")
    yield
    return members


def _past_runs(array: Raw, depth: int, inspect: Inspect) -> Generator[None, None, list[Raw]]:
    """Check runs of items, and return the items that are left. Millions of small ones are too many to split.

    A run is cut at a comma before what looks like the first item. It parses only if that comma is between two items.
    """
    items, start = memoryview(array)[1:-1], 0
    opener = _OPENER.match(items[:PIECE_BYTES])
    boundary = re.compile(rb",\s*" + re.escape(opener[1] if opener else b""))
    while cut := boundary.search(items, start + PIECE_BYTES, start + 2 * PIECE_BYTES):
        try:
            run = _parse([items[start : cut.start()]], depth)
        except ValueError:
            break
        inspect(run)
        start = cut.start() + 1
        yield
    return _array(b"".join((b"[", items[start:], b"]")) if start else array)


def _check(values: Iterable[Raw], depth: int, inspect: Inspect) -> Iterator[None]:
    piece: list[Raw] = []
    size = 0
    for value in values:
        if len(value) > PIECE_BYTES and depth < _MAX_DEPTH and (first := memoryview(value)[0]) in b"[{":
            if first == ord("["):
                inner: Iterable[Raw] = yield from _past_runs(value, depth + 1, inspect)
            else:
                members = yield from _members(value)
                inspect(dict.fromkeys(members))
                inner = members.values()
            yield
            yield from _check(inner, depth + 1, inspect)
            continue
        piece.append(value)
        if (size := size + len(value)) > PIECE_BYTES:
            inspect(_parse(piece, depth))
            piece, size = [], 0
            yield
    inspect(_parse(piece, depth))


def _parse(values: Iterable[Raw | memoryview], depth: int) -> Any:
    """As deep as they stand in the message, for the limit on nesting."""
    parsed = parse_json(piece := b"[" * depth + b",".join(values) + b"]" * depth, None)
    if overflows(piece):
        raise ValueError("A number is too large.")
    return parsed
