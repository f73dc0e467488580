import random
import re
from collections import Counter

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sidecar.collector.figures import Case
from sidecar.console import drafts
from sidecar.console.learning import replay_cases
from sidecar.policy.decide import Policy
from sidecar.policy.document import Document
from sidecar.policy.replay import replay
from tests.console.browser import Browser
from tests.console.editor import save, text_of
from tests.console.traffic import DOCUMENT, deny

RULE = {"name": "no-main", "type": "rule", "when": 'args.branch == "main"', "effect": "deny"}


def allowing(name, *tools, **filters):
    return {"name": name, "type": "tool_allowlist", "allowed_tools": list(tools), **filters}


@pytest.fixture
def stored(admin):
    admin.put("registry", {"document": DOCUMENT})
    return lambda: admin.get("registry")["document"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("mode: permissive\r\npolices: []", "Line 2: polices: unknown key. Did you mean policies"),
        ("mode: off\n\nagents:\n  bot: {key: none}", "Line 4: agents.bot.key: no key has this name"),
        ("policies:\n- {name: a, type: rule, when: 'args.', effect: deny}", "Line 2: policies[0].when:"),
        ("mode: off\nservers: {a: {command: [sh]}}", "Line 2: servers: this is not policy"),
        ("oidc: {issuer: 'https://idp.example.com', jwks_file: keys.json}", "cannot name a file"),
        ("policies: [{name: a, type: tool_pins, file: pins.json}]", "cannot name a file"),
        (
            "oidc: {issuer: 'https://idp.example.com', introspection: {client_id: a, client_secret: {env: HOME}}}",
            "cannot name a file or variable",
        ),
        ("- a", "Line 1:"),
        (" ", "the policy is empty"),
    ],
)
def test_a_fault_is_shown_in_place_and_the_text_is_kept(browser, text, message):
    page = browser.submit(browser.get("policies"), "policies", text=text)
    assert page.status == 400 and message in page.text and text_of(page) == text.replace("\r", "")


def test_only_what_was_reviewed_is_saved(browser, stored, chain):
    for tool in ("echo", "echo", "drop", "drop", "drop"):
        chain.call(agent="pr-bot", model=tool)
    chain.ship()
    draft = drafts.write(DOCUMENT | {"policies": [allowing("tools", "echo")]})
    page = browser.submit(browser.get("policies"), "policies", text="\ufeff" + draft.replace("\n", "\r\n"))
    assert page.row("drop") == "3 pr-bot main drop Allowed Denied TOOL_NOT_ALLOWED" and stored() == DOCUMENT
    page.form("policies")[1]["text"] = draft.replace("echo", "drop")
    page = save(browser, page)
    assert page.row("echo").startswith("2 pr-bot") and stored() == DOCUMENT
    assert "Saved" in save(browser, page).text and stored()["policies"] == [allowing("tools", "drop")]


def test_two_editors_lose_nothing_of_each_other(admin, browser, stored):
    base = DOCUMENT | {"policies": [allowing("both", "a"), RULE]}
    admin.put("registry", {"document": base})
    other = Browser.of(admin.role("admin", "other"))
    mine = base | {"policies": [allowing("both", "mine"), RULE, allowing("new", "b")]}
    theirs = base | {"policies": [allowing("both", "theirs")], "anonymous": True}
    first, second = (
        b.submit(b.get("policies"), "policies", text=drafts.write(d)) for b, d in ((other, theirs), (browser, mine))
    )
    save(other, first)
    page = save(browser, second)
    assert page.status == 409 and stored() == theirs
    assert "other saved version 3" in page.text and "You both changed policies.both" in page.text
    save(browser, page)
    assert stored() == theirs | {"policies": [allowing("both", "mine"), allowing("new", "b")]}


def test_rolling_back_revives_no_key(admin, browser, stored):
    admin.put("registry", {"document": DOCUMENT | {"policies": [RULE]}})
    browser.submit(browser.get("agents"), "revoke", name="ci")
    assert "+ true" in browser.get("policies/3").text
    save(browser, browser.get(browser.get("policies").links("restore=1")[0]))
    assert "policies" not in stored() and stored()["keys"]["ci"]["disabled"]


