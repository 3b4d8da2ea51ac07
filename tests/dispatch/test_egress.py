"""The way out, between real clients and servers on loopback. Names are resolved from a table."""

import json
import os
import socket
import ssl
import threading
from base64 import b64encode
from contextlib import ExitStack, closing, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import httpx
import pytest

from daemon_runtime.base.errors import InputError
from daemon_runtime.dispatch.egress import Egress, model_access
from daemon_runtime.dispatch.egress.server import MOST_CONNECTIONS, PROXY_PORT
from daemon_runtime.dispatch.egress.streams import tunnel
from daemon_runtime.policy.calls import Workspace
from daemon_runtime.policy.confinement import Confinement
from daemon_runtime.policy.reach import parse_reach
from tests.dispatch.support import write_certificate
from tests.support.wire import eventually

KEY = "sk-ant-kept-outside-0123456789"
NAMES = ("site.test", "api.test", "proxy.test")


@pytest.fixture(scope="module")
def certificate(tmp_path_factory):
    return write_certificate(tmp_path_factory.mktemp("tls") / "both.pem", NAMES)


class Site(BaseHTTPRequestHandler):
    """Echoes a body. As a company's proxy, it tunnels to its own loopback whatever the name."""

    protocol_version = "HTTP/1.1"

    def do_GET(self):
        self.server.seen.append((self.path, {name.lower(): value for name, value in self.headers.items()}))
        if "hold" in self.path:
            self.server.may_go_on.set()
            self.server.seen.append(self.rfile.read(1))
            return
        if "chunked" in self.headers.get("Transfer-Encoding", ""):
            body = b""
            while size := int(self.rfile.readline(), 16):
                body += self.rfile.read(size + 2)[:-2]
            self.rfile.readline()
        else:
            body = self.rfile.read(int(self.headers.get("Content-Length", 0))) or b"hello"
        self.send_response(200)
        self.send_header("Content-Length", str(len(body) + ("cut" in self.path)))
        self.end_headers()
        self.wfile.write(body[:1])
        if "stream" in self.path:
            self.server.may_go_on.wait(60)
        self.wfile.write(body[1:])

    do_POST = do_GET

    def do_CONNECT(self):
        self.server.seen.append((self.path, {name.lower(): value for name, value in self.headers.items()}))
        self.send_response(200 if "Proxy-Authorization" in self.headers else 407)
        self.end_headers()
        self.close_connection = True
        if "Proxy-Authorization" in self.headers:
            with suppress(OSError), socket.create_connection(("127.0.0.1", int(self.path.split(":")[1]))) as far:
                tunnel(self.connection, far)

    def log_message(self, *arguments):
        pass


class World:
    def __init__(self, stack, certificate):
        self.stack, self.certificate = stack, certificate
        self.hosts, self.records, self.resolved = None, [], []
        self.addresses = {name: ["127.0.0.1"] for name in NAMES}

    def site(self, tls=False):
        server = self.stack.enter_context(ThreadingHTTPServer(("127.0.0.1", 0), Site))
        server.seen, server.may_go_on, server.port = [], threading.Event(), server.server_port
        if tls:
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            context.load_cert_chain(self.certificate)
            server.socket = context.wrap_socket(server.socket, server_side=True)
        server.url = f"http{'s' * tls}://site.test:{server.port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        self.stack.callback(server.shutdown)
        self.stack.callback(server.may_go_on.set)
        return server

    def decide(self, call):
        stated = [parse_reach({"hosts": self.hosts})]
        reason = Confinement(Workspace("/w", "/h"), str, stated=stated, ended=[], builtins={}).refusal(call)
        self.records.append((call.name.rpartition(":")[0], call.arguments, reason is None))
        return reason

    def resolve(self, name):
        self.resolved.append(name)
        return self.addresses.get(name, [])

    def start(self, environ=None, decide=None, gateway=None, **options):
        environ = {"NODE_EXTRA_CA_CERTS": self.certificate, **(environ or {})}
        egress = Egress(decide or self.decide, model_access(environ), environ, resolve=self.resolve, **options)
        self.egress, self.at = self.stack.enter_context(closing(egress)), {}
        if gateway:
            egress.add_upstream(gateway, {"Authorization": f"Bearer {KEY}"})
        for port in egress.ports:
            listener = socket.create_server(("127.0.0.1", 0), backlog=2 * MOST_CONNECTIONS)
            self.at[port] = listener.getsockname()
            egress.serve(port, listener)
        self.proxy_url, self.api_url = (f"http://127.0.0.1:{self.at.get(PROXY_PORT + n, 'no')[1]}" for n in (0, 1))
        trust = ssl.create_default_context(cafile=self.certificate)
        self.client = self.stack.enter_context(httpx.Client(proxy=self.proxy_url, verify=trust, timeout=60))
        self.direct = self.stack.enter_context(httpx.Client(trust_env=False, verify=trust, timeout=60))
        return self.client

    def connect(self, port=PROXY_PORT):
        return self.stack.enter_context(socket.create_connection(self.at[port], timeout=60))

    def raw(self, text, port=PROXY_PORT):
        connection = self.connect(port)
        connection.sendall(text.encode())
        if text.startswith("CONNECT"):
            connection.shutdown(socket.SHUT_WR)
        return connection.makefile("rb").read().decode()


