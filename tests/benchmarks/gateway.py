"""Calls a second through the gateway and through a FastMCP HTTP proxy, each in front of the same stdio server."""

import json
import socket
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from copy import copy
from functools import partial
from http.client import HTTPConnection
from itertools import count, product
from statistics import median
from urllib.parse import urlsplit

import psutil

from tests.benchmarks._calling import CAPPED, prose
from tests.benchmarks._measure import report, timed
from tests.gateway.support import META, MODERN, OPENING, gateway
from tests.support.host import SDK_SERVER, Host
from tests.support.keys import Operator
from tests.support.peers import ROOT
from tests.support.wire import call_message, eventually, text_of

# `shared` keeps one connection to the server for all requests, which is FastMCP's fastest way and not its default.
FASTMCP_PROXY = """
import asyncio, sys
from fastmcp import Client
from fastmcp.client.transports import StdioTransport
from fastmcp.server import create_proxy

async def serve(target):
    options = {"host": "127.0.0.1", "port": int(port), "log_level": "error", "uvicorn_config": {"access_log": False}}
    await create_proxy(target).run_http_async(show_banner=False, **options)

async def serve_shared(transport):
    async with Client(transport) as client:
        await serve(client)

way, port, command, *arguments = sys.argv[1:]
asyncio.run((serve_shared if way == "shared" else serve)(StdioTransport(command, arguments)))
"""
# It does next to nothing, in either era, so that what stands in front of it shows.
LIGHT_SERVER = """
import json, sys
schema = {"type": "object", "properties": {"to": {}, "amount_sats": {}, "memo": {}}}
hints, offers = {"ttlMs": 0, "cacheScope": "private"}, {"capabilities": {"tools": {}}}
results = {
    "initialize": {"protocolVersion": "2025-11-25", "serverInfo": {"name": "light", "version": "1"}, **offers},
    "server/discover": {"supportedVersions": ["2026-07-28"], **offers, **hints},
    "tools/list": {"tools": [{"name": "send", "inputSchema": schema}], **hints},
    "tools/call": {"content": [{"type": "text", "text": "sent 1000 to bc1qalice"}]},
}
for message in map(json.loads, sys.stdin.buffer):
    if "id" in message:
        result = results.get(message["method"], {}) | {"resultType": "complete"}
        print(json.dumps({"jsonrpc": "2.0", "id": message["id"], "result": result}), flush=True)
"""
SERVERS = {"light": [sys.executable, "-S", "-c", LIGHT_SERVER], "SDK": [sys.executable, SDK_SERVER]}
PAYMENT = {"to": "bc1qalice", "amount_sats": 1000}
ROUNDS, ROUND_SECONDS = 3, 0.5
CPU_CALLS = 500


class Client:
    """As little work of its own as HTTP allows. With `modern` it is stateless."""

    ids = count(1)

    def __init__(self, url, headers, modern):
        parts = urlsplit(url)
        self._path, self._http = parts.path, HTTPConnection(parts.netloc, timeout=120)
        self._headers = {"content-type": "application/json", "accept": "application/json, text/event-stream"} | headers
        self._meta = {"_meta": META} if modern else {}
        if modern:
            self._headers |= {"mcp-protocol-version": MODERN, "mcp-method": "tools/call", "mcp-name": "send"}
        else:
            response, _ = self.post({"jsonrpc": "2.0", "id": 0, "method": "initialize", "params": OPENING})
            session = response.getheader("mcp-session-id")
            self._headers |= {"mcp-session-id": session, "mcp-protocol-version": OPENING["protocolVersion"]}
            self.post({"jsonrpc": "2.0", "method": "notifications/initialized"})

    def post(self, message):
        self._http.request("POST", self._path, json.dumps(message).encode(), self._headers)
        response = self._http.getresponse()
        return response, response.read()

    def call(self, **more):
        _, body = self.post(call_message(next(self.ids), "send", PAYMENT | more, **self._meta))
        return text_of(json.loads(body if body.startswith(b"{") else body.rpartition(b"data:")[2]))

    def repeat(self, action):
        """On a connection of its own, in the same session."""
        calls, deadline = 0, time.perf_counter() + ROUND_SECONDS
        with closing(copy(self)) as twin:
            twin._http = HTTPConnection(self._http.host, self._http.port, timeout=120)
            while time.perf_counter() < deadline:
                action(twin)
                calls += 1
        return calls

    def close(self):
        self._http.close()


