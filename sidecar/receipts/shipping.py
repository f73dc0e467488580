"""What travels between a collector and its sidecars and operators. docs/collector.md describes the API. No I/O.

Requests refuse unknown fields, since a misspelt one would be ignored. Replies allow them, so that a collector can be
upgraded first.
"""

from datetime import datetime
from enum import StrEnum
from typing import Annotated, Any, Literal, Self

from msgspec import UNSET, Meta, Struct, UnsetType, field

from sidecar.policy.document import Digest
from sidecar.policy.fields import Name, Seconds, Section
from sidecar.policy.prices import Price
from sidecar.receipts.format import MAX_LINE_BYTES
from sidecar.settings.model import Provider, Server

MAX_BATCH_RECEIPTS = 2000
MAX_BATCH_BYTES = MAX_LINE_BYTES
HEARTBEAT_S = 10
"""How often a sidecar reports. One that has been silent for `GONE_S` counts as gone."""
GONE_S = 45
KEEPALIVE_S = 10
"""An event stream is never silent for longer."""

Role = Literal["sidecar", "auditor", "approver", "admin"]
Hex32 = Digest
Number = Annotated[int, Meta(ge=0, le=2**53 - 1)]
Text = Annotated[str, Meta(min_length=1, max_length=512)]
Credential = Annotated[str, Meta(min_length=1, max_length=32 * 2**10)]
Time = Annotated[datetime, Meta(tz=True)]


class Code(StrEnum):
    """Why a request failed."""

    INVALID = "INVALID"
    UNAUTHENTICATED = "UNAUTHENTICATED"
    FORBIDDEN = "FORBIDDEN"
    NOT_FOUND = "NOT_FOUND"
    METHOD_NOT_ALLOWED = "METHOD_NOT_ALLOWED"
    NOT_ENROLLED = "NOT_ENROLLED"
    CONFLICT = "CONFLICT"
    GAP = "GAP"
    FORK = "FORK"
    STALE_VERSION = "STALE_VERSION"
    LOG_ROLLED_BACK = "LOG_ROLLED_BACK"
    PRUNED = "PRUNED"
    TOO_LARGE = "TOO_LARGE"
    BAD_RECEIPT = "BAD_RECEIPT"
    CREDENTIAL_NEEDED = "CREDENTIAL_NEEDED"
    QUEUE_FULL = "QUEUE_FULL"
    INTERNAL = "INTERNAL"
    UNAVAILABLE = "UNAVAILABLE"


class Position(Struct, frozen=True):
    """Where a chain stands at the collector: its next receipt must carry `next_seq` and `prev`."""

    next_seq: int
    prev: str | None
    log_key: str


class Error(Struct, frozen=True, omit_defaults=True):
    """`GAP` and `FORK` come with the position that the collector holds."""

    error: Code
    message: str
    position: Position | None = None


# Tenants and tokens


class Identity(Struct, frozen=True):
    """A token, and the tenants that it can see."""

    name: str
    role: Role
    tenants: list[str]
    spans_tenants: bool


class NewToken(Section, frozen=True):
    """`keys` and `subjects` are those that its holder calls tools with. The token cannot approve their calls."""

    name: Name
    role: Role
    keys: Annotated[tuple[Name, ...], Meta(max_length=100)] = ()
    subjects: Annotated[tuple[Text, ...], Meta(max_length=100)] = ()


class TokenInfo(Struct, frozen=True, omit_defaults=True):
    """`token`, the secret, is given once, in the reply that creates it."""

    name: str
    role: Role
    created: datetime
    by: str
    revoked: datetime | None
    keys: tuple[str, ...] = ()
    subjects: tuple[str, ...] = ()
    token: str | None = None


# Chains


class Enrolment(Section, frozen=True):
    """`secret` is the chain's digest secret. Knowing it is also what lets another token take a chain over."""

    public_key: Hex32
    secret: Hex32
    workload: Annotated[dict[Name, Text], Meta(max_length=32)] = field(default_factory=dict)


class Stored(Struct, frozen=True):
    """`ack` is the signed acknowledgement of the batch's last line. The missing policies are still to be sent."""

    ack: str
    position: Position
    missing_policies: list[str]


class Heartbeat(Section, frozen=True):
    """`policy_version` is null while the policy is not the collector's. `backlog` counts unacknowledged receipts."""

    policy_version: Number | None
    policy_digest: Hex32 | None
    backlog: Number


class Rollback(Section, frozen=True):
    """An acknowledgement, as it was given, of a receipt that the collector no longer holds."""

    ack: Annotated[str, Meta(max_length=4096)]


class ChainInfo(Struct, frozen=True):
    """A chain is `gone` when it did not close and its sidecar has fallen silent."""

    chain: str
    public_key: str
    workload: dict[str, str]
    token: str
    enrolment_index: int
    state: Literal["live", "closed", "gone"]
    receipts: int
    last_seen: datetime
    policy_version: int | None
    policy_digest: str | None
    backlog: int | None
    incidents: int


