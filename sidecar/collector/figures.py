"""Reading the running totals. The cost of each answer grows with how varied the calls are, not with their number."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from datetime import datetime
from functools import lru_cache
from typing import Any

import orjson
from msgspec import Struct
from sqlalchemy import (
    BigInteger,
    ColumnElement,
    bindparam,
    case,
    cast,
    func,
    literal_column,
    select,
    tuple_,
    union_all,
)

from sidecar.collector.batch import column, session_number
from sidecar.collector.chains import is_heard
from sidecar.collector.clock import from_us, now_us
from sidecar.collector.database import Record, Selection
from sidecar.collector.log import Store, Tenant
from sidecar.collector.schema import FACET_OF_CALL, approvals, calls, chains, facets, tallies
from sidecar.collector.search import among
from sidecar.collector.tallies import BANDS, DAY_US, MINUTE_US, Series, Totals, name_number, percentile_us
from sidecar.collector.waiting import is_pending

_TOTALS = tallies.c[*Totals._fields]
_BEGAN = select(func.min(calls.c.time_us)).where(calls.c.session == tallies.c.subject).scalar_subquery()
_SESSIONS = select(*tallies.c["subject", "label", "last_us"], _BEGAN, *_TOTALS)


class Group(Struct, frozen=True):
    """The calls that share some values."""

    names: tuple[Any, ...]
    totals: Totals
    last: datetime


class Step(Struct, frozen=True):
    agent: str | None
    server: str | None
    tool: str | None
    decision: str | None
    result: str | None


class Session(Struct, frozen=True):
    """`cursor` leads to the sessions after this one."""

    id: str
    totals: Totals
    first: datetime
    last: datetime
    lasted_us: int
    steps: list[Step]
    cursor: str


class Fleet(Struct, frozen=True):
    """`stale` counts live sidecars on another version. `unclosed` names some chains, the live ones first."""

    live: int
    gone: int
    closed: int
    stale: int
    backlog: int
    unclosed: list[str]


class Case(Struct, frozen=True):
    payload: dict[str, Any]
    calls: int
    last_us: int


class Figures:
    def __init__(self, store: Store, tenant: Tenant) -> None:
        self._rows, self._keys, self._tenant = store.database.rows, store.keys, tenant

    async def traffic(self, first_us: int, step_us: int, steps: int) -> list[Totals]:
        """Calls, denials and failures in each of some spans, which are whole minutes."""
        first, size = first_us // MINUTE_US, step_us // MINUTE_US
        step = ((tallies.c.period - first) // size).label("step")
        query = select(step, *(_sum(tallies.c[name]) for name in ("calls", "denied", "failed"))).group_by(step)
        query = query.where(*self._series(Series.MINUTE), tallies.c.period.between(first, first + size * steps - 1))
        found = {at: Totals(count, denied, failed=failed) for at, count, denied, failed in await self._rows(query)}
        return [found.get(at, Totals()) for at in range(steps)]

    async def groups(self, days: int, names: tuple[str, ...], limit: int, server: str | None = None) -> list[Group]:
        """The largest groups by some columns of `facets`, over today in UTC and the days before."""
        daily = select(tallies.c.subject, func.max(tallies.c.last_us).label("last_us"), *map(_sum, _TOTALS))
        daily = daily.where(*self._recent(Series.FACET, days))
        if server is not None:
            served = facets.c.tenant_id == self._tenant.id, facets.c.server == column(server)
            daily = daily.where(among(tallies.c.subject, select(facets.c.id).where(*served).correlate(None)))
        each = daily.group_by(tallies.c.subject).subquery()
        columns, sums = facets.c[*names], [_sum(each.c[name]) for name in Totals._fields]
        query = select(func.max(each.c.last_us), *sums, *columns).select_from(each).group_by(*columns)
        query = query.join(facets, (facets.c.tenant_id == self._tenant.id) & (facets.c.id == each.c.subject))
        rows = await self._rows(query.order_by(sums[0].desc(), *columns).limit(limit))
        return [Group(row[-len(names) :], Totals(*row[1 : -len(names)]), from_us(row[0])) for row in rows]

    async def p95_us(self, days: int) -> Callable[[str | None, str | None], int | None]:
        """A look-up by server and tool, over the calls that passed or failed."""
        query = select(tallies.c.subject, _sum(tallies.c.calls)).where(*self._recent(Series.DURATION, days))
        bands: dict[int, dict[int, int]] = defaultdict(dict)
        for subject, count in await self._rows(query.group_by(tallies.c.subject)):
            bands[subject // BANDS * BANDS][subject % BANDS] = count
        return lambda server, tool: percentile_us(bands[name_number(self._keys, server, tool)], 0.95)

    async def last_outcomes(self, limit: int) -> dict[str, tuple[datetime, str]]:
        """By server, the time and result of its latest call that has an outcome."""
        latest = select(tallies.c.last_us).where(*self._series(Series.SERVER)).order_by(tallies.c.last_us.desc())
        times = [time_us for (time_us,) in await self._rows(latest.limit(limit))]
        query = select(facets.c.server, calls.c.time_us, calls.c.result).select_from(calls)
        query = query.outerjoin(facets, FACET_OF_CALL)
        query = query.where(calls.c.tenant_id == self._tenant.id, calls.c.time_us.in_(times), calls.c.result != "")
        rows = await self._rows(query.order_by(calls.c.time_us, calls.c.position))
        return {server: (from_us(time_us), result) for server, time_us, result in rows if server is not None}

    async def sessions(self, limit: int, steps: int, after: tuple[int, int] | None) -> list[Session]:
        """The sessions that were last active, each with its latest steps, oldest first."""
        order = tallies.c["last_us", "subject"]
        query = _SESSIONS.where(*self._series(Series.SESSION), *([tuple_(*order) < after] if after else []))
        rows = await self._rows(query.order_by(*(part.desc() for part in order)).limit(limit))
        taken = await self._steps([row.subject for row in rows], steps) if rows else {}
        return [_session(row, taken.get(row.subject, [])) for row in rows]

    async def session(self, name: str) -> Session | None:
        number = session_number(self._keys, self._tenant, column(name) or "")
        named = tallies.c.period == 0, tallies.c.subject == number
        rows = await self._rows(_SESSIONS.where(*self._series(Series.SESSION), *named))
        return _session(rows[0], []) if rows else None

    async def _steps(self, sessions: list[int], limit: int) -> dict[int, list[Step]]:
        steps = defaultdict(list)
        wanted = {f"session_{at}": session for at, session in enumerate(sessions)}
        rows = await self._rows(_latest_steps(len(sessions), limit), wanted | {"tenant": self._tenant.id})
        for session, *step in rows:
            steps[session].append(Step(*step))
        return steps

    async def cases(self, limit: int) -> list[Case]:
        """The most frequent of the distinct decisions that are kept."""
        query = select(*tallies.c["label", "calls", "last_us"]).where(*self._series(Series.CASE))
        rows = await self._rows(query.order_by(tallies.c.calls.desc()).limit(limit))
        return [Case(orjson.loads(label), count, last_us) for label, count, last_us in rows]

    async def waiting(self) -> Sequence[Record]:
        """The `created_us` and `id` of each pending approval, oldest first."""
        order = approvals.c["created_us", "id"]
        pending = approvals.c.tenant_id == self._tenant.id, is_pending(now_us())
        return await self._rows(select(*order).where(*pending).order_by(*order))

    async def has_calls(self) -> bool:
        return bool(await self._rows(select(calls.c.position).where(calls.c.tenant_id == self._tenant.id).limit(1)))

    async def fleet(self, version: int, limit: int) -> Fleet:
        own, heard = chains.c.tenant_id == self._tenant.id, is_heard()
        live = ~chains.c.closed & heard
        states = live, ~chains.c.closed & ~heard, chains.c.closed, live & (chains.c.policy_version != version)
        counts = [*(func.count(case((state, 1))) for state in states), func.sum(case((live, chains.c.backlog)))]
        [row] = await self._rows(select(*counts).where(own))
        # Live ones keep their places between heartbeats.
        order = case((heard, 0), else_=-1).desc(), case((heard, 0), else_=chains.c.seen_us).desc(), chains.c.id.desc()
        names = await self._rows(select(chains.c.name).where(own, ~chains.c.closed).order_by(*order).limit(limit))
        return Fleet(row[0], row[1], row[2], row[3], int(row[4] or 0), [name for (name,) in names])

    def _series(self, series: Series) -> tuple[ColumnElement[bool], ...]:
        # A partial index is used only for a value that is written out.
        return tallies.c.tenant_id == self._tenant.id, tallies.c.series == literal_column(str(series.value))

    def _recent(self, series: Series, days: int) -> tuple[ColumnElement[bool], ...]:
        return *self._series(series), tallies.c.period > now_us() // DAY_US - days


def _session(row: Record, steps: list[Step]) -> Session:
    number, name, last, first, *sums = row
    return Session(name, Totals(*sums), from_us(first), from_us(last), last - first, steps, f"{last}_{number}")


def _sum(amount: Any) -> ColumnElement[int]:
    return cast(func.sum(amount), BigInteger).label(amount.name)


@lru_cache
def _latest_steps(sessions: int, limit: int) -> Selection:
    """One short walk of the index for each session, however long the session is."""
    newest = select(*calls.c["session", "time_us", "position", "facet", "result"])
    newest = newest.order_by(calls.c.time_us.desc(), calls.c.position.desc()).limit(limit)
    walks = (select(newest.where(calls.c.session == bindparam(f"session_{at}")).subquery()) for at in range(sessions))
    found = union_all(*walks).subquery()
    query = select(found.c.session, *facets.c["agent", "server", "tool", "decision"], found.c.result).select_from(found)
    query = query.outerjoin(facets, (facets.c.tenant_id == bindparam("tenant")) & (facets.c.id == found.c.facet))
    return query.order_by(found.c.time_us, found.c.position)
