import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.harness import HEADERS, OTHER_HEADERS, cli, settings_for, wait_for
from tests.wire import call, response, result, rpc, send

NO_MAIN = {"tools": ["push"], "when": 'args.branch == "main"', "effect": "deny", "message": "Open a pull request."}
AFTER_READ = {"tools": ["main__mail"], "when": '"customers" in session.tools', "effect": "escalate"}


def restricted(server, kind, *policies):
    settings = settings_for(servers={"main": {"url": server.url, "filter_tools": True}})
    settings["policies"] += [{"name": f"p{number}", "type": kind} | policy for number, policy in enumerate(policies)]
    return settings


def test_rule_denies_on_arguments_and_fails_closed(run_sidecar, server):
    sidecar = run_sidecar(restricted(server, "rule", NO_MAIN))
    assert "Open a pull request." in send(sidecar.url, call("push", branch="main")).json["error"]["message"]
    for arguments in ({"secret-key": "secret-value"}, {"branch": "dev", "BRANCH": "main"}):
        reply = send(sidecar.url, call("push", **arguments))
        assert (reply.reason_code, "`p0`" in reply.json["error"]["message"]) == ("RULE_FAILED", True)
    assert send(sidecar.url, call("push", rows=[[1]] * 200_000, branch="main")).reason_code == "RULE_DENIED"
    twins = [{"a": 1}] * 50_000 + [{"a": 1, "A": 2}]
    assert send(sidecar.url, call("push", rows=twins, branch="dev")).reason_code == "RULE_FAILED"
    assert (server.seen, "secret-" in str(sidecar.receipts())) == ([], False)
    assert send(sidecar.url, call("push", branch="dev")).json == send(sidecar.url, call(a=1, A=2)).json == result()
    question = {"server": "main", "tool": "push"}
    assert send(f"{sidecar.base}/mcp/tool-call", question).json["reason"] == "RULE_FAILED"
    assert send(f"{sidecar.base}/mcp/tool-call", question | {"arguments": {"branch": "dev"}}).status == 200
    server.script = lambda seen: response(result(tools=[{"name": "push"}]))
    assert send(sidecar.url, rpc("tools/list")).json["result"]["tools"] == [{"name": "push"}]


@pytest.mark.usefixtures("quick_reloads")
def test_rules_see_the_same_of_a_large_call(run_sidecar, server):
    sidecar, padding = run_sidecar(restricted(server, "rule", NO_MAIN)), "x" * 300_000
    assert send(sidecar.url, call("push", text=padding, branch="dev")).json == result()
    question = {"server": "main", "tool": "echo"}
    for when in ('"!" in args.lines', 'args.exists(name, "!" in args[name])', 'has(args.lines) && args.lines[9] < "."'):
        sidecar.reload(restricted(server, "rule", NO_MAIN, {"when": when, "effect": "deny"}))
        for end, reason in (("!", "RULE_DENIED"), (".", None)):
            lines = [padding[:50_000]] * 9 + [end]
            assert send(sidecar.url, call(lines=lines)).reason_code == reason
            asked = send(f"{sidecar.base}/mcp/tool-call", question | {"arguments": {"lines": lines}})
            assert asked.json["reason"] == (reason or "ALLOWED")


def test_history_is_per_caller_and_no_header_clears_it(run_sidecar, server):
    sidecar = run_sidecar(restricted(server, "rule", AFTER_READ))
    assert [send(sidecar.url, call(tool)).reason_code for tool in ("mail", "customers")] == [None, None]
    assert (
        send(sidecar.url, call("mail"), HEADERS | {"X-Wardin-Session-Id": "new"}).reason_code == "APPROVAL_UNAVAILABLE"
    )
    assert send(sidecar.url, call("mail"), OTHER_HEADERS).json == result()
    asked = ("decide", "--config", sidecar.config, "--agent", "bot", "--tool", "mail", "--after", "customers", "--json")
    assert json.loads(cli(*asked).stdout)["decision"] == "escalate"


@pytest.mark.usefixtures("quick_reloads")
def test_rate_limit_holds_for_calls_made_at_once_and_across_a_reload(run_sidecar, server):
    settings = restricted(server, "rate_limit", {"calls": 5, "per_s": 600})
    sidecar = run_sidecar(settings)
    with ThreadPoolExecutor(20) as pool:
        replies = list(pool.map(lambda _: send(sidecar.url, call()), range(20)))
    assert ([reply.reason_code for reply in replies].count("RATE_LIMITED"), len(server.seen)) == (15, 5)
    sidecar.reload(settings)
    denied = send(sidecar.url, call())
    assert 0 < denied.json["error"]["data"]["retry_after_s"] == int(denied.getheader("Retry-After")) <= 600
    assert send(sidecar.url, call(), OTHER_HEADERS).json == result()
    sidecar.reload(restricted(server, "rate_limit", {"calls": 1, "per_s": 600, "per": "tool"}))
    asked = [("a", HEADERS), ("b", HEADERS), ("a", OTHER_HEADERS)]
    assert [send(sidecar.url, call(tool), who).reason_code for tool, who in asked] == [None, None, "RATE_LIMITED"]
    sidecar.reload(restricted(server, "rate_limit", {"calls": 1, "per_s": 0.1, "per": "tool"}))
    wait_for(lambda: send(sidecar.url, call("a")).reason_code is None)


def test_caller_cannot_clear_a_count_by_naming_many_tools(run_sidecar, server):
    settings = restricted(server, "rate_limit", {"calls": 1, "per_s": 600, "per": ["caller", "tool"]})
    sidecar = run_sidecar(settings | {"max_sessions": 4})
    for tool in ("pay", *"abcdefgh"):
        send(sidecar.url, call(tool))
    assert send(sidecar.url, call("pay")).reason_code == "RATE_LIMITED"
    assert send(sidecar.url, call("pay"), OTHER_HEADERS).json == result()
