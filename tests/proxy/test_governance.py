import hashlib

import pytest

from tests.harness import HEADERS, KEY, OTHER_HEADERS, settings_for, wait_for
from tests.wire import SSE, begin, call, hang, outcome_of, response, result, rpc, send

NO_AGENT = {"Authorization": f"Bearer {KEY}"}


def test_denied_call_never_reaches_upstream(sidecar, server):
    reply = send(sidecar.url, call("delete", "a-1"))
    assert (reply.status, reply.json["id"], reply.json["error"]["code"]) == (200, "a-1", -31001)
    assert server.seen == []
    (receipt,) = sidecar.receipts("decision")
    receipt_id = f"{receipt['chain']}:{receipt['seq']}"
    assert reply.json["error"]["data"] == {"reason": "TOOL_NOT_ALLOWED", "receipt": receipt_id}
    assert reply.getheader("X-Receipt-Id") == receipt_id
    assert (receipt["decision"], receipt["model"], receipt["side_effect"]) == ("deny", "delete", False)
    assert [check["result"] for check in receipt["checks"]] == ["PASS", "FAIL"]


def test_decision_is_on_disk_before_the_server_sees_the_call(sidecar, server):
    stored = []
    server.script = lambda seen: stored.extend(sidecar.receipts("decision")) or response(result())
    assert send(sidecar.url, call()).json == result()
    (decision,), (outcome,) = stored, sidecar.receipts("outcome", 1)
    expected = {"via": "proxy", "kind": "tool_call", "provider": "main", "model": "echo", "agent": "bot"}
    assert decision | expected | {"caller": {"key": "ci"}, "tenant": "acme", "call": outcome["call"]} == decision
    assert outcome_of(outcome) == ("PASS", "result", True)
    policy = sidecar.state / "policies" / f"{decision['policy_digest']}.json"
    assert hashlib.sha256(policy.read_bytes()).hexdigest() == decision["policy_digest"]
    assert (sidecar.stop(), sidecar.verify().returncode) == (0, 0)


def test_every_request_needs_a_working_key(run_sidecar, server):
    settings = settings_for(server.url)
    settings["keys"]["ci"]["expires"] = "2020-01-01T00:00:00Z"
    settings["keys"]["ops"]["disabled"] = True
    sidecar = run_sidecar(settings)
    cases = {
        "UNAUTHENTICATED": {},
        "KEY_INVALID": {"Authorization": "Bearer nope"},
        "KEY_EXPIRED": HEADERS,
        "KEY_DISABLED": OTHER_HEADERS,
    }
    for reason, headers in cases.items():
        for body in (call(), rpc("initialize"), None, b"{" * 100_000):
            reply = send(sidecar.url, body, headers)
            assert (reply.status, reply.reason_code) == (401, reason)
            assert reply.getheader("WWW-Authenticate").startswith("Bearer")
    assert server.seen == []
    assert [receipt["reason"] for receipt in sidecar.receipts("decision") if receipt["model"]] == list(cases)


def test_agent_counts_only_with_its_own_key(sidecar, server):
    assert send(sidecar.url, call(), NO_AGENT).reason_code == "AGENT_REQUIRED"
    assert send(sidecar.url, call(), NO_AGENT | {"X-Wardin-Agent-Id": "ops-bot"}).reason_code == "AGENT_INVALID"
    assert server.seen == []
    assert [receipt["agent"] for receipt in sidecar.receipts("decision")] == [None, None]
    assert "result" in send(sidecar.url, rpc("tools/list"), NO_AGENT).json


@pytest.mark.usefixtures("quick_reloads")
def test_modes_and_dry_run_follow_a_reload(run_sidecar, server):
    sidecar = run_sidecar(settings_for(server.url, mode="off"))
    for url in (sidecar.url, f"{sidecar.base}/mcp/tool-call"):
        reply = send(url, call())
        assert (reply.status, b"`off`" in reply.body) == (404, True)
    trial = [{"name": "trial", "type": "tool_allowlist", "allowed_tools": ["other"], "dry_run": True}]
    sidecar.reload(settings_for(server.url, mode="permissive", policies=trial))
    assert "result" in send(sidecar.url, call(), NO_AGENT).json
    assert sidecar.receipts("decision")[-1]["checks"][-1]["result"] == "WOULD_FAIL"
    sidecar.reload(settings_for(server.url, policies=trial))
    assert send(sidecar.url, call("other")).reason_code == "TOOL_NOT_ALLOWED"


def test_bad_reload_keeps_the_last_good_policy(sidecar, server):
    sidecar.write(settings_for(server.url, mdoe="off"))
    assert "mode" in wait_for(lambda: sidecar.logged("reload_failed"))[0]["detail"]
    assert send(sidecar.url, call("delete")).reason_code == "TOOL_NOT_ALLOWED"
    assert "sidecar_settings_stale 1.0" in sidecar.metrics()
    sidecar.reload(settings_for(server.url, tenant="other"))
    assert sidecar.logged("restart_needed")[0]["settings"] == "tenant"
    assert "result" in send(sidecar.url, call("delete")).json


