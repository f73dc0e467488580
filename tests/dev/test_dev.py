import json
import os
import re
import shlex
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from click.testing import CliRunner

from scripts.processes import free_port
from sidecar.cli.main import main
from sidecar.dev import example_server
from sidecar.dev.terminal import event
from sidecar.receipts.verifier import verify_path
from tests import wire
from tests.console.editor import save
from tests.harness import wait_for

SECRET = "token-of-the-hosted-server"


def registry(dev, change=None):
    """Read the policy as the console does, or change it and wait until that is in force."""
    url, file = dev.shown(r"COLLECTOR=(\S+) .*cat (.*)\)").groups()
    with open(file) as token:
        headers = {"Authorization": f"Bearer {token.read().strip()}"}
    document = wire.send(f"{url}/v1/tenants/dev/registry", headers=headers).json["document"]
    if change:
        before = dev.output.count("  policy  ")
        assert (
            wire.send(f"{url}/v1/tenants/dev/registry", {"document": document | change}, headers, "PUT").status == 200
        )
        wait_for(lambda: dev.output.count("  policy  ") > before)
    return document


def test_from_watching_to_enforcing_and_back_after_a_restart(start, server, tmp_path):
    arguments = "dev", "--name", "main", "--port", str(free_port()), server.url
    dev = start(*arguments).ready()
    settings, folder = dev.settings, tmp_path / ".sidecar-dev/main"
    headers = [word for header in settings["headers"].items() for word in ("--header", ": ".join(header))]
    claude = ["claude", "mcp", "add", "--transport", "http", "main", settings["url"], *headers]
    assert shlex.split(dev.shown("^claude .*")[0]) == claude
    assert json.loads(dev.shown('^{"servers".*')[0]) == {"servers": {"main": {"type": "http"} | settings}}
    assert dev.call("echo").json == dev.call("keyless", {}).json == wire.result()
    dev.shown(r"ok +echo +dev +[\d.]+ m?s$")
    dev.call("c" * 100, {})
    dev.call("a\x1b[2J\nb", {})
    assert dev.shown(r"ok +c{57}\.\.\. .*\n(.*\n)*.*denied .* INVALID_CALL") and "\x1b" not in dev.output

    browser = dev.console()
    wait_for(lambda: "main__echo" in browser.get("policies", suggest=1).text)
    save(browser, browser.get("policies", suggest=1))
    browser.submit(browser.get("organization", mode="enforced"), "mode[?].*")
    dev.shown("policy +enforced: dev-tools")
    saved = registry(dev)
    assert dev.call("other").reason_code == "TOOL_NOT_ALLOWED"
    dev.shown(r"denied +other +dev +TOOL_NOT_ALLOWED \(dev-tools\)")
    second = start(*arguments, "--allow", "*")
    assert second.process.wait(30) == 1 and "Another `sidecar dev` is using" in second.output
    assert registry(dev) == saved
    assert dev.stop() == 0

    dev = start(*arguments).ready()
    assert dev.settings == settings and "enforced: dev-tools" in dev.output and "Note" not in dev.output
    assert (dev.call("echo").reason_code, dev.call("other").reason_code) == (None, "TOOL_NOT_ALLOWED")
    assert "keyless" in dev.shell("sidecar receipts")
    registry(dev, {"keys": {"dev": registry(dev)["keys"]["dev"] | {"disabled": True}}})
    assert dev.stop() == 0

    # A revoked key stays revoked, and a credential is for the holder of the key alone.
    dev = start(*arguments, "--credential-env", "TOKEN", TOKEN=SECRET).ready()
    assert dev.call("echo", settings["headers"]).status == dev.call("echo", {}).status == 401
    assert dev.call("echo", dev.settings["headers"] | {"Origin": "https://page.example"}).status == 403
    assert dev.call("echo").reason_code is None
    assert {seen.header("authorization") for seen in server.seen} == {None, f"Bearer {SECRET}"}
    assert dev.stop() == 0
    assert verify_path(folder, folder / "public.pem", require_closed=True).types["start"] == 3
    assert folder.stat().st_mode & 0o077 == 0 and (folder / ".gitignore").read_text() == "*\n"
    assert not any(SECRET.encode() in file.read_bytes() for file in tmp_path.rglob("*") if file.is_file())


