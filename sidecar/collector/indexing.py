"""Keeps `calls`, `facets` and `tallies` in step with the log, in the transaction that appends to it or prunes it."""

from collections.abc import Collection
from typing import Any

from sqlalchemy import ColumnElement, bindparam, case, delete, select, text

from sidecar.collector.batch import Facet, Receipt
from sidecar.collector.log import Appender, Store
from sidecar.collector.schema import FACET_OF_CALL, calls, facets, tallies
from sidecar.collector.tallies import Difference, Totals, grounds_of, measures_of

CallKey = tuple[int, int]
"""The number of a chain, and that of a call in it."""

_COLUMNS = calls.c.keys()
_BLANK = dict.fromkeys(_COLUMNS)
# As a sum, the tenant tempts no planner away from the index of calls' ids.
_STORED = (
    select(calls, *facets.c[*Facet._fields])
    .outerjoin(facets, FACET_OF_CALL)
    .where(calls.c.call.in_(bindparam("calls", expanding=True)), calls.c.tenant_id + 0 == bindparam("tenant"))
)
_FORGET = delete(calls).where(calls.c.chain_id == bindparam("chain_id"), calls.c.call == bindparam("call"))
_DROP_EMPTY = delete(tallies).where(
    *(column == bindparam(column.name) for column in tallies.primary_key), text("calls = 0")
)


class Pending:
    """What one transaction changes. A decision and its outcome that arrive together make one row, written once."""

    def __init__(self, tenant_id: int) -> None:
        self._tenant_id = tenant_id
        self.facets: dict[int, Facet] = {}
        self.firsts: dict[CallKey, dict[str, Any]] = {}
        """What a call's first decision fixes."""
        self.changes: dict[CallKey, dict[str, Any]] = {}
        self.grounds: dict[CallKey, str] = {}

    def note(self, chain_id: int, position: int, receipt: Receipt) -> None:
        if receipt.call is None:
            return
        row = self.changes.setdefault(key := (chain_id, receipt.call), {"chain_id": chain_id, "call": receipt.call})
        if decided := receipt.decided:
            self.firsts.setdefault(
                key, {"tenant_id": self._tenant_id, "time_us": decided.time_us, "position": position}
            )
            self.facets[decided.facet_id], self.grounds[key] = decided.facet, grounds_of(receipt.line)
            row["facet"], row["session"], row["session_id"] = decided.facet_id, decided.session, decided.session_id
            row["awaits_outcome"], row["decision_position"] = decided.awaits_outcome, position
        else:
            row.update(measures_of(receipt.line, receipt.result), outcome_position=position, result=receipt.result)


class Indexer:
    def __init__(self, store: Store) -> None:
        self._database, self._keys = store.database, store.keys
        self._add_facet = self._database.upsert(facets).on_conflict_do_nothing()

        adding = self._database.upsert(calls)
        fixed = ("tenant_id", "time_us", "position", "chain_id", "call")
        replaced = {name: adding.excluded[name] for name in _COLUMNS if name not in fixed}
        self._put_call = adding.on_conflict_do_update(index_elements=["call", "chain_id"], set_=replaced)

        adding = self._database.upsert(tallies)
        new, old = adding.excluded, tallies.c
        sums = {name: old[name] + new[name] for name in Totals._fields}
        latest = {"last_us": case((new.last_us > old.last_us, new.last_us), else_=old.last_us)}
        self._tally = adding.on_conflict_do_update(index_elements=list(tallies.primary_key), set_=sums | latest)

    async def write(self, log: Appender, pending: Pending) -> None:
        stored, difference, rows = await self._stored(log, pending.changes), Difference(self._keys), []
        for key, change in pending.changes.items():
            if key in stored:
                row, facet = stored[key]
                difference.count(row, facet, None, -1)
            elif key in pending.firsts:
                row = _BLANK | pending.firsts[key]
            else:
                continue
            row |= change
            if grounds := pending.grounds.get(key):
                row["grounds"], facet = self._keys.number(grounds), pending.facets[row["facet"]]
            difference.count(row, facet, grounds, 1)
            rows.append(row)
        known = [{"tenant_id": log.tenant.id, "id": id, **facet._asdict()} for id, facet in pending.facets.items()]
        await self._database.many(log.connection, self._add_facet, known)
        await self._database.many(log.connection, self._put_call, rows)
        await self._apply(log, difference)

    async def forget(self, log: Appender, keys: Collection[CallKey], *conditions: ColumnElement[bool]) -> None:
        """Remove those of some calls that meet the conditions."""
        stored, difference = (await self._stored(log, keys, *conditions)).values(), Difference(self._keys)
        for row, facet in stored:
            difference.count(row, facet, None, -1)
        await self._database.many(log.connection, _FORGET, [row for row, _ in stored])
        await self._apply(log, difference)

    async def _stored(
        self, log: Appender, keys: Collection[CallKey], *conditions: ColumnElement[bool]
    ) -> dict[CallKey, tuple[dict[str, Any], Facet]]:
        if not keys:
            return {}
        wanted = {"tenant": log.tenant.id, "calls": [call for _, call in keys]}
        return {
            (row.chain_id, row.call): (dict(zip(_COLUMNS, row, strict=False)), Facet(*row[len(_COLUMNS) :]))
            for row in await log.connection.execute(_STORED.where(*conditions) if conditions else _STORED, wanted)
            if (row.chain_id, row.call) in keys
        }

    async def _apply(self, log: Appender, difference: Difference) -> None:
        rows = difference.rows(log.tenant.id)
        await self._database.many(log.connection, self._tally, rows)
        await self._database.many(log.connection, _DROP_EMPTY, [row for row in rows if row["calls"] < 0])
