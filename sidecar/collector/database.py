"""Connections to SQLite or PostgreSQL, and migrations. Everything that differs between the two is here.

Invariants:
- A transaction that has returned is on disk.
- Readers and writers have a pool each, so that searches cannot hold up ingest.
- A read sees all that was committed before it began.
- No wait for a connection, a lock or an answer is endless. Trouble of any such kind is Failure(UNAVAILABLE).
"""

import asyncio
import logging
import sqlite3
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import asynccontextmanager, closing, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from sqlalchemy import ColumnElement, Connection, Executable, Row, Select, Table, any_, exc, func, select
from sqlalchemy.dialects import postgresql, sqlite
from sqlalchemy.ext.asyncio import AsyncConnection, AsyncEngine, create_async_engine

from sidecar.collector.errors import Failure
from sidecar.proxy.errors import StartError
from sidecar.proxy.logs import log
from sidecar.receipts.shipping import Code

Record = Row[*tuple[Any, ...]]
Selection = Select[*tuple[Any, ...]]

WAIT_S = 10
_READERS = _POSTGRES_WRITERS = 6
_START_LOCK = int.from_bytes(b"sidecar")

_SQLITE_SETTINGS = (
    "PRAGMA synchronous = FULL",
    "PRAGMA fullfsync = ON",
    # What is pruned or replaced must not linger in free pages.
    "PRAGMA secure_delete = ON",
    "PRAGMA wal_autocheckpoint = 16000",
    "PRAGMA journal_size_limit = 134217728",
)
_POSTGRES_SETTINGS = (
    "SET synchronous_commit = on",
    # A replica that freezes in a transaction must not keep its tenant's lock from the others.
    f"SET idle_in_transaction_session_timeout = '{WAIT_S}s'",
    "SET jit = off",
    # Every query is written to go from index to index, as SQLite runs it. Other plans look cheap while a table is small
    # or its statistics are old, and then read the whole log.
    "SET enable_seqscan = off",
    "SET enable_hashjoin = off",
    "SET enable_mergejoin = off",
    "SET max_parallel_workers_per_gather = 0",
)


