"""A tenant whose calls wait for a person, and what its sidecar shows of them."""

import os

from tests.harness import cli, settings_for, wait_for

ASK = {"name": "ask", "type": "rule", "tools": ["pay", "test_*"], "when": "true", "effect": "escalate"}


class Office:
    """A tenant with the approver `alice`, who holds the key `ops`."""

    def __init__(self, collector, folder):
        self.collector, self.admin, self.token = collector, collector.tenant(), folder / "token"
        self.token.write_text(self.admin.role("sidecar").token)
        token = self.admin.post("tokens", {"name": "alice", "role": "approver", "keys": ["ops"]})["token"]
        self.alice = collector.client(self.admin.tenant, token)

    def settings(self, url, *policies, **more):
        link = {"url": self.collector.url, "token": {"file": str(self.token)}}
        settings = settings_for(url, collector=link, tenant=self.admin.tenant, **more)
        return settings | {"policies": [*settings["policies"], *(policies or [ASK])]}

    def pending(self):
        return wait_for(lambda: self.alice.get("approvals"))[0]["id"]

    def approve(self, approval=None):
        return self.alice.post(f"approvals/{approval or self.pending()}/approve", {})["id"]

    def state(self, approval):
        return self.alice.get(f"approvals/{approval}")["state"]

    def cli(self, *arguments):
        return cli(
            *arguments, env=os.environ | {"SIDECAR_COLLECTOR": self.collector.url, "SIDECAR_TOKEN": self.alice.token}
        )


def held(sidecar, count):
    wait_for(lambda: f"sidecar_held_calls {count}.0" in sidecar.metrics())


def endings(sidecar, count):
    """The reason of each call's second decision."""
    calls = {}
    for receipt in sidecar.receipts("decision", 2 * count):
        calls.setdefault(receipt["call"], []).append(receipt)
    assert all(first["reason"] == "APPROVAL_REQUIRED" for first, _ in calls.values())
    return [last["reason"] for _, last in calls.values()]
