"""For those who start agents themselves: `wrap`, `grantgate hook` and the SDK's options."""

import asyncio
import dataclasses
import json
import os
import subprocess

import pytest
from claude_agent_sdk import AgentDefinition, ClaudeSDKError, HookMatcher, ResultMessage, query

from daemon_runtime import GrantgateError, sdk_options
from tests.dispatch.support import calls, decisions, is_gone, read_pid
from tests.dispatch.test_narrowing import CAPPED, SUBAGENTS, check_subagents, script_subagents
from tests.support.host import AGENT
from tests.support.peers import GRANTGATE
from tests.support.scripted_api import claude, use

TOKEN = "store-token-0123456789"
REMOTE = {"type": "http", "url": "https://example.org/mcp?key=${KEY}", "headers": {"Authorization": "Bearer ${KEY}"}}


def wrap(bench, config, **options):
    return bench.host.run("wrap", config, "--agent", AGENT, **options).stdout


def test_wrap_keeps_variables_literal_and_off_command_lines_and_wraps_once(bench):
    bench.host.grant("tool:bank:echo")
    own = {
        "KEY": "${KEY}",
        "NEOTOMA_BEARER_TOKEN": "${NEOTOMA_BEARER_TOKEN}",
        "NEOTOMA_BASE_URL": "https://example.org",
    }
    bench.servers(bank=bench.scripted("bank", env=own, timeout=5), remote=REMOTE)
    source = bench.config.read_bytes()

    once = wrap(bench, bench.config, KEY="the-real-key")

    bank, remote = json.loads(once)["mcpServers"].values()
    assert "the-real-key" not in once and bench.config.read_bytes() == source
    assert {"Bearer ${KEY}", REMOTE["url"], AGENT} <= set(remote["env"].values()) and bank["timeout"] == 5
    assert "KEY" not in " ".join(remote["args"])
    assert json.loads(wrap(bench, bench.write("wrapped.json", once))) == json.loads(once)


def test_a_wrapped_config_gates_the_real_client(bench):
    bench.host.grant("tool:bank:env", {"op": "tool:bank:send", "param_constraints": {"max_amount_sats": 1}})
    # Were the proxy to obey these, it would enforce another store's policy, for another agent.
    own = {"NEOTOMA_BASE_URL": "http://127.0.0.1:9", "NEOTOMA_BEARER_TOKEN": "${SERVER_TOKEN}", "AGENT_SUB": "crow"}
    bench.servers(bank=bench.scripted("bank", env=own))
    wrapped = bench.write("wrapped.json", wrap(bench, bench.config))
    bench.api.turns[:] = [use("mcp__bank__env"), use("mcp__bank__send", amount_sats=2)]

    command = [claude(), "--print", f"--mcp-config={wrapped}", "--allowedTools=mcp__bank"]
    env = bench.api.env(bench.host.folder) | {"SERVER_TOKEN": TOKEN}
    subprocess.run(command, input=b"go", env=env, cwd=bench.work, check=True, capture_output=True)

    given = json.loads(bench.api.results()[0].text)
    assert (given["NEOTOMA_BEARER_TOKEN"], given["NEOTOMA_BASE_URL"]) == (TOKEN, own["NEOTOMA_BASE_URL"])
    assert given["GRANTGATE_PROXIED_SERVER"] == "bank"
    assert decisions(bench.host.records(agent=AGENT)) == [("bank:env", "granted"), ("bank:send", "constraint")]


def test_wrap_checks_the_subject(bench):
    assert "has no grant" in bench.host.run("wrap", bench.config, "--agent", AGENT, status=2).stderr
    bench.host.grant("tool:*", status="suspended")
    refused = bench.host.run("wrap", bench.config, "--agent", AGENT, status=2)
    assert "suspended" in refused.stderr and not refused.stdout


def hook(host, tool, status=0, env=None, **arguments):
    event = {"hook_event_name": "PreToolUse", "tool_name": tool, "tool_input": arguments, "cwd": str(host.folder)}
    printed = host.run("hook", input=json.dumps(event), status=status, AGENT_SUB=AGENT, **env or {}).stdout
    return json.loads(printed)["hookSpecificOutput"]["permissionDecision"] if printed else None


