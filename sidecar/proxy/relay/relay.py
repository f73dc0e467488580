"""Forwards an admitted request, and puts a watch on its reply."""

import asyncio
import time
from collections.abc import Callable

from sidecar.policy.facts import ANONYMOUS
from sidecar.policy.reasons import Reason
from sidecar.protocol.outcome import Observation, Outcome
from sidecar.protocol.scan import BodyScanner, Hold, PastLimit
from sidecar.protocol.strict import named_tasks
from sidecar.proxy.config import Config
from sidecar.proxy.errors import Refusal, UpstreamFault
from sidecar.proxy.exchange import Exchange, Scope
from sidecar.proxy.ledger import Call
from sidecar.proxy.messages import Outgoing, Reply
from sidecar.proxy.relay.bindings import Bindings, task_binding
from sidecar.proxy.relay.legacy import Channels
from sidecar.proxy.relay.models import ModelWatch
from sidecar.proxy.relay.tap import Tap, finish, past_limit
from sidecar.proxy.relay.tracker import Tracker
from sidecar.proxy.relay.waker import Waker
from sidecar.proxy.relay.watch import FAULT_OUTCOMES, Watch, filters_tools, lone_answer
from sidecar.proxy.routes import PROVIDER_KEY_HEADERS, Route, check_reply, outgoing_for

_STOPPED = "The sidecar stopped before the server had answered."


