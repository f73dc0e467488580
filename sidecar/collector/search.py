"""Finding calls, joined to their outcomes.

A filter is first turned into the facets that match it. A page then comes from the newest calls of the tenant or the
session if it can, which suits a broad filter, and otherwise from an index by facet, which suits a narrow one. Neither
reads a line that is not shown.
"""

from collections.abc import Sequence
from typing import Annotated, Any

import orjson
from msgspec import Meta
from sqlalchemy import ColumnElement, Subquery, case, func, literal_column, or_, select, tuple_

from sidecar.collector.batch import column, session_number
from sidecar.collector.chains import Chains, chain_named, is_gone
from sidecar.collector.clock import from_us, now_us, to_us
from sidecar.collector.database import Record, Selection
from sidecar.collector.errors import Failure
from sidecar.collector.log import Store, Tenant
from sidecar.collector.schema import calls, chains, entries, facets
from sidecar.policy.fields import Section
from sidecar.receipts.format import call_salt
from sidecar.receipts.shipping import Call, CallPage, Code, ReceiptInfo, Salt, Time

RECENT_CALLS = 10_000
TAIL_STEP = 1000
_SHOWN_BYTES = 16 * 2**10
# A partial index is used only for a value that is written out.
_FAILED = calls.c.result == literal_column("'FAIL'")

Limit = Annotated[int, Meta(ge=1, le=1000)]


class Filter(Section, frozen=True, kw_only=True):
    """Each value must match exactly."""

    agent: str | None = None
    caller: Annotated[str | None, Meta(description="A key's name, or a token's subject or client.")] = None
    server: str | None = None
    tool: str | None = None
    kind: str | None = None
    decision: str | None = None
    reason: str | None = None
    session: str | None = None


class Query(Filter, frozen=True, kw_only=True):
    since: Annotated[Time | None, Meta(description="From this time on, by the sidecar's clock.")] = None
    until: Annotated[Time | None, Meta(description="Before this time.")] = None
    cursor: Annotated[str, Meta(pattern=r"^[0-9]{1,18}-[0-9]{1,18}\Z")] | None = None
    limit: Limit = 100


class Browsing(Query, frozen=True, kw_only=True):
    """What the console adds. `text` is any part of a name or reason, in either case."""

    text: Annotated[str, Meta(max_length=512)] | None = None
    failed: bool = False


class Search:
    def __init__(self, store: Store, enrolled: Chains) -> None:
        self._store, self._database, self._chains = store, store.database, enrolled

    async def find(self, tenant: Tenant, query: Query) -> CallPage:
        newest = select(calls.c.time_us, calls.c.position, calls.c.facet).where(*_period(query))
        newest = newest.order_by(calls.c.time_us.desc(), calls.c.position.desc())
        session, matching, wanted = self._session(tenant, query), _matching_facets(tenant, query), query.limit + 1
        within = newest.where(calls.c.tenant_id == tenant.id if session is None else calls.c.session == session)

        async def page(found: Selection) -> Sequence[Record]:
            return await self._database.rows(_joined(tenant, found.limit(wanted).subquery()))

        if isinstance(query, Browsing) and query.failed:
            rows = await page(within.where(_FAILED, *_has_facet(matching)))
        elif matching is None:
            rows = await page(within)
        else:
            recent = within.limit(RECENT_CALLS).subquery()
            sifted = select(recent).where(among(recent.c.facet, matching))
            rows = await page(sifted.order_by(recent.c.time_us.desc(), recent.c.position.desc()))
            if len(rows) < wanted:
                narrowed = newest if session is None else newest.where(calls.c.session.bitwise_not() == ~session)
                rows = await page(narrowed.where(self._database.looked_up(calls.c.facet, matching)))
        shown = sorted(rows, key=lambda row: (row.time_us, row.position), reverse=True)[: query.limit]
        cursor = f"{shown[-1].time_us}-{shown[-1].position}" if len(rows) == wanted else None
        return CallPage([_call(row) for row in shown], cursor)

    async def touched(self, tenant: Tenant, wanted: Filter, first: int, end: int) -> list[tuple[int, Call]]:
        """The calls whose latest receipt lies in a run of the log, each after that receipt's position."""
        latest = func.coalesce(
            case((calls.c.outcome_position > calls.c.decision_position, calls.c.outcome_position)),
            calls.c.decision_position,
        )
        found = _calls_of_entries(tenant).where(entries.c.position >= first, entries.c.position < end)
        # As sums, these tempt no planner to start from the calls, which may be many, when the run is short.
        if (session := self._session(tenant, wanted)) is not None:
            found = found.where(calls.c.session + 0 == session)
        found = found.where(entries.c.position + 0 == latest, *_has_facet(_matching_facets(tenant, wanted)))
        shown = _joined(tenant, found.limit(TAIL_STEP).subquery())
        rows = await self._database.rows(shown.add_columns(latest.label("latest")))
        return [(row.latest, _call(row)) for row in sorted(rows, key=lambda row: row.latest)]

    async def receipt(self, tenant: Tenant, chain: str, seq: int) -> ReceiptInfo:
        entry = await self._entry(tenant, chain, seq)
        found = _calls_of_entries(tenant).where(entries.c.position == entry.position)
        row = await self._database.row(_joined(tenant, found.subquery()))
        return ReceiptInfo(entry.position, entry.line.decode(), _call(row) if row else None)

    async def salt(self, tenant: Tenant, chain: str, seq: int) -> Salt:
        """What opens the digests of the one call that this receipt is part of."""
        entry = await self._entry(tenant, chain, seq)
        if not isinstance(call := orjson.loads(entry.line)["payload"].get("call"), str):
            raise Failure(Code.NOT_FOUND, f"The receipt {chain}:{seq} is not part of a call, so it has no salt.")
        return Salt(call, call_salt(self._chains.secret(tenant, entry), call).hex())

    async def _entry(self, tenant: Tenant, chain: str, seq: int) -> Record:
        query = select(*entries.c["position", "line"], *chains.c["name", "public_key", "secret"])
        query = query.join_from(chains, entries, entries.c.chain_id == chains.c.id)
        if not (row := await self._database.row(query.where(*chain_named(tenant, chain), entries.c.seq == seq))):
            raise Failure(
                Code.NOT_FOUND, f"The log has no receipt {chain}:{seq}. Its sidecar may not have sent it yet."
            )
        if row.line is None:
            raise Failure(Code.PRUNED, f"The receipt {chain}:{seq} was pruned. Its hash is entry {row.position}.")
        return row

    def _session(self, tenant: Tenant, wanted: Filter) -> int | None:
        name = column(wanted.session)
        return None if name is None else session_number(self._store.keys, tenant, name)


