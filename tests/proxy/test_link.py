"""Sidecars with a real collector."""

import asyncio
import json
import os
import shutil
import signal
import subprocess
from urllib.parse import urlsplit

import pytest

from sidecar.policy.document import Document
from sidecar.proxy.http.outbound import Egress
from sidecar.proxy.link.api import Api
from sidecar.proxy.link.shipper import _PATIENCE_S, HOLD_S, Shipper
from sidecar.receipts.spool import Spool, SpoolUnavailable
from sidecar.settings.errors import Fault
from sidecar.settings.merge import merge
from sidecar.settings.model import Loaded, Outbound, Settings
from tests.collector.rig import Collector
from tests.harness import COMMAND, KEY, Sidecar, preceded_by, settings_for, wait_for
from tests.relay import Relay
from tests.wire import begin, call, outcome_of, result, send

POLICY = {field: value for field, value in settings_for().items() if field in Document.__struct_fields__}


class Fleet:
    def __init__(self, collector, folder, server):
        self.collector, self.folder, self.server = collector, folder, server
        self.admin = collector.tenant()
        self.tenant = self.admin.tenant
        (folder / "token").write_text(self.admin.role("sidecar", "pods").token)

    def settings(self, with_policy=True, **more):
        link = {"url": self.collector.url, "token": {"file": str(self.folder / "token")}}
        settings = settings_for(self.server.url, collector=link, tenant=self.tenant, **more)
        return {field: value for field, value in settings.items() if with_policy or field not in POLICY}

    def shipped(self):
        return [json.loads(line)["payload"] for line in self.admin.lines() if b'"seq":' in line and b'"prev":' in line]


@pytest.fixture(scope="module")
def collector(tmp_path_factory):
    """Not the one that other modules share, since these tests stop it."""
    shared = Collector(tmp_path_factory.mktemp("collector")).start()
    yield shared
    shared.kill()


@pytest.fixture
def fleet(collector, tmp_path, server):
    """A new tenant, at a collector that the test may stop."""
    if collector.process.poll() is not None:
        collector.start()
    yield Fleet(collector, tmp_path, server)
    assert "Traceback" not in collector.log.read_text()


def hurried(code, folder):
    return preceded_by(f"from sidecar.proxy.link import shipper\n{code}", folder)


def test_whole_chain_is_shipped_across_an_outage(run_sidecar, fleet, tmp_path):
    sidecar = run_sidecar(fleet.settings())
    send(sidecar.url, call())
    assert wait_for(lambda: [found for found in fleet.admin.calls() if found["result"] == "PASS"])
    fleet.collector.kill()
    assert send(sidecar.url, call()).json == result()
    sidecar.stop(signal.SIGKILL)
    sidecar.start()
    fleet.collector.start()
    wait_for(lambda: "sidecar_unshipped_receipts 0.0" in sidecar.metrics())
    assert sidecar.stop() == 0
    assert fleet.shipped() == sidecar.receipts()
    assert fleet.admin.verify_export(tmp_path / "export", "--require-closed").returncode == 0


def test_chains_that_stdio_left_unshipped_are_shipped_by_the_next_sidecar(fleet, tmp_path):
    fleet.admin.put("registry", {"servers": {"far": {"url": fleet.server.url, "share_with": ["*"]}}})
    sidecar = Sidecar(tmp_path / "sidecar", fleet.settings())

    async def leave(number):
        await Spool.open(sidecar.state, fleet.tenant, "disk", sidecar.state / "chains" / number).close()

    asyncio.run(leave("7"))
    command = [*COMMAND, "stdio", "--config", sidecar.config, "--agent", "bot", "far"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "env": os.environ | {"SIDECAR_KEY": KEY}}
    with subprocess.Popen(command, **pipes) as process:
        wait_for(lambda: [receipt["type"] for receipt in fleet.shipped()].count("close") == 2)
        answer, _ = process.communicate(json.dumps(call()).encode() + b"\n", 30)
    assert json.loads(answer) == result()
    assert fleet.admin.verify_export(tmp_path / "export", "--require-closed").returncode == 0


