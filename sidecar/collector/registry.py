"""Each tenant's policy document and connected servers, as numbered revisions.

Invariants:
- Version 0 is where every tenant starts: mode `off` and no servers. It is not stored.
- Only the latest revision holds credentials. They are encrypted, and bound to its tenant, version and servers, so an
  edit in the database cannot send one to another URL or sidecar.
- The introspection secret is one of them. It is filed under where it is sent, so no other document finds it.
- A credential leaves this module only in `config`.
"""

import hashlib
from collections.abc import Collection, Iterator
from functools import cache
from itertools import chain
from typing import Any, cast

import msgspec
from msgspec import UNSET, Struct
from msgspec.structs import replace
from sqlalchemy import func, insert, select, update

from sidecar.collector.changes import Changes, announce
from sidecar.collector.clock import from_us
from sidecar.collector.database import Record, Selection
from sidecar.collector.difference import differences
from sidecar.collector.errors import Failure
from sidecar.collector.log import COLLECTOR, Appender, Store, Tenant
from sidecar.collector.policies import Policies
from sidecar.collector.schema import policies, revisions, tenants
from sidecar.collector.servers import Servers, is_shared, resolve
from sidecar.identity.jwks import read_jwks
from sidecar.policy.decide import Policy
from sidecar.policy.document import Document, problems
from sidecar.policy.fields import Location, Problem, Secret
from sidecar.receipts import shipping
from sidecar.receipts.shipping import Applied, Code, ConnectedServer, Difference, RegistryUpdate, Revision
from sidecar.settings.errors import Fault
from sidecar.settings.merge import SENT_APART
from sidecar.settings.shape import unwrap

_HIDDEN = "(hidden)"
_CLIENT_SECRET = ("oidc", "introspection", "client_secret")
_PARTS = ("document", "servers", "client_secret")


class _State(Struct, frozen=True):
    revision: Revision
    document: bytes
    servers: Servers
    client_secret: str | None = None


class _Introspecting(Struct):
    oidc: dict[str, Any] | None = None


_OFF = Policy(Document())
_FIRST = _State(Revision(0, _OFF.digest, from_us(0), COLLECTOR), _OFF.canonical, {})


