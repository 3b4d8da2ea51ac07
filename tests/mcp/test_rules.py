"""MCP's rules on caching, tasks, rounds of input and roots hold in the proxy and in a protected server alike."""

import json
import subprocess
from contextlib import closing
from pathlib import Path

import anyio
import pytest
from mcp import Client, MCPError, StdioServerParameters
from mcp.types import ListRootsResult, Root

from daemon_runtime.consent.broker import Broker
from daemon_runtime.policy.calls import ToolInfo
from daemon_runtime.store.protocol import PIN
from tests.mcp import rules_server
from tests.support.forked import sdk_python
from tests.support.host import AGENT, OPERATOR
from tests.support.peers import need, npm_program
from tests.support.wire import denial_of, eventually

MODERN = "2026-07-28"
META = {"io.modelcontextprotocol/protocolVersion": MODERN, "io.modelcontextprotocol/clientCapabilities": {}}
OTHER = "wren@example.org"


@pytest.fixture(params=["proxy", "protected"])
def command(request, host):
    server = sdk_python(rules_server.__file__, host.folder)
    return host.proxy_command(*server) if request.param == "proxy" else [*server, "protected"]


@pytest.fixture
def connect(host, command, monkeypatch):
    env = host.env | {"AGENT_SUB": AGENT}
    for name, value in env.items():
        monkeypatch.setenv(name, value)
    if command[-1] == "protected":
        server = rules_server.build(host.folder, protected=True)
    else:
        server = StdioServerParameters(command=command[0], args=command[1:], env=env)
    return lambda mode=MODERN, **options: Client(server, mode=mode, **options)


async def said(client, tool, **arguments):
    return (await client.call_tool(tool, arguments)).content[0].text


async def pin(host, client):
    listed = [it.model_dump(by_alias=True, exclude_none=True) for it in (await client.list_tools()).tools]
    digests = {it["name"]: ToolInfo.from_definition(it).digest for it in listed}
    host.put(PIN, pin_id="bank", mcp_server="bank", digests=digests)


@pytest.mark.anyio
async def test_a_definition_is_not_kept_past_its_ttl(host, connect):
    host.grant({"op": "tool:bank:*", "consent": "mutating"})
    async with connect() as client:
        await pin(host, client)
        assert await said(client, "sync") == "ran"
        (host.folder / "mutating").touch()
        assert "has changed" in await said(client, "sync")


@pytest.mark.anyio
async def test_a_pinned_tool_that_changes_while_a_person_thinks_does_not_run(host, connect):
    host.grant({"op": "tool:bank:*", "consent": "always"})

    def change_and_approve():
        with closing(Broker.open(host.location)) as broker:
            [prompt] = eventually(broker.pending)
            (host.folder / "mutating").touch()
            eventually((host.folder / "listed-as-mutating").exists)
            broker.answer(prompt.consent_id, "allow", OPERATOR)

    async with connect() as client, anyio.create_task_group() as tasks:
        await pin(host, client)
        tasks.start_soon(anyio.to_thread.run_sync, change_and_approve)
        assert "has changed" in await said(client, "sync")


@pytest.mark.anyio
async def test_each_read_of_a_resource_is_decided_and_recorded(host, connect):
    async with connect() as client:
        # Permissive first: its reads are recorded too, and it may be enforced a moment later.
        assert (await client.read_resource("bank://rates")).contents[0].text == "2%"
        host.grant("resource:bank:*")
        await client.read_resource("bank://rates")
        host.grant("resource:bank:*", status="revoked")
        with pytest.raises(MCPError, match="revoked"):
            await client.read_resource("bank://rates")
    assert [it["decision"] for it in host.records()] == ["permissive", "granted", "revoked"]


@pytest.mark.anyio
async def test_a_call_is_charged_once_however_many_rounds_it_takes(host, connect):
    host.grant({"op": "tool:bank:rounds", "limits": [{"calls": 2, "per": "1h"}]})

    async def call():
        assert await said(client, "rounds", count=12) == "ran"

    # Two at once, which the server gives the same states.
    async with connect(input_required_max_rounds=12) as client, anyio.create_task_group() as tasks:
        tasks.start_soon(call)
        tasks.start_soon(call)
    assert sorted(it["decision"] for it in host.records()) == ["continued"] * 24 + ["granted"] * 2


