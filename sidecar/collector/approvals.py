"""The queue of calls that wait for a person.

    pending -> approved -> used        Time takes `pending` and `approved` to `expired`.
       |          |
       +----------+------> denied

Invariants:
- Every change is made under the tenant's lock, with its entry in the log. So of all attempts, on all replicas, one
  spends an approval, and identical calls share one request.
- A row's time is up at `expires_us`, whether or not the sweep has come by.
- What the approver sees is stored encrypted, bound to the call, and only while the request is pending.
- An entry in the log names the call's receipt and not its caller, so that pruning a person leaves no name behind.
"""

import asyncio
import contextlib
import hashlib
import secrets
from collections.abc import Collection
from typing import Any

import msgspec
from msgspec import Struct
from msgspec.structs import asdict, astuple
from prometheus_client import Gauge
from sqlalchemy import ColumnElement, case, delete, func, insert, select, tuple_, update

from sidecar.collector.access import Holder, Own, own_of
from sidecar.collector.clock import SECOND_US, from_us, now_us
from sidecar.collector.database import Record
from sidecar.collector.errors import Failure
from sidecar.collector.log import COLLECTOR, TENANTS, Appender, Store, Tenant
from sidecar.collector.metrics import Metrics
from sidecar.collector.schema import approvals, tenants
from sidecar.collector.waiting import Waiting, is_pending
from sidecar.collector.webhook import Notices, Webhook
from sidecar.policy.facts import Caller
from sidecar.receipts.approvals import (
    MAX_HOLD_S,
    MAX_PAGE,
    Approval,
    ApprovalRequest,
    ApprovalUse,
    Escalated,
    Requester,
    Shown,
    Standing,
    State,
)
from sidecar.receipts.shipping import Code

MAX_PENDING_PER_CALLER = 20
MAX_PENDING = 1000
REFUSAL_S = 600
KEEP_S = 86_400
_SWEEP_S = 5
_OPEN = ("pending", "approved")
_BRIEF = [column for column in approvals.c if column.name != "shown"]


class ApprovalOptions(Struct, frozen=True, kw_only=True):
    hold_s: float = MAX_HOLD_S
    pending_s: float = 3600
    valid_s: float = 300
    webhook: Webhook | None = None


class _Summary(Struct, frozen=True):
    caller: Requester
    agent: str | None
    server: str
    tool: str
    receipt: str


