"""What the settings file can say."""

from pathlib import Path
from typing import Annotated, Literal

from msgspec import Meta, Struct, field

from sidecar.policy.document import Document
from sidecar.policy.fields import Count, FilePath, Name, Seconds, Secret, Section, Text
from sidecar.policy.prices import Price
from sidecar.settings.errors import Stamps
from sidecar.settings.pod import Pod

Command = Annotated[tuple[str, ...], Meta(min_length=1)]
Durability = Literal["process", "disk", "collector"]
PlainHttp = Annotated[bool, Meta(description="Send secrets over `http` even to a host that may be public.")]
Share = Annotated[float, Meta(ge=0, le=1)]

MAX_JUDGE_S = 40


class Server(Section, frozen=True, kw_only=True):
    url: Annotated[str | None, Meta(description="An HTTP server's MCP endpoint. Give this or `command`.")] = None
    command: Annotated[Command | None, Meta(description="A stdio server's program and its arguments.")] = None
    env: Annotated[dict[str, str | Secret], Meta(description="The command's variables: text or secrets.")] = field(
        default_factory=dict
    )
    cwd: Annotated[FilePath | None, Meta(description="Where the command runs. Default: this file's folder.")] = None
    max_children: Annotated[Count, Meta(description="The most copies of the command that run for callers.")] = 32
    idle_s: Annotated[Seconds, Meta(description="A copy of the command is ended after this long unused.")] = 1800
    log_stderr: Annotated[bool, Meta(description="Log the command's stderr, which may hold arguments.")] = False
    credential: Annotated[Secret | None, Meta(description="Sent to the MCP endpoint as a bearer token.")] = None
    credential_header: Annotated[str | None, Meta(description="Send the credential, as it is, in this header.")] = None
    allow_plain_http: PlainHttp = False
    forward_authorization: Annotated[bool, Meta(description="Pass on the caller's checked credential.")] = False
    audience: Annotated[Text | None, Meta(description="What a token must be for. Default: its public URL.")] = None
    other_endpoints: Annotated[tuple[str, ...], Meta(description="More paths of this same server, as `/sse`.")] = ()
    open_paths: Annotated[tuple[str, ...], Meta(description="Exact paths that need no credential.")] = ()
    filter_tools: Annotated[bool, Meta(description="Hide the tools that a caller may not use.")] = False
    timeout_s: Annotated[Seconds, Meta(description="How long the server may stay silent on a request.")] = 600
    share_with: Annotated[tuple[Text, ...], Meta(description="For `apply`: the sidecar tokens that receive it.")] = ()


class Provider(Section, frozen=True, kw_only=True):
    url: Annotated[str, Meta(description="The base URL of a model provider's API.")]
    credential: Annotated[Secret | None, Meta(description="Sent in the header that the caller's SDK uses.")] = None
    credential_header: Annotated[str | None, Meta(description="Send the credential, as it is, in this header.")] = None
    allow_plain_http: PlainHttp = False
    prices: Annotated[dict[Text, Price], Meta(description="By model, or by a glob over models.")] = {}
    audience: Annotated[Text | None, Meta(description="What a token must be for. Default: its public URL.")] = None
    timeout_s: Annotated[Seconds, Meta(description="How long the provider may stay silent on a request.")] = 600
    share_with: Annotated[tuple[Text, ...], Meta(description="For `apply`: the sidecar tokens that receive it.")] = ()

    def as_server(self) -> Server:
        """A provider is checked and reached as a server is."""
        return Server(**{name: getattr(self, name) for name in self.__struct_fields__ if name != "prices"})


class Tls(Section, frozen=True, kw_only=True):
    cert_file: Annotated[FilePath, Meta(description="The listener's certificate chain, in PEM.")]
    key_file: Annotated[FilePath, Meta(description="Its private key, in PEM.")]


class Outbound(Section, frozen=True, kw_only=True):
    ca_file: Annotated[FilePath | None, Meta(description="Authorities to trust as well, in PEM.")] = None
    proxy: Annotated[str | None, Meta(description="An HTTP proxy. Default: `HTTPS_PROXY` or `HTTP_PROXY`.")] = None
    no_proxy: Annotated[
        str | tuple[str, ...] | None, Meta(description="Hosts to reach directly. Default: `NO_PROXY`.")
    ] = None


class Collector(Section, frozen=True, kw_only=True):
    url: Annotated[str, Meta(description="Where the collector is.")]
    token: Annotated[Secret, Meta(description="A token with the role `sidecar`.")]
    allow_plain_http: PlainHttp = False


