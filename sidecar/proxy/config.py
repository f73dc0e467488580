"""One version of the settings, compiled. A reload replaces it whole."""

import asyncio
from contextlib import suppress
from functools import partial
from time import time
from typing import TYPE_CHECKING

from sidecar.identity.claims import TokenRefused
from sidecar.policy.decide import Policy
from sidecar.policy.document import Judge
from sidecar.proxy.auth import Auth
from sidecar.proxy.gate.catalog import Catalog, catalogs_for
from sidecar.proxy.gate.drift import Drift
from sidecar.proxy.http.fetch import fetch
from sidecar.proxy.http.outbound import Egress
from sidecar.proxy.http.upstream import Pool
from sidecar.proxy.logs import spawn
from sidecar.proxy.origins import Origins
from sidecar.proxy.routes import Router
from sidecar.proxy.upstreams import Upstreams
from sidecar.settings.model import Loaded

if TYPE_CHECKING:
    from sidecar.proxy.gate.judging import Judging


def judging_for(loaded: Loaded, pool: Pool, before: "Judging | None") -> "Judging | None":
    """None if no policy needs a judge. A reload that leaves the judge alone keeps its queue, and so its bounds."""
    if not any(isinstance(policy, Judge) for policy in loaded.settings.policies):
        return None
    from sidecar.proxy.gate.judging import Judging

    return before if before and before.serves(loaded) else Judging(loaded, pool)


class Config:
    def __init__(self, loaded: Loaded, upstreams: Upstreams, before: "Config | None" = None) -> None:
        self.loaded, self.settings = loaded, loaded.settings
        self.policy = Policy(loaded.settings)
        self.judging: Judging | None = judging_for(loaded, upstreams.pool, before.judging if before else None)
        self.origins = Origins(loaded.settings)
        self.router = Router(loaded, upstreams)
        self.fetch = partial(fetch, Egress(loaded.settings.outbound), upstreams.pool)
        self.auth: Auth = Auth(loaded, self.router, self.fetch, before.auth if before else None)
        self.drift: Drift = Drift(loaded.settings, self.fetch, before.drift if before else None)
        self.catalogs: dict[str, Catalog] = catalogs_for(loaded, self.router, before.catalogs if before else {})
        self._tasks: list[asyncio.Task[None]] = []

    def start(self) -> None:
        """Begin to watch what decisions depend on: tools, published scopes and the provider's keys."""
        self._tasks = [spawn(job) for job in (*map(self.drift.watch, self.drift.policies), self._refresh_keys())]
        for catalog in self.catalogs.values():
            catalog.start()

    def stop(self) -> None:
        for task in self._tasks:
            task.cancel()
        for catalog in self.catalogs.values():
            catalog.stop()

    async def _refresh_keys(self) -> None:
        while self.auth.verifier is not None:
            with suppress(TokenRefused):  # Callers are told, and that is counted.
                await self.auth.verifier.refresh(time())
            await asyncio.sleep(5)
