"""Server-sent events, read as a client would (WHATWG HTML, 9.2.6), however the stream is split into chunks."""

from msgspec import Struct

# Ends a half-sent event under a name that no client listens for, so that the next event is read whole.
DISCARD = b"\nevent: discarded\n\n"
_LONG_BYTES = 1024


class Event(Struct, frozen=True, gc=False):
    name: bytes
    data: bytes | None
    """None if the event was past the reader's limit."""
    id: bytes | None = None
    end: int = 0
    """Where the event ends in the chunk that completed it."""


def encode_event(data: bytes, name: bytes = b"message", event_id: bytes | None = None) -> bytes:
    head = b"" if event_id is None else b"id: %b\n" % event_id
    if b"\n" in data or b"\r" in data:
        data = b"\ndata: ".join(data.splitlines())
    return b"%bevent: %b\ndata: %b\n\n" % (head, name, data)


def _split(chunk: bytes) -> list[bytes]:
    """`splitlines` with the ends kept. A search passes over a long line much faster."""
    if len(chunk) < _LONG_BYTES:
        return chunk.splitlines(keepends=True)
    start = _LONG_BYTES // 2
    end = len(chunk) - start
    if chunk.find(b"\n", start - 1, end + 1) >= 0 or chunk.find(b"\r", start - 1, end + 1) >= 0:
        return chunk.splitlines(keepends=True)
    *before, head = chunk[:start].splitlines(keepends=True)
    tail, *after = chunk[end:].splitlines(keepends=True)
    return [*before, chunk[start - len(head) : end + len(tail)], *after]


class EventReader:
    """Turns chunks into events, and holds at most `limit` bytes of any one."""

    __slots__ = ("_after_cr", "_first", "_limit", "_lines", "_parts", "_size")

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._lines: list[bytes] = []
        self._parts: list[bytes] = []  # of a line that has not ended
        self._size = 0
        self._after_cr = False
        self._first = True

    @property
    def mid_event(self) -> bool:
        return bool(self._size or self._lines)

    @property
    def past_limit(self) -> bool:
        return self._size > self._limit

    def feed(self, chunk: bytes) -> list[Event]:
        at = 0
        if self._after_cr and chunk.startswith(b"\n"):
            chunk, self._after_cr, at = chunk[1:], False, 1
        if not chunk:
            return []
        self._after_cr = chunk.endswith(b"\r")
        lines = _split(chunk)
        rest = None if self._after_cr or chunk.endswith(b"\n") else lines.pop()
        events = []
        for line in lines:
            at += len(line)
            line = line.rstrip(b"\r\n")
            self._size += len(line)
            if self._parts:
                line = b"".join([*self._parts, line])
                self._parts.clear()
            if not line:
                if self._size:
                    events.append(self._dispatch(at))
            elif self._size <= self._limit:
                self._lines.append(line.removeprefix(b"\xef\xbb\xbf") if self._first else line)
            self._first = False
        if rest is not None:
            self._size += len(rest)
            if self._size <= self._limit:
                self._parts.append(rest)
            else:
                self._parts[:] = [b":"]  # Enough to remember that the line is not blank.
        elif self._lines and not self.past_limit and all(line.startswith(b":") for line in self._lines):
            # Comments begin no event, and a keep-alive need not be followed by a blank line.
            self._lines.clear()
            self._size = 0
        return events

    def _dispatch(self, end: int) -> Event:
        name, data, event_id = b"", [], None
        for line in self._lines:
            field, _, value = line.partition(b":")
            value = value.removeprefix(b" ")
            if field == b"data":
                data.append(value)
            elif field == b"event":
                name = value
            elif field == b"id":
                event_id = value
        whole = self._size <= self._limit
        self._lines.clear()
        self._size = 0
        return Event(name or b"message", b"\n".join(data) if whole else None, event_id, end)
