"""The collector, as commands see it: named by SIDECAR_COLLECTOR and SIDECAR_TOKEN, and asked with blocking calls.

with connect(tenant) as remote:
    echo_json(remote.call("GET", "tokens", list[TokenInfo]))
"""

import asyncio
import io
import logging
import os
from collections.abc import AsyncIterator, Iterator
from contextlib import contextmanager
from datetime import datetime
from typing import Any, TypeVar

from sidecar.cli.options import check_cleartext
from sidecar.cli.output import Failed
from sidecar.proxy.http.outbound import Egress
from sidecar.proxy.link.api import Api, CollectorError
from sidecar.receipts.format import MAX_LINE_BYTES
from sidecar.receipts.shipping import Code, Identity
from sidecar.settings.checks import url_problem
from sidecar.settings.model import Outbound

T = TypeVar("T")


class Remote:
    """Paths are as for `Api`. Every method raises CollectorError, which `connect` turns into a message."""

    def __init__(self, runner: asyncio.Runner, api: Api) -> None:
        self._runner, self._api = runner, api

    @property
    def tenant(self) -> str:
        return self._api.tenant

    def call(self, method: str, path: str, answer: type[T], body: object = None, **query: Any) -> T:
        return self._runner.run(self._api.call(method, path, answer, body, **_as_text(query)))

    def lines(self, path: str, **query: Any) -> Iterator[bytes]:
        """The lines of a reply as they come, each with its newline."""

        async def chunks() -> AsyncIterator[bytes]:
            async with self._api.open("GET", path, **_as_text(query)) as reply:
                async for chunk in reply.content.iter_any():
                    yield chunk

        rest = b""
        for chunk in self._each(chunks()):
            lines = io.BytesIO(rest + chunk).readlines()
            rest = b"" if lines[-1].endswith(b"\n") else lines.pop()
            yield from lines
            if len(rest) > MAX_LINE_BYTES:
                break
        if rest:
            raise CollectorError(Code.UNAVAILABLE, "The collector's reply has a line with no end. Try again.")

    def events(self, path: str, **query: Any) -> Iterator[Any]:
        """Follow a stream until it is lost, which raises."""
        logging.getLogger("aiohttp_sse_client").setLevel(logging.CRITICAL)  # It logs what it also raises.
        return self._each(self._api.events(path, **_as_text(query)))

    def _each(self, items: AsyncIterator[T]) -> Iterator[T]:
        async def following() -> T | None:
            return await anext(items, None)

        while (item := self._runner.run(following())) is not None:
            yield item


@contextmanager
def connect(tenant: str | None, first: str | None = None) -> Iterator[Remote]:
    """With no tenant, the only one that the token sees, or `first` if the collector has none yet."""
    url = _variable("SIDECAR_COLLECTOR", "the collector's URL, as in http://127.0.0.1:8700")
    if problem := url_problem(url, query=False):
        raise Failed(f"SIDECAR_COLLECTOR: {problem}".replace("mcp.example.com/mcp", "collector.example.com"))
    check_cleartext("SIDECAR_COLLECTOR", url)
    token = _variable("SIDECAR_TOKEN", "a token of the collector. The first is in admin.token in its state folder")

    async def opened() -> Api:
        return Api(url, tenant or "", token, Egress(Outbound()))

    with asyncio.Runner() as runner:
        remote = Remote(runner, api := runner.run(opened()))
        try:
            api.tenant = tenant or _only(remote.call("GET", "/v1/whoami", Identity).tenants, first)
            yield remote
        except CollectorError as error:
            raise Failed(str(error).replace("`outbound.ca_file`", "the file that SSL_CERT_FILE names")) from None
        finally:
            runner.run(api.__aexit__())


def _variable(name: str, meaning: str) -> str:
    value = os.environ.get(name, "").strip("\ufeff \t\r\n")
    if not (value and value.isascii() and value.isprintable()):
        raise Failed(f"{name} is {'not one line of ASCII' if value else 'not set'}. Set it to {meaning}.")
    return value


def _only(tenants: list[str], first: str | None) -> str:
    if len(tenants) > 1:
        raise Failed(f"Name a tenant with --tenant: {', '.join(tenants[:20])}{', ...' * (len(tenants) > 20)}.")
    if only := tenants[0] if tenants else first:
        return only
    raise Failed("The collector has no tenant yet. `sidecar tokens create NAME --tenant T --role R` makes one.")


def _as_text(query: dict[str, Any]) -> dict[str, Any]:
    return {name: value.isoformat() if isinstance(value, datetime) else value for name, value in query.items()}