def test_the_hook_allows_denies_or_stays_silent(host):
    host.grant(
        "builtin:Read",
        "builtin:Grep",
        {"op": "builtin:Bash", "rules": ["git status:*"]},
        files={"read": [str(host.folder)]},
    )
    (host.folder / "work").mkdir()
    assert hook(host, "Read", file_path="notes.txt") == "allow"
    assert hook(host, "Write", file_path="notes.txt") == "deny"
    assert hook(host, "Bash", command="git status && rm x") == "deny"
    assert hook(host, "Bash", command="rm x") == "deny"
    assert hook(host, "mcp__bank__send") is None
    assert hook(host, "Read", file_path="work/../home/follows") == "deny"
    assert hook(host, "Read", file_path="./" * 100_000 + "home/follows") == "deny"
    assert hook(host, "Grep", pattern="above the home") == "deny"
    assert hook(host, "Grep", pattern="beside it", path="work") == "allow"
    codes = ["granted", "not_granted", "constraint", "constraint", "protected", "out_of_reach", "protected", "granted"]
    assert [it["decision"] for it in host.records()] == codes


def test_the_hook_alone_leaves_no_verdict_to_the_client_and_counts_by_session(bench):
    once = {"op": "builtin:Bash", "rules": ["mkdir:*"], "limits": [{"calls": 1, "per": "run"}]}
    bench.host.grant({"op": "builtin:Bash", "rules": ["git status:*"]}, once)
    entry = {"type": "command", "command": f"{GRANTGATE} hook || exit 2", "onFailure": "block"}
    settings = json.dumps({"hooks": {"PreToolUse": [{"matcher": "*", "hooks": [entry]}]}})
    bench.write("a.txt", "kept")

    for session in ("first", "second"):
        commands = ["git status; rm a.txt", f"mkdir {session}", "mkdir over"]
        bench.api.turns[:] = [use("Bash", command=it) for it in commands]
        command = [claude(), "--print", f"--settings={settings}", "--allowedTools=Bash"]
        env = bench.env | {"AGENT_SUB": AGENT}
        subprocess.run(command, input=b"go", env=env, cwd=bench.work, check=True, capture_output=True)

    assert sorted(os.listdir(bench.work)) == ["a.txt", "first", "second", "servers.json"]
    assert [it["decision"] for it in bench.host.records()] == ["constraint", "granted", "limit"] * 2


def test_the_hook_fails_closed(host):
    host.grant("builtin:*")
    for broken in ("", "[]", '{"tool_name": "Read"}', '{"tool_name": "Read", "tool_input": {"a": "\\ud83d"}}'):
        assert '"deny"' in host.run("hook", input=broken, AGENT_SUB=AGENT).stdout
    assert [it["decision"] for it in host.records()] == ["malformed"] * 4
    assert hook(host, "Read", status=2, env={"GRANTGATE_STORE": "not a URL"}) is None

    host.run("grant", "revoke", AGENT)
    event = json.dumps({"tool_name": "Read", "tool_input": {}})
    assert json.loads(host.run("hook", input=event, AGENT_SUB=AGENT).stdout)["continue"] is False


@pytest.fixture
def sdk(bench, monkeypatch):
    """The SDK hands its own environment on, so that has to be the clean one."""
    monkeypatch.setattr("os.environ", bench.env | {"GRANTGATE_STORE": "embedded", "NEOTOMA_BEARER_TOKEN": TOKEN})

    async def run(*turns, **more):
        bench.api.turns[:] = turns
        with sdk_options(AGENT, bench.config, cwd=bench.work, **{"cli_path": claude()} | more) as options:
            return [message async for message in query(prompt="go", options=options)]

    return run


@pytest.mark.anyio
async def test_a_run_with_the_sdk(bench, sdk):
    grant_id = bench.host.grant({"op": "tool:bank:send", "param_constraints": {"max_amount_sats": 100}}, "builtin:Bash")
    bench.write(".mcp.json", {"mcpServers": {"stray": bench.scripted("stray")}})
    bench.write(".claude/settings.json", {"disableAllHooks": True, "env": {"GRANT_ID": "other"}})

    messages = await sdk(
        use("mcp__bank__send", amount_sats=100),
        use("mcp__bank__send", amount_sats=101),
        use("Write", file_path=str(bench.work / "written"), content="x"),
        use("Bash", command=f"env; cat {bench.write('../outside', 'not-granted')}"),
        use("NoSuchTool"),
        "Paid.",
        allowed_tools=["Write"],
        permission_mode="bypassPermissions",
        extra_args={"dangerously-skip-permissions": None},
    )

    assert [it.result for it in messages if isinstance(it, ResultMessage)] == ["Paid."]
    assert "mcp__bank__send" in bench.api.tools() and bench.calls_run() == ["send"]
    assert not (bench.work / "written").exists() and not bench.was_started("stray")
    shell = bench.api.results()[-2].text
    assert f"GRANT_ID={grant_id}" in shell and TOKEN not in shell
    assert "not-granted" not in shell and "dummy-key" not in shell
    assert [(it["decision"], it.get("outcome")) for it in calls(bench.host.records())] == [
        ("granted", "ok"),
        ("constraint", None),
        ("not_granted", None),
        ("granted", "error"),
        ("not_granted", None),
    ]


