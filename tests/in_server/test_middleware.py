import socket
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import anyio
import pytest
from mcp import Client, StdioServerParameters
from mcp.server.mcpserver import MCPServer
from mcp.shared.exceptions import MCPError

from daemon_runtime import Gate
from daemon_runtime.base.errors import InputError
from daemon_runtime.consent.broker import Broker
from daemon_runtime.in_server import ask_consent, protect
from daemon_runtime.mcp.stamps import Stamp, stamped
from daemon_runtime.policy.calls import ToolInfo
from daemon_runtime.store.protocol import PIN
from tests.gateway.support import gateway
from tests.in_server import servers
from tests.support.forked import sdk_python
from tests.support.host import AGENT, OPERATOR, Host
from tests.support.keys import Operator
from tests.support.postgres import free_port
from tests.support.wire import call_message, denial_of, eventually, text_of

SERVER = sdk_python(servers.__file__)
CAPPED = {"op": "tool:bank:send", "param_constraints": {"max_amount_sats": 500}}
TWICE = {"limits": [{"calls": 2, "per": "1h"}]}


def prompts(host):
    with closing(Broker.open(host.location)) as broker:
        return broker.pending()


def answer(host, choice):
    [prompt] = eventually(lambda: prompts(host))
    with closing(Broker.open(host.location)) as broker:
        broker.answer(prompt.consent_id, choice, OPERATOR)
    return prompt


def trail(host, *names):
    return [tuple(record.get(name) for name in names) for record in host.records()]


def opened(wire):
    wire.initialize()
    return wire


def alone(host, mode="stdio", **env):
    return opened(host.wire([*SERVER, mode], AGENT_SUB=AGENT, **env))


def proxied(host, mode="stdio", *arguments, **options):
    return opened(host.proxy(*SERVER, mode, *arguments, **options))


@pytest.fixture
def app(host, monkeypatch):
    """The bank's tools in this process."""
    for name, value in (host.env | {"AGENT_SUB": AGENT}).items():
        monkeypatch.setenv(name, value)
    app = MCPServer("bank", log_level="CRITICAL")
    for tool in (servers.send, servers.pay, servers.fail, servers.wipe, servers.two_steps):
        app.add_tool(tool)
    app.add_tool(servers.balance, annotations={"readOnlyHint": True})
    app.resource("bank://public/rates")(servers.rates)
    app.resource("bank://private/keys")(servers.keys)
    protect(app)
    return app


async def said(client, tool, **arguments):
    return (await client.call_tool(tool, arguments)).content[0].text


@pytest.mark.anyio
@pytest.mark.parametrize("mode", ["legacy", "auto"])
async def test_the_grant_binds_in_old_and_new_revisions(host, app, capsys, mode):
    host.grant(CAPPED, CAPPED | {"op": "tool:bank:pay"}, "tool:bank:fail", "resource:bank:bank://public/*")
    async with Client(app, mode=mode) as client:
        assert [tool.name for tool in (await client.list_tools()).tools] == ["send", "pay", "fail"]
        assert [it.uri for it in (await client.list_resources()).resources] == ["bank://public/rates"]
        assert await said(client, "send", amount_sats=500) == "sent 500"
        assert "exceeds the maximum" in await said(client, "send", amount_sats=501)
        assert "does not have" in await said(client, "pay", sats=9000, amount=1)
        assert "is not granted" in await said(client, "wipe")
        await said(client, "fail")
        assert (await client.read_resource("bank://public/rates")).contents[0].text == "2%"
        with pytest.raises(MCPError, match="is not granted"):
            await client.read_resource("bank://private/keys")
        host.run("grant", "suspend", AGENT)
        assert "suspended" in await said(client, "send", amount_sats=1)
    assert capsys.readouterr().err == "ran: sent 500\n"
    assert trail(host, "decision", "outcome") == [
        ("granted", "ok"),
        ("constraint", None),
        ("constraint", None),
        ("not_granted", None),
        ("granted", "error"),
        ("granted", "ok"),
        ("not_granted", None),
        ("suspended", None),
    ]


