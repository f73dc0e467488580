"""Connected servers, and how every server's tools have done."""

import asyncio
from typing import Any

import msgspec
from aiohttp import web

from sidecar.collector.errors import Failure
from sidecar.collector.figures import Group
from sidecar.console.visit import DAYS, TENANT, Pages, Visit, typed
from sidecar.policy.fields import Name
from sidecar.receipts.shipping import Code, ConnectedServer, Number

pages = Pages()
_HERE = TENANT + "/servers"
_SERVERS, _TOOLS, _TOOLS_OF_ONE, _GROUPS = 50, 6, 300, 5000


@pages.get(_HERE)
async def servers(visit: Visit, failure: Failure | None = None) -> web.Response:
    registry, figures = await visit.collector.registry.show(visit.tenant), visit.figures
    days, only = DAYS[period := visit.period(DAYS, "7d")], visit.query.get("name")
    last, used, p95_us = await asyncio.gather(
        figures.last_outcomes(_GROUPS), figures.groups(days, ("server", "tool"), _GROUPS, only), figures.p95_us(days)
    )
    tools: dict[str, list[Group]] = {name: [] for name in ([only] if only else registry.servers)}
    for group in used:
        if (name := group.names[0]) in tools or (name is not None and len(tools) < len(registry.servers) + _SERVERS):
            tools.setdefault(name, []).append(group)
    if only and not (only in registry.servers or only in last or tools[only]):
        raise Failure(Code.NOT_FOUND, "No server of this name is connected, or was called.")
    return visit.show(
        "servers.html",
        failure,
        periods=DAYS,
        period=period,
        only=only,
        registry=registry,
        tools=tools,
        most=_TOOLS_OF_ONE if only else _TOOLS,
        last=last,
        p95_us=p95_us,
    )


@pages.post(_HERE + "/connect", again=servers)
async def connect(visit: Visit) -> web.Response:
    registry, name = await visit.collector.registry.show(visit.tenant), typed(visit.field("name"), Name, "The name")
    fields: dict[str, Any] = {}
    if "name" in visit.query:
        opened = await visit.collector.registry.show(visit.tenant, typed(visit.field("version"), Number, "The version"))
        if name not in registry.servers or opened.servers.get(name) != registry.servers[name]:
            visit.form = {}
            raise Failure(Code.STALE_VERSION, "Someone changed this server meanwhile. Repeat your change on theirs.")
        fields = msgspec.to_builtins(registry.servers[name])
    elif name in registry.servers:
        raise Failure(Code.CONFLICT, f"A server is already named `{name}`. Edit it, or choose another name.")
    fields |= {
        "url": visit.field("url"),
        "share_with": visit.field("share_with").replace(",", " ").split(),
        "credential_header": visit.field("credential_header") or None,
        "filter_tools": "filter_tools" in visit.form,
        "allow_plain_http": "allow_plain_http" in visit.form,
    }
    if visit.field("credential") or "no_credential" in visit.form:
        fields["credential"] = visit.field("credential") or None
    server = typed(fields, ConnectedServer, "The server")
    return visit.go("servers", saved=await visit.save(registry, servers=registry.servers | {name: server}))


@pages.post(_HERE + "/disconnect", again=servers)
async def disconnect(visit: Visit) -> web.Response:
    registry = await visit.collector.registry.show(visit.tenant)
    registry.servers.pop(visit.field("name"), None)
    return visit.go("servers", saved=await visit.save(registry, servers=registry.servers))
