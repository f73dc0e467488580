import asyncio
import hashlib
import shutil
import signal
import sqlite3
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, closing
from pathlib import Path

import pytest
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext

from sidecar.collector.api.app import api_application
from sidecar.collector.errors import Failure
from sidecar.collector.schema import metadata
from sidecar.collector.search import Query
from sidecar.collector.server import listening
from sidecar.collector.service import running
from sidecar.collector.startup import Options
from sidecar.proxy.errors import StartError
from sidecar.receipts.shipping import Code, Enrolment, NewToken
from tests.collector.rig import ADMIN_TOKEN, MASTER_KEY, Chain, Client, Postgres
from tests.harness import wait_for

SAMPLE = Path(__file__).with_name("sample")
"""A database of the first schema. Never make it again: a later schema must migrate it."""


def in_process(work=None, **options):
    async def main():
        async with running(Options(**options)) as collector:
            return work and await work(collector)

    return asyncio.run(main())


def test_first_start_needs_no_set_up_and_serves_tls(make_collector, authority):
    pem = authority.issued
    collector = make_collector("--tls-cert", pem, "--tls-key", pem, env={"SIDECAR_ADMIN_TOKEN": None}).start()
    token = (collector.state / "admin.token").read_text().strip()

    request = urllib.request.Request(f"{collector.url}/v1/whoami", headers={"Authorization": f"Bearer {token}"})
    with urllib.request.urlopen(request, timeout=10, context=authority.client_context) as reply:
        assert b'"spans_tenants":true' in reply.read()

    assert {file.stat().st_mode & 0o077 for file in collector.state.iterdir()} == {0}
    assert (collector.state / ".gitignore").read_text() == "*\n"
    assert collector.stop() == 0
    assert token not in collector.log.read_text()


def test_keys_that_do_not_match_the_database_stop_the_start(tmp_path):
    in_process(state_dir=tmp_path)
    (key := tmp_path / "master.key").rename(tmp_path / "kept")

    for master_key, cause in [(None, "is missing"), (MASTER_KEY, "not to this one"), ("short", "under 32")]:
        with pytest.raises(StartError, match=cause):
            in_process(state_dir=tmp_path, master_key=master_key)

    assert not key.exists()
    key.write_bytes(b"\xef\xbb\xbf" + (tmp_path / "kept").read_bytes().replace(b"\n", b"\r\n"))
    in_process(state_dir=tmp_path)


def test_database_that_cannot_be_used_stops_the_start(tmp_path):
    (tmp_path / "text").write_text("not a database" * 100)
    in_process(state_dir=tmp_path)
    with closing(sqlite3.connect(tmp_path / "collector.db")) as connection, connection:
        connection.execute("UPDATE alembic_version SET version_num = '9999'")

    for database, cause in [(None, "newer version"), (tmp_path / "text", "not a database")]:
        with pytest.raises(StartError, match=cause):
            in_process(state_dir=tmp_path, database=database)


def test_new_admin_token_replaces_the_old(tmp_path):
    async def work(collector):
        assert (await collector.access.authenticate("second")).tenant is None
        with pytest.raises(Failure):
            await collector.access.authenticate("first")

    in_process(state_dir=tmp_path, admin_token="first")
    in_process(work, state_dir=tmp_path, admin_token="second")
    in_process(work, state_dir=tmp_path)


def test_sample_database_still_opens(make_collector, tmp_path):
    collector = make_collector(env={"SIDECAR_MASTER_KEY": MASTER_KEY})
    collector.state.mkdir()
    with closing(sqlite3.connect(collector.state / "collector.db")) as connection:
        connection.executescript((SAMPLE / "collector.sql").read_text())
    admin = collector.start().client("acme")

    [call] = admin.calls(tool="echo", session="session-1")
    salt = bytes.fromhex(admin.get("chains/sample/receipts/1/salt")["salt"])

    assert hashlib.sha256(salt + b"{}").hexdigest() == call["decision_payload"]["request_digest"]
    assert admin.role("sidecar", "edge-2").get("config")["servers"]["github"]["credential"] == "sample"
    assert admin.verify_export(tmp_path / "export", "--checkpoint", SAMPLE / "checkpoint").returncode == 0


