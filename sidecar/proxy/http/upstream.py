"""An HTTP server, reached over keep-alive connections.

aiohttp's connector resolves, tunnels and does TLS, and then hands the connection over. So nothing that ClientSession
does by default applies: no added header, cookie, redirect, retry, decompression, total time-out or queue.
"""

import asyncio
import base64
import math
import ssl
from collections.abc import Hashable
from contextlib import suppress
from weakref import WeakValueDictionary

import aiohttp
from aiohttp import StreamReader
from yarl import URL

from sidecar.policy.reasons import Reason
from sidecar.proxy.errors import UpstreamFault, timed_out
from sidecar.proxy.http.outbound import Egress
from sidecar.proxy.http.wire import (
    MAX_HEADER_BYTES,
    HttpProcessingError,
    HttpResponseParser,
    RawResponseMessage,
    Wire,
    is_between_messages,
    rest_of,
    take_over,
)
from sidecar.proxy.messages import Outgoing, Reply, encode_head, passing, raw

_CONNECT_S = 5
_CONNECT = aiohttp.ClientTimeout(connect=_CONNECT_S, ceil_threshold=2 * _CONNECT_S)
# Node and uvicorn close an idle connection after 5 s. A request that met that close could not be sent again.
_IDLE_S = 4
# A short JSON reply is of no use in parts. Read whole, it takes one write, and its loss can be explained.
_WHOLE_BYTES = 64 * 1024
# The parser bounds each field, but would take megabytes of them in all, and `passing` remembers their names.
_MAX_HEAD_BYTES = 4 * MAX_HEADER_BYTES


class _Idle(dict["_Connection", None]):
    """The unused connections to one place, the most recent last."""


class Pool:
    """The process's connections to every HTTP server."""

    def __init__(self) -> None:
        self.connector = aiohttp.TCPConnector(limit=0)
        self.connections: set[_Connection] = set()
        self.idle: WeakValueDictionary[Hashable, _Idle] = WeakValueDictionary()

    def sizes(self) -> dict[str, int]:
        idle = sum(map(len, self.idle.values()))
        return {"active": len(self.connections) - idle, "idle": idle}

    async def close(self) -> None:
        for connection in list(self.connections):
            connection.fail("closed the connection")
        await self.connector.close()


class HttpUpstream:
    def __init__(self, name: str, url: URL, egress: Egress, pool: Pool) -> None:
        self._name, self._pool = name, pool
        proxy = egress.proxy_for(url)
        # Never sent: it only tells the connector where to connect.
        self._route = aiohttp.ClientRequest(
            "GET", url.origin(), loop=asyncio.get_running_loop(), proxy=proxy, ssl=egress.tls_for(url)
        )
        self._idle = pool.idle.setdefault(self._route.connection_key, _Idle())
        self._fixed = raw(f" HTTP/1.1\r\nHost: {url.host_port_subcomponent}")
        self._origin = ""
        if proxy is not None and url.scheme == "http":  # RFC 9112, section 3.2.2. HTTPS is tunnelled instead.
            self._origin = str(url.origin())
            if proxy.user is not None:
                login = base64.b64encode(raw(f"{proxy.user}:{proxy.password or ''}"))
                self._fixed += b"\r\nProxy-Authorization: Basic " + login

    async def send(self, outgoing: Outgoing) -> Reply:
        body, method = outgoing.body, outgoing.method
        framing = b"Content-Length: %d\r\n" % len(body) if body or method[0] == "P" else b""
        head = encode_head(raw(f"{method} {self._origin}{outgoing.target}") + self._fixed, outgoing.headers, framing)
        connection = None
        while connection is None or not connection.is_open:
            connection = self._idle.popitem()[0] if self._idle else await self._connect()
        try:
            message, payload = await connection.ask(self._name, outgoing, head + body)
            fields = {name.lower(): value for name, value in message.raw_headers}
            if b"".join(fields).count(b" "):  # The parser lets `Content-Length :` by, and a client might believe it.
                raise UpstreamFault(Reason.UPSTREAM_CUT, f"Server `{self._name}` sent a space in a header's name.")
            stated = fields.get(b"content-length", b"")
            length = int(stated) if stated.isdigit() and not message.chunked else None
            early = b""
            if not payload.is_eof() and fields.get(b"content-type", b"").startswith(b"application/json"):
                while len(early) <= _WHOLE_BYTES and not payload.is_eof():
                    early += await payload.readany()
        except BaseException:
            connection.fail("closed the connection")
            raise
        headers = passing(message.raw_headers, fields)
        if not payload.is_eof():
            return Reply(message.code, headers, fields, _Body(connection, payload, early), length, raw(message.reason))
        reply = Reply(message.code, headers, fields, early + rest_of(payload), length, raw(message.reason))
        connection.release()
        return reply

    async def _connect(self) -> "_Connection":
        try:
            made = await self._pool.connector.connect(self._route, [], _CONNECT)
        except (aiohttp.ClientError, HttpProcessingError, OSError) as error:
            cause = f"Server `{self._name}` cannot be reached: {describe(error)}."
            raise UpstreamFault(Reason.UPSTREAM_UNREACHABLE, cause) from None
        if (transport := take_over(made)) is None:
            raise UpstreamFault(Reason.UPSTREAM_UNREACHABLE, f"Server `{self._name}` closes the connection at once.")
        transport.set_protocol(connection := _Connection(self._pool, self._idle))
        connection.transport = transport
        if transport.get_extra_info("ssl_object"):
            # At the socket's end, TLS drops what it has read ahead of a paused reply. So it must not read ahead.
            transport.set_read_buffer_limits(high=1, low=0)  # type: ignore[attr-defined]
        self._pool.connections.add(connection)
        return connection


