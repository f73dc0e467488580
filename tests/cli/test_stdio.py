import asyncio
import json
import os
import queue
import signal
import subprocess
import threading

import pytest
from mcp import Client, MCPError, StdioServerParameters

from tests.harness import COMMAND, KEY, Sidecar, cli, settings_for, wait_for
from tests.proxy.scripted import Legacy, Sessions, Stateless
from tests.proxy.stdio.talk import META
from tests.wire import END, SSE, call, chunk, event, hang, outcome_of, response, result, rpc

INITIALIZE = rpc("initialize", "hello", protocolVersion="2025-11-25", capabilities={})
INITIALIZED = rpc("notifications/initialized", None)


def line(message):
    return (message if isinstance(message, bytes) else json.dumps(message).encode()) + b"\n"


class Setup(Sidecar):
    """A settings file, and the `sidecar stdio` processes that run from it."""

    def __init__(self, folder, url):
        super().__init__(folder, settings_for(url, ["echo"]))
        self.arguments = ["stdio", "--config", str(self.config), "--agent", "bot"]
        self.started = []

    def spawn(self, key=KEY, stdin=subprocess.PIPE, stdout=subprocess.PIPE):
        with self.log.with_suffix(".stdio").open("a") as log:
            command, env = [*COMMAND, *self.arguments], os.environ | {"SIDECAR_KEY": key}
            self.started.append(subprocess.Popen(command, stdin=stdin, stdout=stdout, stderr=log, env=env))
        return self.started[-1]

    def answers(self, *messages, key=KEY):
        process = self.spawn(key)
        output = process.communicate(b"".join(map(line, messages)), 40)[0]
        assert process.returncode == 0
        return [json.loads(text) for text in output.splitlines()]

    def chain(self, kind=None, number=1):
        text = b"".join(file.read_bytes() for file in sorted(self.state.glob(f"chains/{number}/receipts/*")))
        payloads = [json.loads(entry)["payload"] for entry in text.split(b"\n")[:-1]]
        return [payload for payload in payloads if kind in (None, payload["type"])]

    def closed_chains(self):
        done = cli("verify", self.state, "--key", self.state / "public.pem", "--require-closed", "--json")
        assert done.returncode == 0, done.stdout
        return len(json.loads(done.stdout)["chains"])


class Talk:
    def __init__(self, process):
        self.process, self.lines = process, queue.Queue()
        threading.Thread(target=lambda: [self.lines.put(text) for text in process.stdout], daemon=True).start()

    def say(self, *messages):
        self.process.stdin.write(b"".join(map(line, messages)))
        self.process.stdin.flush()

    def hear(self):
        return json.loads(self.lines.get(timeout=30))

    def ask(self, *messages):
        self.say(*messages)
        return self.hear()

    def end(self):
        self.process.stdin.close()
        assert self.process.wait(30) == 0


@pytest.fixture
def setup(tmp_path, server):
    setup = Setup(tmp_path, server.url)
    yield setup
    for process in filter(None, [*setup.started, setup.process]):
        process.kill()
        process.wait()
    for log in tmp_path.glob("log.*"):
        assert "Traceback" not in log.read_text() and KEY not in log.read_text()


def reason(answer):
    return answer["error"]["data"]["reason"]


@pytest.mark.parametrize("mode", ["legacy", "auto"])
def test_python_sdk_is_governed_and_receipted(setup, server, mode):
    script = (Sessions if mode == "legacy" else Stateless)(server)
    modern = {"resultType": "complete", "ttlMs": 0, "cacheScope": "private"}
    info = {"capabilities": {"tools": {}}, "serverInfo": {"name": "s", "version": "1"}}
    schema = {"type": "object", "properties": {"region": {"type": "string", "x-mcp-header": "Region"}}}
    for method, fields in {
        "initialize": {"protocolVersion": "2025-11-25", **info},
        "server/discover": {"supportedVersions": ["2026-07-28"], **info},
        "tools/list": {"tools": [{"name": "echo", "inputSchema": schema}]},
        "tools/call": {"content": [{"type": "text", "text": "hi"}]},
    }.items():
        headers = ["Mcp-Session-Id: s0"] * (method == "initialize")
        script.on[method] = lambda seen, f=fields, h=headers: response(result(seen.json["id"], **f, **modern), 200, h)

    async def main():
        env = {"SIDECAR_KEY": KEY, "PYTHONPATH": os.environ.get("PYTHONPATH", "")}
        async with Client(
            StdioServerParameters(command=COMMAND[0], args=setup.arguments, env=env), mode=mode
        ) as client:
            await client.list_tools()
            assert (await client.call_tool("echo", {"region": "Zürich"})).content[0].text == "hi"
            with pytest.raises(MCPError) as denied:
                await client.call_tool("delete", {})
            assert denied.value.error.data["reason"] == "TOOL_NOT_ALLOWED"

    asyncio.run(asyncio.wait_for(main(), 60))
    [seen] = script.posted("tools/call")
    names = ("mcp-session-id", "mcp-protocol-version", "mcp-name", "mcp-param-region", "authorization")
    assert [seen.header(name) for name in names] == {
        "legacy": ["s0", "2025-11-25", None, None, None],
        "auto": [None, "2026-07-28", "echo", "=?base64?WsO8cmljaA==?=", None],
    }[mode]
    assert [(r["agent"], r["decision"]) for r in setup.chain("decision")] == [("bot", "allow"), ("bot", "deny")]
    assert [outcome_of(receipt) for receipt in setup.chain("outcome")] == [("PASS", "result", True)]
    assert server.seen[-1].line.startswith("DELETE") == (mode == "legacy")


