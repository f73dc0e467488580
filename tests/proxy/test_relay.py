import json
import random
import socket
import threading
import time
from itertools import pairwise

import pytest

from tests.harness import HEADERS, KEY, settings_for, wait_for
from tests.wire import (
    END,
    SSE,
    begin,
    call,
    chunk,
    event,
    exchange,
    next_event,
    outcome_of,
    response,
    result,
    rpc,
    send,
)


def test_bytes_pass_unchanged_both_ways(sidecar, server):
    body = b'{ "params":{"arguments":{"n":1.50,"t":"\\u00e9"},"name":"echo"},"method":"tools\\/call","id":7}\n'
    answer = b'{"id":7,   "result":{"x":1e3}}'
    server.script = lambda seen: response(answer, 200, ["set-cookie: a=1", "Set-Cookie: b=\xff", "Keep-Alive: 5"])
    kept = b"x-ODD: caf\xe9\r\nX-Two: 1\r\nX-Two: 2\r\ncontent-type: application/json\r\n"
    reply = exchange(
        sidecar.url,
        b"POST /mcp/servers/main?a=%2f&b=+ HTTP/1.1\r\nHost: localhost\r\nConnection: close, X-Hop\r\nX-Hop: 1\r\n"
        + b"Authorization: Bearer %b\r\nX-Wardin-Agent-Id: bot\r\nX-Wardin-More: 1\r\n" % KEY.encode()
        + kept
        + b"Accept-Encoding: gzip\r\nTransfer-Encoding: chunked\r\n\r\n"
        + chunk(body)
        + END,
    )
    (seen,) = server.seen
    assert (seen.line, seen.body) == ("POST /mcp?a=%2f&b=+ HTTP/1.1", body)
    assert "".join(f"{name}: {value}\r\n" for name, value in seen.headers).encode("latin-1") == (
        b"Host: 127.0.0.1:%d\r\n%bAccept-Encoding: identity\r\nContent-Length: %d\r\n" % (server.port, kept, len(body))
    )
    receipt = sidecar.receipts("decision")[0]["chain"].encode()
    assert reply == (
        b"HTTP/1.1 200 Fine\r\nContent-Type: application/json\r\nset-cookie: a=1\r\nSet-Cookie: b=\xff\r\n"
        b"X-Receipt-Id: %b:1\r\nConnection: close\r\nContent-Length: %d\r\n\r\n%b" % (receipt, len(answer), answer)
    )


def test_connections_are_reused_and_nothing_is_remembered(sidecar, server):
    server.script = lambda seen: b"HTTP/1.1 103 Early\r\n\r\n" + response(result(), headers=["Set-Cookie: a=1"])
    assert [send(sidecar.url, call()).status for _ in range(3)] == [200] * 3
    assert (len({seen.socket for seen in server.seen}), server.seen[-1].header("Cookie")) == (1, None)


def test_replies_without_a_body(sidecar, server):
    server.script = lambda seen: b"HTTP/1.1 200 OK\r\nContent-Length: 12\r\n\r\n"
    assert send(sidecar.url, method="HEAD").getheader("Content-Length") == "12"
    server.script = lambda seen: b"HTTP/1.1 204 No Content\r\n\r\n"
    reply = send(sidecar.url, method="DELETE")
    assert (reply.status, reply.getheader("Content-Length")) == (204, None)


@pytest.mark.parametrize("body", [call(), None])
def test_events_are_relayed_as_they_arrive(sidecar, server, body):
    received = threading.Event()

    def script(seen):
        yield SSE + chunk(event({"first": 1}))
        received.wait(20)
        yield chunk(event(result())) + END

    server.script = script
    stream = begin(sidecar.url, body).getresponse()
    assert next_event(stream) == {"first": 1}
    received.set()
    assert stream.read() == event(result())


def test_slow_client_holds_back_the_server(sidecar, server):
    sent, block = [], chunk(b": " + b"x" * 2**20 + b"\n\n")

    def script(seen):
        yield SSE
        seen.socket.settimeout(0.5)
        for number in range(200):
            sent.append(number)
            yield block

    server.script = script
    stream = begin(sidecar.url).getresponse()
    wait_for(lambda: sent and not server.connections)
    assert len(sent) < 40
    stream.close()


