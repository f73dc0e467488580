"""Whether a secret that is sent to a URL would cross the internet in clear. No I/O: a name is judged as written."""

import ipaddress
import re
from urllib.parse import urlsplit

# These never lead to the internet: RFC 6761, RFC 6762 and its appendix G, RFC 8375, and Kubernetes' and Consul's own.
_PRIVATE_DOMAINS = (
    *(".localhost", ".test", ".invalid", ".local", ".internal", ".intranet", ".private", ".corp", ".home", ".lan"),
    *(".home.arpa", ".localdomain", ".svc", ".consul"),
)
# A resolver reads a number as an address, and some letters outside ASCII as dots or digits.
_LABEL = re.compile(r"(?!(?:\d+|0x[\da-f]+)\Z)[\w-]+", re.ASCII)


def cleartext_problem(url: str, allow: str = "add `allow_plain_http: true`") -> str | None:
    """For a valid URL. `allow` says how to mean it, as one must where a mesh or a VPN protects a public name."""
    parts = urlsplit(url)
    if parts.scheme == "https" or _is_private((parts.hostname or "").rstrip(".")):
        return None
    fix = f"Use https. If the network is private or encrypted, {allow}."
    return f"this would send a secret in clear to a host that may be public. {fix}"


def _is_private(host: str) -> bool:
    try:
        return not ipaddress.ip_address(host).is_global
    except ValueError:
        return host.endswith(_PRIVATE_DOMAINS) or _LABEL.fullmatch(host) is not None
