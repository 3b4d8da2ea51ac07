"""A real proxy process, between a raw client and a server that does as it is told."""

import json
import os
import random
import signal
import subprocess
import sys
import threading
import time

import psutil
import pytest

from tests.support.host import AGENT, SCRIPTED_SERVER
from tests.support.peers import ROOT
from tests.support.wire import call_message, denial_of, eventually, text_of

CAPPED = {"op": "tool:bank:send", "param_constraints": {"max_amount_sats": 100}}
TOOLS = [f"tool:bank:{name}" for name in ("echo", "hold", "release", "raw", "exit", "env")]
RESULT = '{"jsonrpc":"2.0","id":$ID,"result":%s}'


@pytest.fixture
def host(host):
    """Each proxy is the installed program."""
    host.forks = False
    return host


@pytest.fixture
def wire(host):
    host.grant(CAPPED, *TOOLS)
    return host.proxy()


@pytest.mark.parametrize("version", ["2024-11-05", "2025-03-26", "2025-06-18", "2025-11-25"])
def test_each_legacy_revision_is_gated(wire, version):
    opening = wire.initialize(version)["result"]
    assert (opening["protocolVersion"], opening["capabilities"]) == (version, {"tools": {"listChanged": True}})
    assert denial_of(wire.call("send", {"amount_sats": 100})) is None
    denied = wire.call("delete")["result"]
    assert denied["isError"]
    assert "`tool:bank:delete`" in denied["content"][0]["text"]
    assert wire.calls_run() == ["send"]


def test_a_change_of_grant_binds_the_very_next_call(host, wire):
    for _ in range(10):
        host.grant("tool:bank:echo")
        assert denial_of(wire.call("echo")) is None
        host.grant("tool:bank:hold")
        assert denial_of(wire.call("echo")) == "not_granted"


def test_large_messages_arrive_intact(wire):
    payload = "é€🙂" * 600_000
    assert json.loads(text_of(wire.call("echo", {"text": payload})))["params"]["arguments"] == {"text": payload}


def test_a_message_written_byte_by_byte_arrives_intact(wire):
    wire.request("ping")
    for byte in json.dumps(call_message(1, "echo", {"text": "é€🙂"}), ensure_ascii=False).encode() + b"\r\n":
        wire.write(bytes([byte]))
        time.sleep(0.001)
    assert "é€🙂" in text_of(wire.answer_to(1))


def test_past_the_limits_there_is_an_error_and_the_proxy_lives(wire):
    head = b'{"jsonrpc":"2.0","id":%d,"method":"tools/call","params":{"name":"echo","arguments":{"a":'
    wire.write(head % 1 + b'"' + b"x" * (64 << 20) + b'"}}}\n')
    assert "larger than 64 MiB" in wire.answer_to(1)["error"]["message"]
    for id, depth in ((2, 250), (3, 100_000)):
        wire.write(head % id + b"[" * depth + b"]" * depth + b"}}}\n")
        assert "more than 200 deep" in wire.answer_to(id)["error"]["message"]
    # A server's result is only skipped over. How deep that can go depends on Python, and from 3.14 on the stack.
    result = "[" * 100_000 + "]" * 100_000
    wire.start_call("raw", {"lines": [RESULT % result]})
    answer = wire.read_line().decode()
    assert result in answer or "nested too deeply" in json.loads(answer)["error"]["message"]
    assert denial_of(wire.call("echo")) is None
    assert wire.calls_run() == ["raw", "echo"]


def test_an_answer_past_the_limit_fails_its_call_alone(host):
    host.grant("tool:*")
    server = """if True:
        input(), input()
        print('{"result":"' + 'x' * (64 << 20) + '","jsonrpc":"2.0","id":1}')
        print('{"result":{},"jsonrpc":"2.0","id":2}', flush=True)
        input()
    """
    wire = host.proxy(sys.executable, "-c", server)
    wire.send(call_message(1, "big"))
    wire.send(call_message(2, "small"))
    assert "larger than 64 MiB" in wire.answer_to(1)["error"]["message"]
    assert wire.answer_to(2)["result"] == {}


def test_a_servers_chatter_goes_to_stderr(wire):
    junk = ["Starting", '{"level":"info"}', "42", "[1]", "[]", '{"id":$ID}', "\x1b[2J"]
    wire.start_call("raw", {"lines": [*junk, RESULT % "{}"]})
    assert wire.read()["result"] == {}
    assert wire.stderr.splitlines()[:3] == [f"[bank] {line}" for line in junk[:3]]
    assert "\x1b" not in wire.stderr


