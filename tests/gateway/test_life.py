"""Caps, expiry, isolation and the end."""

import sqlite3
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import psutil

from tests.gateway.support import OPENING, admit, calls_run, events, gateway, pipes_and_sockets, prompts
from tests.support.host import AGENT
from tests.support.wire import call_message, denial_of, eventually, text_of

OTHER = "wren@example.org"


def test_sessions_are_capped_by_run_by_agent_and_in_all(host, operator):
    admit(host, operator, subs=[AGENT, OTHER])
    caps = {"RUN_SESSIONS": "1", "AGENT_SESSIONS": "3", "SESSIONS": "4"}
    with gateway(host, **{f"GRANTGATE_GATEWAY_{name}": value for name, value in caps.items()}) as running:
        agent = running.agent()
        agent.initialize()
        oldest = {"mcp-session-id": agent.headers["mcp-session-id"]}
        assert agent.initialize().is_success
        assert agent.post(call_message(1, "echo"), oldest).status_code == 404
        with agent.listen():
            assert agent.initialize().status_code == 429
        eventually(lambda: len(running.servers()) == 1)
        for run_id in ("run-2", "run-3"):
            eventually(lambda run_id=run_id: running.agent(run_id=run_id).initialize().is_success)
        assert running.agent(run_id="run-4").initialize().status_code == 429
        assert running.agent(OTHER).initialize().is_success
        full = running.agent(OTHER, run_id="run-2").initialize()
        assert (full.status_code, "GRANTGATE_GATEWAY_SESSIONS" in full.text) == (503, True)
        assert len(running.servers()) == 4


def test_idle_sessions_expire_and_leave_nothing_open(host, operator):
    admit(host, operator)
    # The gateway stops before the pool is waited for, or after a failure the held call would hang the test.
    with ThreadPoolExecutor() as pool, gateway(host, GRANTGATE_GATEWAY_IDLE="0.1") as running:
        process, busy = psutil.Process(running.server.process.pid), running.agent(run_id="busy")
        held = pool.submit(busy.call, "hold")
        eventually(lambda: calls_run(host))
        before = pipes_and_sockets(process)
        idle = running.agent()
        for _ in range(5):
            # Nothing more, as under load the session may have expired by then.
            opened = idle.post({"jsonrpc": "2.0", "id": 0, "method": "initialize", "params": OPENING})
        idle.headers["mcp-session-id"] = opened.headers["mcp-session-id"]
        eventually(lambda: len(running.servers()) == 1)
        assert idle.post(call_message(1, "echo")).status_code == 404
        # One more connection may be open, and each session that leaked would leave several.
        eventually(lambda: pipes_and_sockets(process) <= before + 3)
        busy.call("release")
        assert text_of(held.result()) == "released"


def test_a_call_that_waits_for_the_budget_stalls_no_other_agent(host, operator):
    admit(host, operator, {"op": "tool:bank:pay", "limits": [{"calls": 5, "per": "1h"}]}, subs=[AGENT, OTHER])
    with gateway(host) as running, ThreadPoolExecutor() as pool:
        slow, quick = running.agent(), running.agent(OTHER)
        slow.call("pay")
        quick.call("echo")
        [ledger] = host.home.path.glob("budget*.db")
        with closing(sqlite3.connect(ledger, isolation_level=None)) as lock:
            lock.execute("BEGIN IMMEDIATE")
            waiting = pool.submit(slow.call, "pay")
            for _ in range(5):
                assert not denial_of(quick.call("echo"))
            assert quick.request("GET", "/mcp/servers").is_success
            assert not waiting.done()
        assert not denial_of(waiting.result())


def test_stopping_withdraws_prompts_lets_calls_finish_and_ends_every_server(host, operator):
    admit(host, operator, {"op": "tool:bank:pay", "consent": "always"}, {"op": "builtin:Read", "consent": "always"})
    with ThreadPoolExecutor() as pool, gateway(host, GRANTGATE_GATEWAY_DRAIN="1h") as running:
        agent = running.agent()
        agent.initialize()
        asking = pool.submit(agent.call, "pay")
        event = {"tool_name": "Read", "tool_input": {"file_path": "/srv/notes.txt"}, "cwd": "/srv"}
        hook = pool.submit(agent.request, "POST", "/hook", json=event)
        eventually(lambda: len(prompts(host)) == 2)
        # The next call goes on for as long as its server is frozen.
        [server] = running.servers()
        server.suspend()
        with agent.listen() as listening, agent.abandoned(call_message(1, "send")):
            eventually(lambda: len(host.records()) == 1)
            running.server.process.terminate()
            assert "error" in asking.result()
            server.resume()
            assert list(events(listening)) == []
        assert hook.result().json()["hookSpecificOutput"]["permissionDecision"] == "deny"
        assert running.server.process.wait(30) == 0
    assert not server.is_running()
    assert {it["tool_name"]: (it["result"], it.get("outcome")) for it in host.records()} == {
        "send": ("allowed", "ok"),
        "pay": ("denied", "cancelled"),
        "Read": ("denied", "cancelled"),
    }


def test_a_call_that_outlasts_the_stop_gets_an_error(host, operator):
    admit(host, operator)
    with ThreadPoolExecutor() as pool, gateway(host, GRANTGATE_GATEWAY_DRAIN="0.1") as running:
        never = pool.submit(running.agent().call, "hold")
        eventually(lambda: calls_run(host))
        running.server.process.terminate()
        assert "the gateway stopped" in never.result()["error"]["message"]
        assert running.server.process.wait(30) == 0
    assert [it["outcome"] for it in host.records()] == ["unknown"]