class _Connection(Wire):
    """One timer serves a connection's whole life. It is moved only when it fires, or when it would fire too late."""

    __slots__ = (
        *("_due", "_heard", "_idle", "_name", "_patience_s", "_payload", "_pool"),
        *("_chunked", "_head_bytes", "_parser", "_reusable", "_timer", "_waiter"),
    )

    def __init__(self, pool: Pool, idle: _Idle) -> None:
        super().__init__()
        self._parser: HttpResponseParser | None = None
        self._pool, self._idle, self._name = pool, idle, ""
        self._waiter: asyncio.Future[tuple[RawResponseMessage, StreamReader]] | None = None
        self._payload: StreamReader | None = None
        self._timer: asyncio.TimerHandle | None = None
        self._heard, self._patience_s, self._due = 0.0, math.inf, math.inf
        self._reusable, self._chunked, self._head_bytes = True, False, 0

    @property
    def is_open(self) -> bool:
        return self.transport is not None and not self.transport.is_closing()

    def ask(
        self, name: str, outgoing: Outgoing, data: bytes
    ) -> "asyncio.Future[tuple[RawResponseMessage, StreamReader]]":
        assert self.transport is not None
        self._reusable = with_body = outgoing.method != "HEAD"  # Some servers send a body all the same.
        if self._parser is None or not with_body:
            self._parser = self._reply_parser(with_body)
        self._name, self._waiter, self._head_bytes = name, self._loop.create_future(), 0
        self._allow(outgoing.timeout_s or math.inf)
        outgoing.sent = True
        self.transport.write(data)
        return self._waiter

    def release(self) -> None:
        ended, self._payload = self._payload is not None and self._payload.is_eof(), None
        # A server may answer without reading the whole request.
        if ended and self._reusable and self.transport is not None and not self.transport.get_write_buffer_size():
            # The parser would give the next caller a trailer that it kept, or the start of a second reply.
            if self._chunked or not (self._parser and is_between_messages(self._parser)):
                self._parser = None
            self._idle[self] = None
            self._allow(_IDLE_S)
        else:
            self.fail("closed the connection")

    def data_received(self, data: bytes) -> None:
        # What a server says on an idle connection, such as a parting 408, is no reply to the next request.
        if self._parser is None or (self._waiter is None and (self._payload is None or self._payload.is_eof())):
            return self.fail("spoke out of turn") if data else None
        self._heard = self._loop.time()
        try:
            messages, upgraded, _ = self._parser.feed_data(data)
        except HttpProcessingError:
            return self.fail("sent broken HTTP")
        for message, payload in messages:
            if upgraded or self._waiter is None:
                return self.fail("spoke out of turn")
            if message.code >= 200:
                waiter, self._waiter, self._payload = self._waiter, None, payload
                self._reusable &= not message.should_close
                self._chunked = message.chunked
                if not waiter.done():
                    waiter.set_result((message, payload))
        if self._waiter is not None:
            self._head_bytes += len(data)
            if self._head_bytes > _MAX_HEAD_BYTES:
                self.fail(f"sent more than {_MAX_HEAD_BYTES} bytes of headers")
        return None

    def resume_reading(self, resume_parser: bool = True) -> None:
        if self._reading_paused:
            self._heard = self._loop.time()
            super().resume_reading(resume_parser)

    def connection_lost(self, exc: BaseException | None) -> None:
        if exc is None and self._parser is not None and self._payload is not None and not self._payload.is_eof():
            with suppress(HttpProcessingError):
                self._parser.feed_eof()  # A reply without a length ends here.
        self.fail("closed the connection")

    def fail(self, what: str | UpstreamFault) -> None:
        """Close, and tell whoever still waits."""
        if isinstance(what, str):
            what = UpstreamFault(Reason.UPSTREAM_CUT, f"Server `{self._name}` {what} before it had answered.")
        if self._waiter is not None and not self._waiter.done():
            self._waiter.set_exception(what)
        elif self._payload is not None and not self._payload.is_eof() and self._payload.exception() is None:
            self._payload.set_exception(what)
        if self._timer is not None:
            self._timer.cancel()
        if self.transport is not None:
            (self.transport.abort if self.transport.get_write_buffer_size() else self.transport.close)()
        self.transport = self._waiter = self._payload = self._parser = self._timer = None
        self._reading_paused = False
        self._idle.pop(self, None)
        self._pool.connections.discard(self)

    def _allow(self, silence_s: float) -> None:
        self._heard, self._patience_s = self._loop.time(), silence_s
        if self._heard + silence_s < self._due:
            self._arm(self._heard + silence_s)

    def _arm(self, due: float) -> None:
        if self._timer is not None:
            self._timer.cancel()
        self._due, self._timer = due, self._loop.call_at(due, self._look) if due < math.inf else None

    def _look(self) -> None:
        now = self._loop.time()
        # While the client holds the reply back, the silence is not the server's.
        due = (now if self._reading_paused else self._heard) + self._patience_s
        if due > now:
            self._arm(due)
        else:
            self.fail(timed_out(self._name, self._patience_s))


