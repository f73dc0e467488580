"""Scripts that make a `wire.Server` speak each of MCP's HTTP transports."""

import queue

from tests.harness import wait_for
from tests.wire import END, SSE, begin, chunk, event, next_event, response, result

TOOLS = [{"name": "echo", "inputSchema": {"type": "object"}}]
ACCEPTED = response(status=202)


class Scripted:
    """`on` maps a method to a script of its own. `push` sends on the open stream, and None ends that."""

    def __init__(self, server):
        self.server, server.script = server, self
        self.on, self.sessions, self.stream = {}, 0, None

    def push(self, message):
        wait_for(lambda: self.stream).put(message)

    def streaming(self, first=b": open\n\n"):
        stream = self.stream = queue.Queue()
        yield SSE + chunk(first)
        while (message := stream.get()) is not None:
            yield chunk(message if isinstance(message, bytes) else event(message))
        yield END

    def answer(self, message):
        if message["method"] == "initialize":
            self.sessions += 1
            return result(message["id"], protocolVersion="2025-11-25", capabilities={})
        return result(message["id"], **({"tools": TOOLS} if message["method"] == "tools/list" else {}))

    def posted(self, method):
        """What arrived with this method, or with None, the client's answers."""
        return [seen for seen in self.server.seen if seen.body and seen.json.get("method") == method]

    def __call__(self, seen):
        verb = seen.line.split()[0]
        key = seen.json.get("method") if seen.body else verb
        return self.on[key](seen) if key in self.on else self.usual(seen, verb)


class Sessions(Scripted):
    def usual(self, seen, verb):
        if seen.body and seen.json.get("method") == "initialize":
            return response(self.answer(seen.json), headers=[f"Mcp-Session-Id: s{self.sessions}"])
        if seen.header("mcp-session-id") != f"s{self.sessions}":
            return response(status=404)
        if verb == "GET":
            return self.streaming()
        return response(self.answer(seen.json)) if seen.body and {"id", "method"} <= seen.json.keys() else ACCEPTED


class Stateless(Scripted):
    def usual(self, seen, verb):
        if verb != "POST":
            return response(status=405)
        if seen.header("mcp-protocol-version") != "2026-07-28":
            return response({"jsonrpc": "2.0", "id": None, "error": {"code": -32022, "message": "No."}}, 400)
        if seen.json["method"] == "subscriptions/listen":
            return self.streaming(event({"jsonrpc": "2.0", "method": "notifications/subscriptions/acknowledged"}))
        return response(self.answer(seen.json)) if "id" in seen.json else ACCEPTED


class Legacy(Scripted):
    endpoint = "messages?session=%d"

    def usual(self, seen, verb):
        if verb == "GET":
            return self.streaming(f"event: endpoint\ndata: {self.endpoint % self.sessions}\n\n".encode())
        if "/messages?" not in seen.line:
            return response(b"Method Not Allowed", 405, content_type="text/plain")
        if {"id", "method"} <= seen.json.keys():
            self.push(self.answer(seen.json))
        return ACCEPTED


def open_legacy_stream(url, server, address="/messages/?session_id=a%20b"):
    """Open a stream. Return it, the address that it names, and a function that makes the server send on it."""
    opening = SSE + chunk(b"event: endpoint\r\ndata: %b\r\n\r\n" % address.encode())
    server.script = lambda seen: (
        opening if seen.line.startswith("GET") else response(b"Accepted", 202, (), "text/plain")
    )
    stream = begin(url).getresponse()
    named = next_event(stream)
    theirs = server.seen[-1].socket
    return stream, named, lambda data: theirs.sendall(chunk(data))
