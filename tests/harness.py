"""Runs the real command, as a user would."""

import hashlib
import json
import os
import signal
import subprocess
import sys
import time
import urllib.request
from pathlib import Path

ROOT = Path(__file__).parent.parent
COMMAND = [str(Path(sys.executable).with_name("sidecar"))]
KEY = "sck_test-key-of-ci"
OTHER_KEY = "sck_test-key-of-ops"
HEADERS = {"Authorization": f"Bearer {KEY}", "X-Wardin-Agent-Id": "bot"}
OTHER_HEADERS = {"Authorization": f"Bearer {OTHER_KEY}", "X-Wardin-Agent-Id": "ops-bot"}


def cli(*arguments, **options):
    return subprocess.run([*COMMAND, *map(str, arguments)], capture_output=True, text=True, timeout=60, **options)


def wait_for(condition, timeout_s=15):
    """Poll until the condition gives something true, and return that."""
    deadline = time.monotonic() + timeout_s
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.01)
    return value


def preceded_by(code, folder):
    """An environment in which the real programs run this code first."""
    (prelude := folder / "prelude").mkdir(parents=True, exist_ok=True)
    (prelude / "sitecustomize.py").write_text(code)
    return os.environ | {"PYTHONPATH": f"{prelude}{os.pathsep}{ROOT}"}


def settings_for(url=None, allowed_tools=("*",), **overrides):
    """Enforced settings with one server, `main`, and two callers."""
    return {
        "listen": "127.0.0.1:0",
        "admin_listen": "127.0.0.1:0",
        "tenant": "acme",
        "servers": {"main": {"url": url}},
        "mode": "enforced",
        "keys": {
            "ci": {"sha256": hashlib.sha256(KEY.encode()).hexdigest()},
            "ops": {"sha256": hashlib.sha256(OTHER_KEY.encode()).hexdigest()},
        },
        "agents": {"bot": {"key": "ci"}, "ops-bot": {"key": "ops"}},
        "policies": [{"name": "tools", "type": "tool_allowlist", "allowed_tools": list(allowed_tools)}],
    } | overrides


class Sidecar:
    """One `sidecar run` over a folder. It can be stopped and started again."""

    def __init__(self, folder, settings, **popen_options):
        folder.mkdir(parents=True, exist_ok=True)
        self.config, self.state, self.log = folder / "sidecar.yaml", folder / ".sidecar", folder / "log.jsonl"
        self.popen_options = popen_options
        self.process = None
        self.write(settings)

    def write(self, settings):
        draft = self.config.with_suffix(".draft")
        draft.write_text(json.dumps(settings, indent=1))
        draft.replace(self.config)

    def reload(self, settings):
        before = len(self.logged("reloaded"))
        self.write(settings)
        wait_for(lambda: len(self.logged("reloaded")) > before)

    def start(self):
        with self.log.open("w") as log:
            command = [*COMMAND, "run", "--config", self.config]
            self.process = subprocess.Popen(command, stdin=subprocess.DEVNULL, stderr=log, **self.popen_options)
        wait_for(lambda: self.logged("ready") or self.process.poll() is not None)
        assert self.logged("ready"), self.log.read_text()
        ready = self.logged("ready")[0]
        self.base, self.admin = ready["url"], ready["admin_url"]
        self.url = f"{self.base}/mcp/servers/main"
        return self

    def stop(self, how=signal.SIGTERM):
        if self.process.poll() is None:
            self.process.send_signal(how)
        return self.process.wait(40)

    def logged(self, event):
        lines = self.log.read_text().split("\n")[:-1]
        return [entry for line in lines if line.startswith("{") and (entry := json.loads(line))["event"] == event]

    def receipts(self, kind=None, count=0):
        """The payloads of one type, once there are at least `count`."""

        def read():
            files = sorted(self.state.glob("receipts/*.jsonl"))
            payloads = [json.loads(line)["payload"] for file in files for line in file.read_bytes().split(b"\n")[:-1]]
            return [payload for payload in payloads if kind in (None, payload["type"])]

        wait_for(lambda: len(read()) >= count)
        return read()

    def metrics(self):
        with urllib.request.urlopen(f"{self.admin}/metrics", timeout=10) as reply:
            return reply.read().decode()

    def verify(self):
        return cli("verify", self.state, "--key", self.state / "public.pem")