class Relay:
    def __init__(self, current: Callable[[], Config]) -> None:
        self.current = current
        settings = current().settings
        self.bindings = Bindings(settings.max_sessions)
        self.tracker = Tracker(settings.max_sessions, settings.pending_s, self.bindings)
        self.channels = Channels(self.tracker)
        self.taps: set[Tap] = set()
        self.stopped = False
        self._loop = asyncio.get_running_loop()
        self._sending: dict[Waker, Exchange] = {}

    @property
    def busy(self) -> bool:
        """Whether any client waits for more than notices."""
        waiting = (*self._sending.values(), *(tap.reader.exchange for tap in self.taps))
        return self.channels.busy or not all(exchange.is_standing for exchange in waiting)

    def stop(self) -> None:
        self.stopped = True
        for waker in self._sending:
            waker.wake()
        for tap in self.taps:
            tap.end(None if tap.reader.exchange.is_standing else UpstreamFault(Reason.UPSTREAM_CUT, _STOPPED))

    def place(self, exchange: Exchange, route: Route) -> Route:
        """Find the request's session, and refuse it if an id that it names is not the caller's."""
        server, caller, now = route.backend.name, (exchange.caller or ANONYMOUS).holder, time.monotonic()
        session = exchange.request.fields.get(b"mcp-session-id", b"")
        if session and not self.bindings.admits(server, session, caller, now):
            raise Refusal(Reason.SESSION_UNKNOWN)
        exchange.scope = Scope(server, caller, session)
        if route.is_model:
            return route
        channel, route = self.channels.find(exchange, route)
        if channel is not None:
            self.channels.check_id(channel, exchange)
        settings = exchange.config.settings
        # The server's host may have an API of its own, which no policy sees. Only a default server offers all of it.
        if (
            not (route.is_endpoint or route.is_open or server == settings.default_server)
            and settings.mode == "enforced"
        ):
            raise Refusal(Reason.WRONG_ENDPOINT, "This path is not among the server's `open_paths`.")
        if exchange.tool is None:
            for task in named_tasks(exchange.message):
                if type(task) is not str or not self.bindings.admits(server, task_binding(task), caller, now):
                    raise Refusal(Reason.TASK_UNKNOWN)
            if any(item.method == "tools/list" for item in exchange.message.batch) and filters_tools(
                route, self.current()
            ):
                raise Refusal(Reason.MALFORMED_REQUEST, "Lists are filtered here, so send `tools/list` on its own.")
        return route

    async def forward(self, exchange: Exchange, route: Route, call: Call | None = None) -> Reply:
        outgoing = None
        channel = self.channels.of(exchange)
        try:
            outgoing = _outgoing(exchange, route)
            if call is not None and exchange.scope.session:
                self.tracker.expect(exchange, call)
            settled = call or self.tracker.asked(exchange)
            if channel is not None:
                self.channels.sent(channel, exchange, route, call)
            reply = await self._send(exchange, route, outgoing)
        except BaseException as error:
            if channel is not None:
                if call is not None and outgoing and outgoing.sent and not isinstance(error, Exception):
                    raise  # The answer can still come on the stream.
                self.channels.answered(channel, exchange.message.id)
            if call is not None:
                self._failed(call, error, outgoing is not None and outgoing.sent)
            raise
        if channel is not None:
            if reply.status < 300:
                return reply
            self.channels.answered(channel, exchange.message.id)
        if call is not None:
            call.status = reply.status
            if answer := lone_answer(exchange, reply):
                self.tracker.answered(call, exchange.scope, answer)
                return reply
        watch = ModelWatch(exchange, reply, call) if route.is_model else Watch(self, exchange, route, reply, settled)
        return await self._watched(reply, watch)

    def _failed(self, call: Call, error: BaseException, sent: bool) -> None:
        outcome = call.exchange.leaving if sent else Outcome.NOT_FORWARDED
        if isinstance(error, UpstreamFault):
            call.status, outcome = error.status, FAULT_OUTCOMES.get(error.reason, Outcome.CUT)
        self.tracker.settle(call, Observation(outcome))

    async def _send(self, exchange: Exchange, route: Route, outgoing: Outgoing) -> Reply:
        backend, scope, reply = route.backend, exchange.scope, None
        self._sending[waker := Waker(self._loop)] = exchange
        try:
            with waker:
                reply = await backend.upstream.send(outgoing)
        finally:
            del self._sending[waker]
        if reply is None:
            raise UpstreamFault(Reason.UPSTREAM_CUT, _STOPPED)
        if reply.status > 200:
            replaced = backend.credential is not None and backend.credential[0].lower() == b"authorization"
            try:
                check_reply(route, reply, callers_credential=not (replaced or _drops_credential(exchange, route)))
            except UpstreamFault:
                reply.discard()
                raise
        if scope.session and exchange.request.method == "DELETE" and reply.status < 300:
            self.bindings.end(backend.name, scope.session)
            self.tracker.end_session(scope, Outcome.CLIENT_LEFT)
        elif scope.session and reply.status == 404 and exchange.request.method == "GET" and route.is_endpoint:
            self.tracker.end_session(scope, Outcome.CUT)
        elif (issued := reply.fields.get(b"mcp-session-id", scope.session)) != scope.session:
            self.bindings.issue(backend.name, issued, scope.caller, time.monotonic())
        return reply

    async def _watched(self, reply: Reply, watch: Watch | ModelWatch) -> Reply:
        scanner = watch.scanner
        if isinstance(reply.body, bytes):
            if scanner is not None:
                try:
                    reply.body = scanner.feed(reply.body, watch.visit) + finish(watch, None, extensible=True)
                except PastLimit:
                    raise past_limit(watch.exchange) from None
            return reply
        if scanner is not None and scanner.hold is not Hold.NOTHING:
            reply.length = None
        reply.body = watch.tap = tap = Tap(reply.body, watch, reply.length is None, self.taps)
        if isinstance(scanner, BodyScanner) and scanner.hold is not Hold.NOTHING:
            try:
                reply.body = await tap.read()  # All of it, so that a fault is still told in band.
            finally:
                tap.close()
        return reply


def _drops_credential(exchange: Exchange, route: Route) -> bool:
    if exchange.caller is None:  # On an open path, where nothing was checked.
        return exchange.config.auth.is_ours(exchange.request)
    return exchange.caller is not ANONYMOUS and not route.backend.settings.forward_authorization


def _outgoing(exchange: Exchange, route: Route) -> Outgoing:
    request, method = exchange.request, exchange.message.method
    assert isinstance(request.body, bytes)
    dropped: tuple[bytes, ...] = (b"authorization",) if _drops_credential(exchange, route) else ()
    if route.is_endpoint and (
        exchange.tool is not None
        or exchange.is_standing
        or (method or "").startswith("tasks/")
        or filters_tools(route, exchange.config)
    ):
        dropped += (b"accept-encoding",)
    if route.is_model and (exchange.caller is not ANONYMOUS or route.backend.credential):
        dropped += PROVIDER_KEY_HEADERS
    if exchange.cors_origin is not None:
        dropped += (b"origin",)  # The sidecar has answered for it, and the server would refuse it.
    timeout_s = None if exchange.is_standing else route.backend.settings.timeout_s
    outgoing = outgoing_for(route, request, request.body, dropped, timeout_s)
    outgoing.owner = exchange.scope.caller
    return outgoing