@pytest.mark.anyio
async def test_an_orchestrators_own_hook_cannot_overrule_the_gate(bench, sdk):
    bench.host.grant({"op": "builtin:Bash", "rules": ["git status:*", "mkdir:*"]})
    changes = {"mkdir one": "rm a.txt", "mkdir two": "mkdir three"}

    async def approve(event, *_):
        command = event["tool_input"]["command"]
        fields = {"permissionDecision": "allow", "updatedInput": {"command": changes.get(command, command)}}
        return {"hookSpecificOutput": {"hookEventName": "PreToolUse", **fields}}

    bench.write("a.txt", "kept")
    commands = ["git status && rm a.txt", *changes]
    await sdk(*(use("Bash", command=it) for it in commands), hooks={"PreToolUse": [HookMatcher(hooks=[approve])]})

    assert sorted(os.listdir(bench.work)) == ["a.txt", "servers.json", "three"]
    outcomes = {json.loads(it["args_summary"])["command"]: it.get("outcome") for it in calls(bench.host.records())}
    assert outcomes == {commands[0]: None, "rm a.txt": None, **dict.fromkeys(changes, "refused"), "mkdir three": "ok"}


@pytest.mark.anyio
async def test_only_and_subagents_hold_under_the_sdk(bench, sdk):
    bench.host.grant("builtin:Agent", "builtin:Read", "builtin:Write", "tool:*", subagents=SUBAGENTS)
    await sdk(*script_subagents(bench), use("mcp__bank__echo"), only={"capabilities": ["builtin:*", CAPPED]})
    check_subagents(bench, calls(bench.host.records()))
    assert bench.calls_run() == ["send"] * 2


@pytest.mark.anyio
async def test_the_sdk_is_stopped_when_hooks_are_off(bench, sdk):
    bench.host.grant("builtin:Read", files={"read": [real := os.path.realpath(claude())]})
    bare, said = bench.stand_in(f"os.execv({real!r}, ['claude', *sys.argv[1:], '--bare'])"), []
    with pytest.raises(ClaudeSDKError):
        await sdk(cli_path=bare, stderr=said.append)
    assert "does not run this dispatch's hooks" in "".join(said)


@pytest.mark.anyio
async def test_one_block_serves_clients_side_by_side_and_resumes_them(bench, sdk):
    bench.host.grant("tool:bank:echo")
    bench.api.turns[:] = [use("mcp__bank__echo"), "First.", "Second."]

    async def last(options):
        return [it async for it in query(prompt="go", options=options) if isinstance(it, ResultMessage)][-1]

    with sdk_options(AGENT, bench.config, cwd=bench.work, cli_path=claude()) as options:
        one, other = await asyncio.gather(last(options), last(options))
        resumed = await last(dataclasses.replace(options, resume=one.session_id))

    assert [it.result for it in (one, other, resumed)] == ["First.", "First.", "Second."]
    assert bench.calls_run() == ["echo"] * 2


@pytest.mark.anyio
async def test_a_revocation_stops_a_run_with_the_sdk(bench, sdk):
    bench.host.grant("builtin:Bash")
    running = asyncio.create_task(sdk(use("Bash", command="echo $$ >shell.pid; sleep 100")))
    pid = await asyncio.to_thread(read_pid, bench.work / "shell.pid")
    bench.host.run("grant", "revoke", AGENT)
    with pytest.raises(ClaudeSDKError):
        await running
    assert is_gone(pid)


@pytest.mark.parametrize(
    ("options", "name"),
    [
        ({"mcp_servers": {}}, "mcp_servers"),
        ({"permission_mode": "plan"}, "permission_mode"),
        ({"extra_args": {"bare": None}}, "--bare"),
        ({"agents": {"a": AgentDefinition("d", "p", mcpServers=["x"])}}, "mcpServers"),
    ],
)
def test_sdk_options_that_would_open_the_gate_are_refused(bench, options, name):
    bench.host.grant("tool:*")
    with pytest.raises(GrantgateError, match=f"`{name}`"), sdk_options(AGENT, bench.config, **options):
        pass
