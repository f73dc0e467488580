"""How a URL is reached: which authorities are trusted, and through which proxy."""

import ipaddress
import ssl
import urllib.request
from functools import cached_property

from yarl import URL

from sidecar.settings.model import Outbound


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.rstrip(".").rpartition(".")[2] == "localhost"


class Egress:
    def __init__(self, outbound: Outbound) -> None:
        self._outbound = outbound

    @cached_property
    def tls(self) -> ssl.SSLContext:
        context = ssl.create_default_context()
        context.set_alpn_protocols(["http/1.1"])
        if self._outbound.ca_file:
            context.load_verify_locations(self._outbound.ca_file)
        return context

    def tls_for(self, url: URL) -> ssl.SSLContext | bool:
        """What aiohttp takes as `ssl`. The authorities are loaded only where the URL or its proxy needs them."""
        return self.tls if "https" in (url.scheme, (self.proxy_for(url) or url).scheme) else True

    def proxy_for(self, url: URL) -> URL | None:
        variables = urllib.request.getproxies_environment()
        proxy = variables.get(url.scheme) if self._outbound.proxy is None else self._outbound.proxy
        exempt = variables.get("no", "") if self._outbound.no_proxy is None else self._outbound.no_proxy
        entries = exempt.split(",") if isinstance(exempt, str) else exempt
        if not proxy or is_loopback(url.raw_host or "") or any(_exempts(entry.strip(), url) for entry in entries):
            return None
        return URL(proxy if "://" in proxy else f"http://{proxy}")


def _exempts(entry: str, url: URL) -> bool:
    """Whether one `no_proxy` entry (`*`, a network, or a domain with an optional port) covers the URL."""
    host = url.raw_host or ""
    try:
        return ipaddress.ip_address(host) in ipaddress.ip_network(entry, strict=False)
    except ValueError:
        domain = entry.lower().lstrip("*.")
        return entry == "*" or any(f".{name}".endswith(f".{domain}") for name in (host, f"{host}:{url.port}") if domain)
