"""The console in headless Chromium, with a real collector, sidecar and server."""

import os
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.collector.rig import ADMIN_TOKEN, Chain
from tests.harness import cli, wait_for
from tests.interop.outside import require
from tests.wire import call, send

ASK_FIRST = "  - {name: ask-first, type: rule, tools: [refund], when: 'args.amount > 100', effect: escalate}\n"
expect.set_options(timeout=30_000)


@pytest.fixture
def collector(make_collector):
    return make_collector().start()


@pytest.fixture
def page(collector):
    """Signed in. A script that fails, a breach of the content policy or a request elsewhere fails the test."""
    require("chromium")
    problems = []
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()
        page.on("pageerror", problems.append)
        page.on("console", lambda message: "Content Security Policy" in message.text and problems.append(message.text))
        page.on("request", lambda request: request.url.startswith(collector.url) or problems.append(request.url))
        page.goto(collector.url)
        page.get_by_label("Token").fill(ADMIN_TOKEN)
        page.keyboard.press("Enter")
        expect(page.get_by_text("There is no tenant yet")).to_be_visible()
        yield page
    assert problems == []


def go(page, section):
    page.get_by_role("navigation", name="Sections").get_by_role("link", name=section).click()
    expect(page.get_by_role("heading", name=section, level=1)).to_be_visible()


def press(page, words, role="button"):
    with page.expect_navigation():
        page.get_by_role(role, name=words).first.click()


def test_a_new_user_goes_from_nothing_to_an_enforced_policy_and_a_proof(page, collector, run_sidecar, server, tmp_path):
    page.get_by_label("Tenant name").fill("acme")
    press(page, "Create tenant")
    press(page, "Start a sidecar", "link")
    page.get_by_label("Token name").fill("laptop")
    press(page, "Create token")
    expect(page.get_by_role("status")).to_contain_text(f'url: "{collector.url}"')
    link = {"url": collector.url, "token": {"env": "SIDECAR_TOKEN"}}
    settings = {"listen": "127.0.0.1:0", "admin_listen": "127.0.0.1:0", "tenant": "acme", "collector": link}
    sidecar = run_sidecar(settings, env=os.environ | {"SIDECAR_TOKEN": page.inner_text("#secret")})

    def saved():
        """Wait until the sidecar runs the version that the page reports."""
        version = int(page.url.rpartition("saved=")[2])
        wait_for(lambda: [c["policy_version"] for c in collector.client("acme").get("chains")] == [version], 40)

    go(page, "Servers")
    page.get_by_label("Name").fill("main")
    page.get_by_label("URL").fill(server.url)
    page.get_by_label("Credential").fill("the-servers-secret")
    page.get_by_label("Share with").fill("laptop")
    press(page, "Connect server")
    go(page, "Agents and keys")
    page.get_by_label("Key name").fill("ci")
    press(page, "Mint key")
    headers = {"Authorization": f"Bearer {page.inner_text('#secret')}", "X-Wardin-Agent-Id": "bot"}
    page.get_by_label("Agent name").fill("bot")
    press(page, "Register agent")
    go(page, "Organization")
    press(page, "Preview permissive", "link")
    press(page, "Switch to permissive")
    saved()

    def use(tool, **arguments):
        return send(sidecar.url, call(tool, **arguments), headers).json

    go(page, "Calls")
    assert "result" in use("search") and "result" in use("refund", amount=5)
    assert server.seen[-1].header("Authorization") == "Bearer the-servers-secret"
    expect(page.get_by_text("Succeeded")).to_have_count(2)
    go(page, "Organization")
    press(page, "Preview enforced", "link")
    expect(page.get_by_role("row").filter(has_text="TOOL_NOT_ALLOWED")).to_have_count(2)
    press(page, "take the suggested policy", "link")
    editor = page.get_by_role("textbox")
    editor.fill(editor.input_value().replace("policies:\n", "policies:\n" + ASK_FIRST.replace("effect", "efect")))
    expect(page.get_by_role("button", name="Save as")).to_be_disabled()
    press(page, "Review changes")
    expect(page.locator(".faulty")).to_have_text("4")
    expect(editor).to_be_focused()
    editor.fill(editor.input_value().replace("efect", "effect"))
    press(page, "Review changes")
    press(page, "Save as")
    go(page, "Organization")
    press(page, "Preview enforced", "link")
    expect(page.get_by_text("TOOL_NOT_ALLOWED")).to_have_count(0)
    press(page, "Switch to enforced")
    saved()

    go(page, "Overview")
    assert use("delete_all")["error"]["data"]["reason"] == "TOOL_NOT_ALLOWED"
    expect(page.get_by_role("row").filter(has_text="delete_all")).to_contain_text("TOOL_NOT_ALLOWED")
    go(page, "Approvals")
    with ThreadPoolExecutor(1) as pool:
        held = pool.submit(use, "refund", amount=500, to="ann\u202e")
        expect(page.get_by_role("article")).to_contain_text('"amount": 500')
        expect(page.get_by_role("article")).not_to_contain_text("\u202e")
        assert not held.done()
        press(page, "Approve")
        assert "result" in held.result()
    assert [seen.json["params"]["name"] for seen in server.seen] == ["search", "refund", "refund"]

    go(page, "Calls")
    expect(page.get_by_text("Succeeded")).to_have_count(3)
    page.get_by_role("row").filter(has_text="refund").first.get_by_role("link").click()
    expect(page.get_by_role("row").filter(has_text="APPROVAL").first).to_contain_text("(admin)")
    expect(page.get_by_text("Verified", exact=True)).to_have_count(2)
    files = []
    for words in ("Download proof", "Download the log's key"):
        with page.expect_download() as download:
            page.get_by_role("link", name=words).first.click()
        files.append(tmp_path / download.value.suggested_filename)
        download.value.save_as(files[-1])
    verified = cli("verify", files[0], "--key", files[1])
    assert verified.returncode == 0 and "refund" in verified.stdout, verified.stdout + verified.stderr
    go(page, "Servers")
    expect(page.locator("header").filter(has_text="LAST CALL")).to_contain_text("Succeeded")


def test_live_inbox_moves_nothing_and_ends_with_the_login(page, collector):
    admin = collector.client("acme")
    pods = Chain(admin.role("sidecar")).client

    def ask(tool):
        escalated = {"caller": {"key": "ci"}, "agent": "bot", "server": "main", "tool": tool, "digest": "a" * 64}
        return pods.post("approvals", {"call": escalated, "receipt": "a:1", "shown": {"why": "", "arguments": "{}"}})

    first, _ = ask("first"), ask("second")
    page.goto(f"{collector.url}/console/t/acme/approvals")
    second = page.get_by_role("article").filter(has_text="second")
    second.get_by_label("Note").fill("half typed")
    place = second.bounding_box()
    admin.post(f"approvals/{first['id']}/deny", {})
    ask("third")
    expect(page.get_by_role("article")).to_have_count(3)
    expect(page.get_by_role("button", name="Approve").first).to_be_disabled()
    expect(second.get_by_label("Note")).to_have_value("half typed")
    assert second.bounding_box() == place
    page.context.clear_cookies()
    expect(page.get_by_role("heading", name="Sign in")).to_be_visible()
