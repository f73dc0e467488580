import json

import pytest

from tests.harness import settings_for

SERVER = {"url": "http://127.0.0.1:1/mcp", "credential": {"env": "NOT_SET"}}
SETTINGS = settings_for(allowed_tools=["read"], servers={"main": SERVER})
LINK = {"collector": {"url": "http://127.0.0.1:1", "token": {"env": "NOT_SET"}}}
OPEN = {"mode": "permissive", "anonymous": True}


def with_ci(**fields):
    return {"keys": SETTINGS["keys"] | {"ci": SETTINGS["keys"]["ci"] | fields}}


@pytest.mark.parametrize(
    ("arguments", "changes", "reason"),
    [
        ("--agent bot", {}, "ALLOWED"),
        ("--agent bot", {"mode": "off"}, "MODE_OFF"),
        ("--agent bot", with_ci(expires="2020-01-31"), "KEY_EXPIRED"),
        ("--agent bot", with_ci(disabled=True) | OPEN, "KEY_DISABLED"),
        ("--agent bot", {"servers": {"a": SERVER, "b": SERVER}, "default_server": "b"}, "ALLOWED"),
        ("--agent bot --server other", {}, "SERVER_UNKNOWN"),
        ("--agent bot --server other", LINK, "ALLOWED"),
        ("--agent bot --key ops", {}, "AGENT_INVALID"),
        ("--agent stranger", {}, "AGENT_INVALID"),
        ("--key ci", {}, "AGENT_REQUIRED"),
        ("--key other", {}, "KEY_INVALID"),
        ("--key other", OPEN, "ALLOWED"),
        ("", {"mode": "permissive"}, "UNAUTHENTICATED"),
        ("", OPEN, "ALLOWED"),
    ],
)
def test_every_decision_exits_0_with_its_reason(invoke, arguments, changes, reason):
    result = invoke("decide", "--tool", "read", "--json", *arguments.split(), settings=SETTINGS | changes)
    assert (result.exit_code, json.loads(result.stdout)["reason"]) == (0, reason)


def test_denial_shows_each_check(invoke, golden):
    trial = {"name": "trial", "type": "tool_allowlist", "allowed_tools": ["list"], "dry_run": True}
    settings = SETTINGS | {"policies": [*SETTINGS["policies"], trial]}
    golden("decide.txt", invoke("decide", "--agent", "bot", "--tool", "wipe\x1b[2J", settings=settings).stdout)


def test_server_is_not_guessed_among_several(invoke):
    result = invoke("decide", "--tool", "read", settings=SETTINGS | {"servers": {"a": SERVER, "b": SERVER}})
    assert result.exit_code == 2
    assert "a, b" in result.stderr


@pytest.mark.parametrize("command", ["decide --tool read", "keys list"])
def test_collectors_policy_is_not_taken_to_be_empty(invoke, command):
    result = invoke(*command.split(), settings=LINK | {"servers": {"main": SERVER}})
    assert (result.exit_code, result.stdout, "takes the collector's" in result.stderr) == (2, "", True)
