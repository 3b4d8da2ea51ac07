"""The official client, and real servers, on both sides of a real proxy."""

import anyio
import pytest
from mcp import Client, MCPError, StdioServerParameters
from mcp.types import ListRootsResult, Root

from tests.support.forked import sdk_python
from tests.support.host import AGENT, SDK_SERVER
from tests.support.peers import npm_program
from tests.support.wire import PATIENCE

pytestmark = pytest.mark.anyio
revisions = pytest.mark.parametrize(("mode", "version"), [("legacy", "2025-11-25"), ("auto", "2026-07-28")])
CAPPED = {"op": "tool:bank:send", "param_constraints": {"max_amount_sats": 100}}


def connect(host, command, **options):
    env = host.env | {"AGENT_SUB": AGENT}
    return Client(StdioServerParameters(command=command[0], args=command[1:], env=env), **options)


@revisions
async def test_a_grant_is_enforced_in_old_and_new_revisions(host, mode, version):
    host.grant(CAPPED, "tool:bank:balance", "resource:bank:bank://public/*", "prompt:bank:greet")
    async with connect(host, host.proxy_command(*sdk_python(SDK_SERVER)), mode=mode) as client:
        assert client.protocol_version == version
        # Before any listing, so the proxy has to ask for the schema itself.
        assert (await client.call_tool("send", {"to": "a", "amount_sats": 100})).content[0].text == "sent 100 to a"
        over = await client.call_tool("send", {"to": "a", "amount_sats": 101})
        assert over.is_error
        assert "exceeds the maximum of 100" in over.content[0].text
        assert (await client.call_tool("wipe", {})).is_error
        assert (await client.call_tool("balance", {})).structured_content == {"sats": 21}
        assert [tool.name for tool in (await client.list_tools()).tools] == ["send", "balance"]

        assert [str(it.uri) for it in (await client.list_resources()).resources] == ["bank://public/rates"]
        assert (await client.read_resource("bank://public/rates")).contents[0].text == "2%"
        with pytest.raises(MCPError, match="not granted"):
            await client.read_resource("bank://private/keys")
        assert [it.name for it in (await client.list_prompts()).prompts] == ["greet"]
        with pytest.raises(MCPError, match="not granted"):
            await client.get_prompt("internal")

        host.run("grant", "revoke", AGENT)
        assert "revoked" in (await client.call_tool("balance", {})).content[0].text
        assert (await client.list_tools()).tools == []
    assert [(it["tool_name"], it["decision"], it.get("outcome")) for it in host.records()] == [
        ("send", "granted", "ok"),
        ("send", "constraint", None),
        ("wipe", "not_granted", None),
        ("balance", "granted", "ok"),
        ("bank://public/rates", "granted", "ok"),
        ("bank://private/keys", "not_granted", None),
        ("internal", "not_granted", None),
        ("balance", "revoked", None),
    ]


async def test_a_legacy_client_is_told_that_the_list_changed(host):
    host.grant(CAPPED)
    told = anyio.Event()

    async def on_message(message):
        if getattr(message, "method", None) == "notifications/tools/list_changed":
            told.set()

    command = host.proxy_command(*sdk_python(SDK_SERVER))
    async with connect(host, command, mode="legacy", message_handler=on_message) as client:
        assert client.server_capabilities.tools.list_changed
        await client.list_tools()
        host.grant(CAPPED, "tool:bank:wipe")
        with anyio.fail_after(20):
            await told.wait()
        assert [tool.name for tool in (await client.list_tools()).tools] == ["send", "wipe"]


async def test_a_modern_client_that_listens_is_told_that_the_list_changed(host):
    host.grant(CAPPED)
    async with connect(host, host.proxy_command(*sdk_python(SDK_SERVER))) as client:
        async with client.listen(tools_list_changed=True) as changes:
            host.grant("tool:bank:wipe")
            with anyio.fail_after(20):
                assert type(await anext(aiter(changes))).__name__ == "ToolsListChanged"
        assert [tool.name for tool in (await client.list_tools()).tools] == ["wipe"]


async def everything_seen(host, command, calls):
    async with connect(host, command) as client:
        results = [await client.list_tools(), *[await client.call_tool(name, arguments) for name, arguments in calls]]
    return [result.model_dump() for result in results]


async def test_server_everything_answers_as_it_does_directly(host):
    host.grant("tool:*")
    server = [npm_program("mcp-server-everything"), "stdio"]
    calls = [
        ("echo", {"message": "é€🙂\n"}),
        ("get-sum", {"a": 0.1, "b": 2e21}),
        ("get-sum", {"a": "wrong"}),
        ("get-tiny-image", {}),
        ("get-structured-content", {"location": "Chicago"}),
        ("get-annotated-message", {"messageType": "error", "includeImage": True}),
        ("get-resource-links", {"count": 2}),
    ]
    proxied = await everything_seen(host, host.proxy_command(*server), calls)
    assert proxied == await everything_seen(host, server, calls)
    assert [it["outcome"] for it in host.records()] == ["ok", "ok", "error", "ok", "ok", "ok", "ok"]


async def test_server_filesystem_answers_as_it_does_directly(host, tmp_path):
    host.grant("tool:*")
    (folder := tmp_path / "files").mkdir()
    server = [npm_program("mcp-server-filesystem"), str(folder)]
    calls = [
        ("write_file", {"path": f"{folder}/a.txt", "content": "é€🙂" * 100_000}),
        ("read_text_file", {"path": f"{folder}/a.txt"}),
        ("list_directory", {"path": str(folder)}),
        ("read_text_file", {"path": "/etc/passwd"}),
    ]
    proxied = await everything_seen(host, host.proxy_command(*server), calls)
    assert proxied[2]["content"][0]["text"] == "é€🙂" * 100_000
    assert proxied == await everything_seen(host, server, calls)


@pytest.mark.parametrize(("enforcement", "grows"), [("enforced", False), ("permissive", True)])
async def test_roots_do_not_widen_an_enforced_agents_server(host, tmp_path, enforcement, grows):
    host.grant("tool:*", enforcement=enforcement)
    (folder := tmp_path / "files").mkdir()

    asked = []

    async def roots(context):
        asked.append(True)
        return ListRootsResult(roots=[Root(uri=tmp_path.as_uri())])

    command = host.proxy_command(npm_program("mcp-server-filesystem"), str(folder))
    async with connect(host, command, list_roots_callback=roots) as client:

        async def reaches():
            return not (await client.call_tool("list_directory", {"path": str(tmp_path)})).is_error

        # The server asks for roots before it answers a first call, and takes them on some time after.
        await reaches()
        with anyio.fail_after(PATIENCE):
            while grows and not await reaches():
                pass
        assert (await reaches(), bool(asked)) == (grows, True)
