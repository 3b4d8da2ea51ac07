"""The real `claude` on a host that has the agent's key, and no server secret or store."""

import shutil
import socket

import pytest

from daemon_runtime import GrantgateError, Refused, run_agent
from daemon_runtime.identity.key_files import key_paths
from tests.dispatch.support import Bench, Site, calls, decide_next, decisions, is_gone, read_pid
from tests.dispatch.test_narrowing import CAPPED, SUBAGENTS, check_subagents, script_subagents
from tests.support.host import AGENT, Host
from tests.support.keys import run_token
from tests.support.scripted_api import claude, use
from tests.support.serving import serving
from tests.support.wire import PATIENCE

BANK_KEY = "bank-key-0123456789"


@pytest.fixture
def agent(tmp_path):
    bench = Bench(Host(tmp_path / "agent", OPERATOR_ID="wren"))
    with bench.api:
        yield bench


@pytest.fixture
def gateway(bench, agent, operator):
    """Its URL. `bench` is the gateway's own host."""
    host = bench.host
    operator.mint(host)
    for path in key_paths(host.home, AGENT).values():
        copy = agent.host.home.path / path.relative_to(host.home.path)
        copy.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(path, copy)
    bench.servers(bank=bench.scripted("bank", env={"KEY": "${BANK_KEY}"}), mail=bench.scripted("mail"))
    with serving(host, "--mcp-config", bench.config, "--no-link", BANK_KEY=BANK_KEY) as server:
        yield server.url


def test_servers_and_built_ins_are_decided_at_the_gateway(bench, agent, gateway, background):
    inside = {"op": "builtin:Read", "param_constraints": {"paths_file_path": [str(agent.work)]}}
    capped = {"op": "tool:bank:send", "param_constraints": {"max_amount_sats": 100}}
    bench.host.grant(capped, "tool:bank:env", inside, {"op": "builtin:Bash", "consent": "always"})
    key_file = next(iter(key_paths(agent.host.home, AGENT).values()))
    (agent.work / "out").symlink_to(bench.config)

    running = background(
        agent.run,
        *(use("mcp__bank__send", amount_sats=amount) for amount in (100, 101)),
        use("mcp__bank__env"),
        use("Bash", command="env"),
        *(use("Read", file_path=str(path)) for path in (agent.write("notes.txt", "x"), agent.work / "out", key_file)),
        use("Write", file_path=str(agent.work / "written"), content="x"),
        mcp_config=None,
        gateway=gateway,
    )
    decide_next(bench.host, "allow")
    result = running.result()

    assert result.ok and bench.calls_run() == ["send", "env"] and not bench.was_started("mail")
    _, _, server_env, shell, *_ = (it.text for it in agent.api.results())
    assert BANK_KEY in server_env and BANK_KEY not in shell and "RUN_TOKEN" not in shell
    assert [it["tool_name"] for it in result.allowed] == ["send", "env", "Bash", "Read"]
    assert decisions(result.denied) == [
        ("bank:send", "constraint"),
        ("builtin:Read", "constraint"),
        ("builtin:Read", "constraint"),
        ("builtin:Write", "not_granted"),
    ]
    assert [(it["run_id"], it["operator"]) for it in calls(bench.host.records())] == [(result.run_id, "wren")] * 8
    assert not agent.host.records()


def test_the_sandbox_holds_by_the_gateways_policy_and_keeps_the_token_outside(bench, agent, gateway):
    agent.write(".env", "not-granted")
    agent.write(".claude/settings.json", {"permissions": {"deny": ["Bash(touch:*)"]}})
    through = {"mcp_config": None, "gateway": gateway}
    with Site() as granted, Site() as closed:
        bench.host.grant("builtin:Bash", "tool:bank:echo", files={"deny": ["**/.env"]}, hosts=[granted.address])
        look = "cat $(grep -zh 'mcp.json$' /proc/2/cmdline | tr -d '\\0'); grep -r . .; "
        look += f"curl -s {granted.url} {closed.url}"
        result = agent.run(use("Bash", command=look), use("Bash", command="touch x"), use("mcp__bank__echo"), **through)

    told = agent.api.results()[0].text
    assert "mcpServers" in told and "Bearer" not in told and "not-granted" not in told
    assert (granted.paths, closed.paths, bench.calls_run()) == (["/"], [], ["echo"])
    assert [it["outcome"] for it in result.allowed] == ["unknown", "refused", "ok"]
    assert [it["tool_name"] for it in result.denied] == [closed.address]
    unconfined = agent.run(use("Bash", command="true"), use("mcp__bank__echo"), no_sandbox=True, **through)
    assert [it["sandbox"] for it in unconfined.allowed] == ["off"] * 2 and bench.calls_run() == ["echo"] * 2


