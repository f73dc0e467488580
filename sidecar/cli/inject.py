"""`sidecar inject`."""

from pathlib import Path
from typing import BinaryIO

import click
from msgspec.structs import replace

from sidecar.cli.output import echo
from sidecar.injector.manifests import inject_manifest
from sidecar.injector.wishes import Injection, Rejected, is_name
from sidecar.settings import checks, files, tree
from sidecar.settings.cleartext import cleartext_problem
from sidecar.settings.errors import Fault, SettingsError
from sidecar.settings.load import MAX_FILE_BYTES
from sidecar.settings.model import JudgeSettings, Server, Settings
from sidecar.settings.typed import read_as

FILE = click.Path(exists=True, dir_okay=False, path_type=Path)
MAX_MANIFEST_BYTES = 32 * 2**20


def _collector_problem(url: str) -> str | None:
    return checks.url_problem(url, query=False) or cleartext_problem(url, "name it as `SERVICE.NAMESPACE.svc`")


def read_injection(path: Path) -> Injection:
    """Raises SettingsError for whatever would stop every injected sidecar from starting."""
    try:
        injection = read_as(tree.parse(files.read_text(path, MAX_FILE_BYTES, (), {})), Injection, (), path.parent)
        if problem := _collector_problem(injection.collector_url):
            raise Fault(("collector_url",), problem)
        server = Server(url="http://127.0.0.1/-", open_paths=injection.open_paths)
        settings = Settings(
            servers={"pod": server}, allowed_origins=injection.allowed_origins, judge=injection.judge or JudgeSettings()
        )
        for place, problem in checks.problems(settings):
            raise Fault(place[-2:], problem)
    except Fault as fault:
        raise SettingsError(path, fault.line, str(fault), {}) from None
    return injection


@click.command("inject")
@click.argument("manifest", metavar="FILE", type=click.File("rb"))
@click.option("--tenant", metavar="NAME", help="The namespace's tenant. By default, what `--config` says.")
@click.option("--collector", metavar="URL", help=f"As pods reach it. By default, {Injection().collector_url}.")
@click.option("--ca-file", type=FILE, metavar="FILE", help="The authority of the collector's certificate, in PEM.")
@click.option("--image", metavar="NAME", help=f"The sidecar's image. By default, {Injection().image}.")
@click.option("--config", type=FILE, metavar="FILE", help="The injector's settings, from the chart's ConfigMap.")
def command(
    manifest: BinaryIO,
    tenant: str | None,
    collector: str | None,
    ca_file: Path | None,
    image: str | None,
    config: Path | None,
) -> None:
    """Print a Kubernetes manifest with a sidecar in each pod that has the label sidecar.mcp/inject: enabled.

    FILE is YAML or JSON, or - for standard input.

    \b
    Example:
      sidecar inject app.yaml --tenant acme --ca-file ca.crt | kubectl apply -f -
    """
    if not (tenant or config):
        raise click.UsageError("Give `--tenant` or `--config`.")
    if tenant and not is_name(tenant):
        raise click.BadParameter("this must be a name of letters, digits and `_.@-`.", param_hint="--tenant")
    if collector and (problem := _collector_problem(collector)):
        raise click.BadParameter(problem, param_hint="--collector")
    ca = ca_file.read_text("utf-8-sig", "replace") if ca_file else None
    if ca is not None and ("BEGIN CERTIFICATE" not in ca or "PRIVATE KEY" in ca):
        raise click.BadParameter("this must hold certificates in PEM, and no key.", param_hint="--ca-file")
    injection = read_injection(config) if config else Injection()
    injection = replace(injection, image=image or injection.image, collector_url=collector or injection.collector_url)
    try:
        if len(data := manifest.read(MAX_MANIFEST_BYTES + 1)) > MAX_MANIFEST_BYTES:
            raise Rejected(f"The manifest is larger than {MAX_MANIFEST_BYTES >> 20} MiB. Split it.")
        text, warnings = inject_manifest(data.decode("utf-8-sig").replace("\r\n", "\n"), injection, tenant, ca)
    except (Rejected, UnicodeDecodeError) as error:
        echo(str(error) if isinstance(error, Rejected) else "The manifest is not UTF-8. Save it as UTF-8.", err=True)
        raise SystemExit(2) from None
    echo(*warnings, err=True)
    click.echo(text, nl=False)
