"""Escalated calls, with real sidecars and a real collector."""

import json
import os
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from urllib.parse import urljoin

import pytest

from sidecar.receipts.approvals import MAX_SHOWN_CHARS
from tests.harness import COMMAND, HEADERS, KEY, OTHER_HEADERS, settings_for, wait_for
from tests.judge.models import says
from tests.proxy.office import ASK, Office, endings, held
from tests.proxy.scripted import open_legacy_stream
from tests.wire import answer, begin, call, event, next_event, response, result, rpc, send

PACE = {"name": "pace", "type": "rate_limit", "calls": 1, "per_s": 3600}


@pytest.fixture
def office(collector, tmp_path):
    return Office(collector, tmp_path)


@pytest.fixture
def hasty(shared_collector, tmp_path):
    """One whose collector hardly holds a call."""
    return Office(shared_collector("sqlite", "--approval-hold-s", "0.01"), tmp_path)


def reply_to(connection):
    with closing(connection):
        return json.load(connection.getresponse())


def reason_of(connection):
    return reply_to(connection)["error"]["data"]["reason"]


def ran(server):
    return [seen.json for seen in server.seen if b"tools/call" in seen.body]


def test_held_call_runs_when_a_person_approves(run_sidecar, office, server, tmp_path):
    sidecar = run_sidecar(office.settings(server.url, ASK, PACE))
    body = json.dumps(call("pay", to="bob\u202e\x1b[2J", password="hunter2", amount=7)).replace(
        "7}", "0.10000000000000000001}"
    )
    waiting = begin(sidecar.url, body.encode())
    approval = office.pending()
    assert [receipt["decision"] for receipt in sidecar.receipts("decision")] == ["escalate"] and not server.seen
    shown = r'{"to":"bob\u202e\u001b[2J","password":"[REDACTED]","amount":0.10000000000000000001}'
    assert shown in office.cli("approvals", "list").stdout
    assert '\n  "amount": 0.10000000000000000001\n' in office.cli("approvals", "show", approval).stdout
    assert office.cli("approvals", "approve", approval).stdout.startswith("Approved `pay` on `main` by `ci`.")

    assert reply_to(waiting) == result() and [seen.body for seen in server.seen] == [body.encode()]
    assert endings(sidecar, 1) == ["ALLOWED"]
    check = {"name": "APPROVAL", "result": "PASS", "approval": approval, "state": "used", "decided_by": "alice"}
    assert sidecar.receipts("decision")[1]["checks"][-1] == check
    assert send(sidecar.url, call("pay")).reason_code == "RATE_LIMITED"
    assert sidecar.stop() == 0 and sidecar.verify().returncode == 0
    assert office.admin.verify_export(tmp_path / "export", "--require-closed").returncode == 0
    assert "hunter2" not in sidecar.log.read_text() + office.collector.log.read_text()


def test_twenty_retries_over_two_sidecars_run_the_tool_once(run_sidecar, office, server):
    sidecars = [run_sidecar(office.settings(server.url)) for _ in range(2)]
    waiting = [begin(sidecars[number % 2].url, call("pay", number, amount=5)) for number in range(20)]
    for sidecar in sidecars:
        held(sidecar, 10)
    assert len(office.alice.get("approvals")) == 1
    office.approve()
    reasons = [reply.get("error", {}).get("data", {}).get("reason") for reply in map(reply_to, waiting)]
    assert (reasons.count(None), reasons.count("APPROVAL_USED"), len(server.seen)) == (1, 19, 1)