def test_the_gateway_holds_only_and_tells_sub_agents_apart(bench, agent, gateway):
    bench.host.grant("builtin:Agent", "builtin:Read", "builtin:Write", "tool:*", subagents=SUBAGENTS)
    only = {"capabilities": ["builtin:*", CAPPED]}

    result = agent.run(*script_subagents(agent), use("mcp__bank__echo"), mcp_config=None, gateway=gateway, only=only)

    check_subagents(agent, result.allowed + result.denied)
    assert bench.calls_run() == ["send"] * 2 and result.denied[-1]["tool_name"] == "echo"


def test_a_run_is_parked_and_resumed_through_the_gateway(bench, agent, operator, request):
    bench.host.env["GRANTGATE_CONSENT_TIMEOUT"] = "0.2"
    bench.host.grant({"op": "tool:bank:send", "consent": {"wait": "1h"}})
    first = agent.run(
        use("mcp__bank__send", to="bob"), "Paid.", mcp_config=None, gateway=request.getfixturevalue("gateway")
    )
    decide_next(bench.host, "allow")

    second = run_agent(resume=first.run_id, environ=agent.env)

    assert (first.ending, second.text, second.denied, bench.calls_run()) == ("parked", "Paid.", [], ["send"])


@pytest.mark.parametrize("what", ["grant", "key"])
def test_a_revocation_at_the_gateway_stops_the_run(bench, agent, gateway, operator, background, what):
    bench.host.grant("builtin:Bash")
    running = background(agent.run, use("Bash", command="echo $$ >pid; sleep 100"), mcp_config=None, gateway=gateway)
    pid = read_pid(agent.work / "pid")

    bench.host.run("grant", "revoke", AGENT) if what == "grant" else operator.revoke(bench.host)

    assert running.result(PATIENCE).ending == "revoked" and is_gone(pid)
    with pytest.raises(Refused, match=f"revoked|active {what}"):
        agent.run(mcp_config=None, gateway=gateway)


def test_a_token_from_elsewhere_stands_in_for_the_key(bench, agent, gateway):
    bench.host.grant("tool:bank:echo")
    shutil.rmtree(agent.host.home.path)
    (agent.host.folder / ".home.grantgate").unlink(missing_ok=True)
    agent.api.turns[:] = [use("mcp__bank__echo")]
    command = ["dispatch", AGENT, "--gateway", gateway, "--claude", claude()]

    assert "no key file" in agent.host.run(*command, input="go", status=2, **agent.env).stderr
    done = agent.host.run(*command, input="go", GRANTGATE_RUN_TOKEN=run_token(bench.host), **agent.env)
    assert "run-test (enforced): 1 allowed" in done.stderr


def test_a_keyed_subject_without_a_grant_is_refused(agent, gateway):
    with pytest.raises(Refused, match="has no grant"):
        agent.run(mcp_config=None, gateway=gateway)


def test_a_gateway_that_will_not_do_is_one_error(agent, gateway):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        for url, words in [
            (f"http://127.0.0.1:{unused.getsockname()[1]}", "cannot reach"),
            (f"{gateway}/elsewhere", "elsewhere"),
            ("http://gate.invalid", "in the clear"),
            ("gate.invalid", "not a plain URL"),
        ]:
            with pytest.raises(GrantgateError, match=words):
                agent.run(mcp_config=None, gateway=url)
    assert not agent.api.requests