class Registry:
    def __init__(self, store: Store, changes: Changes, kept: Policies) -> None:
        self._store, self._database, self._changes, self._policies = store, store.database, changes, kept

    async def version(self, tenant: Tenant) -> int:
        [(version,)] = await self._database.rows(
            select(func.max(revisions.c.version)).where(revisions.c.tenant_id == tenant.id)
        )
        return version or 0

    async def config(self, tenant: Tenant, token_name: str) -> shipping.Config:
        state = self._state(tenant, await self._database.row(_latest(tenant)))
        shared = {name: replace(s, share_with=()) for name, s in state.servers.items() if is_shared(s, token_name)}
        revision, document = state.revision, msgspec.json.decode(state.document)
        return shipping.Config(revision.version, revision.policy_digest, document, shared, state.client_secret)

    async def show(self, tenant: Tenant, version: int | None = None) -> shipping.RegistryState:
        query = _latest(tenant) if version is None else _latest(tenant).where(revisions.c.version == version)
        if not (row := await self._database.row(query)) and version:
            raise Failure(Code.NOT_FOUND, f"The registry has no version {version}.")
        state = _without_credentials(row)
        return shipping.RegistryState(
            **msgspec.structs.asdict(state.revision),
            document=msgspec.json.decode(state.document),
            servers={name: replace(server, credential=UNSET) for name, server in state.servers.items()},
            credentials=[name for name, server in state.servers.items() if server.credential],
        )

    async def history(self, tenant: Tenant, before: int | None, limit: int) -> list[Revision]:
        query = select(*revisions.c["version", "policy_digest", "time_us", "created_by"])
        query = query.where(revisions.c.tenant_id == tenant.id).order_by(revisions.c.version.desc()).limit(limit)
        rows = await self._database.rows(query if before is None else query.where(revisions.c.version < before))
        return [_revision(row) for row in rows]

    async def preview(self, tenant: Tenant | None, wanted: RegistryUpdate) -> Applied:
        """What `apply` would do, or how it would fail. With no tenant, to a new one."""
        state = self._state(tenant, await self._database.row(_latest(tenant))) if tenant else _FIRST
        return _plan(state, wanted)[0]

    async def apply(self, tenant: Tenant, by: str, wanted: RegistryUpdate) -> Applied:
        async with self._store.appending(tenant) as log:
            applied = await self._write(log, by, await self._locked(log), wanted)
        if applied.differences:
            self._changes.wake()
        return applied

    async def declare(self, tenant: Tenant, by: str, wanted: RegistryUpdate) -> Applied:
        """Apply only the parts that differ from the last declaration, so that a repeat undoes nobody's later edit."""
        given = {part: value for part in _PARTS if (value := getattr(wanted, part)) not in (UNSET, None)}
        marks = {
            part: self._store.keys.number([tenant.id, msgspec.json.encode(value, order="sorted").decode()])
            for part, value in given.items()
        }
        document = msgspec.json.encode(given.get("document", {}))
        async with self._store.appending(tenant) as log:
            state = await self._locked(log)
            last = msgspec.json.decode(await log.connection.scalar(_declared(tenant)) or b"{}")
            news = {part: value for part, value in given.items() if marks[part] != last.get(part)}
            if "document" in news:
                news["client_secret"] = wanted.client_secret
            elif "client_secret" in news and _destination(state.document) != _destination(document):
                del news["client_secret"]  # Someone has since chosen another place to send it.
            noting = update(tenants).where(tenants.c.id == tenant.id).values(declared=msgspec.json.encode(marks))
            await log.connection.execute(noting)
            applied = await self._write(log, by, state, RegistryUpdate(**news))
        if applied.differences:
            self._changes.wake()
        return applied

    async def declared(self, tenant: Tenant) -> Collection[str]:
        """The fields of RegistryUpdate that the last declaration gave."""
        [(marks,)] = await self._database.rows(_declared(tenant))
        return set(msgspec.json.decode(marks or b"{}"))

    async def _locked(self, log: Appender) -> _State:
        return self._state(log.tenant, (await log.connection.execute(_latest(log.tenant))).first())

    async def _write(self, log: Appender, by: str, state: _State, wanted: RegistryUpdate) -> Applied:
        tenant = log.tenant
        planned, policy, servers, client_secret = _plan(state, wanted)
        if not planned.differences:
            return planned
        version, public = planned.version + 1, msgspec.json.encode(_masked(servers))
        credentials = {name: server.credential for name, server in servers.items() if server.credential}
        if client_secret:
            credentials[_destination(policy.canonical)] = client_secret
        sealed = self._store.keys.encrypt(msgspec.json.encode(credentials), *_binding(tenant, version, public))
        previous = revisions.c.tenant_id == tenant.id, revisions.c.version == planned.version
        await log.connection.execute(update(revisions).where(*previous).values(credentials=None))
        await self._policies.keep(log, policy.digest, policy.canonical)
        row = {"tenant_id": tenant.id, "version": version, "policy_digest": policy.digest, "created_by": by}
        await log.connection.execute(
            insert(revisions).values(**row, time_us=log.time_us, servers=public, credentials=sealed)
        )
        log.record(
            "policy",
            by,
            version=version,
            policy_digest=policy.digest,
            mode=policy.document.mode,
            servers_changed=sorted({d.path[1] for d in planned.differences if d.path[0] == "servers"}),
        )
        await announce(log.connection)
        return replace(planned, version=version)

    def _state(self, tenant: Tenant, row: Record | None) -> _State:
        state = _without_credentials(row)
        if row is None:
            return state
        opened = self._store.keys.decrypt(row.credentials, *_binding(tenant, row.version, row.servers))
        secrets = msgspec.json.decode(opened)
        servers = {name: replace(server, credential=secrets.get(name, UNSET)) for name, server in state.servers.items()}
        return replace(state, servers=servers, client_secret=secrets.get(_destination(state.document)))


def _latest(tenant: Tenant) -> Selection:
    named = (policies.c.tenant_id == revisions.c.tenant_id) & (policies.c.digest == revisions.c.policy_digest)
    query = select(revisions, policies.c.document).join(policies, named).where(revisions.c.tenant_id == tenant.id)
    return query.order_by(revisions.c.version.desc()).limit(1)


def _declared(tenant: Tenant) -> Selection:
    return select(tenants.c.declared).where(tenants.c.id == tenant.id)


def _revision(row: Record) -> Revision:
    return Revision(row.version, row.policy_digest, from_us(row.time_us), row.created_by)


def _without_credentials(row: Record | None) -> _State:
    if row is None:
        return _FIRST
    return _State(_revision(row), row.document, msgspec.json.decode(row.servers, type=dict[str, ConnectedServer]))


def _binding(tenant: Tenant, version: int, servers: bytes) -> tuple[str | int, ...]:
    return "credentials", tenant.name, version, hashlib.sha256(servers).hexdigest()


