"""Starts the collector, the console and the sidecar over one folder, and stops them in the opposite order.

The folder is a sidecar's state folder, with the collector's inside it. Nothing in it changes until its lock is held
and the port is known to be free, so a start that is refused leaves a running one alone.
"""

import asyncio
import socket
import time
from collections.abc import AsyncIterator, Callable
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Struct

from sidecar.collector.access import Holder, mint_token
from sidecar.collector.api.app import api_application
from sidecar.collector.errors import Failure
from sidecar.collector.log import Tenant
from sidecar.collector.server import listening
from sidecar.collector.service import Collector, running
from sidecar.collector.startup import ADMIN_TOKEN, Options, unusable
from sidecar.console.app import mount, sign_in_link
from sidecar.dev.guard import GuardedRegistry, has_rights
from sidecar.dev.quick import OWN, Quick, started
from sidecar.identity.keys import Keyring, key_digest, mint_key
from sidecar.policy.document import Document
from sidecar.policy.facts import Caller
from sidecar.policy.fields import Secret
from sidecar.proxy.errors import StartError
from sidecar.proxy.link.follower import CONFIG_FILE
from sidecar.proxy.routes import PREFIX
from sidecar.proxy.server import serving
from sidecar.proxy.service import Service, until
from sidecar.receipts.shipping import NewToken, RegistryUpdate
from sidecar.receipts.spool import Spool, StateLocked
from sidecar.receipts.state import ignore_in_git, write_whole
from sidecar.settings import model
from sidecar.settings.model import Loaded, Server, Settings

HOST = "127.0.0.1"
COLLECTOR, KEY, SIDECAR_TOKEN, TARGET = "collector", "client.key", "sidecar.token", "server.sha256"
_BY = "sidecar dev"
_DRAIN_S = 5
_POLICY_WAIT_S = 10
# No variable's name holds a NUL, so this is none of the server's secrets.
_TOKEN = Secret(env="\0\0token")


class Wanted(Struct, frozen=True):
    name: str
    server: Server
    secrets: dict[Secret, str]
    quick: Quick
    folder: Path
    port: int

    def __repr__(self) -> str:
        return "Wanted(...)"


class Watched(Spool):
    """A spool that shows each receipt to an observer, which must not raise."""

    observer: Callable[[dict[str, Any]], None] | None = None

    def append(self, kind: str, fields: dict[str, Any]) -> str:
        receipt = super().append(kind, fields)
        if self.observer:
            self.observer(fields)
        return receipt


class Stack(Struct, frozen=True, kw_only=True):
    wanted: Wanted
    service: Service
    spool: Watched
    collector: Collector
    tenant: Tenant
    admin: Holder
    endpoint: str
    headers: dict[str, str]
    collector_url: str
    sign_in: str
    notes: list[str]


