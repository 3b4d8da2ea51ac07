"""The official client, through the gateway, to a server on the official SDK."""

import sys
from contextlib import asynccontextmanager

import anyio
import httpx2
import pytest
from mcp import Client, MCPError
from mcp.client.streamable_http import streamable_http_client

from tests.gateway.support import MODERN, admit, gateway, scripted, sdk_server
from tests.support.forked import sdk_entry
from tests.support.host import AGENT, SDK_SERVER
from tests.support.peers import npm_program
from tests.support.wire import eventually

pytestmark = pytest.mark.anyio
CAPPED = {"op": "tool:bank:send", "param_constraints": {"max_amount_sats": 100}}
# Acknowledges each subscription, tells of one change, and ends it in the ways that its arguments name.
ENDS_SUBSCRIPTIONS = """
import json, sys
for request in map(json.loads, sys.stdin):
    id = request.get("id")
    meta = {"_meta": {"io.modelcontextprotocol/subscriptionId": id}}
    script = {
        "ack": {"method": "notifications/subscriptions/acknowledged", "params": request["params"] | meta},
        "change": {"method": "notifications/tools/list_changed", "params": meta},
        "cancel": {"method": "notifications/cancelled", "params": {"requestId": id}},
        "answer": {"id": id, "result": {"resultType": "complete"} | meta},
    }
    for step in ["ack", "change", *sys.argv[1:]] if request["method"] == "subscriptions/listen" else []:
        print(json.dumps({"jsonrpc": "2.0"} | script[step]), flush=True)
"""


@pytest.fixture(autouse=True)
def patient_probe(monkeypatch):
    """The SDK gives `server/discover` 10 s, in which the server must also start, and then takes it for an old one."""
    monkeypatch.setattr("mcp.client.session.DISCOVER_TIMEOUT_SECONDS", 100)


@asynccontextmanager
async def connect(agent, **options):
    headers = {"Authorization": f"Bearer {agent.token}"}
    async with (
        httpx2.AsyncClient(headers=headers, timeout=60, trust_env=False) as http,
        Client(streamable_http_client(agent.url, http_client=http), **options) as client,
    ):
        yield client


@pytest.mark.parametrize(
    ("mode", "version", "remote"),
    [("legacy", "2025-11-25", False), ("auto", "2026-07-28", False), ("auto", "2026-07-28", True)],
)
async def test_a_grant_is_enforced_and_its_changes_are_told_in_both_eras(host, operator, mode, version, remote):
    host.grant(CAPPED, "resource:bank:bank://public/*")
    operator.mint(host)
    told = anyio.Event()

    async def on_message(message):
        if getattr(message, "method", None) == "notifications/tools/list_changed":
            told.set()

    bank = {"url": sdk_server(host)} if remote else sdk_entry(SDK_SERVER)
    with gateway(host, {"bank": bank}) as running:
        async with connect(running.agent(), mode=mode, message_handler=on_message) as client:
            assert client.protocol_version == version
            assert (await client.call_tool("send", {"to": "a", "amount_sats": 100})).content[0].text == "sent 100 to a"
            assert (await client.call_tool("send", {"to": "a", "amount_sats": 101})).is_error
            assert [tool.name for tool in (await client.list_tools()).tools] == ["send"]
            assert (await client.read_resource("bank://public/rates")).contents[0].text == "2%"
            with pytest.raises(MCPError, match="not granted"):
                await client.read_resource("bank://private/keys")
            with anyio.fail_after(30):
                if mode == "legacy":
                    host.grant("tool:bank:wipe")
                    await told.wait()
                else:
                    async with client.listen(tools_list_changed=True) as changes:
                        host.grant("tool:bank:wipe")
                        await anext(aiter(changes))
            assert [tool.name for tool in (await client.list_tools()).tools] == ["wipe"]
    assert [(it["agent_sub"], it["decision"], it.get("outcome")) for it in host.records()] == [
        (AGENT, "granted", "ok"),
        (AGENT, "constraint", None),
        (AGENT, "granted", "ok"),
        (AGENT, "not_granted", None),
    ]


async def test_a_probe_of_an_older_server_falls_back_and_leaves_one_server(host, operator):
    host.grant("tool:*")
    operator.mint(host)
    with gateway(host, {"bank": {"command": npm_program("mcp-server-everything"), "args": ["stdio"]}}) as running:
        async with connect(running.agent()) as client:
            assert client.protocol_version == "2025-11-25"
            assert (await client.call_tool("echo", {"message": "é€🙂"})).content[0].text == "Echo: é€🙂"
            eventually(lambda: len(running.servers(npm_program("mcp-server-everything"))) == 1)


async def test_a_probe_that_times_out_falls_back_and_leaves_no_server_behind(host, operator, monkeypatch):
    monkeypatch.setattr("mcp.client.session.DISCOVER_TIMEOUT_SECONDS", 0.2)
    admit(host, operator)
    server = scripted(host)
    deaf_to_probes = ["-c", 'grep --line-buffered -v server/discover | "$@"', "sh", server["command"], *server["args"]]
    with gateway(host, {"bank": {"command": "sh", "args": deaf_to_probes}}) as running:
        async with connect(running.agent()) as client:
            assert client.protocol_version == "2025-11-25"
            assert not (await client.call_tool("echo")).is_error
        eventually(lambda: running.servers() == [])


async def test_a_servers_end_of_a_subscription_reaches_the_client(host, operator):
    admit(host, operator)
    endings = ["cancel", "answer", "cancel-answer"]
    script = ["-S", "-c", ENDS_SUBSCRIPTIONS]
    with gateway(host, {it: {"command": sys.executable, "args": script + it.split("-")} for it in endings}) as running:
        for ending in endings:
            with anyio.fail_after(30):
                async with (
                    connect(running.agent(server=ending), mode=MODERN) as client,
                    client.listen(tools_list_changed=True) as changes,
                ):
                    assert len([change async for change in changes]) == 1
