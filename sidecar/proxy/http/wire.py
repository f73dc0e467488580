"""What both ends of the proxy use of aiohttp: its HTTP parser and its body reader, and the flow control that they need.

aiohttp's own server and client add headers, make a task and several timers for each request, and log the bytes of a bad
one. So `listener.py` and `upstream.py` drive these parts themselves. Only this module imports aiohttp's undocumented
modules or names anything private in it. Its minor version is fixed.
"""

import asyncio
from contextlib import suppress
from typing import Any, cast

from aiohttp import EMPTY_PAYLOAD, StreamReader
from aiohttp.connector import Connection
from aiohttp.http import HttpRequestParser, HttpResponseParser, RawRequestMessage, RawResponseMessage
from aiohttp.http_exceptions import HttpProcessingError, LineTooLong
from aiohttp.http_parser import HttpResponseParserPy

__all__ = ["HttpProcessingError", "HttpRequestParser", "HttpResponseParser", "RawRequestMessage", "RawResponseMessage"]

MAX_HEADER_BYTES = 64 * 1024
MAX_HEADERS = 256
# A body's reader pauses its connection at twice this.
_BUFFER_BYTES = 256 * 1024
_OPTIONS: dict[str, Any] = {
    "auto_decompress": False,
    "max_line_size": MAX_HEADER_BYTES,
    "max_field_size": MAX_HEADER_BYTES,
    "max_headers": MAX_HEADERS,
}


class Wire(asyncio.Protocol):
    """A connection as a body's reader needs it.

    Flow control pauses the socket and never the parser, which could keep bytes that nothing would ask for again.
    Nothing is decompressed, so one read adds no more than its own size.
    """

    __slots__ = ("_loop", "_reading_paused", "transport")

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._reading_paused = False
        self.transport: asyncio.Transport | None = None

    @property
    def connected(self) -> bool:
        return self.transport is not None

    def pause_reading(self) -> None:
        self._reading_paused = True
        self._steer_reading()

    def resume_reading(self, resume_parser: bool = True) -> None:
        if self._reading_paused:  # The reader asks after every read.
            self._reading_paused = False
            self._steer_reading()

    def _wants_bytes(self) -> bool:
        return not self._reading_paused

    def _steer_reading(self) -> None:
        if self.transport is not None:
            with suppress(RuntimeError):  # It has closed.
                (self.transport.resume_reading if self._wants_bytes() else self.transport.pause_reading)()

    def _request_parser(self, max_queued: int) -> HttpRequestParser:
        return HttpRequestParser(cast(Any, self), self._loop, _BUFFER_BYTES, max_msg_queue_size=max_queued, **_OPTIONS)

    def _reply_parser(self, with_body: bool) -> HttpResponseParser:
        return HttpResponseParser(
            cast(Any, self), self._loop, _BUFFER_BYTES, read_until_eof=True, response_with_body=with_body, **_OPTIONS
        )


def is_past_limits(error: HttpProcessingError) -> bool:
    return isinstance(error, LineTooLong) or error.message == "Too many headers received"


def is_between_messages(parser: HttpResponseParser) -> bool:
    """Told that nothing more will come, a parser shows what it has of a head. Otherwise it stays as it is."""
    try:
        # The parser in Python, which aiohttp uses where it has no extension, keeps quiet about a broken one.
        return type(parser) is not HttpResponseParserPy and parser.feed_eof() is None
    except HttpProcessingError:
        return False


def rest_of(body: StreamReader) -> bytes:
    """What is unread of a body to which nothing more will come, so that flow control has no part in it."""
    if body is EMPTY_PAYLOAD:
        return b""
    rest = b"".join(body._buffer)
    body._buffer.clear()
    return rest


def take_over(made: Connection) -> asyncio.Transport | None:
    """The transport of a connector's connection, which it then forgets. None if the server has closed it or spoken."""
    theirs, transport = made.protocol, made.transport
    if theirs is None or transport is None or transport.is_closing() or theirs.should_close:
        transport = None
    else:
        theirs.transport = None  # So that the connector closes nothing.
    made.close()
    return transport
