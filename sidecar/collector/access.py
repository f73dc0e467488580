"""Tenants, and the tokens that give access to them.

A token is stored as its SHA-256. Its name is its identity within its tenant: a name that was revoked can be given to a
new token, which then stands where the old one stood.
"""

import secrets
from collections.abc import Awaitable, Callable
from typing import Any

import msgspec
from msgspec import Struct
from msgspec.structs import replace
from sqlalchemy import bindparam, delete, insert, select, update
from sqlalchemy.ext.asyncio import AsyncConnection

from sidecar.collector.changes import Changes, announce
from sidecar.collector.clock import from_us, now_us
from sidecar.collector.database import Database, Record
from sidecar.collector.errors import Failure
from sidecar.collector.kubernetes.reviews import Workload
from sidecar.collector.log import COLLECTOR, TENANTS, Store, Tenant
from sidecar.collector.schema import tenants, tokens
from sidecar.identity.keys import key_digest
from sidecar.receipts.shipping import Code, Identity, NewToken, Role, TokenInfo

FIRST_ADMIN = "(admin)"
"""The name of the token that spans tenants. No tenant's token can have it."""

_LIVE = tokens.c.revoked_us.is_(None)
HOLDERS = select(tokens.c.name, tokens.c.role, *TENANTS.selected_columns).outerjoin_from(tokens, tenants).where(_LIVE)
"""A row for each working token, which `holder_of` reads."""
_HOLDER = HOLDERS.where(tokens.c.digest == bindparam("digest"))


class Holder(Struct, frozen=True):
    """Who is asking. With no tenant, the admin that spans them all."""

    name: str
    role: Role
    tenant: Tenant | None
    pod: Workload | None = None

    def require(self, roles: tuple[Role, ...]) -> None:
        if self.role not in roles:
            raise Failure(Code.FORBIDDEN, f"This needs the role {' or '.join(roles)}, not {self.role}.")


class Own(Struct, frozen=True):
    """The keys and subjects with which a token's holder calls tools. The token cannot approve their calls."""

    keys: tuple[str, ...] = ()
    subjects: tuple[str, ...] = ()


def mint_token() -> str:
    return "sct_" + secrets.token_urlsafe(32)


def holder_of(row: Record) -> Holder:
    return Holder(row[0], row[1], None if row[2] is None else Tenant(*row[2:]))


async def own_of(database: Database, holder: Holder) -> Own:
    """It is read when needed, so it binds a holder however they logged in."""
    if holder.tenant is None:
        return Own()
    if not (row := await database.row(select(tokens.c.holder).where(*_named(holder.tenant, holder.name)))):
        raise Failure(Code.UNAUTHENTICATED, "The token is revoked. Ask an admin for a new one.")
    return _own(row.holder)


async def has_first_admin(connection: AsyncConnection) -> bool:
    return await connection.scalar(select(tokens.c.digest).where(tokens.c.tenant_id.is_(None))) is not None


async def set_first_admin(connection: AsyncConnection, secret: str) -> None:
    """Make this the one token that spans tenants."""
    digest, spanning = key_digest(secret), tokens.c.tenant_id.is_(None)
    if await connection.scalar(select(tokens.c.digest).where(spanning)) != digest:
        await connection.execute(delete(tokens).where(spanning))
        row = {"digest": digest, "name": FIRST_ADMIN, "role": "admin", "created_us": now_us(), "created_by": COLLECTOR}
        await connection.execute(insert(tokens), row)
        await announce(connection)


