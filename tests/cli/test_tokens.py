"""`sidecar tokens`, and what every command that asks a collector shares."""

import json
import os
import re
import socket

import pytest

from tests.collector.rig import ADMIN_TOKEN, Client
from tests.harness import cli


def test_token_is_printed_alone_works_and_can_be_revoked(invoke, admin):
    token = invoke("tokens", "create", "eve", "--role", "auditor").stdout
    eve = Client(admin.url, admin.tenant, token.removesuffix("\n"))
    assert eve.get("/v1/whoami")["role"] == "auditor"
    assert invoke("tokens", "create", "eve", "--role", "admin").exit_code == 2
    assert invoke("tokens", "revoke", "eve").exit_code == 0
    assert eve.refused("GET", "/v1/whoami")["error"] == "UNAUTHENTICATED"
    listed = json.loads(invoke("tokens", "list", "--json").stdout)
    assert [(found["name"], bool(found["revoked"])) for found in listed] == [("admin", False), ("eve", True)]
    assert re.search(r"^eve +auditor +\S+Z +admin +\S+Z$", invoke("tokens", "list").stdout, re.MULTILINE)


def test_tenant_is_needed_only_among_several(invoke, admin, monkeypatch):
    assert "no other" in invoke("tokens", "list", "--tenant", "another").stderr
    monkeypatch.setenv("SIDECAR_TOKEN", f"\ufeff{ADMIN_TOKEN}\r\n")
    assert invoke("tokens", "create", "a", "--role", "sidecar", "--tenant", f"{admin.tenant}-b").exit_code == 0
    assert "Name a tenant with --tenant" in invoke("tokens", "list").stderr
    assert "Invalid value for '--tenant'" in invoke("tokens", "list", "--tenant", "../a").stderr


@pytest.mark.parametrize(
    ("name", "value", "said"),
    [
        ("SIDECAR_COLLECTOR", "", "SIDECAR_COLLECTOR is not set"),
        ("SIDECAR_COLLECTOR", "collector:8700", "must be an http or https URL"),
        ("SIDECAR_COLLECTOR", "http://127.0.0.1:{closed}", "does not accept connections"),
        ("SIDECAR_COLLECTOR", "{admin_url}", "not as a collector does"),
        ("SIDECAR_TOKEN", "", "SIDECAR_TOKEN is not set"),
        ("SIDECAR_TOKEN", "sct_a\nb", "not one line"),
        ("SIDECAR_TOKEN", "sct_wrong", "unknown or revoked"),
    ],
)
def test_wrong_variables_give_one_line(invoke, admin, collector, monkeypatch, name, value, said):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        monkeypatch.setenv(name, value.format(closed=closed.getsockname()[1], admin_url=collector.admin_url))
        result = invoke("tokens", "list")
    assert (result.exit_code, result.stdout, result.stderr.count("\n")) == (2, "", 1)
    assert said in result.stderr
    assert "sct_" not in result.stderr


def test_server_code_is_not_imported(admin):
    result = cli("tokens", "list", env=os.environ | {"PYTHONVERBOSE": "1"})
    assert result.returncode == 0
    assert not re.search(r"^import '(sidecar\.collector|sqlalchemy)", result.stderr, re.MULTILINE)


def test_private_authority_is_trusted_through_the_usual_variable(invoke, make_collector, authority, monkeypatch):
    collector = make_collector("--tls-cert", authority.issued, "--tls-key", authority.issued).start()
    monkeypatch.setenv("SIDECAR_COLLECTOR", collector.url)
    monkeypatch.setenv("SIDECAR_TOKEN", ADMIN_TOKEN)
    assert "SSL_CERT_FILE" in invoke("tokens", "list").stderr
    monkeypatch.setenv("SSL_CERT_FILE", str(authority.file))
    assert "no tenant yet" in invoke("tokens", "list").stderr
