"""Who gets in, and to what."""

import json
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tests.gateway.support import Agent, calls_run, events, gateway, prompts, scripted
from tests.store.neotoma.conftest import served  # noqa: F401
from tests.support.forked import sdk_python
from tests.support.host import AGENT, OPERATOR, Host
from tests.support.keys import run_token
from tests.support.wire import call_message, denial_of, eventually, text_of

OTHER = "wren@example.org"
ROUTES = [
    ("POST", "/mcp/servers/bank"),
    ("GET", "/mcp/servers"),
    ("POST", "/hook"),
    ("GET", "/run"),
    ("DELETE", "/run"),
]


def test_no_route_serves_or_starts_anything_without_the_agents_own_token(host, operator, tmp_path):
    for sub in (AGENT, OTHER):
        host.grant("tool:*", "builtin:*", sub=sub)
        operator.mint(host, sub)
    elsewhere = Host(tmp_path / "elsewhere")
    for sub in (AGENT, "nobody@example.org"):
        operator.mint(elsewhere, sub)
    good, other = run_token(host), run_token(host, OTHER)
    spliced = ".".join([*good.split(".")[:2], other.split(".")[2]])
    with gateway(host) as running:
        # A token that it has already verified is held to its own path too.
        assert Agent(running.http, OTHER, "bank", other).request("GET", "/mcp/servers").status_code == 200
        tokens = {"junk": 401, spliced: 401, run_token(elsewhere): 401, run_token(host, lifetime=-5): 401, other: 403}
        for method, tail in ROUTES:
            bare = running.http.request(method, f"/agents/{AGENT}{tail}")
            assert (bare.status_code, bare.headers["www-authenticate"]) == (401, 'Bearer realm="grantgate"')
            for token, status in tokens.items():
                response = Agent(running.http, AGENT, "bank", token).request(method, tail, json=call_message(1, "echo"))
                assert response.status_code == status
                assert token not in response.text
        refusals = {
            Agent(running.http, sub, "bank", run_token(elsewhere, sub)).request("GET", "/run").text.replace(sub, "")
            for sub in (AGENT, "nobody@example.org")
        }
        assert len(refusals) == 1
        assert running.servers() == []
    assert host.records() == []


def test_a_session_and_the_records_belong_to_one_run(host, operator):
    for sub in (AGENT, OTHER):
        host.grant("tool:*", sub=sub)
        operator.mint(host, sub)
    with gateway(host, {"bank": scripted(host), "mail": scripted(host)}) as running:
        first = running.agent(run_id="run-1", operator="night-shift")
        first.initialize()
        assert not denial_of(first.call("echo"))
        for stranger in (
            running.agent(run_id="run-2"),
            running.agent(OTHER, run_id="run-1"),
            Agent(running.http, AGENT, "mail", first.token),
        ):
            stranger.headers["mcp-session-id"] = first.headers["mcp-session-id"]
            assert stranger.post(call_message(1, "delete")).status_code == 404
            for method in ("GET", "DELETE"):
                assert running.http.request(method, stranger.path, headers=stranger.headers).status_code == 404
        second = running.agent(run_id="run-2")
        second.headers["grantgate-sandbox"] = "off"
        second.call("pay")
        assert len(running.servers()) == 2
        [record] = second.request("DELETE", "/run").json()["calls"]
        assert (record["tool_name"], record["sandbox"]) == ("pay", "off")
        assert len(running.servers()) == 1
        first.call("send")
        calls = first.request("GET", "/run").json()["calls"]
    assert [(it["tool_name"], it["operator"]) for it in calls] == [("echo", "night-shift"), ("send", "night-shift")]
    assert not any("sandbox" in it for it in calls)
    assert calls_run(host) == ["echo", "pay", "send"]


def test_only_granted_servers_are_listed_and_started_until_the_grant_or_the_key_ends(host, operator):
    bash = {"op": "builtin:Bash", "rules": ["git status:*"]}
    grant_id = host.grant("tool:bank:echo", bash)
    for sub in (AGENT, OTHER):
        operator.mint(host, sub)
    with gateway(host, {"bank": scripted(host), "mail": scripted(host)}) as running:
        for response in (running.agent(OTHER).request("GET", "/mcp/servers"), running.agent(OTHER).initialize()):
            assert (response.status_code, "has no grant" in response.text) == (403, True)
        agent, mail = running.agent(), running.agent(server="mail")
        listing = {"servers": ["bank"], "mode": "enforced", "grant_id": grant_id, "builtins": [bash]}
        listing |= {"tools": ["Bash"], "withheld": [], "too_long": [], "hooks_servers": False, "view": None}
        assert agent.request("GET", "/mcp/servers").json() == listing
        assert mail.initialize().status_code == 403
        assert "nothing on mail is granted" in mail.call("echo")["error"]["message"]
        assert running.agent(server="none").initialize().status_code == 404
        assert running.servers() == []

        agent.initialize()
        with agent.listen() as stream:
            host.run("grant", "suspend", AGENT)
            heard = events(stream)
            assert next(heard)["method"] == "notifications/tools/list_changed"
            assert denial_of(agent.call("echo")) == "suspended"
            refused = agent.request("GET", "/mcp/servers")
            assert (refused.status_code, "suspended" in refused.json()["error"]) == (403, True)
            assert agent.request("GET", "/run").status_code == 200

            operator.revoke(host)
            assert list(heard) == []
        eventually(lambda: running.servers() == [])
        assert agent.request("GET", "/run").status_code == 401
        assert agent.initialize().status_code == 401
    assert [(it["mcp_server"], it["decision"]) for it in host.records()] == [
        ("mail", "not_granted"),
        ("bank", "suspended"),
    ]
    assert calls_run(host) == []


