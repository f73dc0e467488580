"""Options that several commands share."""

import os
import re
from datetime import UTC, datetime, timedelta
from pathlib import Path

import click
import msgspec

from sidecar.cli.output import Failed
from sidecar.policy.fields import Name
from sidecar.settings.cleartext import cleartext_problem

_UNITS = {"s": "seconds", "m": "minutes", "h": "hours", "d": "days", "w": "weeks"}


def _name(value: str) -> str:
    try:
        return str(msgspec.convert(value, Name))
    except ValueError:
        raise click.BadParameter("use up to 128 letters, digits and `_.@-`, starting with a letter or digit.") from None


def _time(value: str) -> datetime:
    try:
        if ago := re.fullmatch(r"([0-9]+)([smhdw])", value):
            return datetime.now(UTC) - timedelta(**{_UNITS[ago[2]]: int(ago[1])})
        time = datetime.fromisoformat(value)
        return time.replace(tzinfo=time.tzinfo or UTC).astimezone(UTC)
    except (ValueError, OverflowError):
        raise click.BadParameter("write a time like 2026-01-31 or 2026-01-31T09:00Z, or an age like 7d.") from None


NAME, TIME = click.types.FuncParamType(_name), click.types.FuncParamType(_time)
NAME.name, TIME.name = "name", "time"
PATH = click.Path(path_type=Path, readable=False)
"""Whoever opens it says what is wrong with it."""


config_option = click.option(
    "--config",
    type=PATH,
    metavar="FILE",
    default="sidecar.yaml",
    envvar="SIDECAR_CONFIG",
    show_default=True,
    show_envvar=True,
    help="The settings file.",
)
json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
tenant_option = click.option("--tenant", type=NAME, help="Needed only where the token sees several.")
from_option = click.option(
    "--from",
    "source",
    type=PATH,
    metavar="PATH",
    help="Read a state folder or an export. Default: ask the collector.",
)
since_option = click.option("--since", type=TIME, help="From this time on: a date or time in UTC, or an age like 7d.")
until_option = click.option("--until", type=TIME, help="Before this time.")


def check_period(since: datetime | None, until: datetime | None) -> None:
    if since and until and since >= until:
        raise click.UsageError("--since must be earlier than --until.")


def check_cleartext(source: str, url: str) -> None:
    """Refuse a valid URL that a command would send a secret to in clear, as the settings do."""
    allowed = os.environ.get("SIDECAR_ALLOW_PLAIN_HTTP", "").strip().lower() in ("true", "1")
    if not allowed and (problem := cleartext_problem(url, "set SIDECAR_ALLOW_PLAIN_HTTP=true")):
        raise Failed(f"{source}: {problem}")
