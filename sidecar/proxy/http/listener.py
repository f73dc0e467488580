"""The HTTP server: bounds on what clients send, and replies written exactly as given.

Each connection has one task, which answers its requests in turn and is cancelled when the client leaves.
"""

import asyncio
import socket
from collections import deque
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from http import HTTPStatus
from itertools import chain
from typing import cast

from aiohttp import HttpVersion11, StreamReader

from sidecar.policy.reasons import Reason
from sidecar.proxy.errors import Refusal, UpstreamFault, too_large
from sidecar.proxy.http.wire import (
    MAX_HEADER_BYTES,
    MAX_HEADERS,
    HttpProcessingError,
    HttpRequestParser,
    RawRequestMessage,
    Wire,
    is_past_limits,
    rest_of,
)
from sidecar.proxy.logs import logger
from sidecar.proxy.messages import Reply, Request, Stream, encode_head
from sidecar.proxy.replies import mcp_refusal

_PACE_BYTES = 64 * 1024
_MAX_PIPELINED = 8
_STALL_S = 60
_LAST_CHUNK = b"\r\n0\r\n\r\n"
_PHRASES = {status.value: status.phrase.encode() for status in HTTPStatus}
_HEADER_LIMITS = f"The headers are past the limit of {MAX_HEADER_BYTES} bytes or {MAX_HEADERS} fields."


class Listener:
    """A protocol factory. An idle connection stays until its room is needed, so that a load balancer closes first."""

    def __init__(
        self,
        handle: Callable[[Request], Awaitable[Reply]],
        refused: Callable[[Reason], None],
        max_connections: int,
        read_timeout_s: float,
    ) -> None:
        self.handle, self.refused = handle, refused
        self.max_connections, self.read_timeout_s = max_connections, read_timeout_s
        self.connections: dict[_Connection, asyncio.Task[None]] = {}
        self.draining = False
        self._next_look = 0.0

    def __call__(self) -> asyncio.Protocol:
        return _Connection(self)

    @property
    def open_connections(self) -> int:
        return len(self.connections)

    def has_room(self, now: float) -> bool:
        """At the limit, close the connections that have long been idle. Under a flood this looks once a second."""
        if len(self.connections) <= self.max_connections:
            return True
        if now < self._next_look:
            return False
        self._next_look = now + 1
        return sum(connection.close_if_idle(now - self.read_timeout_s) for connection in self.connections) > 0

    async def stop(self) -> None:
        """Close idle connections at once, and the others when their reply is out, or after a moment."""
        self.draining = True
        for connection in self.connections:
            connection.close_if_idle(float("inf"))
        for _ in range(2):
            if self.connections:
                await asyncio.wait(self.connections.values(), timeout=1)
            for task in self.connections.values():
                task.cancel()


