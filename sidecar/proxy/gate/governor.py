"""Gathers the facts about a call, decides it, and has the decision stored."""

import asyncio
import time
from collections.abc import Awaitable, Hashable

from msgspec.structs import replace

from sidecar.policy.decide import Plan, narrow
from sidecar.policy.document import Judge, RateLimit
from sidecar.policy.facts import Context, Decision, Facts, denial
from sidecar.policy.reasons import Reason
from sidecar.protocol.outcome import Observation, Outcome
from sidecar.proxy.errors import Denied, Outdated, Refusal
from sidecar.proxy.exchange import Exchange
from sidecar.proxy.gate.escalation import Escalation
from sidecar.proxy.gate.holds import Progress
from sidecar.proxy.gate.usage import Session, Usage
from sidecar.proxy.intake import restore_arguments
from sidecar.proxy.ledger import Call, Ledger
from sidecar.proxy.lru import FairLru
from sidecar.proxy.relay.relay import Relay
from sidecar.receipts.writer import STALL_S

# For judge, approval and storage together. Clients give up at 60 s.
DEADLINE_S = 50
_MAX_PLACES, _PLACE_S = 10_000, 86_400


class Governor:
    def __init__(self, ledger: Ledger, relay: Relay) -> None:
        settings = relay.current().settings
        self.usage = Usage(settings.max_sessions, settings.session_idle_s)
        self.escalation = Escalation(ledger, relay.tracker)
        self._draining = False
        self._ledger, self._relay = ledger, relay
        # A judged call is counted before the model is asked. If it is left pending, one retry takes its place.
        self._places: FairLru[Hashable, dict[str, float]] = FairLru(_MAX_PLACES, _PLACE_S)

    @property
    def draining(self) -> bool:
        return self._draining

    @draining.setter
    def draining(self, draining: bool) -> None:
        self._draining = draining
        if draining:
            self._relay.tracker.holds.stop()

    async def govern(self, exchange: Exchange, progress: Progress) -> tuple[Decision, Call]:
        """Return only for a call that is allowed and whose decision is stored. Raises Held, Outdated or Refusal."""
        progress.deadline = progress.deadline or time.monotonic() + DEADLINE_S
        facts = await self._facts(exchange)
        plan = exchange.config.policy.plan(facts)
        if exchange.dropped and exchange.config.policy.needs(plan, exchange.dropped):
            await restore_arguments(exchange)
            return await self.govern(exchange, progress)
        judges = plan.of(Judge) if plan.restrictions else []
        if progress.ticket is not None:
            progress.keep_places(progress.counted)
        elif judges and self._places and not progress.counted:
            progress.keep_places(self._places.pop(_identity(exchange)) or {})
        decision, session = self._decide(exchange, facts, plan, progress)
        if judges and decision.decision == "allow":
            decision, session = await self._judge(exchange, facts, judges, session, progress)
        call = None
        if escalated := decision.decision == "escalate" or progress.ticket is not None:
            decision, call = await self.escalation.decide(exchange, decision, progress)
            if decision.decision == "allow":
                self._count(plan, facts, progress)

        if decision.decision == "allow" and self._ledger.available:
            if not facts.is_model:
                session.note(facts.tool)
            call = call or self._relay.tracker.take_continued(exchange)
        storing = self._ledger.record(exchange, decision, call)
        # Storage has a shorter limit of its own, so only a call that waited needs a timer.
        decision, call = await (_by(progress.deadline, storing) if judges or escalated else storing)
        if decision.decision != "allow" or call is None:
            raise Denied(decision)
        if escalated and progress.ended:
            call.settle(Observation(Outcome.NOT_FORWARDED))
            raise Denied(denial(progress.ended))
        return decision, call

    async def close(self, exchange: Exchange, progress: Progress, refusal: Refusal) -> None:
        """Record the refusal that ends an escalated call."""
        decision, call = self.escalation.close(progress, refusal)
        first = call.exchange  # It knows the caller even if their credential has since been revoked.
        first.config = exchange.config
        if progress.counted:
            self._places.put(_identity(first), first.caller, progress.counted, time.monotonic())
        await _by(progress.deadline, self._ledger.record(first, decision, call))
        exchange.receipt = first.receipt

    async def _facts(self, exchange: Exchange) -> Facts:
        """Raises Outdated if the settings have changed since the request was admitted."""
        config, tool = exchange.config, exchange.tool
        assert exchange.server is not None and tool is not None
        catalog = config.catalogs.get(exchange.server)
        facts = exchange.facts(tool, await catalog.definitions(tool) if catalog else None)
        if self._relay.current() is not config:
            raise Outdated
        return facts

    async def _judge(
        self, exchange: Exchange, facts: Facts, judges: list[Judge], session: Session, progress: Progress
    ) -> tuple[Decision, Session]:
        config = exchange.config
        assert config.judging is not None
        judges.sort(key=lambda judge: judge.dry_run)  # Those that count get the model's first free places.
        if progress.judged is None or progress.judged[0] is not config:
            agent, history = config.policy.plan(facts).so_far.agent, tuple(session.tools or ())
            deadline = progress.deadline - STALL_S
            findings = await config.judging.findings(judges, facts, agent, exchange.arguments, history, deadline)
            progress.judged = config, findings
        decision, session = await self._recheck(exchange, progress)
        for judge, finding in zip(judges, progress.judged[1], strict=True):
            # The scores stay in the receipt: a caller could tune its arguments on them.
            decision = replace(narrow(decision, "JUDGE", finding, judge.dry_run), details=decision.details)
        if progress.ended is Reason.APPROVAL_CANCELLED:
            # The server has had the cancellation already, so it would run the call to its end.
            cause = "The call was cancelled while it waited for the judge, and did not run."
            decision = Decision("deny", progress.ended, cause, decision.checks, decision.agent)
        return decision, session

    async def _recheck(self, exchange: Exchange, progress: Progress) -> tuple[Decision, Session]:
        """Decide again after a wait, in which a credential, the settings, a pin or the history may have changed."""
        await exchange.config.auth.identify(exchange.request, exchange.server)
        facts = await self._facts(exchange)
        return self._decide(exchange, facts, exchange.config.policy.plan(facts), progress)

    def _decide(self, exchange: Exchange, facts: Facts, plan: Plan, progress: Progress) -> tuple[Decision, Session]:
        """Nothing is awaited between reading a count and adding to it, so calls made at once cannot share one place."""
        policy, usage, now = exchange.config.policy, self.usage, time.monotonic()
        agent = plan.so_far.agent
        session = usage.session(facts.caller, agent, now)
        exchange.session = exchange.session or session.id
        if self._draining:
            return denial(Reason.SHUTTING_DOWN, agent=agent), session
        if not plan.restrictions:
            return plan.so_far, session
        context = Context(
            exchange.arguments,
            exchange.identity.claims if exchange.identity else {},
            None if session.tools is None else tuple(session.tools),
            lambda limit: 0 if limit.name in progress.counted else usage.wait_s(limit, facts, agent, now),
            exchange.like_keys,
        )
        decision = policy.decide(facts, context)
        if decision.decision == "allow":  # An escalated call is counted when it runs, however often it is sent.
            self._count(plan, facts, progress)
        return decision, session

    def _count(self, plan: Plan, facts: Facts, progress: Progress) -> None:
        now = time.monotonic()
        for limit in plan.of(RateLimit):
            if limit.name not in progress.counted:
                self.usage.count(limit, facts, plan.so_far.agent, now)
                progress.counted[limit.name] = now + limit.per_s


def _identity(exchange: Exchange) -> Hashable:
    return exchange.caller, exchange.claimed_agent, exchange.server, exchange.tool, exchange.arguments_digest()


async def _by(deadline: float, storing: Awaitable[tuple[Decision, Call | None]]) -> tuple[Decision, Call | None]:
    try:
        async with asyncio.timeout(deadline - time.monotonic()):
            return await storing
    except TimeoutError:
        return denial(Reason.RECEIPT_UNAVAILABLE), None
