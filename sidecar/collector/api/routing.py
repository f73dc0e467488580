"""What every operation shares: the token, the tenant, typed input and output, and errors as HTTP."""

import asyncio
import re
from collections.abc import AsyncGenerator, Awaitable, Callable
from typing import Any, TypeVar

import msgspec
from aiohttp import web
from msgspec import Struct

from sidecar.collector.access import Holder
from sidecar.collector.errors import Failure, as_failure
from sidecar.collector.log import Tenant
from sidecar.collector.service import Collector
from sidecar.policy.fields import Name
from sidecar.receipts.approvals import ApprovalId
from sidecar.receipts.checks import excerpt
from sidecar.receipts.shipping import MAX_BATCH_BYTES, Code, Error, Hex32, Number, Role

TENANT = "/v1/tenants/{tenant}"
JSON, LINES, TEXT, EVENTS = "application/json", "application/jsonl", "text/plain", "text/event-stream"
SIDECARS: tuple[Role, ...] = ("sidecar",)
READERS: tuple[Role, ...] = ("auditor", "admin")
APPROVERS: tuple[Role, ...] = ("approver", "admin")
ADMINS: tuple[Role, ...] = ("admin",)
ANYONE: tuple[Role, ...] = ("sidecar", "auditor", "approver", "admin")

MAX_BODY_BYTES = MAX_BATCH_BYTES
IO_TIMEOUT_S = 60
HEADERS = {"Cache-Control": "no-store", "X-Content-Type-Options": "nosniff"}
PATH_TYPES = {
    "tenant": Name,
    "chain": Name,
    "name": Name,
    "digest": Hex32,
    "seq": Number,
    "index": Number,
    "approval": ApprovalId,
}
STATUS = {
    Code.INVALID: 400,
    Code.UNAUTHENTICATED: 401,
    Code.FORBIDDEN: 403,
    Code.NOT_FOUND: 404,
    Code.NOT_ENROLLED: 404,
    Code.METHOD_NOT_ALLOWED: 405,
    Code.CONFLICT: 409,
    Code.GAP: 409,
    Code.FORK: 409,
    Code.STALE_VERSION: 409,
    Code.LOG_ROLLED_BACK: 409,
    Code.PRUNED: 410,
    Code.TOO_LARGE: 413,
    Code.BAD_RECEIPT: 422,
    Code.CREDENTIAL_NEEDED: 422,
    Code.QUEUE_FULL: 429,
    Code.INTERNAL: 500,
    Code.UNAVAILABLE: 503,
}

_T = TypeVar("_T")


class Ask:
    """A request from a holder whose role and tenant allow it."""

    def __init__(self, collector: Collector, request: web.Request, secret: str, holder: Holder) -> None:
        self.collector, self.request, self.secret, self.holder = collector, request, secret, holder
        self.path = {
            name: _convert(value, PATH_TYPES[name], f"`{name}` in the path")
            for name, value in request.match_info.items()
        }
        self.found: Tenant | None = None
        self.query: Any = None
        self.body: Any = None

    @property
    def tenant(self) -> Tenant:
        if self.found is None:
            fix = "Creating a token for it, or applying a policy, makes it."
            raise Failure(Code.NOT_FOUND, f"There is no tenant `{self.path['tenant']}`. {fix}")
        return self.found

    async def made_tenant(self) -> Tenant:
        return self.found or await self.collector.access.create_tenant(self.path["tenant"])

    @property
    def most_bytes(self) -> int:
        """The most that `read` can return."""
        length = self.request.content_length
        if (length or 0) > MAX_BODY_BYTES:
            raise _too_large()
        return MAX_BODY_BYTES if length is None or "Content-Encoding" in self.request.headers else length

    async def read(self) -> bytes:
        body, most = bytearray(), self.most_bytes
        try:
            async with asyncio.timeout(IO_TIMEOUT_S):
                # Unlike `request.read`, this leaves no copy to linger on an idle connection.
                while chunk := await self.request.content.readany():
                    body += chunk
                    if len(body) > most:
                        raise _too_large()
        except (OSError, web.RequestPayloadError):
            raise Failure(Code.INVALID, "The body broke off, or took too long to arrive. Send it again.") from None
        return bytes(body)