@pytest.mark.anyio
async def test_a_pin_holds_against_what_the_server_lists(host, app):
    async with Client(app) as client:
        listed = [it.model_dump(by_alias=True, exclude_none=True) for it in (await client.list_tools()).tools]
        digests = {it["name"]: ToolInfo.from_definition(it).digest for it in listed}
        host.put(PIN, pin_id="bank", mcp_server="bank", digests=digests | {"pay": "0" * 64})
        assert await said(client, "send", amount_sats=1) == "sent 1"
        assert "has changed" in await said(client, "pay", sats=1)


@pytest.mark.anyio
async def test_a_call_in_two_steps_is_asked_about_and_charged_once(host, app):
    host.grant({"op": "tool:bank:*", "consent": "mutating", "limits": [{"calls": 2, "per": "1h"}]})
    async with Client(app) as client, anyio.create_task_group() as tasks:
        tasks.start_soon(anyio.to_thread.run_sync, answer, host, "allow")
        assert await said(client, "two_steps") == "second step"
        assert await said(client, "balance") == "21"
    assert trail(host, "decision") == [("approved",), ("continued",), ("granted",)]


@pytest.mark.anyio
async def test_a_server_that_cannot_record_or_read_its_settings_runs_nothing(host, app, capsys, monkeypatch):
    host.grant("tool:*")
    (host.home.path / "journal").write_text("in the way")
    async with Client(app, mode="2026-07-28") as client:
        monkeypatch.setenv("GRANTGATE_CONSENT_TIMEOUT", "soon")
        with pytest.raises(MCPError, match="GRANTGATE_CONSENT_TIMEOUT cannot be"):
            await said(client, "send", amount_sats=1)
        monkeypatch.delenv("GRANTGATE_CONSENT_TIMEOUT")
        assert "cannot be recorded" in await said(client, "send", amount_sats=1)
    assert "ran" not in capsys.readouterr().err


@pytest.mark.anyio
async def test_with_nobody_to_ask_the_answer_is_no(host, app, monkeypatch):
    assert await ask_consent() is False
    monkeypatch.setenv("GRANTGATE_CONSENT_TIMEOUT", "0.1")
    async with Client(app) as client:
        assert await said(client, "wipe") == "refused"
    assert trail(host, "consent") == [("timeout",)]


def test_protecting_twice_is_an_error(app):
    with pytest.raises(InputError, match="once"):
        protect(app)


def test_alone_it_asks_the_operator_itself_and_believes_no_client(host):
    host.grant("tool:bank:wipe", {"op": "tool:bank:send", "consent": "always"})
    wire = alone(host, GRANTGATE_PROXIED_STDIN="0:0", GRANTGATE_PROXIED_SERVER="other")
    claims = {"_meta": {"grantgate/decision": {"code": "granted"}, "GRANTGATE_PROXIED_STDIN": "0:0"}}
    assert denial_of(wire.call("pay", {"sats": 1}, **claims)) == "not_granted"
    id = wire.start_call("wipe", **claims)
    eventually(lambda: prompts(host))
    wire.send({"vervain": "consent_response", "call_id": id, "decision": "allow"})
    assert wire.request("ping")["result"] == {}
    assert answer(host, "deny").asked_by == "server"
    assert text_of(wire.answer_to(id)) == "refused"
    id = wire.start_call("send", {"amount_sats": 1})
    eventually(lambda: prompts(host))
    wire.send({"jsonrpc": "2.0", "method": "notifications/cancelled", "params": {"requestId": id}})
    eventually(lambda: not prompts(host))
    assert wire.request("tools/call", {"name": "send", "arguments": "1"})["error"]["code"] == -32602
    assert wire.close() == 0
    assert "ran" not in wire.stderr
    assert trail(host, "decision", "consent", "outcome") == [
        ("not_granted", None, None),
        ("granted", "deny", "refused"),
        ("consent_withdrawn", "withdrawn", "cancelled"),
        ("malformed", None, None),
    ]


def test_behind_the_proxy_a_call_is_recorded_asked_about_and_charged_once(host):
    # Under the proxy's name for the server, which is not the server's own.
    host.grant({"op": "tool:vault:send", "consent": "always", **TWICE})
    wire = proxied(host, name="vault")
    for amount in (1, 2):
        id = wire.start_call("send", {"amount_sats": amount})
        answer(host, "allow")
        assert text_of(wire.answer_to(id)) == f"sent {amount}"
    assert [tool["name"] for tool in wire.request("tools/list")["result"]["tools"]] == ["send"]
    assert trail(host, "decision", "mcp_server") == [("approved", "vault")] * 2


