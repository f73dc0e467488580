"""Follows calls whose outcome comes on another stream or in a later request.

A call is found again by the id of a request in its session, by its task, or by the state of its next round. One that
no open reply is watching is `waiting`: those are bounded, and expire as UNKNOWN.
"""

import hashlib
import re
import time
from collections import deque
from collections.abc import Hashable
from typing import Any

import msgspec

from sidecar.protocol.outcome import Envelope, Observation, Outcome, answer_in, task_news
from sidecar.protocol.strict import TASK_METHODS, RequestId
from sidecar.proxy.exchange import Exchange, Scope
from sidecar.proxy.gate.holds import Holds
from sidecar.proxy.ledger import Call
from sidecar.proxy.lru import FairLru
from sidecar.proxy.relay.bindings import Bindings, task_binding

# JSON-RPC's codes for a request that was not understood, or that names nothing known.
_REFUSED = (-32600, -32601, -32602)
_MAX_EVENTS = 1024
_HEX_ID = re.compile(r"[0-9a-f]{8}(?:-?[0-9a-f]{4}){6}", re.IGNORECASE)


class Tracker:
    def __init__(self, capacity: int, pending_s: float, bindings: Bindings) -> None:
        self.waiting: FairLru[Call, Call] = FairLru(capacity, pending_s, self._expire)
        self.holds = Holds()
        self._bindings = bindings
        self._by_id: dict[Scope, dict[RequestId, Call]] = {}
        self._by_handle: dict[Hashable, Call] = {}

    def expect(self, exchange: Exchange, call: Call) -> None:
        """The answer to this request settles the call, on whichever stream of the session it comes."""
        assert exchange.message.id is not None
        self._forget_id(call)
        calls = self._by_id.setdefault(exchange.scope, {})
        earlier, calls[exchange.message.id] = calls.get(exchange.message.id), call
        call.request = exchange.scope, exchange.message.id
        if earlier is not None:  # The client reused an id, so no answer can be told to be the earlier call's.
            earlier.request = None
            self._give_up(earlier, Outcome.EXPIRED)

    def awaits(self, scope: Scope, request_id: RequestId | None) -> Call | None:
        return self._by_id.get(scope, {}).get(request_id) if request_id is not None else None

    def note_event(self, call: Call, event_id: bytes) -> None:
        """An event of the call's own stream, after which a client can resume that."""
        call.events = call.events or deque(maxlen=_MAX_EVENTS)
        call.events.append(hash(event_id))

    def resumed(self, scope: Scope, event_id: bytes) -> Call | None:
        """The call whose stream a GET resumes. Another stream may replay an earlier request's answer to the same id."""
        wanted = hash(event_id)
        return next((call for call in self._by_id.get(scope, {}).values() if wanted in (call.events or ())), None)

    def wait(self, call: Call) -> None:
        if self.waiting.get(call, now := time.monotonic()) is None:
            call.exchange.forget_body()
            self.waiting.put(call, call.exchange.caller, call, now)

    def detach(self, call: Call, seen: Observation) -> None:
        """The call's reply has ended unanswered, and its client can resume it."""
        ended = call.exchange.scope.session and call.request is None
        if ended or not (call.is_open or call.outcome is Outcome.CANCELLED):
            self.settle(call, seen)
        else:
            self.expect(call.exchange, call)
            self.wait(call)
            call.settle(Observation(Outcome.RESUMABLE))

    def settle(self, call: Call, seen: Observation) -> None:
        self._release(call)
        exchange = call.exchange
        if seen.outcome is Outcome.TASK:
            scope = exchange.scope
            self._bindings.issue(scope.server, task_binding(seen.handle), scope.caller, time.monotonic())
            self._hold(call, _task_key(scope, seen.handle))
        elif seen.outcome is Outcome.INPUT_REQUIRED and call.is_open:
            self._hold(call, _round_key(exchange, seen.handle))
        call.settle(seen)

    def answered(self, call: Call, scope: Scope, answer: Observation) -> None:
        """Take the answer to a call, or to `tasks/result`, where an error may be about the question alone."""
        about_task = call.handle is not None and answer.outcome is Outcome.RPC_ERROR
        if about_task and (answer.code in _REFUSED or scope != call.exchange.scope):
            self._forget_id(call)
        else:
            self.settle(call, answer)

    def continued(self, exchange: Exchange) -> Call | None:
        """The call that asked for the input which this one brings."""
        params = exchange.message.params
        if not self._by_handle or ("requestState" not in params and "inputResponses" not in params):
            return None
        return self._by_handle.get(_round_key(exchange, params.get("requestState")))

    def take_continued(self, exchange: Exchange) -> Call | None:
        if (call := self.continued(exchange)) is not None:
            self._release(call)
        return call

    def asked(self, exchange: Exchange) -> Call | None:
        """Take note of a request that is no tool call. Return the call that its answer will settle, if any."""
        scope, settled = exchange.scope, None
        for message in exchange.message.batch or (exchange.message,):
            call = None
            if message.method is not None and (earlier := self.awaits(scope, message.id)):
                self._give_up(earlier, Outcome.EXPIRED)  # This request's answer would pass for that call's.
            if message.method == "notifications/cancelled":
                self.holds.cancel(scope, cancelled := message.params.get("requestId"))
                call = self.awaits(scope, cancelled) if scope.session and isinstance(cancelled, RequestId) else None
                call = call if call and call.handle is None else None  # To stop asking for a task does not stop it.
            elif message.method in TASK_METHODS:
                call = self._task(scope, message.params.get("taskId"))
            if call is not None and message.method == "tasks/result":
                self.expect(exchange, settled := call)
            elif call is not None and message.method in ("notifications/cancelled", "tasks/cancel"):
                # It stays tracked: a server may finish all the same, and then its result is recorded too.
                call.settle(Observation(Outcome.CANCELLED))
        return settled

    def see(self, scope: Scope, message: Envelope, data: bytes, stray: bool) -> bool:
        """Take in a server's message. A stray one came on a GET. Return whether it was a call's answer."""
        if stray and message.method is None and (call := self.awaits(scope, message.id)):  # type: ignore[arg-type]
            if answer := answer_in(message, data):
                self.answered(call, scope, answer)
                return True
        elif (
            self._by_handle and (news := task_news(message, data)) and (call := self._task(scope, news[0])) and news[1]
        ):
            self.settle(call, news[1])
        return False

    def end_session(self, scope: Scope, outcome: Outcome) -> None:
        self.holds.end_session(scope)
        for call in list(self._by_id.get(scope, {}).values()):
            self._give_up(call, outcome)

    def _give_up(self, call: Call, outcome: Outcome) -> None:
        """Stop looking for the call's answer by its id. It ends, unless it has a handle or an open reply."""
        self._forget_id(call)
        if call.handle is None and self.waiting.pop(call):
            call.settle(Observation(outcome))

    def _task(self, scope: Scope, task: Any) -> Call | None:
        call = self._by_handle.get(_task_key(scope, task)) if type(task) is str else None
        if call is not None:
            self.wait(call)
        return call

    def _hold(self, call: Call, handle: Hashable) -> None:
        if (earlier := self._by_handle.get(handle)) is not None:
            self._expire(earlier)
        self._by_handle[handle], call.handle = call, handle
        self.wait(call)

    def _expire(self, call: Call) -> None:
        self.settle(call, Observation(Outcome.EXPIRED))

    def _release(self, call: Call) -> None:
        self._forget_id(call)
        self.waiting.pop(call)
        if call.handle is not None:
            del self._by_handle[call.handle]
            call.handle = None

    def _forget_id(self, call: Call) -> None:
        if call.request is not None:
            (scope, request_id), call.request = call.request, None
            del self._by_id[scope][request_id]
            if not self._by_id[scope]:
                del self._by_id[scope]


def _task_key(scope: Scope, task: str) -> Hashable:
    """A server that runs once for each session may count its tasks alike, so only a random id holds across them."""
    is_random = _HEX_ID.fullmatch(task) and len(set(task)) > 7  # A padded counter is mostly zeros.
    return scope.server, scope.caller, None if is_random else scope.session, task_binding(task)


def _round_key(exchange: Exchange, state: Any) -> Hashable:
    """Rounds share no id, only what is asked, by whom, and the state that the server handed out."""
    asked = exchange.arguments_digest(), msgspec.json.encode(state)
    return (
        exchange.server,
        exchange.caller,
        exchange.claimed_agent,
        exchange.tool,
        hashlib.sha256(b"".join(asked)).digest(),
    )