def test_files_work_as_input_and_output_and_bytes_are_unchanged(setup, server, tmp_path):
    script = Sessions(server)
    script.on["tools/call"] = lambda seen: response(b'{"id": %d,\r\n "result": {"n": 1.0E2}}\n' % seen.json["id"])
    calls = [b'{"method":"tools\\/call", "params":{"name":"echo"},"id":%d }' % number for number in range(300)]
    (tmp_path / "in").write_bytes(b"\xef\xbb\xbf" + line(INITIALIZE) + b"\r\n \n" + b"\r\n".join(calls))
    with (tmp_path / "in").open("rb") as source, (tmp_path / "out").open("wb") as sink:
        assert setup.spawn(stdin=source, stdout=sink).wait(40) == 0
    answers = (tmp_path / "out").read_bytes().splitlines()[1:]
    assert sorted(answers) == sorted(b'{"id": %d,   "result": {"n": 1.0E2}}' % number for number in range(300))
    assert sorted(seen.body for seen in script.posted("tools/call")) == sorted(calls)


def test_every_refusal_has_the_id_of_its_request(setup, server):
    setup.write(settings_for(server.url, max_body_bytes=1000))
    script = Sessions(server)
    script.on["page"] = lambda _: response(b"<html>", 404, content_type="text/html")
    script.on["nameless"] = lambda _: response({"id": None, "error": {"code": -32000, "message": "No."}}, 400)
    script.on["silent"] = lambda _: [SSE, chunk(b"data: not JSON\n\n"), END]
    large = {"name": "echo", "arguments": {"id": "inner", "text": "x" * 600_000}}
    answers = setup.answers(
        {"id": "first", "method": "tools/call", "params": large},
        {"method": "tools/call", "params": large, "id": "last", "jsonrpc": "2.0"},
        b'{"id":"twice","method":"tools/call","params":{"name":"a","name":"b"}}',
        b'{"id":"torn","method":"tools/call","params":{',
        b"hello",
        call(request_id=2**70),
        [call(request_id="in a batch")],
        *(rpc(method, method) for method in ("page", "nameless", "silent")),
    )
    assert len(answers) == 10
    assert {answer["id"]: answer["error"].get("data", {}).get("reason") for answer in answers} == {
        **dict.fromkeys(("first", "last"), "BODY_TOO_LARGE"),
        **dict.fromkeys(("twice", "torn", None, 2**70, "in a batch"), "MALFORMED_REQUEST"),
        "page": "UPSTREAM_INVALID",
        "nameless": None,
        "silent": "UPSTREAM_CUT",
    }
    assert (len(server.seen), [receipt["decision"] for receipt in setup.chain("decision")]) == (3, ["deny"] * 7)


def test_missing_key_is_explained_to_each_request(setup, server):
    answers = setup.answers(INITIALIZE, INITIALIZED, call(), key="")
    assert [(answer["id"], "SIDECAR_KEY" in answer["error"]["message"]) for answer in answers] == [
        ("hello", True),
        (1, True),
    ]
    assert server.seen == []


def test_session_has_a_stream_resumes_answers_and_outlives_its_expiry(setup, server):
    script, talk = Sessions(server), Talk(setup.spawn())
    talk.ask(INITIALIZE, INITIALIZED)
    script.push(rpc("roots/list", "theirs"))
    assert talk.hear()["method"] == "roots/list"
    talk.say(result("theirs", roots=[]))
    wait_for(lambda: script.posted(None))

    script.on["tools/call"] = lambda _: [SSE, chunk(b"id: e1\nretry: 1\ndata:\n\n"), END]
    script.on["GET"] = lambda seen: [SSE, chunk(event(result(seen.header("last-event-id")), "e2"))]
    assert talk.ask(call(request_id="e1")) == result("e1")

    script.on.clear()
    script.sessions += 1
    assert talk.ask(call(request_id=2)) == result(2)
    assert [seen.header("mcp-session-id") for seen in script.posted("tools/call")] == ["s1", "s1", "s3"]
    assert [seen.json for seen in script.posted("initialize")] == [INITIALIZE] * 2
    assert len(script.posted("notifications/initialized")) == 2
    talk.end()
    assert (server.seen[-1].line.split()[0], server.seen[-1].header("mcp-session-id")) == ("DELETE", "s3")
    assert talk.lines.empty()