def test_a_flood_of_chatter_fails_the_call(host, wire):
    assert "result" in wire.call("raw", {"lines": ["x"] * 1024 + [RESULT % "{}"]})
    assert "over 1024 lines" in wire.call("raw", {"lines": ["x"] * 1025 + [RESULT % "{}"]})["error"]["message"]
    assert wire.request("ping")["result"] == {}
    assert wire.skipped == []
    assert [record["outcome"] for record in host.records()] == ["ok", "unknown"]


def test_numbers_keep_their_digits(wire):
    numbers = "[9007199254740993,0.123456789012345678901,123456789012345678901234567890,1.0]"
    wire.write(json.dumps(call_message(1, "echo", {"n": "N"})).replace('"N"', numbers).encode() + b"\n")
    assert numbers in text_of(wire.answer_to(1))
    wire.start_call("raw", {"lines": [RESULT % numbers]})
    assert numbers.encode() in wire.read_line()


def test_half_a_surrogate_pair_reaches_the_client(host, wire):
    result = r'{"content":[{"type":"text","text":"\\ud83d \ud83d\ude42 \ud83d"}]}'
    assert text_of(wire.call("raw", {"lines": [RESULT % result]})) == "\\ud83d 🙂 \ud83d"
    assert eventually(lambda: host.records()[0]["outcome"] == "ok")


def test_ids_keep_their_type(wire):
    ids = [0, "", 1, "1", 2**70]
    for id in ids:
        wire.send(call_message(id, "hold"))
    wire.call("release")
    assert [message["id"] for message in wire.skipped] == ids[::-1]
    for id in ids:
        wire.send(call_message(id, "delete"))
        assert repr(wire.read()["id"]) == repr(id)


def test_a_call_without_an_id_is_recorded_and_goes_nowhere(host, wire):
    wire.send({"jsonrpc": "2.0", "method": "tools/call", "params": {"name": "echo"}})
    wire.send({"jsonrpc": "2.0", "method": "vendor/run"})
    wire.request("ping")
    assert (wire.skipped, [it["method"] for it in wire.reached_server()]) == ([], ["ping"])
    assert [(it["tool_name"], it["result"]) for it in host.records()] == [("echo", "denied")]


def test_an_open_id_cannot_be_used_again(wire):
    wire.send(call_message(1, "hold"))
    wire.send(call_message(1, "echo"))
    assert "still open" in wire.read()["error"]["message"]
    wire.request("ping")
    assert wire.calls_run() == ["hold"]


def test_unknown_members_survive_a_call(wire):
    message = call_message(1, "echo", {"z": 1, "a": 2}, _meta={"vendor/x": [1]}, future=None) | {"trace": "t"}
    wire.send(message)
    assert text_of(wire.answer_to(1)) == json.dumps(message, separators=(",", ":"))


DELETE = json.dumps(call_message(7, "delete"))


@pytest.mark.parametrize(
    "line",
    [
        f"[{DELETE}]",
        f"[[{DELETE}]]",
        f'{{"jsonrpc":"2.0","id":8,"method":"ping","params":{{"x":\r{DELETE}\r}}}}',
        f'{{"jsonrpc":"2.0","id":8,"method":"ping"}}\r{DELETE}',
        '{"jsonrpc":"2.0","id":7,"method":"tools/call","params":{"name":"echo","name":"delete"}}',
        '{"jsonrpc":"2.0","id":7,"method":"tools/call","params":{"name":"delete","name":"echo"}}',
        '{"jsonrpc":"2.0","id":7,"method":"tools/call","params":{"name":"echo","Name":"delete"}}',
        '{"jsonrpc":"2.0","id":7,"method":"ping","Method":"tools/call","params":{"name":"delete"}}',
        r'{"jsonrpc":"2.0","id":7,"method":"tools\/c\u0061ll","params":{"name":"delete"}}',
        '{"jsonrpc":"2.0","id":7,"method":["tools/call"],"result":1,"params":{"name":"delete"}}',
        '{"jsonrpc":"2.0","id":null,"method":"tools/call","params":{"name":"delete"}}',
    ],
)
def test_a_denied_call_cannot_be_smuggled(host, wire, line):
    wire.write(line.encode() + b"\n")
    wire.send({"jsonrpc": "2.0", "id": "last", "method": "ping"})
    wire.wait_for(lambda it: isinstance(it, dict) and it["id"] == "last")
    received = (host.folder / "server-0.log").read_bytes()
    assert b"\r" not in received
    assert all(
        b"delete" not in raw or json.loads(raw).keys() == {"jsonrpc", "id", "method", "params"}
        for raw in received.splitlines()
    )
    assert "delete" not in wire.calls_run()
    assert received.count(b'"name"') <= 1


