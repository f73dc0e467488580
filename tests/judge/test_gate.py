"""The judge in a real sidecar, against a mock of the model's server."""

import json
import os
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from sidecar.settings.load import SettingsError, load
from tests.harness import OTHER_HEADERS, Sidecar, cli, settings_for, wait_for
from tests.judge.models import body, error, says
from tests.wire import begin, call, hang, response, rpc, send

JUDGE = {"name": "look", "type": "judge", "tools": ["delete*"], "authority": "May delete drafts."}


def judged(server, model, *more, policy=JUDGE, **judge):
    settings = settings_for(server.url, ["echo", "delete"], judge={"url": model.base} | judge)
    settings["policies"] += [policy, *more]
    return settings


def held(model):
    """Make the model wait to allow until the event is set."""
    release = threading.Event()
    model.script = lambda _: release.wait(20) and says()
    return release


def test_the_judge_sees_redacted_arguments_and_the_receipt_holds_its_answer(run_sidecar, server, model):
    elsewhere = server.base
    variables = {"TYPESAFE_BASE_URL": elsewhere, "TYPESAFE_API_KEY": "cloud-key", "TYPESAFE_LOG_LEVEL": "debug"}
    env = os.environ | variables | {"http_proxy": elsewhere, "no_proxy": ""}
    sidecar = run_sidecar(judged(server, model, policy=JUDGE | {"context": "Drafts end in .md."}), env=env)
    send(sidecar.url, call("echo"))
    arguments = {"path": "plan.md", "accessToken": "hunter2", "big": 10**30, "text": "é" * 2000}

    assert "result" in send(sidecar.url, call("delete", **arguments)).json

    [asked] = model.seen
    assert (asked.line, asked.header("authorization")) == ("POST /v1/systemone HTTP/1.1", "Bearer ollama")
    assert asked.json["model"] == "nimble"
    assert asked.json["state"] == {
        "granted_policy": "May delete drafts.",
        "tool_name": "delete",
        "args": arguments | {"accessToken": "[REDACTED]"},
        "context": "Drafts end in .md. The agent is bot. The server is main. Tools used earlier: echo.",
    }
    assert list(asked.json["questions"]["authority"]["criteria"]) == ["deny", "escalate", "allow"]
    assert [seen.json["params"]["arguments"] for seen in server.seen] == [{}, arguments]
    assert sidecar.receipts("decision", 2)[1]["checks"][-1] == {
        "name": "JUDGE",
        "result": "PASS",
        "policies": ["look"],
        "reason": "ALLOWED",
        "model": "nimble:latest",
        "choice": "allow",
        "probabilities_ppm": {"allow": 960000, "deny": 20000, "escalate": 20000},
        "confidence_ppm": 821893,
    }
    assert "plan.md" not in sidecar.log.read_text() + json.dumps(sidecar.receipts())
    assert sidecar.verify().returncode == 0


def test_the_judge_sees_arguments_that_came_in_many_pieces(run_sidecar, server, model):
    sidecar, rows = run_sidecar(judged(server, model)), [[1], {"a": 2}]
    spaced = json.dumps(call("delete", rows=rows)).replace("[1]", "[1]" + " " * 300_000).encode()
    assert "result" in send(sidecar.url, spaced).json
    assert send(sidecar.url, call("delete", rows=rows * 50_000)).reason_code == "JUDGE_TOO_LARGE"
    assert [asked.json["state"]["args"] for asked in model.seen] == [{"rows": rows}]


