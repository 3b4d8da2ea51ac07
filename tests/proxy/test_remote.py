"""`grantgate proxy --url`: against real servers of old and new revisions, and one that does what no SDK would."""

import json
import queue
import socket
import ssl
import subprocess
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from mcp import Client, StdioServerParameters

from daemon_runtime.base.errors import InputError
from daemon_runtime.mcp.config import HttpServer
from daemon_runtime.mcp.list_tools import list_tools
from mcp_tool_grant_proxy.framing import MOST_BYTES
from mcp_tool_grant_proxy.remote import RemoteServer
from mcp_tool_grant_proxy.remote.endpoint import Endpoint
from tests.gateway.support import CONFORMANCE_SERVER, META, node_server, sdk_server
from tests.support.host import AGENT
from tests.support.peers import GRANTGATE, need
from tests.support.wire import PATIENCE, denial_of, eventually, text_of

SECRET = "s3cret-token-for-the-bank"
SSE = {"Content-Type": "text/event-stream"}


def command(url):
    return [GRANTGATE, "proxy", "--server-name", "bank", "--url", url, "--header-env", "Authorization=AUTH"]


def proxy(host, url, **env):
    host.grant("tool:*")
    return host.wire(command(url), AGENT_SUB=AGENT, AUTH=f"Bearer {SECRET}", **env)


def outcomes(host, count):
    return eventually(
        lambda: len(ended := [it["outcome"] for it in host.records() if "latency_ms" in it]) == count and ended
    )


def result(message, text="done"):
    return {"jsonrpc": "2.0", "id": message["id"], "result": {"content": [{"type": "text", "text": text}]}}