@asynccontextmanager
async def stack_for(wanted: Wanted, hurry: asyncio.Event) -> AsyncIterator[Stack]:
    """Raises StartError or StateError."""
    folder = wanted.folder.absolute()
    async with AsyncExitStack() as exits:
        try:
            spool = Watched.open(folder, OWN, "disk")
        except StateLocked:
            fix = "Stop it, or give this one another `--name` and `--port`."
            raise StartError(f"Another `sidecar dev` is using {wanted.folder}. {fix}") from None
        exits.push_async_callback(spool.close)
        if problem := _port_problem(wanted.port):
            raise StartError(f"Cannot listen on {HOST}:{wanted.port}: {problem}. Choose another `--port`.")
        try:
            notes = _prepare(folder, wanted.server)
            admin_token = _read(path := folder / COLLECTOR / ADMIN_TOKEN) or _keep(path, mint_token())
            options = Options(state_dir=folder / COLLECTOR, admin_token=admin_token)
            collector = await exits.enter_async_context(running(options))
            tenant = await collector.access.create_tenant(OWN)
            collector.registry = GuardedRegistry(collector, tenant, wanted.server)
            token = await _sidecar_token(collector, tenant, folder / SIDECAR_TOKEN)
            key = await _store_policy(collector, tenant, wanted, notes)
        except OSError as error:
            raise unusable(wanted.folder, error) from None
        except Failure as failure:
            raise StartError(str(failure)) from None
        # Beside the sidecar's port where that is free, so that an open tab works again after a restart.
        beside = wanted.port + 1 if 0 < wanted.port < 65535 and not _port_problem(wanted.port + 1) else 0
        url = await exits.enter_async_context(listening(mount(api_application(collector)), f"{HOST}:{beside}"))
        settings = Settings(
            listen=f"{HOST}:{wanted.port}",
            state_dir=str(folder),
            tenant=OWN,
            collector=model.Collector(url=url, token=_TOKEN),
            servers={wanted.name: wanted.server},
            drain_s=_DRAIN_S,
        )
        loaded = Loaded(settings, wanted.secrets | {_TOKEN: token}, has_policy=False)
        service, base = await exits.enter_async_context(serving(None, loaded, spool, hurry, with_admin=False))
        await until(lambda: not service.unready(), _POLICY_WAIT_S)
        if why := service.unready():
            raise StartError(why)
        yield Stack(
            wanted=wanted,
            service=service,
            spool=spool,
            collector=collector,
            tenant=tenant,
            admin=await collector.access.authenticate(admin_token),
            endpoint=base + PREFIX + wanted.name,
            headers={"Authorization": f"Bearer {key}", "X-Wardin-Agent-Id": OWN},
            collector_url=url,
            sign_in=await sign_in_link(collector, url, admin_token),
            notes=notes,
        )


def _port_problem(port: int) -> str | None:
    with socket.socket() as trial:
        trial.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        try:
            trial.bind((HOST, port))
        except OSError as error:
            return error.strerror
    return None


def _prepare(folder: Path, server: Server) -> list[str]:
    (folder / COLLECTOR).mkdir(0o700, exist_ok=True)
    ignore_in_git(folder)
    # The collector is never away, and the last run's policy may be wider than this one's.
    (folder / CONFIG_FILE).unlink(missing_ok=True)
    before, now = _read(folder / TARGET), key_digest(repr(server.url or server.command))
    if before != now:
        _keep(folder / TARGET, now)
    moved = "This name had another URL or command last time. Its history and policy carry on; `--name` starts afresh."
    return [moved] if before not in ("", now) else []


async def _sidecar_token(collector: Collector, tenant: Tenant, path: Path) -> str:
    with suppress(Failure):
        await collector.access.authenticate(token := _read(path))
        return token
    with suppress(Failure):
        await collector.access.revoke(tenant, _BY, OWN)
    made = await collector.access.create(tenant, _BY, NewToken(OWN, "sidecar"))
    assert made.token
    return _keep(path, made.token)


async def _store_policy(collector: Collector, tenant: Tenant, wanted: Wanted, notes: list[str]) -> str:
    """Return the key for clients. One that was revoked is never brought back."""
    state = await collector.registry.show(tenant)
    stored = msgspec.convert(state.document, Document) if state.version else None
    key = _read(wanted.folder / KEY)
    if not (stored and Keyring(stored.keys).identify(key, time.time()) == Caller(key=OWN)):
        key = _keep(wanted.folder / KEY, mint_key())
        notes += ["The earlier key no longer works. Give your client the new one."] * bool(stored)
    document, said = started(stored, wanted.quick, key, has_rights(wanted.server, state, RegistryUpdate()))
    notes += said
    await collector.registry.apply(tenant, _BY, RegistryUpdate(msgspec.json.decode(msgspec.json.encode(document))))
    return key


def _read(path: Path) -> str:
    return path.read_text(errors="replace").strip() if path.exists() else ""


def _keep(path: Path, value: str) -> str:
    write_whole(path, f"{value}\n".encode())
    return value