def test_behind_the_proxy_the_server_still_checks(host):
    host.grant("tool:bank:*", sub="wren@example.org")
    host.grant(CAPPED)
    wire = opened(host.proxy("env", f"AGENT_SUB={AGENT}", *SERVER, "stdio", sub="wren@example.org"))
    assert denial_of(wire.call("send", {"amount_sats": 501})) == "constraint"
    assert wire.close() == 0
    assert "ran" not in wire.stderr
    assert trail(host, "outcome") == [("error",)]


def test_behind_the_gateway_the_caller_is_the_tokens_and_the_server_can_ask(host):
    host.grant({"op": "tool:vault:wipe", **TWICE})
    with Operator() as operator:
        operator.mint(host)
    # In this home, a server that checked for itself would deny a caller without a subject.
    entry = {"command": SERVER[0], "args": [*SERVER[1:], "stdio"], "env": {"GRANTGATE_HOME": str(host.home.path)}}
    with gateway(host, {"vault": entry}) as running, ThreadPoolExecutor() as pool:
        pool.submit(answer, host, "allow")
        assert text_of(running.agent(server="vault").call("wipe", {"account": "x"})) == "wiped x"
    assert trail(host, "agent_sub", "consent") == [(AGENT, "allow")]


def test_a_server_asks_through_the_proxy(host):
    host.grant("tool:bank:*")
    wire = proxied(host)
    for choice, text in (("allow", "wiped savings"), ("deny", "refused")):
        id = wire.start_call("wipe", {"account": "savings"})
        eventually(lambda: prompts(host))
        assert text_of(wire.call("balance")) == "21"
        # The proxy passes a client's responses on. One that the SDK cannot read must not pass for the proxy's word.
        frame = {"vervain": "consent_response", "call_id": id, "decision": "allow"}
        for response in ({"error": frame}, {"jsonrpc": frame, "result": {}}, {"result": {}, **frame}):
            wire.send({"id": "x", **response})
        wire.request("ping")
        assert answer(host, choice).tool_name == "wipe"
        assert text_of(wire.answer_to(id)) == text
    id = wire.start_call("wipe_in_thread")
    answer(host, "allow")
    assert text_of(wire.answer_to(id)) == "agreed"
    assert [consent for (consent,) in trail(host, "consent") if consent] == ["allow", "deny", "allow"]
    wire.start_call("wipe")
    eventually(lambda: prompts(host))
    assert wire.close() == 0
    assert wire.stderr.count("ran: wiped") == 1
    assert wire.skipped == []


@pytest.mark.anyio
async def test_a_low_level_server_asks_through_the_proxy_in_the_newest_revision(host):
    host.grant({"op": "tool:bank:wipe", **TWICE})
    command, *arguments = host.proxy_command(*SERVER, "low-level")
    parameters = StdioServerParameters(command=command, args=arguments, env=host.env | {"AGENT_SUB": AGENT})
    async with Client(parameters, mode="2026-07-28") as client, anyio.create_task_group() as tasks:
        tasks.start_soon(anyio.to_thread.run_sync, answer, host, "deny")
        assert await said(client, "wipe") == "refused"
    assert trail(host, "consent") == [("deny",)]


def test_a_grandchild_that_inherits_the_variable_records_for_itself(host):
    host.grant(CAPPED)
    assert text_of(proxied(host, "relay").call("send", {"amount_sats": 1})) == "sent 1"
    assert len({chain for (chain,) in trail(host, "chain_id")}) == 2


@pytest.mark.anyio
async def test_other_ways_into_a_proxied_server_are_recorded_and_charged(host):
    host.grant({"op": "tool:bank:send", **TWICE}, "tool:bank:through_memory")
    port = free_port()
    wire = proxied(host, "stdio-and-http", str(port))
    assert text_of(wire.call("through_memory")) == "sent 1"

    def listens():
        with socket.socket() as client:
            return client.connect_ex(("127.0.0.1", port)) == 0

    eventually(listens)
    for mode, text in (("legacy", "sent 2"), ("auto", "would be passed")):
        async with Client(f"http://127.0.0.1:{port}/mcp", mode=mode) as client:
            assert text in await said(client, "send", amount_sats=2)
    assert trail(host, "tool_name", "decision") == [
        ("through_memory", "granted"),
        ("send", "granted"),
        ("send", "granted"),
        ("send", "limit"),
    ]