def test_a_batch_is_answered_as_one_array(wire):
    ping = {"jsonrpc": "2.0", "method": "notifications/initialized"}
    wire.send(
        [call_message(1, "echo"), call_message(2, "delete"), ping, 5, call_message(3, "send", {"amount_sats": 1})]
    )
    answers = {answer["id"]: answer for answer in wire.read()}
    assert {id: denial_of(answer) for id, answer in answers.items()} == {1: None, 2: "not_granted", None: None, 3: None}
    assert wire.calls_run() == ["echo", "send"]


def test_malformed_messages_get_an_error_and_the_proxy_lives(host, wire):
    for params in ([1], {"name": "echo", "arguments": "x"}, {"name": 5}, None):
        assert wire.request("tools/call", params)["error"]["code"] == -32602
    for line in (
        b"junk",
        b"\xff\xfe",
        b"[]",
        b"null",
        b'{"id":1e999999999999999999999}',
        b'{"id":true,"method":"ping"}',
    ):
        wire.write(b"\n  \n" + line + b"\n")
        assert wire.read()["error"]["code"] in (-32700, -32600)
    assert denial_of(wire.call("echo")) is None
    assert [record["decision"] for record in host.records()] == ["malformed"] * 4 + ["granted"]


def test_a_decoy_argument_is_seen_through_without_a_listing(host):
    host.grant({"op": "tool:bank:pay", "param_constraints": {"max_amount_sats": 100}})
    wire = host.proxy()
    revision = {
        "io.modelcontextprotocol/protocolVersion": "2026-07-28",
        "io.modelcontextprotocol/clientCapabilities": {},
    }
    assert (
        denial_of(wire.call("pay", {"amount": 1, "sats": 9e9}, _meta=revision | {"progressToken": 1})) == "constraint"
    )
    assert [(it["method"], it["params"]) for it in wire.reached_server()] == [("tools/list", {"_meta": revision})]
    assert wire.skipped == []


def test_calls_answered_out_of_order_are_all_recorded(host, wire):
    ids = [wire.start_call("hold") for _ in range(20)]
    assert wire.request("ping")["result"] == {}
    assert [record["outcome"] for record in host.records()] == ["unknown"] * 20
    wire.call("release")
    assert [message["id"] for message in wire.skipped] == ids[::-1]
    eventually(lambda: [record["outcome"] for record in host.records()] == ["ok"] * 21)


def test_nothing_more_is_sent_for_a_cancelled_call(host, wire):
    id = wire.start_call("hold", _meta={"progressToken": "p"})
    wire.send({"jsonrpc": "2.0", "method": "notifications/cancelled", "params": {"requestId": id}})
    progress = '{"jsonrpc":"2.0","method":"notifications/progress","params":{"progressToken":"p","progress":1}}'
    wire.call("raw", {"lines": [progress, RESULT % "{}"]})
    wire.call("release")
    assert wire.skipped == []
    assert "notifications/cancelled" in [it["method"] for it in wire.reached_server()]
    assert host.records()[0]["outcome"] == "cancelled"


@pytest.mark.parametrize("status", [0, 3])
def test_a_server_that_exits_mid_call(host, wire, status):
    assert "outcome is unknown" in wire.call("exit", {"status": status})["error"]["message"]
    assert wire.process.wait(20) == (status or 1)
    assert host.records()[0]["outcome"] == "unknown"


def test_calls_piped_in_are_answered_before_the_proxy_ends(wire):
    wire.send(call_message(1, "send", {"amount_sats": 1}))
    wire.write(json.dumps(call_message(2, "echo")).encode())
    assert wire.close() == 0
    assert {wire.read()["id"], wire.read()["id"]} == {1, 2}


