"""`sidecar dev`."""

import re
import shutil
from pathlib import Path

import click

from sidecar.cli.options import PATH, check_cleartext
from sidecar.cli.output import Failed
from sidecar.dev.naming import name_of
from sidecar.policy.fields import Secret
from sidecar.settings.checks import problems
from sidecar.settings.errors import Fault
from sidecar.settings.files import find_secrets, read_secret
from sidecar.settings.model import Server, Settings

FOLDER = Path(".sidecar-dev")
PORT = 8710
_OPTIONS = {"url": "URL", "command": "COMMAND", "credential": "--credential-env", "env": "--env"}


def _globs(_: click.Context, __: click.Parameter, globs: tuple[str, ...]) -> tuple[str, ...]:
    if not all(glob.strip() and glob.isprintable() for glob in globs):
        raise click.BadParameter("give a tool's name, or a glob such as 'read_*'.")
    return globs


def _name(_: click.Context, __: click.Parameter, name: str | None) -> str | None:
    # Clients accept fewer characters than the settings do.
    if name is not None and not (re.fullmatch(r"[A-Za-z0-9]+([_-][A-Za-z0-9]+)*", name) and len(name) <= 64):
        raise click.BadParameter("use up to 64 letters and digits, with single `-` or `_` between them.")
    return name


@click.command("dev")
@click.argument("target", nargs=-1, metavar="URL | -- COMMAND...")
@click.option("--allow", metavar="GLOB", multiple=True, callback=_globs, help="Deny every other tool. Repeatable.")
@click.option("--ask", metavar="GLOB", multiple=True, callback=_globs, help="Hold these for approval. Repeatable.")
@click.option("--credential-env", metavar="NAME", help="The variable that holds the server's bearer token.")
@click.option("--env", metavar="NAME", multiple=True, help="Pass this variable on to the command. Repeatable.")
@click.option("--name", metavar="NAME", callback=_name, help="Names the server. Default: from its URL or command.")
@click.option(
    "--port", type=click.IntRange(0, 65535), metavar="PORT", default=PORT, show_default=True, help="0 takes a free one."
)
@click.option(
    "--state-dir",
    type=PATH,
    metavar="DIR",
    help=f"Holds the history and the policy. Default: {FOLDER}/NAME.",
)
def command(
    target: tuple[str, ...],
    allow: tuple[str, ...],
    ask: tuple[str, ...],
    credential_env: str | None,
    env: tuple[str, ...],
    name: str | None,
    port: int,
    state_dir: Path | None,
) -> None:
    """Watch and govern one server from this machine, with a console and no settings file.

    Every call is allowed at first. The policy is kept for the next start, whether it came from --allow and --ask or
    from the console.

    \b
    Examples:
      sidecar dev http://127.0.0.1:3001/mcp
      sidecar dev --credential-env GITHUB_TOKEN https://mcp.example.com/mcp
      sidecar dev --allow 'read_*' --ask write_file -- npx -y @modelcontextprotocol/server-filesystem docs
    """
    server = _server(target, credential_env, env)
    secrets = _secrets(server)
    name = name or name_of(server)

    from sidecar.cli.serving import run_until_stopped
    from sidecar.dev.quick import Quick
    from sidecar.dev.stack import Wanted
    from sidecar.dev.terminal import Feed
    from sidecar.dev.watch import watch

    wanted = Wanted(name, server, secrets, Quick(allow, ask), state_dir or FOLDER / name, port)
    run_until_stopped(watch(wanted, feed := Feed()), feed)


def _server(target: tuple[str, ...], credential_env: str | None, env: tuple[str, ...]) -> Server:
    if not target:
        raise click.UsageError("Give the server's URL, or `--` and the command that starts it.")
    if re.match(r"\w+://", target[0]):
        if len(target) > 1:
            raise click.UsageError("Give one URL. Put a glob in quotes, so that the shell leaves it alone.")
        if env:
            raise click.UsageError("--env is for a command. A URL's token goes in --credential-env.")
        credential = None if credential_env is None else Secret(env=credential_env)
        server = Server(url=target[0], credential=credential, allow_plain_http=True)
    elif not shutil.which(target[0]):
        fix = "Give a program and each of its arguments after `--`, or a URL that starts with http:// or https://."
        raise Failed(f"`{target[0].partition('=')[0]}` is not a program that can be run. {fix}")
    elif credential_env is not None:
        raise click.UsageError("--credential-env is for a URL. Pass a variable to a command with --env.")
    elif any("=" in variable for variable in env):
        raise click.UsageError("--env takes only a name. Set the variable first: NAME=value sidecar dev --env NAME ...")
    else:
        server = Server(command=target, env={variable: Secret(env=variable) for variable in env})
    for place, problem in problems(Settings(servers={"main": server})):
        raise Failed(f"{_OPTIONS[str(place[2])]}: {problem}".replace("`credential`", "--credential-env"))
    if server.url and server.credential:
        check_cleartext("URL", server.url)  # Its advice names a variable, since there is no settings file.
    return server


def _secrets(server: Server) -> dict[Secret, str]:
    try:
        return {secret: read_secret(secret, at, {}) for at, secret in find_secrets(server)}
    except Fault as fault:
        raise Failed(f"{_OPTIONS[str(fault.location[0])]}: {str(fault).partition(': ')[2]}") from None
