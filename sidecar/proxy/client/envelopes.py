"""What a client's transport needs to know of a message: its ids, and the headers that mirror it. No I/O.

Reading is forgiving here, since it decides nothing: a request that the gateway will refuse still needs an answer with
its own id.
"""

import base64
import json
import re
from collections.abc import Iterator
from contextlib import suppress
from functools import reduce
from typing import Any

import jiter
import msgspec
from msgspec import Raw

from sidecar.protocol.mirrors import VERSION_KEY
from sidecar.protocol.piecewise import PIECE_BYTES
from sidecar.proxy.messages import Fields

Item = dict[str, Any]

_members = msgspec.json.Decoder(dict[str, Raw]).decode
_BULK = {"params": {"arguments": Raw}, "result": {"content": Raw, "structuredContent": Raw}}
_NAME_FIELDS = {
    "tools/call": "name",
    "prompts/get": "name",
    "resources/read": "uri",
    **dict.fromkeys(("tasks/get", "tasks/update", "tasks/cancel"), "taskId"),
}
_TOKEN = re.compile(r"[\w!#$%&'*+.^`|~-]{1,256}", re.ASCII)
_SCALAR = rb'(?:-?\d+|"(?:[^"\\]|\\.)*")'
# The TypeScript SDK writes the id after the parameters.
_LAST_ID = re.compile(rb'[,{]\s*"id"\s*:\s*(%b)(?:\s*,\s*"\w+"\s*:\s*%b)*\s*}\s*\Z' % (_SCALAR, _SCALAR))
EDGE_BYTES = 4096
_MAX_TOOLS = 10_000
_MAX_PARAMS = 64


def items_in(data: bytes) -> list[Item]:
    """The message, or those of a batch. Empty if this is not JSON-RPC."""
    try:
        value = _shallow(data)
    except (ValueError, RecursionError):
        try:  # Servers do send lone surrogates and deep nesting, and clients take them.
            value = json.loads(data.decode(errors="replace"))
        except (ValueError, RecursionError):
            return []
    items = value if type(value) is list else [value]
    is_rpc = all(type(item) is dict and item.keys() & {"method", "result", "error"} for item in items)
    return items if is_rpc else []


def _shallow(data: bytes | Raw, bulk: dict[str, Any] = _BULK) -> Any:
    """The bulk of a large call or result stays Raw, since to build it would hold up every other message."""
    if len(data) <= PIECE_BYTES or not bulk or memoryview(data)[0] != ord("{"):
        return jiter.from_json(bytes(data), cache_mode="keys")
    members = _members(data).items()
    return {key: value if bulk.get(key) is Raw else _shallow(value, bulk.get(key, {})) for key, value in members}


def ids_awaited(data: bytes, items: list[Item]) -> list[Any]:
    """The ids under which the sender expects answers. What cannot be read is answered too, if need be under null."""
    if items:
        return [item["id"] for item in items if "method" in item and "id" in item]
    head = None
    with suppress(ValueError):
        head = jiter.from_json(data[:EDGE_BYTES], partial_mode=True)
    if type(head) is dict and head.keys() & {"result", "error"}:
        return []
    with suppress(ValueError):
        if last := _LAST_ID.search(data[-EDGE_BYTES:]):
            return [json.loads(last[1])]
    return [dig(head, "id")]


def dig(value: Any, *path: str) -> Any:
    for key in path:
        value = value.get(key) if type(value) is dict else None
    return value


def error_answer(request_id: Any, error: Any) -> tuple[bytes, list[Item]]:
    item = {"jsonrpc": "2.0", "id": request_id, "error": error}
    # Unlike orjson, this encoder can write every id that was read.
    return json.dumps(item, separators=(",", ":")).encode(), [item]


def version_field(version: Any) -> Fields:
    return {b"mcp-protocol-version": version.encode()} if type(version) is str and _TOKEN.fullmatch(version) else {}


def stateless_version(item: Item) -> Fields:
    return version_field(dig(item, "params", "_meta", VERSION_KEY))


class Mirrors:
    """Makes the headers of MCP 2026-07-28. Which arguments they mirror is learnt from lists of tools."""

    def __init__(self) -> None:
        self._params: dict[str, list[tuple[bytes, tuple[str, ...]]]] = {}

    def learn(self, tools: Any) -> None:
        for tool in tools if type(tools) is list else ():
            if type(name := dig(tool, "name")) is str:
                self._params.pop(name, None)
                if params := list(_annotated(tool.get("inputSchema"))):
                    self._params[name] = params[:_MAX_PARAMS]
                if len(self._params) > _MAX_TOOLS:
                    del self._params[next(iter(self._params))]

    def fields(self, item: Item) -> Fields:
        if type(method := item.get("method")) is not str:
            return {}
        fields = {b"mcp-method": _encode(method)}
        if method in _NAME_FIELDS and type(name := dig(item, "params", _NAME_FIELDS[method])) is str:
            fields[b"mcp-name"] = _encode(name)
            for header, path in self._params.get(name, ()) if method == "tools/call" else ():
                if isinstance(value := _argument(dig(item, "params", "arguments"), path), str | int | float):
                    fields[header] = _encode(value if isinstance(value, str) else json.dumps(value))
        return fields


def _argument(arguments: Any, path: tuple[str, ...]) -> Any:
    if type(arguments) is not Raw:
        return dig(arguments, *path)
    with suppress(ValueError, KeyError):
        return jiter.from_json(bytes(reduce(lambda value, key: _members(value)[key], path, arguments)))
    return None


def _annotated(schema: Any) -> Iterator[tuple[bytes, tuple[str, ...]]]:
    """Each header, and the path of its argument. Only a chain of `properties` may lead to an annotation."""
    stack: list[tuple[tuple[str, ...], Any]] = [((), schema)]
    while stack:
        path, schema = stack.pop()
        if path and type(token := dig(schema, "x-mcp-header")) is str and _TOKEN.fullmatch(token):
            yield b"mcp-param-" + token.lower().encode(), path
        if type(properties := dig(schema, "properties")) is dict:
            stack += [((*path, name), inner) for name, inner in properties.items()]


def _encode(value: str) -> bytes:
    data = value.encode(errors="replace")
    plain = value.isascii() and value.isprintable() and value == value.strip()
    if plain and not (value.startswith("=?base64?") and value.endswith("?=")):
        return data
    return b"=?base64?%b?=" % base64.b64encode(data)