def test_collector_durability_holds_calls_through_a_restart(run_sidecar, fleet, server):
    sidecar = run_sidecar(fleet.settings(durability="collector"))
    logged, answer = [], server.script
    server.script = lambda seen: logged.append(len(fleet.admin.calls())) or answer(seen)
    send(sidecar.url, call())
    fleet.collector.kill()
    held = begin(sidecar.url, call())
    sidecar.receipts("decision", 2)
    assert len(server.seen) == 1
    fleet.collector.start()
    assert (json.load(held.getresponse()), logged) == (result(), [1, 2])


def test_call_that_the_collector_never_acknowledges_does_not_run(run_sidecar, fleet, server, tmp_path):
    sidecar = run_sidecar(fleet.settings(durability="collector"), env=hurried("shipper.HOLD_S = 0.5", tmp_path))
    fleet.admin.ok("DELETE", "tokens/pods")
    assert (send(sidecar.url, call()).reason_code, server.seen) == ("RECEIPT_UNAVAILABLE", [])
    assert outcome_of(sidecar.receipts("outcome", 1)[0]) == ("FAIL", "not_forwarded", False)


def test_full_spool_denies_until_it_is_shipped(run_sidecar, fleet):
    fleet.collector.kill()
    sidecar = run_sidecar(fleet.settings(max_spool_bytes=5000))
    wait_for(lambda: send(sidecar.url, call()).reason_code == "RECEIPT_UNAVAILABLE")
    assert send(f"{sidecar.admin}/readyz").status == 503
    fleet.collector.start()
    wait_for(lambda: send(sidecar.url, call()).json == result())


@pytest.mark.usefixtures("quick_reloads")
def test_policy_and_servers_follow_the_collector_and_outlast_it(run_sidecar, fleet, server):
    sidecar = run_sidecar(fleet.settings(with_policy=False))
    assert send(sidecar.url, call()).reason_code == "MODE_OFF"
    shared = {"url": f"{server.url}/hosted", "credential": "stored-secret", "share_with": ["pods"]}
    servers = {"hosted": shared, "main": shared, "private": shared | {"share_with": ["others"]}}
    fleet.admin.put("registry", {"document": POLICY, "servers": servers})
    wait_for(lambda: send(sidecar.url, call()).json == result())
    statuses = [send(f"{sidecar.base}/mcp/servers/{name}", call()).status for name in ("hosted", "private")]
    assert (statuses, [seen.header("Authorization") for seen in server.seen]) == (
        [200, 404],
        [None, "Bearer stored-secret"],
    )
    wait_for(lambda: fleet.admin.get("chains")[0]["policy_version"] == 1)

    keys = POLICY["keys"] | {"ci": POLICY["keys"]["ci"] | {"disabled": True}}
    fleet.admin.put("registry", {"document": POLICY | {"keys": keys}})
    wait_for(lambda: send(sidecar.url, call()).reason_code == "KEY_DISABLED")
    fleet.collector.kill()
    sidecar.stop()
    assert send(sidecar.start().url, call()).reason_code == "KEY_DISABLED"
    assert not any(b"stored-secret" in path.read_bytes() for path in sidecar.state.rglob("*") if path.is_file())
    sidecar.reload(fleet.settings())
    assert send(sidecar.url, call()).json == result()


def test_sidecar_with_no_policy_yet_is_not_ready(run_sidecar, fleet):
    fleet.collector.kill()
    sidecar = run_sidecar(fleet.settings(with_policy=False))
    assert (send(f"{sidecar.admin}/readyz").status, send(f"{sidecar.admin}/healthz").status) == (503, 200)
    fleet.collector.start()
    wait_for(lambda: send(f"{sidecar.admin}/readyz").status == 200)


