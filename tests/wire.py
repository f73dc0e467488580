"""A scripted HTTP server and a plain client, which show exactly what crossed the wire."""

import contextlib
import http.client
import json
import socket
import socketserver
import threading
from dataclasses import dataclass
from urllib.parse import urlsplit

from tests.harness import HEADERS

SSE = b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\nTransfer-Encoding: chunked\r\n\r\n"
END = b"0\r\n\r\n"


def chunk(data):
    return b"%x\r\n%b\r\n" % (len(data), data)


def event(message, event_id=None):
    return (b"id: %b\n" % event_id.encode() if event_id else b"") + b"data: %b\n\n" % json.dumps(message).encode()


def response(body=b"", status=200, headers=(), content_type="application/json"):
    body = body if isinstance(body, bytes) else json.dumps(body).encode()
    lines = [f"HTTP/1.1 {status} Fine", f"Content-Type: {content_type}", *headers, f"Content-Length: {len(body)}"]
    return "\r\n".join(lines).encode("latin-1") + b"\r\n\r\n" + body


def result(request_id=1, **fields):
    return {"jsonrpc": "2.0", "id": request_id, "result": fields or {"content": []}}


def rpc(method, request_id=1, **params):
    return {"jsonrpc": "2.0", "method": method, "params": params} | ({} if request_id is None else {"id": request_id})


def call(tool="echo", request_id=1, **arguments):
    return rpc("tools/call", request_id, name=tool, arguments=arguments)


@dataclass
class Seen:
    line: str
    headers: list
    body: bytes
    socket: socket.socket

    def header(self, name):
        return next((value for key, value in self.headers if key.lower() == name.lower()), None)

    @property
    def json(self):
        return json.loads(self.body)


def answer(seen):
    return response(result(seen.json.get("id")) if seen.body.startswith(b"{") else b"{}")


class Server(socketserver.ThreadingTCPServer):
    """`script(seen)` gives the bytes to send, or yields them in parts. None closes the connection."""

    daemon_threads = allow_reuse_address = True
    request_queue_size = 1024

    def __init__(self, port=0, tls=None):
        super().__init__(("127.0.0.1", port), _Handler)
        self.script, self.seen, self.connections, self.tls = answer, [], set(), tls
        self.port = self.server_address[1]
        self.base = f"{'https' if tls else 'http'}://127.0.0.1:{self.port}"
        self.url = f"{self.base}/mcp"
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def drop_connections(self):
        for connection in list(self.connections):
            with contextlib.suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)

    def stop(self):
        self.shutdown()
        self.server_close()
        self.drop_connections()


class _Handler(socketserver.BaseRequestHandler):
    def handle(self):
        connection = self.request
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        with contextlib.suppress(OSError):
            if self.server.tls:
                connection = self.server.tls.wrap_socket(connection, server_side=True)
            self.server.connections.add(connection)
            with connection, connection.makefile("rb") as reader:
                while self.serve(connection, reader):
                    pass
        self.server.connections.discard(connection)

    def serve(self, connection, reader):
        line, *fields = [text.decode("latin-1") for text in iter(lambda: reader.readline().rstrip(b"\r\n"), b"")] or [
            ""
        ]
        if not line:
            return False
        seen = Seen(line, [tuple(field.split(": ", 1)) for field in fields], b"", connection)
        seen.body = reader.read(int(seen.header("content-length") or 0))
        self.server.seen.append(seen)
        parts = self.server.script(seen)
        for part in [parts] if parts is None or isinstance(parts, bytes) else parts:
            if part is None:
                return False
            connection.sendall(part)
        return True


def hang(seen):
    """Say nothing until the other side leaves."""
    seen.socket.recv(1)


def begin(url, body=None, headers=HEADERS, method=None, tls=None):
    """Send a request, and return its connection."""
    parts = urlsplit(url)
    if tls:
        connection = http.client.HTTPSConnection(parts.netloc, timeout=20, context=tls)
    else:
        connection = http.client.HTTPConnection(parts.netloc, timeout=20)
    body = body if body is None or isinstance(body, bytes) else json.dumps(body).encode()
    usual = {"Accept": "application/json, text/event-stream"} | ({"Content-Type": "application/json"} if body else {})
    target = parts.path + (f"?{parts.query}" if parts.query else "")
    connection.request(method or ("GET" if body is None else "POST"), target, body, usual | headers)
    return connection


def send(*arguments, **options):
    """Send a request, and return the reply with its `body`, and its `messages` from JSON or events."""
    with contextlib.closing(begin(*arguments, **options)) as connection:
        reply = connection.getresponse()
        reply.body = reply.read()
    reply.messages = []
    if reply.body and "json" in reply.getheader("Content-Type", ""):
        reply.messages = [json.loads(reply.body)]
    elif "event-stream" in reply.getheader("Content-Type", ""):
        blocks = [block for block in reply.body.split(b"\n\n") if b"data: {" in block and b"discarded" not in block]
        reply.messages = [json.loads(block.partition(b"data: ")[2]) for block in blocks]
    reply.json = reply.messages[-1] if reply.messages else None
    error = reply.json.get("error") if isinstance(reply.json, dict) else None
    reply.reason_code = error.get("data", {}).get("reason") if error else None
    return reply


def next_event(reply):
    """The data of the next event on an open stream."""
    data = b""
    while (line := reply.readline()).strip() or not data:
        assert line, "the stream ended"
        if line.startswith(b"data:"):
            data += line[5:].strip()
    return json.loads(data) if data.startswith(b"{") else data.decode()


def connect(url):
    parts = urlsplit(url)
    return socket.create_connection((parts.hostname, parts.port), timeout=20)


def exchange(url, data):
    """Send bytes, and return all that comes back before the connection ends."""
    with connect(url) as connection, connection.makefile("rb") as reader:
        connection.sendall(data)
        return reader.read()


def outcome_of(receipt):
    check = receipt["checks"][0]
    return check["result"], check["outcome"], receipt["side_effect"]
