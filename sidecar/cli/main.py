"""The `sidecar` command. A subcommand's module is imported only when it runs, so that help and start-up are quick."""

import os
from importlib import import_module
from typing import Any

import click

from sidecar import __version__
from sidecar.cli.output import echo
from sidecar.settings.errors import SettingsError

COMMANDS = {
    "demo": "See it work, on a bundled example server.",
    "dev": "Watch one server, with a console and no settings.",
    "init": "Write a starter settings file.",
    "run": "Govern tool calls and sign receipts.",
    "stdio": "Govern one server for a client that starts commands.",
    "check": "Diagnose the settings and each server's connection.",
    "decide": "Try one call against the policy.",
    "keys": "Mint and list callers' virtual keys.",
    "policy": "Suggest allowlists, replay a change, and pin tools.",
    "collector": "Keep each tenant's log, and serve its policy.",
    "tokens": "Create, list and revoke the collector's tokens.",
    "apply": "Store a file's policy and servers in the collector.",
    "approvals": "List, approve and deny escalated calls.",
    "receipts": "Search calls, prove a request, and prune.",
    "tail": "Follow calls as they reach the collector.",
    "export": "Take a tenant's log away.",
    "eval": "Score model judges on one-fact pairs.",
    "injector": "Put sidecars into Kubernetes pods, as a webhook.",
    "inject": "Put sidecars into a Kubernetes manifest.",
    "verify": "Verify receipts offline.",
}


def _import_aiohttp_without_authorities() -> None:
    """Its import loads the system's authorities twice, at 30 ms and 3 MB. The proxy always brings its own `Egress`."""
    given = os.environ.get("SSL_CERT_FILE")
    os.environ["SSL_CERT_FILE"] = os.devnull
    import_module("aiohttp")
    if given is None:
        del os.environ["SSL_CERT_FILE"]
    else:
        os.environ["SSL_CERT_FILE"] = given


class LazyGroup(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name in ("run", "stdio"):
            _import_aiohttp_without_authorities()
        return import_module(f"sidecar.cli.{cmd_name}").command if cmd_name in COMMANDS else None

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        with formatter.section("Commands"):
            formatter.write_dl(list(COMMANDS.items()))

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except SettingsError as error:
            echo(str(error), err=True)
            ctx.exit(2)


@click.group("sidecar", cls=LazyGroup, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__, message="sidecar %(version)s")
def main() -> None:
    """Govern MCP tool calls and leave signed receipts.

    \b
    Examples:
      sidecar demo
      sidecar dev http://127.0.0.1:3001/mcp
      sidecar init --url http://127.0.0.1:3001/mcp
      sidecar check
      sidecar run
      sidecar verify .sidecar --key .sidecar/public.pem
    """