class Approvals:
    """A method that takes a `holder` expects its role to have been checked: `approver` or `admin`."""

    def __init__(self, store: Store, metrics: Metrics, options: ApprovalOptions) -> None:
        self._store, self._database, self._options = store, store.database, options
        self.waiting, self.notices = Waiting(store.database), Notices(options.webhook, metrics)
        self._deleted = False
        self._gauges = [
            Gauge(f"sidecar_collector_{name}", meaning, ["tenant"], registry=metrics.registry)
            for name, meaning in (
                ("pending_approvals", "Calls that wait for a person."),
                ("oldest_pending_approval_seconds", "How long the oldest of them has waited, or 0."),
            )
        ]

    # For sidecars.

    async def request(self, tenant: Tenant, wanted: ApprovalRequest) -> Standing:
        """Queue a call, unless it is pending, approved or refused already."""
        call, match = wanted.call, self._match(tenant, wanted.call)
        ours = approvals.c.tenant_id == tenant.id
        same = select(*_BRIEF).where(ours, approvals.c.match == match, approvals.c.state.in_((*_OPEN, "denied")))
        if row := await self._database.row(same.where(approvals.c.expires_us > now_us())):
            return self._standing(row)  # Retries take no lock.
        caller = self._store.keys.number(astuple(Caller(**asdict(call.caller)).holder))
        summary = msgspec.json.encode(_Summary(call.caller, call.agent, call.server, call.tool, wanted.receipt))
        async with self._store.appending(tenant) as log:
            if row := (await log.connection.execute(same.where(approvals.c.expires_us > log.time_us))).first():
                return self._standing(row)
            counts = select(func.count(), func.count().filter(approvals.c.caller == caller))
            everyone, theirs = (await log.connection.execute(counts.where(ours, is_pending(log.time_us)))).one()
            if theirs >= MAX_PENDING_PER_CALLER:
                raise Failure(Code.QUEUE_FULL, f"This caller has {theirs} calls waiting for approval already.")
            if everyone >= MAX_PENDING:
                raise Failure(Code.QUEUE_FULL, f"This tenant has {everyone} calls waiting for approval already.")
            named = {"tenant_id": tenant.id, "id": secrets.token_hex(8), "match": match, "summary": summary}
            adding = insert(approvals).values(
                **named,
                caller=caller,
                state="pending",
                created_us=log.time_us,
                expires_us=log.time_us + int(self._options.pending_s * SECOND_US),
                shown=self._store.keys.encrypt(msgspec.json.encode(wanted.shown), *_binding(named)),
            )
            row = (await log.connection.execute(adding.returning(*_BRIEF))).one()
        self._tell(tenant, row)
        return self._standing(row)

    async def wait(self, tenant: Tenant, approval: str, wait_s: float) -> Standing:
        """How a request stands, as soon as it is not pending, or else after `wait_s`."""
        await self.waiting.until(tenant, lambda pending: approval not in pending, wait_s)
        return self._standing(_found(await self._database.row(select(*_BRIEF).where(*_named(tenant, approval)))))

    async def use(self, tenant: Tenant, by: str, approval: str, attempt: ApprovalUse) -> Standing:
        """Spend an approval. A crash after the commit loses the reply, and only the same attempt can have it again."""
        user = f"{by} {attempt.receipt}"
        async with self._store.appending(tenant) as log:
            row = await _locked(log, approval)
            if row.match != self._match(tenant, attempt.call):
                raise Failure(Code.CONFLICT, "This approval is for another call.")
            if _state(row, log.time_us) == "approved":
                row = await _move(log, row, "used", by, attempt.receipt, used_by=user)
        return self._standing(row, granted=row.used_by == user)

    # For people.

    async def list(
        self,
        tenant: Tenant,
        holder: Holder,
        state: State | None = "pending",
        before: str | None = None,
        limit: int = MAX_PAGE,
    ) -> list[Approval]:
        """Newest first. For the next page, give the last id as `before`."""
        order = approvals.c["created_us", "id"]
        query = select(approvals).where(approvals.c.tenant_id == tenant.id)
        if state is not None:
            query = query.where(_is_in(state, now_us()))
        if before is not None:
            last = _found(await self._database.row(select(*order).where(*_named(tenant, before))))
            query = query.where(tuple_(*order) < tuple(last))
        rows = await self._database.rows(query.order_by(*(column.desc() for column in order)).limit(limit))
        own = await own_of(self._database, holder)
        return [self._approval(row, own) for row in rows]

    async def get(self, tenant: Tenant, holder: Holder, approval: str) -> Approval:
        row = await self._database.row(select(approvals).where(*_named(tenant, approval)))
        return self._approval(_found(row), await own_of(self._database, holder))

    async def approve(self, tenant: Tenant, holder: Holder, approval: str, note: str | None = None) -> Approval:
        return await self._decide(tenant, holder, approval, "approved", note)

    async def deny(self, tenant: Tenant, holder: Holder, approval: str, note: str | None = None) -> Approval:
        """Refuse a request, or take back an approval that is not used yet."""
        return await self._decide(tenant, holder, approval, "denied", note)

    async def changed(self, tenant: Tenant, known: Collection[str], wait_s: float) -> frozenset[str] | None:
        """The pending ids, once they are not the `known` ones. None after `wait_s`, or if the collector stops."""
        return await self.waiting.until(tenant, frozenset(known).__ne__, wait_s)

    async def _decide(self, tenant: Tenant, holder: Holder, approval: str, to: State, note: str | None) -> Approval:
        if note is not None and not note.isprintable():
            raise Failure(Code.INVALID, "A note is one line, with no control characters.")
        own = await own_of(self._database, holder)
        async with self._store.appending(tenant) as log:
            row = await _locked(log, approval)
            state = _state(row, log.time_us)
            if to == "approved" and _is_own(caller := _summary(row).caller, own):
                raise Failure(Code.FORBIDDEN, f"This call is by `{caller}`, which is yours. Ask another approver.")
            if state == to:
                return self._approval(row, own)
            if state not in _OPEN:
                by = f" `{row.decided_by}` decided it." if row.decided_by else ""
                raise Failure(Code.CONFLICT, f"This request is {state}, and can no longer be {to}.{by}")
            lasts_us = int((self._options.valid_s if to == "approved" else REFUSAL_S) * SECOND_US)
            decided: dict[str, Any] = {"decided_by": holder.name, "decided_us": log.time_us, "note": note}
            row = await _move(log, row, to, holder.name, expires_us=log.time_us + lasts_us, **decided)
        self._deleted = True
        self._tell(tenant, row)
        return self._approval(row, own)

    # Upkeep.

    async def sweep(self) -> None:
        while True:
            with contextlib.suppress(Failure):
                await self._sweep()
            await asyncio.sleep(_SWEEP_S)

    async def _sweep(self) -> None:
        now = now_us()
        overdue = _is_overdue(now)
        old = approvals.c.state.in_(("denied", "used", "expired")) & (approvals.c.expires_us < now - KEEP_S * SECOND_US)
        concerned = tenants.c.id.in_(select(approvals.c.tenant_id).where(overdue | old))
        for found in await self._database.rows(TENANTS.where(concerned)):
            ours = approvals.c.tenant_id == found.id
            async with self._store.appending(Tenant(*found)) as log:
                await log.connection.execute(delete(approvals).where(ours, old))
                for row in (await log.connection.execute(select(*_BRIEF).where(ours, overdue))).all():
                    await _move(log, row, "expired", COLLECTOR)
                    self._deleted = True
        if self._deleted:
            self._deleted = False
            await self._database.scrub()

    async def measure(self) -> None:
        """Set the gauges from the database, which is the same on every replica."""
        now = now_us()
        joined = tenants.outerjoin(approvals, (approvals.c.tenant_id == tenants.c.id) & is_pending(now))
        figures = select(tenants.c.name, func.count(approvals.c.id), func.min(approvals.c.created_us))
        with contextlib.suppress(Failure):
            for name, count, oldest in await self._database.rows(figures.select_from(joined).group_by(tenants.c.name)):
                for gauge, value in zip(self._gauges, (count, (now - (oldest or now)) / SECOND_US), strict=True):
                    gauge.labels(name).set(value)

    def _match(self, tenant: Tenant, call: Escalated) -> str:
        """A keyed hash of 256 bits, so that the database gives no way to guess a short argument."""
        named = tenant.name, msgspec.to_builtins(call)
        return "".join(self._store.keys.number((part, named)).to_bytes(8, signed=True).hex() for part in range(4))

    def _standing(self, row: Record, granted: bool = False) -> Standing:
        return Standing(row.id, _state(row, now_us()), row.decided_by, row.note, self._options.hold_s, granted)

    def _approval(self, row: Record, own: Own | None) -> Approval:
        """With no reader, it is for a notice, which shows nothing of the arguments."""
        summary, state, shown = _summary(row), _state(row, now_us()), {}
        if own is not None and state == "pending":
            opened = self._store.keys.decrypt(row.shown, *_binding(row._mapping))
            shown = asdict(msgspec.json.decode(opened, type=Shown))
        return Approval(
            id=row.id,
            state=state,
            created=from_us(row.created_us),
            expires=from_us(row.expires_us),
            decided=row.decided_us and from_us(row.decided_us),
            decided_by=row.decided_by,
            note=row.note,
            own=own is not None and _is_own(summary.caller, own),
            **asdict(summary),
            **shown,
        )

    def _tell(self, tenant: Tenant, row: Record) -> None:
        self.waiting.look_now()
        self.notices.post(tenant.name, self._approval(row, None))


