import gzip

from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from tests.harness import HEADERS, settings_for
from tests.wire import call, response, result, rpc, send

TRACE, PARENT = "0af7651916cd43dd8448eb211c80319c", "b7ad6b7169203331"
CONTEXT = f"00-{TRACE}-{PARENT}-01"


def test_receipt_carries_the_callers_trace_id_with_traces_off(sidecar):
    send(sidecar.url, rpc("tools/call", name="echo", _meta={"traceparent": CONTEXT}))
    for context in (CONTEXT, "00-not-a-trace-01"):
        send(sidecar.url, call(), HEADERS | {"traceparent": context})
    assert [receipt.get("trace_id") for receipt in sidecar.receipts("decision")] == [TRACE, TRACE, None]


def test_spans_follow_the_mcp_conventions(run_sidecar, server, make_server, monkeypatch):
    receiver = make_server()
    receiver.script = lambda seen: response()
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", receiver.base)
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_COMPRESSION", "gzip")
    settings = settings_for(server.url, ["echo"], providers={"llm": {"url": server.url}})
    settings["policies"].append({"name": "models", "type": "model_allowlist", "allowed_models": ["small"]})
    sidecar = run_sidecar(settings)
    server.script = lambda seen: response(result(isError=True))
    request = rpc("tools/call", name="echo", arguments={"a": "secret-argument"}, _meta={"traceparent": CONTEXT})
    send(sidecar.url, request)
    send(sidecar.url, call("delete"))
    send(f"{sidecar.base}/models/llm/responses", {"model": "big"})
    for usage in (
        {"input_tokens": 1, "cache_read_input_tokens": 20, "cache_creation_input_tokens": 300},
        {"prompt_tokens": 321, "prompt_tokens_details": {"cached_tokens": 20}},
    ):
        server.script = lambda seen, usage=usage: response({"usage": usage})
        send(f"{sidecar.base}/models/llm/messages", {"model": "small"})
    sidecar.stop()
    exported = b"".join(gzip.decompress(seen.body) for seen in receiver.seen)
    batches = ExportTraceServiceRequest.FromString(exported).resource_spans
    spans = [span for batch in batches for scope in batch.scope_spans for span in scope.spans]
    counted = [pair.value.int_value for span in spans for pair in span.attributes if pair.key.endswith("input_tokens")]
    assert counted == [321] * 4
    client, served, denied, asked = spans = spans[:4]
    assert [(span.name, span.kind) for span in (served, client, denied)] == [
        ("tools/call echo", served.SPAN_KIND_SERVER),
        ("tools/call echo", served.SPAN_KIND_CLIENT),
        ("tools/call delete", served.SPAN_KIND_SERVER),
    ]
    assert (served.trace_id.hex(), served.parent_span_id.hex(), client.parent_span_id) == (
        TRACE,
        PARENT,
        served.span_id,
    )
    assert served.start_time_unix_nano < client.start_time_unix_nano < client.end_time_unix_nano
    told, _, refused, model = ({pair.key: pair.value.string_value for pair in span.attributes} for span in spans)
    assert told | {"gen_ai.tool.name": "echo", "error.type": "tool_error", "server.address": "127.0.0.1"} == told
    assert (refused["error.type"], refused["sidecar.reason"]) == ("-31001", "TOOL_NOT_ALLOWED")
    assert (asked.name, model["gen_ai.provider.name"], model["error.type"]) == ("chat big", "llm", "MODEL_NOT_ALLOWED")
    assert (b"secret-argument" in exported, server.seen[0].json) == (False, request)
