"""`sidecar collector`."""

import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from sidecar.cli.options import PATH
from sidecar.policy.fields import Secret
from sidecar.receipts.approvals import MAX_HOLD_S
from sidecar.settings.checks import address_problem
from sidecar.settings.model import Tls

_Command = Callable[..., Any]


def checked_address(_: click.Context, __: click.Parameter, address: str | None) -> str | None:
    if address is not None and (problem := address_problem(address)):
        raise click.BadParameter(problem)
    return address


def _database(_: click.Context, __: click.Parameter, url: str | None) -> str | Path | None:
    if url is None:
        return None
    if found := re.fullmatch(r"postgres(?:ql)?(?:\+asyncpg)?://(.*)", url.strip()):
        return f"postgresql://{found[1]}"
    if found := re.fullmatch(r"sqlite(?:\+aiosqlite)?:///([^:?][^?]*)", url.strip()):
        return Path(found[1])
    raise click.BadParameter("this must be `postgresql://USER@HOST/DATABASE` or `sqlite:///PATH`.")


def _seconds(name: str, default: float, meaning: str, most: float) -> Callable[[_Command], _Command]:
    def number(_: click.Context, __: click.Parameter, seconds: float) -> float:
        if not 0 < seconds <= most:  # Unlike click's ranges, this refuses `nan`.
            raise click.BadParameter(f"this must be above 0, and at most {most}.")
        return seconds

    return click.option(
        name, type=float, metavar="S", default=default, show_default=True, callback=number, help=meaning
    )


@click.command("collector")
@click.option(
    "--listen",
    metavar="HOST:PORT",
    default="127.0.0.1:8700",
    show_default=True,
    callback=checked_address,
    help="The API.",
)
@click.option(
    "--admin-listen", metavar="HOST:PORT", callback=checked_address, help="Serve all metrics here, with no token."
)
@click.option(
    "--state-dir",
    type=click.Path(path_type=Path),
    metavar="DIR",
    default=".sidecar-collector",
    show_default=True,
    help="Holds the master key and, by default, the database.",
)
@click.option(
    "--database",
    metavar="URL",
    envvar="SIDECAR_DATABASE",
    show_envvar=True,
    callback=_database,
    help="A PostgreSQL URL. By default, SQLite in the state folder.",
)
@click.option("--master-key-file", metavar="FILE", help="The key that replicas share. Or set SIDECAR_MASTER_KEY.")
@click.option("--tls-cert", metavar="FILE", help="Serve HTTPS with this certificate chain, in PEM.")
@click.option("--tls-key", metavar="FILE", help="The certificate's private key, in PEM.")
@click.option(
    "--retain-days",
    type=click.IntRange(1, 36_500),
    metavar="DAYS",
    help="Prune every tenant's older receipts. By default, nothing is pruned.",
)
@click.option(
    "--kubernetes",
    type=PATH,
    metavar="FILE",
    help="Apply the tenants in this file, and accept the tokens of their namespaces' pods.",
)
@_seconds("--approval-hold-s", 45, "How long a sidecar holds a call open for its approval.", MAX_HOLD_S)
@_seconds("--approval-pending-s", 3600, "How long a request waits for a person.", 86_400)
@_seconds("--approval-valid-s", 300, "How long an approval waits for its call.", 3600)
def command(
    listen: str,
    admin_listen: str | None,
    state_dir: Path,
    database: str | Path | None,
    master_key_file: str | None,
    tls_cert: str | None,
    tls_key: str | None,
    retain_days: int | None,
    kubernetes: Path | None,
    approval_hold_s: float,
    approval_pending_s: float,
    approval_valid_s: float,
) -> None:
    """Keep each tenant's log of receipts, and serve its policy.

    The first admin token is SIDECAR_ADMIN_TOKEN. Without that, one is written to admin.token in the state folder.
    Notices of approvals go to SIDECAR_WEBHOOK_URL, signed with SIDECAR_WEBHOOK_SECRET.

    \b
    Examples:
      sidecar collector --state-dir /var/lib/sidecar-collector
      sidecar collector --listen 0.0.0.0:8700 --database postgresql://db/sidecar
    """
    from sidecar.cli.serving import run_until_stopped
    from sidecar.collector.approvals import ApprovalOptions
    from sidecar.collector.server import serve
    from sidecar.collector.startup import Options, secret_from
    from sidecar.collector.webhook import webhook_from
    from sidecar.console.app import mount

    def secret(what: str, variable: str, file: str | None = None) -> str | None:
        if file is None and variable not in os.environ:
            return None
        return secret_from(Secret(env=variable) if file is None else Secret(file=file), what)

    if bool(tls_cert) != bool(tls_key):
        raise click.UsageError("Give both `--tls-cert` and `--tls-key`.")
    tls = Tls(cert_file=tls_cert, key_file=tls_key) if tls_cert and tls_key else None

    async def collect() -> None:
        webhook = webhook_from(
            secret("the webhook's URL", "SIDECAR_WEBHOOK_URL"), secret("the webhook's secret", "SIDECAR_WEBHOOK_SECRET")
        )
        options = Options(
            state_dir=state_dir.absolute(),
            database=database,
            master_key=secret("the master key", "SIDECAR_MASTER_KEY", master_key_file),
            admin_token=secret("the admin token", "SIDECAR_ADMIN_TOKEN"),
            retain_days=retain_days,
            kubernetes=kubernetes and kubernetes.absolute(),
            approvals=ApprovalOptions(
                hold_s=approval_hold_s, pending_s=approval_pending_s, valid_s=approval_valid_s, webhook=webhook
            ),
        )
        await serve(options, listen, admin_listen, tls, mount)

    run_until_stopped(collect())
