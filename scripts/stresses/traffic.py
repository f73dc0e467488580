"""Mixed traffic through a sidecar, and the audit of what became of it.

Each call has a tag of its own. It is an argument, which the server notes, and the trace id, which the receipt keeps.
"""

import json
import random
import signal
import subprocess
import sys
from collections import Counter
from contextlib import contextmanager
from pathlib import Path

import aiohttp

from scripts.benchmarks.workloads import STATELESS, TOOL_CALL
from scripts.processes import free_port, serving
from tests.harness import COMMAND, HEADERS, OTHER_HEADERS, Sidecar, settings_for
from tests.wire import rpc

WITNESS = [sys.executable, str(Path(__file__).with_name("witness.py"))]
ACCEPT = {"Accept": "application/json, text/event-stream"}


@contextmanager
def governed_witness(folder, **settings):
    """A sidecar, not yet started, before the witness: over HTTP as `main`, and as the command `child`."""
    port, notes = free_port(), str(folder / "ran")
    child = {"command": [*WITNESS, notes], "max_children": 12}
    servers = {"main": {"url": f"http://127.0.0.1:{port}/mcp"}, "child": child}
    sidecar = Sidecar(folder, settings_for(None, ["echo", "stream", "endless"], servers=servers, **settings))
    with serving([*WITNESS, notes, port], port, folder / "witness.log"):
        try:
            yield sidecar
        finally:
            if sidecar.process:
                sidecar.stop(signal.SIGKILL)


def must_succeed(*arguments, **options):
    """Run a command that may have a long record to read."""
    done = subprocess.run([*COMMAND, *arguments], capture_output=True, text=True, timeout=1800, **options)
    assert done.returncode == 0, done.stdout + done.stderr


def verify_chain(sidecar):
    must_succeed("verify", sidecar.state, "--key", sidecar.state / "public.pem", "--require-closed")


class Traffic:
    def __init__(self, seed):
        self.random, self.requests = random.Random(seed), 0
        self.answered, self.denied = set(), set()
        self.base = self.client = None

    def connect(self, sidecar):
        """The client, to be entered. It never repeats a POST."""
        self.base = sidecar.base
        self.client = aiohttp.ClientSession(headers=ACCEPT, timeout=aiohttp.ClientTimeout(60))
        return self.client

    async def visit(self):
        """Do one thing that a client does. Raises ClientError if the sidecar is gone."""
        weights = {self.plain: 40, self.streamed: 15, self.forbidden: 10, self.piped: 10, self.session: 8}
        weights |= {self.abandoned: 5, self.listing: 5, self.stranger: 2}
        [visit] = self.random.choices(list(weights), list(weights.values()))
        await visit(self.random.choice([HEADERS, OTHER_HEADERS]))

    def request(self, method, headers, body=None, server="main"):
        self.requests += 1
        return self.client.request(method, f"{self.base}/mcp/servers/{server}", headers=headers, json=body)

    def tagged(self, tool, meta):
        tag = f"{self.random.getrandbits(128):032x}"
        arguments = {"tag": tag, "wait_s": self.random.choice([0, 0, 0.02]), "pad": "x" * self.random.randrange(2000)}
        meta = meta | {"traceparent": f"00-{tag}-{'1' * 16}-01"}
        return tag, rpc("tools/call", self.requests, name=tool, arguments=arguments, _meta=meta)

    async def call(self, tool, headers, server="main", meta=STATELESS):
        tag, body = self.tagged(tool, meta)
        async with self.request("POST", headers, body, server) as reply:
            text = await reply.text()
        if tool == "forbidden":
            assert "TOOL_NOT_ALLOWED" in text, text
            self.denied.add(tag)
        else:
            assert tag in text, f"call {tag} got {text}"
            self.answered.add(tag)

    async def plain(self, headers):
        await self.call("echo", headers)

    async def streamed(self, headers):
        await self.call("stream", headers)

    async def forbidden(self, headers):
        await self.call("forbidden", headers)

    async def piped(self, headers):
        await self.call(TOOL_CALL.name, headers | TOOL_CALL.headers(), "child")

    async def session(self, headers):
        """One in a hundred has a child of its own. Half are never ended."""
        server = "child" if self.random.random() < 0.01 else "main"
        async with self.request("POST", headers, rpc("initialize", "first"), server) as reply:
            await reply.read()
        session = reply.headers["Mcp-Session-Id"]
        headers = headers | {"Mcp-Session-Id": session, "X-Wardin-Session-Id": session}
        async with self.request("GET", headers, server=server) as standing:
            assert standing.status == 200
            await self.call("echo", headers, server, meta={})
        if self.random.random() < 0.5:
            async with self.request("DELETE", headers, server=server) as reply:
                assert reply.status < 300

    async def abandoned(self, headers):
        async with self.request("POST", headers, self.tagged("endless", STATELESS)[1]) as reply:
            await reply.content.readline()

    async def listing(self, headers):
        async with self.request("POST", headers, rpc("tools/list")) as reply:
            assert (await reply.json())["result"] == {"tools": []}

    async def stranger(self, headers):
        async with self.request("POST", {"Authorization": "Bearer sck_no"}, self.tagged("echo", {})[1]) as reply:
            assert reply.status == 401

    def audit(self, folder, lines):
        """Hold what the clients heard and what the server ran against the receipts, and count them."""
        allowed, denied, outcomes = {}, set(), {}
        for receipt in (json.loads(line)["payload"] for line in lines):
            if receipt["type"] == "outcome":
                assert receipt["call"] not in outcomes, f"two outcomes for call {receipt['call']}"
                outcomes[receipt["call"]] = receipt["side_effect"], receipt["checks"][0]["outcome"]
            elif receipt.get("decision") == "allow":
                assert allowed.setdefault(receipt["trace_id"], receipt["call"]) == receipt["call"], "allowed twice"
            elif receipt["type"] == "decision":
                denied.add(receipt.get("trace_id"))
        ran = Counter((folder / "ran").read_text().split())
        effects = {tag: outcomes[call][0] for tag, call in allowed.items() if call in outcomes}
        unrecorded = [tag for tag in self.answered if not effects.get(tag)]
        crashed = {tag for tag, call in allowed.items() if outcomes.get(call) == (None, "sidecar_crashed")}
        broken = {
            "ran twice": [tag for tag, count in ran.items() if count > 1],
            "ran with no decision that allows it": ran.keys() - allowed.keys(),
            "has no outcome": allowed.keys() - effects.keys(),
            "was denied with no receipt": self.denied - denied,
            "was answered, and its outcome is no result": set(unrecorded) - crashed,
            "has a false side_effect": [tag for tag, effect in effects.items() if effect is (tag not in ran)],
        }
        assert not any(broken.values()), {what: (len(tags), min(tags)) for what, tags in broken.items() if tags}
        counts = {"requests": self.requests, "allowed": len(allowed), "ran": len(ran), "denied": len(self.denied)}
        counts["answered_but_unknown"] = len(unrecorded)
        return counts | Counter(outcome for _, outcome in outcomes.values())
