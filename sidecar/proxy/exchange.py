"""What is known about one request."""

from collections.abc import Set
from typing import Any, Literal

from msgspec import Struct
from msgspec.structs import replace

from sidecar.identity.claims import Identity
from sidecar.policy.facts import ANONYMOUS, Caller, Facts
from sidecar.protocol.digests import digest_of_arguments
from sidecar.protocol.outcome import Outcome
from sidecar.protocol.strict import MAX_NAME_CHARS, NO_MESSAGE, Message
from sidecar.proxy.config import Config
from sidecar.proxy.messages import Request, text


class Scope(Struct, frozen=True, cache_hash=True, gc=False):
    """Within this, the ids of requests mean something."""

    server: str
    caller: Caller
    session: bytes


class Exchange(Struct):
    """Filled in as the request is read, so that a refusal at any step records what was known by then."""

    request: Request
    config: Config
    via: Literal["proxy", "endpoint"] = "proxy"
    is_model: bool = False
    """Then `server` is a provider and `tool` a model."""
    cors_origin: bytes | None = None
    server: str | None = None
    caller: Caller | None = None
    identity: Identity | None = None
    """That of an access token."""
    message: Message = NO_MESSAGE
    tool: str | None = None
    session: str | None = None
    trace_parent: str | None = None
    unreadable: bool = False
    """The request may have been a tool call."""
    receipt: str | None = None
    scope: Scope = Scope("", ANONYMOUS, b"")
    dropped: Set[str] = frozenset()
    """The large arguments that are null in the message, until something needs them."""
    like_keys: bool | None = None
    """`has_like_keys` of the arguments, if the parse found it out."""
    _arguments_digest: bytes | None = None

    @property
    def claimed_agent(self) -> str | None:
        claimed = self.request.fields.get(b"x-wardin-agent-id")
        return text(claimed[:MAX_NAME_CHARS]) if claimed else None

    @property
    def arguments(self) -> dict[str, Any] | None:
        """None where the decision endpoint was not told them."""
        found: dict[str, Any] | None = self.message.params.get("arguments")
        return {} if found is None and self.via == "proxy" else found

    @property
    def is_standing(self) -> bool:
        """Whether the request asks for a stream of notices, which may stay open and silent for ever."""
        if self.request.method == "GET" and self.message.method is None and not self.is_model:
            return b"text/event-stream" in self.request.fields.get(b"accept", b"text/event-stream")
        return self.message.method == "subscriptions/listen"

    @property
    def leaving(self) -> Outcome:
        """What it means when the client disconnects. In the stateless revision that is how it cancels."""
        stateless = self.request.fields.get(b"mcp-protocol-version", b"") >= b"2026"
        return Outcome.CANCELLED if stateless else Outcome.CLIENT_LEFT

    def facts(self, tool: str, definitions: frozenset[str] | None) -> Facts:
        assert self.caller is not None and self.server is not None
        scopes = self.identity.scopes if self.identity else ()
        drifted = self.config.drift.drifted
        return Facts(self.caller, self.claimed_agent, self.server, tool, definitions, scopes, drifted, self.is_model)

    def arguments_digest(self) -> bytes:
        if self._arguments_digest is None:
            assert isinstance(self.request.body, bytes)
            self._arguments_digest = digest_of_arguments(self.request.body)
        return self._arguments_digest

    def forget_params(self) -> None:
        """Parsed arguments can take many times the room of their bytes, so a call does not keep them while it runs."""
        self.message = replace(self.message, params={})

    def forget_body(self) -> None:
        """A call that waits for long keeps little."""
        self.arguments_digest()
        self.request = replace(self.request, body=b"", headers=())
