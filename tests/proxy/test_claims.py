"""Tokens, scopes and drift, through the real command."""

import asyncio
import json
import os
import time

import pytest

from sidecar.policy.document import Document, ToolScopes
from sidecar.proxy.gate.drift import Drift
from tests.harness import HEADERS, Sidecar, cli, settings_for, wait_for
from tests.identity.issuer import jwk, mint
from tests.wire import SSE, begin, call, response, result, rpc, send

PUBLIC = "https://gw.example.com/team"
AUDIENCE = f"{PUBLIC}/mcp/servers/main"
SCOPES = {"name": "scopes", "type": "tool_scopes", "tools": {"get": ["read"], "put": ["read", "write"], "pay": ["pay"]}}


@pytest.fixture
def provider(make_server):
    provider = make_server()
    provider.issuer, provider.keys = provider.base, [jwk("ec")]
    metadata = {"issuer": provider.issuer, "jwks_uri": f"{provider.issuer}/jwks"}
    provider.script = lambda seen: response({"keys": provider.keys} if "/jwks" in seen.line else metadata)

    def bearer(scope="read", **claims):
        usual = {"iss": provider.issuer, "aud": AUDIENCE, "exp": time.time() + 600, "scope": scope}
        return {"Authorization": f"Bearer {mint(**{'key': 'ec'} | usual | claims)}"}

    provider.bearer = bearer
    return provider


@pytest.fixture
def settings(server, provider):
    return settings_for(
        servers={"main": {"url": server.url}, "other": {"url": server.url}},
        public_url=PUBLIC,
        oidc={"issuer": provider.issuer},
        agents={"bot": {"key": "ci"}, "helpdesk": {"client_id": "app"}, "hers": {"client_id": "x", "subject": "u2"}},
        policies=[SCOPES | {"escalate": ["pay"]}],
    )


def test_receipt_names_the_person_behind_the_agent(run_sidecar, settings, server, provider):
    sidecar, headers = run_sidecar(settings), provider.bearer()
    assert send(sidecar.url, call("get"), headers).json == result()
    (receipt,) = sidecar.receipts("decision")
    assert receipt["caller"] == {"issuer": provider.issuer, "subject": "u1", "client": "app", "scopes": ["read"]}
    assert (receipt["agent"], server.seen[0].header("Authorization")) == ("helpdesk", None)
    for more, reason in [
        (headers | {"X-Wardin-Agent-Id": "bot"}, "AGENT_INVALID"),
        (provider.bearer(client_id="x") | {"X-Wardin-Agent-Id": "hers"}, "AGENT_INVALID"),
        (provider.bearer(client_id="x"), "AGENT_REQUIRED"),
        (provider.bearer(client_id="x", sub="u2"), None),
        (HEADERS | {"X-Wardin-Agent-Id": "helpdesk"}, "AGENT_INVALID"),
    ]:
        assert send(sidecar.url, call("get"), more).reason_code == reason
    assert headers["Authorization"][-40:] not in sidecar.log.read_text() + str(sidecar.receipts())


@pytest.mark.usefixtures("quick_reloads")
def test_token_for_one_server_works_at_no_other(run_sidecar, settings, provider):
    sidecar, endpoint = run_sidecar(settings), "/mcp/tool-call"
    assert send(f"{sidecar.base}/mcp/servers/other", rpc("ping"), provider.bearer()).reason_code == "TOKEN_AUDIENCE"
    asked = [
        send(sidecar.base + endpoint, {"server": name, "tool": "get"}, provider.bearer()) for name in ("main", "other")
    ]
    assert [reply.status for reply in asked] == [200, 401]
    sidecar.reload(settings | {"oidc": {"issuer": provider.issuer, "audience": "shared"}})
    assert send(f"{sidecar.base}/mcp/servers/other", call("get"), provider.bearer(aud="shared")).json == result()