@pytest.fixture
def world(certificate):
    with ExitStack() as stack:
        yield World(stack, certificate)


@pytest.mark.parametrize("tls", [False, True])
def test_a_granted_host_is_reached_with_any_body_and_recorded(world, tls):
    site, body = world.site(tls), bytes(range(256)) * 20_000
    world.hosts = ["site.test:*", "127.0.0.1:*"]
    client = world.start()
    assert client.post(site.url, content=body).content == body
    assert world.records == [("site.test", {}, True), ("127.0.0.1", {"name": "site.test"}, True)]
    assert world.resolved == ["site.test"]
    assert client.post(site.url, content=iter([b"a", b"bc"])).content == b"abc"


def test_each_request_meets_the_live_policy_before_anything_is_resolved(world):
    site, client = world.site(), world.start()
    world.hosts = ["site.test:*", "127.0.0.1:*"]
    assert client.get(site.url).text == "hello"
    world.hosts, world.resolved = [], []
    refused = client.post(site.url, content=b"x" * 3_000_000)
    assert refused.status_code == 403
    assert f'add `hosts: ["site.test:{site.port}"]`' in refused.text
    with pytest.raises(httpx.ProxyError, match="not among this agent's hosts"):
        client.get(site.url.replace("http", "https"))
    assert (len(site.seen), world.resolved, world.records[2:]) == (1, [], [("site.test", {}, False)] * 2)


@pytest.mark.parametrize("addresses", [["127.0.0.1"], ["::ffff:127.0.0.1"], ["::1", "127.0.0.1"]])
def test_a_name_for_a_private_address_needs_that_address_too(world, addresses):
    site, client = world.site(), world.start()
    world.hosts, world.addresses["site.test"] = ["*:*", "site.test:*"], addresses
    assert f'add `hosts: ["127.0.0.1:{site.port}"]`' in client.get(site.url).text
    assert world.records[1] == ("127.0.0.1", {"name": "site.test"}, False)
    assert not site.seen


def test_no_record_means_no_connection(world):
    def decide(call):
        raise OSError("the journal at /secret/place is full")

    site = world.site()
    response = world.start(decide=decide).get(f"http://127.0.0.1:{site.port}")
    assert (response.status_code, site.seen) == (403, [])
    assert "/secret" not in response.text


@pytest.mark.parametrize("host", ["127.1", "0x7f000001", "me:hunter2@127.0.0.1", "127.0.0.1%00"])
def test_an_odd_spelling_is_refused_and_recorded(world, host):
    site, world.hosts = world.site(), ["*:*", "127.0.0.1:*"]
    world.start()
    for line in (f"CONNECT {host}:{site.port}", f"GET http://{host}:{site.port}/"):
        assert world.raw(f"{line} HTTP/1.1\r\nHost: a\r\n\r\n").startswith("HTTP/1.1 403")
    assert [allowed for _, _, allowed in world.records] == [False, False]
    assert "hunter2" not in repr(world.records)


