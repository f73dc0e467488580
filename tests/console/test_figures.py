import random
import re
import sqlite3
import time
from collections import Counter
from contextlib import closing

import pytest

from sidecar.receipts.format import timestamp
from tests.collector.rig import DIALECTS
from tests.console.traffic import deny, settle


def figure(page, title):
    return int(re.search(rf"<span>{title}</span><b>([\d,]+)", page.source)[1].replace(",", ""))


@pytest.mark.parametrize("dialect", DIALECTS)
def test_figures_equal_the_calls_however_they_arrive_change_and_are_pruned(admin, chain, browser):
    chance, ids = random.Random(1), [f"call-{number}" for number in range(60)]
    for _ in range(300):
        call, who = chance.choice(ids), chance.choice("abc")
        when = timestamp(time.time_ns() - chance.randrange(5 * 86_400) * 10**9)
        fields = {"model": f"tool-{chance.choice('xy')}", "caller": {"key": who}, "session_id": who, "time": when}
        if chance.random() < 0.5:
            settle(chain, call, chance.choice(["PASS", "PASS", "FAIL", "UNKNOWN", "PENDING"]))
        elif chance.random() < 0.3:
            deny(chain, call, **fields)
        else:
            chain.decide(call, **fields)
        if chance.random() < 0.05:
            chain.ship()
    chain.add("summary")
    chain.ship()
    assert chain.send()[0] == 200

    for pruned in (None, "b"):
        if pruned:
            assert admin.post("prune", {"key": pruned})["lines"]
        calls, overview, servers = admin.calls(), browser.get("", period="7d"), browser.get("servers")
        states = Counter(state for call in calls for state in (call["decision"], call["result"]))
        expected = [len(calls), states["deny"], states["FAIL"]]
        assert [figure(overview, title) for title in ("Calls", "Denied", "Failed")] == expected
        assert len(browser.get("calls", failed="true").rows) - 1 == states["FAIL"]
        for tool in ("tool-x", "tool-y"):
            own = Counter(
                s for call in calls if call["tool"] == tool for s in ("all", call["decision"], call["result"])
            )
            rate = own["PASS"] / (own["PASS"] + own["FAIL"] + own["UNKNOWN"])
            cells = f"{tool} {own['all']} {rate:.1%} {own['FAIL']} {own['UNKNOWN']} ≤ 0.7 ms {own['deny']}"
            assert servers.row(tool) == cells
        sessions = Counter(call["session"] for call in calls)
        assert len(browser.get("sessions").rows) - 1 == len(sessions) == (2 if pruned else 3)
        assert {name: figure(browser.get("sessions", id=name), "Calls") for name in sessions} == sessions
        assert figure(browser.get("organization", mode="enforced"), "Past calls") == len(calls)


@pytest.mark.parametrize("dialect", DIALECTS)
def test_last_call_and_p95_come_from_outcomes(chain, browser):
    for number in range(1, 101):
        settle(chain, chain.decide(), duration_us=number * 10_000)
    chain.ship()
    page = browser.get("servers")
    assert "LAST CALL Succeeded" in page.text and page.row("echo") == "echo 100 100% 0 0 ≤ 1.0 s 0"
    settle(chain, chain.decide(), "FAIL")
    deny(chain)
    chain.decide()
    deny(chain, provider="quiet")
    chain.ship()
    text = browser.get("servers").text
    assert re.search("main Not connected here LAST CALL Failed.*quiet Not connected here LAST CALL None yet", text)