def test_stored_credential_goes_to_the_endpoint_alone(run_sidecar, server, monkeypatch):
    monkeypatch.setenv("TOKEN", "stored")
    servers = {
        "main": {"url": f"{server.url}?team=a", "credential": {"env": "TOKEN"}},
        "keyed": {"url": server.url, "credential": {"env": "TOKEN"}, "credential_header": "X-Api-Key"},
        "trusting": {"url": server.url, "forward_authorization": True},
    }
    sidecar = run_sidecar(settings_for(servers=servers, default_server="main"))
    assert send(f"{sidecar.base}/mcp/servers/keyed/admin", method="DELETE").status == 404
    send(f"{sidecar.url}?TEAM=b&x=1", call())
    send(f"{sidecar.url}/admin")
    send(f"{sidecar.base}/mcp/servers/keyed", call(), HEADERS | {"x-api-key": "mine"})
    send(f"{sidecar.base}/mcp/servers/trusting", call())
    assert [(seen.line.split()[1], seen.header("Authorization"), seen.header("X-Api-Key")) for seen in server.seen] == [
        ("/mcp?team=a&x=1", "Bearer stored", None),
        ("/admin", None, None),
        ("/mcp", None, "stored"),
        ("/mcp", f"Bearer {KEY}", None),
    ]


def test_anonymous_callers_keep_the_servers_own_login(run_sidecar, server):
    sidecar = run_sidecar(settings_for(server.url, mode="permissive", anonymous=True))
    server.script = lambda seen: response(b"", 401, ["WWW-Authenticate: Bearer realm=theirs"])
    reply = send(sidecar.url, call(), {"Authorization": "Bearer theirs", "Mcp-Session-Id": "from-before"})
    assert (reply.status, reply.getheader("WWW-Authenticate")) == (401, "Bearer realm=theirs")
    assert server.seen[0].header("Authorization") == "Bearer theirs"


def test_default_server_and_open_paths(run_sidecar, server):
    servers = {"main": {"url": server.url, "open_paths": ["/health", "/token"]}}
    sidecar = run_sidecar(settings_for(allowed_tools=["echo"], servers=servers, default_server="main"))
    form = {"Content-Type": "application/x-www-form-urlencoded"}
    assert "result" in send(f"{sidecar.base}/mcp", call()).json
    assert send(f"{sidecar.base}/health", headers={}).status == 200
    assert send(f"{sidecar.url}/token", b"grant_type=code&code=a%20b", form).status == 200
    assert send(f"{sidecar.base}/token", {"client_name": "x"}, {}).status == 200
    assert len(server.seen) == 4
    for path in ("/mcp", "/other", "/health/", "/health/../mcp"):
        assert send(sidecar.base + path, headers={}).status == 401
    assert send(f"{sidecar.base}/mcp/", call("delete"), method="PUT").reason_code == "TOOL_NOT_ALLOWED"
    for path in ("//mcp", "/other"):
        assert send(sidecar.base + path, call()).reason_code == "WRONG_ENDPOINT"
    for body, headers in ((call(), {}), ([call()], {}), (call(), form), (b"METHOD=tools/call&params[name]=x", form)):
        assert send(f"{sidecar.base}/token", body, headers).status in (400, 415)
    assert len(server.seen) == 4


def test_one_server_is_no_way_into_its_neighbour(run_sidecar, server):
    servers = {"main": {"url": server.url, "other_endpoints": ["/v2"]}}
    sidecar = run_sidecar(settings_for(allowed_tools=["main__*"], servers=servers, default_server="main"))
    for url in (f"{sidecar.url}/mcp/vault", f"{sidecar.base}/mcp/vault"):
        assert send(url, call()).reason_code == "WRONG_ENDPOINT"
    assert server.seen == []
    assert send(f"{sidecar.base}/v2", call()).json == result()


def test_redirects_lead_back_through_the_sidecar(run_sidecar, server):
    sidecar = run_sidecar(settings_for(server.url, public_url="https://gw.example.com/team", mode="permissive"))
    server.script = lambda seen: response(b"", 307, [f"Location: {server.url}/?a=1"])
    assert send(sidecar.url, call()).getheader("Location") == "https://gw.example.com/team/mcp/servers/main/mcp/?a=1"
    server.script = lambda seen: response(b"", 307, ["Location: https://elsewhere.example/mcp"])
    assert send(sidecar.url, call()).reason_code == "UPSTREAM_REDIRECTED"
    assert send(f"{sidecar.url}/authorize").getheader("Location") == "https://elsewhere.example/mcp"
    assert len(server.seen) == 3


def test_secrets_of_the_operator_do_not_come_back(run_sidecar, server):
    sidecar = run_sidecar(settings_for(f"{server.url}?key=ab/cd=="))
    server.script = lambda seen: response(b"", 307, ["Location: /mcp/?key=ab%2Fcd%3D%3D&a=1"])
    assert send(sidecar.url, call()).getheader("Location") == "/mcp/servers/main/mcp/?a=1"
    assert (send(sidecar.url, method="TRACE").status, len(server.seen)) == (405, 1)


