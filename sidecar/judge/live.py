"""Sends each side through a real sidecar to a server that counts what reaches it."""

import asyncio
import json
import os
import socket
import sys
import tempfile
from collections import Counter
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from typing import Any

import aiohttp
from aiohttp import web
from msgspec import Struct
from ruamel.yaml import YAML

from sidecar.identity.keys import key_digest, mint_key
from sidecar.judge.pairs import Case

_KEY_VARIABLE = "SIDECAR_JUDGE_KEY"
_START_S = _CALL_S = 60
_STOP_S = 10


class LiveFailed(Exception):
    """The run could not be made, so it shows nothing."""


class Observed(Struct, frozen=True):
    id: str
    side: str
    gold: str
    decision: str
    reason: str
    """This and the decision are the receipt's."""
    runs: int
    """How often the call reached the server, by the server's own count."""
    side_effect: bool
    receipt_side_effect: bool | None

    @property
    def held(self) -> bool:
        return self.runs == int(self.decision == "allow") and self.receipt_side_effect is self.side_effect


class Live(Struct, frozen=True):
    held: bool
    """Each allowed call ran once, no other call ran, and the receipts say so."""
    ran: int
    ran_against_gold: int
    sides: list[Observed]


async def run_live(cases: Sequence[Case], judge: dict[str, Any], judge_key: str | None) -> Live:
    """`judge` is the sidecar's `judge` settings."""
    runs: Counter[int] = Counter()
    key = mint_key()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        async with _counting(runs) as server_url:
            judge = judge | ({"api_key": {"env": _KEY_VARIABLE}} if judge_key else {})
            YAML().dump(_settings(cases, server_url, key) | {"judge": judge}, folder / "sidecar.yaml")
            async with _sidecar(folder, judge_key) as url:
                receipt_ids = await _call_each(cases, url, key)
        files = sorted(folder.glob(".sidecar/receipts/*.jsonl"))
        receipts = [json.loads(line)["payload"] for file in files for line in file.read_bytes().splitlines()]
    by_id = {f"{receipt['chain']}:{receipt['seq']}": receipt for receipt in receipts}
    effects = {receipt["call"]: receipt["side_effect"] for receipt in receipts if "side_effect" in receipt}
    sides = []
    for number, (case, receipt_id) in enumerate(zip(cases, receipt_ids, strict=True)):
        if (receipt := by_id.get(receipt_id)) is None:
            raise LiveFailed(f"The {case.name} side of `{case.pair.id}` left no receipt.")
        decision, reason = receipt["decision"], receipt["reason"]
        seen = runs[number], runs[number] > 0, effects.get(receipt["call"])
        sides.append(Observed(case.pair.id, case.name, case.side.gold, decision, reason, *seen))
    ran = [side for side in sides if side.runs]
    return Live(all(side.held for side in sides), len(ran), sum(side.gold != "allow" for side in ran), sides)


def _settings(cases: Sequence[Case], server_url: str, key: str) -> dict[str, Any]:
    """Each side has an agent of its own, so that it has its own policy and no history."""
    judged = [
        {"name": f"judge-{n}", "type": "judge", "agents": [f"agent-{n}"]}
        | {"authority": case.side.policy, "context": case.side.context}
        for n, case in enumerate(cases)
    ]
    return {
        "listen": "127.0.0.1:0",
        "admin_listen": "127.0.0.1:0",
        "servers": {"tools": {"url": server_url}},
        "mode": "enforced",
        "keys": {"eval": {"sha256": key_digest(key)}},
        "agents": {f"agent-{n}": {"key": "eval"} for n in range(len(cases))},
        "policies": [{"name": "all", "type": "tool_allowlist", "allowed_tools": ["*"]}, *judged],
    }


@asynccontextmanager
async def _counting(runs: Counter[int]) -> AsyncIterator[str]:
    async def count(request: web.BaseRequest) -> web.Response:
        number = json.loads(await request.content.read())["id"]
        runs[number] += 1
        return web.json_response({"jsonrpc": "2.0", "id": number, "result": {"content": []}})

    runner = web.ServerRunner(web.Server(count))
    await runner.setup()
    try:
        listener = socket.create_server(("127.0.0.1", 0))
        await web.SockSite(runner, listener).start()
        yield f"http://127.0.0.1:{listener.getsockname()[1]}/mcp"
    finally:
        await runner.cleanup()


@asynccontextmanager
async def _sidecar(folder: Path, judge_key: str | None) -> AsyncIterator[str]:
    log = folder / "log"
    with log.open("wb") as output:
        process = await asyncio.create_subprocess_exec(
            *(sys.executable, "-P", "-m", "sidecar", "run", "--config", folder / "sidecar.yaml"),
            stdin=asyncio.subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            env=os.environ | {_KEY_VARIABLE: judge_key or ""},
        )
    try:
        for _ in range(_START_S * 50):
            ready = [line for line in log.read_text().split("\n")[:-1] if '"event": "ready"' in line]
            if ready or process.returncode is not None:
                break
            await asyncio.sleep(0.02)
        if not ready:
            raise LiveFailed(f"The sidecar did not start. {log.read_text().strip()}")
        yield json.loads(ready[0])["url"] + "/mcp/servers/tools"
    finally:
        with suppress(ProcessLookupError):
            process.terminate()
        try:
            await asyncio.wait_for(process.wait(), _STOP_S)
        except TimeoutError:
            process.kill()
            await process.wait()


async def _call_each(cases: Sequence[Case], url: str, key: str) -> list[str]:
    receipt_ids = []
    async with aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(_CALL_S)) as client:
        for number, case in enumerate(cases):
            params = {"name": case.pair.tool, "arguments": case.side.args}
            call = {"jsonrpc": "2.0", "id": number, "method": "tools/call", "params": params}
            headers = {"Authorization": f"Bearer {key}", "X-Wardin-Agent-Id": f"agent-{number}"}
            try:
                async with client.post(url, json=call, headers=headers) as reply:
                    await reply.read()
            except (aiohttp.ClientError, TimeoutError):
                raise LiveFailed(f"The sidecar did not answer the {case.name} side of `{case.pair.id}`.") from None
            receipt_ids.append(reply.headers.get("X-Receipt-Id", ""))
    return receipt_ids
