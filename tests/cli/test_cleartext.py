"""No command sends a secret in clear to a host that may be public. Every command here ends before it connects."""

import msgspec
import pytest

from sidecar.proxy.link.follower import merged
from sidecar.receipts.shipping import Config
from sidecar.settings.model import Loaded, Settings

PUBLIC = "http://gw.example.com"


@pytest.mark.parametrize(
    ("arguments", "later"),
    [
        ("tokens list", "SIDECAR_TOKEN is not set"),
        (f"dev {PUBLIC} --credential-env NOT_SET", "`NOT_SET` is not set"),
        (f"eval --chat {PUBLIC} big --key {PUBLIC} NOT_SET", "NOT_SET is not set"),
    ],
)
def test_command_refuses_unless_it_is_meant(invoke, monkeypatch, arguments, later):
    monkeypatch.setenv("SIDECAR_COLLECTOR", PUBLIC)
    monkeypatch.delenv("SIDECAR_TOKEN", raising=False)
    refused = invoke(*arguments.split())
    assert (refused.exit_code, "in clear" in refused.stderr) == (2, True)
    monkeypatch.setenv("SIDECAR_ALLOW_PLAIN_HTTP", "true")
    assert later in invoke(*arguments.split()).output


def test_pod_is_not_given_settings_that_it_would_refuse(invoke):
    assert "in clear" in invoke("inject", "-", "--tenant", "acme", "--collector", PUBLIC).stderr


def test_connected_server_needs_consent_which_reaches_sidecars(admin):
    server = {"url": PUBLIC, "credential": "secret", "share_with": ["*"]}
    assert "in clear" in admin.refused("PUT", "registry", {"servers": {"a": server}})["message"]
    admin.put("registry", {"servers": {"a": server | {"allow_plain_http": True}}})
    config = msgspec.convert(admin.role("sidecar").get("config"), Config)
    assert merged(Loaded(Settings(), {}), config).settings.servers["a"].url == PUBLIC
