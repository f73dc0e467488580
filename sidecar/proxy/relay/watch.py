"""Reads the messages of one reply: settles calls, filters lists, and opens legacy channels."""

import logging
import time
from typing import TYPE_CHECKING, Any

from sidecar.policy.reasons import Reason
from sidecar.protocol.lists import filter_list
from sidecar.protocol.outcome import Envelope, Observation, Outcome, answer_to, read_messages
from sidecar.protocol.scan import BodyScanner, EventScanner, Hold
from sidecar.protocol.sse import Event
from sidecar.proxy.config import Config
from sidecar.proxy.errors import UpstreamFault
from sidecar.proxy.exchange import Exchange
from sidecar.proxy.ledger import Call
from sidecar.proxy.logs import log
from sidecar.proxy.messages import Reply
from sidecar.proxy.relay.bindings import task_binding
from sidecar.proxy.relay.legacy import Channel
from sidecar.proxy.relay.tap import Tap
from sidecar.proxy.replies import rpc_error
from sidecar.proxy.routes import Route

if TYPE_CHECKING:
    from sidecar.proxy.relay.relay import Relay

FAULT_OUTCOMES = {
    Reason.UPSTREAM_UNREACHABLE: Outcome.UNREACHABLE,
    Reason.UPSTREAM_BUSY: Outcome.UNREACHABLE,
    Reason.UPSTREAM_TIMEOUT: Outcome.TIMEOUT,
    Reason.UPSTREAM_UNAUTHORIZED: Outcome.HTTP_ERROR,
    Reason.UPSTREAM_REDIRECTED: Outcome.HTTP_ERROR,
}


def filters_tools(route: Route, config: Config) -> bool:
    backend = config.router.backends.get(route.backend.name, route.backend)
    return backend.settings.filter_tools or backend.name in config.catalogs


def lone_answer(exchange: Exchange, reply: Reply) -> Observation | None:
    """The usual reply to a call has come whole and holds nothing but its answer. It needs no watch."""
    body, limit = reply.body, exchange.config.settings.max_observe_bytes
    if exchange.is_model or not isinstance(body, bytes) or len(body) > limit or reply.is_event_stream:
        return None
    messages = read_messages(body)
    return answer_to(exchange.message.id, messages[0], body, reply.status) if len(messages) == 1 else None