def test_challenges_and_metadata_are_right_behind_an_ingress(run_sidecar, settings, provider):
    sidecar, known = run_sidecar(settings), "/.well-known/oauth-protected-resource"
    pointer = f'resource_metadata="{PUBLIC}{known}/mcp/servers/main"'
    for headers, status, middle in [
        ({"X-Forwarded-Host": "evil.example"}, 401, ""),
        (provider.bearer(exp=1), 401, 'error="invalid_token", '),
        (provider.bearer(), 403, 'error="insufficient_scope", scope="read write", '),
    ]:
        reply = send(sidecar.url, call("put"), headers)
        assert (reply.status, reply.getheader("WWW-Authenticate")) == (
            status,
            f'Bearer realm="sidecar", {middle}{pointer}',
        )
    for path in ("/mcp/servers/main", "/team/mcp/servers/main"):
        assert send(sidecar.base + known + path, headers={}).json == {
            "resource": AUDIENCE,
            "authorization_servers": [provider.issuer],
            "bearer_methods_supported": ["header"],
            "scopes_supported": ["pay", "read", "write"],
        }


def test_scopes_deny_and_escalate(run_sidecar, settings, server, provider):
    sidecar = run_sidecar(settings | {"scope_denial": "in_band"})
    for tool, headers, reason in [
        ("put", provider.bearer("write"), "INSUFFICIENT_SCOPE"),
        ("get", HEADERS, "INSUFFICIENT_SCOPE"),
        ("unmapped", provider.bearer("read write pay"), "TOOL_NOT_ALLOWED"),
        ("pay", provider.bearer("pay"), "APPROVAL_UNAVAILABLE"),
    ]:
        reply = send(sidecar.url, call(tool), headers)
        assert (reply.status, reply.reason_code) == (200, reason)
    assert [check["result"] for check in sidecar.receipts("decision")[-1]["checks"]] == ["PASS", "ESCALATE", "FAIL"]
    assert server.seen == []


def test_session_survives_a_step_up_and_is_one_persons(run_sidecar, settings, server, provider):
    sidecar, session = run_sidecar(settings), {"Mcp-Session-Id": "s"}
    server.script = lambda seen: response(result(), headers=["Mcp-Session-Id: s"])
    send(sidecar.url, rpc("initialize"), provider.bearer())
    assert send(sidecar.url, call("put"), provider.bearer("read write") | session).json == result()
    assert send(sidecar.url, call("get"), provider.bearer(sub="u2") | session).status == 404


def test_outage_is_503_and_keys_keep_working(run_sidecar, settings, provider):
    provider.script = lambda seen: response(status=500)
    sidecar = run_sidecar(settings)
    reply = send(sidecar.url, call("get"), provider.bearer())
    assert (reply.status, reply.reason_code, reply.getheader("WWW-Authenticate")) == (503, "JWKS_UNAVAILABLE", None)
    assert send(sidecar.url, rpc("ping"), HEADERS).json == result()


def test_removing_a_key_from_the_file_ends_its_tokens(run_sidecar, settings, server, provider, tmp_path):
    keys = tmp_path / "jwks.json"
    keys.write_text("\ufeff" + json.dumps({"keys": [jwk("ec")]}, indent=1), newline="\r\n")
    settings["oidc"]["jwks_file"] = str(keys)
    sidecar, headers = run_sidecar(settings), provider.bearer()
    server.script = lambda seen: SSE
    stream = begin(sidecar.url, None, headers).getresponse()
    keys.write_text(json.dumps({"keys": [jwk("ec2")]}))
    assert (stream.status, stream.read()) == (200, b"")
    assert (send(sidecar.url, call("get"), headers).reason_code, provider.seen) == ("TOKEN_KEY_UNKNOWN", [])


