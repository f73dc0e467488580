"""One running sidecar: its state, its upkeep, its reloads and its orderly stop."""

import asyncio
import logging
import math
import os
import time
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import AsyncExitStack, asynccontextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from msgspec.structs import replace

from sidecar.protocol.outcome import Observation, Outcome
from sidecar.proxy.config import Config
from sidecar.proxy.errors import StartError
from sidecar.proxy.gateway import Gateway
from sidecar.proxy.ledger import STRANGER_INTERVAL_S, Ledger
from sidecar.proxy.logs import log, spawn
from sidecar.proxy.metrics import Metrics
from sidecar.proxy.upstreams import Upstreams
from sidecar.receipts.spool import Spool
from sidecar.settings.errors import Fault
from sidecar.settings.load import SettingsError
from sidecar.settings.model import Loaded
from sidecar.settings.stray import stray_patterns
from sidecar.settings.watch import watch

if TYPE_CHECKING:
    from sidecar.proxy.link.link import Link

MAX_UNSHIPPED_BYTES = 2**30
# These are in use from the start, and a reload leaves them as they are.
NEED_RESTART = (
    *("listen", "admin_listen", "tls", "state_dir", "tenant", "durability", "collector"),
    *("max_connections", "max_sessions", "read_timeout_s"),
)


class Service:
    def __init__(self, loaded: Loaded, spool: Spool, upstreams: Upstreams) -> None:
        self.spool, self._upstreams = spool, upstreams
        self.metrics = metrics = Metrics()
        self.ledger = Ledger(spool, metrics)
        self.gateway = gateway = Gateway(self._compile(loaded), self.ledger, metrics)
        self._stale = False
        self._readmit, self._applying = asyncio.Event(), asyncio.Lock()
        self.local = loaded
        """The file's own settings."""
        self.link: Link | None = None

        metrics.watch("open_calls", "Allowed calls without an outcome yet.", lambda: len(self.ledger.open_calls))
        metrics.watch("open_streams", "Replies that are being relayed.", lambda: len(gateway.relay.taps))
        metrics.watch("tracked_calls", "Calls awaiting a later outcome.", lambda: len(gateway.relay.tracker.waiting))
        metrics.watch(
            "sessions", "Current sessions of callers and agents.", lambda: len(gateway.governor.usage.sessions)
        )
        metrics.watch("bindings", "Ids that servers issued to callers.", lambda: len(gateway.relay.bindings.table))
        upstreams.export(metrics)
        metrics.watch("tasks", "Tasks on the event loop.", lambda: len(asyncio.all_tasks()))
        metrics.watch("settings_stale", "1 while the settings file is not the one in force.", lambda: self._stale)
        metrics.watch("spool_available", "1 while receipts can be stored.", lambda: spool.available)
        metrics.watch("spool_receipts_total", "Receipts in the chain.", lambda: spool.seq)
        metrics.watch("spool_unsynced_receipts", "Receipts not yet synced to disk.", lambda: spool.unsynced)
        metrics.watch("spool_bytes", "The size of the receipts on disk.", lambda: spool.size_bytes)
        metrics.watch("spool_syncs_total", "Syncs of the spool.", lambda: spool.syncs)
        metrics.watch("spool_failures_total", "Failed writes and syncs.", lambda: spool.failures)

    def unready(self) -> str | None:
        if self.gateway.governor.draining:
            return "The sidecar is stopping."
        if self.link is not None and self.link.config is None and not self.local.has_policy:
            return "No policy has come from the collector yet."
        return None if self.ledger.available else "Receipts cannot be stored."

    async def follow(self, path: Path) -> None:
        async for change in watch(path, self.local):
            if isinstance(change, SettingsError):
                self._reload_failed(str(change))
                continue
            before, old, new = self.local, self.local.settings, change.settings
            kept = {name: getattr(old, name) for name in NEED_RESTART if getattr(new, name) != getattr(old, name)}
            if kept:
                log(logging.WARNING, "restart_needed", settings=", ".join(kept))
            self.local = replace(change, settings=replace(new, **kept))
            if not await self.apply():
                self.local = before

    async def apply(self) -> bool:
        """Put the file's settings in force, with the collector's. Return whether they could be."""
        async with self._applying:
            before = self.gateway.config
            try:
                config = Config(self.link.complete(self.local) if self.link else self.local, self._upstreams, before)
            except (Fault, StartError) as error:
                self._reload_failed(str(error))
                return False
            while not self._keep(config):
                await asyncio.sleep(1)
            before.stop()
            self.gateway.config, self._stale = config, False
            self.start(config)
        self.gateway.expire()
        self._readmit.set()
        if self.link:
            self.link.shipper.report_now()
        self.metrics.reloads["ok"] += 1
        log(logging.INFO, "reloaded", mode=config.settings.mode, policy_digest=config.policy.digest)
        return True

    def start(self, config: Config) -> None:
        usual = MAX_UNSHIPPED_BYTES if config.settings.collector else math.inf
        self.ledger.max_unshipped_bytes = config.settings.max_spool_bytes or usual
        # A collector may yet connect the servers that a pattern names.
        if config.settings.collector is None and (problem := stray_patterns(config.settings)):
            log(logging.WARNING, "stray_patterns", detail=problem)
        config.start()

    async def upkeep(self) -> None:
        while True:
            for _ in range(STRANGER_INTERVAL_S):
                await asyncio.sleep(1)
                self.gateway.expire()
            self.ledger.summarize()
            self._readmit.set()

    async def readmit(self) -> None:
        while await self._readmit.wait():
            self._readmit.clear()
            await self.gateway.readmit()

    async def drain(self, hurry: asyncio.Event) -> None:
        """Refuse new calls, wait for open requests, and end what remains."""
        self.gateway.governor.draining = True
        relay, calls = self.gateway.relay, self.ledger.open_calls

        def idle() -> bool:
            return not relay.busy and all(call.outcome is not None for call in calls)

        await until(lambda: idle() or hurry.is_set(), self.gateway.config.settings.drain_s)
        self.settle_open_calls()
        relay.stop()

    def settle_open_calls(self) -> None:
        for call in list(self.ledger.open_calls):
            call.settle(Observation(Outcome.SIDECAR_STOPPED))

    def _compile(self, loaded: Loaded) -> Config:
        config = Config(loaded, self._upstreams)
        self.spool.keep_policy(config.policy.digest, config.policy.canonical)
        return config

    def _keep(self, config: Config) -> bool:
        """Store a new policy. Until that works the old one is outdated, so no call is decided under it."""
        try:
            self.spool.keep_policy(config.policy.digest, config.policy.canonical)
        except OSError as error:
            if not self.ledger.paused:
                self._reload_failed(
                    f"The new policy cannot be stored ({error.strerror}). Calls are denied until it can."
                )
            self.ledger.paused = True
        else:
            self.ledger.paused = False
        return not self.ledger.paused

    def _reload_failed(self, why: str) -> None:
        self._stale = True
        self.metrics.reloads["failed"] += 1
        log(logging.ERROR, "reload_failed", detail=why)


