"""What the gateway holds for clients and servers that do not read."""

import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import psutil
import pytest

from mcp_gateway.agents.backlog import FREE_BYTES, Backlog
from tests.gateway.support import admit, events, gateway
from tests.support.host import AGENT
from tests.support.wire import call_message, eventually

OTHER = "wren@example.org"
# Logs `count` lines of `size` bytes before it answers with `answer` bytes, and adds a byte to a file for each line.
FLOOD = """
import json, signal, sys, time
signal.signal(signal.SIGPIPE, signal.SIG_DFL)
sent = open(sys.argv[1], "ab", 0)
for request in map(json.loads, sys.stdin):
    asked = request.get("params", {}).get("arguments", {})
    if asked.get("deaf"):
        time.sleep(600)
    line = '{"jsonrpc":"2.0","method":"notifications/message","params":{"data":"%s"}}' % ("z" * asked.get("size", 0))
    for _ in range(asked.get("count", 0)):
        print(line, flush=True)
        sent.write(b".")
    if "id" in request:
        result = {"content": [{"type": "text", "text": "y" * asked.get("answer", 0)}]}
        print(json.dumps({"jsonrpc": "2.0", "id": request["id"], "result": result}), flush=True)
"""
MIB = 1 << 20


def flooding(host, **env):
    (host.folder / "sent").touch()
    server = {"command": sys.executable, "args": ["-S", "-c", FLOOD, str(host.folder / "sent")]}
    return gateway(host, {"bank": server}, GRANTGATE_GATEWAY_DRAIN="0.1", **env)


def flood(**arguments):
    return call_message(1, "flood", arguments)


def lines_sent(host):
    """Once the servers have stalled. A slow machine can only make this lower."""
    sent, before = host.folder / "sent", None
    eventually(lambda: sent.stat().st_size)
    while before != (before := sent.stat().st_size):
        time.sleep(0.2)
    return before


def session(running, *arguments, **token):
    agent = running.agent(*arguments, **token)
    agent.initialize()
    return agent


def test_a_server_is_read_no_faster_than_its_client_reads(host, operator):
    admit(host, operator)
    with flooding(host) as running, running.agent().stream(flood(count=60, size=MIB)) as response:
        assert lines_sent(host) < 50
        assert sum(chunk.count(b"z") for chunk in response.iter_bytes()) == 60 * MIB


def test_an_agents_unread_streams_share_a_cap_and_stall_no_other_agent(host, operator):
    admit(host, operator, subs=[AGENT, OTHER])
    with flooding(host) as running, ExitStack() as unread:
        process = psutil.Process(running.server.process.pid)
        agents = [session(running) for _ in range(12)]
        before = process.memory_info().rss
        for agent in agents:
            unread.enter_context(agent.abandoned(flood(count=100, size=MIB)))
        lines_sent(host)
        assert process.memory_info().rss - before < 160 * MIB
        assert "result" in session(running).call("flood")
        assert running.agent(OTHER).post(flood(answer=20 * MIB)).content.count(b"y") > 20 * MIB


def test_large_answers_that_pass_the_cap_together_all_arrive(host, operator):
    admit(host, operator)
    with flooding(host) as running:
        agents = [session(running) for _ in range(3)]
        with ThreadPoolExecutor() as pool:
            sizes = pool.map(lambda agent: len(agent.post(flood(answer=24 * MIB)).content), agents)
            assert [size // MIB for size in sizes] == [24] * 3


def test_a_batchs_answers_need_not_fit_under_the_cap(host, operator):
    admit(host, operator)
    batch = [call_message(id, "flood", {"answer": 6 * MIB}) for id in range(5)]
    with flooding(host) as running:
        agent = session(running)
        assert [it["id"] for it in agent.post(batch, {"accept": "application/json"}).json()] == list(range(5))
        with agent.stream(batch[:3]) as response:
            assert [it["id"] for it in events(response)] == [0, 1, 2]


def test_a_server_waits_while_no_client_is_there_and_goes_on_for_the_next(host, operator):
    admit(host, operator)
    with flooding(host) as running:
        agent = session(running)
        with agent.abandoned(flood(count=80, size=MIB)):
            lines_sent(host)
        time.sleep(0.3)
        assert lines_sent(host) < 70
        with agent.stream(call_message(2, "flood")) as response:
            assert b'"id": 2' in b"".join(response.iter_bytes())[-200:]
    assert [it["outcome"] for it in host.records()] == ["ok", "ok"]


def test_a_client_that_reads_nothing_is_cut_off(host, operator):
    admit(host, operator)
    with flooding(host, GRANTGATE_GATEWAY_STALL="0.2") as running, running.agent().abandoned(flood(count=99, size=MIB)):
        eventually(lambda: [it.get("outcome") for it in host.records()] == ["cancelled"])


def test_what_an_agents_servers_have_yet_to_read_shares_a_cap(host, operator):
    admit(host, operator)
    notice = {"jsonrpc": "2.0", "method": "notifications/x", "params": {"data": "x" * 18 * MIB}}
    with flooding(host) as running:
        agents = [session(running) for _ in range(4)]
        for agent in agents:
            agent.post({"jsonrpc": "2.0", "method": "notifications/x", "params": {"arguments": {"deaf": True}}})
        assert [agent.post(notice).status_code for agent in agents] == [202] * 4
        assert agents[0].post(notice).status_code == 429
        assert "result" in session(running).call("flood")


@pytest.mark.parametrize(("held", "may_go_on"), [("put", "may_read"), ("unsent", "may_write")])
def test_all_agents_share_a_cap_that_lets_small_messages_pass(held, may_go_on):
    everyone = set()

    def holding(subject, size):
        everyone.add(backlog := Backlog(subject, everyone))
        setattr(backlog, held, size)
        return backlog

    first, *_ = [holding(f"agent-{number}", 16 * MIB) for number in range(16)]
    assert getattr(first, may_go_on)
    small, large = holding("small", FREE_BYTES), holding("large", FREE_BYTES + 1)
    assert [getattr(it, may_go_on) for it in (first, large, small)] == [False, False, True]
    setattr(first, held, 0)
    assert getattr(large, may_go_on)
