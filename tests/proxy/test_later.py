"""Outcomes that come on another stream, or in a later request."""

import pytest

from tests.harness import HEADERS, OTHER_HEADERS, settings_for, wait_for
from tests.wire import END, SSE, begin, call, chunk, event, hang, next_event, outcome_of, response, result, rpc, send

IN_SESSION = HEADERS | {"Mcp-Session-Id": "s1"}
PRIMED = chunk(b"id: e1\ndata:\n\n")
PASS = ("PASS", "result", True)
RANDOM_ID = "786512e2-9e0d-44bd-8f29-789f320fe840"


def ask(sidecar, server, request, parts, headers=HEADERS):
    """Send a request that the server answers with these parts, or with this message."""
    server.script = lambda seen: response(parts) if isinstance(parts, dict) else parts
    return send(sidecar.url, request, headers)


def open_session(sidecar, server):
    ask(sidecar, server, rpc("initialize"), response(result(), headers=["Mcp-Session-Id: s1"]))


def story(sidecar, count):
    """The outcomes, all of which must be those of one call."""
    outcomes = sidecar.receipts("outcome", count)
    assert len({receipt["call"] for receipt in outcomes}) == 1
    return [outcome_of(receipt) for receipt in outcomes]


def test_result_on_a_resumed_stream_settles_the_call(sidecar, server):
    open_session(sidecar, server)
    assert ask(sidecar, server, call(), [SSE, PRIMED, END], IN_SESSION).messages == []
    ask(sidecar, server, None, [SSE, chunk(event(result(isError=True))), END], OTHER_HEADERS)
    resumed = ask(sidecar, server, None, [SSE, chunk(event(result(), "e2")), END], IN_SESSION | {"Last-Event-ID": "e1"})
    assert resumed.body == event(result(), "e2")
    assert story(sidecar, 2) == [("PENDING", "resumable", None), PASS]
    assert "sidecar_tracked_calls 0.0" in sidecar.metrics()

    for request in (call(), rpc("ping")):  # With one id, so the answer may be either's.
        ask(sidecar, server, request, [SSE, PRIMED, END], IN_SESSION)
    ask(sidecar, server, None, [SSE, chunk(event(result())), END], IN_SESSION | {"Last-Event-ID": "e1"})
    assert outcome_of(sidecar.receipts("outcome", 4)[-1]) == ("UNKNOWN", "expired", None)


def test_only_the_calls_own_stream_can_replay_its_answer(sidecar, server):
    def resume(after, *events):
        ask(sidecar, server, None, [SSE, *map(chunk, events), END], IN_SESSION | {"Last-Event-ID": after})

    open_session(sidecar, server)
    ask(sidecar, server, rpc("ping"), [SSE, chunk(b"id: p1\ndata:\n\n"), END], IN_SESSION)
    ask(sidecar, server, call(), [SSE, PRIMED, END], IN_SESSION)  # With the id of the ping.
    resume("p1", event(result(), "p2"))
    resume("e1", b"id: e2\ndata:\n\n")
    resume("e2", event(result(isError=True), "e3"))
    assert story(sidecar, 2) == [("PENDING", "resumable", None), ("FAIL", "tool_error", True)]


@pytest.mark.usefixtures("quick_reloads")
def test_what_is_tracked_ends_with_its_session_or_expires(run_sidecar, server):
    sidecar = run_sidecar(settings_for(server.url, max_sessions=2))
    open_session(sidecar, server)
    for number in range(3):
        ask(sidecar, server, call(request_id=number), [SSE, PRIMED, END], IN_SESSION)
    server.script = lambda seen: response()
    send(sidecar.url, None, IN_SESSION, "DELETE")
    ask(sidecar, server, call(), result(resultType="task", taskId="t"))
    sidecar.reload(settings_for(server.url, max_sessions=2, pending_s=0.1))
    final = [outcome_of(receipt) for receipt in sidecar.receipts("outcome", 8) if outcome_of(receipt)[0] != "PENDING"]
    assert final == [("UNKNOWN", why, None) for why in ("expired", "client_left", "client_left", "expired")]


def test_rounds_of_input_are_one_call_and_each_is_governed(sidecar, server):
    def leg(request_id, **arguments):
        return rpc("tools/call", request_id, name="echo", arguments=arguments, requestState="s", inputResponses={})

    ask(sidecar, server, call(a=1, b=2), result(resultType="input_required", requestState="s"))
    ask(sidecar, server, leg(2, a=1, b=3), result(2))
    ask(sidecar, server, leg(3, a=1, b=2), result(3), OTHER_HEADERS)
    ask(sidecar, server, leg(4, b=2, a=1), result(4, resultType="complete"))
    first, changed, other, continued = [receipt["call"] for receipt in sidecar.receipts("decision")]
    assert (continued, len({first, changed, other})) == (first, 3)
    outcomes = [outcome_of(receipt) for receipt in sidecar.receipts("outcome", 4) if receipt["call"] == first]
    assert outcomes == [("PENDING", "input_required", None), PASS]


def test_task_of_2025_is_settled_by_its_result_and_is_its_callers_alone(sidecar, server):
    ask(sidecar, server, call(), result(task={"taskId": "t1", "status": "working"}))
    for request in (
        *(rpc(f"tasks/{verb}", taskId="t1") for verb in ("get", "result", "cancel", "update")),
        rpc("subscriptions/listen", notifications={"taskIds": ["t1"]}),
    ):
        assert send(sidecar.url, request, OTHER_HEADERS).status == 404
    assert send(sidecar.url, rpc("tasks/get", taskId="never-issued")).status == 404
    listing = result(tasks=[{"taskId": "t1"}])
    assert ask(sidecar, server, rpc("tasks/list"), listing, OTHER_HEADERS).json["result"]["tasks"] == []
    assert ask(sidecar, server, rpc("tasks/list"), listing).json["result"]["tasks"] == [{"taskId": "t1"}]
    ask(sidecar, server, rpc("tasks/get", taskId="t1"), result(taskId="t1", status="completed"))
    ask(sidecar, server, rpc("tasks/result", taskId="t1"), [SSE, chunk(event(result(isError=True))), END])
    assert story(sidecar, 2) == [("PENDING", "task", None), ("FAIL", "tool_error", True)]


