"""A secret goes over plain HTTP only to a host that is plainly private, unless the settings say that it is meant."""

import json

import pytest

from sidecar.settings.cleartext import cleartext_problem
from sidecar.settings.load import SettingsError, load

PUBLIC, SECRET = "http://gw.example.com", {"env": "A"}
PRIVATE_HOSTS = """127.0.0.1 [::1] LOCALHOST 10.0.0.7 172.16.0.1 192.168.1.1 100.64.0.1 [fd00::1] collector my_db
    orders.shop.svc orders.shop.svc.cluster.local. host.docker.internal"""
OTHER_HOSTS = """gw.example.com orders.shop localhost.example.com a.svc.example.com a.nolocal 1.2.3.4 16909060 [2600::1]
    0x01020304 example\u3002com"""


def test_hosts_are_judged_as_written():
    hosts = f"{PRIVATE_HOSTS} {OTHER_HOSTS}".split()
    assert [host for host in hosts if cleartext_problem(f"HTTP://{host}:8700/mcp")] == OTHER_HOSTS.split()
    assert not any(cleartext_problem(f"https://{host}") for host in hosts)


@pytest.mark.parametrize(
    ("place", "section"),
    [
        ("collector", {"token": SECRET}),
        ("judge", {"allow_remote": True}),
        ("servers.a", {"credential": SECRET}),
        ("servers.a", {"forward_authorization": True}),
        ("providers.a", {"credential": SECRET}),
    ],
)
def test_public_host_needs_https_or_consent(tmp_path, place, section):
    def read(**more):
        settings = section | {"url": PUBLIC} | more
        for name in reversed(place.split(".")):
            settings = {name: settings}
        (file := tmp_path / "sidecar.yaml").write_text(json.dumps(settings))
        return load(file, secrets=False)

    with pytest.raises(SettingsError, match=f"{place}.url: this would send a secret in clear.*allow_plain_http"):
        read()
    assert read(allow_plain_http=True) and read(url="https://gw.example.com") and read(url="http://gw:80")


def test_server_that_gets_no_secret_may_be_anywhere(tmp_path):
    (file := tmp_path / "sidecar.yaml").write_text(json.dumps({"servers": {"a": {"url": PUBLIC}}}))
    assert load(file).settings.servers["a"].url == PUBLIC
