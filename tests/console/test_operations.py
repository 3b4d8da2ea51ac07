"""Health, metrics, the webhook, and starting and stopping."""

import hmac
import json
import math
import queue
import socket
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from urllib.parse import urlsplit

import pytest
from prometheus_client.parser import text_string_to_metric_families

from daemon_runtime.audit.chain import journal_ids
from tests.console.calls import Held
from tests.support.serving import serving
from tests.support.wire import PATIENCE, eventually


def scrape(client):
    families = text_string_to_metric_families(client.get("/metrics").text)
    return {
        (sample.name.removeprefix("grantgate_"), *(sample.labels[key] for key in sorted(sample.labels))): sample.value
        for family in families
        for sample in family.samples
    }


def test_metrics_count_each_call_of_the_hosts_proxies_once(host, wire):
    wire.call("echo")
    # An outcome is written after its answer, and this one must be older than the server.
    wire.request("ping")
    with serving(host) as server:
        client = server.client()
        assert server.client(None).get("/health").json() == {"status": "ok"}
        later = host.proxy()
        for proxy in (wire, later, later):
            proxy.call("echo")
        held = Held(host, wire)
        now = scrape(client)
        assert (now["decisions_total", "granted", "allowed"], now["pending_prompts",]) == (3, 1)
        client.post(held.path, json={"decision": "deny"})
        held.denial()
        later.call("echo")
        for proxy in (wire, later):
            proxy.close()
        eventually(lambda: host.records() and not journal_ids(host.home))
        for now in (scrape(client), scrape(client)):
            assert now["decisions_total", "granted", "allowed"] == now["call_latency_seconds_count", "ok"] == 4
            assert (
                now["decisions_total", "consent_denied", "denied"] == now["consent_latency_seconds_count", "deny"] == 1
            )
            assert now["pending_prompts",] == now["backlog_records",] == now["policy_age_seconds",] == 0


def test_a_host_that_cannot_reach_its_store_is_unhealthy_and_says_how_far_behind_it_is(host):
    with socket.socket() as closed_port:
        closed_port.bind(("127.0.0.1", 0))
        host.env |= {"NEOTOMA_BASE_URL": f"http://127.0.0.1:{closed_port.getsockname()[1]}"}
        assert not host.gate().authorize("bank", "echo")
        with serving(host) as server:
            client = server.client(admin=True)
            health = client.get("/health")
            assert (health.status_code, health.json()) == (503, {"status": "no_policy"})
            now = scrape(client)
            assert (now["backlog_records",], now["policy_age_seconds",]) == (1, math.inf)
            for refused in (client.get("/agents/*/mcp/acl"), client.get("/agents/*/migration")):
                assert refused.status_code == 503
                assert "NEOTOMA_BEARER_TOKEN" in refused.json()["error"]


def test_stopping_ends_streams_and_leaves_a_proxys_prompt_to_be_answered(host, wire, server):
    held = Held(host, wire)
    with server.client().stream("GET", "/consent/stream") as response:
        lines = response.iter_lines()
        next(lines)
        server.process.terminate()
        # A connection that was cut off would raise here.
        assert held.id in "".join(lines)
    assert (server.process.wait(PATIENCE), server.stderr) == (0, "")
    host.run("consent", "decide", held.id, "allow")
    assert held.denial() is None


@pytest.fixture
def receiver():
    """Fails the first delivery."""
    received, statuses = queue.Queue(), [500]

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            received.put((self.headers, self.rfile.read(int(self.headers["Content-Length"]))))
            self.send_response_only(statuses.pop() if statuses else 204)
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Handler) as http:
        threading.Thread(target=http.serve_forever, args=(0.02,), daemon=True).start()
        yield f"http://127.0.0.1:{http.server_port}/hook", lambda: received.get(timeout=PATIENCE)
        http.shutdown()


def test_the_webhook_announces_each_prompt_signed_and_without_its_arguments(host, wire, receiver):
    url, receive = receiver
    with serving(host, "--webhook", url, "--no-link", GRANTGATE_WEBHOOK_SECRET="wrenfeather") as server:
        held = Held(host, wire, "`<!channel>\n")
        (headers, body), (_, retried) = receive(), receive()
        assert retried == body
        assert headers["X-Grantgate-Signature"] == "sha256=" + hmac.new(b"wrenfeather", body, "sha256").hexdigest()
        assert b"bc1qalice" not in body
        announced = json.loads(body)
        assert (announced["consent_id"], announced["url"]) == (held.id, f"{server.url}/")
        assert "`bank:'&lt;!channel&gt;\\n`" in announced["text"]
        assert Held(host, wire).id == json.loads(receive()[1])["consent_id"]
    assert host.json("operator", "list") == []


def test_a_wrong_option_stops_the_server_from_starting(host):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "choose another --port" in host.run("serve", "--port", taken.getsockname()[1], status=2).stderr
    for option, value in (
        ("--public-url", "https://gate.example.org/console"),
        ("--webhook", "example.org/wrenfeather"),
    ):
        error = host.run("serve", "--port", 0, option, value, status=2).stderr
        assert "write it as https://" in error
        assert "wrenfeather" not in error


@pytest.mark.parametrize(
    "start",
    [b"GET /health HTTP/1.1\r\n", b"POST /hook HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\n1\r\nx\r\n0\r\n"],
    ids=["headers", "trailers"],
)
def test_endless_headers_are_cut_off(server, start):
    address = urlsplit(server.url)
    with socket.create_connection((address.hostname, address.port), timeout=20) as connection:
        connection.sendall(start + b"X-Long: ")
        with pytest.raises(ConnectionError):
            for _ in range(1000):
                connection.sendall(b"x" * 65536)
    assert server.client(None).get("/health", headers={"X-Long": "x" * 60_000}).status_code == 200
