"""Children start, fail and end as promised."""

import asyncio
import os
import signal

import pytest

from sidecar.proxy.client.client import Client
from sidecar.proxy.errors import UpstreamFault
from sidecar.proxy.routes import Router
from sidecar.proxy.upstreams import Upstreams
from sidecar.settings.load import load
from tests.harness import OTHER_HEADERS, cli, settings_for, wait_for
from tests.proxy.stdio.talk import Session, Stateless, children, processes, scripted, settings, tool
from tests.wire import next_event, outcome_of, rpc


def test_child_gets_only_its_own_variables_and_no_files(run_sidecar, tmp_path):
    env = {"PLAIN": "a b", "TOKEN": {"env": "OURS"}}
    with (tmp_path / "open").open("w") as file:
        options = {"env": os.environ | {"OURS": "hunter2", "OTHER": "x"}, "pass_fds": [file.fileno()]}
        sidecar = run_sidecar(settings(env=env), **options)
    found = Session(sidecar.url).result(do="look")
    assert {"PLAIN": "a b", "TOKEN": "hunter2", "PATH": os.environ["PATH"]}.items() <= found["env"].items()
    assert not found["env"].keys() & {"OURS", "OTHER"}
    assert (found["files"], found["cwd"]) == ([], str(sidecar.config.parent))
    assert "ok    server main: 0 tools" in cli("check", "--config", sidecar.config, env=options["env"]).stdout


def test_crash_is_an_unknown_outcome_even_if_a_helper_holds_the_pipe(run_sidecar):
    sidecar = run_sidecar(settings("helper"))
    session, stateless = Session(sidecar.url), Stateless(sidecar.url)
    standing, group = session.open(), processes()[session.pid]
    for client in (session, stateless):
        reply = client.send(tool(do="crash", password="hunter2"))
        assert (reply.reason_code, "status 3" in reply.json["error"]["message"]) == ("UPSTREAM_CUT", True)
    assert [outcome_of(receipt) for receipt in sidecar.receipts("outcome", 2)] == [("UNKNOWN", "cut", None)] * 2
    assert (standing.read(), session.alive) == (b"", False)
    assert stateless.result()["pid"]
    assert "hunter2" not in sidecar.log.read_text()
    wait_for(lambda: group not in processes().values())


def test_failure_to_start_says_why(run_sidecar, monkeypatch):
    monkeypatch.setenv("OURS", "hunter2")
    monkeypatch.setenv("PART", "hunt")
    broken = scripted("broken", env={"NAME": {"env": "PART"}, "TOKEN": {"env": "OURS"}})
    causes = {
        "absent": ({"command": ["no-such-program --token hunter2"]}, "its program was not found"),
        "data": ({"command": ["./sidecar.yaml"]}, "its program cannot be run (Permission denied)"),
        "lost": (scripted(cwd="nowhere"), "its `cwd` cannot be entered"),
        "quiet": (broken, "exited with status 1 as it started"),
        "loud": (broken | {"log_stderr": True}, "exited with status 1 as it started"),
    }
    sidecar = run_sidecar(settings_for(servers={name: server for name, (server, _) in causes.items()}))
    for name, (_, cause) in causes.items():
        reply = Session(f"{sidecar.base}/mcp/servers/{name}").opening
        assert (reply.reason_code, cause in reply.json["error"]["message"]) == ("UPSTREAM_UNREACHABLE", True)
        assert b"Login" not in reply.body
    logged = [(entry["server"], entry["line"]) for entry in sidecar.logged("child_stderr")]
    assert logged == [("loud", "Login with (secret) was refused")]
    assert "hunter2" not in sidecar.log.read_text()
    wait_for(lambda: children(sidecar) == 0)

    async def diagnose():
        async with Upstreams(quote_stderr=True) as upstreams:
            await Client(Router(load(sidecar.config), upstreams).endpoint("quiet")).open()

    with pytest.raises(UpstreamFault) as caught:
        asyncio.run(diagnose())
    assert "Its stderr ends: Login with (secret) was refused." in caught.value.message


