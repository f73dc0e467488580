"""Chains: who owns each, how its sidecar is doing, and what has gone wrong with it."""

import hashlib
import hmac
import logging
from typing import Any

import msgspec
import orjson
from sqlalchemy import ColumnElement, func, insert, select, update

from sidecar.collector.clock import SECOND_US, from_us, now_us
from sidecar.collector.database import Record, Selection
from sidecar.collector.errors import Failure
from sidecar.collector.log import Appender, Store, Tenant
from sidecar.collector.schema import chains, entries, incidents
from sidecar.proxy import logs
from sidecar.receipts.ack import Ack, verify_ack
from sidecar.receipts.checks import CannotCheck, NotIntact
from sidecar.receipts.format import link
from sidecar.receipts.note import NoteError, VerifierKey
from sidecar.receipts.shipping import GONE_S, ChainInfo, Code, Enrolment, Heartbeat, Incident, Position

MAX_INCIDENTS = 32
"""Of each kind, for each chain. More would prove nothing more."""
_MAX_EVIDENCE_BYTES = 2**20


class _ClaimedAck(msgspec.Struct):
    payload: Ack


def not_enrolled(name: str) -> Failure:
    """Also the answer about a chain that another token owns."""
    return Failure(Code.NOT_ENROLLED, f"The chain {name} is not enrolled under this token. Enrol it, then repeat.")


def is_gone(seen_us: int, at_us: int) -> bool:
    return at_us - seen_us > GONE_S * SECOND_US


def is_heard() -> ColumnElement[bool]:
    """The opposite of `is_gone`, for a row of `chains` now."""
    return chains.c.seen_us >= now_us() - GONE_S * SECOND_US


def chain_named(tenant: Tenant, name: str) -> tuple[Any, ...]:
    return chains.c.tenant_id == tenant.id, chains.c.name == name


