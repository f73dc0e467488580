"""Tenants that a file declares: their namespaces, policies and connected servers.

A mistake in one tenant's policy or servers leaves that tenant as it was, and touches no other. What has not changed
in the file is not applied again, so a restart keeps what an admin saved since.
"""

import asyncio
import logging
from pathlib import Path

import msgspec
from msgspec.structs import replace
from prometheus_client import CollectorRegistry, Gauge

from sidecar.collector.access import Access
from sidecar.collector.errors import Failure
from sidecar.collector.kubernetes.reviews import Reviews, Workload
from sidecar.collector.log import Tenant
from sidecar.collector.registry import Registry
from sidecar.policy.document import Document
from sidecar.policy.fields import Name, Secret, Section
from sidecar.proxy.errors import StartError
from sidecar.proxy.logs import log
from sidecar.receipts.shipping import Code, ConnectedServer, RegistryUpdate
from sidecar.settings import files, tree
from sidecar.settings.errors import Fault, Stamps
from sidecar.settings.load import MAX_FILE_BYTES
from sidecar.settings.model import Provider, Server
from sidecar.settings.tree import Node
from sidecar.settings.typed import read_as

_BY = "(kubernetes)"
POLL_S = 1


class _Declared(Section, frozen=True, kw_only=True):
    """What is left out stays as it is, for `sidecar apply` and the console to manage."""

    namespaces: tuple[str, ...] = ()
    policy: Document | None = None
    servers: dict[Name, Server] | None = None
    providers: dict[Name, Provider] | None = None


class Tenants:
    def __init__(self, path: Path, access: Access, registry: Registry, reviews: Reviews) -> None:
        self._path, self._access, self._registry, self._reviews = path, access, registry, reviews
        self._by_namespace: dict[str, Tenant] = {}
        self._stamps: Stamps = {}
        self._stale = False

    async def _admit(self, token: str) -> tuple[Workload, Tenant]:
        """Raises Failure."""
        workload = await self._reviews.workload(token)
        if workload.namespace not in self._by_namespace:
            fix = "Add it to a tenant's `namespaces`."
            raise Failure(Code.UNAUTHENTICATED, f"The namespace `{workload.namespace}` belongs to no tenant. {fix}")
        return workload, self._by_namespace[workload.namespace]

    async def begin(self, metrics: CollectorRegistry) -> None:
        """Raises StartError."""
        meaning = "1 while some of what the tenants' file declares is not in force."
        Gauge("sidecar_collector_tenants_stale", meaning, registry=metrics).set_function(lambda: self._stale)
        self._access.pods = self._admit
        try:
            await self._apply()
        except (Fault, Failure) as error:
            raise StartError(f"{self._path}: {error}") from None

    async def follow(self) -> None:
        while True:
            await asyncio.sleep(POLL_S)
            if self._stamps and all(files.stamp(path) == version for path, version in self._stamps.items()):
                continue
            try:
                await self._apply()
            except (Fault, Failure) as error:
                self._failed(None, error)

    async def _apply(self) -> None:
        stamps: Stamps = {}
        self._stamps = stamps
        root = await asyncio.to_thread(lambda: tree.parse(files.read_text(self._path, MAX_FILE_BYTES, (), stamps)))
        nodes, owners = _declarations(root)
        tenants = {name: await self._access.create_tenant(name) for name in nodes}
        self._stale = False
        for name, node in nodes.items():
            try:
                applied = await self._registry.declare(tenants[name], _BY, _update(node, self._path.parent, stamps))
            except (Fault, Failure) as error:
                self._failed(name, error)
            else:
                effect = {"version": applied.version, "changed": bool(applied.differences)}
                log(logging.INFO, "tenant_applied", tenant=name, **effect, warnings=applied.warnings or None)
        self._by_namespace = {namespace: tenants[name] for namespace, name in owners.items()}

    def _failed(self, tenant: str | None, error: Fault | Failure) -> None:
        self._stale = True
        if isinstance(error, Failure) and error.code == Code.UNAVAILABLE:
            self._stamps = {}  # So that it is tried again.
        log(logging.ERROR, "tenant_not_applied", tenant=tenant, detail=str(error))


def _declarations(root: Node) -> tuple[dict[str, Node], dict[str, str]]:
    """Each tenant's part of the file, and each namespace's tenant. Raises Fault."""
    nodes = root.value
    if not isinstance(nodes, dict):
        raise Fault((), "this must map each tenant's name to its `namespaces`, `policy` and `servers`.")
    owners: dict[str, str] = {}
    for name, node in nodes.items():
        read_as(Node(node.line, name), Name, (name,), Path())
        listed = node.value.get("namespaces") if isinstance(node.value, dict) else None
        for namespace in read_as(listed, list[str], (name, "namespaces"), Path()) if listed else ():
            if owners.setdefault(namespace, name) != name:
                raise Fault((name, "namespaces"), f"`{namespace}` already belongs to `{owners[namespace]}`. Keep one.")
    return nodes, owners


def _update(node: Node, folder: Path, stamps: Stamps) -> RegistryUpdate:
    declared = read_as(node, _Declared, (), folder)
    secrets = {secret: files.read_secret(secret, at, stamps) for at, secret in files.find_secrets(declared)}
    update = RegistryUpdate()
    if declared.servers is not None or declared.providers is not None:
        servers, providers = declared.servers or {}, declared.providers or {}
        for name in servers.keys() & providers.keys():
            raise Fault(("providers", name), "a server has this name too. Rename one.")
        update = RegistryUpdate(servers={n: _connected(n, each, secrets) for n, each in (servers | providers).items()})
    if declared.policy is None:
        return update
    document = msgspec.json.decode(msgspec.json.encode(declared.policy))
    if introspection := declared.policy.oidc and declared.policy.oidc.introspection:
        document["oidc"]["introspection"]["client_secret"] = {}
        update = replace(update, client_secret=secrets[introspection.client_secret])
    return replace(update, document=document)


def _connected(name: str, server: Server | Provider, secrets: dict[Secret, str]) -> ConnectedServer:
    if isinstance(server, Server) and (server.url is None or server.command):
        raise Fault(("servers", name), "a connected server needs a `url`, and cannot be a command.")
    return ConnectedServer.of(server, secrets[server.credential] if server.credential else None)