class Incident(Struct, frozen=True):
    """A `fork`, with the index of its evidence in the log, or a `rollback`, with the acknowledgement that shows it.

    `held` is how many receipts of the chain the collector had. `proven` says that the evidence's signature holds.
    """

    kind: Literal["fork", "rollback"]
    chain: str
    seq: int
    held: int
    time: datetime
    proven: bool
    index: int | None
    ack: str | None


# The registry


class ConnectedServer(Section, frozen=True):
    """A server that sidecars reach by URL. `share_with` holds globs over the names of sidecar tokens.

    In an update, a `credential` that is left out is kept, and null removes it. Only sidecars are ever sent one.
    With `provider` it is a model provider, which has `prices`.
    """

    url: str
    share_with: tuple[Text, ...] = ()
    credential: Credential | UnsetType | None = UNSET
    credential_header: str | None = None
    allow_plain_http: bool = False
    audience: Text | None = None
    forward_authorization: bool = False
    open_paths: tuple[str, ...] = ()
    filter_tools: bool = False
    other_endpoints: tuple[str, ...] = ()
    timeout_s: Seconds = 600
    provider: bool = False
    prices: dict[Text, Price] = field(default_factory=dict)

    @classmethod
    def of(cls, server: Server | Provider, credential: str | None) -> Self:
        fields = {name: getattr(server, name) for name in cls.__struct_fields__ if name in server.__struct_fields__}
        fields.update(credential=credential, provider=isinstance(server, Provider))
        return cls(**fields)

    def __repr__(self) -> str:
        return "ConnectedServer(...)"


class Config(Struct, frozen=True, omit_defaults=True):
    """What one sidecar is to run: the tenant's policy document, and the servers that are shared with its token.

    `client_secret` is that of the document's `oidc.introspection`.
    """

    version: int
    policy_digest: str
    document: dict[str, Any]
    servers: dict[str, ConnectedServer]
    client_secret: str | None = None

    def __repr__(self) -> str:
        return "Config(...)"


class Revision(Struct, frozen=True):
    version: int
    policy_digest: str
    time: datetime
    by: str


class RegistryState(Revision, frozen=True):
    """`credentials` names the servers that have one."""

    document: dict[str, Any]
    servers: dict[str, ConnectedServer]
    credentials: list[str]


class RegistryUpdate(Section, frozen=True):
    """`document` and `servers` each replace the whole of what is there, or are left out to keep it.

    A document's `oidc.introspection` has `client_secret: {}`, and the value goes in `client_secret` here. It is kept if
    left out, unless the issuer or the introspection's `url` or `client_id` changes. Only sidecars are ever sent it.
    """

    document: dict[str, Any] | UnsetType = UNSET
    servers: dict[Name, ConnectedServer] | UnsetType = UNSET
    expected_version: Number | None = None
    dry_run: bool = False
    client_secret: Credential | None = None

    def __repr__(self) -> str:
        return "RegistryUpdate(...)"


class Difference(Struct, frozen=True):
    """Null stands for a value that is absent, or at its default."""

    path: tuple[str, ...]
    before: Any
    after: Any


class Applied(Struct, frozen=True):
    """`version` is the one now in force. It stays as it was after a dry run, or if nothing differs."""

    version: int
    differences: list[Difference]
    warnings: list[str]


# Calls and the log


class Call(Struct, frozen=True):
    """A call's last decision, joined to its last outcome. `time` and `index` are those of its first decision.

    `result` is that of the UPSTREAM check: `OPEN` while one is awaited, `UNKNOWN` if the sidecar went away first, and
    null if none is due. The payloads are null when larger than 16 KiB: fetch the receipt instead.
    """

    receipt: str
    index: int
    time: datetime
    kind: str | None
    agent: str | None
    caller: str | None
    server: str | None
    tool: str | None
    decision: str | None
    reason: str | None
    session: str | None
    result: str | None
    outcome_receipt: str | None
    decision_payload: dict[str, Any] | None
    outcome_payload: dict[str, Any] | None


class CallPage(Struct, frozen=True):
    """Newest first. Pass `next` as `cursor` for the following page."""

    calls: list[Call]
    next: str | None


class ReceiptInfo(Struct, frozen=True):
    """A receipt's line, with its newline, and the call that it is part of."""

    index: int
    line: str
    call: Call | None


class Salt(Struct, frozen=True):
    """The call's digests are the SHA-256 of these bytes followed by the body."""

    call: str
    salt: Hex32


class Inclusion(Struct, frozen=True):
    """An entry's line or stub, with its newline, and its proof in the tree of `size` entries."""

    index: int
    size: int
    line: str
    proof: list[Hex32]


class Consistency(Struct, frozen=True):
    old_size: int
    size: int
    proof: list[Hex32]


class Prune(Section, frozen=True):
    """What arrived `before` a time, or the calls of one person (a `key` or a `subject`), or their calls before it."""

    before: Time | None = None
    key: Text | None = None
    subject: Text | None = None
    dry_run: bool = False


class Pruned(Struct, frozen=True):
    lines: int
