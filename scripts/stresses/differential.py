"""Generated bodies through a sidecar to the SDKs' servers, which must see the tool and arguments that it judged."""

import json
import os
import signal
import sys
from collections import Counter
from contextlib import ExitStack, closing, suppress
from http.client import IncompleteRead

from scripts.environments import python_environment
from scripts.processes import free_port, serving
from scripts.stresses.inputs import check, requests
from tests.harness import HEADERS, Sidecar, settings_for
from tests.interop.clients import DRIVERS
from tests.interop.outside import node_modules
from tests.protocol.reading import parse_message
from tests.wire import begin, rpc, send

SERVERS = {
    "python1": lambda: ([python_environment("mcp1") / "python", DRIVERS / "python_witness.py"], {}),
    "python2": lambda: ([sys.executable, DRIVERS / "python_witness.py"], {}),
    "typescript": lambda: (["node", DRIVERS / "typescript_witness.cjs"], {"NODE_PATH": str(node_modules())}),
}
# Chance seldom makes these.
RARE = (
    b'{"name":"echo","arguments":{"a":[1e999]}}',
    b'{"name":"echo","arguments":{"__proto__":{"a":1}}}',
    b'{"name":"echo","arguments":{"a":{"__proto__":{"b":1}}}}',
    b'{"name":"echo","__proto__":{"arguments":{"a":1}}}',
    b'{"name":"echo"},"__proto__":{"params":{"name":"delete"}}',
)
HELLO = rpc("initialize", protocolVersion="2025-11-25", capabilities={}, clientInfo={"name": "stress", "version": "1"})


def differential(sdk, folder, examples, seed):
    """Counts how many bodies were sent, and how many ran, over HTTP and on stdio."""
    (program, env), port, notes = SERVERS[sdk](), free_port(), folder / "ran"
    command = [*map(str, program), str(notes)]
    # A stdio server says nothing to a message that it cannot read.
    child = {"command": command, "env": env, "timeout_s": 0.05}
    servers = {"http": {"url": f"http://127.0.0.1:{port}/mcp"}, "stdio": child}
    bodies, counts = [b'{"jsonrpc":"2.0","id":1,"method":"tools/call","params":%b}' % each for each in RARE], Counter()
    check(bodies.append, requests(), examples, seed)
    notes.touch()
    with ExitStack() as stack:
        stack.enter_context(serving([*command, port], port, folder / "server.log", env=os.environ | env))
        patient = servers | {"stdio": child | {"timeout_s": 60}}
        sidecar = Sidecar(folder, settings_for(None, ["echo", "é", "e\u0301", "a.b/c", "*proto*"], servers=patient))
        stack.callback(sidecar.start().stop, signal.SIGKILL)
        ran = stack.enter_context(notes.open(encoding="utf-8", newline="\n"))
        for server in servers:
            url = f"{sidecar.base}/mcp/servers/{server}"
            session = send(url, HELLO).getheader("Mcp-Session-Id")
            headers = HEADERS | ({"Mcp-Session-Id": session} if session else {})
            send(url, rpc("notifications/initialized", None), headers)
            if server == "stdio":
                sidecar.reload(json.loads(sidecar.config.read_text()) | {"servers": servers})
            allowed = []
            for number, body in enumerate(bodies):
                body = body.replace(b'"id":1', b'"id":%d' % (number + 2))
                # A batch that meets silence is cut off.
                with closing(begin(url, body, headers)) as connection, suppress(IncompleteRead):
                    (reply := connection.getresponse()).read()
                if (receipt := reply.getheader("X-Receipt-Id")) is not None:
                    allowed.append((int(receipt.rpartition(":")[2]), body))
            sidecar.reload(json.loads(sidecar.config.read_text()) | {"servers": patient})
            assert "result" in send(url, rpc("ping", "last"), headers).json
            counts[f"ran_{server}"] = _compare(sdk, ran, allowed, sidecar.receipts())
        assert not sidecar.logged("internal_error"), sidecar.log.read_text()
    return {"bodies": len(bodies)} | counts


def _compare(sdk, ran, receipted, receipts):
    """Each call that ran is one that was allowed, once, exactly as it was judged."""
    # JavaScript has only doubles.
    number = float if sdk == "typescript" else int

    def plain(text):
        def unsigned(digits, kind):
            return kind(digits) + 0

        value = json.loads(text, parse_int=lambda n: unsigned(n, number), parse_float=lambda n: unsigned(n, float))
        return json.dumps(value, sort_keys=True)

    judged = Counter()
    for seq, body in receipted:
        if receipts[seq]["decision"] == "allow":
            arguments = parse_message(body).params.get("arguments") or {}
            judged[plain(json.dumps([receipts[seq]["model"], arguments]))] += 1
    seen = Counter(map(plain, ran))
    assert not seen - judged, f"{sdk} ran {list(seen - judged)[:5]}; judged, and not run: {list(judged - seen)[:9]}"
    return seen.total()