class Watch:
    """`call` is the call that this reply's answer settles: the request itself, or the one behind `tasks/result`."""

    __slots__ = (
        *("_answered", "_call", "_channel", "_relay", "_resumable", "_resumed", "_route", "_status", "_unread"),
        *("exchange", "scanner", "tap"),
    )

    def __init__(self, relay: "Relay", exchange: Exchange, route: Route, reply: Reply, call: Call | None) -> None:
        self._relay, self.exchange, self._route, self._call, self._status = relay, exchange, route, call, reply.status
        self._answered = self._resumable = False
        self._unread: Observation | None = None
        self._channel: Channel | None = None
        after = exchange.request.method == "GET" and exchange.request.fields.get(b"last-event-id")
        self._resumed = relay.tracker.resumed(exchange.scope, after) if after else None
        self.tap: Tap | None = None
        self.scanner: BodyScanner | EventScanner | None = None
        method, limit = exchange.message.method, exchange.config.settings.max_observe_bytes
        filtered = filters_tools(route, exchange.config)
        listing = method == "tasks/list" or (filtered and method == "tools/list")
        if not route.is_endpoint:
            pass
        elif reply.status < 300 and reply.is_event_stream:
            # A list can come on any stream. Only a call's own reply may pass unread for its size.
            if listing or (filtered and exchange.tool is None):
                self.scanner = EventScanner(limit, Hold.ALL)
            else:
                self.scanner = EventScanner(limit, Hold.WHAT_FITS if filtered or method is None else Hold.NOTHING)
        elif (listing or (filtered and exchange.is_standing)) and reply.status < 300:
            # Some clients read a GET's reply as events, whatever its type and encoding.
            self.scanner = BodyScanner(limit, Hold.ALL)
        elif call is not None or (method or "").startswith("tasks/"):
            self.scanner = BodyScanner(limit, Hold.NOTHING)

    def visit(self, event: Event) -> bytes | None:
        if event.id:
            self._resumable = True
            if owner := self._call or self._resumed:
                self._relay.tracker.note_event(owner, event.id)
        data = event.data
        if data is None:
            self._unread = Observation(Outcome.TOO_LARGE)
        elif event.name == b"endpoint" and self.exchange.request.method == "GET":
            return self._open_channel(data)
        elif event.name == b"message" and (data or isinstance(self.scanner, BodyScanner)):
            messages = read_messages(data)
            settled = [self._see(message, data) for message in messages]
            if not self._answered and (not messages or self._status >= 300):
                self._unread = self._unread or Observation(Outcome.UNANSWERED, data)
            if data and settled != [True] and self.scanner is not None and self.scanner.hold is not Hold.NOTHING:
                return self._filter(messages, data)
        return None

    def ended(self, fault: UpstreamFault | None) -> bytes | None:
        exchange, server = self.exchange, self._route.backend.name
        if fault is not None and not self._answered and exchange.message.awaits_answer:
            log_fault(fault, exchange)
        if self._channel is not None:
            self._close_channel(self._channel, fault)
        if self._answered or not exchange.message.awaits_answer:
            return None
        if fault is not None:
            seen = Observation(FAULT_OUTCOMES.get(fault.reason, Outcome.CUT))
        elif self._status >= 300:
            seen = Observation(Outcome.HTTP_ERROR, self._unread.data if self._unread else None)
        else:
            seen = self._unread or Observation(Outcome.UNANSWERED)
        # What the sidecar could not read may have been the answer.
        resumable = self._resumable and not self._unread and (fault is None or fault.reason is Reason.UPSTREAM_CUT)
        wanted = self._call is None or self._call.outcome is not Outcome.CANCELLED
        self._unanswered(seen, resumable)
        if (resumable and not self._relay.stopped) or (fault is None and (self._unread or exchange.is_standing)):
            return None
        fault = fault or UpstreamFault(Reason.UPSTREAM_CUT, f"Server `{server}` ended its reply unanswered.")
        return rpc_error(fault, exchange.message.id, exchange.receipt) if wanted else None

    def abandoned(self) -> None:
        if self._channel is not None:
            self._relay.channels.close(self._channel, Outcome.CLIENT_LEFT)
        if isinstance(self.scanner, BodyScanner) and self.scanner.hold is Hold.NOTHING:
            self.scanner.end(self.visit)  # A client may leave on the last byte, before the end was read.
        if not self._answered:
            too_large = self._unread is not None and self._unread.outcome is Outcome.TOO_LARGE
            self._unanswered(Observation(Outcome.TOO_LARGE if too_large else self.exchange.leaving), self._resumable)

    def _unanswered(self, seen: Observation, resumable: bool) -> None:
        if self._call is None or self.exchange.tool is None:
            return
        if resumable:
            self._relay.tracker.detach(self._call, seen)
        else:
            self._relay.tracker.settle(self._call, seen)

    def _see(self, message: Envelope, data: bytes) -> bool:
        """Return whether the message was a call's answer."""
        exchange, relay = self.exchange, self._relay
        if message.method is None and exchange.message.awaits_answer:
            if not self._answered and (answer := answer_to(exchange.message.id, message, data, self._status)):
                self._answered = True
                if self._call is not None:
                    relay.tracker.answered(self._call, exchange.scope, answer)
                    return True
        elif message.method == "notifications/tools/list_changed":
            if catalog := relay.current().catalogs.get(self._route.backend.name):
                catalog.outdated()
        elif message.method is None and self._channel is not None:
            relay.channels.answered(self._channel, message.id)
        stray = exchange.request.method == "GET"
        if stray and self._channel is None and exchange.request.fields.get(b"last-event-id"):
            stray = relay.tracker.awaits(exchange.scope, message.id) is self._resumed  # type: ignore[arg-type]
        return relay.tracker.see(exchange.scope, message, data, stray)

    def _filter(self, messages: list[Envelope], data: bytes) -> bytes | None:
        exchange = self.exchange
        filtered = filters_tools(self._route, self._relay.current())
        results = [message.result for message in messages if message.result is not None]
        try:
            if not messages and (filtered or exchange.message.method == "tasks/list"):
                raise ValueError
            if filtered and any(result.tools for result in results):
                data = filter_list(data, "tools", self._shows_tool)
            elif not any(result.tasks for result in results):
                return None
            if any(result.tasks for result in results):
                data = filter_list(data, "tasks", self._shows_task)
        except (ValueError, RecursionError):
            cause = f"Server `{self._route.backend.name}` sent a message that cannot be read."
            log_fault(fault := UpstreamFault(Reason.LIST_UNFILTERED, cause), exchange)
            if len(messages) == 1:
                return rpc_error(fault, _exact(messages[0].id), None)
            if self._answered or not exchange.message.awaits_answer or exchange.tool or exchange.is_standing:
                return b""
            self._answered = True
            return rpc_error(fault, exchange.message.id, None)
        return data

    def _shows_tool(self, tool: dict[str, Any]) -> bool:
        config, name = self._relay.current(), tool.get("name")
        if type(name) is not str:
            return False
        catalog, backend = config.catalogs.get(self._route.backend.name), self._route.backend
        facts = self.exchange.facts(name, catalog.note(tool) if catalog else None)
        if config.router.backends.get(backend.name, backend).settings.filter_tools:
            return config.policy.offers(facts)
        return config.policy.keeps_pins(facts)

    def _shows_task(self, task: dict[str, Any]) -> bool:
        scope, task_id = self.exchange.scope, task.get("taskId")
        return type(task_id) is str and self._relay.bindings.admits(
            scope.server, task_binding(task_id), scope.caller, time.monotonic()
        )

    def _open_channel(self, address: bytes) -> bytes:
        if self.tap is None:
            return b""
        if self._channel is not None:
            self._relay.channels.close(self._channel, Outcome.CUT)
        try:
            self._channel, address = self._relay.channels.open(self.tap, self._route, address)
        except ValueError:
            cause = f"Server `{self._route.backend.name}` named an `endpoint` that is no URL."
            log_fault(UpstreamFault(Reason.UPSTREAM_INVALID, cause), self.exchange)
            self.tap.end()
            return b""
        self.exchange.scope = self._channel.scope
        return address

    def _close_channel(self, channel: Channel, fault: UpstreamFault | None) -> None:
        """Each request that still waits on the stream gets an error before the stream ends."""
        fault = fault or UpstreamFault(Reason.UPSTREAM_CUT, f"The stream of server `{channel.scope.server}` ended.")
        for request_id in list(channel.unanswered):
            self._relay.channels.fail(channel, request_id, fault, Outcome.CUT)
        self._relay.channels.close(channel, Outcome.CUT)


def log_fault(fault: UpstreamFault, exchange: Exchange) -> None:
    log(logging.WARNING, "upstream_failed", reason=fault.reason, detail=fault.message, receipt=exchange.receipt)


def _exact(request_id: str | float | None) -> str | int | None:
    return int(request_id) if isinstance(request_id, float) else request_id