@pytest.mark.usefixtures("quick_reloads")
def test_revoking_a_key_ends_its_streams(sidecar, server):
    server.script = lambda seen: (part() for part in (lambda: SSE, lambda: hang(seen)))
    stream = begin(sidecar.url).getresponse()
    settings = settings_for(server.url)
    settings["keys"]["ci"]["disabled"] = True
    sidecar.reload(settings)
    assert stream.read() == b""


def test_decision_endpoint_forwards_nothing(sidecar, server):
    url = f"{sidecar.base}/mcp/tool-call"
    allowed = send(url, {"server": "main", "tool": "echo", "arguments": {"a": 1}})
    denied = send(url, {"server": "main", "tool": "delete"})
    assert (allowed.status, allowed.json["decision"]) == (200, "allow")
    assert (denied.status, denied.json["decision"], denied.json["reason"]) == (403, "deny", "TOOL_NOT_ALLOWED")
    ids = [f"{receipt['chain']}:{receipt['seq']}" for receipt in sidecar.receipts("decision")]
    assert ids == [allowed.json["receipt"], denied.json["receipt"]]
    assert send(url, {"server": "nope", "tool": "echo"}).status == 404
    assert send(url, {"server": "main"}).status == send(url, b"").status == 400
    assert send(url, {"server": "main", "tool": "echo"}, {}).status == 401
    assert send(url).status == 405
    sidecar.stop()
    assert (server.seen, sidecar.receipts("outcome")) == ([], [])


@pytest.mark.usefixtures("quick_reloads")
def test_calls_fall_into_sessions(run_sidecar, server):
    sidecar = run_sidecar(settings_for(server.url))
    for headers in (HEADERS, HEADERS | {"X-Wardin-Session-Id": "task-7"}, HEADERS, OTHER_HEADERS):
        send(sidecar.url, call(), headers)
    sidecar.reload(settings_for(server.url, session_idle_s=0.001))
    send(sidecar.url, call())
    first, named, again, other, later = [receipt["session_id"] for receipt in sidecar.receipts("decision")]
    assert (named, again, len({first, other, later})) == ("task-7", first, 3)
    assert send(sidecar.url, call(), HEADERS | {"X-Wardin-Session-Id": "x" * 300}).status == 400


def test_mcp_session_works_only_for_its_caller(sidecar, server):
    server.script = lambda seen: response(result(), headers=["Mcp-Session-Id: s1"])
    session = {"Mcp-Session-Id": "s1"}
    assert send(sidecar.url, call(), HEADERS | session).status == 404
    send(sidecar.url, rpc("initialize"))
    assert send(sidecar.url, call(), OTHER_HEADERS | session).status == 404
    assert send(sidecar.url, None, OTHER_HEADERS | session, "DELETE").status == 404
    assert len(server.seen) == 1
    assert send(sidecar.url, call(), HEADERS | session).status == 200
    assert send(sidecar.url, None, HEADERS | session, "DELETE").status == 200
    assert send(sidecar.url, call(), HEADERS | session).status == 404


def test_strangers_cannot_fill_the_disk_or_the_metrics(sidecar):
    for number in range(150):
        send(sidecar.url, call(f"stranger{number}"), {})
    for number in range(520):
        send(sidecar.url, call(f"junk{number}"))
    send(sidecar.url, call())
    series = [line for line in sidecar.metrics().splitlines() if line.startswith("sidecar_calls_total")]
    assert len(series) == 503
    assert 'sidecar_calls_total{decision="allow",reason="ALLOWED",server="main",tool="echo"} 1.0' in series
    sidecar.stop()
    recorded = sum(receipt["caller"] is None for receipt in sidecar.receipts("decision"))
    counted = sum(receipt["refusals"]["UNAUTHENTICATED"] for receipt in sidecar.receipts("summary"))
    assert (recorded <= 105, recorded + counted) == (True, 150)


def test_no_secret_or_argument_is_recorded(run_sidecar, server, tmp_path):
    (tmp_path / "token").write_text("stored-secret\n")
    stored = {"url": f"{server.url}?key=url-secret", "credential": {"file": str(tmp_path / "token")}}
    sidecar = run_sidecar(settings_for(allowed_tools=["echo"], servers={"main": stored}))
    send(sidecar.url, call(text="argument-secret"))
    send(sidecar.url, call("denied", text="argument-secret"), {"Authorization": "Bearer wrong-secret"})
    send(sidecar.url, b'{"argument-secret":1,"argument-secret":2}')
    send(sidecar.url, call(), HEADERS | {"X-Wardin-Agent-Id": "pasted-secret"})
    server.stop()
    told = send(sidecar.url, call(text="argument-secret")).body.decode()
    everything = told + sidecar.metrics() + sidecar.log.read_text() + str(sidecar.receipts())
    assert "-secret" not in everything
    assert KEY not in everything
