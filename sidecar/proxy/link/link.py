"""A sidecar's link to its collector, from start to the last shipment."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import TYPE_CHECKING

from sidecar.proxy.http.outbound import Egress
from sidecar.proxy.link.api import Api
from sidecar.proxy.link.follower import CONFIG_FILE, Follower, merged
from sidecar.proxy.link.leftovers import ship_leftovers
from sidecar.proxy.link.queue import Queue
from sidecar.proxy.link.shipper import Shipper
from sidecar.proxy.logs import spawn
from sidecar.receipts.shipping import Config
from sidecar.settings.model import Loaded

if TYPE_CHECKING:
    from sidecar.proxy.service import Service

LAST_SHIPMENT_S = 4


class Link:
    def __init__(self, service: "Service", api: Api) -> None:
        self._service, self.api = service, api
        self._token = service.local.settings.collector and service.local.settings.collector.token
        self.config: Config | None = None
        self.shipper = Shipper(api, service.spool, self._policy)
        # A pod's author could put a policy of their own on the volume, and keep the collector away.
        kept_in = None if service.local.settings.pod else service.spool.state_dir / CONFIG_FILE
        self.follower = Follower(api, kept_in, self._take)

    def complete(self, local: Loaded) -> Loaded:
        """The file's settings with the collector's. Raises Fault."""
        self.api.token = local.secrets.get(self._token, self.api.token) if self._token else self.api.token
        return local if self.config is None else merged(local, self.config)

    async def _take(self, config: Config) -> bool:
        before, self.config = self.config, config
        if not (taken := await self._service.apply()):
            self.config = before
        return taken

    def _policy(self) -> tuple[int | None, str]:
        followed = self.config is not None and not self._service.local.has_policy
        return self.config.version if self.config and followed else None, self._service.gateway.config.policy.digest

    async def ship_leftovers(self) -> None:
        """Opening a chain adds to it, so first wait until the collector is known to take receipts."""
        spool = self._service.spool
        while self.shipper.next_seq <= spool.start_seq:
            await asyncio.sleep(0.2)
        tenant = self._service.local.settings.tenant
        await ship_leftovers(spool.state_dir, tenant, lambda left: Shipper(self.api, left, self._policy))

    def export(self) -> None:
        watch, shipper = self._service.metrics.watch, self.shipper
        watch("unshipped_receipts", "Receipts that the collector has not acknowledged.", lambda: shipper.backlog)
        watch("shipped_timestamp_seconds", "When shipping last caught up.", lambda: shipper.shipped_at)
        watch("shipping_failures_total", "Failed attempts to ship.", lambda: shipper.failures)
        watch("collector_rollbacks_total", "Times the collector had lost receipts.", lambda: shipper.rollbacks)
        watch("held_calls", "Calls held open for an approval.", lambda: self._service.gateway.relay.tracker.holds.held)
        watch("policy_version", "The collector's version in force, or -1.", lambda: _or(self._policy()[0], -1))
        watch("policy_timestamp_seconds", "When the policy was last fetched.", lambda: self.follower.fetched_at)


def _or(value: int | None, default: int) -> int:
    return default if value is None else value


@asynccontextmanager
async def linked(service: "Service") -> AsyncIterator[None]:
    """Close the spool within this, so that its last receipt is shipped."""
    local, settings = service.local, service.local.settings
    assert settings.collector is not None
    token = local.secrets[settings.collector.token]
    async with Api(settings.collector.url, settings.tenant, token, Egress(settings.outbound)) as api:
        service.link = link = Link(service, api)
        link.export()
        service.gateway.governor.escalation.queue = Queue(api)
        if settings.durability == "collector":
            service.ledger.stored_for_call = link.shipper.stored
        await link.follower.begin()
        shipping = spawn(link.shipper.run())
        following = [spawn(link.follower.follow()), spawn(link.follower.poll()), spawn(link.ship_leftovers())]
        try:
            yield
        finally:
            for task in following:
                task.cancel()
            link.shipper.finish()
            await asyncio.wait([shipping], timeout=LAST_SHIPMENT_S)
            shipping.cancel()
