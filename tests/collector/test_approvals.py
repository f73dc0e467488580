import hmac
import json
import secrets
import sqlite3
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from sidecar.collector.approvals import MAX_PENDING_PER_CALLER
from sidecar.collector.webhook import webhook_from
from sidecar.proxy.errors import StartError
from tests.collector.rig import Client
from tests.harness import wait_for
from tests.wire import hang, response

CALL = {"caller": {"key": "ci"}, "agent": "bot", "server": "main", "tool": "pay", "digest": "a" * 64}
SHOWN = {"why": "The rule `large` applies.", "arguments": '{"to": "canary-account"}'}
OTHERS = [{"caller": {"key": "ops"}}, {"agent": None}, {"server": "other"}, {"tool": "burn"}, {"digest": "b" * 64}]


def asking(**changes):
    return {"call": CALL | changes, "receipt": "chain:1", "shown": SHOWN}


def request(pods, **changes):
    return pods.post("approvals", asking(**changes))["id"]


def use(pods, approval, receipt=None, **changes):
    attempt = {"call": CALL | changes, "receipt": receipt or secrets.token_hex(4)}
    return pods.send("POST", f"approvals/{approval}/use", attempt)[1]


@pytest.fixture
def pods(admin):
    return admin.role("sidecar")


def test_approval_is_spent_by_one_attempt_at_that_very_call(admin, pods, tmp_path):
    alice = admin.role("approver", "alice")
    with ThreadPoolExecutor(10) as pool:
        (approval,) = set(pool.map(lambda _: request(pods), range(10)))
        assert not use(pods, approval)["granted"]
        (listed,) = alice.get("approvals")
        assert listed.items() >= (SHOWN | {"id": approval, "caller": CALL["caller"], "own": False}).items()
        assert alice.post(f"approvals/{approval}/approve", {})["arguments"] is None
        for other in OTHERS:
            assert use(pods, approval, **other)["error"] == "CONFLICT"
            assert request(pods, **other) != approval
        granted = list(pool.map(lambda number: use(pods, approval, f"chain:{number}")["granted"], range(20)))
    assert granted.count(True) == 1
    winner = f"chain:{granted.index(True)}"
    assert use(pods, approval, winner)["granted"]  # As after a lost reply.
    assert not use(admin.role("sidecar", "others"), approval, winner)["granted"]
    assert alice.refused("POST", f"approvals/{approval}/deny", {})["error"] == "CONFLICT"
    assert request(pods) != approval
    entries = [(entry["decision"], entry["by"], entry["receipt"]) for entry in admin.entries("approval")]
    assert entries == [("approved", "alice", "chain:1"), ("used", "sidecar", winner)]
    assert admin.verify_export(tmp_path / "export").returncode == 0


def test_refusal_sticks_and_takes_back_an_unused_approval(admin, pods):
    approval = request(pods)
    admin.post(f"approvals/{approval}/approve", {})
    assert admin.refused("POST", f"approvals/{approval}/deny", {"note": "a\0b"})["error"] == "INVALID"
    admin.post(f"approvals/{approval}/deny", {"note": "Wrong account."})
    again = pods.post("approvals", asking())
    assert (again["id"], again["state"], again["note"]) == (approval, "denied", "Wrong account.")
    assert not use(pods, approval)["granted"]
    assert admin.refused("POST", f"approvals/{approval}/approve", {})["error"] == "CONFLICT"


@pytest.mark.parametrize("role", ["approver", "admin"])
def test_token_cannot_approve_its_holders_calls(admin, pods, role):
    made = admin.post("tokens", {"name": "alice", "role": role, "keys": ["ci"], "subjects": ["auth0|7"]})
    alice = Client(admin.url, admin.tenant, made["token"])
    assert admin.get("tokens")[-1]["subjects"] == ["auth0|7"]
    for caller in ({"key": "ci"}, {"issuer": "https://idp.example", "subject": "auth0|7", "client": "app"}):
        path = f"approvals/{request(pods, caller=caller)}"
        assert alice.get(path)["own"]
        assert alice.refused("POST", f"{path}/approve", {})["error"] == "FORBIDDEN"
        assert alice.post(f"{path}/deny", {})["state"] == "denied"
    assert alice.post(f"approvals/{request(pods, caller={'key': 'ops'})}/approve", {})["state"] == "approved"
    assert admin.refused("POST", "tokens", {"name": "x", "role": "auditor", "keys": ["ci"]})["error"] == "INVALID"


