"""Reads a request, bounded and strictly, into its exchange."""

import asyncio
from collections import Counter
from typing import Any

from msgspec.structs import replace

from sidecar.policy.reasons import Reason
from sidecar.protocol.mirrors import Mismatch, check_mirrors, mirrors_arguments, trace_parent
from sidecar.protocol.models import GOVERNED, LISTING, model_in
from sidecar.protocol.piecewise import PIECE_BYTES, Pieces
from sidecar.protocol.strict import (
    Ambiguous,
    Encoded,
    InvalidCall,
    Message,
    check_arguments,
    check_json_type,
    check_name,
    check_plain,
    is_form,
    message_of,
    parse_json,
)
from sidecar.proxy.errors import Refusal, too_large
from sidecar.proxy.exchange import Exchange
from sidecar.proxy.messages import Request, text
from sidecar.proxy.routes import Route, parameter_names

# The sidecar and the server must see the same one value in these.
_SINGLE = (b"authorization", b"content-", b"mcp-", b"x-wardin-", b"origin", b"last-event-id")


async def read_body(request: Request, limit: int) -> bytes:
    if not isinstance(request.body, bytes):
        request.body = await request.body(limit)
    if len(request.body) > limit:
        raise too_large(limit)
    return request.body


async def parse(exchange: Exchange, route: Route | None, body: bytes) -> None:
    """Read what is asked of a server, or with no route, of the decision endpoint. Raises Refusal."""
    fields = exchange.request.fields
    content_type = fields.get(b"content-type")
    try:
        _check_headers(exchange.request, body)
        if route is None:
            _parse_question(exchange, (await _json(exchange, body, None))[0])
        elif route.is_model:
            await _parse_model_call(exchange, route, body)
        elif not body:
            pass
        elif route.is_open or (not route.is_endpoint and is_form(content_type)):
            check_plain(body, content_type)
        else:
            exchange.message = message_of(*await _json(exchange, body, content_type))
            exchange.tool = exchange.message.tool
            check_mirrors(fields, exchange.message)
        if exchange.tool is not None:
            exchange.trace_parent = trace_parent(fields, exchange.message)
            if session := fields.get(b"x-wardin-session-id"):
                exchange.session = check_name(text(session), "`X-Wardin-Session-Id`")
    except Ambiguous as error:
        if isinstance(error, InvalidCall):
            exchange.message = error.message
            raise Refusal(Reason.INVALID_CALL, str(error)) from None
        reasons = {Encoded: Reason.UNSUPPORTED_ENCODING, Mismatch: Reason.HEADER_MISMATCH}
        raise Refusal(reasons.get(type(error), Reason.MALFORMED_REQUEST), str(error)) from None


async def restore_arguments(exchange: Exchange) -> None:
    """Read the body again, and keep what was dropped."""
    assert isinstance(exchange.request.body, bytes)
    value = await _in_turns(Pieces(()), exchange.request.body)
    params = value["params"] if exchange.via == "proxy" else value
    exchange.message, exchange.dropped = replace(exchange.message, params=params), frozenset()


async def _json(exchange: Exchange, body: bytes, content_type: bytes | None) -> tuple[Any, bytes]:
    """The value, and text that `overflows` if the body does."""
    check_json_type(content_type)
    if len(body) <= PIECE_BYTES:
        return parse_json(body), body
    # Parsed, a list or an object takes many times the room of its bytes. No header mirrors what is in a list.
    drops = (list,) if mirrors_arguments(exchange.request.fields) else (list, dict)
    folds = bool(exchange.config.policy.conditions)
    pieces = Pieces(("params", "arguments") if exchange.via == "proxy" else ("arguments",), drops, folds)
    value = await _in_turns(pieces, body)
    exchange.dropped, exchange.like_keys = pieces.dropped, pieces.like_keys if folds else None
    return value, pieces.overflowing


async def _in_turns(pieces: Pieces, body: bytes) -> Any:
    for _ in pieces.read(body):
        await asyncio.sleep(0.001)  # A small call takes many turns of the loop, and can have them all now.
    return pieces.value


def _check_headers(request: Request, body: bytes) -> None:
    fields = request.fields
    if len(fields) != len(request.headers) or b"".join(fields).count(b"_"):
        # Servers built on CGI variables read `_` as `-`.
        for name, count in Counter(name.lower() for name, _ in request.headers).items():
            if (real := name.replace(b"_", b"-")).startswith(_SINGLE) and (count > 1 or _is_disguised(name)):
                kind = Mismatch if real.startswith(b"mcp-") else Ambiguous
                raise kind(f"The header `{text(real[:64])}` is repeated or misspelt.")
    if body and (
        fields.get(b"content-encoding", b"identity").lower() != b"identity"
        or fields.get(b"transfer-encoding", b"chunked").lower() != b"chunked"
    ):
        raise Encoded("The body is encoded.")


def _is_disguised(name: bytes) -> bool:
    return b"_" in name and not name.startswith(b"mcp-param-")


async def _parse_model_call(exchange: Exchange, route: Route, body: bytes) -> None:
    request = exchange.request
    path = request.path.removeprefix(route.prefix).removeprefix("/v1")
    if request.method == "POST" and path in GOVERNED:
        if "model" in parameter_names(request.query):
            raise Ambiguous("The model is named in the body, and not in the query.")
        exchange.tool = model_in((await _json(exchange, body, request.fields.get(b"content-type")))[0])
    elif (request.method, path, body) != ("GET", LISTING, b""):
        raise Refusal(Reason.PATH_NOT_GOVERNED)


def _parse_question(exchange: Exchange, value: object) -> None:
    if not isinstance(value, dict) or not value.keys() <= {"server", "tool", "arguments"}:
        raise Ambiguous('The body must be {"server", "tool"}, with optional "arguments".')
    exchange.tool = check_name(value.get("tool"), "`tool`")
    server = check_name(value.get("server"), "`server`")
    check_arguments(value)
    if server not in exchange.config.router.backends:
        raise Refusal(Reason.SERVER_UNKNOWN, "The settings have no server of this name.")
    exchange.server, exchange.message = server, Message(params=value)