class _Body:
    __slots__ = ("_connection", "_early", "_payload")

    def __init__(self, connection: _Connection, payload: StreamReader, early: bytes) -> None:
        self._connection: _Connection | None = connection
        self._payload, self._early = payload, early

    async def read(self) -> bytes:
        if early := self._early:
            self._early = b""
            return early
        try:
            return await self._payload.readany()
        except UpstreamFault:
            # The reader raises ahead of the bytes that came before the cut, and they may hold the answer.
            if rest := rest_of(self._payload):
                return rest
            raise

    def close(self) -> None:
        if self._connection is not None:
            connection, self._connection = self._connection, None
            connection.release()


def describe(error: BaseException) -> str:
    """The cause, without the URLs in aiohttp's own text: they may hold a secret."""
    if isinstance(error, aiohttp.ClientConnectorCertificateError):
        why = error.certificate_error
        detail = why.verify_message if isinstance(why, ssl.SSLCertVerificationError) else "no reason given"
        return f"its certificate is not trusted ({detail}); a private authority goes in `outbound.ca_file`"
    if isinstance(error, aiohttp.ClientHttpProxyError):
        return f"the proxy answered {error.status}"
    for kind, words in (
        (aiohttp.ClientProxyConnectionError, "the proxy does not accept connections"),
        (aiohttp.ClientConnectorDNSError, "its name does not resolve"),
        (aiohttp.ClientSSLError, "the TLS handshake failed"),
        (TimeoutError, f"no connection within {_CONNECT_S} s"),
    ):
        if isinstance(error, kind):
            return words
    return "it does not accept connections"