def _destination(document: bytes) -> str:
    """Where a document sends the introspection secret. No server's name looks like this."""
    oidc = msgspec.json.decode(document, type=_Introspecting).oidc or {}
    introspection = oidc.get("introspection", {})
    return msgspec.json.encode([oidc.get("issuer"), introspection.get("url"), introspection.get("client_id")]).decode()


def _client_secret(state: _State, policy: Policy, supplied: str | None) -> str | None:
    """The introspection secret after an update. Raises Failure."""
    if not (policy.document.oidc and policy.document.oidc.introspection):
        if supplied:
            raise Failure(Code.INVALID, "The document has no `oidc.introspection`, so `client_secret` has no use.")
        return None
    if not (supplied or (state.client_secret and _destination(state.document) == _destination(policy.canonical))):
        why = "`oidc.introspection` is new, or its issuer, `url` or `client_id` is changing"
        raise Failure(Code.CREDENTIAL_NEEDED, f"{why}. Supply its secret as `client_secret`, beside the document.")
    return supplied or state.client_secret


def _masked(servers: Servers) -> Servers:
    return {name: replace(server, credential=server.credential and _HIDDEN) for name, server in servers.items()}


def _plan(state: _State, wanted: RegistryUpdate) -> tuple[Applied, Policy, Servers, str | None]:
    version = state.revision.version
    if wanted.expected_version not in (None, version):
        found = f"The registry is at version {version}, not {wanted.expected_version}: `{state.revision.by}` changed it"
        raise Failure(Code.STALE_VERSION, f"{found}. Look at it again, then repeat your change.")
    servers = state.servers if wanted.servers is UNSET else resolve(wanted.servers, state.servers)
    before = msgspec.json.decode(state.document)
    try:
        document = msgspec.convert(before if wanted.document is UNSET else wanted.document, Document)
    except msgspec.ValidationError as error:
        raise Failure(Code.INVALID, str(Fault(("document",), f"{error}."))) from None
    if problem := next(chain(_local_things(document), problems(document, None)), None):
        raise Failure(Code.INVALID, str(Fault(*problem)))
    if document.oidc and document.oidc.jwks is not None:
        try:
            read_jwks(document.oidc.jwks, document.oidc)
        except ValueError as error:  # Sidecars would refuse the whole version, with any revocation in it.
            raise Failure(Code.INVALID, str(Fault(("oidc", "jwks"), str(error)))) from None
    policy = Policy(document)
    found_differences = [
        *differences({"mode": "off"} | before, {"mode": "off"} | msgspec.json.decode(policy.canonical)),
        *_server_differences(state.servers, servers),
    ]
    client_secret = _client_secret(state, policy, wanted.client_secret)
    if client_secret and state.client_secret not in (None, client_secret):
        found_differences.append(Difference(_CLIENT_SECRET, _HIDDEN, "(replaced)"))
    warnings = [f"{Fault(*problem)} Ignore this if sidecars have it." for problem in problems(document, servers)]
    warnings += [
        f"servers.{name}: no sidecar receives this server. Name their tokens in `share_with`."
        for name, server in servers.items()
        if not server.share_with
    ]
    return Applied(version, found_differences, warnings), policy, servers, client_secret


def _local_things(value: object, at: Location = ()) -> Iterator[Problem]:
    """Each place where a document would make a sidecar read one of its files or variables."""
    if isinstance(value, Secret):
        if (at, value) != (_CLIENT_SECRET, SENT_APART):
            yield at, "a collector's policy cannot name a file or variable of a sidecar. Use `sidecar apply`."
    elif isinstance(value, Struct):
        for field in _fields(type(value)):
            if (item := getattr(value, field.name)) is not None and unwrap(field.type)[1].get("path"):
                yield (*at, field.name), "a collector's policy cannot name a file of a sidecar. Give what it holds."
            yield from _local_things(item, (*at, field.name))
    elif isinstance(value, dict | tuple):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _local_things(item, (*at, key))


@cache
def _fields(kind: type[Struct]) -> tuple[msgspec.inspect.Field, ...]:
    return cast(msgspec.inspect.StructType, msgspec.inspect.type_info(kind)).fields


def _server_differences(before: Servers, after: Servers) -> Iterator[Difference]:
    old, new = (msgspec.json.decode(msgspec.json.encode(_masked(servers))) for servers in (before, after))
    yield from differences(old, new, ("servers",))
    for name, server in after.items():
        if name in before and server.credential and before[name].credential not in (UNSET, server.credential):
            yield Difference(("servers", name, "credential"), _HIDDEN, "(replaced)")