def test_nothing_outlives_the_sidecar(run_sidecar):
    stopped, killed = (run_sidecar(settings("wrapped", "stubborn", "helper")) for _ in range(2))
    pids = [Session(sidecar.url).pid for sidecar in (stopped, killed)]
    groups = [processes()[pid] for pid in pids]
    assert list(processes().values()).count(groups[1]) == 4
    killed.stop(signal.SIGKILL)
    assert stopped.stop() == 0
    wait_for(lambda: set(groups).isdisjoint(processes().values()))


@pytest.mark.usefixtures("quick_reloads")
def test_deleted_and_idle_children_end_but_not_those_in_use(run_sidecar):
    sidecar = run_sidecar(settings())
    listening, working, deleted, idle = (Session(sidecar.url) for _ in range(4))
    streams = [listening.open(), working.open(tool(token=1, do="hold"))]
    Stateless(sidecar.url).result()
    assert deleted.send(method="DELETE").status == 200
    wait_for(lambda: children(sidecar) == 4)
    sidecar.reload(settings(idle_s=0.1))
    wait_for(lambda: children(sidecar) == 2)
    assert [session.alive for session in (listening, working, deleted, idle)] == [True, True, False, False]
    for stream in streams:
        stream.connection.close()
    wait_for(lambda: children(sidecar) == 0)
    assert processes().keys().isdisjoint(session.pid for session in (listening, working, deleted, idle))


@pytest.mark.usefixtures("quick_reloads")
def test_reload_ends_only_children_whose_settings_changed(run_sidecar):
    servers = dict.fromkeys(("kept", "changed", "removed"), scripted())
    sidecar = run_sidecar(settings_for(servers=servers))
    kept, changed, _ = (Session(f"{sidecar.base}/mcp/servers/{name}") for name in servers)
    sidecar.reload(settings_for(servers={"kept": scripted(timeout_s=99), "changed": scripted(env={"NEW": "1"})}))
    wait_for(lambda: children(sidecar) == 1)
    assert (kept.alive, changed.alive) == (True, False)
    assert Session(changed.url).result(do="look")["env"]["NEW"] == "1"


def test_one_caller_cannot_take_every_child(run_sidecar):
    sidecar = run_sidecar(settings(max_children=3))
    greedy = [Session(sidecar.url) for _ in range(3)]
    streams = [greedy[0].open(tool(token=1, do="hold")), greedy[1].open(), greedy[2].open()]
    assert Session(sidecar.url).opening.reason_code == "UPSTREAM_BUSY"
    modest = Session(sidecar.url, OTHER_HEADERS)
    assert (streams[1].read(), children(sidecar)) == (b"", 3)
    assert Session(sidecar.url).opening.reason_code == "UPSTREAM_BUSY"
    assert [session.alive for session in (*greedy, modest)] == [True, False, True, True]
    assert (Session(sidecar.url, OTHER_HEADERS).alive, modest.alive) == (True, False)


@pytest.mark.usefixtures("quick_reloads")
def test_waits_and_lines_are_bounded(run_sidecar):
    sidecar = run_sidecar(settings())
    silent, deaf, flooding, endless = (Session(sidecar.url) for _ in range(4))
    standing = silent.open()
    assert "more than 64 MiB" in endless.send(tool(do="endless")).json["error"]["message"]
    deaf.result(do="sleep")
    sidecar.reload(settings(timeout_s=0.3))

    unread = flooding.open(tool(do="flood", count=300))
    assert silent.send(tool(do="hold")).reason_code == "UPSTREAM_TIMEOUT"
    assert deaf.send(tool(1, padding="x" * 2**21)).reason_code == "UPSTREAM_TIMEOUT"
    assert deaf.send(tool(2)).reason_code == "UPSTREAM_UNREACHABLE"
    wait_for(lambda: flooding.send(rpc("ping", os.urandom(4).hex())).json.get("result"))
    assert b'"result"' not in unread.read()
    silent.send(tool(2, say=[rpc("notifications/tools/list_changed", None)]))
    assert next_event(standing)["method"] == "notifications/tools/list_changed"