class Database:
    def __init__(self, location: str | Path) -> None:
        """`location` is a SQLite file or a PostgreSQL URL. Nothing is opened yet."""
        self.postgres = isinstance(location, str)
        self._location = location
        self.available = True
        self._compiled: dict[Executable, tuple[str, Sequence[str]]] = {}
        writers = _POSTGRES_WRITERS if self.postgres else 1
        # The pool lets a newcomer overtake those who wait. A semaphore does not.
        self._turns = asyncio.Semaphore(writers)
        if self.postgres:
            self._writer = self._engine(writers, (), pool_pre_ping=True, isolation_level="READ COMMITTED")
            reading = ("SET plan_cache_mode = force_custom_plan",)
        else:
            self._writer = self._engine(writers, ("PRAGMA cache_size = -32000",))
            reading = ("PRAGMA query_only = ON",)
        self._reader = self._engine(_READERS, reading, isolation_level="AUTOCOMMIT")

    def _engine(self, size: int, settings: tuple[str, ...], **options: Any) -> AsyncEngine:
        if self.postgres:
            try:
                import asyncpg  # type: ignore[import-untyped]
            except ImportError:
                raise StartError("PostgreSQL needs a driver. Run `pip install '.[postgres]'`.") from None
            # The driver reads the URL itself, so that `sslmode` and the PG variables mean what they do in libpq.
            connect = partial(asyncpg.connect, self._location, timeout=WAIT_S, command_timeout=6 * WAIT_S)
            url, common = "postgresql+asyncpg://", list(_POSTGRES_SETTINGS)
        else:
            import aiosqlite

            connect = partial(aiosqlite.connect, self._location, timeout=WAIT_S)
            url, common = "sqlite+aiosqlite:///file", list(_SQLITE_SETTINGS)

        async def create() -> Any:
            connection = await connect()
            try:
                await (connection.execute if self.postgres else connection.executescript)(
                    ";".join([*common, *settings])
                )
            except BaseException:
                await connection.close()
                raise
            return connection

        return create_async_engine(
            url,
            async_creator=create,
            pool_size=size,
            max_overflow=0,
            pool_timeout=WAIT_S,
            hide_parameters=True,
            **options,
        )

    async def close(self) -> None:
        await self._reader.dispose()
        await self._writer.dispose()

    async def rows(self, query: Executable, values: dict[str, Any] | None = None) -> Sequence[Record]:
        with self._guarded():
            async with self._reader.connect() as connection:
                return (await connection.execute(query, values)).all()

    async def row(self, query: Executable, values: dict[str, Any] | None = None) -> Record | None:
        return next(iter(await self.rows(query, values)), None)

    @asynccontextmanager
    async def writing(self) -> AsyncIterator[AsyncConnection]:
        with self._guarded():
            async with asyncio.timeout(WAIT_S):
                await self._turns.acquire()
            try:
                async with self._transaction() as connection:
                    yield connection
            finally:
                self._turns.release()

    @asynccontextmanager
    async def _transaction(self) -> AsyncIterator[AsyncConnection]:
        async with self._writer.begin() as connection:
            if not self.postgres:
                # SQLite has no FOR UPDATE. This lock stands in for all of them.
                await connection.exec_driver_sql("BEGIN IMMEDIATE")
            yield connection

    @asynccontextmanager
    async def starting(self) -> AsyncIterator[AsyncConnection]:
        """A transaction on an up-to-date schema, which replicas that start together take in turn."""
        try:
            if isinstance(self._location, Path):
                await asyncio.to_thread(_create_file, self._location)
            async with self._transaction() as connection:
                if self.postgres:
                    await connection.execute(select(func.pg_advisory_xact_lock(_START_LOCK)))
                await connection.run_sync(_migrate)
                yield connection
        except Exception as error:
            if not _is_trouble(error) and not isinstance(error, ValueError):
                raise
            cause = "its URL is not valid" if isinstance(error, ValueError) else getattr(error, "orig", error)
            raise StartError(f"The database cannot be used: {cause or 'no answer'}. Check `--database`.") from None

    def upsert(self, table: Table) -> postgresql.Insert | sqlite.Insert:
        """An INSERT that takes `on_conflict_…`."""
        return postgresql.insert(table) if self.postgres else sqlite.insert(table)

    def looked_up(self, column: ColumnElement[Any], values: Selection) -> ColumnElement[bool]:
        """`IN` as one descent of an index for each value. PostgreSQL would weigh that against testing every row."""
        return column == any_(func.array(values.scalar_subquery())) if self.postgres else column.in_(values)

    async def many(self, connection: AsyncConnection, statement: Any, rows: Sequence[dict[str, Any]]) -> None:
        """Run a long-lived statement for each row of plain values, at a third of the cost of `execute`."""
        if rows:
            if statement not in self._compiled:
                compiled = statement.compile(dialect=connection.dialect, column_keys=list(rows[0]))
                self._compiled[statement] = compiled.string, compiled.positiontup
            text, names = self._compiled[statement]
            await connection.exec_driver_sql(text, [tuple([row[name] for name in names]) for row in rows])

    async def scrub(self) -> None:
        """Drop old copies of deleted data from SQLite's write-ahead log. PostgreSQL leaves that to its vacuum."""
        if not self.postgres:
            with self._guarded():
                async with self._turns, self._writer.connect() as connection:
                    await connection.exec_driver_sql("PRAGMA wal_checkpoint(TRUNCATE)")

    @contextmanager
    def _guarded(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if not _is_trouble(error):
                raise
            if self.available:
                cause = getattr(error, "orig", error)
                # PostgreSQL's messages may quote a row. Its codes and SQLite's names do not.
                code = getattr(cause, "sqlstate", None) or getattr(cause, "sqlite_errorname", None)
                log(logging.ERROR, "database_unavailable", error=type(cause).__name__, code=code)
            self.available = False
            raise Failure(Code.UNAVAILABLE, "The collector's database does not answer. Try again.") from error
        if not self.available:
            self.available = True
            log(logging.INFO, "database_available")


def _is_trouble(error: Exception) -> bool:
    driver = type(error).__module__.partition(".")[0] in ("asyncpg", "sqlite3")
    return driver or isinstance(error, exc.DBAPIError | exc.TimeoutError | OSError)


def _create_file(path: Path) -> None:
    # Closing any descriptor of a file drops the process's locks on it, so only a new file is opened this way.
    if not path.exists():
        path.touch(0o600)
    with closing(sqlite3.connect(path, timeout=WAIT_S)) as connection:
        connection.execute("PRAGMA journal_mode = WAL")


def _migrate(connection: Connection) -> None:
    from alembic import command, config, util

    settings = config.Config(attributes={"connection": connection})
    settings.set_main_option("script_location", "sidecar.collector:migrations")
    try:
        command.upgrade(settings, "head")
    except util.CommandError as error:
        raise StartError(f"The database is from a newer version of Sidecar, or another program: {error}.") from None