def test_suggestion_narrows_observed_agents_and_keeps_the_rest(admin, browser, stored, chain):
    kept = [allowing("idle", "x", agents=["analyst"]), RULE]
    admin.put("registry", {"document": DOCUMENT | {"policies": [allowing("old", "*", agents=["pr-bot"]), *kept]}})
    assert "nothing to suggest" in browser.get("policies", suggest=1).text
    for agent, tool in (("pr-bot", "*"), ("pr-bot", "read\u202e"), ("stranger", "x"), ("stranger", "x")):
        chain.call(agent=agent, model=tool)
    deny(chain, agent="pr-bot", model="drop")
    chain.call(agent="pr-bot", kind="model_call")
    chain.ship()
    page = browser.get("policies", suggest=1)
    assert "made them: 2 of the calls" in page.text
    save(browser, page)
    tools = allowing("pr-bot-tools", "main__[*]", "main__read\u202e", agents=["pr-bot"])
    models = {
        "name": "pr-bot-models",
        "type": "model_allowlist",
        "agents": ["pr-bot"],
        "allowed_models": ["main__echo"],
    }
    assert stored()["policies"] == [tools, models, *kept]


def test_preview_holds_model_calls_to_model_allowlists(admin, browser, chain):
    models = {"name": "models", "type": "model_allowlist", "providers": ["open*"], "allowed_models": ["small"]}
    admin.put(
        "registry",
        {"document": DOCUMENT | {"policies": [allowing("tools", "*"), models, RULE | {"servers": ["open*"]}]}},
    )
    for provider, model in (("openai", "small"), ("openai", "large"), ("other", "small")):
        chain.call(agent="pr-bot", kind="model_call", provider=provider, model=model)
    chain.call(agent="pr-bot", model="large")
    chain.ship()
    assert sorted(browser.get("organization", mode="enforced").rows[1:]) == [
        f"1 pr-bot {call} Allowed Denied MODEL_NOT_ALLOWED" for call in ("openai large", "other small")
    ]


def test_mode_switches_only_as_it_was_previewed(admin, browser, stored, chain):
    chain.call(agent="pr-bot")
    chain.ship()
    page = browser.get("organization", mode="enforced")
    assert page.row("echo") == "1 pr-bot main echo Allowed Denied TOOL_NOT_ALLOWED"
    pace = {"name": "pace", "type": "rate_limit", "calls": 1, "per_s": 1}
    admin.put("registry", {"document": DOCUMENT | {"policies": [allowing("tools", "echo"), pace]}})
    page = browser.submit(page, "mode[?].*")
    assert (page.status, stored()["mode"]) == (409, "permissive") and "Newly denied 0" in page.text
    assert "Undetermined 1" in page.text
    browser.submit(page, "mode[?].*")
    assert stored()["mode"] == "enforced" and len(stored()["policies"]) == 2


def test_replay_of_counts_equals_replay_of_every_call():
    chance, cases = random.Random(2), []
    for _ in range(300):
        who = {"agent": chance.choice(["pr-bot", "analyst", None]), "caller": {"key": chance.choice(["ci", "data"])}}
        what = {"kind": "tool_call", "provider": "main", "model": chance.choice("abc")}
        how = {"decision": chance.choice(["allow", "deny", "escalate"]), "checks": [{"name": "RULE", "result": "PASS"}]}
        cases.append(Case(who | what | how, chance.randint(1, 6), 0))
    document = DOCUMENT | {"mode": "enforced", "policies": [allowing("tools", "a", "b"), RULE | {"tools": ["b"]}]}
    calls = [case.payload for case in cases for _ in range(case.calls)]
    payloads = (call | {"type": "decision", "call": str(at)} for at, call in enumerate(calls))

    def counts(found):
        groups = (*found.changed, *found.undetermined)
        return found.calls, Counter({msgspec.structs.astuple(group)[:7]: group.calls for group in groups})

    assert counts(replay_cases(document, cases)) == counts(
        replay(Policy(msgspec.convert(document, Document)), payloads)
    )


_TEXT = st.text(
    st.characters(exclude_categories=["Cc", "Cs"], include_characters="\n\t", exclude_characters="\u201c\u2018"),
    min_size=1,
)
_TRICKY = st.sampled_from(["null", "~", "off", "007", "*", "a: b", "# a", "it's", '"\\', "-", "a,b", " a", "\ufeff"])


@settings(derandomize=True, max_examples=60, deadline=None, database=None)
@given(st.lists(_TEXT | _TRICKY, min_size=1, max_size=8))
def test_any_document_survives_the_editor(tools):
    document = DOCUMENT | {"policies": [allowing("tools", *tools), RULE | {"message": tools[0]}]}
    text = drafts.write(document)
    assert drafts.read(text) == document and re.sub("\n", "", text).isprintable()