class _Connection(Wire):
    __slots__ = (
        *("_deaf", "_head_bytes", "_idle_since", "_last_bytes", "_listener"),
        *("_parser", "_payload", "_queue", "_queue_full", "_size", "_timer", "_waiter", "_writable"),
    )

    def __init__(self, listener: Listener) -> None:
        super().__init__()
        self._parser: HttpRequestParser | None = self._request_parser(_MAX_PIPELINED)
        self._listener = listener
        self._queue: deque[tuple[RawRequestMessage, StreamReader] | Refusal] = deque()
        self._payload: StreamReader | None = None  # That of the last request to arrive.
        self._waiter: asyncio.Future[None] | None = None
        self._timer: asyncio.TimerHandle | None = None
        self._head_bytes = self._size = 0
        self._writable: asyncio.Event | None = None  # There is one while the client is behind with its reading.
        self._idle_since = self._loop.time()
        self._deaf, self._queue_full, self._last_bytes = False, False, b""

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)
        with suppress(OSError):  # The client may have left already.
            transport.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        listener = self._listener
        listener.connections[self] = task = self._loop.create_task(self._run())
        task.add_done_callback(lambda _: listener.connections.pop(self))
        if listener.has_room(self._idle_since):
            self._set_timer(listener.read_timeout_s, self._head_is_late)
        else:
            cause = f"The sidecar is at its limit of {listener.max_connections} connections."
            self._refuse(Reason.TOO_MANY_CONNECTIONS, cause)

    def connection_lost(self, exc: BaseException | None) -> None:
        self._stop_timer()
        if task := self._listener.connections.get(self):
            task.cancel()
        self._deaf, self._parser, self._payload, self.transport = True, None, None, None

    def pause_writing(self) -> None:
        self._writable = asyncio.Event()

    def resume_writing(self) -> None:
        if self._writable is not None:
            self._writable.set()
            self._writable = None

    def _wants_bytes(self) -> bool:
        return not (self._reading_paused or self._queue_full)

    def data_received(self, data: bytes) -> None:
        if self._deaf:
            return None
        assert self._parser is not None
        in_head = self._payload is None or self._payload.is_eof()
        self._size += len(data)
        self._last_bytes = data[-7:] if len(data) >= 7 else self._last_bytes[-7:] + data
        try:
            messages, self._deaf, _ = self._parser.feed_data(data)  # After a request to upgrade, nothing is HTTP.
        except HttpProcessingError as error:
            if is_past_limits(error):
                return self._refuse(Reason.HEADERS_TOO_LARGE, _HEADER_LIMITS)
            cause = f"This is not valid HTTP/1.1: {error.message.partition(':')[0]!a}."
            return self._refuse(Reason.MALFORMED_REQUEST, cause)
        if messages:
            self._queue += messages
            self._payload, self._head_bytes = messages[-1][1], 0
            if self._timer is not None:
                self._stop_timer()
            if len(self._queue) >= _MAX_PIPELINED - 1:  # With the one in hand, the parser may have stopped short.
                self._queue_full = True
                self._steer_reading()
            if self._waiter is not None and not self._waiter.done():
                self._waiter.set_result(None)
        elif in_head and data:
            self._head_bytes += len(data)
            if self._head_bytes > MAX_HEADER_BYTES + 4 * MAX_HEADERS + 32:  # The separators do not count.
                self._refuse(Reason.HEADERS_TOO_LARGE, _HEADER_LIMITS)
            elif self._timer is None:
                self._set_timer(self._listener.read_timeout_s, self._head_is_late)
        return None

    def close_if_idle(self, before: float) -> bool:
        idle = self._waiter is not None and not self._queue and not self._head_bytes and self._idle_since < before
        if idle and self.transport is not None:
            self.transport.close()
        return idle

    async def _run(self) -> None:
        try:
            while True:
                if not self._queue:
                    self._waiter = self._loop.create_future()
                    await self._waiter
                    self._waiter = None
                if isinstance(item := self._queue.popleft(), Refusal):
                    self._listener.refused(item.reason)
                    self._write_whole(mcp_refusal(item), keep=False)
                    return await self._linger(1)
                if self._queue_full and not self._queue:  # The body of this last one may be yet to come.
                    self._queue_full = False
                    self._steer_reading()
                    self.data_received(b"")
                keep = await self._answer(*item)
                if self._writable is not None:  # A client that reads no replies is sent no more.
                    await self._drain()
                if not keep:
                    unread = self._queue or not item[1].is_eof()
                    return await self._linger(self._listener.read_timeout_s) if unread else None
                self._idle_since = self._loop.time()
                if self._parser is not None:
                    self._parser.message_consumed()
        except ConnectionError:
            pass
        except Exception:
            logger.exception("internal_error")  # The gateway answers its own faults, so a reply has begun.
        finally:
            self._queue.clear()
            if self.transport is not None:
                self.transport.close()
                self._set_timer(_STALL_S, self.transport.abort)

    async def _answer(self, message: RawRequestMessage, payload: StreamReader) -> bool:
        """Return whether the connection can carry another request."""
        headers, target = message.raw_headers, message.path
        if self._size > MAX_HEADER_BYTES and len(target) + sum(map(len, chain(*headers))) > MAX_HEADER_BYTES:
            self._queue.clear()
            self._refuse(Reason.HEADERS_TOO_LARGE, _HEADER_LIMITS)
            return True
        if message.method == "CONNECT":  # A server that took it would leave a tunnel in the pool.
            self._queue.clear()
            self._refuse(Reason.METHOD_NOT_ALLOWED, "The sidecar opens no tunnels.")
            return True
        if not self._queue:
            self._size = self._head_bytes  # The bytes received are a cheap bound on the size of the next head.
        path, mark, query = (target if target[0] == "/" else message.url.raw_path_qs).partition("?")
        fields = {name.lower(): value for name, value in headers}
        request = Request(message.method, path, mark + query, headers, fields, b"")
        request.body = rest_of(payload) if payload.is_eof() else partial(self._read, fields, payload)
        reply = await self._listener.handle(request)

        modern = message.version == HttpVersion11
        # The parser drops what follows a request to upgrade.
        keep = modern and payload.is_eof() and not (message.should_close or message.upgrade or self._listener.draining)
        # It also makes a trailer the first header of the next request, which behind an ingress is another caller's.
        if message.chunked and (self._queue or not self._last_bytes.endswith(_LAST_CHUNK)):
            keep = False
        if isinstance(reply.body, bytes):
            self._write_whole(reply, keep, message.method == "HEAD")
            return keep
        return await self._write_stream(reply, reply.body, keep, modern and reply.length is None) and keep

    async def _read(self, fields: dict[bytes, bytes], payload: StreamReader, limit: int) -> bytes:
        """Raises Refusal for a body that is too large, too slow or broken."""
        if int(fields.get(b"content-length", b"0").lstrip(b"0") or 0) > limit:
            raise too_large(limit)
        if fields.get(b"expect", b"").lower() == b"100-continue":
            self._write(b"HTTP/1.1 100 Continue\r\n\r\n")
        chunks, size, paced, timeout_s = bytearray(), 0, 0, self._listener.read_timeout_s
        try:
            async with asyncio.timeout(timeout_s) as deadline:
                while chunk := await payload.readany():
                    chunks += chunk
                    if (size := len(chunks)) > limit:
                        raise too_large(limit)
                    if size - paced >= _PACE_BYTES:
                        paced = size
                        deadline.reschedule(self._loop.time() + timeout_s)
        except TimeoutError:
            cause = f"Less than {_PACE_BYTES} bytes of the body came within {timeout_s:g} s."
            raise Refusal(Reason.REQUEST_TOO_SLOW, cause) from None
        return bytes(chunks)

    def _write(self, data: bytes) -> None:
        if self.transport is None or self.transport.is_closing():
            raise ConnectionResetError
        self.transport.write(data)

    def _write_whole(self, reply: Reply, keep: bool, head_only: bool = False) -> None:
        assert isinstance(reply.body, bytes)
        if reply.status in (204, 304):
            self._write(_head(reply, reply.length, keep))
        elif head_only:
            self._write(_head(reply, len(reply.body) or reply.length, keep))
        else:
            self._write(_head(reply, len(reply.body), keep) + reply.body)

    async def _write_stream(self, reply: Reply, stream: Stream, keep: bool, chunked: bool) -> bool:
        sent = 0
        try:
            self._write(_head(reply, reply.length, keep, chunked))
            while chunk := await stream.read():
                sent += len(chunk)
                self._write(b"%x\r\n%b\r\n" % (len(chunk), chunk) if chunked else chunk)
                del chunk  # A quiet stream holds nothing.
                if self._writable is not None:
                    await self._drain()
        except UpstreamFault:
            return False  # Without the last chunk, the client sees the cut as well.
        finally:
            stream.close()
        if chunked:
            self._write(b"0\r\n\r\n")
        return reply.length in (None, sent)  # One that the sidecar ended early is short of its length.

    async def _drain(self) -> None:
        """Wait for the client to read, for as long as it makes any progress."""
        while (writable := self._writable) and (transport := self.transport):
            before = transport.get_write_buffer_size()
            try:
                async with asyncio.timeout(_STALL_S):
                    await writable.wait()
            except TimeoutError:
                if transport.get_write_buffer_size() >= before:
                    transport.abort()
                    raise ConnectionResetError from None

    async def _linger(self, seconds: float) -> None:
        """Ignore the client for a moment: closing on unread bytes would reset the reply away."""
        self._deaf, self._reading_paused, self._queue_full = True, False, False
        self._stop_timer()
        self._steer_reading()
        if self.transport is not None and self.transport.can_write_eof():
            with suppress(OSError, RuntimeError):
                self.transport.write_eof()
        await asyncio.sleep(seconds)

    def _refuse(self, reason: Reason, cause: str) -> None:
        """Answer, after the requests before, and read no more."""
        self._deaf = True
        if self._payload is not None and not self._payload.is_eof():
            self._payload.set_exception(Refusal(reason, cause))
        self._queue.append(Refusal(reason, cause))
        if self._waiter is not None and not self._waiter.done():
            self._waiter.set_result(None)

    def _head_is_late(self) -> None:
        if self._head_bytes:
            self._refuse(
                Reason.REQUEST_TOO_SLOW, f"The headers did not come within {self._listener.read_timeout_s:g} s."
            )
        elif self.transport is not None:
            self.transport.close()  # A pool could take an answer to nothing for the reply to its next request.

    def _set_timer(self, delay_s: float, then: Callable[[], None]) -> None:
        self._stop_timer()
        self._timer = self._loop.call_later(delay_s, then)

    def _stop_timer(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
            self._timer = None


def _head(reply: Reply, length: int | None, keep: bool, chunked: bool = False) -> bytes:
    framing = b"" if keep else b"Connection: close\r\n"
    if chunked:
        framing += b"Transfer-Encoding: chunked\r\n"
    elif length is not None:
        framing += b"Content-Length: %d\r\n" % length
    phrase = _PHRASES[reply.status] if reply.phrase is None else reply.phrase
    return encode_head(b"HTTP/1.1 %d %b" % (reply.status, phrase), reply.headers, framing)
