"""Runs the real `sidecar collector`, calls it as its OpenAPI file describes, and signs chains for it."""

import hashlib
import hmac
import http.client
import json
import os
import re
import secrets
import shutil
import signal
import socket
import subprocess
import tempfile
import time
from contextlib import closing, contextmanager
from functools import cache
from pathlib import Path
from urllib.parse import urlencode, urlsplit

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from jsonschema import Draft202012Validator

from sidecar.receipts.export import ExportWriter
from sidecar.receipts.format import link, outcome_fields, seal, timestamp
from sidecar.receipts.note import VerifierKey, verify_checkpoint
from tests import harness
from tests.interop.outside import output_of, unavailable

ADMIN_TOKEN = "sct_test-token-of-the-first-admin"
MASTER_KEY = "test-master-key-that-replicas-share"
DIALECTS = ("sqlite", "postgres")
POLICY = b'{"mode":"permissive"}'
POLICY_DIGEST = hashlib.sha256(POLICY).hexdigest()
OPENAPI = json.loads((harness.ROOT / "sidecar/collector/api/openapi.json").read_text())


class Postgres:
    """A server of its own, on loopback. Skips the test if none is installed."""

    def __init__(self):
        found = shutil.which("initdb") or max(Path("/usr/lib/postgresql").glob("*/bin/initdb"), default=None)
        if not found:
            unavailable("needs PostgreSQL's initdb")
        self.programs, self.folder = Path(found).resolve().parent, Path(tempfile.mkdtemp(prefix="sidecar-postgres-"))
        # The server refuses to run as root.
        self._options = {"cwd": self.folder} | ({"user": "postgres"} if os.geteuid() == 0 else {})
        if os.geteuid() == 0:
            shutil.chown(self.folder, "postgres")
        with socket.create_server(("127.0.0.1", 0)) as free:
            self.port = free.getsockname()[1]
        self.run("initdb", "-D", "data", "-A", "trust", "-U", "postgres", "-E", "UTF8", "--no-locale", "-N")
        self.start()

    def run(self, program, *arguments):
        return output_of(self.programs / program, *arguments, **self._options)

    def start(self):
        self.run("pg_ctl", "-D", "data", "-l", "log", "-w", "-o", f"-F -p {self.port} -h 127.0.0.1 -k ''", "start")

    def stop(self):
        self.run("pg_ctl", "-D", "data", "-m", "immediate", "stop")

    def remove(self):
        self.stop()
        shutil.rmtree(self.folder)

    def database(self):
        """The URL of a new, empty database."""
        server, name = f"postgresql://postgres@127.0.0.1:{self.port}", f"test_{secrets.token_hex(4)}"
        self.run("psql", "-X", f"{server}/postgres", "-c", f"CREATE DATABASE {name}")
        return f"{server}/{name}"


class Collector:
    """One `sidecar collector` over a folder. It can be stopped, and started again on the same port.

    With a PostgreSQL `database` it uses MASTER_KEY, so several are replicas. None in `env` unsets a variable.
    """

    def __init__(self, folder, *arguments, database=None, env=None):
        folder.mkdir(parents=True, exist_ok=True)
        self.state, self.log, self.database = folder / "state", folder / "log.jsonl", database
        self.arguments, self.listen, self.process = list(arguments), "127.0.0.1:0", None
        self.env = {"SIDECAR_ADMIN_TOKEN": ADMIN_TOKEN, "SIDECAR_MASTER_KEY": database and MASTER_KEY} | (env or {})

    logged, stop = harness.Sidecar.logged, harness.Sidecar.stop

    def launch(self):
        command = [*harness.COMMAND, "collector", "--state-dir", self.state, *self.arguments]
        command += ["--listen", self.listen, "--admin-listen", "127.0.0.1:0"]
        env = os.environ | {"SIDECAR_DATABASE": self.database} | self.env
        with self.log.open("w") as log:
            env = {name: value for name, value in env.items() if value is not None}
            self.process = subprocess.Popen(command, stdin=subprocess.DEVNULL, stderr=log, env=env)
        return self

    def ready(self):
        harness.wait_for(lambda: self.logged("ready") or self.process.poll() is not None, 60)
        assert self.logged("ready"), self.log.read_text()
        self.url, self.admin_url = (self.logged("ready")[0][name] for name in ("url", "admin_url"))
        self.listen = urlsplit(self.url).netloc
        return self

    def start(self):
        return self.launch().ready()

    def refusal(self):
        """What it says when it will not start."""
        assert self.launch().process.wait(60) != 0
        return self.log.read_text()

    def kill(self):
        self.stop(signal.SIGKILL)
        assert "Traceback" not in self.log.read_text(), self.log.read_text()

    def client(self, tenant=None, token=ADMIN_TOKEN):
        return Client(self.url, tenant, token)

    def tenant(self, name=None):
        """The first admin's client for a tenant, which the first token or policy makes."""
        return self.client(name or f"tenant-{secrets.token_hex(4)}")


