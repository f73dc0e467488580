"""Start-up time, memory, and inputs far larger than usual. See docs/performance.md."""

import asyncio
import resource
import statistics
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from functools import partial
from itertools import count
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import aiohttp
import orjson
import psutil
from aiohttp import web

from scripts.environments import CACHE
from tests.harness import HEADERS, Sidecar, settings_for
from tests.wire import call, result, rpc

STREAMS, SESSIONS, TOOLS = 5000, 100_000, 2000
ROW = {"id": 12345, "name": "A row of a table", "tags": ["one", "two"], "price": 9.5, "done": False}
SCHEMA = {"type": "object", "properties": {f"p{n}": {"type": "string", "description": "x" * 60} for n in range(8)}}
LISTING = orjson.dumps(result(tools=[{"name": f"tool{n}", "inputSchema": SCHEMA} for n in range(TOOLS)]))
RULE = {"name": "no-main", "type": "rule", "when": 'has(args.branch) && args.branch == "main"', "effect": "deny"}
RULES = {
    "a rule": RULE,
    "`args` whole": RULE | {"when": "args == {}", "dry_run": True},
    "a judge": {"name": "look", "type": "judge", "tools": ["load"], "authority": "May load tables."},
}
REFUSALS = {"denied": b"JUDGE_TOO_LARGE", "refused": b"duplicate key"}
SSE = {"Content-Type": "text/event-stream"}
session_ids = count()


async def serve(request: web.Request) -> web.StreamResponse:
    start = (await request.read())[:200]
    if request.method == "GET" or b"huge" in start:
        stream = web.StreamResponse(headers=SSE)
        await stream.prepare(request)
        if request.method == "GET":
            await stream.write(b": open\n\n")
            await asyncio.Future()
        await stream.write(b'data: {"id":1,"result":{"text":"')
        for _ in range(256):
            await stream.write(b"x" * 10**6)
        await stream.write(b'"}}\n\n')
        return stream
    headers = {"Mcp-Session-Id": f"{next(session_ids):032}"} if b"initialize" in start else {}
    body = LISTING if b"tools/list" in start else orjson.dumps(result())
    return web.Response(body=body, content_type="application/json", headers=headers)


class Rig:
    def __init__(self, sidecar: Sidecar, client: aiohttp.ClientSession) -> None:
        self.sidecar, self.client, self.process = sidecar, client, psutil.Process(sidecar.process.pid)

    def memory_mb(self) -> float:
        return self.process.memory_info().rss / 1e6

    async def post(self, body: bytes, expected: bytes = b'"result"') -> int:
        """The size of the reply."""
        async with self.client.post(self.sidecar.url, data=body) as reply:
            chunks = reply.content.iter_any()
            first = await anext(chunks)
            assert expected in first[:400], first[:300]
            return len(first) + sum([len(chunk) async for chunk in chunks])

    async def beside_small_calls(self, job: Callable[[], Awaitable[Any]]) -> str:
        """What a job costs the sidecar, and the longest that a small call took meanwhile."""
        small, slowest, most_mb = orjson.dumps(call()), 0.0, 0.0
        before_mb, began = self.memory_mb(), time.perf_counter()
        running = asyncio.ensure_future(job())
        while not running.done():
            asked = time.perf_counter()
            await self.post(small)
            slowest, most_mb = max(slowest, time.perf_counter() - asked), max(most_mb, self.memory_mb())
        await running
        took_ms = (time.perf_counter() - began) * 1e3
        return f"{took_ms:,.0f} ms; {most_mb - before_mb:+.0f} MB; slowest small call {slowest * 1e3:.0f} ms"


@asynccontextmanager
async def rig(url: str, *policies: dict[str, Any]) -> AsyncIterator[Rig]:
    with TemporaryDirectory(dir=CACHE) as folder:
        settings = settings_for(servers={"main": {"url": url, "filter_tools": True}})
        settings["policies"] += policies
        sidecar = Sidecar(Path(folder), settings).start()
        headers = HEADERS | {"Content-Type": "application/json", "Accept": "text/event-stream"}
        try:
            async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0), headers=headers) as client:
                yield Rig(sidecar, client)
        finally:
            await asyncio.to_thread(sidecar.stop)


async def figures(url: str) -> AsyncIterator[tuple[str, str]]:
    starts = []
    for _ in range(5):
        began = time.perf_counter()
        async with rig(url) as one:
            starts.append(time.perf_counter() - began)
            idle_mb = one.memory_mb()
    yield "Start to ready", f"{statistics.median(starts):.2f} s"
    yield "Memory, idle", f"{idle_mb:.0f} MB"

    async with rig(url) as one:
        streams = [await one.client.get(one.sidecar.url) for _ in range(STREAMS)]
        yield f"Memory for each of {STREAMS:,} open streams", f"{(one.memory_mb() - idle_mb) * 1e3 / STREAMS:.0f} KB"
        for stream in streams:
            stream.close()

    table = call("load", rows=[ROW] * (2**23 // len(orjson.dumps(ROW))))
    bodies = {
        "8 MiB of arguments, one string": call(text="x" * 2**23),
        "8 MiB of arguments, rows of a table": table,
        "The same rows, under a rule": table,
        "The same rows, under a rule that reads `args` whole": table,
        "The same rows, denied as too large for a judge": table,
        "The same rows, refused for a repeated key at their end": orjson.Fragment(
            orjson.dumps(table)[:-1] + b',"id":2}'
        ),
        "8 MiB of arguments, four million numbers": call(values=[0] * 2**22),
        "8 MiB of arguments, one object with 650,000 keys": call(index={f"k,{n:06}": 0 for n in range(650_000)}),
        "A result of 256 MB": call("huge"),
        f"A filtered list of {TOOLS:,} tools": rpc("tools/list"),
    }
    for title, message in bodies.items():
        async with rig(url, *(rule for ending, rule in RULES.items() if title.endswith(ending))) as one:
            await one.post(orjson.dumps(call()))
            expected = next((reason for word, reason in REFUSALS.items() if word in title), b'"result"')
            yield title, await one.beside_small_calls(partial(one.post, orjson.dumps(message), expected))

    async with rig(url) as one:
        hello = orjson.dumps(rpc("initialize"))

        async def open_sessions() -> None:
            for _ in range(SESSIONS // 20):
                await one.post(hello)

        yield (
            f"{SESSIONS:,} sessions",
            await one.beside_small_calls(lambda: asyncio.gather(*(open_sessions() for _ in range(20)))),
        )


async def main() -> None:
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    app = web.Application(client_max_size=2**25)
    app.router.add_route("*", "/mcp", serve)
    runner = web.AppRunner(app, access_log=None, handler_cancellation=True)
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", 0).start()
    print("| Work | Measured |\n|---|---|")
    async for title, figure in figures(f"http://127.0.0.1:{runner.addresses[0][1]}/mcp"):
        print(f"| {title} | {figure} |", flush=True)
    await runner.cleanup()


CACHE.mkdir(exist_ok=True)
asyncio.run(main())
