"""One session with a server, as its client: a message's way there, and every way that answers come back.

Invariants:
- A request is answered once. An answer that nobody awaits is dropped.
- Nothing here sends a message twice. Only a stream is asked for again.
- While the peer is not ready, no request is sent and no stream is read.
"""

import asyncio
import time
from collections.abc import Awaitable, Callable
from contextlib import closing, suppress
from typing import Any, Protocol
from urllib.parse import urljoin

from msgspec import Struct
from yarl import URL

from sidecar.policy.reasons import Reason
from sidecar.proxy.client.envelopes import Item, dig, ids_awaited, items_in, stateless_version, version_field
from sidecar.proxy.client.reading import Events, read_whole
from sidecar.proxy.errors import Refusal, UpstreamFault, timed_out
from sidecar.proxy.messages import Fields, Reply, Request

_JSON, _EVENTS = b"application/json", b"text/event-stream"
# Time for a reply to end after its answer, so that its connection can be used again.
_LINGER_S = 0.1
# Some servers send the head of a stream only with its first event.
_STREAM_HEAD_S = 1
_ENDPOINT_S = 10
_DELETE_S = 1.5
_RESUME_ATTEMPTS = 5
_MAX_BACKOFF_S = 30


class Peer(Protocol):
    """Whoever the transport works for."""

    def receive(self, data: bytes, items: list[Item]) -> None:
        """A message or a batch: its bytes as they came, and what they hold."""

    def fail(self, ids: list[Any], fault: Refusal) -> None:
        """These requests will get no answer. With no ids, a message that needs none was not delivered."""

    def lose(self, fault: UpstreamFault) -> None:
        """The session or its stream was lost, and notices may have been missed."""

    async def ready(self) -> None:
        """Return when there is room for more messages."""


class Target(Struct, frozen=True):
    name: str
    url: URL
    send: Callable[[Request], Awaitable[Reply]]
    max_message_bytes: int
    timeout_s: float
    """How long to wait in silence for an answer that does not come in the reply to its request."""

    def fault(self, reason: Reason, what: str) -> UpstreamFault:
        return UpstreamFault(reason, f"Server `{self.name}` {what}.")


class Rejected(UpstreamFault):
    """The reply was no answer under the request's id. `error` is the JSON-RPC error that it held, if any."""

    def __init__(self, target: Target, status: int, body: bytes) -> None:
        if 300 <= status < 400:
            reason, what = Reason.UPSTREAM_REDIRECTED, "redirects to another path; try a final `/`"
        else:
            what = f"answered with HTTP {status} and no result"
            reason = Reason.UPSTREAM_CUT if status >= 500 else Reason.UPSTREAM_INVALID
        super().__init__(reason, f"Server `{target.name}` {what}.", status)
        self.body, items = body, items_in(body)
        self.answer = items[0] if items and type(dig(items[0], "error", "code")) is int else {}
        self.error = self.answer.get("error")
        code, why = dig(self.error, "code"), dig(self.error, "data", "reason")
        # These say what is wrong with this request, and nothing of the transport or the session.
        specific = code in (-32601, -32602, -32020, -32021, -32022) or why not in (None, Reason.SESSION_UNKNOWN)
        self.hints_legacy = status in (400, 404, 405) and not specific
        # Servers that follow the TypeScript SDK's examples answer 400 for a session that they do not know.
        self.hints_expiry = (status == 404 or (status == 400 and b"session" in body.lower())) and not specific


class Post:
    """One message or batch on its way."""

    def __init__(self, body: bytes, quiet: bool = False) -> None:
        items = items_in(body)
        self.body, self.ids = body, ids_awaited(body, items)
        self.item = items[0] if len(items) == 1 else {}
        self.method = self.item.get("method")
        self.stateless = stateless_version(self.item)
        self.quiet = quiet
        """The transport sent this itself, so the peer gets no answer."""
        self.sent = False
        self.answer: Item = {}
        self.answered = asyncio.Event()
        self.linger: asyncio.Timeout | None = None

    def settle(self, request_id: Any, answer: Item) -> None:
        self.ids.remove(request_id)
        self.answer = answer
        if not self.ids:
            self.answered.set()
            if self.linger is not None:
                self.linger.reschedule(asyncio.get_running_loop().time() + _LINGER_S)


