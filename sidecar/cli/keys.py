"""`sidecar keys`: mint and list callers' virtual keys."""

import time
from pathlib import Path

import click

from sidecar.cli.options import NAME, config_option, json_option
from sidecar.cli.output import echo, echo_json, echo_table
from sidecar.identity.keys import key_digest, key_fault, mint_key
from sidecar.policy.reasons import Reason
from sidecar.settings.load import load_policy

STATUS = {None: "active", Reason.KEY_EXPIRED: "expired", Reason.KEY_DISABLED: "disabled"}


class CreateByDefault(click.Group):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        named = args and args[0] in (*self.commands, *ctx.help_option_names)
        return super().parse_args(ctx, args if named else ["create", *args])


@click.group("keys", cls=CreateByDefault)
def command() -> None:
    """Mint and list callers' virtual keys.

    \b
    Examples:
      sidecar keys create ci
      sidecar keys list
    """


@command.command()
@click.argument("name", type=NAME, default="new-key")
@json_option
def create(name: str, as_json: bool) -> None:
    """Mint a key, and print it once with the lines to paste.

    \b
    Examples:
      sidecar keys create ci
      sidecar keys create ci --json | jq -r .key
    """
    key = mint_key()
    if as_json:
        echo_json({"name": name, "key": key, "sha256": key_digest(key)})
        return
    echo(
        "Give this key to the caller. It is stored nowhere and is not shown again.",
        "",
        f"  {key}",
        "",
        "Add these entries to the sections of the same names in the settings file:",
        "",
        "keys:",
        f'  {name}: {{sha256: "{key_digest(key)}"}}',
        "agents:",
        f'  {name}: {{key: "{name}"}}',
    )


@command.command("list")
@config_option
@json_option
def list_keys(config: Path, as_json: bool) -> None:
    """List the keys in the settings file.

    \b
    Example:
      sidecar keys list --config github.yaml
    """
    settings = load_policy(config)
    agents: dict[str, list[str]] = {name: [] for name in settings.keys}
    for name, agent in settings.agents.items():
        if agent.key is not None:
            agents[agent.key].append(name)
    rows = [
        (name, STATUS[key_fault(key, time.time())], key.expires.isoformat() if key.expires else None, agents[name])
        for name, key in settings.keys.items()
    ]
    if as_json:
        echo_json([dict(zip(("name", "status", "expires", "agents"), row, strict=True)) for row in rows])
    elif not rows:
        echo("There are no keys. `sidecar keys create NAME` mints one.")
    else:
        shown = [(name, status, expires or "never", ", ".join(bound) or None) for name, status, expires, bound in rows]
        echo_table([("NAME", "STATUS", "EXPIRES", "AGENTS"), *shown])
