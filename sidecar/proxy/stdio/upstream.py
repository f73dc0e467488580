"""A server's command behind the interface of an HTTP server: which child a request is for, and how many there are."""

import os
from collections import Counter
from collections.abc import Callable, Hashable
from functools import partial
from typing import TypeVar

from sidecar.policy.fields import Secret
from sidecar.policy.reasons import Reason
from sidecar.proxy.errors import UpstreamFault
from sidecar.proxy.messages import Fields, Outgoing, Reply
from sidecar.proxy.stdio.channel import Rejected, empty_reply, with_header
from sidecar.proxy.stdio.child import Child
from sidecar.proxy.stdio.lines import Line, messages
from sidecar.proxy.stdio.process import Launch, Process
from sidecar.proxy.stdio.session import Session, new_session_id
from sidecar.proxy.stdio.stateless import Stateless, check_request, is_stateless
from sidecar.settings.model import Loaded

INHERITED = ("HOME", "LANG", "LC_ALL", "LC_CTYPE", "LOGNAME", "PATH", "SHELL", "TERM", "TMPDIR", "TZ", "USER")

_NO_SESSION = "Send `initialize` first, and then its `Mcp-Session-Id` with each request."
_Kind = TypeVar("_Kind", bound=Child)


class StdioUpstream:
    def __init__(self, name: str, loaded: Loaded, quote_stderr: bool) -> None:
        self.name, self.quote_stderr = name, quote_stderr
        self.processes: set[Process] = set()
        """Those that are being ended too."""
        self._children: dict[Hashable, Child] = {}
        """Sessions by their id, and stateless children by their owner."""
        self._closed = False
        self.configure(loaded)

    def configure(self, loaded: Loaded) -> None:
        """Take new settings. Children go on unless they would now be started differently."""
        self.settings = server = loaded.settings.servers[self.name]
        assert server.command is not None
        env = {name: os.environ[name] for name in INHERITED if name in os.environ}
        env |= {name: value if isinstance(value, str) else loaded.secrets[value] for name, value in server.env.items()}
        launch = Launch(server.command, env, server.cwd or str(loaded.folder), self.quote_stderr or server.log_stderr)
        if self._children and launch != self.launch:
            self._end_all("was restarted with new settings")
        self.launch: Launch = launch
        secrets = (env[name] for name, value in server.env.items() if isinstance(value, Secret))
        self.secrets = sorted(secrets, key=len, reverse=True)  # One may hold another, which must not break it up.

    def close(self) -> None:
        self._closed = True
        self._end_all("was stopped")

    async def send(self, outgoing: Outgoing) -> Reply:
        if outgoing.method not in ("POST", "GET", "DELETE"):
            return with_header(empty_reply(405), b"Allow", b"GET, POST, DELETE")
        fields = {name.lower(): value for name, value in outgoing.headers}
        try:
            if outgoing.target.partition("?")[0] not in ("/mcp", "/mcp/"):
                raise Rejected(404, "A stdio server has nothing but its MCP endpoint.")
            accept = fields.get(b"accept", b"*/*").lower()
            if outgoing.method != "DELETE" and b"text/event-stream" not in accept and b"*/*" not in accept:
                raise Rejected(406, "Send `Accept: application/json, text/event-stream`.")
            if outgoing.method == "POST":
                return await self._post(_read(outgoing.body), fields, outgoing)
            if b"mcp-session-id" not in fields:
                return with_header(Rejected(405, _NO_SESSION).reply, b"Allow", b"POST")
            session = self._session(fields, outgoing)
            if outgoing.method == "GET":
                return session.listen()
            session.end("was ended by its client")
            return empty_reply(200)
        except Rejected as rejected:
            return rejected.reply

    async def _post(self, lines: list[Line], fields: Fields, outgoing: Outgoing) -> Reply:
        first, owner = lines[0], outgoing.owner
        if b"mcp-session-id" in fields:
            return await self._session(fields, outgoing, first).post(lines, outgoing)
        if first.method is None or outgoing.body.lstrip().startswith(b"["):
            raise Rejected(400, f"A response or a batch needs a session. {_NO_SESSION}")
        if first.method == "initialize" and first.id is not None:
            session_id = new_session_id()
            return await self._add(session_id, owner, partial(Session, session_id=session_id)).post(lines, outgoing)
        if not is_stateless(first, fields):
            raise Rejected(400, _NO_SESSION, first.id)
        child = self._children.get((owner,))
        if first.id is None:
            if isinstance(child, Stateless):
                await child.notify(first, outgoing)
            return empty_reply(202)
        check_request(first, fields)
        return await (child or self._add((owner,), owner, Stateless)).post(lines, outgoing)

    def _session(self, fields: Fields, outgoing: Outgoing, line: Line | None = None) -> Session:
        session = self._children.get(fields[b"mcp-session-id"])
        if not isinstance(session, Session) or session.owner != outgoing.owner:
            request_id = line.id if line is not None and line.method is not None else None
            raise Rejected(404, "The session has ended. Start a new one.", request_id)
        return session

    def _add(self, key: Hashable, owner: Hashable, kind: Callable[..., _Kind]) -> _Kind:
        if self._closed:
            raise UpstreamFault(Reason.UPSTREAM_UNREACHABLE, f"Server `{self.name}` was stopped.")
        # The sidecar's own client is counted apart, so that it and the callers cannot lock each other out.
        peers = [child for child in self._children.values() if (child.owner is None) == (owner is None)]
        if len(peers) >= self.settings.max_children:
            if (evicted := _evictable(peers, owner)) is None:
                cause = f"Server `{self.name}` is at its `max_children` of {self.settings.max_children}."
                raise UpstreamFault(Reason.UPSTREAM_BUSY, f"{cause} Nothing was sent.")
            evicted.end("was ended to make room for another caller")
        self._children[key] = child = kind(self, owner, partial(self._children.pop, key))
        self._start_waiting()
        return child

    def _start_waiting(self) -> None:
        """A child that takes another's place starts when that one's process is gone."""
        for child in [child for child in self._children.values() if child.process is None]:
            if len(self.processes) >= self.settings.max_children and any(old.ending for old in self.processes):
                return
            child.start()
            if child.process is not None:
                self.processes.add(child.process)
                child.process.gone.add_done_callback(partial(self._gone, child.process))

    def _gone(self, process: Process, _: object) -> None:
        self.processes.remove(process)
        self._start_waiting()

    def _end_all(self, what: str) -> None:
        for child in list(self._children.values()):
            child.end(what)


