"""The official SDKs as clients.

A driver takes one argument, a plan in JSON, and prints a JSON array with one entry per step:

    plan    {"transport": NAME, "modern": BOOL, "answers": {METHOD: RESULT}, "steps": [{"action": NAME, ...}]},
            with "url" and "headers", or on stdio "command" and "env"
    entry   {"result": ..., "progress": [...]} or, for a JSON-RPC error, {"error": {"code", "message", "data"}}

`answers` are for the server's own requests. `cancel` gives up a call at its first progress, and has a null result.
`task` needs version 1 of an SDK.

All steps run on one session. Each driver has a table of transports and a table of actions; assertions stay in the
tests.
"""

import json
import os
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from scripts.environments import python_environment
from tests.interop.outside import node_modules, output_of

DRIVERS = Path(__file__).with_name("drivers")
ANSWERS = {
    "elicitation/create": {"action": "accept", "content": {"name": "Elicited", "color": "red"}},
    "sampling/createMessage": {"role": "assistant", "model": "m", "content": {"type": "text", "text": "Sampled"}},
}


def python(major, name):
    interpreter = python_environment("mcp1") / "python" if major == 1 else sys.executable
    return [interpreter, DRIVERS / f"python_{name}.py"], os.environ


def typescript(major, name):
    return ["node", DRIVERS / f"typescript_{name}.cjs", str(major)], os.environ | {"NODE_PATH": str(node_modules())}


@dataclass(frozen=True)
class Client:
    driver: Callable
    major: int
    modern: bool = False

    def __str__(self):
        return f"{self.driver.__name__}{self.major}-{'modern' if self.modern else 'legacy'}"

    def command(self, name):
        """The command line and environment of a driver. The first use installs the SDK, which can take minutes."""
        return self.driver(self.major, name)

    def run(self, *steps, **options):
        return self.prepared(*steps, **options)()

    def prepared(self, *steps, transport="http", root="file:///rooted", **connection):
        """A function that runs the steps with nothing left to install, for a test that waits beside it."""
        answers = ANSWERS | {"roots/list": {"roots": [{"uri": root}]}}
        plan = {"transport": transport, "modern": self.modern, "answers": answers, "steps": steps, **connection}
        command, env = self.command("sdk")
        return lambda: json.loads(output_of(*command, json.dumps(plan), env=env))


CLIENTS = [
    Client(python, 1),
    Client(python, 2),
    Client(python, 2, modern=True),
    Client(typescript, 1),
    Client(typescript, 2),
    Client(typescript, 2, modern=True),
]


LIST = {"action": "list"}


def call(tool, action="call", **arguments):
    return {"action": action, "tool": tool, "arguments": arguments}
