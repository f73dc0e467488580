import asyncio
import hashlib
import re

import pytest
from msgspec import UNSET
from msgspec.structs import replace

from sidecar.collector.api.app import api_application
from sidecar.collector.errors import Failure
from sidecar.collector.server import listening
from sidecar.collector.service import running
from sidecar.collector.startup import Options
from sidecar.console.app import mount
from sidecar.receipts.shipping import ConnectedServer, RegistryUpdate
from tests.collector.rig import ADMIN_TOKEN, DIALECTS, Client
from tests.console.browser import Browser
from tests.console.editor import save, text_of
from tests.console.traffic import DOCUMENT


def test_a_key_is_shown_once_and_agents_follow_their_keys(admin, browser):
    page = browser.submit(browser.get("agents"), "mint", name="ci")
    key = re.search(r"sck_[\w-]+", page.text)[0]
    assert page.headers["Cache-Control"] == "no-store"
    again = browser.submit(page, "mint", name="ci")
    assert again.status == 409 and "sck_" not in again.source + browser.get("agents").source
    assert "has passed" in browser.submit(page, "mint", name="old", expires="2001-01-01").text
    browser.submit(page, "mint", name="next", expires="2999-01-01")
    page = browser.submit(page, "register", name="bot", key="ci")
    assert browser.submit(page, "register", name="bot", key="next").status == 409
    assert "no key has this name" in browser.submit(page, "register", name="other", key="none").text
    browser.submit(browser.get(page.links("bind=")[0]), "register", key="next")
    assert "Revoked" in browser.submit(page, "revoke", name="ci").row(hashlib.sha256(key.encode()).hexdigest()[:12])
    document = admin.get("registry")["document"]
    assert document["agents"] == {"bot": {"key": "next"}} and document["keys"]["next"]["expires"].startswith("2999")
    assert document["keys"]["ci"] == {"sha256": hashlib.sha256(key.encode()).hexdigest(), "disabled": True}


def test_an_agent_that_a_policy_names_is_not_removed(admin, browser):
    policy = {"name": "tools", "type": "tool_allowlist", "allowed_tools": ["a"], "agents": ["pr-bot"]}
    admin.put("registry", {"document": DOCUMENT | {"policies": [policy]}})
    assert "Change that first" in browser.submit(browser.get("agents"), "remove", name="pr-bot").text
    browser.submit(browser.get("agents"), "remove", name="analyst")
    assert admin.get("registry")["document"]["agents"].keys() == DOCUMENT["agents"].keys() - {"analyst"}


def test_a_credential_reaches_its_sidecars_and_no_page(admin, chain, browser):
    def received():
        return chain.client.get("config")["servers"].get("hub", {})

    fields = {"name": "hub", "credential": " canary-secret ", "share_with": "a, side*"}
    pages = [refused := browser.submit(browser.get("servers"), "connect", **fields, url="ftp://hub")]
    assert refused.status == 400 and refused.form("connect")[1]["url"] == "ftp://hub"
    pages.append(browser.submit(refused, "connect", **fields, url="http://127.0.0.1:1/mcp"))
    pages.append(editing := browser.get("servers", name="hub"))
    pages.append(moved := browser.submit(editing, "connect[?].*", url="http://127.0.0.1:2/mcp"))
    assert "Supply the credential again" in moved.text
    pages.append(browser.submit(editing, "connect[?].*", filter_tools="1"))
    assert (received()["credential"], received()["filter_tools"]) == ("canary-secret", True)
    assert browser.submit(editing, "connect[?].*").status == 409 and received()["filter_tools"]
    assert not any("canary" in page.source for page in (*pages, browser.get("policies/1")))
    browser.submit(browser.get("servers", name="hub"), "connect[?].*", no_credential="1")
    assert received().get("credential") is None
    browser.submit(editing, "disconnect")
    assert received() == {}


def test_a_credential_goes_over_plain_http_to_a_public_host_only_with_the_box_ticked(admin, chain, browser):
    """Only the setting is stored: the collector never calls a connected server, and no sidecar runs here."""

    def received():
        return chain.client.get("config")["servers"]

    blank = browser.get("servers")
    assert "Allow plain HTTP to a public host" in blank.text and "allow_plain_http" not in blank.form("connect")[1]
    assert ("input", {"type": "checkbox", "name": "allow_plain_http", "value": "1"}) in blank.tags
    fields = {"name": "hub", "url": "http://hub.example.com/mcp", "credential": "canary", "share_with": "*"}
    refused = browser.submit(blank, "connect", **fields)
    assert (refused.status, "would send a secret in clear" in refused.text, received()) == (400, True, {})

    assert "Saved" in browser.submit(refused, "connect", **fields, allow_plain_http="1").text
    assert admin.get("registry")["servers"]["hub"]["allow_plain_http"] and received()["hub"]["allow_plain_http"]

    action, ticked = browser.get("servers", name="hub").form("connect[?].*")
    assert ticked["allow_plain_http"] == "1"
    unticked = {name: value for name, value in ticked.items() if name != "allow_plain_http"}
    refused = browser.send("POST", action, unticked)
    assert (refused.status, "would send a secret in clear" in refused.text) == (400, True)
    assert received()["hub"]["allow_plain_http"] and "canary" not in refused.source

    secure = {"url": "https://hub.example.com/mcp", "credential": "canary"}
    assert browser.send("POST", action, unticked | secure).status == 303
    assert not received()["hub"].get("allow_plain_http")


