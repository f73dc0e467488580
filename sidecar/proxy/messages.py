"""HTTP requests and replies as the gateway sees them, and the one interface behind which every server sits."""

from collections.abc import Awaitable, Callable, Hashable, Sequence
from functools import lru_cache
from itertools import compress
from typing import Protocol

from msgspec import Struct

Headers = list[tuple[bytes, bytes]]
Fields = dict[bytes, bytes]

# RFC 9110, section 7.6.1, and the framing, which each hop does for itself.
_HOP_BY_HOP = frozenset(
    b"connection keep-alive proxy-authenticate proxy-authorization proxy-connection te trailer transfer-encoding "
    b"upgrade content-length".split()
)


class Stream(Protocol):
    async def read(self) -> bytes:
        """The next bytes, or none at the end. Raises UpstreamFault if the stream was cut."""

    def close(self) -> None:
        """Always called, whether or not the stream was read to its end."""


class Request(Struct):
    method: str
    path: str
    query: str
    """With its `?`, or empty."""
    headers: Sequence[tuple[bytes, bytes]]
    fields: Fields
    """The headers by lower-case name."""
    body: bytes | Callable[[int], Awaitable[bytes]]
    """The body, or while it is still arriving, a function that reads it up to a limit."""


class Reply(Struct):
    status: int
    headers: Headers
    fields: Fields
    """The headers by lower-case name, as they arrived."""
    body: bytes | Stream
    length: int | None = None
    """The length that the server stated, which a stream and a reply to HEAD keep."""
    phrase: bytes | None = None

    @property
    def is_event_stream(self) -> bool:
        return (
            self.fields.get(b"content-type", b"").lower().startswith(b"text/event-stream")
            and self.fields.get(b"content-encoding", b"identity") == b"identity"
        )

    def discard(self) -> None:
        if not isinstance(self.body, bytes):
            self.body.close()


class Outgoing(Struct, gc=False):
    method: str
    target: str
    headers: Headers
    body: bytes
    timeout_s: float | None
    """How long the server may stay silent."""
    owner: Hashable = None
    """The caller, so that callers share no state. None is the sidecar itself."""
    sent: bool = False
    """Set just before the first byte leaves."""


class Upstream(Protocol):
    async def send(self, outgoing: Outgoing) -> Reply:
        """Send once, never again, and return when the reply has begun. Raises UpstreamFault."""


def passing(
    headers: Sequence[tuple[bytes, bytes]],
    fields: Fields,
    dropped: tuple[bytes, ...] = (),
    dropped_prefixes: tuple[bytes, ...] = (),
) -> Headers:
    """The headers that go on to the next hop."""
    if len(fields) == len(headers):
        names, connection = tuple(fields), fields.get(b"connection", b"")
    else:
        names = tuple(name.lower() for name, _ in headers)
        connection = b",".join(value for name, value in headers if name.lower() == b"connection")
    return list(compress(headers, _passes(names, connection, dropped, dropped_prefixes)))


@lru_cache(maxsize=64)  # A peer sends the same names each time.
def _passes(
    names: tuple[bytes, ...], connection: bytes, dropped: tuple[bytes, ...], prefixes: tuple[bytes, ...]
) -> list[bool]:
    stopped = _HOP_BY_HOP.union(dropped, (name.strip() for name in connection.lower().split(b",")))
    return [name not in stopped and not name.startswith(prefixes) for name in names]


def encode_head(first_line: bytes, headers: Headers, framing: bytes) -> bytes:
    return b"\r\n".join([first_line, *map(b": ".join, headers), framing]) + b"\r\n"


def text(value: bytes) -> str:
    return value.decode(errors="surrogateescape")


def raw(value: str) -> bytes:
    return value.encode(errors="surrogateescape")
