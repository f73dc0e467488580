"""What a decision is made from, and what it says."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal

from msgspec import Struct

from sidecar.policy.document import RateLimit
from sidecar.policy.reasons import Reason

Check = dict[str, Any]


class Caller(Struct, frozen=True, cache_hash=True, gc=False):
    """Whose credential came with a request. It stays the same when a token is refreshed or stepped up."""

    key: str | None = None
    issuer: str | None = None
    subject: str | None = None
    client: str | None = None

    @property
    def holder(self) -> "Caller":
        """A person is the same in every client: a client can register anew at will, and some do so to step up."""
        return self if self.subject is None else Caller(None, self.issuer, self.subject)


ANONYMOUS = Caller()


class Facts(Struct, frozen=True, gc=False):
    """Who calls what. These recur, so what follows from them alone is remembered."""

    caller: Caller
    agent: str | None
    """As claimed."""
    server: str
    tool: str
    definitions: frozenset[str] | None = None
    """The digests under which the server has listed the tool, or None if its list could not be read."""
    scopes: tuple[str, ...] = ()
    drifted: frozenset[str] = frozenset()
    """The `tool_scopes` policies whose published map differs or cannot be read."""
    is_model: bool = False
    """Then `server` is a provider and `tool` a model."""


class Context(Struct, frozen=True):
    """What is particular to one call. A check that needs something which is None denies."""

    arguments: Mapping[str, Any] | None = None
    claims: Mapping[str, Any] | None = None
    history: Sequence[str] | None = None
    wait_s: Callable[[RateLimit], float] | None = None
    """How long until a limit has room for this call."""
    like_keys: bool | None = None
    """`has_like_keys` of the arguments. Rules find it out where it is not given."""


class Decision(Struct, frozen=True):
    decision: Literal["allow", "deny", "escalate"]
    reason: Reason
    message: str
    checks: tuple[Check, ...] = ()
    agent: str | None = None
    """The agent, if it is bound to the caller. A name that was merely claimed never stands here."""
    details: dict[str, Any] = {}
    """What the caller needs to act on it: `scopes`, `retry_after_s`."""


def denial(reason: Reason, cause: str = "", checks: tuple[Check, ...] = (), agent: str | None = None) -> Decision:
    return Decision("deny", reason, reason.explain(cause), checks, agent)
