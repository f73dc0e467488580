"""Parses a large body a piece at a time, so that small calls need not wait for the whole.

The body is cut at commas, at any depth. Each piece is made JSON of its own: before it go the brackets and keys that
were open at its start, with a 0 for the last value, and after it the brackets that close it.

    {"a": [1, 2  , 3], "b": 4}    ->    {"a": [1, 2]}    {"a": [0, 3], "b": 4}

Only the strict parser judges a piece. It refuses one that was cut or closed wrongly, so an error in finding the cuts
can refuse a good body, and never accept a bad one.
"""

import re
from collections.abc import Generator, Iterator
from itertools import islice
from typing import Any

import msgspec
from msgspec import Struct

from sidecar.protocol.strict import Ambiguous, fold, has_like_keys, overflows, parse_json

PIECE_BYTES = 256 * 1024

_NOT_STRUCTURE = bytes(set(range(256)) - set(b'"[]{}'))
_TO_COMMA = re.compile(rb'(?:[^",]++|"[^"]*+")*+(?=,)')
_CLOSING = bytes.maketrans(b"[{", b"]}")
# An object that has this very key beside a longer one may be refused for a duplicate.
_STAND_IN = "a key too long to repeat in each piece, 7c1e59f04b2d"


class _Open(Struct):
    """A list or an object that goes on past a cut."""

    value: Any
    """None where it is dropped."""
    last_key: str | None = None
    """None in a list."""
    keys: set[str] = set()
    folded: set[str] = set()


class Pieces:
    """The results hold once `read` has run to its end."""

    def __init__(self, arguments_at: tuple[str, ...], drops: tuple[type, ...] = (), folds: bool = False) -> None:
        """An argument that spans a cut is checked but not kept, if its type is among `drops`."""
        self._arguments_at, self._drops, self._folds = arguments_at, drops, folds
        self._open: list[_Open] = []
        self.value: Any = None
        self.dropped: set[str] = set()
        """The arguments that are null in `value`."""
        self.like_keys = False
        """`has_like_keys` of the arguments. It is found out only with `folds`."""
        self.overflowing = b""
        """A piece that `overflows`, if there is one."""

    def read(self, body: bytes) -> Iterator[None]:
        """Yields where others may have a turn. Raises Ambiguous."""
        start, brackets = 0, bytearray()
        while start < len(body):
            end = yield from _next_cut(body, start, brackets)
            closing = brackets[::-1].translate(_CLOSING) if end < len(body) else b""
            piece = b"".join((self._opening(), memoryview(body)[start:end], closing))
            try:
                part = parse_json(piece)
            except Ambiguous as error:
                place = f" between bytes {start} and {end}"
                raise Ambiguous(re.sub(r" at line \d+ column \d+", place, str(error))) from None
            if end < len(body) and not closing:
                raise Ambiguous("The body is not strict JSON: it goes on after its end.")
            if not start:
                self.value = part
            if self._folds and not self.like_keys:
                self.like_keys = has_like_keys([self._arguments_in(part)])
            self._extend(part)
            self._descend(part, len(closing))
            yield
            self.overflowing = piece if overflows(piece) else self.overflowing
            start = end

    def _opening(self) -> bytes:
        keys = (_STAND_IN if len(at.last_key or "") > len(_STAND_IN) else at.last_key for at in self._open)
        starts = (b"[" if key is None else b"{%b:" % msgspec.json.encode(key) for key in keys)
        return b"".join(starts) + (b"0" if self._open else b"")

    def _extend(self, part: Any) -> None:
        """Add to each open container what follows the first item, which `_opening` supplied."""
        for depth, container in enumerate(self._open):
            if container.last_key is None:
                more, part = part[1:], part[0]
                if container.value is not None:
                    container.value += more
            else:
                more, part = dict(islice(part.items(), 1, None)), next(iter(part.values()))
                self._add_keys(depth, more)
                if container.value is not None:
                    container.value |= more

    def _descend(self, part: Any, open_depth: int) -> None:
        """Follow the last items to the cut."""
        for depth in range(open_depth):
            if not part:
                raise Ambiguous("The body is not strict JSON: a comma follows no value.")
            is_new = depth == len(self._open)
            if is_new:
                self._open.append(_Open(part if self._keeps(part) else None))
            if is_new and type(part) is dict:
                self._add_keys(depth, part)
            key = next(reversed(part)) if type(part) is dict else None
            if is_new or len(part) > 1:
                self._open[depth].last_key = key
                del self._open[depth + 1 :]
            part = part[-1 if key is None else key]
        del self._open[open_depth:]

    def _keeps(self, part: Any) -> bool:
        """Of a container that starts within the innermost open one. An argument that is not kept becomes null."""
        if not self._open:
            return True
        parent = self._open[-1]
        is_argument = len(self._open) == len(self._arguments_at) + 1 and self._is_in_arguments(len(self._open) - 1)
        if is_argument and parent.last_key is not None and type(part) in self._drops:
            parent.value[parent.last_key] = None
            self.dropped.add(parent.last_key)
            return False
        return parent.value is not None

    def _add_keys(self, depth: int, more: dict[str, Any]) -> None:
        container = self._open[depth]
        expected = len(container.keys) + len(more)
        container.keys.update(more)
        if len(container.keys) < expected:
            raise Ambiguous("The body is not strict JSON: an object has a duplicate key.")
        if self._folds and self._is_in_arguments(depth):
            container.folded.update(map(fold, more))
            self.like_keys |= len(container.folded) < expected

    def _is_in_arguments(self, depth: int) -> bool:
        path = tuple(container.last_key for container in self._open[:depth])
        return path[: len(self._arguments_at)] == self._arguments_at

    def _arguments_in(self, part: Any) -> Any:
        for key in self._arguments_at:
            part = part.get(key) if type(part) is dict else None
        return part


def _next_cut(body: bytes, start: int, brackets: bytearray) -> Generator[None, None, int]:
    """The first comma outside strings past PIECE_BYTES, or else the end. `brackets` become those open there."""
    at, quote = start, b""
    while at < len(body):
        window = body[at : at + PIECE_BYTES].replace(b"\\\\", b"__").replace(b'\\"', b"__")
        window = quote + (window.removesuffix(b"\\") or window)  # An escape is never cut in two.
        cut = _TO_COMMA.match(window) if at > start else None
        window = cut[0] if cut else window
        at += len(window) - len(quote)
        between_quotes = window.translate(None, _NOT_STRUCTURE).replace(b'""', b"").split(b'"')
        for bracket in b"".join(between_quotes[::2]).replace(b"[]", b"").replace(b"{}", b""):
            if bracket in b"[{":
                brackets.append(bracket)
            else:
                del brackets[-1:]
        if cut:
            break
        if at > start + PIECE_BYTES:
            yield
        quote = b"" if len(between_quotes) % 2 else b'"'
    return at
