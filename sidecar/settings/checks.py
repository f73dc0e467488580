"""What can be wrong with settings whose types are right."""

import ipaddress
import re
from collections.abc import Iterator
from urllib.parse import SplitResult, unquote, urlsplit

from sidecar.policy import document
from sidecar.policy.fields import Problem
from sidecar.policy.patterns import SEPARATOR
from sidecar.settings.cleartext import cleartext_problem
from sidecar.settings.model import JudgeSettings, Server, Settings, every_server, split_address

_HEADER_NAME = re.compile(r"[\w!#$%&'*+.^`|~-]+", re.ASCII)  # RFC 9110, section 5.1
_RESERVED_HEADER = re.compile(
    r"connection|keep-alive|proxy-.*|te|trailer|transfer-encoding|upgrade|expect|host|content-.*|accept(-encoding)?"
    r"|mcp-.*|x-wardin-.*",
    re.IGNORECASE,
)
_HTTP_ONLY = (
    *("credential", "credential_header", "forward_authorization", "allow_plain_http"),
    *("open_paths", "other_endpoints"),
)
_STDIO_ONLY = ("env", "cwd", "max_children", "idle_s", "log_stderr")
_HOST = r"(?:[\w.-]+|\[[0-9a-fA-F:.]+\])"
_ADDRESS = re.compile(rf"{_HOST}:\d{{1,5}}", re.ASCII)
_ORIGIN = re.compile(rf"[a-z][a-z0-9+.-]*://{_HOST}(?::\d{{1,5}})?", re.ASCII)


def problems(settings: Settings) -> Iterator[Problem]:
    """Yield each problem with its place."""
    for field in ("listen", "admin_listen"):
        if problem := address_problem(getattr(settings, field)):
            yield (field,), problem
    if settings.listen == settings.admin_listen and not settings.listen.endswith(":0"):
        yield ("admin_listen",), "this is the same address as `listen`. Give each its own port."
    if settings.public_url is not None and (problem := url_problem(settings.public_url, query=False)):
        yield ("public_url",), problem
    if settings.outbound.proxy is not None and not _split_url(settings.outbound.proxy):
        yield ("outbound", "proxy"), "this must be a URL, as in `http://proxy.example.com:3128`."
    for index, host in enumerate(settings.allowed_hosts):
        if not host or re.search(r"[/\s,]", host):
            yield ("allowed_hosts", index), "this must be one host name or glob, as in `gw.example.com`."
    for index, origin in enumerate(settings.allowed_origins):
        if not (_ORIGIN.fullmatch(origin) and _split_url("http:" + origin.partition(":")[2])):
            fix = "as in `https://app.example.com`, with no `*`, path or closing slash"
            yield ("allowed_origins", index), f"this must be scheme://host[:port], {fix}."
    for name in sorted(settings.servers.keys() & settings.providers.keys()):
        yield ("providers", name), "a server has this name too. Rename one."
    for name, server in every_server(settings).items():
        section = "servers" if name in settings.servers else "providers"
        if SEPARATOR in name or name.endswith("_"):
            yield (section, name), "a server's name cannot hold `__` or end in `_`: patterns split there. Rename it."
        for place, message in _server_problems(server):
            yield (section, name, *place), message
    if (link := settings.collector) and (problem := url_problem(link.url, False, secret=not link.allow_plain_http)):
        yield ("collector", "url"), problem
    if settings.collector is None and settings.durability == "collector":
        yield ("durability",), "there is no `collector` to wait for. Add one, or write `disk`."
    for place, message in judge_problems(settings.judge):
        yield ("judge", *place), message
    # A collector may connect more servers.
    known = None if settings.collector else every_server(settings)
    if known is not None and settings.default_server not in (None, *settings.servers):
        yield ("default_server",), "no server has this name. Use a name from `servers`."
    if (oidc := settings.oidc) and not (settings.public_url or oidc.audience) and _is_wildcard(settings.listen):
        for name in (name for name, server in settings.servers.items() if server.audience is None):
            yield ("oidc",), f"tokens for `{name}` would have no audience to match. Set `public_url`."
    yield from document.problems(settings, known)


def judge_problems(judge: JudgeSettings) -> Iterator[Problem]:
    if problem := url_problem(judge.url, query=False):
        yield ("url",), problem
    elif not judge.allow_remote and (field := leaves_machine(judge)):
        yield (field,), "this would send tools' arguments off this machine. To mean that, add `allow_remote: true`."
    elif not judge.allow_plain_http and (problem := cleartext_problem(judge.url)):
        yield ("url",), problem  # With or without a key: a question holds a call's arguments.
    if judge.proxy is not None and not _split_url(judge.proxy):
        yield ("proxy",), "this must be a URL, as in `http://proxy.example.com:3128`."