def test_every_failure_of_the_judge_denies_with_its_reason(run_sidecar, server, model):
    def shares(allow, deny, escalate):
        return says(probabilities={"allow": allow, "deny": deny, "escalate": escalate}, confidence=0.55)

    failures = {
        "JUDGE_DENIED": [says("deny")],
        "JUDGE_LOW_CONFIDENCE": [says(p=0.6), says("escalate", 0.6), says(confidence=0.499999)],
        "JUDGE_UNAVAILABLE": [error(404, "model 'nimble' not found")],
        "JUDGE_TOO_LARGE": [error(413, "too big"), error(400, "input exceeds the context length")],
        "JUDGE_FAILED": [
            *(error(status, "plan.md") for status in (400, 401, 429, 500, 503)),
            response(body(), 307, [f"Location: {server.url}"]),
            None,
            [says()[:-5], None],
            b"not HTTP\r\n\r\n",
        ],
        "JUDGE_INVALID": [
            *map(response, (b"", b"<html>", b"\xff", b"[" * 5000, [], {}, body() | {"answers": {}})),
            response(body() | {"usage": None}),
            response(body() | {"padding": "x" * 2**20}),
            *(says(**{field: None}) for field in ("confidence", "probabilities", "type")),
            *(says(confidence=number) for number in (1.5, -1, float("nan"), float("inf"), "0.9", True)),
            says("ALLOW"),
            says(type="future"),
            says(probabilities={"allow": 1}),
            shares(1.2, -0.1, -0.1),
        ],
        "JUDGE_INCONSISTENT": [shares(0.1, 0.9, 0), shares(0.9, 0.9, 0.9), says(p=0.4, confidence=0.99)],
    }
    sidecar = run_sidecar(judged(server, model))
    expected = [(reason, reply) for reason, replies in failures.items() for reply in replies]
    for reason, reply in expected:
        model.script = lambda _, reply=reply: reply
        denied = send(sidecar.url, call("delete", path="plan.md"))
        assert denied.reason_code == reason, str(reply)[:400]
        assert denied.json["error"]["data"].keys() == {"reason", "receipt"}, "a caller could tune itself on scores"
    assert len(model.seen) == len(expected), "each is asked once"
    model.stop()
    wait_for(lambda: send(sidecar.url, call("delete")).reason_code == "JUDGE_UNAVAILABLE")

    assert server.seen == []
    receipts = sidecar.receipts("decision")[: len(expected)]
    assert [(r["decision"], r["checks"][-1]["reason"]) for r in receipts] == [("deny", why) for why, _ in expected]
    assert "plan.md" not in sidecar.log.read_text() + json.dumps(receipts)


def test_the_judge_is_asked_only_about_whole_calls_that_everything_else_allowed(run_sidecar, server, model):
    rules = [
        {"name": effect, "type": "rule", "servers": ["main"], "when": f"has(args.{effect})", "effect": effect}
        for effect in ("deny", "escalate")
    ]
    settings = judged(server, model, *(rule | {"agents": ["bot"]} for rule in rules), max_arguments_bytes=100)
    sidecar = run_sidecar(settings)
    endpoint, question = f"{sidecar.base}/mcp/tool-call", {"server": "main", "tool": "delete"}

    assert send(sidecar.url, call("delete_all")).reason_code == "TOOL_NOT_ALLOWED"
    assert send(sidecar.url, call("delete", deny=1)).reason_code == "RULE_DENIED"
    assert send(sidecar.url, call("delete", escalate=1)).reason_code == "APPROVAL_UNAVAILABLE"
    assert send(sidecar.url, call("delete", text="x" * 100)).reason_code == "JUDGE_TOO_LARGE"
    huge = json.dumps(question | {"arguments": {"amount": 0.5}}).replace("0.5", "1e999").encode()
    assert send(endpoint, huge).json["reason"] == "JUDGE_TOO_LARGE"
    assert send(endpoint, question, OTHER_HEADERS).json["reason"] == "JUDGE_NO_ARGUMENTS"
    assert model.seen == []

    model.script = lambda _: says(confidence=0.5)
    assert send(endpoint, question | {"arguments": {}}).json["decision"] == "allow"
    model.script = lambda _: says("escalate")
    assert send(sidecar.url, call("delete")).reason_code == "APPROVAL_UNAVAILABLE"
    assert {"name": "JUDGE", "result": "ESCALATE"}.items() <= sidecar.receipts("decision")[-1]["checks"][-2].items()
    assert server.seen == []


