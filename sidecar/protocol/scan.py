"""Finds the messages in a reply, however it is split into chunks, and passes on its bytes or their replacements."""

from collections.abc import Callable
from enum import Enum

from sidecar.protocol.sse import Event, EventReader, encode_event


class Hold(Enum):
    """What is kept back until it has been read whole, so that it can be replaced."""

    NOTHING = 0
    WHAT_FITS = 1
    ALL = 2


class PastLimit(Exception):
    """A message that must be read before it is passed on is too large for that."""


# Returns the data that replaces an event's, empty to drop the event, or None to pass it on as it is.
Visit = Callable[[Event], bytes | None]


class BodyScanner:
    """A reply that is one message."""

    __slots__ = ("_chunks", "_room", "hold")
    mid_event = False

    def __init__(self, limit: int, hold: Hold) -> None:
        self.hold, self._room = hold, limit
        self._chunks: list[bytes] = []

    def feed(self, chunk: bytes, visit: Visit) -> bytes:
        self._room -= len(chunk)
        self._chunks.append(chunk)
        if self._room < 0:
            if self.hold is not Hold.NOTHING:
                raise PastLimit
            self._chunks.clear()
        return chunk if self.hold is Hold.NOTHING else b""

    def end(self, visit: Visit) -> bytes:
        data = b"".join(self._chunks)
        replacement = visit(Event(b"message", data if self._room >= 0 else None))
        return b"" if self.hold is Hold.NOTHING else data if replacement is None else replacement


class EventScanner:
    __slots__ = ("_held", "_reader", "hold", "mid_event")

    def __init__(self, limit: int, hold: Hold) -> None:
        self.hold = hold
        self.mid_event = False
        """Part of an event has been passed on, so no other can be put in."""
        self._reader = EventReader(limit)
        self._held: list[bytes] = []

    def feed(self, chunk: bytes, visit: Visit) -> bytes:
        events = self._reader.feed(chunk)
        if self.hold is Hold.NOTHING and not self._held:
            for event in events:
                visit(event)
            self.mid_event = self._reader.mid_event
            return chunk
        if self.hold is Hold.ALL and (self._reader.past_limit or any(event.data is None for event in events)):
            raise PastLimit
        passed, start = [], 0
        for event in events:
            if (data := visit(event)) is None or self.mid_event:
                passed += [*self._held, chunk[start : event.end]]
            else:
                # A blank line stays, or the next could become the stream's first, where a client strips a BOM.
                passed.append(encode_event(data, event.name, event.id) if data else b"\n")
            self._held.clear()
            start, self.mid_event = event.end, False
        self._held.append(chunk[start:])
        if self.hold is Hold.NOTHING or self._reader.past_limit or not self._reader.mid_event:
            passed += self._held
            self._held.clear()
            self.mid_event = self._reader.mid_event
        return b"".join(passed)

    def end(self, visit: Visit) -> bytes:
        """A client discards an event that has not ended, so one that is still held is not passed on."""
        return b""