async def _locked(log: Appender, approval: str) -> Record:
    return _found((await log.connection.execute(select(*_BRIEF).where(*_named(log.tenant, approval)))).first())


async def _move(log: Appender, row: Record, to: State, by: str, receipt: str | None = None, **values: Any) -> Record:
    summary = _summary(row)
    about = {"receipt": receipt or summary.receipt, "server": summary.server, "tool": summary.tool}
    log.record("approval", by, approval=row.id, decision=to, **about)
    moving = update(approvals).where(*_named(log.tenant, row.id)).values(state=to, shown=None, **values)
    return (await log.connection.execute(moving.returning(*_BRIEF))).one()


def _named(tenant: Tenant, approval: str) -> tuple[ColumnElement[bool], ...]:
    return approvals.c.tenant_id == tenant.id, approvals.c.id == approval


def _found(row: Record | None) -> Record:
    if row is None:
        raise Failure(Code.NOT_FOUND, "There is no such approval. `sidecar approvals list` shows those that wait.")
    return row


def _state(row: Record, now: int) -> State:
    return "expired" if row.state in _OPEN and row.expires_us <= now else row.state


def _is_overdue(now: int) -> ColumnElement[bool]:
    return approvals.c.state.in_(_OPEN) & (approvals.c.expires_us <= now)


def _is_in(state: State, now: int) -> ColumnElement[bool]:
    if state == "pending":
        return is_pending(now)
    return case((_is_overdue(now), "expired"), else_=approvals.c.state) == state


def _summary(row: Record) -> _Summary:
    return msgspec.json.decode(row.summary, type=_Summary)


def _binding(row: Any) -> tuple[str | int, ...]:
    return "approval", row["tenant_id"], row["id"], row["match"], hashlib.sha256(row["summary"]).hexdigest()


def _is_own(caller: Requester, own: Own) -> bool:
    return caller.key in own.keys or caller.subject in own.subjects
