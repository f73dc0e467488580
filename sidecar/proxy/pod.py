"""What a sidecar does for the server in its pod: it carries the kubelet's probes, and looks for a way round itself."""

import asyncio
import ipaddress
import logging
import os
import re
from collections.abc import Callable, Sequence
from contextlib import closing
from urllib.parse import unquote

from yarl import URL

from sidecar.proxy.errors import StartError
from sidecar.proxy.http.outbound import is_loopback
from sidecar.proxy.logs import log
from sidecar.proxy.messages import Request, encode_head, passing, raw
from sidecar.settings.model import Settings
from sidecar.settings.pod import Pod

PROBE_PATH = "/probe"
ADDRESSES = "SIDECAR_POD_IPS"
_DIAL_S = 1
_PROBE_S = 60
_ANSWERED = re.compile(rb"HTTP/1\.[01] [23]\d\d")


class PodServer:
    """It dials nothing but the server's own port, on loopback and on the pod's addresses."""

    def __init__(self, pod: Pod, settings: Settings, mode: Callable[[], str]) -> None:
        """Raises StartError."""
        self._pod, self._mode = pod, mode
        server = settings.servers.get(settings.default_server or "")
        self._url = URL((server and server.url) or "")
        if not is_loopback(self._url.host or ""):
            raise StartError("With `pod`, `default_server` must be one of these settings, with a `url` on loopback.")
        self._own_port = raw(settings.admin_listen.rpartition(":")[2])
        try:
            self._addresses = [str(ipaddress.ip_address(each)) for each in os.environ[ADDRESSES].split(",")]
        except (KeyError, ValueError):
            raise StartError(f"{ADDRESSES} must hold the pod's addresses, from `status.podIPs`.") from None
        self.exposed = False

    async def unready(self) -> str | None:
        if self._mode() == "off":
            return "The tenant's mode is `off`, so every caller would get 404. Give it a policy."
        if self._pod.network_policy:
            return None
        # Loopback comes first: a server that has yet to start must not pass for one that keeps to loopback.
        listening = await self._answers([self._url.host or ""])
        was, self.exposed = self.exposed, await self._answers(self._addresses)
        why = (
            f"The server also answers on the pod's address, port {self._url.port}, where callers can go round the "
            f"sidecar. Make it listen on {self._url.host} only, or turn on the chart's networkPolicy."
        )
        if self.exposed and not was:
            log(logging.WARNING, "server_exposed", detail=why)
        if self._mode() != "enforced":
            return None
        if self.exposed:
            return why
        return None if listening else f"The server does not listen on {self._url.host_port_subcomponent} yet."

    async def probe(self, request: Request) -> bool | None:
        """Whether the server passes, or None if the pod has no such probe. Nothing else of its reply is passed on."""
        target = request.path.removeprefix(PROBE_PATH) + request.query
        if not target:
            return await self._answers([self._url.host or ""])
        if unquote(target) not in map(unquote, self._pod.probes):
            return None
        headers = passing(request.headers, request.fields, (b"host", b"expect"))
        host = request.fields.get(b"host", b"")
        if not host or host.endswith(b":" + self._own_port):  # Any other was chosen in the probe's `httpHeaders`.
            host = raw(self._url.raw_authority)
        head = encode_head(b"GET %b HTTP/1.1" % raw(target), [(b"Host", host), *headers], b"Connection: close\r\n")
        try:
            async with asyncio.timeout(_PROBE_S):
                reader, writer = await asyncio.open_connection(self._url.host, self._url.port)
                with closing(writer):
                    writer.write(head)
                    return bool(_ANSWERED.match(await reader.readuntil(b"\r\n\r\n")))
        except (OSError, EOFError, asyncio.LimitOverrunError):
            return False

    async def _answers(self, hosts: Sequence[str]) -> bool:
        for host in hosts:
            try:
                async with asyncio.timeout(_DIAL_S):
                    (await asyncio.open_connection(host, self._url.port))[1].close()
                return True
            except OSError:
                continue
        return False