class Handler(BaseHTTPRequestHandler):
    """Opens sessions by itself, and leaves each `tools/call` to the test."""

    protocol_version = "HTTP/1.1"

    def reply(self, status, body=b"", headers=None):
        body = body if type(body) is bytes else json.dumps(body).encode()
        self.send_response(status)
        for name, value in (
            {"Content-Type": "application/json", "Content-Length": len(body)} | (headers or {})
        ).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)

    def start_stream(self):
        self.close_connection = True
        self.wfile.write(b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\n\r\n")

    def do_POST(self):
        message = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        method = message.get("method")
        self.server.seen.append((method, self.headers))
        if method == "initialize":
            opening = {"jsonrpc": "2.0", "id": message["id"], "result": {"protocolVersion": "2025-06-18"}}
            self.reply(200, opening, {"Mcp-Session-Id": f"s{len(self.server.sent('initialize'))}"})
        elif method == "tools/call":
            with suppress(ConnectionError):
                self.server.on_call(self, message)
        elif method in ("tools/list", "ping"):
            self.reply(200, {"jsonrpc": "2.0", "id": message["id"], "result": {"tools": []}})
        else:
            self.reply(202)

    def do_GET(self):
        self.server.seen.append((self.command, self.headers))
        self.server.on_get(self) if self.command == "GET" else self.reply(200)

    do_DELETE = do_GET

    def log_message(self, *arguments):
        pass


@contextmanager
def http_server(tls=None):
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        if tls:
            server.socket = tls.wrap_socket(server.socket, server_side=True)
        server.seen, server.url = [], f"http{'s' if tls else ''}://127.0.0.1:{server.server_port}/mcp"
        server.sent = lambda method: [headers for it, headers in server.seen if it == method]
        server.on_call = lambda http, message: http.reply(200, result(message))
        server.on_get = lambda http: http.reply(405)
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()


@pytest.fixture
def server():
    with http_server() as server:
        yield server


@pytest.mark.anyio
async def test_the_official_client_reaches_an_sdk_server_in_old_and_new_revisions(host):
    host.grant({"op": "tool:bank:send", "param_constraints": {"max_amount_sats": 100}}, "tool:bank:locate")
    program, *arguments = command(sdk_server(host))
    parameters = StdioServerParameters(
        command=program, args=arguments, env=host.env | {"AGENT_SUB": AGENT, "AUTH": "x"}
    )
    for mode, version in [("legacy", "2025-11-25"), ("auto", "2026-07-28")]:
        async with Client(parameters, mode=mode) as client:
            assert client.protocol_version == version
            # Before any listing. The server refuses a call whose header does not repeat the argument.
            assert (await client.call_tool("locate", {"region": " é\r\nX: y"})).content[0].text == " é\r\nX: y"
            assert (await client.call_tool("send", {"to": "a", "amount_sats": 100})).content[0].text == "sent 100 to a"
            assert (await client.call_tool("send", {"to": "a", "amount_sats": 101})).is_error
            assert [tool.name for tool in (await client.list_tools()).tools] == ["send", "locate"]
    assert [it["decision"] for it in host.records()] == ["granted", "granted", "constraint"] * 2


def test_a_typescript_server_refuses_the_probe_then_asks_and_resumes(host):
    wire = proxy(host, node_server(host, CONFORMANCE_SERVER, "http"))
    # Its error has a null id, which a client would wait out.
    assert wire.request("server/discover", {"_meta": META})["error"]["code"] == -32000
    wire.initialize(sampling={})
    id = wire.start_call("test_sampling", {"prompt": "Well?"})
    question = wire.wait_for(lambda it: it.get("method") == "sampling/createMessage")
    sample = {"role": "assistant", "model": "none", "content": {"type": "text", "text": "Yes."}}
    wire.send({"jsonrpc": "2.0", "id": question["id"], "result": sample})
    assert text_of(wire.answer_to(id)) == "Yes."
    assert text_of(wire.call("test_reconnection")) == "sent after the stream was closed"
    assert wire.close() == 0


def test_a_session_is_named_in_every_request_and_ended(host, server):
    wire = proxy(host, server.url, PYTHONPROFILEIMPORTTIME="1")
    # Sent at once, as a pipe allows: none may overtake the opening.
    wire.send({"jsonrpc": "2.0", "id": 0, "method": "initialize", "params": {}})
    wire.send({"jsonrpc": "2.0", "method": "notifications/initialized"})
    assert text_of(wire.call("echo")) == "done"
    eventually(lambda: server.sent("GET"))
    host.grant("tool:bank:other")
    assert denial_of(wire.call("echo")) == "not_granted"
    assert wire.close() == 0
    eventually(lambda: server.sent("DELETE"))
    methods = [method for method, _ in server.seen if method != "GET"]
    assert methods == ["initialize", "notifications/initialized", "tools/call", "DELETE"]
    named = {(it["Mcp-Session-Id"], it["MCP-Protocol-Version"], it["Authorization"]) for _, it in server.seen[1:]}
    assert named == {("s1", "2025-06-18", f"Bearer {SECRET}")}
    imported = {line.rpartition("|")[2].strip() for line in wire.stderr.splitlines()}
    assert imported & {"httpx2", "rich", "mcp"} == {"httpx2"}


def test_a_call_is_never_sent_twice_and_a_lost_answer_is_unknown(host, server):
    def flood(http, message):
        http.start_stream()
        for _ in range((MOST_BYTES >> 20) + 1):
            http.wfile.write(b"data: " + b"x" * (1 << 20))

    mishaps = [
        lambda http, message: http.connection.shutdown(socket.SHUT_RDWR),
        lambda http, message: http.start_stream(),
        lambda http, message: http.reply(202),
        lambda http, message: http.reply(502, b"<html>"),
        lambda http, message: http.reply(200, b"<html>"),
        lambda http, message: http.reply(200, result({"id": "another"})),
        lambda http, message: http.reply(200, b" " * (MOST_BYTES + 1)),
        flood,
    ]
    wire = proxy(host, server.url)
    wire.initialize()
    for server.on_call in mishaps:
        assert "outcome is unknown" in wire.call("pay")["error"]["message"]
    server.on_call = lambda http, message: http.reply(200, json.dumps(result(message), indent=2).encode())
    assert text_of(wire.call("pay")) == "done"
    assert len(server.sent("tools/call")) == len(mishaps) + 1
    assert outcomes(host, len(mishaps) + 1) == ["unknown"] * len(mishaps) + ["ok"]


def test_no_error_holds_a_credential_and_none_goes_to_another_origin(host, server):
    refusal = {"jsonrpc": "2.0", "id": None, "error": {"code": -32001, "message": f"bad token {SECRET}"}}
    with http_server() as elsewhere:
        wire = proxy(host, f"{server.url}?key={SECRET}")
        for reply, said in [
            ((401, refusal), "bad token [redacted]"),
            ((401, SECRET.encode()), "needs sign-in (HTTP 401); check the credentials"),
            ((307, b"", {"Location": elsewhere.url}), "redirect that is not followed"),
            ((303, b"", {"Location": "/other"}), "redirect that is not followed"),
        ]:
            server.on_call = lambda http, message, reply=reply: http.reply(*reply)
            error = wire.call("pay")["error"]["message"]
            assert (said in error, SECRET in error) == (True, False)
    assert elsewhere.seen == []
    assert SECRET not in wire.stderr

    def moved(http, message):
        http.reply(200, result(message)) if http.path == "/mcp/" else http.reply(307, b"", {"Location": "/mcp/"})

    server.on_call = moved
    assert text_of(wire.call("pay")) == "done"


def test_a_server_that_is_down_gives_an_error_and_the_proxy_lives(host):
    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{unheard.getsockname()[1]}"
        wire = proxy(host, f"http://user:{SECRET}@{address}/{SECRET}")
        for _ in range(2):
            said = (
                f"grantgate: cannot reach the server at {address} (Connection refused); check its URL, and that it runs"
            )
            assert wire.initialize()["error"]["message"] == said
    assert wire.close() == 0
    assert SECRET not in wire.stderr


def test_a_certificate_must_be_trusted(host):
    key, certificate = host.folder / "key.pem", host.folder / "cert.pem"
    request = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=test -addext"
    making = [need("openssl"), *request.split(), "subjectAltName=IP:127.0.0.1", "-keyout", key, "-out", certificate]
    subprocess.run(making, check=True, capture_output=True)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(certificate, key)
    with http_server(tls) as server:
        assert "(TLS: self" in proxy(host, server.url).call("pay")["error"]["message"]
        assert server.seen == []
        assert text_of(proxy(host, server.url, SSL_CERT_FILE=str(certificate)).call("pay")) == "done"


def test_an_expired_session_fails_one_call_and_is_opened_again(host, server):
    def only_the_second(http, message):
        http.reply(200, result(message)) if http.headers["Mcp-Session-Id"] == "s2" else http.reply(404)

    server.on_call = only_the_second
    wire = proxy(host, server.url)
    wire.initialize()
    assert "did not run this request" in wire.call("pay")["error"]["message"]
    assert [text_of(wire.answer_to(id)) for id in [wire.start_call("pay") for _ in range(3)]] == ["done"] * 3
    assert [len(server.sent(it)) for it in ("initialize", "notifications/initialized", "tools/call")] == [2, 2, 4]


@pytest.mark.parametrize(("meta", "notices"), [({"_meta": META}, 0), ({}, 1)])
def test_a_cancelled_call_closes_its_stream_while_others_flow(host, server, meta, notices):
    steps = queue.Queue()

    def hold(http, message):
        if message["params"]["name"] != "hold":
            return http.reply(200, result(message))
        http.start_stream()
        steps.put("open")
        return steps.put(http.rfile.read(1))

    server.on_call = hold
    wire = proxy(host, server.url)
    id = wire.start_call("hold", **meta)
    assert steps.get(timeout=PATIENCE) == "open"
    assert text_of(wire.call("echo", **meta)) == "done"
    wire.send({"jsonrpc": "2.0", "method": "notifications/cancelled", "params": {"requestId": id}})
    assert steps.get(timeout=PATIENCE) == b""
    assert wire.close() == 0
    assert len(server.sent("notifications/cancelled")) == notices
    assert outcomes(host, 2) == ["cancelled", "ok"]


def test_the_listening_stream_is_taken_up_where_it_broke(host, server):
    def one_event(http):
        number = int(http.headers.get("Last-Event-ID", 0)) + 1
        notice = json.dumps({"jsonrpc": "2.0", "method": "notifications/message", "params": {"data": number}})
        http.reply(200, f"retry: 1\nid: {number}\ndata: {notice}\n\n".encode(), SSE)

    server.on_get = one_event
    wire = proxy(host, server.url)
    wire.initialize()
    assert [wire.read()["params"]["data"] for _ in range(3)] == [1, 2, 3]


def test_large_messages_cross_both_ways_at_once(host, server):
    def echo(http, message):
        answer = json.dumps(result(message, message["params"]["arguments"]["text"]))
        http.reply(200, f": hello\r\n\r\nevent: message\r\ndata: {answer}\r\n\r\n".encode(), SSE)

    server.on_call = echo
    wire, texts = proxy(host, server.url), [f"{number}é€🙂" * 300_000 for number in range(3)]
    assert [text_of(wire.answer_to(id)) for id in [wire.start_call("echo", {"text": it}) for it in texts]] == texts


@pytest.mark.parametrize(
    ("url", "headers"),
    [
        (f"ftp://{SECRET}", {}),
        (SECRET, {}),
        (f"http://[{SECRET}", {}),
        ("http://127.0.0.1:99999", {}),
        ("http://127.0.0.1", {"Authorization": f"{SECRET}\r\nX: y"}),
        ("http://127.0.0.1", {f"Bearer {SECRET}": "x"}),
    ],
)
def test_a_bad_url_or_header_is_refused_without_being_repeated(url, headers):
    with pytest.raises(InputError) as refusal:
        RemoteServer(url, headers)
    assert SECRET not in str(refusal.value)


@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r"])
def test_events_are_read_whatever_their_line_endings(host, server, ending):
    def answer(http, message):
        head, tail = json.dumps(result(message, "é€🙂"), ensure_ascii=False).split(" ", 1)
        other = json.dumps(result(message, "not a message"))
        text = f"\ufeffevent: other\ndata: {other}\n\n: note\n\nid: 7\ndata:\n\ndata: {head}\ndata:{tail}\n\n"
        http.reply(200, text.replace("\n", ending).encode(), SSE)

    server.on_call = answer
    assert text_of(proxy(host, server.url).call("echo")) == "é€🙂"


@pytest.mark.parametrize(
    ("url", "headers"),
    [
        ("http://bank.invalid/mcp", {"X-Api-Key": SECRET}),
        (f" HTTP://user:{SECRET}@bank.invalid/mcp", {}),
        (f"http://bank.invalid/mcp?key={SECRET}", {}),
        (f"http://localhost.invalid/{SECRET}/mcp", {}),
    ],
)
def test_credentials_go_over_plain_http_only_to_loopback(url, headers):
    with pytest.raises(InputError, match="in plain text") as refusal:
        Endpoint(url, headers, {})
    assert SECRET not in str(refusal.value)
    Endpoint(url, headers, {"GRANTGATE_ALLOW_PLAIN_HTTP": "1"})
    Endpoint(url.lower().replace("http:", "https:"), headers, {})


def test_no_command_sends_a_credential_onto_the_network_in_plain_text(host, server):
    # `server` stands in for the network: as the HTTP proxy, it gets whatever would leave this machine.
    env = {"HTTP_PROXY": server.url.removesuffix("/mcp"), "AUTH": SECRET}
    url, config = "http://bank.invalid/mcp", host.folder / "mcp.json"
    assert "in plain text" in host.run(*command(url)[1:], status=2, **env).stderr
    with http_server() as local:
        entries = {"bank": url, "local": local.url}
        servers = {name: {"url": it, "headers": {"Authorization": "${AUTH}"}} for name, it in entries.items()}
        config.write_text(json.dumps({"mcpServers": servers}))
        assert "in plain text" in host.run("pin", "--mcp-config", config, status=None, **env).stderr
    assert (server.seen, bool(local.seen)) == ([], True)

    assert text_of(host.wire(command(url)[:-2], **env).call("pay")) == "done"
    assert text_of(proxy(host, url, HTTP_PROXY=env["HTTP_PROXY"], GRANTGATE_ALLOW_PLAIN_HTTP="1").call("pay")) == "done"


def test_listing_tools_follows_no_redirect_to_another_origin(server):
    class Moved(Handler):
        def do_POST(self):
            self.rfile.read(int(self.headers["Content-Length"]))
            self.reply(307, b"", {"Location": server.url})

    with http_server() as first:
        first.RequestHandlerClass = Moved
        listed = list_tools({"bank": HttpServer("bank", first.url, {"X-Api-Key": SECRET})}, {})
    assert ("cannot list" in str(listed["bank"]), server.seen) == (True, [])
