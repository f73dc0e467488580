"""What every page shares: the login, the role, the tenant, forms that only the console can have sent, and errors."""

import asyncio
import hmac
from collections.abc import Awaitable, Callable, Collection
from typing import Any, TypeVar
from urllib.parse import parse_qsl

import msgspec
from aiohttp import web
from msgspec import Struct

from sidecar.collector.access import Holder
from sidecar.collector.api import routing
from sidecar.collector.api.routing import ADMINS, APPROVERS, READERS, STATUS
from sidecar.collector.errors import Failure, as_failure
from sidecar.collector.figures import Figures
from sidecar.collector.log import Tenant
from sidecar.collector.logins import Logins
from sidecar.collector.service import Collector
from sidecar.console.render import ROOT, link, render
from sidecar.identity.keys import key_digest
from sidecar.policy.fields import Name
from sidecar.receipts.checks import excerpt
from sidecar.receipts.shipping import Code, RegistryState, RegistryUpdate, Role
from sidecar.settings.shape import expected

TENANT = ROOT + "/t/{tenant}"
PEOPLE: tuple[Role, ...] = ("auditor", "approver", "admin")
STRANGERS: tuple[Role, ...] = ()
HEADERS = routing.HEADERS | {
    "Content-Security-Policy": "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; "
    "connect-src 'self'; form-action 'self'; base-uri 'none'; frame-ancestors 'none'",
    "Cross-Origin-Opener-Policy": "same-origin",
    "Cross-Origin-Resource-Policy": "same-origin",
    # Under `no-referrer`, a browser sends `Origin: null` with the console's own forms.
    "Referrer-Policy": "same-origin",
}
SECTIONS = (
    ("", "Overview", READERS),
    ("calls", "Calls", READERS),
    ("sessions", "Sessions", READERS),
    ("approvals", "Approvals", APPROVERS),
    ("agents", "Agents and keys", READERS),
    ("servers", "Servers", READERS),
    ("policies", "Policies", READERS),
    ("organization", "Organization", READERS),
)
DAYS = {"Today": 1, "7d": 7, "30d": 30}
MAX_FORM_BYTES = 4 * 2**20
_MAX_SIGN_IN_BYTES = 16 * 2**10
_EDITS = {"agents": "document", "policies": "document", "organization": "document", "servers": "servers"}
"""The part of the registry that each section changes."""

_T = TypeVar("_T")


class Visit:
    """One request. `holder` and `tenant` are set where the page's roles and path call for them."""

    holder: Holder
    tenant: Tenant

    def __init__(self, collector: Collector, request: web.Request) -> None:
        self.collector, self.request, self.logins = collector, request, Logins(collector.store.database)
        # Cookies know no ports, and a laptop may run several collectors.
        self.cookie = f"sidecar-{collector.store.keys.id}"
        self.secret = request.cookies.get(self.cookie, "")
        self.path = request.match_info
        self.query = {name: value for name, value in request.query.items() if value}
        self.form: dict[str, str] = {}
        self.frame: dict[str, Any] = {"holder": None, "tenant": None}
        """What the layout shows round every page."""

    @property
    def csrf(self) -> str:
        return key_digest(f"csrf {self.secret}")

    @property
    def base(self) -> str:
        return TENANT.format(tenant=self.tenant.name)

    @property
    def figures(self) -> Figures:
        return Figures(self.collector.store, self.tenant)

    def period(self, known: Collection[str], default: str) -> str:
        return self.query["period"] if self.query.get("period") in known else default

    async def save(self, read: RegistryState, **parts: Any) -> int:
        """Change the registry, unless someone has since it was read. Returns the version then in force."""
        update = RegistryUpdate(**parts, expected_version=read.version)
        return (await self.collector.registry.apply(self.tenant, self.holder.name, update)).version

    def field(self, name: str) -> str:
        return self.form.get(name, "").strip()

    def show(self, template: str, failure: Failure | None = None, **values: Any) -> web.Response:
        """A page. With a failure, it says why the form was refused, and the form keeps what was typed."""
        asked = {"query": self.query, "form": self.form if failure else {}, "error": failure and excerpt(str(failure))}
        text = render(template, self.frame | asked | values)
        return web.Response(status=STATUS[failure.code] if failure else 200, text=text, content_type="text/html")

    def go(self, path: str, **query: object) -> web.Response:
        """On to another of the tenant's pages."""
        return redirect(link(f"{self.base}/{path}", **query))


Handler = Callable[[Visit], Awaitable[web.Response]]


class Page(Struct, frozen=True):
    method: str
    path: str
    roles: tuple[Role, ...]
    handler: Handler
    again: Callable[[Visit, Failure], Awaitable[web.Response]] | None
    """Shows a form that the handler refused."""