def pay(client):
    assert client.call() == "sent 1000 to bc1qalice"


def rate(client, width, action=pay):
    started = time.perf_counter()
    with ThreadPoolExecutor(width) as pool:
        return sum(pool.map(client.repeat, [action] * width)) / (time.perf_counter() - started)


def fastmcp(host, way, server):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [ROOT / ".venv-peers/bin/python", "-c", FASTMCP_PROXY, way, str(port), *SERVERS[server]]
    wire = host.wire(command, FASTMCP_CHECK_FOR_UPDATES="off")
    eventually(lambda: any(it.laddr.port == port for it in psutil.Process(wire.process.pid).net_connections()), 60)
    return wire, f"http://127.0.0.1:{port}/mcp"


def compare(host, running, server, modern):
    agent = running.agent(server=server, lifetime=3600)
    with ExitStack() as stack:
        fronts = {"gateway": Client(agent.url, agent.headers, modern)}
        pids = {"gateway": running.server.process.pid}
        for way in ("default", "shared"):
            wire, url = fastmcp(host, way, server)
            pids[f"FastMCP {way}"] = wire.process.pid
            stack.callback(wire.process.terminate)
            fronts[f"FastMCP {way}"] = Client(url, {}, modern)
        for width in (1, 4):
            case = f"{server} server, {'stateless' if modern else 'a session'}, {width} at once"
            # They take turns, so that a busy moment hits all alike. The first round warms up.
            rounds = [{name: rate(client, width) for name, client in fronts.items()} for _ in range(ROUNDS + 1)][1:]
            rates = {name: median(round[name] for round in rounds) for name in fronts}
            for name, value in rates.items():
                report(f"{case}: {name}", value, "calls/s")
            report(f"{case}: against the faster", rates.pop("gateway") / max(rates.values()), "times", "at least 2")
        if server == "SDK" and modern:
            for name in ("gateway", "FastMCP shared"):
                report_cpu(f"SDK server, stateless, {name}", fronts[name], psutil.Process(pids[name]), server)
    agent.request("DELETE", "/run")


def cpu_seconds(process):
    return sum(process.cpu_times()[:2])


def report_cpu(case, client, front, server):
    """Where a call's CPU time goes, with one call at a time."""
    program = SERVERS[server][-1]
    servers = [it for it in front.children(recursive=True) if program in it.cmdline()]
    parts = {"client": [psutil.Process()], "front": [front], "server": servers}
    before = {name: sum(map(cpu_seconds, processes)) for name, processes in parts.items()}
    for _ in range(CPU_CALLS):
        pay(client)
    for name, processes in parts.items():
        spent = sum(map(cpu_seconds, processes)) - before[name]
        report(f"{case}: {name}'s CPU", spent / CPU_CALLS * 1e6, "µs")


def ceiling(host, server, modern):
    """No front can be faster than its server, asked on its own pipes."""
    wire = host.wire(SERVERS[server])
    if not modern:
        wire.initialize()
    meta = {"_meta": META} if modern else {}
    seconds = median(timed(partial(wire.call, "send", PAYMENT, **meta)) for _ in range(500))
    report(
        f"{server} server, {'stateless' if modern else 'a session'}, 1 at once: no front at all", 1 / seconds, "calls/s"
    )


def alone(running):
    agent = running.agent(server="light", lifetime=3600)
    for modern in (True, False):
        for megabytes in (1, 50):
            with closing(Client(agent.url, agent.headers, modern)) as client:
                pay(client)  # starts the server
                seconds = timed(partial(client.call, memo=prose(megabytes * 10**6)))
            report(f"a call of {megabytes} MB, {'stateless' if modern else 'in a session'}", seconds * 1000, "ms")
    forged = Client(agent.url, {"authorization": f"Bearer {agent.token[:-8]}AAAAAAAA"}, True)

    def refused(client):
        assert client.post({})[0].status == 401

    report("forged tokens refused", rate(forged, 1, refused), "/s")


def run(folder):
    servers = {name: {"command": command, "args": arguments} for name, (command, *arguments) in SERVERS.items()}
    with closing(Host(folder)) as host:
        host.grant(*(CAPPED | {"op": f"tool:{name}:send"} for name in servers))
        with Operator() as operator:
            operator.mint(host)
        with gateway(host, servers) as running:
            for server, modern in product(servers, (True, False)):
                ceiling(host, server, modern)
                compare(host, running, server, modern)
            alone(running)
