"""`sidecar policy pin`: record the servers' tool definitions, and show what changed."""

import asyncio
import difflib
import json
from pathlib import Path
from typing import Any

import click

from sidecar.cli.options import config_option, json_option
from sidecar.cli.output import Failed, echo, echo_json
from sidecar.policy.document import pinning
from sidecar.policy.patterns import passes
from sidecar.protocol.lists import definition, definition_digest
from sidecar.proxy.client.probe import list_tools
from sidecar.proxy.errors import Refusal
from sidecar.receipts.state import write_whole
from sidecar.settings.load import load
from sidecar.settings.pins import Definitions, read_definitions


@click.command("pin")
@click.argument("servers", nargs=-1)
@click.option("--tool", "tools", metavar="GLOB", multiple=True, help="Pin only these tools. Default: all.")
@click.option("--dry-run", is_flag=True, help="Only show the difference, and exit 1 if there is one.")
@config_option
@json_option
def command(servers: tuple[str, ...], tools: tuple[str, ...], dry_run: bool, config: Path, as_json: bool) -> None:
    """Pin the tools that servers list now, and show how they differ from the pins before.

    \b
    Examples:
      sidecar policy pin --dry-run
      sidecar policy pin github --tool create_issue
    """
    loaded = load(config)
    files = {
        name: paths
        for name in servers or loaded.settings.servers
        if name in loaded.settings.servers
        if (paths := {Path(policy.file) for policy in pinning(loaded.settings, name) if policy.file})
    }
    if not files or set(servers) - files.keys():
        fix = "Check the names, and add `{name: pins, type: tool_pins, file: tool-pins.json}` to `policies`."
        raise click.UsageError(f"No `tool_pins` policy with a `file` covers such a server. {fix}")
    pinned: dict[Path, Definitions] = {
        path: read_definitions(path, (), {}) for paths in files.values() for path in paths
    }
    changes = []
    for name, paths in files.items():
        try:
            listed = asyncio.run(list_tools(name, loaded))
        except Refusal as refusal:
            echo(f"Nothing was pinned. {refusal.message}", err=True)
            raise SystemExit(2) from None
        now = {
            tool["name"]: definition(tool) for tool in listed if type(tool) is dict and type(tool.get("name")) is str
        }
        for path in sorted(paths):
            changes += _update(name, pinned[path].setdefault(name, {}), now, tools or None)
    if not dry_run:
        for path, definitions in pinned.items():
            try:
                write_whole(path, (_pretty(definitions) + "\n").encode(), 0o644)
            except OSError as error:
                raise Failed(f"Cannot write {path}: {error.strerror}. Check the policy's `file`.") from None

    if as_json:
        echo_json(changes)
    else:
        for change in changes:
            echo(f"{change['change']}: {change['server']}__{change['tool']}", *(f"  {line}" for line in change["diff"]))
        echo(
            f"Changes: {len(changes)}. "
            + ("Nothing was written." if dry_run else f"Wrote {', '.join(map(str, pinned))}.")
        )
    raise SystemExit(1 if dry_run and changes else 0)


def _update(
    server: str, pins: dict[str, Any], now: dict[str, Any], only: tuple[str, ...] | None
) -> list[dict[str, Any]]:
    changes = []
    for tool in sorted(name for name in pins.keys() | now.keys() if passes(name, only)):
        old, new = pins.pop(tool, None), now.get(tool)
        if new is not None:
            pins[tool] = new
        if old is None or new is None or definition_digest(old) != definition_digest(new):
            sides = [[] if side is None else _pretty(side).split("\n") for side in (old, new)]
            diff = list(difflib.unified_diff(sides[0], sides[1], lineterm=""))[2:]
            change = "new" if old is None else "removed" if new is None else "changed"
            changes.append({"server": server, "tool": tool, "change": change, "diff": diff})
    return changes


def _pretty(value: object) -> str:
    return json.dumps(value, indent=2, sort_keys=True, ensure_ascii=False)