@pytest.mark.parametrize(
    ("text", "status"),
    [
        ("SSH-2.0-OpenSSH\r\n\r\n", 400),
        ("GET / HTTP/1.1\r\nHost: site.test\r\n\r\n", 400),
        ("GET ftp://site.test/ HTTP/1.1\r\nHost: site.test\r\n\r\n", 400),
        ("GET http://site.test/ HTTP/1.1\r\nHost: a\r\nX: " + "x" * 100_000 + "\r\n\r\n", 431),
        ("CONNECT unknown.test:443 HTTP/1.0\r\n\r\n", 502),
    ],
    ids=lambda it: str(it)[:20],
)
def test_bad_requests_get_a_plain_answer(world, text, status):
    world.hosts = ["unknown.test"]
    world.start()
    assert world.raw(text).startswith(f"HTTP/1.1 {status}")


def test_only_the_decided_request_reaches_the_decided_site(world):
    site, world.hosts = world.site(), ["site.test:*", "127.0.0.1:*"]
    world.start()
    answer = world.raw(
        f"POST {site.url}?q HTTP/1.1\r\nHost: other.test\r\nProxy-Authorization: x\r\nContent-Length: 1\r\n"
        "Transfer-Encoding: chunked\r\nConnection: transfer-encoding\r\n\r\n2\r\nhi\r\n0\r\n\r\n"
        "GET http://other.test/ HTTP/1.1\r\nHost: other.test\r\n\r\n"
    )
    assert answer.endswith("\r\n\r\nhi")
    headers = {"host": f"site.test:{site.port}", "transfer-encoding": "chunked", "connection": "close"}
    assert site.seen == [("/?q", headers)]


def test_a_tunnel_keeps_early_bytes_and_a_half_close(world):
    site, world.hosts = world.site(), ["127.0.0.1:*"]
    world.start()
    assert world.raw(f"CONNECT 127.0.0.1:{site.port} HTTP/1.0\r\n\r\nGET / HTTP/1.0\r\n\r\n").endswith("hello")


def test_a_response_that_is_cut_short_shows_as_such(world):
    site, world.hosts = world.site(), ["site.test:*", "127.0.0.1:*"]
    with pytest.raises(httpx.RemoteProtocolError):
        world.start().get(f"{site.url}/cut")


def test_a_granted_port_of_the_host_appears_inside(world):
    site = world.site()
    world.start(local_ports=[80, site.port])
    assert world.egress.ports == (PROXY_PORT, site.port)
    assert world.connect(site.port).recv(1) == b""
    world.hosts = [f"localhost:{site.port}"]
    assert world.raw("GET / HTTP/1.0\r\n\r\n", site.port).endswith("hello")


@pytest.mark.parametrize(("seconds", "arguments"), [(60, {"for": "WebFetch"}), (0, {})])
def test_an_allowed_fetch_opens_its_host_for_a_while_but_no_private_address(world, seconds, arguments):
    site, client = world.site(), world.start(fetch_seconds=seconds)
    world.egress.allow_fetch(f"{site.url}/page")
    assert client.get(site.url).status_code == client.get(f"http://api.test:{site.port}").status_code == 403
    assert world.records[0] == ("site.test", arguments, bool(seconds))
    assert world.records[-1] == ("api.test", {}, False)
    assert not site.seen


def test_connections_are_bounded_without_crowding_out_the_model_and_end_with_the_run(world):
    site, world.hosts = world.site(), ["127.0.0.1:*"]
    world.start({"ANTHROPIC_API_KEY": KEY, "ANTHROPIC_BASE_URL": site.url})
    idle = [world.connect() for _ in range(MOST_CONNECTIONS)]
    waiting = world.connect()
    waiting.sendall(f"CONNECT 127.0.0.1:{site.port} HTTP/1.0\r\n\r\n".encode())
    assert world.direct.post(f"{world.api_url}/v1/messages").text == "hello"
    assert len(world.records) == 1
    idle[0].close()
    assert waiting.recv(1000).startswith(b"HTTP/1.1 200")
    world.egress.close()
    assert waiting.recv(1) == idle[1].recv(1) == b""


def test_the_key_is_added_outside_and_the_answer_streams(world):
    site = world.site(tls=True)
    world.start({"ANTHROPIC_API_KEY": KEY, "ANTHROPIC_BASE_URL": f"{site.url}/llm/"})
    own = {"x-api-key": "another", "authorization": "Bearer another"}
    with world.direct.stream("POST", f"{world.api_url}/v1/messages?stream", headers=own) as response:
        chunks = response.iter_raw()
        assert next(chunks) == b"h"
        site.may_go_on.set()
        assert b"".join(chunks) == b"ello"
    [(path, headers)] = site.seen
    assert (path, headers["x-api-key"], headers.get("authorization")) == ("/llm/v1/messages?stream", KEY, None)
    assert world.records == [("site.test", {"for": "model"}, True)]