def test_retry_finds_its_approval_and_no_other_call_does(run_sidecar, hasty, server):
    agents = settings_for()["agents"] | {"twin": {"key": "ci"}}
    sidecar = run_sidecar(hasty.settings(server.url, ASK, PACE | {"calls": 2}, agents=agents))
    error = send(sidecar.url, call("pay", to="bob", amount=1, fee=0.1)).json["error"]
    approval = hasty.approve(error["data"]["approval"])
    assert (error["code"], error["data"]["reason"]) == (-31002, "APPROVAL_PENDING") and approval in error["message"]

    same = call("pay", 2, fee=0.1, amount=1, to="bob")
    text = json.dumps(same).encode()
    for body, headers in [
        *((text.replace(*change), HEADERS) for change in [(b"bob", b"eve"), (b" 1,", b" 1.0,"), (b"pay", b"test_a")]),
        (text.replace(b"0.1", b"0.10000000000000000001"), HEADERS),
        (same | {"params": same["params"] | {"requestState": "forged"}}, HEADERS),
        (same, HEADERS | {"X-Wardin-Agent-Id": "twin"}),
        (same, OTHER_HEADERS),
    ]:
        data = send(sidecar.url, body, headers).json["error"]["data"]
        assert data["reason"] == "APPROVAL_PENDING" and data["approval"] != approval
    own = hasty.cli("approvals", "approve", data["approval"])
    assert own.returncode == 2 and "which is yours" in own.stderr and not server.seen

    with ThreadPoolExecutor(20) as pool:
        replies = list(pool.map(lambda _: send(sidecar.url, same).json, range(20)))
    assert replies.count(result(2)) == len(server.seen) == 1

    refused = send(sidecar.url, call("pay")).json["error"]["data"]["approval"]
    assert hasty.cli("approvals", "deny", refused, "--note", "Not today.").returncode == 0
    error = send(sidecar.url, call("pay")).json["error"]
    assert (error["code"], error["data"]["reason"]) == (-31001, "APPROVAL_DENIED") and "Not today." in error["message"]
    assert sidecar.receipts("decision")[-1]["checks"][-1]["decided_by"] == "alice"

    # Approvals that were gathered do not get round the limit, and one that it stops is not spent.
    gathered = [hasty.approve(send(sidecar.url, call("pay", n=n)).json["error"]["data"]["approval"]) for n in (0, 1)]
    assert [send(sidecar.url, call("pay", n=n)).reason_code for n in (0, 1)] == [None, "RATE_LIMITED"]
    assert [hasty.state(each) for each in gathered] == ["used", "approved"]


def test_endpoint_never_holds_and_what_cannot_be_judged_is_denied(run_sidecar, office, server):
    sidecar = run_sidecar(office.settings(server.url))

    def ask(**more):
        reply = send(f"{sidecar.base}/mcp/tool-call", {"server": "main", "tool": "pay", **more})
        return reply.status, reply.json["decision"], reply.json["reason"]

    assert ask() == (403, "deny", "APPROVAL_NO_ARGUMENTS")
    assert send(sidecar.url, call("pay", text="x" * MAX_SHOWN_CHARS)).reason_code == "APPROVAL_TOO_LARGE"
    assert office.alice.get("approvals") == []
    pending = 403, "escalate", "APPROVAL_PENDING"
    assert ask(arguments={"n": 0}) == pending
    office.approve()
    assert ask(arguments={"n": 0}) == (200, "allow", "ALLOWED")
    assert [ask(arguments={"n": n}) for n in range(21)] == [pending] * 20 + [(403, "deny", "APPROVAL_QUEUE_FULL")]
    assert not server.seen


@pytest.mark.parametrize(
    "policy", [ASK, {"name": "m", "type": "tool_scopes", "tools": {"pay": []}, "escalate": ["pay"]}]
)
def test_approver_sees_arguments_that_came_in_many_pieces(run_sidecar, hasty, server, policy):
    sidecar = run_sidecar(hasty.settings(server.url, policy))
    spaced = json.dumps(call("pay", to=["ann", "bob"])).replace('"ann"', '"ann"' + " " * 300_000).encode()
    assert send(sidecar.url, call("pay", to=[["ann"]] * 50_000)).reason_code == "APPROVAL_TOO_LARGE"
    assert send(sidecar.url, spaced).reason_code == "APPROVAL_PENDING"
    assert hasty.alice.get(f"approvals/{hasty.pending()}")["arguments"] == '{"to":["ann","bob"]}'
    hasty.approve()
    assert send(sidecar.url, spaced).json == result()


@pytest.mark.usefixtures("quick_reloads")
def test_approval_lifts_no_denial_that_came_during_the_hold(run_sidecar, office, server):
    settings = office.settings(server.url)
    sidecar = run_sidecar(settings)
    revoked = settings | {"keys": settings["keys"] | {"ci": settings["keys"]["ci"] | {"disabled": True}}}
    changes = [(office.settings(server.url, ASK | {"effect": "deny"}), "RULE_DENIED"), (revoked, "KEY_DISABLED")]
    for number, (changed, reason) in enumerate(changes):
        waiting = begin(sidecar.url, call("pay", n=number))
        held(sidecar, 1)
        sidecar.reload(changed)
        approval = office.approve()
        assert (reason_of(waiting), office.state(approval)) == (reason, "approved")
        last = sidecar.receipts("decision")[-1]
        assert (last["caller"], last["checks"][-1]["approval"]) == ({"key": "ci"}, approval)
        sidecar.reload(settings)
    waiting = begin(sidecar.url, call("pay"))
    held(sidecar, 1)
    sidecar.reload(office.settings(f"{server.url}/moved"))
    office.approve()
    assert reply_to(waiting) == result() and [seen.line for seen in server.seen] == ["POST /mcp/moved HTTP/1.1"]
    assert endings(sidecar, 3) == ["RULE_DENIED", "KEY_DISABLED", "ALLOWED"]


