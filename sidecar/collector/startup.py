"""What a collector needs before it serves: a migrated database, the master key that fits it, and a first admin."""

import logging
import secrets
from pathlib import Path

from msgspec import Struct
from sqlalchemy import insert, select
from sqlalchemy.ext.asyncio import AsyncConnection

from sidecar.collector.access import has_first_admin, mint_token, set_first_admin
from sidecar.collector.approvals import ApprovalOptions
from sidecar.collector.database import Database
from sidecar.collector.keys import Keys
from sidecar.collector.schema import collector
from sidecar.policy.fields import Secret
from sidecar.proxy.errors import StartError
from sidecar.proxy.logs import log
from sidecar.receipts.state import write_whole
from sidecar.settings.errors import Fault
from sidecar.settings.files import read_secret

DATABASE, MASTER_KEY, ADMIN_TOKEN, CHECKPOINTS = "collector.db", "master.key", "admin.token", "checkpoints"
MIN_MASTER_KEY_CHARS = 32
_MIN_TOKEN_CHARS = 20


class Options(Struct, frozen=True, kw_only=True):
    state_dir: Path
    database: str | Path | None = None
    """A PostgreSQL URL or a SQLite file. By default, a file in the state folder."""
    master_key: str | None = None
    admin_token: str | None = None
    retain_days: float | None = None
    kubernetes: Path | None = None
    """The file that declares tenants and their namespaces."""
    approvals: ApprovalOptions = ApprovalOptions()

    def __repr__(self) -> str:
        return "Options(...)"


def secret_from(source: Secret, what: str) -> str:
    try:
        return read_secret(source, (), {})
    except Fault as fault:
        problem = str(fault).partition(": ")[2].partition(". ")[0]
        raise StartError(f"Cannot take {what} from {source.file or source.env}: {problem}.") from None


async def prepare(database: Database, options: Options) -> Keys:
    """Raises StartError. Replicas do this one at a time, so only the first makes anything."""
    async with database.starting() as connection:
        try:
            expected = await connection.scalar(select(collector.c.key_id))
            keys = _keys(options, expected)
            if expected is None:
                await connection.execute(insert(collector).values(key_id=keys.id, revision=0))
            await _first_admin(connection, options)
        except OSError as error:
            raise unusable(options.state_dir, error) from None
    return keys


def unusable(state_dir: Path, error: OSError) -> StartError:
    return StartError(f"The state folder {state_dir} cannot be used: {error.strerror}. Choose another `--state-dir`.")


def _keys(options: Options, expected: str | None) -> Keys:
    path = options.state_dir / MASTER_KEY
    fix = f"Restore {MASTER_KEY}, or give that key in SIDECAR_MASTER_KEY or `--master-key-file`, as replicas must."
    if options.master_key is None and not path.exists():
        if expected:
            raise StartError(f"The database belongs to the master key {expected}, and {path} is missing. {fix}")
        # A crash after this leaves a key that the next start uses.
        write_whole(path, f"{secrets.token_hex(32)}\n".encode())
        log(logging.WARNING, "master_key_created", file=str(path), detail="Back it up, apart from the database.")
    master = options.master_key or secret_from(Secret(file=str(path)), "the master key")
    if len(master) < MIN_MASTER_KEY_CHARS:
        raise StartError(f"The master key is under {MIN_MASTER_KEY_CHARS} characters. Use `openssl rand -hex 32`.")
    keys = Keys(master)
    if expected not in (None, keys.id):
        raise StartError(f"The database belongs to the master key {expected}, not to this one, {keys.id}. {fix}")
    return keys


async def _first_admin(connection: AsyncConnection, options: Options) -> None:
    path = options.state_dir / ADMIN_TOKEN
    if options.admin_token:
        if len(options.admin_token) < _MIN_TOKEN_CHARS:
            log(logging.WARNING, "weak_admin_token", detail="It could be guessed. Use `openssl rand -hex 32`.")
        await set_first_admin(connection, options.admin_token)
    elif not await has_first_admin(connection):
        write_whole(path, f"{(token := mint_token())}\n".encode())
        await set_first_admin(connection, token)
        log(logging.WARNING, "admin_token_created", file=str(path), detail="Move it somewhere safe.")
