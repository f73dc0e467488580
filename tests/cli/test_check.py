import json
import socket
from pathlib import Path

import pytest

from tests import wire
from tests.harness import settings_for


def two_tools(seen):
    listed = wire.result(seen.json.get("id"), protocolVersion="2025-11-25", tools=[{"name": "read"}, {"name": "write"}])
    return wire.response(listed, 200 if seen.header("Authorization") == "Bearer right-token" else 401)


@pytest.fixture
def server(server, monkeypatch):
    """The settings of a server that wants a credential."""
    monkeypatch.setenv("RIGHT", "right-token")
    monkeypatch.setenv("WRONG", "wrong-token")
    server.script = two_tools
    return {"url": server.url, "credential": {"env": "RIGHT"}}


def failures(result):
    return {finding["check"]: finding["message"] for finding in json.loads(result.stdout) if not finding["ok"]}


def test_healthy_setup_passes_and_leaves_nothing_behind(invoke, golden, server, tmp_path):
    result = invoke("check", settings=settings_for(allowed_tools=["m*__read", "write"], servers={"main": server}))
    golden("check-ok.txt", result.stdout)
    assert (result.exit_code, [path.name for path in tmp_path.iterdir()]) == (0, ["sidecar.yaml"])


def test_each_failure_has_a_line_and_a_fix(invoke, golden):
    Path("taken").touch()
    settings = settings_for(allowed_tools=["github__*"], servers={}, mode="off", state_dir="taken/state")
    settings["keys"]["ops"]["expires"] = "2020-01-31"
    result = invoke("check", settings=settings)
    golden("check-failed.txt", result.stdout)
    assert result.exit_code == 1


def test_each_server_is_tried_with_its_credential(invoke, server):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        down = {"url": f"http://127.0.0.1:{closed.getsockname()[1]}/mcp"}
        servers = {"down": down, "locked": server | {"credential": {"env": "WRONG"}}, "main": server}
        result = invoke("check", "--json", settings=settings_for(servers=servers))
    assert (result.exit_code, list(failures(result))) == (1, ["server down", "server locked"])
    assert "Check that it is running" in failures(result)["server down"]
    assert "credential" in failures(result)["server locked"]
    assert "wrong-token" not in result.output


def test_json_reports_wrong_settings_too(invoke):
    result = invoke("check", "--json", settings={"mode": "on"})
    assert (result.exit_code, list(failures(result))) == (2, ["settings"])


def test_collector_is_asked_and_what_it_supplies_is_not_missed(invoke, admin, monkeypatch):
    settings = {"tenant": admin.tenant, "collector": {"url": admin.url, "token": {"env": "SIDECAR_TOKEN"}}}
    assert "role is admin" in failures(invoke("check", "--json", settings=settings))["collector"]
    monkeypatch.setenv("SIDECAR_TOKEN", admin.role("sidecar").token)
    result = invoke("check")
    assert (result.exit_code, "version 0 (mode off)" in result.stdout) == (0, True)
    assert "not `other`" in failures(invoke("check", "--json", settings=settings | {"tenant": "other"}))["collector"]

    admin.put("registry", {"servers": {"hosted": {"url": "https://mcp.example.com/mcp", "share_with": ["*"]}}})
    own_policy = settings_for(allowed_tools=["hosted__a"], servers={}, **settings)
    assert invoke("check", settings=own_policy).exit_code == 0
    monkeypatch.setenv("SIDECAR_TOKEN", "sct_wrong")
    assert list(failures(invoke("check", "--json"))) == ["collector"]


@pytest.mark.usefixtures("quick_reloads")
def test_restriction_that_misspells_its_server_is_reported_by_check_and_run(invoke, run_sidecar, server):
    pace = {"name": "pace", "type": "rate_limit", "calls": 1, "per_s": 1, "tools": ["mian__write", "m*__a__b", "read"]}
    settings = settings_for(servers={"main": server}, policies=[pace])
    [(check, message)] = failures(invoke("check", "--json", settings=settings)).items()
    assert (check, message.partition(". ")[0]) == ("patterns", "No server can match `mian__write` in policy `pace`")
    sidecar = run_sidecar(settings)
    sidecar.reload(settings | {"drain_s": 3})
    assert [entry["detail"] for entry in sidecar.logged("stray_patterns")] == [message, message]


def test_providers_alone_are_enough(invoke):
    settings = settings_for(servers={}, providers={"llm": {"url": "http://127.0.0.1:1"}})
    assert invoke("check", settings=settings).exit_code == 0


def test_pins_that_cannot_be_written_get_a_message(invoke, server):
    pins = {"name": "pins", "type": "tool_pins", "file": "absent/pins.json"}
    result = invoke("policy", "pin", settings=settings_for(servers={"main": server}, policies=[pins]))
    assert (result.exit_code, "Cannot write" in result.stderr) == (2, True)
