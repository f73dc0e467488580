"""The official SDKs' own OAuth clients log in at oidc-provider, by the authorization-code flow.

A driver prints lines of JSON and reads a line after each. To {"open": URL} the answer is the address at which the
browser ended, and to {"text": the last result} it is the next tool to call.
"""

import json
import os
import subprocess
import threading
import urllib.request
from contextlib import ExitStack, contextmanager
from urllib.parse import urlencode

import jwt
import pytest

from scripts.processes import free_port, serving
from tests.harness import settings_for
from tests.interop.clients import CLIENTS, DRIVERS
from tests.interop.outside import node_modules, require
from tests.wire import call, response, send

PYTHON1, PYTHON2, PYTHON2_MODERN, TYPESCRIPT1, TYPESCRIPT2, TYPESCRIPT2_MODERN = CLIENTS
READ, WRITE, ADMIN = "test_simple_text", "test_tool_with_progress", "test_error_handling"
INGRESS = """
daemon off; master_process off; pid nginx.pid;
events {}
http {
  access_log off;
  client_body_temp_path .; proxy_temp_path .; fastcgi_temp_path .; uwsgi_temp_path .; scgi_temp_path .;
  server {
    listen 127.0.0.1:%d;
    location /team/ { proxy_pass %s/; proxy_http_version 1.1; proxy_set_header Host $http_host; proxy_buffering off; }
    location / { return 404; }
  }
}
"""


def browse(url, form=None):
    browser = urllib.request.build_opener(urllib.request.ProxyHandler({}), urllib.request.HTTPCookieProcessor())
    with browser.open(url, None if form is None else urlencode(form).encode(), timeout=30) as page:
        return page.url, page.read()


@contextmanager
def logged_in(client, url, redirect):
    """A function that calls a tool on one session, and gives the result's text."""
    command, env = client.command("oauth")
    command += [url, redirect, "modern" if client.modern else "legacy"]
    env = env | {"NO_PROXY": "127.0.0.1"}

    def answer(line=None):
        if line is not None:
            print(line, file=driver.stdin, flush=True)
        said = json.loads(driver.stdout.readline())
        return answer(browse(said["open"])[0]) if "open" in said else said["text"]

    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, env=env) as driver:
        (deadline := threading.Timer(90, driver.kill)).start()
        try:
            answer()
            yield answer
        finally:
            deadline.cancel()
            driver.kill()


@pytest.fixture
def stack():
    with ExitStack() as stack:
        yield stack


@pytest.mark.parametrize(
    ("client", "ingress"),
    [
        *((client, True) for client in CLIENTS),
        (PYTHON2_MODERN, False),
        (TYPESCRIPT1, False),
    ],
    ids=lambda value: {True: "ingress", False: "direct"}.get(value, str(value)),
)
def test_login_step_up_rotation_and_revocation(run_sidecar, sdk_server, server, stack, tmp_path, client, ingress):
    issuer = f"http://127.0.0.1:{(port := free_port())}"
    # Version 1 of the TypeScript SDK answers a 403 by refreshing if it can, which brings no new scope.
    command = ["node", DRIVERS / "oidc_provider.cjs", port, "once" if client is TYPESCRIPT1 else "refresh"]
    stack.enter_context(
        serving(command, port, tmp_path / "provider.log", env=os.environ | {"NODE_PATH": node_modules()})
    )
    introspection = {"client_id": "sidecar", "client_secret": {"env": "SECRET"}, "tokens": "opaque"}
    scopes = {READ: ["read"], WRITE: ["write"], ADMIN: ["admin"]}
    public = {"public_url": f"http://127.0.0.1:{(port := free_port())}/team"} if ingress else {}
    settings = settings_for(
        sdk_server,
        oidc={"issuer": issuer, "login_scopes": ["read"], "introspection": introspection},
        agents={"assistant": {"subject": "person-1"}},
        policies=[{"name": "scopes", "type": "tool_scopes", "tools": scopes}],
    )
    sidecar = run_sidecar(settings | public, env=os.environ | {"SECRET": "s3cret +/:"})
    if ingress:
        require("nginx")
        (config := tmp_path / "nginx.conf").write_text(INGRESS % (port, sidecar.base))
        stack.enter_context(serving(["nginx", "-p", tmp_path, "-c", config, "-e", "stderr"], port, tmp_path / "log"))
    url = public.get("public_url", sidecar.base) + "/mcp/servers/main"
    server.script = lambda seen: response(b"You can close this page.", content_type="text/plain")

    def provider(action):
        return json.loads(browse(f"{issuer}/test/{action}", {})[1])

    with logged_in(client, url, server.url) as call_tool:
        assert call_tool(READ) == "This is a simple text response for testing."
        old = provider("rotate")[-1]["token"]
        assert call_tool(WRITE)
        new = provider("opaque")[-1]["token"]
        assert jwt.get_unverified_header(old)["kid"] != jwt.get_unverified_header(new)["kid"]
        assert call_tool(ADMIN)
        browse(f"{issuer}/token/revocation", revoked := provider("issued")[-1])
        assert call_tool(ADMIN)
        # The client now holds every scope, and logs in no more.
        issued = provider("issued")
        assert [bool(call_tool(tool)) for tool in (READ, WRITE, ADMIN)] == [True] * 3
        assert provider("issued") == issued

    refused = send(url, call(READ), {"Authorization": f"Bearer {revoked['token']}"})
    assert (refused.status, refused.reason_code) == (401, "TOKEN_REVOKED")
    assert sidecar.stop() == sidecar.verify().returncode == 0
    decisions = sidecar.receipts("decision")
    assert [(receipt["model"], receipt["reason"]) for receipt in decisions[:6]] == [
        (READ, "ALLOWED"),
        (WRITE, "INSUFFICIENT_SCOPE"),
        (WRITE, "ALLOWED"),
        (ADMIN, "INSUFFICIENT_SCOPE"),
        (ADMIN, "ALLOWED"),
        (ADMIN, "TOKEN_REVOKED"),
    ]
    caller = {"issuer": issuer, "subject": "person-1", "client": issued[0]["client_id"], "scopes": ["read"]}
    assert (decisions[0]["caller"], decisions[0]["agent"]) == (caller, "assistant")
    kept = sidecar.log.read_text() + str(sidecar.receipts())
    assert not [entry for entry in issued if entry["token"][-40:] in kept]