@pytest.mark.parametrize("ending", [None, signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_no_process_outlives_the_proxy(host, ending):
    wire = host.proxy("sh", "-c", "trap '' TERM INT HUP; sleep 300 & sleep 300 & echo up; wait")
    eventually(lambda: "up" in wire.stderr)
    family = psutil.Process(wire.process.pid).children(recursive=True)
    assert len(family) == 3
    if ending:
        wire.process.send_signal(ending)
        wire.process.wait(20)
    wire.close()

    def is_gone(process):
        try:
            return process.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    eventually(lambda: all(map(is_gone, family)))


def test_both_sides_writing_at_once_do_not_deadlock(host):
    host.grant("tool:*")
    command = host.proxy_command(sys.executable, SCRIPTED_SERVER, os.devnull)
    with subprocess.Popen(
        command, env=host.env | {"AGENT_SUB": AGENT}, stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as proxy:
        # Nothing is read until all is written, which a direct connection would not survive.
        for id in range(6):
            proxy.stdin.write(json.dumps(call_message(id, "echo", {"text": "x" * 3_000_000})).encode() + b"\n")
        proxy.stdin.close()
        assert [json.loads(line)["id"] for line in proxy.stdout] == list(range(6))


def test_the_server_gets_the_environment_without_our_credentials(host):
    token = "token-that-opens-the-store"
    env = {"GRANTGATE_STORE": "embedded", "NEOTOMA_BEARER_TOKEN": token, "COPY": f"Bearer {token}", "ITS_OWN": "kept"}
    seen = json.loads(text_of(host.proxy(**env).call("env")))
    assert (seen["ITS_OWN"], seen["AGENT_SUB"]) == ("kept", AGENT)
    assert token not in json.dumps(seen)


def test_a_revoked_agent_can_connect_and_do_nothing(host):
    host.grant(enforcement="permissive", status="revoked")
    wire = host.proxy()
    assert "result" in wire.initialize()
    assert wire.request("tools/list")["result"] == {"tools": []}
    for method in ("resources/read", "tasks/get", "vendor/run"):
        assert "revoked" in wire.request(method, {"uri": "x://y"})["error"]["message"]


@pytest.mark.parametrize(
    ("capability", "passes"), [("tool:bank:echo", False), ("tool:bank:*", True), ("retrieve", True)]
)
def test_other_methods_need_a_capability_once_enforced(host, capability, passes):
    host.grant(capability)
    wire = host.proxy()
    for method, params in [
        ("vendor/run", {}),
        ("resources/subscribe", {"uri": "x://y"}),
        ("completion/complete", {"ref": {"type": "ref/prompt", "name": "p"}}),
        ("subscriptions/listen", {"notifications": {"resourceSubscriptions": ["x://y"]}}),
    ]:
        assert ("result" in wire.request(method, params)) == passes, method


def test_the_script_runs_by_its_path(host):
    host.grant("tool:bank:echo")
    script = ROOT / "execution/mcp/mcp_tool_grant_proxy/proxy.py"
    command = [sys.executable, script, "--server-name", "bank", "--", sys.executable, SCRIPTED_SERVER, os.devnull]
    wire = host.wire(command, AGENT_SUB=AGENT)
    assert [denial_of(wire.call(tool)) for tool in ("echo", "delete")] == [None, "not_granted"]


def test_the_proxy_loads_nothing_heavy(host):
    host.grant(CAPPED)
    wire = host.proxy(PYTHONPROFILEIMPORTTIME="1")
    wire.call("send", {"amount_sats": 1})
    loaded = {line.rpartition("|")[2].strip().partition(".")[0] for line in wire.stderr.splitlines()}
    assert "msgspec" in loaded
    assert loaded.isdisjoint({"mcp", "click", "rich", "httpx2", "asyncio", "yaml", "attr", "cryptography"})


@pytest.mark.parametrize(
    ("arguments", "message"),
    [(["a:b", "--", "cat"], "without a colon"), (["bank", "--", "no-such-server"], "cannot start the server")],
)
def test_a_proxy_that_cannot_start_says_why(host, arguments, message):
    done = host.run("proxy", "--server-name", *arguments, status=2)
    assert (message in done.stderr, done.stdout) == (True, "")


def test_after_a_kill_every_call_that_reached_the_server_has_a_record(host):
    host.grant("tool:bank:echo")
    chance, reached = random.Random(9), set()
    for round in range(12):
        wire = host.proxy()
        killer = threading.Timer(chance.uniform(0, 0.05), wire.process.kill)
        with pytest.raises(BrokenPipeError):
            for number in range(10**7):
                wire.send(call_message(number, "echo", {"n": f"{round}-{number}"}))
                if number == 0:
                    wire.answer_to(0)
                    killer.start()
        eventually(lambda wire=wire: wire.process.poll())
        reached |= {it["params"]["arguments"]["n"] for it in wire.reached_server() if it["method"] == "tools/call"}
    recorded = [json.loads(record["args_summary"])["n"] for record in host.records()]
    assert len(reached) >= 12
    assert reached <= set(recorded)
    assert len(recorded) == len(set(recorded))
    host.run("audit", "verify")