class Operation(Struct, frozen=True):
    """`body` and `reply` are a type, for JSON, or a media type, for bytes. The OpenAPI file is made from these."""

    method: str
    path: str
    roles: tuple[Role, ...]
    handler: Callable[[Ask], Awaitable[Any]]
    reply: Any
    query: Any = None
    body: Any = None
    errors: tuple[Code, ...] = ()


class Operations(list[Operation]):
    def add(self, method: str, path: str, roles: tuple[Role, ...], **shape: Any) -> Callable[[_T], _T]:
        def register(handler: Any) -> Any:
            self.append(Operation(method, path, roles, handler, **shape))
            return handler

        return register


async def handle(collector: Collector, operation: Operation, request: web.Request) -> web.StreamResponse:
    code = ""
    try:
        answer = await operation.handler(await _admit(collector, operation, request))
        if isinstance(answer, AsyncGenerator):
            return await _stream(request, operation.reply, answer)
        if isinstance(operation.reply, str):
            return web.Response(body=answer, content_type=operation.reply, charset="utf-8", headers=HEADERS)
        return web.Response(body=msgspec.json.encode(answer), content_type=JSON, headers=HEADERS)
    except Exception as error:
        failure = as_failure(error)
        code = failure.code
        return refusal(failure)
    finally:
        collector.metrics.requests.labels(operation.handler.__name__, code).inc()


def refusal(failure: Failure) -> web.Response:
    status = STATUS[failure.code]
    extra = {401: {"WWW-Authenticate": "Bearer"}, 503: {"Retry-After": "1"}}.get(status, {})
    body = msgspec.json.encode(Error(failure.code, excerpt(str(failure)), failure.position))
    return web.Response(status=status, body=body, content_type=JSON, headers=HEADERS | extra)


async def _admit(collector: Collector, operation: Operation, request: web.Request) -> Ask:
    if not (bearer := re.fullmatch(r"bearer +(.+?) *", request.headers.get("Authorization", ""), re.IGNORECASE)):
        raise Failure(Code.UNAUTHENTICATED, "Send a collector's token as `Authorization: Bearer`.")
    holder = await collector.access.authenticate(bearer[1])
    holder.require(operation.roles)
    ask = Ask(collector, request, bearer[1], holder)
    if "tenant" in ask.path:
        ask.found = await collector.access.find(holder, ask.path["tenant"])
    query = dict(request.query)
    if len(query) < len(request.query) or (query and not operation.query):
        raise Failure(Code.INVALID, "The query has a parameter twice, or one that this operation does not take.")
    if operation.query:
        ask.query = _convert(query, operation.query, "The query")
    if operation.body and not isinstance(operation.body, str):
        try:
            ask.body = msgspec.json.decode((await ask.read()).removeprefix(b"\xef\xbb\xbf"), type=operation.body)
        except (msgspec.DecodeError, ValueError, RecursionError) as error:
            raise Failure(Code.INVALID, f"The body is not valid: {error}.") from None
    return ask


def _convert(value: object, kind: Any, what: str) -> Any:
    try:
        return msgspec.convert(value, kind, strict=False)
    except (msgspec.ValidationError, ValueError) as error:
        raise Failure(Code.INVALID, f"{what} is not valid: {error}.") from None


async def _stream(request: web.Request, media_type: str, chunks: AsyncGenerator[bytes]) -> web.StreamResponse:
    # Until the first chunk, a failure can still be an ordinary reply.
    chunk = await anext(chunks, None)
    response = web.StreamResponse(headers={**HEADERS, "Content-Type": media_type, "X-Accel-Buffering": "no"})
    try:
        await response.prepare(request)
        while chunk is not None:
            async with asyncio.timeout(IO_TIMEOUT_S):
                await response.write(chunk)
            chunk = await anext(chunks, None)
    except Exception as error:
        if not isinstance(error, OSError):
            as_failure(error)  # For its line in the log.
        # A clean end would pass for the whole answer.
        if request.transport:
            request.transport.abort()
    finally:
        await chunks.aclose()
    return response


def _too_large() -> Failure:
    return Failure(Code.TOO_LARGE, f"The body is past the limit of {MAX_BODY_BYTES} bytes.")
