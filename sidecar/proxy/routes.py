"""Where a path leads, and how a request and its reply are changed on the way: the exceptions to byte for byte."""

from urllib.parse import unquote_plus, urljoin, urlsplit

from msgspec import Struct
from yarl import URL

from sidecar.policy.reasons import Reason
from sidecar.proxy.errors import UpstreamFault
from sidecar.proxy.messages import Outgoing, Reply, Request, Upstream, passing, raw, text
from sidecar.proxy.upstreams import Upstreams
from sidecar.settings.model import Loaded, Server, every_server

PREFIX = "/mcp/servers/"
MODELS_PREFIX = "/models/"
# Where the SDKs for Anthropic and Azure put a key.
PROVIDER_KEY_HEADERS = (b"x-api-key", b"api-key")


class Backend:
    """One server or provider of the settings."""

    def __init__(self, name: str, server: Server, loaded: Loaded, upstream: Upstream) -> None:
        self.name = name
        self.settings = server
        self.upstream = upstream
        self.public_url = (loaded.settings.public_url or "").rstrip("/")
        address = server.url or "http://stdio.invalid/mcp"
        self.url = URL(address)
        self.path, self.query = self.url.raw_path, urlsplit(address).query
        self.endpoints = {path.removesuffix("/") for path in (self.path, *server.other_endpoints)}
        self.credential: tuple[bytes, bytes] | None = None
        if server.credential is not None:
            secret = raw(loaded.secrets[server.credential])
            header = server.credential_header
            self.credential = (raw(header), secret) if header else (b"Authorization", b"Bearer " + secret)

    def callers_query(self, query: str) -> str:
        """A query, with its `?`, less the operator's parameters. Those may hold a secret, or choose the server."""
        fixed = parameter_names(self.query)
        kept = "&".join(part for part in query.removeprefix("?").split("&") if not fixed & parameter_names(part))
        return kept and f"?{kept}"


class Route(Struct, frozen=True):
    backend: Backend
    path: str
    """The path on the server."""
    prefix: str
    """What stands before a path of the server in a path of the sidecar."""
    is_endpoint: bool
    is_open: bool
    is_model: bool = False


class Router:
    def __init__(self, loaded: Loaded, upstreams: Upstreams) -> None:
        settings = loaded.settings
        reached = upstreams.configure(loaded)
        every = {name: Backend(name, server, loaded, reached[name]) for name, server in every_server(settings).items()}
        self.backends = {name: every[name] for name in settings.servers}
        self.providers = {name: every[name] for name in settings.providers}
        self._default = self.backends.get(settings.default_server or "")
        self._endpoints = {
            PREFIX + name + slash: self._route(backend, backend.path, PREFIX + name)
            for name, backend in self.backends.items()
            for slash in ("", "/")
        }

    def find(self, path: str) -> Route | None:
        if route := self._endpoints.get(path):
            return route
        if path.startswith(PREFIX):
            name, slash, rest = path.removeprefix(PREFIX).partition("/")
            backend = self.backends.get(name)
            return self._route(backend, slash + rest, PREFIX + name) if backend else None
        if path.startswith(MODELS_PREFIX):
            name, slash, rest = path.removeprefix(MODELS_PREFIX).partition("/")
            if backend := self.providers.get(name):
                # One SDK's base URL ends in /v1, and the other adds that itself. Either may stand in `url`.
                base, rest = backend.path.rstrip("/"), slash + rest
                own = base + (rest.removeprefix("/v1") if base.endswith("/v1") else rest)
                return Route(backend, own, MODELS_PREFIX + name, is_endpoint=True, is_open=False, is_model=True)
        return self._route(self._default, path, "") if self._default and path.startswith("/") else None

    def endpoint(self, name: str) -> Route | None:
        return self._endpoints.get(PREFIX + name) if name in self.backends else None

    def _route(self, backend: Backend, path: str, prefix: str) -> Route:
        is_endpoint = path.removesuffix("/") in backend.endpoints
        is_open = not is_endpoint and path in backend.settings.open_paths
        return Route(backend, path, prefix, is_endpoint, is_open)


def outgoing_for(
    route: Route, request: Request, body: bytes, dropped: tuple[bytes, ...], timeout_s: float | None
) -> Outgoing:
    backend, query = route.backend, request.query
    credential = backend.credential if route.is_endpoint else None
    if (
        credential
        and route.is_model
        and not backend.settings.credential_header
        and b"anthropic-version" in request.fields
    ):
        credential, dropped = (b"X-Api-Key", credential[1].removeprefix(b"Bearer ")), (*dropped, b"authorization")
    if credential:
        dropped += (credential[0].lower(),)
    headers = passing(request.headers, request.fields, (b"host", b"expect", *dropped), (b"x-wardin-",))
    if credential:
        headers.append(credential)
    if b"accept-encoding" in dropped and b"accept-encoding" in request.fields:
        headers.append((b"Accept-Encoding", b"identity"))
    if route.is_endpoint and backend.query:
        query = f"?{backend.query}{backend.callers_query(query).replace('?', '&', 1)}"
    return Outgoing(request.method, route.path + query, headers, body, timeout_s)


def through_sidecar(route: Route, address: str) -> str | None:
    """An address that the server gave, made to lead through the sidecar, or None if it is on another host."""
    backend = route.backend
    try:
        url = URL(urljoin(f"{backend.url.origin()}{route.path}", address), encoded=True)
        # A server behind its own TLS terminator often names itself with the wrong scheme.
        same_port = url.port == backend.url.port or (url.is_default_port() and backend.url.is_default_port())
    except ValueError:
        return None
    if (url.raw_host or "").lower() != backend.url.raw_host or not same_port:
        return None
    path = "/" + url.raw_path.lstrip("/\\")  # Two slashes would start a host's name.
    fragment = url.raw_fragment and f"#{url.raw_fragment}"
    return backend.public_url + route.prefix + path + backend.callers_query(url.raw_query_string) + fragment


def check_reply(route: Route, reply: Reply, callers_credential: bool) -> None:
    """Keep the client with the sidecar. Raises UpstreamFault for a reply that would send it elsewhere."""
    name, status = route.backend.name, reply.status
    challenged = status == 401 or (status == 403 and b"www-authenticate" in reply.fields)
    if challenged and route.is_endpoint and not callers_credential:
        cause = "refused the stored credential" if route.backend.credential else "wants a credential; none is stored"
        raise UpstreamFault(Reason.UPSTREAM_UNAUTHORIZED, f"Server `{name}` {cause} (HTTP {status}).", status)
    if (location := reply.fields.get(b"location")) is not None:
        if (address := through_sidecar(route, text(location))) is not None:
            reply.headers = [(k, raw(address) if k.lower() == b"location" else v) for k, v in reply.headers]
        elif route.is_endpoint and 300 <= status < 400:
            cause = f"Server `{name}` redirects to another host (HTTP {status})."
            raise UpstreamFault(Reason.UPSTREAM_REDIRECTED, cause, status)


def parameter_names(query: str) -> set[str]:
    """The names in a query, as the most forgiving server reads them."""
    parts = query.removeprefix("?").replace(";", "&").split("&")
    return {unquote_plus(part.partition("=")[0]).partition("[")[0].casefold() for part in parts if part}
