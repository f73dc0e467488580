"""`sidecar check`: diagnose the settings and each server's connection."""

import asyncio
import tempfile
import time
from pathlib import Path

import click
import msgspec
from msgspec.structs import replace

from sidecar.cli.options import config_option, json_option
from sidecar.cli.output import echo, echo_json
from sidecar.identity.claims import TokenRefused
from sidecar.identity.keys import key_fault
from sidecar.judge.question import NoAnswer, state_of
from sidecar.policy.document import Judge
from sidecar.policy.reasons import Reason
from sidecar.protocol.text import counted
from sidecar.proxy.client.probe import list_tools
from sidecar.proxy.config import Config, judging_for
from sidecar.proxy.errors import Refusal, StartError
from sidecar.proxy.gate.drift import Unread
from sidecar.proxy.http.outbound import Egress
from sidecar.proxy.link.api import Api, CollectorError
from sidecar.proxy.link.follower import merged
from sidecar.proxy.upstreams import Upstreams
from sidecar.receipts import shipping
from sidecar.receipts.shipping import Code
from sidecar.settings.errors import Fault
from sidecar.settings.load import SettingsError, load
from sidecar.settings.model import Loaded, Settings
from sidecar.settings.stray import stray_patterns


class Finding(msgspec.Struct, frozen=True):
    check: str
    ok: bool
    message: str
    """What was found. For a failure, the cause and the fix."""


def _mode(settings: Settings) -> Finding:
    if settings.mode == "off":
        return Finding("mode", False, f"Every route answers 404. {Reason.MODE_OFF.advice}")
    return Finding("mode", True, settings.mode)


def _patterns(settings: Settings) -> Finding:
    problem = stray_patterns(settings)
    return Finding("patterns", not problem, problem or "each can match a server")


def _keys(settings: Settings) -> Finding:
    faults = {name: key_fault(key, time.time()) for name, key in settings.keys.items()}
    if expired := [f"`{name}`" for name, fault in faults.items() if fault is Reason.KEY_EXPIRED]:
        fix = "Mint a new key with `sidecar keys create NAME`, or mark the old one `disabled: true`."
        return Finding("keys", False, f"Expired: {', '.join(expired)}. {fix}")
    active = list(faults.values()).count(None)
    if not (active or settings.anonymous or settings.oidc):
        return Finding("keys", False, "No caller can get in. Mint a key with `sidecar keys create NAME`.")
    return Finding("keys", True, f"{active} active")


def _state(settings: Settings) -> Finding:
    folder = Path(settings.state_dir)
    try:
        # A check leaves nothing behind, so a folder that is yet to be made is tried through its parent.
        nearest = next(path for path in (folder, *folder.parents) if path.exists())
        tempfile.TemporaryFile(dir=nearest).close()
    except OSError as error:
        fix = "Set `state_dir` to a folder that this user can write."
        return Finding("state folder", False, f"{folder} cannot be written ({error.strerror}). {fix}")
    return Finding("state folder", True, f"{folder} is writable")


def _local(loaded: Loaded, shared: Settings | None) -> list[Finding]:
    """What the file alone decides. `shared` has the collector's servers too, if they are known."""
    settings = loaded.settings
    if loaded.follows_collector:
        return [_state(settings)]
    return [_mode(settings), *([_patterns(shared)] if shared else []), _keys(settings), _state(settings)]


async def _collector(loaded: Loaded) -> tuple[list[Finding], Settings | None]:
    """What was found, and the settings as the collector completes them."""
    settings = loaded.settings
    if (link := settings.collector) is None:
        return [], settings
    try:
        async with Api(link.url, settings.tenant, loaded.secrets[link.token], Egress(settings.outbound)) as api:
            token = await api.call("GET", "/v1/whoami", shipping.Identity)
            if token.role != "sidecar":
                fix = f"Make one with `sidecar tokens create NAME --tenant {settings.tenant} --role sidecar`."
                raise CollectorError(Code.FORBIDDEN, f"The token's role is {token.role}, not sidecar. {fix}")
            if settings.tenant not in token.tenants:
                found = f"The token is for the tenant `{', '.join(token.tenants)}`, not `{settings.tenant}`."
                raise CollectorError(Code.FORBIDDEN, f"{found} Change `tenant`, or the token.")
            config = await api.call("GET", "config", shipping.Config)
        whole = merged(loaded, config).settings
    except (CollectorError, Fault) as error:
        return [Finding("collector", False, str(error))], None
    policy = "the file's policy" if loaded.has_policy else f"its policy version {config.version} (mode {whole.mode})"
    servers = ", ".join(config.servers) or "none"
    message = f"sidecar token `{token.name}` of {settings.tenant}; {policy} applies; shared servers: {servers}"
    return [Finding("collector", True, message)], whole