@pytest.mark.parametrize("dialect", DIALECTS)
def test_unknown_tokens_and_cost_never_show_as_nothing(chain, browser):
    def ask(agent, sent, cost):
        call = chain.decide(kind="model_call", agent=agent, session_id=agent, model="large")
        settle(chain, call, input_tokens=sent, output_tokens=sent, cached_tokens=None, cost_micros=cost)

    ask("blind", None, None)
    ask("mixed", 1000, 2_500_000)
    ask("mixed", 2**53 - 1, "free")
    cache = {"input_tokens": 100, "output_tokens": 1, "cached_tokens": 40, "cache_write_tokens": 50}
    totals = {
        "embedder": ("100", "PASS", {"input_tokens": 100, "output_tokens": None}),
        "cut-off": ("unknown", "UNKNOWN", {"input_tokens": 100, "output_tokens": None}),
        "cache-within": ("101", "PASS", cache | {"input_includes_cached": True}),
        "cache-apart": ("191", "PASS", cache | {"input_includes_cached": False}),
    }
    for agent, (_, result, usage) in totals.items():
        settle(chain, chain.decide(kind="model_call", agent=agent), result, **usage)
    chain.call(agent="toolish", session_id="mixed")
    chain.ship()
    agents = browser.get("agents")
    assert "1 0 unknown unknown" in agents.row("blind")
    assert "2 0 2,000 + 1 unknown 2.50 + 1 unknown" in agents.row("mixed")
    for agent, (total, _, _) in totals.items():
        assert f"here 1 0 {total} " in agents.row(agent)
    assert "1 0 — —" in agents.row("toolish")
    calls = browser.get("calls", agent="blind")
    assert calls.row("large").endswith("unknown in unknown out unknown")
    assert "unknown input unknown output unknown cached Cost unknown" in browser.get(calls.links(chain.id)[0]).text
    session = browser.get("sessions", id="mixed")
    assert session.row("echo") and "1,000 in 1,000 out 2.50" in session.row("large")


@pytest.mark.parametrize("dialect", DIALECTS)
def test_search_and_paging_miss_nothing(chain, browser):
    for number in range(60):
        chain.call(model=f"Read_{number}", session_id=f"task-{number}")
    deny(chain, model="100%", session_id="task-0")
    chain.ship()

    def everything(path, part, **query):
        pages = [browser.get(path, **query)]
        while older := pages[-1].links("cursor="):
            pages.append(browser.get(older[0]))
        return [link for page in pages for link in page.links(part)]

    assert len(set(found := everything("calls", chain.id, text=" read_"))) == len(found) == 60
    assert len(set(found := everything("sessions", "?id="))) == len(found) == 60
    assert len(everything("calls", chain.id, text="%")) == len(everything("calls", chain.id, decision="deny")) == 1
    assert "No call matches" in browser.get("calls", until="2001-01-01T00:00").text
    assert browser.get("calls", text=f"{chain.id}:1").path.endswith(f"calls/{chain.id}:1")


def test_overview_shows_sidecars_that_are_behind_or_unclosed(collector, admin, chain, browser):
    chain.call()
    chain.ship()
    admin.put("registry", {"document": {"mode": "permissive"}})
    chain.client.post(f"{chain.path}/heartbeat", {"policy_version": 0, "policy_digest": None, "backlog": 1234})
    page = browser.get("")
    assert "Live v0 Behind 1,234" in page.row("pod-1") and "1 behind, backlog 1,234" in page.text
    with closing(sqlite3.connect(collector.state / "collector.db", timeout=30)) as database, database:
        database.execute("UPDATE chains SET seen_us = 1 WHERE name = ?", [chain.id])
    assert figure(browser.get(""), "Unclosed chains") == 1 and "Unclosed" in browser.get("sidecars").row("pod-1")


def test_a_receipt_that_was_edited_in_the_database_is_not_verified(collector, chain, browser):
    chain.call()
    chain.ship()
    page = browser.get(f"calls/{chain.id}:2")
    assert "Verified" in page.row("Decision") and "Verified" in page.row("Outcome") and "PASS" in page.row("UPSTREAM")
    with closing(sqlite3.connect(collector.state / "collector.db", timeout=30)) as database, database:
        database.execute(
            "UPDATE entries SET line = ? WHERE line = ?", [chain.lines[1].replace(b"echo", b"evil"), chain.lines[1]]
        )
    page = browser.get(f"calls/{chain.id}:2")
    assert "Not verified" in page.row("Decision") and "Verified" in page.row("Outcome")
