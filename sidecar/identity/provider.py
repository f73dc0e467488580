"""Requests to the identity provider: each has a deadline and a size bound, and callers who ask at once share one."""

import asyncio
import math
from collections.abc import Awaitable, Callable, Coroutine, Mapping
from typing import Any, Generic, TypeVar
from urllib.parse import urlsplit

from sidecar.policy.oidc import endpoint_problem
from sidecar.protocol.strict import parse_json
from sidecar.protocol.text import printable

TIMEOUT_S = 5
RETRY_S = 2
MAX_REPLY_BYTES = 2**20
_METADATA_S = 3600

Fetch = Callable[[str, Mapping[str, str], bytes | None, int], Awaitable[tuple[int, bytes]]]
"""`fetch(url, headers, body, max_bytes)` gives a status and a body. It POSTs a body and otherwise GETs, follows no
redirect, stops reading once it has more than `max_bytes`, and may raise anything."""

T = TypeVar("T")


class Outage(Exception):
    """The provider gave no usable answer. The text holds no secret or token, so callers may see it."""


class NotFound(Outage):
    pass


class Flights(Generic[T]):
    """Runs one task per key at a time. A caller who leaves does not cancel it for the others."""

    def __init__(self) -> None:
        self.running: dict[str, asyncio.Task[T]] = {}

    async def join(self, key: str, start: Callable[[], Coroutine[Any, Any, T]]) -> T:
        def landed(task: asyncio.Task[T]) -> None:
            del self.running[key]
            if not task.cancelled():
                task.exception()  # Its callers may all have left.

        if key not in self.running:
            self.running[key] = asyncio.create_task(start())
            self.running[key].add_done_callback(landed)
        return await asyncio.shield(self.running[key])


def within(now: float, since: float, seconds: float) -> bool:
    """Whether `since` is recent. A clock that is set back makes nothing last until it has caught up."""
    return abs(now - since) < seconds


def json_object(data: bytes) -> dict[str, Any] | None:
    """The object, if the bytes are strict JSON: no duplicate key, lone surrogate or NaN."""
    try:
        value = parse_json(data)
    except ValueError:
        return None
    return value if type(value) is dict else None


class Provider:
    def __init__(self, issuer: str, fetch: Fetch) -> None:
        self._issuer, self._fetch = issuer, fetch
        self._metadata: dict[str, Any] = {}
        self._failure: str | None = None
        self._asked, self._keep_s = -math.inf, RETRY_S
        self._flights = Flights[None]()

    async def ask(
        self,
        what: str,
        url: str,
        headers: Mapping[str, str] = {},
        body: bytes | None = None,
        max_bytes: int = MAX_REPLY_BYTES,
    ) -> dict[str, Any]:
        try:
            async with asyncio.timeout(TIMEOUT_S):
                status, data = await self._fetch(url, {"Accept": "application/json", **headers}, body, max_bytes)
        except TimeoutError:
            raise Outage(f"The provider's {what} did not answer in {TIMEOUT_S} s.") from None
        except Exception as error:
            # An HTTP library's text may quote the request.
            raise Outage(f"The provider's {what} cannot be reached ({type(error).__name__}).") from None
        if status != 200:
            raise (NotFound if status == 404 else Outage)(f"The provider's {what} answered HTTP {status}.")
        if len(data) > max_bytes:
            raise Outage(f"The provider's {what} sent more than {max_bytes:,} bytes.")
        if (answer := json_object(data.removeprefix(b"\xef\xbb\xbf"))) is None:
            raise Outage(f"The provider's {what} did not send a JSON object.")
        return answer

    async def endpoint(self, name: str, now: float) -> str:
        """An address from the provider's metadata."""
        if not within(now, self._asked, self._keep_s):
            await self._flights.join("", lambda: self._discover(now))
        if self._failure:
            raise Outage(self._failure)
        url = self._metadata.get(name)
        # A provider elsewhere cannot point the sidecar at plain HTTP on its own machine.
        if type(url) is not str or endpoint_problem(url, loopback=urlsplit(self._issuer).scheme == "http"):
            self.doubt()
            raise Outage(f"The provider's metadata gives no https URL as `{name}`.")
        return url

    def doubt(self) -> None:
        """Read the metadata again soon: an address in it did not work, and may have moved."""
        self._keep_s = RETRY_S

    async def _discover(self, now: float) -> None:
        issuer = urlsplit(self._issuer.rstrip("/"))
        try:
            try:
                found = await self.ask("metadata", f"{issuer.geturl()}/.well-known/openid-configuration")
            except NotFound:
                path = f"/.well-known/oauth-authorization-server{issuer.path}"  # RFC 8414, section 3.1
                found = await self.ask("metadata", issuer._replace(path=path).geturl())
            if found.get("issuer") != self._issuer:
                named = printable(str(found.get("issuer"))[:256])
                raise Outage(f"The provider calls itself `{named}`, and `issuer` must be exactly that.")
            self._metadata, self._failure, self._keep_s = found, None, _METADATA_S
        except Outage as outage:
            self._failure, self._keep_s = str(outage), RETRY_S
        self._asked = now
