"""What both ends of the proxy share of aiohttp: its HTTP parser, its body reader and their flow control.

aiohttp's own server and client add headers, make a task and several timers for each request, and log the bytes of a bad
one. So `listener.py` and `upstream.py` drive these parts themselves. Only these three modules know aiohttp's
internals, which is why its minor version is fixed.
"""

from typing import Any

from aiohttp import EMPTY_PAYLOAD, StreamReader
from aiohttp.base_protocol import BaseProtocol

MAX_HEADER_BYTES = 64 * 1024
MAX_HEADERS = 256
# A body's reader pauses its connection at twice this.
BUFFER_BYTES = 256 * 1024

PARSER_OPTIONS: dict[str, Any] = {
    "auto_decompress": False,
    "max_line_size": MAX_HEADER_BYTES,
    "max_field_size": MAX_HEADER_BYTES,
    "max_headers": MAX_HEADERS,
}


def rest_of(body: StreamReader) -> bytes:
    """What is unread of a body to which nothing more will come, so that flow control has no part in it."""
    if body is EMPTY_PAYLOAD:
        return b""
    rest = b"".join(body._buffer)
    body._buffer.clear()
    return rest


class Wire(BaseProtocol):
    """Flow control pauses the socket and never the parser, which could keep bytes that nothing would ask for again.

    Nothing is decompressed, so one read adds no more than its own size.
    """

    __slots__ = ()

    def pause_reading(self) -> None:
        self._reading_paused = True
        self._pause_transport_reading()

    def resume_reading(self, resume_parser: bool = True) -> None:
        if self._reading_paused:  # The reader asks after every read.
            super().resume_reading(resume_parser=False)