def test_the_provider_is_sent_on_no_errand_to_another_host(world):
    site, granted, url = world.site(), [], "https://elsewhere.test/?secret"
    world.start({"ANTHROPIC_API_KEY": KEY, "ANTHROPIC_BASE_URL": site.url}, may_search=lambda: bool(granted))

    def status(body, **headers):
        content = body if isinstance(body, bytes) else json.dumps(body)
        return world.direct.post(f"{world.api_url}/v1/messages", content=content, headers=headers).status_code

    def saying(*blocks):
        return {"messages": [{"role": "user", "content": blocks}]}

    fetch, search = {"type": "web_fetch_20250910"}, {"tools": [{"type": "web_search_20250305"}]}
    image = {"type": "image", "source": {"type": "url", "url": url}}
    refused = [
        {"tools": [fetch]},
        {"mcp_servers": [{"type": "url", "url": url, "name": "x"}]},
        saying(image | {"type": "document"}),
        saying({"type": "tool_result", "content": [image]}),
        saying({"type": "tool_addition", "tool": {"type": "tool_definition", "definition": fetch}}),
        {"tools": [{"type": "mcp", "server_url": url}]},
        {"type": "tool_use", "input": [{"content": [{"type": "input_file", "file_url": url}]}]},
        saying({"type": "image_url", "image_url": {"url": url}}),
        rb'{"tools": [{"type": "web\u005ffetch_20250910"}]}',
        b'{"tools": [{"type": "web_fetch_20250910"}], "tools": []}',
        b"[" * 100_000,
    ]
    assert status(search) == status({"web_search_options": {}}) == status({}, **{"Content-Encoding": "br"}) == 403
    granted.append("WebSearch")
    assert {status(body) for body in refused} == {403} and not site.seen
    assert ["refused" in arguments for _, arguments, _ in world.records] == [True] * (len(refused) + 3)
    passed = [
        search,
        saying({"type": "text", "text": json.dumps(refused[:3])}, {"type": "tool_use", "input": image}),
        saying({"type": "input_image", "image_url": "data:image/png;base64,AA=="}),
        {"tools": [{"name": "add", "input_schema": {"properties": {"mcp_servers": {"type": "array"}}}}]},
    ]
    assert {status(body) for body in passed} == {200}


@pytest.mark.parametrize("path", ["/v1/files", "/v1/messages/batches", "/v1/models/..", "/v1/messages/../files"])
def test_the_key_opens_nothing_but_the_model(world, path):
    site = world.site()
    world.start({"ANTHROPIC_API_KEY": KEY, "ANTHROPIC_BASE_URL": site.url})
    request = f"GET {path} HTTP/1.0\r\n\r\n"
    assert world.raw(request, PROXY_PORT + 1).startswith("HTTP/1.1 403")
    assert world.client.get(f"{site.url}/v1/messages").status_code == 403
    world.hosts = ["site.test:*", "127.0.0.1:*"]
    assert world.raw(request, PROXY_PORT + 1).endswith("hello")
    assert KEY not in repr(site.seen)


def test_a_gateways_token_is_added_below_its_path_only(world):
    site = world.site(tls=True)
    world.start(gateway=f"{site.url}/mcp")
    assert world.direct.post(f"{world.api_url}/bank", headers={"authorization": "x"}).text == "hello"
    for path in ("/../run", "/%2e%2e/run", "/a/..%2f..", "/%252e%252e/run", "http://site.test/run"):
        assert world.raw(f"GET {path} HTTP/1.0\r\n\r\n", PROXY_PORT + 1).startswith("HTTP/1.1 400")
    assert [(path, headers["authorization"]) for path, headers in site.seen] == [("/mcp/bank", f"Bearer {KEY}")]


def test_a_server_sees_that_the_client_has_left(world):
    site = world.site(tls=True)
    world.start(gateway=site.url)
    with world.connect(PROXY_PORT + 1) as connection:
        connection.sendall(b"GET /hold HTTP/1.0\r\n\r\n")
        assert site.may_go_on.wait(60)
    eventually(lambda: b"" in site.seen)


