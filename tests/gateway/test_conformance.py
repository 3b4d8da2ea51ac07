"""The official conformance suite, against one server: directly, and through the gateway."""

import json
import subprocess
from pathlib import Path

import pytest

from tests.gateway.support import CONFORMANCE_SERVER, gateway, node_server
from tests.support.peers import need, npm_program

ADD_TOKEN = Path(__file__).with_name("add_token.mjs")


def run_suite(host, url, name):
    """The statuses of each scenario's checks."""
    command = [npm_program("conformance"), "server", "--url", url, "--suite", "all", "--output-dir", name]
    done = subprocess.run(command, env=host.env, cwd=host.folder, capture_output=True, text=True, timeout=250)
    results = {
        # Each folder is named server-<scenario>-<time>.
        path.parent.name[len("server-") : -len("-2027-01-01T00-00-00-000Z")]: json.loads(path.read_text())
        for path in (host.folder / name).glob("*/checks.json")
    }
    assert results, done.stdout + done.stderr
    return {scenario: [check["status"] for check in checks] for scenario, checks in results.items()}


def failed(results):
    return {scenario for scenario, statuses in results.items() if "FAILURE" in statuses}


@pytest.mark.timeout(400)
def test_every_scenario_that_passes_directly_passes_through_the_gateway(host, operator):
    host.grant("tool:*")
    operator.mint(host)
    url = node_server(host, CONFORMANCE_SERVER, "http")
    direct = run_suite(host, url, "direct")
    assert (len(direct), failed(direct)) == (32, set())
    piped = ["STDIO", f"TCP:{node_server(host, CONFORMANCE_SERVER, 'tcp')},nodelay"]
    servers = {"http": {"url": url}, "stdio": {"command": need("socat"), "args": piped}}
    with gateway(host, servers, GRANTGATE_GATEWAY_RUN_SESSIONS="4") as running:
        for name in servers:
            agent = running.agent(server=name)
            gated = run_suite(host, node_server(host, ADD_TOKEN, agent.url, TOKEN=agent.token), name)
            assert (gated.keys(), failed(gated)) == (direct.keys(), set())
    assert {it["mcp_server"] for it in host.records() if it["tool_name"] == "test_sampling"} == {"http", "stdio"}
