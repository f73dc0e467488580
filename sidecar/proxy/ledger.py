"""Turns decisions and outcomes into receipts, metrics and log lines."""

import logging
import math
import os
import time
from collections import Counter, deque
from collections.abc import Awaitable, Callable, Hashable, Iterator, Mapping

from sidecar.policy.facts import ANONYMOUS, Check, Decision, denial
from sidecar.policy.reasons import Reason
from sidecar.protocol.outcome import Observation, Outcome, Tokens, meaning
from sidecar.protocol.strict import RequestId
from sidecar.proxy.exchange import Exchange, Scope
from sidecar.proxy.logs import log, logger
from sidecar.proxy.metrics import OTHER_TOOL, Metrics
from sidecar.receipts.format import MODEL_CALL, Fields, checked, digest, outcome_fields
from sidecar.receipts.spool import Spool, SpoolUnavailable

# Unknown callers share a budget of receipts. Beyond it their refusals are only counted.
STRANGER_BURST = 100
STRANGER_INTERVAL_S = 10

_UNSTORED = denial(Reason.RECEIPT_UNAVAILABLE)


class Call:
    """An allowed call, from its decision until nothing more can be learnt of it."""

    __slots__ = (
        *("_ledger", "exchange", "id", "outcome", "receipt", "salt", "started", "status"),
        *("events", "handle", "request"),  # Where the tracker has filed it.
        *("approved", "began", "decision"),
    )

    def __init__(self, ledger: "Ledger", exchange: Exchange, call_id: str, salt: bytes) -> None:
        self._ledger, self.exchange, self.id, self.salt = ledger, exchange, call_id, salt
        self.began = self.started = time.monotonic()
        """When it was decided, and when it was forwarded."""
        self.decision = _UNSTORED
        self.receipt = ""
        self.status: int | None = None
        self.outcome: Outcome | None = None
        """The last one recorded."""
        self.events: deque[int] | None = None
        self.handle: Hashable | None = None
        self.request: tuple[Scope, RequestId] | None = None
        self.approved: tuple[Check, bytes] | None = None
        """Its APPROVAL check and the digest of its exact arguments, on which a continuation may run."""

    @property
    def is_open(self) -> bool:
        return self in self._ledger.open_calls

    def settle(self, seen: Observation) -> None:
        self._ledger.settle(self, seen)