def test_queue_is_bounded_per_caller_paged_and_measured(collector, admin, pods):
    queued = [request(pods, tool=f"tool{number}") for number in range(MAX_PENDING_PER_CALLER)]
    assert pods.refused("POST", "approvals", asking())["error"] == "QUEUE_FULL"
    assert request(pods, tool="tool0") == queued[0]
    queued.append(request(pods, caller={"key": "ops"}))
    first = admin.get("approvals", limit=15)
    assert [each["id"] for each in first + admin.get("approvals", before=first[-1]["id"])] == queued[::-1]
    metrics = Client(collector.admin_url, None, None).get("/metrics").decode()
    assert f'sidecar_collector_pending_approvals{{tenant="{admin.tenant}"}} {len(queued)}.0' in metrics
    admin.post(f"approvals/{queued[0]}/deny", {})
    assert [each["id"] for each in admin.get("approvals", state="denied")] == queued[:1]
    assert request(pods) not in queued
    outsider = collector.tenant().role("approver")
    assert outsider.get("approvals") == []
    assert outsider.refused("POST", f"approvals/{queued[1]}/approve", {})["error"] == "NOT_FOUND"


def test_time_ends_requests_and_approvals(make_collector, new_database):
    database = new_database()
    collector = make_collector("--approval-valid-s", "0.01", database=database).start()
    admin = collector.tenant()
    pods = admin.role("sidecar")
    approved = request(pods)
    admin.post(f"approvals/{approved}/approve", {})
    wait_for(lambda: admin.get("approvals", state="expired"))
    assert not use(pods, approved)["granted"]
    collector.kill()
    collector.arguments = ["--approval-pending-s", "0.05"]
    collector.start()
    assert wait_for(lambda: admin.entries("approval")[1:])[0]["decision"] == "expired"
    pending = request(pods)
    assert pods.get(f"approvals/{pending}/standing", wait_s=20)["state"] == "expired"
    assert admin.get(f"approvals/{pending}")["arguments"] is None
    assert admin.refused("POST", f"approvals/{pending}/approve", {})["error"] == "CONFLICT"


def test_replicas_share_the_queue(make_collector, postgres):
    database = postgres.database()
    replicas = [each.ready() for each in [make_collector(database=database).launch() for _ in range(2)]]
    admin = replicas[0].tenant()
    pods = admin.role("sidecar")
    approval = request(pods)
    with ThreadPoolExecutor(20) as pool:
        waiting = pool.submit(pods.at(replicas[1]).get, f"approvals/{approval}/standing", wait_s=20)
        admin.post(f"approvals/{approval}/approve", {})
        assert waiting.result()["state"] == "approved"
        assert sum(pool.map(lambda n: use(pods.at(replicas[n % 2]), approval)["granted"], range(20))) == 1


def test_arguments_are_encrypted_then_deleted_and_notices_hold_none(make_collector, server):
    replies = iter([response(status=503), response(), response(status=404)])
    server.script = lambda seen: next(replies, None) or hang(seen)
    secret = "the-secret-of-the-test-webhook"
    env = {"SIDECAR_WEBHOOK_URL": f"{server.url}/url-canary", "SIDECAR_WEBHOOK_SECRET": secret}
    collector = make_collector(env=env).start()
    admin = collector.tenant("acme")
    pods = admin.role("sidecar")

    def stored():
        with closing(sqlite3.connect(collector.state / "collector.db")) as database:
            return database.execute("SELECT shown FROM approvals").fetchone()[0]

    approval = request(pods, tool="<!channel> & <http://x|y>")
    assert stored()
    for file in collector.state.glob("collector.db*"):
        assert b"canary" not in file.read_bytes() and CALL["digest"].encode() not in file.read_bytes()
    wait_for(lambda: len(server.seen) == 2)
    admin.post(f"approvals/{approval}/deny", {})
    assert stored() is None
    assert wait_for(lambda: collector.logged("notice_lost"))[0]["detail"] == "HTTP 404"
    assert [seen.json["approval"]["state"] for seen in server.seen] == ["pending", "pending", "denied"]
    for seen in server.seen:
        time, signature = (part.partition("=")[2] for part in seen.header("X-Sidecar-Signature").split(","))
        assert signature == hmac.new(secret.encode(), f"{time}.".encode() + seen.body, "sha256").hexdigest()
        assert "&lt;!channel&gt; &amp; &lt;http" in seen.json["text"] and "canary" not in json.dumps(seen.json)
    assert len({request(pods, tool=f"tool{number}") for number in range(6)}) == 6  # While the webhook hangs.
    assert "canary" not in collector.log.read_text()


def test_webhook_needs_a_url_and_a_secret(make_collector):
    with pytest.raises(StartError, match="SIDECAR_WEBHOOK_SECRET"):
        webhook_from("http://127.0.0.1:1", None)
    said = make_collector(env={"SIDECAR_WEBHOOK_URL": "canary", "SIDECAR_WEBHOOK_SECRET": "s"}).refusal()
    assert "https://" in said and "canary" not in said