def test_standing_retention_and_limits_in_process(tmp_path):
    chain = Chain(Client(None, "acme", None))
    chain.call()

    async def fill(collector):
        tenant = await collector.access.create_tenant("acme")
        await collector.chains.enrol(tenant, "edge", chain.id, Enrolment(**chain.enrolment))
        await collector.ingest.take(tenant, "edge", chain.id, b"".join(chain.lines))
        return tenant

    async def work(collector):
        async with asyncio.timeout(30):
            while (await collector.search.find(tenant, Query())).calls:
                await asyncio.sleep(0.01)
        collector.tails.limit, collector.batch_bytes.limit = 1, 10
        token = (await collector.access.create(tenant, "test", NewToken("edge", "sidecar"))).token
        async with listening(api_application(collector), "127.0.0.1:0") as url:
            await asyncio.to_thread(exceed, Client(url, "acme", ADMIN_TOKEN), Client(url, "acme", token))

    def exceed(admin, edge):
        assert [(entry["by"], entry["reason"]) for entry in admin.entries("prune")] == [("(collector)", "age")]
        assert chain.send(client=edge)[1]["error"] == "UNAVAILABLE"
        with admin.events("calls/tail"):
            assert admin.refused("GET", "calls/tail")["error"] == "UNAVAILABLE"

        def is_free():
            with admin.open("GET", "calls/tail") as reply:
                return reply.status == 200

        wait_for(is_free)

    tenant = in_process(fill, state_dir=tmp_path, admin_token=ADMIN_TOKEN)
    in_process(work, state_dir=tmp_path, retain_days=1e-9)


@pytest.mark.filterwarnings("ignore:.*expression-based index")
def test_migrations_give_the_schema(new_database, tmp_path):
    async def work(collector):
        async with collector.store.database.writing() as connection:
            return await connection.run_sync(lambda sync: compare_metadata(MigrationContext.configure(sync), metadata))

    assert in_process(work, state_dir=tmp_path, database=new_database()) == []


@pytest.mark.parametrize("lands", [False, True])
def test_failed_commit_is_not_acknowledged_and_can_be_repeated(new_database, tmp_path, monkeypatch, lands):
    chain = Chain(Client(None, "acme", None))
    chain.call()

    async def work(collector):
        tenant, database = await collector.access.create_tenant("acme"), collector.store.database
        await collector.chains.enrol(tenant, "edge", chain.id, Enrolment(**chain.enrolment))
        transaction = database._transaction

        @asynccontextmanager
        async def failing():
            async with transaction() as connection:
                yield connection
                if not lands:
                    raise ConnectionResetError
            raise ConnectionResetError

        with monkeypatch.context() as patch, pytest.raises(Failure) as caught:
            patch.setattr(database, "_transaction", failing)
            await collector.ingest.take(tenant, "edge", chain.id, b"".join(chain.lines))
        assert caught.value.code == Code.UNAVAILABLE
        assert (await collector.chains.one(tenant, chain.id)).receipts == 3 * lands
        await collector.ingest.take(tenant, "edge", chain.id, b"".join(chain.lines))
        return b"".join([page async for page in collector.proofs.run(tenant, 0, None, None)])

    log = in_process(work, state_dir=tmp_path, database=new_database())
    assert [log.count(line) for line in chain.lines] == [1, 1, 1]


