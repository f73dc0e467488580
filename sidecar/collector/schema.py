"""The tables. A change here needs a migration, and a test holds the two together.

A `position` is an index in a tenant's log. The large tables have no foreign keys, which would cost a look-up a row.
"""

from typing import Any

from sqlalchemy import BigInteger, Boolean, Column, ForeignKey, Index, Integer, LargeBinary, MetaData, Table, Text, text

metadata = MetaData()


def _required(name: str, kind: Any, *constraints: Any) -> Column[Any]:
    return Column(name, kind, *constraints, nullable=False)


def _key(name: str, kind: Any, *constraints: Any) -> Column[Any]:
    return Column(name, kind, *constraints, primary_key=True, autoincrement=False)


def _partial(name: str, where: str, *columns: str) -> Index:
    return Index(name, *columns, sqlite_where=text(where), postgresql_where=text(where))


# One row. `revision` counts changes of tokens and registries.
collector = Table("collector", metadata, _key("key_id", Text), _required("revision", BigInteger))

# Locking a tenant's row is what gives the right to append to its log.
tenants = Table(
    "tenants",
    metadata,
    Column("id", Integer, primary_key=True),
    Column("name", Text, nullable=False, unique=True),
    _required("origin", Text),
    _required("size", BigInteger),
    _required("frontier", LargeBinary),
    Column("stamped_us", BigInteger),  # The last `time` entry.
    _required("pruned_below", BigInteger),  # Retention by age has nothing left to do below this position.
    Column(
        "declared", LargeBinary
    ),  # JSON: a keyed hash of each part of the registry that the tenants' file last gave.
)

tokens = Table(
    "tokens",
    metadata,
    _key("digest", Text),
    Column("tenant_id", Integer, ForeignKey("tenants.id")),  # Null for the token that spans tenants.
    _required("name", Text),
    _required("role", Text),
    _required("created_us", BigInteger),
    _required("created_by", Text),
    Column("revoked_us", BigInteger),
    Column("holder", LargeBinary),  # JSON: the keys and subjects whose calls it cannot approve.
    Index("tokens_by_name", "tenant_id", "name"),
)

# The console's sessions and one-time codes, each of which stands for a token.
logins = Table(
    "logins",
    metadata,
    _key("digest", Text),
    _required("token", Text),  # Its digest.
    _required("expires_us", BigInteger),
    _required("once", Boolean),
)

chains = Table(
    "chains",
    metadata,
    Column("id", Integer, primary_key=True),
    _required("tenant_id", Integer, ForeignKey("tenants.id")),
    _required("name", Text),
    _required("public_key", Text),
    _required("secret", LargeBinary),  # Encrypted.
    _required("workload", LargeBinary),
    _required("owner", Text),  # A token's name.
    _required("enrolment", BigInteger),  # The position of its first enrolment.
    _required("next_seq", BigInteger),
    Column("prev", Text),
    _required("closed", Boolean),
    _required("seen_us", BigInteger),
    Column("policy_version", BigInteger),
    Column("policy_digest", Text),
    Column("backlog", BigInteger),
    Index("chains_by_name", "tenant_id", "name", unique=True),
)

incidents = Table(
    "incidents",
    metadata,
    _key("chain_id", Integer, ForeignKey("chains.id")),
    _key("kind", Text),
    _key("digest", Text),  # Of the evidence, so that a repeated report counts once.
    _required("seq", BigInteger),
    _required("held", BigInteger),
    _required("time_us", BigInteger),
    _required("proven", Boolean),
    Column("position", BigInteger),
    Column("ack", LargeBinary),
)

entries = Table(
    "entries",
    metadata,
    _key("tenant_id", Integer),
    _key("position", BigInteger),
    _required("time_us", BigInteger),  # When it arrived.
    _required("type", Text),
    Column("chain_id", Integer),
    Column("seq", BigInteger),  # Null for the collector's own entries.
    Column("call", BigInteger),  # As in `calls`.
    _required("leaf", LargeBinary),
    Column("line", LargeBinary),  # Null once pruned.
    Index("entries_by_receipt", "chain_id", "seq", unique=True),
    _partial("entries_of_collector", "seq IS NULL", "tenant_id", "type", "time_us", "position"),
)

nodes = Table(
    "nodes",
    metadata,
    _key("tenant_id", Integer),
    _key("level", Integer),
    _key("number", BigInteger),
    _required("hash", LargeBinary),
    sqlite_with_rowid=False,
)

