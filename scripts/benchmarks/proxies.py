"""How each program is started. A proxy gets an empty folder and the upstream's URL."""

import json
import sys
import time
import urllib.error
import urllib.request
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from pathlib import Path
from urllib.parse import urljoin, urlsplit

import jwt
from cryptography.hazmat.primitives.asymmetric import rsa
from cryptography.hazmat.primitives.serialization import Encoding, PublicFormat

from scripts.benchmarks.load import BenchmarkError, Target, program
from scripts.benchmarks.workloads import TOOL_CALL, Workload
from scripts.environments import python_environment
from scripts.processes import free_port, serving
from sidecar.identity.keys import key_digest
from tests.harness import HEADERS, Sidecar, settings_for
from tests.identity.issuer import AUDIENCE, ISSUER, jwk, mint

SERVERS = Path(__file__).with_name("servers")


@contextmanager
def listening(folder: Path, port: int, *command: object) -> Iterator[Target]:
    with serving(command, port, folder / "log") as process:
        # A proxy that checks nothing still gets the sidecar's headers to carry.
        yield Target(f"http://127.0.0.1:{port}/mcp", process.pid, HEADERS)


def python_server(folder: Path, python: object, file: str, *arguments: object) -> AbstractContextManager[Target]:
    port = free_port()
    return listening(folder, port, python, SERVERS / file, port, *arguments)


def upstream(folder: Path) -> AbstractContextManager[Target]:
    return python_server(folder, sys.executable, "upstream.py")


def bare(folder: Path, upstream_url: str) -> AbstractContextManager[Target]:
    return python_server(folder, sys.executable, "bare_proxy.py", upstream_url)


def nginx(folder: Path, upstream_url: str) -> AbstractContextManager[Target]:
    port, config = free_port(), folder / "nginx.conf"
    template = (SERVERS / "nginx.conf").read_text()
    config.write_text(template.replace("@PORT@", str(port)).replace("@UPSTREAM@", urlsplit(upstream_url).netloc))
    return listening(folder, port, program("nginx"), "-p", folder, "-c", config, "-e", "stderr")


@contextmanager
def sidecar(folder: Path, upstream_url: str, headers: dict[str, str] = HEADERS, **settings: object) -> Iterator[Target]:
    running = Sidecar(folder, settings_for(upstream_url, allowed_tools=[TOOL_CALL.name], **settings)).start()
    try:
        yield guarded(Target(running.url, running.process.pid, headers))
    finally:
        running.stop()


@contextmanager
def models(folder: Path, upstream_url: str) -> Iterator[Target]:
    policies = [
        *settings_for(allowed_tools=[TOOL_CALL.name])["policies"],
        {"name": "models", "type": "model_allowlist", "allowed_models": [TOOL_CALL.name]},
    ]
    providers = {"llm": {"url": upstream_url, "prices": {"*": {"input": 1, "output": 4}}}}
    with sidecar(folder, upstream_url, providers=providers, policies=policies) as target:
        yield replace(target, url=urljoin(target.url, "/models/llm/chat/completions"))


def token(folder: Path, upstream_url: str) -> AbstractContextManager[Target]:
    oidc = {"issuer": ISSUER, "audience": AUDIENCE, "jwks": json.dumps({"keys": [jwk("rsa")]})}
    headers = HEADERS | {"Authorization": f"Bearer {mint(exp=int(time.time()) + 86400)}"}
    return sidecar(folder, upstream_url, headers, oidc=oidc, agents={"bot": {"client_id": "app"}})


@contextmanager
def registry(folder: Path, upstream_url: str) -> Iterator[Target]:
    """1,000 agents, each with a key and a list of ten globs that name its 100 tools in `SPREAD`."""
    names = {f"agent{number}": [f"tool{number}_{digit}*" for digit in range(10)] for number in range(1000)}
    settings = {
        "keys": {name: {"sha256": key_digest(f"sck_{name}")} for name in names},
        "agents": {name: {"key": name} for name in names},
        "policies": [
            {"name": name, "type": "tool_allowlist", "agents": [name], "allowed_tools": patterns}
            for name, patterns in names.items()
        ],
    }

    def headers(number: str) -> dict[str, str]:
        return {"Authorization": f"Bearer sck_agent{number}", "X-Wardin-Agent-Id": f"agent{number}"}

    with sidecar(folder, upstream_url, headers("0"), **settings) as target:
        yield replace(target, headers=headers("@AGENT@"))


@contextmanager
def stdio(folder: Path, _: str) -> Iterator[Target]:
    with sidecar(folder, "", servers={"main": {"command": [sys.executable, str(SERVERS / "upstream.py")]}}) as target:
        yield replace(target, with_children=False)


@contextmanager
def fastmcp(folder: Path, upstream_url: str) -> Iterator[Target]:
    key, key_file = rsa.generate_private_key(65537, 2048), folder / "public.pem"
    key_file.write_bytes(key.public_key().public_bytes(Encoding.PEM, PublicFormat.SubjectPublicKeyInfo))
    token = jwt.encode({"iss": "issuer", "aud": "proxy", "sub": "bot", "exp": int(time.time()) + 86400}, key, "RS256")
    python = python_environment("fastmcp") / "python"
    with python_server(folder, python, "fastmcp_proxy.py", upstream_url, key_file, TOOL_CALL.name) as target:
        yield guarded(replace(target, headers={"Authorization": f"Bearer {token}"}))


def guarded(target: Target) -> Target:
    """Return the target, once it has shown that its checks are switched on."""
    if is_echoed(replace(target, headers={}), TOOL_CALL) or is_echoed(target, replace(TOOL_CALL, name="unlisted")):
        raise BenchmarkError(f"{target.url} let through a call that it should have refused.")
    return target


def is_echoed(target: Target, workload: Workload) -> bool:
    body = workload.body().replace("@ID@", "0").encode()
    request = urllib.request.Request(target.url, body, workload.headers() | target.headers)
    try:
        with urllib.request.urlopen(request, timeout=30) as reply:
            return b"call-0-text" in reply.read()
    except urllib.error.HTTPError:
        return False