class Pages(list[Page]):
    def get(self, path: str, roles: tuple[Role, ...] = READERS) -> Callable[[_T], _T]:
        return self._add("GET", path, roles, None)

    def post(self, path: str, roles: tuple[Role, ...] = ADMINS, again: Any = None) -> Callable[[_T], _T]:
        return self._add("POST", path, roles, again)

    def _add(self, method: str, path: str, roles: tuple[Role, ...], again: Any) -> Callable[[_T], _T]:
        def register(handler: Any) -> Any:
            self.append(Page(method, path, roles, handler, again))
            return handler

        return register


def redirect(address: str) -> web.Response:
    return web.Response(status=303, headers={"Location": address})


def download(name: str, body: bytes) -> web.Response:
    headers = {"Content-Disposition": f'attachment; filename="{name}"'}
    return web.Response(body=body, content_type="application/octet-stream", headers=headers)


def typed(value: object, kind: Any, what: str) -> Any:
    """Text from a form or an address, as a type. Raises Failure."""
    try:
        return msgspec.convert(value, kind, strict=False)
    except (msgspec.ValidationError, ValueError) as error:
        why = f"must be {expected(msgspec.inspect.type_info(Name))}" if kind is Name else f"is not valid: {error}"
        raise Failure(Code.INVALID, f"{what} {why}.") from None


async def handle(collector: Collector, page: Page, request: web.Request) -> web.Response:
    visit = Visit(collector, request)
    try:
        response = await _serve(visit, page)
    except Exception as error:
        failure = as_failure(error)
        response = visit.show("error.html", failure, code=failure.code)
    response.headers.update(HEADERS)
    return response


async def _serve(visit: Visit, page: Page) -> web.Response:
    request, posted = visit.request, page.method == "POST"
    if posted:
        _check_origin(request)
    if page.roles:
        if not (holder := await visit.logins.holder(visit.secret)):
            return redirect(link(ROOT + "/sign-in", next=None if posted else request.rel_url))
        await _admit(visit, holder, page.roles)
    if posted:
        visit.form = await _read_form(request, MAX_FORM_BYTES if page.roles else _MAX_SIGN_IN_BYTES)
        if page.roles and not hmac.compare_digest(visit.field("csrf").encode(), visit.csrf.encode()):
            raise Failure(Code.FORBIDDEN, "This form is from an earlier sign-in. Load its page again.")
    try:
        return await page.handler(visit)
    except Failure as failure:
        if page.again is None:
            raise
        return await page.again(visit, failure)


async def _admit(visit: Visit, holder: Holder, roles: tuple[Role, ...]) -> None:
    access, visit.holder = visit.collector.access, holder
    tenants = (await access.identity(holder)).tenants
    visit.frame |= {"holder": holder, "csrf": visit.csrf, "admin": holder.role in ADMINS, "tenants": tenants}
    if "tenant" in visit.path:
        if not (tenant := await access.find(holder, typed(visit.path["tenant"], Name, "The tenant"))):
            raise Failure(Code.NOT_FOUND, "There is no such tenant.")
        visit.tenant = tenant
        section = visit.request.path.removeprefix(visit.base + "/").partition("/")[0]
        visit.frame |= {
            "tenant": tenant,
            "base": visit.base,
            "sections": [(path, title) for path, title, allowed in SECTIONS if holder.role in allowed],
            "section": section,
            "declared": section in _EDITS and _EDITS[section] in await visit.collector.registry.declared(tenant),
            "waiting": len(await visit.figures.waiting()) if holder.role in APPROVERS else 0,
        }
    holder.require(roles)


def _check_origin(request: web.Request) -> None:
    """The browser's own word comes first, since a proxy may have rewritten `Host`."""
    site, origin = request.headers.get("Sec-Fetch-Site"), request.headers.get("Origin", "")
    if not (site == "same-origin" if site else origin.partition("://")[2] == request.host):
        raise Failure(Code.FORBIDDEN, "This form was not sent from the console's own pages.")


async def _read_form(request: web.Request, most_bytes: int) -> dict[str, str]:
    try:
        async with asyncio.timeout(routing.IO_TIMEOUT_S):
            body = await request.clone(client_max_size=most_bytes).read()
        return dict(parse_qsl(body.decode(), max_num_fields=100))
    except web.HTTPRequestEntityTooLarge:
        raise Failure(Code.TOO_LARGE, f"The form is past the limit of {most_bytes:,} bytes.") from None
    except (OSError, ValueError, web.RequestPayloadError):
        raise Failure(Code.INVALID, "The form could not be read. Send it again.") from None