def test_restored_backup_is_reported_and_filled_again(run_sidecar, fleet, tmp_path):
    sidecar, collector = run_sidecar(fleet.settings()), fleet.collector
    wait_for(fleet.shipped)
    collector.stop()
    shutil.copytree(collector.state, tmp_path / "backup")
    collector.start()
    send(sidecar.url, call())
    sidecar.stop()
    collector.stop()
    shutil.rmtree(collector.state)
    (tmp_path / "backup").rename(collector.state)
    collector.start()
    sidecar.start()
    wait_for(lambda: sidecar.logged("collector_rolled_back"))
    sidecar.stop()
    assert [(found["kind"], found["proven"]) for found in fleet.admin.get("incidents")] == [("rollback", True)]
    assert fleet.shipped() == sidecar.receipts()


def test_copied_state_folder_is_a_fork(run_sidecar, fleet, tmp_path):
    sidecar = run_sidecar(fleet.settings())
    sidecar.stop()
    shutil.copytree(sidecar.state, tmp_path / "copy")
    sidecar.start().stop()
    twin = run_sidecar(fleet.settings(state_dir=str(tmp_path / "copy")))
    assert "contradicts" in wait_for(lambda: twin.logged("shipping_failed"))[0]["detail"]
    assert [found["kind"] for found in fleet.admin.get("incidents")] == ["fork"]


def test_connection_that_falls_silent_is_given_up_while_its_call_is_held(run_sidecar, fleet, request, tmp_path):
    request.addfinalizer((relay := Relay(urlsplit(fleet.collector.url).port)).stop)
    settings = fleet.settings(durability="collector")
    env = hurried("shipper._PATIENCE_S = 0.5", tmp_path)
    sidecar = run_sidecar(settings | {"collector": settings["collector"] | {"url": relay.url}}, env=env)
    assert 2 * _PATIENCE_S < HOLD_S
    send(sidecar.url, call())
    fates = ["silence"]
    relay.fate = lambda: fates and fates.pop()
    assert (send(sidecar.url, call()).json, fates) == (result(), [])


def test_spool_is_trimmed_only_behind_acknowledgements_and_still_verifies(run_sidecar, fleet, tmp_path):
    def segments():
        return sorted(sidecar.state.glob("receipts/*.jsonl"))

    def make_calls():
        assert [send(sidecar.url, call()).json for _ in range(12)] == [result()] * 12

    fleet.collector.kill()
    env = hurried("from sidecar.receipts import writer\nwriter.SEGMENT_BYTES, shipper._SAVE_S = 3000, 0.1", tmp_path)
    sidecar = run_sidecar(fleet.settings(), env=env)
    make_calls()
    assert (len(segments()) > 3, sidecar.receipts()[0]["seq"]) == (True, 0)
    fleet.collector.start()
    for how in (signal.SIGKILL, signal.SIGTERM):
        sidecar.stop(how)
        sidecar.start()
        make_calls()
        wait_for(lambda: "sidecar_unshipped_receipts 0.0" in sidecar.metrics() and len(segments()) == 1)
        assert sidecar.verify().returncode == 0
    assert (sidecar.stop(), sidecar.logged("trim_failed")) == (0, [])
    left, shipped = sidecar.receipts(), fleet.shipped()
    assert (left[0]["seq"] > 60, shipped[left[0]["seq"] :], len(fleet.admin.calls())) == (True, left, 36)
    assert fleet.admin.verify_export(tmp_path / "export", "--require-closed").returncode == 0


def test_policies_of_this_run_and_the_last_reach_the_log_before_their_receipts(run_sidecar, fleet):
    fleet.collector.kill()
    sidecar = run_sidecar(fleet.settings())
    send(sidecar.url, call())
    sidecar.stop(signal.SIGKILL)
    sidecar.write(fleet.settings(allowed_tools=["other"]))
    send(sidecar.start().url, call())
    fleet.collector.start()
    wait_for(lambda: len(fleet.admin.calls()) == 2)
    assert len({found["policy_digest"] for found in fleet.shipped() if found["type"] == "decision"}) == 2
    assert not any(entry.get("missing_policies") for entry in fleet.admin.entries("policy"))


