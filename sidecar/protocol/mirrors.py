"""The headers in which MCP 2026-07-28 mirrors a body. Whoever routes on them must see what the sidecar judged."""

import base64
import re
from collections.abc import Iterator, Mapping
from functools import cache
from typing import Any

from sidecar.protocol.strict import Ambiguous, Message

VERSION_KEY = "io.modelcontextprotocol/protocolVersion"

_TRACE_PARENT = re.compile(r"00-(?!0{32})[0-9a-f]{32}-(?!0{16})[0-9a-f]{16}-[0-9a-f]{2}")
_NAME_FIELDS = {"resources/read": "uri", "tasks/get": "taskId", "tasks/update": "taskId", "tasks/cancel": "taskId"}


class Mismatch(Ambiguous):
    """A header says one thing and the body another."""


def stated_version(message: Message) -> Any:
    """The revision that a stateless request names in its body, or None."""
    meta = message.params.get("_meta")
    return meta.get(VERSION_KEY) if type(meta) is dict else None


def trace_parent(fields: Mapping[bytes, bytes], message: Message) -> str | None:
    """The caller's W3C trace context, from `_meta` or else from the header, if it is well formed."""
    meta = message.params.get("_meta")
    found = meta.get("traceparent") if type(meta) is dict else None
    if found is None and b"traceparent" in fields:
        found = fields[b"traceparent"].decode("latin-1")
    return found if type(found) is str and _TRACE_PARENT.fullmatch(found) else None


def mirrors_arguments(fields: Mapping[bytes, bytes]) -> bool:
    return (b"\n" + b"\n".join(fields)).find(b"\nmcp-param-") >= 0


def check_mirrors(fields: Mapping[bytes, bytes], message: Message) -> None:
    """Refuse a header that disagrees. One that is missing misleads nobody, and is left for the server to refuse."""
    version, stated = fields.get(b"mcp-protocol-version"), stated_version(message)
    if version is not None and stated is not None and version.decode("latin-1") != stated:
        raise Mismatch("`MCP-Protocol-Version` is not the version in `_meta`.")
    if (method := fields.get(b"mcp-method")) is not None and method.decode("latin-1") != message.method:
        raise Mismatch("`Mcp-Method` is not the body's method.")
    if (name := fields.get(b"mcp-name")) is not None:
        field = _NAME_FIELDS.get(message.method or "", "name")
        if field in message.params and _decode(name) != message.params[field]:
            raise Mismatch(f"`Mcp-Name` is not the body's `{field}`.")
    if method is not None and message.tool is not None and mirrors_arguments(fields):
        mirrored = [
            (key[10:].decode(), _decode(value)) for key, value in fields.items() if key.startswith(b"mcp-param-")
        ]
        _check_params(mirrored, message.params.get("arguments") or {})


def _check_params(mirrored: list[tuple[str, str]], arguments: dict[str, Any]) -> None:
    """Which argument a header mirrors is in the tool's schema. Without it: the one of that name, or else any."""
    named = {key.lower(): value for key, value in arguments.items()}
    found = cache(lambda name: set(_values(named if name is None else named.get(name))))
    for name, text in mirrored:
        if _comparable(text) not in (found(name) or found(None)):
            raise Mismatch("An `Mcp-Param` header disagrees with the arguments.")


def _decode(value: bytes) -> str:
    try:
        if value.startswith(b"=?base64?") and value.endswith(b"?="):
            value = base64.b64decode(value[9:-2], validate=True)
        return value.decode()
    except ValueError:
        raise Mismatch("An MCP header is not valid Base64 or UTF-8.") from None


def _comparable(text: str) -> str:
    """Numbers compare by value: 42 mirrors 42.0."""
    try:
        return repr(float(text))
    except ValueError:
        return text


def _values(value: Any) -> Iterator[str]:
    pending = [value]
    for item in pending:
        if type(item) is dict:
            pending += item.values()
        elif isinstance(item, str | int | float):
            yield str(item).lower() if type(item) is bool else _comparable(str(item))
