import asyncio
import re
import sqlite3
from contextlib import closing

import pytest

from sidecar.collector.api.app import api_application
from sidecar.collector.schema import metadata
from sidecar.collector.server import listening
from sidecar.collector.service import running
from sidecar.collector.startup import Options
from sidecar.console.app import PAGES, mount, sign_in_link
from tests.collector.rig import ADMIN_TOKEN, Client
from tests.console.browser import Browser

GUARDED = [page for page in PAGES if page.roles]


def address(page, tenant):
    return re.sub(r"{[^}]+}", "1", page.path.replace("{tenant}", tenant).replace("{verdict:approve|deny}", "deny"))


def test_signing_in_leads_to_the_page_that_was_asked_for(admin):
    token, browser = admin.role("auditor").token, Browser(admin.url, admin.tenant)
    form = browser.get("", period="7d")
    refused = browser.submit(form, "sign-in", token="sct_wrong-token")
    assert refused.status == 401 and "unknown or revoked" in refused.text and "sct_wrong" not in refused.source
    page = browser.submit(refused, "sign-in", token=f" {token}\n")
    assert (page.status, page.path) == (200, f"/console/t/{admin.tenant}/?period=7d")
    assert token not in browser.cookie + page.source


@pytest.mark.parametrize("wanted", ["//example.com", "https://example.com/console/t/a", "/console/t/a\r\nX: y", "/\\a"])
def test_signing_in_never_leads_elsewhere(admin, wanted):
    page = Browser(admin.url).send("POST", "/console/sign-in", {"token": admin.token, "next": wanted})
    assert page.headers["Location"] == "/console/"


def test_the_cookie_is_kept_from_scripts_other_sites_and_plain_http(admin):
    browser, fields = Browser(admin.url), {"token": admin.token}
    plain = browser.send("POST", "/console/sign-in", fields).headers["Set-Cookie"]
    assert "HttpOnly" in plain and "SameSite=Lax" in plain and "Secure" not in plain
    proxied = browser.send("POST", "/console/sign-in", fields, Origin="https://a.example", Sec_Fetch_Site="same-origin")
    assert "Secure" in proxied.headers["Set-Cookie"]


def test_a_sidecar_cannot_sign_in(admin, chain):
    page = Browser(admin.url).send("POST", "/console/sign-in", {"token": chain.client.token})
    assert page.status == 403 and "Set-Cookie" not in page.headers


def test_a_login_ends_with_its_token_even_if_the_name_is_used_again(admin):
    browser = Browser.of(admin.role("auditor", "ann"))
    assert "Overview" in browser.get("").text
    admin.ok("DELETE", "tokens/ann")
    admin.role("auditor", "ann")
    assert browser.get("").path.startswith("/console/sign-in")


def test_a_copy_of_the_cookie_ends_at_signing_out(browser):
    cookie = browser.cookie
    browser.submit(browser.get(""), "sign-out")
    browser.cookie = cookie
    assert browser.get("").path.startswith("/console/sign-in")


@pytest.mark.parametrize("dialect", ["postgres"])
def test_a_login_works_on_every_replica(collector, make_collector, browser):
    second = make_collector(database=collector.database).start()
    page, browser.url = browser.get(""), second.url
    assert "Overview" in browser.get("").text
    assert browser.submit(page, "sign-out").path == "/console/sign-in"


def test_every_page_holds_to_its_login_role_and_tenant(collector, admin):
    outsider = Browser.of(collector.tenant().role("admin"))
    people = {role: Browser.of(admin.role(role)) for role in ("auditor", "approver")}

    def status(browser, page):
        csrf = browser.get("/console/tenants").form("sign-out")[1] if page.method == "POST" else None
        return browser.send(page.method, address(page, admin.tenant), csrf).status

    for page in GUARDED:
        stranger = Browser(admin.url).send(page.method, address(page, admin.tenant))
        assert stranger.headers["Location"].startswith("/console/sign-in"), page.path
        if "{tenant}" in page.path:
            assert status(outsider, page) == 403, page.path
            if page.method == "POST":
                assert status(people["auditor"], page) == 403, page.path
            if not re.search("approvals|{rest", page.path):
                assert status(people["approver"], page) == 403, page.path
    assert outsider.get("/console/t/no-such-tenant/").status == 403


def test_every_form_needs_its_token_and_the_consoles_origin(browser, admin):
    own, others = (each.get("").form("sign-out")[1] for each in (browser, Browser.of(admin)))
    for path in (address(page, admin.tenant) for page in GUARDED if page.method == "POST"):
        for fields in ({}, others, {"csrf": "é"}):
            assert "earlier sign-in" in browser.send("POST", path, fields).text, path
        for headers in ({"Origin": "http://127.0.0.1:1"}, {"Origin": ""}, {"Sec_Fetch_Site": "same-site"}):
            assert "not sent from the console" in browser.send("POST", path, own, **headers).text, path
    assert browser.send("POST", "/console/sign-in", {"token": admin.token}, Origin="null").status == 403


def test_wrong_tokens_and_codes_leave_nothing_behind(make_collector):
    collector = make_collector().start()  # In a shared one, other tests' approvals expire between the counts.
    admin = collector.tenant().role("admin")

    def guess(word):
        stranger = Browser(admin.url)
        assert stranger.send("POST", "/console/sign-in", {"token": word}).status == 401
        assert stranger.send("GET", f"/console/enter?code={word}").status == 401
        assert stranger.send("GET", f"/console/t/{word}/", Cookie=f"{cookie}={word}").status == 303
        assert collector.client(word, word).refused("PUT", f"chains/{word}", {})["error"] == "UNAUTHENTICATED"
        series = re.findall(rb"^\w+{.*}", Client(collector.admin_url, None, None).get("/metrics"), re.MULTILINE)
        rows = [database.execute(f"SELECT count(*) FROM {table}").fetchone() for table in metadata.tables]
        return series, rows, collector.log.read_text()

    cookie = Browser.of(admin).cookie.partition("=")[0]
    with closing(sqlite3.connect(collector.state / "collector.db")) as database:
        assert guess("first") == guess("second")


def test_a_form_that_cannot_be_read_is_refused(browser):
    assert browser.send("POST", "/console/sign-in", b"token=\xff").status == 400
    assert browser.send("POST", "/console/sign-in", b"token=" + b"a" * 20_000).status == 413


def test_a_link_signs_in_once_and_a_first_admin_creates_a_tenant(tmp_path):
    def use(url, link):
        first, second, path = Browser(url), Browser(url), link.removeprefix(url)
        second.send("POST", "/console/sign-in", {"token": ADMIN_TOKEN})
        # A code that is sent as the cookie is no login.
        second.cookie = f"{second.cookie.partition('=')[0]}={link.partition('=')[2]}"
        assert second.get("/").path.startswith("/console/sign-in")
        page = first.get(path)
        assert "There is no tenant yet" in page.text
        assert "has been used" in second.get(path).text
        assert "The name must be" in first.submit(page, "tenants", name="a b").text
        assert first.submit(page, "tenants", name="acme").path == first.get(path).path == "/console/t/acme/"

    async def main():
        async with (
            running(Options(state_dir=tmp_path, admin_token=ADMIN_TOKEN)) as collector,
            listening(mount(api_application(collector)), "127.0.0.1:0") as url,
        ):
            await asyncio.to_thread(use, url, await sign_in_link(collector, url, ADMIN_TOKEN))

    asyncio.run(main())