NO_ANSWER = (Reason.UPSTREAM_UNREACHABLE, Reason.UPSTREAM_TIMEOUT, Reason.UPSTREAM_CUT)


async def _server(name: str, loaded: Loaded) -> Finding:
    try:
        return Finding(f"server {name}", True, counted(len(await list_tools(name, loaded)), "tool"))
    except Refusal as refusal:
        message = refusal.message
        if refusal.reason in NO_ANSWER:
            # These reasons advise a caller on retrying, which is no fix for an operator.
            command = loaded.settings.servers[name].command
            fix = (
                "Check `command`, `cwd` and `env`."
                if command
                else "Check that it is running, its `url`, and `outbound`."
            )
            message = message.replace(refusal.reason.advice, fix)
        return Finding(f"server {name}", False, message)


async def _servers(loaded: Loaded) -> list[Finding]:
    found = await asyncio.gather(*(_server(name, loaded) for name in loaded.settings.servers))
    if not (found or loaded.settings.providers or loaded.settings.collector):
        found = [Finding("servers", False, "There are none. Add one under `servers`.")]
    return [*found, *await _oauth(loaded)]


async def _judge(loaded: Loaded) -> list[Finding]:
    judge = loaded.settings.judge
    async with Upstreams() as upstreams:
        try:
            if (judging := judging_for(loaded, upstreams.pool, None)) is None:
                return []
            state = state_of("May read the time.", "get_time", {}, "", judge.max_arguments_bytes)
            await judging.gate.ask(None, state, judge.timeout_s)
        except StartError as error:
            return [Finding("judge", False, str(error))]
        except NoAnswer as failure:
            fix = f"Check `judge.url`. On Ollama, it needs 0.35 or later and `ollama pull {judge.model}`."
            return [Finding("judge", False, f"{failure.cause} {fix}")]
    return [Finding("judge", True, f"{judge.model} answers at {judge.url}")]


async def _oauth(loaded: Loaded) -> list[Finding]:
    findings = []
    # The judge has a check of its own.
    others = tuple(policy for policy in loaded.settings.policies if not isinstance(policy, Judge))
    async with Upstreams() as upstreams:
        try:
            config = Config(replace(loaded, settings=replace(loaded.settings, policies=others)), upstreams)
            if config.auth.verifier is not None:
                await config.auth.verifier.refresh(time.time())
                findings.append(Finding("oidc", True, f"audiences: {', '.join(sorted(config.auth.audiences(None)))}"))
        except (StartError, TokenRefused) as error:
            return [Finding("oidc", False, error.cause if isinstance(error, TokenRefused) else str(error))]
        for policy in config.drift.policies:
            try:
                problem = " ".join(await config.drift.differences(policy))
            except Unread as error:
                problem = str(error)
            findings.append(Finding(f"scopes {policy.name}", not problem, problem or "the server's own map agrees"))
    return findings


@click.command("check")
@config_option
@json_option
def command(config: Path, as_json: bool) -> None:
    """Diagnose the settings, the collector and each server's connection. No tool is called.

    Exits 0 if all is well, 1 if a check fails, and 2 if the settings do not load.

    \b
    Examples:
      sidecar check
      sidecar check --config github.yaml --json
    """
    try:
        loaded = load(config)
    except SettingsError as error:
        if as_json:
            echo_json([Finding("settings", False, str(error))])
        raise
    collector, shared = asyncio.run(_collector(loaded))
    findings = [
        Finding("settings", True, f"{config} is valid"),
        *_local(loaded, shared),
        *collector,
        *asyncio.run(_servers(loaded)),
        *asyncio.run(_judge(loaded)),
    ]
    if as_json:
        echo_json(findings)
    else:
        echo(*(f"{'ok' if finding.ok else 'FAIL':6}{finding.check}: {finding.message}" for finding in findings))
    raise SystemExit(0 if all(finding.ok for finding in findings) else 1)