class Channel:
    def __init__(self, target: Target, peer: Peer, learn: Callable[[Any], None]) -> None:
        self._target, self._peer, self._learn = target, peer, learn
        self._fields: Fields = {}
        self._endpoint: URL | None = None  # Set on legacy HTTP+SSE.
        self._posts: dict[Post, None] = {}
        self._listener: asyncio.Task[None] | None = None
        self._heard = 0.0
        self.lost = False

    @property
    def has_session(self) -> bool:
        return self._endpoint is not None or b"mcp-session-id" in self._fields

    async def initialize(self, post: Post) -> None:
        """Find the server's transport, and open the stream first: a server may use it as soon as it is initialized."""
        try:
            await self.exchange(post, {})
        except Rejected as rejected:
            if not (rejected.hints_legacy and await self._open_legacy()):
                raise
            await self.exchange(post, {})
        self._fields |= version_field(dig(post.answer, "result", "protocolVersion"))
        if "result" in post.answer and self._endpoint is None:
            opened = asyncio.Event()
            self._listener = asyncio.create_task(self._listen(opened))
            with suppress(TimeoutError):
                await asyncio.wait_for(opened.wait(), _STREAM_HEAD_S)

    async def exchange(self, post: Post, fields: Fields) -> None:
        """Send, and return when every request in the post is answered. Raises Refusal."""
        if post.ids:
            await self._peer.ready()
        fields = fields | {b"content-type": _JSON, b"accept": _JSON + b", " + _EVENTS}
        post.sent, self._posts[post] = True, None
        try:
            async with asyncio.timeout(None) as post.linger:
                await self._follow(post, await self._send("POST", fields, post.body))
        except (TimeoutError, UpstreamFault):
            if not post.answered.is_set():
                raise
        finally:
            post.linger = None
            del self._posts[post]

    def lose(self, fault: UpstreamFault) -> None:
        if not self.lost:
            self.lost = True
            self._peer.lose(fault)
            if self._listener is not None:
                self._listener.cancel()

    async def close(self) -> None:
        if self._listener is not None:
            self._listener.cancel()
            await asyncio.wait([self._listener])
        if b"mcp-session-id" in self._fields and not self.lost:
            self.lost = True
            with suppress(Refusal, TimeoutError):
                async with asyncio.timeout(_DELETE_S):
                    (await self._send("DELETE", {})).discard()

    async def _send(self, verb: str, fields: Fields, body: bytes = b"") -> Reply:
        url, fields = self._endpoint or self._target.url, self._fields | fields
        query = f"?{url.raw_query_string}" if url.raw_query_string else ""
        return await self._target.send(Request(verb, url.raw_path, query, list(fields.items()), fields, body))

    def _events(self) -> Events:
        return Events(self._target.max_message_bytes, self._peer.ready)

    async def _follow(self, post: Post, reply: Reply) -> None:
        if post.method == "initialize" and reply.status < 300 and (session := reply.fields.get(b"mcp-session-id")):
            self._fields[b"mcp-session-id"] = session
        if reply.status < 300 and not post.ids:
            reply.discard()
        elif reply.status < 300 and reply.is_event_stream:
            with closing(self._events()) as events:
                events.attach(reply)
                await self._follow_events(post, events)
        else:
            try:
                body = await read_whole(reply, self._target.max_message_bytes)
            finally:
                reply.discard()
            if body is None:
                raise self._too_large()
            if reply.status < 300:
                self._deliver(body, post)
            if reply.status < 300 and self._endpoint is not None:
                await self._await_answer(post)
            elif reply.status >= 300 or post.ids:
                raise Rejected(self._target, reply.status, body)

    async def _follow_events(self, post: Post, events: Events) -> None:
        """Read a request's stream, and resume it for as long as the server has it."""
        fault = await self._relay(events, post)
        failures, self._heard = 0, time.monotonic()
        while post.ids:
            if post.stateless or not events.last_id or failures == _RESUME_ATTEMPTS:
                raise fault
            await asyncio.sleep(events.retry_s * 2**failures)
            resuming = asyncio.create_task(self._resume(events, post))
            try:
                await self._await_answer(post, resuming)
            finally:
                resuming.cancel()
                await asyncio.wait([resuming])
            if post.ids:
                status = resuming.result()
                if _is_refusal(status):
                    raise fault
                failures = 0 if status == 200 else failures + 1

    async def _resume(self, events: Events, post: Post) -> int:
        if (status := await self._get(events)) == 200:
            await self._relay(events, post)
        return status

    async def _await_answer(self, post: Post, work: "asyncio.Task[int] | None" = None) -> None:
        """Wait for an answer that comes on another stream, or for the end of `work`."""
        if work is None:
            self._heard = time.monotonic()
        answered = asyncio.create_task(post.answered.wait())
        try:
            while post.ids and not (work and work.done()):
                if (left_s := self._heard + self._target.timeout_s - time.monotonic()) <= 0:
                    raise timed_out(self._target.name, self._target.timeout_s)
                await asyncio.wait([answered, work or answered], timeout=left_s, return_when=asyncio.FIRST_COMPLETED)
        finally:
            answered.cancel()

    async def _get(self, events: Events) -> int:
        """Open or resume a stream. Returns 200 for a stream, and otherwise the status that says why not."""
        resume = {b"last-event-id": events.last_id} if events.last_id else {}
        try:
            reply = await self._send("GET", {b"accept": _EVENTS} | resume)
        except UpstreamFault as fault:
            return fault.status or 502
        if reply.status == 200 and reply.is_event_stream:
            events.attach(reply)
            return 200
        reply.discard()
        return reply.status if reply.status >= 300 else 405

    async def _relay(self, events: Events, post: Post | None = None) -> UpstreamFault:
        """Deliver events until their reply ends, and return the fault of whoever still waits on it."""
        with closing(events):
            while True:
                try:
                    event = await events.next()
                except UpstreamFault as fault:
                    return fault
                if event is None:
                    return self._target.fault(Reason.UPSTREAM_CUT, "ended its stream")
                if event.data is None and post is not None:
                    raise self._too_large()
                if event.data is None:
                    self._abandon(self._too_large())  # It may have been the answer to any of them.
                elif event.data and event.name == b"message":
                    self._heard = time.monotonic()
                    self._deliver(event.data, post)

    def _deliver(self, data: bytes, own: Post | None) -> None:
        items, wanted = items_in(data), False
        for item in items:
            if "method" in item:
                wanted = True
                continue
            posts = [own] if own is not None and item.get("id") in own.ids else self._posts
            if post := next((post for post in posts if item.get("id") in post.ids), None):
                if post.method == "tools/list":
                    self._learn(dig(item, "result", "tools"))
                post.settle(item.get("id"), item)
                wanted |= not post.quiet
        if wanted:
            self._peer.receive(data, items)

    def _abandon(self, fault: UpstreamFault) -> None:
        """Fail the requests whose answers were to come on the legacy stream."""
        for post in self._posts if self._endpoint is not None else ():
            if post.ids and not post.quiet:
                self._peer.fail(post.ids.copy(), fault)
            while post.ids:
                post.settle(post.ids[0], {})

    async def _listen(self, opened: asyncio.Event) -> None:
        """Keep the stream for the server's own messages open, if it offers one."""
        events, offered, failures = self._events(), False, 0
        while True:
            status = await self._get(events)
            opened.set()
            began = time.monotonic()
            if status == 200:
                offered, fault = True, await self._relay(events)
            else:
                fault = self._target.fault(Reason.UPSTREAM_CUT, f"did not open its stream (HTTP {status})")
            if offered and status == 404 and self.has_session:
                return self.lose(fault)
            refused = _is_refusal(status)
            if (offered or status >= 502) and not (status == 200 and events.last_id):
                self._peer.lose(fault)
            if refused and not events.last_id:
                return None
            if refused:
                events.last_id = None  # The server may still give a new stream.
            failures = 0 if time.monotonic() - began > events.retry_s else min(failures + 1, 10)
            await asyncio.sleep(min(events.retry_s * 2 ** max(failures - 1, 0), _MAX_BACKOFF_S))

    async def _open_legacy(self) -> bool:
        events = self._events()
        try:
            with suppress(TimeoutError):
                async with asyncio.timeout(_ENDPOINT_S):
                    await self._get(events)
                    while (event := await events.next()) and event.name != b"endpoint":
                        pass
                if event and event.data:
                    self._endpoint = self._resolve(event.data)
                    self._listener = asyncio.create_task(self._listen_legacy(events))
                    self._listener.add_done_callback(lambda _: events.close())
        finally:
            if self._listener is None:
                events.close()
        return self._listener is not None

    async def _listen_legacy(self, events: Events) -> None:
        fault = self._target.fault(Reason.UPSTREAM_CUT, "ended its session")
        try:
            fault = await self._relay(events)
            self.lose(fault)
        finally:
            self._abandon(fault)

    def _resolve(self, address: bytes) -> URL:
        base = self._target.url
        with suppress(ValueError):
            joined = urljoin(str(base), address.decode().strip())
            url = URL(joined, encoded=joined.isascii() and joined.isprintable() and " " not in joined)
            if (url.scheme, (url.raw_host or "").lower(), url.port) == (base.scheme, base.raw_host, base.port):
                return url
        raise self._target.fault(Reason.UPSTREAM_REDIRECTED, "names an `endpoint` on another origin")

    def _too_large(self) -> UpstreamFault:
        what = f"sent a message past `max_observe_bytes` ({self._target.max_message_bytes})"
        return self._target.fault(Reason.UPSTREAM_CUT, what)


def _is_refusal(status: int) -> bool:
    """Whether it is no use to ask for the stream again."""
    return 300 <= status < 500 and status not in (409, 429)
