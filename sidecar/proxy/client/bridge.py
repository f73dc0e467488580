"""`sidecar stdio`: the service behind standard input and output, for one client and one server."""

import asyncio
import gc
import logging
import signal
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import orjson
from yarl import URL

from sidecar.policy.reasons import Reason
from sidecar.proxy.client.channel import Target
from sidecar.proxy.client.envelopes import Item, dig, error_answer
from sidecar.proxy.client.pipes import Output, read_lines
from sidecar.proxy.client.transport import Transport
from sidecar.proxy.errors import Refusal, UpstreamFault
from sidecar.proxy.logs import log, logger
from sidecar.proxy.messages import Fields, Reply, Request
from sidecar.proxy.replies import rpc_error
from sidecar.proxy.routes import PREFIX
from sidecar.proxy.service import Service, running, until
from sidecar.receipts.spool import Spool, SpoolUnavailable
from sidecar.settings.model import Loaded, Server

# The usual advice names headers, which this client cannot set.
_ADVICE = {
    Reason.UNAUTHENTICATED: "Put a key in the variable `SIDECAR_KEY` of `sidecar stdio`.",
    Reason.AGENT_REQUIRED: "Name your agent with `sidecar stdio --agent NAME`.",
}
_LAST_ANSWERS_S = 1


async def serve(path: Path, loaded: Loaded, server: str, identity: Fields) -> None:
    settings = loaded.settings
    stop, hurry = asyncio.Event(), asyncio.Event()
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        asyncio.get_running_loop().add_signal_handler(number, lambda: (hurry if stop.is_set() else stop).set())
    output = Output(on_closed=stop.set)

    spool = Spool.open_free(Path(settings.state_dir), settings.tenant, settings.durability)
    async with running(path, loaded, spool) as service:
        bridge = _Bridge(service, server, identity, output)
        transport = bridge.transport
        gc.freeze()
        log(logging.INFO, "ready", server=server, mode=settings.mode, chain=spool.chain)
        reading = asyncio.create_task(bridge.read())
        reading.add_done_callback(lambda _: stop.set())

        await stop.wait()
        service.gateway.relay.tracker.holds.stop()  # A client that has left must not have a call run for it later.
        log(logging.INFO, "stopping", open_messages=transport.unfinished)
        if reading.done():
            # Whatever was read before the end of input is still served, as from a file.
            await _work_off(lambda: 0 if output.closed else transport.unfinished, hurry, settings.drain_s)
        if reading.done() and not output.closed:
            now = asyncio.Event()
            now.set()
            await service.drain(now)
        else:
            # Input is read meanwhile: an open call may need its client's answer to finish.
            await service.drain(hurry)
            await until(lambda: not transport.unfinished or hurry.is_set(), _LAST_ANSWERS_S)
        reading.cancel()
        await transport.close()
    await until(lambda: not output.unwritten_bytes, _LAST_ANSWERS_S)  # Even in a hurry.
    await _work_off(lambda: output.unwritten_bytes, hurry, settings.drain_s)
    log(logging.INFO, "stopped")


async def _work_off(count: Callable[[], int], hurry: asyncio.Event, patience_s: float) -> None:
    """Wait until the count is zero, for as long as it keeps falling."""
    before = None
    while count() not in (0, before) and not hurry.is_set():
        before = count()
        await until(lambda: count() != before or hurry.is_set(), patience_s)  # noqa: B023


class _Bridge:
    def __init__(self, service: Service, server: str, identity: Fields, output: Output) -> None:
        self._service, self._identity, self._output = service, identity, output
        settings = service.gateway.config.settings
        url = URL.build(scheme="http", host="localhost", path=PREFIX + server)  # Nothing connects to it.
        # A collector may connect the server only later.
        timeout_s = settings.servers.get(server, Server()).timeout_s
        target = Target(server, url, self._send, settings.max_observe_bytes, timeout_s)
        self.transport = Transport(target, self)

    async def read(self) -> None:
        try:
            async for line in read_lines(lambda: self._service.gateway.config.settings.max_body_bytes):
                await self.transport.room()
                self.transport.post(line)
        except Exception:
            logger.exception("internal_error")

    def receive(self, data: bytes, items: list[Item]) -> None:
        if type(why := dig(items[0], "error", "data", "reason")) is str and why in _ADVICE:
            data = data.replace(Reason(why).advice.encode(), _ADVICE[Reason(why)].encode())
        self._output.write(data)

    def fail(self, ids: list[Any], fault: Refusal) -> None:
        log(logging.WARNING, "unanswered" if ids else "undelivered", reason=fault.reason, detail=fault.message)
        error = orjson.loads(rpc_error(fault, None, None))["error"]
        for request_id in ids:
            self.receive(*error_answer(request_id, error))

    def lose(self, fault: UpstreamFault) -> None:
        log(logging.INFO, "stream_lost", detail=fault.message.removesuffix(fault.reason.advice).strip())

    async def ready(self) -> None:
        await self._output.room.wait()

    async def _send(self, request: Request) -> Reply:
        assert isinstance(request.body, bytes)
        if request.body and b"tools/call" not in request.body:
            # Calls wait for their receipts, and what follows them must not overtake. Only order rests on the guess.
            with suppress(SpoolUnavailable):
                await self._service.spool.stored()
        request.fields |= self._identity
        request.headers = list(request.fields.items())
        return await self._service.gateway.handle(request)