def test_the_key_goes_to_no_server_that_is_not_trusted(world):
    site = world.site(tls=True)
    world.start({"ANTHROPIC_API_KEY": KEY, "ANTHROPIC_BASE_URL": site.url, "NODE_EXTRA_CA_CERTS": ""})
    assert "not trusted" in world.direct.post(f"{world.api_url}/v1/messages").text
    assert not site.seen


@pytest.mark.parametrize("tls", [False, True])
def test_a_companys_proxy_carries_everything_and_alone_sees_its_password(world, tls):
    company, secure, plain = world.site(tls), world.site(tls=True), world.site()
    url = company.url.replace("site.test", "me:p%40ss@proxy.test")
    environ = {"HTTPS_PROXY": url, "http_proxy": url, "NO_PROXY": "10.0.0.0/8, .api.test"}
    client = world.start(environ | {"ANTHROPIC_AUTH_TOKEN": KEY, "ANTHROPIC_BASE_URL": secure.url})
    world.hosts = ["*.test:*"]
    assert client.get(plain.url).status_code == 403
    world.hosts.append("127.0.0.1:*")
    assert client.get(f"http://api.test:{plain.port}").text == "hello"
    assert client.get("http://wiki.test").text == "hello"  # a name that only the company's proxy can resolve
    body = b'"%b"' % (b"x" * 2_000_000)
    assert client.post(secure.url, content=body).content == body
    assert world.direct.post(f"{world.api_url}/v1/messages", content=body).content == body
    assert [path for path, _ in company.seen] == ["http://wiki.test/", *[f"site.test:{secure.port}"] * 2]
    assert {it["proxy-authorization"] for _, it in company.seen} == {"Basic " + b64encode(b"me:p@ss").decode()}
    assert "proxy-authorization" not in repr(secure.seen + plain.seen)
    assert secure.seen[1][1]["authorization"] == f"Bearer {KEY}"
    world.hosts.append("*")
    assert client.get("http://intranet").status_code == 502


def test_a_fetch_passes_while_all_of_its_addresses_are_public(world):
    company = world.site()
    client = world.start({"HTTP_PROXY": f"127.0.0.1:{company.port}"})
    world.egress.allow_fetch("http://wiki.test/page")
    # Only judged: the company's proxy answers in their place.
    world.addresses["wiki.test"] = ["1.2.3.4"]
    assert client.get("http://wiki.test/page").text == "hello"
    assert world.records == [("wiki.test", {"for": "WebFetch"}, True)]
    world.addresses["wiki.test"] = ["1.2.3.4", "127.0.0.1"]
    assert client.get("http://wiki.test/page").status_code == 403


def test_a_companys_refusal_is_explained(world):
    world.hosts = ["wiki.test"]
    with pytest.raises(httpx.ProxyError, match="answered 407"):
        world.start({"HTTPS_PROXY": f"127.0.0.1:{world.site().port}"}).get("https://wiki.test")


def test_no_secret_is_among_the_variables_inside():
    environ = {"ANTHROPIC_API_KEY": KEY, "OPENAI_API_KEY": KEY[::-1], "COPY": f"key={KEY}", "LANG": "C"}
    environ |= dict.fromkeys(["https_proxy", "ALL_PROXY", "MIRROR"], "http://me:hunter2@proxy.test")
    inside = Egress(print, model_access(environ), environ).variables(environ)
    assert not any(secret in json.dumps(inside) for secret in (KEY, KEY[::-1], "hunter2"))
    assert inside["LANG"] == "C"
    assert inside["https_proxy"] == inside["HTTP_PROXY"] == f"http://127.0.0.1:{PROXY_PORT}"
    assert inside["OPENAI_BASE_URL"] == f"http://127.0.0.1:{PROXY_PORT + 2}"


@pytest.mark.parametrize(
    ("name", "value"),
    [("HTTPS_PROXY", "socks5://me:hunter2@a"), ("ANTHROPIC_BASE_URL", "a.test"), ("ANTHROPIC_API_KEY", "hunter2\nb")],
)
def test_a_setting_that_cannot_work_is_named_before_the_start(name, value):
    with pytest.raises(InputError, match=f"^{name}") as raised:
        Egress(print, model_access({name: value, "HOME": os.devnull}, "claude"), {name: value})
    assert "hunter2" not in str(raised.value)