# Each combination of these values is stored once. There are few of them, so one index of `calls` serves any filter.
facets = Table(
    "facets",
    metadata,
    _key("tenant_id", Integer),
    _key("id", BigInteger),  # A keyed hash of the tenant and the values.
    *(Column(name, Text) for name in ("kind", "agent", "caller_key", "subject", "client")),
    *(Column(name, Text) for name in ("server", "tool", "decision", "reason")),
    sqlite_with_rowid=False,
)

# What search reads. Every row can be made again from `entries`.
calls = Table(
    "calls",
    metadata,
    _key("tenant_id", Integer),
    _key("time_us", BigInteger),  # Of the first decision, by its sidecar's clock.
    _key("position", BigInteger),  # Of the first decision.
    _required("chain_id", Integer),
    _required("call", BigInteger),  # A keyed hash of the call's id.
    _required("facet", BigInteger),
    Column("session", BigInteger),  # A keyed hash of the tenant and the session's id.
    Column("session_id", Text),
    _required("awaits_outcome", Boolean),
    _required("decision_position", BigInteger),
    Column("outcome_position", BigInteger),
    Column("result", Text),
    Column("grounds", BigInteger),  # A keyed hash of what replay reads. Null if the call is in no tally.
    *(Column(name, BigInteger) for name in ("duration_us", "tokens", "cost_micros")),
    Index("calls_by_id", "call", "chain_id", unique=True),
    _partial("calls_that_failed", "result = 'FAIL'", "tenant_id", "result", "time_us", "position", "facet"),
    _partial("calls_that_failed_by_session", "result = 'FAIL'", "session", "result", "time_us", "position", "facet"),
    Index("calls_by_facet", "facet", "time_us", "position"),
    Index("calls_by_session", "session", "time_us", "position", "facet"),
    # A query that names the session's complement cannot be planned over the index above, which reads it all.
    Index("calls_by_session_and_facet", text("(~session)"), "facet", "time_us", "position"),
    sqlite_with_rowid=False,
)
FACET_OF_CALL = (facets.c.tenant_id == calls.c.tenant_id) & (facets.c.id == calls.c.facet)

# Running totals of `calls`. The module of this name says what they mean.
tallies = Table(
    "tallies",
    metadata,
    _key("tenant_id", Integer),
    _key("series", Integer),
    _key("period", BigInteger),
    _key("subject", BigInteger),
    _required("last_us", BigInteger),
    *(_required(name, BigInteger) for name in ("calls", "denied", "passed", "failed", "unknown")),
    *(_required(name, BigInteger) for name in ("models", "tokens", "uncounted", "cost_micros", "unpriced")),
    Column("label", Text),
    _partial("tallies_of_sessions", "series = 4", "tenant_id", "series", "last_us", "subject"),
    sqlite_with_rowid=False,
)

policies = Table(
    "policies",
    metadata,
    _key("tenant_id", Integer, ForeignKey("tenants.id")),
    _key("digest", Text),
    _required("document", LargeBinary),
)

revisions = Table(
    "revisions",
    metadata,
    _key("tenant_id", Integer, ForeignKey("tenants.id")),
    _key("version", BigInteger),
    _required("policy_digest", Text),
    _required("time_us", BigInteger),
    _required("created_by", Text),
    _required("servers", LargeBinary),  # JSON, in which a credential is a placeholder.
    Column("credentials", LargeBinary),  # Encrypted, and only in the latest version.
)

approvals = Table(
    "approvals",
    metadata,
    _key("tenant_id", Integer, ForeignKey("tenants.id")),
    _key("id", Text),
    _required("match", Text),  # A keyed hash of the caller, agent, server, tool and arguments.
    _required("caller", BigInteger),  # A keyed hash.
    _required("state", Text),
    _required("created_us", BigInteger),
    _required("expires_us", BigInteger),
    Column("decided_us", BigInteger),
    Column("decided_by", Text),
    Column("note", Text),
    Column("used_by", Text),  # The token and the receipt of the attempt that spent it.
    _required("summary", LargeBinary),  # JSON.
    Column("shown", LargeBinary),  # Encrypted, and only while pending.
    Index("approvals_by_match", "tenant_id", "match"),
    Index("approvals_by_state", "state", "expires_us", "tenant_id"),
)