def test_drift_stops_the_start_and_later_denies_every_call(run_sidecar, settings, server, provider):
    published = {"get": "read", "put": ["write", "read"], "pay": ["pay"]}
    state = {"status": 503}

    def script(seen):
        return response({"tool_scopes": published}, state["status"]) if "/map" in seen.line else response(result())

    server.script = script
    settings["policies"] = [
        SCOPES | {"agents": ["helpdesk"], "drift_url": f"{server.url}/map", "refresh_s": 0.05},
        {"name": "all", "type": "tool_allowlist", "allowed_tools": ["*"]},
    ]
    sidecar = run_sidecar(settings)
    assert send(sidecar.url, call("get")).reason_code == "SCOPE_DRIFT"
    state["status"] = 200
    wait_for(lambda: send(sidecar.url, call("get")).reason_code is None)
    published["get"] = "admin"
    wait_for(lambda: send(sidecar.url, call("get")).reason_code == "SCOPE_DRIFT")
    assert send(sidecar.url, rpc("tools/list")).json == result()
    sidecar.stop()
    refused = cli("run", "--config", sidecar.config)
    assert (refused.returncode, "`get` has [read] here, and [admin] at the server" in refused.stderr) == (3, True)
    assert "FAIL  scopes scopes: `get`" in cli("check", "--config", sidecar.config).stdout


def test_opaque_token_never_reaches_the_server_by_an_open_path(run_sidecar, settings, server):
    settings["servers"]["main"]["open_paths"] = ["/health"]
    settings["oidc"]["introspection"] = {"client_id": "sidecar", "client_secret": {"env": "SECRET"}}
    sidecar = run_sidecar(settings, env=os.environ | {"SECRET": "s"})
    assert send(f"{sidecar.url}/health", None, {"Authorization": "Bearer opaque"}).status == 200
    assert server.seen[0].header("Authorization") is None


@pytest.mark.parametrize("secret", [jwk("ec", d="c2VjcmV0"), {"kty": "oct", "k": "c2VjcmV0"}])
@pytest.mark.parametrize("source", ["jwks", "jwks_file"])
def test_private_key_is_refused_before_it_is_stored_with_the_policy(settings, tmp_path, source, secret):
    (keys := tmp_path / "jwks.json").write_text(json.dumps({"keys": [jwk("ec2"), secret]}))
    settings["oidc"][source] = keys.read_text() if source == "jwks" else str(keys)
    sidecar = Sidecar(tmp_path / "sidecar", settings)
    refused = cli("run", "--config", sidecar.config)
    assert (refused.returncode != 0, "private key" in refused.stderr, "c2Vj" in refused.stderr) == (True, True, False)
    assert not list(sidecar.state.glob("policies/*"))


def test_drift_is_assumed_whatever_goes_wrong_in_reading_the_map():
    answers = [(200, b'\xef\xbb\xbf{"get": "read"}\r\n'), RuntimeError("unforeseen")]

    async def fetch(*_):
        if isinstance(answer := answers.pop(0), Exception):
            raise answer
        return answer

    scopes = ToolScopes(name="scopes", tools={"get": ("read",)}, drift_url="https://example.com/map")
    drift = Drift(Document(policies=(scopes,)), fetch, None)
    for drifted in (set(), {"scopes"}):
        asyncio.run(drift.check_at_start())
        assert drift.drifted == drifted


def test_registering_a_new_client_clears_no_history_and_refills_no_limit(run_sidecar, settings, provider):
    after_get = {"name": "after", "type": "rule", "tools": ["put"], "when": '"get" in session.tools', "effect": "deny"}
    policies = [after_get, {"name": "pace", "type": "rate_limit", "calls": 1, "per_s": 600}]
    sidecar = run_sidecar(settings | {"mode": "permissive", "policies": policies})
    for tool, client, person, reason in [
        ("get", "first", "u1", None),
        ("put", "second", "u1", "RULE_DENIED"),
        ("get", "second", "u1", "RATE_LIMITED"),
        ("put", "second", "u3", None),
    ]:
        assert send(sidecar.url, call(tool), provider.bearer(client_id=client, sub=person)).reason_code == reason


def test_step_up_keeps_the_scopes_that_tools_use(run_sidecar, settings, provider):
    reply = send(run_sidecar(settings).url, call("pay"), provider.bearer("read unrelated"))
    assert 'scope="pay read"' in reply.getheader("WWW-Authenticate")
