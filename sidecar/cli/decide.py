"""`sidecar decide`: try one call against the policy."""

import os
import time
from pathlib import Path
from typing import Any

import click
from msgspec.structs import replace

from sidecar.cli.options import config_option, json_option
from sidecar.cli.output import echo, echo_json
from sidecar.identity.keys import key_fault
from sidecar.policy.decide import Policy
from sidecar.policy.document import Agent, Judge, pinning
from sidecar.policy.facts import ANONYMOUS, Caller, Context, Decision, Facts, denial
from sidecar.policy.reasons import Reason
from sidecar.protocol.strict import Ambiguous, parse_json
from sidecar.settings.load import load_policy
from sidecar.settings.model import Settings, implied_server


def _json_object(_context: click.Context, _option: click.Parameter, text: str | None) -> dict[str, Any] | None:
    try:
        value = None if text is None else parse_json(os.fsencode(text))
    except Ambiguous as error:
        raise click.BadParameter(str(error)) from None
    if text is not None and not isinstance(value, dict):
        raise click.BadParameter("This must be a JSON object.")
    return value


@click.command("decide")
@click.option("--tool", metavar="NAME", required=True, help="The tool, as its server names it.")
@click.option("--server", metavar="NAME", help="Default: `default_server`, or the only server.")
@click.option("--agent", metavar="NAME", help="The agent that calls.")
@click.option("--key", metavar="NAME", help="The name of the caller's key. Default: the agent's key.")
@click.option("--client", metavar="ID", help="Or the client in the caller's token. Default: the agent's.")
@click.option("--subject", metavar="ID", help="The subject in that token. Default: the agent's.")
@click.option("--scope", "scopes", metavar="SCOPE", multiple=True, help="A scope of that token.")
@click.option("--claims", metavar="JSON", callback=_json_object, help="That token's claims, for rules.")
@click.option("--arguments", metavar="JSON", callback=_json_object, help="The call's arguments, for rules.")
@click.option("--after", metavar="TOOL", multiple=True, help="A tool that was called earlier in the session.")
@config_option
@json_option
def command(
    tool: str,
    server: str | None,
    agent: str | None,
    key: str | None,
    client: str | None,
    subject: str | None,
    scopes: tuple[str, ...],
    claims: dict[str, Any] | None,
    arguments: dict[str, Any] | None,
    after: tuple[str, ...],
    config: Path,
    as_json: bool,
) -> None:
    """Try one call against the policy. Nothing is sent or recorded, and any decision exits 0.

    \b
    Examples:
      sidecar decide --agent my-agent --tool read_file
      sidecar decide --agent helpdesk --scope chain:read --tool get_block --json
      sidecar decide --key ci --tool push_files --arguments '{"branch": "main"}'
    """
    settings = load_policy(config)
    server = server or implied_server(settings)
    if server is None:
        names = ", ".join(settings.servers) or "none"
        raise click.UsageError(f"Name a server with --server. The settings have: {names}.")
    bound = settings.agents.get(agent or "", Agent())
    caller = Caller(key=key or bound.key)
    if settings.anonymous and caller.key not in settings.keys:
        caller = ANONYMOUS
    if client or subject or (key is None and (bound.client_id or bound.subject)):
        if key is not None or settings.oidc is None:
            raise click.UsageError("--client and --subject describe a token, which needs `oidc` and no --key.")
        caller = Caller(None, settings.oidc.issuer, subject or bound.subject, client or bound.client_id)
    elif scopes or claims:
        raise click.UsageError("Only a token has scopes and claims. Add --client or --subject.")

    # No server is asked, so a pinned tool is taken to be unchanged, and no rate limit to be reached.
    pins = frozenset(filter(None, (policy.pins.get(server, {}).get(tool) for policy in pinning(settings, server))))
    facts = Facts(caller, agent, server, tool, pins, tuple(sorted(" ".join(scopes).split())))
    policy = Policy(settings)
    decision = _refusal(settings, facts) or policy.decide(facts, Context(arguments, claims or {}, after, lambda _: 0))
    judges = [judge.name for judge in policy.plan(facts).of(Judge) if decision.decision == "allow"]
    if judges:
        decision = replace(decision, message="Every check before the judge passed. No model was asked.")
    if as_json:
        fields = {field: getattr(decision, field) for field in ("decision", "reason", "message", "checks")}
        echo_json(fields | ({"unasked_judges": judges} if judges else {}))
        return
    echo(f"{decision.decision} ({decision.reason}): {decision.message}")
    for check in decision.checks:
        notes = ", ".join(check.get("policies", ())) + (" (dry run)" if check.get("dry_run") else "")
        echo(f"  {check['name']:16}{check['result']:12}{notes}".rstrip())
    if judges:
        echo(f"  {'JUDGE':16}{'not asked':12}{', '.join(judges)}")


def _refusal(settings: Settings, facts: Facts) -> Decision | None:
    """What the proxy would refuse before it came to the policy."""
    key = facts.caller.key
    if settings.mode == "off":
        return denial(Reason.MODE_OFF)
    if facts.server not in settings.servers and settings.collector is None:
        return denial(Reason.SERVER_UNKNOWN)
    if key in settings.keys:
        fault = key_fault(settings.keys[key], time.time())
        return denial(fault) if fault else None
    if key is not None:
        return denial(Reason.KEY_INVALID)
    # An unknown agent goes on to the policy: no credential would help it.
    if facts.caller == ANONYMOUS and facts.agent is None and not settings.anonymous:
        return denial(Reason.UNAUTHENTICATED, "The call has no key; pass --agent or --key.")
    return None