class Client:
    """Paths with no leading slash are within the tenant. Every reply is held to the OpenAPI file."""

    def __init__(self, url, tenant, token):
        self.url, self.tenant, self.token = url, tenant, token

    def role(self, role, name=None):
        """A client with a new token."""
        return Client(self.url, self.tenant, self.post("tokens", {"name": name or role, "role": role})["token"])

    def at(self, collector):
        return Client(collector.url, self.tenant, self.token)

    @contextmanager
    def open(self, method, path, body=None, headers=None, **query):
        path = path if path.startswith("/") else f"/v1/tenants/{self.tenant}/{path}"
        body = body if body is None or isinstance(body, bytes) else json.dumps(body)
        headers = ({"Authorization": f"Bearer {self.token}"} if self.token else {}) | (headers or {})
        with closing(http.client.HTTPConnection(urlsplit(self.url).netloc, timeout=60)) as connection:
            connection.request(method, f"{path}?{urlencode(query)}", body, headers)
            with connection.getresponse() as reply:
                reply.validator = _validator(method, _route(path), reply.status, reply.headers.get_content_type())
                yield reply

    def send(self, method, path, body=None, **query):
        """The status, and the body: parsed if it is JSON, and otherwise as bytes."""
        with self.open(method, path, body, **query) as reply:
            data = reply.read()
            if reply.headers.get_content_type() == "application/json":
                reply.validator.validate(data := json.loads(data))
            return reply.status, data

    def ok(self, method, path, body=None, **query):
        status, data = self.send(method, path, body, **query)
        assert status == 200, data
        return data

    def refused(self, method, path, body=None, **query):
        status, data = self.send(method, path, body, **query)
        assert status >= 400, data
        return data

    def get(self, path, **query):
        return self.ok("GET", path, **query)

    def post(self, path, body):
        return self.ok("POST", path, body)

    def put(self, path, body):
        return self.ok("PUT", path, body)

    @contextmanager
    def events(self, path, **query):
        """An iterator of each event's fields."""

        def read(reply):
            event = {}
            for line in reply:
                name, _, value = line.decode().rstrip("\n").partition(": ")
                if name:
                    event[name] = json.loads(value) if name == "data" else value
                elif event:
                    if event["event"] == "call":
                        _schema_validator("Call").validate(event["data"])
                    yield event
                    event = {}

        with self.open("GET", path, **query) as reply:
            assert reply.status == 200, reply.read()
            yield read(reply)

    def calls(self, **query):
        return self.get("calls", **query)["calls"]

    def lines(self, **query):
        return [line + b"\n" for line in self.get("log/entries", **query).split(b"\n")[:-1]]

    def entries(self, kind):
        return [json.loads(line)["payload"] for line in self.lines(type=kind)]

    def log_key(self):
        return VerifierKey.parse(self.get("log/key").decode().strip())

    def checkpoint(self):
        return verify_checkpoint(self.get("log/checkpoint"), self.log_key())

    def verify_export(self, folder, *arguments, **period):
        """Export the log through the API, and run the real verifier on it."""
        with ExportWriter(folder, self.get("log/manifest", **period)) as export:
            manifest = export.manifest
            size = verify_checkpoint(manifest.checkpoint.encode(), self.log_key()).size
            export.add_lines(self.lines(first=manifest.first, end=manifest.end))
            outside = [self.get(f"chains/{chain}")["enrolment_index"] for chain in export.missing_enrolments]
            prunes = self.lines(type="prune", first=manifest.end, end=size)
            for index in sorted(outside) + [json.loads(line)["payload"]["index"] for line in prunes]:
                entry = self.get(f"log/entries/{index}", size=size)
                export.add_outside(entry["line"].encode(), map(bytes.fromhex, entry["proof"]))
            for digest in export.named_policies:
                with self.open("GET", f"policies/{digest}") as reply:
                    export.add_policy(reply.read())
        return harness.cli("verify", folder, "--key", folder / "log.key", *arguments)