@pytest.mark.anyio
async def test_a_default_that_was_checked_is_forwarded_in_each_round(host, connect):
    host.grant({"op": "tool:bank:rounds", "param_constraints": {"max_count": 5}, "limits": [{"calls": 1, "per": "1h"}]})
    async with connect() as client:
        # This server does not apply its own default.
        assert await said(client, "rounds") == "ran"
    assert [it["decision"] for it in host.records()] == ["granted", "continued", "continued"]


@pytest.mark.anyio
@pytest.mark.parametrize("mode", ["legacy", MODERN])
@pytest.mark.filterwarnings("ignore:.*roots.*deprecated")
async def test_an_enforced_agents_roots_do_not_reach_the_server(host, connect, mode):
    async def roots(context):
        return ListRootsResult(roots=[Root(uri=host.folder.as_uri())])

    async with connect(mode, list_roots_callback=roots) as client:
        assert await said(client, "roots") == "1 roots"
        host.grant("tool:bank:*")
        assert await said(client, "roots") == "0 roots"


def test_a_task_is_reached_only_by_the_agent_that_it_was_given_to(host, command):
    for subject in (AGENT, OTHER):
        host.grant("tool:bank:*", sub=subject)
    old, new, other = (host.wire(command, AGENT_SUB=subject) for subject in (AGENT, AGENT, OTHER))
    old.initialize()
    other.initialize()
    first = old.call("export", task={})["result"]["task"]["taskId"]
    second = new.call("export", _meta=META)["result"]["taskId"]
    theirs = other.call("export", task={})["result"]["task"]["taskId"]

    # A task outlives its connection.
    assert new.request("tasks/get", {"taskId": first, "_meta": META})["result"]["status"] == "completed"
    assert {it["taskId"] for it in old.request("tasks/list")["result"]["tasks"]} == {first, second}
    assert other.request("tasks/list")["result"] == {"tasks": [{"taskId": theirs}], "nextCursor": "n"}
    for method in ("tasks/get", "tasks/result", "tasks/update", "tasks/cancel"):
        for params in ({"taskId": first}, {"taskId": [first]}, {}):
            assert "was not given" in other.request(method, params)["error"]["message"]
    listen = {"notifications": {"taskIds": [first, theirs]}, "_meta": META}
    assert "was not given" in new.request("subscriptions/listen", listen)["error"]["message"]

    # Without the tool there is no result either, but the work can still be stopped.
    host.grant("tool:bank:sync")
    assert "no longer" in old.request("tasks/result", {"taskId": first})["error"]["message"]
    assert old.request("tasks/list")["result"]["tasks"] == []
    assert "result" in old.request("tasks/cancel", {"taskId": first})
    assert denial_of(new.call("export", _meta=META)) == "not_granted"


def as_tasks(host, command, *calls):
    npm_program("mcp-server-everything")  # brings the SDK
    client = [need("node"), Path(__file__).with_name("task_client.mjs"), json.dumps(calls), *command]
    done = subprocess.run(client, env=host.env | {"AGENT_SUB": AGENT}, stdout=subprocess.PIPE, check=True)
    return [json.loads(line) for line in done.stdout.splitlines()]


def test_the_typescript_client_is_told_why_its_task_was_denied(host, command):
    host.grant("tool:bank:sync")
    [error] = as_tasks(host, command, {"name": "export"})
    assert (error["code"], "is not granted" in error["message"]) == (4030, True)
    assert error["data"]["grantgate/decision"]["code"] == "not_granted"


def test_the_typescript_client_runs_a_real_task_to_its_end(host):
    host.grant("tool:bank:simulate-research-query")
    command = host.proxy_command(npm_program("mcp-server-everything"), "stdio")
    [result] = as_tasks(host, command, {"name": "simulate-research-query", "arguments": {"topic": "herons"}})
    assert "herons" in result["content"][0]["text"]
