import json
import os
from pathlib import Path

import msgspec
import pytest

from sidecar.proxy.link.follower import merged
from sidecar.receipts.shipping import Config
from sidecar.settings.model import Loaded, Settings
from tests.harness import settings_for
from tests.identity.issuer import jwk

URL = "https://mcp.example.com/mcp"


@pytest.fixture
def apply(invoke, admin):
    def apply(*arguments, **settings):
        return invoke("apply", "sidecar.yaml", *arguments, settings=settings or None)

    return apply


def test_file_reaches_sidecars_with_only_the_secrets_that_are_sent(apply, admin, monkeypatch):
    monkeypatch.setenv("UPSTREAM", "the-credential")
    servers = {
        "main": {"url": URL, "credential": {"env": "UPSTREAM"}, "share_with": ["pod*"]},
        "files": {"command": ["cat"], "env": {"A": {"env": "NOT_SET"}}},
    }
    link = {"url": admin.url, "token": {"env": "NOT_SET"}}
    planned = apply("--dry-run", **settings_for(tenant=admin.tenant, servers=servers, collector=link))
    assert '- mode: "off"\n+ mode: "enforced"\n' in planned.stdout
    assert (planned.exit_code, admin.get("registry")["version"]) == (0, 0)
    done = apply("--if-version", "0")
    assert "Not sent: `files`" in done.stderr
    assert "the-credential" not in planned.output + done.output
    config = admin.role("sidecar", "pods").get("config")
    assert (config["version"], config["document"]["mode"], list(config["servers"])) == (1, "enforced", ["main"])
    assert config["servers"]["main"]["credential"] == "the-credential"
    assert json.loads(apply("--json").stdout)["differences"] == []


def test_change_by_someone_else_is_not_overwritten(apply, admin):
    admin.put("registry", {"document": {"mode": "enforced"}})
    result = apply("--if-version", "0", mode="permissive")
    assert (result.exit_code, admin.get("registry")["document"]) == (2, {"mode": "enforced"})
    assert "version 1, not 0" in result.stderr


def test_what_the_file_leaves_out_is_kept(apply, admin):
    apply(servers={"main": {"url": URL}})
    apply(mode="permissive")
    assert list(admin.get("registry")["servers"]) == ["main"]
    apply(servers={})
    assert [admin.get("registry")[part] for part in ("document", "servers")] == [{"mode": "permissive"}, {}]
    assert "nothing to apply" in apply(listen="127.0.0.1:1").stderr


def test_pins_and_public_keys_are_inlined(apply, admin):
    Path("jwks.json").write_text(keys := json.dumps({"keys": [jwk("ec")]}))
    oidc = {"issuer": "https://idp.example.com", "jwks_file": "jwks.json"}
    result = apply(oidc=oidc, policies=[{"name": "pins", "type": "tool_pins", "file": "pins.json"}])
    assert "sidecar policy pin" in result.stderr
    Path("pins.json").write_text('{"main": {"echo": {"name": "echo"}}}')
    assert apply().exit_code == 0
    document = admin.get("registry")["document"]
    assert (document["oidc"]["jwks"], list(document["policies"][0]["pins"]["main"])) == (keys, ["echo"])
    Path("jwks.json").write_text('{"keys": []}')
    assert "oidc.jwks: this holds no signing key" in apply().stderr


def test_missing_secret_is_named_and_nothing_is_stored(apply, admin):
    result = apply(mode="enforced", servers={"main": {"url": URL, "credential": {"env": "NOT_SET"}}})
    assert (result.exit_code, admin.get("registry")["version"]) == (2, 0)
    assert "servers.main.credential.env: the variable `NOT_SET` is not set" in result.stderr


def test_introspection_secret_reaches_only_sidecars(apply, admin, collector, monkeypatch):
    asking = {"client_id": "gateway", "client_secret": {"env": "IDP"}}
    oidc, pods = {"issuer": "https://idp.example.com", "introspection": asking}, admin.role("sidecar")
    for secret in ("idp-secret-1", "idp-secret-2"):
        monkeypatch.setenv("IDP", secret)
        said = apply(mode="permissive", oidc=oidc).output
        loaded = merged(Loaded(Settings(), {}, has_policy=False), msgspec.convert(pods.get("config"), Config))
        assert loaded.secrets[loaded.settings.oidc.introspection.client_secret] == secret
    assert "(replaced)" in said
    document = admin.get("registry")["document"]
    stored = b"".join(file.read_bytes() for file in collector.state.glob("collector.db*"))
    assert b"idp-secret" not in f"{said}{admin.get('registry')}{admin.lines()}".encode() + stored

    admin.put("registry", {"document": document | {"mode": "enforced"}})
    assert pods.get("config")["client_secret"] == "idp-secret-2"
    document["oidc"]["introspection"]["url"] = "https://elsewhere.example.com"
    assert admin.refused("PUT", "registry", {"document": document})["error"] == "CREDENTIAL_NEEDED"
    assert admin.refused("PUT", "registry", {"document": {}, "client_secret": "a"})["error"] == "INVALID"
    apply(mode="permissive")
    assert "client_secret" not in pods.get("config")


def test_file_may_be_a_pipe(invoke, admin):
    reading, writing = os.pipe()
    os.write(writing, b"mode: permissive")
    os.close(writing)
    result = invoke("apply", f"/dev/fd/{reading}")
    os.close(reading)
    assert (result.exit_code, admin.get("registry")["document"]) == (0, {"mode": "permissive"})
