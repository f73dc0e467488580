"""What Prometheus scrapes. All but `health` tells of tenants, and so is served only on the admin listener."""

import time
from collections.abc import Sequence

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector, disable_created_metrics
from sqlalchemy import func, select

from sidecar.collector.chains import is_heard
from sidecar.collector.database import Database
from sidecar.collector.errors import Failure
from sidecar.collector.schema import chains, incidents, revisions, tenants

_PREFIX = "sidecar_collector_"
_BUCKETS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 1, 10)
_STORED = {
    "log_entries": "Entries in the log.",
    "policy_version": "The registry's version.",
    "live_chains": "Chains whose sidecar is reporting.",
    "unclosed_chains": "Chains whose sidecar went away without closing them.",
    "stale_chains": "Live chains whose sidecar runs another version of the collector's policy.",
    "backlog_receipts": "Receipts that live sidecars have yet to ship.",
    "incidents": "Forks and rollbacks on record.",
}


class Metrics:
    def __init__(self, database: Database) -> None:
        self._database = database
        disable_created_metrics()  # type: ignore[no-untyped-call]
        self.registry = registry = CollectorRegistry()
        self.health = CollectorRegistry()
        up = Gauge(_PREFIX + "database_up", "1 while the database answers.", registry=self.health)
        up.set_function(lambda: database.available)
        for each in (up, ProcessCollector(registry=self.health)):
            registry.register(each)

        def counter(name: str, meaning: str, labels: Sequence[str]) -> Counter:
            return Counter(_PREFIX + name, meaning, labels, registry=registry)

        self.requests = counter("requests_total", "Requests to the API.", ["operation", "error"])
        self._receipts = counter("receipts_total", "Receipts that this replica stored.", ["tenant"])
        self._commits = Histogram(
            _PREFIX + "commit_seconds", "Group commits of receipts.", buckets=_BUCKETS, registry=registry
        )
        self.streams = Gauge(_PREFIX + "open_streams", "Event streams and tails.", registry=registry)
        self._stored = [Gauge(_PREFIX + name, text, ["tenant"], registry=registry) for name, text in _STORED.items()]

    def committed(self, tenant: str, receipts: int, began: float) -> None:
        self._receipts.labels(tenant).inc(receipts)
        self._commits.observe(time.monotonic() - began)

    async def refresh(self) -> None:
        """Read what the database knows, which is the same on every replica."""
        latest = select(func.coalesce(func.max(revisions.c.version), 0)).where(revisions.c.tenant_id == tenants.c.id)
        version = latest.correlate(tenants).scalar_subquery()
        heard = is_heard()
        own = chains.c.tenant_id == tenants.c.id
        unclosed = select(func.count()).select_from(chains).where(own, ~chains.c.closed)
        figures = (
            unclosed.where(heard),
            unclosed.where(~heard),
            unclosed.where(heard, chains.c.policy_version != version),
            unclosed.where(heard).with_only_columns(func.coalesce(func.sum(chains.c.backlog), 0)),
            select(func.count()).select_from(incidents.join(chains)).where(own),
        )
        try:
            query = select(tenants.c.name, tenants.c.size, version, *(figure.scalar_subquery() for figure in figures))
            rows = await self._database.rows(query)
        except Failure:
            return
        for tenant, *values in rows:
            for gauge, value in zip(self._stored, values, strict=True):
                gauge.labels(tenant).set(float(value))
