"""`sidecar run`."""

from pathlib import Path

import click

from sidecar.cli.options import config_option
from sidecar.cli.serving import run_until_stopped
from sidecar.proxy.server import serve
from sidecar.settings.load import load


@click.command("run")
@config_option
def command(config: Path) -> None:
    """Run the sidecar in front of the servers in a settings file.

    \b
    Example:
      sidecar run --config sidecar.yaml
    """
    loaded = load(config)
    run_until_stopped(serve(config, loaded))