def test_late_approval_runs_no_call_whose_caller_has_gone(run_sidecar, office, server):
    sidecar = run_sidecar(office.settings(server.url))
    server.script = lambda seen: response(result(), headers=["Mcp-Session-Id: s"])
    send(sidecar.url, rpc("initialize"))
    session, cancel = HEADERS | {"Mcp-Session-Id": "s"}, rpc("notifications/cancelled", None, requestId=1)
    for number, (headers, leave) in enumerate(
        [
            (HEADERS, None),
            (HEADERS, lambda: send(sidecar.url, cancel)),
            (session, lambda: send(sidecar.url, cancel, session)),
            (session, lambda: send(sidecar.url, None, session, "DELETE")),
            (HEADERS, sidecar.stop),
        ]
    ):
        waiting = begin(sidecar.url, call("pay", n=number), headers)
        held(sidecar, 1)
        send(sidecar.url, cancel, OTHER_HEADERS)
        assert len(sidecar.receipts("decision")) == 2 * number + 1
        (leave or waiting.close)()
        endings(sidecar, number + 1)
        assert office.state(office.approve()) == "approved"
    assert reason_of(waiting) == "SHUTTING_DOWN"
    assert endings(sidecar, 5) == ["APPROVAL_CANCELLED"] * 4 + ["SHUTTING_DOWN"] and not ran(server)


def test_legacy_stream_waits_and_its_post_does_not(run_sidecar, office, server):
    sidecar = run_sidecar(office.settings(server.url))
    stream, named, emit = open_legacy_stream(sidecar.url, server)
    url = urljoin(sidecar.url, named)

    def hold(number):
        assert send(url, call("pay", number, n=number)).status == 202
        return office.pending()

    office.approve(hold(1))
    wait_for(lambda: ran(server))
    emit(event(result(1)))
    assert next_event(stream) == result(1)
    cancelled = hold(2)
    send(url, rpc("notifications/cancelled", None, requestId=2))
    office.approve(cancelled)
    office.alice.post(f"approvals/{hold(3)}/deny", {})
    assert next_event(stream)["id"] == 3
    server.script = lambda seen: response(b"Broken", 500, (), "text/plain")
    office.approve(hold(4))
    assert next_event(stream)["error"]["code"] == -31003
    hold(5)
    stream.close()
    endings(sidecar, 5)
    _stream, named, _ = open_legacy_stream(sidecar.url, server)
    url = urljoin(sidecar.url, named)
    hold(6)
    assert sidecar.stop() == 0
    reasons = ["ALLOWED", "APPROVAL_CANCELLED", "APPROVAL_DENIED", "ALLOWED", "APPROVAL_CANCELLED", "SHUTTING_DOWN"]
    assert endings(sidecar, 6) == reasons and [message["id"] for message in ran(server)] == [1, 4]


def test_stdio_client_can_cancel_or_leave_a_held_call(office, server, tmp_path):
    (tmp_path / "sidecar.yaml").write_text(json.dumps(office.settings(server.url, drain_s=100)))
    options = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "cwd": tmp_path}
    with subprocess.Popen(
        [*COMMAND, "stdio", "main", "--agent", "bot"], bufsize=0, env=os.environ | {"SIDECAR_KEY": KEY}, **options
    ) as process:

        def say(message):
            process.stdin.write(json.dumps(message).encode() + b"\n")

        say(call("pay", 1, n=1))
        cancelled = office.pending()
        say(rpc("notifications/cancelled", None, requestId=1))
        wait_for(lambda: office.admin.calls(reason="APPROVAL_CANCELLED"))
        office.approve(cancelled)
        say(call("pay", 2, n=2))
        office.approve()
        assert result(2) in (json.loads(line) for line in process.stdout)
        say(call("pay", 3, n=3))
        left = office.pending()
        process.stdin.close()
        assert b"SHUTTING_DOWN" in process.stdout.readline()
        assert office.state(office.approve(left)) == "approved"
    assert office.admin.calls(reason="SHUTTING_DOWN")
    assert [message["id"] for message in ran(server)] == [2]


