"""`sidecar stdio`."""

import os
from pathlib import Path

import click

from sidecar.cli.options import config_option
from sidecar.cli.serving import run_until_stopped
from sidecar.proxy.client.bridge import serve
from sidecar.proxy.messages import raw
from sidecar.settings.load import load
from sidecar.settings.model import implied_server


@click.command("stdio")
@config_option
@click.option("--agent", metavar="NAME", help="The agent that makes the calls.")
@click.argument("server", required=False)
def command(config: Path, agent: str | None, server: str | None) -> None:
    """Govern one server for a client that speaks MCP on standard input and output.

    The caller's key is read from the variable SIDECAR_KEY. SERVER defaults to `default_server`, or the only one.

    \b
    Example:
      sidecar stdio --config /home/me/sidecar.yaml --agent my-agent github
    """
    loaded = load(config)
    names = list(loaded.settings.servers)
    server = server or implied_server(loaded.settings)
    if server is None or (server not in names and loaded.settings.collector is None):
        raise click.UsageError(f"Name one of the servers in the settings: {', '.join(names) or 'there are none'}.")
    identity = {}
    for source, header, prefix, value in (
        ("SIDECAR_KEY", b"authorization", "Bearer ", os.environ.get("SIDECAR_KEY", "").strip()),
        ("--agent", b"x-wardin-agent-id", "", (agent or "").strip()),
    ):
        if not value.isprintable():
            raise click.UsageError(f"{source} holds a control character.")
        if value:
            identity[header] = raw(prefix + value)
    run_until_stopped(serve(config, loaded, server, identity))