class Chain:
    """Stands in for a sidecar: signs receipts, and ships them with a sidecar's client."""

    def __init__(self, client, name=None):
        self.client, self.id = client, name or secrets.token_hex(16)
        self.key, self.secret = Ed25519PrivateKey.generate(), secrets.token_bytes(32)
        self.path, self.lines, self.shipped = f"chains/{self.id}", [], 0
        public_key = self.key.public_key().public_bytes_raw().hex()
        self.enrolment = {"public_key": public_key, "secret": self.secret.hex(), "workload": {"host": "pod-1"}}
        self.add("start", public_key=public_key, version="0", workload={"host": "pod-1"})

    def enrol(self):
        self.client.put(f"policies/{POLICY_DIGEST}", POLICY)
        self.client.put(self.path, self.enrolment)
        return self

    def add(self, kind, /, **fields):
        place = {"chain": self.id, "seq": len(self.lines), "prev": link(self.lines[-1]) if self.lines else None}
        common = {"v": 1, "type": kind, "time": timestamp(time.time_ns()), "tenant": self.client.tenant}
        self.lines.append(seal(common | place | fields, self.key))

    def decide(self, call=None, body=b"{}", **fields):
        call = call or secrets.token_hex(16)
        salt = hmac.digest(self.secret, call.encode(), "sha256")
        who = {"caller": {"key": "ci"}, "agent": "bot", "session_id": "session-1"}
        what = {"via": "proxy", "kind": "tool_call", "provider": "main", "model": "echo"}
        checks = [{"name": "AGENT_IDENTITY", "result": "PASS"}, {"name": "TOOL_ALLOWLIST", "result": "PASS"}]
        why = {"decision": "allow", "reason": "ALLOWED", "checks": checks, "policy_digest": POLICY_DIGEST}
        digest = hashlib.sha256(salt + body).hexdigest()
        self.add("decision", **{"call": call, "request_digest": digest} | who | what | why | fields)
        return call

    def settle(self, call, result="PASS"):
        check = {"name": "UPSTREAM", "result": result, "outcome": "result", "status": 200}
        self.add("outcome", **outcome_fields(call, check, True, 700, POLICY_DIGEST))

    def call(self, **fields):
        self.settle(call := self.decide(**fields))
        return call

    def send(self, first=0, end=None, client=None):
        return (client or self.client).send("POST", f"{self.path}/receipts", b"".join(self.lines[first:end]))

    def ship(self):
        """Send what has not been sent, and return the last reply."""
        for first in range(self.shipped, len(self.lines), 2000):
            status, stored = self.send(first, first + 2000)
            assert status == 200, stored
        self.shipped = len(self.lines)
        return stored


def _route(path):
    return next((route for route in OPENAPI["paths"] if re.fullmatch(re.sub(r"{\w+}", "[^/]+", route), path)), None)


@cache
def _validator(method, route, status, media_type):
    """Fails for a status or media type that the file does not list."""
    operation = OPENAPI["paths"].get(route, {}).get(method.lower())
    if operation is None:
        assert status in (404, 405)
        return _schema_validator("Error")
    schema = operation["responses"][str(status)]["content"][media_type]["schema"]
    return Draft202012Validator(schema | {"components": OPENAPI["components"]})


@cache
def _schema_validator(name):
    return Draft202012Validator({"$ref": f"#/components/schemas/{name}", "components": OPENAPI["components"]})