def test_cancellation_is_a_disconnect_or_a_message_by_revision(setup, server):
    script, talk, left = Sessions(server), Talk(setup.spawn()), []
    script.on["tools/call"] = lambda seen: left.append(hang(seen))
    for number, params in enumerate([{"_meta": META}, {}], 1):
        if not params:
            talk.ask(INITIALIZE)
        talk.say(rpc("tools/call", number, name="echo", **params))
        wait_for(lambda number=number: len(script.posted("tools/call")) == number)
        talk.say(rpc("notifications/cancelled", None, requestId=number))
        wait_for(lambda number=number: len(left) == number)
    talk.end()
    assert [seen.json["params"]["requestId"] for seen in script.posted("notifications/cancelled")] == [2]
    assert [outcome_of(receipt)[0] for receipt in setup.chain("outcome")] == ["UNKNOWN"] * 2
    assert talk.lines.empty()


@pytest.mark.parametrize("cause", ["input", "signal", "output"])
def test_stop_waits_for_the_open_call_and_closes_the_chain(setup, server, cause):
    script, release, process = Sessions(server), threading.Event(), setup.spawn()
    script.on["tools/call"] = lambda _: release.wait(30) and response(result())
    process.stdin.write(line(call()))
    process.stdin.flush()
    wait_for(lambda: server.seen)
    if cause == "input":
        process.stdin.close()
    elif cause == "signal":
        process.send_signal(signal.SIGTERM)
    else:
        process.stdout.close()
        process.stdin.write(line(rpc("ping", 2)))
        process.stdin.flush()
    wait_for(lambda: '"stopping"' in setup.log.with_suffix(".stdio").read_text())
    release.set()
    assert process.wait(30) == 0
    assert cause == "output" or json.loads(process.stdout.read()) == result()
    assert (outcome_of(setup.chain()[-2]), setup.chain()[-1]["type"]) == (("PASS", "result", True), "close")


def test_call_that_outlasts_the_drain_is_answered_and_unknown(setup, server):
    setup.write(settings_for(server.url, drain_s=0.1))
    server.script, talk = hang, Talk(setup.spawn())
    talk.say(call())
    wait_for(lambda: server.seen)
    talk.end()
    assert reason(talk.hear()) == "UPSTREAM_CUT"
    assert [outcome_of(receipt) for receipt in setup.chain("outcome")] == [("UNKNOWN", "sidecar_stopped", None)]


def test_client_that_does_not_read_holds_the_server_back(setup, server):
    notice, blocked = chunk(event(rpc("notifications/message", None, data="x" * 500_000))), []

    def flood(seen):
        seen.socket.sendall(SSE)
        seen.socket.settimeout(0.3)
        try:
            for _ in range(400):
                seen.socket.sendall(notice)
        except TimeoutError:
            blocked.append(True)
        blocked.append(False)

    server.script, process = flood, setup.spawn()
    process.stdin.write(line(call()))
    process.stdin.flush()
    assert wait_for(lambda: blocked)[0]
    assert reason(json.loads(process.communicate(timeout=30)[0].splitlines()[-1])) == "UPSTREAM_CUT"


def test_several_start_at_once_and_run_joins_them(setup):
    talks = [Talk(setup.spawn()) for _ in range(3)]
    assert [talk.ask(call()) for talk in talks] == [result()] * 3
    setup.start().stop()
    for talk in talks:
        talk.end()
    assert sorted(path.name for path in (setup.state / "chains").iterdir()) == ["1", "2", "3"]
    assert setup.closed_chains() == 4


def test_server_must_be_named_among_several(invoke, monkeypatch):
    settings = settings_for(servers={name: {"url": "http://127.0.0.1:1/mcp"} for name in "ab"})
    for arguments in ((), ("c",)):
        refused = invoke("stdio", *arguments, settings=settings)
        assert (refused.exit_code, refused.stdout) == (2, "") and "settings: a, b." in refused.stderr
    monkeypatch.setenv("SIDECAR_KEY", "one\ntwo")
    assert "SIDECAR_KEY holds a control character" in invoke("stdio", "a").stderr


def test_legacy_server_is_found_and_a_lost_stream_fails_what_waits_on_it(setup, server):
    script, talk = Legacy(server), Talk(setup.spawn())
    assert "result" in talk.ask(INITIALIZE, INITIALIZED)
    assert talk.ask(call()) == result()
    assert reason(talk.ask(call("delete", 2))) == "TOOL_NOT_ALLOWED"
    script.on["slow"] = lambda _: script.push(None) or response(status=202)
    assert reason(talk.ask(rpc("slow", 3))) == "UPSTREAM_CUT"
    assert talk.ask(call(request_id=4)) == result(4)
    talk.end()
    assert talk.lines.empty()
