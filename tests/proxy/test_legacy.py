from urllib.parse import urljoin

import pytest

from tests.harness import OTHER_HEADERS, settings_for, wait_for
from tests.proxy.scripted import open_legacy_stream
from tests.wire import SSE, begin, call, chunk, event, next_event, outcome_of, result, rpc, send


def test_denials_and_results_arrive_on_the_stream(run_sidecar, server, monkeypatch):
    monkeypatch.setenv("TOKEN", "stored")
    servers = {"main": {"url": server.url, "credential": {"env": "TOKEN"}}}
    sidecar = run_sidecar(settings_for(allowed_tools=["echo"], servers=servers))
    stream, named, emit = open_legacy_stream(sidecar.url, server)
    url = urljoin(sidecar.url, named)
    assert send(url, call(request_id=1)).status == 202
    assert server.seen[-1].line == "POST /messages/?session_id=a%20b HTTP/1.1"
    assert server.seen[-1].header("Authorization") == "Bearer stored"
    assert send(url, rpc("ping", 1)).status == 400
    emit(event(result(1))[:20])
    assert (send(url, call("delete", 2)).status, send(url, call(" ", 3)).status, len(server.seen)) == (202, 202, 2)
    assert [next_event(stream)["error"]["data"]["reason"] for _ in range(2)] == ["TOOL_NOT_ALLOWED", "INVALID_CALL"]
    emit(event(result(1))[20:])
    assert next_event(stream) == result(1)
    assert [outcome_of(receipt) for receipt in sidecar.receipts("outcome", 1)] == [("PASS", "result", True)]


def test_address_leads_through_the_sidecar_behind_any_prefix(run_sidecar, server):
    sidecar = run_sidecar(settings_for(server.url, default_server="main"))
    for path, address, expected in [
        ("/mcp/servers/main", "http://0.0.0.0:1/m?s=1", "/mcp/servers/main/m?s=1"),
        ("/mcp/servers/main/", "m/?s=2", "/mcp/servers/main/m/?s=2"),
        ("/mcp/servers/main", "?s=3", "/mcp/servers/main/mcp?s=3"),
        ("/mcp", "/m/4", "/m/4"),
    ]:
        _stream, named, _ = open_legacy_stream(sidecar.base + path, server, address)
        assert urljoin(f"https://gw.example/team{path}", named) == f"https://gw.example/team{expected}"
        assert send(sidecar.base + expected, call()).status == 202


@pytest.mark.parametrize("address", ["/messages?id=1", "/mcp?id=1"])
def test_address_works_only_for_its_caller_while_the_stream_is_open(sidecar, server, address):
    stream, named, _ = open_legacy_stream(sidecar.url, server, address)
    url = urljoin(sidecar.url, named)
    for variant in (url, url.replace("?", "?x=0&"), url.replace("id=", "%49d=")):
        assert send(variant, rpc("ping"), OTHER_HEADERS).status == 404
    send(url, call())
    stream.close()
    assert outcome_of(sidecar.receipts("outcome", 1)[0]) == ("UNKNOWN", "client_left", None)
    assert (send(url, rpc("ping", 2)).status, len(server.seen)) == (404, 2)


def test_silent_or_lost_server_gives_an_error_on_the_stream(run_sidecar, server):
    sidecar = run_sidecar(settings_for(servers={"main": {"url": server.url, "timeout_s": 0.7}}))
    stream, named, _ = open_legacy_stream(sidecar.url, server)
    send(urljoin(sidecar.url, named), call(request_id=1))
    assert next_event(stream)["error"]["data"]["reason"] == "UPSTREAM_TIMEOUT"
    send(urljoin(sidecar.url, named), call(request_id=2))
    server.drop_connections()
    assert (next_event(stream)["id"], stream.read()) == (2, b"")
    assert [outcome_of(receipt)[1] for receipt in sidecar.receipts("outcome", 2)] == ["timeout", "cut"]
    wait_for(lambda: "sidecar_open_streams 0.0" in sidecar.metrics())


def test_list_on_the_stream_is_filtered(run_sidecar, server):
    sidecar = run_sidecar(
        settings_for(allowed_tools=["a"], servers={"main": {"url": server.url, "filter_tools": True}})
    )
    stream, named, emit = open_legacy_stream(sidecar.url, server)
    send(urljoin(sidecar.url, named), rpc("tools/list"))
    emit(event(result(tools=[{"name": "a"}, {"name": "b"}])))
    assert next_event(stream)["result"]["tools"] == [{"name": "a"}]


def test_cancelled_request_is_awaited_no_longer_and_keeps_its_id(run_sidecar, server):
    sidecar = run_sidecar(settings_for(server.url, drain_s=600))
    stream, named, emit = open_legacy_stream(sidecar.url, server)
    url = urljoin(sidecar.url, named)
    for number in (1, 2):
        send(url, call(request_id=number))
        send(url, rpc("notifications/cancelled", None, requestId=number))
    assert send(url, rpc("ping", 1)).status == 400
    emit(event(result(2)))
    assert next_event(stream) == result(2)
    assert (sidecar.stop(), stream.read()) == (0, b"")
    assert [outcome_of(receipt)[1] for receipt in sidecar.receipts("outcome")] == ["cancelled", "cancelled", "result"]


@pytest.mark.parametrize("address", ["/messages?team=a&id=1", "/mcp?team=a&id=1"])
def test_stream_cannot_be_opened_under_another_callers_id(sidecar, server, address):
    _stream, named, _ = open_legacy_stream(f"{sidecar.url}?team=a", server, address)
    for url in (urljoin(sidecar.url, named), f"{sidecar.url}?x=0&%49d=%31"):
        assert begin(url, None, OTHER_HEADERS).getresponse().status == 404
    assert begin(f"{sidecar.url}?team=a", None, OTHER_HEADERS).getresponse().status == 200


def test_calls_that_race_under_one_id_are_given_no_answer_of_the_others(sidecar, server):
    stream, named, emit = open_legacy_stream(sidecar.url, server)
    for number in range(20):
        racing = [begin(urljoin(sidecar.url, named), call(request_id=number)) for _ in range(4)]
        forwarded = sum(connection.getresponse().status == 202 for connection in racing)
        emit(event(result(number)))
        assert next_event(stream) == result(number)
        outcomes = sidecar.receipts("outcome", len(server.seen) - 1)[-forwarded:]
        assert {outcome_of(receipt)[0] for receipt in outcomes} == {"PASS" if forwarded == 1 else "UNKNOWN"}


def test_comment_without_a_blank_line_is_passed_on_at_once(sidecar, server):
    stream, _, emit = open_legacy_stream(sidecar.url, server)
    emit(b": keep-alive\n")
    assert stream.readline() == b": keep-alive\n"


def test_address_that_is_no_url_ends_the_stream(sidecar, server):
    server.script = lambda seen: SSE + chunk(b"event: endpoint\ndata: http://[/m\n\n")
    assert send(sidecar.url).body == b"\n"
