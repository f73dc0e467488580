"""One running collector: its services, wired together, and their upkeep. Nothing here knows HTTP."""

import asyncio
import contextlib
import logging
from collections.abc import AsyncIterator, Awaitable, Callable
from datetime import UTC, datetime, timedelta
from functools import partial

from sidecar.collector.access import Access
from sidecar.collector.approvals import Approvals
from sidecar.collector.budget import Budget
from sidecar.collector.chains import Chains
from sidecar.collector.changes import Changes
from sidecar.collector.database import Database
from sidecar.collector.errors import Failure
from sidecar.collector.ingest import Ingest
from sidecar.collector.kubernetes.api import Cluster
from sidecar.collector.kubernetes.reviews import Reviews
from sidecar.collector.kubernetes.tenants import Tenants
from sidecar.collector.log import COLLECTOR, Store
from sidecar.collector.metrics import Metrics
from sidecar.collector.policies import Policies
from sidecar.collector.proofs import Proofs
from sidecar.collector.registry import Registry
from sidecar.collector.retention import Retention
from sidecar.collector.search import Search
from sidecar.collector.startup import CHECKPOINTS, DATABASE, Options, prepare, unusable
from sidecar.proxy.logs import log, logger
from sidecar.receipts.shipping import MAX_BATCH_BYTES, Prune
from sidecar.receipts.state import ignore_in_git

RETENTION_INTERVAL_S = 3600
_RESTART_S = 10


class Collector:
    def __init__(self, store: Store, options: Options) -> None:
        self.store, self.metrics = store, Metrics(store.database)
        self.changes = Changes(store.database)
        self.access = Access(store, self.changes)
        self.policies = Policies(store)
        self.registry = Registry(store, self.changes, self.policies)
        self.chains = Chains(store)
        self.ingest = Ingest(store, self.chains, self.policies, self.metrics)
        self.proofs = Proofs(store, options.state_dir / CHECKPOINTS)
        self.search = Search(store, self.chains)
        self.retention = Retention(store, self.proofs)
        self.approvals = Approvals(store, self.metrics, options.approvals)
        self.batch_bytes = Budget(3 * MAX_BATCH_BYTES, "bytes of receipts under way")
        self.followers, self.tails = Budget(10_000, "event streams"), Budget(64, "tails")
        self.held_calls = Budget(10_000, "held calls")
        self.stopping = False

    def stop(self) -> None:
        """End the streams. Requests under way go on."""
        self.stopping = True
        self.changes.wake()
        self.approvals.waiting.stop()

    def unready(self) -> str | None:
        if self.stopping:
            return "The collector is stopping."
        return None if self.store.database.available else "The database does not answer."

    async def retain(self, days: float) -> None:
        while True:
            with contextlib.suppress(Failure):
                for tenant in await self.access.tenants():
                    old = Prune(before=datetime.now(UTC) - timedelta(days))
                    if lines := (await self.retention.prune(tenant, COLLECTOR, old)).lines:
                        log(logging.INFO, "pruned", tenant=tenant.name, lines=lines)
            await asyncio.sleep(RETENTION_INTERVAL_S)


@contextlib.asynccontextmanager
async def running(options: Options) -> AsyncIterator[Collector]:
    """A collector on the current loop. Raises StartError."""
    try:
        is_new = not options.state_dir.exists()
        for folder in (options.state_dir, options.state_dir / CHECKPOINTS):
            folder.mkdir(0o700, parents=True, exist_ok=True)
        if is_new:
            ignore_in_git(options.state_dir)
    except OSError as error:
        raise unusable(options.state_dir, error) from None
    async with contextlib.AsyncExitStack() as stack:
        database = Database(options.database or options.state_dir / DATABASE)
        stack.push_async_callback(database.close)
        collector = Collector(Store(database, await prepare(database, options)), options)
        stack.push_async_callback(collector.ingest.close)
        jobs: list[Callable[[], Awaitable[None]]] = [collector.changes.follow]
        jobs += [collector.approvals.sweep, collector.approvals.waiting.follow]
        if collector.approvals.notices.webhook:
            jobs.append(collector.approvals.notices.run)
        if options.retain_days:
            jobs.append(partial(collector.retain, options.retain_days))
        if options.kubernetes:
            reviews = Reviews((await stack.enter_async_context(Cluster())).call)
            declared = Tenants(options.kubernetes, collector.access, collector.registry, reviews)
            await declared.begin(collector.metrics.registry)
            jobs.append(declared.follow)
        for job in jobs:
            stack.push_async_callback(_cancel, asyncio.create_task(_reported(job)))
        yield collector


async def _cancel(task: "asyncio.Task[None]") -> None:
    task.cancel()
    await asyncio.wait([task])


async def _reported(job: Callable[[], Awaitable[None]]) -> None:
    """Run a job that never ends, and start it again if a fault ends it."""
    while True:
        try:
            await job()
        except Exception as error:
            logger.error("internal_error", exc_info=error)
            await asyncio.sleep(_RESTART_S)
