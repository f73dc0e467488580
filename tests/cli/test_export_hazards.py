"""Nothing that one sidecar ships can block its chain, or keep its tenant's log from being exported and verified."""

import json
import time
from datetime import UTC, datetime
from pathlib import Path

from tests.collector.rig import POLICY_DIGEST

ODD = [None, True, 7, "", "../config", [], [7], [{}], [{"result": 7}], {"result": "PASS"}]


def verified(invoke, name, *period):
    exported = invoke("export", "--out", name, *period)
    assert exported.exit_code == 0, exported.output
    done = invoke("verify", name, "--key", f"{name}/log.key", "--json")
    assert done.exit_code == 0, done.output
    return json.loads(done.stdout)


def test_field_of_another_shape_reads_as_absent(invoke, admin, chain):
    for value in ODD:
        for field in ("call", "decision", "via", "policy_digest", "checks", "public_key"):
            call = chain.decide()
            chain.add("decision", **{"call": call, "kind": "tool_call", field: value})
            chain.add("outcome", **{"call": call, field: value})
    chain.ship()

    assert verified(invoke, "log")["chains"][0]["receipts"] == len(chain.lines)
    for command in (
        ["export", "--out", "csv", "--format", "csv"],
        ["export", "--out", "ocsf", "--format", "ocsf"],
        ["receipts", "--limit", "500"],
        ["receipts", "--limit", "500", "--from", "log"],
    ):
        assert (done := invoke(*command)).exit_code == 0, done.output


def test_policy_that_never_came_is_on_the_record_and_no_other_may_be_missing(invoke, admin, chain):
    lost = "0" * 64
    for _ in range(2):
        chain.call(policy_digest=lost)
        chain.call()
        chain.ship()
    chain.send()

    assert verified(invoke, "log")["log"]["missing_policies"] == [lost]
    assert [entry["missing_policies"] for entry in admin.entries("policy")] == [[lost], [lost]]
    Path(f"log/policies/{POLICY_DIGEST}.json").unlink()
    assert invoke("verify", "log").exit_code == 1


def test_pruned_period_that_begins_with_a_move_to_another_workload_verifies(invoke, admin, chain):
    chain.call()
    chain.ship()
    middle = datetime.now(UTC).isoformat()
    time.sleep(1.1)  # A period is cut at the log's `time` entries, which are a second apart.
    since = datetime.now(UTC).isoformat()
    chain.client.put(chain.path, chain.enrolment | {"workload": {"host": "pod-2"}})
    chain.call(caller={"key": "gone"})
    chain.call()
    chain.ship()
    admin.post("prune", {"key": "gone"})

    whole, early = verified(invoke, "all")["log"], verified(invoke, "early", "--until", middle)["log"]
    late = verified(invoke, "late", "--since", since)
    assert (late["chains"][0]["receipts"], late["log"]["pruned"]) == (2, 2)
    assert whole["key"] == early["key"] == late["log"]["key"]
    assert 0 == whole["first"] < early["end"] <= late["log"]["first"] < whole["end"] == admin.checkpoint().size
