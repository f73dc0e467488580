"""`sidecar receipts` and `sidecar tail`."""

import json
import os
import signal
import subprocess
from pathlib import Path

import pytest

from tests.collector.rig import Chain
from tests.harness import COMMAND, wait_for
from tests.wire import call, send


@pytest.fixture
def history(chain):
    chain.call(time="2026-01-01T00:00:00.000000Z")
    chain.decide(model="rm\x1b[2J", decision="deny", reason="TOOL_NOT_ALLOWED", side_effect=False)
    asked = chain.decide(decision="escalate", agent="other", caller={"subject": "al", "client": "app"})
    chain.decide(via="endpoint", session_id="s2")
    chain.call(call=asked, agent="other", caller={"subject": "al", "client": "app"})
    chain.decide(model="slow")
    spent = {"input_tokens": 11, "output_tokens": 7, "cost_micros": 42, "checks": [{"result": "PASS"}]}
    chain.add("outcome", call=chain.decide(kind="model_call", provider="lab", model="big"), **spent)
    chain.ship()
    return chain


def test_collector_and_export_give_the_same_calls(invoke, history):
    invoke("export", "--out", "audit")
    counts = {"": 6, "--agent other": 1, "--caller app": 1, "--decision deny": 1, "--session s2": 1, "--limit 2": 2}
    counts |= {"--until 2026-01-02": 1, "--since 1h --server main --limit 0": 4, "--tool none": 0}
    for filters, count in counts.items():
        remote, local = (invoke("receipts", "--json", *filters.split(), *at) for at in ([], ["--from", "audit"]))
        assert (json.loads(remote.stdout), remote.stderr) == (json.loads(local.stdout), local.stderr)
        assert len(json.loads(remote.stdout)) == count
    [model] = json.loads(invoke("receipts", "--json", "--kind", "model_call").stdout)
    assert [model[name] for name in ("server", "tool", "input_tokens", "cost_micros")] == ["lab", "big", 11, 42]
    table = invoke("receipts").stdout
    assert "rm\\x1b[2J" in table and "OPEN" in table and "\x1b" not in table


def test_every_page_is_printed_and_a_closed_pipe_is_quiet(invoke, chain):
    for _ in range(1100):
        chain.decide()
    chain.ship()
    assert len({found["receipt"] for found in json.loads(invoke("receipts", "--json", "--limit", "0").stdout)}) == 1100
    command = [*COMMAND, "receipts", "--json", "--limit", "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        process.stdout.close()
        assert process.stderr.read() == b""


def test_body_is_proved_by_the_collector_and_then_offline(invoke, chain):
    chain.call(body=b'{"a":1}')
    chain.ship()
    invoke("export", "--out", "audit")
    receipt = f"{chain.id}:1"
    for body, code in ((b'{"a": 1}', 1), (b'{"a":1}', 0), (b'\xef\xbb\xbf{"a":1}\r\n', 0)):
        Path("body").write_bytes(body)
        assert invoke("receipts", "prove", receipt, "body").exit_code == code
    salt = json.loads(invoke("receipts", "prove", receipt, "body", "--json").stdout)["salt"]
    assert "--salt" in invoke("receipts", "prove", receipt, "body", "--from", "audit").stderr
    assert invoke("receipts", "prove", receipt, "body", "--from", "audit", "--salt", salt).exit_code == 0
    for wrong in (f"{chain.id}:0", f"{chain.id}:99", "../x:1", "x"):
        assert invoke("receipts", "prove", wrong, "body").exit_code == 2


def test_state_folder_is_searched_and_proves_a_request(invoke, sidecar, server):
    receipt = send(sidecar.url, call(text="hello")).getheader("X-Receipt-Id")
    sidecar.receipts("outcome", 1)
    assert (sidecar.state / ".gitignore").read_text() == "*\n"
    source = "--from", str(sidecar.state)
    [found] = json.loads(invoke("receipts", "--json", *source).stdout)
    assert (found["receipt"], found["result"], found["side_effect"]) == (receipt, "PASS", True)
    for body, code in ((server.seen[0].body, 0), (server.seen[0].body.replace(b"hello", b"hallo"), 1)):
        Path("body").write_bytes(body)
        assert invoke("receipts", "prove", receipt, "body", *source).exit_code == code


def test_downloads_verify(invoke, history):
    for name, arguments in (
        ("log.key", ["key"]),
        ("a.tlog-proof", ["proof", f"{history.id}:1"]),
        ("kept", ["checkpoint"]),
    ):
        Path(name).write_bytes(invoke("receipts", *arguments).stdout_bytes)
    assert invoke("verify", "a.tlog-proof", "--key", "log.key").exit_code == 0
    invoke("export", "--out", "audit")
    assert invoke("verify", "audit", "--key", "log.key", "--checkpoint", "kept").exit_code == 0


def test_pruning_needs_a_choice_and_consent(invoke, admin, history):
    for refused in ("prune --yes", "prune --subject al", "--agent a prune --before 0s --yes"):
        assert invoke("receipts", *refused.split()).exit_code == 2
    assert invoke("receipts", "prune", "--subject", "", "--before", "0s", "--yes").exit_code == 2
    assert "Would prune 3 receipts" in invoke("receipts", "prune", "--subject", "al", "--dry-run").stdout
    assert len(admin.calls()) == 6
    assert "Pruned 3 receipts" in invoke("receipts", "prune", "--subject", "al", "--yes").stdout
    assert len(admin.calls()) == 5


@pytest.mark.parametrize("arguments", ["--from nowhere", "--from .", "--since soon", "--since 1d --until 2d"])
def test_bad_input_exits_2(invoke, arguments):
    result = invoke("receipts", *arguments.split())
    assert (result.exit_code, result.stdout) == (2, "")


def test_tail_misses_nothing_across_a_restart_and_ends_when_revoked(make_collector, tmp_path):
    collector, out, err = make_collector().start(), tmp_path / "out", tmp_path / "err"
    admin = collector.tenant()
    chain = Chain(admin.role("sidecar")).enrol()
    chain.call(model="before")
    chain.ship()
    env = os.environ | {"SIDECAR_COLLECTOR": collector.url, "SIDECAR_TOKEN": admin.role("auditor").token}
    with out.open("w") as stdout, err.open("w") as stderr:
        tail = subprocess.Popen([*COMMAND, "tail", "--json", "--agent", "bot"], stdout=stdout, stderr=stderr, env=env)
    try:
        wait_for(lambda: "Following" in err.read_text())
        tail.send_signal(signal.SIGSTOP)
        collector.kill()
        collector.start()
        for tool, agent in (("one", "bot"), ("other", "other"), ("two", "bot")):
            chain.call(model=tool, agent=agent)
        chain.ship()
        tail.send_signal(signal.SIGCONT)
        wait_for(lambda: out.read_text().count("\n") == 2)
        admin.ok("DELETE", "tokens/auditor")
        assert tail.wait(30) == 2
    finally:
        tail.kill()
    assert [json.loads(line)["tool"] for line in out.read_text().splitlines()] == ["one", "two"]
    assert err.read_text().endswith("unknown or revoked. Ask an admin for a new one.\n")