def among(facet: ColumnElement[Any], matching: Selection) -> ColumnElement[bool]:
    """`IN` as a test of each row against a set that is built once. A planner cannot turn this into a join."""
    return facet.in_(matching).is_(True)


def _has_facet(matching: Selection | None) -> list[ColumnElement[bool]]:
    """A filter for calls that some other index has found."""
    return [] if matching is None else [among(calls.c.facet, matching)]


def _matching_facets(tenant: Tenant, wanted: Filter) -> Selection | None:
    conditions = [
        facets.c[name] == value
        for name in ("agent", "server", "tool", "kind", "decision", "reason")
        if (value := column(getattr(wanted, name))) is not None
    ]
    if (caller := column(wanted.caller)) is not None:
        conditions.append(or_(facets.c.caller_key == caller, facets.c.subject == caller, facets.c.client == caller))
    if isinstance(wanted, Browsing) and (text := column(wanted.text)):
        names = facets.c["agent", "caller_key", "subject", "client", "server", "tool", "reason"]
        conditions.append(or_(*(name.icontains(text, autoescape=True) for name in names)))
    return select(facets.c.id).where(facets.c.tenant_id == tenant.id, *conditions) if conditions else None


def _period(query: Query) -> list[ColumnElement[bool]]:
    conditions = [calls.c.time_us >= to_us(query.since)] if query.since else []
    # One upper bound, since an index is entered by only one.
    ends = [(to_us(query.until), 0)] if query.until else []
    if query.cursor:
        time_us, position = map(int, query.cursor.split("-"))
        ends.append((time_us, position))
    if ends:
        conditions.append(tuple_(calls.c.time_us, calls.c.position) < min(ends))
    return conditions


def _calls_of_entries(tenant: Tenant) -> Selection:
    same = (calls.c.chain_id == entries.c.chain_id) & (calls.c.call == entries.c.call)
    query = select(calls.c.time_us, calls.c.position).join_from(entries, calls, same)
    return query.where(entries.c.tenant_id == tenant.id)


def _joined(tenant: Tenant, found: Subquery) -> Selection:
    """All that is shown of the calls that were found. The joins are outer ones, which fixes their order."""
    same = (calls.c.time_us == found.c.time_us) & (calls.c.position == found.c.position)
    query = (
        select(*calls.c["time_us", "position", "session_id", "awaits_outcome", "result"])
        .add_columns(*facets.c, *chains.c["name", "closed", "seen_us"])
        .outerjoin_from(found, calls, (calls.c.tenant_id == tenant.id) & same)
        .outerjoin(facets, (facets.c.tenant_id == tenant.id) & (facets.c.id == calls.c.facet))
        .outerjoin(chains, chains.c.id == calls.c.chain_id)
    )
    for part in ("decision", "outcome"):
        entry = entries.alias(f"{part}s")
        line = case((func.length(entry.c.line) <= _SHOWN_BYTES, entry.c.line))
        query = query.outerjoin(
            entry, (entry.c.tenant_id == tenant.id) & (entry.c.position == calls.c[f"{part}_position"])
        )
        query = query.add_columns(entry.c.seq.label(f"{part}_seq"), line.label(f"{part}_line"))
    return query


def _call(row: Record) -> Call:
    result = row.result or ("OPEN" if row.awaits_outcome else None)
    if result in ("OPEN", "PENDING") and (row.closed or is_gone(row.seen_us, now_us())):
        result = "UNKNOWN"
    return Call(
        receipt=f"{row.name}:{row.decision_seq}",
        index=row.position,
        time=from_us(row.time_us),
        kind=row.kind,
        agent=row.agent,
        caller=row.caller_key or row.subject or row.client,
        server=row.server,
        tool=row.tool,
        decision=row.decision,
        reason=row.reason,
        session=row.session_id,
        result=result,
        outcome_receipt=None if row.outcome_seq is None else f"{row.name}:{row.outcome_seq}",
        decision_payload=row.decision_line and orjson.loads(row.decision_line)["payload"],
        outcome_payload=row.outcome_line and orjson.loads(row.outcome_line)["payload"],
    )