def test_host_origin_and_cors(run_sidecar, server):
    page = "https://app.example.com"
    sidecar = run_sidecar(settings_for(server.url, allowed_origins=[page], allowed_hosts=["*.corp.example"]))
    rebound = {"Host": "evil.example", "Origin": "http://evil.example"}
    assert send(sidecar.url, call(), HEADERS | rebound).reason_code == "HOST_NOT_ALLOWED"
    assert send(f"{sidecar.admin}/metrics", headers={"Host": "evil.example"}).status == 403
    for origin in ("https://evil.example", "null", f"{page}.evil.example", "http://localhost:1"):
        reply = send(sidecar.url, call(), HEADERS | {"Origin": origin})
        assert (reply.status, reply.getheader("Access-Control-Allow-Origin")) == (403, None)
    asking = {"Origin": page, "Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "mcp-name"}
    reply = send(sidecar.url, None, asking, "OPTIONS")
    assert (reply.status, reply.getheader("Access-Control-Allow-Headers"), server.seen) == (204, "mcp-name", [])
    reply = send(sidecar.url, call(), HEADERS | {"Origin": page, "Host": "GW.corp.example:443"})
    assert (reply.getheader("Access-Control-Allow-Origin"), server.seen[0].header("Origin")) == (page, None)
    assert send(sidecar.url, rpc("ping"), HEADERS | {"Origin": sidecar.base}).status == 200


@pytest.fixture
def secure_server(make_server, authority):
    return make_server(tls=authority.server_context)


@pytest.mark.usefixtures("quick_reloads")
def test_tls_on_both_sides(run_sidecar, secure_server, authority):
    settings = settings_for(secure_server.url, tls={"cert_file": "../issued.pem", "key_file": "../issued.pem"})
    sidecar, trust = run_sidecar(settings), authority.client_context
    assert "outbound.ca_file" in send(sidecar.url, call(), tls=trust).json["error"]["message"]
    sidecar.reload(settings | {"outbound": {"ca_file": "../ca.pem"}})
    assert send(sidecar.url, call(), tls=trust).json == result()


def test_the_systems_authorities_are_trusted(run_sidecar, secure_server, authority, monkeypatch):
    monkeypatch.setenv("SSL_CERT_FILE", str(authority.file))
    assert send(run_sidecar(settings_for(secure_server.url)).url, call()).json == result()


def test_corporate_proxy_is_used_but_never_for_loopback(run_sidecar, server, secure_server, monkeypatch):
    def pump(source, sink):
        while data := source.recv(65536):
            sink.sendall(data)

    def proxy(seen):
        if not seen.line.startswith("CONNECT"):
            yield response(result())
            return
        yield b"HTTP/1.1 200 OK\r\n\r\n"
        with socket.create_connection(("127.0.0.1", secure_server.port)) as target:
            threading.Thread(target=pump, args=(target, seen.socket), daemon=True).start()
            pump(seen.socket, target)

    server.script = proxy
    for name in ("https_proxy", "http_proxy"):
        monkeypatch.setenv(name, f"http://user:pass@127.0.0.1:{server.port}")
    urls = {"main": "https://mcp.test/mcp", "plain": "http://mcp.test/mcp", "local": secure_server.url}
    servers = {name: {"url": url} for name, url in urls.items()}
    sidecar = run_sidecar(settings_for(servers=servers, outbound={"ca_file": "../ca.pem"}))
    assert [send(f"{sidecar.base}/mcp/servers/{name}", call()).json for name in urls] == [result()] * 3
    assert [(seen.line, seen.header("Proxy-Authorization")) for seen in server.seen] == [
        ("CONNECT mcp.test:443 HTTP/1.1", "Basic dXNlcjpwYXNz"),
        ("POST http://mcp.test/mcp HTTP/1.1", "Basic dXNlcjpwYXNz"),
    ]
    assert [seen.header("Proxy-Authorization") for seen in secure_server.seen] == [None, None]


def test_any_split_of_a_reply_gives_the_same_bytes_and_outcome(sidecar, server):
    chance, stream = random.Random(2), b": hi\r\n\r\n" + event(rpc("ping")) + event(result(isError=True))
    plain = json.dumps(result(isError=True)).encode()
    for wire, body in ((SSE + chunk(stream[:20]) + chunk(stream[20:]) + END, stream), (response(plain), plain)):
        for _ in range(20):
            cuts = [0, *sorted(chance.sample(range(len(wire)), 6)), len(wire)]
            server.script = lambda seen, wire=wire, cuts=cuts: (
                time.sleep(0.001) or wire[a:b] for a, b in pairwise(cuts)
            )
            assert send(sidecar.url, call()).body == body
    assert {outcome_of(receipt) for receipt in sidecar.receipts("outcome", 40)} == {("FAIL", "tool_error", True)}