def test_a_dry_run_changes_nothing_and_every_other_judge_must_allow(run_sidecar, server, model):
    strict = JUDGE | {"name": "strict", "authority": "Nothing."}
    sidecar = run_sidecar(judged(server, model, strict | {"dry_run": True}, strict | {"name": "ops", "keys": ["ops"]}))
    model.script = lambda seen: says("deny" if seen.json["state"]["granted_policy"] == "Nothing." else "allow")

    assert "result" in send(sidecar.url, call("delete")).json
    assert send(sidecar.url, call("delete"), OTHER_HEADERS).reason_code == "JUDGE_DENIED"
    checks = sidecar.receipts("decision")[0]["checks"][-2:]
    assert [(check["result"], check["choice"]) for check in checks] == [("PASS", "allow"), ("WOULD_FAIL", "deny")]
    assert len(server.seen) == 1


def test_a_judge_that_trickles_meets_the_deadline(run_sidecar, server, model):
    def trickle(_):
        for byte in says():
            threading.Event().wait(0.05)
            yield bytes([byte])

    model.script = trickle
    sidecar = run_sidecar(judged(server, model, timeout_s=0.2))
    assert send(sidecar.url, call("delete")).reason_code == "JUDGE_TIMEOUT"
    assert server.seen == []


def test_a_slow_judge_is_bounded_and_holds_up_no_other_call(run_sidecar, server, model):
    release = held(model)
    sidecar = run_sidecar(judged(server, model, max_concurrent=2, max_per_caller=3))
    with ThreadPoolExecutor(5) as pool:
        calls = [pool.submit(send, sidecar.url, call("delete")) for _ in range(4)]
        [refused] = wait_for(lambda: [future for future in calls if future.done()])
        calls.append(pool.submit(send, sidecar.url, call("delete"), OTHER_HEADERS))
        wait_for(lambda: len(model.seen) >= 2)
        assert "result" in send(sidecar.url, call("echo")).json
        assert (refused.result().reason_code, len(model.seen)) == ("JUDGE_BUSY", 2)
        release.set()
    assert sum("result" in future.result().json for future in calls) == 4


def test_a_caller_who_leaves_runs_nothing_and_frees_the_judge(run_sidecar, server, model):
    model.script = hang
    sidecar = run_sidecar(judged(server, model, max_concurrent=1, max_per_caller=1))
    connection = begin(sidecar.url, call("delete", 1))
    wait_for(lambda: model.seen)
    connection.close()
    wait_for(lambda: not model.connections)
    model.script = lambda _: says()

    assert "result" in send(sidecar.url, call("delete", 2)).json
    assert [seen.json["id"] for seen in server.seen] == [2]
    assert len(sidecar.receipts("decision")) == 1


def test_a_call_that_is_cancelled_before_the_judge_does_not_run(run_sidecar, server, model):
    release = held(model)
    sidecar = run_sidecar(judged(server, model))
    with ThreadPoolExecutor(2) as pool:
        replies = pool.map(send, [sidecar.url] * 2, [call("delete", 1), call("delete", 2)])
        wait_for(lambda: len(model.seen) == 2)
        send(sidecar.url, rpc("notifications/cancelled", None, requestId=1))
        release.set()
    assert [reply.reason_code for reply in replies] == ["APPROVAL_CANCELLED", None]
    assert [seen.json.get("id") for seen in server.seen] == [None, 2]
    assert sorted(receipt["decision"] for receipt in sidecar.receipts("decision", 2)) == ["allow", "deny"]


@pytest.mark.usefixtures("quick_reloads")
def test_what_changed_during_the_wait_decides(run_sidecar, server, model):
    release = held(model)
    settings = judged(server, model, {"name": "once", "type": "rate_limit", "calls": 1, "per_s": 600})
    sidecar = run_sidecar(settings)
    with ThreadPoolExecutor(2) as pool:
        revoked = pool.submit(send, sidecar.url, call("delete", 1))
        kept = pool.submit(send, sidecar.url, call("delete", 2), OTHER_HEADERS)
        wait_for(lambda: len(model.seen) == 2)
        settings["keys"]["ci"]["disabled"] = True
        sidecar.reload(settings)
        release.set()
    assert revoked.result().reason_code == "KEY_DISABLED"
    assert "result" in kept.result().json, "a call that starts again is counted once"
    assert [seen.json["id"] for seen in server.seen] == [2]
    assert send(sidecar.url, call("delete"), OTHER_HEADERS).reason_code == "RATE_LIMITED"


