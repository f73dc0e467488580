import asyncio
import copy
import random

import msgspec

from sidecar.collector import chains, search
from sidecar.collector.log import Store
from sidecar.collector.service import running
from sidecar.collector.startup import Options
from sidecar.receipts.shipping import Enrolment
from tests.collector.rig import MASTER_KEY, Chain, Client

FIELDS = {"agent": "agent", "server": "provider", "tool": "model", "session": "session_id"}
FIELDS |= {name: name for name in ("kind", "decision", "reason")}


def at(second):
    return f"2026-01-01T00:00:{second:02}.000000Z"


def test_any_filter_pages_through_exactly_its_calls(new_database, tmp_path, monkeypatch):
    monkeypatch.setattr(search, "RECENT_CALLS", 30)
    chance, chain, made = random.Random(7), Chain(Client(None, "acme", None)), []
    for _ in range(150):
        call = {name: chance.choice("aab") for name in (*FIELDS, "caller")} | {"time": at(chance.randrange(20))}
        caller = {chance.choice(["key", "subject", "client"]): call["caller"]}
        made.append(call | {"receipt": f"{chain.id}:{len(chain.lines)}"})
        chain.decide(**{field: call[name] for name, field in FIELDS.items()}, caller=caller, time=call["time"])
    made = sorted(made, key=lambda call: call["time"])[::-1]

    async def main():
        async with running(Options(state_dir=tmp_path, database=new_database(), master_key=MASTER_KEY)) as collector:
            tenant = await collector.access.create_tenant("acme")
            await collector.chains.enrol(tenant, "edge", chain.id, Enrolment(**chain.enrolment))
            await collector.ingest.take(tenant, "edge", chain.id, b"".join(chain.lines))
            for _ in range(40):
                wanted = {name: chance.choice("ab") for name in chance.sample([*FIELDS, "caller"], chance.randrange(4))}
                period = dict(chance.sample([("since", at(4)), ("until", at(15))], chance.randrange(3)))
                found, cursor, limit = [], {}, chance.choice([7, 100])
                while cursor.get("cursor", True):
                    query = msgspec.convert(wanted | period | cursor | {"limit": limit}, search.Query)
                    page = await collector.search.find(tenant, query)
                    found, cursor = found + [call.receipt for call in page.calls], {"cursor": page.next}
                assert found == [
                    call["receipt"]
                    for call in made
                    if call | wanted == call and period.get("since", "") <= call["time"] < period.get("until", "3")
                ]

            chain.decide()
            await collector.ingest.take(tenant, "edge", chain.id, chain.lines[-1])
            newest = search.Query(limit=1)
            assert (await collector.search.find(tenant, newest)).calls[0].result == "OPEN"
            monkeypatch.setattr(chains, "GONE_S", -1)
            assert (await collector.search.find(tenant, newest)).calls[0].result == "UNKNOWN"
            assert (await collector.chains.one(tenant, chain.id)).state == "gone"

    asyncio.run(main())


def test_search_that_finds_nothing_does_not_read_a_longer_session_for_longer(tmp_path, monkeypatch):
    monkeypatch.setattr(search, "RECENT_CALLS", 10)
    chain, steps = Chain(Client(None, "acme", None)), []

    async def main():
        async with running(Options(state_dir=tmp_path)) as collector:
            tenant, database = await collector.access.create_tenant("acme"), collector.store.database
            await collector.chains.enrol(tenant, "edge", chain.id, Enrolment(**chain.enrolment))

            async def counted(query):
                """Count the instructions that SQLite runs."""
                async with database.writing() as connection:
                    driver = (await connection.get_raw_connection()).driver_connection
                    await driver.set_progress_handler(lambda: steps.append(1), 100)
                    rows = (await connection.execute(query)).all()
                    await driver.set_progress_handler(None, 0)
                return rows

            async def work_after(calls):
                for _ in range(calls):
                    chain.decide(session_id="long")
                    chain.settle(chain.decide(agent="other"), "FAIL")
                await collector.ingest.take(tenant, "edge", chain.id, b"".join(chain.lines))
                steps.clear()
                for wanted in ({"agent": "other"}, {"tool": "none"}, {"failed": True}):
                    assert not (await collector.search.find(tenant, search.Browsing(session="long", **wanted))).calls
                return len(steps)

            counting = copy.copy(database)
            counting.rows = counted
            collector.search = search.Search(Store(counting, collector.store.keys), collector.chains)
            short = await work_after(10)
            assert short > 0 and await work_after(150) <= short + 3

    asyncio.run(main())


def test_last_decision_and_last_outcome_stand_however_they_are_batched(admin, chain):
    for together in (True, False):
        first = len(chain.lines)
        call = chain.decide(decision="escalate", reason="APPROVAL_PENDING")
        chain.decide(call)
        chain.settle(call, "PENDING")
        chain.settle(call, "FAIL")
        seen = []
        for end in [first + 4] if together else range(first + 1, first + 5):
            chain.send(0, end)
            seen.append(admin.calls()[0]["result"])

        assert seen == (["FAIL"] if together else [None, "OPEN", "PENDING", "FAIL"])
        found = admin.calls(decision="allow")[0]
        assert (found["receipt"], found["outcome_receipt"]) == (f"{chain.id}:{first + 1}", f"{chain.id}:{first + 3}")
        assert admin.get(f"{chain.path}/receipts/{first}")["call"] == found
    assert len(admin.calls()) == 2 and admin.calls(reason="APPROVAL_PENDING") == []


def test_open_call_of_a_closed_chain_is_unknown(admin, chain):
    chain.decide()
    chain.decide(via="endpoint")
    chain.add("close")
    chain.ship()
    assert [call["result"] for call in admin.calls()] == [None, "UNKNOWN"]
    assert admin.get(chain.path)["state"] == "closed"


def test_tail_follows_matching_calls_and_resumes(admin, chain):
    chain.call()
    chain.ship()
    with admin.events("calls/tail", tool="echo", session="session-1") as tail:
        chain.call(model="other")
        chain.call(session_id="other")
        call = chain.decide()
        chain.ship()
        opened = next(tail)
        chain.settle(call)
        chain.ship()
        settled = next(tail)

    assert [(event["data"]["decision_payload"]["call"], event["data"]["result"]) for event in (opened, settled)] == [
        (call, "OPEN"),
        (call, "PASS"),
    ]
    with admin.events("calls/tail", headers={"Last-Event-ID": opened["id"]}) as tail:
        assert next(tail) == settled
