"""The one path that every request takes.

    check origin -> route -> authenticate -> read -> parse -> not a tool call: relay
                                                           -> decide -> store the decision -> relay while observing
                                                           -> escalate: hold, and once approved, start again

Nothing is forwarded except by the last step of each branch, and an exception at any step is a refusal.
"""

import asyncio
import time
from collections.abc import Awaitable, Callable
from contextlib import closing, suppress

from sidecar.identity.claims import Identity
from sidecar.policy.facts import denial
from sidecar.policy.reasons import Reason
from sidecar.proxy.config import Config
from sidecar.proxy.errors import Denied, Outdated, Refusal, UpstreamFault
from sidecar.proxy.exchange import Exchange
from sidecar.proxy.gate.escalation import Held
from sidecar.proxy.gate.governor import Governor
from sidecar.proxy.gate.holds import Progress
from sidecar.proxy.intake import parse, read_body
from sidecar.proxy.ledger import Ledger
from sidecar.proxy.logs import logger, spawn
from sidecar.proxy.messages import Reply, Request, raw
from sidecar.proxy.metrics import Metrics
from sidecar.proxy.origins import add_cors, preflight
from sidecar.proxy.relay.legacy import Channel
from sidecar.proxy.relay.models import model_refusal
from sidecar.proxy.relay.relay import Relay
from sidecar.proxy.relay.watch import log_fault
from sidecar.proxy.replies import endpoint_refusal, json_reply, mcp_refusal, reply_with, rpc_error
from sidecar.proxy.routes import Route

DECISION_PATH = "/mcp/tool-call"
# Enough for a login form, or to name the tool that a stranger asked for, and too little to fill memory with.
STRANGER_BYTES = 64 * 1024


