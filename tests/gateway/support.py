"""A real `grantgate serve`, and a raw HTTP client for saying what no SDK would."""

import contextlib
import itertools
import json
import socket
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import psutil

from daemon_runtime.consent.broker import Broker
from tests.support.forked import sdk_python
from tests.support.host import AGENT, SCRIPTED_SERVER
from tests.support.keys import run_token
from tests.support.peers import need
from tests.support.serving import serving
from tests.support.wire import PATIENCE, call_message, eventually, text_of

CONFORMANCE_SERVER = str(Path(__file__).with_name("conformance_server.mjs"))
MODERN = "2026-07-28"
META = {"io.modelcontextprotocol/protocolVersion": MODERN, "io.modelcontextprotocol/clientCapabilities": {}}
OPENING = {"protocolVersion": "2025-11-25", "capabilities": {}, "clientInfo": {"name": "raw", "version": "1"}}
SDK_OVER_HTTP = """
import socket, sys, uvicorn
from typing import Annotated
from pydantic import Field
sys.path.append(sys.argv[1])
from sdk_server import app

@app.tool()
def locate(region: Annotated[str, Field(json_schema_extra={"x-mcp-header": "Region"})]) -> str:
    return region

listener = socket.create_server(("127.0.0.1", 0))
print(f"http://127.0.0.1:{listener.getsockname()[1]}/mcp", flush=True)
config = uvicorn.Config(app.streamable_http_app(), log_level="error", timeout_graceful_shutdown=1)
uvicorn.Server(config).run([listener])
"""


def admit(host, operator, *capabilities, subs=(AGENT,)):
    for sub in subs:
        host.grant("tool:*", *capabilities, sub=sub)
        operator.mint(host, sub)


def pipes_and_sockets(process):
    """Not files: SQLite keeps a closed connection's for the next one."""
    return process.num_fds() - len(process.open_files())


def churn(running, sessions, clients=12):
    """Each client loops over `initialize`, one call and DELETE. Nothing may fail, and nothing may be left open."""
    process = psutil.Process(running.server.process.pid)
    agents = [running.agent(run_id=f"run-{number}", lifetime=7200) for number in range(clients)]
    before = pipes_and_sockets(process)

    def loop(first, agent):
        for number in range(first, sessions, clients):
            opened = agent.initialize()
            assert opened.is_success, opened.text
            answer = agent.call("send", {"amount_sats": 1, "memo": number})
            assert json.loads(text_of(answer))["params"]["arguments"]["memo"] == number
            assert agent.http.delete(agent.path, headers=agent.headers).status_code == 200

    with ThreadPoolExecutor(clients) as pool:
        list(pool.map(loop, range(clients), agents))
    eventually(lambda: not running.servers() and pipes_and_sockets(process) <= before + clients)
    assert running.server.stderr == ""


def scripted(host, **more):
    return {"command": sys.executable, "args": ["-S", SCRIPTED_SERVER, str(host.folder / "server.log")], **more}


def node_server(host, *arguments, **env):
    """Starts a script that prints its URL."""
    return host.wire([need("node"), *arguments], **env).read_line().decode().strip()


def sdk_server(host):
    """Starts the Python SDK's server over HTTP, and returns its URL."""
    (script := host.folder / "sdk_over_http.py").write_text(SDK_OVER_HTTP)
    wire = host.wire(sdk_python(script, Path(SCRIPTED_SERVER).parent))
    return wire.read_line().decode().strip()


def reached_server(host):
    log = host.folder / "server.log"
    return [json.loads(line) for line in log.read_bytes().split(b"\n")[:-1]] if log.exists() else []


def calls_run(host):
    return [it["params"]["name"] for it in reached_server(host) if it.get("method") == "tools/call"]


def prompts(host):
    with contextlib.closing(Broker.open(host.location)) as broker:
        return broker.pending()


def events(response):
    return (json.loads(line[5:]) for line in response.iter_lines() if line.startswith("data:"))


@contextlib.contextmanager
def gateway(host, servers=None, **env):
    config = host.folder / "mcp.json"
    config.write_text(json.dumps({"mcpServers": servers or {"bank": scripted(host)}}))
    limits = httpx.Limits(keepalive_expiry=2)
    with (
        serving(host, "--mcp-config", config, "--no-link", **env) as server,
        httpx.Client(base_url=server.url, timeout=PATIENCE, trust_env=False, verify=False, limits=limits) as http,
    ):
        yield Running(host, server, http)


class Running:
    def __init__(self, host, server, http):
        self.host, self.server, self.http = host, server, http

    def agent(self, sub=AGENT, server="bank", **token):
        return Agent(self.http, sub, server, run_token(self.host, sub, **token))

    def servers(self, program=SCRIPTED_SERVER):
        """The processes of this server that it runs."""
        found = []
        for child in psutil.Process(self.server.process.pid).children():
            with contextlib.suppress(psutil.Error):
                found += [child] if program in child.cmdline() else []
        return found


class Agent:
    """Stateless, until `initialize` is called."""

    def __init__(self, http, sub, server, token):
        self.http, self.token = http, token
        self.root = f"/agents/{sub}"
        self.path = f"{self.root}/mcp/servers/{server}"
        self.url = str(http.base_url.join(self.path))
        self.headers = {"authorization": f"Bearer {token}", "accept": "application/json, text/event-stream"}
        self._ids = itertools.count(1000)

    def request(self, method, tail, **options):
        return self.http.request(method, self.root + tail, headers=self.headers, **options)

    def initialize(self):
        self.headers.pop("mcp-session-id", None)
        response = self.post({"jsonrpc": "2.0", "id": 0, "method": "initialize", "params": OPENING})
        if response.is_success:
            self.headers["mcp-session-id"] = response.headers["mcp-session-id"]
            assert self.post({"jsonrpc": "2.0", "method": "notifications/initialized"}).status_code == 202
        return response

    def _build(self, message, headers=None):
        routing = {}
        if "mcp-session-id" not in self.headers and type(message) is dict and message.get("method") != "initialize":
            params = message.get("params", {})
            message = message | {"params": params | {"_meta": META | params.get("_meta", {})}}
            routing = {"mcp-protocol-version": MODERN, "mcp-method": message["method"]}
            routing |= {"mcp-name": params["name"]} if "name" in params else {}
        return self.http.build_request(
            "POST", self.path, json=message, headers=self.headers | routing | (headers or {})
        )

    def post(self, message, headers=None):
        return self.http.send(self._build(message, headers))

    def stream(self, message):
        return contextlib.closing(self.http.send(self._build(message), stream=True))

    def listen(self):
        return self.http.stream("GET", self.path, headers=self.headers)

    def call(self, tool, arguments=None, id=None):
        response = self.post(call_message(next(self._ids) if id is None else id, tool, arguments))
        # An answer that is slow to come is sent as an event.
        return list(events(response))[-1] if "event-stream" in response.headers["content-type"] else response.json()

    def abandoned(self, message, tail=None):
        """Sends it on a bare socket, which the caller closes without having read."""
        if tail:
            request = self.http.build_request("POST", self.root + tail, json=message, headers=self.headers)
        else:
            request = self._build(message)
        head = b"".join(b"%b: %b\r\n" % pair for pair in request.headers.raw)
        connection = socket.create_connection((request.url.host, request.url.port))
        connection.sendall(b"POST %b HTTP/1.1\r\n%b\r\n%b" % (request.url.raw_path, head, request.content))
        return connection
