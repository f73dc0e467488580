"""The rows of the benchmark: each is a proxy and what is sent through it."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from scripts.benchmarks import proxies
from scripts.benchmarks.load import Target
from scripts.benchmarks.shipping import beside_a_busy_loop, shipping
from scripts.benchmarks.workloads import (
    LARGE,
    LARGE_STREAMED,
    MODEL_STREAM,
    PROMPT,
    SPREAD,
    STREAMED,
    TOOL_CALL,
    Workload,
)


@dataclass(frozen=True)
class Row:
    title: str
    start: Callable[[Path, str], AbstractContextManager[Target]]
    workload: Workload = TOOL_CALL
    baseline: str = "bare"


ROWS = {
    "sidecar": Row("Sidecar, default settings", proxies.sidecar),
    "process": Row("Sidecar, `durability: process`", partial(proxies.sidecar, durability="process")),
    "relay": Row("Sidecar, not a tool call", proxies.sidecar, PROMPT),
    "token": Row("Sidecar, cached token", proxies.token, baseline="sidecar"),
    "registry": Row("Sidecar, 1,000 agents and 10,000 patterns", proxies.registry, SPREAD, "sidecar"),
    "apart": Row("Sidecar, shipping after the load", partial(shipping, apart=True), baseline="sidecar"),
    "shipping": Row("Sidecar, shipping to a collector on its cores", shipping, baseline="sidecar"),
    "neighbour": Row("Sidecar, not shipping, beside a busy loop", beside_a_busy_loop, baseline="sidecar"),
    "bare": Row("Bare aiohttp proxy", proxies.bare),
    "nginx": Row("nginx", proxies.nginx),
    "fastmcp": Row("FastMCP, JWT and allowlist", proxies.fastmcp),
    "stdio": Row("Sidecar, stdio server", proxies.stdio),
    "sse": Row("Sidecar, SSE reply", proxies.sidecar, STREAMED, "bare-sse"),
    "bare-sse": Row("Bare, SSE reply", proxies.bare, STREAMED, "bare-sse"),
    "large": Row("Sidecar, 1 MiB reply", proxies.sidecar, LARGE, "bare-large"),
    "stdio-large": Row("Sidecar, stdio server, 1 MiB reply", proxies.stdio, LARGE, "bare-large"),
    "bare-large": Row("Bare, 1 MiB reply", proxies.bare, LARGE, "bare-large"),
    "sse-large": Row("Sidecar, 1 MiB SSE reply", proxies.sidecar, LARGE_STREAMED, "bare-sse-large"),
    "bare-sse-large": Row("Bare, 1 MiB SSE reply", proxies.bare, LARGE_STREAMED, "bare-sse-large"),
    "model": Row("Sidecar, model stream of 2,000 events", proxies.models, MODEL_STREAM, "bare-model"),
    "bare-model": Row("Bare, model stream of 2,000 events", proxies.bare, MODEL_STREAM, "bare-model"),
}
