"""Browsers that are signed in to the console, and the one-time codes that sign one in.

Both stand for a token, are stored as their SHA-256, and work on every replica. The token is looked up at each use, so
they end when it is revoked or replaced.
"""

import secrets

from sqlalchemy import bindparam, delete, insert, select

from sidecar.collector.access import HOLDERS, Holder, holder_of
from sidecar.collector.clock import SECOND_US, now_us
from sidecar.collector.database import Database
from sidecar.collector.schema import logins, tokens
from sidecar.identity.keys import key_digest

LOGIN_S = 12 * 3600
MAX_LOGINS = 100
"""Of one token. The oldest ends when another begins."""

_HOLDER = HOLDERS.join(logins, logins.c.token == tokens.c.digest).where(
    logins.c.digest == bindparam("digest"), logins.c.expires_us > bindparam("now"), ~logins.c.once
)


class Logins:
    def __init__(self, database: Database) -> None:
        self._database = database

    async def begin(self, token: str, *, once: bool = False) -> str:
        """The secret of a new login, or with `once` a code for `redeem`."""
        return await self._begin(key_digest(token), once)

    async def redeem(self, code: str) -> str | None:
        """Spend a code on the secret of a new login."""
        waiting = logins.c.digest == key_digest(code), logins.c.once, logins.c.expires_us > now_us()
        # A stranger's guess must not take the writers' lock.
        if not await self._database.row(select(logins.c.token).where(*waiting)):
            return None
        async with self._database.writing() as connection:
            token = await connection.scalar(delete(logins).where(*waiting).returning(logins.c.token))
        return await self._begin(token, False) if token else None

    async def holder(self, secret: str) -> Holder | None:
        row = await self._database.row(_HOLDER, {"digest": key_digest(secret), "now": now_us()})
        return holder_of(row) if row else None

    async def end(self, secret: str) -> None:
        async with self._database.writing() as connection:
            await connection.execute(delete(logins).where(logins.c.digest == key_digest(secret)))

    async def _begin(self, token: str, once: bool) -> str:
        secret, now = secrets.token_urlsafe(32), now_us()
        surplus = select(logins.c.digest).where(logins.c.token == token).order_by(logins.c.expires_us.desc())
        ended = (logins.c.expires_us <= now) | logins.c.digest.in_(surplus.offset(MAX_LOGINS - 1))
        row = {"digest": key_digest(secret), "token": token, "expires_us": now + LOGIN_S * SECOND_US, "once": once}
        async with self._database.writing() as connection:
            await connection.execute(delete(logins).where(ended))
            await connection.execute(insert(logins), row)
        return secret
