import itertools
import re

import pytest

from sidecar.console.text import money, share, visible
from tests.collector.rig import DIALECTS
from tests.console.browser import Browser
from tests.console.traffic import DOCUMENT, deny, settle

HOSTILE = "\"'><script x=`1`>{{7*7}}</textarea></title>\u202e\u200b\U000e0041\x1b\0 &amp; ../?#"
PAGES = ["", "sidecars", "calls", "sessions", "approvals", "agents", "servers", "policies", "organization"]


def is_clean(page):
    assert page.status < 500, page.path
    assert "default-src 'none'" in page.headers["Content-Security-Policy"]
    assert not re.search("[\u202e\u200b\U000e0041\x1b\0]", page.source), page.path
    assert [given for tag, given in page.tags if tag in ("script", "style") and "src" not in given] == []
    for _, given in page.tags:
        assert not any(name == "style" or (name.startswith("on") and name != "open") for name in given), page.path
        for name in {"href", "src", "action", "formaction"} & given.keys():
            assert re.match("/console/|#", given[name]), page.path
    return True


@pytest.mark.parametrize("dialect", DIALECTS)
def test_what_agents_write_stays_visible_text_on_every_page(admin, chain, browser):
    admin.put("registry", {"document": DOCUMENT})
    names = dict.fromkeys(("provider", "model", "session_id"), HOSTILE)
    settle(chain, chain.decide(**names, agent="pr-bot"), "FAIL")
    checks = [{"name": HOSTILE, "result": HOSTILE, HOSTILE[:9]: [HOSTILE, {"a": HOSTILE}], "b": {"c": HOSTILE}}]
    deny(chain, **names, agent=HOSTILE, reason=HOSTILE, caller={"subject": HOSTILE}, checks=checks)
    odd = chain.decide(provider=[1], model=None, agent=7, caller="x", session_id={}, decision=HOSTILE, checks=[])
    settle(chain, odd, HOSTILE, HOSTILE, side_effect=[], response_digest=[HOSTILE])
    for checks in (None, "x", {"a": 1}, [None, 7, {}, {"name": [], "result": []}]):
        chain.add("outcome", call=chain.decide(checks=checks), checks=checks)
    chain.add("decision")
    chain.ship()
    call = {"caller": {"key": HOSTILE}, "agent": HOSTILE, "server": HOSTILE, "tool": HOSTILE, "digest": "a" * 64}
    chain.client.post("approvals", {"call": call, "receipt": HOSTILE, "shown": {"why": HOSTILE, "arguments": HOSTILE}})

    pages = {path: browser.get(path) for path in (*PAGES, "policies?suggest=1", "organization?mode=enforced")}
    details = "/calls/|sessions[?]id|servers[?]name"
    for link in {link for page in pages.values() for link in page.links("") if re.search(details, link)}:
        pages[link] = browser.get(link)
    assert len(pages) >= len(PAGES) + 8
    assert all(page.status == 200 and is_clean(page) for path, page in pages.items() if "%E2%80%A6" not in path)
    for path in ("", "calls", "sessions", "approvals", "agents", "servers"):
        assert "<script x=" in pages[path].text and "<mark>⟨U+202E⟩</mark>" in pages[path].source, path
    assert "invisible or direction-changing" in pages["approvals"].text


def test_empty_pages_say_what_to_do_next(admin):
    admin.role("approver")
    browser = Browser.of(admin)
    for page in map(browser.get, PAGES):
        assert page.status == 200 and is_clean(page)
        assert 'empty"' in page.source or "Preview permissive" in page.text, page.path


@pytest.mark.parametrize("dialect", DIALECTS)
def test_no_address_makes_a_page_fail(browser):
    parameters = {
        "": "period saved",
        "sidecars": "after",
        "calls": "cursor since failed",
        "sessions": "id cursor",
        "approvals": "since",
        "servers": "name",
        "policies": "restore before",
        "organization": "mode",
    }
    for path, names in parameters.items():
        for name, value in itertools.product(names.split(), (HOSTILE, "9" * 30, "1_" + "9" * 19)):
            assert is_clean(browser.get(path, **{name: value}))
    assert [browser.get(path).status for path in ("calls/a:1", "calls/a:b", "policies/9", "x")] == [404, 400, 404, 404]


@pytest.mark.parametrize("hidden", "\u202e\u2066\u200d\u00ad\u00a0\u3164\ufe0f\u2028\n\U000e0100\U000e0041")
def test_a_character_that_draws_nothing_is_shown(hidden):
    assert visible(f"naïve 名{hidden}") == f"naïve 名⟨U+{ord(hidden):04X}⟩"


def test_rounding_never_makes_a_little_into_nothing():
    assert (share(999_999, 10**6), share(1, 10**6), share(0, 0)) == ("99.9%", "<0.1%", "—")
    assert (money(1), money(0), money(None)) == ("0.000001", "0.00", "unknown")