def leaves_machine(judge: JudgeSettings) -> str | None:
    """The setting by which a question would leave this machine. Ollama passes cloud models on, even from localhost."""
    host = urlsplit(judge.url).hostname or ""
    try:
        local = ipaddress.ip_address(host).is_loopback
    except ValueError:
        local = host == "localhost"  # Some resolvers ask the network for names under it.
    if not local:
        return "url"
    return "model" if re.search(r"[:-]cloud\b", judge.model, re.IGNORECASE) else None


def url_problem(url: str, query: bool = True, *, secret: bool = False) -> str | None:
    """What keeps this from being the address of a server, or with `secret`, of one that is sent a secret."""
    if not (parts := _split_url(url)):
        return "this must be an http or https URL with a host, as in `https://mcp.example.com/mcp`."
    if "@" in parts.netloc:
        return "a URL cannot hold a user name or password. Remove it; a server's secret goes in `credential`."
    if "#" in url:
        return "a URL cannot hold a fragment. Remove the `#` and what follows it."
    if "?" in url and not query:
        return "this URL cannot hold a query. Remove the `?` and what follows it."
    return cleartext_problem(url) if secret else None


def address_problem(address: str) -> str | None:
    if _is_address(address):
        return None
    return 'this must be HOST:PORT, as in `127.0.0.1:8080`, `0.0.0.0:8080` or `"[::1]:8080"`.'


def _server_problems(server: Server) -> Iterator[Problem]:
    if server.url is not None and server.command is not None:
        yield ("command",), "a server has a `url` or a `command`, never both. Remove one."
    elif server.url is not None:
        for field in _given(server, _STDIO_ONLY):
            yield (field,), "this is only for a server with a `command`. Remove it."
        yield from _http_problems(server, server.url)
    elif server.command is not None:
        for field in _given(server, _HTTP_ONLY):
            yield (field,), "this is only for a server with a `url`. Remove it; a command's secrets go in `env`."
        if not server.command[0].strip():
            yield ("command", 0), "this is empty. Name the program first, as in `[npx, -y, some-server]`."
        if not all(re.fullmatch(r"[A-Za-z_][\w.-]*", name, re.ASCII) for name in server.env):
            yield ("env",), "a variable's name holds only letters, digits and `_.-`. Write `NAME: value`."
    else:
        yield (), "`url` or `command` is missing. Add the server's MCP endpoint, or the command that starts it."


def _given(server: Server, fields: tuple[str, ...]) -> list[str]:
    defaults = Server()
    return [field for field in fields if getattr(server, field) != getattr(defaults, field)]


def _http_problems(server: Server, url: str) -> Iterator[Problem]:
    sends_secret = server.credential is not None or server.forward_authorization
    if problem := url_problem(url, secret=sends_secret and not server.allow_plain_http):
        yield ("url",), problem
        return
    endpoints = {unquote(path).rstrip("/") for path in (urlsplit(url).path, *server.other_endpoints)}
    for field in ("other_endpoints", "open_paths"):
        for index, path in enumerate(getattr(server, field)):
            if not re.fullmatch(r"/[^?#*\s]*", path):
                yield (field, index), "this must be an exact path that starts with `/`, with no query or `*`."
            elif field == "open_paths" and unquote(path).rstrip("/") in endpoints:
                yield (field, index), "this is the server's MCP endpoint, which cannot be open. Remove it."
    header = server.credential_header
    if header is not None:
        if not _HEADER_NAME.fullmatch(header):
            yield ("credential_header",), "this must be a header's name alone, as in `X-Api-Key`."
        elif _RESERVED_HEADER.fullmatch(header):
            yield ("credential_header",), "this header has another job in HTTP or MCP. Use one such as `X-Api-Key`."
        if server.credential is None:
            yield ("credential_header",), "there is no `credential` to send. Add one, or remove this line."
    if server.forward_authorization and server.credential and (header or "authorization").lower() == "authorization":
        fix = "Remove one, or set `credential_header`."
        yield ("forward_authorization",), f"this and `credential` both need the `Authorization` header. {fix}"


def _split_url(url: str) -> SplitResult | None:
    try:
        parts = urlsplit(url)
        host = (parts.hostname or "").encode("idna").decode()
        valid = parts.scheme in ("http", "https") and re.fullmatch(r"[\w.:%-]+", host) and parts.port != 0
    except ValueError:
        return None
    return parts if valid and url.isprintable() and " " not in url else None


def _is_wildcard(address: str) -> bool:
    return address.rpartition(":")[0] in ("0.0.0.0", "[::]")


def _is_address(address: str) -> bool:
    if not _ADDRESS.fullmatch(address):
        return False
    host, port = split_address(address)
    try:
        host.encode("idna")
        if re.fullmatch(r"[\d.]+|.*:.*", host):
            ipaddress.ip_address(host)
    except ValueError:
        return False
    return port < 65536
