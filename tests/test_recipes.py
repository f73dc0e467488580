"""Runs the policies of docs/recipes.md as the page has them."""

import json
import time

from tests.identity.issuer import ISSUER, jwk, mint
from tests.recipes import recipe
from tests.wire import call, send

GITHUB_READS = """get_file_contents get_commit get_label list_commits list_label list_notifications search_code
    issue_read pull_request_read actions_get actions_list projects_get projects_list"""
GITHUB_WRITES = """mark_all_notifications_read dismiss_notification push_files create_or_update_file delete_file
    merge_pull_request pull_request_review_write sub_issue_write label_write projects_write actions_run_trigger
    fork_repository star_repository request_copilot_review update_pull_request_branch"""


def reason(sidecar, server, tool, *headers, **arguments):
    return send(f"{sidecar.base}/mcp/servers/{server}", call(tool, **arguments), *headers).reason_code


def test_read_only_github(run_sidecar, server):
    sidecar = run_sidecar(recipe("Read-only GitHub", {name: {"url": server.url} for name in ("github", "other")}))
    assert {reason(sidecar, "github", tool) for tool in GITHUB_WRITES.split()} == {"TOOL_NOT_ALLOWED"}
    assert (reason(sidecar, "other", "get_commit"), server.seen) == ("TOOL_NOT_ALLOWED", [])
    assert {reason(sidecar, "github", tool) for tool in GITHUB_READS.split()} == {None}


def test_wallet_tools(run_sidecar, server):
    oidc = {"issuer": ISSUER, "audience": "chain", "jwks": json.dumps({"keys": [jwk("ec")]})}
    agents = {"bot": {"client_id": "app"}}
    sidecar = run_sidecar(recipe("Wallet tools", {"chain": {"url": server.url}}, oidc=oidc, agents=agents))

    def ask(tool, scope="chain:read chain:wallet chain:pay", **arguments):
        token = mint("ec", aud="chain", scope=scope, exp=time.time() + 600)
        return reason(sidecar, "chain", tool, {"Authorization": f"Bearer {token}"}, **arguments)

    assert ask("export_key") == "TOOL_NOT_ALLOWED"
    assert ask("new_wallet", "chain:read") == ask("send_payment", "chain:wallet", amount=1) == "INSUFFICIENT_SCOPE"
    assert ask("new_wallet") == "APPROVAL_UNAVAILABLE"
    assert {ask("send_payment", amount=amount) for amount in (100.01, -5, 0, 10**30)} == {"RULE_DENIED"}
    assert ask("send_payment") == ask("send_payment", amount="5") == "RULE_FAILED"
    paid = [ask("send_payment", amount=amount) for amount in (0.5, 1, 2, 100, 100.0, 3)]
    assert (paid, server.seen) == (["APPROVAL_UNAVAILABLE"] * 6, [])
    assert ask("get_block", "chain:read") is None


def test_mail_after_reading_customers(run_sidecar, server):
    servers = {name: {"url": server.url} for name in ("crm", "mail")}
    sidecar = run_sidecar(recipe("Mail after reading customers", servers))
    steps = [("mail", "send_mail"), ("crm", "search_customers"), ("mail", "send_mail"), ("crm", "read_customers")]
    assert [reason(sidecar, *step) for step in steps] == [None, None, "APPROVAL_UNAVAILABLE", None]
