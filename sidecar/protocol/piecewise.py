"""Checks the arguments of a large call a piece at a time, so that small calls need not wait for the whole.

msgspec splits the JSON without building it, and each piece gets the strict parse and is then dropped. Whatever is in
doubt raises ValueError, and is left to one strict parse of the whole body, which decides and names the fault.
"""

import re
from collections.abc import Callable, Collection, Generator, Iterable, Iterator
from typing import Any

import msgspec
from msgspec import Raw

from sidecar.protocol.strict import fold, overflows, parse_json

PIECE_BYTES = 256 * 1024
# Each level of splitting reads its part again.
_MAX_DEPTH = 8

_object = msgspec.json.Decoder(dict[str, Raw]).decode
_array = msgspec.json.Decoder(list[Raw]).decode
# How the first item of a list starts, or the first member of an object up to the start of its value.
_OPENING = re.compile(rb'\s*(?:"(?:[^"\\]++|\\.)*+"\s*:\s*)?([\[{"]?)')

Inspect = Callable[[Any], None]


def without_arguments(
    body: bytes, keeps: Callable[[str, Raw], bool], inspect: Inspect | None
) -> Generator[None, None, bytes]:
    """Yield between pieces. Return the message with null for each argument that it does not keep. Raises ValueError.

    `inspect` is shown each piece. With it, two keys that fold alike in an object of many pieces are in doubt too.
    """
    message = yield from _members(Raw(body))
    params = yield from _members(message.get("params", Raw()))
    arguments = yield from _members(params.get("arguments", Raw()))
    yield from _check(arguments.values(), 3, inspect)
    light = {name: value if keeps(name, value) else None for name, value in arguments.items()}
    return msgspec.json.encode({**message, "params": {**params, "arguments": light}})


def _members(data: Raw | bytes) -> Generator[None, None, dict[str, Raw]]:
    members = _object(data)
    yield
    # The decoder keeps the last of two equal keys. The one that it dropped leaves a comma unaccounted for.
    in_keys = "".join(members).count(",")
    commas = max(len(members) - 1, 0) + in_keys + sum(bytes(value).count(b",") for value in members.values())
    yield
    if (text := bytes(data)).count(b",") != commas or (in_keys and re.search(rb"\\u002[cC]", text)):
        raise ValueError("A key may be repeated.")
    yield
    return members


def _check(values: Iterable[Raw], depth: int, inspect: Inspect | None) -> Iterator[None]:
    piece: list[Raw] = []
    size = 0
    for value in values:
        if len(value) > PIECE_BYTES and depth < _MAX_DEPTH and memoryview(value)[0] in b"[{":
            yield from _check_container(memoryview(value), depth, inspect)
            continue
        piece.append(value)
        if (size := size + len(value)) > PIECE_BYTES:
            _parse(b",".join(piece), depth, inspect)
            piece, size = [], 0
            yield
    _parse(b",".join(piece), depth, inspect)


def _check_container(whole: memoryview, depth: int, inspect: Inspect | None) -> Iterator[None]:
    """Check runs of items, and split only what is left. Millions of small items are too many to split.

    A run is cut at a comma before what looks like the first item. It parses only if that comma is between two items.
    """
    opener, items, closer, start = whole[:1], whole[1:-1], whole[-1:], 0
    keys: set[str] | None = set() if opener[0] == ord("{") else None
    first = _OPENING.match(items[:PIECE_BYTES])
    key = b"" if keys is None else rb'"[^"]{0,256}+"\s*:\s*'
    boundary = re.compile(rb",\s*" + key + re.escape(first[1] if first else b""))
    while cut := boundary.search(items, start + PIECE_BYTES, start + 2 * PIECE_BYTES):
        try:
            run = _parse(b"".join((opener, items[start : cut.start()], closer)), depth, inspect)
        except ValueError:
            break
        if keys is not None:
            _add_keys(keys, run[0], inspect)
        start = cut.start() + 1
        yield
    rest = b"".join((opener, items[start:], closer))
    if keys is None:
        inner: Iterable[Raw] = _array(rest)
    else:
        members = yield from _members(rest)
        _add_keys(keys, members, inspect)
        inner = members.values()
    yield
    yield from _check(inner, depth + 1, inspect)


def _add_keys(keys: set[str], more: Collection[str], inspect: Inspect | None) -> None:
    before = len(keys)
    keys.update(map(fold, more) if inspect else more)
    if len(keys) != before + len(more):
        raise ValueError("A key is repeated.")


def _parse(values: bytes, depth: int, inspect: Inspect | None) -> Any:
    """The list of the values, which are parsed as deep as they stand in the message, for the limit on nesting."""
    parsed = parse_json(piece := b"[" * depth + values + b"]" * depth, None)
    if overflows(piece):
        raise ValueError("A number is too large.")
    for _ in range(depth - 1):
        parsed = parsed[0]
    if inspect:
        inspect(parsed)
    return parsed
