"""`sidecar policy suggest` and `sidecar policy replay`: policy from past calls."""

from datetime import datetime
from pathlib import Path

import click

from sidecar.cli.options import PATH, from_option, json_option, since_option, tenant_option, until_option
from sidecar.cli.output import Failed, echo, echo_json, echo_table
from sidecar.cli.sources import decisions
from sidecar.policy.decide import Policy
from sidecar.policy.replay import Group, replay
from sidecar.policy.suggest import as_yaml, suggest
from sidecar.protocol.text import counted
from sidecar.settings.load import load


@click.command("suggest")
@click.option("--agent", "agents", metavar="NAME", multiple=True, help="Only for this agent.")
@since_option
@until_option
@from_option
@tenant_option
@json_option
def suggest_command(
    agents: tuple[str, ...],
    since: datetime | None,
    until: datetime | None,
    source: Path | None,
    tenant: str | None,
    as_json: bool,
) -> None:
    """Print a `policies` section that allows each agent just the tools that it was allowed to call.

    \b
    Examples:
      sidecar policy suggest --from .sidecar
      sidecar policy suggest --since 30d --agent pr-bot
    """
    with decisions(source, tenant, since, until) as payloads:
        found = suggest(payload for payload in payloads if not agents or payload.get("agent") in agents)
    if not found.policies:
        echo("No tool call was allowed, so there is nothing to suggest. Watch in `mode: permissive` first.", err=True)
    if as_json:
        echo_json(found.policies)
        echo(*found.notes, err=True)
    else:
        echo(*as_yaml(found))


@click.command("replay")
@click.argument("file", type=PATH)
@since_option
@until_option
@from_option
@tenant_option
@json_option
def replay_command(
    file: Path, since: datetime | None, until: datetime | None, source: Path | None, tenant: str | None, as_json: bool
) -> None:
    """List the past calls that a settings file's policy would decide differently.

    Exits with 0 if there are none, and 1 if there are. Exits with 2 if none differs but some need what receipts do
    not hold, such as arguments, or if the replay could not be made.

    \b
    Examples:
      sidecar policy replay sidecar.yaml --from .sidecar
      sidecar policy replay fleet.yaml --tenant acme --since 30d
    """
    loaded = load(file, secrets=False)
    if not loaded.has_policy:
        raise Failed(f"{file} holds no policy to replay. Give a file with `mode`, `keys`, `agents` and `policies`.")
    with decisions(source, tenant, since, until) as payloads:
        found = replay(Policy(loaded.settings), payloads, loaded.settings.session_idle_s)
    if as_json:
        echo_json([*found.changed, *found.undetermined])
    else:
        if groups := [*found.changed, *found.undetermined]:
            echo_table([("CALLS", "AGENT", "SERVER", "TOOL", "WAS", "NOW", "WHY", "LAST RECEIPT"), *map(_row, groups)])
        changed, unsure = (sum(group.calls for group in part) for part in (found.changed, found.undetermined))
        echo(f"Replayed {counted(found.calls, 'call')}: {changed:,} decided differently, {unsure:,} undetermined.")
        if found.skipped:
            echo(f"Not replayed: {counted(found.skipped, 'refusal')} of unknown callers or agents, or of bad requests.")
    raise SystemExit(1 if found.changed else 2 if found.undetermined else 0)


def _row(group: Group) -> tuple[object, ...]:
    who = group.agent or (group.caller and f"({group.caller})")
    why = group.reason or f"needs {', '.join(group.needs)}"
    return f"{group.calls:,}", who, group.server, group.tool, group.before, group.after, why, group.receipt