class Access:
    def __init__(self, store: Store, changes: Changes) -> None:
        self._store, self._database, self._changes = store, store.database, changes
        self._sidecars: dict[str, Holder] = {}
        self._known_until = changes.next
        self.pods: Callable[[str], Awaitable[tuple[Workload, Tenant]]] | None = None
        """In a cluster, finds the pod that a service-account token belongs to, and its tenant."""

    async def authenticate(self, secret: str) -> Holder:
        """Sidecars, which ask all the time, are remembered until the next change. People are always looked up."""
        if self.pods and secret.startswith("eyJ") and secret.count(".") == 2:  # A JWT, which no minted token is.
            workload, tenant = await self.pods(secret)
            return Holder(workload.holder, "sidecar", tenant, workload)
        if self._known_until.is_set():
            self._sidecars, self._known_until = {}, self._changes.next
        digest, known = key_digest(secret), self._sidecars
        if self._changes.fresh and digest in known:
            return known[digest]
        if not (row := await self._database.row(_HOLDER, {"digest": digest})):
            raise Failure(Code.UNAUTHENTICATED, "The token is unknown or revoked. Ask an admin for a new one.")
        holder = holder_of(row)
        if holder.role == "sidecar":
            known[digest] = holder
        return holder

    async def identity(self, holder: Holder) -> Identity:
        visible = [holder.tenant] if holder.tenant else await self.tenants()
        return Identity(holder.name, holder.role, sorted(tenant.name for tenant in visible), holder.tenant is None)

    async def tenants(self) -> list[Tenant]:
        return [Tenant(*row) for row in await self._database.rows(TENANTS)]

    async def find(self, holder: Holder, name: str) -> Tenant | None:
        """The tenant, or None if the holder may create it. Another's is refused alike whether or not it exists."""
        if holder.tenant is None:
            row = await self._database.row(TENANTS.where(tenants.c.name == name))
            return Tenant(*row) if row else None
        if holder.tenant.name != name:
            raise Failure(Code.FORBIDDEN, f"This token is for the tenant `{holder.tenant.name}` and no other.")
        return holder.tenant

    async def create_tenant(self, name: str) -> Tenant:
        """Make the tenant, unless it is there."""
        # A tenant that is made again in an empty database has another log, which must not pass for the first.
        row = {"name": name, "origin": f"sidecar/{name}/{secrets.token_hex(8)}"}
        empty = {"size": 0, "frontier": b"", "pruned_below": 0}
        async with self._database.writing() as connection:
            await connection.execute(self._database.upsert(tenants).on_conflict_do_nothing(), row | empty)
            return Tenant(*(await connection.execute(TENANTS.where(tenants.c.name == name))).one())

    async def create(self, tenant: Tenant, by: str, wanted: NewToken) -> TokenInfo:
        own = Own(wanted.keys, wanted.subjects) if wanted.keys or wanted.subjects else None
        if own and wanted.role not in ("approver", "admin"):
            raise Failure(Code.INVALID, "Only a token that can approve, an approver's or an admin's, names a holder.")
        secret, holder = mint_token(), msgspec.json.encode(own) if own else None
        async with self._store.appending(tenant) as log:
            if await log.connection.scalar(select(tokens.c.digest).where(*_named(tenant, wanted.name))):
                raise Failure(Code.CONFLICT, f"A token is already named `{wanted.name}`. Revoke it, or choose another.")
            row = {"digest": key_digest(secret), "tenant_id": tenant.id, "name": wanted.name, "role": wanted.role}
            adding = insert(tokens).values(**row, holder=holder, created_us=log.time_us, created_by=by)
            made = (await log.connection.execute(adding.returning(tokens))).one()
            log.record("token", by, action="create", name=wanted.name, role=wanted.role)
        return replace(_info(made), token=secret)

    async def revoke(self, tenant: Tenant, by: str, name: str) -> TokenInfo:
        async with self._store.appending(tenant) as log:
            revoking = update(tokens).where(*_named(tenant, name)).values(revoked_us=log.time_us)
            if not (row := (await log.connection.execute(revoking.returning(tokens))).first()):
                raise Failure(Code.NOT_FOUND, f"No working token is named `{name}`.")
            log.record("token", by, action="revoke", name=name, role=row.role)
            await announce(log.connection)
        self._changes.wake()
        return _info(row)

    async def tokens(self, tenant: Tenant) -> list[TokenInfo]:
        query = select(tokens).where(tokens.c.tenant_id == tenant.id).order_by(tokens.c.created_us)
        return [_info(row) for row in await self._database.rows(query)]


def _named(tenant: Tenant, name: str) -> tuple[Any, ...]:
    return tokens.c.tenant_id == tenant.id, tokens.c.name == name, _LIVE


def _info(row: Record) -> TokenInfo:
    own = _own(row.holder)
    revoked = from_us(row.revoked_us) if row.revoked_us else None
    return TokenInfo(row.name, row.role, from_us(row.created_us), row.created_by, revoked, own.keys, own.subjects)


def _own(holder: bytes | None) -> Own:
    return msgspec.json.decode(holder, type=Own) if holder else Own()