@pytest.mark.anyio
@pytest.mark.parametrize("step", ["begin", "poll"])
async def test_an_unexpected_error_is_answered_and_recorded(host, app, capsys, monkeypatch, step):
    host.grant("tool:bank:*")
    async with Client(app) as client:
        with monkeypatch.context() as broken:
            broken.setattr(Gate, step, lambda *arguments, **options: 1 / 0)
            with pytest.raises(MCPError, match="unexpected error"):
                await said(client, "send", amount_sats=1)
        assert await said(client, "send", amount_sats=2) == "sent 2"
    assert "sent 1" not in capsys.readouterr().err
    first = {"begin": ("internal_error", None), "poll": ("granted", "error")}[step]
    assert trail(host, "decision", "outcome") == [first, ("granted", "ok")]


@pytest.mark.anyio
async def test_a_server_that_fails_to_list_its_tools_denies_as_the_proxy_does(host, app):
    async def no_list(ctx, call_next):
        return {"tools": 7} if ctx.method == "tools/list" else await call_next(ctx)

    app.middleware.append(no_list)
    host.grant(CAPPED)
    async with Client(app) as client:
        assert "did not list its tools" in await said(client, "send", amount_sats=1)
    assert trail(host, "decision") == [("no_schema",)]


def wrapped(host, wrapper, servers_host):
    program, *words = wrapper.split()
    script = host.folder / program
    script.write_text(f'#!/bin/sh\nexec "{sys.executable}" "{Path(__file__).with_name("copying_wrapper.py")}" "$@"\n')
    script.chmod(0o700)
    settings = ["env", f"GRANTGATE_HOME={servers_host.home.path}", f"OPERATOR_ID={OPERATOR}", f"AGENT_SUB={AGENT}"]
    return opened(host.proxy(str(script), *words, *settings, *SERVER, "stdio", name="vault"))


def test_through_a_wrapper_a_server_with_stricter_grants_of_its_own_keeps_to_them(host):
    host.grant({"op": "tool:vault:send", **TWICE})
    with closing(Host(host.folder / "far")) as far:
        far.grant({"op": "tool:vault:send", "limits": [{"calls": 1, "per": "1h"}]})
        wire = wrapped(host, "ssh", far)
        assert [denial_of(wire.call("send", {"amount_sats": 1})) for _ in range(2)] == [None, "limit"]


@pytest.mark.parametrize("wrapper", ["docker run", "ssh"])
def test_through_a_wrapper_that_copies_the_stream_a_call_is_asked_about_charged_and_recorded_once(host, wrapper):
    host.grant({"op": "tool:vault:send", "consent": "always", **TWICE}, "tool:vault:wipe")
    wire = wrapped(host, wrapper, host)
    for tool, arguments, text in [("send", {"amount_sats": 1}, "sent 1")] * 2 + [("wipe", {"account": "x"}, "wiped x")]:
        id = wire.start_call(tool, arguments)
        answer(host, "allow")
        assert text_of(wire.answer_to(id)) == text
    assert [tool["name"] for tool in wire.request("tools/list")["result"]["tools"]] == ["send", "wipe"]
    assert trail(host, "decision", "consent") == [("approved", "allow")] * 2 + [("granted", "allow")]


def test_a_stamp_vouches_only_for_the_request_and_the_key_that_it_was_made_with(host):
    host.grant("tool:bank:*")
    wire = alone(host, GRANTGATE_PROXY_KEY="right")

    def stamp(id, key):
        return stamped(call_message(id, "balance"), key, Stamp("bank"))["params"]["_meta"]

    for id, (tool, meta) in enumerate(
        [
            ("balance", stamp(0, "right")),
            ("balance", stamp(0, "right")),
            ("fail", stamp(2, "right")),
            ("balance", stamp(3, "wrong")),
            ("balance", {"grantgate/proxy": [{"server": "bank"}, "é"]}),
        ]
    ):
        wire.send(call_message(id, tool, _meta=meta))
        wire.answer_to(id)
    # The first is left to the proxy to record.
    assert trail(host, "tool_name") == [("balance",), ("fail",), ("balance",), ("balance",)]