@pytest.mark.usefixtures("quick_reloads")
def test_damaged_policy_keeps_no_receipt_from_the_log(run_sidecar, fleet):
    fleet.collector.kill()
    sidecar = run_sidecar(fleet.settings())
    send(sidecar.url, call())
    [policy] = sidecar.state.glob("policies/*.json")
    sidecar.reload(fleet.settings(allowed_tools=["other"]))
    policy.write_text("{}")
    fleet.collector.start()
    assert wait_for(lambda: fleet.admin.entries("policy"))[0]["missing_policies"] == [policy.stem]
    assert len(fleet.admin.calls()) == 1


def test_shipping_ends_at_a_stop_whose_close_could_not_be_stored(fleet, tmp_path):
    async def stop():
        spool = Spool.open(tmp_path / "state", fleet.tenant, "disk")
        token = (tmp_path / "token").read_text()
        async with Api(fleet.collector.url, fleet.tenant, token, Egress(Outbound())) as api:
            shipper = Shipper(api, spool, lambda: (None, "0" * 64))
            shipping = asyncio.create_task(shipper.run())
            await shipper.stored()
            shutil.rmtree(tmp_path / "state/receipts")
            with pytest.raises(SpoolUnavailable):
                await spool.close()
            shipper.finish()
            await asyncio.wait_for(shipping, 5)

    asyncio.run(stop())


def test_policy_that_cannot_be_used_does_not_end_the_following(run_sidecar, fleet, tmp_path, monkeypatch):
    (tmp_path / "typesafe_sdk.py").write_text("raise ImportError(name='typesafe_sdk')")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=":")
    sidecar = run_sidecar(fleet.settings(with_policy=False))
    unusable = POLICY | {"policies": [{"name": "judge", "type": "judge", "authority": "None."}]}
    fleet.admin.put("registry", {"document": unusable})
    assert "judge" in json.dumps(wait_for(lambda: sidecar.logged("reload_failed"))[0])
    fleet.admin.put("registry", {"document": POLICY})
    wait_for(lambda: send(sidecar.url, call()).json == result())


ISSUER = {"issuer": "https://idp.example.com"}


@pytest.mark.parametrize(
    "document",
    [
        {"oidc": ISSUER | {"introspection": {"client_id": "a", "client_secret": {"env": "SIDECAR_TOKEN"}}}},
        {"oidc": ISSUER | {"jwks_file": "keys.json"}},
        {"policies": [{"name": "pins", "type": "tool_pins", "file": "pins.json"}]},
    ],
)
def test_collector_cannot_name_a_file_or_variable_of_the_sidecar(document):
    with pytest.raises(Fault, match="cannot name"):
        merge(Loaded(Settings(), {}, {}, has_policy=False), document, {}, {}, None)


def test_pod_takes_no_stored_policy_and_lends_its_callers_no_server(run_sidecar, fleet, server, monkeypatch):
    monkeypatch.setenv("SIDECAR_POD_IPS", "127.0.0.2")
    hosted = {"url": server.url, "credential": "stored", "share_with": ["*"]}
    fleet.admin.put("registry", {"document": POLICY, "servers": {"hosted": hosted}})
    sidecar = run_sidecar(fleet.settings(with_policy=False))
    wait_for((sidecar.state / "collector.json").exists)
    sidecar.stop()
    fleet.collector.kill()
    sidecar.write(fleet.settings(with_policy=False, default_server="main", pod={"network_policy": True}))
    assert send(sidecar.start().url, call()).reason_code == "MODE_OFF"
    fleet.collector.start()
    wait_for(lambda: send(sidecar.url, call()).json == result())
    assert send(f"{sidecar.base}/mcp/servers/hosted", call()).reason_code == "SERVER_UNKNOWN"