def test_tokens_are_for_admins_only(admin, browser):
    page = browser.submit(browser.get("organization"), "tokens", name="ann", role="auditor")
    auditor = Browser(admin.url, admin.tenant)
    auditor.submit(auditor.get(""), "sign-in", token=re.search(r"sct_[\w-]+", page.text)[0])
    for path in ("agents", "servers", "organization", "organization?mode=enforced"):
        seen = auditor.get(path)
        assert seen.status == 200 and not seen.rows[1:]
        assert [given["action"] for _, given in seen.tags if given.get("method") == "post"] == ["/console/sign-out"]
    assert "Revoked" in browser.submit(page, "revoke", name="ann").row("ann")
    assert "sct_" not in browser.get("organization").source


@pytest.mark.parametrize("dialect", DIALECTS)
def test_inbox_is_oldest_first_and_decides_as_the_approver(admin, chain):
    def ask(number):
        call = {"caller": {"key": f"key-{number}"}, "agent": None, "server": "a", "tool": "pay", "digest": "a" * 64}
        shown = {"why": "It is large.", "arguments": '{"amount":9007199254740993.10}'}
        return chain.client.post("approvals", {"call": call, "receipt": "chain:1", "shown": shown})["id"]

    def listed(page):
        return re.findall(r'id="request-(\w+)', page.source)

    ids, browser = [ask(number) for number in range(27)], Browser(admin.url, admin.tenant)
    token = admin.post("tokens", {"name": "ann", "role": "approver", "keys": ["key-0"]})["token"]
    page = browser.submit(browser.get("/"), "sign-in", token=token)
    assert listed(page) + listed(browser.get(page.links("since=")[0])) == ids
    assert '"amount": 9007199254740993.10' in page.text and "Your own call" in page.text
    csrf = page.form("sign-out")[1]
    assert [browser.send("POST", f"approvals/{each}/approve", csrf).status for each in ids[:2]] == [403, 303]
    assert "Denied ann Too much" in browser.submit(page, f"{ids[2]}/deny", note="Too much").row("Too much")
    assert browser.send("POST", f"approvals/{ids[2]}/approve", csrf).status == 409
    assert [admin.get(f"approvals/{each}")["state"] for each in ids[:3]] == ["pending", "approved", "denied"]


def test_edits_keep_what_their_forms_do_not_show(admin, chain, browser):
    shared = {"url": "http://127.0.0.1:1/v1", "share_with": ["side*", "k8s:shop:*"], "credential": "kept"}
    servers = {
        "hub": shared | {"other_endpoints": ["/sse"], "open_paths": ["/up"], "audience": "a", "timeout_s": 9},
        "models": shared | {"provider": True, "prices": {"big-*": {"input": 1.5, "output": 0}}},
    }
    oidc = {"issuer": "https://idp.example.com", "introspection": {"client_id": "007", "client_secret": {}}}
    admin.put("registry", {"document": DOCUMENT | {"oidc": oidc}, "servers": servers, "client_secret": "kept too"})
    before, shown = chain.client.get("config"), admin.get("registry")["servers"]
    for name in servers:
        assert "Saved" in browser.submit(browser.get("servers", name=name), "connect[?].*").text
    browser.submit(browser.get("agents"), "mint", name="new")
    editor = browser.get("policies")
    save(browser, browser.submit(editor, "policies", text=text_of(editor) + "scope_denial: in_band\n"))
    after = chain.client.get("config")
    assert after["version"] == before["version"] + 2 and after["document"]["oidc"] == oidc
    assert (after["servers"], after["client_secret"]) == (before["servers"], "kept too")
    assert admin.get("registry")["servers"] == shown and "chart's values" not in editor.text


def test_a_declaration_replaces_an_edit_only_when_its_own_part_changes(tmp_path):
    def declaring(mode="permissive", credential="one", secret="one", issuer="https://idp.example.com"):
        oidc = {"issuer": issuer, "introspection": {"client_id": "a", "client_secret": {}}}
        hub = ConnectedServer("https://hub.example.com", ("*",), credential)
        return RegistryUpdate(DOCUMENT | {"mode": mode, "oidc": oidc}, {"hub": hub}, client_secret=secret)

    async def main():
        options = Options(state_dir=tmp_path, admin_token=ADMIN_TOKEN)
        async with running(options) as collector:
            tenant = await collector.access.create_tenant("acme")
            await collector.registry.declare(tenant, "file", declaring())
            await collector.registry.apply(tenant, "ann", declaring("enforced"))
        async with running(options) as collector:

            async def after(update):
                await collector.registry.declare(tenant, "file", update)
                now = await collector.registry.config(tenant, "edge")
                return now.version, now.document.get("mode", "off"), now.servers["hub"].credential, now.client_secret

            assert await after(declaring()) == (2, "enforced", "one", "one")
            assert await after(declaring(credential="two", secret="two")) == (3, "enforced", "two", "two")
            await collector.registry.apply(tenant, "ann", declaring("enforced", secret="hers", issuer="https://b.test"))
            assert await after(declaring(credential="two", secret="three")) == (4, "enforced", "one", "hers")
            with pytest.raises(Failure):
                await after(declaring("off", credential="two\n"))
            assert await after(declaring("off", credential="two", secret="three")) == (5, "off", "one", "three")

            await after(replace(declaring(), servers=UNSET))
            async with listening(mount(api_application(collector)), "127.0.0.1:0") as url:
                browser = await asyncio.to_thread(Browser.of, Client(url, "acme", ADMIN_TOKEN))
                return [await asyncio.to_thread(browser.get, path) for path in ("calls", "servers", "agents")]

    assert ["chart's values" in page.text for page in asyncio.run(main())] == [False, False, True]