def _evictable(children: list[Child], newcomer: Hashable) -> Child | None:
    """The longest unused child of whoever has most, if taking it is fair. One that is working is never taken."""
    held = Counter(child.owner for child in children)

    def is_fair(child: Child) -> bool:
        lead = held[child.owner] - held[newcomer]
        # A client that listens is still there and would come back, so two callers must not take turns.
        return lead > 1 if child.channels else lead > 0 or child.owner == newcomer

    candidates = [child for child in children if not child.working and is_fair(child)]
    return min(candidates, key=lambda child: (bool(child.channels), -held[child.owner], child.used), default=None)


def _read(body: bytes) -> list[Line]:
    try:
        lines = messages(body)
    except ValueError:
        lines = []
    if not lines:
        raise Rejected(400, "The body must be a JSON-RPC message.")
    # A server drops what it cannot read, or answers with no id, and the client would wait in vain.
    for line in lines:
        if line.get(("jsonrpc",)) != "2.0":
            raise Rejected(400, '`jsonrpc` must be "2.0".', line.id)
        if line.method is None:
            if "id" not in line.members or ("result" in line.members) == ("error" in line.members):
                raise Rejected(400, "A message needs a `method`, or an `id` with a `result` or an `error`.")
        elif line.id is None and "id" in line.members:
            raise Rejected(400, "`id` must be a string of up to 256 characters, or an integer below 2^53.")
        elif "params" in line.members and memoryview(line.members["params"])[0] not in b"{n":
            raise Rejected(400, "`params` must be an object.", line.id)
    return lines
