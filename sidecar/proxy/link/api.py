"""A client of the collector's API, for sidecars and commands alike."""

import random
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from typing import Any, Self, TypeVar

import aiohttp
import msgspec
from aiohttp_sse_client.client import EventSource, MessageEvent  # type: ignore[import-untyped]
from yarl import URL

from sidecar.proxy.http.outbound import Egress
from sidecar.proxy.http.upstream import describe
from sidecar.receipts.shipping import KEEPALIVE_S, Code, Error, Position

T = TypeVar("T")

_CONNECT_S = 5
_SILENCE_S = 3 * KEEPALIVE_S
# The collector says nothing until these are done, and their work grows with the log.
_SLOW = {"prune": aiohttp.ClientTimeout(connect=_CONNECT_S, sock_read=6 * 3600)}
_FAULTS = (aiohttp.ClientError, OSError)
_UNREADABLE = (msgspec.DecodeError, UnicodeDecodeError, RecursionError)


class CollectorError(Exception):
    """The collector refused, or with the code UNAVAILABLE, gave no answer. The text holds no secret."""

    def __init__(self, code: Code, message: str, position: Position | None = None) -> None:
        super().__init__(message)
        self.code, self.position = code, position


class Api:
    """A path with no leading slash is within the tenant."""

    def __init__(self, url: str, tenant: str, token: str, egress: Egress) -> None:
        self.tenant, self.token = tenant, token
        self._url = URL(url.rstrip("/"))
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, ssl=egress.tls_for(self._url)),
            proxy=egress.proxy_for(self._url),
            cookie_jar=aiohttp.DummyCookieJar(),
            timeout=aiohttp.ClientTimeout(connect=_CONNECT_S, sock_read=_SILENCE_S),
        )

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._session.close()

    async def call(self, method: str, path: str, answer: type[T], body: object = None, **query: Any) -> T:
        """Bytes are sent as they are, and anything else as JSON. Raises CollectorError."""
        async with self.open(method, path, body, **query) as reply:
            data = await reply.read()
        try:
            return data if answer is bytes else msgspec.json.decode(data, type=answer)  # type: ignore[return-value]
        except _UNREADABLE:
            raise self._stranger(reply.status) from None

    @asynccontextmanager
    async def open(
        self, method: str, path: str, body: object = None, **query: Any
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        """A successful reply, to be read as it comes. Raises CollectorError."""
        data = body if body is None or isinstance(body, bytes) else msgspec.json.encode(body)
        options: dict[str, Any] = self._options | {"data": data, "timeout": _SLOW.get(path, self._session.timeout)}
        try:
            async with self._session.request(method, self._address(path, query), **options) as reply:
                if reply.status >= 300:
                    try:
                        error = msgspec.json.decode(await reply.read(), type=Error)
                    except _UNREADABLE:
                        raise self._stranger(reply.status) from None
                    raise CollectorError(error.error, error.message, error.position)
                yield reply
        except (aiohttp.ClientError, TimeoutError) as error:
            raise self._lost(error) from None

    async def events(self, path: str, **query: Any) -> AsyncIterator[MessageEvent]:
        """Follow a stream until it ends, which raises CollectorError: whoever follows it decides when to try again."""

        def ended() -> None:
            raise CollectorError(Code.UNAVAILABLE, f"The event stream of the collector at {self._url} was lost.")

        options = {"session": self._session, "max_connect_retry": 0, "on_error": ended, **self._options}
        try:
            async with EventSource(str(self._address(path, query)), **options) as source:
                async for event in source:
                    yield event
        except _FAULTS as error:
            raise self._lost(error) from None

    @property
    def _options(self) -> dict[str, Any]:
        return {"headers": {"Authorization": f"Bearer {self.token}"}, "allow_redirects": False}

    def _address(self, path: str, query: Mapping[str, Any]) -> URL:
        path = path[1:] if path.startswith("/") else f"v1/tenants/{self.tenant}/{path}"
        return (self._url / path).with_query({name: str(value) for name, value in query.items() if value is not None})

    def _lost(self, error: BaseException) -> CollectorError:
        why = describe(error) if isinstance(error, aiohttp.ClientConnectorError) else "it did not answer in full"
        return CollectorError(Code.UNAVAILABLE, f"The collector at {self._url} cannot be reached: {why}.")

    def _stranger(self, status: int) -> CollectorError:
        return CollectorError(Code.UNAVAILABLE, f"{self._url} answers with HTTP {status}, and not as a collector does.")


def backoff_s(failures: int, most_s: float) -> float:
    """Doubling from 50 ms, and spread so that a fleet does not come back in step."""
    return min(most_s, 0.05 * 2.0 ** min(failures, 16)) * random.uniform(0.5, 1)