def test_each_input_required_permits_one_continuation(run_sidecar, hasty, server):
    sidecar = run_sidecar(hasty.settings(server.url))
    states = iter(["one", "two"])
    server.script = lambda seen: (
        response(result(resultType="input_required", requestState=state))
        if (state := next(states, None))
        else answer(seen)
    )

    def continued(state, amount=b"0.1"):
        body = rpc("tools/call", name="pay", arguments={"amount": 0.1}, requestState=state, inputResponses={})
        return send(sidecar.url, json.dumps(body).encode().replace(b"0.1", amount)).reason_code

    send(sidecar.url, call("pay", amount=0.1))
    approval = hasty.approve()
    assert send(sidecar.url, call("pay", amount=0.1)).json["result"]["requestState"] == "one"
    assert {continued("two"), continued("one", b"9"), continued("one", b"0.10000000000000000001")} == {
        "APPROVAL_PENDING"
    }
    assert [continued(state) for state in ("one", "one", "two", "two")] == [None, "APPROVAL_PENDING"] * 2
    allowed = [receipt for receipt in sidecar.receipts("decision") if receipt["decision"] == "allow"]
    assert len(allowed) == len(server.seen) == 3
    assert {(receipt["call"], receipt["checks"][-1]["approval"]) for receipt in allowed} == {
        (allowed[0]["call"], approval)
    }
    assert json.loads(hasty.alice.get("approvals")[0]["continuation"])["requestState"] == "one"


def test_continuation_is_not_for_another_anonymous_caller(run_sidecar, hasty, server):
    sidecar = run_sidecar(hasty.settings(server.url, mode="permissive", anonymous=True))
    server.script = lambda seen: response(result(resultType="input_required"))
    ann, bob = ({"Authorization": f"Bearer {name}"} for name in ("ann", "bob"))
    send(sidecar.url, call("pay"), ann)
    hasty.approve()
    send(sidecar.url, call("pay"), ann)
    more = rpc("tools/call", name="pay", inputResponses={})
    assert [send(sidecar.url, more, who).reason_code for who in (bob, ann)] == ["APPROVAL_PENDING", None]


def test_hold_outlasts_a_restart_but_no_queue_and_no_valid_approval_mean_no_call(
    run_sidecar, server, tmp_path, make_collector
):
    collector = make_collector().start()
    office = Office(collector, tmp_path)
    sidecar = run_sidecar(office.settings(server.url))
    waiting = begin(sidecar.url, call("pay"))
    held(sidecar, 1)
    collector.kill()
    assert send(sidecar.url, call("pay", n=1)).reason_code == "APPROVAL_UNAVAILABLE"
    collector.arguments = ["--approval-valid-s", "0.000001"]
    collector.start()
    office.approve()
    assert reason_of(waiting) == "APPROVAL_EXPIRED" and not server.seen


def test_lost_reply_to_spending_an_approval_runs_the_call_once(run_sidecar, hasty, server, make_server):
    between = make_server()
    lost = []

    def pass_on(seen):
        method, target, _ = seen.line.split()
        if target.endswith("/events"):
            return None
        headers = {"Authorization": seen.header("Authorization")}
        reply = send(hasty.collector.url + target, seen.body or None, headers, method)
        if target.endswith("/use") and not lost:
            return lost.append(reply.json["granted"])
        return response(reply.body, reply.status)

    between.script = pass_on
    settings = hasty.settings(server.url)
    settings["collector"]["url"] = between.base
    sidecar = run_sidecar(settings)
    send(sidecar.url, call("pay"))
    hasty.approve()
    assert [send(sidecar.url, call("pay")).reason_code for _ in range(2)] == [None, "APPROVAL_PENDING"]
    assert (lost, len(server.seen)) == ([True], 1)


def test_call_that_a_judge_escalates_is_judged_and_counted_once(run_sidecar, hasty, server, make_server):
    model = make_server()
    model.script = lambda _: says("escalate")
    judge = {"name": "look", "type": "judge", "authority": "May read."}
    sidecar = run_sidecar(hasty.settings(server.url, judge, PACE, judge={"url": model.base}))
    assert [send(sidecar.url, call("pay")).reason_code for _ in range(2)] == ["APPROVAL_PENDING"] * 2
    assert send(sidecar.url, call("pay", n=1)).reason_code == "RATE_LIMITED"
    hasty.approve()
    assert [send(sidecar.url, call("pay")).reason_code for _ in range(2)] == [None, "RATE_LIMITED"]
    assert (len(model.seen), len(server.seen)) == (3, 1)