def test_a_token_that_runs_out_ends_its_sessions(host, operator):
    host.grant("tool:*")
    operator.mint(host)
    with gateway(host) as running:
        # Under load the first may run out before it is used.
        lifetimes = iter([1, 4, 12, 25])
        while not (agent := running.agent(lifetime=next(lifetimes))).post(call_message(1, "echo")).is_success:
            pass
        eventually(lambda: running.servers() == [])
        assert "expired" in agent.call("echo")["error"]["message"]


def test_a_server_gets_its_own_secrets_and_no_others(host, operator):
    host.grant("tool:*")
    operator.mint(host)
    servers = {
        "bank": scripted(host, env={"KEY": "${BANK_KEY}", "AGENT_SUB": OTHER}),
        "mail": scripted(host, env={"KEY": "${MAIL_KEY}"}),
    }
    with gateway(host, servers, BANK_KEY="for-the-bank", MAIL_KEY="for-the-mail", STRAY="for-nobody") as running:
        seen = json.loads(text_of(running.agent().call("env")))
    assert seen["KEY"] == "for-the-bank"
    assert not {"for-the-mail", "for-nobody", OTHER} & set(seen.values())


def test_a_protected_server_behind_a_wrapper_charges_and_records_no_call_again(host, operator):
    host.grant({"op": "tool:vault:send", "limits": [{"calls": 2, "per": "1h"}]})
    operator.mint(host)
    folder, ssh = Path(__file__).parents[1] / "in_server", host.folder / "ssh"
    ssh.write_text(f'#!/bin/sh\nexec "{sys.executable}" "{folder / "copying_wrapper.py"}" "$@"\n')
    ssh.chmod(0o700)
    settings = [f"GRANTGATE_HOME={host.home.path}", f"OPERATOR_ID={OPERATOR}", f"AGENT_SUB={AGENT}"]
    entry = {"command": str(ssh), "args": ["env", *settings, *sdk_python(folder / "servers.py", "stdio")]}
    with gateway(host, {"vault": entry}) as running:
        agent = running.agent(server="vault")
        assert [text_of(agent.call("send", {"amount_sats": 1})) for _ in range(2)] == ["sent 1"] * 2
    assert len(host.records()) == 2


def test_a_server_that_holds_the_stores_token_cannot_edit_grants(host, operator, served):  # noqa: F811
    host.grant("tool:*")
    operator.mint(host)
    with gateway(host, {"bank": scripted(host, env={"KEY": "${NEOTOMA_BEARER_TOKEN}"})}) as running:
        agent = running.agent()
        assert denial_of(agent.call("store", {"entities": [{"entity_type": "agent_grant"}]})) == "protected"
        assert denial_of(agent.call("store", {"entities": [{"entity_type": "note"}]})) is None
        assert [it["result"] for it in agent.request("GET", "/run").json()["calls"]] == ["denied", "allowed"]
    assert calls_run(host) == ["store"]


@pytest.mark.parametrize(
    ("entry", "env", "said"),
    [
        ({"command": "no-such-program"}, {}, "server `bank`: the command 'no-such-program' is not found"),
        ({"url": "ftp://hunter2@example.org"}, {}, "server `bank`: the server's address is not an HTTP URL"),
        ({"url": "http://127.0.0.1:9", "headers": {"Authorization": "Bearer ${KEY}"}}, {}, "KEY is not set"),
        ({"url": "http://bank.example.org/mcp", "headers": {"Authorization": "Bearer hunter2"}}, {}, "https"),
        ({"command": "sh", "sandbox": {}}, {}, "remove `sandbox`"),
        ({"command": "sh"}, {"GRANTGATE_GATEWAY_SESSIONS": "0"}, "GRANTGATE_GATEWAY_SESSIONS cannot be '0'"),
    ],
)
def test_a_config_that_cannot_work_is_refused_at_the_start(host, entry, env, said):
    (host.folder / "mcp.json").write_text(json.dumps({"mcpServers": {"bank": entry}}))
    stderr = host.run("serve", "--port", "0", "--mcp-config", "mcp.json", status=2, **env).stderr
    assert said in stderr
    assert "hunter2" not in stderr


def test_the_hook_decides_asks_and_records(host, operator):
    host.grant("builtin:Read", {"op": "builtin:Write", "consent": "always"})
    operator.mint(host)

    def event(tool):
        return {"tool_name": tool, "tool_input": {"file_path": "/srv/notes.txt"}, "cwd": "/srv"}

    def decision(response):
        return response.json()["hookSpecificOutput"]["permissionDecision"]

    with gateway(host) as running, ThreadPoolExecutor() as pool:
        agent = running.agent()
        asking = pool.submit(agent.request, "POST", "/hook", json=event("Write"))
        [prompt] = eventually(lambda: prompts(host))
        assert decision(agent.request("POST", "/hook", json=event("Read"))) == "allow"
        assert decision(agent.request("POST", "/hook", json=event("Edit"))) == "deny"
        assert decision(agent.request("POST", "/hook", content=b"{")) == "deny"
        assert agent.request("POST", "/hook", json=event("mcp__bank__echo")).json() == {}
        host.run("consent", "decide", prompt.consent_id, "allow")
        assert decision(asking.result()) == "allow"

        with agent.abandoned(event("Write"), "/hook"):
            eventually(lambda: prompts(host))
        eventually(lambda: len(host.records()) == 5)
        assert prompts(host) == []
    decisions = ["granted", "not_granted", "malformed", "approved", "consent_withdrawn"]
    assert [it["decision"] for it in host.records()] == decisions