def test_task_id_that_two_sessions_share_settles_each_ones_own_call(sidecar, server):
    first, second = (HEADERS | {"Mcp-Session-Id": name} for name in ("s1", "s2"))
    for name in ("s1", "s2"):
        ask(sidecar, server, rpc("initialize"), response(result(), headers=[f"Mcp-Session-Id: {name}"]))
    for task in ("1", f"{1:032}"):
        ask(sidecar, server, call(), result(task={"taskId": task}), first)
        early = rpc("notifications/tasks/status", None, taskId=task, status="failed")
        ask(sidecar, server, call(), [SSE, chunk(event(early) + event(result(task={"taskId": task}))), END], second)
        for _ in range(2):
            ask(sidecar, server, rpc("tasks/result", taskId=task), result(), first)
        ask(sidecar, server, rpc("tasks/result", taskId=task), result(isError=True), second)
    ask(sidecar, server, call(), result(task={"taskId": RANDOM_ID}), first)
    ask(sidecar, server, rpc("tasks/result", taskId=RANDOM_ID), result(), second)
    last = {receipt["call"]: outcome_of(receipt) for receipt in sidecar.receipts("outcome", 10)}
    assert list(last.values()) == [PASS, ("FAIL", "tool_error", True)] * 2 + [PASS]


def test_task_of_the_extension_is_settled_by_its_state(sidecar, server):
    states = [
        ({"status": "completed", "result": {"content": []}}, PASS),
        ({"status": "completed", "result": {"isError": True}}, ("FAIL", "tool_error", True)),
        ({"status": "failed", "error": {"code": -1}}, ("FAIL", "rpc_error", None)),
        ({"status": "failed"}, ("FAIL", "task_failed", None)),
        ({"status": "cancelled"}, ("UNKNOWN", "cancelled", None)),
    ]
    for number, (state, outcome) in enumerate(states * 2, 1):
        task = f"t{number}"
        ask(sidecar, server, call(), result(resultType="task", taskId=task, status="working"))
        ask(sidecar, server, rpc("tasks/get", taskId=task), result(taskId=task, status="working"))
        if number <= len(states):
            ask(sidecar, server, rpc("tasks/get", taskId=task), result(taskId=task, **state))
        else:
            notice = rpc("notifications/tasks", None, taskId=task, **state)
            ask(sidecar, server, rpc("subscriptions/listen"), [SSE, chunk(event(notice)), END])
        pending, settled = sidecar.receipts("outcome", 2 * number)[-2:]
        assert (settled["call"], outcome_of(pending)[0], outcome_of(settled)) == (pending["call"], "PENDING", outcome)


def test_cancelling_cannot_hide_a_result(sidecar, server):
    open_session(sidecar, server)
    server.script = lambda seen: SSE
    stream = begin(sidecar.url, call(), IN_SESSION).getresponse()
    running = server.seen[-1]
    ask(sidecar, server, rpc("notifications/cancelled", None, requestId=1), response(status=202), IN_SESSION)
    assert story(sidecar, 1) == [("UNKNOWN", "cancelled", None)]
    running.socket.sendall(chunk(event(result())))
    assert next_event(stream) == result()
    assert story(sidecar, 2)[1] == PASS


def test_disconnecting_cancels_a_stateless_call(sidecar, server):
    server.script = hang
    connection = begin(sidecar.url, call(), HEADERS | {"MCP-Protocol-Version": "2026-07-28"})
    wait_for(lambda: server.seen)
    connection.close()
    assert story(sidecar, 1) == [("UNKNOWN", "cancelled", None)]


def test_result_of_a_cancelled_call_is_seen_on_a_resumed_stream(sidecar, server):
    open_session(sidecar, server)
    server.script = lambda seen: SSE + PRIMED
    stream = begin(sidecar.url, call(), IN_SESSION).getresponse()
    running = server.seen[-1]
    ask(sidecar, server, rpc("notifications/cancelled", None, requestId=1), response(status=202), IN_SESSION)
    running.socket.sendall(END)
    stream.read()
    ask(sidecar, server, None, [SSE, chunk(event(result())), END], IN_SESSION | {"Last-Event-ID": "e1"})
    assert story(sidecar, 2) == [("UNKNOWN", "cancelled", None), PASS]


def test_refused_question_about_a_task_is_not_its_outcome(sidecar, server):
    ask(sidecar, server, call(), result(task={"taskId": RANDOM_ID}))
    for code in (-32600, -32601, -32602):
        ask(sidecar, server, rpc("tasks/result", taskId=RANDOM_ID), {"id": 1, "error": {"code": code}})
    open_session(sidecar, server)
    ask(sidecar, server, rpc("tasks/result", taskId=RANDOM_ID), {"id": 1, "error": {"code": -32603}}, IN_SESSION)
    ask(sidecar, server, rpc("tasks/result", taskId=RANDOM_ID), result())
    assert story(sidecar, 2) == [("PENDING", "task", None), PASS]

    ask(sidecar, server, call(), result(task={"taskId": "t2"}))
    ask(sidecar, server, rpc("tasks/result", taskId="t2"), {"id": 1, "error": {"code": -32603}})
    assert outcome_of(sidecar.receipts("outcome", 4)[-1]) == ("FAIL", "rpc_error", None)