class Ledger:
    def __init__(self, spool: Spool, metrics: Metrics) -> None:
        self._spool, self._metrics = spool, metrics
        self.open_calls: set[Call] = set()
        self.paused = False
        self.max_unshipped_bytes = math.inf
        self.stored_for_call: Callable[[], Awaitable[None]] = spool.stored
        """What an allowed call waits for."""
        self.trace: Callable[[Call, Decision, Observation | None], None] | None = None
        """Told of each call that is over."""
        self._ids = _random_ids()
        self._stranger_budget = STRANGER_BURST
        self._unrecorded: Counter[str] = Counter()

    @property
    def available(self) -> bool:
        spool = self._spool
        return spool.available and not self.paused and spool.size_bytes - spool.shipped_bytes < self.max_unshipped_bytes

    def new_call(self, exchange: Exchange) -> Call:
        call_id = (MODEL_CALL if exchange.is_model else "") + next(self._ids)
        return Call(self, exchange, call_id, self._spool.salt(call_id))

    async def record(
        self, exchange: Exchange, decision: Decision, continued: Call | None = None
    ) -> tuple[Decision, Call | None]:
        """Store a decision, and return the one that stands: a denial, if it could not be stored."""
        caller, server, tool = exchange.caller, exchange.server, exchange.tool
        stranger = caller is None or (caller is ANONYMOUS and exchange.config.settings.mode == "enforced")
        call = None
        if not self.available:
            decision = _UNSTORED if decision.checks else decision
            self._unrecorded[decision.reason] += 1
        elif stranger and self._stranger_budget == 0:
            self._unrecorded[decision.reason] += 1
        else:
            self._stranger_budget -= stranger
            call = continued or self.new_call(exchange)
            call.exchange = exchange
            decision = await self._store(call, decision)
            held = decision.decision == "escalate" and decision.reason is not Reason.APPROVAL_PENDING
            if self.trace is not None and not (held or call.is_open) and call.outcome is None:
                self.trace(call, decision, None)
            level = logging.DEBUG if decision.decision == "allow" else logging.INFO
            if logger.isEnabledFor(level):
                fields = {
                    "server": server,
                    "tool": tool,
                    "caller": caller and (caller.key or caller.client),
                    "agent": decision.agent,
                }
                log(level, decision.decision, **fields, reason=decision.reason, receipt=call.receipt)
        label = tool if tool and not stranger else OTHER_TOOL
        self._metrics.call(server or "", label, decision.decision, decision.reason)
        return decision, call

    async def _store(self, call: Call, decision: Decision) -> Decision:
        self._append(call, decision)
        try:
            await (self.stored_for_call() if decision.decision == "allow" else self._spool.stored())
        except BaseException as error:
            # The spool may still land the decision, so it must be followed by the truth.
            call.settle(Observation(Outcome.NOT_FORWARDED))
            if not isinstance(error, SpoolUnavailable):
                raise
            if decision.decision == "allow" and call.exchange.via == "endpoint":
                self._append(call, _UNSTORED)
            return _UNSTORED if decision.checks else decision
        call.exchange.receipt = call.receipt
        return decision

    def settle(self, call: Call, seen: Observation) -> None:
        """Record an outcome. After the one that closes a call, only a result that follows a cancellation counts."""
        result, side_effect = meaning(seen.outcome)
        if call in self.open_calls:
            if result != "PENDING":
                self.open_calls.remove(call)
        elif not (side_effect and call.outcome is Outcome.CANCELLED):
            return
        if side_effect is False and call.outcome is not None:
            side_effect = None  # An earlier round did reach the server.
        call.outcome = seen.outcome
        check: dict[str, str | int] = {"name": "UPSTREAM", "result": result, "outcome": seen.outcome}
        if call.status is not None:
            check["status"] = call.status
        if seen.code is not None:
            check["code"] = seen.code
        duration_s, server = time.monotonic() - call.started, call.exchange.server
        response_digest = None if seen.data is None else digest(call.salt, seen.data)
        fields = outcome_fields(call.id, check, side_effect, int(duration_s * 1e6), response_digest)
        if call.exchange.is_model:
            fields |= self._meter(call, seen)
        self._spool.append("outcome", fields)
        if self.trace is not None and result != "PENDING":
            self.trace(call, call.decision, seen)
        self._metrics.outcomes[server, result, seen.outcome] += 1
        if side_effect is not False and result != "PENDING":
            self._metrics.upstream_time.observe(server, duration_s)

    def _meter(self, call: Call, seen: Observation) -> Mapping[str, int | None]:
        used = seen.tokens or Tokens()
        tokens = {"input": used.input, "output": used.output, "cached": used.cached, "cache_write": used.cache_write}
        self._metrics.used(call.exchange.server, call.decision.agent, tokens, seen.cost_micros)
        counts = {f"{kind}_tokens": count for kind, count in tokens.items()}
        includes_cached = None if used.input is None else used.input_includes_cached
        return counts | {"input_includes_cached": includes_cached, "cost_micros": seen.cost_micros}

    def summarize(self, closing: bool = False) -> None:
        """Called every STRANGER_INTERVAL_S, and before the chain closes."""
        self._stranger_budget = min(STRANGER_BURST, self._stranger_budget + 1)
        if self._unrecorded and (self.available or (closing and self._spool.available)):
            self._spool.append("summary", {"refusals": {str(why): count for why, count in self._unrecorded.items()}})
            self._unrecorded.clear()

    def _append(self, call: Call, decision: Decision) -> None:
        exchange = call.exchange
        body, allowed = exchange.request.body, decision.decision == "allow"
        fields: Fields = {
            "call": call.id,
            "via": exchange.via,
            "kind": "model_call" if exchange.is_model else "tool_call",
            "provider": exchange.server,
            "model": exchange.tool,
            "caller": _caller_fields(exchange),
            "agent": decision.agent,
            "session_id": exchange.session,
            "decision": decision.decision,
            "reason": decision.reason,
            "checks": checked(decision.checks),
            "policy_digest": exchange.config.policy.digest,
            "request_digest": digest(call.salt, body) if isinstance(body, bytes) else None,
        }
        if not allowed:
            fields["side_effect"] = False
        if exchange.trace_parent is not None:
            fields["trace_id"] = exchange.trace_parent[3:35]
        call.receipt, call.decision = self._spool.append("decision", fields), decision
        if allowed and exchange.via == "proxy":
            self.open_calls.add(call)


def _random_ids() -> Iterator[str]:
    """Of 16 bytes each. One system call makes many."""
    while True:
        yield from os.urandom(4096).hex(" ", 16).split()


def _caller_fields(exchange: Exchange) -> Fields | None:
    if (identity := exchange.identity) is not None:
        caller = identity.caller
        return {"issuer": caller.issuer, "subject": caller.subject, "client": caller.client, "scopes": identity.scopes}
    return {"key": exchange.caller.key} if exchange.caller and exchange.caller.key else None
