"""`sidecar apply`: store a settings file's policy document and URL servers in the collector."""

import json
from collections.abc import Iterator
from pathlib import Path

import click
import msgspec
from msgspec import UNSET
from msgspec.structs import replace

from sidecar.cli.options import PATH, json_option, tenant_option
from sidecar.cli.output import Failed, echo, echo_json
from sidecar.cli.remote import connect
from sidecar.policy.decide import Policy
from sidecar.policy.document import ToolPins
from sidecar.receipts.shipping import Applied, ConnectedServer, Difference, RegistryUpdate
from sidecar.settings import files
from sidecar.settings.errors import Fault, SettingsError
from sidecar.settings.load import load_with_tree
from sidecar.settings.merge import SENT_APART
from sidecar.settings.model import Provider, Server, Settings


@click.command("apply")
@click.argument("file", type=PATH)
@click.option("--dry-run", is_flag=True, help="Only show the difference.")
@click.option("--if-version", type=click.IntRange(0), metavar="N", help="Fail unless the registry is at this version.")
@tenant_option
@json_option
def command(file: Path, dry_run: bool, if_version: int | None, tenant: str | None, as_json: bool) -> None:
    """Store a settings file's policy and URL servers in the collector, and show the difference.

    Each replaces what the tenant has, unless the file leaves it out. The tenant is the file's, unless --tenant is
    given. SIDECAR_COLLECTOR and SIDECAR_TOKEN name the collector and an admin.

    \b
    Examples:
      sidecar apply fleet.yaml --dry-run
      sidecar apply fleet.yaml --if-version 4
    """
    loaded, root = load_with_tree(file, secrets=False)
    settings = loaded.settings
    try:
        update = RegistryUpdate(expected_version=if_version, dry_run=True)
        if loaded.has_policy:
            update = _with_policy(update, settings)
        # What the file leaves out is not the same as what it sets to the default.
        if "servers" in root.value or "providers" in root.value:
            reached = (settings.servers | settings.providers).items()
            update = replace(update, servers={name: _connected(name, each) for name, each in reached if each.url})
    except Fault as fault:
        raise SettingsError(file, root.line_of(fault.location), str(fault), {}) from None
    if update.document is UNSET and update.servers is UNSET:
        raise Failed(f"{file} holds no policy and no servers, so there is nothing to apply.")

    with connect(tenant or (settings.tenant if "tenant" in root.value else None), settings.tenant) as remote:
        done = planned = remote.call("PUT", "registry", Applied, update)
        if not dry_run:
            done = remote.call(
                "PUT", "registry", Applied, replace(update, dry_run=False, expected_version=planned.version)
            )

    not_sent = [name for name, server in settings.servers.items() if not server.url]
    if as_json:
        echo_json({"tenant": remote.tenant, "dry_run": dry_run, **msgspec.to_builtins(done), "not_sent": not_sent})
        return
    echo(*(line for difference in done.differences for line in _describe(difference)))
    echo(*(f"Not sent: `{name}` is a command, which only a sidecar's own file can run." for name in not_sent), err=True)
    echo(*(f"Warning: {warning}" for warning in done.warnings), err=True)
    if not done.differences:
        echo(f"Nothing differs. {remote.tenant} stays at version {done.version}.")
    elif dry_run:
        echo(f"Nothing was stored. To make just this change to {remote.tenant}, use --if-version {done.version}.")
    else:
        echo(f"{remote.tenant} is now at version {done.version}.")


def _with_policy(update: RegistryUpdate, settings: Settings) -> RegistryUpdate:
    for index, policy in enumerate(settings.policies):
        if isinstance(policy, ToolPins) and not policy.pins:
            raise Fault(("policies", index, "file"), "nothing is pinned yet. Run `sidecar policy pin` first.")
    if (oidc := settings.oidc) and (asking := oidc.introspection):
        secret = files.read_secret(asking.client_secret, ("oidc", "introspection", "client_secret"), {})
        update = replace(update, client_secret=secret)
        settings = replace(settings, oidc=replace(oidc, introspection=replace(asking, client_secret=SENT_APART)))
    return replace(update, document=msgspec.json.decode(Policy(settings).canonical))


def _connected(name: str, server: Server | Provider) -> ConnectedServer:
    place = "providers" if isinstance(server, Provider) else "servers", name, "credential"
    return ConnectedServer.of(server, files.read_secret(server.credential, place, {}) if server.credential else None)


def _describe(difference: Difference) -> Iterator[str]:
    for sign, value in (("-", difference.before), ("+", difference.after)):
        if value is not None:
            yield f"{sign} {'.'.join(difference.path)}: {json.dumps(value, ensure_ascii=False)}"
