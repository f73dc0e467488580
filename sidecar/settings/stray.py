"""Patterns that name no server. They are valid, yet one in a policy that restricts leaves its tools unrestricted."""

from collections.abc import Iterator

from sidecar.policy.document import AnyPolicy, ModelAllowlist, ToolAllowlist
from sidecar.policy.patterns import matches, server_part
from sidecar.settings.model import Settings


def stray_patterns(settings: Settings) -> str | None:
    """What to tell the operator, if there are any. The settings must hold the collector's servers too."""
    servers = [*settings.servers, *settings.providers]
    stray = [
        f"`{pattern}` in policy `{policy.name}`"
        for policy in settings.policies
        for pattern, part in _server_patterns(policy)
        if part is not None and not any(matches(server, part) for server in servers)
    ]
    fix = "Fix the server's name, or write `SERVER__` before a tool whose own name holds `__`."
    return f"No server can match {', '.join(stray)}. {fix}" if stray else None


def _server_patterns(policy: AnyPolicy) -> Iterator[tuple[str, str | None]]:
    """Each pattern, and the part of it that names servers."""
    servers = policy.servers or ()
    if isinstance(policy, ModelAllowlist):
        servers, tools = (*servers, *(policy.providers or ())), policy.allowed_models
    else:
        tools = (*(policy.allowed_tools if isinstance(policy, ToolAllowlist) else ()), *(policy.tools or ()))
    yield from ((pattern, pattern) for pattern in servers)
    yield from ((pattern, server_part(pattern)) for pattern in tools)
