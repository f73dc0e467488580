"""HTTP+SSE (MCP 2024-11-05): a GET stream names an address for POSTs, and carries every answer."""

import asyncio
import posixpath
import time
from urllib.parse import parse_qsl, unquote, urljoin, urlsplit

from msgspec import Struct
from msgspec.structs import replace

from sidecar.policy.facts import Caller
from sidecar.policy.reasons import Reason
from sidecar.protocol.outcome import Observation, Outcome
from sidecar.protocol.strict import RequestId
from sidecar.proxy.errors import Refusal, UpstreamFault, timed_out
from sidecar.proxy.exchange import Exchange, Scope
from sidecar.proxy.ledger import Call
from sidecar.proxy.messages import raw, text
from sidecar.proxy.relay.tap import Tap
from sidecar.proxy.relay.tracker import Tracker
from sidecar.proxy.replies import rpc_error
from sidecar.proxy.routes import Route, parameter_names

_MAX_UNANSWERED = 10_000
_MAX_PARAMETERS = 16


class Channel(Struct):
    tap: Tap
    scope: Scope
    unanswered: dict[RequestId, asyncio.TimerHandle]
    cancelled: set[RequestId]
    """Nobody waits for these, but their answers may still come."""
    issued: set[tuple[str, str]]
    """The parameters that the server added to the address, which name the session."""

    def uses(self, request_id: RequestId | None) -> bool:
        return request_id in self.unanswered or request_id in self.cancelled


class Channels:
    def __init__(self, tracker: Tracker) -> None:
        self._tracker = tracker
        self._open: dict[Scope, Channel] = {}
        self._parameters: dict[str, set[str]] = {}

    @property
    def busy(self) -> bool:
        return any(channel.unanswered for channel in self._open.values())

    def open(self, tap: Tap, route: Route, address: bytes) -> tuple[Channel, bytes]:
        """Bind the address of an `endpoint` event to the stream's caller, and make it lead through the sidecar.

        Raises ValueError if it is no URL.
        """
        exchange, backend = tap.reader.exchange, route.backend
        # Whichever host the server calls itself, its messages go to the one in the settings.
        parts = urlsplit(urljoin(f"http://server{route.path}", text(address).strip()))
        path, query = "/" + parts.path.lstrip("/"), backend.callers_query(parts.query)
        known = self._parameters.setdefault(backend.name, set())
        if len(known) < _MAX_PARAMETERS:
            known |= parameter_names(query)
        scope = _scope(backend.name, exchange.scope.caller, path, query)
        issued = _pairs(query) - _pairs(exchange.request.query)
        self._open[scope] = channel = Channel(tap, scope, {}, set(), issued)
        # A relative address is right behind any ingress, and never of another origin, which clients refuse.
        relative = posixpath.relpath(route.prefix + path, posixpath.dirname(exchange.request.path))
        return channel, raw(f"./{relative}{'/' if path.endswith('/') else ''}{query}")

    def close(self, channel: Channel, outcome: Outcome) -> None:
        if self._open.get(channel.scope) is channel:
            del self._open[channel.scope]
        for timer in channel.unanswered.values():
            timer.cancel()
        channel.unanswered.clear()
        self._tracker.end_session(channel.scope, outcome)

    def find(self, exchange: Exchange, route: Route) -> tuple[Channel | None, Route]:
        """The channel that a request is addressed to, if any. Raises Refusal if it is not the caller's to use."""
        names, query = self._parameters.get(route.backend.name), exchange.request.query
        if names is not None and exchange.caller is not None and exchange.request.method != "GET":
            if channel := self._open.get(_scope(route.backend.name, exchange.scope.caller, route.path, query)):
                exchange.scope = channel.scope
                return channel, replace(route, is_endpoint=True, is_open=False)
            if not route.is_open and names & parameter_names(query):
                raise Refusal(Reason.SESSION_UNKNOWN)
        elif names and query and self._names_anothers(exchange.scope, query):
            raise Refusal(Reason.SESSION_UNKNOWN)  # A server may move that session to the new stream.
        if not route.is_endpoint and (exchange.message.method or exchange.message.batch or exchange.message.is_answer):
            # Another path of the host may be another server, whose tools must not be judged under this one's name.
            raise Refusal(Reason.WRONG_ENDPOINT)
        return None, route

    def of(self, exchange: Exchange) -> Channel | None:
        return self._open.get(exchange.scope) if self._open else None

    def check_id(self, channel: Channel, exchange: Exchange) -> None:
        """All answers share one stream, where only the id tells which is a call's."""
        for message in exchange.message.batch or (exchange.message,):
            if message.awaits_answer and channel.uses(message.id):
                raise Refusal(Reason.MALFORMED_REQUEST, "A request with this id is still unanswered.")
            if message.awaits_answer and len(channel.unanswered) + len(channel.cancelled) >= _MAX_UNANSWERED:
                cause = f"The limit of {_MAX_UNANSWERED} unanswered requests is reached. Open a new stream."
                raise Refusal(Reason.MALFORMED_REQUEST, cause)

    def sent(self, channel: Channel, exchange: Exchange, route: Route, call: Call | None) -> None:
        timeout_s = route.backend.settings.timeout_s
        if call is not None and channel.uses(exchange.message.id):
            # Another request took the id while the decision was being stored.
            self._tracker.settle(call, Observation(Outcome.UNANSWERED))
        elif call is not None:
            self._tracker.wait(call)
        for message in exchange.message.batch or (exchange.message,):
            if message.awaits_answer and message.id is not None:
                self._time(channel, message.id, timeout_s, timeout_s)
            elif message.method == "notifications/cancelled":
                request_id = message.params.get("requestId")
                if isinstance(request_id, RequestId) and request_id in channel.unanswered:
                    self.answered(channel, request_id)
                    channel.cancelled.add(request_id)

    def answered(self, channel: Channel, request_id: object) -> None:
        channel.cancelled.discard(request_id)
        if timer := channel.unanswered.pop(request_id, None):  # type: ignore[call-overload]
            timer.cancel()

    def fail(self, channel: Channel, request_id: RequestId, fault: UpstreamFault, outcome: Outcome) -> None:
        self.answered(channel, request_id)
        call = self._tracker.awaits(channel.scope, request_id)
        if call is not None and call.handle is None:
            self._tracker.settle(call, Observation(outcome))
        channel.tap.add(rpc_error(fault, request_id, call.receipt if call else None))

    def _names_anothers(self, scope: Scope, query: str) -> bool:
        given = _pairs(query)
        return any(
            other.issued and other.issued <= given and at.server == scope.server and at.caller != scope.caller
            for at, other in self._open.items()
        )

    def _time(self, channel: Channel, request_id: RequestId, timeout_s: float, delay_s: float) -> None:
        def check() -> None:
            if (left_s := channel.tap.heard + timeout_s - time.monotonic()) > 0:
                self._time(channel, request_id, timeout_s, left_s)
            else:
                self.fail(channel, request_id, timed_out(channel.scope.server, timeout_s), Outcome.TIMEOUT)

        self.answered(channel, request_id)
        channel.unanswered[request_id] = asyncio.get_running_loop().call_later(delay_s, check)


def _pairs(query: str) -> set[tuple[str, str]]:
    return {(name, value) for key, value in parse_qsl(query[1:].replace(";", "&")) for name in parameter_names(key)}


def _scope(server: str, caller: Caller, path: str, query: str) -> Scope:
    return Scope(server, caller, b"\0" + raw(unquote(path + query)))