def test_restored_backup_is_reported_refilled_and_signs_no_contradiction(
    make_collector, new_database, request, tmp_path
):
    collector = make_collector(database=new_database()).start()
    admin = collector.tenant()
    chain = Chain(admin.role("sidecar")).enrol()
    admin.put("registry", {"servers": {"a": {"url": "https://a.example", "credential": "s", "share_with": ["*"]}}})
    chain.call()
    chain.ship()
    (before := tmp_path / "checkpoint").write_bytes(admin.get("log/checkpoint"))
    if collector.database:
        postgres = request.getfixturevalue("postgres")
        postgres.run("pg_dump", "--format=custom", "--file=backup", collector.database)
    else:
        with closing(sqlite3.connect(collector.state / "collector.db")) as live:
            live.execute("VACUUM INTO ?", [str(tmp_path / "backup")])
    admin.role("auditor")
    chain.call()
    ack = chain.ship()["ack"]
    admin.checkpoint()

    with chain.client.events("events") as events:
        assert collector.stop() == 0
        assert [event["event"] for event in events] == ["config"]
    if collector.database:
        collector.database = new_database()
        postgres.run("pg_restore", "--dbname", collector.database, "backup")
    else:
        assert [file.name for file in collector.state.glob("collector.db*")] == ["collector.db"]
        shutil.copy(tmp_path / "backup", collector.state / "collector.db")
    collector.start()

    assert chain.client.get("config")["servers"]["a"]["credential"] == "s"
    chain.call()
    assert chain.send(5)[1]["position"]["next_seq"] == 3
    for _ in range(2):
        chain.client.post(f"{chain.path}/rollback", {"ack": ack})
    assert [(each["kind"], each["seq"], each["held"], each["proven"]) for each in admin.get("incidents")] == [
        ("rollback", 4, 3, True)
    ]
    assert admin.refused("GET", "log/checkpoint")["error"] == "LOG_ROLLED_BACK"
    assert chain.send(3)[0] == 200
    assert admin.refused("GET", "log/manifest")["error"] == "LOG_ROLLED_BACK"

    [kept] = (collector.state / "checkpoints").iterdir()
    after = kept.rename(tmp_path / "after")
    assert admin.verify_export(tmp_path / "one", "--checkpoint", before).returncode == 0
    assert admin.verify_export(tmp_path / "two", "--checkpoint", after).returncode == 1
    assert len(admin.calls()) == 3


def test_replicas_start_together_and_serve_one_log(make_collector, postgres, tmp_path):
    database = postgres.database()
    one, two = [each.ready() for each in [make_collector(database=database).launch() for _ in range(2)]]
    admin = one.tenant()
    edge = admin.role("sidecar")
    chains = [Chain(edge).enrol() for _ in range(3)]
    for chain in chains:
        for _ in range(15):
            chain.call()

    def ship(chain, replica):
        for end in range(1, len(chain.lines) + 1, 2):
            assert chain.send(max(end - 2, 0), end, edge.at(replica))[0] == 200
        return admin.at(replica).checkpoint()

    with ThreadPoolExecutor(6) as pool:
        checkpoints = list(pool.map(ship, chains * 2, [one, two] * 3))
    one.stop(signal.SIGKILL)

    assert len(admin.at(two).calls()) == 45
    assert admin.at(two).checkpoint() == max(checkpoints, key=lambda checkpoint: checkpoint.size)
    assert admin.at(two).verify_export(tmp_path / "export").returncode == 0
    one.start()
    with edge.at(two).events("events") as events:
        assert next(events)["data"] == {"version": 0}
        admin.put("registry", {"document": {"mode": "enforced"}})
        assert next(events)["data"] == {"version": 1}
        admin.ok("DELETE", "tokens/sidecar")
        assert [event["event"] for event in events] == ["revoked"]
    assert "master key" in make_collector(database=database, env={"SIDECAR_MASTER_KEY": None}).refusal()


def test_database_outage_is_a_pause(make_collector, request):
    request.addfinalizer((postgres := Postgres()).remove)
    collector = make_collector(database=postgres.database()).start()
    admin = collector.tenant()
    chain = Chain(admin.role("sidecar")).enrol()
    chain.ship()
    chain.call()

    postgres.stop()
    try:
        assert chain.send()[1]["error"] == "UNAVAILABLE"
        assert (admin.send("GET", "/readyz")[0], admin.send("GET", "/healthz")[0]) == (503, 200)
    finally:
        postgres.start()

    wait_for(lambda: admin.send("GET", "/readyz")[0] == 200)
    assert chain.send(1)[1]["position"]["next_seq"] == 3