class JudgeSettings(Section, frozen=True, kw_only=True):
    url: Annotated[str, Meta(description="The server of the System One model.")] = "http://localhost:11434"
    model: Annotated[Text, Meta(description="The model's name there.")] = "nimble"
    api_key: Annotated[Secret | None, Meta(description="Sent as a bearer token. Local Ollama needs none.")] = None
    allow_remote: Annotated[bool, Meta(description="Let arguments leave this machine to be judged.")] = False
    allow_plain_http: PlainHttp = False
    proxy: Annotated[str | None, Meta(description="An HTTP proxy for a remote judge. No other is used.")] = None
    threshold: Annotated[Share, Meta(description="An answer with less confidence denies.")] = 0.5
    timeout_s: Annotated[float, Meta(gt=0, le=MAX_JUDGE_S, description="For an answer, queueing included.")] = 30
    max_arguments_bytes: Annotated[Count, Meta(description="Larger arguments are denied unjudged.")] = 32 * 2**10
    max_concurrent: Annotated[Count, Meta(description="The most questions at the model at once.")] = 4
    max_per_caller: Annotated[Count, Meta(description="The most questions of one caller, asked or waiting.")] = 32


class Settings(Document, frozen=True, kw_only=True):
    listen: Annotated[str, Meta(description="Where clients connect. Port 0 takes a free one.")] = "127.0.0.1:8080"
    admin_listen: Annotated[str, Meta(description="Where /metrics, /healthz and /readyz are.")] = "127.0.0.1:9464"
    tls: Annotated[Tls | None, Meta(description="Serve HTTPS on `listen`.")] = None
    state_dir: Annotated[FilePath, Meta(description="Holds the signing key, receipts and policies.")] = ".sidecar"
    tenant: Annotated[Name, Meta(description="The organization named in receipts.")] = "default"
    durability: Annotated[Durability, Meta(description="How far a decision gets before its call runs.")] = "disk"
    collector: Annotated[Collector | None, Meta(description="Ship receipts there, and follow its policy.")] = None
    max_spool_bytes: Annotated[
        Count | None, Meta(description="Deny calls while this much is unshipped. Default: 1 GiB with a collector.")
    ] = None
    judge: Annotated[JudgeSettings, Meta(description="The model that `judge` policies ask.")] = JudgeSettings()
    pod: Annotated[Pod | None, Meta(description="Written by the Kubernetes injector.")] = None
    public_url: Annotated[str | None, Meta(description="How clients reach the sidecar.")] = None
    allowed_hosts: Annotated[tuple[str, ...], Meta(description="More names (globs) to accept in `Host`.")] = ()
    allowed_origins: Annotated[tuple[str, ...], Meta(description="Web origins that may call, with CORS.")] = ()
    outbound: Annotated[Outbound, Meta(description="How servers are reached.")] = Outbound()
    servers: Annotated[dict[Name, Server], Meta(description="MCP servers, by name.")] = field(default_factory=dict)
    providers: Annotated[dict[Name, Provider], Meta(description="Model providers, by name.")] = {}
    default_server: Annotated[str | None, Meta(description="Also answer on this server's own paths.")] = None
    max_body_bytes: Annotated[Count, Meta(description="The largest request body.")] = 16 * 2**20
    max_observe_bytes: Annotated[Count, Meta(description="The largest reply read for its outcome.")] = 32 * 2**20
    max_connections: Annotated[Count, Meta(description="The most client connections at once.")] = 10_000
    max_sessions: Annotated[Count, Meta(description="The most sessions that are remembered.")] = 100_000
    session_idle_s: Annotated[Seconds, Meta(description="A session ends after this long without a call.")] = 1800
    pending_s: Annotated[Seconds, Meta(description="How long a later outcome is awaited without news.")] = 3600
    read_timeout_s: Annotated[Seconds, Meta(description="Time for a request's headers, and each 64 KiB of body.")] = 10
    drain_s: Annotated[Seconds, Meta(description="How long a stop waits for open calls.")] = 25


def every_server(settings: Settings) -> dict[str, Server]:
    """Servers and providers, which share one set of names."""
    return {name: provider.as_server() for name, provider in settings.providers.items()} | settings.servers


def implied_server(settings: Settings) -> str | None:
    """The server that is meant where none is named."""
    return settings.default_server or (next(iter(settings.servers)) if len(settings.servers) == 1 else None)


class Loaded(Struct, frozen=True):
    """Valid settings, with absolute paths, and the values of their secrets."""

    settings: Settings
    secrets: dict[Secret, str]
    stamps: Stamps = {}
    has_policy: bool = True
    """Whether the file holds any of the policy document. If so, all of the policy is the file's."""

    @property
    def follows_collector(self) -> bool:
        return self.settings.collector is not None and not self.has_policy

    @property
    def folder(self) -> Path:
        """That of the settings file, which a load reads first. Without a file, the current one."""
        return next((file.parent for file in self.stamps), Path())

    def __repr__(self) -> str:
        return "Loaded(...)"


def split_address(address: str) -> tuple[str, int]:
    """Split a valid `HOST:PORT`."""
    host, _, port = address.rpartition(":")
    return host.strip("[]"), int(port)
