"""Appending to a tenant's log.

Invariants:
- Every write for a tenant happens under the lock on its row, so that all replicas see one order. Heartbeats, which
  touch one chain's row alone, are the exception.
- Lines, tree nodes, the new size and whatever the lines record are committed together or not at all.
- Nothing of the tree is remembered between transactions, so a commit that fails, or lands and reports failure, leaves
  nothing stale behind.
"""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import lru_cache
from typing import Any

from msgspec import Struct
from sqlalchemy import bindparam, insert, select, update
from sqlalchemy.ext.asyncio import AsyncConnection

from sidecar.collector.clock import now_us
from sidecar.collector.database import Database, Record
from sidecar.collector.keys import Keys
from sidecar.collector.schema import entries, nodes, tenants
from sidecar.receipts.entries import seal_entry, time_is_due
from sidecar.receipts.merkle import EMPTY_ROOT, Frontier, leaf_hash
from sidecar.receipts.note import Signer

COLLECTOR = "(collector)"
"""Who did what nobody asked for. No token can have this name."""

TENANTS = select(*tenants.c["id", "name", "origin"])
"""Each row makes a Tenant."""

_LOCK = select(tenants).where(tenants.c.id == bindparam("tenant")).with_for_update(key_share=True)
_ADVANCE = update(tenants).where(tenants.c.id == bindparam("tenant"))
_ADD_ENTRY, _ADD_NODE = insert(entries), insert(nodes)


class Tenant(Struct, frozen=True, cache_hash=True):
    id: int
    name: str
    origin: str
    """The name of its log."""


def frontier_of(row: Record) -> Frontier:
    """The tree in a row of `tenants`."""
    step = len(EMPTY_ROOT)
    return Frontier(row.size, (row.frontier[at : at + step] for at in range(0, len(row.frontier), step)))


class Appender:
    """One transaction on one tenant."""

    def __init__(self, store: "Store", connection: AsyncConnection, tenant: Tenant, row: Record) -> None:
        self.connection, self.tenant = connection, tenant
        self.frontier = frontier_of(row)
        self._database, self._signer = store.database, store.signer(tenant)
        self._stamped_us: int | None = row.stamped_us
        self.time_us = max(now_us(), self._stamped_us or 0)
        self._entries: list[dict[str, Any]] = []
        self._nodes: list[dict[str, Any]] = []

    def record(self, kind: str, by: str, /, **fields: Any) -> int:
        """Append one of the collector's own entries, and return its position."""
        self._stamp()
        line = seal_entry(self._signer, kind, self.frontier.size, self.time_us * 1000, by, **fields)
        return self._add(kind, line, leaf_hash(line), None, None, None)

    def add_receipt(self, kind: str, line: bytes, leaf: bytes, chain_id: int, seq: int, call: int | None) -> int:
        if not self._entries:
            self._stamp()
        return self._add(kind, line, leaf, chain_id, seq, call)

    def _stamp(self) -> None:
        if time_is_due(self._stamped_us and self._stamped_us * 1000, self.time_us * 1000):
            self._stamped_us = self.time_us
            self.record("time", COLLECTOR)

    def _add(self, kind: str, line: bytes, leaf: bytes, chain_id: int | None, seq: int | None, call: int | None) -> int:
        tenant_id, position = self.tenant.id, self.frontier.size
        self._entries.append(
            {
                "tenant_id": tenant_id,
                "position": position,
                "time_us": self.time_us,
                "type": kind,
                "chain_id": chain_id,
                "seq": seq,
                "call": call,
                "leaf": leaf,
                "line": line,
            }
        )
        for level, number, node in self.frontier.append(leaf):
            self._nodes.append({"tenant_id": tenant_id, "level": level, "number": number, "hash": node})
        return position

    async def flush(self) -> None:
        """Let this transaction's queries see what was appended so far."""
        if self._entries:
            await self._database.many(self.connection, _ADD_ENTRY, self._entries)
            await self._database.many(self.connection, _ADD_NODE, self._nodes)
            tree = {"size": self.frontier.size, "frontier": b"".join(self.frontier.hashes)}
            await self.connection.execute(_ADVANCE, {"tenant": self.tenant.id, "stamped_us": self._stamped_us, **tree})
            self._entries, self._nodes = [], []


class Store:
    """What every service stands on: the database, the keys, and the right to append."""

    def __init__(self, database: Database, keys: Keys) -> None:
        self.database, self.keys = database, keys
        self.signer = lru_cache(maxsize=1024)(self._signer)

    def _signer(self, tenant: Tenant) -> Signer:
        return Signer(tenant.origin, self.keys.log_key(tenant.name))

    @asynccontextmanager
    async def appending(self, tenant: Tenant) -> AsyncIterator[Appender]:
        async with self.database.writing() as connection:
            row = (await connection.execute(_LOCK, {"tenant": tenant.id})).one()
            appender = Appender(self, connection, tenant, row)
            yield appender
            # A crash before the commit leaves nothing. One just after leaves all, with no reply: the caller repeats.
            await appender.flush()
