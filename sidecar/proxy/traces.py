"""OpenTelemetry spans for calls, under the MCP conventions. Imported only when OTEL_ variables ask for traces.

Spans are made once a call is over, from what its receipts say, so tracing can neither delay nor change a call.
"""

import asyncio
import threading
import time
from typing import Any

from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.resources import SERVICE_NAME, Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor
from opentelemetry.trace import SpanKind, StatusCode, set_span_in_context
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from sidecar import __version__
from sidecar.policy.facts import Decision
from sidecar.protocol.outcome import Observation, Outcome, Tokens
from sidecar.proxy.ledger import Call
from sidecar.proxy.messages import text
from sidecar.proxy.replies import AWAITING_APPROVAL, DENIED

_LAST_EXPORT_S = 2
_CODES = {"deny": DENIED, "escalate": AWAITING_APPROVAL}


class Traces:
    def __init__(self) -> None:
        resource = Resource.create()
        if str(resource.attributes[SERVICE_NAME]).startswith("unknown_service"):
            resource = resource.merge(Resource({SERVICE_NAME: "sidecar"}))
        self._provider = TracerProvider(resource=resource, shutdown_on_exit=False)
        self._provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter()))
        self._tracer = self._provider.get_tracer("sidecar", __version__)

    def record(self, call: Call, decision: Decision, seen: Observation | None) -> None:
        """A SERVER span for the call, and if it was forwarded, a CLIENT span within it."""
        exchange, offset_ns = call.exchange, time.time_ns() - time.monotonic_ns()
        attributes = _attributes(call, decision, seen)
        name = (
            f"{attributes.get('mcp.method.name') or attributes['gen_ai.operation.name']} {exchange.tool or ''}".strip()
        )
        context = TraceContextTextMapPropagator().extract({"traceparent": exchange.trace_parent or ""})
        parts = [(SpanKind.SERVER, call.began, attributes)]
        if seen is not None and seen.outcome is not Outcome.NOT_FORWARDED:
            parts.append((SpanKind.CLIENT, call.started, attributes | _address(call)))
        spans = []
        for kind, began, own in parts:
            spans.append(self._tracer.start_span(name, context, kind, own, start_time=int(began * 1e9) + offset_ns))
            context = set_span_in_context(spans[-1])
        for span in reversed(spans):
            if "error.type" in attributes:
                span.set_status(StatusCode.ERROR)
            span.end()

    async def close(self) -> None:
        """A trace collector that is away must not hold up a stop."""
        flushing = threading.Thread(target=self._provider.shutdown, daemon=True)
        flushing.start()
        await asyncio.to_thread(flushing.join, _LAST_EXPORT_S)


def _attributes(call: Call, decision: Decision, seen: Observation | None) -> dict[str, Any]:
    """Never an argument or a result, and no MCP session id, which is close to a credential."""
    exchange = call.exchange
    code = _CODES.get(decision.decision, seen.code if seen else None)
    failure: object = code or (seen.outcome if seen and seen.outcome is not Outcome.RESULT else None)
    if exchange.is_model and decision.decision != "allow":  # Its caller gets no JSON-RPC code.
        failure = decision.reason
    attributes: dict[str, Any] = {
        "error.type": failure and str(failure),
        "gen_ai.agent.name": decision.agent,
        "sidecar.server": exchange.server,
        "sidecar.decision": decision.decision,
        "sidecar.reason": str(decision.reason),
        "sidecar.receipt": call.receipt,
    }
    if exchange.is_model:
        used = (seen and seen.tokens) or Tokens()
        attributes |= {
            "gen_ai.operation.name": "embeddings" if exchange.request.path.endswith("/embeddings") else "chat",
            "gen_ai.provider.name": exchange.server,
            "gen_ai.request.model": exchange.tool,
            "gen_ai.usage.input_tokens": _input_tokens(used),
            "gen_ai.usage.output_tokens": used.output,
        }
    else:
        version = text(exchange.request.fields.get(b"mcp-protocol-version", b""))
        attributes |= {
            "mcp.method.name": "tools/call",
            "gen_ai.operation.name": "execute_tool",
            "gen_ai.tool.name": exchange.tool,
            "mcp.protocol.version": version if len(version) == 10 and version.isprintable() else None,
            "jsonrpc.request.id": None if exchange.message.id is None else str(exchange.message.id),
            "rpc.response.status_code": code and str(code),
        }
    return {name: value for name, value in attributes.items() if value is not None}


def _input_tokens(used: Tokens) -> int | None:
    """The conventions count the cache's reads and writes as input, which Anthropic's own figure does not."""
    if used.input is None or used.input_includes_cached:
        return used.input
    return used.input + (used.cached or 0) + (used.cache_write or 0)


def _address(call: Call) -> dict[str, Any]:
    router, name = call.exchange.config.router, call.exchange.server or ""
    backend = router.providers.get(name) or router.backends[name]
    if backend.settings.command:
        return {"network.transport": "pipe"}
    return {"network.transport": "tcp", "server.address": backend.url.raw_host, "server.port": backend.url.port}