class Gateway:
    def __init__(self, config: Config, ledger: Ledger, metrics: Metrics) -> None:
        self.config = config
        self.relay = Relay(lambda: self.config)
        self.governor = Governor(ledger, self.relay)
        self._ledger, self._metrics = ledger, metrics
        self._holds = self.relay.tracker.holds
        self._detached: set[asyncio.Task[None]] = set()

    def handle(self, request: Request) -> Awaitable[Reply]:
        return self._answer(self._dispatch, Exchange(request, self.config), Progress())

    async def _answer(
        self, step: Callable[[Exchange, Progress], Awaitable[Reply]], exchange: Exchange, progress: Progress
    ) -> Reply:
        try:
            reply = await step(exchange, progress)
        except Outdated:
            return await self._answer(self._dispatch, Exchange(exchange.request, self.config), progress)
        except Refusal as refusal:
            reply = await self._refuse(exchange, progress, refusal)
        except asyncio.CancelledError:
            self._holds.leave(progress)
            if progress.ticket is not None:
                await self.governor.close(exchange, progress, Refusal(Reason.APPROVAL_CANCELLED))
            raise
        except Exception:
            logger.exception("internal_error")
            reply = await self._refuse(exchange, progress, Refusal(Reason.INTERNAL_ERROR))
        if exchange.receipt is not None:
            if b"x-receipt-id" in reply.fields:
                reply.headers = [header for header in reply.headers if header[0].lower() != b"x-receipt-id"]
            reply.headers.append((b"X-Receipt-Id", raw(exchange.receipt)))
        if exchange.cors_origin is not None:
            add_cors(reply, exchange.cors_origin)
        return reply

    async def _dispatch(self, exchange: Exchange, progress: Progress) -> Reply:
        request, config = exchange.request, exchange.config
        exchange.cors_origin = config.origins.check(request)
        if exchange.cors_origin is not None and (reply := preflight(request)):
            return reply
        if request.method == "GET" and config.settings.mode != "off" and (found := config.auth.metadata(request.path)):
            return json_reply(200, found)
        route = self._route(exchange)
        await self._admit(exchange, route)
        if self.config is not config:
            raise Outdated

        if route is None:
            decision, _ = await self.governor.govern(exchange, progress)
            answer = {"decision": "allow", "reason": decision.reason, "receipt": exchange.receipt}
            return json_reply(200, answer | {"agent": decision.agent, "session_id": exchange.session})
        route = self.relay.place(exchange, route)
        if exchange.tool is None:
            return await self.relay.forward(exchange, route)
        began = time.monotonic()
        self._holds.enter(progress, exchange)
        try:
            _, call = await self.governor.govern(exchange, progress)
        except Held:
            channel = self.relay.channels.of(exchange)
            if channel is None or not self._holds.has_room(exchange.scope.caller):
                return await self._hold(exchange, progress)
            # A legacy client sends nothing more, not even a cancellation, until its POST is answered.
            self._detached.add(task := spawn(self._answer_on(channel, exchange, progress)))
            task.add_done_callback(self._detached.discard)
            return _accepted()
        self._holds.leave(progress)
        now = time.monotonic()
        self._metrics.added_time.observe(exchange.server, now - began)
        if call.outcome is None:
            call.started = now
        exchange.forget_params()
        return await self.relay.forward(exchange, route, call)

    async def _hold(self, exchange: Exchange, progress: Progress) -> Reply:
        raise await self.governor.escalation.hold(progress)

    async def _answer_on(self, channel: Channel, exchange: Exchange, progress: Progress) -> None:
        """Hold a call whose POST was answered. What that would have said of a failure goes on the stream."""
        request_id = exchange.message.id
        progress.tell = lambda refusal, receipt: channel.tap.add(rpc_error(refusal, request_id, receipt))
        reply = await self._answer(self._hold, exchange, progress)
        if not isinstance(reply.body, bytes):
            with closing(reply.body) as body, suppress(UpstreamFault):
                while await body.read():
                    pass
        if reply.status >= 300:
            cause = f"Server `{exchange.server}` answered the approved call with HTTP {reply.status}."
            progress.tell(UpstreamFault(Reason.UPSTREAM_CUT, cause, reply.status), None)

    def _route(self, exchange: Exchange) -> Route | None:
        """The server that the request is for, or None for the decision endpoint."""
        request = exchange.request
        if request.path == DECISION_PATH:
            exchange.via = "endpoint"
        if exchange.config.settings.mode == "off":
            raise Refusal(Reason.MODE_OFF)
        # A server that echoes a TRACE would show the stored credential.
        if request.method == "TRACE" or (exchange.via == "endpoint" and request.method != "POST"):
            raise Refusal(Reason.METHOD_NOT_ALLOWED)
        if exchange.via == "endpoint":
            return None
        route = exchange.config.router.find(request.path)
        if route is None:
            raise Refusal(Reason.SERVER_UNKNOWN)
        exchange.server, exchange.is_model = route.backend.name, route.is_model
        return route

    async def _admit(self, exchange: Exchange, route: Route | None) -> None:
        """Authenticate, and then read. A stranger's request is read only to record what it asked for."""
        request, config, refused = exchange.request, exchange.config, None
        if route is None or not route.is_open:
            try:
                found = await config.auth.identify(request, exchange.server)
                exchange.identity, exchange.caller = (
                    (found, found.caller) if isinstance(found, Identity) else (None, found)
                )
            except Refusal as refusal:
                refused = refusal
        limit = config.settings.max_body_bytes
        try:
            body = await read_body(request, limit if exchange.caller else min(limit, STRANGER_BYTES))
            await parse(exchange, route, body)
        except Refusal as refusal:
            exchange.unreadable, refused = True, refused or refusal
        if refused is not None:
            if route is not None and refused.reason is Reason.INVALID_CALL:
                self.relay.place(exchange, route)  # To find the stream on which a legacy client awaits the error.
            raise refused
        if route is None and exchange.identity is not None:
            await config.auth.identify(request, exchange.server)  # Only now is it known which audience is needed.

    async def _refuse(self, exchange: Exchange, progress: Progress, refusal: Refusal) -> Reply:
        self._metrics.refused(refusal.reason)
        self._holds.leave(progress)
        if progress.ticket is not None:
            await self.governor.close(exchange, progress, refusal)
        elif isinstance(refusal, UpstreamFault):
            log_fault(refusal, exchange)
        elif (exchange.tool or exchange.unreadable) and not (exchange.receipt or isinstance(refusal, Denied)):
            await self._ledger.record(exchange, denial(refusal.reason))
        # Only the holder of a token can get one with more scopes.
        step_up = refusal.reason is Reason.INSUFFICIENT_SCOPE and exchange.identity is not None
        if exchange.via == "endpoint":
            reply = endpoint_refusal(refusal, exchange.receipt)
        elif exchange.is_model:
            reply = model_refusal(refusal, exchange.request, exchange.receipt)
        else:
            step_up = step_up and exchange.config.settings.scope_denial == "challenge"
            reply = mcp_refusal(refusal, exchange.message, exchange.receipt, step_up)
        if progress.tell is not None:  # Its POST was answered, so only the stream is left to tell.
            if refusal.reason is not Reason.APPROVAL_CANCELLED:
                progress.tell(refusal, exchange.receipt)
            return _accepted()
        if step_up or reply.status == 401:
            challenge = exchange.config.auth.challenge(refusal, exchange.server, exchange.request.path)
            reply.headers.append((b"WWW-Authenticate", challenge))
        elif reply.status == 200 and (channel := self.relay.channels.of(exchange)):
            assert isinstance(reply.body, bytes)
            channel.tap.add(reply.body)  # A legacy client reads nothing but the status of a POST.
            return _accepted()
        return reply

    def expire(self) -> None:
        settings, relay, usage = self.config.settings, self.relay, self.governor.usage
        usage.sessions.idle_s, relay.tracker.waiting.idle_s = settings.session_idle_s, settings.pending_s
        for expire in (usage.expire, relay.bindings.table.expire, relay.tracker.waiting.expire):
            expire(time.monotonic())

    async def readmit(self) -> None:
        """End the standing streams of callers who would no longer be admitted."""
        for tap in list(self.relay.taps):
            exchange, config = tap.reader.exchange, self.config
            if not exchange.is_standing or exchange.caller is None:
                continue
            try:
                stays = config.settings.mode != "off" and exchange.server in config.router.backends
                if stays:
                    found = await config.auth.identify(exchange.request, exchange.server)
                    stays = exchange.caller == (found.caller if isinstance(found, Identity) else found)
            except Refusal as refusal:
                # A legacy session cannot outlive its stream, and each of its requests brings a fresh token.
                renewed = refusal.reason is Reason.TOKEN_EXPIRED and self.relay.channels.of(exchange) is not None
                stays = renewed or refusal.reason in (Reason.JWKS_UNAVAILABLE, Reason.INTROSPECTION_UNAVAILABLE)
            if not stays:
                tap.end()


def _accepted() -> Reply:
    return reply_with(202, b"Accepted", b"text/plain")