def traces_wanted(variables: Mapping[str, str]) -> bool:
    named = ("OTEL_TRACES_EXPORTER", "OTEL_EXPORTER_OTLP_ENDPOINT", "OTEL_EXPORTER_OTLP_TRACES_ENDPOINT")
    off = variables.get("OTEL_SDK_DISABLED", "").lower() == "true" or variables.get(named[0]) == "none"
    return not off and any(map(variables.get, named))


async def _start_traces(service: Service, stack: AsyncExitStack) -> None:
    try:
        from sidecar.proxy.traces import Traces

        traces = Traces()
    except (ImportError, ValueError) as error:
        # A platform may set these variables for every pod, so this is no reason not to run.
        fix = "Install the `otel` extra." if isinstance(error, ImportError) else "One of them has a wrong value."
        log(logging.WARNING, "traces_off", detail=f"OTEL_ variables ask for traces. {fix}")
        return
    service.ledger.trace = traces.record
    stack.push_async_callback(traces.close)


async def until(condition: Callable[[], bool], timeout_s: float) -> None:
    deadline = time.monotonic() + timeout_s
    while not condition() and time.monotonic() < deadline:
        await asyncio.sleep(0.01)


@asynccontextmanager
async def running(path: Path | None, loaded: Loaded, spool: Spool) -> AsyncIterator[Service]:
    """The service, which closes the spool when it ends. With a path, it follows that settings file."""
    async with AsyncExitStack() as stack:
        stack.push_async_callback(spool.close)
        service = Service(loaded, spool, await stack.enter_async_context(Upstreams()))
        await service.gateway.config.drift.check_at_start()
        service.start(service.gateway.config)
        stack.callback(lambda: service.gateway.config.stop())
        if loaded.settings.collector is not None:
            from sidecar.proxy.link.link import linked

            await stack.enter_async_context(linked(service))
        stack.push_async_callback(spool.close)
        if traces_wanted(os.environ):
            await _start_traces(service, stack)
        stack.callback(service.ledger.summarize, closing=True)
        stack.callback(service.settle_open_calls)
        for job in (service.upkeep(), service.readmit(), *([service.follow(path)] if path else [])):
            stack.callback(spawn(job).cancel)
        yield service