def test_connected_credential_is_never_open_to_callers_with_no_key(start, server):
    dev = start("dev", "--name", "main", "--port", "0", server.url).ready()
    browser, url = dev.console(), dev.settings["url"].replace("/main", "/hosted")
    assert dev.call("echo", {}).status == 200
    fields = {"name": "hosted", "url": server.url, "credential": SECRET, "share_with": "*"}
    browser.submit(browser.get("servers"), "servers/connect", **fields)
    dev.shown("  policy  .*callers need a key")
    assert wire.send(url, wire.call("echo"), {}).status == 401
    assert wire.send(url, wire.call("echo"), dev.settings["headers"]).json == wire.result()
    assert [seen.header("authorization") for seen in server.seen].count(f"Bearer {SECRET}") == 1
    assert "any user of this machine" in browser.get("policies", restore=1).text
    assert "anonymous" not in registry(dev)


def test_command_is_governed_and_ends_with_ctrl_c(start, tmp_path):
    script = 'echo $$ >> "$PIDS"; exec "$0" "$1"'
    options = "--port", "0", "--allow", "read_*", "--allow", "raed_*", "--ask", "refund_order", "--env", "PIDS"
    dev = start("dev", *options, "--", "sh", "-c", script, sys.executable, example_server.__file__, PIDS="pids").ready()
    dev.shown(r"answers, with 3 tools\n.*`--allow raed_\*` matches none")
    url, headers = dev.settings.values()
    assert wire.send(url, wire.rpc("initialize"), {}).status == 401
    headers["Mcp-Session-Id"] = wire.send(url, wire.rpc("initialize"), headers).getheader("Mcp-Session-Id")
    assert dev.call("delete_customer", headers).reason_code == "TOOL_NOT_ALLOWED"
    assert dev.call("read_order", headers).json["result"]["isError"]
    dev.shown(r"failed +read_order .* tool error")
    with ThreadPoolExecutor() as pool:
        held = pool.submit(dev.call, "refund_order", headers)
        dev.shown(r"held +refund_order +dev +approve it at http://127.0.0.1:\d+/console/t/dev/approvals")
        assert dev.stop() == 0
        assert held.result().reason_code == "SHUTTING_DOWN"
    for pid in (tmp_path / "pids").read_text().split():
        with pytest.raises(ProcessLookupError):
            os.kill(int(pid), 0)


def test_port_in_use_and_server_that_is_down(start, server):
    url = f"http://127.0.0.1:{free_port()}/mcp"
    taken, down = start("dev", "--name", "a", "--port", str(server.port), url), start("dev", "--port", "0", url)
    assert taken.process.wait(30) == 1
    assert re.fullmatch(r"Cannot listen on .*: Address already in use. Choose another `--port`.\n", taken.output)
    down.shown("warning .* Check that it is running")
    assert down.call("echo").reason_code == "UPSTREAM_UNREACHABLE"
    down.shown("failed +echo .* unreachable")


def test_text_from_outside_stays_on_its_line(capsys):
    event("warning", "a\x1b]0;title\x07\nb\u202e")
    assert capsys.readouterr().out.endswith("  warning   a\\x1b]0;title\\x07\\nb\\u202e\n")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("", "Give the server's URL"),
        ("-- no-such-program", "`no-such-program` is not a program"),
        ("-- TOKEN=hidden sh", "`TOKEN` is not a program"),
        ("localhost:3001/mcp", "a URL that starts with http://"),
        ("ftp://localhost/mcp", "URL: this must be an http or https URL"),
        ("http://me:hidden@localhost/mcp", "goes in --credential-env"),
        ("http://localhost/mcp --allow a b", "Put a glob in quotes"),
        ("http://localhost/mcp --ask ''", "give a tool's name"),
        ("http://localhost/mcp --name ../a", "use up to 64"),
        ("http://localhost/mcp --credential-env NOT_SET", "--credential-env: the variable `NOT_SET` is not set"),
        ("http://localhost/mcp --credential-env hidden", "the variable is not set"),
        ("--credential-env HOME -- sh", "with --env"),
        ("--env A=hidden -- sh", "only a name"),
        ("--env NOT_SET -- sh", "--env: the variable `NOT_SET` is not set"),
    ],
)
def test_bad_arguments_say_what_to_do_and_make_nothing(arguments, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    result = CliRunner().invoke(main, ["dev", *shlex.split(arguments)], catch_exceptions=False)
    assert result.exit_code == 2 and message in result.output and "hidden" not in result.output
    assert not list(tmp_path.iterdir())