def test_calls_that_wait_together_cannot_evade_a_rule_on_history(run_sidecar, server, model):
    release = held(model)
    once = {"name": "once", "type": "rule", "when": '"delete" in session.tools', "effect": "deny"}
    sidecar = run_sidecar(judged(server, model, once))
    with ThreadPoolExecutor(2) as pool:
        replies = pool.map(send, [sidecar.url] * 2, [call("delete")] * 2)
        wait_for(lambda: len(model.seen) == 2)
        release.set()
    assert {reply.reason_code for reply in replies} == {None, "RULE_DENIED"}


def test_a_remote_judge_is_reached_through_its_own_proxy_with_its_key(run_sidecar, server, model):
    remote = {"url": "http://judge.invalid", "allow_remote": True, "proxy": model.base, "api_key": {"env": "KEY"}}
    settings = judged(server, model, **remote) | {"outbound": {"proxy": server.base}}
    sidecar = run_sidecar(settings, env=os.environ | {"KEY": "k1"})
    assert "result" in send(sidecar.url, call("delete")).json
    [asked] = model.seen
    assert (asked.line.split()[1], asked.header("authorization")) == ("http://judge.invalid/v1/systemone", "Bearer k1")


@pytest.mark.parametrize(
    ("judge", "told"),
    [
        ({"url": "https://judge.example.com"}, "allow_remote"),
        ({"url": "http://localhost.example.com"}, "allow_remote"),
        ({"url": "http://judge.localhost"}, "allow_remote"),
        ({"url": "http://localhost@example.com"}, "user name"),
        ({"model": "nimble:Cloud"}, "allow_remote"),
        ({"model": "nimble:9b-cloud"}, "allow_remote"),
        ({"proxy": "nowhere"}, "URL"),
        ({"threshold": 1.5}, "threshold"),
        ({"timeout_s": 60}, "timeout_s"),
    ],
)
def test_settings_that_would_leak_or_disarm_do_not_load(tmp_path, judge, told):
    with pytest.raises(SettingsError, match=told):
        load(Sidecar(tmp_path, {"judge": judge}).config)


def test_a_threshold_that_is_no_number_does_not_load(tmp_path):
    (tmp_path / "sidecar.yaml").write_text("judge: {threshold: .nan}")
    with pytest.raises(SettingsError, match="threshold"):
        load(tmp_path / "sidecar.yaml")


def test_the_sdk_is_needed_only_by_a_judge_policy(run_sidecar, server, model, without_sdk):
    sidecar = run_sidecar(settings_for(server.url), env=without_sdk)
    sidecar.write(judged(server, model))
    assert "`judge` extra" in wait_for(lambda: sidecar.logged("reload_failed"))[0]["detail"]
    sidecar.stop()
    refused = cli("run", "--config", sidecar.config, env=without_sdk)
    assert refused.returncode == 1 and "`judge` extra" in refused.stderr


def test_check_tries_the_judge_and_decide_says_that_it_did_not(tmp_path, server, model):
    config = Sidecar(tmp_path, judged(server, model)).config
    decide = "decide", "--config", config, "--agent", "bot", "--tool", "delete", "--arguments", "{}", "--json"
    assert json.loads(cli(*decide).stdout)["unasked_judges"] == ["look"]
    assert model.seen == []

    model.script = lambda _: error(404, "model not found")
    [found] = [f for f in json.loads(cli("check", "--config", config, "--json").stdout) if f["check"] == "judge"]
    assert not found["ok"] and "ollama pull nimble" in found["message"]