class Chains:
    def __init__(self, store: Store) -> None:
        self._store, self._database = store, store.database

    def position(self, tenant: Tenant, next_seq: int, prev: str | None) -> Position:
        return Position(next_seq, prev, str(self._store.signer(tenant).verifier))

    async def enrol(self, tenant: Tenant, owner: str, name: str, enrolment: Enrolment) -> Position:
        """Register a chain, or hand it to a new owner or workload that knows its secret. Repeating it does nothing."""
        secret, workload = bytes.fromhex(enrolment.secret), msgspec.json.encode(enrolment.workload, order="sorted")
        async with self._store.appending(tenant) as log:
            row = (await log.connection.execute(select(chains).where(*chain_named(tenant, name)))).first()
            if row and not (
                row.public_key == enrolment.public_key and hmac.compare_digest(self.secret(tenant, row), secret)
            ):
                raise Failure(Code.CONFLICT, f"The chain {name} is enrolled with another key. Use a new state folder.")
            values: dict[str, Any] = {"owner": owner, "workload": workload, "seen_us": log.time_us}
            if not row or (row.owner, row.workload) != (owner, workload):
                fields = {"chain": name, "public_key": enrolment.public_key, "tenant": tenant.name}
                position = log.record("enrolment", owner, **fields, workload=enrolment.workload)
            if row:
                await log.connection.execute(update(chains).where(chains.c.id == row.id).values(values))
                return self.position(tenant, row.next_seq, row.prev)
            values |= {"tenant_id": tenant.id, "name": name, "public_key": enrolment.public_key, "enrolment": position}
            sealed = self._store.keys.encrypt(secret, "chain", tenant.name, name, enrolment.public_key)
            await log.connection.execute(insert(chains).values(**values, secret=sealed, next_seq=0, closed=False))
        return self.position(tenant, 0, None)

    def secret(self, tenant: Tenant, row: Record) -> bytes:
        return self._store.keys.decrypt(row.secret, "chain", tenant.name, row.name, row.public_key)

    async def heartbeat(self, tenant: Tenant, owner: str, name: str, beat: Heartbeat) -> Position:
        noting = update(chains).where(*chain_named(tenant, name), chains.c.owner == owner)
        noting = noting.values(**msgspec.structs.asdict(beat), seen_us=now_us())
        async with self._database.writing() as connection:
            if not (row := (await connection.execute(noting.returning(chains.c.next_seq, chains.c.prev))).first()):
                raise not_enrolled(name)
        return self.position(tenant, row.next_seq, row.prev)

    async def report_rollback(self, tenant: Tenant, owner: str, name: str, ack_line: bytes) -> Position:
        """Record that the collector once acknowledged a receipt that it does not hold."""
        try:
            ack = msgspec.json.decode(ack_line, type=_ClaimedAck).payload
        except msgspec.DecodeError as error:
            raise Failure(Code.INVALID, f"`ack` is not an acknowledgement: {error}.") from None
        if ack.chain != name or not 0 <= ack.seq < 2**53:
            raise Failure(Code.INVALID, f"`ack` is not for a receipt of the chain {name}.")
        try:
            # A backup from before the tenant was made leaves the same key, under another origin.
            verify_ack(ack_line, VerifierKey(ack.log, self._store.signer(tenant).verifier.key), name)
            proven = True
        except (NotIntact, CannotCheck, NoteError):
            proven = False
        async with self._store.appending(tenant) as log:
            owned = select(chains).where(*chain_named(tenant, name), chains.c.owner == owner)
            if not (row := (await log.connection.execute(owned)).first()):
                raise not_enrolled(name)
            held = select(entries.c.line).where(entries.c.chain_id == row.id, entries.c.seq == ack.seq)
            found = (await log.connection.execute(held)).first()
            lost = found is None or (found.line is not None and link(found.line) != ack.hash)
            if lost and await self._is_new(log, row.id, "rollback", ack_line):
                await self._note(log, row, "rollback", ack_line, ack.seq, row.next_seq, proven=proven, ack=ack_line)
        return self.position(tenant, row.next_seq, row.prev)

    async def keep_fork(self, log: Appender, chain: Record, held: int, seq: int, line: bytes) -> None:
        """Put a signed receipt that contradicts its chain into the log."""
        if await self._is_new(log, chain.id, "fork", line):
            evidence = line.decode() if len(line) <= _MAX_EVIDENCE_BYTES else None
            position = log.record("fork", chain.owner, chain=chain.name, seq=seq, receipt=evidence, hash=link(line))
            await self._note(log, chain, "fork", line, seq, held, proven=True, position=position)

    async def _is_new(self, log: Appender, chain_id: int, kind: str, evidence: bytes) -> bool:
        query = select(incidents.c.digest).where(incidents.c.chain_id == chain_id, incidents.c.kind == kind)
        known = (await log.connection.scalars(query)).all()
        return len(known) < MAX_INCIDENTS and hashlib.sha256(evidence).hexdigest() not in known

    async def _note(
        self, log: Appender, chain: Record, kind: str, evidence: bytes, seq: int, held: int, **more: Any
    ) -> None:
        key = {"chain_id": chain.id, "kind": kind, "digest": hashlib.sha256(evidence).hexdigest()}
        await log.connection.execute(insert(incidents).values(**key, seq=seq, held=held, time_us=log.time_us, **more))
        logs.log(logging.ERROR, kind, tenant=log.tenant.name, chain=chain.name, seq=seq, held=held)

    async def page(self, tenant: Tenant, after: str | None, limit: int) -> list[ChainInfo]:
        query = _described(tenant).where(chains.c.name > (after or "")).order_by(chains.c.name).limit(limit)
        return [_info(row) for row in await self._database.rows(query)]

    async def one(self, tenant: Tenant, name: str) -> ChainInfo:
        if not (row := await self._database.row(_described(tenant).where(chains.c.name == name))):
            raise Failure(Code.NOT_FOUND, f"The tenant has no chain {name}.")
        return _info(row)

    async def incidents(self, tenant: Tenant, limit: int) -> list[Incident]:
        query = select(incidents, chains.c.name).join(chains).where(chains.c.tenant_id == tenant.id)
        return [
            Incident(r.kind, r.name, r.seq, r.held, from_us(r.time_us), r.proven, r.position, r.ack and r.ack.decode())
            for r in await self._database.rows(query.order_by(incidents.c.time_us.desc()).limit(limit))
        ]


def _described(tenant: Tenant) -> Selection:
    count = select(func.count()).where(incidents.c.chain_id == chains.c.id).scalar_subquery()
    return select(chains, count.label("incidents")).where(chains.c.tenant_id == tenant.id)


def _info(row: Record) -> ChainInfo:
    return ChainInfo(
        chain=row.name,
        public_key=row.public_key,
        workload=orjson.loads(row.workload),
        token=row.owner,
        enrolment_index=row.enrolment,
        state="closed" if row.closed else "gone" if is_gone(row.seen_us, now_us()) else "live",
        receipts=row.next_seq,
        last_seen=from_us(row.seen_us),
        policy_version=row.policy_version,
        policy_digest=row.policy_digest,
        backlog=row.backlog,
        incidents=row.incidents,
    )
